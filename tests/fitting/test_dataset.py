"""Tests of the selection of columns and rows from a log."""

from pathlib import Path

import numpy as np
import pytest

from evoctl.contract import Contract, Input, Output
from evoctl.data import read_log
from evoctl.errors import InputError
from evoctl.fitting.dataset import Dataset

pytestmark = pytest.mark.usefixtures("workdir")

ROW_INDICES = np.arange(120.0)
TEMPERATURE = (35 + 5 * np.sin(ROW_INDICES / 9) + np.random.default_rng(0).normal(0, 0.1, 120)).round(2)
POWER = 400 - 10 * TEMPERATURE
TASK = Contract(
    (Input("cos_angle", -1, 1), Input("sin_angle", -1, 1), Input("rate", -8, 8, "rad/s")), (Output("torque", -2, 2, 0),)
)


def write_log(header, *columns, name="log.csv"):
    np.savetxt(name, np.column_stack(columns), "%.12g", ",", header=header, comments="")
    return read_log(name)


def load_dataset(header, *columns, inputs=None, task=None):
    return Dataset.from_log(write_log(header, *columns), inputs, None, task)


@pytest.mark.parametrize(
    ("names", "values"),
    [
        (
            "millis|micros|Time (min)|time_us|t|t_ms|timestamp|elapsed_s|ms|T (s)|ms_since_boot|ts",
            500 + 20 * ROW_INDICES,
        ),
        ("millis|t", 20 * (ROW_INDICES % 50)),
        ("time|t", -ROW_INDICES),
        ("index|i|n|sample|row|Unnamed: 0|step|Sample No|", ROW_INDICES + 1),
    ],
)
def test_time_and_row_numbers_are_excluded(names, values):
    for name in names.split("|"):
        dataset = load_dataset(f"{name},temp,power", values, TEMPERATURE, POWER)
        assert (dataset.input_columns, dataset.output_columns) == ([1], [2]), name
        assert dataset.log.notes[0].startswith("Excluded column 1")


def test_time_is_not_the_default_output_and_can_be_named_as_an_input():
    assert load_dataset("temp,power,millis", TEMPERATURE, POWER, ROW_INDICES).output_columns == [1]
    assert load_dataset("millis,temp,power", ROW_INDICES, TEMPERATURE, POWER, inputs="millis,temp").input_columns == [
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("names", "values"),
    [
        ("setpoint|t_amb|T|position|speed_m_s", 20 + ROW_INDICES / 2),
        ("pulse_us|dt (ms)|t|count|rise_time", TEMPERATURE[::-1]),
    ],
)
def test_ramps_and_durations_remain_inputs(names, values):
    for name in names.split("|"):
        assert load_dataset(f"{name},temp,power", values, TEMPERATURE, POWER).input_columns == [0, 1], name


@pytest.mark.parametrize("header", ["", "pulse_us,temp,power"])
def test_ambiguous_ramp_is_rejected_unless_it_is_the_only_input(header):
    with pytest.raises(InputError, match=r"may be time.*--inputs 2 to exclude it"):
        load_dataset(header, 1000 + 5 * ROW_INDICES, TEMPERATURE, POWER)
    assert load_dataset(header.replace("temp,", ""), 1000 + 5 * ROW_INDICES, POWER).input_columns == [0]


def test_serial_monitor_prefix_is_not_part_of_the_first_column():
    Path("log.txt").write_text("14:07:11.000 -> a,b,c\n14:07:11.020 -> 1,5,3\n14:07:11.040 -> -4,2,6\n")
    dataset = Dataset.from_log(read_log("log.txt"), None, None)
    assert dataset.log.names == ("a", "b", "c")
    assert dataset.inputs.tolist() == [[1, 5], [-4, 2]]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("rate,cos_angle,sine,torque", [1, 2, 0, 3]),
        ("torque,rate,cos_angle,sine", [2, 3, 1, 0]),
        ("rate_dps,c,s,u", [1, 2, 0, 3]),
        ("battery,sin_angle,cos_angle,torque,rate", [2, 1, 4, 3]),
    ],
)
def test_task_signals_match_by_name_before_position(header, expected):
    dataset = load_dataset(header, *[TEMPERATURE] * (header.count(",") + 1), task=TASK)
    assert dataset.input_columns + dataset.output_columns == expected


def test_test_log_without_header_has_the_units_of_the_training_log():
    training = load_dataset("cos_angle,sin_angle,rate (deg/s),torque", *[TEMPERATURE] * 4, task=TASK)
    test_set = training.select_same_columns(write_log("", *[TEMPERATURE] * 4, name="test.csv"))
    np.testing.assert_allclose(test_set.inputs[:, 2], np.radians(TEMPERATURE), rtol=1e-6)


@pytest.mark.parametrize(("error_code", "response"), [(-127, 100), (85, 0), (65535, None), (0, None), (412.5, None)])
def test_rows_with_outliers_are_excluded(error_code, response):
    temperature = TEMPERATURE.copy()
    power = POWER.copy()
    temperature[[30, 77]] = error_code
    if response is not None:
        power[[30, 77]] = response
    dataset = load_dataset("temp,power", temperature, power)
    np.testing.assert_allclose(dataset.inputs[:, 0], np.delete(TEMPERATURE, [30, 77]), rtol=1e-6)
    assert dataset.log.notes == [f"Excluded lines 32, 79, where column 1 (temp) reads {error_code}: outlier."]


def test_real_pulses_are_kept():
    force = TEMPERATURE + 300 * (ROW_INDICES == 50)
    assert len(load_dataset("force,brake", force, 255 * (force > 100)).inputs) == 120
    assert len(load_dataset("force,brake", force, 2 * force).inputs) == 120
    assert len(load_dataset("temp,kick", TEMPERATURE, force).inputs) == 120


def test_wrapped_input_is_unwrapped_only_if_the_output_follows_it():
    counts = np.cumsum(40 * TEMPERATURE).round()
    dataset = load_dataset("counts,volts", counts % 65536, 5 - counts / 1e4)
    assert dataset.inputs[:, 0].tolist() == counts.tolist()
    assert "Unwrapped column 1 (counts), which jumps by 65536" in dataset.log.notes[0]
    commutated = load_dataset("counts,volts", counts % 65536, np.sin(2 * np.pi * counts / 65536))
    assert commutated.inputs[:, 0].tolist() == (counts % 65536).tolist()
