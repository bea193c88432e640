"""Distinguishing time and row-number columns from signals, by name and by values."""

import re

import numpy as np

from evoctl.arrays import Floats
from evoctl.data.log import Log, normalize_name, split_words
from evoctl.data.parsing import SECONDS_PER_UNIT
from evoctl.errors import InputError

_TIME_NAME = re.compile(
    r"(?:date|up|run|sys|unix)?time(?:stamp)?|elapsed|epoch|millis|micros|nanos|zeit|tiempo", re.IGNORECASE
)
_TIME_ABBREVIATIONS = {"t", "ts", "stamp", "clock", "now"}
_TIME_QUALIFIERS = {
    *("since", "start", "boot", "run", "up", "unix", "utc", "sys", "system", "log"),
    *("sample", "sim", "rel", "abs", "pc", "host", "in", "of"),
}
_INDEX_NAME = re.compile(r"(?:row|sample|line|frame|seq|record)?(?:index|idx|no|nr|num|number|id|#)?|unnamed:0")
_COUNTER_NAME = re.compile(r"[ijkn]|step|count|counter|cnt|iter|iteration|loop|cycle|sequence|packet|samples|no\.")
_MIN_ROWS = 5  # fewer rows increase evenly by chance
_MAX_ROWS = 10_000  # enough to classify a column, without parsing a long log twice


def is_time_column(log: Log, column: int) -> bool:
    """Return whether `column` holds time. A name that may also be a signal's, such as `t`, needs increasing values."""
    if log.kinds[column] != "number":
        return log.kinds[column] == "time"
    name = log.names[column]
    words = [word.lower() for word in split_words(re.sub(r"^(?i:(time|elapsed))(?=[a-z]s$)", r"\1_", name))]
    non_unit_words = [word for word in words if word not in SECONDS_PER_UNIT or _TIME_NAME.fullmatch(word)]
    if log.units[column] and log.units[column].lower() not in SECONDS_PER_UNIT and not _TIME_NAME.fullmatch(name):
        return False
    if non_unit_words and all(map(_TIME_NAME.fullmatch, non_unit_words)):
        return True
    has_time_unit = len(non_unit_words) < len(words) or bool(log.units[column])
    if len(name) == 1 and name != "t" and not (name == "T" and has_time_unit and log.units[column]):
        return False  # a single capital T is a temperature, and a single d, h or s may be any signal
    stem_words = [word for word in non_unit_words if word not in _TIME_QUALIFIERS]
    has_time_name = all(word in _TIME_ABBREVIATIONS or _TIME_NAME.fullmatch(word) for word in stem_words)
    if not (words and has_time_name and (stem_words or has_time_unit)):
        return False
    increments = _get_increments(log, column)
    return is_increasing(log, column) or bool(increments.size and (increments < 0).all())  # or newest first


def is_row_number_column(log: Log, column: int) -> bool:
    """Return whether `column` numbers the rows: its name says so, or it is the first and has no name."""
    name = normalize_name(log.names[column])
    is_unnamed = column == 0 and name == "column1"
    if not (is_unnamed or _INDEX_NAME.fullmatch(name) or _COUNTER_NAME.fullmatch(name)):
        return False
    increments = _get_increments(log, column)
    if not increments.size or (increments % 1).any():
        return False
    if _INDEX_NAME.fullmatch(name) or (is_unnamed and log.has_header):
        return bool(np.mean(increments > 0) >= 0.9)  # rows may have been filtered out
    return bool(np.mean(increments == 1) >= 0.9)


def has_time_hint(log: Log, column: int) -> bool:
    """Return whether the header of `column` has a unit of time or a word for time."""
    words = [word.lower() for word in split_words(log.names[column])]
    has_unit = log.units[column].lower() in SECONDS_PER_UNIT or (
        len(words) > 1
        and words[-1] in SECONDS_PER_UNIT
        and words[-2] not in ("rad", "deg", "m", "mm", "cm", "km", "per")
    )
    return has_unit or any(map(_TIME_NAME.match, words)) or words in (["tick"], ["ticks"])


def is_increasing(log: Log, column: int) -> bool:
    """Return whether `column` increases as a clock does, allowing for repeated values, wraparound and restarts."""
    increments = _get_increments(log, column)
    increase_count = np.count_nonzero(increments > 0)
    return bool(increase_count > 0.2 * len(increments) and np.count_nonzero(increments < 0) <= 0.1 * increase_count)


def is_evenly_increasing(log: Log, column: int) -> bool:
    """Return whether `column` increases by about the same amount in nearly every row."""
    increments = _get_increments(log, column)
    if len(increments) < _MIN_ROWS - 1 or np.mean(increments > 0) < 0.95:
        return False
    median = np.median(increments)
    return bool(np.mean(np.abs(increments - median) <= 0.5 * median) >= 0.8)


def _get_increments(log: Log, column: int) -> Floats:
    try:
        return np.diff(log.read_first_numbers(column, _MAX_ROWS))
    except InputError:  # an invalid cell is reported only if the column is used
        return np.empty(0)
