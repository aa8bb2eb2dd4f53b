"""Project adapters onto the directions of a build, without refitting. This is the `place` command."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from assets_pkg._utils.arrays import Array, divide_by_norms
from assets_pkg.analysis.directions import TEN_BERGE_SUFFIX, compute_explained_share
from assets_pkg.compute.adapter_index import AdapterIndex, index_adapters
from assets_pkg.compute.inner_product_cache import compute_cached_gram, compute_cross_products
from assets_pkg.compute.zoo import Zoo, hash_adapters
from assets_pkg.config import SelectionOptions, resolve_location
from assets_pkg.errors import InputError
from assets_pkg.home import Home
from assets_pkg.io.module_names import get_natural_sort_key
from assets_pkg.metrics import Metric
from assets_pkg.operations.build_adapters import (
    BuildAdapters,
    BuildContext,
    has_whole_frobenius_norms,
    load_build_adapters,
    open_current_build,
    read_norms,
    select_analysed_zoo,
)
from assets_pkg.operations.failed_checks import (
    FailedCheck,
    check_projected_adapters,
    collect_ignored_tensors,
    select_failed_checks,
)
from assets_pkg.operations.initialization_caveats import compute_nearest_cosine, format_adapter_caveat
from assets_pkg.operations.input_roots import load_build_roots
from assets_pkg.operations.zoo_alignment import align_zoos, drop_unselected_modules

if TYPE_CHECKING:
    import pandas as pd

NEIGHBOUR_COUNT = 5
MAX_LISTED_DIRECTIONS = 10
LINE_WIDTH = 120
# A norm is far below the zoo's if it is below the smallest, and also below this share of the median.
SMALL_NORM_RATIO = 1 / 3
# The directions of these kinds are named `KIND/COLUMN/...`, and form one group per column.
PER_COLUMN_KINDS = ("group", "contrast")

type Location = str | os.PathLike[str]


class ProjectionRow(NamedTuple):
    """One value of a projection.

    Attributes:
        adapter: The projected adapter.
        measure: "score", "explained", "cosine", "direction_cosine", "norm" or "zoo_norm".
        name: The direction, the group of directions, the neighbour, the direction, the metric, or a field of
            `NormRange`, respectively.
        value: The value of the measure.
    """

    adapter: str
    measure: str
    name: str
    value: float


PROJECTION_COLUMNS = ProjectionRow._fields


class NormRange(NamedTuple):
    """The norms of a zoo's non-zero adapters."""

    minimum: float
    median: float
    maximum: float


