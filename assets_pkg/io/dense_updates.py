"""Form rows of the updates that `DenseModule`s describe, reading only the parts of the tensors that they need."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import xxhash

from assets_pkg._utils.arrays import Array
from assets_pkg._utils.threads import split_range
from assets_pkg.errors import InputError, SourceChangedError
from assets_pkg.io.adapter import Adapter, BaseWeight, DenseModule, Operand, TensorInfo, Term
from assets_pkg.io.tensors import CHUNK_ELEMENT_COUNT, get_numpy_dtype, iterate_chunks, read_matrix_block

ALL = slice(None)
MAX_CACHED_SUBSPACES = 8
MAX_CACHED_NORMS = 5_000  # one vector per adapter
# Relative to the largest singular value. Below this gap, PEFT's float32 SVD may have kept either singular vector.
MIN_SINGULAR_VALUE_GAP = 1e-6


class _ArrayCache:
    """A bounded cache in which concurrent threads compute each array once."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._arrays: OrderedDict[Hashable, Array] = OrderedDict()
        self._lock = threading.Lock()

    def get_or_compute(self, key: Hashable, compute_array: Callable[[], Array]) -> Array:
        with self._lock:
            if key not in self._arrays:
                if len(self._arrays) == self._max_size:
                    self._arrays.popitem(last=False)
                self._arrays[key] = compute_array()
            return self._arrays[key]


