"""The Gymnasium wrappers around a user's environment, and what each means for the exported controller.

The innermost environment stands for the device. A wrapper whose work the controller does itself is removed. The others
are classified by the actions and results that are recorded on both sides of them. `EffectsWrapper` adds the sensor and
actuator effects of a settings file.
"""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers
from numpy.typing import NDArray

from evoctl.contract import Contract, Input, Output
from evoctl.errors import InputError
from evoctl.graph.random import Noise
from evoctl.plants.effects import (
    ActuatorChannel,
    ActuatorEffects,
    DelayBuffers,
    SensorChannel,
    SensorEffects,
    Variables,
    collect_buffered_delays,
)
from evoctl.plants.overrides import PlantOverrides, apply_overrides
from evoctl.plants.spaces import create_action_decoder, create_observation_flattener, create_spaces, flatten_action

Env = gymnasium.Env[Any, Any]

_PASSIVE = (
    wrappers.TimeLimit,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.Autoreset,
    wrappers.RecordEpisodeStatistics,
    wrappers.RenderCollection,
    wrappers.RecordVideo,
    wrappers.HumanRendering,
)
_HARDWARE_MODELS = (wrappers.DelayObservation, wrappers.StickyAction, wrappers.AddWhiteNoise, wrappers.ObstructView)
# Every controller scales its inputs, and scales and clips its actions.
_OBSERVATION_SCALERS = (wrappers.NormalizeObservation, wrappers.RescaleObservation)
_ACTION_SCALERS = (wrappers.RescaleAction, wrappers.ClipAction)
# These behave the same at any scale of the observations and the actions, so a scaler inside them can be removed.
_SCALE_INDEPENDENT = (
    *_PASSIVE,
    wrappers.DelayObservation,
    wrappers.StickyAction,
    wrappers.RepeatAction,
    wrappers.MaxAndSkipObservation,
    wrappers.FlattenObservation,
    wrappers.ReshapeObservation,
    wrappers.FrameStackObservation,
    wrappers.TimeAwareObservation,
    wrappers.TransformReward,
    wrappers.ClipReward,
    wrappers.NormalizeReward,
)


