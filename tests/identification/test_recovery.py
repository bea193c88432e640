"""Known values are recovered, and unidentifiable ones are reported."""

import math

import numpy as np
import pytest
from pytest import approx
from scipy.integrate import solve_ivp

import evoctl as ev
from evoctl.workflows.identify import identify
from tests.identification.rigs import Oven, Swing, create_oven_log

TIMES = 0.5 * np.arange(300)


@pytest.fixture(autouse=True)
def skip_plot(monkeypatch):
    monkeypatch.setattr("evoctl.workflows.identify.plot_predictions", lambda *_: None)


def get_values(result):
    return {name: estimate.value for name, estimate in (result.params | result.delays | result.start).items()}


@pytest.mark.parametrize(
    "times",
    [
        TIMES,
        1.3 * np.arange(300),
        0.11 * np.arange(1500),
        np.cumsum([0, *np.random.default_rng(1).uniform(0.3, 0.9, 299)]),
    ],
    ids=["dt", "slower", "faster", "jittery"],
)
def test_recovers_parameters_delay_and_initial_state_at_any_period(save_log, times):
    result = identify(Oven, save_log(create_oven_log(times, delay=2.2, start=30.0)))
    assert result.params["gain"].value == approx(1.6, rel=0.005)
    assert result.params["lag"].value == approx(6.0, rel=0.02)
    assert result.delays["heat"].value == approx(2.2, abs=0.05)
    assert result.start["rise.start"].value == approx(30, abs=0.5)
    assert result.unidentifiable == result.unrelated == ("heat_cost",)
    assert not result.warnings


def test_shorter_dt_reduces_error_for_inputs_between_steps(save_log):
    class RefinedOven(Oven):
        dt = 0.05

    log_path = save_log(create_oven_log(0.37 * np.arange(300), delay=2.2))
    assert identify(Oven, log_path).test_rmse > 0.15
    assert identify(RefinedOven, log_path).test_rmse == approx(0.1, rel=0.15)


def test_recovers_operating_point_and_long_dead_time(save_log):
    heat = np.where(TIMES < 30, 50.0, 60.0)
    temp = 80 + 16 * -np.expm1(-np.maximum(TIMES - 30 - 21, 0) / 6)
    result = identify(Oven, save_log({"time": TIMES, "heat": heat, "temp": temp}))
    assert get_values(result) == approx(
        {"gain": 1.6, "lag": 6, "heat": 21, "rise.start": 80, "heat.start": 50}, rel=1e-3
    )


def test_recovers_values_far_from_prior(save_log):
    result = identify(Oven, save_log(create_oven_log(TIMES, gain=0.03, lag=70.0, noise=0.002)))
    assert (get_values(result)["gain"], get_values(result)["lag"]) == approx((0.03, 70), rel=0.02)


def test_recovers_pendulum_over_many_periods_with_wraparound(save_log):
    times = 0.013 * np.arange(2500)
    solution = solve_ivp(
        lambda _, x: [x[1], -9.81 / 0.21 * np.sin(x[0]) - 0.15 * x[1]],
        (0, times[-1]),
        [2, 9],
        t_eval=times,
        rtol=1e-10,
        atol=1e-10,
    )
    assert solution.y[0].max() > np.pi
    log_path = save_log({"t": times, "encoder (deg)": np.degrees(solution.y[0]).round(1)})
    result = identify(Swing, log_path, columns={"torque": "none"})
    assert get_values(result) == approx({"length": 0.21, "drag": 0.15, "angle.start": 2, "speed.start": 9}, rel=0.002)
    assert result.test_rmse < 0.01


def test_uncertainty_matches_standard_deviation_over_logs(save_log):
    z_scores = []
    for seed in range(12):
        log = create_oven_log(TIMES[:120], noise=8.0, seed=seed)
        lag = identify(Oven, save_log(log), holdout=0, fix=["delay", "start"]).params["lag"]
        z_scores.append((lag.value - 6) / (lag.uncertainty / 2))
    assert 0.5 < np.sqrt(np.mean(np.square(z_scores))) < 1.6


class OverparameterizedOven(Oven):
    power = ev.Param(2.0)
    relief = ev.Param(0.3, description="acts only above 500 degrees")

    def dynamics(self):
        vented = self.relief * np.maximum(self.rise - 500, 0)
        return {"rise": (self.power * self.gain * self.heat - self.rise - vented) / self.lag}


@pytest.mark.parametrize("noise", [0.0, 0.5])
def test_unidentifiable_parameters_are_classified(save_log, noise):
    params = identify(OverparameterizedOven, save_log(create_oven_log(TIMES, noise=noise))).params
    assert {name: (estimate.verdict, estimate.partners) for name, estimate in params.items()} == {
        "gain": ("entangled", ("power",)),
        "power": ("entangled", ("gain",)),
        "lag": ("pinned", ()),
        "relief": ("weak", ()),
    }
    # The prior divides the product evenly, and keeps a parameter that has no effect on the log.
    assert (params["gain"].value, params["power"].value) == approx((0.8**0.5, 2 * 0.8**0.5), rel=0.03)
    assert params["relief"].value == approx(0.3, rel=0.02)
    assert np.ptp(params["gain"].training_range) <= 0.11 * params["gain"].value


