"""Two-sided Gaussian sketches: 32 × 32 elements per weight matrix, whose inner products estimate the Gram matrix."""

from dataclasses import dataclass

import numpy as np
import xxhash

from assets_pkg._utils.arrays import (
    Array,
    compute_pearson_r,
    divide_by_norms,
    get_off_diagonal,
    normalize_to_cosines,
    select_dtype,
)
from assets_pkg._utils.checks import CheckResult
from assets_pkg.kernels.device import CPU, Device
from assets_pkg.kernels.factor_batch import FactorBatch
from assets_pkg.kernels.rescaling import normalize_batch, rescale_batch, rescale_small_factors

SKETCH_DIMENSION = 32
SKETCH_SIZE = SKETCH_DIMENSION**2  # elements per adapter and module
MAX_STANDARD_ERRORS = 3.0


@dataclass(frozen=True)
class SketchProjection:
    """The random projections of one weight matrix.

    Attributes:
        output_matrix: (SKETCH_DIMENSION, d_out) P_out.
        input_matrix: (d_in, SKETCH_DIMENSION) P_in.
    """

    output_matrix: Array
    input_matrix: Array


def create_projection(matrix_name: str, d_in: int, d_out: int) -> SketchProjection:
    """Draw the projections from a seed that depends only on `matrix_name`, so that all machines and builds agree."""
    rng = np.random.default_rng(xxhash.xxh3_64_intdigest(matrix_name.encode()))
    draws = rng.standard_normal((d_out + d_in, SKETCH_DIMENSION), dtype=np.float32) / np.float32(SKETCH_DIMENSION**0.5)
    return SketchProjection(draws[:d_out].T, draws[d_out:])


@np.errstate(all="ignore")
def compute_moments_and_sketches(
    batch: FactorBatch, projection: SketchProjection, device: Device = CPU
) -> tuple[Array, Array]:
    """Return `compute_moments` and `compute_sketches` for finite factors of any magnitude that are on `device`."""
    if not batch.is_on_host:
        # The products are thin, so even float64 takes less time than reading the factors.
        normalized_batch = normalize_batch(batch, device, device.namespace.float64)
        return compute_moments(normalized_batch, device), compute_sketches(normalized_batch, projection, device)
    rescaled_batch = rescale_small_factors(batch)
    moments = compute_moments(rescaled_batch)
    sketches = compute_sketches(rescaled_batch, projection)
    if np.isfinite(moments).all() and np.isfinite(sketches).all():
        return moments, sketches
    rescaled_batch = rescale_batch(batch)
    return compute_moments(rescaled_batch), compute_sketches(rescaled_batch, projection)


def narrow_sketches(sketches: Array) -> Array:
    """Return (m, SKETCH_SIZE) sketches as float32 if their inner products are in its range, or else as float64."""
    return sketches.astype(select_dtype(np.abs(sketches).max(axis=1), power=2), copy=False)


def compute_sketches(batch: FactorBatch, projection: SketchProjection, device: Device = CPU) -> Array:
    """Return s·(P_out B)(A P_in) for each adapter: (n, SKETCH_SIZE), in the dtype of `narrow_sketches`."""
    output_matrix, input_matrix = (
        device.namespace.astype(device.from_numpy(matrix), batch.lora_a.dtype, copy=False)
        for matrix in (projection.output_matrix, projection.input_matrix)
    )
    sketches = device.to_numpy((output_matrix @ batch.lora_b) @ (batch.lora_a @ input_matrix))
    return narrow_sketches(sketches.reshape(len(batch), -1) * batch.scales[:, None])


def compute_moments(batch: FactorBatch, device: Device = CPU) -> Array:
    """Return Σσ² (the squared norm) and √Σσ⁴ over the singular values σ of each update: (n, 2)."""
    xp = device.namespace
    lora_b_gram = xp.astype(batch.lora_b.mT @ batch.lora_b, xp.float64)
    lora_a_gram = xp.astype(batch.lora_a @ batch.lora_a.mT, xp.float64)
    gram_product = lora_b_gram @ lora_a_gram  # its eigenvalues are σ²
    second_moments = device.to_numpy(xp.linalg.trace(gram_product))
    fourth_moments = device.to_numpy(xp.sum(gram_product * gram_product.mT, axis=(1, 2)))
    moments = np.stack([np.abs(second_moments), np.abs(fourth_moments) ** 0.5], axis=1)
    return np.asarray(moments * batch.scales[:, None] ** 2)


def compute_sketch_variance(moments: Array) -> Array:
    """Bound the variance of each sketched inner product, divided by the squared norms of its two updates.

    For one module and k = SKETCH_DIMENSION, the variance is at most 2(‖XᵀY‖² + tr (XᵀY)²)/k plus terms in 1/k².
    The Cauchy–Schwarz inequality bounds each term by the moments, and modules are independent.

    Args:
        moments: (n, module_count, 2), from `compute_moments`.

    Returns:
        (n, n) upper bounds.
    """
    k = SKETCH_DIMENSION
    squared_norms = moments[..., 0].sum(axis=1)
    # The variance itself is a fourth power of the norms, which can leave float64's range.
    relative_moments = moments / np.where(squared_norms > 0, squared_norms, 1)[:, None, None]
    second_moments = relative_moments[..., 0]
    fourth_moment_roots = relative_moments[..., 1]
    fourth_moment_term = (4 / k + 2 / k**2) * fourth_moment_roots @ fourth_moment_roots.T
    second_moment_term = 2 / k**2 * second_moments @ second_moments.T
    return np.asarray(fourth_moment_term + second_moment_term)


@dataclass(frozen=True)
class SketchAgreement:
    """How closely the Gram matrix of the sketches matches that of the updates.

    Attributes:
        pearson_r: The correlation of the off-diagonal cosines, or NaN if they do not vary.
        standard_errors: The root mean square of the errors, each divided by the bound on its standard deviation.
    """

    pearson_r: float
    standard_errors: float


def compute_sketch_agreement(
    sketch_gram: Array, exact_gram: Array, relative_variance: Array, *, cosine_error: float
) -> SketchAgreement:
    """Compare two Gram matrices.

    Args:
        sketch_gram: (n, n) inner products of the sketches.
        exact_gram: (n, n) inner products of the updates.
        relative_variance: (n, n), from `compute_sketch_variance`.
        cosine_error: The maximum error of `exact_gram` itself, as a cosine.
    """
    norms = np.diag(exact_gram) ** 0.5
    relative_errors = divide_by_norms(sketch_gram - exact_gram, norms, norms)
    squared_errors = relative_errors**2 / (relative_variance + cosine_error**2)
    sketch_cosines = get_off_diagonal(normalize_to_cosines(sketch_gram))
    exact_cosines = get_off_diagonal(normalize_to_cosines(exact_gram))
    return SketchAgreement(compute_pearson_r(sketch_cosines, exact_cosines), float(np.sqrt(squared_errors.mean())))


def check_sketch_agreement(agreement: SketchAgreement) -> CheckResult:
    """Evaluate the check `sketches_agree`."""
    message = (
        f"Sketches differ from the Gram by {agreement.standard_errors:.2f} standard errors, and up to "
        f"{MAX_STANDARD_ERRORS:g} is expected at their size. Their cosines correlate at r = {agreement.pearson_r:.4f}."
    )
    return CheckResult("sketches_agree", agreement.standard_errors <= MAX_STANDARD_ERRORS, message)
