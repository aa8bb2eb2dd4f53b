"""Dagster's history over several real builds."""

import sqlite3
from contextlib import closing

import dagster as dg

from assets_pkg.assets.execution import retention
from tests.helpers.dagster_runs import SensorClient, get_check_statuses, list_stale_assets, open_home_instance


def test_unchanged_runs_are_deleted_with_their_files(built_home, monkeypatch):
    monkeypatch.setattr(retention, "KEPT_RUN_COUNT", 1)
    expected_statuses = get_check_statuses(built_home)
    for _ in range(5):
        built_home.run("build", "--force")
    run_ids = built_home.fetch_column("SELECT dagster_run_id FROM builds ORDER BY build_id")
    assert len(run_ids) == 6
    expected_run_ids = {run_ids[0], *run_ids[-3:]}  # the run that computed the results, and the sensor's attempts
    directory = built_home.directory / "dagster/history/runs"
    assert {path.stem for path in directory.glob("*-*.db")} == expected_run_ids
    with closing(sqlite3.connect(directory / "index.db")) as connection:
        for table in ("event_logs", "asset_check_executions"):
            rows = connection.execute(f"SELECT run_id FROM {table} WHERE run_id != ''")
            assert {run_id for (run_id,) in rows} == expected_run_ids
    assert get_check_statuses(built_home) == expected_statuses and not list_stale_assets(built_home)
    assert "Nothing has changed" in SensorClient(built_home).get_skip_reason()

    index_byte_count = (directory / "index.db").stat().st_size
    built_home.run("prune", "--keep", 1, "--yes")
    assert (directory / "index.db").stat().st_size < index_byte_count
    with open_home_instance(built_home) as instance:
        assert set(instance.get_run_ids()) == set(run_ids[-3:])
        assert instance.fetch_observations(dg.AssetKey("pca"), limit=1).records


def test_dagster_opens_the_home_instance(planted_home):
    with dg.DagsterInstance.from_config(str(planted_home.directory / "dagster")) as instance:
        assert instance.get_run_ids() == planted_home.fetch_column("SELECT dagster_run_id FROM builds")
