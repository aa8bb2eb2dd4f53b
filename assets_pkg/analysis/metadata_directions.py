"""The directions that metadata defines: trends, group means and contrasts, as coefficients over the adapters."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.analysis.metadata import AdapterMetadata, MetadataColumn
from assets_pkg.errors import InputError

DIRECTION_KINDS = ("trend", "group", "contrast")
MAX_STORED_GROUPS = 20
# The catalogue has a row for each pair of directions. `find_metadata_coefficients` gives the others on request.
MAX_STORED_DIRECTIONS = 200
MAX_LISTED_NAMES = 20


def collect_metadata_coefficients(metadata: AdapterMetadata) -> dict[str, Array]:
    """Return the unnormalized coefficients, shape (n,), of the directions that a build stores, by name."""
    columns = [
        column for column in metadata.columns if column.is_from_labels and column.name not in metadata.keyed_columns
    ]
    directions = (direction for column in columns for direction in _generate_directions(column))
    return dict(islice(directions, MAX_STORED_DIRECTIONS))


def find_metadata_coefficients(metadata: AdapterMetadata, direction: str) -> Array | None:
    """Return the unnormalized coefficients of a direction over `metadata.names`, shape (n,).

    Args:
        metadata: The adapters to combine.
        direction: `trend/COLUMN`, `group/COLUMN/VALUE` or `contrast/COLUMN/A/B`. Columns and values may contain "/".

    Returns:
        None if `direction` is of another kind.

    Raises:
        InputError: There is no such column or value, or the column does not define the direction.
    """
    kind, _, path = direction.partition("/")
    if kind not in DIRECTION_KINDS:
        return None
    if kind == "trend":
        return _find_trend(metadata, direction, path)
    columns = [column for column in metadata.columns if f"{path}/".startswith(f"{column.name}/")]
    if not columns:
        names = format_truncated_list((column.name for column in metadata.columns), MAX_LISTED_NAMES) or "none"
        raise InputError(f"direction={direction!r} names no metadata column. Use one of these columns: {names}.")
    column = max(columns, key=lambda candidate: len(candidate.name))
    values = path[len(column.name) + 1 :]
    groups = set(column.groups)
    if kind == "group" and values in groups:
        return _compute_group_coefficients(column, values)
    if kind == "contrast":
        splits = [(values[:index], values[index + 1 :]) for index, character in enumerate(values) if character == "/"]
        for first, second in splits:
            if first != second and {first, second} <= groups:
                return _compute_contrast_coefficients(column, first, second)
    expected = "VALUE, with one" if kind == "group" else "A/B, with two different ones"
    raise InputError(
        f"direction={direction!r} is not defined; expected {kind}/{column.name}/{expected} of these values: "
        f"{format_truncated_list(column.groups, MAX_LISTED_NAMES) or 'none'}."
    )


def _find_trend(metadata: AdapterMetadata, direction: str, column_name: str) -> Array:
    numbers_by_name = {
        column.name: column.numbers
        for column in metadata.columns
        if column.numbers is not None and _is_varying(column.numbers)
    }
    if column_name not in numbers_by_name:
        raise InputError(
            f"direction={direction!r} names no numeric column whose values vary. Use one of these columns: "
            f"{format_truncated_list(numbers_by_name, MAX_LISTED_NAMES) or 'none'}. For categories, use "
            "group/COLUMN/VALUE or contrast/COLUMN/A/B."
        )
    return _compute_trend_coefficients(numbers_by_name[column_name])


def _generate_directions(column: MetadataColumn) -> Iterator[tuple[str, Array]]:
    groups = column.groups
    if column.numbers is not None:
        if _is_varying(column.numbers):
            yield f"trend/{column.name}", _compute_trend_coefficients(column.numbers)
    elif 2 <= len(groups) <= MAX_STORED_GROUPS:
        for group in groups:
            yield f"group/{column.name}/{group}", _compute_group_coefficients(column, group)
        if len(groups) == 2:
            first, second = sorted(groups)
            yield f"contrast/{column.name}/{first}/{second}", _compute_contrast_coefficients(column, first, second)


def _is_varying(numbers: Array) -> bool:
    return len(np.unique(numbers[~np.isnan(numbers)])) > 1


def _compute_trend_coefficients(numbers: Array) -> Array:
    """Return the weights of the least-squares slope, which are 0 where the number is missing."""
    deviations = np.nan_to_num(numbers - np.nanmean(numbers))
    norm = np.hypot.reduce(deviations)
    return np.asarray(deviations / norm / norm)


def _compute_group_coefficients(column: MetadataColumn, group: str) -> Array:
    is_member = np.array(column.values) == group
    return np.asarray(is_member / is_member.sum())


def _compute_contrast_coefficients(column: MetadataColumn, first: str, second: str) -> Array:
    return np.asarray(_compute_group_coefficients(column, first) - _compute_group_coefficients(column, second))
