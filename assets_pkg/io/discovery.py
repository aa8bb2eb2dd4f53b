"""Identify and name the adapters in a file listing, without opening any file."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from assets_pkg.errors import InputError
from assets_pkg.io import training_runs
from assets_pkg.io.training_runs import CheckpointName
from assets_pkg.io.training_runs import get_run_name as get_run_name

MAX_ADAPTERS = 5_000
CONFIG_FILE = "adapter_config.json"
DIFFUSERS_STEM = "pytorch_lora_weights"
# Formats that are never read are listed too, so that their files can be reported.
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".gguf", ".pt", ".pth", ".ckpt")
ADAPTER_FILE_SUFFIXES = (*WEIGHTS_SUFFIXES, CONFIG_FILE)
# In order of precedence.
STANDARD_WEIGHTS_PATTERNS = (
    re.compile(r"adapter_model\.safetensors"),
    re.compile(r"adapter_model-\d+-of-\d+\.safetensors"),
    re.compile(r"adapter_model\.bin"),
    re.compile(r"adapter_model-\d+-of-\d+\.bin"),
    re.compile(r"adapters\.safetensors"),
    re.compile(r"pytorch_lora_weights\.safetensors"),
    re.compile(r"pytorch_lora_weights\.bin"),
)
FULL_MODEL_PATTERNS = tuple(
    re.compile(rf"{stem}{shard}\.{suffix}")
    for stem, suffix in (("model", "safetensors"), ("diffusion_pytorch_model", "safetensors"), ("pytorch_model", "bin"))
    for shard in ("", r"-\d+-of-\d+")
)
SHARD_NAME_PATTERN = re.compile(r"(\w+_)?model-\d+-of-(?P<shard_count>\d+)\.\w+")
# Any other file that may be an adapter. The lookahead excludes full models and optimizer states.
NONSTANDARD_WEIGHTS_PATTERN = re.compile(
    r"(?!(model|diffusion_pytorch_model|optimizer)(-\d+-of-\d+)?\.)(.+\.safetensors|.*(lora|adapter).*\.gguf)",
    re.IGNORECASE,
)
MLX_CHECKPOINT_PATTERN = re.compile(r"\d+_adapters\.safetensors")
# Files that trainers write beside the weights, with the same suffixes.
TRAINING_STATE_PATTERN = re.compile(
    r"(training_args|optimizer|scheduler|sampler|scaler|rng_state|.*optim_states)([-_]\d+)?\.\w+"
)
# A glob selects a checkpoint only if it spells a marker, because one like `*5` matches step numbers by accident.
EXPLICIT_GLOB_PATTERN = re.compile(r"checkpoint|epoch|step|00\d|_adapters|(^|/)ref/?$")

CHECKPOINT_REASON = "a checkpoint of a run that has a final adapter"
EARLIER_CHECKPOINT_REASON = "a checkpoint of a run that its latest usable checkpoint represents"
UNUSABLE_CHECKPOINT_REASON = "a checkpoint that is unreadable or not finite"
CHECKPOINT_REASONS = (CHECKPOINT_REASON, EARLIER_CHECKPOINT_REASON)
REFERENCE_REASON = "TRL's frozen reference copy of the initial adapter"
CONVERTED_COPY_REASON = "named like a converted copy of the adapter in its directory"
EXTRA_FILE_REASON = "in the directory of an adapter whose config describes another file"
DUPLICATE_FORMAT_REASON = "another weights file in its directory takes precedence"
FULL_MODEL_REASON = "named like a full model"
BASE_MODEL_REASON = "the base model"
UNSUPPORTED_FORMAT_REASON = "not a .safetensors file or a .bin with a standard adapter name"
NOT_SELECTED_REASON = "not selected by `include` and `exclude`"
NO_LORA_REASON = "contains no LoRA tensors"


@dataclass(frozen=True)
class AdapterCandidate:
    """Files whose names suggest one adapter. Paths are relative to the zoo's directory.

    Attributes:
        name: The adapter's name in the zoo.
        weights_files: One file, several shards, or none if only a config was listed.
        config_file: The config in the same directory, if there is one.
        has_standard_name: False if the file matched only by its suffix, so that it may not be an adapter.
    """

    name: str
    weights_files: tuple[str, ...]
    config_file: str | None = None
    has_standard_name: bool = True

    @property
    def files(self) -> tuple[str, ...]:
        """The weights files, followed by the config file."""
        return (*self.weights_files, self.config_file) if self.config_file else self.weights_files

    @property
    def is_full_model(self) -> bool:
        """Whether the weights files are named like those of a whole model."""
        return bool(find_full_model_weights(map(posixpath.basename, self.weights_files[:1])))

    @property
    def directory(self) -> str:
        """The directory of the files, or "" for the zoo's own."""
        return posixpath.dirname(self.files[0])

    @property
    def checkpoint_name(self) -> CheckpointName | None:
        """The parts of the path if it has a checkpoint marker. Unlike `name`, it does not depend on other files."""
        path = self.directory if self.has_standard_name else posixpath.splitext(self.files[0])[0]
        return training_runs.parse_checkpoint_name(path, is_file_stem=not self.has_standard_name)


