"""Parallel analysis by Wishart draws, against drawing the data."""

import numpy as np

from assets_pkg.analysis.null_distribution import NullDistribution
from assets_pkg.analysis.parallel_analysis import OBSERVATION_COUNT_GRID
from tests.benchmarks.timing import measure_command, measure_seconds
from tests.helpers.reference_data import DATA_DIRECTORY

ADAPTER_COUNT = 134
DRAW_COUNT = 500
BASELINE_DRAW_COUNT = 50


def draw_baseline_spectra(is_centred, observation_count, rng):
    """Return the unreduced and the reduced eigenvalues of one simulated data set."""
    samples = rng.standard_normal((observation_count, ADAPTER_COUNT))
    if is_centred:
        samples = samples - samples.mean(axis=1, keepdims=True)
    matrix = np.corrcoef(samples, rowvar=False)
    invertible_matrix = (matrix + 0.001 * np.eye(ADAPTER_COUNT)) / 1.001 if is_centred else matrix
    reduced_matrix = matrix - np.diag(1 / np.diag(np.linalg.inv(invertible_matrix)))
    return np.linalg.eigvalsh(matrix), np.linalg.eigvalsh(reduced_matrix)


def draw_wishart_spectra(is_centred, observation_count):
    null = NullDistribution(ADAPTER_COUNT, observation_count, is_centred, use_ridge=is_centred, seed=0)
    return null.draw_spectra(0, DRAW_COUNT)


def benchmark_grids(directory):
    """Both grids for 134 adapters at 500 draws. The plain method draws N x n data, and is timed on 50 draws."""
    cells = [(is_centred, count) for is_centred in (True, False) for count in OBSERVATION_COUNT_GRID]
    rng = np.random.default_rng(0)
    sample_seconds = measure_seconds(
        lambda: [draw_baseline_spectra(*cell, rng) for cell in cells * BASELINE_DRAW_COUNT]
    )
    baseline_seconds = DRAW_COUNT / BASELINE_DRAW_COUNT * sample_seconds
    seconds = measure_seconds(lambda: [draw_wishart_spectra(*cell) for cell in cells])
    speedup = baseline_seconds / seconds
    print(f"  Wishart draws: {seconds:.2f} s; {speedup:.1f}x the plain method's {baseline_seconds:.1f} s")
    if DATA_DIRECTORY.is_dir():
        study = DATA_DIRECTORY / "study"
        build = measure_command("build", study / "gram.npz", "--labels", study / "traits.csv", "--home", directory)
        speedup = baseline_seconds / build.seconds
        print(f"  cold build from the study's Gram: {build}; 1/{speedup:.1f} of the plain method")
