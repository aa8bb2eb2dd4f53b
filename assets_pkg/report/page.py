"""Render report.html: one file with its figures, styles and scripts inline."""

import math
import re
from functools import cache, partial
from itertools import count
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template, pass_context
from jinja2.runtime import Context

from assets_pkg._utils.formatting import format_count
from assets_pkg._utils.hashing import compute_digest
from assets_pkg.home import Home
from assets_pkg.io.module_names import get_natural_sort_key
from assets_pkg.report.build_status import format_source_name, list_notices
from assets_pkg.report.build_summary import BuildSummary, describe_solutions
from assets_pkg.report.charts.map_spec import build_map_page_data
from assets_pkg.report.charts.vega import load_javascript_bundle
from assets_pkg.report.figures import IMAGE_FORMATS, list_figures
from assets_pkg.report.findings import format_details, format_headlines
from assets_pkg.report.overview import list_caveats, list_findings
from assets_pkg.report.redaction import redact_names
from assets_pkg.report.tables import parse_tables
from assets_pkg.report.topics.comparisons import read_dropped_comparisons
from catalog.comparisons import FACTOR_MATCH_PATTERN
from catalog.files import write_atomic
from catalog.publishing import Catalog
from catalog.reading import BuildReader
from catalog.rows import VIEW_NAMES
from catalog.rows.hub import HubSourceRow
from catalog.rows.steering import SteeringRow, TranscriptRow

TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
EXPORTED_ELEMENT_PATTERN = re.compile(r'<(?:figure|table) data-name="[^"]+"')


def render_report(summary: BuildSummary) -> str:
    """Return the HTML document, which ends with a comment that holds its fingerprint."""
    figures = list_figures(summary)
    return _load_page_template().render(
        summary=summary,
        rows={row_type.__name__: row_type for row_type in VIEW_NAMES},
        read_rows=summary.build.read_rows,
        read_matrix=summary.build.read_matrix,
        figure_uris={figure.name: figure.render_data_uri(summary) for figure in figures if not figure.is_map},
        captions={figure.name: figure.caption for figure in figures},
        fingerprint=compute_page_fingerprint(summary),
        notices=list_notices(summary.build),
        source_name=format_source_name(summary.build),
        findings=list_findings(summary),
        caveats=list_caveats(summary),
        hub_sources=summary.build.read_rows(HubSourceRow),
        dropped_comparisons=read_dropped_comparisons(summary),
        headlines=format_headlines(summary),
        details=format_details(summary),
        settings=redact_names(summary.build.settings),
        map_data=build_map_page_data(summary),
        load_javascript_bundle=load_javascript_bundle,
    )


def compute_page_fingerprint(summary: BuildSummary) -> str:
    """Return a hash of what the page shows, except the build's number and time, which an unchanged build alters."""
    build = summary.build
    return compute_digest(
        summary.fingerprint,
        build.settings,
        list_notices(build),
        read_dropped_comparisons(summary),
        *(build.read_rows(row_type) for row_type in (SteeringRow, TranscriptRow, HubSourceRow)),
    )


def refresh_report(home: Home) -> None:
    """Render the home's report again if it exists and is outdated, as after a failed or partial build."""
    if not home.report_path.exists():
        return
    with Catalog(home.directory).open_reader() as connection:
        if build := BuildReader.find_current(connection):
            summary = BuildSummary(build, home.figure_cache_directory)
            if not is_report_current(home.report_path, summary):
                write_atomic(home.report_path, render_report(summary).encode())


def is_report_current(path: Path, summary: BuildSummary) -> bool:
    """Return whether `path` is a complete report with the page fingerprint of `summary`."""
    return path.is_file() and path.read_bytes().endswith(f"<!-- {compute_page_fingerprint(summary)} -->".encode())


def write_report_files(summary: BuildSummary, output_directory: Path) -> Path:
    """Write report.html, and each figure as SVG, PNG and PDF, to `output_directory/build_<build_id>`.

    Its subdirectory `tables` gets each table as CSV and LaTeX.

    If that directory has another report or its figures, the first free of `build_<build_id>_2`, `_3`, ... is used.

    Returns:
        The path of report.html.
    """
    page = render_report(summary)
    name = f"build_{summary.build.build_id}"
    directories = (output_directory / (name if number == 1 else f"{name}_{number}") for number in count(1))
    run_id = summary.build.read_build().dagster_run_id
    build_directory = next(directory for directory in directories if _is_directory_usable(directory, page, run_id))
    report_path = build_directory / "report.html"
    write_atomic(report_path, page.encode())  # first, since it identifies the figures
    for figure in list_figures(summary):
        for image_format in IMAGE_FORMATS:
            write_atomic(build_directory / f"{figure.name}.{image_format}", figure.render_image(summary, image_format))
    for table in parse_tables(page):
        write_atomic(build_directory / "tables" / f"{table.name}.csv", table.format_csv().encode())
        write_atomic(build_directory / "tables" / f"{table.name}.tex", table.format_latex().encode())
    return report_path


def _is_directory_usable(directory: Path, page: str, run_id: str) -> bool:
    """Return whether `directory` has no report and no figure, or has this run's and `page` replaces every file."""
    if not directory.is_dir():
        return not directory.exists()
    report_path = directory / "report.html"
    if not report_path.exists():
        return not any(path.suffix in (".svg", ".png", ".pdf") for path in directory.iterdir())
    old_page = report_path.read_text("utf-8", errors="replace")
    stale_elements = set(EXPORTED_ELEMENT_PATTERN.findall(old_page)) - set(EXPORTED_ELEMENT_PATTERN.findall(page))
    return f"<code>{run_id}</code>" in old_page and not stale_elements


@pass_context
def _redact_expression(context: Context, value: object) -> object:
    """Jinja passes every `{{ value }}` through this. Markup is made of values that were already redacted."""
    if not isinstance(value, str) or hasattr(value, "__html__") or value.startswith("data:image/"):
        return value
    return context["summary"].path_redactor.redact_text(value)


@cache
def _load_page_template() -> Template:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATE_DIRECTORY),
        autoescape=True,
        finalize=_redact_expression,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_number"] = _format_number
    environment.filters["format_count"] = format_count
    environment.filters["describe_solutions"] = describe_solutions
    environment.filters["remove_factor_matches"] = partial(FACTOR_MATCH_PATTERN.sub, "")  # a table has them
    environment.filters["sort_naturally"] = partial(sorted, key=get_natural_sort_key)
    return environment.get_template("page.html")


def _format_number(value: float | None, decimal_places: int = 2) -> str:
    if value is None or math.isnan(value):
        return ""
    return f"{value:z.{decimal_places}f}".replace("-", "−")