class IgnoredFile(NamedTuple):
    """A weights file that was listed and not used. `path` is relative to the zoo's directory."""

    path: str
    reason: str


class Discovery(NamedTuple):
    """The candidates, sorted by name, and every other weights file, sorted by path."""

    candidates: list[AdapterCandidate]
    ignored_files: list[IgnoredFile]


class TrainingRun(NamedTuple):
    """The adapters that one run saved: its checkpoints in step order, and then its final adapter if it has one."""

    name: str
    candidates: list[AdapterCandidate]


class _Derivation(NamedTuple):
    """Why a candidate is a by-product of another adapter, and that adapter's name."""

    reason: str
    original_name: str


def classify_files(
    paths: Iterable[str],
    zoo_name: str,
    *,
    include_checkpoints: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    unusable_files: Collection[tuple[str, ...]] = (),
    base_files: Collection[str] | None = None,
) -> Discovery:
    """Assign each weights file in a listing to an adapter candidate, or give the reason that it is ignored.

    Args:
        paths: POSIX paths relative to the zoo's directory.
        zoo_name: The name for an adapter that is directly in that directory.
        include_checkpoints: Whether to keep every checkpoint. Otherwise a run is represented by its final adapter, or
            else by its latest checkpoint.
        include: Globs for `is_selected`. One that names a by-product, such as a checkpoint, keeps it.
        exclude: Globs for `is_selected`.
        unusable_files: The `files` of checkpoints that must not represent their runs.
        base_files: None without a base model. Otherwise those of `paths` that are its weights, possibly none; full
            models are then candidates.
    """
    file_names_by_directory = _group_by_directory(paths)
    candidates = _discover_candidates(file_names_by_directory, base_files)
    derivations = _find_copies(candidates, zoo_name)
    checkpoint_file_names: set[str] = set()
    if not include_checkpoints:
        derivations |= _find_superseded_checkpoints([item for item in candidates if item not in derivations])
        remaining_candidates = [item for item in candidates if item not in derivations]
        checkpoint_file_names = _list_checkpoint_file_names(remaining_candidates)
        derivations |= _find_earlier_checkpoints(remaining_candidates, exclude, unusable_files)
    reasons = {
        candidate: derivation.reason
        for candidate, derivation in derivations.items()
        if not any(_is_named_explicitly(candidate.name, derivation.original_name, glob) for glob in include)
    }
    selected = []
    kept_candidates = [candidate for candidate in candidates if candidate not in reasons]
    shared_directories = _find_shared_directories(candidates)
    # A by-product keeps the name by which `include` selected it, even if nothing beside it is kept.
    fixed_names = {item.name for item in derivations if item.directory in shared_directories}
    # So does the checkpoint that represents its run.
    fixed_names |= checkpoint_file_names
    for candidate in _name_by_directory(kept_candidates, zoo_name, fixed_names):
        if is_selected(candidate.name, include, exclude):
            selected.append(candidate)
        else:
            reasons[candidate] = NOT_SELECTED_REASON

    ignored_files = [IgnoredFile(file, reason) for item, reason in reasons.items() for file in item.weights_files]
    ignored_files += _list_unassigned_files(file_names_by_directory, candidates, base_files or ())
    return Discovery(sorted(selected, key=lambda candidate: candidate.name), sorted(ignored_files))


def discover_adapters(
    paths: Iterable[str],
    zoo_name: str,
    *,
    include_checkpoints: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    base_files: Collection[str] | None = None,
) -> list[AdapterCandidate]:
    """Return only the candidates of `classify_files`."""
    return classify_files(
        paths,
        zoo_name,
        include_checkpoints=include_checkpoints,
        include=include,
        exclude=exclude,
        base_files=base_files,
    ).candidates


