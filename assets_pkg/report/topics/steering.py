"""The findings of `lora-atlas steer`."""

from collections.abc import Sequence
from itertools import groupby

from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg.report.build_summary import BuildSummary
from catalog.rows.steering import SteeringRow

MAX_LISTED_DIRECTIONS = 3


def format_headlines(summary: BuildSummary) -> list[str]:
    """Return the steered directions, and how many of their doses are degenerate."""
    rows = [row for row in summary.build.read_rows(SteeringRow) if row.dose and not row.is_control]
    if not rows:
        return []
    directions = format_truncated_list(dict.fromkeys(row.direction for row in rows), MAX_LISTED_DIRECTIONS)
    degenerate_count = sum(row.is_degenerate for row in rows)
    return [
        f"Steered along {directions}: most responses loop at {degenerate_count} of {format_count(len(rows), 'dose')}. "
        "See the view `steering`."
    ]


def format_details(summary: BuildSummary) -> list[str]:
    """Return one line per steered direction."""
    rows_by_direction = groupby(summary.build.read_rows(SteeringRow), key=lambda row: row.direction)
    return [format_degeneracy(list(rows)) for _, rows in rows_by_direction]


def format_degeneracy(rows: Sequence[SteeringRow]) -> str:
    """Return the range of one direction's doses, and those at which over half of the responses loop."""
    own_rows = [row for row in rows if not row.is_control]
    line = (
        f"{own_rows[0].direction} was steered from strength {own_rows[0].strength:.3g} to {own_rows[-1].strength:.3g}, "
        f"at up to {max(row.kl_per_token for row in own_rows):.3g} nats per token."
    )
    strengths = [f"{row.strength:.3g}" for row in own_rows if row.is_degenerate]
    if not strengths:
        return f"{line} None of its doses is degenerate."
    return f"{line} Over half of the responses loop at strength {format_truncated_list(strengths)}."
