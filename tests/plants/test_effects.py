"""Each hardware effect against its closed form, in float64, in the compiled kernel and as a Gymnasium wrapper."""

import gymnasium
import numpy as np
import pytest

import evoctl as ev
from evoctl.controllers.architecture import build_architecture
from evoctl.plants.builtin.classic import Pendulum
from evoctl.rollouts.backends import create_training_backend
from evoctl.rollouts.base import Episodes, EpisodeSamples, ExecutionOptions
from evoctl.rollouts.environment import EnvironmentBackend
from evoctl.rollouts.evaluation import evaluate_controller
from evoctl.tasks.loading import load_task


class Passthrough(ev.Plant):
    """A plant whose reading is the command applied in the previous step."""

    dt = 0.1
    duration = 2000.0
    chatter = 0.0
    x = ev.State()
    y = ev.Sensor((-5, 5))
    u = ev.Actuator((-5, 5))

    def advance(self):
        return {"x": self.u}

    def measure(self):
        return {"y": self.x}

    def cost(self):
        return self.x**2


def simulate_response(commands, seed=0, sensor=(), actuator=()):
    plant = Passthrough().with_hardware({"sensors": {"y": dict(sensor)}, "actuators": {"u": dict(actuator)}})
    plant.reset(seed=seed)
    return np.array([plant.step([command])[0][0] for command in commands])


@pytest.mark.parametrize(
    ("effect", "commands", "expected"),
    [
        ({}, [1, 9], [1, 5]),
        ({"delay": 0.3}, [1, 2, 3, 4, 5], [0, 0, 0, 1, 2]),
        ({"delay": 0.125}, [4, 4, 0, 0], [0, 3, 4, 1]),
        ({"step": 0.5}, [0.2, 0.3, -1.4], [0, 0.5, -1.5]),
        ({"dead_zone": 1}, [0.9, 3, -2], [0, 2, -1]),
        ({"rate_limit": 10}, [2.5, 2.5, 2.5, -5], [1, 2, 2.5, 1.5]),
    ],
)
def test_actuator_effects_match_closed_form(effect, commands, expected):
    np.testing.assert_allclose(simulate_response(commands, actuator=effect), expected, atol=1e-6)


def test_lag_output_integrates_to_step_response():
    time = 0.1 * np.arange(1, 11)
    integrated_output = 0.1 * simulate_response(np.ones(10), actuator={"lag": 0.3}).cumsum()
    np.testing.assert_allclose(integrated_output, time - 0.3 * (1 - np.exp(-time / 0.3)), atol=1e-6)


def test_sensor_effects_match_closed_form():
    np.testing.assert_allclose(simulate_response([1.2, 2.4, 3, 4], sensor={"delay": 0.2, "step": 0.5}), [0, 0, 1, 2.5])
    noise = simulate_response(np.zeros(4000), sensor={"noise": 0.2})
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.2), abs=0.01)
    assert abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.05
    biased_readings = np.array([simulate_response([0, 0], seed, sensor={"bias": 2}) for seed in range(200)])
    assert (biased_readings[:, 0] == biased_readings[:, 1]).all()
    assert (biased_readings.min(), biased_readings.max()) == pytest.approx((-2, 2), abs=0.1)


class AllEffects(Passthrough):
    duration = 6.0
    chatter = 0.3
    substeps = 3
    success_window = 0.5
    leak = ev.Param(2.0, spread=0.3)
    x = ev.State(range=(-1, 1))
    goal = ev.Setpoint((-1, 1), hold=2.0)
    load = ev.Disturbance((1, 2), at=(1, 3), lasts=0.5, either_sign=True)
    y = ev.Sensor((-2, 2), noise=0.05, bias=0.1, step=0.01, delay=0.15, features=["rate", "integral"])
    u = ev.Actuator((-5, 5), delay=0.1, lag=0.1, dead_zone=0.1, step=0.01, rate_limit=8)
    advance = ev.Plant.advance

    def dynamics(self):
        return {"x": self.u + self.load - self.leak * self.x + 0.1 * np.sin(self.time)}

    def measure(self):
        return {"y": self.goal - self.x}

    def cost(self):
        return abs(self.goal - self.x)

    def failed(self):
        return self.x > 1.2

    def succeeded(self):
        return abs(self.goal - self.x) < 0.35


