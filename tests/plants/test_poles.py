"""The pole plants against an independent float64 implementation of the equations in Gomez et al. (2008)."""

import math

import numpy as np
import pytest

from evoctl.controllers.architecture import build_architecture
from evoctl.rollouts.backends import create_training_backend
from evoctl.rollouts.base import Episodes
from evoctl.tasks.loading import load_task

# For each plant: the pole count, and the observed indices of [x, x', angle, rate, angle, rate].
PLANTS = {
    "pole1": (1, [0, 1, 2, 3]),
    "pole1-no-velocity": (1, [0, 2]),
    "pole2": (2, [0, 1, 2, 3, 4, 5]),
    "pole2-no-velocity": (2, [0, 2, 4]),
}


class ReferenceCartPole:
    def __init__(self, pole_count):
        self.masses = np.array([0.1, 0.01])[:pole_count]
        self.half_lengths = np.array([0.5, 0.05])[:pole_count]
        self.cart_friction, self.pole_friction = (5e-4, 2e-6) if pole_count == 2 else (0, 0)
        self.angle_limit = math.radians(36 if pole_count == 2 else 12)
        self.state = np.zeros(2 + 2 * pole_count)
        self.state[2] = 0.07

    def compute_derivatives(self, state, force):
        m = self.masses
        half_lengths = self.half_lengths
        speed = state[1]
        angles = state[2::2]
        rates = state[3::2]
        p = self.pole_friction * rates / (m * half_lengths) - 9.8 * np.sin(angles)
        pole_forces = m * half_lengths * rates**2 * np.sin(angles) + 0.75 * m * np.cos(angles) * p
        effective_masses = m * (1 - 0.75 * np.cos(angles) ** 2)
        acceleration = (force - self.cart_friction * np.sign(speed) + pole_forces.sum()) / (1 + effective_masses.sum())
        angular_accelerations = -0.75 * (acceleration * np.cos(angles) + p) / half_lengths
        return np.concatenate([[speed, acceleration], np.column_stack([rates, angular_accelerations]).ravel()])

    def step(self, force):
        """Advance one step, and return whether the cart or a pole exceeds its limit."""
        force = math.copysign(min(max(abs(force), 10 / 256), 10), force)
        h = 0.01
        for _ in range(2):
            k1 = self.compute_derivatives(self.state, force)
            k2 = self.compute_derivatives(self.state + h / 2 * k1, force)
            k3 = self.compute_derivatives(self.state + h / 2 * k2, force)
            k4 = self.compute_derivatives(self.state + h * k3, force)
            self.state = self.state + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return abs(self.state[0]) > 2.4 or np.abs(self.state[2::2]).max() > self.angle_limit


def run_until_failure(name, compute_force):
    """Drive the plant and the reference with the same forces until they fail, and return the reference."""
    pole_count, observed_indices = PLANTS[name]
    env = load_task(name).make_env()
    reference = ReferenceCartPole(pole_count)
    observation, _ = env.reset()
    for _ in range(2000):
        np.testing.assert_allclose(observation, reference.state[observed_indices], rtol=1e-6, atol=1e-9)
        force = compute_force(reference.state)
        observation, reward, terminated, truncated, info = env.step([force])
        assert (reward, terminated, truncated) == (1, reference.step(force), False)
        if terminated:
            assert info == {"is_success": False}
            return reference
    pytest.fail("The episode did not terminate within 2000 steps.")


@pytest.mark.parametrize("name", PLANTS)
@pytest.mark.parametrize("amplitude", [0.02, 3, 30], ids=["below_min_force", "within_range", "above_max_force"])
def test_trajectory_matches_published_equations_until_pole_falls(name, amplitude):
    rng = np.random.default_rng(0)
    reference = run_until_failure(name, lambda _: rng.uniform(-amplitude, amplitude))
    assert abs(reference.state[0]) < 2.4


def test_episode_fails_at_track_limit():
    reference = run_until_failure("pole1", lambda state: 40 * (state[2] - 0.05) + 8 * state[3])  # holds a constant tilt
    assert reference.state[0] > 2.4


@pytest.mark.parametrize("name", PLANTS)
def test_episode_is_deterministic_with_100_000_steps(name):
    task = load_task(name)
    assert task.training_simulation.is_deterministic
    assert (task.horizon, task.contract.period) == (100_000, 0.02)


@pytest.mark.parametrize("name", ["pole1", "pole2"])
def test_compiled_episode_length_matches_reference(name):
    task = load_task(name)
    pole_count, observed_indices = PLANTS[name]
    architecture = build_architecture("linear+nobias", task.contract)
    gains = np.random.default_rng(1).normal(size=(16, len(observed_indices)))
    compiled_lengths = create_training_backend(task).run(architecture.program, gains, Episodes(0, 1)).returns[:, 0]

    scales = 2 / np.array([4.8, 2, 0.52, 2, 0.52, 2])[observed_indices]
    for weights, compiled_length in zip(gains, compiled_lengths, strict=True):
        reference = ReferenceCartPole(pole_count)
        has_failed = False
        step_count = 0
        while not has_failed and step_count < 100:
            raw_output = weights @ (scales * reference.state)
            has_failed = reference.step(12.5 * raw_output / (1 + abs(raw_output)))
            step_count += 1
        assert step_count == min(compiled_length, 100)
