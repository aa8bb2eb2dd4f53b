"""Parse and sort module names, and align the names that are spellings of one module."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from assets_pkg.io.adapter import Adapter, AdapterLayout
from assets_pkg.io.canonical_names import get_canonical_name, get_modality
from assets_pkg.io.expert_fusion import fuse_experts

TEXT_TOWER_PATTERN = re.compile(r"(text|language)_model\.")
LAYER_INDEX_PATTERN = re.compile(r"(?<=[._])\d+(?=[._])")

logger = logging.getLogger("lora_atlas")


def align_layouts(layouts: Sequence[AdapterLayout], reference_adapters: Sequence[Adapter]) -> list[AdapterLayout]:
    """Return `layouts` with one name per module, and one instance per distinct layout.

    The module names of `reference_adapters` take precedence.
    """
    layouts_by_digest = {layout.digest: layout for layout in layouts}
    shared_layouts = [layouts_by_digest[layout.digest] for layout in layouts]
    all_layouts = fuse_experts([*shared_layouts, *(adapter.layout for adapter in reference_adapters)])
    fused_layouts = all_layouts[: len(layouts)]
    if fused_layouts != shared_layouts:
        logger.info("Experts that are stored one by one are read as the fused experts of the other adapters.")
    renames = compute_module_renames(fused_layouts, all_layouts[len(layouts) :])
    if renames:
        example = min(renames)
        logger.info(f"{len(renames)} module names have another spelling: {example} is read as {renames[example]}.")
    aligned_layouts = {layout: rename_modules(layout, renames) for layout in set(fused_layouts)}
    return [aligned_layouts[layout] for layout in fused_layouts]


def compute_module_renames(
    layouts: Sequence[AdapterLayout], reference_layouts: Sequence[AdapterLayout] = ()
) -> dict[str, str]:
    """Choose one name for each set of module names that are spellings of one module.

    Args:
        layouts: One layout per adapter. The name used by the most adapters is chosen.
        reference_layouts: Layouts that will not be renamed, whose names therefore take precedence.

    Returns:
        A mapping from each other name to the chosen one.
    """
    layout_counts = Counter([*layouts, *reference_layouts])
    name_counts: Counter[str] = Counter()
    for layout, adapter_count in layout_counts.items():
        name_counts.update(dict.fromkeys(layout.modules, adapter_count))
    reference_names = {name for layout in set(reference_layouts) for name in layout.modules}
    name_sets = {frozenset(layout.modules) for layout in {*layouts, *reference_layouts}}
    if len(name_sets) < 2:
        return {}

    def get_precedence(name: str) -> tuple[bool, int, int, str]:
        return name not in reference_names, -name_counts[name], len(name), name

    renames: dict[str, str] = {}
    for aliases in _group_aliases(list(name_counts), name_sets):
        # Two names in one adapter are necessarily different modules.
        if len(aliases) > 1 and all(len(aliases & names) < 2 for names in name_sets):
            chosen_name = min(aliases, key=get_precedence)
            renames |= dict.fromkeys(aliases - {chosen_name}, chosen_name)
    return renames


def rename_modules(layout: AdapterLayout, renames: dict[str, str]) -> AdapterLayout:
    """Return the layout with `renames` applied, or the same instance if none applies."""
    if renames.keys().isdisjoint(layout.modules):
        return layout
    modules = {renames.get(name, name): module for name, module in layout.modules.items()}
    stored_names = {
        renames.get(name, name): layout.stored_names.get(name, name)
        for name in layout.modules
        if name in renames or name in layout.stored_names
    }
    return replace(layout, modules=modules, stored_names=stored_names)


def get_layer_name(module_name: str) -> str | None:
    """Return `model.layers.3` for `model.layers.3.mlp.up_proj`, or None if the name has no layer index."""
    match = LAYER_INDEX_PATTERN.search(module_name)
    return module_name[: match.end()] if match else None


def get_module_kind(module_name: str) -> str:
    """Return `mlp.up_proj` for `model.layers.3.mlp.up_proj`. Any further index, such as an expert's, becomes `*`."""
    layer_name = get_layer_name(module_name)
    if not layer_name:
        return module_name.rpartition(".")[2]
    return re.sub(r"(?<=[._])\d+(?=[._]|$)", "*", module_name[len(layer_name) + 1 :])


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key that compares digits as integers, so that layer 2 precedes layer 10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _group_aliases(all_names: list[str], name_sets: set[frozenset[str]]) -> list[set[str]]:
    """Group the names that have the same canonical form. `name_sets` has one set per layout."""
    stripped_names = {name: get_canonical_name(name) for name in all_names}
    for names in name_sets:
        # An unknown prefix is a wrapper only if every name has it and the adapter otherwise shares no module.
        if all(other is names or names.isdisjoint(other) for other in name_sets):
            other_stripped_names = {name: stripped_names[name] for name in all_names if name not in names}
            stripped_names |= _strip_common_prefix(names, other_stripped_names)
    groups = defaultdict(set)
    for name in all_names:
        groups[stripped_names[name]].add(name)
    return [aliases for group in groups.values() for aliases in _separate_towers(group)]


def _separate_towers(names: set[str]) -> list[set[str]]:
    """Split a group with both `text_model.x` and `vision_model.x`. A bare `x` could be either, so it joins neither."""
    vision_names = {name for name in names if get_modality(name)}
    text_names = {name for name in names - vision_names if TEXT_TOWER_PATTERN.search(name)}
    if vision_names and text_names:
        return [vision_names, text_names, names - vision_names - text_names]
    return [names]


def _strip_common_prefix(names: frozenset[str], other_stripped_names: dict[str, str]) -> dict[str, str]:
    """Find the shortest common prefix whose removal turns some of `names` into keys of `other_stripped_names`.

    Returns:
        The stripped form of each such name, or an empty dict if there is no such prefix.
    """
    prefix = ""
    for component in min(names).split(".")[:-1]:
        prefix += f"{component}."
        if component.isdigit() or not all(name.startswith(prefix) for name in names):
            break
        stripped_names = {}
        for name in names:
            suffix = name.removeprefix(prefix)
            # A prefix such as `vision_tower.` is no wrapper if it alone distinguishes the layers from the text model's.
            if suffix in other_stripped_names and get_modality(suffix) == get_modality(name):
                stripped_names[name] = other_stripped_names[suffix]
        if stripped_names:
            return stripped_names
    return {}
