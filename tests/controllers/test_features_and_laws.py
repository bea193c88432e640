"""Rate, integral and angle features, the pid family and custom control laws, against their closed forms."""

import numpy as np
import pytest

import evoctl as ev
from evoctl.contract import Contract, Feature, Input, Output
from evoctl.controllers.architecture import build_architecture
from tests.support.targets import KernelTarget, record_actions

DT = 0.01
UNBOUNDED_OUTPUT = Output("u", -np.inf, np.inf, 0.0)


def compute_actions(spec, weights, readings, *inputs, output=UNBOUNDED_OUTPUT):
    controller = build_architecture(spec, Contract(inputs, (output,), DT)).create_controller(np.array(weights, float))
    return record_actions(KernelTarget(controller), np.reshape(readings, (len(readings), -1))).ravel()


def compute_feature(feature, readings, *other_kinds):
    """Return the value of `feature` for each of `readings`. A reach of 2 gives a scale factor of 1."""
    input = Input("y", -2.0, 2.0, features=(*map(Feature, other_kinds), feature))
    weight_count = build_architecture("linear+nobias", Contract((input,), (UNBOUNDED_OUTPUT,), DT)).space.size
    return compute_actions("linear+nobias", np.eye(weight_count)[-1], readings, input)


def test_filtered_rate_is_initialized_to_first_difference():
    ramp = 100 + 3 * DT * np.arange(20)
    np.testing.assert_allclose(compute_feature(Feature("rate", 2, smoothing=0.1), ramp), [0] + [3] * 19, atol=2e-3)


def test_rate_filter_step_response_matches_time_constant():
    delayed_ramp = DT * np.r_[0, 0, np.arange(1, 30)]
    expected = 1 - np.exp(-DT * np.arange(1, 30) / 0.1)
    np.testing.assert_allclose(
        compute_feature(Feature("rate", 2, smoothing=0.1), delayed_ramp)[2:], expected, atol=1e-5
    )


def test_angle_features_accept_wrapped_and_unwrapped_readings():
    angles = 50 * DT * np.arange(40)
    for readings in (angles, (angles + np.pi) % (2 * np.pi) - np.pi):
        np.testing.assert_allclose(compute_feature(Feature("rate", 2), readings, "sincos")[1:], 50, rtol=1e-5)
        np.testing.assert_allclose(compute_feature(Feature("wrap"), readings), np.angle(np.exp(1j * angles)), atol=1e-5)


def test_total_feature_integrates_readings():
    np.testing.assert_allclose(
        compute_feature(Feature("total", 2), np.full(50, 3)), 3 * DT * np.arange(1, 51), rtol=1e-5
    )


TRACKING_INPUTS = Input("setpoint", -2.0, 2.0), Input("y", -2.0, 2.0, tracks=0, features=(Feature("rate"),))


def test_pid_matches_parallel_form():
    setpoint, y = np.random.default_rng(0).uniform(-1, 1, (2, 30))
    expected = 2 * (setpoint - y) + 3 * DT * np.cumsum(setpoint - y) - 0.05 * np.diff(y, prepend=y[0]) / DT
    np.testing.assert_allclose(
        compute_actions("pid", [2, 3, 0.05], np.c_[setpoint, y], *TRACKING_INPUTS), expected, atol=1e-5
    )


def test_pid_does_not_wind_up():
    errors = np.r_[np.full(300, 2.0), -0.1]
    actions = compute_actions(
        "pid", [1, 5, 0], np.c_[errors, np.zeros(301)], *TRACKING_INPUTS, output=Output("u", -1.0, 1.0, 0.0)
    )
    assert actions[299] == 1
    assert actions[300] < 0


LAWS_SOURCE = """
import math
import numpy as np
import evoctl as ev

def smooth_pd(encoder_error, encoder_rate, dt, kp=ev.Tunable(5, range=(0, 100)), kd=ev.Tunable(0, range=(0, 3)),
           last=ev.Memory(range=(-10, 10))):
    volts = 0.1 * last + 10 * np.tanh((kp * encoder_error - kd * encoder_rate) / 10)
    return {"volts": volts, "last": volts}

def index_observation(obs, k=ev.Tunable(1, range=(-5, 5))):
    return k * (obs[2] + obs[3])

def misspelled_sensor(encodr, k=ev.Tunable(1, range=(0, 2))):
    return k * encodr

def branching(encoder, k=ev.Tunable(1, range=(0, 2))):
    return k if encoder > 0 else -k

def no_return_value(encoder, k=ev.Tunable(1, range=(0, 2))):
    pass
"""


@pytest.fixture
def laws_file(workdir):
    (workdir / "laws.py").write_text(LAWS_SOURCE)


@pytest.mark.parametrize("precision", ["float32", "int16"])
@pytest.mark.slow
def test_custom_law_is_tuned_exported_and_verified(laws_file, precision):
    trained = ev.train("servo", controller="laws.py:smooth_pd", generations=25, precision=precision)
    assert (trained.weights, trained.solved) == (2, True)
    assert list(trained.constants) == ["kp", "kd"]
    assert 10 < trained.constants["kp"].value <= 100
    ev.export(trained)
    assert ev.verify(trained).ok


def test_law_output_selects_nearest_discrete_level(laws_file):
    assert ev.train("CartPole-v1", controller="laws.py:index_observation", generations=3).mean_return > 400


def test_pid_gains_are_reported_with_units(workdir):
    constants = ev.train("servo", controller="pid", generations=1).constants
    assert {name: constant.unit for name, constant in constants.items()} == {
        "kp from encoder to volts": "V/rad",
        "ki from encoder to volts": "V/(rad*s)",
        "kd from encoder to volts": "V*s/rad",
        "Kp from encoder to volts": "V/rad",
        "Ti from encoder to volts": "s",
        "Td from encoder to volts": "s",
    }


@pytest.mark.parametrize(
    ("law_name", "message"),
    [
        ("misspelled_sensor", "Did you mean 'encoder'"),
        ("branching", r"(?s)np\.where.*laws.py, line \d+"),
        ("no_return_value", "must return a value for each of: volts"),
        ("smoth_pd", "Did you mean 'smooth_pd'"),
    ],
)
def test_invalid_law_raises_input_error(laws_file, law_name, message):
    with pytest.raises(ev.InputError, match=message):
        ev.train("servo", controller=f"laws.py:{law_name}")
