"""Write a weighted sum of adapters as one LoRA, without a home."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np

from assets_pkg._utils.formatting import format_count
from assets_pkg.compute.adapter_index import index_adapters
from assets_pkg.compute.executor import ShardExecutor, open_temporary_executor
from assets_pkg.compute.statistics import load_statistics
from assets_pkg.compute.zoo import Zoo, hash_adapters
from assets_pkg.config import Settings
from assets_pkg.errors import InputError
from assets_pkg.io.adapter import Adapter, DenseModule, TensorInfo
from assets_pkg.io.comparability import validate_comparability
from assets_pkg.operations.adapter_directory import (
    WrittenAdapter,
    create_directory_atomically,
    describe_adapter,
    validate_output_directory,
    validate_size,
    write_provenance,
)
from assets_pkg.operations.combination import plan_export, validate_rank, write_merged_adapter
from assets_pkg.operations.failed_checks import FailedCheck, check_adapters
from assets_pkg.operations.zoo_alignment import align_adapters, drop_unselected_modules, restrict_modules

MAX_LISTED_TERMS = 10
COMPARABILITY_REMEDY = (
    "Merge only adapters of one base model. If two names denote the same weights, list them in `same_base_models`, "
    "in the file given as --settings."
)

# Identifies one adapter's module by its files and tensors, which do not change when it is renamed.
ModuleKey = tuple[str, tuple[str, ...], tuple[TensorInfo, ...]]


class MergeTerm(NamedTuple):
    """One adapter of a weighted sum.

    Attributes:
        adapter: Its name.
        location: The argument in which it was found.
        content_hash: A hash of its update.
        coefficient: Its weight.
    """

    adapter: str
    location: str
    content_hash: str
    coefficient: float


@dataclass(frozen=True)
class MergeResult(WrittenAdapter):
    """A weighted sum of adapters. It also has the attributes of `WrittenAdapter`.

    Attributes:
        terms: One per adapter at each location, in the order of the arguments.
    """

    terms: list[MergeTerm]

    def format_lines(self) -> list[str]:
        """Return the caveats, the terms, a description of the adapter, and the code that loads it."""
        term_lines = [f"  {term.coefficient:+g} × {term.adapter}" for term in self.terms[:MAX_LISTED_TERMS]]
        if len(self.terms) > MAX_LISTED_TERMS:
            term_lines.append(f"  and {len(self.terms) - MAX_LISTED_TERMS:,} more")
        outcome = self.format_outcome(f"the sum of {format_count(len(self.terms), 'adapter')}")
        return [*self.caveats, outcome, *term_lines, *self.loading_lines]


def split_weight(argument: str) -> tuple[str, float]:
    """Split `ADAPTER[:WEIGHT]`. An existing path, and any text whose last colon precedes no number, has weight 1."""
    location, _, suffix = argument.rpartition(":")
    if not location or os.path.exists(os.path.expanduser(argument)):
        return argument, 1.0
    try:
        return location, float(suffix)
    except ValueError:
        if os.path.exists(os.path.expanduser(location)):
            raise InputError(
                f"The weight in {argument!r} is {suffix!r}; expected a number, as in {location}:0.5 or {location}:-1."
            ) from None
        return argument, 1.0


def merge_adapters(
    weighted_locations: Sequence[tuple[str, float]], output_directory: Path, settings: Settings, rank: int | None = None
) -> MergeResult:
    """Write Σ w_i ΔW_i as a LoRA. The directory is created atomically.

    Args:
        weighted_locations: Resolved locations, each with the weight of every adapter that it holds.
        output_directory: A new or empty directory outside the locations.
        settings: The selection, the base model and the engine.
        rank: As for `plan_export`.

    Raises:
        InputError: If an argument or an adapter is invalid, the adapters are not comparable, or their sum is zero.
    """
    rank = validate_rank(rank)
    validate_output_directory(output_directory, [location for location, _ in weighted_locations])
    # The cache keeps the norm of each module from the pass that hashes the adapters.
    with open_temporary_executor(settings) as executor:
        zoo, terms, failed_checks = _read_terms(executor, weighted_locations, settings)
        zoo, coefficients = _combine_duplicates(zoo, terms)
        unchanged_keys = _find_unchanged_modules(executor, zoo)
        zoo = align_adapters(zoo)
        # Without a named base model, a shared module is the only evidence that two adapters have the same one.
        has_named_base = settings.base_model or all(adapter.layout.base_model for adapter in zoo.adapters)
        validate_comparability(
            zoo.adapters, settings.same_base_models, COMPARABILITY_REMEDY, requires_shared_modules=not has_named_base
        )
        selected_zoo = drop_unselected_modules(zoo.filter_modules(settings.module_filter))
        plan = plan_export(
            _drop_unchanged_modules(selected_zoo, unchanged_keys), rank, zoo.modules, settings.base_model
        )
        validate_size(plan, "sum")
        with create_directory_atomically(output_directory) as staging_directory:
            norms = write_merged_adapter(executor, plan, np.array(coefficients), staging_directory, measures_norm=True)
            if not norms.retained:
                raise InputError(
                    "The sum is zero in every module that a LoRA can hold, so nothing was written. "
                    "Check that the adapters were trained, and that --base-model is the model before fine-tuning."
                )
            fields = describe_adapter(plan, norms, output_directory, failed_checks, base_model=settings.base_model)
            result = MergeResult(**vars(fields), terms=terms)
            details = {"base_model": settings.base_model or None, "adapters": [term._asdict() for term in terms]}
            write_provenance(staging_directory, result, settings.module_filter, details)
    return result


def _read_terms(
    executor: ShardExecutor, weighted_locations: Sequence[tuple[str, float]], settings: Settings
) -> tuple[Zoo, list[MergeTerm], list[FailedCheck]]:
    """Return a zoo with one adapter per term, those terms, and the adapters' failed checks."""
    zoos = {}
    failed_checks = []
    for location in dict.fromkeys(location for location, _ in weighted_locations):
        index = index_adapters(executor, location, settings)
        zoos[location] = hash_adapters(executor, index)
        failed_checks += check_adapters(location, index, zoos[location].norms)
    terms = [
        MergeTerm(name, location, content_hash, weight)
        for location, weight in weighted_locations
        for name, content_hash in zip(zoos[location].names, zoos[location].content_hashes, strict=True)
    ]
    return reduce(Zoo.concatenate, (zoos[location] for location, _ in weighted_locations)), terms, failed_checks


