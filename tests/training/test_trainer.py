"""The training loop: results, budgets, restarts and stop criteria."""

import csv
import errno
import itertools
import os
from contextlib import closing
from dataclasses import replace

import gymnasium
import numpy as np
import pytest

import evoctl
from evoctl.controllers.architecture import build_architecture
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.compiled import CompiledBackend
from evoctl.runs.run import open_run
from evoctl.runs.settings import Settings
from evoctl.tasks.loading import load_task
from evoctl.training.schedule import create_schedule
from evoctl.training.state import StopReason
from evoctl.training.trainer import create_trainer, tune_architecture

pytestmark = pytest.mark.usefixtures("workdir")


def test_cartpole_is_solved_by_smallest_controller():
    run = evoctl.train()
    assert (run.task, run.mean_return, run.solved, run.stopped) == ("CartPole-v1", 500, True, StopReason.SCORE_CEILING)
    assert run.weights <= 5


def test_pendulum_swings_up():
    run = evoctl.train("Pendulum-v1", stop_at=-160)
    assert (run.stopped, run.solved) == (StopReason.TARGET, None)
    assert evoctl.evaluate(run).mean_return > -160


def test_seeded_result_is_independent_of_worker_count():
    def compute_fingerprint(seed, workers):
        run = evoctl.train("Pendulum-v1", controller="mlp:8", generations=8, episodes=64, seed=seed, workers=workers)
        return open_run(run).controller.fingerprint

    assert compute_fingerprint(1, 1) == compute_fingerprint(1, 3) != compute_fingerprint(2, 1)


def test_budgets_are_enforced_and_counted():
    run = evoctl.train("Pendulum-v1", controller="linear", generations=400, population=10, episodes=3)
    assert (run.generations, run.evaluations, run.steps) == (400, 4000, 4000 * 3 * 200)
    with (run.run / "history.csv").open() as file:
        history = list(csv.DictReader(file))
    assert [int(row["generation"]) for row in history] == list(range(1, 401))
    assert max(int(row["attempt"]) for row in history) > 1
    assert evoctl.train("CartPole-v1", generations=30).generations == 30
    assert evoctl.train("Pendulum-v1", time=0.05).stopped is StopReason.TIME


def test_seed_streams_are_disjoint(monkeypatch):
    batches = []
    original_run = CompiledBackend.run
    monkeypatch.setattr(CompiledBackend, "run", lambda *args: batches.append(args[-1]) or original_run(*args))
    trainer = create_trainer(load_task("Pendulum-v1"), Settings(generations=60, episodes=5))
    list(trainer)

    def list_seeds(batches):
        return [seed for batch in batches for seed in range(batch.seed, batch.seed + batch.count)]

    training_seeds = list_seeds(batch for batch in batches if batch.count == 5)
    validation_seeds = set(list_seeds(batch for batch in batches if batch.count != 5))
    test_seeds = list_seeds([trainer.streams.get_test_episodes(1000)])
    assert len(training_seeds) == 300
    assert len({*training_seeds, *validation_seeds, *test_seeds, *range(1000)}) == 300 + len(validation_seeds) + 2000


@pytest.mark.slow
def test_run_is_reproducible_from_settings_and_usable_as_start():
    first = evoctl.train("Pendulum-v1", controller="mlp:4", generations=5, seed=4)
    repeated = evoctl.train(config=first.run / "settings.toml")
    assert open_run(repeated).controller.fingerprint == open_run(first).controller.fingerprint
    continued = evoctl.train("Pendulum-v1", start_from=first, generations=20, seed=4)
    assert continued.controller == "mlp:4"
    assert continued.validation_return > first.validation_return


