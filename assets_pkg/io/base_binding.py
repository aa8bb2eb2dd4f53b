"""Bind an adapter's layout to a base model: find the weights that its updates need, and count its whole tensors."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from assets_pkg.errors import InputError
from assets_pkg.io import parameter_names
from assets_pkg.io.adapter import (
    FULL_FORMAT,
    AdapterLayout,
    BaseWeight,
    DenseModule,
    LayerType,
    LoraModule,
    Module,
    Operand,
    TensorInfo,
    Term,
    WholeTensor,
)
from assets_pkg.io.base_model import contradicts_base_model
from assets_pkg.io.base_weights import BaseModel
from assets_pkg.io.tensors import transpose_tensor

OUTPUT_LAYER_NAME = "lm_head"
WHOLE_TENSOR_METHOD = "whole tensor"
LAYER_INDEX_PATTERN = re.compile(r"\.\d+\.")
WRONG_BASE_REMEDY = "Pass the model that it was trained on as `--base-model`, or add it to the `exclude` setting."
HALF_PRECISION_DTYPES = ("F16", "BF16")
TRANSPOSED_LAYER_TYPES = ("embedding", "fan_in_fan_out")


def attach_base_model(
    layout: AdapterLayout, base: BaseModel | None, same_base_models: Sequence[str] = ()
) -> AdapterLayout:
    """Return the layout with its base weights, and with its whole tensors as modules. No file is read.

    Every layout from a header must pass through this function, with or without a base, before `align_layouts`.

    Args:
        layout: As read from the header. The result equals it if nothing in it depends on the base.
        base: The result of `read_base_model`, or None if the user gave no base model.
        same_base_models: Names or paths that the user declares to have identical weights.

    Raises:
        InputError: The adapter needs a base and there is none, or the base is not the adapter's. The caller adds the
            adapter's file to the message.
    """
    if base is None:
        _validate_needs_no_base(layout)
        return layout
    return _attach_base_model_cached(layout, base, tuple(same_base_models))


@lru_cache(maxsize=16)
def _validate_needs_no_base(layout: AdapterLayout) -> None:
    methods = _list_dependent_methods(layout)
    if layout.format != FULL_FORMAT and not methods:
        return
    subject = f"the adapter uses {methods[0]}" if methods else "the file is a full model"
    hint = f"its config gives {layout.base_model}" if layout.base_model else "its files do not name one"
    raise InputError(
        f"{subject}, so its update cannot be computed without the base weights. Pass the base model as "
        f"`--base-model` ({hint}), or add it to the `exclude` setting."
    )


@lru_cache(maxsize=16)
def _attach_base_model_cached(
    layout: AdapterLayout, base: BaseModel, same_base_models: tuple[str, ...]
) -> AdapterLayout:
    # A full model's config names whatever it was last loaded from, which may be one of its own checkpoints.
    if layout.format != FULL_FORMAT and contradicts_base_model(layout.base_model, base.location, same_base_models):
        raise InputError(
            f"its config gives the base model {layout.base_model}, but `--base-model` is {base.location}. Pass that "
            "model, or list both in `same_base_models` if they have the same weights."
        )
    if layout.conventions.get("layer_replication", "None") != "None":
        if _list_dependent_methods(layout):
            raise InputError(
                "the config sets `layer_replication`, so its layers are not those of the base model. "
                "Add the adapter to the `exclude` setting."
            )
        return layout
    if layout.format == FULL_FORMAT:
        _validate_same_layers(layout.whole_tensors, base)
    modules = {name: _bind_module(name, module, base) for name, module in layout.modules.items()}
    whole_modules, counted_keys = _create_whole_modules(layout, base)
    if not modules and not whole_modules:
        raise InputError(f"none of its tensors is in the base model {base.location}. {WRONG_BASE_REMEDY}")
    if modules == layout.modules and not counted_keys:
        return layout
    return replace(
        layout,
        base_model="" if layout.format == FULL_FORMAT else layout.base_model,
        modules=dict(sorted((modules | whole_modules).items())),
        ignored_tensor_keys=tuple(key for key in layout.ignored_tensor_keys if key not in counted_keys),
        whole_tensors=(),
    )


def _list_dependent_methods(layout: AdapterLayout) -> list[str]:
    """Return the method of each module that needs the base weights."""
    modules = layout.modules.values()
    return [module.method for module in modules if isinstance(module, DenseModule) and module.needs_base]


def _bind_module(name: str, module: Module, base: BaseModel) -> Module:
    """Verify the module's shape against the base, and return it with its base weight if it needs one."""
    parameter_name = f"{name}.weight"
    weight = base.find_weight(parameter_name)
    if weight is None:
        if isinstance(module, DenseModule) and module.needs_base:
            raise InputError(f"the base model {base.location} has no weight for module {name!r}. {WRONG_BASE_REMEDY}")
        return module
    if isinstance(module, LoraModule) or not module.needs_base:
        _validate_independent_module(name, module, weight)
        # Only the base gives the kernel size of a convolution whose factors are flattened.
        is_convolution = len(weight.tensor.shape) > 2 and weight.tensor.shape[0] == module.d_out
        return (
            replace(module, shape=weight.tensor.shape) if isinstance(module, DenseModule) and is_convolution else module
        )
    # The adapter's keys identify an embedding. Its `fan_in_fan_out` is unreliable, since PEFT overrides it per layer.
    is_conv1d = base.get_layer_type(weight.tensor.key, len(weight.tensor.shape)) == "fan_in_fan_out"
    layer_type: LayerType = "fan_in_fan_out" if is_conv1d else module.layer_type
    tensor = _orient_tensor(weight.tensor, layer_type)
    if (tensor.shape[0], math.prod(tensor.shape[1:])) != (module.d_out, module.d_in):
        raise _create_shape_error(name, (module.d_out, module.d_in), weight)
    if module.normalizes_inputs and module.magnitude and module.magnitude.shape != tensor.shape[1:2]:
        raise _create_shape_error(module.magnitude.key, module.magnitude.shape, weight)
    return replace(module, shape=tensor.shape, layer_type=layer_type, base=weight._replace(tensor=tensor))


