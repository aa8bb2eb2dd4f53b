"""Charts of the cosines, the mean adapter and the variance by module."""

import math
from typing import TYPE_CHECKING

import numpy as np

from assets_pkg._utils.arrays import Array, get_off_diagonal
from assets_pkg._utils.formatting import format_count
from assets_pkg.analysis.clusters import build_dendrogram
from assets_pkg.io.module_names import get_natural_sort_key
from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.charts import canvas
from assets_pkg.report.charts.labels import shorten_labels, sort_categories
from assets_pkg.report.palette import BLUE, WHITE, assign_colours
from catalog.rows.neighbours import DendrogramRow
from catalog.rows.pca import MeanAdapterRow, ModuleVarianceRow

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_HEATMAP_PIXELS = 450
MAX_HEATMAP_COLUMN_LABELS = 40
MAX_NAMES_PER_SIDE = 70
MAX_LEGEND_TARGETS = 20
# In inches.
UNNAMED_HEATMAP_SIZE = 6
STRIP_HEIGHT = 0.1
LEGEND_ROW_HEIGHT = 0.15


def draw_cosine_heatmap(summary: BuildSummary, matrix: str) -> Axes:
    """Draw the "centred" or "uncentred" cosines, in the order of the dendrogram of the asset `clusters`."""
    cosines = summary.read_cosines(centred=matrix == "centred")
    order = _read_leaf_order(summary)
    names = [cosines.row_labels[index] for index in order]
    values = _downsample_matrix(cosines.values[np.ix_(order, order)])
    is_annotated = len(names) <= canvas.MAX_ANNOTATED_ADAPTERS

    # Names that do not fit on one side alternate between both.
    side_count = math.ceil(len(names) / MAX_NAMES_PER_SIDE)
    labels = shorten_labels(names) if side_count <= 2 else []
    pitch = 0.4 if is_annotated else min(0.16, MAX_NAMES_PER_SIDE * canvas.LABEL_PITCH / len(names))
    size = max(2, pitch * len(names)) if labels else UNNAMED_HEATMAP_SIZE
    column_labels = labels if len(names) <= MAX_HEATMAP_COLUMN_LABELS else []
    label_margin = canvas.compute_label_margin(labels)
    colourbar_offset = label_margin if side_count == 2 else 0.12
    colours = assign_colours(sort_categories(summary.targets))
    legend_rows = _arrange_legend(colours, size)
    axes = canvas.create_axes(
        summary,
        f"{matrix.capitalize()} cosines of {format_count(len(names), 'adapter')}, clustered",
        (size, size),
        left_margin=label_margin,
        right_margin=canvas.COLOURBAR_MARGIN + colourbar_offset - 0.12,
        bottom_margin=canvas.compute_label_margin(column_labels),
        top_margin=0.1 + (STRIP_HEIGHT + LEGEND_ROW_HEIGHT * len(legend_rows) if legend_rows else 0),
    )
    limit = 1 if is_annotated else max(0.02, float(np.quantile(np.abs(get_off_diagonal(cosines.values)), 0.995)))
    if legend_rows:
        strip = [colours[summary.labels[name].target] if name in summary.labels else WHITE for name in names]
        _draw_label_strip(axes, strip, legend_rows, len(values), len(values) / size)
    colourbar_label = "cosine" if limit == 1 else "cosine (clipped)"
    canvas.draw_matrix(axes, values, colourbar_label, (-limit, limit), colourbar_offset=colourbar_offset)
    if is_annotated:
        canvas.draw_cell_values(axes, values)
    if side_count == 2:
        canvas.draw_texts(axes, labels[::2], [(-0.5, y) for y in range(0, len(names), 2)], "right")
        canvas.draw_texts(axes, labels[1::2], [(len(names) - 0.5, y) for y in range(1, len(names), 2)], "left")
    else:
        canvas.draw_row_labels(axes, labels)
    canvas.draw_column_labels(axes, column_labels)
    return axes


def draw_mean_cosine_histogram(summary: BuildSummary) -> Axes:
    """Draw the distribution of the adapters' cosines with the mean adapter."""
    axes = canvas.create_axes(summary, "Cosines with the mean adapter")
    # Without rounding, nearly equal cosines span a range that is too small to divide into bins.
    cosines = [round(row.cosine, 4) for row in summary.build.read_rows(MeanAdapterRow) if row.cosine is not None]
    counts, edges = np.histogram(cosines, bins=24)
    axes.stairs(counts, edges, fill=True, color=BLUE)
    canvas.set_axis_titles(axes, "cosine with the mean adapter", "adapters")
    axes.locator_params("x", nbins=5)
    axes.locator_params("y", nbins=5, integer=True)
    return axes


