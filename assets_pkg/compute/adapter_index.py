"""Index the comparable adapters in one or several sources, reading only the headers that are not cached."""

import logging
import posixpath
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.escaping import escape_control_characters, escape_undecodable_bytes, validate_path_encoding
from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg._utils.hashing import compute_digest
from assets_pkg._utils.threads import split_range
from assets_pkg.compute import tasks
from assets_pkg.compute.base_model import bind_headers
from assets_pkg.compute.executor import ShardExecutor, SourceSignatures
from assets_pkg.compute.header_cache import CachedHeader, compute_files_key, load_headers, save_headers
from assets_pkg.compute.sources import (
    ListedCandidate,
    ListedSource,
    collect_signatures,
    download_candidates,
    find_unmatched_globs,
    get_hub_commits,
    group_by_source,
    is_remote_non_adapter,
    list_sources,
    merge_signatures,
    select_candidates,
)
from assets_pkg.compute.statistics import compute_identities, raise_if_unreadable
from assets_pkg.config import SelectionOptions, format_source
from assets_pkg.errors import InputError, ValidationError
from assets_pkg.io.adapter import Adapter
from assets_pkg.io.comparability import validate_comparability
from assets_pkg.io.discovery import (
    NO_LORA_REASON,
    AdapterCandidate,
    IgnoredFile,
    validate_adapter_count,
)
from assets_pkg.io.expert_fusion import fuse_adapter_experts
from assets_pkg.io.headers import AdapterHeader
from assets_pkg.io.ignored_files import format_ignored_files
from assets_pkg.io.module_names import align_layouts

ZOO_REMEDY = "Keep one group with the `include` or `exclude` setting."
REFERENCE_REMEDY = "Pass only adapters for the zoo's base model that share some of its modules."
REMOTE_HEADER_BATCH_SIZE = 64
NON_FINITE_KEY = "non_finite_checkpoints"  # the error messages by identity key, so that no build reads them again

logger = logging.getLogger("lora_atlas")


@dataclass(frozen=True)
class AdapterIndex:
    """The adapters of one or several sources, sorted by name. Every list but the last has one element per adapter.

    Attributes:
        adapters: With aligned module names.
        headers: Bound to the base model, but with the original module names.
        file_sizes: The size in bytes of each of the adapter's files, config included, by relative path.
        identity_keys: Each changes whenever the adapter's files or module names do.
        signatures: The signatures of all those files, and of the base model's if an update reads them.
        ignored_files: Every other weights file in the sources, sorted by path.
        hub_commits: The commit that was read of each source on the Hub, by location.
    """

    adapters: list[Adapter]
    headers: list[AdapterHeader]
    file_sizes: list[dict[str, int]]
    identity_keys: list[str]
    signatures: SourceSignatures
    ignored_files: list[IgnoredFile]
    hub_commits: dict[str, str] = field(default_factory=dict)

    @property
    def names(self) -> tuple[str, ...]:
        """The adapter names."""
        return tuple(adapter.name for adapter in self.adapters)

    @property
    def initialization_samples(self) -> list[dict[str, Array]]:
        """Each adapter's samples of lora_A."""
        return [header.initialization_samples for header in self.headers]


def index_adapters(
    executor: ShardExecutor,
    source: str | Sequence[str],
    selection: SelectionOptions,
    *,
    reference_adapters: Sequence[Adapter] = (),
    commits: Mapping[str, str] | None = None,
) -> AdapterIndex:
    """Find, read and validate the headers of the selected adapters. Those on the Hub are downloaded first.

    Args:
        executor: Lists and reads the files.
        source: A directory, a file, a Modal address or a Hub address, or a list of them.
        selection: Which adapters to index.
        reference_adapters: A zoo whose module names the adapters adopt, and with which they must be comparable.
        commits: The commit at which to read a Hub source, by location. By default, the current one of its revision.

    Raises:
        ValidationError: If an adapter is unreadable, or the adapters are not comparable.
        InputError: If there are no adapters, too many, two with the same name, or a path that is not UTF-8.
    """
    sources = list_sources(executor.engine, source, selection.base_model, commits)
    if unmatched_globs := find_unmatched_globs(sources, selection):
        logger.warning(f"No adapter matches {format_truncated_list(unmatched_globs)} in `include` or `exclude`.")
    checkpoint_errors: dict[ListedCandidate, str] = {}
    while True:
        candidates, ignored_files = select_candidates(sources, selection, checkpoint_errors)
        if not candidates:
            raise_if_unreadable(format_source(source), list(checkpoint_errors.values()))
        try:
            return _index_candidates(executor, sources, candidates, ignored_files, selection, reference_adapters)
        except _UnusableCheckpointsError as error:
            checkpoint_errors |= error.messages


