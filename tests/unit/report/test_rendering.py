"""The summary, the figures and the page, rendered from a released catalogue."""

import base64
import json
import re

import matplotlib
import numpy as np
import pytest

from assets_pkg.report import figures
from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.page import compute_page_fingerprint, is_report_current, render_report, write_report_files
from assets_pkg.report.redaction import PathRedactor
from assets_pkg.report.text_summary import format_summary
from catalog import pruning
from catalog.comparisons import COMPARISON_TABLES
from catalog.reading import BuildReader
from tests.helpers.file_state import read_file_state
from tests.helpers.released_catalog import add_build, extract_released_catalog, roll_back_changes


@pytest.fixture(scope="module")
def draft_connection(tmp_path_factory):
    with extract_released_catalog(tmp_path_factory.mktemp("released")).open_draft() as connection:
        yield connection


@pytest.fixture
def build(draft_connection):
    with roll_back_changes(draft_connection):
        yield BuildReader.open(draft_connection)


def add_result(build, asset, absence_reason=None):
    build.connection.execute("INSERT INTO store.results VALUES ($1, $1, '1', '{}', $2)", [asset, absence_reason])
    build.connection.execute("INSERT INTO store.build_results VALUES ($1, $2, $2, false, 0)", [build.build_id, asset])


@pytest.mark.parametrize(("centred", "column"), [(False, "cosine"), (True, "centred_cosine")])
def test_cosines_match_view(centred, column, build):
    expected = build.read_matrix("gram", "adapter_a", "adapter_b", column)
    np.testing.assert_allclose(BuildSummary(build).read_cosines(centred=centred).values, expected.values, atol=1e-12)


@pytest.mark.parametrize("are_inputs_pruned", [False, True])
def test_each_single_asset_build_renders(are_inputs_pruned, build, monkeypatch):
    def draw_without_saving(draw_chart, image_format):
        draw_chart()
        return b"<svg/>"

    monkeypatch.setattr(figures, "render_chart", draw_without_saving)
    connection = build.connection
    selections = [[], *([asset] for asset in BuildSummary(build).assets)]
    for build_id, assets in enumerate(selections, start=3):
        add_build(connection, build_id, "partial", assets)
    if are_inputs_pruned:
        connection.execute("DELETE FROM store.inputs")  # as after pruning, no ancestor can be found
    for build_id, _ in enumerate(selections, start=3):
        summary = BuildSummary(BuildReader.open(connection, build_id))
        assert format_summary(summary)[-1] == "Every check passed."
        assert render_report(summary).endswith(f"<!-- {compute_page_fingerprint(summary)} -->")


def test_partial_build_keeps_caveats_of_its_inputs(build):
    build.connection.execute("UPDATE store.metrics SET value = 0.004 WHERE name = 'error_bound'")
    add_build(build.connection, 3, "partial", ["pca"])
    partial_build = BuildReader.open(build.connection, 3)
    assert "bounded Gram" in BuildSummary(partial_build).caveats[-1]
    pruning.remove_builds(build.connection, [1, 2])
    assert BuildSummary(partial_build).gram_description == "the Gram"


def test_fingerprint_ignores_output_assets(build, tmp_path):
    report_path = tmp_path / "report.html"
    report_path.write_text(f"<!-- {compute_page_fingerprint(BuildSummary(build))} -->")
    build.connection.execute("DELETE FROM store.build_results WHERE asset = 'report'")
    add_result(build, "catalog")
    assert is_report_current(report_path, BuildSummary(build))
    build.connection.execute("DELETE FROM results.comparisons")
    assert not is_report_current(report_path, BuildSummary(build))


def test_absent_module_grams_is_not_listed(build):
    add_result(build, "module_grams", "a reason")
    add_result(build, "other_asset", "a reason")
    assert "Absent (a reason): other_asset." in format_summary(BuildSummary(build))


def test_figure_cache_is_keyed_by_fingerprint(build, tmp_path, monkeypatch):
    summary = BuildSummary(build, tmp_path)
    figure = figures.list_figures(summary)[0]
    expected_uri = figure.render_data_uri(summary)
    monkeypatch.setattr(figures, "render_chart", lambda *arguments: b"<svg/>")
    assert figure.render_data_uri(summary) == expected_uri
    assert figure.render_data_uri(BuildSummary(BuildReader.open(build.connection, 1), tmp_path)) != expected_uri


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("See /data/zoo/a.bin, '/mnt/x/b' and (/srv/c).", "See a.bin, 'b' and (c)."),
        ("path=C:\\Users\\ann\\model or ~/models/base", "path=model or base"),
        ("/home/Ann Lee/my zoo/a.bin is 1/2 of /home/Ann Lee/my zoo.", "a.bin is 1/2 of my zoo."),
        ("org/model, centred_k5/1, a / b, modal://volume/zoo and https://example.org/a", None),
    ],
)
def test_only_absolute_paths_are_redacted(text, expected):
    assert PathRedactor(["/home/Ann Lee/my zoo"]).redact_text(text) == (expected or text)


def test_report_has_no_absolute_path(build, monkeypatch):
    directory = "/secret/Ann secret"
    settings = build.settings | {"source": f"{directory}/zoo", "same_base_models": [f"{directory}/base", "org/base"]}
    execute = build.connection.execute
    execute("UPDATE store.builds SET settings = ?, error = '/secret/x/error.log'", [json.dumps(settings)])
    execute("UPDATE store.checks SET passed = false, blocking = false, message = ?", [f"In {directory}/zoo/x.bin."])
    for table in COMPARISON_TABLES:
        execute(f"UPDATE results.{table} SET other = ?", [f"{directory}/other"])
    summary = BuildSummary(build)
    comparison_figures = [figure for figure in figures.list_figures(summary) if figure.name == "scree"]
    monkeypatch.setattr("assets_pkg.report.page.list_figures", lambda summary: comparison_figures)
    page = render_report(summary)
    [svg] = [base64.b64decode(data).decode() for data in re.findall('svg\\+xml;base64,(.*?)"', page)]
    assert "secret" not in page + svg
    assert ">other" in svg
    assert all(text in page for text in ("In x.bin.", "error.log", "<h3>other,", "<td>zoo</td>", "org/base"))


@pytest.mark.usefixtures("blank_figures")
@pytest.mark.parametrize(
    "change", ["UPDATE store.builds SET dagster_run_id = 'other' || build_id", "DELETE FROM results.comparisons"]
)
def test_saved_reports_are_not_mixed(change, build, tmp_path):
    first_path = write_report_files(BuildSummary(build), tmp_path)
    (first_path.parent / "notes.txt").write_text("mine")
    assert write_report_files(BuildSummary(build), tmp_path) == first_path == tmp_path / "build_2/report.html"
    expected_state = read_file_state(first_path.parent)
    build.connection.execute(change)
    assert write_report_files(BuildSummary(build), tmp_path) == tmp_path / "build_2_2/report.html"
    assert read_file_state(first_path.parent) == expected_state
    assert (first_path.parent / "notes.txt").read_text() == "mine"


def test_rendering_preserves_rc_params(build):
    summary = BuildSummary(build)
    expected_parameters = dict.copy(matplotlib.rcParams)  # item access would resolve the backend
    assert figures.list_figures(summary)[0].render_image(summary, "png").startswith(b"\x89PNG")
    assert dict.copy(matplotlib.rcParams) == expected_parameters
