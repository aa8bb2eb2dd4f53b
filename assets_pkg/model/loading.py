"""Load a causal language model in float32, and find a zoo's modules in it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg.errors import InputError
from assets_pkg.io.base_model_location import resolve_base_model
from assets_pkg.io.canonical_names import get_canonical_name
from assets_pkg.kernels.device import get_device
from resources.engines.hub import HubClient

BASE_MODEL_REMEDY = "Pass the model that the adapters were trained on as --base-model."
LOAD_OPTIONS = {"trust_remote_code": False, "local_files_only": True}


@dataclass(frozen=True)
class LanguageModel:
    """A causal language model in float32 and in evaluation mode.

    Attributes:
        name: The directory or Hub name, as the user gave it.
        model: The transformers model.
        tokenizer: Its tokenizer.
        device_name: The value of the setting `device`.
    """

    name: str
    model: Any
    tokenizer: Any
    device_name: str = "cpu"

    @property
    def context_length(self) -> int | None:
        """The maximum number of tokens in a sequence, or None if the config gives no limit."""
        length = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        return length if isinstance(length, int) and length > 0 else None

    @property
    def vocabulary_size(self) -> int:
        """The number of logits per token."""
        return int(self.model.config.get_text_config().vocab_size)

    def enter_inference(self) -> AbstractContextManager[None]:
        """Return a context without gradients or TF32, in which exhausted GPU memory raises an InputError."""
        return _enter_inference(self.name, self.device_name)


def load_language_model(base_model: str, device: str = "cpu", hub: HubClient | None = None) -> LanguageModel:
    """Load a model from safetensors files, without running any code that comes with it.

    Args:
        base_model: A directory or a Hub name.
        device: A value of the setting `device`.
        hub: As for `resolve_base_model`.

    Raises:
        InputError: If the extra `model` or the device is missing, or `base_model` is not a complete causal language
            model with a tokenizer.
    """
    if missing_packages := [name for name in ("torch", "transformers") if find_spec(name) is None]:
        raise InputError(
            f"Running the base model {base_model} needs {' and '.join(missing_packages)}. "
            "Install the `model` extra: lora-atlas[model]."
        )
    _get_torch_device(device)  # a missing GPU is reported before any download
    directory = resolve_base_model(base_model, hub)
    if not (directory / "config.json").is_file():
        raise InputError(
            f"The base model {base_model} has no config.json; expected a causal language model as transformers' "
            f"save_pretrained writes it. {BASE_MODEL_REMEDY}"
        )
    with _silence_transformers():
        config = _load_config(base_model, directory)
        tokenizer = _load_tokenizer(base_model, directory)
        model = _load_weights(base_model, directory, config)
    with _convert_memory_errors(base_model, device):
        model = model.to(device.removeprefix("torch-")).eval().requires_grad_(False)
    return LanguageModel(base_model, model, tokenizer, device)


def find_modules(language_model: LanguageModel, shapes: Mapping[str, tuple[int, int]]) -> dict[str, Any]:
    """Return the model's linear or embedding layer for each of a zoo's modules.

    Args:
        language_model: The base model.
        shapes: (d_out, d_in) by the zoo's module name. An embedding's d_in is its number of rows.

    Raises:
        InputError: If a module is missing from the model, is another kind of layer, or has another shape.
    """
    modules = find_members(language_model, shapes)
    for name, module in modules.items():
        layer_shape = get_layer_shape(module)
        if layer_shape != shapes[name]:
            description = f"a {type(module).__name__}" if layer_shape is None else f"of shape {layer_shape}"
            raise InputError(
                f"Module {name} of the base model {language_model.name} is {description}; expected a linear or "
                f"embedding layer with (d_out, d_in) = {shapes[name]}, as in the adapters. {BASE_MODEL_REMEDY}"
            )
    return modules


def find_members(language_model: LanguageModel, names: Iterable[str]) -> dict[str, Any]:
    """Return the model's submodule or parameter for each name, in any spelling with the same canonical form.

    Raises:
        InputError: If a name matches nothing, or several members.
    """
    model = language_model.model
    members = dict(model.named_modules(remove_duplicate=False)) | dict(model.named_parameters(remove_duplicate=False))
    aliases = defaultdict(list)
    for member_name in members:
        aliases[get_canonical_name(member_name)].append(member_name)
    matches = {name: [name] if name in members else aliases[get_canonical_name(name)] for name in names}
    if unmatched_names := [name for name, member_names in matches.items() if len(member_names) != 1]:
        layer_names = [name for name, member in members.items() if get_layer_shape(member)]
        raise InputError(
            f"The base model {language_model.name} lacks {len(unmatched_names):,} of the adapters' "
            f"{format_count(len(matches), 'module')}: {format_truncated_list(unmatched_names, 3)}. "
            f"Its layers are {format_truncated_list(layer_names, 4)}. {BASE_MODEL_REMEDY}"
        )
    return {name: members[member_name] for name, [member_name] in matches.items()}


def get_layer_shape(module: Any) -> tuple[int, int] | None:
    """Return (d_out, d_in) of a linear or embedding layer in LoRA's orientation, and None for anything else."""
    import torch
    from transformers.pytorch_utils import Conv1D

    if not isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D):
        return None
    row_count, column_count = module.weight.shape
    return (row_count, column_count) if isinstance(module, torch.nn.Linear) else (column_count, row_count)


