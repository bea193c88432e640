"""The types and operations of the graph, the exact semantics of each primitive, and its integer interval rule.

`OPS` is the specification: constant folding evaluates it, and every back end must produce the same bits.
Float results are rounded to nearest once per operation. Integers wrap. No operation raises, for any input.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import product, starmap
from typing import Any

import numpy as np

Number = float | int | bool
Interval = tuple[float, float]
IntInterval = tuple[int, int]


class Type(StrEnum):
    """A scalar type, whose value is also its NumPy name. `INT16` and `INT8` are for arrays only."""

    FLOAT = "float32"
    INT = "int32"
    UINT = "uint32"
    BOOL = "bool"
    INT16 = "int16"
    INT8 = "int8"

    @property
    def widened(self) -> Type:
        """The type of an element that is read from an array of this type."""
        return Type.INT if self in (Type.INT16, Type.INT8) else self


class Op(StrEnum):
    """The operation of a node. Its value, the lowercase name, is stored in controller.json and must not change."""

    # Leaves
    CONST = auto()
    TABLE = auto()  # a constant array
    VAR = auto()  # an input, a weight table, a state or a function parameter

    # Arrays, selection and calls
    STACK = auto()  # an array of its scalar arguments
    READ = auto()  # (array, index), with the index proven in range
    SELECT = auto()  # (condition, if_true, if_false); both arms are evaluated
    CALL = auto()

    # Loops
    INDEX = auto()  # a loop's induction variable
    CARRY = auto()  # (index, initial): a loop-carried value
    LOOP = auto()  # see `LoopParts`
    RESULT = auto()  # (loop): the final value of a carry, or a collected array

    # Primitives, defined in `OPS`
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    NEG = auto()
    ABS = auto()
    MIN = auto()
    MAX = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHL = auto()
    SHR = auto()
    TO_FLOAT = auto()
    TO_INT = auto()
    TO_UINT = auto()
    POW2 = auto()
    EXPONENT = auto()
    MULADD = auto()
    NEGATE_IF_ODD = auto()
    SQRT = auto()


FLOAT = Type.FLOAT
INT = Type.INT
UINT = Type.UINT
BOOL = Type.BOOL

FLOAT_MAX = float(np.finfo(np.float32).max)
# The extreme int32 values that float32 represents exactly.
TO_INT_LIMITS = (-2147483648.0, 2147483520.0)

UNBOUNDED: Interval = (-math.inf, math.inf)
TYPE_BOUNDS: dict[Type, IntInterval] = {
    Type.BOOL: (0, 1),
    Type.INT8: (-(2**7), 2**7 - 1),
    Type.INT16: (-(2**15), 2**15 - 1),
    Type.INT: (-(2**31), 2**31 - 1),
    Type.UINT: (0, 2**32 - 1),
}


def cast(value: Number, type: Type) -> Number:
    """Return the exact result `value`, rounded or wrapped to `type`."""
    if type is FLOAT:
        if -FLOAT_MAX <= value <= FLOAT_MAX:  # np.errstate would take most of the time
            return float(np.float32(value))
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    if type is BOOL:
        return bool(value)
    if type is UINT:
        return int(value) % 2**32
    return (int(value) + 2**31) % 2**32 - 2**31


@dataclass(frozen=True)
class OpDefinition:
    """A primitive. `evaluate` computes in float64, whose result rounds to the same float32 as the exact one."""

    arity: int
    operand_types: tuple[Type, ...]
    evaluate: Callable[..., Number]
    result_type: Type | None = None  # None: the operands' type
    is_exportable: bool = True  # False: only fast math creates it, and only the compiler implements it


def _divide(a: Any, b: Any) -> Number:
    if isinstance(a, float):
        with np.errstate(all="ignore"):
            return float(np.divide(a, b))
    return math.trunc(a / b) if b else 0


def _to_int(a: Number) -> int:
    if isinstance(a, float):
        return 0 if math.isnan(a) else int(min(max(a, TO_INT_LIMITS[0]), TO_INT_LIMITS[1]))
    return int(a)


def _get_exponent(a: float) -> int:
    return (int(np.float32(a).view(np.uint32)) >> 23 & 0xFF) - 127


def _multiply_add(a: float, b: float, addend: float) -> float:
    """Return `a * b + addend`, with the sum rounded to odd so that rounding it to float32 is not a double rounding."""
    exact_product = a * b
    total = exact_product + addend
    if not math.isfinite(total):
        return total
    error = math.fsum((exact_product, addend, -total))
    is_even = not np.float64(total).view(np.uint64) & 1
    return math.nextafter(total, math.copysign(math.inf, error)) if error and is_even else total


def _negate_if_odd(value: float, parity_source: float) -> float:
    return -value if np.float32(parity_source).view(np.uint32) & 1 else value


_NUMBERS = (FLOAT, INT, UINT)
_SIGNED = (FLOAT, INT)
_INTEGERS = (INT, UINT)

OPS: dict[Op, OpDefinition] = {
    Op.ADD: OpDefinition(2, _NUMBERS, operator.add),
    Op.SUB: OpDefinition(2, _NUMBERS, operator.sub),
    Op.MUL: OpDefinition(2, _NUMBERS, operator.mul),
    # Floats follow IEEE 754. Integers truncate, and give 0 for a divisor of 0.
    Op.DIV: OpDefinition(2, _SIGNED, _divide),
    Op.NEG: OpDefinition(1, _SIGNED, operator.neg),
    Op.ABS: OpDefinition(1, _SIGNED, abs),
    # A tie (0 against -0) or a NaN on either side gives the second operand.
    Op.MIN: OpDefinition(2, _SIGNED, lambda a, b: a if a < b else b),
    Op.MAX: OpDefinition(2, _SIGNED, lambda a, b: a if a > b else b),
    Op.LT: OpDefinition(2, _NUMBERS, operator.lt, BOOL),
    Op.LE: OpDefinition(2, _NUMBERS, operator.le, BOOL),
    Op.EQ: OpDefinition(2, _NUMBERS, operator.eq, BOOL),
    Op.NE: OpDefinition(2, _NUMBERS, operator.ne, BOOL),
    Op.AND: OpDefinition(2, (BOOL, *_INTEGERS), operator.and_),
    Op.OR: OpDefinition(2, (BOOL, *_INTEGERS), operator.or_),
    Op.XOR: OpDefinition(2, (BOOL, *_INTEGERS), operator.xor),
    Op.NOT: OpDefinition(1, (BOOL,), operator.not_),
    # Only the count's low five bits matter. A signed right shift rounds down.
    Op.SHL: OpDefinition(2, _INTEGERS, lambda a, count: a << (count & 31)),
    Op.SHR: OpDefinition(2, _INTEGERS, lambda a, count: a >> (count & 31)),
    Op.TO_FLOAT: OpDefinition(1, (INT,), float, FLOAT),
    # Floats truncate and saturate at TO_INT_LIMITS, and NaN gives 0.
    Op.TO_INT: OpDefinition(1, (FLOAT, UINT, BOOL), _to_int, INT),
    Op.TO_UINT: OpDefinition(1, (INT,), int, UINT),
    # These two replace bit casts, which would expose NaN payloads that differ between processors.
    Op.POW2: OpDefinition(1, (INT,), lambda power: 2.0 ** min(max(power, -126), 127), FLOAT),
    Op.EXPONENT: OpDefinition(1, (FLOAT,), _get_exponent, INT),
    # A CPU without a fused multiply-add instruction also rounds the product.
    Op.MULADD: OpDefinition(3, (FLOAT,), _multiply_add, is_exportable=False),
    # Negates the first operand if the lowest mantissa bit of the second is set.
    Op.NEGATE_IF_ODD: OpDefinition(2, (FLOAT,), _negate_if_odd, is_exportable=False),
    Op.SQRT: OpDefinition(1, (FLOAT,), lambda a: math.sqrt(a) if a >= 0 else math.nan, is_exportable=False),
}


def is_subinterval(inner: IntInterval, outer: IntInterval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def join_intervals[Bound: float](intervals: Iterable[tuple[Bound, Bound]]) -> tuple[Bound, Bound]:
    """Return the smallest interval that contains all `intervals`."""
    lows, highs = zip(*intervals, strict=True)
    return min(lows), max(highs)


def evaluate_corners(op: Op, operands: Iterable[Iterable[float]]) -> list[Any]:
    """Return `op` at each combination of the bounds of `operands`: its extremes, if it is monotonic in each."""
    return list(starmap(OPS[op].evaluate, product(*operands)))


_MONOTONIC_INT_OPS = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.MIN, Op.MAX, Op.TO_INT, Op.TO_UINT})


def compute_int_bounds(op: Op, operands: Sequence[IntInterval]) -> IntInterval | None:
    """Return the bounds of `op` on integer `operands` before it wraps, or None if none are known."""
    low, high = operands[-1]
    if (
        op in _MONOTONIC_INT_OPS
        or (op in (Op.SHL, Op.SHR) and 0 <= low <= high <= 31)
        or (op is Op.DIV and (low > 0 or high < 0))
    ):
        corners = evaluate_corners(op, operands)
        return int(min(corners)), int(max(corners))
    if op is Op.ABS:
        return max(low, -high, 0), max(-low, high)
    if op is Op.AND and (masks := [upper for lower, upper in operands if lower >= 0]):
        return 0, min(masks)
    return None
