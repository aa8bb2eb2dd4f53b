"""Every buffer is pooled and filled with NaN on release, so that a use after release corrupts a result."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file

from assets_pkg.compute import merge_task, module_products, module_statistics, sharding
from assets_pkg.compute.executor import ShardExecutor
from assets_pkg.compute.inner_product_cache import compute_cached_gram
from assets_pkg.compute.sharding import ModuleCost
from assets_pkg.compute.sketches import compute_sketch_gram
from assets_pkg.kernels import buffers
from assets_pkg.kernels.buffers import BufferPool
from assets_pkg.kernels.sketch import create_projection
from tests.helpers.factor_batches import open_zoo
from tests.helpers.zoos import WEIGHTS_FILE, compute_cosine_error, generate_factors, write_adapter

SHAPES = {f"layers.{layer}.up": (40, 30) for layer in range(3)}
RANKS = (2, 4, 16, 4, 2, 64, 64, 64)
SCALE = 2  # the default lora_alpha of `write_adapter`, divided by the rank


@pytest.fixture(autouse=True)
def poison_released_buffers(monkeypatch):
    released_sizes = []
    release_buffer = BufferPool.release_buffer

    def poison_and_release(pool, buffer):
        buffer.fill(np.nan)
        released_sizes.append(len(buffer))
        release_buffer(pool, buffer)

    monkeypatch.setattr(buffers, "MIN_POOLED_ELEMENTS", 1)
    monkeypatch.setattr(BufferPool, "release_buffer", poison_and_release)
    monkeypatch.setattr(sharding, "TARGET_SHARD_FLOPS", 1)
    monkeypatch.setattr("assets_pkg.io.factor_reader.MIN_PARALLEL_ELEMENTS", 0)
    monkeypatch.setattr("assets_pkg.kernels.exact.MIN_PARALLEL_FLOPS", 0)
    yield
    assert any(released_sizes)


@pytest.fixture(autouse=True, params=[1e9, 1e5, 1], ids=["one_group", "several_groups", "one_adapter_per_group"])
def limit_memory(request, monkeypatch):
    monkeypatch.setattr(ShardExecutor, "memory_bytes", request.param)
    for module in (module_products, module_statistics):
        monkeypatch.setattr(module, "STREAMING_CHUNK_BYTES", request.param / 8)


@pytest.fixture(params=[1, 2], ids=["plain", "fused_experts"])
def expert_count(request):
    return request.param


@pytest.fixture
def executor_and_zoo(tmp_path, expert_count):
    """Yield an executor, and a zoo whose factors are interpreted as `expert_count` fused experts."""
    for index, rank in enumerate(RANKS):
        write_adapter(tmp_path / f"zoo/a{index}", generate_factors(index, rank, SHAPES))
    with open_zoo(tmp_path / "zoo") as (executor, zoo):
        adapters = []
        for adapter in zoo.adapters:
            modules = {
                name: module._replace(expert_count=expert_count) for name, module in adapter.layout.modules.items()
            }
            adapters.append(replace(adapter, layout=replace(adapter.layout, modules=modules)))
        yield executor, replace(zoo, adapters=adapters)


def multiply_experts(lora_a, lora_b, expert_count):
    """Return the dense float64 update of each expert: (expert_count, d_out, d_in)."""
    expert_rows = np.split(lora_a.astype(float), expert_count)
    return np.array([lora_b[:, expert::expert_count] @ rows for expert, rows in enumerate(expert_rows)])


@pytest.fixture
def dense_updates(executor_and_zoo, tmp_path, expert_count):
    """Return {module: (n, expert_count, d_out, d_in)}."""
    updates = {module: [] for module in SHAPES}
    for index in range(len(RANKS)):
        tensors = load_file(tmp_path / f"zoo/a{index}" / WEIGHTS_FILE)
        for module in SHAPES:
            lora_a, lora_b = (tensors[f"base_model.model.{module}.lora_{letter}.weight"] for letter in "AB")
            updates[module].append(SCALE * multiply_experts(lora_a, lora_b, expert_count))
    return {module: np.array(module_updates) for module, module_updates in updates.items()}


def compute_reference_gram(arrays):
    vectors = np.hstack([array.reshape(len(RANKS), -1) for array in arrays])
    return vectors @ vectors.T


@pytest.mark.parametrize("tiled_slowdown", [0, np.inf], ids=["tiled", "factored"])
@pytest.mark.parametrize("cached_count", [0, 6], ids=["square", "incremental"])
def test_gram_matches_dense(executor_and_zoo, dense_updates, tiled_slowdown, cached_count, tmp_path, monkeypatch):
    executor, zoo = executor_and_zoo
    monkeypatch.setattr("assets_pkg.kernels.exact.TILED_SLOWDOWN", tiled_slowdown)
    monkeypatch.setattr("assets_pkg.kernels.exact.MAX_ROWS_WITHOUT_PACKING", 16)
    executor.cache.directory = tmp_path / "cache"
    if cached_count:
        compute_cached_gram(executor, zoo.select(range(cached_count)), tolerance=0)
    gram, _ = compute_cached_gram(executor, zoo, tolerance=0)
    assert compute_cosine_error(gram.matrix, compute_reference_gram(dense_updates.values())) < 1e-6


def test_sketches_match_dense(executor_and_zoo, dense_updates, expert_count):
    expected_sketches = []
    for module, updates in dense_updates.items():
        module_sketches = 0
        for expert in range(expert_count):
            projection = create_projection(module if expert_count == 1 else f"{module}[{expert}]", *SHAPES[module])
            module_sketches += projection.output_matrix @ updates[:, expert] @ projection.input_matrix
        expected_sketches.append(module_sketches)
    sketches = compute_sketch_gram(*executor_and_zoo)
    assert compute_cosine_error(sketches.gram.matrix, compute_reference_gram(expected_sketches)) < 1e-5
    assert np.isfinite(sketches.relative_variance).all()


@pytest.mark.parametrize("rank", [None, 30], ids=["exact", "truncated_to_full_rank"])
def test_merge_matches_dense(executor_and_zoo, dense_updates, expert_count, rank):
    executor, zoo = executor_and_zoo
    coefficients = np.linspace(-1, 1, len(RANKS))
    task = partial(merge_task.merge_shard, coefficients=coefficients, ranks=dict.fromkeys(SHAPES, rank))
    costs = dict.fromkeys(SHAPES, ModuleCost(1, 1, 1))
    with executor.run_pass("Export", task, zoo.adapters, costs, zoo.signatures) as results:
        merged = {
            name: factors for result in results for name, factors in zip(result.modules, result.factors, strict=True)
        }
    for module, updates in dense_updates.items():
        expected = np.tensordot(coefficients, updates, 1)
        actual = multiply_experts(merged[module].lora_a, merged[module].lora_b, expert_count)
        assert np.abs(actual - expected).max() < 1e-5 * np.abs(expected).max()
