"""A controller's reported worst case: searched in the training kernel, and confirmed in the float64 simulator."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from evoctl.analysis.episode_file import Condition, EpisodeInputs, list_conditions
from evoctl.analysis.metrics import format_number
from evoctl.analysis.trajectories import get_known_successes
from evoctl.controllers.architecture import (
    Architecture,
    build_architecture,
    create_warm_start_architecture,
    reuse_quantization,
)
from evoctl.controllers.controller import Controller
from evoctl.optimizers.cmaes import CMAES
from evoctl.plants.simulation import Simulation
from evoctl.rollouts.backends import create_training_backend
from evoctl.rollouts.base import Episodes, EpisodeSamples, RolloutBackend, RolloutResult
from evoctl.rollouts.evaluation import run_reference
from evoctl.tasks.task import Task
from evoctl.training.worst_case import find_worst_episodes, sort_worst_first

_SEARCH_STEPS = 40_000_000
_SEARCH_SENSOR_EPISODES = 2**18  # episodes times sensors, each of which adds a bias to search and noise to simulate
_SEARCH_EPISODE_LIMITS = (64, 16_384)
_CONFIRMED_COUNT = 8

# The search for a controller that wins the episode. Its limits are for each architecture.
_SPECIALIST_SPEC = "rnn:4"
_SPECIALIST_STEP_FACTOR = 8  # of the second warm start
_SPECIALIST_POPULATION = 64
_SPECIALIST_STEPS = 20_000_000
_SPECIALIST_GENERATION_LIMITS = (5, 200)


@dataclass(frozen=True)
class WorstCase:
    """The worst episode that a search found within the plant's declared ranges. Results are from float64."""

    searched_episodes: int
    episode_return: float
    failed: bool  # it is not successful, or else failed() ends it or its return is not finite
    steps: int
    inputs: EpisodeInputs
    conditions: list[Condition]
    specialist_failed: bool | None  # a controller trained for this episode alone; None unless `failed`
    file: Path | None = None  # that replays it

    def describe_outcome(self) -> str:
        """Return a sentence about the result of the controller."""
        outcome = "fails" if self.failed else "does not fail"
        count_text = f"the worst of {self.searched_episodes:,} searched episodes"
        if self.searched_episodes == 1:
            count_text = "the plant's only episode"
        return f"The controller {outcome} in {count_text}, with a return of {format_number(self.episode_return, 6)}."

    def describe_specialist(self) -> str | None:
        """Return a sentence about the controller that was trained for this episode, or None if there is none."""
        if self.specialist_failed is None:
            return None
        if self.specialist_failed:
            return (
                "Controllers trained briefly for this episode alone fail too, so it may be impossible: "
                "check the declared ranges and the actuators' limits."
            )
        return "A controller trained for this episode alone does not fail, so the plant permits success there."


def find_worst_case(controller: Controller, task: Task, simulation: Simulation, seed: int) -> WorstCase:
    """Return the worst case of `controller` on `task`, whose reference simulation is `simulation`."""
    affordable_count = min(_SEARCH_STEPS // task.horizon, _SEARCH_SENSOR_EPISODES // len(task.contract.inputs))
    budget = int(np.clip(affordable_count, *_SEARCH_EPISODE_LIMITS))
    with task.wrap_errors(), closing(create_training_backend(task)) as backend:

        def run_episodes(samples: EpisodeSamples) -> RolloutResult:
            result = backend.run(controller.program, controller.weights[None], create_episodes(samples))
            return result._replace(successes=get_known_successes(task, result))

        worst = find_worst_episodes(run_episodes, simulation, seed, budget, _CONFIRMED_COUNT)
        index = 0
        if len(worst.returns) > 1:
            result = run_reference(controller, task, create_episodes(worst.samples))
            index = sort_worst_first(result.returns[0], ~_get_failures(task, simulation, result))[0]
        # Run exactly as a replay does: alone, and with the fractions that its values give.
        inputs = EpisodeInputs.from_samples(simulation, worst.samples, index)
        samples = inputs.to_samples(simulation)
        result = run_reference(controller, task, create_episodes(samples))
        (has_failed,) = _get_failures(task, simulation, result).tolist()
        return WorstCase(
            searched_episodes=worst.searched_count,
            episode_return=float(result.returns[0, 0]),
            failed=has_failed,
            steps=result.step_count,
            inputs=inputs,
            conditions=list(list_conditions(simulation, samples)),
            specialist_failed=not _is_winnable(controller, task, backend, samples, seed) if has_failed else None,
        )


def create_episodes(samples: EpisodeSamples) -> Episodes:
    return Episodes(0, len(samples.noise_keys), samples=samples)


def _get_failures(task: Task, simulation: Simulation, result: RolloutResult) -> NDArray[np.bool]:
    """Return which episodes of the float64 `result`, which has one row, failed."""
    assert result.summaries is not None
    successes = get_known_successes(task, result)
    if successes is None:
        has_failed = result.summaries["terminated"] & simulation.model.defines_method("failed")
        if result.successes is not None:
            has_failed &= ~result.successes
    else:
        has_failed = ~successes
    failures: NDArray[np.bool] = (has_failed | ~np.isfinite(result.returns))[0]
    return failures


def _is_winnable(
    controller: Controller, task: Task, backend: RolloutBackend, samples: EpisodeSamples, seed: int
) -> bool:
    """Return whether a short search finds a controller that does not fail, in float64, in the one episode `samples`."""
    assert task.reference_simulation
    episodes = create_episodes(samples)
    affordable_count = _SPECIALIST_STEPS // (_SPECIALIST_POPULATION * task.horizon)
    generation_count = int(np.clip(affordable_count, *_SPECIALIST_GENERATION_LIMITS))
    for architecture in _create_specialist_architectures(controller):
        optimizer = CMAES(architecture.space, population=_SPECIALIST_POPULATION, seed=seed)
        leaders = []  # the best candidate of each generation
        leader_returns = []
        leader_successes = []
        for _ in range(generation_count):
            candidates = optimizer.ask()
            result = backend.run(architecture.program, architecture.get_weights(candidates), episodes)
            successes = get_known_successes(task, result)
            flags = np.zeros(len(candidates), bool) if successes is None else successes[:, 0]
            order = sort_worst_first(result.returns[:, 0], flags)
            optimizer.tell(order.argsort())
            leaders.append(candidates[order[-1]])
            leader_returns.append(result.returns[order[-1], 0])
            leader_successes.append(flags[order[-1]])
            if flags.mean() > 0.5:  # a first success may be too narrow to hold in float64
                break
        best = leaders[sort_worst_first(np.array(leader_returns), np.array(leader_successes))[-1]]
        result = run_reference(architecture.create_controller(best), task, episodes)
        if not _get_failures(task, task.reference_simulation, result)[0]:
            return True
    return False


def _create_specialist_architectures(controller: Controller) -> Iterator[Architecture]:
    """Yield searches near `controller`, in small and then in large steps, and then a new recurrent network."""
    if controller.weights.size:
        source = create_warm_start_architecture(controller)
        for factor in (1, _SPECIALIST_STEP_FACTOR):
            scaled = replace(source, space=replace(source.space, scale=factor * source.space.scale))
            yield reuse_quantization(scaled, controller.quantized) if controller.quantized else scaled
    yield build_architecture(_SPECIALIST_SPEC, controller.contract)
