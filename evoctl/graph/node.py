"""Graph nodes and their constructors, which check types and fold constants.

A node belongs to the innermost loop whose index it depends on, so loop-invariant code is always hoisted.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from operator import attrgetter
from typing import Final

import numpy as np

from evoctl.errors import InputError
from evoctl.graph.ops import (
    BOOL,
    FLOAT,
    INT,
    OPS,
    TYPE_BOUNDS,
    Interval,
    IntInterval,
    Number,
    Op,
    Type,
    cast,
    compute_int_bounds,
    is_subinterval,
    join_intervals,
)

MAX_NODES = 100_000  # of a Program, with every call inlined
_MAX_TRACED_NODES = 2 * MAX_NODES  # a trace also creates nodes that no result depends on

_serials = itertools.count()
_node_budget: ContextVar[Iterator[int] | None] = ContextVar("node_budget", default=None)  # counts down
_NO_LOOPS: frozenset[Node] = frozenset()
_PRECEDENCE_HINT = " Put brackets around each comparison: (a > 0) & (b > 0)."
_TYPE_ERROR_HINTS = {
    Op.AND: _PRECEDENCE_HINT,
    Op.OR: _PRECEDENCE_HINT,
    Op.XOR: " For a power, write x**2.",
    Op.NOT: " Write ~(x > 0).",
}


class GraphError(InputError):
    """An operation that a Program cannot represent."""


@contextmanager
def limit_node_count() -> Iterator[None]:
    """Raise a `GraphError` in the block as soon as it has created far more nodes than a Program may have."""
    token = _node_budget.set(itertools.count(_MAX_TRACED_NODES, -1))
    try:
        yield
    finally:
        _node_budget.reset(token)


class Node:
    """One value in a graph. Create it with a `make_` function; only `name` may be assigned afterwards."""

    __slots__ = (
        "args",
        "bounds",
        "carry_count",
        "declared_range",
        "delay_steps",
        "function",
        "length",
        "loops",
        "name",
        "op",
        "position",
        "rounding_error",
        "serial",
        "trip_count",
        "type",
        "value",
        "values",
    )

    # Each of these exists only for the operations listed. For any other, reading it raises AttributeError.
    value: Number  # CONST
    values: tuple[Number, ...]  # TABLE
    declared_range: Interval | None  # VAR
    delay_steps: int  # VAR: of a state, the steps until it has its next value; see `State`
    function: Function  # CALL
    trip_count: int  # INDEX
    carry_count: int  # LOOP
    position: int  # CARRY and RESULT: among the loop's carries, which its collected arrays follow

    def __init__(
        self,
        op: Op,
        args: Sequence[Node],
        type: Type,
        *,
        length: int = 0,
        bounds: IntInterval | None = None,
        name: str = "",
    ) -> None:
        if (budget := _node_budget.get()) and next(budget) <= 0:
            raise GraphError(f"The step has over {MAX_NODES:,} operations, and is still being traced. Make it smaller.")
        self.op = op
        self.args = tuple(args)
        self.type = type
        self.length = length  # 0 for a scalar
        self.name = name  # a hint for generated code
        self.rounding_error = 0.0  # of a float constant: its float64 value minus `value`
        self.serial = next(_serials)  # greater than the serials of `args`
        type_bounds = TYPE_BOUNDS.get(type, (0, 0))
        # Of an integer node, for any input.
        self.bounds: Final = bounds if bounds and is_subinterval(bounds, type_bounds) else type_bounds
        self.loops = _NO_LOOPS  # the indices of the enclosing loops that the node depends on
        for arg in args:
            if arg.loops:
                self.loops |= arg.loops

    def __repr__(self) -> str:
        return f"<{self.type} {self.op} {self.name or self.serial}>"


@dataclass(frozen=True, eq=False)
class Function:
    """The traced body of a pure function of scalars. `name` is the id of its `FunctionDefinition`, if it has one."""

    name: str
    params: tuple[Node, ...]
    result: Node


@dataclass(frozen=True)
class LoopParts:
    """The arguments of a loop node. Each iteration assigns `updates` to `carries` and appends `collected` to arrays."""

    index: Node
    carries: tuple[Node, ...]
    updates: tuple[Node, ...]
    collected: tuple[Node, ...]

    @classmethod
    def from_args(cls, args: Sequence[Node], carry_count: int) -> LoopParts:
        values = tuple(args[1:])
        return cls(args[0], values[:carry_count], values[carry_count : 2 * carry_count], values[2 * carry_count :])

    @classmethod
    def from_node(cls, loop: Node) -> LoopParts:
        return cls.from_args(loop.args, loop.carry_count)


_ATTRIBUTE_KEYS: dict[Op, Callable[[Node], Hashable]] = {
    Op.CONST: lambda node: repr(node.value),  # distinguishes 0 from -0, and makes NaN equal to itself
    Op.TABLE: attrgetter("values"),
    Op.VAR: attrgetter("declared_range", "delay_steps"),
    Op.CALL: attrgetter("function"),
    Op.INDEX: attrgetter("trip_count"),
    Op.LOOP: attrgetter("carry_count"),
    Op.CARRY: attrgetter("position"),
    Op.RESULT: attrgetter("position"),
}


def get_attribute_key(node: Node) -> Hashable:
    """Return a key for comparing the operation-specific attribute of `node`, or None if it has no such attribute."""
    get_key = _ATTRIBUTE_KEYS.get(node.op)
    return get_key(node) if get_key else None


def require(condition: object, message: str) -> None:
    """Raise a `GraphError` with `message` unless `condition` is true."""
    if not condition:
        raise GraphError(message)


def get_common_type(nodes: Sequence[Node], context: str) -> Type:
    """Return the type of `nodes`, which must be scalars of one type. The error message names `context`."""
    type = nodes[0].type
    for node in nodes:
        if node.type is not type or node.length or node.op is Op.LOOP:
            actual = " and ".join("an array" if node.length else node.type for node in nodes)
            raise GraphError(f"'{context}' needs scalars of one type, not {actual}.")
    return type


def make_const(value: Number, type: Type) -> Node:
    if type is not type.widened:
        raise GraphError(f"{type} is a type for arrays only.")
    rounded = cast(value, type)
    node = Node(Op.CONST, (), type, bounds=None if type is FLOAT else (int(rounded), int(rounded)))
    node.value = rounded
    if type is FLOAT and math.isfinite(rounded):
        node.rounding_error = float(value) - rounded
    return node


def make_table(values: Iterable[Number], type: Type) -> Node:
    if type is FLOAT:  # one conversion for all values is much faster than `cast` for each
        with np.errstate(over="ignore"):
            items = tuple(np.fromiter(values, np.float64).astype(np.float32).tolist())
    else:
        items = tuple(cast(value, type.widened) for value in values)
    require(items and all(map(math.isfinite, items)), "A table needs at least one value, all finite.")
    bounds = None if type is FLOAT else (int(min(items)), int(max(items)))
    require(not bounds or is_subinterval(bounds, TYPE_BOUNDS[type]), f"A table's range {bounds} does not fit {type}.")
    node = Node(Op.TABLE, (), type, length=len(items), bounds=bounds)
    node.values = items
    return node


def make_var(
    name: str,
    type: Type,
    length: int = 0,
    range: Interval | None = None,
    *,
    assumed_bounds: IntInterval | None = None,
    delay_steps: int = 1,
) -> Node:
    """Return a scalar variable, or an array if `length` is positive.

    `range` is only a declaration: the `bounds` of dependent nodes ignore it, so they are valid for any input.
    They do rely on `assumed_bounds`, which a pass must remove from its result with `drop_assumed_bounds`.
    """
    require(length > 0 or (length == 0 and type is type.widened), f"'{name}' needs a positive length, not {length}.")
    require(delay_steps > 0, f"'{name}' needs a positive delay, not {delay_steps} steps.")
    node = Node(Op.VAR, (), type, length=length, bounds=assumed_bounds, name=name)
    node.declared_range = range
    node.delay_steps = delay_steps
    return node


def drop_assumed_bounds(var: Node) -> Node:
    """Return a copy of `var` without `assumed_bounds`, at the same position in topological order."""
    result = make_var(var.name, var.type, var.length, var.declared_range, delay_steps=var.delay_steps)
    result.serial = var.serial
    return result


def make_primitive(op: Op, *args: Node) -> Node:
    definition = OPS[op]
    if len(args) != definition.arity:
        raise GraphError(f"'{op}' takes {definition.arity} operands, not {len(args)}.")
    operand_type = get_common_type(args, op)
    if operand_type not in definition.operand_types:
        raise GraphError(f"'{op}' is not defined for {operand_type}.{_TYPE_ERROR_HINTS.get(op, '')}")
    type = definition.result_type or operand_type
    # Most nodes are float arithmetic on variables, with nothing to fold or to bound. LLVM folds fast-math operations.
    is_float_arithmetic = operand_type is type is FLOAT
    if is_float_arithmetic and not (definition.is_exportable and Op.CONST in (args[0].op, args[-1].op)):
        return Node(op, args, type)
    if args[0].op is args[-1].op is Op.CONST:
        return make_const(definition.evaluate(*(arg.value for arg in args)), type)
    if len(args) == 2 and (simplified := _simplify_binary(op, *args)):
        return simplified
    bounds = None if operand_type is FLOAT else compute_int_bounds(op, [arg.bounds for arg in args])
    return Node(op, args, type, bounds=(-127, 128) if op is Op.EXPONENT else bounds)


def _simplify_binary(op: Op, left: Node, right: Node) -> Node | None:
    """Return a simpler bit-exact equivalent, or None. For floats, `x + 0` and `x * 0` have none."""
    for operand, constant in ((left, right), (right, left)):
        if constant.op is not Op.CONST:
            continue
        if op is Op.MUL and constant.value == 1:
            return operand
        if op in (Op.AND, Op.OR) and constant.type is BOOL:
            return operand if constant.value == (op is Op.AND) else constant
        if op is Op.ADD and constant.value == 0 and constant.type is not FLOAT:
            return operand
    if left.type is FLOAT:
        # C compilers turn division by a power of two into a multiplication, which they may then contract.
        if op is Op.DIV and right.op is Op.CONST and abs(math.frexp(right.value)[0]) == 0.5:
            reciprocal = make_const(1 / right.value, FLOAT)
            return make_primitive(Op.MUL, left, reciprocal) if math.isfinite(reciprocal.value) else None
    elif op in (Op.SHL, Op.SHR, Op.SUB) and right.bounds == (0, 0):
        return left
    elif op is Op.ADD and left.op is Op.ADD and left.args[1].op is right.op is Op.CONST:
        return make_primitive(Op.ADD, left.args[0], make_primitive(Op.ADD, left.args[1], right))
    elif op in (Op.MIN, Op.MAX):
        for lower, upper in ((left, right), (right, left)):
            if lower.bounds[1] <= upper.bounds[0]:
                return lower if op is Op.MIN else upper
    return None


def make_select(condition: Node, if_true: Node, if_false: Node) -> Node:
    require(get_common_type([condition], "where") is BOOL, "A condition must be a comparison, such as x > 0.")
    type = get_common_type([if_true, if_false], "where")
    if condition.op is Op.CONST:
        return if_true if condition.value else if_false
    if if_true is if_false:
        return if_true
    bounds = join_intervals([if_true.bounds, if_false.bounds])
    return Node(Op.SELECT, (condition, if_true, if_false), type, bounds=bounds)


def make_stack(items: Sequence[Node]) -> Node:
    require(items, "An array needs at least one element.")
    bounds = join_intervals([item.bounds for item in items])
    return Node(Op.STACK, items, get_common_type(items, "stack"), length=len(items), bounds=bounds)


def make_read(array: Node, index: Node) -> Node:
    if get_common_type([index], "read") is not INT:
        raise GraphError(f"An index must be an integer, not {index.type}.")
    if not is_subinterval(index.bounds, (0, array.length - 1)):
        raise GraphError(f"An index with bounds {index.bounds} may fall outside 0..{array.length - 1}.")
    if index.op is Op.CONST and array.op is Op.STACK:
        return array.args[int(index.value)]
    if index.op is Op.CONST and array.op is Op.TABLE:
        return make_const(array.values[int(index.value)], array.type.widened)
    return Node(Op.READ, (array, index), array.type.widened, bounds=array.bounds)


def make_call(function: Function, args: Sequence[Node], *, bounds: IntInterval | None = None) -> Node:
    """Return a call of `function`. `bounds`, if the caller has proven them for `args`, replace those of its result."""
    expected = [param.type for param in function.params]
    actual = [get_common_type([arg], function.name) for arg in args]
    if actual != expected:
        raise GraphError(f"'{function.name}' takes ({', '.join(expected)}), not ({', '.join(actual)}).")
    node = Node(Op.CALL, args, function.result.type, bounds=bounds or function.result.bounds)
    node.function = function
    return node


def make_loop_index(trip_count: int) -> Node:
    require(0 < trip_count < 2**31, f"A loop needs 1 to 2**31 - 1 iterations, not {trip_count}.")
    index = Node(Op.INDEX, (), INT, bounds=(0, trip_count - 1))
    index.trip_count = trip_count
    index.loops = frozenset([index])
    return index


def make_carry(index: Node, initial: Node, position: int, *, bounds: IntInterval | None = None) -> Node:
    """Return carry number `position` of the loop over `index`. The caller must have proven `bounds`."""
    require(index.op is Op.INDEX and index not in initial.loops, "A carry must be initialized outside its loop.")
    node = Node(Op.CARRY, (index, initial), get_common_type([initial], "loop"), bounds=bounds)
    node.position = position
    return node


def make_loop(parts: LoopParts) -> Node:
    index = parts.index
    carry_count = len(parts.carries)
    require(index.op is Op.INDEX, f"A loop's first argument must be an 'index', not '{index.op}'.")
    require(carry_count == len(parts.updates), f"A loop has {carry_count} carries but {len(parts.updates)} updates.")
    for position, (carry, update) in enumerate(zip(parts.carries, parts.updates, strict=True)):
        if carry.op is not Op.CARRY or carry.args[0] is not index or carry.position != position:
            raise GraphError(f"A loop's carry {position} must be a 'carry' with that position and the loop's index.")
        get_common_type([carry, update], "loop")
    for value in parts.collected:
        get_common_type([value], "loop")
    node = Node(Op.LOOP, (index, *parts.carries, *parts.updates, *parts.collected), BOOL)
    node.carry_count = carry_count
    node.loops -= {index}
    require(all(outer.serial < index.serial for outer in node.loops), "A value escaped from its loop.")
    return node


def make_loop_result(loop: Node, position: int) -> Node:
    """Return result number `position` of `loop`: the final carries come first, then the collected arrays."""
    require(loop.op is Op.LOOP, f"A result's argument must be a 'loop', not '{loop.op}'.")
    parts = LoopParts.from_node(loop)
    values = (*parts.updates, *parts.collected)
    require(0 <= position < len(values), f"A loop with {len(values)} results has no result {position}.")
    value = values[position]
    length = 0 if position < len(parts.carries) else parts.index.trip_count
    node = Node(Op.RESULT, (loop,), value.type, length=length, bounds=value.bounds)
    node.position = position
    return node


def rebuild_node(node: Node, args: Sequence[Node]) -> Node:
    """Return the operation of `node` applied to `args`, with constants folded. A leaf is returned unchanged."""
    if node.op in OPS:
        return make_primitive(node.op, *args)
    match node.op:
        case Op.CONST | Op.TABLE | Op.VAR:
            return node
        case Op.SELECT:
            return make_select(*args)
        case Op.READ:
            return make_read(*args)
        case Op.CALL:
            return make_call(node.function, args)
        case Op.STACK:
            return make_stack(args)
        case Op.INDEX:
            return make_loop_index(node.trip_count)
        case Op.CARRY:
            return make_carry(args[0], args[1], node.position)
        case Op.LOOP:
            return make_loop(LoopParts.from_args(args, node.carry_count))
    return make_loop_result(args[0], node.position)
