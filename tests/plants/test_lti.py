"""`from_lti`, against python-control's step responses."""

import pickle
import subprocess
import sys

import control
import numpy as np
import pytest
from scipy import signal

import evoctl as ev
from evoctl.compiler.cpu import CpuJob, CpuKernel
from evoctl.compiler.kernel import BatchAxis
from evoctl.contract import ACTION, OBSERVATION
from evoctl.plants.lti import from_lti
from evoctl.plants.model_checks import check_plant
from evoctl.plants.stress import Stress, StressEffects
from evoctl.plants.tracing import KEY, SAMPLES, trace_fast_episode
from evoctl.rollouts.compiled import LOOP_INPUTS

s = control.tf("s")
LAGS = 2 / ((5 * s + 1) * (s + 1))
ILL_CONDITIONED = np.array([[1e4, 1e4], [1e-3, 1.0001e-3]])
WOOD_BERRY = control.tf([[[12.8], [-18.9]], [[6.6], [-19.4]]], [[[16.7, 1], [21, 1]], [[10.9, 1], [14.4, 1]]])
# Each system, with its dt.
SYSTEMS = {
    "lags": (LAGS, 0.1),
    "repeated_pole": (1 / (s + 1) ** 6, 0.1),
    "integrator": (0.2 / (s * (s + 1)), 0.05),
    "double_integrator": (1 / s**2, 0.05),
    "inverse_response": ((1 - 2 * s) / (s + 1) ** 3, 0.1),
    "resonance": (100 / (s**2 + 0.2 * s + 100), 0.02),
    "unstable": (1 / ((s - 1) * (0.1 * s + 1)), 0.02),
    "stiff": (1 / ((100 * s + 1) * (1e-3 * s + 1) * (1e-6 * s + 1)), 0.5),
    "microseconds": (5e-6 / ((1e-4 * s + 1) * (1e-9 * s**2 + 2e-5 * s + 1)), 5e-6),
    "cancellation": ((s - 1) / ((s - 1) * (s + 2)), 0.05),
    "badly_scaled": (control.similarity_transform(control.ss(LAGS), ILL_CONDITIONED), 0.1),
    "feedthrough": ((s + 2) / (s + 1), 0.1),
    "gain": (control.tf(3, 1), 0.1),
    "discrete": (control.c2d(LAGS, 0.1), 0.1),
    "discrete_resampled": (control.c2d(control.ss(LAGS), 0.05), 0.1),
    "finite_impulse_response": (control.tf([1, 2, 3], [1, 0, 0, 0], 0.1), 0.1),
    "two_by_two": (WOOD_BERRY, 0.5),
    "two_outputs": (control.ss([[0, 1], [0, -1]], [[0], [1]], np.eye(2), 0), 0.05),
    "two_inputs": (control.tf([[[1], [2]]], [[[1, 0], [1, 1, 0]]]), 0.05),
}


def simulate_float64(plant, action, step_count):
    simulation = plant.simulation
    variables = simulation.start_at_midpoint()
    readings = []
    for step in range(step_count):
        readings.append(simulation.observe(variables, step))
        variables, _ = simulation.advance(variables, list(action), step)
    return np.array(readings)[:, len(simulation.model.setpoints) :]


def simulate_float32(plant, action, step_count):
    kernel = CpuKernel(trace_fast_episode(plant.simulation), LOOP_INPUTS | {ACTION: BatchAxis.JOB}, width=1)
    samples = np.full(plant.simulation.sample_count, 0.5)
    job = CpuJob(kernel, np.zeros((1, 0)), 1, {SAMPLES: samples, KEY: [0], ACTION: action})
    job.run(step_count)
    return job.get_output(OBSERVATION)[:, 0, len(plant.simulation.model.setpoints) :]


