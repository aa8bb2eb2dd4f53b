"""Interpret the columns of a labels file as categories or quantities."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.analysis.metadata import MetadataColumn
from assets_pkg.errors import InputError
from assets_pkg.io.delimited_text import Row
from assets_pkg.io.table_numbers import is_missing, is_number, parse_numbers

MIN_DISTINCT_NUMBERS = 8
MAX_STRAY_TEXT_SHARE = 0.15
SEPARATOR_EXPRESSION = r"[\s_\-\u2010-\u2015]"
FULL_WIDTH_TRANSLATION = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # NFKC would also turn 10² into 102
NON_FINITE_PATTERN = re.compile(r"[-+−]?(inf(inity)?|∞)|#(div/0!|value!|num!|ref!|name\?)", re.IGNORECASE)
# Only the last word counts, so that `run_id` is an identifier and `run_time` is not.
IDENTIFIER_HEADING_PATTERN = re.compile(
    r"((?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:(seed|id|idx|index|fold|run|rep|replicate|trial|split|group|cluster|class|label|category)"
    r"[\s_.-]*(no\.?|number|#)?)$"
)


def parse_columns(
    path: Path, cells_by_heading: Mapping[str, Sequence[str]], line_numbers: Sequence[int]
) -> dict[str, MetadataColumn]:
    """Return the columns by heading. One that holds only numbers is a quantity, unless they are identifiers.

    Args:
        path: The file's path, for error messages.
        cells_by_heading: Each column's cells, one per row.
        line_numbers: Each row's line in the file.

    Raises:
        InputError: The decimal mark of a column is inconsistent or ambiguous.
    """
    numeric_cells = {heading: list(map(_clean_number, cells)) for heading, cells in cells_by_heading.items()}
    numeric_cells = {
        heading: _drop_stray_text(path, heading, cells, line_numbers)
        for heading, cells in numeric_cells.items()
        if _is_numeric(cells)
    }
    numbers_by_heading = _parse_numeric_columns(path, numeric_cells, line_numbers)
    return {
        heading: (
            _build_numeric_column(heading, cells, numbers_by_heading[heading])
            if heading in numbers_by_heading
            else _build_text_column(heading, cells)
        )
        for heading, cells in cells_by_heading.items()
    }


def normalize_category(value: str) -> str:
    """Ignore case, separators between words and a final period.

    A single letter keeps its case, since `a` and `A` may be different factors. So may `E-` and `E`, or `1-2` and `12`.
    """
    value = unicodedata.normalize("NFKC", value).removesuffix(".")
    if len(value) == 1:
        return value
    letter = r"[^\W\d_]"
    separators = f"{SEPARATOR_EXPRESSION}+"
    joined = re.sub(rf"(?<={letter}){separators}(?=\w)|(?<=\w){separators}(?={letter})", "", value)
    return re.sub(separators, "-", joined).casefold()


def unify_spellings(cells: Sequence[str], keys: Sequence[object]) -> tuple[str, ...]:
    """Replace each cell by the first one that has the same key, or by "" if its key is None."""
    spellings: dict[object, str] = {None: ""}
    return tuple(spellings.setdefault(key, cell) for cell, key in zip(cells, keys, strict=True))


def _clean_number(cell: str) -> str:
    """Return `cell` without full-width characters and a percent sign, or "" if it is the result of a failed formula."""
    cell = cell.translate(FULL_WIDTH_TRANSLATION)
    return "" if NON_FINITE_PATTERN.fullmatch(cell) else cell.removesuffix("%").rstrip()


def _is_numeric(cells: Sequence[str]) -> bool:
    """Return whether the cells are numbers, apart from a few such as `failed` among many distinct ones."""
    counts = Counter(cell for cell in cells if not is_missing(cell))
    numbers = set(filter(is_number, counts))
    text_count = sum(count for cell, count in counts.items() if cell not in numbers)
    if not text_count:
        return bool(numbers)
    return len(numbers) >= MIN_DISTINCT_NUMBERS and text_count <= MAX_STRAY_TEXT_SHARE * counts.total()


def _drop_stray_text(path: Path, heading: str, cells: Sequence[str], line_numbers: Sequence[int]) -> list[str]:
    """Return the cells of a numeric column with "" for text, and log where that was."""
    text_cells = {cell for cell in set(cells) if not is_missing(cell) and not is_number(cell)}
    if text_cells:
        locations = [
            f"{cell!r} on line {line}" for cell, line in zip(cells, line_numbers, strict=True) if cell in text_cells
        ]
        logging.getLogger("lora_atlas").warning(
            f"{path}: text in the numeric column {heading!r} counts as missing: {format_truncated_list(locations)}."
        )
    return ["" if cell in text_cells else cell for cell in cells]


def _parse_numeric_columns(
    path: Path, cells_by_heading: Mapping[str, Sequence[str]], line_numbers: Sequence[int]
) -> dict[str, Array]:
    def parse_together(headings: Sequence[str]) -> dict[str, Array]:
        rows = [
            Row(line_number, [cells_by_heading[heading][index] for heading in headings])
            for index, line_number in enumerate(line_numbers)
        ]
        return dict(zip(headings, parse_numbers(path, rows, len(headings)).T, strict=True))

    try:
        # A column such as 7,343 is ambiguous alone, but another column can determine the decimal mark.
        return parse_together(list(cells_by_heading))
    except InputError:
        return {heading: parse_together([heading])[heading] for heading in cells_by_heading}


def _build_numeric_column(heading: str, cells: Sequence[str], numbers: Array) -> MetadataColumn:
    is_present = np.isfinite(numbers)
    if IDENTIFIER_HEADING_PATTERN.search(heading) and not (numbers[is_present] % 1).any():
        # The text is the key, since distinct 64-bit identifiers can round to one float.
        keys = [None if is_missing(cell) else re.sub(r"[.,]0{1,2}$", "", cell) for cell in cells]
        return MetadataColumn(heading, unify_spellings(cells, keys))
    values = tuple(cell if has_value else "" for cell, has_value in zip(cells, is_present, strict=True))
    return MetadataColumn(heading, values, np.where(is_present, numbers, np.nan))


def _build_text_column(heading: str, cells: Sequence[str]) -> MetadataColumn:
    keys = {cell: None if is_missing(cell) else normalize_category(cell) for cell in set(cells)}
    if "+" in keys:  # beside a plus sign, a dash is a value
        keys |= dict.fromkeys("-–−", "-")
    return MetadataColumn(heading, unify_spellings(cells, [keys[cell] for cell in cells]))
