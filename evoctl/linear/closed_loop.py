"""The equilibrium of a plant under each of many controllers, and the linear models of both there."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from evoctl.arrays import Floats, Indices, Mask
from evoctl.errors import InputError
from evoctl.graph import Program, functions
from evoctl.linear.differentiation import DifferentiableProgram
from evoctl.linear.linearization import (
    EquilibriumSolver,
    create_nominal_variables,
    find_free_integrators,
    get_actuator_scales,
    get_sensor_scales,
    stack_values,
    unstack_values,
)
from evoctl.plants.effects import Variables
from evoctl.plants.model import PlantModel
from evoctl.plants.simulation import Simulation

_MAX_EPISODE_GROWTH = 1e-3  # a mode that grows by a smaller fraction in an episode is marginal, not unstable
_MIN_POLE_TOLERANCE = 1e-8
_DEAD_ZONE_CLEARANCE = 1.25  # the least command, in widths of the dead zone; the LQR's inverse is a ramp up to 1.125
_FIRST_TIME_STEP = 0.4  # of a transient, in steps; a long implicit step makes an unstable equilibrium attract
# The sizes of Newton steps are in halves of the range of each sensor, actuator and controller state.
_MIN_REVERSED_STEP = 1e-3
_MAX_STEP = 0.5
_SINGULAR_STEP = 30.0
_MIN_HEADROOM = 1e-3  # of a command from its limits, in half ranges
_MAX_OFFSET = 0.9  # of a reading from the operating point; it excludes a pendulum that hangs instead of balancing


class StateSpace(NamedTuple):
    """x' = a x + b u and y = c x + d u. The first axis of each matrix is the batch axis."""

    a: Floats
    b: Floats
    c: Floats
    d: Floats


class SolverSettings(NamedTuple):
    """The effort of the search for equilibria.

    A network can have several. Implicit Euler steps that grow by the factor `time_step_growth` lead to the one at
    which the loop settles (pseudo-transient continuation). If that is None, Newton's method runs alone.
    """

    max_iterations: int  # of Newton's method
    tolerance: float  # of its last step, in half ranges
    time_step_growth: float | None
    transient_episodes: float  # the length of the last time step


class LinearizedLoops(NamedTuple):
    """The plants, without delays and lags, and the controllers. Both are zero where `has_equilibrium` is false."""

    plant: StateSpace
    controller: StateSpace
    has_equilibrium: Mask

    def replace_rows(self, other: LinearizedLoops, is_replaced: Mask) -> LinearizedLoops:
        """Return these loops, with those of `other` where `is_replaced` is true."""
        select = functools.partial(np.where, is_replaced[:, None, None])
        return LinearizedLoops(
            StateSpace._make(map(select, other.plant, self.plant, strict=True)),
            StateSpace._make(map(select, other.controller, self.controller, strict=True)),
            np.where(is_replaced, other.has_equilibrium, self.has_equilibrium),
        )


@dataclass(frozen=True)
class PlantSamples:
    """A plant at several values of its parameters, linearized at the operating point. Each array has a row for each."""

    variables: Variables
    outputs: Floats  # the drift of the states in one step, then the readings
    jacobians: Floats  # of `outputs`, with respect to the states and then the actuators
    controller_arguments: Floats  # the controller's states and readings at the start of a transient

    def select_rows(self, rows: Indices) -> PlantSamples:
        variables = _select_rows(self.variables, rows)
        return PlantSamples(variables, self.outputs[rows], self.jacobians[rows], self.controller_arguments[rows])


class _PlantLinearization(NamedTuple):
    """For each loop, the plant's states and inputs, with the `outputs` and `jacobians` of `PlantSamples` there."""

    points: Floats
    outputs: Floats
    jacobians: Floats


def check_linearizable(model: PlantModel) -> None:
    """Raise InputError if the actuators of `model` are switched, or it has no operating point."""
    if model.contract.has_discrete_output:
        raise InputError(f"{model.name} has switched actuators, so its loop has no linear model.")
    _find_operating_point(model)


