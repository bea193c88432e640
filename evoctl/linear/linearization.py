"""A plant's operating point, and its discrete-time linear model there, with delays and lags as states."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from evoctl.arrays import Floats
from evoctl.contract import get_nominal_range
from evoctl.errors import InputError
from evoctl.graph import Value, functions
from evoctl.plants.effects import Variables
from evoctl.plants.simulation import MAX_STEP_COST, NOISE_KEY, ON_TARGET, Simulation

MAX_STATE_COUNT = 48

# Finite-difference steps, as fractions of a variable's scale. An actuator's is wide enough to cross a notch at zero.
_STATE_STEP = 1e-3
_ACTUATOR_STEP = 0.01
_COST_STEP = 0.05  # the distance at which the quadratic form equals the cost

_INITIAL_POINT_COUNT = 64
_NEWTON_ITERATIONS = 20
_ACTUATOR_WEIGHT = 1e-4  # in a Newton step, relative to a state's
_SAMPLE_COUNT = 128
_SEARCH_ITERATIONS = 60
_RELATIVE_RADII = np.geomspace(0.1, 10, _SAMPLE_COUNT)[:, None]  # in multiples of the last successful step
_RADIUS_TOLERANCE = 1e-7
_DRIFT_TOLERANCE = 1e-4  # the largest change of a state in one step at an equilibrium
_REGULARIZATION = 1e-9  # of equilibria with equal cost, selects the nearest to the declared values

_OBSERVATION_STEPS = 20  # the horizon over which a state's effect on the sensors defines its scale


@dataclass(frozen=True, eq=False)
class LinearModel:
    """x' = a x + b u + e r and y = c x + f r, in deviations from the operating point. r holds the set-points."""

    state_names: list[str]  # of x: the plant's states, then the delay and lag states of its sensors and actuators
    a: Floats
    b: Floats
    c: Floats
    e: Floats
    f: Floats
    operating_point: dict[str, float]  # the plant's states and actuators
    equilibrium_readings: Floats  # the sensors at the operating point
    initial_state: Floats  # x with each sampled value at the midpoint of its range
    state_feedforward: Floats  # shape (states, set-points): the derivative of the operating point's x with respect to r
    action_feedforward: Floats  # shape (actuators, set-points): the same for u
    state_scales: Floats  # for each plant state, the deviation that soon moves a sensor by half its range
    state_cost: Floats  # Q, over the plant's states
    action_cost: Floats  # R
    periodic_names: frozenset[str]  # the states and set-points in which the plant has the period 2 pi

    @property
    def plant_state_count(self) -> int:
        return len(self.state_scales)


