"""Fit a factor model: extract, rotate, sort and orient its factors, and check the result."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from assets_pkg._utils.arrays import Array, get_dominant_signs
from assets_pkg._utils.checks import CheckResult
from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg.analysis.congruence import Targets, compute_congruence
from assets_pkg.analysis.cosines import CosineMatrix, get_matrix_kind
from assets_pkg.analysis.extraction import (
    ExtractionResult,
    compute_max_factor_count,
    compute_smc,
    extract_principal_axes,
)
from assets_pkg.analysis.maximum_likelihood import extract_maximum_likelihood
from assets_pkg.analysis.methods import Extraction
from assets_pkg.analysis.procrustes import NO_TARGET, rotate_promax, rotate_to_targets
from assets_pkg.analysis.residuals import Residuals, compute_residuals
from assets_pkg.analysis.rotation import GEOMIN, OBLIMIN, VARIMAX, RotationResult, rotate_factors
from assets_pkg.analysis.significance import TargetRotationTestResult, run_target_rotation_test
from assets_pkg.errors import InputError, NotApplicableError

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_FACTOR_COUNT = 5
SOLUTION_CHECK_NAMES = ("converged", "no_heywood_case", "rotation_preserves_common_part")
MIN_FACTOR_VARIANCE = 1e-5
MAX_ROTATION_ERROR = 1e-6


@dataclass(frozen=True)
class FactorSolution:
    """A factor model of the cosines of n adapters.

    Attributes:
        names: The adapter names, in the order of the rows of every loading matrix.
        extraction: The method of extraction, its communalities, Heywood cases and convergence.
        rotations: The factors under the keys "unrotated", "varimax", "oblimin" and any of EXTRA_ROTATIONS, each
            sorted and oriented.
        is_centred: Whether the cosines were centred.
        kaiser: Whether the rotations used Kaiser normalization.
        targets: The labelled targets that the factors were oriented toward, if any, adapted to the metric.
        residuals: The root mean square residual, and the pairs of adapters that the model fits worst.
        factor_targets: For each factor of the target rotation, the name of its target, or "" if it has none.
        target_tests: The target rotation beside the same fit to permuted labels. A build has them in the view
            `target_rotation_tests` instead.
    """

    names: tuple[str, ...]
    extraction: ExtractionResult
    rotations: dict[str, RotationResult]
    is_centred: bool
    kaiser: bool
    targets: Targets | None
    residuals: Residuals
    factor_targets: tuple[str, ...] = ()
    target_tests: tuple[TargetRotationTestResult, ...] = ()

    @property
    def rmsr(self) -> float:
        """The root mean square of the off-diagonal cosines minus those that the factors imply."""
        return self.residuals.rmsr

    @property
    def factor_count(self) -> int:
        """The number of factors k."""
        return int(self.extraction.loadings.shape[1])

    @property
    def matrix_kind(self) -> str:
        """The kind of the cosine matrix: `centred` or `uncentred`."""
        return get_matrix_kind(is_centred=self.is_centred)

    @property
    def name(self) -> str:
        """The name in tables and direction names, such as `centred_k5`."""
        return f"{self.matrix_kind}_k{self.factor_count}"

    @property
    def oblimin(self) -> RotationResult:
        """The oblique rotation, which directions and diagnostics use."""
        return self.rotations["oblimin"]

    @property
    def rotation_error(self) -> float:
        """The largest change of an entry of LΦLᵀ under any rotation. It is 0 in exact arithmetic."""
        common_part = self.extraction.loadings @ self.extraction.loadings.T
        return max(float(np.abs(rotation.common_part - common_part).max()) for rotation in self.rotations.values())

    def to_frame(self, rotation: str = "oblimin") -> pd.DataFrame:
        """Return a rotation's (n, k) pattern, indexed by adapter name, with the factors numbered from 1."""
        import pandas as pd

        if rotation not in self.rotations:
            raise InputError(f"rotation={rotation!r}; expected one of {', '.join(self.rotations)}.")
        factors = range(1, self.factor_count + 1)
        return pd.DataFrame(self.rotations[rotation].pattern, index=list(self.names), columns=factors, copy=True)


