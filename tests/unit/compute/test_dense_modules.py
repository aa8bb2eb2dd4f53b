"""Dense modules, mixed with LoRA in the same modules, give the statistics and products of float64 updates."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from assets_pkg.compute import tasks
from assets_pkg.compute.sharding import compute_module_usage, estimate_product_costs
from assets_pkg.io import dense_updates
from assets_pkg.io.adapter import Adapter, AdapterLayout, DenseModule, Operand, Term
from assets_pkg.kernels.sketch import create_projection
from tests.helpers.cli import run_gram_command
from tests.helpers.dense_zoos import (
    SHAPES,
    compute_metric_gram,
    create_shard,
    generate_input_roots,
    write_dense_zoo,
    write_tensors,
)
from tests.helpers.zoos import compute_cosine_error

MEMORY_BUDGETS = [1e9, 4e4]


@pytest.fixture(scope="module")
def dense_zoo(tmp_path_factory):
    return write_dense_zoo(tmp_path_factory.mktemp("dense_zoo"))


@pytest.mark.parametrize("metric", ["frobenius", "output", "activation"])
@pytest.mark.parametrize(
    ("row_count", "is_square", "memory_bytes"), [(7, True, 1e9), (4, True, 4e4), (3, False, 1e9), (1, False, 1e9)]
)
def test_products_match_dense(dense_zoo, metric, row_count, is_square, memory_bytes):
    adapters, updates = dense_zoo
    roots = generate_input_roots()
    shard = replace(create_shard(adapters, memory_bytes), input_roots=roots)
    result = tasks.compute_shard_products(
        shard, row_count=row_count, is_square=is_square, metric=metric, tolerance=0, device_name="cpu"
    )
    for module_name, products in zip(result.modules, result.module_products, strict=True):
        gram = compute_metric_gram(updates, module_name, metric, roots)
        norms = np.sqrt(np.diag(gram))
        expected = gram[:row_count]
        if not is_square:
            expected[:, :row_count] = 0
        assert (np.abs(products - expected) <= 1e-5 * np.outer(norms[:row_count], norms)).all(), module_name
    assert result.error_bounds is None


def test_tolerance_leaves_dense_products_exact(dense_zoo):
    adapters, _ = dense_zoo
    options = {"row_count": len(adapters), "is_square": True, "metric": "frobenius", "device_name": "cpu"}
    exact, bounded = (
        tasks.compute_shard_products(create_shard(adapters), tolerance=tolerance, **options) for tolerance in (0, 10)
    )
    is_lora = np.array([adapter.name.startswith("lora") for adapter in adapters])
    assert bounded.error_bounds[is_lora].any()
    assert not bounded.error_bounds[~is_lora].any()
    np.testing.assert_array_equal(bounded.total[~is_lora], exact.total[~is_lora])


def test_statistics_match_dense_and_hashes_do_not_depend_on_memory(dense_zoo):
    adapters, updates = dense_zoo
    results = [tasks.compute_shard_statistics(create_shard(adapters, budget)) for budget in MEMORY_BUDGETS]
    for module_index, module_name in enumerate(sorted(SHAPES)):
        d_out, d_in = SHAPES[module_name]
        projection = create_projection(module_name, d_in, d_out)
        matrices = np.array([item.get(module_name, np.zeros((d_out, d_in))) for item in updates])
        norms = np.linalg.matrix_norm(matrices)
        sketches = (projection.output_matrix @ matrices @ projection.input_matrix).reshape(len(adapters), -1)
        for result in results:
            np.testing.assert_allclose(result.moments[:, module_index, 0], norms**2, rtol=1e-5)
            assert (np.linalg.norm(result.sketches[:, module_index] - sketches, axis=1) <= 1e-5 * norms).all()
    np.testing.assert_array_equal(results[0].hashes, results[1].hashes)
    assert len({tuple(hashes) for hashes in results[0].hashes}) == len(adapters)


def test_each_base_tile_is_read_once_for_all_adapters(dense_zoo, monkeypatch):
    adapters = [adapter for adapter in dense_zoo[0] if adapter.name.startswith("full")]
    read_matrix_block = dense_updates.read_matrix_block
    base_block_sizes = []

    def record_base_reads(path, *arguments):
        block = read_matrix_block(path, *arguments)
        if path.endswith("base.safetensors"):
            base_block_sizes.append(block.size)
        return block

    monkeypatch.setattr(dense_updates, "read_matrix_block", record_base_reads)
    monkeypatch.setattr("assets_pkg.kernels.tile_products.TARGET_TILE_ELEMENTS", 1)
    monkeypatch.setattr("assets_pkg.kernels.tile_products.MIN_TILE_HEIGHT", 8)
    tasks.compute_shard_products(
        create_shard(adapters), row_count=2, is_square=True, metric="frobenius", tolerance=0, device_name="cpu"
    )
    assert len(base_block_sizes) > len(SHAPES)
    assert sum(base_block_sizes) == sum(d_out * d_in for d_out, d_in in SHAPES.values())


def test_costs_count_the_base_once_and_the_tile_products(dense_zoo):
    adapters = [adapter for adapter in dense_zoo[0] if adapter.name.startswith("full")]
    element_count = np.prod(SHAPES["tall"])
    assert compute_module_usage(adapters)["tall"].lora_size == (0, 0)
    cost = estimate_product_costs(adapters, [], is_square=True, is_bounded=True)["tall"]
    assert cost.read_bytes == 4 * (len(adapters) + 1) * element_count
    assert cost.flops >= len(adapters) ** 2 * element_count


@pytest.mark.parametrize("metric", ["frobenius", "output"])
def test_products_stay_within_the_memory_budget(metric, tmp_path):
    shape = (8000, 32)
    tensors = write_tensors(tmp_path / "update.safetensors", {"update": np.ones(shape)})
    module = DenseModule(shape, (Term("hadamard", (Operand(tensors["update"]),)),), "full")
    adapter = Adapter("full", str(tmp_path), ("update.safetensors",), AdapterLayout("full", {"tall": module}))
    shard = tasks.Shard((adapter,) * 4, ("tall",), 1e6, None)  # the updates take 4 MB
    options = {"row_count": 4, "is_square": True, "metric": metric, "tolerance": 0, "device_name": "cpu"}
    tasks.compute_shard_products(shard, **options)  # imports the kernels
    tracemalloc.start()
    try:
        result = tasks.compute_shard_products(shard, **options)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < shard.memory_bytes
    np.testing.assert_allclose(result.total, np.prod(shape) ** (2 if metric == "output" else 1), rtol=1e-5)


@pytest.mark.parametrize("zoo_name", ["structured", "with_base"])
def test_gram_command_matches_merged_models(zoo_name, data, tmp_path):
    directory = data / "variants" / zoo_name
    gram = run_gram_command(directory / "adapters", tmp_path, "--base-model", directory / "base")["G"]
    assert compute_cosine_error(gram, np.array(json.loads((directory / "expected.json").read_text())["gram"])) < 1e-5
