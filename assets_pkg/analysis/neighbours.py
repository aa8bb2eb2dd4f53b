"""Each adapter's nearest neighbours by uncentred cosine."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from assets_pkg._utils.arrays import Array, normalize_to_cosines
from assets_pkg.analysis.gram import Gram

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_NEIGHBOUR_COUNT = 10
# Cosines that differ only by float64 rounding are tied.
TIE_DECIMALS = 12


@dataclass(frozen=True)
class Neighbours:
    """The m nearest neighbours of n adapters.

    Attributes:
        names: The sorted names of the adapters with a non-zero update.
        indices: The neighbours as indices into `names`, nearest first and tied ones by name, shape (n, m).
        cosines: Their cosines, shape (n, m).
    """

    names: tuple[str, ...]
    indices: Array
    cosines: Array

    def to_columns(self) -> dict[str, Array]:
        """Return the columns adapter, rank, neighbour and cosine, each of shape (n·m,)."""
        names = np.array(self.names, object)
        neighbour_count = self.indices.shape[1]
        return {
            "adapter": names.repeat(neighbour_count),
            "rank": np.tile(np.arange(1, neighbour_count + 1), len(names)),
            "neighbour": names[self.indices.ravel()],
            "cosine": self.cosines.ravel(),
        }

    def to_frame(self) -> pd.DataFrame:
        """Return one row per adapter and neighbour, as in the view `neighbours`."""
        import pandas as pd

        return pd.DataFrame(self.to_columns())


def compute_sorted_cosines(gram: Gram) -> tuple[Gram, Array]:
    """Return the Gram of the n non-zero adapters and its (n, n) cosines, sorted by name so that ties are stable.

    Raises:
        NotApplicableError: If fewer than two adapters have a non-zero update.
    """
    gram = gram.drop_zero_adapters()
    gram = gram.select(np.argsort(gram.names))
    return gram, normalize_to_cosines(gram.matrix).clip(-1, 1).round(TIE_DECIMALS)


def find_neighbours(gram: Gram, neighbour_count: int = DEFAULT_NEIGHBOUR_COUNT) -> Neighbours:
    """Return the `neighbour_count` other adapters with the largest signed cosines, or all if there are fewer."""
    gram, cosines = compute_sorted_cosines(gram)
    np.fill_diagonal(cosines, -np.inf)
    indices = select_largest(cosines, min(neighbour_count, len(cosines) - 1))
    return Neighbours(gram.names, indices, np.take_along_axis(cosines, indices, axis=1))


def select_largest(values: Array, count: int) -> Array:
    """Return the (n, count) column indices of each row's largest values, in descending order and ties by index."""
    thresholds = np.partition(values, -count, axis=1)[:, -count]
    indices = np.empty((len(values), count), int)
    for row_indices, row, threshold in zip(indices, values, thresholds, strict=True):
        candidates = np.flatnonzero(row >= threshold)
        row_indices[:] = candidates[np.argsort(-row[candidates], kind="stable")[:count]]
    return indices
