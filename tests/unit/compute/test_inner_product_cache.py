import os
import shutil

import numpy as np
import pytest

from assets_pkg.analysis.gram import check_gram
from assets_pkg.assets.prune import PrunePlan
from assets_pkg.compute import sharding, tasks
from assets_pkg.compute.cache import Cache
from assets_pkg.compute.cache_pruning import list_unused_cache_paths, trim_identities
from assets_pkg.compute.gram_blocks import GramBlock, load_gram_blocks
from assets_pkg.compute.inner_product_cache import InnerProductCache, compute_cached_gram, compute_cross_products
from assets_pkg.compute.statistics import load_identities
from assets_pkg.errors import SourceChangedError
from tests.helpers.factor_batches import open_zoo
from tests.helpers.zoos import (
    WEIGHTS_FILE,
    assert_gram_matches_dense,
    compute_dense_gram,
    edit_config,
    flatten_updates,
    generate_factors,
    read_updates,
    write_adapter,
    write_mixed_zoo,
)


@pytest.fixture
def compute_products(tmp_path):
    """Return a function that computes a zoo's `InnerProducts`, with one cache for all calls."""

    def compute_products(directory, *, tolerance=0.0, **options):
        with open_zoo(directory, tmp_path / "cache", **options) as (executor, zoo):
            return InnerProductCache(executor, zoo, tolerance=tolerance).compute_totals()

    return compute_products


def assert_within_error_bounds(products, directory):
    errors = np.abs(products.matrix - compute_dense_gram(directory))
    assert np.all(errors <= products.error_bounds + 1e-6 * products.matrix.max())


def test_module_contractions_match_dense(compute_products, tmp_path):
    directory = write_mixed_zoo(tmp_path / "zoo", 3)
    compute_products(directory)  # leaves a second block for the new adapter
    write_adapter(directory / "new", generate_factors(50))
    shutil.copytree(directory / "a0", directory / "copy")
    weights = np.random.default_rng(0).standard_normal((2, 5, 5))
    weights += weights.mT
    with open_zoo(directory, tmp_path / "cache") as (executor, zoo):
        contractions = InnerProductCache(executor, zoo, tolerance=0.0).contract_modules(weights)
    updates = [read_updates(directory / name) for name in zoo.names]
    for module, contraction in zip(zoo.modules, contractions, strict=True):
        vectors = flatten_updates([{module: update[module]} if module in update else {} for update in updates])
        assert contraction == pytest.approx((weights * (vectors @ vectors.T)).sum(axis=(1, 2)), rel=1e-4)


def test_only_new_content_is_computed(compute_products, tmp_path):
    directory = write_mixed_zoo(tmp_path / "zoo")
    original_weights = (directory / "a0" / WEIGHTS_FILE).read_bytes()
    changes = [
        (lambda: None, 28),
        (lambda: None, 0),
        (lambda: write_adapter(directory / "new", generate_factors(50)), 8),
        (lambda: write_adapter(directory / "a0", generate_factors(51, 1), lora_alpha=1.5), 8),
        (lambda: (directory / "a2").rename(directory / "renamed"), 0),
        (lambda: (directory / "a0" / WEIGHTS_FILE).write_bytes(original_weights), 0),
        (lambda: shutil.rmtree(directory / "a3"), 0),
        (lambda: shutil.copytree(directory / "a4", directory / "copy"), 0),
        (lambda: edit_config(directory / "a5", lora_dropout=0.1), 0),
        (lambda: edit_config(directory / "a5", lora_alpha=3), 7),
    ]
    for apply_change, expected_pair_count in changes:
        apply_change()
        products = compute_products(directory)
        assert products.computed_pair_count == expected_pair_count
        assert_gram_matches_dense(products.matrix, directory)


def test_subsets_share_cached_pairs(compute_products, tmp_path):
    directory = write_mixed_zoo(tmp_path / "zoo")
    assert compute_products(directory, include=["a[0-3]"]).computed_pair_count == 10
    assert compute_products(directory, exclude=["a[01]"]).computed_pair_count == 12
    products = compute_products(directory)
    assert products.computed_pair_count == 6
    assert_gram_matches_dense(products.matrix, directory)


