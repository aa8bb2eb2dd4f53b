"""Parse PEFT adapters: `<module>.lora_A.weight` and `<module>.lora_B.weight`, with the scale in adapter_config.json."""

import json
import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from assets_pkg.errors import InputError
from assets_pkg.io.adapter import AdapterLayout, LoraModule, Module, TensorInfo
from assets_pkg.io.formats import lycoris
from assets_pkg.io.formats.base_variants import apply_variants, split_magnitudes
from assets_pkg.io.formats.pairs import (
    RESTORE_CONFIG_REMEDY,
    FactorPair,
    TensorLoader,
    is_whole_tensor,
    pair_factors,
    reject_unknown_tensors,
    validate_dtype,
    validate_factors,
)
from assets_pkg.io.formats.peft_config import PeftConfig
from assets_pkg.io.formats.peft_experts import (
    CURRENT_GENERATION,
    GENERATION_CONVENTION,
    find_candidate_parameters,
    resolve_parameter_modules,
)
from assets_pkg.io.formats.stacked_experts import split_stacked_experts
from assets_pkg.io.formats.whole_tensors import WRAPPER_PATTERN, describe_peft_tensors

FACTOR_PATTERN = re.compile(r"(?P<module>.+)\.lora_(embedding_)?((?P<a>A)|(?P<b>B))(\.(?!bias$)[^.]+)??(\.weight)?")
DIAGONAL_PATTERN = re.compile(r"(?P<module>.+)\.lora_E(\.[^.]+)?")
KEY_PREFIX_PATTERN = re.compile(r"^(module\.)*base_model\.model\.")
NESTING_PATTERN = re.compile(r"(\.base_layer)+$")
FROZEN_TENSOR_PATTERN = re.compile(r"\.base_layer\.weight$|\.original_module\.")
TRAINING_STATE_PATTERN = re.compile(r"\.lora_(velora|monteclora)_")
ATTENTION_OUTPUT_SUFFIX = ".base_layer.out_proj"
EXPORTED_OPTIONS = ("fan_in_fan_out", "layer_replication", "revision", "task_type", "auto_mapping")


def parse_layout(tensors: tuple[TensorInfo, ...], config: dict[str, Any], load_tensor: TensorLoader) -> AdapterLayout:
    """Return the layout of a PEFT adapter, given its tensors and its parsed adapter_config.json."""
    # PEFT serializes sets in arbitrary order, which would make equal configs miss the cache.
    canonical_config = dict(config)
    for option, value in config.items():
        if option.startswith("target_") and isinstance(value, list):
            canonical_config[option] = sorted(value, key=str)
    layout = _parse_layout_cached(tensors, json.dumps(canonical_config))
    return _deduplicate_tied_modules(layout, load_tensor) if config.get("ensure_weight_tying") else layout


