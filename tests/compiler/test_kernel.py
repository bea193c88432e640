"""The CPU kernel: batch axes, independence of the execution options, portability and caching."""

import io

import llvmlite.binding as llvm
import numpy as np
import pytest
from elftools.elf.elffile import ELFFile

from evoctl.compiler import cpu
from evoctl.compiler.cpu import CpuJob, CpuKernel, emit_cpu_kernel
from evoctl.compiler.kernel import BatchAxis
from evoctl.compiler.llvm import configure_llvm
from evoctl.controllers.architecture import build_architecture
from evoctl.graph import INT, Tracer
from evoctl.plants.builtin.classic import CartPole, Pendulum
from evoctl.plants.declarations import Param
from evoctl.plants.tracing import ALIVE, optimize_episode, trace_episode
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.compiled import LOOP_INPUTS, CompiledBackend, close_loop


def test_inputs_vary_along_their_batch_axes():
    batch_axes = {
        "a": BatchAxis.CANDIDATE,
        "b": BatchAxis.EPISODE,
        "c": BatchAxis.ROLLOUT,
        "log": BatchAxis.JOB,
        "step": BatchAxis.STEP,
    }
    tracer = Tracer()
    a, b, c = (tracer.add_input(name, 1)[0] for name in "abc")
    logged = tracer.add_input("log", 6)[tracer.add_input("step", 1, INT)[0]]
    total = tracer.add_state("total", b)
    tracer.set_next_state(total, total + tracer.add_weights("w", 1)[0] * logged + a + c)
    tracer.add_output("trace", [total])
    w, a, b, c, log = (np.random.default_rng(0).integers(9, size=shape) for shape in [(7, 1), (7, 1), 5, (7, 5), 6])

    job = CpuJob(CpuKernel(tracer.build_program(), batch_axes), w, 5, {"a": a, "b": b, "c": c, "log": log})
    job.run(2)
    job.run(4)
    expected = [(b + w * log[:steps].sum() + steps * (a + c)).ravel() for steps in range(7)]
    np.testing.assert_array_equal(job.get_output("trace")[:, :, 0], expected[2:6])
    np.testing.assert_array_equal(job.get_state("total"), expected[6])


@pytest.mark.parametrize(("plant", "spec"), [(CartPole, "softmax"), (Pendulum, "rnn:3")])
def test_returns_are_independent_of_width_workers_chunks_and_batches(plant, spec, monkeypatch):
    simulation = plant().simulation
    architecture = build_architecture(spec, simulation.model.contract)
    episode = optimize_episode(trace_episode(simulation))
    weights = architecture.space.sample(np.random.default_rng(0), 13)

    def run_rollouts(width, workers):
        backend = CompiledBackend(episode, 300, workers, width=width)
        scores = backend.run(architecture.program, weights, Episodes(3, 7))
        return scores.returns.tolist(), scores.step_count

    expected = run_rollouts(1, 1)
    assert len(np.unique(expected[0])) > 5
    monkeypatch.setattr(cpu, "_THREAD_DISPATCH_COST", 1)
    assert run_rollouts(8, 3) == run_rollouts(64, 2) == expected
    monkeypatch.setattr(cpu, "_OPERATIONS_PER_CHUNK", 1_000_000)
    assert run_rollouts(32, 2) == expected
    monkeypatch.setattr(CpuKernel, "max_rollouts_per_job", 30)
    assert run_rollouts(8, 1) == expected


@pytest.mark.parametrize(
    ("triple", "cpu_name"),
    [("x86_64-linux-gnu", "x86-64"), ("x86_64-linux-gnu", "znver4"), ("aarch64-linux-gnu", "generic")],
)
def test_kernel_has_no_undefined_symbols_on_other_hosts(triple, cpu_name):
    """An undefined symbol would crash llvmlite's JIT on such a host."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    simulation = CartPole().simulation
    loop = close_loop(
        optimize_episode(trace_episode(simulation)), build_architecture("softmax", simulation.model.contract).program
    )
    source = emit_cpu_kernel(loop, LOOP_INPUTS, ALIVE, 16)
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu_name)
    with configure_llvm(triple):
        code = machine.emit_object(llvm.parse_assembly(source.assembly))
    symbols = ELFFile(io.BytesIO(code)).get_section_by_name(".symtab")
    assert symbols.get_symbol_by_name("kernel")
    assert [s.name for s in symbols.iter_symbols() if s.name and s["st_shndx"] == "SHN_UNDEF"] == []


def test_subnormal_results_are_not_flushed():
    tracer = Tracer()
    tracer.add_output("y", [tracer.add_input("x", 1)[0] * 0.25])
    job = CpuJob(CpuKernel(tracer.build_program(), {"x": BatchAxis.JOB}), np.zeros((1, 0)), 1, {"x": [2.0**-126]})
    job.run(1)
    assert job.get_output("y").item() == 2.0**-128 == np.float32(2.0**-126) * np.float32(0.25)


def test_restarted_job_with_compaction_matches_new_job(monkeypatch):
    monkeypatch.setattr(cpu, "_COMPACTION_COST", 0)
    monkeypatch.setattr(cpu, "_THREAD_DISPATCH_COST", 1)
    simulation = CartPole().simulation
    architecture = build_architecture("linear", simulation.model.contract)
    episode = optimize_episode(trace_episode(simulation))
    reused_backend = CompiledBackend(episode, 300, 2)
    compacted_jobs = []
    drop_finished = CpuJob.drop_finished
    monkeypatch.setattr(
        CpuJob, "drop_finished", lambda job, alive: compacted_jobs.append(job) or drop_finished(job, alive)
    )
    generations = [architecture.space.sample(np.random.default_rng(seed), 60) for seed in range(3)]
    original_weights = np.array(generations)
    for seed, weights in enumerate(generations):
        expected = CompiledBackend(episode, 300, 1).run(architecture.program, weights, Episodes(seed, 11))
        np.testing.assert_equal(reused_backend.run(architecture.program, weights, Episodes(seed, 11)), expected)
    assert compacted_jobs
    np.testing.assert_array_equal(generations, original_weights)


def test_kernel_cache_is_keyed_on_program_structure():
    def get_kernel(plant, spec):
        simulation = plant.simulation
        controller = build_architecture(spec, simulation.model.contract).program
        return CompiledBackend(optimize_episode(trace_episode(simulation)), 1, 1).get_kernel(controller)

    class Heavier(Pendulum):
        mass = Param(1.001)

    first = get_kernel(Pendulum(), "mlp:2")
    assert get_kernel(Pendulum(), "mlp:2") is first
    assert get_kernel(Pendulum(), "mlp:2+tanh") is not first
    assert get_kernel(Heavier(), "mlp:2") is not first
