"""Fixed-point arithmetic on traced signals. Each operation selects a resolution at which its result fits int32.

A resolution can be any non-zero real number, so multiplication by a constant emits no code until the result is
combined with a value of another resolution.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from evoctl.graph import INT, FunctionDefinition, Interval, Op, Signal, Value, maximum, minimum
from evoctl.graph.intervals import narrow_call_bounds
from evoctl.graph.ops import OPS, TYPE_BOUNDS, UNBOUNDED, IntInterval, is_subinterval, join_intervals
from evoctl.graph.tracing import apply_op, as_node
from evoctl.quantization.integer_functions import mul_high, mul_wide

INT16_MAX = 2**15 - 1
INT32_MAX = 2**31 - 1
INT32_MIN = -(2**31)

# Covers the rounding of a multiplier, and the overestimation of interval analysis.
_SAFETY_FACTOR = 1 + 2.0**-10


@dataclass(frozen=True)
class FixedPoint:
    """The real number `counts * resolution`. An operation may saturate it only outside `range`, in real units."""

    counts: Signal
    resolution: float
    range: Interval = UNBOUNDED

    @property
    def bounds(self) -> IntInterval:
        """The proven bounds of `counts`."""
        return self.counts.node.bounds

    @property
    def max_count(self) -> int:
        """The largest magnitude of `counts`, and at least 1."""
        return max(-self.bounds[0], self.bounds[1], 1)

    @property
    def max_magnitude(self) -> float:
        return self.max_count * abs(self.resolution)


type Real = FixedPoint | float  # a signal or a constant


def floor_power_of_two(x: float) -> float:
    """Return the largest power of two that does not exceed `x`, with a tolerance for rounding."""
    return 2.0 ** math.floor(math.log2(x) + 1e-6)


def as_int_signal(counts: Value) -> Signal:
    return Signal(as_node(counts, INT))


def as_fixed_point(x: Real) -> FixedPoint:
    return x if isinstance(x, FixedPoint) else align_scales([x])[0]


def call_function(function: FunctionDefinition, *args: Value) -> Signal:
    """Return a call of the integer `function`, with bounds that follow from those of `args`."""
    result: Signal = function(*map(as_int_signal, args))
    return Signal(narrow_call_bounds(result.node)) if result.node.op is Op.CALL else result


def clamp_counts(counts: Signal, low: int, high: int) -> Signal:
    return as_int_signal(minimum(maximum(counts, low), high))


def _shift_left(counts: Value, bits: int) -> Signal:
    """Return `counts * 2**bits`, rounded down if `bits` is negative."""
    return as_int_signal(counts * 2**bits if bits >= 0 else counts >> min(-bits, 31))


def _to_counts(constant: float, resolution: float) -> float:
    """Return `constant / resolution`, rounded only if it is within float64 rounding error of an integer."""
    counts = min(max(constant / resolution, -(2.0**40)), 2.0**40)
    return round(counts) if math.isclose(counts, round(counts), rel_tol=1e-12) else counts


def round_outward(interval: Interval, resolution: float) -> IntInterval:
    """Return the smallest interval of counts at `resolution` that contains `interval`, limited to int32."""
    low, high = sorted(min(max(_to_counts(bound, resolution), INT32_MIN), INT32_MAX) for bound in interval)
    return math.floor(low), math.ceil(high)


def saturate(x: Real) -> Real:
    """Return `saturate_signal(x)`, or `x` if it is a constant."""
    return saturate_signal(x) if isinstance(x, FixedPoint) else x


def saturate_signal(x: FixedPoint) -> FixedPoint:
    """Return `x` clamped to its range, if its bounds are over twice as wide.

    A reading is saturated only when it is multiplied, so that it can first be wrapped or differenced at full width.
    """
    low, high = round_outward(x.range, x.resolution)
    return replace(x, counts=clamp_counts(x.counts, low, high)) if x.max_count > 2 * max(-low, high) else x


def normalize(x: FixedPoint, max_count: int = INT32_MAX) -> FixedPoint:
    """Return `x`, shifted in either direction to the bit length of `max_count`."""
    bits = max_count.bit_length() - x.max_count.bit_length()
    if max_count == INT32_MAX:
        bits = max(bits, 0)
    return FixedPoint(_shift_left(x.counts, bits), x.resolution / 2.0**bits, x.range)


def _has_power_of_two_ratio(a: float, b: float) -> bool:
    return math.isclose(abs(a / b), 2.0 ** round(math.log2(abs(a / b))), rel_tol=2.0**-21)


def _rescale(x: Real, resolution: float) -> Signal:
    """Return the counts of `x` at `resolution`, at which they must fit int32."""
    if not isinstance(x, FixedPoint):
        return as_int_signal(round(x / resolution))
    ratio = x.resolution / resolution
    if ratio < 0:
        return -_rescale(x, -resolution)
    nearest_shift = round(math.log2(ratio))
    if _has_power_of_two_ratio(ratio, 1):
        return _shift_left(x.counts, nearest_shift)
    # ratio = multiplier * 2**exponent, with a 15-bit multiplier.
    exponent = math.frexp(ratio)[1] - 15
    multiplier = min(round(ratio / 2.0**exponent), INT16_MAX)
    trailing_zeros = (multiplier & -multiplier).bit_length() - 1
    if x.max_count * (multiplier >> trailing_zeros) <= INT32_MAX:
        return _shift_left(x.counts * (multiplier >> trailing_zeros), exponent + trailing_zeros)
    if abs(ratio / 2.0**nearest_shift - 1) < 1 / 16 and x.max_count * 2.0**nearest_shift * 1.1 < INT32_MAX:
        # Compute a slow filter's 0.999 * x as x - 0.001 * x, so that all 15 bits of the multiplier go to the 0.001.
        residual = FixedPoint(x.counts, ratio - 2.0**nearest_shift)
        return as_int_signal(_shift_left(x.counts, nearest_shift) + _rescale(residual, 1.0))
    pre_shift = min(max(exponent + 16, 0), max(31 - x.max_count.bit_length(), 0))
    product = call_function(mul_high, _shift_left(x.counts, pre_shift), multiplier)
    return _shift_left(product, exponent + 16 - pre_shift)


def requantize(x: Real, resolution: float, low: int = -INT32_MAX, high: int = INT32_MAX) -> Signal:
    """Return the counts of `x` at any `resolution`, saturated at the counts `low` and `high`."""
    if not isinstance(x, FixedPoint):
        return as_int_signal(min(max(round(_to_counts(x, resolution)), low), high))
    if x.resolution != resolution and x.max_magnitude * _SAFETY_FACTOR > INT32_MAX * resolution:
        safe_range = (max(low, -INT32_MAX // 2) * resolution, min(high, INT32_MAX // 2) * resolution)
        x = FixedPoint(clamp_counts(x.counts, *round_outward(safe_range, x.resolution)), x.resolution)
    return clamp_counts(_rescale(x, resolution), low, high)


def _get_exact_resolution(x: FixedPoint) -> float:
    """Return the coarsest power of two at which `x` is exact, but at least a 4096th of its resolution."""
    numerator, denominator = abs(x.resolution).as_integer_ratio()
    return max((numerator & -numerator) / denominator, abs(x.resolution) / 2**12)


def _select_resolution(values: Sequence[Real], *, power_of_two: bool = False) -> float:
    """Return a resolution that represents all `values` with negligible error, ignoring overflow.

    It is a power of two, unless `power_of_two` is false and all signals' resolutions differ only by shifts.
    """
    signals = [x for x in values if isinstance(x, FixedPoint)]
    constants = [abs(x) for x in values if not isinstance(x, FixedPoint) and x]
    has_common_base = signals and all(_has_power_of_two_ratio(x.resolution, signals[0].resolution) for x in signals)
    base = abs(signals[0].resolution) if has_common_base and not power_of_two else 1.0
    required = [
        abs(x.resolution) if _has_power_of_two_ratio(x.resolution, base) else _get_exact_resolution(x) for x in signals
    ]
    resolution = base * floor_power_of_two(min(required or constants or [1.0]) / base)
    for constant in constants:
        while _to_counts(constant, resolution) % 1 and resolution > constant / 2**14:
            resolution /= 2
    return resolution


def _estimate_bounds(x: Real, resolution: float) -> Interval:
    """Return conservative bounds, which contain 0, on the counts of `x` at `resolution`."""
    if not isinstance(x, FixedPoint):
        return min(x / resolution, 0), max(x / resolution, 0)
    ratio = x.resolution / resolution * (1 if _has_power_of_two_ratio(x.resolution, resolution) else _SAFETY_FACTOR)
    extremes = (x.bounds[0] * ratio, x.bounds[1] * ratio, 0)
    return min(extremes), max(extremes)


def _fits_int32(values: Sequence[Real], multiplicities: Sequence[int], resolution: float) -> bool:
    """Return whether each partial sum of `values`, repeated `multiplicities` times, fits int32 at `resolution`."""
    terms = list(zip((_estimate_bounds(x, resolution) for x in values), multiplicities, strict=True))
    low = sum(bounds[0] * count for bounds, count in terms)
    high = sum(bounds[1] * count for bounds, count in terms)
    return is_subinterval((math.floor(low), math.ceil(high)), TYPE_BOUNDS[INT])


def align_scales(values: Sequence[Real], *, power_of_two: bool = False) -> list[FixedPoint]:
    """Return `values` rescaled to one positive resolution at which each fits int32.

    If `power_of_two` is true, the resolution is a power of two.
    """
    resolution = _select_resolution(values, power_of_two=power_of_two)
    while not all(_fits_int32([x], [1], resolution) for x in values):
        resolution *= 2
    return [
        FixedPoint(_rescale(x, resolution), resolution, x.range if isinstance(x, FixedPoint) else (x, x))
        for x in values
    ]


def align_addends(values: Sequence[Real], multiplicities: Sequence[int]) -> list[FixedPoint]:
    """Return `values` at one resolution, up to sign, at which their sum cannot overflow.

    Each value occurs in the sum as often as its entry in `multiplicities`. A term whose resolution is negative is
    to be subtracted.
    """
    resolution = _select_resolution(values)
    while True:
        if _fits_int32(values, multiplicities, resolution):
            signed = [(x, math.copysign(resolution, x.resolution if isinstance(x, FixedPoint) else x)) for x in values]
            terms = [FixedPoint(_rescale(x, term_resolution), term_resolution) for x, term_resolution in signed]
            does_each_fit = all(_fits_int32([x], [1], term_resolution) for x, term_resolution in signed)
            if does_each_fit and _fits_int32(terms, multiplicities, resolution):
                return terms
        resolution *= 2


def add_term(counts: Value, term: FixedPoint) -> Signal:
    """Return the sum of `counts` and a `term` from `align_addends`."""
    return as_int_signal(counts + term.counts if term.resolution > 0 else counts - term.counts)


def sum_values(values: Sequence[Real]) -> Real:
    constant = sum(x for x in values if not isinstance(x, FixedPoint))
    signals = [x for x in values if isinstance(x, FixedPoint)]
    if not signals or (len(signals) == 1 and not constant):
        return signals[0] if signals else float(constant)
    terms = align_addends([*signals, constant], [1] * (len(signals) + 1))
    # Starting from a positive term avoids a negation.
    first_term = next(term for term in terms if term.resolution > 0 or term is terms[-1])
    counts = first_term.counts if first_term.resolution > 0 else -first_term.counts
    for term in terms:
        if term is not first_term:
            counts = add_term(counts, term)
    return FixedPoint(counts, abs(first_term.resolution))


def multiply(a: Real, b: Real) -> Real:
    """Return `a * b`. A product of signals that does not fit int32 keeps its high bits."""
    if not isinstance(b, FixedPoint):
        if not isinstance(a, FixedPoint):
            return a * b
        if not b:
            return 0.0
        return FixedPoint(a.counts, a.resolution * b, join_intervals((bound * b, bound * b) for bound in a.range))
    if not isinstance(a, FixedPoint):
        return multiply(b, a)
    a = saturate_signal(a)
    b = saturate_signal(b)
    if a.max_count * b.max_count <= INT32_MAX:
        return FixedPoint(a.counts * b.counts, a.resolution * b.resolution)
    wide, narrow = (a, b) if a.max_count > b.max_count else (b, a)
    if narrow.max_count < 2**10:
        wide = normalize(wide, INT32_MAX >> narrow.max_count.bit_length())
        return FixedPoint(wide.counts * narrow.counts, wide.resolution * narrow.resolution)
    wide = normalize(wide)
    if narrow.max_count <= INT16_MAX:
        counts = call_function(mul_high, wide.counts, narrow.counts)
        return FixedPoint(counts, wide.resolution * narrow.resolution * 2**16)
    narrow = normalize(narrow)
    return FixedPoint(call_function(mul_wide, wide.counts, narrow.counts), wide.resolution * narrow.resolution * 2**32)


def divide(a: Real, b: Real) -> Real:
    """Return `a / b`, where the range of `b` excludes 0. `b` and the result share the dividend's 31 bits."""
    if not isinstance(b, FixedPoint):
        return multiply(a, 1 / b)
    sign = math.copysign(1, b.range[0])
    min_magnitude, max_magnitude = sorted(map(abs, b.range))
    ideal_resolution = math.sqrt(min_magnitude * max_magnitude / INT32_MAX)
    resolution = abs(b.resolution) * floor_power_of_two(ideal_resolution / abs(b.resolution))
    low, high = round_outward((min_magnitude, max_magnitude), resolution)
    divisor = requantize(multiply(b, sign), resolution, max(low, 1), high)
    dividend = normalize(saturate_signal(align_scales([a])[0]))
    counts = as_int_signal(apply_op(Op.DIV, dividend.counts, divisor))
    return FixedPoint(counts, sign * dividend.resolution / resolution)