def _combine_duplicates(zoo: Zoo, terms: Sequence[MergeTerm]) -> tuple[Zoo, list[float]]:
    """Return each distinct update whose weights do not cancel, and their sum, so that a repetition adds no rank."""
    indices_by_hash = defaultdict(list)
    for index, term in enumerate(terms):
        indices_by_hash[term.content_hash].append(index)
    weights = {
        indices[0]: weight
        for indices in indices_by_hash.values()
        if (weight := math.fsum(terms[index].coefficient for index in indices))
    }
    if not weights:
        raise InputError("The weights of every adapter add up to 0; expected a non-zero weight, as in ADAPTER:0.5.")
    return zoo.select(list(weights)), list(weights.values())


def _get_module_key(adapter: Adapter, module_name: str) -> ModuleKey:
    return adapter.root, adapter.files, tuple(adapter.layout.modules[module_name].stored_tensors)


def _find_unchanged_modules(executor: ShardExecutor, zoo: Zoo) -> set[ModuleKey]:
    """Return the dense modules whose update is zero, such as the frozen layers of a full fine-tune."""
    keys = set()
    for adapter, content_hash in zip(zoo.adapters, zoo.content_hashes, strict=True):
        if statistics := load_statistics(executor.cache, content_hash):
            for name, squared_norm in zip(statistics.modules, statistics.moments[:, 0], strict=True):
                if not squared_norm and isinstance(adapter.layout.modules[name], DenseModule):
                    keys.add(_get_module_key(adapter, name))
    return keys


def _drop_unchanged_modules(zoo: Zoo, unchanged_keys: set[ModuleKey]) -> Zoo:
    """Return the zoo without the modules that no adapter changes, or all of it if that would leave none."""
    if not unchanged_keys:
        return zoo
    changed_names = {
        name
        for adapter in zoo.adapters
        for name in adapter.layout.modules
        if _get_module_key(adapter, name) not in unchanged_keys
    }
    return restrict_modules(zoo, changed_names) if changed_names else zoo
