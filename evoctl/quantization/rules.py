"""The fixed-point rule of each float function: how its arguments are scaled, and which integer function it calls."""

import math
from collections.abc import Callable

from evoctl.contract import NORMALIZED_HALF_RANGE
from evoctl.errors import InputError
from evoctl.graph import BOOL, FunctionDefinition, Node, Op, Value, functions, where
from evoctl.graph.counters import subtract_counts
from evoctl.graph.node import make_const
from evoctl.quantization import integer_functions
from evoctl.quantization.fixed_point import (
    INT16_MAX,
    INT32_MAX,
    INT32_MIN,
    FixedPoint,
    Real,
    align_scales,
    as_int_signal,
    call_function,
    compare_values,
    floor_power_of_two,
    multiply,
    normalize,
    requantize,
    saturate,
    saturate_signal,
    sum_values,
)
from evoctl.quantization.integer_functions import ACTIVATION_BITS, COUNTS_PER_TURN, FRACTION_BITS

HEADROOM = 8  # a value saturates at this multiple of its nominal range before it is multiplied
NORMALIZED_INPUT_LIMIT = HEADROOM * NORMALIZED_HALF_RANGE


class QuantizationError(InputError):
    """A Program has no integer form. The message is a clause that follows "The controller has no int16 form: "."""


def _convert_clamp_input(x: FixedPoint) -> FixedPoint:
    resolution = NORMALIZED_INPUT_LIMIT / (INT16_MAX + 1)
    return FixedPoint(requantize(x, resolution, -INT16_MAX, INT16_MAX), resolution)


def _call_activation(function: FunctionDefinition, x: Real) -> FixedPoint:
    resolution = 2.0**-ACTIVATION_BITS
    return FixedPoint(call_function(function, requantize(x, resolution)), resolution)


def _convert_logistic(x: FixedPoint) -> Real:
    return sum_values([multiply(_call_activation(integer_functions.tanh, multiply(x, 0.5)), 0.5), 0.5])


def _convert_wrap(angle: FixedPoint) -> FixedPoint:
    counts_per_turn = int(min(max(1 / floor_power_of_two(abs(angle.resolution) / math.tau), COUNTS_PER_TURN), 2**24))
    while counts_per_turn > COUNTS_PER_TURN and angle.max_magnitude / math.tau * counts_per_turn > 1.001 * INT32_MAX:
        counts_per_turn //= 2
    resolution = math.tau / counts_per_turn
    counts = requantize(angle, resolution, INT32_MIN)
    return FixedPoint(call_function(integer_functions.wrap, counts, counts_per_turn), resolution)


def _convert_subtract_counts(count: FixedPoint, reference: FixedPoint, modulus: FixedPoint) -> FixedPoint:
    """Return the modular difference of two readings of a counter, which have a resolution of 1."""
    counts = call_function(integer_functions.subtract_counts, count.counts, reference.counts, round(modulus.range[0]))
    return FixedPoint(counts, 1.0)


def _convert_sin(angle: FixedPoint, phase_counts: int = 0) -> FixedPoint:
    counts = requantize(angle, math.tau / COUNTS_PER_TURN, INT32_MIN, INT32_MAX - phase_counts)
    return FixedPoint(call_function(integer_functions.sin, counts + phase_counts), 2.0**-14)


def _convert_atan2(y: Real, x: Real) -> FixedPoint:
    coordinates = align_scales([saturate(y), saturate(x)])
    resolution = normalize(max(coordinates, key=lambda coordinate: coordinate.max_count), 2**28 - 1).resolution
    counts = [requantize(coordinate, resolution) for coordinate in coordinates]
    return FixedPoint(call_function(integer_functions.atan2, *counts), math.tau / COUNTS_PER_TURN)


def _convert_exp(x: FixedPoint) -> FixedPoint:
    """Return `exp(x)` as `2**max_power * 2**-(max_power - x / ln 2)`, whose second factor is at most 1."""
    max_power = math.ceil(max(x.range[1], -80) / math.log(2))
    power = sum_values([multiply(saturate(x), -1 / math.log(2)), float(max_power)])
    counts = call_function(integer_functions.exp2_negative, requantize(power, 2.0**-15, 0, 30 << 15))
    return FixedPoint(counts, 2.0 ** (max_power - 30))


def _convert_sqrt(x: FixedPoint) -> FixedPoint:
    x = normalize(align_scales([saturate_signal(x)])[0], 2**30 - 1)
    return FixedPoint(call_function(integer_functions.sqrt, x.counts), math.sqrt(x.resolution))


def _convert_fraction(part: FixedPoint, complement: FixedPoint) -> FixedPoint:
    max_count = 2**29 - 1
    resolution = max(part.max_magnitude, complement.max_magnitude) / (max_count // 2)
    counts = [requantize(x, resolution, 0, max_count) for x in (part, complement)]
    return FixedPoint(call_function(integer_functions.fraction, *counts), 2.0**-FRACTION_BITS)


def _convert_copysign_one(x: FixedPoint) -> FixedPoint:
    return FixedPoint(as_int_signal(where(compare_values(Op.LT, x, 0.0), -1, 1)), 1.0)


def _convert_floor(x: Real) -> FixedPoint:
    (x,) = align_scales([x], power_of_two=True)
    return FixedPoint(requantize(x, 1.0), 1.0) if x.resolution < 1 else x


def truncate_to_int(x: FixedPoint) -> Value:
    """Return `x` rounded toward zero, as by a C cast."""
    floor = requantize(_convert_floor(x), 1.0)
    if floor.node.bounds[0] >= 0:
        return floor
    return where(floor < 0, -requantize(_convert_floor(multiply(x, -1.0)), 1.0), floor)


# Each float function is in one of the three collections below, or else is inlined and converted as primitives.
FIXED_POINT_RULES: dict[FunctionDefinition | None, Callable[..., Real]] = {
    functions.atan2: _convert_atan2,
    functions.clamp_input: _convert_clamp_input,
    functions.copysign_one: _convert_copysign_one,
    functions.cos: lambda angle: _convert_sin(angle, COUNTS_PER_TURN // 4),
    functions.exp: _convert_exp,
    functions.floor: _convert_floor,
    functions.fraction: _convert_fraction,
    functions.logistic: _convert_logistic,
    functions.rint: lambda x: _convert_floor(sum_values([x, 0.5])),
    functions.sin: _convert_sin,
    functions.softsign: lambda x: _call_activation(integer_functions.softsign, x),
    functions.sqrt: _convert_sqrt,
    functions.tanh: lambda x: _call_activation(integer_functions.tanh, x),
    functions.wrap: _convert_wrap,
    subtract_counts: _convert_subtract_counts,
}

# An integer is never non-finite or subnormal. Each rule maps the argument of a call to the node that replaces it.
ELISION_RULES: dict[FunctionDefinition | None, Callable[[Node], Node]] = {
    functions.check_finite: lambda _: make_const(True, BOOL),
    functions.flush_to_zero: lambda x: x,
}

UNSUPPORTED_FUNCTIONS = frozenset({functions.log})
