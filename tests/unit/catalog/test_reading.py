"""Typed rows, matrices, the current build, lineage and pruning, on a released catalogue."""

from typing import get_origin, get_type_hints

import numpy as np
import pytest

from catalog import QueryError, pruning
from catalog.lineage import format_lineage_tree
from catalog.reading import BuildReader
from catalog.rows import VIEW_NAMES
from catalog.rows.builds import AssetRow
from catalog.rows.factors import LoadingRow
from catalog.rows.inputs import AdapterRow
from catalog.rows.pca import PcaScoreRow
from tests.helpers.released_catalog import add_build, extract_released_catalog, roll_back_changes


@pytest.fixture(scope="module")
def draft_connection(tmp_path_factory):
    with extract_released_catalog(tmp_path_factory.mktemp("released")).open_draft() as connection:
        # The archived format predates some tables, which get one row. '1' converts to every scalar type.
        query = """
            SELECT table_name, string_agg(if(data_type LIKE '%[]', '[1]', '''1'''), ', ' ORDER BY column_index)
            FROM duckdb_tables() JOIN duckdb_columns() USING (schema_name, table_name)
            WHERE schema_name = 'results' AND estimated_size = 0 AND column_name <> 'version' GROUP BY ALL
        """
        for table, values in connection.execute(query).fetchall():
            connection.execute(
                f"INSERT INTO results.{table} SELECT version, {values} FROM assets WHERE asset = 'adapters'"
            )
        yield connection


@pytest.fixture
def connection(draft_connection):
    with roll_back_changes(draft_connection):
        yield draft_connection


@pytest.fixture
def build(connection):
    return BuildReader.open(connection)


@pytest.mark.parametrize("row_type", VIEW_NAMES, ids=VIEW_NAMES.get)
def test_row_type_matches_view(row_type, build):
    view_columns = build.connection.sql(f"FROM history.{VIEW_NAMES[row_type]}").columns
    assert set(view_columns) - set(row_type._fields) <= {"build_id"}
    view_rows = build.read_rows(row_type)
    assert view_rows
    for field, field_type in get_type_hints(row_type).items():
        expected_type = list if get_origin(field_type) is list else field_type
        assert all(isinstance(getattr(row, field), expected_type) for row in view_rows), field


def test_rows_are_filtered_ordered_and_limited(build):
    scores = build.read_rows(PcaScoreRow, order_by="adapter DESC", limit=2, component=1)
    assert [(row.adapter, row.component) for row in scores] == [("a11", 1), ("a10", 1)]
    assert build.read_rows(AdapterRow, adapter="' OR true --") == []


def test_gram_matches_view(build):
    expected = build.read_matrix("gram", "adapter_a", "adapter_b", "inner_product")
    gram = build.read_gram()
    assert gram.row_labels == gram.column_labels == expected.row_labels
    np.testing.assert_array_equal(gram.values, expected.values)
    np.testing.assert_array_equal(gram.select_submatrix(["a03", "a01"]), expected.values[np.ix_([3, 1], [3, 1])])


def test_gram_omits_zero_adapters(build):
    build.connection.execute("UPDATE store.gram_rows SET squared_norm = 0 WHERE adapter = 'a00'")
    assert build.read_gram().row_labels == [f"a{index:02}" for index in range(1, 12)]


def test_missing_matrix_entry_is_nan(build):
    build.connection.execute("DELETE FROM results.loadings WHERE adapter = 'a01' AND factor = 2")
    assert np.argwhere(np.isnan(build.read_pattern("centred_k2").values)).tolist() == [[1, 1]]


@pytest.mark.parametrize("build_id", [0, 3, 10**20])
def test_unknown_build_is_rejected(build_id, connection):
    with pytest.raises(QueryError, match=f"no build {build_id}"):
        BuildReader.open(connection, build_id)


def test_build_is_found_by_run_id(build):
    assert BuildReader.find_by_run_id(build.connection, build.read_build().dagster_run_id).build_id == 2
    assert BuildReader.find_by_run_id(build.connection, "unknown") is None


@pytest.mark.parametrize(
    ("status", "has_published", "expected_build_id"),
    [("success", False, 3), ("failed", True, 3), ("interrupted", True, 3), ("failed", False, 2), ("partial", False, 2)],
)
def test_current_build_is_latest_complete_one(status, has_published, expected_build_id, connection):
    add_build(connection, 3, status, ["pca"])
    if has_published:
        connection.execute("INSERT INTO store.build_results (build_id, asset, version) VALUES (3, 'catalog', 'v')")
    assert BuildReader.open(connection).build_id == expected_build_id


def test_current_build_falls_back_to_partial(connection):
    connection.execute("UPDATE store.builds SET status = 'failed'")
    assert BuildReader.find_current(connection) is None
    with pytest.raises(QueryError, match="No build has succeeded"):
        BuildReader.open(connection)
    connection.execute("UPDATE store.builds SET status = 'partial' WHERE build_id = 1")
    assert BuildReader.open(connection).build_id == 1


def test_lineage_expands_each_result_once(build):
    lines = format_lineage_tree(build, "centred_k2")
    assert lines[0].startswith("fa_centred_hypothesis  ")
    gram_lines = [line for line in lines if "─ gram  " in line]
    assert gram_lines[0].endswith("tolerance=0.005")
    assert gram_lines[1].endswith("(above)")
    with pytest.raises(QueryError, match="no asset unknown"):
        format_lineage_tree(build, "unknown")


def test_lineage_of_partial_build_follows_versions(build):
    add_build(build.connection, 3, "partial", ["pca"])
    partial_build = BuildReader.open(build.connection, 3)
    assert format_lineage_tree(partial_build, "pca") == format_lineage_tree(build, "pca")
    pruning.remove_builds(build.connection, [1, 2])
    root_line, *input_lines = format_lineage_tree(partial_build, "pca")
    assert "(pruned)" not in root_line
    assert input_lines and all(line.endswith("(pruned)") for line in input_lines)


def test_old_builds_exclude_current_and_latest(connection):
    add_build(connection, 3, "failed", [])
    add_build(connection, 4, "failed", [])
    assert [row.build_id for row in pruning.list_old_builds(connection, keep_count=1)] == [1, 3]


def test_pruning_keeps_referenced_results(build):
    connection = build.connection
    expected_versions = {row.version for row in build.read_rows(AssetRow)}
    expected_loadings = build.read_rows(LoadingRow)
    assert pruning.read_kept_results(connection, [1]).versions == expected_versions
    assert len(pruning.read_kept_results(connection, [1]).content_hashes) == 12 + 1  # and the fixture's checkpoint
    assert len(pruning.read_kept_results(connection, []).content_hashes) == 13 + 1
    assert pruning.read_kept_results(connection, [1]).adapter_counts == {12}
    pruning.remove_builds(connection, [1])
    stored_versions = {version for (version,) in connection.execute("SELECT version FROM store.results").fetchall()}
    assert stored_versions == expected_versions
    assert build.read_rows(LoadingRow) == expected_loadings
