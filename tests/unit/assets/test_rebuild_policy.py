from contextlib import closing

import pytest

from assets_pkg.assets.execution.fingerprints import compute_fingerprints
from assets_pkg.assets.execution.rebuild_policy import MAX_ATTEMPTS, BuildAttempt, SensorCursor, evaluate_rebuild
from assets_pkg.config import Settings
from resources.engines.local import LocalEngine
from tests.helpers.zoos import WEIGHTS_FILE

TICK_SECONDS = 5


class SimulatedSensor:
    """Ticks on a simulated clock over real files, and notes each build that it would launch."""

    def __init__(self, zoo):
        self.settings = {"source": str(zoo.directory), "labels": str(zoo.labels_path)}
        self.cursor = SensorCursor()
        self.attempts = []
        self.now = 0

    def count_builds(self, seconds, *, skip_reason="succeeded", before_tick=lambda: None):
        attempt_count = len(self.attempts)
        for _ in range(seconds // TICK_SECONDS):
            self.now += TICK_SECONDS
            before_tick()
            with closing(LocalEngine()) as engine:
                fingerprint = compute_fingerprints(engine, Settings(**self.settings)).combined
            if fingerprint != self.cursor.fingerprint:
                self.cursor = SensorCursor(fingerprint, self.now)
            if not evaluate_rebuild(self.cursor, self.attempts[:MAX_ATTEMPTS], now=self.now, settle_seconds=15):
                self.attempts.insert(0, BuildAttempt(fingerprint, self.now, skip_reason))
        return len(self.attempts) - attempt_count


@pytest.fixture
def sensor(zoo, monkeypatch):
    monkeypatch.setattr("assets_pkg.compute.tasks.read_adapter_header", None)  # a tick only lists files
    simulated_sensor = SimulatedSensor(zoo)
    assert simulated_sensor.count_builds(100) == 1
    return simulated_sensor


def test_each_kind_of_change_gives_one_build(sensor, zoo):
    original_weights = (zoo.directory / "a00" / WEIGHTS_FILE).read_bytes()
    changes = [
        lambda: zoo.write_adapter("a00", seed=1),
        lambda: (zoo.directory / "a00" / WEIGHTS_FILE).write_bytes(original_weights),
        lambda: zoo.write_adapter("new"),
        lambda: zoo.labels_path.write_text("adapter,factor\na00,X"),
        lambda: sensor.settings.update(factors=3),
        lambda: sensor.settings.pop("factors"),
    ]
    for apply_change in changes:
        apply_change()
        assert sensor.count_builds(100) == 1
    (zoo.directory / "a00/optimizer.bin").touch()
    assert sensor.count_builds(100) == 0


def test_build_waits_for_files_to_stop_changing(sensor, zoo):
    with (zoo.directory / "a00" / WEIGHTS_FILE).open("ab", buffering=0) as stream:
        assert sensor.count_builds(200, before_tick=lambda: stream.write(b"0")) == 0
    assert sensor.count_builds(15) == 0
    assert sensor.count_builds(5) == 1


@pytest.mark.parametrize(("skip_reason", "expected_count"), [("rejected", 1), (None, MAX_ATTEMPTS)])
def test_retries_are_limited(skip_reason, expected_count, sensor, zoo):
    zoo.write_adapter("a00", seed=1)
    assert sensor.count_builds(1000, skip_reason=skip_reason) == expected_count
    zoo.write_adapter("a00", seed=2)
    assert sensor.count_builds(100) == 1
