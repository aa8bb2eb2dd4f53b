"""The `output` metric from dense float64 updates."""

import numpy as np

from tests.helpers.zoos import flatten_updates, read_updates


def compute_dense_output_gram(adapters):
    """Return the Gram of a list of {module: ΔW}."""
    vectors = flatten_updates([{name: update @ update.T for name, update in updates.items()} for updates in adapters])
    return vectors @ vectors.T


def read_zoo_updates(zoo_directory):
    """Return {module: ΔW} of each adapter, sorted by name."""
    return [read_updates(directory) for directory in sorted(zoo_directory.iterdir())]


def compute_batch_output_gram(batches):
    updates = [
        batch.scales[:, None, None] * (batch.lora_b.astype(float) @ batch.lora_a.astype(float)) for batch in batches
    ]
    return compute_dense_output_gram([{"module": update} for update in np.concatenate(updates)])
