"""Run a pass over the weights on an engine, within a memory budget."""

import logging
import posixpath
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from assets_pkg import __version__
from assets_pkg._utils.arrays import Array
from assets_pkg._utils.formatting import format_byte_count, format_truncated_list
from assets_pkg._utils.progress import track_progress
from assets_pkg._utils.threads import limit_blas_threads
from assets_pkg.compute.cache import Cache
from assets_pkg.compute.file_check import run_and_check_files
from assets_pkg.compute.module_statistics import ShardStatistics
from assets_pkg.compute.sharding import ModuleCost, partition_modules, select_modules
from assets_pkg.compute.tasks import WORKER_REQUIREMENTS, Shard, ShardProducts, ShardStatisticsAndProducts
from assets_pkg.config import Settings
from assets_pkg.errors import InputError, SourceChangedError
from assets_pkg.io.adapter import Adapter
from assets_pkg.io.discovery import ADAPTER_FILE_SUFFIXES
from assets_pkg.kernels.buffers import BufferPool
from resources.engines.base import TASKS_PER_WORKER, Engine, FileSignature, TaskResources
from resources.engines.factory import create_engine

if TYPE_CHECKING:
    from assets_pkg.compute.merge_task import ShardFactors

OVERHEAD_BYTES = 2e8  # the interpreter, the libraries and the kernels' own buffers
RESULT_MEMORY_RATIO = 12  # a task also holds several float64 copies of one module's float32 result
MIN_LOGGED_PLAN_FLOPS = 2e12
SOURCE_CHANGED_SUFFIX = "changed while being read. Run again once the files are completely written."

# The signature that each file in use had when it was listed, by location and then by relative path.
SourceSignatures = Mapping[str, Mapping[str, FileSignature]]

logger = logging.getLogger("lora_atlas")


