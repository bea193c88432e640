"""A worker: the protocol that a pool drives, and the object that runs work items in the worker's process."""

import functools
import json
import math
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, NamedTuple, Protocol

import numpy as np
from threadpoolctl import threadpool_limits

from evoctl.arrays import Floats
from evoctl.errors import EvoctlError
from evoctl.graph import Program
from evoctl.graph.serialization import dump_program, load_program
from evoctl.plants.tracing import optimize_episode
from evoctl.rollouts.base import Episodes, RolloutResult
from evoctl.rollouts.compiled import CompiledBackend
from evoctl.rollouts.distributed.task_serialization import SerializedTask
from evoctl.rollouts.environment import EnvironmentBackend
from evoctl.rollouts.watchdog import Watchdog
from evoctl.tasks.task import Task, wrap_task_errors
from evoctl.user_code import WarningRecord, collect_warnings
from evoctl.version import __version__

SINGLE_THREAD_VARIABLES = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
)


class WorkerLost(Exception):
    """The worker's process or machine has terminated."""


class Worker(Protocol):
    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Call `method` of the worker's WorkerService. The future fails with its exception, or with WorkerLost."""

    def kill(self) -> None: ...


class WorkerFactory(Protocol):
    @property
    def worker_count(self) -> int:
        """The number of workers that a pool should keep running."""

    def spawn_worker(self) -> Worker: ...

    def close(self) -> None: ...


class WorkItem(NamedTuple):
    """The rollouts at `indices`, in the row-major order of `weights` and `episodes`."""

    controller: str  # a Program as JSON, because machine code is valid only in the process that compiled it
    weights: Floats
    episodes: Episodes
    indices: range
    record: bool = False


class EnvironmentRunner:
    """Runs work items in environments, which it keeps until one raises an error."""

    def __init__(self, task: Task, watchdog: Watchdog) -> None:
        self._create_backend = functools.partial(EnvironmentBackend, task, watchdog)
        self._backend: EnvironmentBackend | None = None
        self._load_controller = functools.cache(_deserialize_program)

    def run(self, item: WorkItem, abort_time: float = math.inf) -> RolloutResult:
        self._backend = self._backend or self._create_backend()
        controller = self._load_controller(item.controller)
        try:
            return self._backend.run_range(
                controller, item.weights, item.episodes, item.indices, record=item.record, abort_time=abort_time
            )
        except EvoctlError:
            with suppress(EvoctlError):  # the first error is the one to report
                self.close()
            raise

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend:
            backend.close()


class CompiledRunner:
    """Runs work items on a compiled plant. They hold whole rows, because a job's episodes are sampled together."""

    def __init__(self, episode: str, horizon: int) -> None:
        self._backend = CompiledBackend(optimize_episode(_deserialize_program(episode)), horizon, worker_count=1)
        self._load_controller = functools.cache(_deserialize_program)

    def run(self, item: WorkItem) -> RolloutResult:
        controller = self._load_controller(item.controller)
        return self._backend.run(controller, item.weights, item.episodes, record=item.record).map_arrays(np.ravel)

    def close(self) -> None:
        self._backend.close()


type Runner = EnvironmentRunner | CompiledRunner


class WorkerService:
    """The object whose methods `Worker.call` invokes, in the worker's process."""

    def __init__(self) -> None:
        self._runner: Runner | None = None
        self._warnings: list[WarningRecord] = []
        collect_warnings(self._warnings)

    def prepare(self, version: str, create_runner: Callable[[], Runner]) -> None:
        """Create the runner. The call is idempotent, so it also serves as a liveness check."""
        if version != __version__:
            raise EvoctlError(f"The worker has evoctl {__version__}. Install {version} there too.")
        self._runner = self._runner or create_runner()

    def run(self, item: WorkItem) -> tuple[RolloutResult, list[WarningRecord]]:
        """Return the flat result of `item`, and the warnings since the last call, for the parent to show."""
        assert self._runner
        result = self._runner.run(item)
        new_warnings = self._warnings.copy()
        self._warnings.clear()
        return result, new_warnings

    def close(self) -> None:
        if self._runner:
            self._runner.close()


def load_environment_runner(serialized: SerializedTask, task_name: str, timeout: float) -> EnvironmentRunner:
    """Return a worker's runner. It creates one environment, so that a task that cannot run there fails at once."""
    watchdog = Watchdog(timeout, may_exit=True)
    with wrap_task_errors(task_name), watchdog.watch(task_name):
        task = serialized.deserialize()
        with closing(task.make_env()):
            threadpool_limits(1)
    return EnvironmentRunner(task, watchdog)


def serialize_program(program: Program) -> str:
    return json.dumps(dump_program(program))


def _deserialize_program(text: str) -> Program:
    return load_program(json.loads(text), allow_delays=True)
