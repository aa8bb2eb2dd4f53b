"""The package installed outside the checkout, and its catalogue read by third-party clients."""

import json
import os
import shlex
import sys
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from uv import find_uv_bin

from assets_pkg import __version__
from tests.helpers.markdown import read_code_blocks
from tests.interop.checkout import copy_checkout, run_command
from tests.interop.servers import run_server


@pytest.fixture
def checkout(tmp_path):
    return copy_checkout(tmp_path / "clone")


def install_tool(source, checkout, tool_directory):
    """Run the README's install command with `source` as its last argument, and return the program's path."""
    lines = (line for block in read_code_blocks("README.md", "sh") for line in block.splitlines())
    [command] = [shlex.split(line, comments=True) for line in lines if line.startswith("uv tool install")]
    assert command[-1] == "."
    variables = {
        "UV_TOOL_DIR": str(tool_directory),
        "UV_TOOL_BIN_DIR": str(tool_directory / "bin"),
        "UV_PYTHON_DOWNLOADS": "never",
    }
    working_directory = checkout if source == "." else tool_directory.parent
    run_command(find_uv_bin(), *command[1:-1], source, cwd=working_directory, env=os.environ | variables)
    # The installed tool must not depend on the source tree.
    checkout.rename(checkout.with_name("moved"))
    return tool_directory / "bin/lora-atlas"


def test_tool_installs_from_a_clone(checkout, zoo, tmp_path):
    program = install_tool(".", checkout, tmp_path / "tools")
    assert run_command(program, "--version", cwd=tmp_path) == f"lora-atlas {__version__}\n"
    assert "Build 1" in run_command(program, "build", zoo.directory, cwd=tmp_path)


def test_tool_installs_from_a_git_url_with_an_extra(checkout, zoo, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "--all"], [*identity, "commit", "--message", "Test"]):
        run_command("git", *arguments, cwd=checkout)
    program = install_tool(f"lora-atlas[dask] @ git+{checkout.as_uri()}", checkout, tmp_path / "tools")
    assert "Build 1" in run_command(program, "build", zoo.directory, "--engine", "dask", cwd=tmp_path)
    assert (tmp_path / "atlas/report.html").is_file()


def test_wheel_works_beside_conflicting_module_names(checkout, zoo, tmp_path):
    run_command(find_uv_bin(), "build", "--python", sys.executable, "--out-dir", tmp_path / "dist", checkout)
    [wheel_path] = tmp_path.glob("dist/*.whl")
    program = install_tool(wheel_path, checkout, tmp_path / "tools")
    working_directory = tmp_path / "work"
    working_directory.mkdir()
    python = tmp_path / "tools/lora-atlas/bin/python"
    [site_packages] = tmp_path.glob("tools/lora-atlas/lib/python*/site-packages")
    for package in ("assets_pkg", "catalog", "lora_atlas", "resources"):
        module_repr = run_command(python, "-c", f"import {package}; print({package})", cwd=working_directory)
        assert str(site_packages) in module_repr
        assert (site_packages / package / "py.typed").is_file()
    code = "import sys, lora_atlas; print(lora_atlas.__version__, len(lora_atlas.compute_gram(sys.argv[1]).names))"
    assert run_command(python, "-c", code, zoo.directory, cwd=working_directory) == f"{__version__} 12\n"

    for name in ("catalog", "resources"):
        (working_directory / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    assert "Build 1" in run_command(program, "demo", cwd=working_directory)
    assert "Build 2: 0 new results" in run_command(program, "build", "--force", cwd=working_directory)
    query = "SELECT count(*) AS n FROM adapters"
    assert run_command(program, "sql", query, "--format", "csv", cwd=working_directory) == "n\n134\n"
    with run_server([program, "ui"], cwd=working_directory) as url:
        body = json.dumps({"query": "{assetNodes {id}}"}).encode()
        request = Request(f"{url}/graphql", body, {"Content-Type": "application/json"})
        response = build_opener(ProxyHandler({})).open(request)
        assert len(json.load(response)["data"]["assetNodes"]) > 20


def test_every_view_reads_in_duckdb_1(demo_home, tmp_path):
    code = f"""
import duckdb
connection = duckdb.connect("{demo_home.directory}/catalog.duckdb", read_only=True)
views = connection.sql("SHOW TABLES").fetchall()
print(duckdb.__version__, *(len(connection.sql(f"FROM {{view}}").fetchall()) for (view,) in views))
"""
    # DuckDB 1.2 has no wheel for Python 3.14, so uv runs it under an earlier version.
    options = ["--no-project", "--isolated", "--no-build", "--python", ">=3.9,<3.14", "--with", "duckdb==1.2.2"]
    version, *row_counts = run_command(find_uv_bin(), "run", *options, "python", "-c", code, cwd=tmp_path).split()
    assert version == "1.2.2"
    views = demo_home.fetch_column("SHOW TABLES")
    assert row_counts == [str(demo_home.fetch_value(f"SELECT count(*) FROM {view}")) for view in views]


def test_catalog_page_pandas_example(demo_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "atlas").symlink_to(demo_home.directory)
    [example] = read_code_blocks("docs/catalogue.md", "python")
    namespace = {}
    exec(example, namespace)
    assert len(namespace["loadings"]) == demo_home.fetch_value("SELECT count(*) FROM loadings")
