"""Compare a zoo with a control or a replicate in another home."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from assets_pkg._utils.arrays import Array, divide_by_norms, double_centre, normalize_to_cosines
from assets_pkg._utils.formatting import format_count
from assets_pkg.analysis.mantel import MAX_TESTED_ADAPTERS, MantelResult, run_mantel_test
from assets_pkg.compute.inner_product_cache import compute_cached_gram, compute_cross_products
from assets_pkg.compute.zoo import Zoo
from assets_pkg.errors import InputError
from assets_pkg.home import Home
from assets_pkg.io.comparability import validate_comparability
from assets_pkg.metrics import Metric
from assets_pkg.operations.build_adapters import (
    BuildContext,
    has_whole_frobenius_norms,
    load_build_adapters,
    open_current_build,
    open_other_build,
    read_norms,
    select_analysed_zoo,
)
from assets_pkg.operations.initialization_caveats import compute_nearest_cosine, format_zoo_caveat
from assets_pkg.operations.input_roots import load_build_roots
from assets_pkg.operations.matching import SolutionPair, match_solutions
from assets_pkg.operations.zoo_alignment import align_zoos, drop_unselected_modules
from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.page import render_report
from assets_pkg.report.topics.metadata import read_metadata
from catalog.comparisons import COMPARISON_TABLES
from catalog.files import write_atomic
from catalog.publishing import Catalog
from catalog.reading import BuildReader, LabelledMatrix
from catalog.recording import insert_rows
from catalog.rows.pca import PcaComponentRow
from catalog.tables import Columns, Table
from resources import EngineError

LISTED_COMPONENT_COUNT = 3


@dataclass(frozen=True)
class ComparisonResult:
    """The comparison of two zoos. The views `comparisons` and `comparison_*` hold the details.

    Attributes:
        other_build_id: The compared build of the other home.
        shared_name_count: The number of names that a non-zero adapter has in both zoos.
        cosine_correlation: The Pearson r between the two zoos' uncentred cosines over those names; NaN if undefined.
        shares_initialization: Whether this zoo has every initialization of lora_A that the other has; None if unknown.
        findings: The results as sentences.
        caveats: The sentences that must accompany the results of either build.
        report_path: The rewritten report.
        cosine_p_value: The p-value of `cosine_correlation` in a Mantel test that permutes whole replicate units.
        centred_cosine_correlation: The same r after the mean of each zoo's shared adapters is subtracted.
        centred_cosine_p_value: Its p-value.
        unit_count: The number of independent replicate units among the shared names.
        metric: The metric of the correlated cosines, or None if those of the zoos differ in metric or modules.
    """

    other_build_id: int
    shared_name_count: int
    cosine_correlation: float
    shares_initialization: bool | None
    findings: list[str]
    caveats: list[str]
    report_path: Path
    cosine_p_value: float
    centred_cosine_correlation: float
    centred_cosine_p_value: float
    unit_count: int
    metric: Metric | None

    def format_lines(self) -> list[str]:
        """Return the caveats, the findings and the path of the report."""
        return [*self.caveats, *self.findings, f"Report, with both screes: {self.report_path}"]


@dataclass(frozen=True)
class _WeightComparison:
    """The part of a comparison that needs the weights of both zoos.

    Attributes:
        other_gram: The other zoo's Gram in this zoo's metric and modules, or None without the weights.
    """

    findings: list[str]
    tables: dict[str, Table]
    shares_initialization: bool | None
    other_gram: LabelledMatrix | None = None


@dataclass(frozen=True)
class _CosineComparison:
    """The correlations of two zoos' cosines over their shared names."""

    shared_name_count: int
    unit_count: int
    uncentred: MantelResult
    centred: MantelResult

    def format_finding(self) -> str:
        """Return the number of shared names, and each correlation that is defined."""
        finding = f"The zoos share {format_count(self.shared_name_count, 'name')}."
        clauses = [
            f"r = {result.correlation:.3f} {kind}"
            + ("" if np.isnan(result.p_value) else f" (p = {result.p_value:.2g})")
            for kind, result in (("uncentred", self.uncentred), ("centred", self.centred))
            if not np.isnan(result.correlation)
        ]
        if not clauses:
            return finding
        finding += f" Their cosines correlate at {' and '.join(clauses)}"
        if self.unit_count < 2:
            return f"{finding}. They are replicates of one unit, so there is no Mantel test."
        is_sampled = self.shared_name_count > MAX_TESTED_ADAPTERS
        sample_text = "a random sample of the " if is_sampled else ""
        return f"{finding}, in a Mantel test of {sample_text}{format_count(self.unit_count, 'independent unit')}."


