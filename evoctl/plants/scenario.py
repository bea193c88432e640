"""The exogenous signals of an episode: the time, the set-points and the disturbances."""

import math
from typing import NamedTuple

from evoctl.graph import Interval, Op, Value, functions, maximum, where
from evoctl.graph.random import Noise, compute_normal_quantile
from evoctl.graph.tracing import apply_op, is_symbolic
from evoctl.plants.declarations import Disturbance
from evoctl.plants.effects import Variables
from evoctl.plants.model import PlantModel
from evoctl.plants.stress import RANGE_FACTOR, StressEffects

_SINE_HALF_PERIODS = 3  # in one hold; an odd count ends at the segment's final value
_SHAPE_CHANNEL = "setpoint.shape"  # common to all set-points, so that those with the same `shapes` step together


class Segment(NamedTuple):
    """One hold of a set-point, in which it moves from `initial_value` to `final_value`."""

    first_step: Value
    step_count: int
    initial_value: Value  # the previous segment's final value; at first, the value in the range that is nearest zero
    final_value: Value
    has_shape: dict[str, Value]  # a condition for each of the set-point's `shapes`; exactly one is true

    @property
    def is_step(self) -> Value:
        return self.has_shape.get("step", False)


class Scenario:
    """Computes the signals at any step from the episode's noise key and the variables of its start."""

    def __init__(self, model: PlantModel, stress_effects: StressEffects | None) -> None:
        self._model = model
        self._stress_effects = stress_effects
        self._hold_steps = {
            name: model.count_steps(setpoint.hold) for name, setpoint in model.setpoints.items() if setpoint.hold
        }

    @property
    def segment_steps(self) -> int:
        """The number of steps in one hold of the set-points."""
        return min([self._model.horizon, *self._hold_steps.values()])

    def sample_initial_variables(self, variables: Variables, noise: Noise) -> Variables:
        """Return `variables` with each disturbance's size and onset, and the signals at step 0."""
        model = self._model
        variables = variables | {name: self._sample_setpoint(variables, noise, name, 0) for name in model.setpoints}
        for name, disturbance in model.disturbances.items():
            amplitude = _sample_amplitude(disturbance, noise, name)
            if RANGE_FACTOR in variables:
                amplitude = variables[RANGE_FACTOR] * amplitude
            if disturbance.either_sign:
                amplitude = where(noise.uniform(name, 1) < 0.5, -amplitude, amplitude)
            # The onset lies midway between two steps, so that rounding cannot change the length of the pulse.
            variables |= {f"{name}.size": amplitude, f"{name}.begins": self._sample_onset_step(noise, name) - 0.5}
            if disturbance.is_constant:
                variables[name] = amplitude
        return variables | self.compute_signals(variables, noise, 0)

    def compute_signals(self, variables: Variables, noise: Noise, step: Value) -> Variables:
        """Return the time-varying signals during `step`."""
        model = self._model
        signals = {"time": step * float(model.dt)}
        for name, setpoint in model.setpoints.items():
            if tuple(setpoint.shapes) != ("step",):
                signals[name] = _evaluate_segment(self.get_segment(variables, noise, name, step), step)
            elif hold_steps := self._hold_steps.get(name):
                signals[name] = self._sample_setpoint(variables, noise, name, _floor_divide(step, hold_steps))
        for name, disturbance in model.disturbances.items():
            if not disturbance.is_constant:
                elapsed_steps = step - variables[f"{name}.begins"]
                pulse_steps = model.count_steps(disturbance.lasts or model.duration)
                signals[name] = where(
                    (elapsed_steps > 0) & (elapsed_steps < pulse_steps), variables[f"{name}.size"], 0.0
                )
        return signals

    def get_segment(self, variables: Variables, noise: Noise, name: str, step: Value) -> Segment:
        """Return the segment of the set-point `name` that contains `step`."""
        setpoint = self._model.setpoints[name]
        hold_steps = self._hold_steps.get(name)
        index = _floor_divide(step, hold_steps) if hold_steps else 0
        low, high = setpoint.range
        rest_value = self._scale_setpoint(variables, name, float(min(max(0.0, low), high)))
        previous_value = self._sample_setpoint(variables, noise, name, maximum(index - 1, 0))
        has_shape: dict[str, Value] = dict.fromkeys(setpoint.shapes, True)
        if len(has_shape) > 1:
            position = len(has_shape) * noise.uniform(_SHAPE_CHANNEL, index)
            has_shape = {shape: (start <= position) & (position < start + 1) for start, shape in enumerate(has_shape)}
        step_count = hold_steps or self._model.horizon
        return Segment(
            first_step=index * step_count,
            step_count=step_count,
            initial_value=where(index == 0, rest_value, previous_value),
            final_value=self._sample_setpoint(variables, noise, name, index),
            has_shape=has_shape,
        )

    def get_hold_start(self, step: Value) -> Value:
        """Return the first step of the hold that contains `step`."""
        hold_steps = self.segment_steps
        return _floor_divide(step, hold_steps) * hold_steps if hold_steps < self._model.horizon else 0

    def is_in_final_window(self, step: Value, window_steps: int) -> Value:
        """Return whether `step` is among the last `window_steps` of the episode, or of a set-point's hold."""
        is_in_window = step >= self._model.horizon - window_steps
        if (hold_steps := self.segment_steps) < self._model.horizon:
            is_in_window |= step - self.get_hold_start(step) >= hold_steps - window_steps
        return is_in_window

    def _sample_setpoint(self, variables: Variables, noise: Noise, name: str, segment: Value) -> Value:
        sample = _sample_uniform(self._model.setpoints[name].range, noise, name, segment)
        return self._scale_setpoint(variables, name, sample)

    def _scale_setpoint(self, variables: Variables, name: str, value: Value) -> Value:
        effects = self._stress_effects
        return effects.scale_sample(variables, value, self._model.setpoints[name]) if effects else value

    def _sample_onset_step(self, noise: Noise, name: str) -> Value:
        model = self._model
        onset = model.disturbances[name].at
        if isinstance(onset, int | float):
            return float(round(onset / model.dt))
        channel = model.vectors.get_vector_name(name)  # the elements of a vector begin together
        return _sample_uniform(onset or (0, model.duration / 2), noise, channel, 2) / model.dt // 1


def _evaluate_segment(segment: Segment, step: Value) -> Value:
    """Return the set-point at `step` of `segment`."""
    phase = (step - segment.first_step) * (1 / segment.step_count)
    remaining_fractions = {"step": 0.0, "ramp": 1 - phase}
    if "sine" in segment.has_shape:
        remaining_fractions["sine"] = 0.5 + 0.5 * functions.cos(_SINE_HALF_PERIODS * math.pi * phase)
    remaining_fraction = 0.0
    for shape, is_selected in segment.has_shape.items():
        remaining_fraction = where(is_selected, remaining_fractions[shape], remaining_fraction)
    return segment.final_value + remaining_fraction * (segment.initial_value - segment.final_value)


def _sample_amplitude(disturbance: Disturbance, noise: Noise, channel: str) -> Value:
    if disturbance.range:
        return _sample_uniform(disturbance.range, noise, channel)
    return disturbance.std * compute_normal_quantile(noise.uniform(channel, 0))


def _sample_uniform(bounds: Interval, noise: Noise, channel: str, counter: Value = 0) -> Value:
    return bounds[0] + (bounds[1] - bounds[0]) * noise.uniform(channel, counter)


def _floor_divide(step: Value, divisor: int) -> Value:
    return apply_op(Op.DIV, step, divisor) if is_symbolic(step) else step // divisor