@dataclass(frozen=True)
class Projection:
    """The position of one adapter relative to a zoo, in the metric and the modules of its build.

    A group is a set of directions such as `pc`, `axis`, `group/family`, `centred_k5` or `centred_k5:tenberge`.

    Attributes:
        adapter: The adapter's name.
        scores: The inner product of its update minus the zoo's mean with each direction, by group and direction.
        explained_shares: The share of its squared distance from the zoo's mean that each group spans.
        neighbours: Its cosines with the nearest adapters of the zoo, in descending order. Empty for a zero update.
        shares_initialization: False if its lora_A is known to have a random initialization that the zoo lacks.
        ignored_tensors: The keys of its trained tensors that are not part of a LoRA update, and so are left out.
        direction_cosines: The cosine of its update, with no mean subtracted, with `mean` and with every other
            direction. Unlike a score, it does not depend on the update's size. Empty for a zero update.
        norm: The norm of its update.
        zoo_norms: The range of the zoo's norms.
        metric: The inner product of all these values.
    """

    adapter: str
    scores: dict[str, dict[str, float]]
    explained_shares: dict[str, float]
    neighbours: dict[str, float]
    shares_initialization: bool
    ignored_tensors: list[str]
    direction_cosines: dict[str, float]
    norm: float
    zoo_norms: NormRange
    metric: Metric

    def to_rows(self) -> list[ProjectionRow]:
        """Return the scores, the explained shares, the cosines and the norms in long format."""
        values_by_measure: dict[str, dict[str, float]] = {
            "score": {direction: score for group in self.scores.values() for direction, score in group.items()},
            "explained": self.explained_shares,
            "cosine": self.neighbours,
            "direction_cosine": self.direction_cosines,
            "norm": {self.metric: self.norm},
            "zoo_norm": self.zoo_norms._asdict(),
        }
        return [
            ProjectionRow(self.adapter, measure, name, value)
            for measure, values in values_by_measure.items()
            for name, value in values.items()
        ]

    def format_lines(self) -> list[str]:
        """Return the adapter's name, its norm, its neighbours, and the scores and cosines of each group."""
        minimum, median, maximum = self.zoo_norms
        lines = [
            self.adapter,
            f"  norm ({self.metric}): {self.norm:.4g}; the zoo has {minimum:.4g} to {maximum:.4g}, median {median:.4g}",
            "  nearest: " + ", ".join(f"{name} {cosine:.3f}" for name, cosine in self.neighbours.items()),
        ]
        if "mean" in self.direction_cosines:
            lines.append(f"  cosine with the mean: {self.direction_cosines['mean']:+.3f}")
        lines.append("  axes, the share of its squared distance from the mean that they explain, and score (cosine):")
        width = max(map(len, self.scores), default=0)
        for group in self.scores:
            heading = f"    {group:{width}}  {self.explained_shares[group]:6.1%}  "
            lines += _wrap_entries(heading, self._format_directions(group))
        return lines

    def _format_directions(self, group: str) -> list[str]:
        """Return an entry for each direction of `group` or, if there are many, for those with the largest cosines."""
        scores = self.scores[group]
        names = list(scores)
        if len(names) > MAX_LISTED_DIRECTIONS:
            names.sort(key=lambda name: -abs(self.direction_cosines.get(name, 0.0)))
        entries = []
        for name in names[:MAX_LISTED_DIRECTIONS]:
            cosine_text = f" ({self.direction_cosines[name]:+.2f})" if self.direction_cosines else ""
            entries.append(f"{_get_short_name(name)} {scores[name]:+.3g}{cosine_text}")
        if omitted_count := len(names) - len(entries):
            entries.append(f"and {omitted_count:,} more (--format csv)")
        return entries


def _wrap_entries(heading: str, entries: list[str]) -> list[str]:
    """Join `entries` after `heading`, with aligned continuation lines that split no entry."""
    lines = [heading + entries[0]]
    for entry in entries[1:]:
        lines[-1] += ","
        if len(lines[-1]) + len(entry) + 2 > LINE_WIDTH:
            lines.append(" " * len(heading) + entry)
        else:
            lines[-1] += f" {entry}"
    return lines


@dataclass(frozen=True)
class ProjectionResult:
    """The projections of one or more adapters.

    Attributes:
        projections: One per adapter, in the order of the locations and then by name.
        caveats: The build's caveats, `failed_checks`, and a warning for each adapter that has a very small norm or,
            under the Frobenius metric, another initialization.
        failed_checks: The failed checks of the zoo and of the projected adapters that bear on the projections.
        ignored_tensors: The keys of the trained tensors that the zoo's directions leave out, by adapter of the zoo.
    """

    projections: list[Projection]
    caveats: list[str]
    failed_checks: list[FailedCheck]
    ignored_tensors: dict[str, list[str]]

    def to_rows(self) -> list[ProjectionRow]:
        """Return all values in long format, with the columns PROJECTION_COLUMNS."""
        return [row for projection in self.projections for row in projection.to_rows()]

    def to_frame(self) -> pd.DataFrame:
        """Return `to_rows()` as a DataFrame with the columns adapter, measure, name and value."""
        import pandas as pd

        return pd.DataFrame(self.to_rows(), columns=list(PROJECTION_COLUMNS))

    def format_lines(self) -> list[str]:
        """Return the text of every projection, without the caveats."""
        return [line for projection in self.projections for line in projection.format_lines()]


@dataclass(frozen=True)
class _ReferenceFrame:
    """The d directions of a build and the mean of its n adapters.

    Attributes:
        adapters: The build's adapters.
        zoo: The n of them that were analysed, with the module filter.
        norms: Their norms in the build's metric and modules, shape (n,).
        direction_names: Sorted by name.
        indices_by_group: The indices into `direction_names` of each group's directions.
        coefficients: Shape (n, d).
        direction_cosines: Shape (d, d).
        scores: The stored scores of the adapters, shape (n, d).
        gram: Shape (n, n).
    """

    adapters: BuildAdapters
    zoo: Zoo
    norms: Array
    direction_names: list[str]
    indices_by_group: dict[str, list[int]]
    coefficients: Array
    direction_cosines: Array
    scores: Array
    gram: Array


