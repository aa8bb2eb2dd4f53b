import shutil

import numpy as np
import pytest

from assets_pkg.compute.cache import Cache
from assets_pkg.compute.inner_product_cache import compute_cached_gram
from assets_pkg.compute.module_grams import ModuleGrams, compute_module_grams
from assets_pkg.errors import NotApplicableError
from tests.helpers.factor_batches import open_zoo
from tests.helpers.zoos import MODULE_SHAPES, assert_gram_matches_dense, generate_factors, read_updates, write_adapter


@pytest.fixture
def compute_grams(tmp_path):
    """Return a function that computes a zoo's `ModuleGrams` and serializes them, with one cache for all calls."""

    def compute_grams(directory, **options):
        with open_zoo(directory, tmp_path / "cache", **options) as (executor, zoo):
            executor.cache.put("result", compute_module_grams(executor, zoo, tolerance=0), ModuleGrams)
            return executor.cache.get("result", ModuleGrams)

    return compute_grams


def write_partly_trained_zoo(directory, trained_modules):
    for index in range(4):
        factors = {
            module: (lora_a, lora_b * (module in trained_modules))
            for module, (lora_a, lora_b) in generate_factors(index).items()
        }
        write_adapter(directory / f"a{index}", factors)
    return directory


def test_units_and_variances_match_dense(compute_grams, zoo):
    shutil.copytree(zoo.directory / "a00", zoo.directory / "copy")
    grams = compute_grams(zoo.directory)
    for prefer_layers, unit_count in ((True, 6), (False, 12)):
        unit_grams, by_layer = grams.get_units(prefer_layers=prefer_layers)
        assert (len(unit_grams), by_layer) == (unit_count, prefer_layers)
        assert_gram_matches_dense(unit_grams.sum(axis=0, dtype=float), zoo.directory)
    updates = [read_updates(zoo.directory / name) for name in grams.names]
    expected = [len(updates) * np.var([update[name] for update in updates], axis=0).sum() for name in grams.modules]
    assert grams.variances == pytest.approx(expected, rel=1e-5)


def test_excluded_adapter_contributes_no_modules(compute_grams, zoo):
    write_adapter(zoo.directory / "extra", generate_factors(0, shapes=MODULE_SHAPES | {"model.layers.40.gate": (3, 3)}))
    compute_grams(zoo.directory)
    assert set(compute_grams(zoo.directory, exclude=["extra"]).modules) == MODULE_SHAPES.keys()


def test_coinciding_units_are_stored_once(compute_grams, tmp_path):
    one_module_per_layer = [module for module in MODULE_SHAPES if module.endswith(".q")]
    grams = compute_grams(write_partly_trained_zoo(tmp_path / "zoo", one_module_per_layer))
    unit_grams, by_layer = grams.get_units(prefer_layers=True)
    assert (len(unit_grams), by_layer) == (6, True)
    assert grams.layer_unit_grams is None


def test_too_few_varying_modules_have_no_units(compute_grams, tmp_path):
    grams = compute_grams(write_partly_trained_zoo(tmp_path / "zoo", list(MODULE_SHAPES)[:5]))
    with pytest.raises(NotApplicableError, match="needs 6 modules that vary, and the zoo has 5"):
        grams.get_units(prefer_layers=False)


def test_shards_are_loaded_once_and_recomputed_if_damaged(zoo, tmp_path, monkeypatch):
    loaded_keys = []
    get_value = Cache.get

    def record_key(cache, key, value_type):
        loaded_keys.append(key)
        return get_value(cache, key, value_type)

    with open_zoo(zoo.directory, tmp_path / "cache") as (executor, hashed_zoo):
        compute_cached_gram(executor, hashed_zoo, tolerance=0)
        [shard_path] = (tmp_path / "cache").rglob("shard_*")
        monkeypatch.setattr(Cache, "get", record_key)
        expected = compute_module_grams(executor, hashed_zoo, tolerance=0)
        assert sum("shard_" in key for key in loaded_keys) == 1
        shard_path.write_bytes(shard_path.read_bytes()[:-100])
        np.testing.assert_equal(compute_module_grams(executor, hashed_zoo, tolerance=0).variances, expected.variances)
