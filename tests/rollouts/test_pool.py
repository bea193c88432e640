"""Worker processes: results equal those of one process, under any injected fault."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import evoctl
from evoctl.controllers.architecture import build_architecture
from evoctl.rollouts.backends import create_process_pool
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.distributed import pool
from evoctl.rollouts.evaluation import evaluate_controller
from evoctl.tasks.loading import load_task
from tests.support.fault_injection import TASK, FaultInjector, is_running, read_fingerprint, start_training, wait_until

SETTINGS = {"controller": "linear", "generations": 6, "population": 12, "episodes": 4}


@pytest.fixture
def injector(workdir, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(pool, "_MIN_SECONDS_FOR_WORKERS", np.inf)  # only `workers` starts processes
    yield FaultInjector(workdir)
    sys.modules.pop("drift_physics", None)


def train_with_fault(injector, code, when="always", workers=2):
    def report_progress(record):
        if record.generation == 2:
            injector.inject_fault(code, when)

    return evoctl.train(TASK, workers=workers, progress=report_progress, out="faulty_run", **SETTINGS)


def assert_run_saved_and_workers_stopped(injector, error):
    assert "kept in faulty_run" in str(error.value) and read_fingerprint("faulty_run")
    assert not any(map(is_running, injector.get_pids()))


def test_workers_reuse_environments_and_match_serial_result(injector):
    serial = evoctl.train(TASK, workers=1, **SETTINGS)
    assert not injector.get_pids()
    parallel = evoctl.train(TASK, workers=2, **SETTINGS)
    assert read_fingerprint(parallel) == read_fingerprint(serial) and parallel.steps == serial.steps
    assert injector.get_pids() and all(injector.count_environments(worker) <= 17 for worker in injector.get_pids())
    assert not any(map(is_running, injector.get_pids()))


@pytest.mark.parametrize(
    ("fault", "workers"), [("os.kill(os.getpid(), signal.SIGKILL)", 2), ("raise OSError('link down')", 1)]
)
def test_failed_chunk_is_retried(injector, caplog, fault, workers):
    expected = evoctl.train(TASK, workers=1, **SETTINGS)
    trained = train_with_fault(injector, fault, "once", workers)
    assert read_fingerprint(trained) == read_fingerprint(expected) and trained.steps == expected.steps
    assert caplog.text.count("Running some episodes again") == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [("1 / 0", r"raised ZeroDivisionError: division by zero\n.* line 1"), ("os._exit(7)", "3 times .* status 7")],
)
@pytest.mark.slow
def test_repeated_crash_ends_run(injector, fault, message):
    with pytest.raises(evoctl.EvoctlError, match=message) as error:
        train_with_fault(injector, fault)
    assert_run_saved_and_workers_stopped(injector, error)


@pytest.mark.parametrize("workers", [1, 2])
def test_step_timeout_ends_run(injector, monkeypatch, workers):
    monkeypatch.setenv("EVOCTL_HANG_SECONDS", "2")
    with pytest.raises(evoctl.EvoctlError, match="hung: one step or reset took over 2 s") as error:
        train_with_fault(injector, "time.sleep(1000)", workers=workers)
    assert_run_saved_and_workers_stopped(injector, error)


def test_worker_blocked_in_native_code_is_replaced(injector, monkeypatch, caplog):
    monkeypatch.setenv("EVOCTL_HANG_SECONDS", "2")
    sleep_holding_gil = "ctypes.PyDLL(None).sleep(1000)"
    assert train_with_fault(injector, sleep_holding_gil, "once").generations == 6
    assert "exited with status 1" in caplog.text


def test_scoring_moves_slow_episodes_to_workers(injector, monkeypatch):
    task = load_task(TASK)
    architecture = build_architecture("linear", task.contract)
    job = (architecture.create_controller(architecture.space.start + 0.1), task, Episodes(0, 400))
    expected = evaluate_controller(*job)
    monkeypatch.setattr(pool, "_MIN_SECONDS_FOR_WORKERS", 1.0)
    injector.inject_fault(f"time.sleep(0.1 * (os.getpid() == {os.getpid()}))")
    assert evaluate_controller(*job) == expected
    assert injector.get_pids()


def test_workers_ignore_source_edits_during_run(injector):
    task = load_task(TASK)
    architecture = build_architecture("linear", task.contract)
    returns = []
    for _ in range(2):
        with closing(create_process_pool(task, 1, start_eagerly=True)) as workers:
            returns.append(workers.run(architecture.program, architecture.space.start[None], Episodes(0, 2)).returns)
        (injector.source_directory / "drift_physics.py").write_text("def advance_position(position, push): return 0.0")
    assert np.array_equal(*returns) and len(injector.get_pids()) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_run(injector, signal_number):
    def start_as_terminal_job():
        os.setsid()
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with start_training(
        TASK, "--workers", 2, "--time", 300, "--out", "run", preexec_fn=start_as_terminal_job
    ) as parent:
        wait_until(lambda: len(injector.get_pids() - {parent.pid}) == 2 and Path("run/controller.json").exists())
        start_subprocess = (
            "print('noise'); (STATE_DIRECTORY / f'ran-{subprocess.Popen([\"sleep\", \"300\"]).pid}').touch()"
        )
        injector.inject_fault(f"{start_subprocess}; time.sleep(300)", "once")
        wait_until(lambda: len(injector.get_pids() - {parent.pid}) == 3)
        (os.killpg if signal_number == signal.SIGINT else os.kill)(parent.pid, signal_number)
        output, errors = parent.communicate(timeout=60)
    wait_until(lambda: not any(map(is_running, injector.get_pids())), 10)
    assert "Traceback" not in errors
    assert signal_number == signal.SIGKILL or json.loads(output)["stopped"] == "was interrupted"


def test_script_needs_no_main_guard(workdir):
    (workdir / "script.py").write_text("""
