"""Interval analysis of a Program: through loops, into calls, and from one step to the next.

Integer bounds are exact, and prove that an index is in range or that a sum does not overflow. Float bounds ignore
rounding and NaN.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from evoctl.graph.functions import get_definition, is_periodic_call
from evoctl.graph.node import LoopParts, Node, make_call
from evoctl.graph.ops import (
    FLOAT,
    INT,
    TYPE_BOUNDS,
    UNBOUNDED,
    Interval,
    IntInterval,
    Op,
    compute_int_bounds,
    evaluate_corners,
    is_subinterval,
    join_intervals,
)
from evoctl.graph.passes import count_uses, find_functions, schedule_blocks, sort_topologically
from evoctl.graph.program import Program

# Returns the bounds of a float node, given those of its arguments.
FloatRule = Callable[[Node, Sequence[Interval]], Interval]

_MAX_REPETITIONS = 32  # of one loop body, above which its iterations are not analyzed separately
_OVERFLOWING_OPS = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.ABS, Op.SHL})
_MONOTONIC_FLOAT_OPS = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.MIN, Op.MAX, Op.TO_FLOAT, Op.POW2})
_EPISODE_OPS = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.ABS, Op.MIN, Op.MAX, Op.SELECT})


def compute_float_bounds(node: Node, args: Sequence[Interval]) -> Interval:
    """Return the bounds of the float `node`, given the bounds `args` of its arguments."""
    op = node.op
    if op is Op.CONST:
        return UNBOUNDED if math.isnan(node.value) else (node.value, node.value)
    if op in (Op.MUL, Op.ABS) and node.args[0] is node.args[-1]:
        low, high = args[0]
        smallest = max(low, -high, 0.0)
        largest = max(-low, high)
        return (smallest, largest) if op is Op.ABS else (smallest * smallest, largest * largest)
    if op in _MONOTONIC_FLOAT_OPS or (op is Op.DIV and not args[1][0] <= 0 <= args[1][1]):
        corners = evaluate_corners(op, [map(float, arg) for arg in args])
        return UNBOUNDED if any(map(math.isnan, corners)) else (min(corners), max(corners))
    if op is Op.SELECT:
        return join_intervals(args[1:])
    if op is Op.TABLE:
        return min(node.values), max(node.values)
    definition = get_definition(node)
    return definition.bounds(*args) if definition else UNBOUNDED


def is_running_sum(carry: Node, update: Node, uses: Counter[Node]) -> bool:
    """Return whether `update` only adds to `carry`, and no other node in the loop uses a partial sum."""
    if update is carry:
        return uses[carry] == 1
    if uses[update] != 1:
        return False
    addends = {Op.ADD: update.args, Op.SUB: update.args[:1]}.get(update.op, ())
    return uses[carry] == 2 if carry in addends else any(is_running_sum(carry, addend, uses) for addend in addends)


def _compute_xor_bounds(node: Node, operands: Sequence[IntInterval]) -> IntInterval:
    """Return the bounds of a signed xor. Bits above the operands' highest equal the sign; `x ^ (x >> 31)` has none."""
    left, right = node.args
    magnitude = max(max(~low, high) for low, high in operands)
    if right.op is Op.SHR and right.args[0] is left and right.args[1].bounds == (31, 31):
        return 0, magnitude
    return -(1 << magnitude.bit_length()), (1 << magnitude.bit_length()) - 1


