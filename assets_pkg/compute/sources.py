"""List a zoo's sources, and select and name their adapters, without opening or downloading any file."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.compute.executor import SourceSignatures
from assets_pkg.config import SelectionOptions, list_locations, validate_modal_location
from assets_pkg.errors import ValidationError
from assets_pkg.io import discovery
from assets_pkg.io.base_model_location import parse_base_model_address
from assets_pkg.io.base_weights import MODEL_CONFIG_FILE
from assets_pkg.io.discovery import ADAPTER_FILE_SUFFIXES, AdapterCandidate, IgnoredFile
from assets_pkg.io.headers import is_adapter_key
from assets_pkg.io.hub_download import download_snapshot_files
from assets_pkg.io.source_names import SourceNaming, build_namings
from resources.engines.base import MODAL_SCHEME, Engine, FileSignature, Listing
from resources.engines.hub import HubSnapshot, is_hub_address, parse_hub_address
from resources.engines.local import get_file_signature

MIN_INSPECTED_BYTES = 200_000_000  # a smaller Hub file is downloaded without a look at its header

# A source's root on the workers, and the paths of an adapter's weights under it.
WeightsKey = tuple[str, tuple[str, ...]]


@dataclass(frozen=True, eq=False)
class ListedSource:
    """One source of a zoo.

    Attributes:
        location: As the user named it.
        address: What the engine lists: `location`, with a Hub revision replaced by its commit.
        listing: The files that may belong to adapters.
        naming: The names of its adapters in the zoo.
        snapshot: The commit and its files, if the source is on the Hub.
        base_files: Those of its files that are the base model's weights, or None if no base model is set.
    """

    location: str
    address: str
    listing: Listing
    naming: SourceNaming
    snapshot: HubSnapshot | None = None
    base_files: frozenset[str] | None = None

    def name_candidate(self, candidate: AdapterCandidate) -> "ListedCandidate":
        """Give one of this source's candidates its name in the zoo."""
        name = self.naming.qualify_name(candidate.name)
        return ListedCandidate(self, candidate if name == candidate.name else replace(candidate, name=name))

    def qualify_path(self, path: str) -> str:
        """Return a path under the source's root as it is shown: with the qualifier, if the zoo has several sources."""
        return posixpath.join(self.naming.qualifier, path)


class ListedCandidate(NamedTuple):
    """A candidate with its name in the zoo, and the source to which its paths are relative."""

    source: ListedSource
    candidate: AdapterCandidate

    @property
    def name(self) -> str:
        """The name in the zoo."""
        return self.candidate.name

    @property
    def weights_key(self) -> WeightsKey:
        """Equals `(root, files)` of the `Adapter` that is read from the candidate."""
        return self.source.listing.root, self.candidate.weights_files

    @property
    def signatures(self) -> dict[str, FileSignature]:
        """The signature of each of its files."""
        return {file: self.source.listing.signatures[file] for file in self.candidate.files}


class ListedRun(NamedTuple):
    """A `TrainingRun` with its names in the zoo."""

    name: str
    candidates: list[ListedCandidate]


def list_sources(
    engine: Engine, source: str | Sequence[str], base_model: str, commits: Mapping[str, str] | None = None
) -> list[ListedSource]:
    """List each location of `source`.

    Args:
        engine: Lists the files.
        source: One or several directories, files, Modal addresses or Hub addresses.
        base_model: The setting. If it is not empty, the other full models in a source are members.
        commits: The commit at which to read a Hub source, by location. By default, the current one of its revision.
    """
    sources = [_list_source(engine, location, (commits or {}).get(location)) for location in list_locations(source)]
    if base_model:
        sources = [replace(item, base_files=_find_base_files(item, base_model)) for item in sources]
    if len(sources) == 1:
        return sources
    namings = build_namings(
        [item.location for item in sources],
        [item.naming.root_name for item in sources],
        [_list_all_names(item) for item in sources],
    )
    return [replace(item, naming=naming) for item, naming in zip(sources, namings, strict=True)]