def test_compiled_batched_and_environment_backends_agree():
    task = load_task(AllEffects)
    episodes = Episodes(0, 40)
    simulation = task.training_simulation
    controller = build_architecture("pid", task.contract).create_controller(np.array([-1.5, -2.0, 0.0]))
    env_result = EnvironmentBackend(task).run(controller.program, controller.weights[None], episodes)
    assert 0 < env_result.successes.mean() < 1
    assert env_result.step_count < 40 * 60

    batched = evaluate_controller(controller, task, episodes)
    assert batched.mean_return == pytest.approx(env_result.returns.mean(), rel=1e-9)
    assert batched.success_rate == env_result.successes.mean()

    samples = EpisodeSamples(*simulation.sample_episodes(map(np.random.default_rng, range(40))))
    backend = create_training_backend(task, ExecutionOptions())
    compiled = backend.run(controller.program, controller.weights[None], episodes._replace(samples=samples))
    np.testing.assert_allclose(compiled.returns, env_result.returns, rtol=2e-3)
    np.testing.assert_array_equal(compiled.successes, env_result.successes)


def test_setpoints_hold_and_disturbance_is_single_pulse():
    simulation = AllEffects().simulation
    variables = simulation.start(*simulation.sample_episode(np.random.default_rng(1)))
    goals = []
    loads = []
    for step in range(60):
        goals.append(variables["goal"])
        loads.append(variables["load"])
        variables, _ = simulation.advance(variables, [0.0], step)
    assert np.flatnonzero(np.diff(goals)).tolist() == [19, 39]
    pulse_steps = np.flatnonzero(loads)
    assert len(pulse_steps) == pulse_steps[-1] - pulse_steps[0] + 1 == 5
    assert 10 <= pulse_steps[0] < 30
    assert 1 <= abs(loads[pulse_steps[0]]) <= 2


@pytest.mark.parametrize(
    "source", ["Pendulum-v1", lambda: gymnasium.make("Pendulum-v1")], ids=["compiled", "uncompiled"]
)
def test_effects_wrap_gymnasium_task(source):
    task = load_task(source, hardware={"sensors": {"2": {"step": 0.5}}, "actuators": {"all": {"delay": 0.1}}})
    wrapped = task.make_env()
    unwrapped = gymnasium.make("Pendulum-v1")
    torques = [2.0, -1.0, 1.5, 0.5, 2.0, 2.0]
    compiled_model = Pendulum().with_hardware(task.training_simulation.model.overrides) if task.is_compiled else None
    assert task.is_compiled == isinstance(source, str)
    for env in filter(None, (wrapped, compiled_model)):
        env.reset(seed=3)
        unwrapped.reset(seed=3)
        for torque, delayed_torque in zip(torques, [0, 0, *torques], strict=False):
            cos, sin, rate = unwrapped.step(np.float32([delayed_torque]))[0]
            np.testing.assert_allclose(env.step(np.float32([torque]))[0], [cos, sin, round(2 * rate) / 2], atol=1e-6)


def test_run_stores_effects_from_settings(workdir):
    (workdir / "evoctl.toml").write_text("[Sensors.Encoder]\nnoise = 0.5\n[params]\ngain = 3")
    run = ev.train("servo", controller="pid", generations=3)
    (workdir / "evoctl.toml").unlink()
    assert ev.evaluate(run, episodes=20).success_rate == 0
    repeated_run = ev.train(config=run.run / "settings.toml")
    assert repeated_run.mean_return == run.mean_return != ev.train("servo", controller="pid", generations=3).mean_return


@pytest.mark.parametrize(
    ("task", "hardware", "message"),
    [
        ("servo", {"sensors": {"encodr": {"noise": 1}}}, "Did you mean 'encoder'"),
        ("servo", {"sensors": {"encoder": {"lag": 1}}}, "Unknown setting 'lag'"),
        ("servo", {"actuators": {"volts": {"delay": -1}}}, "at least 0"),
        ("servo", {"actuators": {"volts": {"delay": 20_000}}}, "Delays are in seconds"),
        ("servo", {"params": {"gain": {"value": "big"}}}, "must be a number"),
        ("CartPole-v1", {"actuators": {"force": {"lag": 1}}}, "is a choice"),
        ("CartPole-v1", {"params": {"gravity": {"value": 1}}}, "needs a Plant"),
    ],
)
def test_invalid_override_raises_input_error(task, hardware, message):
    with pytest.raises(ev.InputError, match=message):
        load_task(task, hardware=hardware)


def test_boolean_sensor_supports_fractional_delay(workdir):
    attributes = {"duration": 1.0, "x": ev.State(range=(-1, 1)), "y": ev.Sensor((0, 1), delay=0.15)}
    plant_class = type("Switch", (Passthrough,), attributes | {"measure": lambda self: {"y": self.x > 0}})
    assert np.isfinite(ev.train(plant_class, controller="linear", generations=1, population=4).mean_return)
