"""The `activation` metric with given roots: its products, their cache, and the inputs that need no model."""

import numpy as np
import pytest

from assets_pkg.compute.cache import Cache
from assets_pkg.compute.cache_pruning import list_unused_cache_paths
from assets_pkg.compute.gram_blocks import load_gram_blocks
from assets_pkg.compute.inner_product_cache import compute_cached_gram, compute_cross_products
from assets_pkg.compute.input_roots import InputRoots
from assets_pkg.compute.module_grams import compute_module_grams
from assets_pkg.errors import InputError
from assets_pkg.model.activations_inputs import MAX_EXCERPT_COUNT, read_excerpts
from tests.helpers.cli import run_cli
from tests.helpers.factor_batches import open_zoo
from tests.helpers.zoos import (
    MODULE_SHAPES,
    assert_gram_matches_dense,
    compute_cosine_error,
    flatten_updates,
    read_updates,
    write_mixed_zoo,
)


@pytest.fixture
def source(tmp_path):
    return write_mixed_zoo(tmp_path / "zoo", 4)


def generate_roots(seed):
    rng = np.random.default_rng(seed)
    return InputRoots({name: rng.standard_normal((d_in, 3), np.float32) for name, (d_in, _) in MODULE_SHAPES.items()})


def compute_expected_gram(source, input_roots):
    vectors = flatten_updates(
        [
            {name: update @ input_roots.roots[name] for name, update in read_updates(directory).items()}
            for directory in sorted(source.iterdir())
        ]
    )
    return vectors @ vectors.T


def test_identity_moment_gives_frobenius_gram(source, tmp_path):
    roots = InputRoots({name: np.eye(d_in, dtype=np.float32) for name, (d_in, _) in MODULE_SHAPES.items()})
    with open_zoo(source, tmp_path / "cache") as (executor, zoo):
        gram, _ = compute_cached_gram(executor, zoo.attach_input_roots(roots), metric="activation")
    assert_gram_matches_dense(gram.matrix, source)


def test_products_are_cached_and_pruned_by_roots(source, tmp_path):
    with open_zoo(source, tmp_path / "cache") as (executor, zoo):
        for seed, expected_pair_count in ((0, 10), (1, 10), (0, 0)):
            roots = generate_roots(seed)
            gram, pair_count = compute_cached_gram(executor, zoo.attach_input_roots(roots), metric="activation")
            assert pair_count == expected_pair_count
            assert compute_cosine_error(gram.matrix, compute_expected_gram(source, roots)) < 1e-6
        assert_gram_matches_dense(compute_cached_gram(executor, zoo.attach_input_roots(roots))[0].matrix, source)
    directory = tmp_path / "cache"
    unused_paths = list_unused_cache_paths(directory, set(zoo.content_hashes), {4}, roots_digests={roots.digest})
    blocks = [block for key, block in load_gram_blocks(Cache(directory)) if directory / key not in unused_paths]
    assert sorted(block.roots_digest for block in blocks) == ["", roots.digest]


def test_cross_products_and_module_grams_use_roots(source, tmp_path):
    roots = generate_roots(0)
    expected = compute_expected_gram(source, roots)
    with open_zoo(source, tmp_path / "cache") as (executor, zoo):
        members = zoo.attach_input_roots(roots)
        products = compute_cross_products(executor, zoo.select([0]), members.select([1, 2, 3]), metric="activation")
        module_grams = compute_module_grams(executor, members, tolerance=0, metric="activation")
    np.testing.assert_allclose(products, expected[:1, 1:], atol=1e-6 * expected.max())
    assert compute_cosine_error(module_grams.module_unit_grams.sum(axis=0), expected) < 1e-6


def test_missing_root_is_rejected(source, tmp_path):
    roots = InputRoots(dict(list(generate_roots(0).roots.items())[1:]))
    with (
        open_zoo(source, tmp_path / "cache") as (executor, zoo),
        pytest.raises(InputError, match=r"no input moment for model\.layers\.0\.q"),
    ):
        compute_cached_gram(executor, zoo.attach_input_roots(roots), metric="activation")


def test_unused_and_unsupported_modules_are_reported():
    roots = InputRoots({"a": np.ones((2, 1)), "b": np.zeros((2, 1)), "c": np.zeros((2, 1))}, {"c": "has fused experts"})
    assert roots.validate_modules(["a"]) == []
    assert "no input to 1 module on the text (b)" in roots.validate_modules(["a", "b"])[0]
    with pytest.raises(InputError, match="at least one analysed module"):
        roots.validate_modules(["b"])
    with pytest.raises(InputError, match=r"c has fused experts.*exclude_modules"):
        roots.validate_modules(["a", "c"])


def test_missing_base_model_names_option_and_saved_base(source, tmp_path):
    message = run_cli("gram", source, "--metric", "activation", "-o", tmp_path / "g.npz", expect_failure=True).stderr
    assert "--base-model" in message
    assert "org/base" in message


def test_excerpts_cover_whole_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("\n\n".join(map(str, range(4 * MAX_EXCERPT_COUNT))))
    assert read_excerpts(path) == list(map(str, range(0, 4 * MAX_EXCERPT_COUNT, 4)))


@pytest.mark.parametrize(("content", "reason"), [(None, "No such file"), (b"\xff", "not UTF-8"), (b" \n", "no text")])
def test_invalid_text_is_rejected(tmp_path, content, reason):
    path = tmp_path / "text.txt"
    if content:
        path.write_bytes(content)
    with pytest.raises(InputError, match=f"activation_text.*{reason}"):
        read_excerpts(path)
