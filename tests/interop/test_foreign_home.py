"""`ui` on a home from someone else."""

import os

import dagster as dg
from dagster._core.scheduler.instigation import InstigatorState, InstigatorStatus, InstigatorType, TickData, TickStatus
from dagster._core.test_utils import create_run_for_test

from tests.helpers.dagster_runs import open_home_instance
from tests.helpers.foreign_code import build_job_origin, plant_foreign_code
from tests.helpers.paths import PROGRAM
from tests.helpers.waiting import wait_until
from tests.interop.servers import run_server


def test_ui_runs_no_code_from_the_home(built_home, tmp_path):
    home = built_home.copy_to(tmp_path / "colleague's [home] é")
    home.save_settings(settle_seconds=0)
    marker_path = plant_foreign_code(home, tmp_path)
    job_origin = build_job_origin(home.directory / "foreign.py")
    sensor_origin = job_origin.repository_origin.get_instigator_origin("foreign")
    state = InstigatorState(sensor_origin, InstigatorType.SENSOR, InstigatorStatus.RUNNING)
    with open_home_instance(home) as instance:
        instance.add_instigator_state(state)
        tick_fields = (sensor_origin.get_id(), "foreign", InstigatorType.SENSOR, TickStatus.STARTED, 0.0)
        instance.create_tick(TickData(*tick_fields, selector_id=state.selector_id))
        run = create_run_for_test(instance, "build", status=dg.DagsterRunStatus.QUEUED, remote_job_origin=job_origin)
        with instance.run_storage.connect() as connection:  # so that the sensor does not wait for it to start
            connection.exec_driver_sql("UPDATE runs SET create_timestamp = '2020-01-01 00:00:00'")

        def list_sensor_runs():
            filters = dg.RunsFilter(tags={"lora_atlas/started_by": "sensor"}, statuses=[dg.DagsterRunStatus.SUCCESS])
            return instance.get_run_ids(filters)

        with run_server([PROGRAM, "ui"], cwd=home.directory, env=os.environ | {"LORA_ATLAS_HOME": str(home.directory)}):
            wait_until(list_sensor_runs)  # every kind of process has then started, on the home's own history
        assert instance.get_run_by_id(run.run_id).status == dg.DagsterRunStatus.QUEUED
    assert not marker_path.exists(), marker_path.read_text()
