"""Conversion of a file's columns to the plant's signals and time base."""

import numpy as np
import pytest

import evoctl as ev
from evoctl.data import read_log
from evoctl.identification.columns import load_experiment
from evoctl.identification.time_base import TimeBase
from tests.identification.rigs import Oven

ROWS = np.arange(20.0)
LOG = {"heat": 5 * (ROWS % 4), "temp": 20 + ROWS % 7}


def read_experiment(log_path, plant=Oven, time_base=None, **column_overrides):
    return load_experiment(read_log(log_path), plant().simulation, column_overrides, time_base or TimeBase())


@pytest.mark.parametrize(
    ("time_column", "time_base", "steps_per_row"),
    [
        ({}, None, 1),
        ({}, TimeBase(period=2), 4),
        ({"Time (ms)": 250 * ROWS + 7}, None, 0.5),
        ({"millis": 1000 * ROWS}, None, 2),
        ({"T": 90 - 70 * np.exp(-ROWS / 5)}, None, 1),
        ({"tick": 3 * ROWS}, TimeBase("tick"), 6),
    ],
)
def test_row_positions_follow_time_source(save_log, time_column, time_base, steps_per_row):
    assert (
        read_experiment(save_log(time_column | LOG), time_base=time_base).positions.tolist()
        == (steps_per_row * ROWS).tolist()
    )


def test_columns_match_by_name_or_number_and_convert_units(save_log):
    expected = read_experiment(save_log(LOG))
    for actual in (
        read_experiment(save_log({"Temp (K)": LOG["temp"] + 273.15, "HEAT [%]": LOG["heat"]})),
        read_experiment(save_log({"y (degF)": 1.8 * LOG["temp"] + 32, "u": LOG["heat"]}), temp="y", heat="u"),
        read_experiment(save_log({"TEMP (Deg F)": 1.8 * LOG["temp"] + 32, "heat": LOG["heat"]})),
        read_experiment(save_log(LOG, header=False), heat="1", temp="2"),
    ):
        np.testing.assert_allclose(actual.readings["temp"], expected.readings["temp"])
        assert actual.inputs["heat"].tolist() == expected.inputs["heat"].tolist()


class ErrorSensorOven(Oven):
    def measure(self):
        return {"setpoint": self.goal, "temp": self.rise - self.goal}


def test_setpoint_requires_column_only_if_fitted_sensor_depends_on_it(save_log):
    assert list(read_experiment(save_log(LOG | {"goal": ROWS})).inputs) == ["heat"]
    assert list(read_experiment("log.csv", ErrorSensorOven).inputs) == ["heat", "goal"]
    with pytest.raises(ev.InputError, match="no column for the set-point goal"):
        read_experiment(save_log(LOG), ErrorSensorOven)


class RelayOven(Oven):
    heat = ev.Actuator(levels=(0, 80))


def test_eval_log_is_accepted(save_log):
    log = {"episode": 0 * ROWS, "step": ROWS, "reward": ROWS, "obs.temp": ROWS, "act.heat (choice 0 to 1)": ROWS % 2}
    assert read_experiment(save_log(log), RelayOven).inputs["heat"][:4].tolist() == [0, 80, 0, 80]
    with pytest.raises(ev.InputError, match="several episodes"):
        read_experiment(save_log(log | {"episode": ROWS // 10}), RelayOven)


@pytest.mark.parametrize(
    ("log", "column_overrides", "message"),
    [
        ({"u": ROWS, "temp": ROWS}, {}, "no column for the actuator heat. Add --column heat=COL, with one of u, temp"),
        ({"heat": ROWS, "y": ROWS}, {}, "no column for the sensor temp"),
        (LOG, {"tmp": "2"}, "Did you mean 'temp'"),
        (LOG, {"temp": "1", "heat": "1"}, "both have column 1"),
        (LOG | {"heat": 10 * ROWS}, {}, r"line 13, column 1 \(heat\): '110' is beyond 0 to 100"),
        (LOG | {"temp": 293 + ROWS}, {}, "is always far outside 0 to 100"),
        (LOG | {"time": ROWS, "t_ms": ROWS}, {}, "may be time. Pass --time-column"),
        (LOG | {"time (s)": 1e9 * ROWS}, {}, "must be from 1 to 10,000,000 of the plant's steps"),
    ],
)
def test_invalid_columns_raise_input_error(save_log, log, column_overrides, message):
    with pytest.raises(ev.InputError, match=message):
        read_experiment(save_log(log), **column_overrides)


def test_unnamed_increasing_column_raises_input_error(save_log):
    with pytest.raises(ev.InputError, match="Pass --time-column 1"):
        read_experiment(save_log({"t": 2 * ROWS} | LOG, header=False), heat="2", temp="3")
