"""The asset `input_roots`, which defines the `activation` metric."""

from dataclasses import dataclass
from functools import partial

import dagster as dg

from assets_pkg._utils.hashing import compute_digest
from assets_pkg.assets.execution.build_run import BuildRun
from assets_pkg.assets.execution.materialization import Materialization, build_request, emit_result, enter_step
from assets_pkg.assets.execution.memoization import AssetRequest, get_or_compute_artifact
from assets_pkg.assets.execution.result import AssetResult
from assets_pkg.assets.inputs import load_zoo
from assets_pkg.compute.input_roots import InputRoots
from assets_pkg.model.activations_inputs import ActivationInputs, read_activation_inputs
from catalog.artifacts import Artifact
from resources.artifact_io_manager import IO_MANAGER_KEY

OTHER_METRIC_REASON = "the metric is not `activation`"
GRAM_FILE_REASON = "the source is a Gram file, which has no modules"


@dataclass(frozen=True)
class _RootsRequest(AssetRequest):
    """A request that also depends on the base model, the text and the modules, which no upstream asset identifies."""

    content_digest: str = ""

    @property
    def key(self) -> str:
        return compute_digest(super().key, self.content_digest)


@dg.asset(group_name="gram", code_version="1", io_manager_key=IO_MANAGER_KEY)
def input_roots(
    context: dg.AssetExecutionContext, build: dg.ResourceParam[BuildRun], adapters: Artifact
) -> Materialization:
    """For the `activation` metric: a low-rank root of the second moment of each module's input in the base model."""
    with enter_step(context):
        settings: dict[str, object] = {}
        content_digest = ""
        if build.settings.metric != "activation":
            compute_result = partial(AssetResult[InputRoots], absent_reason=OTHER_METRIC_REASON)
        elif (adapter_set := adapters.load_value()).file_gram:
            settings = {"metric": "activation"}
            compute_result = partial(AssetResult[InputRoots], absent_reason=GRAM_FILE_REASON)
        else:
            inputs = read_activation_inputs(build.executor, build.settings, load_zoo(build, adapter_set).adapters)
            settings = {"metric": "activation", "activation_rank": inputs.rank}
            content_digest = inputs.compute_content_digest(build.executor.cache)
            compute_result = partial(build_input_roots_result, inputs, build.settings.device)
        # `adapters` is not part of the version, so that a changed adapter does not run the model again.
        request = _RootsRequest(**vars(build_request(context, [], settings)), content_digest=content_digest)
        artifact, entry = get_or_compute_artifact(build.store, request, compute_result)
        build.add_journal_entry(entry)
    yield from emit_result(context, artifact, entry)


def build_input_roots_result(inputs: ActivationInputs, device: str) -> AssetResult[InputRoots]:
    """Run the base model, and measure every module."""
    value = inputs.compute_roots(device)
    ranks = [root.shape[1] if root.any() else 0 for root in value.roots.values()]
    return AssetResult(
        value=value,
        fingerprint=value.digest,  # rounding, and so the samples, can differ between devices
        preview={"module": list(value.roots), "rank": ranks},
        metrics={"measured_modules": sum(map(bool, ranks))},
    )
