"""Measure the path of a training run from the inner products of its checkpoints."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.analysis.gram import FLOAT32_PRECISION, Gram
from assets_pkg.analysis.pca import PcaResult

if TYPE_CHECKING:
    import pandas as pd

MAX_SCORED_COMPONENTS = 10
# The least ratios of a squared step length to its worst-case rounding error. An angle is the more sensitive.
MIN_LENGTH_RESOLUTION = 10
MIN_ANGLE_RESOLUTION = 100
THINNED_REASON = "beyond the limit `trajectory_checkpoints`"


class TrajectoryPoint(NamedTuple):
    """One row of the view `trajectories`. A measure that is undefined, or hidden by rounding error, is NaN."""

    run: str
    point: int
    checkpoint: str
    step: int | None
    norm: float
    step_length: float
    turning_angle: float
    cosine_with_final: float
    is_final: bool
    is_member: bool
    content_hash: str


class SkippedCheckpoint(NamedTuple):
    """A checkpoint that is in no trajectory."""

    run: str
    checkpoint: str
    reason: str


@dataclass(frozen=True)
class Trajectories:
    """The p points of the training runs in a zoo.

    Attributes:
        points: By run, and then in step order.
        scores: Each point's coordinates on the zoo's m leading principal components, shape (p, m). Without a PCA, m
            is 0.
        skipped_checkpoints: Those that are unusable, or beyond the limit `trajectory_checkpoints`.
    """

    points: list[TrajectoryPoint]
    scores: Array
    skipped_checkpoints: list[SkippedCheckpoint]

    def to_frame(self) -> pd.DataFrame:
        """Return one row per point, with the columns of the view `trajectories` and then pc1, pc2 and so on."""
        import pandas as pd

        frame = pd.DataFrame(self.points).astype({"step": "Int64"})
        return frame.assign(**{f"pc{number}": scores for number, scores in enumerate(self.scores.T, 1)})


def measure_path(products: Array, is_repeated: Array) -> Array:
    """Measure the path from the zero update through p points.

    Args:
        products: The points' inner products, shape (p, p).
        is_repeated: Whether each point is known to equal the previous one, shape (p,).

    Returns:
        Shape (p, 4): each point's norm, the length of the step to it, the angle in degrees between that step and the
        one before, and its cosine with the last point.
    """
    padded = np.pad((products + products.T) / 2, (1, 0))
    norms = np.diag(padded).clip(min=0) ** 0.5
    step_products = np.diff(np.diff(padded, axis=0), axis=1)
    squared_lengths = np.diag(step_products)
    errors = FLOAT32_PRECISION * (norms[1:] + norms[:-1]) ** 2

    def select_resolved_lengths(resolution: float) -> Array:
        return np.sqrt(np.where(squared_lengths > resolution * errors, squared_lengths, np.nan))

    lengths = np.where(is_repeated | (errors == 0), 0, select_resolved_lengths(MIN_LENGTH_RESOLUTION))
    angle_lengths = select_resolved_lengths(MIN_ANGLE_RESOLUTION)
    step_cosines = np.diag(step_products, 1) / angle_lengths[1:] / angle_lengths[:-1]
    angles = np.append(np.nan, np.degrees(np.arccos(step_cosines.clip(-1, 1))))
    divisors = np.where(norms > 0, norms, np.nan)
    cosines = (padded[1:, -1] / divisors[1:] / divisors[-1]).clip(-1, 1)
    return np.column_stack([norms[1:], lengths, angles, cosines])


def project_onto_components(products: Array, gram: Gram, pca: PcaResult) -> Array:
    """Return the (p, m) scores of p updates, from their (p, n) `products` with the adapters of `gram` and `pca`."""
    scores = pca.scores[:, :MAX_SCORED_COMPONENTS]
    coefficients = scores / pca.eigenvalues[:MAX_SCORED_COMPONENTS]
    # An offset from the nearest adapter has less rounding error than one from the mean.
    nearest_indices = (np.diag(gram.matrix) - 2 * products).argmin(axis=1)
    return np.asarray(scores[nearest_indices] + (products - gram.matrix[nearest_indices]) @ coefficients)


def select_evenly(counts: list[int], limit: int) -> list[list[int]]:
    """Choose at most `limit` checkpoints from runs that have `counts` of them, and return each run's indices.

    The runs get equal shares, as far as they can use them. The indices are evenly spaced between the start of
    training and the adapter that follows the run's checkpoints.
    """
    selections: list[list[int]] = [[] for _ in counts]
    for position, run_index in enumerate(sorted(range(len(counts)), key=counts.__getitem__)):
        count = counts[run_index]
        share = min(count, limit // (len(counts) - position))
        limit -= share
        selections[run_index] = [number * (count + 1) // (share + 1) - 1 for number in range(1, share + 1)]
    return selections
