"""Detecting discontinuities that the logger or the sensor introduced: wraparound, error codes and spikes."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from evoctl.arrays import Floats, Indices, Mask
from evoctl.data.log import Log, format_rows

# Failure values of sensor libraries: DS18B20 in degC and degF, MAX31855, MAX31865, VL53L0X, SCPI, integer limits.
_ERROR_CODES = (
    *(-127, 85, -196.6, 185, -273.15, 2047.75, -242.02, 988.79, 8190, 8191, 9.9e37, 9.91e37),
    *(-999, -9999, -999.9, 999, 9999, 999.9, 32767, -32768, 65535, 2**31 - 1, -(2**31), 2**32 - 1),
)
_RAIL_VALUES = (0, -1, 255, 1023, 4095)  # also returned on failure, but just as often real
_MODULI = (*(2.0**bits for bits in range(4, 65)), 360.0, math.tau)
_CODE_JUMP_RATIO = 8  # the minimum jump to a known value, as a multiple of the typical change between rows
_SPIKE_JUMP_RATIO = 20  # the same for any other value
_MIN_SPIKE_FRACTION = 0.25  # of the column's range
_MAX_SPIKE_ROWS = 3
_NEIGHBOR_ROWS = 5


def find_modulus(values: Floats, declared_moduli: Sequence[float] = ()) -> float | None:
    """Return the modulus at which `values` wrap around, or None if their largest jumps are not wraparound.

    A jump is wraparound if it crosses the entire range and the signal continues at the same rate on the other side.
    The modulus is a power of two, a turn, one of `declared_moduli` or, for integers, estimated from the jumps.
    """
    increments = np.diff(values)
    value_range = np.ptp(values)
    is_jump = np.abs(increments) > value_range / 2
    jumps = np.flatnonzero(is_jump)
    smooth_rows = np.flatnonzero(~is_jump)
    smooth_increments = increments[smooth_rows]
    if not jumps.size or np.count_nonzero(smooth_increments) < _NEIGHBOR_ROWS:
        return None
    noise = np.median(np.abs(np.diff(smooth_increments)))
    if noise > value_range / 20:  # the rows are not samples of a continuous signal
        return None
    neighbor_indices = np.searchsorted(smooth_rows, jumps)[:, None] + np.arange(-2, 2)
    neighbors = smooth_increments[neighbor_indices.clip(0, len(smooth_increments) - 1)]
    estimates = np.abs(increments[jumps] - neighbors[:, 1:3].mean(axis=1))
    resolution = np.abs(smooth_increments[smooth_increments != 0]).min()
    tolerances = 2 * np.ptp(neighbors, axis=1) + 4 * noise + resolution
    estimate = float(np.median(estimates))
    nearest = min(_MODULI, key=lambda modulus: abs(modulus - estimate))
    candidates = sorted([nearest, *declared_moduli], key=lambda modulus: abs(modulus - estimate))
    if not (values % 1).any():
        # An encoder may have 4000 counts as well as 4096, so a standard modulus must match the estimate closely.
        uncertainty = max(0.002 * estimate, 1 + 4 * noise / math.sqrt(len(jumps)))
        # Among integers a declared range of 0 to 4095 means 4096.
        matching = [modulus for modulus in (nearest, *candidates) if abs(modulus - estimate) <= uncertainty]
        candidates = [modulus for modulus in matching if modulus % 1 == 0] + [float(round(estimate))]
    for modulus in candidates:
        excess = np.abs(estimates - modulus) - tolerances
        # A late or missing row at a jump adds to its increment, so only most jumps must match closely.
        if modulus < 0.999 * value_range or np.median(excess) > 0 or (excess > 2 * np.abs(neighbors).max(axis=1)).any():
            continue
        is_unsigned = values.min() >= 0 and values.max() <= 1.001 * modulus
        is_signed = np.abs(values).max() <= 0.501 * modulus
        if not (is_unsigned or is_signed or tolerances.max() < 0.05 * modulus):  # an offset needs stronger evidence
            continue
        unwrapped = unwrap_values(values, modulus)
        # A square wave also has full-range jumps, but removing them leaves only noise or further steps.
        if np.ptp(unwrapped) > 8 * np.abs(np.diff(unwrapped)).max():
            return modulus
    return None


def unwrap_values(values: Floats, modulus: float) -> Floats:
    """Return `values` with the wraparound at `modulus` removed."""
    return np.unwrap(values, period=modulus)


def find_wraps(values: Floats, modulus: float) -> Indices:
    """Return the first row after each wraparound."""
    return np.flatnonzero(np.abs(np.diff(values)) > modulus / 2) + 1


def find_error_codes(values: Floats) -> Mask:
    """Return the rows in which `values` jump to a sensor's error code, such as -127 or 65535, for any duration."""
    return _find_isolated_values(values, _ERROR_CODES, min_distinct_values=3)


