"""Horn's parallel analysis: count the leading eigenvalues that exceed the 95th percentile of noise."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.analysis.cosines import CosineMatrix
from assets_pkg.analysis.extraction import build_reduced_matrix, compute_smc
from assets_pkg.analysis.null_distribution import NullDistribution

OBSERVATION_COUNT_GRID = (150, 300, 1000, 1528, 5809, 20000)
REDUCTIONS = ("unreduced", "reduced")
NULL_QUANTILE = 0.95
# The standard error of a normal sample's 95th percentile, in units of σ/√draw_count.
QUANTILE_STANDARD_ERROR = 2.11
MIN_DECISIVE_STANDARD_ERRORS = 3.0
EARLY_STOPPING_MIN_ADAPTERS = 300
EARLY_STOPPING_INITIAL_DRAWS = 20

type DrawFunction = Callable[[NullDistribution, int, int], Array]


@dataclass(frozen=True)
class ParallelAnalysisResult:
    """The number of factors that one spectrum retains at one assumed number of observations.

    Attributes:
        reduction: "unreduced", or "reduced" for squared multiple correlations on the diagonal.
        observation_count: The assumed N. Adapters have no true N, so the result depends on this assumption.
        retained_count: The number of leading eigenvalues that exceed their thresholds.
        margin: The smaller distance to its threshold, of the last retained eigenvalue and the first rejected one.
        is_decided: Whether both distances are at least three Monte Carlo standard errors.
        draw_count: The number of null matrices drawn.
        thresholds: The 95th percentile of each null eigenvalue, shape (rank of the null,).
    """

    reduction: str
    observation_count: int
    retained_count: int
    margin: float
    is_decided: bool
    draw_count: int
    thresholds: Array


def compute_spectra(cosines: CosineMatrix) -> Array:
    """Return the descending eigenvalues of the unreduced and the SMC-reduced matrix, shape (2, n)."""
    reduced_matrix = build_reduced_matrix(cosines.matrix, compute_smc(cosines.matrix, use_ridge=cosines.is_singular))
    return np.array([cosines.eigenvalues, np.linalg.eigvalsh(reduced_matrix)[::-1]])


def run_parallel_analysis(
    cosines: CosineMatrix,
    spectra: Array,
    observation_count: int,
    *,
    draw_count: int,
    seed: int,
    is_reference: bool = False,
    draw_null: DrawFunction = NullDistribution.draw_spectra,
) -> list[ParallelAnalysisResult]:
    """Compare the spectra of a cosine matrix with those of noise at one assumed number of observations.

    Args:
        cosines: The matrix, which determines the size, centring and ridge of the null.
        spectra: The result of `compute_spectra`, shape (2, n), or only its first row, shape (1, n).
        observation_count: The assumed N.
        draw_count: The nominal number of null matrices. See `build_draw_schedule`.
        seed: Seeds the null matrices.
        is_reference: Whether this N sets the retained factor count, so that an undecided result gets more draws.
        draw_null: A replacement for `NullDistribution.draw_spectra`, such as a cache of it.

    Returns:
        The unreduced result, then the reduced one if `spectra` has it and `observation_count` > n.
    """
    adapter_count = len(cosines.names)
    null = NullDistribution(adapter_count, observation_count, cosines.is_centred, cosines.is_singular, seed)
    schedule = build_draw_schedule(adapter_count, draw_count, is_reference=is_reference)
    return compare_with_null(spectra, null, schedule, draw_null)


def build_draw_schedule(adapter_count: int, draw_count: int, *, is_reference: bool) -> list[int]:
    """Return the ascending cumulative draw counts at which to test whether the result is decided."""
    if adapter_count < EARLY_STOPPING_MIN_ADAPTERS:
        multipliers = (1, 2, 4, 8, 16) if is_reference else (1,)
        return [draw_count * multiplier for multiplier in multipliers]
    # A draw costs O(n³) and the null narrows as n grows, so test early and cap the total.
    max_draw_count = int(draw_count * max(0.08, (EARLY_STOPPING_MIN_ADAPTERS / adapter_count) ** 2))
    if is_reference:
        max_draw_count *= 4
    doubling_counts = (EARLY_STOPPING_INITIAL_DRAWS * 2**exponent for exponent in range(16))
    return [*(count for count in doubling_counts if count < max_draw_count), max_draw_count]


def compare_with_null(
    spectra: Array,
    null: NullDistribution,
    schedule: list[int],
    draw_null: DrawFunction = NullDistribution.draw_spectra,
) -> list[ParallelAnalysisResult]:
    """Draw from `null` until the result is decided or the last count in `schedule` is reached.

    `spectra`, `draw_null` and the result are as in `run_parallel_analysis`.
    """
    batches = []
    for start, stop in pairwise([0, *schedule]):
        batches.append(draw_null(null, start, stop))
        null_spectra = np.concatenate(batches).swapaxes(0, 1)
        # The data or the null may lack the reduced spectrum.
        results = [
            _count_retained_factors(reduction, eigenvalues, null_eigenvalues, null.observation_count)
            for reduction, eigenvalues, null_eigenvalues in zip(REDUCTIONS, spectra, null_spectra, strict=False)
        ]
        # Stopping early affects both results, whereas extra draws serve only the unreduced one.
        required_results = results if null.variable_count >= EARLY_STOPPING_MIN_ADAPTERS else results[:1]
        if all(result.is_decided for result in required_results):
            break
    return results


def _count_retained_factors(
    reduction: str, eigenvalues: Array, null_eigenvalues: Array, observation_count: int
) -> ParallelAnalysisResult:
    draw_count = len(null_eigenvalues)
    thresholds = np.quantile(null_eigenvalues, NULL_QUANTILE, axis=0).astype(np.float64)
    excesses = eigenvalues[: len(thresholds)] - thresholds
    # The null is float32. Where it is constant, as for two centred adapters, rounding must not break the tie.
    retained_count = int(np.cumprod(excesses > 1e-5).sum())

    boundary = slice(max(0, retained_count - 1), retained_count + 1)
    margins = np.abs(excesses[boundary])
    standard_errors = QUANTILE_STANDARD_ERROR * null_eigenvalues.std(axis=0)[boundary] / draw_count**0.5
    is_decisive = (margins >= MIN_DECISIVE_STANDARD_ERRORS * standard_errors) | (standard_errors < 1e-6)
    return ParallelAnalysisResult(
        reduction=reduction,
        observation_count=observation_count,
        retained_count=retained_count,
        margin=float(margins.min()),
        is_decided=bool(is_decisive.all()),
        draw_count=draw_count,
        thresholds=thresholds,
    )
