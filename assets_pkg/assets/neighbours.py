"""The group `neighbours`: which adapters are alike."""

from functools import partial

import dagster as dg
import numpy as np

from assets_pkg.analysis.clusters import MAX_UNSTRUCTURED_SILHOUETTE, find_clusters
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.near_duplicates import NearDuplicates, find_near_duplicates
from assets_pkg.analysis.neighbours import find_neighbours
from assets_pkg.assets.execution.build_run import BuildRun
from assets_pkg.assets.execution.materialization import Materialization, OptionalInput, materialize_asset
from assets_pkg.assets.execution.options import AnalysisResource
from assets_pkg.assets.execution.result import AssetResult, build_one_based_range
from assets_pkg.assets.inputs import load_analysed_zoo
from assets_pkg.assets.value_types import AdapterSet
from assets_pkg.compute.module_grams import ModuleGrams
from assets_pkg.compute.truncations import TruncationTester
from catalog.artifacts import Artifact
from catalog.tables import Columns
from resources.artifact_io_manager import IO_MANAGER_KEY

GROUP_NAME = "neighbours"


@dg.asset(group_name=GROUP_NAME, code_version="1", io_manager_key=IO_MANAGER_KEY)
def neighbours(
    context: dg.AssetExecutionContext,
    build: dg.ResourceParam[BuildRun],
    adapters: Artifact,
    gram: Artifact,
    similarity: Artifact,
    module_grams: Artifact,
) -> Materialization:
    """Each adapter's 10 nearest neighbours, and the pairs of exact, recast, rescaled or truncated copies."""
    yield from materialize_asset(
        context,
        build,
        partial(build_neighbours_result, build),
        adapters=adapters,
        gram=gram,
        similarity=similarity,
        module_grams=OptionalInput(module_grams),
    )


def build_neighbours_result(
    build: BuildRun, adapters: AdapterSet, gram: Gram, similarity: Gram, module_grams: ModuleGrams | None
) -> AssetResult[None]:
    """Rank the neighbours under the analysed metric, and find copies if there is a Frobenius Gram."""
    nearest = find_neighbours(similarity)
    tables: dict[str, Columns] = {"neighbours": nearest.to_columns()}
    metrics = {"median_nearest_cosine": float(np.median(nearest.cosines[:, 0]))}
    if gram.metric == "frobenius":
        duplicates = _find_copies(build, adapters, gram, module_grams)
        tables["near_duplicates"] = vars(duplicates)
        metrics["near_duplicate_pairs"] = len(duplicates)
    return AssetResult(tables=tables, preview=tables["neighbours"], metrics=metrics)


def _find_copies(build: BuildRun, adapters: AdapterSet, gram: Gram, module_grams: ModuleGrams | None) -> NearDuplicates:
    if adapters.file_gram:
        return find_near_duplicates(gram)
    zoo = load_analysed_zoo(build, adapters, gram)
    tester = TruncationTester(build.executor, zoo, module_grams, gram.error_bound)
    # A hash also covers the modules that are not selected.
    content_hashes = None if zoo.module_filter.is_active else dict(zip(zoo.names, zoo.content_hashes, strict=True))
    return find_near_duplicates(gram, is_truncation=tester.is_truncation, content_hashes=content_hashes)


@dg.asset(group_name=GROUP_NAME, code_version="1", io_manager_key=IO_MANAGER_KEY)
def clusters(
    context: dg.AssetExecutionContext,
    build: dg.ResourceParam[BuildRun],
    analysis: AnalysisResource,
    similarity: Artifact,
) -> Materialization:
    """Each adapter's cluster and silhouette, by average linkage on the cosine distances."""
    yield from materialize_asset(
        context, build, build_clusters_result, similarity=similarity, clusters=analysis.clusters or None
    )


def build_clusters_result(similarity: Gram, clusters: int | None) -> AssetResult[None]:
    """Cut the dendrogram into `clusters` clusters, or the count with the largest mean silhouette."""
    clustering = find_clusters(similarity, clusters)
    counts = np.array(list(clustering.mean_silhouettes))
    return AssetResult(
        tables={
            "clusters": clustering.to_columns(),
            "cluster_counts": {
                "cluster_count": counts,
                "mean_silhouette": list(clustering.mean_silhouettes.values()),
                "is_chosen": counts == clustering.cluster_count,
            },
            "dendrogram": {
                "leaf_index": build_one_based_range(len(clustering.names)),
                "adapter": np.array(clustering.names, object)[clustering.leaf_order],
                "merge_distance": clustering.merge_distances,
            },
        },
        preview=clustering.to_columns(),
        metrics={
            "clusters": clustering.cluster_count,
            "mean_silhouette": clustering.mean_silhouette,
            "is_distinct": clustering.mean_silhouette > MAX_UNSTRUCTURED_SILHOUETTE,
            "best_cluster_count": max(clustering.mean_silhouettes, key=clustering.mean_silhouettes.__getitem__),
            "best_mean_silhouette": max(clustering.mean_silhouettes.values()),
        },
    )


ASSETS = [neighbours, clusters]
