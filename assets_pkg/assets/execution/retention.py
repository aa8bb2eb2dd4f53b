"""Delete the runs and ticks that a home's Dagster instance no longer needs. The catalogue keeps every build's row."""

import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import dagster as dg
import sqlalchemy
from dagster._core.scheduler.instigation import TickStatus
from dagster._core.storage.event_log.schema import AssetCheckExecutionsTable
from dagster._core.storage.event_log.sqlite.sqlite_event_log import SqliteEventLogStorage

from assets_pkg.assets.execution.instance import get_event_log_directory
from assets_pkg.assets.execution.rebuild_policy import MAX_ATTEMPTS
from assets_pkg.assets.execution.run_history import BUILD_ATTEMPT_TAG, FINGERPRINT_TAG, JOB_NAME
from assets_pkg.home import Home

KEPT_RUN_COUNT = 5
# Dagster's own retention is at least a day, which is 17,280 ticks.
TICK_RETENTION_SECONDS = 3600
# A run's log, with its write-ahead log and shared memory file. The name is a UUID.
RUN_FILE_PATTERN = "????????-????-????-????-????????????.db*"


def is_home_instance(instance: dg.DagsterInstance, home: Home) -> bool:
    """Return whether `instance` keeps its runs in `home`. The history of any other instance is its owner's."""
    storage = instance.event_log_storage
    return (
        isinstance(storage, SqliteEventLogStorage)
        and Path(storage.path_for_shard("index")).parent.resolve() == get_event_log_directory(home).resolve()
    )


def list_old_run_ids(instance: dg.DagsterInstance) -> set[str]:
    """Return the runs of the job `build` before its latest KEPT_RUN_COUNT."""
    return set(instance.get_run_ids(dg.RunsFilter(job_name=JOB_NAME))[KEPT_RUN_COUNT:])


def select_removable_runs(instance: dg.DagsterInstance, run_ids: Collection[str]) -> set[str]:
    """Return those of `run_ids` that have finished, and that no asset, check, re-execution or sensor tick reads."""
    if not run_ids:
        return set()
    runs = instance.get_runs()
    finished_run_ids = {run.run_id for run in runs if run.is_finished}
    return finished_run_ids.intersection(run_ids).difference(
        _list_latest_asset_runs(instance),
        _list_latest_check_runs(instance, [run.run_id for run in runs if not run.is_finished]),
        _list_counted_attempts(instance),
        (run_id for run in runs for run_id in (run.parent_run_id, run.root_run_id)),
    )


def list_run_files(instance: dg.DagsterInstance, home: Home, run_ids: Collection[str]) -> list[Path]:
    """Return the files of `run_ids`, and those that Dagster left when a run was deleted in the UI."""
    paths = sorted(get_event_log_directory(home).glob(RUN_FILE_PATTERN))  # first: a new run gets its row, then its file
    kept_run_ids = set(instance.get_run_ids()).difference(run_ids)
    return [path for path in paths if path.stem not in kept_run_ids]


def delete_runs(instance: dg.DagsterInstance, home: Home, run_ids: Collection[str]) -> None:
    """Delete the runs' files, and then their rows, whose pages SQLite reuses. The caller must hold the run lock.

    `DagsterInstance.delete_run` writes to a run's file instead of deleting it, and leaves its check records.
    """
    for path in list_run_files(instance, home, run_ids):
        path.unlink(missing_ok=True)
    storage = _get_storage(instance)
    for run_id in run_ids:
        with storage.index_connection() as connection:
            storage.delete_events_for_run(connection, run_id)
            connection.execute(AssetCheckExecutionsTable.delete().where(AssetCheckExecutionsTable.c.run_id == run_id))
        instance.run_storage.delete_run(run_id)


def delete_old_ticks(instance: dg.DagsterInstance, sensor_name: str) -> None:
    """Delete the sensor's ticks that launched no run and are older than TICK_RETENTION_SECONDS."""
    for state in instance.all_instigator_state():
        if state.instigator_name == sensor_name:
            instance.purge_ticks(
                state.instigator_origin_id,
                state.selector_id,
                before=time.time() - TICK_RETENTION_SECONDS,
                tick_statuses=[TickStatus.SKIPPED, TickStatus.FAILURE],
            )


def _list_counted_attempts(instance: dg.DagsterInstance) -> Iterator[str]:
    """Yield the latest attempts at one state of the inputs, and the attempt at which the sensor stops counting."""
    attempts = instance.get_runs(dg.RunsFilter(tags={BUILD_ATTEMPT_TAG: "true"}), limit=MAX_ATTEMPTS)
    for run in attempts:
        yield run.run_id
        if run.tags.get(FINGERPRINT_TAG) != attempts[0].tags.get(FINGERPRINT_TAG):
            return


def _list_latest_asset_runs(instance: dg.DagsterInstance) -> Iterator[str | None]:
    """Yield the runs of each asset's latest status, materialization and figures."""
    for record in instance.get_asset_records():
        entry = record.asset_entry
        yield entry.last_run_id
        if entry.last_materialization:
            yield entry.last_materialization.run_id
        for observation in instance.fetch_observations(entry.asset_key, limit=1).records:
            yield observation.run_id


def _list_latest_check_runs(instance: dg.DagsterInstance, unfinished_run_ids: Sequence[str]) -> Sequence[str]:
    """Return the runs of each check's latest evaluation, and of its latest skip, which stays PLANNED."""
    columns = AssetCheckExecutionsTable.c
    latest_ids = (
        sqlalchemy.select(sqlalchemy.func.max(columns.id))
        .where(columns.run_id.not_in(unfinished_run_ids))  # `discard_unevaluated_checks` may delete their records
        .group_by(columns.asset_key, columns.check_name, columns.execution_status == "PLANNED")
    )
    with _get_storage(instance).index_connection() as connection:
        return connection.scalars(sqlalchemy.select(columns.run_id).where(columns.id.in_(latest_ids))).all()


def _get_storage(instance: dg.DagsterInstance) -> SqliteEventLogStorage:
    storage = instance.event_log_storage
    assert isinstance(storage, SqliteEventLogStorage)
    return storage
