"""Parse kohya, LyCORIS and diffusers adapters: one file, with the scale in `.alpha` tensors or the header."""

import json
import math
import re
from contextlib import suppress
from functools import partial

from assets_pkg._utils.formatting import format_count
from assets_pkg.errors import InputError
from assets_pkg.io.adapter import AdapterLayout, LoraModule, Module, TensorInfo
from assets_pkg.io.base_model import FULL_HASH
from assets_pkg.io.formats import lycoris
from assets_pkg.io.formats.base_variants import apply_variants, split_magnitudes
from assets_pkg.io.formats.pairs import (
    EXCLUDE_REMEDY,
    MAX_CONFIG_MAGNITUDE,
    FactorPair,
    TensorLoader,
    pair_factors,
    parse_finite_number,
    select_whole_tensor_keys,
    validate_factors,
)
from assets_pkg.io.formats.peft_config import PeftConfig
from assets_pkg.io.formats.whole_tensors import describe_single_file_tensors
from assets_pkg.io.tensors import DTYPES

FACTOR_PATTERN = re.compile(
    r"(?P<module>.+?)(\.lora_|\.lora\.|_lora\.|\.lora_linear_layer\.|(?<=_lora\d)\.)"
    r"((?P<a>down|A)|(?P<b>up|B))(\.default)?\.weight"
)
ALPHA_PATTERN = re.compile(r"(?P<module>.+?)(_lora)?(\.lora)?(\.down\.weight)?\.alpha")
# XLabs and older versions of diffusers name the same layers by their attention processors.
LEGACY_NAME_SUBSTITUTIONS = (
    (re.compile(r"\.processor\.(qkv|proj)_lora1$"), r".img_attn.\1"),
    (re.compile(r"\.processor\.(qkv|proj)_lora2$"), r".txt_attn.\1"),
    (re.compile(r"(single_blocks\.\d+)\.processor\.proj$"), r"\1.linear2"),
    (re.compile(r"\.processor(?=\.)"), ""),
    (re.compile(r"\.to_out$"), ".to_out.0"),
    (re.compile(r"(\.self_attn)\.to_(q|k|v|out)(\.0)?$"), r"\1.\2_proj"),
)
PEFT_KEY_PREFIX = "base_model.model."
# kohya's `ss_network_alpha` is not among these: converters keep that entry after folding the scale into the factors.
HEADER_ALPHA_OPTIONS = ("alpha", "lora_alpha", "network_alpha")
NESTED_CONFIG_KEY = "lora_config"  # a JSON object that several trainers write
ABSENT_HEADER_VALUES = ("", "none", "null")
# Maps kohya's header entries to kinds of hash. The older one covers only 64 KiB of the base model's file.
BASE_MODEL_HASH_KINDS = {"ss_new_sd_model_hash": FULL_HASH, "ss_sd_model_hash": "partial"}
HASH_PATTERN = re.compile(r"[0-9a-fA-F]+")  # kohya writes words such as "NOFILE" if it cannot read the file


