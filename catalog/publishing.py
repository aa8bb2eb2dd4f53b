"""Read and update the catalogue, so that readers never block a writer and a crash never corrupts it.

DuckDB cannot write a file that another process has open. A writer therefore takes the home's lock, edits a copy of a
private master (the draft), and renames the draft over the master. Users read a snapshot of the master through the
symbolic link `catalog.duckdb`. Each snapshot has a new name, because a process that has a path open would be served
the old data under that path.
"""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection as Connection

from catalog import CatalogError, QueryError, schema, snapshots
from catalog.connections import open_connection

READ_OPTIONS = "READ_ONLY"
WRITE_OPTIONS = "STORAGE_VERSION 'v1.0.0'"  # readable by DuckDB 1.x clients

logger = logging.getLogger("lora_atlas")


class Catalog:
    """The catalogue files of one home.

    Attributes:
        link_path: `catalog.duckdb`, a relative symbolic link to the latest snapshot.
        store_directory: The directory of the master, the snapshots and the lock.
        master_path: The database that lora-atlas reads. Users never open it.
    """

    def __init__(self, home_directory: Path) -> None:
        self.link_path = home_directory / "catalog.duckdb"
        self.store_directory = home_directory / "store"
        self.master_path = self.store_directory / "master.duckdb"
        self._lock_path = self.store_directory / "lock"
        self._draft_directory = self.store_directory / "drafts"
        self._staged_link_path = self._draft_directory / "link"

    @contextmanager
    def open_reader(self) -> Iterator[Connection]:
        """Yield a read-only connection to the master. Nothing in the home is written.

        If the master is missing or its schema is out of date, the connection is to a migrated temporary copy.

        Raises:
            QueryError: If there is no catalogue.
            CatalogError: If it is damaged or has a newer format.
        """
        if not self.exists():
            raise QueryError(
                f"{self.link_path} does not exist yet. Run `lora-atlas build SOURCE` or `lora-atlas demo`."
            )
        if self.master_path.exists():
            with self._connect(self.master_path, READ_OPTIONS) as connection:
                if schema.is_schema_current(connection):
                    yield connection
                    return
        with tempfile.TemporaryDirectory(prefix="lora-atlas-") as directory:
            copy_path = self._copy_database(Path(directory))
            with self._connect(copy_path, WRITE_OPTIONS) as connection:
                schema.upgrade_schema(connection)
            with self._connect(copy_path, READ_OPTIONS) as connection:
                yield connection

    @contextmanager
    def open_draft(self, *, compact: bool = False) -> Iterator[Connection]:
        """Lock the home and yield a connection to a draft, which is published atomically unless the block raises.

        The lock is not re-entrant: a nested call deadlocks.

        Args:
            compact: Rewrite the database before publishing it, which frees the space of deleted rows.

        Raises:
            CatalogError: If the master is damaged or has a newer format, or a write fails.
        """
        from filelock import FileLock

        self.store_directory.mkdir(parents=True, exist_ok=True)
        if self.is_locked():
            logger.info("Waiting for another build of this home to finish.")
        with FileLock(self._lock_path):
            shutil.rmtree(self._draft_directory, ignore_errors=True)
            try:
                self._draft_directory.mkdir()
                draft_path = self._copy_database(self._draft_directory)
                with self._connect(draft_path, WRITE_OPTIONS) as connection:
                    schema.upgrade_schema(connection)
                    yield connection
                    # Closing the connection also checkpoints, but suppresses errors such as a full disk.
                    connection.execute("CHECKPOINT atlas")
                    if compact:
                        draft_path = self._compact_draft(connection)
                self._publish(draft_path)
            except (OSError, duckdb.IOException, duckdb.FatalException, duckdb.TransactionException) as error:
                raise CatalogError(
                    f"{self.link_path} could not be updated: {error}\nEarlier builds are intact. "
                    "If the disk is full, free some space and run again."
                ) from None
            finally:
                shutil.rmtree(self._draft_directory, ignore_errors=True)

    def exists(self) -> bool:
        """Return whether the catalogue has ever been published."""
        return self.master_path.exists() or self.link_path.exists()

    def validate_format(self) -> None:
        """Raise CatalogError if the master exists, and is damaged or has a newer format. Nothing is written."""
        if self.master_path.exists():
            with self._connect(self.master_path, READ_OPTIONS) as connection:
                schema.is_schema_current(connection)

    def is_locked(self) -> bool:
        """Return whether a draft is open, in this process or another."""
        from filelock import FileLock, Timeout

        try:
            with FileLock(self._lock_path, blocking=False):
                return False
        except Timeout:
            return True

    @contextmanager
    def _connect(self, path: Path, options: str) -> Iterator[Connection]:
        with open_connection() as connection:
            try:
                _attach_database(connection, path, "atlas", options)
            except (duckdb.IOException, duckdb.SerializationException) as error:
                if not self.exists():
                    raise
                if not self.master_path.exists():
                    raise CatalogError(
                        f"{self.link_path} cannot be opened: {error}\n"
                        "If it is damaged, move it away: the next build starts a new history."
                    ) from None
                raise CatalogError(
                    f"{self.master_path} cannot be opened: {error}\n"
                    f"If it is damaged, delete it: the next build restores it from {self.link_path}."
                ) from None
            connection.execute("USE atlas")
            yield connection

    def _copy_database(self, directory: Path) -> Path:
        """Copy the master, or else the published snapshot. With neither, the returned path does not exist."""
        draft_path = directory / "draft.duckdb"
        source_path = self.master_path if self.master_path.exists() else self.link_path
        if source_path.exists():
            shutil.copyfile(source_path, draft_path)
        return draft_path

    def _compact_draft(self, connection: Connection) -> Path:
        compact_path = self._draft_directory / "compact.duckdb"
        _attach_database(connection, compact_path, "compact", WRITE_OPTIONS)
        connection.execute("COPY FROM DATABASE atlas TO compact; CHECKPOINT compact")
        return compact_path

    def _publish(self, draft_path: Path) -> None:
        snapshot = self._create_snapshot(draft_path)
        self._staged_link_path.symlink_to(snapshot.path.relative_to(self.link_path.parent))
        self._replace_master(draft_path)
        snapshots.preserve_link_contents(self.link_path, self.store_directory, snapshot.timestamp_ns - 1)
        self._replace_link()
        snapshots.remove_old_snapshots(self.link_path, self.master_path)

    def _create_snapshot(self, draft_path: Path) -> snapshots.Snapshot:
        """Copy the draft into the store under a name that sorts last, and flush both files to disk."""
        # The clock may have been set back. The timestamp before this one is left free for an edited link file.
        minimum_timestamps = (item.timestamp_ns + 2 for item in snapshots.list_snapshots(self.store_directory))
        snapshot = snapshots.Snapshot.create_name(
            self.store_directory,
            max([time.time_ns(), *minimum_timestamps]),
            snapshots.compute_header_digest(draft_path),
        )
        temporary_path = self._draft_directory / "snapshot"
        shutil.copyfile(draft_path, temporary_path)
        for path in (draft_path, temporary_path):
            with open(path, "rb") as stream:
                os.fsync(stream.fileno())
        temporary_path.rename(snapshot.path)
        return snapshot

    def _replace_master(self, draft_path: Path) -> None:
        """Commit the draft. A crash before this rename loses the draft, and a crash after it leaves a stale link."""
        draft_path.replace(self.master_path)

    def _replace_link(self) -> None:
        self._staged_link_path.replace(self.link_path)


def is_catalog_file(path: Path) -> bool:
    """Return whether `path` is a database that lora-atlas published, in any format. Nothing is written."""
    try:
        with open_connection() as connection:
            _attach_database(connection, path, "atlas", f"TYPE duckdb, {READ_OPTIONS}")
            connection.execute("SELECT format_version, views_hash FROM atlas.store.format")
    except duckdb.Error:
        return False
    return True


def _attach_database(connection: Connection, path: Path, alias: str, options: str) -> None:
    connection.execute(f"ATTACH {schema.quote_literal(str(path))} AS {alias} ({options})")
