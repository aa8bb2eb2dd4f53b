"""Estimate the effective number of observations from random halves of the modules."""

import numpy as np

from assets_pkg._utils.arrays import Array, double_centre, get_off_diagonal, normalize_to_cosines

SPLIT_COUNT = 20


def estimate_effective_n(unit_grams: Array, seed: int) -> float:
    """Return 4 divided by the variance of the difference between the centred cosines of two random halves.

    Args:
        unit_grams: The Gram of each module, shape (units, n, n).
        seed: Seeds the SPLIT_COUNT splits that the variance is averaged over.
    """
    rng = np.random.default_rng(seed)
    unit_count = len(unit_grams)
    total_gram = unit_grams.sum(axis=0, dtype=np.float64)
    # The standard error of a cosine r is proportional to 1 − r², as in Fisher's z. Without this scale, strong factors
    # would inflate N.
    error_scales = (1 - _compute_pair_cosines(total_gram) ** 2).clip(min=0.01)
    variances = []
    for _ in range(SPLIT_COUNT):
        half_weights = (rng.permutation(unit_count) < unit_count // 2).astype(unit_grams.dtype)
        half_gram = np.tensordot(half_weights, unit_grams, 1)
        differences = _compute_pair_cosines(half_gram) - _compute_pair_cosines(total_gram - half_gram)
        variances.append((differences / error_scales).var())
    return 4 / max(float(np.mean(variances)), 1e-12)


def _compute_pair_cosines(gram_matrix: Array) -> Array:
    return get_off_diagonal(normalize_to_cosines(double_centre(gram_matrix)))
