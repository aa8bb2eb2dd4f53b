"""Give two hashed zoos the same modules, for the inner products between them."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from assets_pkg._utils.hashing import compute_digest
from assets_pkg.compute.zoo import Zoo
from assets_pkg.errors import InputError
from assets_pkg.io.adapter import AdapterLayout, TensorInfo
from assets_pkg.io.expert_fusion import fuse_experts
from assets_pkg.io.module_filter import ModuleFilter
from assets_pkg.io.module_names import align_layouts
from assets_pkg.io.tied_modules import untie_conflicting_modules
from assets_pkg.metrics import Metric, is_linear_metric


def align_zoos(zoo: Zoo, other_zoo: Zoo, metric: Metric = "frobenius") -> tuple[Zoo, Zoo]:
    """Return both zoos with the module names, filter and roots of `zoo`, and fused experts wherever either has them.

    Raises:
        InputError: If fusing the experts of `zoo` would change its own inner products under `metric`.
    """
    other_layouts = align_layouts([adapter.layout for adapter in other_zoo.adapters], zoo.adapters)
    layouts = fuse_experts([*(adapter.layout for adapter in zoo.adapters), *other_layouts])
    adapter_count = len(zoo.adapters)
    aligned_zoo = _replace_layouts(zoo, layouts[:adapter_count])
    is_fused = aligned_zoo.content_hashes != zoo.content_hashes and aligned_zoo.modules != zoo.modules
    if is_fused and not (is_linear_metric(metric) and _collect_tensors(aligned_zoo) == _collect_tensors(zoo)):
        raise InputError(
            f"{other_zoo.names[0]} has fused experts and the zoo stores them separately, so they cannot be compared "
            f"under the build's metric ({metric}) and modules. Save both in one layout, or build with "
            "--metric frobenius and all projections of the experts."
        )
    aligned_other_zoo = _replace_layouts(other_zoo, layouts[adapter_count:])
    return aligned_zoo, replace(aligned_other_zoo, module_filter=zoo.module_filter, input_roots=zoo.input_roots)


def align_adapters(zoo: Zoo) -> Zoo:
    """Return a zoo of separately indexed adapters with one name per module, and fused experts wherever any has them."""
    return _replace_layouts(zoo, align_layouts([adapter.layout for adapter in zoo.adapters], ()))


def select_summed_modules(zoo: Zoo) -> Zoo:
    """Return the zoo with exactly the modules that a sum of its adapters has."""
    zoo = drop_unselected_modules(zoo)
    return _replace_layouts(zoo, untie_conflicting_modules([adapter.layout for adapter in zoo.adapters]))


def drop_unselected_modules(zoo: Zoo) -> Zoo:
    """Return a zoo whose layouts have only the modules that its filter selects. Its `norms` still cover the whole.

    Unlike a filter, this reads no other weights, and needs no writable cache for the products of each module.
    """
    if not zoo.module_filter.is_active:
        return zoo
    return replace(restrict_modules(zoo, set(zoo.modules)), module_filter=ModuleFilter())


def restrict_modules(zoo: Zoo, selected_names: Collection[str]) -> Zoo:
    """Return a zoo whose layouts have only the modules in `selected_names`."""
    restricted_layouts = {
        layout: replace(
            layout,
            modules={name: module for name, module in layout.modules.items() if name in selected_names},
            stored_names={name: stored for name, stored in layout.stored_names.items() if name in selected_names},
        )
        for layout in {adapter.layout for adapter in zoo.adapters}
    }
    layouts = [restricted_layouts[adapter.layout] for adapter in zoo.adapters]
    return _replace_layouts(zoo, layouts)


def _collect_tensors(zoo: Zoo) -> set[TensorInfo]:
    """Return the stored tensors of the selected modules."""
    layouts = {adapter.layout for adapter in drop_unselected_modules(zoo).adapters}
    return {tensor for layout in layouts for module in layout.modules.values() for tensor in module.stored_tensors}


def _replace_layouts(zoo: Zoo, layouts: Sequence[AdapterLayout]) -> Zoo:
    adapters = []
    content_hashes = []
    for adapter, content_hash, layout in zip(zoo.adapters, zoo.content_hashes, layouts, strict=True):
        adapters.append(replace(adapter, layout=layout))
        # Renamed or dropped modules give other inner products, which need another cache key.
        is_changed = layout.digest != adapter.layout.digest
        content_hashes.append(compute_digest(content_hash, layout.digest) if is_changed else content_hash)
    return replace(zoo, adapters=adapters, content_hashes=content_hashes)
