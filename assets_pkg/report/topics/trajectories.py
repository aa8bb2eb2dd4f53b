"""The findings on training trajectories, and their paths on the map."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg.analysis.trajectories import THINNED_REASON
from assets_pkg.report.build_summary import BuildSummary
from catalog.rows.trajectories import SkippedCheckpointRow, TrajectoryRow, TrajectoryScoreRow

MAX_LISTED_CHECKPOINTS = 3


def format_headlines(summary: BuildSummary) -> list[str]:
    """Return how much the runs turned, and whether checkpoints were left out."""
    rows = summary.build.read_rows(TrajectoryRow)
    if not rows:
        return []
    line = f"Training: {format_count(len(rows), 'point')} in {format_count(len({row.run for row in rows}), 'run')}"
    if skipped_count := len(summary.build.read_rows(SkippedCheckpointRow)):
        line += f", with {format_count(skipped_count, 'checkpoint')} left out"
    if angles := [row.turning_angle for row in rows if row.turning_angle is not None]:
        line += f". The median turn between steps is {median(angles):.0f}° (0° is a straight line)"
    return [f"{line}. See the view `trajectories`."]


def format_details(summary: BuildSummary) -> list[str]:
    """Return the checkpoints that were left out."""
    asset = summary.assets.get("trajectories")
    if asset and asset.absent and summary.metrics["trajectories"].get("skipped_checkpoints"):
        return [f"No trajectories: {asset.absent}."]
    return format_skipped_checkpoints(summary.build.read_rows(SkippedCheckpointRow))


def format_skipped_checkpoints(skipped_checkpoints: Sequence[tuple[str, str, str]]) -> list[str]:
    """Return a line for the thinned and a line for the unusable among the (run, checkpoint, reason) triples."""
    unusable = [f"{name} ({reason})" for _, name, reason in skipped_checkpoints if reason != THINNED_REASON]
    lines = []
    if thinned_count := len(skipped_checkpoints) - len(unusable):
        lines.append(
            f"The trajectories are thinned evenly within runs, leaving {format_count(thinned_count, 'checkpoint')} "
            "unread. Raise `trajectory_checkpoints` to read more."
        )
    if unusable:
        lines.append(
            f"The trajectories leave out {format_count(len(unusable), 'unusable checkpoint')}: "
            f"{format_truncated_list(unusable, MAX_LISTED_CHECKPOINTS)}."
        )
    return lines


def read_paths(summary: BuildSummary, component: int) -> list[list[float]]:
    """Return each run's scores on a principal component, in step order. Without that component, there are none."""
    score_rows = summary.build.read_rows(TrajectoryScoreRow, component=component)
    scores = {(row.run, row.checkpoint): row.score for row in score_rows}
    paths = defaultdict(list)
    for row in summary.build.read_rows(TrajectoryRow) if scores else []:
        paths[row.run].append(scores[row.run, row.checkpoint])
    return list(paths.values())
