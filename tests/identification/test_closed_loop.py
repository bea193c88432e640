"""Logs in closed loop, logs of unstable plants, and several logs at once."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from pytest import approx

import evoctl as ev
from evoctl.cli.main import main
from evoctl.workflows.identify import identify
from tests.identification.rigs import Oven, create_oven_log

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "inverted_pendulum.py"
EXAMPLE = runpy.run_path(str(EXAMPLE_PATH))
InvertedPendulum = EXAMPLE["InvertedPendulum"]
TRUE_VALUES = EXAMPLE["TRUE_VALUES"]
create_pendulum_log = EXAMPLE["create_pendulum_log"]


@pytest.fixture(autouse=True)
def plots(monkeypatch):
    """Replace plotting, and return the list that receives the titled predictions of each plot."""
    calls = []
    monkeypatch.setattr("evoctl.workflows.identify.plot_predictions", lambda *arguments: calls.append(arguments[-1]))
    return calls


def get_estimates(result):
    return result.params | result.delays


def get_values(result):
    return {name: estimate.value for name, estimate in get_estimates(result).items()}


def compute_z_scores(result, true_values):
    estimates = get_estimates(result)
    return [2 * (estimates[name].value - value) / estimates[name].uncertainty for name, value in true_values.items()]


def test_recovers_unstable_plant_from_captured_log(save_log):
    # As from a board: a slow clock, jitter, dropped rows, a status column and a push.
    log = create_pendulum_log(2500, period=0.0103, push=0.5) | {"status": np.zeros(2500)}
    generator = np.random.default_rng(1)
    log["time (s)"] += generator.uniform(0, 2e-5, 2500)
    is_kept = generator.random(2500) > 0.02
    is_kept[500:700] = False
    result = identify(InvertedPendulum, save_log({name: values[is_kept] for name, values in log.items()}))
    assert (result.method, result.warnings, result.unidentifiable) == ("prediction", (), ())
    assert get_values(result) == approx(TRUE_VALUES, rel=0.03)
    assert max(map(abs, compute_z_scores(result, TRUE_VALUES))) < 3
    assert "1 sudden disturbance" in result.notes[-1]


def test_command_fits_several_closed_loop_logs_and_tests_on_another(save_log):
    paths = [save_log(create_pendulum_log(500, seed=seed), f"{seed}.csv") for seed in range(3)]
    arguments = ["identify", f"{EXAMPLE_PATH}:InvertedPendulum", *paths[:2], "--test", paths[2], "--json"]
    result = json.loads(CliRunner().invoke(main, arguments, catch_exceptions=False).stdout)
    assert (result["method"], result["train_rows"], result["test_rows"]) == ("prediction", 1000, 450)
    assert result["params"]["gain"]["value"] == approx(16, rel=0.03)
    assert result["test_rmse"] == approx(result["train_rmse"], rel=0.2)


def test_logs_share_parameters_and_have_separate_initial_states(save_log):
    times = 0.5 * np.arange(60)
    # Neither log suffices: the first has no input, and the second is in steady state.
    cooling = {"time": times, "heat": 0 * times, "temp": 70 * np.exp(-times / 6)}
    steady = {"time": times, "heat": 0 * times + 25, "temp": 40 + 0.01 * (-1) ** np.arange(60)}
    result = identify(Oven, [save_log(cooling, "a.csv"), Path(save_log(steady, "b.csv"))], fix="delay,heat.start")
    assert get_values(result) == approx({"gain": 1.6, "lag": 6}, rel=0.01)
    starts = {name: estimate.value for name, estimate in result.start.items()}
    assert starts == approx({"rise.start[1]": 70, "rise.start[2]": 40}, rel=0.01)
    assert (result.method, result.train_rows, result.test_rows) == ("simulation", 84, 36)


def test_invalid_log_lists_are_rejected(save_log):
    class TwoSensorOven(Oven):
        probe = ev.Sensor((0, 100))

        def measure(self):
            return super().measure() | {"probe": self.rise}

    log = create_oven_log(0.5 * np.arange(60))
    paths = [save_log(log, "a.csv"), save_log(log | {"probe": log["temp"]}, "b.csv")]
    with pytest.raises(ev.InputError, match=r"Only one of a\.csv and b\.csv has a column for probe"):
        identify(TwoSensorOven, paths)
    with pytest.raises(ev.InputError, match="is empty"):
        identify(Oven, [])
    with pytest.raises(ev.InputError, match="--test-column needs --test"):
        identify(Oven, paths, test_columns={"temp": "probe"})


def test_reversed_sign_of_unstable_plant_fails(save_log):
    log = create_pendulum_log(300)
    with pytest.raises(ev.EvoctlError, match="sign of torque is reversed"):
        identify(InvertedPendulum, save_log(log | {"torque": -log["torque"]}))


def test_parameters_that_act_only_as_a_product_are_named(save_log):
    class OverparameterizedPendulum(InvertedPendulum):
        lever = ev.Param(1.0)

        def dynamics(self):
            acceleration = self.stiffness * np.sin(self.angle) + self.lever * self.gain * self.torque
            return {"angle": self.rate, "rate": acceleration}

    result = identify(OverparameterizedPendulum, save_log(create_pendulum_log(1000, noise=0, disturbance=0)))
    assert result.unidentifiable == ("gain", "lever")
    assert (result.params["gain"].partners, result.params["lever"].partners) == (("lever",), ("gain",))
    assert result.delays["torque"].uncertainty < 0.02 * TRUE_VALUES["torque"]
    values = get_values(result)
    assert (values["gain"] * values["lever"], values["stiffness"]) == approx((16, 36), rel=0.01)


def test_plot_shows_only_the_worst_of_many_sensors(save_log, plots):
    names = [f"probe{index}" for index in range(8)]
    attributes = {name: ev.Sensor((0, 100)) for name in names}
    attributes["measure"] = lambda self: Oven.measure(self) | dict.fromkeys(names, self.rise)
    log = create_oven_log(0.5 * np.arange(60), noise=0.01)
    log |= {name: create_oven_log(log["time"], noise=0.1 * (index + 1))["temp"] for index, name in enumerate(names)}
    identify(type("ManySensors", (Oven,), attributes), save_log(log), fix="delay,start")
    [(title, prediction)] = plots[0]
    assert list(prediction.residuals) == names[2:]
    assert title.endswith("the worst 6 of 9 sensors")


def create_regulated_oven_log(seed, row_count=500):
    """Return a log of an Oven with a gain of 1.6 and a lag of 6 s, whose controller rejects a large random load."""
    generator = np.random.default_rng(seed)
    pole = np.exp(-0.5 / 6)
    rise = 60.0
    rows = []
    for row, excitation in enumerate(generator.choice([-3, 3], row_count).repeat(4)[:row_count]):
        temp = rise + generator.normal(0, 0.1)
        heat = np.clip(37.5 + excitation + 4 * (60 - temp), 0, 100)
        rows.append((0.5 * row, heat, temp))
        rise = pole * rise + (1 - pole) * 1.6 * (heat + generator.normal(0, 3))
    return dict(zip(["time", "heat", "temp"], np.transpose(rows), strict=True))


@pytest.mark.slow
def test_feedback_of_disturbances_does_not_bias_stable_plant(save_log):
    result = identify(Oven, save_log(create_regulated_oven_log(0, 1500)), fix="delay")
    assert result.method == "prediction"
    assert "as in closed loop" in result.notes[-1]
    assert get_values(result) == approx({"gain": 1.6, "lag": 6}, rel=0.08)
    assert max(map(abs, compute_z_scores(result, {"gain": 1.6, "lag": 6}))) < 3


@pytest.mark.slow
def test_unrelated_commands_fail(save_log):
    log = create_pendulum_log() | {"torque": create_pendulum_log(seed=4)["torque"]}
    with pytest.raises(ev.EvoctlError, match="no effect of torque"):
        identify(InvertedPendulum, save_log(log))


@pytest.mark.slow
def test_log_without_excitation_gives_no_narrow_interval(save_log):
    for seed in range(3):
        result = identify(InvertedPendulum, save_log(create_pendulum_log(seed=seed, excitation=0)))
        assert all((estimate.uncertainty or np.inf) > 0.1 * estimate.value for estimate in result.params.values())


@pytest.mark.slow
def test_log_of_every_second_step_has_warning(save_log):
    result = identify(InvertedPendulum, save_log({name: x[::2] for name, x in create_pendulum_log().items()}))
    assert "log every step" in result.warnings[0]


@pytest.mark.slow
def test_unstable_plant_with_too_many_states_fails(save_log, monkeypatch):
    monkeypatch.setattr("evoctl.identification.methods._MAX_STATE_COUNT", 2)
    with pytest.raises(ev.EvoctlError, match="too large"):
        identify(InvertedPendulum, save_log(create_pendulum_log(300)))


@pytest.mark.slow
def test_example_recovers_parameters(workdir):
    assert get_values(runpy.run_path(str(EXAMPLE_PATH), run_name="__main__")["model"]) == approx(TRUE_VALUES, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "true_values", "create_log"),
    [
        (InvertedPendulum, TRUE_VALUES, lambda seed: create_pendulum_log(seed=seed)),
        (
            Oven,
            {"gain": 1.6, "lag": 6.0, "heat": 1.0},
            lambda seed: create_oven_log(0.5 * np.arange(200), delay=1.0, noise=1.0, seed=seed),
        ),
    ],
    ids=["unstable", "stable"],
)
def test_intervals_contain_true_values(save_log, plant, true_values, create_log):
    z_scores = [compute_z_scores(identify(plant, save_log(create_log(seed))), true_values) for seed in range(30)]
    assert np.mean(np.abs(z_scores) <= 2) >= 0.9
    assert np.std(z_scores) > 0.6  # nor are the intervals needlessly wide


def test_unlogged_gaussian_load_is_estimated(save_log):
    class LoadedPendulum(InvertedPendulum):
        load = ev.Disturbance(std=0.2, at=0)

        def dynamics(self):
            return {"angle": self.rate, "rate": super().dynamics()["rate"] + self.gain * self.load}

    log = create_pendulum_log(1500)
    result = identify(LoadedPendulum, save_log(log | {"torque": log["torque"] - 0.05}))
    assert get_values(result) == approx(TRUE_VALUES, rel=0.05)
