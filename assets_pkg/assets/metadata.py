"""The group `metadata`: what is known about each adapter, its replicates, and what that explains."""

from dataclasses import replace

import dagster as dg
import numpy as np

from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.metadata import AdapterMetadata, MetadataColumn
from assets_pkg.analysis.metadata_tests import ColumnTest, run_metadata_tests
from assets_pkg.analysis.pca import PcaResult
from assets_pkg.assets.execution.build_run import BuildRun
from assets_pkg.assets.execution.materialization import Materialization, OptionalInput, materialize_asset
from assets_pkg.assets.execution.options import AnalysisResource
from assets_pkg.assets.execution.result import AssetResult, build_one_based_range
from assets_pkg.assets.value_types import AdapterSet
from assets_pkg.errors import NotApplicableError
from assets_pkg.io.labels import MatchedLabels
from assets_pkg.io.replicates import build_adapter_metadata
from catalog.artifacts import Artifact
from resources.artifact_io_manager import IO_MANAGER_KEY

GROUP_NAME = "metadata"
FILE_COLUMN_PREFIX = "file_"


@dg.asset(group_name=GROUP_NAME, code_version="1", io_manager_key=IO_MANAGER_KEY)
def adapter_metadata(
    context: dg.AssetExecutionContext,
    build: dg.ResourceParam[BuildRun],
    analysis: AnalysisResource,
    adapters: Artifact,
    labels: Artifact,
    gram: Artifact,
) -> Materialization:
    """Each adapter's columns in the labels file, its rank, scale and initialization, and its independent unit."""
    yield from materialize_asset(
        context,
        build,
        build_adapter_metadata_result,
        adapters=adapters,
        labels=OptionalInput(labels),
        gram=gram,
        replicate_column=analysis.replicate_column,
    )


def build_adapter_metadata_result(
    adapters: AdapterSet, labels: MatchedLabels | None = None, replicate_column: str = "", gram: Gram | None = None
) -> AssetResult[AdapterMetadata]:
    """Combine the labels' columns with those from the adapters' files, and find the replicates."""
    value = build_adapter_metadata(adapters.names, labels, replicate_column, gram.matrix if gram else None)
    for column in _list_file_columns(adapters):
        name = column.name
        while name in {other.name.casefold() for other in value.columns}:
            name = FILE_COLUMN_PREFIX + name
        value = replace(value, columns=(*value.columns, replace(column, name=name)))
    table = [
        {
            "adapter": value.names,
            "column_name": column.name,
            "value": np.array([text or None for text in column.values], object),
            "numeric_value": np.nan if column.numbers is None else column.numbers,
            "is_from_labels": column.is_from_labels,
        }
        for column in value.columns
    ]
    replicates = {"adapter": value.names, "unit": value.units}
    return AssetResult(
        value=value,
        tables={"adapter_metadata": table, "replicates": replicates},
        preview=replicates,
        metrics={"columns": len(value.columns), "unit_count": len(set(value.units))},
    )


def _list_file_columns(adapters: AdapterSet) -> list[MetadataColumn]:
    if not adapters.ranks:
        return []
    ranks = tuple(map(str, adapters.ranks))
    # Rounded, so that scales that were saved at different precisions are equal.
    scales = tuple(f"{scale:.6g}" for scale in adapters.scales)
    groups = tuple(str(group or "") for group in adapters.initialization_groups)
    return [
        MetadataColumn("rank", ranks, np.array(ranks, float), is_from_labels=False),
        MetadataColumn("scale", scales, np.array(scales, float), is_from_labels=False),
        MetadataColumn("initialization_group", groups, is_from_labels=False),
    ]


@dg.asset(group_name=GROUP_NAME, code_version="1", io_manager_key=IO_MANAGER_KEY)
def metadata_tests(
    context: dg.AssetExecutionContext,
    build: dg.ResourceParam[BuildRun],
    analysis: AnalysisResource,
    pca: Artifact,
    adapter_metadata: Artifact,
) -> Materialization:
    """One row per metadata column: the variance that it explains, its p-value, and how well it can be predicted."""
    yield from materialize_asset(
        context, build, build_metadata_tests_result, pca=pca, adapter_metadata=adapter_metadata, seed=analysis.seed
    )


def build_metadata_tests_result(pca: PcaResult, adapter_metadata: AdapterMetadata, seed: int) -> AssetResult[None]:
    """Test every column."""
    if not adapter_metadata.columns:
        raise NotApplicableError("the adapters have no metadata")
    result = run_metadata_tests(pca, adapter_metadata, seed)
    table = {field: [getattr(test, field) for test in result.tests] for field in ColumnTest._fields}
    components = [
        {"column_name": test.column_name, "component": build_one_based_range(len(shares)), "r_squared": shares}
        for test, shares in zip(result.tests, result.component_r_squared, strict=True)
        if not np.isnan(test.variance_share)
    ]
    return AssetResult(
        tables={"metadata_tests": table, "metadata_components": components},
        preview=table,
        metrics={"tested_columns": sum(not np.isnan(test.p_value) for test in result.tests)},
    )


ASSETS = [adapter_metadata, metadata_tests]