def list_layers(env: Env) -> list[Env]:
    """Return the wrappers of `env`, outermost first, and then the innermost environment."""
    return [env, *list_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def remove_scalers(env: Env) -> tuple[Env, list[str]]:
    """Return `env` without the wrappers that only scale or clip its signals, and their names. `env` is not modified."""
    kept: list[Env] = []
    removed = []
    *outer_layers, result = list_layers(env)
    for layer in outer_layers:
        if type(layer) in _OBSERVATION_SCALERS + _ACTION_SCALERS and not _find_dependent(layer, kept):
            removed.append(type(layer).__name__)
        else:
            kept.append(layer)
    if not removed:
        return env, []
    for layer in reversed(kept):
        wrapper: Any = copy.copy(layer)
        wrapper.env = result
        result = wrapper
    return result, removed


def _find_dependent(scaler: Env, outer_layers: list[Env]) -> Env | None:
    """Return the first of `outer_layers` whose behavior may depend on the scale that `scaler` gives."""
    unrelated = gymnasium.ActionWrapper if type(scaler) in _OBSERVATION_SCALERS else gymnasium.ObservationWrapper
    for layer in outer_layers:
        if type(layer) not in _SCALE_INDEPENDENT and not isinstance(layer, unrelated):
            return layer
    return None


def check_layers(env: Env) -> None:
    """Raise InputError for a layer of `env` with Gym's old `reset`, or a stock wrapper with running statistics."""
    layers = list_layers(env)
    for index, layer in enumerate(layers):
        name = type(layer).__name__
        keywords = {"seed": 0, "options": None} if index else {"seed": 0}
        try:
            inspect.signature(layer.reset).bind(**keywords)
        except TypeError:
            raise InputError(
                f"{name}.reset() does not accept {' and '.join(keywords)}, as Gymnasium's API requires. Define "
                "reset(self, *, seed=None, options=None), call super().reset(seed=seed), and return (observation, "
                "info). step() must return (observation, reward, terminated, truncated, info)."
            ) from None
        is_updating = getattr(layer, "update_running_mean", False)
        if type(layer) is wrappers.NormalizeObservation and is_updating:
            dependent = type(_find_dependent(layer, layers[:index])).__name__
            raise InputError(
                f"The wrapper {name} keeps statistics across episodes, and {dependent} depends on its output. "
                f"Remove {name}, and adapt {dependent} to raw readings. The controller scales its own inputs."
            )
        if type(layer) is wrappers.NormalizeReward and is_updating:
            raise InputError(
                f"The wrapper {name} keeps statistics across episodes, so the returns of two episodes cannot be "
                "compared. Remove it. The search does not depend on the scale of the rewards."
            )


class Event(NamedTuple):
    """An action that a layer passed inward, or a result that it returned."""

    layer: Env
    values: bytes


class StackRecorder:
    """Records the calls between the layers of `env`, and checks the form of their results."""

    def __init__(self, env: Env) -> None:
        self._all_layers = list_layers(env)
        self.layers = [layer for layer in self._all_layers[:-1] if type(layer) not in _PASSIVE] + self._all_layers[-1:]
        self.events: list[Event] | None = None  # assign a list to collect them
        # Each of these holds indices into `layers`.
        self._changes_observations: set[int] = set()
        self._changes_actions: set[int] = set()
        self._changes_rewards: set[int] = set()
        self._repeat_counts: list[set[int]] = [set() for _ in self.layers]  # inner steps for each step of the layer
        self._actions = [b""] * len(self.layers)
        self._observations = [b""] * len(self.layers)
        self._rewards: list[list[float]] = [[] for _ in self.layers]  # returned since the outer layer's step began

    @property
    def has_wrappers(self) -> bool:
        return len(self.layers) > 1

    @contextmanager
    def record_calls(self) -> Iterator[None]:
        """Intercept `reset` and `step` by instance attributes, which leaves each wrapper's `env` as it is."""
        originals = [{name: vars(layer).get(name) for name in ("reset", "step")} for layer in self.layers]
        for index, layer in enumerate(self.layers):
            vars(layer).update(reset=self._wrap_reset(index, layer.reset), step=self._wrap_step(index, layer.step))
        try:
            yield
        finally:
            for layer, methods in zip(self.layers, originals, strict=True):
                for name, method in methods.items():
                    del vars(layer)[name]
                    if method:
                        vars(layer)[name] = method

    def _wrap_reset(self, index: int, reset: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(reset)  # PassiveEnvChecker inspects the signature
        def record_reset(*arguments: Any, **keywords: Any) -> Any:
            result = reset(*arguments, **keywords)
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
                name = type(self.layers[index]).__name__
                raise InputError(f"{name}.reset() must return (observation, info), with a dict for info.")
            self._record_result(index, result[0])
            return result

        return record_reset

    def _wrap_step(self, index: int, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        is_wrapper = index + 1 < len(self.layers)

        def record_step(action: Any) -> Any:
            if self.has_wrappers:
                self._actions[index] = _encode(self.layers[index].action_space, action)
            if index and self.events is not None:
                self.events.append(Event(self.layers[index - 1], self._actions[index]))
            if is_wrapper:
                self._rewards[index + 1] = []
            result = step(action)
            if not (
                isinstance(result, tuple)
                and len(result) == 5
                and isinstance(result[4], dict)
                and not np.ndim(result[1])
            ):
                raise InputError(
                    f"{type(self.layers[index]).__name__}.step() must return (observation, reward, terminated, "
                    "truncated, info), with one number for reward and a dict for info."
                )
            reward, has_ended = float(result[1]), bool(result[2] or result[3])
            self._rewards[index].append(reward)
            self._record_result(index, result[0], reward, has_ended)
            if is_wrapper:
                inner_rewards = self._rewards[index + 1]
                if not np.isclose(reward, sum(inner_rewards), equal_nan=True):
                    self._changes_rewards.add(index)
                if self._actions[index] != self._actions[index + 1]:
                    self._changes_actions.add(index)
                if not has_ended:
                    self._repeat_counts[index].add(len(inner_rewards))
            return result

        return record_step

    def _record_result(self, index: int, observation: Any, reward: float = 0.0, has_ended: bool = False) -> None:
        if not self.has_wrappers:
            return
        values = self._observations[index] = _encode(self.layers[index].observation_space, observation)
        if index + 1 < len(self.layers) and values != self._observations[index + 1]:
            self._changes_observations.add(index)
        if self.events is not None:
            # No controller sees the last observation, which MaxAndSkipObservation may take from an earlier episode.
            self.events.append(Event(self.layers[index], np.float64(reward).tobytes() + (b"" if has_ended else values)))

    def count_steps(self, layer: Env) -> int | None:
        """Return the steps of `layer` in one step of the whole stack, or None if that number varies."""
        outer_layers = self._all_layers[: self._all_layers.index(layer)]
        pairs = zip(self.layers, self._repeat_counts, strict=True)
        counts = [repeats or {1} for wrapper, repeats in pairs if wrapper in outer_layers]
        return None if any(len(repeats) > 1 for repeats in counts) else math.prod(map(max, counts)) or None

    def get_period(self) -> float | None:
        """Return the seconds in one step of the whole stack. Gymnasium has no standard, but `dt` is the custom."""
        for layer in reversed(self._all_layers):
            dt = getattr(layer, "dt", None)
            if isinstance(dt, int | float | np.number) and 0 < dt < math.inf:
                if step_count := self.count_steps(layer):
                    return float(dt) * step_count
                index = next(
                    index for index, counts in enumerate(self._repeat_counts) if len(counts) > 1 or 0 in counts
                )
                raise InputError(
                    f"The wrapper {type(self.layers[index]).__name__} takes {min(self._repeat_counts[index])} to "
                    f"{max(self._repeat_counts[index])} steps of dt={dt:g} s for one action, but a controller has one "
                    "period. Repeat each action a fixed number of times."
                )
        return None

    def get_time_limit(self) -> int | None:
        """Return the shortest of the stack's time limits, in steps of the whole stack."""
        limits = [
            math.ceil(layer._max_episode_steps / (self.count_steps(layer) or 1))
            for layer in self._all_layers
            if isinstance(layer, wrappers.TimeLimit)
        ]
        spec = self._all_layers[0].spec
        return min(limits, default=spec.max_episode_steps if spec else None)

    def get_threshold(self) -> float | None:
        """Return the registered `reward_threshold`, unless the rewards were changed or the episodes shortened."""
        spec = self._all_layers[0].spec
        if spec is None:
            return None
        registered = gymnasium.registry.get(spec.id, spec)
        step_count = (self.get_time_limit() or math.inf) * (self.count_steps(self.layers[-1]) or 1)
        if step_count < (registered.max_episode_steps or 0):
            return None
        registered_names = {wrapper.name for wrapper in registered.additional_wrappers}
        reward_wrappers = [self.layers[index] for index in self._changes_rewards]
        for layer in self._all_layers:
            if isinstance(layer, wrappers.OrderEnforcing):  # the layers inside it come from the registered entry point
                break
            changes_rewards = layer in reward_wrappers or isinstance(layer, gymnasium.RewardWrapper)
            if changes_rewards and type(layer).__name__ not in registered_names:
                return None
        return spec.reward_threshold

    def describe_firmware(self, contract: Contract) -> tuple[Contract, list[str]]:
        """Return `contract` with the work that is left to the firmware in its descriptions, and the same as notes."""
        notes = []
        if steps := self._describe_layers(self._changes_observations, "observation", innermost_first=True):
            text = f"the firmware must compute the inputs from the readings by {steps}"
            contract = replace(contract, inputs=_add_description(contract.inputs, text))
            notes.append(f"The export does not include the observation wrappers: {text}.")
        if steps := self._describe_layers(self._changes_actions, "action", innermost_first=False):
            text = f"the firmware must convert the actions for the actuators by {steps}"
            contract = replace(contract, outputs=_add_description(contract.outputs, text))
            notes.append(f"The export does not include the action wrappers: {text}.")
        if contract.period is None and (step_count := self.count_steps(self.layers[-1]) or 1) > 1:
            name = type(self.layers[-1]).__name__
            notes.append(f"Call the controller once in {step_count} steps of {name}, and hold its action in between.")
        return contract, notes

    def _describe_layers(self, indices: set[int], signal: str, *, innermost_first: bool) -> str:
        layers = [self.layers[index] for index in sorted(indices, reverse=innermost_first)]
        return ", then ".join(
            f"{type(layer).__name__} ({_describe_operation(layer, signal)})"
            for layer in layers
            if type(layer) not in _HARDWARE_MODELS
        )


def _add_description[Signal: (Input, Output)](signals: tuple[Signal, ...], text: str) -> tuple[Signal, ...]:
    descriptions = [text] + [f"see {signals[0].name}"] * (len(signals) - 1)
    return tuple(
        replace(signal, description=description) for signal, description in zip(signals, descriptions, strict=True)
    )


def _describe_operation(wrapper: Env, signal: str) -> str:
    match wrapper:
        case wrappers.FrameStackObservation():
            padding = "the first reading" if wrapper.padding_type == "reset" else np.asarray(wrapper.padding_value)
            return f"the last {wrapper.stack_size} readings, oldest first, padded after a reset with {padding}"
        case wrappers.TimeAwareObservation():
            divisor = f", divided by {wrapper.max_timesteps}" if wrapper.normalize_time else ""
            return f"add the input time: the number of steps since the reset{divisor}"
        case wrappers.MaxAndSkipObservation():
            return f"take {wrapper._skip} readings in each period, and use the maximum of the last two"
        case wrappers.FilterObservation():
            return f"keep only {list(wrapper.filter_keys)}"
        case wrappers.DiscretizeObservation():
            return f"the one-hot index among {wrapper.bins} equal bins from {wrapper.low} to {wrapper.high}"
        case wrappers.DiscretizeAction():
            return f"the center of the chosen one of {wrapper.bins} equal bins from {wrapper.low} to {wrapper.high}"
        case wrappers.DtypeObservation():
            return f"convert to {np.dtype(wrapper.dtype)}"
    if type(wrapper) in _OBSERVATION_SCALERS + _ACTION_SCALERS:
        inner = list_layers(wrapper)[1]
        source, target = (inner, wrapper) if signal == "observation" else (wrapper, inner)
        if type(wrapper) is not wrappers.NormalizeObservation:
            return f"from {getattr(source, f'{signal}_space')} to {getattr(target, f'{signal}_space')}"
    code = getattr(getattr(wrapper, "func", None), "__code__", None)
    function = f"its function {code.co_name}" if code and code.co_name != "<lambda>" else "its code"
    return f"what {function} does to each {signal}, unless that only simulates the hardware"


def _encode(space: gymnasium.Space[Any], value: Any) -> bytes:
    """Return `value` as flat float32 bytes, so that a change of shape or of float type alone is no difference."""
    try:
        if isinstance(space, spaces.Box):
            return np.asarray(value, np.float32).tobytes()
        return np.asarray(spaces.flatten(space, value), np.float32).tobytes()
    except Exception:  # an inner layer's values need not be numeric, or match its declared space
        return type(value).__name__.encode()


def find_divergent_layer(expected: list[Event], actual: list[Event]) -> Env | None:
    """Return the layer of the first event that differs between two recordings of one episode, or None."""
    pairs = zip(expected, actual, strict=False)
    return next((first.layer for first, second in pairs if first.values != second.values), None)


class EffectsWrapper(gymnasium.Wrapper[NDArray[np.float32], Any, Any, Any]):
    """Applies `overrides` to `env`, and flattens its observations. Without a period, times are in steps."""

    def __init__(self, env: gymnasium.Env[Any, Any], contract: Contract, overrides: PlantOverrides) -> None:
        super().__init__(env)
        if overrides.get("params"):
            raise InputError("[params] needs a Plant. A Gymnasium task takes [sensors] and [actuators].")
        dt = contract.dt
        self._outputs = contract.outputs
        sensors = apply_overrides({input.name: SensorEffects() for input in contract.inputs}, "sensors", overrides)
        actuators = apply_overrides(
            {output.name: ActuatorEffects() for output in contract.outputs}, "actuators", overrides
        )
        self._sensor_channels = [SensorChannel(name, effects, dt) for name, effects in sensors.items()]
        self._actuator_channels = [
            ActuatorChannel(name, effects, dt, is_discrete=output.discrete)
            for (name, effects), output in zip(actuators.items(), contract.outputs, strict=True)
        ]
        self._buffered_delays = collect_buffered_delays([*self._sensor_channels, *self._actuator_channels])
        self._flatten = create_observation_flattener(env.observation_space)
        self._decode = create_action_decoder(env.action_space)
        self._action_type = np.int64 if contract.is_discrete else np.float64
        self.observation_space = create_spaces(contract)[0]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        # A separate random stream leaves the environment's own episodes unchanged.
        self._noise = Noise(np.random.SeedSequence(seed, spawn_key=[1]).generate_state(1)[0])
        self._variables: Variables = {}
        self._step_count = 0
        for sensor, true_value in zip(self._sensor_channels, self._flatten(observation).tolist(), strict=True):
            self._variables |= sensor.initialize_variables(true_value, self._noise)
        for actuator, output in zip(self._actuator_channels, self._outputs, strict=True):
            self._variables |= actuator.initialize_variables(output.fallback)
        self._delay_buffers = DelayBuffers(self._buffered_delays, self._variables)
        return self._read_sensors(observation), info

    def step(self, action: Any) -> tuple[NDArray[np.float32], Any, bool, bool, dict[str, Any]]:
        applied = []
        for actuator, output, command in zip(
            self._actuator_channels, self._outputs, flatten_action(self.env.action_space, action), strict=True
        ):
            value, updated_variables = actuator.apply_command(self._variables, command)
            applied.append(min(max(value, output.low), output.high))
            self._variables |= self._delay_buffers.delay_updates(updated_variables)
        observation, *rest = self.env.step(self._decode(np.array([applied], self._action_type))[0])
        self._step_count += 1
        return self._read_sensors(observation), *rest  # type: ignore[return-value]

    def _read_sensors(self, observation: Any) -> NDArray[np.float32]:
        readings = []
        for sensor, true_value in zip(self._sensor_channels, self._flatten(observation).tolist(), strict=True):
            readings.append(sensor.read_value(self._variables, true_value, self._noise, self._step_count))
            self._variables |= self._delay_buffers.delay_updates(sensor.advance_variables(self._variables, true_value))
        return np.array(readings, np.float32)
