"""Charts of the factor solutions."""

import math
from collections import Counter
from typing import TYPE_CHECKING, Literal

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.analysis.congruence import EQUIVALENT_CONGRUENCE, EVAL_TARGET, FAIR_CONGRUENCE
from assets_pkg.report.build_summary import BuildSummary, SolutionSummary
from assets_pkg.report.charts import canvas
from assets_pkg.report.charts.labels import shorten_labels
from assets_pkg.report.palette import BLUE, GREY, MUTED_COLOUR, ORANGE
from catalog.rows.factors import CongruenceIntervalRow

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_ADAPTERS_PER_PANEL = 50
MAX_PANELS = 3
# In inches.
LOADING_CELL_WIDTH = 0.16
CONGRUENCE_CELL_SIZE = (0.38, 0.24)
MIN_PRINTED_CONGRUENCE = 0.3
MAX_PRINTED_FACTORS = 20


def draw_loadings(summary: BuildSummary, solution: SolutionSummary) -> Axes:
    """Draw the oblimin pattern, with the adapters sorted by their dominant factor and then by their loading on it."""
    pattern = solution.pattern.values
    dominant_factors = np.abs(pattern).argmax(axis=1)
    dominant_loadings = pattern[np.arange(len(pattern)), dominant_factors]
    order = np.lexsort((-dominant_loadings, dominant_factors))
    title = f"Oblimin loadings of {solution.plain_title}"
    if len(pattern) > MAX_PANELS * MAX_ADAPTERS_PER_PANEL:
        return _draw_unnamed_loadings(summary, title, pattern[order], _list_factor_labels(solution))
    names = shorten_labels([solution.pattern.row_labels[index] for index in order])
    return _draw_named_loadings(summary, title, pattern[order], _list_factor_labels(solution), names)


def read_congruences(summary: BuildSummary, first: SolutionSummary, second: SolutionSummary) -> Array:
    """Return the congruences of two solutions' factors, shape (first k, second k). Empty if the build has none."""
    filters = {"solution_a": first.row.solution, "solution_b": second.row.solution}
    return summary.build.read_matrix("solution_congruence", "factor_a", "factor_b", "congruence", **filters).values


def draw_solution_congruence(summary: BuildSummary, first: SolutionSummary, second: SolutionSummary) -> Axes:
    """Draw the congruence of each factor of `first` (rows) with each of `second`, which are sorted by their match."""
    values = read_congruences(summary, first, second)
    order = np.lexsort((-np.abs(values).max(axis=0), np.abs(values).argmax(axis=0)))
    row_labels = _list_factor_labels(first)
    column_labels = np.array(_list_factor_labels(second))[order].tolist()
    is_printed = max(values.shape) <= MAX_PRINTED_FACTORS
    cell_width, cell_height = CONGRUENCE_CELL_SIZE if is_printed else (LOADING_CELL_WIDTH, LOADING_CELL_WIDTH)
    width = max(1.4, cell_width * len(column_labels))
    height = max(1.1, cell_height * len(row_labels))
    left_margin = canvas.compute_label_margin(row_labels) + 0.15
    bottom_margin = canvas.compute_label_margin(column_labels) + 0.15
    axes = canvas.create_axes(
        summary,
        f"From {first.row.k} to {second.plain_title}",
        (width, height),
        left_margin=left_margin,
        right_margin=canvas.COLOURBAR_MARGIN,
        bottom_margin=bottom_margin,
    )
    canvas.draw_matrix(axes, values[:, order], "congruence", (-1, 1))
    if is_printed:
        canvas.draw_cell_values(axes, values[:, order], MIN_PRINTED_CONGRUENCE)
    canvas.draw_row_labels(axes, row_labels)
    canvas.draw_column_labels(axes, column_labels)
    text_options = {"transform": axes.transAxes, "ha": "center", "va": "center"}
    axes.text(0.5, (0.08 - bottom_margin) / height, f"factor (of {second.row.k})", text_options)
    axes.text((0.14 - left_margin) / width, 0.5, f"factor (of {first.row.k})", text_options, rotation=90)
    return axes


