"""The Dagster definitions of a home. `workspace.yaml` and `lora-atlas ui` load `defs`."""

import os
from collections.abc import Mapping

import dagster as dg

from assets_pkg.assets.automation import build_backstop_schedule, build_change_sensor, validate_schedule
from assets_pkg.assets.execution.build_run import define_build_resource
from assets_pkg.assets.execution.options import build_option_resources
from assets_pkg.assets.execution.run_history import JOB_NAME
from assets_pkg.assets.inputs import EXTERNAL_ASSETS
from assets_pkg.assets.outputs import ALL_ASSETS
from assets_pkg.assets.value_types import open_artifact_store
from assets_pkg.config import Settings, load_settings
from assets_pkg.errors import InputError
from assets_pkg.home import Home
from resources.artifact_io_manager import IO_MANAGER_KEY, ArtifactIOManager
from resources.catalog import build_catalog_resource

ASSET_NAMES = [asset.key.to_user_string() for asset in ALL_ASSETS]


def build_definitions(
    home_directory: str | os.PathLike[str] | None = None,
    resource_overrides: Mapping[str, object] | None = None,
    *,
    settings: Settings | None = None,
) -> dg.Definitions:
    """Return the assets, job, sensor, schedule and resources of one home.

    Dagster calls this again in the process of each run that it launches, so a run sees the current `atlas.toml`. If
    that file is invalid, the definitions still load, and sensor ticks and runs fail with the message.

    Args:
        home_directory: By default, $LORA_ATLAS_HOME or ./atlas.
        resource_overrides: Resources that replace or join ours, by key, such as `{"modal": ModalResource(cpu=16)}`.
        settings: Used in place of `atlas.toml`.
    """
    home = Home.resolve(home_directory)
    store = open_artifact_store(home)
    file_settings: Settings | InputError
    try:
        file_settings = defaults = settings or load_settings(home.settings_path)
        validate_schedule(home, defaults)
    except InputError as error:
        file_settings = error
        defaults = Settings()
    job = dg.define_asset_job(
        JOB_NAME,
        selection=ALL_ASSETS,
        description="Materializes every asset, and reuses each result that is unchanged.",
    )
    return dg.Definitions(
        assets=[*EXTERNAL_ASSETS, *ALL_ASSETS],
        jobs=[job],
        sensors=[build_change_sensor(home, store)],
        schedules=[build_backstop_schedule(home, store, defaults)],
        resources={
            **build_option_resources(defaults),
            "catalog": build_catalog_resource(home.directory),
            "build": define_build_resource(home, store, file_settings, ASSET_NAMES),
            IO_MANAGER_KEY: ArtifactIOManager(store),
            **(resource_overrides or {}),
        },
        # The steps share the home's lock and the engine, and each pass over the weights already uses every core.
        executor=dg.in_process_executor,
    )


@dg.definitions
def defs() -> dg.Definitions:
    """Return the definitions of the home in $LORA_ATLAS_HOME, or ./atlas."""
    return build_definitions()