class ShardExecutor:
    """Partitions passes over the weights into shards, and runs them on an engine.

    Args:
        engine: Runs the tasks. The caller closes it.
        cache: Stores headers, statistics and inner products.
        memory_gb: The memory budget of each process.
        device: The name of the device for exact inner products and, on the local engine, for sketches.
    """

    def __init__(self, engine: Engine, cache: Cache, *, memory_gb: float, device: str) -> None:
        self.engine = engine
        self.cache = cache
        self.memory_gb = memory_gb
        self.device = device
        engine.source_packages.add("assets_pkg")
        engine.source_versions["assets_pkg"] = __version__
        engine.requirements.update(WORKER_REQUIREMENTS)
        if device != "cpu":
            engine.requirements.add("torch")

    @property
    def memory_bytes(self) -> float:
        """The part of the memory budget that is available for data."""
        return self.memory_gb * 1e9 - OVERHEAD_BYTES

    @property
    def is_local(self) -> bool:
        """Whether tasks run in this process."""
        return self.engine.name == "local"

    @contextmanager
    def run_pass[R: (ShardStatistics, ShardProducts, ShardStatisticsAndProducts, ShardFactors)](
        self,
        label: str,
        task: Callable[[Shard], R],
        adapters: Sequence[Adapter],
        costs: Mapping[str, ModuleCost],
        signatures: SourceSignatures,
        *,
        uses_device: bool = False,
        input_roots: Mapping[str, Array] | None = None,
    ) -> Iterator[Iterator[R]]:
        """Yield an iterator over the result of `task` for each shard, in order of completion.

        Exiting the block cancels the outstanding tasks and frees the pass's buffers.

        Args:
            label: Names the pass in the log.
            task: A function of `compute.tasks`, with its options bound.
            adapters: The adapters of every shard.
            costs: The modules to process, and the cost of each.
            signatures: The files that are verified to be unchanged before each result is returned.
            uses_device: Whether `task` computes on `device`. Any other task gets a remote worker without a GPU.
            input_roots: As for `Shard`. Each shard receives those of its own modules.

        Raises:
            SourceChangedError: From the iterator, if a file has changed.
        """
        if not costs:
            yield iter(())
            return
        with ExitStack() as cleanup:
            buffer_pool = None
            if self.is_local:
                buffer_pool = BufferPool()
                cleanup.callback(buffer_pool.clear)
                # If the caller has set an OpenBLAS limit, threadpoolctl lets only the caller's thread change it.
                cleanup.enter_context(limit_blas_threads())
            needs_gpu = uses_device and self.device.startswith("cuda")
            shards = self._create_shards(adapters, costs, buffer_pool, input_roots or {}, needs_gpu=needs_gpu)
            total_flops = sum(cost.equivalent_flops for cost in costs.values())
            if not self.is_local or total_flops > MIN_LOGGED_PLAN_FLOPS:
                self._log_plan(label, costs, len(shards))
            advance_progress = cleanup.enter_context(track_progress(label, total_flops))
            resources = TaskResources(
                needs_gpu=needs_gpu,
                max_pending_count=self._count_results_in_memory(shards, costs),
            )
            results = self.map_verified(task, shards, _list_shard_paths, signatures, resources)
            cleanup.callback(results.close)

            def iterate_with_progress() -> Iterator[R]:
                for result in results:
                    yield result
                    advance_progress(sum(costs[module_name].equivalent_flops for module_name in result.modules))

            yield iterate_with_progress()

    def map_verified[T, R](
        self,
        function: Callable[[T], R],
        items: Sequence[T],
        list_paths: Callable[[T], Iterable[str]],
        signatures: SourceSignatures,
        resources: TaskResources | None = None,
    ) -> Generator[R]:
        """Like `Engine.map`, but yield each result only once the files that it came from are known to be unchanged.

        Args:
            function: The task.
            items: Its arguments.
            list_paths: Returns the paths, on the workers, of the files that an item reads.
            signatures: The signatures that those files must still have.
            resources: As for `Engine.map`.

        Raises:
            SourceChangedError: If a file has changed.
        """
        file_states = self.engine.get_worker_file_states(signatures)
        if file_states is None:
            with closing(self.engine.map(function, items, resources)) as results:
                for result in results:
                    self.verify_unchanged(signatures)
                    yield result
            return
        work_items = [
            (item, {path: file_states[path] for path in map(posixpath.normpath, list_paths(item))}) for item in items
        ]
        with closing(self.engine.map(partial(run_and_check_files, function), work_items, resources)) as outcomes:
            for outcome in outcomes:
                if outcome.resized_paths:
                    raise SourceChangedError(f"{format_truncated_list(outcome.resized_paths)} {SOURCE_CHANGED_SUFFIX}")
                if outcome.has_other_mtime:
                    # A mount is not guaranteed to report the listing's mtime, so a new listing decides.
                    self.verify_unchanged(signatures)
                if isinstance(outcome.result, InputError | FileNotFoundError):
                    raise outcome.result
                yield outcome.result

    def verify_unchanged(self, signatures: SourceSignatures) -> None:
        """Raise SourceChangedError if the signature of a file differs from the one in `signatures`."""
        for location, expected_signatures in signatures.items():
            current_signatures = self.engine.list_files(location, ADAPTER_FILE_SUFFIXES).signatures
            changed_files = [
                file for file, signature in expected_signatures.items() if current_signatures.get(file) != signature
            ]
            if changed_files:
                raise SourceChangedError(
                    f"{format_truncated_list(changed_files)} in {location} {SOURCE_CHANGED_SUFFIX}"
                )

    def _count_results_in_memory(self, shards: Sequence[Shard], costs: Mapping[str, ModuleCost]) -> int:
        """Return how many results fit in half of the budget, each both pickled and unpickled."""
        shard_bytes = max(sum(costs[module_name].result_bytes for module_name in shard.modules) for shard in shards)
        total_bytes = 4 * max(cost.result_bytes for cost in costs.values())  # a float64 total, and its error bounds
        return max(1, int(self.memory_bytes / 2 / max(1, 2 * (shard_bytes + total_bytes))))

    def _create_shards(
        self,
        adapters: Sequence[Adapter],
        costs: Mapping[str, ModuleCost],
        buffer_pool: BufferPool | None,
        input_roots: Mapping[str, Array],
        *,
        needs_gpu: bool,
    ) -> list[Shard]:
        result_bytes = RESULT_MEMORY_RATIO * max(cost.result_bytes for cost in costs.values())
        task_bytes = max(self.memory_bytes / TASKS_PER_WORKER - result_bytes, self.memory_bytes / 8)
        partition = partition_modules(
            costs, min_shard_count=TASKS_PER_WORKER * self.engine.max_worker_count, is_on_gpu=needs_gpu
        )
        return [
            Shard(
                select_modules(adapters, modules),
                modules,
                task_bytes,
                buffer_pool,
                {name: input_roots[name] for name in modules if name in input_roots},
                statistics_device_name=self.device if self.is_local else "cpu",
            )
            for modules in partition
        ]

    def _log_plan(self, label: str, costs: Mapping[str, ModuleCost], shard_count: int) -> None:
        read_bytes = sum(cost.read_bytes for cost in costs.values())
        flops = sum(cost.flops for cost in costs.values())
        logger.info(
            f"{label} plan: {len(costs)} modules in {shard_count} shards on {self.engine.name}, "
            f"{format_byte_count(read_bytes)} to read, {flops / 1e9:,.1f} GFLOP."
        )


def _list_shard_paths(shard: Shard) -> list[str]:
    paths = [posixpath.join(adapter.root, file) for adapter in shard.adapters for file in adapter.files]
    if shard.list_dense_modules():
        from assets_pkg.io.dense_updates import list_base_files

        paths += list_base_files(shard.adapters)
    return paths


@contextmanager
def open_executor(settings: Settings, cache_directory: Path | None) -> Iterator[ShardExecutor]:
    """Yield an executor on a new engine, and close the engine on exit. Without `cache_directory`, nothing is cached."""
    engine = create_engine(settings.effective_engine, modal_options=settings.modal, dask_options=settings.dask)
    with closing(engine):
        yield ShardExecutor(engine, Cache(cache_directory), memory_gb=settings.memory_gb, device=settings.device)


@contextmanager
def open_temporary_executor(settings: Settings) -> Iterator[ShardExecutor]:
    """Like `open_executor`, with a cache that is deleted on exit."""
    with TemporaryDirectory(prefix="lora-atlas-") as directory, open_executor(settings, Path(directory)) as executor:
        yield executor
