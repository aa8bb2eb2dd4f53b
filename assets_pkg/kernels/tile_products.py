"""Exact inner products of updates of any kind, streamed in tiles within a memory budget.

Every function takes `rows` and `columns`; passing the same object for both requests a Gram matrix.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement, product

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.threads import CORE_COUNT, iterate_in_threads, map_in_threads, split_range
from assets_pkg.kernels.device import CPU, Device
from assets_pkg.kernels.tiles import (
    MAX_SEGMENT_LENGTH,
    TileBatch,
    combine_axes,
    compute_tile_gram,
    count_tile_elements,
    multiply_transposed,
    promote_unsafe_tiles,
    split_batch,
)
from assets_pkg.metrics import Metric

TARGET_TILE_ELEMENTS = 2**22  # over all adapters
MIN_TILE_HEIGHT = 64  # a lower tile costs more in reads than in arithmetic
MAX_GROUP_SIZE = 1024
MIN_PARALLEL_ELEMENTS = 2**14
MAX_OUTPUT_BLOCK_SIZE = 1024
MIN_PANEL_TILE_HEIGHT = 512
MAX_PANEL_WIDTH = 3072


@dataclass(frozen=True)
class OutputFlopCounts:
    """The floating-point operations of the two algorithms for the `output` metric.

    Attributes:
        output_side: For forming each ΔW_iΔW_iᵀ, which is d_out square.
        input_side: For forming each ΔW_iᵀΔW_j, which is d_in square.
    """

    output_side: float
    input_side: float


def count_output_flops(row_size: tuple[int, int], column_size: tuple[int, int] | None, d_out: int) -> OutputFlopCounts:
    """Count the operations of both algorithms for one weight matrix.

    Args:
        row_size: The number of row adapters, and the sum of their widths.
        column_size: The same for the columns, or None for the Gram matrix of the rows.
        d_out: The number of rows of each update.
    """
    row_count, row_width = row_size
    if column_size is None:
        return OutputFlopCounts((row_width + row_count**2 / 2) * d_out**2, row_width**2 * d_out)
    column_count, column_width = column_size
    return OutputFlopCounts(
        (row_width + column_width + row_count * column_count) * d_out**2, 2 * row_width * column_width * d_out
    )


@np.errstate(all="ignore")
def compute_tile_products(
    rows: TileBatch, columns: TileBatch, *, metric: Metric, memory_bytes: float, device: Device = CPU
) -> Array:
    """Compute the inner products of the updates, scales included.

    Args:
        rows: The updates i.
        columns: The updates j. Under `output`, their width may differ from that of `rows`.
        metric: The inner product. For `activation`, the caller has multiplied the updates by the input root.
        memory_bytes: The memory that all threads together may use.
        device: Multiplies the tiles, which are formed on the CPU.

    Returns:
        (row_count, column_count) float64, in the order of the batches.

    Raises:
        InputError: If the GPU runs out of memory.
    """
    with device.full_precision, device.translate_memory_errors():
        if metric != "output":
            return _compute_frobenius_products(rows, columns, memory_bytes, device)
        column_size = None if columns is rows else (len(columns), len(columns) * columns.width)
        flops = count_output_flops((len(rows), len(rows) * rows.width), column_size, rows.height)
        if flops.input_side < flops.output_side:
            return _compute_input_side_products(rows, columns, memory_bytes, device)
        return _compute_output_side_products(rows, columns, memory_bytes, device)


def _pair_parts[T](row_parts: Sequence[T], column_parts: Sequence[T], *, is_gram: bool) -> Iterable[tuple[T, T]]:
    return combinations_with_replacement(row_parts, 2) if is_gram else product(row_parts, column_parts)


def _sum_in_threads(function: Callable[[slice], Array], row_ranges: Sequence[slice]) -> Array:
    """Return the float64 sum of `function` over `row_ranges`, holding one partial sum per core."""

    def sum_ranges(first_index: int) -> Array:
        total = function(row_ranges[first_index]).astype(np.float64, copy=False)
        for row_range in row_ranges[first_index + CORE_COUNT :: CORE_COUNT]:
            total += function(row_range)
        return total

    first_indices = range(min(CORE_COUNT, len(row_ranges)))
    with iterate_in_threads(sum_ranges, first_indices, parallel=len(row_ranges) > 1) as partial_sums:
        return np.asarray(sum(partial_sums))


def _count_row_elements(*batches: TileBatch) -> int:
    """Return the number of elements that one row of every update needs, in the largest of `batches`."""
    return max(len(batch) * batch.formed_width for batch in batches)


def _compute_frobenius_products(rows: TileBatch, columns: TileBatch, memory_bytes: float, device: Device) -> Array:
    is_gram = columns is rows
    if combine_axes([rows.axis, columns.axis]) == "columns":
        rows, columns = rows.transpose(), columns.transpose()
    max_elements = count_tile_elements(memory_bytes)

    def split_groups(batch: TileBatch) -> list[tuple[slice, TileBatch]]:
        tile_size = min(MIN_TILE_HEIGHT, batch.height) * batch.formed_width
        return split_batch(batch, min(MAX_GROUP_SIZE, math.isqrt(max_elements), max_elements // tile_size))

    products = np.empty((len(rows), len(columns)))
    group_pairs = _pair_parts(split_groups(rows), split_groups(columns), is_gram=is_gram)
    for (row_positions, row_group), (column_positions, column_group) in group_pairs:
        block = _sum_frobenius_products(row_group, column_group, max_elements, device)
        products[row_positions, column_positions] = block
        if is_gram:
            products[column_positions, row_positions] = block.T
    return np.asarray(products * np.outer(rows.scales, columns.scales))


def _sum_frobenius_products(rows: TileBatch, columns: TileBatch, max_elements: int, device: Device) -> Array:
    row_elements = _count_row_elements(rows, columns)
    height = min(max(MIN_TILE_HEIGHT, TARGET_TILE_ELEMENTS // row_elements), max_elements // row_elements)

    def multiply_tiles(row_range: slice) -> Array:
        row_tiles = rows.form_tiles(row_range)
        return compute_tile_gram(row_tiles, row_tiles if columns is rows else columns.form_tiles(row_range), device)

    return _sum_in_threads(multiply_tiles, split_range(rows.height, height))


def _compute_output_side_products(rows: TileBatch, columns: TileBatch, memory_bytes: float, device: Device) -> Array:
    """Sum the Frobenius products of the square blocks of ΔWΔWᵀ. Half of the memory holds one block of each update."""
    max_elements = count_tile_elements(memory_bytes / 2)
    adapter_count = len(rows) if columns is rows else len(rows) + len(columns)
    block_size = min(
        MAX_OUTPUT_BLOCK_SIZE,
        math.isqrt(int(memory_bytes / 2 / 4 / adapter_count)),
        math.isqrt(max_elements),
        max_elements // max(rows.chunk_width, columns.chunk_width),
    )

    def multiply_blocks(left_rows: slice, right_rows: slice) -> Array:
        row_blocks = column_blocks = _form_output_blocks(rows, left_rows, right_rows, max_elements, device)
        if columns is not rows:
            column_blocks = _form_output_blocks(columns, left_rows, right_rows, max_elements, device)
        return _compute_frobenius_products(row_blocks, column_blocks, memory_bytes / 2, device)

    products = np.zeros((len(rows), len(columns)))
    for left_rows, right_rows in combinations_with_replacement(split_range(rows.height, block_size), 2):
        # By symmetry, a block off the diagonal stands for its transpose too.
        products += (1 if left_rows == right_rows else 2) * multiply_blocks(left_rows, right_rows)
    return products


def _form_output_blocks(
    batch: TileBatch, left_rows: slice, right_rows: slice, max_elements: int, device: Device
) -> TileBatch:
    """Return the batch of the matrices ΔW[left_rows]·ΔW[right_rows]ᵀ, which are held in memory."""
    height, width = left_rows.stop - left_rows.start, right_rows.stop - right_rows.start
    blocks = np.empty((len(batch), height, width), np.float32)
    scales = batch.scales**2

    def fill_blocks(part: tuple[slice, TileBatch]) -> None:
        positions, group = part
        total = np.zeros((len(group), height, width))
        for chunk in split_range(batch.width, batch.chunk_width):
            left = right = promote_unsafe_tiles(group.form_tiles(left_rows, chunk))
            if right_rows != left_rows:
                right = promote_unsafe_tiles(group.form_tiles(right_rows, chunk))
            total += multiply_transposed(left, right, device)
        norms = np.sqrt(np.vecdot(total, total).sum(axis=1))
        np.multiply(total, 1 / np.where(norms == 0, 1, norms)[:, None, None], out=blocks[positions])
        scales[positions] *= norms

    group_elements = min(max_elements, TARGET_TILE_ELEMENTS)
    group_size = min(-(-len(batch) // CORE_COUNT), group_elements // (height * max(width, batch.chunk_width)))
    map_in_threads(fill_blocks, split_batch(batch, group_size), parallel=blocks.size > MIN_PARALLEL_ELEMENTS)

    def read_block(positions: Array, rows: slice, columns: slice) -> Array:
        return blocks[positions[0] : positions[-1] + 1, rows, columns]

    return TileBatch(np.arange(len(batch)), scales, height, width, "any", read_block)


@dataclass(frozen=True)
class _Panel:
    """The columns `column_range` of the updates in `group`, side by side."""

    positions: slice  # of `group` among the rows or the columns
    group: TileBatch
    column_range: slice

    def form_transposed_tile(self, row_range: slice) -> Array:
        """Return (panel_width, row_count), with the columns of each update adjacent."""
        tiles = promote_unsafe_tiles(self.group.form_tiles(row_range, self.column_range))
        return tiles.transpose(1, 0, 2).reshape(tiles.shape[1], -1).T


def _compute_input_side_products(rows: TileBatch, columns: TileBatch, memory_bytes: float, device: Device) -> Array:
    """Compute ‖ΔW_iᵀΔW_j‖² from products of panels, each of which is accumulated over the row tiles."""
    max_elements = count_tile_elements(memory_bytes)
    panel_width = min(MAX_PANEL_WIDTH, math.isqrt(max_elements // 2))  # the accumulators are float64

    def split_panels(batch: TileBatch) -> list[_Panel]:
        return [
            _Panel(positions, group, column_range)
            for positions, group in split_batch(batch, panel_width // batch.width)
            for column_range in split_range(batch.width, panel_width)
        ]

    products = np.zeros((len(rows), len(columns)))
    for row_panel, column_panel in _pair_parts(split_panels(rows), split_panels(columns), is_gram=columns is rows):
        block = _multiply_panels(row_panel, column_panel, max_elements, device)
        products[row_panel.positions, column_panel.positions] += block
        if columns is rows and column_panel is not row_panel:
            products[column_panel.positions, row_panel.positions] += block.T
    return np.asarray(products * np.outer(rows.scales, columns.scales) ** 2)


def _multiply_panels(row_panel: _Panel, column_panel: _Panel, max_elements: int, device: Device) -> Array:
    rows, columns = row_panel.group, column_panel.group
    height = min(
        MAX_SEGMENT_LENGTH,
        max_elements // _count_row_elements(rows, columns),
        max(MIN_PANEL_TILE_HEIGHT, -(-rows.height // CORE_COUNT)),
    )

    def multiply_tiles(row_range: slice) -> Array:
        left = row_panel.form_transposed_tile(row_range)
        right = left if column_panel is row_panel else column_panel.form_transposed_tile(row_range)
        return multiply_transposed(left, right, device)

    total = _sum_in_threads(multiply_tiles, split_range(rows.height, height))
    cross_products = total.reshape(len(rows), len(total) // len(rows), len(columns), -1)
    return np.asarray(np.vecdot(cross_products, cross_products).sum(axis=1))
