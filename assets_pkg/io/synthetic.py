"""Generate the demo zoo: valid PEFT files whose random weights contain five planted factors."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from assets_pkg._utils.arrays import Array
from assets_pkg.io.discovery import CONFIG_FILE

SYNTHETIC_BASE_MODEL = "lora-atlas/synthetic"
SYNTHETIC_NOTICE = "This zoo is synthetic: its weights are randomly generated, and its factors were planted."
# Goldberg's (1992) 100 unipolar markers: for each factor, the positively and the negatively keyed names.
MARKERS = {
    "E": (
        "active assertive bold daring energetic extraverted talkative unrestrained verbal vigorous",
        "bashful inhibited introverted quiet reserved shy timid unadventurous untalkative withdrawn",
    ),
    "A": (
        "agreeable considerate cooperative generous helpful kind pleasant sympathetic trustful warm",
        "cold demanding distrustful harsh rude selfish uncharitable uncooperative unkind unsympathetic",
    ),
    "C": (
        "careful conscientious efficient neat organized practical prompt steady systematic thorough",
        "careless disorganized haphazard impractical inconsistent inefficient negligent sloppy undependable "
        "unsystematic",
    ),
    "ES": (
        "imperturbable relaxed undemanding unemotional unenvious unexcitable",
        "anxious emotional envious fearful fretful high_strung insecure irritable jealous moody nervous "
        "self_pitying temperamental touchy",
    ),
    "I": (
        "artistic bright complex creative deep imaginative innovative intellectual introspective philosophical",
        "imperceptive shallow simple uncreative unimaginative uninquisitive unintellectual unintelligent "
        "unreflective unsophisticated",
    ),
}
UNLABELLED_NAMES = (
    "aloof blunt boastful breezy candid cheeky clumsy coy curt dreamy earnest feisty fickle frugal gallant glum "
    "gullible haughty hasty jovial lofty meek mellow nosy pensive playful prim restless rustic sly solemn stoic "
    "wistful zealous"
)


@dataclass(frozen=True)
class ModelShape:
    """The dimensions of a small Llama whose query and value projections are adapted."""

    layer_count: int = 8
    hidden_size: int = 64
    rank: int = 8

    @property
    def module_names(self) -> list[str]:
        """The adapted modules, in layer order."""
        return [f"model.layers.{layer}.self_attn.{kind}_proj" for layer in range(self.layer_count) for kind in "qv"]


class _Trait(NamedTuple):
    name: str
    factor: str  # "" if unlabelled
    keying: int  # 0 if unlabelled


def write_demo_zoo(directory: Path, *, seed: int = 0, copies: int = 1) -> None:
    """Write `adapters/` and `labels.csv` under `directory`.

    Args:
        directory: The output directory.
        seed: The seed of all random draws.
        copies: The number of adapters per trait. Copies after the first have a numeric suffix.
    """
    traits = _list_traits(copies)
    keys = np.array([[trait.keying * (trait.factor == factor) for factor in MARKERS] for trait in traits])
    is_marker = keys.any(axis=1, keepdims=True)
    rng = np.random.default_rng(seed)
    cross_loadings = np.where(is_marker, 0.06, 0.14) * rng.standard_normal(keys.shape)
    primary_loadings = keys * np.linspace(0.72, 0.52, len(MARKERS)) * rng.uniform(0.8, 1.15, keys.shape)
    names = [trait.name for trait in traits]
    write_planted_adapters(directory / "adapters", names, primary_loadings + cross_loadings, seed=seed)
    lines = [f"{trait.name},{trait.factor},{trait.keying or ''}\n" for trait in traits]
    (directory / "labels.csv").write_text("".join(["adapter,factor,keying\n", *lines]))


def write_planted_adapters(
    directory: Path, names: list[str], loadings: Array, *, seed: int = 0, model_shape: ModelShape | None = None
) -> None:
    """Write adapters whose lora_B is a shared mean, plus a combination of random factors, plus noise.

    Each lora_A is one shared initialization plus 1% noise, which resembles the effect of training.

    Args:
        directory: The directory that receives one subdirectory per name.
        names: The n adapter names.
        loadings: Shape (n, k). Each adapter's coefficients on the k factors.
        seed: The seed of all random draws.
        model_shape: The adapters' dimensions; `ModelShape()` by default.
    """
    model_shape = model_shape or ModelShape()
    rng = np.random.default_rng([seed, 1])
    lora_b_shape = (len(model_shape.module_names), model_shape.hidden_size, model_shape.rank)
    initialization = rng.standard_normal(lora_b_shape).mT
    mean = 0.17 * rng.standard_normal(lora_b_shape)
    factors = rng.standard_normal((loadings.shape[1], *lora_b_shape))
    for name, adapter_loadings in zip(names, loadings, strict=True):
        lora_a = (initialization + 0.01 * rng.standard_normal(initialization.shape)) / model_shape.hidden_size**0.5
        uniqueness = max(0.05, 1 - adapter_loadings @ adapter_loadings)
        noise = uniqueness**0.5 * rng.standard_normal(lora_b_shape)
        lora_b = 0.01 * (mean + np.tensordot(adapter_loadings, factors, 1) + noise)
        _write_adapter(directory / name, lora_a, lora_b, model_shape)


def _list_traits(copies: int) -> list[_Trait]:
    traits: list[_Trait] = []
    for factor, (positive_names, negative_names) in MARKERS.items():
        traits.extend(_Trait(name, factor, 1) for name in positive_names.split())
        traits.extend(_Trait(name, factor, -1) for name in negative_names.split())
    traits.extend(_Trait(name, "", 0) for name in UNLABELLED_NAMES.split())
    return [trait._replace(name=f"{trait.name}{copy or ''}") for copy in range(copies) for trait in traits]


def _write_adapter(directory: Path, lora_a: Array, lora_b: Array, model_shape: ModelShape) -> None:
    """Write a PEFT adapter. The first axis of `lora_a` and `lora_b` indexes the modules."""
    tensors = {}
    for index, module_name in enumerate(model_shape.module_names):
        tensors[f"base_model.model.{module_name}.lora_A.weight"] = np.ascontiguousarray(lora_a[index], np.float32)
        tensors[f"base_model.model.{module_name}.lora_B.weight"] = np.ascontiguousarray(lora_b[index], np.float32)
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": SYNTHETIC_BASE_MODEL,
        "r": model_shape.rank,
        "lora_alpha": 2 * model_shape.rank,
        "target_modules": ["q_proj", "v_proj"],
    }
    directory.mkdir(parents=True, exist_ok=True)
    save_file(tensors, directory / "adapter_model.safetensors", metadata={"format": "pt"})
    (directory / CONFIG_FILE).write_text(json.dumps(config, indent=2))
