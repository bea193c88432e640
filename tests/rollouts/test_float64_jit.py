"""The compiled float64 episode against the plant's Python methods, stepped as a Gymnasium environment."""

import numpy as np
import pytest

import evoctl as ev
from evoctl.controllers.architecture import build_architecture
from evoctl.plants.float64_jit import compile_float64_step
from evoctl.rollouts import reference
from evoctl.rollouts.backends import create_reference_backend
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.environment import EnvironmentBackend
from evoctl.rollouts.evaluation import evaluate_controller
from evoctl.tasks.loading import load_task


class AllOperations(ev.Plant):
    """Uses each operation that can be compiled."""

    dt, duration, success_window = 0.01, 100.0, 99.9
    x, v = ev.State(0.5, limits=(-0.6, 0.6)), ev.State()
    position = ev.Sensor((-1, 1), step=0.01, delay=0.015)
    force = ev.Actuator(levels=(-1, 0, 2), delay=0.01)

    def dynamics(self):
        drag = np.sign(self.v) * np.sqrt(abs(self.v)) / (2 + np.cos(self.time))
        return {"x": self.v, "v": self.force - 30 * np.sin(self.x) - drag}

    def measure(self):
        return {"position": -self.x}

    def cost(self):
        return np.where(~(self.x >= 0) & (self.v <= 0) | (self.x > 0.3), self.x**2, np.floor(self.v))

    def succeeded(self):
        return self.v < 2.5


@pytest.mark.parametrize("source", ["pole2", AllOperations])
def test_compiled_episode_is_bit_exact_with_python(source, monkeypatch):
    task = load_task(source, max_steps=300)
    architecture = build_architecture("rnn:2", task.contract)
    job = (architecture.program, architecture.space.sample(np.random.default_rng(0), 4), Episodes(0, 1))
    expected = EnvironmentBackend(task).run(*job)
    monkeypatch.setattr(reference, "simulate", lambda *_: pytest.fail("The episode was not compiled."))
    actual = create_reference_backend(task).run(*job)
    assert (actual.returns.tolist(), actual.step_count) == (expected.returns.tolist(), expected.step_count)
    assert expected.successes is None or np.array_equal(actual.successes, expected.successes)


def test_unsupported_operation_falls_back_to_python():
    task = load_task(type("Other", (AllOperations,), {"cost": lambda self: np.exp(0 * self.x)}), max_steps=10)
    architecture = build_architecture("linear", task.contract)
    controller = architecture.create_controller(architecture.space.start)
    assert compile_float64_step(task.training_simulation) is None
    assert evaluate_controller(controller, task, Episodes(0, 1)).mean_return == pytest.approx(-10, abs=0.2)