def index_checkpoints(
    executor: ShardExecutor,
    sources: Sequence[ListedSource],
    candidates: list[ListedCandidate],
    members: Sequence[Adapter],
    selection: SelectionOptions,
) -> tuple[AdapterIndex, dict[str, str]]:
    """Index and hash checkpoints that are not in the zoo, with the module names of its `members`.

    Returns:
        The index of those that are readable, finite and comparable with the zoo, in no particular order; and the
        reason for leaving out each of the others, by name.
    """
    signatures = collect_signatures(candidates)
    results = _get_or_read_headers(executor, "zoo", sources, candidates, signatures)
    results, base_signatures = bind_headers(executor, results, selection)
    signatures = merge_signatures(signatures, base_signatures)
    headers = {}
    errors = {}
    # One adapter per layout decides comparability, and most zoos have few layouts.
    accepted_adapters = list({adapter.layout: adapter for adapter in members}.values())
    mismatches: dict[str, str | None] = {}  # by layout digest
    for candidate, result in results.items():
        if not isinstance(result, AdapterHeader):
            errors[candidate.name] = result or NO_LORA_REASON
            continue
        digest = result.layout.digest
        if digest not in mismatches:
            try:
                adapters = _build_index({candidate: result}, signatures, [], members).adapters
                validate_comparability([*accepted_adapters, *adapters], selection.same_base_models, "")
                accepted_adapters += adapters
                mismatches[digest] = None
            except InputError as error:
                mismatches[digest] = " ".join(str(error).split())
        if mismatch := mismatches[digest]:
            errors[candidate.name] = mismatch
        else:
            headers[candidate] = result
    index = _build_index(headers, signatures, [], members)
    if non_finite_errors := _find_non_finite_adapters(executor, index, index.names):
        headers = {
            candidate: header for candidate, header in headers.items() if candidate.name not in non_finite_errors
        }
        index = _build_index(headers, signatures, [], members)
    return index, errors | non_finite_errors


class _UnusableCheckpointsError(Exception):
    """Checkpoints that were chosen to represent their runs cannot. `messages` has the error of each."""

    def __init__(self, messages: dict[ListedCandidate, str]) -> None:
        super().__init__()
        self.messages = messages


def _find_non_finite_adapters(executor: ShardExecutor, index: AdapterIndex, names: Collection[str]) -> dict[str, str]:
    """Hash the adapters called `names`, and return the error message of each that is not finite, by name."""
    keys = {name: key for name, key in zip(index.names, index.identity_keys, strict=True) if name in names}
    errors = executor.cache.get(NON_FINITE_KEY, dict[str, str]) or {}
    adapters = [adapter for adapter in index.adapters if adapter.name in keys and keys[adapter.name] not in errors]
    new_keys = [keys[adapter.name] for adapter in adapters]
    identities, messages = compute_identities(executor, adapters, new_keys, index.signatures)
    if messages:
        errors |= dict(zip((key for key in new_keys if key not in identities), messages, strict=True))
        executor.cache.put(NON_FINITE_KEY, errors, dict[str, str])
    return {name: errors[key] for name, key in keys.items() if key in errors}


