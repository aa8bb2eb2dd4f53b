"""Choose the metric of a zoo from a measurement, and compute its Gram under that metric."""

from functools import cache

import numpy as np

from assets_pkg._utils.arrays import Array, divide_by_norms, normalize_to_cosines
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.initialization_effect import InitializationEffect, measure_initialization_effect
from assets_pkg.compute.executor import ShardExecutor
from assets_pkg.compute.inner_product_cache import compute_cached_gram
from assets_pkg.compute.sharding import compute_module_usage
from assets_pkg.compute.statistics import compute_statistics, load_statistics
from assets_pkg.compute.zoo import Zoo
from assets_pkg.metrics import Metric, MetricSetting


def compute_similarity(
    executor: ShardExecutor, zoo: Zoo, gram: Gram, groups: Array, metric: MetricSetting
) -> tuple[Gram, InitializationEffect | None, int]:
    """Return the Gram to analyse, the effect of initialization if there are several, and the number of computed pairs.

    Args:
        executor: Reads the weights, if another metric than Frobenius is needed and not cached.
        zoo: The n adapters, with `input_roots` if `metric` is "activation".
        gram: Their Frobenius Gram.
        groups: Each adapter's initialization, shape (n,), or 0 where it is unknown.
        metric: With "auto", `output` is chosen if initialization dominates the Frobenius Gram.
    """
    indices = np.flatnonzero((groups > 0) & (gram.norms > 0))
    computed_pair_count = 0

    @cache
    def compute_metric_gram(gram_metric: Metric) -> Gram:
        nonlocal computed_pair_count
        metric_gram, pair_count = compute_cached_gram(executor, zoo, metric=gram_metric)
        computed_pair_count += pair_count
        return metric_gram.symmetrize()

    def compute_output_cosines() -> tuple[Array, Array]:
        output_gram = compute_metric_gram("output").select(indices)
        chance_products = _compute_chance_products(executor, zoo.select(indices.tolist()))
        chance_cosines = divide_by_norms(chance_products, output_gram.norms, output_gram.norms)
        return normalize_to_cosines(output_gram.matrix), chance_cosines

    effect = None
    if len(set(groups[indices])) > 1:
        # A second pass over the weights is not made for a measurement that cannot change the metric.
        reference = compute_output_cosines if metric in ("auto", "output") else None
        effect = measure_initialization_effect(gram.select(indices).matrix, groups[indices], reference)
    if metric == "auto":
        metric = "output" if effect and effect.dominates else "frobenius"
    similarity = gram if metric == "frobenius" else compute_metric_gram(metric)
    return similarity, effect, computed_pair_count


def _compute_chance_products(executor: ShardExecutor, zoo: Zoo) -> Array:
    """Return the (n, n) mean `output` products after random rotations: Σ ‖ΔW_i‖²‖ΔW_j‖² / d_out over the modules."""
    usages = compute_module_usage(zoo.adapters)
    statistics = [load_statistics(executor.cache, content_hash) for content_hash in zoo.content_hashes]
    if not all(statistics):
        statistics = list(compute_statistics(executor, zoo.adapters, zoo.signatures))
    squared_norms = np.zeros((len(zoo.adapters), len(zoo.modules)))
    for row, item in zip(squared_norms, filter(None, statistics), strict=True):
        squared_norm_by_module = dict(zip(item.modules, item.moments[:, 0], strict=True))
        row[:] = [squared_norm_by_module.get(name, 0.0) for name in zoo.modules]
    dimensions = np.array([usages[name].example.d_out * usages[name].example.expert_count for name in zoo.modules])
    return np.asarray((squared_norms / dimensions) @ squared_norms.T)
