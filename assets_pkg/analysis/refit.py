"""Refit a factor solution to many perturbations of its Gram."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from assets_pkg._utils.arrays import Array, double_centre, normalize_to_cosines
from assets_pkg._utils.threads import map_in_threads, split_range
from assets_pkg.analysis.congruence import match_factors
from assets_pkg.analysis.cosine_batch import CosineBatch
from assets_pkg.analysis.eigenpairs import compute_leading_eigenpairs
from assets_pkg.analysis.extraction import build_reduced_matrix, extract_principal_axes_batched
from assets_pkg.analysis.maximum_likelihood import build_weighted_matrix, extract_maximum_likelihood_batched
from assets_pkg.analysis.rotation import OBLIMIN, LocalMinima, RotationResult, minimize_criterion
from assets_pkg.analysis.solution import FactorSolution

EXTRA_BASIS_VECTOR_COUNT = 6
BASIS_TOLERANCE = 0.01  # each refit refines the basis
MAX_BATCH_ELEMENTS = 2**20
ROTATION_TOLERANCE = 1e-3
# By extraction: the matrix whose leading eigenvectors it uses, and its batched form.
BATCHED_EXTRACTIONS = {
    "paf": (build_reduced_matrix, extract_principal_axes_batched),
    "ml": (build_weighted_matrix, extract_maximum_likelihood_batched),
}


@dataclass(frozen=True)
class RefitResult:
    """The oblimin factors of m perturbed Grams, with the order and signs of the original solution.

    Attributes:
        patterns: Shape (m, n, k).
        phis: Shape (m, k, k).
    """

    patterns: Array
    phis: Array


def refit_solution(
    solution: FactorSolution,
    gram_matrix: Array,
    refit_count: int,
    build_cosines: Callable[[slice], CosineBatch],
    *,
    min_batch_size: int = 1,
) -> RefitResult:
    """Fit the oblimin factors of perturbed Grams, with the extraction of `solution` and starting from it.

    Args:
        solution: The original solution.
        gram_matrix: The uncentred Gram that `solution` was fitted to, shape (n, n).
        refit_count: The number of perturbed Grams m.
        build_cosines: Maps a slice of `range(refit_count)` to the cosines of those Grams, which it must centre if
            `solution.is_centred`. Several threads call it concurrently.
        min_batch_size: The slice length to use even for large n, if `build_cosines` needs no n × n array per Gram.
    """
    factor_count = solution.factor_count
    original_pattern = solution.oblimin.pattern
    communalities = solution.extraction.communalities
    cosines = normalize_to_cosines(double_centre(gram_matrix) if solution.is_centred else gram_matrix)
    build_matrix, extract_batched = BATCHED_EXTRACTIONS[solution.extraction.method]
    basis_size = min(factor_count + EXTRA_BASIS_VECTOR_COUNT, len(cosines))
    _, basis = compute_leading_eigenpairs(build_matrix(cosines, communalities), basis_size, tolerance=BASIS_TOLERANCE)

    def fit_batch(batch: slice) -> LocalMinima:
        loadings = extract_batched(build_cosines(batch), factor_count, communalities, basis)
        # Start from the rotation that best reproduces the original pattern, so as to reach the same local minimum.
        initial_matrices = np.linalg.pinv(np.linalg.pinv(loadings) @ original_pattern).mT
        return minimize_criterion(
            loadings, initial_matrices, OBLIMIN, kaiser=solution.kaiser, tolerance=ROTATION_TOLERANCE
        )

    batches = split_range(refit_count, max(min_batch_size, MAX_BATCH_ELEMENTS // len(gram_matrix) ** 2))
    rotations = [
        _align_factors(RotationResult(pattern, phi), original_pattern)
        for minima in map_in_threads(fit_batch, batches)
        for pattern, phi in zip(minima.patterns, minima.phis, strict=True)
    ]
    return RefitResult(
        patterns=np.array([rotation.pattern for rotation in rotations]),
        phis=np.array([rotation.phi for rotation in rotations]),
    )


def _align_factors(rotation: RotationResult, reference_pattern: Array) -> RotationResult:
    matching = match_factors(reference_pattern, rotation.pattern)
    return rotation.reorder_factors(matching.second_indices, np.where(matching.congruence < 0, -1, 1))
