"""The group `gram`: the assets that are computed from the weights."""

from collections.abc import Sequence
from functools import partial

import dagster as dg
import numpy as np

from assets_pkg._utils.arrays import compute_centring_offsets
from assets_pkg._utils.checks import CheckResult
from assets_pkg.analysis.gram import Gram, check_gram
from assets_pkg.assets.execution.build_run import BuildRun
from assets_pkg.assets.execution.materialization import (
    Materialization,
    OptionalInput,
    build_check_specs,
    materialize_asset,
)
from assets_pkg.assets.execution.options import AnalysisResource
from assets_pkg.assets.execution.result import AssetResult
from assets_pkg.assets.input_roots import input_roots as input_roots_asset
from assets_pkg.assets.inputs import load_analysed_zoo, load_zoo
from assets_pkg.assets.value_types import AdapterSet
from assets_pkg.compute.inner_product_cache import compute_cached_gram
from assets_pkg.compute.input_roots import InputRoots
from assets_pkg.compute.module_grams import ModuleGrams, compute_module_grams
from assets_pkg.compute.similarity import compute_similarity
from assets_pkg.compute.sketches import Sketches, compute_sketch_gram
from assets_pkg.compute.zoo import Zoo
from assets_pkg.errors import InputError, NonFiniteError, ValidationError
from assets_pkg.io.gram_file import format_gram_error, validate_gram_file_options
from assets_pkg.io.module_filter import ModuleFilter
from assets_pkg.metrics import MetricSetting, is_linear_metric
from assets_pkg.report.build_summary import OUTPUT_METRIC_CAVEAT, format_bounded_gram_caveat
from catalog.artifacts import Artifact
from catalog.tables import Columns
from resources.artifact_io_manager import IO_MANAGER_KEY

GROUP_NAME = "gram"

GRAM_CHECKS = {
    "finite": "No entry is NaN or infinite.",
    "symmetric": "G[i, j] equals G[j, i] within rounding error, before the two are averaged.",
    "positive_semidefinite": "No eigenvalue of the cosines is more negative than rounding error explains.",
}


@dg.asset(
    group_name=GROUP_NAME,
    code_version="3",
    io_manager_key=IO_MANAGER_KEY,
    check_specs=build_check_specs("gram", GRAM_CHECKS, blocking=True),
)
def gram(
    context: dg.AssetExecutionContext, build: dg.ResourceParam[BuildRun], analysis: AnalysisResource, adapters: Artifact
) -> Materialization:
    """One row per pair of adapters: the Frobenius inner product of their weight updates."""
    yield from materialize_asset(
        context,
        build,
        partial(build_gram_result, build),
        adapters=adapters,
        tolerance=analysis.tolerance,
        modules=analysis.modules,
        exclude_modules=analysis.exclude_modules,
    )


def build_gram_result(
    build: BuildRun,
    adapters: AdapterSet,
    tolerance: float,
    modules: Sequence[str] = (),
    exclude_modules: Sequence[str] = (),
) -> AssetResult[Gram]:
    """Compute the inner products that the cache lacks, or take the Gram file's, and validate the matrix."""
    raw_gram = adapters.file_gram
    computed_pair_count = 0
    module_filter = ModuleFilter(modules, exclude_modules)
    selection_metrics = {}
    if raw_gram is not None:
        validate_gram_file_options(build.settings.source_text, raw_gram, "auto", module_filter)
    else:
        zoo = load_zoo(build, adapters).filter_modules(module_filter)
        if module_filter.is_active:
            selection_metrics["selected_modules"] = len(zoo.modules)
        try:
            raw_gram, computed_pair_count = compute_cached_gram(build.executor, zoo, tolerance=tolerance)
            computed_pair_count += zoo.pair_count_while_hashing
        except NonFiniteError as error:
            raise ValidationError(str(error), "finite") from None
    work_counts = {"pairs_computed": computed_pair_count}
    checks = [
        check if check.passed else CheckResult(check.name, False, format_gram_error(build.settings.source_text, check))
        for check in check_gram(raw_gram)
    ]
    if not all(check.passed for check in checks):
        return AssetResult(checks=checks, work_counts=work_counts)
    gram = raw_gram.symmetrize()
    return AssetResult(
        value=gram,
        # With a tolerance, the result depends on which inner products the cache already has exactly.
        fingerprint=gram.error_bound or None,
        tables=_build_gram_tables(gram),
        preview={"adapter_a": gram.names[0], "adapter_b": gram.names, "inner_product": gram.matrix[0]},
        metrics={"error_bound": gram.error_bound, "precision": gram.precision, **selection_metrics},
        work_counts=work_counts,
        checks=checks,
        notes=[format_bounded_gram_caveat(gram.error_bound)] if gram.error_bound else [],
    )


def _build_gram_tables(gram: Gram) -> dict[str, Columns]:
    """The view `gram` derives both triangles, the cosines and their centred forms from these two tables."""
    names = np.array(gram.names, object)
    rows, columns = np.triu_indices(len(names))
    is_nonzero = gram.norms > 0
    centring_offsets = np.full(len(names), np.nan)
    if is_nonzero.any():
        centring_offsets[is_nonzero] = compute_centring_offsets(gram.matrix, is_nonzero)[is_nonzero]
    return {
        "store.gram_pairs": {
            "adapter_a": names[rows],
            "adapter_b": names[columns],
            "inner_product": gram.matrix[rows, columns],
        },
        "store.gram_rows": {"adapter": names, "squared_norm": np.diag(gram.matrix), "centring": centring_offsets},
    }


