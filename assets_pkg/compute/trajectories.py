"""Read the checkpoints of a zoo's training runs, and compute their products with each other and with the zoo."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.escaping import UNDECODABLE_BYTE_PATTERN, escape_control_characters, escape_undecodable_bytes
from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg._utils.hashing import compute_digest
from assets_pkg.analysis import trajectories
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.pca import PcaResult
from assets_pkg.analysis.trajectories import THINNED_REASON, SkippedCheckpoint, Trajectories, TrajectoryPoint
from assets_pkg.compute.adapter_index import index_checkpoints
from assets_pkg.compute.executor import ShardExecutor
from assets_pkg.compute.inner_product_cache import InnerProductCache, compute_cross_products
from assets_pkg.compute.sources import (
    ListedCandidate,
    ListedRun,
    ListedSource,
    find_runs,
    list_sources,
    merge_signatures,
)
from assets_pkg.compute.zoo import Zoo, hash_adapters
from assets_pkg.config import SelectionOptions
from assets_pkg.errors import InputError, NonFiniteError, NotApplicableError
from assets_pkg.io.discovery import ADAPTER_FILE_SUFFIXES, AdapterCandidate
from assets_pkg.io.module_filter import ModuleFilter

NO_CHECKPOINTS_REASON = "no training run has several checkpoints, or a checkpoint and a final adapter"
DISABLED_REASON = "`trajectory_checkpoints` is 0"
GRAM_FILE_REASON = "the source is a Gram file, which has no checkpoints"
CHANGED_REASON = "changed while being read"
NOT_DOWNLOADED_REASON = "on the Hub; set `checkpoints = true` or name it in `include` to download it"
MAX_RUN_PASSES = 8
MAX_STEP = 2**53  # the catalogue receives the steps as float64


class RunPoint(NamedTuple):
    """A saved adapter of a run. `zoo_index` is its index in `RunCheckpoints.zoo`."""

    name: str
    step: int | None
    zoo_index: int


@dataclass(frozen=True)
class RunCheckpoints:
    """The hashed checkpoints of a zoo's runs.

    Attributes:
        zoo: The `member_count` members, followed by the checkpoints that are not members.
        member_count: The number of adapters in the zoo that is analysed.
        runs: The name of each run, and its points in step order.
        skipped_checkpoints: The checkpoints that are in none of `runs`.
    """

    zoo: Zoo
    member_count: int
    runs: list[tuple[str, list[RunPoint]]]
    skipped_checkpoints: list[SkippedCheckpoint]

    @property
    def digest(self) -> str:
        """A hash of the names, steps and contents, which does not depend on the files' locations or times."""
        return compute_digest(self.runs, self.zoo.content_hashes, self.skipped_checkpoints)


def process_checkpoints[T](
    executor: ShardExecutor,
    source: str | Sequence[str],
    members: Zoo,
    selection: SelectionOptions,
    limit: int,
    process: Callable[[RunCheckpoints], T],
    commits: Mapping[str, str] | None = None,
) -> T:
    """Hash at most `limit` checkpoints that are not `members`, and return the result of `process` for them.

    A trainer may write or delete checkpoints meanwhile. Those are left out, and `process` is called again.
    Nothing is downloaded, so a Hub source contributes only its members. `commits` is as for `index_adapters`.
    """
    sources = list_sources(executor.engine, source, selection.base_model, commits)
    member_names = {(adapter.root, adapter.files): adapter.name for adapter in members.adapters}
    runs = find_runs(sources, member_names, selection.exclude)
    checkpoints_by_run = [[item for item in run.candidates if item.weights_key not in member_names] for run in runs]
    checkpoints = dict.fromkeys(item for items in checkpoints_by_run for item in items)
    readable_by_run = [[item for item in items if not item.source.snapshot] for items in checkpoints_by_run]
    selections = trajectories.select_evenly(list(map(len, readable_by_run)), limit)
    chosen = {items[index] for items, indices in zip(readable_by_run, selections, strict=True) for index in indices}
    reasons = {
        item.name: NOT_DOWNLOADED_REASON if item.source.snapshot else THINNED_REASON
        for item in checkpoints
        if item not in chosen
    }
    reasons |= {
        item.name: "the path is not valid UTF-8"
        for item in chosen
        if UNDECODABLE_BYTE_PATTERN.search(item.candidate.files[0])
    }
    while True:
        candidates = [item for item in checkpoints if item.name not in reasons]
        try:
            return process(_hash_checkpoints(executor, sources, members, selection, runs, candidates, reasons))
        except (InputError, FileNotFoundError):
            listings = {item: executor.engine.list_files(item.address, ADAPTER_FILE_SUFFIXES) for item in sources}
            changed_names = [
                item.name
                for item in candidates
                if not item.signatures.items() <= listings[item.source].signatures.items()
            ]
            if not changed_names:
                raise
            reasons |= dict.fromkeys(changed_names, CHANGED_REASON)


def validate_runs(checkpoints: RunCheckpoints) -> None:
    """Raise NotApplicableError if no run has two usable points."""
    if not checkpoints.runs:
        skipped = [f"{item.checkpoint} ({item.reason})" for item in checkpoints.skipped_checkpoints]
        details = f"no training run has two usable checkpoints; left out: {format_truncated_list(skipped, 3)}"
        raise NotApplicableError(details if skipped else NO_CHECKPOINTS_REASON)


