"""Every encoding and file format gives the same table."""

from datetime import datetime, time, timedelta

import numpy as np
import openpyxl
import pytest
from scipy.io import savemat

from evoctl.data import read_log
from evoctl.errors import InputError

TABLE = np.column_stack([20.0 * np.arange(30), np.random.default_rng(0).normal(size=(30, 2)).round(6)])
BODY = "".join(",".join(map(str, row)) + "\r\n" for row in TABLE.tolist())
HEADER = ["Time (\N{MICRO SIGN}s)", "Höhe (m/s²)", "T (°C)"]


def save_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_encodings_give_same_table(tmp_path, encoding):
    byte_order_mark = "\ufeff" if encoding == "utf-16-be" else ""
    (path := tmp_path / "log.csv").write_bytes((byte_order_mark + ",".join(HEADER) + "\r\n" + BODY).encode(encoding))
    log = read_log(path)
    assert log.names == ("Time", "Höhe", "T")
    assert log.units == ("μs", "m/s2", "°C")
    assert np.array_equal(log.numbers(range(3)), TABLE)


@pytest.mark.parametrize("padding", range(4))
def test_long_utf8_file_is_detected_at_any_alignment(read_text_log, padding):
    log = read_text_log(" " * padding + "温度,状态\n" + "1,开开开开\n" * 3000)
    assert (log.names, log.notes) == (("温度", "状态"), [])


@pytest.mark.parametrize("seed", range(40))
def test_random_bytes_above_header_are_skipped(tmp_path, seed):
    generator = np.random.default_rng(seed)
    noise = generator.bytes(generator.choice([2, 10, 100]))
    (path := tmp_path / "log.txt").write_bytes(noise + b"\r\nt,u,y\r\n" + BODY.encode())
    log = read_log(path)
    assert log.names == ("t", "u", "y")
    assert np.array_equal(log.numbers(range(3)), TABLE)
    assert any(note.startswith("Skipped") for note in log.notes)


def test_spreadsheet_table_is_read_with_its_row_numbers(tmp_path):
    rows = [[], ["Step test"], HEADER, *TABLE.tolist()]
    log = read_log(save_workbook(tmp_path / "log.xlsx", Summary=[["gain", 3]], Data=rows))
    assert log.names == ("Time", "Höhe", "T")
    assert np.array_equal(log.numbers(range(3)), TABLE)
    assert log.line_numbers[0] == 4
    assert "Skipped sheet 'Summary': the table is on sheet 'Data'." in log.notes


@pytest.mark.parametrize(
    "create_time",
    [
        lambda seconds: datetime(2025, 1, 31, 23, 59, 59) + timedelta(seconds=seconds),
        lambda seconds: time(14, 5, int(seconds), int(seconds % 1 * 1e6)),
        lambda seconds: timedelta(hours=23, minutes=59, seconds=59 + seconds),
    ],
)
def test_spreadsheet_times_booleans_and_errors_are_read(tmp_path, create_time):
    rows = [[create_time(row / 2), row % 2 == 1, "#DIV/0!" if row == 1 else 2.5] for row in range(4)]
    log = read_log(save_workbook(tmp_path / "log.xlsx", Data=[["time", "on", "y"], *rows]))
    assert log.times(0) == pytest.approx([0, 0.5, 1, 1.5])
    np.testing.assert_array_equal(log.read_readings([1, 2]).T, [[0, 1, 0, 1], [2.5, np.nan, 2.5, 2.5]])


def test_workbook_with_two_tables_is_rejected(tmp_path):
    with pytest.raises(InputError, match="tables on 2 sheets: 'First', 'Second'"):
        read_log(save_workbook(tmp_path / "log.xlsx", First=TABLE.tolist(), Second=TABLE.tolist()))


VECTORS = dict(zip("tuy", TABLE.T, strict=True))


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        (VECTORS, "t u y"),
        ({name: vector[:, None] for name, vector in VECTORS.items()}, "t u y"),
        ({"out": VECTORS}, "t u y"),
        ({"t": TABLE[:, 0], "x": TABLE[:, 1:]}, "t x[1] x[2]"),
        ({"data": TABLE}, "column1 column2 column3"),
        ({"data": TABLE.T}, "column1 column2 column3"),
    ],
)
def test_matlab_layouts_give_same_table(tmp_path, variables, names):
    savemat(path := tmp_path / "log.mat", variables | {"Ts": 0.02, "title": "rig", "gains": [1, 2]})
    log = read_log(path)
    assert log.names == tuple(names.split())
    assert np.array_equal(log.numbers(range(3)), TABLE)
    assert [note.split("'")[1] for note in log.notes] == ["Ts", "title", "gains"]
    assert log.preamble == "Sample period: 0.02\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.mat", b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\x02IM" + bytes(400), "v7.3 file. Save it with"),
        ("log.mat", BODY.encode(), "rename it to .csv"),
        ("log.mat", b"", "as a MATLAB file"),
        ("log.xls", BODY.encode(), "rename it to .csv"),
        ("log.xlsx", b"", "as a spreadsheet"),
    ],
    ids=["v7.3", "text as mat", "empty mat", "text as xls", "empty xlsx"],
)
def test_unsupported_file_error_names_cause(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_log(path)
