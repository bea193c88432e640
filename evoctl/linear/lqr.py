"""The `lqr` family: an LQR on the estimates of a steady-state Kalman filter.

The search tunes multipliers on the cost weights and the process noise, and two Riccati equations turn those into the
gains. Canceling the estimated disturbance at each actuator is the integral action. It cannot wind up, because the
filter receives the command after the actuator's limits (offset-free control: Pannocchia and Rawlings, 2003).
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evoctl.arrays import Floats
from evoctl.contract import get_float32_limits
from evoctl.controllers.architecture import Architecture, quantize_architecture, trace_architecture
from evoctl.controllers.builder import ControllerBuilder
from evoctl.controllers.controller import Controller
from evoctl.controllers.families.networks import HybridLayout
from evoctl.controllers.inputs import InputStage
from evoctl.controllers.outputs import clamp_action
from evoctl.controllers.pipeline import Law, NetworkStage, NetworkTracer
from evoctl.controllers.spec import LQR_SPEC, Spec
from evoctl.errors import InputError
from evoctl.graph import Value, clip, functions, set_name_hint
from evoctl.linear.kalman import (
    KalmanFilter,
    create_diagonal_matrices,
    remove_negligible_terms,
    solve_discrete_riccati,
    trace_dot_product,
)
from evoctl.linear.linearization import LinearModel, get_actuator_scales, linearize
from evoctl.optimizers import SearchSpace
from evoctl.plants.effects import ActuatorChannel, ActuatorEffects
from evoctl.plants.simulation import Simulation

_MAX_LOG_MULTIPLIER = 6.0  # a candidate holds the base-10 logarithm of each multiplier
MAX_GAIN = 1e12
_CACHE_SIZE = 8  # in simulations
_PLAIN_SPEC = Spec(LQR_SPEC)
_DEAD_ZONE_SLOPE = 8.0  # the dead zone's inverse is a steep ramp, which chatters less than a step

# The gains of a sample of candidates determine which gains are zero, and the integer range of the others.
_SAMPLE_COUNT = 128
_SAMPLE_STD = 1.5
_NEGLIGIBLE_GAIN = 1e-7  # with the operand and the result each normalized by its limit
_STABILITY_TOLERANCE = 1e-4  # an integrator that no sensor or actuator affects keeps its pole at 1


def solve_lqr(a: Floats, b: Floats, q: Floats, r: Floats) -> tuple[Floats, Floats]:
    """Return K of the law u = -K x that minimizes the sum of x'Qx + u'Ru, and S of that minimum, x'Sx.

    Leading axes are batch axes.
    """
    s = solve_discrete_riccati(a, b, q, r)
    return np.asarray(np.linalg.solve(r + b.mT @ s @ b, b.mT @ s @ a), np.float64), s


class LqrDesign:
    """Maps candidates to the gains of the regulator and of the filter.

    The first half of a candidate is for `solve_regulator`, and the second for `KalmanFilter.compute_gains`.
    """

    def __init__(self, simulation: Simulation, model: LinearModel) -> None:
        self.simulation = simulation
        self.model = model
        self.filter = KalmanFilter(simulation, model)
        self.multiplier_count = 2 * (model.plant_state_count + 2)
        self.gain_count = model.b.size + self.filter.c.size

    def solve_regulator(self, multipliers: Floats) -> tuple[Floats, Floats]:
        """Return K, with the shape (rows, actuators, states), and S for each row of `multipliers`.

        A row scales the weight of each plant state, then of the effort, then of the chatter.
        """
        model = self.model
        plant = self.simulation.model
        count = model.plant_state_count
        actuator_scales = get_actuator_scales(self.simulation)
        # Bryson's rule adds a weight for each signal, including those that the cost does not depend on.
        cost_scale = np.diag(model.state_cost) @ model.state_scales**2 or 1.0
        state_weights = 1e-3 * cost_scale * multipliers[:, :count] / model.state_scales**2
        q = np.zeros((len(multipliers), *model.a.shape))
        q[:, :count, :count] = model.state_cost + create_diagonal_matrices(state_weights)
        r = multipliers[:, -2, None, None] * (model.action_cost + np.diag(1e-4 * cost_scale / actuator_scales**2))
        # Chatter is (u - last x)' s (u - last x). Completing the square removes the cross term.
        last = np.equal.outer([f"{name}.last" for name in plant.actuators], model.state_names).astype(float)
        s = multipliers[:, -1, None, None] * np.diag(plant.chatter / actuator_scales**2)
        cross_term_gain = np.linalg.solve(r + s, s @ last)
        a = model.a + model.b @ cross_term_gain
        gain, value_matrix = solve_lqr(a, model.b, q + last.T @ s @ (last - cross_term_gain), r + s)
        return gain - cross_term_gain, value_matrix

    def compute_gains(self, candidates: Floats) -> Floats:
        """Return K and then the Kalman gain, flattened, for each row of `candidates`. A failed design has zeros."""
        with np.errstate(all="ignore"):
            try:
                parts = self._compute_matrices(*np.split(10.0**candidates, 2, axis=1))
            except np.linalg.LinAlgError:
                if len(candidates) > 1:
                    return np.vstack([self.compute_gains(candidate[None]) for candidate in candidates])
                return np.zeros((1, self.gain_count))
        gains: Floats = np.hstack([part.reshape(len(part), -1) for part in parts])
        gains[~(abs(gains) < MAX_GAIN).all(axis=1)] = 0.0
        return gains

    def _compute_matrices(self, regulator_multipliers: Floats, filter_multipliers: Floats) -> list[Floats]:
        return [self.solve_regulator(regulator_multipliers)[0], self.filter.compute_gains(filter_multipliers)]

    def split_gains(self, gains: Floats) -> tuple[Floats, Floats]:
        """Return K and the Kalman gain from one row of `compute_gains`."""
        feedback_gain, kalman_gain = np.split(gains[: self.model.b.size + self.filter.c.size], [self.model.b.size])
        return feedback_gain.reshape(self.model.b.T.shape), kalman_gain.reshape(self.filter.c.T.shape)

    def is_stabilizing(self, gains: Floats) -> bool:
        """Return whether one row of `compute_gains` stabilizes both the linear model and the estimation error."""
        feedback_gain, kalman_gain = self.split_gains(gains)
        closed_loop = self.model.a - self.model.b @ feedback_gain
        error_dynamics = self.filter.a - self.filter.a @ kalman_gain @ self.filter.c
        poles = np.concatenate([np.linalg.eigvals(closed_loop), np.linalg.eigvals(error_dynamics)])
        return bool(gains.any() and abs(poles).max() < 1 + _STABILITY_TOLERANCE)

    @functools.cached_property
    def gain_limits(self) -> Floats:
        """Each gain's largest magnitude over a fixed sample of candidates, or 0 if that is negligible."""
        candidates = np.random.default_rng(0).normal(0, _SAMPLE_STD, (_SAMPLE_COUNT, self.multiplier_count))
        samples = self.compute_gains(candidates.clip(-_MAX_LOG_MULTIPLIER, _MAX_LOG_MULTIPLIER))
        stabilizing = [gains for gains in samples if self.is_stabilizing(gains)]
        if not stabilizing:
            raise _make_unstable_error()
        limits = np.abs(stabilizing).max(axis=0)
        significant: Floats = np.where(limits > _NEGLIGIBLE_GAIN * self._get_gain_units(), limits, 0.0)
        return significant

    def _get_gain_units(self) -> Floats:
        """Return for each gain the value that maps its operand's limit to its result's."""
        estimate_limits = self.filter.estimate_limits
        feedback_units = get_actuator_scales(self.simulation)[:, None] / estimate_limits[: len(self.model.a)]
        kalman_units = estimate_limits[:, None] / self.filter.innovation_limits
        return np.concatenate([feedback_units, kalman_units], axis=None)


