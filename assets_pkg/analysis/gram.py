"""The Gram matrix of a zoo, its numerical precision and its validation."""

from __future__ import annotations  # for Python 3.12, which evaluates annotations eagerly

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from assets_pkg._utils.arrays import Array, divide_by_norms
from assets_pkg._utils.checks import CheckResult
from assets_pkg.errors import NotApplicableError
from assets_pkg.metrics import Metric

if TYPE_CHECKING:
    import pandas as pd

FLOAT32_PRECISION = 1e-6
GRAM_CHECK_NAMES = ("finite", "symmetric", "positive_semidefinite")


@dataclass(frozen=True)
class Gram:
    """The inner products of the weight updates of n adapters.

    Attributes:
        names: The adapter names, in the order of the rows and columns.
        matrix: The inner products, shape (n, n).
        precision: The maximum rounding error of a cosine.
        error_bound: The maximum approximation error of a cosine. It is 0 if the Gram was computed exactly.
        source_checks: The checks that ran on the adapters' files when the matrix was computed.
        base_model: The name of the adapters' base model, or "" if it is unknown.
        metric: The inner product: "frobenius", "output" or "activation".
        modules: In a build, the globs that selected the modules; empty for all.
        exclude_modules: Likewise, the globs that left modules out.
    """

    names: tuple[str, ...]
    matrix: Array
    precision: float = FLOAT32_PRECISION
    error_bound: float = 0.0
    base_model: str = ""
    source_checks: tuple[CheckResult, ...] = ()
    metric: Metric = "frobenius"
    modules: tuple[str, ...] = ()
    exclude_modules: tuple[str, ...] = ()

    @property
    def norms(self) -> Array:
        """The norm of each update under the metric, shape (n,)."""
        return np.asarray(np.diag(self.matrix).clip(min=0) ** 0.5)

    @property
    def max_cosine_error(self) -> float:
        """The maximum error of a cosine, from rounding and approximation together."""
        return self.precision + self.error_bound

    @property
    def rank_threshold(self) -> float:
        """The eigenvalue of the cosines below which a component may be rounding error.

        Independent errors of size ε give about 2ε√n. It excludes `error_bound`, which is a worst case and would remove
        real components.
        """
        return float(2 * self.precision * len(self.names) ** 0.5)

    def select(self, indices: Array) -> Self:
        """Return the Gram of the adapters at the integer `indices`, in that order."""
        names = tuple(self.names[index] for index in indices)
        return replace(self, names=names, matrix=self.matrix[np.ix_(indices, indices)])

    def drop_zero_adapters(self) -> Self:
        """Return the Gram without the adapters whose update is zero, since they have no cosine.

        Raises:
            NotApplicableError: If fewer than two adapters remain.
        """
        indices = np.flatnonzero(self.norms)
        if len(indices) < 2:
            raise NotApplicableError("fewer than two adapters have a non-zero update")
        return self.select(indices)

    def symmetrize(self) -> Self:
        """Return the Gram with `matrix` replaced by the mean of itself and its transpose."""
        return replace(self, matrix=(self.matrix + self.matrix.T) / 2)

    def to_frame(self) -> pd.DataFrame:
        """Return a copy of `matrix` with the adapter names as index and columns."""
        return build_square_frame(self.names, self.matrix)


def estimate_rounding_errors(coefficients: Array, norms: Array, rank_threshold: float) -> Array:
    """Return the squared norm below which a combination Σ c_i ΔW_i may be rounding error.

    The error of G[i, j] is proportional to norm_i·norm_j, so that of cᵀGc depends only on the terms that c includes.

    Args:
        coefficients: The combinations c, shape (..., n).
        norms: The norms of the uncentred updates, shape (n,).
        rank_threshold: As in `Gram`.

    Returns:
        Shape (...).
    """
    return np.asarray(rank_threshold * ((coefficients * norms) ** 2).sum(axis=-1))


def build_square_frame(names: tuple[str, ...], matrix: Array) -> pd.DataFrame:
    """Return a copy of an (n, n) matrix as a DataFrame with `names` as index and columns."""
    import pandas as pd

    return pd.DataFrame(matrix, index=list(names), columns=list(names), copy=True)


def check_gram(gram: Gram) -> list[CheckResult]:
    """Check that the matrix is finite, and symmetric and positive semidefinite to within its error.

    Returns:
        One result for each of GRAM_CHECK_NAMES, or only `finite` if that fails. A failure's message is a phrase such
        as "not symmetric (...)", to which the caller adds the source and the remedy.
    """
    finite_result = _check_finite(gram)
    if not finite_result.passed:
        return [finite_result]
    # Neither a negative nor a zero diagonal entry may zero its row, which would hide an invalid matrix.
    norms = np.abs(np.diag(gram.matrix)) ** 0.5
    norms[norms == 0] = norms.max() or 1
    cosines = divide_by_norms(gram.matrix, norms, norms)
    return [finite_result, _check_symmetric(gram, cosines), _check_positive_semidefinite(gram, cosines)]


def _check_finite(gram: Gram) -> CheckResult:
    is_finite = np.isfinite(gram.matrix)
    if is_finite.all():
        return CheckResult("finite", True, f"Every entry of the {len(gram.names)} × {len(gram.names)} Gram is finite.")
    i, j = np.argwhere(~is_finite)[0].tolist()
    return CheckResult("finite", False, f"not finite ({_format_entry(gram, i, j)}, expected a finite number)")


def _check_symmetric(gram: Gram, cosines: Array) -> CheckResult:
    asymmetry = np.abs(cosines - cosines.T)
    i, j = divmod(int(asymmetry.argmax()), len(asymmetry))
    # Both entries may be in error, in opposite directions.
    max_asymmetry = 2.001 * gram.max_cosine_error
    if asymmetry[i, j] > max_asymmetry:
        entries = f"{_format_entry(gram, i, j)}, {_format_entry(gram, j, i)}"
        return CheckResult("symmetric", False, f"not symmetric ({entries}, expected equal values)")
    values = f"max_cosine_asymmetry={asymmetry[i, j]:.2g}, expected <= {max_asymmetry:.2g}"
    return CheckResult("symmetric", True, f"The Gram is symmetric ({values}).")


def _check_positive_semidefinite(gram: Gram, cosines: Array) -> CheckResult:
    min_eigenvalue = np.linalg.eigvalsh((cosines + cosines.T) / 2)[0]
    lower_bound = -gram.max_cosine_error * len(cosines)
    values = f"min_eigenvalue={min_eigenvalue:.4g}, expected >= {lower_bound:.2g}"
    if min_eigenvalue < lower_bound:
        return CheckResult("positive_semidefinite", False, f"not positive semidefinite ({values})")
    return CheckResult("positive_semidefinite", True, f"The Gram's cosines are positive semidefinite ({values}).")


def _format_entry(gram: Gram, i: int, j: int) -> str:
    return f"gram['{gram.names[i]}', '{gram.names[j]}']={gram.matrix[i, j]:g}"
