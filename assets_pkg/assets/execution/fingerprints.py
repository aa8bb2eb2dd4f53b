"""Fingerprint a home's inputs from a file listing. This module does not import Dagster."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from assets_pkg._utils.hashing import compute_digest
from assets_pkg.compute.sources import ListedCandidate, find_runs, get_hub_commits, list_sources, select_candidates
from assets_pkg.config import Settings
from assets_pkg.io.base_weights import MODEL_CONFIG_FILE
from assets_pkg.io.gram_file import is_gram_file
from resources.engines.base import MODAL_SCHEME, Engine
from resources.engines.local import LocalEngine, get_file_signature

SOURCE_FILES_KEY = "source_files"
LABELS_FILE_KEY = "labels_file"
BASE_MODEL_SUFFIXES = (".safetensors", ".bin", "config.json", ".index.json", "tokenizer.json", ".model")
TOKENIZER_SUFFIXES = (".json", ".txt")


@dataclass(frozen=True)
class InputFingerprints:
    """Hashes that change whenever the corresponding input does.

    Attributes:
        hub_commits: The commit of each Hub source, by location.
        listing: Covers every listed file, even an ignored or excluded one. Like `hub_commits`, it affects only the
            catalogue's record of the source, so the sensor does not build for it.
    """

    source_files: str
    labels_file: str
    settings: str
    hub_commits: dict[str, str] = field(default_factory=dict)
    listing: str = ""

    @property
    def file_versions(self) -> dict[str, str]:
        """The data version of each external asset."""
        return {SOURCE_FILES_KEY: self.source_files, LABELS_FILE_KEY: self.labels_file}

    @property
    def combined(self) -> str:
        """A hash of `source_files`, `labels_file` and `settings`."""
        return compute_digest(self.source_files, self.labels_file, self.settings)


def compute_fingerprints(
    engine: Engine, settings: Settings, commits: Mapping[str, str] | None = None
) -> InputFingerprints:
    """Fingerprint the inputs that `settings` names. This lists files, and opens or downloads none.

    A commit on the Hub that changes no selected file does not change `combined`. `commits` is as for `list_sources`.
    """
    sources = []
    if not settings.source or is_gram_file(settings.source_text):
        source_files = fingerprint_file(settings.source_text)
    else:
        sources = list_sources(engine, settings.sources, settings.base_model, commits)
        candidates, _ = select_candidates(sources, settings)
        members = {item.weights_key: item.name for item in candidates}
        runs = find_runs([source for source in sources if not source.snapshot], members, settings.exclude)
        candidates += [item for run in runs for item in run.candidates if item.weights_key not in members]
        source_files = compute_digest([entry for item in candidates for entry in item.signatures.items()])
        if model_files := _fingerprint_model_files(engine, settings) + _fingerprint_model_configs(engine, candidates):
            source_files = compute_digest(source_files, model_files)
    return InputFingerprints(
        source_files=source_files,
        labels_file=fingerprint_file(settings.labels),
        settings=compute_digest(settings.model_dump()),
        hub_commits=get_hub_commits(sources),
        listing=compute_digest([sorted(source.listing.signatures.items()) for source in sources]),
    )


def fingerprint_file(path: str | os.PathLike[str] | None) -> str:
    """Return a hash of a local file's signature, or of its absence."""
    return compute_digest(get_file_signature(os.fspath(path)) if path and os.path.isfile(path) else None)


def _fingerprint_model_files(engine: Engine, settings: Settings) -> list[str]:
    """Fingerprint the activation text if it is used, and the base model unless it is on the Hub."""
    fingerprints = []
    suffixes: tuple[str, ...] = BASE_MODEL_SUFFIXES
    if settings.metric == "activation":
        suffixes += TOKENIZER_SUFFIXES
        if settings.activation_text:
            fingerprints.append(fingerprint_file(settings.activation_text))
    is_local = os.path.isabs(settings.base_model)
    if is_local or settings.base_model.startswith(MODAL_SCHEME):
        listing = (LocalEngine() if is_local else engine).list_files(settings.base_model, suffixes)
        fingerprints.append(compute_digest(sorted(listing.signatures.items())))
    if is_local and os.path.isfile(settings.base_model):
        fingerprints.append(fingerprint_file(os.path.join(os.path.dirname(settings.base_model), MODEL_CONFIG_FILE)))
    return fingerprints


def _fingerprint_model_configs(engine: Engine, candidates: Sequence[ListedCandidate]) -> list[str]:
    """Fingerprint the config of each local full model, which a source's listing omits."""
    return [
        fingerprint_file(os.path.join(source.listing.root, candidate.directory, MODEL_CONFIG_FILE))
        for source, candidate in candidates
        if candidate.is_full_model and not source.snapshot and engine.name != "modal"
    ]
