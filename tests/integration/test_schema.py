"""The catalogue of a new build, through the commands. tests/unit/catalog has the migrations and the comments."""

import json
import subprocess
import sys

import duckdb
import pytest

from tests.unit.catalog.test_migrations import PUBLIC_COLUMNS, read_files


def test_build_fills_public_views(demo_home):
    with duckdb.connect(demo_home.directory / "catalog.duckdb", read_only=True) as connection:
        for view, columns in PUBLIC_COLUMNS.items():
            select_list = ", ".join(columns.split())
            assert connection.execute(f"SELECT {select_list} FROM {view} LIMIT 1").fetchall(), view
            assert connection.execute(f"SELECT build_id, {select_list} FROM history.{view} LIMIT 1").fetchall(), view


def test_commands_reject_newer_format_unmodified(built_home):
    with duckdb.connect(built_home.directory / "store/master.duckdb") as connection:
        connection.execute("UPDATE store.format SET format_version = 99")
    expected_files = read_files(built_home.directory)
    for arguments in (["build", "--factors", 3], ["history"], ["prune", "--yes"]):
        assert "newer release" in built_home.run(*arguments, expect_failure=True).stderr
    assert read_files(built_home.directory) == expected_files


def test_sql_prints_each_format(planted_home):
    query = "SELECT '=1+1' AS a, -2.5::DOUBLE AS b, NULL AS c"
    assert planted_home.run("sql", query, "--format", "csv").stdout == "a,b,c\n'=1+1,-2.5,\n"
    rows = json.loads(planted_home.run("sql", query, "--format", "json").stdout)
    assert rows == [{"a": "=1+1", "b": -2.5, "c": None}]
    assert planted_home.run("sql", query).stdout.splitlines()[2].split() == ["=1+1", "-2.5"]


def test_sql_rejects_writes_and_unknown_views(planted_home, tmp_path):
    for statement in ("DROP VIEW gram", f"COPY gram TO '{tmp_path}/out.csv'", "SELECT 1; DROP VIEW gram"):
        assert "read-only" in planted_home.run("sql", statement, expect_failure=True).stderr
    assert "SHOW TABLES" in planted_home.run("sql", "FROM nothing", expect_failure=True).stderr


def test_missing_home_error_names_build_command(home):
    for arguments in (["sql", "SELECT 1"], ["build"], ["ui"], ["export", "pc1", "-o", "x"]):
        assert "lora-atlas build SOURCE" in home.run(*arguments, expect_failure=True).stderr
    assert not home.directory.exists()


@pytest.mark.parametrize("arguments", [["--help"], ["sql", "SELECT 1"]], ids=["help", "sql"])
def test_command_avoids_slow_imports(arguments, planted_home, monkeypatch):
    monkeypatch.setenv("LORA_ATLAS_HOME", str(planted_home.directory))
    command = [sys.executable, "-X", "importtime", "-c", "from assets_pkg.cli.main import main; main()", *arguments]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "typer" in import_log
    assert [package for package in ("dagster", "scipy", "matplotlib", "modal") if package in import_log] == []
