"""Compare evoctl's speed with that of its fastest peers, in Markdown tables. Requires Linux and an idle machine.

    pip install jax gymnax evosax cma
    pip install --upgrade gymnasium    # gymnax downgrades it below evoctl's minimum
    python benchmarks/speed.py [SECTION...] [--seeds 20]

evoctl and the peers run alternately, from byte code, in this Python environment. Every ratio is evoctl's speedup.
The docstring of each section's function says what its times include. The peers are in benchmarks/peers/.
"""

import compileall
import importlib
import json
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

import gymnasium
import llvmlite.binding as llvm
import numpy as np
from common import (
    BENCHMARK_DIRECTORY,
    check_peer,
    create_parser,
    create_temporary_directory,
    parse_options,
    print_header,
    print_row,
    run_python,
    run_train_command,
)
from threadpoolctl import threadpool_limits

import evoctl
from evoctl.compiler.llvm import get_host_features
from evoctl.controllers.architecture import build_architecture
from evoctl.rollouts.backends import create_training_backend
from evoctl.rollouts.base import Episodes, ExecutionOptions
from evoctl.rollouts.policy import create_policy_batch
from evoctl.runs.run import open_run
from evoctl.tasks.loading import load_task

PACKAGE_DIRECTORY = Path(evoctl.__file__).parent
CORES = sorted(os.sched_getaffinity(0))
# Task names and controller specs.
FUSED_CASES = [("CartPole-v1", "linear"), ("Pendulum-v1", "mlp:16"), ("Pendulum-v1", "mlp:16+tanh")]
CLASSIC_CASES = [("CartPole-v1", "linear"), ("Pendulum-v1", "mlp:16"), ("Acrobot-v1", "mlp:16")]
COMPILE_CASES = [*CLASSIC_CASES, ("furuta", "mlp:8"), ("Pendulum-v1", "mlp:70,66")]
# Balances CartPole, so that evoctl's episodes reach the horizon. The peers count all steps up to the horizon.
BALANCING_WEIGHTS = np.array([0.0, 0.1, 0.3, 0.5, 1.0])
TARGETS = {"Pendulum-v1": -160.0, "CartPole-v1": 475.0}
# For each module in peers/, the packages that it imports.
PEER_REQUIREMENTS = {
    "fused": ["jax"],
    "gymnax_rollouts": ["jax", "gymnax"],
    "evosax_pendulum": ["jax", "evosax"],
    "pycma_cartpole": ["cma"],
}


def import_peer(name):
    """Return the module peers/`name`.py, or None if a package that it requires is not installed."""
    return importlib.import_module(f"peers.{name}") if check_peer(name, *PEER_REQUIREMENTS[name]) else None


def print_section_header(title, *column_titles, label_count=2):
    print(f"\n## {title}\n")
    print_header(*column_titles, label_count=label_count)


@contextmanager
def pin_to_cores(core_count):
    """Restrict this thread, and the threads and processes that it starts, to the first `core_count` cores."""
    previous_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, CORES[:core_count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, previous_cores)


def create_child_environment(**variables):
    """Return this process's environment with `variables`, and with this script and the peers importable."""
    return os.environ | {"PYTHONPATH": f"{BENCHMARK_DIRECTORY}{os.pathsep}{PACKAGE_DIRECTORY.parent}"} | variables


def run_on_all_cores(*arguments, **variables):
    """Run Python with `arguments` and the environment `variables`. Return its wall seconds and its parsed JSON."""
    with pin_to_cores(len(CORES)):
        process = run_python(*arguments, env=create_child_environment(**variables))
    return process.wall_seconds, json.loads(process.stdout)


# Throughput


def compile_rollouts(task, spec, worker_count=1):
    """Return the training backend of `task` and the Program of the controller `spec`, with their kernel compiled."""
    program = build_architecture(spec, task.contract).program
    backend = create_training_backend(task, ExecutionOptions(workers=worker_count))
    backend.get_kernel(program)
    return backend, program


