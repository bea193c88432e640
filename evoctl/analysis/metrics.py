"""Step-response and actuator metrics, which docs/report.md defines, and the text format of numbers and units."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats
from evoctl.contract import Output, get_float32_limits
from evoctl.plants.step_response import (
    MIN_LENGTH_FRACTION,
    SETTLING_BAND,
    STEADY_DIVISOR,
    UNSETTLED_FRACTION,
    has_wrapped,
)

_MIN_STEP_FRACTION = 0.25  # of the median step; a smaller transient is mostly noise


@dataclass(frozen=True)
class Quantiles:
    """Quantiles over all transients. One that never settles, or whose episode fails, counts as infinity."""

    median: float
    p95: float

    @classmethod
    def from_values(cls, values: Floats) -> Quantiles:
        return cls(*np.quantile(values, [0.5, 0.95], method="inverted_cdf").tolist())


@dataclass(frozen=True)
class StepResponseMetrics:
    settling_time: Quantiles  # seconds
    overshoot: Quantiles  # a fraction of the step
    steady_error: Quantiles
    peak_error: Quantiles


@dataclass(frozen=True)
class ActuatorMetrics:
    effort: float  # the RMS of the command
    chatter: float  # the RMS of the command's change in one step
    saturation: float | None  # the fraction of steps at a limit; None for a discrete output


class Transients(NamedTuple):
    """Intervals from one event to the next. Each array has an entry for each interval."""

    episodes: NDArray[np.intp]
    starts: NDArray[np.intp]  # steps
    lengths: NDArray[np.intp]

    @classmethod
    def from_events(cls, is_start: NDArray[np.bool], is_event: NDArray[np.bool]) -> Transients:
        """Return a transient from each `is_start` to the next `is_event`. Both have the shape (steps, episodes)."""
        step_count = len(is_start)
        is_boundary = is_start | is_event
        is_boundary[0] = True
        boundaries = np.append(np.flatnonzero(is_boundary.T), is_start.size)
        firsts = np.flatnonzero(is_start.T)
        lengths = boundaries[boundaries.searchsorted(firsts, side="right")] - firsts
        return cls(firsts // step_count, firsts % step_count, lengths)


def compute_step_response_metrics(
    errors: Floats, transients: Transients, dt: float, has_failed: NDArray[np.bool], *, are_steps: bool = True
) -> StepResponseMetrics:
    """Return the metrics of `errors`, of shape (steps, episodes), over `transients`.

    `errors` is NaN after an episode's end, and `has_failed` says for each episode whether that end was a failure.
    If the transients `are_steps`, the step is the first error. After a disturbance, or if the episodes start with no
    error, it is the peak. `ResponseMeter` computes the worst of the same metrics online.
    """
    episodes, starts, lengths = transients
    offsets = np.arange(lengths.max())
    # A row repeats its last value after its transient's end, and after an episode that ended without failure.
    rows = errors[starts[:, None] + np.minimum(offsets, lengths[:, None] - 1), episodes[:, None]]
    is_aborted = np.isnan(rows[:, -1]) & has_failed[episodes]
    last_finite_indices = np.maximum.accumulate(np.where(np.isfinite(rows), offsets, 0), axis=1)
    rows = np.nan_to_num(np.take_along_axis(rows, last_finite_indices, axis=1))
    magnitudes = abs(rows)
    peaks = magnitudes.max(axis=1)
    reference_steps = magnitudes.argmax(axis=1, keepdims=True) * (not (are_steps and errors[0].any()))
    sizes = np.take_along_axis(magnitudes, reference_steps, axis=1)[:, 0]

    is_outside_band = magnitudes > SETTLING_BAND * sizes[:, None]
    settling_steps = np.minimum(_find_last_true(is_outside_band) + 1, lengths)
    settling_times = np.where(is_aborted, np.inf, (settling_steps - is_outside_band.argmax(axis=1)) * dt)
    is_settled = settling_steps <= UNSETTLED_FRACTION * lengths
    wrap_signs = np.cumprod(np.where(has_wrapped(rows, rows[:, np.maximum(offsets - 1, 0)]), -1, 1), axis=1)
    directed = rows * wrap_signs
    excursions = (
        -np.sign(np.take_along_axis(directed, reference_steps, axis=1)) * directed * (offsets >= reference_steps)
    )
    overshoots = np.maximum(excursions.max(axis=1), 0.0) / np.where(sizes > 0, sizes, 1.0)
    is_in_last_fifth = (offsets >= (lengths - np.maximum(1, lengths // STEADY_DIVISOR))[:, None]) & (
        offsets < lengths[:, None]
    )
    steady_errors = magnitudes.mean(axis=1, where=is_in_last_fifth)

    is_long = is_aborted | (lengths >= MIN_LENGTH_FRACTION * lengths.max())
    is_significant = is_aborted | (sizes >= _MIN_STEP_FRACTION * np.median(sizes[is_long]))
    # Only an event that comes early excuses a transient that has not settled.
    is_censored = ~is_settled & ~is_aborted & (lengths < 0.9 * lengths.max())
    settling_times = np.where(is_settled | is_censored, settling_times, np.inf)
    return StepResponseMetrics(
        settling_time=_estimate_censored_quantiles(settling_times[is_significant], is_censored[is_significant]),
        overshoot=Quantiles.from_values(np.where(is_aborted, np.inf, overshoots)[is_significant & is_long]),
        steady_error=Quantiles.from_values(np.where(is_aborted, np.inf, steady_errors)[is_long]),
        peak_error=Quantiles.from_values(np.where(is_aborted, np.inf, peaks)[is_long]),
    )


def _estimate_censored_quantiles(times: Floats, is_censored: NDArray[np.bool]) -> Quantiles:
    """Return the Kaplan-Meier quantiles of `times`. Where `is_censored`, the true time is unknown and longer."""
    order = np.lexsort((is_censored, times))
    survival = np.cumprod(1 - ~is_censored[order] / np.arange(len(times), 0, -1))
    indices = [np.count_nonzero(survival > 1 - probability + 1e-9) for probability in (0.5, 0.95)]
    return Quantiles(*np.append(times[order], np.inf)[indices].tolist())


def compute_actuator_metrics(commands: Floats, output: Output) -> ActuatorMetrics:
    """Return the metrics of the `commands` to `output`, of shape (steps, episodes) and NaN after an episode's end."""
    finite = commands[np.isfinite(commands)]
    low, high = get_float32_limits(output)
    saturation = None if output.discrete else float(np.mean((finite <= low) | (finite >= high)))
    return ActuatorMetrics(_compute_rms(finite), _compute_rms(np.diff(commands, axis=0)), saturation)


def _find_last_true(flags: NDArray[np.bool]) -> NDArray[np.intp]:
    """Return the index of each row's last true value, or -1."""
    indices: NDArray[np.intp] = np.where(flags, np.arange(flags.shape[1]), -1).max(axis=1)
    return indices


def _compute_rms(values: Floats) -> float:
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.square(finite).mean())) if finite.size else 0.0


def format_number(value: float, digits: int = 3) -> str:
    """Return `value` with `digits` significant digits, and an exponent only outside the range 1e-4 to 1e7."""
    if value and not 1e-4 <= abs(value) < 1e7:
        return f"{value:.{digits}g}".replace("e-0", "e-").replace("e+0", "e")
    rounded = float(f"{value:.{digits}g}") if abs(value) < 10**digits else round(value)
    return f"{rounded + 0:,.10g}"  # adding 0 turns -0.0 into 0.0


def format_label(name: str, unit: str) -> str:
    return f"{name} ({unit})" if unit else name
