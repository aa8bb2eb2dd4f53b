"""Archive a small synthetic project whose home was written by a released `lora-atlas`.

    python -m tests.compatibility.write_home RELEASED_PROGRAM tests/compatibility/homes/format_N.tar.xz

RELEASED_PROGRAM is the `lora-atlas` script of an environment in which the released commit is installed. Linux only.
"""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.helpers.zoos import write_planted_zoo

# A home records absolute paths. This alias of the working directory is the same on every Linux machine,
# so the files that the release wrote need no editing.
PROJECT_ALIAS = Path("/proc/self/cwd")
ARCHIVED_PATHS = ("adapters", "labels.csv", "atlas")
SETTINGS = """\
# Synthetic adapters with two planted factors.
source = "../adapters"
labels = "../labels.csv"
exclude = ["pilot/*"]
reference_n = 300
draws = 100
kaiser = false
resamples = 50
seed = 7
"""
FACTOR_NAMES = """
[factor_names]
"centred_k2/1" = "Wärme"
"""


def write_project(program, project_directory):
    """Run two builds and a comparison. One adapter, the tolerance and a factor name differ between the builds."""

    def run_program(*arguments, home="atlas"):
        subprocess.run([program, *arguments, "--home", PROJECT_ALIAS / home], cwd=project_directory, check=True)

    zoo = write_planted_zoo(project_directory / "adapters")
    zoo.write_adapter("pilot/excluded")
    zoo.labels_path.rename(project_directory / "labels.csv")
    settings_path = project_directory / "atlas/atlas.toml"
    settings_path.parent.mkdir()
    settings_path.write_text(SETTINGS, "utf-8")
    run_program("build")

    zoo.write_adapter("a00", seed=1)
    settings_path.write_text(SETTINGS + FACTOR_NAMES, "utf-8")
    run_program("build", "--tolerance", "0.005")

    write_planted_zoo(project_directory / "replicate", initialization=1)
    run_program("build", PROJECT_ALIAS / "replicate", "--factors", "2", home="replicate-atlas")
    run_program("compare", PROJECT_ALIAS / "replicate-atlas")


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_archive(program, archive_path):
    with tempfile.TemporaryDirectory() as temporary_directory:
        project_directory = Path(temporary_directory)
        write_project(program, project_directory)
        # Mode "x": the archive of a released format is never replaced.
        with tarfile.open(archive_path, "x:xz", preset=9) as archive:
            for name in ARCHIVED_PATHS:
                archive.add(project_directory / name, name, filter=remove_owner)


if __name__ == "__main__":
    write_archive(Path(sys.argv[1]).absolute(), Path(sys.argv[2]))
