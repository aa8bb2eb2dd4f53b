"""Parse the variants of LoRA whose updates depend on the base weights: DoRA and unconverted PiSSA."""

import math
import re
from collections.abc import Container, Iterable
from dataclasses import replace

from assets_pkg.errors import InputError
from assets_pkg.io.adapter import DenseModule, LoraModule, Module, Operand, TensorInfo, Term
from assets_pkg.io.formats.pairs import EXCLUDE_REMEDY, RESTORE_CONFIG_REMEDY, validate_dtype
from assets_pkg.io.formats.peft_config import CONVERT_INITIALIZATION_REMEDY, PeftConfig

MAGNITUDE_PATTERN = re.compile(r"(?P<module>.+)\.(dora_scale|lora_magnitude_vector(\.[^.]+)??(\.weight)?)")


def split_magnitudes(
    tensors: Iterable[TensorInfo], module_names: Container[str]
) -> tuple[dict[str, TensorInfo], list[TensorInfo]]:
    """Return DoRA's magnitudes of the modules in `module_names`, by module name, and all other tensors."""
    magnitudes = {}
    other_tensors = []
    for tensor in tensors:
        match = MAGNITUDE_PATTERN.fullmatch(tensor.key)
        if match and match["module"] in module_names and match["module"] not in magnitudes:
            magnitudes[match["module"]] = tensor
        else:
            other_tensors.append(tensor)
    return magnitudes, other_tensors


def apply_variants(name: str, module: Module, magnitude: TensorInfo | None, config: PeftConfig | None) -> Module:
    """Return the module as DoRA if it has a `magnitude`, as PiSSA if `config` says so, or else unchanged."""
    if config and config.options.get("use_dora") and not magnitude:
        raise InputError(
            f"the config sets `use_dora`, but module {name!r} has no DoRA magnitudes. {RESTORE_CONFIG_REMEDY}"
        )
    # PEFT initializes an embedding as usual under PiSSA.
    if config and config.is_pissa and isinstance(module, LoraModule) and "lora_embedding" not in module.lora_a.key:
        if len(module.lora_a.shape) > 2 or module.parameter_name or module.rank > min(module.d_out, module.d_in):
            raise InputError(
                f"init_lora_weights is pissa, but module {name!r} is no linear layer of rank {module.rank} or more, so "
                f"its initial factors cannot be reproduced. {CONVERT_INITIALIZATION_REMEDY}"
            )
        dense = _convert_to_dense(name, module)
        initial_update = Term("truncated_base", scale=-1.0, rank=module.rank)
        module = replace(dense, terms=(*dense.terms, initial_update), method="PiSSA", initialization=None)
    return _add_magnitude(name, _convert_to_dense(name, module), magnitude) if magnitude else module


def _convert_to_dense(name: str, module: Module) -> DenseModule:
    if isinstance(module, DenseModule):
        return module
    if module.parameter_name or module.diagonal:
        raise InputError(f"DoRA is not supported on AdaLoRA or on a parameter (module {name!r}). {EXCLUDE_REMEDY}")
    is_embedding = "lora_embedding" in module.lora_a.key
    return DenseModule(
        (module.d_out, *module.lora_a.shape[1:]),
        (Term("hadamard", (Operand(module.lora_b, module.lora_a),), module.scale),),
        "LoRA",
        "embedding" if is_embedding else "linear",
        configured_rank=module.rank,
        scale=module.scale,
        initialization=module.lora_b if is_embedding else module.lora_a,
    )


def _add_magnitude(name: str, module: DenseModule, magnitude: TensorInfo) -> DenseModule:
    validate_dtype(magnitude)
    count = math.prod(magnitude.shape)
    # LyCORIS marks the normalized axis by the shape. PEFT always normalizes outputs, and stores (1, d_out, 1, ...) too.
    normalizes_inputs = magnitude.key.endswith("dora_scale") and magnitude.shape[:1] == (1,) and count > 1
    if module.d_in % count if normalizes_inputs else count != module.d_out:
        raise InputError(
            f"DoRA's tensor {magnitude.key} has shape {magnitude.shape}; expected one magnitude per row of module "
            f"{name!r} ({module.d_out} × {module.d_in}). {EXCLUDE_REMEDY}"
        )
    return replace(
        module,
        method="DoRA" if module.method == "LoRA" else f"{module.method} with DoRA",
        magnitude=magnitude._replace(shape=(count,), is_transposed=False),
        normalizes_inputs=normalizes_inputs,
    )
