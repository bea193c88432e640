"""Inexact floating-point optimizations of a plant's Program, which no export has to reproduce.

They are applied to the graph, not by LLVM, so results do not depend on the vector width or the device. They must never
be applied to a controller.
"""

import math
from collections.abc import Callable

from evoctl.graph import (
    BOOL,
    FLOAT,
    FunctionDefinition,
    Interval,
    Node,
    Op,
    Program,
    Signal,
    Value,
    functions,
    get_definition,
    where,
)
from evoctl.graph.cache import cache_by_program
from evoctl.graph.intervals import compute_episode_bounds
from evoctl.graph.node import make_const, make_primitive, make_select, rebuild_node
from evoctl.graph.passes import count_uses, inline_calls, sort_topologically
from evoctl.graph.tracing import as_node

# Minimax fits on [-pi/2, pi/2], in powers of the squared angle. The sine's is then multiplied by the angle.
_SIN = (1.0, -0.166656811, 0.00831236682, -0.000184921983)
_COS = (1.0, -0.499999323, 0.0416639895, -0.00138559272, 2.31943854e-05)
# On a smaller range a Taylor series is shorter. It omits the terms that are below this fraction of the first.
_TAYLOR_TOLERANCE = 2e-7


@cache_by_program
def apply_fast_math(plant: Program, alive: str | None = None) -> Program:
    """Return `plant` with its calls inlined, and with fewer instructions at the cost of different rounding.

    `alive` names the state that is true until the episode ends. The result is accurate only in those steps.
    """
    plant = _match_numpy(plant)
    plant = _approximate_functions(plant, alive)
    plant = plant.replace_roots(inline_calls(plant.all_roots))
    return _fuse_multiply_adds(_combine_invariant_factors(plant))


def _match_numpy(plant: Program) -> Program:
    """Return `plant` with NumPy's results for NaN and -0, where the controllers' operations have cheaper ones."""
    reads_zero_sign = any(map(_reads_zero_sign, sort_topologically(plant.all_roots)))

    def rewrite_node(node: Node, args: list[Node]) -> Node | None:
        if node.type is not FLOAT or not args:
            return None
        a = Signal(args[0])
        b = Signal(args[-1])
        match get_definition(node) or node.op:
            case Op.MIN | Op.MAX if not _is_number(a.node):  # the primitives propagate NaN only from the second operand
                if _is_number(b.node) and not reads_zero_sign:
                    return make_primitive(node.op, b.node, a.node)
                return as_node(where(a != a, a, Signal(rebuild_node(node, args))))
            case Op.ADD | Op.SUB if _is_zero(b.node) and not reads_zero_sign:
                return a.node
            case Op.ADD if _is_zero(a.node) and not reads_zero_sign:
                return b.node
            case functions.atan2 if reads_zero_sign:
                angle = where((a == 0) & (functions.copysign_one(b) < 0), math.pi, functions.atan2(abs(a), b))
                return as_node(angle * functions.copysign_one(a))
            case functions.rint | functions.floor if reads_zero_sign:
                return as_node(where(a == 0, a, Signal(rebuild_node(node, args))))
            case functions.sign if reads_zero_sign:
                return as_node(where(a == 0, 0.0, functions.sign(a)))
        return None

    return plant.rewrite(rewrite_node)


def _reads_zero_sign(node: Node) -> bool:
    definition = get_definition(node)
    return definition is functions.copysign_one or (definition is functions.atan2 and not _is_positive(node.args[1]))


def _is_number(node: Node) -> bool:
    return node.op is Op.CONST and not math.isnan(node.value)


def _is_zero(node: Node) -> bool:
    return node.op is Op.CONST and node.value == 0


def _is_positive(node: Node) -> bool:
    return node.op is Op.CONST and node.value > 0


def _approximate_sinusoid(angle: Value, bounds: Interval, *, is_sine: bool) -> Value:
    """Return the sine or the cosine of an `angle` within `bounds`."""
    max_angle = max(map(abs, bounds))
    if max_angle > math.pi / 2:
        # The lowest mantissa bit of this sum is the parity of the number of half turns.
        shifted = angle * (1 / math.pi) + functions.ROUNDING_OFFSET
        reduced = angle - math.pi * (shifted - functions.ROUNDING_OFFSET)
        result = _approximate_sinusoid(reduced, (-math.pi / 2, math.pi / 2), is_sine=is_sine)
        return Signal(make_primitive(Op.NEGATE_IF_ODD, result.node, shifted.node))
    coefficients = _SIN if is_sine else _COS
    first_power = int(is_sine)
    for length in range(len(coefficients) - 1, 1, -1):
        if max_angle ** (2 * length) / math.factorial(2 * length + first_power) < _TAYLOR_TOLERANCE:
            coefficients = tuple((-1) ** term / math.factorial(2 * term + first_power) for term in range(length))
    series = functions.evaluate_polynomial(angle * angle, coefficients)
    return angle * series if is_sine else series


