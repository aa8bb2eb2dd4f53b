"""Index the tensors in a safetensors or PyTorch file, and read them as float32."""

import importlib
import json
import math
import os
import pickle
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from assets_pkg._utils.arrays import Array
from assets_pkg.errors import InputError
from assets_pkg.io.adapter import TensorInfo


class DtypeInfo(NamedTuple):
    """A dtype's name in NumPy and torch, and its bytes per element."""

    name: str
    item_size: int


# Keyed by the safetensors dtype name.
DTYPES = {
    "F64": DtypeInfo("float64", 8),
    "F32": DtypeInfo("float32", 4),
    "F16": DtypeInfo("float16", 2),
    "BF16": DtypeInfo("bfloat16", 2),
    "F8_E4M3": DtypeInfo("float8_e4m3fn", 1),
    "F8_E5M2": DtypeInfo("float8_e5m2", 1),
    "I64": DtypeInfo("int64", 8),
    "I32": DtypeInfo("int32", 4),
}
HEADER_LENGTH_BYTES = 8  # a safetensors file begins with its header's length, as a little-endian integer
MAX_HEADER_BYTES = 100_000_000  # the limit in the safetensors specification
MAPPED_CHUNK_BYTES = 2**23
CHUNK_ELEMENT_COUNT = 2**20
RESAVE_REMEDY = "Copy or save the file again."
CONVERT_REMEDY = "Save the adapter as safetensors."


@dataclass(frozen=True)
class TensorIndex:
    """The tensors of one weights file, and the `__metadata__` entry of its header."""

    tensors: tuple[TensorInfo, ...]
    metadata: dict[str, str]


@cache
def get_numpy_dtype(safetensors_dtype: str) -> np.dtype:
    """Return the NumPy dtype for a key of `DTYPES`."""
    name = DTYPES[safetensors_dtype].name
    # Importing ml_dtypes takes almost half a second, so it is imported only for a dtype that NumPy lacks.
    package = np if hasattr(np, name) else importlib.import_module("ml_dtypes")
    dtype: np.dtype = np.dtype(getattr(package, name))
    return dtype


def get_item_size(tensor: TensorInfo) -> int:
    """Return the number of bytes per stored element."""
    return DTYPES[tensor.dtype].item_size


def read_tensor_index(path: str, file_index: int = 0) -> TensorIndex:
    """List the tensors in a weights file without reading their data.

    Args:
        path: A PyTorch file if it ends with `.bin`, and otherwise a safetensors file.
        file_index: The value to record in each `TensorInfo`.

    Raises:
        InputError: The file is damaged or unsupported. The caller adds the path to the message.
    """
    if path.endswith(".bin"):
        return _read_torch_index(path, file_index)
    return _read_safetensors_index(path, file_index)


def read_tensor(path: str, tensor: TensorInfo) -> Array:
    """Return the tensor as a new float32 array of shape `tensor.shape`."""
    output = np.empty(tensor.shape, np.float32)
    with open(path, "rb", buffering=0) as stream:
        read_tensor_into(stream.fileno(), tensor, output)
    return output


def transpose_tensor(tensor: TensorInfo) -> TensorInfo:
    """Return the location of the transpose of a matrix."""
    return tensor._replace(shape=tensor.shape[::-1], is_transposed=not tensor.is_transposed)


