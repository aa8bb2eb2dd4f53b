"""The group `pca`: centring, principal components, and where in the network the variance lies."""

import dagster as dg
import numpy as np

from assets_pkg.analysis.centring import CentredGram, centre_gram
from assets_pkg.analysis.gram import Gram
from assets_pkg.analysis.pca import NO_VARIANCE_REASON, PcaResult, compute_pca
from assets_pkg.assets.execution.build_run import BuildRun
from assets_pkg.assets.execution.materialization import Materialization, build_check_specs, materialize_asset
from assets_pkg.assets.execution.metadata import build_figure_link
from assets_pkg.assets.execution.result import AssetResult, build_one_based_range, reshape_to_column, sort_descending
from assets_pkg.compute.module_grams import ModuleGrams
from assets_pkg.compute.sketches import Sketches
from assets_pkg.errors import NotApplicableError
from assets_pkg.io.module_names import get_layer_name, get_module_kind
from assets_pkg.kernels.sketch import check_sketch_agreement, compute_sketch_agreement
from catalog.artifacts import Artifact
from catalog.tables import Columns
from resources.artifact_io_manager import IO_MANAGER_KEY

GROUP_NAME = "pca"
# How many components' scores the catalogue stores.
MAX_SCORED_COMPONENTS = 200
MAX_SCORED_SKETCH_COMPONENTS = 20


@dg.asset(
    group_name=GROUP_NAME, code_version="3", io_manager_key=IO_MANAGER_KEY, metadata=build_figure_link("centred_gram")
)
def centred_gram(
    context: dg.AssetExecutionContext, build: dg.ResourceParam[BuildRun], similarity: Artifact
) -> Materialization:
    """The Gram of the updates less their mean, and each adapter's cosine with that mean."""
    yield from materialize_asset(context, build, build_centred_gram_result, similarity=similarity)


def build_centred_gram_result(similarity: Gram) -> AssetResult[CentredGram]:
    """Double-centre the Gram."""
    value = centre_gram(similarity)
    table = {"adapter": value.names, "cosine": value.cosines_with_mean}
    return AssetResult(
        value=value,
        tables={"mean_adapter": table},
        preview=sort_descending(table, "cosine"),
        metrics={"mean_norm": value.mean_norm, "mean_share": value.mean_share},
    )


@dg.asset(group_name=GROUP_NAME, code_version="3", io_manager_key=IO_MANAGER_KEY, metadata=build_figure_link("pca"))
def pca(
    context: dg.AssetExecutionContext, build: dg.ResourceParam[BuildRun], centred_gram: Artifact
) -> Materialization:
    """One row per principal component of the updates, with each adapter's score."""
    yield from materialize_asset(context, build, build_pca_result, centred_gram=centred_gram)


def build_pca_result(centred_gram: CentredGram) -> AssetResult[PcaResult]:
    """Decompose the centred Gram."""
    value = compute_pca(centred_gram)
    components = _build_component_table(value)
    shares = value.explained_variance_ratio
    return AssetResult(
        value=value,
        tables={"pca_components": components, "pca_scores": _build_score_table(value, MAX_SCORED_COMPONENTS)},
        preview=components,
        metrics={"components": len(shares), "first_share": shares[0], "participation_ratio": 1 / (shares**2).sum()},
    )


@dg.asset(
    group_name=GROUP_NAME,
    code_version="3",
    io_manager_key=IO_MANAGER_KEY,
    metadata=build_figure_link("sketch_pca"),
    check_specs=build_check_specs(
        "sketch_pca", {"sketches_agree": "The sketches' inner products are within three standard errors of the Gram's."}
    ),
)
def sketch_pca(
    context: dg.AssetExecutionContext, build: dg.ResourceParam[BuildRun], sketches: Artifact, gram: Artifact
) -> Materialization:
    """The principal components of the sketches, and a check of the sketches against the Gram."""
    yield from materialize_asset(context, build, build_sketch_pca_result, sketches=sketches, gram=gram)


def build_sketch_pca_result(sketches: Sketches, gram: Gram) -> AssetResult[PcaResult]:
    """Decompose the sketches' Gram, and compare it with the exact one."""
    nonzero_cells = np.ix_(gram.norms > 0, gram.norms > 0)
    agreement = compute_sketch_agreement(
        sketches.gram.matrix[nonzero_cells],
        gram.drop_zero_adapters().matrix,
        sketches.relative_variance[nonzero_cells],
        cosine_error=gram.max_cosine_error,
    )
    value = compute_pca(centre_gram(sketches.gram))
    components = _build_component_table(value)
    return AssetResult(
        value=value,
        tables={
            "sketch_pca_components": components,
            "sketch_pca_scores": _build_score_table(value, MAX_SCORED_SKETCH_COMPONENTS),
        },
        preview=components,
        metrics={"pearson_r": agreement.pearson_r, "standard_errors": agreement.standard_errors},
        checks=[check_sketch_agreement(agreement)],
    )


@dg.asset(
    group_name=GROUP_NAME,
    code_version="3",
    io_manager_key=IO_MANAGER_KEY,
    metadata=build_figure_link("module_variance"),
)
def module_variance(
    context: dg.AssetExecutionContext, build: dg.ResourceParam[BuildRun], module_grams: Artifact, centred_gram: Artifact
) -> Materialization:
    """One row per module: its share of the variance between the adapters."""
    yield from materialize_asset(
        context, build, build_module_variance_result, module_grams=module_grams, centred_gram=centred_gram
    )


def build_module_variance_result(module_grams: ModuleGrams, centred_gram: CentredGram) -> AssetResult[None]:
    """Divide each module's variance by the total."""
    variances = module_grams.variances.clip(min=0)
    # The errors are independent, so they add in quadrature.
    if variances.sum() <= np.hypot.reduce(centred_gram.diagonal_errors):
        raise NotApplicableError(NO_VARIANCE_REASON)
    shares = variances / variances.sum()
    table = {
        "module": module_grams.modules,
        "layer": [get_layer_name(module) for module in module_grams.modules],
        "kind": [get_module_kind(module) for module in module_grams.modules],
        "variance_share": shares,
    }
    return AssetResult(
        tables={"module_variance": table},
        preview=sort_descending(table, "variance_share"),
        metrics={"largest_share": shares.max()},
    )


def _build_component_table(result: PcaResult) -> Columns:
    return {
        "component": build_one_based_range(len(result.eigenvalues)),
        "eigenvalue": result.eigenvalues,
        "variance_share": result.explained_variance_ratio,
    }


def _build_score_table(result: PcaResult, max_components: int) -> Columns:
    scores = result.scores[:, :max_components]
    return {
        "adapter": reshape_to_column(result.names),
        "component": build_one_based_range(scores.shape[1]),
        "score": scores,
    }


ASSETS = [centred_gram, pca, sketch_pca, module_variance]
