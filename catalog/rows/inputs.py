"""The row types of the adapters and their labels."""

from typing import NamedTuple

from catalog.rows import register_view


@register_view("adapters")
class AdapterRow(NamedTuple):
    """One adapter. A Gram file provides little but `adapter` and `norm`."""

    adapter: str
    content_hash: str | None
    norm: float
    format: str | None
    base_model: str | None
    modules: int | None
    start_group: int | None
    left_out: str | None


@register_view("ignored_files")
class IgnoredFileRow(NamedTuple):
    """One weights file in the source that was not used."""

    path: str
    reason: str


@register_view("labels")
class LabelRow(NamedTuple):
    """The target factor and keying of one labelled adapter."""

    adapter: str
    target: str
    keying: int
