"""The row types of builds and their assets."""

from datetime import datetime
from typing import NamedTuple

from catalog.rows import register_view


@register_view("builds")
class BuildRow(NamedTuple):
    """One build. `settings` is JSON, and the times are in UTC."""

    build_id: int
    status: str
    started_at: datetime
    finished_at: datetime | None
    dagster_run_id: str
    started_by: str
    engine: str
    release: str
    settings: str
    error: str | None
    is_current: bool


@register_view("assets")
class AssetRow(NamedTuple):
    """The result of one asset in a build. `absent` is the reason if the result is undefined for the zoo."""

    asset: str
    version: str
    code_version: str
    settings: str
    reused: bool
    seconds: float
    absent: str | None


@register_view("metrics")
class MetricRow(NamedTuple):
    """One metric of one asset."""

    asset: str
    name: str
    value: float | None


@register_view("checks")
class CheckRow(NamedTuple):
    """The outcome of one asset check. `passed` is None if it did not run."""

    asset: str
    name: str
    passed: bool | None
    blocking: bool
    message: str
