"""Write an adapter incrementally, one module at a time and in any order."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.errors import InputError
from assets_pkg.io.adapter import UNKNOWN_PARAMETER, AdapterLayout, LoraModule
from assets_pkg.io.discovery import CONFIG_FILE
from assets_pkg.io.expert_fusion import INTERLEAVED_MODEL_PATTERN
from assets_pkg.io.expert_padding import find_missing_experts
from assets_pkg.io.export_template import get_lora_modules
from assets_pkg.io.formats.peft_experts import PARAMETER_DECLARATION_ORDER
from assets_pkg.io.peft_targets import EXPERT_PATTERN, build_rank_pattern, list_targets
from assets_pkg.io.tensors import HEADER_LENGTH_BYTES

# The formats that have no config file. Every other format is written as PEFT.
SINGLE_FILE_NAMES = {"kohya": "lora.safetensors", "diffusers": "pytorch_lora_weights.safetensors"}
PEFT_WEIGHTS_FILE = "adapter_model.safetensors"
TASK_TYPES_WITH_HEAD = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
FLOAT32_BYTES = 4
# Some loaders require an alpha beside every factor with this ending. Those of other spellings may reject one.
KOHYA_LORA_A_SUFFIX = ".lora_down.weight"
# Names that only Tinker's adapters have, and those of the same modules in transformers.
TINKER_RENAMES = {"model.unembed_tokens": "lm_head"}


@dataclass(frozen=True)
class AdapterWriter:
    """Writes a float32 adapter that has the modules of `template`, new ranks and a scale of 1.

    Attributes:
        template: Provides the format, the base model, and each module's name and dimensions.
        ranks: The rank of the factors that `write_files` is given for each module of `template`, per expert.
        renames: Maps a name that `write_files` is given to the name in `template`, where the two differ.

    Raises:
        InputError: The PEFT name of a module cannot be determined.
    """

    template: AdapterLayout
    ranks: dict[str, int]
    renames: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_aligned_layout(cls, layout: AdapterLayout, ranks: dict[str, int]) -> Self:
        """Return a writer that is given the aligned module names, and writes the names in the layout's own files."""
        stored_names = {name: layout.stored_names.get(name, name) for name in layout.modules}
        renames = {name: TINKER_RENAMES.get(stored_name, stored_name) for name, stored_name in stored_names.items()}
        modules = {renames[name]: module for name, module in layout.modules.items()}
        stored_ranks = {renames[name]: rank for name, rank in ranks.items()}
        return cls(replace(layout, modules=modules, stored_names={}), stored_ranks, renames)

    def add_missing_experts(self, zoo_module_names: Iterable[str]) -> Self:
        """Return a writer that also writes, as zeros, the modules of `find_missing_experts`."""
        if self._is_single_file:
            return self
        missing_modules = find_missing_experts(self._modules, zoo_module_names)
        template = replace(self.template, modules=self.template.modules | missing_modules)
        return replace(self, template=template, ranks=self.ranks | dict.fromkeys(missing_modules, 0))

    def __post_init__(self) -> None:
        for name, module in self._modules.items():
            is_mlx_expert = self.template.format == "mlx" and not module.lora_a.is_transposed
            if module.parameter_name == UNKNOWN_PARAMETER or is_mlx_expert:
                raise InputError(
                    f"This zoo cannot be exported: the PEFT name of module {name!r} is not recorded in its files."
                )
            if EXPERT_PATTERN.fullmatch(name) and INTERLEAVED_MODEL_PATTERN.search(self.template.base_model):
                raise InputError(
                    f"This zoo cannot be exported: PEFT cannot load separately stored experts, such as {name!r}, into "
                    f"{self.template.base_model}. Convert the adapters to PEFT's fused experts, and build again."
                )

    @cached_property
    def _modules(self) -> dict[str, LoraModule]:
        return get_lora_modules(self.template)

    @cached_property
    def padded_ranks(self) -> dict[str, int]:
        """The rank of each module in the file, where zeros pad the modules that a loader needs at one rank.

        Some loaders of single files apply one rank or alpha to all modules, and PEFT stacks separately stored experts.
        """
        names = [name for name in self.ranks if self._is_single_file or EXPERT_PATTERN.fullmatch(name)]
        return self.ranks | dict.fromkeys(names, max((self.ranks[name] for name in names), default=0))

    @cached_property
    def max_rank(self) -> int:
        """The largest rank of any module, per expert."""
        return max(self.ranks.values())

    @property
    def _is_single_file(self) -> bool:
        return self.template.format in SINGLE_FILE_NAMES

    @property
    def byte_count(self) -> int:
        """The total size of the tensors that `write_files` writes."""
        shapes = self._get_tensor_shapes(self._get_tensor_keys())
        return FLOAT32_BYTES * sum(map(math.prod, shapes.values()))

    def write_files(self, directory: Path, factors: Iterable[tuple[str, Array, Array]]) -> None:
        """Write the weights file and, for PEFT, the config.

        Args:
            directory: An existing directory.
            factors: For each module: its name, lora_A of shape (expert_count · rank, d_in), and lora_B of shape
                (d_out, rank · expert_count).
        """
        keys_by_module = self._get_tensor_keys()
        alpha_keys = [
            keys[0].removesuffix(KOHYA_LORA_A_SUFFIX) + ".alpha"
            for keys in keys_by_module.values()
            if keys[0].endswith(KOHYA_LORA_A_SUFFIX)
        ]
        shapes = self._get_tensor_shapes(keys_by_module) | dict.fromkeys(alpha_keys, ())
        metadata = {"format": "pt"} | ({"lora_alpha": str(self.max_rank)} if self._is_single_file else {})
        # The safetensors library would need all tensors in memory at once.
        header, file_offsets = _build_safetensors_header(shapes, metadata)
        with open(directory / SINGLE_FILE_NAMES.get(self.template.format, PEFT_WEIGHTS_FILE), "wb") as stream:

            def write_tensor(key: str, tensor: Array) -> None:
                stream.seek(file_offsets[key])
                stream.write(np.ascontiguousarray(tensor, "<f4").data)

            stream.write(header)
            # A module of rank 0 is given no factors, and stays zero.
            stream.truncate(len(header) + FLOAT32_BYTES * sum(map(math.prod, shapes.values())))
            for key in alpha_keys:
                write_tensor(key, np.array(self.max_rank))
            for aligned_name, lora_a, lora_b in factors:
                name = self.renames.get(aligned_name, aligned_name)
                if padding := self.padded_ranks[name] - self.ranks[name]:
                    lora_a = np.pad(lora_a, ((0, padding), (0, 0)))
                    lora_b = np.pad(lora_b, ((0, 0), (0, padding)))
                # Only a tied embedding has the last two keys.
                for key, tensor in zip(keys_by_module[name], (lora_a, lora_b, lora_b.T, lora_a.T), strict=False):
                    write_tensor(key, tensor)
        if not self._is_single_file:
            (directory / CONFIG_FILE).write_text(json.dumps(self._build_config(), indent=2) + "\n")

    def _get_tensor_keys(self) -> dict[str, list[str]]:
        """Return each module's keys: lora_A and lora_B, followed by those of its tied output layer, if any."""
        if self._is_single_file:
            # Loaders choose a converter by the spelling of the keys.
            return {name: [module.lora_a.key, module.lora_b.key] for name, module in self._modules.items()}
        prefix = "base_model.model."
        nested_paths = self._get_nested_paths()
        keys_by_module = {}
        for name, module in self._modules.items():
            path = prefix + nested_paths.get(name, name)
            if "lora_embedding" in module.lora_a.key:
                keys = [f"{path}.lora_embedding_A", f"{path}.lora_embedding_B"]
            else:
                keys = [f"{path}.lora_A.weight", f"{path}.lora_B.weight"]
            if module.tied_module:
                keys += [f"{prefix}{module.tied_module}.lora_{letter}.weight" for letter in "AB"]
            keys_by_module[name] = keys
        return keys_by_module

    def _get_nested_paths(self) -> dict[str, str]:
        """Return the key path of each targeted parameter.

        PEFT wraps a layer once per targeted parameter, with the first declared one innermost.
        """
        modules = self._modules

        def get_outermost_first_key(name: str) -> tuple[int, int, str]:
            parameter_name = modules[name].parameter_name
            is_declared = parameter_name in PARAMETER_DECLARATION_ORDER
            declaration_index = PARAMETER_DECLARATION_ORDER.index(parameter_name) if is_declared else 0
            return -declaration_index, len(modules[name].lora_a.key), name

        names_by_layer = defaultdict(list)
        for name, module in modules.items():
            if module.parameter_name:
                layer_name = _get_target_name(name, module).rpartition(".")[0]
                names_by_layer[layer_name].append(name)
        paths = {}
        for layer_name, names in names_by_layer.items():
            for depth, name in enumerate(sorted(names, key=get_outermost_first_key)):
                paths[name] = layer_name + ".base_layer" * depth
        return paths

    def _get_tensor_shapes(self, keys_by_module: dict[str, list[str]]) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {}
        for name, module in self._modules.items():
            row_count = self.padded_ranks[name] * module.expert_count
            shape_a = (row_count, *module.lora_a.shape[1:])
            shape_b = (module.d_out, row_count, *module.lora_b.shape[2:])
            shapes.update(zip(keys_by_module[name], (shape_a, shape_b, shape_b[::-1], shape_a[::-1]), strict=False))
        return shapes

    def _build_config(self) -> dict[str, object]:
        # PEFT adapts the output projection of nn.MultiheadAttention implicitly, with its parent.
        modules = {name: module for name, module in self._modules.items() if ".base_layer." not in name}
        ranks = {_get_target_name(name, module): self.padded_ranks[name] for name, module in modules.items()}
        ranks |= {module.tied_module: self.ranks[name] for name, module in modules.items() if module.tied_module}
        default_rank = self.max_rank  # vLLM ignores `rank_pattern`, and allocates by `r`
        rank_pattern = build_rank_pattern(ranks, default_rank)
        target_parameters = [
            _get_target_name(name, module) for name, module in modules.items() if module.parameter_name
        ]
        # PEFT ties nothing unless a target is called `embed_tokens` or `lm_head`, and GPT-2's embedding is `wte`.
        tied_names = [module.tied_module for module in modules.values() if module.tied_module]
        layer_names = [name for name, module in modules.items() if not module.parameter_name]
        config = self.template.export_config | {
            "peft_type": "LORA",
            "base_model_name_or_path": self.template.base_model or None,
            "r": default_rank,
            "lora_alpha": default_rank,
            "rank_pattern": rank_pattern,
            "alpha_pattern": rank_pattern,
            "use_rslora": False,
            "init_lora_weights": True,
            "inference_mode": True,
            "target_modules": list_targets([*layer_names, *tied_names]),
            "target_parameters": list_targets(target_parameters) or None,
            "ensure_weight_tying": bool(tied_names),
        }
        if config.get("task_type") in TASK_TYPES_WITH_HEAD:
            del config["task_type"]  # PEFT would require the weights of a task head, which an export does not have
        return config


def _get_target_name(name: str, module: LoraModule) -> str:
    """Return the module's name in a PEFT config, where a targeted `weight` parameter keeps its suffix."""
    return f"{name}.weight" if module.parameter_name == "weight" else name


def _build_safetensors_header(
    shapes: dict[str, tuple[int, ...]], metadata: dict[str, str]
) -> tuple[bytes, dict[str, int]]:
    """Return the length-prefixed header for float32 tensors of these shapes, and each tensor's offset in the file."""
    entries: dict[str, object] = {"__metadata__": metadata}
    data_offsets = {}
    end_offset = 0
    for key, shape in shapes.items():
        data_offsets[key] = end_offset
        end_offset += FLOAT32_BYTES * math.prod(shape)
        entries[key] = {"dtype": "F32", "shape": shape, "data_offsets": [data_offsets[key], end_offset]}
    header_json = json.dumps(entries).encode()
    header_json += b" " * (-len(header_json) % 8)  # aligns the data to 8 bytes
    header = len(header_json).to_bytes(HEADER_LENGTH_BYTES, "little") + header_json
    return header, {key: len(header) + offset for key, offset in data_offsets.items()}
