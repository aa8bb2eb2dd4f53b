"""Measure commands, functions and this machine's matrix-product rate."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache

from tests.helpers.paths import PROGRAM

# A process forked from this large one would report this one's memory as its own peak.
MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
SGEMM_SCRIPT = """
import numpy as np, timeit
x, y = np.ones((2, 4096, 4096), "f4")
print(2 * 4096**3 / min(timeit.repeat(lambda: x @ y, number=1, repeat=5)))
"""
BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass
class Measurement:
    seconds: float
    peak_memory_gb: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.peak_memory_gb:.2f} GB"


def measure_command(*arguments):
    """Measure a whole lora-atlas process, start-up included."""
    return measure_process(PROGRAM, *arguments)


def measure_process(*arguments):
    command = [sys.executable, "-c", MEASUREMENT_SCRIPT, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    seconds, peak_rss = map(float, result.stdout.split())
    return Measurement(seconds, peak_rss * BYTES_PER_RSS_UNIT / 1e9)


def measure_seconds(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


@cache
def measure_sgemm_rate():
    """Return the FLOP/s of a large float32 matrix product."""
    return float(subprocess.check_output([sys.executable, "-c", SGEMM_SCRIPT]))


def load_into_page_cache(zoo_directory):
    """Read every weights file, since a virtual machine may reclaim cached pages that were idle for a minute."""
    for path in zoo_directory.rglob("*.safetensors"):
        path.read_bytes()


def evict_from_page_cache(zoo_directory):
    os.sync()
    for path in zoo_directory.rglob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
