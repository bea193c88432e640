"""A GPU produces the same bits as the CPU. These tests need one, so they run only with `pytest -m gpu`."""

import functools
import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import evoctl
from evoctl.compiler.cpu import CpuKernel
from evoctl.compiler.cuda import CudaKernel, GpuMemory, open_gpu
from evoctl.compiler.kernel import BatchAxis
from evoctl.contract import ACTION, OBSERVATION
from evoctl.controllers.architecture import build_architecture, quantize_architecture
from evoctl.controllers.families.registry import FAMILIES
from evoctl.errors import EvoctlError
from evoctl.graph import BOOL, INT, Array, Signal, Tracer
from evoctl.graph.node import make_primitive
from evoctl.plants.builtin import PLANTS
from evoctl.plants.tracing import trace_fast_episode
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.compiled import CompiledBackend
from evoctl.rollouts.policy import compile_policy
from evoctl.runs.settings import PRECISIONS
from evoctl.tasks.loading import load_task
from tests.support.random_programs import (
    EDGE_VALUES,
    EXPORTABLE_OPS,
    INPUT_COUNT,
    encode_as_floats,
    make_edge_case_rows,
    make_random_program,
)

pytestmark = pytest.mark.gpu

GYMNASIUM_TASKS = ["CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1", "Acrobot-v1"]
TASK_BY_FAMILY = {"softmax": "CartPole-v1", "pid": "servo"}
# softmax has no integer form.
SPECS = [*sorted(FAMILIES.keys() - {"softmax"}), "mlp:8+direct+mirror+offset+tanh", "mlp:48,48", "rnn:20+previous+clip"]


def get_bits(values):
    """Return the bit patterns of float `values`, with one canonical NaN."""
    return np.where(np.isnan(values), np.nan, values).view(np.int32) if values.dtype == np.float32 else values


def assert_devices_agree(program, batch_axes, weights, episode_count, inputs, chunks):
    cpu, gpu = (
        kernel(program, batch_axes).create_job(weights, episode_count, inputs) for kernel in (CpuKernel, CudaKernel)
    )
    for steps in chunks:
        cpu.run(steps)
        gpu.run(steps)
        for name in program.outputs:
            np.testing.assert_array_equal(get_bits(gpu.get_output(name)), get_bits(cpu.get_output(name)), name)
        for name in cpu.kernel.state_columns:
            np.testing.assert_array_equal(get_bits(gpu.get_state(name)), get_bits(cpu.get_state(name)), name)
    return gpu


def assert_same_responses(controller, weights, rows):
    """Compare the devices on `controller` with its guards. `rows` has the shape (episode, step, input)."""
    policy = compile_policy(controller).program
    episode_count, steps, input_count = rows.shape
    tracer = Tracer()
    log = tracer.add_input("log", steps * input_count)
    step = tracer.add_input("step", 1, INT)[0]
    observation = Array.from_values([log[step * input_count + index] for index in range(input_count)])
    arrays = {OBSERVATION: observation} | tracer.adopt_weights(policy)
    state = tracer.adopt_state(policy, arrays)
    result = policy.trace_step(arrays, state)
    tracer.set_next_states(state, result.state)
    for name, values in result.outputs.items():
        tracer.add_output(name, values, values[0].type)
    batch_axes = {"log": BatchAxis.EPISODE, "step": BatchAxis.STEP}
    job = assert_devices_agree(
        tracer.build_program(), batch_axes, weights, episode_count, {"log": rows}, [3, steps - 3]
    )
    assert len(np.unique(job.get_output(ACTION))) > 1


def create_runner(task, architecture, horizon, device):
    """Return a function that runs `architecture` with given weights and episodes on `device`."""
    backend = CompiledBackend(trace_fast_episode(task.training_simulation), horizon, 2, device=device)
    return functools.partial(backend.run, architecture.program)


def assert_same_scores(task, architecture):
    weights = architecture.get_weights(architecture.space.sample(np.random.default_rng(0), 37))
    horizon = min(task.horizon, 2000)
    cpu, gpu = (
        create_runner(task, architecture, horizon, device)(weights, Episodes(1, 19)) for device in ("cpu", "cuda")
    )
    assert gpu.step_count > 37 * 19
    np.testing.assert_equal(gpu, cpu)


@pytest.mark.parametrize("seed", range(100))
def test_devices_agree_on_random_programs(seed):
    controller = make_random_program(seed)
    rows = make_edge_case_rows(seed, 200 * 20).reshape(200, 20, INPUT_COUNT)
    assert_same_responses(controller.program, [controller.weights], rows)