def find_training_runs(
    paths: Iterable[str],
    zoo_name: str,
    members: Mapping[tuple[str, ...], str],
    exclude: Sequence[str] = (),
    base_files: Collection[str] | None = None,
) -> list[TrainingRun]:
    """Return the runs that saved several adapters, of which at least one is in the zoo, sorted by name.

    Args:
        paths: As for `classify_files`.
        zoo_name: Likewise. It also names a run whose checkpoints are directly in the zoo's directory.
        members: The name of each adapter in the zoo, by its weights files. The candidates take these names.
        exclude: Globs over the names of the adapters to leave out.
        base_files: As for `classify_files`.
    """
    candidates = _discover_candidates(_group_by_directory(paths), base_files)
    copies = _find_copies(candidates, zoo_name)
    candidates = [item for item in candidates if item not in copies]
    by_name = {item.name: item for item in candidates}
    renamed = dict(zip(candidates, _name_by_directory(candidates, zoo_name, set()), strict=True))
    superseded = _find_superseded_checkpoints(candidates)
    checkpoints_by_run = _group_checkpoints(candidates)
    final_names = {
        run: superseded[checkpoints[0]].original_name if checkpoints[0] in superseded else run
        for run, checkpoints in checkpoints_by_run.items()
    }
    run_counts = Counter(final_names.values())
    runs = []
    for run, checkpoints in checkpoints_by_run.items():
        final_name = final_names[run]
        final = by_name.get(final_name)
        # Of several series of checkpoints under one final adapter, only the one with its name is known to lead to it.
        is_matched = run_counts[final_name] == 1 or run in (final_name, training_runs.strip_final_component(final_name))
        saved = [*_sort_checkpoints(checkpoints), *([final] if final and final.weights_files and is_matched else [])]
        named = [
            replace(item, name=members[item.weights_files]) if item.weights_files in members else renamed[item]
            for item in saved
        ]
        selected = [item for item in named if is_selected(item.name, (), exclude)]
        if len(selected) > 1 and any(item.weights_files in members for item in selected):
            runs.append(TrainingRun(run or zoo_name, selected))
    return sorted(runs, key=lambda run: run.name)


def is_standard_file(name: str) -> bool:
    """Return whether `name` is a training library's default file name for an adapter's weights or config."""
    return name == CONFIG_FILE or any(pattern.fullmatch(name) for pattern in STANDARD_WEIGHTS_PATTERNS)


def find_full_model_weights(file_names: Iterable[str]) -> list[str]:
    """Return the sorted names, among those of one directory, of a whole model's weights file or shards."""
    return _find_first_matches(FULL_MODEL_PATTERNS, sorted(file_names))


def validate_shard_count(file_name: str, file_count: int) -> None:
    """Raise an InputError if `file_name` is a shard's, and gives a number of shards other than `file_count`."""
    shard_match = SHARD_NAME_PATTERN.fullmatch(file_name)
    if shard_match and (shard_count := int(shard_match["shard_count"])) != file_count:
        raise InputError(f"expected {shard_count} shards, found {file_count}. Copy the missing shards.")


def is_selected(name: str, include: Sequence[str], exclude: Sequence[str]) -> bool:
    """Return whether `name` matches a glob in `include` (or `include` is empty) and no glob in `exclude`."""
    return (not include or _matches_any_glob(name, include)) and not _matches_any_glob(name, exclude)


def validate_adapter_count(location: object, adapter_count: int) -> None:
    """Raise an InputError that names `location` if `adapter_count` exceeds `MAX_ADAPTERS`."""
    if adapter_count > MAX_ADAPTERS:
        raise InputError(
            f"{location} contains {adapter_count:,} adapters, and the limit is {MAX_ADAPTERS:,}. "
            "Select a subset with the `include` setting."
        )


def _group_by_directory(paths: Iterable[str]) -> dict[str, list[str]]:
    """Map each directory to its sorted file names, skipping hidden paths and macOS archive metadata."""
    file_names: dict[str, list[str]] = defaultdict(list)
    for path in sorted(paths):
        if not any(component.startswith((".", "__MACOSX")) for component in path.split("/")):
            directory, file_name = posixpath.split(path)
            file_names[directory].append(file_name)
    return file_names


def _discover_candidates(
    file_names_by_directory: dict[str, list[str]], base_files: Collection[str] | None
) -> list[AdapterCandidate]:
    candidates = [
        candidate
        for directory, file_names in file_names_by_directory.items()
        for candidate in _discover_in_directory(directory, file_names)
    ]
    # If there is nothing else, full models are candidates even without a base model, so that the error asks for one.
    if base_files is None and candidates:
        return candidates
    # A full model in an adapter's own directory is that adapter, merged.
    adapter_directories = {item.directory for item in candidates if item.has_standard_name}
    for directory, file_names in file_names_by_directory.items():
        files = tuple(posixpath.join(directory, name) for name in find_full_model_weights(file_names))
        if files and directory not in adapter_directories:
            candidates.append(AdapterCandidate(directory, files))
    return [item for item in candidates if item.files[0] not in (base_files or ())]


