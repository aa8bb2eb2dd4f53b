"""The group `diagnostics`: intervals, the effective N, permutation tests and influence."""

from collections import defaultdict
from functools import partial
from itertools import permutations

import dagster as dg
import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.progress import track_progress
from assets_pkg.analysis.bootstrap import (
    Interval,
    compute_solution_intervals,
    compute_variance_share_interval,
    draw_bootstrap,
)
from assets_pkg.analysis.congruence import Targets, compute_congruence
from assets_pkg.analysis.cosines import CosineMatrix
from assets_pkg.analysis.effective_n import estimate_effective_n
from assets_pkg.analysis.factor_initialization import measure_factor_initialization
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.influence import compute_influence, select_influence_candidates
from assets_pkg.analysis.metadata import AdapterMetadata
from assets_pkg.analysis.parallel_analysis import run_parallel_analysis
from assets_pkg.analysis.pca import PcaResult
from assets_pkg.analysis.polarity import run_polarity_tests
from assets_pkg.analysis.significance import PERMUTATION_COUNT, run_alignment_test, run_congruence_test, run_span_test
from assets_pkg.analysis.solution import FactorSolution, run_target_tests
from assets_pkg.assets.execution.build_run import BuildRun
from assets_pkg.assets.execution.materialization import InputList, Materialization, OptionalInput, materialize_asset
from assets_pkg.assets.execution.options import AnalysisResource
from assets_pkg.assets.execution.result import AssetResult, build_one_based_range, reshape_to_column, sort_descending
from assets_pkg.assets.factor_analysis import SOLUTION_INPUTS, drop_duplicate_solutions
from assets_pkg.assets.value_types import AdapterSet
from assets_pkg.compute.cache import Cache
from assets_pkg.compute.module_grams import ModuleGrams
from assets_pkg.compute.null_cache import draw_cached_spectra
from assets_pkg.errors import NotApplicableError
from assets_pkg.io.labels import MatchedLabels
from catalog.artifacts import Artifact
from catalog.tables import Columns
from resources.artifact_io_manager import IO_MANAGER_KEY

GROUP_NAME = "diagnostics"
MIN_ADAPTERS_FOR_EFFECTIVE_N = 4


@dg.asset(ins=SOLUTION_INPUTS, group_name=GROUP_NAME, code_version="3", io_manager_key=IO_MANAGER_KEY)
def intervals(
    context: dg.AssetExecutionContext,
    build: dg.ResourceParam[BuildRun],
    analysis: AnalysisResource,
    module_grams: Artifact,
    pca: Artifact,
    **solutions: Artifact,
) -> Materialization:
    """95% intervals from resampling layers or modules: agreement across the network, not across retraining."""
    yield from materialize_asset(
        context,
        build,
        build_intervals_result,
        module_grams=module_grams,
        pca=pca,
        solutions=InputList(solutions),
        resamples=analysis.resamples,
        seed=analysis.seed,
    )


def build_intervals_result(
    module_grams: ModuleGrams,
    pca: PcaResult,
    solutions: list[FactorSolution],
    resamples: int,
    seed: int,
) -> AssetResult[None]:
    """Bootstrap the variance shares and each solution."""
    unit_grams, is_by_layer = module_grams.get_units(prefer_layers=True)
    bootstrap = draw_bootstrap(unit_grams, resamples, seed)
    solutions = drop_duplicate_solutions(solutions)
    tables: dict[str, list[Columns]] = defaultdict(list)
    stabilities: list[float] = []

    def add_interval(table: str, interval: Interval, **key_columns: object) -> None:
        tables[table].append({**key_columns, "low": interval.low, "high": interval.high})

    with track_progress("Bootstrap", 1 + len(solutions)) as advance_progress:
        shares = compute_variance_share_interval(bootstrap, pca)
        add_interval("variance_share_intervals", shares, component=build_one_based_range(len(shares.low)))
        advance_progress(1)
        for solution in solutions:
            result = compute_solution_intervals(bootstrap, solution)
            name = solution.name
            factors = build_one_based_range(solution.factor_count)
            adapters = reshape_to_column(solution.names)
            add_interval("loading_intervals", result.loadings, solution=name, adapter=adapters, factor=factors)
            add_interval(
                "phi_intervals", result.phi, solution=name, factor_a=reshape_to_column(factors), factor_b=factors
            )
            if result.congruence and solution.targets:
                key_columns = {"factor": reshape_to_column(factors), "target": solution.targets.names_with_eval}
                add_interval("congruence_intervals", result.congruence, solution=name, **key_columns)
            row = {"solution": name, "factor": factors, "stability": result.stability, "worst": result.worst_stability}
            tables["factor_stability"].append(row)
            stabilities.extend(result.stability)
            advance_progress(1)
    return AssetResult(
        tables=tables,
        preview=tables["factor_stability"],
        metrics={
            "units": len(unit_grams),
            "by_layer": is_by_layer,
            "least_stability": min(stabilities, default=np.nan),
        },
    )