def _list_replaceable_checkpoints(
    sources: Sequence[ListedSource], selection: SelectionOptions, candidates: list[ListedCandidate]
) -> list[ListedCandidate]:
    """Return the candidates that are members only because they are the latest checkpoints of their runs."""
    checkpoints = [item for item in candidates if item.candidate.checkpoint_name]
    if not checkpoints or selection.checkpoints:
        return []
    required_candidates, _ = select_candidates(sources, selection, checkpoints)
    required_keys = {item.weights_key for item in required_candidates}
    return [item for item in checkpoints if item.weights_key not in required_keys]


def _index_candidates(
    executor: ShardExecutor,
    sources: Sequence[ListedSource],
    candidates: list[ListedCandidate],
    ignored_files: list[IgnoredFile],
    selection: SelectionOptions,
    reference_adapters: Sequence[Adapter],
) -> AdapterIndex:
    location = format_source([source.location for source in sources])
    validate_adapter_count(location, len(candidates))
    for source, candidate in candidates:
        validate_path_encoding(posixpath.join(source.listing.root, candidate.files[0]))
    signatures = collect_signatures(candidates)
    # The entry of the home's own zoo does not depend on its location, so that it survives a move of the home.
    entry_name = compute_digest(location) if reference_adapters else "zoo"
    results = _get_or_read_headers(executor, entry_name, sources, candidates, signatures)
    results, base_signatures = bind_headers(executor, results, selection)
    signatures = merge_signatures(signatures, base_signatures)
    replaceable = _list_replaceable_checkpoints(sources, selection, candidates)
    if header_errors := {item: result for item in replaceable if isinstance(result := results[item], str)}:
        raise _UnusableCheckpointsError(header_errors)

    headers = {candidate: result for candidate, result in results.items() if isinstance(result, AdapterHeader)}
    errors = [escape_control_characters(result) for result in results.values() if isinstance(result, str)]
    ignored_files += [
        IgnoredFile(source.qualify_path(candidate.weights_files[0]), NO_LORA_REASON)
        for (source, candidate), result in results.items()
        if result is None
    ]
    ignored_files = sorted(IgnoredFile(escape_undecodable_bytes(path), reason) for path, reason in ignored_files)
    if ignored_files and (errors or not headers):
        logger.warning(format_ignored_files(ignored_files))
    if not errors:
        _validate_sources_have_adapters(sources, headers, selection)

    index = _build_index(headers, signatures, ignored_files, reference_adapters)
    remedy = REFERENCE_REMEDY if reference_adapters else ZOO_REMEDY
    if errors:
        # Also search the readable adapters for NaN, so that one message reports every unusable adapter.
        with suppress(ValidationError):
            validate_comparability(index.adapters, selection.same_base_models, remedy)
            _, non_finite_errors = compute_identities(executor, index.adapters, index.identity_keys, signatures)
            errors += non_finite_errors
        raise_if_unreadable(location, errors)
    duplicate_names = sorted(name for name, count in Counter(index.names).items() if count > 1)
    if duplicate_names:
        raise InputError(
            f"{location} has two adapters with the same name: {format_truncated_list(duplicate_names)}. Rename one."
        )
    all_adapters = fuse_adapter_experts([*reference_adapters, *index.adapters])
    validate_comparability(all_adapters, selection.same_base_models, remedy)
    # Without a cache, the hashes would cost a second pass over the weights.
    if replaceable and executor.cache.directory:
        checkpoints_by_name = {item.name: item for item in replaceable}
        if non_finite_errors_by_name := _find_non_finite_adapters(executor, index, checkpoints_by_name):
            raise _UnusableCheckpointsError(
                {checkpoints_by_name[name]: message for name, message in non_finite_errors_by_name.items()}
            )
    if ignored_files:
        logger.warning(format_ignored_files(ignored_files))
    return replace(index, hub_commits=get_hub_commits(sources))


def _validate_sources_have_adapters(
    sources: Sequence[ListedSource], adapters: Iterable[ListedCandidate], selection: SelectionOptions
) -> None:
    """Raise InputError if a source has no adapter. Globs may empty some sources of a list, but not all."""
    used_sources = {item.source for item in adapters}
    empty_locations = [source.location for source in sources if source not in used_sources]
    has_globs = bool(selection.include or selection.exclude)
    if empty_locations and not (has_globs and used_sources):
        qualifier = " that `include` and `exclude` select" if has_globs else ""
        raise InputError(
            f"{format_source(empty_locations)} contains no adapters{qualifier}. Pass a directory with "
            "adapter_model.safetensors, or other LoRA .safetensors files, at any depth."
        )


