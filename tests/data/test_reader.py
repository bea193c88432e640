import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evoctl.data import Log, read_log, reader
from evoctl.errors import InputError

CLEAN = "Time (s),Error (degC),Heater 1 (%)\n0,-0.25,100\n1.02,20.125,35.5\n1.99,1234.5,0\n"
VALUES = [[0, -0.25, 100], [1.02, 20.125, 35.5], [1.99, 1234.5, 0]]
HEADER, BODY = CLEAN.split("\n", 1)


def format_with_decimal_commas(separator):
    return CLEAN.replace(",", separator).replace(".", ",")


DIALECTS = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " "),
    "aligned": "  " + CLEAN.replace(",", "    ").replace("\n", " \n  "),
    "padded": CLEAN.replace(",", " , "),
    "decimal commas": format_with_decimal_commas(";"),
    "decimal commas and tabs": format_with_decimal_commas("\t"),
    "decimal commas and spaces": format_with_decimal_commas(" "),
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', format_with_decimal_commas(";")).replace(";", ","),
    "thousands points": format_with_decimal_commas(";").replace("1234", "1.234"),
    "thousands spaces": format_with_decimal_commas(";").replace("1234", "1\u202f234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "title": "Rig 3, run 12,\n,,\n" + CLEAN,
    "metadata": "sep=,\nRate,100\nDate,2025-01-31\nGains,2,5\nOperator,A\n\n" + CLEAN,
    "comments": "# 1,2,3\n" + CLEAN.replace("\n1.99", "\n# door opened, 2 s\n1.99"),
    "commented header": "# Step test\n# " + CLEAN,
    "message below the header": HEADER + "\nStarting...\n" + BODY,
    "rule below the header": HEADER + "\n---,---,---\n" + BODY,
    "units row": "Time,Error,Heater 1\ns,degC,%\n" + BODY,
    "bracketed units row": "Time,Error,Heater 1\n[s],[degC],[%]\n" + BODY,
    "square brackets": CLEAN.replace("(", "[").replace(")", "]"),
    "group names": ",Rig,Rig\n" + CLEAN,
    "repeated header": CLEAN.replace("1.99", HEADER + "\n1.99"),
    "footer": CLEAN + "Total,1254.375,135.5\nEnd of log\n",
    "text column": re.sub(r"(?m)(?<=\d)$", ',"on; 5, or\noff"', CLEAN).replace("(%)", "(%),Note"),
    "remark in one row": CLEAN.replace("(%)", "(%),Note").replace("35.5", "35.5,door open"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_same_table(read_text_log, dialect):
    log = read_text_log(DIALECTS[dialect])
    assert log.names[:3] == ("Time", "Error", "Heater 1")
    assert log.units[:3] == ("s", "degC", "%")
    assert log.numbers(log.get_numeric_columns()).tolist() == VALUES


@pytest.mark.parametrize("preamble", ["", "Step test\n", "# Rig 3, run 12\n", "Run 5 of the second day\n"])
@pytest.mark.parametrize("separator", ",;\t ")
def test_table_without_header_is_read(read_text_log, preamble, separator):
    log = read_text_log(preamble + BODY.replace(",", separator))
    assert not log.has_header
    assert log.numbers(log.get_numeric_columns()).tolist() == VALUES


@pytest.mark.parametrize("header", ["t,error,err", "t,5V,12V", "s,V,A", "x[0],x[1],sin(angle)", "t/s,U/V,I/A"])
def test_names_resembling_values_or_units_are_header(read_text_log, header):
    log = read_text_log(f"Step test,,\n{header}\n{BODY}")
    assert log.names == tuple(header.split(","))
    assert len(log) == 3


@pytest.mark.parametrize(
    "header", ["Time (s) Set Point (K) Pump (V)", "Time  Set Point  Pump", 'Time "Set Point" Pump']
)
def test_space_separated_names_may_contain_spaces(read_text_log, header):
    assert read_text_log(f"{header}\n0 1 2\n").names == ("Time", "Set Point", "Pump")


def test_pandas_column_index_row_is_skipped(read_text_log):
    log = read_text_log("0,1,2\n0.5,1.5,2.5\n3.5,4.5,5.5\n")
    assert (len(log), log.notes) == (2, ["Skipped line 1 above the table: '0,1,2'."])
    assert len(read_text_log("0,1,2\n1,2,3\n2,3,4\n")) == 3


def test_notes_account_for_every_line(read_text_log):
    log: Log = read_text_log("Step test\n\nt,y\ns,V\n0,1\n\n# pause\n1,2\nt,y\n2,3\nDone\n")
    assert list(log.line_numbers) == [5, 8, 10]
    assert sorted(log.notes) == [
        "Read line 4 as units.",
        "Skipped line 1 above the table: 'Step test'.",
        "Skipped line 11 below the table.",
        "Skipped line 7: comment.",
        "Skipped line 9: repeated header.",
        "Skipped lines 2, 6: blank.",
    ]
    assert read_text_log(CLEAN).notes == []


def test_row_label_is_not_footer(read_text_log):
    assert len(read_text_log("grade,x\ngood,1\naverage,2\npoor,3\naverage,4\n")) == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows of numbers"),
        ("a,b\n", "no rows of numbers"),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", "line 3 has 3 cells"),
        ("1,5,2\n3,4\n6,7\n8,9\n", "line 1 has 3 cells"),
        ("a,b,\n1,2,\n3,5,4,\n6,7,\n8,9,\n", "line 3 has 4 cells"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8,9\n1,2\n3,4,5\n6,7,8\n", "line 5 ends before column 3"),
        ("a,b,c\n1\n4,5,6\n7,8,9\n", "line 2 ends before column 2"),
        ("a b c\n1 2 3\n4   6\n7 8 9\n1 2 3\n", "line 3 ends before column 3"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "line 1 names 2 columns, but the rows below have 4"),
        ("a b c\ns V\n1 2 3\n", "line 2 has units for only some columns"),
        ("a,b\n1,2\nsensor lost\n3,4\n", "line 3 is not a row of data"),
        ('a,b,note\n1,2,x\n3,4,"open\n5,6,x\n', "line 3 cannot be split"),
        ("1," * 2500 + "1\n", "2501 columns, and the limit is 2000"),
        ("1" * 200_000, "line 1 has over 100,000 characters"),
    ],
    ids=lambda text: text[:30],
)
def test_malformed_file_error_gives_line_number(read_text_log, text, message):
    with pytest.raises(InputError, match=message):
        read_text_log(text)


def test_unreadable_files_are_rejected(tmp_path):
    path = tmp_path / "log.csv"
    with pytest.raises(InputError, match="No such file"):
        read_log(path)
    with pytest.raises(InputError, match="Cannot read"):
        read_log(tmp_path)
    with path.open("wb") as file:
        file.truncate(2 * reader.MAX_BYTES)
    with pytest.raises(InputError, match="the limit is 1 GB"):
        read_log(path)


def test_long_log_matches_numpy_with_bounded_memory(tmp_path):
    path = tmp_path / "log.csv"
    np.savetxt(path, np.random.default_rng(0).normal(size=(20_000, 6)), delimiter=",", header="a,b,c,d,e,f")
    tracemalloc.start()
    numbers = read_log(path).numbers(range(6))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(numbers, np.loadtxt(path, delimiter=","))
    assert peak < 3 * path.stat().st_size


finite_numbers = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-2000, 2000)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    table=st.integers(2, 5).flatmap(lambda n: st.lists(st.lists(finite_numbers, min_size=n, max_size=n), min_size=1)),
    style=st.sampled_from([",.", ";.", "\t.", " .", ";,"]),
    has_header=st.booleans(),
)
def test_any_table_round_trips_exactly(read_text_log, table, style, has_header):
    separator, mark = style
    names = [f"x{index}" for index in range(len(table[0]))]
    rows = [names, *table] if has_header else table
    log = read_text_log("".join(separator.join(map(str, row)).replace(".", mark) + "\n" for row in rows))
    assert log.numbers(log.get_numeric_columns()).tolist() == table


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.lists(st.sampled_from([*',,;\t "\n\n\n#-.:(%', "1", "25", "0.5", "a", "s", "nan", "Total"]), max_size=30))
def test_any_text_is_parsed_or_raises_input_error(read_text_log, tokens):
    try:
        log = read_text_log("".join(tokens))
        assert np.isfinite(log.numbers(log.get_numeric_columns())).all()
        assert (np.diff(log.times(0)) > 0).all()
    except InputError as error:
        assert "log.csv" in str(error)
