"""Present per-expert modules as fused ones, where other adapters have the same experts fused."""

import re
from collections.abc import Sequence
from dataclasses import replace

from assets_pkg.io.adapter import Adapter, AdapterLayout, ExpertBlock, LoraModule
from assets_pkg.io.canonical_names import get_canonical_name
from assets_pkg.io.formats.peft_experts import CURRENT_GENERATION, GENERATION_CONVENTION

# The projections that a fused parameter stacks along its output dimension. Any other parameter is one projection.
STACKED_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj")}
# These models interleave the rows of gate_proj and up_proj.
INTERLEAVED_MODEL_PATTERN = re.compile(r"gpt.?oss|inkling", re.IGNORECASE)


def fuse_experts(layouts: Sequence[AdapterLayout]) -> list[AdapterLayout]:
    """Return `layouts`, with per-expert modules replaced by the fused module that another layout has for them.

    Experts that cannot be fused with certainty are left as they are, for `validate_comparability` to reject.
    """
    distinct_layouts = list(dict.fromkeys(layouts))
    fused_modules = _find_fused_modules(distinct_layouts)
    if not fused_modules:
        return list(layouts)
    fused_layouts = {layout: _fuse_layout(layout, fused_modules) for layout in distinct_layouts}
    return [fused_layouts[layout] for layout in layouts]


def fuse_adapter_experts(adapters: Sequence[Adapter]) -> list[Adapter]:
    """Return `adapters` with `fuse_experts` applied to their layouts."""
    layouts = fuse_experts([adapter.layout for adapter in adapters])
    return [replace(adapter, layout=layout) for adapter, layout in zip(adapters, layouts, strict=True)]


def _find_fused_modules(layouts: Sequence[AdapterLayout]) -> dict[str, LoraModule]:
    """Return an example of each fused module whose orientation and row order are known, by name."""
    is_interleaved_model = any(INTERLEAVED_MODEL_PATTERN.search(layout.base_model) for layout in layouts)
    fused_modules = {}
    for layout in layouts:
        if layout.conventions.get(GENERATION_CONVENTION) != CURRENT_GENERATION:
            continue
        for name, module in layout.modules.items():
            if not isinstance(module, LoraModule):
                continue
            # Square projections identify gpt-oss where the base model's name does not.
            may_be_interleaved = is_interleaved_model or module.d_out == 2 * module.d_in
            if module.expert_count > 1 and not (module.parameter_name in STACKED_PROJECTIONS and may_be_interleaved):
                fused_modules[name] = module
    return fused_modules


def _fuse_layout(layout: AdapterLayout, fused_modules: dict[str, LoraModule]) -> AdapterLayout:
    if GENERATION_CONVENTION in layout.conventions:
        return layout
    modules = dict(layout.modules)
    plain_modules = {
        name: module for name, module in modules.items() if isinstance(module, LoraModule) and not module.diagonal
    }
    names_by_canonical_name = {get_canonical_name(name): name for name in plain_modules}
    for fused_name, example in fused_modules.items():
        projections = STACKED_PROJECTIONS.get(example.parameter_name, (example.parameter_name,))
        prefix = get_canonical_name(fused_name).removesuffix(example.parameter_name)
        names_by_position = {
            (expert_index, projection_index): name
            for expert_index in range(example.expert_count)
            for projection_index, projection in enumerate(projections)
            if (name := names_by_canonical_name.get(f"{prefix}{expert_index}_{projection}")) in modules
        }
        shapes = {(modules[name].d_out * len(projections), modules[name].d_in) for name in names_by_position.values()}
        has_extra_expert = any(
            f"{prefix}{example.expert_count}_{projection}" in names_by_canonical_name for projection in projections
        )
        if shapes == {(example.d_out, example.d_in)} and not has_extra_expert:
            experts = {position: plain_modules[name] for position, name in names_by_position.items()}
            for name in names_by_position.values():
                del modules[name]
            modules[fused_name] = _create_fused_module(experts, example)
    return layout if modules.keys() == layout.modules.keys() else replace(layout, modules=modules)


def _create_fused_module(experts: dict[tuple[int, int], LoraModule], example: LoraModule) -> LoraModule:
    """Return a module like `example`, given the modules by expert index and projection index.

    Each expert's lora_A stacks those of its projections, and its lora_B is block-diagonal. The rest is zero.
    """
    scale = max((module.scale for module in experts.values()), key=abs)
    ranks = [0] * example.expert_count
    blocks = []
    for (expert_index, projection_index), module in experts.items():
        blocks.append(
            ExpertBlock(
                module.lora_a,
                module.lora_b,
                relative_scale=module.scale / scale if scale else 1.0,
                expert_index=expert_index,
                rank_offset=ranks[expert_index],
                output_offset=projection_index * module.d_out,
            )
        )
        ranks[expert_index] += module.rank
    fused_rank = max(ranks) * example.expert_count
    return example._replace(
        lora_a=blocks[0].lora_a._replace(shape=(fused_rank, example.d_in)),
        lora_b=blocks[0].lora_b._replace(shape=(example.d_out, fused_rank)),
        scale=scale,
        blocks=tuple(blocks),
    )
