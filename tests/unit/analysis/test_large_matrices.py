"""The algorithms that replace dense decompositions in a large zoo, against those decompositions."""

from dataclasses import replace

import numpy as np
import pytest

from assets_pkg.analysis import eigenpairs, null_distribution
from assets_pkg.analysis.centring import centre_gram
from assets_pkg.analysis.cosine_batch import CosineBatch
from assets_pkg.analysis.cosines import compute_centred_cosines, compute_uncentred_cosines
from assets_pkg.analysis.directions import _apply_pseudoinverse
from assets_pkg.analysis.eigenpairs import compute_leading_eigenpairs, find_krylov_eigenpairs
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.null_distribution import NullDistribution
from assets_pkg.analysis.rotation import OBLIMIN, VARIMAX, minimize_criterion

SIZE = 300


@pytest.mark.parametrize(
    ("spectrum", "has_converged"),
    [
        ([9, 7, 5, *np.linspace(1, -20, SIZE - 3)], None),
        ([9, 9, 9, *np.linspace(1, 0, SIZE - 3)], True),
        ([4, 2, 2, *np.ones(SIZE - 3)], True),  # the Krylov space ends after three blocks
        ([1, *np.zeros(SIZE - 1)], False),
        (np.linspace(1, 0.9, SIZE), False),
    ],
    ids=["indefinite", "repeated", "few_values", "rank_one", "no_gap"],
)
def test_leading_eigenpairs_match_planted_spectrum(spectrum, has_converged, monkeypatch):
    monkeypatch.setattr(eigenpairs, "MIN_KRYLOV_SIZE", SIZE)
    rotation = np.linalg.qr(np.random.default_rng(1).standard_normal((SIZE, SIZE))).Q
    matrix = rotation * spectrum @ rotation.T
    eigenvalues, eigenvectors = compute_leading_eigenpairs(matrix, 3)
    assert eigenvalues == pytest.approx(spectrum[:3], abs=1e-10)
    assert matrix @ eigenvectors == pytest.approx(eigenvectors * eigenvalues, abs=1e-9)
    assert eigenvectors.T @ eigenvectors == pytest.approx(np.eye(3), abs=1e-10)
    assert has_converged in (None, find_krylov_eigenpairs(matrix, 3, tolerance=1e-11) is not None)


@pytest.mark.parametrize("is_centred", [False, True])
def test_cosine_batch_matches_explicit_vectors(is_centred):
    rng = np.random.default_rng(0)
    updates = rng.standard_normal((3, 6, 10)) + 1
    vectors = rng.standard_normal((3, 6, 2))
    masks = np.arange(6) != np.arange(3)[:, None]

    def compute_expected_product(rows, mask, columns):
        rows = rows - is_centred * rows[mask].mean(axis=0)
        rows = rows / np.linalg.norm(rows, axis=1, keepdims=True) * mask[:, None]
        return rows @ rows.T @ columns

    shared = CosineBatch(updates[0] @ updates[0].T, masks, is_centred=is_centred)
    separate = CosineBatch(updates @ updates.mT, is_centred=is_centred)
    assert np.array_equal(shared.diagonals, masks)
    for index, columns in enumerate(vectors):
        assert (shared @ vectors)[index] == pytest.approx(compute_expected_product(updates[0], masks[index], columns))
        expected = compute_expected_product(updates[index], np.ones(6, bool), columns)
        assert (separate @ vectors)[index] == pytest.approx(expected)


@pytest.mark.parametrize("dimension", [4, 20])
def test_pseudoinverse_matches_numpy(dimension):
    rng = np.random.default_rng(0)
    updates = rng.standard_normal((8, dimension)) * rng.uniform(0.5, 2, (8, 1))
    gram = Gram(tuple("abcdefgh"), updates @ updates.T)
    vectors = rng.standard_normal((8, 2))
    for cosines in (compute_uncentred_cosines(gram), compute_centred_cosines(centre_gram(gram))):
        expected = np.linalg.pinv(cosines.matrix, rtol=1e-9) @ vectors
        assert _apply_pseudoinverse(cosines, vectors) == pytest.approx(expected)


@pytest.mark.parametrize("is_centred", [False, True])
@pytest.mark.parametrize("observation_count", [110, 300, 5000])
def test_tridiagonal_null_matches_dense_null(observation_count, is_centred, monkeypatch):
    n = 100
    null = NullDistribution(n, observation_count, is_centred, use_ridge=is_centred, seed=0)
    expected = null.draw_spectra(0, 200)
    monkeypatch.setattr(null_distribution, "MIN_TRIDIAGONAL_VARIABLES", n)
    actual = null.draw_spectra(0, 200)
    assert actual.shape == expected.shape
    spectrum_width = np.ptp(expected[:, 0].mean(axis=0))
    threshold_errors = np.quantile(actual, 0.95, axis=0) - np.quantile(expected, 0.95, axis=0)
    assert np.abs(threshold_errors).max() < 2 / n * spectrum_width
    assert actual[:, :, 0].std(axis=0) == pytest.approx(expected[:, :, 0].std(axis=0), rel=0.25)


@pytest.mark.parametrize("kaiser", [False, True])
@pytest.mark.parametrize("criterion", [VARIMAX, OBLIMIN], ids=["varimax", "oblimin"])
def test_rotation_from_moments_matches_rotation_from_loadings(criterion, kaiser):
    rng = np.random.default_rng(0)
    pattern = 0.6 * np.eye(4)[np.arange(1000) % 4] + 0.15 * rng.standard_normal((3, 1000, 4))
    loadings = pattern @ np.linalg.qr(rng.standard_normal((4, 4))).Q
    initial_matrices = np.tile(np.eye(4), (3, 1, 1))
    actual = minimize_criterion(loadings, initial_matrices, replace(criterion, evaluate=None), kaiser=kaiser)
    expected = minimize_criterion(loadings, initial_matrices, replace(criterion, evaluate_moments=None), kaiser=kaiser)
    assert actual.criterion_values == pytest.approx(expected.criterion_values, rel=1e-10)
    assert actual.patterns == pytest.approx(expected.patterns, abs=1e-6)
