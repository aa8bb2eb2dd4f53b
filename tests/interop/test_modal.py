"""The real Modal client against a fake server. This verifies the calls, the upload and the serialization only."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from importlib.metadata import version

import dagster as dg
import numpy as np
import pytest
from grpclib import GRPCError, Status

from assets_pkg.assets.execution.instance import open_instance
from assets_pkg.home import Home
from tests.helpers.cli import run_gram_command
from tests.helpers.fake_modal_server import IMAGE_BUILD_LOG, RESET_STREAM, TOKEN_SECRET, FakeModalServer
from tests.helpers.paths import PROGRAM, REPOSITORY_ROOT
from tests.helpers.signals import restore_sigint
from tests.helpers.waiting import wait_until
from tests.helpers.zoos import assert_gram_matches_dense, compute_cosine_error, write_mixed_zoo, write_planted_zoo

TIMEOUT_SECONDS = 200
CLIENT_SCRIPT = """
import resources.engines.modal
from assets_pkg.cli.main import main

resources.engines.modal.MOUNT_ROOT = {mount_root!r}
resources.engines.modal.LISTING_RETRY_DELAYS_SECONDS = (0.01, 0.02)
{setup_code}
main()
"""
PRINT_SENSOR_SKIP_REASON = """
import sys
from pathlib import Path
import dagster as dg
from assets_pkg.assets import automation
from assets_pkg.assets.execution.instance import open_instance
from assets_pkg.definitions import build_definitions
from assets_pkg.home import Home

automation.VOLUME_LISTING_INTERVAL_SECONDS = 0
home = Home(Path(sys.argv[-1]))
sensor = build_definitions(home.directory).resolve_sensor_def("on_change")
with open_instance(home) as instance:
    print(sensor(dg.build_sensor_context(instance=instance)).skip_reason.skip_message)
"""
USE_FOUR_SHARDS = """
from assets_pkg.compute import executor
executor.partition_modules = lambda costs, **options: [tuple(costs)[index::4] for index in range(4)]
"""
RATE_LIMIT = GRPCError(Status.RESOURCE_EXHAUSTED, "VolumeListFiles rate limit exceeded")
PRINT_CONTENT_HASHES = """
import os, sys
from assets_pkg.compute.adapter_index import index_adapters
from assets_pkg.compute.executor import open_executor
from assets_pkg.compute.zoo import hash_adapters
from assets_pkg.config import Settings

def main():
    settings = Settings(engine="modal")
    with open_executor(settings, None) as executor:
        for location in sys.argv[1:]:
            print(*hash_adapters(executor, index_adapters(executor, location, settings)).content_hashes)
"""
PRINT_SIGNATURES = """
import sys
from resources.engines.options import ModalOptions

def main():
    engine = resources.engines.modal.ModalEngine(ModalOptions())
    print(sorted(engine.list_files(sys.argv[1], (".safetensors",)).signatures.items()))
"""
STUB_FIGURES = """
from tests.helpers.figures import stub_figures
stub_figures().start()
"""


@pytest.fixture
def server(tmp_path):
    with FakeModalServer(tmp_path / "modal") as server:
        yield server


def run_modal_command(server, *arguments, expect_failure=False, setup_code="", **environment_overrides):
    """Run `setup_code` and a command in a client process, and return its output. An empty variable is unset."""
    script = CLIENT_SCRIPT.format(mount_root=str(server.mount_directory), setup_code=setup_code)
    process = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        env={name: value for name, value in (server.environment | environment_overrides).items() if value},
        cwd=REPOSITORY_ROOT,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert bool(process.returncode) == expect_failure, process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    return process.stdout + process.stderr


def run_modal_gram(server, source, tmp_path, *, settings_text="", **options):
    (tmp_path / "settings.toml").write_text(settings_text)
    arguments = ("gram", source, "-o", tmp_path / "gram.npz", "--settings", tmp_path / "settings.toml")
    return run_modal_command(server, *arguments, **options)


def list_weights_files(directory):
    return sorted(directory.rglob("*.safetensors"))


def overwrite_last_weight(path):
    """Change a file's content and mtime, but not its size."""
    mtime = path.stat().st_mtime
    content = path.read_bytes()
    path.write_bytes(content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])
    os.utime(path, (mtime + 10, mtime + 10))


