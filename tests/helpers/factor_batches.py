"""Inputs for the tests of `kernels` and `compute`."""

from contextlib import contextmanager

import numpy as np

from assets_pkg.compute.adapter_index import index_adapters
from assets_pkg.compute.executor import open_executor
from assets_pkg.compute.zoo import hash_adapters
from assets_pkg.config import Settings
from assets_pkg.kernels.factor_batch import FactorBatch


def generate_factor_batches(rng, ranks, d_in, d_out, *, initialization=None, drift=0.0):
    """Return one batch per distinct rank, and the dense float64 updates as rows in the same order.

    With `initialization`, each lora_A is its leading rows plus `drift` times standard normal noise.
    """
    batches = []
    dense_rows = []
    for rank in sorted(set(ranks)):
        adapter_count = ranks.count(rank)
        lora_a = rng.standard_normal((adapter_count, rank, d_in))
        if initialization is not None:
            lora_a = initialization[:rank] + drift * lora_a
        lora_a = lora_a.astype(np.float32)
        scales = rng.uniform(0.5, 2, adapter_count)
        lora_b = rng.standard_normal((adapter_count, d_out, rank), np.float32)
        batches.append(FactorBatch(np.arange(adapter_count), scales, lora_a, lora_b))
        dense_rows.append((lora_b.astype(float) @ lora_a).reshape(adapter_count, -1) * scales[:, None])
    return batches, np.concatenate(dense_rows)


@contextmanager
def open_zoo(source, cache_directory=None, **options):
    """Yield an executor and the hashed adapters in `source`. `options` are fields of `Settings`."""
    settings = Settings(source=str(source), **options)
    with open_executor(settings, cache_directory) as executor:
        yield executor, hash_adapters(executor, index_adapters(executor, str(source), settings))
