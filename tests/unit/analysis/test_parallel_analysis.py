import numpy as np
import pytest

from assets_pkg.analysis.cosines import compute_uncentred_cosines
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.null_distribution import NullDistribution
from assets_pkg.analysis.parallel_analysis import (
    build_draw_schedule,
    compare_with_null,
    compute_spectra,
    run_parallel_analysis,
)


def create_null(variable_count, observation_count, is_centred=False, seed=0):
    return NullDistribution(variable_count, observation_count, is_centred, use_ridge=is_centred, seed=seed)


def simulate_spectra(rng, variable_count, observation_count, is_centred):
    """Return the spectra of an explicit matrix of normal observations, computed from the definitions."""
    observations = rng.standard_normal((observation_count, variable_count))
    if is_centred:
        observations -= observations.mean(axis=1, keepdims=True)
    matrix = np.corrcoef(observations.T)
    if observation_count <= variable_count:
        return np.linalg.eigvalsh(matrix)[None, ::-1]
    invertible_matrix = (matrix + 0.001 * np.eye(variable_count)) / 1.001 if is_centred else matrix
    reduced_matrix = matrix - np.diag(1 / np.diag(np.linalg.inv(invertible_matrix)))
    return np.linalg.eigvalsh([matrix, reduced_matrix])[:, ::-1]


@pytest.mark.parametrize("is_centred", [False, True])
@pytest.mark.parametrize("observation_count", [8, 12, 13, 200])
def test_wishart_null_matches_simulated_observations(observation_count, is_centred):
    rng = np.random.default_rng(0)
    null = create_null(12, observation_count, is_centred)
    expected = np.array([simulate_spectra(rng, 12, observation_count, is_centred) for _ in range(1500)])
    expected = expected[..., : null.rank]
    actual = null.draw_spectra(0, 1500)
    expected_shape = (1500, 1 + (observation_count > 12), min(12 - is_centred, observation_count - 1))
    assert actual.shape == expected.shape == expected_shape
    standard_errors = expected.std(axis=0) * (2 / 1500) ** 0.5
    assert np.all(np.abs(actual.mean(axis=0) - expected.mean(axis=0)) < 4.5 * standard_errors + 1e-4)
    assert actual.std(axis=0) == pytest.approx(expected.std(axis=0), rel=0.2, abs=1e-3)


@pytest.mark.parametrize("is_centred", [False, True])
def test_false_positive_rate_is_five_percent(is_centred):
    rng = np.random.default_rng(1)
    null = create_null(20, 300, is_centred)
    null_spectra = null.draw_spectra(0, 2000)
    retained_counts = []
    for _ in range(600):
        spectra = simulate_spectra(rng, 20, 300, is_centred)[:1]
        [result] = compare_with_null(spectra, null, [2000], lambda *_: null_spectra)
        retained_counts.append(result.retained_count)
    assert 0.03 < np.mean(np.array(retained_counts) > 0) < 0.075


def test_only_small_margin_gets_extra_draws():
    null = create_null(10, 200)
    schedule = build_draw_schedule(10, 100, is_reference=True)
    threshold = np.quantile(null.draw_spectra(0, 3000)[:, 0, 0], 0.95)
    [undecided] = compare_with_null(np.array([[threshold] + [0.5] * 9]), null, schedule)
    [decided] = compare_with_null(np.array([[5] + [0.5] * 9]), null, schedule)
    assert (undecided.draw_count, undecided.is_decided) == (1600, False)
    assert (decided.draw_count, decided.is_decided, decided.retained_count) == (100, True, 1)


def test_large_zoo_stops_early_when_decided():
    spectra = np.array([[50.0] * 2 + [0.1] * 398])
    [result] = compare_with_null(spectra, create_null(400, 1528), build_draw_schedule(400, 500, is_reference=False))
    assert (result.retained_count, result.draw_count) == (2, 20)


def test_draws_are_independent_of_batching():
    null = create_null(60, 200, is_centred=True, seed=3)
    batches = [null.draw_spectra(0, 7), null.draw_spectra(7, 100)]
    assert np.array_equal(null.draw_spectra(0, 100), np.concatenate(batches))


@pytest.mark.parametrize(("observation_count", "reductions"), [(12, ["unreduced"]), (500, ["unreduced", "reduced"])])
def test_reduced_result_requires_more_observations_than_adapters(observation_count, reductions):
    cosines = compute_uncentred_cosines(Gram(tuple("abcdefghijkl"), 0.8 + 0.2 * np.eye(12)))
    requests = []

    def record_draw(null, start, stop):
        requests.append((null, start, stop))
        return null.draw_spectra(start, stop)

    results = run_parallel_analysis(
        cosines, compute_spectra(cosines), observation_count, draw_count=50, seed=4, draw_null=record_draw
    )
    assert [result.reduction for result in results] == reductions
    assert {result.retained_count for result in results} == {1}
    assert requests == [(create_null(12, observation_count, seed=4), 0, 50)]
