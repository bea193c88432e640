"""The base class of users' plants."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, Self

import gymnasium
import numpy as np
from numpy.typing import NDArray

from evoctl.errors import InputError
from evoctl.graph import Value, functions
from evoctl.plants.declarations import Declaration, Param
from evoctl.plants.effects import DelayBuffers, Variables
from evoctl.plants.introspection import build_model
from evoctl.plants.overrides import PlantOverrides, merge_overrides, validate_overrides
from evoctl.plants.simulation import Simulation
from evoctl.plants.spaces import create_spaces


@dataclass(slots=True)
class _EpisodeState:
    variables: Variables
    delay_buffers: DelayBuffers
    step_count: int = 0


class Plant(gymnasium.Env[NDArray[np.float32], Any]):
    """Equations to control. They are compiled for training, and run in float64 as a Gymnasium environment.

    Declare parameters, states, sensors and actuators as class attributes, and define `dynamics` or `advance`,
    `measure` and `cost`. An episode's return is minus the sum of its costs, or else its `episode_score`.
    """

    dt: ClassVar[float]  # the controller's period, in seconds
    duration: ClassVar[float]  # the length of an episode, in seconds
    substeps: ClassVar[int] = 1  # Runge-Kutta steps per dt
    mirror: ClassVar[Sequence[str]] = ()  # all the signals that change sign in a mirror image
    chatter: ClassVar[float] = 0.1  # the weight of each command's squared change, as a fraction of half its range
    failure_cost: ClassVar[float | None] = None  # per step remaining after a failure; None: twice the maximum so far
    goal_reward: ClassVar[float] = 0.0  # added to the reward of the step that reaches the goal
    success_window: ClassVar[float | None] = None  # seconds before the end, and before each new set-point
    stress_testing: ClassVar[bool] = True  # false for a benchmark with a fixed definition, which no rig differs from

    hardware: PlantOverrides = MappingProxyType({})
    time: Value  # seconds since the start of the episode

    def __init__(self, **params: Any) -> None:
        """Override the values of the parameters named in `params`."""
        if params:
            self.hardware = merge_overrides(self.hardware, validate_overrides({"params": params}))

    def __setattr__(self, name: str, value: Any) -> None:
        """Store an assignment to a parameter as an override. Any public assignment invalidates the simulation."""
        declaration = getattr(type(self), name, None)
        if isinstance(declaration, Param) and not isinstance(value, Declaration):
            value = merge_overrides(self.hardware, validate_overrides({"params": {name: value}}))
            name = "hardware"
        elif isinstance(declaration, Declaration) or isinstance(value, Declaration):
            raise InputError(
                f"'{name}' cannot be set on an instance. Declare it in the class, and return new values from methods."
            )
        if not name.startswith("_"):
            vars(self).pop("simulation", None)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached simulation, which a copy or another process rebuilds."""
        return {name: value for name, value in vars(self).items() if name != "simulation"}

    def with_hardware(self, hardware: PlantOverrides) -> Self:
        """Return a copy with other parameters or effects. `hardware` has the structure of the tables of evoctl.toml."""
        plant = copy.copy(self)
        plant.hardware = merge_overrides(self.hardware, validate_overrides(hardware))
        return plant

    def start(self) -> Mapping[str, Value]:
        """Return the initial values of states that depend on parameters or on other states."""
        return {}

    def dynamics(self) -> Mapping[str, Value]:
        """Return the time derivative of each state that changes."""
        raise NotImplementedError

    def advance(self) -> Mapping[str, Value]:
        """Return the value one `dt` later of each state that changes, for a plant in discrete time."""
        raise NotImplementedError

    def measure(self) -> Mapping[str, Value]:
        """Return the true value of each sensor."""
        raise NotImplementedError

    def errors(self) -> Mapping[str, Value]:
        """Return the control errors for the report: by default, each set-point minus the sensor that tracks it."""
        return self.simulation.vectors.pack_values(self._compute_tracking_errors())

    def cost(self) -> Value:
        """Return the cost of one step, from the state before it and the applied action.

        By default it is the sum of the absolute tracking errors, each divided by the width of its sensor's range.
        """
        sensors = self.simulation.sensors
        errors = self._compute_tracking_errors()
        return sum(abs(error) / float(np.ptp(sensors[name].range)) for name, error in errors.items())

    def accumulate(self) -> Mapping[str, Value]:
        """Return the next value of each accumulator that changes, from the same values as `cost`."""
        return {}

    def episode_score(self) -> Value:
        """Return the episode's return, from the accumulators and the state after its last step. Higher is better.

        `cost` then only guides the search. None makes the return minus the sum of the costs.
        """
        return None

    def failed(self) -> Value:
        """Return whether the state after a step ends the episode as a failure."""
        return False

    def reached(self) -> Value:
        """Return whether the state after a step ends the episode as a success."""
        return False

    def succeeded(self) -> Value:
        """Return the condition that must hold after the last step, or throughout `success_window`.

        None leaves success undefined.
        """
        return None

    def _compute_tracking_errors(self) -> dict[str, Value]:
        """Return the set-point minus the true value of each scalar sensor that tracks one. Angles are wrapped."""
        simulation = self.simulation
        readings = simulation.vectors.unpack_values(self.measure(), f"{type(self).__name__}.measure()")
        errors = {}
        for name, sensor in simulation.sensors.items():
            if sensor.tracks:
                error = readings[sensor.tracks] - readings[name]
                errors[name] = functions.wrap(error) if sensor.is_angle else error
        return errors

    @functools.cached_property
    def simulation(self) -> Simulation:
        return Simulation(build_model(self, Plant))

    @functools.cached_property
    def observation_space(self) -> gymnasium.Space[Any]:  # type: ignore[override]
        return create_spaces(self.simulation.model.contract)[0]

    @functools.cached_property
    def action_space(self) -> gymnasium.Space[Any]:  # type: ignore[override]
        return create_spaces(self.simulation.model.contract)[1]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        super().reset(seed=seed)
        simulation = self.simulation
        variables = simulation.start(*simulation.sample_episode(self.np_random))
        self._episode = _EpisodeState(variables, DelayBuffers(simulation.buffered_delays, variables))
        return np.array(simulation.observe(self._episode.variables, 0), np.float32), {}

    def step(self, action: Any) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        simulation = self.simulation
        episode = self._episode
        actions = np.asarray(action).ravel().tolist()
        episode.variables, outcome, readings = simulation.single_step(episode.variables, actions, episode.step_count)
        episode.delay_buffers.delay_updates(episode.variables)
        reward, terminated, success, score = outcome
        episode.step_count += 1
        truncated = episode.step_count >= simulation.model.horizon
        has_ended = terminated or truncated
        info: dict[str, Any] = {"is_success": bool(success)} if has_ended and success is not None else {}
        if has_ended and simulation.model.accumulators:
            accumulators = {name: float(episode.variables[name]) for name in simulation.model.accumulators}
            info["accumulators"] = simulation.vectors.pack_values(accumulators)
        if score is not None:
            reward = score if has_ended else 0.0
        return np.array(readings, np.float32), float(reward), bool(terminated), truncated, info