def project_adapters(
    home: Home,
    locations: Location | Sequence[Location],
    *,
    base_model: Location | None = None,
    engine: str | None = None,
) -> ProjectionResult:
    """Project adapters onto the directions of the current build. The catalogue is not changed.

    Args:
        home: The home of the zoo.
        locations: One or more adapters or directories of adapters, as paths or addresses.
        base_model: Their base model, for the kinds that need it. By default, the home's.
        engine: Overrides the engine in `atlas.toml`.

    Raises:
        InputError: If the adapters are unreadable or not comparable with the zoo, the build has no directions, or its
            weights are unavailable or have changed.
    """
    if isinstance(locations, str | os.PathLike):
        locations = [locations]
    resolved_locations = [resolve_location(location or ".", Path.cwd()) or "" for location in locations]
    if not resolved_locations:
        raise InputError("`locations` is empty. Pass at least one adapter, or a directory of adapters.")
    with open_current_build(home, engine) as context:
        frame = _load_reference_frame(context)
        zoo = frame.adapters.zoo
        failed_checks = select_failed_checks(context.summary, frame.direction_names)
        # `include` and `exclude` select the zoo, and do not apply to other adapters.
        selection = SelectionOptions(
            checkpoints=context.settings.checkpoints,
            same_base_models=context.same_base_models,
            base_model=context.resolve_base_model(base_model),
        )
        projections = []
        warnings = []
        for location in resolved_locations:
            index = index_adapters(context.executor, location, selection, reference_adapters=zoo.adapters)
            new_zoo = hash_adapters(context.executor, index)
            new_projections, nearest_cosines = _project_zoo(context, frame, index, new_zoo)
            projections += new_projections
            warnings += _list_warnings(frame, new_projections, nearest_cosines)
            failed_checks += check_projected_adapters(location, index, new_zoo.norms, frame.adapters.index)
        check_lines = [check.format_line() for check in failed_checks]
        caveats = [*context.summary.caveats, *check_lines, *warnings]
        return ProjectionResult(projections, caveats, failed_checks, collect_ignored_tensors(zoo.adapters))


def _load_reference_frame(context: BuildContext) -> _ReferenceFrame:
    adapters = load_build_adapters(context)
    build = context.summary.build
    coefficients = build.read_matrix("directions", "adapter", "direction", "coefficient")
    if not coefficients.row_labels:
        raise InputError(f"Build {build.build_id} has no directions. Build a zoo of two or more different adapters.")
    zoo = select_analysed_zoo(adapters.zoo, context.summary).attach_input_roots(
        load_build_roots(context.home, context.summary)
    )
    return _ReferenceFrame(
        adapters=adapters,
        zoo=zoo,
        norms=zoo.norms if has_whole_frobenius_norms(context.summary) else read_norms(context.summary.gram, zoo.names),
        direction_names=coefficients.column_labels,
        indices_by_group=_group_directions(coefficients.column_labels),
        coefficients=coefficients.select_rows(zoo.names),
        direction_cosines=build.read_matrix("direction_cosines", "direction_a", "direction_b", "cosine").values,
        scores=build.read_matrix("directions", "adapter", "direction", "score").select_rows(zoo.names),
        gram=context.summary.gram.select_submatrix(zoo.names),
    )


