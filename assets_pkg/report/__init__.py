"""Findings, figures and the HTML report, derived from the catalogue alone."""
