"""Reading a log file into columns, accounting for every line of it."""

import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np

from evoctl.data.clocks import unwrap_clock
from evoctl.data.dialect import BOOT_TEXT, Dialect, LineError, LineNotes, detect_dialect, is_comment, split_rows
from evoctl.data.formats import Source, open_source
from evoctl.data.log import Log, format_lines, quote_text
from evoctl.data.parsing import NUMBER, is_value
from evoctl.data.serial_output import (
    MAX_STALE_RATIO,
    MONITOR_PREFIX,
    detect_labels,
    has_tuples,
    remove_boot_noise,
    remove_rows_before_reset,
    strip_brackets,
    strip_labels,
    strip_monitor_prefixes,
)
from evoctl.data.time_columns import is_evenly_increasing, is_time_column
from evoctl.errors import InputError

MAX_BYTES = 10**9
MAX_COLUMNS = 2000
MAX_LINE_LENGTH = 100_000
HEAD_LINE_COUNT = 1000  # the table must start within this many lines

_BATCH_ROW_COUNT = 250  # few enough to stay in the cache, and to be freed before the garbage collector runs
_FORMAT_SAMPLE_ROW_COUNT = 10  # rows that establish a column's number of decimals
_TRUNCATED_NOTE = "Skipped {}: truncated row."
_RIGOL_HEADER = re.compile(r"X,(.+),Start,Increment,?\s*\nSequence,(.+),[^,]+,(\d[\d.]*(?:[eE][-+]?\d+)?),?\s*")


def read_log(path: str | os.PathLike[str]) -> Log:
    """Read the table of numbers in the text, spreadsheet or MATLAB file at `path`. See docs/logs.md."""
    path = Path(path)
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise InputError(
                f"{path} is {size / 1e9:.2f} GB, and the limit is {MAX_BYTES / 1e9:g} GB. Keep fewer rows or columns."
            )
        with open_source(path) as source:
            return _parse_source(path, source)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give the path of a log file.") from None
    except LineError as error:
        raise InputError(f"{path}, line {error.line_number} {error.reason}") from None


def _parse_source(path: Path, source: Source) -> Log:
    lines = source.lines
    head = [line.removeprefix("\ufeff") for line in islice(lines, HEAD_LINE_COUNT)]
    for line_number, line in enumerate(head, 1):
        if len(line) > MAX_LINE_LENGTH:
            raise LineError(
                line_number, f"has over {MAX_LINE_LENGTH:,} characters. Put each sample on a separate line."
            )
    line_notes: LineNotes = defaultdict(list)
    timestamps: list[str] = []
    if any(map(MONITOR_PREFIX.match, head)):
        head = list(strip_monitor_prefixes(head, timestamps))
        lines = strip_monitor_prefixes(lines, timestamps)
    remove_boot_noise(head, line_notes)
    time_increment = _convert_rigol_header(head, source.notes)
    names = source.names
    if labels := detect_labels(head):
        names = labels
        lines = strip_labels(chain(head, lines), labels, line_notes)
        head = list(islice(lines, len(head)))
    elif has_tuples(head):
        head = list(strip_brackets(head))
        lines = strip_brackets(lines)
    dialect = detect_dialect(head, names)
    if dialect and remove_rows_before_reset(head, dialect, line_notes):
        dialect = detect_dialect(head, names)
    if dialect is None:
        scope = f" in its first {HEAD_LINE_COUNT} lines" if len(head) == HEAD_LINE_COUNT else ""
        raise InputError(
            f"{path} has no rows of numbers{scope}. "
            "A log has a line for each sample, with commas, semicolons, tabs or spaces between its cells. "
            "Save text as UTF-8, and give a spreadsheet or a MATLAB file its usual suffix, such as .xlsx or .mat."
        )
    if dialect.column_count > MAX_COLUMNS:
        raise InputError(
            f"{path} has {dialect.column_count} columns, and the limit is {MAX_COLUMNS}. "
            "Put each sample on a separate line."
        )

    preamble = head[: dialect.first_data_line - 1]
    body = chain(head[dialect.first_data_line - 1 :], lines)
    _add_preamble_notes(preamble, dialect, line_notes)
    line_numbers = array("I")
    columns = _transpose_rows(_read_data_rows(body, dialect, line_numbers, line_notes), dialect.column_count)
    if not line_numbers:
        raise InputError(f"{path} has no rows of numbers, only totals. Give a log with a line for each sample.")
    while len(columns) > 1 and not dialect.names[len(columns) - 1] and not columns[-1].strip():
        columns.pop()  # made by trailing separators
    is_last_row_unterminated = not source.is_terminated and all(
        number <= line_numbers[-1] for numbers in line_notes.values() for number in numbers[-1:]
    )
    if is_last_row_unterminated and _is_last_cell_truncated(columns[-1]):
        line_notes[_TRUNCATED_NOTE].append(line_numbers.pop())
        for index, column in enumerate(columns):
            columns[index] = column.rpartition("\n")[0]
    notes = source.notes + [
        template.replace("{}", format_lines(numbers), 1) for template, numbers in line_notes.items()
    ]
    line_range = range(line_numbers[0], line_numbers[-1] + 1)  # takes no memory, if no line was skipped
    log = Log(path, dialect, columns, line_range if len(line_range) == len(line_numbers) else line_numbers, notes)
    log.preamble = source.metadata + "".join(preamble)
    log.time_increment = time_increment
    _drop_rows_before_clock_reset(log)
    if timestamps:
        log.monitor_times = "\n".join(timestamps[line_number - 1] for line_number in log.line_numbers)
        notes.append("The serial monitor's timestamps, before '->', are not counted as a column.")
    return log


