"""Mantel's test of whether two zoos have the same pattern of cosines."""

from typing import NamedTuple

import numpy as np

from assets_pkg._utils.arrays import Array, compute_pearson_r, get_off_diagonal
from assets_pkg.analysis.permutations import draw_permutations

PERMUTATION_COUNT = 1999
# A permutation costs O(n²), so a larger zoo is tested on a random sample of whole units.
MAX_TESTED_ADAPTERS = 400
RELATIVE_TIE_TOLERANCE = 1e-9


class MantelResult(NamedTuple):
    """The correlation of two symmetric matrices.

    Attributes:
        correlation: Pearson's r over the off-diagonal entries, or NaN if it is undefined.
        p_value: The share of permutations, the identity included, whose r is at least as large; NaN if undefined.
    """

    correlation: float
    p_value: float


def run_mantel_test(first: Array, second: Array, units: Array, seed: int = 0) -> MantelResult:
    """Correlate two symmetric (n, n) matrices, and permute the rows and columns of `second` in whole `units`, (n,)."""
    if len(first) <= 2:
        return MantelResult(np.nan, np.nan)
    correlation = compute_pearson_r(get_off_diagonal(first), get_off_diagonal(second))
    if np.isnan(correlation) or len(np.unique(units)) < 2:
        return MantelResult(correlation, np.nan)

    indices = _sample_units(units, seed)
    first = first[np.ix_(indices, indices)]
    second = second[np.ix_(indices, indices)]
    # A permutation preserves the mean and the variance of the entries, so the covariance orders the draws as r does.
    weights = np.triu(first - get_off_diagonal(first).mean(), 1)
    permutations = draw_permutations(np.arange(len(indices)), units[indices], PERMUTATION_COUNT, seed)
    null_covariances = np.array([np.vdot(weights, second[order].take(order, axis=1)) for order in permutations])
    threshold = np.vdot(weights, second) - RELATIVE_TIE_TOLERANCE * np.abs(weights * second).sum()
    return MantelResult(correlation, float(1 + (null_covariances >= threshold).sum()) / (1 + PERMUTATION_COUNT))


def _sample_units(units: Array, seed: int) -> Array:
    """Return the indices of the adapters of as many random units as MAX_TESTED_ADAPTERS allows, and at least two."""
    distinct_units, sizes = np.unique(units, return_counts=True)
    order = np.random.default_rng(seed).permutation(len(sizes))
    unit_count = max(2, int((sizes[order].cumsum() <= MAX_TESTED_ADAPTERS).sum()))
    return np.flatnonzero(np.isin(units, distinct_units[order[:unit_count]]))
