"""A bounded integrator that accumulates small increments at any sample rate, and the conditions that hold it."""

import functools
import math
import operator
from collections.abc import Sequence
from itertools import accumulate

from evoctl.contract import Output, get_float32_limits
from evoctl.controllers.builder import ControllerBuilder
from evoctl.controllers.outputs import create_head, get_demand_limits, identity
from evoctl.graph import Signal, Value, clip, functions, maximum, set_name_hint, where
from evoctl.graph.passes import sort_topologically, substitute
from evoctl.graph.tracing import as_node

# One float32 state accumulates increments down to 2**-12 of the nominal one, if this many of those reach its limit.
_MAX_SINGLE_STATE_STEPS = 2**12
# The high-order state counts up to 2**22 quanta, so its sums are exact in float32 and in 30-bit integers.
_HIGH_ORDER_BITS = 22


class Integrator:
    """A running sum within +-`limit`. `value` includes this step's increment, which `store_sum` stores or discards.

    A sum whose increments are far below its limit has two states: an integer number of quanta, and the remainder.
    Unlike Kahan summation, this form keeps its precision when the Program is converted to integers.
    """

    def __init__(
        self,
        builder: ControllerBuilder,
        name: str,
        increment: Value,
        *,
        nominal_increment: float,
        limit: float,
        leak_time: float = 0.0,
    ) -> None:
        """Add `increment` to the state `name`, which decays with the time constant `leak_time` unless that is 0."""
        self._builder = builder
        self.limit = float(limit)
        self.increment = increment
        state = builder.tracer.add_state(name, range=(-limit, limit))
        self._previous = state
        leak = -math.expm1(-builder.contract.dt / leak_time) if leak_time else 0.0
        if limit <= _MAX_SINGLE_STATE_STEPS * nominal_increment:
            self.value = clip((state * (1 - leak) if leak else state) + increment, -limit, limit)
            self._next_states = [(state, self.value)]
        else:
            quantum = 2.0 ** (math.ceil(math.log2(limit)) - _HIGH_ORDER_BITS)
            remainder = builder.tracer.add_state(f"{name}_remainder", range=(-quantum, quantum))
            pending = remainder + increment - leak * (state + remainder) if leak else remainder + increment
            pending = set_name_hint(clip(pending, -limit, limit), "pending")
            carry = set_name_hint(functions.rint(pending * (1 / quantum)) * quantum, "carry")
            next_state = clip(state + carry, -limit, limit)
            next_remainder = set_name_hint(clip(pending - carry, -quantum, quantum), "remainder")
            self._previous = state + remainder
            self.value = next_state + next_remainder
            self._next_states = [(state, next_state), (remainder, next_remainder)]
        if leak:
            self.increment = increment - leak * state

    @property
    def is_growing(self) -> Value:
        """Whether this step's increment increases the magnitude of the sum."""
        return abs(self.value) > abs(self._previous)

    def store_sum(self, is_held: Value = False) -> None:
        """Store `value` for the next step, or keep the previous sum where `is_held` is true."""
        for state, next_value in self._next_states:
            self._builder.set_next_state(state, where(is_held, state, next_value), bounded=True)


def is_at_limit(output: Output, action: Value) -> Value:
    low, high = get_float32_limits(output)
    return (action <= low) | (action >= high)


def is_winding_up(output: Output, demand: Value, change: Value) -> Value:
    """Return whether `demand` is at or beyond a limit of `output`, and `change` has the sign that drives it further."""
    low, high = get_demand_limits(output)
    return ((demand >= high) & (change > 0)) | ((demand <= low) & (change < 0))


def detect_linear_windup(
    integrator: Integrator, outputs: Sequence[Output], actions: Sequence[Value], gains: Sequence[Value]
) -> Value:
    """Return whether the increment drives the continuous actuator with the largest gain further into a limit.

    `gains` has one entry for each score of `outputs`.
    """
    score_counts = [create_head(output, identity).score_count for output in outputs]
    paths = [
        (output, action, gains[offset])
        for output, action, offset in zip(outputs, actions, accumulate(score_counts, initial=0), strict=False)
        if not output.discrete
    ]
    largest_gain = functools.reduce(maximum, (abs(gain) for _, _, gain in paths))
    conditions = []
    for output, action, gain in paths:
        is_driven = is_winding_up(output, action, where(gain < 0, -integrator.increment, integrator.increment))
        conditions.append(is_driven & (abs(gain) >= largest_gain) if len(paths) > 1 else is_driven)
    return functools.reduce(operator.or_, conditions)


def detect_formula_windup(integrator: Integrator, outputs: Sequence[Output], demands: Sequence[Value]) -> Value | None:
    """Return whether further integration in this direction has no effect, or None if no demand depends on the sum.

    The formulas of `demands` are evaluated again with the sum at its limit. That finds the direction of any law, and
    saturation inside it, such as np.clip or np.tanh. One saturated actuator holds a sum that several depend on.
    """
    sum_node = as_node(integrator.value)
    extreme = as_node(where(integrator.increment < 0, -integrator.limit, integrator.limit))
    unchanged = []
    saturated = []
    for output, demand in zip(outputs, demands, strict=True):
        if sum_node in sort_topologically([as_node(demand)]):
            low, high = get_demand_limits(output)
            extreme_demand = Signal(substitute([as_node(demand)], {sum_node: extreme})[0])
            saturated.append(
                ((demand >= high) & (extreme_demand >= high)) | ((demand <= low) & (extreme_demand <= low))
            )
            unchanged.append(extreme_demand == demand)
    return functools.reduce(operator.or_, saturated, functools.reduce(operator.and_, unchanged)) if unchanged else None