def find_spikes(values: Floats) -> Mask:
    """Return the rows in which `values` jump away and back: for a few rows, or to a rail such as 0 for longer.

    These may be real pulses, so callers must check the other columns for a cause or an effect.
    """
    is_spike = _find_isolated_values(values, _RAIL_VALUES, min_distinct_values=5, must_return=True)
    rows = np.flatnonzero(~is_spike)
    remaining = values[rows]
    increments = np.abs(np.diff(remaining))
    if len(remaining) <= 2 * _NEIGHBOR_ROWS or not increments.any():
        return is_spike
    threshold = _SPIKE_JUMP_RATIO * np.median(increments[increments > 0])
    if increments.max() <= threshold:
        return is_spike
    windows = sliding_window_view(np.pad(remaining, _MAX_SPIKE_ROWS, "reflect"), 2 * _MAX_SPIKE_ROWS + 1)
    baseline = np.median(windows, axis=1)
    deviations = np.abs(remaining - baseline)
    candidate_rows = np.flatnonzero(deviations > max(threshold, _MIN_SPIKE_FRACTION * np.ptp(baseline)))
    if candidate_rows.size:
        regular_values = np.delete(remaining, candidate_rows)
        typical_change = _get_local_change(regular_values, candidate_rows - np.arange(len(candidate_rows)))
        is_spike[rows[candidate_rows[deviations[candidate_rows] > _SPIKE_JUMP_RATIO * typical_change]]] = True
    return is_spike


def _find_isolated_values(
    values: Floats, known_values: Sequence[float], *, min_distinct_values: int, must_return: bool = False
) -> Mask:
    """Return the runs of `known_values` that are entered and left by jumps far above the typical change between rows.

    If `must_return` is true, the signal must also resume near its earlier level, which a real step does not.
    """
    is_isolated = np.zeros(len(values), np.bool_)
    is_known = np.isin(values, known_values)
    if not is_known.any() or len(np.unique(regular_values := values[~is_known])) < min_distinct_values:
        return is_isolated
    boundaries = np.flatnonzero(np.diff(is_known, prepend=False, append=False))
    starts = boundaries[::2]
    stops = boundaries[1::2]
    next_indices = np.cumsum(~is_known)[starts]  # the index in `regular_values` of the row after each run
    before = regular_values[(next_indices - 1).clip(0)]
    after = regular_values[next_indices.clip(max=len(regular_values) - 1)]
    increments = np.abs(np.diff(regular_values))
    typical_change = np.maximum(_get_local_change(regular_values, next_indices), np.median(increments[increments > 0]))
    run_indices = np.repeat(np.arange(len(starts)), stops - starts)
    jumps = np.minimum(np.abs(values[is_known] - before[run_indices]), np.abs(values[is_known] - after[run_indices]))
    is_outlier = jumps > _CODE_JUMP_RATIO * typical_change[run_indices]
    if must_return:
        is_long_edge = ((starts == 0) | (stops == len(values))) & (stops - starts > _MAX_SPIKE_ROWS)
        is_outlier &= (np.abs(after - before)[run_indices] < jumps) & ~is_long_edge[run_indices]
    is_isolated[is_known] = is_outlier
    return is_isolated


def _get_local_change(values: Floats, rows: Indices) -> Floats:
    """Return the median change between rows just before or just after each of `rows`, whichever is larger."""
    increments = np.abs(np.diff(values))
    offsets = np.array([-2 - np.arange(_NEIGHBOR_ROWS), np.arange(_NEIGHBOR_ROWS)])
    neighbors = increments[(rows[:, None, None] + offsets).clip(0, len(increments) - 1)]
    return np.asarray(np.median(neighbors, axis=2).max(axis=1))


def describe_readings(log: Log, column: int, values: Floats, rows: Mask) -> str:
    """Return text such as `lines 57, 133, where column 3 (temp) reads -127`."""
    distinct = list(dict.fromkeys(values[rows].tolist()))
    readings = ", ".join(f"{value:.10g}" for value in distinct[:3]) + (" and so on" if distinct[3:] else "")
    return f"{format_rows(log, np.flatnonzero(rows))}, where {log.describe_column(column)} reads {readings}"
