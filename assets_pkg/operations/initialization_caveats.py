"""Report the measured Frobenius cosines between a zoo and adapters from another initialization of lora_A."""

import numpy as np

from assets_pkg._utils.arrays import Array, normalize_to_cosines
from assets_pkg.analysis.initialization_effect import MAX_DOMINATED_RATIO


def compute_nearest_cosine(gram: Array) -> float:
    """Return the median, over the adapters of an (n, n) Gram, of the largest absolute cosine with another one."""
    magnitudes = np.abs(normalize_to_cosines(gram))
    np.fill_diagonal(magnitudes, 0)
    return float(np.median(magnitudes.max(axis=1)))


def format_adapter_caveat(name: str, nearest_between: float, nearest_within: float) -> str:
    """Return the caveat of a projected adapter, given its largest absolute cosine and that typical of the zoo."""
    caveat = (
        f"{name} has a different random initialization of lora_A. Its largest |cosine| with the zoo is "
        f"{nearest_between:.3f}, against typically {nearest_within:.3f} within the zoo."
    )
    if nearest_between < MAX_DOMINATED_RATIO * nearest_within:
        caveat += " For scores that do not depend on initialization, build with --metric output."
    return caveat


def format_zoo_caveat(cross_cosines: Array, nearest_within: float) -> str:
    """Return the finding for two zoos, given their (n, m) cosines and the nearest cosine typical of the first."""
    nearest_between = float(np.median(np.abs(cross_cosines).max(axis=1)))
    finding = (
        "The zoos have different random initializations of lora_A. An adapter's largest |cosine| with the other zoo is "
        f"typically {nearest_between:.3f}, against {nearest_within:.3f} within this zoo."
    )
    if nearest_between < MAX_DOMINATED_RATIO * nearest_within:
        finding += (
            " If the zoos were trained alike, initialization dominates the cross-Gram. For twin cosines that are "
            "comparable with those within a zoo, build both homes with --metric output."
        )
    return finding