class DenseReader:
    """Reads dense updates for one pass. It is thread-safe.

    Each thread keeps its last block of the base weight, so it should form one block of all adapters before the next.
    """

    def __init__(self) -> None:
        self._thread_state = threading.local()
        self._subspaces = _ArrayCache(MAX_CACHED_SUBSPACES)
        self._input_norms = _ArrayCache(MAX_CACHED_NORMS)
        self._base_hashes: dict[BaseWeight, int] = {}

    def form_rows(self, adapter: Adapter, module_name: str, rows: slice, columns: slice = ALL) -> Array:
        """Return `ΔW[rows, columns]` as a new float32 array, which may be column-major.

        Temporary arrays take up to six times the memory of those rows. `columns` reduces the work only for whole
        tensors and products; for an embedding or a Conv1D weight, a range of columns is contiguous in the file.

        Raises:
            SourceChangedError: If a file is missing, or shorter than its header said.
            InputError: If PiSSA's initial factors cannot be reproduced.
        """
        module = _get_dense_module(adapter, module_name)
        rows = slice(*rows.indices(module.d_out))
        with _convert_read_errors(adapter):
            if not module.magnitude:
                return self._sum_terms(adapter, module, rows, columns).astype(np.float32, copy=False)
            # The update is a small difference between large numbers, so it is computed in float64.
            weight = self._form_unnormalized_weight(adapter, module, rows)
            magnitude = _read_block(adapter, module.magnitude).ravel()
            if module.normalizes_inputs:
                compute_norms = partial(self._compute_input_norms, adapter, module)
                norms = self._input_norms.get_or_compute((adapter.get_path(), module_name), compute_norms)
                weight *= np.repeat(_divide_by_norms(magnitude, norms), module.d_in // len(magnitude))
            else:
                weight *= _divide_by_norms(magnitude[rows], np.sqrt(np.einsum("ij,ij->i", weight, weight)))[:, None]
            weight -= self._read_base(module, rows, ALL)
            return weight[:, columns].astype(np.float32)

    def hash_inputs(self, adapter: Adapter, module_name: str) -> int:
        """Return a 64-bit hash of the module's tensors and base weight as float32, which is equal on every machine."""
        module = _get_dense_module(adapter, module_name)
        with _convert_read_errors(adapter):
            hashes = [_hash_tensor(adapter.get_path(tensor.file_index), tensor) for tensor in module.stored_tensors]
            if base := module.base:
                if base not in self._base_hashes:
                    self._base_hashes[base] = _hash_tensor(base.path, base.tensor, base.rounding_dtype)
                hashes.append(self._base_hashes[base])
        return xxhash.xxh3_64_intdigest(np.array(hashes, np.uint64))

    def _sum_terms(self, adapter: Adapter, module: DenseModule, rows: slice, columns: slice) -> Array:
        # PiSSA's terms nearly cancel.
        dtype = np.float64 if len(module.terms) > 1 else np.float32
        total = self._form_term(adapter, module, module.terms[0], rows, columns, dtype)
        for term in module.terms[1:]:
            total += self._form_term(adapter, module, term, rows, columns, dtype)
        return total

    def _form_term(
        self, adapter: Adapter, module: DenseModule, term: Term, rows: slice, columns: slice, dtype: type
    ) -> Array:
        match term.operation:
            case "hadamard":
                block = _form_operand(adapter, term.operands[0], rows, columns, dtype)
                for operand in term.operands[1:]:
                    block *= _form_operand(adapter, operand, rows, columns, dtype)
            case "kronecker":
                outer, inner = (_form_operand(adapter, operand, ALL, ALL, dtype) for operand in term.operands)
                outer_rows, inner_rows = np.divmod(np.arange(module.d_out)[rows], len(inner))
                block = (outer[outer_rows, :, None] * inner[inner_rows, None, :]).reshape(-1, module.d_in)[:, columns]
            case "conv1d_kronecker":
                outer, inner = (_form_operand(adapter, operand, ALL, ALL, dtype) for operand in term.operands)
                inner = inner.reshape(term.operands[1].left.shape)
                inner_rows, outer_rows = np.divmod(np.arange(module.d_out)[rows], len(outer))
                block = outer[outer_rows, None, :, None] * inner[inner_rows, :, None, :]
                block = block.reshape(-1, module.d_in)[:, columns]
            case "difference":
                block = _form_operand(adapter, term.operands[0], rows, columns, dtype)
                block -= self._read_base(module, rows, columns)
            case "token_difference":
                block = self._form_token_difference(adapter, module, term, rows, columns).astype(dtype, copy=False)
            case "truncated_base":
                block = self._form_truncated_base(module, term.rank, rows)[:, columns]
        if term.scale != 1:
            block *= term.scale
        return block

    def _form_token_difference(
        self, adapter: Adapter, module: DenseModule, term: Term, rows: slice, columns: slice
    ) -> Array:
        base_block = self._read_base(module, rows, columns)
        block = np.zeros_like(base_block)
        is_embedding = module.layer_type == "embedding"
        tokens, features = (columns, rows) if is_embedding else (rows, columns)
        token_range = range(module.d_in if is_embedding else module.d_out)[tokens]
        offsets = np.array(term.token_indices) - token_range.start
        is_selected = (offsets >= 0) & (offsets < len(token_range))
        values = _read_block(adapter, term.operands[0].left)[is_selected, features]
        token_rows, base_token_rows = (block.T, base_block.T) if is_embedding else (block, base_block)
        token_rows[offsets[is_selected]] = values - base_token_rows[offsets[is_selected]]
        return block

    def _form_truncated_base(self, module: DenseModule, rank: int, rows: slice) -> Array:
        base = _get_base(module)
        compute_subspace = partial(_compute_principal_subspace, base, rank)
        subspace = self._subspaces.get_or_compute((base, rank), compute_subspace)
        block: Array = self._read_base(module, rows, ALL) @ subspace @ subspace.T
        return block

    def _form_unnormalized_weight(self, adapter: Adapter, module: DenseModule, rows: slice) -> Array:
        weight = self._sum_terms(adapter, module, rows, ALL).astype(np.float64, copy=False)
        weight += self._read_base(module, rows, ALL)
        return weight

    def _compute_input_norms(self, adapter: Adapter, module: DenseModule) -> Array:
        squares = np.zeros(module.d_in)
        for rows in split_range(module.d_out, CHUNK_ELEMENT_COUNT // module.d_in):
            weight = self._form_unnormalized_weight(adapter, module, rows)
            squares += np.einsum("ij,ij->j", weight, weight)
        norms: Array = np.sqrt(squares.reshape(module.shape[1], -1).sum(axis=1))
        return norms

    def _read_base(self, module: DenseModule, rows: slice, columns: slice) -> Array:
        """Return a block of the base weight, which the caller must not modify."""
        base = _get_base(module)
        key = (base, rows.indices(module.d_out), columns.indices(module.d_in))
        state = self._thread_state
        if getattr(state, "base_key", None) != key:
            state.base_block = _round_values(
                read_matrix_block(base.path, base.tensor, rows, columns), base.rounding_dtype
            )
            state.base_key = key
        block: Array = state.base_block
        return block


def list_base_files(adapters: Iterable[Adapter]) -> list[str]:
    """Return the sorted absolute paths of the base model's files that the adapters' modules read."""
    modules = (module for layout in {adapter.layout for adapter in adapters} for module in layout.modules.values())
    return sorted({module.base.path for module in modules if isinstance(module, DenseModule) and module.base})


def _get_dense_module(adapter: Adapter, module_name: str) -> DenseModule:
    module = adapter.layout.modules[module_name]
    if not isinstance(module, DenseModule):
        raise TypeError(f"Module {module_name!r} of {adapter.name!r} is a LoraModule; expected a DenseModule.")
    return module


def _get_base(module: DenseModule) -> BaseWeight:
    if module.base is None:
        raise ValueError(f"A {module.method} module has no base weight. Call attach_base_model on its layout.")
    return module.base


@contextmanager
def _convert_read_errors(adapter: Adapter) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError) as error:
        raise SourceChangedError(
            f"{adapter.get_path()} or its base model changed or disappeared while being read ({error}). "
            "Run again once the files are completely written."
        ) from None


def _read_block(adapter: Adapter, tensor: TensorInfo, rows: slice = ALL, columns: slice = ALL) -> Array:
    return read_matrix_block(adapter.get_path(tensor.file_index), tensor, rows, columns)


def _form_operand(adapter: Adapter, operand: Operand, rows: slice, columns: slice, dtype: type) -> Array:
    if operand.right is None:
        return _read_block(adapter, operand.left, rows, columns).astype(dtype, copy=False)
    right = _read_block(adapter, operand.right)
    if operand.core:
        core = _read_block(adapter, operand.core).reshape(*operand.core.shape[:2], -1)
        right = (right.T @ core).reshape(len(core), -1)
    left: Array = _read_block(adapter, operand.left, rows).astype(dtype, copy=False)
    product: Array = left @ right[:, columns]
    return product


def _divide_by_norms(magnitude: Array, norms: Array) -> Array:
    """Return magnitude / norms, with 0 for a zero norm, whose weights stay zero."""
    ratios: Array = magnitude / np.where(norms == 0, np.inf, norms)
    return ratios


def _round_values(values: Array, dtype: str) -> Array:
    """Return float32 `values` at the precision of the safetensors `dtype`, or unchanged if that is ""."""
    return values.astype(get_numpy_dtype(dtype)).astype(np.float32) if dtype else values


def _hash_tensor(path: str, tensor: TensorInfo, rounding_dtype: str = "") -> int:
    hasher = xxhash.xxh3_64(seed=tensor.is_transposed)
    for chunk in iterate_chunks(path, tensor):
        hasher.update(_round_values(chunk, rounding_dtype))
    return hasher.intdigest()


def _compute_principal_subspace(base: BaseWeight, rank: int) -> Array:
    """Return the first `rank` right singular vectors of the base weight, as float64 of shape (d_in, rank).

    The weight is streamed into the Gram matrix of its shorter side, which is all that is held in memory.
    """
    from scipy.linalg import eigh

    d_out, d_in = base.tensor.shape
    size = min(d_out, d_in)
    is_wide = d_in > d_out

    def iterate_blocks() -> Iterator[Array]:
        for part in split_range(max(d_out, d_in), CHUNK_ELEMENT_COUNT // size):
            if is_wide:
                yield read_matrix_block(base.path, base.tensor, ALL, part).T.astype(np.float64)
            else:
                yield read_matrix_block(base.path, base.tensor, part).astype(np.float64)

    gram = np.zeros((size, size))
    for block in iterate_blocks():
        gram += block.T @ block
    if not np.isfinite(gram).all():
        raise InputError(f"{base.path}: {base.tensor.key} contains NaN or infinite values. Copy the base model again.")
    eigenvalues, vectors = eigh(gram, subset_by_index=(max(0, size - rank - 1), size - 1), overwrite_a=True)
    singular_values = np.sqrt(eigenvalues[::-1].clip(0))
    tolerance = MIN_SINGULAR_VALUE_GAP * singular_values[0]
    if rank < size and singular_values[rank - 1] - singular_values[rank] < tolerance < singular_values[rank]:
        raise InputError(
            f"{base.path}: singular values {rank} and {rank + 1} of {base.tensor.key} are equal, so PiSSA's initial "
            "factors cannot be reproduced. Save the adapter again with PEFT's "
            "`path_initial_model_for_weight_conversion`."
        )
    subspace: Array = vectors[:, -rank:]
    if is_wide:
        subspace = np.linalg.qr(np.vstack([block @ subspace for block in iterate_blocks()])).Q
    return subspace