def _discover_in_directory(directory: str, file_names: list[str]) -> Iterator[AdapterCandidate]:
    """Name a candidate by its directory if its files have standard names, and otherwise by its file's stem."""
    config_file = posixpath.join(directory, CONFIG_FILE) if CONFIG_FILE in file_names else None
    standard_names = _find_first_matches(STANDARD_WEIGHTS_PATTERNS, file_names)
    other_names = [
        name for name in file_names if NONSTANDARD_WEIGHTS_PATTERN.fullmatch(name) and not is_standard_file(name)
    ]
    if standard_names or (config_file and not other_names):
        weights_files = tuple(posixpath.join(directory, file_name) for file_name in standard_names)
        yield AdapterCandidate(directory, weights_files, config_file)
    for file_name in other_names:
        path = posixpath.join(directory, file_name)
        uses_config = not standard_names or MLX_CHECKPOINT_PATTERN.fullmatch(file_name)
        yield AdapterCandidate(
            posixpath.splitext(path)[0], (path,), config_file if uses_config else None, has_standard_name=False
        )


def _find_first_matches(patterns: Sequence[re.Pattern[str]], file_names: list[str]) -> list[str]:
    for pattern in patterns:
        if matches := list(filter(pattern.fullmatch, file_names)):
            return matches
    return []


def _find_copies(candidates: list[AdapterCandidate], zoo_name: str) -> dict[AdapterCandidate, _Derivation]:
    """Find the candidates that accompany an adapter with standard file names, and are not its checkpoints."""
    standard_adapters = {item.name: item for item in candidates if item.has_standard_name and item.weights_files}
    # diffusers' advanced scripts also save NAME_emb.safetensors, which holds embeddings.
    collection_directories = _find_shared_directories(
        item for item in candidates if not item.has_standard_name and not item.name.endswith("_emb")
    )
    derivations = {}
    for candidate in candidates:
        if candidate.has_standard_name:
            parent = training_runs.get_reference_parent(candidate.name)
            if parent is not None and parent in standard_adapters:
                derivations[candidate] = _Derivation(REFERENCE_REASON, parent)
        elif not candidate.config_file and (original := standard_adapters.get(candidate.directory)):
            # diffusers' scripts name a kohya conversion after the original or after the output directory.
            stem = posixpath.basename(candidate.name)
            has_directory_name = stem == (posixpath.basename(original.name) or zoo_name)
            if original.config_file:
                derivations[candidate] = _Derivation(EXTRA_FILE_REASON, original.name)
            elif stem == f"{DIFFUSERS_STEM}_kohya" or (
                has_directory_name and original.name not in collection_directories
            ):
                derivations[candidate] = _Derivation(CONVERTED_COPY_REASON, original.name)
    return derivations


def _find_superseded_checkpoints(candidates: list[AdapterCandidate]) -> dict[AdapterCandidate, _Derivation]:
    """Find the checkpoints of the runs that have a final adapter."""
    run_names = {
        # A numbered directory is not one of kohya's or ai-toolkit's files.
        item: training_runs.strip_checkpoint_components(item.name)
        if item.has_standard_name
        else get_run_name(item.name)
        for item in candidates
    }
    finals = [item for item in candidates if item.weights_files and run_names[item] == item.name]
    shared_directories = _find_shared_directories(finals)
    final_names = {}  # by run name
    output_directory_finals = {}  # by the directory that they represent
    for final in finals:
        final_names[final.name] = final_names[training_runs.strip_final_component(final.name)] = final.name
        # A single file at the top of a zoo is one of its members, and says nothing about the subdirectories.
        if final.has_standard_name or (final.directory and final.directory not in shared_directories):
            for directory in (final.directory, training_runs.strip_final_component(final.directory)):
                output_directory_finals[directory] = final.name
    derivations = {}
    for candidate, run_name in run_names.items():
        output_directory = training_runs.get_output_directory(candidate.name)
        if run_name != candidate.name and run_name in final_names:
            derivations[candidate] = _Derivation(CHECKPOINT_REASON, final_names[run_name])
        elif output_directory is not None and output_directory in output_directory_finals:
            derivations[candidate] = _Derivation(CHECKPOINT_REASON, output_directory_finals[output_directory])
    return derivations


def _group_checkpoints(candidates: Iterable[AdapterCandidate]) -> dict[str, list[AdapterCandidate]]:
    """Return the candidates that have a checkpoint marker, by run."""
    checkpoints_by_run = defaultdict(list)
    for candidate in candidates:
        if parts := candidate.checkpoint_name:
            checkpoints_by_run[parts.run].append(candidate)
    return checkpoints_by_run


