"""Detect, without importing Dagster, that a build would change nothing.

A successful run of the whole graph leaves a stamp with two hashes: of its inputs when it started, and of the home's
files when it ended. Every later run, comparison, prune, copy or edit changes those files, and so invalidates the stamp.
"""

import os
from pathlib import Path
from typing import NamedTuple

import assets_pkg
import catalog
import resources
from assets_pkg._utils.hashing import compute_digest
from assets_pkg.assets.execution.fingerprints import InputFingerprints, compute_fingerprints, fingerprint_file
from assets_pkg.compute.executor import open_executor
from assets_pkg.config import Settings
from assets_pkg.errors import InputError
from assets_pkg.home import Home
from assets_pkg.io.base_model_location import parse_base_model_address
from assets_pkg.io.gram_file import is_gram_file
from catalog.files import write_atomic
from catalog.journal import list_journal_paths
from catalog.publishing import Catalog
from resources import EngineError
from resources.engines.base import Engine

STAMP_FILE = "build_stamp"


class BuildStamp(NamedTuple):
    """The results of `compute_input_digest` and `_compute_home_digest`."""

    input_digest: str
    home_digest: str


def _fingerprint_directory(directory: str | Path) -> list[tuple[str, str]]:
    paths = [
        os.path.join(parent, name)
        for parent, _, names in os.walk(directory)
        if os.path.basename(parent) != "__pycache__"
        for name in names
    ]
    return [(path, fingerprint_file(path)) for path in sorted(paths)]


# It covers each asset's code version. It is computed on import, since a process keeps its code after an upgrade.
CODE_DIGEST = compute_digest(
    assets_pkg.__version__,
    [_fingerprint_directory(package.__path__[0]) for package in (assets_pkg, catalog, resources)],
)


def compute_input_digest(engine: Engine, settings: Settings, fingerprints: InputFingerprints) -> str:
    """Return a hash of all that a build reads outside its home, including the code of lora-atlas."""
    base_commit = _resolve_base_commit(engine, settings)
    return compute_digest(
        CODE_DIGEST, fingerprints.combined, fingerprints.listing, fingerprints.hub_commits, base_commit
    )


def write_stamp(home: Home, input_digest: str) -> None:
    """Record that the home is up to date with `input_digest`. The caller must hold the run lock."""
    write_atomic(_get_stamp_path(home), " ".join(BuildStamp(input_digest, _compute_home_digest(home))).encode())


def is_up_to_date(home: Home, settings: Settings) -> bool:
    """Return whether a build with `settings` would reuse every result and leave the report as it is."""
    stamp = _read_stamp(home)
    if stamp is None or stamp.home_digest != _compute_home_digest(home):
        return False
    try:
        with open_executor(settings, cache_directory=None) as executor:
            fingerprints = compute_fingerprints(executor.engine, settings)
            return stamp.input_digest == compute_input_digest(executor.engine, settings, fingerprints)
    except EngineError, InputError:  # the run raises the same error, and records it
        return False


def _get_stamp_path(home: Home) -> Path:
    return Catalog(home.directory).store_directory / STAMP_FILE


def _read_stamp(home: Home) -> BuildStamp | None:
    path = _get_stamp_path(home)
    digests = path.read_text("ascii", "replace").split() if path.is_file() else []
    return BuildStamp(*digests) if len(digests) == len(BuildStamp._fields) else None


def _compute_home_digest(home: Home) -> str:
    home_catalog = Catalog(home.directory)
    link_path = home_catalog.link_path
    # A program that writes to the published catalogue leaves a write-ahead log beside the link or its target.
    wal_paths = [Path(f"{path}.wal") for path in (link_path, os.path.realpath(link_path))]
    return compute_digest(
        [fingerprint_file(path) for path in (home_catalog.master_path, link_path, *wal_paths, home.report_path)],
        _fingerprint_directory(home.artifact_directory),
        [path.name for path in list_journal_paths(home_catalog.store_directory)],
        home.dagster_directory.is_dir(),
    )


def _resolve_base_commit(engine: Engine, settings: Settings) -> str | None:
    """Return the commit of a base model on the Hub, if a build reads that model."""
    address = parse_base_model_address(settings.base_model)
    is_unused = is_gram_file(settings.source_text) or (engine.name == "modal" and settings.metric != "activation")
    return engine.hub.open_snapshot(address).commit if address and not is_unused else None
