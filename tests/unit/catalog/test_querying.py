"""A user's query can only read."""

import subprocess
import sys
from pathlib import Path

import pytest

from catalog import QueryError, querying
from catalog.querying import HISTORY_QUERY, run_query, run_query_to_frame
from tests.helpers.released_catalog import extract_released_catalog

with_each_query_function = pytest.mark.parametrize("query_function", [run_query, run_query_to_frame])
WRITING_STATEMENTS = [
    "",
    "DROP VIEW gram",
    "SELECT 1; DROP VIEW gram",
    "COPY gram TO '{}/out.csv'",
    "EXPLAIN ANALYZE COPY (SELECT 1) TO '{}/out.csv'",
    "/* é */ explain (analyze, format json) copy gram to '{}/out.csv'",
    "EXPORT DATABASE '{}/out'",
    "ATTACH '{}/out.duckdb'",
    "EXPLAIN ANALYZE SET log_query_path = '{}/out.log'",
    "COPY (PIVOT loadings ON factor USING sum(loading)) TO '{}/out.csv'",
    "WITH \"é\" AS (COPY (SELECT 1) TO '{}/out.csv') SELECT 1",
    "PRAGMA profile_output = '{}/out.json'",
    "PRAGMA enable_profiling",
    "INSTALL '{}/missing.duckdb_extension'",
]
READING_QUERIES = [
    "PIVOT loadings ON factor USING sum(loading) GROUP BY adapter",
    "WITH wide AS (PIVOT loadings ON factor USING sum(loading)) FROM wide;",
    "EXPLAIN ANALYZE PIVOT loadings ON factor",
    "EXPLAIN (FORMAT JSON) SELECT 1",
    "EXPLAIN (SELECT 1)",
    "-- comment\n(SELECT 1) UNION (SELECT 2)",
    "DESCRIBE gram",
    "SUMMARIZE gram",
    "SHOW TABLES",
    "PRAGMA table_info('gram')",
    "CALL pragma_version()",
    "SELECT adapter AS copy, 'COPY x TO y' FROM adapters WHERE copy SIMILAR TO 'a.*'",
    "FROM adapters JOIN '{}/notes.csv' USING (adapter)",
]


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    return extract_released_catalog(tmp_path_factory.mktemp("released"))


@pytest.fixture
def connection(catalog):
    with catalog.open_reader() as connection:
        yield connection


def test_parameters_are_bound(connection):
    query = "SELECT adapter FROM adapters WHERE adapter = ?"
    assert run_query(connection, query, ["a00"]) == (["adapter"], [("a00",)])
    assert run_query_to_frame(connection, query, ["a00"]).to_dict("list") == {"adapter": ["a00"]}


def test_history_marks_current_build(connection):
    columns, rows = run_query(connection, HISTORY_QUERY)
    assert columns[:2] == ["build", "status"]
    assert [row[:2] for row in rows] == [("1", "success"), ("2*", "success")]


@with_each_query_function
@pytest.mark.parametrize("query", WRITING_STATEMENTS)
def test_non_query_is_rejected(query_function, query, connection, tmp_path):
    with pytest.raises(QueryError, match="read-only"):
        query_function(connection, query.format(tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_read_only_queries_run(connection, tmp_path):
    (tmp_path / "notes.csv").write_text("adapter,note\na00,first\n")
    assert [query for query in READING_QUERIES if not run_query(connection, query.format(tmp_path)).rows] == []


@pytest.mark.parametrize(
    "query", ["FROM enable_logging(storage_path='{}/log.csv')", "CALL enable_profiling(save_location='{}/out.txt')"]
)
def test_function_cannot_set_an_output_path(query, connection, tmp_path):
    with pytest.raises(QueryError, match="locked"):
        run_query(connection, query.format(tmp_path))
    assert list(tmp_path.iterdir()) == []


@with_each_query_function
@pytest.mark.parametrize("query", ["FROM nothing", "SELEC 1", "SELECT ?", "SELECT adapter::INTEGER FROM adapters"])
def test_invalid_query_raises_value_error(query_function, query, connection):
    with pytest.raises(ValueError, match="SHOW TABLES"):
        query_function(connection, query)


def test_query_imports_neither_pandas_nor_numpy(catalog):
    script = """
import sys
from pathlib import Path
from catalog.publishing import Catalog
from catalog.querying import HISTORY_QUERY, run_query

with Catalog(Path(sys.argv[1])).open_reader() as connection:
    run_query(connection, HISTORY_QUERY)
assert not {"numpy", "pandas"} & sys.modules.keys()
"""
    command = [sys.executable, "-c", script, catalog.link_path.parent]
    subprocess.run(command, cwd=Path(querying.__file__).parents[1], check=True)
