"""Separate an output layer from the embedding to which it is tied, where a sum of adapters changes them differently."""

from collections.abc import Sequence
from dataclasses import replace

from assets_pkg.io.adapter import AdapterLayout, LoraModule, Module, Operand, Term
from assets_pkg.io.tensors import transpose_tensor


def untie_conflicting_modules(layouts: Sequence[AdapterLayout]) -> list[AdapterLayout]:
    """Return `layouts`, with a module for each tied output layer whose sum is not that of its embedding.

    That is so if another adapter changes only the embedding, or only the output layer.
    """
    distinct_layouts = set(layouts)
    ties = {
        (name, module.tied_module)
        for layout in distinct_layouts
        for name, module in layout.modules.items()
        if module.tied_module
    }
    conflicting_names = {
        name
        for name, head_name in ties
        for layout in distinct_layouts
        if head_name in layout.modules or (name in layout.modules and not layout.modules[name].tied_module)
    }
    untied_layouts = {layout: _untie_layout(layout, conflicting_names) for layout in distinct_layouts}
    return [untied_layouts[layout] for layout in layouts]


def _untie_layout(layout: AdapterLayout, names: set[str]) -> AdapterLayout:
    new_modules: dict[str, Module] = {}
    for name in names & layout.modules.keys():
        module = layout.modules[name]
        if head_name := module.tied_module:
            module = (
                module._replace(tied_module="") if isinstance(module, LoraModule) else replace(module, tied_module="")
            )
            new_modules |= {name: module, head_name: _transpose_embedding(module, head_name)}
    return replace(layout, modules=layout.modules | new_modules) if new_modules else layout


def _transpose_embedding(module: Module, head_name: str) -> Module:
    if isinstance(module, LoraModule):
        return module._replace(
            lora_a=transpose_tensor(module.lora_b)._replace(key=f"{head_name}.lora_A.weight"),
            lora_b=transpose_tensor(module.lora_a)._replace(key=f"{head_name}.lora_B.weight"),
        )
    return replace(
        module,
        shape=module.shape[::-1],
        terms=tuple(map(_transpose_term, module.terms)),
        layer_type="linear",
        normalizes_inputs=bool(module.magnitude) and not module.normalizes_inputs,
        base=module.base and module.base._replace(tensor=transpose_tensor(module.base.tensor)),
    )


def _transpose_term(term: Term) -> Term:
    if term.operation == "token_difference":  # its operand has one row per token in either layer type
        return term
    operands = (
        Operand(*(transpose_tensor(tensor) for tensor in (operand.right, operand.left) if tensor))
        for operand in term.operands
    )
    return term._replace(operands=tuple(operands))
