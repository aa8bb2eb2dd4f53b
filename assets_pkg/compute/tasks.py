"""The functions that engines run on their workers, next to the data. Each returns a small result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from assets_pkg._utils.arrays import Array, promote_array, select_dtype
from assets_pkg._utils.threads import limit_blas_threads
from assets_pkg.compute.magnitudes import validate_magnitudes
from assets_pkg.compute.module_products import ProductBlock, ProductRequest
from assets_pkg.compute.module_statistics import (
    ModuleMeasurer,
    ShardStatistics,
    allocate_statistics,
    measure_lora_modules,
)
from assets_pkg.errors import InputError
from assets_pkg.io.adapter import Adapter, DenseModule
from assets_pkg.io.discovery import AdapterCandidate
from assets_pkg.io.factor_reader import FactorReader
from assets_pkg.io.headers import AdapterHeader, read_adapter_header
from assets_pkg.kernels.buffers import BufferPool
from assets_pkg.kernels.device import CPU, get_device
from assets_pkg.metrics import Metric

WORKER_REQUIREMENTS = (
    "array-api-compat",
    "ml-dtypes",
    "numpy",
    "regex",
    "safetensors",
    "scipy",
    "threadpoolctl",
    "xxhash",
)

# A header, None for a file that contains no adapter, or an error message.
HeaderResult = AdapterHeader | str | None

# A remote worker cannot tell when a pass ends, so its shards share one pool for the life of its process.
_remote_worker_buffer_pool = BufferPool()


@dataclass(frozen=True)
class Shard:
    """The input of one task: some modules of all adapters.

    Attributes:
        adapters: The adapters, with layouts that are restricted to `modules`.
        modules: The sorted module names.
        memory_bytes: The task's memory budget.
        local_buffer_pool: The pool of the pass if the task runs in the caller's process, and otherwise None.
        input_roots: For the `activation` metric, a (d_in, k) float32 root of each module's input moment.
        statistics_device_name: The device that computes moments and sketches, as for `get_device`.
    """

    adapters: tuple[Adapter, ...]
    modules: tuple[str, ...]
    memory_bytes: float
    local_buffer_pool: BufferPool | None
    input_roots: Mapping[str, Array] = field(default_factory=dict)
    statistics_device_name: str = "cpu"

    @property
    def buffer_pool(self) -> BufferPool:
        """The pool from which the task leases its buffers."""
        return self.local_buffer_pool or _remote_worker_buffer_pool

    def list_dense_modules(self) -> set[str]:
        """Return the names of the modules that are a `DenseModule` in any adapter."""
        layouts = {adapter.layout for adapter in self.adapters}
        return {
            name for layout in layouts for name, module in layout.modules.items() if isinstance(module, DenseModule)
        }

    def create_reader(self) -> FactorReader:
        """Return a reader for one pass over the shard's LoRA modules.

        Raises:
            ValidationError: If a scale or a float64 factor is outside float32's range.
        """
        validate_magnitudes(self.adapters)
        return FactorReader(self.adapters, self.modules, self.buffer_pool)


def read_headers(root: str, candidates: Sequence[AdapterCandidate]) -> dict[AdapterCandidate, HeaderResult]:
    """Read the header of each candidate under `root`. Errors are returned, so that all can be reported together."""
    results: dict[AdapterCandidate, HeaderResult] = {}
    for candidate in candidates:
        try:
            results[candidate] = read_adapter_header(root, candidate)
        except InputError as error:
            results[candidate] = str(error)
    return results


@limit_blas_threads()
@np.errstate(all="ignore")
def compute_shard_statistics(shard: Shard) -> ShardStatistics:
    """Hash and sketch every module of every adapter."""
    statistics = allocate_statistics(len(shard.adapters), shard.modules)
    device = get_device(shard.statistics_device_name)
    reader = shard.create_reader()
    dense_modules = shard.list_dense_modules()
    for module_index, module_name in enumerate(shard.modules):
        with device.translate_memory_errors():
            measure_lora_modules(statistics, module_index, reader, device, shard.memory_bytes)
        if module_name in dense_modules:
            _measure_dense_module(statistics, module_index, shard)
    return statistics


def _measure_dense_module(statistics: ShardStatistics, module_index: int, shard: Shard) -> None:
    from assets_pkg.compute.dense_statistics import measure_dense_modules

    measure_dense_modules(statistics, module_index, shard.adapters, shard.memory_bytes)


@dataclass(frozen=True)
class ShardProducts:
    """The inner products of a shard's first `row_count` adapters with all n of them.

    Attributes:
        modules: The shard's module names.
        module_products: (module_count, row_count, n) float32, or float64 if a product is outside its range.
        total: (row_count, n) float64, the sum over the modules.
        error_bounds: (row_count, n) bounds on the error of `total`, or None if it is exact.
    """

    modules: tuple[str, ...]
    module_products: Array
    total: Array
    error_bounds: Array | None


@limit_blas_threads()
@np.errstate(all="ignore")
def compute_shard_products(
    shard: Shard,
    *,
    row_count: int,
    is_square: bool,
    metric: Metric,
    tolerance: float,
    device_name: str,
    statistics: ShardStatistics | None = None,
) -> ShardProducts:
    """Compute the inner products of the first `row_count` adapters with all adapters.

    Args:
        shard: The row adapters, followed by the other columns.
        row_count: The number of row adapters.
        is_square: Whether to compute the products of the rows with each other. If False, they are left zero.
        metric: The inner product.
        tolerance: The maximum error of a cosine.
        device_name: As for `get_device`.
        statistics: If given, it is filled in for the row adapters, from the same reads of their LoRA factors.
    """
    adapter_count = len(shard.adapters)
    module_products = np.zeros((len(shard.modules), row_count, adapter_count), np.float32)
    total = np.zeros((row_count, adapter_count))
    total_error_bounds = np.zeros((row_count, adapter_count))
    device = get_device(device_name, shard.buffer_pool)
    reader = shard.create_reader()
    dense_modules = shard.list_dense_modules()

    def add_block(module_index: int, block: ProductBlock) -> None:
        nonlocal module_products
        row_indices, column_indices, products, error_bounds = block
        is_gram = column_indices is row_indices
        # The diagonal of a Gram matrix sets the scale of its other entries.
        module_products = promote_array(module_products, select_dtype(products.diagonal() if is_gram else products))
        # Advanced indexing would cost more than the products of a small module.
        is_whole_matrix = is_gram and np.array_equal(row_indices, range(adapter_count))
        cells = np.s_[:, :] if is_whole_matrix else np.ix_(row_indices, column_indices)
        needs_mirroring = not is_gram and column_indices[0] < row_count
        updates = ((module_products[module_index], products), (total, products), (total_error_bounds, error_bounds))
        for accumulator, values in updates:
            if values.any():
                accumulator[cells] += values
                if needs_mirroring:
                    accumulator[column_indices[:, None], row_indices] += values.T

    for module_index, module_name in enumerate(shard.modules):
        request = ProductRequest(
            module_name=module_name,
            row_count=row_count,
            is_square=is_square,
            metric=metric,
            input_root=shard.input_roots[module_name] if metric == "activation" else None,
            tolerance=tolerance,
            device=device,
            memory_bytes=shard.memory_bytes,
            add_block=partial(add_block, module_index),
            observe_rows=ModuleMeasurer(statistics, module_index, CPU).measure_matrix if statistics else None,
        )
        with device.translate_memory_errors():
            request.compute_lora_blocks(reader)
        if module_name in dense_modules:
            from assets_pkg.compute.dense_products import compute_dense_blocks

            compute_dense_blocks(request, reader)
            if statistics:
                _measure_dense_module(statistics, module_index, shard)
    return ShardProducts(
        shard.modules, module_products, total, total_error_bounds if total_error_bounds.any() else None
    )


@dataclass(frozen=True)
class ShardStatisticsAndProducts:
    """Both results for a shard's `modules`."""

    modules: tuple[str, ...]
    statistics: ShardStatistics
    products: ShardProducts


def compute_shard_statistics_and_products(
    shard: Shard, *, tolerance: float, device_name: str
) -> ShardStatisticsAndProducts:
    """Hash and sketch every adapter while computing the Frobenius Gram within a positive `tolerance`."""
    statistics = allocate_statistics(len(shard.adapters), shard.modules)
    products = compute_shard_products(
        shard,
        row_count=len(shard.adapters),
        is_square=True,
        metric="frobenius",
        tolerance=tolerance,
        device_name=device_name,
        statistics=statistics,
    )
    return ShardStatisticsAndProducts(shard.modules, statistics, products)
