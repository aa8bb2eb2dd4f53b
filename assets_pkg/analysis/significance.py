"""Permutation tests of the null hypothesis that the labels are unrelated to the adapters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.threads import split_range
from assets_pkg.analysis.congruence import Targets, compute_congruence
from assets_pkg.analysis.permutations import draw_permutations

PERMUTATION_COUNT = 1999
MAX_BATCH_ELEMENTS = 2**20
TIE_TOLERANCE = 1e-12
SIGNIFICANCE_LEVEL = 0.05
SPAN_RANK_TOLERANCE = 1e-6


class PermutationTestResult(NamedTuple):
    """The outcome of a one-sided permutation test of s statistics.

    Attributes:
        statistics: The values under the true labels, shape (s,).
        p_values: Shape (s,).
        null_means: The means under the permuted labels, shape (s,).
    """

    statistics: Array
    p_values: Array
    null_means: Array


@dataclass(frozen=True)
class AlignmentTestResult:
    """Whether markers of one factor are more similar than markers of different factors.

    Attributes:
        within_factors: The mean of keying_i · keying_j · cosine over pairs of markers of the same factor.
        between_factors: The same mean over pairs of markers of different factors.
        p_value: The p-value of `within_factors - between_factors`.
    """

    within_factors: float
    between_factors: float
    p_value: float


@dataclass(frozen=True)
class TargetRotationTestResult:
    """The fit of one target-rotated factor, which the rotation raises by construction.

    Attributes:
        factor: The factor's number in the target rotation, starting at 1.
        target: The labelled factor that it was rotated toward.
        congruence: Tucker's congruence of the two.
        chance_congruence: The mean congruence of the same fit to permuted labels.
        p_value: The p-value of `congruence`.
    """

    factor: int
    target: str
    congruence: float
    chance_congruence: float
    p_value: float


def run_congruence_test(pattern: Array, keys: Array, units: Array, seed: int) -> PermutationTestResult:
    """Test each target's largest absolute congruence with a factor. Every permutation selects its own best factor.

    Args:
        pattern: Loadings, shape (n, k).
        keys: The targets, shape (n, t). The result has one statistic for each.
        units: Each adapter's independent unit, shape (n,). Replicates are permuted together.
        seed: Seeds the permutations.
    """

    def compute_best_congruence(permuted_keys: Array) -> Array:
        return np.asarray(np.abs(compute_congruence(permuted_keys, pattern)).max(axis=-1))

    return _run_permutation_test(compute_best_congruence, keys, units, seed)


def run_span_test(pattern: Array, keys: Array, units: Array, seed: int) -> PermutationTestResult:
    """Test the congruence of each centred target with its projection on the span of the centred factors.

    This is the target's multiple correlation with the loadings. Unlike the congruence with one factor, it can reach 1
    for a one-pole target in a centred solution. It increases with k, so it must be read against the permutations.

    Args:
        pattern: Loadings, shape (n, k).
        keys: The targets, shape (n, t), none of them constant. The result has one statistic for each.
        units: Each adapter's independent unit, shape (n,). Replicates are permuted together.
        seed: Seeds the permutations.
    """
    left_vectors, singular_values, _ = np.linalg.svd(pattern - pattern.mean(axis=0), full_matrices=False)
    # Centring reduces the rank if a combination of the factors is constant.
    basis = left_vectors[:, singular_values > SPAN_RANK_TOLERANCE * np.linalg.norm(pattern)]

    def compute_span_congruence(permuted_keys: Array) -> Array:
        centred_keys = permuted_keys - permuted_keys.mean(axis=1, keepdims=True)
        return np.asarray(np.linalg.norm(compute_congruence(centred_keys, basis), axis=-1)).clip(max=1)

    return _run_permutation_test(compute_span_congruence, keys, units, seed)


def run_target_rotation_test(
    loadings: Array, targets: Targets, factor_targets: Sequence[str], units: Array, seed: int
) -> list[TargetRotationTestResult]:
    """Test each target-rotated factor against the same fit to permuted labels.

    The fitted factor is the target's projection on the span of the loadings, so no permutation needs a rotation.

    Args:
        loadings: Unrotated loadings, shape (n, k).
        targets: The targets of the rotation.
        factor_targets: The name of each factor's target, or "" if it has none.
        units: Each adapter's independent unit, shape (n,). Replicates are permuted together.
        seed: Seeds the permutations.
    """
    basis = np.linalg.qr(loadings).Q

    def compute_fitted_congruence(permuted_keys: Array) -> Array:
        return np.asarray(np.linalg.norm(compute_congruence(permuted_keys, basis), axis=-1)).clip(max=1)

    test = _run_permutation_test(compute_fitted_congruence, targets.keys, units, seed)
    rows = np.column_stack([test.statistics, test.null_means, test.p_values]).tolist()
    return [
        TargetRotationTestResult(factor, target, *rows[targets.factors.index(target)])
        for factor, target in enumerate(factor_targets, 1)
        if target
    ]


def run_alignment_test(cosines: Array, keys: Array, units: Array, seed: int) -> AlignmentTestResult | None:
    """Compare the keyed cosines within and between factors, permuting the labels among the markers.

    Args:
        cosines: Shape (n, n).
        keys: The targets without Eval, shape (n, t).
        units: Each adapter's independent unit, shape (n,). Replicates are permuted together.
        seed: Seeds the permutations.

    Returns:
        None if fewer than two factors have markers, or no factor has two.
    """
    marker_indices = np.flatnonzero(keys.any(axis=1))
    marker_keys = keys[marker_indices]
    off_diagonal_cosines = cosines[np.ix_(marker_indices, marker_indices)] - np.eye(len(marker_indices))
    if not all(_count_marker_pairs(marker_keys)):
        return None

    def compute_mean_cosines(permuted_keys: Array) -> Array:
        # Exchanging units of different sizes changes the number of markers of a factor.
        within_pair_counts, between_pair_counts = _count_marker_pairs(permuted_keys)
        sums_by_factor_pair = np.tensordot(permuted_keys, off_diagonal_cosines, (1, 0)) @ permuted_keys
        within_sums = np.trace(sums_by_factor_pair, axis1=1, axis2=2)
        within_means = within_sums / within_pair_counts
        between_means = (sums_by_factor_pair.sum(axis=(1, 2)) - within_sums) / between_pair_counts
        return np.column_stack([within_means, between_means, within_means - between_means])

    statistics, p_values, _ = _run_permutation_test(compute_mean_cosines, marker_keys, units[marker_indices], seed)
    return AlignmentTestResult(float(statistics[0]), float(statistics[1]), float(p_values[2]))


def _count_marker_pairs(keys: Array) -> tuple[Array, Array]:
    """Return the numbers of ordered pairs of markers within and between factors, for `keys` of shape (..., n, t)."""
    marker_counts = np.abs(keys).sum(axis=-2)
    total_counts = marker_counts.sum(axis=-1)
    squared_counts = (marker_counts**2).sum(axis=-1)
    return squared_counts - total_counts, total_counts**2 - squared_counts


def _run_permutation_test(
    compute_statistics: Callable[[Array], Array], keys: Array, units: Array, seed: int
) -> PermutationTestResult:
    """Permute the rows of `keys` (n, t). `compute_statistics` maps permuted keys (m, n, t) to statistics (m, s)."""
    permutations = draw_permutations(keys, units, PERMUTATION_COUNT, seed)
    [observed_statistics] = compute_statistics(keys[None])
    batches = split_range(PERMUTATION_COUNT, MAX_BATCH_ELEMENTS // keys.size)
    null_statistics = np.concatenate([compute_statistics(keys[permutations[batch]]) for batch in batches])
    return compare_with_permutations(observed_statistics, null_statistics)


def compare_with_permutations(observed_statistics: Array, null_statistics: Array) -> PermutationTestResult:
    """Test statistics of shape (s,) against their values under m permutations, shape (m, s). NaN counts as a tie."""
    exceedance_counts = (~(null_statistics < observed_statistics - TIE_TOLERANCE)).sum(axis=0)
    p_values = (1 + exceedance_counts) / (1 + len(null_statistics))
    return PermutationTestResult(observed_statistics, p_values, null_statistics.mean(axis=0))