def test_replacement_with_same_size_and_mtime_is_detected(compute_products, zoo):
    compute_products(zoo.directory)
    original_status = (zoo.directory / "a00" / WEIGHTS_FILE).stat()
    path = zoo.write_adapter("a00", seed=5) / WEIGHTS_FILE
    os.utime(path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    assert path.stat().st_size == original_status.st_size
    assert_gram_matches_dense(compute_products(zoo.directory).matrix, zoo.directory)


def test_block_is_reused_only_within_tolerance(compute_products, zoo):
    products = compute_products(zoo.directory, tolerance=0.005)
    assert products.error_bounds.any()
    assert_within_error_bounds(products, zoo.directory)

    zoo.write_adapter("late")
    products = compute_products(zoo.directory, tolerance=0.005)
    assert products.computed_pair_count == 13
    assert_within_error_bounds(products, zoo.directory)

    products = compute_products(zoo.directory)
    assert products.computed_pair_count >= 78
    assert not products.error_bounds.any()
    assert_gram_matches_dense(products.matrix, zoo.directory)

    products = compute_products(zoo.directory, tolerance=0.005)
    assert products.computed_pair_count == 0
    assert not products.error_bounds.any()


def test_interrupted_pass_resumes(compute_products, zoo, monkeypatch):
    processed_modules = []
    compute_shard_products = tasks.compute_shard_products

    def interrupt_seventh_module(shard, **options):
        processed_modules.extend(shard.modules)
        if len(processed_modules) == 7:
            raise KeyboardInterrupt
        return compute_shard_products(shard, **options)

    monkeypatch.setattr(sharding, "TARGET_SHARD_FLOPS", 1)
    monkeypatch.setattr(tasks, "compute_shard_products", interrupt_seventh_module)
    with pytest.raises(KeyboardInterrupt):
        compute_products(zoo.directory)
    first_run_count = len(processed_modules)
    assert_gram_matches_dense(compute_products(zoo.directory).matrix, zoo.directory)
    assert len(processed_modules) - first_run_count <= 8


@pytest.mark.parametrize("task_name", ["compute_shard_statistics", "compute_shard_products"])
def test_file_changed_during_read_is_not_cached(task_name, compute_products, zoo, monkeypatch):
    original_weights = (zoo.directory / "a00" / WEIGHTS_FILE).read_bytes()
    task = getattr(tasks, task_name)

    def modify_file_and_run(shard, **options):
        zoo.write_adapter("a00", seed=9)
        return task(shard, **options)

    with monkeypatch.context() as patch, pytest.raises(SourceChangedError, match="changed while being read"):
        patch.setattr(tasks, task_name, modify_file_and_run)
        compute_products(zoo.directory)
    (zoo.directory / "a00" / WEIGHTS_FILE).write_bytes(original_weights)
    assert_gram_matches_dense(compute_products(zoo.directory).matrix, zoo.directory)


def test_asymmetric_block_fails_symmetric_check(zoo, tmp_path):
    with open_zoo(zoo.directory, tmp_path / "cache") as (executor, hashed_zoo):
        gram, _ = compute_cached_gram(executor, hashed_zoo, tolerance=0)
        assert gram.base_model == "org/base"
        assert all(check.passed for check in check_gram(gram))
        [(directory_key, block)] = load_gram_blocks(executor.cache)
        block.total[1, 0] += 0.01 * block.total[0, 0]
        executor.cache.put(f"{directory_key}/total", block, GramBlock)
        gram, computed_pair_count = compute_cached_gram(executor, hashed_zoo, tolerance=0)
    assert computed_pair_count == 0
    assert [check.name for check in check_gram(gram) if not check.passed] == ["symmetric"]


def test_cross_products_match_dense(zoo):
    with open_zoo(zoo.directory) as (executor, hashed_zoo):
        products = compute_cross_products(executor, hashed_zoo.select(range(3)), hashed_zoo.select(range(2, 12)))
    expected = compute_dense_gram(zoo.directory)
    assert products == pytest.approx(expected[:3, 2:], abs=1e-6 * expected.max())


def test_pruning_removes_only_unused_entries(compute_products, zoo, tmp_path):
    with open_zoo(zoo.directory) as (_, hashed_zoo):
        kept_hashes = set(hashed_zoo.content_hashes)
    compute_products(zoo.directory)
    zoo.write_adapter("late")
    compute_products(zoo.directory)

    cache = Cache(tmp_path / "cache")
    plan = PrunePlan(builds=[], paths=list_unused_cache_paths(cache.directory, kept_hashes, adapter_counts={12}))
    statistics_path, block_directory = plan.paths  # both of the adapter `late`
    assert plan.byte_count > 0
    statistics_path.unlink()
    shutil.rmtree(block_directory)
    trim_identities(cache, kept_hashes)

    assert plan.byte_count == 0
    assert {identity.content_hash for identity in load_identities(cache).values()} == kept_hashes
    assert compute_products(zoo.directory, exclude=["late"]).computed_pair_count == 0
    assert compute_products(zoo.directory).computed_pair_count == 13


def test_pruning_lists_pickle_entries(compute_products, zoo, tmp_path):
    with open_zoo(zoo.directory) as (_, hashed_zoo):
        kept_hashes = set(hashed_zoo.content_hashes)
    compute_products(zoo.directory)
    cache_directory = tmp_path / "cache"
    for relative_path in ("pairs_1/0123abcd/total", "surveys/0123abcd", "attempt"):
        path = cache_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"unread")
    unused_paths = list_unused_cache_paths(cache_directory, kept_hashes, adapter_counts={12})
    assert sorted(unused_paths) == [cache_directory / name for name in ("attempt", "pairs_1", "surveys")]
