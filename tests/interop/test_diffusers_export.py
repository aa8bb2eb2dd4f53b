"""Exports of single-file zoos, read by the converters that diffusers' pipelines choose for them."""

import numpy as np
import pytest
import torch
from diffusers.loaders import FluxLoraLoaderMixin, QwenImageLoraLoaderMixin, WanLoraLoaderMixin
from safetensors.torch import load_file, save_file

from tests.helpers.exports import export_combination
from tests.helpers.zoos import flatten_updates, generate_factors

KOHYA_SUFFIXES = (".lora_down.weight", ".lora_up.weight")
PEFT_SUFFIXES = (".lora_A.weight", ".lora_B.weight")
SHAPE = (4, 6)
WAN_LAYERS = [f"{block}.{name}" for block in ("self_attn", "cross_attn") for name in "qkvo"] + ["ffn.0", "ffn.2"]
FAL_DOUBLE_LAYERS = [
    f"{stream}_{layer}" for stream in ("img", "txt") for layer in ("mod.lin", "attn.qkv", "attn.proj", "mlp.0", "mlp.2")
]
FAL_SINGLE_SHAPES = {"modulation.lin": SHAPE, "linear1": (4, 7 * 3072), "linear2": SHAPE}  # the converter fixes d_out
FAL_SHAPES = {
    **{f"double_blocks.{index}.{layer}": SHAPE for index in range(19) for layer in FAL_DOUBLE_LAYERS},
    **{f"single_blocks.{index}.{layer}": shape for index in range(38) for layer, shape in FAL_SINGLE_SHAPES.items()},
    "final_layer.linear": SHAPE,
}


def assign_shape(names):
    return dict.fromkeys(names, SHAPE)


# The loader, the modules, the endings of the factors' keys, and whether the files have alphas.
SPELLINGS = {
    "kohya_flux": (
        FluxLoraLoaderMixin,
        assign_shape(f"lora_unet_double_blocks_0_img_attn_{name}" for name in ("qkv", "proj")),
        KOHYA_SUFFIXES,
        True,
    ),
    "kohya_wan": (
        WanLoraLoaderMixin,
        assign_shape(f"lora_unet_blocks_0_{name.replace('.', '_')}" for name in WAN_LAYERS),
        KOHYA_SUFFIXES,
        True,
    ),
    "comfyui_flux": (
        FluxLoraLoaderMixin,
        assign_shape(f"diffusion_model.double_blocks.0.img_attn.{name}" for name in ("qkv", "proj")),
        KOHYA_SUFFIXES,
        True,
    ),
    "comfyui_qwen": (
        QwenImageLoraLoaderMixin,
        assign_shape(f"diffusion_model.transformer_blocks.0.attn.{name}" for name in ("to_q", "to_out.0")),
        KOHYA_SUFFIXES,
        True,
    ),
    "xlabs": (
        FluxLoraLoaderMixin,
        assign_shape(f"double_blocks.0.processor.{name}_lora{stream}" for name in ("qkv", "proj") for stream in "12"),
        (".down.weight", ".up.weight"),
        False,
    ),
    "fal": (
        FluxLoraLoaderMixin,
        {f"base_model.model.{name}": shape for name, shape in FAL_SHAPES.items()},
        PEFT_SUFFIXES,
        False,
    ),
}


def write_single_file(path, seed, shapes, suffixes, has_alphas):
    tensors = {}
    for name, pair in generate_factors(seed, 1 + seed, shapes).items():
        tensors |= {name + suffix: torch.tensor(factor).float() for suffix, factor in zip(suffixes, pair, strict=True)}
        if has_alphas:
            tensors[f"{name}.alpha"] = torch.tensor(0.5)
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path)
    return path


def load_converted_update(loader, path):
    """Return {module: ΔW} as the pipeline would apply it. These converters fold the alphas into the factors."""
    tensors = loader.lora_state_dict(load_file(path))
    assert tensors
    assert all(key.startswith("transformer.") and key.endswith(PEFT_SUFFIXES) for key in tensors)
    return {
        key: (tensors[key.replace("lora_A", "lora_B")] @ tensors[key]).numpy() for key in tensors if "lora_A" in key
    }


def assert_export_is_combination(loader, paths, output_directory):
    """Return the exported file."""
    coefficients = [0.7, -1.3]
    [exported_path] = export_combination(paths[0].parent, coefficients, output_directory).iterdir()
    *vectors, exported = flatten_updates([load_converted_update(loader, path) for path in [*paths, exported_path]])
    np.testing.assert_allclose(exported, np.dot(coefficients, vectors), atol=1e-4)
    return exported_path


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_export_keeps_spelling_and_update(spelling, tmp_path):
    loader, *file_options = SPELLINGS[spelling]
    paths = [write_single_file(tmp_path / f"zoo/{seed}.safetensors", seed, *file_options) for seed in range(2)]
    exported_path = assert_export_is_combination(loader, paths, tmp_path / "export")
    assert load_file(exported_path).keys() == load_file(paths[0]).keys()


def test_export_of_different_modules_and_spellings_has_one_spelling_and_rank(tmp_path):
    names = [f"diffusion_model.transformer_blocks.0.attn.to_{letter}" for letter in "qkv"]
    paths = [
        write_single_file(tmp_path / "zoo/0.safetensors", 0, assign_shape(names[:2]), KOHYA_SUFFIXES, True),
        write_single_file(tmp_path / "zoo/1.safetensors", 1, assign_shape(names[1:]), PEFT_SUFFIXES, False),
    ]
    tensors = load_file(assert_export_is_combination(QwenImageLoraLoaderMixin, paths, tmp_path / "export"))
    assert [len(tensors[f"{name}.lora_down.weight"]) for name in names] == [3, 3, 3]
