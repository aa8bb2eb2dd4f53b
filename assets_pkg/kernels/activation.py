"""The `activation` metric, tr(ΔW_i C ΔW_jᵀ). With C = LLᵀ, it is the Frobenius inner product of the updates ΔW·L."""

from dataclasses import replace

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.threads import map_in_threads
from assets_pkg.kernels.factor_batch import FactorBatch
from assets_pkg.kernels.rescaling import rescale_batch, rescale_small_factors


@np.errstate(all="ignore")
def multiply_inputs(batch: FactorBatch, root: Array) -> FactorBatch:
    """Return the batch of the updates ΔW·root, for finite factors of any magnitude and a (d_in, k) float32 `root`."""

    def multiply_lora_a(batch: FactorBatch) -> FactorBatch:
        parts = batch.split_for_cpu_cache()
        # One product per adapter, so that a frozen lora_A stays identical in all of them.
        products = map_in_threads(lambda part: part.lora_a @ root, parts, parallel=len(parts) > 1)
        return replace(batch, lora_a=np.concatenate(products))

    result = multiply_lora_a(rescale_small_factors(batch))
    return result if np.isfinite(result.lora_a).all() else multiply_lora_a(rescale_batch(batch))
