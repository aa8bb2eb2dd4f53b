"""Maximum likelihood factor extraction (Jöreskog 1967).

Given the uniquenesses Ψ = 1 − communalities, the best loadings are Ψ^½ V (Θ − I)^½, where Θ and V are the leading
eigenpairs of Ψ^-½ R Ψ^-½. So only Ψ is searched. The estimates do not depend on the number of observations.
"""

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.threads import limit_blas_threads
from assets_pkg.analysis.cosine_batch import CosineBatch
from assets_pkg.analysis.eigenpairs import compute_leading_eigenpairs
from assets_pkg.analysis.extraction import (
    MAX_COMMUNALITIES,
    SUBSPACE_TOLERANCE,
    ExtractionResult,
)

MIN_UNIQUENESS = 1 - MAX_COMMUNALITIES["ml"]
GRADIENT_TOLERANCE = 1e-5
MAX_BATCHED_ITERATIONS = 500


def build_weighted_matrix(cosines: Array, communalities: Array) -> Array:
    """Return Ψ^-½ R Ψ^-½ for `cosines` of shape (n, n) and `communalities` of shape (n,)."""
    weights = (1 - communalities) ** -0.5
    return np.asarray(cosines * weights * weights[:, None])


def extract_maximum_likelihood(
    cosines: Array, factor_count: int, smc: Array, *, max_iterations: int = 5000
) -> ExtractionResult:
    """Minimize the negative log-likelihood over log Ψ with L-BFGS-B.

    Args:
        cosines: A non-singular matrix, shape (n, n).
        factor_count: The number of factors to extract.
        smc: The squared multiple correlations, shape (n,), which give the starting point.
        max_iterations: Stop after this many iterations.
    """
    from scipy.optimize import Bounds, minimize

    def fit_loadings(uniquenesses: Array) -> tuple[Array, Array]:
        weighted_matrix = build_weighted_matrix(cosines, 1 - uniquenesses)
        eigenvalues, eigenvectors = compute_leading_eigenpairs(weighted_matrix, factor_count)
        eigenvalues = eigenvalues.clip(min=1)
        return uniquenesses[:, None] ** 0.5 * eigenvectors * (eigenvalues - 1) ** 0.5, eigenvalues

    def evaluate_discrepancy(log_uniquenesses: Array) -> tuple[float, Array]:
        uniquenesses = np.exp(log_uniquenesses)
        loadings, eigenvalues = fit_loadings(uniquenesses)
        value = (log_uniquenesses + 1 / uniquenesses).sum() + (np.log(eigenvalues) - eigenvalues + 1).sum()
        return float(value), ((loadings**2).sum(axis=1) + uniquenesses - 1) / uniquenesses

    lower_bound = np.log(MIN_UNIQUENESS)
    initial_uniquenesses = (1 - factor_count / (2 * len(cosines))) * (1 - smc)
    with limit_blas_threads():
        optimum = minimize(
            evaluate_discrepancy,
            np.log(initial_uniquenesses.clip(min=MIN_UNIQUENESS)),
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(lower_bound, 0),
            options={"maxiter": max_iterations, "ftol": 0, "gtol": GRADIENT_TOLERANCE / 10},
        )
        uniquenesses = np.exp(optimum.x)
        loadings, _ = fit_loadings(uniquenesses)
    # L-BFGS-B reports a failure if rounding ends its last line search, so convergence is read from the gradient.
    projected_gradient = optimum.x - np.clip(optimum.x - optimum.jac, lower_bound, 0)
    return ExtractionResult(
        loadings=loadings,
        communalities=1 - uniquenesses,
        heywood_mask=optimum.x < lower_bound + GRADIENT_TOLERANCE,
        iteration_count=int(optimum.nit),
        has_converged=bool(np.abs(projected_gradient).max() < _get_gradient_tolerance(uniquenesses)),
        method="ml",
    )


def _get_gradient_tolerance(uniquenesses: Array) -> float:
    """The discrepancy has terms of size Σ1/Ψ, and a line search resolves gradients to the root of their rounding."""
    return max(GRADIENT_TOLERANCE, 10 * float(np.finfo(float).eps * (1 / uniquenesses).sum()) ** 0.5)


def extract_maximum_likelihood_batched(
    cosines: CosineBatch, factor_count: int, initial_communalities: Array, initial_basis: Array
) -> Array:
    """Like `extract_principal_axes_batched`, with `initial_basis` near the eigenvectors of the weighted matrices."""
    diagonals = cosines.diagonals
    uniquenesses = 1 - initial_communalities * diagonals
    basis = initial_basis
    for _ in range(MAX_BATCHED_ITERATIONS):
        scales = uniquenesses[..., None] ** 0.5
        image = cosines @ (basis / scales) / scales
        eigenvalues, eigenvectors = np.linalg.eigh(basis.mT @ image)
        eigenvalues = eigenvalues[:, None, -factor_count:].clip(min=1 + 1e-12)
        # Unlike the basis, its image already reflects the change of the weights.
        loadings = scales * (image @ (eigenvectors[..., -factor_count:] * (eigenvalues - 1) ** 0.5 / eigenvalues))
        previous_uniquenesses = uniquenesses
        uniquenesses = (1 - (loadings**2).sum(axis=2)).clip(min=MIN_UNIQUENESS)
        if np.abs(uniquenesses / previous_uniquenesses - 1).max() < SUBSPACE_TOLERANCE:
            break
        basis = np.linalg.qr(image * scales / uniquenesses[..., None] ** 0.5).Q
    return np.asarray(loadings[..., ::-1] * (diagonals > 0)[..., None])
