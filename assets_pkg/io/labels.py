"""Read a labels file, and match its names to adapter names."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from assets_pkg._utils.checks import CheckResult
from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg.analysis.congruence import EVAL_TARGET, Targets
from assets_pkg.analysis.metadata import MetadataColumn
from assets_pkg.errors import InputError
from assets_pkg.io.delimited_text import DELIMITERS, MISSING_VALUES, Row, parse_rows, read_text
from assets_pkg.io.label_columns import SEPARATOR_EXPRESSION, normalize_category, parse_columns, unify_spellings
from assets_pkg.io.label_signs import NEGATIVE_KEYING_PATTERN, POSITIVE_KEYING_PATTERN, is_sign_column
from assets_pkg.io.spreadsheet import is_spreadsheet, read_spreadsheet_rows
from assets_pkg.io.training_runs import get_run_name, strip_final_component

MAX_FILE_BYTES = 20_000_000
MAX_COLUMNS = 200
MAX_LISTED_COLUMNS = 20
# The accepted headings of each column, in order of precedence.
NAME_HEADINGS = ("adapter", "trait", "name")
DEFAULT_LABEL_COLUMN = "factor"
INDEX_HEADING = "#1"  # an unnamed first column, in which R and pandas write row numbers
KEYING_HEADINGS = ("keying", "keyed")
KNOWN_HEADINGS = (*NAME_HEADINGS, DEFAULT_LABEL_COLUMN, *KEYING_HEADINGS)


@dataclass(frozen=True)
class Label:
    """One row of a labels file.

    Attributes:
        name: The adapter's name, as spelled in the file.
        factor: The factor of which the adapter is a marker, or "" if it is unlabelled.
        keying: 1 or -1 for a marker, and 0 otherwise.
    """

    name: str
    factor: str
    keying: int


@dataclass(frozen=True)
class LabelFile:
    """The parsed content of a labels file.

    Attributes:
        path: The file's path, for error messages.
        labels: One label per distinct name, in file order.
        columns: Every column but that of the names, with one value per label.
        keyed_columns: The names of the factor column and the keying column, if some marker is keyed negatively.
    """

    path: str
    labels: tuple[Label, ...]
    columns: tuple[MetadataColumn, ...] = ()
    keyed_columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class MatchedLabels:
    """The result of matching a labels file to a zoo.

    Attributes:
        markers: The labels that have a factor, by adapter name, in sorted order.
        labels_without_adapter: The names in the file that match no adapter.
        adapters_without_label: The adapters that have no row in the file.
        columns: The file's columns, with one value per adapter of the zoo, in its order.
        keyed_columns: As in `LabelFile`.
    """

    markers: dict[str, Label]
    labels_without_adapter: list[str]
    adapters_without_label: list[str]
    columns: tuple[MetadataColumn, ...] = ()
    keyed_columns: tuple[str, ...] = ()

    def build_targets(self, names: Sequence[str]) -> Targets | None:
        """Return the target keys with one row per adapter in `names`, or None if none of them is a marker."""
        markers_by_row = {row: self.markers[name] for row, name in enumerate(names) if name in self.markers}
        factors = tuple(sorted({label.factor for label in markers_by_row.values()}))
        if not factors:
            return None
        keys = np.zeros((len(names), len(factors)))
        for row, label in markers_by_row.items():
            keys[row, factors.index(label.factor)] = label.keying
        return Targets(factors, keys)


class _Record(NamedTuple):
    location: str  # such as "line 3", for error messages
    number: int  # of that line or JSON entry
    fields: dict[str, str]  # by heading; every record of a file has the same headings


def read_labels(path: Path, not_targets: Sequence[str] = (), label_column: str = "") -> LabelFile:
    """Read a labels file.

    Args:
        path: A delimited text file, a workbook or a JSON list of objects, with the column `adapter` (or `trait` or
            `name`) and any others. `keying` (or `keyed`) gives the signs of the factor's markers. Without it, every
            keying is 1, and no other column may hold the markers' signs.
        not_targets: Values of the factor column that mean "unlabelled".
        label_column: The heading of the factor column. By default it is `factor`, if the file has one.

    Raises:
        InputError: The file is unreadable, malformed or ambiguous.
    """
    records = list(_read_records(path))
    if not records:
        return LabelFile(str(path), ())
    headings = list(records[0].fields)
    name_heading = _find_heading(headings, NAME_HEADINGS)
    factor_heading = _find_heading(headings, [label_column.strip().casefold() or DEFAULT_LABEL_COLUMN])
    keying_heading = _find_heading(headings, KEYING_HEADINGS)
    _validate_columns(path, headings, label_column, factor_heading, keying_heading)

    unlabelled_values = {*MISSING_VALUES, *map(_normalize_name, not_targets)}
    factor_spellings: dict[str, str] = {}
    rows: dict[str, tuple[Label, _Record]] = {}
    other_headings = [heading for heading in headings if heading not in (name_heading, factor_heading, keying_heading)]
    for record in records:
        location = f"{path}, {record.location}"
        name = record.fields[name_heading]
        factor = record.fields.get(factor_heading, "")
        if _normalize_name(factor) in unlabelled_values:
            factor = ""
        if not name and not factor:
            continue
        if not name:
            raise InputError(f"{location}: the name is empty. Enter an adapter name, or remove the row.")
        if factor.casefold() == EVAL_TARGET.casefold():
            raise InputError(f"{location}: {EVAL_TARGET} is the name of the built-in target. Rename the factor.")
        keying = _parse_keying(record.fields.get(keying_heading), name, location) if factor else 0
        label = Label(name, factor_spellings.setdefault(normalize_category(factor), factor), keying)
        first_label, first_record = rows.setdefault(name, (label, record))
        if first_label != label:
            raise InputError(f"{location}: {name} has two different labels. Remove one.")
        _validate_same_values(path, name, first_record, record, other_headings)
    if not keying_heading:
        _validate_no_sign_column(path, list(rows.values()), other_headings)

    labels = tuple(label for label, _ in rows.values())
    cells = {heading: [record.fields[heading] for _, record in rows.values()] for heading in headings}
    line_numbers = [record.number for _, record in rows.values()]
    columns = parse_columns(path, {heading: cells[heading] for heading in other_headings}, line_numbers)
    if factor_heading:
        columns[factor_heading] = MetadataColumn(factor_heading, tuple(label.factor for label in labels))
    if keying_heading:
        signs = unify_spellings(cells[keying_heading], [label.keying or None for label in labels])
        columns[keying_heading] = MetadataColumn(keying_heading, signs)
    return LabelFile(
        path=str(path),
        labels=labels,
        columns=tuple(columns[heading] for heading in headings if heading in columns and heading != INDEX_HEADING),
        keyed_columns=(factor_heading, keying_heading) if any(label.keying < 0 for label in labels) else (),
    )


def match_labels(label_file: LabelFile, adapter_names: Sequence[str]) -> MatchedLabels:
    """Match labels to adapters: exactly if possible, and otherwise ignoring case, spaces, hyphens and underscores.

    A checkpoint or a `final` directory without a row of its own takes that of its training run.

    Raises:
        InputError: A label matches several adapters, two different labels match one adapter, or nothing matches.
    """
    adapters_by_normalized_name = defaultdict(list)
    for adapter_name in adapter_names:
        adapters_by_normalized_name[_normalize_name(adapter_name)].append(adapter_name)
    exact_matches = set(adapter_names) & {label.name for label in label_file.labels}
    labels_by_adapter = {label.name: label for label in label_file.labels if label.name in exact_matches}
    index_by_label = {label.name: index for index, label in enumerate(label_file.labels)}

    def list_values(label: Label) -> list[object]:
        values = [column.values[index_by_label[label.name]] for column in label_file.columns]
        return [label.factor, label.keying, *values]

    unmatched_names = []
    for label in label_file.labels:
        if label.name in exact_matches:
            continue
        candidates = adapters_by_normalized_name[_normalize_name(label.name)]
        if len(candidates) > 1:
            raise InputError(
                f"{label_file.path}: the name {label.name} is ambiguous; it matches the adapters "
                f"{format_truncated_list(candidates)}. Use the exact name of one of them."
            )
        if not candidates or candidates[0] in exact_matches:
            unmatched_names.append(label.name)
            continue
        existing = labels_by_adapter.setdefault(candidates[0], label)
        if existing is not label and list_values(existing) != list_values(label):
            raise InputError(
                f"{label_file.path}: {existing.name} and {label.name} both match the adapter {candidates[0]}, "
                "but have different labels. Remove one."
            )
    labels_by_normalized_name = {_normalize_name(label.name): label for label in label_file.labels}
    for name in adapter_names:
        run_name = strip_final_component(get_run_name(name))
        if run_name not in ("", name) and (run_label := labels_by_normalized_name.get(_normalize_name(run_name))):
            labels_by_adapter.setdefault(name, run_label)
    used_names = {label.name for label in labels_by_adapter.values()}
    if not labels_by_adapter:
        label_names = format_truncated_list((label.name for label in label_file.labels), 3) or "none"
        raise InputError(
            f"{label_file.path}: no label matches an adapter. Names in the file: {label_names}. "
            f"Adapter names: {format_truncated_list(adapter_names, 3)}. "
            "Use the adapter names, or disable the labels with --labels ''."
        )
    indices = [
        index_by_label[labels_by_adapter[name].name] if name in labels_by_adapter else -1 for name in adapter_names
    ]
    return MatchedLabels(
        markers={name: label for name, label in sorted(labels_by_adapter.items()) if label.factor},
        labels_without_adapter=sorted(set(unmatched_names) - used_names),
        adapters_without_label=[name for name in adapter_names if name not in labels_by_adapter],
        columns=tuple(column.select(indices) for column in label_file.columns),
        keyed_columns=label_file.keyed_columns,
    )


def check_labels_matched(matched: MatchedLabels) -> CheckResult:
    """Return the result of the check `all_matched`: every label has an adapter, and every adapter has a row."""
    problems = []
    if names := matched.labels_without_adapter:
        problems.append(
            f"Labels without an adapter: {len(names)} ({format_truncated_list(names)}). "
            "Correct these names in the labels file, or remove their rows."
        )
    if names := matched.adapters_without_label:
        hint = ", with an empty factor if it is not a marker" if matched.markers else ""
        problems.append(
            f"Adapters without a row: {len(names)} ({format_truncated_list(names)}). "
            f"Add a row for each to the labels file{hint}."
        )
    if problems:
        return CheckResult("all_matched", False, " ".join(problems))
    return CheckResult(
        "all_matched", True, f"Every label has an adapter, and every adapter has a row ({describe_labels(matched)})."
    )


def describe_labels(matched: MatchedLabels) -> str:
    """Return the number of markers or, if there are none, of columns, as in "36 markers"."""
    if matched.markers:
        return format_count(len(matched.markers), "marker")
    return format_count(len(matched.columns), "metadata column")


def _normalize_name(name: str) -> str:
    return re.sub(SEPARATOR_EXPRESSION, "", unicodedata.normalize("NFKC", name).casefold())


def _parse_keying(value: str | None, name: str, location: str) -> int:
    if value is None or POSITIVE_KEYING_PATTERN.fullmatch(value):
        return 1
    if NEGATIVE_KEYING_PATTERN.fullmatch(value):
        return -1
    raise InputError(f"{location}: the keying of {name} is {value!r}; expected +, -, 1 or -1. Correct the value.")


def _find_heading(headings: Sequence[str], candidates: Sequence[str]) -> str:
    """Return the file's spelling of the first of the case-folded `candidates` that it has, or ""."""
    return next((heading for candidate in candidates for heading in headings if heading.casefold() == candidate), "")


