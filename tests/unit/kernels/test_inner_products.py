from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from assets_pkg.kernels.device import CPU
from assets_pkg.kernels.exact import compute_gram_factored, compute_gram_tiled, count_exact_flops
from assets_pkg.kernels.inner_products import compute_inner_products
from tests.helpers.factor_batches import generate_factor_batches
from tests.helpers.zoos import compute_cosine_error

RANKS = st.lists(st.sampled_from([1, 2, 5, 16]), min_size=1, max_size=9)
DIMENSIONS = st.integers(1, 90)
SMALL_BLOCK_DEVICE = replace(CPU, block_row_count=12, tile_element_count=2**10)
ALGORITHMS = [compute_gram_factored, compute_gram_tiled]


def compute_scaled_products(algorithm, rows, columns, device=CPU, *, parallel=False):
    row_scales = np.concatenate([batch.scales for batch in rows])
    column_scales = np.concatenate([batch.scales for batch in columns])
    return algorithm(rows, columns, device, parallel=parallel) * np.outer(row_scales, column_scales)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@given(st.integers(0, 999), RANKS, RANKS, DIMENSIONS, DIMENSIONS, st.booleans())
def test_exact_products_match_dense(algorithm, seed, row_ranks, column_ranks, d_in, d_out, parallel):
    rng = np.random.default_rng(seed)
    rows, dense_rows = generate_factor_batches(rng, row_ranks, d_in, d_out)
    columns, dense_columns = generate_factor_batches(rng, column_ranks, d_in, d_out)
    gram = compute_scaled_products(algorithm, rows, rows, SMALL_BLOCK_DEVICE, parallel=parallel)
    cross_products = compute_scaled_products(algorithm, rows, columns, SMALL_BLOCK_DEVICE, parallel=parallel)
    # Relative to the magnitude of the factors, since an update with a dimension of 1 can cancel to zero.
    magnitude = 16 * d_in * d_out
    assert np.abs(gram - dense_rows @ dense_rows.T).max() < 1e-4 * magnitude
    assert np.abs(cross_products - dense_rows @ dense_columns.T).max() < 1e-4 * magnitude


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_long_sums_keep_six_digits(algorithm):
    batches, dense = generate_factor_batches(np.random.default_rng(0), [32] * 3, 2560, 2000)
    gram = compute_scaled_products(algorithm, batches, batches, parallel=True)
    assert compute_cosine_error(gram, dense @ dense.T) < 1e-6


def test_packed_columns_match_dense():
    rng = np.random.default_rng(0)
    rows, dense_rows = generate_factor_batches(rng, [16] * 9, 30, 20)
    columns, dense_columns = generate_factor_batches(rng, [2, 5, 5], 30, 20)
    products = compute_scaled_products(compute_gram_factored, rows, columns)
    assert products == pytest.approx(dense_rows @ dense_columns.T, abs=0.01)


def test_flop_counts_match_formulas():
    flops = count_exact_flops((134, 134 * 64), None, 2560, 32)
    assert flops.factored == (134 * 64) ** 2 * (2560 + 32)
    assert flops.minimum == flops.tiled == (2 * 134 * 64 + 134**2) * 2560 * 32


@settings(max_examples=150)
@given(
    st.integers(0, 999),
    RANKS,
    DIMENSIONS,
    DIMENSIONS,
    st.sampled_from([0, 0.001, 0.01, 0.03, 0.05, 0.1, 0.3, 1]),
    st.sampled_from([1e-4, 0.005, 0.05]),
    st.booleans(),
)
def test_error_bound_holds_within_tolerance(seed, ranks, d_in, d_out, drift, tolerance, has_two_initializations):
    rng = np.random.default_rng(seed)
    groups = [
        generate_factor_batches(rng, ranks, d_in, d_out, initialization=rng.standard_normal((16, d_in)), drift=drift)
        for _ in range(1 + has_two_initializations)
    ]
    batches = [batch for group_batches, _ in groups for batch in group_batches]
    dense = np.concatenate([dense_rows for _, dense_rows in groups])
    products, error_bounds = compute_inner_products(batches, batches, matrix_name="m", tolerance=tolerance)
    norms = np.linalg.norm(dense, axis=1)
    norm_products = np.outer(norms, norms)
    assert np.all(np.abs(products - dense @ dense.T) <= error_bounds + 1e-5 * norm_products.max())
    assert np.all(error_bounds <= tolerance * norm_products * 1.001)


def test_bounded_algorithm_requires_shared_initialization():
    rng = np.random.default_rng(0)
    initialization = rng.standard_normal((4, 64))
    related, dense = generate_factor_batches(rng, [4] * 10, 64, 48, initialization=initialization, drift=0.01)
    unrelated, _ = generate_factor_batches(rng, [4] * 10, 64, 48)
    products, error_bounds = compute_inner_products(related, related, tolerance=0.005)
    assert error_bounds.any()
    assert compute_cosine_error(products, dense @ dense.T) < 1e-4
    _, error_bounds = compute_inner_products(unrelated, unrelated, tolerance=0.005)
    assert not error_bounds.any()


def test_frozen_lora_a_is_exact_at_reduced_width(monkeypatch):
    rng = np.random.default_rng(0)
    batches, dense = generate_factor_batches(rng, [4] * 10, 64, 48, initialization=rng.standard_normal((4, 64)))
    monkeypatch.setattr("assets_pkg.kernels.inner_products.compute_exact_products", None)
    products, error_bounds = compute_inner_products(batches, batches)
    assert compute_cosine_error(products, dense @ dense.T) < 1e-6
    assert not error_bounds.any()
