"""Reject a set of adapters whose inner products would be meaningless."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from assets_pkg._utils.escaping import escape_control_characters
from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg.errors import ValidationError
from assets_pkg.io.adapter import Adapter, Module
from assets_pkg.io.adapter_groups import NamesByLayout, format_groups, group_names_by_value
from assets_pkg.io.base_model import find_base_model_mismatch
from assets_pkg.io.name_clashes import NamedModule, find_name_clashes

MAX_LISTED_CLASHES = 3


class _Component(NamedTuple):
    """A connected component of the graph in which adapters are adjacent if they share a module."""

    module_names: set[str]
    adapter_names: list[str]


def validate_comparability(
    adapters: Sequence[Adapter], same_base_models: Sequence[str], remedy: str, *, requires_shared_modules: bool = True
) -> None:
    """Verify that the adapters agree on base model, conventions, names and shapes, and are connected by modules.

    Args:
        adapters: Adapters whose module names are already aligned.
        same_base_models: Base model names or paths that the user declares to have identical weights.
        remedy: The last line of the error message.
        requires_shared_modules: Whether to reject groups of adapters that share no module. A sum of them is valid.

    Raises:
        ValidationError: For the check `comparable`, with one line per kind of mismatch.
    """
    names_by_layout: NamesByLayout = defaultdict(list)
    for adapter in adapters:
        names_by_layout[adapter.layout].append(adapter.name)
    messages = [
        find_base_model_mismatch(names_by_layout, same_base_models),
        _find_convention_mismatch(names_by_layout),
        _find_shape_mismatch(names_by_layout),
        *_list_name_mismatches(names_by_layout),
        _find_disjoint_groups(names_by_layout) if requires_shared_modules else None,
    ]
    if any(messages):
        lines = ["These adapters cannot be compared.", *filter(None, messages), remedy]
        raise ValidationError("\n".join(map(escape_control_characters, lines)), "comparable")


def _find_convention_mismatch(names_by_layout: NamesByLayout) -> str | None:
    values_by_convention = defaultdict(list)
    for layout in names_by_layout:
        for convention, value in layout.conventions.items():
            values_by_convention[convention].append((layout, value))
    for convention, values in values_by_convention.items():
        groups = group_names_by_value(names_by_layout, values)
        if len(groups) > 1:
            return f"They differ in {convention}: {format_groups(groups)}."
    return None


def _find_shape_mismatch(names_by_layout: NamesByLayout) -> str | None:
    shapes_by_module = defaultdict(list)
    for layout in names_by_layout:
        for name, module in layout.modules.items():
            shapes_by_module[name].append((layout, _format_shape(module)))
    mismatched_names = [name for name, shapes in shapes_by_module.items() if len({shape for _, shape in shapes}) > 1]
    if not mismatched_names:
        return None
    groups = group_names_by_value(names_by_layout, shapes_by_module[mismatched_names[0]])
    return (
        f"Shape mismatch (d_out × d_in) in {format_count(len(mismatched_names), 'module')}: "
        f"{mismatched_names[0]} is {format_groups(groups)}."
    )


def _format_shape(module: Module) -> str:
    prefix = f"{module.expert_count} experts of " if module.expert_count > 1 else ""
    return f"{prefix}{module.d_out} × {module.d_in}"


def _list_name_mismatches(names_by_layout: NamesByLayout) -> list[str]:
    def format_module(named_module: NamedModule) -> str:
        name, module = named_module
        holders = [holder for layout, names in names_by_layout.items() if name in layout.modules for holder in names]
        return f"{name} ({_format_shape(module)}) in {format_truncated_list(holders, 3)}"

    clashes = islice(find_name_clashes(list(names_by_layout)), MAX_LISTED_CLASHES)
    lines = [f"  {format_module(first)}; {format_module(second)}" for first, second in clashes]
    if not lines:
        return []
    heading = "They appear to have the same weights under different names, so their cosines would be too low:"
    return [heading, *lines, "Expected one name per weight. Convert the adapters to one naming."]


def _find_disjoint_groups(names_by_layout: NamesByLayout) -> str | None:
    components: list[_Component] = []
    for layout, adapter_names in names_by_layout.items():
        merged = _Component(set(layout.modules), [])
        disjoint_components = []
        for component in components:
            if component.module_names.isdisjoint(layout.modules):
                disjoint_components.append(component)
            else:
                merged.module_names.update(component.module_names)
                merged.adapter_names.extend(component.adapter_names)
        merged.adapter_names.extend(adapter_names)
        components = [*disjoint_components, merged]
    if len(components) <= 1:
        return None
    groups = {f"modules such as {min(component.module_names)}": component.adapter_names for component in components}
    return (
        f"They form {len(components)} groups that share no module, so every cosine between groups would be 0: "
        f"{format_groups(groups)}."
    )
