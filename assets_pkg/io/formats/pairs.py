"""Logic shared by all formats: pair each lora_A with its lora_B, and validate tensors and config values."""

import math
import re
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.errors import InputError
from assets_pkg.io.adapter import TensorInfo
from assets_pkg.io.tensors import DTYPES

MAX_MODULES = 100_000
MAX_CONFIG_MAGNITUDE = 1e30
# Maps a substring of a tensor key to the method that writes it, for the tensors that a format's parser leaves over.
UNSUPPORTED_METHODS = {
    "dora_scale": "DoRA",
    "lora_magnitude_vector": "DoRA",
    ".magnitude": "DoRA",
    "hada_": "LoHa",
    "lokr_": "LoKr",
    "lora_mid": "Tucker LoCon",
    "ia3_l": "IA3",
    "lora_E": "AdaLoRA",
    ".oft_": "OFT",
    ".boft_": "OFT",
}
# Keys that hold a whole tensor although they may resemble a factor's: a factor's bias, a bundled textual inversion.
FACTOR_LIKE_WHOLE_TENSOR_PATTERN = re.compile(r"lora[._](B|up)(\.\w+)?\.bias$|^bundle_emb\.")
# A key component that names a factor or its state. The first component is exempt, since kohya starts it with `lora_`.
FACTOR_COMPONENT_PATTERN = re.compile(r"\.(\w*[lL]ora(\d*|_\w+)|(\w+_)?([AB]|down|up)|[ab]\d?)(\.|$)")
# The last component of a whole tensor's key.
WHOLE_TENSOR_NAME_PATTERN = re.compile(
    r"(\w+_)?(weight|bias|kernel)|diff(_\w+)?"  # a layer's parameters, or their dense differences
    r"|\w*(emb|token)\w*|clip_[lg]|t5(xxl)?"  # embeddings
    r"|\w*norm|gamma|beta|running_(mean|var)|num_batches_tracked|modulation|\w+_table|logit_scale"
)
# RMSNorm's weight in some models. Elsewhere a tensor named `scale` could multiply an update.
NORM_SCALE_PATTERN = re.compile(r"norm\w*\.scale$")
# What may follow an adapted module's name: the parameters of the layer itself, or of the base layer that it wraps.
OWN_PARAMETER_PATTERN = re.compile(r"(base_layer|linear)\..+|(set_|in_proj_)?(weight|bias)|diff(_\w+)?")
EXCLUDE_REMEDY = "Add the adapter to the `exclude` setting."
RESTORE_CONFIG_REMEDY = "Restore the config that was saved with these weights."

TensorLoader = Callable[[TensorInfo], Array]


class FactorPair(NamedTuple):
    """The two factors of one module."""

    lora_a: TensorInfo
    lora_b: TensorInfo


def pair_factors(
    tensors: Iterable[TensorInfo], factor_pattern: re.Pattern[str]
) -> tuple[dict[str, FactorPair], list[TensorInfo]]:
    """Group the LoRA factors by module.

    Args:
        tensors: All tensors of one adapter.
        factor_pattern: Matches a factor's whole key. The group `module` is the module's name, and the group `a`
            matches only for lora_A.

    Returns:
        The factors by module name, and the tensors whose keys do not match.

    Raises:
        InputError: A factor is missing or repeated, or there are more than `MAX_MODULES` modules.
    """
    factors_by_module: dict[str, dict[str, TensorInfo]] = {}
    other_tensors = []
    for tensor in tensors:
        match = factor_pattern.fullmatch(tensor.key)
        if not match:
            other_tensors.append(tensor)
            continue
        factors = factors_by_module.setdefault(match["module"], {})
        factor_name = "lora_A" if match["a"] else "lora_B"
        existing = factors.setdefault(factor_name, tensor)
        if existing != tensor:
            raise InputError(
                f"tensors {existing.key} and {tensor.key} are both {factor_name} of module {match['module']!r}. "
                "Save one adapter per file."
            )
    validate_module_count(len(factors_by_module))
    pairs = {}
    for module_name, factors in factors_by_module.items():
        if len(factors) == 1:
            present, missing = ("lora_A", "lora_B") if "lora_A" in factors else ("lora_B", "lora_A")
            raise InputError(f"module {module_name!r} has {present}, but {missing} is missing. Save the adapter again.")
        pairs[module_name] = FactorPair(factors["lora_A"], factors["lora_B"])
    return pairs, other_tensors


def validate_module_count(module_count: int) -> None:
    """Raise an InputError if `module_count` exceeds `MAX_MODULES`."""
    if module_count > MAX_MODULES:
        raise InputError(
            f"the adapter has {module_count:,} modules, and the limit is {MAX_MODULES:,}. {EXCLUDE_REMEDY}"
        )


