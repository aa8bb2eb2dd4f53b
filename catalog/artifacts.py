"""Immutable asset results on disk.

`<asset>/<key>/` holds `manifest.json`, the Python value as `value.npz`, and each catalogue table as Parquet.
`<asset>/latest` holds the key of the asset's latest materialization.
"""

import hashlib
import json
import shutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import xxhash

from catalog import CatalogError
from catalog.files import write_atomic
from catalog.serialization import is_valid_file, read_value, write_value
from catalog.tables import Table, read_parquet_file, write_parquet_files

if TYPE_CHECKING:
    import pandas as pd

MANIFEST_FILE = "manifest.json"
VALUE_FILE = "value.npz"
LATEST_FILE = "latest"
# Other artifacts are deleted. Their results stay in the catalogue, and are recomputed if a run needs them again.
MAX_SUPERSEDED_COUNT = 2
MAX_SUPERSEDED_BYTES = 50_000_000

Scalar = bool | int | float | str | None


@dataclass(frozen=True)
class CheckRecord:
    """A row of the view `checks`."""

    name: str
    passed: bool | None  # None if the check did not run
    message: str
    blocking: bool


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """All that is known of a result without loading its arrays."""

    asset: str
    key: str  # a hash of the asset's name, code version, settings and input versions
    version: str  # the key, combined with a fingerprint of the result where the key does not determine it
    code_version: str
    settings: dict[str, Any]
    inputs: dict[str, str]  # the version of each direct upstream asset
    ancestors: dict[str, str]  # the version of every upstream asset, direct or not
    absent_reason: str | None = None
    metrics: dict[str, bool | int | float] = field(default_factory=dict)
    work_counts: dict[str, int] = field(default_factory=dict)  # metrics that are 0 when the result is reused
    checks: list[CheckRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    preview: list[dict[str, Scalar]] = field(default_factory=list)
    value_type: str | None = None
    table_checksums: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Artifact:
    """A lazy handle to one result of one asset."""

    directory: Path
    manifest: Manifest
    value_type: type | None

    @property
    def table_paths(self) -> dict[str, Path]:
        """The Parquet file of each table, by table name."""
        return {table: self.directory / f"{table}.parquet" for table in self.manifest.table_checksums}

    def load_value(self) -> Any:
        """Return the Python value, or None if the result is absent or consists of tables alone."""
        if self.value_type is None:
            return None
        value: Any = read_value(self.directory / VALUE_FILE, self.value_type)
        if value is None:
            raise CatalogError(f"The artifact {self.directory} is damaged. Run `lora-atlas build` to recompute it.")
        return value

    def load_tables(self) -> dict[str, pd.DataFrame]:
        """Return each table that has rows, by the name of its view."""
        return {table: read_parquet_file(path) for table, path in self.table_paths.items()}

    def is_intact(self) -> bool:
        """Return whether every file matches its checksum."""
        if self.value_type and not is_valid_file(self.directory / VALUE_FILE, self.value_type):
            return False
        return all(
            path.is_file() and _hash_file(path) == self.manifest.table_checksums[table]
            for table, path in self.table_paths.items()
        )


class ArtifactStore:
    """The artifacts of one home. Writers must hold the home's run lock.

    Args:
        directory: The root of the store.
        value_types: The dataclasses that a value may be. A manifest names its type, but never imports one.
    """

    def __init__(self, directory: Path, value_types: Collection[type] = ()) -> None:
        self.directory = directory
        self._value_types = {value_type.__name__: value_type for value_type in value_types}

    def find_artifact(self, asset: str, key: str) -> Artifact | None:
        """Return the artifact, or None if its manifest is missing, damaged or from another release."""
        directory = self.directory / asset / key
        manifest = _read_manifest(directory)
        if manifest is None or manifest.value_type not in (None, *self._value_types):
            return None
        return Artifact(directory, manifest, self._value_types.get(manifest.value_type or ""))

    def find_latest_artifact(self, asset: str) -> Artifact | None:
        """Return the artifact of the asset's latest materialization, if there is one."""
        key = self._read_latest_key(asset)
        return self.find_artifact(asset, key) if key else None

    def write_artifact(self, manifest: Manifest, value: object, tables: Mapping[str, Table]) -> Artifact:
        """Write a result into a temporary directory, and rename that into place."""
        directory = self.directory / manifest.asset / manifest.key
        draft_directory = directory.with_name(".draft")
        shutil.rmtree(draft_directory, ignore_errors=True)
        draft_directory.mkdir(parents=True)
        value_type = None if value is None else self._value_types[type(value).__name__]
        if value_type:
            write_value(draft_directory / VALUE_FILE, value, value_type)
        manifest = replace(
            manifest,
            value_type=value_type.__name__ if value_type else None,
            table_checksums={path.stem: _hash_file(path) for path in write_parquet_files(draft_directory, tables)},
        )
        document = {"checksum": _hash_manifest(manifest), "manifest": msgspec.to_builtins(manifest)}
        (draft_directory / MANIFEST_FILE).write_text(json.dumps(document, indent=1))
        shutil.rmtree(directory, ignore_errors=True)  # a damaged artifact with the same key
        draft_directory.rename(directory)
        return Artifact(directory, manifest, value_type)

    def set_latest_artifact(self, artifact: Artifact) -> None:
        """Make `artifact` the one that downstream assets read."""
        write_atomic(artifact.directory.with_name(LATEST_FILE), artifact.manifest.key.encode())
        artifact.directory.touch()  # its modification time orders the eviction

    def evict_old_artifacts(self) -> None:
        """Delete all but each asset's latest artifact and a few small ones. The catalogue must have their results."""
        for directories in self._list_superseded_directories():
            small_directories = [path for path in directories if _count_bytes(path) <= MAX_SUPERSEDED_BYTES]
            for directory in set(directories) - set(small_directories[:MAX_SUPERSEDED_COUNT]):
                shutil.rmtree(directory)

    def list_unused_directories(self, kept_versions: Collection[str]) -> list[Path]:
        """Return the artifacts that are neither an asset's latest nor of one of `kept_versions`."""
        unused_directories = []
        for directory in chain.from_iterable(self._list_superseded_directories()):
            manifest = _read_manifest(directory)
            if manifest is None or manifest.version not in kept_versions:
                unused_directories.append(directory)
        return unused_directories

    def _read_latest_key(self, asset: str) -> str | None:
        path = self.directory / asset / LATEST_FILE
        key = path.read_text("ascii", "replace") if path.is_file() else ""
        return key if key.isalnum() else None

    def _list_superseded_directories(self) -> Iterator[list[Path]]:
        """Yield, for each asset, its artifacts other than the latest, the most recently used first."""
        for latest_path in self.directory.glob(f"*/{LATEST_FILE}"):
            latest_key = self._read_latest_key(latest_path.parent.name)
            directories = [path for path in latest_path.parent.glob("*/") if path.name != latest_key]
            yield sorted(directories, key=lambda path: path.stat().st_mtime_ns, reverse=True)


def _read_manifest(directory: Path) -> Manifest | None:
    try:
        document = json.loads((directory / MANIFEST_FILE).read_bytes())
        manifest = msgspec.convert(document["manifest"], Manifest)
        return manifest if document["checksum"] == _hash_manifest(manifest) else None
    except FileNotFoundError, ValueError, KeyError, TypeError:
        return None


def _count_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.iterdir())


def _hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest()


def _hash_manifest(manifest: Manifest) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(msgspec.to_builtins(manifest)).encode())