def read_matrix_block(path: str, tensor: TensorInfo, rows: slice, columns: slice = slice(None)) -> Array:
    """Return `matrix[rows, columns]` as float32, where the matrix is the tensor with its later dimensions flattened.

    The slices must have a step of 1. The result is column-major if the tensor is.

    Raises:
        EOFError: The file is too short.
    """
    if tensor.is_transposed:
        return read_matrix_block(path, transpose_tensor(tensor), columns, rows).T
    row_length = math.prod(tensor.shape[1:])
    row_range = range(tensor.shape[0])[rows]
    row_bytes = row_length * get_item_size(tensor)
    output = np.empty((len(row_range), len(range(row_length)[columns])), np.float32)
    offset = tensor.offset + row_range.start * row_bytes
    with open(path, "rb", buffering=0) as stream:
        if output.shape[1] == row_length:
            read_tensor_into(stream.fileno(), tensor._replace(offset=offset), output)
            return output
        if os.fstat(stream.fileno()).st_size < offset + len(output) * row_bytes:
            raise EOFError(f"unexpected end of file in tensor {tensor.key}")
        # A mapping copies only the selected columns. Mapped pages count as resident memory, hence the chunks.
        chunk_row_count = max(1, MAPPED_CHUNK_BYTES // row_bytes)
        for start in range(0, len(output), chunk_row_count):
            chunk = output[start : start + chunk_row_count]
            dtype = get_numpy_dtype(tensor.dtype)
            chunk[...] = np.memmap(stream, dtype, "r", offset + start * row_bytes, (len(chunk), row_length))[:, columns]
    return output


def iterate_chunks(path: str, tensor: TensorInfo) -> Iterator[Array]:
    """Yield the tensor's elements in storage order, as float32 arrays of bounded size."""
    element_count = math.prod(tensor.shape)
    flattened = tensor._replace(shape=(element_count,), is_transposed=False)
    for start in range(0, element_count, CHUNK_ELEMENT_COUNT):
        yield read_matrix_block(path, flattened, slice(start, start + CHUNK_ELEMENT_COUNT))


def read_tensor_into(file_descriptor: int, tensor: TensorInfo, output: Array) -> None:
    """Fill the contiguous array `output` with the tensor's first `output.size` elements, cast to `output.dtype`."""
    if get_numpy_dtype(tensor.dtype) == output.dtype and not tensor.is_transposed:
        read_bytes_into(file_descriptor, tensor.offset, output)
    else:
        raw_values = np.empty(output.size, get_numpy_dtype(tensor.dtype))
        read_bytes_into(file_descriptor, tensor.offset, raw_values)
        decode_tensor_into(raw_values, tensor, output)


def decode_tensor_into(raw_values: Array, tensor: TensorInfo, output: Array) -> None:
    """Copy `raw_values`, which are in the tensor's storage dtype and order, into `output`."""
    if tensor.is_transposed:
        output[...] = raw_values.reshape(output.shape[::-1]).T
    else:
        output[...] = raw_values.reshape(output.shape)


def read_bytes_into(file_descriptor: int, offset: int, output: Array) -> Array:
    """Fill the contiguous array `output` with the bytes at `offset`, and return it.

    Raises:
        EOFError: The file has fewer than `output.nbytes` bytes after `offset`.
    """
    remaining = output.reshape(-1).view(np.uint8)
    # One system call reads at most 2 GB.
    while (byte_count := os.preadv(file_descriptor, [remaining.data], offset)) < len(remaining):
        if not byte_count:
            raise EOFError(f"unexpected end of file at offset {offset:,}")
        remaining = remaining[byte_count:]
        offset += byte_count
    return output


def get_head_and_tail(tensor: TensorInfo, max_elements: int) -> tuple[TensorInfo, TensorInfo]:
    """Return two 1-D tensors that cover the first and the last `max_elements` elements, in storage order."""
    element_count = math.prod(tensor.shape)
    head = tensor._replace(shape=(min(element_count, max_elements),), is_transposed=False)
    tail_offset = tensor.offset + max(0, element_count - max_elements) * get_item_size(tensor)
    return head, head._replace(offset=tail_offset)


def _read_safetensors_index(path: str, file_index: int) -> TensorIndex:
    with open(path, "rb") as stream:
        header_size = int.from_bytes(stream.read(HEADER_LENGTH_BYTES), "little")
        file_size = os.fstat(stream.fileno()).st_size
        if not file_size:
            raise InputError(f"the file is empty (0 bytes). {RESAVE_REMEDY}")
        if header_size > min(file_size - HEADER_LENGTH_BYTES, MAX_HEADER_BYTES):
            raise InputError(
                f"invalid header length ({header_size:,} bytes in a file of {file_size:,} bytes; the limit is 100 MB), "
                f"so the file is truncated or not safetensors. {RESAVE_REMEDY} "
                "If it is a Git LFS pointer, run `git lfs pull`."
            )
        header = stream.read(header_size)
    try:
        # safe_open validates the header against the file, but does not expose the offsets.
        with safe_open(path, "numpy"):
            return _parse_safetensors_header(header, file_index)
    except (SafetensorError, ValueError) as error:
        raise InputError(f"the file is truncated or corrupt ({error}). {RESAVE_REMEDY}") from None


@lru_cache(maxsize=16)
def _parse_safetensors_header(header: bytes, file_index: int) -> TensorIndex:
    entries = json.loads(header)
    metadata = entries.pop("__metadata__", None) or {}
    data_offset = HEADER_LENGTH_BYTES + len(header)
    tensors = [
        TensorInfo(key, file_index, data_offset + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for key, entry in entries.items()
    ]
    return TensorIndex(tuple(tensors), metadata)


def _read_torch_index(path: str, file_index: int) -> TensorIndex:
    safetensors_dtypes = {f"torch.{info.name}": dtype for dtype, info in DTYPES.items()}
    tensors = []
    for key, tensor in _load_meta_state_dict(path).items():
        is_transposed = not tensor.is_contiguous()
        if is_transposed and not (tensor.ndim == 2 and tensor.T.is_contiguous()):
            raise InputError(f"tensor {key} is not contiguous (stride={tensor.stride()}). {CONVERT_REMEDY}")
        offset = tensor.untyped_storage()._checkpoint_offset + tensor.storage_offset() * tensor.element_size()
        dtype = safetensors_dtypes.get(str(tensor.dtype), str(tensor.dtype))
        tensors.append(TensorInfo(str(key), file_index, offset, dtype, tuple(tensor.shape), is_transposed))
    return TensorIndex(tuple(tensors), {})


def _load_meta_state_dict(path: str) -> dict[Any, Any]:
    """Load a state dict onto the meta device, where torch reads no data but records each storage's file offset."""
    try:
        import torch
    except ImportError:
        raise InputError(
            "reading a .bin file safely requires torch. Install the `torch` extra, or save the adapter as safetensors."
        ) from None
    try:
        with zipfile.ZipFile(path) as archive:
            is_compressed = any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist())
        state_dict = None if is_compressed else torch.load(path, map_location="meta", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"the file contains objects other than tensors, so it is unsafe to unpickle. {CONVERT_REMEDY}"
        ) from None
    except (zipfile.BadZipFile, RuntimeError, ValueError):
        raise InputError(f"the file is truncated, corrupt or saved by torch < 1.6. {RESAVE_REMEDY}") from None
    if is_compressed:
        raise InputError(f"the archive is compressed; expected the uncompressed output of torch.save. {CONVERT_REMEDY}")
    if not isinstance(state_dict, dict) or not all(map(torch.is_tensor, state_dict.values())):
        raise InputError(f"the file is not a state dict (a dict of tensors). {CONVERT_REMEDY}")
    return state_dict
