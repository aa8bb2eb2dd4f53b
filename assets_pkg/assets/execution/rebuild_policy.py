"""Decide whether the sensor launches a build, from the input fingerprint and the latest attempts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

MAX_ATTEMPTS = 3
RETRY_DELAY_SECONDS = 120


@dataclass(frozen=True)
class BuildAttempt:
    """A run that published, or that ran the whole graph with the settings of `atlas.toml`.

    Attributes:
        fingerprint: Of the inputs when it started.
        end_time: When its status last changed, in seconds since the epoch.
        skip_reason: Why another build of the same inputs would not help, or None if it should be retried.
    """

    fingerprint: str | None
    end_time: float
    skip_reason: str | None


@dataclass(frozen=True)
class SensorCursor:
    """The fingerprint at the last tick, and when it was first seen."""

    fingerprint: str = ""
    first_seen_time: float = 0.0


def evaluate_rebuild(
    cursor: SensorCursor, attempts: Sequence[BuildAttempt], *, now: float, settle_seconds: float
) -> str | None:
    """Return the reason not to build, or None to build.

    Args:
        cursor: The current fingerprint, and when it was first seen.
        attempts: The latest MAX_ATTEMPTS attempts, newest first.
        now: Seconds since the epoch.
        settle_seconds: How long the fingerprint must have been constant.
    """
    matching_attempts = list(takewhile(lambda attempt: attempt.fingerprint == cursor.fingerprint, attempts))
    if not matching_attempts:
        is_settled = now - cursor.first_seen_time > settle_seconds
        return None if is_settled else "Waiting for the files to stop changing."
    latest_attempt = matching_attempts[0]
    if latest_attempt.skip_reason:
        return latest_attempt.skip_reason
    if len(matching_attempts) >= MAX_ATTEMPTS:
        return f"{MAX_ATTEMPTS} builds of these inputs did not finish. Waiting for a change."
    return None if now - latest_attempt.end_time > RETRY_DELAY_SECONDS else "Waiting to retry the last build."
