"""A resumed run ends with exactly the controller of an uninterrupted one."""

import copy
import dataclasses
import json
import math
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import evoctl
from evoctl.controllers.architecture import Architecture
from evoctl.optimizers import OPTIMIZERS, Optimizer
from evoctl.rollouts.base import EpisodeId
from evoctl.runs.run import create_run_directory, lock_run_directory, open_run
from evoctl.runs.settings import Settings
from evoctl.tasks.loading import load_task
from evoctl.training import checkpoint
from evoctl.training.state import StopReason
from evoctl.training.trainer import create_trainer

pytestmark = pytest.mark.usefixtures("workdir")


def read_result(run):
    """Return the controller's fingerprint, and the history without its `seconds` column."""
    rows = [line.split(",") for line in (open_run(run).directory / "history.csv").read_text().splitlines()]
    return open_run(run).controller.fingerprint, [row[:5] + row[6:] for row in rows]


def interrupt_at(generation):
    def interrupt(record):
        if record.generation == generation:
            raise KeyboardInterrupt

    return interrupt


@pytest.fixture
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0.02)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_resumes_exactly(optimizer, monkeypatch):
    settings = {"controller": "mlp:3", "optimizer": optimizer, "generations": 7, "population": 20, "max_steps": 20}
    uninterrupted = evoctl.train("Pendulum-v1", **settings)
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
    interrupted = evoctl.train("Pendulum-v1", progress=interrupt_at(4), **settings)
    records = []
    assert read_result(evoctl.train(resume=interrupted, progress=records.append)) == read_result(uninterrupted)
    assert [record.generation for record in records] == [5, 6, 7]


@pytest.mark.slow
def test_resume_is_exact_across_restarts_and_from_stale_checkpoint(frequent_checkpoints, workdir):
    evoctl.init()
    settings = {"generations": 260, "population": 8, "episodes": 2, "seed": 2, "stress": False}
    uninterrupted = evoctl.train(**settings)
    assert read_result(uninterrupted)[1][-1][1] != "1"
    run = evoctl.train(progress=interrupt_at(30), **settings)
    for generation in (120, 200):
        evoctl.train(resume=run, progress=interrupt_at(generation), workers=1)
    assert read_result(evoctl.train(resume=run)) == read_result(uninterrupted)
    assert read_result(evoctl.train(resume=run)) == read_result(uninterrupted)


class NoisyIntegrator(evoctl.Plant):
    dt = 0.1
    duration = 3.0
    chatter = 0.0

    x = evoctl.State(range=(0.5, 1))
    reading = evoctl.Sensor((-1, 1), noise=0.01)
    u = evoctl.Actuator((-5, 5), delay=dt)

    def dynamics(self):
        return {"x": self.u}

    def measure(self):
        return {"reading": self.x}

    def cost(self):
        return self.x**2

    def succeeded(self):
        return abs(self.x) < 0.02


class UnderpoweredIntegrator(NoisyIntegrator):
    """No controller succeeds, because the actuator cannot move `x` by 0.5 within an episode."""

    u = evoctl.Actuator((-0.1, 0.1), delay=0.4)


def assert_resumes_exactly(plant, conditions, monkeypatch, **settings):
    """Interrupt a run once for each of `conditions`, at the first generation after which its trial satisfies it."""
    trials = []
    log_generation = checkpoint.RunWriter.log_generation

    def record_trial(writer, record):
        trials.append(copy.copy(writer._trainer.state.trial))
        log_generation(writer, record)

    monkeypatch.setattr(checkpoint.RunWriter, "log_generation", record_trial)
    expected = read_result(evoctl.train(plant, **settings))
    generations = sorted([condition(trial) for trial in trials].index(True) + 1 for condition in conditions)

    def interrupt(record):
        if record.generation + 1 in generations:
            monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
        elif record.generation in generations:
            raise KeyboardInterrupt
        else:
            monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", math.inf)

    run = evoctl.train(plant, progress=interrupt, **settings)
    for generation in generations:
        assert (run.stopped, run.generations) == (StopReason.INTERRUPTED, generation)
        run = evoctl.train(plant, resume=run, progress=interrupt)
    assert read_result(run) == expected


@pytest.mark.slow
def test_resume_is_exact_from_baseline_into_refinement(monkeypatch):
    conditions = [
        lambda trial: trial.is_baseline and trial.hard_episodes is not None,
        lambda trial: trial.is_baseline and trial.index == 2 and trial.has_tight_margins,
        lambda trial: trial.warm_start is not None,  # before its first generation
        lambda trial: trial.warm_start is not None and trial.is_fine_tuning,
    ]
    assert_resumes_exactly(NoisyIntegrator, conditions, monkeypatch, generations=700, population=8, workers=1)


