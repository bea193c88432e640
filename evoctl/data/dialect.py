"""Detecting how a file formats its table: the separator, the decimal mark, the header and the first data row."""

import csv
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import median_high
from typing import NamedTuple

from evoctl.data.parsing import MISSING, NUMBER, SECONDS_PER_UNIT, TIME, detect_decimal_mark, is_value

_SEPARATORS = "\t;,| "  # in order of preference
_SAMPLE_ROW_COUNT = 50
_COMMENT_MARK = re.compile(r"#+|//|%")
_NAME_AND_UNIT = re.compile(r"(.*\S) ?(?:\(([^()]*)\)|\[([^\[\]]*)\])")
_SIMPLE_UNIT = (
    r"(?:[kmcμu]?(?:m|g|V|A|W|N|Nm|Pa|Hz|J|[lL]|bar|rad|[oO]hms?|Ω)|°?[KCF]|[°%]"
    rf"|(?i:deg ?[CF]?|degrees?|celsius|kelvin|rpm|psi|pwm|counts?|percent|volts?|{'|'.join(SECONDS_PER_UNIT)}))"
    r"(?:\^?-?[123])?"
)
_UNIT = re.compile(rf"[(\[].*[)\]]|-|{_SIMPLE_UNIT}(?:[/*· ]{_SIMPLE_UNIT})*")
# What the boot ROM of an ESP8266 or ESP32 prints. Its commas do not separate names.
BOOT_TEXT = re.compile(
    r" ?(?:ets \w{3} |ESP-ROM:|rst:0x|configsip:|clk_drv:|mode:\w+, ?clock|(?:load|entry|csum)[: ]0x)"
)

LineNotes = defaultdict[str, list[int]]  # a message with a {} placeholder, and the line numbers that fill it


class LineError(Exception):
    """An invalid line of the file. `reason` is the predicate of a sentence about the line."""

    def __init__(self, line_number: int, reason: str) -> None:
        self.line_number = line_number
        self.reason = reason


class Row(NamedTuple):
    line_number: int
    cells: list[str]


@dataclass(frozen=True)
class Dialect:
    """The format of the table in a file."""

    separator: str
    decimal_mark: str
    first_data_line: int  # 1-based
    column_count: int  # including any column that a trailing separator adds
    filled_cell_count: int  # cells up to the last that is non-empty in most rows
    min_cell_count: int  # cells up to the last that holds a value in most rows
    has_row_labels: bool  # whether rows start with text
    names: list[str]  # "" for an unnamed column
    units: list[str]
    header_rows: list[Row]  # the source of `names` and `units`


def split_rows(
    lines: Iterable[str], separator: str, first_line: int = 1, *, strict: bool = False
) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the first line number, the last line number and the cells of each row. Only quoted cells span lines."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line_number = first_line
    try:
        for cells in reader:
            next_line_number = first_line + reader.line_num
            yield line_number, next_line_number - 1, cells
            line_number = next_line_number
    except csv.Error as error:
        raise LineError(line_number, f"cannot be split into cells ({error}). Check its quotation marks.") from None


def is_comment(cells: list[str]) -> bool:
    """Return whether `cells` are a comment. `# 1,2` and `#pump on` are comments, but `#N/A,2` and `#7,2` are data."""
    mark = _COMMENT_MARK.match(cells[0]) if cells else None
    if not mark:
        return False
    return cells[0].startswith(" ", mark.end()) or cells[0] in ("#", "//", "%") or not any(map(is_value, cells))


