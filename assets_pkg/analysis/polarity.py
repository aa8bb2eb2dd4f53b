"""The polarity tests: whether markers of equal keying align, and markers of opposite keying oppose each other."""

from typing import NamedTuple

import numpy as np

from assets_pkg._utils.arrays import Array, normalize_to_cosines
from assets_pkg.analysis.eigenpairs import compute_leading_eigenpairs
from assets_pkg.analysis.permutations import draw_stratified_permutations
from assets_pkg.analysis.retention import MIN_RESIDUAL_VARIANCE
from assets_pkg.analysis.significance import (
    PERMUTATION_COUNT,
    AlignmentTestResult,
    compare_with_permutations,
    run_alignment_test,
)


class PolarityTestResult(NamedTuple):
    """One statistic over pairs of markers, with its one-sided p-value.

    Attributes:
        variant: "raw", or "residual" for the cosines without their first principal component.
        statistic: "signed_difference" is the mean keyed cosine within factors minus that between them. "within_gap"
            and "between_gap" are the mean cosine of equal minus opposite keying, within and between factors.
        value: The statistic under the true labels.
        p_value: From permuting the labels or, for the gaps, the keying within each factor.
    """

    variant: str
    statistic: str
    value: float
    p_value: float


def run_polarity_tests(
    cosines: Array, keys: Array, units: Array, raw_alignment: AlignmentTestResult | None, seed: int
) -> list[PolarityTestResult]:
    """Return the statistics that the labels define, and none unless some factor has markers of both poles.

    Args:
        cosines: The uncentred cosines, shape (n, n).
        keys: The targets without Eval, shape (n, t).
        units: Each adapter's independent unit, shape (n,). Replicates are permuted together.
        raw_alignment: The result of `run_alignment_test` for the same arguments, which is one of the tests.
        seed: Seeds the permutations.
    """
    if not ((keys > 0).any(axis=0) & (keys < 0).any(axis=0)).any():
        return []
    marker_indices = np.flatnonzero(keys.any(axis=1))
    marker_keys, marker_units = keys[marker_indices], units[marker_indices]
    keying = marker_keys.sum(axis=1)
    factor_indices = np.abs(marker_keys).argmax(axis=1)
    permutations = draw_stratified_permutations(keying, marker_units, factor_indices, PERMUTATION_COUNT, seed)

    marker_cosines = cosines[np.ix_(marker_indices, marker_indices)]
    variants = {"raw": (marker_cosines, raw_alignment)}
    [eigenvalue], eigenvectors = compute_leading_eigenpairs(cosines, 1)
    residual = marker_cosines - eigenvalue * eigenvectors[marker_indices] * eigenvectors[marker_indices].T
    if np.diag(residual).min() > MIN_RESIDUAL_VARIANCE:
        residual = normalize_to_cosines(residual)
        variants["residual"] = (residual, run_alignment_test(residual, marker_keys, marker_units, seed))

    results = []
    for variant, (matrix, alignment) in variants.items():
        if alignment:
            difference = alignment.within_factors - alignment.between_factors
            results.append(PolarityTestResult(variant, "signed_difference", difference, alignment.p_value))
        gaps = _compute_gaps(matrix, factor_indices, np.vstack([keying, keying[permutations]]))
        test = compare_with_permutations(gaps[0], gaps[1:])
        for statistic, value, p_value in zip(("within_gap", "between_gap"), gaps[0], test.p_values, strict=True):
            if not np.isnan(value):
                results.append(PolarityTestResult(variant, statistic, float(value), float(p_value)))
    return results


def _compute_gaps(cosines: Array, factor_indices: Array, keyings: Array) -> Array:
    """Return the gaps within and between factors, shape (m, 2), for `keyings` of shape (m, n). NaN is undefined."""
    masks = [factor_indices == index for index in np.unique(factor_indices)]
    within_sums = np.sum([_sum_pairs(cosines[np.ix_(mask, mask)], keyings[:, mask]) for mask in masks], axis=0)
    sums = np.stack([within_sums, _sum_pairs(cosines, keyings) - within_sums], axis=-1)
    cosine_sums, pair_counts = sums
    equal_means, opposite_means = cosine_sums / np.where(pair_counts > 0, pair_counts, np.nan)
    return np.asarray(equal_means - opposite_means)


def _sum_pairs(cosines: Array, keyings: Array) -> Array:
    """Return the cosine sums and the counts, of ordered pairs of equal and of opposite keying: shape (2, 2, m)."""
    marker_count = len(cosines)
    totals = np.array([[cosines.sum()], [marker_count**2]]) - marker_count
    keyed_totals = np.array([((keyings @ cosines) * keyings).sum(axis=1), keyings.sum(axis=1) ** 2]) - marker_count
    return np.asarray(np.stack([totals + keyed_totals, totals - keyed_totals], axis=1) / 2)
