"""Double-float arithmetic for the parts of a plant's Program that float32 cannot resolve.

A value is the sum of two float32 numbers, which gives about 48 bits (Dekker, 1971). Every device already supports
the operations, and the rest of the Program keeps its speed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from evoctl.graph import functions
from evoctl.graph import node as nodes
from evoctl.graph.functions import get_definition, is_periodic_call
from evoctl.graph.node import LoopParts, Node
from evoctl.graph.ops import FLOAT, OPS, Op
from evoctl.graph.passes import LEAF_OPS, get_value_sources, sort_topologically
from evoctl.graph.program import Program, State
from evoctl.graph.tracing import Signal, Value, as_node, where

LOW_SUFFIX = "_low"  # of the state that holds another state's rounding error

_ARITHMETIC_OPS = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG)
_SUPPORTED_OPS = (*_ARITHMETIC_OPS, Op.ABS, Op.MIN, Op.MAX, Op.SELECT, Op.CARRY, Op.RESULT)
_SMALL_FACTOR = 0.25  # a term with a smaller constant factor is an increment, for which float32 suffices
_CANCELLATION_RATIO = 2.0**8
_SPLITTER = 2.0**12 + 1


class _Pair(NamedTuple):
    high: Signal  # the value, rounded to float32
    low: Value = None  # the rounding error; None if it is zero


def compensate_rounding(program: Program, state_names: Collection[str]) -> Program:
    """Return `program` with double-float arithmetic where float32 loses significant digits.

    That is the update of each state in `state_names`, each sum in which large constants cancel, and each angle or
    dividend that grows with those states or with an integer counter.
    """
    graph = sort_topologically(program.roots)
    precise: set[Node] = set()
    states = []
    for state in program.states:
        if state.var.name in state_names and state.next is not state.var:
            path = _find_dependents(_find_operands([state.next], _is_increment), {state.var})
            precise |= path
            states += [state] if path else []
    growing = {state.var for state in states} | {node for node in graph if _is_counter(node)}
    growing = _find_dependents(filter(_is_supported, graph), growing)
    periodic = {node for node in graph if _is_periodic(node) and node.args[0] in growing}
    precise |= _find_operands([*periodic, *(node.args[0] for node in periodic), *_find_cancellations(graph)])
    if not precise:
        return program
    return _Rewriter(precise, periodic, states).rewrite_program(program)


def _is_supported(node: Node) -> bool:
    return node.type is FLOAT and (node.op in _SUPPORTED_OPS or get_definition(node) is functions.wrap)


def _is_counter(node: Node) -> bool:
    """Return whether `node` converts an integer input, such as the step number, to a float."""
    return node.op is Op.TO_FLOAT and node.args[0].op is Op.READ


def _is_periodic(node: Node) -> bool:
    return is_periodic_call(node) or _get_modulus(node) is not None


def _get_modulus(node: Node) -> Node | None:
    """Return `b` if `node` is the remainder `a - b * floor(a / b)`, in any form that constant folding gives it."""
    if node.op is not Op.SUB:
        return None
    dividend, multiple = node.args
    if get_definition(multiple) is functions.floor and multiple.args[0] is dividend:
        return nodes.make_const(1, FLOAT)
    if multiple.op is not Op.MUL or get_definition(multiple.args[1]) is not functions.floor:
        return None
    modulus = multiple.args[0]
    quotient = multiple.args[1].args[0]
    if quotient.op is Op.DIV:
        return modulus if quotient.args == (dividend, modulus) else None
    is_scaled = quotient.op is Op.MUL and quotient.args[0] is dividend and quotient.args[1].op is modulus.op is Op.CONST
    return modulus if is_scaled and quotient.args[1].value * modulus.value == 1 else None


def _is_increment(node: Node) -> bool:
    if node.op is Op.MUL:
        return any(arg.op is Op.CONST and abs(arg.value) < _SMALL_FACTOR for arg in node.args)
    return node.op is Op.DIV and node.args[1].op is Op.CONST and abs(node.args[1].value) > 1 / _SMALL_FACTOR


def _find_operands(roots: Iterable[Node], is_excluded: Callable[[Node], bool] = lambda _: False) -> set[Node]:
    """Return the supported operations that `roots` are computed from, without crossing any other operation."""
    result: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in result and _is_supported(node) and not is_excluded(node):
            result.add(node)
            pending += get_value_sources(node)
    return result


def _find_dependents(candidates: Iterable[Node], sources: set[Node]) -> set[Node]:
    """Return the `candidates` that depend on `sources` through other candidates."""
    result = set(sources)
    for node in sorted(candidates, key=lambda node: node.serial):
        if not result.isdisjoint(get_value_sources(node)):
            result.add(node)
    return result if len(result) > len(sources) else set()


def _find_cancellations(graph: Sequence[Node]) -> list[Node]:
    """Return the sums whose operands have large constant terms that cancel, such as `(1e6 + x) - 1e6`."""
    offsets: dict[Node, float] = defaultdict(float)  # each node's value if all variables were zero
    result = []
    for node in graph:
        if node.type is FLOAT and node.op is Op.CONST:
            offsets[node] = node.value
        elif node.type is FLOAT and node.op in _ARITHMETIC_OPS:
            operands = [offsets[arg] for arg in node.args]
            offset = OPS[node.op].evaluate(*operands)
            offsets[node] = offset if math.isfinite(offset) else 0.0
            if node.op in (Op.ADD, Op.SUB) and min(map(abs, operands)) > _CANCELLATION_RATIO * max(abs(offset), 1):
                result.append(node)
    return result


class _Rewriter:
    def __init__(self, precise: set[Node], periodic: set[Node], states: Sequence[State]) -> None:
        self._precise = precise
        self._periodic = periodic
        self._states = states
        self._low_variables = {state.var: nodes.make_var(state.var.name + LOW_SUFFIX, FLOAT) for state in states}
        self._pairs: dict[Node, _Pair] = {}
        self._low_positions: dict[Node, int] = {}  # of the additional carry that holds a carry's low part

    def rewrite_program(self, program: Program) -> Program:
        graph = sort_topologically([*program.all_roots, *(state.var for state in program.states)])
        for loop in (node for node in graph if node.op is Op.LOOP):
            carries = [carry for carry in LoopParts.from_node(loop).carries if carry in self._precise]
            self._low_positions |= {carry: position for position, carry in enumerate(carries, loop.carry_count)}
        for node in graph:
            self._pairs[node] = self._rewrite_node(node)
        states = (State(*(self._pairs[node].high.node for node in state)) for state in program.states)
        outputs = {name: tuple(self._pairs[node].high.node for node in row) for name, row in program.outputs.items()}
        low_states = (
            State(self._low_variables[state.var], self._get_low(state.initial), self._get_low(state.next))
            for state in self._states
        )
        return replace(program, states=(*states, *low_states), outputs=outputs).rewrite(lambda *_: None)

    def _get_low(self, node: Node) -> Node:
        low = self._pairs[node].low
        return as_node(0.0 if low is None else low, FLOAT)

    def _rewrite_node(self, node: Node) -> _Pair:
        if node in self._low_variables:
            return _Pair(Signal(node), Signal(self._low_variables[node]))
        if node.op in LEAF_OPS:
            return _Pair(Signal(node), node.rounding_error or None)
        args = [self._pairs[arg] for arg in node.args]
        if node.op is Op.LOOP:
            return _Pair(Signal(self._rewrite_loop(LoopParts.from_node(node))))
        if node in self._periodic and get_definition(node) in (functions.sin, functions.cos):
            args = [_wrap(args[0])]
        rounded = Signal(nodes.rebuild_node(node, [arg.high.node for arg in args]))
        if node.op is Op.CARRY and node in self._low_positions:
            low = nodes.make_carry(args[0].high.node, self._get_low(node.args[1]), self._low_positions[node])
            return _Pair(rounded, Signal(low))
        if node.op is Op.RESULT and node in self._precise:
            position = self._low_positions.get(LoopParts.from_node(node.args[0]).carries[node.position])
            return _Pair(rounded, position and Signal(nodes.make_loop_result(args[0].high.node, position)))
        if node in self._periodic and (modulus := _get_modulus(node)):
            # The float32 quotient can be off by one, so reduce the remainder again.
            divisor = self._pairs.get(modulus) or _Pair(Signal(modulus))
            remainder = _add(args[0], _negate(args[1]))
            return _add(remainder, _multiply(_Pair(-functions.floor(remainder.high / divisor.high)), divisor))
        if node in self._precise:
            return _apply_operation(node.op, rounded, args)
        if node.op in (Op.ADD, Op.SUB) and any(isinstance(arg.low, Signal) for arg in args):
            # If the high parts cancel, their difference is exact and the low parts are significant.
            right = args[1] if node.op is Op.ADD else _negate(args[1])
            return _Pair(rounded + _sum_terms(args[0].low, right.low))
        return _Pair(rounded)

    def _rewrite_loop(self, parts: LoopParts) -> Node:
        precise = [position for position, carry in enumerate(parts.carries) if carry in self._low_positions]

        def rewrite_values(values: Sequence[Node], low_positions: Sequence[int]) -> tuple[Node, ...]:
            highs = (self._pairs[value].high.node for value in values)
            return (*highs, *(self._get_low(values[position]) for position in low_positions))

        carries = rewrite_values(parts.carries, precise)
        updates = rewrite_values(parts.updates, precise)
        return nodes.make_loop(LoopParts(self._pairs[parts.index].high.node, carries, updates, ()))


def _apply_operation(op: Op, rounded: Signal, args: Sequence[_Pair]) -> _Pair:
    """Return the result of `op` on `args`, of which `rounded` is the float32 result on the high parts."""
    a = args[0]
    b = args[-1]
    match op:
        case Op.ADD:
            return _add(a, b)
        case Op.SUB:
            return _add(a, _negate(b))
        case Op.MUL:
            return _multiply(a, b)
        case Op.DIV:
            remainder = _add(a, _negate(_multiply(_Pair(rounded), b)))
            return _normalize(rounded, remainder.high / b.high)
        case Op.NEG:
            return _negate(a)
        case Op.ABS:
            return _Pair(rounded, _select_low(a.high < 0, _negate(a), a))
        case Op.MIN | Op.MAX:
            difference = (a.high - b.high) + _sum_terms(a.low, _negate(b).low)
            return _Pair(rounded, _select_low(difference < 0 if op is Op.MIN else difference > 0, a, b))
        case Op.SELECT:
            return _Pair(rounded, _select_low(a.high, args[1], b))
    return _wrap(a)


def _sum_terms(*terms: Value) -> Value:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else 0.0


def _select_low(condition: Signal, if_true: _Pair, if_false: _Pair) -> Value:
    if if_true.low is None and if_false.low is None:
        return None
    return where(condition, _sum_terms(if_true.low), _sum_terms(if_false.low))


def _negate(a: _Pair) -> _Pair:
    return _Pair(-a.high, None if a.low is None else -a.low)


def _normalize(high: Signal, low: Signal) -> _Pair:
    """Return `high + low` as a pair. An infinite `high`, whose `low` is NaN, and a zero's sign are preserved."""
    is_inexact = abs(low) > 0
    total = where(is_inexact, high + low, high)
    return _Pair(total, where(is_inexact, low - (total - high), 0.0))


