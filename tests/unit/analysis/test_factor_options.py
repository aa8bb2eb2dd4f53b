"""MAP, residuals, extra rotations, maximum likelihood and polarity, against R and brute-force answers."""

import json
from itertools import combinations

import numpy as np
import pytest

from assets_pkg.analysis.congruence import Targets, compute_congruence, match_factors
from assets_pkg.analysis.cosines import compute_uncentred_cosines
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.influence import compute_influence
from assets_pkg.analysis.permutations import draw_stratified_permutations
from assets_pkg.analysis.polarity import run_polarity_tests
from assets_pkg.analysis.retention import collect_retention_counts, compute_map_values
from assets_pkg.analysis.significance import run_alignment_test
from assets_pkg.analysis.solution import check_solution, fit_factor_model, run_target_tests
from assets_pkg.api import analysis as api
from assets_pkg.api.gram import read_gram
from assets_pkg.errors import InputError, NotApplicableError
from assets_pkg.io.labels import match_labels

THURSTONE_UPPER_TRIANGLE = """
    828 776 439 432 447 447 541 380   779 493 464 489 432 537 358   460 425 443 401 534 359
    674 590 381 350 424   541 402 367 446   288 320 325   555 598   452
"""
THURSTONE_TARGETS = Targets(("verbal", "fluency", "reasoning"), np.repeat(np.eye(3), 3, axis=0))
# From R's psych 2.6.1: geominQ(A, normalize=TRUE), kaiser(A, rotate="Promax") and target.rot(A, keys). Each has the
# loadings of the first variable of each block, and the upper triangle of Φ.
THURSTONE_ROTATIONS = {
    "geomin": (
        [[0.89095, -0.01553, 0.04567], [0.00545, 0.83057, 0.04557], [0.08193, 0.02214, 0.80055]],
        [0.56388, 0.46169, 0.41706],
    ),
    "promax": (
        [[0.90431, -0.02129, 0.02084], [-0.02502, 0.86071, 0.01382], [-0.00999, -0.06778, 0.89432]],
        [0.60225, 0.59774, 0.57046],
    ),
    "target": (
        [[0.87306, -0.0307, 0.07963], [-0.02434, 0.87461, -0.01082], [-0.0584, -0.08231, 0.93184]],
        [0.60008, 0.59794, 0.61099],
    ),
}


def build_gram(matrix):
    return Gram(tuple(f"a{index:03}" for index in range(len(matrix))), matrix)


def build_cosines(matrix):
    return compute_uncentred_cosines(build_gram(matrix))


def build_planted_gram(keys, seed=0, noise=1.0):
    rng = np.random.default_rng(seed)
    vectors = keys @ rng.standard_normal((keys.shape[1], 600)) + noise * rng.standard_normal((len(keys), 600))
    return build_gram(vectors @ vectors.T)


def collect_polarity_tests(cosines, keys, units):
    alignment = run_alignment_test(cosines, keys, units, seed=0)
    return {(test.variant, test.statistic): test for test in run_polarity_tests(cosines, keys, units, alignment, 0)}


@pytest.fixture(scope="module")
def thurstone():
    matrix = np.zeros((9, 9))
    matrix[np.triu_indices(9, 1)] = np.array(THURSTONE_UPPER_TRIANGLE.split(), float) / 1000
    return build_cosines(matrix + matrix.T + np.eye(9))


@pytest.mark.parametrize("case", ["bfi25", "harman74", "thurstone9"])
def test_reference_matrices_match_r(case, data):
    directory = data / "psych" / case
    expected = json.loads((directory / "more_methods.json").read_text())
    cosines = build_cosines(np.genfromtxt(directory / "correlation.csv", delimiter=",")[1:, 1:])
    assert compute_map_values(cosines) == pytest.approx(expected["map"]["values"], abs=1e-8)
    assert collect_retention_counts(cosines, 0).map == expected["map"]["retained"]

    expected_pattern = np.array(expected["geomin"]["pattern"])
    factor_count = expected_pattern.shape[1]
    solution = fit_factor_model(cosines, factor_count, extra_rotations=["geomin"])
    matching = match_factors(expected_pattern, solution.rotations["geomin"].pattern)
    geomin = solution.rotations["geomin"].reorder_factors(matching.second_indices, np.sign(matching.congruence))
    assert solution.rmsr == pytest.approx(expected["rmsr"], abs=1e-6)
    assert geomin.pattern == pytest.approx(expected_pattern, abs=2e-4)
    assert geomin.phi == pytest.approx(np.array(expected["geomin"]["phi"]), abs=2e-4)

    extraction = fit_factor_model(cosines, factor_count, extraction="ml").extraction
    assert extraction.has_converged
    assert extraction.communalities == pytest.approx(expected["ml"]["communalities"], abs=2e-4)


