"""Read a candidate's tensor headers and config, and dispatch them to the parser for its format."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import xxhash

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.errors import InputError
from assets_pkg.io.adapter import AdapterLayout, TensorInfo
from assets_pkg.io.base_weights import read_model_config
from assets_pkg.io.discovery import CONFIG_FILE, AdapterCandidate, validate_shard_count
from assets_pkg.io.formats import diffusion, mlx, peft
from assets_pkg.io.formats.pairs import EXCLUDE_REMEDY, TensorLoader, find_unsupported_methods
from assets_pkg.io.formats.whole_tensors import mark_tied_tensors, parse_full_model_layout
from assets_pkg.io.initialization_samples import sample_initialization
from assets_pkg.io.tensors import DTYPES, get_head_and_tail, read_tensor, read_tensor_index

MAX_CONFIG_BYTES = 20_000_000
FORMAT_DETECTION_KEY_COUNT = 100
HASHED_ELEMENT_COUNT = 2**16  # at each end of a frozen tensor
# PEFT's keys for a transformers model. Unlike a diffusion model's adapter, such a file is never used without a config.
TRANSFORMERS_KEY_PATTERN = re.compile(r"base_model\.model\.(.+\.)?(layers?|h|block)\.\d+\.")


@dataclass(frozen=True)
class AdapterHeader:
    """What is known about an adapter before its weights are read in full.

    Attributes:
        layout: The modules and their scales, before `attach_base_model`.
        initialization_samples: The result of `sample_initialization`, which identifies the random initialization.
        frozen_tensor_hashes: A hash of the head and tail of each saved base weight, by tensor key.
    """

    layout: AdapterLayout
    initialization_samples: dict[str, Array]
    frozen_tensor_hashes: dict[str, str]


def read_adapter_header(root: str, candidate: AdapterCandidate) -> AdapterHeader | None:
    """Read and validate the headers and config of `candidate`, whose paths are relative to `root`.

    Returns:
        The header, or None if a file with a non-standard name contains no adapter.

    Raises:
        InputError: A file is invalid or unreadable. The message begins with that file's relative path.
    """
    paths = [f"{root}/{file}" for file in candidate.weights_files]

    def load_tensor(tensor: TensorInfo) -> Array:
        return read_tensor(paths[tensor.file_index], tensor)

    current_file = candidate.config_file
    try:
        config = _read_config(Path(f"{root}/{candidate.config_file}")) if candidate.config_file else None
        if not paths:
            raise InputError(
                "the weights are missing from this config's directory. "
                "Finish copying the adapter, or add it to the `exclude` setting."
            )
        tensor_indexes = []
        for file_index, file in enumerate(candidate.weights_files):
            current_file = file
            _validate_file_name(file, len(paths))
            tensor_indexes.append(read_tensor_index(paths[file_index], file_index))
        tensors = tuple(tensor for tensor_index in tensor_indexes for tensor in tensor_index.tensors)
        if candidate.is_full_model:
            layout = parse_full_model_layout(tensors, read_model_config(Path(paths[0]).parent))
            return AdapterHeader(mark_tied_tensors(layout, paths, may_be_copies=True), {}, {})
        if not candidate.has_standard_name and tensors and not any(is_adapter_key(tensor.key) for tensor in tensors):
            return None
        metadata = tensor_indexes[0].metadata
        layout = _parse_layout(tensors, config, metadata, load_tensor, Path(paths[0]).name)
        if not layout.modules and layout.ignored_tensor_keys:
            raise InputError(
                "the file contains no LoRA tensors, only whole tensors "
                f"({format_truncated_list(layout.ignored_tensor_keys, 2)}). {EXCLUDE_REMEDY}"
            )
        if not layout.modules:
            raise InputError(
                "the file contains no LoRA tensors, which happens when a compiled model's state dict is saved. "
                "Save the adapter again."
            )
        if layout.whole_tensors:
            layout = mark_tied_tensors(layout, paths, may_be_copies=bool(config and config.get("modules_to_save")))
        samples = sample_initialization(layout, load_tensor, is_mica=_is_mica(config, metadata))
        return AdapterHeader(layout, samples, _hash_frozen_tensors(layout, load_tensor))
    except InputError as error:
        raise InputError(f"{current_file}: {error}") from None
    except (OSError, EOFError) as error:
        raise InputError(
            f"{current_file}: the file cannot be read ({error}). Check its permissions, or copy it again."
        ) from None


def _parse_layout(
    tensors: tuple[TensorInfo, ...],
    config: dict[str, object] | None,
    metadata: dict[str, str],
    load_tensor: TensorLoader,
    file_name: str,
) -> AdapterLayout:
    first_keys = [tensor.key for tensor in tensors[:FORMAT_DETECTION_KEY_COUNT]]
    has_mlx_keys = any(mlx.FACTOR_PATTERN.fullmatch(key) for key in first_keys)
    if config is not None:
        if has_mlx_keys or "lora_parameters" in config or "fine_tune_type" in config:
            return mlx.parse_layout(tensors, config)
        return peft.parse_layout(tensors, config, load_tensor)
    is_peft_file = file_name.startswith("adapter_model") or (
        any(map(TRANSFORMERS_KEY_PATTERN.search, first_keys)) and not diffusion.has_saved_scale(tensors, metadata)
    )
    if has_mlx_keys or is_peft_file:
        raise InputError(f"{CONFIG_FILE} is missing from its directory, so the scale is unknown. Restore that file.")
    return diffusion.parse_layout(tensors, metadata, load_tensor)


def _is_mica(config: dict[str, object] | None, metadata: dict[str, str]) -> bool:
    if config is None:
        configs = [component.options for component in diffusion.parse_component_configs(metadata).values()]
    else:
        configs = [config]
    return any(str(options.get("init_lora_weights")).lower() == "mica" for options in configs)


def _read_config(path: Path) -> dict[str, object]:
    file_size = path.stat().st_size
    if file_size > MAX_CONFIG_BYTES:
        raise InputError(
            f"the file has {file_size:,} bytes, and the limit is {MAX_CONFIG_BYTES:,}. Restore the saved config."
        )
    remedy = "Correct the config, or save the adapter again."
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"the file is not valid JSON ({error}). {remedy}") from None
    if not isinstance(config, dict):
        raise InputError(f"the top-level value is not a JSON object (type {type(config).__name__}). {remedy}")
    return config


def _validate_file_name(file: str, file_count: int) -> None:
    if file.lower().endswith(".gguf"):
        raise InputError(
            "GGUF is not supported, because conversion loses the scale. "
            "Use the original adapter, or add this one to the `exclude` setting."
        )
    validate_shard_count(Path(file).name, file_count)


def is_adapter_key(key: str) -> bool:
    """Return whether a tensor's key is that of an adapter, of a supported kind or not."""
    return "lora" in key.lower() or bool(find_unsupported_methods([key]))


def _hash_frozen_tensors(layout: AdapterLayout, load_tensor: TensorLoader) -> dict[str, str]:
    hashes = {}
    for tensor in layout.frozen_tensors:
        if tensor.dtype in DTYPES:
            head, tail = get_head_and_tail(tensor, HASHED_ELEMENT_COUNT)
            hashes[tensor.key] = xxhash.xxh3_64_hexdigest(load_tensor(head).tobytes() + load_tensor(tail).tobytes())
    return hashes
