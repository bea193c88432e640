"""An episode of a `PlantModel`. The same code runs on signals, to be compiled, and on float64 scalars or arrays."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats
from evoctl.errors import InputError, make_unknown_name_error
from evoctl.graph import BOOL, Signal, Value, clip, functions, maximum, repeat, where
from evoctl.graph.random import Noise
from evoctl.plants.binding import ValueBinder
from evoctl.plants.declarations import Actuator, Param, State
from evoctl.plants.effects import (
    MAX_TAP_COUNT,
    ActuatorChannel,
    SensorChannel,
    Variables,
    collect_buffered_delays,
    wrap_counter,
)
from evoctl.plants.float64 import Float64Tracer, Float64Value
from evoctl.plants.model import PlantModel
from evoctl.plants.overrides import PlantOverrides
from evoctl.plants.quaternions import multiply_quaternions, normalize_quaternion, sample_rotation
from evoctl.plants.scenario import Scenario
from evoctl.plants.stress import PERIOD_FACTOR, RANGE_FACTOR, SENSOR_FACTOR, Stress, StressEffects

# Internal variables. The dot prevents a collision with a declared name.
NOISE_KEY = "noise.key"
ON_TARGET = "success.so_far"
MAX_STEP_COST = "cost.worst"

_MIN_TRACED_HORIZON = 10_000  # steps; for a shorter episode, tracing the complete step in float64 saves no time


class StepOutcome(NamedTuple):
    reward: Value
    terminated: Value
    success: Value  # if the episode ended at this step; None if the plant does not define success
    score: Value  # if the episode ended at this step: its return, in place of the sum of the rewards; or else None


class Float64Step(NamedTuple):
    """A float64 trace of `Simulation.step`: its symbolic arguments, then its results."""

    tracer: Float64Tracer
    variables: Variables
    actions: list[Float64Value]
    step_index: Float64Value
    next_variables: Variables
    outcome: StepOutcome
    readings: list[Value]


# The signature of `Simulation.step`. It returns the next variables, the outcome and the next observation.
type StepFunction = Callable[
    [Variables, Sequence[Value], int], tuple[Variables, tuple[Value, Value, Value, Value], Sequence[Value]]
]


class Simulation:
    """Call `start`, then `observe` and `advance` alternately. They pass the episode's state as variables.

    A delay of over `max_tap_count` steps also needs `DelayBuffers` for `buffered_delays`, applied after each step.
    """

    def __init__(self, model: PlantModel, stress: Stress | None = None, *, max_tap_count: int = MAX_TAP_COUNT) -> None:
        self.model = model
        self.stress_effects = StressEffects(model, stress) if stress else None
        # A Plant reads its declarations as `self.simulation.sensors`, and so on.
        self.params = model.params
        self.states = model.states
        self.sensors = model.sensors
        self.actuators = model.actuators
        self.vectors = model.vectors

        self.scenario = Scenario(model, self.stress_effects)
        self.bind_values = ValueBinder(model).bind_values
        self._sensor_channels = {
            name: SensorChannel(name, sensor, model.dt, max_tap_count=max_tap_count)
            for name, sensor in self.sensors.items()
        }
        self._actuator_channels = {
            name: ActuatorChannel(
                name, actuator, model.dt, is_discrete=bool(actuator.levels), max_tap_count=max_tap_count
            )
            for name, actuator in self.actuators.items()
        }
        self.buffered_delays = collect_buffered_delays(
            [*self._sensor_channels.values(), *self._actuator_channels.values()]
        )
        if self.stress_effects:
            self.buffered_delays |= self.stress_effects.buffered_delays
        self._initialized_declarations: dict[str, State | Param] = {**self.states, **self.params}
        self.sampling_ranges = {
            name: declaration.sampling_range
            for name, declaration in self._initialized_declarations.items()
            if declaration.sampling_range
        }
        self._rotation_levels = {
            name: [f"{name}.{level}" for level in ("angle", "height", "azimuth")]
            for name, quaternion in model.quaternions.items()
            if quaternion.max_angle
        }
        self.sampling_ranges |= {level: (-1.0, 1.0) for levels in self._rotation_levels.values() for level in levels}
        if self.stress_effects:
            self.sampling_ranges |= self.stress_effects.sampling_ranges
        self.sample_count = len(self.sampling_ranges)
        has_noise = any(sensor.noise or sensor.bias or sensor.counter_bits for sensor in self.sensors.values())
        self.is_deterministic = not (self.sample_count or has_noise or model.setpoints or model.disturbances)
        self._has_sensor_delay = any(channel.has_delay for channel in self._sensor_channels.values())
        self._counter_indices = model.contract.counter_indices
        self._is_discrete_time = model.defines_method("advance")
        self._has_goal = model.defines_method("reached")
        self._can_fail = model.defines_method("failed")
        self._has_score = model.defines_method("episode_score")

    def with_overrides(self, overrides: PlantOverrides) -> Simulation:
        """Return a simulation of the model with `overrides` merged into the current ones."""
        return Simulation(self.model.with_overrides(overrides))

    def with_substeps(self, count: int) -> Simulation:
        """Return a simulation of the model with `count` Runge-Kutta steps per `dt`."""
        return Simulation(replace(self.model, substeps=count))

    def sample_episode(self, generator: np.random.Generator) -> tuple[list[float], np.uint32]:
        """Return an episode's random inputs: a fraction in [0, 1) for each of `sampling_ranges`, and a noise key."""
        return generator.random(self.sample_count).tolist(), generator.integers(2**32, dtype=np.uint32)

    def sample_episodes(self, generators: Iterable[np.random.Generator]) -> tuple[Floats, NDArray[np.uint32]]:
        """Return the fractions, of shape (episodes, sample_count), and the noise keys: one episode per generator."""
        fractions, noise_keys = zip(*map(self.sample_episode, generators), strict=True)
        return np.array(fractions), np.array(noise_keys, np.uint32)

    def start(self, fractions: Sequence[Value], noise_key: Value) -> Variables:
        """Return the initial variables of the episode that `sample_episode` describes."""
        model = self.model
        variables: Variables = {name: float(item.value) for name, item in self._initialized_declarations.items()}
        for (name, (low, high)), fraction in zip(self.sampling_ranges.items(), fractions, strict=True):
            declaration = self._initialized_declarations.get(name)
            variables[name] = declaration.compute_quantile(fraction) if declaration else low + (high - low) * fraction
        variables |= {name: float(accumulator.value) for name, accumulator in model.accumulators.items()}
        if self.stress_effects:
            variables |= self.stress_effects.initialize_variables(variables, self.scenario.segment_steps)
        for name, levels in self._rotation_levels.items():
            variables |= self._sample_attitude(name, list(map(variables.pop, levels)), variables.get(RANGE_FACTOR, 1))
        variables = self.scenario.sample_initial_variables(variables | {NOISE_KEY: noise_key}, Noise(noise_key))
        initial_names = [*self.states, *model.accumulators]
        variables |= self._validate_mapping(self.bind_values(variables).start(), initial_names, "start", "state")
        variables |= self.normalize_quaternions(variables)
        for name, true_value in self.measure(variables).items():
            variables |= self._sensor_channels[name].initialize_variables(true_value, Noise(noise_key))
        for output in model.contract.outputs:
            variables |= self._actuator_channels[output.name].initialize_variables(output.fallback_value)
            if model.chatter:
                variables[f"{output.name}.last"] = output.fallback_value
        if model.success_window:
            variables[ON_TARGET] = True
        if self._can_fail and model.failure_cost is None:
            variables[MAX_STEP_COST] = 0.0
        return variables

    def start_at_midpoint(self) -> Variables:
        """Return the initial variables with each state and parameter at the midpoint of its range."""
        return self.start([0.5] * self.sample_count, np.uint32(0))

    def measure(self, variables: Variables) -> Variables:
        """Return the true value of each sensor, in declaration order."""
        readings = self._validate_mapping(self.bind_values(variables).measure(), self.sensors, "measure", "sensor")
        if missing_names := [name for name in self.sensors if name not in readings]:
            raise InputError(f"{self.model.name}.measure() returns no value for the sensor '{missing_names[0]}'.")
        return {name: readings[name] for name in self.sensors}

    def observe(self, variables: Variables, step: Value) -> list[Value]:
        """Return the reading of each sensor at `step`, after its effects and after a counter's rollover."""
        readings = self.observe_unwrapped(variables, step)
        inputs = self.model.contract.inputs
        for index in self._counter_indices:
            setpoint_index = inputs[index].tracks
            origin = inputs[index if setpoint_index is None else setpoint_index]
            readings[index] = wrap_counter(readings[index], origin, get_noise(variables))
        return readings

    def observe_unwrapped(self, variables: Variables, step: Value) -> list[Value]:
        """Return the readings of `observe`, but with counters that start at their true values and do not wrap."""
        noise = get_noise(variables)
        error_factor = variables.get(SENSOR_FACTOR, 1)
        return [
            self._sensor_channels[name].read_value(variables, true_value, noise, step, error_factor)
            for name, true_value in self.measure(variables).items()
        ]

    def advance(self, variables: Variables, actions: Sequence[Value], step: Value) -> tuple[Variables, StepOutcome]:
        """Apply `actions` during `step`, and return the next variables and the outcome."""
        chatter_weight = self.model.chatter
        next_variables = dict(variables)
        values = dict(variables)
        chatter_cost = 0.0
        for (name, actuator), action in zip(self.actuators.items(), actions, strict=True):
            command = convert_to_command(actuator, action)
            delayed_command = command
            if self.stress_effects:
                delayed_command, delay_variables = self.stress_effects.delay_command(variables, name, command)
                next_variables |= delay_variables
            values[name], channel_variables = self._actuator_channels[name].apply_command(variables, delayed_command)
            next_variables |= channel_variables
            if chatter_weight:
                relative_change = (command - variables[f"{name}.last"]) / _get_half_range(actuator)
                chatter_cost += chatter_weight * relative_change**2
                next_variables[f"{name}.last"] = command
        if self._has_sensor_delay:
            for name, true_value in self.measure(variables).items():
                next_variables |= self._sensor_channels[name].advance_variables(variables, true_value)
        cost = self.bind_values(values).cost()
        if cost is None:
            raise InputError(f"{self.model.name}.cost() returns None. It needs a `return`.")
        if self.model.defines_method("accumulate"):
            updates = self.bind_values(values).accumulate()
            next_variables |= self._validate_mapping(updates, self.model.accumulators, "accumulate", "accumulator")
        if self.stress_effects:
            values |= self.stress_effects.distort_actions(values)
        next_variables |= self.advance_states(values)
        outcome = self._compute_outcome(next_variables, cost + chatter_cost, step)
        signals = self.scenario.compute_signals(next_variables, get_noise(variables), step + 1)
        return next_variables | signals, outcome

    def step(
        self, variables: Variables, actions: Sequence[Value], step: Value
    ) -> tuple[Variables, StepOutcome, list[Value]]:
        """Return the results of `advance` and then of `observe`, in the order of Gymnasium's step."""
        next_variables, outcome = self.advance(variables, actions, step)
        return next_variables, outcome, self.observe(next_variables, step + 1)

    def advance_states(self, values: Variables) -> Variables:
        """Return the states that change, one `dt` later. `values` includes the actuators' values."""
        if self._is_discrete_time:
            next_states = self._validate_mapping(self.bind_values(values).advance(), self.states, "advance", "state")
        else:
            next_states = self._integrate_rk4(values)
        return self.constrain_states(next_states)

    def constrain_states(self, states: Mapping[str, Value]) -> Variables:
        """Return `states` wrapped, clipped and normalized as they are declared."""
        result = {name: _constrain_state(self.states[name], value) for name, value in states.items()}
        return result | self.normalize_quaternions(result)

    def normalize_quaternions(self, values: Variables) -> Variables:
        """Return the elements of each quaternion in `values`, scaled to a unit norm."""
        normalized: Variables = {}
        for name in self.model.quaternions:
            element_names = self.vectors[name].element_names
            elements = [values[element] for element in element_names if element in values]
            if 0 < len(elements) < len(element_names):
                raise InputError(f"{self.model.name} changes a part of the quaternion '{name}'. Return all of it.")
            if elements:
                normalized.update(zip(element_names, normalize_quaternion(elements), strict=True))
        return normalized

    @functools.cached_property
    def has_constant_step_cost(self) -> bool:
        """Whether every step has the same cost, so that all episodes that reach the horizon have the same return."""
        symbol = Float64Tracer(on_arrays=False).add_argument("symbol")
        names = [*self.states, *self.actuators, *self.model.accumulators]
        cost = self.bind_values(self.start_at_midpoint() | dict.fromkeys(names, symbol)).cost()
        return isinstance(cost, int | float) and not (self.model.chatter or self._has_goal or self._has_score)

    @functools.cached_property
    def float64_step(self) -> Float64Step | None:
        """The float64 trace of `step`, or None unless there is a single long episode, which cannot be batched."""
        if not self.is_deterministic or self.model.horizon < _MIN_TRACED_HORIZON:
            return None
        tracer = Float64Tracer(on_arrays=False)
        initial_variables = self.start([], 0)
        variables = {
            name: tracer.add_argument("variables", name) for name in initial_variables if name not in self.params
        }
        actions = [tracer.add_argument("actions", index) for index in range(len(self.actuators))]
        step_index = tracer.add_argument("step")
        results = self.step(initial_variables | variables, actions, step_index)
        return Float64Step(tracer, variables, actions, step_index, *results)

    @functools.cached_property
    def single_step(self) -> StepFunction:
        """The fastest Python form of `step` for a single episode."""
        if (trace := self.float64_step) is None:
            return self.step
        results = (trace.next_variables, trace.outcome, trace.readings)
        return trace.tracer.compile_function("variables, actions, step", results)

    def _sample_attitude(self, name: str, levels: Sequence[Value], range_factor: Value) -> Variables:
        """Return the initial elements of the quaternion `name`, for `levels` within +-1."""
        quaternion = self.model.quaternions[name]
        rotation = sample_rotation(levels, range_factor * quaternion.max_angle)
        matrix = multiply_quaternions(quaternion.value, np.eye(4)).tolist()  # `rotation` may hold arrays of episodes
        elements = [sum(weight * part for weight, part in zip(row, rotation, strict=True) if weight) for row in matrix]
        return dict(zip(self.vectors[name].element_names, elements, strict=True))

    def _compute_outcome(self, next_variables: Variables, cost: Value, step: Value) -> StepOutcome:
        """Return the outcome of `step`, and update MAX_STEP_COST and ON_TARGET in `next_variables`."""
        model = self.model
        equations = self.bind_values(next_variables)
        failed = self._validate_condition(equations.failed(), "failed")
        reached = self._validate_condition(equations.reached(), "reached")
        success = self._validate_condition(equations.succeeded(), "succeeded")
        reward = -cost
        if self._can_fail and model.failure_cost != 0:
            # Without a penalty for the remaining steps, an early failure would reduce the total cost.
            step_penalty = model.failure_cost
            if step_penalty is None:
                next_variables[MAX_STEP_COST] = maximum(next_variables[MAX_STEP_COST], cost)
                step_penalty = 2 * next_variables[MAX_STEP_COST]
            reward = reward - where(failed, step_penalty * (model.horizon - 1 - step), 0.0)
        if success is not None and model.success_window:
            is_in_window = self.scenario.is_in_final_window(step, model.count_steps(model.success_window))
            next_variables[ON_TARGET] = next_variables[ON_TARGET] & where(is_in_window, success, True)
            success = next_variables[ON_TARGET] & is_in_window
        if self._has_goal:
            reward = reward + where(reached, model.goal_reward, 0.0)
            success = reached if success is None else reached | success
        score = equations.episode_score() if self._has_score else None
        if self._has_score and score is None:
            raise InputError(f"{model.name}.episode_score() returns None. It needs a `return`.")
        return StepOutcome(reward, failed | reached, None if success is None else where(failed, False, success), score)

    def _integrate_rk4(self, values: Variables) -> Variables:
        """Return the states after `dt`, by the classic fourth-order Runge-Kutta method with a zero-order hold."""
        bound = self.bind_values(values)
        dynamics = bound.equations["dynamics"]
        stage_values = dict(bound.values)
        initial_derivatives = self._validate_mapping(dynamics(stage_values), self.states, "dynamics", "state")
        names = list(initial_derivatives)
        substeps = self.model.substeps
        h = self.model.dt / substeps * values.get(PERIOD_FACTOR, 1)

        def compute_derivatives(states: Sequence[Value]) -> list[Value]:
            stage_values.update(zip(names, states, strict=True))
            return list(dynamics(stage_values).values())

        def run_substep(x: list[Value], k1: Sequence[Value] | None = None) -> list[Value]:
            k1 = k1 or compute_derivatives(x)
            k2 = compute_derivatives([a + h / 2 * k for a, k in zip(x, k1, strict=True)])
            k3 = compute_derivatives([a + h / 2 * k for a, k in zip(x, k2, strict=True)])
            k4 = compute_derivatives([a + h * k for a, k in zip(x, k3, strict=True)])
            return [a + h / 6 * (p + s + 2 * (q + r)) for a, p, q, r, s in zip(x, k1, k2, k3, k4, strict=True)]

        initial_states = [values[name] for name in names]
        if substeps == 1:
            return dict(zip(names, run_substep(initial_states, list(initial_derivatives.values())), strict=True))
        return dict(zip(names, repeat(substeps, run_substep, initial_states), strict=True))

    def _validate_condition(self, result: Value, method: str) -> Value:
        is_number = result.type is not BOOL if isinstance(result, Signal) else type(result) in (int, float, np.float64)
        if (result is None or is_number) and self.model.defines_method(method):
            raise InputError(f"{self.model.name}.{method}() must `return` a comparison, such as abs(self.x) < 0.1.")
        return result

    def _validate_mapping(self, result: object, names: Collection[str], method: str, kind: str) -> Mapping[str, Value]:
        """Return the `result` of `method` if it is a dict with keys among `names`, which are of one `kind`."""
        if not isinstance(result, dict):
            raise InputError(f"{self.model.name}.{method}() must return a dict by {kind} name, not {result!r}.")
        for name in result:
            if name not in names:
                raise make_unknown_name_error(f"{kind} in {self.model.name}.{method}():", name, names)
        return result


def _constrain_state(state: State, value: Value) -> Value:
    """Return `value` wrapped and clipped as `state` declares."""
    value = functions.wrap(value) if state.wrap else value
    return clip(value, *map(float, state.limits)) if state.limits else value


def get_noise(variables: Variables) -> Noise:
    """Return the episode's noise. A float64 trace has no integers, so it supplies a Noise in place of the key."""
    key = variables[NOISE_KEY]
    return key if isinstance(key, Noise) else Noise(key)


def convert_to_command(actuator: Actuator, action: Value) -> Value:
    """Return `action` clipped to the range of `actuator`, or the level whose index it is."""
    if actuator.range:
        return clip(action, *map(float, actuator.range))
    command = float(actuator.levels[0])
    for index, level in enumerate(actuator.levels[1:], start=1):
        command = where(action == index, float(level), command)
    return command


def _get_half_range(actuator: Actuator) -> float:
    low, high = actuator.bounds
    return (high - low) / 2