def test_study_retention_and_polarity(data):
    gram = read_gram(data / "study" / "gram.npz")
    cosines = api.compute_cosines(gram)
    assert collect_retention_counts(cosines, 0).map == 9
    assert collect_retention_counts(api.compute_cosines(gram, centred=True), 0).map == 10
    targets = match_labels(api.read_labels(data / "study" / "traits.csv"), gram.names).build_targets(gram.names)
    tests = collect_polarity_tests(cosines.matrix, targets.keys, np.arange(134))
    published_values = [0.175429, 0.326069, -0.027885, 0.121601, 0.239342, -0.006169]
    assert [test.value for test in tests.values()] == pytest.approx(published_values, abs=5e-5)


def test_thurstone_map_and_maximum_likelihood_match_r(thurstone):
    expected_map = [0.07466, 0.06708, 0.06609, 0.11432, 0.19526, 0.31170, 0.59019]
    assert compute_map_values(thurstone) == pytest.approx(expected_map, abs=1e-5)
    expected_communalities = [0.82507, 0.83530, 0.73233, 0.73205, 0.62818, 0.49599, 0.71826, 0.50414, 0.52716]
    solution = api.fit_factor_model(thurstone, factor_count=3, extraction="ml")
    assert solution.extraction.communalities == pytest.approx(expected_communalities, abs=1e-4)


def test_thurstone_extra_rotations_match_r(thurstone):
    solution = fit_factor_model(thurstone, 3, targets=THURSTONE_TARGETS, extra_rotations=THURSTONE_ROTATIONS)
    for name, (expected_rows, expected_phi) in THURSTONE_ROTATIONS.items():
        rotation = solution.rotations[name]
        order = rotation.pattern[::3].argmax(axis=1)
        rotation = rotation.reorder_factors(order, np.ones(3))
        assert rotation.pattern[::3] == pytest.approx(np.array(expected_rows), abs=5e-4)
        assert rotation.phi[np.triu_indices(3, 1)] == pytest.approx(expected_phi, abs=5e-4)
    assert solution.rotation_error < 1e-12


def test_residuals_match_brute_force(thurstone):
    solution = fit_factor_model(thurstone, 3)
    residuals = thurstone.matrix - solution.oblimin.common_part
    expected_pairs = sorted(combinations(range(9), 2), key=lambda pair: -abs(residuals[pair]))
    assert solution.rmsr == pytest.approx(0.0058414, abs=1e-6)
    assert list(map(tuple, solution.residuals.pair_indices)) == expected_pairs
    assert solution.residuals.values == pytest.approx([residuals[pair] for pair in expected_pairs])


def test_map_searches_past_twenty_factors():
    cosines = api.compute_cosines(build_planted_gram(np.repeat(np.eye(24), 6, axis=0), noise=0.7))
    assert collect_retention_counts(cosines, 0).map == 24


@pytest.mark.parametrize(("matrix", "expected"), [(np.eye(2), None), (np.ones((5, 5)), None), (np.eye(6), 1)])
def test_map_of_degenerate_matrices(matrix, expected):
    assert collect_retention_counts(build_cosines(matrix), 0).map == expected


@pytest.mark.parametrize(("factor_count", "centred", "expected_target_count"), [(2, 0, 2), (4, 0, 3), (4, 1, 2)])
def test_target_rotation_with_other_factor_counts(factor_count, centred, expected_target_count):
    targets = Targets(("x", "y", "z"), np.repeat(np.eye(3), 8, axis=0))
    cosines = api.compute_cosines(build_planted_gram(targets.keys), centred=bool(centred))
    solution = fit_factor_model(cosines, factor_count, targets=targets, extra_rotations=["target"])
    tests = run_target_tests(solution, np.arange(24), seed=0)
    congruence = compute_congruence(solution.rotations["target"].pattern, targets.keys)
    assert solution.rotation_error < 1e-9
    assert len(tests) == expected_target_count
    for test in tests:
        assert test.congruence == pytest.approx(congruence[test.factor - 1, targets.factors.index(test.target)])


