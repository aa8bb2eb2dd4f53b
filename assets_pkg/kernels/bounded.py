"""The shared-basis algorithm, for adapters whose lora_A stays close to one initialization.

With Q an orthonormal basis of the rows of the mean A, decompose A_i = M_i Q + F_i. Then

    ⟨B_i A_i, B_j A_j⟩ = ⟨B_i M_i, B_j M_j⟩ + ⟨R_i, R_j⟩,    with the residual R_i = B_i F_i.

The first term is a Gram matrix of updates that are only `rank` wide. The second is estimated as ‖R_i‖‖R_j‖ times the
cosine of the residuals' sketches, so its error is at most ‖R_i‖‖R_j‖ plus the magnitude of the estimate.
"""

from dataclasses import dataclass, replace

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.threads import map_in_threads
from assets_pkg.kernels.device import Device
from assets_pkg.kernels.exact import MIN_PARALLEL_FLOPS, compute_exact_products
from assets_pkg.kernels.factor_batch import FactorBatch, FactorBatches, get_dimensions
from assets_pkg.kernels.sketch import SKETCH_DIMENSION, SketchProjection


def count_bounded_flops(adapter_count: int, rank_sum: int, d_in: int, d_out: int) -> float:
    """Count the operations for the Gram matrix of `adapter_count` adapters whose ranks sum to `rank_sum`."""
    mean_rank = rank_sum / adapter_count
    return rank_sum * (3 * mean_rank + 2 * SKETCH_DIMENSION) * (d_in + d_out) + adapter_count**2 * mean_rank * d_out


def compute_frozen_products(rows: FactorBatches, columns: FactorBatches, device: Device) -> Array | None:
    """Compute the exact unscaled products at reduced width if every adapter has an identical lora_A.

    Returns:
        (row_count, column_count), or None if any lora_A differs.
    """
    shared_lora_a = rows[0].lora_a[0]
    for batch in (*rows, *columns):
        if not all(np.array_equal(lora_a, shared_lora_a) for lora_a in batch.lora_a):
            return None
    # With Aᵀ = QR, the updates B·Rᵀ have the same inner products as B·A.
    reduced_lora_a = np.linalg.qr(shared_lora_a.T.astype(np.float64)).R.T.astype(np.float32)

    def reduce_batches(batches: FactorBatches) -> FactorBatches:
        return [replace(batch, lora_a=np.tile(reduced_lora_a, (len(batch), 1, 1))) for batch in batches]

    reduced_rows = reduce_batches(rows)
    reduced_columns = reduced_rows if columns is rows else reduce_batches(columns)
    return compute_exact_products(reduced_rows, reduced_columns, device)


def compute_bounded_products(
    rows: FactorBatches, columns: FactorBatches, projection: SketchProjection, tolerance: float, device: Device
) -> tuple[Array, Array] | None:
    """Estimate the unscaled products, with errors of at most `tolerance`·‖ΔW_i‖‖ΔW_j‖.

    If every module meets the tolerance, so does their sum, by the Cauchy–Schwarz inequality.

    Returns:
        The estimates and their error bounds, both (row_count, column_count), or None if a bound exceeds the tolerance.
    """
    largest_batch = max(rows, key=len)
    basis = np.linalg.qr(largest_batch.lora_a.mean(axis=0).T.astype(np.float64)).Q.astype(np.float32)
    # Testing the last adapter of each batch rejects unrelated adapters at negligible cost.
    sample = _decompose_updates([batch.split(1)[-1] for batch in (*rows, *columns)], basis, projection)
    if np.any(sample.residual_norms**2 > tolerance * sample.update_norms**2):
        return None

    row_parts = _decompose_updates(rows, basis, projection)
    column_parts = row_parts if columns is rows else _decompose_updates(columns, basis, projection)
    residual_products = row_parts.residual_sketches @ column_parts.residual_sketches.T
    error_bounds = np.outer(row_parts.residual_norms, column_parts.residual_norms) + np.abs(residual_products)
    if columns is rows:
        np.fill_diagonal(residual_products, row_parts.residual_norms**2)
        np.fill_diagonal(error_bounds, 0)
    if np.any(error_bounds > tolerance * np.outer(row_parts.update_norms, column_parts.update_norms)):
        return None
    in_basis_products = compute_exact_products(row_parts.in_basis, column_parts.in_basis, device)
    return in_basis_products + residual_products, error_bounds


@dataclass(frozen=True)
class _Decomposition:
    in_basis: FactorBatches  # the factors B_i and M_i
    residual_norms: Array  # (n,) ‖R_i‖
    update_norms: Array  # (n,) ‖B_i A_i‖
    residual_sketches: Array  # (n, SKETCH_DIMENSION²), each rescaled to the norm ‖R_i‖


@dataclass(frozen=True)
class _Measurements:
    coordinates: Array  # (n, rank, basis size) M_i
    squared_residual_norms: Array  # (n,)
    squared_update_norms: Array  # (n,)
    residual_sketches: Array  # (n, SKETCH_DIMENSION²)


def _decompose_updates(batches: FactorBatches, basis: Array, projection: SketchProjection) -> _Decomposition:
    d_in, d_out = get_dimensions(batches)
    basis_size = basis.shape[1]
    residual_projection = projection.input_matrix - basis @ (basis.T @ projection.input_matrix)
    # One product with lora_A then gives both M_i and the sketch of F_i.
    combined_projection = np.hstack([basis, residual_projection])

    def measure_part(part: FactorBatch) -> _Measurements:
        projected = (part.lora_a.reshape(-1, d_in) @ combined_projection).reshape(len(part), part.rank, -1)
        coordinates = projected[..., :basis_size]
        lora_a_gram = (part.lora_a @ part.lora_a.mT).astype(np.float64)
        residual_gram = lora_a_gram - coordinates.astype(np.float64) @ coordinates.mT.astype(np.float64)
        lora_b_gram = part.lora_b.mT @ part.lora_b
        sketches = (projection.output_matrix @ part.lora_b) @ projected[..., basis_size:]
        return _Measurements(
            coordinates=coordinates,
            squared_residual_norms=(lora_b_gram * residual_gram).sum(axis=(1, 2)),
            squared_update_norms=(lora_b_gram * lora_a_gram).sum(axis=(1, 2)),
            residual_sketches=sketches.reshape(len(part), -1),
        )

    in_basis = []
    measurements: list[_Measurements] = []
    for batch in batches:
        parallel = count_bounded_flops(len(batch), len(batch) * batch.rank, d_in, d_out) > MIN_PARALLEL_FLOPS
        batch_measurements = map_in_threads(measure_part, batch.split_for_cpu_cache(), parallel=parallel)
        in_basis.append(replace(batch, lora_a=np.concatenate([part.coordinates for part in batch_measurements])))
        measurements += batch_measurements

    residual_norms = _compute_norms([part.squared_residual_norms for part in measurements])
    update_norms = _compute_norms([part.squared_update_norms for part in measurements])
    residual_sketches = np.concatenate([part.residual_sketches for part in measurements], dtype=np.float64)
    residual_sketches *= (residual_norms / np.linalg.norm(residual_sketches, axis=1).clip(min=1e-300))[:, None]
    return _Decomposition(in_basis, residual_norms, update_norms, residual_sketches)


def _compute_norms(squared_norm_parts: list[Array]) -> Array:
    """Clip negative rounding errors to 0, but turn an overflow into NaN, so that it reaches the result."""
    squared_norms = np.concatenate(squared_norm_parts)
    return np.asarray(np.where(np.isfinite(squared_norms), squared_norms.clip(min=0) ** 0.5, np.nan))
