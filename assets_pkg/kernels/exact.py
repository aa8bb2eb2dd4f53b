"""Exact Frobenius inner products of low-rank updates, by the cheaper of two algorithms.

Products are computed in float32 and accumulated in float64. The same code runs on NumPy and torch, where the operands
may be `SplitMatrix` or float64 instead. Every function takes `rows` and `columns`; passing the same object for both
requests a Gram matrix, whose symmetry halves the work.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, combinations_with_replacement, product
from typing import Any

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.threads import CORE_COUNT, iterate_in_threads, map_in_threads, split_range
from assets_pkg.kernels.device import CPU, Device
from assets_pkg.kernels.factor_batch import (
    FactorBatch,
    FactorBatches,
    concatenate_scales,
    count_adapters,
    get_dimensions,
    sum_ranks,
)
from assets_pkg.kernels.rescaling import normalize_batch
from assets_pkg.kernels.tensor_cores import has_cancellation, split_matrix

MIN_PARALLEL_FLOPS = 2e8
TILED_SLOWDOWN = 1.45  # its products are thin, so BLAS runs them slower by this factor
MAX_ROWS_WITHOUT_PACKING = 128  # against so few stacked rows, packing the columns costs as much as multiplying them
# BLAS is faster on larger blocks. They pay off if there are still enough for all cores, and their products are long.
LARGE_BLOCK_ROW_COUNT = 2048
MIN_LARGE_BLOCK_RANK_SUM = 8192
MIN_LARGE_BLOCK_LENGTH = 4096
MAX_FLOAT32_SUM_LENGTH = 2**14
MIN_TENSOR_CORE_FLOPS = 1e9  # below this, preparing float16 operands takes longer than multiplying in float64
TENSOR_CORE_SPEEDUP = 16  # of a `SplitMatrix` product over a float64 one; the GPU's ratio may be far from it


@dataclass(frozen=True)
class FlopCounts:
    """The floating-point operations that each algorithm needs for one request."""

    factored: float
    tiled: float

    @property
    def minimum(self) -> float:
        """The smaller count."""
        return min(self.factored, self.tiled)

    def is_tiled_faster(self, factored_speedup: float = 1) -> bool:
        """Return whether the tiled algorithm takes less time than a factored one that is `factored_speedup` as fast."""
        return self.tiled * TILED_SLOWDOWN * factored_speedup < self.factored


def count_exact_flops(
    row_size: tuple[int, int], column_size: tuple[int, int] | None, d_in: int | None, d_out: int
) -> FlopCounts:
    """Count the operations of both algorithms for one weight matrix.

    Args:
        row_size: The number of row adapters, and the sum of their ranks.
        column_size: The same for the columns, or None for the Gram matrix of the rows.
        d_in: The input dimension of the weight matrix, or None for symmetric updates, whose factors are transposes.
        d_out: Its output dimension.
    """
    row_count, row_rank_sum = row_size
    factor_length = (d_in or 0) + d_out
    update_size = (d_in or d_out) * d_out
    if column_size is None:
        return FlopCounts(
            factored=row_rank_sum**2 * factor_length,
            tiled=(2 * row_rank_sum + row_count**2) * update_size,
        )
    column_count, column_rank_sum = column_size
    return FlopCounts(
        factored=2 * row_rank_sum * column_rank_sum * factor_length,
        tiled=2 * (row_rank_sum + column_rank_sum + row_count * column_count) * update_size,
    )


def count_request_flops(
    rows: FactorBatches, columns: FactorBatches, *, has_symmetric_updates: bool = False
) -> FlopCounts:
    """Count the operations of both algorithms for the inner products of `rows` with `columns`."""
    row_size = (count_adapters(rows), sum_ranks(rows))
    column_size = None if columns is rows else (count_adapters(columns), sum_ranks(columns))
    d_in, d_out = get_dimensions(rows)
    return count_exact_flops(row_size, column_size, None if has_symmetric_updates else d_in, d_out)


def compute_exact_products(
    rows: FactorBatches, columns: FactorBatches, device: Device = CPU, *, has_symmetric_updates: bool = False
) -> Array:
    """Compute ⟨B_i A_i, B_j A_j⟩, without the scales. `has_symmetric_updates` declares that every B is Aᵀ.

    On a torch device, the factors may have any magnitude, and may be on the device already.

    Returns:
        (row_count, column_count) float64, in the order of the batches.

    Raises:
        InputError: If the GPU runs out of memory.
    """
    flops = count_request_flops(rows, columns, has_symmetric_updates=has_symmetric_updates)
    parallel = device.is_threaded and flops.minimum > MIN_PARALLEL_FLOPS
    with device.translate_memory_errors():
        device_rows = device.transfer_batches(rows)
        device_columns = device_rows if columns is rows else device.transfer_batches(columns)
        if device.accelerator:
            return _compute_accelerated_products(
                device_rows, device_columns, device, flops, has_symmetric_updates=has_symmetric_updates
            )
        if flops.is_tiled_faster():
            return compute_gram_tiled(device_rows, device_columns, device, parallel=parallel)
        return compute_gram_factored(
            device_rows, device_columns, device, parallel=parallel, has_symmetric_updates=has_symmetric_updates
        )


def _compute_accelerated_products(
    rows: FactorBatches, columns: FactorBatches, device: Device, flops: FlopCounts, *, has_symmetric_updates: bool
) -> Array:
    """Compute with `SplitMatrix` operands, or in float64 if the request is small or tiled, or an update cancels."""
    xp = device.namespace
    compute_factored = partial(compute_gram_factored, device=device, has_symmetric_updates=has_symmetric_updates)

    def map_batches(function: Callable[[FactorBatch], FactorBatch]) -> tuple[FactorBatches, FactorBatches]:
        new_rows = [function(batch) for batch in rows]
        return new_rows, new_rows if columns is rows else [function(batch) for batch in columns]

    def compute_normalized_products() -> Array | None:
        new_rows, new_columns = map_batches(
            lambda batch: normalize_batch(replace(batch, scales=np.ones(len(batch))), device, xp.float32)
        )
        if any(
            has_cancellation(batch, device) for batch in (new_rows if columns is rows else (*new_rows, *new_columns))
        ):
            return None
        assert device.accelerator
        has_low_part = any(batch.lora_a.dtype == xp.float32 for batch in (*rows, *columns))
        split_operand = partial(split_matrix, accelerator=device.accelerator, has_low_part=has_low_part)
        products = compute_factored(new_rows, new_columns, convert_operand=split_operand)
        return np.asarray(products * np.outer(concatenate_scales(new_rows), concatenate_scales(new_columns)))

    def widen_factors(factors: Any) -> Any:
        return xp.astype(factors, xp.float64)

    is_float64_faster = flops.minimum < MIN_TENSOR_CORE_FLOPS or flops.is_tiled_faster(TENSOR_CORE_SPEEDUP)
    if not is_float64_faster and (products := compute_normalized_products()) is not None:
        return products
    if not flops.is_tiled_faster():
        return compute_factored(rows, columns, convert_operand=widen_factors)
    wide_rows, wide_columns = map_batches(
        lambda batch: replace(batch, lora_a=widen_factors(batch.lora_a), lora_b=widen_factors(batch.lora_b))
    )
    return compute_gram_tiled(wide_rows, wide_columns, device)


@dataclass(frozen=True)
class _StackedBlock:
    """The factors of n consecutive adapters, concatenated along the rank axis."""

    index_range: slice  # of these adapters among the rows or the columns
    rank: int
    lora_a: Any  # (n·rank, d_in)
    lora_b: Any  # (d_out, n·rank) if packed, otherwise (n, d_out, rank)


def compute_gram_factored(
    rows: FactorBatches,
    columns: FactorBatches,
    device: Device = CPU,
    *,
    parallel: bool = False,
    has_symmetric_updates: bool = False,
    convert_operand: Callable[[Any], Any] | None = None,
) -> Array:
    """Compute Σ (B_iᵀB_j) ⊙ (A_iA_jᵀ) as large products of stacked factors that are already on `device`.

    `convert_operand` maps each matrix of stacked factors to the object that is multiplied instead of it.

    Returns:
        (row_count, column_count) float64, without the scales.
    """
    products = np.empty((count_adapters(rows), count_adapters(columns)))

    def fill_block(block_pair: tuple[_StackedBlock, _StackedBlock]) -> None:
        row_block, column_block = block_pair
        block_products = _multiply_blocks(row_block, column_block, device, has_symmetric_updates=has_symmetric_updates)
        products[row_block.index_range, column_block.index_range] = block_products
        if columns is rows:
            products[column_block.index_range, row_block.index_range] = block_products.T

    with device.full_precision, ExitStack() as leases:
        stack_blocks = partial(_stack_blocks, device=device, convert_operand=convert_operand, parallel=parallel)
        row_blocks = leases.enter_context(stack_blocks(rows, pack=not has_symmetric_updates))
        if columns is rows:
            block_pairs = list(combinations_with_replacement(row_blocks, 2))
        else:
            pack = not has_symmetric_updates and (bool(convert_operand) or sum_ranks(rows) > MAX_ROWS_WITHOUT_PACKING)
            column_blocks = leases.enter_context(stack_blocks(columns, pack=pack))
            block_pairs = list(product(row_blocks, column_blocks))
        map_in_threads(fill_block, block_pairs, parallel=parallel)
    return products


@contextmanager
def _stack_blocks(
    batches: FactorBatches, device: Device, *, pack: bool, convert_operand: Callable[[Any], Any] | None, parallel: bool
) -> Iterator[list[_StackedBlock]]:
    """Yield the batches as blocks. With `pack`, each lora_B is copied into a buffer that is leased meanwhile."""
    d_in, d_out = get_dimensions(batches)
    is_large = sum_ranks(batches) >= MIN_LARGE_BLOCK_RANK_SUM and d_in + d_out >= MIN_LARGE_BLOCK_LENGTH
    row_count = max(device.block_row_count, LARGE_BLOCK_ROW_COUNT if is_large else 0)
    parts = [part for batch in batches for part in batch.split(row_count // batch.rank)]
    adapter_offsets = [0, *accumulate(len(part) for part in parts)]
    buffer_offsets = [0, *accumulate(len(part) * part.rank * d_out for part in parts)]

    with device.lease_buffer(buffer_offsets[-1] if pack else 0) as buffer:

        def build_block(index: int) -> _StackedBlock:
            part = parts[index]
            stacked_rank = len(part) * part.rank
            lora_a, lora_b = part.lora_a.reshape(stacked_rank, -1), part.lora_b
            if pack:
                lora_b = buffer[buffer_offsets[index] : buffer_offsets[index + 1]].reshape(d_out, stacked_rank)
                lora_b.reshape(d_out, len(part), -1)[...] = device.namespace.permute_dims(part.lora_b, (1, 0, 2))
            if convert_operand:
                lora_a, lora_b = convert_operand(lora_a), convert_operand(lora_b) if pack else lora_b
            index_range = slice(adapter_offsets[index], adapter_offsets[index + 1])
            return _StackedBlock(index_range, part.rank, lora_a, lora_b)

        yield map_in_threads(build_block, range(len(parts)), parallel=parallel and pack)


def _multiply_blocks(
    row_block: _StackedBlock, column_block: _StackedBlock, device: Device, *, has_symmetric_updates: bool
) -> Array:
    xp = device.namespace
    terms = row_block.lora_a @ column_block.lora_a.T
    lora_b_products = terms if has_symmetric_updates else row_block.lora_b.T @ column_block.lora_b
    if lora_b_products.ndim == 3:  # the columns are not packed
        lora_b_products = xp.permute_dims(lora_b_products, (1, 0, 2)).reshape(terms.shape)
    terms *= lora_b_products
    row_sums = xp.sum(terms.reshape(-1, row_block.rank, terms.shape[1]), axis=1, dtype=xp.float64)
    return device.to_numpy(xp.sum(row_sums.reshape(len(row_sums), -1, column_block.rank), axis=2))


def compute_gram_tiled(
    rows: FactorBatches, columns: FactorBatches, device: Device = CPU, *, parallel: bool = False
) -> Array:
    """Form one tile of every dense update at a time, and sum the tiles' inner products.

    The factors must already be on `device`.

    Returns:
        (row_count, column_count) float64, without the scales.
    """
    xp = device.namespace
    d_in, d_out = get_dimensions(rows)
    tile_area = max(1024, device.tile_element_count // max(count_adapters(rows), count_adapters(columns)))
    tile_width = min(d_in, 2 ** round(math.log2(max(math.isqrt(tile_area), tile_area // d_out))))
    tile_height = 2 ** int(math.log2(max(1, tile_area // tile_width)))
    tiles = [
        (slice(input_offset, input_offset + tile_width), slice(output_offset, output_offset + tile_height))
        for input_offset, output_offset in product(range(0, d_in, tile_width), range(0, d_out, tile_height))
    ]

    def sum_tile_products(tile_range: slice) -> Array:
        total: Any = 0
        for inputs, outputs in tiles[tile_range]:
            row_tile = _form_tile(rows, inputs, outputs, device)
            column_tile = row_tile if columns is rows else _form_tile(columns, inputs, outputs, device)
            total += xp.sum(row_tile @ column_tile.mT, axis=0, dtype=xp.float64)
        return device.to_numpy(total)

    tile_ranges = split_range(len(tiles), len(tiles) // (4 * CORE_COUNT) if parallel else len(tiles))
    with device.full_precision, iterate_in_threads(sum_tile_products, tile_ranges, parallel=parallel) as partial_sums:
        return np.asarray(sum(partial_sums))


def _form_tile(batches: FactorBatches, inputs: slice, outputs: slice, device: Device) -> Any:
    """Return one tile of each update, in segments short enough to sum in float32: (segments, n, segment length)."""
    xp = device.namespace
    batch_tiles = [batch.lora_b[:, outputs] @ batch.lora_a[:, :, inputs] for batch in batches]
    tiles = batch_tiles[0] if len(batch_tiles) == 1 else xp.concat(batch_tiles)
    tile_size = tiles.shape[1] * tiles.shape[2]
    # The largest power of two that does not exceed tile_size / MAX_FLOAT32_SUM_LENGTH, and at least 1.
    max_segment_count = 2 ** (tile_size // MAX_FLOAT32_SUM_LENGTH).bit_length() // 2 or 1
    segment_count = math.gcd(tile_size, max_segment_count)
    return xp.permute_dims(tiles.reshape(len(tiles), segment_count, -1), (1, 0, 2))
