"""The catalogue tables, metrics and preview of a factor solution, which the four solution assets share."""

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.analysis.congruence import MIN_NAMING_CONGRUENCE, compute_congruence
from assets_pkg.analysis.solution import FactorSolution, check_solution
from assets_pkg.assets.execution.result import AssetResult, build_one_based_range, reshape_to_column
from assets_pkg.report.build_summary import MIN_SALIENT_LOADING
from catalog.tables import Columns

PREVIEW_ADAPTERS_PER_POLE = 4
ORTHOGONAL_ROTATIONS = ("unrotated", "varimax")


def summarize_solution(solution: FactorSolution, role: str, *, uses_ridge: bool) -> AssetResult[FactorSolution]:
    """Return the result of the asset `fa_<matrix>_<role>`, where `role` is "hypothesis" or "retained"."""
    extraction = solution.extraction
    factors = build_one_based_range(solution.factor_count)
    factor_pairs = {"factor_a": reshape_to_column(factors), "factor_b": factors}
    statistics = {
        "k": solution.factor_count,
        "iterations": extraction.iteration_count,
        "converged": extraction.has_converged,
        "heywood_count": extraction.heywood_mask.sum(),
        "mean_communality": extraction.communalities.mean(),
        "ridge": uses_ridge,
        "starts_agreeing": solution.oblimin.agreeing_start_count,
        "rmsr": solution.rmsr,
    }
    loadings: list[Columns] = []
    congruences: list[Columns] = []
    correlations: list[Columns] = []
    for rotation_name, rotation in solution.rotations.items():
        key = {"solution": solution.name, "rotation": rotation_name}
        loadings.append(
            {
                **key,
                "adapter": reshape_to_column(solution.names),
                "factor": factors,
                "loading": rotation.pattern,
                "structure": rotation.structure,
            }
        )
        if rotation_name not in ORTHOGONAL_ROTATIONS:
            correlations.append({**key, **factor_pairs, "phi": rotation.phi})
        # Target rotation raises congruence by construction, so only `target_rotation_tests` has it, beside its null.
        if solution.targets and rotation_name != "target":
            congruences.append(
                {
                    **key,
                    "factor": reshape_to_column(factors),
                    "target": solution.targets.names_with_eval,
                    "congruence": compute_congruence(rotation.pattern, solution.targets.keys_with_eval),
                }
            )
    return AssetResult(
        value=solution,
        tables={
            "solutions": {
                "solution": solution.name,
                "asset": f"fa_{solution.matrix_kind}_{role}",
                "matrix": solution.matrix_kind,
                "kaiser": solution.kaiser,
                "extraction": extraction.method,
                **statistics,
            },
            "loadings": loadings,
            "communalities": {
                "solution": solution.name,
                "adapter": solution.names,
                "communality": extraction.communalities,
                "heywood": extraction.heywood_mask,
            },
            "factor_correlations": {"solution": solution.name, **factor_pairs, "phi": solution.oblimin.phi},
            "rotation_correlations": correlations,
            "residuals": _build_residual_columns(solution),
            "congruence": congruences,
        },
        preview=_build_preview(solution),
        metrics={**statistics, "largest_phi": np.abs(solution.oblimin.phi - np.eye(solution.factor_count)).max()},
        checks=check_solution(solution),
    )


def _build_residual_columns(solution: FactorSolution) -> Columns:
    residuals = solution.residuals
    first_names, second_names = np.array(solution.names)[residuals.pair_indices.T]
    return {
        "solution": solution.name,
        "adapter_a": first_names,
        "adapter_b": second_names,
        "cosine": residuals.cosines,
        "residual": residuals.values,
    }


def _build_preview(solution: FactorSolution) -> Columns:
    pattern = solution.oblimin.pattern
    columns: dict[str, object] = {
        "factor": [f"{solution.name}/{number}" for number in build_one_based_range(solution.factor_count)],
        "positive": [_format_pole(solution.names, loadings) for loadings in pattern.T],
        "negative": [_format_pole(solution.names, -loadings) for loadings in pattern.T],
    }
    if solution.targets:
        congruence = compute_congruence(pattern, solution.targets.keys)
        best_indices = np.abs(congruence).argmax(axis=1)
        best_congruences = congruence[np.arange(solution.factor_count), best_indices]
        best_targets = np.array(solution.targets.factors)[best_indices]
        columns["best_target"] = np.where(np.abs(best_congruences) >= MIN_NAMING_CONGRUENCE, best_targets, "")
        columns["congruence"] = best_congruences
    return columns


def _format_pole(names: tuple[str, ...], loadings: Array) -> str:
    indices = np.argsort(-loadings)[:PREVIEW_ADAPTERS_PER_POLE]
    return ", ".join(names[index] for index in indices if loadings[index] >= MIN_SALIENT_LOADING)
