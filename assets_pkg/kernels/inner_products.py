"""One weight matrix's contribution to the Gram matrix, by the cheapest algorithm that the tolerance allows."""

from collections.abc import Callable

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.kernels.bounded import compute_bounded_products, compute_frozen_products, count_bounded_flops
from assets_pkg.kernels.device import CPU, Device
from assets_pkg.kernels.exact import compute_exact_products, count_request_flops
from assets_pkg.kernels.factor_batch import (
    FactorBatch,
    FactorBatches,
    concatenate_scales,
    count_adapters,
    get_dimensions,
    sum_ranks,
)
from assets_pkg.kernels.output import compute_output_products
from assets_pkg.kernels.rescaling import rescale_batch, rescale_small_factors
from assets_pkg.kernels.sketch import create_projection
from assets_pkg.metrics import Metric


@np.errstate(all="ignore")
def compute_inner_products(
    rows: FactorBatches,
    columns: FactorBatches,
    *,
    matrix_name: str = "",
    metric: Metric = "frobenius",
    tolerance: float = 0.0,
    device: Device = CPU,
) -> tuple[Array, Array]:
    """Compute the inner products of the updates, scales included, for finite factors of any magnitude.

    Args:
        rows: The updates i. They may be on `device` already, unless `tolerance` is set or `metric` is `output`.
        columns: The updates j. Pass `rows` itself for a Gram matrix, which halves the work.
        matrix_name: Seeds the sketches of the bounded algorithm.
        metric: The inner product. For `activation`, the caller has multiplied the updates by the input root.
        tolerance: The maximum error of a Frobenius cosine. 0 is exact, as `output` always is.
        device: Runs the exact products.

    Returns:
        The products and their error bounds, both (row_count, column_count), in the order of the batches.
    """
    if metric == "output":
        products = compute_output_products(rows, columns, device)
        return products, np.zeros_like(products)
    if not rows[0].is_on_host:
        products = compute_exact_products(rows, columns, device)
        return products * np.outer(concatenate_scales(rows), concatenate_scales(columns)), np.zeros_like(products)

    def compute_rescaled_products(rescale: Callable[[FactorBatch], FactorBatch]) -> tuple[Array, Array]:
        rescaled_rows = [rescale(batch) for batch in rows]
        rescaled_columns = rescaled_rows if columns is rows else [rescale(batch) for batch in columns]
        return _run_cheapest_algorithm(rescaled_rows, rescaled_columns, matrix_name, tolerance, device)

    products, error_bounds = compute_rescaled_products(rescale_small_factors)
    if np.isfinite(products.sum()) and (not tolerance or np.isfinite(error_bounds.sum())):
        return products, error_bounds
    return compute_rescaled_products(rescale_batch)


def _run_cheapest_algorithm(
    rows: FactorBatches, columns: FactorBatches, matrix_name: str, tolerance: float, device: Device
) -> tuple[Array, Array]:
    scales = np.outer(concatenate_scales(rows), concatenate_scales(columns))
    products = compute_frozen_products(rows, columns, device)
    if products is None and tolerance and (columns is rows or _is_bounded_cheaper(rows, columns)):
        projection = create_projection(matrix_name, *get_dimensions(rows))
        if bounded_result := compute_bounded_products(rows, columns, projection, tolerance, device):
            estimates, error_bounds = bounded_result
            return estimates * scales, error_bounds * np.abs(scales)
    if products is None:
        products = compute_exact_products(rows, columns, device)
    return products * scales, np.zeros_like(scales)


def _is_bounded_cheaper(rows: FactorBatches, columns: FactorBatches) -> bool:
    """Return False for a few rows, whose exact products cost less than decomposing every column."""
    batches = (*rows, *columns)
    bounded_flops = count_bounded_flops(count_adapters(batches), sum_ranks(batches), *get_dimensions(rows))
    return bounded_flops < count_request_flops(rows, columns).minimum
