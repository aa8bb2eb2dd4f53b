"""Test the kinds of fine-tune without PEFT. tests/interop/test_fine_tune_kinds.py compares them with it."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from assets_pkg.compute.cache import Cache
from assets_pkg.errors import InputError
from assets_pkg.io.adapter import AdapterLayout
from assets_pkg.io.base_model import contradicts_base_model
from assets_pkg.io.base_weights import read_base_model
from assets_pkg.io.dense_updates import DenseReader, list_base_files
from assets_pkg.io.discovery import classify_files
from tests.helpers.bound_adapters import form_updates, read_bound_adapters
from tests.helpers.cli import get_error_message, run_gram_command
from tests.helpers.zoos import compute_cosine_error, flatten_updates

MODULE = "model.layers.0.q_proj"
EMBEDDING = "model.embed_tokens"


def generate_array(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


LORA_A = generate_array(2, 8)
LORA_B = generate_array(6, 2)
WEIGHT = generate_array(6, 8)
FACTORS = {"lora_A.weight": LORA_A, "lora_B.weight": LORA_B}
MAGNITUDE = generate_array(6)
BASE_TENSORS = {f"{MODULE}.weight": WEIGHT, f"{EMBEDDING}.weight": generate_array(10, 8)}


def write_model(directory, tensors, **config):
    directory.mkdir(parents=True, exist_ok=True)
    save_file(tensors, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def write_peft_adapter(directory, module_tensors, whole_tensors=(), **config):
    directory.mkdir(parents=True)
    tensors = {f"{MODULE}.{role}": tensor for role, tensor in module_tensors.items()} | dict(whole_tensors)
    tensors = {f"base_model.model.{key}": tensor for key, tensor in tensors.items()}
    save_file(tensors, directory / "adapter_model.safetensors")
    config = {"r": 2, "lora_alpha": 3, "alpha": 3, "base_model_name_or_path": "example/tiny", **config}
    (directory / "adapter_config.json").write_text(json.dumps(config))


def write_dora_adapter(directory):
    write_peft_adapter(directory, FACTORS | {"lora_magnitude_vector": MAGNITUDE}, use_dora=True)


def write_mixed_kinds(directory):
    """Write a base and one fine-tune of each kind, and return their updates in the order of their names."""
    write_model(directory / "base", BASE_TENSORS)
    product = LORA_B.astype(float) @ LORA_A
    diagonal = generate_array(2, 1)
    adalora_tensors = {"lora_A": LORA_A, "lora_B": LORA_B, "lora_E": diagonal}
    write_peft_adapter(directory / "adalora", adalora_tensors, peft_type="ADALORA", init_r=4)
    write_dora_adapter(directory / "dora")
    merged = WEIGHT + 1.5 * product
    write_model(directory / "full", BASE_TENSORS | {f"{MODULE}.weight": generate_array(6, 8, seed=1)})
    loha_tensors = {"hada_w1_a": LORA_B, "hada_w1_b": LORA_A, "hada_w2_a": -LORA_B, "hada_w2_b": LORA_A}
    write_peft_adapter(directory / "loha", loha_tensors, peft_type="LOHA")
    outer, inner = generate_array(2, 4), generate_array(3, 2)
    write_peft_adapter(directory / "lokr", {"lokr_w1": outer, "lokr_w2": inner}, peft_type="LOKR")
    write_peft_adapter(directory / "pissa", FACTORS, init_lora_weights="pissa")
    left, singular_values, right = np.linalg.svd(WEIGHT.astype(float))
    updates = [
        LORA_B @ (diagonal * LORA_A) * 3 / 4.00001,
        MAGNITUDE[:, None] * merged / np.linalg.norm(merged, axis=1, keepdims=True) - WEIGHT,
        generate_array(6, 8, seed=1) - WEIGHT,
        -1.5 * product**2,
        1.5 * np.kron(outer, inner),
        1.5 * product - left[:, :2] * singular_values[:2] @ right[:2],
    ]
    return [{MODULE: update} for update in updates]


def test_mixed_kinds_match_dense_gram(tmp_path):
    vectors = flatten_updates(write_mixed_kinds(tmp_path))
    arrays = run_gram_command(tmp_path, tmp_path, "--base-model", tmp_path / "base")
    assert list(arrays["names"]) == ["adalora", "dora", "full", "loha", "lokr", "pissa"]
    assert compute_cosine_error(arrays["G"], vectors @ vectors.T) < 1e-6


@pytest.mark.parametrize("zoo_name", ["structured", "with_base"])
def test_reference_variants_match_their_grams(zoo_name, data, tmp_path):
    directory = data / "variants" / zoo_name
    expected = json.loads((directory / "expected.json").read_text())
    options = ("--base-model", directory / "base") if zoo_name == "with_base" else ()
    arrays = run_gram_command(directory / "adapters", tmp_path, *options)
    assert list(arrays["names"]) == expected["names"]
    assert compute_cosine_error(arrays["G"], np.array(expected["gram"])) < 1e-5


def test_layouts_survive_serialization(tmp_path):
    write_mixed_kinds(tmp_path)
    layouts = [adapter.layout for adapter in read_bound_adapters(tmp_path, tmp_path / "base")]
    cache = Cache(tmp_path)
    cache.put("layouts", layouts, list[AdapterLayout])
    assert [layout.modules for layout in cache.get("layouts", list[AdapterLayout])] == [
        layout.modules for layout in layouts
    ]


def test_base_changes_only_dependent_identities(tmp_path):
    write_mixed_kinds(tmp_path)

    def read_identities():
        adapters = {adapter.name: adapter for adapter in read_bound_adapters(tmp_path, tmp_path / "base")}
        assert list_base_files(adapters.values()) == [str(tmp_path / "base/model.safetensors")]
        hashes = {name: DenseReader().hash_inputs(adapters[name], MODULE) for name in adapters.keys() - {"adalora"}}
        return {name: adapter.layout.digest for name, adapter in adapters.items()}, hashes

    before = read_identities()
    write_model(tmp_path / "base", BASE_TENSORS | {f"{MODULE}.weight": 2 * WEIGHT})
    for old, new in zip(before, read_identities(), strict=True):
        assert {name for name in old if old[name] != new[name]} == {"dora", "full", "pissa"}


def test_missing_base_is_requested_by_name(tmp_path):
    write_dora_adapter(tmp_path / "dora/a")
    write_model(tmp_path / "full/a", BASE_TENSORS, _name_or_path="example/tiny")
    for zoo_name in ("dora", "full"):
        message = get_error_message(tmp_path / zoo_name, tmp_path)
        assert "--base-model" in message and "example/tiny" in message


@pytest.mark.parametrize(
    ("base_tensors", "config", "expected"),
    [
        ({f"{MODULE}.weight": generate_array(8, 8)}, {}, r"has shape \(8, 8\)"),
        ({"other.weight": WEIGHT}, {}, "has no weight for module"),
        ({f"{MODULE}.weight": WEIGHT.astype(np.int8)}, {}, "quantized"),
        (BASE_TENSORS, {"quantization_config": {"bits": 4}}, "quantized"),
    ],
)
def test_wrong_base_is_rejected(base_tensors, config, expected, tmp_path):
    write_dora_adapter(tmp_path / "zoo/a")
    with pytest.raises(InputError, match=expected):
        read_bound_adapters(tmp_path / "zoo", write_model(tmp_path / "base", base_tensors, **config))


@pytest.mark.parametrize("larger_model", ["base", "zoo/a"])
def test_full_model_with_other_layer_count_is_rejected(larger_model, tmp_path):
    for name in ("base", "zoo/a"):
        extra_layer = {"model.layers.1.q_proj.weight": WEIGHT} if name == larger_model else {}
        write_model(tmp_path / name, BASE_TENSORS | extra_layer)
    with pytest.raises(InputError, match="layers differ"):
        read_bound_adapters(tmp_path / "zoo", tmp_path / "base")


def test_missing_base_shard_is_rejected(tmp_path):
    save_file(BASE_TENSORS, tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(InputError, match="expected 2 shards, found 1"):
        read_base_model(tmp_path)


@pytest.mark.parametrize(
    ("recorded_name", "location", "expected"),
    [
        ("example/tiny", "/data/base2", False),
        ("distilgpt2", "/cache/models--distilbert--distilgpt2/snapshots/abc", False),
        ("/old/checkpoint", "/cache/models--distilbert--distilgpt2/snapshots/abc", False),
        ("gpt2", "/cache/models--distilbert--distilgpt2/snapshots/abc", True),
        ("meta-llama/Llama-3-8B", "/data/llama-3-8b", False),
        ("meta-llama/Llama-3-8B-Instruct", "/data/llama-3-8b", True),
    ],
)
def test_base_name_contradiction(recorded_name, location, expected):
    assert contradicts_base_model(recorded_name, location, ()) == expected
    assert not contradicts_base_model(recorded_name, location, (recorded_name, location))


def test_new_head_and_resized_vocabulary_are_left_out(tmp_path):
    left_out = {"score.weight": generate_array(2, 8), f"{EMBEDDING}.weight": generate_array(11, 8)}
    head = generate_array(10, 8, seed=1)
    write_peft_adapter(tmp_path / "a", FACTORS, left_out | {"lm_head.weight": head})
    (adapter,) = read_bound_adapters(tmp_path, write_model(tmp_path / "base", BASE_TENSORS))
    assert set(adapter.layout.ignored_tensor_keys) == left_out.keys()
    assert form_updates(adapter)["lm_head"] == pytest.approx(head - BASE_TENSORS[f"{EMBEDDING}.weight"])


def test_pissa_with_equal_singular_values_is_rejected(tmp_path):
    write_peft_adapter(tmp_path / "a", FACTORS, init_lora_weights="pissa")
    base_directory = write_model(tmp_path / "base", {f"{MODULE}.weight": np.eye(6, 8, dtype=np.float32)})
    with pytest.raises(InputError, match="singular values 2 and 3"):
        form_updates(*read_bound_adapters(tmp_path, base_directory))


@pytest.mark.parametrize(
    ("tensors", "config", "expected"),
    [
        (FACTORS, {"init_lora_weights": "pissa_niter_4"}, "cannot be reproduced"),
        (FACTORS | {"lora_magnitude_vector": generate_array(5)}, {"use_dora": True}, "one magnitude per row"),
        (FACTORS | {"lora_magnitude_vector": MAGNITUDE}, {}, "DoRA"),
        ({"hada_w1_a": LORA_B, "hada_w1_b": LORA_A}, {"peft_type": "LOHA"}, "do not form a LoHa update"),
        ({"lokr_w1": WEIGHT, "lokr_w2_a": LORA_B, "lokr_w2_b": WEIGHT}, {"peft_type": "LOKR"}, "do not form a LoKr"),
    ],
)
def test_inconsistent_adapter_is_rejected(tensors, config, expected, tmp_path):
    write_peft_adapter(tmp_path / "a", tensors, **config)
    with pytest.raises(InputError, match=expected):
        read_bound_adapters(tmp_path)


def test_full_models_are_members_only_with_base():
    paths = ["a/adapter_model.safetensors", "a/model.safetensors", "b/model.safetensors", "base/model.safetensors"]
    paths += ["b/checkpoint-5/model.safetensors"]
    for base_files, expected in ((None, ["a"]), (["base/model.safetensors"], ["a", "b"])):
        assert [item.name for item in classify_files(paths, "zoo", base_files=base_files).candidates] == expected


@pytest.mark.parametrize("saved_names", [[EMBEDDING], ["lm_head"], [EMBEDDING, "lm_head"]])
def test_tied_weight_counts_once_as_embedding(saved_names, tmp_path):
    embedding = generate_array(10, 8, seed=1)
    write_model(tmp_path / "a", {f"{MODULE}.weight": WEIGHT} | {f"{name}.weight": embedding for name in saved_names})
    write_model(tmp_path / "base", BASE_TENSORS, architectures=["LlamaForCausalLM"])
    (adapter,) = read_bound_adapters(tmp_path, tmp_path / "base")
    updates = form_updates(adapter)
    assert updates.keys() == {MODULE, EMBEDDING}
    assert pytest.approx(embedding - BASE_TENSORS[f"{EMBEDDING}.weight"]) == updates[EMBEDDING].T
    assert adapter.layout.modules[EMBEDDING].tied_module == "lm_head"


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_rounding_of_half_precision_fine_tune_is_not_an_update(dtype, tmp_path):
    rounded = {key: tensor.astype(dtype) for key, tensor in BASE_TENSORS.items()}
    rounded[f"{MODULE}.weight"][0, 0] = 3
    write_model(tmp_path / "half", rounded)
    write_model(tmp_path / "single", {key: tensor.astype(np.float32) for key, tensor in rounded.items()})
    write_model(tmp_path / "base", BASE_TENSORS)
    half, single = read_bound_adapters(tmp_path, tmp_path / "base")
    updates = form_updates(half)
    assert not updates[EMBEDDING].any()
    assert np.flatnonzero(updates[MODULE]).tolist() == [0]
    assert updates[MODULE][0, 0] == pytest.approx(3 - float(dtype(WEIGHT[0, 0])))
    # Equal values in float32 are another update, so they must not share cached products.
    assert form_updates(single)[EMBEDDING].any()
    assert DenseReader().hash_inputs(half, MODULE) != DenseReader().hash_inputs(single, MODULE)


def test_lycoris_differences_count_with_base(tmp_path):
    tensors = {"lora_down.weight": LORA_A, "lora_up.weight": LORA_B, "diff_b": MAGNITUDE}
    save_file(
        {f"lycoris_layers_0_q_proj.{role}": tensor for role, tensor in tensors.items()}, tmp_path / "a.safetensors"
    )
    write_model(tmp_path / "base", BASE_TENSORS | {f"{MODULE}.bias": generate_array(6, seed=1)})
    (adapter,) = read_bound_adapters(tmp_path, tmp_path / "base")
    assert form_updates(adapter)["lycoris_layers_0_q_proj.bias"].ravel() == pytest.approx(MAGNITUDE)