@pytest.mark.parametrize("type", EDGE_VALUES)
def test_devices_agree_on_every_operation(type):
    input_type = INT if type is BOOL else type
    tracer = Tracer()
    a, b = (value != 0 if type is BOOL else value for value in tracer.add_input("pair", 2, input_type))
    for op, definition in EXPORTABLE_OPS.items():
        if type in definition.operand_types:
            tracer.add_output(op, encode_as_floats(Signal(make_primitive(op, *(a.node, b.node)[: definition.arity]))))
    edge_pairs = np.array(list(itertools.product(EDGE_VALUES[type], repeat=2)), input_type)
    rows = np.vstack(
        [edge_pairs, np.random.default_rng(0).integers(2**32, size=(10**6, 2), dtype=np.uint32).view(input_type)]
    )
    assert_devices_agree(
        tracer.build_program(), {"pair": BatchAxis.ROLLOUT}, np.zeros((1, 0)), len(rows), {"pair": rows}, [1]
    )


def test_devices_agree_on_every_batch_axis():
    batch_axes = {"a": BatchAxis.CANDIDATE, "b": BatchAxis.EPISODE, "c": BatchAxis.ROLLOUT, "d": BatchAxis.JOB}
    tracer = Tracer()
    tracer.add_output("inputs", [value for name in batch_axes for value in tracer.add_input(name, 2)])
    rows = {"a": 7, "b": 11, "c": 77, "d": 1}
    inputs = {name: np.random.default_rng(count).random((count, 2)) for name, count in rows.items()}
    assert_devices_agree(tracer.build_program(), batch_axes, np.zeros((7, 0)), 11, inputs, [2])


@pytest.mark.parametrize(("spec", "precision"), [("softmax", "float32"), *itertools.product(SPECS, PRECISIONS)])
def test_devices_agree_on_every_family_and_precision(spec, precision):
    task = load_task(TASK_BY_FAMILY.get(spec, "furuta"))
    architecture = quantize_architecture(build_architecture(spec, task.contract), precision)
    weights = architecture.get_weights(architecture.space.sample(np.random.default_rng(0), 9))
    rows = make_edge_case_rows(0, 50 * 40)[:, : len(task.contract.inputs)].reshape(50, 40, -1)
    assert_same_responses(architecture.program, weights, rows)
    assert_same_scores(task, architecture)


@pytest.mark.parametrize("name", [*PLANTS, *GYMNASIUM_TASKS])
def test_devices_agree_on_every_plant_with_small_chunks_and_batches(name, monkeypatch):
    monkeypatch.setattr(CudaKernel, "get_chunk_step_count", lambda kernel, rollout_count: 7)
    monkeypatch.setattr(CudaKernel, "max_rollouts_per_job", 300)
    task = load_task(name)
    assert_same_scores(task, build_architecture("rnn:3", task.contract))


@pytest.mark.parametrize(("task", "precision"), [("furuta", "float32"), ("Pendulum-v1", "int8"), ("pole2", "float32")])
def test_devices_train_same_controller_from_same_seed(task, precision, workdir):
    settings = {"controller": "mlp:4", "precision": precision, "generations": 60}
    cpu, gpu = (evoctl.train(task, device=device, **settings) for device in ("cpu", "cuda"))
    assert (gpu.run / "controller.json").read_text() == (cpu.run / "controller.json").read_text()
    assert gpu.steps == cpu.steps


@pytest.mark.parametrize("episode_count", [1, 10_000])
def test_sigint_interrupts_long_rollout(episode_count):
    task = load_task("Pendulum-v1")
    architecture = build_architecture("mlp:16", task.contract)
    run = create_runner(task, architecture, 10**9, "cuda")
    weights = architecture.space.sample(np.random.default_rng(0), 64)
    start_time = time.monotonic()
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        run(weights, Episodes(0, episode_count))
    assert run(weights, Episodes(0, 2, max_steps=5)).step_count == 64 * 2 * 5
    assert time.monotonic() - start_time < 5


def test_rollouts_on_another_thread_agree_and_release_memory():
    task = load_task("Pendulum-v1")
    architecture = build_architecture("linear", task.contract)
    run = create_runner(task, architecture, 10, "cuda")
    weights = architecture.space.sample(np.random.default_rng(0), 1000)
    expected = run(weights, Episodes(0, 1000))
    free_bytes = open_gpu().call("cuMemGetInfo")
    with ThreadPoolExecutor(1) as pool:
        for scores in pool.map(lambda _: run(weights, Episodes(0, 1000)), range(20)):
            np.testing.assert_equal(scores, expected)
    assert open_gpu().call("cuMemGetInfo") > free_bytes - 2**26


def test_oversized_allocation_raises_and_gpu_stays_usable():
    with pytest.raises(EvoctlError, match="ran out of memory"):
        GpuMemory(2**42)
    assert GpuMemory.from_array(np.arange(5, dtype=np.int32)).read_words(2, 2).tolist() == [2, 3]
