"""Turn a direction of a build into coefficients over its adapters, and those into factors."""

import os
import re
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.analysis.metadata_directions import find_metadata_coefficients
from assets_pkg.compute.zoo import Zoo
from assets_pkg.errors import InputError
from assets_pkg.kernels.merge import LowRankFactors
from assets_pkg.metrics import is_linear_metric
from assets_pkg.operations.build_adapters import (
    BuildContext,
    load_build_adapters,
    read_norms,
    select_analysed_zoo,
)
from assets_pkg.operations.combination import add_tied_factors, compute_merged_factors
from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.topics.metadata import read_metadata
from catalog.rows.pca import DirectionRow

COMPONENT_OR_FACTOR_PATTERN = re.compile(r"pc\d+|(un)?centred_k\d+/.*")
# Relative to the sum of the terms' norms. The inner products of float32 factors cannot resolve a smaller sum.
MIN_RELATIVE_NORM = 1e-3


@dataclass(frozen=True)
class DirectionSpace:
    """The span of a build's n analysed adapters. It is valid as long as `context` is.

    Attributes:
        context: The open build.
        zoo: The analysed adapters, with the build's module filter.
        mean_norm: Their mean Frobenius norm over the selected modules, which is the norm at a strength of 1.
    """

    context: BuildContext
    zoo: Zoo
    mean_norm: float

    @cached_property
    def frobenius_gram(self) -> Array:
        """The (n, n) Frobenius inner products over the selected modules, in the order of `zoo`."""
        return self.context.summary.frobenius_gram.select_submatrix(self.zoo.names)

    def read_coefficients(self, direction: str) -> Array:
        """Return the (n,) coefficients of a named direction at a strength of 1.

        Raises:
            InputError: If the build has no such direction, or it is not an update.
        """
        unit_coefficients = _read_unit_coefficients(self.context.summary, direction)
        return self.mean_norm * np.array([unit_coefficients.get(name, 0.0) for name in self.zoo.names])

    def normalize_coefficients(self, coefficients: Array, description: str) -> Array:
        """Rescale any (n,) coefficients to a strength of 1. An error calls them `description`."""
        by_name = dict(zip(self.zoo.names, coefficients.tolist(), strict=True))
        unit_coefficients = _normalize_coefficients(self.context.summary, description, by_name)
        return self.mean_norm * np.array(list(unit_coefficients.values()))

    def compute_strength_range(self, coefficients: Array) -> tuple[float, float]:
        """Return the least and the greatest projection of an adapter on Σ c_i ΔW_i, as multiples of that update.

        The projection is in the build's metric if that is linear, and otherwise Frobenius. No mean is subtracted,
        since an export is added to the base model.
        """
        summary = self.context.summary
        gram = (
            summary.gram.select_submatrix(self.zoo.names) if is_linear_metric(summary.metric) else self.frobenius_gram
        )
        products = gram @ coefficients
        strengths = products / (products @ coefficients)
        return float(strengths.min()), float(strengths.max())

    def select_base_model(self, base_model: str | os.PathLike[str] | None, purpose: str) -> str:
        """Return the argument, or else the home's setting. Without either, raise an InputError about `purpose`."""
        if selected := self.context.resolve_base_model(base_model):
            return selected
        recorded_name = next((item.layout.base_model for item in self.zoo.adapters if item.layout.base_model), "")
        hint = f" The adapters' config names {recorded_name!r}." if recorded_name else ""
        raise InputError(f"{purpose} runs the base model, and none is set. Pass --base-model PATH_OR_ID.{hint}")

    def compute_model_factors(self, coefficients: Array, rank: int | None = None) -> dict[str, LowRankFactors]:
        """Like `compute_factors`, with the factors of tied output layers too: all that an export applies to a model."""
        zoo = self.zoo.select(np.flatnonzero(coefficients).tolist())
        return add_tied_factors(zoo, self.compute_factors(coefficients, rank))

    def compute_factors(self, coefficients: Array, rank: int | None = None) -> dict[str, LowRankFactors]:
        """Return Σ c_i ΔW_i in memory, as float32 factors of scale 1, by the zoo's module names.

        Args:
            coefficients: Shape (n,).
            rank: The rank of the best approximation of each module. None gives the exact sum of low-rank adapters,
                and the default rank of `export` for any others.
        """
        indices = np.flatnonzero(coefficients).tolist()
        return compute_merged_factors(self.context.executor, self.zoo.select(indices), coefficients[indices], rank)[0]


