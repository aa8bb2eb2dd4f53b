"""Compute engines, which list files and map a function over work items where those files are readable."""
