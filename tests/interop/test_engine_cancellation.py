"""Closing the generator of `Engine.map`, or the engine, stops the outstanding tasks."""

import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from resources.engines.base import TASKS_PER_WORKER
from resources.engines.local import LocalEngine
from resources.engines.options import DaskOptions
from tests.helpers.fake_modal_server import IMAGE_BUILD_LOG, NO_REPLY, FakeModalServer
from tests.helpers.waiting import wait_until

TIMEOUT_SECONDS = 120
MODAL_PRELUDE = """
from resources.engines.modal import ModalEngine
from resources.engines.options import ModalOptions

engine = ModalEngine(ModalOptions())
engine.source_packages.add("resources")
engine.requirements.add("xxhash")
results = engine.map(str.upper, ["first", "blocked 1", "blocked 2"])
"""


@pytest.fixture
def modal_server(tmp_path):
    with FakeModalServer(tmp_path) as server:
        server.should_block = lambda payload: b"blocked" in payload
        yield server


def remove_build_log(stderr):
    return stderr.replace(f"{IMAGE_BUILD_LOG}\n", "")


def start_modal_client(server, code):
    command = [sys.executable, "-c", MODAL_PRELUDE + code]
    return subprocess.Popen(command, env=server.environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run_modal_client(server, code):
    with start_modal_client(server, code) as process:
        try:
            stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()
    assert (process.returncode, remove_build_log(stderr)) == (0, "")
    return stdout


@pytest.mark.parametrize("closed_object", ["generator", "engine"])
def test_local_close_cancels_tasks(closed_object):
    started_items = []
    with closing(LocalEngine()) as engine:
        results = engine.map(started_items.append, range(100))
        next(results)
        (results if closed_object == "generator" else engine).close()
        assert list(results) == []
    assert len(started_items) <= 2 * (TASKS_PER_WORKER + 1)


@pytest.mark.parametrize("closed_object", ["results", "engine"])
def test_modal_close_stops_app(closed_object, modal_server):
    # os._exit skips the cleanup at exit, which would stop the app too.
    code = f"import os; print(next(results), flush=True); {closed_object}.close(); os._exit(0)"
    assert run_modal_client(modal_server, code) == "FIRST\n"
    assert modal_server.stop_requests == ["AppClientDisconnect"]
    assert modal_server.cancelled_input_count == 2


def test_modal_engine_restarts_after_cancellation(modal_server):
    code = "next(results); results.close(); print(*engine.map(str.upper, ['second'])); engine.close()"
    assert run_modal_client(modal_server, code) == "SECOND\n"
    assert len(modal_server.functions) == len(modal_server.stop_requests) == 2


def test_modal_interrupt_stops_app(modal_server):
    code = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    for result in results:
        print(result, flush=True)
except KeyboardInterrupt:
    print("interrupted")
"""
    with start_modal_client(modal_server, code) as process:
        try:
            assert process.stdout.readline() == "FIRST\n"
            process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
            assert (stdout, remove_build_log(stderr)) == ("interrupted\n", "")
        finally:
            process.kill()
    assert modal_server.cancelled_input_count == 2


@pytest.mark.parametrize("rpc_name", ["VolumeListFiles", "ImageJoinStreaming", "FunctionPutInputs"])
def test_modal_interrupt_during_rpc_prints_nothing(rpc_name, modal_server):
    code = """
import signal
from resources.engines.base import TaskResources
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    engine.list_files("modal://v", ())
    list(engine.map(str.upper, "abc", TaskResources(max_pending_count=1)))
except KeyboardInterrupt:
    print("interrupted")
"""
    (modal_server.volumes_directory / "v").mkdir(parents=True)
    modal_server.rpc_faults[rpc_name] = [NO_REPLY]
    with start_modal_client(modal_server, code) as process:
        try:
            wait_until(lambda: modal_server.rpc_counts[rpc_name])
            process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()
    assert (stdout, remove_build_log(stderr)) == ("interrupted\n", "")
    assert len(modal_server.stop_requests) == modal_server.rpc_counts["AppCreate"]


def test_modal_exit_stops_app(modal_server):
    assert run_modal_client(modal_server, "print(next(results))") == "FIRST\n"
    assert modal_server.cancelled_input_count == 2


def test_dask_close_cancels_tasks(tmp_path):
    pytest.importorskip("distributed")
    from resources.engines.dask import DaskEngine

    commands = [f"sleep 0.1; touch '{tmp_path}/{index}'" for index in range(100)]
    with closing(DaskEngine(DaskOptions())) as engine:
        results = engine.map(os.system, commands)
        next(results)
        results.close()
        assert list(engine.map(abs, [-1])) == [1]
    assert len(list(tmp_path.iterdir())) <= 4 * TASKS_PER_WORKER
