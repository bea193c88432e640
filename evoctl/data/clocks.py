"""Correcting a logger's clock: the wraparound of its counter, and a resolution coarser than the sample period."""

import numpy as np

from evoctl.arrays import Floats

# Of millis() and micros() in 32 and 16 bits, 24-bit timers, and the ticks of MicroPython and CircuitPython; then of
# 32-bit counters divided by 1000 or a million.
_MODULI = (*(2.0**bits for bits in (32, 31, 30, 29, 24, 16)), 2**32 / 1e3, 2**32 / 1e6)
_MAX_WRAP_INTERVALS = 3  # the longest step across a wraparound, in typical intervals; a longer one is a reset
_PAUSE_TICKS = 3  # a longer interval between timestamps is a pause in the log
_MAX_JITTER_PERIODS = 3  # rows are evenly spaced if their timestamps are within this many periods of a line


def unwrap_clock(times: Floats) -> tuple[Floats, float | None]:
    """Return `times` without wraparound, and the modulus. It is None unless one explains the first decrease."""
    increments = np.diff(times)
    if not ((increments < 0).any() and (increments > 0).any()):
        return times, None
    max_interval = _MAX_WRAP_INTERVALS * np.quantile(increments[increments > 0], 0.9)
    for modulus in _MODULI:
        is_wrap = (increments < -modulus / 2) & (increments > -modulus) & (increments + modulus <= max_interval)
        if is_wrap[np.argmax(increments < 0)]:
            return times + modulus * np.cumsum(np.r_[False, is_wrap]), modulus
    return times, None


def spread_repeated_times(times: Floats) -> Floats:
    """Return strictly increasing estimates of `times`, which never decrease and have at least three distinct values."""
    increments = np.diff(times)
    tick = float(np.median(increments[increments > 0]))
    segments = np.split(times, np.flatnonzero(increments > _PAUSE_TICKS * tick) + 1)
    spread = np.concatenate([_fit_uniform_times(segment, tick) for segment in segments])
    return spread if (np.diff(spread) > 0).all() else _interpolate_times(times, tick)


def _fit_uniform_times(times: Floats, tick: float) -> Floats:
    """Return evenly spaced times that agree with `times`, or interpolated ones if the sample rate varies."""
    # Only a row at which the timestamp changes is known to within one period.
    edges = np.flatnonzero(np.diff(times) > 0) + 1
    if len(edges) < 2:
        return _interpolate_times(times, tick)
    period = float(np.polyfit(edges, times[edges] - times[0], 1)[0])
    residual_range = np.ptp(times[edges] - period * edges)
    if residual_range > _MAX_JITTER_PERIODS * period:
        return _interpolate_times(times, tick)
    # A configured period is a round number, so prefer one that fits as well as the estimate does.
    for digit_count in 1, 2, 3:
        rounded = float(f"{period:.{digit_count}g}")
        if np.ptp(times[edges] - rounded * edges) <= residual_range + 0.1 * period:
            period = rounded
            break
    return np.asarray(np.mean(times[edges] - period * edges) + period * np.arange(len(times)))


def _interpolate_times(times: Floats, tick: float) -> Floats:
    """Return `times` with the rows of each timestamp spaced evenly up to the next, or over one `tick` at a pause."""
    distinct, starts, counts = np.unique(times, return_index=True, return_counts=True)
    durations = np.diff(distinct, append=np.inf)
    durations[durations > _PAUSE_TICKS * tick] = tick
    ranks = np.arange(len(times)) - starts.repeat(counts)
    return np.asarray(times + ranks * (durations / counts).repeat(counts))
