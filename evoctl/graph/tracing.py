"""Signals: symbolic scalars that record the operations applied to them as graph nodes.

The functions here also accept numbers and NumPy arrays, so the same formula can be traced or evaluated directly.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from evoctl.graph import node as nodes
from evoctl.graph.node import GraphError, LoopParts, Node, require
from evoctl.graph.ops import BOOL, FLOAT, FLOAT_MAX, INT, TYPE_BOUNDS, UINT, Op, Type, is_subinterval
from evoctl.graph.symbolic_array import apply_elementwise, enable_linear_algebra

# The implementations of NumPy's functions on signals, by name. `evoctl.graph.numpy_functions` fills it.
NUMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {}

# By function, the trailing parameters that may be passed by keyword.
_KEYWORDS = {
    "around": ("decimals",),
    "clip": ("min", "max"),
    "interp": ("xp", "fp"),
    "round": ("decimals",),
    "select": ("default",),
}


class SymbolicScalar:
    """The base class of symbolic numbers. It dispatches Python's and NumPy's functions to `_compute`."""

    __slots__ = ()

    def _compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Return the result of the NumPy `function` on scalar `operands`."""
        raise NotImplementedError

    def _broadcast(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        if not any(map(is_vector, operands)):
            return self._compute(function, *operands)
        return apply_elementwise(functools.partial(self._compute, function), operands)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = (None,), **options: Any) -> Any:
        if method != "__call__":
            raise _make_unsupported_error(f"{ufunc.__name__}.{method}")
        result = self._broadcast(ufunc, _to_positional_args(ufunc.__name__, operands, options) if options else operands)
        if is_vector(target := out[0]) and target.dtype == object:  # `vector += x` must mutate the array in place
            target[...] = result
            return target
        return result

    def __array_function__(self, function: Callable[..., Any], _: Any, operands: Any, options: Any) -> Any:
        if function is np.ndim:
            return 0
        if (name := function.__name__) not in NUMPY_FUNCTIONS:
            raise _make_unsupported_error(name)
        operands = _to_positional_args(name, operands, options)
        return self._broadcast(function, operands) if name in ("clip", "where") else self._compute(function, *operands)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Return `np.<name>` as a method: NumPy applies `np.sin` to an object array by calling each element's `sin`."""
        if name not in NUMPY_FUNCTIONS:
            raise AttributeError(
                f"A signal has no attribute '{name}'. It acts as one float, and a comparison as 0 or 1."
            )
        return functools.partial(getattr(np, name), self)

    def __round__(self, decimals: int = 0) -> Any:
        return self._compute(np.round, self, decimals)

    def __floor__(self) -> Any:
        return self._compute(np.floor, self)

    def __ceil__(self) -> Any:
        return self._compute(np.ceil, self)

    def __divmod__(self, divisor: Any) -> tuple[Any, Any]:
        return self._compute(np.floor_divide, self, divisor), self._compute(np.remainder, self, divisor)

    def __bool__(self) -> NoReturn:
        raise GraphError(
            "A signal has no truth value while it is traced, so `if`, `and`, `or`, `not`, `min` and `max` "
            "cannot use it. Write np.where(x > 0, a, b), (a > 0) & (b > 0), |, ~, np.minimum or np.maximum, "
            "and compare or clip an np.array([a, b]) one element at a time."
        )

    def __float__(self) -> NoReturn:
        raise GraphError(
            "A signal has no value while it is traced, so `math` functions, `float`, `int` and indexing cannot use it. "
            "Write np.sin(x) for math.sin(x), np.trunc(x) for int(x) and np.interp for a table, "
            "and build an array as np.array([a, b]), with no dtype and not by assigning into one."
        )

    __int__ = __index__ = __float__


def is_vector(value: Any) -> bool:
    return value.ndim > 0 if isinstance(value, np.ndarray) else isinstance(value, list | tuple)