import os, gymnasium, threadpoolctl, evoctl
from gymnasium.envs.classic_control import CartPoleEnv

PARENT = os.getpid()
print("script")

class Custom(CartPoleEnv):
    def close(self):
        if os.getpid() != PARENT:
            threads = max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
            print(f"threads {threads}" + os.linesep, end="")  # in one write, as two workers print at once

gymnasium.register("Custom-v0", Custom, max_episode_steps=20)
evoctl.train("Custom-v0", workers=2, generations=2)
""")
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=True, env=environment)
    assert result.stdout == "script\n" and set(result.stderr.splitlines()) == {"threads 1"}


def test_workers_find_local_module_ignore_shadowing_file_and_warn_once(workdir):
    (workdir / "signal.py").write_text("raise SystemExit('imported ./signal.py')")
    (workdir / "local_envs.py").write_text("""
import multiprocessing, warnings, gymnasium
from gymnasium.envs.classic_control import AcrobotEnv

class Noisy(AcrobotEnv):
    def reset(self, **keywords):
        with warnings.catch_warnings():  # clears Python's registry of shown warnings
            if multiprocessing.current_process().name != "MainProcess":
                warnings.warn("low " + "battery")
        return super().reset(**keywords)

gymnasium.register("Noisy-v0", Noisy, max_episode_steps=5)
""")
    arguments = ["train", "local_envs:Noisy-v0", "--workers", "2", "--generations", "1"]
    result = subprocess.run([sys.executable, "-P", "-m", "evoctl", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("low battery") == 1
    assert not any(text in result.stderr for text in ("signal.py", "np.append", "one core"))


def test_unpicklable_task_runs_in_parent_process(workdir, caplog):
    lock = threading.Lock()

    def make_env():
        with lock:
            return gymnasium.make("CartPole-v1", max_episode_steps=20)

    assert evoctl.train(make_env, workers=2, generations=1).generations == 1
    assert "stays on one core" in caplog.text and "cannot pickle" in caplog.text


def test_small_job_starts_no_process(monkeypatch):
    task = load_task("CartPole-v1")
    architecture = build_architecture("linear", task.contract)
    with closing(create_process_pool(task, 2)) as workers:
        monkeypatch.setattr(workers.factory, "spawn_worker", lambda: pytest.fail("A worker was started."))
        assert workers.run(architecture.program, architecture.space.start[None], Episodes(0, 3)).step_count


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
def test_invalid_step_timeout_is_refused(injector, monkeypatch, text):
    monkeypatch.setenv("EVOCTL_HANG_SECONDS", text)
    with pytest.raises(evoctl.InputError, match="EVOCTL_HANG_SECONDS must be"):
        evoctl.train(TASK)
