"""Which layers and module types separate the labels best."""

from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.topics.metadata import SIGNIFICANCE_LEVEL, TEST_ORDER
from catalog.rows.metadata import MetadataTestRow
from catalog.rows.module_separation import ModuleSeparationRow

LEVEL_NAMES = {"layer": "layer", "module_type": "module type"}


def format_headlines(summary: BuildSummary) -> list[str]:
    """Return at most one line: the best parts for the significant column that explains most."""
    for test in summary.build.read_rows(MetadataTestRow, order_by=TEST_ORDER):
        best_parts = [
            f"{level_name} {rows[0].part} ({rows[0].separation:.2f}; the worst has {rows[-1].separation:z.2f})"
            for level, level_name in LEVEL_NAMES.items()
            if len(rows := _read_ranked_parts(summary, test.column_name, level)) > 1
        ]
        if best_parts and (test.p_value or 1) < SIGNIFICANCE_LEVEL:
            return [f"{test.column_name} is separated best by {' and '.join(best_parts)}. --modules analyses a part."]
    return []


def format_details(summary: BuildSummary) -> list[str]:
    """Return nothing: the report's table has every part."""
    return []


def _read_ranked_parts(summary: BuildSummary, column_name: str, level: str) -> list[ModuleSeparationRow]:
    rows = summary.build.read_rows(
        ModuleSeparationRow, order_by="separation DESC, part", column_name=column_name, level=level
    )
    return [row for row in rows if row.separation is not None]
