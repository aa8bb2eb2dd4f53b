"""The sensor's listing interval, with an engine that lists a local zoo for any location."""

import time
from contextlib import nullcontext
from types import SimpleNamespace

from assets_pkg.assets import automation
from resources.engines.local import LocalEngine
from tests.helpers.dagster_runs import SensorClient


def test_interval_follows_the_source(built_home, zoo, monkeypatch):
    listing_times = []
    clock = SimpleNamespace(seconds=0)
    start_time = time.time()

    class SubstituteEngine(LocalEngine):
        def list_files(self, location, *arguments):
            listing_times.append(clock.seconds)
            return super().list_files(str(zoo.directory), *arguments)

    executor = SimpleNamespace(engine=SubstituteEngine())
    monkeypatch.setattr(automation, "open_executor", lambda *_, **__: nullcontext(executor))
    monkeypatch.setattr(automation, "time", SimpleNamespace(time=lambda: start_time + clock.seconds))
    volume = "modal://volume/zoo"
    built_home.save_settings(source=volume)
    sensor = SensorClient(built_home)
    assert sensor.definitions.sensors[0].minimum_interval_seconds == 5
    for source, tick_times in ((volume, [0, 5]), (zoo.directory, [10, 15]), (volume, [20, 61, 120, 122])):
        built_home.save_settings(source=str(source))
        for clock.seconds in tick_times:
            assert sensor.evaluate_tick().cursor
    assert listing_times == [0, 10, 15, 61, 122]
