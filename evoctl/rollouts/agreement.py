"""A check that the training kernel and the float64 simulator compute the same episodes.

Two correct simulators diverge over an unstable or chaotic episode. So the kernel runs the episodes, and the float64
simulator repeats each step from the kernel's own state. A result may differ by rounding, and by what a small
perturbation of the step's inputs changes, which covers thresholds, quantization and ill-conditioned formulas.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats
from evoctl.compiler.cpu import CpuJob, CpuKernel
from evoctl.contract import ACTION, OBSERVATION
from evoctl.controllers.controller import Controller
from evoctl.errors import EvoctlError
from evoctl.graph import BOOL, FLOAT, Value, functions
from evoctl.graph.compensation import LOW_SUFFIX
from evoctl.graph.passes import sort_topologically
from evoctl.plants.effects import Variables
from evoctl.plants.simulation import MAX_STEP_COST, NOISE_KEY, Simulation
from evoctl.plants.tracing import (
    ALIVE,
    KEY,
    LIVE_STEPS,
    MAX_MAGNITUDE_RATIO,
    RETURN,
    SAMPLES,
    SCORE,
    SUCCESS,
    get_state_names,
    get_typical_increment,
    trace_episode,
    trace_fast_episode,
)
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.compiled import CONTROLLER_PREFIX, LOOP_INPUTS, build_training_loop
from evoctl.rollouts.policy import compile_policy
from evoctl.rollouts.reference import sample_seeded_episodes
from evoctl.tasks.task import Task

_EPISODE_COUNT = 4
_MAX_SAMPLED_STEPS = 2500  # a longer episode is sampled at even intervals
_INITIAL_STEPS = 64  # all are sampled, since an episode may end long before its horizon
_SURROGATE_SAMPLE_COUNT = 48

_EPSILON = 2.0**-23  # of float32
_RELATIVE_TOLERANCE = 0.01  # of a step's reward, or of a variable's change in a step
_RANGE_TOLERANCE = 1e-3  # of a sensor's or an actuator's range
_DRIFT_TOLERANCE = 0.02  # of the range that a state covers
_BLOW_UP_RATIO = 1e6  # to the initial magnitude; beyond it float32 may overflow where float64 does not

_PERTURBATION_COUNT = 64
_SMALL_PERTURBATION = 2.0**-18  # relative
_LARGE_PERTURBATION = 2.0**-12  # for a threshold on an intermediate value that has lost digits
_MAX_OUTLIER_FRACTION = 0.02  # of the steps, which only the large perturbation explains
_PERTURBATION_BATCH = 256  # steps

_REWARD = "the step's reward"
_ENDED = "the end of the episode"
_SCORE = "the episode's score"
_SUCCEEDED = "the episode's success"

_STEP_INDEX = "step.number"  # an input besides the variables

Signals = dict[str, Value]  # by their description in an error message


class _Comparison(NamedTuple):
    """The kernel's results for some samples, and the float64 function that should reproduce them."""

    compute: Callable[[Variables], Signals]
    inputs: Variables
    actual: Signals
    tolerances: Signals


class _Mismatch(NamedTuple):
    signal: str
    sample: int | np.intp
    actual: float
    expected: float


@dataclass(frozen=True)
class _KernelSteps:
    """Steps of the kernel, ordered by step number. Each array has one row for each."""

    episodes: NDArray[np.intp]
    before: Mapping[str, NDArray[Any]]  # the states, by their names in the Program
    after: Mapping[str, NDArray[Any]]
    readings: NDArray[np.float32]
    actions: NDArray[Any]

    @property
    def steps(self) -> NDArray[np.int32]:
        return self.before[LIVE_STEPS]


