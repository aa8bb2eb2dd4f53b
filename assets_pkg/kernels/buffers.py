"""Reuse of large arrays between modules: faulting in fresh pages can cost more than reading a file into them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from assets_pkg._utils.arrays import Array

MIN_POOLED_ELEMENTS = 2**22  # the allocator itself reuses smaller blocks
MAX_SIZE_RATIO = 1.1  # of a reused buffer to the request


class BufferPool:
    """A thread-safe pool of float32 buffers with explicit ownership.

    A buffer and all views of it are valid only between `acquire_buffer` and `release_buffer`. Prefer `lease_buffer`,
    which ties that interval to a `with` block.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle_buffers: list[Array] = []

    @contextmanager
    def lease_buffer(self, element_count: int) -> Iterator[Array]:
        """Yield an uninitialized array of shape (element_count,), which is valid until the block exits."""
        buffer = self.acquire_buffer(element_count)
        yield buffer
        # Not in a `finally`: after an interrupt, another thread may still write to the buffer, so it is discarded.
        self.release_buffer(buffer)

    def acquire_buffer(self, element_count: int) -> Array:
        """Return an uninitialized array of shape (element_count,), which the caller owns until `release_buffer`."""
        if element_count >= MIN_POOLED_ELEMENTS:
            idle_buffer = self._pop_idle_buffer(element_count)
            if idle_buffer is not None:
                return idle_buffer[:element_count]
        return np.empty(element_count, np.float32)

    def release_buffer(self, buffer: Array) -> None:
        """Return the result of one `acquire_buffer` call to the pool, exactly once."""
        if len(buffer) >= MIN_POOLED_ELEMENTS:
            with self._lock:
                self._idle_buffers.append(buffer if buffer.base is None else buffer.base)

    def clear(self) -> None:
        """Free the idle buffers."""
        with self._lock:
            self._idle_buffers.clear()

    def _pop_idle_buffer(self, element_count: int) -> Array | None:
        """Remove and return a buffer that fits. If none does, free them all, so that they never add to peak memory."""
        with self._lock:
            for index, buffer in enumerate(self._idle_buffers):
                if element_count <= len(buffer) <= MAX_SIZE_RATIO * element_count:
                    return self._idle_buffers.pop(index)
            self._idle_buffers.clear()
            return None
