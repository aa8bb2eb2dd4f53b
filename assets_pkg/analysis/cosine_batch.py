"""A batch of cosine matrices that are multiplied without being formed."""

import numpy as np

from assets_pkg._utils.arrays import Array, compute_centring_offsets


class CosineBatch:
    """The cosine matrices of m perturbations of n adapters.

    Centring, normalization and omission each cost O(n) per vector, so a product reads only the Gram.

    Args:
        grams: The uncentred Grams, shape (m, n, n); or one that all share, shape (n, n), with `masks`.
        masks: The adapters that each matrix includes, shape (m, n). The others get a row and a column of zeros.
        is_centred: Whether the mean of the included adapters is subtracted first.

    Attributes:
        diagonals: 1 for an included, non-zero adapter and otherwise 0, shape (m, n).
    """

    def __init__(self, grams: Array, masks: Array | None = None, *, is_centred: bool) -> None:
        self._grams = grams
        self._offsets = compute_centring_offsets(grams, masks) if is_centred else np.zeros(grams.shape[-1])
        squared_norms = np.diagonal(grams, axis1=-2, axis2=-1) - 2 * self._offsets
        is_included = (squared_norms > 0) & (True if masks is None else masks)
        self._inverse_norms = np.where(is_included, squared_norms, np.inf)[..., None] ** -0.5
        self.diagonals = is_included.astype(np.float64)

    def __matmul__(self, vectors: Array) -> Array:
        """Multiply each matrix by `vectors` of shape (m, n, b) or (n, b). The result has shape (m, n, b)."""
        scaled_vectors = self._inverse_norms * vectors
        if self._grams.ndim == 2:  # one product for the whole batch
            products = np.tensordot(scaled_vectors, self._grams, (1, 0)).mT
        else:
            products = self._grams @ scaled_vectors
        products -= self._offsets[..., :, None] * scaled_vectors.sum(axis=1, keepdims=True)
        products -= self._offsets[..., None, :] @ scaled_vectors
        return np.asarray(self._inverse_norms * products)
