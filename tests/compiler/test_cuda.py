"""The tests of `--device cuda` that need no GPU. test_gpu.py has the others."""

import os
import re
import subprocess
import sys

import pytest
from cuda.bindings import driver

import evoctl
from evoctl.compiler.cuda import Gpu, emit_cuda_kernel
from evoctl.compiler.llvm import compile_to_ptx
from evoctl.controllers.architecture import build_architecture, quantize_architecture
from evoctl.errors import EvoctlError, InputError
from evoctl.plants.builtin.rigs import Furuta
from evoctl.plants.tracing import ALIVE, optimize_episode, trace_episode
from evoctl.rollouts.compiled import LOOP_INPUTS, close_loop
from evoctl.rollouts.policy import compile_policy
from tests.support.random_programs import make_random_program

SIMULATION = Furuta().simulation
EXACT_INSTRUCTIONS = {f"{op}.rn.{type}" for op in ("add", "sub", "mul", "div", "rcp") for type in ("f32", "f64")}


def find_rounding_instructions(ptx):
    """Return the instructions in `ptx` that round. The driver may contract an add or a mul with no rounding mode."""
    return set(re.findall(r"\b(?:add|sub|mul|div|rcp|fma|mad)[.\w]*\.f(?:32|64)\b", ptx))


def assert_ptx_is_exact(controller):
    policy = compile_policy(controller)
    ptx = compile_to_ptx(emit_cuda_kernel(policy.program, policy.batch_axes, None))
    assert set() < find_rounding_instructions(ptx) <= EXACT_INSTRUCTIONS
    assert not re.search(r"\.(ftz|approx|extern)\b", ptx)


@pytest.mark.parametrize("seed", range(5))
def test_random_program_ptx_is_ieee_exact(seed):
    assert_ptx_is_exact(make_random_program(seed).program)


@pytest.mark.parametrize(
    ("spec", "precision"), [("mlp:8+tanh", "float32"), ("mlp:32,32", "float32"), ("rbf", "float32"), ("rnn", "int8")]
)
def test_controller_ptx_is_ieee_exact(spec, precision):
    assert_ptx_is_exact(quantize_architecture(build_architecture(spec, SIMULATION.model.contract), precision).program)


def test_rollout_ptx_uses_fma_and_no_local_memory():
    loop = close_loop(
        optimize_episode(trace_episode(SIMULATION)), build_architecture("mlp:8,8", SIMULATION.model.contract).program
    )
    ptx = compile_to_ptx(emit_cuda_kernel(loop, LOOP_INPUTS, ALIVE))
    assert ".entry kernel(" in ptx
    assert find_rounding_instructions(ptx) - EXACT_INSTRUCTIONS == {"fma.rn.f32"}
    assert ".local" not in ptx


def test_cpu_training_does_not_import_cuda_bindings(workdir):
    script = "import evoctl, sys; evoctl.train(generations=1); sys.exit('cuda' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_train_command_without_gpu_fails_and_creates_no_run(workdir):
    command = [sys.executable, "-m", "evoctl", "train", "furuta", "--device", "cuda"]
    process = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert process.returncode == 1
    assert re.search("found no (NVIDIA driver|GPU)", process.stderr)
    assert "Traceback" not in process.stderr
    assert not list(workdir.iterdir())


def test_missing_bindings_error_has_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(EvoctlError, match="pip install cuda-bindings"):
        Gpu()


@pytest.mark.parametrize(
    ("status", "message"),
    [
        ("CUDA_ERROR_NO_DEVICE", "found no GPU"),
        ("CUDA_ERROR_STUB_LIBRARY", "found no NVIDIA driver"),
        ("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH in cuInit"),
    ],
)
def test_driver_status_is_explained(status, message, monkeypatch):
    monkeypatch.setattr(driver, "cuInit", lambda flags: (getattr(driver.CUresult, status),))
    with pytest.raises(EvoctlError, match=message):
        Gpu()


@pytest.mark.parametrize(
    ("task", "device", "message"), [("FrozenLake-v1", "cuda", "only compiled plants"), ("furuta", "gpu", "cpu, cuda")]
)
def test_invalid_device_or_task_is_rejected(task, device, message, workdir):
    with pytest.raises(InputError, match=message):
        evoctl.train(task, device=device)
