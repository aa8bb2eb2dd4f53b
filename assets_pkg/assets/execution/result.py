"""What an asset's body returns, and helpers for its tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.checks import CheckResult
from catalog.tables import Columns, Table, flatten_table


@dataclass(frozen=True, kw_only=True)
class AssetResult[T]:
    """The output of a `build_*_result` function.

    Attributes:
        value: What downstream assets receive. Its class must be in `VALUE_TYPES`.
        tables: Rows for the catalogue, by table name.
        preview: The table whose first rows the Dagster UI shows.
        metrics: Numbers and booleans for the view `metrics` and the UI.
        work_counts: Metrics of the work done, which are 0 in a build that reuses the result.
        checks: The checks that ran. If a blocking one failed, the asset fails.
        skip_reason: Why the asset's other checks did not run.
        notes: Caveats to show on this asset and on all downstream of it.
        fingerprint: JSON values that identify the result, if its inputs' versions and settings do not.
        absent_reason: Why this zoo has no such result.
    """

    value: T | None = None
    tables: Mapping[str, Table] = field(default_factory=dict)
    preview: Table = ()
    metrics: Mapping[str, Any] = field(default_factory=dict)
    work_counts: Mapping[str, int] = field(default_factory=dict)
    checks: Sequence[CheckResult] = ()
    skip_reason: str | None = None
    notes: Sequence[str] = ()
    fingerprint: object = None
    absent_reason: str | None = None


def build_one_based_range(count: int) -> Array:
    """Return 1, 2, ..., `count`: the catalogue numbers factors, components and ranks from 1."""
    return np.arange(1, count + 1)


def reshape_to_column(labels: Sequence[str] | Array) -> Array:
    """Return `labels` with shape (n, 1), so that they broadcast along the rows of an (n, m) matrix."""
    return np.asarray(labels)[:, None]


def sort_descending(table: Table, column: str) -> Columns:
    """Return the rows of a non-empty table, with the largest value of `column` first."""
    columns = flatten_table(table)
    order = np.argsort(-columns[column], kind="stable")
    return {name: values[order] for name, values in columns.items()}
