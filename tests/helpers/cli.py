"""Run lora-atlas commands in this process, which saves the time of the imports."""

import io
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from unittest import mock

import numpy as np

from assets_pkg.analysis.null_distribution import NullDistribution
from assets_pkg.cli.main import main

# The draws are a pure function of their arguments, and would take a third of each first build.
draw_memoized_spectra = cache(NullDistribution.draw_spectra)


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str


def run_cli(*arguments, expect_failure=False):
    """Run a command and assert its outcome. An unexpected exception propagates."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    exit_code = 0
    with (
        mock.patch("sys.argv", ["lora-atlas", *map(str, arguments)]),
        mock.patch.object(NullDistribution, "draw_spectra", draw_memoized_spectra),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as system_exit:
            exit_code = system_exit.code or 0
    assert bool(exit_code) == expect_failure, stdout.getvalue() + stderr.getvalue()
    return CliResult(exit_code, stdout.getvalue(), stderr.getvalue())


def run_gram_command(source, output_directory, *options):
    """Return the arrays that `lora-atlas gram` writes."""
    run_cli("gram", source, "-o", output_directory / "gram.npz", *options)
    with np.load(output_directory / "gram.npz") as arrays:
        return dict(arrays)


def get_error_message(source, output_directory):
    """Return the stderr of a `lora-atlas gram` that must fail, without the source's path."""
    result = run_cli("gram", source, "-o", output_directory / "gram.npz", expect_failure=True)
    return result.stderr.replace(str(source), "")
