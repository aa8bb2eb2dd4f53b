"""Leave-one-out influence of adapters on the oblimin factors."""

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.analysis.congruence import compute_congruence
from assets_pkg.analysis.cosine_batch import CosineBatch
from assets_pkg.analysis.refit import refit_solution
from assets_pkg.analysis.solution import FactorSolution

MAX_CANDIDATE_COUNT = 150
MIN_BATCH_SIZE = 25


def select_influence_candidates(solution: FactorSolution) -> Array:
    """Return the indices of at most MAX_CANDIDATE_COUNT adapters, by descending largest share of a factor.

    A refit costs O(n²), and an adapter with a small share of every factor's squared loadings has little influence.
    """
    squared_loadings = solution.oblimin.pattern**2
    largest_shares = (squared_loadings / squared_loadings.sum(axis=0)).max(axis=1)
    return np.argsort(-largest_shares, kind="stable")[:MAX_CANDIDATE_COUNT]


def compute_influence(solution: FactorSolution, gram_matrix: Array, candidate_indices: Array) -> Array:
    """Return 1 minus each oblimin factor's congruence with itself after one adapter is omitted.

    Args:
        solution: A solution with k factors.
        gram_matrix: The uncentred Gram of the adapters in `solution.names`, shape (n, n).
        candidate_indices: The adapters to omit, one at a time, shape (m,).

    Returns:
        Shape (m, k).
    """
    inclusion_masks = np.arange(len(gram_matrix)) != candidate_indices[:, None]

    def build_cosines(batch: slice) -> CosineBatch:
        return CosineBatch(gram_matrix, inclusion_masks[batch], is_centred=solution.is_centred)

    refits = refit_solution(solution, gram_matrix, len(candidate_indices), build_cosines, min_batch_size=MIN_BATCH_SIZE)
    congruence = compute_congruence(solution.oblimin.pattern * inclusion_masks[..., None], refits.patterns)
    return np.asarray(1 - np.diagonal(congruence, axis1=1, axis2=2)).clip(min=0)
