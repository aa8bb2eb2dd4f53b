"""Open an in-memory DuckDB connection, to which database files are attached."""

import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
from duckdb import DuckDBPyConnection as Connection

# DuckDB's client discards the exception of a signal handler, and raises a RuntimeError with this message.
INTERRUPT_MESSAGE = "Query interrupted"


@contextmanager
def open_connection() -> Iterator[Connection]:
    """Yield a new connection, within `convert_interrupts`."""
    # By default, a query that exceeds memory spills into the working directory. DuckDB creates and removes this one.
    spill_directory = str(Path(tempfile.gettempdir(), f"lora-atlas-{secrets.token_hex(8)}"))
    with (
        duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": spill_directory}) as connection,
        convert_interrupts(connection),
    ):
        connection.execute("SET enable_progress_bar = false")
        yield connection


@contextmanager
def convert_interrupts(connection: Connection) -> Iterator[None]:
    """Raise KeyboardInterrupt if a signal, such as Ctrl-C, stops a statement of `connection` within the block."""
    try:
        yield
    except RuntimeError as error:
        if str(error) != INTERRUPT_MESSAGE:
            raise
        connection.interrupt()  # closing would wait for the statement's other threads
        raise KeyboardInterrupt from None
