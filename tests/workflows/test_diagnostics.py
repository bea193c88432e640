"""`train` and `eval` report an ineffective controller, and `train --export` then keeps the previous export."""

import json
import os
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from click.testing import CliRunner

import evoctl as ev
from evoctl.cli.main import main
from evoctl.graph import Signal

pytestmark = pytest.mark.usefixtures("workdir")

SMALL_BUDGET = {"controller": "linear", "generations": 10, "workers": 1}


class Integrator(ev.Plant):
    dt = 0.1
    duration = 2.0
    x = ev.State(range=(0.5, 1.0))
    position = ev.Sensor((-1, 1))
    u = ev.Actuator((-1, 1))

    def dynamics(self):
        return {"x": self.u}

    def measure(self):
        return {"position": self.x}

    def cost(self):
        return abs(self.x)


class Disconnected(Integrator):
    def dynamics(self):
        return {"x": -0.1 * self.x}


class ConstantIsOptimal(Integrator):
    chatter = 0.0

    def cost(self):
        return 1 + (self.u - 0.37) ** 2


class Uncontrollable(Integrator):
    def dynamics(self):
        return {"x": 1 + 0.001 * self.u}

    def failed(self):
        return self.x > 2


class InfiniteReading(Integrator):
    duration = 10.0
    distance = ev.Sensor((-1, 1))

    def measure(self):
        return {"position": self.x, "distance": np.where(self.time > 9.45, np.inf, 0.0)}


class UndefinedAtOptimum(Integrator):
    duration = 10.0

    def cost(self):
        return abs(self.x + 0.5) + np.maximum(np.sqrt(np.where(self.time > 8, self.x, 1.0)) - 2, 0)


class Oven(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0.0, 300.0, (1,), np.float32)
    action_space = gymnasium.spaces.Box(0.0, 1.0, (1,), np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.float32([100]), {}

    def step(self, action):
        self.step_count += 1
        return np.float32([100]), -1.0, bool(action[0] > 0.9), self.step_count == 20, {}


class BrokenOven(Oven):
    def step(self, action):
        _, reward, _, truncated, info = super().step(action)
        return np.float32([np.nan if 5 <= self.step_count < 8 else 100]), reward, False, truncated, info


class NanRewardOven(Oven):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.nan, *rest


def run_command(*arguments, status=0):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == status, result.output
    return result


def get_reference(task):
    return f"{__file__}:{task.__name__}"


def test_effective_controller_has_no_diagnostics():
    trained = ev.train(Integrator, **SMALL_BUDGET)
    assert trained.beats_constant_action and trained.mean_return > trained.constant_action_return
    assert (trained.mean_episode_steps, trained.failure_rate, trained.fault_steps) == (20, 0, 0)
    assert (trained.export_blocker, trained.errors, trained.notes, trained.compiled) == (None, (), (), True)


def test_constant_action_return_matches_closed_form():
    trained = ev.train(ConstantIsOptimal, **SMALL_BUDGET)
    assert trained.constant_action_return == pytest.approx(-20, abs=1e-4)
    assert trained.beats_constant_action is False


@pytest.mark.parametrize(
    ("task", "message"),
    [(Disconnected, "no better than a constant action"), (Uncontrollable, "Every test episode failed")],
)
def test_ineffective_controller_is_reported_without_export_hint(task, message):
    output = run_command("train", get_reference(task), "--controller", "linear", "--generations", "5").output
    assert message in output
    assert "evoctl export" not in output


def test_failure_rate_and_episode_length_match_closed_form():
    result = ev.evaluate(ev.train(Uncontrollable, **SMALL_BUDGET), episodes=2000)
    assert result.failure_rate == 1
    assert result.mean_episode_steps == pytest.approx(13, abs=0.1)  # ceil((2 - x) / dt) is uniform on 11 to 15


def test_discrete_constant_action_matches_gymnasium():
    trained = ev.train("MountainCar-v0", **SMALL_BUDGET)
    assert trained.constant_action_return == -200
    assert trained.failure_rate == 0  # its episodes terminate only at the goal


def test_early_termination_adds_note():
    trained = ev.train(Oven, **SMALL_BUDGET)
    assert (trained.mean_episode_steps, trained.constant_action_return, trained.compiled) == (1, -1, False)
    assert trained.failure_rate is None
    assert "terminate early, after 1 of" in trained.notes[0]


@pytest.mark.parametrize(
    ("task", "fault_steps", "message"),
    [(InfiniteReading, 5, "At step 95 with seed 0, the sensor 'distance'"), (BrokenOven, 3, "At step 5 with seed 0")],
)
def test_fault_names_sensor_and_exits_1(task, fault_steps, message):
    run_command("train", get_reference(task), "--controller", "tree:1", "--generations", "1", "--out", "run", status=1)
    result = run_command("eval", "run", "--task", get_reference(task), "--episodes", "4", "--json", status=1)
    assert json.loads(result.stdout)["fault_steps"] == 4 * fault_steps
    assert message in result.stderr


def test_optimum_where_equations_are_undefined_is_an_error():
    (error,) = ev.train(UndefinedAtOptimum, **SMALL_BUDGET | {"generations": 60}).errors
    assert "It arises in cost(): np.sqrt(-" in error


def test_disagreement_of_simulators_is_an_error():
    class Biased(Integrator):
        def dynamics(self):
            return {"x": self.u + (0.2 if isinstance(self.u, Signal) else 0.0)}

    trained = ev.train(Biased, **SMALL_BUDGET)
    assert "Training and scoring disagree" in trained.errors[0] and "the next 'x'" in trained.errors[0]
    assert trained.export_blocker


def test_non_finite_return_exits_1():
    run = str(ev.train(Oven, **SMALL_BUDGET).run)
    assert "not finite in 100.0%" in run_command("eval", run, "--task", get_reference(NanRewardOven), status=1).stderr


@pytest.mark.parametrize(("task", "max_steps"), [("pole2", 5), ("MountainCar-v0", 50)])
def test_shortened_episodes_have_unknown_success(task, max_steps):
    trained = ev.train(task, max_steps=max_steps, **SMALL_BUDGET)
    for result in (trained, ev.evaluate(trained, episodes=3)):
        assert (result.solved, result.success_rate) == (None, None)
    assert "max_steps" in trained.export_blocker
    assert "solved" not in trained.stopped


def test_unsolved_run_keeps_previous_export():
    ev.export(ev.train(Integrator, **SMALL_BUDGET))
    expected = Path("firmware_out/controller.h").read_text()
    output = run_command("train", "furuta", "--generations", "1", "--export", status=1).output
    assert "not exported" in output
    assert Path("firmware_out/controller.h").read_text() == expected


def test_successful_run_refreshes_arduino_library():
    ev.export(ev.train("CartPole-v1", seed=1, **SMALL_BUDGET), "arduino")
    assert "controller_arduino" in run_command("train", "--export").stdout


def test_sigterm_blocks_export():
    def terminate(record):
        if record.generation == 8:
            os.kill(os.getpid(), signal.SIGTERM)

    assert ev.train(Integrator, progress=terminate, **SMALL_BUDGET).export_blocker == "training was interrupted"