def test_held_out_rows_do_not_affect_fit_and_detect_overfitting(save_log):
    log = create_oven_log(TIMES)
    original = identify(Oven, save_log(log))
    log["temp"][210:] += 5
    changed = identify(Oven, save_log(log))
    assert (changed.params, changed.start, changed.train_rmse) == (original.params, original.start, original.train_rmse)
    assert (changed.train_rows, changed.test_rows, changed.test_rmse) == (210, 90, approx(5, abs=0.1))
    assert changed.warnings[0].startswith("Overfitting")


def test_initial_state_of_test_log_uses_only_warm_up_rows(save_log):
    test_log = create_oven_log(TIMES, start=70.0, seed=5)
    log_path = save_log(create_oven_log(TIMES))
    test_path = save_log(test_log, "test.csv")
    result = identify(Oven, log_path, test=test_path)
    assert (result.train_rows, result.test_rows, result.test_rmse) == (300, 250, approx(0.1, rel=0.2))
    assert identify(Oven, log_path, test=test_path, warm_up=0).test_rmse > 5
    test_log["temp"][10:] += 3
    assert identify(Oven, log_path, test=save_log(test_log, "test.csv"), warm_up=10).test_rmse == approx(3, abs=0.05)


def test_reported_error_matches_written_values(save_log):
    log = create_oven_log(TIMES, delay=0.8, noise=1.0)
    result = identify(Oven, save_log(log), fix=["start"], holdout=0)
    fitted_values = get_values(result)
    plant = Oven(gain=fitted_values["gain"], lag=fitted_values["lag"])
    plant = plant.with_hardware(
        {"actuators": {"heat": {"delay": fitted_values["heat"]}}, "sensors": {"temp": {"noise": 0}}}
    )
    readings = [plant.reset(seed=0)[0][1], *(plant.step([heat])[0][1] for heat in log["heat"][:-1])]
    assert result.train_rmse == approx(np.sqrt(np.mean((readings - log["temp"]) ** 2)), rel=1e-5)
    assert result.test_rmse is None


def test_stiff_fit_requires_more_substeps(save_log):
    class RefinedOven(Oven):
        substeps = 4

    log_path = save_log(create_oven_log(TIMES, lag=0.2))
    with pytest.raises(ev.EvoctlError, match="Set substeps = 4"):
        identify(Oven, log_path, fix=["delay"])
    result = identify(RefinedOven, log_path, fix=["delay"])
    assert (result.params["lag"].value, result.warnings) == (approx(0.2, rel=0.03), ())


def test_fit_fix_and_bounds_options_apply(save_log):
    log_path = save_log(create_oven_log(TIMES, gain=-1.6))
    with pytest.raises(ev.EvoctlError, match="sign of heat or of temp is reversed"):
        identify(Oven, log_path)
    assert identify(Oven, log_path, bounds={"gain": (-5, 5)}).params["gain"].value == approx(-1.6, rel=0.01)
    result = identify(Oven, log_path, fit="gain", fix=["heat.delay"], bounds={"gain": (-1.5, -0.5)})
    assert (list(result.params), result.delays, result.unrelated) == (["gain"], {}, ())
    gain = result.params["gain"]
    assert (gain.value, gain.declared, gain.at_bound, gain.training_range[0]) == (-1.5, 1, True, -1.5)


def test_recovers_values_from_rows_beyond_global_search(save_log):
    # The input is constant until long after the rows that CMA-ES uses.
    times = 0.5 * np.arange(6000)
    heat = np.where(times < 2800, 0.0, 50.0)
    temp = 80 * -np.expm1(-np.maximum(times - 2800, 0) / 6)
    result = identify(Oven, save_log({"time": times, "heat": heat, "temp": temp}), holdout=0)
    assert (get_values(result)["gain"], get_values(result)["lag"]) == approx((1.6, 6), rel=0.002)


def test_fixed_parameter_supports_math_functions(save_log):
    class PlainPythonOven(Oven):
        area = ev.Param(4.0)
        dynamics = ev.Plant.dynamics

        def advance(self):
            return {"rise": self.rise + (self.gain * self.heat / math.sqrt(self.area) - self.rise) * self.dt / self.lag}

    assert identify(PlainPythonOven, save_log(create_oven_log(TIMES)), fix="area").params["gain"].value == approx(
        3.2, rel=0.01
    )


def test_state_with_increments_below_float32_resolution(save_log):
    class Peltier(ev.Plant):
        dt = 0.001
        duration = 3.0
        gain = ev.Param(0.008)
        temperature = ev.State(range=(298.14, 298.16))
        reading = ev.Sensor((298.1, 298.2))
        current = ev.Actuator((-1, 1))

        def dynamics(self):
            return {"temperature": self.gain * self.current}

        def measure(self):
            return {"reading": self.temperature}

        def cost(self):
            return abs(self.temperature - 298.15)

    current = np.repeat([1.0, -1.0, 0.5], 2000)
    reading = 298.15 + 0.012 * 0.001 * (np.cumsum(current) - current)
    log_path = save_log({"time": 0.001 * np.arange(len(current)), "current": current, "reading": reading})
    assert identify(Peltier, log_path).params["gain"].value == approx(0.012, rel=0.01)