def compare_homes(home: Home, other_home: Home, *, engine: str | None = None) -> ComparisonResult:
    """Compare the current builds of two homes, record the result in the catalogue of `home`, and rewrite its report.

    The result replaces any earlier comparison of the same results with `other_home`. If the weights are unavailable or
    not comparable, the cross-Gram is omitted, and a finding gives the reason. The metric and the modules are those of
    `home` wherever the data allow.

    Args:
        home: The home of the zoo.
        other_home: The home of the control or replicate. It is only read, and its engine settings are ignored.
        engine: Overrides the engine in the `atlas.toml` of `home`.

    Raises:
        InputError: If `other_home` is `home` or is not a home, or either build lacks the asset `directions`.
    """
    if other_home == home or not other_home.settings_path.exists():
        raise InputError(
            f"{other_home.directory} is not another home. Create one with `lora-atlas build SOURCE --home DIR`, and "
            "pass that directory."
        )
    with open_current_build(home, engine) as context, open_other_build(other_home, context.executor) as other_context:
        result, tables = _compare_builds(context, other_context, home.report_path)
        directions_version = context.summary.assets["directions"].version
    _record_comparison(home, tables, version=directions_version, other=str(other_home.directory))
    return result


def _compare_builds(
    context: BuildContext, other_context: BuildContext, report_path: Path
) -> tuple[ComparisonResult, dict[str, Table]]:
    summary = context.summary
    other_summary = other_context.summary
    for build_context in (context, other_context):
        if "directions" not in build_context.summary.assets:
            raise InputError(
                f"Build {build_context.build_id} is partial: it lacks the asset `directions`. "
                "Run `lora-atlas build` in both homes first."
            )

    components = summary.build.read_rows(PcaComponentRow)
    other_components = other_summary.build.read_rows(PcaComponentRow)
    solution_pairs = match_solutions(summary, other_summary)
    has_same_roots = _has_same_roots(context, other_context)
    weight_comparison = _compare_weights(context, other_context, has_same_roots)
    gram, other_gram, metric = _select_grams(summary, other_summary, weight_comparison.other_gram, has_same_roots)
    cosine_comparison = _correlate_cosines(gram, other_gram, [summary, other_summary])

    findings = [
        *_list_analysis_differences(summary, other_summary, metric),
        *([] if has_same_roots else [_format_root_difference(metric)]),
        f"The leading components explain {_format_variance_shares(components)} in this zoo, and "
        f"{_format_variance_shares(other_components)} in the other.",
        cosine_comparison.format_finding(),
        *map(_format_solution_pair, solution_pairs),
        *weight_comparison.findings,
    ]
    other_caveats = [caveat.replace("This zoo", "The other zoo") for caveat in other_summary.caveats]
    caveats = list(dict.fromkeys([*summary.caveats, *other_caveats]))
    result = ComparisonResult(
        other_build_id=other_context.build_id,
        shared_name_count=cosine_comparison.shared_name_count,
        cosine_correlation=cosine_comparison.uncentred.correlation,
        cosine_p_value=cosine_comparison.uncentred.p_value,
        centred_cosine_correlation=cosine_comparison.centred.correlation,
        centred_cosine_p_value=cosine_comparison.centred.p_value,
        unit_count=cosine_comparison.unit_count,
        metric=metric,
        shares_initialization=weight_comparison.shares_initialization,
        findings=findings,
        caveats=caveats,
        report_path=report_path,
    )
    tables: dict[str, Table] = {
        "comparisons": {
            "other_build_id": result.other_build_id,
            "shared": result.shared_name_count,
            "cosine_r": result.cosine_correlation,
            "cosine_p": result.cosine_p_value,
            "centred_cosine_r": result.centred_cosine_correlation,
            "centred_cosine_p": result.centred_cosine_p_value,
            "shared_units": result.unit_count,
            "compared_metric": metric,
            "same_start": result.shares_initialization,
            "summary": " ".join([*caveats, *findings]),
        },
        "comparison_scree": [
            {"component": row.component, "variance_share": row.variance_share} for row in other_components
        ],
        "comparison_factors": _build_factor_rows(solution_pairs),
    }
    return result, tables | weight_comparison.tables


def _has_same_modules(summary: BuildSummary, other_summary: BuildSummary) -> bool:
    first, second = summary.module_filter, other_summary.module_filter
    return set(first.include) == set(second.include) and set(first.exclude) == set(second.exclude)


def _find_stored_gram(summary: BuildSummary, metric: Metric) -> LabelledMatrix | None:
    """Return the build's Gram under `metric`, if it has one. A build of a Gram file has only the file's metric."""
    if metric == summary.metric:
        return summary.gram
    has_weights = any(adapter.content_hash for adapter in summary.adapters)
    return summary.frobenius_gram if metric == "frobenius" and has_weights else None