class EquilibriumSolver:
    """Finds equilibria. A point holds the dynamic states, then the actuators; `variables` has all other values."""

    def __init__(self, simulation: Simulation, variables: Variables, free_states: Collection[str] = ()) -> None:
        """`free_states` may drift at an equilibrium, and are not part of a point."""
        model = simulation.model
        self.simulation = simulation
        self._variables = variables
        next_states = simulation.advance_states(variables | dict.fromkeys(model.actuators, 0.0))
        self.state_names = [name for name in next_states if name not in free_states]
        self._names = [*self.state_names, *model.actuators]
        states = [model.states[name] for name in self.state_names]
        self._is_angle = [state.wrap for state in states]
        state_ranges = [state.sampling_range or (state.value, state.value) for state in states]
        limits = [actuator.bounds for actuator in model.actuators.values()]
        self._nominal = np.mean([*state_ranges, *limits], axis=1)
        self._low, self._high = np.transpose([(-np.inf, np.inf)] * len(states) + limits)
        self._is_actuator = np.isfinite(self._low)
        self._scales = np.where(self._is_actuator, (self._high - self._low) / 2, np.maximum(abs(self._nominal), 1.0))
        self.difference_steps = np.where(self._is_actuator, _ACTUATOR_STEP, _STATE_STEP) * self._scales
        for index, state_range in enumerate(state_ranges):  # a gap of millimeters, in meters, needs a smaller step
            if magnitude := max(map(abs, state_range)):
                self.difference_steps[index] *= np.clip(magnitude, 1e-3, 1.0)

    def find_operating_point(
        self, overrides: Mapping[str, float], initial_guess: Mapping[str, float] | None = None
    ) -> dict[str, float]:
        """Return the equilibrium of least cost, with `overrides` applied to the variables.

        The method is random search, because a cost such as |e| has no gradient at its minimum.
        """
        variables = self._variables | dict(overrides)
        generator = np.random.default_rng(0)
        with np.errstate(all="ignore"):
            if initial_guess is None:
                directions = generator.normal(size=(_INITIAL_POINT_COUNT, len(self._names)))
                points = self._nominal + self._scales * (np.linspace(0, 2, _INITIAL_POINT_COUNT)[:, None] * directions)
                for _ in range(_NEWTON_ITERATIONS):
                    points = self._run_newton(points, points, variables, 1)
            else:
                guess = np.array([[initial_guess[name] for name in self._names]])
                # The guess stays a candidate, because Newton's method diverges where the Jacobian is nearly singular.
                points = np.vstack([self._run_newton(guess, guess, variables, _NEWTON_ITERATIONS), guess])
            best = points[self._compute_costs(points, variables).argmin()]
            # The second search proceeds where the states barely affect the drift, as at a gravity torque's maximum.
            for actuator_weight in (_ACTUATOR_WEIGHT, 1.0):
                best = self._minimize_cost(best, variables, generator, actuator_weight)
            for index in np.flatnonzero(~self._is_actuator):  # the search may have moved an angle by whole turns
                points = np.array([best, best])
                points[1, index] -= math.tau * np.rint((best - self._nominal)[index] / math.tau)
                best = points[self._compute_costs(points, variables).argmin()]
            is_feasible = np.isfinite(self._compute_costs(best[None], variables)[0])
        if not is_feasible:
            raise InputError(
                "The plant has no equilibrium within its actuators' limits at which to linearize. "
                "Check the limits and failed(), or train another controller, such as pid or mlp."
            )
        return dict(zip(self._names, best.tolist(), strict=True))

    def _minimize_cost(
        self, best: Floats, variables: Variables, generator: np.random.Generator, actuator_weight: float
    ) -> Floats:
        """Return the equilibrium of least cost that a random search with an adaptive radius finds from `best`."""
        radius = 1.0
        for _ in range(_SEARCH_ITERATIONS):
            offsets = radius * _RELATIVE_RADII * self._scales * generator.normal(size=(_SAMPLE_COUNT, len(best)))
            points = np.vstack([best, self._run_newton(best + offsets, best, variables, 3, actuator_weight)])
            best_index = int(self._compute_costs(points, variables).argmin())
            best = points[best_index]
            radius *= _RELATIVE_RADII[best_index - 1, 0] if best_index else 0.3
            if radius < _RADIUS_TOLERANCE:
                break
        return best

    def _compute_drift(self, points: Floats, variables: Variables) -> Floats:
        """Return the change of the states in one step, averaged over a dither on the actuators."""
        dither = self._is_actuator * self.difference_steps
        dithered = np.stack([points + dither, points - dither])
        next_states = self.simulation.advance_states(variables | unstack_values(self._names, dithered))
        drift = stack_values([next_states[name] for name in self.state_names], dithered)
        drift = drift - dithered[..., : len(self.state_names)]
        mean: Floats = np.where(self._is_angle, functions.wrap(drift), drift).mean(axis=0)
        return mean

    def _run_newton(
        self,
        points: Floats,
        jacobian_points: Floats,
        variables: Variables,
        iterations: int,
        actuator_weight: float = _ACTUATOR_WEIGHT,
    ) -> Floats:
        """Return `points` after Newton iterations towards zero drift, with the Jacobian at `jacobian_points`.

        With a small `actuator_weight`, the actuators change only where the states cannot cancel the drift.
        """
        jacobian = compute_jacobian(
            lambda x: self._compute_drift(x, variables), jacobian_points, self.difference_steps, self._is_angle
        )
        jacobian = np.where(np.isfinite(jacobian), jacobian, 0.0)
        weights = np.where(self._is_actuator, actuator_weight, 1.0) * self._scales
        inverse = weights[:, None] * np.linalg.pinv(jacobian * weights, rcond=1e-12)
        for _ in range(iterations):
            points = points - (inverse @ self._compute_drift(points, variables)[..., None])[..., 0]
        return points

    def _compute_costs(self, points: Floats, variables: Variables) -> Floats:
        """Return the cost of each point, which is infinite unless the point is a feasible equilibrium."""
        plant = self.simulation.bind_values(variables | unstack_values(self._names, points))
        is_feasible = ((self._low <= points) & (points <= self._high)).all(axis=1) & np.logical_not(plant.failed())
        is_equilibrium = (abs(self._compute_drift(points, variables)) < _DRIFT_TOLERANCE).all(axis=1)
        costs = plant.cost() + _REGULARIZATION * np.square((points - self._nominal) / self._scales).sum(axis=1)
        return np.asarray(np.where(is_feasible & is_equilibrium & np.isfinite(costs), costs, np.inf))


