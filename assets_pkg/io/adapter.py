"""The format-independent representation of an adapter: where each module's update is stored, and its formula."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from statistics import median
from typing import Literal, NamedTuple

from assets_pkg._utils.hashing import compute_digest

# The `parameter_name` of a module whose targeted parameter cannot be identified from the files.
UNKNOWN_PARAMETER = "#"
FULL_FORMAT = "full"  # the `format` of a full fine-tune


class TensorInfo(NamedTuple):
    """The location and type of one stored tensor.

    Attributes:
        key: The tensor's key in the state dict.
        file_index: An index into `Adapter.files`.
        offset: The byte offset of the first element in that file.
        dtype: The safetensors dtype name, such as "BF16".
        shape: The logical shape, after any transposition.
        is_transposed: Whether the tensor is a matrix stored in column-major order.
    """

    key: str
    file_index: int
    offset: int
    dtype: str
    shape: tuple[int, ...]
    is_transposed: bool = False


class ExpertBlock(NamedTuple):
    """The stored factors of one projection of one expert, and their position in a fused module.

    Attributes:
        lora_a: Shape (rank, d_in).
        lora_b: Shape (d_out, rank).
        relative_scale: The block's scale, divided by the fused module's.
        expert_index: The expert that the block belongs to.
        rank_offset: The block's first row in that expert's lora_A, and its first column in that expert's lora_B.
        output_offset: The block's first row in lora_B.
    """

    lora_a: TensorInfo
    lora_b: TensorInfo
    relative_scale: float
    expert_index: int
    rank_offset: int
    output_offset: int


class LoraModule(NamedTuple):
    """One module's weight update, scale · lora_B · lora_A.

    Attributes:
        lora_a: Shape (expert_count · rank, d_in, *kernel_size). Expert e has rows `e * rank : (e + 1) * rank`.
        lora_b: Shape (d_out, rank · expert_count, 1, ...). Expert e has columns `e :: expert_count`.
        scale: The multiplier of the product, typically alpha / rank.
        expert_count: The number of fused experts; 1 for an ordinary layer.
        parameter_name: The targeted parameter, if PEFT's `target_parameters` selected it; otherwise "".
        tied_module: The output layer that shares this embedding's update, or "".
        blocks: If the experts are stored separately, their factors. Then `lora_a` and `lora_b` give the shapes of the
            factors that are assembled from them, and cannot be read directly.
        diagonal: AdaLoRA's lora_E, of shape (rank, 1), by which the reader multiplies the rows of lora_A.
    """

    lora_a: TensorInfo
    lora_b: TensorInfo
    scale: float
    expert_count: int = 1
    parameter_name: str = ""
    tied_module: str = ""
    blocks: tuple[ExpertBlock, ...] = ()
    diagonal: TensorInfo | None = None

    @property
    def stored_tensors(self) -> list[TensorInfo]:
        """The tensors that must be read for this module."""
        sources: Sequence[ExpertBlock | LoraModule] = self.blocks or [self]
        factors = [tensor for source in sources for tensor in (source.lora_a, source.lora_b)]
        return [*factors, self.diagonal] if self.diagonal else factors

    @property
    def rank(self) -> int:
        """The rank of one expert's update."""
        return self.lora_a.shape[0] // self.expert_count

    @property
    def d_in(self) -> int:
        """The input dimension, with a convolution's kernel dimensions flattened into it."""
        return math.prod(self.lora_a.shape[1:])

    @property
    def d_out(self) -> int:
        """The output dimension."""
        return self.lora_b.shape[0]

    @property
    def element_count(self) -> int:
        """The total number of elements in lora_A and lora_B."""
        return self.lora_a.shape[0] * (self.d_in + self.d_out)


