"""Stress episodes of a task, and a controller's reported score in each stress case."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from evoctl.controllers.controller import Controller
from evoctl.errors import InputError
from evoctl.plants.simulation import Simulation
from evoctl.plants.stress import Stress, lengthen_model
from evoctl.rollouts.base import Episodes, EpisodeSamples, RolloutResult
from evoctl.rollouts.evaluation import run_reference
from evoctl.rollouts.reference import sample_seeded_episodes
from evoctl.tasks.task import Task


@dataclass(frozen=True)
class StressScore:
    """A controller's result on the episodes of one stress case."""

    case: str
    success_rate: float | None  # None if the plant defines no success
    mean_return: float
    failure_rate: float  # of episodes that failed(), or whose return is not finite
    applies: bool  # false if the case changes nothing in this plant, so that the result is the nominal one


def create_stressed_task(task: Task, stress: Stress) -> Task:
    """Return `task` with the per-episode cases of `stress`. Its episodes need samples from `add_stress_fractions`."""
    simulation = _create_stressed_simulation(_get_plant_simulation(task), stress)
    return replace(task, training_simulation=simulation, reference_simulation=simulation)


def create_long_task(task: Task, stress: Stress) -> Task | None:
    """Return `task` in the case `duration`, or None if that is disabled or max_steps cuts the episodes."""
    if "duration" not in stress.enabled_cases or task.is_shortened:
        return None
    simulation = _create_long_simulation(_get_plant_simulation(task), stress.duration)
    horizon = simulation.model.horizon
    return replace(task, training_simulation=simulation, reference_simulation=simulation, horizon=horizon)


def add_stress_fractions(
    samples: EpisodeSamples, simulation: Simulation, cases: Sequence[str | None], seed: int
) -> EpisodeSamples:
    """Return the nominal `samples` as episodes of the stressed `simulation`, one for each of `cases`."""
    assert simulation.stress_effects
    fractions = simulation.stress_effects.sample_fractions(cases, np.random.default_rng([seed, 1]))
    return samples._replace(fractions=np.hstack([samples.fractions, fractions]))


def score_stress_cases(
    controller: Controller, task: Task, stress: Stress, episodes: Episodes, cases: Sequence[str] | None = None
) -> list[StressScore]:
    """Return the float64 score of `controller` in each of `cases`, by default all that `stress` enables.

    Each case stresses the same nominal `episodes`.
    """
    cases = stress.enabled_cases if cases is None else cases
    stressed_task = create_stressed_task(task, stress)
    simulation = _get_plant_simulation(stressed_task)
    assert simulation.stress_effects
    long_task = create_long_task(task, stress) if "duration" in cases else None
    short_cases = [case for case in cases if case != "duration" or long_task is None]
    scores = {}
    if short_cases:  # in one batch, because the cost of a float64 step hardly depends on the number of episodes
        nominal = sample_seeded_episodes(_get_plant_simulation(task), episodes)
        repeated = EpisodeSamples(*(np.concatenate([array] * len(short_cases)) for array in nominal))
        episode_cases = [case for case in short_cases for _ in range(episodes.count)]
        samples = add_stress_fractions(repeated, simulation, episode_cases, episodes.seed)
        result = run_reference(controller, stressed_task, Episodes(episodes.seed, len(episode_cases), samples=samples))
        for index, case in enumerate(short_cases):
            rows = result.map_arrays(lambda array, index=index: array.reshape(len(short_cases), -1)[index])  # type: ignore[misc]
            scores[case] = _summarize_case(case, rows, task, applies=case in simulation.stress_effects.level_names)
    if long_task:
        scores["duration"] = _summarize_case("duration", run_reference(controller, long_task, episodes), task)
    return [scores[case] for case in cases]


def find_weakest_case(scores: Sequence[StressScore]) -> StressScore | None:
    """Return the applicable score with the lowest success rate. A tie goes to failures, and then to the return."""

    def get_sort_key(score: StressScore) -> tuple[float, float, bool, float]:
        # The return of a long episode is not comparable with the others.
        return score.success_rate or 0.0, -score.failure_rate, score.case == "duration", score.mean_return

    return min((score for score in scores if score.applies), key=get_sort_key, default=None)


def _summarize_case(case: str, result: RolloutResult, task: Task, *, applies: bool = True) -> StressScore:
    assert result.summaries is not None
    is_finite = np.isfinite(result.returns)
    has_failed = result.summaries["terminated"] & _get_plant_simulation(task).model.defines_method("failed")
    success_rate = None
    if result.successes is not None:
        has_failed &= ~result.successes
        success_rate = None if task.is_shortened else float((result.successes & is_finite).mean())
    with np.errstate(invalid="ignore", over="ignore"):
        mean_return = float(result.returns.mean())
    return StressScore(case, success_rate, mean_return, float((has_failed | ~is_finite).mean()), applies)


def _get_plant_simulation(task: Task) -> Simulation:
    if task.reference_simulation is None:
        raise InputError(
            f"Stress episodes change a plant's equations, and {task.name} is a Gymnasium environment. "
            "Write the task as an evoctl.Plant."
        )
    return task.reference_simulation


# Traces and kernels are cached by the identity of a simulation.


@functools.lru_cache(maxsize=8)
def _create_stressed_simulation(simulation: Simulation, stress: Stress) -> Simulation:
    return Simulation(simulation.model, stress)


@functools.lru_cache(maxsize=8)
def _create_long_simulation(simulation: Simulation, factor: float) -> Simulation:
    return Simulation(lengthen_model(simulation.model, factor))
