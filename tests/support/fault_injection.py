"""A user's task in two files, which records the processes that run it and executes injected faults."""

import os
import subprocess
import sys
import time
from pathlib import Path

from evoctl.controllers.controller import Controller

TASK = "source/drift.py:make"

_PHYSICS = """
def advance_position(position, push):
    return position + 0.2 * float(push) + 0.05
"""

_DRIFT = """
import contextlib, ctypes, os, signal, subprocess, sys, threading, time
from pathlib import Path

import gymnasium
import numpy as np

from drift_physics import advance_position

STATE_DIRECTORY = Path({state_directory!r})
LOCK = threading.Lock()  # so this module could not be pickled


def run_injected_fault():
    with contextlib.suppress(FileNotFoundError):
        (STATE_DIRECTORY / "once").rename(STATE_DIRECTORY / f"once-{{os.getpid()}}")
        exec((STATE_DIRECTORY / f"once-{{os.getpid()}}").read_text())
    if (STATE_DIRECTORY / "always").exists():
        exec((STATE_DIRECTORY / "always").read_text())


class Drift(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-3, 3, (1,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self):
        with (STATE_DIRECTORY / "created").open("a") as file:
            print(os.getpid(), file=file)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        with LOCK:
            run_injected_fault()
        (STATE_DIRECTORY / f"ran-{{os.getpid()}}").touch()
        self.position = self.np_random.uniform(-2, 2)
        return np.float32([self.position]), {{}}

    def step(self, action):
        self.position = advance_position(self.position, action[0]) + self.np_random.normal(0, 0.02)
        is_out_of_bounds = abs(self.position) > 3
        info = {{"is_success": not is_out_of_bounds}}
        return np.float32([self.position]), 3 - abs(self.position), is_out_of_bounds, False, info


def make():
    return gymnasium.wrappers.TimeLimit(Drift(), 20)
"""


class FaultInjector:
    def __init__(self, directory):
        self.source_directory = directory / "source"
        self.state_directory = directory / "state"
        self.source_directory.mkdir()
        self.state_directory.mkdir()
        (self.source_directory / "drift_physics.py").write_text(_PHYSICS)
        (self.source_directory / "drift.py").write_text(_DRIFT.format(state_directory=str(self.state_directory)))

    def inject_fault(self, code, when="always"):
        """Make `reset` execute `code`: "always", or "once" in whichever process resets first."""
        (self.state_directory / "temporary").write_text(code)
        (self.state_directory / "temporary").replace(self.state_directory / when)

    def get_pids(self):
        """Return the ids of the other processes that have run an episode."""
        return {int(path.name.removeprefix("ran-")) for path in self.state_directory.glob("ran-*")} - {os.getpid()}

    def count_environments(self, pid):
        return (self.state_directory / "created").read_text().split().count(str(pid))


def read_fingerprint(run):
    return Controller.load(Path(run) / "controller.json").fingerprint


def start_training(*arguments, **options):
    command = [sys.executable, "-m", "evoctl", "train", *map(str, arguments), "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"The condition is still false after {timeout} s."
        time.sleep(0.05)
