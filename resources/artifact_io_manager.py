"""The IO manager that passes results between assets."""

import dagster as dg

from catalog.artifacts import Artifact, ArtifactStore

IO_MANAGER_KEY = "artifact_io_manager"


class ArtifactIOManager(dg.IOManager):
    """Tracks the latest artifact of each asset, and loads it for downstream assets.

    An input annotated as `Artifact` gets a lazy handle. Any other input, and `load_asset_value`, gets the asset's
    Python value; a dict of DataFrames if the result is only tables; or None if the result is absent.
    """

    def __init__(self, store: ArtifactStore) -> None:
        self.store = store

    def handle_output(self, context: dg.OutputContext, obj: Artifact) -> None:
        """The asset has already written its artifact, or found it in the store."""
        self.store.set_latest_artifact(obj)

    def load_input(self, context: dg.InputContext) -> object:
        """Load the upstream asset's latest result."""
        asset = context.asset_key.to_user_string()
        artifact = self.store.find_latest_artifact(asset)
        if artifact is None or not artifact.is_intact():
            raise dg.Failure(
                f"The asset `{asset}` has no valid result in {self.store.directory}. "
                "Materialize it first, or run `lora-atlas build`.",
                allow_retries=False,
            )
        if context.dagster_type.typing_type is Artifact:
            return artifact
        if artifact.manifest.absent_reason:
            return None
        return artifact.load_value() if artifact.value_type else artifact.load_tables()
