"""A home written by any release keeps its rows and accepts new builds. write_home.py wrote the archives in homes/."""

import json
import re
import shutil
import tarfile
from collections import Counter
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import dagster as dg
import duckdb
import pytest

from catalog import schema
from catalog.publishing import Catalog
from tests.compatibility.write_home import PROJECT_ALIAS
from tests.helpers.cli import run_gram_command
from tests.helpers.figures import stub_figures
from tests.helpers.file_state import read_file_state
from tests.helpers.home import HomeClient
from tests.helpers.zoos import PlantedZoo, compute_cosine_error, compute_dense_gram

ARCHIVES = sorted(Path(__file__).with_name("homes").glob("format_*.tar.xz"))
RELEASED_BUILD_COUNT = 2
FACTOR_NAMES_QUERY = "SELECT solution, factor, factor_name FROM factor_names"


@dataclass
class ViewContents:
    columns: list[str]
    rows: list[tuple]


def extract_project(archive_path, output_directory):
    with tarfile.open(archive_path) as archive:
        archive.extractall(output_directory)
    return HomeClient(output_directory / "atlas")


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.name.removesuffix(".tar.xz"))
def archive_path(request):
    return request.param


@pytest.fixture(scope="module")
def released_views(archive_path, tmp_path_factory):
    """{"schema.view": contents}, read by DuckDB alone from a copy that the current code never opens."""
    home = extract_project(archive_path, tmp_path_factory.mktemp("original"))
    views = {}
    with duckdb.connect(home.directory / "catalog.duckdb", read_only=True) as connection:
        query = """
            SELECT schema_name || '.' || view_name FROM duckdb_views()
            WHERE schema_name IN ('main', 'history') AND NOT internal
        """
        for (view,) in connection.execute(query).fetchall():
            relation = connection.sql(f"FROM {view}")
            views[view] = ViewContents(relation.columns, relation.fetchall())
    return views


@pytest.fixture
def released_home(archive_path, tmp_path):
    return extract_project(archive_path, tmp_path / "project")


def find_changed_views(home, released_views, *, condition="true", ignored_column=None):
    """Compare the released columns exactly, in any row order. A later format may add columns and views."""
    changed_views = []
    with duckdb.connect(home.directory / "catalog.duckdb", read_only=True) as connection:
        for view, contents in released_views.items():
            is_compared = [column != ignored_column for column in contents.columns]
            relation = connection.sql(f"FROM {view} WHERE {condition}").select(*compress(contents.columns, is_compared))
            if Counter(relation.fetchall()) != Counter(tuple(compress(row, is_compared)) for row in contents.rows):
                changed_views.append(view)
    return changed_views


def assert_released_history_unchanged(home, released_views):
    """After new builds. `is_current` is the one column that a new build changes in an old row."""
    history_views = {view: contents for view, contents in released_views.items() if view.startswith("history.")}
    condition = f"build_id <= {RELEASED_BUILD_COUNT}"
    assert find_changed_views(home, history_views, condition=condition, ignored_column="is_current") == []


def publish_migrated_catalog(home):
    """What every writing command does first. A command would also add or remove rows, which must stay comparable."""
    with Catalog(home.directory).open_draft():
        pass


def test_every_earlier_format_has_an_archive():
    format_count = max(1, len(schema.MIGRATIONS) - 1)  # the newest format may be unreleased
    expected_names = {f"format_{version}.tar.xz" for version in range(1, format_count + 1)}
    assert expected_names <= {path.name for path in ARCHIVES}


def test_archive_has_rows_in_every_view(released_views):
    assert len(released_views["history.builds"].rows) == RELEASED_BUILD_COUNT
    assert [view for view, contents in released_views.items() if not contents.rows] == []


def test_archive_has_no_machine_specific_path(released_home):
    machine_path = re.compile(rb"/(?:home|opt|root|tmp|usr|var|work|Users)/\w+")
    files = [path for path in released_home.directory.parent.rglob("*") if path.is_file()]
    assert [path.name for path in files if machine_path.search(path.read_bytes())] == []
    assert released_home.fetch_value("SELECT other FROM comparisons") == str(PROJECT_ALIAS / "replicate-atlas")


def test_opening_keeps_every_row(released_home, released_views):
    builds = json.loads(released_home.run("history", "--format", "json").stdout)
    assert [(build["build"], build["status"]) for build in builds] == [("1", "success"), ("2*", "success")]
    publish_migrated_catalog(released_home)
    assert released_home.fetch_value("SELECT format_version FROM store.format") == len(schema.MIGRATIONS)
    assert find_changed_views(released_home, released_views) == []


