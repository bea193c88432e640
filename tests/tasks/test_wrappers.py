"""Wrapped environments: the export's signals, period and time limit, and the wrappers that are refused."""

import random
import runpy

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.envs.classic_control import CartPoleEnv

import evoctl
from evoctl.tasks import probe
from evoctl.tasks.loading import load_task


class Oven(gymnasium.Env):
    observation_space = spaces.Box(0.0, 300.0, (1,), np.float32)
    action_space = spaces.Box(0.0, 10.0, (1,), np.float32)
    dt = 0.5

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperature = self.np_random.uniform(120, 240)
        self.step_count = 0
        return np.float32([self.temperature]), {}

    def step(self, action):
        self.temperature += 0.05 * (20 + 28 * float(action[0]) - self.temperature)
        self.step_count += 1
        return np.float32([self.temperature]), -abs(self.temperature - 180), False, self.step_count >= 24, {}


class FrameSkip(gymnasium.Wrapper):
    def __init__(self, env, counts=(3,)):
        super().__init__(env)
        self.counts = counts

    def step(self, action):
        for _ in range(self.np_random.choice(self.counts)):
            result = self.env.step(action)
        return result


class RunningPeak(gymnasium.ObservationWrapper):
    peak = 1.0

    def observation(self, observation):
        self.peak = max(self.peak, observation[0])
        return observation / self.peak


class ActuatorWear(gymnasium.ActionWrapper):
    gain = 1.0

    def action(self, action):
        self.gain *= 0.999
        return self.gain * action


class Curriculum(gymnasium.RewardWrapper):
    episode_count = 0

    def reset(self, **keywords):
        self.episode_count += 1
        return super().reset(**keywords)

    def reward(self, reward):
        return reward * self.episode_count


class Noise(gymnasium.ObservationWrapper):
    def __init__(self, env, generator):
        super().__init__(env)
        self.generator = generator

    def observation(self, observation):
        return observation + self.generator.random()


@pytest.fixture(autouse=True)
def short_probe(monkeypatch):
    monkeypatch.setattr(probe, "_MIN_STEP_COUNT", 250)


def make_pendulum():
    return gymnasium.make("Pendulum-v1", disable_env_checker=True)


def test_export_of_scaled_environment_earns_reported_return_on_bare_environment(workdir):
    def make_scaled():
        env = wrappers.ClipAction(wrappers.RescaleAction(Oven(), np.float32(-1), np.float32(1)))
        return wrappers.RecordEpisodeStatistics(wrappers.NormalizeObservation(env))

    run = evoctl.train(make_scaled, controller="linear", generations=3, workers=1)
    assert "Left out NormalizeObservation, ClipAction, RescaleAction" in run.notes[0]
    assert not any("no time limit" in note for note in run.notes)
    evoctl.export(run, "python")
    controller = runpy.run_path("firmware_out/controller.py")["Controller"]()
    env = Oven()
    observation, _ = env.reset(seed=5)
    total = 0.0
    for _ in range(24):
        action = np.float32(controller.step(observation))
        assert env.action_space.contains(action)
        observation, reward, *_ = env.step(action)
        total += reward
    assert evoctl.evaluate(run, episodes=1, seed=5).mean_return == pytest.approx(total)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: wrappers.RescaleObservation(env, np.float32(0), np.float32(1)),
        lambda env: wrappers.FlattenObservation(wrappers.NormalizeObservation(env)),
        lambda env: wrappers.ReshapeObservation(wrappers.ReshapeObservation(env, (1, 1)), (1,)),
        lambda env: wrappers.DtypeObservation(env, np.float32),
        lambda env: wrappers.Autoreset(wrappers.RecordEpisodeStatistics(env)),
        lambda env: wrappers.ClipReward(env, -1, 0),
        gymnasium.Wrapper,
    ],
)
def test_wrapper_leaves_contract_of_bare_environment(wrap):
    assert load_task(lambda: wrap(Oven())).contract == load_task(Oven).contract


@pytest.mark.parametrize(
    "wrap", [lambda env: wrappers.DelayObservation(env, 2), lambda env: wrappers.StickyAction(env, 0.5)]
)
def test_hardware_model_needs_nothing_from_firmware(wrap):
    assert load_task(lambda: wrap(Oven())).notes == ()


