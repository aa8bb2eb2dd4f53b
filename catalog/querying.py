"""Run a user's read-only query."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any, NamedTuple

import duckdb
from duckdb import DuckDBPyConnection as Connection

from catalog import QueryError
from catalog.statements import validate_read_only

if TYPE_CHECKING:
    from pandas import DataFrame

type QueryParameters = Sequence[object] | Mapping[str, object]

POLL_INTERVAL_SECONDS = 0.1
HISTORY_QUERY = """
    SELECT
        build_id || if(is_current, '*', '') AS build,
        status,
        date_trunc('second', started_at) AS started_utc,
        started_by,
        round(epoch(finished_at - started_at), 1) AS seconds,
        adapters,
        pairs_computed,
        retained_k,
        condition_number,
        left(split_part(error, chr(10), 1), 80) AS error
    FROM builds JOIN trends USING (build_id, status, started_at)
    ORDER BY build_id
"""


class QueryResult(NamedTuple):
    """The column names and the rows of a query."""

    columns: list[str]
    rows: list[tuple[Any, ...]]


def run_query(connection: Connection, query: str, parameters: QueryParameters | None = None) -> QueryResult:
    """Return the column names and the rows of a query, without importing pandas.

    Args:
        connection: A read-only connection to the catalogue. Its configuration is locked afterwards.
        query: One statement that only reads, from the catalogue or from files.
        parameters: Values for the `?` or `$name` placeholders in `query`.

    Raises:
        QueryError: If `query` is not one read-only statement, or DuckDB rejects it.
    """
    return _execute_read_only(connection, query, parameters, _fetch_rows)


def run_query_to_frame(connection: Connection, query: str, parameters: QueryParameters | None = None) -> DataFrame:
    """Return the result of a query as a DataFrame. The arguments and errors are those of `run_query`."""
    return _execute_read_only(connection, query, parameters, Connection.df)


def _fetch_rows(result: Connection) -> QueryResult:
    return QueryResult([column[0] for column in result.description], result.fetchall())


def _execute_read_only[T](
    connection: Connection, query: str, parameters: QueryParameters | None, fetch_result: Callable[[Connection], T]
) -> T:
    try:
        validate_read_only(connection, query)
        # Table functions such as enable_logging and enable_profiling would otherwise write to a path.
        if connection.execute("SELECT current_setting('lock_configuration')").fetchall() != [(True,)]:
            connection.execute("SET lock_configuration = true")
        return _call_interruptibly(connection, lambda: fetch_result(connection.execute(query, parameters)))
    except duckdb.Error as error:
        raise QueryError(f"{error}\n`lora-atlas sql 'SHOW TABLES'` lists the views.") from None


def _call_interruptibly[T](connection: Connection, execute_query: Callable[[], T]) -> T:
    """Execute in another thread: DuckDB does not respond to Ctrl-C while it waits for one of its workers."""
    with ThreadPoolExecutor(max_workers=1) as executor:
        future = executor.submit(execute_query)
        try:
            while not future.done():
                wait([future], POLL_INTERVAL_SECONDS)
        finally:
            while not future.done():  # an interrupt is lost if the statement has not begun
                connection.interrupt()
                wait([future], POLL_INTERVAL_SECONDS)
    return future.result()
