"""The GPU code path against float64, on CPU tensors, and on a GPU if there is one."""

import gc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

from assets_pkg.compute import tasks
from assets_pkg.errors import SourceChangedError, ValidationError
from assets_pkg.kernels import accelerator, exact
from assets_pkg.kernels.device import get_device
from assets_pkg.kernels.factor_batch import FactorBatch
from assets_pkg.kernels.inner_products import compute_inner_products
from tests.helpers.cli import run_cli, run_gram_command
from tests.helpers.dense_zoos import compute_metric_gram, create_shard, generate_input_roots, write_dense_zoo
from tests.helpers.factor_batches import generate_factor_batches, open_zoo
from tests.helpers.zoos import (
    WEIGHTS_FILE,
    assert_gram_matches_dense,
    compute_cosine_error,
    generate_factors,
    write_adapter,
    write_mixed_zoo,
)

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
STORED_DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
MAX_COSINE_ERROR = 1e-5
MODULE_NAME = "layers.0.up"
RANKS = (4, 8, 4, 4, 8, 4, 4)
LORA_SCALE = 2  # lora_alpha / r, as `write_adapter` sets them


@pytest.fixture(params=["torch-cpu", pytest.param("cuda", marks=requires_gpu)])
def device_name(request):
    return request.param


@pytest.fixture(autouse=True)
def reduce_torch_precision():
    """Configure torch as a training script might, which the kernels must override."""
    torch.set_float32_matmul_precision("medium")
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    yield
    assert torch.backends.cuda.matmul.allow_fp16_accumulation
    torch.backends.cuda.matmul.allow_fp16_accumulation = False
    torch.set_float32_matmul_precision("highest")


@pytest.fixture(params=[torch.float32, torch.float16], ids=["float32", "tensor_cores"])
def operand_dtype(request, monkeypatch):
    monkeypatch.delenv("LORA_ATLAS_TENSOR_CORES", raising=False)
    if request.param == torch.float16:
        monkeypatch.setenv("LORA_ATLAS_TENSOR_CORES", "1")
    return request.param


@pytest.fixture
def segment_lengths(operand_dtype, monkeypatch):
    """Use `SplitMatrix` and several staging buffers at any size. Return the inner dimension of each product."""
    lengths = []
    add_product = accelerator.Accelerator.add_product

    def record_product(self, total, left, right):
        assert left.dtype == right.dtype == operand_dtype
        lengths.append(left.shape[1])
        return add_product(self, total, left, right)

    monkeypatch.setattr(exact, "MIN_TENSOR_CORE_FLOPS", 0)
    monkeypatch.setattr(accelerator, "STAGING_BUFFER_BYTES", 2000)
    monkeypatch.setattr(accelerator.Accelerator, "add_product", record_product)
    return lengths


def compute_reference_gram(lora_a, lora_b):
    """Return the float64 Gram matrix of equally shaped factors, without forming the updates."""
    adapter_count, rank, _ = lora_a.shape
    rows, columns = (factors.astype(float).reshape(adapter_count * rank, -1) for factors in (lora_a, lora_b.mT))
    terms = (rows @ rows.T) * (columns @ columns.T)
    return terms.reshape(adapter_count, rank, adapter_count, rank).sum(axis=(1, 3))


def draw_factor_pair(distribution, shape):
    """Return two arrays of `shape`. In "constant" rows, the rounding errors of a sum do not average out."""
    rng = np.random.default_rng(0)
    if distribution == "normal":
        return rng.standard_normal((2, *shape))
    values = rng.uniform(0.5, 1, (2, *shape))
    return values if distribution == "positive" else np.broadcast_to(values[..., :1], values.shape).copy()


def measure_cosine_error(lora_a, lora_b, device_name, dtype=np.float32):
    """Upload the factors as `dtype`, and return the largest cosine error of their Gram matrix."""
    factors = [factor.astype(dtype) for factor in (lora_a, lora_b)]
    device = get_device(device_name)
    torch_dtype = getattr(torch, np.dtype(dtype).name)
    tensors = [device.from_numpy(factor.astype(np.float32)).to(torch_dtype) for factor in factors]
    batches = [FactorBatch(np.arange(len(lora_a)), np.ones(len(lora_a)), *tensors)]
    gram, _ = compute_inner_products(batches, batches, device=device)
    expected = compute_reference_gram(*factors)
    norms = np.sqrt(np.diag(expected))
    error = np.abs((gram - expected) / np.outer(norms, norms)).max()
    print(f"cosine error: {error:.1e}")
    return error


