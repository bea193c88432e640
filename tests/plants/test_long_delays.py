"""Delays that are implemented with buffers, in each simulator, against a shifted signal and python-control."""

import json
import re

import control
import gymnasium
import numpy as np
import pytest

import evoctl as ev
from evoctl.compiler import cpu
from evoctl.compiler.cpu import CpuJob, CpuKernel, emit_cpu_kernel
from evoctl.compiler.cuda import emit_cuda_kernel
from evoctl.compiler.kernel import JobField
from evoctl.compiler.llvm import MachineCode, compile_to_ptx
from evoctl.contract import ACTION, OBSERVATION
from evoctl.controllers.architecture import build_architecture
from evoctl.graph import GraphError, Tracer
from evoctl.graph.serialization import dump_program, load_program
from evoctl.identification.experiment import Experiment, resample_zero_order_hold
from evoctl.identification.simulator import CompiledSimulator, simulate_residuals
from evoctl.linear.linearization import linearize
from evoctl.plants.float64_jit import compile_float64_step
from evoctl.plants.simulation import Simulation
from evoctl.plants.stress import Stress
from evoctl.plants.tracing import ALIVE, trace_episode, trace_fast_episode
from evoctl.rollouts.agreement import check_simulators_agree
from evoctl.rollouts.backends import create_reference_backend
from evoctl.rollouts.base import Episodes, EpisodeSamples
from evoctl.rollouts.compiled import LOOP_INPUTS, CompiledBackend, close_loop
from evoctl.rollouts.distributed.worker import serialize_program
from evoctl.rollouts.environment import EnvironmentBackend
from evoctl.rollouts.non_finite import describe_non_finite_source
from evoctl.tasks.loading import load_task

POLE = 0.9


class Process(ev.Plant):
    """x' = POLE x + (1 - POLE) (u + 1), with a period of 1 s, so that delays are in steps."""

    dt = 1.0
    duration = 600.0
    chatter = 0.0
    gain = ev.Param(1 - POLE)
    x = ev.State(0.0)
    y = ev.Sensor((-5, 5))
    u = ev.Actuator((-5, 5))

    def advance(self):
        return {"x": POLE * self.x + self.gain * (self.u + 1)}

    def measure(self):
        return {"y": self.x}

    def cost(self):
        return self.x


def create_process(sensor_delay, actuator_delay, **attributes):
    signals = {"y": ev.Sensor((-5, 5), delay=sensor_delay), "u": ev.Actuator((-5, 5), delay=actuator_delay)}
    return type("Delayed", (Process,), signals | attributes)


def create_proportional_law(gain):
    tracer = Tracer()
    tracer.add_output(ACTION, [-gain * tracer.add_input(OBSERVATION, 1)[0]])
    return tracer.build_program()


def shift_signal(values, delay, initial=0.0):
    steps = np.arange(len(values))
    return np.interp(steps - delay, np.r_[-1, steps], np.r_[initial, values])


def create_delay_system(delay):
    fraction = delay % 1
    return control.tf([1 - fraction, fraction], [1] + [0] * (int(delay) + 1), 1.0)


@pytest.mark.parametrize(("sensor_delay", "actuator_delay"), [(8, 9), (8.25, 0), (0, 10_000), (9_999.5, 20.75)])
def test_plant_step_delays_signals(sensor_delay, actuator_delay):
    commands = np.random.default_rng(0).uniform(-1, 1, 50 + int(1.1 * (sensor_delay + actuator_delay)))
    plant = create_process(sensor_delay, actuator_delay, advance=lambda self: {"x": self.u}, duration=20_000.0)()
    expected = shift_signal(shift_signal(commands, actuator_delay), sensor_delay)
    for _ in range(2):  # a reset empties the buffers
        plant.reset(seed=0)
        np.testing.assert_allclose([plant.step([command])[0][0] for command in commands], expected, atol=1e-6)


