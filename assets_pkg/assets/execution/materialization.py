"""Run an asset's body as a Dagster step: load its inputs, memoize it, and emit its result and checks."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import dagster as dg

from assets_pkg.assets.execution.build_run import BuildRun
from assets_pkg.assets.execution.failures import convert_errors_to_failures
from assets_pkg.assets.execution.memoization import AssetRequest, get_or_compute_artifact
from assets_pkg.assets.execution.metadata import build_metadata
from assets_pkg.assets.execution.result import AssetResult
from assets_pkg.assets.execution.run_history import is_cancellation_requested
from assets_pkg.errors import InputError, NotApplicableError
from catalog.artifacts import Artifact, CheckRecord
from catalog.journal import JournalEntry

# Dagster reads the output's type from this annotation. The generator also yields check events.
Materialization = Iterator[dg.MaterializeResult[Artifact]]

# These are absent only if the user gave no labels or factor names, and their checks then do not apply.
OPT_IN_ASSETS = ("labels", "factor_names")

logger = logging.getLogger("lora_atlas")


@dataclass(frozen=True)
class OptionalInput:
    """Marks an input that the body receives as None if it is absent."""

    artifact: Artifact


@dataclass(frozen=True)
class InputList:
    """Marks inputs that the body receives as one list, in order of name and without those that are absent."""

    artifacts_by_name: Mapping[str, Artifact]

    @property
    def artifacts(self) -> list[Artifact]:
        return [artifact for _, artifact in sorted(self.artifacts_by_name.items())]


def materialize_asset(
    context: dg.AssetExecutionContext,
    build: BuildRun,
    build_result: Callable[..., AssetResult[Any]],
    *,
    always_compute: bool = False,
    **arguments: object,
) -> Materialization:
    """Materialize the step's asset as `build_result(**arguments)`, unless that version is already stored.

    Args:
        context: The step's context.
        build: The run's shared state.
        build_result: The asset's body.
        always_compute: See `get_or_compute_artifact`.
        **arguments: Everything that the result depends on. An `Artifact`, `OptionalInput` or `InputList` is loaded
            only on a miss; if a plain `Artifact` is absent, so is the result. Any other argument is a JSON setting.
    """
    inputs = [artifact for argument in arguments.values() for artifact in _list_artifacts(argument)]
    settings = {name: argument for name, argument in arguments.items() if not _list_artifacts(argument)}

    def compute_result() -> AssetResult[Any]:
        return build_result(**{name: _load_argument(argument) for name, argument in arguments.items()})

    with enter_step(context):
        request = build_request(context, inputs, settings)
        artifact, entry = get_or_compute_artifact(build.store, request, compute_result, always_compute=always_compute)
        build.add_journal_entry(entry)
    yield from emit_result(context, artifact, entry)


@contextmanager
def enter_step(context: dg.AssetExecutionContext) -> Iterator[None]:
    """Send lora-atlas's log records to the step's log, and turn its expected errors into Dagster failures."""
    # A run that the UI cannot signal, such as one started by a command, is only marked as cancelled.
    if is_cancellation_requested(context.instance, context.run.run_id):
        raise dg.DagsterExecutionInterruptedError
    handler = _StepLogHandler(context.log)
    original_level = logger.level
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    logger.addHandler(handler)
    try:
        with convert_errors_to_failures(context.instance, context.run.run_id):
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(original_level)


def build_request(
    context: dg.AssetExecutionContext, inputs: Sequence[Artifact], settings: Mapping[str, Any]
) -> AssetRequest:
    """Combine `inputs` and `settings` with the name, code version and checks of the step's asset."""
    spec = context.assets_def.get_asset_spec()
    blocking_checks = [check_spec.name for check_spec in context.assets_def.check_specs if check_spec.blocking]
    asset = spec.key.to_user_string()
    expected_checks = [check_spec.name for check_spec in context.assets_def.check_specs if asset not in OPT_IN_ASSETS]
    return AssetRequest(asset, spec.code_version or "", settings, inputs, blocking_checks, expected_checks)


def emit_result(context: dg.AssetExecutionContext, artifact: Artifact, entry: JournalEntry) -> Iterator[Any]:
    """Yield the artifact's materialization and checks, or fail the step if a blocking check failed."""
    checks = [check for check in artifact.manifest.checks if check.passed is not None]
    check_results = [_build_check_result(check) for check in checks]
    if failures := [check for check in checks if check.blocking and not check.passed]:
        yield from check_results
        with convert_errors_to_failures(context.instance, context.run.run_id):
            raise InputError(failures[0].message)
    evaluated_names = {check.name for check in checks}
    for output_name, check_spec in context.assets_def.check_specs_by_output_name.items():
        if check_spec.name not in evaluated_names:
            # Dagster requires each check's output. One without an evaluation shows as skipped.
            yield dg.Output(None, output_name)
    # Metadata given to the result would be stored a second time, with the step's output event.
    context.add_asset_metadata(build_metadata(artifact.manifest, entry))
    yield dg.MaterializeResult(
        value=artifact, data_version=dg.DataVersion(artifact.manifest.version), check_results=check_results
    )


def build_check_specs(
    asset: str, descriptions: Mapping[str, str], *, blocking: bool = False
) -> list[dg.AssetCheckSpec]:
    """Return a check spec for each name and description."""
    return [
        dg.AssetCheckSpec(name, asset=asset, description=description, blocking=blocking)
        for name, description in descriptions.items()
    ]


def build_inputs(assets: Sequence[dg.AssetsDefinition]) -> dict[str, dg.AssetIn]:
    """Return the `ins` of an asset that takes `assets` as `**kwargs`, whose annotation Dagster ignores."""
    return {asset.key.to_user_string(): dg.AssetIn(asset.key, dagster_type=Artifact) for asset in assets}


class _StepLogHandler(logging.Handler):
    def __init__(self, step_log: logging.Logger) -> None:
        super().__init__(logging.INFO)
        self.step_log = step_log

    def emit(self, record: logging.LogRecord) -> None:
        self.step_log.log(record.levelno, record.getMessage())


def _list_artifacts(argument: object) -> Sequence[Artifact]:
    match argument:
        case Artifact():
            return [argument]
        case OptionalInput(artifact):
            return [artifact]
        case InputList(artifacts=artifacts):
            return artifacts
    return []


def _load_argument(argument: object) -> object:
    match argument:
        case Artifact(manifest=manifest) if manifest.absent_reason:
            raise NotApplicableError(manifest.absent_reason)
        case Artifact():
            return argument.load_value()
        case OptionalInput(artifact):
            return artifact.load_value()
        case InputList(artifacts=artifacts):
            return [artifact.load_value() for artifact in artifacts if not artifact.manifest.absent_reason]
    return argument


def _build_check_result(check: CheckRecord) -> dg.AssetCheckResult:
    return dg.AssetCheckResult(
        check_name=check.name,
        passed=bool(check.passed),
        severity=dg.AssetCheckSeverity.ERROR if check.blocking else dg.AssetCheckSeverity.WARN,
        metadata={"message": dg.MetadataValue.text(check.message)},
    )