@dg.asset(group_name=GROUP_NAME, code_version="3", io_manager_key=IO_MANAGER_KEY)
def effective_n(
    context: dg.AssetExecutionContext,
    build: dg.ResourceParam[BuildRun],
    analysis: AnalysisResource,
    module_grams: Artifact,
    centred_cosines: Artifact,
) -> Materialization:
    """N as estimated from random halves of the modules, and the k that it retains. Shared noise is not counted."""
    yield from materialize_asset(
        context,
        build,
        partial(build_effective_n_result, build.executor.cache),
        module_grams=module_grams,
        centred_cosines=centred_cosines,
        draws=analysis.draws,
        seed=analysis.seed,
    )


def build_effective_n_result(
    cache: Cache, module_grams: ModuleGrams, centred_cosines: CosineMatrix, draws: int, seed: int
) -> AssetResult[None]:
    """Estimate N, and run parallel analysis at it."""
    if len(centred_cosines.names) < MIN_ADAPTERS_FOR_EFFECTIVE_N:
        raise NotApplicableError("there are too few pairs of adapters to estimate a variance")
    unit_grams, _ = module_grams.get_units(prefer_layers=False)
    estimate = estimate_effective_n(unit_grams, seed)
    observation_count = int(np.clip(float(f"{estimate:.2g}"), 10, 10**9))  # rounded, so that builds share the draws
    [result] = run_parallel_analysis(
        centred_cosines,
        centred_cosines.eigenvalues[None],
        observation_count,
        draw_count=draws,
        seed=seed,
        draw_null=partial(draw_cached_spectra, cache),
    )
    table = {"effective_n": estimate, "n_obs": observation_count, "retained": result.retained_count}
    return AssetResult(
        tables={"effective_n": table},
        preview=table,
        metrics={"effective_n": estimate, "k_at_effective_n": result.retained_count},
    )


@dg.asset(ins=SOLUTION_INPUTS, group_name=GROUP_NAME, code_version="3", io_manager_key=IO_MANAGER_KEY)
def significance(
    context: dg.AssetExecutionContext,
    build: dg.ResourceParam[BuildRun],
    analysis: AnalysisResource,
    labels: Artifact,
    adapter_metadata: Artifact,
    cosines: Artifact,
    centred_cosines: Artifact,
    **solutions: Artifact,
) -> Materialization:
    """Permutation tests of congruence, alignment, polarity and target rotation. Replicates are permuted together."""
    yield from materialize_asset(
        context,
        build,
        build_significance_result,
        labels=labels,
        adapter_metadata=adapter_metadata,
        cosines=cosines,
        centred_cosines=OptionalInput(centred_cosines),
        solutions=InputList(solutions),
        seed=analysis.seed,
    )


def build_significance_result(
    labels: MatchedLabels,
    adapter_metadata: AdapterMetadata,
    cosines: CosineMatrix,
    centred_cosines: CosineMatrix | None,
    solutions: list[FactorSolution],
    seed: int,
) -> AssetResult[None]:
    """Permute the labels against each solution and each cosine matrix."""
    targets = labels.build_targets(cosines.names)
    if not targets:
        raise NotApplicableError("no adapter is labelled with a factor; --label-column selects the column")
    targets = targets.adapt_to_metric(cosines.metric)
    units = adapter_metadata.select_by_name(cosines.names).unit_indices
    congruence_rows: list[Columns] = []
    span_rows: list[Columns] = []
    target_rows: list[Columns] = []
    for solution in drop_duplicate_solutions(solutions):
        span_rows += _build_span_rows(solution, targets, units, seed)
        target_rows += [{"solution": solution.name, **vars(test)} for test in run_target_tests(solution, units, seed)]
        test = run_congruence_test(solution.oblimin.pattern, targets.keys_with_eval, units, seed)
        congruence_rows.append(
            {
                "solution": solution.name,
                "target": targets.names_with_eval,
                "congruence": test.statistics,
                "p_value": test.p_values,
            }
        )
    alignments = {
        matrix.kind: run_alignment_test(matrix.matrix, targets.keys, units, seed)
        for matrix in filter(None, (cosines, centred_cosines))
    }
    alignment_rows = [{"matrix": kind, **vars(alignment)} for kind, alignment in alignments.items() if alignment]
    polarity_tests = run_polarity_tests(cosines.matrix, targets.keys, units, alignments[cosines.kind], seed)
    metrics = {name: row[name] for row in alignment_rows[:1] for name in ("within_factors", "between_factors")}
    return AssetResult(
        tables={
            "congruence_tests": congruence_rows,
            "alignment_tests": alignment_rows,
            "span_congruence": span_rows,
            "target_rotation_tests": target_rows,
            "polarity_tests": [test._asdict() for test in polarity_tests],
        },
        preview=congruence_rows,
        metrics={
            **metrics,
            "polarity_tests": len(polarity_tests),
            "permutations": PERMUTATION_COUNT,
            "independent_units": len(np.unique(units)),
        },
    )


