import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from threadpoolctl import ThreadpoolController

from assets_pkg._utils import threads
from assets_pkg._utils.threads import CORE_COUNT, limit_blas_threads, map_in_threads, split_range

LATE_IMPORT_SCRIPT = """
from threadpoolctl import threadpool_info
from assets_pkg._utils.threads import CORE_COUNT, limit_blas_threads

with limit_blas_threads():
    import scipy.linalg
    with limit_blas_threads():
        assert {library["num_threads"] for library in threadpool_info()} == {1}
assert {library["num_threads"] for library in threadpool_info()} == {CORE_COUNT}
"""


def get_blas_thread_counts(_item=None):
    return {library["num_threads"] for library in ThreadpoolController().select(user_api="blas").info()}


@pytest.fixture
def three_blas_threads():
    """Start from a count other than 1, whatever the machine's core count is."""
    controller = ThreadpoolController().select(user_api="blas")
    if not controller.lib_controllers:
        pytest.skip("this BLAS does not report its thread count")
    with controller.limit(limits=3):
        yield


def test_limit_is_restored_after_error(three_blas_threads):
    with pytest.raises(ZeroDivisionError), limit_blas_threads():
        assert get_blas_thread_counts() == {1}
        raise ZeroDivisionError
    assert get_blas_thread_counts() == {3}


def test_nested_limit_holds_until_outer_exit(three_blas_threads):
    with limit_blas_threads():
        with limit_blas_threads():
            pass
        assert get_blas_thread_counts() == {1}
    assert get_blas_thread_counts() == {3}


def test_last_concurrent_user_restores_limit(three_blas_threads):
    other_user = ExitStack()
    with ThreadPoolExecutor(1) as other_thread:
        with limit_blas_threads():
            other_thread.submit(other_user.enter_context, limit_blas_threads()).result()
        counts_while_held = other_thread.submit(get_blas_thread_counts).result()
        other_thread.submit(other_user.close).result()
        assert counts_while_held == {1}
        assert get_blas_thread_counts() == {3}


def test_limit_covers_blas_loaded_later(three_blas_threads):
    subprocess.run([sys.executable, "-c", LATE_IMPORT_SCRIPT], cwd=Path(threads.__file__).parents[2], check=True)


def test_libraries_are_not_rescanned_without_import(monkeypatch):
    with limit_blas_threads(), limit_blas_threads():  # the first scan may itself import a module
        pass
    monkeypatch.setattr(threads, "ThreadpoolController", None)
    with limit_blas_threads():
        pass


@pytest.mark.parametrize("parallel", [False, True])
def test_map_holds_limit(three_blas_threads, parallel):
    assert map_in_threads(get_blas_thread_counts, range(3), parallel=parallel) == [{1}] * 3
    assert get_blas_thread_counts() == {3}


def test_nested_map_keeps_order():
    def sum_range(length):
        return sum(map_in_threads(abs, range(length)))

    lengths = range(4 * CORE_COUNT)
    assert map_in_threads(sum_range, lengths) == [sum(range(length)) for length in lengths]


def test_interrupt_cancels_pending_items_and_awaits_running_ones():
    item_count = 100 * CORE_COUNT
    all_submitted = threading.Event()
    started = []
    finished = []

    def iterate_items():
        yield from range(item_count)
        all_submitted.set()

    def process_item(item):
        all_submitted.wait()
        if item == 0:
            raise KeyboardInterrupt
        started.append(item)
        time.sleep(0.05)
        finished.append(item)

    with pytest.raises(KeyboardInterrupt):
        map_in_threads(process_item, iterate_items())
    assert len(finished) == len(started) < item_count / 2


@pytest.mark.parametrize(("length", "max_size", "sizes"), [(0, 3, []), (7, 3, [2, 2, 3]), (2, 0, [1, 1])])
def test_split_range_is_even(length, max_size, sizes):
    assert [part.stop - part.start for part in split_range(length, max_size)] == sizes
