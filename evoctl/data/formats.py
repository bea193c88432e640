"""Opening a log file as lines of text, whether it is a text file, a spreadsheet or a MATLAB file."""

import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoctl.errors import InputError

# Digits do not distinguish code pages, so the candidates are limited. Latin-1 decodes any bytes, such as boot noise.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
_ENCODING_SAMPLE_BYTES = 2**15
_WHOLE_CHARACTERS = re.compile(rb"(?s)(?:..)*.[\0-\x7f]|")  # a prefix that splits no UTF-8 or UTF-16 character
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_MIN_SHEET_ROWS = 10  # a sheet with fewer rows of numbers is a summary
_SAMPLING_LABELS = {"ts": "Sample period", "dt": "Sample period", "fs": "Sample rate"}


@dataclass
class Source:
    """The content of a log file. `lines` are numbered as the file's lines, a sheet's rows or a vector's elements."""

    lines: Iterator[str]
    notes: list[str] = field(default_factory=list)
    names: list[str] | None = None  # the column names, if `lines` have no header to detect; empty if there are none
    metadata: str = ""  # text outside `lines` that describes the table
    is_terminated: bool = True  # whether the last line ends with a line break


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    """Yield the content of the file at `path`. Its suffix selects the format."""
    if path.suffix.lower() in _SPREADSHEET_SUFFIXES:
        yield _read_spreadsheet(path)
    elif path.suffix.lower() == ".mat":
        yield _read_matlab_file(path)
    else:
        from charset_normalizer import from_bytes

        with path.open("rb") as binary_file:
            sample = _WHOLE_CHARACTERS.findall(binary_file.read(_ENCODING_SAMPLE_BYTES))[0]
            binary_file.seek(max(0, binary_file.seek(0, os.SEEK_END) - 2))
            is_terminated = bool(re.search(rb"[\r\n]", binary_file.read()))
        matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=np.inf)
        encoding = max(matches, key=lambda match: match.multi_byte_usage).encoding  # valid UTF-8 is no coincidence
        notes = [] if encoding.startswith("utf") else [f"Decoded as {encoding}: the file is not valid UTF-8."]
        with path.open(encoding=encoding, errors="replace") as file:
            yield Source(file, notes, is_terminated=is_terminated)


def _read_spreadsheet(path: Path) -> Source:
    """Return the only sheet of the workbook at `path` that holds a table, with tabs between the cells."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False, preserve_errors=True
                )
                for name in workbook.sheet_names
            }
    except CalamineError as error:
        raise InputError(
            f"Cannot read {path} as a spreadsheet: {error}. Save it as .xlsx without a password, "
            "or rename it to .csv if it is text."
        ) from None
    row_counts = Counter(
        name for name, rows in sheets.items() for row in rows if any(type(cell) in (int, float) for cell in row)
    )
    if len(tables := [name for name, count in row_counts.items() if count >= _MIN_SHEET_ROWS]) > 1:
        raise InputError(
            f"{path} has tables on {len(tables)} sheets: {', '.join(map(repr, tables))}. "
            "Save the sheet with the log as a separate file."
        )
    selected = max(sheets, key=lambda name: (row_counts[name], len(sheets[name])), default="")
    notes = [
        f"Skipped sheet {name!r}: the table is on sheet {selected!r}."
        for name, rows in sheets.items()
        if rows and name != selected
    ]
    return Source(("\t".join(map(_format_cell, row)) + "\n" for row in sheets.get(selected, [])), notes)


def _format_cell(cell: object) -> str:
    """Return a spreadsheet's `cell` as text that parses to the same value."""
    match cell:
        case int() | float():
            return repr(float(cell)).removesuffix(".0")
        case timedelta():
            minutes, seconds = divmod(cell.total_seconds(), 60)
            return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
        case str():
            text = " ".join(cell.split()).replace('"', '""')
            return f'"{text}"' if '"' in text else text
    return str(getattr(cell, "value", cell))  # an error such as #DIV/0!, a date or a time


def _read_matlab_file(path: Path) -> Source:
    """Return the numeric vectors and matrices of the MATLAB file at `path` as columns, with tabs between the cells."""
    from scipy.io.matlab import MatReadError, loadmat

    with path.open("rb") as file:
        try:
            variables = dict(_flatten_structs(loadmat(file, simplify_cells=True)))
        except NotImplementedError:
            raise InputError(f"{path} is a MATLAB v7.3 file. Save it with save(filename, '-v7').") from None
        except (MatReadError, OSError, ValueError, TypeError, IndexError, zlib.error) as error:
            raise InputError(
                f"Cannot read {path} as a MATLAB file: {error}. Save it with save(filename, '-v7'), "
                "or rename it to .csv if it is text."
            ) from None
    numeric = {name: array for name, array in variables.items() if array.dtype.kind in "biuf"}
    matrices = {
        name: (array if len(array) == max(array.shape) else array.T).reshape(max(array.shape), -1)
        for name, array in numeric.items()
        if array.size > 1 and array.ndim <= 2
    }
    if not matrices:
        raise InputError(
            f"{path} has no numeric vector or matrix. Save each signal as a vector; "
            "export a table or a timeseries with writetable."
        )
    row_count = max(map(len, matrices.values()))
    table = {name: matrix for name, matrix in matrices.items() if len(matrix) == row_count}
    notes = [
        f"Skipped variable {name!r}: it is not a real vector or matrix of {row_count:,} samples."
        for name in variables
        if name not in table
    ]
    metadata = "".join(
        f"{_SAMPLING_LABELS[name.lower()]}: {array.item()}\n"
        for name, array in numeric.items()
        if name.lower() in _SAMPLING_LABELS and array.size == 1
    )
    rows = np.hstack(list(table.values()), dtype=np.float64)
    lines = ("\t".join(map(_format_cell, row.tolist())) + "\n" for row in rows)
    return Source(lines, notes, _get_column_names(table) if len(table) > 1 else [], metadata)


def _flatten_structs(variables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the dotted name and the value of each of `variables`, and of each field of those that are structs."""
    for name, value in variables.items():
        if isinstance(value, list):  # a struct array
            value = {str(number): element for number, element in enumerate(value, 1)}
        if isinstance(value, dict):
            yield from _flatten_structs(value, f"{prefix}{name}.")
        elif not name.startswith("__"):
            yield prefix + name, np.asarray(value)


def _get_column_names(matrices: Mapping[str, NDArray[Any]]) -> list[str]:
    """Return a name for each column of `matrices`. A struct's field has its own name if that is unique."""
    field_counts = Counter(name.rpartition(".")[2] for name in matrices)
    names = []
    for dotted_name, matrix in matrices.items():
        field_name = dotted_name.rpartition(".")[2]
        name = field_name if field_counts[field_name] == 1 else dotted_name
        column_count = matrix.shape[1]
        names += [name] if column_count == 1 else [f"{name}[{number}]" for number in range(1, column_count + 1)]
    return names
