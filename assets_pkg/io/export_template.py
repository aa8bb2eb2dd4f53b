"""Choose the format and the spelling in which a combination of adapters is written."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from assets_pkg.errors import InputError
from assets_pkg.io.adapter import FULL_FORMAT, Adapter, AdapterLayout, DenseModule, LoraModule, Module, TensorInfo

# The endings of lora_A's and lora_B's keys that can follow any module name in a file without a config.
KEY_SUFFIXES = (
    (".lora_down.weight", ".lora_up.weight"),
    (".lora_A.weight", ".lora_B.weight"),
    (".lora_A.default.weight", ".lora_B.default.weight"),
    (".lora.down.weight", ".lora.up.weight"),
)
EMBEDDING_SUFFIXES = (".lora_embedding_A", ".lora_embedding_B")
CONVOLUTION_NAME_PATTERN = re.compile(r"conv(?![a-z])[^.]*$")


def can_hold_lora(module: Module) -> bool:
    """Return whether a LoRA can target the module. It cannot target a bias, a norm's weight or a bare parameter."""
    return isinstance(module, LoraModule) or module.layer_type != "parameter"


def get_lora_modules(layout: AdapterLayout) -> dict[str, LoraModule]:
    """Return the low-rank modules of a layout, which in an export template are all of them."""
    return {name: module for name, module in layout.modules.items() if isinstance(module, LoraModule)}


def create_export_template(
    adapters: Sequence[Adapter], module_names: Collection[str], base_model: str = ""
) -> AdapterLayout:
    """Return a LoRA's layout that has all `module_names` in one spelling, since a loader would skip any other.

    Args:
        adapters: The aligned adapters to combine.
        module_names: The modules of any of them that a LoRA can hold.
        base_model: The base model to record if no adapter names one, as no full fine-tune does.

    Raises:
        InputError: The adapters have several spellings, and none of those covers every module.
    """
    original_layouts = list(dict.fromkeys(adapter.layout for adapter in adapters))
    lora_layouts = {layout: _convert_to_lora(layout) for layout in original_layouts}
    # A convolution's kernel size is unknown in some kinds of update, which flatten it.
    examples: dict[str, LoraModule] = {}
    for layout in lora_layouts.values():
        for name, module in get_lora_modules(layout).items():
            examples[name] = max(examples.get(name, module), module, key=lambda item: len(item.lora_a.shape))
    modules = {name: examples[name] for name in module_names}
    lora_adapters = [replace(adapter, layout=lora_layouts[adapter.layout]) for adapter in adapters]
    template = _choose_spelling(lora_adapters, modules)

    if template.format == FULL_FORMAT:
        donor = next((layout for layout in original_layouts if layout.format == "peft"), AdapterLayout("peft", {}))
        template = replace(donor, modules=template.modules, stored_names=template.stored_names)
    export_config = template.export_config
    layer_types = {
        module.layer_type
        for layout in original_layouts
        for module in layout.modules.values()
        if isinstance(module, DenseModule)
    }
    if "fan_in_fan_out" in layer_types:
        export_config = export_config | {"fan_in_fan_out": True}
    shaped_modules: dict[str, Module] = {
        name: _adopt_kernel_size(module, modules[name]) for name, module in get_lora_modules(template).items()
    }
    return replace(
        template, modules=shaped_modules, export_config=export_config, base_model=template.base_model or base_model
    )


def list_flattened_convolutions(template: AdapterLayout) -> list[str]:
    """Return the modules of `template` that are named like convolutions, but whose factors have no kernel size."""
    return [
        name
        for name, module in get_lora_modules(template).items()
        if len(module.lora_a.shape) == 2 and CONVOLUTION_NAME_PATTERN.search(name)
    ]


