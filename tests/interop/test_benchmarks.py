"""CI does not run the benchmarks, so this checks that their imports resolve."""

import sys

from tests.helpers.paths import REPOSITORY_ROOT
from tests.interop.checkout import run_command


def test_benchmark_modules_import():
    names = sorted(path.stem for path in REPOSITORY_ROOT.glob("tests/benchmarks/[!_]*.py"))
    assert "parallel" in names
    run_command(sys.executable, "-c", f"from tests.benchmarks import {', '.join(names)}", cwd=REPOSITORY_ROOT)
