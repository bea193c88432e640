"""Parsing the text of cells as numbers and times.

A column is one string with a cell on each line. That takes no more memory than the file does,
and lets one call to `re` or `str` process a million cells.
"""

import math
import re
from array import array
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cache
from typing import Literal

import numpy as np

from evoctl.arrays import Floats

ColumnKind = Literal["number", "time", "text", "constant", "empty", "index"]

_SECONDS_PER_DAY = 86400.0
SECONDS_PER_UNIT = {
    name: seconds
    for seconds, names in {
        1e-9: "ns nsec nanos nanoseconds",
        1e-6: "us μs usec micros microseconds",
        1e-3: "ms msec millis millisecond milliseconds",
        1.0: "s sec secs second seconds",
        60.0: "min mins minute minutes",
        3600.0: "h hr hrs hour hours",
        _SECONDS_PER_DAY: "d day days",
    }.items()
    for name in names.split()
}

_MINUS = "\N{MINUS SIGN}"
_THOUSANDS_SPACES = "\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
_SIGN = f"[-+{_MINUS}]?"
_EXPONENT = f"(?:[eE]{_SIGN}\\d+)?"
_INTEGER_PART = rf"(?:\d{{1,3}}(?:[.,{_THOUSANDS_SPACES}]\d{{3}})++(?=[.,]\d)|\d[\d{_THOUSANDS_SPACES}]*+)"
_TIME_OF_DAY_PATTERN = r"(?:(\d+):)?(\d\d?):([0-5]\d(?:[.,]\d+)?)(?: ?([AaPp])[Mm])?"
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_DATE = rf"(?:\d{{1,4}}[-./]\d\d?[-./]\d{{1,4}}|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?, \d{{4}})"

NUMBER = re.compile(rf"{_SIGN}(?:{_INTEGER_PART}(?:\.\d*+|,\d++)?|[.,]\d++){_EXPONENT}")
TIME = re.compile(rf"{_DATE}(?:,?[T ].*)?|{_TIME_OF_DAY_PATTERN}")
MISSING = re.compile(r"(?i:[-+]?(?:nan|inf|infinity)|n/?a|null|none|ovf)|ERR(?:OR)?|#N/A|#[A-Z/0]+[!?]")
_QUANTITY = re.compile(rf"[(<>~]?{NUMBER.pattern} ?\D{{0,8}}")  # intended as a number: 20.5 degC, (3), >100

# In 1,234 the comma may mark decimals or thousands; 1,23 and 0,234 and 1.234,5 are unambiguous.
_AMBIGUOUS_TEMPLATE = rf"{_SIGN}[1-9]\d{{0,2}}MARK\d{{3}} *$"
_AMBIGUOUS = {mark: re.compile("^ *" + _AMBIGUOUS_TEMPLATE.replace("MARK", f"[{mark}]"), re.M) for mark in ".,"}
_DECIMAL = re.compile(
    rf"^ *+(?!{_AMBIGUOUS_TEMPLATE.replace('MARK', '[.,]')}){_SIGN}{_INTEGER_PART}?([.,])\d++{_EXPONENT} *$", re.M
)
_GROUPED = re.compile(rf"^ *{_SIGN}\d{{1,3}}(?:(?:,\d{{3}})+(?=\.\d)|(?:\.\d{{3}})+(?=,\d))", re.M)
_MISSING_CELL = re.compile(rf"^ *+(?:{MISSING.pattern})? *$", re.M)
_FILLED_CELL = re.compile(r"^[^\S\n]*+\S.*", re.M)
_TIME_OF_DAY = re.compile(_TIME_OF_DAY_PATTERN)

_INVALID_TIME_OF_DAY = "is not a full time. Write hours, minutes and seconds, like 14:05:09.5, or a plain number."
_INVALID_TIMESTAMP = "is not a timestamp. Write it like 2025-01-31 14:05:09.5, with a time zone in all rows or in none."


class CellError(Exception):
    """An invalid cell in the 0-based `row`. `reason` is the predicate of a sentence about the cell."""

    def __init__(self, row: int, reason: str) -> None:
        self.row = row
        self.reason = reason


def is_value(cell: str) -> bool:
    """Return whether `cell` is a number, a time or a missing-value marker, rather than a name or other text."""
    return any(pattern.fullmatch(cell) for pattern in (_QUANTITY, TIME, MISSING))


def classify_column(column: str) -> ColumnKind:
    """Return the kind of most cells of `column`, so that one typo does not make a numeric column text."""
    sample = []
    position = 0
    while match := _FILLED_CELL.search(column, position):
        sample.append(match[0].strip())
        position = match.end() + len(column) // 200  # sample the entire column evenly
    if not sample:
        return "empty"
    first, _, rest = column.partition("\n")
    if first.strip() and "\n" in rest and rest.isspace():
        return "constant"
    sample = [cell for cell in sample if not MISSING.fullmatch(cell)]
    if 2 * sum(bool(_QUANTITY.fullmatch(cell)) for cell in sample) >= len(sample):
        return "number"
    return "time" if 2 * sum(bool(TIME.fullmatch(cell)) for cell in sample) >= len(sample) else "text"