def _convert_to_lora(layout: AdapterLayout) -> AdapterLayout:
    """Return the layout with the keys and shapes of a rank-1 LoRA for each dense module that can hold one."""
    lora_modules = get_lora_modules(layout)
    if len(lora_modules) == len(layout.modules):
        return layout
    default_suffixes = KEY_SUFFIXES[0] if layout.format == "kohya" else KEY_SUFFIXES[1]
    suffixes = _find_key_suffixes(lora_modules) or default_suffixes
    modules: dict[str, Module] = {}
    for name, module in layout.modules.items():
        if isinstance(module, LoraModule):
            modules[name] = module
        elif can_hold_lora(module):
            is_peft_embedding = module.layer_type == "embedding" and layout.format not in ("kohya", "diffusers")
            suffix_a, suffix_b = EMBEDDING_SUFFIXES if is_peft_embedding else suffixes
            stored_name = layout.stored_names.get(name, name)
            shape_b = (module.d_out, *[1] * (len(module.shape) - 1))
            # In an MLX layout, a tensor that is not transposed would be taken for a stack of experts.
            lora_a = TensorInfo(stored_name + suffix_a, 0, 0, "F32", (1, *module.shape[1:]), is_transposed=True)
            lora_b = lora_a._replace(key=stored_name + suffix_b, shape=shape_b)
            modules[name] = LoraModule(lora_a, lora_b, 1.0, tied_module=module.tied_module)
    stored_names = {name: stored_name for name, stored_name in layout.stored_names.items() if name in modules}
    return replace(layout, modules=modules, stored_names=stored_names)


def _adopt_kernel_size(module: LoraModule, example: LoraModule) -> LoraModule:
    if len(module.lora_a.shape) == len(example.lora_a.shape):
        return module
    lora_a = module.lora_a._replace(shape=example.lora_a.shape)
    return module._replace(lora_a=lora_a, lora_b=module.lora_b._replace(shape=example.lora_b.shape))


def _find_key_suffixes(modules: dict[str, LoraModule]) -> tuple[str, str] | None:
    example_key = next((module.lora_a.key for module in modules.values()), "")
    return next((pair for pair in KEY_SUFFIXES if example_key.endswith(pair[0])), None)


def _choose_spelling(adapters: Sequence[Adapter], modules: dict[str, LoraModule]) -> AdapterLayout:
    layouts = list(dict.fromkeys(adapter.layout for adapter in adapters))
    aligned_layouts = [layout for layout in layouts if layout.stored_names or _has_assembled_experts(layout)]
    if not aligned_layouts:
        return _extend_layout(layouts, modules)
    complete_layouts = [
        layout for layout in layouts if len(layout.modules) == len(modules) and not _has_assembled_experts(layout)
    ]
    if complete_layouts:
        # MLX is written as PEFT, so its own spelling is the least likely to load.
        return min(complete_layouts, key=lambda layout: (layout.format == "mlx", bool(layout.stored_names)))

    # The other layouts share one spelling if every name that is not in it was renamed.
    unchanged_layouts = [layout for layout in layouts if layout not in aligned_layouts]
    unchanged_modules = {
        name: module for layout in unchanged_layouts for name, module in get_lora_modules(layout).items()
    }
    is_renaming_complete = all(len(layout.stored_names) == len(layout.modules) for layout in aligned_layouts)
    if is_renaming_complete and len(unchanged_modules) == len(modules):
        return _extend_layout(unchanged_layouts, unchanged_modules)
    example_name = next(adapter.name for adapter in adapters if adapter.layout in aligned_layouts)
    raise InputError(
        f"This zoo cannot be exported: {example_name} names its modules differently from other adapters, and no "
        f"adapter stores all {len(modules):,} modules under one naming, so the export would load only in part. "
        "Convert the adapters to one naming, or build one group with the `include` setting."
    )


def _extend_layout(layouts: Sequence[AdapterLayout], modules: dict[str, LoraModule]) -> AdapterLayout:
    """Return the layout with the most modules, with the rest of `modules` added in the spelling of its keys."""
    layout = max(layouts, key=lambda layout: len(layout.modules))
    suffixes = _find_key_suffixes(get_lora_modules(layout))

    def respell_keys(name: str, module: LoraModule) -> LoraModule:
        if suffixes is None or module.lora_a.key.endswith(suffixes[0]) or "lora_embedding" in module.lora_a.key:
            return module
        lora_a = module.lora_a._replace(key=name + suffixes[0])
        lora_b = module.lora_b._replace(key=name + suffixes[1])
        return module._replace(lora_a=lora_a, lora_b=lora_b)

    all_modules = {name: layout.modules.get(name) or respell_keys(name, module) for name, module in modules.items()}
    return replace(layout, modules=all_modules)


def _has_assembled_experts(layout: AdapterLayout) -> bool:
    return any(module.blocks for module in get_lora_modules(layout).values())
