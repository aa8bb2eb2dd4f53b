"""Group adapters by a property of their layout, for error messages."""

from collections import defaultdict
from collections.abc import Iterable

from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.io.adapter import AdapterLayout

MAX_LISTED_GROUPS = 6

NamesByLayout = dict[AdapterLayout, list[str]]


def group_names_by_value(
    names_by_layout: NamesByLayout, layout_values: Iterable[tuple[AdapterLayout, str]]
) -> dict[str, list[str]]:
    """Return the adapter names for each distinct value in `layout_values`."""
    groups: dict[str, list[str]] = defaultdict(list)
    for layout, value in layout_values:
        groups[value] += names_by_layout[layout]
    return groups


def format_groups(groups: dict[str, list[str]]) -> str:
    """Return the first groups as "value in a, b; other value in c"."""
    listed_groups = list(groups.items())[:MAX_LISTED_GROUPS]
    return "; ".join(f"{value} in {format_truncated_list(names, 3)}" for value, names in listed_groups)
