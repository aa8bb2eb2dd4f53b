"""Launch runs in a home's Dagster instance, and read what the UI would show."""

import asyncio

import dagster as dg
from dagster._core.definitions.data_version import CachingStaleStatusResolver, StaleStatus
from dagster._core.loader import LoadingContextForTest

from assets_pkg.assets.execution.instance import open_instance
from assets_pkg.assets.execution.launching import RUN_CONFIG
from assets_pkg.definitions import ASSET_NAMES, build_definitions
from assets_pkg.home import Home


def open_home_instance(home):
    return open_instance(Home(home.directory))


def materialize(home, *assets, **resource_config):
    """Materialize `assets`, or all, as the UI does. `resource_config` is what the Launchpad would set."""
    job = load_build_job(home.directory)
    run_config = RUN_CONFIG | {"resources": {key: {"config": config} for key, config in resource_config.items()}}
    with open_home_instance(home) as instance:
        selection = [dg.AssetKey(asset) for asset in assets] or None
        return job.execute_in_process(run_config, instance=instance, asset_selection=selection, raise_on_error=False)


def list_materialized_assets(result):
    return {event.asset_key.to_user_string() for event in result.get_asset_materialization_events()}


def get_failure_messages(result):
    return {event.step_key: event.step_failure_data.error.to_string() for event in result.get_step_failure_events()}


def get_latest_materialization(instance, asset):
    return instance.get_latest_materialization_event(dg.AssetKey(asset)).asset_materialization


def get_latest_versions(home):
    """Return the data version that the UI shows for each asset."""
    with open_home_instance(home) as instance:
        return {
            asset: get_latest_materialization(instance, asset).tags["dagster/data_version"] for asset in ASSET_NAMES
        }


def get_run_status(home, run_id):
    with open_home_instance(home) as instance:
        return instance.get_run_by_id(run_id).status.name


def list_stale_assets(home):
    """Return the assets that the UI marks as unsynced."""
    asset_graph = build_definitions(home.directory).resolve_asset_graph()
    with open_home_instance(home) as instance:
        resolver = CachingStaleStatusResolver(instance, asset_graph, LoadingContextForTest(instance))
        return {asset for asset in ASSET_NAMES if resolver.get_status(dg.AssetKey(asset)) == StaleStatus.STALE}


def get_check_statuses(home):
    """Return {"asset.check": status} as the UI shows it. A check with no record is left out."""
    check_keys = list(build_definitions(home.directory).resolve_asset_graph().asset_check_keys)
    with open_home_instance(home) as instance:
        records = instance.event_log_storage.get_latest_asset_check_execution_by_key(check_keys)

        async def resolve_statuses():
            context = LoadingContextForTest(instance)
            return {
                f"{key.asset_key.to_user_string()}.{key.name}": (await record.resolve_status(context)).name
                for key, record in records.items()
            }

        return asyncio.run(resolve_statuses())


class SensorClient:
    """Evaluates `on_change` and reports its asset events, as the daemon does. It launches no run."""

    def __init__(self, home):
        self.home = home
        self.cursor = None
        self.definitions = build_definitions(home.directory)

    def evaluate_tick(self):
        [sensor] = self.definitions.sensors
        with open_home_instance(self.home) as instance:
            result = sensor(dg.build_sensor_context(instance=instance, cursor=self.cursor))
            for event in result.asset_events:
                instance.report_runless_asset_event(event)
        self.cursor = result.cursor
        return result

    def get_skip_reason(self):
        """Evaluate two ticks, so that a change has settled. Return None if the second requests a run."""
        self.evaluate_tick()
        result = self.evaluate_tick()
        return None if result.run_requests else result.skip_reason.skip_message


def load_build_job(home_directory):
    return build_definitions(home_directory).resolve_job_def("build")


def reexecute(home, parent_run, step_selection=None):
    """Re-execute `step_selection`, or from failure, with the parent's tags as the UI does. Return the assets made."""
    job = dg.build_reconstructable_job(__name__, "load_build_job", (str(home.directory),))
    with open_home_instance(home) as instance:
        if step_selection:
            options = dg.ReexecutionOptions(parent_run.run_id, step_selection=step_selection)
        else:
            options = dg.ReexecutionOptions.from_failure(parent_run.run_id, instance)
        with dg.execute_job(job, instance, RUN_CONFIG, parent_run.tags, reexecution_options=options) as result:
            return list_materialized_assets(result)