def _select_grams(
    summary: BuildSummary, other_summary: BuildSummary, other_gram: LabelledMatrix | None, has_same_roots: bool
) -> tuple[LabelledMatrix, LabelledMatrix, Metric | None]:
    """Return two Grams of one metric and the same modules, and that metric; or else the analysed ones, and None."""
    if other_gram is not None:
        return summary.gram, other_gram, summary.metric
    if has_same_roots and _has_same_modules(summary, other_summary):
        for metric in (summary.metric, other_summary.metric):
            gram = _find_stored_gram(summary, metric)
            other_gram = _find_stored_gram(other_summary, metric)
            if gram is not None and other_gram is not None:
                return gram, other_gram, metric
    return summary.gram, other_summary.gram, None


def _list_analysis_differences(summary: BuildSummary, other_summary: BuildSummary, metric: Metric | None) -> list[str]:
    if summary.metric == other_summary.metric and _has_same_modules(summary, other_summary):
        return []
    if metric is None:
        consequence = "Without comparable weights, their cosines, components and factors are each in their own terms."
    else:
        consequence = (
            f"The cosines of both are compared under `{metric}` on {_format_modules(summary)}, but their components "
            "and factors are each in their own terms."
        )
    return [
        f"This zoo was analysed under `{summary.metric}` on {_format_modules(summary)}, and the other under "
        f"`{other_summary.metric}` on {_format_modules(other_summary)}. {consequence} Build both homes with the same "
        "--metric and --modules to match them."
    ]


def _format_root_difference(metric: Metric | None) -> str:
    consequence = "The cosines of both use this zoo's" if metric else "The cosines of each use its own"
    return (
        f"The two builds measured different inputs for the `activation` metric. {consequence}. Build both homes with "
        "the same `activation_text`, `activation_rank` and modules to match them."
    )


def _format_modules(summary: BuildSummary) -> str:
    include, exclude = summary.module_filter.include, summary.module_filter.exclude
    description = f"the modules {', '.join(include)}" if include else "all modules"
    return f"{description} except {', '.join(exclude)}" if exclude else description


def _correlate_cosines(
    gram: LabelledMatrix, other_gram: LabelledMatrix, summaries: list[BuildSummary]
) -> _CosineComparison:
    shared_names = sorted(set(gram.row_labels) & set(other_gram.row_labels))
    if not shared_names:
        return _CosineComparison(0, 0, MantelResult(np.nan, np.nan), MantelResult(np.nan, np.nan))
    # Only one of the homes may know which adapters are replicates.
    units = min((_read_units(summary, shared_names) for summary in summaries), key=lambda units: len(set(units)))
    first = gram.select_submatrix(shared_names)
    second = other_gram.select_submatrix(shared_names)
    return _CosineComparison(
        shared_name_count=len(shared_names),
        unit_count=len(set(units)),
        uncentred=run_mantel_test(normalize_to_cosines(first), normalize_to_cosines(second), units),
        centred=run_mantel_test(
            normalize_to_cosines(double_centre(first)), normalize_to_cosines(double_centre(second)), units
        ),
    )


def _read_units(summary: BuildSummary, names: list[str]) -> Array:
    return read_metadata(summary).select_by_name(names).unit_indices


def _format_variance_shares(components: list[PcaComponentRow]) -> str:
    return ", ".join(f"{row.variance_share:.1%}" for row in components[:LISTED_COMPONENT_COUNT]) or "no variance"


def _format_solution_pair(pair: SolutionPair) -> str:
    matches = ", ".join(f"{i} with {j} at {abs(congruence):.3f}" for i, j, congruence in pair.factor_pairs)
    return f"{pair.first.title} matches the other zoo's {pair.second.title}: {matches}."


def _build_factor_rows(solution_pairs: list[SolutionPair]) -> list[Columns]:
    return [
        {
            "solution": solution_pair.first.row.solution,
            "other_solution": solution_pair.second.row.solution,
            "factor": factor_pair.first_number,
            "other_factor": factor_pair.second_number,
            "congruence": factor_pair.congruence,
        }
        for solution_pair in solution_pairs
        for factor_pair in solution_pair.factor_pairs
    ]


