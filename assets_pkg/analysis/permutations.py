"""Permute labels without separating replicates, which are not independent."""

import numpy as np

from assets_pkg._utils.arrays import Array


def is_constant_within_units(labels: Array, units: Array) -> bool:
    """Return whether the rows of `labels`, shape (n, ...), are equal wherever those of `units`, shape (n,), are."""
    _, first_indices, unit_indices = np.unique(units, return_index=True, return_inverse=True)
    return np.array_equal(labels, labels[first_indices][unit_indices])


def draw_permutations(labels: Array, units: Array, permutation_count: int, seed: int) -> Array:
    """Return indices of shape (permutation_count, n), such that each `labels[row]` is a labelling under the null.

    Labels that every unit's replicates share are exchanged between whole units. Others are exchanged between units of
    equal size, and shuffled within each (Winkler et al., 2015).

    Args:
        labels: Shape (n, ...), without NaN.
        units: Each adapter's independent unit, shape (n,).
        permutation_count: The number of rows.
        seed: Seeds the permutations.
    """
    rng = np.random.default_rng(seed)
    _, first_indices, unit_indices, sizes = np.unique(units, return_index=True, return_inverse=True, return_counts=True)
    if is_constant_within_units(labels, units):
        return rng.permuted(np.tile(first_indices, (permutation_count, 1)), axis=1)[:, unit_indices]
    permutations = np.empty((permutation_count, len(units)), int)
    indices_by_unit = np.argsort(unit_indices, kind="stable")
    for size in np.unique(sizes):
        members = indices_by_unit[sizes[unit_indices[indices_by_unit]] == size].reshape(-1, size)
        unit_orders = rng.permuted(np.tile(np.arange(len(members)), (permutation_count, 1)), axis=1)
        permutations[:, members] = rng.permuted(members[unit_orders], axis=2)
    return permutations


def draw_stratified_permutations(
    labels: Array, units: Array, strata: Array, permutation_count: int, seed: int
) -> Array:
    """Like `draw_permutations`, but exchange labels only between adapters with equal `strata`, shape (n,)."""
    permutations = np.empty((permutation_count, len(units)), int)
    for offset, stratum in enumerate(np.unique(strata)):
        indices = np.flatnonzero(strata == stratum)
        permutations[:, indices] = indices[
            draw_permutations(labels[indices], units[indices], permutation_count, seed + offset)
        ]
    return permutations
