"""The scree plot of the principal components."""

from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from assets_pkg._utils.formatting import format_count
from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.charts import canvas
from assets_pkg.report.charts.labels import shorten_labels
from assets_pkg.report.charts.map_data import PCA_ROW_TYPES, describe_source
from assets_pkg.report.palette import BLUE, COLOURS, TEXT_COLOUR
from catalog.rows.comparisons import ComparisonRow, ComparisonScreeRow
from catalog.rows.pca import PcaComponentRow, VarianceShareIntervalRow

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Equal zoos must not differ by rounding.
SHARE_TOLERANCE = 1e-6


def draw_scree(summary: BuildSummary, asset: str = "pca") -> Axes:
    """Draw the leading variance shares of "pca", with intervals and compared zoos, or those of "sketch_pca"."""
    from matplotlib.ticker import MaxNLocator

    axes = canvas.create_axes(summary, "PCA scree", data_source=describe_source(summary, asset))
    component_type, _ = PCA_ROW_TYPES[asset]
    shares = [row.variance_share for row in summary.build.read_rows(component_type, limit=canvas.SCREE_LENGTH)]
    # One step patch with gaps is much faster than a patch per bar.
    edges = (np.arange(1, len(shares) + 1)[:, None] + [-0.36, 0.36]).ravel()
    axes.stairs(np.column_stack([shares, np.zeros(len(shares))]).ravel()[:-1], edges, fill=True, color=BLUE)
    if asset == "pca":
        if intervals := summary.build.read_rows(VarianceShareIntervalRow):
            components, lows, highs = zip(*intervals, strict=True)
            axes.vlines(components, lows, highs, color=TEXT_COLOUR, label="95% interval")
        _draw_compared_screes(axes, summary)
    axes.set(xlim=(0.3, len(shares) + 0.7), ylim=(0, None))
    canvas.set_axis_titles(axes, "principal component", "share of variance")
    canvas.set_integer_x_ticks(axes)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    if handles := [*axes.collections, *axes.lines]:
        axes.set_ylim(top=axes.get_ylim()[1] * (1 + 0.1 * len(axes.lines)))
        # Without explicit labels, the legend omits those that start with an underscore.
        axes.legend(handles, [str(handle.get_label()) for handle in handles], loc="upper right")
    return axes


def count_components_above(summary: BuildSummary, other: str) -> int:
    """Return how many leading components have a larger variance share than in the compared zoo `other`."""
    shares = [row.variance_share for row in summary.build.read_rows(PcaComponentRow)]
    pairs = zip(shares, _read_compared_shares(summary, other), strict=False)
    return int(np.cumprod([share > other_share + SHARE_TOLERANCE for share, other_share in pairs]).sum())


def _read_compared_shares(summary: BuildSummary, other: str) -> Sequence[float]:
    return [row.variance_share for row in summary.build.read_rows(ComparisonScreeRow, other=other)]


def _draw_compared_screes(axes: Axes, summary: BuildSummary) -> None:
    others = [row.other for row in summary.build.read_rows(ComparisonRow)]
    styles = zip(cycle(COLOURS[1:]), cycle("osD^v"), strict=False)
    for other, name, (colour, marker) in zip(others, shorten_labels(others), styles, strict=False):
        shares = _read_compared_shares(summary, other)[: canvas.SCREE_LENGTH]
        label = f"{name}: {format_count(count_components_above(summary, other), 'component')} above it"
        axes.plot(range(1, len(shares) + 1), shares, color=colour, marker=marker, ms=3, label=label)