@pytest.mark.parametrize("dtype", STORED_DTYPES)
@pytest.mark.parametrize("distribution", ["normal", "positive", "constant"])
def test_long_sums_match_float64(distribution, dtype, device_name, operand_dtype, segment_lengths):
    length = 2**17
    lora_a, transposed_lora_b = draw_factor_pair(distribution, (8, 2, length))
    assert measure_cosine_error(lora_a, transposed_lora_b.mT, device_name, dtype) < MAX_COSINE_ERROR
    # Each of lora_A and lora_B needs one product, or three if float32 factors are split.
    assert sum(segment_lengths) == 2 * length * (3 if dtype is np.float32 and operand_dtype == torch.float16 else 1)


def sum_sequentially(terms):
    """Sum the last axis in order, rounding to the nearest float32, as one thread of a GPU does."""
    return terms.cumsum(axis=-1, dtype=np.float32)[..., -1]


def sum_with_truncation(terms, block_length=16, guard_bit_count=2):
    """Model a tensor core: align a block of terms and the accumulator to the largest, truncate each, and sum."""

    def truncate_to_bits(values, magnitudes, bit_count):
        unit = np.ldexp(1.0, np.frexp(magnitudes)[1] - bit_count)
        return np.trunc(values / unit) * unit

    total = np.zeros((*terms.shape[:-1], 1))
    for start in range(0, terms.shape[-1], block_length):
        block = np.concatenate([total, terms[..., start : start + block_length]], axis=-1)
        aligned = truncate_to_bits(block, np.abs(block).max(axis=-1, keepdims=True), 24 + guard_bit_count)
        total = aligned.sum(axis=-1, keepdims=True)
        total = truncate_to_bits(total, total, 24)
    return total[..., 0].astype(np.float32)


@pytest.mark.parametrize("distribution", ["normal", "positive", "constant"])
def test_long_sums_match_float64_with_modelled_accumulators(distribution, operand_dtype, monkeypatch):
    """A CPU's BLAS rounds more accurately than a GPU, so it would hide a segment that is too long."""
    sum_terms = sum_with_truncation if operand_dtype == torch.float16 else sum_sequentially

    def add_modelled_product(self, total, left, right):
        product = torch.from_numpy(sum_terms(left.double().numpy()[:, None] * right.double().numpy().T))
        return product if total is None else total + product

    monkeypatch.setattr(exact, "MIN_TENSOR_CORE_FLOPS", 0)
    monkeypatch.setattr(accelerator.Accelerator, "add_product", add_modelled_product)
    lora_a, transposed_lora_b = draw_factor_pair(distribution, (32, 1, 4096))
    assert measure_cosine_error(lora_a, transposed_lora_b.mT, "torch-cpu") < MAX_COSINE_ERROR


@pytest.mark.parametrize("dtype", STORED_DTYPES)
@pytest.mark.parametrize(("rank", "d_in", "d_out"), [(1, 1, 1), (1, 7, 5), (3, 65, 33), (16, 9, 10), (64, 2560, 32)])
def test_tiny_modules_match_float64(rank, d_in, d_out, dtype, device_name, segment_lengths):
    rng = np.random.default_rng(0)
    lora_a, lora_b = rng.standard_normal((9, rank, d_in)), rng.standard_normal((9, d_out, rank))
    assert measure_cosine_error(lora_a, lora_b, device_name, dtype) < MAX_COSINE_ERROR


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("lora_a_magnitude", "lora_b_magnitude"), [(1e37, 1e37), (1e-39, 1e-39), (1e-30, 1e30)])
def test_extreme_magnitudes_match_float64(lora_a_magnitude, lora_b_magnitude, dtype, device_name, segment_lengths):
    rng = np.random.default_rng(0)
    lora_a, lora_b = rng.standard_normal((5, 4, 300)), rng.standard_normal((5, 200, 4))
    lora_a[1:] *= lora_a_magnitude
    lora_b[1:] *= lora_b_magnitude
    lora_a[0, 0] *= 1e20  # a component of ordinary magnitude
    lora_b[0, :, 0] *= 1e-20
    lora_a[0, 1] *= 1e30  # a zero component
    lora_b[0, :, 1] = 0
    assert measure_cosine_error(lora_a, lora_b, device_name, dtype) < MAX_COSINE_ERROR
    assert segment_lengths


