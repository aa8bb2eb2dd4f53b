"""Copies that are made from the weights are found with their kind, and no other pair is."""

import json
import shutil
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from assets_pkg.analysis.gram import Gram
from assets_pkg.api.gram import read_gram
from assets_pkg.api.neighbours import find_near_duplicates
from assets_pkg.assets.gram import build_gram_result, build_module_grams_result, build_similarity_result
from assets_pkg.assets.inputs import build_adapters_result
from assets_pkg.assets.neighbours import build_neighbours_result
from assets_pkg.compute.executor import open_executor
from assets_pkg.config import Settings
from assets_pkg.errors import InputError
from tests.helpers.zoos import CONFIG_FILE, WEIGHTS_FILE, generate_factors, write_adapter

SHAPES = {f"model.layers.{layer}.q": (96, 64) for layer in range(12)}


def round_factors(factors, dtype):
    """Round each factor with a scale per tensor, which float8 needs."""

    def round_factor(factor):
        scale = 2.0 ** np.ceil(np.log2(np.abs(factor).max())) / 128
        return (factor / scale).astype(dtype).astype(float) * scale

    return {name: tuple(map(round_factor, pair)) for name, pair in factors.items()}


def truncate_factors(factors, rank):
    truncated = {}
    for name, (lora_a, lora_b) in factors.items():
        basis, triangle = np.linalg.qr(lora_b)
        left, singular_values, right = np.linalg.svd(triangle @ lora_a, full_matrices=False)
        truncated[name] = (right[:rank], basis @ left[:, :rank] * singular_values[:rank])
    return truncated


def scale_factors(factors, scale):
    return {name: (lora_a, scale * lora_b) for name, (lora_a, lora_b) in factors.items()}


COPY_FUNCTIONS = {
    "exact": lambda factors: factors,
    "rescaled_half": lambda factors: scale_factors(factors, 0.5),
    "rescaled_negated": lambda factors: scale_factors(factors, -1),
    "recast_e4m3": lambda factors: round_factors(factors, ml_dtypes.float8_e4m3fn),
    "recast_e5m2": lambda factors: round_factors(factors, ml_dtypes.float8_e5m2),
    "truncated_svd1": lambda factors: truncate_factors(factors, 1),
    "truncated_svd3": lambda factors: round_factors(truncate_factors(factors, 3), ml_dtypes.bfloat16),
    "truncated_modules": lambda factors: dict(list(factors.items())[::3]),
    "truncated_terms": lambda factors: {name: (a[:2], b[:, :2]) for name, (a, b) in factors.items()},
}


def find_pairs(source, tmp_path, *, metric="auto", tolerance=0.0):
    settings = Settings(source=str(source))
    with open_executor(settings, tmp_path / "cache") as executor:
        build = SimpleNamespace(settings=settings, executor=executor, zoo=None)
        adapters = build_adapters_result(build).value
        gram = build_gram_result(build, adapters, tolerance).value
        similarity = build_similarity_result(build, adapters, gram, metric).value
        module_grams = build_module_grams_result(build, adapters, similarity, tolerance).value
        table = build_neighbours_result(build, adapters, gram, similarity, module_grams).tables["near_duplicates"]
    return set(zip(table["adapter_a"], table["adapter_b"], table["kind"], strict=True))


@pytest.mark.parametrize(("metric", "tolerance"), [("frobenius", 0.005), ("output", 0.0)])
def test_each_kind_of_copy_is_found(tmp_path, metric, tolerance):
    copy_functions = COPY_FUNCTIONS | {
        "recast_bfloat16": lambda factors: round_factors(factors, ml_dtypes.bfloat16),
        "recast_float16": lambda factors: round_factors(factors, np.float16),
    }
    for seed, (name, copy_factors) in enumerate(copy_functions.items()):
        factors = generate_factors(seed, 4, SHAPES)
        write_adapter(tmp_path / "zoo" / name, factors)
        write_adapter(tmp_path / "zoo" / f"{name}_copy", copy_factors(factors))
    expected = {(name, f"{name}_copy", name.split("_")[0]) for name in copy_functions}
    assert find_pairs(tmp_path / "zoo", tmp_path, metric=metric, tolerance=tolerance) == expected


