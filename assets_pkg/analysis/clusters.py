"""Average-linkage clusters of the uncentred cosine distances, with the count chosen by silhouette.

Centring would subtract most of a large cluster's common direction, and leave its members as noise.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.neighbours import compute_sorted_cosines
from assets_pkg.errors import NotApplicableError

if TYPE_CHECKING:
    import pandas as pd

MAX_AUTOMATIC_CLUSTER_COUNT = 200
# Kaufman and Rousseeuw (1990) read a mean silhouette up to the first as no structure, and up to the second as weak.
MAX_UNSTRUCTURED_SILHOUETTE = 0.25
MAX_WEAK_SILHOUETTE = 0.5


@dataclass(frozen=True)
class Clustering:
    """A partition of n adapters, and the dendrogram that it was cut from.

    Attributes:
        names: The sorted names of the adapters with a non-zero update.
        clusters: Each adapter's cluster, numbered from 1 by descending size, shape (n,).
        silhouettes: Each adapter's silhouette, which is 0 in a cluster of one, shape (n,).
        mean_silhouettes: The mean silhouette of each cluster count that was tried.
        leaf_order: The dendrogram's leaves, as indices into `names`, shape (n,).
        merge_distances: The distance at which each leaf's branch joins the previous leaf's, shape (n,). NaN first.
    """

    names: tuple[str, ...]
    clusters: Array
    silhouettes: Array
    mean_silhouettes: dict[int, float]
    leaf_order: Array
    merge_distances: Array

    @property
    def cluster_count(self) -> int:
        """The number of clusters."""
        return int(self.clusters.max())

    @property
    def mean_silhouette(self) -> float:
        """The mean of `silhouettes`. At 0.25 or less, the clusters are not distinct."""
        return self.mean_silhouettes[self.cluster_count]

    def to_columns(self) -> dict[str, Array]:
        """Return the columns adapter, cluster and silhouette, each of shape (n,)."""
        return {"adapter": np.array(self.names, object), "cluster": self.clusters, "silhouette": self.silhouettes}

    def to_frame(self) -> pd.DataFrame:
        """Return one row per adapter, as in the view `clusters`."""
        import pandas as pd

        return pd.DataFrame(self.to_columns())


def find_clusters(gram: Gram, cluster_count: int | None = None) -> Clustering:
    """Cut the dendrogram into `cluster_count` clusters, or by default the count with the largest mean silhouette.

    Raises:
        NotApplicableError: If there are fewer than three non-zero adapters, fewer directions than `cluster_count`,
            or only one direction.
    """
    gram, cosines = compute_sorted_cosines(gram)
    adapter_count = len(cosines)
    if adapter_count < 3:
        raise NotApplicableError("clustering needs three adapters with a non-zero update")
    distances = np.subtract(1, cosines, out=cosines)
    # Otherwise rounding error could separate copies with a perfect silhouette.
    distances[distances <= 2 * gram.precision] = 0
    leaf_order, boundaries, heights = build_dendrogram(distances)
    direction_count = int(np.count_nonzero(heights)) + 1
    if direction_count == 1:
        raise NotApplicableError("every update has the same direction")
    if cluster_count and cluster_count > direction_count:
        raise NotApplicableError(
            f"clusters={cluster_count}, but the zoo has only {direction_count} distinct updates; set a lower count"
        )

    counts = list(range(2, min(MAX_AUTOMATIC_CLUSTER_COUNT, adapter_count - 1, direction_count) + 1))
    if cluster_count and cluster_count not in counts:
        counts.append(cluster_count)
    # Row j sums the distances to the leaves before j, so the sum over any cluster is a difference of two rows.
    cumulative_distances = np.zeros((adapter_count + 1, adapter_count))
    np.cumsum(distances[np.ix_(leaf_order, leaf_order)], axis=0, out=cumulative_distances[1:])
    edges = {count: np.sort([0, *boundaries[: count - 1], adapter_count]) for count in counts}
    silhouettes = {count: _compute_silhouettes(cumulative_distances, edges[count]) for count in counts}
    mean_silhouettes = {count: float(values.mean()) for count, values in silhouettes.items()}
    chosen_count = cluster_count or max(counts, key=mean_silhouettes.__getitem__)

    sizes = np.diff(edges[chosen_count])
    first_members = np.minimum.reduceat(leaf_order, edges[chosen_count][:-1])
    numbers = np.lexsort((first_members, -sizes)).argsort() + 1
    leaf_indices = leaf_order.argsort()
    merge_distances = np.full(adapter_count, np.nan)
    merge_distances[boundaries] = heights
    return Clustering(
        names=gram.names,
        clusters=numbers.repeat(sizes)[leaf_indices],
        silhouettes=silhouettes[chosen_count][leaf_indices],
        mean_silhouettes=mean_silhouettes,
        leaf_order=leaf_order,
        merge_distances=merge_distances,
    )


def build_dendrogram(distances: Array) -> tuple[Array, Array, Array]:
    """Cluster by average linkage on non-negative distances of shape (n, n), with n >= 2.

    Returns:
        The leaf order, shape (n,). Then, for the merges from last to first, the position in that order at which
        each one's second branch starts, and its distance, both of shape (n − 1,).
    """
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import squareform

    leaf_count = len(distances)
    merges = linkage(squareform(distances, checks=False), "average")
    sizes = np.concatenate([np.ones(leaf_count), merges[:, 3]]).astype(int)
    children = merges[:, :2].astype(int)
    offsets = np.zeros(len(sizes), int)
    for node in reversed(range(leaf_count, len(sizes))):
        left, right = children[node - leaf_count]
        offsets[left] = offsets[node]
        offsets[right] = offsets[node] + sizes[left]
    return offsets[:leaf_count].argsort(), offsets[children[::-1, 1]], merges[::-1, 2]


def _compute_silhouettes(cumulative_distances: Array, edges: Array) -> Array:
    """Return the (n,) silhouettes in leaf order, for the k clusters between the (k + 1,) positions `edges`."""
    sizes = np.diff(edges)
    mean_distances = np.diff(cumulative_distances[edges], axis=0) / sizes[:, None]
    own_cells = (np.arange(len(sizes)).repeat(sizes), np.arange(edges[-1]))
    own_sizes = sizes.repeat(sizes)
    within = mean_distances[own_cells] * own_sizes / (own_sizes - 1).clip(min=1)
    mean_distances[own_cells] = np.inf
    between = mean_distances.min(axis=0)
    scales = np.maximum(within, between)
    silhouettes: Array = np.divide(
        between - within, scales, out=np.zeros_like(scales), where=(own_sizes > 1) & (scales > 0)
    )
    return silhouettes