def test_target_null_permutes_whole_units(tmp_path):
    units = np.arange(24) // 4
    gram = build_planted_gram(np.eye(6)[units], noise=0.3)
    rows = [f"{name},g{unit % 2},u{unit}" for name, unit in zip(gram.names, units, strict=True)]
    (tmp_path / "labels.csv").write_text("\n".join(["adapter,factor,run", *rows]))
    options = {"factor_count": 6, "labels": api.read_labels(tmp_path / "labels.csv"), "extra_rotations": ["target"]}
    separate_test = api.fit_factor_model(api.compute_cosines(gram), **options).target_tests[0]
    unit_test = api.fit_factor_model(api.compute_cosines(gram), replicate_column="run", **options).target_tests[0]
    assert separate_test.chance_congruence < 0.85 and separate_test.p_value < 0.01
    assert unit_test.chance_congruence > 0.99 and unit_test.p_value > 0.05


def test_maximum_likelihood_influence_matches_full_refit():
    keys = np.repeat(np.eye(2), 6, axis=0) * np.linspace(0.5, 2.5, 12)[:, None] + 0.2
    gram = build_planted_gram(keys)
    solution = fit_factor_model(api.compute_cosines(gram), 2, extraction="ml")
    refit = fit_factor_model(build_cosines(gram.matrix[:-1, :-1]), 2, extraction="ml")
    expected = 1 - np.abs(match_factors(solution.oblimin.pattern[:-1], refit.oblimin.pattern).congruence)
    assert compute_influence(solution, gram.matrix, np.array([11]))[0] == pytest.approx(expected, rel=0.1)


def test_maximum_likelihood_heywood_case_names_its_cap():
    matrix = np.array([[1, 0.8, 0.8], [0.8, 1, 0.5], [0.8, 0.5, 1]])
    converged, heywood, _ = check_solution(fit_factor_model(build_cosines(matrix), 1, extraction="ml"))
    assert converged.passed
    assert "capped at 0.995, in a000." in heywood.message


def test_maximum_likelihood_rejects_singular_matrix(thurstone):
    cosines = api.compute_cosines(build_gram(thurstone.matrix), centred=True)
    with pytest.raises(NotApplicableError, match="centred cosines of 9 adapters have rank 8"):
        api.fit_factor_model(cosines, factor_count=2, extraction="ml")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extraction": "minres"}, "expected one of paf, ml"),
        ({"extra_rotations": ["equamax"]}, "expected any of geomin"),
        ({"extra_rotations": ["target"]}, "no adapter is labelled"),
    ],
)
def test_invalid_options_are_rejected(options, message, thurstone):
    with pytest.raises(InputError, match=message):
        api.fit_factor_model(thurstone, **options)


def test_polarity_matches_brute_force():
    factors, keying = np.arange(20) % 3, np.where(np.arange(20) < 11, 1, -1)
    keys = np.vstack([np.eye(3)[factors] * keying[:, None], np.zeros((2, 3))])
    cosines = api.compute_cosines(build_planted_gram(keys + 0.5)).matrix
    eigenvalues, eigenvectors = np.linalg.eigh(cosines)
    residual = cosines - eigenvalues[-1] * np.outer(eigenvectors[:, -1], eigenvectors[:, -1])
    residual /= np.sqrt(np.outer(np.diag(residual), np.diag(residual)))
    tests = collect_polarity_tests(cosines, keys, np.arange(22))
    i, j = np.triu_indices(20, 1)
    is_within, signs = factors[i] == factors[j], keying[i] * keying[j]
    for variant, values in (("raw", cosines[i, j]), ("residual", residual[i, j])):
        expected = (signs * values)[is_within].mean() - (signs * values)[~is_within].mean()
        assert tests[variant, "signed_difference"].value == pytest.approx(expected)
        for statistic, mask in (("within_gap", is_within), ("between_gap", ~is_within)):
            expected = values[mask & (signs > 0)].mean() - values[mask & (signs < 0)].mean()
            assert tests[variant, statistic].value == pytest.approx(expected)
        assert tests[variant, "within_gap"].p_value < 0.01
    assert not collect_polarity_tests(cosines, np.abs(keys), np.arange(22))


def test_stratified_permutations_keep_strata_and_units():
    units, strata = np.arange(16) // 2, np.arange(16) // 8
    keying = 1 - 2 * (units % 2)
    permutations = draw_stratified_permutations(keying, units, strata, 50, seed=0)
    assert (strata[permutations] == strata).all()
    assert np.array_equal(keying[permutations][:, ::2], keying[permutations][:, 1::2])
    assert len(np.unique(keying[permutations], axis=0)) > 10
