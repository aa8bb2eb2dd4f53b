"""The Gram matrix of the adapters' sketches."""

from dataclasses import dataclass
from itertools import compress

import numpy as np

from assets_pkg._utils.arrays import Array, promote_array
from assets_pkg._utils.threads import limit_blas_threads, split_range
from assets_pkg.analysis.gram import Gram
from assets_pkg.compute.executor import ShardExecutor
from assets_pkg.compute.statistics import SKETCH_BYTES, AdapterStatistics, compute_statistics, load_statistics
from assets_pkg.compute.zoo import Zoo
from assets_pkg.kernels.sketch import SKETCH_SIZE, compute_sketch_variance


@dataclass(frozen=True)
class Sketches:
    """An estimate of a zoo's Gram matrix from random projections.

    Attributes:
        gram: The inner products of the sketches.
        relative_variance: (n, n), from `compute_sketch_variance`.
        element_count: The number of elements in one adapter's sketch.
    """

    gram: Gram
    relative_variance: Array
    element_count: int


def compute_sketch_gram(executor: ShardExecutor, zoo: Zoo) -> Sketches:
    """Multiply the cached sketches in blocks that fit in memory. Sketches that the cache lacks are recomputed."""
    adapter_count = len(zoo.adapters)
    module_indices = {module_name: index for index, module_name in enumerate(zoo.modules)}
    moments = np.zeros((adapter_count, len(module_indices), 2))
    matrix = np.empty((adapter_count, adapter_count))

    def load_block(part: slice) -> Array:
        """Return the sketches of the adapters in `part`, one per row, and fill in their `moments`."""
        indices = range(adapter_count)[part]
        block: Array = np.zeros((len(indices), len(module_indices), SKETCH_SIZE), np.float32)

        def store_statistics(index: int, statistics: AdapterStatistics) -> None:
            nonlocal block
            block = promote_array(block, statistics.sketches.dtype)
            is_selected = [module_name in module_indices for module_name in statistics.modules]
            columns = [module_indices[module_name] for module_name in compress(statistics.modules, is_selected)]
            block[index - part.start, columns] = statistics.sketches[is_selected]
            moments[index, columns] = statistics.moments[is_selected]

        missing_indices = []
        for index in indices:
            if cached := load_statistics(executor.cache, zoo.content_hashes[index]):
                store_statistics(index, cached)
            else:
                missing_indices.append(index)
        recomputed = compute_statistics(executor, zoo.select(missing_indices).adapters, zoo.signatures)
        for index, statistics in zip(missing_indices, recomputed, strict=True):
            store_statistics(index, statistics)
        return block.reshape(len(indices), -1)

    parts = split_range(adapter_count, int(executor.memory_bytes / 4 / (SKETCH_BYTES * len(module_indices))))
    for part_index, rows in enumerate(parts):
        row_block = load_block(rows)
        for columns in parts[part_index:]:
            column_block = row_block if columns == rows else load_block(columns)
            with limit_blas_threads():  # float32 rounding would otherwise depend on the core count
                matrix[rows, columns] = row_block @ column_block.T
            matrix[columns, rows] = matrix[rows, columns].T
    return Sketches(Gram(zoo.names, matrix), compute_sketch_variance(moments), SKETCH_SIZE * len(module_indices))
