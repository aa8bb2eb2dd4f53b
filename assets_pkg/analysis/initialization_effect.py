"""Measure how far the random initialization of lora_A, rather than training, determines the Frobenius cosines."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from assets_pkg._utils.arrays import Array, double_centre, normalize_to_cosines

# Below this share of adapters outside the largest group, the others are outliers on a map that is otherwise valid.
MIN_MINORITY_SHARE = 0.1
MAX_DOMINATED_RATIO = 0.5
MIN_OUTPUT_EXCESS = 0.05


@dataclass(frozen=True)
class InitializationEffect:
    """Statistics of the Frobenius Gram of adapters from several initializations.

    Attributes:
        group_count: The number of initializations.
        within_cosine: The mean absolute cosine of two adapters of one initialization; None if no two share one.
        between_cosine: The same for two adapters of different initializations.
        variance_share: The share of the variance between adapters that lies between the groups' means.
        chance_share: The expected `variance_share` of random groups of the same sizes.
        nearest_between: The median, over adapters, of the largest absolute cosine with another initialization.
        nearest_reference: The same median where initialization has no effect: within the groups or, if most adapters
            have their own initialization, under the `output` metric and in excess of chance.
        is_reference_output: Whether `nearest_reference` is from the `output` metric.
        dominates: Whether initialization hides most of the similarity of a substantial share of the adapters.
    """

    group_count: int
    within_cosine: float | None
    between_cosine: float
    variance_share: float
    chance_share: float
    nearest_between: float
    nearest_reference: float
    is_reference_output: bool
    dominates: bool


def measure_initialization_effect(
    gram: Array, groups: Array, compute_output_cosines: Callable[[], tuple[Array, Array]] | None
) -> InitializationEffect | None:
    """Compare the cosines between initializations with those that initialization does not affect.

    Args:
        gram: The Frobenius Gram of n non-zero updates, shape (n, n).
        groups: Each adapter's initialization, shape (n,), with at least two distinct values.
        compute_output_cosines: Returns the cosines under the `output` metric, and their expected values for unrelated
            updates, both (n, n). It is called only if most adapters have their own initialization.

    Returns:
        None if `compute_output_cosines` is needed and is None.
    """
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    adapter_count = len(groups)
    magnitudes = np.abs(normalize_to_cosines(gram))
    is_between = group_indices[:, None] != group_indices
    is_within = ~is_between & ~np.eye(adapter_count, dtype=bool)
    has_partner = is_within.any(axis=1)

    nearest_between = float(np.median((magnitudes * is_between).max(axis=1)))
    is_reference_output = bool(has_partner.mean() <= 0.5)
    if is_reference_output:
        if compute_output_cosines is None:
            return None
        output_cosines, chance_cosines = compute_output_cosines()
        nearest_reference = float(np.median(((output_cosines - chance_cosines) * is_between).max(axis=1)))
        # The largest of many noisy cosines also exceeds their expected value.
        is_reference_real = nearest_reference > max(MIN_OUTPUT_EXCESS, chance_cosines[is_between].mean())
    else:
        nearest_reference = float(np.median((magnitudes * is_within).max(axis=1)[has_partner]))
        is_reference_real = True
    minority_share = (adapter_count - group_sizes.max()) / adapter_count
    is_hidden = is_reference_real and nearest_between < MAX_DOMINATED_RATIO * nearest_reference

    centred_gram = double_centre(gram)
    between_variance = ((centred_gram * ~is_between).sum(axis=1) / group_sizes[group_indices]).sum()
    return InitializationEffect(
        group_count=len(group_sizes),
        within_cosine=float(magnitudes[is_within].mean()) if has_partner.any() else None,
        between_cosine=float(magnitudes[is_between].mean()),
        variance_share=float(between_variance / (np.trace(centred_gram) or np.inf)),
        chance_share=(len(group_sizes) - 1) / (adapter_count - 1),
        nearest_between=nearest_between,
        nearest_reference=nearest_reference,
        is_reference_output=is_reference_output,
        dominates=bool(is_hidden and minority_share >= MIN_MINORITY_SHARE),
    )