# Each maps a call's argument and its bounds to a cheaper equivalent, or to None to keep the call.
APPROXIMATIONS: dict[FunctionDefinition, Callable[[Signal, Interval], Signal | None]] = {
    functions.sin: lambda x, bounds: _approximate_sinusoid(x, bounds, is_sine=True),
    functions.cos: lambda x, bounds: _approximate_sinusoid(x, bounds, is_sine=False),
    functions.wrap: lambda x, _: x - math.tau * functions.round_nearest(x * (1 / math.tau)),
    functions.rint: lambda x, bounds: functions.round_nearest(x) if bounds[0] > 0 and max(bounds) < 2**22 else None,
    functions.sqrt: lambda x, _: Signal(make_primitive(Op.SQRT, x.node)),
}


def _approximate_functions(plant: Program, alive: str | None) -> Program:
    bounds = compute_episode_bounds(plant, alive)

    def rewrite_node(node: Node, args: list[Node]) -> Node | None:
        definition = get_definition(node)
        if definition is None or definition not in APPROXIMATIONS:
            return None
        result = APPROXIMATIONS[definition](Signal(args[0]), bounds[node.args[0]])
        return None if result is None else as_node(result)

    return plant.rewrite(rewrite_node)


def _combine_invariant_factors(plant: Program) -> Program:
    """Return `plant` with the factors and divisors that are constant in an episode combined outside the step loop."""
    uses = count_uses(plant.roots)
    invariants = {state.var for state in plant.states if state.next is state.var}
    for node in sort_topologically(plant.roots):
        if node.op is Op.CONST or (node.args and invariants.issuperset(node.args)):
            invariants.add(node)
    # 41 * (1 / 41) is below 1, so a quotient that is compared, as in `floor` and `%`, must remain a division.
    compared = {arg for node in uses if node.type is BOOL for arg in node.args}
    compared |= {node.args[0] for node in compared if node.op is Op.NEG}
    # The invariant and the varying factor of each product, both already rewritten.
    factorizations: dict[Node, tuple[Node, Node]] = {}

    def rewrite_node(node: Node, args: list[Node]) -> Node | None:
        if node.type is not FLOAT or node.op not in (Op.MUL, Op.DIV) or node in invariants:
            return None
        if node.op is Op.DIV and node in compared:
            return None
        index = next((index for index in (1, 0) if node.args[index] in invariants), None)
        if index is None or (node.op is Op.DIV and index == 0):
            return None
        factor = args[index] if node.op is Op.MUL else make_primitive(Op.DIV, make_const(1, FLOAT), args[index])
        original = node.args[1 - index]
        varying = args[1 - index]
        if uses[original] == 1:
            if varying.op is Op.SELECT and all(arm.op is Op.CONST for arm in (factor, *varying.args[1:])):
                return make_select(varying.args[0], *(make_primitive(Op.MUL, arm, factor) for arm in varying.args[1:]))
            if original in factorizations:
                inner_factor, varying = factorizations[original]
                factor = make_primitive(Op.MUL, factor, inner_factor)
        factorizations[node] = factor, varying
        return make_primitive(Op.MUL, varying, factor)

    return plant.rewrite(rewrite_node)


def _fuse_multiply_adds(plant: Program) -> Program:
    uses = count_uses(plant.roots)

    def rewrite_node(node: Node, args: list[Node]) -> Node | None:
        if node.op not in (Op.ADD, Op.SUB) or node.type is not FLOAT:
            return None
        for index in (1, 0):
            if args[index].op is Op.MUL and uses[node.args[index]] == 1:
                a, b = args[index].args
                addend = args[1 - index]
                if node.op is Op.SUB and index == 1:
                    a = make_primitive(Op.NEG, a)
                elif node.op is Op.SUB:
                    addend = make_primitive(Op.NEG, addend)
                return make_primitive(Op.MULADD, a, b, addend)
        return None

    return plant.rewrite(rewrite_node)
