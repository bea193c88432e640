"""The conversion pass: each float of a Program becomes a `FixedPoint`. Loops, selects and names are preserved."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from evoctl.graph import (
    FLOAT,
    INT,
    UINT,
    Array,
    Interval,
    Node,
    Op,
    Program,
    Signal,
    Type,
    convert,
    get_definition,
    set_name_hint,
    where,
)
from evoctl.graph import node as nodes
from evoctl.graph.intervals import is_running_sum
from evoctl.graph.node import LoopParts
from evoctl.graph.ops import TYPE_BOUNDS, IntInterval, join_intervals
from evoctl.graph.passes import count_uses, inline_calls, rewrite, schedule_blocks, sort_topologically, substitute
from evoctl.graph.program import State
from evoctl.graph.tracing import as_node
from evoctl.quantization.fixed_point import (
    INT16_MAX,
    INT32_MAX,
    FixedPoint,
    Real,
    add_term,
    align_addends,
    align_scales,
    as_fixed_point,
    as_int_signal,
    clamp_counts,
    compare_values,
    divide,
    floor_power_of_two,
    multiply,
    requantize,
    round_outward,
    saturate,
    select_extremum,
    sum_values,
)
from evoctl.quantization.ranges import Feedback, classify_feedback
from evoctl.quantization.rules import (
    ELISION_RULES,
    FIXED_POINT_RULES,
    UNSUPPORTED_FUNCTIONS,
    QuantizationError,
    truncate_to_int,
)

# The conversion of a node: a Real for a float, a list of Reals for a partial sum, and a Node for any other type.
type Converted = Any


def prepare_program(program: Program) -> Program:
    """Return `program` without its finiteness guards, and with each call that has no fixed-point rule inlined."""

    def lower_call(node: Node, args: list[Node]) -> Node | None:
        if node.op is not Op.CALL:
            return None
        function = node.function
        if all(arg.op is Op.CONST for arg in args):
            return inline_calls([nodes.make_call(function, args)])[0]
        definition = get_definition(node)
        if definition in FIXED_POINT_RULES:
            return None
        if definition in ELISION_RULES:
            return ELISION_RULES[definition](*args)
        if definition in UNSUPPORTED_FUNCTIONS:
            raise _make_unsupported_error(function.name)
        body = rewrite([function.result], lower_call)
        return substitute(body, dict(zip(function.params, args, strict=True)))[0]

    program = program.rewrite(lower_call)
    if any(guard.condition.op is not Op.CONST for guard in program.guards):
        raise QuantizationError("it has a guard other than a finiteness test, which an integer step cannot report")
    return replace(program, guards=(), fallback={})


def make_bounded_var(name: str, type: Type, length: int, bounds: IntInterval) -> Node:
    """Return a variable that declares `bounds` as its range, and assumes them until `finalize_program`."""
    return nodes.make_var(name, type, length, None if bounds == TYPE_BOUNDS[type] else bounds, assumed_bounds=bounds)


def finalize_program(program: Program) -> Program:
    """Return `program` without the assumed bounds of its variables, so that the overflow analysis must prove them."""
    variables = (*program.inputs, *program.weights, *(state.var for state in program.states))
    return program.replace_variables(
        {var: nodes.drop_assumed_bounds(var) for var in variables},
        lambda node, args: _read_element(*args).node if node.op is Op.READ else None,
    )


class Converter:
    """Converts the nodes of a prepared Program on demand, and each at most once."""

    def __init__(self, program: Program, ranges: Mapping[Node, Interval], sources: Mapping[Node, FixedPoint]) -> None:
        """`sources` has the converted readings and weights: an array if it has one resolution, else its reads."""
        self._program = program
        self._ranges = ranges
        self._values: dict[Node, Converted] = {node: replace(x, range=ranges[node]) for node, x in sources.items()}
        self._sources = {*sources, *(node.args[0] for node in sources if node.op is Op.READ)}
        self._blocks = schedule_blocks(program.roots)
        self._use_counts = count_uses(program.roots)
        self._states = {state.var: state for state in program.states}
        # The terms of a chain of additions are collected and aligned together.
        self._partial_sums = {
            arg
            for node in filter(_is_float_sum, self._use_counts)
            for arg in filter(_is_float_sum, node.args)
            if self._use_counts[arg] == 1 and not arg.name and not self._is_reading_difference(arg)
        }
        self._accumulators: set[Node] = set()

    def convert_root(self, root: Node) -> Converted:
        """Convert `root` and its remaining dependencies, and return its conversion."""
        for node in sort_topologically([root]):
            if not node.loops and node not in self._values:
                self._convert_node(node)
        return self._values[root]

    def convert_states(self) -> tuple[State, ...]:
        return tuple(map(self._convert_state, self._program.states))

    def _convert_state(self, state: State) -> State:
        var = self.convert_root(state.var)
        next_value = self.convert_root(state.next)
        if state.var.type is not FLOAT:
            return State(var, state.initial, next_value)
        initial_counts = requantize(state.initial.value, var.resolution, *var.bounds)
        next_counts = requantize(next_value, var.resolution, *var.bounds)
        return State(var.counts.node, initial_counts.node, next_counts.node)

    def _convert_state_var(self, state: State) -> Converted:
        var = state.var
        if var.type is not FLOAT:
            low, high = var.declared_range or TYPE_BOUNDS[var.type]
            return make_bounded_var(var.name, var.type, 0, (int(low), int(high)))
        initial = state.initial.value
        feedback = classify_feedback(state, self._program)
        if feedback is Feedback.NONE:
            stored_values = align_scales([self.convert_root(state.next), initial])
            resolution = stored_values[0].resolution
            bounds = join_intervals(x.bounds for x in stored_values)
        else:
            is_saturating = feedback is Feedback.SATURATING
            state_range = join_intervals([self._ranges[state.next if is_saturating else var], (initial, initial)])
            resolution = _fit_resolution(state_range, INT16_MAX if is_saturating else INT32_MAX >> 1)
            bounds = round_outward(state_range, resolution)
        counts = make_bounded_var(var.name, INT, 0, bounds)
        if feedback is Feedback.ACCUMULATING:
            self._accumulators.add(counts)
        return FixedPoint(Signal(counts), resolution)

    def _convert_node(self, node: Node) -> None:
        if node in self._sources or node.op in (Op.INDEX, Op.CARRY):
            return
        value = self._convert_loop(node) if node.op is Op.LOOP else self._convert_operation(node)
        if isinstance(value, FixedPoint):
            value = replace(value, range=self._ranges[node])
        self._values[node] = value
        if node.name and isinstance(value, FixedPoint | Node):
            set_name_hint(value.counts if isinstance(value, FixedPoint) else Signal(value), node.name)

    def _convert_operation(self, node: Node) -> Converted:
        args = [self._values[arg] for arg in node.args]
        if node.op is Op.RESULT:
            return args[0][node.position]
        if node.op is Op.VAR:
            return self._convert_state_var(self._states[node])
        if node.type is FLOAT:
            return self._convert_float(node, args)
        if node.args and node.args[0].type is FLOAT:
            if node.op is Op.EXPONENT:
                raise _make_unsupported_error(node.op)
            result = truncate_to_int(align_scales(args)[0]) if node.op is Op.TO_INT else compare_values(node.op, *args)
            return as_node(result, node.type)
        if node.op is Op.READ:
            return _read_element(*args).node
        return nodes.rebuild_node(node, args)

    def _convert_float(self, node: Node, args: list[Converted]) -> Converted:
        match node.op:
            case Op.CONST:
                return node.value
            case Op.TABLE:
                resolution = _fit_resolution(node.values, INT16_MAX)
                table = nodes.make_table(np.rint(np.divide(node.values, resolution)), Type.INT16)
                return FixedPoint(Signal(table), resolution)
            case Op.READ:
                return FixedPoint(_read_element(args[0].counts.node, args[1]), args[0].resolution)
            case Op.STACK:
                return _stack_values(args)
            case Op.SELECT:
                if_true, if_false = align_scales(args[1:])
                return FixedPoint(where(Signal(args[0]), if_true.counts, if_false.counts), if_true.resolution)
            case Op.CALL:
                return FIXED_POINT_RULES[get_definition(node)](*map(as_fixed_point, args))
            case Op.TO_FLOAT:
                return FixedPoint(Signal(args[0]), 1.0)
            case Op.ADD | Op.SUB:
                return self._convert_sum(node, args)
            case Op.MUL:
                return multiply(*args)
            case Op.DIV:
                return divide(*args)
            case Op.NEG:
                return multiply(args[0], -1.0)
            case Op.MIN | Op.MAX:
                return select_extremum(node.op, *args)
            case Op.ABS:
                x = as_fixed_point(args[0])
                return FixedPoint(abs(clamp_counts(x.counts, -INT32_MAX, INT32_MAX)), abs(x.resolution))
        raise _make_unsupported_error(node.op)

    def _is_reading_difference(self, node: Node) -> bool:
        """Return whether `node` subtracts from a reading its value in the previous step."""
        current, previous = node.args
        is_difference = node.op is Op.SUB and previous in self._states and self._states[previous].next is current
        return is_difference and current.op is Op.READ and current.args[0] in self._program.inputs

    def _convert_sum(self, node: Node, args: list[Converted]) -> Converted:
        if self._is_reading_difference(node) and args[0].resolution == args[1].resolution:
            # Unsigned subtraction wraps by definition, so the difference is correct when a counter rolls over.
            current, previous = (convert(x.counts, UINT) for x in args)
            return FixedPoint(convert(current - previous, INT), args[0].resolution)
        left, right = (arg if isinstance(arg, list) else [arg] for arg in args)
        terms = left + [multiply(term, -1.0) if node.op is Op.SUB else term for term in right]
        if node in self._partial_sums:
            return terms
        if any(isinstance(term, FixedPoint) and term.counts.node in self._accumulators for term in terms):
            # Headroom for a reading far outside its range would cost an integrator its least significant bits.
            terms = list(map(saturate, terms))
        return sum_values(terms)

    def _convert_loop(self, loop: Node) -> list[Converted]:
        """Return the results of `loop`. It stays a loop if each float that it carries is a running sum."""
        parts = LoopParts.from_node(loop)
        if any(
            carry.type is FLOAT and not is_running_sum(carry, update, self._use_counts)
            for carry, update in zip(parts.carries, parts.updates, strict=True)
        ):
            return self._unroll_loop(parts)
        index = nodes.make_loop_index(parts.index.trip_count)
        initial_values = [self._values[carry.args[1]] for carry in parts.carries]
        # A running sum's resolution depends on its increment, so convert the body first, with the sum set to 0.
        carries: list[Converted] = [
            0.0 if carry.type is FLOAT else nodes.make_carry(index, initial_values[position], position)
            for position, carry in enumerate(parts.carries)
        ]
        updates = self._convert_iteration(parts, index, carries)
        resolutions: list[float | None] = [None] * len(carries)  # of each result; None if it was not a float
        for position, carry in enumerate(parts.carries):
            if carry.type is FLOAT:
                running_sum = _make_running_sum(index, position, initial_values[position], updates[position])
                carries[position], updates[position], resolutions[position] = running_sum
            carries[position].name = carry.name
        collected = []
        for node in parts.collected:
            value = self._values[node]
            fixed_point = None if isinstance(value, Node) else as_fixed_point(value)
            collected.append(fixed_point.counts.node if fixed_point else value)
            resolutions.append(fixed_point.resolution if fixed_point else None)
        converted_loop = nodes.make_loop(LoopParts(index, tuple(carries), tuple(updates), tuple(collected)))
        results = [nodes.make_loop_result(converted_loop, position) for position in range(len(resolutions))]
        return [
            FixedPoint(Signal(result), resolution) if resolution else result
            for result, resolution in zip(results, resolutions, strict=True)
        ]

    def _unroll_loop(self, parts: LoopParts) -> list[Converted]:
        """Return the results of the unrolled loop, in which a carry can have another resolution in each iteration."""
        carried = [self._values[carry.args[1]] for carry in parts.carries]
        rows = []
        for iteration in range(parts.index.trip_count):
            carried = self._convert_iteration(parts, nodes.make_const(iteration, INT), carried)
            rows.append([self._values[node] for node in parts.collected])
        arrays = (
            nodes.make_stack(column) if isinstance(column[0], Node) else _stack_values(column)
            for column in zip(*rows, strict=True)
        )
        return [*carried, *arrays]

    def _convert_iteration(self, parts: LoopParts, index: Node, carried: Sequence[Converted]) -> list[Converted]:
        """Convert the loop's body for `index` and the `carried` values, and return the updates."""
        self._values[parts.index] = index
        self._values.update(zip(parts.carries, carried, strict=True))
        for node in self._blocks[parts.index]:
            self._convert_node(node)
        return [self._values[update] for update in parts.updates]