@pytest.mark.parametrize(("step_size", "uses_split_matrix"), [(0.9, True), (0.6, False), (1e-3, False)])
def test_converted_pissa_matches_float64(step_size, uses_split_matrix, device_name, segment_lengths):
    rng = np.random.default_rng(0)

    def draw_trained_and_initial_rows(length):
        initial_rows = np.tile(rng.standard_normal((16, length)), (6, 1, 1))
        return initial_rows + step_size * rng.standard_normal(initial_rows.shape), initial_rows

    (trained_a, initial_a), (trained_b, initial_b) = map(draw_trained_and_initial_rows, (2560, 4096))
    lora_a, lora_b = np.hstack([trained_a, initial_a]), np.hstack([trained_b, -initial_b]).mT
    assert measure_cosine_error(lora_a, lora_b, device_name) < MAX_COSINE_ERROR
    assert bool(segment_lengths) == uses_split_matrix


@pytest.mark.parametrize("algorithm", [exact.compute_gram_factored, exact.compute_gram_tiled])
def test_algorithm_ignores_reduced_torch_precision(algorithm, device_name):
    batches, dense_rows = generate_factor_batches(np.random.default_rng(0), [3, 32, 32], 1500, 1000)
    device = get_device(device_name)
    device_batches = device.transfer_batches(batches)
    scales = np.concatenate([batch.scales for batch in batches])
    gram = algorithm(device_batches, device_batches, device) * np.outer(scales, scales)
    assert compute_cosine_error(gram, dense_rows @ dense_rows.T) < MAX_COSINE_ERROR


def write_shard(directory, dtypes, expert_count=1, memory_bytes=1e9):
    """Return a shard of one module, and the float64 updates: (n, expert_count, d_out, d_in)."""
    updates = []
    for index, rank in enumerate(RANKS):
        dtype = dtypes[index % len(dtypes)]
        factors = generate_factors(index, rank, {MODULE_NAME: (60, 50)})
        write_adapter(directory / f"a{index}", factors, dtype=dtype)
        lora_a, lora_b = (factor.astype(dtype).astype(float) for factor in factors[MODULE_NAME])
        expert_rows = enumerate(np.split(lora_a, expert_count))
        updates.append([LORA_SCALE * lora_b[:, expert::expert_count] @ rows for expert, rows in expert_rows])
    with open_zoo(directory) as (_, zoo):
        adapters = []
        for adapter in zoo.adapters:
            modules = {MODULE_NAME: adapter.layout.modules[MODULE_NAME]._replace(expert_count=expert_count)}
            adapters.append(replace(adapter, layout=replace(adapter.layout, modules=modules)))
    return tasks.Shard(tuple(adapters), (MODULE_NAME,), memory_bytes, None), np.array(updates)


def compute_products(shard, device_name, row_count=None, metric="frobenius"):
    row_count = row_count or len(shard.adapters)
    return tasks.compute_shard_products(
        shard, row_count=row_count, is_square=True, metric=metric, tolerance=0, device_name=device_name
    )


@pytest.mark.parametrize("dtypes", [*([dtype] for dtype in STORED_DTYPES), STORED_DTYPES])
@pytest.mark.parametrize(("expert_count", "row_count", "memory_bytes"), [(1, 7, 1e9), (2, 7, 1e9), (2, 3, 3e4)])
def test_uploaded_files_match_dense(
    expert_count, row_count, memory_bytes, dtypes, device_name, segment_lengths, tmp_path
):
    shard, updates = write_shard(tmp_path, dtypes, expert_count, memory_bytes)
    vectors = updates.reshape(len(updates), -1)
    norms = np.linalg.norm(vectors, axis=1)
    errors = compute_products(shard, device_name, row_count).total - vectors[:row_count] @ vectors.T
    assert np.abs(errors / np.outer(norms[:row_count], norms)).max() < MAX_COSINE_ERROR
    assert segment_lengths

    expected = tasks.compute_shard_statistics(shard)
    statistics = tasks.compute_shard_statistics(replace(shard, statistics_device_name=device_name))
    np.testing.assert_array_equal(statistics.hashes, expected.hashes)
    np.testing.assert_allclose(statistics.moments[:, 0, 0], norms**2, rtol=1e-9)
    np.testing.assert_allclose(statistics.moments, expected.moments, rtol=1e-5)
    np.testing.assert_allclose(statistics.sketches, expected.sketches, atol=1e-6 * norms.max())


