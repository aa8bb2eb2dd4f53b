"""Every name in public_names.toml still exists. Names are read through the interfaces that users call."""

import json
import re
import tomllib
from importlib import import_module
from importlib.metadata import metadata
from pathlib import Path

import pytest
import yaml

from tests.helpers.cli import run_cli, run_gram_command
from tests.helpers.figures import stub_figures
from tests.helpers.home import HomeClient
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.zoos import write_planted_zoo

PUBLIC_NAMES = tomllib.loads(Path(__file__).with_name("public_names.toml").read_text("utf-8"))


@pytest.fixture(scope="module")
def new_home(tmp_path_factory):
    """A home written by the current code with every released setting, so that no asset is absent."""
    project_directory = tmp_path_factory.mktemp("project")
    write_planted_zoo(project_directory / "adapters").labels_path.rename(project_directory / "labels.csv")
    home = HomeClient(project_directory / "atlas")
    home.save_settings(**PUBLIC_NAMES["settings"])
    with stub_figures():
        home.run("build")
    return home


def list_pairs(names_by_parent):
    return [(parent, name) for parent, names in names_by_parent.items() for name in names]


def assert_none_missing(expected_names, actual_names):
    assert sorted(set(expected_names) - set(actual_names)) == []


@pytest.mark.parametrize("command", PUBLIC_NAMES["commands"])
def test_command_has_released_options(command):
    assert re.search(rf"^  {command} ", run_cli("--help").stdout, re.MULTILINE)
    option_lines = re.findall(r"^  ((?:-[\w-]+,? )+)(\S*)", run_cli(command, "--help").stdout, re.MULTILINE)
    metavars = {flag: metavar for flags, metavar in option_lines for flag in re.findall(r"[\w-]+", flags)}
    assert_none_missing(PUBLIC_NAMES["commands"][command], metavars)
    for option in PUBLIC_NAMES["commands"][command]:
        assert_none_missing(PUBLIC_NAMES["option_choices"].get(option, []), re.findall(r"\w+", metavars[option]))


def test_build_records_released_settings(new_home):
    recorded_settings = json.loads(new_home.fetch_value("SELECT settings FROM builds"))
    for key, expected in PUBLIC_NAMES["settings"].items():
        actual = recorded_settings[key]
        if key in ("source", "labels"):
            assert (new_home.directory / actual).samefile(new_home.directory / expected)
        elif isinstance(expected, dict):
            assert expected.items() <= actual.items(), key
        else:
            assert actual == expected, key


def test_workspace_defines_released_dagster_names(new_home, monkeypatch):
    monkeypatch.setenv("LORA_ATLAS_HOME", str(new_home.directory))
    [code_location] = yaml.safe_load((REPOSITORY_ROOT / "workspace.yaml").read_text())["load_from"]
    repository = import_module(code_location["python_module"]).defs().get_repository_def()
    asset_graph = repository.asset_graph
    assert_none_missing(PUBLIC_NAMES["assets"], (key.to_user_string() for key in asset_graph.get_all_asset_keys()))
    check_keys = ((key.asset_key.to_user_string(), key.name) for key in asset_graph.asset_check_keys)
    assert_none_missing(list_pairs(PUBLIC_NAMES["checks"]), check_keys)
    assert_none_missing(PUBLIC_NAMES["jobs"], repository.job_names)
    assert_none_missing(PUBLIC_NAMES["sensors"], (sensor.name for sensor in repository.sensor_defs))
    assert_none_missing(PUBLIC_NAMES["schedules"], (schedule.name for schedule in repository.schedule_defs))


@pytest.mark.parametrize("view", ["checks", "metrics"])
def test_catalog_has_released_names_per_asset(view, new_home):
    assert_none_missing(list_pairs(PUBLIC_NAMES[view]), new_home.fetch_rows(f"SELECT asset, name FROM {view}"))


@pytest.mark.parametrize(("view", "column"), [("assets", "asset"), ("directions", "direction")])
def test_catalog_has_released_keys(view, column, new_home):
    assert_none_missing(PUBLIC_NAMES[view], new_home.fetch_column(f"SELECT {column} FROM {view}"))


def test_views_have_released_columns(new_home):
    query = "SELECT table_name, column_name FROM duckdb_columns() WHERE schema_name = ?"
    assert_none_missing(list_pairs(PUBLIC_NAMES["views"]), new_home.fetch_rows(query, "main"))
    history_columns = {
        view: ["build_id", *columns]
        for view, columns in PUBLIC_NAMES["views"].items()
        if view not in PUBLIC_NAMES["views_without_history"]
    }
    assert_none_missing(list_pairs(history_columns), new_home.fetch_rows(query, "history"))


def test_json_output_has_released_columns(new_home):
    arguments = {"history": [], "place": [new_home.directory.parent / "adapters/a00"]}
    for command, expected_columns in PUBLIC_NAMES["output_columns"].items():
        rows = json.loads(new_home.run(command, *arguments[command], "--format", "json").stdout)
        assert_none_missing(expected_columns, rows[0])


def test_home_has_released_files(new_home):
    assert_none_missing(PUBLIC_NAMES["home_files"], (path.name for path in new_home.directory.iterdir()))


def test_environment_variable_selects_home(new_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LORA_ATLAS_HOME", str(new_home.directory))
    assert run_cli("sql", "SELECT count(*) AS row_count FROM adapters", "--format", "csv").stdout == "row_count\n12\n"


def test_gram_file_has_released_fields(zoo, tmp_path):
    assert_none_missing(PUBLIC_NAMES["gram_file_fields"], run_gram_command(zoo.directory, tmp_path))


def test_package_has_released_extras():
    assert_none_missing(PUBLIC_NAMES["extras"], metadata("lora-atlas").get_all("Provides-Extra"))
