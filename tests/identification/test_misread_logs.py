"""Logs with unstated units, wraparound, outliers or a reversed sign give the true values or an error."""

from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from scipy.signal import lfilter

import evoctl as ev
from evoctl.data import read_log
from evoctl.identification.columns import load_experiment
from evoctl.identification.time_base import TimeBase
from tests.identification.rigs import Oven, Swing, create_oven_log

ROWS = np.arange(200.0)
OVEN_LOG = create_oven_log(0.5 * ROWS, start=20.0)
SIGNALS = {"heat": OVEN_LOG["heat"], "temp": OVEN_LOG["temp"]}
VOLTS = np.repeat([0, 4, 7, 2, 8, 6, 1, 5.0], 25)
# The exact discretization of a lag with gain 4000 and tau 0.25, and its integral.
VELOCITY = lfilter([0, -4000 * np.expm1(-0.08)], [1, -np.exp(-0.08)], VOLTS)
COUNTS = (80 * (VOLTS.cumsum() - VOLTS) - 0.25 * VELOCITY).round()


class Encoder(ev.Plant):
    dt = 0.02
    duration = 4.0
    gain = ev.Param(3000.0)
    tau = ev.Param(0.4)
    velocity = ev.State()
    position = ev.State()
    counts = ev.Sensor((-32768, 32767))
    volts = ev.Actuator((-9, 9))

    def dynamics(self):
        return {"velocity": (self.gain * self.volts - self.velocity) / self.tau, "position": self.velocity}

    def measure(self):
        return {"counts": self.position}

    def cost(self):
        return self.velocity**2


@pytest.fixture(autouse=True)
def skip_plot(monkeypatch):
    monkeypatch.setattr("evoctl.workflows.identify.plot_predictions", lambda *_: None)


def read_experiment(log_path, plant=Oven):
    return load_experiment(read_log(log_path), plant().simulation, {}, TimeBase())


@pytest.mark.parametrize(
    ("name", "interval"),
    [
        *[("time", interval) for interval in (0.5, 500, 5e5, 5e8, 0.5 / 60)],
        *[(name, 500) for name in ("timems", "ms_since_boot", "Time {ms}", "uptime", "ts", "Zeit (ms)")],
    ],
)
def test_time_unit_is_read_or_inferred(save_log, name, interval):
    np.testing.assert_allclose(read_experiment(save_log({name: interval * ROWS} | SIGNALS)).positions, ROWS, atol=1e-4)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"time": 20 * ROWS}, r"may be in s or in ms. Write its header as 'time \(s\)'"),
        ({"time": 10 * ROWS}, "may be in s or in ms"),
        ({"T": 3 * ROWS}, "may be time"),
        ({"sample": 5 * ROWS}, "may be time"),
        ({"t": ROWS[::-1]}, "time must increase"),
        ({"dt": 0 * ROWS + 2}, "contains a period which is not the plant's dt"),
    ],
)
def test_ambiguous_time_raises_input_error(save_log, columns, message):
    with pytest.raises(ev.InputError, match=message):
        read_experiment(save_log(columns | SIGNALS))


def test_period_in_preamble_must_equal_dt(save_log):
    table = Path(save_log(SIGNALS)).read_text()
    Path("log.csv").write_text("# Sample rate: 2 Hz\n" + table)
    assert len(read_experiment("log.csv")) == 200
    Path("log.csv").write_text("# Sample rate: 10 Hz\n" + table)
    with pytest.raises(ev.InputError, match="states its 'Sample rate'"):
        read_experiment("log.csv")


def test_row_number_gaps_count_as_dropped_rows(save_log):
    columns = {name: np.delete(values, [50, 51]) for name, values in ({"seq": ROWS} | SIGNALS).items()}
    assert read_experiment(save_log(columns)).positions.tolist() == columns["seq"].tolist()


def test_serial_monitor_timestamps_set_row_positions(workdir):
    Path("log.txt").write_text("10:00:00.000 -> heat,temp\n" + "".join(f"10:00:0{i}.500 -> 5,2{i}\n" for i in range(4)))
    assert read_experiment("log.txt").positions.tolist() == [0, 2, 4, 6]


