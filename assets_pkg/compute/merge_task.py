"""The task that engines run to compute a weighted sum of adapters."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.threads import limit_blas_threads, split_range
from assets_pkg.compute.tasks import Shard
from assets_pkg.io.adapter import DenseModule
from assets_pkg.io.dense_updates import DenseReader
from assets_pkg.io.factor_reader import FactorReader
from assets_pkg.kernels import merge
from assets_pkg.kernels.merge import LowRankFactors

# A tile is held as the float32 sum, as its float64 copy, and in the temporary arrays of `DenseReader`.
TILE_BYTES_PER_ELEMENT = 64
MAX_TILE_ELEMENT_COUNT = 2**23
FLOAT32_BYTES = 4


@dataclass(frozen=True)
class ShardFactors:
    """The merged factors of each of a shard's modules, with fused experts in PEFT's layout.

    Attributes:
        modules: The shard's module names.
        factors: One pair per module.
        squared_norm: The total squared norm of their updates if `measures_norm` was set, and otherwise 0.
    """

    modules: tuple[str, ...]
    factors: list[LowRankFactors]
    squared_norm: float


@limit_blas_threads()
def merge_shard(
    shard: Shard, *, coefficients: Array, ranks: Mapping[str, int | None], measures_norm: bool = False
) -> ShardFactors:
    """Compute Σ c_i ΔW_i for each module.

    Args:
        shard: The adapters i.
        coefficients: (n,) c.
        ranks: By module, the rank of the best approximation, which is zero-padded if necessary. None gives the exact
            sum of low-rank updates. At rank 0, the whole of a dense update is the truncation error.
        measures_norm: Whether to measure the result, which at a high rank costs more than the sum itself.

    Raises:
        InputError: If float32 cannot hold the factors of the sum.
    """
    reader = shard.create_reader()
    dense_module_names = set(shard.list_dense_modules())
    dense_reader = DenseReader()
    factors = []
    squared_norm = 0.0
    for module_name in shard.modules:
        rank = ranks[module_name]
        if module_name in dense_module_names:
            assert rank is not None
            matrices = [_DenseSum(shard, module_name, coefficients, reader, dense_reader).truncate(rank)]
        else:
            matrices = _merge_low_rank_module(reader, module_name, coefficients, rank, shard.memory_bytes)
        if rank is not None:
            matrices = [merge.pad_factors(matrix, rank) for matrix in matrices]
        matrices = [merge.convert_to_float32(matrix, module_name) for matrix in matrices]
        if measures_norm:
            squared_norm += sum(map(merge.compute_squared_norm, matrices))
        factors.append(merge.fuse_experts(matrices) if len(matrices) > 1 else matrices[0])
    return ShardFactors(shard.modules, factors, squared_norm)


def _merge_group(reader: FactorReader, module_name: str, group: list[int], coefficients: Array) -> list[LowRankFactors]:
    with reader.read_matrices(module_name, group) as matrices:
        return [merge.merge_batches(batches, coefficients) for _, batches in matrices]


def _merge_low_rank_module(
    reader: FactorReader, module_name: str, coefficients: Array, rank: int | None, memory_bytes: float
) -> list[LowRankFactors]:
    """Return the sum for each of the module's weight matrices: one, or one per fused expert."""
    groups = reader.group_adapters(module_name, memory_bytes / 8)
    group_sums = (_merge_group(reader, module_name, group, coefficients) for group in groups)
    has_experts = reader.get_example_module(module_name).expert_count > 1
    terms_by_matrix = zip(*group_sums, strict=True) if has_experts else [(matrices[0] for matrices in group_sums)]
    return [
        merge.concatenate_factors(terms) if rank is None else merge.truncate_sum(terms, rank)
        for terms in terms_by_matrix
    ]


class _DenseSum:
    """The sum for a module in which some adapter has a dense update. It is formed in tiles."""

    def __init__(
        self, shard: Shard, module_name: str, coefficients: Array, reader: FactorReader, dense_reader: DenseReader
    ) -> None:
        modules = [adapter.layout.modules.get(module_name) for adapter in shard.adapters]
        dense_modules = {index: module for index, module in enumerate(modules) if isinstance(module, DenseModule)}
        example = next(iter(dense_modules.values()))
        self._shard = shard
        self._module_name = module_name
        self._reader = reader
        self._dense_reader = dense_reader
        self._dense_indices = list(dense_modules)
        self._low_rank_groups = reader.group_adapters(module_name, shard.memory_bytes / 16)
        self._shape = (example.d_out, example.d_in)
        self._tile_element_count = min(int(shard.memory_bytes / TILE_BYTES_PER_ELEMENT), MAX_TILE_ELEMENT_COUNT)
        self._needs_whole_rows = any(map(_needs_whole_rows, dense_modules.values()))
        # The tiles are float32, which a very large or very small strength would overflow or underflow.
        self._multiplier = float(np.abs(coefficients).max()) or 1.0
        self._coefficients = coefficients / self._multiplier

    def truncate(self, rank: int) -> LowRankFactors:
        """Return the best approximation of at most `rank`."""
        d_out, d_in = self._shape
        if not rank:
            squared_norm = sum(
                np.square(self._form_block(*tile), dtype=np.float64).sum() for tile in self._list_tiles()
            )
            factors = LowRankFactors(
                np.zeros((0, d_in), np.float32), np.zeros((d_out, 0), np.float32), float(squared_norm)
            )
            return replace(factors, truncation_error=factors.truncation_error * self._multiplier**2)
        if FLOAT32_BYTES * d_out * d_in > self._shard.memory_bytes / 3:
            factors = merge.truncate_tiled(self._form_block, self._shape, rank, self._tile_element_count)
        else:
            update = np.empty(self._shape, np.float32)
            for tile in self._list_tiles():
                update[tile] = self._form_block(*tile)
            factors = merge.truncate_tiled(lambda *tile: update[tile], self._shape, rank, self._tile_element_count)
        return factors.multiply(self._multiplier)

    def _list_tiles(self) -> list[tuple[slice, slice]]:
        d_out, d_in = self._shape
        if d_out >= d_in or self._needs_whole_rows:
            return [(rows, slice(0, d_in)) for rows in split_range(d_out, self._tile_element_count // d_in)]
        return [(slice(0, d_out), columns) for columns in split_range(d_in, self._tile_element_count // d_out)]

    def _form_block(self, rows: slice, columns: slice) -> Array:
        block = np.zeros((rows.stop - rows.start, columns.stop - columns.start), np.float32)
        formed_width = self._shape[1] if self._needs_whole_rows else block.shape[1]
        for part in split_range(len(block), self._tile_element_count // formed_width):
            part_rows = slice(rows.start + part.start, rows.start + part.stop)
            for index in self._dense_indices:
                term = self._dense_reader.form_rows(self._shard.adapters[index], self._module_name, part_rows, columns)
                term *= np.float32(self._coefficients[index])
                block[part] += term
        for group in self._low_rank_groups:
            [factors] = _merge_group(self._reader, self._module_name, group, self._coefficients)
            block += factors.lora_b[rows] @ factors.lora_a[:, columns]
        return block


def _needs_whole_rows(module: DenseModule) -> bool:
    """Return whether `DenseReader` forms all columns of a row, even if it is asked for some."""
    return bool(module.magnitude) or any(term.operation in ("kronecker", "truncated_base") for term in module.terms)
