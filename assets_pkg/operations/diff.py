"""List the differences between two builds of one home."""

import json
from dataclasses import dataclass

from assets_pkg._utils.formatting import format_truncated_list
from assets_pkg.analysis.congruence import EQUIVALENT_CONGRUENCE
from assets_pkg.home import Home
from assets_pkg.operations.matching import SolutionPair, match_solutions
from assets_pkg.report.build_summary import BuildSummary
from catalog.publishing import Catalog
from catalog.reading import BuildReader
from catalog.rows.pca import PcaComponentRow

MAX_LISTED_NAMES = 20
COMPARED_COMPONENT_COUNT = 5
COMPARED_METRICS = (("cosines", "condition_number"), ("parallel_centred", "retained_k"), ("gram", "error_bound"))
REQUIRED_ASSET_BY_TOPIC = {
    "Adapters": "adapters",
    "Labels": "labels",
    "Spectrum": "pca",
    "Factors": "fa_centred_hypothesis",
}


@dataclass(frozen=True)
class BuildDiff:
    """The differences between two builds.

    Attributes:
        first_build_id: The build that changes are relative to.
        second_build_id: The build that it is compared with.
        first_status: The status of the first build, such as "success".
        second_status: The status of the second build.
        changes: Lines of text under the topics "Adapters", "Labels", "Settings", "Spectrum" and "Factors". A topic
            without a change has no lines.
        caveats: The sentences that must accompany the results of either build.
    """

    first_build_id: int
    second_build_id: int
    first_status: str
    second_status: str
    changes: dict[str, list[str]]
    caveats: list[str]

    def format_lines(self) -> list[str]:
        """Return a heading, the caveats, and the changes by topic."""
        lines = [
            f"Build {self.first_build_id} ({self.first_status}) → build {self.second_build_id} ({self.second_status})",
            *self.caveats,
        ]
        for topic, changes in self.changes.items():
            lines.append(f"{topic}:" if changes else f"{topic}: no change")
            lines += [f"  {change}" for change in changes]
        return lines


def diff_builds(home: Home, first_build_id: int, second_build_id: int) -> BuildDiff:
    """Compare two builds, using only the catalogue.

    Raises:
        QueryError: If the home has no build with one of the numbers.
    """
    with Catalog(home.directory).open_reader() as connection:
        first = BuildSummary(BuildReader.open(connection, first_build_id))
        second = BuildSummary(BuildReader.open(connection, second_build_id))
        return BuildDiff(
            first_build_id=first.build.build_id,
            second_build_id=second.build.build_id,
            first_status=first.build.read_build().status,
            second_status=second.build.read_build().status,
            changes=_collect_changes(first, second),
            caveats=list(dict.fromkeys(first.caveats + second.caveats)),
        )


def _collect_changes(first: BuildSummary, second: BuildSummary) -> dict[str, list[str]]:
    changes = {
        "Adapters": _diff_adapters(first, second),
        "Labels": _diff_labels(first, second),
        "Settings": _diff_settings(first, second) + _diff_code_versions(first, second),
        "Spectrum": _diff_spectra(first, second),
        "Factors": _diff_solutions(first, second),
    }
    for topic, asset in REQUIRED_ASSET_BY_TOPIC.items():
        for summary in (first, second):
            if not summary.is_materialized(asset):
                changes[topic] = [f"unknown, as build {summary.build.build_id} did not materialize `{asset}`"]
    return changes


def _list_changed_assets(first: BuildSummary, second: BuildSummary) -> list[str]:
    return [
        asset
        for asset, row in second.assets.items()
        if asset in first.assets and first.assets[asset].version != row.version
    ]


def _diff_adapters(first: BuildSummary, second: BuildSummary) -> list[str]:
    old_hashes = {row.adapter: row.content_hash for row in first.adapters}
    new_hashes = {row.adapter: row.content_hash for row in second.adapters}
    removed_name_by_hash = {
        content_hash: name for name, content_hash in old_hashes.items() if content_hash and name not in new_hashes
    }
    old_name_by_new_name = {}
    for name, content_hash in new_hashes.items():
        if name not in old_hashes and content_hash in removed_name_by_hash:
            old_name_by_new_name[name] = removed_name_by_hash.pop(content_hash)

    names_by_change = {
        "added": sorted(new_hashes.keys() - old_hashes.keys() - old_name_by_new_name.keys()),
        "removed": sorted(old_hashes.keys() - new_hashes.keys() - set(old_name_by_new_name.values())),
        "changed": [name for name in new_hashes if name in old_hashes and old_hashes[name] != new_hashes[name]],
        "renamed": [f"{old_name} → {new_name}" for new_name, old_name in old_name_by_new_name.items()],
    }
    lines = [
        f"{change}: {format_truncated_list(names, MAX_LISTED_NAMES)}"
        for change, names in names_by_change.items()
        if names
    ]
    is_gram_file = not any(new_hashes.values())
    if not lines and is_gram_file and "adapters" in _list_changed_assets(first, second):
        return ["the Gram file, or the selection of adapters from it, changed"]
    return lines