def validate_dtype(tensor: TensorInfo) -> None:
    """Raise an InputError unless the tensor is floating-point."""
    if tensor.dtype not in DTYPES or tensor.dtype.startswith("I"):
        raise InputError(
            f"tensor {tensor.key} has the unsupported dtype {tensor.dtype}. "
            "Save the adapter as floating-point values, not quantised."
        )


def validate_factor(tensor: TensorInfo) -> None:
    """Raise an InputError unless the tensor is floating-point, not empty, and has at least 2 dimensions."""
    validate_dtype(tensor)
    if len(tensor.shape) < 2 or 0 in tensor.shape:
        raise InputError(
            f"tensor {tensor.key} has shape {tensor.shape}; expected at least 2 dimensions, none of size 0. "
            "Gather sharded (ZeRO-3 or FSDP) weights, and save the adapter again."
        )


def validate_factors(module_name: str, lora_a: TensorInfo, lora_b: TensorInfo) -> None:
    """Raise an InputError unless both factors are floating-point and their product is the module's update."""
    validate_factor(lora_a)
    validate_factor(lora_b)
    rank = lora_a.shape[0]
    if lora_b.shape[1] != rank or math.prod(lora_b.shape[2:]) != 1:
        is_convolution = len(lora_a.shape) > 2
        cause = "unsupported grouped convolution" if is_convolution else "rank mismatch"
        kernel_requirement = " and a kernel size of 1 in lora_B" if len(lora_b.shape) > 2 else ""
        raise InputError(
            f"{cause} in module {module_name!r}: lora_A.shape={lora_a.shape}, lora_B.shape={lora_b.shape}; "
            f"expected lora_B.shape[1] == {rank}{kernel_requirement}. {EXCLUDE_REMEDY}"
        )


def is_whole_tensor(tensor: TensorInfo, adapted_modules: Container[str] = ()) -> bool:
    """Return whether a tensor that is no LoRA factor can be left out without changing any LoRA update.

    That is true of a layer's final weights and biases, of dense differences and of embeddings. It is false of an
    unknown kind of factor, and of anything that may enter an update's formula, such as DoRA's magnitudes.

    Args:
        tensor: A tensor that `pair_factors` did not pair.
        adapted_modules: The names of the modules that have factors, as spelled in the keys. A submodule of one of
            them, such as a router, belongs to an unknown variant.
    """
    key = tensor.key
    if FACTOR_LIKE_WHOLE_TENSOR_PATTERN.search(key):
        return True
    if find_unsupported_methods([key]) or FACTOR_COMPONENT_PATTERN.search(key):
        return False
    components = key.split(".")
    for depth in reversed(range(1, len(components))):
        if ".".join(components[:depth]) in adapted_modules:
            return bool(OWN_PARAMETER_PATTERN.fullmatch(".".join(components[depth:])))
    return bool(WHOLE_TENSOR_NAME_PATTERN.fullmatch(components[-1]) or NORM_SCALE_PATTERN.search(key))


def select_whole_tensor_keys(tensors: Sequence[TensorInfo], adapted_modules: Container[str]) -> tuple[str, ...]:
    """Return the keys of `tensors`, or raise an InputError unless `is_whole_tensor` holds for all of them."""
    reject_unknown_tensors(tensor for tensor in tensors if not is_whole_tensor(tensor, adapted_modules))
    return tuple(tensor.key for tensor in tensors)


def find_unsupported_methods(keys: Sequence[str]) -> set[str]:
    """Return the names of the methods in `UNSUPPORTED_METHODS` that write any of `keys`."""
    return {method for substring, method in UNSUPPORTED_METHODS.items() if any(substring in key for key in keys)}


def reject_unknown_tensors(tensors: Iterable[TensorInfo]) -> None:
    """Raise an InputError if there are any `tensors`, naming the method that wrote them if it is recognized."""
    keys = [tensor.key for tensor in tensors]
    if not keys:
        return
    methods = find_unsupported_methods(keys)
    if methods:
        cause = f"the adapter uses {' and '.join(sorted(methods))}, which is not supported in this format or config"
    else:
        cause = "the file contains unknown tensors"
    raise InputError(f"{cause} ({format_truncated_list(keys, 2)}). {EXCLUDE_REMEDY}")


def parse_finite_number(value: object, description: str) -> float:
    """Return a config value as a float, or raise an InputError that begins with `description`."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < MAX_CONFIG_MAGNITUDE:
        raise InputError(
            f"{description} is {value!r}; expected a finite number of magnitude below {MAX_CONFIG_MAGNITUDE:g}. "
            "Correct the config."
        )
    return float(value)
