"""The engine that runs tasks on a Dask cluster."""

import logging
import pkgutil
import uuid
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from resources import EngineError
from resources.engines.base import TASKS_PER_WORKER, TaskResources, run_on_executor
from resources.engines.local import LocalEngine
from resources.engines.options import DaskOptions

try:
    from distributed import Client, KilledWorker, LocalCluster

    from resources.engines.dask_worker import CoreSharePlugin, get_core_set
except ImportError:
    raise EngineError("The dask engine requires the package `distributed`. Install the `dask` extra.") from None

CONNECT_TIMEOUT_SECONDS = 10
WORKER_TIMEOUT_SECONDS = 10


class DaskEngine(LocalEngine):
    """Lists files locally, so the workers must share this machine's file system and have lora-atlas installed."""

    name = "dask"

    def __init__(self, options: DaskOptions) -> None:
        super().__init__()
        self.options = options
        self._client: Any = None

    def _run_tasks[R](self, tasks: Sequence[Callable[[], R]], resources: TaskResources) -> Generator[R]:
        if self._client is None:
            client = self._connect_client()
            try:
                self._validate_cluster(client)
                self._share_cores(client)
            except BaseException:
                self._stop_workers()
                raise
            self._client = client
        thread_count = max(TASKS_PER_WORKER, sum(self._client.nthreads().values()))
        try:
            executor = self._client.get_executor(pure=False)
            yield from run_on_executor(executor, tasks, resources.limit_pending_count(2 * thread_count))
        except KilledWorker:
            raise EngineError(
                "Every Dask worker that ran one shard was killed, most likely because it ran out of memory. "
                "Lower `memory_gb` and run again. Completed shards are cached."
            ) from None
        except CancelledError:
            raise EngineError(
                "The connection to the Dask scheduler was lost. Run again. Completed shards are cached."
            ) from None

    def _stop_workers(self) -> None:
        self._client = None
        super()._stop_workers()

    def _connect_client(self) -> Any:
        cluster = self.options.scheduler or self._start_local_cluster()
        try:
            client = Client(cluster, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
            return self._exit_stack.enter_context(client)
        except (OSError, ValueError):
            raise EngineError(
                f"Cannot connect to a Dask scheduler at {cluster} (timeout={CONNECT_TIMEOUT_SECONDS} s). "
                "Start it, or correct `dask.scheduler` in the settings."
            ) from None

    def _validate_cluster(self, client: Any) -> None:
        """Raise EngineError unless there is a worker, and the scheduler and all workers have `source_versions`."""
        scheduler_name = f"The Dask scheduler at {client.scheduler.address}"
        for package, expected_version in self.source_versions.items():
            # A function of the standard library can be unpickled whatever is installed there.
            try:
                scheduler_version = client.run_on_scheduler(pkgutil.resolve_name, f"{package}:__version__")
            except (ImportError, AttributeError) as error:
                scheduler_version = error
            _validate_version(scheduler_name, scheduler_version, expected_version)
        try:
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            raise EngineError(
                f"{scheduler_name} has no workers (timeout={WORKER_TIMEOUT_SECONDS} s). "
                f"Start one with `dask worker {client.scheduler.address} --nthreads {TASKS_PER_WORKER}`."
            ) from None
        for package, expected_version in self.source_versions.items():
            worker_versions = client.run(pkgutil.resolve_name, f"{package}:__version__", on_error="return")
            for address, worker_version in worker_versions.items():
                _validate_version(f"The Dask worker at {address}", worker_version, expected_version)

    def _share_cores(self, client: Any) -> None:
        plugin_name = f"lora-atlas-{uuid.uuid4().hex}"
        client.register_plugin(CoreSharePlugin(client.run(get_core_set).values()), name=plugin_name)

        def unregister_plugin() -> None:
            if client.status == "running":
                with suppress(OSError, ValueError):  # the scheduler has stopped or restarted
                    client.unregister_worker_plugin(plugin_name)

        if self.options.scheduler:
            self._exit_stack.callback(unregister_plugin)

    def _start_local_cluster(self) -> Any:
        cluster = LocalCluster(
            n_workers=self.options.workers,
            threads_per_worker=TASKS_PER_WORKER,
            memory_limit=0,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
        )
        return self._exit_stack.enter_context(cluster)


def _validate_version(process_name: str, found_version: str | Exception, expected_version: str) -> None:
    if found_version == expected_version:
        return
    if isinstance(found_version, Exception):
        cause = f"cannot import lora-atlas ({found_version})"
    else:
        cause = f"has lora-atlas {found_version}, but this machine has {expected_version}"
    raise EngineError(f"{process_name} {cause}. Install lora-atlas {expected_version} there, and restart it.")
