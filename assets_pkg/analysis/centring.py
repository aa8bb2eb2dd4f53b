"""Subtract the mean update from a Gram."""

from dataclasses import dataclass

import numpy as np

from assets_pkg._utils.arrays import Array, double_centre, normalize_to_cosines
from assets_pkg.analysis.gram import Gram, estimate_rounding_errors
from assets_pkg.metrics import Metric


@dataclass(frozen=True)
class CentredGram:
    """The Gram of n updates minus their mean, and statistics of that mean.

    Attributes:
        names: The names of the adapters with a non-zero update.
        matrix: The centred inner products, shape (n, n).
        norms: The norms of the uncentred updates, shape (n,).
        projected_cosines: The uncentred cosines, projected onto the combinations of updates whose coefficients sum to
            zero, shape (n, n). Unlike that of `matrix`, its rounding error is equal in all directions.
        rank_threshold: The eigenvalue of `projected_cosines` below which a component may be rounding error.
        rank: The number of components above rounding error.
        mean_norm: The norm of the mean update, or 0 if that is within rounding error of zero.
        mean_share: The share of the adapters' total squared norm that the mean accounts for.
        cosines_with_mean: Each update's cosine with the mean, shape (n,). All NaN if `mean_norm` is 0.
        metric: The inner product.
    """

    names: tuple[str, ...]
    matrix: Array
    norms: Array
    projected_cosines: Array
    rank_threshold: float
    rank: int
    mean_norm: float
    mean_share: float
    cosines_with_mean: Array
    metric: Metric

    @property
    def diagonal_errors(self) -> Array:
        """The rounding error of each centred update's squared norm, shape (n,)."""
        adapter_count = len(self.names)
        centring_matrix = np.eye(adapter_count) - 1 / adapter_count
        # `rank_threshold` is for the worst of all combinations, whose error is √n times that of a given one.
        return estimate_rounding_errors(centring_matrix, self.norms, self.rank_threshold / adapter_count**0.5)


def centre_gram(gram: Gram) -> CentredGram:
    """Double-centre the Gram of the adapters with a non-zero update.

    Raises:
        NotApplicableError: If fewer than two adapters have a non-zero update.
    """
    gram = gram.drop_zero_adapters()
    adapter_count = len(gram.names)
    products_with_mean = gram.matrix.mean(axis=1)
    squared_mean_norm = float(products_with_mean.mean())
    mean_coefficients = np.full(adapter_count, 1 / adapter_count)
    if squared_mean_norm > estimate_rounding_errors(mean_coefficients, gram.norms, gram.rank_threshold):
        mean_norm = squared_mean_norm**0.5
        cosines_with_mean = products_with_mean / (gram.norms * mean_norm)
    else:
        # The mean of an already centred Gram is rounding error, and has no direction.
        mean_norm = 0.0
        cosines_with_mean = np.full(adapter_count, np.nan)
    projected_cosines = _project_cosines(gram)
    return CentredGram(
        names=gram.names,
        matrix=double_centre(gram.matrix),
        norms=gram.norms,
        projected_cosines=projected_cosines,
        rank_threshold=gram.rank_threshold,
        rank=int((np.linalg.eigvalsh(projected_cosines) > gram.rank_threshold).sum()),
        mean_norm=mean_norm,
        mean_share=mean_norm**2 / float(np.mean(gram.norms**2)),
        cosines_with_mean=cosines_with_mean,
        metric=gram.metric,
    )


def _project_cosines(gram: Gram) -> Array:
    """Return PCP, for the cosines C and the projection P that removes the direction of the reciprocal norms.

    With x = c·norms, cᵀGc equals xᵀCx, and Σc = 0 means that x is orthogonal to that direction.
    """
    normal = gram.norms.min() / gram.norms
    normal /= np.linalg.norm(normal)
    projected = normalize_to_cosines(gram.matrix)
    projected -= np.outer(projected @ normal, normal)
    projected -= np.outer(normal, normal @ projected)
    return projected