def get_hub_commits(sources: Iterable[ListedSource]) -> dict[str, str]:
    """Return the commit of each source on the Hub, by location."""
    return {source.location: source.snapshot.commit for source in sources if source.snapshot}


def select_candidates(
    sources: Sequence[ListedSource], selection: SelectionOptions, unusable: Collection[ListedCandidate] = ()
) -> tuple[list[ListedCandidate], list[IgnoredFile]]:
    """Return the selected candidates, sorted by name, and every other weights file.

    Args:
        sources: From `list_sources`.
        selection: Which adapters to select.
        unusable: Checkpoints that must not represent their runs.
    """
    candidates: list[ListedCandidate] = []
    ignored_files = []
    for source in sources:
        result = discovery.classify_files(
            source.listing.signatures,
            source.naming.root_name,
            include_checkpoints=selection.checkpoints,
            include=source.naming.convert_globs(selection.include),
            exclude=source.naming.convert_globs(selection.exclude),
            unusable_files={item.candidate.files for item in unusable if item.source is source},
            base_files=source.base_files,
        )
        candidates += map(source.name_candidate, result.candidates)
        ignored_files += [IgnoredFile(source.qualify_path(path), reason) for path, reason in result.ignored_files]
    return sorted(candidates, key=lambda item: item.name), ignored_files


def find_unmatched_globs(sources: Sequence[ListedSource], selection: SelectionOptions) -> list[str]:
    """Return the globs in `include` and `exclude` that match no adapter of any source."""
    globs = [*selection.include, *selection.exclude]
    for source in sources:
        if not globs:
            break
        converted_globs = {glob: source.naming.convert_globs([glob]) for glob in globs}
        candidates = discovery.discover_adapters(
            source.listing.signatures,
            source.naming.root_name,
            include_checkpoints=True,
            include=[glob for items in converted_globs.values() for glob in items],
            base_files=source.base_files,
        )
        globs = [
            glob
            for glob in globs
            if not any(discovery.is_selected(item.name, converted_globs[glob], ()) for item in candidates)
        ]
    return globs


def find_runs(
    sources: Sequence[ListedSource], members: Mapping[WeightsKey, str], exclude: Sequence[str]
) -> list[ListedRun]:
    """Return the training runs of all sources, as `find_training_runs` does. `members` has the names in the zoo."""
    members_by_root: dict[str, dict[tuple[str, ...], str]] = defaultdict(dict)
    for (root, files), name in members.items():
        members_by_root[root][files] = name
    runs = []
    for source in sources:
        naming = source.naming
        member_names = members_by_root[source.listing.root]
        for run in discovery.find_training_runs(
            source.listing.signatures,
            naming.root_name,
            member_names,
            naming.convert_globs(exclude),
            base_files=source.base_files,
        ):
            candidates = [
                ListedCandidate(source, item) if item.weights_files in member_names else source.name_candidate(item)
                for item in run.candidates
            ]
            is_root_run = run.name == naming.root_name and naming.qualifier
            runs.append(ListedRun(naming.qualifier if is_root_run else naming.qualify_name(run.name), candidates))
    return sorted(runs, key=lambda run: run.name)


def group_by_source(candidates: Iterable[ListedCandidate]) -> dict[ListedSource, list[AdapterCandidate]]:
    """Return the candidates of each source that has any, in their order."""
    groups = defaultdict(list)
    for source, candidate in candidates:
        groups[source].append(candidate)
    return groups


def collect_signatures(candidates: Iterable[ListedCandidate]) -> SourceSignatures:
    """Return the signatures of the candidates' files."""
    signatures: dict[str, dict[str, FileSignature]] = defaultdict(dict)
    for item in candidates:
        signatures[item.source.address] |= item.signatures
    return dict(signatures)


