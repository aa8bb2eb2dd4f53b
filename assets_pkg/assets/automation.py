"""The sensor that launches the job `build` when inputs change, and the schedule that launches it regardless."""

import json
import time
from dataclasses import astuple
from datetime import UTC, datetime, timedelta

import dagster as dg
from dagster import DagsterRunStatus

from assets_pkg.assets.execution.change_detection import list_changed_file_events
from assets_pkg.assets.execution.failures import INVALID_INPUT_TAG
from assets_pkg.assets.execution.fingerprints import compute_fingerprints
from assets_pkg.assets.execution.hub_polling import list_hub_sources, read_recent_commits, store_commits
from assets_pkg.assets.execution.rebuild_policy import MAX_ATTEMPTS, BuildAttempt, SensorCursor, evaluate_rebuild
from assets_pkg.assets.execution.recovery import try_recover_runs
from assets_pkg.assets.execution.retention import delete_old_ticks, is_home_instance
from assets_pkg.assets.execution.run_history import (
    BUILD_ATTEMPT_TAG,
    CANCELLED_STATUSES,
    FINGERPRINT_TAG,
    JOB_NAME,
    STARTED_BY_TAG,
    discard_unevaluated_checks,
)
from assets_pkg.compute.executor import open_executor
from assets_pkg.config import Settings, load_settings, validate_paths
from assets_pkg.errors import InputError
from assets_pkg.expected_errors import EXPECTED_ERRORS, format_error
from assets_pkg.home import Home
from catalog.artifacts import ArtifactStore
from catalog.publishing import Catalog

SENSOR_NAME = "on_change"
TICK_INTERVAL_SECONDS = 5
VOLUME_LISTING_INTERVAL_SECONDS = 60  # Modal rate-limits listings
RUNNING_MESSAGE = "A build is running."
UNFINISHED_STATUSES = [DagsterRunStatus[name] for name in ("QUEUED", "NOT_STARTED", "STARTING", "STARTED")]
# A killed run keeps its status, so the status is trusted only for as long as a run may take to acquire the lock.
RUN_STARTUP_TIMEOUT = timedelta(minutes=1)
CLEANUP_WINDOW = timedelta(minutes=5)  # longer than the interval between ticks
# A failed tick cannot update the sensor's cursor, so these times go into the instance's key-value store.
INPUT_ERROR_TIME_KEY = "lora_atlas/input_error_time"
VOLUME_LISTING_TIME_KEY = "lora_atlas/volume_listing_time"


