"""The group `outputs`: factor names, directions, the published catalogue and the report."""

from collections.abc import Mapping
from functools import partial

import dagster as dg
from dagster._utils.interrupts import capture_interrupts, check_captured_interrupt

from assets_pkg.analysis.cosines import CosineMatrix
from assets_pkg.analysis.directions import Directions, compute_directions
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.metadata import AdapterMetadata
from assets_pkg.analysis.pca import PcaResult
from assets_pkg.analysis.solution import FactorSolution
from assets_pkg.assets import (
    diagnostics,
    factor_analysis,
    inputs,
    metadata,
    module_separation,
    neighbours,
    trajectories,
)
from assets_pkg.assets import gram as gram_group
from assets_pkg.assets import pca as pca_group
from assets_pkg.assets.execution.build_run import BuildRun
from assets_pkg.assets.execution.materialization import (
    InputList,
    Materialization,
    OptionalInput,
    build_check_specs,
    build_inputs,
    build_request,
    emit_result,
    enter_step,
    materialize_asset,
)
from assets_pkg.assets.execution.memoization import get_or_compute_artifact
from assets_pkg.assets.execution.options import AnalysisResource
from assets_pkg.assets.execution.result import AssetResult, reshape_to_column
from assets_pkg.assets.execution.run_history import BUILD_ATTEMPT_TAG
from assets_pkg.assets.factor_analysis import SOLUTION_INPUTS, drop_duplicate_solutions
from assets_pkg.assets.factor_naming import build_factor_names_result
from assets_pkg.config import Settings
from assets_pkg.errors import InputError
from assets_pkg.io.labels import MatchedLabels
from assets_pkg.report.build_summary import BuildSummary
from assets_pkg.report.figures import list_figures
from assets_pkg.report.page import is_report_current, render_report
from catalog.artifacts import Artifact
from catalog.files import write_atomic
from catalog.reading import BuildReader
from resources.artifact_io_manager import IO_MANAGER_KEY

GROUP_NAME = "outputs"


@dg.asset(
    ins=SOLUTION_INPUTS,
    group_name=GROUP_NAME,
    code_version="3",
    io_manager_key=IO_MANAGER_KEY,
    check_specs=build_check_specs("factor_names", {"names_found": "Each named factor still exists in its solution."}),
)
def factor_names(
    context: dg.AssetExecutionContext,
    build: dg.ResourceParam[BuildRun],
    analysis: AnalysisResource,
    **solutions: Artifact,
) -> Materialization:
    """One row per name in the settings, with the factor that now matches the one it was given to."""
    yield from materialize_asset(
        context,
        build,
        partial(build_factor_names_result, build.catalog),
        always_compute=True,
        solutions=InputList(solutions),
        factor_names=analysis.factor_names,
    )


@dg.asset(ins=SOLUTION_INPUTS, group_name=GROUP_NAME, code_version="3", io_manager_key=IO_MANAGER_KEY)
def directions(
    context: dg.AssetExecutionContext,
    build: dg.ResourceParam[BuildRun],
    similarity: Artifact,
    pca: Artifact,
    labels: Artifact,
    cosines: Artifact,
    centred_cosines: Artifact,
    adapter_metadata: Artifact,
    **solutions: Artifact,
) -> Materialization:
    """One row per direction and adapter: the mean, components, labelled axes, factors, trends and group means."""
    yield from materialize_asset(
        context,
        build,
        build_directions_result,
        similarity=similarity,
        pca=OptionalInput(pca),
        labels=OptionalInput(labels),
        cosines=cosines,
        centred_cosines=OptionalInput(centred_cosines),
        solutions=InputList(solutions),
        adapter_metadata=adapter_metadata,
    )


def build_directions_result(
    similarity: Gram,
    pca: PcaResult | None,
    labels: MatchedLabels | None,
    cosines: CosineMatrix,
    centred_cosines: CosineMatrix | None,
    solutions: list[FactorSolution],
    adapter_metadata: AdapterMetadata | None = None,
) -> AssetResult[Directions]:
    """Express every exportable direction as coefficients over the adapters."""
    targets = labels.build_targets(cosines.names) if labels else None
    solutions_with_cosines = [
        (solution, centred_cosines if solution.is_centred and centred_cosines else cosines)
        for solution in drop_duplicate_solutions(solutions)
    ]
    value = compute_directions(similarity, pca, targets, solutions_with_cosines, adapter_metadata)
    names = reshape_to_column(value.names)
    table = {
        "direction": names,
        "adapter": value.adapter_names,
        "coefficient": value.coefficients,
        "score": value.scores,
    }
    return AssetResult(
        value=value,
        tables={
            "directions": table,
            "direction_cosines": {"direction_a": names, "direction_b": value.names, "cosine": value.cosines},
        },
        preview=table,
        metrics={"directions": len(value.names), "lost_in_rounding": value.dropped_count},
    )