def get_numpy_implementation(name: str) -> Callable[..., Any]:
    """Return the implementation of `np.<name>` on signals, or raise a `GraphError` that lists the supported ones."""
    if name not in NUMPY_FUNCTIONS:
        raise _make_unsupported_error(name)
    return NUMPY_FUNCTIONS[name]


@contextmanager
def explain_vector_errors() -> Iterator[None]:
    """Enable np.linalg, and convert the `TypeError` of a ufunc that has no loop for objects to a `GraphError`."""
    try:
        with enable_linear_algebra():
            yield
    except TypeError as error:
        if "ufunc" not in str(error):
            raise
        raise GraphError(
            "NumPy cannot apply this function to an array of signals. Apply the function to each element. "
            "Of np.linalg, norm, solve, inv and det work, if they are called by the full name, as in np.linalg.solve."
        ).with_traceback(error.__traceback__) from None


def _to_positional_args(name: str, operands: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
    """Return the arguments of `np.<name>` as a positional list, with `options` after `operands`."""
    keywords = {keyword.removeprefix("a_"): value for keyword, value in options.items()}
    if name == "clip":  # either limit may be omitted
        keywords = dict.fromkeys(_KEYWORDS[name][len(operands) - 1 :]) | keywords
    trailing_args = [keywords.pop(keyword) for keyword in _KEYWORDS.get(name, ()) if keyword in keywords]
    require(not keywords, f"On signals, np.{name} takes no {', '.join(keywords)}=.")
    return [*operands, *trailing_args]


def _make_unsupported_error(name: str) -> GraphError:
    return GraphError(f"np.{name} does not work on signals. These do: {', '.join(sorted(NUMPY_FUNCTIONS))}.")


# A Signal, a number or a NumPy array. All three support the same operators.
Value = Any
type _Operator = Callable[[Signal, Value], Value]

_keeps_zero_terms = ContextVar("keeps_zero_terms", default=False)


def _make_operator(op: Op, *, reflected: bool = False) -> _Operator:
    def apply_operator(self: Signal, other: Value) -> Value:
        if isinstance(other, np.ndarray) and other.ndim:
            return NotImplemented
        return apply_op(op, other, self) if reflected else apply_op(op, self, other)

    return apply_operator


def _make_operator_pair(op: Op) -> tuple[_Operator, _Operator]:
    """Return the operator method of `op` and its reflected method."""
    return _make_operator(op), _make_operator(op, reflected=True)


def _make_ufunc_operator_pair(ufunc: np.ufunc) -> tuple[_Operator, _Operator]:
    """Return an operator method that applies `ufunc`, and its reflected method."""
    return (
        lambda self, other: self._broadcast(ufunc, (self, other)),
        lambda self, other: self._broadcast(ufunc, (other, self)),
    )


class Signal(SymbolicScalar):
    """A scalar node with operators, each of which adds a node to the graph."""

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def type(self) -> Type:
        return self.node.type

    __add__, __radd__ = _make_operator_pair(Op.ADD)
    __sub__, __rsub__ = _make_operator_pair(Op.SUB)
    __mul__, __rmul__ = _make_operator_pair(Op.MUL)
    __and__, __rand__ = _make_operator_pair(Op.AND)
    __or__, __ror__ = _make_operator_pair(Op.OR)
    __xor__, __rxor__ = _make_operator_pair(Op.XOR)
    __lshift__ = _make_operator(Op.SHL)
    __rshift__ = _make_operator(Op.SHR)
    __lt__, __gt__ = _make_operator_pair(Op.LT)
    __le__, __ge__ = _make_operator_pair(Op.LE)
    __eq__ = _make_operator(Op.EQ)
    __ne__ = _make_operator(Op.NE)
    __truediv__, __rtruediv__ = _make_ufunc_operator_pair(np.divide)
    __floordiv__, __rfloordiv__ = _make_ufunc_operator_pair(np.floor_divide)
    __mod__, __rmod__ = _make_ufunc_operator_pair(np.remainder)
    __pow__, __rpow__ = _make_ufunc_operator_pair(np.power)

    def __pos__(self) -> Signal:
        return self

    def __neg__(self) -> Signal:
        return apply_op(Op.NEG, self)

    def __abs__(self) -> Signal:
        return apply_op(Op.ABS, self)

    def __invert__(self) -> Signal:
        return apply_op(Op.NOT, self)

    def _compute(self, function: Callable[..., Value], *operands: Value) -> Value:
        return get_numpy_implementation(function.__name__)(*operands)

    def __repr__(self) -> str:
        return f"Signal({self.node!r})"


class Array(Sequence[Signal]):
    """An array of signals that a signal can index. A symbolic index is clamped to the valid range."""

    def __init__(self, node: Node) -> None:
        self.node = node

    @classmethod
    def from_values(cls, values: Iterable[Value], type: Type | None = None) -> Array:
        """Return a stack if any of `values` is a signal, or else a constant table of `type`."""
        items = list(values)
        if is_symbolic(*items):
            return cls(nodes.make_stack(_promote_values(items)))
        return cls(nodes.make_table(items, type or _infer_number_type(items)))

    def __len__(self) -> int:
        return self.node.length

    def __getitem__(self, index: Value) -> Value:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = clip(index, 0, len(self) - 1) if is_symbolic(index) else range(len(self))[index]
        return Signal(nodes.make_read(self.node, as_node(position, INT)))

    def __iter__(self) -> Iterator[Signal]:
        return (self[position] for position in range(len(self)))


def is_symbolic(*values: Value) -> bool:
    return any(map(isinstance, values, itertools.repeat(Signal)))


def _infer_number_type(values: Sequence[Value]) -> Type:
    if all(isinstance(value, bool | np.bool) for value in values):
        return BOOL
    return INT if all(isinstance(value, int | np.integer) for value in values) else FLOAT


def is_int32(value: int) -> bool:
    """Return whether `value` fits in int32. Tracing promotes a larger integer to a float."""
    return is_subinterval((value, value), TYPE_BOUNDS[INT])


def as_node(value: Value, type: Type | None = None) -> Node:
    """Return the node of the signal or number `value`, converted to `type` unless that is None."""
    if not isinstance(value, Signal):
        if not isinstance(value, int | float | np.number | np.bool | np.ndarray) or np.ndim(value):
            raise GraphError(f"Expected a signal or a number, not {value!r}.")
        return nodes.make_const(np.asarray(value).item(), type or _infer_number_type([value]))
    node = value.node
    if type is None or node.type is type:
        return node
    if type is BOOL:
        return nodes.make_primitive(Op.NE, node, nodes.make_const(0, node.type))
    if node.type is BOOL:
        return nodes.make_select(node, nodes.make_const(1, type), nodes.make_const(0, type))
    if node.type is not INT:
        node = nodes.make_primitive(Op.TO_INT, node)
    return node if type is INT else nodes.make_primitive(Op.TO_FLOAT if type is FLOAT else Op.TO_UINT, node)


def convert(value: Value, type: Type) -> Value:
    """Return `value` as `type`. Float to integer truncates and saturates; integer to integer wraps."""
    return Signal(as_node(value, type)) if is_symbolic(value) else np.asarray(value).astype(type)[()]


def _promote_values(values: Sequence[Value], min_type: Type = BOOL) -> list[Node]:
    """Return the nodes of `values`, converted to the widest of their types and `min_type`."""
    types = {value.type if isinstance(value, Signal) else _infer_number_type([value]) for value in values}
    widest = max(types | {min_type}, key=(BOOL, INT, UINT, FLOAT).index)
    if widest is INT and not all(isinstance(value, Signal) or is_int32(value) for value in values):
        widest = FLOAT
    return [as_node(value, widest) for value in values]


@contextmanager
def keep_zero_terms() -> Iterator[None]:
    """Trace `x + 0` as an addition, which turns -0 into 0 as NumPy does."""
    token = _keeps_zero_terms.set(True)
    try:
        yield
    finally:
        _keeps_zero_terms.reset(token)


def apply_op(op: Op, *operands: Value) -> Signal:
    """Return the primitive `op` of `operands`, which are promoted as in Python: bool to int to float."""
    # Omit the addition of a literal 0, which `sum` and zero offsets produce.
    if op in (Op.ADD, Op.SUB) and not _keeps_zero_terms.get():
        left, right = operands
        if not is_symbolic(right) and np.ndim(right) == 0 and right == 0 and left.type is FLOAT:
            return Signal(left.node)
        if op is Op.ADD and not is_symbolic(left) and np.ndim(left) == 0 and left == 0 and right.type is FLOAT:
            return Signal(right.node)
    is_logical = op in (Op.AND, Op.OR, Op.XOR, Op.NOT)
    return Signal(nodes.make_primitive(op, *_promote_values(operands, BOOL if is_logical else INT)))


def where(condition: Value, if_true: Value, if_false: Value) -> Value:
    if isinstance(condition, int | float | np.generic):
        return if_true if condition else if_false
    if not is_symbolic(condition):
        return np.where(condition, if_true, if_false)
    return Signal(nodes.make_select(condition.node, *_promote_values([if_true, if_false])))


def minimum(a: Value, b: Value) -> Value:
    return apply_op(Op.MIN, a, b) if is_symbolic(a, b) else np.minimum(a, b)


def maximum(a: Value, b: Value) -> Value:
    return apply_op(Op.MAX, a, b) if is_symbolic(a, b) else np.maximum(a, b)


def clip(value: Value, low: Value, high: Value) -> Value:
    """Return `value` limited to [`low`, `high`]. NaN propagates. A limit that is None or infinite adds no operation."""
    if low is not None and not (isinstance(low, float) and low == -math.inf):
        value = maximum(low, value)
    if high is not None and not (isinstance(high, float) and high == math.inf):
        value = minimum(high, value)
    return value


def is_finite(value: Value) -> Value:
    return abs(value) <= FLOAT_MAX


def set_name_hint(value: Value, name: str) -> Value:
    """Suggest `name` for the variable of `value` in generated code, unless it has a name. Return `value`."""
    if isinstance(value, Signal | Array) and not value.node.name and value.node.op is not Op.CONST:
        value.node.name = name
    return value


def scan(
    count: int,
    body: Callable[[Signal, list[Signal]], tuple[Sequence[Value], Sequence[Value]]],
    initial: Sequence[Value] = (),
) -> tuple[list[Signal], list[Array]]:
    """Trace a loop of `count` iterations. `body(index, carried)` returns the next `carried` and the values to collect.

    Return the final `carried`, which starts as `initial`, and an array of length `count` for each collected value.
    """
    index = nodes.make_loop_index(count)
    carries = tuple(nodes.make_carry(index, as_node(value), position) for position, value in enumerate(initial))
    updates, collected = body(Signal(index), [Signal(carry) for carry in carries])
    updated = tuple(as_node(update, carry.type) for update, carry in zip(updates, carries, strict=True))
    loop = nodes.make_loop(LoopParts(index, carries, updated, tuple(map(as_node, collected))))
    results = [nodes.make_loop_result(loop, position) for position in range(len(carries) + len(collected))]
    return list(map(Signal, results[: len(carries)])), list(map(Array, results[len(carries) :]))


def repeat(count: int, advance: Callable[[list[Value]], Sequence[Value]], initial: Sequence[Value]) -> list[Value]:
    """Return the floats `initial` after `count` applications of `advance`. On signals, trace it once, as a loop."""
    values = list(initial)
    if count > 1 and is_symbolic(*values):
        floats = [Signal(as_node(value, FLOAT)) for value in values]
        return scan(count, lambda _, carried: (advance(carried), ()), floats)[0]
    for _ in range(count):
        values = list(advance(values))
    return values
