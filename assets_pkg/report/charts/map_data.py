"""Read what the map can show: its views, their axes, the colourings and the training trajectories."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from assets_pkg.metrics import is_linear_metric
from assets_pkg.report.build_summary import BuildSummary, SolutionSummary
from assets_pkg.report.charts.labels import clean_label, sort_categories
from assets_pkg.report.topics.metadata import read_metadata
from assets_pkg.report.topics.trajectories import read_paths
from catalog.rows.neighbours import ClusterRow
from catalog.rows.pca import PcaComponentRow, PcaScoreRow, SketchPcaComponentRow, SketchPcaScoreRow

MAX_COMPONENTS = 10
# The row types of the components and of the scores, by asset.
PCA_ROW_TYPES: dict[str, tuple[type[PcaComponentRow], type[PcaScoreRow]]] = {
    "pca": (PcaComponentRow, PcaScoreRow),
    "sketch_pca": (SketchPcaComponentRow, SketchPcaScoreRow),
}


@dataclass(frozen=True)
class MapAxis:
    """One coordinate: its value by adapter name, and its values along each training run."""

    title: str
    values: dict[str, float]
    paths: list[list[float]] = field(default_factory=list)


@dataclass(frozen=True)
class MapView:
    """Two or more axes that can be plotted against each other.

    Attributes:
        key: The asset or the solution that the axes are from.
        title: The text of the view's option.
        source: A noun phrase for the data that the axes were computed from.
        axes: The axes, in order.
    """

    key: str
    title: str
    source: str
    axes: list[MapAxis]


@dataclass(frozen=True)
class Colouring:
    """A variable to colour by.

    Attributes:
        title: Its name.
        values: For each adapter, a number or an index into `categories`. None if it is missing.
        categories: The distinct values, or None for a quantity.
    """

    title: str
    values: Sequence[float | None]
    categories: list[str] | None = None


@dataclass(frozen=True)
class MapData:
    """The adapters' `names` and `keyings` (1, -1, or 0 for none), the views, and the colourings, the default first."""

    names: list[str]
    keyings: list[int]
    views: list[MapView]
    colourings: list[Colouring]


def read_map_data(summary: BuildSummary) -> MapData | None:
    """Return the data of the map, or None if the build has no principal components."""
    views = _read_component_views(summary)
    if not views:
        return None
    names = list(views[0].axes[0].values)
    # A failed build can hold results of different zoos.
    solutions = [solution for solution in summary.solutions if solution.pattern.row_labels == names]
    views += [_build_loading_view(summary, solution) for solution in solutions]
    for view in views:
        if len(view.axes) == 1:
            zero_paths = [[0.0] * len(path) for path in view.axes[0].paths]
            view.axes.append(MapAxis("no second axis", dict.fromkeys(names, 0.0), zero_paths))
    keyings = [summary.labels[name].keying if name in summary.labels else 0 for name in names]
    if not is_linear_metric(summary.metric) or -1 not in keyings:
        keyings = [0] * len(names)
    return MapData(names, keyings, views, _read_colourings(summary, names))


def describe_source(summary: BuildSummary, asset: str) -> str:
    """Return a noun phrase for the input of `asset`. Sketches are Frobenius whatever the analysed metric."""
    if asset != "sketch_pca":
        return summary.gram_description
    return "sketches" if summary.metric == "frobenius" else "Frobenius sketches"


def _read_component_views(summary: BuildSummary) -> list[MapView]:
    views: list[MapView] = []
    for asset in PCA_ROW_TYPES:
        if axes := _read_component_axes(summary, asset):
            # The sign of a component is arbitrary, so that of a sketch's may mirror the exact map.
            for index, reference in enumerate(views[0].axes[: len(axes)] if views else []):
                axes[index] = _align_sign(axes[index], reference)
            source = describe_source(summary, asset)
            views.append(MapView(asset, f"Principal components, from {source}", source, axes))
    return views


def _read_component_axes(summary: BuildSummary, asset: str) -> list[MapAxis]:
    component_type, score_type = PCA_ROW_TYPES[asset]
    if not summary.has_result(asset):
        return []
    components = summary.build.read_rows(component_type, limit=MAX_COMPONENTS)
    row_limit = len(components) * len(summary.build.read_rows(score_type, component=1))
    scores: dict[int, dict[str, float]] = defaultdict(dict)
    for score in summary.build.read_rows(score_type, order_by="component, adapter", limit=row_limit):
        scores[score.component][score.adapter] = score.score
    has_paths = asset == "pca" and summary.has_result("trajectories")
    return [
        MapAxis(
            f"PC{row.component} ({row.variance_share:.1%})",
            scores[row.component],
            read_paths(summary, row.component) if has_paths else [],
        )
        for row in components
        if scores[row.component]
    ]


def _align_sign(axis: MapAxis, reference: MapAxis) -> MapAxis:
    if sum(value * reference.values.get(name, 0) for name, value in axis.values.items()) >= 0:
        return axis
    return MapAxis(axis.title, {name: -value for name, value in axis.values.items()})


def _build_loading_view(summary: BuildSummary, solution: SolutionSummary) -> MapView:
    axes = [
        MapAxis(f"Factor {clean_label(factor.title)}", dict(zip(solution.pattern.row_labels, loadings, strict=True)))
        for factor, loadings in zip(solution.factors, solution.pattern.values.T.tolist(), strict=True)
    ]
    return MapView(solution.row.solution, f"Loadings of {solution.plain_title}", summary.gram_description, axes)


def _read_colourings(summary: BuildSummary, names: list[str]) -> list[Colouring]:
    targets = {name: label.target for name, label in summary.labels.items()}
    clusters = {row.adapter: str(row.cluster) for row in summary.build.read_rows(ClusterRow)}
    colourings = [_encode_categories("cluster", clusters, names)]
    metadata = read_metadata(summary)
    for column in metadata.columns:
        if column.numbers is None:
            values = dict(zip(metadata.names, column.values, strict=True))
            colourings.append(_encode_categories(column.name, values, names))
        else:
            pairs = zip(metadata.names, column.numbers.tolist(), strict=True)
            numbers = {name: number for name, number in pairs if np.isfinite(number)}
            colourings.append(Colouring(column.name, [numbers.get(name) for name in names]))
    colourings = [colouring for colouring in colourings if len(set(colouring.values)) > 1]
    if targets:
        colourings.insert(0, _encode_categories("label", targets, names))
    return [*colourings, Colouring("none", [0] * len(names), [""])]


def _encode_categories(title: str, values_by_name: dict[str, str], names: list[str]) -> Colouring:
    values = [values_by_name.get(name, "") for name in names]
    categories = sort_categories(set(values) - {""})
    index_by_category = {category: index for index, category in enumerate(categories)}
    return Colouring(title, [index_by_category.get(value) for value in values], categories)