def detect_decimal_mark(column: str) -> str | None:
    """Return the decimal mark of the first unambiguous number in `column`, or None if there is none."""
    match = _DECIMAL.search(column)
    return match[1] if match else None


def parse_readings(column: str, default_mark: str) -> Floats:
    """Return the cells of `column` as `parse_numbers` does, with NaN for an empty cell or a missing-value marker."""
    try:
        return parse_numbers(column, default_mark)
    except CellError:
        is_missing = np.fromiter(
            (bool(_MISSING_CELL.fullmatch(cell)) for cells in _split_batches(column) for cell in cells), np.bool_
        )
    numbers = parse_numbers(_MISSING_CELL.sub("0", column), default_mark)
    numbers[is_missing] = math.nan
    return numbers


def parse_numbers(column: str, default_mark: str) -> Floats:
    """Return the cells of `column` as finite numbers. `default_mark` is the decimal mark if no cell determines it."""
    if "," in column or default_mark == ",":
        thousands_mark = "." if (detect_decimal_mark(column) or default_mark) == "," else ","
        if thousands_mark in column:
            if ambiguous := _AMBIGUOUS[thousands_mark].search(column):
                raise CellError(
                    column.count("\n", 0, ambiguous.start()),
                    f"is ambiguous: '{thousands_mark}' may mark decimals or thousands. "
                    "Save the file with decimal points and no thousands separators.",
                )
            column = _GROUPED.sub(lambda match: re.sub("[.,]", "", match[0]), column)
    if not column.isascii():
        column = re.sub(f"[{_THOUSANDS_SPACES}](?=\\d{{3}})", "", column).replace(_MINUS, "-")
    column = column.replace(",", ".").replace("_", "?")  # float() would read the label 1_2 as 12
    return _parse_cells(column, float, "is not a finite number. Correct it, or delete the row.")


def parse_timestamps(column: str) -> Floats:
    """Return the ISO 8601 timestamps or times of day in `column` as seconds since an arbitrary origin."""
    column = re.sub(r"(?m)^ *(\d{4})/(\d\d)/", r"\1-\2-", column) if "/" in column else column
    if re.match(r"\s*\d{4}-\d\d-\d\d", column):
        get_origin = cache(lambda: datetime.fromisoformat(column.partition("\n")[0].strip()))
        return _parse_cells(
            column,
            lambda cell: (datetime.fromisoformat(cell.strip()) - get_origin()).total_seconds(),
            _INVALID_TIMESTAMP,
        )
    # In 01/02/2025 the order of day and month does not matter for as long as the date stays the same.
    if date := re.match(rf"\s*({_DATE},? )", column):
        if other_date := re.search(rf"(?m)^ *(?!{re.escape(date[1])}){_DATE}", column):
            raise CellError(
                column.count("\n", 0, other_date.start()),
                "is on another date. Write dates as 2025-01-31, so that day and month are clear.",
            )
        return _parse_cells(column.replace(date[1], ""), _parse_time_of_day, _INVALID_TIME_OF_DAY)
    seconds = _parse_cells(column, _parse_time_of_day, _INVALID_TIME_OF_DAY)
    crosses_midnight = (np.diff(seconds) < 3600 - _SECONDS_PER_DAY) & (seconds[:-1] < _SECONDS_PER_DAY)
    seconds[1:] += _SECONDS_PER_DAY * np.cumsum(crosses_midnight)
    return seconds


def _parse_time_of_day(cell: str) -> float:
    match = _TIME_OF_DAY.fullmatch(cell.strip())
    if not match or (match[1] is None and match[3].isdigit()):  # 12:30 may be in hours or in minutes
        raise ValueError(cell)
    hours, minutes, seconds, meridiem = match.groups("0")
    hour = int(hours) if meridiem == "0" else int(hours) % 12 + (12 if meridiem in "Pp" else 0)
    return 3600 * hour + 60 * int(minutes) + float(seconds.replace(",", "."))


def _parse_cells(column: str, parse: Callable[[str], float], reason: str) -> Floats:
    """Return `parse` of each cell of `column`. The first that fails or is not finite raises with `reason`."""
    values = array("d")
    try:
        for cells in _split_batches(column):
            values.extend(map(parse, cells))
    except ValueError, TypeError, OverflowError:
        values.append(math.nan)  # marks the cell at which extend() stopped
    numbers = np.frombuffer(values)
    if not (is_finite := np.isfinite(numbers)).all():
        raise CellError(int(is_finite.argmin()), reason)
    return numbers


def _split_batches(column: str) -> Iterator[list[str]]:
    """Yield the cells of `column` a few thousand at a time: a str takes several times the memory of its text."""
    start = 0
    while (end := column.find("\n", start + 32768)) >= 0:
        yield column[start:end].split("\n")
        start = end + 1
    yield column[start:].split("\n")
