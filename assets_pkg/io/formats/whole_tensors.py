"""Describe saved tensors that are not factors: those beside an adapter's modules, and all of a full fine-tune's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from assets_pkg.errors import InputError
from assets_pkg.io import parameter_names
from assets_pkg.io.adapter import FULL_FORMAT, AdapterLayout, Module, TensorInfo, WholeTensor
from assets_pkg.io.formats.peft_config import PeftConfig
from assets_pkg.io.tensors import get_head_and_tail, iterate_chunks

WRAPPER_PATTERN = re.compile(r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
PEFT_WRAPPER_PATTERN = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")
FACTOR_BIAS_PATTERN = re.compile(r"(?P<module>.+)\.lora_B(\.\w+)?\.bias")
TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
# LyCORIS's dense differences, and the parameter that each is added to.
DIFFERENCE_SUFFIXES = {"diff": "weight", "diff_b": "bias", "w_norm": "weight", "b_norm": "bias"}
COMPARED_ELEMENT_COUNT = 2**12  # at each end of a tensor


def parse_full_model_layout(tensors: Sequence[TensorInfo], config: Mapping[str, object]) -> AdapterLayout:
    """Return the layout of a full model, which has no modules until `attach_base_model` binds it."""
    parameters = [
        tensor._replace(key=WRAPPER_PATTERN.sub("", tensor.key).removeprefix("module."))
        for tensor in tensors
        if not parameter_names.is_buffer(tensor)
    ]
    if quantized := next(filter(parameter_names.is_quantized, parameters), None):
        raise InputError(
            f"the model is quantized ({quantized.key} has dtype {quantized.dtype}), so its update is unknown. "
            "Save it unquantized, or add it to the `exclude` setting."
        )
    if unmerged := next((tensor for tensor in parameters if ".lora_" in tensor.key), None):
        raise InputError(
            f"the file is named like a full model, but has unmerged LoRA factors ({unmerged.key}). "
            "Save the adapter with PEFT's `save_pretrained`, or add it to the `exclude` setting."
        )
    return AdapterLayout(
        FULL_FORMAT,
        {},
        base_model=str(config.get("_name_or_path") or ""),
        ignored_tensor_keys=tuple(tensor.key for tensor in parameters),
        whole_tensors=tuple(WholeTensor(tensor.key, tensor) for tensor in parameters),
    )


def describe_peft_tensors(
    tensors: Sequence[TensorInfo], modules: Mapping[str, Module], config: PeftConfig
) -> tuple[WholeTensor, ...]:
    """Describe those of a PEFT adapter's whole tensors whose meaning is known."""
    descriptions = {}  # with `bias="all"`, a saved module's bias has two keys
    for tensor in tensors:
        name = PEFT_WRAPPER_PATTERN.sub("", tensor.key)
        if match := FACTOR_BIAS_PATTERN.fullmatch(tensor.key):
            if module := modules.get(match["module"]):
                bias_name = PEFT_WRAPPER_PATTERN.sub("", f"{match['module']}.bias")
                descriptions[tensor.key] = WholeTensor(bias_name, tensor, difference_scale=module.scale)
        elif name.endswith(TOKEN_ROWS_SUFFIX):
            layer_name = name.removesuffix(TOKEN_ROWS_SUFFIX)
            indices = config.get_token_indices(layer_name)
            if indices and len(tensor.shape) == 2 and len(indices) == tensor.shape[0]:
                descriptions[tensor.key] = WholeTensor(f"{layer_name}.weight", tensor, token_indices=indices)
        else:
            first = descriptions.get(name)
            key = tensor.key if first else name
            descriptions[key] = WholeTensor(name, tensor, duplicate_of=name if first else "")
    return tuple(descriptions.values())


def describe_single_file_tensors(tensors: Sequence[TensorInfo]) -> tuple[WholeTensor, ...]:
    """Describe the whole tensors of a kohya, LyCORIS or diffusers file."""
    descriptions = []
    for tensor in tensors:
        layer_name, _, suffix = tensor.key.rpartition(".")
        if suffix in DIFFERENCE_SUFFIXES:
            descriptions.append(WholeTensor(f"{layer_name}.{DIFFERENCE_SUFFIXES[suffix]}", tensor, 1.0))
        else:
            descriptions.append(WholeTensor(tensor.key, tensor))
    return tuple(descriptions)


def mark_tied_tensors(layout: AdapterLayout, paths: Sequence[str], *, may_be_copies: bool) -> AdapterLayout:
    """Return the layout with `duplicate_of` set on each embedding or output layer that equals an earlier one.

    Args:
        layout: The adapter's layout.
        paths: Its weights files.
        may_be_copies: Whether two tensors may have started equal and been trained separately. Only then is it
            necessary to compare more than their first and last elements.
    """

    def are_equal(first: TensorInfo, second: TensorInfo) -> bool:
        if (first.shape, first.is_transposed) != (second.shape, second.is_transposed):
            return False
        first_chunks, second_chunks = (
            (
                chunk
                for part in ([tensor] if may_be_copies else get_head_and_tail(tensor, COMPARED_ELEMENT_COUNT))
                for chunk in iterate_chunks(paths[tensor.file_index], part)
            )
            for tensor in (first, second)
        )
        return all(map(np.array_equal, first_chunks, second_chunks))

    originals: list[WholeTensor] = []
    whole_tensors = list(layout.whole_tensors)
    for index, whole in enumerate(whole_tensors):
        is_final_value = whole.difference_scale is None and not whole.token_indices
        is_readable = whole.tensor.dtype in parameter_names.UNQUANTIZED_DTYPES
        if is_final_value and is_readable and parameter_names.has_vocabulary_axis(whole.parameter_name):
            if original := next((other for other in originals if are_equal(other.tensor, whole.tensor)), None):
                whole_tensors[index] = whole._replace(duplicate_of=original.parameter_name)
            else:
                originals.append(whole)
    is_unchanged = tuple(whole_tensors) == layout.whole_tensors
    return layout if is_unchanged else replace(layout, whole_tensors=tuple(whole_tensors))
