"""Copies of the working tree, and subprocesses whose output is shown if they fail."""

import shutil
import subprocess

from tests.helpers.paths import REPOSITORY_ROOT


def run_command(*command, **options):
    """Return stdout."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_checkout(output_directory):
    """Copy the files that a clone would have if the working tree were committed."""
    listing = run_command("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY_ROOT)
    for name in listing.split("\0"):
        if (REPOSITORY_ROOT / name).is_file():
            (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY_ROOT / name, output_directory / name)
    return output_directory