def _diff_labels(first: BuildSummary, second: BuildSummary) -> list[str]:
    shared_names = {row.adapter for row in first.adapters} & {row.adapter for row in second.adapters}
    changed_names = [name for name in sorted(shared_names) if first.labels.get(name) != second.labels.get(name)]
    return [f"changed: {format_truncated_list(changed_names, MAX_LISTED_NAMES)}"] if changed_names else []


def _diff_settings(first: BuildSummary, second: BuildSummary) -> list[str]:
    old_settings = first.build.settings
    new_settings = second.build.settings
    lines = []
    for key in old_settings | new_settings:
        if old_settings.get(key) != new_settings.get(key):
            old_text = json.dumps(old_settings.get(key), ensure_ascii=False)
            new_text = json.dumps(new_settings.get(key), ensure_ascii=False)
            lines.append(f"{key}: {old_text} → {new_text}")
    return lines


def _diff_code_versions(first: BuildSummary, second: BuildSummary) -> list[str]:
    lines = []
    for asset in _list_changed_assets(first, second):
        old_version = first.assets[asset].code_version
        new_version = second.assets[asset].code_version
        if old_version != new_version:
            lines.append(f"code of {asset}: {old_version} → {new_version}")
    return lines


def _diff_spectra(first: BuildSummary, second: BuildSummary) -> list[str]:
    """Compare formatted values, so that a difference below the printed precision is not listed."""
    old_components = first.build.read_rows(PcaComponentRow, limit=COMPARED_COMPONENT_COUNT)
    new_components = second.build.read_rows(PcaComponentRow, limit=COMPARED_COMPONENT_COUNT)
    comparisons = [
        (f"pc{old.component} share", f"{old.variance_share:.3%}", f"{new.variance_share:.3%}")
        for old, new in zip(old_components, new_components, strict=False)
    ]
    for asset, metric in COMPARED_METRICS:
        comparisons.append((metric, _format_metric(first, asset, metric), _format_metric(second, asset, metric)))
    return [f"{name}: {old_text} → {new_text}" for name, old_text, new_text in comparisons if old_text != new_text]


def _format_metric(summary: BuildSummary, asset: str, metric: str) -> str:
    value = summary.metrics[asset].get(metric)
    return "none" if value is None else f"{value:.4g}"


def _diff_solutions(first: BuildSummary, second: BuildSummary) -> list[str]:
    pairs = match_solutions(first, second)
    lines = [f"at the {pair.role} k, {line}" for pair in pairs for line in _diff_factors(pair)]
    for summary, paired_titles in (
        (first, {pair.first.title for pair in pairs}),
        (second, {pair.second.title for pair in pairs}),
    ):
        for solution in summary.solutions:
            if solution.title not in paired_titles:
                lines.append(f"{solution.title} of build {summary.build.build_id} has no counterpart")
    return lines


def _diff_factors(pair: SolutionPair) -> list[str]:
    old_title = pair.first.title
    new_title = pair.second.title
    lines = [
        f"{old_title}/{i} changed: its best match, {new_title}/{j}, has congruence {abs(congruence):.3f}"
        for i, j, congruence in pair.factor_pairs
        if abs(congruence) < EQUIVALENT_CONGRUENCE
    ]
    removed_numbers = set(range(1, pair.first.row.k + 1)) - {match.first_number for match in pair.factor_pairs}
    added_numbers = set(range(1, pair.second.row.k + 1)) - {match.second_number for match in pair.factor_pairs}
    lines += [f"{old_title}/{number} was removed" for number in sorted(removed_numbers)]
    lines += [f"{new_title}/{number} was added" for number in sorted(added_numbers)]
    return lines
