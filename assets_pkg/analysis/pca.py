"""Principal component analysis of weight updates, by eigendecomposition of their centred Gram."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from assets_pkg._utils.arrays import Array, get_dominant_signs
from assets_pkg.analysis.centring import CentredGram
from assets_pkg.analysis.gram import estimate_rounding_errors
from assets_pkg.errors import NotApplicableError

if TYPE_CHECKING:
    import pandas as pd

NO_VARIANCE_REASON = "the adapters do not differ by more than rounding error"
MIN_RESOLVED_RATIO = 1e-9  # to the largest eigenvalue or singular value; float64 leaves 7 digits there


@dataclass(frozen=True)
class PcaResult:
    """The m principal components of n weight updates.

    Attributes:
        names: The adapter names, in the order of the rows of `scores`.
        eigenvalues: The eigenvalues of the centred Gram in descending order, shape (m,).
        explained_variance_ratio: Each component's share of the total variance, shape (m,).
        scores: Each centred update's coordinate on each component, shape (n, m).
    """

    names: tuple[str, ...]
    eigenvalues: Array
    explained_variance_ratio: Array
    scores: Array

    @property
    def coefficients(self) -> Array:
        """Shape (n, m). Component k is the unit-norm update Σ_i coefficients[i, k]·ΔW_i."""
        return np.asarray(self.scores / self.eigenvalues)

    def to_frame(self) -> pd.DataFrame:
        """Return a copy of `scores`, indexed by adapter name, with the columns pc1, pc2 and so on."""
        import pandas as pd

        components = [f"pc{number}" for number in range(1, len(self.eigenvalues) + 1)]
        return pd.DataFrame(self.scores, index=list(self.names), columns=components, copy=True)


def compute_pca(centred_gram: CentredGram) -> PcaResult:
    """Return every component above rounding error, signed so that its score of largest magnitude is positive.

    Raises:
        NotApplicableError: If there is none.
    """
    rank = centred_gram.rank
    if not rank:
        raise NotApplicableError(NO_VARIANCE_REASON)
    all_eigenvalues, all_eigenvectors = np.linalg.eigh(centred_gram.matrix)
    eigenvalues = all_eigenvalues[::-1][:rank]
    eigenvectors = all_eigenvectors[:, ::-1][:, :rank]
    rounding_errors = estimate_rounding_errors(eigenvectors.T, centred_gram.norms, centred_gram.rank_threshold)
    resolution = MIN_RESOLVED_RATIO * max(eigenvalues[0], centred_gram.norms.max() ** 2)
    if np.any(eigenvalues <= np.maximum(rounding_errors, resolution)):
        eigenvalues, eigenvectors = _decompose_graded(centred_gram)
    scores = eigenvectors * eigenvalues**0.5
    return PcaResult(
        names=centred_gram.names,
        eigenvalues=eigenvalues,
        explained_variance_ratio=eigenvalues / all_eigenvalues.clip(min=0).sum(),
        scores=scores * get_dominant_signs(scores),
    )


def _decompose_graded(centred_gram: CentredGram) -> tuple[Array, Array]:
    """Return the `rank` leading eigenvalues and eigenvectors, where the errors of large updates exceed small ones.

    The rounding error is removed from the cosines, where it is uniform. Their root, times the norms, gives coordinates
    of the updates, whose SVD keeps the relative accuracy of small singular values (Demmel et al., 1999).
    """
    from scipy.linalg import helmert, qr, svd

    rank = centred_gram.rank
    norms = centred_gram.norms
    cosine_eigenvalues, cosine_eigenvectors = np.linalg.eigh(centred_gram.projected_cosines)
    coordinates = norms[:, None] * cosine_eigenvectors[:, -rank:] * cosine_eigenvalues[-rank:] ** 0.5
    # Subtracting the mean would add the largest update to every row. Each of these orthonormal contrasts compares one
    # update with the mean of the smaller ones instead, and together they span the same space.
    contrasts = helmert(len(norms))[:, norms.argsort().argsort()]
    triangular, pivots = qr((contrasts @ coordinates).T, mode="r", pivoting=True)
    # The faster driver is accurate only relative to the largest singular value.
    driver = "gesdd" if norms.min() > MIN_RESOLVED_RATIO**0.5 * norms.max() else "gesvd"
    left_vectors, singular_values, _ = svd(triangular.T, full_matrices=False, lapack_driver=driver)
    return singular_values**2, contrasts[pivots].T @ left_vectors
