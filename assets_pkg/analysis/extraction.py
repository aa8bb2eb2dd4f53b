"""Squared multiple correlations (SMC) and iterated principal axis factoring."""

from dataclasses import dataclass

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.threads import limit_blas_threads
from assets_pkg.analysis.cosine_batch import CosineBatch
from assets_pkg.analysis.eigenpairs import compute_leading_eigenpairs
from assets_pkg.analysis.methods import Extraction

RIDGE = 0.001
MAX_COMMUNALITY = 0.999
# The cap of maximum likelihood is that of R's factanal.
MAX_COMMUNALITIES = {"paf": MAX_COMMUNALITY, "ml": 0.995}
SUBSPACE_MAX_ITERATIONS = 100
SUBSPACE_TOLERANCE = 1e-4
SUBSPACE_SHIFT = 0.5


@dataclass(frozen=True)
class ExtractionResult:
    """The k unrotated factors of n adapters.

    Attributes:
        loadings: Shape (n, k), with factors in descending order of eigenvalue.
        communalities: Each adapter's sum of squared loadings, capped at `max_communality`, shape (n,).
        heywood_mask: True where the cap applied (a Heywood case), shape (n,).
        iteration_count: The number of iterations that ran.
        has_converged: Whether the communalities reached the tolerance within the iteration limit.
        method: "paf" for principal axis factoring, or "ml" for maximum likelihood.
    """

    loadings: Array
    communalities: Array
    heywood_mask: Array
    iteration_count: int
    has_converged: bool
    method: Extraction = "paf"

    @property
    def max_communality(self) -> float:
        """The cap that `method` puts on a communality."""
        return MAX_COMMUNALITIES[self.method]


def compute_smc(cosines: Array, *, use_ridge: bool) -> Array:
    """Return the squared multiple correlations 1 − 1/diag(R⁻¹), shape (n,).

    Args:
        cosines: The matrix R, shape (n, n).
        use_ridge: Add RIDGE to the diagonal, as a singular R requires. The result is then only an initial value for
            the iteration, and not an estimate of common variance.
    """
    if use_ridge:
        cosines = (cosines + RIDGE * np.eye(len(cosines))) / (1 + RIDGE)
    return np.asarray(1 - 1 / np.diag(np.linalg.inv(cosines)))


def build_reduced_matrix(cosines: Array, communalities: Array) -> Array:
    """Return a copy of the (n, n) matrix `cosines` with `communalities` on its diagonal."""
    reduced_matrix = cosines.copy()
    np.fill_diagonal(reduced_matrix, communalities)
    return reduced_matrix


def compute_max_factor_count(variable_count: int) -> int:
    """Return Ledermann's bound: the largest factor count whose model has non-negative degrees of freedom."""
    return int((2 * variable_count + 1 - (8 * variable_count + 1) ** 0.5) / 2)


def extract_principal_axes(
    cosines: Array,
    factor_count: int,
    initial_communalities: Array,
    *,
    tolerance: float = 1e-7,
    max_iterations: int = 5000,
) -> ExtractionResult:
    """Alternate between the leading eigenvectors of the reduced matrix and the communalities that they imply.

    Args:
        cosines: Shape (n, n).
        factor_count: The number of factors to extract.
        initial_communalities: Shape (n,).
        tolerance: Stop when every communality changes by less than this.
        max_iterations: Stop after this many iterations, with `has_converged=False`.
    """
    import scipy.linalg  # noqa: F401  (`limit_blas_threads` limits only loaded libraries)

    communalities = initial_communalities
    iteration_count = 0
    max_change = np.inf
    # At these sizes, synchronizing BLAS threads costs more than it saves.
    with limit_blas_threads():
        while max_change >= tolerance and iteration_count < max_iterations:
            reduced_matrix = build_reduced_matrix(cosines, communalities)
            eigenvalues, eigenvectors = compute_leading_eigenpairs(reduced_matrix, factor_count)
            loadings = eigenvectors * eigenvalues.clip(min=0) ** 0.5
            uncapped_communalities = (loadings**2).sum(axis=1)
            previous_communalities = communalities
            communalities = uncapped_communalities.clip(max=MAX_COMMUNALITY)
            max_change = np.abs(communalities - previous_communalities).max()
            iteration_count += 1
    return ExtractionResult(
        loadings=loadings,
        communalities=communalities,
        heywood_mask=uncapped_communalities > MAX_COMMUNALITY,
        iteration_count=iteration_count,
        has_converged=bool(max_change < tolerance),
    )


def extract_principal_axes_batched(
    cosines: CosineBatch, factor_count: int, initial_communalities: Array, initial_basis: Array
) -> Array:
    """Extract factors from m similar matrices, with a step of subspace iteration for each eigendecomposition.

    Args:
        cosines: The m matrices.
        factor_count: The number of factors k.
        initial_communalities: Shape (n,).
        initial_basis: Orthonormal columns near the leading eigenvectors of every reduced matrix, shape (n, b). Make b
            a little larger than k, so that a close (k + 1)th factor can replace the kth.

    Returns:
        The loadings, shape (m, n, k).
    """
    diagonals = cosines.diagonals
    communalities = initial_communalities * diagonals
    basis = initial_basis
    for _ in range(SUBSPACE_MAX_ITERATIONS):
        # The reduced matrices times the basis, without forming them.
        image = cosines @ basis + (communalities - diagonals)[..., None] * basis
        eigenvalues, eigenvectors = np.linalg.eigh(basis.mT @ image)
        factor_norms = eigenvalues[:, None, -factor_count:].clip(min=1e-12) ** 0.5
        loadings = basis @ (eigenvectors[..., -factor_count:] * factor_norms)
        previous_communalities = communalities
        communalities = (loadings**2).sum(axis=2).clip(max=MAX_COMMUNALITY)
        if np.abs(communalities - previous_communalities).max() < SUBSPACE_TOLERANCE:
            break
        # The shift prevents convergence to negative eigenvalues of large magnitude.
        basis = np.linalg.qr(image + SUBSPACE_SHIFT * basis).Q
    # An omitted adapter must load exactly 0, or Kaiser normalization would give it full weight.
    return np.asarray(loadings[..., ::-1] * (diagonals > 0)[..., None])
