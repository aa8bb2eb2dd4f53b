"""The null distribution of parallel analysis: spectra of noise that is centred and reduced like the data."""

from dataclasses import dataclass

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.threads import map_in_threads, split_range
from assets_pkg.analysis.extraction import RIDGE, build_reduced_matrix

MAX_BATCH_ELEMENTS = 2**18
# For smaller matrices, the threads mostly wait for the GIL.
MIN_PARALLEL_VARIABLES = 51
# From here on, a dense draw of full rank takes seconds.
MIN_TRIDIAGONAL_VARIABLES = 2000
MIN_EIGENVALUE = 1e-12  # rounding can make the smallest negative if N is near n


@dataclass(frozen=True)
class NullDistribution:
    """The distribution of the correlation matrix of independent normal variables.

    It does not depend on any weights, so its fields and a range of draws are a complete cache key.

    Attributes:
        variable_count: The number of variables n, which is the number of adapters.
        observation_count: The number of observations N.
        is_centred: Whether each observation is centred across the variables.
        use_ridge: Whether the squared multiple correlations use a ridge.
        seed: Seeds the draws.
    """

    variable_count: int
    observation_count: int
    is_centred: bool
    use_ridge: bool
    seed: int

    @property
    def rank(self) -> int:
        """The rank of a drawn correlation matrix."""
        max_rank = self.variable_count - 1 if self.is_centred else self.variable_count
        return min(max_rank, self.observation_count - 1)

    @property
    def is_reducible(self) -> bool:
        """Whether a drawn matrix has squared multiple correlations, and hence a reduced spectrum."""
        return self.observation_count > self.variable_count

    def draw_spectra(self, start: int, stop: int) -> Array:
        """Return the eigenvalues of the draws with indices in `range(start, stop)`.

        Each draw is seeded by its index, so the result depends on neither the batching nor the number of cores.

        Returns:
            Descending float32 eigenvalues, shape (stop − start, reductions, rank). The second axis has the unreduced
            spectrum and, if `is_reducible`, the reduced one.
        """
        from assets_pkg.analysis import lapack

        n = self.variable_count
        if self.is_reducible and n >= MIN_TRIDIAGONAL_VARIABLES:
            return np.array(map_in_threads(self.draw_tridiagonal_spectra, range(start, stop)))
        row_count = min(n, self.observation_count - 1)
        upper_mask = np.triu(np.ones((row_count, n), np.float32))
        strict_upper_indices = np.flatnonzero(np.triu(upper_mask, 1))
        degrees_of_freedom = self.observation_count - 1 - np.arange(row_count)

        def draw_root(draw_index: int) -> Array:
            """Return T such that TᵀT is the correlation matrix. Bartlett's decomposition costs the same for any N."""
            rng = self._create_generator(draw_index)
            root = np.zeros((row_count, n), np.float32)
            root.ravel()[strict_upper_indices] = rng.standard_normal(len(strict_upper_indices), dtype=np.float32)
            np.fill_diagonal(root, rng.chisquare(degrees_of_freedom) ** 0.5)
            # This equals double_centre and normalize_to_cosines of TᵀT, in half the passes. It also preserves the root,
            # which gives the smaller matrix TTᵀ if N <= n, and the inverse without a factorization if T is triangular.
            if self.is_centred:
                root -= root.mean(axis=1, keepdims=True)
            root /= np.sqrt(np.einsum("ij,ij->j", root, root))
            return root

        def compute_root_spectra(root: Array) -> Array:
            if not self.is_reducible:
                return lapack.compute_eigenvalues(root @ root.T)[None, : self.rank]
            cosines = root.T @ root
            if self.use_ridge:
                root = cosines.copy()
                np.fill_diagonal(root, 1 + RIDGE)
                lapack.factorize_cholesky(root)
                root *= upper_mask * np.float32((1 + RIDGE) ** -0.5)
            # The diagonal of (UᵀU)⁻¹ is the squared row norms of U⁻¹.
            lapack.invert_upper_triangle(root)
            reduced_matrix = build_reduced_matrix(cosines, 1 - 1 / np.einsum("ij,ij->i", root, root))
            spectra = np.array([lapack.compute_eigenvalues(cosines), lapack.compute_eigenvalues(reduced_matrix)])
            return spectra[:, : self.rank]

        draw_indices = range(start, stop)

        def draw_batch(batch: slice) -> list[Array]:
            return [compute_root_spectra(draw_root(draw_index)) for draw_index in draw_indices[batch]]

        batches = split_range(len(draw_indices), MAX_BATCH_ELEMENTS // n**2)
        return np.concatenate(map_in_threads(draw_batch, batches, parallel=n >= MIN_PARALLEL_VARIABLES))

    def draw_tridiagonal_spectra(self, draw_index: int) -> Array:
        """Approximate one draw of `draw_spectra`, shape (2, rank), in O(n²) operations. It needs `is_reducible`.

        A Wishart matrix has the eigenvalues of BBᵀ for a bidiagonal B (Dumitriu and Edelman, 2002). Scaling to a unit
        diagonal is replaced by matching the spectrum's mean and variance, and the squared multiple correlations by
        their mean. The relative errors are O(1/n).
        """
        from assets_pkg.analysis import lapack

        n = self.variable_count
        rng = self._create_generator(draw_index)
        diagonal_squares = rng.chisquare(self.observation_count - 1 - np.arange(self.rank))
        subdiagonal_squares = rng.chisquare(np.arange(self.rank - 1, 0, -1))
        wishart_eigenvalues = lapack.compute_tridiagonal_eigenvalues(
            diagonal_squares + np.append(0, subdiagonal_squares), np.sqrt(diagonal_squares[:-1] * subdiagonal_squares)
        )
        eigenvalues = wishart_eigenvalues * n / wishart_eigenvalues.sum(dtype=np.float64)
        ridge = RIDGE if self.use_ridge else 0
        padded_eigenvalues = np.pad(eigenvalues, (0, n - self.rank)).clip(min=MIN_EIGENVALUE)
        uniqueness = 1 / np.mean((1 + ridge) / (padded_eigenvalues + ridge))
        # The diagonal accounts for 2/(n + 1) of the variance of a Wishart spectrum, and is constant in correlations.
        mean = n / self.rank
        eigenvalues = mean + (eigenvalues - mean) * ((n - 1) / (n + 1)) ** 0.5
        return np.array([eigenvalues, eigenvalues - uniqueness], np.float32)

    def _create_generator(self, draw_index: int) -> np.random.Generator:
        return np.random.Generator(np.random.SFC64([self.seed, self.observation_count, draw_index]))
