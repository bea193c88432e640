"""What a board or an oscilloscope prints gives the same table as a clean CSV file."""

import numpy as np
import pytest

from evoctl.errors import InputError

ROWS = [(1500 + 20 * row, row // 10 - 1.5, round(100 + 1.37 * row, 2)) for row in range(40)]
HEADER = "millis,volts,speed\n"
STALE_ROWS = "88120,3.00,90.11\n88140,3.00,89.70\n"
BOOT_TEXT = (
    "ets Jun  8 2016 00:22:57\n\nrst:0xc (SW_CPU_RESET),boot:0x13 (SPI_FAST_FLASH_BOOT)\nconfigsip: 0, SPIWP:0xee\n"
    "clk_drv:0x00,q_drv:0x00,d_drv:0x00\nmode:DIO, clock div:2\nload:0x3fff0018,len:4\nentry 0x400806b8\n"
)


def format_rows(template, rows=ROWS):
    return "".join(template.format(*row) + "\n" for row in rows)


BODY = format_rows("{},{:.2f},{:.2f}")
LABELED = format_rows("millis:{},volts:{:.2f},speed:{:.2f}")


def read_rows(log):
    return list(map(tuple, log.numbers(range(len(log.names))).tolist()))


@pytest.mark.parametrize(
    "template",
    [
        "millis:{},volts:{},speed:{}",
        "millis:{} volts:{} speed:{} ",
        "millis: {}\tvolts: {}\tspeed: {}",
        "millis = {}; volts = {}; speed = {};",
        ">millis:{},volts:{},speed:{}",
        '{{"millis": {}, "volts": {}, "speed": {}}}',
        "14:07:11.020 -> millis:{}, volts:{}, speed:{}",
    ],
)
def test_labels_become_column_names(read_text_log, template):
    log = read_text_log("Ready, starting\n" + format_rows(template))
    assert log.names == ("millis", "volts", "speed")
    assert read_rows(log) == ROWS
    assert log.line_numbers[0] == 2


def test_text_after_labeled_value_is_unit(read_text_log):
    log = read_text_log(format_rows("Time: {}ms, Heater power: {} %\tTemp: {} °C"))
    assert (log.names, log.units) == (("Time", "Heater power", "Temp"), ("ms", "%", "°C"))
    assert read_rows(log) == ROWS


def test_values_are_assigned_by_label(read_text_log):
    log = read_text_log(LABELED + "speed:3,millis:1,volts:2,fault:7\nmillis:4,speed:6\n")
    np.testing.assert_array_equal(log.read_readings(range(3))[-2:], [[1, 2, 3], [4, np.nan, 6]])
    assert "Skipped a value on line 41: other rows do not have its label." in log.notes


@pytest.mark.parametrize("template", ["({}, {}, {})", "[{}, {}, {}],", "[ {}  {} {}]", "({}, np.float64({}), {})"])
def test_tuples_are_rows(read_text_log, template):
    assert read_rows(read_text_log(format_rows(template))) == ROWS


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (BOOT_TEXT + BODY, "above the table"),
        (BOOT_TEXT + LABELED, "above the table"),
        (BODY + BOOT_TEXT, "below the table"),
        ("\0" + HEADER + BODY, "non-text bytes on line 1"),
        ('"rl\n' + HEADER + BODY, "line 1 above the table"),
        (STALE_ROWS + HEADER + BODY, "lines 1, 2: logged before a reset"),
        (STALE_ROWS + "88160,3.0" + HEADER + BODY, "truncated row at the start of line 3"),
        (STALE_ROWS + "88160,3\nReady\n" + HEADER + BODY, "lines 1, 2, 3: logged before a reset"),
        (STALE_ROWS + BOOT_TEXT + BODY, "lines 1, 2: logged before a reset"),
        (STALE_ROWS + BODY, "lines 1, 2: logged before a reset of column 1"),
        (HEADER + STALE_ROWS + BOOT_TEXT + HEADER + BODY, "lines 2, 3: logged before a reset"),
        (HEADER + format_rows("{},0,0", ROWS[:5]) + HEADER + BODY, "lines 2, 3, 4, 5, 6: logged before a reset"),
        ("millis:88120,volts:3,speed:90\n" + LABELED, "line 1: logged before a reset"),
        ("00,90.11\n" + BODY, "line 1: truncated row"),
    ],
    ids=lambda text: repr(text[:40]),
)
def test_text_and_rows_around_recording_are_skipped_with_note(read_text_log, text, note):
    log = read_text_log(text)
    assert read_rows(log) == ROWS
    assert log.names == (("millis", "volts", "speed") if "millis" in text else ("column1", "column2", "column3"))
    assert any(note in log_note for log_note in log.notes), log.notes


@pytest.mark.parametrize("template", ["{},{:.2f},{:.2f}", "({}, {:.2f}, {:.2f})", "t:{},u:{:.2f},y:{:.2f}"])
def test_last_line_truncated_at_any_index_is_skipped(read_text_log, template):
    last_row = (2300, -1.25, -154.85)
    last_line = template.format(*last_row)
    for length in range(1, len(last_line)):
        log = read_text_log(format_rows(template) + last_line[:length])
        assert read_rows(log) == ROWS, last_line[:length]
        assert any("line 41" in note for note in log.notes)
    assert read_rows(read_text_log(format_rows(template) + last_line)) == [*ROWS, last_row]


@pytest.mark.parametrize("template", ["({}, {:.2f}, {:.2f})", "millis:{},volts:{:.2f},speed:{:.2f}"])
def test_first_line_truncated_at_any_index_is_skipped(read_text_log, template):
    first_line = template.format(1480, -1.25, 154.85)
    for start in range(1, len(first_line)):
        log = read_text_log(f"{first_line[start:]}\n{format_rows(template)}")
        assert read_rows(log) == ROWS, first_line[start:]
        assert any("line 1" in note for note in log.notes)


def test_concatenated_recordings_keep_every_row(read_text_log):
    assert read_rows(read_text_log((HEADER + BODY) * 8)) == ROWS * 8


@pytest.mark.parametrize("time", [0, 1530])
def test_invalid_timestamp_is_not_reset(read_text_log, time):
    log = read_text_log(HEADER + BODY.replace("1600,", f"{time},"))
    with pytest.raises(InputError, match=r"line 7.*time must increase"):
        log.times(0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BODY + HEADER + BODY, "line 41 is a header or boot text after 40 rows, so the board was reset"),
        (format_rows(">volts:{1}\n>speed:{2}"), "line 1 has only one of the signals"),
    ],
    ids=["two recordings", "one signal on each line"],
)
def test_ambiguous_output_is_rejected(read_text_log, text, message):
    with pytest.raises(InputError, match=message):
        read_text_log(text)


def test_oscilloscope_increment_is_sample_period(read_text_log):
    header = "X,CH1,CH2,Start,Increment,\nSequence,Volt,Volt,-6.0e-03,5.0e-06\n"
    log = read_text_log(header + "0,1.0e+00,2.0e+00,\n1,3.0e+00,4.0e+00,\n2,5.0e+00,6.0e+00,\n")
    assert log.names == ("Time", "CH1", "CH2")
    assert log.times(0) == pytest.approx([0, 5e-6, 1e-5])
    assert log.numbers([1, 2]).tolist() == [[1, 2], [3, 4], [5, 6]]