@dataclass(frozen=True, eq=False)
class LqrArchitecture(Architecture):
    """A candidate holds the multipliers of `design`, and then the program's weights that follow the design's gains."""

    design: LqrDesign
    gain_architecture: Architecture  # the same program, with its real weights as its candidates

    def get_weights(self, candidates: Floats) -> Floats:
        weights = self._compute_real_weights(np.atleast_2d(candidates))
        return self.gain_architecture.get_weights(weights.reshape(*candidates.shape[:-1], -1))

    def create_controller(self, candidate: Floats, provenance: dict[str, Any] | None = None) -> Controller:
        return self.gain_architecture.create_controller(self._compute_real_weights(candidate[None])[0], provenance)

    def _compute_real_weights(self, candidates: Floats) -> Floats:
        multipliers, other_weights = np.split(candidates, [self.design.multiplier_count], axis=1)
        return np.hstack([self.design.compute_gains(multipliers)[:, self.design.gain_limits > 0], other_weights])


@functools.lru_cache(maxsize=_CACHE_SIZE)
def _linearize_or_get_error(simulation: Simulation) -> LinearModel | InputError:
    try:
        return linearize(simulation)
    except InputError as error:
        return error


def get_linear_model(simulation: Simulation) -> LinearModel:
    """Return `linearize(simulation)` or raise its InputError, from a cache."""
    result = _linearize_or_get_error(simulation)
    if isinstance(result, InputError):
        raise result
    return result