@pytest.mark.parametrize(("sensor_delay", "actuator_delay"), [(30, 0), (9, 9.5), (12.25, 40)])
def test_closed_loop_matches_python_control(sensor_delay, actuator_delay):
    gain = 0.875
    step_count = 300
    feedback = gain * create_delay_system(sensor_delay) * create_delay_system(actuator_delay)
    loop = control.feedback(control.tf([1 - POLE], [1, -POLE], 1.0), feedback)
    expected = -float(control.forced_response(loop, np.arange(step_count), np.ones(step_count)).outputs.sum())

    task = load_task(create_process(sensor_delay, actuator_delay, duration=10_000.0), max_steps=step_count)
    simulation = task.training_simulation
    assert compile_float64_step(simulation)
    arguments = (create_proportional_law(gain), np.zeros((1, 0)))
    reference = create_reference_backend(task)
    worker_episode = load_program(json.loads(serialize_program(trace_episode(simulation))), allow_delays=True)
    results = {
        "environment": EnvironmentBackend(task).run(*arguments, Episodes(0, 1)),
        "float64 JIT": reference.run(*arguments, Episodes(0, 1)),
        "float64 scalars": reference.run(*arguments, Episodes(0, 1), record=True),
        "float64 arrays": reference.run(*arguments, Episodes(0, 2)),
        "kernel": CompiledBackend(trace_fast_episode(simulation), step_count, 1).run(*arguments, Episodes(0, 1)),
        "serialized": CompiledBackend(worker_episode, step_count, 1).run(*arguments, Episodes(0, 1)),
    }
    actual = {name: result.returns[0, 0] for name, result in results.items()}
    assert actual == pytest.approx(dict.fromkeys(results, expected), rel=2e-6)


def test_kernel_delays_by_10000_steps_across_runs_and_restarts():
    simulation = create_process(9_999.5, 10_000, x=ev.State(3.0))().simulation
    loop = close_loop(trace_fast_episode(simulation), create_proportional_law(0.5), with_outputs=True)
    inputs = {"draws": np.zeros(3), "key": np.zeros(3)}
    job = CpuJob(CpuKernel(loop, LOOP_INPUTS, width=4), np.zeros((2, 0)), 3, inputs)
    for _ in range(2):
        chunks = []
        for step_count in (1, 9_995, 3, 7_000, 18_000):
            job.run(step_count)
            chunks.append(job.get_output(OBSERVATION)[:, :, 0].copy())
        readings = np.concatenate(chunks)
        applied = shift_signal(-0.5 * readings[:, 0], 10_000)
        states = control.forced_response(control.ss(POLE, 1 - POLE, 1, 0, 1.0), inputs=applied + 1, initial_state=3.0)
        expected = shift_signal(states.outputs, 9_999.5, initial=3.0)
        np.testing.assert_allclose(readings, np.tile(expected[:, None], 6), atol=1e-5)
        job.restart(np.zeros((2, 0)), inputs)


def test_buffers_match_taps_for_any_width_workers_chunks_batches_and_compaction(monkeypatch):
    attributes = {"x": ev.State(range=(-1, 1)), "failed": lambda self: abs(self.x) > 2 - self.time / 150}
    model = create_process(10.5, 17, **attributes)().simulation.model
    architecture = build_architecture("linear", model.contract)
    weights = architecture.space.sample(np.random.default_rng(0), 29)

    def run_rollouts(simulation, width, worker_count=1):
        backend = CompiledBackend(trace_fast_episode(simulation), 300, worker_count, width=width)
        return [backend.run(architecture.program, weights, Episodes(seed, 7)).returns.tolist() for seed in (3, 4)]

    expected = run_rollouts(Simulation(model, max_tap_count=100), 8)
    buffered = Simulation(model)
    assert len(buffered.buffered_delays) == 2
    assert run_rollouts(buffered, 1) == run_rollouts(buffered, 16) == expected
    monkeypatch.setattr(cpu, "_THREAD_DISPATCH_COST", 1)
    monkeypatch.setattr(cpu, "_OPERATIONS_PER_CHUNK", 30_000)
    moved_counts = []
    move = CpuJob._move_ring_buffers
    monkeypatch.setattr(
        CpuJob, "_move_ring_buffers", lambda job, rows: moved_counts.append(len(rows)) or move(job, rows)
    )
    assert run_rollouts(buffered, 16, 2) == expected
    assert any(count > 16 and count % 16 for count in moved_counts)
    monkeypatch.setattr(cpu, "_MAX_RING_BYTES", 1)  # a job has one block, which is less than a candidate's episodes
    assert run_rollouts(buffered, 1) == expected


