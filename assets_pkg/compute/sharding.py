"""Estimate the cost of a pass over the weights, and partition it into shards of near-equal cost."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from assets_pkg._utils.threads import split_range
from assets_pkg.io.adapter import Adapter, AdapterLayout, DenseModule, LoraModule, Module, TensorInfo
from assets_pkg.io.tensors import get_item_size
from assets_pkg.kernels.bounded import count_bounded_flops
from assets_pkg.kernels.exact import count_exact_flops
from assets_pkg.kernels.sketch import SKETCH_DIMENSION
from assets_pkg.metrics import Metric

# One or two seconds of one core. A killed run loses at most this much per task, unless a single module is larger.
TARGET_SHARD_FLOPS = 1e11
GPU_SHARD_SIZE_RATIO = 64  # a GPU would finish a shard of that size faster than its files are checked for changes
MIN_SHARD_FLOPS = 1e9
MAX_SHARD_RESULT_BYTES = 2**25
FLOPS_PER_BYTE = 30  # the arithmetic that takes as long as reading one byte
MIN_CHUNKS_PER_SHARD = 16
FLOPS_PER_ELEMENTWISE_PASS = 30  # the arithmetic that takes as long as one element of a NumPy operation
DORA_PASS_COUNT = 6


@dataclass
class ModuleUsage:
    """Totals for one module over the adapters that have it.

    Attributes:
        example: The module of the first such adapter. Its dimensions and expert count hold for all.
        adapter_count: The number of those adapters.
        rank_sum: The sum of their ranks.
        byte_count: The stored size of their tensors, and once that of the base weight if any needs it.
        dense_count: The number of those adapters in which the module is dense.
        dense_flops: The operations that form those dense updates.
    """

    example: Module
    adapter_count: int = 0
    rank_sum: int = 0
    byte_count: int = 0
    dense_count: int = 0
    dense_flops: int = 0

    @property
    def lora_size(self) -> tuple[int, int]:
        """The number of adapters in which the module is a LoRA, and the sum of their ranks."""
        max_rank = min(self.example.d_in, self.example.d_out)  # the `rank` of a dense module
        return self.adapter_count - self.dense_count, self.rank_sum - self.dense_count * max_rank


@dataclass(frozen=True)
class ModuleCost:
    """The cost of one module in one pass."""

    read_bytes: float
    flops: float
    result_bytes: float

    @property
    def equivalent_flops(self) -> float:
        """The cost of reading and arithmetic together, in flops."""
        return self.flops + FLOPS_PER_BYTE * self.read_bytes


def compute_module_usage(adapters: Sequence[Adapter]) -> dict[str, ModuleUsage]:
    """Return the usage of every module that any adapter has, sorted by module name."""
    usages: dict[str, ModuleUsage] = {}
    base_byte_counts = {}
    for layout, adapter_count in Counter(adapter.layout for adapter in adapters).items():
        for module_name, module in layout.modules.items():
            usage = usages.setdefault(module_name, ModuleUsage(module))
            usage.adapter_count += adapter_count
            usage.rank_sum += adapter_count * module.rank
            if isinstance(module, LoraModule):
                usage.byte_count += adapter_count * module.element_count * get_item_size(module.lora_a)
                continue
            usage.byte_count += adapter_count * sum(map(_count_bytes, module.stored_tensors))
            usage.dense_count += adapter_count
            usage.dense_flops += adapter_count * _count_forming_flops(module)
            if module.base:
                base_byte_counts[module_name] = _count_bytes(module.base.tensor)
    for module_name, byte_count in base_byte_counts.items():
        usages[module_name].byte_count += byte_count
    return dict(sorted(usages.items()))


def _count_bytes(tensor: TensorInfo) -> int:
    return math.prod(tensor.shape) * get_item_size(tensor)


def _count_forming_flops(module: DenseModule) -> int:
    ranks = [operand.right.shape[0] for term in module.terms for operand in term.operands if operand.right]
    ranks += [2 * term.rank for term in module.terms]
    pass_count = len(module.terms) + (DORA_PASS_COUNT if module.magnitude else 0)
    return (2 * sum(ranks) + FLOPS_PER_ELEMENTWISE_PASS * pass_count) * module.d_in * module.d_out


def estimate_statistics_cost(usage: ModuleUsage, result_bytes: float) -> ModuleCost:
    """Estimate the cost of hashing and sketching one module."""
    module = usage.example
    lora_count, rank_sum = usage.lora_size
    element_count = rank_sum * module.expert_count * (module.d_in + module.d_out)
    flops = 2 * (SKETCH_DIMENSION + rank_sum / max(1, lora_count)) * element_count
    if usage.dense_count:
        from assets_pkg.kernels.tile_statistics import FLOPS_PER_ELEMENT

        flops += usage.dense_flops + FLOPS_PER_ELEMENT * usage.dense_count * module.d_in * module.d_out
    return ModuleCost(usage.byte_count, flops, result_bytes)


def estimate_product_costs(
    rows: Sequence[Adapter],
    other_columns: Sequence[Adapter],
    *,
    is_square: bool,
    is_bounded: bool,
    metric: Metric = "frobenius",
) -> dict[str, ModuleCost]:
    """Estimate the cost of the inner products of `rows` with `other_columns`, for each module of `rows`.

    Args:
        rows: The row adapters.
        other_columns: The column adapters that are not rows.
        is_square: Whether the products of `rows` with each other are needed too.
        is_bounded: Whether to assume that every module qualifies for the bounded algorithm.
        metric: The inner product.
    """
    column_usages = compute_module_usage(other_columns)
    result_bytes = 4 * len(rows) * (len(rows) + len(other_columns))
    costs = {}
    for module_name, row_usage in compute_module_usage(rows).items():
        module = row_usage.example
        column_usage = column_usages.get(module_name) or ModuleUsage(module)
        row_size, column_size = row_usage.lora_size, column_usage.lora_size
        d_in = None if metric == "output" else module.d_in
        flops = count_exact_flops(row_size, None, d_in, module.d_out).minimum if is_square else 0
        if column_size[0]:
            flops += count_exact_flops(row_size, column_size, d_in, module.d_out).minimum
        if is_bounded and row_size[0]:
            adapter_count, rank_sum = row_size[0] + column_size[0], row_size[1] + column_size[1]
            flops = min(flops, count_bounded_flops(adapter_count, rank_sum, module.d_in, module.d_out))
        if row_usage.dense_count or column_usage.dense_count:
            flops += _count_dense_product_flops(row_usage, column_usage, is_square=is_square, metric=metric)
        read_bytes = row_usage.byte_count + column_usage.byte_count
        costs[module_name] = ModuleCost(read_bytes, flops * module.expert_count, result_bytes)
    return costs


def _count_dense_product_flops(rows: ModuleUsage, columns: ModuleUsage, *, is_square: bool, metric: Metric) -> float:
    """Count the operations of the products that involve a dense module. `activation` is counted as `frobenius`."""
    from assets_pkg.kernels.tile_products import count_output_flops

    d_in, d_out = rows.example.d_in, rows.example.d_out

    def count_flops(dense_count: int, other_size: tuple[int, int] | None, other_rank_sum: int = 0) -> float:
        """Count for `dense_count` dense modules and `other_size` as in `count_output_flops`."""
        if not dense_count or (other_size and not other_size[0]):
            return 0
        if metric == "output":
            flops = count_output_flops((dense_count, dense_count * d_in), other_size, d_out)
            return min(flops.input_side, flops.output_side)
        product_count = dense_count * (2 * other_size[0] if other_size else dense_count)
        return (product_count + 2 * other_rank_sum) * d_in * d_out

    flops = (
        rows.dense_flops
        + columns.dense_flops
        + count_flops(rows.dense_count, (columns.dense_count, columns.dense_count * d_in))
    )
    flops += count_flops(rows.dense_count, columns.lora_size, columns.lora_size[1])
    flops += count_flops(columns.dense_count, rows.lora_size, rows.lora_size[1])
    if is_square:
        flops += count_flops(rows.dense_count, None) + count_flops(rows.dense_count, rows.lora_size, rows.lora_size[1])
    return flops


def partition_modules(
    costs: Mapping[str, ModuleCost], min_shard_count: int, *, is_on_gpu: bool = False
) -> list[tuple[str, ...]]:
    """Partition modules into shards of near-equal cost (longest processing time first).

    Args:
        costs: The cost of each module.
        min_shard_count: Applies as far as there are enough modules, and shards keep about MIN_SHARD_FLOPS each.
        is_on_gpu: Whether a GPU computes the shards, which are then larger.

    Returns:
        The sorted module names of each shard, the most expensive shard first.
    """
    total_flops = sum(cost.equivalent_flops for cost in costs.values())
    total_result_bytes = sum(cost.result_bytes for cost in costs.values())
    shard_count = max(
        int(total_flops / TARGET_SHARD_FLOPS / (GPU_SHARD_SIZE_RATIO if is_on_gpu else 1)) + 1,
        int(total_result_bytes / MAX_SHARD_RESULT_BYTES) + 1,
        min(min_shard_count, int(total_flops / MIN_SHARD_FLOPS) + 1),
    )
    shard_count = min(shard_count, len(costs))

    # Consecutive modules are adjacent in the files, so they are assigned in chunks when there are many.
    module_names = sorted(costs)
    module_loads = {name: cost.equivalent_flops + FLOPS_PER_BYTE * cost.result_bytes for name, cost in costs.items()}
    chunks = []
    for part in split_range(len(module_names), len(module_names) // (MIN_CHUNKS_PER_SHARD * shard_count)):
        chunk_names = module_names[part]
        chunks.append((sum(module_loads[name] for name in chunk_names), chunk_names))

    shard_heap: list[tuple[float, list[str]]] = [(0, []) for _ in range(shard_count)]
    for chunk_load, chunk_names in sorted(chunks, reverse=True):
        shard_load, shard_names = shard_heap[0]
        heapq.heapreplace(shard_heap, (shard_load + chunk_load, shard_names + chunk_names))
    return [tuple(sorted(shard_names)) for _, shard_names in sorted(shard_heap, reverse=True)]


def select_modules(adapters: Sequence[Adapter], module_names: Sequence[str]) -> tuple[Adapter, ...]:
    """Return the adapters with layouts restricted to `module_names`, which keeps a serialized shard small."""
    restricted_layouts = {}
    for layout in {adapter.layout for adapter in adapters}:
        modules = {name: layout.modules[name] for name in module_names if name in layout.modules}
        restricted_layouts[layout] = AdapterLayout(layout.format, modules)
    return tuple(replace(adapter, layout=restricted_layouts[adapter.layout]) for adapter in adapters)