def linearize(simulation: Simulation) -> LinearModel:
    """Return the linear model at the operating point, with each parameter and set-point at its range's midpoint.

    Raise InputError if the plant has none.
    """
    if simulation.model.contract.has_discrete_output:
        raise InputError(
            "An actuator is switched, and an LQR needs continuous ones. "
            "Declare each with a range, or train another controller, such as linear."
        )
    simulation = _remove_nonlinear_effects(simulation)
    model = simulation.model
    initial = create_nominal_variables(simulation)
    solver = EquilibriumSolver(simulation, initial)
    plant_states = solver.state_names
    actuators = list(model.actuators)
    # A delay or lag state is named "signal.suffix", and at an equilibrium it equals that signal.
    signals = {name: name.partition(".")[0] for name in initial if name not in (NOISE_KEY, ON_TARGET, MAX_STEP_COST)}
    signals = {name: signal for name, signal in signals.items() if signal in model.sensors or signal in actuators}
    state_names = [*plant_states, *signals]
    buffered_count = sum(steps - 1 for steps in simulation.buffered_delays.values())
    _check_state_count(len(state_names) + buffered_count, len(plant_states), model.dt)
    n = len(state_names)
    m = len(actuators)
    columns = [*state_names, *actuators, *model.setpoints]

    def expand_equilibrium(overrides: dict[str, float]) -> Floats:
        values = initial | overrides
        values |= simulation.measure(values)
        return np.array([values[signals.get(name, name)] for name in columns], float)

    def step(points: Floats) -> Floats:
        variables = initial | unstack_values(columns, points)
        actions = [variables.pop(name) for name in actuators]
        next_variables, _ = simulation.advance(variables, actions, 0)
        next_states = [next_variables[name] for name in state_names]
        return stack_values([*next_states, *simulation.observe_unwrapped(variables, 0)], points)

    operating_point = solver.find_operating_point({})
    center = expand_equilibrium(operating_point)
    feedforward = np.zeros((n + m, len(model.setpoints)))
    for index, (name, setpoint) in enumerate(model.setpoints.items()):
        if shift := (setpoint.range[1] - setpoint.range[0]) / 4:
            overrides = {name: initial[name] + shift}
            shifted = expand_equilibrium(overrides | solver.find_operating_point(overrides, operating_point))
            feedforward[:, index] = (shifted - center)[: n + m] / shift

    solver_steps = dict(zip([*plant_states, *actuators], solver.difference_steps, strict=True))
    steps = np.array([solver_steps.get(name, _STATE_STEP) for name in columns])
    is_angle = [name in plant_states and model.states[name].wrap for name in state_names]
    with np.errstate(all="ignore"):
        jacobian = compute_jacobian(step, center, steps, is_angle + [input.is_angle for input in model.contract.inputs])
    if not np.isfinite(jacobian).all():
        raise InputError(
            f"The plant's equations are not differentiable at its operating point, {operating_point}. "
            "Make them finite on both sides of that point, or train another controller, such as pid or mlp."
        )
    (a, b, e), (c, _, f) = (np.split(rows, [n, n + m], axis=1) for rows in np.split(jacobian, [n]))
    sensor_delay_steps = math.ceil(round(max(sensor.delay for sensor in model.sensors.values()) / model.dt, 6))
    state_scales = _compute_state_scales(a, c / get_sensor_scales(simulation)[:, None], sensor_delay_steps)
    state_scales = state_scales[: len(plant_states)]
    equilibrium = initial | operating_point
    return LinearModel(
        state_names,
        *(a, b, c, e, f),
        operating_point=operating_point,
        equilibrium_readings=step(center)[n:],
        initial_state=np.array([initial[name] for name in state_names], float) - center[:n],
        state_feedforward=feedforward[:n],
        action_feedforward=feedforward[n:],
        state_scales=state_scales,
        state_cost=_fit_quadratic_cost(simulation, equilibrium, plant_states, state_scales),
        action_cost=_fit_quadratic_cost(simulation, equilibrium, actuators, get_actuator_scales(simulation)),
        periodic_names=_find_periodic_names(simulation, equilibrium, plant_states),
    )


