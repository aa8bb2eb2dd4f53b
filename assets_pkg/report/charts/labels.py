"""Shorten names for a chart without making any two equal, and estimate their width."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from assets_pkg.io.module_names import get_natural_sort_key
from assets_pkg.report.redaction import redact_name

MAX_LABEL_LENGTH = 24
ELIDED_PREFIX_LENGTH = 9
ELLIPSIS = "…"
SEPARATORS = "-_/ "
# A word with the separators that follow it.
TOKEN_PATTERN = re.compile(f"[^{SEPARATORS}]+[{SEPARATORS}]*")


def shorten_labels(names: Sequence[str]) -> list[str]:
    """Return a printable label for each name. Names above MAX_LABEL_LENGTH lose what they share, then their middle.

    A label can stay longer than MAX_LABEL_LENGTH, where that keeps it distinct.
    """
    labels = [clean_label(name) for name in names]
    long_labels = [label for label in dict.fromkeys(labels) if len(label) > MAX_LABEL_LENGTH]
    short_labels = _shorten_group(long_labels)
    counts = Counter(short_labels.get(label, label) for label in set(labels))
    return [
        short_labels[label] if label in short_labels and counts[short_labels[label]] == 1 else label for label in labels
    ]


def clean_label(name: str) -> str:
    """Return `name` without a path's directories, and with a space for each unprintable character."""
    return "".join(character if character.isprintable() else " " for character in redact_name(name))


def sort_categories(categories: Iterable[str]) -> list[str]:
    """Return `categories` in the order of every legend, so that each has the same colour in every chart."""
    return sorted(categories, key=lambda category: (get_natural_sort_key(category), category))


def estimate_text_width(text: str) -> float:
    """Return the approximate width of `text` in em, in DejaVu Sans, which is the widest common sans-serif font."""
    return sum(map(_estimate_character_width, text))


def _estimate_character_width(character: str) -> float:
    if character in "mwMW@%…" or unicodedata.east_asian_width(character) in "WF":
        return 1
    if character in "fijlrt.,:;-/ ":
        return 0.4
    return 0.76 if character.isupper() else 0.64


def _shorten_group(labels: list[str]) -> dict[str, str]:
    """Map each of the distinct `labels` to a short one. Those that still collide are shortened again as a group."""
    if not labels:
        return {}
    groups = defaultdict(list)
    for label, remainder in zip(labels, _drop_shared_words(labels), strict=True):
        groups[_elide_middle(remainder)].append(label)
    if len(groups) == 1 and len(labels) > 1:
        return dict(zip(labels, _drop_shared_ends(labels), strict=True))
    short_labels = {}
    for short_label, group in groups.items():
        if len(group) == 1:
            short_labels[group[0]] = short_label
            continue
        # What the group shares may be what distinguishes it from the other groups, so its start stays.
        prefix = short_label[:ELIDED_PREFIX_LENGTH] + ELLIPSIS
        short_labels |= {label: prefix + text.lstrip(ELLIPSIS) for label, text in _shorten_group(group).items()}
    return short_labels


def _drop_shared_words(labels: list[str]) -> list[str]:
    token_lists = [TOKEN_PATTERN.findall(label) for label in labels]
    shared_words = set.intersection(*({token.rstrip(SEPARATORS) for token in tokens} for tokens in token_lists))
    remainders = [
        "".join(token for token in tokens if token.rstrip(SEPARATORS) not in shared_words).rstrip(SEPARATORS)
        for tokens in token_lists
    ]
    return [remainder or label for remainder, label in zip(remainders, labels, strict=True)]


def _drop_shared_ends(labels: list[str]) -> list[str]:
    """For labels that differ within a word. A few shared characters stay on each side, as context."""
    context_length = 4
    start = max(0, _count_shared_leading_characters(labels) - context_length)
    reversed_labels = [label[start:][::-1] for label in labels]
    suffix_length = max(0, _count_shared_leading_characters(reversed_labels) - context_length)
    prefix = ELLIPSIS if start else ""
    suffix = ELLIPSIS if suffix_length else ""
    return [f"{prefix}{label[start : len(label) - suffix_length]}{suffix}" for label in labels]


def _count_shared_leading_characters(labels: list[str]) -> int:
    columns = zip(*labels, strict=False)
    return next((index for index, column in enumerate(columns) if len(set(column)) > 1), min(map(len, labels)))


def _elide_middle(label: str) -> str:
    if len(label) <= MAX_LABEL_LENGTH:
        return label
    return f"{label[:ELIDED_PREFIX_LENGTH]}{ELLIPSIS}{label[ELIDED_PREFIX_LENGTH + 1 - MAX_LABEL_LENGTH :]}"
