"""Validate a PEFT config, and look up each module's rank and scale in it."""

import time
from collections.abc import Iterable
from typing import Any

import regex

from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.errors import InputError
from assets_pkg.io.formats.pairs import EXCLUDE_REMEDY, RESTORE_CONFIG_REMEDY, parse_finite_number

PATTERN_TIMEOUT_SECONDS = 5.0  # in total, for one config
SLOW_MATCH_SECONDS = 0.02
SUPPORTED_PEFT_TYPES = ("LORA", "ADALORA", "LOHA", "LOKR")
CONVERT_INITIALIZATION_REMEDY = "Save the adapter again with PEFT's `path_initial_model_for_weight_conversion`."
# Values of `init_lora_weights` that leave the base weights unchanged.
SUPPORTED_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# Prefixes of the values that subtract the initial factors from the base weights.
RESIDUAL_INITIALIZATIONS = ("pissa", "olora", "corda", "astra", "lora_ga")
UNSUPPORTED_OPTIONS = {
    "kasa_config": "KaSA truncates the base weights, which is not supported",
    "alora_invocation_tokens": "aLoRA applies only after its invocation tokens, so it is not a fixed weight update",
    "arrow_config": "Arrow routes between adapters, so it is not a fixed weight update",
    "use_qalora": "QA-LoRA pools its inputs, so its update is not lora_B @ lora_A",
    "use_bdlora": "BD-LoRA stores block-diagonal factors, which are not supported",
}
# Any other option named `use_*` or `*_config` is assumed to select a variant with a different update.
SUPPORTED_VARIANT_OPTIONS = {
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "monteclora_config",
    "runtime_config",
    "use_dora",
    "use_effective_conv2d",
    "use_rslora",
    "velora_config",
}


class PeftConfig:
    """A validated config of one of `SUPPORTED_PEFT_TYPES`.

    Args:
        options: The parsed content of adapter_config.json.

    Attributes:
        ambiguous_modules: The modules, among those looked up so far, that match pattern keys with different values.

    Raises:
        InputError: The config selects an unsupported variant, or has an invalid pattern.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        _validate_variant(options)
        self.options = options
        self.ambiguous_modules: set[str] = set()
        self._remaining_seconds = PATTERN_TIMEOUT_SECONDS
        # AdaLoRA ignores `alpha_pattern`, and its `rank_pattern` holds the masks of the pruned ranks.
        self._overrides = {
            option: [] if self.peft_type == "ADALORA" else self._compile_overrides(option)
            for option in ("rank_pattern", "alpha_pattern")
        }

    @property
    def peft_type(self) -> str:
        """One of `SUPPORTED_PEFT_TYPES`."""
        return str(self.options.get("peft_type", "LORA")).upper()

    @property
    def is_pissa(self) -> bool:
        """Whether PEFT took the initial factors out of the base weights, by a full SVD."""
        return self.peft_type == "LORA" and str(self.options.get("init_lora_weights")).lower() == "pissa"

    @property
    def version(self) -> list[int]:
        """Up to three components of `peft_version`. Empty before PEFT 0.18, which did not save it."""
        components = regex.findall(r"[0-9]{1,9}", str(self.options.get("peft_version")))
        return [int(component) for component in components[:3]]

    @property
    def has_doubled_attention_output(self) -> bool:
        """Whether PEFT applies the output update of nn.MultiheadAttention twice, as for adapters saved before 0.22."""
        is_development_version = "dev" in str(self.options.get("peft_version"))
        return self.version < ([0, 21, 1] if is_development_version else [0, 22])

    @property
    def ambiguity_warning(self) -> str:
        """The warning that applies if `ambiguous_modules` is not empty."""
        module_names = format_truncated_list(sorted(self.ambiguous_modules), 1)
        return f"overlapping pattern keys give different values for {module_names}; the first key was used"

    def get_name_list(self, option: str) -> list[str]:
        """Return an option whose value is a name, a list of names or null, as a list."""
        value = self.options.get(option) or []
        return list(map(str, value)) if isinstance(value, list) else [str(value)]

    def select_options(self, names: Iterable[str]) -> dict[str, object]:
        """Return the options among `names` whose values are truthy."""
        return {name: self.options[name] for name in names if self.options.get(name)}

    def get_rank(self, module_name: str) -> int:
        """Return the module's rank, from `rank_pattern` or else `r`."""
        rank = self._get_module_value(module_name, "rank_pattern", "r")
        if rank < 1 or rank % 1:
            raise InputError(
                f"the config gives module {module_name!r} rank {rank:g}; expected a positive integer. "
                "Correct the config."
            )
        return int(rank)

    def get_scale(self, module_name: str, rank: int) -> float:
        """Return alpha / rank, or alpha / √rank with rsLoRA. Alpha is from `alpha_pattern` or else `lora_alpha`."""
        if self.peft_type in ("LOHA", "LOKR"):
            return self._get_module_value(module_name, "alpha_pattern", "alpha") / rank
        divisor: float = rank**0.5 if self.options.get("use_rslora") else rank
        return self._get_module_value(module_name, "alpha_pattern", "lora_alpha") / divisor

    def get_adalora_scale(self, stored_rank: int) -> float:
        """Return AdaLoRA's scale. Its divisor is `init_r` however many ranks were pruned."""
        initial_rank = parse_finite_number(self.options.get("init_r"), "the config's `init_r`")
        if stored_rank > initial_rank:
            raise InputError(
                f"the config has init_r={initial_rank:g}, but the weights have rank {stored_rank}. "
                f"{RESTORE_CONFIG_REMEDY}"
            )
        alpha = parse_finite_number(self.options.get("lora_alpha"), "the config's `lora_alpha`")
        return (alpha if alpha > 0 else stored_rank) / (initial_rank + 1e-5)

    def get_token_indices(self, layer_name: str) -> tuple[int, ...]:
        """Return the layer's `trainable_token_indices`, or an empty tuple if they are missing or invalid."""
        indices = self.options.get("trainable_token_indices")
        if isinstance(indices, dict):
            indices = next((value for suffix, value in indices.items() if layer_name.endswith(suffix)), None)
        is_valid = isinstance(indices, list) and all(isinstance(index, int) and index >= 0 for index in indices)
        return tuple(indices or ()) if is_valid else ()

    def validate_rank(self, module_name: str, stored_rank: int) -> None:
        """Raise an InputError if the configured rank differs from `stored_rank`, the row count of lora_A."""
        rank = self.get_rank(module_name)
        if rank != stored_rank:
            raise InputError(
                f"the config gives module {module_name!r} rank {rank}, but its weights have rank {stored_rank}. "
                f"{RESTORE_CONFIG_REMEDY}"
            )

    def is_target_module(self, module_name: str) -> bool:
        """Return whether `target_modules`, a regular expression or a list of suffixes, selects the module."""
        target_modules = self.options.get("target_modules")
        if isinstance(target_modules, str):
            return self._match_pattern(_compile_pattern(target_modules, "target_modules"), module_name)
        return any(f".{module_name}".endswith(f".{suffix}") for suffix in self.get_name_list("target_modules"))

    def _get_module_value(self, module_name: str, pattern_option: str, default_option: str) -> float:
        """Return the value of the first matching key in file order, as PEFT does, or else the default."""
        overrides = self._overrides[pattern_option]
        values = [value for pattern, value in overrides if self._match_pattern(pattern, module_name)]
        if not values:
            return parse_finite_number(self.options.get(default_option), f"the config's `{default_option}`")
        if len(set(values)) > 1:
            self.ambiguous_modules.add(module_name)
        return values[0]

    def _compile_overrides(self, option: str) -> list[tuple[Any, float]]:
        """Return (pattern, value) pairs. A key must match the whole module name, or all of it after some dot."""
        mapping = self.options.get(option) or {}
        if not isinstance(mapping, dict):
            raise InputError(
                f"the config's `{option}` has type {type(mapping).__name__}; expected a mapping. Correct the config."
            )
        return [
            (_compile_pattern(rf"(.*\.)?({key})", option), parse_finite_number(value, f"`{key}` in `{option}`"))
            for key, value in mapping.items()
        ]

    def _match_pattern(self, pattern: Any, module_name: str) -> bool:
        start_time = time.monotonic()
        try:
            match = pattern.fullmatch(module_name, timeout=max(self._remaining_seconds, 1e-6))
        except TimeoutError:
            raise InputError(
                f"the config's pattern {pattern.pattern} backtracks past the timeout of "
                f"{PATTERN_TIMEOUT_SECONDS:g} s. Simplify the pattern."
            ) from None
        # Only slow matches count; otherwise one valid pattern for each of thousands of modules would time out.
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds > SLOW_MATCH_SECONDS:
            self._remaining_seconds -= elapsed_seconds
        return match is not None


