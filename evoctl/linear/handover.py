"""`+handover`: a network acts far from the operating point, and hands over to the LQR as its value function falls.

The LQR's share of the action is 1 / (1 + (x'Sx / g)^2). The network's share is of fourth order in x, so the
controller's linearization at the operating point is the LQR's.
"""

from dataclasses import dataclass, replace

import numpy as np

from evoctl.arrays import Floats
from evoctl.controllers.builder import ControllerBuilder
from evoctl.controllers.inputs import InputStage
from evoctl.controllers.outputs import clamp_action
from evoctl.controllers.pipeline import NetworkStage, NetworkTracer
from evoctl.controllers.spec import Spec
from evoctl.graph import Value, clip, functions, minimum, set_name_hint, where
from evoctl.linear.kalman import create_diagonal_matrices, trace_dot_product
from evoctl.linear.linearization import LinearModel, get_actuator_scales
from evoctl.linear.lqr import (
    LqrArchitecture,
    LqrDesign,
    LqrStage,
    add_gain_weights,
    get_design,
    trace_design_architecture,
)
from evoctl.plants.simulation import Simulation

# A candidate's last entry is log10(g / g0), where g0 is the lowest x'Sx at which the LQR's command reaches a limit.
# With a lower bound far below 0, the search can disable the LQR before the network has learned to reach it.
_LOG_LEVEL_RANGE = (-0.5, 3.0)
_LOG_LEVEL_START = 0.5
_LOG_LEVEL_STEP = 0.5
_SCALE_RANGE = (0.0, 10 ** (-_LOG_LEVEL_RANGE[0] / 2))  # of the weight sqrt(g0 / g)

_MAX_DISTANCE = 16.0  # the limit of sqrt(x'Sx / g), at which the LQR's share is 2**-16
_MIN_DISTANCE = 2.0**-10  # a smaller one is 0, because its fourth power would become subnormal, which is slow
_MAX_UNSCALED_DISTANCE = _MAX_DISTANCE * 10 ** (_LOG_LEVEL_RANGE[1] / 2)
_DIAGONAL_LOADING = 1e-9  # keeps S positive definite despite rounding


class HandoverDesign(LqrDesign):
    """A design whose gains are followed by the triangular F with |F x|^2 = x'Sx / g0, where x is the plant's state.

    The delay and lag states are omitted, so the size of F does not grow with a delay.
    """

    def __init__(self, simulation: Simulation, model: LinearModel) -> None:
        super().__init__(simulation, model)
        self.gain_count += model.plant_state_count**2

    def get_factor(self, gains: Floats) -> Floats:
        """Return F from one row of `compute_gains`."""
        count = self.model.plant_state_count
        return gains[-(count**2) :].reshape(count, count)

    def _compute_matrices(self, regulator_multipliers: Floats, filter_multipliers: Floats) -> list[Floats]:
        count = self.model.plant_state_count
        gain, value_matrix = self.solve_regulator(regulator_multipliers)
        value_matrix = value_matrix[:, :count, :count]
        loading = create_diagonal_matrices(_DIAGONAL_LOADING * np.linalg.diagonal(value_matrix))
        lower = np.linalg.cholesky(value_matrix + loading)
        # On the ellipsoid x'Sx = 1, the largest command of the gain's row k is |inverse(lower) k|.
        normalized_gain = gain[:, :, :count] / get_actuator_scales(self.simulation)[:, None]
        peak_commands = np.linalg.norm(np.linalg.solve(lower, normalized_gain.mT), axis=1).max(axis=1)
        return [gain, self.filter.compute_gains(filter_multipliers), lower.mT * peak_commands[:, None, None]]

    def _get_gain_units(self) -> Floats:
        count = self.model.plant_state_count
        return np.concatenate([super()._get_gain_units(), np.tile(1 / self.filter.estimate_limits[:count], count)])


@dataclass(frozen=True, eq=False)
class HandoverArchitecture(LqrArchitecture):
    """A candidate holds the multipliers, the network's weights, and log10(g / g0)."""

    def _compute_real_weights(self, candidates: Floats) -> Floats:
        weights = super()._compute_real_weights(candidates)
        weights[:, -1] = 10 ** (-weights[:, -1] / 2)
        return weights


def build_handover_architecture(
    simulation: Simulation, precision: str, spec: Spec, trace_network: NetworkTracer
) -> HandoverArchitecture:
    """Return the `+handover` architecture of `spec`. Raise InputError if the plant permits no LQR."""
    design = get_design(simulation, HandoverDesign)
    assert isinstance(design, HandoverDesign)

    def trace_law(builder: ControllerBuilder, inputs: InputStage) -> list[Value]:
        lqr = LqrStage(builder, inputs, design)
        factor = add_gain_weights(builder, "handover", design.get_factor(design.gain_limits))
        network = NetworkStage(builder, inputs, trace_network)
        network_actions = network.trace_actions()
        scale = builder.add_weights("handover_scale", 1, _SCALE_RANGE[1], range=_SCALE_RANGE)[0]
        errors = lqr.errors[: len(factor)]
        network_share = _trace_network_share([trace_dot_product(row, errors) for row in factor], scale)
        builder.guarded_values.append(network_share)
        # Far from the operating point the innovations are errors of the linear model, not disturbances or biases.
        lqr.attenuate_offset_updates(network_share)
        lqr_actions = lqr.convert_demands_to_actions(lqr.trace_demands())
        actions = [
            clamp_action(output, near + network_share * (far - near))
            for output, near, far in zip(builder.contract.outputs, lqr_actions, network_actions, strict=True)
        ]
        lqr.store_actions(actions)
        network.store_actions(actions)
        return actions

    traced = trace_design_architecture(design, trace_law, spec, precision)
    entries = np.array([traced.space.start, traced.space.scale, traced.space.low, traced.space.high])
    entries[:, -1] = _LOG_LEVEL_START, _LOG_LEVEL_STEP, *_LOG_LEVEL_RANGE
    start, scale, low, high = entries
    space = replace(traced.space, start=start, scale=scale, low=low, high=high)
    return HandoverArchitecture(traced.spec, traced.contract, traced.program, space, design, traced.gain_architecture)


def _trace_network_share(coordinates: list[Value], scale: Value) -> Value:
    """Return v^2 / (1 + v^2) for v = |scale * coordinates|^2. Each limit preserves the resolution in integers."""
    distances = []
    for coordinate in coordinates:
        scaled = scale * clip(coordinate, -_MAX_UNSCALED_DISTANCE, _MAX_UNSCALED_DISTANCE)
        distance = set_name_hint(clip(scaled, -_MAX_DISTANCE, _MAX_DISTANCE), "distance")
        distances.append(where(abs(distance) < _MIN_DISTANCE, 0.0, distance))
    level = set_name_hint(minimum(trace_dot_product(distances, distances), _MAX_DISTANCE**2), "value_level")
    return set_name_hint(functions.fraction(level * level, 1.0), "network_share")
