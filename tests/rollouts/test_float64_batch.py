"""The compiled float64 batch against the plant's Python methods on NumPy arrays."""

import numpy as np
import pytest

import evoctl as ev
from evoctl.controllers.architecture import build_architecture
from evoctl.plants.stress import CASES, Stress
from evoctl.rollouts import reference
from evoctl.rollouts.backends import create_reference_backend
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.stress import add_stress_fractions, create_stressed_task
from evoctl.tasks.loading import load_task
from tests.support.combined_plant import Conveyor


class NumpyOperations(ev.Plant):
    """Uses operations that have no LLVM template, with every kind of random draw, and fails in some episodes."""

    dt = 0.01
    duration = 3.0
    substeps = 2
    success_window = 0.2
    chatter = 0.1
    mass = ev.Param(1.0, spread=0.3)
    length = ev.Param(2.0)
    x = ev.State(range=(-1, 1), wrap=True)
    v = ev.State()
    goal = ev.Setpoint((-1, 1), hold=0.7)
    push = ev.Disturbance((1, 2), lasts=0.2, either_sign=True)
    setpoint = ev.Sensor((-1, 1))
    position = ev.Sensor((-1, 1), tracks="setpoint", noise=0.01, bias=0.02, step=0.001, delay=0.015)
    is_fast = ev.Sensor((0, 1), delay=0.2)
    force = ev.Actuator((-2, 2), delay=0.125, lag=0.02, dead_zone=0.1, rate_limit=50)

    def dynamics(self):
        friction = np.tanh(self.v) * np.exp(-abs(self.x)) + np.interp(self.v, [-1, 0, 1], [-0.5, 0, 0.2])
        spring = np.select([(self.x > 0.5) ^ (self.v > 0), self.x < -0.5], [self.x**3, 2 * self.x], self.x)
        acceleration = np.clip(self.force + self.push - friction - spring, -3, None) / self.mass
        return {"x": self.v if self.length > 1 else 0.0, "v": acceleration + np.round(self.time % 0.3, 1)}

    def measure(self):
        return {"setpoint": self.goal, "position": self.x, "is_fast": abs(self.v) > 0.3}

    def cost(self):
        return np.hypot(self.goal - self.x, self.v) + (self.x > 0) + (self.v > 0)

    def failed(self):
        return abs(self.x) > 1.2

    def succeeded(self):
        return abs(self.goal - self.x) < 1


@pytest.mark.parametrize(
    ("source", "episode_count"), [(NumpyOperations, 14), (Conveyor, 14), ("servo", 1), ("furuta", 7)]
)
def test_compiled_batch_matches_numpy_under_stress(source, episode_count, monkeypatch):
    nominal_task = load_task(source, max_steps=300)
    task = create_stressed_task(nominal_task, Stress())
    samples = reference.sample_seeded_episodes(nominal_task.reference_simulation, Episodes(0, episode_count))
    samples = add_stress_fractions(samples, task.reference_simulation, (CASES * 2)[:episode_count], 0)
    architecture = build_architecture("rnn:2", task.contract)
    weights = architecture.space.sample(np.random.default_rng(0), 1)
    job = (architecture.program, weights, Episodes(0, episode_count, samples=samples))
    expected = create_reference_backend(task).run(*job, record=True)
    monkeypatch.setattr(reference, "MIN_COMPILED_HORIZON", 1)
    actual = create_reference_backend(task).run(*job, record=True)

    np.testing.assert_allclose(actual.returns, expected.returns, rtol=1e-12)
    np.testing.assert_array_equal(actual.successes, expected.successes, strict=True)
    np.testing.assert_array_equal(actual.summaries, expected.summaries)
    for compiled, interpreted in zip(actual.trajectories, expected.trajectories, strict=True):
        np.testing.assert_array_equal(compiled.actions, interpreted.actions)
        for name, errors in interpreted.errors.items():
            np.testing.assert_allclose(compiled.errors[name], errors, atol=1e-12)
