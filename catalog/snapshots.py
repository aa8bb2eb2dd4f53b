"""The published copies of the catalogue. Old ones are deleted, unless a user wrote to one or still may.

A snapshot is named `snapshot_<timestamp>_<digest>.duckdb`. The digest is of the file's headers as published: every
checkpoint rewrites one of them, and copying the file does not. Snapshots of format 1 have no digest.
"""

import fcntl
import logging
import re
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Self

import duckdb

from catalog.connections import open_connection
from catalog.schema import quote_literal

KEPT_SNAPSHOT_COUNT = 2
HEADER_BYTES = 3 * 4096  # the main header and the two alternating database headers
NAME_PATTERN = re.compile(r"snapshot_(\d+)(?:_(\w+))?\.duckdb")
# In place of the digest, for a file that was already edited when it was moved into the store.
EDITED_DIGEST = "edited"
OBJECT_NAMES_QUERY = """
    SELECT schema_name, table_name FROM duckdb_tables() WHERE database_name = $1
    UNION SELECT schema_name, view_name FROM duckdb_views() WHERE database_name = $1 AND NOT internal
    UNION SELECT schema_name, function_name FROM duckdb_functions() WHERE database_name = $1 AND NOT internal
"""

logger = logging.getLogger("lora_atlas")


@dataclass(frozen=True, order=True)
class Snapshot:
    """One snapshot file. Instances sort from oldest to newest."""

    timestamp_ns: int
    digest: str
    path: Path

    @classmethod
    def create_name(cls, directory: Path, timestamp_ns: int, digest: str) -> Self:
        """Return the snapshot with these fields in `directory`. No file is written."""
        return cls(timestamp_ns, digest, directory / f"snapshot_{timestamp_ns}_{digest}.duckdb")

    @property
    def open_marker_path(self) -> Path:
        """Exists if a client had the snapshot open for writing at the last publication."""
        return self.path.with_suffix(".open")

    @property
    def kept_marker_path(self) -> Path:
        """Exists once the user has been told that the snapshot is kept."""
        return self.path.with_suffix(".kept")


def list_snapshots(directory: Path) -> list[Snapshot]:
    """Return the snapshots in `directory`, oldest first."""
    matches = (NAME_PATTERN.fullmatch(path.name) for path in directory.glob("snapshot_*.duckdb"))
    return sorted(Snapshot(int(match[1]), match[2] or "", directory / match[0]) for match in matches if match)


def compute_header_digest(path: Path) -> str:
    """Return a hash that changes whenever DuckDB writes to the database file at `path`."""
    with path.open("rb") as stream:
        return sha256(stream.read(HEADER_BYTES)).hexdigest()[:16]


def preserve_link_contents(link_path: Path, store_directory: Path, timestamp_ns: int) -> None:
    """Move into the store whatever a user wrote at `link_path`, which is about to be replaced.

    Args:
        link_path: `catalog.duckdb`. It is a regular file after a copy that follows links, such as zip and unzip.
        store_directory: The directory of the snapshots.
        timestamp_ns: An unused timestamp, earlier than that of the snapshot being published.
    """
    snapshots = list_snapshots(store_directory)
    # DuckDB 1.x writes its log beside the link, and later versions beside the target.
    wal_path = _get_wal_path(link_path)
    if link_path.is_symlink():
        linked = [snapshot for snapshot in snapshots if snapshot.path.name == link_path.readlink().name]
    elif link_path.is_file():
        digest = compute_header_digest(link_path)
        is_published = any(digest == (item.digest or compute_header_digest(item.path)) for item in snapshots)
        if is_published and not wal_path.exists() and not _is_open_for_writing(link_path):
            return
        linked = [Snapshot.create_name(store_directory, timestamp_ns, digest if is_published else EDITED_DIGEST)]
        link_path.rename(linked[0].path)
    else:
        linked = []
    # The log's writer opened the current file, unless it had been open since before the last publication.
    candidates = [snapshot for snapshot in snapshots if snapshot.open_marker_path.exists()] or linked
    if wal_path.exists() and candidates:
        if open_snapshots := [snapshot for snapshot in (*candidates, *linked) if _is_open_for_writing(snapshot.path)]:
            _keep_snapshot(open_snapshots[0], link_path)
        else:  # the client was killed, and its log would be replayed on the wrong file
            wal_path.replace(_get_wal_path(candidates[-1].path))


def remove_old_snapshots(link_path: Path, master_path: Path) -> None:
    """Delete the snapshots beyond KEPT_SNAPSHOT_COUNT that are neither edited nor open for writing."""
    snapshots = list_snapshots(master_path.parent)
    for snapshot in snapshots[:-1]:
        is_open = _is_open_for_writing(snapshot.path)
        if is_open:
            snapshot.open_marker_path.touch()
        else:
            snapshot.open_marker_path.unlink(missing_ok=True)
        if snapshot.kept_marker_path.exists():
            continue
        if _is_edited(snapshot, master_path):
            _keep_snapshot(snapshot, link_path)
        elif not is_open and snapshot not in snapshots[-KEPT_SNAPSHOT_COUNT:]:
            snapshot.path.unlink()


def _keep_snapshot(snapshot: Snapshot, link_path: Path) -> None:
    if not snapshot.kept_marker_path.exists():
        logger.warning(
            "%s was written to by another program, and is now replaced. The edited file is kept as %s. "
            "ATTACH it to copy your tables into a database of your own, and then delete it.",
            link_path,
            snapshot.path,
        )
        snapshot.kept_marker_path.touch()


def _is_edited(snapshot: Snapshot, master_path: Path) -> bool:
    if _get_wal_path(snapshot.path).exists():
        return True
    if snapshot.digest:
        return snapshot.digest != compute_header_digest(snapshot.path)
    # Format 1 published each snapshot with this mtime, which a write changes, but so does a copy.
    if snapshot.path.stat().st_mtime == snapshot.timestamp_ns // 10**9 - 1:
        return False
    return _has_additional_objects(snapshot.path, master_path)


def _has_additional_objects(path: Path, master_path: Path) -> bool:
    """Return whether `path` has a table, view or macro that the master lacks, or cannot be opened to find out."""
    names_by_alias = {}
    try:
        with open_connection() as connection:
            for alias, database_path in (("snapshot", path), ("master", master_path)):
                connection.execute(f"ATTACH {quote_literal(str(database_path))} AS {alias} (READ_ONLY)")
                names_by_alias[alias] = set(connection.execute(OBJECT_NAMES_QUERY, [alias]).fetchall())
    except duckdb.Error:
        return True
    return not names_by_alias["snapshot"] <= names_by_alias["master"]


def _is_open_for_writing(path: Path) -> bool:
    """Return whether another process holds DuckDB's write lock on `path`."""
    with path.open("rb") as stream:
        try:
            fcntl.lockf(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError, PermissionError:
            return True
    return False


def _get_wal_path(database_path: Path) -> Path:
    return database_path.with_name(f"{database_path.name}.wal")
