"""Logged data on the plant's time base: the inputs at each step, and the readings at each row's time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats, Mask
from evoctl.graph.functions import wrap
from evoctl.plants.effects import MAX_DELAY_STEPS, Effects
from evoctl.plants.simulation import Simulation

_MAX_JITTER = 0.3  # of the period, for rows that count as periodic
_MIN_PERIODIC_FRACTION = 0.95
_PERIOD_TOLERANCE = 0.1  # a period may exceed dt by this fraction, and remain one step
_CLOCK_TOLERANCE = 0.002  # between the periods of several logs that count as equal
_FAST_COMMAND_FRACTION = 0.1  # of the rows, in which a command changes
_APERIODIC_GAP_FACTOR = 4  # among aperiodic rows, a gap of this many median intervals is taken as dropped rows


class InputRows(NamedTuple):
    """The inputs as logged, also in the rows whose readings are left out."""

    positions: Floats
    values: Mapping[str, Floats]


@dataclass(frozen=True)
class Experiment:
    positions: Floats  # the time of each row, in steps from the first; may be fractional
    inputs: Mapping[str, Floats]  # each logged actuator, set-point and disturbance, for each step
    readings: Mapping[str, Floats]  # each logged sensor, for each row
    turn_sizes: Mapping[str, float] = field(default_factory=dict)  # for sensors whose residuals are taken modulo a turn
    input_rows: InputRows | None = None  # from which `inputs` were resampled

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def step_count(self) -> int:
        return count_covering_steps(self.positions)

    def take_rows(self, row_count: int) -> Experiment:
        """Return the experiment truncated to its first `row_count` rows."""
        positions = self.positions[:row_count]
        return replace(
            self,
            positions=positions,
            inputs={name: values[: count_covering_steps(positions)] for name, values in self.inputs.items()},
            readings={name: values[:row_count] for name, values in self.readings.items()},
        )

    def negate_signal(self, name: str) -> Experiment:
        """Return the experiment with the sign of the input or the sensor `name` reversed."""
        if name in self.readings:
            return replace(self, readings={**self.readings, name: -self.readings[name]})
        return replace(self, inputs={**self.inputs, name: -self.inputs[name]})

    def unwrap_readings(self, sensor: str) -> Floats:
        """Return the readings of `sensor` without jumps of a full turn."""
        readings = self.readings[sensor]
        return np.unwrap(readings, period=self.turn_sizes[sensor]) if sensor in self.turn_sizes else readings

    def find_missing_commands(self) -> Mask:
        """Return whether each step belongs to a dropped row, so that its inputs are only held from an earlier row."""
        positions = self.input_rows.positions if self.input_rows else self.positions
        intervals = np.diff(positions)
        period = np.median(intervals)
        is_missing = np.zeros(self.step_count, np.bool_)
        for row in np.flatnonzero(intervals > period * (1.5 if _number_rows(positions) else _APERIODIC_GAP_FACTOR)):
            is_missing[round(positions[row] + period) : round(positions[row + 1])] = True
        return is_missing

    def get_inputs_at(self, step: int) -> dict[str, float]:
        return {name: values[step] for name, values in self.inputs.items()}

    def count_rows_before(self, step: float) -> int:
        return int(np.searchsorted(self.positions, step))

    def compute_residuals(self, sensor: str, simulated: NDArray[Any], first_step: int = 0) -> NDArray[Any]:
        """Return the simulated minus the measured readings of `sensor`, for the rows that `simulated` covers.

        `simulated` has shape (steps, candidates) and starts at `first_step`. The result has shape (rows, candidates).
        """
        rows = slice(self.count_rows_before(first_step), self.count_rows_before(first_step + len(simulated) - 1))
        fractions, integer_steps = np.modf(self.positions[rows] - first_step)
        previous_steps = integer_steps.astype(np.intp)
        residuals: NDArray[Any] = simulated[previous_steps]
        if fractions.any():
            step_difference = simulated[previous_steps + 1] - residuals
            residuals += fractions.astype(residuals.dtype)[:, None] * self.wrap_difference(sensor, step_difference)
        residuals -= self.readings[sensor][rows, None].astype(residuals.dtype)
        return np.asarray(self.wrap_difference(sensor, residuals))

    def wrap_difference(self, sensor: str, difference: Any) -> Any:
        """Return `difference`, an array or a signal, modulo a turn if `sensor` is an angle."""
        if sensor not in self.turn_sizes:
            return difference
        units_per_radian = self.turn_sizes[sensor] / math.tau
        return wrap(difference / units_per_radian) * units_per_radian


def align_experiments(simulation: Simulation, experiments: Sequence[Experiment]) -> tuple[Simulation, list[Experiment]]:
    """Return `simulation` and `experiments` on a time base in which periodic rows fall on steps.

    A board's period is never exactly `dt`. On the plant's own steps, a step would average two commands, of which the
    later depends on a reading that is yet to be predicted. A plant in discrete time, or with discrete
    actuators, keeps its `dt`.
    """
    all_rows = [item.input_rows for item in experiments if item.input_rows]
    numberings = [_number_rows(rows.positions) for rows in all_rows]
    periods = [
        numbering.period if numbering else float(np.median(np.diff(rows.positions)))
        for rows, numbering in zip(all_rows, numberings, strict=True)
    ]
    model = simulation.model
    step_length = 1.0  # in steps of `simulation`
    tolerance = _PERIOD_TOLERANCE
    if _can_change_dt(simulation):
        signals: list[Effects] = [*model.sensors.values(), *model.actuators.values()]
        max_delay = max(signal.delay for signal in signals)
        step_length = min(periods) / max(1, math.ceil(min(periods) - _PERIOD_TOLERANCE))
        step_length = max(step_length, max_delay / (MAX_DELAY_STEPS * model.dt))
        tolerance = _CLOCK_TOLERANCE
    aligned = []
    for experiment, rows, numbering in zip(experiments, all_rows, numberings, strict=True):
        positions = rows.positions / step_length
        if numbering:
            steps_per_row = numbering.period / step_length
            is_multiple = math.isclose(steps_per_row, round(steps_per_row), rel_tol=tolerance)
            positions = numbering.numbers * (round(steps_per_row) if is_multiple else steps_per_row)
        inputs = {name: resample_zero_order_hold(positions, values) for name, values in rows.values.items()}
        reading_positions = positions[np.searchsorted(rows.positions, experiment.positions)]
        moved = replace(
            experiment, positions=reading_positions, inputs=inputs, input_rows=rows._replace(positions=positions)
        )
        aligned.append(moved.take_rows(len(moved)))
    return Simulation(replace(model, dt=model.dt * step_length)), aligned


def is_controller_log(simulation: Simulation, experiment: Experiment) -> bool:
    """Return whether `experiment` has about one row per step, and commands that change in many of them."""
    numbering = _number_rows(experiment.positions) if has_fast_commands(experiment) else None
    return bool(numbering and _can_change_dt(simulation) and abs(numbering.period - 1) < _PERIOD_TOLERANCE)


def may_omit_commands(experiment: Experiment) -> bool:
    """Return whether rows are slower than steps, and the commands change so often that some may not be logged."""
    return bool(np.median(np.diff(experiment.positions)) > 1.5) and has_fast_commands(experiment)


def has_fast_commands(experiment: Experiment) -> bool:
    """Return whether an input of `experiment` changes in many of its rows."""
    inputs = experiment.input_rows.values if experiment.input_rows else {}
    return any(np.count_nonzero(np.diff(values)) > _FAST_COMMAND_FRACTION * len(values) for values in inputs.values())


def _can_change_dt(simulation: Simulation) -> bool:
    model = simulation.model
    return model.defines_method("dynamics") and not any(actuator.levels for actuator in model.actuators.values())


class _RowNumbering(NamedTuple):
    numbers: Floats  # from 0, with gaps for dropped rows
    period: float


def _number_rows(positions: Floats) -> _RowNumbering | None:
    """Return the number and the period of the rows at `positions`, or None if they are not periodic."""
    intervals = np.diff(positions)
    median_interval = np.quantile(intervals, 0.5, method="lower")
    period = intervals[intervals < 1.6 * median_interval].mean()
    increments = np.maximum((intervals / period).round(), 1)
    if (abs(intervals / period - increments) < _MAX_JITTER).mean() < _MIN_PERIODIC_FRACTION:
        return None
    return _RowNumbering(np.cumulative_sum(increments, include_initial=True), float(period))


def count_covering_steps(positions: Floats) -> int:
    """Return the number of steps required to interpolate at the last of `positions`."""
    return int(positions[-1]) + 2


def resample_zero_order_hold(positions: Floats, values: Floats) -> Floats:
    """Return the mean over each step of the zero-order hold of `values`, which are sampled at `positions`."""
    step_count = count_covering_steps(positions)
    edges = np.union1d(positions, np.arange(step_count + 1))
    areas = values[np.searchsorted(positions, edges[:-1], side="right") - 1] * np.diff(edges)
    return np.bincount(edges[:-1].astype(np.intp), areas, step_count).astype(np.float64)
