"""A steady-state Kalman filter for a linearized plant: its gain, the limits of its estimates, and its traced step."""

from collections.abc import Sequence

import numpy as np

from evoctl.arrays import Floats
from evoctl.controllers.builder import ControllerBuilder
from evoctl.graph import Signal, Value, clip, functions, set_name_hint
from evoctl.linear.linearization import LinearModel, get_actuator_scales, get_sensor_scales
from evoctl.plants.simulation import Simulation

_MAX_DOUBLING_COUNT = 18
_RICCATI_TOLERANCE = 1e-12  # of the relative change of each diagonal element
_HEADROOM = 16  # the limit of an innovation or an estimate, in multiples of its nominal magnitude
_NEGLIGIBLE_FRACTION = 1e-9  # of a sum's limit; a smaller term is rounding error from the finite differences


def solve_discrete_riccati(a: Floats, b: Floats, q: Floats, r: Floats) -> Floats:
    """Return the solution P of the discrete algebraic Riccati equation. Leading axes are batch axes.

    Each iteration doubles the horizon (Anderson, 1978). Unlike a Schur method, this tolerates an unobservable mode on
    the unit circle, as of an angle and its set-point when only their difference is measured.

    Each equation stops at its own convergence, so its solution does not depend on the rest of the batch.
    """
    matrices = np.broadcast_arrays(a, b @ np.linalg.solve(r, b.mT), q)
    shape = matrices[0].shape
    a, g, p = (matrix.reshape(-1, *shape[-2:]) for matrix in matrices)
    identity = np.eye(shape[-1])
    solutions = np.empty(p.shape)
    active = np.arange(len(p))
    for _ in range(_MAX_DOUBLING_COUNT):
        inverse = np.linalg.inv(identity + g @ p)
        closed_loop = inverse @ a
        transpose = np.ascontiguousarray(a.mT)
        increment = transpose @ p @ closed_loop
        p = p + increment
        solutions[active] = p
        # The increment is positive semidefinite, so its diagonal bounds its other elements.
        is_active = (abs(np.linalg.diagonal(increment)) > _RICCATI_TOLERANCE * np.linalg.diagonal(p)).any(axis=1)
        g = g + a @ inverse @ g @ transpose
        a = a @ closed_loop
        if not is_active.all():
            active = active[is_active]
            a, g, p = (matrix[is_active] for matrix in (a, g, p))
            if not len(active):
                break
    return solutions.reshape(shape)


def compute_kalman_gain(a: Floats, c: Floats, process_noise: Floats, measurement_noise: Floats) -> Floats:
    """Return L of the update x + L (y - c x), for the two noise covariances. Leading axes are batch axes."""
    covariance = solve_discrete_riccati(a.mT, c.mT, process_noise, measurement_noise)
    return np.linalg.solve(c @ covariance @ c.mT + measurement_noise, c @ covariance).mT


def create_diagonal_matrices(diagonals: Floats) -> Floats:
    return diagonals[..., None] * np.eye(diagonals.shape[-1])


def remove_negligible_terms(matrix: Floats, result_limits: Floats, operand_limits: Floats) -> Floats:
    """Return `matrix` with zero for each coefficient whose largest term is negligible beside its row's limit."""
    return np.where(abs(matrix) * operand_limits > _NEGLIGIBLE_FRACTION * result_limits[:, None], matrix, 0.0)


def trace_dot_product(coefficients: Sequence[Value], values: Sequence[Value]) -> Value:
    """Return the sum of the products, without those whose coefficient is the constant 0."""
    pairs = zip(coefficients, values, strict=True)
    terms = [coefficient * value for coefficient, value in pairs if isinstance(coefficient, Signal) or coefficient]
    return sum(terms[1:], terms[0]) if terms else 0.0


