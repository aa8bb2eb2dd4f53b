"""Migrations, views and their comments."""

import duckdb
import pytest

from catalog import CatalogError, schema
from catalog.publishing import Catalog
from tests.helpers.released_catalog import extract_released_catalog

PUBLIC_COLUMNS = {
    "builds": "build_id status started_at dagster_run_id settings",
    "adapters": "adapter content_hash norm",
    "gram": "adapter_a adapter_b inner_product cosine centred_inner_product centred_cosine",
    "pca_components": "component eigenvalue variance_share",
    "pca_scores": "adapter component score",
    "eigenvalues": "matrix reduction rank eigenvalue",
    "parallel_analysis": "matrix reduction n_obs retained margin",
    "solutions": "solution matrix k iterations converged heywood_count mean_communality",
    "loadings": "solution rotation adapter factor loading",
    "communalities": "solution adapter communality",
    "factor_correlations": "solution factor_a factor_b phi",
    "congruence": "solution rotation factor target congruence",
    "directions": "direction adapter coefficient",
    "metrics": "asset name value",
    "checks": "asset name passed message",
    "lineage": "asset version upstream_asset upstream_version",
    "loading_intervals": "solution adapter factor low high",
}
COLUMN_COMMENTS_QUERY = """
    SELECT v.schema_name, view_name, column_name, v.comment, c.comment
    FROM duckdb_columns() c JOIN duckdb_views() v ON table_oid = view_oid WHERE NOT v.internal
"""


@pytest.fixture
def catalog(tmp_path):
    return extract_released_catalog(tmp_path)


def fetch_rows(catalog, query):
    with catalog.open_reader() as connection:
        return connection.execute(query).fetchall()


def read_public_views(catalog):
    with catalog.open_reader() as connection:
        return {view: connection.execute(f"FROM history.{view} ORDER BY ALL").fetchall() for view in PUBLIC_COLUMNS}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def add_migration(sql, directory, monkeypatch):
    migration_path = directory / "next.sql"
    migration_path.write_text(sql)
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, migration_path])


def test_public_views_have_columns_and_rows(catalog):
    with catalog.open_reader() as connection:
        for view, columns in PUBLIC_COLUMNS.items():
            select_list = ", ".join(columns.split())
            assert connection.execute(f"SELECT {select_list} FROM {view} LIMIT 1").fetchall()
            assert connection.execute(f"SELECT build_id, {select_list} FROM history.{view} LIMIT 1").fetchall()


@pytest.mark.parametrize("compact", [False, True])
def test_every_view_and_column_has_a_comment(compact, tmp_path):
    catalog = Catalog(tmp_path)
    with catalog.open_draft(compact=compact):
        pass
    rows = fetch_rows(catalog, COLUMN_COMMENTS_QUERY)
    assert len({row[:2] for row in rows}) > 80
    assert len(rows) > 400
    assert [row[:3] for row in rows if not all(row)] == []


def test_every_description_is_used(catalog):
    comments = schema.read_comments()
    rows = fetch_rows(catalog, COLUMN_COMMENTS_QUERY)
    column_comments = {(view, column): comment for _, view, column, _, comment in rows}
    assert comments["views"].keys() == {view for view, _ in column_comments}
    assert comments["columns"].items() <= {(column, comment) for (_, column), comment in column_comments.items()}
    for view, overrides in comments["overrides"].items():
        assert overrides == {column: column_comments[view, column] for column in overrides}


def test_changed_description_is_applied_verbatim(catalog, tmp_path, monkeypatch):
    description = "It's $$; -- a 'quoted' text"
    comments_path = tmp_path / "comments.toml"
    comments_path.write_text(f'[views]\ngram = "{description}"\n[columns]\n[overrides]\n')
    monkeypatch.setattr(schema, "COMMENT_PATHS", [comments_path])
    assert fetch_rows(catalog, "SELECT comment FROM duckdb_views() WHERE view_name = 'gram'") == [(description,)] * 2


def test_migration_adds_undescribed_table_and_keeps_rows(catalog, tmp_path, monkeypatch):
    expected_rows = read_public_views(catalog)
    add_migration("CREATE TABLE results.notes (version VARCHAR, note VARCHAR);", tmp_path, monkeypatch)
    assert fetch_rows(catalog, "SELECT count(*) FROM notes") == [(0,)]
    assert fetch_rows(catalog, "SELECT format_version FROM store.format") == [(len(schema.MIGRATIONS),)]
    assert read_public_views(catalog) == expected_rows


def test_failed_migration_changes_nothing(catalog, tmp_path, monkeypatch):
    expected_files = read_files(catalog.store_directory)
    add_migration("DELETE FROM store.builds; SELECT error('stop');", tmp_path, monkeypatch)
    with pytest.raises(duckdb.Error):
        fetch_rows(catalog, "SELECT 1")
    assert read_files(catalog.store_directory) == expected_files


def test_newer_format_is_rejected_unmodified(catalog):
    with duckdb.connect(catalog.master_path) as connection:
        connection.execute("UPDATE store.format SET format_version = 99")
    expected_files = read_files(catalog.store_directory)
    with pytest.raises(CatalogError, match="newer release"):
        catalog.validate_format()
    for open_connection in (catalog.open_reader, catalog.open_draft):
        with pytest.raises(CatalogError, match="newer release"), open_connection():
            pass
    assert read_files(catalog.store_directory) == expected_files