@lru_cache(maxsize=16)
def _parse_layout_cached(tensors: tuple[TensorInfo, ...], config_json: str) -> AdapterLayout:
    config = PeftConfig(json.loads(config_json))
    other_tensors = list(map(_strip_key_prefixes, tensors))
    modules: dict[str, Module] = {}
    pairs: dict[str, FactorPair] = {}
    if config.peft_type == "LORA":
        pairs, other_tensors = pair_factors(other_tensors, FACTOR_PATTERN)
    else:
        parse_modules = _parse_adalora_modules if config.peft_type == "ADALORA" else _parse_lycoris_modules
        modules, other_tensors = parse_modules(config, other_tensors)
    magnitudes, other_tensors = split_magnitudes(other_tensors, pairs if config.options.get("use_dora") else ())
    frozen_tensors, full_tensors = _classify_other_tensors(other_tensors, pairs.keys() | modules.keys(), config)

    expert_modules, pairs = split_stacked_experts(config, pairs)
    modules |= expert_modules
    conventions = {"layer_replication": str(config.options.get("layer_replication") or None)}
    for layer_name, nested_pairs in _group_nested_pairs(pairs).items():
        parameter_names = find_candidate_parameters(config, layer_name, len(nested_pairs))
        if parameter_names:
            layer_modules, is_identified = resolve_parameter_modules(config, layer_name, parameter_names, nested_pairs)
            modules |= layer_modules
            targets = "identified parameters" if is_identified else ", ".join(parameter_names)
            conventions[f"the parameters targeted in {layer_name}"] = targets
        else:
            reject_unknown_tensors(pair.lora_a for pair in nested_pairs[:-1])
            modules[layer_name] = _create_layer_module(config, layer_name, nested_pairs[-1])

    modules = {name: apply_variants(name, module, magnitudes.get(name), config) for name, module in modules.items()}
    has_fused_experts = any(module.expert_count > 1 for module in modules.values())
    if has_fused_experts:
        conventions[GENERATION_CONVENTION] = CURRENT_GENERATION if config.version >= [0, 19] else "before 0.19"
    return AdapterLayout(
        "peft",
        dict(sorted(modules.items())),
        base_model=str(config.options.get("base_model_name_or_path") or ""),
        base_model_revision=str(config.options.get("revision") or ""),
        ignored_tensor_keys=tuple(tensor.key for tensor in full_tensors),
        frozen_tensors=tuple(frozen_tensors),
        conventions=conventions,
        warnings=(config.ambiguity_warning,) if config.ambiguous_modules else (),
        export_config=_build_export_config(config, has_fused_experts),
        whole_tensors=describe_peft_tensors(full_tensors, modules, config),
    )


def _parse_adalora_modules(config: PeftConfig, tensors: list[TensorInfo]) -> tuple[dict[str, Module], list[TensorInfo]]:
    """Return the modules that were not pruned to rank 0, and the tensors that belong to no module."""
    pairs, other_tensors = pair_factors(tensors, FACTOR_PATTERN)
    diagonals = {
        match["module"]: tensor for tensor in other_tensors if (match := DIAGONAL_PATTERN.fullmatch(tensor.key))
    }
    modules: dict[str, Module] = {}
    for name, (lora_a, lora_b) in pairs.items():
        diagonal = diagonals.get(name)
        if not diagonal or diagonal.shape != (*lora_a.shape[:1], 1):
            raise InputError(
                f"peft_type is ADALORA, but module {name!r} has no lora_E with one row per row of lora_A. "
                f"{RESTORE_CONFIG_REMEDY}"
            )
        if diagonal.shape[0]:
            validate_factors(name, lora_a, lora_b)
            validate_dtype(diagonal)
            # An export repeats these keys, and is a plain LoRA.
            modules[name] = LoraModule(
                lora_a._replace(key=f"{name}.lora_A.weight"),
                lora_b._replace(key=f"{name}.lora_B.weight"),
                config.get_adalora_scale(lora_a.shape[0]),
                diagonal=diagonal,
            )
    used_tensors = {diagonals[name] for name in pairs}
    return modules, [tensor for tensor in other_tensors if tensor not in used_tensors]


def _parse_lycoris_modules(config: PeftConfig, tensors: list[TensorInfo]) -> tuple[dict[str, Module], list[TensorInfo]]:
    """Return the LoHa or LoKr modules, and the tensors that belong to no module."""

    def get_scale(module_name: str, stored_rank: int) -> float:
        if stored_rank:
            config.validate_rank(module_name, stored_rank)
        return config.get_scale(module_name, config.get_rank(module_name))

    groups, other_tensors = lycoris.group_tensors(tensors)
    is_w1_random = config.options.get("init_weights") == "lycoris"
    modules: dict[str, Module] = {}
    for name, group in groups.items():
        module = lycoris.create_module(name, group, partial(get_scale, name), is_w1_random=is_w1_random)
        if "lokr_w2" in group and len(group["lokr_w2"].shape) == 3:
            module = replace(module, terms=(module.terms[0]._replace(operation="conv1d_kronecker"),))
        modules[name] = replace(module, configured_rank=config.get_rank(name))
    return modules, other_tensors


