"""A home's own Dagster instance, which keeps its run history."""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import dagster as dg
from dagster._core.instance.ref import InstanceRef
from dagster._core.storage.sqlite import SQLITE_BUSY_TIMEOUT_SECONDS
from dagster_shared.yaml_utils import load_run_config_yaml
from sqlalchemy.exc import DatabaseError

from assets_pkg.home import Home
from catalog import CatalogError
from resources.event_log_storage import PooledEventLogStorage

INSTANCE_CONFIG = """\
# For Dagster's own commands. lora-atlas never loads this file.
telemetry: {enabled: false}
nux: {enabled: false}
# Runs queue on the home's file lock, which a killed process releases.
run_coordinator: {module: dagster._core.run_coordinator, class: DefaultRunCoordinator}
compute_logs: {module: dagster._core.storage.noop_compute_log_manager, class: NoOpComputeLogManager}
python_logs: {python_log_level: INFO}
retention: {sensor: {purge_after_days: {skipped: 1, failure: 1}}}
"""


@contextmanager
def open_instance(home: Home) -> Iterator[dg.DagsterInstance]:
    """Open the instance in the home's `dagster` directory, creating it if necessary.

    Its `dagster.yaml` is there for Dagster's own commands. It can name modules to import, so it is never loaded here.
    """
    try:
        if not home.dagster_directory.exists():
            _create_instance(home)
        event_log_storage = {
            "module": PooledEventLogStorage.__module__,
            "class": PooledEventLogStorage.__name__,
            "config": {"base_dir": str(get_event_log_directory(home))},
        }
        reference = InstanceRef.from_dir(
            str(home.dagster_directory),
            config_filename=os.devnull,
            overrides={**load_run_config_yaml(INSTANCE_CONFIG), "event_log_storage": event_log_storage},
        )
        with dg.DagsterInstance.from_ref(reference) as instance:
            yield instance
    except (DatabaseError, sqlite3.DatabaseError) as error:
        raise CatalogError(
            f"Dagster's history in {home.dagster_directory} cannot be written: {getattr(error, 'orig', error)}. If the "
            "disk is full, free some space. If the history is damaged, delete that directory; no result is in it."
        ) from None


def get_event_log_directory(home: Home) -> Path:
    """Return Dagster's default directory for each run's log and for their index."""
    return home.dagster_directory / "history" / "runs"


def list_database_paths(home: Home) -> list[Path]:
    """Return the databases that all runs share: those of the runs, the ticks and the asset events."""
    paths = [
        home.dagster_directory / "history" / "runs.db",
        home.dagster_directory / "schedules" / "schedules.db",
        get_event_log_directory(home) / "index.db",
    ]
    return [path for path in paths if path.is_file()]


def vacuum_databases(home: Home) -> None:
    """Return the space of deleted rows to the file system."""
    for path in list_database_paths(home):
        with closing(sqlite3.connect(path, timeout=SQLITE_BUSY_TIMEOUT_SECONDS)) as connection:
            connection.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")


def _create_instance(home: Home) -> None:
    """Initialize it in a temporary directory: Dagster cannot open an instance whose creation was killed or raced."""
    home.directory.mkdir(parents=True, exist_ok=True)
    draft_directory = Path(tempfile.mkdtemp(prefix=".dagster_", dir=home.directory))
    try:
        (draft_directory / "dagster.yaml").write_text(INSTANCE_CONFIG)
        with dg.DagsterInstance.from_config(str(draft_directory)) as instance:
            _ = instance.run_storage, instance.event_log_storage, instance.schedule_storage  # created on first access
        shutil.copymode(home.directory, draft_directory)
        draft_directory.rename(home.dagster_directory)
    except OSError:
        if not home.dagster_directory.exists():
            raise
    finally:
        shutil.rmtree(draft_directory, ignore_errors=True)
