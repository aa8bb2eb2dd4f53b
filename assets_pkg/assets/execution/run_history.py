"""Read a run's outcome from Dagster, so that the catalogue records what the UI shows."""

from dataclasses import dataclass

import dagster as dg
from dagster import DagsterEventType, DagsterRunStatus
from dagster._core.storage.event_log.schema import AssetCheckExecutionsTable
from dagster._core.storage.event_log.sql_event_log import SqlEventLogStorage

from assets_pkg.assets.execution.failures import get_error_info
from catalog.recording import PUBLISHING_ASSET, BuildStatus

JOB_NAME = "build"
# command, sensor or schedule. A run without it was launched in the UI.
STARTED_BY_TAG = "lora_atlas/started_by"
# "true" on the runs that the sensor counts: those that published, and those that it would launch itself.
BUILD_ATTEMPT_TAG = "lora_atlas/build_attempt"
# The fingerprint of the files and of atlas.toml when the run started, or "" if it uses results of other files.
FINGERPRINT_TAG = "lora_atlas/input_fingerprint"

CANCELLED_STATUSES = (DagsterRunStatus.CANCELING, DagsterRunStatus.CANCELED)
INTERRUPT_ERRORS = ("DagsterExecutionInterruptedError", "KeyboardInterrupt")


@dataclass(frozen=True)
class RunOutcome:
    """The columns `status` and `error` of a build."""

    status: BuildStatus
    error: str | None = None


def read_run_outcome(instance: dg.DagsterInstance, run_id: str) -> RunOutcome:
    """Return the outcome of a run that will execute no further step."""
    planned_steps = list_planned_steps(instance, run_id)
    finished_events = _read_events(instance, run_id, DagsterEventType.STEP_SUCCESS, DagsterEventType.STEP_SKIPPED)
    if planned_steps <= {event.step_key for event in finished_events}:
        return RunOutcome("success" if PUBLISHING_ASSET in planned_steps else "partial")
    if is_cancellation_requested(instance, run_id):
        return RunOutcome("interrupted", "The run was cancelled.")
    for event in _read_events(instance, run_id, DagsterEventType.STEP_FAILURE):
        error = get_error_info(event)
        if user_failure := event.step_failure_data.user_failure_data:
            return RunOutcome("failed", user_failure.description)
        if error and error.cls_name not in INTERRUPT_ERRORS:
            return RunOutcome("failed", f"{event.step_key}: {(error.cause or error).message.strip()}")
    return RunOutcome("interrupted", "The run was stopped by a signal.")


def list_planned_steps(instance: dg.DagsterInstance, run_id: str) -> set[str | None]:
    """Return the keys of the steps that the run was launched to execute."""
    planned_types = (DagsterEventType.ASSET_MATERIALIZATION_PLANNED, DagsterEventType.ASSET_CHECK_EVALUATION_PLANNED)
    return {event.step_key for event in _read_events(instance, run_id, *planned_types)}


def is_cancellation_requested(instance: dg.DagsterInstance, run_id: str) -> bool:
    """Return whether a user has terminated the run."""
    run = instance.get_run_by_id(run_id)
    return run is not None and run.status in CANCELLED_STATUSES


def discard_unevaluated_checks(instance: dg.DagsterInstance, run_id: str) -> None:
    """Delete the run's records of checks that it planned and never reached.

    Dagster shows each of them as failed once the run has failed, and has no API to mark one as skipped. Without the
    record, the UI shows the check's last real evaluation.
    """
    storage = instance.event_log_storage
    if isinstance(storage, SqlEventLogStorage):
        columns = AssetCheckExecutionsTable.c
        statement = AssetCheckExecutionsTable.delete().where(
            columns.run_id == run_id, columns.execution_status == "PLANNED"
        )
        with storage.index_connection() as connection:
            connection.execute(statement)


def _read_events(instance: dg.DagsterInstance, run_id: str, *event_types: DagsterEventType) -> list[dg.DagsterEvent]:
    return [entry.get_dagster_event() for entry in instance.all_logs(run_id, set(event_types))]