def _convert_rigol_header(head: list[str], notes: list[str]) -> float | None:
    """Rewrite a Rigol oscilloscope's header in `head` as names and units. Return its sample period, or None."""
    if not (match := _RIGOL_HEADER.fullmatch("".join(head[:2]))) or not float(match[3]):
        return None
    head[:2] = f"Time,{match[1]}\n", f"-,{match[2]}\n"
    notes.append(f"Read column 1 (X) as Time, in steps of the Increment on line 2, {float(match[3]):g} s.")
    return float(match[3])


def _is_last_cell_truncated(column: str) -> bool:
    """Return whether the last cell of `column` is less complete than those above it, which are formatted alike."""
    *previous_cells, last_cell = (cell.strip() for cell in column[-1000:].split("\n")[-_FORMAT_SAMPLE_ROW_COUNT - 1 :])
    if len(previous_cells) < _FORMAT_SAMPLE_ROW_COUNT or not all(map(NUMBER.fullmatch, previous_cells)):
        return False
    last_length, *fraction_lengths = (len(re.sub(r"^[^.,]*", "", cell)) for cell in (last_cell, *previous_cells))
    return not last_cell.strip("+-") or last_length < min(fraction_lengths) == max(fraction_lengths)


def _drop_rows_before_clock_reset(log: Log) -> None:
    """Remove the first rows of `log` if its clock restarts once, after them, and they are few. Add a note."""
    if log.has_header:
        column = next((column for column in range(len(log.names)) if is_time_column(log, column)), None)
    else:
        column = 0 if is_evenly_increasing(log, 0) else None
    if column is None or log.kinds[column] != "number":
        return
    try:
        if not (np.diff(log.read_first_numbers(column, HEAD_LINE_COUNT)) < 0).any():
            return
        times, _ = unwrap_clock(log.numbers([column])[:, 0])
    except InputError:  # an invalid cell is reported only if the column is used
        return
    restarts = np.flatnonzero(np.diff(times) < 0) + 1
    if len(restarts) != 1 or (row := int(restarts[0])) > MAX_STALE_RATIO * (len(log) - row):
        return
    # One invalid timestamp or two swapped rows also decrease the time, but the next row continues from before.
    if times[row] < times[min(1, row - 1)] and times[row + 1] <= times[row - 1]:
        lines = format_lines(log.line_numbers[:row])
        log.notes.append(f"Skipped {lines}: logged before a reset of {log.describe_column(column)}.")
        log.drop_first_rows(row)


def _add_preamble_notes(preamble: list[str], dialect: Dialect, line_notes: LineNotes) -> None:
    """Add to `line_notes` each line of `preamble`, the lines that precede the data, that has no note yet."""
    noted_lines = set(chain.from_iterable(line_notes.values()))
    header_lines = {row.line_number for row in dialect.header_rows}
    title_lines = []
    for line_number, _, cells in split_rows(preamble, dialect.separator):
        if not "".join(cells).strip():
            if line_number not in noted_lines:
                line_notes["Skipped {}: blank."].append(line_number)
        elif line_number not in header_lines:
            title_lines.append(line_number)
    if title_lines:
        text = quote_text(preamble[title_lines[0] - 1].strip().rstrip(dialect.separator))
        line_notes[f"Skipped {{}} above the table: {text}{' and so on' if title_lines[1:] else ''}."] = title_lines
    if len(dialect.header_rows) > 1:
        line_notes["Read {} as units."].append(dialect.header_rows[1].line_number)


