"""Races, full disks and damaged files. `make trials` runs these at full length."""

import random
import resource
import shutil
import subprocess
import sys

import pytest

from catalog.artifacts import MAX_SUPERSEDED_COUNT
from tests.helpers.home import HomeClient
from tests.helpers.zoos import assert_gram_matches_dense

pytestmark = pytest.mark.slow

SUCCESSFUL_BUILDS = """
    SELECT build_id, sum(hash(solution, rotation, adapter, factor, loading))
    FROM history.loadings JOIN builds USING (build_id) WHERE status = 'success' GROUP BY 1
"""


def list_files(*directories):
    return sorted(path for directory in directories for path in directory.rglob("*") if path.is_file())


def test_two_first_builds_at_once(home, zoo):
    home.save_settings(draws=20)
    processes = [home.start_process("build", zoo.directory, "--factors", k) for k in (1, 2)]
    assert [(process.communicate()[1].count("Error"), process.returncode) for process in processes] == [(0, 0)] * 2
    assert sorted(home.fetch_column("SELECT k FROM history.solutions WHERE asset = 'fa_centred_hypothesis'")) == [1, 2]
    assert sorted(home.fetch_column("SELECT pairs_computed FROM trends")) == [0, 78]
    current_k = home.fetch_value("SELECT k FROM solutions WHERE asset = 'fa_centred_hypothesis'")
    assert f"factors = {current_k}" in (home.directory / "atlas.toml").read_text()


@pytest.mark.parametrize("read_only", [True, False])
def test_reader_never_blocks_a_build_and_sees_it_on_reconnecting(read_only, built_home, zoo):
    notebook = f"""
import duckdb
old_connection = duckdb.connect("catalog.duckdb", read_only={read_only})
old_connection.execute("CREATE {"TEMP" if read_only else ""} TABLE mine AS SELECT 42")
print(flush=True), input()
for connection in old_connection, duckdb.connect("catalog.duckdb", read_only={read_only}):
    print(connection.sql("SELECT count(*) FROM adapters").fetchall()[0][0])
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    first_snapshot = (built_home.directory / "catalog.duckdb").resolve()
    with subprocess.Popen([sys.executable, "-c", notebook], cwd=built_home.directory, **pipes) as process:
        process.stdout.readline()
        assert "12" in built_home.run("sql", "SELECT count(*) FROM adapters").stdout
        zoo.write_adapter("new")
        built_home.run("build")  # publishes two snapshots
        assert process.communicate("\n")[0].split() == ["12", "13"]
    assert first_snapshot.exists() != read_only  # the user's own table is kept


def test_full_disk_gets_a_message_and_the_next_build_is_correct(built_home, zoo, is_long_run):
    master_bytes = (built_home.directory / "store/master.duckdb").stat().st_size
    successful_builds = built_home.fetch_rows(SUCCESSFUL_BUILDS)
    zoo.write_adapter("a00", seed=1)
    for limit in (1_000, 100_000, master_bytes // 2, master_bytes + 1) if is_long_run else (1_000, master_bytes + 1):
        process = built_home.start_process(
            "build", preexec_fn=lambda limit=limit: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        )
        stderr = process.communicate()[1]
        assert process.returncode == 1 and "space" in stderr and "Traceback" not in stderr, stderr
        assert built_home.fetch_rows(SUCCESSFUL_BUILDS) == successful_builds
    built_home.run("build")
    assert_gram_matches_dense(built_home.fetch_gram(), zoo.directory)
    assert built_home.fetch_column("SELECT status FROM builds ORDER BY build_id")[-2:] == ["failed", "success"]


@pytest.mark.parametrize(("damaged_share", "is_renamed"), [(1, False), (0.3, True)])
def test_damaged_cache_and_artifacts_are_recomputed(damaged_share, is_renamed, built_home, zoo):
    rng = random.Random(0)
    query = "SELECT variance_share FROM module_variance ORDER BY module"
    expected_shares = built_home.fetch_column(query)
    for path in list_files(built_home.directory / "cache", built_home.directory / "artifacts"):
        if rng.random() < damaged_share or "shard" in path.name:
            content = bytearray(path.read_bytes())
            content[rng.randrange(len(content))] ^= 1
            path.write_bytes(content if rng.random() < 0.7 else content[: len(content) // 2])
    if is_renamed:
        (zoo.directory / "a00").rename(zoo.directory / "a0")
    built_home.run("build")
    assert_gram_matches_dense(built_home.fetch_gram(), zoo.directory)
    assert built_home.fetch_column(query) == pytest.approx(expected_shares)
    assert {"gram", "module_variance"} <= built_home.fetch_recomputed_assets()


def test_lost_master_is_restored_from_the_published_file(built_home):
    master_path = built_home.directory / "store/master.duckdb"
    master_path.write_bytes(b"damaged")
    assert "delete it" in built_home.run("build", expect_failure=True).stderr
    master_path.unlink()
    built_home.run("build")
    assert built_home.fetch_column("SELECT status FROM builds") == ["success"] * 2


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_moved_or_copied_home_works(move, built_home, zoo, tmp_path):
    built_home.save_settings(source=str(zoo.directory.rename(built_home.directory / "zoo")))
    moved_home = HomeClient(move(built_home.directory, tmp_path / "it's [a] seed=1*"))
    shutil.rmtree(built_home.directory, ignore_errors=True)
    assert moved_home.fetch_value("SELECT count(*) FROM gram") == 144
    moved_home.run("build", "--reference-n", 1528 if move is shutil.move else 300)
    assert ("parallel_centred" in moved_home.fetch_recomputed_assets()) == (move is shutil.copytree)
    assert "gram" not in moved_home.fetch_recomputed_assets() and not built_home.directory.exists()
    assert move is shutil.copytree or not moved_home.fetch_recomputed_assets()


def test_many_builds_store_only_what_is_new(built_home, zoo, is_long_run):
    cache_sizes = []
    for index in range(100 if is_long_run else 3):
        zoo.write_adapter(f"a{index % 12:02}", index % 2, seed=index + 1)
        built_home.run("build")
        assert built_home.fetch_metric("pairs_computed") == 12
        assert_gram_matches_dense(built_home.fetch_gram(), zoo.directory)
        cache_sizes.append(sum(path.stat().st_size for path in list_files(built_home.directory / "cache")))
    # One adapter's sketches, one row of products, and occasionally the draws for a new estimate of N.
    assert (cache_sizes[-1] - cache_sizes[0]) / (len(cache_sizes) - 1) < 120_000
    assert len(list((built_home.directory / "store").glob("*.duckdb"))) == 3
    assert len(list((built_home.directory / "artifacts/gram").glob("*/"))) == 1 + MAX_SUPERSEDED_COUNT
