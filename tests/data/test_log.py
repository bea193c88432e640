import re

import numpy as np
import pytest

from evoctl.errors import InputError

LOG_TEXT = 'Time (s),Set Point [K],t,T,"a,b",x,x\n0,1,2,3,4,5,6\n'


@pytest.mark.parametrize(
    ("spec", "columns"),
    [
        ("1-3", [0, 1, 2]),
        ("2, time", [1, 0]),
        ("TIME (S),set_point", [0, 1]),
        ("Set Point [K]", [1]),
        ("T,t", [3, 2]),
        ("a,b", [4]),
    ],
)
def test_select_resolves_names_numbers_and_ranges(read_text_log, spec, columns):
    assert read_text_log(LOG_TEXT).select(spec) == columns


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("0", "numbered from 1 to 7"),
        ("3-8", "numbered from 1 to 7"),
        ("3-2", "ranges must be ascending"),
        ("set pont", "Did you mean 'Set Point'"),
        ("", "Unknown column"),
        ("x", "names columns 6 and 7"),
        ("1,time", "twice"),
        ("1-2", "Select exactly one"),
    ],
)
def test_invalid_selection_is_rejected(read_text_log, spec, message):
    with pytest.raises(InputError, match=message):
        read_text_log(LOG_TEXT).column(spec)


def test_selection_by_name_requires_header(read_text_log):
    with pytest.raises(InputError, match="has no header"):
        read_text_log("1,2\n").select("temp")


@pytest.mark.parametrize("cell", ["", "2O.5", "nan", "-inf", "1e999", "n/a", "#DIV/0!", "1_0", "20 degC"])
@pytest.mark.parametrize("header", ["", "Title\n\nt,y,u\n"])
@pytest.mark.parametrize("row", [0, 2])
def test_invalid_cell_raises_only_in_used_column(read_text_log, cell, header, row):
    rows = [f"{i},{cell if i == row else 0.5},7\n" for i in range(3)]
    log = read_text_log(header + "".join(rows))
    assert log.numbers([2, 0]).tolist() == [[7, 0], [7, 1], [7, 2]]
    line = header.count("\n") + row + 1
    with pytest.raises(InputError, match=rf"line {line}, column 2\b.*{re.escape(cell or 'empty')}"):
        log.numbers(log.get_numeric_columns())


def test_error_reports_line_number_in_file(read_text_log):
    log = read_text_log('y,note\n1,"two\nlines"\n\n' + "2,ok\n" * 3000 + "x,ok\n")
    with pytest.raises(InputError, match=r"line 3005, column 1 \(y\): 'x'"):
        log.numbers([0])


def test_first_row_of_error_markers_is_not_header(read_text_log):
    with pytest.raises(InputError, match=r"line 2, column 1 \(a\): 'ERR'"):
        read_text_log("a,b\nERR,ERR\n1,2\n3,4\n5,6\n").numbers([0])


def test_columns_are_classified_and_non_numeric_ones_noted(read_text_log):
    log = read_text_log("when,mode,y,slow,Ts,spare,\n10:00:00,on,1,5,4,,\n10:00:04,3,2,,,,\n10:00:08,off,3,6,,,\n")
    assert log.kinds == ("time", "text", "number", "number", "constant", "empty")
    assert log.get_numeric_columns() == log.get_numeric_columns() == [2, 3]
    assert len(log.notes) == 4
    assert "Excluded column 2 (mode): it holds text." in log.notes


def test_pandas_index_column_is_excluded(read_text_log):
    assert read_text_log(",a,b\n0,5,6\n1,7,8\n").get_numeric_columns() == [1, 2]
    assert read_text_log("0,5,6\n1,7,8\n").get_numeric_columns() == [0, 1, 2]


@pytest.mark.parametrize(
    ("text", "location"),
    [
        ("a;b\n0,5;1.234\n1,5;2.345\n", "line 2, column 2"),
        ("a;b\n1;0,5\n2;1.234\n", "line 3, column 2"),
        ('a,b\n0.5,999\n1.5,"1,234"\n', "line 3, column 2"),
        ("a\tb\n1\t1,234\n2\t2,345\n", "line 2, column 2"),
    ],
)
def test_ambiguous_decimal_mark_is_rejected(read_text_log, text, location):
    with pytest.raises(InputError, match=f"{location}.*ambiguous"):
        read_text_log(text).numbers([0, 1])


