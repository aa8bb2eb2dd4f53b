"""Centring, normalization and other array operations that several packages share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MIN_STANDARD_DEVIATION = 1e-12
FLOAT32_MIN = float(np.finfo(np.float32).smallest_normal)
FLOAT32_MAX = float(np.finfo(np.float32).max)
# float32 holds exponents up to ±126. The rest is a margin for sums, and for terms far below the largest.
MAX_FLOAT32_EXPONENT = 80


def get_off_diagonal(matrix: Array) -> Array:
    """Return the strict upper triangle of an (n, n) matrix in row-major order, shape (n·(n − 1)/2,)."""
    return matrix[np.triu_indices(len(matrix), 1)]


def compute_centring_offsets(gram: Array, mask: Array | None = None) -> Array:
    """Return each vector's inner product with the mean vector, minus half the mean's squared norm.

    The centred inner product of vectors i and j is `gram[i, j] - offsets[i] - offsets[j]`.

    Args:
        gram: Symmetric inner products, shape (..., n, n).
        mask: Booleans that select the vectors to average, shape (..., n). The default is all vectors, and the mean of
            none is zero. The leading dimensions broadcast against those of `gram`.

    Returns:
        The offsets of all vectors, selected or not, shape (..., n).
    """
    if mask is None:
        products_with_mean = gram.mean(axis=-1)
        squared_mean_norm = products_with_mean.mean(axis=-1, keepdims=True)
    else:
        weights = mask / mask.sum(axis=-1, keepdims=True).clip(min=1)
        products_with_mean = (gram @ weights[..., None])[..., 0]
        squared_mean_norm = (products_with_mean * weights).sum(axis=-1, keepdims=True)
    return np.asarray(products_with_mean - squared_mean_norm / 2)


def double_centre(gram: Array, mask: Array | None = None) -> Array:
    """Return the Gram of the vectors minus their mean. Without `mask`, this is HGH with H = I − 11ᵀ/n.

    Args:
        gram: Symmetric inner products, shape (..., n, n).
        mask: The vectors to average, as in `compute_centring_offsets`.
    """
    offsets = compute_centring_offsets(gram, mask)
    centred: Array = gram - offsets[..., :, None]
    centred -= offsets[..., None, :]
    return centred


def divide_by_norms(products: Array, row_norms: Array, column_norms: Array) -> Array:
    """Convert inner products to cosines. Every cosine of a zero vector is 0.

    Args:
        products: Inner products, shape (..., m, n).
        row_norms: Shape (..., m).
        column_norms: Shape (..., n).
    """
    cosines: Array = products * _invert_norms(row_norms)[..., :, None]
    cosines *= _invert_norms(column_norms)[..., None, :]
    return cosines


def normalize_to_cosines(gram: Array) -> Array:
    """Convert Grams of shape (..., n, n) to cosines. A diagonal entry <= 0 gives a row and a column of zeros."""
    norms = np.sqrt(np.diagonal(gram, axis1=-2, axis2=-1).clip(min=0))
    return divide_by_norms(gram, norms, norms)


def get_dominant_signs(matrix: Array) -> Array:
    """Return the sign (±1.0) of the entry of largest magnitude in each column of an (n, k) matrix, shape (k,)."""
    dominant_entries = matrix[np.abs(matrix).argmax(axis=0), np.arange(matrix.shape[1])]
    return np.where(dominant_entries < 0, -1.0, 1.0)


def compute_pearson_r(x: Array, y: Array) -> float:
    """Return the Pearson correlation of two vectors, or NaN if either is constant."""
    if min(x.std(), y.std()) > MIN_STANDARD_DEVIATION:
        return float(np.corrcoef(x, y)[0, 1])
    return float("nan")


def select_dtype(values: Array, *, power: int = 1) -> np.dtype[Any]:
    """Return float32 if every non-zero value, raised to `power`, is well within its range, and otherwise float64."""
    _, exponents = np.frexp(values)
    is_in_range = np.abs(exponents).max(initial=0) * power <= MAX_FLOAT32_EXPONENT
    return np.dtype(np.float32 if is_in_range else np.float64)


def promote_array(array: Array, dtype: np.dtype[Any]) -> Array:
    """Return `array` itself if its dtype can hold the values of `dtype`, and otherwise a copy in a dtype that can."""
    return array.astype(np.promote_types(array.dtype, dtype), copy=False)


def _invert_norms(norms: Array) -> Array:
    return 1 / np.where(norms > 0, norms, np.inf)