class Operand(NamedTuple):
    """A matrix that is stored whole (`left`), as a product (`left · right`), or in Tucker form.

    Attributes:
        left: Shape (row_count, ...), with the other dimensions flattened.
        right: Shape (rank, ...), likewise.
        core: Shape (rank, rank, *kernel_size). The matrix is then Σ_ij left[p, i] · core[i, j, k] · right[j, q], with
            the columns (q, k).
    """

    left: TensorInfo
    right: TensorInfo | None = None
    core: TensorInfo | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns."""
        kernel_size = self.core.shape[2:] if self.core else ()
        return self.left.shape[0], math.prod((*(self.right or self.left).shape[1:], *kernel_size))


class Term(NamedTuple):
    """One summand of a `DenseModule`: `scale` times the matrix that `operation` gives.

    Attributes:
        operation: One of
            "hadamard": the elementwise product of the operands, which for one operand is that operand;
            "kronecker": the Kronecker product of two operands;
            "conv1d_kronecker": what PEFT computes for a 3-D second operand, since torch.kron pads the first on the
                left: first[i, j] · second[p, q, k] in row (p, i) and column (q, j, k);
            "difference": the operand minus the base weight;
            "token_difference": the same for the tokens `token_indices`, each a row of the operand, and otherwise zero;
            "truncated_base": the best approximation of rank `rank` to the base weight.
    """

    operation: Literal["hadamard", "kronecker", "conv1d_kronecker", "difference", "token_difference", "truncated_base"]
    operands: tuple[Operand, ...] = ()
    scale: float = 1.0
    rank: int = 0
    token_indices: tuple[int, ...] = ()


class BaseWeight(NamedTuple):
    """A tensor of the base model.

    Attributes:
        path: The absolute path of its file.
        signature: Changes whenever that file does.
        tensor: Its location, in the orientation of the module.
        rounding_dtype: The dtype to round it to when it is read, or "". A fine-tune that was saved at a lower precision
            has the same rounding error, which would otherwise count as an update that all such fine-tunes share.
    """

    path: str
    signature: str
    tensor: TensorInfo
    rounding_dtype: str = ""


# "fan_in_fan_out" is transformers' Conv1D. No LoRA can target a "parameter", such as a bias or a norm's weight.
LayerType = Literal["linear", "fan_in_fan_out", "embedding", "parameter"]


@dataclass(frozen=True)
class DenseModule:
    """One module's weight update, if it is not a pair of low-rank factors. `io.dense_updates` forms its rows.

    The update is S, the sum of the terms. With `magnitude`, it is magnitude · (W + S) / ‖W + S‖ − W for the base
    weight W. This is a dataclass because a serialized union can hold only one kind of named tuple.

    Attributes:
        shape: (d_out, input channels, *kernel_size), in the orientation of a LoRA on the module. A vector is (n, 1).
        terms: The summands.
        method: The fine-tuning method's name, such as "DoRA".
        layer_type: How the model stores the weight. A "linear" layer may be a convolution.
        magnitude: DoRA's norm of each row, or of each input channel if `normalizes_inputs`.
        normalizes_inputs: See `magnitude`.
        base: The base weight, once `attach_base_model` has found it, and only if `needs_base`.
        configured_rank: The rank that the method was configured with, or 0 if it has none.
        scale: The configured multiplier, or None. It is descriptive, since each term has its own.
        initialization: A tensor that training starts at random values, or None.
        tied_module: The output layer that shares this embedding's update, or "".
    """

    shape: tuple[int, ...]
    terms: tuple[Term, ...]
    method: str
    layer_type: LayerType = "linear"
    magnitude: TensorInfo | None = None
    normalizes_inputs: bool = False
    base: BaseWeight | None = None
    configured_rank: int = 0
    scale: float | None = None
    initialization: TensorInfo | None = None
    tied_module: str = ""

    @property
    def expert_count(self) -> int:
        """Always 1. The experts of a fused parameter are stacked along d_out."""
        return 1

    @property
    def d_in(self) -> int:
        """The input dimension, with a convolution's kernel dimensions flattened into it."""
        return math.prod(self.shape[1:])

    @property
    def d_out(self) -> int:
        """The output dimension."""
        return self.shape[0]

    @property
    def rank(self) -> int:
        """An upper bound on the rank of the update."""
        return min(self.d_out, self.d_in)

    @property
    def stored_tensors(self) -> list[TensorInfo]:
        """The tensors that must be read from the adapter's own files."""
        tensors = [tensor for term in self.terms for operand in term.operands for tensor in operand]
        return [tensor for tensor in (*tensors, self.magnitude) if tensor]

    @property
    def element_count(self) -> int:
        """The total number of elements in `stored_tensors`."""
        return sum(math.prod(tensor.shape) for tensor in self.stored_tensors)

    @property
    def needs_base(self) -> bool:
        """Whether the update depends on the base weight."""
        base_operations = ("difference", "token_difference", "truncated_base")
        return bool(self.magnitude) or any(term.operation in base_operations for term in self.terms)

    @property
    def structure(self) -> tuple[object, ...]:
        """A JSON-serializable value that determines the update, together with the values of the tensors."""
        terms = [
            term._replace(operands=())
            + tuple([tensor.shape for tensor in operand if tensor] for operand in term.operands)
            for term in self.terms
        ]
        return self.d_out, self.d_in, terms, bool(self.magnitude), self.normalizes_inputs


