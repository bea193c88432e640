"""Environments that are stepped in Python: every kind of space, and the properties that the probe measures."""

from collections import OrderedDict

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import evoctl
from evoctl.plants.spaces import create_inputs
from evoctl.tasks.loading import load_task

UNIT = spaces.Box(-1, 1, (2,))


class StrictEnv(gymnasium.Env):
    """Gives random observations, and refuses any action that is not in its space."""

    def __init__(self, observation_space=UNIT, action_space=UNIT, length=5):
        self.observation_space, self.action_space, self.length = observation_space, action_space, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.step_count = 0
        return self.observe(), {}

    def observe(self):
        return self.observation_space.sample()

    def step(self, action):
        assert self.action_space.contains(action), action
        self.step_count += 1
        return self.observe(), np.float32(np.sum(action)), False, self.step_count == self.length, {}


OBSERVATIONS = [
    spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
    spaces.Box(0, 255, (), np.uint8),
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [-1, 5]]),
    spaces.MultiBinary([2, 2]),
    spaces.Dict(OrderedDict(z=spaces.Discrete(2), a=spaces.Tuple([UNIT, spaces.MultiBinary(1)]))),
]
ACTIONS = [
    spaces.Box(np.array([0.1, -7.3]), np.array([0.3, 1e3]), dtype=np.float64),
    spaces.Box(np.float32([[-np.inf, 2], [-np.inf, 1]]), np.float32([[np.inf, np.inf], [-3, 1]])),
    spaces.Box(-3, 4, (2,), np.int32),
    spaces.Discrete(5, start=3),
    spaces.MultiDiscrete([[2, 3], [1, 2]], start=[[0, -4], [7, 5]]),
    spaces.MultiBinary([2, 2]),
]


@pytest.mark.parametrize(("observations", "actions"), list(zip(OBSERVATIONS, ACTIONS, strict=True)), ids=str)
def test_every_space_trains_exports_and_verifies(observations, actions, workdir):
    def make_env():
        return StrictEnv(observations, actions)

    run = evoctl.train(make_env, controller="mlp:3", generations=2, population=6)
    evoctl.export(run)
    assert evoctl.verify(run, task=make_env).ok


def test_inputs_are_named_in_the_order_of_flatten():
    space = OBSERVATIONS[-1]
    flat = spaces.flatten(space, {"z": 1, "a": (np.float32([0.25, 0.5]), np.int8([0]))})
    assert dict(zip((input.name for input in create_inputs(space)), flat, strict=True)) == {
        "obs.z == 0": 0, "obs.z == 1": 1, "obs.a[0][0]": 0.25, "obs.a[0][1]": 0.5, "obs.a[1][0]": 0,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"observation_space": spaces.Sequence(UNIT)}, "no fixed size"),
        ({"observation_space": spaces.Dict(graph=spaces.Graph(UNIT, None))}, "no fixed size"),
        ({"observation_space": spaces.Box(0, 255, (96, 96, 3), np.uint8)}, "27,648 values"),
        ({"action_space": spaces.Tuple([UNIT, spaces.Text(3)])}, "not supported"),
    ],
)
def test_other_spaces_are_refused(options, cause):
    with pytest.raises(evoctl.InputError, match=cause):
        load_task(lambda: StrictEnv(**options))


@pytest.mark.parametrize(
    ("method", "result", "cause"),
    [
        ("reset", np.zeros(2), r"reset\(\) must return"),
        ("step", (np.zeros(2), 0.0, False, {}), r"step\(\) must return"),
        ("observe", np.zeros(1), "does not have the shape"),
    ],
)
def test_api_violation_is_refused(method, result, cause):
    with pytest.raises(evoctl.InputError, match=cause):
        load_task(type("Broken", (StrictEnv,), {method: lambda *_, **__: result}))


class Barometer(StrictEnv):
    """Rewards classifying a reading as high or low. The reading is far from zero and has no useful bounds."""

    def __init__(self):
        super().__init__(spaces.Box(np.float32([-np.inf, 0]), np.float32([np.inf, 1e9])), spaces.Discrete(2), 20)

    def observe(self):
        self.reading = self.np_random.normal(101_325, 10)
        return np.float32([self.reading, 7])

    def step(self, action):
        is_correct = action == (self.reading > 101_325)
        observation, _, *rest = super().step(action)
        return observation, float(is_correct), *rest


def test_input_scale_is_measured(workdir):
    pressure, constant = load_task(Barometer).contract.inputs
    assert (pressure.low, pressure.high) == pytest.approx((101_295, 101_355), abs=3)
    assert constant.low < 7 < constant.high < 100
    assert evoctl.train(Barometer, controller="linear", generations=15).mean_return > 18


@pytest.mark.parametrize(("length", "max_steps", "horizon"), [(None, None, 1000), (3000, None, 3000), (None, 30, 30)])
def test_episodes_end_without_a_time_limit(length, max_steps, horizon):
    assert load_task(lambda: StrictEnv(spaces.Discrete(2), spaces.Discrete(2), length), max_steps).horizon == horizon


def test_evaluate_uses_documented_seeds(workdir):
    run = evoctl.train("FrozenLake-v1", generations=5, controller="linear")
    evoctl.export(run, "python")
    module = {}
    exec((workdir / "firmware_out/controller.py").read_text(), module)
    env = gymnasium.make("FrozenLake-v1")
    returns = []
    for seed in range(7, 107):
        controller = module["Controller"]()
        cell, _ = env.reset(seed=seed)
        done = False
        while not done:
            cell, reward, terminated, truncated, _ = env.step(controller.step(np.eye(16)[cell])[0])
            done = terminated or truncated
        returns.append(reward)
    result = evoctl.evaluate(run, episodes=100, seed=7)
    assert (result.mean_return, result.std_return) == pytest.approx((np.mean(returns), np.std(returns)))
    assert result.mean_return > 0