PUBLISHED_ASSETS = [
    *inputs.ASSETS,
    *gram_group.ASSETS,
    *pca_group.ASSETS,
    *neighbours.ASSETS,
    *metadata.ASSETS,
    *module_separation.ASSETS,
    *trajectories.ASSETS,
    *factor_analysis.ASSETS,
    *diagnostics.ASSETS,
    factor_names,
    directions,
]


@dg.asset(
    ins=build_inputs(PUBLISHED_ASSETS),
    group_name=GROUP_NAME,
    code_version="1",
    io_manager_key=IO_MANAGER_KEY,
    kinds={"duckdb"},
)
def catalog(
    context: dg.AssetExecutionContext, build: dg.ResourceParam[BuildRun], **results: Artifact
) -> Materialization:
    """Publishes one consistent version of every result to catalog.duckdb, in one commit, as the current build."""
    with enter_step(context):
        _validate_result_settings(results, build.settings)
        request = build_request(context, InputList(results).artifacts, settings={})
        artifact, entry = get_or_compute_artifact(build.store, request, AssetResult)
        # A cancellation is deferred until Dagster has the materialization, so that the UI and SQL agree on it.
        with capture_interrupts():
            context.add_asset_metadata({"build_id": build.publish_results(entry)})
            context.instance.add_run_tags(context.run.run_id, {BUILD_ATTEMPT_TAG: "true"})
            events = list(emit_result(context, artifact, entry))
            was_interrupted = check_captured_interrupt()
    yield from events
    if was_interrupted:
        raise dg.DagsterExecutionInterruptedError


def _validate_result_settings(results: Mapping[str, Artifact], settings: Settings) -> None:
    """A build has one value of each setting, but results from earlier runs may have been computed with others."""
    for asset, artifact in sorted(results.items()):
        for key, value in artifact.manifest.settings.items():
            if value != getattr(settings, key):
                raise InputError(
                    f"`{asset}` was computed with {key}={value!r}, but this run has {key}={getattr(settings, key)!r}. "
                    f"Materialize `{asset}` and its downstream assets again, or set {key} in the Launchpad."
                )


@dg.asset(group_name=GROUP_NAME, code_version="3", io_manager_key=IO_MANAGER_KEY)
def report(context: dg.AssetExecutionContext, build: dg.ResourceParam[BuildRun], catalog: Artifact) -> Materialization:
    """The current build's findings and figures as report.html, which opens offline. Each asset gets its figures."""

    def write_report(catalog: None) -> AssetResult[None]:
        with build.catalog.open_reader() as connection:
            summary = BuildSummary(BuildReader.open(connection), build.home.figure_cache_directory)
            if not is_report_current(build.home.report_path, summary):
                write_atomic(build.home.report_path, render_report(summary).encode())
            _attach_figures(context, build, summary)
        return AssetResult()

    context.add_asset_metadata({"path": dg.MetadataValue.path(build.home.report_path)})
    yield from materialize_asset(context, build, write_report, always_compute=True, catalog=catalog)


def _attach_figures(context: dg.AssetExecutionContext, build: BuildRun, summary: BuildSummary) -> None:
    """A figure combines several assets, such as scores coloured by label, so none of them can draw it by itself."""
    figures = list_figures(summary)
    for asset, row in summary.assets.items():
        latest = build.store.find_latest_artifact(asset)
        metadata = {
            f"{figure.chart_name} figure": dg.MetadataValue.md(
                f"![{figure.chart_name}]({figure.render_data_uri(summary)})"
            )
            for figure in figures
            if asset in figure.asset_names
        }
        if metadata and latest and latest.manifest.version == row.version:
            context.log_event(dg.AssetObservation(asset, metadata=metadata))


ALL_ASSETS = [*PUBLISHED_ASSETS, catalog, report]
