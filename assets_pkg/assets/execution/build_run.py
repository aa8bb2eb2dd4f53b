"""The resource `build`: what the steps of one run share, from the home's lock to the build's final status."""

import logging
from collections.abc import Collection, Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

import dagster as dg
from dagster._utils.interrupts import capture_interrupts
from filelock import Timeout

from assets_pkg import __version__
from assets_pkg.assets.execution import retention
from assets_pkg.assets.execution.build_stamp import compute_input_digest, write_stamp
from assets_pkg.assets.execution.change_detection import list_changed_file_events, list_outdated_readers
from assets_pkg.assets.execution.failures import INVALID_INPUT_TAG, convert_errors_to_failures
from assets_pkg.assets.execution.fingerprints import InputFingerprints, compute_fingerprints
from assets_pkg.assets.execution.hub_polling import store_commits
from assets_pkg.assets.execution.options import merge_run_settings
from assets_pkg.assets.execution.recovery import recover_unrecorded_runs
from assets_pkg.assets.execution.run_history import (
    BUILD_ATTEMPT_TAG,
    FINGERPRINT_TAG,
    STARTED_BY_TAG,
    discard_unevaluated_checks,
    is_cancellation_requested,
    list_planned_steps,
    read_run_outcome,
)
from assets_pkg.compute.cache import Cache
from assets_pkg.compute.executor import ShardExecutor
from assets_pkg.compute.zoo import Zoo
from assets_pkg.config import Settings
from assets_pkg.errors import InputError
from assets_pkg.home import Home
from assets_pkg.report.page import refresh_report
from catalog.artifacts import ArtifactStore
from catalog.journal import Journal, JournalEntry, create_run_lock, get_journal_path, write_journal
from catalog.pruning import list_unchanged_run_ids
from catalog.publishing import Catalog
from catalog.recording import format_current_time, record_build
from resources import EngineError

REQUIRED_RESOURCE_KEYS = {"catalog", "selection", "analysis", "compute", "local", "modal", "dask"}

logger = logging.getLogger("lora_atlas")


@dataclass
class BuildRun:
    """The state of one run, which holds the home's run lock.

    Attributes:
        settings: `atlas.toml`, with the run's overrides.
        zoo: The adapters as this run last listed and hashed them, so that later steps need not do it again.
        input_digest: For the home's stamp. It is None unless this run has every asset and the file's settings.
    """

    home: Home
    settings: Settings
    catalog: Catalog
    store: ArtifactStore
    executor: ShardExecutor
    journal: Journal
    zoo: Zoo | None = None
    input_digest: str | None = None

    def add_journal_entry(self, entry: JournalEntry) -> None:
        """Note a finished asset on disk, so that it is recorded however the run ends."""
        self.journal.entries.append(entry)
        write_journal(self.catalog.store_directory, self.journal)

    def publish_results(self, catalog_entry: JournalEntry) -> int:
        """Commit the run's results as the current build, and return its `build_id`."""
        # The entry makes a build current, so it reaches the journal only after the commit.
        journal = replace(self.journal, entries=[*self.journal.entries, catalog_entry])
        with self.catalog.open_draft() as connection:
            build_id = record_build(connection, self.store, journal, "success")
        self.add_journal_entry(catalog_entry)
        return build_id


