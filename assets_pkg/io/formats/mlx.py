"""Parse MLX-LM adapters: `lora_a` is (d_in, rank), `lora_b` is (rank, d_out), and the scale is not divided by rank."""

import re
from typing import Any

from assets_pkg.errors import InputError
from assets_pkg.io.adapter import AdapterLayout, LoraModule, Module, TensorInfo
from assets_pkg.io.formats.pairs import (
    EXCLUDE_REMEDY,
    RESTORE_CONFIG_REMEDY,
    pair_factors,
    parse_finite_number,
    select_whole_tensor_keys,
    validate_factors,
)
from assets_pkg.io.formats.stacked_experts import select_expert
from assets_pkg.io.tensors import DTYPES

FACTOR_PATTERN = re.compile(r"(?P<module>.+)\.lora_((?P<a>a)|(?P<b>b))")
EMBEDDING_FACTOR_PATTERN = re.compile(r"(embed\w*|wte)\.lora_[ab]$")
DEFAULT_SCALE = 20.0
# Every release that writes one of these options ignores `lora_parameters.alpha`.
RECENT_OPTIONS = ("fine_tune_type", "num_layers")


def parse_layout(tensors: tuple[TensorInfo, ...], config: dict[str, Any]) -> AdapterLayout:
    """Return the layout of an MLX-LM adapter, given its tensors and its parsed adapter_config.json."""
    fine_tune_type = "dora" if config.get("use_dora") else config.get("fine_tune_type", "lora")
    if fine_tune_type != "lora":
        raise InputError(f"fine_tune_type is {fine_tune_type}; expected lora. {EXCLUDE_REMEDY}")
    parameters = config.get("lora_parameters")
    if not isinstance(parameters, dict):
        raise InputError("the config has no `lora_parameters` object, so the scale is unknown. Restore the config.")
    scale = parse_finite_number(parameters.get("scale", DEFAULT_SCALE), "lora_parameters.scale")
    is_alpha_ignored = any(option in config for option in RECENT_OPTIONS)
    if not is_alpha_ignored and parameters.get("alpha") not in (None, parameters.get("rank")):
        raise InputError(
            f"the config has lora_parameters.alpha={parameters['alpha']}, which the MLX release of March 2024 applies "
            "as alpha/rank and later releases ignore. Set `scale` to the total multiplier used in training, and "
            "remove `alpha`."
        )
    pairs, other_tensors = pair_factors(tensors, FACTOR_PATTERN)
    ignored_keys = select_whole_tensor_keys(other_tensors, pairs)

    modules: dict[str, Module] = {}
    for name, (lora_a, lora_b) in sorted(pairs.items()):
        layer_modules = _create_modules(name, lora_a, lora_b, scale)
        for module in layer_modules.values():
            validate_factors(name, module.lora_a, module.lora_b)
            if module.rank != parameters.get("rank", module.rank):
                raise InputError(
                    f"the config gives rank {parameters['rank']}, but module {name!r} has rank {module.rank}. "
                    f"{RESTORE_CONFIG_REMEDY}"
                )
        modules |= layer_modules
    return AdapterLayout("mlx", modules, base_model=str(config.get("model") or ""), ignored_tensor_keys=ignored_keys)


def _create_modules(name: str, lora_a: TensorInfo, lora_b: TensorInfo, scale: float) -> dict[str, LoraModule]:
    """Return one module, or one per expert if the factors have a leading expert axis."""
    has_expert_axis = len(lora_a.shape) == len(lora_b.shape) == 3 and lora_a.shape[0] == lora_b.shape[0]
    if has_expert_axis and lora_a.dtype in DTYPES and lora_b.dtype in DTYPES:
        # Unlike those of other layers, an expert's factors are already in PEFT's orientation.
        return {
            f"{name}.{index}": LoraModule(select_expert(lora_a, index), select_expert(lora_b, index), scale)
            for index in range(lora_a.shape[0])
        }
    return {name: LoraModule(_transpose_factor(lora_a), _transpose_factor(lora_b), scale)}


def _transpose_factor(tensor: TensorInfo) -> TensorInfo:
    if len(tensor.shape) != 2:
        raise InputError(f"tensor {tensor.key} has shape {tensor.shape}; expected 2 dimensions. {EXCLUDE_REMEDY}")
    key = tensor.key
    if EMBEDDING_FACTOR_PATTERN.search(key):
        key = f"{key[:-1]}embedding_{key[-1].upper()}"  # PEFT's key, by which other modules recognize an embedding
    return tensor._replace(key=key, shape=tensor.shape[::-1], is_transposed=True)