def test_resume_is_exact_within_curriculum(monkeypatch):
    conditions = [lambda trial: trial.easier_versions_left == 2]
    settings = {"controller": "mlp:2", "generations": 600, "population": 8, "episodes": 2, "workers": 1}
    assert_resumes_exactly(UnderpoweredIntegrator, conditions, monkeypatch, **settings)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.slow
def test_resume_after_signal_is_exact(signal_number, workdir):
    flags = ["Pendulum-v1", "--generations", "200", "--episodes", "2"]
    code = "from evoctl.training import checkpoint; checkpoint.CHECKPOINT_INTERVAL_SECONDS = 0; import evoctl.__main__"
    with subprocess.Popen([sys.executable, "-c", code, "train", *flags, "--out", "interrupted"]) as process:
        while not (workdir / "interrupted/controller.json").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal_number)
    assert json.loads((workdir / "interrupted/controller.json").read_text())["provenance"]["generations"] < 200
    assert read_result(evoctl.train(resume="interrupted")) == read_result(
        evoctl.train("Pendulum-v1", generations=200, episodes=2)
    )


def test_invalid_resume_reports_cause(workdir):
    evoctl.init()
    run = evoctl.train(progress=interrupt_at(1), generations=3)
    with pytest.raises(evoctl.InputError, match="seed cannot change"):
        evoctl.train(resume=run, seed=5)
    with lock_run_directory(run.run), pytest.raises(evoctl.InputError, match="Another process is training"):
        evoctl.train(resume=run)
    (workdir / "evoctl.toml").unlink()
    with pytest.raises(evoctl.InputError, match=r"evoctl train plant\.py:Motor --resume runs/001-Motor"):
        evoctl.train(resume=run)
    source = (workdir / "plant.py").read_text()
    (workdir / "plant.py").write_text(source.replace("4.0, spread", "5.0, spread"))
    with pytest.raises(evoctl.InputError, match="has changed since"):
        evoctl.train("plant.py:Motor", resume=run)
    (run.run / "checkpoint.npz").write_bytes(b"PK")
    with pytest.raises(evoctl.InputError, match=r"cannot be resumed.*--start-from"):
        evoctl.train("plant.py:Motor", resume=run)


def test_unknown_checkpoint_format_is_reported():
    run = evoctl.train(generations=1).run
    np.savez(run / "checkpoint.npz", state=np.frombuffer(b'{"format": 99}', np.uint8))
    with pytest.raises(evoctl.InputError, match=r"its format is 99.*--start-from"):
        evoctl.train(resume=run)


def convert_to_comparable(value):
    """Return `value` with its dataclasses, arrays and optimizers as values that `assert_equal` can compare."""
    if isinstance(value, Architecture):
        return value.spec
    if isinstance(value, Optimizer):
        return value.get_state()
    if dataclasses.is_dataclass(value):
        return {field.name: convert_to_comparable(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return type(value), value


def test_checkpoint_restores_every_field_of_state(workdir):
    settings = Settings(generations=2000, population=8, workers=1)
    task = load_task("servo")
    trainer = create_trainer(task, settings)
    next(record for record in trainer if trainer.state.trial.warm_start and trainer.state.trial.best)
    assert trainer.state.best_suspended_trial
    trainer.state.trial.replay_episodes = [EpisodeId(5, 8, 3)]
    trainer.state.stop_reason = StopReason.INTERRUPTED
    trainer.state.counters.generations = 0  # as many as the history has rows
    checkpoint.RunWriter(trainer, workdir).start_run()

    restored = create_trainer(task, settings)
    checkpoint.RunWriter(restored, workdir).resume_run()
    np.testing.assert_equal(convert_to_comparable(restored.state), convert_to_comparable(trainer.state))
    assert restored.state.trial.replay_episodes[0].seed == 8


@pytest.mark.parametrize("subjects", [["same"] * 16, [f"task{n}" for n in range(16)]])
def test_concurrent_runs_get_distinct_directories(subjects):
    with ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(lambda subject: create_run_directory(None, subject), subjects))) == 16


def copy_stored_run(name, workdir):
    return shutil.copytree(Path(__file__).parents[1] / "stored_runs/0.1.0" / name, workdir / "run")


def test_finished_legacy_run_is_tested_and_unchanged(workdir):
    run = copy_stored_run("cartpole_finished", workdir)
    expected = read_result(run)
    assert evoctl.train(resume=run).solved
    assert read_result(run) == expected


def test_interrupted_legacy_run_continues_and_resumes_again(workdir):
    run = copy_stored_run("pendulum_interrupted", workdir)
    _, legacy_history = read_result(run)
    evoctl.train(resume=run, progress=interrupt_at(len(legacy_history) + 1))
    assert evoctl.train(resume=run).generations == 60
    assert read_result(run)[1][: len(legacy_history)] == legacy_history
