"""The stored comparisons with other zoos, and what rebuilds removed from them."""

from assets_pkg.report.build_summary import BuildSummary
from catalog.comparisons import REMOVAL_NOTICES, list_dropped_comparisons
from catalog.rows.comparisons import ComparisonRow

REMEDY = "`lora-atlas compare` computes it again."


def format_headlines(summary: BuildSummary) -> list[str]:
    """Return nothing: `compare` prints its own findings."""
    return []


def format_details(summary: BuildSummary) -> list[str]:
    """Return a line for each comparison that a rebuild dropped, whole or in part."""
    lines = [f"{format_dropped_comparison(other)} {REMEDY}" for other in read_dropped_comparisons(summary)]
    for row in summary.build.read_rows(ComparisonRow):
        if notices := list_removal_notices(row):
            lines.append(f"The comparison with {row.other} is incomplete. {' '.join(notices)} {REMEDY}")
    return lines


def read_dropped_comparisons(summary: BuildSummary) -> list[str]:
    """Return the homes that an earlier build was compared with, and this one is not."""
    if "directions" not in summary.assets:
        return []
    return list_dropped_comparisons(summary.build.connection, summary.build.build_id)


def format_dropped_comparison(other: str) -> str:
    """Return the reason that the comparison with the home `other` is missing."""
    return f"The earlier comparison with {other} was dropped, since this zoo's adapters or their cosines have changed."


def list_removal_notices(row: ComparisonRow) -> list[str]:
    """Return the sentences that name the parts of a comparison that a rebuild removed."""
    return [notice for notice in REMOVAL_NOTICES if notice in row.summary]
