"""Neighbours and clusters equal those of brute-force loops and of SciPy."""

import csv

import numpy as np
import pytest
from scipy.cluster.hierarchy import cut_tree, leaves_list, linkage
from scipy.spatial.distance import pdist, squareform

from assets_pkg.analysis.gram import Gram
from assets_pkg.api.gram import compute_gram
from assets_pkg.api.neighbours import find_clusters, find_neighbours
from assets_pkg.errors import InputError, NotApplicableError


def build_gram(vectors):
    vectors = np.asarray(vectors, float)
    return Gram(tuple(f"a{index:03}" for index in range(len(vectors))), vectors @ vectors.T)


def generate_clusters(sizes, mean_norm=0.0):
    rng = np.random.default_rng(0)
    labels = np.repeat(range(len(sizes)), sizes)
    vectors = rng.standard_normal((len(sizes), 300))[labels] + rng.standard_normal((len(labels), 300))
    return (vectors + mean_norm * rng.standard_normal(300)) * rng.uniform(0.1, 10, (len(labels), 1)), labels


def is_same_partition(first, second):
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def test_neighbours_match_a_sorted_list():
    vectors = np.random.default_rng(0).standard_normal((15, 6))
    cosines = 1 - squareform(pdist(vectors, "cosine"))
    expected = [sorted(set(range(15)) - {i}, key=lambda j: -cosines[i, j])[:10] for i in range(15)]
    result = find_neighbours(build_gram(vectors))
    assert result.indices.tolist() == expected
    np.testing.assert_allclose(result.cosines, np.take_along_axis(cosines, result.indices, 1), atol=1e-11)


def test_tied_neighbours_are_ordered_by_name_and_zero_adapters_are_omitted():
    norms = np.array([0.3, 7, 0, 1.1, 5])
    frame = find_neighbours(Gram(tuple("edcba"), np.outer(norms, norms)), neighbour_count=2).to_frame()
    assert list(frame) == ["adapter", "rank", "neighbour", "cosine"]
    assert "".join(frame.adapter) == "aabbddee"
    assert "".join(frame.neighbour) == "bdadabab"


@pytest.mark.parametrize("cluster_count", [2, 5, 13, 14])
def test_clusters_and_silhouettes_match_scipy_and_the_definition(cluster_count):
    vectors = np.random.default_rng(1).standard_normal((14, 5))
    merges = linkage(pdist(vectors, "cosine"), "average")
    distances = squareform(pdist(vectors, "cosine"))
    result = find_clusters(build_gram(vectors), cluster_count=cluster_count)
    labels = cut_tree(merges, cluster_count).ravel()
    assert is_same_partition(result.clusters, labels)
    assert result.leaf_order.tolist() == leaves_list(merges).tolist()
    np.testing.assert_allclose(np.sort(result.merge_distances[1:]), merges[:, 2])
    for row, label, silhouette in zip(distances, labels, result.silhouettes, strict=True):
        size = np.sum(labels == label)
        within = row[labels == label].sum() / max(size - 1, 1)
        between = min(row[labels == other].mean() for other in set(labels) - {label})
        assert silhouette == pytest.approx((between - within) / max(between, within) if size > 1 else 0)


@pytest.mark.parametrize("sizes", [(40, 10, 3, 2), (60, 3, 3), (3,) * 40])
@pytest.mark.parametrize("mean_norm", [0, 3])
def test_planted_clusters_are_recovered_and_numbered_by_size(sizes, mean_norm):
    vectors, labels = generate_clusters(sizes, mean_norm)
    result = find_clusters(build_gram(vectors))
    assert result.clusters.tolist() == (labels + 1).tolist()
    assert result.mean_silhouette > 0.25


def test_noise_has_no_distinct_clusters():
    assert find_clusters(build_gram(generate_clusters([40])[0])).mean_silhouette < 0.1


@pytest.mark.parametrize(
    ("vectors", "cluster_count", "reason"),
    [
        ([[1, 0]], None, "fewer than two"),
        ([[1, 0], [0, 1], [0, 0]], None, "needs three"),
        ([[1, 2], [2, 4], [3, 6]], None, "same direction"),
        ([[1, 2], [2, 4], [3, 0]], 3, "clusters=3, but the zoo has only 2"),
    ],
)
def test_degenerate_zoo_has_no_clusters(vectors, cluster_count, reason):
    with pytest.raises(NotApplicableError, match=reason):
        find_clusters(build_gram(vectors), cluster_count=cluster_count)


def test_invalid_counts_are_rejected():
    with pytest.raises(InputError, match="cluster_count=1; expected"):
        find_clusters(build_gram(np.eye(3)), cluster_count=1)
    with pytest.raises(InputError, match="neighbour_count=0; expected"):
        find_neighbours(build_gram(np.eye(3)), neighbour_count=0)


@pytest.mark.parametrize(("zoo_name", "metric"), [("low_drift", "output"), ("high_drift", "frobenius")])
def test_trained_behaviours_are_recovered(data, zoo_name, metric):
    directory = data / "multi_seed" / zoo_name
    gram = compute_gram(directory / "adapters", metric=metric)
    rows = csv.DictReader((directory / "metadata.csv").read_text().splitlines())
    behaviours = np.array([row["behaviour"] for row in sorted(rows, key=lambda row: row["adapter"])])
    assert is_same_partition(find_clusters(gram).clusters, behaviours)
    assert np.mean(behaviours[find_neighbours(gram).indices[:, 0]] == behaviours) >= 0.95


def test_build_publishes_the_views_and_the_report_section(planted_home):
    assert planted_home.fetch_rows(
        "SELECT adapter, neighbour FROM neighbours WHERE rank = 1 ORDER BY ALL"
    ) == planted_home.fetch_rows(
        "SELECT adapter_a, arg_max(adapter_b, cosine) FROM similarity WHERE adapter_a != adapter_b "
        "GROUP BY ALL ORDER BY ALL"
    )
    # Each of the two factors has two poles.
    clusters = planted_home.fetch_column("SELECT cluster FROM clusters ORDER BY adapter")
    assert clusters == [1, 2, 3, 4] * 3
    assert planted_home.fetch_value("SELECT cluster_count FROM cluster_counts WHERE is_chosen") == 4
    assert planted_home.fetch_rows("FROM near_duplicates") == []
    assert "The adapters form 4 " in planted_home.summary
    assert "a00, a04, a08" in (planted_home.directory / "report.html").read_text()
