"""Dask on a real scheduler, and the GPU's code on CPU torch tensors, or on a GPU if there is one."""

import gc
import os
import pkgutil
import signal
from contextlib import closing

import pytest
import torch
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

from assets_pkg import __version__
from assets_pkg.compute import sharding, tasks
from resources import EngineError
from resources.engines import dask as dask_engine
from resources.engines.options import DaskOptions
from tests.helpers.cli import run_cli, run_gram_command
from tests.helpers.zoos import assert_gram_matches_dense, compute_cosine_error, write_mixed_zoo

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
# For tests of the reference data, which must not skip.
AVAILABLE_DEVICES = ["torch-cpu", "cuda"] if torch.cuda.is_available() else ["torch-cpu"]


@pytest.fixture(scope="module")
def dask_settings():
    """The TOML that selects a running cluster."""
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        yield f'engine = "dask"\n[dask]\nscheduler = "{cluster.scheduler_address}"'


def compute_gram_with_settings(settings_text, source, output_directory, *options):
    settings_path = output_directory / "settings.toml"
    settings_path.write_text(settings_text)
    return run_gram_command(source, output_directory, "--settings", settings_path, *options)["G"]


@pytest.mark.parametrize("device", AVAILABLE_DEVICES)
@pytest.mark.parametrize("tolerance", [0, 0.005])
def test_dask_and_torch_match_the_local_gram(tolerance, device, dask_settings, data, tmp_path):
    arguments = (data / "trained_zoo/adapters", tmp_path, "--tolerance", tolerance)
    expected = run_gram_command(*arguments)["G"]
    for settings_text in (dask_settings, f'device = "{device}"', f'device = "{device}"\n{dask_settings}'):
        assert compute_cosine_error(compute_gram_with_settings(settings_text, *arguments), expected) < 1e-6


def test_shard_of_a_killed_worker_is_retried(dask_settings, tmp_path, monkeypatch):
    zoo_directory = write_mixed_zoo(tmp_path / "zoo")
    killed_pid_path = tmp_path / "killed"

    def kill_worker_once(shard, **options):
        if shard.modules == ("model.layers.3.q",) and not killed_pid_path.exists():
            killed_pid_path.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        # The worker's copy of the module is not patched.
        from assets_pkg.compute.tasks import compute_shard_products

        return compute_shard_products(shard, **options)

    monkeypatch.setattr(sharding, "TARGET_SHARD_FLOPS", 1)
    monkeypatch.setattr(tasks, "compute_shard_products", kill_worker_once)
    assert_gram_matches_dense(compute_gram_with_settings(dask_settings, zoo_directory, tmp_path), zoo_directory)
    assert int(killed_pid_path.read_text()) != os.getpid()


@pytest.mark.parametrize("worker_count", [1, 2])
def test_dask_workers_share_all_cores(worker_count):
    with closing(dask_engine.DaskEngine(DaskOptions(workers=worker_count))) as engine:
        core_counts = set(engine.map(pkgutil.resolve_name, ["assets_pkg._utils.threads:CORE_COUNT"] * 4))
    assert core_counts == {max(1, CPU_COUNT // worker_count)}


def test_unusable_dask_cluster_is_reported(monkeypatch):
    def get_error_message(source_versions):
        with closing(dask_engine.DaskEngine(DaskOptions(scheduler=cluster.scheduler_address))) as engine:
            engine.source_versions = source_versions
            with pytest.raises(EngineError) as error:
                list(engine.map(abs, [-1]))
        return str(error.value)

    monkeypatch.setattr(dask_engine, "WORKER_TIMEOUT_SECONDS", 0.2)
    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        assert f"scheduler at {cluster.scheduler_address} cannot import" in get_error_message({"not_installed": "1"})
        assert "has no workers" in get_error_message({"assets_pkg": __version__})
        cluster.scale(1)
        with Client(cluster, set_as_default=False) as client:
            client.wait_for_workers(1)
            client.run(exec, "import assets_pkg; assets_pkg.__version__ = '0.0.1'", {})
        message = get_error_message({"assets_pkg": __version__})
        assert "The Dask worker at" in message
        assert f"has lora-atlas 0.0.1, but this machine has {__version__}" in message


def test_build_and_export_start_a_local_cluster(home, zoo, tmp_path):
    process = home.start_process("build", zoo.directory, "--engine", "dask")
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert "shards on dask" in stderr
    assert home.fetch_value("SELECT engine FROM builds") == "dask"
    assert_gram_matches_dense(home.fetch_gram(), zoo.directory)
    home.run("export", "pc1", "-o", tmp_path / "export")
    exported_norm = run_gram_command(tmp_path / "export", tmp_path)["norms"].item()
    assert exported_norm == pytest.approx(home.fetch_value("SELECT avg(norm) FROM adapters"))


@requires_gpu
def test_build_recovers_after_gpu_out_of_memory(home, zoo):
    home.save_settings(device="cuda")
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        stderr = home.run("build", zoo.directory, expect_failure=True).stderr
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "GPU ran out of memory" in stderr
    assert "Traceback" not in stderr
    home.build_zoo(zoo)
    assert_gram_matches_dense(home.fetch_gram(), zoo.directory)


def test_missing_gpu_is_reported(zoo, tmp_path):
    settings_path = tmp_path / "settings.toml"
    settings_path.write_text('device = "cuda:63"')
    result = run_cli(
        "gram", zoo.directory, "-o", tmp_path / "gram.npz", "--settings", settings_path, expect_failure=True
    )
    assert "torch sees" in result.stderr
