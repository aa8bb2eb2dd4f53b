"""The group `inputs`: the user's files, and the assets that read them in every run."""

from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import Any

import dagster as dg
import numpy as np
import xxhash

from assets_pkg._utils.checks import CheckResult
from assets_pkg._utils.formatting import format_count
from assets_pkg.analysis.gram import Gram
from assets_pkg.assets.execution.build_run import BuildRun
from assets_pkg.assets.execution.fingerprints import LABELS_FILE_KEY, SOURCE_FILES_KEY
from assets_pkg.assets.execution.materialization import Materialization, build_check_specs, materialize_asset
from assets_pkg.assets.execution.options import AnalysisResource, SelectionResource
from assets_pkg.assets.execution.result import AssetResult
from assets_pkg.assets.value_types import AdapterSet
from assets_pkg.compute.adapter_index import AdapterIndex, index_adapters
from assets_pkg.compute.gram import log_tolerance_hint
from assets_pkg.compute.single_pass import hash_adapters_with_products
from assets_pkg.compute.zoo import Zoo, hash_adapters, verify_content_hashes
from assets_pkg.config import SelectionOptions, validate_source
from assets_pkg.errors import NotApplicableError
from assets_pkg.io.gram_file import is_gram_file, parse_gram_file
from assets_pkg.io.labels import MatchedLabels, check_labels_matched, describe_labels, match_labels, read_labels
from assets_pkg.io.module_filter import ModuleFilter
from assets_pkg.io.synthetic import SYNTHETIC_BASE_MODEL, SYNTHETIC_NOTICE
from assets_pkg.io.validation import HEADER_CHECKS, check_headers, check_norms, group_by_initialization
from catalog.artifacts import Artifact
from resources.artifact_io_manager import IO_MANAGER_KEY

GROUP_NAME = "inputs"

ADAPTERS_BLOCKING_CHECKS = {
    "readable": "Every file is undamaged, and of a kind whose weight update is known.",
    "comparable": "The adapters have one base model, agree on module shapes, and share modules.",
}
ADAPTERS_CHECKS = {
    "shared_initialisation": "All adapters were trained from one random initialization of lora_A.",
    "one_adapter_per_run": "No training run has several checkpoints in the zoo.",
    "similar_scales": "Every scale is within a factor of 1.5 of the median.",
    "all_tensors_counted": "No file holds whole tensors, such as a classifier head, which the Gram leaves out.",
    "same_base_weights": "Saved copies of a base weight are equal across adapters.",
    "unambiguous_configs": "Each config determines one scale for each module.",
    "nonzero": "No update is all zero.",
    "similar_norms": "Every norm is within a factor of 3 of the median.",
}


@dg.asset(
    deps=[SOURCE_FILES_KEY],
    group_name=GROUP_NAME,
    code_version="3",
    io_manager_key=IO_MANAGER_KEY,
    check_specs=[
        *build_check_specs("adapters", ADAPTERS_BLOCKING_CHECKS, blocking=True),
        *build_check_specs("adapters", ADAPTERS_CHECKS),
    ],
)
def adapters(
    context: dg.AssetExecutionContext, build: dg.ResourceParam[BuildRun], selection: SelectionResource
) -> Materialization:
    """One row per adapter in the source, identified by a hash of its factors and scales."""
    yield from materialize_asset(
        context, build, partial(build_adapters_result, build), always_compute=True, **selection.model_dump()
    )


def build_adapters_result(build: BuildRun, **selection_values: Any) -> AssetResult[AdapterSet]:
    """List the source, and hash the adapters whose files have changed. `selection_values` are `SelectionOptions`."""
    source = validate_source(build.settings)
    selection = SelectionOptions(**selection_values)
    if is_gram_file(source):
        return _describe_gram_file(Path(source), selection)
    index = index_adapters(build.executor, build.settings.sources, selection)
    if not build.settings.tolerance:
        log_tolerance_hint(build.executor, index)
    build.zoo = hash_adapters_with_products(build.executor, index, tolerance=build.settings.tolerance)
    return _describe_zoo(build.zoo, index, selection)


