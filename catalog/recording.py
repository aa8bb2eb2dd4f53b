"""Record a run and its artifacts in a draft of the catalogue."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal

import numpy as np
from duckdb import DuckDBPyConnection as Connection

from catalog.artifacts import Artifact, ArtifactStore
from catalog.comparisons import carry_comparisons_forward
from catalog.journal import Journal, JournalEntry
from catalog.schema import quote_identifier
from catalog.steering import carry_steering_forward
from catalog.tables import PARQUET_SOURCE, Columns, Table, escape_glob, flatten_table

BuildStatus = Literal["success", "partial", "failed", "interrupted"]

# The build in which this asset finishes becomes the current one; see `store.current_build`.
PUBLISHING_ASSET = "catalog"


def record_build(
    connection: Connection,
    store: ArtifactStore,
    journal: Journal,
    status: BuildStatus,
    error: str | None = None,
    *,
    is_finish_time_known: bool = True,
) -> int:
    """Insert or update the run's build, add the results that it lacks, and return its `build_id`.

    A run that publishes calls this twice: in the `catalog` asset, and with its final status when it ends.
    """
    previous_build_ids = _fetch_column(connection, "FROM store.current_build")
    results = _collect_results(store, journal)

    connection.begin()
    build_id = _find_or_insert_build(connection, journal)
    connection.execute(
        "UPDATE store.builds SET status = ?, error = ?, finished_at = ? WHERE build_id = ?",
        [status, error, format_current_time() if is_finish_time_known else None, build_id],
    )
    recorded_assets = _fetch_column(connection, f"SELECT asset FROM store.build_results WHERE build_id = {build_id}")
    new_results = [(entry, artifact) for entry, artifact in results if entry.asset not in recorded_assets]
    stored_versions = _fetch_column(connection, "SELECT version FROM store.results")
    _insert_artifacts(
        connection, [artifact for _, artifact in new_results if artifact.manifest.version not in stored_versions]
    )
    _insert_build_results(connection, build_id, new_results)
    if previous_build_ids and any(entry.asset == PUBLISHING_ASSET for entry, _ in new_results):
        previous_build_id = previous_build_ids.pop()
        carry_comparisons_forward(connection, previous_build_id, build_id)
        carry_steering_forward(connection, previous_build_id, build_id)
    connection.commit()
    return build_id


def insert_rows(connection: Connection, table_name: str, table: Table, **constants: object) -> None:
    """Append `table`, with one more column for each of `constants`. NaN becomes NULL.

    A `table_name` without a schema is in `results`.
    """
    if columns := flatten_table(table):
        connection.register("new_rows", columns)
        _insert_from(connection, table_name, "new_rows", constants)
        connection.unregister("new_rows")


def format_current_time() -> str:
    """Return the time as the catalogue stores it: ISO 8601 in UTC, without a zone."""
    return datetime.now(UTC).replace(tzinfo=None).isoformat()


def _collect_results(store: ArtifactStore, journal: Journal) -> list[tuple[JournalEntry, Artifact]]:
    """Return the journal's artifacts, and the upstream artifacts that they were computed from.

    A superseded upstream result is left out, because `freshness` takes the last build's version as an asset's latest.
    """
    results = {}
    for entry in journal.entries:
        if artifact := store.find_artifact(entry.asset, entry.key):
            results[entry.asset] = (entry, artifact)
    ancestors = {pair for _, artifact in results.values() for pair in artifact.manifest.ancestors.items()}
    for asset, version in sorted(ancestors):
        if asset not in results and asset != PUBLISHING_ASSET:
            latest = store.find_latest_artifact(asset)
            if latest and latest.manifest.version == version:
                results[asset] = (JournalEntry(asset, latest.manifest.key, reused=True, seconds=0.0), latest)
    return list(results.values())


def _find_or_insert_build(connection: Connection, journal: Journal) -> int:
    query = "SELECT build_id FROM store.builds WHERE dagster_run_id = ?"
    if rows := connection.execute(query, [journal.dagster_run_id]).fetchall():
        return int(rows[0][0])
    [build_id] = _fetch_column(connection, "SELECT coalesce(max(build_id), 0) + 1 FROM store.builds")
    row = {name: getattr(journal, name) for name in ("dagster_run_id", "started_at", "started_by", "engine", "release")}
    insert_rows(connection, "store.builds", row, build_id=build_id, settings=journal.settings)
    return int(build_id)


def _insert_artifacts(connection: Connection, artifacts: list[Artifact]) -> None:
    results: list[Columns] = []
    inputs: list[Columns] = []
    metrics: list[Columns] = []
    checks: list[Columns] = []
    for artifact in artifacts:
        manifest = artifact.manifest
        version = {"version": manifest.version}
        results.append(
            version
            | {
                "asset": manifest.asset,
                "code_version": manifest.code_version,
                "settings": json.dumps(manifest.settings),
                "absent": np.array(manifest.absent_reason, object),
            }
        )
        inputs += [
            version | {"upstream_asset": asset, "upstream_version": upstream_version}
            for asset, upstream_version in manifest.inputs.items()
        ]
        metrics += [{**version, "name": name, "value": float(value)} for name, value in manifest.metrics.items()]
        checks += [version | vars(check) for check in manifest.checks]
        for table_name, path in artifact.table_paths.items():
            _insert_from(connection, table_name, PARQUET_SOURCE, version, source_parameters=(escape_glob(path),))
    for table_name, rows in (("results", results), ("inputs", inputs), ("metrics", metrics), ("checks", checks)):
        insert_rows(connection, f"store.{table_name}", rows)


def _insert_build_results(connection: Connection, build_id: int, results: list[tuple[JournalEntry, Artifact]]) -> None:
    rows = [
        {"asset": entry.asset, "version": artifact.manifest.version, "reused": entry.reused, "seconds": entry.seconds}
        for entry, artifact in results
    ]
    insert_rows(connection, "store.build_results", rows, build_id=build_id)
    work_counts = [
        {"asset": entry.asset, "name": name, "value": 0 if entry.reused else count}
        for entry, artifact in results
        for name, count in artifact.manifest.work_counts.items()
    ]
    insert_rows(connection, "store.build_metrics", work_counts, build_id=build_id)


def _insert_from(
    connection: Connection,
    table_name: str,
    source: str,
    constants: Mapping[str, object],
    source_parameters: tuple[str, ...] = (),
) -> None:
    schema, _, name = table_name.rpartition(".")
    target = quote_identifier(schema or "results", name)  # the name may come from a manifest on disk
    selection = ", ".join([*(f"? AS {column}" for column in constants), "*"])
    connection.execute(
        f"INSERT INTO {target} BY NAME SELECT {selection} FROM {source}", [*constants.values(), *source_parameters]
    )


def _fetch_column(connection: Connection, query: str) -> set[Any]:
    return {value for (value,) in connection.execute(query).fetchall()}
