"""The moments and sketches of updates of any kind, streamed in tiles."""

from itertools import product

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.threads import iterate_in_threads
from assets_pkg.kernels.sketch import SKETCH_DIMENSION, SKETCH_SIZE, SketchProjection, narrow_sketches
from assets_pkg.kernels.tiles import TileBatch, count_tile_elements, promote_unsafe_tiles, split_batch

MOMENT_BLOCK_HEIGHT = 64
TARGET_TILE_ELEMENTS = 2**18  # of one adapter
MAX_GROUP_SIZE = 16  # the adapters that share one read of the base
FLOPS_PER_ELEMENT = 2 * SKETCH_DIMENSION + MOMENT_BLOCK_HEIGHT


@np.errstate(all="ignore")
def compute_tile_moments_and_sketches(
    batch: TileBatch, projection: SketchProjection, memory_bytes: float
) -> tuple[Array, Array]:
    """Return the counterparts of `compute_moments` and `compute_sketches`, for finite updates of any magnitude.

    The exact √Σσ⁴ = ‖ΔWᵀΔW‖ would cost min(d_in, d_out) operations per element, and only bounds the variance of the
    sketches. So it is replaced by an upper bound, its sum over blocks of MOMENT_BLOCK_HEIGHT rows or columns.

    Returns:
        The moments, (n, 2), and the sketches, (n, SKETCH_SIZE).
    """
    is_transposed = batch.axis == "columns"
    if is_transposed:
        batch = batch.transpose()
        projection = SketchProjection(projection.input_matrix.T, projection.output_matrix.T)
    max_elements = count_tile_elements(memory_bytes)
    row_size = max(batch.formed_width, MOMENT_BLOCK_HEIGHT)
    height = MOMENT_BLOCK_HEIGHT * max(1, min(TARGET_TILE_ELEMENTS, max_elements) // (MOMENT_BLOCK_HEIGHT * row_size))
    groups = split_batch(batch, min(MAX_GROUP_SIZE, max_elements // (height * row_size)))
    row_ranges = [slice(start, min(start + height, batch.height)) for start in range(0, batch.height, height)]
    work_items = list(product(groups, row_ranges))

    def measure_tiles(work_item: tuple[tuple[slice, TileBatch], slice]) -> tuple[slice, Array, Array]:
        (positions, group), row_range = work_item
        tiles = promote_unsafe_tiles(group.form_tiles(row_range))
        tile_sketches = projection.output_matrix[:, row_range] @ (tiles @ projection.input_matrix)
        if is_transposed:
            tile_sketches = tile_sketches.mT
        return positions, _compute_block_moments(tiles), tile_sketches.reshape(len(group), -1)

    moments = np.zeros((len(batch), 2))
    sketches = np.zeros((len(batch), SKETCH_SIZE))
    with iterate_in_threads(measure_tiles, work_items, parallel=len(work_items) > 1) as measurements:
        for positions, tile_moments, tile_sketches in measurements:
            moments[positions] += tile_moments
            sketches[positions] += tile_sketches
    return moments * batch.scales[:, None] ** 2, narrow_sketches(sketches * batch.scales[:, None])


def _compute_block_moments(tiles: Array) -> Array:
    """Return Σσ² and √Σσ⁴ of each of the (n, row_count, width) tiles' blocks, summed over the blocks: (n, 2)."""
    adapter_count, row_count, width = tiles.shape
    if padding := -row_count % MOMENT_BLOCK_HEIGHT:
        tiles = np.pad(tiles, ((0, 0), (0, padding), (0, 0)))
    blocks = tiles.reshape(adapter_count, -1, MOMENT_BLOCK_HEIGHT, width)
    grams = (blocks.mT @ blocks if width < MOMENT_BLOCK_HEIGHT else blocks @ blocks.mT).astype(np.float64)
    block_moments = [np.linalg.trace(grams), np.linalg.matrix_norm(grams)]
    return np.stack(block_moments, axis=1).sum(axis=2)
