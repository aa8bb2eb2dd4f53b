"""A weighted sum of updates, as one pair of factors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from assets_pkg._utils.arrays import FLOAT32_MAX, FLOAT32_MIN, Array, promote_array, select_dtype
from assets_pkg._utils.threads import limit_blas_threads, split_range
from assets_pkg.errors import InputError
from assets_pkg.kernels.factor_batch import FactorBatch
from assets_pkg.kernels.rescaling import rescale_batch


@dataclass(frozen=True)
class LowRankFactors:
    """The update `lora_b @ lora_a`.

    Attributes:
        lora_a: (rank, d_in).
        lora_b: (d_out, rank).
        truncation_error: The squared Frobenius norm of the part that truncation discarded.
    """

    lora_a: Array
    lora_b: Array
    truncation_error: float = 0.0

    @property
    def rank(self) -> int:
        """The inner dimension of the factors."""
        return len(self.lora_a)

    def transpose(self) -> "LowRankFactors":
        """Return the factors of the transposed update, as views."""
        return LowRankFactors(self.lora_b.T, self.lora_a.T, self.truncation_error)

    def multiply(self, multiplier: float) -> "LowRankFactors":
        """Return a multiple of the update. lora_B is float64 if float32 may not hold it: see `convert_to_float32`."""
        dtype = np.promote_types(self.lora_b.dtype, select_dtype(np.array([multiplier]), power=2))
        return LowRankFactors(
            self.lora_a, self.lora_b.astype(dtype) * multiplier, self.truncation_error * multiplier**2
        )


def merge_batches(batches: Iterable[FactorBatch], coefficients: Array) -> LowRankFactors:
    """Return Σ c_i s_i B_i A_i exactly, in new arrays. `coefficients` is indexed by the batches' `indices`.

    The factors are concatenated, since summing lora_A and lora_B separately would introduce cross terms. Where a
    weight c_i s_i is too large or too small for float32, lora_B is float64: see `convert_to_float32`.
    """
    lora_a_parts = []
    lora_b_parts: list[Array] = []
    for batch in map(rescale_batch, batches):
        # A coefficient far below the largest may underflow. `power` leaves a margin for the factors' own magnitudes.
        dtype = select_dtype(np.abs(coefficients).max() * batch.scales, power=2)
        weights = (coefficients[batch.indices] * batch.scales).astype(dtype)
        lora_a_parts.append(batch.lora_a.reshape(-1, batch.lora_a.shape[2]))
        lora_b_parts.extend(batch.lora_b * weights[:, None, None])
    return LowRankFactors(np.concatenate(lora_a_parts), np.concatenate(lora_b_parts, axis=1))


def convert_to_float32(factors: LowRankFactors, module_name: str) -> LowRankFactors:
    """Return the same update in float32. If lora_B is float64, each component's two factors get equal magnitudes.

    Raises:
        InputError: If the largest component is outside float32's range even then.
    """
    if factors.lora_b.dtype == np.float32:
        return factors
    row_magnitudes = np.abs(factors.lora_a).max(axis=1).astype(np.float64)
    column_magnitudes = np.abs(factors.lora_b).max(axis=0)
    magnitudes = row_magnitudes**0.5 * column_magnitudes**0.5
    if magnitudes.any() and not FLOAT32_MIN <= magnitudes.max() <= FLOAT32_MAX:
        raise InputError(
            f"The merged factors of {module_name} have a largest magnitude of {magnitudes.max():.3g}; expected "
            f"float32's range, {FLOAT32_MIN:.2g} to {FLOAT32_MAX:.2g}. Change --strength, or rescale the adapters."
        )
    lora_a = factors.lora_a * (magnitudes / np.where(magnitudes > 0, row_magnitudes, 1))[:, None]
    lora_b = factors.lora_b * (magnitudes / np.where(magnitudes > 0, column_magnitudes, 1))
    return LowRankFactors(lora_a.astype(np.float32), lora_b.astype(np.float32), factors.truncation_error)


def concatenate_factors(terms: Iterable[LowRankFactors]) -> LowRankFactors:
    """Return the exact sum of `terms`, whose rank is the sum of their ranks."""
    terms = list(terms)
    lora_a = np.concatenate([term.lora_a for term in terms])
    lora_b = np.concatenate([term.lora_b for term in terms], axis=1)
    return LowRankFactors(lora_a, lora_b)


def pad_factors(factors: LowRankFactors, rank: int) -> LowRankFactors:
    """Return the same update with its factors zero-padded to `rank`."""
    padding = (0, rank - factors.rank)
    lora_a = np.pad(factors.lora_a, (padding, (0, 0)))
    lora_b = np.pad(factors.lora_b, ((0, 0), padding))
    return LowRankFactors(lora_a, lora_b, factors.truncation_error)


def fuse_experts(experts: Sequence[LowRankFactors]) -> LowRankFactors:
    """Combine the equal-rank factors of a module's experts as PEFT does: lora_A in blocks, lora_B interleaved."""
    lora_a = np.concatenate([expert.lora_a for expert in experts])
    lora_b = np.stack([expert.lora_b for expert in experts], axis=2)
    truncation_error = sum(expert.truncation_error for expert in experts)
    return LowRankFactors(lora_a, lora_b.reshape(len(lora_b), -1), truncation_error)


