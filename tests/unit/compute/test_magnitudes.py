"""Passes over adapter files whose weights or scales are near the limits of their dtype."""

import numpy as np
import pytest

from assets_pkg.analysis.bootstrap import draw_bootstrap
from assets_pkg.compute.cache_pruning import list_unused_cache_paths
from assets_pkg.compute.inner_product_cache import compute_cached_gram
from assets_pkg.compute.module_grams import compute_module_grams
from assets_pkg.compute.sketches import compute_sketch_gram
from assets_pkg.kernels.sketch import check_sketch_agreement, compute_sketch_agreement
from tests.helpers.cli import get_error_message
from tests.helpers.factor_batches import open_zoo
from tests.helpers.zoos import WEIGHTS_FILE, compute_dense_gram, generate_factors, write_adapter


def write_scaled_zoo(directory, lora_a_multiplier, lora_b_multiplier, scaled_count, **options):
    """Write four adapters, of which the last `scaled_count` get the multipliers and the `write_adapter` options."""
    for index in range(4 - scaled_count):
        write_adapter(directory / f"a{index}", generate_factors(index))
    for index in range(4 - scaled_count, 4):
        factors = {
            module: (lora_a * lora_a_multiplier, lora_b * lora_b_multiplier)
            for module, (lora_a, lora_b) in generate_factors(index).items()
        }
        write_adapter(directory / f"a{index}", factors, **options)
    return directory


@pytest.mark.parametrize("scaled_count", [1, 4])
@pytest.mark.parametrize(
    ("multipliers", "options"),
    [
        ((1e18, 1e18), {}),
        ((1e-22, 1e-22), {}),
        ((1e37, 1e37), {"lora_alpha": 1e8}),
        ((1e-43, 1e-43), {"lora_alpha": 1e-37}),
        ((1e4, 1e-7), {"dtype": np.float16}),
        ((1e30, 1e-30), {"dtype": np.float64}),
    ],
    ids=str,
)
def test_every_pass_matches_dense(multipliers, options, scaled_count, tmp_path):
    directory = write_scaled_zoo(tmp_path / "zoo", *multipliers, scaled_count, **options)
    with open_zoo(directory, tmp_path / "cache") as (executor, zoo):
        compute_cached_gram(executor, zoo.select([0, 1, 2]), tolerance=0)  # so that the rest is a rectangular block
        gram, _ = compute_cached_gram(executor, zoo, tolerance=0)
        unit_grams, _ = compute_module_grams(executor, zoo, tolerance=0).get_units(prefer_layers=True)
        sketches = compute_sketch_gram(executor, zoo)
    expected = compute_dense_gram(directory)
    norms = np.diag(expected) ** 0.5
    assert zoo.norms == pytest.approx(norms, rel=1e-6, abs=0)
    for matrix in (gram.matrix, unit_grams.sum(axis=0)):
        assert np.abs((matrix - expected) / np.outer(norms, norms)).max() < 1e-6
    assert np.isfinite(draw_bootstrap(unit_grams, 5, seed=0).build_grams(slice(5), is_centred=True)).all()
    agreement = compute_sketch_agreement(sketches.gram.matrix, expected, sketches.relative_variance, cosine_error=0)
    assert check_sketch_agreement(agreement).passed


@pytest.mark.parametrize(
    ("multiplier", "options", "expected_text"),
    [
        (1e50, {"dtype": np.float64}, "float64 tensor"),
        (1e-42, {"dtype": np.float64}, "float64 tensor"),
        (1e-60, {"dtype": np.float64}, "float64 tensor"),
        (1, {"lora_alpha": 2e-200}, "scale=1e-200"),
    ],
)
def test_value_outside_float32_is_refused(multiplier, options, expected_text, tmp_path):
    message = get_error_message(write_scaled_zoo(tmp_path / "zoo", 1, multiplier, 1, **options), tmp_path)
    assert [text for text in (f"a3/{WEIGHTS_FILE}", expected_text, "float32's range") if text not in message] == []


def test_entries_of_earlier_cache_versions_are_unused(tmp_path):
    outdated_paths = [tmp_path / "gram_blocks_1/block/total.npz", tmp_path / "adapter_identities_1.npz"]
    for path in outdated_paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    unused_names = {path.name for path in list_unused_cache_paths(tmp_path, set(), set())}
    assert unused_names == {"gram_blocks_1", "adapter_identities_1.npz"}
