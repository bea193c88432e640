"""A controller's closed-loop episodes, as arrays indexed by step and episode."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats
from evoctl.contract import Contract
from evoctl.controllers.controller import Controller
from evoctl.graph import Value
from evoctl.plants.simulation import Simulation
from evoctl.rollouts.base import Episodes, RolloutResult
from evoctl.rollouts.evaluation import run_reference
from evoctl.rollouts.reference import sample_seeded_episodes
from evoctl.tasks.task import Task

MAX_RECORDED_STEPS = 10_000  # of one episode
_VARIABLE_PREFIX = "variable."  # the dot prevents a collision with a declared name


@dataclass(frozen=True, eq=False)
class Trajectories:
    """Signals are NaN after their episode's end. `returns` and `successes` include the steps that are not recorded."""

    readings: Floats  # shape (steps, episodes, inputs)
    commands: Floats  # shape (steps, episodes, outputs), in the actuators' units
    errors: dict[str, Floats]  # each of shape (steps, episodes)
    returns: Floats  # shape (episodes,)
    successes: NDArray[np.bool] | None  # shape (episodes,)
    variables: dict[str, Floats] = field(default_factory=dict)  # true states and disturbances, shaped like `errors`

    @property
    def success_rate(self) -> float | None:
        return None if self.successes is None else float(self.successes.mean())

    def select_episodes(self, rows: slice) -> Trajectories:
        return Trajectories(
            self.readings[:, rows],
            self.commands[:, rows],
            {name: values[:, rows] for name, values in self.errors.items()},
            self.returns[rows],
            None if self.successes is None else self.successes[rows],
            {name: values[:, rows] for name, values in self.variables.items()},
        )


def record_trajectories(
    controller: Controller, task: Task, episodes: Episodes, variable_names: Sequence[str] = ()
) -> Trajectories:
    """Run `controller` on `episodes` in the reference backend, and return up to MAX_RECORDED_STEPS steps of each.

    `variable_names` are states and disturbances of a Plant to record as well.
    """
    simulation = task.reference_simulation
    if simulation and variable_names:
        task = replace(task, reference_simulation=_add_variables_to_errors(simulation, variable_names))
    is_truncated = simulation is not None and task.horizon > MAX_RECORDED_STEPS
    recorded_episodes = episodes._replace(max_steps=MAX_RECORDED_STEPS) if is_truncated else episodes
    result = run_reference(controller, task, recorded_episodes, record=True)
    trajectories = result.trajectories
    length = task.horizon if simulation else max(len(trajectory.rewards) for trajectory in trajectories)
    step_count = min(length, MAX_RECORDED_STEPS)

    def stack(signals: Sequence[NDArray[Any]]) -> Floats:
        stacked = np.full((step_count, len(signals), *signals[0].shape[1:]), np.nan)
        for index, signal in enumerate(signals):
            stacked[: len(signal), index] = signal[:step_count]
        return stacked

    readings = stack([trajectory.observations for trajectory in trajectories])
    commands = _convert_to_commands(stack([trajectory.actions for trajectory in trajectories]), task.contract)
    errors = {name: stack([trajectory.errors[name] for trajectory in trajectories]) for name in trajectories[0].errors}
    variables = {name: errors.pop(_VARIABLE_PREFIX + name) for name in variable_names}
    if is_truncated:
        result = run_reference(controller, replace(task, reference_simulation=simulation), episodes)
    successes = get_known_successes(task, result)
    successes = None if successes is None else successes[0]
    return Trajectories(readings, commands, errors, result.returns[0], successes, variables)


def find_unmeasured_states(simulation: Simulation) -> list[str]:
    """Return the states that change over time, and that no sensor reads on their own."""
    variables = simulation.start_at_midpoint()
    with np.errstate(all="ignore"):
        names = list(simulation.advance_states(variables | dict.fromkeys(simulation.actuators, 0.0)))
        # Column 0 is a generic point, and each further column moves one state from it.
        offsets = np.random.default_rng(0).uniform(0.01, 0.1, (len(names), 1)) + 0.1 * np.eye(
            len(names), len(names) + 1, 1
        )
        points = {name: variables[name] + row for name, row in zip(names, offsets, strict=True)}
        readings = simulation.measure(variables | points).values()
    responses = [values[1:] != values[0] for values in readings if np.ndim(values)]
    measured_indices = {int(response.argmax()) for response in responses if response.sum() == 1}
    return [name for index, name in enumerate(names) if index not in measured_indices]


def _add_variables_to_errors(simulation: Simulation, names: Sequence[str]) -> Simulation:
    """Return `simulation` with the variables `names` among its errors, which a backend records."""
    model = simulation.model

    def compute_errors(values: Mapping[str, Value]) -> dict[str, Value]:
        return {**model.equations["errors"](values), **{_VARIABLE_PREFIX + name: values[name] for name in names}}

    return Simulation(replace(model, equations={**model.equations, "errors": compute_errors}))


def attach_seeded_samples(task: Task, episodes: Episodes) -> Episodes:
    """Return `episodes` in the form for which the training backend runs the same episodes as `evoctl eval`."""
    simulation = task.training_simulation
    return episodes._replace(samples=sample_seeded_episodes(simulation, episodes)) if simulation else episodes


def get_known_successes(task: Task, result: RolloutResult) -> NDArray[np.bool] | None:
    """Return the success flags of `result`, or None if `task` defines no success or max_steps shortens its episodes."""
    return None if task.is_shortened else task.get_successes(result.returns, result.successes)


def _convert_to_commands(actions: Floats, contract: Contract) -> Floats:
    """Replace each index of a level in `actions` with that level's value, in place, and return the array."""
    for index, output in enumerate(contract.outputs):
        if output.levels:
            actions[..., index] = np.interp(actions[..., index], range(len(output.levels)), output.levels)
    return actions
