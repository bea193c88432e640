"""Workers as processes on this machine."""

import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from evoctl.errors import EvoctlError
from evoctl.rollouts.distributed.worker import SINGLE_THREAD_VARIABLES, Worker, WorkerLost, WorkerService

_STDOUT = 1
_STDERR = 2
_POLL_INTERVAL = 0.25  # seconds
# loky starts its processes with `python -m` and `python -c`, which would import a ./signal.py before Python's own.
_SAFE_PATH_VARIABLE = "PYTHONSAFEPATH"


class ProcessFactory:
    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count

    def spawn_worker(self) -> Worker:
        return _ProcessWorker()

    def close(self) -> None:
        pass


class _ProcessWorker:
    """loky starts a new interpreter that does not import `__main__`, so a user's script needs no guard.

    loky's executor is not used: when it loses one process, it terminates all the others, with their environments.
    """

    def __init__(self) -> None:
        from unittest import mock

        from joblib.externals.loky.backend import get_context

        self._pipe, child_pipe = multiprocessing.Pipe()
        parent_sentinel, self._sentinel_writer = multiprocessing.Pipe(duplex=False)
        user_safe_path = os.environ.get(_SAFE_PATH_VARIABLE, "")
        with child_pipe, parent_sentinel, mock.patch.dict(os.environ, {_SAFE_PATH_VARIABLE: "1"}):
            self._process = get_context("loky").Process(
                target=_serve_calls,
                args=(child_pipe, parent_sentinel, user_safe_path),
                env=SINGLE_THREAD_VARIABLES,
                daemon=True,
            )
            self._process.start()
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="evoctl-worker")

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return self._executor.submit(self._call_blocking, method, arguments)

    def kill(self) -> None:
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):  # its process group does not exist yet, or is empty
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.terminate()
        self._executor.shutdown()
        self._process.join()
        self._pipe.close()
        self._sentinel_writer.close()

    def _call_blocking(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            self._pipe.send((method, arguments))
            # A process that the environment forked may hold the pipe open after the worker has terminated.
            while not self._pipe.poll(_POLL_INTERVAL):
                if not self._process.is_alive():
                    raise EOFError
            response = self._pipe.recv()
        except (EOFError, OSError) as error:
            self._process.join(_POLL_INTERVAL)
            raise WorkerLost(_describe_exit_code(self._process.exitcode)) from error
        if isinstance(response, EvoctlError):
            raise response
        return response


def _describe_exit_code(code: int | None) -> str:
    if code is None:
        return "stopped responding"
    return f"exited with status {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"


def _serve_calls(pipe: Connection, parent_sentinel: Connection, user_safe_path: str) -> None:
    """Run the worker's main loop. Ctrl-C and stdout are left to the parent."""
    os.environ[_SAFE_PATH_VARIABLE] = user_safe_path  # for the programs that an environment starts
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    else:
        os.setsid()  # whatever an environment starts joins this process group, and is killed with it
    multiprocessing.current_process().daemon = False  # a daemon process cannot have children
    os.dup2(_STDERR, _STDOUT)
    sys.stdout = sys.stderr
    threading.Thread(target=_exit_with_parent, args=(parent_sentinel,), daemon=True).start()
    service = WorkerService()
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            try:
                pipe.send(getattr(service, method)(*arguments))
            except EvoctlError as error:
                pipe.send(error)
    _exit_with_parent(parent_sentinel)


def _exit_with_parent(parent_sentinel: Connection) -> None:
    """Wait until `parent_sentinel` closes, as it does even on SIGKILL, and then kill this process group."""
    with suppress(EOFError, OSError):
        parent_sentinel.recv()
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)
