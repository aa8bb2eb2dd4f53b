"""Report the fingerprints of a home's files as the versions of two external assets."""

from collections.abc import Mapping

import dagster as dg

from assets_pkg.assets.execution.fingerprints import LABELS_FILE_KEY, SOURCE_FILES_KEY, InputFingerprints

READER_BY_FILE_ASSET = {SOURCE_FILES_KEY: "adapters", LABELS_FILE_KEY: "labels"}
DATA_VERSION_TAG = "dagster/data_version"
INPUT_VERSION_TAG = "dagster/input_data_version"


def list_changed_file_events(
    instance: dg.DagsterInstance, fingerprints: InputFingerprints
) -> list[dg.AssetMaterialization]:
    """Return an event for each external asset whose version in Dagster is outdated.

    Reporting one marks the assets that read those files as stale.
    """
    return [
        dg.AssetMaterialization(asset, "The files changed.", tags={DATA_VERSION_TAG: version})
        for asset, version in fingerprints.file_versions.items()
        if _read_latest_tags(instance, asset).get(DATA_VERSION_TAG) != version
    ]


def list_outdated_readers(instance: dg.DagsterInstance, fingerprints: InputFingerprints) -> set[str]:
    """Return those of `adapters` and `labels` that were last materialized from other files than the current ones."""
    return {
        READER_BY_FILE_ASSET[asset]
        for asset, version in fingerprints.file_versions.items()
        if _read_latest_tags(instance, READER_BY_FILE_ASSET[asset]).get(f"{INPUT_VERSION_TAG}/{asset}") != version
    }


def _read_latest_tags(instance: dg.DagsterInstance, asset: str) -> Mapping[str, str]:
    entry = instance.get_latest_materialization_event(dg.AssetKey(asset))
    return entry.asset_materialization.tags or {} if entry and entry.asset_materialization else {}
