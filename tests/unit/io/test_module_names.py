"""Spellings of one module are aligned or rejected, and different targets are accepted."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from assets_pkg.errors import InputError, ValidationError
from assets_pkg.io.adapter import Adapter, AdapterLayout, LoraModule, TensorInfo
from assets_pkg.io.adapter_writer import AdapterWriter
from assets_pkg.io.comparability import validate_comparability
from assets_pkg.io.export_template import create_export_template
from assets_pkg.io.module_names import align_layouts

SHARED = "layers.0.shared"
LAYER = "model.layers.0"
CLIP_LAYER = "encoder.layers.0.self_attn.q_proj"
UNET_ATTENTION = "attentions_0_transformer_blocks_0"


def create_adapters(*module_lists):
    """Return aligned adapters. A module is "name", which is 8 × 8, or "name d_out d_in"."""
    layouts = []
    for descriptions in module_lists:
        modules = {}
        for name, *dimensions in map(str.split, descriptions):
            d_out, d_in = map(int, dimensions or (8, 8))
            lora_a = TensorInfo(f"{name}.lora_A.weight", 0, 0, "F32", (2, d_in))
            lora_b = TensorInfo(f"{name}.lora_B.weight", 0, 0, "F32", (d_out, 2))
            modules[name] = LoraModule(lora_a, lora_b, 1)
        layouts.append(AdapterLayout("peft" if "." in descriptions[0] else "kohya", modules))
    return [Adapter(f"a{index}", "", (), layout) for index, layout in enumerate(align_layouts(layouts, []))]


@pytest.mark.parametrize(
    "names",
    [
        (f"text_encoder.text_model.{CLIP_LAYER}", f"text_encoder.{CLIP_LAYER}"),
        (f"model.vision_tower.vision_model.{CLIP_LAYER}", f"vision_tower.{CLIP_LAYER}"),
        (f"vision_model.{CLIP_LAYER}", CLIP_LAYER),
        ("model.language_model.layers.0.q", "language_model.model.layers.0.q"),
        (f"{LAYER}.mlp.up_proj.linear", f"{LAYER}.mlp.up_proj"),
        ("lora_unet_blocks_0_self_attn_q", "diffusion_model.blocks.0.self_attn.q"),
        ("lora_transformer_transformer_blocks_0_attn_to_q", "transformer.transformer_blocks.0.attn.to_q"),
        ("lora_te2_text_model_encoder_layers_0_self_attn_q_proj", f"text_encoder_2.{CLIP_LAYER}"),
        (f"{LAYER}.mlp.switch_mlp.up_proj.3", f"{LAYER}.block_sparse_moe.experts.3.w3"),
    ],
)
def test_spellings_are_aligned(names):
    first, second = create_adapters(*([name, SHARED] for name in names))
    assert first.layout.modules.keys() == second.layout.modules.keys()


@pytest.mark.parametrize("shared_modules", [[], [SHARED]])
@pytest.mark.parametrize(
    "names",
    [
        (f"vision_tower.{LAYER}.q", f"{LAYER}.q"),
        (f"vision_model.{LAYER}.q", f"{LAYER}.q"),
        (f"vision_model.{CLIP_LAYER}", f"text_model.{CLIP_LAYER}"),
        ("lora_te1_text_model_encoder_layers_0_self_attn_q_proj", f"text_encoder_2.{CLIP_LAYER}"),
    ],
)
def test_different_towers_are_not_aligned(names, shared_modules):
    first, second = create_adapters(*([name, *shared_modules] for name in names))
    assert list(first.layout.modules.keys() & second.layout.modules.keys()) == shared_modules


@pytest.mark.parametrize(
    "modules",
    [
        ("model.unembed_tokens 32 8", "lm_head 32 8"),
        (f"{LAYER}.self_attn.qkv_proj 12 8", f"{LAYER}.self_attn.q_proj"),
        (f"{LAYER}.mlp.gate_up_proj 40 8", f"{LAYER}.mlp.up_proj 20 8"),
        (f"{LAYER}.attention.wq", f"{LAYER}.self_attn.q_proj"),
        (f"{LAYER}.self_attn.out_proj", f"{LAYER}.self_attn.o_proj"),
        (f"{LAYER}.feed_forward.w2 8 20", f"{LAYER}.mlp.down_proj 8 20"),
        (f"{LAYER}.mlp.up_proj.inner", f"{LAYER}.mlp.up_proj"),
        ("h.0.mixer.alpha", "blocks.0.token_mixer.first"),
        (f"{LAYER}.mixer.packed 24 8", f"{LAYER}.mixer.first"),
        ("lora_unet_double_blocks_0_img_attn_qkv 24 8", "transformer.transformer_blocks.0.attn.to_q"),
        ("lora_unet_single_blocks_0_linear1 56 8", "transformer.single_transformer_blocks.0.attn.to_q"),
        (
            "lora_unet_input_blocks_4_1_transformer_blocks_0_attn1_to_q",
            f"lora_unet_down_blocks_1_{UNET_ATTENTION}_attn1_to_q",
        ),
    ],
)
def test_name_clash_is_rejected_with_both_spellings(modules):
    with pytest.raises(ValidationError, match="same weights under different names") as error:
        validate_comparability(create_adapters(*([module, SHARED] for module in modules)), [], "")
    assert all(module.split()[0] in str(error.value) for module in modules)


@pytest.mark.parametrize(
    "modules",
    [
        (f"{LAYER}.self_attn.v_proj", f"{LAYER}.self_attn.k_proj"),
        (f"{LAYER}.self_attn.o_proj", f"{LAYER}.mlp.down_proj"),
        (f"{LAYER}.self_attn.o_proj", f"{LAYER}.mlp.up_proj 24 8"),
        (f"{LAYER}.mlp.gate_proj 20 8", f"{LAYER}.mlp.up_proj 20 8"),
        (f"{LAYER}.self_attn.qkv_proj 24 8", f"{LAYER}.self_attn.o_proj"),
        (f"{LAYER}.self_attn.q_proj", "model.layers.1.self_attn.q_proj"),
        (f"{LAYER}.linear_attn.out_proj", "model.layers.3.self_attn.o_proj"),
        (f"{LAYER}.mlp.experts.0.up_proj", f"{LAYER}.mlp.experts.1.up_proj"),
        (f"{LAYER}.mlp.experts.0.up_proj", f"{LAYER}.mlp.shared_experts.up_proj"),
        (f"{LAYER}.linear_attn.in_proj_z", f"{LAYER}.mlp.gate_proj 24 8"),
        (f"{LAYER}.linear_attn.in_proj_z", f"{LAYER}.linear_attn.in_proj_qkv 16 8"),
        (f"{LAYER}.mamba.out_proj", f"{LAYER}.self_attn.o_proj"),
        (f"{LAYER}.mixer.first", f"{LAYER}.mixer.second"),
        (f"{LAYER}.self_attn.q_proj", f"{LAYER}.encoder_attn.q_proj"),
        (f"model.{CLIP_LAYER}", "model.decoder.layers.0.self_attn.q_proj"),
        (f"vision_tower.{LAYER}.q", f"{LAYER}.q"),
        ("encoder.layer.0.attention.output.dense", "pooler.dense"),
        ("h.0.attn.c_proj", "h.0.mlp.c_proj"),
        ("transformer_blocks.0.attn.to_q", "transformer_blocks.0.attn.add_q_proj"),
        ("transformer_blocks.0.attn.to_q", "single_transformer_blocks.0.attn.to_q"),
        (f"lora_unet_down_blocks_1_{UNET_ATTENTION}_attn1_to_q", f"lora_unet_up_blocks_1_{UNET_ATTENTION}_attn1_to_q"),
        (f"text_encoder.{CLIP_LAYER}", f"text_encoder_2.{CLIP_LAYER}"),
    ],
)
def test_different_targets_are_accepted(modules):
    adapters = create_adapters(*([module, SHARED] for module in modules))
    validate_comparability(adapters, [], "")
    assert adapters[0].layout.modules.keys() & adapters[1].layout.modules.keys() == {SHARED}


def test_names_in_one_adapter_do_not_clash():
    validate_comparability(create_adapters(["head", SHARED], ["output", SHARED], ["head", "output"]), [], "")


def export_zeros(adapters, directory):
    modules = {name: module for adapter in adapters for name, module in adapter.layout.modules.items()}
    writer = AdapterWriter.from_aligned_layout(create_export_template(adapters, modules), dict.fromkeys(modules, 2))
    writer.write_files(directory, [(name, np.zeros((2, 8)), np.zeros((8, 2))) for name in modules])


def test_export_has_one_spelling(tmp_path):
    kohya_names = ["lora_unet_blocks_0_q", "lora_unet_blocks_0_k"]
    export_zeros(create_adapters(["unet.blocks.0.q"], ["unet.blocks.0.q"], kohya_names), tmp_path)
    assert {key.partition(".")[0] for key in load_file(tmp_path / "lora.safetensors")} == set(kohya_names)


def test_export_combines_the_targets_of_one_spelling(tmp_path):
    names = [f"{LAYER}.{projection}" for projection in "qkv"]
    export_zeros(create_adapters([f"model.{names[0]}"], names[:2], names[::2]), tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert config["target_modules"] == ["layers.0.q", "layers.0.k", "layers.0.v"]
    assert set(load_file(tmp_path / "adapter_model.safetensors")) == {
        f"base_model.model.{name}.lora_{letter}.weight" for name in names for letter in "AB"
    }


def test_export_in_two_spellings_is_rejected(tmp_path):
    adapters = create_adapters(["unet.blocks.0.q", "unet.blocks.0.v"], ["lora_unet_blocks_0_q", "lora_unet_blocks_0_k"])
    with pytest.raises(InputError, match="cannot be exported"):
        export_zeros(adapters, tmp_path)
