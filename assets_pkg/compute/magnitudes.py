"""Refuse scales and float64 factors that float32 cannot represent."""

import math
from collections.abc import Sequence

import numpy as np

from assets_pkg._utils.arrays import FLOAT32_MAX, FLOAT32_MIN
from assets_pkg.errors import ValidationError
from assets_pkg.io.adapter import Adapter, LoraModule, Module, TensorInfo

EXPECTED_RANGE = f"expected 0 or a magnitude in float32's range, {FLOAT32_MIN:.2g} to {FLOAT32_MAX:.2g}"


def validate_magnitudes(adapters: Sequence[Adapter]) -> None:
    """Verify that every scale, and the largest element of every float64 factor, is in float32's range.

    Factors are read as float32, which would turn other values into zeros or infinities. With such scales too, every
    inner product is in float64's range. Only float64 factors are read here.

    Raises:
        ValidationError: For the first value outside the range.
    """
    modules_by_layout = {
        layout: {name: module for name, module in layout.modules.items() if _needs_validation(module)}
        for layout in {adapter.layout for adapter in adapters}
    }
    for adapter in adapters:
        for module_name, module in modules_by_layout[adapter.layout].items():
            if isinstance(module, LoraModule) and _is_out_of_range(module.scale):
                raise ValidationError(
                    f"{adapter.get_path(module.lora_a.file_index)}: {module_name} has scale={module.scale:.3g}; "
                    f"{EXPECTED_RANGE}. Correct its alpha, or add the adapter to the `exclude` setting."
                )
            for tensor in _list_float64_factors(module):
                _validate_float64_factor(adapter.get_path(tensor.file_index), tensor)


def _needs_validation(module: Module) -> bool:
    return (isinstance(module, LoraModule) and _is_out_of_range(module.scale)) or bool(_list_float64_factors(module))


def _list_float64_factors(module: Module) -> list[TensorInfo]:
    tensors = (module.lora_a, module.lora_b) if isinstance(module, LoraModule) else module.stored_tensors
    return [tensor for tensor in tensors if tensor.dtype == "F64"]


def _is_out_of_range(value: float) -> bool:
    """Return False for NaN and infinity, which have an error message of their own."""
    return 0 < abs(value) < FLOAT32_MIN or FLOAT32_MAX < abs(value) < math.inf


def _validate_float64_factor(path: str, tensor: TensorInfo) -> None:
    try:
        values = np.memmap(path, np.float64, "r", tensor.offset, math.prod(tensor.shape))
    except (OSError, ValueError):
        return  # the pass reads the same file next, and reports that it changed
    magnitude = float(max(values.max(initial=0), -values.min(initial=0)))
    if _is_out_of_range(magnitude):
        raise ValidationError(
            f"{path}: the float64 tensor {tensor.key} has a largest magnitude of {magnitude:.3g}; {EXPECTED_RANGE}. "
            "Rescale its factors, or add the adapter to the `exclude` setting."
        )
