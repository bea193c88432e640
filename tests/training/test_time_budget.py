"""`--time` on a slow simulator, whose steps advance a simulated clock."""

import time

import gymnasium
import numpy as np
import pytest

import evoctl
from evoctl.cli.progress import show_progress
from evoctl.rollouts.distributed import pool
from evoctl.tasks.loading import load_task
from evoctl.training.state import StopReason
from tests.support.fault_injection import read_fingerprint, wait_until
from tests.tasks.test_wrappers import Oven


class Clock:
    def __init__(self):
        self.seconds = 0.0
        self.step_seconds = 0.025

    def read_time(self):
        self.seconds += 1e-7
        return self.seconds

    def make_env(self):
        return gymnasium.wrappers.TransformReward(Oven(), self.advance_time)

    def advance_time(self, reward):
        self.seconds += self.step_seconds
        return reward


@pytest.fixture
def clock(workdir, monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", clock.read_time)
    monkeypatch.setattr(pool, "_MIN_SECONDS_FOR_WORKERS", np.inf)
    return clock


@pytest.mark.parametrize(("seconds", "population"), [(5, None), (20, 200), (60, None), (300, None)])
def test_whole_command_ends_near_budget(clock, seconds, population):
    run = evoctl.train(clock.make_env, time=seconds, population=population, workers=1)
    assert 0.8 * seconds < clock.seconds < 1.05 * seconds + 1
    assert run.stopped is StopReason.TIME
    assert run.test_episodes and np.isfinite(run.mean_return)
    if seconds == 5:
        assert f"{run.test_episodes} of 50 test episodes" in run.notes[-1]
        assert run.export_blocker == "--time was too short to test it"
    if seconds == 300:
        assert run.generations > 5 and run.beats_constant_action is not None


def test_budget_shorter_than_one_episode_is_refused_in_time(clock):
    clock.step_seconds = 0.5
    with pytest.raises(evoctl.InputError, match=r"within --time 8\. A step takes 0\.5 s"):
        evoctl.train(clock.make_env, time=8, workers=1)
    assert clock.seconds < 16


def test_run_with_shortened_probe_resumes_at_another_speed(clock):
    def interrupt(record):
        raise KeyboardInterrupt

    run = evoctl.train(clock.make_env, time=60, workers=1, progress=interrupt)
    clock.step_seconds = 0.04
    assert evoctl.train(clock.make_env, resume=run).generations > run.generations


def test_result_without_budget_is_independent_of_speed(clock):
    slow = evoctl.train(clock.make_env, generations=2, workers=1)
    clock.step_seconds = 1e-6
    assert read_fingerprint(evoctl.train(clock.make_env, generations=2, workers=1)) == read_fingerprint(slow)


def test_progress_is_printed_while_first_step_runs(capsys):
    class BlockedOven(Oven):
        is_blocked = True

        def step(self, action):
            if self.is_blocked:
                wait_until(lambda: "measuring the task" in capsys.readouterr().err, 20)
                self.is_blocked = False
            return super().step(action)

    env = BlockedOven()
    with show_progress():
        load_task(lambda: env)
    assert not env.is_blocked