@dg.asset(group_name=GROUP_NAME, code_version="1", io_manager_key=IO_MANAGER_KEY)
def similarity(
    context: dg.AssetExecutionContext,
    build: dg.ResourceParam[BuildRun],
    analysis: AnalysisResource,
    adapters: Artifact,
    gram: Artifact,
    input_roots: Artifact,
) -> Materialization:
    """The analysed Gram: `gram` itself, or that of a metric which depends far less on initialization."""
    yield from materialize_asset(
        context,
        build,
        partial(build_similarity_result, build),
        adapters=adapters,
        gram=gram,
        input_roots=OptionalInput(input_roots),
        metric=analysis.metric,
    )


def build_similarity_result(
    build: BuildRun, adapters: AdapterSet, gram: Gram, metric: MetricSetting, input_roots: InputRoots | None = None
) -> AssetResult[Gram]:
    """Measure the effect of initialization, and choose the metric. One initialization under "auto" needs no weights."""
    groups = np.array(adapters.initialization_groups)
    value = gram
    effect = None
    notes = []
    metrics = {"initializations": groups.max()} if groups.any() else {}
    computed_pair_count = 0
    if adapters.file_gram:
        validate_gram_file_options(build.settings.source_text, gram, metric, ModuleFilter())
    elif groups.max() > 1 or metric not in ("auto", gram.metric):
        zoo = load_zoo(build, adapters).filter_modules(ModuleFilter(gram.modules, gram.exclude_modules))
        if metric == "activation":
            if input_roots is None:
                raise InputError(
                    "`input_roots` was computed under another metric than activation. Materialize it first."
                )
            notes += input_roots.validate_modules(zoo.modules)
            metrics["unused_modules"] = len(input_roots.list_unused_modules(zoo.modules))
            zoo = zoo.attach_input_roots(input_roots)
        value, effect, computed_pair_count = compute_similarity(build.executor, zoo, gram, groups, metric)
    # The view `similarity` reads the rows of `gram` unless this result has its own.
    tables = {} if value is gram else _build_gram_tables(value)
    tables["store.similarities"] = {"metric": value.metric, "has_own_rows": value is not gram}
    if effect:
        tables["initialization_effect"] = {
            name: np.nan if statistic is None else statistic for name, statistic in vars(effect).items()
        }
    return AssetResult(
        value=value,
        tables=tables,
        preview={"metric": value.metric, **tables.get("initialization_effect", {})},
        metrics=metrics,
        work_counts={"metric_pairs_computed": computed_pair_count},
        notes=notes if is_linear_metric(value.metric) else [OUTPUT_METRIC_CAVEAT],
    )


@dg.asset(group_name=GROUP_NAME, code_version="3", io_manager_key=IO_MANAGER_KEY)
def module_grams(
    context: dg.AssetExecutionContext,
    build: dg.ResourceParam[BuildRun],
    adapters: Artifact,
    gram: Artifact,
    similarity: Artifact,
    input_roots: Artifact,
) -> Materialization:
    """`similarity` split by layer and by module, and each module's variance. It reuses the cached inner products."""
    yield from materialize_asset(
        context,
        build,
        partial(build_module_grams_result, build),
        adapters=adapters,
        similarity=similarity,
        input_roots=OptionalInput(input_roots),
        tolerance=gram.manifest.settings["tolerance"],
    )


def build_module_grams_result(
    build: BuildRun, adapters: AdapterSet, similarity: Gram, tolerance: float, input_roots: InputRoots | None = None
) -> AssetResult[ModuleGrams]:
    """Sum the per-module inner products of the adapters whose update is not zero."""
    zoo = load_analysed_zoo(build, adapters, similarity).attach_input_roots(input_roots)
    tolerance = select_module_tolerance(build, zoo, similarity, tolerance)
    value = compute_module_grams(build.executor, zoo, tolerance=tolerance, metric=similarity.metric)
    return AssetResult(
        value=value,
        preview={"module": value.modules, "variance": value.variances},
        metrics={"modules": len(value.modules)},
    )


def select_module_tolerance(build: BuildRun, zoo: Zoo, gram: Gram, tolerance: float) -> float:
    """Return a tolerance whose products are within `gram.error_bound`, with which every result is labelled.

    `gram` is more accurate than `tolerance` if it reused exact products, and the cache may have lost those since.
    """
    if not gram.error_bound:
        return 0.0
    available_gram, _ = compute_cached_gram(build.executor, zoo, tolerance=tolerance)
    return tolerance if available_gram.error_bound <= gram.error_bound else gram.error_bound


@dg.asset(group_name=GROUP_NAME, code_version="3", io_manager_key=IO_MANAGER_KEY)
def sketches(
    context: dg.AssetExecutionContext, build: dg.ResourceParam[BuildRun], analysis: AnalysisResource, adapters: Artifact
) -> Materialization:
    """A 32 × 32 random projection of each module of each update, as a second view of the zoo."""
    yield from materialize_asset(
        context,
        build,
        partial(build_sketches_result, build),
        adapters=adapters,
        modules=analysis.modules,
        exclude_modules=analysis.exclude_modules,
    )


def build_sketches_result(
    build: BuildRun, adapters: AdapterSet, modules: Sequence[str] = (), exclude_modules: Sequence[str] = ()
) -> AssetResult[Sketches]:
    """Compute the Gram of the sketches, which were cached when the adapters were hashed."""
    zoo = load_zoo(build, adapters).filter_modules(ModuleFilter(modules, exclude_modules))
    value = compute_sketch_gram(build.executor, zoo)
    return AssetResult(value=value, metrics={"numbers": value.element_count})


ASSETS = [gram, input_roots_asset, similarity, module_grams, sketches]