def get_sensor_scales(simulation: Simulation) -> Floats:
    """Return half the range of each sensor."""
    inputs = simulation.model.contract.inputs
    return np.array([min(input.high - input.low, input.counter_modulus or math.inf) / 2 for input in inputs])


def get_actuator_scales(simulation: Simulation) -> Floats:
    """Return half the range of each actuator."""
    return np.array([get_nominal_range(output)[1] for output in simulation.model.contract.outputs])


def compute_equilibrium_readings(simulation: Simulation) -> list[float]:
    """Return the true value of each sensor at the operating point."""
    variables = create_nominal_variables(simulation)
    operating_point = EquilibriumSolver(simulation, variables).find_operating_point({})
    return list(map(float, simulation.measure(variables | operating_point).values()))


def find_free_integrators(simulation: Simulation, variables: Variables) -> list[str]:
    """Return the states that integrate others and affect no reading and no cost, as a speed loop's shaft angle does."""
    values = variables | dict.fromkeys(simulation.model.actuators, 0.0)
    with np.errstate(all="ignore"):
        next_states = simulation.advance_states(values)
        names = list(next_states)
        is_probed = np.eye(len(names), dtype=bool)
        center = np.array([values[name] for name in names], float)
        shifted = simulation.advance_states(values | unstack_values(names, center + _STATE_STEP * is_probed))
        changes = stack_values([shifted[name] - next_states[name] for name in names], is_probed * 1.0)
        is_free = np.isclose(changes.diagonal(), _STATE_STEP, rtol=1e-9, atol=0)
        # A NaN in a state spreads to all that depends on it.
        values |= unstack_values(names, np.where(is_probed, np.nan, center))
        for _ in names:
            if not is_free.any():
                break
            results = [*simulation.measure(values).values(), simulation.bind_values(values).cost()]
            is_free &= np.isfinite(stack_values(results, changes)).all(axis=1)
            values |= simulation.advance_states(values)
    return list(itertools.compress(names, is_free))


def find_farthest_initial_state(simulation: Simulation) -> tuple[str, float] | None:
    """Return the name of the state that starts farthest from the operating point, and its distance.

    Return None if each state starts within its scale, or if the plant has no linear model.
    """
    try:
        model = linearize(simulation)
    except InputError:
        return None
    distances = abs(model.initial_state[: model.plant_state_count])
    index = int((distances / model.state_scales).argmax())
    return (model.state_names[index], float(distances[index])) if distances[index] > model.state_scales[index] else None


def compute_jacobian(
    function: Callable[[Floats], Floats], points: Floats, steps: Floats, is_angle: list[bool]
) -> Floats:
    """Return the Jacobian of `function` by central differences, with the shape (..., results, arguments).

    `points` has the shape (..., arguments). The difference of each result for which `is_angle` is true is wrapped.
    """
    centers = points[..., None, :]
    offsets = np.diag(steps)
    differences = function(centers + offsets) - function(centers - offsets)
    return np.swapaxes(np.where(is_angle, functions.wrap(differences), differences), -1, -2) / (2 * steps)


def stack_values(values: list[Value], points: Floats) -> Floats:
    """Return `values`, each broadcast to the batch shape of `points`, stacked along a last axis."""
    return np.stack([np.broadcast_to(value, points.shape[:-1]) for value in values], axis=-1, dtype=float)


def unstack_values(names: list[str], points: Floats) -> Variables:
    return dict(zip(names, np.moveaxis(points, -1, 0), strict=True))