def _make_running_sum(index: Node, position: int, initial: Real, increment: Real) -> tuple[Node, Node, float]:
    """Return the carry, the update and the resolution of a sum that adds `increment` in each iteration of `index`."""
    initial_term, term = align_addends([initial, increment], [1, index.trip_count])
    initial_counts = add_term(as_int_signal(0), initial_term).node
    # The carry is the sum before an iteration, so it contains at most `trip_count - 1` increments.
    low, high = sorted(bound * (index.trip_count - 1) * int(np.sign(term.resolution)) for bound in term.bounds)
    bounds = (initial_counts.bounds[0] + min(low, 0), initial_counts.bounds[1] + max(high, 0))
    carry = nodes.make_carry(index, initial_counts, position, bounds=bounds)
    return carry, add_term(Signal(carry), term).node, abs(term.resolution)


def _fit_resolution(values: Sequence[float], max_count: int) -> float:
    """Return a power of two at which the largest magnitude in `values` is between half of `max_count` and all of it."""
    return 2 * floor_power_of_two((max(map(abs, values)) or 1.0) / max_count)


def _is_float_sum(node: Node) -> bool:
    return node.op in (Op.ADD, Op.SUB) and node.type is FLOAT


def _read_element(array: Node, index: Node) -> Signal:
    element: Signal = Array(array)[Signal(index)]
    return element


def _stack_values(values: Sequence[Real]) -> FixedPoint:
    items = align_scales(list(map(saturate, values)))
    return FixedPoint(Signal(nodes.make_stack([x.counts.node for x in items])), items[0].resolution)


def _make_unsupported_error(operation: str) -> QuantizationError:
    return QuantizationError(f"it uses {operation}, which is implemented only in floating point. Use float32")
