"""Rules for the number of factors that need no number of observations: Kaiser's, and Velicer's MAP."""

from dataclasses import dataclass

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.analysis.cosines import CosineMatrix
from assets_pkg.analysis.eigenpairs import compute_leading_eigenpairs

MAP_MIN_SEARCH_COUNT = 20
MAP_MAX_SEARCH_COUNT = 100
# The search continues until this many further components have not lowered the minimum.
MAP_LOOKAHEAD_COUNT = 10
MIN_RESIDUAL_VARIANCE = 1e-9


@dataclass(frozen=True)
class RetentionCounts:
    """The number of factors of one cosine matrix that each rule retains.

    Attributes:
        parallel: The leading eigenvalues that exceed those of noise, at an assumed number of observations.
        kaiser: The eigenvalues above 1.
        map: Velicer's minimum average partial, from 1 to MAP_MAX_SEARCH_COUNT. None if the rank is below 3.
    """

    parallel: int
    kaiser: int
    map: int | None


def collect_retention_counts(cosines: CosineMatrix, parallel_count: int) -> RetentionCounts:
    """Return the counts of Kaiser's rule and MAP for `cosines`, beside the `parallel_count` of parallel analysis."""
    map_values = compute_map_values(cosines)
    map_count = int(map_values.argmin()) + 1 if len(map_values) else None
    return RetentionCounts(parallel_count, count_kaiser_factors(cosines), map_count)


def count_kaiser_factors(cosines: CosineMatrix) -> int:
    """Return the number of eigenvalues that exceed 1 by more than rounding error."""
    return int((cosines.eigenvalues > 1 + 1e-9).sum())


def compute_map_values(cosines: CosineMatrix) -> Array:
    """Return the mean squared partial correlation after removing 1, 2, ..., m principal components, shape (m,).

    Each component costs O(n²). m is at most the rank minus 2, since a residual of rank 1 has only correlations of ±1.
    """
    max_count = min(MAP_MAX_SEARCH_COUNT, cosines.rank - 2)
    if max_count < 1:
        return np.empty(0)
    eigenvalues, eigenvectors = compute_leading_eigenpairs(cosines.matrix, max_count)
    residual = cosines.matrix.copy()
    values: list[float] = []
    for eigenvalue, eigenvector in zip(eigenvalues, eigenvectors.T, strict=True):
        residual -= np.outer(eigenvalue * eigenvector, eigenvector)
        # An adapter that the components explain entirely has no partial correlation.
        is_defined = np.diag(residual) > MIN_RESIDUAL_VARIANCE
        defined_count = int(is_defined.sum())
        if defined_count < 2:
            break
        weights = 1 / np.where(is_defined, np.diag(residual), np.inf)
        squared_sum = weights @ np.einsum("ij,ij,j->i", residual, residual, weights)
        values.append((squared_sum - defined_count) / (defined_count * (defined_count - 1)))
        if len(values) >= max(MAP_MIN_SEARCH_COUNT, int(np.argmin(values)) + 1 + MAP_LOOKAHEAD_COUNT):
            break
    return np.array(values)
