"""The per-module products are within the error bound of `gram`, whatever the cache has lost since."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from assets_pkg.assets.gram import build_gram_result, build_module_grams_result
from assets_pkg.assets.inputs import build_adapters_result
from assets_pkg.compute.executor import open_executor
from assets_pkg.config import Settings
from tests.helpers.zoos import compute_cosine_error, compute_dense_gram, generate_factors, write_adapter

TOLERANCE = 0.05
MODULE_SHAPES = {f"model.layers.{layer}.q": (64, 64) for layer in range(6)}


def write_drifted_adapter(directory, seed, drift):
    factors = generate_factors(seed, shapes=MODULE_SHAPES)
    initial_factors = generate_factors(99, shapes=MODULE_SHAPES)
    write_adapter(
        directory / f"a{seed:02}",
        {module: (initial_factors[module][0] + drift * lora_a, lora_b) for module, (lora_a, lora_b) in factors.items()},
    )


@pytest.fixture
def build(tmp_path):
    for seed in range(24):
        write_drifted_adapter(tmp_path / "zoo", seed, drift=0.05)
    settings = Settings(source=str(tmp_path / "zoo"))
    with open_executor(settings, tmp_path / "cache") as executor:
        yield SimpleNamespace(settings=settings, executor=executor, zoo=None)


def test_exact_gram_gets_exact_module_products_after_the_cache_is_deleted(build, tmp_path):
    adapters = build_adapters_result(build).value
    build_gram_result(build, adapters, tolerance=0)
    exact = build_gram_result(build, adapters, TOLERANCE)
    assert not exact.value.error_bound and not exact.notes

    shutil.rmtree(tmp_path / "cache")
    unit_grams = build_module_grams_result(build, adapters, exact.value, TOLERANCE).value.module_unit_grams
    assert compute_cosine_error(unit_grams.sum(axis=0), compute_dense_gram(tmp_path / "zoo")) < 1e-6

    shutil.rmtree(tmp_path / "cache")
    bounded = build_gram_result(build, adapters, TOLERANCE)
    assert compute_cosine_error(bounded.value.matrix, exact.value.matrix) > 1e-5
    assert bounded.notes and bounded.fingerprint != exact.fingerprint  # so it has another version


def test_module_products_meet_a_bound_below_the_tolerance(build, tmp_path):
    adapters = build_adapters_result(build).value
    gram = replace(build_gram_result(build, adapters, tolerance=0).value, error_bound=1e-5)
    shutil.rmtree(tmp_path / "cache")
    unit_grams = build_module_grams_result(build, adapters, gram, TOLERANCE).value.module_unit_grams
    assert compute_cosine_error(unit_grams.sum(axis=0), gram.matrix) <= gram.error_bound
