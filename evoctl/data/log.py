"""A table of logged signals. Cells stay text until they are requested, so only used columns must be valid."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np

from evoctl.arrays import Floats, Indices
from evoctl.data.clocks import spread_repeated_times, unwrap_clock
from evoctl.data.dialect import Dialect
from evoctl.data.parsing import (
    SECONDS_PER_UNIT,
    CellError,
    ColumnKind,
    classify_column,
    parse_numbers,
    parse_readings,
    parse_timestamps,
)
from evoctl.errors import InputError, make_unknown_name_error

_NON_NUMERIC_DESCRIPTIONS = {
    "time": "timestamps",
    "text": "text",
    "constant": "one value only",
    "empty": "no values",
    "index": "row numbers",
}
_MIN_DISTINCT_TIMES = 3  # fewer do not determine the period of rows with repeated timestamps
_DUPLICATE_ROW_OFFSET = 1e-3  # of the shortest interval
_SPREADSHEET_DATE_RANGE = (36526, 73051)  # the years 2000 to 2099, in days since 1900


class Log:
    """The result of `read_log`. Methods take 0-based column indices; specs and messages number columns from 1."""

    def __init__(
        self, path: Path, dialect: Dialect, columns: list[str], line_numbers: Sequence[int], notes: list[str]
    ) -> None:
        self.path = path
        self.has_header = bool(dialect.header_rows)
        self.names = tuple(name or f"column{i}" for i, name in enumerate(dialect.names[: len(columns)], 1))
        self.units = tuple(dialect.units[: len(columns)])  # "" for a column without a unit
        self.line_numbers = line_numbers  # each row's line number in the file
        self.notes = notes  # messages for the user about skipped lines and columns
        self.preamble = ""  # the text above the first row
        self.monitor_times: str | None = None  # the serial monitor's timestamp of each row, one on each line
        self.time_increment: float | None = None  # in seconds, if the first column counts an oscilloscope's samples
        self._columns = columns
        self._decimal_mark = dialect.decimal_mark

    def __len__(self) -> int:
        return len(self.line_numbers)

    @cached_property
    def kinds(self) -> tuple[ColumnKind, ...]:
        """The kind of most cells in each column. A "constant" column has a value in the first row only."""
        first, *others = map(classify_column, self._columns)
        return ("index" if self._has_index_column() else first, *others)

    def get_numeric_columns(self) -> list[int]:
        """Return the numeric columns, which are the default selection, and add a note for each other column."""
        for column, kind in enumerate(self.kinds):
            if kind != "number":
                self._add_note(f"Excluded {self.describe_column(column)}: it holds {_NON_NUMERIC_DESCRIPTIONS[kind]}.")
        return [column for column, kind in enumerate(self.kinds) if kind == "number"]

    def select(self, spec: str) -> list[int]:
        """Return the columns in `spec`, a list of names, numbers and ranges, such as `temp,2,4-6`."""
        items = [spec] if self.find_columns(spec) else [item.strip() for item in spec.split(",")]
        columns = [column for item in items for column in self._select_item(item.strip())]
        for column, count in Counter(columns).items():
            if count > 1:
                raise InputError(f"{spec!r} selects {self.describe_column(column)} twice. List each column once.")
        return columns

    def column(self, spec: str) -> int:
        """Return the single column with the name or number `spec`."""
        columns = self.select(spec)
        if len(columns) > 1:
            raise InputError(f"{spec!r} selects {len(columns)} columns of {self.path}. Select exactly one column.")
        return columns[0]

    def numbers(self, columns: Iterable[int]) -> Floats:
        """Return the values of `columns`, shape (row count, column count). Every cell must be a finite number."""
        return self._parse_columns(columns, parse_numbers)

    def read_readings(self, columns: Iterable[int]) -> Floats:
        """Return the values of `columns` as `numbers` does, with NaN for each missing value.

        The caller must exclude those rows, as the added note states. Raise InputError if they are most of a column.
        """
        columns = list(columns)
        table = self._parse_columns(columns, parse_readings)
        for index, column in enumerate(columns):
            if (missing_rows := np.flatnonzero(np.isnan(table[:, index]))).size:
                lines = format_rows(self, missing_rows)
                if 2 * len(missing_rows) > len(self):
                    raise InputError(
                        f"{self.path}, {self.describe_column(column)} has no value in most rows: {lines}. "
                        "Delete those rows, or select other columns."
                    )
                self._add_note(f"Excluded {lines}, where {self.describe_column(column)} has a missing value.")
        return table

    def _parse_columns(self, columns: Iterable[int], parse: Callable[[str, str], Floats]) -> Floats:
        columns = list(columns)
        table = np.empty((len(self), len(columns)))
        for index, column in enumerate(columns):
            with self._locate_cell_errors(column):
                table[:, index] = parse(self._columns[column], self._decimal_mark)
        return table

    def drop_first_rows(self, row_count: int) -> None:
        """Remove the first `row_count` rows."""
        self._columns = [column.split("\n", row_count)[-1] for column in self._columns]
        self.line_numbers = self.line_numbers[row_count:]
        self.__dict__.pop("kinds", None)

    def read_first_numbers(self, column: int, row_count: int) -> Floats:
        """Return the numbers in the first `row_count` rows of `column`."""
        cells = self._columns[column].split("\n", row_count)[:row_count]
        with self._locate_cell_errors(column):
            return parse_numbers("\n".join(cells), self._decimal_mark)

    def times(self, column: int) -> Floats:
        """Return `column` as seconds since the first row, from timestamps or from numbers in the header's unit."""
        with self._locate_cell_errors(column):
            if self.kinds[column] == "time":
                times = parse_timestamps(self._columns[column])
                scale = 1.0
            else:
                times = self.numbers([column])[:, 0]
                scale = self.get_seconds_per_unit(column) or _get_default_time_scale(times)
                times, modulus = unwrap_clock(logged_times := times)
                if modulus:
                    lines = format_rows(self, np.flatnonzero(np.diff(logged_times) < 0) + 1)
                    self._add_note(
                        f"Unwrapped {self.describe_column(column)}, which wraps at {modulus:.10g} on {lines}."
                    )
            return self._resolve_repeated_times(times, self._columns[column]) * scale

    def read_monitor_times(self) -> Floats:
        """Return the serial monitor's timestamps as seconds since the first row."""
        timestamps = self.monitor_times or ""
        try:
            return self._resolve_repeated_times(parse_timestamps(timestamps), timestamps)
        except CellError as error:
            raise InputError(
                f"{self.path}, line {self.line_numbers[error.row]}: "
                "the serial monitor's timestamp is missing or does not increase. "
                "Pass --period, or log millis() in a column."
            ) from None

    def _resolve_repeated_times(self, times: Floats, cells: str) -> Floats:
        """Return `times`, parsed from `cells`, from 0 and strictly increasing. Raise CellError if they decrease."""
        times = np.asarray(times - times[0])
        increments = np.diff(times)
        can_spread = np.count_nonzero(increments) >= _MIN_DISTINCT_TIMES - 1
        if (invalid_rows := np.flatnonzero(increments < 0 if can_spread else increments <= 0)).size:
            row = int(invalid_rows[0])
            if increments[row] == 0:
                hint = "Log time with more digits, or delete the repeated row."
            elif (increments <= 0).all():
                hint = "The newest row is first: reverse the order of the rows."
            else:
                hint = "If the clock was reset, put each recording in a separate file. Otherwise correct the row."
            previous_cell = cells.split("\n", row + 1)[row].strip()
            previous = f"{quote_text(previous_cell)} on line {self.line_numbers[row]}"
            raise CellError(row + 1, f"is not later than {previous}, but time must increase. {hint}")
        if not (repeated_rows := np.flatnonzero(increments == 0) + 1).size:
            return times
        lines = format_rows(self, repeated_rows)
        # Rows of a coarse clock may be equal by chance, but then timestamps repeat throughout the log.
        if 10 * len(repeated_rows) < len(self) and self._are_duplicates(repeated_rows):
            self._add_note(f"Read {lines} as a duplicate of the previous row.")
            ranks = np.arange(len(times)) - np.searchsorted(times, times)
            return np.asarray(times + _DUPLICATE_ROW_OFFSET * increments[increments > 0].min() * ranks / ranks.max())
        self._add_note(f"Estimated the time of each row from the sample rate: timestamps repeat on {lines}.")
        times = spread_repeated_times(times)
        return np.asarray(times - times[0])

    def _are_duplicates(self, rows: Indices) -> bool:
        """Return whether each of `rows` equals the previous row in every column."""
        split_columns = (column.split("\n") for column in self._columns)
        return all(cells[row] == cells[row - 1] for cells in split_columns for row in rows.tolist())

    def _add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def describe_column(self, column: int) -> str:
        """Return the label of `column` for messages, such as `column 3 (Temp)`."""
        name = self.names[column]
        return f"column {column + 1}" + ("" if name == f"column{column + 1}" else f" ({name})")

    def find_columns(self, text: str) -> list[int]:
        """Return the columns named `text`. An exact match takes precedence, so that `t` and `T` are distinct."""
        exact, normalized = self._columns_by_name
        return exact.get(text.strip()) or normalized.get(normalize_name(text), [])

    def make_cell_error(self, row: int, column: int, reason: str) -> InputError:
        """Return the error for the cell at `row` and `column`. `reason` is the predicate of a sentence about it."""
        cell = self.get_cell(row, column)
        message = f"{quote_text(cell)} {reason}" if cell else "the cell is empty. Fill it, or delete the row."
        return InputError(f"{self.path}, line {self.line_numbers[row]}, {self.describe_column(column)}: {message}")

    @cached_property
    def _columns_by_name(self) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        """The columns by exact name and by normalized name, each with and without the unit."""
        exact: dict[str, list[int]] = {}
        normalized: dict[str, list[int]] = {}
        for column, (name, unit) in enumerate(zip(self.names, self.units, strict=True)):
            for text in name, f"{name} ({unit})":
                exact.setdefault(text, []).append(column)
                normalized.setdefault(normalize_name(text), []).append(column)
        return exact, normalized

    def _has_index_column(self) -> bool:
        """Return whether the first column is the unnamed index that pandas and R add."""
        if not self.has_header or self.names[0] != "column1":
            return False
        return any(self._columns[0] == "\n".join(map(str, range(start, start + len(self)))) for start in (0, 1))

    def _select_item(self, item: str) -> Iterable[int]:
        """Return the columns of one name, number or range."""
        if match := re.fullmatch(r"(\d{1,9})(?: *- *(\d{1,9}))?", item):
            first = int(match[1])
            last = int(match[2] or match[1])
            if not 1 <= first <= last <= len(self.names):
                raise InputError(
                    f"{self.path} has no column{'s' if match[2] else ''} {item}. "
                    f"Its columns are numbered from 1 to {len(self.names)}, and ranges must be ascending."
                )
            return range(first - 1, last)
        matches = self.find_columns(item)
        if len(matches) > 1:
            numbers = " and ".join(str(column + 1) for column in matches)
            raise InputError(f"{item!r} names columns {numbers} of {self.path}. Give its number instead.")
        if not matches and not self.has_header:
            raise InputError(
                f"{self.path} has no header, so no column is named {item!r}. Give a number from 1 to {len(self.names)}."
            )
        if not matches:
            raise make_unknown_name_error("column", item, self.names)
        return matches

    def get_seconds_per_unit(self, column: int) -> float | None:
        """Return the seconds per unit of time in the header of `column`, or None if it states no unit."""
        if column == 0 and self.time_increment:
            return self.time_increment
        unit = self.units[column].lower()
        name = self.names[column]
        if not unit:  # time_ms, Time/ms, timeMs, timems, ms_since_boot, millis; but a single d or h is a name
            words = [re.sub("^(?:timestamp|time|elapsed)", "", word.lower()) for word in split_words(name)]
            words = [word for word in words[:-1] if len(word) > 1] + words[-1:] if len(name) > 1 else []
            return next((SECONDS_PER_UNIT[word] for word in reversed(words) if word in SECONDS_PER_UNIT), None)
        if unit not in SECONDS_PER_UNIT:
            raise InputError(
                f"{self.path}, {self.describe_column(column)} is in {self.units[column]!r}, "
                "which is not a unit of time. Choose a column in ns, us, ms, s, min, h or d."
            )
        return SECONDS_PER_UNIT[unit]

    def get_cell(self, row: int, column: int) -> str:
        return self._columns[column].split("\n", row + 1)[row].strip()

    @contextmanager
    def _locate_cell_errors(self, column: int) -> Iterator[None]:
        """Convert a cell's parse error into an InputError that names the file, the line and `column`."""
        try:
            yield
        except CellError as error:
            raise self.make_cell_error(error.row, column, error.reason) from None