@pytest.mark.parametrize("metric", ["frobenius", "output"])
def test_truncation_of_a_rank_above_the_sketch_dimension_is_found(tmp_path, metric):
    factors = generate_factors(0, 40, SHAPES)
    write_adapter(tmp_path / "zoo/original", factors)
    write_adapter(tmp_path / "zoo/copy", truncate_factors(factors, 16))
    assert find_pairs(tmp_path / "zoo", tmp_path, metric=metric) == {("original", "copy", "truncated")}


@pytest.mark.parametrize("rank", [4, 40])
def test_coincidental_projection_is_rejected(tmp_path, rank):
    first, noise = (generate_factors(seed, rank, SHAPES) for seed in range(2))
    second = {name: (lora_a, lora_b + noise[name][1]) for name, (lora_a, lora_b) in first.items()}
    x, y = (np.ravel([lora_b @ lora_a for lora_a, lora_b in factors.values()]) for factors in (first, second))
    write_adapter(tmp_path / "zoo/first", first)
    write_adapter(tmp_path / "zoo/second", scale_factors(second, x @ y / (y @ y)))
    assert find_pairs(tmp_path / "zoo", tmp_path) == set()


def test_gram_alone_shows_a_precise_projection():
    vectors = np.random.default_rng(0).standard_normal((4, 100))
    vectors[0] = vectors[3] * (np.arange(100) < 60)
    frame = find_near_duplicates(Gram(tuple("abcd"), vectors @ vectors.T)).to_frame()
    ratio = pytest.approx(np.linalg.norm(vectors[0]) / np.linalg.norm(vectors[3]))
    assert frame.to_numpy().tolist() == [["d", "a", "truncated", ratio, ratio]]


def test_gram_alone_reports_no_coincidence_among_many_pairs():
    rng = np.random.default_rng(0)
    vectors = (rng.standard_normal((400, 50)) + rng.standard_normal(50)) * rng.uniform(0.3, 3, (400, 1))
    assert len(find_near_duplicates(Gram(tuple(map(str, range(400))), vectors @ vectors.T))) == 0


def test_output_gram_is_rejected():
    with pytest.raises(InputError, match="expected 'frobenius'"):
        find_near_duplicates(Gram(("a", "b"), np.eye(2), metric="output"))


def test_study_has_no_copies(data):
    assert len(find_near_duplicates(read_gram(data / "study/gram.npz"))) == 0


@pytest.mark.parametrize("zoo_name", ["trained_zoo", "multi_seed/low_drift", "multi_seed/high_drift"])
def test_only_the_copies_of_trained_adapters_are_found(data, tmp_path, zoo_name):
    zoo_directory = shutil.copytree(data / zoo_name / "adapters", tmp_path / "zoo", copy_function=shutil.copyfile)
    zoo_directory.chmod(0o755)
    expected = set()
    for original, (name, copy_factors) in zip(sorted(zoo_directory.iterdir()), COPY_FUNCTIONS.items(), strict=False):
        config = json.loads((original / CONFIG_FILE).read_text())
        tensors = {key: tensor.astype(float) for key, tensor in load_file(original / WEIGHTS_FILE).items()}
        factors = copy_factors(
            {
                key.removesuffix(".lora_A.weight"): (lora_a, tensors[key.replace("lora_A", "lora_B")])
                for key, lora_a in tensors.items()
                if "lora_A" in key
            }
        )
        rank = len(next(iter(factors.values()))[0])
        config |= {"r": rank, "lora_alpha": config["lora_alpha"] * rank / config["r"]}
        write_adapter(zoo_directory / f"{original.name}_copy", factors, prefix="", **config)
        expected.add((original.name, f"{original.name}_copy", name.split("_")[0]))
    assert find_pairs(zoo_directory, tmp_path) == expected