def detect_dialect(head: list[str], known_names: list[str] | None = None) -> Dialect | None:
    """Return the dialect of the table in `head`, the first lines of a file, or None if they hold no numbers.

    If `known_names` is not None, it replaces the header, and tabs separate the cells.
    """
    head = ["\n" if BOOT_TEXT.match(line) else line for line in head]
    separator = _detect_separator(head) if known_names is None else "\t"
    rows = [Row(number, [cell.strip() for cell in cells]) for number, _, cells in split_rows(head, separator)]
    rows = [row for row in rows if any(row.cells)]
    uncommented = [row for row in rows if not is_comment(row.cells)]
    sample = sample_rows([row.cells for row in uncommented if any(map(is_value, row.cells))])
    value_counts = Counter(column for cells in sample for column in _find_value_columns(cells))
    value_columns = {column for column, count in value_counts.items() if 2 * count >= len(sample)}
    if not value_columns:
        return None
    median_cell_count = median_high(map(len, sample))
    filled_cell_count = median_high(map(_count_filled_cells, sample))

    data_rows = uncommented[_find_first_data_row(uncommented, value_columns, median_cell_count) :]
    if known_names is None and _has_column_index_row(data_rows):
        del data_rows[0]
    first_data_line = data_rows[0].line_number
    preamble = [row for row in rows if row.line_number < first_data_line]
    if known_names is None:
        header_rows = _find_header_rows(preamble, head, separator, filled_cell_count)
    else:
        header_rows = [Row(0, known_names)] if known_names else []
    names, units = _parse_header(header_rows)
    column_count = max(median_cell_count, _count_filled_cells(names))
    # A semicolon separator implies that commas are decimal marks, unless a number shows otherwise.
    cells = "\n".join(cell for row in data_rows for cell in row.cells)
    decimal_mark = detect_decimal_mark(cells) or ("," if separator == ";" and "," in cells else ".")
    return Dialect(
        separator,
        decimal_mark,
        first_data_line=first_data_line,
        column_count=column_count,
        filled_cell_count=filled_cell_count,
        min_cell_count=min(max(value_columns) + 1, median_cell_count),
        has_row_labels=0 not in value_columns,
        names=(names + [""] * column_count)[:column_count],
        units=(units + [""] * column_count)[:column_count],
        header_rows=header_rows,
    )


