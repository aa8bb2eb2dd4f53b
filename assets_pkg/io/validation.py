"""Non-blocking checks for zoos whose results are computable but may be misleading."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median_low

import numpy as np

from assets_pkg._utils.arrays import Array, normalize_to_cosines
from assets_pkg._utils.checks import CheckResult
from assets_pkg._utils.formatting import format_count, format_truncated_list
from assets_pkg.io.adapter import Adapter
from assets_pkg.io.discovery import get_run_name
from assets_pkg.io.headers import AdapterHeader

# Samples of one initialization have a cosine above this many standard errors of independent ones, within these limits.
SHARED_INITIALIZATION_STANDARD_ERRORS = 7
SHARED_INITIALIZATION_COSINE_LIMITS = (0.25, 0.5)
COMPARED_ELEMENT_COUNT = 1024
DUPLICATE_COSINE = 1 - 1e-5
MAX_LISTED_DUPLICATES = 1000
NORM_OUTLIER_RATIO = 3.0
SCALE_OUTLIER_RATIO = 1.5

HEADER_CHECKS = (
    "shared_initialisation",
    "one_adapter_per_run",
    "similar_scales",
    "all_tensors_counted",
    "same_base_weights",
    "unambiguous_configs",
)
NORM_CHECKS = ("nonzero", "similar_norms")


def stack_initialization_samples(samples: Sequence[dict[str, Array]]) -> tuple[list[int], Array]:
    """Stack the lora_A samples of the module that the most adapters sampled.

    Args:
        samples: Each adapter's `AdapterHeader.initialization_samples`.

    Returns:
        The indices of the adapters that sampled that module, and a float64 matrix with one row per index.
        Non-finite elements are replaced by 0.
    """
    indices_by_module = _get_indices_by_module(samples)
    if not indices_by_module:
        return [], np.zeros((0, 0))
    module_name, adapter_indices = next(iter(indices_by_module.items()))
    return adapter_indices, _stack_module_samples(samples, module_name, adapter_indices)


def group_by_initialization(samples: Sequence[dict[str, Array]]) -> list[list[int]]:
    """Group adapters by their random initialization, comparing any two on a module that both sampled.

    Args:
        samples: Each adapter's `AdapterHeader.initialization_samples`.

    Returns:
        Lists of adapter indices, the largest first. An adapter is in no group if its samples are missing or zero, or
        if it cannot be compared with the groups.
    """
    group_ids = np.arange(len(samples))
    compared_sets: list[set[int]] = []
    for module_name, adapter_indices in _get_indices_by_module(samples).items():
        if any(compared_set.issuperset(adapter_indices) for compared_set in compared_sets):
            continue
        clusters = _cluster_rows(_stack_compared_samples(samples, module_name, adapter_indices))
        clusters = [np.take(adapter_indices, rows) for rows in clusters]
        compared_sets.append({index for cluster in clusters for index in cluster.tolist()})
        for cluster in clusters:
            merged_ids = np.unique(group_ids[cluster])
            if len(merged_ids) > 1:
                group_ids[np.isin(group_ids, merged_ids)] = merged_ids[0]

    members_by_id = defaultdict(list)
    for index in sorted(set().union(*compared_sets)):
        members_by_id[group_ids[index]].append(index)
    # A group counts as another initialization only if some module shows that it differs from another group.
    id_sets = [set(group_ids[list(compared_set)]) for compared_set in compared_sets]
    distinct_ids = set().union(*(id_set for id_set in id_sets if len(id_set) > 1))
    groups = sorted(members_by_id.values(), key=len, reverse=True)
    return [group for group in groups if group_ids[group[0]] in distinct_ids] or groups[:1]


def check_headers(adapters: Sequence[Adapter], headers: Sequence[AdapterHeader]) -> list[CheckResult]:
    """Return one result for each name in `HEADER_CHECKS`. `headers[i]` belongs to `adapters[i]`."""
    names = [adapter.name for adapter in adapters]
    return [
        _check_shared_initialization(names, headers),
        _check_one_adapter_per_run(names),
        _check_similar_scales(adapters),
        _check_all_tensors_counted(adapters),
        _check_same_base_weights(headers),
        _check_unambiguous_configs(adapters),
    ]


def check_norms(names: Sequence[str], norms: Array) -> list[CheckResult]:
    """Return one result for each name in `NORM_CHECKS`. `norms` has shape (n,)."""
    remedy = "A large update can dominate a principal component."
    return [
        _check_nonzero(names, norms),
        _check_outliers("similar_norms", "norm", names, norms, NORM_OUTLIER_RATIO, remedy),
    ]


def check_duplicates(names: Sequence[str], cosines: Array) -> list[CheckResult]:
    """Return the result of the check `no_duplicates`. `cosines` has shape (n, n)."""
    index_pairs = np.argwhere(np.triu(cosines > DUPLICATE_COSINE, 1))[:MAX_LISTED_DUPLICATES].tolist()
    duplicates = [f"{names[i]} = {names[j]}" for i, j in index_pairs]
    if duplicates:
        message = (
            f"Duplicates up to scale (cosine > {DUPLICATE_COSINE:g}): {format_truncated_list(duplicates)}. "
            "They make the cosine matrix singular. Add one adapter of each pair to `exclude`."
        )
    else:
        message = f"No pair among {format_count(len(names), 'adapter')} has a cosine above {DUPLICATE_COSINE:g}."
    return [CheckResult("no_duplicates", not duplicates, message)]


def _get_indices_by_module(samples: Sequence[dict[str, Array]]) -> dict[str, list[int]]:
    """Return the indices of the adapters that sampled each module, the most sampled module first."""
    indices_by_module = defaultdict(list)
    for index, sample in enumerate(samples):
        for module_name in sample:
            indices_by_module[module_name].append(index)
    return dict(sorted(indices_by_module.items(), key=lambda item: len(item[1]), reverse=True))


def _stack_module_samples(samples: Sequence[dict[str, Array]], module_name: str, adapter_indices: list[int]) -> Array:
    length = min(len(samples[index][module_name]) for index in adapter_indices)
    rows = [samples[index][module_name][:length].astype(np.float64) for index in adapter_indices]
    return np.nan_to_num(rows, posinf=0, neginf=0)


def _stack_compared_samples(samples: Sequence[dict[str, Array]], module_name: str, adapter_indices: list[int]) -> Array:
    """Stack a module's samples. If the adapters all sampled the same modules, append more to reduce the noise."""
    sample_matrix = _stack_module_samples(samples, module_name, adapter_indices)
    module_names = samples[adapter_indices[0]].keys()
    if all(samples[index].keys() == module_names for index in adapter_indices):
        for other_name in module_names:
            if other_name != module_name and sample_matrix.shape[1] < COMPARED_ELEMENT_COUNT:
                sample_matrix = np.hstack([sample_matrix, _stack_module_samples(samples, other_name, adapter_indices)])
    return sample_matrix