def _validate_columns(
    path: Path, headings: Sequence[str], label_column: str, factor_heading: str, keying_heading: str
) -> None:
    if len(headings) - 1 > MAX_COLUMNS:
        raise InputError(
            f"{path} has {len(headings) - 1:,} columns besides the names; expected at most {MAX_COLUMNS}. "
            "Remove those that you do not need."
        )
    columns_found = f"Columns found: {format_truncated_list(headings, MAX_LISTED_COLUMNS)}."
    if label_column and not factor_heading:
        raise InputError(
            f"{path} has no column named {label_column!r}, which label_column requires. {columns_found} "
            "Name one of them with --label-column, or clear the setting with --label-column ''."
        )
    if keying_heading and not factor_heading:
        raise InputError(
            f"{path} has the column {keying_heading} but no column named factor, so its signs belong to no factor. "
            f"{columns_found} Name the factor column with --label-column, or rename it to factor."
        )


def _validate_same_values(path: Path, name: str, first: _Record, second: _Record, headings: Sequence[str]) -> None:
    if first is second:
        return
    for heading in headings:
        if normalize_category(first.fields[heading]) != normalize_category(second.fields[heading]):
            raise InputError(
                f"{path}, {second.location}: the {heading} of {name} is {second.fields[heading]!r}, but "
                f"{first.fields[heading]!r} in {first.location}; expected one row per adapter. Remove one."
            )


