"""The row types of neighbours, near-duplicates and clusters."""

from typing import NamedTuple

from catalog.rows import register_view


@register_view("neighbours")
class NeighbourRow(NamedTuple):
    """One of an adapter's nearest neighbours."""

    adapter: str
    rank: int
    neighbour: str
    cosine: float


@register_view("near_duplicates")
class NearDuplicateRow(NamedTuple):
    """A pair of adapters of which one is a copy of the other."""

    adapter_a: str
    adapter_b: str
    kind: str
    cosine: float
    norm_ratio: float


@register_view("clusters")
class ClusterRow(NamedTuple):
    """One adapter's cluster."""

    cluster: int
    adapter: str
    silhouette: float


@register_view("dendrogram")
class DendrogramRow(NamedTuple):
    """One leaf of the dendrogram."""

    leaf_index: int
    adapter: str
    merge_distance: float | None
