"""Split expert factors that have a leading expert axis, as Tinker saves them, into one module per expert."""

import math
import re

from assets_pkg.errors import InputError
from assets_pkg.io.adapter import LoraModule, TensorInfo
from assets_pkg.io.formats.pairs import EXCLUDE_REMEDY, FactorPair, validate_factors
from assets_pkg.io.formats.peft_config import PeftConfig
from assets_pkg.io.tensors import get_item_size

# A projection directly under the experts, without an expert's index.
STACKED_NAME_PATTERN = re.compile(r"(.*\.)?\w*experts\.[A-Za-z_]\w*")
# The names that Tinker's converter gives the projections. Experts without a gate have an empty w3.
GATED_PROJECTION_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
UNGATED_PROJECTION_NAMES = {"w1": "up_proj", "w2": "down_proj"}


def split_stacked_experts(
    config: PeftConfig, pairs: dict[str, FactorPair]
) -> tuple[dict[str, LoraModule], dict[str, FactorPair]]:
    """Return a module for each expert of the stacked pairs, and the pairs that are neither stacked nor placeholders."""
    expert_pairs = {name: pair for name, pair in pairs.items() if STACKED_NAME_PATTERN.fullmatch(name)}
    empty_names = {name for name, pair in expert_pairs.items() if all(0 in tensor.shape for tensor in pair)}
    stacked_pairs = {
        name: pair
        for name, pair in expert_pairs.items()
        if name not in empty_names and all(len(tensor.shape) == 3 for tensor in pair)
    }
    if not stacked_pairs:
        return {}, pairs  # here an empty factor is no placeholder, but a shard that was not gathered
    modules = {}
    for name, pair in stacked_pairs.items():
        layer_name, _, projection = name.rpartition(".")
        projection_names = UNGATED_PROJECTION_NAMES if f"{layer_name}.w3" in empty_names else GATED_PROJECTION_NAMES
        for expert_index, module in enumerate(_create_expert_modules(config, name, pair)):
            modules[f"{layer_name}.{expert_index}.{projection_names.get(projection, projection)}"] = module
    return modules, {
        name: pair for name, pair in pairs.items() if name not in stacked_pairs and name not in empty_names
    }


def select_expert(tensor: TensorInfo, expert_index: int) -> TensorInfo:
    """Return one expert's matrix of a 3-D factor. A factor with a leading dimension of 1 is shared by all experts."""
    stride = math.prod(tensor.shape[1:]) * get_item_size(tensor) if tensor.shape[0] > 1 else 0
    return tensor._replace(offset=tensor.offset + expert_index * stride, shape=tensor.shape[1:])


def _create_expert_modules(config: PeftConfig, name: str, pair: FactorPair) -> list[LoraModule]:
    expert_counts = {tensor.shape[0] for tensor in pair} - {1}
    if len(expert_counts) != 1 or 0 in expert_counts:
        raise InputError(
            f"the number of experts in module {name!r} is ambiguous: lora_A.shape={pair.lora_a.shape}, "
            f"lora_B.shape={pair.lora_b.shape}; expected it as the first dimension of both, or of one with 1 in the "
            f"other. {EXCLUDE_REMEDY}"
        )
    validate_factors(name, *(tensor._replace(shape=tensor.shape[1:]) for tensor in pair))
    rank = pair.lora_a.shape[1]
    config.validate_rank(name, rank)
    scale = config.get_scale(name, rank)
    return [
        LoraModule(select_expert(pair.lora_a, index), select_expert(pair.lora_b, index), scale)
        for index in range(expert_counts.pop())
    ]
