"""Read the roots that earlier builds stored, without running the base model."""

from collections.abc import Collection, Iterator
from pathlib import Path

from assets_pkg.compute.input_roots import InputRoots
from assets_pkg.errors import InputError
from catalog.artifacts import ArtifactStore

ASSET_NAME = "input_roots"


def iterate_stored_roots(artifact_directory: Path, versions: Collection[str]) -> Iterator[InputRoots]:
    """Yield the value of each intact artifact of `input_roots` that has one of `versions`."""
    store = ArtifactStore(artifact_directory, [InputRoots])
    for directory in (artifact_directory / ASSET_NAME).glob("*/"):
        artifact = store.find_artifact(ASSET_NAME, directory.name)
        if artifact and artifact.manifest.version in versions and artifact.value_type and artifact.is_intact():
            yield artifact.load_value()


def load_stored_roots(artifact_directory: Path, version: str) -> InputRoots:
    """Return one version of `input_roots`. Raise InputError if its artifact is missing or damaged."""
    for roots in iterate_stored_roots(artifact_directory, [version]):
        return roots
    raise InputError(
        f"The activation metric needs version {version} of `{ASSET_NAME}`, which is missing from {artifact_directory} "
        "or damaged. Run `lora-atlas build` to recompute it."
    )
