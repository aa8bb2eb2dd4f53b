"""Call the assets' bodies in dependency order, without Dagster, the catalogue or the report."""

from functools import partial
from types import SimpleNamespace

from assets_pkg.assets import (
    diagnostics,
    factor_analysis,
    gram,
    inputs,
    metadata,
    module_separation,
    neighbours,
    outputs,
    pca,
)
from assets_pkg.assets.execution.metadata import build_preview_rows
from assets_pkg.assets.execution.result import AssetResult
from assets_pkg.compute.executor import open_executor
from assets_pkg.config import Settings
from assets_pkg.errors import NotApplicableError
from catalog.tables import flatten_table

MIN_DRAW_COUNT = 20


class AssetResults(dict):
    """The AssetResult of each asset, by name."""

    def add_result(self, asset, build_result, *required_assets, **arguments):
        """Pass the values of `required_assets` positionally. If one is absent, so is the result."""
        try:
            result = build_result(*map(self._get_required_value, required_assets), **arguments)
        except NotApplicableError as error:
            result = AssetResult(absent_reason=str(error))
        # As in a build, these raise if a table's columns do not broadcast.
        build_preview_rows(result.preview)
        for table in result.tables.values():
            flatten_table(table)
        self[asset] = result

    def _get_required_value(self, asset):
        if self[asset].absent_reason:
            raise NotApplicableError(self[asset].absent_reason)
        return self[asset].value


def compute_asset_results(source, cache_directory, **options):
    """Return the results of the assets that need no catalogue or checkpoints. `options` are `Settings` fields."""
    settings = Settings(source=str(source), draws=MIN_DRAW_COUNT, **options)
    results = AssetResults()
    with open_executor(settings, cache_directory) as executor:
        _add_gram_results(results, SimpleNamespace(settings=settings, executor=executor, zoo=None))
        _add_pca_results(results)
        solutions = _add_factor_results(results, settings, executor.cache)
        _add_solution_consumers(results, settings, executor.cache, solutions)
    return results


def _add_gram_results(results, build):
    settings = build.settings
    add_result = results.add_result
    tolerance = settings.tolerance
    add_result("adapters", partial(inputs.build_adapters_result, build))
    build_labels_result = partial(inputs.build_labels_result, settings.labels)
    add_result("labels", build_labels_result, "adapters", not_targets=settings.not_targets)
    add_result("gram", partial(gram.build_gram_result, build), "adapters", tolerance=tolerance)
    add_result("similarity", partial(gram.build_similarity_result, build), "adapters", "gram", metric=settings.metric)
    add_result(
        "module_grams", partial(gram.build_module_grams_result, build), "adapters", "similarity", tolerance=tolerance
    )
    build_neighbours_result = partial(
        neighbours.build_neighbours_result, build, module_grams=results["module_grams"].value
    )
    add_result("neighbours", build_neighbours_result, "adapters", "gram", "similarity")
    add_result("clusters", neighbours.build_clusters_result, "similarity", clusters=settings.clusters)
    add_result("adapter_metadata", metadata.build_adapter_metadata_result, "adapters", labels=results["labels"].value)
    build_separation_result = partial(module_separation.build_module_separation_result, build, tolerance=tolerance)
    add_result("module_separation", build_separation_result, "adapters", "similarity", "adapter_metadata")
    add_result("sketches", partial(gram.build_sketches_result, build), "adapters")


def _add_pca_results(results):
    results.add_result("centred_gram", pca.build_centred_gram_result, "similarity")
    results.add_result("pca", pca.build_pca_result, "centred_gram")
    results.add_result("metadata_tests", metadata.build_metadata_tests_result, "pca", "adapter_metadata", seed=0)
    results.add_result("sketch_pca", pca.build_sketch_pca_result, "sketches", "gram")
    results.add_result("module_variance", pca.build_module_variance_result, "module_grams", "centred_gram")


def _add_factor_results(results, settings, cache):
    """Also return the factor solutions that are not absent."""
    results.add_result("cosines", factor_analysis.build_cosines_result, "similarity")
    results.add_result("centred_cosines", factor_analysis.build_centred_cosines_result, "centred_gram", "cosines")
    options = {"labels": results["labels"].value, "kaiser": settings.kaiser, "seed": settings.seed}

    def build_retained_result(cosines, parallel_centred, hypothesis):
        return factor_analysis.build_retained_result(
            cosines, parallel_centred=parallel_centred, hypothesis=hypothesis, **options
        )

    for matrix, cosines in factor_analysis.COSINE_ASSETS.items():
        results.add_result(
            f"parallel_{matrix}",
            partial(factor_analysis.build_parallel_result, cache),
            cosines,
            reference_n=settings.reference_n,
            draws=settings.draws,
            seed=settings.seed,
        )
        name = f"fa_{matrix}_hypothesis"
        results.add_result(name, factor_analysis.build_hypothesis_result, cosines, factors=settings.factors, **options)
        results.add_result(
            f"fa_{matrix}_retained", build_retained_result, cosines, "parallel_centred", hypothesis=results[name].value
        )
    return [result.value for name, result in sorted(results.items()) if name.startswith("fa_") and result.value]


def _add_solution_consumers(results, settings, cache, solutions):
    add_result = results.add_result
    seed = settings.seed
    shared_inputs = {"centred_cosines": results["centred_cosines"].value, "solutions": solutions}

    def build_directions_result(gram, cosines):
        return outputs.build_directions_result(
            gram, results["pca"].value, results["labels"].value, cosines, **shared_inputs
        )

    build_intervals_result = partial(diagnostics.build_intervals_result, resamples=settings.resamples, seed=seed)
    add_result("influence", diagnostics.build_influence_result, "adapters", "similarity", solutions=solutions)
    add_result("intervals", build_intervals_result, "module_grams", "pca", solutions=solutions)
    build_effective_n_result = partial(diagnostics.build_effective_n_result, cache, draws=settings.draws, seed=seed)
    add_result("effective_n", build_effective_n_result, "module_grams", "centred_cosines")

    def build_significance_result(labels, cosines):
        return diagnostics.build_significance_result(
            labels, results["adapter_metadata"].value, cosines, seed=seed, **shared_inputs
        )

    add_result("significance", build_significance_result, "labels", "cosines")
    add_result("directions", build_directions_result, "similarity", "cosines")
