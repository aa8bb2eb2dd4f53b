"""Which adapters are alike: the clusters, the near-duplicates and the nearest neighbours."""

from collections import Counter

from assets_pkg._utils.escaping import escape_control_characters
from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg.analysis.clusters import MAX_UNSTRUCTURED_SILHOUETTE, MAX_WEAK_SILHOUETTE
from assets_pkg.report.build_summary import BuildSummary
from catalog.rows.neighbours import ClusterRow, NearDuplicateRow, NeighbourRow

MAX_LISTED_PAIRS = 3


def format_headlines(summary: BuildSummary) -> list[str]:
    """Return at most two lines: whether there are clusters, and the number of near-duplicates if there are any."""
    lines = [_format_clusters(summary)] if summary.has_result("clusters") else []
    if pair_count := summary.metrics["neighbours"].get("near_duplicate_pairs"):
        lines.append(
            f"Near-duplicates: {format_count(pair_count, 'pair')}, in the view `near_duplicates`. A copy counts twice "
            "in the map and the clusters; leave it out with the setting `exclude`."
        )
    return lines


def format_details(summary: BuildSummary) -> list[str]:
    """Return the sizes of the clusters, the nearest pair, and the first near-duplicates."""
    lines = []
    if summary.metrics["clusters"].get("is_distinct"):
        sizes = Counter(row.cluster for row in summary.build.read_rows(ClusterRow))
        lines.append(f"The clusters' sizes are {format_truncated_list(sizes.values(), 12)}.")
    for row in summary.build.read_rows(NeighbourRow, order_by="cosine DESC, adapter", limit=1, rank=1):
        median = summary.metrics["neighbours"]["median_nearest_cosine"]
        lines.append(
            f"An adapter's cosine with its nearest neighbour is typically {median:.2f}. The nearest pair is "
            f"{row.adapter} and {row.neighbour} ({row.cosine:.2f})."
        )
    if pairs := summary.build.read_rows(NearDuplicateRow, limit=MAX_LISTED_PAIRS):
        descriptions = "; ".join(f"{row.adapter_a} and {row.adapter_b} ({row.kind})" for row in pairs)
        lines.append(f"The near-duplicates include {descriptions}.")
    return [escape_control_characters(line) for line in lines]


def _format_clusters(summary: BuildSummary) -> str:
    metrics = summary.metrics["clusters"]
    silhouette = metrics["mean_silhouette"]
    count = f"{metrics['clusters']:,.0f}"
    if metrics["best_mean_silhouette"] > silhouette:
        return (
            f"The {count} requested clusters are {describe_separation(silhouette)} (silhouette {silhouette:z.2f} of "
            f"1); {metrics['best_cluster_count']:,.0f} would score {metrics['best_mean_silhouette']:z.2f}. "
            "The view `clusters` lists the members."
        )
    if silhouette <= MAX_UNSTRUCTURED_SILHOUETTE:
        return (
            f"There are no distinct clusters: the best split, into {count}, has a silhouette of {silhouette:z.2f}, "
            f"and they need over {MAX_UNSTRUCTURED_SILHOUETTE}. The view `neighbours` lists similar adapters."
        )
    return (
        f"The adapters form {count} {describe_separation(silhouette)} clusters (silhouette {silhouette:.2f} of 1). "
        "The views `clusters` and `neighbours` list which are alike."
    )


def describe_separation(silhouette: float) -> str:
    """Return an adjective phrase for clusters with this mean silhouette."""
    if silhouette <= MAX_UNSTRUCTURED_SILHOUETTE:
        return "not distinct"
    return "weakly separated" if silhouette <= MAX_WEAK_SILHOUETTE else "well separated"