def _strip_key_prefixes(tensor: TensorInfo) -> TensorInfo:
    return tensor._replace(key=KEY_PREFIX_PATTERN.sub("", WRAPPER_PATTERN.sub("", tensor.key)))


def _classify_other_tensors(
    tensors: list[TensorInfo], module_names: Container[str], config: PeftConfig
) -> tuple[list[TensorInfo], list[TensorInfo]]:
    """Return the frozen base weights and the fully trained tensors. Skip training state, and reject anything else."""
    saved_module_prefixes = [f"{name}." for name in config.get_name_list("modules_to_save")]
    frozen_tensors = []
    full_tensors = []
    unknown_tensors = []
    for tensor in tensors:
        if TRAINING_STATE_PATTERN.search(tensor.key):
            continue
        if FROZEN_TENSOR_PATTERN.search(tensor.key):
            frozen_tensors.append(tensor)
        elif is_whole_tensor(tensor, module_names) or any(prefix in tensor.key for prefix in saved_module_prefixes):
            full_tensors.append(tensor)
        else:
            unknown_tensors.append(tensor)
    reject_unknown_tensors(unknown_tensors)
    return frozen_tensors, full_tensors


def _group_nested_pairs(pairs: dict[str, FactorPair]) -> dict[str, list[FactorPair]]:
    """Validate the factors and group them by layer, innermost first. Each nesting level appends `.base_layer`."""
    pairs_by_layer: dict[str, list[FactorPair]] = defaultdict(list)
    for name in sorted(pairs, key=len, reverse=True):
        validate_factors(name, *pairs[name])
        pairs_by_layer[NESTING_PATTERN.sub("", name)].append(pairs[name])
    return pairs_by_layer


def _create_layer_module(config: PeftConfig, layer_name: str, pair: FactorPair) -> LoraModule:
    # The output projection of nn.MultiheadAttention uses its parent's rank and alpha.
    configured_name = layer_name.removesuffix(ATTENTION_OUTPUT_SUFFIX)
    rank = pair.lora_a.shape[0]
    config.validate_rank(configured_name, rank)
    scale = config.get_scale(configured_name, rank)
    if layer_name.endswith(ATTENTION_OUTPUT_SUFFIX) and config.has_doubled_attention_output:
        scale *= 2
    return LoraModule(pair.lora_a, pair.lora_b, scale)


def _build_export_config(config: PeftConfig, has_fused_experts: bool) -> dict[str, object]:
    if has_fused_experts:
        # The version determines the orientation of the experts' factors.
        return config.select_options((*EXPORTED_OPTIONS, "peft_version"))
    # With an earlier version, PEFT would double the update of an attention's output projection.
    return {"peft_version": "0.22.0", **config.select_options(EXPORTED_OPTIONS)}


def _deduplicate_tied_modules(layout: AdapterLayout, load_tensor: TensorLoader) -> AdapterLayout:
    """Remove each output layer whose factors are an embedding's, transposed. The config flag does not imply a tie."""
    modules = dict(layout.modules)
    # DoRA normalizes the embedding and the output layer along different axes, so their updates differ.
    plain_modules = {name: module for name, module in modules.items() if isinstance(module, LoraModule)}
    for embedding_name, embedding in plain_modules.items():
        if "lora_embedding" not in embedding.lora_a.key:
            continue
        for head_name, head in plain_modules.items():
            if head_name != embedding_name and _is_tied(embedding, head, load_tensor):
                modules.pop(head_name, None)
                modules[embedding_name] = embedding._replace(tied_module=head_name)
    return replace(layout, modules=modules)


def _is_tied(embedding: LoraModule, head: LoraModule, load_tensor: TensorLoader) -> bool:
    return (
        head.lora_a.shape == embedding.lora_b.shape[::-1]
        and head.lora_b.shape == embedding.lora_a.shape[::-1]
        and np.array_equal(load_tensor(head.lora_a), load_tensor(embedding.lora_b).T)
    )