class IntervalAnalysis:
    """An abstract interpreter over intervals. Float operations are unbounded unless `float_rule` is given."""

    def __init__(self, float_rule: FloatRule = lambda *_: UNBOUNDED) -> None:
        self.bounds: dict[Node, Interval] = {}  # of each node, joined over all its evaluations
        self.overflows: set[Node] = set()  # the signed operations that can wrap
        self._float_rule = float_rule

    def evaluate(self, roots: Sequence[Node], assumptions: Mapping[Node, Interval]) -> list[Interval]:
        """Return the bounds of `roots`, given those of the nodes in `assumptions`.

        Any other variable can have any value of its type. All elements of an array share one interval.
        """
        frame = _Frame(self, roots, assumptions)
        frame.run_block(None)
        return [frame.values[root] for root in roots]

    def evaluate_node(self, node: Node, args: Sequence[Interval]) -> Interval:
        """Return the bounds of `node`, which is not part of a loop's structure, given those of its arguments."""
        match node.op:
            case Op.READ:
                return args[0]
            case Op.STACK:
                return join_intervals(args)
            case Op.SELECT:
                return join_intervals(args[1:])
        if node.type is FLOAT:
            return self._float_rule(node, args)
        type_bounds = TYPE_BOUNDS[node.type]
        if node.op is Op.CALL:
            return self.evaluate([node.function.result], dict(zip(node.function.params, args, strict=True)))[0]
        if not args or node.args[0].type is FLOAT:
            if node.op is not Op.TO_INT:
                return node.bounds
            low, high = (math.trunc(min(max(bound, type_bounds[0]), type_bounds[1])) for bound in args[0])
            return low, high
        operands = [(int(low), int(high)) for low, high in args]
        is_signed_xor = node.op is Op.XOR and node.type is INT
        bounds = _compute_xor_bounds(node, operands) if is_signed_xor else compute_int_bounds(node.op, operands)
        if bounds and is_subinterval(bounds, type_bounds):
            return bounds
        if node.type is INT and node.op in _OVERFLOWING_OPS:
            self.overflows.add(node)
        return type_bounds


class _Frame:
    """One evaluation of a graph, with the current interval of each node."""

    def __init__(self, analysis: IntervalAnalysis, roots: Sequence[Node], assumptions: Mapping[Node, Interval]) -> None:
        self.values: dict[Node, Interval] = {}
        self._analysis = analysis
        self._assumptions = assumptions
        self._blocks = schedule_blocks(roots)
        self._uses = count_uses(roots)
        self._loop_results: dict[Node, list[Interval]] = {}

    def run_block(self, index: Node | None) -> None:
        values = self.values
        bounds = self._analysis.bounds
        for node in self._blocks[index]:
            if node.op is Op.LOOP:
                self._loop_results[node] = self._run_loop(LoopParts.from_node(node))
                continue
            if node in self._assumptions:
                values[node] = self._assumptions[node]
            elif node.op is Op.RESULT:
                values[node] = self._loop_results[node.args[0]][node.position]
            elif node.op not in (Op.INDEX, Op.CARRY):
                values[node] = self._analysis.evaluate_node(node, [values[arg] for arg in node.args])
            bounds[node] = join_intervals([values[node], bounds.get(node, values[node])])

    def _run_loop(self, parts: LoopParts) -> list[Interval]:
        trip_count = parts.index.trip_count
        carried = [self.values[carry.args[1]] for carry in parts.carries]
        indices: list[Interval] = [(index, index) for index in range(trip_count)]
        if all(is_running_sum(*pair, self._uses) for pair in zip(parts.carries, parts.updates, strict=True)):
            # Widen each sum by the increments of all iterations but the last. One iteration then covers them all.
            indices = [(0, trip_count - 1)]
            if carried and trip_count > 1:
                increments = self._run_iteration(parts, indices[0], [(0, 0)] * len(carried))
                carried = [
                    (low + (trip_count - 1) * min(increment[0], 0), high + (trip_count - 1) * max(increment[1], 0))
                    for (low, high), increment in zip(carried, increments, strict=True)
                ]
        elif trip_count > _MAX_REPETITIONS and self._uses[parts.index] == len(parts.carries) + 1:
            # The body does not read the index, so one iteration from any carried values covers them all.
            indices = [(0, trip_count - 1)]
            carried = [TYPE_BOUNDS.get(carry.type, UNBOUNDED) for carry in parts.carries]
        collected = []
        for index in indices:
            carried = self._run_iteration(parts, index, carried)
            collected.append([self.values[value] for value in parts.collected])
        return [*carried, *map(join_intervals, zip(*collected, strict=True))]

    def _run_iteration(self, parts: LoopParts, index: Interval, carried: Sequence[Interval]) -> list[Interval]:
        self.values[parts.index] = index
        self.values.update(zip(parts.carries, carried, strict=True))
        self.run_block(parts.index)
        updates = [self.values[update] for update in parts.updates]
        # In generated code, a carry's variable also stores the update of the last iteration.
        bounds = self._analysis.bounds
        for carry, update in zip(parts.carries, updates, strict=True):
            bounds[carry] = join_intervals([bounds[carry], update])
        return updates