@functools.lru_cache(maxsize=_CACHE_SIZE)
def get_design(simulation: Simulation, design_type: type[LqrDesign] = LqrDesign) -> LqrDesign:
    """Return the cached design for `simulation`. Raise InputError, with a remedy, if its plant permits no LQR."""
    model = get_linear_model(simulation)
    try:
        with np.errstate(all="ignore"):
            design = design_type(simulation, model)
    except np.linalg.LinAlgError as error:
        raise _make_unstable_error() from error
    if not np.isfinite(design.filter.estimate_limits).all():
        raise _make_unstable_error()
    return design


def build_lqr_architecture(
    simulation: Simulation, precision: str, spec: Spec = _PLAIN_SPEC, trace_network: NetworkTracer | None = None
) -> LqrArchitecture:
    """Return the `lqr` architecture for the plant of `simulation`, whose candidates are the design's multipliers.

    With `trace_network`, return the `+lqr` architecture of `spec`, which adds that network's output to the demands.
    Raise InputError, with the cause and a remedy, if the plant permits no LQR.
    """
    design = get_design(simulation)

    def trace_law(builder: ControllerBuilder, inputs: InputStage) -> list[Value]:
        lqr = LqrStage(builder, inputs, design)
        demands = lqr.trace_demands()
        if network := trace_network and NetworkStage(builder, inputs, trace_network):
            demands = [demand + residual for demand, residual in zip(demands, network.trace_residuals(), strict=True)]
        actions = lqr.convert_demands_to_actions(demands)
        lqr.store_actions(actions)
        if network:
            network.store_actions(actions)
        return actions

    return trace_design_architecture(design, trace_law, spec, precision)


def trace_design_architecture(design: LqrDesign, law: Law, spec: Spec, precision: str) -> LqrArchitecture:
    """Return the architecture of `law`, whose first weights must be the gains of `design` that have a limit."""
    limits = design.gain_limits[design.gain_limits > 0]
    traced = trace_architecture(law, spec, design.simulation.model.contract)
    gain_space = _replace_leading_entries(traced.space, len(limits), limits, limits)
    gain_architecture = quantize_architecture(replace(traced, space=gain_space), precision)
    bounds = np.full(design.multiplier_count, _MAX_LOG_MULTIPLIER)
    space = _replace_leading_entries(gain_architecture.space, len(limits), np.ones_like(bounds), bounds)
    if layout := traced.space.layout:
        space = replace(space, layout=HybridLayout.from_program(traced.program, layout, design.multiplier_count))
    return LqrArchitecture(traced.spec, traced.contract, gain_architecture.program, space, design, gain_architecture)


def _replace_leading_entries(space: SearchSpace, count: int, scales: Floats, limits: Floats) -> SearchSpace:
    """Return `space` with its first `count` entries replaced by ones that start at 0 and stay within +-`limits`."""
    kept = np.array([space.start, space.scale, space.low, space.high])[:, count:]
    start, scale, low, high = np.hstack([[np.zeros_like(limits), scales, -limits, limits], kept])
    return SearchSpace(start, scale, low, high)


def _make_unstable_error() -> InputError:
    return InputError(
        "No LQR stabilizes the plant: at the operating point it has an unstable mode that no sensor observes or no "
        "actuator controls. Add a sensor or an actuator for that mode, or train a nonlinear controller, such as rnn."
    )


