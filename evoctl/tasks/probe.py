"""A short run of an environment with random actions, which measures what it does not declare."""

import itertools
import logging
import math
import pickle
import random
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats
from evoctl.contract import Contract, Input
from evoctl.errors import InputError
from evoctl.plants.spaces import create_inputs, create_observation_flattener, create_outputs
from evoctl.tasks.wrappers import Env, Event, StackRecorder, check_layers, find_divergent_layer

DEFAULT_HORIZON = 1000  # for an environment that sets no time limit and was not seen to end later by itself
_MAX_FIRST_EPISODE_STEPS = 10_000  # to wait for such an environment to end an episode
# Enough to estimate the scale of each input.
_MIN_STEP_COUNT = 2000
_MIN_EPISODE_COUNT = 5
_REPLAY_STEPS = 8
_FIRST_SEED = 2**27  # disjoint from the episodes that are trained on or reported
_PROGRESS_INTERVAL = 0.25  # seconds

_progress_log = logging.getLogger("evoctl.progress")


class GeneratorState(NamedTuple):
    """The comparable state of `random` and `np.random`, which some environments use in place of `np_random`."""

    python: tuple[Any, ...]
    numpy: bytes

    @classmethod
    def capture(cls) -> GeneratorState:
        return cls(random.getstate(), pickle.dumps(np.random.get_state()))

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(pickle.loads(self.numpy))


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


class ProbeLimit(NamedTuple):
    """Ends the probe early. `step_count` repeats a probe that `timeout` ended."""

    timeout: float = math.inf  # seconds
    step_count: int = 0  # 0 for no limit


class Timing(NamedTuple):
    step_seconds: float = 0.0
    episode_steps: int = 0  # the max_length episode, or the horizon if none ended
    probe_step_limit: int = 0  # the steps after which the probe was ended early, or 0


class ProbeResult(NamedTuple):
    contract: Contract
    horizon: int
    time_limit: int | None  # that the wrappers declare, in the controller's steps
    truncates_itself: bool  # every episode that ended was truncated, at the same step
    threshold: float | None
    timing: Timing
    notes: list[str]


class _Sample(NamedTuple):
    observations: list[NDArray[Any]]
    endings: set[tuple[int, bool]]  # the length of an episode, and whether it was truncated
    step_seconds: float
    step_limit: int


def probe_environment(env: Env, make_env: Callable[[], Env], max_steps: int | None, limit: ProbeLimit) -> ProbeResult:
    """Measure `env`, which `make_env` made. Raise InputError for a wrapper that no controller can be trained with."""
    inputs = create_inputs(env.observation_space)
    outputs = create_outputs(env.action_space)
    check_layers(env)
    _progress_log.info("measuring the task")
    deadline = time.perf_counter() + limit.timeout
    recorder = StackRecorder(env)
    generator_state = GeneratorState.capture()
    try:
        with recorder.record_calls():
            first_events = _record_episode(env, recorder)
            _check_observation_shape(env, len(inputs))
            time_limit = recorder.get_time_limit()
            horizon = min(filter(None, (time_limit, max_steps)), default=None)
            sample = _sample_episodes(env, horizon, deadline, limit.step_count)
            notes = _check_replay(env, make_env, recorder, first_events)
    finally:
        generator_state.restore()
    scaled_inputs = tuple(map(_estimate_working_range, inputs, np.transpose(sample.observations), strict=True))
    max_length = max((length for length, _ in sample.endings), default=0)
    truncates_itself = sample.endings == {(max_length, True)}
    # Where episodes end early, the horizon is a time to survive and says nothing of the time scale.
    hold_steps = max_length if truncates_itself else horizon if max_length in (0, horizon) else None
    contract, firmware_notes = recorder.describe_firmware(
        Contract(scaled_inputs, outputs, recorder.get_period(), hold_steps)
    )
    horizon = horizon or max(DEFAULT_HORIZON, max_length)
    timing = Timing(sample.step_seconds, max_length or horizon, sample.step_limit)
    threshold = recorder.get_threshold()
    return ProbeResult(contract, horizon, time_limit, truncates_itself, threshold, timing, notes + firmware_notes)


def _reset(env: Env, seed: int) -> Any:
    seed_global_generators(seed)
    return env.reset(seed=seed)[0]