def _cluster_rows(sample_matrix: Array) -> list[Array]:
    """Return the row indices of each cluster: its first row, and all that are similar to it. Zero rows are in none."""
    noise_cosine = SHARED_INITIALIZATION_STANDARD_ERRORS / max(sample_matrix.shape[1], 1) ** 0.5
    min_cosine = np.clip(noise_cosine, *SHARED_INITIALIZATION_COSINE_LIMITS)
    is_similar = normalize_to_cosines(sample_matrix @ sample_matrix.T) > min_cosine
    is_unassigned = is_similar.diagonal().copy()
    clusters = []
    while is_unassigned.any():
        is_member = is_unassigned & is_similar[is_unassigned.argmax()]
        clusters.append(np.flatnonzero(is_member))
        is_unassigned &= ~is_member
    return clusters


def _check_shared_initialization(names: Sequence[str], headers: Sequence[AdapterHeader]) -> CheckResult:
    groups = group_by_initialization([header.initialization_samples for header in headers])
    if len(groups) > 1:
        member_lists = [format_truncated_list((names[index] for index in group), 3) for group in groups]
        group_list = format_truncated_list((f"({members})" for members in member_lists), 4)
        message = (
            f"lora_A has {len(groups)} different random initializations: {group_list}. "
            "This can lower the Frobenius cosines between the groups. A build measures the effect, and by default "
            "uses the `output` metric if it dominates. For signed results, use --metric activation, or one group."
        )
    elif not groups:
        message = "No adapter has a non-zero sample of lora_A, so there are no initializations to compare."
    elif len(groups[0]) == len(names) > 1:
        message = f"All {len(names):,} adapters share one initialization of lora_A."
    else:
        message = (
            f"lora_A has one initialization; it was sampled in {len(groups[0]):,} of "
            f"{format_count(len(names), 'adapter')}."
        )
    return CheckResult("shared_initialisation", len(groups) <= 1, message)


def _check_one_adapter_per_run(names: Sequence[str]) -> CheckResult:
    run_counts = Counter(map(get_run_name, names))
    repeated_names = [name for name in names if run_counts[get_run_name(name)] > 1]
    if repeated_names:
        message = (
            f"{format_truncated_list(repeated_names)} are checkpoints of runs that have more than one adapter in the "
            "zoo, so the runs can appear as factors. Use `exclude` to keep one adapter per run."
        )
    else:
        message = f"Each training run has one adapter ({format_count(len(run_counts), 'run')})."
    return CheckResult("one_adapter_per_run", not repeated_names, message)


