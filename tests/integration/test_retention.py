"""What a home keeps of Dagster's history, and what `prune` frees. tests/interop/test_nightly_runs.py uses real runs."""

import os
import time
import uuid
from contextlib import contextmanager

import dagster as dg
import pytest
from dagster._core.scheduler.instigation import InstigatorState, InstigatorStatus, InstigatorType, TickData, TickStatus
from dagster._core.test_utils import create_run_for_test
from dagster._utils.error import SerializableErrorInfo

from assets_pkg.assets.execution import retention
from assets_pkg.assets.execution.instance import get_event_log_directory
from assets_pkg.assets.execution.run_history import BUILD_ATTEMPT_TAG
from assets_pkg.assets.prune import plan_prune, run_prune
from assets_pkg.compute.gram_blocks import GRAM_BLOCKS_PREFIX
from assets_pkg.compute.header_cache import HEADERS_PREFIX
from assets_pkg.home import Home
from catalog import CatalogError
from catalog.files import write_atomic
from catalog.journal import Journal, write_journal
from catalog.publishing import Catalog
from tests.helpers.dagster_runs import SensorClient, open_home_instance
from tests.helpers.foreign_code import build_job_origin, plant_foreign_code

pytestmark = pytest.mark.slow


def add_run(instance, **options):
    options = {"job_name": "build", "status": dg.DagsterRunStatus.SUCCESS} | options
    return create_run_for_test(instance, **options).run_id


def count_bytes(home):
    return sum(path.stat().st_size for path in home.directory.rglob("*") if path.is_file() and not path.is_symlink())


def test_runs_that_are_still_read_are_not_removable(built_home):
    with open_home_instance(built_home) as instance:
        [materializing_run_id] = instance.get_run_ids()
        attempt_ids = [add_run(instance, tags={BUILD_ATTEMPT_TAG: "true"}) for _ in range(4)]
        parent_id = add_run(instance)
        child_id = add_run(instance, parent_run_id=parent_id, root_run_id=parent_id)
        add_run(instance, status=dg.DagsterRunStatus.STARTED)
        assert retention.list_old_run_ids(instance) == {materializing_run_id, *attempt_ids[:2]}
        assert retention.select_removable_runs(instance, instance.get_run_ids()) == {attempt_ids[0], child_id}
        assert retention.is_home_instance(instance, Home(built_home.directory))
        assert not retention.is_home_instance(instance, Home(built_home.directory.with_name("other")))


def test_sensor_deletes_old_ticks_that_launched_no_run(built_home):
    origin = build_job_origin("unused.py").repository_origin.get_instigator_origin("on_change")
    state = InstigatorState(origin, InstigatorType.SENSOR, InstigatorStatus.RUNNING)
    with open_home_instance(built_home) as instance:
        instance.add_instigator_state(state)
        for status, age_seconds in (("SUCCESS", 4001), ("SKIPPED", 4000), ("FAILURE", 4000), ("FAILURE", 60)):
            fields = (
                origin.get_id(),
                "on_change",
                InstigatorType.SENSOR,
                TickStatus[status],
                time.time() - age_seconds,
            )
            error = SerializableErrorInfo("failed", [], None) if status == "FAILURE" else None
            instance.create_tick(TickData(*fields, run_ids=[], error=error, selector_id=state.selector_id))
        SensorClient(built_home).evaluate_tick()
        ticks = instance.get_ticks(origin.get_id(), state.selector_id)
    assert [tick.status.name for tick in ticks] == ["FAILURE", "SUCCESS"]


def test_instance_imports_nothing_from_dagster_yaml(built_home, tmp_path, monkeypatch):
    marker_path = plant_foreign_code(built_home, tmp_path)
    monkeypatch.syspath_prepend(built_home.directory / "dagster")
    with open_home_instance(built_home) as instance:
        assert instance.run_launcher and instance.get_runs_count() == 1
    assert not marker_path.exists()


@pytest.fixture
def unused_paths(built_home):
    """One unused file of each kind, 1 MB each."""
    home = Home(built_home.directory)
    paths = [
        home.figure_cache_directory / "scree",
        home.cache_directory / HEADERS_PREFIX / "0123456789abcdef.npz",
        home.cache_directory / GRAM_BLOCKS_PREFIX / "abandoned" / "shard_0.npz",
        get_event_log_directory(home) / f"{uuid.uuid4()}.db",
    ]
    for path in paths:
        write_atomic(path, bytes(10**6))
    os.utime(paths[2].parent, (0, 0))
    return paths


def test_prune_frees_what_it_reports(built_home, unused_paths):
    home = Home(built_home.directory)
    resumable_path = home.cache_directory / GRAM_BLOCKS_PREFIX / "resumable" / "shard_0.npz"
    write_atomic(resumable_path, b"shard")
    original_byte_count = count_bytes(built_home)
    plan = plan_prune(home, keep_count=1)
    assert plan.byte_count == 4 * 10**6
    freed_byte_count = run_prune(home, plan)
    assert freed_byte_count == pytest.approx(original_byte_count - count_bytes(built_home), abs=10**4)
    assert freed_byte_count >= plan.byte_count
    assert resumable_path.exists() and not any(path.exists() for path in unused_paths)


def test_prune_deletes_files_when_the_catalog_cannot_be_rewritten(built_home, unused_paths, monkeypatch):
    @contextmanager
    def fail_to_open_draft(*_, **__):
        raise CatalogError("No space left on device")
        yield

    home = Home(built_home.directory)
    # A build that fills the disk cannot record itself.
    write_journal(Catalog(home.directory).store_directory, Journal("run", "2027-01-01", "command", "local", "0", "{}"))
    monkeypatch.setattr(Catalog, "open_draft", fail_to_open_draft)
    plan = plan_prune(home, keep_count=1)
    with pytest.raises(CatalogError, match="No space left"):
        run_prune(home, plan)
    assert not any(path.exists() for path in unused_paths)