def select_extremum(op: Op, a: Real, b: Real) -> Real:
    """Return the minimum or the maximum of `a` and `b`, for `op` MIN or MAX.

    A constant limit is rounded outward, so that a saturated result still compares as having reached it.
    """
    select = minimum if op is Op.MIN else maximum
    if isinstance(a, FixedPoint) and isinstance(b, FixedPoint):
        a, b = align_scales([a, b])
        return FixedPoint(select(a.counts, b.counts), a.resolution)
    x, limit = (a, b) if isinstance(a, FixedPoint) else (b, a)
    assert not isinstance(limit, FixedPoint)
    if not isinstance(x, FixedPoint):
        return float(select(x, limit))
    low, high = sorted(bound * x.resolution for bound in x.bounds)
    if not low < limit < high:
        return x if (limit >= high) == (op is Op.MIN) else limit
    x = align_scales([x, limit], power_of_two=bool(_to_counts(limit, x.resolution) % 1))[0]
    round_limit = math.ceil if op is Op.MIN else math.floor
    return FixedPoint(select(x.counts, round_limit(_to_counts(limit, x.resolution))), x.resolution)


def compare_values(op: Op, a: Real, b: Real) -> Value:
    """Return the comparison `a op b`. It is exact if one operand is a constant."""
    is_signal_first = isinstance(a, FixedPoint)
    if is_signal_first == isinstance(b, FixedPoint):
        return apply_op(op, *(x.counts for x in align_scales([a, b])))
    x, constant = (a, b) if is_signal_first else (b, a)
    assert not isinstance(constant, FixedPoint)
    (x,) = align_scales([x])
    should_round_up = (op is Op.LT) == is_signal_first
    round_threshold = round if op in (Op.EQ, Op.NE) else math.ceil if should_round_up else math.floor
    threshold = round_threshold(_to_counts(constant, x.resolution))
    operand_order = 1 if is_signal_first else -1
    if not x.bounds[0] <= threshold <= x.bounds[1]:
        return OPS[op].evaluate(*(x.bounds[0], threshold)[::operand_order])
    return apply_op(op, *(x.counts, threshold)[::operand_order])