def draw_congruence(summary: BuildSummary, solution: SolutionSummary) -> Axes:
    """Draw one row per target: its absolute congruence with every factor, and the interval of the largest."""
    targets = [*solution.best_congruences, *([EVAL_TARGET] if solution.has_eval else [])]
    target_indices = [solution.congruence.column_labels.index(target) for target in targets]
    congruences = solution.congruence.values[:, target_indices]
    interval_rows = summary.build.read_rows(CongruenceIntervalRow, solution=solution.row.solution)
    intervals = {(row.factor, row.target): row for row in interval_rows}
    target_labels = shorten_labels(targets)
    factor_labels = _list_factor_labels(solution)
    axes = canvas.create_axes(
        summary,
        f"Labels and {solution.plain_title}",
        (3.5, 0.3 + 0.3 * len(targets)),
        left_margin=canvas.compute_label_margin(target_labels),
        right_margin=0.35,
        top_margin=0.2,
    )

    row_indices = np.tile(np.arange(len(targets)), len(congruences))
    axes.plot(np.abs(congruences).ravel(), row_indices, "o", color=GREY, ms=3, mew=0)
    for y, target in enumerate(targets):
        factor_index = np.abs(congruences[:, y]).argmax()
        factor = solution.factors[factor_index]
        congruence = congruences[factor_index, y]
        x = abs(congruence)
        axes.plot(x, y, "o", color=BLUE, ms=5, clip_on=False)
        alignment: Literal["left", "center", "right"] = "right" if x > 0.7 else "center" if x > 0.3 else "left"
        canvas.draw_texts(axes, [f"factor {factor_labels[factor_index]}"], [(x, y - 0.33)], alignment)
        if interval := intervals.get((factor.number, target)):
            axes.plot(np.sign(congruence) * np.array([interval.low, interval.high]), [y, y], color=BLUE)
        if span := solution.span_congruences.get(target):
            axes.plot(span.span_congruence, y + 0.2, "D", color=ORANGE, ms=4, clip_on=False)
    _draw_congruence_thresholds(axes)
    if summary.labels and solution.has_eval:
        _draw_eval_baseline(axes, summary, y=len(targets) - 1)
    x_label = "absolute Tucker congruence of each oblimin factor"
    if solution.span_congruences:
        x_label = "absolute congruence of each factor (●) and of their span (◆)"
    axes.set(xlim=(0, 1), ylim=(len(targets) - 0.3, -0.8), yticks=[])
    canvas.set_axis_titles(axes, x_label)
    axes.set_xticks([0, 0.25, 0.5, FAIR_CONGRUENCE, EQUIVALENT_CONGRUENCE])
    canvas.draw_row_labels(axes, target_labels, x=0)
    return axes


def _list_factor_labels(solution: SolutionSummary) -> list[str]:
    return shorten_labels([factor.title for factor in solution.factors])


def _draw_named_loadings(
    summary: BuildSummary, title: str, pattern: Array, factor_labels: list[str], names: list[str]
) -> Axes:
    """Draw a row per adapter, wrapped into panels. They are one image, with empty columns for the names."""
    adapter_count, factor_count = pattern.shape
    panel_count = math.ceil(adapter_count / MAX_ADAPTERS_PER_PANEL)
    row_count = math.ceil(adapter_count / panel_count)
    cell_width = max(LOADING_CELL_WIDTH, 1.6 / (factor_count * panel_count))
    name_margin = canvas.compute_label_margin(names)
    stride = factor_count + math.ceil(name_margin / cell_width)
    image = np.full((row_count, stride * (panel_count - 1) + factor_count), np.nan)
    axes = canvas.create_axes(
        summary,
        title,
        (cell_width * image.shape[1], max(1, 1.1 * canvas.LABEL_PITCH * row_count)),
        left_margin=name_margin,
        right_margin=canvas.COLOURBAR_MARGIN,
        bottom_margin=canvas.compute_label_margin(factor_labels),
    )
    panels = [slice(start, start + row_count) for start in range(0, adapter_count, row_count)]
    for index, rows in enumerate(panels):
        image[: len(pattern[rows]), index * stride : index * stride + factor_count] = pattern[rows]
    limit = np.abs(pattern).max()
    canvas.draw_matrix(axes, image, "loading", (-limit, limit))
    for index, rows in enumerate(panels):
        canvas.draw_row_labels(axes, names[rows], x=index * stride - 0.5)
        canvas.draw_column_labels(axes, factor_labels, y=len(names[rows]) - 0.5, first_x=index * stride)
    return axes


def _draw_unnamed_loadings(summary: BuildSummary, title: str, pattern: Array, factor_labels: list[str]) -> Axes:
    """Draw a row per factor and a column per adapter."""
    axes = canvas.create_axes(
        summary,
        f"{title}, for {len(pattern):,} adapters",
        (6.5, max(1, LOADING_CELL_WIDTH * len(factor_labels))),
        left_margin=canvas.compute_label_margin(factor_labels),
        right_margin=canvas.COLOURBAR_MARGIN,
        bottom_margin=0.1,
    )
    limit = np.abs(pattern).max()
    canvas.draw_matrix(axes, pattern.T, "loading", (-limit, limit))
    canvas.draw_row_labels(axes, factor_labels)
    return axes


def _draw_congruence_thresholds(axes: Axes) -> None:
    for x, label, alignment in (
        (FAIR_CONGRUENCE, "fair ", "right"),
        (EQUIVALENT_CONGRUENCE, " equivalent", "center"),
    ):
        axes.axvline(x, color=MUTED_COLOUR, lw=0.7, ls=":", zorder=1)
        axes.text(x, -0.95, label, size=canvas.SMALL_FONT_SIZE, color=MUTED_COLOUR, ha=alignment)


def _draw_eval_baseline(axes: Axes, summary: BuildSummary, y: int) -> None:
    """Mark the mean congruence with Eval of a factor that equals one labelled target."""
    marker_counts = np.array(list(Counter(label.target for label in summary.labels.values()).values()))
    baseline = np.sqrt(marker_counts / marker_counts.sum()).mean()
    axes.plot([baseline, baseline], [y - 0.12, y + 0.5], color=ORANGE)
    label = f"single-target baseline: {baseline:.3f}"
    canvas.draw_texts(axes, [label], [(baseline, y + 0.4)], "left" if baseline < 0.55 else "right", colour=ORANGE)