def _project_zoo(
    context: BuildContext, frame: _ReferenceFrame, index: AdapterIndex, new_zoo: Zoo
) -> tuple[list[Projection], Array]:
    """Return the projections of m adapters, and the largest absolute cosine of each with the zoo, shape (m,)."""
    metric = context.summary.metric
    zoo, new_zoo = map(drop_unselected_modules, align_zoos(frame.zoo, new_zoo, metric))
    products = compute_cross_products(context.executor, new_zoo, zoo, metric=metric)
    norms = new_zoo.norms
    if not has_whole_frobenius_norms(context.summary):
        norms = compute_cached_gram(context.executor, new_zoo, metric=metric)[0].norms

    cosines = divide_by_norms(products, norms, frame.norms)
    direction_cosines = divide_by_norms(products @ frame.coefficients, norms, np.ones(len(frame.direction_names)))
    # Scores are offsets from the nearest adapter's. One huge adapter dominates the mean, whose inner products would
    # cancel to rounding error on the later components.
    nearest_indices = (frame.norms**2 - 2 * products).argmin(axis=1)
    scores = frame.scores[nearest_indices] + (products - frame.gram[nearest_indices]) @ frame.coefficients
    squared_distances = norms**2 - 2 * products.mean(axis=1) + frame.gram.mean()
    shares_by_group = {}
    for group, indices in frame.indices_by_group.items():
        group_cosines = frame.direction_cosines[np.ix_(indices, indices)]
        shares_by_group[group] = compute_explained_share(group_cosines, scores[:, indices].T, squared_distances)
    initialization_matches = frame.adapters.match_initializations(index.initialization_samples)
    zoo_norms = NormRange(*np.quantile(frame.norms, [0, 0.5, 1]).tolist())

    projections = [
        Projection(
            adapter=name,
            scores=_group_scores(frame, scores[i]),
            explained_shares={group: float(shares[i]) for group, shares in shares_by_group.items()},
            neighbours=_find_neighbours(zoo, cosines[i]) if norms[i] else {},
            shares_initialization=initialization_matches[i] if initialization_matches else True,
            ignored_tensors=sorted(new_zoo.adapters[i].layout.ignored_tensor_keys),
            direction_cosines=_name_directions(frame, direction_cosines[i]) if norms[i] else {},
            norm=float(norms[i]),
            zoo_norms=zoo_norms,
            metric=metric,
        )
        for i, name in enumerate(new_zoo.names)
    ]
    return projections, np.abs(cosines).max(axis=1)


def _list_warnings(frame: _ReferenceFrame, projections: list[Projection], nearest_cosines: Array) -> list[str]:
    nearest_within = compute_nearest_cosine(frame.gram)
    warnings = []
    for projection, nearest_cosine in zip(projections, nearest_cosines, strict=True):
        minimum, median, _ = projection.zoo_norms
        if not projection.norm:
            warnings.append(f"{projection.adapter} is zero in the analysed modules, so it scores as minus the mean.")
            continue
        if projection.norm < min(minimum, SMALL_NORM_RATIO * median):
            warnings.append(
                f"{projection.adapter} has a norm of {projection.norm:.3g}, far below the zoo's median of "
                f"{median:.3g}, so its scores tend to those of minus the mean. Read its cosines instead."
            )
        if projection.metric == "frobenius" and not projection.shares_initialization:
            warnings.append(format_adapter_caveat(projection.adapter, nearest_cosine, nearest_within))
    return warnings


def _name_directions(frame: _ReferenceFrame, values: Array) -> dict[str, float]:
    return dict(zip(frame.direction_names, values.tolist(), strict=True))


def _group_scores(frame: _ReferenceFrame, scores: Array) -> dict[str, dict[str, float]]:
    return {
        group: {frame.direction_names[index]: float(scores[index]) for index in indices}
        for group, indices in frame.indices_by_group.items()
    }


def _find_neighbours(zoo: Zoo, cosines: Array) -> dict[str, float]:
    return {zoo.adapters[index].name: float(cosines[index]) for index in np.argsort(-cosines)[:NEIGHBOUR_COUNT]}


def _group_directions(direction_names: list[str]) -> dict[str, list[int]]:
    """Return the indices of each group's directions in natural order, with `pc` first. `mean` is in no group."""
    index_by_name = {name: index for index, name in enumerate(direction_names) if name != "mean"}
    indices_by_group = defaultdict(list)
    for name in sorted(index_by_name, key=lambda name: (not name.startswith("pc"), get_natural_sort_key(name))):
        indices_by_group[_get_group_name(name)].append(index_by_name[name])
    return dict(indices_by_group)


def _get_group_name(direction: str) -> str:
    if "/" not in direction:
        return "pc"
    if direction.partition("/")[0] in PER_COLUMN_KINDS:
        return "/".join(direction.split("/")[:2])
    suffix = TEN_BERGE_SUFFIX if direction.endswith(TEN_BERGE_SUFFIX) else ""
    return direction.partition("/")[0] + suffix


def _get_short_name(direction: str) -> str:
    """Return the name of a direction within its group, such as "1" for `centred_k5/1:tenberge`."""
    depth = 2 if direction.partition("/")[0] in PER_COLUMN_KINDS else 1
    return direction.split("/", depth)[-1].removesuffix(TEN_BERGE_SUFFIX)
