"""The row types of training trajectories."""

from typing import NamedTuple

from catalog.rows import register_view


@register_view("trajectories")
class TrajectoryRow(NamedTuple):
    """One checkpoint or final adapter of a run."""

    run: str
    point: int
    checkpoint: str
    step: int | None
    norm: float
    step_length: float | None
    turning_angle: float | None
    cosine_with_final: float | None
    is_final: bool
    is_member: bool
    content_hash: str


@register_view("trajectory_scores")
class TrajectoryScoreRow(NamedTuple):
    """One point's score on one principal component of the zoo."""

    run: str
    checkpoint: str
    component: int
    score: float


@register_view("skipped_checkpoints")
class SkippedCheckpointRow(NamedTuple):
    """A checkpoint that the trajectories leave out."""

    run: str
    checkpoint: str
    reason: str
