from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from assets_pkg.analysis.congruence import Targets, compute_congruence, match_factors
from assets_pkg.analysis.cosines import compute_uncentred_cosines
from assets_pkg.analysis.extraction import compute_smc, extract_principal_axes
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.rotation import OBLIMIN, VARIMAX, rotate_factors
from assets_pkg.analysis.solution import SOLUTION_CHECK_NAMES, check_solution, fit_factor_model
from assets_pkg.errors import NotApplicableError

SIMPLE_PATTERN = np.kron(np.eye(3), [[0.8], [0.7], [-0.6], [0.5]]) * [1, 0.9, 0.8]
PHI = np.array([[1, 0.4, -0.2], [0.4, 1, 0.1], [-0.2, 0.1, 1]])


def build_cosines(pattern=SIMPLE_PATTERN, phi=PHI):
    matrix = pattern @ phi @ pattern.T
    np.fill_diagonal(matrix, 1)
    return compute_uncentred_cosines(Gram(tuple(map(str, range(len(matrix)))), matrix))


def align_pattern(pattern, expected_pattern):
    matching = match_factors(expected_pattern, pattern)
    return pattern[:, matching.second_indices] * np.sign(matching.congruence)


def test_smc_equals_regression_r_squared():
    x = np.random.default_rng(0).standard_normal((50, 4)) @ np.triu(np.ones((4, 4)))
    x -= x.mean(axis=0)
    residuals = [np.linalg.lstsq(np.delete(x, j, 1), x[:, j])[1][0] for j in range(4)]
    assert compute_smc(np.corrcoef(x.T), use_ridge=False) == pytest.approx(1 - residuals / (x**2).sum(axis=0))


def test_congruence_includes_zero_rows():
    congruence = compute_congruence(np.array([[1.0], [2], [2]]), np.array([[1.0], [1], [0]]))
    assert congruence == pytest.approx(3 / (3 * 2**0.5))


def test_pure_factor_has_eval_congruence_0447():
    keys = np.kron(np.eye(5), [[1], [-1]])
    congruence = compute_congruence(keys, Targets(tuple("abcde"), keys).keys_with_eval)
    assert congruence[:, -1] == pytest.approx([0.447] * 5, abs=1e-3)


def test_oblique_model_is_recovered():
    solution = fit_factor_model(build_cosines(), 3)
    assert solution.extraction.communalities == pytest.approx((SIMPLE_PATTERN**2).sum(axis=1), abs=1e-5)
    assert solution.oblimin.pattern == pytest.approx(SIMPLE_PATTERN, abs=1e-4)
    assert solution.oblimin.phi == pytest.approx(PHI, abs=1e-4)
    assert solution.rotation_error < 1e-9


@pytest.mark.parametrize("criterion", [VARIMAX, OBLIMIN])
def test_simple_structure_is_recovered_after_random_rotation(criterion):
    rotation_matrix = np.linalg.qr(np.random.default_rng(1).standard_normal((3, 3))).Q
    pattern = rotate_factors(SIMPLE_PATTERN @ rotation_matrix, criterion).pattern
    assert align_pattern(pattern, SIMPLE_PATTERN) == pytest.approx(SIMPLE_PATTERN, abs=1e-5)


def test_random_starts_avoid_saddle_point_at_identity():
    cosines = build_cosines(np.kron(np.eye(2), [[0.8]] * 3), np.array([[1, 0.5], [0.5, 1]]))
    oblimin = fit_factor_model(cosines, 2).oblimin
    assert np.sort(oblimin.pattern) == pytest.approx(np.array([[0, 0.8]] * 6), abs=1e-4)
    assert oblimin.phi[0, 1] == pytest.approx(0.5, abs=1e-4)


def test_varimax_matches_kaiser_planar_rotations():
    loadings = SIMPLE_PATTERN + 0.2 * np.random.default_rng(0).standard_normal(SIMPLE_PATTERN.shape)
    row_norms = np.linalg.norm(loadings, axis=1, keepdims=True)
    rotated = loadings / row_norms
    for i, j in list(combinations(range(3), 2)) * 100:
        plane = rotated[:, i] + 1j * rotated[:, j]
        plane *= np.exp(-0.25j * np.angle((plane**4).sum() - (plane**2).sum() ** 2 / len(plane)))
        rotated[:, i], rotated[:, j] = plane.real, plane.imag
    pattern = rotate_factors(loadings, VARIMAX).pattern
    assert align_pattern(pattern, rotated) == pytest.approx(rotated * row_norms, abs=1e-5)


def test_targets_orient_pattern_and_phi():
    targets = Targets(tuple("abc"), np.sign(SIMPLE_PATTERN) * [1, -1, 1])
    oblimin = fit_factor_model(build_cosines(), 3, targets=targets).oblimin
    assert oblimin.pattern == pytest.approx(SIMPLE_PATTERN * [1, -1, 1], abs=1e-4)
    assert oblimin.phi[0, 1] == pytest.approx(-0.4, abs=1e-4)


def test_iteration_limit_is_reported():
    extraction = extract_principal_axes(build_cosines().matrix, 3, np.ones(12), max_iterations=2)
    assert (extraction.has_converged, extraction.iteration_count) == (False, 2)


@pytest.mark.parametrize(("factor_count", "reason"), [(0, "retains no factor"), (8, "at most 7")])
def test_unidentifiable_factor_count_is_not_applicable(factor_count, reason):
    with pytest.raises(NotApplicableError, match=reason):
        fit_factor_model(build_cosines(), factor_count)


def test_exact_model_passes_checks():
    results = check_solution(fit_factor_model(build_cosines(), 3))
    assert [(result.name, result.passed) for result in results] == [(name, True) for name in SOLUTION_CHECK_NAMES]


def test_inconsistent_solution_fails_checks():
    cosines = build_cosines()
    extraction = extract_principal_axes(cosines.matrix, 3, np.ones(12), max_iterations=2)
    results = check_solution(replace(fit_factor_model(cosines, 3), extraction=extraction))
    failures = {result.name: result.message for result in results if not result.passed}
    assert failures.keys() == {"converged", "rotation_preserves_common_part"}
    assert failures["converged"] == "uncentred_k3 did not converge in 2 iterations."
