"""The elementary functions of integer controllers. A Qn value is an integer with a resolution of 2**-n.

The ids, parameter names and name hints are stored in controller.json, so changing one changes the fingerprint.
"""

import math

import numpy as np

from evoctl.graph import (
    INT,
    Array,
    Op,
    Signal,
    Type,
    Value,
    clip,
    define_function,
    maximum,
    minimum,
    scan,
    set_name_hint,
    where,
)
from evoctl.graph.tracing import apply_op

ACTIVATION_BITS = 12  # the argument and the result of an activation are Q12
FRACTION_BITS = 15
COUNTS_PER_TURN = 2**16  # of the argument of `sin` and the result of `atan2`

# A continuous minimax fit. Each parabola has its upper limit, its vertex, and its curvature as a right shift.
_SOFTSIGN_SEGMENTS = ((0.6439, 0.9352, 1), (2.4537, 2.9745, 4), (8.5681, 9.3959, 8), (36.0001, 47.6292, 14))
_TANH_INDEX_BITS = 4  # the table has 2**4 entries per unit
_TANH_MAX_ARGUMENT = 5
_CORDIC_ITERATION_COUNT = 14


@define_function("mul_high", type=INT)
def mul_high(wide: Value, narrow: Value) -> Value:
    """Return `wide * narrow / 2**16`, rounded down. `narrow` must fit 16 bits."""
    return (wide >> 16) * narrow + (((wide & 0xFFFF) * narrow) >> 16)


@define_function("mul_wide", type=INT)
def mul_wide(a: Value, b: Value) -> Value:
    """Return `a * b / 2**32`, with an error of at most 2."""
    return mul_high(a, b >> 16) + (mul_high(a, (b >> 1) & 0x7FFF) >> 15)


