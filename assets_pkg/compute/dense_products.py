"""The inner products that involve a dense module, from tiles of both updates."""

from collections.abc import Iterator

import numpy as np

from assets_pkg.compute.module_products import ProductBlock, ProductRequest
from assets_pkg.io.factor_reader import FactorReader
from assets_pkg.io.tile_reader import TileReader
from assets_pkg.kernels.output import narrow_to_output_roots
from assets_pkg.kernels.tile_products import compute_tile_products
from assets_pkg.kernels.tiles import TileBatch, convert_to_tile_batch


def compute_dense_blocks(request: ProductRequest, factor_reader: FactorReader) -> None:
    """Compute the blocks of `request` that `compute_lora_blocks` leaves out."""
    tile_reader = TileReader(factor_reader.adapters)
    row_indices = range(request.row_count)
    column_indices = range(request.row_count, len(factor_reader.adapters))
    dense_rows = _create_dense_batches(request, tile_reader, row_indices)
    dense_columns = _create_dense_batches(request, tile_reader, column_indices)
    dense_partners = dense_rows + dense_columns if request.is_square else dense_columns

    def multiply_tiles(rows: TileBatch, columns: TileBatch, memory_bytes: float) -> None:
        products = compute_tile_products(
            rows, columns, metric=request.metric, memory_bytes=memory_bytes, device=request.device
        )
        request.add_block(ProductBlock(rows.indices, columns.indices, products, np.zeros_like(products)))

    for rows in dense_rows:
        for columns in dense_partners:
            multiply_tiles(rows, columns, request.memory_bytes)
        for columns in _iterate_lora_batches(request, factor_reader, column_indices):
            multiply_tiles(rows, columns, request.memory_bytes / 2)
    if dense_partners:
        for rows in _iterate_lora_batches(request, factor_reader, row_indices):
            for columns in dense_partners:
                multiply_tiles(rows, columns, request.memory_bytes / 2)


def _create_dense_batches(request: ProductRequest, reader: TileReader, indices: range) -> list[TileBatch]:
    """Return one batch of the dense modules among the adapters at `indices`, or none if there are none."""
    modules = reader.find_modules(request.module_name, indices)
    if not modules:
        return []
    batch = reader.create_batch(request.module_name, modules)
    return [batch if request.input_root is None else batch.multiply_inputs(request.input_root)]


def _iterate_lora_batches(request: ProductRequest, reader: FactorReader, indices: range) -> Iterator[TileBatch]:
    """Yield the LoRA modules among the adapters at `indices`. A batch is invalid once the next is requested."""
    # With their rescaled or multiplied copies, the factors take up to half of the budget.
    for group in reader.group_adapters(request.module_name, request.memory_bytes / 6, indices):
        with reader.read_matrix_list(request.module_name, group) as [(_, batches)]:
            for batch in request.apply_input_root(batches):
                yield convert_to_tile_batch(narrow_to_output_roots(batch) if request.metric == "output" else batch)
