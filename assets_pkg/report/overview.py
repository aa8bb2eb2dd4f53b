"""The sentences that open the page. They assume knowledge of LoRA only, and name no view, asset or option."""

from statistics import median
from typing import NamedTuple

from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg.analysis.clusters import MAX_UNSTRUCTURED_SILHOUETTE
from assets_pkg.metrics import is_linear_metric
from assets_pkg.report.build_summary import OUTPUT_METRIC_CAVEAT, BuildSummary
from assets_pkg.report.redaction import redact_name
from assets_pkg.report.topics import comparisons, factors, metadata, neighbours
from assets_pkg.report.topics.similarity import has_incomparable_minority
from catalog.rows.comparisons import ComparisonRow
from catalog.rows.metadata import MetadataTestRow
from catalog.rows.neighbours import NeighbourRow
from catalog.rows.pca import InitializationEffectRow, PcaComponentRow
from catalog.rows.steering import SteeringRow
from catalog.rows.trajectories import TrajectoryRow

MAX_LISTED_ITEMS = 3


class Finding(NamedTuple):
    """A few sentences, and the id of the section that has the evidence."""

    section_id: str
    text: str


def list_findings(summary: BuildSummary) -> list[Finding]:
    """Return a finding for each topic on which the build has a result."""
    sentences_by_section = {
        "map": _describe_components(summary),
        "cosines": _describe_initialization(summary),
        "neighbours": _describe_neighbours(summary),
        "metadata": _describe_metadata(summary),
        "trajectories": _describe_trajectories(summary),
        "solutions": _describe_factors(summary),
        "comparisons": _describe_comparisons(summary),
        "steering": _describe_steering(summary),
        "checks": _describe_checks(summary),
    }
    return [Finding(section, " ".join(sentences)) for section, sentences in sentences_by_section.items() if sentences]


def list_caveats(summary: BuildSummary) -> list[str]:
    """Return the build's caveats, except the one that `list_findings` states in other words."""
    return [caveat for caveat in summary.caveats if caveat != OUTPUT_METRIC_CAVEAT]


def _describe_components(summary: BuildSummary) -> list[str]:
    components = summary.build.read_rows(PcaComponentRow, limit=3)
    if len(components) < 3:  # the map is then exact
        return []
    share = components[0].variance_share + components[1].variance_share
    return [f"The two directions in which the weight updates differ most hold {share:.0%} of their variance."]


def _describe_initialization(summary: BuildSummary) -> list[str]:
    sentences = []
    for effect in summary.build.read_rows(InitializationEffectRow):
        sentence = f"The adapters start from {format_count(effect.group_count, 'random initialization')}, which "
        if has_incomparable_minority(summary, effect):
            sentences.append(f"{sentence}leave the few adapters outside the largest group misplaced on the map.")
        elif not effect.dominates:
            sentences.append(f"{sentence}do not dominate their similarity.")
        elif summary.metric == "frobenius":
            sentences.append(f"{sentence}dominate their similarity: these results show seeds more than training.")
        else:
            sentences.append(f"{sentence}dominate a direct comparison of weights.")
    if summary.metric != "frobenius":
        subject = (
            "the output directions that they write to" if summary.metric == "output" else "their effect on activations"
        )
        sentences.append(f"Updates are compared by {subject}, which depends far less on initialization.")
    if not is_linear_metric(summary.metric):
        sentences.append("This cannot tell an update from its negative.")
    return sentences


def _describe_neighbours(summary: BuildSummary) -> list[str]:
    sentences = []
    if summary.has_result("clusters"):
        metrics = summary.metrics["clusters"]
        clusters = format_count(metrics["clusters"], "cluster")
        separation = neighbours.describe_separation(metrics["mean_silhouette"])
        if metrics["best_mean_silhouette"] > metrics["mean_silhouette"]:
            sentences.append(f"The requested {clusters} are {separation}.")
        elif metrics["mean_silhouette"] <= MAX_UNSTRUCTURED_SILHOUETTE:
            sentences.append("The adapters form no distinct clusters.")
        else:
            sentences.append(f"The adapters form {clusters}, which are {separation}.")
    for row in summary.build.read_rows(NeighbourRow, order_by="cosine DESC, adapter", limit=1, rank=1):
        pair = f"“{row.adapter}” and “{row.neighbour}”"
        sentences.append(f"The most similar pair is {pair}, at a cosine of {row.cosine:z.2f}.")
    if pair_count := summary.metrics["neighbours"].get("near_duplicate_pairs"):
        sentences.append(
            f"There {'is' if pair_count == 1 else 'are'} {format_count(pair_count, 'pair')} of near-duplicates."
        )
    return sentences


