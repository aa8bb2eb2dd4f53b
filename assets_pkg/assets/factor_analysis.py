"""The group `factor_analysis`: the cosine matrices, parallel analysis and the four factor solutions."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

import dagster as dg
import numpy as np

from assets_pkg._utils.arrays import compute_pearson_r, get_off_diagonal
from assets_pkg._utils.progress import track_progress
from assets_pkg.analysis.centring import CentredGram
from assets_pkg.analysis.cosines import CosineMatrix, compute_centred_cosines, compute_uncentred_cosines
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.methods import Extraction
from assets_pkg.analysis.parallel_analysis import (
    OBSERVATION_COUNT_GRID,
    REDUCTIONS,
    ParallelAnalysisResult,
    compute_spectra,
    run_parallel_analysis,
)
from assets_pkg.analysis.retention import collect_retention_counts, count_kaiser_factors
from assets_pkg.analysis.solution import FactorSolution, fit_factor_model, get_default_factor_count
from assets_pkg.assets.execution.build_run import BuildRun
from assets_pkg.assets.execution.materialization import (
    Materialization,
    OptionalInput,
    build_check_specs,
    build_inputs,
    materialize_asset,
)
from assets_pkg.assets.execution.metadata import build_figure_link
from assets_pkg.assets.execution.options import AnalysisResource
from assets_pkg.assets.execution.result import AssetResult, build_one_based_range, reshape_to_column
from assets_pkg.assets.solution_tables import summarize_solution
from assets_pkg.compute.cache import Cache
from assets_pkg.compute.null_cache import draw_cached_spectra
from assets_pkg.io.labels import MatchedLabels
from assets_pkg.io.validation import check_duplicates
from catalog.artifacts import Artifact
from catalog.tables import Columns
from resources.artifact_io_manager import IO_MANAGER_KEY

GROUP_NAME = "factor_analysis"
COSINE_ASSETS = {"centred": "centred_cosines", "uncentred": "cosines"}

SOLUTION_CHECKS = {
    "converged": "The extraction converged within 5,000 iterations.",
    "no_heywood_case": "No communality reached its cap: 0.999, or 0.995 for maximum likelihood.",
    "rotation_preserves_common_part": "Each rotation leaves LΦLᵀ unchanged.",
}


@dg.asset(
    group_name=GROUP_NAME,
    code_version="3",
    io_manager_key=IO_MANAGER_KEY,
    metadata=build_figure_link("cosines"),
    check_specs=build_check_specs("cosines", {"no_duplicates": "No two updates have a cosine of 1."}),
)
def cosines(
    context: dg.AssetExecutionContext, build: dg.ResourceParam[BuildRun], similarity: Artifact
) -> Materialization:
    """The cosine of each pair of updates: the matrix that the uncentred solutions factor."""
    yield from materialize_asset(context, build, build_cosines_result, similarity=similarity)


def build_cosines_result(similarity: Gram) -> AssetResult[CosineMatrix]:
    """Scale the Gram to a unit diagonal."""
    value = compute_uncentred_cosines(similarity)
    condition_number = np.inf if value.is_singular else value.eigenvalues[0] / value.eigenvalues[-1]
    result = _summarize_cosines(value, condition_number=condition_number)
    return replace(result, checks=check_duplicates(value.names, value.matrix))


@dg.asset(
    group_name=GROUP_NAME,
    code_version="3",
    io_manager_key=IO_MANAGER_KEY,
    metadata=build_figure_link("centred_cosines"),
)
def centred_cosines(
    context: dg.AssetExecutionContext, build: dg.ResourceParam[BuildRun], centred_gram: Artifact, cosines: Artifact
) -> Materialization:
    """The cosine of each pair of updates less their mean: the matrix that the centred solutions factor."""
    yield from materialize_asset(
        context, build, build_centred_cosines_result, centred_gram=centred_gram, cosines=cosines
    )


def build_centred_cosines_result(centred_gram: CentredGram, cosines: CosineMatrix) -> AssetResult[CosineMatrix]:
    """Scale the centred Gram to a unit diagonal, and correlate it with the uncentred `cosines`."""
    value = compute_centred_cosines(centred_gram)
    pearson_r = compute_pearson_r(get_off_diagonal(value.matrix), get_off_diagonal(cosines.matrix))
    return _summarize_cosines(value, off_diagonal_r_with_uncentred=pearson_r)


def _summarize_cosines(cosines: CosineMatrix, **extra_metrics: float) -> AssetResult[CosineMatrix]:
    off_diagonal = get_off_diagonal(cosines.matrix)
    return AssetResult(
        value=cosines,
        preview={"rank": build_one_based_range(len(cosines.names)), "eigenvalue": cosines.eigenvalues},
        metrics={
            "rank": cosines.rank,
            "ridge": cosines.is_singular,
            "kaiser_count": count_kaiser_factors(cosines),
            "off_diagonal_mean": off_diagonal.mean(),
            "off_diagonal_sd": off_diagonal.std(),
            "off_diagonal_min": off_diagonal.min(),
            "off_diagonal_max": off_diagonal.max(),
            **extra_metrics,
        },
    )


def define_parallel_asset(matrix_kind: str) -> dg.AssetsDefinition:
    """Return the asset `parallel_centred` or `parallel_uncentred`."""

    @dg.asset(
        name=f"parallel_{matrix_kind}",
        description=f"One row per assumed N: how many eigenvalues of the {matrix_kind} cosines exceed those of noise. "
        "Adapters have no true N, so the retained k rests on an assumption. Kaiser's rule and MAP need no N.",
        ins={"cosines": dg.AssetIn(COSINE_ASSETS[matrix_kind])},
        group_name=GROUP_NAME,
        code_version="3",
        io_manager_key=IO_MANAGER_KEY,
        metadata=build_figure_link(f"parallel_{matrix_kind}"),
    )
    def parallel_analysis(
        context: dg.AssetExecutionContext,
        build: dg.ResourceParam[BuildRun],
        analysis: AnalysisResource,
        cosines: Artifact,
    ) -> Materialization:
        yield from materialize_asset(
            context,
            build,
            partial(build_parallel_result, build.executor.cache),
            cosines=cosines,
            reference_n=analysis.reference_n,
            draws=analysis.draws,
            seed=analysis.seed,
        )

    return parallel_analysis


def build_parallel_result(
    cache: Cache, cosines: CosineMatrix, reference_n: int, draws: int, seed: int
) -> AssetResult[ParallelAnalysisResult]:
    """Run parallel analysis at each N of the grid, and the other rules. The value is unreduced, at `reference_n`."""
    spectra = compute_spectra(cosines)
    grid = sorted({*OBSERVATION_COUNT_GRID, reference_n})
    results: dict[str, dict[int, ParallelAnalysisResult]] = {reduction: {} for reduction in REDUCTIONS}
    with track_progress("Parallel analysis", len(grid)) as advance_progress:
        for observation_count in grid:
            for result in run_parallel_analysis(
                cosines,
                spectra,
                observation_count,
                draw_count=draws,
                seed=seed,
                is_reference=observation_count == reference_n,
                draw_null=partial(draw_cached_spectra, cache),
            ):
                results[result.reduction][observation_count] = result
            advance_progress(1)

    count_rows: list[Columns] = []
    threshold_rows: list[Columns] = []
    for reduction in REDUCTIONS:
        for observation_count in grid:
            key = {"matrix": cosines.kind, "reduction": reduction, "n_obs": observation_count}
            cell = results[reduction].get(observation_count)
            columns = _build_count_columns(cell, len(cosines.names))
            count_rows.append({**key, "is_reference": observation_count == reference_n, **columns})
            if cell:
                ranks = build_one_based_range(len(cell.thresholds))
                threshold_rows.append({**key, "rank": ranks, "threshold": cell.thresholds})

    reference = results["unreduced"][reference_n]
    retained_counts = [result.retained_count for result in results["unreduced"].values()]
    retention = collect_retention_counts(cosines, reference.retained_count)
    retention_rows = [
        {"matrix": cosines.kind, "rule": rule, "retained": np.nan if count is None else count}
        for rule, count in asdict(retention).items()
    ]
    other_counts = {"kaiser_k": retention.kaiser} | ({"map_k": retention.map} if retention.map else {})
    eigenvalues = {
        "matrix": cosines.kind,
        "reduction": reshape_to_column(REDUCTIONS),
        "rank": build_one_based_range(len(cosines.names)),
        "eigenvalue": spectra,
    }
    return AssetResult(
        value=reference,
        tables={
            "eigenvalues": eigenvalues,
            "parallel_analysis": count_rows,
            "parallel_thresholds": threshold_rows,
            "retention": retention_rows,
        },
        preview=[
            {name: row[name] for name in ("n_obs", "is_reference", "retained", "margin", "decided", "draws")}
            | other_counts
            for row in count_rows[: len(grid)]
        ],
        metrics={
            "retained_k": reference.retained_count,
            **other_counts,
            "reference_n": reference_n,
            "least_k": min(retained_counts),
            "most_k": max(retained_counts),
            "margin": reference.margin,
            "decided": reference.is_decided,
            "draws": reference.draw_count,
        },
    )


def _build_count_columns(result: ParallelAnalysisResult | None, adapter_count: int) -> Columns:
    if result is None:
        reason = f"N does not exceed the {adapter_count} adapters, so the null has no squared multiple correlations"
        return {"retained": None, "margin": None, "decided": None, "draws": None, "absent": reason}
    return {
        "retained": result.retained_count,
        "margin": result.margin,
        "decided": result.is_decided,
        "draws": result.draw_count,
        "absent": None,
    }


def define_solution_assets(matrix_kind: str) -> list[dg.AssetsDefinition]:
    """Return the assets `fa_<matrix_kind>_hypothesis` and `fa_<matrix_kind>_retained`."""
    hypothesis_name = f"fa_{matrix_kind}_hypothesis"
    retained_name = f"fa_{matrix_kind}_retained"
    cosines_input = dg.AssetIn(COSINE_ASSETS[matrix_kind])
    description = f"Factors of the {matrix_kind} cosines: unrotated, varimax, oblimin and any extra rotations."

    @dg.asset(
        name=hypothesis_name,
        description=f"{description} k is the setting `factors`, or else the number of labelled factors (one fewer "
        "for centred one-pole groups that cover the zoo), or 5.",
        ins={"cosines": cosines_input},
        group_name=GROUP_NAME,
        code_version="3",
        io_manager_key=IO_MANAGER_KEY,
        metadata=build_figure_link(hypothesis_name),
        check_specs=build_check_specs(hypothesis_name, SOLUTION_CHECKS),
    )
    def hypothesis_solution(
        context: dg.AssetExecutionContext,
        build: dg.ResourceParam[BuildRun],
        analysis: AnalysisResource,
        cosines: Artifact,
        labels: Artifact,
    ) -> Materialization:
        yield from materialize_asset(
            context,
            build,
            build_hypothesis_result,
            cosines=cosines,
            labels=OptionalInput(labels),
            factors=analysis.factors or None,
            extraction=analysis.extraction,
            extra_rotations=sorted(set(analysis.extra_rotations)),
            kaiser=analysis.kaiser,
            seed=analysis.seed,
        )

    @dg.asset(
        name=retained_name,
        description=f"{description} k is the number that the centred parallel analysis retains at the assumed N.",
        ins={"cosines": cosines_input, "hypothesis": dg.AssetIn(hypothesis_name)},
        group_name=GROUP_NAME,
        code_version="3",
        io_manager_key=IO_MANAGER_KEY,
        metadata=build_figure_link(retained_name),
        check_specs=build_check_specs(retained_name, SOLUTION_CHECKS),
    )
    def retained_solution(
        context: dg.AssetExecutionContext,
        build: dg.ResourceParam[BuildRun],
        analysis: AnalysisResource,
        cosines: Artifact,
        labels: Artifact,
        parallel_centred: Artifact,
        hypothesis: Artifact,
    ) -> Materialization:
        yield from materialize_asset(
            context,
            build,
            build_retained_result,
            cosines=cosines,
            labels=OptionalInput(labels),
            parallel_centred=parallel_centred,
            hypothesis=OptionalInput(hypothesis),
            extraction=analysis.extraction,
            extra_rotations=sorted(set(analysis.extra_rotations)),
            kaiser=analysis.kaiser,
            seed=analysis.seed,
        )

    return [hypothesis_solution, retained_solution]


def build_hypothesis_result(
    cosines: CosineMatrix,
    labels: MatchedLabels | None,
    factors: int | None,
    kaiser: bool,
    seed: int,
    extraction: Extraction = "paf",
    extra_rotations: Sequence[str] = (),
) -> AssetResult[FactorSolution]:
    """Fit the number of factors that the user expects."""
    targets = labels.build_targets(cosines.names) if labels else None
    factor_count = factors or get_default_factor_count(cosines, targets)
    solution = fit_factor_model(
        cosines,
        factor_count,
        targets=targets,
        kaiser=kaiser,
        seed=seed,
        extraction=extraction,
        extra_rotations=extra_rotations,
    )
    return summarize_solution(solution, "hypothesis", uses_ridge=cosines.is_singular)


def build_retained_result(
    cosines: CosineMatrix,
    labels: MatchedLabels | None,
    parallel_centred: ParallelAnalysisResult,
    hypothesis: FactorSolution | None,
    kaiser: bool,
    seed: int,
    extraction: Extraction = "paf",
    extra_rotations: Sequence[str] = (),
) -> AssetResult[FactorSolution]:
    """Fit the number of factors that parallel analysis retains."""
    factor_count = parallel_centred.retained_count
    if hypothesis and hypothesis.factor_count == factor_count:
        # The solutions are identical, and the catalogue holds their rows once.
        return replace(summarize_solution(hypothesis, "retained", uses_ridge=cosines.is_singular), tables={})
    targets = labels.build_targets(cosines.names) if labels else None
    solution = fit_factor_model(
        cosines,
        factor_count,
        targets=targets,
        kaiser=kaiser,
        seed=seed,
        extraction=extraction,
        extra_rotations=extra_rotations,
    )
    return summarize_solution(solution, "retained", uses_ridge=cosines.is_singular)


def drop_duplicate_solutions(solutions: list[FactorSolution]) -> list[FactorSolution]:
    """Keep one of a retained and a hypothesis solution that have the same matrix and k."""
    return list({solution.name: solution for solution in solutions}.values())


SOLUTION_ASSETS = [*define_solution_assets("centred"), *define_solution_assets("uncentred")]
# The `ins` of an asset that takes all four as `**solutions`.
SOLUTION_INPUTS = build_inputs(SOLUTION_ASSETS)
ASSETS = [
    cosines,
    centred_cosines,
    define_parallel_asset("centred"),
    define_parallel_asset("uncentred"),
    *SOLUTION_ASSETS,
]