def is_remote_non_adapter(item: ListedCandidate) -> bool:
    """Return whether `item` is a large Hub file without adapter tensors, such as a model with a non-standard name."""
    snapshot = item.source.snapshot
    if not snapshot or item.candidate.has_standard_name:
        return False
    [file] = item.candidate.weights_files
    is_large = file.endswith(".safetensors") and snapshot.files[file].size >= MIN_INSPECTED_BYTES
    keys = snapshot.fetch_tensor_keys(file) if is_large and snapshot.find_missing_files([file]) else None
    return bool(keys and not any(map(is_adapter_key, keys)))


def download_candidates(candidates: Iterable[ListedCandidate]) -> None:
    """Download the files of those candidates that are on the Hub, and no others.

    Raises:
        ValidationError: Before any download, if one is a full model and no base model is set.
    """
    hub_candidates = [item for item in candidates if item.source.snapshot]
    if names := [
        item.name for item in hub_candidates if item.candidate.is_full_model and item.source.base_files is None
    ]:
        raise ValidationError(
            f"{format_truncated_list(names)} on the Hub is a full model, so its update cannot be computed without the "
            "base weights. Pass the base model as `--base-model`."
        )
    for source, items in group_by_source(hub_candidates).items():
        assert source.snapshot
        files = [file for item in items for file in item.files]
        files += [posixpath.join(item.directory, MODEL_CONFIG_FILE) for item in items if item.is_full_model]
        download_snapshot_files(source.snapshot, [file for file in files if file in source.snapshot.files])


def merge_signatures(first: SourceSignatures, second: SourceSignatures) -> SourceSignatures:
    """Return the signatures of the files in either argument."""
    return {address: {**first.get(address, {}), **second.get(address, {})} for address in {**first, **second}}


def _find_base_files(source: ListedSource, base_model: str) -> frozenset[str]:
    """Return the source's files that are the base model's weights. This makes no request to the Hub or to Modal."""
    signatures = source.listing.signatures
    if base_model.startswith(MODAL_SCHEME):
        relative_path = posixpath.relpath(f"/{base_model}", f"/{source.location}")
    elif address := parse_base_model_address(base_model):
        if not source.snapshot or source.snapshot.address._replace(path=address.path) != address:
            return frozenset()
        relative_path = posixpath.relpath(f"/{address.path}", f"/{source.snapshot.directory}")
    else:
        # Signatures identify a local file through any symbolic link.
        names = discovery.find_full_model_weights(os.listdir(base_model)) if os.path.isdir(base_model) else []
        paths = [os.path.join(base_model, name) for name in names] or [base_model]
        base_signatures = {get_file_signature(path) for path in paths if os.path.isfile(path)}
        return frozenset(file for file, signature in signatures.items() if signature in base_signatures)
    if relative_path in signatures:
        return frozenset([relative_path])
    files = {posixpath.basename(file): file for file in signatures if (posixpath.dirname(file) or ".") == relative_path}
    return frozenset(files[name] for name in discovery.find_full_model_weights(files))


def _list_source(engine: Engine, location: str, commit: str | None) -> ListedSource:
    if not is_hub_address(location):
        listing = engine.list_files(location, ADAPTER_FILE_SUFFIXES)
        return ListedSource(location, location, listing, SourceNaming(posixpath.basename(listing.root)))
    if engine.name == "modal":
        validate_modal_location(location)
    hub_address = parse_hub_address(location)
    snapshot = engine.hub.open_snapshot(hub_address, commit)
    address = str(hub_address._replace(revision=snapshot.commit))
    # The root of a repository is a directory named after the commit.
    naming = SourceNaming(posixpath.basename(snapshot.directory or hub_address.repository))
    return ListedSource(location, address, engine.list_files(address, ADAPTER_FILE_SUFFIXES), naming, snapshot)


def _list_all_names(source: ListedSource) -> list[str]:
    """Return the names that the source's adapters have on their own, with and without the checkpoints."""
    paths = source.listing.signatures
    candidates = [
        *discovery.discover_adapters(paths, source.naming.root_name, base_files=source.base_files),
        *discovery.discover_adapters(
            paths, source.naming.root_name, include_checkpoints=True, base_files=source.base_files
        ),
    ]
    return sorted({candidate.name for candidate in candidates})
