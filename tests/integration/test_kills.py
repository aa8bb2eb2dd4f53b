"""A killed build loses no finished asset, and leaves the published results whole."""

import random
import signal
import subprocess
import sys
import time

import pytest

from assets_pkg.api.home import open_home
from assets_pkg.definitions import ASSET_NAMES
from tests.helpers.dagster_runs import SensorClient, get_check_statuses, get_run_status, open_home_instance
from tests.helpers.zoos import assert_gram_matches_dense

pytestmark = pytest.mark.slow

LOADINGS_CHECKSUMS = """
    SELECT build_id, sum(hash(solution, rotation, adapter, factor, loading))
    FROM history.loadings JOIN builds USING (build_id) WHERE status = 'success' GROUP BY 1
"""
# Runs `lora-atlas build`, and kills it when the function named in argv[1] is called with argv[2] in its arguments.
BUILD_UNTIL_CALL = """
import os, pkgutil, signal, sys
from assets_pkg.cli.main import main

owner_name, _, function_name = sys.argv.pop(1).rpartition(".")
marker = sys.argv.pop(1)
owner = pkgutil.resolve_name(owner_name)
function = getattr(owner, function_name)

def kill_or_call(*arguments):
    if marker in str(arguments):
        os.kill(os.getpid(), signal.SIGKILL)
    return function(*arguments)

setattr(owner, function_name, kill_or_call)
main()
"""


def list_materialized_assets(home, run_id):
    with open_home_instance(home) as instance:
        return {step.step_key for step in instance.get_run_step_stats(run_id) if step.materialization_events}


@pytest.mark.parametrize(
    ("function", "marker", "unfinished_asset", "is_committed"),
    [
        ("catalog.artifacts._hash_file", "/pca_scores.parquet", "pca", False),
        ("catalog.publishing.Catalog._replace_master", "", "catalog", False),
        ("catalog.publishing.Catalog._replace_link", "", "catalog", True),
    ],
    ids=["while_writing_an_artifact", "before_the_commit", "between_the_renames"],
)
def test_kill_at_fixed_point(function, marker, unfinished_asset, is_committed, built_home, zoo):
    built_home.save_settings(settle_seconds=0)
    original_checksums = built_home.fetch_rows(LOADINGS_CHECKSUMS)
    zoo.write_adapter("a00", seed=1)
    command = [sys.executable, "-c", BUILD_UNTIL_CALL, function, marker, "build", "--home", built_home.directory]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    assert built_home.fetch_rows(LOADINGS_CHECKSUMS) == original_checksums != []

    if unfinished_asset == "pca":
        plan = open_home(built_home.directory).plan_prune()  # it records the killed run first
        assert plan.paths == [built_home.directory / "artifacts/pca/.draft"]
    assert "Waiting to retry" in SensorClient(built_home).get_skip_reason()  # otherwise the tick does
    [(run_id, *outcome)] = built_home.fetch_rows("SELECT dagster_run_id, status, is_current FROM builds OFFSET 1")
    assert outcome == ["interrupted", is_committed] and get_run_status(built_home, run_id) == "FAILURE"
    assert "EXECUTION_FAILED" not in get_check_statuses(built_home).values()
    finished_assets = list_materialized_assets(built_home, run_id)
    assert {"adapters", "gram", "centred_gram"} <= finished_assets and unfinished_asset not in finished_assets
    assert finished_assets <= set(built_home.fetch_column("SELECT asset FROM history.assets WHERE build_id = 2"))

    built_home.run("build")
    assert built_home.fetch_recomputed_assets() | {"catalog"} == set(ASSET_NAMES) - finished_assets
    assert_gram_matches_dense(built_home.fetch_gram(), zoo.directory)
    assert set(original_checksums) < set(built_home.fetch_rows(LOADINGS_CHECKSUMS))


def test_kills_at_random_times(built_home, zoo, is_long_run):
    if not is_long_run:
        pytest.skip("run by `make trials`")
    zoo.write_adapter("a00", seed=1)
    start_time = time.monotonic()
    assert built_home.start_process("build").wait() == 0
    build_seconds = time.monotonic() - start_time
    rng = random.Random(0)
    checksums = set(built_home.fetch_rows(LOADINGS_CHECKSUMS))
    kill_count = 0
    while kill_count < 50:
        zoo.write_adapter(f"a{kill_count % 12:02}", kill_count % 2, seed=rng.getrandbits(30))
        with built_home.start_process("build") as process:
            try:
                assert process.wait(rng.uniform(0.1, 1) * build_seconds) == 0
                build_seconds *= 0.9
            except subprocess.TimeoutExpired:
                process.kill()
                kill_count += 1
        if kill_count % 5 == 0:
            built_home.run("build")
            assert_gram_matches_dense(built_home.fetch_gram(), zoo.directory)
            assert checksums < (checksums := set(built_home.fetch_rows(LOADINGS_CHECKSUMS)))
        else:
            assert checksums <= set(built_home.fetch_rows(LOADINGS_CHECKSUMS))
    interrupted_run_ids = built_home.fetch_column("SELECT dagster_run_id FROM builds WHERE status = 'interrupted'")
    assert {get_run_status(built_home, run_id) for run_id in interrupted_run_ids} == {"FAILURE"}