def load_zoo(build: BuildRun, adapters: AdapterSet) -> Zoo:
    """Locate the weights of `adapters`, for an asset that reads them.

    Raises:
        NotApplicableError: If the source is a Gram file.
        SourceChangedError: If the files no longer have the hashes in `adapters`.
    """
    if adapters.file_gram:
        raise NotApplicableError("the source is a Gram file, which has no weights")
    source = validate_source(build.settings)
    if build.zoo is None:
        selection = SelectionOptions(**adapters.selection)
        index = index_adapters(build.executor, build.settings.sources, selection, commits=adapters.hub_commits)
        build.zoo = hash_adapters(build.executor, index)
    expected_hashes = dict(zip(adapters.names, adapters.content_hashes, strict=True))
    return verify_content_hashes(build.zoo, expected_hashes, source=source, remedy="Materialize `adapters` first.")


def load_analysed_zoo(build: BuildRun, adapters: AdapterSet, gram: Gram) -> Zoo:
    """Like `load_zoo`, but keep only the modules that `gram` covers, and the adapters that are non-zero in them."""
    zoo = load_zoo(build, adapters).filter_modules(ModuleFilter(gram.modules, gram.exclude_modules))
    return zoo.select_by_name(gram.drop_zero_adapters().names)


def _describe_gram_file(path: Path, selection: SelectionOptions) -> AssetResult[AdapterSet]:
    gram = parse_gram_file(path, include=selection.include, exclude=selection.exclude)
    table = {"adapter": gram.names, "norm": gram.norms, "base_model": gram.base_model or None}
    readable = CheckResult("readable", True, f"Read a Gram matrix of {format_count(len(gram.names), 'adapter')}.")
    source_checks = _list_source_checks(gram, selection)
    matrix_hash = xxhash.xxh3_64_hexdigest(gram.matrix.tobytes())
    return AssetResult(
        value=AdapterSet(gram.names, (), selection.model_dump(), gram),
        fingerprint=[
            gram.names,
            matrix_hash,
            gram.error_bound,
            gram.base_model,
            gram.metric,
            list(map(astuple, source_checks)),
        ],
        tables={"adapters": table},
        preview=table,
        metrics={"adapters": len(gram.names)},
        checks=[readable, *source_checks, *check_norms(gram.names, gram.norms)],
        skip_reason="the source is a Gram file, which does not record the result of this check",
        notes=[SYNTHETIC_NOTICE] if gram.base_model == SYNTHETIC_BASE_MODEL else [],
    )


def _list_source_checks(gram: Gram, selection: SelectionOptions) -> list[CheckResult]:
    """Return the checks of the adapters' files that a Gram file records, except any that this release lacks."""
    checks = [check for check in gram.source_checks if check.name in ("comparable", *HEADER_CHECKS)]
    if not selection.include and not selection.exclude:
        return checks
    scope = "This check ran on the whole file, before `include` and `exclude` were applied."
    return [replace(check, message=f"{check.message} {scope}") for check in checks]


