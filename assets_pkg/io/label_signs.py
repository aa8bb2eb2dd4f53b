"""Recognize the keying of a marker, and columns that hold a keying under another heading."""

import re
from collections import defaultdict
from collections.abc import Sequence

from assets_pkg.io.delimited_text import MISSING_VALUES

ONE_EXPRESSION = r"1([.,]0*)?([eE]\+?0+)?"
POSITIVE_KEYING_PATTERN = re.compile(rf"\+|\+?{ONE_EXPRESSION}")
NEGATIVE_KEYING_PATTERN = re.compile(rf"[-−–]({ONE_EXPRESSION})?|\({ONE_EXPRESSION}\)")
POSITIVE_SIGN_PATTERN = re.compile(
    rf"{POSITIVE_KEYING_PATTERN.pattern}|\(\+\)|\+ve|p|f|pos|positive(ly)?|plus|hi|high|forward|normal|direct|regular"
)
NEGATIVE_SIGN_PATTERN = re.compile(
    rf"{NEGATIVE_KEYING_PATTERN.pattern}|\([-−–r]\)|-ve|r|neg|negative(ly)?|minus|lo|low|rev|reversed?|inverted"
)
SIGN_HEADING_PATTERN = re.compile(
    r"(?<![a-z])(key(ed|ing)|signs?|pol(es?|arity)?|directions?|valence|scoring|loadings?)(?![a-z])"
    r"|revers|invert|negat|opposite|^(is.?)?(keys?|flip(ped)?)$"
)
# Headings under which low and high, -1 or a dash describe the training, or are an empty note.
METADATA_HEADING_PATTERN = re.compile(
    r"(?<![a-z])(lr|rate|steps?|epochs?|seed|rank|alpha|size|noise|quality|priority|temperature|notes?|comments?)"
    r"(?![a-z])"
)


def is_sign_column(heading: str, values: Sequence[str], factors: Sequence[str]) -> bool:
    """Return whether a column appears to give the markers' signs.

    Args:
        heading: The column's case-folded heading.
        values: The column's value for each marker.
        factors: The factor of each marker.
    """
    values = ["" if value.casefold() in MISSING_VALUES else value.casefold() for value in values]
    if _has_opposite_signs(values) and not METADATA_HEADING_PATTERN.search(heading):
        return True
    # Flags such as 0 and 1 are also ordinary metadata, so they count only under a heading such as `reversed`.
    return bool(SIGN_HEADING_PATTERN.search(heading)) and _could_encode_signs(values, factors)


def _has_opposite_signs(values: Sequence[str]) -> bool:
    """Return whether most values are signs of both kinds, or only some markers have a value and it is negative."""
    positive_count = sum(1 for value in values if POSITIVE_SIGN_PATTERN.fullmatch(value))
    negative_count = sum(1 for value in values if NEGATIVE_SIGN_PATTERN.fullmatch(value))
    present_count = len(values) - values.count("")
    if positive_count and negative_count:
        return 2 * (positive_count + negative_count) > present_count
    return 0 < negative_count == present_count < len(values)


def _could_encode_signs(values: Sequence[str], factors: Sequence[str]) -> bool:
    """Return whether a value is negative, or the values vary and divide each factor into at most two poles."""
    if any(NEGATIVE_SIGN_PATTERN.match(value) and not value[0].isalpha() for value in values):
        return True
    values_by_factor = defaultdict(set)
    for factor, value in zip(factors, values, strict=True):
        values_by_factor[factor].add(value)
    return len(set(values)) > 1 and all(len(poles) <= 2 for poles in values_by_factor.values())
