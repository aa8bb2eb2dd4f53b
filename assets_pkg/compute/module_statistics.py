"""The hashes, moments and sketches of a shard, and their computation for LoRA modules."""

from dataclasses import dataclass

import numpy as np
import xxhash

from assets_pkg._utils.arrays import Array, promote_array
from assets_pkg._utils.threads import map_in_threads
from assets_pkg.io.factor_reader import STREAMING_CHUNK_BYTES, FactorReader
from assets_pkg.kernels.device import Device
from assets_pkg.kernels.factor_batch import FactorBatch, FactorBatches, get_dimensions
from assets_pkg.kernels.sketch import SKETCH_SIZE, SketchProjection, compute_moments_and_sketches, create_projection


@dataclass
class ShardStatistics:
    """The statistics of each adapter and module. They are zero where an adapter lacks the module.

    Attributes:
        modules: The shard's module names.
        hashes: (n, module_count) uint64 hashes of the tensors as float32.
        moments: (n, module_count, 2), as from `compute_moments`.
        sketches: (n, module_count, SKETCH_SIZE) float32, or float64 if any sketch is.
    """

    modules: tuple[str, ...]
    hashes: Array
    moments: Array
    sketches: Array

    def add_measurements(self, indices: Array, module_index: int, moments: Array, sketches: Array) -> None:
        """Add one weight matrix's moments and sketches to those of the adapters at `indices`."""
        self.sketches = promote_array(self.sketches, sketches.dtype)
        self.moments[indices, module_index] += moments
        self.sketches[indices, module_index] += sketches


def allocate_statistics(adapter_count: int, modules: tuple[str, ...]) -> ShardStatistics:
    """Return all-zero statistics."""
    shape = (adapter_count, len(modules))
    return ShardStatistics(
        modules=modules,
        hashes=np.zeros(shape, np.uint64),
        moments=np.zeros((*shape, 2)),
        sketches=np.zeros((*shape, SKETCH_SIZE), np.float32),
    )


class ModuleMeasurer:
    """Accumulates one module's statistics from its LoRA factors, as they are read.

    The hashes are computed on the host, from the float32 values, so they do not depend on `device`.
    """

    def __init__(self, statistics: ShardStatistics, module_index: int, device: Device) -> None:
        self._statistics = statistics
        self._module_index = module_index
        self._device = device
        self._projections: dict[str, SketchProjection] = {}

    def update_hashes(self, batch: FactorBatch) -> None:
        """Add factors that are on the host to their adapters' hashes."""
        hashes = self._statistics.hashes[:, self._module_index]
        for adapter_index, *factors in zip(batch.indices, batch.lora_a, batch.lora_b, strict=True):
            for factor in factors:
                values = factor.astype(np.float32, copy=False)
                hashes[adapter_index] = xxhash.xxh3_64_intdigest(values, seed=int(hashes[adapter_index]))

    def measure_matrix(self, matrix_name: str, batches: FactorBatches) -> None:
        """Add one weight matrix: the module's only one, or the next of its fused experts."""
        if matrix_name not in self._projections:
            self._projections[matrix_name] = create_projection(matrix_name, *get_dimensions(batches))

        def measure_part(part: FactorBatch) -> tuple[Array, Array]:
            if part.is_on_host:  # otherwise it was hashed during the upload
                self.update_hashes(part)
            return compute_moments_and_sketches(part, self._projections[matrix_name], self._device)

        parts = batches
        if not self._device.accelerator:
            parts = [part for batch in batches for part in batch.split_for_cpu_cache()]
        measurements = map_in_threads(measure_part, parts, parallel=len(parts) > len(batches))
        for part, (moments, sketches) in zip(parts, measurements, strict=True):
            self._statistics.add_measurements(part.indices, self._module_index, moments, sketches)


def measure_lora_modules(
    statistics: ShardStatistics, module_index: int, reader: FactorReader, device: Device, memory_bytes: float
) -> None:
    """Read one module of the adapters in which it is a LoRA, and fill in its statistics."""
    module_name = statistics.modules[module_index]
    measurer = ModuleMeasurer(statistics, module_index, device)
    for group in reader.group_adapters(module_name, memory_bytes / 2 if device.accelerator else STREAMING_CHUNK_BYTES):
        with reader.read_matrices(module_name, group, device.accelerator, measurer.update_hashes) as matrices:
            for matrix_name, batches in matrices:
                measurer.measure_matrix(matrix_name, batches)
