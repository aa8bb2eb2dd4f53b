"""Resolve the user's factor names. A name follows the loading pattern that it was given to, not a factor number."""

from collections.abc import Mapping, Sequence

import numpy as np

from assets_pkg._utils.checks import CheckResult
from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg.analysis.congruence import FAIR_CONGRUENCE, match_factors
from assets_pkg.analysis.solution import FactorSolution
from assets_pkg.assets.execution.result import AssetResult
from assets_pkg.errors import NotApplicableError
from catalog.publishing import Catalog
from catalog.reading import BuildReader
from catalog.rows.factors import LoadingRow, NameAnchorRow
from catalog.tables import Columns

# The loadings, by adapter, of a factor when it was named.
Anchor = dict[str, float]


def build_factor_names_result(
    catalog: Catalog, solutions: list[FactorSolution], factor_names: dict[str, str]
) -> AssetResult[None]:
    """Find the factor that each name now belongs to.

    Args:
        catalog: Its current build has the earlier anchors, and the factors that the last report numbered.
        solutions: This run's solutions.
        factor_names: Names by key, as in `{"centred_k5/1": "Warmth"}`.
    """
    if not factor_names:
        raise NotApplicableError("no factor is named in the settings")
    solutions_by_name = {solution.name: solution for solution in solutions}
    published_anchors = _read_published_anchors(catalog, factor_names)
    anchors = {
        key: anchor
        for key in factor_names
        if (anchor := published_anchors.get(key) or _get_new_anchor(solutions_by_name, key))
    }
    matches: dict[str, Columns] = {}
    for solution in solutions_by_name.values():
        matches |= _match_anchors(solution, anchors)

    rows = [{**match, "factor_name": factor_names[key]} for key, match in matches.items()]
    anchor_rows = [
        {"named_as": key, "factor_name": factor_names[key], "adapter": list(anchor), "loading": list(anchor.values())}
        for key, anchor in anchors.items()
    ]
    unmatched = [f"{name} ({key})" for key, name in factor_names.items() if key not in matches]
    message = (
        f"No factor of its solution matches {format_truncated_list(unmatched)} at a congruence of {FAIR_CONGRUENCE}. "
        "Name it again in `factor_names`."
        if unmatched
        else f"Matched {format_count(len(matches), 'name')} to factors at a congruence of {FAIR_CONGRUENCE} or more."
    )
    return AssetResult(
        fingerprint=anchors,
        tables={"factor_names": rows, "name_anchors": anchor_rows},
        preview=rows,
        metrics={"named": len(matches)},
        checks=[CheckResult("names_found", not unmatched, message)],
    )


def _read_published_anchors(catalog: Catalog, factor_names: Mapping[str, str]) -> dict[str, Anchor]:
    """A new name means the factor that has its number in the current build."""
    if not catalog.exists():
        return {}
    anchors = {}
    with catalog.open_reader() as connection:
        if build := BuildReader.find_current(connection):
            for key, name in factor_names.items():
                solution, _, factor = key.partition("/")
                rows: Sequence[NameAnchorRow | LoadingRow]
                rows = build.read_rows(NameAnchorRow, named_as=key, factor_name=name)
                if not rows:
                    rows = build.read_rows(LoadingRow, solution=solution, rotation="oblimin", factor=int(factor))
                anchors[key] = {row.adapter: row.loading for row in rows}
    return anchors


def _get_new_anchor(solutions_by_name: Mapping[str, FactorSolution], key: str) -> Anchor:
    solution_name, _, factor = key.partition("/")
    solution = solutions_by_name.get(solution_name)
    if solution is None or int(factor) > solution.factor_count:
        return {}
    return dict(sorted(zip(solution.names, solution.oblimin.pattern[:, int(factor) - 1].tolist(), strict=True)))


def _match_anchors(solution: FactorSolution, anchors: Mapping[str, Anchor]) -> dict[str, Columns]:
    keys = [key for key in anchors if key.startswith(f"{solution.name}/")]
    if not keys:
        return {}
    anchor_pattern = np.array([[anchors[key].get(adapter, 0.0) for key in keys] for adapter in solution.names])
    is_shared = anchor_pattern.any(axis=1)
    matching = match_factors(anchor_pattern[is_shared], solution.oblimin.pattern[is_shared])
    pairs = zip(matching.first_indices, matching.second_indices, np.abs(matching.congruence), strict=True)
    return {
        keys[key_index]: {"solution": solution.name, "factor": factor_index + 1, "congruence": congruence}
        for key_index, factor_index, congruence in pairs
        if congruence >= FAIR_CONGRUENCE
    }
