"""Exact power-of-two rescaling, which keeps float32 products of factors from overflowing and underflowing.

A component of an update is one row of lora_A with the matching column of lora_B. The kernels multiply four factor
elements in float32, so the largest element of each such row and column must be in the safe range.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.kernels.device import Device
from assets_pkg.kernels.factor_batch import FactorBatch

MIN_SAFE_MAGNITUDE = 2.0**-24
MAX_SAFE_MAGNITUDE = 2.0**20
MAX_SAFE_SQUARED_NORM = 2.0**60
NORMALIZED_EXPONENT = 12  # high in float16's range, so that an element's rounding error is in the range too
ZERO_EXPONENT = -1000  # stands for the exponent of 0: a shift by it turns every finite float32 into 0


def rescale_batch(batch: FactorBatch) -> FactorBatch:
    """Return the same updates with factors in the safe range. This reads every element, and never modifies `batch`.

    Returns:
        `batch` itself if it is already in the range. NaN and infinite elements stay so.
    """
    return _rescale_adapters(batch, np.arange(len(batch)))


def rescale_small_factors(batch: FactorBatch) -> FactorBatch:
    """Like `rescale_batch`, but read only two elements of each row and column where those rule out underflow.

    No sample can rule out overflow. The caller detects that from a non-finite result, and then calls `rescale_batch`.
    """
    lora_a_samples = np.maximum(np.abs(batch.lora_a[:, :, 0]), np.abs(batch.lora_a[:, :, -1]))
    lora_b_samples = np.maximum(np.abs(batch.lora_b[:, 0]), np.abs(batch.lora_b[:, -1]))
    may_underflow = np.minimum(lora_a_samples, lora_b_samples) < MIN_SAFE_MAGNITUDE
    return _rescale_adapters(batch, np.flatnonzero(may_underflow.any(axis=1))) if may_underflow.any() else batch


def normalize_batch(batch: FactorBatch, device: Device, dtype: Any) -> FactorBatch:
    """Return the same updates as new `dtype` factors on `device`, which already holds `batch`.

    The largest component of each update gets a row and a column whose largest elements are just below
    2^NORMALIZED_EXPONENT. In a smaller component, the two share the deficit equally, so a lora_B that is the transpose
    of lora_A stays so. NaN and infinite elements stay non-finite.
    """
    xp = device.namespace

    def find_magnitudes(factors: Any, axis: int) -> Array:
        return device.to_numpy(xp.astype(xp.max(xp.abs(factors), axis=axis), xp.float32))

    row_magnitudes, column_magnitudes = find_magnitudes(batch.lora_a, 2), find_magnitudes(batch.lora_b, 1)
    is_nonzero = (row_magnitudes != 0) & (column_magnitudes != 0)
    row_exponents, column_exponents = np.frexp(row_magnitudes)[1], np.frexp(column_magnitudes)[1]
    component_exponents = np.where(is_nonzero, row_exponents + column_exponents, ZERO_EXPONENT)
    update_exponents = component_exponents.max(axis=1)
    deficits = update_exponents[:, None] - component_exponents

    def shift_factors(factors: Any, shifts: Array, axis: int) -> Any:
        # float64, since the multiplier of a subnormal element is outside float32's range.
        multipliers = np.expand_dims(np.ldexp(is_nonzero.astype(np.float64), NORMALIZED_EXPONENT - shifts), axis)
        output = xp.empty(factors.shape, dtype=dtype, device=factors.device)
        return xp.multiply(factors, device.from_numpy(multipliers), out=output)

    return FactorBatch(
        batch.indices,
        np.ldexp(batch.scales.astype(np.float64), update_exponents - 2 * NORMALIZED_EXPONENT),
        shift_factors(batch.lora_a, row_exponents + deficits // 2, 2),
        shift_factors(batch.lora_b, column_exponents + (deficits + 1) // 2, 1),
    )


def is_safe_squared_norm(squared_norms: Array) -> Array:
    """Return whether float32 holds the inner products of vectors with these squared norms. False for 0 and NaN."""
    return np.asarray((squared_norms >= 1 / MAX_SAFE_SQUARED_NORM) & (squared_norms <= MAX_SAFE_SQUARED_NORM))


def _rescale_adapters(batch: FactorBatch, positions: Array) -> FactorBatch:
    """Rescale the adapters at `positions` in the batch that are outside the safe range."""
    rescaled = batch
    for position in positions:
        row_magnitudes = np.abs(batch.lora_a[position]).max(axis=1)
        column_magnitudes = np.abs(batch.lora_b[position]).max(axis=0)
        is_unsafe_row = _is_unsafe(row_magnitudes)
        if not (is_unsafe_row.any() or _is_unsafe(column_magnitudes).any()):
            continue
        if rescaled is batch:
            rescaled = replace(
                batch, scales=batch.scales.astype(np.float64), lora_a=batch.lora_a.copy(), lora_b=batch.lora_b.copy()
            )
        # The shifts of lora_A depend on lora_A alone, so a frozen lora_A stays identical in all adapters.
        row_shifts = np.where(is_unsafe_row, np.frexp(row_magnitudes)[1], 0)
        column_shifts = np.where(row_magnitudes == 0, ZERO_EXPONENT, row_shifts)
        is_nonzero = (row_magnitudes != 0) & (column_magnitudes != 0)
        scale_shift = max((np.frexp(column_magnitudes)[1] + column_shifts)[is_nonzero], default=0)
        rescaled.lora_a[position] = np.ldexp(batch.lora_a[position], -row_shifts[:, None])
        rescaled.lora_b[position] = np.ldexp(batch.lora_b[position], column_shifts - scale_shift)
        rescaled.scales[position] = np.ldexp(rescaled.scales[position], scale_shift)
    return rescaled


def _is_unsafe(magnitudes: Array) -> Array:
    return np.asarray((magnitudes > MAX_SAFE_MAGNITUDE) | ((magnitudes > 0) & (magnitudes < MIN_SAFE_MAGNITUDE)))
