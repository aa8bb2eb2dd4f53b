"""The sensor and the schedule, on real runs. tests/interop/test_daemon.py runs them under the daemon."""

import shutil
from datetime import UTC, datetime

import dagster as dg
import pytest

from assets_pkg.assets import diagnostics, outputs
from assets_pkg.assets.execution import rebuild_policy
from assets_pkg.definitions import build_definitions
from catalog.journal import create_run_lock
from tests.helpers.dagster_runs import (
    SensorClient,
    get_check_statuses,
    list_stale_assets,
    materialize,
    open_home_instance,
    reexecute,
)
from tests.helpers.zoos import WEIGHTS_FILE, generate_factors, write_adapter

pytestmark = pytest.mark.slow


@pytest.fixture
def sensor(built_home):
    built_home.save_settings(settle_seconds=0)
    return SensorClient(built_home)


def test_changed_file_is_marked_stale_until_the_rebuild(sensor, built_home, zoo):
    assert materialize(built_home, analysis={"factors": 1}).success
    assert "Nothing has changed" in sensor.get_skip_reason()  # so the Launchpad experiment stays
    assert not list_stale_assets(built_home)

    zoo.labels_path.write_text(zoo.labels_path.read_text() + "\n")
    assert "stop changing" in sensor.evaluate_tick().skip_reason.skip_message
    assert list_stale_assets(built_home) == {"labels"}
    (zoo.directory / "a00" / WEIGHTS_FILE).touch()
    assert sensor.get_skip_reason() is None
    assert list_stale_assets(built_home) == {"labels", "adapters"}

    (zoo.directory / "a01" / WEIGHTS_FILE).touch()  # the run sees a later state than the sensor did
    materialize(built_home, analysis={"factors": 1})
    assert "Nothing has changed" in sensor.get_skip_reason() and not list_stale_assets(built_home)

    settings_path = built_home.directory / "atlas.toml"
    valid_text = settings_path.read_text()
    for text, message in (("factros = 3", "Did you mean `factors`"), ("schedule = 'nightly'", "five cron fields")):
        settings_path.write_text(f"{valid_text}\n{text}")
        with pytest.raises(dg.Failure, match=message):
            sensor.evaluate_tick()
    settings_path.write_text(valid_text)
    assert sensor.get_skip_reason() is None


def test_only_published_or_default_builds_count_as_attempts(sensor, built_home):
    materialize(built_home, selection={"include": ["no-match"]})
    assert sensor.get_skip_reason() is None  # a Launchpad mistake does not hold back the copy's first build

    materialize(built_home, "catalog")  # from the results of the original home's files
    assert sensor.get_skip_reason() is None
    materialize(built_home, "adapters", "labels", "catalog")
    assert "Nothing has changed" in sensor.get_skip_reason()

    shutil.rmtree(built_home.directory / "store")
    assert sensor.get_skip_reason() is None


def test_reexecuted_step_does_not_count_as_a_build(sensor, built_home, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "_validate_result_settings", lambda *_: 1 / 0)
        failed_run = materialize(built_home).dagster_run
    assert reexecute(built_home, failed_run, ["pca"]) == {"pca"}
    assert "Waiting to retry" in sensor.get_skip_reason()


def test_invalid_launchpad_value_leaves_no_failed_check(sensor, built_home):
    assert not materialize(built_home, analysis={"draws": 1}).success
    sensor.evaluate_tick()
    assert set(get_check_statuses(built_home).values()) == {"SUCCEEDED", "SKIPPED"}


def test_missing_source_fails_the_tick(sensor, zoo):
    moved_directory = zoo.directory.rename(zoo.directory.with_name("moved"))
    with pytest.raises(dg.Failure, match="does not exist"):
        sensor.evaluate_tick()
    moved_directory.rename(zoo.directory)
    assert sensor.get_skip_reason() is None


def test_invalid_settings_load_but_fail_a_run(built_home):
    built_home.save_settings(factros=3)
    result = materialize(built_home)
    assert "Did you mean `factors`" in result.get_run_failure_event().event_specific_data.error.to_string()
    assert set(get_check_statuses(built_home).values()) == {"SUCCEEDED", "SKIPPED"}


def test_rejected_input_is_not_retried(sensor, built_home, zoo):
    write_adapter(zoo.directory / "foreign", generate_factors(0), base_model_name_or_path="org/other")
    materialize(built_home)
    assert "rejected these inputs" in sensor.get_skip_reason()
    statuses = get_check_statuses(built_home)
    assert [name for name, status in statuses.items() if "FAILED" in status] == ["adapters.comparable"]


@pytest.mark.parametrize(
    ("error", "expected_reason"),
    [(KeyboardInterrupt, "was cancelled"), (ZeroDivisionError, None)],
    ids=["ctrl_c", "bug"],
)
def test_failed_build_is_retried_and_cancelled_build_is_not(error, expected_reason, sensor, built_home, monkeypatch):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(diagnostics, "compute_influence", raise_error)
    monkeypatch.setattr(rebuild_policy, "RETRY_DELAY_SECONDS", 0)
    if expected_reason:
        assert "Stopped" in built_home.run("build", "--factors", 1, expect_failure=True).stderr
        assert expected_reason in sensor.get_skip_reason()
    else:
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            built_home.run("build", "--factors", 1)
        assert sensor.get_skip_reason() is None


def test_sensor_and_schedule_wait_for_a_running_build(sensor, built_home):
    built_home.save_settings(schedule="30 1 * * *")
    definitions = build_definitions(built_home.directory)
    [schedule] = definitions.schedules
    assert [item.default_status.name for item in (*definitions.sensors, schedule)] == ["RUNNING"] * 2
    assert schedule.cron_schedule == "30 1 * * *"
    with open_home_instance(built_home) as instance:
        context = dg.build_schedule_context(instance, scheduled_execution_time=datetime.now(UTC))
        with create_run_lock(built_home.directory / "store"):
            assert sensor.get_skip_reason() == schedule.evaluate_tick(context).skip_message == "A build is running."
        assert sensor.get_skip_reason() is None and schedule.evaluate_tick(context).run_requests
