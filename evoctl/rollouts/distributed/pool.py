"""A backend that distributes rollouts among workers, and retries the work of those that fail.

Chunk sizes and their assignment depend on timing. The results never do.
"""

import functools
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, NamedTuple

import numpy as np

from evoctl.arrays import Floats
from evoctl.errors import EvoctlError
from evoctl.graph import Program
from evoctl.rollouts.base import NO_DEADLINE, SUMMARY, Deadline, DeadlineExceeded, Episodes, RolloutResult, Trajectory
from evoctl.rollouts.distributed.worker import (
    EnvironmentRunner,
    Runner,
    Worker,
    WorkerFactory,
    WorkerLost,
    WorkItem,
    serialize_program,
)
from evoctl.rollouts.watchdog import StepTimeoutError
from evoctl.user_code import show_warnings
from evoctl.version import __version__

_MAX_ATTEMPTS = 3  # for each chunk
_ERROR_WINDOW_SECONDS = 600.0  # _MAX_ATTEMPTS errors of the environment within this time end the run
_MIN_SECONDS_FOR_WORKERS = 1.0  # about twice a worker's start-up time; less work than this starts none
# A chunk should take many times its round trip to a worker, and be cheap to retry.
_MIN_CHUNK_SECONDS = 0.01
_MAX_CHUNK_SECONDS = 5.0
_MAX_LOCAL_CHUNK_SECONDS = 0.25  # so that workers take over soon after they are ready
# Guided self-scheduling: chunk_size = remaining / (1 + factor * (worker_count - 1)).
# A larger factor improves load balance and reduces the batch size.
_CHUNK_SHRINK_FACTOR = 1.4
_CLOSE_TIMEOUT = 5.0
_START_WARNING_SECONDS = 30.0

_log = logging.getLogger("evoctl")
_progress_log = logging.getLogger("evoctl.progress.episodes")


class _Chunk(NamedTuple):
    indices: range
    failure_count: int = 0


class _Call(NamedTuple):
    worker: Worker
    chunk: _Chunk | None  # None while the worker prepares
    start_time: float


class _Job:
    """One call of `WorkerPool.run`. Chunk sizes are multiples of `alignment`."""

    def __init__(self, item: WorkItem, alignment: int, deadline: Deadline) -> None:
        self.deadline = deadline
        self.start_time = time.perf_counter()
        self.rollout_count = self.unfinished_count = len(item.indices)
        self.unassigned = item.indices
        self.failed_chunks: deque[_Chunk] = deque()
        self._item = item
        self._alignment = alignment
        self._returns = np.full(self.rollout_count, np.nan)
        self._successes = np.zeros(self.rollout_count, bool)
        self._has_successes = False
        self._cost_returns: Floats | None = None
        self._summaries = np.zeros(self.rollout_count, SUMMARY)
        self._trajectories: dict[int, Trajectory] = {}
        self._step_count = 0

    @property
    def has_work(self) -> bool:
        """Whether a chunk may start. The first one always may, so that a late job still gives a result."""
        is_in_time = self.unassigned.start == 0 or time.perf_counter() < self.deadline.soft
        return bool(self.failed_chunks or (self.unassigned and is_in_time))

    def estimate_remaining_seconds(self) -> float:
        """Return the time to completion at the rate so far, or 0 while that rate is unreliable."""
        elapsed = time.perf_counter() - self.start_time
        finished_count = self.rollout_count - self.unfinished_count
        if not finished_count or elapsed < _MAX_LOCAL_CHUNK_SECONDS:
            return 0.0
        return elapsed / finished_count * self.unfinished_count

    def take_chunk(self, size: float, rollout_seconds: float) -> _Chunk:
        """Return a failed chunk, or else a new one of about `size` rollouts that ends by the soft deadline."""
        if self.failed_chunks:
            return self.failed_chunks.popleft()
        if math.isfinite(self.deadline.soft):
            size = min(size, (self.deadline.soft - time.perf_counter()) / rollout_seconds)
        aligned_size = max(1, math.ceil(size / self._alignment)) * self._alignment
        chunk = _Chunk(self.unassigned[:aligned_size])
        self.unassigned = self.unassigned[aligned_size:]
        return chunk

    def create_work_item(self, chunk: _Chunk) -> WorkItem:
        """Return the work item of `chunk`, with only the rows of weights that it uses."""
        episode_count = self._item.episodes.count
        first_row = chunk.indices[0] // episode_count
        last_row = chunk.indices[-1] // episode_count
        offset = first_row * episode_count
        indices = range(chunk.indices.start - offset, chunk.indices.stop - offset)
        return self._item._replace(weights=self._item.weights[first_row : last_row + 1], indices=indices)

    def store_result(self, chunk: _Chunk, result: RolloutResult) -> None:
        rows = slice(chunk.indices.start, chunk.indices.stop)
        self._returns[rows] = result.returns
        if result.successes is not None:
            self._successes[rows] = result.successes
            self._has_successes = True
        if result.cost_returns is not None:
            if self._cost_returns is None:
                self._cost_returns = np.full_like(self._returns, np.nan)
            self._cost_returns[rows] = result.cost_returns
        if result.summaries is not None:
            self._summaries[rows] = result.summaries
        self._trajectories.update(enumerate(result.trajectories, rows.start))
        self._step_count += result.step_count
        self.unfinished_count -= len(chunk.indices)

    def get_result(self) -> RolloutResult:
        """Return the results so far. An unfinished rollout has a NaN return."""
        successes = self._successes if self._has_successes else None
        trajectories = [self._trajectories[index] for index in sorted(self._trajectories)]
        result = RolloutResult(
            self._returns, self._step_count, successes, self._summaries, trajectories, self._cost_returns
        )
        return result.map_arrays(lambda array: array.reshape(-1, self._item.episodes.count))


