"""Save the third of a build's time that Matplotlib takes, in tests that do not concern figures."""

from unittest import mock


def stub_figures():
    """Return a context manager, also usable as a decorator, in which every figure is an empty image."""
    return mock.patch("assets_pkg.report.figures.render_chart", lambda draw_chart, image_format: b"<svg/>")