def list_files_containing(directory, text):
    return [path for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_build_sensor_and_export_on_volume(server, home, tmp_path):
    def run_command(*arguments, **options):
        return run_modal_command(server, *arguments, "--home", home.directory, **options)

    zoo = write_planted_zoo(server.volumes_directory / "zoos/run 1")
    home.save_settings(draws=20, modal={"cpu": 2, "memory_gb": 3, "timeout": 77, "retries": 1, "max_containers": 3})
    output = run_command("build", "modal://zoos/run 1", "--labels", zoo.labels_path, setup_code=STUB_FIGURES)
    assert "Gram plan: 12 modules in 1 shards on modal" in output
    assert "GFLOP" in output
    assert_gram_matches_dense(home.fetch_gram(), zoo.directory)
    assert home.fetch_value("SELECT engine FROM builds") == "modal"
    assert not home.fetch_failed_checks()

    [function] = server.functions
    assert [(mount.volume_id, mount.read_only) for mount in function.volume_mounts] == [("vo-zoos", True)]
    assert (function.resources.milli_cpu, function.resources.memory_mb, function.timeout_secs) == (2000, 3072, 77)
    assert (function.retry_policy.retries, function.autoscaler_settings.max_containers) == (1, 3)
    assert server.pinned_versions["numpy"] == version("numpy")
    assert "dagster" not in server.pinned_versions
    assert list_files_containing(home.directory, TOKEN_SECRET) == []

    assert "Nothing has changed" in run_command("build", setup_code=PRINT_SENSOR_SKIP_REASON)
    assert len(server.functions) == 1  # neither the sensor nor the rebuild started a container

    run_command("export", "pc1", "--rank", 4, "-o", tmp_path / "export")
    exported_norm = run_gram_command(tmp_path / "export", tmp_path)["norms"].item()
    assert exported_norm == pytest.approx(home.fetch_value("SELECT avg(norm) FROM adapters"), rel=1e-3)

    zoo.write_adapter("new")
    assert "stop changing" in run_command("history", setup_code=PRINT_SENSOR_SKIP_REASON)


@pytest.mark.parametrize("tolerance", [0, 0.005])
def test_trained_zoo_gram_matches_local(tolerance, server, data, tmp_path):
    zoo_directory = shutil.copytree(data / "trained_zoo/adapters", server.volumes_directory / "v")
    run_modal_command(server, "gram", "modal://v", "-o", tmp_path / "remote.npz", "--tolerance", tolerance)
    local_gram = run_gram_command(zoo_directory, tmp_path, "--tolerance", tolerance)["G"]
    assert compute_cosine_error(np.load(tmp_path / "remote.npz")["G"], local_gram) < 1e-6


def test_only_failed_shard_is_repeated(server, home):
    def fail_one_shard(payload):
        if b"compute_shard_products" in payload and b"layers.2.up" in payload:
            return {"status": "GENERIC_STATUS_FAILURE", "data": pickle.dumps(MemoryError("out of memory"))}
        return None

    zoo_directory = write_mixed_zoo(server.volumes_directory / "v")
    home.save_settings(draws=20, metric="frobenius")
    arguments = ("build", "modal://v/", "--home", home.directory)
    server.override_result = fail_one_shard
    output = run_modal_command(server, *arguments, setup_code=USE_FOUR_SHARDS, expect_failure=True)
    assert "1 of 4 shards failed on Modal: MemoryError: out of memory" in output

    server.override_result = lambda payload: None
    server.inputs.clear()
    assert "9 modules are finished" in run_modal_command(server, *arguments, setup_code=STUB_FIGURES)
    assert len(server.inputs) == 1
    assert_gram_matches_dense(home.fetch_gram(), zoo_directory)


def test_gram_survives_faults_with_one_complete_listing(server, tmp_path):
    zoo_directory = write_mixed_zoo(server.volumes_directory / "v")
    server.rpc_faults["VolumeListFiles"] = [RATE_LIMIT, RESET_STREAM, None, *[RATE_LIMIT] * 100]
    server.rpc_faults["FunctionGetOutputs"] = [RESET_STREAM]
    server.rpc_faults["AppClientDisconnect"] = [RESET_STREAM] * 100
    output = run_modal_gram(server, "modal://v", tmp_path, setup_code=USE_FOUR_SHARDS)
    assert_gram_matches_dense(np.load(tmp_path / "gram.npz")["G"], zoo_directory)
    assert server.rpc_counts["VolumeListFiles"] == 3
    assert "modal app list" in output
    assert IMAGE_BUILD_LOG in output


def test_file_changed_after_listing_is_rejected(server, tmp_path):
    changed_path = list_weights_files(write_mixed_zoo(server.volumes_directory / "v"))[0]
    server.before_mount = lambda: overwrite_last_weight(changed_path)
    assert "changed while being read" in run_modal_gram(server, "modal://v", tmp_path, expect_failure=True)


def test_mount_with_other_mtimes_is_verified_by_listing(server, tmp_path):
    zoo_directory = write_mixed_zoo(server.volumes_directory / "v")
    server.after_mount = lambda: [os.utime(path, (0, 0)) for path in list_weights_files(server.mount_directory)]
    run_modal_gram(server, "modal://v", tmp_path)
    assert_gram_matches_dense(np.load(tmp_path / "gram.npz")["G"], zoo_directory)
    assert server.rpc_counts["VolumeListFiles"] > 1


def test_second_location_is_not_read_by_warm_container(server):
    def retrain_second_zoo():
        server.after_mount = lambda: None
        overwrite_last_weight(list_weights_files(server.volumes_directory / "v/b")[0])

    shutil.copytree(write_mixed_zoo(server.volumes_directory / "v/a"), server.volumes_directory / "v/b")
    server.after_mount = retrain_second_zoo
    output = run_modal_command(server, "modal://v/a", "modal://v/b", setup_code=PRINT_CONTENT_HASHES)
    hashes, second_hashes = (set(line.split()) for line in output.splitlines()[:2])
    assert len(second_hashes - hashes) == 1


def test_links_are_resolved(server, tmp_path):
    volume_directory = server.volumes_directory / "v"
    runs_directory = write_mixed_zoo(volume_directory / "runs")
    (volume_directory / "zoo").mkdir()
    (volume_directory / "zoo/debug.log").symlink_to("/nonexistent/debug.log")
    for path in runs_directory.iterdir():
        (volume_directory / "zoo" / path.name).symlink_to(f"../runs/{path.name}")
    run_modal_gram(server, "modal://v/zoo", tmp_path)
    assert_gram_matches_dense(np.load(tmp_path / "gram.npz")["G"], runs_directory)

    (volume_directory / "zoo/dangling").symlink_to("/nonexistent/run")
    output = run_modal_gram(server, "modal://v/zoo", tmp_path, expect_failure=True)
    assert "zoo/dangling -> /nonexistent/run. Make each link relative" in output


def test_signature_of_link_follows_target(server):
    target_path = server.volumes_directory / "v/blob"
    (target_path.parent / "zoo").mkdir(parents=True)
    target_path.write_bytes(b"weights")
    (target_path.parent / "zoo/a.safetensors").symlink_to("../blob")
    outputs = [run_modal_command(server, "modal://v/zoo", setup_code=PRINT_SIGNATURES) for _ in range(2)]
    overwrite_last_weight(target_path)
    assert outputs[0] == outputs[1] != run_modal_command(server, "modal://v/zoo", setup_code=PRINT_SIGNATURES)


def test_input_error_is_not_retried(server, tmp_path):
    write_mixed_zoo(server.volumes_directory / "v")
    setup_code = """
from functools import partial
from assets_pkg.compute import gram
gram.partial = lambda function, **options: partial(function, **options | {"device_name": "abacus"})
"""
    output = run_modal_gram(server, "modal://v", tmp_path, setup_code=setup_code, expect_failure=True)
    assert "abacus" in output
    assert "failed on Modal" not in output
    assert server.input_retry_count == 0


def test_only_products_run_on_gpu(server, home):
    write_mixed_zoo(server.volumes_directory / "v")
    home.save_settings(device="cuda", modal={"gpu": "L4", "retries": 0})
    timeout_result = {"status": "GENERIC_STATUS_TIMEOUT"}
    server.override_result = lambda payload: timeout_result if b"compute_shard_products" in payload else None
    run_modal_command(server, "build", "modal://v", "--home", home.directory, expect_failure=True)
    assert server.input_gpu_types == ["", "", "L4"]  # headers, statistics, products


def test_pending_results_fit_in_memory_budget(server, tmp_path):
    zoo_directory = write_mixed_zoo(server.volumes_directory / "v")
    setup_code = f"{USE_FOUR_SHARDS}executor.ShardExecutor.memory_bytes = 4000"
    run_modal_gram(server, "modal://v", tmp_path, setup_code=setup_code)
    assert_gram_matches_dense(np.load(tmp_path / "gram.npz")["G"], zoo_directory)
    assert server.max_pending_input_count == 1


@pytest.mark.parametrize(
    ("server_attributes", "listing_fault", "settings_text", "expected_text"),
    [
        ({"image_builder_version": "2024.10"}, None, "", "MODAL_IMAGE_BUILDER_VERSION=2025.06"),
        ({"image_build_status": "GENERIC_STATUS_FAILURE"}, None, "", IMAGE_BUILD_LOG),
        ({}, GRPCError(Status.FAILED_PRECONDITION, "too many files"), "", "contains only the adapters"),
        ({}, None, 'device = "cuda"\n[modal]\ngpu = "L5"', "Set `modal.gpu`"),
    ],
    ids=["old_image_builder", "failed_image_build", "too_many_files", "unknown_gpu"],
)
def test_permanent_error_does_not_suggest_retry(
    server_attributes, listing_fault, settings_text, expected_text, server, tmp_path
):
    write_mixed_zoo(server.volumes_directory / "v")
    vars(server).update(server_attributes)
    server.rpc_faults["VolumeListFiles"] = [listing_fault]
    output = run_modal_gram(server, "modal://v", tmp_path, settings_text=settings_text, expect_failure=True)
    assert expected_text in output
    assert "Run again" not in output


def test_listing_retries_are_bounded(server, tmp_path):
    write_mixed_zoo(server.volumes_directory / "v")
    server.rpc_faults["VolumeListFiles"] = [RESET_STREAM] * 100
    assert "Run again" in run_modal_gram(server, "modal://v", tmp_path, expect_failure=True)
    assert server.rpc_counts["VolumeListFiles"] == 3


def test_interrupted_build_stops_app(server, home):
    write_mixed_zoo(server.volumes_directory / "v")
    server.should_block = lambda payload: True
    with home.start_process("build", "modal://v", env=server.environment, preexec_fn=restore_sigint) as process:
        try:
            wait_until(lambda: server.input_blocked.is_set() or process.poll() is not None)
            assert not server.app_stopped.is_set()
            process.send_signal(signal.SIGINT)
            _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()
    assert process.returncode == 128 + signal.SIGINT, stderr
    assert "Traceback" not in stderr
    assert server.app_stopped.is_set()
    assert server.cancelled_input_count == len(server.inputs) > 0
    [(status, run_id)] = home.fetch_rows("SELECT status, dagster_run_id FROM builds")
    assert status == "interrupted"
    with open_instance(Home(home.directory)) as instance:
        assert instance.get_run_by_id(run_id).status == dg.DagsterRunStatus.CANCELED


def test_rejected_token_is_not_quoted(server, home):
    write_mixed_zoo(server.volumes_directory / "v")
    output = run_modal_command(
        server, "build", "modal://v", "--home", home.directory, expect_failure=True, MODAL_TOKEN_SECRET="as-wrong-0815"
    )
    assert "modal token new" in output
    assert "as-wrong" not in output
    assert list_files_containing(home.directory, "as-wrong") == []


@pytest.mark.parametrize(
    ("source", "environment_overrides", "expected_remedy"),
    [
        ("modal://v", {"MODAL_TOKEN_ID": "", "MODAL_TOKEN_SECRET": ""}, "modal token new"),
        ("modal://missing/zoo", {}, "modal volume list"),
        ("modal://v/missing", {}, "modal volume ls v"),
        ("modal://v", {}, "Raise `modal.timeout`"),
    ],
    ids=["missing_token", "missing_volume", "missing_path", "timeout"],
)
def test_error_names_remedy(source, environment_overrides, expected_remedy, server, tmp_path):
    write_mixed_zoo(server.volumes_directory / "v")
    server.override_result = lambda payload: {"status": "GENERIC_STATUS_TIMEOUT"}
    arguments = ("gram", source, "-o", tmp_path / "gram.npz")
    assert expected_remedy in run_modal_command(server, *arguments, expect_failure=True, **environment_overrides)


@pytest.mark.skipif(
    "LORA_ATLAS_REAL_MODAL" not in os.environ, reason="set LORA_ATLAS_REAL_MODAL=1 to spend money on Modal"
)
def test_gram_on_real_service(tmp_path):
    import modal

    zoo_directory = write_mixed_zoo(tmp_path / "zoo")
    volume_name = f"lora-atlas-test-{os.urandom(4).hex()}"
    try:
        with modal.Volume.from_name(volume_name, create_if_missing=True).batch_upload() as upload:
            upload.put_directory(zoo_directory, "/zoo")
        subprocess.run([PROGRAM, "gram", f"modal://{volume_name}/zoo", "-o", tmp_path / "gram.npz"], check=True)
    finally:
        modal.Volume.objects.delete(volume_name)
    assert_gram_matches_dense(np.load(tmp_path / "gram.npz")["G"], zoo_directory)
