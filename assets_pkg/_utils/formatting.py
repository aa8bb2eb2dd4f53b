"""Format counts, lists and sizes for messages."""

from collections.abc import Iterable

from assets_pkg._utils.escaping import escape_control_characters

BYTE_UNITS = ("B", "kB", "MB", "GB", "TB")


def format_truncated_list(items: Iterable[object], max_items: int = 5) -> str:
    """Join the first `max_items` items with commas and count the rest, as in "a, b and 3 more".

    Control characters are escaped here, since in a whole message a name's newline is indistinguishable from ours.
    """
    names = [str(item) for item in items]
    suffix = f" and {len(names) - max_items} more" if len(names) > max_items else ""
    return escape_control_characters(", ".join(names[:max_items])) + suffix


def format_count(count: float, noun: str) -> str:
    """Return the count with the singular or plural of `noun`, as in "1 adapter" and "1,340 adapters"."""
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def format_byte_count(byte_count: float) -> str:
    """Return a size with three significant digits in decimal units, as in "8.7 GB"."""
    for unit in BYTE_UNITS:
        if byte_count < 999.5 or unit == BYTE_UNITS[-1]:
            break
        byte_count /= 1000
    return f"{byte_count:.3g} {unit}"