class KalmanFilter:
    """Estimates z = (x, r, d, bias) in z' = a z + b u and y = c z.

    x is the state of `model`, r the set-points, d a constant disturbance at each actuator, and bias the offset of each
    sensor that declares one.
    """

    def __init__(self, simulation: Simulation, model: LinearModel) -> None:
        self._simulation = simulation
        self._model = model
        self._sensor_scales = get_sensor_scales(simulation)
        self._actuator_scales = get_actuator_scales(simulation)
        self._setpoint_widths = np.array([np.ptp(setpoint.range) for setpoint in simulation.model.setpoints.values()])
        sensors = simulation.model.sensors
        self._biases = np.array([sensor.bias for sensor in sensors.values()])
        self.state_names = [
            *model.state_names,
            *simulation.model.setpoints,
            *(f"{name}.disturbance" for name in simulation.model.actuators),
            *(f"{name}.bias" for name, sensor in sensors.items() if sensor.bias),
        ]
        n, m = model.b.shape
        bias_columns = np.eye(len(sensors))[:, self._biases > 0]
        self.c = np.hstack([model.c, model.f, np.zeros((len(sensors), m)), bias_columns])
        self.a = np.eye(len(self.state_names))
        self.a[:n] = np.hstack([model.a, model.e, model.b, np.zeros((n, bias_columns.shape[1]))])
        self.b = np.vstack([model.b, np.zeros((len(self.a) - n, m))])
        self.innovation_limits = _HEADROOM * self._sensor_scales
        self.estimate_limits = self._compute_estimate_limits()

    def compute_gains(self, multipliers: Floats) -> Floats:
        """Return a Kalman gain for each row of `multipliers`, with the shape (rows, estimates, sensors).

        A row scales the process noise of each plant state, then of the disturbances, then of the biases.
        """
        model = self._model
        plant = self._simulation.model
        row_count = len(multipliers)
        measurement_variances = [
            sensor.noise**2 + max(sensor.step, 1.0 if input.counter_bits else 0.0) ** 2 / 12 + (2e-5 * scale) ** 2
            for sensor, input, scale in zip(
                plant.sensors.values(), plant.contract.inputs, self._sensor_scales, strict=True
            )
        ]
        process_variances = [
            multipliers[:, : model.plant_state_count] * (1e-3 * model.state_scales) ** 2,
            np.zeros((row_count, len(model.state_names) - model.plant_state_count)),
            np.tile(self._setpoint_widths**2 / 12, (row_count, 1)),
            multipliers[:, -2:-1] * (1e-3 * self._actuator_scales) ** 2,
            multipliers[:, -1:] * self._biases[self._biases > 0] ** 2 / self._simulation.model.horizon,
        ]
        process_noise = create_diagonal_matrices(np.hstack(process_variances))
        return compute_kalman_gain(self.a, self.c, process_noise, np.diag(measurement_variances))

    def _compute_estimate_limits(self) -> Floats:
        """Return the magnitude at which each estimate saturates. It is a power of two, and sets the integer scale."""
        model = self._model
        # If all commands and readings stay within their ranges for N steps, x stays within about sqrt(N diag(P)),
        # where P is the error covariance of a filter whose noise has those ranges as standard deviations.
        state_variances = np.pad((1e-3 * model.state_scales) ** 2, (0, len(model.a) - model.plant_state_count))
        process_noise = (model.b * self._actuator_scales**2) @ model.b.T + np.diag(state_variances)
        covariance = solve_discrete_riccati(model.a.T, model.c.T, process_noise, np.diag(self._sensor_scales**2))
        state_limits = 2 * np.sqrt(self._simulation.model.horizon * np.diag(covariance))
        # A state that a sensor reads directly, or that stores a command, has a declared range.
        for row, limit in zip(np.hstack([model.c, model.f]), self.innovation_limits, strict=True):
            if np.count_nonzero(row) == 1 and (index := row.nonzero()[0][0]) < len(state_limits):
                state_limits[index] = limit / abs(row[index])
        actuator_scales = dict(zip(self._simulation.model.actuators, self._actuator_scales, strict=True))
        for index, name in enumerate(model.state_names):
            if scale := actuator_scales.get(name.partition(".")[0]):
                state_limits[index] = _HEADROOM * scale
        setpoint_scales = np.where(self._setpoint_widths > 0, self._setpoint_widths / 2, 1.0)
        deviations = abs(model.initial_state) + abs(model.state_feedforward) @ setpoint_scales
        limits = np.concatenate(
            [
                np.maximum(state_limits, _HEADROOM * deviations),
                _HEADROOM * setpoint_scales,
                2 * self._actuator_scales,  # a larger disturbance cannot be canceled, and would only wind up
                self.innovation_limits[self._biases > 0],
            ]
        )
        # The offset keeps rounding error in a limit that is a power of two already from doubling it.
        rounded: Floats = 2.0 ** np.ceil(np.log2(limits) - 1e-6)
        return rounded

    def add_states(self, builder: ControllerBuilder) -> list[Signal]:
        """Add and return the controller states that hold the prediction of z."""
        initial_values = np.pad(self._model.initial_state, (0, len(self.a) - len(self._model.a))).tolist()
        return [
            builder.tracer.add_state(f"estimate{index}", value, range=(-limit, limit))
            for index, (value, limit) in enumerate(zip(initial_values, self.estimate_limits.tolist(), strict=True))
        ]

    def trace_update(
        self,
        builder: ControllerBuilder,
        prediction: Sequence[Signal],
        readings: Sequence[Value],
        gain: Sequence[Sequence[Value]],
    ) -> list[Value]:
        """Return the estimate of z after the measurement update. `gain` has a row for each estimate."""
        c = remove_negligible_terms(self.c, self.innovation_limits, self.estimate_limits)
        innovations = []
        for index, input in enumerate(builder.contract.inputs):
            deviation = readings[index] - float(self._model.equilibrium_readings[index])
            predicted = trace_dot_product(c[index].tolist(), prediction)
            if input.is_angle:  # wrapped first, so that a multi-turn reading does not saturate in integers
                innovation = functions.wrap(functions.wrap(deviation) - predicted)
                builder.guarded_values.append(innovation)
            else:
                limit = float(self.innovation_limits[index])
                innovation = clip(deviation - predicted, -limit, limit)
            innovations.append(set_name_hint(innovation, f"{input.name}_innovation"))
        estimate = []
        for name, value, row, limit in zip(self.state_names, prediction, gain, self.estimate_limits, strict=True):
            updated = clip(value + trace_dot_product(row, innovations), -float(limit), float(limit))
            estimate.append(set_name_hint(updated, f"{name.replace('.', '_')}_estimate"))
        return estimate

    def trace_prediction(
        self, builder: ControllerBuilder, states: Sequence[Signal], estimate: Sequence[Value], applied: Sequence[Value]
    ) -> None:
        """Set `states` to the prediction from `estimate` and the `applied` u."""
        operand_limits = np.concatenate([self.estimate_limits, self._actuator_scales])
        rows = remove_negligible_terms(np.hstack([self.a, self.b]), self.estimate_limits, operand_limits).tolist()
        for name, state, row, limit in zip(self.state_names, states, rows, self.estimate_limits.tolist(), strict=True):
            value = trace_dot_product(row, [*estimate, *applied])
            if name in self._model.periodic_names:  # otherwise it would saturate after a number of turns
                value = functions.wrap(value)
            if not any(value is other for other in estimate):  # an unchanged estimate is within its limit already
                value = clip(value, -limit, limit)
            builder.set_next_state(state, value, bounded=True)
