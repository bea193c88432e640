"""`identify` and `fit` give the clean log's result for logs with missing values or an inexact clock."""

from pathlib import Path

import numpy as np
import pytest

import evoctl as ev
from evoctl.data import read_log
from evoctl.fitting.dataset import Dataset
from tests.identification.rigs import Oven, create_oven_log

ROWS = np.arange(200)
OVEN_LOG = create_oven_log(0.5 * ROWS, start=20.0)
HEAT = OVEN_LOG["heat"]
TEMP = OVEN_LOG["temp"]
MISSING_ROWS = [0, 60, 61, 199]
TEMP_WITH_GAPS = np.where(np.isin(ROWS, MISSING_ROWS), np.nan, TEMP)


def write_log(header, *columns):
    np.savetxt("log.csv", np.column_stack(columns), "%.12g", ",", header=header, comments="")
    return Path("log.csv")


@pytest.mark.parametrize(
    ("header", "times", "temp"),
    [
        ("time,heat,temp", 0.5 * ROWS, TEMP_WITH_GAPS),
        ("micros,heat,temp", (500_000 * (ROWS - 30)) % 2**32, TEMP),
        ("time (s),heat,temp", ROWS // 4 * 2, TEMP),
        ("X,heat,CH2,Start,Increment,\nSequence,,Volt,-1,5e-01", ROWS, TEMP),
    ],
    ids=["missing readings", "wraparound", "repeated timestamps", "oscilloscope"],
)
def test_identify_recovers_parameters(workdir, monkeypatch, header, times, temp):
    monkeypatch.setattr("evoctl.workflows.identify.plot_predictions", lambda *_: None)
    result = ev.identify(Oven, write_log(header, times, HEAT, temp), columns={"temp": 3})
    assert (result.params["gain"].value, result.params["lag"].value) == pytest.approx((1.6, 6), rel=0.005)


def test_fit_excludes_rows_with_missing_values(workdir):
    dataset = Dataset.from_log(read_log(write_log("heat,temp", HEAT, TEMP_WITH_GAPS)), None, None)
    assert dataset.log_rows.tolist() == np.delete(ROWS, MISSING_ROWS).tolist()
    assert dataset.outputs[:, 0] == pytest.approx(np.delete(TEMP, MISSING_ROWS))
    assert dataset.log.notes == ["Excluded lines 2, 62, 63, 201, where column 2 (temp) has a missing value."]
