"""The process behind `lora-atlas ui`: `dagster dev`, with the history in the home and all else outside it.

Dagster imports from its working directory, loads the `.env` there, and imports the modules that
$DAGSTER_HOME/dagster.yaml names. A home may come from someone else, so both are a new temporary directory.
"""

import fcntl
import os
import sys
import tempfile
from pathlib import Path

from dagster._cli import ENV_PREFIX, cli
from dagster_shared.yaml_utils import dump_run_config_yaml

from assets_pkg.assets.execution.instance import INSTANCE_CONFIG
from assets_pkg.home import Home


def serve_ui(home: Home, options: list[str]) -> None:
    """Run `dagster dev` with `options` until it is interrupted."""
    with tempfile.TemporaryDirectory(prefix="lora_atlas_ui_") as directory:
        fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_SH)  # systemd-tmpfiles deletes old unlocked directories
        storage_config = dump_run_config_yaml({"storage": {"sqlite": {"base_dir": str(home.dagster_directory)}}})
        Path(directory, "dagster.yaml").write_text(INSTANCE_CONFIG + storage_config, "utf-8")
        os.chdir(directory)
        os.environ["DAGSTER_HOME"] = os.getcwd()
        cli(["dev", "-m", "assets_pkg.definitions", *options], auto_envvar_prefix=ENV_PREFIX)


if __name__ == "__main__":
    serve_ui(Home.resolve(), sys.argv[1:])