def compute_run_trajectories(
    executor: ShardExecutor, checkpoints: RunCheckpoints, similarity: Gram, pca: PcaResult | None
) -> Trajectories:
    """Measure each run over the modules that `similarity` covers, and project it onto the components of `pca`.

    Raises:
        NotApplicableError: If no run has two usable points.
    """
    validate_runs(checkpoints)
    zoo = replace(checkpoints.zoo, module_filter=ModuleFilter(similarity.modules, similarity.exclude_modules))
    indices = [point.zoo_index for _, points in checkpoints.runs for point in points]
    try:
        scores = _compute_scores(executor, zoo, indices, similarity, pca) if pca else np.zeros((len(indices), 0))
        products = _compute_run_products(executor, zoo.select(indices), checkpoints.runs)
    except NonFiniteError:
        raise NotApplicableError("the inner products of the checkpoints overflow") from None
    rows: list[TrajectoryPoint] = []
    for run, points in checkpoints.runs:
        part = slice(len(rows), len(rows) + len(points))
        hashes = [zoo.content_hashes[point.zoo_index] for point in points]
        is_repeated = np.array([False, *(first == second for first, second in pairwise(hashes))])
        measures = trajectories.measure_path(products[part, part], is_repeated).tolist()
        for index, (point, (norm, length, angle, cosine)) in enumerate(zip(points, measures, strict=True)):
            rows.append(
                TrajectoryPoint(
                    run=run,
                    point=index + 1,
                    checkpoint=point.name,
                    step=point.step,
                    norm=norm,
                    step_length=length,
                    turning_angle=angle,
                    cosine_with_final=cosine,
                    is_final=index == len(points) - 1,
                    is_member=point.zoo_index < checkpoints.member_count,
                    content_hash=hashes[index],
                )
            )
    return Trajectories(rows, scores, checkpoints.skipped_checkpoints)


def _hash_checkpoints(
    executor: ShardExecutor,
    sources: Sequence[ListedSource],
    members: Zoo,
    selection: SelectionOptions,
    runs: list[ListedRun],
    candidates: list[ListedCandidate],
    reasons: dict[str, str],
) -> RunCheckpoints:
    """Hash `candidates`. `reasons` says why each other checkpoint that is not a member is left out, by name."""
    zoo = members
    if candidates:
        index, errors = index_checkpoints(executor, sources, candidates, members.adapters, selection)
        reasons = reasons | errors
        signatures = merge_signatures(members.signatures, index.signatures)
        zoo = replace(members.concatenate(hash_adapters(executor, index)), signatures=signatures)
    zoo_indices = {(adapter.root, adapter.files): index for index, adapter in enumerate(zoo.adapters)}
    usable_runs = []
    skipped_checkpoints = []
    for run in runs:
        points = []
        for item in run.candidates:
            if item.weights_key in zoo_indices:
                points.append(RunPoint(item.name, _get_step(item.candidate), zoo_indices[item.weights_key]))
            else:
                reason = escape_control_characters(reasons[item.name])
                skipped_checkpoints.append(SkippedCheckpoint(run.name, escape_undecodable_bytes(item.name), reason))
        if len(points) > 1:
            previous, final = points[-2:]
            if final.step is None and zoo.content_hashes[previous.zoo_index] == zoo.content_hashes[final.zoo_index]:
                points[-2:] = [final._replace(step=previous.step)]
            usable_runs.append((run.name, points))
    return RunCheckpoints(zoo, len(members.adapters), usable_runs, skipped_checkpoints)


def _get_step(candidate: AdapterCandidate) -> int | None:
    parts = candidate.checkpoint_name
    return parts.counters[-1] if parts and parts.counters[-1] <= MAX_STEP else None


def _compute_scores(executor: ShardExecutor, zoo: Zoo, indices: list[int], similarity: Gram, pca: PcaResult) -> Array:
    """Return the scores of the adapters at `indices`. One with a member's content has that member's scores."""
    members = zoo.select_by_name(pca.names)
    scores = dict(zip(members.content_hashes, pca.scores[:, : trajectories.MAX_SCORED_COMPONENTS], strict=True))
    others = zoo.select([index for index in indices if zoo.content_hashes[index] not in scores])
    if others.adapters:
        products = compute_cross_products(executor, others, members, metric=similarity.metric)
        other_scores = trajectories.project_onto_components(products, similarity.drop_zero_adapters(), pca)
        scores |= dict(zip(others.content_hashes, other_scores, strict=True))
    return np.array([scores[zoo.content_hashes[index]] for index in indices])


def _compute_run_products(executor: ShardExecutor, points: Zoo, runs: list[tuple[str, list[RunPoint]]]) -> Array:
    """Return the exact Frobenius products of `points`, which are those of `runs`. Pairs of two runs may be 0."""
    groups = list(range(len(runs)))
    if len(runs) > MAX_RUN_PASSES:
        # Each group takes a pass. Grouping by name keeps the cached pairs useful when runs are added.
        groups = [int(compute_digest(name), 16) % MAX_RUN_PASSES for name, _ in runs]
    point_groups = np.repeat(groups, [len(run_points) for _, run_points in runs])
    is_requested = point_groups[:, None] == point_groups
    return InnerProductCache(executor, points, tolerance=0.0).compute_totals(is_requested).matrix
