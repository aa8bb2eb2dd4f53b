"""Read one dense module of many adapters as a source of tiles."""

from collections.abc import Sequence

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.io.adapter import Adapter, DenseModule
from assets_pkg.io.dense_updates import DenseReader
from assets_pkg.kernels.tiles import TileAxis, TileBatch, combine_axes


class TileReader:
    """Reads the dense modules for one pass, as `FactorReader` reads the others.

    Args:
        adapters: The adapters to which all indices refer.
    """

    def __init__(self, adapters: Sequence[Adapter]) -> None:
        self._adapters = adapters
        self._reader = DenseReader()

    def find_modules(self, module_name: str, indices: range) -> dict[int, DenseModule]:
        """Return the module of each adapter at `indices` in which it is dense, by adapter index."""
        modules = {index: self._adapters[index].layout.modules.get(module_name) for index in indices}
        return {index: module for index, module in modules.items() if isinstance(module, DenseModule)}

    def hash_inputs(self, module_name: str, index: int) -> int:
        """Return `DenseReader.hash_inputs` for the adapter at `index`."""
        return self._reader.hash_inputs(self._adapters[index], module_name)

    def create_batch(self, module_name: str, modules: dict[int, DenseModule]) -> TileBatch:
        """Return the updates of `modules`, a non-empty result of `find_modules`. Nothing is read yet."""
        example = next(iter(modules.values()))
        axis = combine_axes({get_tile_axis(module) for module in modules.values()})

        def form_block(indices: Array, rows: slice, columns: slice) -> Array:
            shape = (len(range(example.d_out)[rows]), len(range(example.d_in)[columns]))
            if axis == "columns":  # in the order of the files, so that no copy transposes
                tiles = np.empty((len(indices), *shape[::-1]), np.float32).mT
            else:
                tiles = np.empty((len(indices), *shape), np.float32)
            for tile, index in zip(tiles, indices, strict=True):
                tile[...] = self._reader.form_rows(self._adapters[index], module_name, rows, columns)
            return tiles

        return TileBatch(np.array(list(modules)), np.ones(len(modules)), example.d_out, example.d_in, axis, form_block)


def get_tile_axis(module: DenseModule) -> TileAxis:
    """Return the ranges of the update that `DenseReader` forms without reading or computing the rest."""
    if module.magnitude or any(term.operation in ("kronecker", "truncated_base") for term in module.terms):
        return "rows"
    if module.base:
        return "columns" if module.base.tensor.is_transposed else "rows"
    whole_tensors = [operand.left for term in module.terms for operand in term.operands if not operand.right]
    return combine_axes(["columns" if tensor.is_transposed else "rows" for tensor in whole_tensors])