def _get_or_read_headers(
    executor: ShardExecutor,
    entry_name: str,
    sources: Sequence[ListedSource],
    candidates: list[ListedCandidate],
    signatures: SourceSignatures,
) -> dict[ListedCandidate, tasks.HeaderResult]:
    """Return the result for each candidate, in order. Errors are not cached. Adapters on the Hub are downloaded."""
    cached_headers = load_headers(executor.cache, entry_name)
    files_keys = {item: compute_files_key(item.candidate.files, item.source.listing) for item in candidates}
    new_candidates = [item for item in candidates if files_keys[item] not in cached_headers]
    new_results: dict[ListedCandidate, tasks.HeaderResult] = dict.fromkeys(
        filter(is_remote_non_adapter, new_candidates)
    )
    non_adapter_keys = {key for key, cached in cached_headers.items() if cached.header is None}
    download_candidates(
        item for item, key in files_keys.items() if item not in new_results and key not in non_adapter_keys
    )
    if new_candidates:
        unread_candidates = [item for item in new_candidates if item not in new_results]
        for source, source_candidates in group_by_source(unread_candidates).items():
            source_results = _read_headers(executor, source.listing.root, source_candidates, signatures)
            new_results |= {
                ListedCandidate(source, item): source.qualify_path(result) if isinstance(result, str) else result
                for item, result in source_results.items()
            }
        current_headers = {
            files_key: cached
            for files_key, cached in cached_headers.items()
            if any(compute_files_key(cached.files, source.listing) == files_key for source in sources)
        }
        for item, result in new_results.items():
            if not isinstance(result, str):
                current_headers[files_keys[item]] = CachedHeader(item.candidate.files, result)
        save_headers(executor.cache, entry_name, current_headers)
    return {
        item: new_results[item] if item in new_results else cached_headers[files_key].header
        for item, files_key in files_keys.items()
    }


def _read_headers(
    executor: ShardExecutor, root: str, candidates: list[AdapterCandidate], signatures: SourceSignatures
) -> dict[AdapterCandidate, tasks.HeaderResult]:
    if any(file.endswith(".bin") for candidate in candidates for file in candidate.weights_files):
        executor.engine.requirements.add("torch")
    # Parsing holds the GIL, so only separate processes gain from several batches.
    batch_size = len(candidates) if executor.is_local else REMOTE_HEADER_BATCH_SIZE
    batches = [candidates[part] for part in split_range(len(candidates), batch_size)]
    results: dict[AdapterCandidate, tasks.HeaderResult] = {}

    def list_paths(batch: list[AdapterCandidate]) -> list[str]:
        return [posixpath.join(root, file) for candidate in batch for file in candidate.files]

    read_batch = partial(tasks.read_headers, root)
    with closing(executor.map_verified(read_batch, batches, list_paths, signatures)) as batch_results:
        for batch_result in batch_results:
            results |= batch_result
    return results


def _build_index(
    headers: dict[ListedCandidate, AdapterHeader],
    signatures: SourceSignatures,
    ignored_files: list[IgnoredFile],
    reference_adapters: Sequence[Adapter],
) -> AdapterIndex:
    layouts = align_layouts([header.layout for header in headers.values()], reference_adapters)
    adapters = []
    file_sizes = []
    identity_keys = []
    for (source, candidate), layout in zip(headers, layouts, strict=True):
        listing = source.listing
        adapters.append(Adapter(candidate.name, listing.root, candidate.weights_files, layout))
        file_sizes.append({file: int(listing.signatures[file][0]) for file in candidate.files})
        identity_keys.append(compute_digest(compute_files_key(candidate.files, listing), layout.digest))
    return AdapterIndex(adapters, list(headers.values()), file_sizes, identity_keys, signatures, ignored_files)
