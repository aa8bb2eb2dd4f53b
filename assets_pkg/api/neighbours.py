"""Find which adapters are alike from a Gram matrix in memory, with no home and no Dagster."""

from assets_pkg.analysis import clusters, near_duplicates, neighbours
from assets_pkg.analysis.clusters import Clustering
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.near_duplicates import NearDuplicates
from assets_pkg.analysis.neighbours import DEFAULT_NEIGHBOUR_COUNT, Neighbours
from assets_pkg.api.arguments import convert_integer
from assets_pkg.api.gram import convert_gram
from assets_pkg.errors import InputError


def find_neighbours(gram: Gram, *, neighbour_count: int = DEFAULT_NEIGHBOUR_COUNT) -> Neighbours:
    """Rank each adapter's nearest neighbours by uncentred cosine.

    Args:
        gram: The Gram of the adapters, under either metric. All-zero adapters are left out.
        neighbour_count: The maximum number of neighbours of each adapter.

    Returns:
        The m neighbours of the n remaining adapters; `indices` and `cosines` have shape (n, m).

    Raises:
        NotApplicableError: If fewer than two adapters remain.
    """
    neighbour_count = convert_integer("neighbour_count", neighbour_count, minimum=1)
    return neighbours.find_neighbours(convert_gram(gram), neighbour_count)


def find_near_duplicates(gram: Gram) -> NearDuplicates:
    """Find the pairs of exact, recast, rescaled and truncated copies.

    From a Gram alone, a float16 copy counts as exact, and a truncated copy is reported only if it is too precise a
    projection to be a coincidence. A build has more evidence, and finds more truncated copies.

    Args:
        gram: The Frobenius Gram of the adapters. All-zero adapters are left out.

    Raises:
        NotApplicableError: If fewer than two adapters remain.
    """
    gram = convert_gram(gram)
    if gram.metric != "frobenius":
        raise InputError(
            f"gram.metric={gram.metric!r}; expected 'frobenius', since different updates can be equal under another "
            "metric. Use compute_gram(source) without `metric`."
        )
    return near_duplicates.find_near_duplicates(gram)


def find_clusters(gram: Gram, *, cluster_count: int | None = None) -> Clustering:
    """Cluster the adapters by average linkage on their uncentred cosine distances.

    Args:
        gram: The Gram of the adapters, under either metric. All-zero adapters are left out.
        cluster_count: By default, the count from 2 to 200 with the largest mean silhouette.

    Returns:
        The clusters of the n remaining adapters; `clusters` and `silhouettes` have shape (n,). They are not distinct
        if `mean_silhouette` is 0.25 or less.

    Raises:
        NotApplicableError: If fewer than three adapters remain, or too few of them differ.
    """
    if cluster_count is not None:
        cluster_count = convert_integer("cluster_count", cluster_count, minimum=2)
    return clusters.find_clusters(convert_gram(gram), cluster_count)
