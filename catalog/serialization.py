"""Store typed values as `.npz` files, without pickle.

A value is any nesting of dataclasses, named tuples, containers, JSON scalars and NumPy arrays. Each array is one
member of the archive, and the member `json` holds the rest. Eight bytes after the archive are a checksum of its
content and of the value's type, so a file is rejected if it is damaged or if any field of the type has changed.
"""

import json
import mmap
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
import xxhash

from catalog.files import open_atomic

CHECKSUM_BYTES = 8


def write_value[T](path: Path, value: T, value_type: type[T]) -> None:
    """Write `value` atomically. `value_type` is its type annotation, such as `Gram` or `dict[str, Gram]`."""
    arrays: list[np.ndarray] = []

    def encode_numpy(item: object) -> object:
        if isinstance(item, np.generic):
            return item.item()
        if not isinstance(item, np.ndarray):
            raise TypeError(f"Cannot serialize an object of type {type(item).__name__} to {path}.")
        arrays.append(item)
        return f"arr_{len(arrays) - 1}"  # np.savez's name for a positional argument

    json_text = json.dumps(msgspec.to_builtins(value, enc_hook=encode_numpy))
    with open_atomic(path) as stream:
        np.savez(stream, *arrays, json=np.frombuffer(json_text.encode(), np.uint8), allow_pickle=False)
        stream.write(bytes(CHECKSUM_BYTES))
        stream.flush()
        stream.seek(-CHECKSUM_BYTES, 2)
        stream.write(_compute_checksum(stream, value_type))


def read_value[T](path: Path, value_type: type[T]) -> T | None:
    """Return the value at `path`, or None if `is_valid_file` rejects it."""
    if not is_valid_file(path, value_type):
        return None
    with np.load(path, allow_pickle=False) as archive:

        def decode_numpy(annotation: type, item: Any) -> Any:
            return item if annotation is object else archive[item]

        document = json.loads(archive["json"].tobytes())
        return msgspec.convert(document, value_type, dec_hook=decode_numpy, str_keys=True)


def is_valid_file(path: Path, value_type: type) -> bool:
    """Return whether `path` exists, is undamaged, and was written with the current definition of `value_type`."""
    if not path.is_file() or path.stat().st_size <= CHECKSUM_BYTES:
        return False
    with path.open("rb") as stream:
        stream.seek(-CHECKSUM_BYTES, 2)
        return stream.read() == _compute_checksum(stream, value_type)


def _compute_checksum(stream: BinaryIO, value_type: type) -> bytes:
    with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as mapping, memoryview(mapping) as content:
        return xxhash.xxh3_64_digest(content[:-CHECKSUM_BYTES], seed=_compute_type_hash(value_type))


@cache
def _compute_type_hash(value_type: type) -> int:
    """Hash the names and types of all fields, recursively. Default values are left out: a repr may hold an address."""

    def describe_type(info: object) -> object:
        if isinstance(info, msgspec.inspect.Field):
            return info.name, describe_type(info.type)
        if isinstance(info, msgspec.inspect.Type):
            return type(info).__name__, describe_type(msgspec.structs.astuple(info))
        return tuple(map(describe_type, info)) if isinstance(info, tuple) else info

    return xxhash.xxh3_64_intdigest(repr(describe_type(msgspec.inspect.type_info(value_type))).encode())