def _validate_independent_module(name: str, module: Module, weight: BaseWeight) -> None:
    """Raise an InputError if the module fits the weight in neither orientation, a resized vocabulary aside."""
    if module.expert_count > 1 or len(weight.tensor.shape) < 2:
        return
    base_dimensions = [weight.tensor.shape[0], math.prod(weight.tensor.shape[1:])]
    dimensions = (module.d_out, module.d_in)
    is_resized = parameter_names.has_vocabulary_axis(f"{name}.weight") and base_dimensions[1] in dimensions
    if sorted(dimensions) != sorted(base_dimensions) and not is_resized:
        raise _create_shape_error(name, dimensions, weight)


def _create_shape_error(name: str, shape: tuple[int, ...], weight: BaseWeight) -> InputError:
    return InputError(
        f"{name} has shape {shape}, but {weight.tensor.key} in the base model {weight.path} has shape "
        f"{weight.tensor.shape}. {WRONG_BASE_REMEDY}"
    )


def _validate_same_layers(whole_tensors: Sequence[WholeTensor], base: BaseModel) -> None:
    """Raise an InputError if a full model has more or fewer layers than the base. Their heads may differ."""
    weights = {whole.parameter_name: base.find_stored_weight(whole.parameter_name) for whole in whole_tensors}
    matched_keys = {weight.tensor.key for weight in weights.values() if weight}
    matched_names = {name for name, weight in weights.items() if weight}
    for owner, names, matched in (("it", weights, matched_names), ("the base model", base.weights, matched_keys)):
        matched_families = {LAYER_INDEX_PATTERN.sub("*", name) for name in matched}
        for name in names:
            if name not in matched and LAYER_INDEX_PATTERN.sub("*", name) in matched_families:
                raise InputError(
                    f"its layers differ from those of the base model {base.location}: only {owner} has {name}. "
                    f"{WRONG_BASE_REMEDY}"
                )


def _create_whole_modules(layout: AdapterLayout, base: BaseModel) -> tuple[dict[str, DenseModule], set[str]]:
    """Return the modules of the whole tensors that the base has too, and the keys of the tensors that they count."""
    tied_groups = defaultdict(list)
    for whole in layout.whole_tensors:
        tied_groups[whole.duplicate_of or whole.parameter_name, whole.difference_scale is None].append(whole)

    def get_precedence(whole: WholeTensor) -> tuple[bool, bool]:
        is_output_layer = bool(parameter_names.OUTPUT_LAYER_PATTERN.search(whole.parameter_name))
        return is_output_layer, base.find_stored_weight(whole.parameter_name) is None

    modules: dict[str, DenseModule] = {}
    counted_keys = set()
    for group in tied_groups.values():
        whole, *duplicates = sorted(group, key=get_precedence)
        if layout.format == FULL_FORMAT and not duplicates:
            whole = _rename_tied_output_layer(whole, layout, base)
        name = _get_module_name(whole.parameter_name, base)
        module = None if name in layout.modules else _create_whole_module(whole, base)
        if module is None:
            continue
        if name in modules:  # a saved bias, and the bias of lora_B
            previous = modules[name]
            module = replace(module, terms=previous.terms + module.terms, base=previous.base or module.base)
        if duplicates and module.layer_type == "embedding":
            module = replace(module, tied_module=_get_module_name(duplicates[-1].parameter_name, base))
        elif _has_unsaved_tied_head(whole, layout, base):
            module = replace(module, tied_module=OUTPUT_LAYER_NAME)
        modules[name] = module
        counted_keys |= {member.tensor.key for member in group}
    return modules, counted_keys


