"""Read a named square or triangular matrix from a table, as saved by spreadsheets, pandas or R."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg.errors import InputError
from assets_pkg.io.delimited_text import DELIMITERS, Row, parse_rows, read_text
from assets_pkg.io.gram_printouts import describe_printout
from assets_pkg.io.spreadsheet import is_spreadsheet, read_spreadsheet_rows
from assets_pkg.io.table_numbers import is_missing, is_number, parse_numbers

SAMPLED_ROW_COUNT = 30
SAMPLED_COLUMN_COUNT = 100
LAYOUT_REMEDY = "Save the matrix with names in the first row and the first column."


def read_gram_table(path: Path, max_bytes: int) -> tuple[list[str], Array]:
    """Return the n names and the (n, n) matrix in a text file or workbook, with the columns in the order of the rows.

    The names are in the first row, the first column or both. A triangle with its diagonal is mirrored. Titles, empty
    leading columns and footnotes are skipped.

    Raises:
        InputError: The table is absent, unnamed, incomplete or not numeric, or its row and column names differ.
    """
    if is_spreadsheet(path):
        rows = read_spreadsheet_rows(path, max_bytes)
    else:
        rows = parse_rows(path, read_text(path, max_bytes), f"{DELIMITERS} ", _score_numeric_rows)
    try:
        return _parse_table(path, rows)
    except InputError:
        if description := describe_printout(rows):
            raise InputError(f"{path} {description}") from None
        raise


def _score_numeric_rows(rows: Iterator[Row]) -> int:
    """Count the numbers after each row's first cell, less the text between them, which a wrong delimiter produces."""
    score = 0
    for row in islice(rows, SAMPLED_ROW_COUNT):
        flags = [is_number(cell) for cell in row.cells[1:SAMPLED_COLUMN_COUNT] if not is_missing(cell)]
        score += max(flags.count(True) - flags.count(False), 0)
    return score


def _parse_table(path: Path, rows: list[Row]) -> tuple[list[str], Array]:
    rows = _trim_margins(rows)
    if not rows:
        raise InputError(f"{path} contains no table of numbers. {LAYOUT_REMEDY}")
    # The last row ends with a diagonal entry, so it has the full width in a square and in either triangle.
    width = len(rows[-1].cells)
    has_row_names = not _ends_with_square_of_numbers(rows, width)
    size = width - 1 if has_row_names else width
    if size < 2:
        raise InputError(f"{path} is not square: line {rows[-1].line_number} has only 1 value. {LAYOUT_REMEDY}")
    body = rows[-size:]
    row_names = [row.cells[0] for row in body] if has_row_names else []
    header = _find_header(rows[:-size], row_names, size, width)
    _validate_shape(path, header, body, size, width)
    if header is None and all(is_number(name) and not name.isdecimal() for name in row_names):
        raise InputError(
            f"{path} has no names: its first row and its first column are numbers (line {body[0].line_number} starts "
            f"with {body[0].cells[0]!r}). Add the adapter names, as with "
            "pandas.DataFrame(gram, index=names, columns=names).to_csv(path)."
        )
    if header is None and len(rows) > size and len(body[0].cells) < width:
        # Without its diagonal, the first row of a lower triangle is a name alone, which looks like a title.
        raise InputError(
            f"{path}, line {rows[-size - 1].line_number}: the row above the triangle has no values, so the diagonal "
            "appears to be missing. Add the diagonal, which is 1 for correlations, or remove the row if it is a title."
        )
    value_rows = [Row(row.line_number, row.cells[width - size :]) for row in body]
    matrix = _mirror_triangle(parse_numbers(path, value_rows, size))
    _validate_complete(path, value_rows, matrix)
    if header is None:
        return row_names, matrix
    column_names = header.cells[-size:]
    if not has_row_names:
        # `numpy.savetxt` writes its header as a comment.
        return [column_names[0].removeprefix("# "), *column_names[1:]], matrix
    return _align_columns(path, row_names, column_names, matrix)


def _has_values(row: Row) -> bool:
    """Return whether most of the non-empty cells after the first are numbers or markers such as NA."""
    flags = [is_number(cell) or is_missing(cell) for cell in islice(filter(None, row.cells[1:]), SAMPLED_COLUMN_COUNT)]
    return bool(flags) and 2 * sum(flags) >= len(flags)


def _trim_margins(rows: list[Row]) -> list[Row]:
    """Remove the footnotes, and the columns to the left of the table that contain at most a title."""
    rows = rows.copy()
    while rows and not _has_values(rows[-1]):
        rows.pop()
    table_rows = [row for row in rows if len(row.cells) - row.cells.count("") > 1]
    first_column = min(map(_count_leading_empty_cells, table_rows), default=0)
    rows = [Row(row.line_number, row.cells[first_column:]) for row in rows if len(row.cells) > first_column]
    return rows if rows and len(rows[-1].cells) > 1 else []


def _count_leading_empty_cells(row: Row) -> int:
    return next(index for index, cell in enumerate(row.cells) if cell)