def compute_step_response(system, dt, action, step_count):
    """Return python-control's response, of shape (steps, outputs), from one entry of `system` at a time."""
    stride = round(dt / system.dt) if system.dt else 1
    times = np.arange(step_count * stride) * (dt / stride)
    response = np.zeros((step_count, system.noutputs))
    for output, input in np.ndindex(system.noutputs, system.ninputs):
        response[:, output] += action[input] * control.step_response(system[output, input], times).outputs[::stride]
    return response


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("stiff", "badly_scaled", "two_by_two") else pytest.param(name, marks=pytest.mark.slow)
        for name in SYSTEMS
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning:control")
def test_step_response_matches_python_control_in_both_precisions(name):
    system, dt = SYSTEMS[name]
    plant = from_lti(system, dt)
    check_plant(plant.simulation)
    action = [1.0, -0.25][: system.ninputs]
    step_count = min(plant.simulation.model.horizon // 2, 200)  # before the load
    expected = compute_step_response(LAGS if name == "badly_scaled" else system, dt, action, step_count)
    if name == "cancellation":  # python-control would excite the cancelled pole by rounding
        expected = compute_step_response(1 / (s + 2), dt, action, step_count)
    expected[0] = 0  # the first reading precedes the first action, which matters with feed-through
    for simulate in (simulate_float64, simulate_float32):
        assert simulate(plant, action, step_count) == pytest.approx(expected, abs=3e-4 * abs(expected).max())


@pytest.mark.parametrize(
    "system",
    [
        signal.lti([2], [5, 6, 1]),
        signal.lti([], [-0.2, -1], 0.4),
        signal.lti([2], [5, 6, 1]).to_ss(),
        signal.lti([], [-0.2, -1], 0.4).to_ss().to_discrete(0.1),
        signal.dlti(control.c2d(LAGS, 0.1).num[0][0], control.c2d(LAGS, 0.1).den[0][0]),
        signal.dlti(control.c2d(LAGS, 0.1).num[0][0], control.c2d(LAGS, 0.1).den[0][0], dt=0.1).to_zpk(),
        control.zpk([], [-0.2, -1], 0.4),
    ],
)
def test_every_representation_gives_the_same_delayed_response(system):
    actual = simulate_float64(from_lti(system, 0.1, delay=0.5), [1.0], 60)
    assert actual == pytest.approx(np.pad(compute_step_response(LAGS, 0.1, [1], 55), ((5, 0), (0, 0))), abs=1e-4)


def test_discrete_feedthrough_needs_one_step_of_delay():
    system = control.tf([1, 0.5], [1, -0.5], 0.1)
    with pytest.raises(ev.InputError, match=r"feed-through.*delay=0.1"):
        from_lti(system)
    actual = simulate_float64(from_lti(system, delay=0.2), [1.0], 20)
    assert actual == pytest.approx(np.pad(compute_step_response(system, 0.1, [1], 18), ((2, 0), (0, 0))))


def test_signals_and_cost_of_a_single_loop():
    plant = from_lti(LAGS, 0.1, actuator_range=(0, 10), setpoint_range=(4, 12))
    contract = plant.simulation.model.contract
    assert [(input.name, input.low, input.high) for input in contract.inputs] == [
        ("setpoint", 4, 12),
        ("output", 4, 12),
    ]
    (setpoint, output), _ = plant.reset(seed=0)
    assert output == 0
    assert plant.step([0.0])[1] == pytest.approx(-setpoint / 8)
    assert "period" in StressEffects(plant.simulation.model, Stress()).level_names


def test_default_setpoints_need_half_of_the_actuator_range():
    assert from_lti(LAGS, 0.1, actuator_range=(0, 10)).simulation.sensors["setpoint"].range == pytest.approx((5, 15))


def test_duplicated_integrators_are_removed():
    assert len(from_lti(*SYSTEMS["two_inputs"]).simulation.states) == 2


def test_pickled_plant_keeps_its_overrides():
    plant = from_lti(WOOD_BERRY, 0.5, delay=[1, 3]).with_hardware({"params": {"gain": [2.0, 1.0]}})
    restored = pickle.loads(pickle.dumps(plant))
    assert restored.gain.tolist() == [2, 1]
    assert simulate_float64(restored, [1, 1], 20) == pytest.approx(simulate_float64(plant, [1, 1], 20))


@pytest.mark.parametrize(
    ("system", "arguments", "message"),
    [
        (([1], [1, 1]), {"dt": 0.1}, "not tuple"),
        (LAGS, {}, "needs dt"),
        (s + 1, {"dt": 0.1}, "more zeros than poles"),
        (control.tf(0, [1, 1]), {"dt": 0.1}, "No input"),
        (control.c2d(LAGS, 0.1), {"dt": 0.15}, "multiple"),
        (signal.dlti([1], [1, -0.5]), {}, "no sampling period"),
        (signal.lti([], [-1 + 1j], 1), {"dt": 0.1}, "conjugate pairs"),
        (LAGS, {"dt": 0.1, "delay": -1}, "delay must be a number"),
        (WOOD_BERRY, {"dt": 0.1, "delay": [1, 2, 3]}, "list of 2"),
        (LAGS, {"dt": 0.1, "actuator_range": (1, 0)}, "low then high"),
    ],
)
def test_invalid_arguments_raise_input_error(system, arguments, message):
    with pytest.raises(ev.InputError, match=message):
        from_lti(system, **arguments)


@pytest.mark.slow
def test_pid_trains_from_a_file_without_python_control(tmp_path):
    (tmp_path / "model.py").write_text(
        "from scipy import signal\nfrom evoctl.plants.lti import from_lti\n"
        "plant = from_lti(signal.lti([2], [5, 6, 1]), dt=0.1, delay=0.5)\n"
    )
    script = (
        "import sys, evoctl; run = evoctl.train('model.py:plant', controller='pid', time=2, workers=2, out='run');"
        "print(evoctl.evaluate('run', task='model.py:plant').success_rate, 'control' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.split()[-2:] == ["1.0", "False"]


@pytest.mark.slow
@pytest.mark.parametrize(("system", "delay"), [(1 / (0.2 * s + 1), 5.0), (1 / s, 1.0), (WOOD_BERRY, 0.0)])
def test_reaches_let_a_short_search_tune_a_pid(tmp_path, system, delay):
    plant = from_lti(system, 0.5 if system is WOOD_BERRY else 0.1, delay=delay)
    run = ev.train(plant, controller="pid", generations=30, workers=1, stress=False, out=tmp_path)
    assert run.success_rate == 1