def get_default_factor_count(cosines: CosineMatrix, targets: Targets | None) -> int:
    """Return the hypothesis k if none is given: the dimensions that `targets` span, or DEFAULT_FACTOR_COUNT.

    Centring removes one of the g dimensions of g one-pole groups that cover the zoo.
    """
    if not targets:
        return DEFAULT_FACTOR_COUNT
    if cosines.is_centred and targets.adapt_to_metric(cosines.metric).is_partition:
        return max(len(targets.factors) - 1, 1)
    return len(targets.factors)


def fit_factor_model(
    cosines: CosineMatrix,
    factor_count: int,
    *,
    targets: Targets | None = None,
    kaiser: bool = True,
    seed: int = 0,
    extraction: Extraction = "paf",
    extra_rotations: Collection[str] = (),
) -> FactorSolution:
    """Extract factors, and rotate them by varimax, direct oblimin and `extra_rotations`.

    Args:
        cosines: The matrix to factor.
        factor_count: The number of factors k.
        targets: Targets, with rows in the order of `cosines.names`, that determine the sign of each factor.
        kaiser: Use Kaiser normalization in every rotation but "target".
        seed: Seeds the random starting points of the rotations.
        extraction: "paf" for principal axis factoring, or "ml" for maximum likelihood.
        extra_rotations: Any of EXTRA_ROTATIONS. "target" is omitted without `targets`.

    Returns:
        The solution, even if the extraction did not converge. See `check_solution`.

    Raises:
        NotApplicableError: If `factor_count` is 0, or more than the matrix can identify, or if `extraction` is "ml"
            and the matrix is singular.
    """
    extraction_result = _extract_factors(cosines, factor_count, extraction)
    loadings = extraction_result.loadings
    targets = targets.adapt_to_metric(cosines.metric) if targets else None
    rotations = {
        "unrotated": RotationResult(loadings, np.eye(factor_count)),
        "varimax": rotate_factors(loadings, VARIMAX, kaiser=kaiser, seed=seed),
        "oblimin": rotate_factors(loadings, OBLIMIN, kaiser=kaiser, seed=seed),
    }
    if "geomin" in extra_rotations:
        rotations["geomin"] = rotate_factors(loadings, GEOMIN, kaiser=kaiser, seed=seed)
    if "promax" in extra_rotations:
        rotations["promax"] = rotate_promax(rotations["varimax"], kaiser=kaiser)
    rotations = {name: sort_and_orient_factors(rotation, targets) for name, rotation in rotations.items()}
    factor_targets: tuple[str, ...] = ()
    if "target" in extra_rotations and targets:
        rotations["target"], factor_targets = _fit_target_rotation(loadings, targets, is_centred=cosines.is_centred)
    return FactorSolution(
        names=cosines.names,
        extraction=extraction_result,
        rotations=rotations,
        is_centred=cosines.is_centred,
        kaiser=kaiser,
        targets=targets,
        residuals=compute_residuals(cosines.matrix, loadings),
        factor_targets=factor_targets,
    )


def _extract_factors(cosines: CosineMatrix, factor_count: int, method: Extraction) -> ExtractionResult:
    if method == "ml" and cosines.is_singular:
        cause = "centring removes one dimension" if cosines.is_centred else "some updates depend linearly on others"
        raise NotApplicableError(
            f"maximum likelihood needs a non-singular matrix, and the {cosines.kind} cosines of {len(cosines.names)} "
            f'adapters have rank {cosines.rank}, since {cause}; extraction="paf" accepts them'
        )
    if factor_count == 0:
        raise NotApplicableError("parallel analysis retains no factor")
    adapter_count = len(cosines.names)
    max_factor_count = compute_max_factor_count(adapter_count - 1 if cosines.is_centred else adapter_count)
    if factor_count > max_factor_count:
        raise NotApplicableError(
            f"the {cosines.kind} cosines of {adapter_count} adapters can identify at most "
            f"{format_count(max_factor_count, 'factor')}, not {factor_count}"
        )

    extract = extract_maximum_likelihood if method == "ml" else extract_principal_axes
    extraction = extract(cosines.matrix, factor_count, compute_smc(cosines.matrix, use_ridge=cosines.is_singular))
    nonzero_factor_count = int(((extraction.loadings**2).sum(axis=0) > MIN_FACTOR_VARIANCE).sum())
    if nonzero_factor_count < factor_count:
        raise NotApplicableError(
            f"the {cosines.kind} cosines have only {format_count(nonzero_factor_count, 'common factor')}, "
            f"not {factor_count}"
        )
    return extraction


