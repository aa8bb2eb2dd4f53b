"""The leading eigenpairs of a symmetric matrix, without a full decomposition if it is large."""

import numpy as np

from assets_pkg._utils.arrays import Array

# The Krylov iteration is faster than LAPACK only for a few eigenpairs of a large matrix.
MIN_KRYLOV_SIZE = 800
MIN_ROWS_PER_EIGENPAIR = 60
MAX_KRYLOV_FRACTION = 0.4
CONVERGENCE_TEST_GROWTH = 1.3


def compute_leading_eigenpairs(matrix: Array, count: int, *, tolerance: float = 1e-11) -> tuple[Array, Array]:
    """Return a symmetric matrix's largest eigenvalues in descending order, (count,), and eigenvectors, (n, count).

    `tolerance` is as in `find_krylov_eigenpairs`, and applies only to a large matrix.
    """
    from scipy.linalg import eigh

    if eigenpairs := find_krylov_eigenpairs(matrix, count, tolerance=tolerance):
        return eigenpairs
    eigenvalues, eigenvectors = eigh(matrix, subset_by_index=[len(matrix) - count, len(matrix) - 1])
    if len(eigenvalues) < count:  # LAPACK's bisection can miss eigenvalues in a cluster of equal ones
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvalues[::-1][:count], eigenvectors[:, ::-1][:, :count]


def find_krylov_eigenpairs(matrix: Array, count: int, *, tolerance: float) -> tuple[Array, Array] | None:
    """Find the leading eigenpairs by block Lanczos iteration, which unlike ARPACK finds every repeated eigenvalue.

    Args:
        matrix: Symmetric, shape (n, n). The iteration runs in its dtype.
        count: The number of eigenpairs.
        tolerance: The limit on each residual ‖Av − λv‖, relative to |λ|. The error of λ is of second order in it.

    Returns:
        As `compute_leading_eigenpairs`, or None if LAPACK is faster or the iteration does not converge.
    """
    n = len(matrix)
    if n < max(MIN_KRYLOV_SIZE, MIN_ROWS_PER_EIGENPAIR * count):
        return None
    max_dimension = int(MAX_KRYLOV_FRACTION * n) // count * count
    # Each row is a vector: an orthonormal basis of the Krylov space, and its product with the matrix.
    basis, images = np.empty((2, max_dimension, n), matrix.dtype)
    block = np.random.default_rng(0).standard_normal((count, n)).astype(matrix.dtype)
    next_test_dimension = 4.0 * count
    for start in range(0, max_dimension, count):
        stop = start + count
        for _ in range(2):  # the second pass removes the rounding error of the first
            block = np.linalg.qr((block - block @ basis[:start].T @ basis[:start]).T).Q.T
        basis[start:stop] = block
        images[start:stop] = block = block @ matrix
        if stop < min(next_test_dimension, max_dimension):
            continue
        next_test_dimension = CONVERGENCE_TEST_GROWTH * stop
        ritz_values, ritz_vectors = np.linalg.eigh(basis[:stop] @ images[:stop].T)
        eigenvalues, coordinates = ritz_values[::-1][:count], ritz_vectors.T[::-1][:count].copy()
        eigenvectors = coordinates @ basis[:stop]
        residuals = np.linalg.norm(coordinates @ images[:stop] - eigenvalues[:, None] * eigenvectors, axis=1)
        if (residuals < tolerance * np.abs(eigenvalues)).all():
            return eigenvalues, eigenvectors.T
    return None
