"""Print results to stdout. Users' text cannot act as a terminal escape or a spreadsheet formula."""

import csv
import json
import math
import sys
from collections.abc import Iterable, Sequence

from assets_pkg._utils.escaping import CONTROL_CHARACTER_PATTERN, escape_control_characters, escape_formula


def print_lines(lines: Iterable[str]) -> None:
    """Print `lines` to stdout. A control character within a line, even a newline, is escaped."""
    print("\n".join(map(escape_control_characters, lines)))


def print_rows(columns: Sequence[str], rows: Sequence[Sequence[object]], output_format: str = "table") -> None:
    """Print `rows` as an aligned table, as CSV, or as a JSON list of objects. Piped CSV and JSON are not escaped."""
    if output_format == "json":
        keys = [name if name not in columns[:index] else f"{name}_{index + 1}" for index, name in enumerate(columns)]
        records = [dict(zip(keys, map(_convert_for_json, row), strict=True)) for row in rows]
        text = json.dumps(records, default=str, ensure_ascii=False)
        print(_escape_json(text) if sys.stdout.isatty() else text)
    elif output_format == "csv":
        csv_rows = (map(escape_formula, row) for row in (columns, *rows))
        if sys.stdout.isatty():
            csv_rows = (map(_escape_text, row) for row in csv_rows)
        csv.writer(sys.stdout, lineterminator="\n").writerows(csv_rows)
    else:
        print_lines(_format_table(columns, rows))


def _convert_for_json(value: object) -> object:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _escape_json(text: str) -> str:
    """Use JSON's own escapes, so that the text still parses to the same values."""
    return CONTROL_CHARACTER_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _escape_text(value: object) -> object:
    return escape_control_characters(value) if isinstance(value, str) else value


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else escape_control_characters(str(value))


def _format_table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    padded_columns = []
    for name, *values in zip(map(escape_control_characters, columns), *rows, strict=True):
        cells = [_format_cell(value) for value in values]
        width = max(map(len, (name, *cells)))
        justify = str.ljust if any(isinstance(value, str) for value in values) else str.rjust
        padded_columns.append([justify(cell, width) for cell in (name, "-" * width, *cells)])
    return ["  ".join(line).rstrip() for line in zip(*padded_columns, strict=True)]
