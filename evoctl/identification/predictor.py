"""A compiled one-step predictor: a square-root extended Kalman filter, with one candidate in each lane.

The readings correct the state in every step, so the predictor is stable even if the plant is not.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats, Indices, Mask
from evoctl.compiler.cpu import CpuJob, CpuKernel
from evoctl.compiler.fast_math import apply_fast_math
from evoctl.compiler.kernel import BatchAxis
from evoctl.graph import INT, Array, Signal, Tracer, Value, convert, functions, where
from evoctl.identification.experiment import Experiment
from evoctl.identification.simulator import DELAY, read_delayed_input
from evoctl.identification.state_space import LocalModels, StateSpaceModel
from evoctl.plants.effects import Variables

# The standard deviation of a noise source is named `signal.noise`, and is a multiple of that signal's scale.
NOISE = "noise"
GAP_NOISE = f"missing.command.{NOISE}"  # of the commands of dropped rows

_MAX_GAP_STEPS = 10  # the filter restarts after a longer gap
_SETTLING_STEPS = 10  # after a restart, the innovations depend on the initial guess and are not scored
_INITIAL_STD = 2.0  # as a multiple of each state's scale
_JUMP_STD = 0.3  # the same, in each step of an impulsive disturbance
_DIFFERENCE_STEP = 0.02  # the same; large, because the Jacobians are float32
_RELATIVE_DIFFERENCE_STEP = 1e-3
_TINY = 1e-20


@dataclass(frozen=True)
class Timeline:
    """Experiments as consecutive segments of one sequence of steps. The filter restarts at each segment."""

    tables: Mapping[str, Floats]  # the kernel's inputs, for each step
    has_reading: Mask  # of shape (steps, sensors)
    row_steps: Sequence[Indices]  # for each experiment, the step of each reading, of shape (rows, sensors)

    def __len__(self) -> int:
        return len(self.has_reading)

    @property
    def is_jump(self) -> Mask:
        return self.tables["jump"] > 0

    @property
    def is_scored(self) -> Mask:
        """Whether each reading contributes to the likelihood."""
        is_settled = np.arange(len(self)) - self.tables["first_step"] >= _SETTLING_STEPS
        return self.has_reading & (is_settled & ~self.is_jump & ~np.roll(self.is_jump, 1))[:, None]

    def with_tables(self, tables: Mapping[str, Floats]) -> Timeline:
        return replace(self, tables={**self.tables, **tables})


def create_timeline(model: StateSpaceModel, local_models: LocalModels, experiments: Sequence[Experiment]) -> Timeline:
    """Return `experiments` as a Timeline, without their long gaps."""
    plant = model.simulation.model
    sensor_delays = np.array([plant.sensors[name].delay / plant.dt for name in model.sensor_names])
    segments: list[dict[str, Floats]] = []
    row_steps = []
    first_step = 0
    for experiment in experiments:
        # A delayed reading is assigned to the step that it measures.
        positions = experiment.positions[:, None] - sensor_delays
        steps = np.ceil(positions - 1e-3).astype(np.intp)
        max_gap = _MAX_GAP_STEPS * max(1.0, float(np.median(np.diff(experiment.positions))))
        first_rows = np.flatnonzero(np.diff(experiment.positions, prepend=-np.inf) > max_gap)
        with np.errstate(all="ignore"):
            initial_states = local_models.match_states(experiment, first_rows)
        is_missing = experiment.find_missing_commands()
        timeline_steps = np.empty_like(steps)
        for (start, stop), state in zip(
            itertools.pairwise([*first_rows, len(experiment)]), initial_states, strict=True
        ):
            log_steps = np.arange(int(experiment.positions[start]), math.ceil(experiment.positions[stop - 1]) + 1)
            zeros = np.zeros(len(log_steps))
            segment = {
                "log_step": zeros + log_steps,
                "first_step": zeros + first_step,
                "missing": zeros + is_missing[log_steps],
                "jump": zeros,
            }
            segment |= {f"initial{index}": zeros + value for index, value in enumerate(state)}
            segment |= {
                f"input{index}": experiment.inputs[name][log_steps] for index, name in enumerate(model.mean_inputs)
            }
            indices = steps[start:stop] - log_steps[0]
            for index, name in enumerate(model.sensor_names):
                rows = start + np.flatnonzero(indices[:, index] >= 0)
                columns: dict[str, Floats | float] = {
                    "reading": experiment.readings[name][rows],
                    "age": steps[rows, index] - positions[rows, index],
                    "has_reading": 1.0,
                }
                for column_name, values in columns.items():
                    segment[f"{column_name}{index}"] = table = zeros.copy()
                    table[indices[rows - start, index]] = values
            timeline_steps[start:stop] = first_step + indices.clip(0)
            segments.append(segment)
            first_step += len(log_steps)
        row_steps.append(timeline_steps)
    tables = {name: np.concatenate([segment[name] for segment in segments]) for name in segments[0]}
    has_reading = np.column_stack([tables[f"has_reading{index}"] > 0 for index in range(len(model.sensor_names))])
    return Timeline(tables, has_reading, row_steps)


class FilterOutputs(NamedTuple):
    """Arrays of shape (steps, candidates, sensors). Readings are in multiples of their scales."""

    errors: NDArray[Any]  # the measured reading minus its prediction from the earlier steps
    innovations: NDArray[Any]  # the same, also given the preceding sensors of this step
    innovation_stds: NDArray[Any]
    growth: NDArray[Any]  # the factor by which a deviation grows without correction; one column


_STEP = "step"


class KalmanPredictor:
    """Filters timelines up to the length of `longest_timeline`. A candidate has a value for each of `names`."""

    def __init__(
        self,
        model: StateSpaceModel,
        local_models: LocalModels,
        longest_timeline: Timeline,
        names: Sequence[str],
        noise_floors: Floats,
    ) -> None:
        self._capacity = len(longest_timeline)
        tracer = Tracer()
        values = dict(zip(names, tracer.add_weights("values", len(names)), strict=True))
        step = tracer.add_input(_STEP, 1, INT)[0]
        tables = {name: tracer.add_input(name, self._capacity) for name in longest_timeline.tables}
        _FilterStep(model, local_models, values, tables, step).trace(tracer, noise_floors.tolist())
        self._kernel = CpuKernel(
            apply_fast_math(tracer.build_program()), {_STEP: BatchAxis.STEP} | dict.fromkeys(tables, BatchAxis.JOB)
        )

    def run(self, timeline: Timeline, candidates: Floats, chunk_steps: int) -> Iterator[tuple[slice, FilterOutputs]]:
        """Yield the steps and the outputs of each chunk of `timeline`. The next chunk overwrites the outputs."""
        tables = {name: np.zeros(self._capacity, np.float32) for name in timeline.tables}
        for name, table in tables.items():
            table[: len(timeline)] = timeline.tables[name]
        job = CpuJob(self._kernel, candidates, 1, tables)
        for start in range(0, len(timeline), chunk_steps):
            job.run(min(chunk_steps, len(timeline) - start))
            yield slice(start, job.step_count), FilterOutputs(*map(job.get_output, FilterOutputs._fields))


type _Matrix = list[list[Value]]


class _FilterStep:
    """One step of the filter. The covariance is S S', where S is `factor`, in multiples of the states' scales."""

    def __init__(
        self,
        model: StateSpaceModel,
        local_models: LocalModels,
        values: Variables,
        tables: Mapping[str, Array],
        step: Signal,
    ) -> None:
        plant = model.simulation.model
        self._model = model
        self._values = values
        self._params = {name: value for name, value in values.items() if name in plant.params}
        self._state_scales: list[float] = local_models.state_scales.tolist()
        self._reading_scales: list[float] = local_models.reading_scales.tolist()
        self._row = {name: table[step] for name, table in tables.items()}
        first_step = convert(self._row["first_step"], INT)
        self._is_restart = step == first_step
        self._inputs = {name: self._row[f"input{index}"] for index, name in enumerate(model.mean_inputs)}
        self._input_stds = {name: values[f"{name}.{NOISE}"] for name in model.input_scales}
        for index, name in enumerate(model.mean_inputs):
            if name in model.actuator_names:
                delay = values.get(f"{name}.{DELAY}", plant.actuators[name].delay) / plant.dt
                table = tables[f"input{index}"]
                self._inputs[name] = read_delayed_input(table, step, delay, table[first_step], first_step)
                gap_std = values[GAP_NOISE] * read_delayed_input(tables["missing"], step, delay, 1.0, first_step)
                self._input_stds[name] = _compute_norm([self._input_stds[name], gap_std])

    def trace(self, tracer: Tracer, noise_floors: Sequence[float]) -> None:
        """Add the filter's state and outputs to `tracer`. `noise_floors` are the minimum noise of each sensor."""
        indices = range(len(self._state_scales))
        state_variables: list[Signal] = []

        def add_state(initial_value: Value) -> Value:
            state_variables.append(tracer.add_state(f"filter{len(state_variables)}"))
            return where(self._is_restart, initial_value, state_variables[-1])

        state = [add_state(self._row[f"initial{row}"]) for row in indices]
        factor = [
            [add_state(_INITIAL_STD * (row == column)) if column <= row else 0.0 for column in indices]
            for row in indices
        ]
        deviation = [add_state(0.5 + 0.1 * row) for row in indices]
        predicted_readings = self._run_model(state, self._inputs)[0]
        previous_readings = [add_state(reading) for reading in predicted_readings]

        # A reading between two steps is interpolated.
        changes = self._model.subtract_readings(predicted_readings, previous_readings)
        differences = self._model.subtract_readings(
            [self._row[f"reading{index}"] + self._row[f"age{index}"] * change for index, change in enumerate(changes)],
            predicted_readings,
        )
        errors = [difference / scale for difference, scale in zip(differences, self._reading_scales, strict=True)]
        output_matrix = self._compute_jacobians(state)[0]
        correction: list[Value] = [0.0] * len(state)
        innovations = []
        innovation_stds = []
        for index, name in enumerate(self._model.sensor_names):
            noise_std = _compute_norm([self._values[f"{name}.sensor.{NOISE}"], noise_floors[index]])
            output_row = [self._row[f"has_reading{index}"] * entry for entry in output_matrix[index]]
            innovations.append(errors[index] - _sum_products(output_row, correction))
            gain, factor, innovation_std = _update_factor(factor, output_row, noise_std)
            innovation_stds.append(innovation_std)
            correction = [value + entry * innovations[-1] for value, entry in zip(correction, gain, strict=True)]
        state = [value + scale * x for value, scale, x in zip(state, self._state_scales, correction, strict=True)]

        readings, next_state = self._run_model(state, self._inputs)
        transition = self._compute_jacobians(state)[1]
        factor = _triangularize(
            [
                [_sum_products(row, column) for column in zip(*factor, strict=True)] + list(noise_row)
                for row, noise_row in zip(transition, self._compute_noise_factor(state), strict=True)
            ]
        )
        deviation = [_sum_products(row, deviation) for row in transition]
        growth = _compute_norm(deviation)
        triangle = [entry for row in indices for entry in factor[row][: row + 1]]
        tracer.set_next_states(state_variables, [*next_state, *triangle, *(x / growth for x in deviation), *readings])
        for name, outputs in zip(FilterOutputs._fields, (errors, innovations, innovation_stds, [growth]), strict=True):
            tracer.add_output(name, outputs)

    def _run_model(self, state: Sequence[Value], inputs: Variables) -> tuple[list[Value], list[Value]]:
        readings, next_state = self._model.step(self._params, state, inputs, self._row["log_step"])
        return [1.0 * reading for reading in readings], next_state  # the readings of a switch are booleans

    def _compute_jacobians(self, state: Sequence[Value]) -> tuple[_Matrix, _Matrix]:
        """Return the scaled matrices C and A at `state`, by forward differences."""
        readings, next_state = self._run_model(state, self._inputs)
        output_columns = []
        transition_columns = []
        for index, scale in enumerate(self._state_scales):
            step = _DIFFERENCE_STEP * scale + _RELATIVE_DIFFERENCE_STEP * abs(state[index])
            displaced = self._run_model([*state[:index], state[index] + step, *state[index + 1 :]], self._inputs)
            reading_changes = self._model.subtract_readings(displaced[0], readings)
            output_columns.append(_scale_column(reading_changes, scale / step, self._reading_scales))
            state_changes = self._model.subtract_states(displaced[1], next_state)
            transition_columns.append(_scale_column(state_changes, scale / step, self._state_scales))
        return _transpose(output_columns), _transpose(transition_columns)

    def _compute_noise_factor(self, state: Sequence[Value]) -> _Matrix:
        """Return a factor of the process noise's covariance, with a column for each noisy input and each state."""
        model = self._model
        next_state = self._run_model(state, self._inputs)[1]
        columns = []
        for name, scale in model.input_scales.items():
            value = self._inputs.get(name, 0.0)
            # Toward the mean, because the equations may saturate beyond the logged values.
            step = where(value > model.mean_inputs.get(name, 0.0), -0.5, 0.5)
            displaced_state = self._run_model(state, self._inputs | {name: value + step * scale})[1]
            changes = model.subtract_states(displaced_state, next_state)
            columns.append(_scale_column(changes, self._input_stds[name] / step, self._state_scales))
        for index, name in enumerate(model.state_names):
            if (noise_name := f"{name}.{NOISE}") in self._values:
                std = self._values[noise_name] + _JUMP_STD * self._row["jump"]
                columns.append([std if row == index else 0.0 for row in range(len(state))])
        return _transpose(columns)


