"""Read text files, and delimited text in the dialects that spreadsheets, pandas and R write."""

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from assets_pkg.errors import InputError

DELIMITERS = ",;\t|"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
MISSING_VALUES = ("", "na", "n/a", "#n/a", "nan", "null")  # as R, pandas and spreadsheets write an empty cell


class Row(NamedTuple):
    """A row's line number in the file, counted from 1, and its cells without surrounding whitespace."""

    line_number: int
    cells: list[str]


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Return the content of a file.

    Raises:
        InputError: The file is unreadable or larger than `max_bytes`.
    """
    try:
        file_size = path.stat().st_size
        if file_size > max_bytes:
            raise InputError(f"{path} has {file_size:,} bytes, and the limit is {max_bytes:,}. Check the path.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None


def read_text(path: Path, max_bytes: int) -> str:
    """Return the content of a UTF-8, UTF-16 or Windows-1252 file, with line feeds and without a byte order mark.

    Raises:
        InputError: The file is unreadable, larger than `max_bytes`, or not text in one of those encodings.
    """
    from charset_normalizer import from_bytes

    # The library's ranking is made for prose, and puts Windows-1252 above UTF-8 for some valid UTF-8 tables. Without a
    # threshold it returns the encodings that can decode the file, and the order of `ENCODINGS` decides among them.
    matches = from_bytes(
        read_bytes(path, max_bytes), threshold=math.inf, cp_isolation=ENCODINGS, preemptive_behaviour=False
    )
    match = min(matches, key=lambda candidate: ENCODINGS.index(candidate.encoding), default=None)
    if match is None or "\0" in str(match):
        raise InputError(
            f"{path} is not text in UTF-8, Windows-1252 or UTF-16 with a byte order mark. Save it as UTF-8."
        )
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def build_rows(numbered_cells: Iterable[tuple[int, list[str]]]) -> Iterator[Row]:
    """Yield the non-blank rows among pairs of a line number and cells, without trailing empty cells."""
    for line_number, raw_cells in numbered_cells:
        cells = [cell.strip() for cell in raw_cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(line_number, cells)


def parse_rows(path: Path, text: str, delimiters: str, score_rows: Callable[[Iterator[Row]], int]) -> list[Row]:
    """Return the non-blank rows of `text`, without trailing empty cells.

    Args:
        path: The file's path, for error messages.
        text: The file's content.
        delimiters: The candidate delimiters, in order of precedence.
        score_rows: Rates the rows that a candidate yields. The candidate with the highest score is used.

    Raises:
        InputError: A quote is not closed.
    """
    lines = [f"{line}\n" for line in text.split("\n")]
    delimiter = max(delimiters, key=lambda candidate: score_rows(build_rows(_split_lines(lines, candidate))))
    return list(build_rows(_split_records(path, lines, delimiter)))


def _split_lines(lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Split each line on its own, so that neither a wrong delimiter nor an unclosed quote affects later lines."""
    for line_number, line in enumerate(lines, 1):
        with suppress(csv.Error):
            yield line_number, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _split_records(path: Path, lines: Sequence[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each record. A quoted cell can span several lines."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    start_index = 0
    try:
        for cells in reader:
            record_lines = lines[start_index : reader.line_num]
            if '"' in lines[start_index] and "\n" in "".join(cells):
                _validate_multiline_record(record_lines, delimiter, len(cells))
            yield start_index + 1, cells
            start_index = reader.line_num
    except csv.Error as error:
        raise InputError(
            f'{path}, line {start_index + 1}: {error}. Check for an unclosed quote ("), and close or remove it.'
        ) from None


def _validate_multiline_record(lines: Sequence[str], delimiter: str, cell_count: int) -> None:
    """Raise `csv.Error` if a record spans several lines because of an unclosed quote.

    Only these records are parsed strictly, since strict parsing also rejects a harmless cell such as `"Big" Five`.
    """
    unpadded_lines = [re.sub(rf'" +(?=[{re.escape(delimiter)}\n])', '"', line) for line in lines]
    list(csv.reader(unpadded_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    # A second stray quote closes the first, which is valid CSV. Punctuation in prose is followed by whitespace.
    delimiter_pattern = re.compile(rf"{re.escape(delimiter)}(?!\s)")
    row_count = sum(len(delimiter_pattern.findall(line)) >= max(cell_count - 1, 1) for line in lines)
    if row_count > 1:
        raise csv.Error(f"a quoted cell spans {row_count} lines that each have the cells of a complete row")