def _load_config(base_model: str, directory: Path) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, PreTrainedConfig

    with _convert_load_errors(base_model, "config"):
        values, _ = PreTrainedConfig.get_config_dict(directory, local_files_only=True)
    try:
        config = AutoConfig.from_pretrained(directory, **LOAD_OPTIONS)
    except Exception as error:
        if "auto_map" not in values:
            raise _create_load_error(base_model, "config", error) from None
        raise InputError(
            f"The base model {base_model} has model_type={values.get('model_type')!r} and needs its own Python code, "
            "which lora-atlas never runs. Use a copy in an architecture that transformers includes."
        ) from None
    # transformers also registers encoders such as BERT as causal, for use with is_decoder=True.
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or is_encoder:
        raise InputError(
            f"The base model {base_model} has model_type={config.model_type!r}; expected a causal language model, "
            "such as GPT-2 or Llama. Steering, --target-kl and the activation metric run no other kind of model."
        )
    if values.get("quantization_config"):
        raise InputError(
            f"The base model {base_model} has a quantization_config; expected weights that load in float32. "
            "Pass the unquantized model as --base-model."
        )
    return config


def _load_tokenizer(base_model: str, directory: Path) -> Any:
    from transformers import AutoTokenizer

    with _convert_load_errors(base_model, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(directory, **LOAD_OPTIONS)
    # Without tokenizer files, transformers returns a tokenizer that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(
            f"The base model {base_model} has no tokenizer; expected tokenizer.json beside config.json. "
            "Save the tokenizer there with save_pretrained."
        )
    return tokenizer


def _load_weights(base_model: str, directory: Path, config: Any) -> Any:
    import torch
    from transformers import AutoModelForCausalLM

    with _convert_load_errors(base_model, "weights"):
        model, loading_info = AutoModelForCausalLM.from_pretrained(
            directory,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **LOAD_OPTIONS,
        )
    # transformers fills these with random values.
    if keys := sorted({*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])}):
        raise InputError(
            f"The base model {base_model} lacks {format_count(len(keys), 'tensor')} in the shape that "
            f"{type(model).__name__} expects: {format_truncated_list(keys, 3)}. Pass a complete causal language model, "
            "with its output layer, as --base-model."
        )
    return model


def _create_load_error(base_model: str, part: str, error: Exception) -> InputError:
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return InputError(f"Cannot load the {part} of the base model {base_model}: {reason}. {BASE_MODEL_REMEDY}")


@contextmanager
def _convert_load_errors(base_model: str, part: str) -> Iterator[None]:
    """For a damaged file, transformers, tokenizers and safetensors raise exceptions with no common base class."""
    try:
        yield
    except Exception as error:
        raise _create_load_error(base_model, part, error) from None


@contextmanager
def _silence_transformers() -> Iterator[None]:
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    has_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bar:
            logging.enable_progress_bar()


def _get_torch_device(device_name: str) -> Any:
    return get_device("torch-cpu" if device_name == "cpu" else device_name)


@contextmanager
def _convert_memory_errors(base_model: str, device_name: str) -> Iterator[None]:
    try:
        yield
    except _get_torch_device(device_name).out_of_memory_errors:
        raise InputError(
            f'The base model {base_model} does not fit the memory of device = "{device_name}" in float32, at 4 bytes '
            'per parameter. Use a larger GPU, or set device = "cpu".'
        ) from None


@contextmanager
def _enter_inference(base_model: str, device_name: str) -> Iterator[None]:
    import torch

    with (
        torch.no_grad(),
        _get_torch_device(device_name).full_precision,
        _convert_memory_errors(base_model, device_name),
        _silence_transformers(),
    ):
        yield
