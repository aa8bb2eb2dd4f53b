"""Confirm that one adapter is a truncated copy of another, from cached results and without reading weights."""

import math
from functools import cached_property, lru_cache

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.analysis.near_duplicates import MAX_UNIT_RESIDUAL, MIN_COPY_COSINE, is_projection_in_every_unit
from assets_pkg.compute.executor import ShardExecutor
from assets_pkg.compute.module_grams import ModuleGrams
from assets_pkg.compute.sharding import compute_module_usage
from assets_pkg.compute.statistics import compute_statistics, load_statistics
from assets_pkg.compute.zoo import Zoo
from assets_pkg.kernels.sketch import SKETCH_DIMENSION

MAX_TESTED_MODULES = 8
MAX_CACHED_ADAPTERS = 64
# Relative to the largest singular value of a float32 sketch.
MIN_SINGULAR_VALUE = 1e-6
MIN_SPARE_DIMENSIONS = 4
# Rounding lora_B to bfloat16 moves about 0.002 of the norm out of its column space.
MAX_OUTSIDE_NORM = 0.01


class TruncationTester:
    """Tests pairs of a zoo's adapters in two ways, either of which suffices.

    The Grams of the units show an exact projection of any rank. The sketches show a subspace of the original's column
    space, which includes dropped rank-one terms, if the original's rank is below their dimension.

    Args:
        executor: Provides the cached sketches, and recomputes any that are missing.
        zoo: The adapters.
        module_grams: Their Grams by unit, if there are any.
        error_bound: The approximation error of a cosine in `module_grams`.
    """

    def __init__(self, executor: ShardExecutor, zoo: Zoo, module_grams: ModuleGrams | None, error_bound: float) -> None:
        self._executor = executor
        self._zoo = zoo
        self._indices = {name: index for index, name in enumerate(zoo.names)}
        self._unit_grams = module_grams.module_unit_grams if module_grams and error_bound <= MAX_UNIT_RESIDUAL else None
        self._unit_indices = {name: index for index, name in enumerate(module_grams.names if module_grams else ())}
        self._get_sketches = lru_cache(MAX_CACHED_ADAPTERS)(self._load_sketches)

    def is_truncation(self, original: str, copy: str) -> bool:
        """Return whether the adapter called `copy` is a part of the one called `original`."""
        return self._is_projection(original, copy) or self._is_proper_subspace(original, copy)

    def _is_projection(self, original: str, copy: str) -> bool:
        if self._unit_grams is None:
            return False
        i, j = self._unit_indices[original], self._unit_indices[copy]
        # An update is also nearly a projection of its recast copy, since rounding error is orthogonal to it.
        is_smaller = self._unit_grams[:, j, j].sum() < MIN_COPY_COSINE**2 * self._unit_grams[:, i, i].sum()
        return bool(is_smaller) and is_projection_in_every_unit(self._unit_grams, i, j)

    def _is_proper_subspace(self, original: str, copy: str) -> bool:
        original_sketches = self._get_sketches(original)
        copy_sketches = self._get_sketches(copy)
        if not copy_sketches or not copy_sketches.keys() <= original_sketches.keys():
            return False
        module_names = list(copy_sketches)[:: math.ceil(len(copy_sketches) / MAX_TESTED_MODULES)]
        # Almost every candidate fails in the first module, which costs a fraction of all.
        if self._measure_containment(original_sketches, copy_sketches, module_names[:1])[0] is False:
            return False
        is_contained, has_lower_rank = self._measure_containment(original_sketches, copy_sketches, module_names)
        return bool(is_contained) and (has_lower_rank or len(copy_sketches) < len(original_sketches))

    def _measure_containment(
        self, original_sketches: dict[str, Array], copy_sketches: dict[str, Array], module_names: list[str]
    ) -> tuple[bool | None, bool]:
        """Return whether the copy is in the original's column spaces (None if unknown), and has a lower rank in any."""
        originals = np.array([original_sketches[name] for name in module_names], float)
        copies = np.array([copy_sketches[name] for name in module_names], float)
        bases, singular_values, _ = np.linalg.svd(originals)
        is_spanned = singular_values > MIN_SINGULAR_VALUE * singular_values[:, :1]
        ranks = is_spanned.sum(axis=1)
        # A column space that fills the output space, or the sketch, contains any other.
        is_informative = ranks + MIN_SPARE_DIMENSIONS <= [self._sketched_dimensions[name] for name in module_names]
        outside_norms = np.linalg.norm(bases.mT @ copies * ~is_spanned[:, :, None], axis=(1, 2))
        is_inside = outside_norms <= MAX_OUTSIDE_NORM * np.linalg.norm(copies, axis=(1, 2))
        if not is_informative.any():
            return None, False
        if not is_inside[is_informative].all():
            return False, False
        copy_ranks = np.linalg.matrix_rank(copies, rtol=MIN_SINGULAR_VALUE)
        # A singular value near the threshold must not make a recast copy count as one of lower rank.
        certain_ranks = (singular_values > 10 * MIN_SINGULAR_VALUE * singular_values[:, :1]).sum(axis=1)
        return True, bool((copy_ranks < certain_ranks).any())

    @cached_property
    def _sketched_dimensions(self) -> dict[str, int]:
        """For each selected module, the dimension of the space in which its sketches' columns lie."""
        usages = compute_module_usage(self._zoo.adapters)
        return {name: min(usages[name].example.d_out, SKETCH_DIMENSION) for name in self._zoo.modules}

    def _load_sketches(self, name: str) -> dict[str, Array]:
        """Return the square sketch of each selected module in which the adapter is not zero."""
        index = self._indices[name]
        statistics = load_statistics(self._executor.cache, self._zoo.content_hashes[index])
        if statistics is None:
            [statistics] = compute_statistics(self._executor, [self._zoo.adapters[index]], self._zoo.signatures)
        return {
            module_name: sketch.reshape(SKETCH_DIMENSION, SKETCH_DIMENSION)
            for module_name, sketch in zip(statistics.modules, statistics.sketches, strict=True)
            if module_name in self._sketched_dimensions and sketch.any()
        }
