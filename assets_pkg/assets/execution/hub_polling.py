"""Share the commits of a home's Hub sources between its sensor and its runs, so that the Hub is polled rarely."""

import json
import time
from collections.abc import Mapping

import dagster as dg

from assets_pkg.config import Settings
from resources.engines.hub import is_hub_address

HUB_POLL_INTERVAL_SECONDS = 600
HUB_POLL_KEY = "lora_atlas/hub_poll"


def list_hub_sources(settings: Settings) -> list[str]:
    """Return the locations in `source` that are on the Hub."""
    return list(filter(is_hub_address, settings.sources))


def read_recent_commits(instance: dg.DagsterInstance, settings: Settings) -> dict[str, str] | None:
    """Return the last poll's commits by location, which are empty if it failed, or None if a poll is due."""
    poll = json.loads(instance.daemon_cursor_storage.get_cursor_values({HUB_POLL_KEY}).get(HUB_POLL_KEY, "{}"))
    if poll.get("sources") != list_hub_sources(settings):
        return None
    return dict(poll["commits"]) if 0 <= time.time() - poll["time"] < HUB_POLL_INTERVAL_SECONDS else None


def store_commits(instance: dg.DagsterInstance, settings: Settings, commits: Mapping[str, str]) -> None:
    """Record a poll. A run does so too, or the sensor would see the run's newer commit as a change."""
    if sources := list_hub_sources(settings):
        poll = {"sources": sources, "commits": dict(commits), "time": time.time()}
        instance.daemon_cursor_storage.set_cursor_values({HUB_POLL_KEY: json.dumps(poll)})