class WorkerPool:
    """A RolloutBackend on the workers of `factory`.

    `serialize_runner` returns a picklable function that creates a runner in a worker. `local_runner` does the work in
    this process if no worker can start, and, unless `start_eagerly`, until workers pay off and one is ready. With
    `whole_rows`, the episodes of one row of weights are never split.
    """

    def __init__(
        self,
        task_name: str,
        factory: WorkerFactory,
        serialize_runner: Callable[[], Callable[[], Runner]],
        *,
        local_runner: EnvironmentRunner | None = None,
        start_eagerly: bool = True,
        whole_rows: bool = False,
    ) -> None:
        self.factory = factory
        self._task_name = task_name
        self._serialize_runner = functools.cache(serialize_runner)
        self._local_runner = local_runner
        self._whole_rows = whole_rows
        self._runs_locally = not start_eagerly
        self._can_spawn = True
        self._serialized_controllers: dict[int, tuple[Program, str]] = {}  # by id, which the reference keeps valid
        self._idle_workers: list[Worker] = []
        self._calls: dict[Future[Any], _Call] = {}
        self._total_seconds = 0.0
        self._rollout_seconds = math.inf  # a moving average
        self._failed_start_count = 0  # consecutive
        self._max_failed_starts_per_worker = 1
        self._error_times: deque[float] = deque([-math.inf], maxlen=_MAX_ATTEMPTS)

    @property
    def worker_count(self) -> int:
        return self.factory.worker_count

    def run(
        self,
        controller: Program,
        weights: Floats,
        episodes: Episodes,
        *,
        record: bool = False,
        deadline: Deadline = NO_DEADLINE,
    ) -> RolloutResult:
        if id(controller) not in self._serialized_controllers:
            self._serialized_controllers[id(controller)] = controller, serialize_program(controller)
        _, serialized = self._serialized_controllers[id(controller)]
        item = WorkItem(serialized, weights, episodes, range(len(weights) * episodes.count), record)
        job = _Job(item, episodes.count if self._whole_rows else 1, deadline)
        try:
            self._run_job(job)
        except DeadlineExceeded:
            self._kill_busy_workers()
        except BaseException:
            self._kill_busy_workers()
            raise
        self._total_seconds += time.perf_counter() - job.start_time
        if job.unfinished_count:
            raise DeadlineExceeded(weights, job.get_result())
        return job.get_result()

    def close(self) -> None:
        try:
            self._kill_busy_workers()
            self._call_idle_workers("close")
            wait(self._calls, _CLOSE_TIMEOUT)
        finally:
            self._kill_busy_workers()
            self.factory.close()
        if self._local_runner:
            self._local_runner.close()

    def _run_job(self, job: _Job) -> None:
        while job.unfinished_count and (job.has_work or self._count_running_chunks()):
            _progress_log.info("%d of %d episodes", job.rollout_count - job.unfinished_count, job.rollout_count)
            if time.perf_counter() > job.deadline.hard:
                raise DeadlineExceeded
            expected_seconds = self._total_seconds + job.estimate_remaining_seconds()
            if not self._runs_locally or expected_seconds >= _MIN_SECONDS_FOR_WORKERS:
                self._spawn_missing_workers()
            while self._idle_workers and job.has_work:
                self._assign_chunk(job)
            if self._runs_locally:
                self._run_local_chunk(job)
            self._collect_results(job)

    def _count_running_chunks(self) -> int:
        return sum(call.chunk is not None for call in self._calls.values())

    def _spawn_missing_workers(self) -> None:
        missing_count = self.worker_count - len(self._idle_workers) - len(self._calls) if self._can_spawn else 0
        try:
            for _ in range(missing_count):
                create_runner = self._serialize_runner()
                self._call(self.factory.spawn_worker(), None, "prepare", __version__, create_runner)
        except Exception as error:
            self._fall_back_to_local(error)

    def _fall_back_to_local(self, error: BaseException) -> None:
        """Stop spawning workers, which fail with `error`. Raise EvoctlError if there is no local runner."""
        cause = _describe_error(error)
        if not self._local_runner:
            raise EvoctlError(f"The task {self._task_name} cannot run in a worker. {cause}") from error
        _log.warning("The task %s stays on one core, as it cannot run in a worker. %s", self._task_name, cause)
        self._runs_locally = True
        self._can_spawn = False
        self._kill_busy_workers()

    def _assign_chunk(self, job: _Job) -> None:
        ready_count = len(self._idle_workers) + self._count_running_chunks()
        if self._whole_rows:  # small chunks would leave SIMD lanes empty
            size = job.rollout_count / ready_count
        else:
            guided_size = len(job.unassigned) / (1 + _CHUNK_SHRINK_FACTOR * (ready_count - 1))
            size = min(guided_size, _MAX_CHUNK_SECONDS / self._rollout_seconds)
        chunk = job.take_chunk(max(size, _MIN_CHUNK_SECONDS / self._rollout_seconds), self._rollout_seconds)
        self._call(self._idle_workers.pop(), chunk, "run", job.create_work_item(chunk))

    def _run_local_chunk(self, job: _Job) -> None:
        assert self._local_runner
        chunk = job.take_chunk(_MAX_LOCAL_CHUNK_SECONDS / self._rollout_seconds, self._rollout_seconds)
        start_time = time.perf_counter()
        try:
            result = self._local_runner.run(job.create_work_item(chunk), job.deadline.hard)
        except DeadlineExceeded:
            raise
        except EvoctlError as error:
            self._retry_chunk(job, chunk, error)
        else:
            self._finish_chunk(job, chunk, result, start_time)

    def _collect_results(self, job: _Job) -> None:
        remaining_seconds = max(0.0, job.deadline.hard - time.perf_counter())
        timeout = 0 if self._runs_locally else min(_START_WARNING_SECONDS, remaining_seconds)
        completed = wait(self._calls, timeout, FIRST_COMPLETED).done
        if timeout == _START_WARNING_SECONDS and not (completed or self._count_running_chunks()):
            _log.warning("Still waiting for a worker to start.")
        for future in completed:
            if (call := self._calls.pop(future, None)) is None:
                continue
            if error := future.exception():
                self._remove_worker(call, job, error)
                continue
            self._idle_workers.append(call.worker)
            if call.chunk:
                result, new_warnings = future.result()
                show_warnings(new_warnings)
                self._finish_chunk(job, call.chunk, result, call.start_time)
            else:
                self._close_local_runner()

    def _close_local_runner(self) -> None:
        """Leave all work to the workers, now that one is ready, so that a crash costs only a worker."""
        local_runner, self._local_runner = self._local_runner, None
        self._runs_locally = False
        self._failed_start_count = 0
        self._max_failed_starts_per_worker = _MAX_ATTEMPTS
        if local_runner:
            local_runner.close()

    def _finish_chunk(self, job: _Job, chunk: _Chunk, result: RolloutResult, start_time: float) -> None:
        job.store_result(chunk, result)
        seconds = max(time.perf_counter() - start_time, 1e-6) / len(chunk.indices)
        self._rollout_seconds = seconds if math.isinf(self._rollout_seconds) else (self._rollout_seconds + seconds) / 2

    def _remove_worker(self, call: _Call, job: _Job, error: BaseException) -> None:
        call.worker.kill()
        if call.chunk:
            self._retry_chunk(job, call.chunk, error)
            # A lost node also takes its idle workers, which must not use up the chunk's attempts.
            self._call_idle_workers("prepare", __version__, self._serialize_runner())
            return
        self._failed_start_count += 1
        if self._failed_start_count >= self._max_failed_starts_per_worker * self.worker_count:
            self._fall_back_to_local(error)

    def _retry_chunk(self, job: _Job, chunk: _Chunk, error: BaseException) -> None:
        """Queue `chunk` again after `error`, or raise if it has no attempts left or the error recurs."""
        is_last_attempt = chunk.failure_count + 1 == _MAX_ATTEMPTS
        if isinstance(error, EvoctlError):
            self._error_times.append(time.monotonic())
            is_recurring = self._error_times[-1] - self._error_times[0] < _ERROR_WINDOW_SECONDS
            if is_last_attempt or is_recurring or isinstance(error, StepTimeoutError):
                raise error
        elif is_last_attempt:
            raise EvoctlError(
                f"The task {self._task_name} crashed {_MAX_ATTEMPTS} times on the same episodes. "
                f"{_describe_error(error)} "
                "Look for a fault or a hang in its native code, a call of exit, or a lack of memory."
            ) from error
        _log.warning("Running some episodes again. %s", _describe_error(error).partition("\n")[0])
        job.failed_chunks.append(chunk._replace(failure_count=chunk.failure_count + 1))

    def _call(self, worker: Worker, chunk: _Chunk | None, method: str, *arguments: Any) -> None:
        self._calls[worker.call(method, *arguments)] = _Call(worker, chunk, time.perf_counter())

    def _call_idle_workers(self, method: str, *arguments: Any) -> None:
        while self._idle_workers:
            self._call(self._idle_workers.pop(), None, method, *arguments)

    def _kill_busy_workers(self) -> None:
        while self._calls:
            self._calls.popitem()[1].worker.kill()


def _describe_error(error: BaseException) -> str:
    if isinstance(error, EvoctlError):
        return str(error)
    return f"A worker {error}." if isinstance(error, WorkerLost) else f"{type(error).__name__}: {error}."
