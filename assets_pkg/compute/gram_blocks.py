"""The cache format of inner products: rectangular blocks of the Gram matrix that were computed together.

A block is a cache directory. It has one entry per finished shard, from which a killed run resumes, and the entry
`total` once all shards have finished.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.hashing import compute_digest
from assets_pkg.compute.cache import Cache
from assets_pkg.compute.executor import ShardExecutor
from assets_pkg.compute.gram import run_product_pass
from assets_pkg.compute.tasks import ShardProducts
from assets_pkg.compute.zoo import Zoo
from assets_pkg.metrics import Metric

GRAM_BLOCKS_PREFIX = "gram_blocks_2"  # increment the number whenever a kernel's results change

logger = logging.getLogger("lora_atlas")


@dataclass(frozen=True)
class GramBlock:
    """The inner products of some adapters with others, summed over modules.

    Attributes:
        row_hashes: The content hashes of the rows.
        column_hashes: `row_hashes`, followed by those of the other columns.
        is_square: Whether the products of the rows with each other were computed. If not, those cells are zero.
        metric: The inner product.
        roots_digest: The digest of the `activation` metric's roots, or "" under any other metric.
        tolerance: The maximum error of a cosine, or 0 if the block is exact.
        total: (row_count, column_count) float64.
        error_bounds: The same shape, or None if the block is exact.
        shard_keys: The cache keys of the `ShardProducts` that have the per-module products.
    """

    row_hashes: tuple[str, ...]
    column_hashes: tuple[str, ...]
    is_square: bool
    metric: Metric
    roots_digest: str
    tolerance: float
    total: Array
    error_bounds: Array | None
    shard_keys: tuple[str, ...]


def load_gram_blocks(cache: Cache) -> Iterator[tuple[str, GramBlock]]:
    """Yield the key of each finished block's directory, and the block."""
    for key in cache.list_keys(f"{GRAM_BLOCKS_PREFIX}/*/total"):
        if block := cache.get(key, GramBlock):
            yield key.removesuffix("/total"), block


class GramBlockBuilder:
    """Sums and caches the shards of one block.

    Args:
        cache: Stores the shards and the block.
        directory_key: The block's directory.
        shape: The number of rows and of columns.
    """

    def __init__(self, cache: Cache, directory_key: str, shape: tuple[int, int]) -> None:
        self.total = np.zeros(shape)
        self.finished_modules: set[str] = set()
        self._cache = cache
        self._directory_key = directory_key
        self._error_bounds = np.zeros(shape)
        self._shard_keys: list[str] = []

    def load_finished_shards(self, is_usable: Callable[[tuple[str, ...]], bool] = bool) -> None:
        """Add the shards that an interrupted run finished, if `is_usable` accepts their module names."""
        for key in self._cache.list_keys(f"{self._directory_key}/shard_*"):
            result = self._cache.get(key, ShardProducts)
            # Runs with different partitions can leave overlapping shards.
            if result and self.finished_modules.isdisjoint(result.modules) and is_usable(result.modules):
                self._add_shard(key, result)
        if self.finished_modules:
            logger.info(f"Resuming the Gram: {len(self.finished_modules)} modules are finished.")

    def store_shard(self, result: ShardProducts) -> None:
        """Cache and add a new shard."""
        key = f"{self._directory_key}/shard_{compute_digest(result.modules)}"
        self._cache.put(key, result, ShardProducts)
        self._add_shard(key, result)

    def store_block(
        self,
        row_hashes: Sequence[str],
        other_column_hashes: Sequence[str],
        *,
        is_square: bool,
        metric: Metric,
        roots_digest: str,
        tolerance: float,
    ) -> GramBlock:
        """Cache and return the finished block. The arguments are as in `GramBlock`."""
        is_exact = not self._error_bounds.any()
        block = GramBlock(
            row_hashes=tuple(row_hashes),
            column_hashes=(*row_hashes, *other_column_hashes),
            is_square=is_square,
            metric=metric,
            roots_digest=roots_digest,
            tolerance=0.0 if is_exact else tolerance,
            total=self.total,
            error_bounds=None if is_exact else self._error_bounds,
            shard_keys=tuple(self._shard_keys),
        )
        self._cache.put(f"{self._directory_key}/total", block, GramBlock)
        return block

    def _add_shard(self, key: str, result: ShardProducts) -> None:
        self.total += result.total
        if result.error_bounds is not None:
            self._error_bounds += result.error_bounds
        self.finished_modules.update(result.modules)
        self._shard_keys.append(key)


def compute_gram_block(
    executor: ShardExecutor, rows: Zoo, other_columns: Zoo, *, is_square: bool, metric: Metric, tolerance: float
) -> GramBlock:
    """Compute and cache one block, reusing the shards that an interrupted run finished."""
    roots_digest = rows.get_roots_digest(metric)
    hashes = (rows.content_hashes, other_columns.content_hashes)
    block_digest = compute_digest(*hashes, is_square, metric, roots_digest, float(tolerance))
    shape = (len(rows.adapters), len(rows.adapters) + len(other_columns.adapters))
    builder = GramBlockBuilder(executor.cache, f"{GRAM_BLOCKS_PREFIX}/{block_digest}", shape)
    builder.load_finished_shards()
    with run_product_pass(
        executor,
        rows.adapters,
        other_columns.adapters,
        {**rows.signatures, **other_columns.signatures},
        metric=metric,
        tolerance=tolerance,
        is_square=is_square,
        skipped_modules=builder.finished_modules,
        input_roots=rows.input_roots,
    ) as results:
        for result in results:
            builder.store_shard(result)
    return builder.store_block(
        *hashes, is_square=is_square, metric=metric, roots_digest=roots_digest, tolerance=tolerance
    )


def load_module_products(cache: Cache, block: GramBlock) -> Iterator[tuple[str, Array]]:
    """Yield each module's name and its part of `block.total`, reading each shard once.

    Raises:
        FileNotFoundError: If a shard is not in the cache.
    """
    for key in block.shard_keys:
        result = cache.get(key, ShardProducts)
        if result is None:
            raise FileNotFoundError(
                f"The cache entry {key} in {cache.directory} is missing or damaged. "
                "Check that the directory is writable, and run again."
            )
        yield from zip(result.modules, result.module_products, strict=True)
