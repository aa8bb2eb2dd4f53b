"""Find modules that may be one weight under two names.

Shapes alone cannot decide this, since q_proj and k_proj often have the same shape. Two names clash if no adapter has
both, their shapes fit, and nothing in the names shows that they are different weights.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, product, takewhile
from typing import NamedTuple

from assets_pkg.io.adapter import AdapterLayout, DenseModule, Module
from assets_pkg.io.canonical_names import get_canonical_name, get_modality

# A layer's or an expert's index. A final number, as in `ffn.2`, and a text encoder's number are part of the name.
INDEX_PATTERN = re.compile(r"(?<=[._])(?<!text_encoder.)\d+(?=[._])")
INDEX_PLACEHOLDER = "*"
FUSED_SIZE_RATIOS = (2, 3)  # gate and up, or q, k and v

# The projections that a module holds, by the end of its canonical name. The first match applies.
PROJECTION_SUFFIXES = {
    r"qkvz": {"query", "key", "value", "output_gate"},
    r"in_proj_z": {"output_gate"},
    r"w?qkv|query_key_value|c_attn|w_pack|att\w*_in_proj": {"query", "key", "value"},
    r"single_blocks_\d+_linear1": {"query", "key", "value", "up"},
    r"w?kv|key_value": {"key", "value"},
    r"gate_up|up_gate|w1[23]": {"gate", "up"},
    r"w?q|query": {"query"},
    r"w?k|key": {"key"},
    r"w?v|value": {"value"},
    r"to_(add_)?out|(attn\d?|attention|mixer)_(w?o|out|proj|c_proj|dense|output_dense)": {"output"},
    r"gate|router|w1|wi_0": {"gate"},
    r"up|w3|wi|wi_1|fc1|c_fc|fc_in|dense_h_to_4h|intermediate_dense|proj_mlp|(net|ffn|mlp)_0": {"up"},
    r"down|w2|wo|fc2|c_proj|fc_out|dense_4h_to_h|output_dense|(net|ffn|mlp)_2": {"down"},
}
PROJECTION_PATTERNS = [
    (re.compile(rf"(^|_)({suffix})(_projs?|_lin)?(_\d+)?$"), frozenset(projections))
    for suffix, projections in PROJECTION_SUFFIXES.items()
]
ROUTED_EXPERT_PATTERN = re.compile(r"(?<!shared)_experts_")
# Parts of a model that every spelling marks. A name that matches one differs from a name that does not.
PART_PATTERNS = (
    ROUTED_EXPERT_PATTERN,
    re.compile(r"_\d+_"),  # inside a layer
    re.compile(r"shared_expert"),
    re.compile(r"cross_?att|attn2|encoder_attn|encdecatt"),
    re.compile(r"_(txt|add|added|context)_|_[kv]_img$"),  # the second stream of a joint attention
    re.compile(r"single_"),
    re.compile(r"text_encoder"),
    re.compile(r"text_encoder_2|clip_g"),
)
# Alternatives that only some spellings mark: the stage of a network, and the sublayer. Two names differ if both match
# within one group, and the first matching patterns differ.
ALTERNATIVE_PATTERNS = (
    (
        re.compile(r"(up|output)_blocks|decoder"),
        re.compile(r"(mid|middle)_block"),
        re.compile(r"(down|input)_blocks|encoder"),
    ),
    (re.compile(r"self_attn"), re.compile(r"linear_attn|mamba"), re.compile(r"_(mlp|ffn|feed_forward)_")),
)


class NamedModule(NamedTuple):
    """A module and its name."""

    name: str
    module: Module


@dataclass
class _ModuleFamily:
    """The modules whose names differ only in their indices, and the indices of the layouts that have any of them."""

    members: dict[str, NamedModule] = field(default_factory=dict)
    layout_indices: set[int] = field(default_factory=set)


class _NameTraits(NamedTuple):
    """What a name says about its weight.

    Attributes:
        tokens: The words of the canonical name, with placeholders for indices.
        parent: The canonical name of the enclosing module, or "" at the top level.
        projections: A value of `PROJECTION_SUFFIXES`, or empty if the name is unfamiliar.
        parts: The modality, and whether each of `PART_PATTERNS` matches.
        alternatives: For each group of `ALTERNATIVE_PATTERNS`, the index of the first match, or None.
        is_routed_expert: Whether the module belongs to the routed experts of a mixture.
    """

    tokens: tuple[str, ...]
    parent: str
    projections: frozenset[str]
    parts: tuple[str | bool, ...]
    alternatives: tuple[int | None, ...]
    is_routed_expert: bool


def find_name_clashes(layouts: Sequence[AdapterLayout]) -> Iterator[tuple[NamedModule, NamedModule]]:
    """Yield one example of each pair of spellings that may name the same weights. `layouts` must be aligned."""
    distinct_layouts = list({frozenset(layout.modules): layout for layout in layouts}.values())
    if len(distinct_layouts) < 2:
        return
    families = _group_families(distinct_layouts)
    traits = {key: _parse_name(next(iter(family.members))) for key, family in families.items()}
    layout_indices_by_prefix: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for key, family in families.items():
        for length in range(len(traits[key].tokens)):
            layout_indices_by_prefix[traits[key].tokens[: length + 1]] |= family.layout_indices

    partial_keys = sorted(key for key, family in families.items() if len(family.layout_indices) < len(distinct_layouts))
    for first_key, second_key in combinations(partial_keys, 2):
        first_traits = traits[first_key]
        second_traits = traits[second_key]
        has_common_layout = not families[first_key].layout_indices.isdisjoint(families[second_key].layout_indices)
        if has_common_layout or _are_different_weights(first_traits, second_traits, layout_indices_by_prefix):
            continue
        # Up to the point where two spellings diverge, they number the layers alike.
        index_count = _get_common_prefix(first_traits, second_traits).count(INDEX_PLACEHOLDER)
        for first, second in _pair_members(families[first_key], families[second_key], index_count):
            if _do_shapes_fit(first.module, first_traits, second.module, second_traits):
                yield first, second
                break


def _group_families(layouts: Sequence[AdapterLayout]) -> dict[str, _ModuleFamily]:
    families: dict[str, _ModuleFamily] = defaultdict(_ModuleFamily)
    families_by_name: dict[str, _ModuleFamily] = {}
    for layout_index, layout in enumerate(layouts):
        for name, module in layout.modules.items():
            if isinstance(module, DenseModule) and module.layer_type == "parameter" and module.d_in == 1:
                continue  # most biases and norms have the same shape, so it is no evidence
            if name not in families_by_name:
                families_by_name[name] = families[INDEX_PATTERN.sub(INDEX_PLACEHOLDER, name)]
                families_by_name[name].members[name] = NamedModule(name, module)
            families_by_name[name].layout_indices.add(layout_index)
    return families


def _parse_name(name: str) -> _NameTraits:
    canonical_name = get_canonical_name(name).lower()
    masked_name = INDEX_PATTERN.sub(INDEX_PLACEHOLDER, canonical_name)
    if "." in name:
        parent = INDEX_PATTERN.sub(INDEX_PLACEHOLDER, get_canonical_name(name[: name.rindex(".") + 1]))
    else:
        parent = masked_name.rpartition(INDEX_PLACEHOLDER)[0]  # a kohya name shows no boundary but the last index
    matching_projections = (values for pattern, values in PROJECTION_PATTERNS if pattern.search(canonical_name))
    return _NameTraits(
        tokens=tuple(masked_name.split("_")),
        parent=parent,
        projections=next(matching_projections, frozenset()),
        parts=(get_modality(name), *(bool(pattern.search(canonical_name)) for pattern in PART_PATTERNS)),
        alternatives=tuple(
            next((index for index, pattern in enumerate(patterns) if pattern.search(canonical_name)), None)
            for patterns in ALTERNATIVE_PATTERNS
        ),
        is_routed_expert=bool(ROUTED_EXPERT_PATTERN.search(canonical_name)),
    )


def _get_common_prefix(first: _NameTraits, second: _NameTraits) -> tuple[str, ...]:
    token_pairs = zip(first.tokens, second.tokens, strict=False)
    return tuple(token for token, _ in takewhile(lambda pair: pair[0] == pair[1], token_pairs))


def _are_different_weights(
    first: _NameTraits, second: _NameTraits, layout_indices_by_prefix: dict[tuple[str, ...], set[int]]
) -> bool:
    """Return whether the names show that they are different weights."""
    alternative_pairs = zip(first.alternatives, second.alternatives, strict=True)
    if first.parts != second.parts or any(len(set(pair) - {None}) == 2 for pair in alternative_pairs):
        return True
    if first.projections and second.projections:
        return first.projections.isdisjoint(second.projections)
    if _are_siblings(first, second) or _get_common_prefix(first, second) in (first.tokens, second.tokens):
        return False  # their shapes decide: a module and its child may be a wrapper and the layer inside it
    # If one adapter has modules on both branches where the names diverge, those branches are different submodules.
    length = len(_get_common_prefix(first, second)) + 1
    first_layout_indices = layout_indices_by_prefix[first.tokens[:length]]
    return not first_layout_indices.isdisjoint(layout_indices_by_prefix[second.tokens[:length]])


def _are_siblings(first: _NameTraits, second: _NameTraits) -> bool:
    return bool(first.parent) and first.parent == second.parent


def _pair_members(
    first: _ModuleFamily, second: _ModuleFamily, index_count: int
) -> Iterator[tuple[NamedModule, NamedModule]]:
    """Yield the pairs whose first `index_count` indices are equal, with one example of each shape."""

    def group_by_indices(family: _ModuleFamily) -> dict[tuple[str, ...], dict[tuple[int, int], NamedModule]]:
        groups: dict[tuple[str, ...], dict[tuple[int, int], NamedModule]] = defaultdict(dict)
        for name, member in family.members.items():
            indices = tuple(INDEX_PATTERN.findall(get_canonical_name(name))[:index_count])
            groups[indices].setdefault((member.module.d_out, member.module.d_in), member)
        return groups

    second_groups = group_by_indices(second)
    for indices, first_group in group_by_indices(first).items():
        yield from product(first_group.values(), second_groups[indices].values())


def _do_shapes_fit(first: Module, first_traits: _NameTraits, second: Module, second_traits: _NameTraits) -> bool:
    """Return whether the modules could be the same matrix, or one could be some rows of the other."""
    if first_traits.is_routed_expert and (first.expert_count > 1) != (second.expert_count > 1):
        return True  # fused experts may be stored transposed
    if first.d_in != second.d_in:
        return False
    if first_traits.projections and second_traits.projections:
        return first.d_out == second.d_out or first_traits.projections != second_traits.projections
    size_ratio = max(first.d_out, second.d_out) / min(first.d_out, second.d_out)
    # Unfamiliar names of one shape in one submodule are different targets, as q_proj and k_proj are.
    return size_ratio in FUSED_SIZE_RATIOS or (size_ratio == 1 and not _are_siblings(first_traits, second_traits))