def _sample_episodes(env: Env, horizon: int | None, deadline: float, step_limit: int) -> _Sample:
    flatten = create_observation_flattener(env.observation_space)
    observations: list[NDArray[Any]] = []
    endings: set[tuple[int, bool]] = set()
    step_count = 0
    start_time = last_report_time = now = time.perf_counter()
    for episode in itertools.count():
        if episode >= _MIN_EPISODE_COUNT and len(observations) >= _MIN_STEP_COUNT:
            break
        observations.append(np.array(flatten(_reset(env, _FIRST_SEED + episode)), float))
        is_waiting_for_end = horizon is None and episode == 0
        length = (
            _MAX_FIRST_EPISODE_STEPS
            if is_waiting_for_end
            else min(horizon or _MIN_STEP_COUNT, _MIN_STEP_COUNT // _MIN_EPISODE_COUNT)
        )
        for step in range(1, 1 + length):
            observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
            step_count += 1
            if step <= DEFAULT_HORIZON:
                observations.append(np.array(flatten(observation), float))
            if terminated or truncated:
                endings.add((step, bool(truncated)))
            now = time.perf_counter()
            if now >= deadline or step_count == step_limit:
                return _Sample(observations, endings, (now - start_time) / step_count, step_count)
            if now >= last_report_time + _PROGRESS_INTERVAL:
                last_report_time = now
                _progress_log.info("measuring the task: step %d", step_count)
            if terminated or truncated:
                break
    return _Sample(observations, endings, (now - start_time) / step_count, 0)


def _check_observation_shape(env: Env, input_count: int) -> None:
    flatten = create_observation_flattener(env.observation_space)
    env.action_space.seed(_FIRST_SEED)
    for observation in (_reset(env, _FIRST_SEED), env.step(env.action_space.sample())[0]):
        if np.shape(flatten(observation)) != (input_count,):
            raise InputError(f"The observation {observation!r} does not have the shape of {env.observation_space}.")


def _record_episode(env: Env, recorder: StackRecorder) -> list[Event]:
    """Return the events of the first steps of one fixed episode, or none if `env` has only passive wrappers."""
    if not recorder.has_wrappers:
        return []
    events: list[Event] = []
    recorder.events = events
    env.action_space.seed(_FIRST_SEED)
    _reset(env, _FIRST_SEED)
    for _ in range(_REPLAY_STEPS):
        if any(env.step(env.action_space.sample())[2:4]):
            break
    recorder.events = None
    return events


def _check_replay(env: Env, make_env: Callable[[], Env], recorder: StackRecorder, expected: list[Event]) -> list[str]:
    """Repeat the episode that gave `expected`. Refuse a wrapper with state, and return a note on an unseeded one."""
    layer = find_divergent_layer(expected, _record_episode(env, recorder))
    if layer is None or layer is recorder.layers[-1]:
        return []
    name = type(layer).__name__
    new_env = make_env()
    if new_env.unwrapped is not env.unwrapped:
        new_recorder = StackRecorder(new_env)
        with closing(new_env), new_recorder.record_calls():
            if find_divergent_layer(expected, _record_episode(new_env, new_recorder)) is not None:
                return [f"reset(seed=...) does not fix what {name} does, so no seed reproduces this result."]
    raise InputError(
        f"The wrapper {name} keeps state across episodes: the same seed and actions gave a different result after "
        "other episodes had run. Remove it, or clear its state in reset() and draw random numbers from self.np_random."
    )


def _estimate_working_range(input: Input, readings: Floats) -> Input:
    """Return `input` with a range estimated from `readings`, unless its declared bounds are finite and near that."""
    readings = readings[np.isfinite(readings)]
    if input.flag or not readings.size:
        return input if input.flag else replace(input, low=-1.0, high=1.0)
    if [input.low, input.high] == [0, 1] == np.unique(readings).tolist():  # a switch
        return replace(input, low=0.0, high=1.0, flag=True)
    center = float(readings.mean())
    half_range = 3 * float(readings.std())
    is_constant = half_range <= 1e-6 * abs(center)
    if is_constant:
        half_range = max(abs(center), 1.0)
    if (
        half_range / 10 < (input.high - input.low) / 2 < 2 * half_range
        and abs(center - (input.low + input.high) / 2) < 10 * half_range
    ):
        return input
    if (
        abs(center) < half_range and not is_constant
    ):  # zero usually means at rest, which random actions say nothing about
        half_range = max(half_range, abs(center) + half_range / 2)
        center = 0.0
    digits = 2 - math.floor(math.log10(half_range))
    return replace(input, low=round(center - half_range, digits), high=round(center + half_range, digits))
