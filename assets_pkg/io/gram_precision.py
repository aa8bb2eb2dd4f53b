"""Estimate how coarsely a saved Gram matrix was rounded, and reject one that is too coarse to analyse."""

from pathlib import Path

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.formatting import format_count
from assets_pkg.analysis.gram import FLOAT32_PRECISION, Gram
from assets_pkg.errors import InputError

COARSEST_PRECISION = 0.005  # a hand-typed 0.9 or 1 is taken as exact, not as ±0.05
FLOAT16_PRECISION = 2**-11
PRECISION_SAMPLE_SIZE = 5000
MAX_FIXED_POINT_DECIMALS = 12
MAX_COSINE_ROUNDING_ERROR = 0.03
MAX_TYPED_SIZE = 12
MAX_TYPED_DECIMALS = 2
MAX_PATTERN_VALUE_COUNT = 4
PRECISION_REMEDY = "Save the matrix at full precision, for example with the format %.10g."


@np.errstate(all="ignore")
def estimate_precision(matrix: Array) -> float:
    """Estimate the largest error in a cosine that is due to the digits with which the matrix was saved."""
    sample = _sample_magnitudes(matrix)
    diagonal = np.diag(matrix)
    positive_diagonal = diagonal[diagonal > 0]
    if not len(sample) or not len(positive_diagonal):
        return FLOAT32_PRECISION
    decimal_mantissas = sample / 10 ** np.floor(np.log10(sample))
    binary_mantissas, _ = np.frexp(sample)
    is_float16 = np.array_equal(binary_mantissas, binary_mantissas.astype(np.float16))

    fixed_point_error = _estimate_rounding_error(sample, MAX_FIXED_POINT_DECIMALS) / positive_diagonal.min()
    significant_digits_error = _estimate_rounding_error(decimal_mantissas, max_decimals=5)
    precision = max(fixed_point_error, significant_digits_error, FLOAT16_PRECISION if is_float16 else 0.0)
    return float(np.clip(precision, FLOAT32_PRECISION, COARSEST_PRECISION))


@np.errstate(all="ignore")
def validate_rounding(path: Path, gram: Gram) -> None:
    """Verify that the decimals with which `gram` was saved determine its cosines.

    Raises:
        InputError: Rounding can change a cosine by more than `MAX_COSINE_ROUNDING_ERROR`.
    """
    diagonal = np.diag(gram.matrix)
    positive_diagonal = np.where(diagonal > 0, diagonal, np.inf)
    min_diagonal = positive_diagonal.min()
    max_error = MAX_COSINE_ROUNDING_ERROR * min_diagonal
    _validate_significant_digits(path, gram.matrix)
    # The diagonal alone clears most matrices, at a fraction of the cost.
    if _estimate_rounding_error(diagonal, MAX_FIXED_POINT_DECIMALS) <= max_error:
        return
    decimals = _count_decimals(gram.matrix, MAX_FIXED_POINT_DECIMALS)
    if decimals is None or _is_typed(gram.matrix, decimals, min_diagonal):
        return
    rounding_error = 0.5 * 10.0**-decimals
    if rounding_error > max_error:
        raise InputError(
            f"{path} is rounded too coarsely: its entries have {format_count(decimals, 'decimal')}, and the "
            f"diagonal entry of {gram.names[positive_diagonal.argmin()]} is {min_diagonal:g}, so a cosine can be "
            f"wrong by {rounding_error / min_diagonal:.2g}; expected at most {MAX_COSINE_ROUNDING_ERROR:g}. "
            f"{PRECISION_REMEDY}"
        )


def _validate_significant_digits(path: Path, matrix: Array) -> None:
    """Raise if the entries have one significant digit each, at more decimal positions than a typed matrix has."""
    sample = _sample_magnitudes(matrix)
    exponents = np.floor(np.log10(sample))
    has_one_digit = _count_decimals(sample / 10**exponents, max_decimals=0) == 0
    if has_one_digit and len(np.unique(sample)) > MAX_TYPED_SIZE and len(np.unique(exponents)) > MAX_TYPED_DECIMALS:
        raise InputError(f"{path} is rounded too coarsely: its entries have 1 significant digit. {PRECISION_REMEDY}")


def _is_typed(matrix: Array, decimals: int, min_diagonal: float) -> bool:
    """Return whether short entries omit trailing zeros: the matrix is small, or a pattern of a few distinct values."""
    if len(matrix) <= MAX_TYPED_SIZE:
        return decimals <= MAX_TYPED_DECIMALS and MAX_COSINE_ROUNDING_ERROR * min_diagonal >= COARSEST_PRECISION
    off_diagonal = matrix[~np.eye(len(matrix), dtype=bool)]
    return min_diagonal >= 1 and len(np.unique(off_diagonal)) <= MAX_PATTERN_VALUE_COUNT


def _sample_magnitudes(matrix: Array) -> Array:
    nonzero_values = matrix[np.isfinite(matrix) & (matrix != 0)]
    return np.abs(nonzero_values[:: 1 + len(nonzero_values) // PRECISION_SAMPLE_SIZE])


def _estimate_rounding_error(values: Array, max_decimals: int) -> float:
    """Return half a unit in the last decimal that `values` use, or 0 if they use more than `max_decimals`."""
    decimals = _count_decimals(values, max_decimals)
    return 0.0 if decimals is None else 0.5 * 10.0**-decimals


def _count_decimals(values: Array, max_decimals: int) -> int | None:
    """Return the number of decimals that `values` use, or None if it exceeds `max_decimals`."""
    first_values = values.ravel()[:PRECISION_SAMPLE_SIZE]
    for decimals in range(max_decimals + 1):
        if all(np.allclose(part.round(decimals), part, rtol=1e-7, atol=0) for part in (first_values, values)):
            return decimals
    return None
