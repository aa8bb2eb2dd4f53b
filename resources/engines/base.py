"""The interface that every engine implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from weakref import WeakSet

from resources.engines.hub import HubClient

MODAL_SCHEME = "modal://"
# Each worker process runs two tasks concurrently, so that one reads while the other computes.
TASKS_PER_WORKER = 2

# File metadata that changes whenever the content does. The first element is the size in bytes.
FileSignature = tuple[int | str, ...]


@dataclass(frozen=True)
class Listing:
    """The files at a location.

    Attributes:
        root: The directory that contains the files, as a path on the workers.
        signatures: The signature of each file, by its path relative to `root`.
    """

    root: str
    signatures: dict[str, FileSignature]


@dataclass(frozen=True)
class TaskResources:
    """What the tasks of one `map` need.

    Attributes:
        needs_gpu: Whether they compute on a GPU.
        max_pending_count: The number of their results that fit in the caller's memory, or None for no limit.
    """

    needs_gpu: bool = False
    max_pending_count: int | None = None

    def limit_pending_count(self, pending_count: int) -> int:
        """Return `pending_count`, reduced to `max_pending_count`."""
        return min(pending_count, self.max_pending_count or pending_count)


class Engine(ABC):
    """Runs tasks. Workers start on the first call to `map`, and stop on `close`.

    Attributes:
        name: The value of the setting `engine` that selects this class.
        max_worker_count: The number of workers for which a caller should partition its work.
        source_packages: Local packages to upload, for an engine that builds its workers' environment.
        requirements: Distributions to install, for an engine that builds its workers' environment.
        source_versions: The `__version__` that a package must have on workers that someone else has installed.
        hub: Lists Hub repositories, each revision at one commit for the lifetime of the engine.
    """

    name: str
    max_worker_count: int = 4

    def __init__(self) -> None:
        self.source_packages: set[str] = set()
        self.requirements: set[str] = set()
        self.source_versions: dict[str, str] = {}
        self.hub = HubClient()
        self._exit_stack = ExitStack()
        self._open_generators: WeakSet[Generator[object]] = WeakSet()

    @abstractmethod
    def list_files(self, location: str, suffixes: tuple[str, ...]) -> Listing:
        """List a directory recursively, or a single file.

        Args:
            location: A directory or a file.
            suffixes: The lower-case name endings of the files to list in a directory.

        Raises:
            EngineError: If this engine cannot access `location`.
        """

    def get_worker_file_states(
        self, signatures: Mapping[str, Mapping[str, FileSignature]]
    ) -> dict[str, tuple[int, int]] | None:
        """Return the size and mtime, in whole seconds, that workers should see for each file, by normalized path.

        Args:
            signatures: Signatures from `list_files`, by location and then by relative path.

        Returns:
            None if `list_files` is cheap enough to call after every task.
        """
        return None

    def map[T, R](
        self, function: Callable[[T], R], items: Sequence[T], resources: TaskResources | None = None
    ) -> Generator[R]:
        """Return a generator of `function(item)` for each item, in order of completion.

        Closing the generator, or the engine, cancels the outstanding tasks. A task that is already running in a
        thread, locally or on a Dask worker, cannot be interrupted and runs to completion.
        """
        results = self._run_tasks([partial(function, item) for item in items], resources or TaskResources())
        self._open_generators.add(results)
        return results

    def close(self) -> None:
        """Cancel the outstanding tasks and stop the workers. A later `map` starts new workers."""
        try:
            for generator in list(self._open_generators):
                generator.close()
        finally:
            self._stop_workers()

    @abstractmethod
    def _run_tasks[R](self, tasks: Sequence[Callable[[], R]], resources: TaskResources) -> Generator[R]:
        """Yield the result of each task in order of completion, and cancel the remaining tasks on an early exit."""

    def _stop_workers(self) -> None:
        self._exit_stack.close()


def run_on_executor[R](executor: Executor, tasks: Sequence[Callable[[], R]], max_pending_count: int) -> Generator[R]:
    """Yield the result of each task in order of completion, and cancel the pending tasks on an early exit.

    At most `max_pending_count` tasks are pending at a time, which bounds the memory of unread results.
    """
    submissions = (executor.submit(task) for task in tasks)
    pending = set(islice(submissions, max_pending_count))
    try:
        while pending:
            completed, pending = wait(pending, return_when=FIRST_COMPLETED)
            pending.update(islice(submissions, len(completed)))
            # Successes come first, so that the caller can cache them before a failure is raised.
            for future in sorted(completed, key=lambda future: future.exception() is not None):
                yield future.result()
    finally:
        for future in pending:
            future.cancel()