@pytest.mark.parametrize(
    ("wrap", "signals", "expected"),
    [
        (lambda env: wrappers.FrameStackObservation(env, 3), "inputs", "the last 3 readings, oldest first"),
        (lambda env: wrappers.TimeAwareObservation(wrappers.TimeLimit(env, 9), normalize_time=True), "inputs", "by 9"),
        (lambda env: wrappers.MaxAndSkipObservation(env, 4), "inputs", "take 4 readings in each period"),
        (lambda env: wrappers.TransformObservation(env, np.sqrt, None), "inputs", "TransformObservation"),
        (lambda env: wrappers.DiscretizeAction(env, 5), "outputs", "[5] equal bins"),
        (lambda env: wrappers.TransformAction(env, np.sqrt, None), "outputs", "TransformAction"),
        (
            lambda env: FrameSkip(wrappers.RescaleAction(env, np.float32(-1), np.float32(1))),
            "outputs",
            "to Box(0.0, 10.0",
        ),
    ],
)
def test_firmware_work_is_stated_in_notes_and_contract(wrap, signals, expected):
    task = load_task(lambda: wrap(Oven()))
    (note,) = task.notes
    assert expected in note
    assert expected in getattr(task.contract, signals)[0].description


@pytest.mark.parametrize(
    ("make", "period", "horizon"),
    [
        (lambda: wrappers.RepeatAction(make_pendulum(), 4), 0.2, 50),
        (lambda: wrappers.TimeLimit(wrappers.MaxAndSkipObservation(make_pendulum(), 2), 70), 0.1, 70),
        (lambda: FrameSkip(wrappers.RepeatAction(make_pendulum(), 2)), 0.3, 34),
        (lambda: wrappers.TimeLimit(make_pendulum(), 5000), 0.05, 200),
        (lambda: wrappers.TimeLimit(CartPoleEnv(), 5000), None, 5000),
    ],
)
def test_period_and_horizon_count_controller_steps(make, period, horizon):
    task = load_task(make)
    assert (task.contract.period, task.horizon) == (pytest.approx(period), horizon)


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (wrappers.NormalizeReward, "NormalizeReward keeps statistics across episodes"),
        (RunningPeak, "RunningPeak keeps state across episodes"),
        (lambda env: wrappers.FlattenObservation(ActuatorWear(FrameSkip(env))), "ActuatorWear keeps state"),
        (lambda env: wrappers.TimeLimit(Curriculum(env), 10), "Curriculum keeps state"),
        (
            lambda env: wrappers.TransformObservation(wrappers.NormalizeObservation(env), np.tanh, None),
            "NormalizeObservation keeps statistics across episodes, and TransformObservation depends",
        ),
        (lambda env: FrameSkip(env, (2, 3)), "FrameSkip takes 2 to 3 steps"),
    ],
)
def test_wrapper_is_refused_by_name(wrap, message):
    with pytest.raises(evoctl.InputError, match=message):
        load_task(lambda: wrap(Oven()))


def test_random_wrapper_is_not_mistaken_for_stateful():
    assert "no seed reproduces" in load_task(lambda: Noise(Oven(), np.random.default_rng())).notes[0]
    first, second = (load_task(lambda: Noise(Oven(), random)) for _ in range(2))
    assert first.contract == second.contract
    assert not any("no seed" in note for note in first.notes)


def test_wrappers_registered_under_id_are_handled(monkeypatch):
    specs = (wrappers.NormalizeObservation.wrapper_spec(), wrappers.RepeatAction.wrapper_spec(num_repeats=2))
    spec = gymnasium.envs.registration.EnvSpec("WrappedOven-v0", Oven, reward_threshold=-5, additional_wrappers=specs)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    task = load_task(spec.id)
    assert (task.contract.period, task.threshold) == (1.0, -5)
    assert task.make_env().reset(seed=1)[0] == Oven().reset(seed=1)[0]


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (lambda env: wrappers.RepeatAction(env, 3), -110),
        (lambda env: wrappers.TransformReward(env, lambda reward: reward / 100), None),
        (lambda env: wrappers.TimeLimit(env, 50), None),
    ],
)
def test_threshold_applies_only_to_registered_rewards_and_length(wrap, expected):
    assert load_task(lambda: wrap(gymnasium.make("MountainCar-v0"))).threshold == expected


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"__init__": lambda self, target: None}, r"Broken requires target.*Broken\(target=\.\.\.\)"),
        ({"reset": lambda self: None}, r"Broken.reset\(\) does not accept seed"),
    ],
)
def test_wrong_signature_error_gives_cause_and_remedy(methods, message):
    with pytest.raises(evoctl.InputError, match=message):
        load_task(type("Broken", (Oven,), methods))
