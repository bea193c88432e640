"""The implementations of NumPy's functions on signals. Importing this module fills `NUMPY_FUNCTIONS`."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from evoctl.graph.functions import (
    atan2,
    copysign_one,
    cos,
    evaluate_polynomial,
    exp,
    floor,
    fraction,
    log,
    rint,
    sign,
    sin,
    sqrt,
    tanh,
)
from evoctl.graph.node import GraphError, make_primitive, require
from evoctl.graph.ops import BOOL, FLOAT, FLOAT_MAX, INT, Op
from evoctl.graph.tracing import (
    NUMPY_FUNCTIONS,
    Array,
    Signal,
    Value,
    apply_op,
    as_node,
    clip,
    convert,
    is_finite,
    is_symbolic,
    maximum,
    minimum,
    scan,
    where,
)

_MAX_UNROLLED_POINTS = 32  # of np.interp; a lookup in a table is faster than evaluating more segments
_GRID_TOLERANCE = 1e-7  # of the spacing, within which points count as equally spaced

_unrolls_tables = ContextVar("unrolls_tables", default=False)


@contextmanager
def unroll_tables() -> Iterator[None]:
    """Trace each segment of np.interp with its own constants. An integer controller would round a table to 16 bits."""
    token = _unrolls_tables.set(True)
    try:
        yield
    finally:
        _unrolls_tables.reset(token)


def _divide(a: Value, b: Value) -> Value:
    if not is_symbolic(a, b):
        return np.divide(a, b)
    return Signal(make_primitive(Op.DIV, as_node(a, FLOAT), as_node(b, FLOAT)))


def _power(base: Value, exponent: Value) -> Value:
    """Return `base**exponent`. A constant integer `exponent` is expanded to products; any integer allows `base < 0`."""
    if is_symbolic(exponent):
        magnitude = where(exponent == 0, 1.0, exp(exponent * log(abs(base))))
        parity = exponent % 2
        return where((base >= 0) | (parity == 0), magnitude, where(parity == 1, -magnitude, math.nan))
    if exponent % 1:
        return sqrt(base) if exponent == 0.5 else exp(exponent * log(base))
    if exponent <= 1:
        return base if exponent == 1 else 1.0 if exponent == 0 else 1 / _power(base, -exponent)
    root = _power(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root


def _convert_sine_to_cosine(sine: Value) -> Value:
    """Return `sqrt(1 - sine**2)`, and tolerate a `sine` that rounding has taken slightly beyond +-1."""
    square = (1 - sine) * (1 + sine)
    return sqrt(where(square > -2e-6, abs(square), square))


def _trunc(x: Value) -> Value:
    return where(x < 0, -floor(-x), floor(x))


def _round(x: Value, decimals: int = 0) -> Value:
    return rint(x * 10.0**decimals) / 10.0**decimals


def _log1p(x: Value) -> Value:
    """Return `log(1 + x)`. The quotient compensates for the rounding error of the sum."""
    total = 1.0 + x
    return where(total == 1, x, log(total) * (x / (total - 1)))


def _cosh(x: Value) -> Value:
    return 0.5 * (exp(x) + exp(-x))


def _make_logical_function(op: Op) -> Callable[..., Value]:
    return lambda *operands: apply_op(op, *(convert(operand, BOOL) for operand in operands))


def _select(conditions: Sequence[Value], choices: Sequence[Value], default: Value = 0) -> Value:
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        default = where(condition, choice, default)
    return default


def _get_constant_values(table: Value, name: str) -> list[float]:
    items = np.array(table, object).ravel()
    require(not is_symbolic(*items), f"np.{name} takes tables of constants. Scale or shift its argument or its result.")
    return list(map(float, items))


def _interp(x: Value, xp: Value, fp: Value) -> Value:
    xs = _get_constant_values(xp, "interp")
    ys = _get_constant_values(fp, "interp")
    is_increasing = len(xs) == len(ys) > 1 and all(a < b for a, b in itertools.pairwise(xs))
    if not is_increasing:  # `require` would format the tables on every call
        raise GraphError(
            f"np.interp needs two or more points xp in rising order, and a value fp for each; got xp={xs}, fp={ys}."
        )
    x = clip(x, xs[0], xs[-1])
    if len(xs) > _MAX_UNROLLED_POINTS and not _unrolls_tables.get() and (np.abs([xs, ys]) < FLOAT_MAX / 2).all():
        return _interpolate_table(x, xs, ys)
    segments = [y + slope * (x - start) for start, y, slope in zip(xs, ys, np.diff(ys) / np.diff(xs), strict=False)]
    return _select([x < end for end in xs[1:-1]], segments[:-1], segments[-1])


def _interpolate_table(x: Value, xs: list[float], ys: list[float]) -> Value:
    """Return `np.interp(x, xs, ys)` for an `x` within `xs`, with a number of nodes that does not depend on them."""
    x_table = Array.from_values(xs)
    y_table = Array.from_values(ys)
    last_segment = len(xs) - 2
    spacing = (xs[-1] - xs[0]) / (len(xs) - 1)
    if np.abs(xs - np.linspace(xs[0], xs[-1], len(xs))).max() <= _GRID_TOLERANCE * spacing:
        segment = convert((x - xs[0]) / spacing, INT)
    else:
        strides = Array.from_values(2**bit for bit in reversed(range(last_segment.bit_length())))

        def bisect_segments(iteration: Signal, carried: list[Signal]) -> tuple[list[Value], tuple[()]]:
            candidate = minimum(carried[0] + strides[iteration], last_segment)
            return [where(x < x_table[candidate], carried[0], candidate)], ()

        (segment,), _ = scan(len(strides), bisect_segments, [0])
    segment = clip(segment, 0, last_segment)
    # Rounding can put `x` just outside the segment.
    weight = fraction(maximum(0.0, x - x_table[segment]), maximum(0.0, x_table[segment + 1] - x))
    start_value = y_table[segment]
    return start_value + weight * (y_table[segment + 1] - start_value)


NUMPY_FUNCTIONS.update(
    absolute=operator.abs,
    add=lambda a, b: apply_op(Op.ADD, a, b),
    arccos=lambda x: atan2(_convert_sine_to_cosine(x), x),
    arcsin=lambda x: atan2(x, _convert_sine_to_cosine(x)),
    arctan=lambda x: atan2(x, 1.0),
    arctan2=atan2,
    around=_round,
    bitwise_and=lambda a, b: apply_op(Op.AND, a, b),
    bitwise_or=lambda a, b: apply_op(Op.OR, a, b),
    bitwise_xor=lambda a, b: apply_op(Op.XOR, a, b),
    cbrt=lambda x: sign(x) * _power(abs(x), 1 / 3),
    ceil=lambda x: -floor(-x),
    clip=clip,
    conjugate=operator.pos,
    copysign=lambda magnitude, source: abs(magnitude) * copysign_one(source),
    cos=cos,
    cosh=_cosh,
    deg2rad=lambda x: x * (math.pi / 180),
    degrees=lambda x: x * (180 / math.pi),
    divide=_divide,
    equal=lambda a, b: apply_op(Op.EQ, a, b),
    exp=exp,
    exp2=lambda x: exp(x * math.log(2)),
    expm1=lambda x: tanh(0.5 * x) * (exp(x) + 1),
    fabs=operator.abs,
    floor=floor,
    floor_divide=lambda a, b: floor(_divide(a, b)),
    fmod=lambda a, b: a - b * _trunc(_divide(a, b)),
    greater=lambda a, b: apply_op(Op.LT, b, a),
    greater_equal=lambda a, b: apply_op(Op.LE, b, a),
    heaviside=lambda x, at_zero: where(x == 0, at_zero, maximum(0.0, sign(x))),
    hypot=lambda a, b: sqrt(a * a + b * b),
    interp=_interp,
    invert=operator.invert,
    isfinite=is_finite,
    less=lambda a, b: apply_op(Op.LT, a, b),
    less_equal=lambda a, b: apply_op(Op.LE, a, b),
    log=log,
    log10=lambda x: log(x) * (1 / math.log(10)),
    log1p=_log1p,
    log2=lambda x: log(x) * (1 / math.log(2)),
    logical_and=_make_logical_function(Op.AND),
    logical_not=_make_logical_function(Op.NOT),
    logical_or=_make_logical_function(Op.OR),
    logical_xor=_make_logical_function(Op.XOR),
    maximum=maximum,
    minimum=minimum,
    multiply=lambda a, b: apply_op(Op.MUL, a, b),
    negative=operator.neg,
    not_equal=lambda a, b: apply_op(Op.NE, a, b),
    polyval=lambda table, x: evaluate_polynomial(x, _get_constant_values(table, "polyval")[::-1]),
    positive=operator.pos,
    power=_power,
    rad2deg=lambda x: x * (180 / math.pi),
    radians=lambda x: x * (math.pi / 180),
    reciprocal=lambda x: _divide(1.0, x),
    remainder=lambda a, b: a - b * floor(_divide(a, b)),
    rint=rint,
    round=_round,
    select=_select,
    sign=sign,
    sin=sin,
    sinh=lambda x: tanh(x) * _cosh(x),
    sqrt=sqrt,
    square=lambda x: x * x,
    subtract=lambda a, b: apply_op(Op.SUB, a, b),
    tan=lambda x: sin(x) / cos(x),
    tanh=tanh,
    trunc=_trunc,
    where=lambda condition, a, b: where(convert(condition, BOOL), a, b),
)