def parse_layout(tensors: tuple[TensorInfo, ...], metadata: dict[str, str], load_tensor: TensorLoader) -> AdapterLayout:
    """Return the layout of a kohya or diffusers file, given its tensors and its header's `__metadata__`.

    A module's scale comes from the header's PEFT config, else its `.alpha` tensor, else, in a file without such
    tensors, the header's alpha. Otherwise it is 1, and the layout has a warning.
    """
    stored_pairs, other_tensors = pair_factors(tensors, FACTOR_PATTERN)
    pairs = _normalize_module_names(stored_pairs)
    lycoris_groups, other_tensors = lycoris.group_tensors(other_tensors)
    if repeated_names := lycoris_groups.keys() & pairs.keys():
        raise InputError(f"module {min(repeated_names)!r} has both LoRA and LoHa or LoKr tensors. {EXCLUDE_REMEDY}")
    stored_names = stored_pairs.keys() | lycoris_groups.keys()
    stored_magnitudes, other_tensors = split_magnitudes(other_tensors, stored_names)
    magnitudes = {_normalize_module_name(name): tensor for name, tensor in stored_magnitudes.items()}
    alpha_tensors = {}
    for tensor in other_tensors:
        module_name = _get_alpha_module_name(tensor.key)
        if (
            (module_name in pairs or module_name in lycoris_groups)
            and math.prod(tensor.shape) == 1
            and tensor.dtype in DTYPES
        ):
            alpha_tensors[module_name] = tensor
    used_tensors = set(alpha_tensors.values())
    unused_tensors = [tensor for tensor in other_tensors if tensor not in used_tensors]
    ignored_keys = select_whole_tensor_keys(unused_tensors, stored_names)
    component_configs = parse_component_configs(metadata)
    header_options = metadata | _flatten_nested_config(metadata)

    assumed_scale_count = 0

    def get_scale(name: str, rank: int) -> float:
        nonlocal assumed_scale_count
        if not rank:
            return 1.0  # LyCORIS ignores alpha in a LoKr that factorizes neither side
        scale = _get_configured_scale(component_configs, name, rank)
        if scale is None and name in alpha_tensors:
            alpha = parse_finite_number(load_tensor(alpha_tensors[name]).item(), f"tensor {alpha_tensors[name].key}")
            scale = alpha / rank or 1.0  # kohya treats an alpha of 0 as absent
        if scale is None and not alpha_tensors:
            scale = _get_header_scale(header_options, name, rank)
        if scale is None:
            scale = 1.0
            assumed_scale_count += 1
        return scale

    modules: dict[str, Module] = {}
    for name in sorted([*pairs, *lycoris_groups]):
        module: Module
        if pair := pairs.get(name):
            validate_factors(name, *pair)
            module = LoraModule(*pair, get_scale(name, pair.lora_a.shape[0]))
        else:
            module = lycoris.create_module(name, lycoris_groups[name], partial(get_scale, name))
        config = component_configs.get(name.partition(".")[0]) or component_configs.get("")
        modules[name] = apply_variants(name, module, magnitudes.get(name), config)

    warnings = [config.ambiguity_warning for config in component_configs.values() if config.ambiguous_modules]
    if assumed_scale_count:
        warnings.append(
            f"the file has no alpha for {assumed_scale_count:,} of {format_count(len(modules), 'module')}, "
            "so their scale defaults to 1, as in diffusers and kohya"
        )
    is_kohya = all("." not in name for name in stored_names)
    return AdapterLayout(
        "kohya" if is_kohya else "diffusers",
        modules,
        base_model=metadata.get("ss_sd_model_name", "").removesuffix(".safetensors"),
        base_model_hashes={
            kind: metadata[key].lower()
            for key, kind in BASE_MODEL_HASH_KINDS.items()
            if HASH_PATTERN.fullmatch(metadata.get(key, ""))
        },
        ignored_tensor_keys=ignored_keys,
        warnings=tuple(warnings),
        whole_tensors=describe_single_file_tensors(unused_tensors),
    )


def has_saved_scale(tensors: tuple[TensorInfo, ...], metadata: dict[str, str]) -> bool:
    """Return whether the file has a PEFT config or an alpha in its header, or any `.alpha` tensor."""
    header_keys = ("lora_adapter_metadata", *HEADER_ALPHA_OPTIONS)
    has_header_scale = any(key in metadata for key in header_keys) or bool(_flatten_nested_config(metadata))
    return has_header_scale or any(tensor.key.endswith(".alpha") for tensor in tensors)


def parse_component_configs(metadata: dict[str, str]) -> dict[str, PeftConfig]:
    """Split the header's PEFT config by pipeline component.

    A pipeline saves keys such as `unet.lora_alpha`. A single model saves them with no prefix, as the component "".
    """
    options_by_component: dict[str, dict[str, object]] = {}
    try:
        for key, value in json.loads(metadata.get("lora_adapter_metadata", "{}")).items():
            component, _, option = key.partition(".") if "." in key else ("", "", key)
            options_by_component.setdefault(component, {})[option] = value
    except (ValueError, AttributeError, RecursionError):
        raise InputError(
            "the header entry `lora_adapter_metadata` is not a JSON object. Save the adapter again."
        ) from None
    configs = {component: PeftConfig(options) for component, options in options_by_component.items()}
    if other_types := {config.peft_type for config in configs.values()} - {"LORA"}:
        raise InputError(f"peft_type is {min(other_types)} in the header; expected LORA. {EXCLUDE_REMEDY}")
    return configs