def load_direction_space(context: BuildContext) -> DirectionSpace:
    """Locate the weights of a build's analysed adapters. Raise InputError if they are unavailable or have changed."""
    summary = context.summary
    zoo = select_analysed_zoo(load_build_adapters(context).zoo, summary)
    norms = read_norms(summary.frobenius_gram, zoo.names) if summary.module_filter.is_active else zoo.norms
    return DirectionSpace(context, zoo, float(norms.mean()))


def _read_unit_coefficients(summary: BuildSummary, direction: str) -> dict[str, float]:
    """Return the non-zero coefficients of the direction at a Frobenius norm of 1, by adapter name."""
    if not is_linear_metric(summary.metric) and COMPONENT_OR_FACTOR_PATTERN.fullmatch(direction):
        # One example of each kind.
        examples = {name.partition("/")[0]: name for name in reversed(_list_exportable_directions(summary))}
        raise InputError(
            f"{direction} cannot be exported: under the `{summary.metric}` metric, a component or a factor is not a "
            f"direction in weight space. Export a direction such as {', '.join(sorted(examples.values())) or 'mean'}, "
            "or build the adapters of one initialization with --metric frobenius."
        )
    rows = summary.build.read_rows(DirectionRow, direction=direction)
    coefficients = {row.adapter: row.coefficient for row in rows if row.coefficient}
    if coefficients and summary.metric == "frobenius":
        return coefficients
    if not coefficients:
        analysed_names = summary.gram.row_labels
        vector = find_metadata_coefficients(read_metadata(summary).select_by_name(analysed_names), direction)
        if vector is not None:
            coefficients = {name: value for name, value in zip(analysed_names, vector, strict=True) if value}
    if coefficients:
        return _normalize_coefficients(summary, direction, coefficients)
    names = _list_exportable_directions(summary)
    suggestions = get_close_matches(direction, names, n=3, cutoff=0.5) or names
    raise InputError(
        f"Build {summary.build.build_id} has no direction {direction}. "
        f"Closest matches: {format_truncated_list(sorted(suggestions)) or 'none'}. "
        "`lora-atlas sql 'SELECT DISTINCT direction FROM directions'` lists them all."
    )


def _list_exportable_directions(summary: BuildSummary) -> list[str]:
    names = summary.build.read_matrix("direction_cosines", "direction_a", "direction_b", "cosine").row_labels
    is_linear = is_linear_metric(summary.metric)
    return [name for name in names if is_linear or not COMPONENT_OR_FACTOR_PATTERN.fullmatch(name)]


def _normalize_coefficients(summary: BuildSummary, direction: str, coefficients: dict[str, float]) -> dict[str, float]:
    names = list(coefficients)
    vector = np.array(list(coefficients.values()))
    gram = summary.frobenius_gram.select_submatrix(names)
    norm = max(0.0, float(vector @ gram @ vector)) ** 0.5
    term_norm_sum = float(np.abs(vector) @ np.sqrt(gram.diagonal()))
    if norm <= MIN_RELATIVE_NORM * term_norm_sum:
        raise InputError(
            f"{direction} cannot be exported: its updates cancel to a norm of {norm:.2g}, and a norm above "
            f"{MIN_RELATIVE_NORM * term_norm_sum:.2g} is needed to exceed rounding error. Export another direction."
        )
    return dict(zip(names, (vector / norm).tolist(), strict=True))
