"""The `output` metric, tr(ΔW_iΔW_iᵀ ΔW_jΔW_jᵀ), which does not depend on the row space of lora_A.

With a root L such that LLᵀ = ΔWΔWᵀ, it is the Frobenius inner product of the symmetric matrices LLᵀ, so the exact
kernels compute it.
"""

import numpy as np

from assets_pkg._utils.arrays import Array, normalize_to_cosines
from assets_pkg._utils.threads import map_in_threads
from assets_pkg.kernels.device import CPU, Device
from assets_pkg.kernels.exact import compute_exact_products
from assets_pkg.kernels.factor_batch import FactorBatch, FactorBatches, concatenate_scales
from assets_pkg.kernels.rescaling import is_safe_squared_norm


def compute_output_products(rows: FactorBatches, columns: FactorBatches, device: Device = CPU) -> Array:
    """Compute the metric, scales included, for finite factors of any magnitude.

    Returns:
        (row_count, column_count) float64, in the order of the batches.
    """
    row_roots = [compute_output_roots(batch) for batch in rows]
    column_roots = row_roots if columns is rows else [compute_output_roots(batch) for batch in columns]
    products = compute_exact_products(row_roots, column_roots, device, has_symmetric_updates=True)
    return np.asarray(products * np.outer(concatenate_scales(row_roots), concatenate_scales(column_roots)))


@np.errstate(all="ignore")
def compute_output_roots(batch: FactorBatch) -> FactorBatch:
    """Return the batch of the matrices ΔWΔWᵀ: `lora_b` is a root L with a norm near 1, and `lora_a` is Lᵀ."""
    adapter_count, d_out, rank = batch.lora_b.shape
    transposed_roots = np.empty((adapter_count, rank, d_out), np.float32)
    root_scales = np.empty(adapter_count)

    def fill_roots(part: FactorBatch) -> None:
        # float64 holds this product at any magnitude, and keeps the digits of terms that cancel.
        lora_a = part.lora_a.astype(np.float64)
        lora_a_roots = _compute_matrix_roots(lora_a @ lora_a.mT)
        output = transposed_roots[part.indices[0] : part.indices[-1] + 1]
        roots = np.matmul(lora_a_roots.mT.astype(np.float32), part.lora_b.mT, out=output)
        part_norms = np.vecdot(roots, roots).sum(axis=1, dtype=np.float64)
        if not is_safe_squared_norm(part_norms).all():
            roots = lora_a_roots.mT @ part.lora_b.astype(np.float64).mT
            part_norms = np.vecdot(roots, roots).sum(axis=1)
        # A power of two changes no digit.
        _, exponents = np.frexp(part_norms**0.5)
        np.multiply(roots, np.ldexp(1.0, -exponents).astype(roots.dtype)[:, None, None], out=output)
        root_scales[part.indices] = np.ldexp(1.0, 2 * exponents)

    parts = FactorBatch(np.arange(adapter_count), batch.scales, batch.lora_a, batch.lora_b).split_for_cpu_cache()
    map_in_threads(fill_roots, parts, parallel=len(parts) > 1)
    return FactorBatch(batch.indices, batch.scales**2 * root_scales, transposed_roots, transposed_roots.mT)


def narrow_to_output_roots(batch: FactorBatch) -> FactorBatch:
    """Return updates that are only `rank` wide, and have the same ΔWΔWᵀ."""
    roots = compute_output_roots(batch)
    identities = np.tile(np.eye(batch.rank, dtype=np.float32), (len(batch), 1, 1))
    return FactorBatch(batch.indices, roots.scales**0.5, identities, roots.lora_b)


def _compute_matrix_roots(matrices: Array) -> Array:
    """Return R with RRᵀ = M for positive semidefinite matrices M of shape (n, r, r). A non-finite M gives NaN."""
    if not np.isfinite(matrices).all():
        return np.full_like(matrices, np.nan)
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        # A lora_A has dependent rows. They are scaled to unit norm, so that small rows keep their accuracy.
        norms = np.sqrt(np.diagonal(matrices, axis1=1, axis2=2))
        eigenvalues, eigenvectors = np.linalg.eigh(normalize_to_cosines(matrices))
        return np.asarray(norms[:, :, None] * eigenvectors * np.sqrt(eigenvalues.clip(min=0))[:, None, :])