def _add(a: _Pair, b: _Pair) -> _Pair:
    """Add with Knuth's TwoSum."""
    total = a.high + b.high
    b_part = total - a.high
    error = (a.high - (total - b_part)) + (b.high - b_part)
    return _normalize(total, _sum_terms(error, a.low, b.low))


def _split_mantissa(value: Signal) -> tuple[Signal, Signal]:
    """Return two 12-bit halves of `value`, whose products are exact."""
    scaled = value * _SPLITTER
    upper = scaled - (scaled - value)
    return upper, value - upper


def _multiply(a: _Pair, b: _Pair) -> _Pair:
    """Multiply with Dekker's TwoProduct."""
    product = a.high * b.high
    a_upper, a_lower = _split_mantissa(a.high)
    b_upper, b_lower = _split_mantissa(b.high)
    error = ((a_upper * b_upper - product) + a_upper * b_lower + a_lower * b_upper) + a_lower * b_lower
    cross_terms = (x.low * y.high for x, y in ((a, b), (b, a)) if x.low is not None)
    return _normalize(product, _sum_terms(error, *cross_terms))


def _wrap(angle: _Pair) -> _Pair:
    turn = nodes.make_const(-math.tau, FLOAT)
    turn_count = functions.round_nearest(angle.high * (1 / math.tau))
    return _add(angle, _multiply(_Pair(turn_count), _Pair(Signal(turn), turn.rounding_error)))