@pytest.mark.parametrize(
    ("migration_sql", "expected_changed_views"),
    [
        ("ALTER TABLE results.influence ADD COLUMN adapter_b VARCHAR", []),
        ("DELETE FROM results.influence WHERE adapter = 'a00'", ["history.influence", "main.influence"]),
        ("UPDATE results.comparisons SET cosine_r = cosine_r + 1e-12", ["history.comparisons", "main.comparisons"]),
    ],
    ids=["added_column", "deleted_rows", "changed_value"],
)
def test_only_a_lossy_migration_is_detected(
    migration_sql, expected_changed_views, released_home, released_views, tmp_path, monkeypatch
):
    migration_path = tmp_path / "next.sql"
    migration_path.write_text(migration_sql)
    monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, migration_path])
    publish_migrated_catalog(released_home)
    assert released_home.fetch_value("SELECT format_version FROM store.format") == len(schema.MIGRATIONS)
    assert sorted(find_changed_views(released_home, released_views)) == expected_changed_views


@stub_figures()
def test_commands_work_before_a_rebuild(released_home, tmp_path):
    expected_state = read_file_state(released_home.directory)
    assert "a00" in released_home.run("diff", 1, 2).stdout
    assert "tolerance=0.005" in released_home.run("lineage", "centred_k2").stdout

    released_home.run("report", "-o", tmp_path / "report")
    assert "Wärme" in (tmp_path / "report/build_2/report.html").read_text("utf-8")
    assert read_file_state(released_home.directory) == expected_state

    assert "a03" in released_home.run("place", released_home.directory.parent / "adapters/a03").stdout
    released_home.run("export", "centred_k2/1", "-o", tmp_path / "export")
    mean_norm = released_home.fetch_value("SELECT avg(norm) FROM adapters")
    assert run_gram_command(tmp_path / "export", tmp_path)["norms"].item() == pytest.approx(mean_norm, rel=1e-5)
    assert read_file_state(released_home.directory / "store").items() <= expected_state.items()


@stub_figures()
def test_unchanged_rebuild_keeps_settings_and_results(released_home, released_views):
    settings_text = (released_home.directory / "atlas.toml").read_text("utf-8")
    released_pattern = released_home.fetch_pattern("centred_k2")
    released_home.run("build")

    assert released_home.fetch_rows("SELECT build_id, status FROM builds WHERE is_current") == [(3, "success")]
    assert (released_home.directory / "atlas.toml").read_text("utf-8") == settings_text
    recorded_settings = json.loads(released_home.fetch_value("SELECT settings FROM builds WHERE is_current"))
    expected_settings = {"reference_n": 300, "draws": 100, "kaiser": False, "seed": 7, "tolerance": 0.005}
    assert expected_settings.items() <= recorded_settings.items()
    assert released_home.fetch_pattern("centred_k2") == pytest.approx(released_pattern, abs=1e-5)
    assert released_home.fetch_rows(FACTOR_NAMES_QUERY) == [("centred_k2", 1, "Wärme")]
    assert released_home.fetch_value("SELECT count(*) FROM comparison_twins") == 12
    assert_released_history_unchanged(released_home, released_views)


def test_rebuild_after_new_adapters_extends_history(released_home, released_views):
    adapter_directory = released_home.directory.parent / "adapters"
    # The new adapters make Y the first factor, so the name must follow X to the second.
    for index in range(12, 20):
        PlantedZoo(adapter_directory).write_adapter(f"a{index}", factor=1, keying=(-1) ** index)
    released_home.run("build")

    shutil.rmtree(adapter_directory / "pilot")  # excluded by the settings
    assert compute_cosine_error(released_home.fetch_gram(), compute_dense_gram(adapter_directory)) < 0.005
    assert released_home.fetch_rows(FACTOR_NAMES_QUERY) == [("centred_k2", 2, "Wärme")]
    assert released_home.fetch_value("SELECT count(*) FROM labels") == 12
    assert "a19" in released_home.run("diff", 2, 3).stdout
    assert_released_history_unchanged(released_home, released_views)

    with dg.DagsterInstance.from_config(str(released_home.directory / "dagster")) as instance:
        run_ids = released_home.fetch_column("SELECT dagster_run_id FROM builds")
        assert [instance.get_run_by_id(run_id).is_success for run_id in run_ids] == [True] * 3

    released_home.run("prune", "--keep", 1, "--yes")
    assert released_home.fetch_column("SELECT build_id FROM builds") == [3]
    assert released_home.fetch_value("SELECT factor_name FROM factor_names") == "Wärme"