def create_batch(task_name, spec, options, worker_count=1):
    """Return a function that evaluates one population with evoctl and returns the step count."""
    backend, program = compile_rollouts(load_task(task_name), spec, worker_count)
    weights = 0.5 * np.random.default_rng(0).normal(size=(options.population, program.weight_count))
    if task_name == "CartPole-v1":
        weights = BALANCING_WEIGHTS + 0.02 * weights
    return lambda: backend.run(program, weights, Episodes(0, options.episode_count)).step_count


def measure_batch_rate(run_batch, options):
    """Return the median steps per second of `run_batch`, called repeatedly for `options.round_seconds`."""
    rates = []
    deadline = time.perf_counter() + options.round_seconds
    while (start_time := time.perf_counter()) < deadline or not rates:
        rates.append(run_batch() / (time.perf_counter() - start_time))
    return statistics.median(rates)


def measure_training_rate(task_name, spec, options, worker_count=1):
    """Return the steps per second of `evoctl.train`, from the end of the first generation to the end of the last.

    A generation counts as the steps that JAX runs for it, so a ratio of these rates is a ratio of generation times.
    """
    end_times = []
    with create_temporary_directory() as directory:
        evoctl.train(
            task_name,
            controller=spec,
            population=options.population,
            episodes=options.episode_count,
            generations=options.generation_count,
            workers=worker_count,
            out=directory,
            progress=lambda _: end_times.append(time.perf_counter()),
        )
    generation_steps = options.population * options.episode_count * load_task(task_name).horizon
    return (len(end_times) - 1) * generation_steps / (end_times[-1] - end_times[0])


def measure_best_rates(measurements, options):
    """Call each of `measurements` once per round, and return the maximum rate of each, in millions.

    The maximum is the most stable estimate: load on a shared host can lower a rate by a third, and never raises it.
    """
    return np.max([[measure() for measure in measurements] for _ in range(options.round_count)], axis=0) / 1e6


def create_peer_measurement(peer, case, options):
    """Return a function that measures the rate of `peer` on `case`. It returns NaN if `peer` is None."""
    if peer is None:
        return lambda: np.nan
    return partial(measure_batch_rate, peer.compile_batch(*case, options.population, options.episode_count), options)


def benchmark_rollouts(options):
    """Compare compiled rollouts of 256 candidates on 16 episodes. JAX also counts steps after termination.

    evoctl's generations also include the optimizer, validation and writing the run directory. They are compared with
    JAX's rollouts alone, as if its optimizer took no time.
    """
    peer = import_peer("fused")
    titles = ["Task", "Controller", "Hand-fused JAX", "evoctl rollouts", "Ratio", "evoctl generations", "Ratio"]
    print_section_header("Million steps per second on one core, against hand-fused JAX", *titles)
    for task_name, spec in FUSED_CASES[: options.max_cases]:
        measurements = [
            partial(measure_batch_rate, create_batch(task_name, spec, options), options),
            create_peer_measurement(peer, (task_name, spec), options),
            partial(measure_training_rate, task_name, spec, options),
        ]
        rollout_rate, peer_rate, training_rate = measure_best_rates(measurements, options)
        print_row(
            task_name,
            f"`{spec}`",
            f"{peer_rate:.0f}",
            f"{rollout_rate:.0f}",
            f"{rollout_rate / peer_rate:.2f}",
            f"{training_rate:.0f}",
            f"{training_rate / peer_rate:.2f}",
        )


def benchmark_gymnax(options):
    """Compare compiled rollouts of 256 candidates on 16 episodes. gymnax also counts steps after termination."""
    peer = import_peer("gymnax_rollouts")
    titles = ["Task", "Controller", "gymnax", "evoctl", "Ratio"]
    print_section_header("Million steps per second on one core, against gymnax", *titles)
    for task_name, spec in CLASSIC_CASES[: options.max_cases]:
        measurements = [
            partial(measure_batch_rate, create_batch(task_name, spec, options), options),
            create_peer_measurement(peer, (task_name, spec), options),
        ]
        rate, peer_rate = measure_best_rates(measurements, options)
        print_row(task_name, f"`{spec}`", f"{peer_rate:.1f}", f"{rate:.0f}", f"{rate / peer_rate:.1f}")


