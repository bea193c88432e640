import subprocess
import sys
import threading

import numpy  # noqa: F401  (loads OpenBLAS)
import pytest
from threadpoolctl import get_cached_controller

from evoctl.blas import limit_blas_threads


def get_blas_thread_counts():
    return {library["num_threads"] for library in get_cached_controller().select(user_api="blas").info()}


@pytest.fixture
def three_threads():
    """Set the limit to 3 from a thread that exits, so that no live thread controls OpenBLAS."""
    limiters = []
    thread = threading.Thread(target=lambda: limiters.append(get_cached_controller().limit(limits=3, user_api="blas")))
    thread.start()
    thread.join()
    with limiters[0]:
        yield


def test_nested_blocks_restore_limit_after_exception(three_threads):
    with pytest.raises(KeyError), limit_blas_threads():
        with limit_blas_threads():
            assert get_blas_thread_counts() == {1}
        assert get_blas_thread_counts() == {1}
        raise KeyError
    assert get_blas_thread_counts() == {3}


def test_overlapping_blocks_restore_limit_when_last_one_exits(three_threads):
    entered = threading.Event()
    released = threading.Event()

    def hold_limit():
        with limit_blas_threads():
            entered.set()
            released.wait(30)

    thread = threading.Thread(target=hold_limit)
    with limit_blas_threads():
        thread.start()
        entered.wait(30)
    counts_during_second_block = get_blas_thread_counts()
    released.set()
    thread.join()
    assert counts_during_second_block == {1}
    assert get_blas_thread_counts() == {3}


def test_library_loaded_after_first_block_is_limited():
    script = """
import threadpoolctl
from evoctl.blas import limit_blas_threads
with limit_blas_threads():
    pass
import scipy.linalg
threadpoolctl.threadpool_limits(3)
with limit_blas_threads():
    print({library["num_threads"] for library in threadpoolctl.threadpool_info()})
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "{1}\n"