def _fit_target_rotation(
    loadings: Array, targets: Targets, *, is_centred: bool
) -> tuple[RotationResult, tuple[str, ...]]:
    """Return the sorted target rotation and `factor_targets`. A factor that has a target is signed toward it."""
    rotation, target_indices = rotate_to_targets(loadings, targets.keys, is_centred=is_centred)
    order = _get_factor_order(rotation)
    signs = np.where(target_indices == NO_TARGET, get_dominant_signs(rotation.pattern), 1.0)
    factor_targets = tuple("" if index == NO_TARGET else targets.factors[index] for index in target_indices[order])
    return rotation.reorder_factors(order, signs[order]), factor_targets


def run_target_tests(solution: FactorSolution, units: Array, seed: int) -> list[TargetRotationTestResult]:
    """Test the target rotation, if `solution` has one, by permuting the labels of the (n,) independent `units`."""
    if not solution.factor_targets or not solution.targets:
        return []
    return run_target_rotation_test(
        solution.extraction.loadings, solution.targets, solution.factor_targets, units, seed
    )


def sort_and_orient_factors(rotation: RotationResult, targets: Targets | None) -> RotationResult:
    """Sort factors by descending sum of squared loadings, and choose their signs.

    A factor's largest congruence with a target becomes positive or, without `targets`, its largest loading.
    """
    order = _get_factor_order(rotation)
    pattern = rotation.pattern[:, order]
    signs = get_dominant_signs(compute_congruence(targets.keys, pattern) if targets else pattern)
    return rotation.reorder_factors(order, signs)


def _get_factor_order(rotation: RotationResult) -> Array:
    return np.argsort(-(rotation.pattern**2).sum(axis=0), kind="stable")


def check_solution(solution: FactorSolution) -> list[CheckResult]:
    """Return one result for each of SOLUTION_CHECK_NAMES."""
    return [_check_converged(solution), _check_no_heywood_case(solution), _check_common_part(solution)]


def _check_converged(solution: FactorSolution) -> CheckResult:
    extraction = solution.extraction
    outcome = "converged" if extraction.has_converged else "did not converge"
    message = f"{solution.name} {outcome} in {format_count(extraction.iteration_count, 'iteration')}."
    return CheckResult("converged", extraction.has_converged, message)


def _check_no_heywood_case(solution: FactorSolution) -> CheckResult:
    extraction = solution.extraction
    passed = not extraction.heywood_mask.any()
    if passed:
        values = f"max_communality={extraction.communalities.max():.3f}, expected <= {extraction.max_communality}"
        message = f"{solution.name} has no Heywood case ({values})."
    else:
        names = format_truncated_list(np.array(solution.names)[extraction.heywood_mask])
        message = (
            f"{solution.name} has a Heywood case, a communality capped at {extraction.max_communality}, in {names}."
        )
    return CheckResult("no_heywood_case", passed, message)


def _check_common_part(solution: FactorSolution) -> CheckResult:
    error = solution.rotation_error
    passed = error < MAX_ROTATION_ERROR
    outcome = "preserves" if passed else "changes"
    values = f"max_change={error:.1g}, expected < {MAX_ROTATION_ERROR:g}"
    message = f"Rotation {outcome} the common part of {solution.name} ({values})."
    return CheckResult("rotation_preserves_common_part", passed, message)
