"""The Python export under real MicroPython, checked by the replay of `verify`."""

import subprocess
from contextlib import contextmanager

import numpy as np
import pytest

from evoctl.codegen.python import render_python_module
from evoctl.tasks.loading import load_task
from evoctl.verification import differential_test as replay
from evoctl.verification.targets import VerificationResult
from tests.support.random_programs import make_edge_case_rows, make_random_program
from tests.support.targets import KernelTarget, make_random_controller, record_responses
from tests.verification.samples import SAMPLES
from tests.verification.tools import require_programs

pytestmark = require_programs("micropython")

# Numbers cross the pipe as bytes, so that no printing or parsing can round them.
SERVER_SOURCE = """
import sys
from array import array
from binascii import hexlify, unhexlify
import tested

controller = tested.Controller()
for line in sys.stdin:
    command, argument = line.split()
    if command == "step":
        actions = controller.step(list(array("f", unhexlify(argument))))
        print(controller.status, hexlify(array("d", actions)).decode())
    elif command == "seed":
        controller.seed(int(argument))
    else:
        controller.reset()
"""


class MicroPythonTarget:
    def __init__(self, process):
        self._process = process

    def reset(self):
        self._send("reset -")

    def seed(self, seed):
        self._send(f"seed {seed}")

    def step(self, observation):
        self._send(f"step {observation.tobytes().hex()}")
        status, actions = self._process.stdout.readline().split()
        return int(status), np.frombuffer(bytes.fromhex(actions)).tolist()

    def _send(self, line):
        print(line, file=self._process.stdin, flush=True)


@contextmanager
def start_micropython(controller, directory, heap_size="2M"):
    (directory / "tested.py").write_text(render_python_module(controller, "tested"))
    command = ["micropython", "-X", f"heapsize={heap_size}", "-c", SERVER_SOURCE]
    with subprocess.Popen(command, cwd=directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield MicroPythonTarget(process)


def run_replay(controller, task, directory, **options):
    result = VerificationResult("python", "tested.py")
    with start_micropython(controller, directory, **options) as target:
        replay.DifferentialTest(controller, task).run(target, result)
    return result


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
@pytest.mark.slow
def test_every_family_and_precision_is_exact(sample, tmp_path):
    result = run_replay(sample.create_controller(), None, tmp_path)
    assert result.steps and result.problem is None


def test_closed_loop_is_exact_with_64k_heap(tmp_path):
    task = load_task("Pendulum-v1")
    result = run_replay(make_random_controller("mlp:16", task.contract), task, tmp_path, heap_size="64K")
    assert result.steps > 2000 and result.problem is None


@pytest.mark.parametrize("seed", range(6))
def test_every_operation_is_exact(seed, tmp_path):
    controller, rows = make_random_program(seed), make_edge_case_rows(seed, 60)
    with start_micropython(controller, tmp_path) as target:
        assert record_responses(target, rows) == record_responses(KernelTarget(controller), rows)


@require_programs("mpy-cross")
def test_module_compiles_with_mpy_cross(tmp_path):
    (tmp_path / "tested.py").write_text(render_python_module(make_random_program(0), "tested"))
    subprocess.run(["mpy-cross", "tested.py"], cwd=tmp_path, check=True)
    assert (tmp_path / "tested.mpy").stat().st_size
