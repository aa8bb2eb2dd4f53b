"""Group adapters into independent units. The seeds, checkpoints and copies of one configuration are replicates."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from assets_pkg._utils.arrays import Array, normalize_to_cosines
from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.analysis.metadata import AdapterMetadata, MetadataColumn
from assets_pkg.errors import InputError
from assets_pkg.io.labels import MAX_LISTED_COLUMNS, NAME_HEADINGS, MatchedLabels
from assets_pkg.io.training_runs import get_run_name, strip_final_component

SEPARATORS = "-_/., "
SEED_MARKER_PATTERN = re.compile(rf"((^|[{SEPARATORS}])(?i:seed[-_= ]?|s)|(?<=[a-z])Seed)\d+(?=$|[{SEPARATORS}])")
MIN_REPLICATE_COSINE = 1 - 1e-4  # which a copy keeps when it is rescaled or recast to 16 bits


def build_adapter_metadata(
    names: Sequence[str], labels: MatchedLabels | None, replicate_column: str, gram_matrix: Array | None = None
) -> AdapterMetadata:
    """Return the columns of `labels`, which were matched to `names`, and each adapter's unit.

    Args:
        names: The adapter names.
        labels: The labels, if there are any.
        replicate_column: The column whose value replicates share, or "" to find them by name and by `gram_matrix`.
        gram_matrix: The adapters' inner products or cosines, shape (n, n), which show the copies.

    Raises:
        InputError: There is no column called `replicate_column`.
    """
    columns = labels.columns if labels else ()
    units = _read_units(names, columns, replicate_column) if replicate_column else find_units_by_name(names)
    if gram_matrix is not None and not replicate_column:
        units = _merge_copies(units, gram_matrix)
    return AdapterMetadata(tuple(names), columns, units, labels.keyed_columns if labels else ())


def find_units_by_name(names: Sequence[str]) -> tuple[str, ...]:
    """Return each name without its seed and checkpoint markers, or unchanged if no other name shares the rest."""
    checkpointed_stems = {_strip_seed(get_run_name(name)) for name in names if get_run_name(name) != name}
    stems = [
        stem
        if (stem := _strip_seed(strip_final_component(name))) in checkpointed_stems
        else _strip_seed(get_run_name(name))
        for name in names
    ]
    counts = Counter(stems)
    # A name that is only a marker, such as s1 or checkpoint-500, does not say what it is a replicate of.
    return tuple(stem if stem and counts[stem] > 1 else name for name, stem in zip(names, stems, strict=True))


def _strip_seed(name: str) -> str:
    return SEED_MARKER_PATTERN.sub("", name).lstrip(SEPARATORS) or name


def _merge_copies(units: tuple[str, ...], gram_matrix: Array) -> tuple[str, ...]:
    """Join each adapter's unit to that of the first adapter that it is a copy of."""
    is_copy = normalize_to_cosines(gram_matrix) > MIN_REPLICATE_COSINE
    merged_units = np.array(units, object)
    for index in np.flatnonzero(is_copy.sum(axis=1) > 1):
        merged_units[merged_units == merged_units[index]] = merged_units[is_copy[index].argmax()]
    return tuple(merged_units)


def _read_units(names: Sequence[str], columns: Sequence[MetadataColumn], replicate_column: str) -> tuple[str, ...]:
    heading = replicate_column.strip().casefold()
    for column in columns:
        if column.name.casefold() == heading:
            return tuple(value or name for name, value in zip(names, column.values, strict=True))
    if heading in NAME_HEADINGS:
        return tuple(names)
    headings = format_truncated_list((column.name for column in columns), MAX_LISTED_COLUMNS) or "none"
    raise InputError(
        f"replicate_column={replicate_column!r} is not a column of the labels. Columns found: {headings}. Name a "
        "column of the --labels file, or find replicates by name with --replicate-column ''."
    )