def build_change_sensor(home: Home, store: ArtifactStore) -> dg.SensorDefinition:
    """Return the sensor `on_change`. Each tick reads `atlas.toml` again."""

    @dg.sensor(
        name=SENSOR_NAME,
        job_name=JOB_NAME,
        default_status=dg.DefaultSensorStatus.RUNNING,
        minimum_interval_seconds=TICK_INTERVAL_SECONDS,
        description="Lists the adapters, labels and settings, marks changed files in the asset graph, and builds once "
        "they have stopped changing.",
    )
    def on_change(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        try:
            return _evaluate_sensor(context, home, store)
        except EXPECTED_ERRORS as error:
            if isinstance(error, InputError):
                _store_current_time(context.instance, INPUT_ERROR_TIME_KEY)
            raise dg.Failure(format_error(error)) from None

    return on_change


def build_backstop_schedule(home: Home, store: ArtifactStore, settings: Settings) -> dg.ScheduleDefinition:
    """Return the schedule `backstop`."""

    def request_build(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        if _is_build_running(context.instance, Catalog(home.directory), store):
            return dg.SkipReason(RUNNING_MESSAGE)
        return dg.RunRequest(tags={STARTED_BY_TAG: "schedule"})

    return dg.ScheduleDefinition(
        "backstop",
        description="Builds at the time in the setting `schedule`, whether or not the sensor saw a change.",
        cron_schedule=settings.schedule,
        execution_timezone=settings.timezone,
        job_name=JOB_NAME,
        default_status=dg.DefaultScheduleStatus.RUNNING,
        execution_fn=request_build,
    )


def validate_schedule(home: Home, settings: Settings) -> None:
    """Raise InputError if Dagster rejects the settings `schedule` and `timezone`."""
    try:
        dg.ScheduleDefinition(job_name=JOB_NAME, cron_schedule=settings.schedule, execution_timezone=settings.timezone)
    except dg.DagsterInvalidDefinitionError:
        raise InputError(
            f"{home.settings_path}: schedule = {settings.schedule!r} with timezone = {settings.timezone!r} is invalid. "
            'Expected five cron fields, such as "0 3 * * *", and a time zone such as "Europe/Paris".'
        ) from None


def _evaluate_sensor(context: dg.SensorEvaluationContext, home: Home, store: ArtifactStore) -> dg.SensorResult:
    instance = context.instance
    catalog = Catalog(home.directory)
    is_running = _is_build_running(instance, catalog, store)
    # A run that fails before its resources exist, as with an invalid Launchpad value, cannot do this itself.
    recent_failures = dg.RunsFilter(
        statuses=[DagsterRunStatus.FAILURE], updated_after=datetime.now(UTC) - CLEANUP_WINDOW
    )
    for run_id in instance.get_run_ids(recent_failures):
        discard_unevaluated_checks(instance, run_id)
    if is_home_instance(instance, home):
        delete_old_ticks(instance, SENSOR_NAME)
    settings = load_settings(home.settings_path)
    validate_schedule(home, settings)
    validate_paths(settings)
    # Dagster fixes the tick interval when it loads the definitions, and the source may change after that.
    if settings.is_on_modal:
        if 0 <= time.time() - _read_stored_time(instance, VOLUME_LISTING_TIME_KEY) < VOLUME_LISTING_INTERVAL_SECONDS:
            return dg.SensorResult(skip_reason="Waiting to list the Volume again.", cursor=context.cursor)
        _store_current_time(instance, VOLUME_LISTING_TIME_KEY)  # first, so that a failed listing counts
    commits = read_recent_commits(instance, settings) if list_hub_sources(settings) else None
    if commits is None:
        store_commits(instance, settings, {})  # first, so that a failed poll counts
    elif not commits:
        return dg.SensorResult(skip_reason="Waiting to poll the Hub again.", cursor=context.cursor)
    with open_executor(settings, cache_directory=None) as executor:
        fingerprints = compute_fingerprints(executor.engine, settings, commits)
    if commits is None:
        store_commits(instance, settings, fingerprints.hub_commits)

    now = time.time()
    cursor = SensorCursor(*json.loads(context.cursor or "[]")[:2])
    if cursor.fingerprint != fingerprints.combined:
        cursor = SensorCursor(fingerprints.combined, now)
    skip_reason = RUNNING_MESSAGE if is_running else None
    skip_reason = skip_reason or evaluate_rebuild(
        cursor, _read_attempts(instance, catalog), now=now, settle_seconds=settings.settle_seconds
    )
    # The run sets the last two tags too, unless it is cancelled or fails before its first step.
    tags = {STARTED_BY_TAG: "sensor", BUILD_ATTEMPT_TAG: "true", FINGERPRINT_TAG: cursor.fingerprint}
    return dg.SensorResult(
        run_requests=[] if skip_reason else [dg.RunRequest(tags=tags)],
        skip_reason=skip_reason,
        cursor=json.dumps(astuple(cursor)),
        asset_events=list(list_changed_file_events(instance, fingerprints)),
    )


def _is_build_running(instance: dg.DagsterInstance, catalog: Catalog, store: ArtifactStore) -> bool:
    """Killed runs are recorded first, since their status says that they are running."""
    if not try_recover_runs(instance, catalog, store):
        return True
    starting_runs = dg.RunsFilter(statuses=UNFINISHED_STATUSES, created_after=datetime.now(UTC) - RUN_STARTUP_TIMEOUT)
    return instance.get_runs_count(starting_runs) > 0


def _read_attempts(instance: dg.DagsterInstance, catalog: Catalog) -> list[BuildAttempt]:
    """Return the latest attempts since the inputs were last invalid, so that a build follows every repair."""
    error_time = _read_stored_time(instance, INPUT_ERROR_TIME_KEY)
    attempts = []
    for record in instance.get_run_records(dg.RunsFilter(tags={BUILD_ATTEMPT_TAG: "true"}), limit=MAX_ATTEMPTS):
        run = record.dagster_run
        end_time = record.update_timestamp.timestamp()
        if (record.start_time or end_time) <= error_time or (run.is_success and not catalog.exists()):
            break
        attempts.append(BuildAttempt(run.tags.get(FINGERPRINT_TAG), end_time, _get_skip_reason(run)))
    return attempts


def _store_current_time(instance: dg.DagsterInstance, key: str) -> None:
    instance.daemon_cursor_storage.set_cursor_values({key: str(time.time())})


def _read_stored_time(instance: dg.DagsterInstance, key: str) -> float:
    return float(instance.daemon_cursor_storage.get_cursor_values({key}).get(key, 0))


def _get_skip_reason(run: dg.DagsterRun) -> str | None:
    if run.is_success:
        return "Nothing has changed since the last build."
    if run.status in CANCELLED_STATUSES:
        return "The last build of these inputs was cancelled. Waiting for a change."
    if run.tags.get(INVALID_INPUT_TAG) == "true":
        return "The last build rejected these inputs. Waiting for a change."
    return None
