"""The compiled models against Gymnasium's environments."""

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv
from gymnasium.utils.env_checker import check_env

from evoctl.controllers.architecture import build_architecture
from evoctl.plants.builtin.classic import COMPILED_MODELS
from evoctl.plants.tracing import trace_fast_episode
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.compiled import CompiledBackend
from evoctl.rollouts.environment import EnvironmentBackend
from evoctl.rollouts.reference import sample_seeded_episodes
from evoctl.tasks.loading import load_task

IDS = ["CartPole-v0", "CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]


def create_plant(id):
    return COMPILED_MODELS[gymnasium.spec(id).entry_point]()


def sample_pumping_action(env, observation, generator):
    """Return an action that mostly follows the velocity, which reaches the walls, the speed limits and the goals."""
    if generator.random() < 0.15:
        return env.action_space.sample()
    is_forward = observation[-1] > 0
    if isinstance(env.action_space, gymnasium.spaces.Discrete):
        return int(is_forward) * (env.action_space.n - 1)
    return env.action_space.high if is_forward else env.action_space.low


@pytest.mark.parametrize("id", IDS)
def test_each_step_matches_gymnasium(id):
    task = load_task(id)
    generator = np.random.default_rng(0)
    env = task.make_env()
    simulation = task.training_simulation
    plant = create_plant(id)
    termination_count = 0
    assert task.trains_on_surrogate
    assert task.horizon == env.spec.max_episode_steps
    env.action_space.seed(0)
    for seed in range(8):
        observation, _ = env.reset(seed=seed)
        np.testing.assert_allclose(plant.reset(seed=seed)[0], observation, atol=1e-7)
        variables = simulation.start(*simulation.sample_episode(generator))
        for step in range(task.horizon):
            variables |= dict(zip(simulation.model.states, map(float, env.unwrapped.state), strict=True))
            action = sample_pumping_action(env, observation, generator)
            observation, reward, terminated, _, _ = env.step(action)
            variables, outcome = simulation.advance(variables, np.ravel(action).tolist(), step)
            np.testing.assert_allclose(simulation.observe(variables, step + 1), observation, rtol=2e-7, atol=2e-7)
            assert outcome.reward == pytest.approx(reward, abs=1e-6)
            assert outcome.terminated == terminated
            if terminated:
                termination_count += 1
                break
    assert termination_count or id == "Pendulum-v1"


@pytest.mark.parametrize("id", IDS[1:])
def test_kernel_returns_match_gymnasium(id):
    task = load_task(id)
    simulation = task.training_simulation
    architecture = build_architecture("mlp:4", task.contract)
    episodes = Episodes(0, 2, max_steps=150)
    same_episodes = episodes._replace(samples=sample_seeded_episodes(simulation, episodes))
    backend = CompiledBackend(trace_fast_episode(simulation), task.horizon, 1)
    weights = architecture.space.sample(np.random.default_rng(1), 400)
    ranking = backend.run(architecture.program, weights, same_episodes).returns.sum(axis=1).argsort()
    weights = weights[ranking[np.r_[200:204, -8:0]]]  # four at the median, and the best eight
    actual = backend.run(architecture.program, weights, same_episodes)
    expected = EnvironmentBackend(task).run(architecture.program, weights, episodes)
    assert np.ptp(expected.returns) > 0
    # float32 and float64 diverge in a few chaotic episodes.
    assert np.isclose(actual.returns, expected.returns, rtol=1e-3).mean() > 0.9
    assert actual.step_count == pytest.approx(expected.step_count, rel=0.01)


@pytest.mark.filterwarnings("ignore:.*(symmetric and normalized|alternative render modes)")
@pytest.mark.parametrize("id", IDS[1:])
def test_compiled_model_passes_env_checker(id):
    check_env(create_plant(id))


@pytest.fixture
def register_env(monkeypatch):
    def register_env(id, entry_point, **options):
        spec = gymnasium.envs.registration.EnvSpec(id, entry_point, max_episode_steps=50, **options)
        monkeypatch.setitem(gymnasium.registry, id, spec)

    return register_env


class CartPoleSubclass(CartPoleEnv):
    pass


def test_modified_environment_has_no_compiled_model(register_env, monkeypatch):
    stock = "gymnasium.envs.classic_control.pendulum:PendulumEnv"
    register_env("Pendulum-v1", stock, kwargs={"g": 9.81})
    assert not load_task("Pendulum-v1").is_compiled
    register_env("CartPole-v1", CartPoleSubclass)
    assert not load_task("CartPole-v1").is_compiled
    assert not load_task(lambda: gymnasium.make("Acrobot-v1")).is_compiled

    register_env("Pendulum-v1", stock)
    assert load_task("Pendulum-v1").horizon == 50
    assert load_task("Pendulum-v1").trains_on_surrogate
    original = PendulumEnv.step
    monkeypatch.setattr(PendulumEnv, "step", lambda env, action: original(env, action / 2))
    assert not load_task("Pendulum-v1").is_compiled