def benchmark_avx2(options):
    """Repeat the sections `rollouts` and `gymnax` in a process where AVX-512 is disabled for all libraries."""
    if get_simd_level() != "AVX-512":
        print("\nSkipped avx2: this CPU has no AVX-512 to disable.")
        return
    environment = create_child_environment(
        XLA_FLAGS="--xla_cpu_max_isa=AVX2",
        OPENBLAS_CORETYPE="Haswell",
        NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR",
    )
    script = "import speed; speed.disable_avx512(); speed.main()"
    flags = ["--smoke"] if options.smoke else []
    print("\n" + run_python("-c", script, "rollouts", "gymnax", *flags, env=environment).stdout, end="", flush=True)


def disable_avx512():
    """Remove AVX-512 from the CPU features that llvmlite reports."""
    features = llvm.get_host_cpu_features()
    features.update({name: False for name in features if name.startswith(("avx512", "avx10", "evex"))})
    llvm.get_host_cpu_features = lambda: features


def benchmark_cores(options):
    """Compare one worker with two, for rollouts and for generations.

    Two independent jobs give the upper bound on the speedup from the second core.
    """

    def measure_independent_rate(batches):
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(partial(measure_batch_rate, options=options), batches))

    titles = ["Task", "Controller", "Rollouts", "Over one core", "Generations over one core", "Two separate jobs"]
    print_section_header("Million steps per second on two cores", *titles)
    with pin_to_cores(2):
        for task_name, spec in CLASSIC_CASES[: options.max_cases]:
            create_case_batch = partial(create_batch, task_name, spec, options)
            measurements = [
                *(partial(measure_batch_rate, create_case_batch(worker_count), options) for worker_count in (1, 2)),
                partial(measure_independent_rate, [create_case_batch(), create_case_batch()]),
                *(partial(measure_training_rate, task_name, spec, options, worker_count) for worker_count in (1, 2)),
            ]
            serial, parallel, independent, serial_training, parallel_training = measure_best_rates(
                measurements, options
            )
            speedups = [parallel / serial, parallel_training / serial_training, independent / serial]
            print_row(task_name, f"`{spec}`", f"{parallel:.0f}", *(f"{speedup:.2f}" for speedup in speedups))


def benchmark_compiling(options):
    """Print the minimum time from a loaded task to machine code, for the first compilation in a process."""
    print_section_header("Seconds to trace and compile", "Task", "Controller", "Weights", "Seconds")
    for task_name, spec in COMPILE_CASES[: options.max_cases]:
        script = f"import speed; speed.print_compile_time({task_name!r}, {spec!r})"
        results = [run_on_all_cores("-c", script)[1] for _ in range(options.round_count)]
        weight_counts, durations = zip(*results, strict=True)
        print_row(task_name, f"`{spec}`", f"{weight_counts[0]:,}", f"{min(durations):.3f}")


def print_compile_time(task_name, spec):
    """Print the weight count and the compile seconds as JSON."""
    task = load_task(task_name)
    start_time = time.perf_counter()
    _, program = compile_rollouts(task, spec)
    print(json.dumps([program.weight_count, time.perf_counter() - start_time]))


# Time to reach a target return


class Solution(NamedTuple):
    seconds: float
    reached_target: bool  # according to the solver's own validation
    policy: object  # maps observations to actions, with one row per episode


def load_policy(run_directory, options):
    return create_policy_batch(open_run(run_directory).controller, options.test_episode_count)


