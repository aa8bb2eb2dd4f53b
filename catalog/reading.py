"""Read the results of one build."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from duckdb import DuckDBPyConnection as Connection
from numpy.typing import NDArray

from catalog import QueryError
from catalog.rows import VIEW_NAMES
from catalog.rows.builds import BuildRow, MetricRow

# Joining on integer indices avoids fetching two names for each of up to millions of pairs.
INDEXED_ADAPTERS_CTE = """
    WITH indexed_adapters AS (
        SELECT version, adapter, row_number() OVER (ORDER BY adapter) - 1 AS adapter_index
        FROM store.gram_rows JOIN store.build_results USING (version)
        WHERE build_id = ? AND asset = ? AND squared_norm > 0
    )
"""


@dataclass(frozen=True)
class LabelledMatrix:
    """A matrix whose `values` have the shape (len(row_labels), len(column_labels))."""

    row_labels: list[Any]
    column_labels: list[Any]
    values: NDArray[np.float64]

    def select_rows(self, labels: Sequence[Any]) -> NDArray[np.float64]:
        """Return the rows with the given labels, in that order."""
        return self.values[_find_indices(self.row_labels, labels)]

    def select_submatrix(self, labels: Sequence[Any]) -> NDArray[np.float64]:
        """Return the square matrix of the rows and the columns with the given labels, in that order."""
        return self.select_rows(labels)[:, _find_indices(self.column_labels, labels)]


class BuildReader:
    """Reads the `history` views, filtered to one build.

    View names, column names and `order_by` are interpolated into SQL, so they must not come from a user. Filter
    values are bound as parameters.
    """

    def __init__(self, connection: Connection, build_id: int) -> None:
        self.connection = connection
        self.build_id = build_id

    @classmethod
    def open(cls, connection: Connection, build_id: int | None = None) -> Self:
        """Return a reader of the build `build_id`, or by default of the current build.

        Raises:
            QueryError: If there is no such build.
        """
        if build_id is None:
            reader = cls.find_current(connection)
            problem = "No build has succeeded yet"
        else:
            reader = cls._find(connection, "SELECT build_id FROM store.builds WHERE build_id = ?::HUGEINT", [build_id])
            problem = f"There is no build {build_id}"
        if reader is None:
            raise QueryError(f"{problem}. `lora-atlas history` lists the builds.")
        return reader

    @classmethod
    def find_by_run_id(cls, connection: Connection, run_id: str) -> Self | None:
        """Return a reader of the build that the Dagster run `run_id` recorded, if any."""
        return cls._find(connection, "SELECT build_id FROM store.builds WHERE dagster_run_id = ?", [run_id])

    @classmethod
    def find_current(cls, connection: Connection) -> Self | None:
        """Return a reader of the build that the `main` views show, if any."""
        return cls._find(connection, "SELECT build_id FROM store.current_build", [])

    def find_upstream_reader(self, asset: str) -> Self | None:
        """Return a reader of a build that contains the version of `asset` from which this build's results derive.

        A partial build need not contain that version itself. None means that it was pruned, or is not an ancestor.
        """
        query = """
            SELECT b.build_id FROM history.ancestry a JOIN store.build_results b ON b.version = a.upstream_version
            WHERE a.build_id = ? AND a.upstream_asset = ? ORDER BY b.build_id DESC LIMIT 1
        """
        return self._find(self.connection, query, [self.build_id, asset])

    def find_later_failure(self) -> Self | None:
        """Return a reader of the latest build after this one that failed or was interrupted, if any."""
        query = """
            SELECT build_id FROM store.builds WHERE build_id > ? AND status IN ('failed', 'interrupted')
            ORDER BY build_id DESC LIMIT 1
        """
        return self._find(self.connection, query, [self.build_id])

    def has_stale_results(self) -> bool:
        """Return whether a later build superseded an ancestor of a result. This build must be the current one."""
        query = "SELECT 1 FROM main.freshness WHERE stale AND asset NOT IN ('catalog', 'report') LIMIT 1"
        return bool(self.connection.execute(query).fetchall())

    @property
    def settings(self) -> dict[str, Any]:
        """All settings of the build."""
        return dict(json.loads(self.read_build().settings))

    def read_build(self) -> BuildRow:
        """Return the build's row of the view `builds`."""
        return self.read_rows(BuildRow)[0]

    def read_rows[T: NamedTuple](
        self, row_type: type[T], *, order_by: str = "ALL", limit: int | None = None, **filters: object
    ) -> list[T]:
        """Return the rows of the view that `row_type` is registered for.

        Args:
            row_type: A class in `catalog.rows`. Its fields are the selected columns.
            order_by: An SQL ORDER BY list. The default sorts by every field, from left to right.
            limit: The maximum number of rows.
            **filters: The required value of a column, by column name.
        """
        query, parameters = self._build_query(VIEW_NAMES[row_type], ", ".join(row_type._fields), filters)
        query += f" ORDER BY {order_by}"
        if limit is not None:
            query += f" LIMIT {limit:d}"
        return [row_type._make(values) for values in self.connection.execute(query, parameters).fetchall()]

    def read_matrix(
        self, view: str, row_key: str, column_key: str, value_key: str, **filters: object
    ) -> LabelledMatrix:
        """Pivot a view into a matrix with sorted labels. Missing and NULL values are NaN.

        Args:
            view: The name of a view in `history`.
            row_key: The column that holds the row labels.
            column_key: The column that holds the column labels.
            value_key: The column that holds the values.
            **filters: The required value of a column, by column name.
        """
        select_list = f"{row_key} AS row_label, {column_key} AS column_label, {value_key}::DOUBLE AS entry"
        arrays = self.connection.execute(*self._build_query(view, select_list, filters)).fetchnumpy()
        row_labels, row_indices = _factorize_labels(arrays["row_label"].tolist())
        column_labels, column_indices = _factorize_labels(arrays["column_label"].tolist())
        values = np.full((len(row_labels), len(column_labels)), np.nan)
        values[row_indices, column_indices] = np.ma.filled(arrays["entry"], np.nan)
        return LabelledMatrix(row_labels, column_labels, values)

    def read_metric(self) -> str:
        """Return the metric of the build's asset `similarity`, which is "frobenius" if it has none."""
        query = "SELECT metric FROM store.similarities JOIN store.build_results USING (version) WHERE build_id = ?"
        rows = self.connection.execute(query, [self.build_id]).fetchall()
        return str(rows[0][0]) if rows else "frobenius"

    def read_gram(self, asset: str = "gram") -> LabelledMatrix:
        """Return the Gram of the non-zero adapters that `asset` stored, sorted by name. It may be empty."""
        names_query = f"{INDEXED_ADAPTERS_CTE} SELECT adapter FROM indexed_adapters ORDER BY adapter_index"
        names = [name for (name,) in self.connection.execute(names_query, [self.build_id, asset]).fetchall()]
        pairs_query = f"""
            {INDEXED_ADAPTERS_CTE}
            SELECT a.adapter_index AS i, b.adapter_index AS j, inner_product
            FROM store.gram_pairs p
            JOIN indexed_adapters a ON a.version = p.version AND a.adapter = adapter_a
            JOIN indexed_adapters b ON b.version = p.version AND b.adapter = adapter_b
        """
        arrays = self.connection.execute(pairs_query, [self.build_id, asset]).fetchnumpy()
        i, j, inner_products = (np.asarray(arrays[column]) for column in ("i", "j", "inner_product"))
        gram = np.empty((len(names), len(names)))
        gram[i, j] = gram[j, i] = inner_products
        return LabelledMatrix(names, names, gram)

    def read_pattern(self, solution: str) -> LabelledMatrix:
        """Return the oblimin pattern of `solution`: adapters by factor numbers."""
        return self.read_matrix("loadings", "adapter", "factor", "loading", solution=solution, rotation="oblimin")

    def read_metrics(self) -> defaultdict[str, dict[str, float]]:
        """Return the metrics by asset and then by name, without NULL values. An unknown asset has no metrics."""
        metrics: defaultdict[str, dict[str, float]] = defaultdict(dict)
        for row in self.read_rows(MetricRow):
            if row.value is not None:
                metrics[row.asset][row.name] = row.value
        return metrics

    @classmethod
    def _find(cls, connection: Connection, query: str, parameters: list[object]) -> Self | None:
        rows = connection.execute(query, parameters).fetchall()
        return cls(connection, rows[0][0]) if rows else None

    def _build_query(self, view: str, select_list: str, filters: Mapping[str, object]) -> tuple[str, list[object]]:
        filters = {"build_id": self.build_id, **filters}
        conditions = " AND ".join(f"{column} = ?" for column in filters)
        return f"SELECT {select_list} FROM history.{view} WHERE {conditions}", list(filters.values())


def _find_indices(all_labels: Sequence[Any], labels: Sequence[Any]) -> list[int]:
    index_by_label = {label: index for index, label in enumerate(all_labels)}
    return [index_by_label[label] for label in labels]


def _factorize_labels(labels: list[Any]) -> tuple[list[Any], list[int]]:
    """Return the sorted distinct labels, and the index among them of each element of `labels`."""
    distinct_labels = sorted(set(labels))
    return distinct_labels, _find_indices(distinct_labels, labels)
