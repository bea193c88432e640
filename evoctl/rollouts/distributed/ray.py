"""Workers as actors on a Ray cluster."""

import functools
import importlib.util
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from evoctl.compiler.cpu import get_cpu_count
from evoctl.errors import EvoctlError, InputError
from evoctl.rollouts.distributed.worker import SINGLE_THREAD_VARIABLES, Worker, WorkerLost, WorkerService

LOCAL = "local"
AUTO = "auto"

_LOOPBACK_PREFIXES = ("127.0.0.1:", "localhost:", "[::1]:")
_CONNECT_TIMEOUT = 5
# Work items are small. Ray's default is 30% of the machine's memory.
_OBJECT_STORE_BYTES = 200 * 2**20


@contextmanager
def restrict_to_loopback() -> Iterator[None]:
    """Make the Ray nodes and drivers that start in this context listen on loopback, and contact no other host."""
    # Despite its name, the second setting is what makes Ray use loopback, on Linux too.
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        mock.patch.dict(os.environ, settings | SINGLE_THREAD_VARIABLES),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # Even with the dashboard and usage reports off, Ray's API server asks cloud metadata services where it is.
        # No setting stops that, and nothing here needs the server.
        mock.patch("ray._private.node.Node.start_api_server", lambda node, **_: setattr(node, "_webui_url", "")),
    ):
        yield


class RayCluster:
    """A WorkerFactory that connects when a worker is first needed. It reuses, and leaves open, a user's connection."""

    def __init__(self, address: str, worker_count: int | None) -> None:
        if importlib.util.find_spec("ray") is None:
            raise InputError("--ray needs Ray. Run `pip install ray`, which is evoctl's `ray` extra.")
        if address not in (LOCAL, AUTO):
            _check_reachable(address)
        self.address = address
        self._requested_worker_count = worker_count
        self._cleanup = ExitStack()

    @functools.cached_property
    def worker_count(self) -> int:
        cpu_count = int(self._ray.cluster_resources().get("CPU", 0))
        return self._requested_worker_count or max(1, cpu_count)

    def spawn_worker(self) -> Worker:
        return _ActorWorker(self._ray, self._actor_class.remote())

    def close(self) -> None:
        self._cleanup.close()

    @functools.cached_property
    def _actor_class(self) -> Any:
        """Ray caps an actor's threads at the cpu_count that it asks for."""
        return self._ray.remote(num_cpus=1)(WorkerService)

    @functools.cached_property
    def _ray(self) -> Any:
        import ray

        if ray.is_initialized():
            return ray
        self._cleanup.callback(ray.shutdown)
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        try:
            if self.address == LOCAL:
                with restrict_to_loopback():
                    ray.init(
                        LOCAL,
                        num_cpus=self._requested_worker_count or get_cpu_count(),
                        # Finding a TPU would lead Ray to a metadata service too.
                        num_gpus=0,
                        resources={"TPU": 0},
                        object_store_memory=_OBJECT_STORE_BYTES,
                        include_dashboard=False,
                        logging_level=logging.ERROR,
                    )
            else:
                # Ray would otherwise swap a loopback address for this machine's public one.
                with restrict_to_loopback() if self.address.startswith(_LOOPBACK_PREFIXES) else nullcontext():
                    ray.init(self.address, logging_level=logging.ERROR)
        except Exception as error:
            raise EvoctlError(f"Could not use Ray at {self.address}: {error}") from error
        finally:
            if threading.current_thread() is threading.main_thread():  # Ray's handler would exit without saving
                signal.signal(signal.SIGTERM, sigterm_handler)
        return ray


class _ActorWorker:
    def __init__(self, ray: Any, handle: Any) -> None:
        self._ray = ray
        self._handle = handle

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        response: Future[Any] = Future()

        def forward_result(completed: Future[Any]) -> None:
            if (error := completed.exception()) is None:
                response.set_result(completed.result())
            elif isinstance(cause := getattr(error, "cause", None), EvoctlError):
                response.set_exception(cause)
            else:
                response.set_exception(WorkerLost(f"was lost ({_summarize_error(error)})"))

        getattr(self._handle, method).remote(*arguments).future().add_done_callback(forward_result)
        return response

    def kill(self) -> None:
        self._ray.kill(self._handle)


def _summarize_error(error: BaseException) -> str:
    """Return the first sentence of the last line of Ray's `error`, which holds the cause."""
    return str(error).strip().rpartition("\n")[2].partition(". ")[0]


def _check_reachable(address: str) -> None:
    """Raise an error unless `address` accepts a connection. Ray would retry for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f"--ray takes HOST:PORT, {AUTO} or {LOCAL}, not {address!r}.")
    try:
        socket.create_connection((host, port), _CONNECT_TIMEOUT).close()
    except (OSError, UnicodeError) as error:
        raise EvoctlError(
            f"No Ray cluster answers at {address} ({error}). Start one with `ray start --head`, or use --ray local."
        ) from error