def test_decimal_mark_is_inferred_from_other_cells(read_text_log):
    assert read_text_log("a\tb\n0,5\t1,234\n").numbers([0, 1]).tolist() == [[0.5, 1.234]]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("t", "10|11.5|100"),
        ("h", "10|11.5|100"),
        ("Time (ms)", "500|2000|90500"),
        ("Time [\N{MICRO SIGN}s]", "0|1500000|90000000"),
        ("time_ms", "0|1500|90000"),
        ("millis", "0|1500|90000"),
        ("t (min)", "0|0,025|1,5"),
        ("t", "2024-12-31 23:59:00|2024-12-31T23:59:01.5|2025-01-01 00:00:30"),
        ("t", "2025/01/31 10:00:00|2025/01/31 10:00:01.5|2025/01/31 10:01:30"),
        ("t", "2025-03-30T01:59:00+01:00|2025-03-30T00:59:01.5Z|2025-03-30T03:00:30+02:00"),
        ("t", "23:59:00|23:59:01,5|0:00:30"),
        ("t", "12:59:00 PM|12:59:01.5 PM|1:00:30 PM"),
        ("t", "31-Jan-2025 10:00:00|31-Jan-2025 10:00:01.5|31-Jan-2025 10:01:30"),
        ("t (s)", "45688|45689.5|45778"),
        ("t", "00:00.0|00:01.5|01:30.0"),
        ("t", "01.02.2025 10:00:00|01.02.2025 10:00:01.5|01.02.2025 10:01:30"),
    ],
)
def test_time_formats_convert_to_seconds(read_text_log, header, cells):
    log = read_text_log(f"{header};y\n" + "".join(f"{cell};1\n" for cell in cells.split("|")))
    assert log.times(0) == pytest.approx([0, 1.5, 90])


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("t", "0|2|1", "line 4.*'1' is not later than '2' on line 3.*clock was reset"),
        ("t", "2|1|0", "line 3.*reverse the order"),
        ("t", "0|1|1", "line 4.*more digits"),
        ("t", "10:00:00|10:00:02|10:00:01", "line 4.*not later"),
        ("t", "45688.41667|45688.41668|45688.41669", "line 2.*spreadsheet's date"),
        ("t (degC)", "0|1|2", "not a unit of time"),
        ("t", "10:00|10:01|10:02", "line 2.*not a full time"),
        ("t", "2025-01-31 10:00|2025-01-32 10:00|2025-02-01 10:00", "line 3.*not a timestamp"),
        ("t", "2025-01-31 10:00|2025-01-31 11:00Z|2025-02-01 10:00", "line 3.*time zone"),
        ("t", "01/02/2025 23:59:58|01/02/2025 23:59:59|02/02/2025 00:00:00", "line 4.*day and month"),
    ],
)
def test_invalid_times_are_rejected(read_text_log, header, cells, message):
    log = read_text_log(f"{header},y\n" + "".join(f"{cell},1\n" for cell in cells.split("|")))
    with pytest.raises(InputError, match=message):
        log.times(0)


def test_subscript_is_part_of_name_not_unit(read_text_log):
    log = read_text_log("obs.=pos[0][1],x[2],T [K],T2[K]\n1,2,3,4\n")
    assert log.names == ("obs.=pos[0][1]", "x[2]", "T", "T2")
    assert log.units == ("", "", "K", "K")


@pytest.mark.parametrize("cell", ["", " ", "nan", "-NaN", "inf", "ovf", "None", "#N/A"])
def test_missing_reading_is_nan_with_note(read_text_log, cell):
    log = read_text_log(f"t;y\n0;{cell}\n1;1,5\n2;2,5\n3;3,5\n4;{cell}\n")
    np.testing.assert_array_equal(log.read_readings([1])[:, 0], [np.nan, 1.5, 2.5, 3.5, np.nan])
    assert log.notes == ["Excluded lines 2, 6, where column 2 (y) has a missing value."]


@pytest.mark.parametrize(
    ("cells", "message"), [("1|nan|2O.5|4", "line 4.*'2O.5'"), ("1|||nan", "no value in most rows")]
)
def test_typo_or_mostly_missing_column_is_rejected(read_text_log, cells, message):
    with pytest.raises(InputError, match=message):
        read_text_log("t,y\n" + "".join(f"0,{cell}\n" for cell in cells.split("|"))).read_readings([1])
