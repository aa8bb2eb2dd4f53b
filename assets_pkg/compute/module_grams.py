"""The Gram matrix as a sum over resampling units: layers, modules, or groups of adjacent ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg.compute.executor import ShardExecutor
from assets_pkg.compute.inner_product_cache import InnerProductCache
from assets_pkg.compute.zoo import Zoo
from assets_pkg.errors import NotApplicableError
from assets_pkg.io.module_names import get_layer_name, get_natural_sort_key
from assets_pkg.metrics import Metric

MIN_UNIT_COUNT = 6
MAX_UNIT_COUNT = 64
MAX_UNIT_ELEMENTS = 2**27  # in all Gram matrices of one set of units


@dataclass(frozen=True)
class ModuleGrams:
    """A zoo's variance by module, and its Gram matrix by resampling unit.

    Attributes:
        names: The n adapter names.
        modules: The sorted module names.
        variances: (module_count,) The trace of each module's centred Gram matrix. Rounding can make one negative.
        module_unit_grams: (unit_count, n, n) with modules as units, or None if too few modules vary. It is float32
            unless a product is outside that range.
        layer_unit_grams: The same with layers as units, or None if there are none or they equal the module units.
        has_layer_units: Whether enough layers vary to be the units.
    """

    names: tuple[str, ...]
    modules: tuple[str, ...]
    variances: Array
    module_unit_grams: Array | None
    layer_unit_grams: Array | None
    has_layer_units: bool

    def get_units(self, *, prefer_layers: bool) -> tuple[Array, bool]:
        """Return the (unit_count, n, n) Gram matrices, and whether the units are layers.

        Raises:
            NotApplicableError: If fewer than MIN_UNIT_COUNT modules vary.
        """
        if self.module_unit_grams is None:
            varying_count = np.count_nonzero(self.variances > 0)
            raise NotApplicableError(
                f"resampling needs {MIN_UNIT_COUNT} modules that vary, and the zoo has {varying_count}"
            )
        by_layer = prefer_layers and self.has_layer_units
        if by_layer and self.layer_unit_grams is not None:
            return self.layer_unit_grams, by_layer
        return self.module_unit_grams, by_layer


def compute_module_grams(
    executor: ShardExecutor, zoo: Zoo, *, tolerance: float, metric: Metric = "frobenius"
) -> ModuleGrams:
    """Reduce the cached per-module inner products of `zoo`, computing any that are missing."""
    products = InnerProductCache(executor, zoo, tolerance=tolerance, metric=metric)
    # Usually every module varies, and then the variances and the units need only one read of the cache together.
    assignments = _list_unit_assignments(zoo.modules, len(zoo.adapters))
    variances, unit_grams = products.compute_module_sums(assignments)

    # An untrained module is not evidence, and a resample of only such modules would have no cosines.
    varying_modules = [name for name, variance in zip(zoo.modules, variances, strict=True) if variance > 0]
    if varying_modules != zoo.modules:
        unit_grams.clear()
        if assignments := _list_unit_assignments(varying_modules, len(zoo.adapters)):
            _, unit_grams = products.compute_module_sums(assignments)

    return ModuleGrams(
        names=zoo.names,
        modules=tuple(zoo.modules),
        variances=variances,
        module_unit_grams=unit_grams[0] if unit_grams else None,
        layer_unit_grams=unit_grams[1] if len(unit_grams) > 1 else None,
        has_layer_units=_has_enough_layers(varying_modules),
    )


def _has_enough_layers(module_names: Sequence[str]) -> bool:
    return len({get_layer_name(name) for name in module_names} - {None}) >= MIN_UNIT_COUNT


def _list_unit_assignments(module_names: Sequence[str], adapter_count: int) -> list[dict[str, int]]:
    """Return the assignment by module, then the one by layer if it exists and differs. With too few modules, none."""
    if len(module_names) < MIN_UNIT_COUNT:
        return []
    by_module = _assign_units({name: name for name in module_names}, adapter_count)
    if not _has_enough_layers(module_names):
        return [by_module]
    by_layer = _assign_units({name: get_layer_name(name) or name for name in module_names}, adapter_count)
    return [by_module] if by_layer == by_module else [by_module, by_layer]


def _assign_units(group_by_module: Mapping[str, str], adapter_count: int) -> dict[str, int]:
    """Map each module to a unit index. Each group is one unit, unless adjacent groups must merge to fit the limits."""
    groups = sorted(set(group_by_module.values()), key=get_natural_sort_key)
    unit_count = min(len(groups), MAX_UNIT_COUNT, max(MIN_UNIT_COUNT, MAX_UNIT_ELEMENTS // adapter_count**2))
    unit_by_group = {group: index * unit_count // len(groups) for index, group in enumerate(groups)}
    return {module_name: unit_by_group[group] for module_name, group in group_by_module.items()}