@pytest.mark.parametrize("dtype", STORED_DTYPES)
def test_upload_keeps_the_stored_dtype(dtype, device_name, tmp_path):
    shard, _ = write_shard(tmp_path, [dtype])
    upload_target = get_device(device_name).accelerator
    with shard.create_reader().read_matrix_list(MODULE_NAME, [0, 2], upload_target) as [(_, [batch])]:
        assert batch.lora_a.dtype == batch.lora_b.dtype == getattr(torch, np.dtype(dtype).name)


def test_file_truncated_during_upload_is_reported(device_name, segment_lengths, tmp_path):
    shard, _ = write_shard(tmp_path, [np.float16])
    (tmp_path / "a3" / WEIGHTS_FILE).write_bytes(b"")
    with pytest.raises(SourceChangedError, match="a3"):
        compute_products(shard, device_name)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_factor_is_reported(value, device_name, segment_lengths, tmp_path):
    write_adapter(tmp_path / "zoo/finite", generate_factors(0))
    factors = generate_factors(1)
    lora_a, lora_b = next(iter(factors.values()))
    lora_a[0, 0], lora_b[:, 0] = value, 0
    write_adapter(tmp_path / "zoo/diverged", factors)
    with pytest.raises(ValidationError, match=r"diverged.*NaN"), open_zoo(tmp_path / "zoo", device=device_name):
        pass
    stderr = run_cli(*list_gram_arguments(tmp_path, device_name), expect_failure=True).stderr
    assert "diverged" in stderr
    assert "NaN" in stderr


@pytest.mark.parametrize("metric", ["frobenius", "output", "activation"])
def test_dense_and_lora_modules_match_float64(metric, device_name, segment_lengths, tmp_path):
    adapters, updates = write_dense_zoo(tmp_path)
    roots = generate_input_roots()
    result = compute_products(replace(create_shard(adapters), input_roots=roots), device_name, metric=metric)
    for module_name, products in zip(result.modules, result.module_products, strict=True):
        expected = compute_metric_gram(updates, module_name, metric, roots)
        assert compute_cosine_error(products, expected) < MAX_COSINE_ERROR


@pytest.mark.parametrize(
    ("metric", "tolerance", "drift"), [("output", 0, 1), ("frobenius", 0.005, 0.01), ("frobenius", 0.005, 0)]
)
def test_factors_reduced_on_the_host_match_dense(metric, tolerance, drift, device_name, segment_lengths):
    rng = np.random.default_rng(0)
    initialization = rng.standard_normal((4, 300))
    batches, vectors = generate_factor_batches(rng, [4] * 5, 300, 200, initialization=initialization, drift=drift)
    if metric == "output":
        updates = vectors.reshape(5, 200, 300)
        vectors = (updates @ updates.mT).reshape(5, -1)
    gram, error_bounds = compute_inner_products(
        batches, batches, metric=metric, tolerance=tolerance, device=get_device(device_name)
    )
    norms = np.linalg.norm(vectors, axis=1)
    assert np.all(np.abs(gram - vectors @ vectors.T) <= error_bounds + MAX_COSINE_ERROR * np.outer(norms, norms))


def list_gram_arguments(directory, device_name):
    """Return the arguments of `lora-atlas gram` for the adapters in `directory / "zoo"`."""
    (directory / "settings.toml").write_text(f'device = "{device_name}"')
    return "gram", directory / "zoo", "-o", directory / "gram.npz", "--settings", directory / "settings.toml"


def assert_gram_command_matches_dense(directory, device_name):
    options = list_gram_arguments(directory, device_name)[-2:]
    assert_gram_matches_dense(run_gram_command(directory / "zoo", directory, *options)["G"], directory / "zoo")


def test_gram_command_with_mixed_ranks(device_name, tmp_path):
    write_mixed_zoo(tmp_path / "zoo")
    assert_gram_command_matches_dense(tmp_path, device_name)


@requires_gpu
def test_gram_command_recovers_after_gpu_out_of_memory(tmp_path):
    for index in range(2):  # too large for the free blocks of torch's allocator
        write_adapter(tmp_path / f"zoo/a{index}", generate_factors(index, 64, {MODULE_NAME: (2**17, 128)}))
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        stderr = run_cli(*list_gram_arguments(tmp_path, "cuda"), expect_failure=True).stderr
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "GPU ran out of memory" in stderr
    assert_gram_command_matches_dense(tmp_path, "cuda")
