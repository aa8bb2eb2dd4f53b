"""The single pass that computes the content hash, the norm and the sketches of each new adapter."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from assets_pkg._utils.arrays import Array, promote_array
from assets_pkg._utils.escaping import escape_control_characters
from assets_pkg._utils.hashing import compute_digest
from assets_pkg._utils.threads import split_range
from assets_pkg.compute import tasks
from assets_pkg.compute.cache import Cache
from assets_pkg.compute.executor import ShardExecutor, SourceSignatures
from assets_pkg.compute.module_statistics import ShardStatistics, allocate_statistics
from assets_pkg.compute.sharding import ModuleCost, compute_module_usage, estimate_statistics_cost
from assets_pkg.errors import ValidationError
from assets_pkg.io.adapter import Adapter, AdapterLayout, LoraModule
from assets_pkg.kernels.sketch import SKETCH_SIZE, narrow_sketches

STATISTICS_PREFIX = "adapter_statistics_2"  # one entry per content hash
IDENTITIES_KEY = "adapter_identities_2"  # a single entry, since every build reads all identities
SKETCH_BYTES = 4 * SKETCH_SIZE
MAX_LISTED_ERRORS = 200


@dataclass(frozen=True)
class AdapterStatistics:
    """The per-module statistics of one adapter.

    Attributes:
        content_hash: A hash of the tensors as float32, with their shapes, scales and module names, and of the base
            weights on which the update depends.
        modules: The adapter's sorted module names.
        moments: (module_count, 2), as from `compute_moments`.
        sketches: (module_count, SKETCH_SIZE), in the dtype of `narrow_sketches`.
    """

    content_hash: str
    modules: tuple[str, ...]
    moments: Array
    sketches: Array


class AdapterIdentity(NamedTuple):
    """An adapter's content hash, and the Frobenius norm of its update."""

    content_hash: str
    norm: float


def load_identities(cache: Cache) -> dict[str, AdapterIdentity]:
    """Return the identity of every adapter that has been hashed, by `AdapterIndex.identity_keys`."""
    return cache.get(IDENTITIES_KEY, dict[str, AdapterIdentity]) or {}


def save_identities(cache: Cache, identities: Mapping[str, AdapterIdentity]) -> None:
    """Replace all cached identities."""
    cache.put(IDENTITIES_KEY, dict(identities), dict[str, AdapterIdentity])


def compute_identities(
    executor: ShardExecutor, adapters: Sequence[Adapter], identity_keys: Sequence[str], signatures: SourceSignatures
) -> tuple[dict[str, AdapterIdentity], list[str]]:
    """Identify the adapters, reading only those whose identity key is not cached.

    Returns:
        The identities by key, and an error message for each adapter that has none because it is not finite.
    """
    identities = load_identities(executor.cache)
    new_indices = [index for index, key in enumerate(identity_keys) if key not in identities]
    errors = []
    for part in split_range(len(new_indices), count_adapters_in_memory(executor, [adapters[i] for i in new_indices])):
        group = [adapters[index] for index in new_indices[part]]
        group_keys = [identity_keys[index] for index in new_indices[part]]
        # Saved per group, so that a killed run resumes.
        group_identities, group_errors = record_identities(
            executor.cache, group, group_keys, compute_statistics(executor, group, signatures)
        )
        identities |= group_identities
        errors += group_errors
    return identities, errors


def count_adapters_in_memory(executor: ShardExecutor, adapters: Sequence[Adapter]) -> int:
    """Return how many adapters with the modules of `adapters` have sketches that fit in memory together."""
    return int(executor.memory_bytes / 3 / (SKETCH_BYTES * max(1, len(compute_module_usage(adapters)))))


def record_identities(
    cache: Cache, adapters: Sequence[Adapter], identity_keys: Sequence[str], statistics: Iterable[AdapterStatistics]
) -> tuple[dict[str, AdapterIdentity], list[str]]:
    """Add the identities of the finite adapters to the cache. The result is as for `compute_identities`."""
    identities = {}
    errors = []
    for adapter, key, item in zip(adapters, identity_keys, statistics, strict=True):
        if np.isfinite(item.moments).all():
            identities[key] = AdapterIdentity(item.content_hash, float(item.moments[:, 0].sum() ** 0.5))
        else:
            errors.append(_format_non_finite_error(adapter, item))
    # Reloaded, since another process may have added some.
    save_identities(cache, load_identities(cache) | identities)
    return identities, errors