def test_outliers_and_unit_suffix_do_not_change_parameters(save_log):
    fahrenheit = 1.8 * OVEN_LOG["temp"] + 32
    fahrenheit[[0, 55, 56, 131, 199]] = 185, -196.6, -196.6, 0, 65535
    result = ev.identify(Oven, save_log({"time": 500 * ROWS, "heat": OVEN_LOG["heat"], "temp_f": fahrenheit}))
    assert (result.params["gain"].value, result.params["lag"].value) == approx((1.6, 6), rel=0.005)
    assert any("Excluded lines 2, 57, 58, 133, 201, where column 3 (temp_f)" in note for note in result.notes)


def test_pulse_response_is_not_an_outlier(save_log):
    heat = 50.0 * (ROWS % 40 == 9)
    temp = 20 + np.roll(heat, 1) + np.random.default_rng(0).normal(0, 0.1, 200)
    assert len(read_experiment(save_log({"heat": heat, "temp": temp}))) == 200


@pytest.mark.parametrize(("bits", "low", "start"), [(16, -(2**15), 0), (16, 0, 30000), (32, 0, 2**32 - 9000)])
def test_recovers_gain_from_wrapped_counter(save_log, bits, low, start):
    counts = (COUNTS + start - low) % 2**bits + low
    np.savetxt("log.csv", np.column_stack([VOLTS, counts]), "%d", ",", header="volts,counts", comments="")
    result = ev.identify(Encoder, "log.csv")
    assert (result.params["gain"].value, result.params["tau"].value) == approx((4000, 0.25), rel=0.002)
    assert any(f"jumps by {2**bits} on line" in note for note in result.notes)


def test_modulus_near_power_of_two_is_detected(save_log):
    experiment = read_experiment(save_log({"volts": VOLTS, "counts": COUNTS % 4000}), Encoder)
    assert experiment.readings["counts"].tolist() == list(COUNTS)


def test_out_of_range_readings_require_unit(save_log):
    with pytest.raises(ev.InputError, match="states no unit, and is never within 0 to 100"):
        read_experiment(save_log(OVEN_LOG | {"temp": 110 + OVEN_LOG["temp"]}))
    assert len(read_experiment(save_log({"heat": OVEN_LOG["heat"], "temp (degC)": 110 + OVEN_LOG["temp"]}))) == 200


def test_counter_is_unwrapped_despite_outlier(save_log):
    counts = COUNTS % 4096
    counts[60] = 65535
    assert read_experiment(save_log({"volts": VOLTS, "counts": counts}), Encoder).readings["counts"].tolist() == list(
        np.delete(COUNTS, 60)
    )


def test_modeled_wraparound_is_not_unwrapped(save_log):
    class WrappingEncoder(Encoder):
        def measure(self):
            return {"counts": self.position % 16384}

    experiment = read_experiment(save_log({"volts": VOLTS, "counts": COUNTS % 16384}), WrappingEncoder)
    assert experiment.readings["counts"].tolist() == list(COUNTS % 16384)


def test_full_turn_in_degrees_has_zero_residual(save_log):
    class SwingInDegrees(Swing):
        encoder = ev.Sensor((-180, 180), unit="deg")

        def measure(self):
            return {"encoder": self.angle * (180 / np.pi)}

    experiment = read_experiment(save_log({"torque": 0 * ROWS, "encoder": 0 * ROWS + 350}), SwingInDegrees)
    assert experiment.compute_residuals("encoder", np.full((201, 1), -9.0)) == approx(1)


class OvenInRoom(Oven):
    room = ev.Param(20.0)

    def measure(self):
        return {"setpoint": self.goal, "temp": self.room + self.rise}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"temp": 200 - OVEN_LOG["temp"]}, "The sign of heat or of temp is reversed"),
        ({"temp": np.random.default_rng(0).normal(50, 1, 200)}, "explains little of temp"),
        ({"temp": OVEN_LOG["temp"] + 150 * (ROWS > 150)}, "worse than its mean"),
    ],
)
def test_failed_identification_preserves_existing_file(save_log, columns, message):
    previous_config = ev.identify(OvenInRoom, save_log(OVEN_LOG)).out.read_text()
    with pytest.raises(ev.EvoctlError, match=message) as raised:
        ev.identify(OvenInRoom, save_log(OVEN_LOG | columns))
    assert raised.value.exit_status == 1
    assert Path("identified.toml").read_text() == previous_config