def check_simulators_agree(task: Task, controller: Controller, episodes: Episodes) -> None:
    """Run `controller` on the first few `episodes` of `task` in the training kernel and in the float64 simulator.

    Raise EvoctlError with the first signal that diverges, its step and both values. A task that is not compiled has
    only one simulator, and always passes.
    """
    if (simulation := task.training_simulation) is None:
        return
    count = 1 if simulation.is_deterministic else min(episodes.count, _EPISODE_COUNT)
    with task.wrap_errors(), np.errstate(all="ignore"):
        checker = _Checker(task, simulation, controller, Episodes(episodes.seed, count))
        mismatch = checker.find_mismatch()
    if mismatch:
        samples = checker.samples
        raise EvoctlError(
            f"Training and scoring disagree on {task.name}: at step {samples.steps[mismatch.sample]} of the episode "
            f"with seed {episodes.seed + samples.episodes[mismatch.sample]}, {mismatch.signal} is "
            f"{mismatch.actual:.9g} in training and {mismatch.expected:.9g} in scoring. Training computes in float32: "
            "look for a value beyond 1e38, or a small difference of large numbers, and rescale or rewrite that formula."
        )


class _Checker:
    def __init__(self, task: Task, simulation: Simulation, controller: Controller, episodes: Episodes) -> None:
        self._task = task
        self._simulation = simulation
        self._controller = controller
        fractions, keys = sample_seeded_episodes(simulation, episodes)
        fractions = fractions.astype(np.float32).astype(np.float64)
        start = simulation.start(list(fractions.T), keys)
        self._state_names = get_state_names(start)
        self.samples = samples = _run_kernel(simulation, controller, task.horizon, fractions, keys)
        self._fractions = {
            name: fractions[samples.episodes, index] for index, name in enumerate(simulation.sampling_ranges)
        }
        self._keys = keys[samples.episodes]
        self._after = self._read_variables(samples.after)
        # The kernel drops the variables that nothing depends on.
        self._before = _select_rows(start, samples.episodes) | self._read_variables(samples.before)
        self._before["time"] = samples.steps * float(simulation.model.dt)

    def find_mismatch(self) -> _Mismatch | None:
        """Return the earliest mismatch. Within a step, that is the first in the order of computation."""
        step = self._compare_step()
        mismatches = [
            *self._find_outliers(self._compare_start()),
            *self._find_outliers(self._compare_readings()),
            *self._find_action_mismatches(),
            *self._find_outliers(step),
            *self._find_drifts(step),
            *(self._find_surrogate_mismatches() if self._task.trains_on_surrogate else ()),
        ]
        return min(mismatches, key=lambda mismatch: self.samples.steps[mismatch.sample], default=None)

    def _read_variables(self, states: Mapping[str, NDArray[Any]]) -> Variables:
        variables = {}
        for name, state_name in self._state_names.items():
            if (values := states.get(state_name)) is not None:
                if values.dtype == FLOAT:
                    values = values.astype(np.float64)
                if (low := states.get(state_name + LOW_SUFFIX)) is not None:
                    values = np.where(low == 0, values, values + low)
                variables[name] = values
        return variables

    def _get_range_tolerance(self, variable: str) -> float:
        """Return the tolerance of a sensor, an actuator, or a variable of their effects. It is 0 for any other."""
        simulation = self._simulation
        name = variable.partition(".")[0]
        if name not in simulation.model.sensors and name not in simulation.model.actuators:
            return 0.0
        low, high = (
            simulation.model.sensors[name].range
            if name in simulation.model.sensors
            else simulation.model.actuators[name].bounds
        )
        return _RANGE_TOLERANCE * (high - low)

    def _compare_start(self) -> _Comparison:
        simulation = self._simulation
        first = np.flatnonzero(self.samples.steps == 0)

        def compute(inputs: Variables) -> Signals:
            start = simulation.start([inputs[name] for name in simulation.sampling_ranges], inputs[NOISE_KEY])
            return {f"the initial '{name}'": start[name] for name in self._after}

        actual = {f"the initial '{name}'": self._before[name][first] for name in self._after}
        tolerances = {
            signal: 2**-16 * _compute_magnitude(self._before[name]) + self._get_range_tolerance(name)
            for signal, name in zip(actual, self._after, strict=True)
        }
        return _Comparison(compute, _select_rows(self._fractions | {NOISE_KEY: self._keys}, first), actual, tolerances)

    def _compare_readings(self) -> _Comparison:
        simulation = self._simulation
        signals = [f"the reading '{name}'" for name in simulation.model.sensors]

        def compute(inputs: Variables) -> Signals:
            return dict(zip(signals, simulation.observe(inputs, inputs[_STEP_INDEX]), strict=True))

        actual = dict(zip(signals, self.samples.readings.T.astype(np.float64), strict=True))
        tolerances = {
            signal: self._get_range_tolerance(name) + sensor.step + 8 * _EPSILON * _compute_finite_abs(actual[signal])
            for signal, (name, sensor) in zip(signals, simulation.model.sensors.items(), strict=True)
        }
        return _Comparison(compute, self._before | {_STEP_INDEX: self.samples.steps}, actual, tolerances)

    def _compare_step(self) -> _Comparison:
        simulation = self._simulation
        samples = self.samples
        actions = samples.actions if simulation.model.contract.is_discrete else samples.actions.astype(np.float64)
        commands = {
            f"{name}.command": column for name, column in zip(simulation.model.actuators, actions.T, strict=True)
        }
        angles = [name for name, state in simulation.model.states.items() if state.wrap and name in self._after]

        def compute(inputs: Variables) -> Signals:
            next_variables, outcome = simulation.advance(
                inputs, [inputs[name] for name in commands], inputs[_STEP_INDEX]
            )
            for name in angles:  # -pi and pi are the same angle
                next_variables[name] = inputs[f"{name}.next"] + functions.wrap(
                    next_variables[name] - inputs[f"{name}.next"]
                )
            signals = {_describe_update(name): next_variables[name] for name in self._after}
            signals |= {_REWARD: outcome.reward, _ENDED: outcome.terminated}
            return signals | {_SUCCEEDED: outcome.success, _SCORE: outcome.score}

        actual: Signals = {}
        tolerances: Signals = {}
        for name, after in self._after.items():
            if name in simulation.buffered_delays:  # its value was computed, and is compared, in an earlier step
                continue
            signal = _describe_update(name)
            actual[signal] = after
            tolerances[signal] = 0.0
            if after.dtype == np.float64:
                change = _compute_finite_abs(after - self._before[name])
                typical = get_typical_increment(simulation, name) if name in simulation.model.states else 0.0
                tolerances[signal] = (
                    _RELATIVE_TOLERANCE * (change + max(typical, _compute_magnitude(change)))
                    + 8
                    * _EPSILON
                    * simulation.model.substeps
                    * (_compute_finite_abs(after) + _compute_magnitude(after))
                    + self._get_range_tolerance(name)
                )
        total_before, total_after = (
            states[RETURN].astype(np.float64) + states.get(RETURN + LOW_SUFFIX, 0.0)
            for states in (samples.before, samples.after)
        )
        reward = actual[_REWARD] = total_after - total_before
        tolerance = _RELATIVE_TOLERANCE * (np.abs(reward) + _compute_magnitude(reward)) + _EPSILON * np.abs(total_after)
        # Once the return is not finite, the rewards that are added to it cannot be recovered.
        tolerances[_REWARD] = np.where(np.isfinite(total_before), np.nan_to_num(tolerance, posinf=0.0), np.inf)
        if ALIVE in samples.after:
            actual[_ENDED] = ~samples.after[ALIVE]
        if SUCCESS in samples.after:
            actual[_SUCCEEDED] = samples.after[SUCCESS]
        if SCORE in samples.after:
            score = actual[_SCORE] = samples.after[SCORE].astype(np.float64)
            tolerances[_SCORE] = _RELATIVE_TOLERANCE * (_compute_finite_abs(score) + _compute_magnitude(score))
        if (worst_cost := _describe_update(MAX_STEP_COST)) in actual:  # the reward names the cause better
            actual[worst_cost] = actual.pop(worst_cost)
        inputs = self._before | commands | {f"{name}.next": self._after[name] for name in angles}
        return _Comparison(compute, inputs | {_STEP_INDEX: samples.steps}, actual, tolerances)

    def _find_outliers(self, comparison: _Comparison) -> Iterator[_Mismatch]:
        """Yield the first mismatch of each signal that neither rounding nor a perturbation of the inputs explains."""
        expected = comparison.compute(comparison.inputs)
        for signal, actual in comparison.actual.items():
            values = np.broadcast_to(expected[signal], actual.shape)
            tolerance = np.broadcast_to(comparison.tolerances.get(signal, 0.0), actual.shape)
            suspects = np.flatnonzero(~_is_within(actual, values[None], tolerance))
            outlier_count = 0
            for first in range(0, len(suspects), _PERTURBATION_BATCH):
                rows = suspects[first : first + _PERTURBATION_BATCH]
                outliers = self._select_unexplained(comparison, signal, rows, _SMALL_PERTURBATION)
                outlier_count += len(outliers)
                if outlier_count <= _EPISODE_COUNT + _MAX_OUTLIER_FRACTION * len(actual) and outliers.size:
                    outliers = self._select_unexplained(comparison, signal, outliers, _LARGE_PERTURBATION)
                if outliers.size:
                    yield _Mismatch(signal, outliers[0], actual[outliers[0]], values[outliers[0]])
                    break

    def _select_unexplained(
        self, comparison: _Comparison, signal: str, rows: NDArray[np.intp], size: float
    ) -> NDArray[np.intp]:
        """Return the `rows` in which no perturbation of relative `size` reproduces the kernel's `signal`."""
        actual = comparison.actual[signal]
        tolerance = np.broadcast_to(comparison.tolerances.get(signal, 0.0), actual.shape)
        results = comparison.compute(self._perturb_inputs(comparison.inputs, rows, size))[signal]
        variants = np.broadcast_to(results, (_PERTURBATION_COUNT, len(rows)))
        return rows[~_is_within(actual[rows], variants, tolerance[rows])]

    def _perturb_inputs(self, inputs: Variables, rows: NDArray[np.intp], size: float) -> Variables:
        """Return `rows` of `inputs` with a leading axis of variants, whose floats differ by the fraction `size`."""
        generator = np.random.default_rng(0)
        perturbed = _select_rows(inputs, rows)
        for name, values in perturbed.items():
            if isinstance(values, np.ndarray) and values.dtype == np.float64:
                # Some variants keep an input unchanged, as a test for equality needs.
                factors = generator.uniform(-size, size, (_PERTURBATION_COUNT, 1))
                factors *= generator.random(factors.shape) < np.linspace(0, 2, _PERTURBATION_COUNT)[:, None]
                exact = np.array([self._rounded_constants.get(value, value) for value in values.tolist()])
                perturbed[name] = exact * (1 + factors)
                if size == _LARGE_PERTURBATION:  # this moves a value that passes through zero as well
                    perturbed[name] += factors * np.copysign(1, exact) * _compute_magnitude(inputs[name])
        return perturbed

    @functools.cached_property
    def _rounded_constants(self) -> dict[float, float]:
        """Map the plant's float32 constants to their float64 values: a state at its limit equals it in both types."""
        graph = sort_topologically(trace_episode(self._simulation).all_roots)
        return {node.value: node.value + node.rounding_error for node in graph if node.rounding_error}

    def _find_action_mismatches(self) -> Iterator[_Mismatch]:
        """Yield where the exported controller, with all its guards, acts differently on the same readings and state."""
        samples = self.samples
        program = self._controller.program
        weights = self._controller.weights[None]
        job = CpuJob(compile_policy(program), weights, len(samples.steps), {OBSERVATION: samples.readings})
        job.run(0)
        for column, state in enumerate(program.states):
            values = samples.before[CONTROLLER_PREFIX + state.var.name]
            job.state_words[:, column] = -values.astype(np.int32) if values.dtype == bool else values.view(np.int32)
        job.run(1)
        pairs = {
            f"the action '{name}'": (samples.actions[:, index], job.get_output(ACTION)[0, :, index])
            for index, name in enumerate(self._simulation.model.actuators)
        }
        for name in (state.var.name for state in program.states):
            pairs[f"the controller's next '{name}'"] = samples.after[CONTROLLER_PREFIX + name], job.get_state(name)
        # The omitted clamp on huge readings may change a nearly saturated action slightly.
        for signal, (actual, expected) in pairs.items():
            tolerance = _RANGE_TOLERANCE * _compute_magnitude(expected) if expected.dtype == FLOAT else 0.0
            for row in np.flatnonzero(~_is_within(actual, expected[None], tolerance))[:1]:
                yield _Mismatch(signal, row, actual[row], expected[row])

    def _find_drifts(self, step: _Comparison) -> Iterator[_Mismatch]:
        """Yield where the errors of a state, each too small to notice in one step, add up over an episode."""
        expected = step.compute(step.inputs)
        for name in self._simulation.model.states:
            if (after := self._after.get(name)) is None or after.dtype != np.float64:
                continue
            signal = _describe_update(name)
            errors = expected[signal] - after
            errors[~(np.abs(errors) <= step.tolerances[signal])] = 0.0  # these steps switched, or are reported already
            finite = after[np.isfinite(after)]
            floor = _DRIFT_TOLERANCE * np.ptp(finite) if finite.size else np.inf
            floor += 64 * _EPSILON * _compute_magnitude(after)
            # This much is accepted where a state is not compensated.
            allowance = 2 * _EPSILON * MAX_MAGNITUDE_RATIO * get_typical_increment(self._simulation, name)
            allowances = allowance + _RANGE_TOLERANCE * np.abs(after - self._before[name])
            for episode in range(self.samples.episodes.max() + 1):
                rows = np.flatnonzero(self.samples.episodes == episode)
                step_counts = np.diff(self.samples.steps[rows], prepend=-1)  # that each sample stands for
                drift = np.cumsum(errors[rows] * step_counts)
                for index in np.flatnonzero(np.abs(drift) > floor + np.cumsum(allowances[rows] * step_counts))[:1]:
                    row = rows[index]
                    yield _Mismatch(
                        f"'{name}', after a drift over many steps,", row, after[row], after[row] + drift[index]
                    )

    def _find_surrogate_mismatches(self) -> Iterator[_Mismatch]:
        """Yield where Gymnasium's own environment steps differently from its compiled model, without effects."""
        simulation = self._simulation
        samples = self.samples
        rows = np.linspace(0, len(samples.steps) - 1, _SURROGATE_SAMPLE_COUNT).astype(int)
        variables = _select_rows(self._before, rows)
        for (name, actuator), column in zip(simulation.model.actuators.items(), samples.actions[rows].T, strict=True):
            variables[name] = np.take(actuator.levels, column) * 1.0 if actuator.levels else column.astype(np.float64)
        next_variables = variables | simulation.advance_states(variables)
        actual = {f"the next reading '{name}'": values for name, values in simulation.measure(next_variables).items()}
        bonus = simulation.model.goal_reward * simulation.bind_values(next_variables).reached()
        actual[_REWARD] = np.broadcast_to(bonus - simulation.bind_values(variables).cost(), rows.shape)
        results = []
        with closing(self._task.make_env()) as wrapped:
            env: Any = wrapped.unwrapped
            env.reset(seed=0)
            for index, action in enumerate(samples.actions[rows]):
                env.state = np.array([variables[name][index] for name in simulation.model.states])
                env.steps_beyond_terminated = None  # CartPole pays no reward after its first termination
                observation, reward, *_ = env.step(int(action[0]) if simulation.model.contract.is_discrete else action)
                results.append([*observation, reward])
        tolerances = [*map(self._get_range_tolerance, simulation.model.sensors), _RANGE_TOLERANCE]
        for signal, expected, tolerance in zip(actual, np.array(results).T, tolerances, strict=True):
            for first in np.flatnonzero(~_is_within(actual[signal], expected[None], tolerance))[:1]:
                yield _Mismatch(signal, rows[first], actual[signal][first], expected[first])


