"""`reset_from`: the next step returns the applied action, in each family, precision and export."""

import functools
import subprocess
from pathlib import Path

import numpy as np
import pytest

import evoctl as ev
from evoctl.codegen.bumpless import plan_transfer
from evoctl.codegen.c import render_c_header
from evoctl.contract import BAD_INPUT, OK, Contract, Feature, Input, Output
from evoctl.controllers.architecture import build_architecture, quantize_architecture, trace_architecture
from evoctl.controllers.families.custom import trace_custom_law
from evoctl.controllers.spec import Spec
from evoctl.linear.architectures import build_plant_architecture
from evoctl.runs.run import open_run
from evoctl.verification.checks import check_on_host
from evoctl.verification.differential_test import DifferentialTest
from evoctl.verification.targets import VerificationResult
from evoctl.verification.toolchain import find_host_compiler
from tests.support.targets import STRICT, build_c_target, build_python_target

STORED = Path(__file__).parent.parent / "stored_runs/0.1.0"
PRECISIONS = ["float32", "int16"]
TOLERANCES = {"float32": 1e-5, "int16": 2e-3}  # of half an output's range


class LoadedLag(ev.Plant):
    """At rest, level = 2 * (valve + load)."""

    dt, duration = 0.1, 20.0

    goal = ev.Setpoint((-1, 1))
    load = ev.Disturbance((0.1, 0.3))
    level = ev.State(0.0)
    setpoint = ev.Sensor((-1, 1))
    sensor = ev.Sensor((-1, 1), tracks="setpoint", noise=0.01)
    valve = ev.Actuator((-2, 2), delay=0.2, rate_limit=10.0)

    def dynamics(self):
        return {"level": 2 * (self.valve + self.load) - self.level}

    def measure(self):
        return {"setpoint": self.goal, "sensor": self.level}

    def cost(self):
        return (self.goal - self.level) ** 2


class Cart(ev.Plant):
    """A double integrator if `stiffness` is 0, and unstable if it is positive."""

    dt, duration = 0.02, 10.0

    stiffness = ev.Param(0.0)
    goal = ev.Setpoint((-1, 1))
    x = ev.State(0.0)
    v = ev.State(0.0)
    setpoint = ev.Sensor((-1, 1))
    sensor = ev.Sensor((-1, 1), tracks="setpoint", noise=0.01)
    force = ev.Actuator((-15, 15))

    def dynamics(self):
        return {"x": self.v, "v": self.stiffness * self.x + self.force}

    def measure(self):
        return {"setpoint": self.goal, "sensor": self.x}

    def cost(self):
        return (self.goal - self.x) ** 2


def make_lqr(plant, precision):
    architecture = build_plant_architecture("lqr", plant.simulation.model.contract, plant.simulation, precision)
    return architecture.create_controller(architecture.space.start)


def make_tracking_contract(loop_count=1, output_features=()):
    features = (Feature("rate", smoothing=0.05), Feature("integral"))
    setpoints = [Input(f"setpoint{index}", -1.0, 1.0) for index in range(loop_count)]
    sensors = [Input(f"sensor{index}", -1.0, 1.0, features=features, tracks=index) for index in range(loop_count)]
    outputs = [Output(f"u{index}", -1.0, 3.0, 0.0, features=output_features) for index in range(loop_count)]
    return Contract((*setpoints, *sensors), tuple(outputs), 0.01)


def make_controller(architecture, precision, candidate):
    return quantize_architecture(architecture, precision).create_controller(np.array(candidate, float))


def make_pid(precision):
    return make_controller(build_architecture("pid", make_tracking_contract()), precision, [4.0, 6.0, 0.1])


def trace_function(law):
    return trace_architecture(functools.partial(trace_custom_law, law), Spec("law()"), make_tracking_contract())


