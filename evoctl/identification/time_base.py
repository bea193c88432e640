"""Conversion of a log's timestamps to a plant's steps."""

import math
import re
from dataclasses import dataclass

import numpy as np

from evoctl.arrays import Floats
from evoctl.data import Log
from evoctl.data.parsing import SECONDS_PER_UNIT
from evoctl.data.time_columns import (
    has_time_hint,
    is_evenly_increasing,
    is_increasing,
    is_row_number_column,
    is_time_column,
)
from evoctl.errors import InputError
from evoctl.plants.model import MAX_HORIZON
from evoctl.validation import validate_float

_LONG_GAP_FACTOR = 10  # times the median time between rows
_MAX_STEPS_PER_ROW = math.sqrt(1000)  # above it, the time between rows is nearer to dt in milliseconds than in seconds
_MAX_ROWS_PER_STEP = 20
_PERIOD_COLUMN = re.compile(r"(?i)(?:dt|ts|period|interval)(?:_?[mu]?s)?")
_PERIOD_LABEL = re.compile(r"(?i)sampl(?:e|ing)[ _-]?(?:rate|freq|period|interval)|\b(?:increment|delta_x)\b")


@dataclass(frozen=True)
class TimeBase:
    """The source of time. If both fields are None: a detected time column, or else one row per step."""

    column: str | None = None
    period: float | None = None

    def __post_init__(self) -> None:
        if self.period is not None and self.column is not None:
            raise InputError("Pass --time-column or --period, not both.")
        if self.period is not None:
            validate_float("The period, in seconds,", self.period, 1e-9)


def compute_row_positions(log: Log, dt: float, duration: float, time_base: TimeBase, used_columns: set[int]) -> Floats:
    """Return the time of each row, in steps of `dt` from the first.

    `duration` is the plant's episode duration. `used_columns` contain signals, so none of them is the time column.
    """
    column = (
        log.column(time_base.column)
        if time_base.column
        else None
        if time_base.period
        else _find_time_column(log, dt, used_columns)
    )
    if column is None and not time_base.period and log.monitor_times is not None:
        seconds = _read_monitor_times(log)
    elif column is None:
        if not time_base.period:
            _check_stated_period(log, dt, used_columns)
            log.notes.append(f"No time column, so rows are taken to be the plant's dt, {dt:g} s, apart (--period).")
        seconds = _get_row_numbers(log, used_columns) * float(time_base.period or dt)
    elif log.kinds[column] == "constant":
        raise InputError(
            f"{log.path}, {log.describe_column(column)} has one value only. If it is the period, use --period."
        )
    else:
        seconds = log.times(column)
        if log.kinds[column] != "time" and log.get_seconds_per_unit(column) is None:
            seconds = seconds * SECONDS_PER_UNIT[_infer_time_unit(log, column, seconds, dt, duration)]
        gaps = np.diff(seconds)
        median_gap = np.median(gaps)
        longest_gap_index = int(gaps.argmax())
        log.notes.append(
            f"Time is {log.describe_column(column)}: a row every {median_gap:.3g} s, for {seconds[-1]:.4g} s."
        )
        if gaps[longest_gap_index] > _LONG_GAP_FACTOR * max(median_gap, dt):
            line_number = log.line_numbers[longest_gap_index]
            log.notes.append(
                f"Inputs are held through a gap of {gaps[longest_gap_index]:.3g} s after line {line_number}."
            )
    if not 1 <= seconds[-1] / dt <= MAX_HORIZON:
        raise InputError(
            f"{log.path} lasts {seconds[-1]:g} s, and must be from 1 to {MAX_HORIZON:,} of the plant's steps of "
            f"{dt:g} s. If its time is not in seconds, add the unit to the header, as in time (ms)."
        )
    return np.round(seconds / dt, 6).astype(np.float64)


def _infer_time_unit(log: Log, column: int, times: Floats, dt: float, duration: float) -> str:
    """Return the unit of `times`, whose header has none: seconds, unless `dt` and `duration` exclude that.

    Raise InputError if seconds are implausible and no other unit is certain.
    """
    interval = float(np.median(np.diff(times)))
    is_coarse_and_long = interval >= 10 * max(1, dt) and times[-1] > 10 * duration
    if is_coarse_and_long or (interval >= 1 and interval > _MAX_STEPS_PER_ROW * dt):
        candidate_units = ["ms", "us", "ns"]
    elif interval < dt / _MAX_ROWS_PER_STEP and times[-1] < duration / 10:
        candidate_units = ["min", "h", "d"]
    else:
        return "s"
    unit = min(candidate_units, key=lambda unit: abs(math.log(interval * SECONDS_PER_UNIT[unit] / dt)))
    steps_per_row = interval * SECONDS_PER_UNIT[unit] / dt
    # Two rows an episode apart would show none of the dynamics, so an approximate match with dt suffices.
    if math.isclose(steps_per_row, 1, rel_tol=0.1) or (interval >= duration and 0.1 <= steps_per_row <= 10):
        log.notes.append(
            f"Read {log.describe_column(column)} in {unit}: it states no unit, and rises by {interval:.4g} a row "
            f"where the plant's dt is {dt:g} s. If that is wrong, add the unit to the header."
        )
        return unit
    name = log.names[column] if log.has_header else "time"
    raise InputError(
        f"{log.path}, {log.describe_column(column)} "
        f"states no unit, and rises by {interval:.4g} a row where the plant's dt "
        f"is {dt:g} s, so it may be in s or in {unit}. Write its header as '{name} (s)' or '{name} ({unit})', "
        "or pass --period."
    )