def _run_kernel(
    simulation: Simulation, controller: Controller, horizon: int, fractions: Floats, keys: NDArray[np.uint32]
) -> _KernelSteps:
    """Run the training loop on the episodes with these `fractions` and `keys`, and return its live steps."""
    loop = build_training_loop(trace_fast_episode(simulation), controller.program, with_outputs=True)
    alive = ALIVE if any(state.var.name == ALIVE for state in loop.states) else None
    # Results do not depend on the width, and a narrow kernel compiles fastest.
    kernel = CpuKernel(loop, LOOP_INPUTS, alive=alive, width=_EPISODE_COUNT)
    inputs: Variables = {SAMPLES: fractions if fractions.size else np.zeros(len(keys)), KEY: keys}
    job = CpuJob(kernel, controller.weights[None], len(keys), inputs)
    job.run(0)
    stride = math.ceil(horizon / _MAX_SAMPLED_STEPS) | 1  # odd, so that it does not alias with set-point changes
    records = []
    while job.step_count < horizon and (not alive or job.get_state(alive).any()):
        words = job.state_words.copy()
        job.run(1)
        records.append(
            (words, job.state_words.copy(), job.get_output(OBSERVATION)[0].copy(), job.get_output(ACTION)[0].copy())
        )
        if stride > 1 and job.step_count >= _INITIAL_STEPS:
            job.run(stride - 1)
    before, after, readings, actions = map(np.array, zip(*records, strict=True))

    def read_states(words: NDArray[np.int32]) -> dict[str, NDArray[Any]]:
        columns = zip((state.var for state in loop.states), np.moveaxis(words, -1, 0), strict=True)
        return {var.name: column != 0 if var.type is BOOL else column.view(var.type) for var, column in columns}

    states = read_states(before)
    is_live = states[alive] if alive else np.ones(before.shape[:2], bool)
    for name, state_name in get_state_names(simulation.start_at_midpoint()).items():
        if name in simulation.model.states and (values := states.get(state_name)) is not None:
            limit = _BLOW_UP_RATIO * max(1.0, _compute_magnitude(values[0]))
            is_live &= ~np.logical_or.accumulate(np.isfinite(values) & (np.abs(values) > limit))
    episodes = np.nonzero(is_live)[1]
    return _KernelSteps(
        episodes, read_states(before[is_live]), read_states(after[is_live]), readings[is_live], actions[is_live]
    )


