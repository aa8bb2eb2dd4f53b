"""The part of the off-diagonal cosines that a factor model does not explain."""

from dataclasses import dataclass

import numpy as np

from assets_pkg._utils.arrays import Array

MAX_PAIR_COUNT = 50


@dataclass(frozen=True)
class Residuals:
    """The size of R − LΦLᵀ off the diagonal, and its p <= MAX_PAIR_COUNT largest entries by descending magnitude.

    Attributes:
        rmsr: The root mean square over all pairs.
        pair_indices: The two adapters of each pair, the lower index first, shape (p, 2).
        cosines: The entries of R, shape (p,).
        values: The residuals, shape (p,).
    """

    rmsr: float
    pair_indices: Array
    cosines: Array
    values: Array


def compute_residuals(cosines: Array, loadings: Array) -> Residuals:
    """Compare `cosines`, shape (n, n), with those that the unrotated `loadings`, shape (n, k), imply."""
    rows, columns = np.triu_indices(len(cosines), 1)
    values = (cosines - loadings @ loadings.T)[rows, columns]
    sort_keys = -np.abs(values)
    pair_count = min(MAX_PAIR_COUNT, len(values))
    largest = np.sort(np.argpartition(sort_keys, pair_count - 1)[:pair_count])
    largest = largest[np.argsort(sort_keys[largest], kind="stable")]
    return Residuals(
        rmsr=float(np.sqrt(values @ values / len(values))),
        pair_indices=np.column_stack([rows[largest], columns[largest]]),
        cosines=cosines[rows[largest], columns[largest]],
        values=values[largest],
    )
