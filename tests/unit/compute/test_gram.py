import logging
import tracemalloc

import numpy as np

from assets_pkg.compute import sharding
from assets_pkg.compute.executor import ShardExecutor
from assets_pkg.config import Settings
from assets_pkg.operations.gram import compute_gram
from tests.helpers.zoos import compute_cosine_error, generate_factors, write_adapter, write_mixed_zoo


def compute_gram_matrix(directory, **options):
    gram, _ = compute_gram(Settings(source=str(directory), **options))
    return gram.matrix


def test_gram_is_independent_of_sharding_and_memory(tmp_path, monkeypatch):
    directory = write_mixed_zoo(tmp_path / "zoo")
    expected = compute_gram_matrix(directory)
    monkeypatch.setattr(sharding, "TARGET_SHARD_FLOPS", 1)
    assert compute_cosine_error(compute_gram_matrix(directory), expected) < 1e-12
    monkeypatch.setattr(ShardExecutor, "memory_bytes", 20_000)
    assert compute_cosine_error(compute_gram_matrix(directory), expected) < 1e-6


def test_module_larger_than_memory_budget_is_streamed(tmp_path):
    for index in range(100):
        write_adapter(tmp_path / f"zoo/{index:02}", generate_factors(index, 4, {"m": (100_000, 4)}), dtype=np.float16)
    tracemalloc.start()
    try:
        compute_gram_matrix(tmp_path / "zoo", memory_gb=0.25)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 80e6  # half of the module as float32


def test_long_exact_run_logs_tolerance_hint(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("assets_pkg.compute.gram.MIN_HINT_FLOPS", 0)
    caplog.set_level(logging.INFO, "lora_atlas")
    shapes = {"m": (1500, 1500)}
    initialization, _ = generate_factors(0, 32, shapes)["m"]
    for index in range(40):
        lora_a, lora_b = generate_factors(index + 1, 32, shapes)["m"]
        write_adapter(tmp_path / f"related/{index}", {"m": (initialization + 0.01 * lora_a, lora_b)})
        write_adapter(tmp_path / f"unrelated/{index}", {"m": (lora_a, lora_b)})
    compute_gram_matrix(tmp_path / "unrelated")
    assert "--tolerance" not in caplog.text
    compute_gram_matrix(tmp_path / "related")
    assert "--tolerance 0.005 should need" in caplog.text
