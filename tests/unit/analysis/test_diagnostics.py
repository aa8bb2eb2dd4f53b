"""Seeded simulations from a known population."""

import numpy as np
import pytest

from assets_pkg.analysis.bootstrap import compute_solution_intervals, draw_bootstrap
from assets_pkg.analysis.centring import centre_gram
from assets_pkg.analysis.congruence import compute_congruence, match_factors
from assets_pkg.analysis.cosines import compute_centred_cosines, compute_uncentred_cosines
from assets_pkg.analysis.effective_n import estimate_effective_n
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.influence import compute_influence
from assets_pkg.analysis.significance import run_alignment_test, run_congruence_test
from assets_pkg.analysis.solution import fit_factor_model

KEYS = np.kron(np.eye(3), [[1], [-1]] * 5)
UNITS = np.arange(30)
LOADINGS = KEYS * [0.7, 0.6, 0.5]
POPULATION_COSINES = LOADINGS @ LOADINGS.T + np.diag(1 - (LOADINGS**2).sum(axis=1))


def sample_unit_grams(rng, unit_count, element_count):
    vectors = np.linalg.cholesky(POPULATION_COSINES) @ rng.standard_normal((unit_count, 30, element_count))
    return (vectors @ vectors.mT).astype(np.float32)


def fit_three_factors(gram_matrix, is_centred):
    gram = Gram(tuple(map(str, range(len(gram_matrix)))), gram_matrix)
    cosines = compute_centred_cosines(centre_gram(gram)) if is_centred else compute_uncentred_cosines(gram)
    return fit_factor_model(cosines, 3)


@pytest.mark.parametrize(("unit_count", "is_centred"), [(6, True), (12, False), (32, True)])
def test_intervals_cover_true_loadings(unit_count, is_centred):
    rng = np.random.default_rng(unit_count)
    true_pattern = fit_three_factors(POPULATION_COSINES, is_centred).oblimin.pattern
    coverage_masks = []
    for seed in range(20):
        unit_grams = sample_unit_grams(rng, unit_count, 3000 // unit_count)
        solution = fit_three_factors(unit_grams.sum(axis=0, dtype=float), is_centred)
        interval = compute_solution_intervals(draw_bootstrap(unit_grams, 200, seed), solution).loadings
        matching = match_factors(solution.oblimin.pattern, true_pattern)
        aligned_pattern = true_pattern[:, matching.second_indices] * np.sign(matching.congruence)
        coverage_masks.append((interval.low <= aligned_pattern) & (aligned_pattern <= interval.high))
    assert 0.90 < np.mean(coverage_masks) < 0.99


@pytest.mark.parametrize(("unit_count", "element_count"), [(7, 100), (8, 200), (31, 300)])
def test_effective_n_is_within_20_percent(unit_count, element_count):
    for seed in range(5):
        unit_grams = sample_unit_grams(np.random.default_rng(seed), unit_count, element_count)
        assert estimate_effective_n(unit_grams, seed) == pytest.approx(unit_count * element_count, rel=0.2)


def test_permutation_false_positive_rate_is_five_percent():
    rng = np.random.default_rng(0)
    congruence_p_values = []
    alignment_p_values = []
    for seed in range(300):
        congruence_p_values.extend(run_congruence_test(rng.standard_normal((30, 3)), KEYS, UNITS, seed).p_values)
        alignment_p_values.append(
            run_alignment_test(np.corrcoef(rng.standard_normal((30, 100))), KEYS, UNITS, seed).p_value
        )
    assert 0.03 < np.mean(np.array(congruence_p_values) <= 0.05) < 0.07
    assert 0.02 < np.mean(np.array(alignment_p_values) <= 0.05) < 0.085


def test_planted_factors_are_significant():
    result = run_alignment_test(POPULATION_COSINES, KEYS, UNITS, 0)
    expected = ((0.49 + 0.36 + 0.25) / 3, 0, 1 / 2000)
    assert (result.within_factors, result.between_factors, result.p_value) == pytest.approx(expected)
    assert run_congruence_test(LOADINGS, KEYS, UNITS, 0).p_values == pytest.approx([1 / 2000] * 3)


@pytest.mark.parametrize("is_centred", [False, True])
def test_influence_matches_full_refit(is_centred):
    gram_matrix = sample_unit_grams(np.random.default_rng(0), 1, 150)[0].astype(float)
    solution = fit_three_factors(gram_matrix, is_centred)
    candidate_indices = np.arange(0, 30, 4)
    expected = []
    for index in candidate_indices:
        mask = np.arange(30) != index
        refitted_pattern = fit_three_factors(gram_matrix[np.ix_(mask, mask)], is_centred).oblimin.pattern
        expected.append(1 - np.abs(compute_congruence(solution.oblimin.pattern[mask], refitted_pattern)).max(axis=1))
    influence = compute_influence(solution, gram_matrix, candidate_indices)
    assert influence == pytest.approx(np.array(expected), rel=0.05, abs=2e-5)