def _ends_with_square_of_numbers(rows: Sequence[Row], width: int) -> bool:
    """Return whether the last `width` rows consist of values, with no names among them.

    Names can be numbers too, but then the corner cell above them is text, empty or, as R writes it, absent.
    """
    if len(rows) < width:
        return False
    first_row = rows[-width].cells
    is_corner_absent = len(first_row) == width - 1 > 1
    cells = [*first_row, *(row.cells[0] for row in rows[-width:])]
    return bool(first_row[0]) and not is_corner_absent and all(is_number(cell) or is_missing(cell) for cell in cells)


def _find_header(rows_above: Sequence[Row], row_names: Sequence[str], size: int, width: int) -> Row | None:
    """Return the row directly above the body, unless there is none or it is a title."""
    if not rows_above:
        return None
    row = rows_above[-1]
    is_header = len(row.cells) in (size, width) or _has_values(row) or len(set(row.cells) & set(row_names)) > 1
    return row if is_header else None


def _validate_shape(path: Path, header: Row | None, body: Sequence[Row], size: int, width: int) -> None:
    last_row = f"line {body[-1].line_number} has {format_count(size, 'value')}"
    longest_row = max(body, key=lambda row: len(row.cells))
    if len(longest_row.cells) > width:
        problem = f"line {longest_row.line_number} has {len(longest_row.cells) - width + size} columns, but {last_row}"
    elif len(body) < size or any(len(row.cells) > 1 and not _has_values(row) for row in body):
        problem = f"it has {format_count(sum(map(_has_values, body)), 'row')} of numbers, but {last_row}"
    elif header and len(header.cells) not in (size, width):
        problem = f"line {header.line_number} has {format_count(len(header.cells), 'cell')}, but {last_row}"
    elif header and size < width and _is_surplus_row(header, body):
        problem = f"it has more than {format_count(size, 'row')} of numbers, but {last_row}"
    else:
        return
    raise InputError(
        f"{path} is not square: {problem}. Save the full matrix, or one triangle and the diagonal, with names in the "
        "first row and the first column."
    )


def _is_surplus_row(header: Row, body: Sequence[Row]) -> bool:
    """Return whether `header` is one more row of values, rather than column names that are numbers."""
    column_names = header.cells[-len(body) :]
    has_numeric_row_names = any(is_number(row.cells[0]) for row in body)
    return all(map(is_number, column_names)) and not has_numeric_row_names and not _is_default_index(column_names)


def _mirror_triangle(matrix: Array) -> Array:
    """Fill one side of the diagonal from the other, if all of its entries are missing."""
    is_missing_entry = np.isnan(matrix)
    is_below_diagonal = np.tri(len(matrix), k=-1, dtype=bool)
    for is_in_triangle in (is_below_diagonal.T, is_below_diagonal):
        if is_missing_entry[is_in_triangle].all():
            return np.where(is_in_triangle, matrix.T, matrix)
    return matrix


def _validate_complete(path: Path, value_rows: Sequence[Row], matrix: Array) -> None:
    """Raise for a missing entry, except for a literal NaN, which the check `finite` reports."""
    for row_index, column_index in np.argwhere(np.isnan(matrix)):
        line_number, cells = value_rows[int(row_index)]
        cell = cells[column_index] if column_index < len(cells) else ""
        if cell.casefold().lstrip("+-") != "nan":
            entry = "the diagonal entry" if row_index == column_index else f"value {column_index + 1}"
            raise InputError(
                f"{path}, line {line_number}: {cell!r} is not a number, so {entry} is missing. Save the full matrix, "
                "or one triangle and the diagonal, which is 1 for correlations."
            )


def _align_columns(path: Path, row_names: list[str], column_names: list[str], matrix: Array) -> tuple[list[str], Array]:
    """Return the names, and the matrix with its columns permuted into the order of its rows."""
    if set(row_names) != set(column_names) and _is_default_index(row_names):
        return column_names, matrix
    if set(row_names) != set(column_names) and _is_default_index(column_names):
        return row_names, matrix
    for normalize_name in (str, _normalize_r_name):
        column_indices = {normalize_name(name): index for index, name in enumerate(column_names)}
        if len(column_indices) == len(column_names) and column_indices.keys() == set(map(normalize_name, row_names)):
            return row_names, matrix[:, [column_indices[normalize_name(name)] for name in row_names]]
    unshared_names = set(column_names) ^ set(row_names)
    invalid_names = unshared_names or {name for name in column_names if column_names.count(name) > 1}
    raise InputError(
        f"{path}: the row and column names differ or repeat ({format_truncated_list(sorted(invalid_names))}). "
        "Use the same unique names for both."
    )


def _is_default_index(names: list[str]) -> bool:
    """Return whether the names count up from 0, as in pandas, or from 1, as in R."""
    return any(names == [str(start + index) for index in range(len(names))] for start in (0, 1))


def _normalize_r_name(name: str) -> str:
    """Ignore the changes that R makes to column names, such as `high-strung` to `high.strung` and `1a` to `X1a`."""
    return re.sub(r"^X(?=[\d_.])|[\W_]", "", unicodedata.normalize("NFC", name)).casefold()
