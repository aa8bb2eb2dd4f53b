"""Resolve PEFT's `target_parameters`, as used on fused MoE experts, where tensor keys omit the parameter's name."""

from collections.abc import Sequence
from itertools import permutations

from assets_pkg.errors import InputError
from assets_pkg.io.adapter import UNKNOWN_PARAMETER, LoraModule
from assets_pkg.io.formats.pairs import EXCLUDE_REMEDY, RESTORE_CONFIG_REMEDY, FactorPair
from assets_pkg.io.formats.peft_config import PeftConfig

# The order in which transformers declares these parameters, which is PEFT's nesting order, innermost first.
PARAMETER_DECLARATION_ORDER = ("gate_up_proj", "down_proj")
# PEFT 0.19 transposed the experts' factors, which no shape check can detect in square experts.
GENERATION_CONVENTION = "the PEFT version of fused experts"
CURRENT_GENERATION = "0.19 or later"
MAX_CANDIDATE_PARAMETERS = 7  # all permutations are tried


def find_candidate_parameters(config: PeftConfig, layer_name: str, nesting_depth: int) -> list[str]:
    """Return the sorted names of the layer's parameters that `target_parameters` may select.

    Args:
        config: The adapter's config.
        layer_name: The layer's name, without `.base_layer` suffixes.
        nesting_depth: The number of factor pairs saved for the layer.

    Returns:
        An empty list if the layer is an ordinary target of `target_modules`.
    """
    if not config.options.get("target_parameters"):
        return []
    qualified_names = set()
    unqualified_names = set()
    for target in config.get_name_list("target_parameters"):
        layer_suffix, _, parameter_name = target.rpartition(".")
        if not layer_suffix:
            unqualified_names.add(parameter_name)
        elif f".{layer_name}".endswith(f".{layer_suffix}"):
            qualified_names.add(parameter_name)
    if len(qualified_names) >= nesting_depth:
        return sorted(qualified_names)
    if nesting_depth == 1 and config.is_target_module(layer_name):
        return []
    return sorted(qualified_names | unqualified_names)


def resolve_parameter_modules(
    config: PeftConfig, layer_name: str, parameter_names: list[str], nested_pairs: list[FactorPair]
) -> tuple[dict[str, LoraModule], bool]:
    """Assign a parameter to each of a layer's factor pairs.

    Args:
        config: The adapter's config.
        layer_name: The layer's name, without `.base_layer` suffixes.
        parameter_names: The result of `find_candidate_parameters`.
        nested_pairs: The layer's factors, innermost first.

    Returns:
        The modules by name, and whether the assignment is unique. If it is not, they are named by nesting level.

    Raises:
        InputError: No assignment is consistent with the configured ranks, or the consistent ones differ in scale.
    """
    if len(parameter_names) > MAX_CANDIDATE_PARAMETERS:
        raise InputError(
            f"target_parameters has {len(parameter_names)} names that may belong to {layer_name}, "
            f"and the limit is {MAX_CANDIDATE_PARAMETERS}. {EXCLUDE_REMEDY}"
        )
    declared_order = tuple(name for name in PARAMETER_DECLARATION_ORDER if name in parameter_names)
    is_order_known = len(declared_order) == len(parameter_names) == len(nested_pairs)
    orders = [declared_order] if is_order_known else permutations(parameter_names, len(nested_pairs))
    assignments = []
    for order in orders:
        if modules := _assign_parameters(config, layer_name, order, nested_pairs):
            assignments.append(modules)
    if not assignments:
        raise InputError(
            f"the ranks in the config imply no consistent number of experts in {layer_name}. {RESTORE_CONFIG_REMEDY}"
        )
    distinct_scalings = {tuple((module.scale, module.expert_count) for module in modules) for modules in assignments}
    if len(distinct_scalings) > 1:
        raise InputError(
            f"the assignment of {', '.join(parameter_names)} to the tensors of {layer_name} is ambiguous, "
            f"and so is the scale. {EXCLUDE_REMEDY}"
        )

    is_unique = len(assignments) == 1
    modules_by_name = {}
    for level, module in enumerate(assignments[0]):
        if is_unique:
            modules_by_name[f"{layer_name}.{module.parameter_name}".removesuffix(".weight")] = module
        else:
            name = f"{layer_name}.{UNKNOWN_PARAMETER}{level}"
            modules_by_name[name] = module._replace(parameter_name=UNKNOWN_PARAMETER)
    return modules_by_name, is_unique


def _assign_parameters(
    config: PeftConfig, layer_name: str, parameter_names: Sequence[str], nested_pairs: list[FactorPair]
) -> list[LoraModule] | None:
    """Return one module per pair, or None unless every pair implies the same integer number of experts."""
    ranks = [config.get_rank(f"{layer_name}.{name}") for name in parameter_names]
    expert_counts = {pair.lora_a.shape[0] / rank for pair, rank in zip(nested_pairs, ranks, strict=True)}
    expert_count = expert_counts.pop()
    if expert_counts or not expert_count.is_integer():
        return None
    modules = []
    for pair, name, rank in zip(nested_pairs, parameter_names, ranks, strict=True):
        scale = config.get_scale(f"{layer_name}.{name}", rank)
        modules.append(LoraModule(pair.lora_a, pair.lora_b, scale, int(expert_count), name))
    return modules