def truncate_sum(terms: Iterable[LowRankFactors], rank: int) -> LowRankFactors:
    """Return the best approximation of at most `rank` to the sum of `terms` (Eckart–Young), consuming them lazily."""
    remaining_terms = iter(terms)
    total = next(remaining_terms)
    max_rank = min(total.lora_a.shape[1], len(total.lora_b))
    while total.rank < max_rank:
        term = next(remaining_terms, None)
        if term is None:
            basis, triangular = np.linalg.qr(total.lora_a.T)
            reduced = _truncate_dense(total.lora_b @ triangular.T, rank)
            return LowRankFactors(reduced.lora_a @ basis.T, reduced.lora_b, reduced.truncation_error)
        total = concatenate_factors([total, term])
    # From this rank on, the dense update is smaller than its factors.
    update = total.lora_b @ total.lora_a
    for term in remaining_terms:
        update = promote_array(update, term.lora_b.dtype)
        update += term.lora_b @ term.lora_a
    return _truncate_dense(update, rank)


def _truncate_dense(update: Array, rank: int) -> LowRankFactors:
    d_out, d_in = update.shape
    if d_out < d_in:
        return _truncate_dense(update.T, rank).transpose()
    update_float64 = update.astype(np.float64)
    basis, truncation_error = _find_leading_basis(update_float64.T @ update_float64, rank)
    return LowRankFactors(basis.T, update @ basis, truncation_error)


def truncate_tiled(
    form_block: Callable[[slice, slice], Array], shape: tuple[int, int], rank: int, tile_element_count: int
) -> LowRankFactors:
    """Return the best approximation of at most `rank` to an update that is formed in tiles, each of them twice.

    Besides one tile, it holds the float64 Gram matrix of the update's shorter side.

    Args:
        form_block: Returns the given rows and columns of the update.
        shape: (d_out, d_in).
        rank: The maximum rank.
        tile_element_count: The maximum size of a tile, which always spans the shorter side.
    """
    d_out, d_in = shape
    if d_out < d_in:
        transposed = truncate_tiled(
            lambda rows, columns: form_block(columns, rows).T, (d_in, d_out), rank, tile_element_count
        )
        return transposed.transpose()
    tiles = split_range(d_out, tile_element_count // d_in)
    columns = slice(0, d_in)
    gram = np.zeros((d_in, d_in))
    for rows in tiles:
        _add_column_gram(gram, form_block(rows, columns).astype(np.float64, order="C"))
    basis, truncation_error = _find_leading_basis(gram, rank)
    lora_b = np.concatenate([form_block(rows, columns) @ basis for rows in tiles])
    return LowRankFactors(basis.T, lora_b, truncation_error)


def compute_squared_norm(factors: LowRankFactors) -> float:
    """Return the squared Frobenius norm of the update, without forming it unless it is smaller than its factors."""
    lora_a = factors.lora_a.astype(np.float64)
    lora_b = factors.lora_b.astype(np.float64)
    if factors.rank >= min(len(lora_b), lora_a.shape[1]):
        return float(np.linalg.norm(lora_b @ lora_a) ** 2)
    return max(0.0, float(np.vdot(lora_b.T @ lora_b, lora_a @ lora_a.T)))


def _add_column_gram(gram: Array, tile: Array) -> None:
    """Add the upper triangle of tileᵀ tile to `gram` in place, with no temporary of the size of `gram`."""
    from scipy.linalg.blas import dsyrk

    with limit_blas_threads():  # the import above may have just loaded SciPy's own BLAS
        dsyrk(1.0, tile.T, beta=1.0, c=gram.T, lower=True, overwrite_c=True)


def _find_leading_basis(gram: Array, rank: int) -> tuple[Array, float]:
    """Return the float32 leading eigenvectors of the upper triangle of `gram`, and the sum of the other eigenvalues.

    `gram` is overwritten.
    """
    from scipy.linalg import eigh

    size = len(gram)
    trace = np.trace(gram)
    with limit_blas_threads():  # the import above may have just loaded SciPy's own BLAS
        eigenvalues, eigenvectors = eigh(gram.T, overwrite_a=True, subset_by_index=[max(0, size - rank), size - 1])
    return eigenvectors[:, ::-1].astype(np.float32), max(0.0, float(trace - eigenvalues.sum()))
