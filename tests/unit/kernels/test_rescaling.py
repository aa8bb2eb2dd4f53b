"""The kernels on factors of every finite magnitude, against dense float64 updates."""

from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from assets_pkg.errors import InputError
from assets_pkg.kernels.device import get_device
from assets_pkg.kernels.factor_batch import FactorBatch
from assets_pkg.kernels.inner_products import compute_inner_products
from assets_pkg.kernels.merge import convert_to_float32, merge_batches, truncate_sum
from assets_pkg.kernels.rescaling import rescale_batch, rescale_small_factors
from assets_pkg.kernels.sketch import compute_moments_and_sketches, create_projection
from tests.helpers.factor_batches import generate_factor_batches

ADAPTER_COUNT = 5
EXPONENTS = st.sampled_from([0, 0, -44, -30, -22, -20, -10, 10, 18, 20, 37]) | st.integers(-44, 37)


@st.composite
def draw_batch(draw):
    """Draw a batch whose magnitudes differ by factor, and within a factor by adapter, component or element."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    rank, d_in, d_out = draw(st.sampled_from([(3, 40, 30), (8, 9, 10)]))  # the factored and the tiled algorithm
    drift = draw(st.sampled_from([0, 0.01, 1]))  # the frozen, the bounded and the exact algorithm
    lora_a = rng.standard_normal((rank, d_in)) + drift * rng.standard_normal((ADAPTER_COUNT, rank, d_in))
    lora_b = rng.standard_normal((ADAPTER_COUNT, d_out, rank))
    regions = st.sampled_from([np.s_[:], np.s_[1], np.s_[:, 1], np.s_[2, 1, 3]])
    for factor in (lora_a, lora_b.mT):
        multipliers = np.full(factor.shape, 10.0 ** draw(EXPONENTS))
        multipliers[draw(regions)] = draw(st.just(0) | EXPONENTS.map(lambda exponent: 10.0**exponent))
        factor *= multipliers
    dtype = draw(st.sampled_from([np.float32, ml_dtypes.bfloat16]))
    scales = np.ones(ADAPTER_COUNT)
    scales[draw(st.sampled_from([np.s_[:], 0]))] = 10.0 ** draw(st.just(0) | st.integers(-37, 37))
    factors = [factor.astype(dtype).astype(np.float32) for factor in (lora_a, lora_b)]
    return FactorBatch(np.arange(ADAPTER_COUNT), scales, *factors)


def compute_updates(batch):
    return batch.scales[:, None, None] * (batch.lora_b.astype(float) @ batch.lora_a.astype(float))


@settings(max_examples=100)
@given(draw_batch(), st.sampled_from([0, 0.005]))
def test_products_and_sketches_match_dense(batch, tolerance):
    updates = compute_updates(batch)
    vectors = updates.reshape(ADAPTER_COUNT, -1)
    expected = vectors @ vectors.T
    norms = np.linalg.norm(vectors, axis=1)
    max_errors = 1e-5 * np.outer(norms, norms)

    batches = [batch]
    products, error_bounds = compute_inner_products(batches, batches, tolerance=tolerance)
    assert np.all(np.abs(products - expected) <= error_bounds + max_errors)
    assert np.all(error_bounds <= 1.001 * tolerance * np.outer(norms, norms))
    cross_products, _ = compute_inner_products(batch.split(1)[:2], batches)
    assert np.all(np.abs(cross_products - expected[:2]) <= max_errors[:2])

    projection = create_projection("m", updates.shape[2], updates.shape[1])
    moments, sketches = compute_moments_and_sketches(batch, projection)
    assert moments[:, 0] == pytest.approx(norms**2, rel=1e-5, abs=0)
    expected_sketches = (projection.output_matrix @ updates @ projection.input_matrix).reshape(sketches.shape)
    assert np.all(np.abs(sketches - expected_sketches) <= 1e-5 * norms[:, None])


@pytest.mark.parametrize("min_tensor_core_flops", [0, np.inf], ids=["tensor_cores", "float64"])
@settings(max_examples=15)
@given(draw_batch())
def test_torch_products_match_dense(min_tensor_core_flops, batch):
    pytest.importorskip("torch")
    vectors = compute_updates(batch).reshape(ADAPTER_COUNT, -1)
    norms = np.linalg.norm(vectors, axis=1)
    device = get_device("torch-cpu")
    batches = device.transfer_batches([batch])
    with mock.patch("assets_pkg.kernels.exact.MIN_TENSOR_CORE_FLOPS", min_tensor_core_flops):
        products, _ = compute_inner_products(batches, batches, device=device)
    assert np.all(np.abs(products - vectors @ vectors.T) <= 1e-5 * np.outer(norms, norms))


@given(draw_batch(), st.sampled_from([None, 2]))
def test_merge_matches_dense_or_is_refused(batch, rank):
    coefficients = np.array([1, -2, 0.5, 3, 1])
    expected = np.tensordot(coefficients, compute_updates(batch), 1)
    if rank is None:
        factors = merge_batches([batch], coefficients)
    else:
        factors = truncate_sum((merge_batches([part], coefficients) for part in batch.split(1)), rank)
        u, singular_values, vt = np.linalg.svd(expected)
        expected = u[:, :rank] * singular_values[:rank] @ vt[:rank]
    magnitude = np.abs(expected).max()
    try:
        factors = convert_to_float32(factors, "m")
    except InputError:
        assert not 1e-74 < magnitude < 1e75
        return
    assert factors.lora_a.dtype == factors.lora_b.dtype == np.float32
    assert np.abs(factors.lora_b.astype(float) @ factors.lora_a - expected).max() <= 1e-4 * magnitude


def test_zero_update_does_not_hide_tiny_ones_in_merge():
    [batch], _ = generate_factor_batches(np.random.default_rng(0), [2] * 2, 5, 4)
    batch.lora_b[...] *= np.array([0, 1e-43], np.float32)[:, None, None]
    factors = convert_to_float32(merge_batches([batch], np.ones(2)), "m")
    assert factors.lora_b.astype(float) @ factors.lora_a == pytest.approx(compute_updates(batch)[1], abs=1e-48)


@pytest.mark.parametrize("coefficient", [1e90, 1e-90])
def test_merge_outside_float32_is_refused(coefficient):
    batches, _ = generate_factor_batches(np.random.default_rng(0), [2], 5, 4)
    with pytest.raises(InputError, match=r"factors of q_proj .* float32's range"):
        convert_to_float32(merge_batches(batches, np.array([coefficient])), "q_proj")


def test_ordinary_and_untrained_factors_are_not_copied():
    [batch], _ = generate_factor_batches(np.random.default_rng(0), [4] * 6, 50, 40)
    batch.lora_b[0] = 0
    assert rescale_small_factors(batch) is batch
    assert rescale_batch(batch) is batch


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_element_is_not_hidden(value):
    [batch], _ = generate_factor_batches(np.random.default_rng(0), [2] * 2, 5, 4)
    batch = replace(batch, lora_a=batch.lora_a * np.float32(1e30))
    batch.lora_a[0, 1] = 0
    batch.lora_b[0, 2, 1] = value
    moments, _ = compute_moments_and_sketches(batch, create_projection("m", 5, 4))
    assert np.isfinite(moments).all(axis=1).tolist() == [False, True]
