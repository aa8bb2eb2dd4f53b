"""Cache the draws of parallel analysis. They depend on the number of adapters and the settings, not on the weights."""

from dataclasses import astuple

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.hashing import compute_digest
from assets_pkg.analysis.null_distribution import NullDistribution
from assets_pkg.compute.cache import Cache

NULL_SPECTRA_PREFIX = "null_spectra_2"  # increment the number when a draw would give other results


def draw_cached_spectra(cache: Cache, null: NullDistribution, start: int, stop: int) -> Array:
    """Return `null.draw_spectra(start, stop)`, from the cache if possible."""
    key = f"{NULL_SPECTRA_PREFIX}/{null.variable_count}/{compute_digest(astuple(null), start, stop)}"
    return cache.get_or_compute(key, np.ndarray, lambda: null.draw_spectra(start, stop))
