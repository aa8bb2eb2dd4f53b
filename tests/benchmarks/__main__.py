"""`make bench`, or some of it with `make bench ONLY="gram shapes"`. All adapters here are synthetic."""

import sys
import tempfile
from pathlib import Path

from assets_pkg._utils.threads import CORE_COUNT
from tests.benchmarks import commands, dense, gpu, gram, limit, model, parallel
from tests.benchmarks.timing import measure_sgemm_rate

BENCHMARKS = {
    "gram": gram.benchmark_study_shapes,
    "shapes": gram.benchmark_other_shapes,
    "dense": dense.benchmark_full_fine_tunes,
    "gpu": gpu.benchmark_study_shapes,
    "parallel": parallel.benchmark_grids,
    "commands": commands.benchmark_commands,
    "limit": limit.benchmark_largest_zoo,
    "model": model.benchmark_model_commands,
    "growth": commands.benchmark_growth,
}

sys.stdout.reconfigure(line_buffering=True)
print(f"{CORE_COUNT} cores, sgemm at {measure_sgemm_rate() / 1e9:.0f} GFLOP/s")
for name in sys.argv[1:] or BENCHMARKS:
    print(f"\n{name}: {BENCHMARKS[name].__doc__}")
    with tempfile.TemporaryDirectory() as directory:
        BENCHMARKS[name](Path(directory))
