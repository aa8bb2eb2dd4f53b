"""What a later build does to the report, and to the stored comparisons."""

import json

import pytest

from assets_pkg.report.build_status import list_notices
from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.page import compute_page_fingerprint, render_report
from assets_pkg.report.text_summary import format_summary
from catalog.comparisons import FACTORS_NOTICE, REPLICATES_NOTICE, carry_comparisons_forward
from catalog.reading import BuildReader
from catalog.rows.comparisons import ComparisonFactorRow, ComparisonRow, ComparisonTwinRow
from tests.helpers.released_catalog import add_build, extract_released_catalog, roll_back_changes
from tests.helpers.report_text import assert_page_is_readable, extract_text

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture(scope="module")
def draft_connection(tmp_path_factory):
    with extract_released_catalog(tmp_path_factory.mktemp("released")).open_draft() as connection:
        yield connection


@pytest.fixture
def build(draft_connection):
    with roll_back_changes(draft_connection):
        yield BuildReader.open(draft_connection)


def add_rebuild(build):
    add_build(build.connection, 3, "success", BuildSummary(build).assets)
    return BuildReader.open(build.connection, 3)


def replace_result(rebuild, asset, table=None, replacement=None):
    """Give `asset` a new version in `rebuild`, with the old version's rows of `table` changed by `replacement`."""
    execute = rebuild.connection.execute
    old_version = BuildSummary(rebuild).assets[asset].version
    execute(
        "INSERT INTO store.results SELECT * REPLACE (asset AS version) FROM store.results WHERE version = ?",
        [old_version],
    )
    execute("UPDATE store.build_results SET version = asset WHERE build_id = 3 AND asset = ?", [asset])
    if table:
        selection = f"SELECT * REPLACE (? AS version, {replacement}) FROM results.{table} WHERE version = ?"
        execute(f"INSERT INTO results.{table} {selection}", [asset, old_version])


def test_unchanged_build_keeps_page_and_moved_source_does_not(build):
    expected_fingerprint = compute_page_fingerprint(BuildSummary(build))
    rebuild = add_rebuild(build)
    assert compute_page_fingerprint(BuildSummary(rebuild)) == expected_fingerprint
    settings = json.dumps(build.settings | {"source": ["/secret dir/moved", "hf://org/zoo"]})
    build.connection.execute("UPDATE store.builds SET settings = ? WHERE build_id = 3", [settings])
    assert compute_page_fingerprint(BuildSummary(rebuild)) != expected_fingerprint
    assert [notice.text for notice in list_notices(build)] == [
        "This is an older report: the current results are those of build 3, from the source moved, hf://org/zoo."
    ]
    page = render_report(BuildSummary(rebuild))
    assert "Source: moved, hf://org/zoo" in extract_text(page)
    assert "secret" not in page


@pytest.mark.parametrize(
    ("status", "expected_starts"),
    [("failed", ["A later build (3) failed."]), ("interrupted", ["A later build (3) was int"]), ("partial", [])],
)
def test_later_build_is_reported(status, expected_starts, build):
    original_fingerprint = compute_page_fingerprint(BuildSummary(build))
    add_build(build.connection, 3, status, ["gram"])
    assert [notice.text[:25] for notice in list_notices(build)] == expected_starts
    assert (compute_page_fingerprint(BuildSummary(build)) != original_fingerprint) == bool(expected_starts)
    replace_result(BuildReader.open(build.connection, 3), "gram")
    assert list_notices(build)[-1].text.startswith("These results are stale")


def test_changed_solution_removes_only_its_matches(build):
    [original] = build.read_rows(ComparisonRow)
    rebuild = add_rebuild(build)
    replace_result(rebuild, "directions")
    replace_result(rebuild, "fa_centred_hypothesis", "loadings", "-loading AS loading")
    carry_comparisons_forward(build.connection, 2, 3)

    [carried] = rebuild.read_rows(ComparisonRow)
    assert carried._replace(summary="") == original._replace(summary="")
    assert rebuild.read_rows(ComparisonTwinRow) == build.read_rows(ComparisonTwinRow) != []
    assert rebuild.read_rows(ComparisonFactorRow) == build.read_rows(ComparisonFactorRow, solution="uncentred_k2") != []
    assert " centred_k2 matches" in original.summary and " centred_k2" not in carried.summary
    assert all(text in carried.summary for text in ("correlate at", "uncentred_k2 matches", "The twin", FACTORS_NOTICE))
    assert FACTORS_NOTICE in "".join(format_summary(BuildSummary(rebuild)))


def test_changed_replicates_remove_only_p_values(build):
    execute = build.connection.execute
    summary = "Their cosines correlate at r = 0.900 uncentred (p = 0.0005), in a Mantel test of 12 independent units."
    execute("UPDATE results.comparisons SET cosine_p = 0.0005, summary = ?", [summary])
    rebuild = add_rebuild(build)
    replace_result(rebuild, "directions")
    execute(
        "INSERT INTO results.replicates BY NAME SELECT version, 'a00' AS adapter, build_id::VARCHAR AS unit "
        "FROM store.build_results WHERE asset = 'directions' AND build_id >= 2"
    )
    carry_comparisons_forward(build.connection, 2, 3)
    [carried] = rebuild.read_rows(ComparisonRow)
    assert carried.summary == f"Their cosines correlate at r = 0.900 uncentred. {REPLICATES_NOTICE}"
    assert carried.cosine_p is None
    assert rebuild.read_rows(ComparisonFactorRow) == build.read_rows(ComparisonFactorRow)


def test_changed_adapter_drops_comparison_with_notice(build):
    rebuild = add_rebuild(build)
    replace_result(rebuild, "directions")
    replace_result(rebuild, "adapters", "adapters", "'changed' AS content_hash")
    carry_comparisons_forward(build.connection, 2, 3)
    assert rebuild.read_rows(ComparisonRow) == []
    summary = BuildSummary(rebuild)
    page = render_report(summary)
    assert_page_is_readable(page)
    assert all("replicate-atlas was dropped" in text for text in (page, "".join(format_summary(summary))))


def test_released_report_is_readable(build):
    page = render_report(BuildSummary(build))
    assert_page_is_readable(page)
    assert page.count('href="#comparisons"') == 2  # in the navigation and the findings


def test_single_adapter_is_singular(build):
    build.connection.execute("DELETE FROM results.adapters WHERE adapter <> 'a00'")
    add_build(build.connection, 3, "partial", ["adapters"])
    page = render_report(BuildSummary(BuildReader.open(build.connection, 3)))
    assert "<h1>An atlas of 1 adapter</h1>" in page
    assert_page_is_readable(page)