Module = LoraModule | DenseModule


class WholeTensor(NamedTuple):
    """A saved tensor that counts only when there is a base model.

    Attributes:
        parameter_name: The model's name for the parameter, such as `lm_head.weight`.
        tensor: The tensor, as stored.
        difference_scale: None if it holds final values. Otherwise the update is this multiple of it.
        token_indices: If it replaces only some rows, their indices.
        duplicate_of: The `parameter_name` of an earlier tensor that is tied to this one, or "".
    """

    parameter_name: str
    tensor: TensorInfo
    difference_scale: float | None = None
    token_indices: tuple[int, ...] = ()
    duplicate_of: str = ""


@dataclass(frozen=True, eq=False)
class AdapterLayout:
    """Everything about an adapter except its name, its paths and its tensors' values.

    Most adapters in a zoo share one instance, so per-layout work runs once. Instances hash and compare by identity;
    use `digest` to compare their content.

    Attributes:
        format: "peft", "mlx", "kohya", "diffusers", or "full" for a full fine-tune.
        modules: The updates, by module name.
        base_model: The base model's name or path, or "" if it was not saved.
        base_model_revision: The Hub revision of the base model, or "".
        base_model_hashes: Hashes of the base model's file, keyed by the kind of hash.
        ignored_tensor_keys: The keys of trained tensors that are not part of any module's update.
        frozen_tensors: Saved copies of base weights.
        conventions: Values that must be equal in all adapters of a zoo, keyed by their description.
        warnings: Ambiguities in the config, and how each was resolved.
        export_config: The config entries that an exported adapter must repeat.
        stored_names: The name in the file of each module that alignment renamed, by its name in `modules`.
        whole_tensors: The ignored tensors that `attach_base_model` may turn into modules.
    """

    format: str
    modules: dict[str, Module]
    base_model: str = ""
    ignored_tensor_keys: tuple[str, ...] = ()
    frozen_tensors: tuple[TensorInfo, ...] = ()
    conventions: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    export_config: dict[str, object] = field(default_factory=dict)
    base_model_revision: str = ""
    base_model_hashes: dict[str, str] = field(default_factory=dict)
    stored_names: dict[str, str] = field(default_factory=dict)
    whole_tensors: tuple[WholeTensor, ...] = ()

    @cached_property
    def max_rank(self) -> int:
        """The largest configured rank of any module, or the largest possible rank in a full fine-tune."""
        modules = self.modules.values()
        ranks = [module.rank if isinstance(module, LoraModule) else module.configured_rank for module in modules]
        return max(ranks) or max(module.rank for module in modules)

    @cached_property
    def median_scale(self) -> float:
        """The median magnitude of the modules' scales, or 0 if none has a scale, as in a full fine-tune."""
        return median([abs(module.scale) for module in self.modules.values() if module.scale is not None] or [0.0])

    @cached_property
    def digest(self) -> str:
        """A hash of all fields."""
        return compute_digest(
            self.format,
            {name: module if isinstance(module, tuple) else astuple(module) for name, module in self.modules.items()},
            self.export_config,
            self.base_model,
            self.base_model_revision,
            self.base_model_hashes,
            self.ignored_tensor_keys,
            self.frozen_tensors,
            self.conventions,
            self.warnings,
            self.stored_names,
            self.whole_tensors,
        )


@dataclass(frozen=True)
class Adapter:
    """A named adapter whose headers have been read.

    Attributes:
        name: The adapter's name in the zoo.
        root: The zoo's directory on the engine's workers.
        files: The paths of the weights files, relative to `root`.
        layout: The location of each tensor in those files.
    """

    name: str
    root: str
    files: tuple[str, ...]
    layout: AdapterLayout

    def get_path(self, file_index: int = 0) -> str:
        """Return the path of `files[file_index]` on the engine's workers."""
        return f"{self.root}/{self.files[file_index]}"