def _describe_update(name: str) -> str:
    return f"the next '{name}'"


def _select_rows(variables: Variables, rows: NDArray[np.intp]) -> Variables:
    return {name: values[rows] if np.ndim(values) else values for name, values in variables.items()}


def _compute_finite_abs(values: Floats) -> Floats:
    """Return the absolute `values`, with 0 for those that are not finite."""
    return np.where(np.isfinite(values), np.abs(values), 0.0)


def _compute_magnitude(values: NDArray[Any]) -> float:
    """Return the mean absolute value of the finite `values`, or 0 if there are none."""
    finite = np.abs(values[np.isfinite(values)])
    return float(finite.mean(dtype=np.float64)) if finite.size else 0.0


def _is_within(actual: NDArray[Any], variants: NDArray[Any], tolerance: Value) -> NDArray[np.bool]:
    """Return whether each `actual` value is within `tolerance` of the range of its column of `variants`.

    All values that are not finite in float32 count as equal.
    """
    variants = variants.astype(np.float64)
    is_finite = np.isfinite(variants.astype(np.float32))
    low = np.where(is_finite, variants, np.inf).min(axis=0)
    high = np.where(is_finite, variants, -np.inf).max(axis=0)
    is_close = (low - tolerance <= actual) & (actual <= high + tolerance)
    return np.asarray(np.where(np.isfinite(actual), is_close, ~is_finite.all(axis=0) | np.isinf(tolerance)), bool)
