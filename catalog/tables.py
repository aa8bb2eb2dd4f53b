"""Long-format tables, given as columns that broadcast against each other.

A matrix and its two axes make one table: `{"adapter": names[:, None], "factor": numbers, "loading": matrix}`.
"""

import glob
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from catalog.connections import convert_interrupts

if TYPE_CHECKING:
    import pandas as pd

# Without the option, a directory such as `seed=1` in the home's path would become a column.
PARQUET_SOURCE = "read_parquet(?, hive_partitioning = false)"

Columns = Mapping[str, Any]
# Several sets of the same columns are concatenated.
Table = Columns | Sequence[Columns]


def flatten_table(table: Table) -> dict[str, NDArray[Any]]:
    """Return one-dimensional columns of equal length, or {} if the table has no rows."""
    parts = [_broadcast_columns(part) for part in ([table] if isinstance(table, Mapping) else table)]
    columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} if parts else {}
    return columns if any(map(len, columns.values())) else {}


def write_parquet_files(directory: Path, tables: Mapping[str, Table]) -> list[Path]:
    """Write each table that has rows as `<name>.parquet`, and return the paths. NaN becomes NULL."""
    paths: list[Path] = []
    with _get_scratch_database().cursor() as connection, convert_interrupts(connection):
        for name, table in tables.items():
            if columns := flatten_table(table):
                paths.append(directory / f"{name}.parquet")
                connection.register("new_rows", columns)
                try:
                    connection.table("new_rows").write_parquet(str(paths[-1]))
                except duckdb.IOException as error:
                    raise OSError(str(error)) from None
    return paths


def read_parquet_file(path: Path) -> pd.DataFrame:
    """Read a table that `write_parquet_files` wrote."""
    with _get_scratch_database().cursor() as connection, convert_interrupts(connection):
        return connection.execute(f"FROM {PARQUET_SOURCE}", [escape_glob(path)]).df()


def escape_glob(path: Path) -> str:
    """DuckDB reads a file name as a glob, and a home's path may contain `[`, `*` or `?`."""
    return glob.escape(str(path))


@cache
def _get_scratch_database() -> duckdb.DuckDBPyConnection:
    """Return an empty in-memory database. Starting one takes longer than writing most tables."""
    return duckdb.connect(config={"autoinstall_known_extensions": False, "enable_external_file_cache": False})


def _broadcast_columns(columns: Columns) -> dict[str, NDArray[Any]]:
    arrays = (np.asarray(column) for column in columns.values())
    # DuckDB would convert NumPy's fixed-width strings to an ENUM, which is slow.
    broadcast = np.broadcast_arrays(*(array.astype(object) if array.dtype.kind == "U" else array for array in arrays))
    return {name: array.ravel() for name, array in zip(columns, broadcast, strict=True)}
