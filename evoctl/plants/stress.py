"""Stress: the ways in which a rig differs from its model, beyond the ranges that the plant declares.

A stressed simulation samples one more fraction for each way. The fraction 0.5 is the declared plant, and 0 and 1 are
the limits of the stress, so nominal and stress episodes run side by side in one kernel.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

import numpy as np

from evoctl.arrays import Floats
from evoctl.errors import InputError, make_unknown_name_error
from evoctl.graph import Interval, Value, clip, maximum, where
from evoctl.plants.declarations import Setpoint, State
from evoctl.plants.effects import ActuatorChannel, ActuatorEffects, Variables, collect_buffered_delays
from evoctl.plants.model import MAX_HORIZON, PlantModel
from evoctl.validation import declare_field, validate_fields

CASES = ("delay", "gain", "sensors", "ranges", "engage", "period", "load", "duration")
NOMINAL_FRACTION = 0.5

# Variables of a stressed episode. The dot prevents a collision with a declared name.
ENGAGE_STEP = "stress.engage"  # before which the controller is reset; at most 0 if it is not
PERIOD_FACTOR = "stress.period"
SENSOR_FACTOR = "stress.sensors"
RANGE_FACTOR = "stress.ranges"
_IS_DELAYED = "stress.delay"

_DELAY_FRACTION = 0.2  # of the declared delay around the loop
_DISABLED_VALUES = {
    "delay": 0,
    "gain": 1,
    "sensors": 1,
    "ranges": 1,
    "engage": False,
    "period": 0,
    "load": 0,
    "duration": 1,
}


@dataclass(frozen=True)
class Stress:
    """The limit of each case, as in the table [stress]. See docs/robustness.md."""

    delay: float | None = declare_field(None, low=0)  # seconds; None: one step, or 20% of the declared delay if more
    gain: float = declare_field(1.4, low=1, high=100)
    sensors: float = declare_field(2.0, low=1, high=100)
    ranges: float = declare_field(1.5, low=1, high=100)
    engage: bool = declare_field(True)
    period: float = declare_field(0.1, low=0, high=0.9)
    load: float = declare_field(0.05, low=0, high=1)  # a fraction of half the range of each actuator
    duration: float = declare_field(20.0, low=1, high=1000)

    def __post_init__(self) -> None:
        validate_fields(self, "The stress setting")

    @classmethod
    def from_setting(cls, value: Any) -> Self | None:
        """Return the stress for the setting `value`: true, false (None), or a table, in which false disables a case."""
        if isinstance(value, bool):
            return cls() if value else None
        if not isinstance(value, Mapping):
            raise InputError(f"stress must be true, false or a table, as in [stress] with delay = 0.01, not {value!r}.")
        for key in value:
            if key not in CASES:
                raise make_unknown_name_error("stress case", key, CASES)
        limits = {key: limit for key, limit in value.items() if limit is not True}
        limits |= {key: _DISABLED_VALUES[key] for key, limit in limits.items() if limit is False}
        return cls(**limits)

    def to_table(self) -> dict[str, Any]:
        """Return the limits that are not the defaults."""
        defaults = {field.name: field.default for field in fields(self)}
        return {case: limit for case, limit in asdict(self).items() if limit != defaults[case]}

    @property
    def enabled_cases(self) -> list[str]:
        return [case for case in CASES if getattr(self, case) != _DISABLED_VALUES[case]]


class StressEffects:
    """Applies `stress` to the episodes of `model`. `duration` is not among its cases: see `lengthen_model`."""

    def __init__(self, model: PlantModel, stress: Stress) -> None:
        self._model = model
        self.stress = stress
        self.extra_delay = _get_extra_delay(model, stress)
        continuous_actuators = [name for name, actuator in model.actuators.items() if actuator.range]
        has_ranges = (
            any(state.sampling_range for state in model.states.values())
            or any(quaternion.max_angle for quaternion in model.quaternions.values())
            or model.setpoints
            or model.disturbances
        )
        level_names = {
            "delay": [_IS_DELAYED],
            "gain": [_get_gain_name(name) for name in continuous_actuators],
            "sensors": [SENSOR_FACTOR] if any(sensor.noise or sensor.bias for sensor in model.sensors.values()) else [],
            "ranges": [RANGE_FACTOR] if has_ranges else [],
            "engage": [ENGAGE_STEP],
            "period": [PERIOD_FACTOR] if model.defines_method("dynamics") else [],
            "load": [_get_load_name(name) for name in continuous_actuators],
        }
        # For each case that changes this plant, the names of its levels, which range from -1 to 1.
        self.level_names = {case: level_names[case] for case in stress.enabled_cases if level_names.get(case)}
        self.sampling_ranges = {name: (-1.0, 1.0) for names in self.level_names.values() for name in names}
        delay_effects = ActuatorEffects(delay=self.extra_delay)
        self._delay_channels = {
            name: ActuatorChannel(f"{name}.stress", delay_effects, model.dt, is_discrete=bool(actuator.levels))
            for name, actuator in model.actuators.items()
            if self.extra_delay
        }
        self.buffered_delays = collect_buffered_delays(self._delay_channels.values())

    def sample_fractions(self, cases: Sequence[str | None], generator: np.random.Generator) -> Floats:
        """Return the fractions of `sampling_ranges` for an episode of each of `cases`, where None is nominal.

        Half of the levels of a two-sided case are at one of its limits, and the others are uniform between them.
        """
        column_cases = [case for case, names in self.level_names.items() for _ in names]
        uniform = generator.random((len(cases), len(column_cases)))
        fractions = (2 * uniform - 0.5).clip(0, 1)
        for column, case in enumerate(column_cases):
            if case in ("delay", "sensors"):
                fractions[:, column] = 1.0
            elif case == "engage":
                fractions[:, column] = 1 - uniform[:, column] / 2
        is_selected = np.equal.outer(np.array(cases, object), np.array(column_cases, object))
        return np.where(is_selected, fractions, NOMINAL_FRACTION)

    def initialize_variables(self, variables: Variables, segment_steps: int) -> Variables:
        """Return the stress variables and the scaled start states, for the levels and the states in `variables`."""
        model = self._model
        stress = self.stress
        result: Variables = {}
        for case, names in self.level_names.items():
            for name in names:
                level = variables[name]
                match case:
                    case "gain":
                        factor = 1 + (stress.gain - 1) * abs(level)
                        result[name] = where(level < 0, 1 / factor, factor)
                    case "sensors":
                        result[name] = 1 + (stress.sensors - 1) * maximum(level, 0.0)
                    case "ranges":
                        result[name] = 1 + where(level < 0, level, (stress.ranges - 1) * level)
                    case "engage":  # in the first half of a set-point's hold, which leaves time to recover
                        result[name] = level * (segment_steps / 2) // 1
                    case "period":
                        result[name] = 1 + stress.period * level
                    case "load":
                        result[name] = stress.load * level
        for name, state in model.states.items():
            if state.sampling_range:
                result[name] = self.scale_sample(result, variables[name], state)
        for output in model.contract.outputs:
            if channel := self._delay_channels.get(output.name):
                result |= channel.initialize_variables(output.fallback_value)
        return result

    def scale_sample(self, variables: Variables, sample: Value, declaration: State | Setpoint) -> Value:
        """Return `sample` of the range of `declaration`, moved to the same position in the episode's scaled range."""
        if RANGE_FACTOR not in variables:
            return sample
        if isinstance(declaration, State) and declaration.std:
            scaled = declaration.value + variables[RANGE_FACTOR] * (sample - declaration.value)
            return clip(scaled, *map(float, declaration.limits)) if declaration.limits else scaled
        assert declaration.range
        center = sum(declaration.range) / 2
        return clip(center + variables[RANGE_FACTOR] * (sample - center), *self._get_sample_limits(declaration))

    def delay_command(self, variables: Variables, actuator: str, command: Value) -> tuple[Value, Variables]:
        """Return `command` after the episode's extra delay, and the delay line's variables for the next step."""
        if not self._delay_channels:
            return command, {}
        delayed, next_variables = self._delay_channels[actuator].apply_command(variables, command)
        return where(variables[_IS_DELAYED] > 0, delayed, command), next_variables

    def distort_actions(self, values: Variables) -> Variables:
        """Return each actuator's value in `values` with the episode's gain, about its fallback, and its load."""
        actions = {}
        for output in self._model.contract.outputs:
            action = values[output.name]
            if (gain := values.get(_get_gain_name(output.name))) is not None:
                action = output.fallback + gain * (action - output.fallback)
            if (load := values.get(_get_load_name(output.name))) is not None:
                action = action + load * ((output.high - output.low) / 2)
            actions[output.name] = action
        return actions

    def _get_sample_limits(self, declaration: State | Setpoint) -> Interval:
        """Return the bounds of a scaled range. One that has a single sign keeps it, as a level or a gap must."""
        assert declaration.range
        low, high = declaration.range
        factor = self.stress.ranges
        margin = (factor - 1) * (high - low) / 2
        low = max(low - margin, low / factor) if low >= 0 else low - margin
        high = min(high + margin, high / factor) if high <= 0 else high + margin
        if isinstance(declaration, State) and declaration.limits:
            return max(low, float(declaration.limits[0])), min(high, float(declaration.limits[1]))
        return low, high


def lengthen_model(model: PlantModel, factor: float) -> PlantModel:
    """Return `model` with its duration and each set-point's hold multiplied by `factor`. Ramps and sines slow down."""
    factor = min(factor, MAX_HORIZON / model.horizon)
    declarations = dict(model.declarations)
    for name, setpoint in model.setpoints.items():
        if setpoint.hold:
            declarations[name] = replace(setpoint, hold=factor * setpoint.hold)
    return replace(model, declarations=declarations, duration=factor * model.duration)


def _get_gain_name(actuator: str) -> str:
    return f"stress.gain.{actuator}"


def _get_load_name(actuator: str) -> str:
    return f"stress.load.{actuator}"


def _get_extra_delay(model: PlantModel, stress: Stress) -> float:
    """Return the seconds of the case `delay`. The default, and a switched actuator's, is a whole number of steps."""
    if stress.delay is None:
        loop_delay = sum(max(item.delay for item in signals.values()) for signals in (model.sensors, model.actuators))
        return model.count_steps(_DELAY_FRACTION * loop_delay) * model.dt
    if any(actuator.levels for actuator in model.actuators.values()):
        return math.ceil(round(stress.delay / model.dt, 6)) * model.dt
    return stress.delay
