"""The `output` metric of a zoo, its cache, its automatic choice, and the selection of modules."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

from assets_pkg.assets.gram import build_gram_result, build_similarity_result
from assets_pkg.assets.inputs import build_adapters_result
from assets_pkg.compute.executor import open_executor
from assets_pkg.compute.inner_product_cache import compute_cached_gram
from assets_pkg.config import Settings
from assets_pkg.errors import InputError
from assets_pkg.io.module_filter import ModuleFilter
from tests.helpers.cli import run_cli, run_gram_command
from tests.helpers.factor_batches import open_zoo
from tests.helpers.output_metric import compute_dense_output_gram, read_zoo_updates
from tests.helpers.zoos import (
    MODULE_SHAPES,
    WEIGHTS_FILE,
    compute_cosine_error,
    flatten_updates,
    generate_factors,
    write_adapter,
    write_mixed_zoo,
    write_planted_zoo,
)
from tests.unit.io.test_experts import write_fused_adapter, write_per_expert_adapter

WIDE_SHAPES = {f"model.layers.{layer}.q": (256, 48) for layer in range(3)}


def compute_similarity_result(source, tmp_path, metric="auto"):
    settings = Settings(source=str(source))
    with open_executor(settings, tmp_path / "cache") as executor:
        build = SimpleNamespace(settings=settings, executor=executor, zoo=None)
        adapters = build_adapters_result(build).value
        return build_similarity_result(build, adapters, build_gram_result(build, adapters, 0.0).value, metric)


def write_seeded_zoo(directory, seeds, *, signal=1.0):
    """Write one adapter per seed of lora_A. Every fourth adapter shares a part of lora_B, of size `signal`."""
    for index, seed in enumerate(seeds):
        initialization, common, unique = (
            generate_factors(key, 4, WIDE_SHAPES) for key in ([0, seed], [1, index % 4], [2, index])
        )
        factors = {
            name: (initialization[name][0], signal * common[name][1] + 0.5 * unique[name][1]) for name in WIDE_SHAPES
        }
        write_adapter(directory / f"a{index:02}", factors)
    return directory


def forbid_reading_weights(executor):
    return mock.patch.object(executor, "run_pass", side_effect=AssertionError("weights were read"))


@pytest.mark.parametrize("memory_bytes", [1e9, 1e4])
def test_output_gram_matches_dense(tmp_path, monkeypatch, memory_bytes):
    directory = write_mixed_zoo(tmp_path / "zoo")
    write_adapter(directory / "zero", {name: (a, 0 * b) for name, (a, b) in generate_factors(0).items()})
    with open_zoo(directory, tmp_path / "cache") as (executor, zoo):
        monkeypatch.setattr(type(executor), "memory_bytes", memory_bytes)
        gram, _ = compute_cached_gram(executor, zoo, metric="output")
    assert compute_cosine_error(gram.matrix, compute_dense_output_gram(read_zoo_updates(directory))) < 1e-5


def test_output_gram_of_fused_experts_matches_dense(tmp_path):
    writers = [write_fused_adapter, write_fused_adapter, write_per_expert_adapter]
    updates = [write(tmp_path / f"zoo/a{seed}", seed) for seed, write in enumerate(writers)]
    for adapter_updates in updates:
        # In a fused model, an expert's gate_proj and up_proj are one weight matrix.
        for up_name in [name for name in adapter_updates if name.endswith("up_proj")]:
            up_update = adapter_updates[up_name]
            gate_update = adapter_updates.pop(up_name.replace("up_proj", "gate_proj"), np.zeros_like(up_update))
            adapter_updates[up_name] = np.vstack([gate_update, up_update])
    matrix = run_gram_command(tmp_path / "zoo", tmp_path, "--metric", "output")["G"]
    assert compute_cosine_error(matrix, compute_dense_output_gram(updates)) < 1e-5


@pytest.mark.parametrize("factor_index", [0, 1])
def test_nan_weights_give_the_same_message_under_both_metrics(tmp_path, factor_index):
    factors = generate_factors(0)
    factors["model.layers.2.q"][factor_index][0, 0] = np.nan
    write_adapter(write_mixed_zoo(tmp_path / "zoo", 2) / "diverged", factors)
    arguments = ["gram", tmp_path / "zoo", "-o", tmp_path / "gram.npz", "--metric"]
    frobenius, output = (run_cli(*arguments, metric, expect_failure=True).stderr for metric in ("frobenius", "output"))
    assert "diverged" in output
    assert output.splitlines()[-1] == frobenius.splitlines()[-1]


@pytest.mark.parametrize("metric", ["frobenius", "output"])
def test_gram_file_keeps_its_metric(tmp_path, metric):
    directory = write_seeded_zoo(tmp_path / "zoo", [0, 0, 1, 1])
    matrix = run_gram_command(directory, tmp_path, "--metric", metric)["G"]
    similarity = compute_similarity_result(tmp_path / "gram.npz", tmp_path).value
    assert similarity.metric == metric
    np.testing.assert_array_equal(similarity.matrix, matrix)
    with pytest.raises(InputError, match="metric"):
        compute_similarity_result(tmp_path / "gram.npz", tmp_path, "output" if metric == "frobenius" else "frobenius")


def test_cache_computes_only_the_row_of_an_added_adapter(tmp_path):
    directory = write_mixed_zoo(tmp_path / "zoo", 4)
    with open_zoo(directory, tmp_path / "cache") as (executor, zoo):
        metrics = ("output", "frobenius", "output", "frobenius")
        assert [compute_cached_gram(executor, zoo, metric=metric)[1] for metric in metrics] == [10, 10, 0, 0]
    write_adapter(directory / "a2b", generate_factors(9))
    with open_zoo(directory, tmp_path / "cache") as (executor, zoo):
        gram, pair_count = compute_cached_gram(executor, zoo, metric="output")
    assert pair_count == 5
    assert compute_cosine_error(gram.matrix, compute_dense_output_gram(read_zoo_updates(directory))) < 1e-5


def compute_dense_part(directory, module_names, metric="frobenius"):
    adapters = [
        {name: updates[name] for name in module_names if name in updates} for updates in read_zoo_updates(directory)
    ]
    if metric == "output":
        return compute_dense_output_gram(adapters)
    vectors = flatten_updates(adapters)
    return vectors @ vectors.T


@pytest.mark.parametrize("metric", ["frobenius", "output"])
def test_selected_modules_match_dense_without_reading_weights(tmp_path, metric):
    directory = write_mixed_zoo(tmp_path / "zoo", 4)
    expected_modules = [
        (ModuleFilter(["*up*"]), [f"model.layers.{layer}.up" for layer in range(6)]),
        (ModuleFilter(exclude=["up"]), [f"model.layers.{layer}.q" for layer in range(6)]),
        (ModuleFilter(["layers.0", "layers.3"], ["3.q"]), [f"model.layers.{name}" for name in ("0.q", "0.up", "3.up")]),
    ]
    with open_zoo(directory, tmp_path / "cache") as (executor, zoo):
        compute_cached_gram(executor, zoo, metric=metric)
        for module_filter, module_names in expected_modules:
            with forbid_reading_weights(executor):
                gram, _ = compute_cached_gram(executor, zoo.filter_modules(module_filter), metric=metric)
            assert compute_cosine_error(gram.matrix, compute_dense_part(directory, module_names, metric)) < 1e-5


def test_error_bound_holds_for_selected_modules(tmp_path):
    directory = write_planted_zoo(tmp_path / "zoo", 6).directory
    with open_zoo(directory, tmp_path / "cache") as (executor, zoo):
        gram, _ = compute_cached_gram(executor, zoo.filter_modules(ModuleFilter(["2.q"])), tolerance=0.005)
    error = compute_cosine_error(gram.matrix, compute_dense_part(directory, ["model.layers.2.q"]))
    assert 1e-6 < error <= gram.error_bound <= 0.005 * (1 + 1e-12)


def test_glob_matches_whole_components():
    names = ["layers.1.q_proj", "layers.11.q_proj", "layers.1.xq_proj"]
    assert ModuleFilter(["layers.1"]).select_names(names) == [names[0], names[2]]
    assert ModuleFilter(["q_proj"]).select_names(names) == names[:2]


@pytest.mark.parametrize(
    ("module_filter", "message"),
    [
        (ModuleFilter(["mlp"]), "'mlp' in `modules` matches no module"),
        (ModuleFilter(exclude=["mlp"]), "'mlp' in `exclude_modules` matches no module"),
        (ModuleFilter(["q"], ["layers"]), "excludes every selected module"),
    ],
)
def test_empty_selection_is_rejected(module_filter, message):
    with pytest.raises(InputError, match=message):
        module_filter.validate_globs(list(MODULE_SHAPES))


@pytest.mark.parametrize(
    ("seeds", "signal", "expected_metric"),
    [
        pytest.param([0] * 8, 1, "frobenius", id="one_initialization"),
        pytest.param([0] * 8 + [1] * 8, 1, "output", id="two_initializations"),
        pytest.param(range(12), 1, "output", id="own_seeds"),
        pytest.param(range(12), 0, "frobenius", id="noise_with_own_seeds"),
        pytest.param([0] * 19 + [1], 1, "frobenius", id="one_stray_seed"),
    ],
)
def test_auto_selects_the_metric(tmp_path, seeds, signal, expected_metric):
    directory = write_seeded_zoo(tmp_path / "zoo", seeds, signal=signal)
    assert compute_similarity_result(directory, tmp_path).value.metric == expected_metric


def test_initialization_effect_matches_dense(tmp_path):
    groups = np.array([0, 0, 0, 0, 0, 1, 1, 1])
    directory = write_seeded_zoo(tmp_path / "zoo", groups)
    effect = compute_similarity_result(directory, tmp_path).tables["initialization_effect"]
    vectors = flatten_updates(read_zoo_updates(directory))
    directions = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    assert effect["between_cosine"] == pytest.approx(np.abs(directions[:5] @ directions[5:].T).mean(), abs=1e-6)
    vectors -= vectors.mean(axis=0)
    group_means = np.array([vectors[groups == group].mean(axis=0) for group in groups])
    assert effect["variance_share"] == pytest.approx((group_means**2).sum() / (vectors**2).sum(), abs=1e-6)


@pytest.mark.parametrize(("zoo_name", "expected_metric"), [("low_drift", "output"), ("high_drift", "frobenius")])
def test_auto_on_trained_zoos(data, tmp_path, zoo_name, expected_metric):
    result = compute_similarity_result(data / "multi_seed" / zoo_name / "adapters", tmp_path)
    assert result.value.metric == expected_metric


def test_auto_selects_output_if_every_trained_adapter_has_its_own_row_space(data, tmp_path):
    rng = np.random.default_rng(0)
    for directory in sorted((data / "multi_seed/low_drift/adapters").iterdir()):
        tensors = load_file(directory / WEIGHTS_FILE)
        factors = {}
        for key in sorted(key for key in tensors if "lora_A" in key):
            # A signed permutation is orthogonal, and far cheaper than a dense rotation.
            d_in = tensors[key].shape[1]
            lora_a = tensors[key].astype(float)[:, rng.permutation(d_in)] * rng.choice([-1, 1], d_in)
            factors[key.removesuffix(".lora_A.weight")] = (lora_a, tensors[key.replace("lora_A", "lora_B")])
        write_adapter(tmp_path / "zoo" / directory.name, factors, prefix="")
    result = compute_similarity_result(tmp_path / "zoo", tmp_path)
    assert result.tables["initialization_effect"]["group_count"] == 36
    assert result.value.metric == "output"
