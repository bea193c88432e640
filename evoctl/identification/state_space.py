"""A plant as a state-space model with noise, and its linearization at the states that a log suggests."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from evoctl.arrays import Floats, Indices
from evoctl.graph import Value
from evoctl.graph.functions import wrap
from evoctl.identification.experiment import Experiment
from evoctl.identification.simulator import BIAS, OpenLoopSimulator
from evoctl.plants.dependencies import DependencyGraph
from evoctl.plants.effects import Variables
from evoctl.plants.float64 import Float64Tracer
from evoctl.plants.simulation import Simulation


class StateSpaceModel:
    """The plant without delays, as functions of a state vector with one element for each of `state_names`.

    The vector contains the states that affect the readings of `experiment`, the state of each actuator's lag and rate
    limit, each sensor bias that is not in `fixed_names`, and each unlogged disturbance that lasts.
    """

    def __init__(self, simulation: Simulation, experiment: Experiment, fixed_names: Collection[str]) -> None:
        model = simulation.model
        self.simulation = simulation
        self.sensor_names = list(experiment.readings)
        self._experiment = experiment
        self._simulator = OpenLoopSimulator(
            simulation.with_overrides({"sensors": {"all": {"delay": 0.0}}}),
            experiment,
            dict.fromkeys(model.actuators, 0.0),
        )
        dependencies = DependencyGraph(simulation).find_dependencies(self.sensor_names)
        disturbances = {
            name: disturbance
            for name, disturbance in model.disturbances.items()
            if name in dependencies and name not in experiment.inputs
        }
        self._load_names = [name for name, disturbance in disturbances.items() if not disturbance.lasts]
        self.mean_inputs = {name: float(values.mean()) for name, values in experiment.inputs.items()}
        self._declared_variables = self._simulator.initialize_variables({}, self.mean_inputs)
        self._declared_variables |= dict.fromkeys(self._load_names, 0.0)

        self.actuator_names = [name for name in model.actuators if name in experiment.inputs]
        # The typical magnitude of each input through which process noise enters.
        self.input_scales = {
            name: float(experiment.inputs[name].std() or np.ptp(model.actuators[name].bounds) / 10)
            for name in self.actuator_names
        }
        amplitudes = {name: max(map(abs, item.range or [item.std])) or 1.0 for name, item in disturbances.items()}
        self.input_scales |= {name: amplitudes[name] for name in disturbances if name not in self._load_names}
        self.bias_scales = {
            f"{name}.{BIAS}": model.sensors[name].bias
            for name in self.sensor_names
            if model.sensors[name].bias and not {BIAS, f"{name}.{BIAS}"} & {*fixed_names}
        }
        self.declared_scales = self.bias_scales | {name: amplitudes[name] for name in self._load_names}
        self.state_names = [
            *(name for name in model.states if name in dependencies),
            *(name for name in self._declared_variables if name.rpartition(".")[0] in self.actuator_names),
            *self.declared_scales,
        ]
        self.declared_state = np.array([self._declared_variables[name] for name in self.state_names], np.float64)

    def step(
        self, params: Variables, state: Sequence[Value], inputs: Variables, step: Value
    ) -> tuple[list[Value], list[Value]]:
        """Return the readings at `state`, and the state one step later. `params` overrides the declared values."""
        variables = self._declared_variables | params | dict(zip(self.state_names, state, strict=True))
        loads = {name: variables[name] for name in self._load_names}
        readings, next_variables = self._simulator.step(variables, inputs | loads, step)
        return readings, [next_variables[name] for name in self.state_names]

    def subtract_readings(self, readings: Sequence[Value], other_readings: Sequence[Value]) -> list[Value]:
        """Return `readings` minus `other_readings`, modulo a turn for angles."""
        return [
            self._experiment.wrap_difference(name, reading - other_reading)
            for name, reading, other_reading in zip(self.sensor_names, readings, other_readings, strict=True)
        ]

    def subtract_states(self, state: Sequence[Value], other_state: Sequence[Value]) -> list[Value]:
        """Return `state` minus `other_state`, modulo a turn for the states that wrap."""
        declarations = self.simulation.model.states
        return [
            wrap(value - other_value) if name in declarations and declarations[name].wrap else value - other_value
            for name, value, other_value in zip(self.state_names, state, other_state, strict=True)
        ]


_SAMPLE_COUNT = 24  # rows at which the plant is linearized
_DIFFERENCE_STEP = 1e-6
_MATCH_ITERATIONS = 6
_READING_WEIGHT = 100
_DECLARED_STATE_WEIGHT = 1e-2
_MIN_HORIZON = 5  # steps
_HORIZON_COUNT = 6


class LocalModels:
    """Float64 linearizations of `model` with `params`, at sampled rows of `experiment`.

    The state at a row is the one that matches its readings and is otherwise nearest to rest. It is too coarse for a
    fit, but shows whether the plant may be unstable there, and initializes the predictor.
    """

    def __init__(self, model: StateSpaceModel, experiment: Experiment, params: Variables) -> None:
        self._model = model
        tracer = Float64Tracer(on_arrays=True)
        state = [tracer.add_argument("state", index) for index in range(len(model.state_names))]
        self._step = tracer.compile_function("state", model.step(params, state, model.mean_inputs, 0.0))
        signals = [experiment.unwrap_readings(name) for name in model.sensor_names]
        max_scales = [experiment.turn_sizes.get(name, math.inf) / 4 for name in model.sensor_names]
        self.reading_scales = np.minimum([signal.std() or 1.0 for signal in signals], max_scales)
        steps_per_row = max(1.0, experiment.step_count / len(experiment))
        self._horizons = np.maximum(_MIN_HORIZON, [steps_per_row * _find_correlation_length(x) for x in signals])

        with np.errstate(all="ignore"):
            self.state_scales = self._compute_state_scales(model.declared_state[None])
            rows = np.linspace(0, len(experiment) - 1, _SAMPLE_COUNT).astype(np.intp)
            self.states = self.match_states(experiment, rows)
            self.state_scales = self._compute_state_scales(self.states)
            transitions = self._linearize(np.vstack([self.states, model.declared_state]))[-1]
        # The logarithm of the largest factor by which a deviation grows in one step.
        self.max_growth_rate = float(_compute_growth_rates(transitions).max())

    def match_states(self, experiment: Experiment, rows: Indices) -> Floats:
        """Return the state at each of `rows` of `experiment`, by damped Gauss-Newton iteration."""
        model = self._model
        measured = [experiment.readings[name][rows] for name in model.sensor_names]
        identity = np.eye(len(model.state_names))
        reading_weights = _READING_WEIGHT / self.reading_scales
        rate_weights = self._horizons.min() / self.state_scales
        declared_weights = np.where(np.isin(model.state_names, [*model.declared_scales]), 10, _DECLARED_STATE_WEIGHT)
        weights = np.concatenate([reading_weights, rate_weights, declared_weights / self.state_scales])
        states = np.tile(model.declared_state, (len(rows), 1))
        best_states = states
        best_costs = np.full(len(rows), np.inf)
        for _ in range(_MATCH_ITERATIONS):
            readings, increments, output_matrices, transitions = self._linearize(states)
            errors = np.column_stack(model.subtract_readings(list(readings.T), measured))
            residuals = weights * np.hstack([errors, increments, states - model.declared_state])
            jacobians = np.hstack([output_matrices, transitions - identity, 0 * transitions + identity])
            jacobians *= weights[:, None] * self.state_scales
            costs = np.square(residuals).sum(axis=1)
            is_better = costs < best_costs
            best_states = np.where(is_better[:, None], states, best_states)
            best_costs = np.where(is_better, costs, best_costs)
            corrections = np.linalg.pinv(np.nan_to_num(jacobians, posinf=0, neginf=0)) @ residuals[..., None]
            states = np.where(
                is_better[:, None], states - self.state_scales * corrections[..., 0], (states + best_states) / 2
            )
        return best_states

    def compute_increments(self, states: Floats) -> Floats:
        """Return the change in one step of each of `states`."""
        return self._linearize(states)[1]

    def _linearize(self, states: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """Return the readings, the increments, and the matrices C and A, for each row of `states`."""
        model = self._model
        size = states.shape[1]
        steps = _DIFFERENCE_STEP * np.maximum(abs(states), 1e-2)
        points = states[:, None] + steps[:, None] * np.eye(size + 1, size, -1)
        columns = list(np.moveaxis(points, -1, 0))
        readings, next_states = (
            [np.broadcast_to(value, points.shape[:2]).astype(np.float64) for value in values]
            for values in self._step(columns)
        )
        reading_changes = model.subtract_readings([x[:, 1:] for x in readings], [x[:, :1] for x in readings])
        state_changes = model.subtract_states([x[:, 1:] for x in next_states], [x[:, :1] for x in next_states])
        output_matrices, transitions = (
            np.nan_to_num(np.stack(changes, axis=1) / steps[:, None], posinf=0, neginf=0)
            for changes in (reading_changes, state_changes)
        )
        increments = np.stack(model.subtract_states(next_states, columns), axis=-1)[:, 0]
        return np.stack(readings, axis=-1)[:, 0], increments, output_matrices, transitions

    def _compute_state_scales(self, states: Floats) -> Floats:
        """Return the typical magnitude of each state: the change that soon moves a reading by its own scale."""
        _, _, output_matrices, transitions = self._linearize(states)
        growth_rate = _compute_growth_rates(transitions).max()
        horizons = np.minimum(self._horizons, max(_MIN_HORIZON, 2 / growth_rate) if growth_rate > 0 else np.inf)
        sensitivities = np.zeros(states.shape)
        for step_count in {0, *np.geomspace(1, horizons.max(), _HORIZON_COUNT).astype(int).tolist()}:
            responses = abs(output_matrices @ np.linalg.matrix_power(transitions, step_count))
            weights = (step_count <= horizons) / self.reading_scales
            sensitivities = np.fmax(sensitivities, (responses * weights[:, None]).max(axis=1))
        scales = 1 / np.median(sensitivities, axis=0)
        scales[~(np.isfinite(scales) & (scales > 0))] = 1.0
        declared_scales = self._model.declared_scales
        return np.array([declared_scales.get(name, x) for name, x in zip(self._model.state_names, scales, strict=True)])


def _compute_growth_rates(transitions: Floats) -> Floats:
    """Return the logarithm of each spectral radius, without the negative eigenvalues that a discontinuity causes."""
    eigenvalues = np.linalg.eigvals(transitions)
    return np.asarray(np.log(np.where(eigenvalues.real > 0, abs(eigenvalues), 0).max(axis=-1) + 1e-30))


def _find_correlation_length(signal: Floats) -> int:
    """Return the lag, as a power of two, at which the autocorrelation of `signal` has fallen to about a half."""
    variance = signal.var()
    lag = 1
    while 4 * lag < len(signal) and np.square(signal[lag::lag] - signal[:-lag:lag]).mean() < variance:
        lag *= 2
    return lag
