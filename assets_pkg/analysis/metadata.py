"""What is known about each adapter besides its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from assets_pkg._utils.arrays import Array


@dataclass(frozen=True)
class MetadataColumn:
    """One variable of n adapters.

    Attributes:
        name: The column's name.
        values: Each adapter's value as text, or "" if it is missing.
        numbers: The values with NaN where missing, shape (n,), if the column is a quantity. None for categories.
        is_from_labels: False for the rank, the scale and the initialization, which come from the adapters' files.
    """

    name: str
    values: tuple[str, ...]
    numbers: Array | None = None
    is_from_labels: bool = True

    @property
    def groups(self) -> list[str]:
        """The distinct values, in order of first appearance."""
        return [value for value in dict.fromkeys(self.values) if value]

    def select(self, indices: Sequence[int]) -> Self:
        """Return the values at `indices`, in that order. The index -1 gives a missing value."""
        values = (*self.values, "")
        return replace(
            self,
            values=tuple(values[index] for index in indices),
            numbers=None if self.numbers is None else np.append(self.numbers, np.nan)[list(indices)],
        )


@dataclass(frozen=True)
class AdapterMetadata:
    """The metadata of n adapters.

    Attributes:
        names: The adapter names.
        columns: The variables.
        units: The name of each adapter's independent unit. Replicates, such as the seeds of one run, share one.
        keyed_columns: The names of the factor column and the keying column, if some marker is keyed negatively.
    """

    names: tuple[str, ...]
    columns: tuple[MetadataColumn, ...]
    units: tuple[str, ...]
    keyed_columns: tuple[str, ...] = ()

    @property
    def unit_indices(self) -> Array:
        """Each adapter's unit, numbered from 0 in order of first appearance, shape (n,)."""
        index_by_unit = {unit: index for index, unit in enumerate(dict.fromkeys(self.units))}
        return np.array([index_by_unit[unit] for unit in self.units])

    def select_by_name(self, names: Sequence[str]) -> Self:
        """Return the metadata of the adapters called `names`, in that order."""
        index_by_name = {name: index for index, name in enumerate(self.names)}
        indices = [index_by_name[name] for name in names]
        columns = tuple(column.select(indices) for column in self.columns)
        return replace(self, names=tuple(names), columns=columns, units=tuple(self.units[index] for index in indices))
