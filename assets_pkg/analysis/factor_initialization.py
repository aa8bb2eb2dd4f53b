"""Detect factors that separate the random initializations of lora_A."""

from dataclasses import dataclass

import numpy as np

from assets_pkg._utils.arrays import Array

CHANCE_QUANTILE = 0.99
MIN_EXCESS_SHARE = 0.2


@dataclass(frozen=True)
class FactorInitialization:
    """The effect of initialization on k factors.

    Attributes:
        initialization_share: The share of the variance of each factor's loadings between the groups, shape (k,).
        chance_share: Its expected value for random groups of the same sizes.
        tracks_initialization: Whether the share exceeds both CHANCE_QUANTILE of chance, and `chance_share` by
            MIN_EXCESS_SHARE of the remaining variance, shape (k,).
    """

    initialization_share: Array
    chance_share: float
    tracks_initialization: Array


def measure_factor_initialization(pattern: Array, groups: Array) -> FactorInitialization | None:
    """Run a one-way analysis of variance of each factor's loadings, over the adapters that share an initialization.

    Args:
        pattern: Loadings, shape (n, k).
        groups: Each adapter's initialization, shape (n,), or 0 where it is unknown.

    Returns:
        None unless at least two initializations have several adapters each.
    """
    is_shared = (groups > 0) & (np.bincount(groups)[groups] > 1)
    _, group_indices, group_sizes = np.unique(groups[is_shared], return_inverse=True, return_counts=True)
    group_count = len(group_sizes)
    if group_count < 2:
        return None
    from scipy.special import betaincinv

    loadings = pattern[is_shared] - pattern[is_shared].mean(axis=0)
    group_sums = np.zeros((group_count, pattern.shape[1]))
    np.add.at(group_sums, group_indices, loadings)
    total_squares = (loadings**2).sum(axis=0)
    shares = (group_sums**2 / group_sizes[:, None]).sum(axis=0) / np.where(total_squares > 0, total_squares, np.inf)

    # For normal loadings and random groups, the share has a beta distribution.
    chance_share = (group_count - 1) / (len(loadings) - 1)
    chance_limit = betaincinv((group_count - 1) / 2, (len(loadings) - group_count) / 2, CHANCE_QUANTILE)
    min_share = max(chance_limit, chance_share + MIN_EXCESS_SHARE * (1 - chance_share))
    return FactorInitialization(shares, chance_share, shares > min_share)
