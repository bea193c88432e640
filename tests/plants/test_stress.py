"""Each stress case against a closed form, in the float64 simulator and in the training kernel."""

from contextlib import closing

import numpy as np
import pytest

import evoctl as ev
from evoctl.controllers.architecture import build_architecture
from evoctl.errors import InputError
from evoctl.plants.simulation import Simulation
from evoctl.plants.stress import CASES, Stress, lengthen_model
from evoctl.rollouts.backends import create_training_backend
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.evaluation import run_reference
from evoctl.rollouts.policy import create_policy_batch
from evoctl.rollouts.reference import sample_seeded_episodes
from evoctl.rollouts.stress import add_stress_fractions, create_stressed_task
from evoctl.runs.settings import load_settings
from evoctl.tasks.loading import load_task

EPISODE_COUNT = 400


class Integrator(ev.Plant):
    dt = 0.1
    duration = 4.0

    x = ev.State(range=(-1, 1))
    gap = ev.State(range=(0.03, 1.0))
    goal = ev.Setpoint((2, 6), hold=2.0)
    load = ev.Disturbance((1, 2), at=(3, 3.5))
    reading = ev.Sensor((-1, 1), bias=0.1, features=["integral"])
    noisy = ev.Sensor((-1, 1), noise=0.01)
    u = ev.Actuator((-1, 1))

    def dynamics(self):
        return {"x": self.u + self.load}

    def measure(self):
        return {"reading": self.x, "noisy": 0.0}

    def cost(self):
        return self.x**2 + 0.01 * self.goal


def start_episodes(case, stress=None):
    """Return the stressed simulation, its initial variables in `case`, and those of the same nominal episodes."""
    nominal = Integrator().simulation
    stressed = Simulation(nominal.model, stress or Stress())
    samples = sample_seeded_episodes(nominal, Episodes(0, EPISODE_COUNT))
    fractions, noise_keys = add_stress_fractions(samples, stressed, [case] * EPISODE_COUNT, 0)
    return stressed, stressed.start(list(fractions.T), noise_keys), nominal.start(list(samples.fractions.T), noise_keys)


def compute_step_response(case, step_count, stress=None):
    """Return the change of x in each episode of `case`, after `step_count` steps with u = 1."""
    simulation, variables, _ = start_episodes(case, stress)
    initial_x = variables["x"]
    for step in range(step_count):
        variables, _ = simulation.advance(variables, [1.0], step)
    return variables["x"] - initial_x


@pytest.mark.parametrize(
    ("case", "stress", "expected_limits"),
    [
        (None, Stress(), (1.0, 1.0)),
        ("delay", Stress(), (0.9, 0.9)),
        ("delay", Stress(delay=0.25), (0.75, 0.75)),
        ("gain", Stress(), (1 / 1.4, 1.4)),
        ("period", Stress(), (0.9, 1.1)),
        ("load", Stress(), (0.95, 1.05)),
    ],
)
def test_step_response_of_integrator(case, stress, expected_limits):
    response = compute_step_response(case, 10, stress)
    assert (response.min(), response.max()) == pytest.approx(expected_limits)


def test_half_of_two_sided_episodes_are_at_limits():
    response = compute_step_response("period", 10)
    assert np.isclose(abs(response - 1), 0.1).mean() == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize(("sensor_delay", "actuator_delay", "expected"), [(0, 0, 0.1), (0.2, 0.3, 0.1), (2, 3, 1.0)])
def test_default_delay_is_one_step_or_fifth_of_loop_delay(sensor_delay, actuator_delay, expected):
    overrides = {"sensors": {"reading": {"delay": sensor_delay}}, "actuators": {"u": {"delay": actuator_delay}}}
    model = Integrator().with_hardware(overrides).simulation.model
    assert Simulation(model, Stress()).stress_effects.extra_delay == pytest.approx(expected)


def test_sensors_case_doubles_bias_and_noise():
    simulation, variables, nominal_variables = start_episodes("sensors")
    reading, noise = simulation.observe(variables, 0)
    nominal_reading, nominal_noise = Integrator().simulation.observe(nominal_variables, 0)
    np.testing.assert_allclose(reading - variables["x"], 2 * (nominal_reading - variables["x"]), atol=1e-12)
    np.testing.assert_allclose(noise, 2 * nominal_noise)


