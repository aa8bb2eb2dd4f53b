"""Dagster's SQLite event log, with connections that stay open.

Dagster creates an engine and a connection for each event, so it compiles the statement and checkpoints the file every
time. A build logs over 400 events.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import sqlalchemy
from dagster import EventLogEntry
from dagster._core.storage.event_log.sqlite.sqlite_event_log import SqliteEventLogStorage
from dagster._core.storage.sqlite import SQLITE_BUSY_TIMEOUT_SECONDS


class PooledEventLogStorage(SqliteEventLogStorage):
    """Reads and writes the same files as `SqliteEventLogStorage`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._engines: dict[str, sqlalchemy.Engine] = {}
        super().__init__(*arguments, **options)

    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Any) -> Self:
        """Construct this class, where Dagster's method constructs its own."""
        return cls(inst_data=inst_data, **config_value)

    def store_event(self, event: EventLogEntry) -> None:
        """Store the event, and touch the run's file: the UI watches it, and the write went to its write-ahead log."""
        super().store_event(event)
        os.utime(self.path_for_shard(event.run_id))

    def dispose(self) -> None:
        """Close every connection."""
        for engine in self._engines.values():
            engine.dispose()
        super().dispose()

    @contextmanager
    def _connect(self, shard: str) -> Iterator[sqlalchemy.Connection]:
        if shard not in self._engines:
            with super()._connect(shard):  # creates the file and its tables
                pass
            engine = sqlalchemy.create_engine(
                self.conn_string_for_shard(shard), connect_args={"timeout": SQLITE_BUSY_TIMEOUT_SECONDS}
            )
            # With a write-ahead log this cannot corrupt the file. A power failure may lose the last events.
            sqlalchemy.event.listen(engine, "connect", lambda sqlite, _: sqlite.execute("PRAGMA synchronous = NORMAL"))
            self._engines[shard] = engine
        with self._db_lock, self._engines[shard].begin() as connection:
            yield connection
