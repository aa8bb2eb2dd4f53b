"""The journal of a run in progress. It outlives a kill, so the next run can record what this one finished."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from filelock import BaseFileLock, FileLock

from catalog.files import write_atomic


@dataclass(frozen=True)
class JournalEntry:
    """One asset that the run finished, or that failed a blocking check."""

    asset: str
    key: str  # of its artifact
    reused: bool
    seconds: float


@dataclass
class Journal:
    """The columns of the run's row in `builds`, and its entries."""

    dagster_run_id: str
    started_at: str  # ISO 8601, in UTC
    started_by: str
    engine: str
    release: str
    settings: str  # JSON
    entries: list[JournalEntry] = field(default_factory=list)


def get_journal_path(directory: Path, journal: Journal) -> Path:
    """Return the journal's file. The names sort by start time."""
    return directory / f"running_{journal.started_at.replace(':', '')}.json"


def write_journal(directory: Path, journal: Journal) -> None:
    """Write the journal atomically."""
    write_atomic(get_journal_path(directory, journal), json.dumps(msgspec.to_builtins(journal)).encode())


def list_journal_paths(directory: Path) -> list[Path]:
    """Return the files of the journals in `directory`, oldest first."""
    return sorted(directory.glob("running_*.json"))


def read_journals(directory: Path) -> list[Journal]:
    """Return the journals in `directory`, oldest first, and delete any that cannot be parsed."""
    journals = []
    for path in list_journal_paths(directory):
        try:
            journals.append(msgspec.convert(json.loads(path.read_bytes()), Journal))
        except ValueError:
            path.unlink()
    return journals


def create_run_lock(directory: Path) -> BaseFileLock:
    """Return the lock that a run holds from start to end. It guards the journals, the artifacts and the cache."""
    return FileLock(directory / "run.lock")
