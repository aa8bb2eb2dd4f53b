"""Predict a variable of the adapters by ridge regression, with each independent unit held out in turn."""

import numpy as np

from assets_pkg._utils.arrays import Array

# Relative to the mean squared norm of the centred features. It is fixed, since tuning it would bias the score.
RIDGE_PENALTY = 0.1


def predict_held_out(features: Array, targets: Array, units: Array) -> Array:
    """Return each adapter's prediction by the regression, with an intercept, that is fitted to the other units.

    The residuals of a held-out unit are (I − H)⁻¹ times those of the full fit, for its block H of the hat matrix.

    Args:
        features: Shape (n, d).
        targets: Shape (n, t).
        units: Each adapter's unit, numbered from 0 without gaps, shape (n,). There must be at least two.

    Returns:
        Shape (n, t).
    """
    adapter_count, feature_count = features.shape
    features = features - features.mean(axis=0)
    covariance = features.T @ features
    penalty = RIDGE_PENALTY * np.trace(covariance) / adapter_count or 1.0
    root = np.linalg.cholesky(covariance + penalty * np.eye(feature_count))
    hat_root = np.column_stack([np.linalg.solve(root, features.T).T, np.full(adapter_count, adapter_count**-0.5)])
    residuals = targets - hat_root @ (hat_root.T @ targets)

    predictions = np.empty(targets.shape)
    indices_by_unit = np.argsort(units, kind="stable")
    sizes = np.bincount(units)[units[indices_by_unit]]
    for size in np.unique(sizes):
        members = indices_by_unit[sizes == size].reshape(-1, size)
        hat_blocks = hat_root[members] @ hat_root[members].mT
        predictions[members] = targets[members] - np.linalg.solve(np.eye(size) - hat_blocks, residuals[members])
    return predictions