def _update_factor(
    factor: _Matrix, output_row: Sequence[Value], noise_std: Value
) -> tuple[list[Value], _Matrix, Value]:
    """Return the gain, the next `factor` and the innovation's standard deviation, by Potter's scalar update."""
    projection = [_sum_products(output_row, column) for column in zip(*factor, strict=True)]
    innovation_std = _compute_norm([*projection, noise_std])
    inverse_variance = 1 / (innovation_std * innovation_std)
    gain = [_sum_products(row, projection) * inverse_variance for row in factor]
    shrinkage = innovation_std / (innovation_std + noise_std)
    next_factor = [
        [entry - shrinkage * row_gain * component for entry, component in zip(row, projection, strict=True)]
        for row, row_gain in zip(factor, gain, strict=True)
    ]
    return gain, next_factor, innovation_std


def _triangularize(matrix: _Matrix) -> _Matrix:
    """Return the lower triangular L with L L' = `matrix` `matrix`', by modified Gram-Schmidt."""
    triangle: _Matrix = []
    basis: _Matrix = []
    for row in matrix:
        coefficients = []
        remainder = row
        for vector in basis:
            coefficients.append(_sum_products(remainder, vector))
            remainder = [
                entry if _is_zero(component) else entry - coefficients[-1] * component
                for entry, component in zip(remainder, vector, strict=True)
            ]
        norm = _compute_norm(remainder)
        inverse_norm = 1 / norm
        basis.append([entry if _is_zero(entry) else entry * inverse_norm for entry in remainder])
        triangle.append([*coefficients, norm])
    return triangle


def _is_zero(value: Value) -> bool:
    return not isinstance(value, Signal) and not value


def _sum_products(values: Sequence[Value], other_values: Sequence[Value]) -> Value:
    return sum(a * b for a, b in zip(values, other_values, strict=True) if not (_is_zero(a) or _is_zero(b)))


def _compute_norm(values: Sequence[Value]) -> Value:
    return functions.sqrt(_sum_products(values, values) + _TINY)


def _scale_column(changes: Sequence[Value], factor: Value, scales: Sequence[float]) -> list[Value]:
    return [change * factor * (1 / scale) for change, scale in zip(changes, scales, strict=True)]


def _transpose(columns: _Matrix) -> _Matrix:
    return [list(row) for row in zip(*columns, strict=True)]
