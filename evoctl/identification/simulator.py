"""Open-loop simulation of a plant on logged inputs: compiled for the search, and in float64 for the report."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats
from evoctl.compiler.cpu import CpuJob, CpuKernel
from evoctl.compiler.fast_math import apply_fast_math
from evoctl.compiler.kernel import BatchAxis
from evoctl.graph import INT, Array, Signal, Tracer, Value, convert, where
from evoctl.graph.compensation import compensate_rounding
from evoctl.graph.random import Noise
from evoctl.identification.experiment import Experiment
from evoctl.plants.declarations import Declaration
from evoctl.plants.effects import (
    ActuatorChannel,
    DelayBuffers,
    SensorChannel,
    SensorEffects,
    Variables,
    collect_buffered_delays,
    interpolate_delay,
)
from evoctl.plants.float64 import Float64Tracer
from evoctl.plants.simulation import Simulation
from evoctl.plants.tracing import select_compensated_variables

# Fitted values other than parameters are named `signal.kind`. For a state, START is an offset from the declared
# initial value. For an actuator, it is the command before the first row.
START = "start"
DELAY = "delay"
BIAS = "bias"
_NO_NOISE = Noise(np.uint32(0))


class OpenLoopSimulator:
    """Simulates without sensor noise and quantization, which remain in the residuals."""

    def __init__(self, simulation: Simulation, experiment: Experiment, delays: Mapping[str, float]) -> None:
        self._simulation = simulation
        self._experiment = experiment
        dt = simulation.model.dt
        self._sensor_channels = {
            name: SensorChannel(name, SensorEffects(delay=simulation.model.sensors[name].delay), dt)
            for name in experiment.readings
        }
        self._actuator_channels = {
            name: ActuatorChannel(name, replace(actuator, step=0.0, delay=delays[name]), dt)
            for name, actuator in simulation.model.actuators.items()
            if name in experiment.inputs
        }
        self.buffered_delays = collect_buffered_delays(
            [*self._sensor_channels.values(), *self._actuator_channels.values()]
        )
        self._unlogged_inputs = {
            name: value for name, value in get_default_inputs(simulation).items() if name not in experiment.inputs
        }

    def initialize_variables(self, values: Variables, inputs: Variables) -> Variables:
        """Return the initial variables for the first step's `inputs`. `values` overrides the declared values."""
        simulation = self._simulation
        default_inputs = get_default_inputs(self._simulation)
        variables: Variables = {
            name: values.get(name, float(param.value)) for name, param in simulation.model.params.items()
        }
        variables |= {name: np.mean(state.range or state.value) for name, state in simulation.model.states.items()}
        exogenous_values = self._get_exogenous_values(inputs, 0)
        accumulators = {name: float(item.value) for name, item in simulation.model.accumulators.items()}
        variables |= simulation.bind_values(variables | exogenous_values | accumulators).start()
        variables |= simulation.constrain_states(
            {name: variables[name] + values.get(f"{name}.{START}", 0.0) for name in simulation.model.states}
        )
        true_values = simulation.measure(variables | exogenous_values)
        for name, sensor in self._sensor_channels.items():
            variables[f"{name}.{BIAS}"] = values.get(f"{name}.{BIAS}", 0.0)
            variables |= sensor.initialize_variables(true_values[name], _NO_NOISE)
        for name, actuator in self._actuator_channels.items():
            variables |= actuator.initialize_variables(values.get(f"{name}.{START}", default_inputs[name]))
        return variables

    def step(self, variables: Variables, inputs: Variables, step: Value) -> tuple[list[Value], Variables]:
        """Return the readings at the start of `step`, and the variables at its end."""
        values = variables | self._get_exogenous_values(inputs, step)
        next_variables = dict(variables)
        true_values = self._simulation.measure(values)
        readings = []
        for name, sensor in self._sensor_channels.items():
            readings.append(
                sensor.read_value(variables, true_values[name], _NO_NOISE, step) + variables[f"{name}.{BIAS}"]
            )
            next_variables |= sensor.advance_variables(variables, true_values[name])
        for name, actuator in self._actuator_channels.items():
            values[name], actuator_variables = actuator.apply_command(variables, inputs[name])
            next_variables |= actuator_variables
        return readings, next_variables | self._simulation.advance_states(values)

    def generate_readings(self, initial_variables: Variables) -> Iterator[tuple[float, ...]]:
        """Yield the readings of every step, starting from `initial_variables`.

        One step is traced and compiled in float64, which is ten times as fast as calling `step`.
        """
        tracer = Float64Tracer(on_arrays=False)
        logged_inputs = self._experiment.inputs
        symbolic_variables = {
            name: tracer.add_argument("variables", name)
            for name in initial_variables
            if name not in self._simulation.model.params
        }
        inputs: Variables = {name: tracer.add_argument("inputs", index) for index, name in enumerate(logged_inputs)}
        readings, next_variables = self.step(
            initial_variables | symbolic_variables, inputs, tracer.add_argument("step")
        )
        result = tuple(readings), {name: next_variables[name] for name in symbolic_variables}
        advance = tracer.compile_function("variables, step, *inputs", result)
        variables = initial_variables
        delay_buffers = DelayBuffers(self.buffered_delays, variables)
        for row in zip(
            range(self._experiment.step_count), *(map(float, values) for values in logged_inputs.values()), strict=True
        ):
            samples, variables = advance(variables, *row)
            delay_buffers.delay_updates(variables)
            yield samples

    def _get_exogenous_values(self, inputs: Variables, step: Value) -> Variables:
        return self._unlogged_inputs | inputs | {"time": step * float(self._simulation.model.dt)}


