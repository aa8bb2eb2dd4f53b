"""What the adapters' metadata explains, and how many of them are independent."""

from itertools import groupby

import numpy as np

from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg.analysis.metadata import AdapterMetadata, MetadataColumn
from assets_pkg.report.build_summary import BuildSummary
from catalog.rows.metadata import AdapterMetadataRow, MetadataComponentRow, MetadataTestRow, ReplicateRow

SIGNIFICANCE_LEVEL = 0.05
MAX_HEADLINE_LENGTH = 170
MAX_HEADLINE_COLUMNS = 3
MAX_DETAILED_COLUMNS = 5
MIN_TRACKED_R_SQUARED = 0.3
# A column with many groups explains much by chance, so the order is by the excess.
TEST_ORDER = "variance_share - chance_share DESC NULLS LAST, column_name"


def read_metadata(summary: BuildSummary) -> AdapterMetadata:
    """Rebuild the metadata of every adapter, zero or not, from the catalogue. A build without any has no columns."""
    build = summary.build
    reader = build if "adapter_metadata" in summary.assets else build.find_upstream_reader("adapter_metadata") or build
    names = tuple(row.adapter for row in summary.adapters)
    units = dict(reader.read_rows(ReplicateRow))
    columns = []
    for column_name, column_rows in groupby(reader.read_rows(AdapterMetadataRow), lambda row: row.column_name):
        rows_by_name = {row.adapter: row for row in column_rows}
        rows = [rows_by_name[name] for name in names]
        numbers = np.array([row.numeric_value for row in rows], float)
        values = tuple(row.value or "" for row in rows)
        is_quantity = not np.isnan(numbers).all()
        columns.append(MetadataColumn(column_name, values, numbers if is_quantity else None, rows[0].is_from_labels))
    return AdapterMetadata(names, tuple(columns), tuple(units.get(name, name) for name in names))


def format_headlines(summary: BuildSummary) -> list[str]:
    """Return at most one line: the columns that explain most, and the number of independent units."""
    if not summary.has_result("adapter_metadata"):
        return []
    unit_count = summary.metrics["adapter_metadata"]["unit_count"]
    tests = read_completed_tests(summary)
    # The tests leave out all-zero adapters.
    units = format_count(max((test.unit_count for test in tests), default=unit_count), "independent unit")
    if significant_tests := [test for test in tests if (test.p_value or 1) < SIGNIFICANCE_LEVEL]:
        lines = [
            f"Metadata that explains the variance beyond chance, in {units}: "
            f"{format_truncated_list(map(_format_share, significant_tests), count)}. See the view `metadata_tests`."
            for count in range(MAX_HEADLINE_COLUMNS, 0, -1)
        ]
        return [next((line for line in lines if len(line) <= MAX_HEADLINE_LENGTH), lines[-1])]
    if tests:
        names = format_truncated_list((test.column_name for test in tests), MAX_HEADLINE_COLUMNS)
        return [f"No metadata column ({names}) explains the variance beyond chance, in {units}."]
    if unit_count < len(summary.adapters):
        return [f"The adapters are replicates of {units}; the view `replicates` lists them."]
    return []


def format_details(summary: BuildSummary) -> list[str]:
    """Return how the replicates were found, and the statistics of the columns that explain most."""
    lines = []
    unit_count = summary.metrics["adapter_metadata"].get("unit_count")
    if unit_count and unit_count < len(summary.adapters):
        column = summary.build.settings.get("replicate_column")
        rule = f"share a value of {column}" if column else "are copies or differ only in a seed or a checkpoint"
        lines.append(
            f"Adapters that {rule} are replicates, so tests permute and hold out "
            f"{format_count(unit_count, 'whole unit')}. --replicate-column changes that."
        )
    if tests := read_completed_tests(summary):
        lines.append(f"Variance explained by metadata (p is not corrected for {format_count(len(tests), 'test')}):")
        lines += [f"  {_format_test(summary, test)}" for test in tests[:MAX_DETAILED_COLUMNS]]
    if summary.has_result("labels") and not summary.labels:
        lines.append("The labels assign no factor. --label-column names a column to compare with the factors.")
    return lines


def read_completed_tests(summary: BuildSummary) -> list[MetadataTestRow]:
    """Return the tests that have a p-value, by descending variance share in excess of chance."""
    return [test for test in summary.build.read_rows(MetadataTestRow, order_by=TEST_ORDER) if test.p_value is not None]


def _format_share(test: MetadataTestRow) -> str:
    name = f"{test.column_name} with keying" if test.kind == "poles" else test.column_name
    return f"{name} {test.variance_share:.0%}"


def _format_test(summary: BuildSummary, test: MetadataTestRow) -> str:
    text = f"{_format_share(test)} ({test.chance_share:.0%} by chance), p = {test.p_value:.4f}"
    if test.prediction_score is not None and test.kind == "quantity":
        text += f"; held-out R² {test.prediction_score:z.2f}"
    elif test.prediction_score is not None:
        text += f"; held-out accuracy {test.prediction_score:.0%} (baseline {test.baseline_score:.0%})"
    components = summary.build.read_rows(MetadataComponentRow, column_name=test.column_name)
    tracked = [f"PC{row.component}" for row in components if (row.r_squared or 0) >= MIN_TRACKED_R_SQUARED]
    return f"{text}; tracks {format_truncated_list(tracked)}." if tracked else f"{text}."
