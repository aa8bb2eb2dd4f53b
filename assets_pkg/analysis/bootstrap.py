"""Confidence intervals from a bootstrap over the units of a network, which are its layers or its modules."""

from dataclasses import dataclass

import numpy as np

from assets_pkg._utils.arrays import Array, double_centre
from assets_pkg._utils.threads import map_in_threads
from assets_pkg.analysis.congruence import compute_congruence
from assets_pkg.analysis.cosine_batch import CosineBatch
from assets_pkg.analysis.directions import LEADING_COMPONENT_COUNT
from assets_pkg.analysis.eigenpairs import find_krylov_eigenpairs
from assets_pkg.analysis.pca import PcaResult
from assets_pkg.analysis.refit import refit_solution
from assets_pkg.analysis.solution import FactorSolution

WORST_STABILITY_QUANTILE = 0.05
MIN_FLOAT32_SHARE = 1e-4  # the eigenvalues of a float32 matrix of unit trace have errors near 1e-7
SHARE_TOLERANCE = 0.01  # the relative error of a share is then near 1e-4, far below its spread over resamples


@dataclass(frozen=True)
class Bootstrap:
    """Resamples of the units with replacement.

    Attributes:
        unit_grams: The Gram of each unit, shape (units, n, n). Their sum is the Gram of the zoo.
        unit_counts: How many times each resample contains each unit, shape (resamples, units).
    """

    unit_grams: Array
    unit_counts: Array

    @property
    def resample_count(self) -> int:
        """The number of resamples."""
        return len(self.unit_counts)

    def build_grams(self, batch: slice, *, is_centred: bool) -> Array:
        """Return the float64 Grams of a slice of the resamples, shape (slice length, n, n)."""
        grams = np.tensordot(self.unit_counts[batch], self.unit_grams, 1).astype(np.float64)
        return double_centre(grams) if is_centred else grams


@dataclass(frozen=True)
class Interval:
    """Elementwise 95% confidence limits of an array.

    Attributes:
        low: The lower limits, with the shape of the estimate.
        high: The upper limits, with the shape of the estimate.
    """

    low: Array
    high: Array


@dataclass(frozen=True)
class SolutionIntervals:
    """The uncertainty of the k oblimin factors of n adapters.

    Attributes:
        loadings: The interval of the pattern, shape (n, k).
        phi: The interval of the factor correlations, shape (k, k).
        congruence: The interval of each factor's congruence with each of `Targets.keys_with_eval`, one row per factor,
            or None if the solution has no targets.
        stability: Each factor's mean congruence with itself over the resamples, shape (k,).
        worst_stability: The 5th percentile of that congruence, shape (k,).
    """

    loadings: Interval
    phi: Interval
    congruence: Interval | None
    stability: Array
    worst_stability: Array


def draw_bootstrap(unit_grams: Array, resample_count: int, seed: int) -> Bootstrap:
    """Draw `resample_count` resamples of `unit_grams`, which has shape (units, n, n)."""
    unit_count = len(unit_grams)
    probabilities = np.full(unit_count, 1 / unit_count)
    unit_counts = np.random.default_rng(seed).multinomial(unit_count, probabilities, resample_count)
    return Bootstrap(unit_grams, unit_counts.astype(unit_grams.dtype))


def compute_variance_share_interval(bootstrap: Bootstrap, pca: PcaResult) -> Interval:
    """Return the interval of `pca.explained_variance_ratio[:LEADING_COMPONENT_COUNT]`."""
    from assets_pkg.analysis import lapack

    variance_shares = pca.explained_variance_ratio[:LEADING_COMPONENT_COUNT]
    dtype = np.float64 if variance_shares[-1] < MIN_FLOAT32_SHARE else np.float32
    # Centring is linear, so it is applied to each unit and not to each resample. The scale keeps float32 in range.
    centred_grams = np.empty(bootstrap.unit_grams.shape, dtype)
    for centred_gram, unit_gram in zip(centred_grams, bootstrap.unit_grams, strict=True):
        centred_gram[:] = double_centre(unit_gram.astype(np.float64)) / pca.eigenvalues[0]

    def compute_resampled_shares(index: int) -> Array:
        gram = np.tensordot(bootstrap.unit_counts[index].astype(dtype), centred_grams, 1)
        gram /= np.trace(gram) or 1
        if dtype is np.float64:
            return np.linalg.eigvalsh(gram)[::-1][: len(variance_shares)]
        if eigenpairs := find_krylov_eigenpairs(gram, len(variance_shares), tolerance=SHARE_TOLERANCE):
            return eigenpairs[0]
        return lapack.compute_eigenvalues(gram)[: len(variance_shares)]

    resampled_shares = np.array(map_in_threads(compute_resampled_shares, range(bootstrap.resample_count)))
    return _compute_interval(bootstrap, variance_shares, resampled_shares, bounds=(0, 1))


def compute_solution_intervals(bootstrap: Bootstrap, solution: FactorSolution) -> SolutionIntervals:
    """Refit `solution` to every resample, and summarize the variation of its oblimin factors."""
    gram_matrix = bootstrap.unit_grams.sum(axis=0, dtype=np.float64)

    def build_cosines(batch: slice) -> CosineBatch:
        return CosineBatch(bootstrap.build_grams(batch, is_centred=False), is_centred=solution.is_centred)

    refits = refit_solution(solution, gram_matrix, bootstrap.resample_count, build_cosines)
    pattern = solution.oblimin.pattern

    congruence_interval = None
    if solution.targets:
        keys = solution.targets.keys_with_eval
        congruence_interval = _compute_interval(
            bootstrap, compute_congruence(pattern, keys), compute_congruence(refits.patterns, keys), bounds=(-1, 1)
        )
    self_congruences = np.diagonal(compute_congruence(pattern, refits.patterns), axis1=1, axis2=2)
    return SolutionIntervals(
        loadings=_compute_interval(bootstrap, pattern, refits.patterns),
        phi=_compute_interval(bootstrap, solution.oblimin.phi, refits.phis, bounds=(-1, 1)),
        congruence=congruence_interval,
        stability=self_congruences.mean(axis=0),
        worst_stability=np.quantile(self_congruences, WORST_STABILITY_QUANTILE, axis=0),
    )


def _compute_interval(
    bootstrap: Bootstrap, estimate: Array, resampled_estimates: Array, bounds: tuple[float, float] = (-np.inf, np.inf)
) -> Interval:
    """Return a Student's t interval clipped to `bounds`. With a dozen units, a percentile interval is too narrow."""
    from scipy.special import stdtrit

    unit_count = len(bootstrap.unit_grams)
    critical_value = stdtrit(unit_count - 1, 0.975)
    bias_correction = (unit_count / (unit_count - 1)) ** 0.5
    half_width = critical_value * resampled_estimates.std(axis=0, ddof=1) * bias_correction
    return Interval(np.clip(estimate - half_width, *bounds), np.clip(estimate + half_width, *bounds))
