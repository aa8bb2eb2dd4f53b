"""The Makefile in a fresh checkout, with a PATH that has little besides make and Python."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.interop.checkout import copy_checkout, run_command

PRINT_PYTHON_VERSION = "import sys; print(sys.version_info[:2])"
EXPECTED_PYTHON_VERSION = f"{sys.version_info[:2]}\n"


@pytest.fixture(scope="module")
def default_python():
    """The user's `python3`, outside this checkout and its environment."""
    directories = [directory for directory in os.get_exec_path() if not Path(directory).is_relative_to(sys.prefix)]
    program = shutil.which("python3", path=os.pathsep.join(directories))
    return run_command(program, "-c", "import sys; print(sys.executable)", cwd="/").strip()


@pytest.fixture
def checkout(tmp_path):
    return copy_checkout(tmp_path / "user's clone")


@pytest.fixture
def bin_directory(tmp_path, default_python):
    directory = tmp_path / "bin"
    directory.mkdir()
    for name in ("make", "cat", "rm", "touch", "dirname", "realpath"):
        (directory / name).symlink_to(shutil.which(name))
    (directory / "python3").symlink_to(default_python)
    (directory / "python{}.{}".format(*sys.version_info)).symlink_to(Path(sys.executable).resolve())
    return directory


@pytest.fixture
def run_make(checkout, bin_directory):
    def run_target(target, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
        environment |= {"PATH": str(bin_directory), "UV_PYTHON_DOWNLOADS": "never", **variables}
        return run_command("make", target, cwd=checkout, env=environment)

    return run_target


@pytest.fixture
def uv_on_path(bin_directory):
    (bin_directory / "uv").symlink_to(find_uv_bin())


def write_script(path, body):
    path.unlink(missing_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def assert_project_installed(checkout):
    assert run_command(checkout / ".venv/bin/python", "-c", PRINT_PYTHON_VERSION) == EXPECTED_PYTHON_VERSION
    assert run_command(checkout / ".venv/bin/lora-atlas", "--version").startswith("lora-atlas ")
    assert str(checkout) in run_command(checkout / ".venv/bin/pip", "--version")
    assert list(checkout.glob(".venv/lib/*/site-packages/dagster/__pycache__/*.pyc"))


def test_demo_installs_uv_in_the_checkout(checkout, run_make):
    assert "Build 1" in run_make("demo")
    assert (checkout / "atlas/report.html").is_file()
    assert (checkout / ".uv/bin/uv").is_file()
    assert_project_installed(checkout)


def test_failing_pyenv_shims_are_bypassed(checkout, bin_directory, default_python, run_make):
    # As with a pyenv that lacks the version in .python-version, and has uv only under another version.
    write_script(
        bin_directory / "python3", f'test -e .python-version && exit 127\nexec {shlex.quote(default_python)} "$@"'
    )
    write_script(bin_directory / "uv", "exit 127")
    run_make(".venv/.core")
    assert_project_installed(checkout)


def test_venv_of_another_python_is_replaced(checkout, default_python, uv_on_path, run_make):
    if run_command(default_python, "-c", PRINT_PYTHON_VERSION) == EXPECTED_PYTHON_VERSION:
        pytest.skip("python3 is the project's version, so it cannot make a mismatched .venv")
    run_command(default_python, "-m", "venv", "--without-pip", checkout / ".venv")
    (checkout / ".venv/.core").touch()
    run_make(".venv/.core")
    assert_project_installed(checkout)


def test_venv_of_an_uninstalled_python_is_replaced(checkout, uv_on_path, run_make):
    run_make(".venv/.core")
    (checkout / ".venv/bin/python").unlink()
    (checkout / ".venv/bin/python").symlink_to(checkout / "uninstalled")
    run_make(".venv/.core")
    assert_project_installed(checkout)


def test_matching_venv_is_kept(checkout, uv_on_path, run_make):
    run_command(sys.executable, "-m", "venv", checkout / ".venv")
    (checkout / ".venv/user_file").touch()
    run_make(".venv/.core")
    assert (checkout / ".venv/user_file").exists()
    assert not (checkout / ".uv").exists()
    assert_project_installed(checkout)
    assert "is up to date" in run_make(".venv/.core", LC_ALL="C")


def test_activated_environment_is_not_modified(checkout, default_python, uv_on_path, run_make, tmp_path):
    other_environment = tmp_path / "other"
    run_command(default_python, "-m", "venv", "--without-pip", other_environment)
    run_make(".venv/.core", VIRTUAL_ENV=str(other_environment), UV_PYTHON=str(other_environment / "bin/python"))
    assert_project_installed(checkout)
    assert list(other_environment.glob("lib/*/site-packages/*")) == []
