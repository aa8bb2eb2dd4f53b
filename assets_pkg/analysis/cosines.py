"""The centred and uncentred cosine matrices, which are the input of factor analysis."""

from __future__ import annotations  # for Python 3.12, which evaluates annotations eagerly

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from assets_pkg._utils.arrays import Array, normalize_to_cosines
from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.analysis.centring import CentredGram
from assets_pkg.analysis.gram import Gram, build_square_frame
from assets_pkg.errors import NotApplicableError
from assets_pkg.metrics import Metric

if TYPE_CHECKING:
    import pandas as pd

MIN_UNCLIPPED_EIGENVALUE = -1e-9
FLOAT64_PRECISION = 1e-15


@dataclass(frozen=True)
class CosineMatrix:
    """The pairwise cosines of n weight updates.

    Attributes:
        names: The names of the adapters with a non-zero update, in the order of the rows and columns.
        matrix: The cosines, shape (n, n): positive semidefinite, with a unit diagonal.
        norms: The norm that each update was divided by, after any centring, shape (n,).
        eigenvalues: The eigenvalues of `matrix` in descending order, shape (n,).
        rank: The number of eigenvalues above rounding error. At most n − 1 if `is_centred`.
        is_centred: Whether the mean update was subtracted first.
        metric: The inner product.
    """

    names: tuple[str, ...]
    matrix: Array
    norms: Array
    eigenvalues: Array
    rank: int
    is_centred: bool
    metric: Metric = "frobenius"

    @property
    def kind(self) -> str:
        """The name of the matrix in tables and solution names: `centred` or `uncentred`."""
        return get_matrix_kind(is_centred=self.is_centred)

    @property
    def is_singular(self) -> bool:
        """Whether the matrix has no inverse, so that its squared multiple correlations need a ridge."""
        return self.rank < len(self.names)

    def to_frame(self) -> pd.DataFrame:
        """Return a copy of `matrix` with the adapter names as index and columns."""
        return build_square_frame(self.names, self.matrix)


def get_matrix_kind(*, is_centred: bool) -> str:
    """Return "centred" or "uncentred"."""
    return "centred" if is_centred else "uncentred"


def compute_uncentred_cosines(gram: Gram) -> CosineMatrix:
    """Return the cosines of the adapters with a non-zero update.

    Raises:
        NotApplicableError: If fewer than two adapters have a non-zero update.
    """
    gram = gram.drop_zero_adapters()
    return _build_cosine_matrix(gram, gram.rank_threshold, len(gram.names), is_centred=False)


def compute_centred_cosines(centred_gram: CentredGram) -> CosineMatrix:
    """Return the cosines of the updates minus their mean.

    Raises:
        NotApplicableError: If an update equals the mean to within rounding error.
    """
    equals_mean = np.diag(centred_gram.matrix) <= centred_gram.diagonal_errors
    if equals_mean.any():
        names = format_truncated_list(np.array(centred_gram.names)[equals_mean])
        raise NotApplicableError(
            f"the centred cosines of {names} are undefined: the update equals the mean adapter to within rounding error"
        )
    # Normalizing preserves the rank, unless a dominant mean leaves eigenvalues that float64 cannot resolve.
    float64_threshold = len(centred_gram.names) * FLOAT64_PRECISION
    return _build_cosine_matrix(centred_gram, float64_threshold, centred_gram.rank, is_centred=True)


def _build_cosine_matrix(
    gram: Gram | CentredGram, rank_threshold: float, max_rank: int, *, is_centred: bool
) -> CosineMatrix:
    matrix = normalize_to_cosines(gram.matrix)
    eigenvalues = np.linalg.eigvalsh(matrix)
    if eigenvalues[0] < MIN_UNCLIPPED_EIGENVALUE:
        # Negative eigenvalues from rounding would cancel the ridge.
        eigenvalues, eigenvectors = np.linalg.eigh(matrix)
        matrix = normalize_to_cosines((eigenvectors * eigenvalues.clip(min=0)) @ eigenvectors.T)
        eigenvalues = np.linalg.eigvalsh(matrix)
    return CosineMatrix(
        names=gram.names,
        matrix=matrix,
        norms=np.diag(gram.matrix) ** 0.5,
        eigenvalues=eigenvalues[::-1].clip(min=0),
        rank=min(int((eigenvalues > rank_threshold).sum()), max_rank),
        is_centred=is_centred,
        metric=gram.metric,
    )
