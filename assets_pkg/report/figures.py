"""List a build's figures and render them. Dagster's metadata, the report and saved files share the same images."""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING, NamedTuple

from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.charts import factor_analysis, gram, pca
from assets_pkg.report.charts.canvas import ImageFormat, apply_style, render_axes
from assets_pkg.report.charts.captions import format_caption
from assets_pkg.report.charts.map_data import PCA_ROW_TYPES
from assets_pkg.report.charts.map_spec import build_map_figure
from assets_pkg.report.charts.parallel_analysis import draw_parallel_analysis
from assets_pkg.report.charts.vega import Spec, render_spec
from catalog.serialization import read_value, write_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Matplotlib's axes, or a Vega-Lite specification.
type Chart = Axes | Spec

IMAGE_FORMATS: tuple[ImageFormat, ...] = ("svg", "png", "pdf")
MAP_CHART_NAME = "scatter"
MATRICES = ("centred", "uncentred")


class CachedSvg(NamedTuple):
    """An SVG document, and the fingerprint of the build that it was rendered from."""

    fingerprint: str
    svg: str


@dataclass(frozen=True)
class Figure:
    """A chart of one subject.

    Attributes:
        chart_name: The kind of chart, such as "heatmap".
        subject: What distinguishes figures of that kind, such as "centred"; otherwise "".
        asset_names: The assets whose Dagster metadata shows the figure.
        draw_chart: The function that draws it.
        caption: Plain sentences that say what it shows. They do not name the data source, which the image does.
    """

    chart_name: str
    subject: str
    asset_names: tuple[str, ...]
    draw_chart: Callable[[BuildSummary], Chart]
    caption: str

    @property
    def is_map(self) -> bool:
        """Whether the page has the interactive map instead. A build renders no image of it, which is slow."""
        return self.chart_name == MAP_CHART_NAME

    @property
    def name(self) -> str:
        """The stem of the figure's file name, such as "heatmap_centred"."""
        return f"{self.chart_name}_{self.subject}" if self.subject else self.chart_name

    def render_image(self, summary: BuildSummary, image_format: ImageFormat = "svg") -> bytes:
        """Return the content of an image file, without a title if it is a PDF. The figure cache is not used."""
        return render_chart(partial(self.draw_chart, summary), image_format)

    def render_data_uri(self, summary: BuildSummary) -> str:
        """Return the SVG as a `data:` URI, from `summary.figure_cache` if the cached fingerprint matches."""
        cache_path = summary.figure_cache / f"{self.name}.npz" if summary.figure_cache else None
        entry = read_value(cache_path, CachedSvg) if cache_path else None
        if entry is None or entry.fingerprint != summary.fingerprint:
            entry = CachedSvg(summary.fingerprint, self.render_image(summary).decode())
            if cache_path:
                write_value(cache_path, entry, CachedSvg)
        return f"data:image/svg+xml;base64,{base64.b64encode(entry.svg.encode()).decode()}"


def render_chart(draw_chart: Callable[[], Chart], image_format: ImageFormat) -> bytes:
    """Call `draw_chart` with the shared style in effect, and return the image file."""
    with apply_style():
        chart = draw_chart()
        return render_spec(chart, image_format) if isinstance(chart, dict) else render_axes(chart, image_format)


def list_figures(summary: BuildSummary) -> list[Figure]:
    """Return the figures for which the build has data. Nothing is drawn, and Matplotlib is not imported."""
    figures = []

    def add_figure(chart_name: str, subject: str, asset: str, draw_chart: Callable[[BuildSummary], Chart]) -> None:
        if summary.has_result(asset):
            asset_names = () if chart_name == MAP_CHART_NAME else (asset,)
            caption = format_caption(summary, chart_name, subject)
            figures.append(Figure(chart_name, subject, asset_names, draw_chart, caption))

    add_figure("scree", "", "pca", pca.draw_scree)
    add_figure("scree", "sketch_pca", "sketch_pca", partial(pca.draw_scree, asset="sketch_pca"))
    for asset in PCA_ROW_TYPES:
        add_figure(MAP_CHART_NAME, asset, asset, partial(build_map_figure, asset=asset))
    for matrix in MATRICES:
        for chart_name, reduction in (("reduced", "reduced"), ("parallel", "unreduced")):
            draw_spectrum = partial(draw_parallel_analysis, matrix=matrix, reduction=reduction)
            add_figure(chart_name, matrix, f"parallel_{matrix}", draw_spectrum)
    if summary.has_gram:
        for matrix, asset in (("uncentred", "cosines"), ("centred", "centred_cosines")):
            add_figure("heatmap", matrix, asset, partial(gram.draw_cosine_heatmap, matrix=matrix))
    add_figure("variance", "", "module_variance", gram.draw_module_variance)
    if summary.metrics["centred_gram"].get("mean_norm"):
        add_figure("mean", "", "centred_gram", gram.draw_mean_cosine_histogram)
    return [*figures, *_list_solution_figures(summary), *_list_split_figures(summary)]


def _list_solution_figures(summary: BuildSummary) -> list[Figure]:
    figures = []
    for solution in summary.solutions:
        asset_names = tuple(asset for asset in summary.assets if summary.find_solution(asset) is solution)
        charts = {"loadings": factor_analysis.draw_loadings}
        if solution.best_congruences:
            charts["congruence"] = factor_analysis.draw_congruence
        for chart_name, draw_chart in charts.items():
            name = solution.row.solution
            caption = format_caption(summary, chart_name, name)
            figures.append(Figure(chart_name, name, asset_names, partial(draw_chart, solution=solution), caption))
    return figures


def _list_split_figures(summary: BuildSummary) -> list[Figure]:
    """Return a figure for each matrix that has two solutions, with the smaller one in the rows."""
    figures = []
    for first, second in combinations(sorted(summary.solutions, key=lambda solution: solution.row.k), 2):
        if first.row.matrix == second.row.matrix and factor_analysis.read_congruences(summary, first, second).size:
            draw_chart = partial(factor_analysis.draw_solution_congruence, first=first, second=second)
            caption = format_caption(summary, "split", first.row.matrix)
            figures.append(Figure("split", first.row.matrix, (), draw_chart, caption))
    return figures
