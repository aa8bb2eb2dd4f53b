"""The tile kernels equal dense float64, whatever the memory budget and the magnitudes."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from assets_pkg.kernels import tile_products
from assets_pkg.kernels.sketch import create_projection
from assets_pkg.kernels.tile_products import OutputFlopCounts, compute_tile_products
from assets_pkg.kernels.tile_statistics import compute_tile_moments_and_sketches
from assets_pkg.kernels.tiles import TileBatch

magnitude_lists = st.lists(st.sampled_from([0, 1e-30, 1e-12, 1e-5, 1, 1e12, 1e30]), min_size=1, max_size=4)
memory_budgets = st.sampled_from([5e3, 5e4, 1e9])
axes = st.sampled_from(["rows", "columns", "any"])


@pytest.fixture(autouse=True, scope="module")
def use_narrow_column_chunks():
    with mock.patch("assets_pkg.kernels.tiles.COLUMN_CHUNK_WIDTH", 5):
        yield


def create_tile_batch(values, scales, axis):
    def form_block(indices, rows, columns):
        return values[indices, rows, columns]

    return TileBatch(np.arange(len(values)), scales, *values.shape[1:], axis, form_block)


def generate_tile_batch(rng, magnitudes, d_out, width, axis):
    """Return a batch, and its float64 updates."""
    values = (rng.normal(0.5, 1, (len(magnitudes), d_out, width)) * np.array(magnitudes)[:, None, None]).astype("f4")
    scales = rng.uniform(-2, 2, len(values))
    return create_tile_batch(values, scales, axis), values * scales[:, None, None]


@pytest.mark.parametrize("algorithm", ["frobenius", "output_side", "input_side"])
@settings(max_examples=25)
@given(
    row_magnitudes=magnitude_lists,
    column_magnitudes=st.none() | magnitude_lists,
    shape=st.tuples(st.integers(1, 30), st.integers(1, 12)),
    memory_bytes=memory_budgets,
    axis=axes,
)
def test_products_match_dense(algorithm, row_magnitudes, column_magnitudes, shape, memory_bytes, axis):
    rng = np.random.default_rng(0)
    metric = "frobenius" if algorithm == "frobenius" else "output"
    rows, row_updates = columns, column_updates = generate_tile_batch(rng, row_magnitudes, *shape, axis)
    if column_magnitudes:
        width = shape[1] if metric == "frobenius" else 3
        columns, column_updates = generate_tile_batch(rng, column_magnitudes, shape[0], width, "any")
    flops = OutputFlopCounts(output_side=algorithm != "output_side", input_side=algorithm != "input_side")
    with mock.patch.object(tile_products, "count_output_flops", return_value=flops):
        products = compute_tile_products(rows, columns, metric=metric, memory_bytes=memory_bytes)
    row_vectors, column_vectors = (
        (updates @ updates.mT if metric == "output" else updates).reshape(len(updates), -1)
        for updates in (row_updates, column_updates)
    )
    norms = np.outer(np.linalg.norm(row_vectors, axis=1), np.linalg.norm(column_vectors, axis=1))
    assert (np.abs(products - row_vectors @ column_vectors.T) <= 1e-6 * norms).all()


@pytest.mark.parametrize("adapter_count", [1, 3])
def test_long_sum_of_equal_terms_keeps_its_digits(adapter_count):
    values = np.full((adapter_count, 1001, 999), 0.1, np.float32)
    batch = create_tile_batch(values, np.ones(adapter_count), "rows")
    products = compute_tile_products(batch, batch, metric="frobenius", memory_bytes=1e9)
    np.testing.assert_allclose(products, values[0].size * float(values[0, 0, 0]) ** 2, rtol=1e-5)


def test_tall_matrix_is_multiplied_on_its_input_side():
    flops = tile_products.count_output_flops((20, 20 * 768), None, d_out=50257)
    assert flops.input_side < flops.output_side / 3


@settings(max_examples=25)
@given(
    magnitudes=magnitude_lists,
    shape=st.tuples(st.sampled_from([1, 64, 150]), st.sampled_from([1, 9, 70])),
    memory_bytes=memory_budgets,
    axis=axes,
)
def test_statistics_match_dense(magnitudes, shape, memory_bytes, axis):
    batch, updates = generate_tile_batch(np.random.default_rng(0), magnitudes, *shape, axis)
    projection = create_projection("module", shape[1], shape[0])
    moments, sketches = compute_tile_moments_and_sketches(batch, projection, memory_bytes)
    norms = np.linalg.matrix_norm(updates)
    expected_sketches = (projection.output_matrix @ updates @ projection.input_matrix).reshape(len(batch), -1)
    assert (np.linalg.norm(sketches - expected_sketches, axis=1) <= 1e-5 * norms).all()
    np.testing.assert_allclose(moments[:, 0], norms**2, rtol=1e-5)
    fourth_moment_roots = np.linalg.matrix_norm(updates.mT @ updates)
    assert (moments[:, 1] >= (1 - 1e-5) * fourth_moment_roots).all()
    assert (moments[:, 1] <= (1 + 1e-5) * (fourth_moment_roots if shape[axis == "columns"] <= 64 else norms**2)).all()