def check_transfers(controller, directory, amplitude=0.1):
    """Check that both exports return each applied action, from the same state."""
    c_target = build_c_target(controller, directory, f"cc {STRICT}")
    python_target = build_python_target(controller, directory)
    contract = controller.contract
    low, high = np.transpose([(output.low, output.high) for output in contract.outputs])
    generator = np.random.default_rng(0)
    for _ in range(5):
        observation = np.float32(generator.uniform(-amplitude, amplitude, len(contract.inputs)))
        action = np.float32(low + (high - low) * generator.uniform(0.2, 0.8, len(low)))
        assert c_target.reset_from(observation, action) == python_target.reset_from(observation, action) == OK
        response = c_target.step(observation)
        assert response == python_target.step(observation)
        assert (abs(response[1] - action) <= TOLERANCES[controller.precision] * (high - low) / 2).all()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_pid_returns_applied_action(precision, tmp_path):
    check_transfers(make_pid(precision), tmp_path, amplitude=1.0)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_linear_controller_with_coupled_integrals_returns_applied_actions(precision, tmp_path):
    # Each row: the bias, two set-points, then the error, the rate and the integral of each sensor.
    gains = [[0.1, 0.2, 0.0, 1.0, -0.1, 0.5, 0.3, 0.0, 0.9], [0.0, 0.0, 0.2, 0.3, 0.0, 0.8, 1.0, -0.1, -0.6]]
    architecture = build_architecture("linear", make_tracking_contract(2))
    check_transfers(make_controller(architecture, precision, np.ravel(gains)), tmp_path)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_custom_integral_is_solved_and_timer_is_reset(precision, tmp_path):
    def compute_u(sensor0_error, integral=ev.Memory(range=(-9, 9)), timer=ev.Memory(range=(0, 9))):
        return {"u0": 3 * np.tanh(sensor0_error - integral) + timer, "integral": integral, "timer": timer + 0.25}

    controller = make_controller(trace_function(compute_u), precision, [0])
    check_transfers(controller, tmp_path)
    target = build_python_target(controller, tmp_path)
    target.reset_from(np.zeros(2), np.ones(1))
    assert [target.step(np.zeros(2))[1][0] for _ in range(3)] == pytest.approx([1, 1.25, 1.5], abs=0.01)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_incremental_law_starts_from_applied_action_without_derivative_kick(precision, tmp_path):
    def compute_u(sensor0_error, last_error=ev.Memory(range=(-9, 9)), last_u=ev.Memory(range=(-1, 3))):
        u = last_u + 5 * (sensor0_error - last_error)
        return {"u0": u, "last_u": u, "last_error": sensor0_error}

    check_transfers(make_controller(trace_function(compute_u), precision, [0]), tmp_path, amplitude=1.0)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_previous_action_filter_starts_at_applied_action(precision, tmp_path):
    contract = Contract(
        (Input("x", -1.0, 1.0),), (Output("u", -1.0, 3.0, 0.0, features=(Feature("previous", smoothing=0.1),)),), 0.01
    )
    # The head's gain is 1.25 half ranges, and the input's is 2, so the action repeats its filtered previous value.
    controller = make_controller(build_architecture("linear+clip+nobias", contract), precision, [0.0, 0.4])
    target = build_python_target(controller, tmp_path)
    target.reset_from(np.zeros(1), np.array([2.5]))
    assert target.step(np.zeros(1))[1] == pytest.approx([2.5], abs=0.01)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "spec",
    ["lqr", *(pytest.param(spec, marks=pytest.mark.slow) for spec in ("mlp:2+pid", "rnn:2+lqr", "mlp:2+handover"))],
)
def test_model_based_controller_holds_steady_state(spec, precision, tmp_path):
    simulation = LoadedLag().simulation
    architecture = build_plant_architecture(spec, simulation.model.contract, simulation, precision)
    space = architecture.space
    candidate = space.clip(space.start + 0.2 * space.scale * np.random.default_rng(0).uniform(0.5, 1, space.size))
    controller = architecture.create_controller(candidate)
    target = build_c_target(controller, tmp_path, f"cc {STRICT}")
    observation = np.float32([0.4, 0.4])  # at the set-point, against a load of 0.3
    assert target.reset_from(observation, np.float32([-0.1])) == OK
    actions = [target.step(observation)[1][0] for _ in range(30)]
    assert actions[0] == pytest.approx(-0.1, abs=2 * TOLERANCES[precision])
    if "+lqr" not in spec:  # an untrained residual moves the equilibrium
        assert actions == pytest.approx([-0.1] * 30, abs=0.03)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_lqr_of_integrating_plant_holds_steady_state(precision, tmp_path):
    target = build_python_target(make_lqr(Cart(), precision), tmp_path)
    observation = np.float32([0.8, 0.8])
    assert target.reset_from(observation, np.zeros(1)) == OK
    assert [target.step(observation)[1][0] for _ in range(30)] == pytest.approx([0] * 30, abs=0.15)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_lqr_of_unstable_plant_limits_settling_steps(precision):
    assert plan_transfer(make_lqr(Cart(stiffness=4.0), precision)).settling_steps == 16


