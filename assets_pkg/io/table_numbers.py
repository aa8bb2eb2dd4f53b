"""Parse the numbers in a table, with one decimal mark for the whole file."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.errors import InputError
from assets_pkg.io.delimited_text import MISSING_VALUES, Row

# By decimal mark. The other mark, a space or an apostrophe can separate thousands.
THOUSANDS_SEPARATORS = {".": ", '’\u00a0\u202f", ",": ". '’\u00a0\u202f"}
NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+−–]?((\d+|[1-9]\d{{0,2}}([{separators}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+−]?\d+)?"
    )
    for mark, separators in THOUSANDS_SEPARATORS.items()
}
FLOAT_TRANSLATIONS = {
    mark: str.maketrans(f"{mark}−–", ".--", separators) for mark, separators in THOUSANDS_SEPARATORS.items()
}
EMPTY_CELL_MARKS = (".", "-", "–", "—")
UNFORMATTED_REMEDY = "Save the numbers with a decimal point and no thousands separator."


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark."""
    return any(pattern.fullmatch(cell) for pattern in NUMBER_PATTERNS.values())


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty or a marker such as NA or a dash."""
    return cell.casefold() in MISSING_VALUES or cell in EMPTY_CELL_MARKS


def parse_numbers(path: Path, rows: Sequence[Row], column_count: int) -> Array:
    """Return the cells as an array of shape (len(rows), column_count), with NaN for missing and absent cells.

    Raises:
        InputError: A cell is not a number, or the decimal mark is inconsistent or ambiguous.
    """
    decimal_mark = _detect_decimal_mark(path, rows)
    matrix = np.full((len(rows), column_count), np.nan)
    for row_index, row in enumerate(rows):
        matrix[row_index, : len(row.cells)] = _parse_row(path, row, decimal_mark)
    return matrix


def _detect_decimal_mark(path: Path, rows: Sequence[Row]) -> str:
    """Return the mark of the first number that is valid with only one mark, or the point if no cell has a comma."""
    comma_row = next((row for row in rows if "," in "".join(row.cells)), None)
    if comma_row is None:
        _validate_decimal_points(path, rows)
        return "."
    for row in rows:
        for cell in row.cells:
            valid_marks = [mark for mark, pattern in NUMBER_PATTERNS.items() if pattern.fullmatch(cell)]
            if len(valid_marks) == 1:
                return valid_marks[0]
    cell = next(cell for cell in comma_row.cells if "," in cell)
    if not is_number(cell):
        return "."  # `_parse_cell` reports it
    raise InputError(
        f"{path}, line {comma_row.line_number}: {cell!r} is ambiguous, since the comma can be a decimal mark or a "
        f"thousands separator, and no other number in the file determines which. {UNFORMATTED_REMEDY}"
    )


def _validate_decimal_points(path: Path, rows: Sequence[Row]) -> None:
    """Raise for whole numbers whose thousands are separated by points, such as 15.200 beside 800.

    A decimal format that writes the zeros of 15.200 would also write 800.000.
    """
    if not all(NUMBER_PATTERNS[","].fullmatch(cell) or is_missing(cell) for row in rows for cell in row.cells):
        return
    cells = [(row.line_number, cell) for row in rows for cell in row.cells if not is_missing(cell)]
    padded_cells = [(line_number, cell) for line_number, cell in cells if "." in cell and cell.endswith("0")]
    if padded_cells and any("." not in cell and cell != "0" for _, cell in cells):
        line_number, cell = padded_cells[0]
        raise InputError(
            f"{path}, line {line_number}: {cell!r} is ambiguous, since the point can be a decimal mark or a "
            f"thousands separator, and no other number in the file determines which. {UNFORMATTED_REMEDY}"
        )


def _parse_row(path: Path, row: Row, decimal_mark: str) -> list[float]:
    if decimal_mark == ".":
        try:
            return list(map(float, row.cells))
        except ValueError:
            pass  # the row has a missing, formatted or invalid cell, which takes longer to parse
    return [_parse_cell(path, row.line_number, cell, decimal_mark) for cell in row.cells]


def _parse_cell(path: Path, line_number: int, cell: str, decimal_mark: str) -> float:
    if NUMBER_PATTERNS[decimal_mark].fullmatch(cell):
        return float(cell.translate(FLOAT_TRANSLATIONS[decimal_mark]))
    if is_missing(cell):
        return np.nan
    if is_number(cell):
        raise InputError(
            f"{path}, line {line_number}: {cell!r} does not use the decimal mark {decimal_mark!r} of the earlier "
            f"numbers; expected one decimal mark in the file. {UNFORMATTED_REMEDY}"
        )
    raise InputError(f"{path}, line {line_number}: {cell!r} is not a number. Save the cells without formatting.")
