"""The registry of functions that stay calls in the graph, and the elementary functions in it.

They are built from the primitives, so no target needs libm and all targets produce the same bits. On numbers and
arrays, each calls its NumPy equivalent. The polynomials are minimax fits; tests/graph/test_functions.py has their
error bounds.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from evoctl.graph.node import Function, Node, make_call, make_var
from evoctl.graph.ops import FLOAT, INT, UNBOUNDED, Interval, Op, Type
from evoctl.graph.passes import inline_calls, substitute
from evoctl.graph.tracing import Signal, Value, apply_op, as_node, clip, convert, is_finite, is_symbolic, maximum, where


@dataclass(eq=False, repr=False)
class FunctionDefinition:
    """A callable function of scalars that is traced as one call node, so that an export defines it once.

    Passes identify it by identity, as in `get_definition(node) is functions.sin`, or read its properties.
    """

    id: str  # stored in controller.json, so it must never change
    body: Callable[..., Value]
    numpy: Callable[..., Value] | None = None  # replaces `body` if no argument is a signal
    _: KW_ONLY
    type: Type = FLOAT  # of every parameter
    # Maps the arguments' intervals to the interval of a float result, up to rounding.
    bounds: Callable[..., Interval] = lambda *_: UNBOUNDED
    # Return_count whether the result is undefined anywhere in the argument's interval.
    is_singular: Callable[[Interval], bool] = lambda _: False
    is_periodic: bool = False  # with period 2 pi
    is_saturating: bool = False  # an odd activation with limits -1 and 1
    has_safe_division: bool = False  # a quotient in `body` is subnormal only if the divisor is 1

    def __post_init__(self) -> None:
        functools.update_wrapper(self, self.body)

    @functools.cached_property
    def function(self) -> Function:
        """The traced body."""
        params = tuple(make_var(name, self.type) for name in inspect.signature(self.body).parameters)
        (result,) = substitute([as_node(self.body(*map(Signal, params)))], {})
        return Function(self.id, params, result)

    def __call__(self, *args: Value) -> Value:
        if not is_symbolic(*args):
            return (self.numpy or self.body)(*args)
        node = make_call(self.function, [as_node(arg, self.type) for arg in args])
        return Signal(inline_calls([node])[0] if all(arg.op is Op.CONST for arg in node.args) else node)

    def __reduce__(self) -> str:
        """Pickle and copy by reference, as for a plain function."""
        return self.body.__qualname__

    def __repr__(self) -> str:
        return f"<function {self.id} of {self.type}>"


# By id and parameter types, because integer functions reuse the ids of the float functions that they replace.
DEFINITIONS: dict[tuple[str, tuple[Type, ...]], FunctionDefinition] = {}


def define_function(
    id: str, numpy: Callable[..., Value] | None = None, **properties: Any
) -> Callable[[Callable[..., Value]], FunctionDefinition]:
    """Return a decorator that registers a `FunctionDefinition` with these fields for the decorated body."""

    def register_body(body: Callable[..., Value]) -> FunctionDefinition:
        definition = FunctionDefinition(id, body, numpy, **properties)
        key = (id, (definition.type,) * body.__code__.co_argcount)
        if DEFINITIONS.setdefault(key, definition) is not definition:
            raise ValueError(f"The function id {id!r} is already defined for {definition.type}. Choose another id.")
        return definition

    return register_body


def resolve_definition(function: Function) -> FunctionDefinition | None:
    """Return the definition with the id and parameter types of `function`, or None if there is none.

    The body of `function` can differ from the definition's, if it was loaded from a stored run or rewritten.
    """
    return DEFINITIONS.get((function.name, tuple(param.type for param in function.params)))


def get_definition(node: Node) -> FunctionDefinition | None:
    """Return the definition of the function that `node` calls, or None if it has none or `node` is not a call."""
    return resolve_definition(node.function) if node.op is Op.CALL else None


def is_periodic_call(node: Node) -> bool:
    definition = get_definition(node)
    return definition is not None and definition.is_periodic


def _make_constant_bounds(low: float, high: float) -> Callable[..., Interval]:
    return lambda *_: (low, high)


def _make_increasing_bounds(function: Callable[[float], float]) -> Callable[[Interval], Interval]:
    return lambda x: (function(x[0]), function(x[1]))


_UNIT_BOUNDS = _make_constant_bounds(-1.0, 1.0)
_ANGLE_BOUNDS = _make_constant_bounds(-math.pi, math.pi)
_FRACTION_BOUNDS = _make_constant_bounds(0.0, 1.0)

# Adding and subtracting this rounds any magnitude below 2**22 to an integer.
ROUNDING_OFFSET = 1.5 * 2.0**23
# Cody-Waite splits: the high part has few significant bits, so its multiples are exact.
_TAU_HIGH = 6.28125
_TAU_LOW = math.tau - _TAU_HIGH
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_MAX_EXP_ARGUMENT = 89.0  # float32 overflows below this

_SIN = (1.0, -0.166666115, 0.00833268017, -0.000198142947, 2.70494491e-06, -2.05415983e-08)
_COS = (1.0, -0.499999924, 0.0416665165, -0.00138878983, 2.47714703e-05, -2.70917229e-07, 1.72840047e-09)
_ATAN = (
    1.0,
    -0.333316589,
    0.199627023,
    -0.139765716,
    0.0979420311,
    -0.0577731082,
    0.02303977,
    -0.00435529654,
)
_EXP = (1.0, 1.0, 0.5, 0.166665181, 0.0416662037, 0.00836897263, 0.00139506333)
# The denominator is monic, which saves a multiplication.
_TANH_NUMERATOR = (4066424.75, 525611.875, 12000.0605, 46.4722176)
_TANH_DENOMINATOR = (4066424.75, 1881082.0, 96843.9375, 970.522339, 1.0)


def evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Return the polynomial at `x` by Horner's rule. `coefficients` starts with the constant term."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def round_nearest(x: Value) -> Value:
    """Return the float32 `x` rounded to the nearest integer, for magnitudes below 2**22."""
    return (x + ROUNDING_OFFSET) - ROUNDING_OFFSET


def _scale_by_pow2(x: Value, power: Value) -> Value:
    """Return `x * 2**power` in two multiplications, because `2**power` can be out of range."""
    half = power >> 1
    return x * apply_op(Op.POW2, half) * apply_op(Op.POW2, power - half)


def _floor_log2(x: Value) -> Value:
    """Return `floor(log2(x))`, also for subnormal `x`."""
    is_tiny = x < 2.0**-100
    return apply_op(Op.EXPONENT, where(is_tiny, x * 2.0**24, x)) - where(is_tiny, 24, 0)


@define_function("rint", np.rint, bounds=lambda x: (x[0] - 0.5, x[1] + 0.5))
def rint(x: Value) -> Value:
    magnitude = (abs(x) + 2.0**23) - 2.0**23
    return where(abs(x) < 2.0**23, where(x < 0, -magnitude, magnitude), x)


@define_function("floor", np.floor, bounds=lambda x: (x[0] - 1, x[1]))
def floor(x: Value) -> Value:
    nearest = rint(x)
    return where(nearest > x, nearest - 1, nearest)


@define_function("sign", np.sign)
def sign(x: Value) -> Value:
    return where(x > 0, 1.0, where(x < 0, -1.0, x))


@define_function("polarity", lambda x: np.copysign(1.0, x), bounds=_UNIT_BOUNDS)
def copysign_one(x: Value) -> Value:
    """Return 1 with the sign of `x`. The reciprocal distinguishes -0 from 0."""
    return where((x < 0) | (1 / x < 0), -1.0, 1.0)


@define_function("wrap", lambda angle: (angle + math.pi) % math.tau - math.pi, bounds=_ANGLE_BOUNDS, is_periodic=True)
def wrap(angle: Value) -> Value:
    """Return `angle` reduced to [-pi, pi], for magnitudes up to 1e5 radians."""
    turn_count = round_nearest(angle * (1 / math.tau))
    return (angle - turn_count * _TAU_HIGH) - turn_count * _TAU_LOW


@define_function("sin", np.sin, bounds=_UNIT_BOUNDS, is_periodic=True)
def sin(x: Value) -> Value:
    angle = wrap(x)
    return angle * evaluate_polynomial(angle * angle, _SIN)


@define_function("cos", np.cos, bounds=_UNIT_BOUNDS, is_periodic=True)
def cos(x: Value) -> Value:
    angle = wrap(x)
    return evaluate_polynomial(angle * angle, _COS)


@define_function("atan2", np.arctan2, bounds=_ANGLE_BOUNDS)
def atan2(y: Value, x: Value) -> Value:
    is_steep = abs(y) > abs(x)
    shorter = where(is_steep, abs(x), abs(y))
    longer = where(is_steep, abs(y), abs(x))
    slope = where(shorter == longer, where(longer == 0, 0.0, 1.0), shorter / longer)
    angle = slope * evaluate_polynomial(slope * slope, _ATAN)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(x < 0, math.pi - angle, angle)
    return where(y < 0, -angle, angle)


@define_function(
    "exp", np.exp, bounds=_make_increasing_bounds(lambda x: math.exp(x) if x < _MAX_EXP_ARGUMENT else math.inf)
)
def exp(x: Value) -> Value:
    x = clip(x, -105.0, _MAX_EXP_ARGUMENT)
    power = round_nearest(x * (1 / math.log(2)))
    remainder = (x - power * _LN2_HIGH) - power * _LN2_LOW
    return _scale_by_pow2(evaluate_polynomial(remainder, _EXP), convert(power, INT))


@define_function("log", np.log, is_singular=lambda x: x[0] <= 0, has_safe_division=True)
def log(x: Value) -> Value:
    power = _floor_log2(x)
    mantissa = _scale_by_pow2(x, -power)
    is_large = mantissa > math.sqrt(2)
    mantissa = where(is_large, 0.5 * mantissa, mantissa)
    power = power + is_large
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * evaluate_polynomial(ratio * ratio, (2, 2 / 3, 2 / 5, 2 / 7, 2 / 9))
    result = where(is_finite(x), (series + power * _LN2_LOW) + power * _LN2_HIGH, x)
    return where(x > 0, result, where(x == 0, -math.inf, math.nan))


@define_function(
    "sqrt",
    np.sqrt,
    bounds=_make_increasing_bounds(lambda x: math.sqrt(max(x, 0))),
    is_singular=lambda x: x[0] < 0,
    has_safe_division=True,
)
def sqrt(x: Value) -> Value:
    half_power = _floor_log2(x) >> 1
    mantissa = _scale_by_pow2(x, -2 * half_power)  # within [1, 4)
    root = evaluate_polynomial(mantissa, (0.5185, 0.526, -0.0395))
    for _ in range(2):
        root = 0.5 * (root + mantissa / root)
    return where(x < 0, math.nan, where((x > 0) & is_finite(x), root * apply_op(Op.POW2, half_power), x))


@define_function("tanh", np.tanh, bounds=_make_increasing_bounds(math.tanh), is_saturating=True, has_safe_division=True)
def tanh(x: Value) -> Value:
    x = clip(x, -7.9, 7.9)  # the rational approximation is below 1 in this range
    return x * (evaluate_polynomial(x * x, _TANH_NUMERATOR) / evaluate_polynomial(x * x, _TANH_DENOMINATOR))


@define_function("softsign", bounds=_UNIT_BOUNDS, is_saturating=True, has_safe_division=True)
def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


@define_function("relu")
def relu(x: Value) -> Value:
    return maximum(0.0, x)


@define_function("against_overflow")
def clamp_input(x: Value) -> Value:
    """Clamp the normalized input `x` to 2**19 times its nominal range, which a multi-turn encoder does not reach."""
    return clip(x, -(2.0**20), 2.0**20)


@define_function("finite")
def check_finite(x: Value) -> Value:
    """Return `is_finite(x)` as a call, which quantization can identify and remove."""
    return is_finite(x)


def are_all_finite(values: Sequence[Value]) -> Value:
    return functools.reduce(operator.and_, map(check_finite, values), True)


@define_function("zero_if_tiny")
def flush_to_zero(x: Value) -> Value:
    """Return 0 for tiny `x`. Decaying state would become subnormal, which is slow or inexact on some processors."""
    return where(abs(x) < 1e-20, 0.0, x)


@define_function("fraction", bounds=_FRACTION_BOUNDS)
def fraction(part: Value, rest: Value) -> Value:
    """Return `part / (part + rest)` for non-negative arguments, or 0 if both are 0."""
    return part / maximum(part + rest, 2.0**-126)


@define_function("logistic", bounds=_FRACTION_BOUNDS)
def logistic(x: Value) -> Value:
    return 1 / (1 + exp(-x))
