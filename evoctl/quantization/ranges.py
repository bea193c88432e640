"""The ranges of a float Program's values, which determine the resolutions of their integer forms."""

import itertools
import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto

from evoctl.graph import BOOL, Interval, Node, Op, Program, functions, get_definition
from evoctl.graph.intervals import IntervalAnalysis, compute_float_bounds
from evoctl.graph.ops import UNBOUNDED, join_intervals
from evoctl.graph.program import State
from evoctl.quantization.rules import NORMALIZED_INPUT_LIMIT, QuantizationError

_MAX_WIDENING_COUNT = 20  # a filter whose gain is above 2**20 is treated as an integrator
_MAX_EXP_SPAN = 10.0  # at this limit, exp(0) has 15 of the result's 30 bits
_MAX_EXP_ARGUMENT = 80.0


class Feedback(Enum):
    """How the next value of a state depends on its current value."""

    NONE = auto()
    SATURATING = auto()  # only through an activation or a comparison
    ACCUMULATING = auto()  # as in an integrator or a filter, where rounding errors accumulate


def classify_feedback(state: State, program: Program) -> Feedback:
    next_values = {other.var: (other.next,) for other in program.states}

    def has_cycle(*, through_saturation: bool) -> bool:
        visited: set[Node] = set()
        pending = [state.next]
        while pending and state.var not in visited:
            node = pending.pop()
            if node not in visited and (through_saturation or not _is_saturating(node)):
                visited.add(node)
                pending += next_values.get(node, node.args)
        return state.var in visited

    if has_cycle(through_saturation=False):
        return Feedback.ACCUMULATING
    return Feedback.SATURATING if has_cycle(through_saturation=True) else Feedback.NONE


def _is_saturating(node: Node) -> bool:
    definition = get_definition(node)
    return node.type is BOOL or (definition is not None and definition.is_saturating)


def compute_ranges(program: Program, assumptions: Mapping[Node, Interval]) -> dict[Node, Interval]:
    """Return the range of each node of `program`, given the `assumptions` about its readings and weights.

    A state has its declared range if that is finite, and otherwise an invariant range that is found by widening.
    """
    state_ranges = {state.var: state.var.declared_range or UNBOUNDED for state in program.states}
    unbounded_states = [state for state in program.states if not all(map(math.isfinite, state_ranges[state.var]))]
    state_ranges |= {state.var: (state.initial.value, state.initial.value) for state in unbounded_states}
    for iteration in itertools.count():
        widened = [state for state in unbounded_states if _widen_range(state, program, assumptions, state_ranges)]
        if not widened:
            break
        if iteration > _MAX_WIDENING_COUNT + len(unbounded_states):
            raise QuantizationError(
                f"its state '{widened[0].var.name}' can grow without bound. Limit it with np.clip, or give it a range"
            )
    analysis = IntervalAnalysis(_compute_node_range)
    analysis.evaluate(program.roots, {**assumptions, **state_ranges})
    return analysis.bounds | state_ranges


def _widen_range(
    state: State, program: Program, assumptions: Mapping[Node, Interval], state_ranges: dict[Node, Interval]
) -> bool:
    """Widen the entry of `state` in `state_ranges` to contain its next value. Return whether it changed."""
    current = state_ranges[state.var]
    # Evaluate each bound separately, because interval arithmetic treats both `x` in `x + k * (y - x)` as independent.
    cases = ({**assumptions, **state_ranges, state.var: (bound, bound)} for bound in current)
    next_ranges = (IntervalAnalysis(_compute_node_range).evaluate([state.next], case)[0] for case in cases)
    joined = join_intervals([current, *next_ranges])
    if joined == current:
        return False
    factor = 2 if classify_feedback(state, program) is Feedback.ACCUMULATING else 1
    state_ranges[state.var] = join_intervals([joined, (factor * joined[0], factor * joined[1])])
    return True


def _compute_node_range(node: Node, args: Sequence[Interval]) -> Interval:
    """Return the range of the float `node` after conversion, or raise if `args` allow no integer form."""
    if node.op is Op.DIV and args[1][0] <= 0 <= args[1][1]:
        raise QuantizationError(
            f"it divides by a value that can be zero: its range is [{args[1][0]:.3g}, {args[1][1]:.3g}]. "
            "Bound the divisor away from zero, for example with np.maximum"
        )
    definition = get_definition(node)
    if definition is functions.clamp_input:
        low, high = (min(max(bound, -NORMALIZED_INPUT_LIMIT), NORMALIZED_INPUT_LIMIT) for bound in args[0])
        return low, high
    if definition is functions.exp:
        low, high = args[0]
        if high - max(low, 0) > _MAX_EXP_SPAN or high > _MAX_EXP_ARGUMENT:
            raise QuantizationError(
                f"it takes np.exp of a value that can reach {high:.3g}. Limit that value with np.clip"
            )
    return compute_float_bounds(node, args)