def define_build_resource(
    home: Home, store: ArtifactStore, file_settings: Settings | InputError, asset_names: Collection[str]
) -> dg.ResourceDefinition:
    """Return the resource whose value is a `BuildRun`. It has no config, so a run cannot be sent to another home.

    Args:
        home: The home to build.
        store: Its artifacts.
        file_settings: The contents of `atlas.toml`, or the error from reading it, with which every run then fails.
        asset_names: The assets that a full build materializes.
    """

    @dg.resource(required_resource_keys=REQUIRED_RESOURCE_KEYS)
    def build(context: dg.InitResourceContext) -> Iterator[BuildRun]:
        """Holds the home's lock, its engine and its journal for one run, and records how the run ends."""
        instance = context.instance
        run = context.run
        assert instance and run
        planned_steps = list_planned_steps(instance, run.run_id)
        with ExitStack() as stack:
            stack.callback(_discard_checks_of_failed_run, instance, run.run_id)
            with convert_errors_to_failures(instance, run.run_id):
                if run.parent_run_id:  # a re-execution inherits its parent's tags
                    reset_tags = {BUILD_ATTEMPT_TAG: "false", INVALID_INPUT_TAG: "false"}
                    instance.add_run_tags(run.run_id, reset_tags)
                if isinstance(file_settings, InputError):
                    raise file_settings
                settings = merge_run_settings(file_settings, context.resources)
                is_standard_build = (
                    settings.model_dump() == file_settings.model_dump() and set(asset_names) <= planned_steps
                )
                if is_standard_build:
                    instance.add_run_tags(run.run_id, {BUILD_ATTEMPT_TAG: "true"})
                catalog = context.resources.catalog
                stack.enter_context(_hold_run_lock(catalog, context))
                recover_unrecorded_runs(instance, catalog, store)
                engine = getattr(context.resources, settings.effective_engine).create_engine()
                executor = ShardExecutor(
                    engine, Cache(home.cache_directory), memory_gb=settings.memory_gb, device=settings.device
                )
                build_run = BuildRun(home, settings, catalog, store, executor, _create_journal(run, settings))
                write_journal(catalog.store_directory, build_run.journal)
                stack.callback(_record_outcome, instance, build_run)
                stack.callback(engine.close)
                with suppress(EngineError, InputError):  # `adapters` raises the same error, and reports it
                    # Of the file's settings, so that the sensor does not undo a Launchpad experiment.
                    fingerprints = compute_fingerprints(engine, file_settings)
                    store_commits(instance, file_settings, fingerprints.hub_commits)
                    _report_fingerprints(instance, run.run_id, fingerprints, planned_steps)
                    if is_standard_build:
                        build_run.input_digest = compute_input_digest(engine, settings, fingerprints)
            yield build_run

    return build


def _report_fingerprints(
    instance: dg.DagsterInstance, run_id: str, fingerprints: InputFingerprints, planned_steps: Set[str | None]
) -> None:
    """Update the external assets, and tag the run with the state of the inputs that its results will reflect."""
    uses_outdated_results = list_outdated_readers(instance, fingerprints) - planned_steps
    instance.add_run_tags(run_id, {FINGERPRINT_TAG: "" if uses_outdated_results else fingerprints.combined})
    for event in list_changed_file_events(instance, fingerprints):
        instance.report_runless_asset_event(event)


def _create_journal(run: dg.DagsterRun, settings: Settings) -> Journal:
    return Journal(
        dagster_run_id=run.run_id,
        started_at=format_current_time(),
        started_by="ui" if run.parent_run_id else run.tags.get(STARTED_BY_TAG, "ui"),  # a re-execution inherits tags
        engine=settings.effective_engine,
        release=__version__,
        settings=settings.model_dump_json(),
    )


@contextmanager
def _hold_run_lock(catalog: Catalog, context: dg.InitResourceContext) -> Iterator[None]:
    lock = create_run_lock(catalog.store_directory)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        for log in filter(None, (logger, context.log)):
            log.info("Waiting for another build of this home to finish.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _record_outcome(instance: dg.DagsterInstance, build_run: BuildRun) -> None:
    """Dagster only logs an error raised here. The journal then remains, and the next run records it."""
    journal = build_run.journal
    with capture_interrupts():
        outcome = read_run_outcome(instance, journal.dagster_run_id)
        # Ctrl-C on a command cancels its run. Any other signal, as when the UI shuts down, leaves it to be retried.
        if outcome.status == "interrupted" and journal.started_by == "command":
            run = instance.get_run_by_id(journal.dagster_run_id)
            if run and not is_cancellation_requested(instance, run.run_id):
                instance.report_run_canceling(run)
        with build_run.catalog.open_draft() as connection:
            record_build(connection, build_run.store, journal, outcome.status, outcome.error)
            unchanged_run_ids = list_unchanged_run_ids(connection)
        get_journal_path(build_run.catalog.store_directory, journal).unlink()
        build_run.store.evict_old_artifacts()
        if retention.is_home_instance(instance, build_run.home):
            old_run_ids = unchanged_run_ids & retention.list_old_run_ids(instance)
            retention.delete_runs(instance, build_run.home, retention.select_removable_runs(instance, old_run_ids))
            if outcome.status == "success" and build_run.input_digest:
                write_stamp(build_run.home, build_run.input_digest)
    if outcome.status != "success":  # the asset `report` did not run, or ran before the outcome was known
        refresh_report(build_run.home)


def _discard_checks_of_failed_run(instance: dg.DagsterInstance, run_id: str) -> None:
    if read_run_outcome(instance, run_id).status in ("failed", "interrupted"):
        discard_unevaluated_checks(instance, run_id)
