"""Run the base model on token sequences, and measure a low-rank root of each module's input moment."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.progress import track_progress
from assets_pkg.compute.input_roots import InputRoots
from assets_pkg.errors import InputError
from assets_pkg.model.activations_moments import DenseMoment, OneHotMoment
from assets_pkg.model.loading import BASE_MODEL_REMEDY, LanguageModel, find_members, get_layer_shape


class ModuleShape(NamedTuple):
    """The dimensions of a module's update. An embedding's d_in is its number of rows, and a vector's is 1."""

    d_out: int
    d_in: int
    expert_count: int = 1


class _UnsupportedModuleError(Exception):
    """The message continues a sentence that starts with the module's name."""


def measure_input_roots(
    language_model: LanguageModel, shapes: Mapping[str, ModuleShape], sequences: Sequence[list[int]], rank: int
) -> InputRoots:
    """Return roots of the mean of xxᵀ over every token but the first of each sequence.

    A module that receives only some tokens, such as an expert, has x = 0 for the others. An embedding's x is one-hot,
    and that of a vector (a bias, or the gain of a normalization) is the constant 1.

    Args:
        language_model: The base model.
        shapes: The modules to measure.
        sequences: Token ids, at least two per sequence and at most the context length.
        rank: The maximum number of columns in a linear layer's root.

    Raises:
        InputError: If the model has no key-value cache, or an input is not finite.
    """
    roots: dict[str, Array] = {name: np.zeros((shape.d_in, 1), np.float32) for name, shape in shapes.items()}
    recorder = _InputRecorder(rank)
    with ExitStack() as hooks:
        for name, shape in shapes.items():
            try:
                hooks.enter_context(recorder.register_layer(name, _find_layer(language_model, name, shape), shape))
            except _UnsupportedModuleError as error:
                recorder.unsupported_reasons[name] = str(error)
        if recorder.moments:
            _run_sequences(language_model, sequences, recorder)
    token_count = sum(len(sequence) - 1 for sequence in sequences)
    with language_model.enter_inference():
        for name, moment in recorder.moments.items():
            if moment.row_count:
                roots[name] = np.ascontiguousarray(moment.compute_root() / token_count**0.5, np.float32)
    return InputRoots(roots, recorder.unsupported_reasons)


class _InputRecorder:
    """Adds the inputs of layers to their moments, while `is_enabled`."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.is_enabled = False
        self.moments: dict[str, DenseMoment | OneHotMoment] = {}
        self.unsupported_reasons: dict[str, str] = {}

    def register_layer(self, name: str, layer: Any, shape: ModuleShape) -> Any:
        """Record the inputs of `layer` under `name`, and return the hook's handle."""
        import torch

        is_one_hot = shape.d_in == 1 or isinstance(layer, torch.nn.Embedding)
        self.moments[name] = (OneHotMoment if is_one_hot else DenseMoment)(shape.d_in, self.rank)
        return layer.register_forward_hook(partial(self._record_input, name, shape), with_kwargs=True)

    def _record_input(
        self, name: str, shape: ModuleShape, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
    ) -> None:
        import torch

        if not self.is_enabled:
            return
        moment = self.moments[name]
        inputs: Any = next(iter([*args, *kwargs.values()]), None)
        if not torch.is_tensor(inputs):
            self.unsupported_reasons[name] = "does not take a tensor as its first argument"
        elif isinstance(moment, DenseMoment):
            if not inputs.isfinite().all():
                raise InputError(f"The base model gives {name} a NaN or infinite input. {BASE_MODEL_REMEDY}")
            moment.add_rows(inputs.reshape(-1, shape.d_in))
        elif shape.d_in == 1:
            moment.add_indices(np.zeros(inputs.shape[:-1].numel(), int))
        elif inputs.is_floating_point() or inputs.shape != output.shape[:-1]:
            # Some position embeddings, such as OPT's, derive the indices from an attention mask.
            self.unsupported_reasons[name] = "is an embedding whose argument is not the indices of its rows"
        else:
            moment.add_indices(inputs.cpu().numpy().ravel())


def _find_layer(language_model: LanguageModel, name: str, shape: ModuleShape) -> Any:
    """Return the layer whose input the update of the module `name` multiplies."""
    import torch

    if shape.expert_count > 1:
        raise _UnsupportedModuleError("has fused experts, whose separate inputs the model does not expose")
    try:
        member = find_members(language_model, [name])[name]
    except InputError:
        raise _UnsupportedModuleError(f"is not in the base model {language_model.name}") from None
    layer = member
    if isinstance(member, torch.nn.Parameter):
        layers = language_model.model.modules()
        layer = next(item for item in layers if any(value is member for value in item.parameters(recurse=False)))
    weight = member if member is not layer else getattr(layer, "weight", None)
    is_vector = weight is not None and weight.ndim == 1
    actual_shape = (len(weight), 1) if weight is not None and is_vector else get_layer_shape(layer)
    if actual_shape is None:
        raise _UnsupportedModuleError(f"belongs to a {type(layer).__name__}; expected a linear or embedding layer")
    if actual_shape != (shape.d_out, shape.d_in):
        raise _UnsupportedModuleError(
            f"has (d_out, d_in) = {actual_shape} in the base model {language_model.name}; expected "
            f"{(shape.d_out, shape.d_in)}, as in the adapters"
        )
    return layer


def _run_sequences(language_model: LanguageModel, sequences: Sequence[list[int]], recorder: _InputRecorder) -> None:
    """Run one sequence at a time, so that there is no padding.

    The first token, whose activations are outliers in many models, runs separately and unrecorded. Its row cannot be
    dropped afterwards, since a layer such as an expert receives the tokens in another order.
    """
    import torch

    model = language_model.model
    with language_model.enter_inference(), track_progress("Input moments", len(sequences)) as advance_progress:
        for sequence in sequences:
            tokens = torch.tensor([sequence], device=model.device)
            recorder.is_enabled = False
            cache = getattr(model(input_ids=tokens[:, :1], use_cache=True), "cache", None)
            if cache is None:
                raise InputError(
                    f"The base model {language_model.name} ({type(model).__name__}) returns no key-value cache, which "
                    "the activation metric needs. Use --metric output."
                )
            recorder.is_enabled = True
            model(input_ids=tokens[:, 1:], cache=cache, use_cache=True)
            advance_progress(1)