def solve_in_process(task_name, options, seed):
    """Return the Solution of `evoctl.train`, timed until the end of its last generation."""
    end_times = []
    with create_temporary_directory() as directory:
        settings = {"seed": seed, "stop_at": TARGETS[task_name], "workers": 1, "out": directory}
        start_time = time.perf_counter()
        run = evoctl.train(task_name, progress=lambda _: end_times.append(time.perf_counter()), **settings)
        return Solution(end_times[-1] - start_time, not run.missed_target, load_policy(directory, options))


def solve_in_subprocess(task_name, options, seed, flags=()):
    """Return the Solution of the command `evoctl train` with `flags`."""
    with create_temporary_directory() as directory, pin_to_cores(len(CORES)):
        process = run_train_command(task_name, directory, "--seed", seed, *flags, env=create_child_environment())
        result = json.loads(process.stdout)
        reached_target = not result["missed_target"] and result["solved"] is not False
        return Solution(process.wall_seconds, reached_target, load_policy(directory, options))


def solve_peer_in_process(peer, task_name, seed):
    start_time = time.perf_counter()
    result = peer.solve_task(seed, TARGETS[task_name])
    return Solution(time.perf_counter() - start_time, result["reached"], peer.create_policy(result["weights"]))


def solve_peer_in_subprocess(peer, task_name, seed, arguments=(), **variables):
    seconds, result = run_on_all_cores("-m", peer.__name__, seed, TARGETS[task_name], *arguments, **variables)
    return Solution(seconds, result["reached"], peer.create_policy(result["weights"]))


def create_policy_evaluator(task_name, episode_count):
    """Return a function that computes a policy's mean return on seeds 0 to `episode_count` - 1.

    It runs Gymnasium's own `step` on all episodes at once.
    """
    single_env = gymnasium.make(task_name)
    initial_states = []
    initial_observations = []
    for seed in range(episode_count):
        initial_observations.append(single_env.reset(seed=seed)[0])
        initial_states.append(single_env.unwrapped.state)
    is_vector = single_env.spec.vector_entry_point is not None
    env = (gymnasium.make_vec(task_name, episode_count) if is_vector else single_env).unwrapped

    def evaluate_policy(policy):
        env.reset()
        env.state = np.transpose(initial_states)
        observations = np.array(initial_observations)
        returns = np.zeros(episode_count)
        is_active = np.ones(episode_count, bool)
        for _ in range(single_env.spec.max_episode_steps):
            actions = policy(observations)
            observations, rewards, terminated, _, _ = env.step(actions[:, 0] if is_vector else actions.T)
            observations = observations if is_vector else observations.T
            returns += is_active * rewards
            is_active &= np.logical_not(terminated)
        return returns.mean()

    return evaluate_policy


def compare_solvers(title, task_name, solvers, options):
    """Print the time to reach the target for each of `solvers`, which map a seed to a Solution. evoctl is the first."""
    if options.warm_up:  # an untimed run on an unused seed fills any cache
        for solve in solvers.values():
            solve(options.seeds)
    solutions_by_seed = [[solve(seed) for solve in solvers.values()] for seed in range(options.seeds)]
    evaluate_policy = create_policy_evaluator(task_name, options.test_episode_count)
    evoctl_seconds = statistics.median(solutions[0].seconds for solutions in solutions_by_seed)
    titles = ["", "Reached", "Median seconds", "Slowest", "Ratio", "Passed the check", "Median return", "Worst"]
    print_section_header(f"{task_name} to {TARGETS[task_name]:g}, {title}", *titles, label_count=1)
    for solver_name, solutions in zip(solvers, zip(*solutions_by_seed, strict=True), strict=True):
        durations = [solution.seconds for solution in solutions]
        returns = [evaluate_policy(solution.policy) for solution in solutions]
        print_row(
            solver_name,
            f"{sum(solution.reached_target for solution in solutions)} of {options.seeds}",
            f"{statistics.median(durations):.3f}",
            f"{max(durations):.3f}",
            f"{statistics.median(durations) / evoctl_seconds:.2f}",
            f"{sum(value >= TARGETS[task_name] for value in returns)} of {options.seeds}",
            f"{statistics.median(returns):.1f}",
            f"{min(returns):.1f}",
        )


