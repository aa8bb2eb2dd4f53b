"""Remove old builds, and the results that no other build references."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from duckdb import DuckDBPyConnection as Connection

from catalog.rows.builds import BuildRow

IS_REMOVED_CONDITION = "list_contains(?::INTEGER[], build_id)"
HAS_NEW_RESULT_CONDITION = "build_id IN (SELECT build_id FROM store.build_results WHERE NOT reused)"


@dataclass(frozen=True)
class KeptResults:
    """What a set of builds references."""

    versions: set[str]
    content_hashes: set[str]
    adapter_counts: set[int]  # the number of non-zero adapters in each build
    computing_run_ids: set[str]  # the Dagster runs that computed a result
    last_success_time: float  # when the last successful build started, in seconds since the epoch


def list_old_builds(connection: Connection, keep_count: int) -> list[BuildRow]:
    """Return every build except the latest `keep_count`, the current one and each asset's last, oldest first."""
    query = f"""
        SELECT {", ".join(BuildRow._fields)} FROM builds
        WHERE NOT is_current AND build_id NOT IN (SELECT build_id FROM builds ORDER BY build_id DESC LIMIT ?)
            AND build_id NOT IN (SELECT max(build_id) FROM store.build_results GROUP BY asset)
        ORDER BY build_id
    """
    return [BuildRow(*values) for values in connection.execute(query, [keep_count]).fetchall()]


def list_unchanged_run_ids(connection: Connection) -> set[str]:
    """Return the Dagster run of each build that computed no new result."""
    query = f"SELECT dagster_run_id FROM store.builds WHERE NOT {HAS_NEW_RESULT_CONDITION}"
    return {run_id for (run_id,) in connection.execute(query).fetchall()}


def read_kept_results(connection: Connection, removed_build_ids: Collection[int]) -> KeptResults:
    """Return what the builds other than `removed_build_ids` reference."""

    def fetch_set(selection: str, suffix: str = "") -> set[Any]:
        query = f"SELECT {selection} WHERE NOT {IS_REMOVED_CONDITION} {suffix}"
        return {value for (value,) in connection.execute(query, [list(removed_build_ids)]).fetchall()}

    return KeptResults(
        versions=fetch_set("version FROM store.build_results"),
        content_hashes=fetch_set("content_hash FROM history.adapters", "AND content_hash IS NOT NULL")
        | fetch_set("content_hash FROM history.trajectories"),
        adapter_counts=fetch_set("count(*) FROM history.mean_adapter", "GROUP BY build_id"),
        computing_run_ids=fetch_set("dagster_run_id FROM store.builds", f"AND {HAS_NEW_RESULT_CONDITION}"),
        last_success_time=max(fetch_set("epoch(started_at) FROM store.builds", "AND status = 'success'"), default=0.0),
    )


def remove_builds(connection: Connection, build_ids: Collection[int]) -> None:
    """Delete the builds `build_ids` from a draft, and then every result that no remaining build references."""
    for table in _list_tables_with_column(connection, "build_id"):
        connection.execute(f"DELETE FROM {table} WHERE {IS_REMOVED_CONDITION}", [list(build_ids)])
    for table in _list_tables_with_column(connection, "version"):
        connection.execute(f"DELETE FROM {table} WHERE version NOT IN (SELECT version FROM store.build_results)")


def _list_tables_with_column(connection: Connection, column: str) -> list[str]:
    query = """
        SELECT schema_name || '.' || table_name
        FROM duckdb_columns() JOIN duckdb_tables() USING (database_name, schema_name, table_name)
        WHERE database_name = 'atlas' AND column_name = ?
    """
    return [table for (table,) in connection.execute(query, [column]).fetchall()]