def sample_rows[T](rows: list[T]) -> list[T]:
    """Return a sample from the second half of `rows`, which excludes any preamble."""
    return rows[(len(rows) - 1) // 2 :][-_SAMPLE_ROW_COUNT:]


def _detect_separator(head: list[str]) -> str:
    """Return the separator that scores highest on the most lines of `head`."""
    votes: Counter[str] = Counter()
    lines = [line for line in head if re.search(r"\d", line) and not line.startswith("#")]
    for line in sample_rows(lines):
        scores = {separator: _score_separator(line, separator) for separator in _SEPARATORS}
        if any(scores.values()):
            votes[max(scores, key=scores.__getitem__)] += 1
    return max(_SEPARATORS, key=votes.__getitem__) if votes else ","


def _score_separator(line: str, separator: str) -> int:
    """Return the number of digits that are in well-formed numbers when `line` is split at `separator`."""
    cells = [cell.strip().strip('"') for cell in re.sub(r'"[^"]*[^-+.,\d"][^"]*"', "", line).split(separator)]
    non_numeric = "".join(cell for cell in cells if not NUMBER.fullmatch(cell))
    if len(cells) < 2 or (separator == " " and re.search(r"[\t;,|]", non_numeric)):
        return 0  # spaces are common inside cells, so they count only if there is no other separator
    return sum(map(str.isdigit, "".join(cells))) - sum(map(str.isdigit, non_numeric))


def _find_first_data_row(rows: list[Row], value_columns: set[int], column_count: int) -> int:
    """Return the index in `rows` of the first data row."""

    def is_possible_data(cells: list[str]) -> bool:
        is_reading = [bool(NUMBER.fullmatch(cell) or TIME.fullmatch(cell)) for cell in cells if cell]
        if 2 * sum(is_reading) > len(is_reading):
            return True
        value_cells = [cell for column, cell in enumerate(cells) if cell and column in value_columns]
        has_valid_length = max(value_columns) < len(cells) <= column_count
        return (
            has_valid_length
            and (any(is_reading) or all(map(is_value, value_cells)))
            and any(map(is_value, value_cells))
        )

    def is_data(index: int) -> bool:
        cells = rows[index].cells
        if 0 in value_columns and cells[0][:1].isalpha() and not is_value(cells[0]):
            return False  # metadata such as Gains,2,5
        return is_possible_data(cells) and 2 * len(value_columns & _find_value_columns(cells)) > len(value_columns)

    first_index = next(filter(is_data, range(len(rows))), len(rows) - 1)
    # A first row with invalid cells must be reported, not read as a header or a title.
    while first_index and is_possible_data(rows[first_index - 1].cells):
        first_index -= 1
    return first_index


def _has_column_index_row(rows: list[Row]) -> bool:
    """Return whether `rows` start with the 0,1,2 that pandas writes above unnamed floating-point columns."""
    labels = [cell for cell in rows[0].cells if cell]
    if len(rows) < 2 or len(labels) < 3 or labels != [str(index) for index in range(len(labels))]:
        return False
    return all("." in cell for row in rows[1:] for cell in row.cells[-len(labels) :])


def _find_value_columns(cells: list[str]) -> set[int]:
    return {column for column, cell in enumerate(cells) if is_value(cell)}


def _count_filled_cells(cells: list[str]) -> int:
    """Return the length of `cells` without trailing empty cells."""
    return max((column + 1 for column, cell in enumerate(cells) if cell), default=0)


def _find_header_rows(preamble: list[Row], head: list[str], separator: str, cell_count: int) -> list[Row]:
    """Return the row of names and the row of units in `preamble`, where present. Data rows have `cell_count` cells."""

    def normalize_row(row: Row) -> Row:
        cells = row.cells
        if is_comment(cells) and not _is_unit_row(cells):  # numpy.savetxt writes its header as a comment
            cells = [_COMMENT_MARK.sub("", cells[0], count=1).strip(), *cells[1:]]
        if separator == " ":
            cells = _group_words([cell for cell in cells if cell], head[row.line_number - 1], cell_count)
        return Row(row.line_number, cells)

    def has_all_columns(row: Row) -> bool:
        return len(row.cells) == cell_count if separator == " " else len(row.cells) >= cell_count

    def is_possible_header(row: Row) -> bool:
        word_count = sum(bool(re.search(r"\w", cell)) for cell in row.cells)  # a line of dashes has none
        return word_count >= min(2, cell_count) or (
            _is_unit_row(row.cells) and any(set(cell) - {"-"} for cell in row.cells)
        )

    candidates = list(filter(is_possible_header, preamble))
    uncommented = [normalize_row(row) for row in candidates if not is_comment(row.cells) or _is_unit_row(row.cells)]
    with_comments = [row for row in map(normalize_row, candidates) if not any(map(is_value, row.cells))]
    for rows in uncommented, with_comments:
        if len(rows) > 1 and has_all_columns(rows[-2]) and _is_unit_row(rows[-1].cells):
            if separator == " " and not has_all_columns(rows[-1]):  # spaces cannot delimit an empty cell
                raise LineError(rows[-1].line_number, "has units for only some columns. Write - for the others.")
            return rows[-2:]
        if rows and has_all_columns(rows[-1]):
            return [] if all(map(str.isdigit, filter(None, rows[-1].cells))) else rows[-1:]
    if uncommented and separator != " ":
        raise LineError(
            uncommented[-1].line_number,
            f"names {len(uncommented[-1].cells)} columns, but the rows below have {cell_count} cells. Name every "
            "column, or start a title with #. Decimal commas need semicolons or tabs between the cells.",
        )
    return []


def _group_words(words: list[str], line: str, name_count: int) -> list[str]:
    """Group the `words` of a space-separated header `line` into names, `name_count` of them if possible.

    A name may contain spaces, as in `Time (s)`, or in `Heater 1` between wider gaps.
    """
    if len(words) == name_count:
        return words
    with_units = re.findall(r"\S+(?: \d+(?!\S))?(?: \([^()]*\)| \[[^\[\]]*\])?", " ".join(words))
    split_at_gaps = re.split(r"\s{2,}|\t", line.strip().lstrip("#% "))
    split_after_units = re.split(r"(?<=[)\]]) ", " ".join(words))
    return next((names for names in (split_at_gaps, split_after_units) if len(names) == name_count), with_units)


def _parse_header(header_rows: list[Row]) -> tuple[list[str], list[str]]:
    """Return the column names and the units in `header_rows`."""
    rows = [[" ".join(unicodedata.normalize("NFKC", cell).split()) for cell in row.cells] for row in header_rows]
    names = []
    units = []
    for column, header in enumerate(rows[0] if rows else []):
        name = header
        unit = ""
        match = _NAME_AND_UNIT.fullmatch(header)
        # The brackets of x[0] and sin(angle) are part of the name.
        if match and not re.fullmatch(r".*\S\[\d+\]|(?:sin|cos|tan|abs|log|exp|sqrt)\(.*", header):
            name = match[1]
            unit = match[2] or match[3] or ""
        if len(rows) > 1 and column < len(rows[1]):
            unit = unit or re.sub(r"^[(\[](.*)[)\]]$", r"\1", rows[1][column])
        names.append(name)
        units.append("" if unit == "-" else unit.strip())
    return names, units


def _is_unit_row(cells: list[str]) -> bool:
    """Return whether at least half of the non-empty `cells` are units, and none is a value."""
    filled = [unicodedata.normalize("NFKC", cell) for cell in cells if cell and not MISSING.fullmatch(cell)]
    unit_count = sum(bool(_UNIT.fullmatch(cell)) for cell in filled)
    return 0 < len(filled) <= 2 * unit_count and not any(map(is_value, filled))
