import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.helpers.cli import get_error_message, run_cli, run_gram_command
from tests.helpers.zoos import (
    WEIGHTS_FILE,
    compute_cosine_error,
    compute_dense_gram,
    generate_factors,
    write_adapter,
    write_mixed_zoo,
)

# `legacy_bin` requires torch, so it is an interop test.
REFERENCE_ZOOS = [
    "conv2d",
    "different_module_sets",
    "dora",
    "embedding_lora",
    "gpt2_conv1d",
    "kohya",
    "mixed_ranks_and_alphas",
    "mlx",
    "modules_to_save",
    "moe_all_linear",
    "moe_target_parameters",
    "pissa_unconverted",
    "plain_bf16",
    "plain_f16",
    "plain_f32",
    "rank_and_alpha_pattern",
    "rslora",
]
LORA_A = np.arange(6, dtype="f4").reshape(2, 3)
LORA_B = np.arange(8, dtype="f4").reshape(4, 2) - 3
SQUARED_NORM = float(((LORA_B @ LORA_A) ** 2).sum())


@pytest.mark.parametrize("zoo_name", REFERENCE_ZOOS)
def test_reference_zoo_gives_expected_result(zoo_name, data, tmp_path):
    source = data / "formats" / zoo_name
    expected = json.loads((source / "expected.json").read_text())
    if "refuse" in expected:
        assert expected["refuse"] in get_error_message(source, tmp_path).lower()
    else:
        arrays = run_gram_command(source, tmp_path)
        assert list(arrays["names"]) == expected["names"]
        assert compute_cosine_error(arrays["G"], np.array(expected["gram"])) < 1e-5


def test_mixed_zoo_matches_dense_gram(tmp_path):
    zoo_directory = write_mixed_zoo(tmp_path / "zoo")
    arrays = run_gram_command(zoo_directory, tmp_path)
    expected = compute_dense_gram(zoo_directory)
    assert compute_cosine_error(arrays["G"], expected) < 1e-6
    assert arrays["norms"] == pytest.approx(np.diag(expected) ** 0.5)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_dtype_is_decoded(dtype, tmp_path):
    write_adapter(tmp_path / "a", {"m": (LORA_A, LORA_B)}, dtype=dtype)
    assert run_gram_command(tmp_path, tmp_path)["G"].item() == pytest.approx(4 * SQUARED_NORM)


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({"lora_alpha": 0.5}, 0.25),
        ({"lora_alpha": 0}, 0),
        ({"use_rslora": True}, 4 / 2**0.5),
        ({"alpha_pattern": {"proj": 10}}, 2),
        ({"alpha_pattern": {"q_proj": 10}}, 5),
        ({"alpha_pattern": {"^q_proj": 10}}, 2),
        ({"alpha_pattern": {r"1\.attn\.q_proj": 10}}, 2),
        ({"alpha_pattern": {r"^layers\.11\..*": 10}}, 5),
        ({"alpha_pattern": {"q_proj": 10, "attn.q_proj": 20}}, 5),
        ({"r": 8, "rank_pattern": {"q_proj": 2}, "use_rslora": True}, 4 / 2**0.5),
    ],
)
def test_peft_scale_follows_config(config, scale, tmp_path):
    write_adapter(tmp_path / "a", {"layers.11.attn.q_proj": (LORA_A, LORA_B)}, **config)
    assert run_gram_command(tmp_path, tmp_path)["G"].item() == pytest.approx(scale**2 * SQUARED_NORM)


@pytest.mark.parametrize(
    "key_template",
    [
        "_orig_mod.base_model.model.model.layers.0.q.lora_{}.weight",
        "base_model.model.model.layers.0.q.lora_{}.default.weight",
        "base_model.model.model.layers.0._checkpoint_wrapped_module.q.lora_{}.weight",
        "base_model.model.model.language_model.layers.0.q.lora_{}.weight",
        "model.layers.0.q.lora_{}.weight",
    ],
)
def test_key_variants_name_same_module(key_template, tmp_path):
    for name in "ab":
        write_adapter(tmp_path / name, {"model.layers.0.q": (LORA_A, LORA_B)})
    save_file({key_template.format("A"): LORA_A, key_template.format("B"): LORA_B}, tmp_path / "b" / WEIGHTS_FILE)
    assert run_gram_command(tmp_path, tmp_path)["G"] == pytest.approx(np.full((2, 2), 4 * SQUARED_NORM))