def draw_module_variance(summary: BuildSummary) -> Axes:
    """Draw the share of variance by module type (rows) and layer (columns)."""
    rows = summary.build.read_rows(ModuleVarianceRow)
    kinds = sorted({row.kind for row in rows})
    layers = sorted({row.layer or "" for row in rows}, key=get_natural_sort_key)
    percentages = np.zeros((len(kinds), len(layers)))
    for row in rows:
        percentages[kinds.index(row.kind), layers.index(row.layer or "")] += 100 * row.variance_share

    kind_labels = shorten_labels(kinds)
    layer_labels = shorten_labels(_format_layer_labels(layers))
    axes = canvas.create_axes(
        summary,
        "Variance by module type and layer",
        (max(2.4, 0.15 * len(layers)), max(1.2, 0.18 * len(kinds))),
        left_margin=canvas.compute_label_margin(kind_labels),
        right_margin=canvas.COLOURBAR_MARGIN,
        bottom_margin=canvas.compute_label_margin(layer_labels),
    )
    values = np.where(percentages > 0, percentages, np.nan)
    canvas.draw_matrix(axes, values, "% of variance", (0, percentages.max()), "cividis")
    canvas.draw_row_labels(axes, kind_labels)
    canvas.draw_column_labels(axes, layer_labels)
    return axes


def _arrange_legend(colours: dict[str, str], width: float) -> list[list[tuple[str, str, float]]]:
    """Return rows, at most `width` inches wide, of (label, colour, offset in inches). Too many targets get none."""
    rows: list[list[tuple[str, str, float]]] = []
    if len(colours) > MAX_LEGEND_TARGETS:
        return rows
    offset = math.inf
    for label, colour in zip(shorten_labels(list(colours)), colours.values(), strict=True):
        entry_width = canvas.compute_label_margin([label]) + 0.12
        if offset + entry_width > width:
            rows.append([])
            offset = 0
        rows[-1].append((label, colour, offset))
        offset += entry_width
    return rows


def _draw_label_strip(
    axes: Axes,
    adapter_colours: list[str],
    legend_rows: list[list[tuple[str, str, float]]],
    column_count: int,
    cells_per_inch: float,
) -> None:
    """Draw the colour of each adapter's label above a heatmap of `column_count` columns, and a legend above that."""
    from matplotlib.colors import to_rgba_array

    strip = to_rgba_array(adapter_colours)
    bottom, top = (-0.5 - inches * cells_per_inch for inches in (0.03, 0.03 + STRIP_HEIGHT))
    extent = (-0.5, column_count - 0.5, bottom, top)
    axes.imshow(strip[None], extent=extent, aspect="auto", interpolation="none", clip_on=False)
    row_height = LEGEND_ROW_HEIGHT * cells_per_inch
    entries = [
        (
            label,
            colour,
            (offset + 0.04) * cells_per_inch - 0.5,
            top - (index + 0.7) * row_height,
        )
        for index, row in enumerate(reversed(legend_rows))
        for label, colour, offset in row
    ]
    labels, entry_colours, xs, ys = zip(*entries, strict=True)
    axes.scatter(xs, ys, s=30, c=entry_colours, marker="s", lw=0, clip_on=False)
    positions = [(x + 0.04 * cells_per_inch, y) for x, y in zip(xs, ys, strict=True)]
    canvas.draw_texts(axes, labels, positions, "left")


def _read_leaf_order(summary: BuildSummary) -> Array:
    """Return indices into `summary.gram`. A build without clusters of these adapters gets the same order anew."""
    names = summary.gram.row_labels
    leaves = [row.adapter for row in summary.build.read_rows(DendrogramRow)]
    if sorted(leaves) == names:
        return np.searchsorted(names, leaves)
    leaf_order, _, _ = build_dendrogram((1 - summary.read_cosines().values).clip(min=0))
    return leaf_order


def _downsample_matrix(matrix: Array) -> Array:
    """Average square blocks of a square matrix, so that it has at most MAX_HEATMAP_PIXELS rows."""
    block_size = math.ceil(len(matrix) / MAX_HEATMAP_PIXELS)
    if block_size <= 1:
        return matrix
    offsets = np.arange(0, len(matrix), block_size)
    block_sizes = np.diff([*offsets, len(matrix)])
    block_sums = np.add.reduceat(np.add.reduceat(matrix, offsets), offsets, axis=1)
    return np.asarray(block_sums / np.outer(block_sizes, block_sizes))


def _format_layer_labels(layers: list[str]) -> list[str]:
    """Return only the layer numbers if all layers share one prefix. Modules outside any layer are labelled "none"."""
    prefixes = {layer.rstrip("0123456789") for layer in layers if layer}
    if len(prefixes) == 1:
        return [str(get_natural_sort_key(layer)[1]) if layer else "none" for layer in layers]
    return [layer or "none" for layer in layers]
