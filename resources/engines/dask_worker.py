"""Divide each machine's cores among the Dask workers on it."""

import os
import socket
from collections import Counter
from collections.abc import Iterable

from dask.system import CPU_COUNT
from distributed import Worker, WorkerPlugin

CORE_COUNT_VARIABLE = "LORA_ATLAS_CORE_COUNT"  # read by assets_pkg._utils.threads on import

# A host name and a CPU affinity. Workers with the same pair compete for the same cores.
CoreSet = tuple[str, frozenset[int]]


def get_core_set() -> CoreSet:
    """Identify the cores that this process may use."""
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    return socket.gethostname(), frozenset(affinity)


class CoreSharePlugin(WorkerPlugin):  # type: ignore[misc]  # mypy skips `distributed`
    """Sets each worker's core count, which the nanny's OMP_NUM_THREADS=1 hides. It also runs on restarted workers.

    Args:
        core_sets: The `get_core_set()` of each current worker.
    """

    def __init__(self, core_sets: Iterable[CoreSet]) -> None:
        self.worker_counts = Counter(core_sets)

    def setup(self, worker: Worker) -> None:
        """Set CORE_COUNT_VARIABLE. A machine that joins later is assumed to have as many workers as the fullest."""
        worker_count = self.worker_counts[get_core_set()] or max(self.worker_counts.values(), default=1)
        os.environ[CORE_COUNT_VARIABLE] = str(max(1, CPU_COUNT // worker_count))
