"""Apply a low-rank update to a model for the duration of a `with` block, at any strength."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from assets_pkg.errors import InputError
from assets_pkg.kernels.merge import LowRankFactors
from assets_pkg.model.loading import BASE_MODEL_REMEDY, LanguageModel, find_members, find_modules


class ModelUpdate:
    """An update in float32, bound to the modules of a model.

    A layer's update is added to its output, as PEFT does, so a tied weight's other use is unaffected. A parameter that
    is targeted directly, such as fused experts, is replaced by a float32 sum. The base weights are never written to.

    Args:
        language_model: The base model.
        factors: The update at strength 1, by the zoo's module name. Fused experts are in PEFT's layout.

    Raises:
        InputError: If the modules do not match the model's.
    """

    def __init__(self, language_model: LanguageModel, factors: Mapping[str, LowRankFactors]) -> None:
        import torch

        members = find_members(language_model, factors)
        layer_shapes = {}
        for name, member in members.items():
            shape = (len(factors[name].lora_b), factors[name].lora_a.shape[1])
            if not isinstance(member, torch.nn.Parameter):
                layer_shapes[name] = shape
            elif tuple(member.shape[-2:]) not in (shape, shape[::-1]):
                raise InputError(
                    f"Parameter {name} of the base model {language_model.name} has shape {tuple(member.shape)}; "
                    f"expected matrices with (d_out, d_in) = {shape}, as in the adapters. {BASE_MODEL_REMEDY}"
                )
        find_modules(language_model, layer_shapes)

        def convert_factor(factor: Any) -> Any:
            return torch.as_tensor(factor.astype("float32", order="C"), device=language_model.model.device)

        with language_model.enter_inference():
            self._terms = [
                (member, convert_factor(factors[name].lora_a), convert_factor(factors[name].lora_b))
                for name, member in members.items()
            ]

    @contextmanager
    def apply_strength(self, strength: float) -> Iterator[None]:
        """Make the model compute with W + strength · ΔW inside the block."""
        import torch

        with ExitStack() as stack:
            for member, lora_a, lora_b in self._terms:
                is_parameter = isinstance(member, torch.nn.Parameter)
                apply_term = _replace_parameter if is_parameter else _add_to_output
                stack.enter_context(apply_term(member, lora_a, lora_b, strength))
            yield


@contextmanager
def _add_to_output(layer: Any, lora_a: Any, lora_b: Any, strength: float) -> Iterator[None]:
    import torch

    def add_update(_: Any, arguments: tuple[Any, ...], output: Any) -> Any:
        inputs = arguments[0]
        if isinstance(layer, torch.nn.Embedding):
            # Gemma, among others, scales the embeddings inside the layer.
            projection = lora_a.T[inputs] * getattr(layer, "embed_scale", 1.0)
        else:
            projection = inputs @ lora_a.T
        return output + (strength * projection) @ lora_b.T

    # A mixture of experts' router may return its choices rather than a product, so its weight has to change.
    if isinstance(layer, torch.nn.Linear) and type(layer).forward is not torch.nn.Linear.forward:
        with _replace_parameter(layer.weight, lora_a, lora_b, strength):
            yield
    else:
        with layer.register_forward_hook(add_update):
            yield


@contextmanager
def _replace_parameter(parameter: Any, lora_a: Any, lora_b: Any, strength: float) -> Iterator[None]:
    original = parameter.data
    expert_count = len(original) if original.ndim == 3 else 1
    d_out = len(lora_b)
    d_in = lora_a.shape[1]
    update = lora_b.reshape(d_out, -1, expert_count).permute(2, 0, 1) @ lora_a.reshape(expert_count, -1, d_in)
    if original.shape[-2:] != (d_out, d_in):
        update = update.mT
    parameter.data = original.add(update.reshape(original.shape), alpha=strength)
    del update
    try:
        yield
    finally:
        parameter.data = original