def test_code_size_and_job_memory_do_not_grow_with_delay():
    line_counts = set()
    for delay in (20, 10_000, 100_000):
        simulation = create_process(delay, delay - 0.5)().simulation
        loop = close_loop(trace_fast_episode(simulation), create_proportional_law(0.5))
        line_counts.add(emit_cpu_kernel(loop, LOOP_INPUTS, None, 16).assembly.count("\n"))
    assert len(line_counts) == 1
    kernel = CpuKernel(loop, LOOP_INPUTS, width=16)
    assert kernel.job_capacity * kernel.ring_word_count * 4 <= min(2**30, 2**24 * cpu.get_cpu_count())
    ptx = compile_to_ptx(emit_cuda_kernel(loop, LOOP_INPUTS, ALIVE))
    assert ".local" not in ptx
    assert ptx.count("\n") < 400


def compile_cuda_kernel_for_host(assembly):
    """Return the kernel of `assembly` as a function of the addresses of a job descriptor and of a thread's index."""
    parameters = re.search(r"@kernel\((.*)\)", assembly)[1].replace(" noalias", "").split(", ")
    assembly = assembly.replace("ptx_kernel void @kernel(", "void @run_thread(i32 %thread, ")
    assembly = re.sub(r"call i32 @llvm.nvvm.read.ptx.sreg.tid.x\(\)", "add i32 %thread, 0", assembly)
    assembly = re.sub(r"call i32 @llvm.nvvm.*", "add i32 0, 0", assembly)
    lines = [
        assembly,
        "define void @kernel(ptr %job, ptr %thread_address) {",
        "%thread = load i32, ptr %thread_address",
    ]
    for index, (type, name) in enumerate(map(str.split, parameters)):
        lines += [f"%word{index} = getelementptr i64, ptr %job, i64 {index}", f"{name} = load {type}, ptr %word{index}"]
    return MachineCode(
        "\n".join([*lines, f"call void @run_thread(i32 %thread, {', '.join(parameters)})", "ret void }"])
    )


def test_cuda_kernel_on_host_matches_cpu_kernel():
    simulation = create_process(20.5, 33, x=ev.State(range=(-1, 1)))().simulation
    loop = close_loop(trace_episode(simulation), create_proportional_law(0.875))
    inputs = {"draws": np.float32([0.1, 0.5, 0.8]), "key": np.zeros(3, np.uint32)}
    job = CpuJob(CpuKernel(loop, LOOP_INPUTS, width=4), np.zeros((1, 0)), 3, inputs)
    job.run(200)

    code = compile_cuda_kernel_for_host(emit_cuda_kernel(loop, LOOP_INPUTS, None))
    state_words = np.zeros((len(loop.states), 3), np.int32)
    ring_words = np.full((job.kernel.ring_word_count, 3), -1, np.int32)
    descriptor = np.array([0] * len(JobField) + [values.ctypes.data for values in job.inputs.values()], np.uint64)
    descriptor[[JobField.ROLLOUT_COUNT, JobField.EPISODE_COUNT, JobField.STEP_COUNT]] = 3, 3, 25
    descriptor[[JobField.STATE, JobField.RING_BUFFERS]] = state_words.ctypes.data, ring_words.ctypes.data
    for first_step in range(0, 200, 25):
        descriptor[[JobField.FIRST_STEP, JobField.RESUME]] = first_step
        for thread in np.arange(4, dtype=np.int32)[:, None]:
            code(descriptor.ctypes.data, thread.ctypes.data)
    np.testing.assert_array_equal(state_words.T, job.state_words)


def test_stress_adds_a_fifth_of_the_loop_delay():
    stress = Stress.from_setting(dict.fromkeys(["gain", "sensors", "ranges", "engage", "period", "load"], False))
    stressed = Simulation(create_process(60, 40)().simulation.model, stress)
    law = create_proportional_law(0.875)
    samples = EpisodeSamples(np.array([[0.5], [1.0]]), np.zeros(2, np.uint32))
    backend = CompiledBackend(trace_fast_episode(stressed), 600, 1)
    actual = backend.run(law, np.zeros((1, 0)), Episodes(0, 2, samples=samples)).returns[0]
    tasks = [load_task(create_process(60, delay)) for delay in (40, 60)]
    expected = [
        create_reference_backend(task).run(law, np.zeros((1, 0)), Episodes(0, 1)).returns.item() for task in tasks
    ]
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_simulators_agree_on_boolean_sensor_and_switched_actuator():
    attributes = {"u": ev.Actuator(levels=(-3, 2), delay=15), "measure": lambda self: {"y": self.x > 0.5}}
    task = load_task(create_process(20.5, 0, x=ev.State(range=(0, 1)), **attributes))
    architecture = build_architecture("linear", task.contract)
    weights = architecture.space.sample(np.random.default_rng(0), 8)
    samples = EpisodeSamples(np.array([[0.1], [0.9]]), np.zeros(2, np.uint32))
    arguments = (architecture.program, weights, Episodes(0, 2, samples=samples))
    expected = create_reference_backend(task).run(*arguments).returns
    actual = CompiledBackend(trace_fast_episode(task.training_simulation), 600, 1).run(*arguments).returns
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    check_simulators_agree(task, architecture.create_controller(weights[0]), Episodes(0, 2))