def _validate_no_sign_column(path: Path, rows: Sequence[tuple[Label, _Record]], headings: Sequence[str]) -> None:
    """Raise if the signs appear to be under another heading, since every marker would be read as positive.

    Such a column is not used as the keying: a valence, for example, need not be the direction of the factor.
    """
    factors = [label.factor for label, _ in rows if label.factor]
    for heading in headings:
        values = [record.fields[heading] for label, record in rows if label.factor]
        if heading.casefold() not in KNOWN_HEADINGS and is_sign_column(heading.casefold(), values, factors):
            raise InputError(
                f"{path} has no column named keying, but the column {heading!r} appears to hold signs "
                f"({format_truncated_list(map(repr, dict.fromkeys(values)), 4)}). If it does, rename it to keying, "
                "with the values + and -. Otherwise add a keying column with + for every marker."
            )


def _read_records(path: Path) -> Iterator[_Record]:
    if is_spreadsheet(path):
        return _parse_table_records(path, read_spreadsheet_rows(path, MAX_FILE_BYTES))
    text = read_text(path, MAX_FILE_BYTES)
    if path.suffix.lower() == ".json" or text.lstrip().startswith(("[", "{")):
        return _parse_json_records(path, text)
    return _parse_table_records(path, parse_rows(path, text, DELIMITERS, _score_header_rows))


