"""The `pid` family. Its weights are the gains, in the plant's units."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from evoctl.contract import Contract, get_nominal_range
from evoctl.controllers.builder import WEIGHT_LIMIT, ControllerBuilder
from evoctl.controllers.inputs import InputStage, Quantity, get_paired_output
from evoctl.controllers.integrator import Integrator, is_winding_up
from evoctl.controllers.outputs import convert_demand_to_action, has_unordered_choices
from evoctl.controllers.pipeline import NetworkStage, NetworkTracer
from evoctl.errors import InputError
from evoctl.graph import Value, set_name_hint
from evoctl.graph.functions import fraction

_FILTER_DIVISOR = 10  # N: the derivative filter's time constant is Td / N, unless the sensor declares a rate
_INTEGRAL_TERM_LIMIT = 2**10  # in half ranges of the actuator; it bounds the state, and anti-windup acts far below it
_BIAS_STEP_FRACTION = 0.05  # of half the actuator's range


@dataclass(frozen=True)
class PidOperatingPoint:
    """The values at a plant's operating point that differ from a PID's defaults."""

    readings: Mapping[int, float] = field(default_factory=dict)  # by the index of an input that has no set-point
    actions: Mapping[int, float] = field(default_factory=dict)  # by output index; each is the start of a tuned bias


class _Demand(NamedTuple):
    """One output before its limits."""

    value: Value
    integrator: Integrator | None
    has_feature_integral: bool  # whether it depends on an integral that the InputStage stores


class Loop(NamedTuple):
    """The path from one input to one output."""

    input_index: int
    output_index: int

    def get_table_name(self, gain: str) -> str:
        return f"{gain}_{self.input_index}_{self.output_index}"


def iterate_loops(contract: Contract) -> Iterator[Loop]:
    """Yield a loop from each measured input to its paired output, or to every output if they do not pair off."""
    for output_index in range(len(contract.outputs)):
        for input_index in contract.measured_indices:
            if get_paired_output(contract, input_index) in (None, output_index):
                yield Loop(input_index, output_index)


def get_bias(contract: Contract, output_index: int) -> float:
    """Return the demand when all three terms are zero, for an output that has no bias table."""
    output = contract.outputs[output_index]
    return 0.0 if output.discrete else get_nominal_range(output)[0]


def get_bias_table_name(output_index: int) -> str:
    return f"bias_{output_index}"


def trace_pid(
    builder: ControllerBuilder,
    inputs: InputStage,
    operating_point: PidOperatingPoint | None = None,
    trace_network: NetworkTracer | None = None,
) -> list[Value]:
    """Trace the parallel form, with a filtered derivative of the measurement and conditional integration.

    The output of `trace_network` is added to the demands before their limits, and its weights follow the PID's.
    """
    outputs = builder.contract.outputs
    if any(map(has_unordered_choices, outputs)):
        raise InputError("pid needs continuous or ordered actions, but the task's are unordered choices. Use linear.")
    operating_point = operating_point or PidOperatingPoint()
    readings = inputs.readings.copy()
    for index, reference in operating_point.readings.items():
        inputs.readings[index] -= reference
    demands = [
        _trace_demand(builder, inputs, index, operating_point.actions.get(index)) for index in range(len(outputs))
    ]
    inputs.readings = readings

    totals = [demand.value for demand in demands]
    if network := trace_network and NetworkStage(builder, inputs, trace_network):
        totals = [total + residual for total, residual in zip(totals, network.trace_residuals(), strict=True)]
    actions = []
    for output, demand, total in zip(outputs, demands, totals, strict=True):
        if integrator := demand.integrator:
            integrator.store_sum(is_winding_up(output, total, integrator.increment))
            builder.guarded_values.append(integrator.increment)
        builder.guarded_values.append(set_name_hint(total, "demand"))
        # The anti-windup of a feature evaluates this formula again, so the network is omitted where possible.
        inputs.demands.append(total if demand.has_feature_integral else demand.value)
        actions.append(convert_demand_to_action(output, total))
    if network:
        network.store_actions(actions)
    return actions


def _trace_demand(
    builder: ControllerBuilder, inputs: InputStage, output_index: int, initial_bias: float | None
) -> _Demand:
    """Return one demand. Its loops share an integrator, in the actuator's unit, so none winds up against another."""
    contract = builder.contract
    output = contract.outputs[output_index]
    half_range = get_nominal_range(output)[1]
    demand: Value = get_bias(contract, output_index)
    if initial_bias is not None:
        step = _BIAS_STEP_FRACTION * half_range
        name = get_bias_table_name(output_index)
        demand = builder.add_weights(name, 1, step, start=initial_bias, range=(output.low, output.high))[0]
    integrator = None
    has_feature_integral = False
    increments = []
    nominal_increments = []

    def add_gain(loop: Loop, gain: str, signal_scale: float, per_step_scale: float) -> Value:
        # The bound follows from the smaller scale, so a poor time scale cannot exclude the optimal gain.
        limit = WEIGHT_LIMIT * half_range / min(signal_scale, per_step_scale)
        return builder.add_weights(loop.get_table_name(gain), 1, half_range / signal_scale, range=(-limit, limit))[0]

    for loop in iterate_loops(contract):
        if loop.output_index != output_index:
            continue
        index = loop.input_index
        error = inputs.trace_error(index)
        rate = inputs.trace_rate(index)
        kp = add_gain(loop, "kp", error.nominal_scale, error.nominal_scale)
        demand = demand + kp * error.value
        if contract.inputs[index].get_feature("total"):
            # A declared total estimates a quantity, such as a gyro's angle, that anti-windup would corrupt.
            total = inputs.trace_total(index)
            demand = demand - add_gain(loop, "ki", total.nominal_scale, total.nominal_scale) * total.value
        elif (declared_integral := contract.inputs[index].get_feature("integral")) and declared_integral.smoothing:
            integral = inputs.trace_integral(index, has_exact_anti_windup=True)
            ki = add_gain(loop, "ki", integral.nominal_scale, integral.nominal_scale)
            demand = demand + ki * integral.value
            has_feature_integral = True
        else:
            integral_scale = inputs.get_integral_scale(index)
            ki = add_gain(loop, "ki", integral_scale, error.nominal_scale * contract.dt)
            increments.append(ki * error.value * contract.dt)
            nominal_increments.append(half_range * error.nominal_scale * contract.dt / integral_scale)
        kd = add_gain(loop, "kd", rate.nominal_scale, rate.nominal_scale)
        has_declared_rate = contract.inputs[index].get_feature("rate")
        demand = demand - kd * (rate.value if has_declared_rate else _filter_rate(builder, loop, rate, kp, kd))

    if increments:
        increment = set_name_hint(sum(increments[1:], increments[0]), "increment")
        limit = _INTEGRAL_TERM_LIMIT * half_range
        name = f"output{output_index}_integral"
        integrator = Integrator(builder, name, increment, nominal_increment=min(nominal_increments), limit=limit)
        demand = demand + set_name_hint(integrator.value, f"{output.name}_integral")
    return _Demand(demand, integrator, has_feature_integral)


def _filter_rate(builder: ControllerBuilder, loop: Loop, rate: Quantity, kp: Value, kd: Value) -> Value:
    """Return `rate` through a backward-Euler low-pass filter with the time constant |kd / kp| / N."""
    state = builder.tracer.add_state(f"loop{loop.input_index}_{loop.output_index}_rate")
    coefficient = set_name_hint(
        fraction(abs(kp) * (_FILTER_DIVISOR * builder.contract.dt), abs(kd)), "filter_coefficient"
    )
    filtered = set_name_hint(state + coefficient * (rate.value - state), "filtered_rate")
    builder.set_next_state(state, filtered)
    return filtered