def _sort_checkpoints(checkpoints: Sequence[AdapterCandidate]) -> list[AdapterCandidate]:
    """Return, in step order, one run's checkpoints of the kind of counter that reaches the highest number."""
    parts = {item: name for item in checkpoints if (name := item.checkpoint_name)}
    highest = max(parts.values(), key=lambda name: (not name.is_temporary, name.counters[-1]))
    comparable = [item for item in parts if parts[item].counter_kind == highest.counter_kind]
    return sorted(comparable, key=lambda item: parts[item].counters)


def _list_checkpoint_file_names(candidates: list[AdapterCandidate]) -> set[str]:
    """Return the names of the checkpoints that share a directory with another candidate."""
    shared_directories = _find_shared_directories(candidates)
    return {item.name for item in candidates if item.directory in shared_directories and item.checkpoint_name}


def _find_earlier_checkpoints(
    candidates: list[AdapterCandidate], exclude: Sequence[str], unusable_files: Collection[tuple[str, ...]]
) -> dict[AdapterCandidate, _Derivation]:
    """Find all but the latest checkpoint of each run in a subdirectory. No run among `candidates` has a final."""
    nested = [item for item in candidates if (parts := item.checkpoint_name) and not parts.is_top_level]
    derivations = {}
    for run, checkpoints in _group_checkpoints(nested).items():
        selected = [item for item in checkpoints if is_selected(item.name, (), exclude)]
        # A checkpoint that is being written lacks its weights or its config.
        needs_config = any(item.config_file and item.weights_files for item in selected)
        usable = [
            item
            for item in selected
            if item.weights_files and (item.config_file or not needs_config) and item.files not in unusable_files
        ]
        latest = _sort_checkpoints(usable)[-1] if usable else None
        for item in selected:
            if item is not latest:
                reason = EARLIER_CHECKPOINT_REASON if item in usable else UNUSABLE_CHECKPOINT_REASON
                derivations[item] = _Derivation(reason, run)
    return derivations


def _is_named_explicitly(name: str, original_name: str, glob: str) -> bool:
    """Return whether `glob` asks for the by-product `name`, and does not merely cover it along with its original."""
    if glob == name:
        return True
    is_specific = _matches_any_glob(name, [glob]) and not _matches_any_glob(original_name, [glob])
    return is_specific and bool(EXPLICIT_GLOB_PATTERN.search(glob))


def _find_shared_directories(candidates: Iterable[AdapterCandidate]) -> set[str]:
    """Return the directories that contain several of `candidates`."""
    return {directory for directory, count in Counter(item.directory for item in candidates).items() if count > 1}


def _name_by_directory(
    candidates: list[AdapterCandidate], zoo_name: str, fixed_names: set[str]
) -> Iterator[AdapterCandidate]:
    """Give a file that is alone in a subdirectory that directory's name, unless its name is in `fixed_names`."""
    shared_directories = _find_shared_directories(candidates)
    for candidate in candidates:
        if candidate.directory and candidate.directory not in shared_directories and candidate.name not in fixed_names:
            yield replace(candidate, name=candidate.directory)
        else:
            yield replace(candidate, name=candidate.name or zoo_name)


def _list_unassigned_files(
    file_names_by_directory: dict[str, list[str]], candidates: list[AdapterCandidate], base_files: Collection[str]
) -> Iterator[IgnoredFile]:
    """Yield the weights files that are part of no candidate."""
    assigned_paths = {file for candidate in candidates for file in candidate.weights_files}
    for directory, file_names in file_names_by_directory.items():
        for file_name in file_names:
            path = posixpath.join(directory, file_name)
            is_weights = file_name.lower().endswith(WEIGHTS_SUFFIXES) and not TRAINING_STATE_PATTERN.fullmatch(
                file_name
            )
            if path in assigned_paths or not is_weights:
                continue
            if path in base_files:
                yield IgnoredFile(path, BASE_MODEL_REASON)
            elif is_standard_file(file_name):
                yield IgnoredFile(path, DUPLICATE_FORMAT_REASON)
            elif file_name.lower().endswith(".safetensors"):
                yield IgnoredFile(path, FULL_MODEL_REASON)
            else:
                yield IgnoredFile(path, UNSUPPORTED_FORMAT_REASON)


def _matches_any_glob(name: str, globs: Sequence[str]) -> bool:
    """A glob that matches a directory also matches every name under it."""
    return any(
        name == glob or fnmatchcase(f"{name}/", f"{glob.rstrip('/')}/*") or fnmatchcase(name, glob) for glob in globs
    )
