"""The reported score: from the real environment or the float64 plant, never from the training kernel."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from evoctl.controllers.controller import Controller
from evoctl.rollouts.backends import create_reference_backend
from evoctl.rollouts.base import Episodes, RolloutResult
from evoctl.rollouts.non_finite import describe_non_finite_source
from evoctl.tasks.task import Task


@dataclass(frozen=True)
class Evaluation:
    episodes: int
    mean_return: float = math.nan
    std_return: float = math.nan
    success_rate: float | None = None
    solved: bool | None = None  # None where the task defines no success, or max_steps cut its episodes
    mean_episode_steps: float = math.nan
    failure_rate: float | None = None  # terminated without success; None where a termination may be either
    fault_steps: int = 0  # with a non-zero controller status, over all episodes
    errors: tuple[str, ...] = ()  # why the score is invalid: a non-finite return, or a fault
    notes: tuple[str, ...] = ()
    is_success_unknown: bool = field(default=False, repr=False)  # the task defines success, and max_steps hid it


def evaluate_controller(
    controller: Controller, task: Task, episodes: Episodes, worker_count: int | None = None
) -> Evaluation:
    """Return the reported statistics of `controller` on `episodes` of `task`."""
    return summarize_result(run_reference(controller, task, episodes, worker_count), controller, task, episodes)


def run_reference(
    controller: Controller, task: Task, episodes: Episodes, worker_count: int | None = None, *, record: bool = False
) -> RolloutResult:
    """Run `controller` on the distinct ones of `episodes` in the reference backend of `task`."""
    with closing(create_reference_backend(task, worker_count)) as backend:
        distinct_episodes = deduplicate_episodes(episodes, task)
        return backend.run(controller.program, controller.weights[None], distinct_episodes, record=record)


def deduplicate_episodes(episodes: Episodes, task: Task) -> Episodes:
    """Return `episodes`, or only the first if `task` is deterministic."""
    return episodes._replace(count=1) if task.is_deterministic else episodes


def summarize_result(result: RolloutResult, controller: Controller, task: Task, episodes: Episodes) -> Evaluation:
    """Return the statistics of `result`, which `run_reference` gave for `controller` on `episodes`."""
    assert result.summaries is not None
    returns = result.returns[0]
    summaries = result.summaries[0]
    with np.errstate(invalid="ignore", over="ignore"):
        mean = float(returns.mean())
        standard_deviation = float(returns.std())
    errors = (*_describe_non_finite_returns(returns, episodes), *_describe_faults(summaries, task, episodes))
    if errors and not episodes.samples and (source := describe_non_finite_source(task, controller, episodes)):
        errors = (*errors, source)
    successes = task.get_successes(result.returns, result.successes)
    success_rate = None if successes is None else float(successes.mean())
    failure_rate = _compute_failure_rate(summaries["terminated"], successes, task)
    solved = task.is_solved(mean, success_rate)
    notes = list(_describe_early_terminations(returns, summaries, task))
    is_success_unknown = solved is not None and task.is_shortened and not summaries["terminated"].all()
    if is_success_unknown:
        success_rate = solved = None
        notes.append(f"max_steps={task.horizon} cuts episodes before their end, so their success is unknown.")
    return Evaluation(
        episodes=episodes.count,
        mean_return=mean,
        std_return=standard_deviation,
        success_rate=success_rate,
        solved=False if solved and errors else solved,
        mean_episode_steps=float(summaries["length"].mean()),
        failure_rate=failure_rate,
        fault_steps=int(summaries["fault_count"].sum()) * (episodes.count // len(summaries)),
        errors=errors,
        notes=tuple(notes),
        is_success_unknown=is_success_unknown,
    )


def _compute_failure_rate(terminated: NDArray[np.bool], successes: NDArray[np.bool] | None, task: Task) -> float | None:
    if not terminated.any():
        return 0.0
    if simulation := task.training_simulation:  # its equations tell a failure from reaching the goal
        if not simulation.model.defines_method("reached"):
            return float(terminated.mean())
        if not simulation.model.defines_method("failed"):
            return 0.0
    return None if successes is None else float((terminated & ~successes).mean())


def _describe_episode(episodes: Episodes, index: np.intp) -> str:
    return "in the replayed episode" if episodes.samples else f"with seed {episodes.seed + index}"


def _describe_non_finite_returns(returns: NDArray[np.floating], episodes: Episodes) -> Iterator[str]:
    indices = np.flatnonzero(~np.isfinite(returns))
    if indices.size:
        yield (
            f"The return is not finite in {indices.size / returns.size:.1%} of episodes: it is {returns[indices[0]]} "
            f"{_describe_episode(episodes, indices[0])}."
        )


def _describe_faults(summaries: NDArray[np.void], task: Task, episodes: Episodes) -> Iterator[str]:
    indices = np.flatnonzero(summaries["fault_count"])
    if indices.size:
        first = summaries[indices[0]]
        cause = "the controller's result was not finite"
        if first["faulty_input"] >= 0:
            cause = f"the sensor '{task.contract.inputs[first['faulty_input']].name}' read NaN or infinity"
        yield (
            f"The controller faulted and applied its fallback action in {indices.size / summaries.size:.1%} of "
            f"episodes. At step {first['first_fault_step']} {_describe_episode(episodes, indices[0])}, {cause}."
        )


def _describe_early_terminations(
    returns: NDArray[np.floating], summaries: NDArray[np.void], task: Task
) -> Iterator[str]:
    """Yield a note on episodes that end early at a negative return, which a search can exploit to avoid cost."""
    simulation = task.training_simulation
    if simulation and (simulation.model.defines_method("reached") or simulation.model.failure_cost is None):
        return
    is_early = summaries["terminated"] & (summaries["length"] < task.horizon / 2) & (returns < 0)
    if is_early.mean() > 0.5:
        yield (
            f"{is_early.mean():.0%} of episodes terminate early, after {summaries['length'][is_early].mean():.3g} of "
            f"{task.horizon:,} steps on average. Unless that is the goal, the controller may terminate them to avoid "
            "negative rewards: make termination cost more than the remaining steps."
        )