def _score_header(row: Row) -> int:
    """Return 2 if `row` has a heading for the names, plus 1 if it has the default one for the factors."""
    cells = {cell.casefold() for cell in row.cells}
    return 2 * (not cells.isdisjoint(NAME_HEADINGS)) + (DEFAULT_LABEL_COLUMN in cells)


def _score_header_rows(rows: Iterator[Row]) -> int:
    return max(map(_score_header, rows), default=0)


def _parse_table_records(path: Path, rows: list[Row]) -> Iterator[_Record]:
    header_index = _find_header_index(path, rows)
    spellings = rows[header_index].cells
    headings = [cell.casefold() for cell in spellings]
    _validate_headings(path, headings)
    counts = Counter(headings)
    field_names = [
        spelling if spelling and counts[spelling.casefold()] == 1 else f"{spelling} #{number}".lstrip()
        for number, spelling in enumerate(spellings, 1)
    ]
    for line_number, cells in rows[header_index + 1 :]:
        if len(cells) > len(headings):
            raise InputError(
                f"{path}, line {line_number}: found {len(cells)} cells; expected at most {len(headings)}, one per "
                "heading. Quote any cell that contains the delimiter."
            )
        is_repeated_header = [cell.casefold() for cell in cells] == headings
        if not is_repeated_header:
            padded_cells = cells + [""] * (len(headings) - len(cells))
            yield _Record(f"line {line_number}", line_number, dict(zip(field_names, padded_cells, strict=True)))


def _find_header_index(path: Path, rows: Sequence[Row]) -> int:
    """Return the index of the row that is most like a header."""
    if not rows:
        raise InputError(f"{path} is empty. Add a header row with the column adapter, and a row per adapter.")

    def rank_row(index: int) -> tuple[int, int]:
        # A title above the header has fewer cells, even if it contains a word such as "Name".
        score, cell_count = _score_header(rows[index]), len(rows[index].cells)
        return score, cell_count if score else min(cell_count, 2)

    index = max(range(len(rows)), key=rank_row)
    line_number, cells = rows[index]
    if not _find_heading(cells, NAME_HEADINGS):
        raise InputError(
            f"{path} has no column named adapter (or trait, or name). Columns found on line {line_number}: "
            f"{format_truncated_list(filter(None, cells), MAX_LISTED_COLUMNS)}. "
            "Rename the column of adapter names or, if the file has no header row, add one."
        )
    return index


def _validate_headings(path: Path, headings: list[str]) -> None:
    for heading in KNOWN_HEADINGS:
        if headings.count(heading) > 1:
            raise InputError(f"{path} has {headings.count(heading)} columns named {heading}. Keep one.")


def _parse_json_records(path: Path, text: str) -> Iterator[_Record]:
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Correct the syntax.") from None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f'{path} must be a list of objects like {{"trait": "Kind", "factor": "A", "keyed": "+"}}.')
    spellings: dict[str, str] = {}
    for entry in entries:
        for key in entry:
            spellings.setdefault(key.strip().casefold(), key.strip())
    if not _find_heading(list(spellings), NAME_HEADINGS):
        raise InputError(
            f"{path} has no key named adapter (or trait, or name) in its objects. Keys found: "
            f"{format_truncated_list(spellings.values(), MAX_LISTED_COLUMNS) or 'none'}. Rename a key, or add one."
        )
    synonyms = {_find_heading(list(spellings), headings): headings for headings in (NAME_HEADINGS, KEYING_HEADINGS)}
    for entry_number, entry in enumerate(entries, 1):
        values = {key.strip().casefold(): "" if value is None else str(value).strip() for key, value in entry.items()}
        # An absent key is an empty value, unless the entry has a synonym, such as `keyed` for `keying`.
        fields = {
            spelling: next((values[key] for key in synonyms.get(heading, [heading]) if key in values), "")
            for heading, spelling in spellings.items()
            if heading
        }
        yield _Record(f"entry {entry_number}", entry_number, fields)