def benchmark_warm(options):
    """Time a search on one core, in a process that has already solved the task.

    evosax's time is one call of its compiled search. evoctl's runs from the call of `evoctl.train` until the best
    controller is saved: loading the task, the search, validation and writing the run directory. It excludes the test
    episodes in Gymnasium, which the peer does not run.
    """
    task_name = "Pendulum-v1"
    solvers = {"evoctl": partial(solve_in_process, task_name, options)}
    if peer := import_peer("evosax_pendulum"):
        solvers["evosax"] = partial(solve_peer_in_process, peer, task_name)
    compare_solvers("warm", task_name, solvers, options)


def benchmark_cold(options):
    """Time whole processes. evoctl compiles, tests and saves; the peer reads JAX's compilation cache."""
    task_name = "Pendulum-v1"
    solvers = {"evoctl": partial(solve_in_subprocess, task_name, options, flags=["--stop-at", TARGETS[task_name]])}
    with create_temporary_directory() as cache_directory:
        if peer := import_peer("evosax_pendulum"):
            solvers["evosax with its compile cache"] = partial(
                solve_peer_in_subprocess,
                peer,
                task_name,
                JAX_COMPILATION_CACHE_DIR=str(cache_directory),
                JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            )
        compare_solvers("as a whole process", task_name, solvers, options)


def benchmark_cartpole(options):
    """Time whole processes. evoctl runs with default settings, so it trains to a return of 500 and then tests."""
    task_name = "CartPole-v1"
    solvers = {"evoctl": partial(solve_in_subprocess, task_name, options)}
    if peer := import_peer("pycma_cartpole"):
        solvers["pycma"] = partial(solve_peer_in_subprocess, peer, task_name)
        solvers["pycma without SciPy and Matplotlib"] = partial(solvers["pycma"], arguments=["scipy", "matplotlib"])
    compare_solvers("as a whole process", task_name, solvers, options)


SECTIONS = {
    "rollouts": benchmark_rollouts,
    "gymnax": benchmark_gymnax,
    "avx2": benchmark_avx2,
    "cores": benchmark_cores,
    "warm": benchmark_warm,
    "cold": benchmark_cold,
    "cartpole": benchmark_cartpole,
    "compiling": benchmark_compiling,
}


def get_simd_level():
    levels = {"+avx512f": "AVX-512", "+avx2": "AVX2", "+avx": "AVX", "+sse2": "SSE2", "+neon": "NEON"}
    return next((level for feature, level in levels.items() if feature in get_host_features().split(",")), "no SIMD")


def main():
    parser = create_parser(
        __doc__,
        population=256,
        episode_count=16,
        generation_count=200,
        round_count=11,
        round_seconds=0.2,
        max_cases=None,
        test_episode_count=1000,
        warm_up=True,
    )
    parser.add_argument("sections", nargs="*", choices=list(SECTIONS), metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--seeds", type=int, default=20, help="for each time-to-target comparison")
    options = parse_options(
        parser,
        population=16,
        episode_count=2,
        generation_count=3,
        round_count=1,
        round_seconds=0,
        max_cases=1,
        test_episode_count=4,
        warm_up=False,
        seeds=1,
    )
    for directory in (PACKAGE_DIRECTORY, BENCHMARK_DIRECTORY / "peers"):  # pip has compiled the other packages
        compileall.compile_dir(directory, quiet=1)
    versions = [
        f"{name} {distribution.version}"
        for name in ("jax", "gymnax", "evosax", "cma", "gymnasium")
        for distribution in distributions(name=name)
    ]
    print(f"evoctl {evoctl.__version__}, {', '.join(versions)}; {get_simd_level()}", flush=True)
    with pin_to_cores(1), threadpool_limits(1):
        for name in options.sections or SECTIONS:
            SECTIONS[name](options)


if __name__ == "__main__":
    main()
