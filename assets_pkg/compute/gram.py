"""Compute inner products from the weights, without a cache."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from assets_pkg._utils.arrays import Array, divide_by_norms
from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.analysis.gram import Gram
from assets_pkg.compute import tasks
from assets_pkg.compute.adapter_index import AdapterIndex
from assets_pkg.compute.executor import ShardExecutor, SourceSignatures
from assets_pkg.compute.input_roots import InputRoots
from assets_pkg.compute.sharding import compute_module_usage, estimate_product_costs
from assets_pkg.compute.statistics import load_identities
from assets_pkg.compute.zoo import hash_adapters
from assets_pkg.errors import InputError, NonFiniteError
from assets_pkg.io.adapter import Adapter
from assets_pkg.io.validation import stack_initialization_samples
from assets_pkg.metrics import Metric

MIN_HINT_FLOPS = 5e12
MIN_HINT_SPEEDUP = 3
SUGGESTED_TOLERANCE = 0.005

logger = logging.getLogger("lora_atlas")


@contextmanager
def run_product_pass(
    executor: ShardExecutor,
    rows: Sequence[Adapter],
    other_columns: Sequence[Adapter],
    signatures: SourceSignatures,
    *,
    metric: Metric,
    tolerance: float,
    is_square: bool = True,
    skipped_modules: Collection[str] = (),
    input_roots: InputRoots | None = None,
) -> Iterator[Iterator[tasks.ShardProducts]]:
    """Yield an iterator over each shard's inner products, as `ShardExecutor.run_pass` does.

    Args:
        executor: Runs the shards.
        rows: The row adapters, which are also the first columns.
        other_columns: The remaining columns.
        signatures: The files that must stay unchanged.
        metric: The inner product.
        tolerance: The maximum error of a cosine.
        is_square: Whether to compute the products of `rows` with each other.
        skipped_modules: Modules whose products the caller already has, or does not need.
        input_roots: Required by the `activation` metric, and ignored by any other.

    Raises:
        InputError: If the `activation` metric needs a root that `input_roots` lacks.
        NonFiniteError: From the iterator, if a product is NaN or infinite.
    """
    costs = estimate_product_costs(rows, other_columns, is_square=is_square, is_bounded=tolerance > 0, metric=metric)
    remaining_costs = {module_name: cost for module_name, cost in costs.items() if module_name not in skipped_modules}
    roots: dict[str, Array] = {}
    if metric == "activation":
        if not is_square:  # a module that no column has contributes zero, and so needs no root
            column_usages = compute_module_usage(other_columns)
            remaining_costs = {name: cost for name, cost in remaining_costs.items() if name in column_usages}
        roots = _select_roots(input_roots, remaining_costs)
    task = partial(
        tasks.compute_shard_products,
        row_count=len(rows),
        is_square=is_square,
        metric=metric,
        tolerance=tolerance,
        device_name=executor.device,
    )

    def validate_result(result: tasks.ShardProducts) -> tasks.ShardProducts:
        if not np.isfinite(result.total).all():
            raise NonFiniteError(
                f"The inner products of the weights in {', '.join(signatures)} are NaN or infinite. "
                "Check for an adapter whose training diverged."
            )
        return result

    adapters = [*rows, *other_columns]
    description = "Gram" if metric == "frobenius" else f"Gram ({metric})"
    with executor.run_pass(
        description, task, adapters, remaining_costs, signatures, uses_device=True, input_roots=roots
    ) as results:
        yield map(validate_result, results)


def _select_roots(input_roots: InputRoots | None, module_names: Collection[str]) -> dict[str, Array]:
    roots = input_roots.roots if input_roots else {}
    if missing_names := [name for name in module_names if name not in roots]:
        raise InputError(
            f"The activation metric has no input moment for {format_truncated_list(missing_names, 3)}, since it "
            "measures only the modules of a build's adapters. Build a zoo that includes an adapter with these "
            "modules, or use another --metric."
        )
    return {name: roots[name] for name in module_names}


def build_gram(adapters: Sequence[Adapter], products: Array, error_bounds: Array, metric: Metric) -> Gram:
    """Wrap (n, n) inner products in a Gram, unsymmetrized, with the largest of `error_bounds` as a cosine."""
    norms = np.sqrt(np.diag(products).clip(min=0))
    return Gram(
        names=tuple(adapter.name for adapter in adapters),
        matrix=products,
        error_bound=float(divide_by_norms(error_bounds, norms, norms).max()),
        base_model=adapters[0].layout.base_model,
        metric=metric,
    )


def compute_uncached_gram(
    executor: ShardExecutor,
    index: AdapterIndex,
    *,
    tolerance: float,
    metric: Metric = "frobenius",
    skipped_modules: Collection[str] = (),
    input_roots: InputRoots | None = None,
) -> Gram:
    """Compute the symmetrized Gram matrix in a single pass, without hashing the adapters.

    Raises:
        ValidationError: If an adapter contains NaN or infinite values.
        NonFiniteError: If the weights are finite but their products are not.
    """
    shape = (len(index.adapters), len(index.adapters))
    products = np.zeros(shape)
    error_bounds = np.zeros(shape)
    try:
        with run_product_pass(
            executor,
            index.adapters,
            [],
            index.signatures,
            metric=metric,
            tolerance=tolerance,
            skipped_modules=skipped_modules,
            input_roots=input_roots,
        ) as results:
            for result in results:
                products += result.total
                if result.error_bounds is not None:
                    error_bounds += result.error_bounds
    except NonFiniteError:
        hash_adapters(executor, index)  # raises an error that names every non-finite adapter
        raise
    return build_gram(index.adapters, products, error_bounds, metric).symmetrize()


def log_tolerance_hint(executor: ShardExecutor, index: AdapterIndex) -> None:
    """Before a long exact run on mostly new adapters whose lora_A has barely drifted, log what a tolerance saves."""
    sampled_indices, samples = stack_initialization_samples(index.initialization_samples)
    if not sampled_indices:
        return
    identities = load_identities(executor.cache)
    if 2 * sum(key in identities for key in index.identity_keys) > len(index.identity_keys):
        return

    def estimate_flops(*, is_bounded: bool) -> float:
        costs = estimate_product_costs(index.adapters, [], is_square=True, is_bounded=is_bounded)
        return sum(cost.flops for cost in costs.values())

    mean_sample = samples.mean(axis=0)
    drift = float(np.linalg.norm(samples - mean_sample, axis=1).max() / (np.linalg.norm(mean_sample) or np.inf))
    # Without any drift, lora_A is frozen and the exact run is already fast.
    if not 1e-12 < 2 * drift**2 < SUGGESTED_TOLERANCE:
        return
    exact_flops = estimate_flops(is_bounded=False)
    bounded_flops = estimate_flops(is_bounded=True)
    if exact_flops > max(MIN_HINT_FLOPS, MIN_HINT_SPEEDUP * bounded_flops):
        logger.info(
            f"lora_A has drifted only {drift:.1%} in a sample, so --tolerance {SUGGESTED_TOLERANCE} should need about "
            f"1/{exact_flops / bounded_flops:.0f} of the arithmetic, with every cosine within {SUGGESTED_TOLERANCE} "
            "of exact."
        )