def test_origin_of_delayed_nan_is_found():
    task = load_task(create_process(100, 0, measure=lambda self: {"y": np.sqrt(400.5 - self.time)}))
    description = describe_non_finite_source(task, None, Episodes(0, 2))
    assert "at step 401" in description
    assert "measure(): np.sqrt(-0.5)" in description


def test_wrapper_delays_gymnasium_signals():
    hardware = {"sensors": {"2": {"delay": 0.05 * 12.5}}, "actuators": {"all": {"delay": 0.05 * 30}}}
    wrapped = load_task(lambda: gymnasium.make("Pendulum-v1"), hardware=hardware).make_env()
    unwrapped = gymnasium.make("Pendulum-v1")
    torques = np.random.default_rng(0).uniform(-2, 2, (100, 1)).astype(np.float32)
    delayed_torques = np.r_[np.zeros((30, 1), np.float32), torques[:-30]]
    for seed in range(2):
        expected = np.array([unwrapped.reset(seed=seed)[0], *(unwrapped.step(row)[0] for row in delayed_torques)])
        expected[:, 2] = shift_signal(expected[:, 2], 12.5, initial=expected[0, 2])
        actual = [wrapped.reset(seed=seed)[0], *(wrapped.step(row)[0] for row in torques)]
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_identification_simulators_delay_signals():
    steps = np.arange(1500.0)
    commands = np.random.default_rng(0).uniform(-1, 1, len(steps))
    experiment = Experiment(steps, {"u": resample_zero_order_hold(steps, commands)}, {"y": np.zeros(len(steps))})
    states = control.forced_response(control.tf(1 - POLE, [1, -POLE], 1.0), steps, shift_signal(commands, 300.25) + 1)
    expected = shift_signal(states.outputs, 400.5)
    simulation = create_process(400.5, 300)().simulation
    np.testing.assert_allclose(
        simulate_residuals(simulation, experiment, {"u.delay": 300.25})["y"], expected, atol=1e-9
    )
    simulator = CompiledSimulator(simulation, experiment, ["u.delay"], {})
    chunks = [residuals for (residuals,) in simulator.compute_residuals(np.full((200, 1), 300.25), len(steps))]
    assert len(chunks) > 2
    np.testing.assert_allclose(np.concatenate(chunks)[:, -1], expected, atol=1e-5)


def test_linear_model_has_a_state_for_each_step_or_is_refused():
    attributes = {"cost": lambda self: self.x**2}
    model = linearize(create_process(20, 12.5, **attributes)().simulation)
    assert len(model.state_names) == 1 + 20 + 13
    impulse_response = [(model.c @ np.linalg.matrix_power(model.a, step) @ model.b).item() for step in range(60)]
    expected = shift_signal((1 - POLE) * POLE ** np.arange(60), 32.5)
    np.testing.assert_allclose(impulse_response, expected, atol=1e-6)
    with pytest.raises(ev.InputError, match=r"10301 states.*longer dt"):
        linearize(create_process(10_000, 300, **attributes)().simulation)


def test_excessive_delays_are_refused():
    with pytest.raises(ev.InputError, match="'u' is 100,001 steps, and the limit is 100,000"):
        load_task(create_process(0, 100_001))
    sensors = {f"y{index}": ev.Sensor((-5, 5), delay=100_000) for index in range(10)}
    with pytest.raises(ev.InputError, match="add up to 1,000,010 steps, and the limit is 1,000,000"):
        load_task(create_process(10, 0, **sensors))


def test_stored_controller_cannot_have_delayed_state():
    tracer = Tracer()
    state = tracer.add_state("history", delay_steps=50)
    tracer.set_next_state(state, tracer.add_input(OBSERVATION, 1)[0])
    tracer.add_output(ACTION, [state])
    with pytest.raises(GraphError, match="not valid in a controller"):
        load_program(dump_program(tracer.build_program()))
