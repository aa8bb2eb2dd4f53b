"""The row type of the separation of the labels by part of the network."""

from typing import NamedTuple

from catalog.rows import register_view


@register_view("module_separation")
class ModuleSeparationRow(NamedTuple):
    """How well one layer, module type or module separates one column. The scores are None if it does not vary."""

    column_name: str
    level: str
    part: str
    explained_share: float | None
    separation: float | None
