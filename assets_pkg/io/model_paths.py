"""Normalize the Hub names, cache paths and local paths that adapters record for their base model."""

import re
from collections.abc import Iterable
from typing import NamedTuple

HUB_CACHE_PATTERN = re.compile(r"models--(?:(?P<owner>[^/]+?)--)?(?P<name>[^/]+)/snapshots/(?P<commit>[^/]*)")
HOME_DIRECTORY_PATTERN = re.compile(r"^([a-z]:)?/(home|users)/[^/]+(?=/)")
WORD_SEPARATOR_PATTERN = re.compile(r"[-_ ]")
# In a path of two components, these and the storage directories are local directories rather than Hub owners.
LOCAL_DIRECTORY_PATTERN = re.compile(r"checkpoints|ckpts?|base|outputs?|runs|results")
# Directories that say where a model is stored, and not which model it is.
STORAGE_DIRECTORY_PATTERN = re.compile(
    r"|[.~]|\.\.|[a-z]:|\.?cache|(hf_|base_|pretrained_)?models?|pretrained|weights|hub|huggingface|modelscope"
    r"|root|mnt|opt|srv|tmp|data|scratch|workspace|content|shared?|storage|nfs"
)
# Words that training runs put in the names of their outputs.
TRAINING_WORD_PATTERN = re.compile(
    r"(merged?|fused|final|best|last|latest|sft|dpo|ppo|grpo|rlhf|cpt|ft|finetuned?|tuned|trained|checkpoint|ckpt"
    r"|epoch|step|stage|run|exp|out|output|export)s?\d*"
)
GENERIC_WORD_PATTERN = re.compile(r"model|base|hf|full|v?[\d.]*")
RELEASE_NUMBER_PATTERN = re.compile(r"(?!v\d).*\d.*")  # as in gpt2 and phi-2
MODEL_SIZE_PATTERN = re.compile(r"(\d+x)?\d+(\.\d+)?[bm]|tiny|mini|small|base|medium|large|x+l")


class ModelPath(NamedTuple):
    """A base model's location, in lower case.

    Attributes:
        name: The repository's name, or the last component of a local path.
        owner: The Hub user or organization, or "".
        commit: The snapshot of a path into the Hub's cache, or "".
        directories: The parent directories that may distinguish two local models of one name, outermost first.
        is_local: Whether it is a path outside the Hub's cache.
    """

    name: str
    owner: str = ""
    commit: str = ""
    directories: tuple[str, ...] = ()
    is_local: bool = False


def parse_model_paths(base_models: Iterable[str]) -> dict[str, ModelPath]:
    """Return the normalized form of each name or path. A published model's `directories` are empty."""
    paths = {base_model: _parse_model_path(base_model) for base_model in base_models}
    hub_names = {path.name for path in paths.values() if path.owner}
    return {
        base_model: path._replace(directories=()) if _is_published_name(path.name, hub_names) else path
        for base_model, path in paths.items()
    }


def is_same_location(first: ModelPath, second: ModelPath) -> bool:
    """Return whether two results of one call to `parse_model_paths` name one model, whatever its revision."""
    if first.name != second.name:
        return False
    if _is_training_output(first.name):
        # Any run may write such a name, so its location identifies it, and a Hub owner may be a relative directory.
        first, second = (path._replace(directories=(path.owner,)) if path.owner else path for path in (first, second))
    elif first.owner or second.owner:
        return first.owner == second.owner or not (first.owner and second.owner)
    shorter, longer = sorted((first.directories, second.directories), key=len)
    if not shorter and _is_generic_name(first.name):
        return not longer
    return longer[len(longer) - len(shorter) :] == shorter


def _parse_model_path(base_model: str) -> ModelPath:
    # ModelScope's cache writes each dot of a name as three underscores.
    path = base_model.replace("\\", "/").replace("___", ".").lower().rstrip("/").removesuffix(".safetensors")
    if match := HUB_CACHE_PATTERN.search(path):
        return ModelPath(match["name"], match["owner"] or "", match["commit"])
    *parents, name = HOME_DIRECTORY_PATTERN.sub("~", path).split("/")
    directories = tuple(parent for parent in parents if not STORAGE_DIRECTORY_PATTERN.fullmatch(parent))
    if len(parents) == len(directories) == 1 and not LOCAL_DIRECTORY_PATTERN.fullmatch(parents[0]):
        return ModelPath(name, parents[0])
    if not directories and _is_training_output(name):
        directories = tuple(parent for parent in path.split("/")[:-1] if parent.strip("."))
    return ModelPath(name.rpartition("--")[2], directories=directories, is_local=True)


def _is_published_name(name: str, hub_names: set[str]) -> bool:
    """Return whether `name` identifies a model in any directory, as `llama-3-8b` does and `sft-merged` does not."""
    words = WORD_SEPARATOR_PATTERN.split(name)
    if any(map(TRAINING_WORD_PATTERN.fullmatch, words)):
        return False
    has_number = any(MODEL_SIZE_PATTERN.fullmatch(word) or RELEASE_NUMBER_PATTERN.fullmatch(word) for word in words)
    return name in hub_names or (has_number and not _is_generic_name(name))


def _is_training_output(name: str) -> bool:
    """Return whether `name` says that it was trained, and not from which model, as `sft-merged` does."""
    return _is_generic_name(name) and any(map(TRAINING_WORD_PATTERN.fullmatch, WORD_SEPARATOR_PATTERN.split(name)))


def _is_generic_name(name: str) -> bool:
    """Return whether no word of `name` could name a model family."""
    patterns = (TRAINING_WORD_PATTERN, GENERIC_WORD_PATTERN, MODEL_SIZE_PATTERN)
    return all(any(pattern.fullmatch(word) for pattern in patterns) for word in WORD_SEPARATOR_PATTERN.split(name))
