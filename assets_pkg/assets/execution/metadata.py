"""The metadata on an asset's page in the Dagster UI. Users' text is never rendered as Markdown."""

import math
from functools import cache
from typing import Any

import dagster as dg
import numpy as np

from catalog.artifacts import Manifest, Scalar
from catalog.journal import JournalEntry
from catalog.schema import read_comments
from catalog.tables import Table, flatten_table

PREVIEW_ROW_COUNT = 10
# The other columns of the previews are described in the catalogue's comments.
PREVIEW_COLUMN_DESCRIPTIONS = {
    "positive": "The adapters with the largest positive loadings.",
    "negative": "The adapters with the largest negative loadings.",
    "best_target": "The labelled factor with the highest congruence.",
    "variance": "The trace of the module's centred Gram.",
    "kaiser_k": "The number of factors by Kaiser's rule, which needs no N.",
    "map_k": "The number of factors by Velicer's minimum average partial, which needs no N.",
}
COLUMN_TYPES = {bool: "bool", int: "int", float: "float", str: "string"}


def build_preview_rows(table: Table) -> list[dict[str, Scalar]]:
    """Return the table's first rows as JSON values, without the columns that are empty in all of them."""
    columns = {}
    for name, array in flatten_table(table).items():
        values = [convert_to_builtin(value) for value in array[:PREVIEW_ROW_COUNT]]
        values = [None if isinstance(value, float) and math.isnan(value) else value for value in values]
        if any(value is not None for value in values):
            columns[name] = values
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def convert_to_builtin[T](value: T | np.generic) -> T:
    """Return a NumPy scalar as a Python one, and any other value unchanged."""
    return value.item() if isinstance(value, np.generic) else value


def build_metadata(manifest: Manifest, entry: JournalEntry) -> dict[str, Any]:
    """Return the metadata of one materialization: the same metrics as in the catalogue, notes and a table."""
    work_counts = {name: 0 if entry.reused else count for name, count in manifest.work_counts.items()}
    values = {"reused": entry.reused, **manifest.metrics, **work_counts, "seconds": entry.seconds}
    metadata: dict[str, Any] = {
        name: _round_for_display(value) for name, value in values.items() if not math.isnan(value)
    }
    absence = [f"Absent, as {manifest.absent_reason}."] if manifest.absent_reason else []
    if notes := [*manifest.notes, *absence]:
        metadata["note"] = dg.MetadataValue.text(" ".join(notes))
    if manifest.preview:
        schema = _infer_schema(manifest.preview, manifest.asset)
        records = [
            dg.TableRecord({name: _round_for_display(value) for name, value in row.items()}) for row in manifest.preview
        ]
        metadata["table"] = dg.MetadataValue.table(records, schema)
        metadata["dagster/column_schema"] = schema
    return metadata


def build_figure_link(asset: str) -> dict[str, Any]:
    """Return definition metadata that links to the asset's Events tab, where `report` attaches its figures."""
    return {"figures": dg.MetadataValue.url(f"/assets/{asset}?view=events")}


def _infer_schema(rows: list[dict[str, Scalar]], asset: str) -> dg.TableSchema:
    columns = []
    for name in rows[0]:
        example = next(row[name] for row in rows if row[name] is not None)
        columns.append(dg.TableColumn(name, COLUMN_TYPES[type(example)], _read_column_descriptions(asset).get(name)))
    return dg.TableSchema(columns)


def _read_column_descriptions(asset: str) -> dict[str, str]:
    comments = _read_cached_comments()
    return {**comments["columns"], **PREVIEW_COLUMN_DESCRIPTIONS, **comments["overrides"].get(asset, {})}


@cache
def _read_cached_comments() -> dict[str, Any]:
    return read_comments()


def _round_for_display(value: Scalar) -> Scalar:
    if not isinstance(value, float):
        return value
    # The UI's GraphQL API cannot carry infinity.
    return float(f"{value:.6g}") if math.isfinite(value) else str(value)