class LqrStage:
    """Traces u = u0 + Nu r - K (x - Nx r) - d on the estimates. Call `store_actions` last.

    Only K and the Kalman gain are weights. The feed-forward is constant, so rounding a gain causes no steady error.
    """

    def __init__(self, builder: ControllerBuilder, inputs: InputStage, design: LqrDesign) -> None:
        self._builder = builder
        self._design = design
        model = design.model
        feedback_limits, kalman_limits = design.split_gains(design.gain_limits)
        self._feedback_gain = add_gain_weights(builder, "feedback", feedback_limits)
        kalman_gain = add_gain_weights(builder, "kalman", kalman_limits)
        self._prediction = design.filter.add_states(builder)
        initial_readings = model.equilibrium_readings + model.c @ model.initial_state
        readings = inputs.trace_unwrapped_readings(initial_readings.tolist())
        self._estimate = design.filter.trace_update(builder, self._prediction, readings, kalman_gain)

        state_count, setpoint_count = model.e.shape
        self._disturbance_start = state_count + setpoint_count
        self._setpoints = self._estimate[state_count : self._disturbance_start]
        state_limits, self._setpoint_limits, _ = np.split(design.filter.estimate_limits, np.cumsum(model.e.shape))
        feedforward = remove_negligible_terms(model.state_feedforward, state_limits, self._setpoint_limits).tolist()
        self.errors: list[Value] = []  # x - Nx r
        for name, row, value in zip(model.state_names, feedforward, self._estimate, strict=False):
            error = value - trace_dot_product(row, self._setpoints) if any(row) else value
            self.errors.append(functions.wrap(error) if name in model.periodic_names else error)

    def attenuate_offset_updates(self, fraction: Value) -> None:
        """Discard `fraction`, from 0 to 1, of this step's update of the disturbance and bias estimates."""
        limits = self._design.filter.estimate_limits.tolist()
        for index in range(self._disturbance_start, len(limits)):
            value = self._estimate[index]
            self._estimate[index] = clip(
                value + fraction * (self._prediction[index] - value), -limits[index], limits[index]
            )

    def trace_demands(self) -> list[Value]:
        """Return u for each output, before the dead zone's compensation and the limits."""
        model = self._design.model
        scales = get_actuator_scales(self._design.simulation)
        action_feedforward = remove_negligible_terms(model.action_feedforward, scales, self._setpoint_limits).tolist()
        disturbances = self._estimate[self._disturbance_start :]
        demands = []
        for index, output in enumerate(self._builder.contract.outputs):
            feedforward = model.operating_point[output.name] + trace_dot_product(
                action_feedforward[index], self._setpoints
            )
            demands.append(
                feedforward - trace_dot_product(self._feedback_gain[index], self.errors) - disturbances[index]
            )
        return demands

    def convert_demands_to_actions(self, demands: Sequence[Value]) -> list[Value]:
        """Return the valid actions for `demands`, with each dead zone compensated."""
        actions = []
        for output, demand in zip(self._builder.contract.outputs, demands, strict=True):
            self._builder.guarded_values.append(set_name_hint(demand, "demand"))
            width = float(self._design.simulation.model.actuators[output.name].dead_zone)
            compensated = demand + clip(_DEAD_ZONE_SLOPE * demand, -width, width) if width else demand
            actions.append(clamp_action(output, compensated))
        return actions

    def store_actions(self, actions: Sequence[Value]) -> None:
        """Predict the next step's state from the controller's final `actions`."""
        design = self._design
        applied = [
            _trace_actuator(self._builder, index, actuator, actions[index]) - design.model.operating_point[name]
            for index, (name, actuator) in enumerate(design.simulation.model.actuators.items())
        ]
        design.filter.trace_prediction(self._builder, self._prediction, self._estimate, applied)


def add_gain_weights(builder: ControllerBuilder, prefix: str, limits: Floats) -> list[Sequence[Value]]:
    """Return a matrix with a new weight where `limits` is not zero, and the constant 0 elsewhere.

    Gains differ in unit and by orders of magnitude. A table for each gives it a separate integer scale, and a separate
    step size in a warm start.
    """
    return [
        [
            builder.add_weights(f"{prefix}_{row}_{column}", 1, limit, range=(-MAX_GAIN, MAX_GAIN))[0] if limit else 0.0
            for column, limit in enumerate(row_limits)
        ]
        for row, row_limits in enumerate(limits.tolist())
    ]


def _trace_actuator(builder: ControllerBuilder, index: int, effects: ActuatorEffects, action: Value) -> Value:
    """Return `action` after the nonlinear `effects` of actuator `index`. Its delay and lag are in the linear model."""
    output = builder.contract.outputs[index]
    if effects.step:  # the channel's rounding function has no integer form
        action = effects.step * functions.rint(action * (1 / effects.step))
    nonlinear_effects = ActuatorEffects(rate_limit=effects.rate_limit, dead_zone=effects.dead_zone)
    channel = ActuatorChannel(f"actuator{index}", nonlinear_effects, builder.contract.dt)
    low, high = get_float32_limits(output)
    limits = (low - effects.step, high + effects.step)
    states = {
        name: builder.tracer.add_state(name.replace(".", "_"), value, range=limits)
        for name, value in channel.initialize_variables(output.fallback).items()
    }
    applied, next_values = channel.apply_command(dict(states), action)
    for name, state in states.items():
        builder.set_next_state(state, clip(next_values[name], *limits), bounded=True)
    return set_name_hint(applied, f"{output.name}_applied")
