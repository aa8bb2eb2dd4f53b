"""The group `trajectories`: how each run's update moved in training."""

from dataclasses import dataclass
from functools import partial

import dagster as dg
import numpy as np

from assets_pkg._utils.hashing import compute_digest
from assets_pkg.analysis.trajectories import Trajectories, TrajectoryPoint
from assets_pkg.assets.execution.build_run import BuildRun
from assets_pkg.assets.execution.materialization import Materialization, build_request, emit_result, enter_step
from assets_pkg.assets.execution.memoization import AssetRequest, get_or_compute_artifact
from assets_pkg.assets.execution.options import AnalysisResource
from assets_pkg.assets.execution.result import AssetResult, build_one_based_range, reshape_to_column
from assets_pkg.assets.inputs import load_zoo
from assets_pkg.compute.trajectories import (
    DISABLED_REASON,
    GRAM_FILE_REASON,
    NO_CHECKPOINTS_REASON,
    RunCheckpoints,
    compute_run_trajectories,
    process_checkpoints,
)
from assets_pkg.config import SelectionOptions, validate_source
from assets_pkg.errors import NotApplicableError
from assets_pkg.io.discovery import CHECKPOINT_REASONS, UNUSABLE_CHECKPOINT_REASON, get_run_name
from assets_pkg.io.gram_file import is_gram_file
from catalog.artifacts import Artifact
from catalog.journal import JournalEntry
from catalog.tables import read_parquet_file
from resources.artifact_io_manager import IO_MANAGER_KEY

GROUP_NAME = "trajectories"


@dataclass(frozen=True)
class _CheckpointRequest(AssetRequest):
    """A request that also depends on the checkpoints' contents, which no upstream asset covers."""

    checkpoint_digest: str = ""

    @property
    def key(self) -> str:
        return compute_digest(super().key, self.checkpoint_digest)


@dg.asset(group_name=GROUP_NAME, code_version="1", io_manager_key=IO_MANAGER_KEY)
def trajectories(
    context: dg.AssetExecutionContext,
    build: dg.ResourceParam[BuildRun],
    analysis: AnalysisResource,
    adapters: Artifact,
    similarity: Artifact,
    pca: Artifact,
    input_roots: Artifact,
) -> Materialization:
    """One row per checkpoint of each training run: its norm, step, turn and position on the principal components."""
    limit = analysis.trajectory_checkpoints

    def get_artifact(checkpoints: RunCheckpoints) -> tuple[Artifact, JournalEntry]:
        def compute_result() -> AssetResult[None]:
            try:
                value = compute_run_trajectories(build.executor, checkpoints, similarity.load_value(), pca.load_value())
            except NotApplicableError as error:
                metrics = {"skipped_checkpoints": len(checkpoints.skipped_checkpoints)}
                return AssetResult(absent_reason=str(error), metrics=metrics)
            return build_trajectories_result(value)

        checkpoint_request = _CheckpointRequest(**vars(request), checkpoint_digest=checkpoints.digest)
        return get_or_compute_artifact(build.store, checkpoint_request, compute_result)

    with enter_step(context):
        request = build_request(context, [adapters, similarity, pca, input_roots], {"trajectory_checkpoints": limit})
        source = validate_source(build.settings)
        if reason := _find_absence_reason(source, adapters, limit):
            artifact, entry = get_or_compute_artifact(build.store, request, partial(AssetResult, absent_reason=reason))
        else:
            adapter_set = adapters.load_value()
            selection = SelectionOptions(**adapter_set.selection)
            members = load_zoo(build, adapter_set).attach_input_roots(input_roots.load_value())
            artifact, entry = process_checkpoints(
                build.executor, build.settings.sources, members, selection, limit, get_artifact, adapter_set.hub_commits
            )
        build.add_journal_entry(entry)
    yield from emit_result(context, artifact, entry)


def build_trajectories_result(value: Trajectories) -> AssetResult[None]:
    """Convert `value` to the catalogue's tables."""
    table = dict(zip(TrajectoryPoint._fields, map(np.array, zip(*value.points, strict=True)), strict=True))
    table["step"] = table["step"].astype(float)  # None becomes NaN, which is stored as NULL
    return AssetResult(
        tables={
            "trajectories": table,
            "trajectory_scores": {
                "run": reshape_to_column(table["run"]),
                "checkpoint": reshape_to_column(table["checkpoint"]),
                "component": build_one_based_range(value.scores.shape[1]),
                "score": value.scores,
            },
            "skipped_checkpoints": [checkpoint._asdict() for checkpoint in value.skipped_checkpoints],
        },
        preview=table,
        metrics={
            "runs": len(set(table["run"])),
            "points": len(value.points),
            "skipped_checkpoints": len(value.skipped_checkpoints),
        },
    )


def _find_absence_reason(source: str, adapters: Artifact, limit: int) -> str | None:
    """Return why there can be no trajectory, if the result of `adapters` shows that without another listing."""
    if is_gram_file(source):
        return GRAM_FILE_REASON
    if not limit:
        return DISABLED_REASON
    if any(get_run_name(name) != name for name in adapters.load_value().names):
        return None
    ignored_files_path = adapters.table_paths.get("ignored_files")
    reasons = set(read_parquet_file(ignored_files_path)["reason"]) if ignored_files_path else set()
    return NO_CHECKPOINTS_REASON if reasons.isdisjoint([*CHECKPOINT_REASONS, UNUSABLE_CHECKPOINT_REASON]) else None


ASSETS = [trajectories]
