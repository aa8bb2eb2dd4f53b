"""Turn the setting `base_model`, a path or a Hub id, into local files."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from assets_pkg.errors import InputError
from assets_pkg.io.hub_download import download_snapshot_files
from resources.engines.base import MODAL_SCHEME
from resources.engines.hub import NAME_EXPRESSION, HubAddress, HubClient, is_hub_address, parse_hub_address

HUB_ID_PATTERN = re.compile(rf"({NAME_EXPRESSION}(?:/{NAME_EXPRESSION})?)(?:@(?!.*\.\.)(\w\S*))?", re.ASCII)
LOCAL_SUFFIXES = (".safetensors", ".bin", ".ckpt", ".gguf", ".pt", ".pth")
# This excludes other copies of the weights, such as model.fp16.safetensors and consolidated.safetensors.
STANDARD_WEIGHTS_PATTERN = re.compile(r"(model|diffusion_pytorch_model)(-\d+-of-\d+)?\.safetensors")
METADATA_PATTERN = re.compile(
    r"(\w*config|tokenizer|vocab|added_tokens|special_tokens_map|model_index|\w+\.safetensors\.index)\.json"
    r"|(merges|vocab)\.txt|[\w.]+\.(model|tiktoken)|chat_template\.\w+"
)


def parse_base_model_address(base_model: str, base_directory: Path = Path()) -> HubAddress | None:
    """Return the Hub address of `NAME[@REVISION]`, `ORG/NAME[@REVISION]` or `hf://...`, or None for anything else.

    A path that exists under `base_directory` takes precedence over a Hub id.
    """
    if is_hub_address(base_model):
        try:
            return parse_hub_address(base_model)
        except ValueError as error:
            raise InputError(f"`base_model`: {error}") from None
    match = HUB_ID_PATTERN.fullmatch(base_model)
    if not match or base_model.endswith(LOCAL_SUFFIXES) or os.path.lexists(base_directory / base_model):
        return None
    return HubAddress(match[1], match[2]) if match[2] else HubAddress(match[1])


def resolve_base_model(base_model: str, hub: HubClient | None = None) -> Path:
    """Return the local directory or file of a base model.

    Args:
        base_model: A path, or a Hub id with an optional `@REVISION`, whose config, tokenizer and safetensors files
            are downloaded to huggingface_hub's cache.
        hub: The run's client, `executor.engine.hub`, so that every step of a run reads the same commit.

    Raises:
        InputError: If `base_model` is empty, on a Modal Volume or a missing path, or has no safetensors files.
        EngineError: If the repository is missing or inaccessible.
    """
    if not base_model:
        raise InputError("No base model is set. Pass --base-model PATH_OR_HUB_ID, or set `base_model`.")
    if base_model.startswith(MODAL_SCHEME):
        raise InputError(
            f"The base model {base_model} is on a Modal Volume, and this step reads it on the local machine. "
            "Pass a local directory or a Hub id as --base-model."
        )
    address = parse_base_model_address(base_model)
    if address is None:
        path = Path(os.path.abspath(os.path.expanduser(base_model)))
        if not path.exists():
            raise InputError(
                f"The base model {path} does not exist. Correct --base-model, or pass --base-model '' for none."
            )
        return path
    snapshot = (hub or HubClient()).open_snapshot(address)
    weights_files = _select_weights_files(snapshot.files)
    if not weights_files:
        raise InputError(
            f"The base model {base_model} has no safetensors weights. Pass a revision that has them, or a local copy "
            "written by `save_pretrained`."
        )
    directories = {"", *map(os.path.dirname, weights_files)}
    metadata_files = [
        file
        for file in snapshot.files
        if os.path.dirname(file) in directories and METADATA_PATTERN.fullmatch(os.path.basename(file))
    ]
    download_snapshot_files(snapshot, [*metadata_files, *weights_files])
    is_file = snapshot.directory != address.path
    return snapshot.local_directory / weights_files[0] if is_file else snapshot.local_directory


def _select_weights_files(files: Collection[str]) -> list[str]:
    """Return one copy of the weights. A repository may also hold other precisions, layouts and checkpoints."""
    if "model_index.json" in files:  # a diffusers pipeline, with one directory per component
        candidates = [file for file in files if file.count("/") == 1 and not file.startswith("safety_checker/")]
    else:
        candidates = [file for file in files if "/" not in file]
    standard_files = [file for file in candidates if STANDARD_WEIGHTS_PATTERN.fullmatch(os.path.basename(file))]
    return standard_files or [file for file in candidates if file.endswith(".safetensors")]
