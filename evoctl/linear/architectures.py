"""The architecture of any spec, including those that use a plant's equations, and warm starts from a tuned base.

A candidate of a network with `+pid`, `+lqr` or `+handover` starts with a candidate of its base controller.
"""

import functools
from dataclasses import replace

from evoctl.arrays import Floats
from evoctl.contract import Contract
from evoctl.controllers.architecture import Architecture, build_architecture, quantize_architecture, trace_architecture
from evoctl.controllers.families.networks import HybridLayout, scale_initial_steps
from evoctl.controllers.families.pid import trace_pid
from evoctl.controllers.families.registry import FAMILIES, validate_spec
from evoctl.controllers.pipeline import NetworkTracer
from evoctl.controllers.spec import HANDOVER_OPTION, LQR_SPEC, PID_SPEC, Spec, is_custom_spec
from evoctl.errors import InputError
from evoctl.linear.handover import build_handover_architecture
from evoctl.linear.lqr import build_lqr_architecture
from evoctl.linear.pid_design import find_pid_operating_point
from evoctl.optimizers import SearchSpace
from evoctl.plants.simulation import Simulation

# The step sizes of a warm start, as multiples of the architecture's.
_BASE_STEP_FACTORS = {PID_SPEC: 0.1, LQR_SPEC: 0.2}
_RESIDUAL_STEP_FACTOR = 0.05  # for the output weights of a network that is added to its base


def build_plant_architecture(
    spec: str, contract: Contract, simulation: Simulation | None, precision: str
) -> Architecture:
    """Return the architecture that `spec` names, in `precision`. `simulation` is None for a task without equations.

    Raise InputError, with the cause and a remedy, if `spec` is invalid or needs an LQR and the plant has none.
    """
    if is_custom_spec(spec):
        return quantize_architecture(build_architecture(spec, contract), precision)
    parsed = validate_spec(spec)
    linear_spec = parsed.base_spec or parsed.family
    trace_network = FAMILIES[parsed.family].trace_network if parsed.base_spec else None
    if linear_spec == PID_SPEC:
        return quantize_architecture(_build_pid_architecture(parsed, contract, simulation, trace_network), precision)
    if linear_spec != LQR_SPEC:
        return quantize_architecture(build_architecture(spec, contract), precision)
    if simulation is None:
        raise InputError(
            f"The controller {parsed} requires equations to linearize, and the task is an environment without them. "
            "Write the task as an evoctl.Plant, or use --controller linear."
        )
    if trace_network and HANDOVER_OPTION in parsed.options:
        return build_handover_architecture(simulation, precision, parsed, trace_network)
    return build_lqr_architecture(simulation, precision, parsed, trace_network)


def get_base_spec(spec: str) -> str | None:
    """Return the spec of the controller to tune before `spec`, "pid" or "lqr", or None if it has no base."""
    return Spec.parse(spec).base_spec


def create_warm_start_space(architecture: Architecture, base_candidate: Floats) -> SearchSpace:
    """Return the space of `architecture`, starting at `base_candidate`, a tuned candidate of its base controller.

    With `+pid` or `+lqr`, the start has the base's actions.
    """
    spec = Spec.parse(architecture.spec)
    space = architecture.space
    if not (spec.base_spec and isinstance(space.layout, HybridLayout)):
        raise ValueError(f"The controller {spec} has no base controller to start from.")
    count = space.layout.base_count
    if base_candidate.shape != (count,):
        raise ValueError(f"`base_candidate` must have shape ({count},) for {spec}, not {base_candidate.shape}.")
    if HANDOVER_OPTION not in spec.options:
        space = scale_initial_steps(architecture.program, space, 1.0, _RESIDUAL_STEP_FACTOR)
    start = space.start.copy()
    start[:count] = base_candidate
    scale = space.scale.copy()
    scale[:count] *= _BASE_STEP_FACTORS[spec.base_spec]
    return replace(space, start=space.clip(start), scale=scale, is_warm_start=True)


def _build_pid_architecture(
    spec: Spec, contract: Contract, simulation: Simulation | None, trace_network: NetworkTracer | None
) -> Architecture:
    operating_point = find_pid_operating_point(simulation) if simulation else None
    law = functools.partial(trace_pid, operating_point=operating_point, trace_network=trace_network)
    architecture = trace_architecture(law, spec, contract)
    space = architecture.space
    if space.layout:
        base_count = int(space.layout.neurons[0][0])  # the network's weights start with its first neuron's
        space = replace(space, layout=HybridLayout.from_program(architecture.program, space.layout, base_count))
    return replace(architecture, space=space)
