"""Limiting the thread pools of BLAS and OpenMP libraries."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import LibController, OpenBLASController, get_cached_controller

_lock = threading.Lock()
_active_block_count = 0
# Each limited library with a process-wide pool, and its original thread count, by the library's path.
_original_limits: dict[str, tuple[LibController, int]] = {}


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit each BLAS and OpenMP library that is loaded on entry to one thread.

    More threads would compete with the rollout workers, and make results depend on the core count.
    Blocks may nest, or overlap in several threads: a process-wide pool is restored when the last block exits,
    and a per-thread pool when its own block exits.
    """
    global _active_block_count
    with ExitStack() as stack:
        with _lock:
            _active_block_count += 1
            stack.callback(_release_process_wide_pools)
            for library in get_cached_controller().lib_controllers:
                if getattr(library, "threading_layer", None) == "pthreads":
                    _original_limits.setdefault(library.filepath, (library, library.num_threads))
                else:
                    stack.callback(library.set_num_threads, library.num_threads)
                library.set_num_threads(1)
            # threadpoolctl ignores other threads until this call, and the last block may exit in another thread.
            OpenBLASController.clear_controlling_thread()
        yield


def _release_process_wide_pools() -> None:
    """Restore the original limits if the calling block is the last active one."""
    global _active_block_count
    with _lock:
        _active_block_count -= 1
        if _active_block_count == 0:
            for library, thread_count in _original_limits.values():
                library.set_num_threads(thread_count)
            _original_limits.clear()
            OpenBLASController.clear_controlling_thread()