def _describe_metadata(summary: BuildSummary) -> list[str]:
    tests = metadata.read_completed_tests(summary)
    if significant_tests := [test for test in tests if (test.p_value or 1) < metadata.SIGNIFICANCE_LEVEL]:
        best_test, *other_tests = significant_tests
        sentences = [
            f"Of the tested metadata, {_describe_column(best_test)} is furthest above chance: it explains "
            f"{best_test.variance_share:.0%} of the variance between adapters, against "
            f"{best_test.chance_share:.0%} by chance."
        ]
        if other_tests:
            shares = (f"{_describe_column(test)} ({test.variance_share:.0%})" for test in other_tests)
            sentences.append(f"Also above chance: {format_truncated_list(shares, MAX_LISTED_ITEMS)}.")
        return sentences
    if tests:
        names = format_truncated_list((f"“{test.column_name}”" for test in tests), MAX_LISTED_ITEMS)
        return [f"No metadata ({names}) explains the differences between adapters beyond chance."]
    return []


def _describe_column(test: MetadataTestRow) -> str:
    return f"“{test.column_name}”" + (" with its sign" if test.kind == "poles" else "")


def _describe_trajectories(summary: BuildSummary) -> list[str]:
    rows = summary.build.read_rows(TrajectoryRow)
    if not rows:
        return []
    runs = format_count(len({row.run for row in rows}), "training run")
    sentence = f"Across {format_count(len(rows), 'checkpoint')} of {runs}, "
    if angles := [row.turning_angle for row in rows if row.turning_angle is not None]:
        return [f"{sentence}the update turns by a median of {median(angles):.0f}° at each (0° is a straight line)."]
    return [f"{sentence}no change of direction can be measured."]


def _describe_factors(summary: BuildSummary) -> list[str]:
    sentences = []
    if summary.has_result("parallel_centred"):
        metrics = summary.metrics["parallel_centred"]
        counts = [metrics[name] for name in ("retained_k", "least_k", "most_k", "map_k", "kaiser_k") if name in metrics]
        if metrics["retained_k"]:
            patterns = format_count(metrics["retained_k"], "pattern")
            term = "a “factor”" if metrics["retained_k"] == 1 else "“factors”"
            sentence = f"Beyond their mean, the updates share {patterns} of weight change ({term})"
        else:
            sentence = "Beyond their mean, the updates share no pattern of weight change (“factor”) above noise"
        if max(counts) > min(counts):
            sentence += f"; other ways to count give {min(counts):.0f} to {max(counts):.0f}"
        sentences.append(f"{sentence}.")
    return sentences + factors.format_plain_verdict(summary)


def _describe_comparisons(summary: BuildSummary) -> list[str]:
    sentences = []
    for row in summary.build.read_rows(ComparisonRow):
        sentence = f"The zoo {redact_name(row.other)} shares {format_count(row.shared, 'adapter name')} with this one"
        if row.cosine_r is not None:
            sentence += f", and the two agree on which are similar at a correlation of {row.cosine_r:z.2f}"
        sentences += [f"{sentence}.", *comparisons.list_removal_notices(row)]
    dropped_names = map(redact_name, comparisons.read_dropped_comparisons(summary))
    return [*sentences, *map(comparisons.format_dropped_comparison, dropped_names)]


def _describe_steering(summary: BuildSummary) -> list[str]:
    rows = [row for row in summary.build.read_rows(SteeringRow) if row.dose and not row.is_control]
    if not rows:
        return []
    directions = format_count(len({row.direction for row in rows}), "direction")
    looping_count = sum(row.is_degenerate for row in rows)
    sentence = f"The base model was steered along {directions}, at {format_count(len(rows), 'strength')}."
    if looping_count:
        sentence += f" At {looping_count} of them, most of its responses repeat themselves."
    return [sentence]


def _describe_checks(summary: BuildSummary) -> list[str]:
    if not summary.failed_checks:
        return []
    return [f"{format_count(len(summary.failed_checks), 'automatic check')} failed, which may limit these results."]