def _compare_weights(context: BuildContext, other_context: BuildContext, has_same_roots: bool) -> _WeightComparison:
    summary = context.summary
    try:
        adapters = load_build_adapters(context)
        other_adapters = load_build_adapters(other_context)
        zoo = select_analysed_zoo(adapters.zoo, summary).attach_input_roots(load_build_roots(context.home, summary))
        zoo, other_zoo = align_zoos(zoo, other_adapters.zoo, summary.metric)
        validate_comparability([*zoo.adapters, *other_zoo.adapters], context.same_base_models, remedy="")
    except (InputError, EngineError) as error:
        return _omit_cross_gram(error)

    # A glob or the `output` metric may give another result once modules are renamed or fused.
    is_unchanged = has_whole_frobenius_norms(summary) or other_zoo.content_hashes == other_adapters.zoo.content_hashes
    zoo = drop_unselected_modules(zoo)
    other_zoo = drop_unselected_modules(other_zoo)
    other_gram = None
    if is_unchanged and has_same_roots and _has_same_modules(summary, other_context.summary):
        other_gram = _find_stored_gram(other_context.summary, summary.metric)
    if other_gram is None:
        try:
            other_gram = _compute_nonzero_gram(context, other_zoo)
        except InputError as error:  # the other zoo has a module without an input root
            return _omit_cross_gram(error)

    products = compute_cross_products(context.executor, zoo, other_zoo, metric=summary.metric)
    if has_whole_frobenius_norms(summary):
        cosines = divide_by_norms(products, zoo.norms, other_zoo.norms)
    else:
        cosines = divide_by_norms(
            products, read_norms(summary.gram, zoo.names), read_norms(other_gram, other_zoo.names)
        )
    gram_table = {
        "adapter_a": np.array(zoo.names)[:, None],
        "adapter_b": other_zoo.names,
        "inner_product": products,
        "cosine": cosines,
    }
    twin_table = _build_twin_table(zoo.names, other_zoo.names, cosines)
    initialization_matches = adapters.match_initializations(other_adapters.index.initialization_samples)
    shares_initialization = all(initialization_matches) if initialization_matches else None

    findings = []
    depends_on_initialization = shares_initialization is False and summary.metric == "frobenius"
    if twin_count := len(twin_table["adapter"]):
        findings.append(
            f"The twin is the nearest match for {twin_table['twin_is_nearest'].sum()} of {twin_count} adapters, at a "
            f"median cosine of {np.median(twin_table['cosine']):.3f}."
        )
        if not depends_on_initialization:
            findings[-1] += " Factors can explain no more of an adapter than retraining reproduces."
    if depends_on_initialization:
        findings.append(format_zoo_caveat(cosines, compute_nearest_cosine(summary.gram.values)))
    tables: dict[str, Table] = {"comparison_gram": gram_table, "comparison_twins": twin_table}
    return _WeightComparison(findings, tables, shares_initialization, other_gram)


def _omit_cross_gram(error: Exception) -> _WeightComparison:
    single_line_reason = " ".join(str(error).split())
    return _WeightComparison([f"There is no cross-Gram. {single_line_reason}"], {}, None)


def _has_same_roots(context: BuildContext, other_context: BuildContext) -> bool:
    """Return False if both builds use the `activation` metric, and their input roots are not known to be equal."""
    if {context.summary.metric, other_context.summary.metric} != {"activation"}:
        return True
    try:
        roots, other_roots = (load_build_roots(item.home, item.summary) for item in (context, other_context))
    except InputError:
        return False
    return bool(roots and other_roots and roots.digest == other_roots.digest)


def _compute_nonzero_gram(context: BuildContext, zoo: Zoo) -> LabelledMatrix:
    """Return the Gram of the non-zero adapters of `zoo`, under the metric of `context`."""
    gram = compute_cached_gram(context.executor, zoo, metric=context.summary.metric)[0].symmetrize()
    indices = np.flatnonzero(gram.norms)
    names = [gram.names[index] for index in indices]
    return LabelledMatrix(names, names, gram.matrix[np.ix_(indices, indices)])


def _build_twin_table(names: tuple[str, ...], other_names: tuple[str, ...], cosines: Array) -> dict[str, Array]:
    """Return a row for each adapter that has a twin, which is the adapter of the same name in the other zoo."""
    other_index_by_name = {name: index for index, name in enumerate(other_names)}
    row_indices = [index for index, name in enumerate(names) if name in other_index_by_name]
    twin_indices = [other_index_by_name[names[index]] for index in row_indices]
    twin_cosines = cosines[row_indices, twin_indices]
    return {
        "adapter": np.array(names)[row_indices],
        "cosine": twin_cosines,
        "nearest": np.array(other_names)[cosines[row_indices].argmax(axis=1)],
        "twin_is_nearest": (twin_cosines >= cosines[row_indices].max(axis=1)) & cosines[row_indices].any(axis=1),
    }


def _record_comparison(home: Home, tables: dict[str, Table], *, version: str, other: str) -> None:
    with Catalog(home.directory).open_draft() as connection:
        for table_name in COMPARISON_TABLES:
            connection.execute(f"DELETE FROM results.{table_name} WHERE version = ? AND other = ?", [version, other])
            insert_rows(connection, table_name, tables.get(table_name, []), version=version, other=other)
        html = render_report(BuildSummary(BuildReader.open(connection), home.figure_cache_directory))
    write_atomic(home.report_path, html.encode())