@pytest.mark.parametrize("name", ["pid_float32", "pid_int16"])
def test_stored_run_returns_applied_action(name, tmp_path):
    check_transfers(open_run(STORED / name).controller, tmp_path, amplitude=0.01)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_saturated_action_causes_no_windup(precision, tmp_path):
    target = build_python_target(make_pid(precision), tmp_path)
    target.reset_from(np.zeros(2), np.array([50.0]))
    assert target.step(np.zeros(2))[1] == [3.0]
    assert target.step(np.array([-0.05, 0.0]))[1] == pytest.approx([3 - 4 * 0.05], abs=0.01)


def test_unreachable_action_leaves_integral_at_zero(tmp_path):
    def compute_u(sensor0_error, sensor0_integral):
        return sensor0_error + 0.1 * np.tanh(sensor0_integral)

    target = build_python_target(make_controller(trace_function(compute_u), "float32", [0]), tmp_path)
    target.reset_from(np.zeros(2), np.array([2.0]))
    assert target.step(np.zeros(2))[1] == [0.0]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_non_finite_argument_leaves_state_unchanged(precision, tmp_path):
    target = build_c_target(make_pid(precision), tmp_path)
    target.reset_from(np.float32([0.1, 0.2]), np.float32([2]))
    state = target.read_state()
    assert target.reset_from(np.float32([np.nan, 0]), np.float32([1])) == BAD_INPUT
    assert target.reset_from(np.float32([0, 0]), np.float32([np.inf])) == BAD_INPUT
    assert target.read_state() == state


def test_verify_detects_wrong_reset_from(tmp_path):
    controller = make_pid("int16")
    header = tmp_path / "loop.h"
    header.write_text(render_c_header(controller, "loop").replace("< 48;", "< 8;"))
    result = VerificationResult("c", header.name)
    check_on_host(header, DifferentialTest(controller, None), find_host_compiler(None), result)
    assert "First difference after reset_from" in result.problem


def test_unused_reset_from_adds_no_code(tmp_path):
    header = render_c_header(make_pid("int16"), "loop")
    start = header.index("/* loop_reset_from, in counts")
    without_reset_from = header[:start] + header[header.index("#ifndef LOOP_FIXED_ONLY") :]
    source = "int run(loop_state *state, const int32_t *obs, int32_t *act) { return loop_step_fixed(state, obs, act); }"
    command = ["cc", "-Os", "-S", "-DLOOP_FIXED_ONLY", "-xc", "-", "-o", "-"]
    instructions = [
        [
            line
            for line in subprocess.check_output(command, input=text + source, text=True).splitlines()
            if "." not in line
        ]
        for text in (header, without_reset_from)
    ]
    assert instructions[0] == instructions[1]
