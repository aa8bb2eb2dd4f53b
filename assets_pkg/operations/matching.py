"""Match the factor solutions of two builds, and their factors regardless of order and sign."""

from dataclasses import dataclass
from typing import NamedTuple

from assets_pkg.analysis.congruence import match_factors
from assets_pkg.report.build_summary import BuildSummary, SolutionSummary


class FactorPair(NamedTuple):
    """Two matched factors, numbered from 1. `congruence` is negative if their signs are opposite."""

    first_number: int
    second_number: int
    congruence: float


@dataclass(frozen=True)
class SolutionPair:
    """The solutions that one asset has in two builds.

    Attributes:
        role: "hypothesis" or "retained".
        first: The solution in the first build.
        second: The solution in the second build.
        factor_pairs: One pair for each factor of the solution that has fewer.
    """

    role: str
    first: SolutionSummary
    second: SolutionSummary
    factor_pairs: list[FactorPair]


def match_solutions(first_build: BuildSummary, second_build: BuildSummary) -> list[SolutionPair]:
    """Match the oblimin factors of each solution asset, over the adapters that both builds have.

    A pair of solutions that has both roles appears once. One with too few shared adapters for its k is omitted.
    """
    pairs = []
    visited_titles = set()
    for asset in first_build.assets:
        first = first_build.find_solution(asset)
        second = second_build.find_solution(asset)
        if not first or not second or (first.title, second.title) in visited_titles:
            continue
        visited_titles.add((first.title, second.title))
        shared_names = sorted(set(first.pattern.row_labels) & set(second.pattern.row_labels))
        if len(shared_names) > max(first.row.k, second.row.k, 2):
            role = asset.rpartition("_")[2]
            pairs.append(SolutionPair(role, first, second, _match_patterns(first, second, shared_names)))
    return pairs


def _match_patterns(first: SolutionSummary, second: SolutionSummary, shared_names: list[str]) -> list[FactorPair]:
    matching = match_factors(first.pattern.select_rows(shared_names), second.pattern.select_rows(shared_names))
    return [
        FactorPair(int(i) + 1, int(j) + 1, float(congruence))
        for i, j, congruence in zip(matching.first_indices, matching.second_indices, matching.congruence, strict=True)
    ]