class LoopLinearizer:
    """Linearizes the loop of the plant `model` and the controller `program`, for any weights and parameters."""

    def __init__(self, model: PlantModel, program: Program) -> None:
        """Raise InputError if the actuators are switched or the plant has no operating point."""
        check_linearizable(model)
        self.pole_tolerance = max(_MAX_EPISODE_GROWTH / model.horizon, _MIN_POLE_TOLERANCE)
        solver, operating_point = _find_operating_point(model)
        self.simulation = simulation = solver.simulation
        variables = create_nominal_variables(simulation)
        self._names = list(operating_point)
        self._state_names = solver.state_names
        self._plant_point = np.array(list(operating_point.values()))
        self._difference_steps = solver.difference_steps
        inputs = model.contract.inputs
        self._is_angle = [model.states[name].wrap for name in solver.state_names] + [input.is_angle for input in inputs]
        self._readings = np.array(list(simulation.measure(variables | operating_point).values()), float)
        self._sensor_scales = get_sensor_scales(simulation)
        self._actuator_scales = get_actuator_scales(simulation)
        self._command_limits = np.transpose([actuator.bounds for actuator in model.actuators.values()])
        self._dead_zones = np.array([actuator.dead_zone for actuator in model.actuators.values()])
        self._command_offsets = self._compute_command_offsets(self._plant_point[len(solver.state_names) :])
        # Each row gives a measured reading, or its error if it tracks a set-point.
        self._error_matrix = np.eye(len(inputs))
        for index, input in enumerate(inputs):
            if input.tracks is not None:
                self._error_matrix[[index, input.tracks], input.tracks] = (-1.0, 0.0)

        self._controller = DifferentiableProgram(program, self._sensor_scales)
        self.has_hidden_units = self._controller.activation_count > len(model.actuators)
        with np.errstate(all="ignore"):
            controller_state = self._controller.estimate_fixed_point(self._readings[None])[0]
        self._start = np.concatenate([self._plant_point, controller_state, self._readings])
        state_ranges = self._controller.state_ranges
        self._scales = np.concatenate(
            [
                np.full(len(self._state_names), np.inf),
                self._actuator_scales,
                np.ptp(state_ranges, axis=0) / 2,
                self._sensor_scales,
            ]
        )
        self._bounds = np.full((2, len(self._start)), [[-np.inf], [np.inf]])
        self._controller_states = slice(len(self._plant_point), -len(inputs))
        self._bounds[:, self._controller_states] = state_ranges

    def sample_plant(self, parameters: dict[str, Floats]) -> PlantSamples:
        """Return the plant at the values of `parameters`, which has an array for each parameter with a range."""
        simulation = self.simulation
        model = simulation.model
        fractions = [
            (parameters[name] - low) / (high - low) if name in parameters else 0.5
            for name, (low, high) in simulation.sampling_ranges.items()
        ]
        initial = create_nominal_variables(simulation, fractions)
        names = ["time", *model.params, *model.states, *model.setpoints, *model.disturbances]
        variables = {name: initial[name] for name in names if name not in self._names}
        sample_count = max(map(len, parameters.values()), default=1)
        with np.errstate(all="ignore"):
            outputs, jacobians = self._linearize_plant(variables, np.tile(self._plant_point, (sample_count, 1)))
            readings = outputs[:, len(self._state_names) :]
            arguments = np.hstack([self._controller.estimate_fixed_point(readings), readings])
        return PlantSamples(variables, outputs, jacobians, arguments)

    def is_unstable(self, samples: PlantSamples) -> bool:
        """Return whether any of `samples` has a pole outside the unit circle. An integrator is not unstable."""
        count = len(self._state_names)
        poles = 1 + np.linalg.eigvals(np.nan_to_num(samples.jacobians[:, :count, :count]))
        return bool((abs(poles) > 1 + self.pole_tolerance).any())

    def linearize_loops(self, weights: Floats, samples: PlantSamples, settings: SolverSettings) -> LinearizedLoops:
        """Return the loop for each row of `weights` and each of `samples`, with the samples varying fastest.

        Newton's method starts at the plant's operating point. Its unknowns are the plant's states and inputs, and the
        controller's states and readings. Each side has its own inputs, so neither starts in saturation.
        """
        sample_indices = np.tile(np.arange(len(samples.outputs)), len(weights))
        weights = np.repeat(weights, len(samples.outputs), axis=0)
        variables = _select_rows(samples.variables, sample_indices)
        plant_size = len(self._plant_point)
        points = np.tile(self._start, (len(weights), 1))
        plant = _PlantLinearization(
            points[:, :plant_size].copy(), samples.outputs[sample_indices], samples.jacobians[sample_indices]
        )
        controller_jacobians = np.zeros((len(weights), *self._controller.jacobian_shape))
        has_equilibrium = np.zeros(len(weights), bool)
        leaks = [self.pole_tolerance] * settings.max_iterations
        if time_step_growth := settings.time_step_growth:
            last_time_step = settings.transient_episodes * self.simulation.model.horizon
            step_count = math.ceil(math.log(last_time_step / _FIRST_TIME_STEP, time_step_growth))
            leaks[:0] = [time_step_growth**-index / _FIRST_TIME_STEP for index in range(step_count)]
            points[:, plant_size:] = samples.controller_arguments[sample_indices]

        n = len(self._state_names)
        k = self._controller.state_count
        rows = np.arange(len(weights))
        use_secant = np.zeros(len(weights), bool)
        previous_steps = np.zeros_like(points)
        for leak in leaks:
            is_transient = leak != self.pole_tolerance
            if not is_transient:  # for the transient, the model at the operating point suffices
                self._update_plant(plant, points[:, :plant_size], variables)
            deviations = points[rows, :plant_size] - plant.points[rows]
            outputs = plant.outputs[rows] + np.matvec(plant.jacobians[rows], deviations)
            results, controller_jacobians[rows] = self._controller.evaluate(
                weights[rows], points[rows, plant_size:], use_secant if use_secant.any() else None
            )
            residuals = self._compute_residuals(points[rows], outputs, results)
            steps = self._compute_steps(residuals, plant.jacobians[rows], controller_jacobians[rows], leak)
            relative_steps = steps / self._scales
            is_at_rest = abs(relative_steps).max(axis=1) < settings.tolerance * self.pole_tolerance / leak
            relative_steps[:, self._controller_states] *= _find_effective_states(controller_jacobians[rows], k)
            sizes = abs(relative_steps).max(axis=1)
            is_converged = ~use_secant & (is_at_rest | (not is_transient))
            if is_converged.any():
                is_converged &= self._is_converged(residuals, relative_steps, settings.tolerance)
            has_equilibrium[rows[is_converged]] = True
            # A saturated limit makes the Jacobian singular. The next iteration then has the limit's secant slope.
            is_singular = sizes > _SINGULAR_STEP
            factors = (~is_singular * self._compute_damping(relative_steps, previous_steps[rows]))[:, None]
            previous_steps[rows] = factors * relative_steps
            points[rows] = (points[rows] + factors * steps).clip(*self._bounds)
            is_pending = ~is_converged & np.isfinite(sizes) & ~(is_singular & use_secant)
            rows = rows[is_pending]
            use_secant = is_singular[is_pending]
            if not len(rows):
                break

        has_equilibrium &= self._is_valid(points, variables)
        controller_jacobians[:, :k] *= _find_effective_states(controller_jacobians, k)[..., None]
        plant.jacobians[:, :n, :n] += np.eye(n)
        return LinearizedLoops(
            _split_jacobians(plant.jacobians, n, has_equilibrium),
            _split_jacobians(controller_jacobians, k, has_equilibrium),
            has_equilibrium,
        )

    def _update_plant(self, plant: _PlantLinearization, points: Floats, variables: Variables) -> None:
        """Linearize `plant` again in the rows where `points` are beyond the finite differences that it is from."""
        moved = np.flatnonzero((abs(points - plant.points) > self._difference_steps).any(axis=1))
        if len(moved):
            plant.points[moved] = points[moved]
            linearization = self._linearize_plant(_select_rows(variables, moved), points[moved])
            plant.outputs[moved], plant.jacobians[moved] = linearization

    def _is_converged(self, residuals: Floats, relative_steps: Floats, tolerance: float) -> Mask:
        """Return whether each row's step is within `tolerance`, apart from controller states that barely drift."""
        is_small = abs(relative_steps) < tolerance
        states = self._controller_states
        drifts = abs(residuals[:, states]) * (self.simulation.model.horizon / self._scales[states])
        is_small[:, states] |= drifts < _MAX_EPISODE_GROWTH
        # With a high gain, even a small step can cross a corner, such as the edge of a dead zone.
        commands = slice(len(self._state_names), len(self._plant_point))
        limits = np.minimum(
            tolerance * self._actuator_scales, np.where(self._dead_zones, self._dead_zones / 20, np.inf)
        )
        is_small[:, commands] &= abs(residuals[:, commands]) < limits
        return np.asarray(is_small.all(axis=1))

    def _compute_damping(self, steps: Floats, previous_steps: Floats) -> Floats:
        """Return the factor of each Newton step. Both arguments are relative to the scales."""
        # A step that reverses a controller state's previous one has overshot on a saturating activation.
        current = steps[:, self._controller_states]
        previous = previous_steps[:, self._controller_states]
        reversals = np.where(abs(previous) > _MIN_REVERSED_STEP, -current / previous, 0.0).max(axis=1, initial=0.0)
        factors: Floats = 1 / np.maximum(np.maximum(2 * reversals, abs(steps).max(axis=1) / _MAX_STEP), 1.0)
        return factors

    def _compute_command_offsets(self, actions: Floats) -> Floats:
        """Return each command minus the value that reaches the plant, near the equilibrium `actions`.

        Inside a dead zone the loop is open, so the offset includes a constant load that keeps the command outside it.
        """
        widths = self._dead_zones
        is_negative = np.where(abs(actions) > 0.01 * widths, actions < 0, self._command_limits.sum(axis=0) < 0)
        signs = np.where(is_negative, -1.0, 1.0)
        offsets: Floats = signs * np.maximum(widths, _DEAD_ZONE_CLEARANCE * widths - signs * actions) * (widths > 0)
        return offsets

    def _linearize_plant(self, variables: Variables, points: Floats) -> tuple[Floats, Floats]:
        """Return the drift and the readings at each of `points`, and their Jacobian by central differences."""
        size = len(self._names)
        n = len(self._state_names)
        offsets = np.diag(self._difference_steps)
        shifted = points + np.vstack([offsets, -offsets, np.zeros(size)])[:, None]
        values = variables | unstack_values(self._names, shifted)
        next_states = self.simulation.advance_states(values)
        results = [*(next_states[name] for name in self._state_names), *self.simulation.measure(values).values()]
        outputs = stack_values(results, shifted)
        outputs[..., :n] -= shifted[..., :n]
        differences = outputs[:size] - outputs[size:-1]
        differences[..., self._is_angle] = functions.wrap(differences[..., self._is_angle])
        centers = outputs[-1]
        centers[:, :n] = np.where(self._is_angle[:n], functions.wrap(centers[:, :n]), centers[:, :n])
        return centers, differences.transpose(1, 2, 0) / (2 * self._difference_steps)

    def _compute_residuals(self, points: Floats, plant_outputs: Floats, controller_results: Floats) -> Floats:
        """Return the change of each state in one step, and each output of one side minus the input of the other."""
        n = len(self._state_names)
        k = self._controller.state_count
        actions = controller_results[:, k:] - self._command_offsets
        residuals = np.hstack([plant_outputs[:, :n], actions, controller_results[:, :k], plant_outputs[:, n:]])
        residuals[:, n:] -= points[:, n:]
        if any(self._is_angle[n:]):
            angles = np.flatnonzero(self._is_angle[n:]) - len(self._readings)
            residuals[:, angles] = functions.wrap(residuals[:, angles])
        return residuals

    def _compute_steps(
        self, residuals: Floats, plant_jacobians: Floats, controller_jacobians: Floats, leak: float
    ) -> Floats:
        """Return the Newton step for each row of `residuals`.

        `leak` is the reciprocal of a time step. It is never 0, so that a mode at 1 outside the loop keeps its value.
        """
        n = len(self._state_names)
        k = self._controller.state_count
        size = residuals.shape[1]
        plant_size = len(self._plant_point)
        first_reading = plant_size + k
        matrices = np.zeros((len(residuals), size, size))
        matrices[:, :n, :plant_size] = plant_jacobians[:, :n]
        matrices[:, n:plant_size, plant_size:] = controller_jacobians[:, k:]
        matrices[:, plant_size:first_reading, plant_size:] = controller_jacobians[:, :k]
        matrices[:, first_reading:, :plant_size] = plant_jacobians[:, n:]
        diagonal = np.ones(size)
        diagonal[:n] = leak
        diagonal[plant_size:first_reading] += leak
        is_finite = np.isfinite(matrices).all(axis=(1, 2))
        matrices[~is_finite] = 0.0
        residuals[~is_finite] = np.nan
        steps: Floats = np.linalg.solve(np.diag(diagonal) - matrices, residuals[..., None])[..., 0]
        return steps

    def _is_valid(self, points: Floats, variables: Variables) -> Mask:
        """Return whether each of `points` is near the operating point, has not failed, and saturates no actuator."""
        plant_points = points[:, : len(self._names)]
        commands = plant_points[:, len(self._state_names) :] + self._command_offsets
        low, high = self._command_limits
        is_unsaturated = np.minimum(commands - low, high - commands) > _MIN_HEADROOM * self._actuator_scales
        offsets = (points[:, -len(self._readings) :] - self._readings) @ self._error_matrix.T
        is_near = abs(offsets) < _MAX_OFFSET * self._sensor_scales
        has_failed = self.simulation.bind_values(variables | unstack_values(self._names, plant_points)).failed()
        is_valid: Mask = is_unsaturated.all(axis=1) & is_near.all(axis=1) & np.logical_not(has_failed)
        return is_valid