def _build_span_rows(solution: FactorSolution, targets: Targets, units: Array, seed: int) -> list[Columns]:
    """Test the one-pole targets. One that covers every adapter is zero after centring, and has no row."""
    is_tested = targets.one_pole_mask & ~targets.keys.all(axis=0)
    if not is_tested.any():
        return []
    test = run_span_test(solution.oblimin.pattern, targets.keys[:, is_tested], units, seed)
    row = {
        "solution": solution.name,
        "target": np.array(targets.factors)[is_tested],
        "span_congruence": test.statistics,
        "chance_congruence": test.null_means,
        "p_value": test.p_values,
    }
    return [row]


@dg.asset(ins=SOLUTION_INPUTS, group_name=GROUP_NAME, code_version="3", io_manager_key=IO_MANAGER_KEY)
def influence(
    context: dg.AssetExecutionContext,
    build: dg.ResourceParam[BuildRun],
    adapters: Artifact,
    similarity: Artifact,
    **solutions: Artifact,
) -> Materialization:
    """How far each oblimin factor moves without one adapter or in another solution, and if it tracks initialization."""
    yield from materialize_asset(
        context, build, build_influence_result, adapters=adapters, similarity=similarity, solutions=InputList(solutions)
    )


def build_influence_result(
    adapters: AdapterSet, similarity: Gram, solutions: list[FactorSolution]
) -> AssetResult[None]:
    """Refit each solution without each of the adapters that could matter to it."""
    if not solutions:
        raise NotApplicableError("there is no factor solution")
    gram = similarity.drop_zero_adapters()
    solutions = drop_duplicate_solutions(solutions)
    rows: list[Columns] = []
    with track_progress("Influence", len(solutions)) as advance_progress:
        for solution in solutions:
            candidate_indices = select_influence_candidates(solution)
            influences = compute_influence(solution, gram.matrix, candidate_indices)
            rows.append(
                {
                    "solution": solution.name,
                    "adapter": reshape_to_column(gram.names)[candidate_indices],
                    "factor": build_one_based_range(solution.factor_count),
                    "influence": influences,
                }
            )
            advance_progress(1)
    return AssetResult(
        tables={
            "influence": rows,
            "factor_initialization": _build_initialization_rows(adapters, solutions),
            "solution_congruence": _build_solution_congruence_rows(solutions),
        },
        preview=sort_descending(rows, "influence"),
        metrics={"largest_influence": max(row["influence"].max() for row in rows)},
    )


def _build_solution_congruence_rows(solutions: list[FactorSolution]) -> list[Columns]:
    return [
        {
            "solution_a": first.name,
            "factor_a": reshape_to_column(build_one_based_range(first.factor_count)),
            "solution_b": second.name,
            "factor_b": build_one_based_range(second.factor_count),
            "congruence": compute_congruence(first.oblimin.pattern, second.oblimin.pattern),
        }
        for first, second in permutations(solutions, 2)
    ]


def _build_initialization_rows(adapters: AdapterSet, solutions: list[FactorSolution]) -> list[Columns]:
    if not adapters.initialization_groups:
        return []
    group_by_name = dict(zip(adapters.names, adapters.initialization_groups, strict=True))
    rows: list[Columns] = []
    for solution in solutions:
        groups = np.array([group_by_name[name] for name in solution.names])
        if effect := measure_factor_initialization(solution.oblimin.pattern, groups):
            factors = build_one_based_range(solution.factor_count)
            rows.append({"solution": solution.name, "factor": factors, **vars(effect)})
    return rows


ASSETS = [intervals, effective_n, significance, influence]
