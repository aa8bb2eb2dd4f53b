"""Mantel's test, against enumeration."""

from itertools import permutations

import numpy as np
import pytest

from assets_pkg.analysis import mantel
from assets_pkg.analysis.mantel import run_mantel_test


def draw_cosines(seed, adapter_count):
    return np.corrcoef(np.random.default_rng(seed).standard_normal((adapter_count, 8)))


def compute_correlation(first, second):
    indices = np.triu_indices(len(first), 1)
    return np.corrcoef(first[indices], second[indices])[0, 1]


@pytest.mark.parametrize("replicate_count", [1, 3])
def test_p_value_matches_enumeration_of_units(replicate_count):
    units = np.repeat(np.arange(5), replicate_count)
    first, second = draw_cosines(0, 5), draw_cosines(1, 5)

    def expand_units(matrix, order=range(5)):
        indices = np.array(order)[units]
        return matrix[np.ix_(indices, indices)]

    null = [compute_correlation(expand_units(first), expand_units(second, order)) for order in permutations(range(5))]
    result = run_mantel_test(expand_units(first), expand_units(second), units)
    assert result.correlation == pytest.approx(null[0])
    assert result.p_value == pytest.approx(np.mean(np.array(null) >= null[0] - 1e-12), abs=0.035)


def test_large_zoo_is_correlated_whole_and_tested_on_sample(monkeypatch):
    monkeypatch.setattr(mantel, "MAX_TESTED_ADAPTERS", 12)
    first = draw_cosines(0, 30)
    second = first + 0.3 * draw_cosines(1, 30)
    assert run_mantel_test(first, second, np.arange(30)) == pytest.approx(
        (compute_correlation(first, second), 1 / 2000)
    )


def test_undefined_results_are_nan():
    assert np.isnan(run_mantel_test(np.eye(2), np.eye(2), np.arange(2))).all()
    assert np.isnan(run_mantel_test(np.eye(4), draw_cosines(0, 4), np.arange(4))).all()
    assert np.isnan(run_mantel_test(draw_cosines(0, 4), draw_cosines(0, 4), np.zeros(4)).p_value)