def _evaluate_parabola(x: Value, vertex: float, curvature_shift: int) -> Value:
    """Return `(vertex - x)**2 / 2**curvature_shift` in Q12.

    It is computed as the high half of a 16-bit product, which an 8-bit chip reads without shifting.
    """
    excess_shift = ACTIVATION_BITS + curvature_shift - 16
    input_shift = max(excess_shift // 2, 0)
    coarse_x = set_name_hint(x >> input_shift, "coarse") if input_shift else x
    distance = set_name_hint(round(vertex * 2 ** (ACTIVATION_BITS - input_shift)) - coarse_x, "gap")
    return (distance * (distance * 2 ** max(-excess_shift, 0))) >> 16


@define_function("softsign", type=INT)
def softsign(x: Value) -> Value:
    """Return `x / (1 + abs(x))`, approximated by four parabolas and then a constant."""
    sign = set_name_hint(x >> 31, "sign")  # 0 or -1
    # This is one count below abs(x) for negative `x`, which compensates for the rounding down of a right shift.
    magnitude = set_name_hint(x ^ sign, "size")
    conditions = []
    segments = []
    start = 0
    start_value = 0
    for upper_limit, vertex, curvature_shift in _SOFTSIGN_SEGMENTS:
        end = math.ceil(upper_limit * 2**ACTIVATION_BITS)
        peak = start_value + _evaluate_parabola(start, vertex, curvature_shift)
        conditions.append(magnitude <= end)
        segments.append(peak - _evaluate_parabola(minimum(magnitude, end), vertex, curvature_shift))
        start = end
        start_value = peak - _evaluate_parabola(end, vertex, curvature_shift)
    inner_value = where(conditions[1], where(conditions[0], segments[0], segments[1]), segments[2])
    outer_value = where(conditions[3], segments[3], start_value)
    result = set_name_hint(where(conditions[2], inner_value, outer_value), "result")
    return (result ^ sign) - sign


@define_function("tanh", type=INT)
def tanh(x: Value) -> Value:
    """Return `tanh(x)` by linear interpolation in a table."""
    points = np.arange((_TANH_MAX_ARGUMENT << _TANH_INDEX_BITS) + 1) / 2**_TANH_INDEX_BITS
    values = np.rint(np.tanh(points) * 2**ACTIVATION_BITS).astype(int).tolist()
    table = set_name_hint(Array.from_values(values, Type.INT16), "tanh_table")
    offset_bits = ACTIVATION_BITS - _TANH_INDEX_BITS
    magnitude = set_name_hint(clip(abs(x), 0, (_TANH_MAX_ARGUMENT << ACTIVATION_BITS) - 1), "size")
    index = set_name_hint(magnitude >> offset_bits, "entry")
    lower_value = set_name_hint(table[index], "below")
    increment = ((table[index + 1] - lower_value) * (magnitude & (2**offset_bits - 1))) >> offset_bits
    result = clip(set_name_hint(lower_value + increment, "result"), 0, 2**ACTIVATION_BITS)
    return where(x < 0, -result, result)


@define_function("wrap", type=INT)
def wrap(angle: Value, turn: Value) -> Value:
    """Return `angle` reduced to within half a turn of 0. `turn` is the counts per turn, a power of two."""
    mask = set_name_hint(turn - 1, "mask")
    half_turn = set_name_hint(turn >> 1, "half")
    return (((angle & mask) + half_turn) & mask) - half_turn


@define_function("subtract_counts", type=INT)
def subtract_counts(count: Value, reference: Value, modulus: Value) -> Value:
    """Return `count - reference` modulo the power of two `modulus`, within [-modulus / 2, modulus / 2)."""
    mask = set_name_hint(modulus - 1, "mask")
    half_modulus = set_name_hint(modulus >> 1, "half_modulus")
    return (((count & mask) - (reference & mask) + half_modulus) & mask) - half_modulus


@define_function("sin", type=INT)
def sin(angle: Value) -> Value:
    """Return the sine in Q14, by a polynomial of `angle` reduced to within a quarter turn of 0."""
    mask = COUNTS_PER_TURN - 1
    quarter_turn = COUNTS_PER_TURN // 4
    x = set_name_hint(quarter_turn - abs((((angle & mask) + quarter_turn) & mask) - 2 * quarter_turn), "x")
    square = set_name_hint(abs(x * x) >> 14, "square")
    return (x * (51456 - ((square * (21041 - ((square * 2355) >> 14))) >> 14))) >> 15


@define_function("half_to_the", type=INT)
def exp2_negative(power: Value) -> Value:
    """Return `2**-power` in Q30, for a Q15 `power` from 0 to 30."""
    fractional_part = set_name_hint(power & 0x7FFF, "part")
    slope = set_name_hint(22660 - ((fractional_part * (7571 - ((fractional_part * 1295) >> 15))) >> 15), "slope")
    return ((32768 - ((fractional_part * slope) >> 15)) * 32768) >> (power >> 15)


@define_function("sqrt", type=INT)
def sqrt(x: Value) -> Value:
    """Return the square root of `x`, which is below 2**30, rounded down. It is found bit by bit."""

    def try_bit(iteration: Signal, carried: list[Signal]) -> tuple[list[Value], list[Value]]:
        root = set_name_hint(carried[0], "root")
        candidate = set_name_hint(root + apply_op(Op.SHR, 2**14, iteration), "trial")
        return [where(candidate * candidate <= x, candidate, root)], []

    return scan(15, try_bit, [0])[0][0]


@define_function("fraction", type=INT)
def fraction(part: Value, rest: Value) -> Value:
    """Return `part / (part + rest)` in Q15, for arguments from 0 to 2**29. It is 0 only if `part` is."""
    numerator = part
    divisor = set_name_hint(part + rest, "divisor")
    for bits in (8, 4, 2, 1):
        is_wide = set_name_hint(divisor >= 2 ** (FRACTION_BITS - 1 + bits), "is_wide")
        numerator = set_name_hint(where(is_wide, numerator >> bits, numerator), "numerator")
        divisor = set_name_hint(where(is_wide, divisor >> bits, divisor), "divisor")
    quotient = apply_op(Op.DIV, clip(numerator, 0, 2**FRACTION_BITS) * 2**FRACTION_BITS, maximum(divisor, 1))
    return clip(quotient, minimum(part, 1), 2**FRACTION_BITS - 1)


@define_function("atan2", type=INT)
def atan2(y: Value, x: Value) -> Value:
    """Return the angle of (`x`, `y`), for magnitudes below 2**28, by CORDIC in vectoring mode."""
    angles = [
        round(math.atan(2.0**-iteration) / math.tau * COUNTS_PER_TURN) for iteration in range(_CORDIC_ITERATION_COUNT)
    ]
    table = set_name_hint(Array.from_values(angles, Type.INT16), "atan_table")

    def rotate_vector(iteration: Signal, carried: list[Signal]) -> tuple[list[Value], list[Value]]:
        rotated_x, rotated_y, angle = map(set_name_hint, carried, ("along", "across", "angle"), strict=True)
        is_below = set_name_hint(rotated_y < 0, "below")
        y_step = set_name_hint(rotated_x >> iteration, "pull")
        angle_step = table[iteration]
        next_y = rotated_y + where(is_below, y_step, -y_step)
        next_angle = angle + where(is_below, -angle_step, angle_step)
        return [rotated_x + (abs(rotated_y) >> iteration), next_y, next_angle], []

    angle = where(y == 0, 0, scan(len(angles), rotate_vector, [abs(x), y, 0])[0][2])
    half_turn = COUNTS_PER_TURN // 2
    return where(x < 0, where(y < 0, -half_turn, half_turn) - angle, angle)
