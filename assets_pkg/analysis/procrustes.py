"""Oblique rotations that regress a target on the loadings: promax, and rotation toward labelled targets."""

import numpy as np

from assets_pkg._utils.arrays import Array, divide_by_norms
from assets_pkg.analysis.rotation import RotationResult

PROMAX_POWER = 4
# Unit vectors with a smaller singular value are nearly dependent, and would give factors that correlate at almost ±1.
MIN_SINGULAR_VALUE = 0.1
NO_TARGET = -1


def rotate_promax(varimax: RotationResult, *, kaiser: bool) -> RotationResult:
    """Rotate toward the varimax loadings raised to PROMAX_POWER with their signs (Hendrickson and White 1964).

    Args:
        varimax: The varimax rotation.
        kaiser: Fit on rows scaled to unit norm.
    """
    loadings = varimax.pattern
    if kaiser:
        loadings = loadings / np.linalg.norm(loadings, axis=1, keepdims=True).clip(min=1e-12)
    coefficients = np.linalg.lstsq(loadings, np.sign(loadings) * np.abs(loadings) ** PROMAX_POWER)[0]
    return _transform_loadings(varimax.pattern, coefficients)


def rotate_to_targets(loadings: Array, keys: Array, *, is_centred: bool) -> tuple[RotationResult, Array]:
    """Give each target the factor with the largest possible congruence: its projection on the span of the loadings.

    Targets are taken by descending congruence, up to k, and without any that nearly depends on those before it, as the
    last of several centred groups does. The remaining factors are uncorrelated with all others.

    Args:
        loadings: Unrotated loadings, shape (n, k).
        keys: The targets, shape (n, t).
        is_centred: Whether the loadings are of centred cosines, in which only the centred targets can be told apart.

    Returns:
        The rotation, and each factor's column of `keys`, or NO_TARGET; shape (k,).
    """
    factor_count = loadings.shape[1]
    coefficients = np.linalg.lstsq(loadings, keys)[0]
    projections = loadings @ coefficients
    congruences = np.linalg.norm(projections, axis=0) / np.linalg.norm(keys, axis=0).clip(min=1)
    contrasts = keys - keys.mean(axis=0) if is_centred else keys
    target_indices: list[int] = []
    for index in np.argsort(-congruences.round(9), kind="stable"):
        if len(target_indices) == factor_count or congruences[index] < 1e-6:
            break
        candidates = [*target_indices, int(index)]
        if all(_are_columns_independent(matrix[:, candidates]) for matrix in (coefficients, projections, contrasts)):
            target_indices = candidates

    complement = np.linalg.qr(coefficients[:, target_indices], mode="complete").Q[:, len(target_indices) :]
    # Any basis of the complement fits equally well; its principal axes are unique.
    remainder = loadings @ complement
    complement = complement @ np.linalg.eigh(remainder.T @ remainder).eigenvectors
    rotation = _transform_loadings(loadings, np.column_stack([coefficients[:, target_indices], complement]))
    return rotation, np.array(target_indices + [NO_TARGET] * complement.shape[1])


def _are_columns_independent(matrix: Array) -> bool:
    return bool(np.linalg.svdvals(matrix / np.linalg.norm(matrix, axis=0).clip(min=1e-12))[-1] >= MIN_SINGULAR_VALUE)


def _transform_loadings(loadings: Array, coefficients: Array) -> RotationResult:
    """Multiply orthogonal `loadings` by (k, k) `coefficients`, with columns scaled so that Φ has a unit diagonal."""
    inverse = np.linalg.inv(coefficients)
    scales = np.linalg.norm(inverse, axis=1)
    return RotationResult(loadings @ coefficients * scales, divide_by_norms(inverse @ inverse.T, scales, scales))