@functools.lru_cache(maxsize=4)  # it is most of the set-up time, and a search has several Programs
def _find_operating_point(model: PlantModel) -> tuple[EquilibriumSolver, dict[str, float]]:
    simulation = Simulation(model)
    variables = create_nominal_variables(simulation)
    solver = EquilibriumSolver(simulation, variables, find_free_integrators(simulation, variables))
    return solver, solver.find_operating_point({})


def _find_effective_states(controller_jacobians: Floats, state_count: int) -> Mask:
    """Return which controller states affect an action. Those of a network that has handed over to an LQR do not."""
    is_coupled = controller_jacobians[..., :state_count] != 0
    is_effective: Mask = is_coupled[:, state_count:].any(axis=1)
    while (is_added := np.vecmat(is_effective, is_coupled[:, :state_count]) & ~is_effective).any():
        is_effective |= is_added
    return is_effective


def _select_rows(variables: Variables, indices: Indices) -> Variables:
    return {name: value[indices] if np.ndim(value) else value for name, value in variables.items()}


def _split_jacobians(jacobians: Floats, state_count: int, is_valid: Mask) -> StateSpace:
    jacobians = np.where(is_valid[:, None, None], jacobians, 0.0)
    n = state_count
    return StateSpace(jacobians[:, :n, :n], jacobians[:, :n, n:], jacobians[:, n:, :n], jacobians[:, n:, n:])