def create_nominal_variables(simulation: Simulation, fractions: Sequence[Value] = ()) -> Variables:
    """Return an episode's initial variables, with each sampled value at its range's midpoint and no disturbance.

    `fractions`, as for `Simulation.start`, replace the midpoints of the states and the parameters.
    """
    initial = simulation.start(fractions, np.uint32(0)) if fractions else simulation.start_at_midpoint()
    setpoints = {name: sum(setpoint.range) / 2 for name, setpoint in simulation.model.setpoints.items()}
    return initial | setpoints | dict.fromkeys(simulation.model.disturbances, 0.0)


def _remove_nonlinear_effects(simulation: Simulation) -> Simulation:
    """Return `simulation` with only delays and lags. Each signal is named, because a user's entry overrides `all`."""
    sensors = {name: {"step": 0.0, "noise": 0.0, "bias": 0.0} for name in simulation.model.sensors}
    actuators = {name: {"step": 0.0, "dead_zone": 0.0, "rate_limit": 0.0} for name in simulation.model.actuators}
    model = simulation.model.with_overrides({"sensors": sensors, "actuators": actuators})
    return Simulation(model, max_tap_count=MAX_STATE_COUNT)  # each step of a delay that an LQR accepts is a variable


def _check_state_count(state_count: int, plant_state_count: int, dt: float) -> None:
    if state_count <= MAX_STATE_COUNT:
        return
    remedy = "Train another controller, such as pid or rnn."
    if plant_state_count < MAX_STATE_COUNT // 2:
        remedy = f"Each step of delay is a state, so use a longer dt than {dt:g} s, or train pid or rnn."
    raise InputError(
        f"With its delays the plant has {state_count} states, and the limit for an LQR is {MAX_STATE_COUNT}. {remedy}"
    )


def _compute_state_scales(a: Floats, normalized_c: Floats, sensor_delay_steps: int) -> Floats:
    """Return for each state the deviation whose free response peaks at 1 in `normalized_c` x; 1 if it has no effect."""
    exponents = range(sensor_delay_steps + _OBSERVATION_STEPS)
    peaks = np.max([abs(normalized_c @ np.linalg.matrix_power(a, exponent)) for exponent in exponents], axis=(0, 1))
    return 1 / np.where(peaks > 1e-9, peaks, 1.0)


def _fit_quadratic_cost(simulation: Simulation, variables: Variables, names: list[str], scales: Floats) -> Floats:
    """Return half the cost's Hessian in `names`, by second differences, with negative eigenvalues set to zero."""
    steps = _COST_STEP * scales
    offsets = np.diag(steps)
    center = np.array([variables[name] for name in names])

    def cost(offset: Floats) -> Floats:
        points = center + offset
        values = variables | unstack_values(names, points)
        plant = simulation.bind_values(values | simulation.normalize_quaternions(values))
        return stack_values([plant.cost()], points)[..., 0]

    sums = offsets[:, None] + offsets
    differences = offsets[:, None] - offsets
    half_hessian = np.nan_to_num(cost(sums) + cost(-sums) - cost(differences) - cost(-differences)) / 8
    eigenvalues, eigenvectors = np.linalg.eigh(half_hessian)
    form: Floats = (eigenvectors * np.maximum(eigenvalues, 0)) @ eigenvectors.T / np.outer(steps, steps)
    return form


def _find_periodic_names(simulation: Simulation, variables: Variables, state_names: list[str]) -> frozenset[str]:
    """Return the states and set-points to which adding 2 pi changes neither dynamics, readings nor cost."""
    inputs = simulation.model.contract.inputs
    if not any(input.is_angle for input in inputs):
        return frozenset()
    names = [*state_names, *simulation.model.setpoints]
    points = [variables[name] for name in names] + np.random.default_rng(0).normal(0, 0.1, (8, len(names)))

    def evaluate(points: Floats) -> Floats:
        values = variables | unstack_values(names, points)
        results = [*simulation.advance_states(values).values(), *simulation.measure(values).values()]
        return stack_values([*results, simulation.bind_values(values).cost()], points)

    def is_periodic(name: str) -> bool:
        changes = evaluate(points + math.tau * np.equal(names, name)) - evaluate(points)
        is_angle = [*(other == name for other in state_names), *(input.is_angle for input in inputs), False]
        return np.allclose(np.where(is_angle, functions.wrap(changes), changes), 0, atol=1e-9)

    with np.errstate(all="ignore"):
        return frozenset(filter(is_periodic, names))