def get_input_declarations(simulation: Simulation) -> dict[str, Declaration]:
    """Return the declarations of the signals that a log can drive."""
    return {**simulation.model.actuators, **simulation.model.setpoints, **simulation.model.disturbances}


def get_default_inputs(simulation: Simulation) -> dict[str, float]:
    """Return the default value of each input of `simulation`, which applies if the log has no column for it."""
    return (
        {output.name: output.fallback_value for output in simulation.model.contract.outputs}
        | {name: float(np.mean(setpoint.range)) for name, setpoint in simulation.model.setpoints.items()}
        | dict.fromkeys(simulation.model.disturbances, 0.0)
    )


def compute_initial_variables(simulation: Simulation, experiment: Experiment, values: Mapping[str, float]) -> Variables:
    """Return the variables at the first row of `experiment`, given the fitted `values`."""
    simulator = OpenLoopSimulator(simulation, experiment, dict.fromkeys(simulation.model.actuators, 0.0))
    with np.errstate(all="ignore"):
        return simulator.initialize_variables(_convert_to_numpy(values), experiment.get_inputs_at(0))


def simulate_residuals(
    simulation: Simulation, experiment: Experiment, values: Mapping[str, float]
) -> dict[str, Floats]:
    """Return each sensor's residual in each row of `experiment`, from a float64 simulation with `values`."""
    delays = {
        name: values.get(f"{name}.{DELAY}", actuator.delay) for name, actuator in simulation.model.actuators.items()
    }
    simulator = OpenLoopSimulator(simulation, experiment, delays)
    with np.errstate(all="ignore"):
        initial_variables = simulator.initialize_variables(_convert_to_numpy(values), experiment.get_inputs_at(0))
        row_dtype = np.dtype((np.float64, len(experiment.readings)))
        readings = np.fromiter(
            simulator.generate_readings({name: float(value) for name, value in initial_variables.items()}),
            row_dtype,
            experiment.step_count,
        )
        return {
            name: experiment.compute_residuals(name, readings[:, [index]])[:, 0]
            for index, name in enumerate(experiment.readings)
        }


def _convert_to_numpy(values: Mapping[str, float]) -> Variables:
    """Return `values` as NumPy floats, which overflow to infinity where Python floats would raise."""
    return {name: np.float64(value) for name, value in values.items()}


_READINGS = "readings"
_STEP = "step"
_CHUNK_SIZE = 2**16  # steps times candidates, so that a chunk's residuals stay in the cache
_EXCURSION_SAMPLE_COUNT = 50  # samples of the states, to measure their excursions