def _get_configured_scale(component_configs: dict[str, PeftConfig], module_name: str, rank: int) -> float | None:
    component, _, configured_name = module_name.partition(".")
    if component not in component_configs:
        component = ""
        configured_name = module_name.removeprefix(PEFT_KEY_PREFIX)
    if component not in component_configs:
        return None
    component_configs[component].validate_rank(configured_name, rank)
    return component_configs[component].get_scale(configured_name, rank)


def _flatten_nested_config(metadata: dict[str, str]) -> dict[str, str]:
    """Return the options of the header's `lora_config` as entries such as `lora_config.alpha`, if it has one alpha."""
    try:
        options = json.loads(metadata.get(NESTED_CONFIG_KEY, "{}"))
    except (ValueError, RecursionError):
        return {}  # the entry has no standard, so other text is no error
    if not isinstance(options, dict) or options.get("alpha_pattern") or options.keys().isdisjoint(HEADER_ALPHA_OPTIONS):
        return {}
    names = [name for name in (*HEADER_ALPHA_OPTIONS, "use_rslora") if name in options]
    return {f"{NESTED_CONFIG_KEY}.{name}": str(options[name]) for name in names}


def _get_header_scale(metadata: dict[str, str], module_name: str, rank: int) -> float | None:
    """Return the scale that entries such as `transformer.lora_alpha`, or else `alpha`, give the module, or None."""
    component = module_name.partition(".")[0]
    for prefixes in ([f"{component}."], ["", f"{NESTED_CONFIG_KEY}."]):
        keys = [prefix + option for prefix in prefixes for option in HEADER_ALPHA_OPTIONS]
        present_keys = [key for key in keys if metadata.get(key, "").lower() not in ABSENT_HEADER_VALUES]
        alphas = {_parse_header_alpha(key, metadata[key]) for key in present_keys}
        if len(alphas) > 1:
            entries = " and ".join(f"{key}={metadata[key]}" for key in present_keys)
            raise InputError(f"the header has {entries}; expected one alpha. Save the adapter with only the right one.")
        if alphas:
            is_rslora = any(metadata.get(f"{prefix}use_rslora", "").lower() == "true" for prefix in prefixes)
            return alphas.pop() / (math.sqrt(rank) if is_rslora else rank)
    return None


def _parse_header_alpha(key: str, text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < MAX_CONFIG_MAGNITUDE:
            return float(text)
    raise InputError(
        f"the header entry `{key}` is {text!r}; expected a positive number below {MAX_CONFIG_MAGNITUDE:g}. "
        "Save the adapter with its training alpha."
    )


def _normalize_module_names(stored_pairs: dict[str, FactorPair]) -> dict[str, FactorPair]:
    pairs: dict[str, FactorPair] = {}
    for stored_name, pair in stored_pairs.items():
        name = _normalize_module_name(stored_name)
        if name in pairs:
            raise InputError(
                f"tensors {pairs[name].lora_a.key} and {pair.lora_a.key} both adapt module {name!r}; "
                f"expected one pair of factors per module. {EXCLUDE_REMEDY}"
            )
        pairs[name] = pair
    return pairs


def _normalize_module_name(name: str) -> str:
    for pattern, replacement in LEGACY_NAME_SUBSTITUTIONS:
        name = pattern.sub(replacement, name)
    return name


def _get_alpha_module_name(key: str) -> str:
    """Return the normalized name of the module whose alpha has this key, or "" for any other key."""
    match = ALPHA_PATTERN.fullmatch(key)
    return _normalize_module_name(match["module"]) if match else ""
