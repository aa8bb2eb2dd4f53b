"""Hash a new zoo and compute its bounded Gram in one pass, since reading the weights is most of both."""

from dataclasses import replace
from functools import partial

import numpy as np

from assets_pkg._utils.hashing import compute_digest
from assets_pkg.compute import tasks
from assets_pkg.compute.adapter_index import AdapterIndex
from assets_pkg.compute.executor import ShardExecutor
from assets_pkg.compute.gram_blocks import GRAM_BLOCKS_PREFIX, GramBlockBuilder, load_gram_blocks
from assets_pkg.compute.module_statistics import ShardStatistics
from assets_pkg.compute.sharding import ModuleCost, estimate_product_costs
from assets_pkg.compute.statistics import (
    count_adapters_in_memory,
    estimate_statistics_costs,
    load_identities,
    record_identities,
    store_statistics,
)
from assets_pkg.compute.zoo import Zoo, hash_adapters


def hash_adapters_with_products(executor: ShardExecutor, index: AdapterIndex, *, tolerance: float) -> Zoo:
    """Like `hash_adapters`, but if the cache is empty, also cache the Frobenius products within `tolerance`."""
    cache = executor.cache
    is_cold = not load_identities(cache) and not any(load_gram_blocks(cache))
    computed_pair_count = 0
    if tolerance and is_cold and len(index.adapters) <= count_adapters_in_memory(executor, index.adapters):
        computed_pair_count = _run_single_pass(executor, index, tolerance)
    return replace(hash_adapters(executor, index), pair_count_while_hashing=computed_pair_count)


def _run_single_pass(executor: ShardExecutor, index: AdapterIndex, tolerance: float) -> int:
    """Cache the identities, the statistics and one block. Return the number of pairs in that block."""
    cache = executor.cache
    adapter_count = len(index.adapters)
    # The content hashes are not known yet, so the files identify the shards from which a killed run resumes.
    directory_key = f"{GRAM_BLOCKS_PREFIX}/{compute_digest(index.identity_keys, float(tolerance))}"
    builder = GramBlockBuilder(cache, directory_key, (adapter_count, adapter_count))
    statistics_by_key = {
        key: shard_statistics
        for key in cache.list_keys(f"{directory_key}/statistics_*")
        if (shard_statistics := cache.get(key, ShardStatistics))
    }
    builder.load_finished_shards(lambda modules: _get_statistics_key(directory_key, modules) in statistics_by_key)

    statistics_costs = estimate_statistics_costs(index.adapters)
    costs = {
        name: ModuleCost(
            cost.read_bytes,
            cost.flops + statistics_costs[name].flops,
            cost.result_bytes + statistics_costs[name].result_bytes,
        )
        for name, cost in estimate_product_costs(index.adapters, [], is_square=True, is_bounded=True).items()
        if name not in builder.finished_modules
    }
    task = partial(tasks.compute_shard_statistics_and_products, tolerance=tolerance, device_name=executor.device)
    with executor.run_pass(
        "Hashing and Gram", task, index.adapters, costs, index.signatures, uses_device=True
    ) as results:
        for result in results:
            key = _get_statistics_key(directory_key, result.modules)
            statistics_by_key[key] = result.statistics
            cache.put(key, result.statistics, ShardStatistics)
            builder.store_shard(result.products)

    statistics = list(store_statistics(cache, index.adapters, statistics_by_key.values()))
    content_hashes = [item.content_hash for item in statistics]
    # A block has one row per content. The asset `gram` computes the block of a zoo with copies, and reports overflow.
    is_usable = len(set(content_hashes)) == adapter_count and np.isfinite(builder.total).all()
    if is_usable:
        builder.store_block(
            content_hashes, [], is_square=True, metric="frobenius", roots_digest="", tolerance=tolerance
        )
    record_identities(cache, index.adapters, index.identity_keys, statistics)
    for key in statistics_by_key:
        cache.delete(key)
    return adapter_count * (adapter_count + 1) // 2 if is_usable else 0


def _get_statistics_key(directory_key: str, modules: tuple[str, ...]) -> str:
    return f"{directory_key}/statistics_{compute_digest(modules)}"
