"""Record the runs that ended without recording themselves, as after `kill -9` or a full disk."""

import dagster as dg
from filelock import Timeout

from assets_pkg.assets.execution.run_history import RunOutcome, discard_unevaluated_checks, read_run_outcome
from assets_pkg.home import Home
from assets_pkg.report.page import refresh_report
from catalog.artifacts import ArtifactStore
from catalog.journal import create_run_lock, get_journal_path, read_journals
from catalog.publishing import Catalog
from catalog.recording import record_build

KILLED_MESSAGE = "The run's process was killed."


def try_recover_runs(instance: dg.DagsterInstance, catalog: Catalog, store: ArtifactStore) -> bool:
    """Call `recover_unrecorded_runs` and return True, or return False at once if a run holds the lock."""
    if not catalog.store_directory.exists():
        return True
    try:
        with create_run_lock(catalog.store_directory).acquire(blocking=False):
            has_unrecorded_runs = bool(read_journals(catalog.store_directory))
            recover_unrecorded_runs(instance, catalog, store)
            if has_unrecorded_runs:
                refresh_report(Home(catalog.store_directory.parent))
    except Timeout:
        return False
    return True


def recover_unrecorded_runs(instance: dg.DagsterInstance, catalog: Catalog, store: ArtifactStore) -> None:
    """Record each remaining journal as a build, and end its Dagster run. The caller must hold the run lock."""
    for journal in read_journals(catalog.store_directory):
        run = instance.get_run_by_id(journal.dagster_run_id)
        if run and run.is_finished:
            outcome = read_run_outcome(instance, run.run_id)
        else:
            outcome = RunOutcome("interrupted", KILLED_MESSAGE)
        with catalog.open_draft() as connection:
            record_build(connection, store, journal, outcome.status, outcome.error, is_finish_time_known=False)
        if run and not run.is_finished:
            discard_unevaluated_checks(instance, run.run_id)
            if run.status == dg.DagsterRunStatus.CANCELING:
                instance.report_run_canceled(run, KILLED_MESSAGE)
            else:
                instance.report_run_failed(run, KILLED_MESSAGE)
        get_journal_path(catalog.store_directory, journal).unlink()
