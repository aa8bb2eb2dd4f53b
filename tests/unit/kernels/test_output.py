"""The `output` kernel equals tr(ΔW_iΔW_iᵀ ΔW_jΔW_jᵀ) from dense float64 updates."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from assets_pkg.kernels import exact
from assets_pkg.kernels.inner_products import compute_inner_products
from tests.helpers.factor_batches import generate_factor_batches
from tests.helpers.output_metric import compute_batch_output_gram

DEFECTS = ("none", "dependent_rows", "zero_row", "zero_a", "zero_b", "unbalanced_rows")
rank_lists = st.lists(st.sampled_from([1, 2, 5, 17]), min_size=1, max_size=5)


def apply_defect(batch, defect):
    lora_a, lora_b = batch.lora_a[0], batch.lora_b[0]
    match defect:
        case "dependent_rows":
            lora_a[-1] = 2 * lora_a[0]
        case "zero_row":
            lora_a[0] = 0
        case "zero_a":
            lora_a[:] = 0
        case "zero_b":
            lora_b[:] = 0
        case "unbalanced_rows":
            lora_a[0] *= 1e-9
            lora_b[:, 0] *= 1e9


@pytest.mark.parametrize("tiled_slowdown", [0, np.inf], ids=["tiled", "factored"])
@given(
    seed=st.integers(0, 2**32 - 1),
    row_ranks=rank_lists,
    column_ranks=st.none() | rank_lists,
    shape=st.tuples(st.integers(1, 24), st.integers(1, 24)),
    defect=st.sampled_from(DEFECTS),
    magnitudes=st.tuples(*[st.sampled_from([1e-18, 1e-6, 1, 1e18])] * 2),
)
def test_products_match_dense(tiled_slowdown, seed, row_ranks, column_ranks, shape, defect, magnitudes):
    rng = np.random.default_rng(seed)
    rows, _ = generate_factor_batches(rng, row_ranks, *shape)
    columns = generate_factor_batches(rng, column_ranks, *shape)[0] if column_ranks else rows
    for batch in rows:
        apply_defect(batch, defect)
        batch.lora_a[0] *= magnitudes[0]
        batch.lora_b[0] *= magnitudes[1]
        batch.scales[-1] *= -1
    with mock.patch.object(exact, "TILED_SLOWDOWN", tiled_slowdown):
        products, error_bounds = compute_inner_products(rows, columns, metric="output", tolerance=0.01)
    expected = compute_batch_output_gram([*rows, *columns])
    row_count = len(row_ranks)
    norms = np.sqrt(np.diag(expected))
    errors = np.abs(products - expected[:row_count, row_count:])
    assert (errors <= 1e-5 * np.outer(norms[:row_count], norms[row_count:])).all()
    assert not error_bounds.any()


def test_batch_that_exceeds_the_cpu_cache_is_split(monkeypatch):
    monkeypatch.setattr("assets_pkg.kernels.factor_batch.CPU_CACHE_ELEMENTS", 100)
    batches, _ = generate_factor_batches(np.random.default_rng(0), [2] * 7, 12, 10)
    products, _ = compute_inner_products(batches, batches, metric="output")
    np.testing.assert_allclose(products, compute_batch_output_gram(batches), rtol=1e-5)


@pytest.mark.parametrize("factor", ["lora_a", "lora_b"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_factor_gives_a_non_finite_product(factor, value):
    batches, _ = generate_factor_batches(np.random.default_rng(0), [2, 2], 6, 5)
    getattr(batches[0], factor)[0, 0, 0] = value
    assert not np.isfinite(compute_inner_products(batches, batches, metric="output")[0][0, 0])
