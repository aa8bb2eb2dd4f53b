"""Complete the separately stored experts of an export, which PEFT stacks into one parameter per layer."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.errors import InputError
from assets_pkg.io.adapter import LoraModule
from assets_pkg.io.peft_targets import EXPERT_PATTERN

# The projections of equal shape that PEFT concatenates.
PARTNER_PROJECTIONS = {"gate_proj": "up_proj", "up_proj": "gate_proj", "w1": "w3", "w3": "w1"}
# These exist only in gated experts, whereas the others need not have a partner.
GATED_PROJECTIONS = ("gate_proj", "w3")
# PEFT loads a concatenated pair only if the layer also has this projection.
DOWN_PROJECTIONS = {"gate_proj": "down_proj", "up_proj": "down_proj", "w1": "w2", "w3": "w2"}


def find_missing_experts(modules: Mapping[str, LoraModule], zoo_module_names: Iterable[str]) -> dict[str, LoraModule]:
    """Return the modules to write as zeros, since PEFT needs every expert of a layer, with all of its projections.

    Args:
        modules: The exported modules, by their names in the export.
        zoo_module_names: All modules of the zoo, selected or not, which show how many experts the model has.

    Raises:
        InputError: The zoo skips an expert in every layer, so later experts may be missing too.
    """
    indices_by_stack: dict[str, set[int]] = defaultdict(set)
    known_projections = set()
    for _, layer, index, projection in _parse_experts([*modules, *zoo_module_names]):
        indices_by_stack[_mask_indices(layer)].add(index)
        known_projections.add(projection)

    examples = {}
    for name, layer, _, projection in _parse_experts(modules):
        examples[layer, projection] = modules[name]
        if projection in GATED_PROJECTIONS or PARTNER_PROJECTIONS.get(projection) in known_projections:
            examples.setdefault((layer, PARTNER_PROJECTIONS[projection]), modules[name])
            examples.setdefault((layer, DOWN_PROJECTIONS[projection]), _transpose_module(modules[name]))

    missing_modules: dict[str, LoraModule] = {}
    for (layer, projection), example in examples.items():
        indices = sorted(indices_by_stack[_mask_indices(layer)])
        if len(indices) <= indices[-1]:
            raise InputError(
                f"This zoo cannot be exported: it adapts only the experts {format_truncated_list(map(str, indices))} "
                f"of {_mask_indices(layer)}experts. PEFT loads all experts of a layer together, and the files do not "
                "record their number. To export the other modules, build with --exclude-modules experts."
            )
        names = (f"{layer}experts.{index}.{projection}" for index in indices)
        missing_modules |= {name: example for name in names if name not in modules}
    return missing_modules


def _parse_experts(names: Iterable[str]) -> Iterator[tuple[str, str, int, str]]:
    """Yield the name, the layer's prefix, the expert's index and the projection of each separately stored expert."""
    for name in names:
        if expert := EXPERT_PATTERN.fullmatch(name):
            yield name, expert["layer"], int(expert["suffix"].split(".")[1]), expert["projection"]


def _transpose_module(module: LoraModule) -> LoraModule:
    lora_a = module.lora_a._replace(shape=(module.rank, module.d_out))
    lora_b = module.lora_b._replace(shape=(module.d_in, module.rank))
    return module._replace(lora_a=lora_a, lora_b=lora_b)


def _mask_indices(layer: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", layer)
