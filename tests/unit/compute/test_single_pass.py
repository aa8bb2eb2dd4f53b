"""A cold bounded build hashes the adapters and multiplies them from one read."""

import shutil

import numpy as np
import pytest

from assets_pkg.compute import sharding, tasks
from assets_pkg.compute.adapter_index import index_adapters
from assets_pkg.compute.executor import open_executor
from assets_pkg.compute.inner_product_cache import compute_cached_gram
from assets_pkg.compute.module_grams import compute_module_grams
from assets_pkg.compute.single_pass import hash_adapters_with_products
from assets_pkg.compute.sketches import compute_sketch_gram
from assets_pkg.config import Settings
from assets_pkg.errors import ValidationError
from assets_pkg.io.factor_reader import FactorReader
from tests.helpers.zoos import (
    MODULE_SHAPES,
    compute_cosine_error,
    compute_dense_gram,
    generate_factors,
    write_adapter,
    write_mixed_zoo,
)

TOLERANCE = 0.005


def run_passes(directory, cache_directory, hashing_tolerance=TOLERANCE):
    """Return the zoo, its Gram, the number of pairs computed after hashing, and the sketches' Gram."""
    with open_executor(Settings(), cache_directory) as executor:
        index = index_adapters(executor, str(directory), Settings())
        zoo = hash_adapters_with_products(executor, index, tolerance=hashing_tolerance)
        gram, pair_count = compute_cached_gram(executor, zoo, tolerance=TOLERANCE)
        module_grams = compute_module_grams(executor, zoo, tolerance=TOLERANCE)
        assert compute_cosine_error(module_grams.get_units(prefer_layers=False)[0].sum(axis=0), gram.matrix) < 1e-5
        assert compute_cosine_error(gram.matrix, compute_dense_gram(directory)) <= gram.error_bound + 1e-6
        return zoo, gram, pair_count, compute_sketch_gram(executor, zoo).gram.matrix


def test_each_module_of_each_adapter_is_read_once(zoo, tmp_path, monkeypatch):
    reads = []
    read_matrices = FactorReader.read_matrices

    def record_reads(reader, module_name, indices, *arguments):
        reads.extend((module_name, index) for index in indices)
        return read_matrices(reader, module_name, indices, *arguments)

    monkeypatch.setattr(FactorReader, "read_matrices", record_reads)
    hashed_zoo, gram, pair_count, _ = run_passes(zoo.directory, tmp_path / "cache")
    assert len(reads) == len(set(reads)) == 12 * len(MODULE_SHAPES)
    assert (hashed_zoo.pair_count_while_hashing, pair_count) == (78, 0) and 0 < gram.error_bound <= TOLERANCE
    assert not list(tmp_path.glob("cache/*/*/statistics_*"))


@pytest.mark.parametrize("has_copy", [False, True])
def test_results_equal_those_of_two_passes(has_copy, tmp_path):
    directory = write_mixed_zoo(tmp_path / "zoo")
    if has_copy:
        shutil.copytree(directory / "a0", directory / "copy")
    zoo, _, _, sketch_gram = run_passes(directory, tmp_path / "single")
    expected_zoo, _, _, expected_sketch_gram = run_passes(directory, tmp_path / "double", hashing_tolerance=0)
    assert zoo.content_hashes == expected_zoo.content_hashes
    assert zoo.norms == pytest.approx(expected_zoo.norms)
    assert compute_cosine_error(sketch_gram, expected_sketch_gram) < 1e-6


def test_interrupted_pass_resumes(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(sharding, "TARGET_SHARD_FLOPS", 1)
    compute_shard = tasks.compute_shard_statistics_and_products
    calls = []

    def fail_once(shard, **options):
        calls.append(shard.modules)
        if len(calls) == len(MODULE_SHAPES):
            raise KeyboardInterrupt
        return compute_shard(shard, **options)

    monkeypatch.setattr(tasks, "compute_shard_statistics_and_products", fail_once)
    with pytest.raises(KeyboardInterrupt):
        run_passes(zoo.directory, tmp_path / "cache")
    hashed_zoo, *_ = run_passes(zoo.directory, tmp_path / "cache")
    assert len(calls) < 2 * len(MODULE_SHAPES)
    assert hashed_zoo.norms**2 == pytest.approx(np.diag(compute_dense_gram(zoo.directory)), rel=1e-5)


def test_non_finite_adapter_is_named(zoo, tmp_path):
    factors = generate_factors(0, rank=4)
    factors["model.layers.0.q"][0][0, 0] = np.nan
    write_adapter(zoo.directory / "diverged", factors)
    with pytest.raises(ValidationError, match=r"diverged/.*NaN"):
        run_passes(zoo.directory, tmp_path / "cache")