def test_ranges_case_scales_about_center_and_keeps_sign():
    _, variables, nominal = start_episodes("ranges")
    factors = variables["x"] / nominal["x"]
    assert (factors.min(), factors.max()) == pytest.approx((0, 1.5))
    np.testing.assert_allclose(variables["load.size"], factors * nominal["load.size"], atol=1e-9)
    np.testing.assert_allclose(variables["goal"], np.maximum(4 + factors * (nominal["goal"] - 4), 2 / 1.5))
    assert variables["gap"].min() == pytest.approx(0.02)


def test_duration_case_lengthens_episode_and_holds():
    simulation = Simulation(lengthen_model(Integrator().simulation.model, 20))
    assert (simulation.model.horizon, simulation.scenario.segment_steps) == (800, 400)


@pytest.fixture(scope="module")
def integral_controller():
    architecture = build_architecture("linear+clip+nobias", load_task(Integrator).contract)
    return architecture.create_controller(np.array([-0.1, -0.05, 0.0]))


def run_cases(controller, cases, backend=None, *, record=False):
    """Return the result of `controller` on the episode with seed 3, in each of `cases`."""
    task = load_task(Integrator)
    stressed_task = create_stressed_task(task, Stress())
    nominal = sample_seeded_episodes(task.reference_simulation, Episodes(3, 1))
    repeated = type(nominal)(*(np.repeat(array, len(cases), axis=0) for array in nominal))
    episodes = Episodes(
        0, len(cases), samples=add_stress_fractions(repeated, stressed_task.reference_simulation, cases, 1)
    )
    if backend is None:
        return run_reference(controller, stressed_task, episodes, record=record)
    with closing(backend(stressed_task)) as opened:
        return opened.run(controller.program, controller.weights[None], episodes)


def test_engage_case_restarts_controller_in_first_half_of_hold(integral_controller):
    nominal, *engaged = run_cases(integral_controller, [None, *["engage"] * 30], record=True).trajectories
    reset_steps = set()
    for trajectory in engaged:
        differing_steps = np.flatnonzero(trajectory.actions[:, 0] != nominal.actions[:, 0])
        if differing_steps.size:
            step = differing_steps[0]
            reset_steps.add(step)
            new_instance = create_policy_batch(integral_controller, 1)
            assert new_instance(trajectory.observations[step])[0] == trajectory.actions[step]
    assert len(reset_steps) > 5
    assert max(reset_steps) <= 10


def test_training_kernel_agrees_with_float64_in_each_case(integral_controller):
    cases = [None, *CASES[:-1]]
    expected = run_cases(integral_controller, cases).returns[0]
    assert len(set(expected)) == len(cases)
    actual = run_cases(integral_controller, cases, create_training_backend).returns[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    nominal = run_reference(integral_controller, load_task(Integrator), Episodes(3, 1)).returns[0, 0]
    assert expected[0] == pytest.approx(nominal, rel=1e-12)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", Stress()),
        ("stress = false", None),
        ("[stress]\nDelay = 0.01\ngain = false\nengage = false", Stress(delay=0.01, gain=1, engage=False)),
    ],
)
def test_settings_file_round_trip(tmp_path, text, expected):
    path = tmp_path / "evoctl.toml"
    path.write_text(text)
    settings = load_settings(path, {})
    assert settings.stress == expected
    path.write_text(settings.to_toml(tmp_path))
    assert load_settings(path, {}).stress == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"delays": 1}, "Did you mean 'delay'"),
        ({"gain": 0.4}, "gain must be a number from 1"),
        (2, "true, false or a table"),
    ],
)
def test_invalid_table_is_refused(value, message):
    with pytest.raises(InputError, match=message):
        Stress.from_setting(value)


@pytest.mark.parametrize(("name", "is_stressed"), [("servo", True), ("pole2", False), ("Pendulum-v1", False)])
def test_benchmarks_opt_out(name, is_stressed):
    assert (load_task(name).with_stress(Stress()).stress is not None) == is_stressed