def raise_if_unreadable(location: str, errors: Sequence[str]) -> None:
    """Raise a ValidationError for the check `readable` that lists `errors`, if there are any."""
    if not errors:
        return
    lines = [f"{len(errors)} of the adapters in {location} cannot be used."]
    lines += [f"  {escape_control_characters(error)}" for error in sorted(errors)[:MAX_LISTED_ERRORS]]
    if len(errors) > MAX_LISTED_ERRORS:
        lines.append(f"  and {len(errors) - MAX_LISTED_ERRORS} more.")
    raise ValidationError("\n".join(lines), "readable")


def load_statistics(cache: Cache, content_hash: str) -> AdapterStatistics | None:
    """Return the statistics that `compute_statistics` cached, or None on a miss."""
    return cache.get(f"{STATISTICS_PREFIX}/{content_hash}", AdapterStatistics)


def compute_statistics(
    executor: ShardExecutor, adapters: Sequence[Adapter], signatures: SourceSignatures
) -> Iterator[AdapterStatistics]:
    """Read the adapters in one pass, then cache and yield the statistics of each. All sketches must fit in memory."""
    costs = estimate_statistics_costs(adapters)
    with executor.run_pass("Hashing", tasks.compute_shard_statistics, adapters, costs, signatures) as results:
        yield from store_statistics(executor.cache, adapters, results)


def estimate_statistics_costs(adapters: Sequence[Adapter]) -> dict[str, ModuleCost]:
    """Return the cost of hashing and sketching each module."""
    return {
        module_name: estimate_statistics_cost(usage, SKETCH_BYTES * len(adapters))
        for module_name, usage in compute_module_usage(adapters).items()
    }


def store_statistics(
    cache: Cache, adapters: Sequence[Adapter], shard_results: Iterable[ShardStatistics]
) -> Iterator[AdapterStatistics]:
    """Combine shards that cover every module, then cache and yield the statistics of each adapter."""
    module_indices = {module_name: index for index, module_name in enumerate(compute_module_usage(adapters))}
    combined = allocate_statistics(len(adapters), tuple(module_indices))
    for result in shard_results:
        columns = [module_indices[module_name] for module_name in result.modules]
        combined.sketches = promote_array(combined.sketches, result.sketches.dtype)
        combined.hashes[:, columns] = result.hashes
        combined.moments[:, columns] = result.moments
        combined.sketches[:, columns] = result.sketches

    for row, adapter in enumerate(adapters):
        module_names, structure_hash = _hash_structure(adapter.layout)
        columns = [module_indices[module_name] for module_name in module_names]
        content_hash = compute_digest(structure_hash, combined.hashes[row, columns].tolist())
        statistics = AdapterStatistics(
            content_hash, module_names, combined.moments[row, columns], narrow_sketches(combined.sketches[row, columns])
        )
        cache.put(f"{STATISTICS_PREFIX}/{content_hash}", statistics, AdapterStatistics)
        yield statistics


@lru_cache(maxsize=16)
def _hash_structure(layout: AdapterLayout) -> tuple[tuple[str, ...], str]:
    """Return the sorted module names, and a hash of the modules' names, scales and shapes."""
    structure = [
        (name, module.scale, module.expert_count, module.rank, module.d_in, module.d_out)
        if isinstance(module, LoraModule)
        else (name, module.structure)
        for name, module in sorted(layout.modules.items())
    ]
    return tuple(sorted(layout.modules)), compute_digest(structure)


def _format_non_finite_error(adapter: Adapter, statistics: AdapterStatistics) -> str:
    module_name = statistics.modules[np.isfinite(statistics.moments).all(axis=1).argmin()]
    module = adapter.layout.modules[module_name]
    file = adapter.files[module.stored_tensors[0].file_index]
    subject = module_name if isinstance(module, LoraModule) or not module.base else f"{module_name} or its base weight"
    return (
        f"{file}: {subject} contains NaN or infinite values, which happens when training diverges. "
        "Retrain the adapter, or add it to the `exclude` setting."
    )
