"""Compute a Gram matrix without a home, a cache or Dagster."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from assets_pkg._utils.arrays import normalize_to_cosines
from assets_pkg._utils.checks import CheckResult
from assets_pkg._utils.formatting import format_count
from assets_pkg.analysis.gram import Gram
from assets_pkg.compute.adapter_index import index_adapters
from assets_pkg.compute.executor import ShardExecutor, open_executor
from assets_pkg.compute.gram import compute_uncached_gram, log_tolerance_hint
from assets_pkg.compute.input_roots import InputRoots
from assets_pkg.compute.sharding import compute_module_usage
from assets_pkg.config import Settings
from assets_pkg.io.adapter import Adapter
from assets_pkg.io.gram_file import is_gram_file, read_gram_file, validate_gram_file_options
from assets_pkg.io.synthetic import SYNTHETIC_BASE_MODEL, SYNTHETIC_NOTICE
from assets_pkg.io.validation import check_duplicates, check_headers, check_norms


def compute_gram(settings: Settings) -> tuple[Gram, list[str]]:
    """Compute the Gram matrix of `settings.source`, or read it if the source is a Gram file.

    The metric "auto" is Frobenius here, so that a caller always knows what the matrix holds.

    Returns:
        The symmetric Gram matrix, and a warning for each way in which it may be misleading.
    """
    source = settings.source_text
    module_filter = settings.module_filter
    warnings: list[str] = []
    if is_gram_file(source):
        gram = read_gram_file(Path(source), include=settings.include, exclude=settings.exclude)
        validate_gram_file_options(source, gram, settings.metric, module_filter)
    else:
        with open_executor(settings, None) as executor:
            index = index_adapters(executor, settings.sources, settings)
            module_names = list(compute_module_usage(index.adapters))
            module_filter.validate_globs(module_names)
            metric = "frobenius" if settings.metric == "auto" else settings.metric
            if not settings.tolerance and metric == "frobenius":
                log_tolerance_hint(executor, index)
            selected_names = module_filter.select_names(module_names)
            skipped_modules = set(module_names).difference(selected_names)
            input_roots, warnings = compute_input_roots(executor, settings, index.adapters, selected_names)
            gram = compute_uncached_gram(
                executor,
                index,
                metric=metric,
                tolerance=settings.tolerance,
                skipped_modules=skipped_modules,
                input_roots=input_roots,
            )
        # `index_adapters` raises if the adapters are not comparable.
        adapter_count = format_count(len(gram.names), "adapter")
        comparable = CheckResult(
            "comparable", True, f"The base model and the module shapes agree across {adapter_count}."
        )
        gram = replace(gram, source_checks=(comparable, *check_headers(index.adapters, index.headers)))
    checks = [
        *gram.source_checks,
        *check_norms(gram.names, gram.norms),
        *check_duplicates(gram.names, normalize_to_cosines(gram.matrix)),
    ]
    warnings += [check.message for check in checks if not check.passed]
    if gram.base_model == SYNTHETIC_BASE_MODEL:
        warnings.append(SYNTHETIC_NOTICE)
    return gram, warnings


def compute_input_roots(
    executor: ShardExecutor, settings: Settings, adapters: Sequence[Adapter], selected_names: Collection[str]
) -> tuple[InputRoots | None, list[str]]:
    """Run the base model if the metric is `activation`. Return the roots, and warnings about `selected_names`."""
    if settings.metric != "activation":
        return None, []
    from assets_pkg.model.activations_inputs import read_activation_inputs

    input_roots = read_activation_inputs(executor, settings, adapters).compute_roots(settings.device)
    return input_roots, input_roots.validate_modules(selected_names)
