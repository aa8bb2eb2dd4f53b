"""State a build's findings as sentences: a few headlines, and then the details."""

from collections import defaultdict

from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.topics import (
    comparisons,
    factors,
    metadata,
    module_separation,
    neighbours,
    similarity,
    steering,
    trajectories,
)

TOPICS = (similarity, neighbours, metadata, module_separation, trajectories, factors, steering, comparisons)
MAX_HEADLINES = 10
# These are optional, or intermediate results whose consumers report the same reason.
UNREPORTED_ABSENT_ASSETS = ("factor_names", "input_roots", "module_grams", "trajectories")


def format_headlines(summary: BuildSummary) -> list[str]:
    """Return at most MAX_HEADLINES lines that need no knowledge of factor analysis.

    If every topic has its most, the line on steering is omitted; the details still have it.
    """
    lines = [line for topic in TOPICS for line in topic.format_headlines(summary)]
    if failed_names := [check.name for check in summary.failed_checks]:
        names = format_truncated_list(dict.fromkeys(failed_names))
        failure_line = f"{format_count(len(failed_names), 'check')} failed ({names}); the messages are below."
        return [*lines[: MAX_HEADLINES - 1], failure_line]
    return lines[:MAX_HEADLINES]


def format_details(summary: BuildSummary) -> list[str]:
    """Return one paragraph per further finding, for the assets that the build has."""
    return [line for topic in TOPICS for line in topic.format_details(summary)] + _format_absences(summary)


def _format_absences(summary: BuildSummary) -> list[str]:
    assets_by_reason = defaultdict(list)
    for row in summary.analysis_assets:
        if row.absent and row.asset not in UNREPORTED_ABSENT_ASSETS:
            assets_by_reason[row.absent].append(row.asset)
    return [
        f"Absent ({reason}): {format_truncated_list(assets, max_items=6)}."
        for reason, assets in assets_by_reason.items()
    ]