def test_sharded_adapter_requires_all_shards(tmp_path):
    zoo_directory = tmp_path / "zoo"
    weights_path = write_adapter(zoo_directory / "a", generate_factors(0)) / WEIGHTS_FILE
    tensors = list(load_file(weights_path).items())
    expected = compute_dense_gram(zoo_directory)
    weights_path.unlink()
    shard_paths = [zoo_directory / f"a/adapter_model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    for index, shard_path in enumerate(shard_paths):
        save_file(dict(tensors[index::2]), shard_path)
    assert run_gram_command(zoo_directory, tmp_path)["G"] == pytest.approx(expected)
    shard_paths[1].unlink()
    assert "missing shards" in get_error_message(zoo_directory, tmp_path)


@pytest.mark.parametrize(
    ("key_a", "key_b", "alphas", "header_config", "scale"),
    [
        ("lora_unet_q.lora_down.weight", "lora_unet_q.lora_up.weight", {"lora_unet_q.alpha": 6}, None, 3),
        ("lora_unet_q.lora_down.weight", "lora_unet_q.lora_up.weight", {"lora_unet_q.alpha": 0}, None, 1),
        ("lora_unet_q.lora_down.weight", "lora_unet_q.lora_up.weight", {}, None, 1),
        ("unet.attn.to_q.lora_A.weight", "unet.attn.to_q.lora_B.weight", {}, {"unet.r": 2, "unet.lora_alpha": 8}, 4),
        ("unet.attn.to_q.lora.down.weight", "unet.attn.to_q.lora.up.weight", {"unet.attn.to_q.alpha": 1}, None, 0.5),
        ("unet.attn.processor.to_q_lora.down.weight", "unet.attn.processor.to_q_lora.up.weight", {}, None, 1),
        ("text_encoder.q.lora_linear_layer.down.weight", "text_encoder.q.lora_linear_layer.up.weight", {}, None, 1),
    ],
)
def test_kohya_and_diffusers_scales(key_a, key_b, alphas, header_config, scale, tmp_path):
    tensors = {key_a: LORA_A, key_b: LORA_B} | {key: np.array(alpha, "f4") for key, alpha in alphas.items()}
    metadata = {"lora_adapter_metadata": json.dumps(header_config)} if header_config else None
    save_file(tensors, tmp_path / "style.safetensors", metadata)
    arrays = run_gram_command(tmp_path, tmp_path)
    assert arrays["names"].item() == "style"
    assert arrays["G"].item() == pytest.approx(scale**2 * SQUARED_NORM)


def test_mlx_scale_is_not_divided_by_rank(tmp_path):
    write_adapter(tmp_path / "peft", {"model.layers.0.q": (LORA_A, LORA_B)})
    (tmp_path / "mlx").mkdir()
    tensors = {"model.layers.0.q.lora_a": LORA_A.T.copy(), "model.layers.0.q.lora_b": LORA_B.T.copy()}
    save_file(tensors, tmp_path / "mlx/adapters.safetensors")
    (tmp_path / "mlx/adapter_config.json").write_text('{"lora_parameters": {"rank": 2}}')
    assert run_gram_command(tmp_path, tmp_path)["G"] == pytest.approx(SQUARED_NORM * np.outer([20, 2], [20, 2]))


def test_full_tensors_warn_but_frozen_tensors_do_not(tmp_path):
    extra_tensors = {"base_model.model.score.weight": LORA_A, "base_model.model.m.base_layer.weight": LORA_B @ LORA_A}
    write_adapter(tmp_path / "a", {"m": (LORA_A, LORA_B)}, extra_tensors=extra_tensors, modules_to_save=["score"])
    stderr = run_cli("gram", tmp_path, "-o", tmp_path / "gram.npz").stderr
    assert "score.weight" in stderr
    assert "base_layer" not in stderr
    assert np.load(tmp_path / "gram.npz")["G"].item() == pytest.approx(4 * SQUARED_NORM)
