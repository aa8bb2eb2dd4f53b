"""The asset `module_separation`: where in the network the labels are expressed."""

from collections.abc import Callable
from functools import partial
from itertools import batched

import dagster as dg
import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.metadata import AdapterMetadata
from assets_pkg.analysis.separation import ColumnDesign, iterate_column_designs
from assets_pkg.assets.execution.build_run import BuildRun
from assets_pkg.assets.execution.materialization import Materialization, OptionalInput, materialize_asset
from assets_pkg.assets.execution.result import AssetResult, sort_descending
from assets_pkg.assets.gram import select_module_tolerance
from assets_pkg.assets.inputs import load_analysed_zoo
from assets_pkg.assets.metadata import GROUP_NAME
from assets_pkg.assets.value_types import AdapterSet
from assets_pkg.compute.inner_product_cache import InnerProductCache
from assets_pkg.compute.input_roots import InputRoots
from assets_pkg.errors import NotApplicableError
from assets_pkg.io.module_names import get_layer_name, get_module_kind
from catalog.artifacts import Artifact
from catalog.tables import Columns
from resources.artifact_io_manager import IO_MANAGER_KEY

MAX_WEIGHT_ELEMENTS = 2**25  # in the designs of one read of the cache
PART_NAME_FUNCTIONS: dict[str, Callable[[str], str | None]] = {
    "layer": get_layer_name,
    "module_type": get_module_kind,
    "module": str,
}


@dg.asset(group_name=GROUP_NAME, code_version="1", io_manager_key=IO_MANAGER_KEY)
def module_separation(
    context: dg.AssetExecutionContext,
    build: dg.ResourceParam[BuildRun],
    adapters: Artifact,
    gram: Artifact,
    similarity: Artifact,
    input_roots: Artifact,
    adapter_metadata: Artifact,
) -> Materialization:
    """One row per column of the labels and layer, module type or module: how well that part separates its values."""
    yield from materialize_asset(
        context,
        build,
        partial(build_module_separation_result, build),
        adapters=adapters,
        similarity=similarity,
        input_roots=OptionalInput(input_roots),
        adapter_metadata=adapter_metadata,
        tolerance=gram.manifest.settings["tolerance"],
    )


def build_module_separation_result(
    build: BuildRun,
    adapters: AdapterSet,
    similarity: Gram,
    adapter_metadata: AdapterMetadata,
    tolerance: float,
    input_roots: InputRoots | None = None,
) -> AssetResult[None]:
    """Contract each module's cached inner products with each column's design, and sum them by part."""
    if not any(column.is_from_labels for column in adapter_metadata.columns):
        raise NotApplicableError("no labels were given")
    zoo = load_analysed_zoo(build, adapters, similarity).attach_input_roots(input_roots)
    tolerance = select_module_tolerance(build, zoo, similarity, tolerance)
    products = InnerProductCache(build.executor, zoo, tolerance=tolerance, metric=similarity.metric)
    designs = iterate_column_designs(adapter_metadata.select_by_name(zoo.names))
    rows: list[Columns] = []
    for batch in batched(designs, max(1, MAX_WEIGHT_ELEMENTS // (2 * len(zoo.names) ** 2)), strict=False):
        variances = products.contract_modules(np.concatenate([design.weights for design in batch]))
        for design, module_variances in zip(batch, np.split(variances, len(batch), axis=1), strict=True):
            rows += build_part_rows(design, zoo.modules, module_variances)
    if not rows:
        raise NotApplicableError("no column of the labels divides the adapters into groups")
    return AssetResult(tables={"module_separation": rows}, preview=sort_descending(rows, "separation"))


def build_part_rows(design: ColumnDesign, modules: list[str], variances: Array) -> list[Columns]:
    """Return the rows of the layers, the module types and the modules. `variances` has shape (len(modules), 2)."""
    rows: list[Columns] = []
    for level, get_part_name in PART_NAME_FUNCTIONS.items():
        part_names = np.array([get_part_name(module) or "" for module in modules])
        parts, part_indices = np.unique(part_names, return_inverse=True)
        part_variances = np.zeros((len(parts), 2))
        np.add.at(part_variances, part_indices, variances)
        is_named = parts != ""  # a module outside the layers is in no layer
        shares, scores = design.compute_scores(part_variances[is_named])
        key = {"column_name": design.column_name, "level": level, "part": parts[is_named]}
        rows.append({**key, "explained_share": shares, "separation": scores})
    return rows


ASSETS = [module_separation]
