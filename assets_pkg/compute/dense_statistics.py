"""The hashes, moments and sketches of dense modules."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from assets_pkg._utils.threads import map_in_threads
from assets_pkg.compute.module_statistics import ShardStatistics
from assets_pkg.io.adapter import Adapter, DenseModule
from assets_pkg.io.factor_reader import MIN_PARALLEL_ELEMENTS
from assets_pkg.io.tile_reader import TileReader, get_tile_axis
from assets_pkg.kernels.sketch import create_projection
from assets_pkg.kernels.tile_statistics import compute_tile_moments_and_sketches
from assets_pkg.kernels.tiles import TileAxis


def measure_dense_modules(
    statistics: ShardStatistics, module_index: int, adapters: Sequence[Adapter], memory_bytes: float
) -> None:
    """Fill in one module's statistics for the adapters in which it is dense, of which there must be at least one."""
    module_name = statistics.modules[module_index]
    reader = TileReader(adapters)
    modules = reader.find_modules(module_name, range(len(adapters)))
    example = next(iter(modules.values()))
    is_large = example.d_in * example.d_out > MIN_PARALLEL_ELEMENTS
    hashes = map_in_threads(partial(reader.hash_inputs, module_name), modules, parallel=is_large)
    statistics.hashes[list(modules), module_index] = hashes

    # The bound on the fourth moment depends on the axis, which therefore must not depend on the other adapters.
    modules_by_axis: dict[TileAxis, dict[int, DenseModule]] = defaultdict(dict)
    for index, module in modules.items():
        modules_by_axis[get_tile_axis(module)][index] = module
    projection = create_projection(module_name, example.d_in, example.d_out)
    for axis_modules in modules_by_axis.values():
        batch = reader.create_batch(module_name, axis_modules)
        moments, sketches = compute_tile_moments_and_sketches(batch, projection, memory_bytes)
        statistics.add_measurements(batch.indices, module_index, moments, sketches)