def narrow_call_bounds(call: Node) -> Node:
    """Return a copy of the integer `call` whose `bounds` follow from those of its arguments."""
    low, high = IntervalAnalysis().evaluate_node(call, [arg.bounds for arg in call.args])
    return make_call(call.function, call.args, bounds=(int(low), int(high)))


class OverflowAnalysis:
    """The bounds of a Program's integers for any input, any weights in their ranges, and any number of steps."""

    def __init__(self, program: Program) -> None:
        variables = [*program.weights, *(state.var for state in program.states)]
        assumptions = {var: var.declared_range for var in variables if var.type is not FLOAT and var.declared_range}
        roots = program.all_roots
        roots += [function.result for function in find_functions(roots) if function.result.type is FLOAT]
        while True:
            analysis = IntervalAnalysis()
            analysis.evaluate(roots, assumptions)
            # Induction: a state's declared range is valid only if it contains the initial and the next value.
            violated = [
                state.var
                for state in program.states
                if (assumed := assumptions.get(state.var))
                and join_intervals(analysis.bounds.get(node, assumed) for node in state) != assumed
            ]
            if not violated:
                break
            assumptions = {var: bounds for var, bounds in assumptions.items() if var not in violated}
        self._bounds = analysis.bounds
        self.overflows = analysis.overflows

    def get_bounds(self, node: Node) -> IntInterval:
        if node.type is FLOAT or node not in self._bounds:
            return node.bounds
        low, high = self._bounds[node]
        return max(int(low), node.bounds[0]), min(int(high), node.bounds[1])


def compute_episode_bounds(program: Program, alive: str | None) -> dict[Node, Interval]:
    """Return the bounds of each float node of `program`, in any step that starts with the state named `alive` true.

    Only `_EPISODE_OPS`, finite constants and periodic functions are bounded, in one pass without loop iteration.
    These bounds select fast-math approximations, so tighter ones would change seeded training results.
    """
    initial_bounds = _propagate_bounds([state.initial for state in program.states], {})
    next_bounds = _propagate_bounds(program.roots, {})
    for state in program.states:
        if state.var.name == alive:
            for node, (low, high) in _derive_constraints(state.next, is_true=True):
                next_bounds[node] = max(next_bounds[node][0], low), min(next_bounds[node][1], high)
    state_bounds = {
        state.var: join_intervals([initial_bounds[state.initial], next_bounds[state.next]]) for state in program.states
    }
    return initial_bounds | _propagate_bounds(program.roots, state_bounds)


def _propagate_bounds(roots: Sequence[Node], assumptions: Mapping[Node, Interval]) -> dict[Node, Interval]:
    bounds: dict[Node, Interval] = {}
    for node in sort_topologically(roots):
        if node.type is FLOAT and (
            node.op in _EPISODE_OPS or (node.op is Op.CONST and math.isfinite(node.value)) or is_periodic_call(node)
        ):
            bounds[node] = compute_float_bounds(node, [bounds[arg] for arg in node.args])
        else:
            bounds[node] = assumptions.get(node, UNBOUNDED)
    return bounds


def _derive_constraints(condition: Node, *, is_true: bool) -> Iterator[tuple[Node, Interval]]:
    """Yield the float bounds implied by the value of `condition`. A NaN violates them, but propagates regardless."""
    if condition.op is Op.NOT:
        yield from _derive_constraints(condition.args[0], is_true=not is_true)
    elif condition.op is (Op.AND if is_true else Op.OR):
        for operand in condition.args:
            yield from _derive_constraints(operand, is_true=is_true)
    elif condition.op in (Op.LT, Op.LE) and condition.args[0].type is FLOAT:
        lesser, greater = condition.args if is_true else condition.args[::-1]
        if lesser.op is Op.CONST:
            yield greater, (lesser.value, math.inf)
        elif greater.op is Op.CONST and lesser.op is Op.ABS:
            yield lesser.args[0], (-greater.value, greater.value)
        elif greater.op is Op.CONST:
            yield lesser, (-math.inf, greater.value)