def _describe_zoo(zoo: Zoo, index: AdapterIndex, selection: SelectionOptions) -> AssetResult[AdapterSet]:
    layouts = [adapter.layout for adapter in zoo.adapters]
    groups = group_by_initialization(index.initialization_samples)
    group_numbers = {member: number for number, members in enumerate(groups, 1) for member in members}
    columns = {
        "adapter": zoo.names,
        "content_hash": zoo.content_hashes,
        "format": [layout.format for layout in layouts],
        "base_model": [layout.base_model or None for layout in layouts],
        "modules": [len(layout.modules) for layout in layouts],
        "start_group": [group_numbers.get(adapter_index) for adapter_index in range(len(layouts))],
        "left_out": [", ".join(layout.ignored_tensor_keys) or None for layout in layouts],
    }
    files = [
        {"adapter": name, "path": list(file_sizes), "bytes": list(file_sizes.values())}
        for name, file_sizes in zip(zoo.names, index.file_sizes, strict=True)
    ]
    hub_sources = [{"source": source, "commit_hash": commit} for source, commit in index.hub_commits.items()]
    adapter_count = format_count(len(layouts), "adapter")
    header_checks = check_headers(index.adapters, index.headers)
    table = {**columns, "norm": zoo.norms}
    return AssetResult(
        value=AdapterSet(
            names=zoo.names,
            content_hashes=tuple(zoo.content_hashes),
            selection=selection.model_dump(),
            initialization_groups=tuple(group_numbers.get(adapter_index, 0) for adapter_index in range(len(layouts))),
            ranks=tuple(layout.max_rank for layout in layouts),
            scales=tuple(layout.median_scale for layout in layouts),
            hub_commits=index.hub_commits,
        ),
        # The content hashes determine the norms, whose last digits depend on the engine.
        fingerprint=[columns, files, [check.message for check in header_checks], *index.ignored_files, *hub_sources],
        tables={
            "adapters": table,
            "adapter_files": files,
            "ignored_files": [ignored_file._asdict() for ignored_file in index.ignored_files],
            "hub_sources": hub_sources,
        },
        preview=table,
        metrics={"adapters": len(layouts), "modules": len(zoo.modules), "median_norm": np.median(zoo.norms)},
        checks=[
            CheckResult("readable", True, f"Read {adapter_count}, all with finite weights."),
            CheckResult("comparable", True, f"The base model and the module shapes agree across {adapter_count}."),
            *header_checks,
            *check_norms(zoo.names, zoo.norms),
        ],
        notes=[SYNTHETIC_NOTICE] if SYNTHETIC_BASE_MODEL in columns["base_model"] else [],
    )


@dg.asset(
    deps=[LABELS_FILE_KEY],
    group_name=GROUP_NAME,
    code_version="3",
    io_manager_key=IO_MANAGER_KEY,
    check_specs=[
        *build_check_specs("labels", {"readable": "The file is valid, and names some adapter."}, blocking=True),
        *build_check_specs("labels", {"all_matched": "Every label has an adapter, and every adapter has a row."}),
    ],
)
def labels(
    context: dg.AssetExecutionContext, build: dg.ResourceParam[BuildRun], analysis: AnalysisResource, adapters: Artifact
) -> Materialization:
    """One row per labelled adapter: the factor that it marks, and its keying."""
    yield from materialize_asset(
        context,
        build,
        partial(build_labels_result, build.settings.labels),
        always_compute=True,
        adapters=adapters,
        not_targets=analysis.not_targets,
        label_column=analysis.label_column,
    )


def build_labels_result(
    path: str | None, adapters: AdapterSet, not_targets: list[str], label_column: str = ""
) -> AssetResult[MatchedLabels]:
    """Read the labels file at `path`, and match it to the adapters."""
    if not path:
        raise NotApplicableError("no labels were given")
    label_file = read_labels(Path(path), not_targets, label_column)
    matched = match_labels(label_file, adapters.names)
    markers = matched.markers.values()
    table = {
        "adapter": list(matched.markers),
        "target": [label.factor for label in markers],
        "keying": [label.keying for label in markers],
    }
    columns = [
        (column.name, column.values, None if column.numbers is None else list(map(repr, column.numbers.tolist())))
        for column in matched.columns
    ]
    return AssetResult(
        value=matched,
        fingerprint=[table, matched.labels_without_adapter, matched.adapters_without_label, columns],
        tables={"labels": table},
        preview=table,
        metrics={
            "labelled": len(markers),
            "targets": len({label.factor for label in markers}),
            "labels_without_adapter": len(matched.labels_without_adapter),
            "adapters_without_label": len(matched.adapters_without_label),
        },
        checks=[
            CheckResult("readable", True, f"Read the labels of {describe_labels(matched)}."),
            check_labels_matched(matched),
        ],
    )


EXTERNAL_ASSETS = [
    dg.AssetSpec(
        SOURCE_FILES_KEY,
        group_name=GROUP_NAME,
        description="The adapter files or the Gram file. The sensor and each run report when they change.",
    ),
    dg.AssetSpec(
        LABELS_FILE_KEY,
        group_name=GROUP_NAME,
        description="The labels file, if there is one. The sensor and each run report when it changes.",
    ),
]
ASSETS = [adapters, labels]