class FaultyEnv(gymnasium.Env):
    """Rewards the action below 0.5, gives infinity or NaN above, and raises after `episodes_left` episodes."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    episodes_left = np.inf

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        FaultyEnv.episodes_left -= 1
        if FaultyEnv.episodes_left < 0:
            raise RuntimeError("connection lost")
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = action[0] if action[0] < 0.5 else np.inf if action[0] < 0.7 else np.nan
        return np.zeros(1, np.float32), reward, True, False, {}


def test_non_finite_return_ranks_last():
    assert 0.45 < evoctl.train(FaultyEnv, generations=15).mean_return < 0.5


def test_environment_exception_keeps_best_controller(monkeypatch):
    def schedule_failure(record):
        if record.generation == 3:
            monkeypatch.setattr(FaultyEnv, "episodes_left", 5)

    with pytest.raises(evoctl.EvoctlError, match=r"(?s)connection lost.*test_trainer.py, line \d+.*kept in runs"):
        evoctl.train(FaultyEnv, progress=schedule_failure)
    assert open_run("001-FaultyEnv").controller.provenance["generations"] == 3


def test_full_disk_leaves_existing_files_unchanged(workdir, monkeypatch):
    evoctl.export(evoctl.train(generations=1), "c")
    newer = evoctl.train(generations=1, seed=1)
    expected = {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    for command in (lambda: evoctl.export(newer, "c"), evoctl.train):
        with pytest.raises(evoctl.EvoctlError, match=r"No space left on device\. Free some space"):
            command()
    assert {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}.items() >= expected.items()
    assert not list(workdir.rglob("*.tmp"))


def test_second_half_of_budget_resumes_best_trial():
    trainer = create_trainer(load_task("Pendulum-v1"), Settings(generations=700, population=8))
    fitness_by_trial = {}
    trial_numbers = []
    for record in trainer:
        trial_numbers.append(record.attempt)
        trial = trainer.state.trial
        if record.generation <= 350 and trial.best:
            fitness_by_trial[trial.index + 1] = trial.best.result.fitness
    assert len(fitness_by_trial) > 1
    assert trial_numbers[351] == max(fitness_by_trial, key=fitness_by_trial.get)


def test_best_candidate_result_matches_its_validation_episodes():
    trainer = create_trainer(load_task("Pendulum-v1"), Settings(controller="mlp:2", generations=30, episodes=128))
    list(trainer)
    best = trainer.state.best_candidate
    assert best.episode_count == 2048  # the largest power of two below 30 * 64 * 128 / 100
    result = trainer.evaluator.run(
        best.architecture, best.candidate[None], trainer.streams.get_validation_episodes(2048)
    )
    assert result.returns.mean() == best.result.mean_return


def test_tune_architecture_follows_schedule_and_writes_no_files(workdir):
    task = load_task("Pendulum-v1", max_steps=20)
    schedule = replace(create_schedule(task), population=6)
    controller = tune_architecture(task, build_architecture("linear", task.contract), Settings(generations=5), schedule)
    assert not list(workdir.iterdir())
    expected = evoctl.train("Pendulum-v1", controller="linear", max_steps=20, population=6, generations=5)
    assert controller.fingerprint == open_run(expected).controller.fingerprint


@pytest.mark.parametrize("task", ["Pendulum-v1", "FrozenLake-v1"])
def test_replayed_episode_reproduces_returns(task):
    with closing(create_trainer(load_task(task), Settings(controller="linear"))) as trainer:
        architecture = trainer.state.trial.architecture
        candidates = architecture.space.sample(np.random.default_rng(0), 300)

        def compute_returns(episodes):
            return trainer.evaluator.run(architecture, candidates, episodes).returns

        previous_episodes = Episodes(5, 8)
        previous_returns = compute_returns(previous_episodes)
        new_returns = compute_returns(Episodes(90, 4))
        indices = previous_returns.std(axis=0).argsort()[-2:].tolist()
        actual = compute_returns(Episodes(90, 4, replayed=tuple(map(previous_episodes.get_id, indices))))
    assert np.array_equal(actual, np.hstack([new_returns[:, :2], previous_returns[:, indices]]))
    assert not np.array_equal(actual, new_returns)


class SparseSignalEnv(gymnasium.Env):
    """One-step episodes, whose reward depends on the action only for every tenth seed."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.is_informative = seed % 10 == 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), -self.is_informative * abs(action[0] - 0.3), True, False, {}


def test_tied_fitness_increases_episode_count_and_replays_high_variance_episode():
    with closing(create_trainer(load_task(SparseSignalEnv), Settings(controller="linear", generations=30))) as trainer:
        for _ in itertools.islice(trainer, 14):
            pass
        assert trainer.state.trial.stage >= 2
        assert trainer.state.trial.replay_episodes[0].seed % 10 == 0


class TerminalRewardEnv(SparseSignalEnv):
    """Rewards only the last of its twenty actions."""

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return super().reset(seed=0)

    def step(self, action):
        self.step_count += 1
        return (
            np.zeros(1, np.float32),
            -(self.step_count == 20) * abs(action[0] - 0.3),
            self.step_count == 20,
            False,
            {},
        )


def test_fixed_length_episodes_are_not_truncated():
    run = evoctl.train(TerminalRewardEnv, generations=6, max_steps=20)
    assert run.steps == run.evaluations * 20
    assert run.mean_return > -0.05


def test_default_budget_limits_rollouts_of_short_episodes():
    trainer = create_trainer(load_task("Pendulum-v1", max_steps=2), Settings(controller="mlp:2", episodes=2048))
    list(trainer)
    assert trainer.state.stop_reason is StopReason.DEFAULT_BUDGET
    assert 0 <= trainer.state.counters.rollouts - trainer.schedule.default_max_rollouts < 64 * 2048


@pytest.mark.parametrize(("margin", "stopped"), [(1e-3, StopReason.SCORE_CEILING), (1e-7, StopReason.EVALUATIONS)])
def test_solution_sensitive_to_rounding_does_not_stop_training(margin, stopped):
    class NarrowMargin(evoctl.Plant):
        dt = 1.0
        duration = 10.0
        chatter = 0.0
        failure_cost = 0.0
        x = evoctl.State(0.0)
        position = evoctl.Sensor((-1, 1))
        push = evoctl.Actuator((-2, 2))

        def advance(self):
            return {"x": self.push - 1}

        def measure(self):
            return {"position": self.x}

        def cost(self):
            return -1.0

        def failed(self):
            return abs(self.x) > margin

        def succeeded(self):
            return abs(self.x) <= margin

    def apply_constant(position, push=evoctl.Tunable(1, range=(0, 2))):
        return push

    assert evoctl.train(NarrowMargin, controller=apply_constant, evaluations=30, stress=False).stopped is stopped
