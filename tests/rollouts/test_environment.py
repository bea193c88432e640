"""Batched rollouts against the plain loop of Gymnasium's documentation, with a new environment for each episode."""

import random
import time
from contextlib import closing
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.wrappers import TransformReward

from evoctl.controllers.architecture import build_architecture
from evoctl.plants.spaces import create_action_decoder
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.environment import EnvironmentBackend
from evoctl.rollouts.policy import PolicyBatch, compile_policy
from evoctl.rollouts.watchdog import Watchdog
from evoctl.tasks.loading import load_task


class GlobalRandomEnv(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.float32([random.random()]), {}

    def step(self, action):
        return np.float32([np.random.random()]), float(action[0]), random.random() < 0.2, False, {}


class b2World:
    episodes = 0


class PersistentWorldEnv(GlobalRandomEnv):
    """Keeps a Box2D-like world across resets, which changes later episodes."""

    def __init__(self):
        self.world = b2World()

    def reset(self, *, seed=None, options=None):
        self.world.episodes += 1
        return np.float32([0.1 * self.world.episodes]), {}

    def step(self, action):
        return np.float32([0]), float(action[0]), True, False, {}


SHARED_SIMULATOR = CartPoleEnv()


def get_shared_instance():
    return SHARED_SIMULATOR


class SharedSimulatorClient(gymnasium.Env):
    observation_space = SHARED_SIMULATOR.observation_space
    action_space = SHARED_SIMULATOR.action_space
    reset = SHARED_SIMULATOR.reset
    step = SHARED_SIMULATOR.step


def compute_reference_return(task, kernel, weights, seed):
    env = task.make_env()
    policy = PolicyBatch(kernel, weights)
    total = 0.0
    random.seed(seed)
    np.random.seed(seed)
    observation, _ = env.reset(seed=seed)
    for _ in range(task.horizon):
        policy.observations[0] = observation
        policy.step()
        observation, reward, terminated, truncated, _ = env.step(
            create_action_decoder(env.action_space)(policy.actions)[0]
        )
        total += reward
        if terminated or truncated:
            break
    return total


@pytest.mark.parametrize(
    "source", ["CartPole-v1", GlobalRandomEnv, PersistentWorldEnv, get_shared_instance, SharedSimulatorClient]
)
def test_episodes_are_independent(source):
    task = load_task(source, max_steps=40)
    architecture = build_architecture("rnn:2", task.contract)
    weights = architecture.space.sample(np.random.default_rng(0), 6)
    kernel = compile_policy(architecture.program)
    expected = [[compute_reference_return(task, kernel, row, seed) for seed in range(7, 12)] for row in weights]
    with closing(EnvironmentBackend(task)) as backend:
        np.random.seed(1)
        assert backend.run(architecture.program, weights, Episodes(7, 5)).returns.tolist() == expected
        assert np.random.random() == np.random.RandomState(1).random()
        subset = backend.run_range(architecture.program, weights, Episodes(7, 5), range(8, 19))
        assert subset.returns.tolist() == np.ravel(expected)[8:19].tolist()


def test_step_timeout_does_not_limit_episode_duration():
    task = load_task("Pendulum-v1", max_steps=75)
    slow = replace(task, make_env=lambda: TransformReward(task.make_env(), lambda reward: time.sleep(0.02) or reward))
    architecture = build_architecture("linear", task.contract)
    with closing(EnvironmentBackend(slow, Watchdog(0.6))) as backend:
        assert backend.run(architecture.program, architecture.space.start[None], Episodes(0, 1)).step_count == 75
