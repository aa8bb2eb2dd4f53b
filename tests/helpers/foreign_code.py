"""Code in a home that only writes a marker file, to show whether anything ran it."""

import sys

from dagster._core.remote_origin import ManagedGrpcPythonEnvCodeLocationOrigin, RemoteJobOrigin, RemoteRepositoryOrigin
from dagster._core.types.loadable_target_origin import LoadableTargetOrigin


def plant_foreign_code(home, marker_directory):
    """Write modules, and the files that would make Dagster load them. Return the path of the marker file."""
    marker_path = marker_directory / "marker"
    for directory in (home.directory, home.directory / "dagster"):
        for module in ("dagster", "dagster_webserver", "catalog", "sitecustomize", "foreign"):
            (directory / f"{module}.py").write_text(f"open({str(marker_path)!r}, 'a').write(__file__)")
        (directory / ".env").write_text(f"PYTHONPATH={directory}")
        (directory / "workspace.yaml").write_text("load_from: [{python_file: foreign.py}]")
    with (home.directory / "dagster" / "dagster.yaml").open("a") as stream:
        stream.write("instance_class: {module: foreign, class: Instance}\n")
        stream.write("run_launcher: {module: foreign, class: Launcher}\n")
    return marker_path


def build_job_origin(python_file):
    """Return the origin of a job `build` that a history attributes to `python_file`."""
    target = LoadableTargetOrigin(executable_path=sys.executable, python_file=str(python_file))
    location = ManagedGrpcPythonEnvCodeLocationOrigin(target, "foreign")
    return RemoteJobOrigin(RemoteRepositoryOrigin(location, "__repository__"), "build")
