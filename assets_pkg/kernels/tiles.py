"""Updates of any kind, as a source of tiles, and float32 products of tiles that are accurate at any magnitude."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.threads import CORE_COUNT, split_range
from assets_pkg.kernels.device import Device
from assets_pkg.kernels.factor_batch import FactorBatch, get_dimensions
from assets_pkg.kernels.rescaling import is_safe_squared_norm, rescale_batch

MAX_SEGMENT_LENGTH = 2**12  # of a sum in float32
TILE_COPY_COUNT = 6  # a thread holds row and column tiles, the reader's temporaries, and at times float64 copies
COLUMN_CHUNK_WIDTH = 512
ALL = slice(None)

# The ranges that can be formed cheaply. A range of the other axis may cost as much as the whole matrix.
TileAxis = Literal["rows", "columns", "any"]


@dataclass(frozen=True)
class TileBatch:
    """n updates to one weight matrix. Update i is `scales[i] * form_tiles(ALL)[i]`.

    Attributes:
        indices: (n,) The index of each adapter in the caller's list.
        scales: (n,) float64.
        height: The number of rows of an update.
        width: The number of its columns.
        axis: The ranges that `form_block` forms cheaply.
        form_block: A thread-safe function from m consecutive elements of `indices`, a slice of rows and a slice of
            columns to a float32 array of shape (m, row_count, column_count), in any memory order.
        temporary_width: The elements per row that `form_block` holds besides its result.
    """

    indices: Array
    scales: Array
    height: int
    width: int
    axis: TileAxis
    form_block: Callable[[Array, slice, slice], Array]
    temporary_width: int = 0

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def formed_width(self) -> int:
        """The number of elements that forming one row of one update needs."""
        return self.width + self.temporary_width

    @property
    def chunk_width(self) -> int:
        """The width of the column ranges over which a product with many rows of an update is summed."""
        return min(self.width, COLUMN_CHUNK_WIDTH) if self.axis == "columns" else self.width

    def form_tiles(self, rows: slice, columns: slice = ALL) -> Array:
        """Return a block of every update, without the scales: (n, row_count, column_count) float32."""
        return self.form_block(self.indices, rows, columns)

    def select(self, positions: slice) -> Self:
        """Return the updates at `positions` in the batch."""
        return replace(self, indices=self.indices[positions], scales=self.scales[positions])

    def transpose(self) -> Self:
        """Return the batch of the transposed updates. `axis` must not be "rows"."""

        def form_block(indices: Array, rows: slice, columns: slice) -> Array:
            return self.form_block(indices, columns, rows).mT

        return replace(self, height=self.width, width=self.height, axis="rows", form_block=form_block)

    def multiply_inputs(self, root: Array) -> Self:
        """Return the batch of the updates ΔW·root, for a (width, k) float32 `root`."""
        chunks = split_range(self.width, self.chunk_width)

        def form_block(indices: Array, rows: slice, columns: slice) -> Array:
            total = (self.form_block(indices, rows, chunks[0]) @ root[chunks[0], columns]).astype(np.float64)
            for chunk in chunks[1:]:
                total += self.form_block(indices, rows, chunk) @ root[chunk, columns]
            return np.asarray(total, np.float32)

        return replace(self, width=root.shape[1], axis="rows", form_block=form_block, temporary_width=self.chunk_width)


def combine_axes(axes: Collection[TileAxis]) -> TileAxis:
    """Return the axis of updates that are tiled together. Rows win, since every kind of update can form them."""
    if "rows" in axes:
        return "rows"
    return "columns" if "columns" in axes else "any"


def convert_to_tile_batch(batch: FactorBatch) -> TileBatch:
    """Return the same updates as a source of tiles. `batch.indices` must be ascending."""
    batch = rescale_batch(batch)
    d_in, d_out = get_dimensions([batch])

    def form_block(indices: Array, rows: slice, columns: slice) -> Array:
        start = int(np.searchsorted(batch.indices, indices[0]))
        positions = slice(start, start + len(indices))
        return np.asarray(batch.lora_b[positions, rows] @ batch.lora_a[positions, :, columns])

    return TileBatch(batch.indices, batch.scales, d_out, d_in, "any", form_block)


def count_tile_elements(memory_bytes: float) -> int:
    """Return the most elements in one thread's tiles, over all adapters, if all threads share `memory_bytes`."""
    return max(1, int(memory_bytes / (4 * TILE_COPY_COUNT * CORE_COUNT)))


def split_batch(batch: TileBatch, max_size: int) -> list[tuple[slice, TileBatch]]:
    """Split into parts of at most `max_size` updates, and at least one, each with its positions in `batch`."""
    return [(positions, batch.select(positions)) for positions in split_range(len(batch), max_size)]


def promote_unsafe_tiles(tiles: Array) -> Array:
    """Return 3-D `tiles`, as float64 if float32 products of the elements of one would underflow or overflow."""
    vectors = (tiles.mT if tiles.mT.flags.c_contiguous else tiles).reshape(len(tiles), -1)
    is_in_range = is_safe_squared_norm(np.vecdot(vectors, vectors))
    if any(vectors[position].any() for position in np.flatnonzero(~is_in_range)):
        return tiles.astype(np.float64, copy=False)
    return tiles


def multiply_transposed(left: Array, right: Array, device: Device) -> Array:
    """Return `left @ right.mT`, computed on `device`. Passing the same object for both halves the work on a CPU."""
    dtype = np.promote_types(left.dtype, right.dtype)
    device_left = device.from_numpy(left.astype(dtype, copy=False))
    device_right = device_left if right is left else device.from_numpy(right.astype(dtype, copy=False))
    return device.to_numpy(device_left @ device_right.mT)


def compute_tile_gram(row_tiles: Array, column_tiles: Array, device: Device) -> Array:
    """Return the (n, m) float64 inner products of n tiles with m tiles, which may be the same object."""

    def split_segments(tiles: Array) -> list[Array]:
        """Return the whole segments and the remainder, each as (segment_count, n, segment_length)."""
        vectors = promote_unsafe_tiles(tiles).reshape(len(tiles), -1)
        segment_count = vectors.shape[1] // MAX_SEGMENT_LENGTH
        head, tail = np.split(vectors, [segment_count * MAX_SEGMENT_LENGTH], axis=1)
        return [head.reshape(len(tiles), segment_count, MAX_SEGMENT_LENGTH).transpose(1, 0, 2), tail[None]]

    row_segments = split_segments(row_tiles)
    column_segments = row_segments if column_tiles is row_tiles else split_segments(column_tiles)
    products = np.zeros((len(row_tiles), len(column_tiles)))
    for left, right in zip(row_segments, column_segments, strict=True):
        if left.size:
            products += multiply_transposed(left, right, device).sum(axis=0, dtype=np.float64)
    return products