def _compile_pattern(expression: str, option: str) -> Any:
    try:
        return regex.compile(expression)
    except regex.error as error:
        raise InputError(
            f"`{option}` has an invalid regular expression, {expression} ({error}). Correct the config."
        ) from None


def _validate_variant(options: dict[str, Any]) -> None:
    """Raise an InputError unless the update can be computed from the adapter and its base model."""
    peft_type = options.get("peft_type", "LORA")
    if str(peft_type).upper() not in SUPPORTED_PEFT_TYPES:
        raise InputError(
            f"peft_type is {peft_type}; expected one of {', '.join(SUPPORTED_PEFT_TYPES)}. {EXCLUDE_REMEDY}"
        )
    for option, value in options.items():
        is_variant = option.startswith("use_") or option.endswith("_config")
        is_unsupported = option in UNSUPPORTED_OPTIONS or (is_variant and option not in SUPPORTED_VARIANT_OPTIONS)
        if value and is_unsupported:
            reason = UNSUPPORTED_OPTIONS.get(option, "the weight update of this variant is unknown")
            raise InputError(f"the config sets `{option}`: {reason}. {EXCLUDE_REMEDY}")
    initialization = str(options.get("init_lora_weights", True)).lower()
    if initialization == "pissa":
        return
    if initialization.startswith(RESIDUAL_INITIALIZATIONS):
        raise InputError(
            f"init_lora_weights is {initialization}, which subtracts the initial factors from the base weights. "
            f"Those factors cannot be reproduced, even with `--base-model`. {CONVERT_INITIALIZATION_REMEDY}"
        )
    if initialization not in SUPPORTED_INITIALIZATIONS:
        raise InputError(
            f"init_lora_weights is {initialization}, which may have modified the base weights. {EXCLUDE_REMEDY}"
        )
