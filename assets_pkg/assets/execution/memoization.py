"""Compute an asset's result only if the artifact store lacks its version."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from assets_pkg._utils.checks import CheckResult
from assets_pkg._utils.hashing import compute_digest
from assets_pkg.assets.execution.metadata import build_preview_rows, convert_to_builtin
from assets_pkg.assets.execution.result import AssetResult
from assets_pkg.errors import InputError, NotApplicableError, ValidationError
from catalog.artifacts import Artifact, ArtifactStore, CheckRecord, Manifest
from catalog.journal import JournalEntry


@dataclass(frozen=True)
class AssetRequest:
    """All that an asset's version depends on, and its blocking checks, and the checks to record if skipped."""

    asset: str
    code_version: str
    settings: Mapping[str, Any]
    inputs: Sequence[Artifact]
    blocking_checks: Collection[str] = ()
    expected_checks: Collection[str] = ()

    @property
    def input_versions(self) -> dict[str, str]:
        return {artifact.manifest.asset: artifact.manifest.version for artifact in self.inputs}

    @property
    def key(self) -> str:
        return compute_digest(self.asset, self.code_version, self.settings, self.input_versions)


def get_or_compute_artifact(
    store: ArtifactStore,
    request: AssetRequest,
    compute_result: Callable[[], AssetResult[Any]],
    *,
    always_compute: bool = False,
) -> tuple[Artifact, JournalEntry]:
    """Return the artifact for `request`, and the journal entry that describes how it was obtained.

    Args:
        store: The home's artifacts.
        request: The asset, its settings and its inputs.
        compute_result: Called on a miss. NotApplicableError becomes an absent result, and invalid input becomes a
            result with a failed blocking check if the asset has that check.
        always_compute: The result depends on state outside the graph, such as the user's files, so it is computed in
            every run and identified by its `fingerprint`.

    Raises:
        InputError: If the inputs were computed from different versions of one asset.
    """
    start_time = time.perf_counter()
    ancestors = merge_ancestors(request)
    key = request.key
    artifact = None if always_compute else _find_intact_artifact(store, request.asset, key)
    reused = artifact is not None
    if artifact is None:
        result = _capture_outcome(compute_result, request.blocking_checks)
        failures = [
            check.message for check in result.checks if check.name in request.blocking_checks and not check.passed
        ]
        identity = [result.fingerprint, result.absent_reason, failures]
        version = compute_digest(key, identity) if any(identity) else key
        # A failure is stored for the catalogue, but never under `key`, so that the next run tries again.
        if always_compute or failures:
            key = version
            artifact = _find_intact_artifact(store, request.asset, key)
            reused = artifact is not None
        if artifact is None:
            manifest = _build_manifest(request, result, key=key, version=version, ancestors=ancestors)
            artifact = store.write_artifact(manifest, result.value, result.tables)
    return artifact, JournalEntry(request.asset, key, reused, time.perf_counter() - start_time)


def merge_ancestors(request: AssetRequest) -> dict[str, str]:
    """Return the version of every upstream asset. Raise InputError if two inputs disagree about one."""
    versions = request.input_versions
    for artifact in request.inputs:
        for ancestor, version in artifact.manifest.ancestors.items():
            if versions.setdefault(ancestor, version) != version:
                raise InputError(
                    f"The inputs of `{request.asset}` hold two versions of `{ancestor}`: `{artifact.manifest.asset}` "
                    f"was computed from {version}, and another input is or was computed from {versions[ancestor]}. "
                    "Materialize the stale upstream assets first, or materialize all."
                )
    return versions


def _find_intact_artifact(store: ArtifactStore, asset: str, key: str) -> Artifact | None:
    artifact = store.find_artifact(asset, key)
    return artifact if artifact and artifact.is_intact() else None


def _capture_outcome(
    compute_result: Callable[[], AssetResult[Any]], blocking_checks: Collection[str]
) -> AssetResult[Any]:
    try:
        return compute_result()
    except NotApplicableError as error:
        return AssetResult(absent_reason=str(error))
    except InputError as error:
        check_name = error.check_name if isinstance(error, ValidationError) else "readable"
        if check_name not in blocking_checks:
            raise
        return AssetResult(checks=[CheckResult(check_name, False, str(error))])


def _build_check_records(request: AssetRequest, result: AssetResult[Any]) -> list[CheckRecord]:
    outcomes: dict[str, tuple[bool | None, str]] = {
        check.name: (bool(check.passed), check.message) for check in result.checks
    }
    if skip_reason := result.absent_reason or result.skip_reason:
        outcomes |= {name: (None, skip_reason) for name in request.expected_checks if name not in outcomes}
    return [CheckRecord(name, *outcome, name in request.blocking_checks) for name, outcome in outcomes.items()]


def _build_manifest(
    request: AssetRequest, result: AssetResult[Any], *, key: str, version: str, ancestors: dict[str, str]
) -> Manifest:
    upstream_notes = [note for artifact in request.inputs for note in artifact.manifest.notes]
    return Manifest(
        asset=request.asset,
        key=key,
        version=version,
        code_version=request.code_version,
        settings=dict(request.settings),
        inputs=request.input_versions,
        ancestors=ancestors,
        absent_reason=result.absent_reason,
        metrics={name: convert_to_builtin(value) for name, value in result.metrics.items()},
        work_counts=dict(result.work_counts),
        checks=_build_check_records(request, result),
        notes=list(dict.fromkeys([*upstream_notes, *result.notes])),
        preview=build_preview_rows(result.preview),
    )
