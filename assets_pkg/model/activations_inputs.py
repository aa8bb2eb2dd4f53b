"""The inputs of the `activation` metric: the zoo's modules, the base model and the tokens that it runs on."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from assets_pkg._utils.hashing import compute_digest
from assets_pkg.compute.cache import Cache
from assets_pkg.compute.executor import ShardExecutor
from assets_pkg.compute.input_roots import InputRoots
from assets_pkg.compute.sharding import compute_module_usage
from assets_pkg.config import Settings
from assets_pkg.errors import InputError
from assets_pkg.io.adapter import Adapter
from assets_pkg.io.base_model_location import resolve_base_model
from assets_pkg.model.activations import ModuleShape, measure_input_roots
from assets_pkg.model.loading import LanguageModel, load_language_model
from assets_pkg.model.sampling import sample_responses
from resources.engines.local import get_file_signature

SAMPLE_COUNT = 32
SAMPLE_TOKEN_COUNT = 64
MAX_EXCERPT_COUNT = 256
MAX_EXCERPT_CHARACTERS = 512
BASE_FILE_SUFFIXES = (".safetensors", ".json", ".model", ".txt")
BASE_FILE_HASHES_KEY = "base_file_hashes"


@dataclass(frozen=True)
class ActivationInputs:
    """All that a zoo's input roots depend on.

    Attributes:
        base_directory: The base model's local files.
        shapes: The modules of all adapters.
        excerpts: The parts of `activation_text` to run, or none to sample from the base model.
        rank: The maximum rank of a root.
        seed: Seeds the samples.
    """

    base_directory: Path
    shapes: dict[str, ModuleShape]
    excerpts: list[str]
    rank: int
    seed: int

    def compute_content_digest(self, cache: Cache) -> str:
        """Return a hash that identifies the roots by content, whatever the locations of the files."""
        base_digest = _hash_base_model(self.base_directory, cache)
        return compute_digest(base_digest, self.shapes, self.rank, self.excerpts or self.seed)

    def compute_roots(self, device: str) -> InputRoots:
        """Load the base model on `device`, and run it."""
        language_model = load_language_model(str(self.base_directory), device)
        if self.excerpts:
            sequences = tokenize_excerpts(language_model, self.excerpts)
        else:
            sequences = sample_sequences(language_model, self.seed)
        return measure_input_roots(language_model, self.shapes, sequences, self.rank)


def read_activation_inputs(
    executor: ShardExecutor, settings: Settings, adapters: Sequence[Adapter]
) -> ActivationInputs:
    """Collect the inputs without loading the model. Raise InputError if the base model is unset or the text invalid."""
    if not settings.base_model:
        saved_name = next((adapter.layout.base_model for adapter in adapters if adapter.layout.base_model), None)
        hint = f"The adapters' config gives {saved_name}." if saved_name else "The adapters' files do not name it."
        raise InputError(
            "The activation metric runs the base model, and `base_model` is not set. "
            f"Pass its directory or Hub name as --base-model. {hint}"
        )
    shapes = {
        name: ModuleShape(usage.example.d_out, usage.example.d_in, usage.example.expert_count)
        for name, usage in compute_module_usage(adapters).items()
    }
    excerpts = read_excerpts(Path(settings.activation_text)) if settings.activation_text else []
    base_directory = resolve_base_model(settings.base_model, executor.engine.hub)
    return ActivationInputs(base_directory, shapes, excerpts, settings.activation_rank, settings.seed)


def read_excerpts(path: Path) -> list[str]:
    """Return the file's non-blank lines, with long ones split. Of too many, return an evenly spaced subset."""
    remedy = "Set it to a UTF-8 text file, or remove it to use samples of the base model."
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise InputError(f"`activation_text` is {path}, which cannot be read: {reason}. {remedy}") from None
    excerpts = [
        excerpt
        for line in lines
        for start in range(0, len(line), MAX_EXCERPT_CHARACTERS)
        if (excerpt := line[start : start + MAX_EXCERPT_CHARACTERS]).strip()
    ]
    if not excerpts:
        raise InputError(f"`activation_text` is {path}, which has no text. {remedy}")
    indices = np.linspace(0, len(excerpts), min(len(excerpts), MAX_EXCERPT_COUNT), endpoint=False, dtype=int)
    return [excerpts[index] for index in indices]


def tokenize_excerpts(language_model: LanguageModel, excerpts: list[str]) -> list[list[int]]:
    """Return the token ids of each excerpt that has several tokens, truncated to the context length."""
    rows = language_model.tokenizer(excerpts, verbose=False)["input_ids"]
    sequences = [list(row[: language_model.context_length]) for row in rows if len(row) > 1]
    if not sequences:
        raise InputError(
            "No line of `activation_text` has more than one token, and each line's first token is left out. "
            "Write whole sentences on each line."
        )
    return sequences


def sample_sequences(language_model: LanguageModel, seed: int) -> list[list[int]]:
    """Return the token ids of unprompted samples of the base model, each with its start token."""
    tokenizer = language_model.tokenizer
    start_token = next((token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None), 0)
    token_count = min(SAMPLE_TOKEN_COUNT, language_model.context_length or SAMPLE_TOKEN_COUNT)
    samples = sample_responses(language_model, [[start_token]] * SAMPLE_COUNT, token_count - 1, seed=seed % 2**32)
    return [sample.tokens for sample in samples]


def _hash_base_model(directory: Path, cache: Cache) -> str:
    """Hash the weights, config and tokenizer. A file is read again only if its path or signature has changed."""
    known_hashes = cache.get(BASE_FILE_HASHES_KEY, dict[str, str]) or {}
    paths = sorted(path for path in directory.glob("*") if path.suffix in BASE_FILE_SUFFIXES and path.is_file())
    hashes = {}
    for path in paths:
        key = compute_digest(str(path), get_file_signature(str(path)))
        hashes[key] = known_hashes.get(key) or _hash_file(path)
    if hashes != known_hashes:
        cache.put(BASE_FILE_HASHES_KEY, hashes, dict[str, str])
    return compute_digest([path.name for path in paths], list(hashes.values()))


def _hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest()
