"""Carry errors that are not bugs through Dagster, and back out of a finished run."""

from collections.abc import Iterator
from contextlib import contextmanager

import dagster as dg
from dagster_shared.error import SerializableErrorInfo

from assets_pkg.errors import InputError
from assets_pkg.expected_errors import EXPECTED_ERRORS, format_error

# Set on a run whose input was rejected, so that the sensor does not retry it.
INVALID_INPUT_TAG = "lora_atlas/invalid_input"


@contextmanager
def convert_errors_to_failures(instance: dg.DagsterInstance, run_id: str) -> Iterator[None]:
    """Raise an expected error as a `Failure`, which the UI shows with its message first."""
    try:
        yield
    except EXPECTED_ERRORS as error:
        if isinstance(error, InputError):
            instance.add_run_tags(run_id, {INVALID_INPUT_TAG: "true"})
        error_type = next(base for base in EXPECTED_ERRORS if isinstance(error, base))
        raise dg.Failure(format_error(error), {"error_type": error_type.__name__}, allow_retries=False) from None


def restore_error(event: dg.DagsterEvent) -> Exception:
    """Return the exception that a STEP_FAILURE or RUN_FAILURE event stands for."""
    if event.is_step_failure and (failure := event.step_failure_data.user_failure_data):
        error_types = {error_type.__name__: error_type for error_type in EXPECTED_ERRORS}
        type_name = failure.metadata["error_type"].value if "error_type" in failure.metadata else None
        return error_types.get(str(type_name), RuntimeError)(failure.description)
    error = get_error_info(event)
    cause = error
    while cause and cause.cls_name != "Failure":  # raised while a resource was initialized
        cause = cause.cause
    if cause:
        return InputError(cause.message.partition(": ")[2].strip())
    return RuntimeError(error.to_string() if error else event.message)


def get_error_info(event: dg.DagsterEvent) -> SerializableErrorInfo | None:
    """Return the exception recorded in a failure event."""
    return getattr(event.event_specific_data, "error", None)
