"""Compare with R's psych and GPArotation packages on published correlation matrices."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from assets_pkg.analysis.congruence import match_factors
from assets_pkg.analysis.cosines import compute_uncentred_cosines
from assets_pkg.analysis.extraction import compute_smc
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.parallel_analysis import compute_spectra, run_parallel_analysis
from assets_pkg.analysis.solution import check_solution, fit_factor_model


@pytest.fixture(params=["bfi25", "harman5_heywood", "harman74", "thurstone9"])
def case(request, data):
    directory = data / "psych" / request.param
    expected = json.loads((directory / "expected.json").read_text())
    matrix = np.genfromtxt(directory / "correlation.csv", delimiter=",")[1:, 1:]
    cosines = compute_uncentred_cosines(Gram(tuple(expected["variables"]), matrix))
    return SimpleNamespace(**expected | expected.get("capped_0999", {}), cosines=cosines)


def align_factors(rotation, expected_pattern):
    matching = match_factors(np.array(expected_pattern), rotation.pattern)
    return rotation.reorder_factors(matching.second_indices, np.sign(matching.congruence))


def test_extraction(case):
    extraction = fit_factor_model(case.cosines, case.k).extraction
    assert compute_smc(case.cosines.matrix, use_ridge=False) == pytest.approx(case.smc)
    assert extraction.communalities == pytest.approx(case.communalities, abs=5e-5)
    assert list(np.array(case.variables)[extraction.heywood_mask]) == case.heywood_variables


def test_heywood_check_names_variables(case):
    results = {result.name: result for result in check_solution(fit_factor_model(case.cosines, case.k))}
    assert results["no_heywood_case"].passed == (not case.heywood_variables)
    assert all(variable in results["no_heywood_case"].message for variable in case.heywood_variables)


@pytest.mark.parametrize("kaiser", [True, False])
def test_oblimin(case, kaiser):
    expected = case.oblimin_kaiser if kaiser else case.oblimin_raw
    oblimin = align_factors(fit_factor_model(case.cosines, case.k, kaiser=kaiser).oblimin, expected["pattern"])
    assert oblimin.pattern == pytest.approx(np.array(expected["pattern"]), abs=2e-4)
    assert oblimin.phi == pytest.approx(np.array(expected["phi"]), abs=2e-4)


def test_unrotated_and_varimax(case):
    rotations = fit_factor_model(case.cosines, case.k).rotations
    for name, expected in (("unrotated", case.unrotated_loadings), ("varimax", case.varimax["loadings"])):
        assert align_factors(rotations[name], expected).pattern == pytest.approx(np.array(expected), abs=2e-4)


def test_parallel_analysis(case):
    spectra = compute_spectra(case.cosines)
    unreduced, reduced = run_parallel_analysis(case.cosines, spectra, case.n_obs, draw_count=2000, seed=0)
    assert unreduced.retained_count == case.parallel_analysis["retained"]
    for result, expected in ((unreduced, case.parallel_analysis), (reduced, case.parallel_analysis_smc_reduced)):
        tolerances = 2.5 * np.array(expected["sd_of_p95_at_500_reps"])
        assert np.all(np.abs(result.thresholds - expected["null_p95"]) < tolerances)
