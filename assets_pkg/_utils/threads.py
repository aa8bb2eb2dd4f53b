"""Thread-level parallelism: one thread per core, each with a single-threaded BLAS.

At the matrix sizes in this project, that is faster than one caller with a multithreaded BLAS.
"""

import os
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
from threadpoolctl import LibController, ThreadpoolController, threadpool_info


def _count_cores() -> int:
    # The Dask engine sets this in each worker, where the nanny's OMP_NUM_THREADS=1 would hide the cores.
    if worker_core_count := os.environ.get("LORA_ATLAS_CORE_COUNT"):
        return int(worker_core_count)
    # BLAS counts the cores that this process may use, and obeys OMP_NUM_THREADS; Apple's Accelerate does not report.
    return max((library["num_threads"] for library in threadpool_info()), default=os.cpu_count() or 1)


# Evaluated on import, which precedes every `limit_blas_threads` block: inside one, BLAS would report 1.
CORE_COUNT = _count_cores()


class SharedOverride(ABC):
    """A re-entrant, thread-safe context manager that overrides a process-wide setting until its last user exits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0

    @abstractmethod
    def apply_override(self) -> None:
        """Save and override whatever is not overridden yet. Called on every entry, under the lock."""

    @abstractmethod
    def restore_original(self) -> None:
        """Restore the saved values. Called on the last exit, under the lock."""

    def __enter__(self) -> None:
        with self._lock:
            self.apply_override()
            self._user_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._user_count -= 1
            if self._user_count == 0:
                self.restore_original()


class _BlasThreadLimit(SharedOverride):
    """Limits the BLAS libraries whose thread count is process-wide, and lists those where it is thread-local."""

    def __init__(self) -> None:
        super().__init__()
        self.thread_local_libraries: list[LibController] = []
        self._process_wide_libraries: dict[str, LibController] = {}  # by path
        self._original_thread_counts: dict[str, int] = {}
        self._scanned_module_count = 0

    def apply_override(self) -> None:
        # A scan takes milliseconds. A BLAS is loaded by an import, so scan only if there has been one.
        module_count = len(sys.modules)
        if module_count != self._scanned_module_count:
            self._scan_libraries()
            self._scanned_module_count = module_count
        for path, library in self._process_wide_libraries.items():
            if path not in self._original_thread_counts:
                self._original_thread_counts[path] = library.num_threads
                _set_thread_count(library, 1)

    def restore_original(self) -> None:
        # In reverse order, since two libraries can share one setting, and the second then saved the override.
        while self._original_thread_counts:
            path, thread_count = self._original_thread_counts.popitem()
            _set_thread_count(self._process_wide_libraries[path], thread_count)

    def _scan_libraries(self) -> None:
        thread_local_libraries = []
        for library in ThreadpoolController().select(user_api="blas").lib_controllers:
            if library.internal_api == "mkl" or getattr(library, "threading_layer", None) == "openmp":
                thread_local_libraries.append(library)
            else:
                self._process_wide_libraries[library.filepath] = library
        self.thread_local_libraries = thread_local_libraries


def _set_thread_count(library: LibController, thread_count: int) -> None:
    library.set_num_threads(thread_count)
    # Until this is cleared, threadpoolctl ignores every other thread's calls, including one that restores the limit.
    if hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread()


_blas_thread_limit = _BlasThreadLimit()
_thread_state = threading.local()


def _initialize_pool_thread() -> None:
    _thread_state.is_pool_thread = True
    # Callers check their results for NaN and name the file that caused it. This setting is local to the thread.
    np.seterr(all="ignore")


# Shared, so that concurrent callers together use CORE_COUNT threads. No thread starts before the first item.
_thread_pool = ThreadPoolExecutor(CORE_COUNT, thread_name_prefix="lora_atlas", initializer=_initialize_pool_thread)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit every loaded BLAS to one thread for the duration of the block.

    Blocks may nest and may overlap across threads: the original limits are restored when the last one exits.
    A BLAS that is loaded inside a block, such as SciPy's, is limited from the next entry, nested or not.
    """
    with _blas_thread_limit:
        original_thread_counts = [
            (library, library.num_threads) for library in _blas_thread_limit.thread_local_libraries
        ]
        try:
            for library, _ in original_thread_counts:
                library.set_num_threads(1)
            yield
        finally:
            for library, thread_count in original_thread_counts:
                library.set_num_threads(thread_count)


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], *, parallel: bool = True) -> list[R]:
    """Return `function(item)` for every item, in order, with BLAS limited to one thread meanwhile.

    On an exception or interrupt, the items that have not started are cancelled and the running ones are awaited.

    Args:
        function: A thread-safe function. A nested call to `map_in_threads` runs serially.
        items: Its arguments.
        parallel: False runs in the calling thread, for work so small that threads would only contend for the GIL.
    """
    with iterate_in_threads(function, items, parallel=parallel) as results:
        return list(results)


@contextmanager
def iterate_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], *, parallel: bool = True
) -> Iterator[Iterator[R]]:
    """Like `map_in_threads`, but yield an iterator, so that large results can be reduced as they arrive.

    No item is running once the block exits.
    """
    futures: deque[Future[R]] = deque()

    def run_item(item: T) -> R:
        with limit_blas_threads():  # for the libraries whose limit is thread-local
            return function(item)

    def iterate_results() -> Iterator[R]:
        while futures:
            yield futures[0].result()
            futures.popleft()

    with limit_blas_threads():
        # A pool thread that waited for other pool threads could deadlock.
        if not parallel or getattr(_thread_state, "is_pool_thread", False):
            yield map(function, items)
            return
        try:
            for item in items:
                futures.append(_thread_pool.submit(run_item, item))
            yield iterate_results()
        finally:
            wait([future for future in futures if not future.cancel()])


def split_range(length: int, max_size: int) -> list[slice]:
    """Split `range(length)` into near-equal slices of at most `max_size` items, and at least one item, each."""
    part_count = -(-length // max(1, max_size))
    return [slice(length * part // part_count, length * (part + 1) // part_count) for part in range(part_count)]
