"""Cache the headers of all adapters at one location in a single entry, keyed by their file signatures."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from assets_pkg import __version__
from assets_pkg._utils.arrays import Array
from assets_pkg._utils.hashing import compute_digest
from assets_pkg.compute.cache import Cache
from assets_pkg.io.adapter import AdapterLayout
from assets_pkg.io.headers import AdapterHeader
from resources.engines.base import Listing

HEADERS_PREFIX = "adapter_headers_2"


class CachedHeader(NamedTuple):
    """A candidate's files, and its header, or None if they contain no adapter."""

    files: tuple[str, ...]
    header: AdapterHeader | None


class _PackedHeader(NamedTuple):
    files: tuple[str, ...]
    layout_index: int | None  # None if the files contain no adapter
    sample_ranges: dict[str, tuple[int, int]]  # start and stop in `_PackedHeaders.samples`, by module
    frozen_tensor_hashes: dict[str, str]


@dataclass(frozen=True)
class _PackedHeaders:
    """Stores each distinct layout once and all samples in one array, since every stored array adds to the load time."""

    headers: dict[str, _PackedHeader]
    layouts: list[AdapterLayout]
    samples: Array


def compute_files_key(files: Iterable[str], listing: Listing) -> str:
    """Return a key that changes whenever one of `files`, or the version of lora-atlas, does."""
    return compute_digest(__version__, [(file, listing.signatures.get(file)) for file in files])


def load_headers(cache: Cache, entry_name: str) -> dict[str, CachedHeader]:
    """Return the headers that `save_headers` stored under `entry_name`, or none on a cache miss."""
    packed = cache.get(f"{HEADERS_PREFIX}/{entry_name}", _PackedHeaders)
    if packed is None:
        return {}
    cached_headers = {}
    for files_key, entry in packed.headers.items():
        header = None
        if entry.layout_index is not None:
            samples = {name: packed.samples[start:stop] for name, (start, stop) in entry.sample_ranges.items()}
            header = AdapterHeader(packed.layouts[entry.layout_index], samples, entry.frozen_tensor_hashes)
        cached_headers[files_key] = CachedHeader(entry.files, header)
    return cached_headers


def save_headers(cache: Cache, entry_name: str, cached_headers: Mapping[str, CachedHeader]) -> None:
    """Replace the entry `entry_name` with `cached_headers`, whose keys come from `compute_files_key`."""
    packed_headers = {}
    layouts: list[AdapterLayout] = []
    layout_indices: dict[str, int] = {}  # by digest
    samples = [np.empty(0, np.float32)]
    sample_offset = 0
    for files_key, (files, header) in cached_headers.items():
        if header is None:
            packed_headers[files_key] = _PackedHeader(files, None, {}, {})
            continue
        if header.layout.digest not in layout_indices:
            layout_indices[header.layout.digest] = len(layouts)
            layouts.append(header.layout)
        sample_ranges = {}
        for module_name, sample in header.initialization_samples.items():
            sample_ranges[module_name] = (sample_offset, sample_offset + len(sample))
            samples.append(sample)
            sample_offset += len(sample)
        layout_index = layout_indices[header.layout.digest]
        packed_headers[files_key] = _PackedHeader(files, layout_index, sample_ranges, header.frozen_tensor_hashes)
    packed = _PackedHeaders(packed_headers, layouts, np.concatenate(samples))
    cache.put(f"{HEADERS_PREFIX}/{entry_name}", packed, _PackedHeaders)