def _get_row_numbers(log: Log, used_columns: set[int]) -> Floats:
    """Return the number of each row, from 0. If `log` has a column of row numbers, its gaps are dropped rows."""
    for column, kind in enumerate(log.kinds):
        if column not in used_columns and kind == "number" and is_row_number_column(log, column):
            numbers = log.numbers([column])[:, 0]
            increments = np.diff(numbers)
            if np.median(increments) == increments.min() == 1 < increments.max():
                log.notes.append(f"Rows are spaced by {log.describe_column(column)}, which skips some numbers.")
                return np.asarray(numbers - numbers[0])
    return np.arange(len(log), dtype=np.float64)


def _check_stated_period(log: Log, dt: float, used_columns: set[int]) -> None:
    """Raise InputError if `log` states a period, above the table or in a column, and it is not `dt`."""

    def includes_dt(numbers: Floats, label: str) -> bool:
        expected = [1 / dt, 1e-3 / dt] if re.search("(?i)rate|freq", label) else [dt, 1e3 * dt, 1e6 * dt]
        return bool(np.isclose(numbers[:, None], expected, rtol=0.02, atol=0).any())

    def parse_numbers(text: str) -> Floats:
        return np.array(re.findall(r"(?<![\w.])\d+(?:\.\d+)?(?:[eE][-+]?\d+)?", text), np.float64)

    message_suffix = f"which is not the plant's dt, {dt:g} s. Set --period to the seconds between rows."
    if (label := _PERIOD_LABEL.search(log.preamble)) and not includes_dt(parse_numbers(log.preamble), label[0]):
        raise InputError(
            f"{log.path} has no time column, and states its {label[0]!r} above the table, {message_suffix}"
        )
    for column, name in enumerate(log.names):
        if (
            column not in used_columns
            and _PERIOD_COLUMN.fullmatch(name)
            and log.kinds[column] in ("number", "constant")
        ):
            is_constant = log.kinds[column] == "constant"
            periods = parse_numbers(log.get_cell(0, column)) if is_constant else np.median(log.numbers([column]), 0)
            if not includes_dt(periods, name):
                raise InputError(
                    f"{log.path} has no time column, and {log.describe_column(column)} "
                    f"contains a period {message_suffix}"
                )


def _read_monitor_times(log: Log) -> Floats:
    """Return the seconds since the first row, from the serial monitor's timestamps."""
    seconds = log.read_monitor_times()
    log.notes.append(f"Time is the serial monitor's timestamp: a row every {np.median(np.diff(seconds)):.3g} s.")
    return seconds


def _find_time_column(log: Log, dt: float, used_columns: set[int]) -> int | None:
    """Return the index of the time column of `log`, or None. Raise InputError if the choice is ambiguous."""
    unused_columns = [
        column for column, kind in enumerate(log.kinds) if column not in used_columns and kind in ("number", "time")
    ]
    candidates = [column for column in unused_columns if is_time_column(log, column)]
    candidates = candidates or [
        column for column in unused_columns if has_time_hint(log, column) and is_increasing(log, column)
    ]
    # A column that is named like a time column but has invalid values must be reported, not ignored.
    candidates = candidates or [
        column
        for column, name in enumerate(log.names)
        if column not in used_columns and re.fullmatch(r"t|(?i:time(?:stamp)?)", name) and log.kinds[column] != "empty"
    ]
    if len(candidates) > 1:
        raise InputError(
            f"{' and '.join(map(log.describe_column, candidates))} of {log.path} may be time. Pass --time-column."
        )
    if candidates and not log.names[candidates[0]].lower().startswith("tick"):  # a tick has no standard length
        return candidates[0]
    for column in unused_columns:
        if log.has_header:
            may_be_time = is_evenly_increasing(log, column)
            if may_be_time:  # a column that increases by dt gives the same result whether or not it is time
                increment = np.median(np.diff(log.numbers([column])[:, 0]))
                is_row_number = increment == 1 and is_row_number_column(log, column)
                may_be_time = not (is_row_number or math.isclose(increment, dt, rel_tol=0.001))
        else:
            may_be_time = is_increasing(log, column)
        if may_be_time:
            raise InputError(
                f"{log.path}, {log.describe_column(column)} "
                f"may be time. Pass --time-column {column + 1}, or else --period."
            )
    return None
