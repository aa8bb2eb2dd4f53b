import numpy as np
import pytest

from assets_pkg.analysis.centring import centre_gram
from assets_pkg.analysis.cosines import compute_centred_cosines, compute_uncentred_cosines
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.pca import compute_pca
from assets_pkg.errors import NotApplicableError


def build_gram(vectors, dtype=float):
    vectors = np.asarray(vectors, dtype)
    return Gram(tuple(map(str, range(len(vectors)))), (vectors @ vectors.T).astype(float))


def test_pca_matches_hand_calculation():
    # Points at (±2, 0) and (0, ±1) from the mean (5, 5): eigenvalues 8 and 2.
    pca = compute_pca(centre_gram(build_gram([[7, 5], [3, 5], [5, 6], [5, 4]])))
    assert pca.eigenvalues == pytest.approx([8, 2])
    assert pca.explained_variance_ratio == pytest.approx([0.8, 0.2])
    assert np.abs(pca.scores) == pytest.approx(np.array([[2, 0], [2, 0], [0, 1], [0, 1]]), abs=1e-6)


def test_pca_matches_svd_of_updates():
    vectors = np.random.default_rng(0).standard_normal((9, 200)) + 1
    pca = compute_pca(centre_gram(build_gram(vectors)))
    u, singular_values, vt = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    signs = np.sign(u[np.abs(u).argmax(axis=0), range(9)])[:8]
    assert pca.scores == pytest.approx((u * singular_values)[:, :8] * signs)
    assert pca.coefficients.T @ vectors == pytest.approx(vt[:8] * signs[:, None])


def test_float32_rounding_adds_no_component():
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((60, 3)) @ rng.standard_normal((3, 5000)) + 2
    assert len(compute_pca(centre_gram(build_gram(vectors, np.float32))).eigenvalues) == 3


def test_mean_adapter_statistics():
    centred_gram = centre_gram(build_gram([[3, 4], [3, -4]]))
    assert (centred_gram.mean_norm, centred_gram.mean_share) == pytest.approx((3, 9 / 25))
    assert centred_gram.cosines_with_mean == pytest.approx([0.6, 0.6])


def test_centring_or_duplicate_makes_cosines_singular():
    vectors = np.random.default_rng(0).standard_normal((5, 30))
    assert compute_centred_cosines(centre_gram(build_gram(vectors))).rank == 4
    assert not compute_uncentred_cosines(build_gram(vectors)).is_singular
    assert compute_uncentred_cosines(build_gram([*vectors, vectors[0]])).is_singular


def test_identical_adapters_have_no_component():
    with pytest.raises(NotApplicableError, match="rounding"):
        compute_pca(centre_gram(build_gram([[1, 2]] * 3)))