def _read_data_rows(
    body: Iterable[str], dialect: Dialect, line_numbers: array[int], line_notes: LineNotes
) -> Iterator[list[str]]:
    """Yield the data rows of `body`. Record their lines in `line_numbers`, and every other line in `line_notes`."""
    column_count = dialect.column_count
    headers = [row.cells for row in dialect.header_rows]
    footer_line = 0
    short_row_error = None  # raised unless the short row is the last
    for line_number, last_line, cells in split_rows(body, dialect.separator, dialect.first_data_line, strict=True):
        if last_line > line_number:
            cells = [cell.replace("\n", " ") for cell in cells]
            line_notes["A quoted cell continues from {} into the lines below."].append(line_number)
        if len(cells) != column_count or not "+" <= cells[0] < ":":  # most rows start with a sign or a digit
            cells = [cell.strip() for cell in cells]
            if not any(cells):
                line_notes["Skipped {}: blank."].append(line_number)
                continue
            if cells in headers:
                line_notes["Skipped {}: repeated header."].append(line_number)
                continue
            if is_comment(cells):
                line_notes["Skipped {}: comment."].append(line_number)
                continue
            if _is_footer(cells, dialect):
                line_notes["Skipped {} below the table."].append(line_number)
                footer_line = footer_line or line_number
                continue
            if len(cells) < dialect.min_cell_count and not short_row_error:
                # A capture may start or stop in the middle of a line.
                if line_number > dialect.first_data_line or any(row.line_number for row in dialect.header_rows):
                    short_row_error = _make_short_row_error(line_number, cells, dialect)
                line_notes[_TRUNCATED_NOTE].append(line_number)
                continue
            cells = cells if short_row_error else _resize_row(line_number, cells, dialect)
        if short_row_error:
            raise short_row_error
        if footer_line:
            raise LineError(
                footer_line, "is not a row of data, but more rows follow. Delete it, or start it with '# '."
            )
        line_numbers.append(line_number)
        yield cells


def _is_footer(cells: list[str], dialect: Dialect) -> bool:
    """Return whether `cells` are a row of totals, boot text, or a short row without values."""
    word = cells[0].lower().rstrip(":")
    is_summary = word in ("total", "totals") or (word in ("sum", "mean", "average") and not dialect.has_row_labels)
    is_boot_text = bool(BOOT_TEXT.match(dialect.separator.join(cells)))
    return is_summary or is_boot_text or (len(cells) < dialect.min_cell_count and not any(map(is_value, cells)))


def _make_short_row_error(line_number: int, cells: list[str], dialect: Dialect) -> LineError:
    return LineError(
        line_number,
        f"ends before column {len(cells) + 1}, but other rows have {dialect.filled_cell_count} cells. "
        "Complete the row, or delete it.",
    )


def _resize_row(line_number: int, cells: list[str], dialect: Dialect) -> list[str]:
    """Return `cells` padded or trimmed to the column count. Raise if values may be in the wrong columns."""
    if len(cells) > dialect.column_count and any(cells[dialect.filled_cell_count :]):
        raise LineError(
            line_number,
            f"has {len(cells)} cells, but the table ends at column {dialect.column_count}. "
            f"Delete the extra cells, or put quotes around a cell that contains {dialect.separator!r}.",
        )
    return (cells + [""] * (dialect.column_count - len(cells)))[: dialect.column_count]


def _transpose_rows(rows: Iterator[list[str]], column_count: int) -> list[str]:
    """Return the columns of `rows`, each as one string with a cell on each line."""
    parts: list[list[str]] = [[] for _ in range(column_count)]
    while batch := list(islice(rows, _BATCH_ROW_COUNT)):
        for part, cells in zip(parts, zip(*batch, strict=True), strict=True):
            part.append("\n".join(cells))
    return ["\n".join(parts.pop(0)) for _ in range(column_count)]