def _check_similar_scales(adapters: Sequence[Adapter]) -> CheckResult:
    names = [adapter.name for adapter in adapters]
    scales = np.array([adapter.layout.median_scale for adapter in adapters])
    return _check_outliers("similar_scales", "scale", names, scales, SCALE_OUTLIER_RATIO, "Check alpha and rank.")


def _check_all_tensors_counted(adapters: Sequence[Adapter]) -> CheckResult:
    affected_names = [adapter.name for adapter in adapters if adapter.layout.ignored_tensor_keys]
    if affected_names:
        ignored_keys = sorted({key for adapter in adapters for key in adapter.layout.ignored_tensor_keys})
        message = (
            f"Tensors that are not part of a LoRA update were ignored in {format_truncated_list(affected_names)}: "
            f"{format_truncated_list(ignored_keys, 3)}. `--base-model` counts those that the base model has with the "
            "same shape, so not a new head or a resized vocabulary. If the others hold much of what was learned, add "
            "those adapters to `exclude`."
        )
    else:
        message = f"Every trained tensor in {format_count(len(adapters), 'adapter')} is counted."
    return CheckResult("all_tensors_counted", not affected_names, message)


def _check_same_base_weights(headers: Sequence[AdapterHeader]) -> CheckResult:
    hashes_by_key = defaultdict(set)
    for header in headers:
        for key, tensor_hash in header.frozen_tensor_hashes.items():
            hashes_by_key[key].add(tensor_hash)
    mismatched_keys = [key for key, hashes in hashes_by_key.items() if len(hashes) > 1]
    if mismatched_keys:
        message = (
            f"The saved copies of {format_truncated_list(mismatched_keys)} differ between adapters, so their base "
            "models or added tokens may differ. Select the adapters of one base model with `include`."
        )
    elif hashes_by_key:
        weight_count = format_count(len(hashes_by_key), "base weight")
        message = f"The saved copies of {weight_count} have the same first and last elements in every adapter."
    else:
        message = f"No copy of a base weight is saved in {format_count(len(headers), 'adapter')}, so none can differ."
    return CheckResult("same_base_weights", not mismatched_keys, message)


def _check_unambiguous_configs(adapters: Sequence[Adapter]) -> CheckResult:
    warnings = [f"{adapter.name}: {warning}" for adapter in adapters for warning in adapter.layout.warnings]
    if warnings:
        message = (
            f"{format_truncated_list(warnings, 2)}. If training used another scale, save the adapter with its alpha "
            "(as the header entry `lora_alpha` in a single file), or correct the patterns in its config."
        )
    else:
        message = f"The scale of every module is unambiguous in {format_count(len(adapters), 'adapter')}."
    return CheckResult("unambiguous_configs", not warnings, message)


def _check_nonzero(names: Sequence[str], norms: Array) -> CheckResult:
    zero_names = [name for name, norm in zip(names, norms, strict=True) if norm == 0]
    if zero_names:
        message = (
            f"The update is all zero in {format_truncated_list(zero_names)}. "
            "Zero updates are excluded from the cosines and the PCA."
        )
    else:
        message = f"Every update is non-zero ({format_count(len(names), 'adapter')}, min_norm={norms.min():.3g})."
    return CheckResult("nonzero", not zero_names, message)


def _check_outliers(
    check_name: str, quantity: str, names: Sequence[str], values: Array, max_ratio: float, remedy: str
) -> CheckResult:
    """Fail if a positive value differs from the low median of the positive values by a factor of `max_ratio` or more.

    Zero and non-finite values are skipped, because other checks report them.
    """
    named_values = [(name, value) for name, value in zip(names, values.tolist(), strict=True) if 0 < value < np.inf]
    if not named_values:
        return CheckResult(check_name, True, f"No adapter has a finite, non-zero {quantity} to compare.")
    sorted_values = sorted(value for _, value in named_values)
    median_value = median_low(sorted_values)
    outliers = [
        f"{name} ({value:.3g})" for name, value in named_values if not 1 / max_ratio < value / median_value < max_ratio
    ]
    tolerance = f"within a factor of {max_ratio:g} of the median, {median_value:.3g}"
    if outliers:
        message = f"The {quantity} is an outlier in {format_truncated_list(outliers)}; expected {tolerance}. {remedy}"
    else:
        message = f"Every non-zero {quantity} is {tolerance} (min={sorted_values[0]:.3g}, max={sorted_values[-1]:.3g})."
    return CheckResult(check_name, not outliers, message)
