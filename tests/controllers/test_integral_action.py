"""The PID against an independent textbook implementation, and integral action in every family at any sample rate."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import evoctl as ev
from evoctl.contract import Contract, Feature, Input, Output
from evoctl.controllers.architecture import (
    build_architecture,
    create_warm_start_architecture,
    quantize_architecture,
    trace_architecture,
)
from evoctl.controllers.families.custom import trace_custom_law
from evoctl.controllers.families.neat import build_neat_architecture
from evoctl.controllers.named_parameters import get_named_parameters
from evoctl.controllers.spec import Spec
from evoctl.runs.run import open_run
from evoctl.runs.settings import Settings
from evoctl.tasks.loading import load_task
from evoctl.training.architectures import select_architectures
from tests.support.targets import KernelTarget, record_actions

PRECISIONS = ["float32", "int16", "int8"]
STORED_RUNS = Path(__file__).parents[1] / "stored_runs" / "0.1.0"
HEATER_OUTPUT = Output("power", 0.0, 100.0, 0.0)


class TextbookPid:
    """The standard form, with the derivative on the measurement, N = 10 and conditional integration."""

    def __init__(self, constants, period, limits, loop_name="temperature to power"):
        self.gain, self.integral_time, self.derivative_time = (
            constants[f"{name} from {loop_name}"].value for name in ("Kp", "Ti", "Td")
        )
        self.bias = constants["bias of power"].value
        self.period = period
        self.limits = limits
        self.integral = self.derivative = 0.0
        self.last_reading = None

    def compute_action(self, setpoint, reading):
        reading_change = 0.0 if self.last_reading is None else reading - self.last_reading
        self.last_reading = reading
        filter_time = abs(self.derivative_time) / 10
        self.derivative = (filter_time * self.derivative - self.gain * self.derivative_time * reading_change) / (
            filter_time + self.period
        )
        increment = self.gain * self.period / self.integral_time * (setpoint - reading)
        unclipped_action = self.bias + self.gain * (setpoint - reading) + self.integral + increment + self.derivative
        action = min(max(unclipped_action, self.limits[0]), self.limits[1])
        if (unclipped_action - action) * increment <= 0:
            self.integral += increment
        return action


class HotPlate(ev.Plant):
    """A hot plate with a 10 s lag and 2 s of dead time."""

    dt = 0.02
    duration = 80.0
    success_window = 10.0
    block = ev.State(20.0)
    goal = ev.Setpoint((40, 60))
    setpoint = ev.Sensor((40, 60))
    temperature = ev.Sensor((20, 70), tracks="setpoint")
    power = ev.Actuator((0, 100), delay=2.0)

    def dynamics(self):
        return {"block": (20 + 1.8 * self.power - self.block) / 10}

    def measure(self):
        return {"setpoint": self.goal, "temperature": self.block}

    def cost(self):
        return abs(self.goal - self.block) / 20

    def succeeded(self):
        return abs(self.goal - self.block) < 0.5


def make_contract(period, *features, output=HEATER_OUTPUT):
    """Return a single-loop contract with the sample time `period` and a set-point that is held for 80 s."""
    inputs = (Input("setpoint", 20.0, 70.0), Input("temperature", 20.0, 70.0, tracks=0, features=features))
    return Contract(inputs, (output,), period, round(80 / period))


def make_controller(architecture, weights, precision="float32"):
    """Return the controller with `weights`, converted as --start-from converts it."""
    controller = architecture.create_controller(np.array(weights, float))
    converted = quantize_architecture(create_warm_start_architecture(controller), precision)
    return converted.create_controller(converted.space.start)


def trace_law(law, contract):
    return trace_architecture(lambda builder, inputs: trace_custom_law(law, builder, inputs), Spec("law()"), contract)


def record_error_response(controller, errors):
    """Return the action of `controller` for each tracking error in `errors`, at a constant reading of 45."""
    return record_actions(KernelTarget(controller), np.c_[np.add(errors, 45), np.full(len(errors), 45)])[:, 0]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("period", "sign"), [(0.5, 1), (0.02, -1)])
def test_pid_matches_textbook_pid_through_saturation(period, sign, precision):
    architecture = build_architecture("pid", make_contract(period))
    controller = make_controller(architecture, sign * np.array([6.0, 2.0, 4.0]), precision)
    target = KernelTarget(controller)
    textbook = TextbookPid(get_named_parameters(controller), period, (0, 100))
    temperatures = np.full(2, 20.0)
    history = []
    for step in range(round(40 / period)):
        setpoint = 65.0 if step * period < 20 else 30.0
        powers = np.array(
            [target.step([setpoint, temperatures[0]])[1][0], textbook.compute_action(setpoint, temperatures[1])]
        )
        temperatures += period * (45 + sign * 0.6 * (powers - 50) - temperatures) / 5
        history.append([*powers, *temperatures])
    power, expected_power, temperature, expected_temperature = np.transpose(history)
    assert (power.min(), power.max()) == (0, 100)
    np.testing.assert_allclose(temperature, expected_temperature, atol=0.02)
    np.testing.assert_allclose(power, expected_power, atol=0.5)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("features", [(), (Feature("rate", smoothing=0.05),)], ids=["default", "declared"])
def test_derivative_term_keeps_resolution_at_10_khz(features, precision):
    architecture = quantize_architecture(build_architecture("pid", make_contract(1e-4, *features)), precision)
    readings = 45 + 2 * 1e-4 * np.arange(5000)
    power = record_actions(
        KernelTarget(architecture.create_controller(np.array([8.0, 0.0, 4.0]))), np.c_[readings, readings]
    )
    np.testing.assert_allclose(power[-100:], 50 - 4 * 2, atol=0.2)


@pytest.mark.slow
def test_tuned_pid_at_50_hz_succeeds_and_gains_transfer_to_textbook_pid(workdir):
    trained = ev.train(HotPlate, controller="pid", generations=30, population=12, episodes=2, workers=1)
    assert trained.success_rate == 1
    plant = HotPlate()
    returns = []
    target = KernelTarget(open_run(trained.run).controller)
    textbook = TextbookPid(trained.constants, HotPlate.dt, (0, 100))
    for compute_action in (lambda *readings: target.step(readings)[1][0], textbook.compute_action):
        observation, _ = plant.reset(seed=0)
        returns.append(0.0)
        for _ in range(4000):
            observation, reward, _, _, info = plant.step([compute_action(*map(float, observation))])
            returns[-1] += reward
        assert info["is_success"]
    assert returns[0] == pytest.approx(returns[1], rel=1e-3)
    ev.export(trained)
    assert ev.verify(trained).ok


def test_saturated_actuator_does_not_freeze_integrator_of_other_pid_loop():
    inputs = (Input("first", -1.0, 1.0), Input("second", -1.0, 1.0))
    outputs = (Output("u1", -1.0, 1.0, 0.0), Output("u2", -1.0, 1.0, 0.0))
    controller = make_controller(build_architecture("pid", Contract(inputs, outputs, 0.01)), [5, 1, 0, 0, 1, 0])
    actions = record_actions(KernelTarget(controller), [[-1.0, -0.5]] * 100)
    np.testing.assert_allclose(actions[-1], [1, 0.5], rtol=1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["pid", "law", "linear"])
def test_large_integral_accumulates_small_error_at_10_khz(family, precision):
    # Each increment is at most 1e-7 of the sum, so a single float32 or 30-bit state would lose it to rounding.
    contract = make_contract(1e-4, Feature("integral"))

    def law(temperature_integral, ki=ev.Tunable(1, range=(0, 2))):
        return 50 + ki * temperature_integral

    architecture, weights = {
        "pid": lambda: (build_architecture("pid", contract), [0, 1, 0]),
        "law": lambda: (trace_law(law, contract), [1]),
        "linear": lambda: (build_architecture("linear+clip", contract), [0, 0, 0, 0.4]),
    }[family]()
    errors = np.r_[np.full(2000, 100.0), np.full(20000, 2**-7)]
    power = record_error_response(make_controller(architecture, weights, precision), errors)
    assert power[1999] == pytest.approx(70, abs=0.2)
    # The tolerance is one count of an integer action, or of a linear controller's raw output.
    tolerance = 1e-4 if precision == "float32" else 0.004
    assert power[-1] - power[1999] == pytest.approx(2 * 2**-7, abs=tolerance)


def test_leaky_integral_decay_at_10_khz_matches_time_constant():
    def law(temperature_integral, ki=ev.Tunable(1, range=(0, 2))):
        return ki * temperature_integral

    controller = make_controller(trace_law(law, make_contract(1e-4, Feature("integral", smoothing=5000))), [1])
    power = record_error_response(controller, np.r_[np.full(1000, 500.0), np.zeros(10000)])
    assert power[999] - power[-1] == pytest.approx(50 * -math.expm1(-1 / 5000), rel=0.01)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("family", ["law", "clipped_law", "linear"])
def test_low_gain_integral_reaches_both_limits_without_windup(family, sign, precision):
    # The action starts saturated at its lower limit, so the integral must accumulate during saturation.
    contract = make_contract(0.5, Feature("integral"))

    def law(temperature_integral, ki=ev.Tunable(0, range=(-1, 1))):
        unclipped_action = -25 + ki * temperature_integral
        return np.clip(unclipped_action, 0, 100) if family == "clipped_law" else unclipped_action

    if family == "linear":
        architecture = build_architecture("linear+clip", contract)
        weights = [-1.2, 0, 0, sign * 0.02]
    else:
        architecture = trace_law(law, contract)
        weights = [sign * 0.05]
    errors = sign * np.r_[np.full(1000, 20.0), np.full(1000, -20.0), np.full(4, 20.0)]
    power = record_error_response(make_controller(architecture, weights, precision), errors)
    assert (power[0], power[999], power[1999]) == (0, 100, 0)
    assert power[1003] < 100
    assert power[-1] > 0


@pytest.mark.parametrize("spec", ["linear", "mlp:3", "rbf:3", "tree:3", "neat", "pid"])
def test_default_scales_do_not_depend_on_sample_rate(spec):
    # One point of the search space must produce the same response to one signal at 2 Hz and at 50 Hz.
    responses = []
    for period in (0.5, 0.02):
        contract = make_contract(period, Feature("rate"), Feature("integral"), output=Output("u", -1e3, 1e3, 0.0))
        architecture = (
            build_neat_architecture("mlp:2", contract) if spec == "neat" else build_architecture(spec, contract)
        )
        weights = architecture.space.sample(np.random.default_rng(3), 1, 0.3)[0]
        times = period * np.arange(1, round(40 / period) + 1)
        readings = np.c_[42 + 0.2 * times, 40 + 0.2 * times]
        responses.append(record_actions(KernelTarget(architecture.create_controller(weights)), readings)[-1, 0])
    assert 0 < abs(responses[0]) < 1e3
    assert responses[1] == pytest.approx(responses[0], rel=1e-3)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("spec", ["mlp:1+direct+clip", "rnn:1+direct+clip"])
def test_network_integral_reaches_limit_at_50_hz_without_windup(spec, precision):
    architecture = build_architecture(spec, make_contract(0.02, Feature("integral")))
    weights = np.zeros(architecture.space.size)
    weights[-1] = 0.04  # the action saturates when the integral is 10 times its reach
    power = record_error_response(
        make_controller(architecture, weights, precision), np.r_[np.full(2000, 25.0), [-25.0] * 20]
    )
    assert power[1999] == 100
    assert power[-1] < 100


def test_declared_reach_limits_integral_of_law_but_not_of_pid():
    contract = make_contract(0.5, Feature("integral", 2))

    def law(temperature_integral, ki=ev.Tunable(1, range=(0, 2))):
        return ki * temperature_integral

    assert record_error_response(make_controller(trace_law(law, contract), [1]), np.ones(200))[-1] == 4 * 2
    assert (
        record_error_response(make_controller(build_architecture("pid", contract), [0, 1, 0]), np.ones(200))[-1] == 100
    )


class DeadTimeProcess(ev.Plant):
    """2 exp(-30 s) / ((60 s + 1)(10 s + 1)) at 2 Hz, with a load step."""

    dt = 0.5
    duration = 1000.0
    success_window = 60.0
    lagged = ev.State(0.0)
    level = ev.State(0.0)
    goal = ev.Setpoint((-1, 1))
    load = ev.Disturbance((0.1, 0.3), at=(250, 350), either_sign=True)
    setpoint = ev.Sensor((-1, 1))
    output = ev.Sensor((-1, 1), tracks="setpoint", features=[Feature("rate", smoothing=2.0), "integral"])
    valve = ev.Actuator((-2, 2), delay=30.0)

    def dynamics(self):
        return {"lagged": (2 * (self.valve + self.load) - self.lagged) / 60, "level": (self.lagged - self.level) / 10}

    def measure(self):
        return {"setpoint": self.goal, "output": self.level}

    def cost(self):
        return abs(self.goal - self.level)

    def succeeded(self):
        return abs(self.goal - self.level) < 0.002


@pytest.mark.parametrize("precision", PRECISIONS)
def test_simc_law_has_no_steady_state_error(precision, workdir):
    def law(output_error, output_rate, output_integral, gain=ev.Tunable(1, range=(0.5, 2))):
        return gain * (0.583 * output_error + 0.00833 * output_integral - 5 * output_rate)

    architecture = quantize_architecture(trace_law(law, load_task(DeadTimeProcess).contract), precision)
    architecture.create_controller(np.ones(1)).save(workdir / "controller.json")
    assert ev.evaluate(workdir / "controller.json", task=DeadTimeProcess, episodes=2).success_rate == 1


@pytest.mark.parametrize("precision", ["float32", "int16"])
@pytest.mark.parametrize("family", ["pid", "rnn", "law"])
def test_start_from_released_run_reproduces_stored_actions(family, precision, workdir):
    run_directory = shutil.copytree(STORED_RUNS / f"{family}_float32", workdir / "run")
    stored = open_run(run_directory).controller
    task = load_task(stored.provenance["task"])
    architectures = select_architectures(task, Settings(start_from=str(run_directory), precision=precision))
    (architecture,) = architectures.iterate_available(architectures.search_specs)
    lows, highs = np.transpose([(input.low, input.high) for input in stored.contract.inputs])
    readings = (lows + highs) / 2 + 0.01 * (highs - lows) * np.sin(np.outer(np.arange(300), np.arange(len(lows))) / 99)
    expected = record_actions(KernelTarget(stored), readings)
    actions = record_actions(KernelTarget(architecture.create_controller(architecture.space.start)), readings)
    assert np.ptp(expected) > 1
    np.testing.assert_allclose(actions, expected, atol=0 if precision == "float32" else 0.01 * np.ptp(expected))
