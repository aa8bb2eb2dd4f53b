"""The assets' bodies, on zoos that are tiny, nearly identical, partly untrained or badly scaled."""

from functools import partial

import numpy as np
import pytest

from tests.helpers.asset_results import compute_asset_results
from tests.helpers.zoos import assert_gram_matches_dense, edit_config, generate_factors, write_adapter


@pytest.fixture
def compute_results(tmp_path):
    return partial(compute_asset_results, cache_directory=tmp_path / "cache")


@pytest.mark.parametrize("seeds", [[0], [0, 1], [0, 1, 2], [0, 0, 0], [0, 1, 2, 3, 4]], ids=str)
def test_tiny_zoo_has_results(seeds, compute_results, tmp_path):
    for index, seed in enumerate(seeds):
        write_adapter(tmp_path / f"zoo/a{index}", generate_factors(seed))
    (tmp_path / "labels.csv").write_text("adapter,factor\na0,X")
    results = compute_results(tmp_path / "zoo", labels=str(tmp_path / "labels.csv"))
    assert_gram_matches_dense(results["gram"].value.matrix, tmp_path / "zoo")
    assert results["pca"].metrics.get("components", 0) == len(set(seeds)) - 1
    assert bool(results["fa_centred_hypothesis"].absent_reason) == (len(seeds) < 5)


def test_heywood_case_is_named(data, compute_results):
    results = compute_results(data / "psych/harman5_heywood/correlation.csv", factors=2)
    solution_result = results["fa_uncentred_hypothesis"]
    assert solution_result.metrics["heywood_count"] == 1
    [check] = [check for check in solution_result.checks if check.name == "no_heywood_case"]
    assert not check.passed
    assert "population" in check.message


def test_tolerance_keeps_components_of_similar_adapters(compute_results, tmp_path):
    common_factors = generate_factors(0, 4)
    rng = np.random.default_rng(1)
    for index in range(20):
        factors = {
            module: (lora_a + 0.04 * rng.normal(size=lora_a.shape), lora_b + 0.1 * rng.normal(size=lora_b.shape))
            for module, (lora_a, lora_b) in common_factors.items()
        }
        write_adapter(tmp_path / f"zoo/{index}", factors)
    results = compute_results(tmp_path / "zoo", tolerance=0.02)
    assert results["gram"].metrics["error_bound"] > 1e-3
    assert results["pca"].metrics["components"] == 19
    assert np.isfinite(results["cosines"].metrics["condition_number"])


@pytest.mark.parametrize(("trained_module_count", "expected_unit_count"), [(2, None), (8, 8)])
def test_untrained_modules_are_not_resampled(trained_module_count, expected_unit_count, compute_results, tmp_path):
    for index in range(10):
        factors = generate_factors(index)
        for _, lora_b in list(factors.values())[trained_module_count:]:
            lora_b *= 0
        write_adapter(tmp_path / f"zoo/{index}", factors)
    results = compute_results(tmp_path / "zoo", factors=2)
    assert results["intervals"].metrics.get("units") == expected_unit_count


def test_huge_adapter_keeps_other_directions(compute_results, zoo):
    edit_config(zoo.write_adapter("huge"), lora_alpha=40_000)
    results = compute_results(zoo.directory, labels=str(zoo.labels_path))
    assert {"axis/X", "uncentred_k2/1:tenberge"} <= set(results["directions"].value.names)