def quote_text(text: str) -> str:
    """Return `text` from a file, truncated and escaped for printing."""
    return repr(text if len(text) <= 40 else text[:37] + "...")


def format_lines(lines: Sequence[int]) -> str:
    """Return text such as `lines 3, 8`, with at most five of `lines`."""
    suffix = f" and {len(lines) - 5:,} more" if len(lines) > 5 else ""
    return f"line{'s' if len(lines) > 1 else ''} {', '.join(map(str, lines[:5]))}{suffix}"


def format_rows(log: Log, rows: Indices) -> str:
    """Return the line numbers of `rows` as text."""
    return format_lines([log.line_numbers[row] for row in rows.tolist()])


def split_words(name: str) -> list[str]:
    """Return the words and numbers of `name`, split at punctuation and before capitals, except in `mV` or `kPa`."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=^t)(?=[A-Z])", " ", name)
    return re.findall(r"°?[^\W\d_]+|\d+|[%°]", spaced)


def _get_default_time_scale(times: Floats) -> float:
    """Return 1.0, as `times` without a unit are seconds. Raise if they may be a spreadsheet's dates, in days."""
    earliest, latest = _SPREADSHEET_DATE_RANGE
    if earliest <= times[0] < latest and 0 < times[-1] - times[0] < 0.01 * len(times):
        raise CellError(0, "may be seconds or a spreadsheet's date. Add (s) or (d) to the column's name.")
    return 1.0


def normalize_name(name: str) -> str:
    """Return `name` in a form that is independent of case, spaces, underscores and bracket type."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_]", "", name).replace("[", "(").replace("]", ")")
