import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from assets_pkg.errors import InputError
from assets_pkg.io.adapter import TensorInfo
from assets_pkg.io.discovery import AdapterCandidate
from assets_pkg.io.formats.pairs import is_whole_tensor
from assets_pkg.io.headers import read_adapter_header
from tests.helpers.cli import run_cli, run_gram_command

LORA_A = np.arange(12, dtype="f4").reshape(4, 3)
LORA_B = np.arange(20, dtype="f4").reshape(5, 4) - 3
SQUARED_NORM = float(((LORA_B.astype(float) @ LORA_A) ** 2).sum())
MODULE = "transformer.blocks.0.to_q"


def create_factors(module=MODULE):
    return {f"{module}.lora_A.weight": LORA_A, f"{module}.lora_B.weight": LORA_B}


def read_layout(directory, tensors, metadata=None, config=None):
    save_file(tensors, directory / "x.safetensors", metadata)
    (directory / "config.json").write_text(json.dumps(config))
    return read_adapter_header(
        str(directory), AdapterCandidate("x", ("x.safetensors",), config and "config.json")
    ).layout


@pytest.mark.parametrize(
    "key",
    [
        "m.q.diff",
        "m.q.diff_b",
        "m.q.lora_B.bias",
        "m.q.base_layer.bias",
        "m.diff_m",
        "m.norm_q.scale",
        "lora_unet_norm1.w_norm",
        "bundle_emb.my_lora.string_to_param.*",
        "emb_params",
        "proj_out.weight",
        "value_head.summary.weight",
        "embed_tokens.token_adapter.trainable_tokens_delta",
    ],
)
def test_whole_tensor_is_recognized(key):
    assert is_whole_tensor(TensorInfo(key, 0, 0, "F32", (2, 2)), {"m.q"})


@pytest.mark.parametrize(
    "key",
    [
        "m.q.dora_scale",
        "m.q.magnitude",
        "m.q.m",
        "m.q.lora_magnitude_vector.weight",
        "m.q.lora_mid.weight",
        "m.q.router.weight",
        "m.q.scale",
        "m.k.hada_w1_a",
        "m.k.lokr_w1",
        "m.k.lora_C.weight",
        "m.k.novel_A.weight",
        "m.k.a1.weight",
        "m.k.alpha",
    ],
)
def test_factor_or_modifier_is_not_whole_tensor(key):
    assert not is_whole_tensor(TensorInfo(key, 0, 0, "F32", (2, 2)), {"m.q"})


def test_whole_tensors_are_left_out_and_named(tmp_path):
    save_file(create_factors() | {f"{MODULE}.diff_b": LORA_A[0], "norm.diff": LORA_A[1]}, tmp_path / "a.safetensors")
    stderr = run_cli("gram", tmp_path, "-o", tmp_path / "gram.npz").stderr
    assert f"norm.diff, {MODULE}.diff_b" in stderr.replace(" and ", ", ")
    assert np.load(tmp_path / "gram.npz")["G"].item() == pytest.approx(SQUARED_NORM)


@pytest.mark.parametrize(
    ("metadata", "scale"),
    [
        ({"alpha": "2"}, 0.5),
        ({"lora_alpha": "16.0", "alpha": "16"}, 4),
        ({"transformer.lora_alpha": "8", "text_encoder.lora_alpha": "1"}, 2),
        ({"lora_alpha": "6", "use_rslora": "True"}, 3),
        ({"lora_adapter_metadata": '{"r": 4, "lora_alpha": 1, "alpha_pattern": {"0.to_q": 12}}', "alpha": "2"}, 3),
    ],
)
def test_header_gives_scale(metadata, scale, tmp_path):
    layout = read_layout(tmp_path, create_factors(), metadata)
    assert layout.modules[MODULE].scale == scale
    assert not layout.warnings


@pytest.mark.parametrize("option", ["alpha", "lora_alpha"])
def test_nested_config_gives_scale(option, tmp_path):
    layout = read_layout(tmp_path, create_factors(), {"lora_config": f'{{"rank": 4, "{option}": 12}}'})
    assert layout.modules[MODULE].scale == 3
    assert not layout.warnings


@pytest.mark.parametrize("text", ["rank=4", "[12]", '{"rank": 4}', '{"alpha": 12, "alpha_pattern": {"to_q": 8}}'])
def test_nested_config_without_single_alpha_warns(text, tmp_path):
    assert "no alpha" in read_layout(tmp_path, create_factors(), {"lora_config": text}).warnings[0]


def test_nested_config_that_contradicts_header_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"alpha=2 and lora_config\.alpha=12"):
        read_layout(tmp_path, create_factors(), {"alpha": "2", "lora_config": '{"alpha": 12}'})


def test_alpha_tensor_overrides_header(tmp_path):
    layout = read_layout(tmp_path, create_factors() | {f"{MODULE}.alpha": np.array(8, "f4")}, {"alpha": "2"})
    assert layout.modules[MODULE].scale == 2


@pytest.mark.parametrize("metadata", [{"alpha": "auto"}, {"alpha": "nan"}, {"alpha": "2", "lora_alpha": "4"}])
def test_invalid_header_alpha_is_rejected(metadata, tmp_path):
    with pytest.raises(InputError, match=f"alpha.*{metadata['alpha']}.*expected"):
        read_layout(tmp_path, create_factors(), metadata)


def test_fal_and_xlabs_files_share_modules_at_assumed_scale(tmp_path):
    save_file(create_factors("base_model.model.double_blocks.0.img_attn.qkv"), tmp_path / "fal.safetensors")
    module = "double_blocks.0.processor.qkv_lora1"
    save_file({f"{module}.down.weight": LORA_A, f"{module}.up.weight": LORA_B}, tmp_path / "xlabs.safetensors")
    assert "scale defaults to 1" in run_cli("gram", tmp_path, "-o", tmp_path / "gram.npz").stderr
    assert np.load(tmp_path / "gram.npz")["G"] == pytest.approx(np.full((2, 2), SQUARED_NORM))


def test_renamed_language_model_adapter_requires_scale(tmp_path):
    tensors = create_factors("base_model.model.model.layers.0.q_proj")
    with pytest.raises(InputError, match="the scale is unknown"):
        read_layout(tmp_path, tensors)
    assert [module.scale for module in read_layout(tmp_path, tensors, {"lora_alpha": "8"}).modules.values()] == [2]


def test_mlx_alpha_is_ignored_only_in_recent_config(tmp_path):
    tensors = {"m.q.lora_a": LORA_A.T.copy(), "m.q.lora_b": LORA_B.T.copy(), "head.weight": LORA_A}
    config = {"lora_parameters": {"rank": 4, "alpha": 16, "scale": 10}}
    with pytest.raises(InputError, match="alpha=16"):
        read_layout(tmp_path, tensors, config=config)
    layout = read_layout(tmp_path, tensors, config=config | {"num_layers": 1})
    assert layout.modules["m.q"].scale == 10
    assert layout.ignored_tensor_keys == ("head.weight",)


def test_kohya_hashes_are_read(tmp_path):
    metadata = {"ss_new_sd_model_hash": "AB" * 32, "ss_sd_model_hash": "NOFILE"}
    assert read_layout(tmp_path, create_factors("lora_unet_q"), metadata).base_model_hashes == {"sha256": "ab" * 32}


def test_standalone_file_is_not_shard(tmp_path):
    save_file(create_factors(), tmp_path / "x-1-of-3.safetensors")
    assert run_gram_command(tmp_path, tmp_path)["G"].item() == pytest.approx(SQUARED_NORM)
