"""Index the tensors of a base model, and find the one that an adapter's name refers to."""

import json
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from assets_pkg._utils.hashing import compute_digest
from assets_pkg.errors import InputError
from assets_pkg.io import parameter_names
from assets_pkg.io.adapter import BaseWeight, LayerType
from assets_pkg.io.canonical_names import get_canonical_name
from assets_pkg.io.discovery import find_full_model_weights, validate_shard_count
from assets_pkg.io.tensors import read_tensor_index

MODEL_CONFIG_FILE = "config.json"
LEGACY_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
LEGACY_NORM_PATTERN = re.compile(r"LayerNorm\.(gamma|beta)$")
LANGUAGE_MODEL_CLASS_PATTERN = re.compile(r"ForCausalLM|LMHeadModel|ForConditionalGeneration")
QUANTIZED_REMEDY = "Pass the unquantized model as `--base-model`."


@dataclass(frozen=True, eq=False)
class BaseModel:
    """The headers of a base model. It can be pickled, so a worker may read it.

    Attributes:
        location: The absolute path of its directory or file.
        files: The absolute paths of its weights files.
        weights: Its parameters as stored, by key.
        may_tie_embeddings: False if its config says that the output layer has its own weight.
        is_language_model: Whether its config names a class whose output layer is `lm_head`.
    """

    location: str
    files: tuple[str, ...]
    weights: dict[str, BaseWeight]
    may_tie_embeddings: bool
    is_language_model: bool

    def list_files_under(self, root: str) -> list[str]:
        """Return the paths, relative to the directory `root`, of the weights files that are inside it."""
        resolved_root = Path(root).resolve()
        paths = [Path(file).parent.resolve() / Path(file).name for file in self.files]
        return [path.relative_to(resolved_root).as_posix() for path in paths if path.is_relative_to(resolved_root)]

    def find_weight(self, parameter_name: str) -> BaseWeight | None:
        """Return the parameter with this name, whatever its wrapper prefix, or else the one that is tied to it."""
        return self.find_stored_weight(parameter_name) or self._find_tied_weight(parameter_name)

    def find_stored_weight(self, parameter_name: str) -> BaseWeight | None:
        """Like `find_weight`, but return None for a name that the files omit because it is tied."""
        if parameter_name in self.weights:
            return self.weights[parameter_name]
        for spelling in _list_spellings(parameter_name):
            for keys_by_spelling in self._keys_by_spelling:
                if len(keys := keys_by_spelling.get(spelling, [])) == 1:
                    return self.weights[keys[0]]
        return None

    def get_layer_type(self, parameter_name: str, dimension_count: int) -> LayerType:
        """Return the type of the layer that a parameter with `dimension_count` dimensions belongs to."""
        if dimension_count < 2 or not parameter_name.endswith((".weight", ".in_proj_weight")):
            return "parameter"
        if dimension_count == 2 and parameter_names.EMBEDDING_PATTERN.search(parameter_name):
            return "embedding"
        if self._has_conv1d_layers and parameter_names.CONV1D_PATTERN.search(parameter_name):
            return "fan_in_fan_out"
        return "linear"

    @cached_property
    def token_embedding(self) -> BaseWeight | None:
        """The input embedding, if its name is familiar."""
        keys = filter(parameter_names.TOKEN_EMBEDDING_PATTERN.search, self.weights)
        matrices = [self.weights[key] for key in keys if len(self.weights[key].tensor.shape) == 2]
        return max(matrices, key=lambda weight: weight.tensor.shape, default=None)

    @cached_property
    def _has_conv1d_layers(self) -> bool:
        """Whether the model is like GPT-2. Other models give the same names to linear layers."""
        shapes = [weight.tensor.shape for key, weight in self.weights.items() if key.endswith(".c_attn.weight")]
        return any(len(shape) == 2 and shape[1] == 3 * shape[0] for shape in shapes)

    @cached_property
    def _keys_by_spelling(self) -> list[dict[str, list[str]]]:
        """One index for each position in the result of `_list_spellings`."""
        indexes: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for key in self.weights:
            for position, spelling in enumerate(_list_spellings(key)):
                indexes[position][spelling].append(key)
        return list(indexes.values())

    def _find_tied_weight(self, parameter_name: str) -> BaseWeight | None:
        if not self.may_tie_embeddings:
            return None
        if parameter_names.OUTPUT_LAYER_PATTERN.search(parameter_name):
            return self.token_embedding
        if parameter_names.TOKEN_EMBEDDING_PATTERN.search(parameter_name):
            return self.token_embedding or self.weights.get("lm_head.weight")
        return None


def read_base_model(location: Path | str) -> BaseModel:
    """Read the headers of the model in a directory or in one weights file.

    Raises:
        InputError: The weights are missing, unreadable or quantized.
    """
    path = Path(os.path.abspath(location))  # the files of a Hub snapshot are links whose targets have no names
    current_path = path
    weights = {}
    try:
        files = [path] if path.is_file() else [path / name for name in find_full_model_weights(os.listdir(path))]
        if not files:
            raise InputError("it has no model.safetensors and no shards. Pass the directory that holds the weights.")
        for current_path in files:
            validate_shard_count(current_path.name, len(files))
            status = current_path.stat()
            signature = compute_digest(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
            for tensor in read_tensor_index(str(current_path)).tensors:
                if parameter_names.is_quantized(tensor):
                    raise InputError(f"it is quantized ({tensor.key} has dtype {tensor.dtype}). {QUANTIZED_REMEDY}")
                if tensor.dtype in parameter_names.UNQUANTIZED_DTYPES and not parameter_names.is_buffer(tensor):
                    weights[tensor.key] = BaseWeight(str(current_path), signature, tensor)
    except InputError as error:
        raise InputError(f"The base model {current_path} cannot be used: {error}") from None
    except OSError as error:
        raise InputError(f"The base model {current_path} cannot be read ({error}). Check `--base-model`.") from None
    config = read_model_config(files[0].parent)
    if config.get("quantization_config"):
        raise InputError(
            f"The base model {path} is quantized: its config has `quantization_config`. {QUANTIZED_REMEDY}"
        )
    return BaseModel(
        str(path),
        tuple(map(str, files)),
        weights,
        may_tie_embeddings=config.get("tie_word_embeddings") is not False,
        is_language_model=bool(LANGUAGE_MODEL_CLASS_PATTERN.search(str(config.get("architectures")))),
    )


def read_model_config(directory: Path) -> dict[str, Any]:
    """Return the directory's config.json, or an empty dict if it is missing or invalid, since it is optional."""
    try:
        config = json.loads((directory / MODEL_CONFIG_FILE).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return config if isinstance(config, dict) else {}


def _list_spellings(parameter_name: str) -> list[str]:
    """Return the name with underscores for dots; without known wrappers; and without a first component like `bert`."""
    name = LEGACY_NORM_PATTERN.sub(lambda match: LEGACY_NORM_NAMES[match[0]], parameter_name)
    layer_name, _, suffix = name.replace(".base_layer.", ".").rpartition(".")
    spellings = [layer_name.replace(".", "_"), get_canonical_name(layer_name)]
    if layer_name.count(".") > 1 or layer_name.startswith("gpt_neox."):
        spellings.append(get_canonical_name(layer_name.partition(".")[2]))
    return [f"{spelling}.{suffix}" for spelling in spellings]