class CompiledSimulator:
    """Simulates one candidate per lane: a row with a value for each of `names`. `fixed_values` apply to all."""

    def __init__(
        self, simulation: Simulation, experiment: Experiment, names: Sequence[str], fixed_values: Mapping[str, float]
    ) -> None:
        self.experiment = experiment
        tracer = Tracer()
        values: Variables = {**fixed_values, **dict(zip(names, tracer.add_weights("values", len(names)), strict=True))}
        step = tracer.add_input(_STEP, 1, INT)[0]
        default_inputs = get_default_inputs(simulation)
        self._tables = {
            f"input{index}": table.astype(np.float32) for index, table in enumerate(experiment.inputs.values())
        }
        tables = dict(
            zip(
                experiment.inputs, (tracer.add_input(name, experiment.step_count) for name in self._tables), strict=True
            )
        )

        inputs = {name: table[step] for name, table in tables.items()}
        for name in filter(simulation.model.actuators.__contains__, tables):
            delay = values.get(f"{name}.{DELAY}", simulation.model.actuators[name].delay) / simulation.model.dt
            inputs[name] = _read_delayed_input(
                tables[name], step, delay, values.get(f"{name}.{START}", default_inputs[name])
            )
        simulator = OpenLoopSimulator(simulation, experiment, dict.fromkeys(simulation.model.actuators, 0.0))
        initial_variables = simulator.initialize_variables(values, {name: table[0] for name, table in tables.items()})
        # Parameters that are not fitted stay floats, so that Python folds them in float64.
        variable_names = [
            name
            for name, value in initial_variables.items()
            if isinstance(value, Signal) or name not in simulation.model.params
        ]
        self._state_names = {name: f"plant{index}" for index, name in enumerate(variable_names)}
        states = {
            name: tracer.add_state(
                state_name, initial_variables[name], delay_steps=simulator.buffered_delays.get(name, 1)
            )
            for name, state_name in self._state_names.items()
        }
        readings, next_variables = simulator.step(initial_variables | states, inputs, step)
        tracer.add_output(_READINGS, readings)
        tracer.set_next_states(list(states.values()), [next_variables[name] for name in states])
        compensated_names = select_compensated_variables(simulation) & self._state_names.keys()
        program = compensate_rounding(tracer.build_program(), {self._state_names[name] for name in compensated_names})
        self._kernel = CpuKernel(
            apply_fast_math(program), {_STEP: BatchAxis.STEP} | dict.fromkeys(self._tables, BatchAxis.JOB)
        )

    def compute_residuals(self, candidates: Floats, row_count: int) -> Iterator[list[NDArray[Any]]]:
        """Yield, in chunks of the first `row_count` rows, each sensor's residuals, of shape (rows, candidates)."""
        experiment = self.experiment.take_rows(row_count)
        job = CpuJob(self._kernel, candidates, 1, self._tables)
        chunk_steps = max(1, _CHUNK_SIZE // len(candidates))
        previous_readings = np.empty((0, len(candidates), len(experiment.readings)), "f4")
        while job.step_count < experiment.step_count:
            first_step = job.step_count - len(previous_readings)
            job.run(min(chunk_steps, experiment.step_count - job.step_count))
            # A row may lie between two chunks.
            readings = np.concatenate([previous_readings, job.get_output(_READINGS)])
            previous_readings = readings[-1:]
            yield [
                experiment.compute_residuals(name, readings[:, :, index], first_step)
                for index, name in enumerate(experiment.readings)
            ]

    def measure_excursions(self, candidate: Floats) -> dict[str, float]:
        """Return the peak-to-peak range of each variable's finite values in a simulation of `candidate`."""
        job = CpuJob(self._kernel, candidate[None], 1, self._tables)
        samples = []
        for step_count in (0, *[-(-self.experiment.step_count // _EXCURSION_SAMPLE_COUNT)] * _EXCURSION_SAMPLE_COUNT):
            job.run(step_count)
            samples.append([job.get_state(state_name)[0] for state_name in self._state_names.values()])
        excursions = np.ma.masked_invalid(np.array(samples, np.float64)).ptp(axis=0).filled(0)
        return dict(zip(self._state_names, excursions.tolist(), strict=True))


def _read_delayed_input(table: Array, step: Signal, delay: Value, initial_value: Value) -> Value:
    """Return `table` at `step - delay`, interpolated, or `initial_value` before the first step.

    `table` contains every step, so each lane can have a different `delay`.
    """
    integer_delay = convert(delay, INT)
    newer_value, older_value = (
        where(index < 0, initial_value, table[index]) for index in (step - integer_delay, step - integer_delay - 1)
    )
    return interpolate_delay(newer_value, older_value, delay - integer_delay)
