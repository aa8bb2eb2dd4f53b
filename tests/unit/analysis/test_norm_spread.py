"""The rank and the components of zoos whose norms differ by orders of magnitude, against the dense updates."""

import numpy as np
import pytest

from assets_pkg.analysis.bootstrap import compute_variance_share_interval, draw_bootstrap
from assets_pkg.analysis.centring import centre_gram
from assets_pkg.analysis.cosines import compute_centred_cosines, compute_uncentred_cosines
from assets_pkg.analysis.directions import compute_directions
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.pca import compute_pca
from assets_pkg.errors import NotApplicableError

MULTIPLIERS = [[1], [1e3], [1e4], [1e6], [1e-6], [1e-6, 1e-6], [1e6, 1e6], [1e6, 1e3, 1e-3], [1e36] * 12, [1e-44] * 12]


def generate_vectors(multipliers, adapter_count=12):
    vectors = np.random.default_rng(0).standard_normal((adapter_count, 300)) + 0.5
    vectors[: len(multipliers)] *= np.array(multipliers)[:, None]
    return vectors


def build_rounded_gram(vectors, max_error=2e-7, **options):
    """Return the Gram with an independent error of up to `max_error` in each cosine."""
    norms = np.linalg.norm(vectors, axis=1)
    errors = np.triu(np.random.default_rng(1).uniform(-max_error, max_error, (len(vectors), len(vectors))))
    matrix = vectors @ vectors.T + (errors + np.triu(errors, 1).T) * np.outer(norms, norms)
    return Gram(tuple(map(str, range(len(vectors)))), matrix, **options)


def compute_dense_eigenvalues(vectors):
    return np.linalg.svd(vectors - vectors.mean(axis=0), compute_uv=False) ** 2


@pytest.mark.parametrize("multipliers", MULTIPLIERS, ids=str)
def test_every_component_matches_svd(multipliers):
    vectors = generate_vectors(multipliers)
    gram = build_rounded_gram(vectors)
    centred_gram = centre_gram(gram)
    pca = compute_pca(centred_gram)
    _, singular_values, expected_directions = np.linalg.svd(vectors - vectors.mean(axis=0), full_matrices=False)
    assert pca.eigenvalues == pytest.approx(singular_values[:11] ** 2, rel=1e-5, abs=0)
    assert np.abs(pca.coefficients.T @ vectors @ expected_directions[:11].T) == pytest.approx(np.eye(11), abs=1e-4)
    assert centred_gram.mean_norm == pytest.approx(np.linalg.norm(vectors.mean(axis=0)), rel=1e-5, abs=0)
    assert (compute_uncentred_cosines(gram).rank, compute_centred_cosines(centred_gram).rank) == (12, 11)
    assert compute_directions(gram, pca, None, []).dropped_count == 0


@pytest.mark.parametrize("adapter_count", [12, 60])
@pytest.mark.parametrize("multiplier", [1e12, 1e36, 1e76])
def test_spread_beyond_float64_precision_keeps_components(multiplier, adapter_count):
    vectors = generate_vectors([multiplier], adapter_count)
    gram = build_rounded_gram(vectors)
    pca = compute_pca(centre_gram(gram))
    # In the limit, the first component is the huge update, and the rest are those of the others, orthogonal to it.
    huge_direction = vectors[0] / np.linalg.norm(vectors[0])
    residuals = vectors[1:] - np.outer(vectors[1:] @ huge_direction, huge_direction)
    assert pca.eigenvalues[1:] == pytest.approx(compute_dense_eigenvalues(residuals)[:-1], rel=1e-5)
    directions = pca.coefficients.T @ vectors
    second_scores = compute_directions(gram, pca, None, []).scores[2, 1:]
    assert second_scores == pytest.approx((residuals - residuals.mean(axis=0)) @ directions[1], abs=1e-3)
    assert directions @ directions.T == pytest.approx(np.eye(adapter_count - 1), abs=1e-4)


@pytest.mark.parametrize("multiplier", [1, 1e3, 3e3, 1e4, 1e5, 1e-6])
@pytest.mark.parametrize("copy_multipliers", [[1], [3], [1, -2, 0.5]], ids=str)
def test_rescaled_duplicates_add_no_component(multiplier, copy_multipliers):
    vectors = generate_vectors([multiplier])
    vectors = np.vstack([vectors, np.outer(copy_multipliers, vectors[0])])
    centred_gram = centre_gram(build_rounded_gram(vectors))
    eigenvalues = compute_pca(centred_gram).eigenvalues
    expected = compute_dense_eigenvalues(vectors)
    if copy_multipliers == [1] or multiplier <= 1:
        assert eigenvalues == pytest.approx(expected[: 11 if copy_multipliers == [1] else 12], rel=1e-3, abs=0)
    else:
        # The 12th component is the difference of huge multiples of one update, which their rounding error exceeds.
        # Without it, the other eigenvalues interlace with the true ones.
        assert len(eigenvalues) == 11
        assert np.all((0.999 * expected[1:12] < eigenvalues) & (eigenvalues < 1.001 * expected[:11]))
    assert compute_centred_cosines(centred_gram).rank == len(eigenvalues)


@pytest.mark.parametrize("multipliers", [[1], [1e3], [1e6], [1e-6], [1e4, 1e4]], ids=str)
@pytest.mark.parametrize("precision", [1e-6, 5e-4])
def test_low_rank_zoo_keeps_its_rank(multipliers, precision):
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((60, 3)) @ rng.standard_normal((3, 300))
    vectors[: len(multipliers)] *= np.array(multipliers)[:, None]
    pca = compute_pca(centre_gram(build_rounded_gram(vectors, precision, precision=precision)))
    assert pca.eigenvalues == pytest.approx(compute_dense_eigenvalues(vectors)[:3], rel=10 * precision)


def test_equality_with_mean_depends_on_own_rounding_error():
    # The two huge updates cancel, and add little error to the mean of so many.
    vectors = generate_vectors([1e4], 100)
    vectors[1] = -vectors[0]
    assert compute_centred_cosines(centre_gram(build_rounded_gram(vectors))).rank == 98
    vectors[2] = vectors[3:].sum(axis=0) / 99
    with pytest.raises(NotApplicableError, match="cosines of 2 are undefined"):
        compute_centred_cosines(centre_gram(build_rounded_gram(vectors)))


def test_tiny_variance_shares_have_narrow_intervals():
    units = np.split(generate_vectors([1e5]), 10, axis=1)
    unit_grams = np.array([unit @ unit.T for unit in units], np.float32)
    pca = compute_pca(centre_gram(build_rounded_gram(np.hstack(units))))
    interval = compute_variance_share_interval(draw_bootstrap(unit_grams, 20, seed=0), pca)
    assert np.all(interval.high < 2 * pca.explained_variance_ratio[:10])
