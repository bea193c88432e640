"""Selection of the backend that runs a task's episodes."""

import functools
from collections.abc import Callable

from evoctl.compiler.cpu import get_cpu_count
from evoctl.compiler.cuda import open_gpu
from evoctl.errors import InputError
from evoctl.plants.simulation import Simulation
from evoctl.plants.tracing import trace_episode, trace_fast_episode
from evoctl.rollouts.base import ExecutionOptions, RolloutBackend
from evoctl.rollouts.compiled import CompiledBackend
from evoctl.rollouts.distributed.pool import WorkerPool
from evoctl.rollouts.distributed.process import ProcessFactory
from evoctl.rollouts.distributed.task_serialization import SerializedTask
from evoctl.rollouts.distributed.worker import (
    CompiledRunner,
    EnvironmentRunner,
    Runner,
    load_environment_runner,
    serialize_program,
)
from evoctl.rollouts.reference import ReferenceBackend
from evoctl.rollouts.watchdog import Watchdog, get_step_timeout
from evoctl.tasks.task import Task

_DEFAULT_OPTIONS = ExecutionOptions()


def create_training_backend(task: Task, options: ExecutionOptions = _DEFAULT_OPTIONS) -> RolloutBackend:
    """Return the fastest backend for `task`: its compiled simulation if it has one, and else its environment."""
    simulation = task.training_simulation
    if options.device == "cuda":
        if simulation is None:
            raise InputError(
                f"{task.name} is stepped in Python, and --device cuda runs only compiled plants. "
                "Train with --device cpu, or write the task as an evoctl.Plant."
            )
        if options.ray is not None:
            raise InputError("--ray runs on the cluster's CPUs. Leave out --ray or --device cuda.")
        open_gpu()  # fails before any work is done
    if options.ray is not None:
        return _create_ray_pool(task, options.ray, options.workers)
    if simulation is None:
        return create_process_pool(task, options.workers, start_eagerly=(options.workers or 1) > 1)
    with task.wrap_errors():
        episode = trace_fast_episode(simulation)
    return CompiledBackend(episode, task.horizon, options.workers or get_cpu_count(), device=options.device)


def create_reference_backend(task: Task, worker_count: int | None = None) -> RolloutBackend:
    """Return the backend that reported scores come from: the float64 simulation of `task`, or its environment."""
    if task.reference_simulation:
        return ReferenceBackend(task, task.reference_simulation)
    return create_process_pool(task, worker_count)


def create_process_pool(task: Task, worker_count: int | None, *, start_eagerly: bool = False) -> WorkerPool:
    """Return a pool of processes that step the environment of `task`, even if it has a simulation."""
    timeout = get_step_timeout()
    return WorkerPool(
        task.name,
        ProcessFactory(worker_count or get_cpu_count()),
        functools.partial(_serialize_environment_runner, task, timeout),
        local_runner=EnvironmentRunner(task, Watchdog(timeout)),
        start_eagerly=start_eagerly,
    )


def _create_ray_pool(task: Task, address: str, worker_count: int | None) -> WorkerPool:
    from evoctl.rollouts.distributed.ray import RayCluster

    simulation = task.training_simulation
    serialize_runner = (
        functools.partial(_serialize_compiled_runner, task, simulation)
        if simulation
        else functools.partial(_serialize_environment_runner, task, get_step_timeout())
    )
    return WorkerPool(task.name, RayCluster(address, worker_count), serialize_runner, whole_rows=task.is_compiled)


def _serialize_environment_runner(task: Task, timeout: float) -> Callable[[], Runner]:
    return functools.partial(load_environment_runner, SerializedTask(task), task.name, timeout)


def _serialize_compiled_runner(task: Task, simulation: Simulation) -> Callable[[], Runner]:
    """Return a picklable runner factory that holds the traced equations, and none of the user's code."""
    return functools.partial(CompiledRunner, serialize_program(trace_episode(simulation)), task.horizon)