def _has_unsaved_tied_head(whole: WholeTensor, layout: AdapterLayout, base: BaseModel) -> bool:
    """Return whether the tensor is an embedding whose update also applies to an output layer that was not saved."""
    # PEFT unties a module in `modules_to_save`, but not an embedding with trainable tokens.
    if layout.format != FULL_FORMAT and not whole.token_indices:
        return False
    return (
        not parameter_names.OUTPUT_LAYER_PATTERN.search(whole.parameter_name)
        and base.is_language_model
        and base.may_tie_embeddings
        and base.find_weight(whole.parameter_name) == base.token_embedding
        and all(
            other.tensor == whole.tensor or not parameter_names.OUTPUT_LAYER_PATTERN.search(other.parameter_name)
            for other in layout.whole_tensors
        )
    )


def _rename_tied_output_layer(whole: WholeTensor, layout: AdapterLayout, base: BaseModel) -> WholeTensor:
    """Name a tied weight as the embedding if a full model saved it only as the output layer."""
    if not base.token_embedding or not parameter_names.OUTPUT_LAYER_PATTERN.search(whole.parameter_name):
        return whole
    if any(parameter_names.TOKEN_EMBEDDING_PATTERN.search(other.parameter_name) for other in layout.whole_tensors):
        return whole
    return whole._replace(parameter_name=base.token_embedding.tensor.key) if base.may_tie_embeddings else whole


def _get_module_name(parameter_name: str, base: BaseModel) -> str:
    """Return the name that a LoRA on the parameter has. PEFT has its own for the weights of nn.MultiheadAttention."""
    attention_name = parameter_name.removesuffix(".out_proj.weight")
    if attention_name != parameter_name and base.find_stored_weight(f"{attention_name}.in_proj_weight"):
        return f"{attention_name}.base_layer.out_proj"
    return parameter_name.removesuffix(".in_proj_weight").removesuffix(".weight")


def _create_whole_module(whole: WholeTensor, base: BaseModel) -> DenseModule | None:
    """Return None for a tensor without a counterpart: a new head, or a resized vocabulary."""
    weight = base.find_weight(whole.parameter_name)
    if weight is None or whole.tensor.dtype not in parameter_names.UNQUANTIZED_DTYPES or 0 in whole.tensor.shape:
        return None
    base_shape = weight.tensor.shape
    shape = whole.tensor.shape
    if whole.token_indices:
        if max(whole.token_indices) >= base_shape[0]:
            return None
        shape = (base_shape[0], *shape[1:])
    if shape != base_shape:
        # Outside the layers, only the first dimension may differ: that of the tokens, positions or classes.
        if shape[1:] == base_shape[1:] and not LAYER_INDEX_PATTERN.search(weight.tensor.key):
            return None
        raise _create_shape_error(whole.parameter_name, shape, weight)

    layer_type = base.get_layer_type(whole.parameter_name, len(shape))
    operands = (Operand(_orient_tensor(whole.tensor, layer_type)),)
    weight = weight._replace(tensor=_orient_tensor(weight.tensor, layer_type))
    if whole.tensor.dtype in HALF_PRECISION_DTYPES and whole.tensor.dtype != weight.tensor.dtype:
        weight = weight._replace(rounding_dtype=whole.tensor.dtype)
    if whole.difference_scale is not None:
        term = Term("hadamard", operands, whole.difference_scale)
    elif whole.token_indices:
        term = Term("token_difference", (Operand(whole.tensor),), token_indices=whole.token_indices)
    else:
        term = Term("difference", operands)
    module = DenseModule(weight.tensor.shape, (term,), WHOLE_TENSOR_METHOD, layer_type)
    return replace(module, base=weight) if module.needs_base else module


def _orient_tensor(tensor: TensorInfo, layer_type: LayerType) -> TensorInfo:
    """Return a stored parameter in the shape of a `DenseModule`."""
    if len(tensor.shape) < 2:
        return tensor._replace(shape=(math.prod(tensor.shape), 1))
    if layer_type == "parameter":
        return tensor._replace(shape=(math.prod(tensor.shape[:-1]), tensor.shape[-1]))
    return transpose_tensor(tensor) if layer_type in TRANSPOSED_LAYER_TYPES else tensor
