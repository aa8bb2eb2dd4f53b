"""The scree plots of the factor analysis: a spectrum against its own null."""

from typing import TYPE_CHECKING

import numpy as np

from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.charts import canvas
from assets_pkg.report.palette import BLUE, GREEN, MUTED_COLOUR, ORANGE
from catalog.rows.factors import EigenvalueRow, ParallelAnalysisRow

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MIN_LOG_SCALE_EIGENVALUE = 0.05
MIN_LOG_SCALE_RATIO = 6
RANKS_AFTER_MARKED = 5
# In inches. A legend within the axes would cover a spectrum that falls late.
LEGEND_HEIGHT = 0.52


def draw_parallel_analysis(summary: BuildSummary, matrix: str, reduction: str) -> Axes:
    """Draw the leading eigenvalues against their null thresholds, and mark the extracted and the retained counts.

    Args:
        summary: The build.
        matrix: "centred" or "uncentred".
        reduction: "unreduced", or "reduced" for communality estimates on the diagonal.
    """
    axes = canvas.create_axes(summary, f"Factor-analysis scree: {matrix}, {reduction}", top_margin=LEGEND_HEIGHT)
    filters = {"matrix": matrix, "reduction": reduction}
    [reference] = summary.build.read_rows(ParallelAnalysisRow, is_reference=True, matrix=matrix, reduction=reduction)
    extracted_count = int(summary.metrics[f"fa_{matrix}_hypothesis"].get("k", 0))
    rank_count = max(canvas.SCREE_LENGTH, max(reference.retained or 0, extracted_count) + RANKS_AFTER_MARKED)
    thresholds = summary.build.read_matrix("parallel_thresholds", "rank", "n_obs", "threshold", **filters)
    rank_count = min(rank_count, len(thresholds.row_labels) or rank_count)
    eigenvalue_rows = summary.build.read_rows(EigenvalueRow, limit=rank_count, matrix=matrix, reduction=reduction)
    eigenvalues = [row.eigenvalue for row in eigenvalue_rows]
    ranks = range(1, len(eigenvalues) + 1)

    axes.plot(ranks, eigenvalues, "o-", color=BLUE, ms=3, zorder=3, label="observed")
    values = thresholds.values[:rank_count]
    observation_counts = thresholds.column_labels
    if reference.n_obs in observation_counts:
        label = f"noise, assumed N = {reference.n_obs:,}"
        axes.plot(ranks, values[:, observation_counts.index(reference.n_obs)], "_--", color=ORANGE, lw=1, label=label)
    if observation_counts:
        label = f"noise, N = {observation_counts[0]:,} to {observation_counts[-1]:,}"
        band = np.nanmin(values, axis=1), np.nanmax(values, axis=1)
        axes.fill_between(ranks, *band, color=ORANGE, alpha=0.13, lw=0, label=label)
    if extracted_count:
        axes.axvline(extracted_count + 0.5, color=MUTED_COLOUR, lw=1, ls=":", label=f"{extracted_count} extracted")
    if reference.retained is not None:
        axes.axvline(reference.retained + 0.5, color=GREEN, lw=1, zorder=1, label=f"{reference.retained} retained")

    y_title = "eigenvalue" if reduction == "unreduced" else "reduced eigenvalue"
    if min(eigenvalues) >= MIN_LOG_SCALE_EIGENVALUE and max(eigenvalues) > MIN_LOG_SCALE_RATIO * min(eigenvalues):
        _set_log_scale(axes)
        y_title += " (log scale)"
    else:
        axes.locator_params("y", nbins=5)
    canvas.set_axis_titles(axes, "rank", y_title)
    canvas.set_integer_x_ticks(axes)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0, labelspacing=0.3)
    return axes


def _set_log_scale(axes: Axes) -> None:
    from matplotlib.ticker import NullLocator

    axes.set_yscale("log")
    axes.yaxis.set_minor_locator(NullLocator())
    low, high = axes.get_ylim()
    candidates = [mantissa * 10.0**exponent for exponent in range(-2, 4) for mantissa in (1, 2, 5)]
    ticks = [tick for tick in candidates if low <= tick <= high]
    axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
