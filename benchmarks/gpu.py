"""Time rollouts and whole training runs on an NVIDIA GPU and on two CPU cores. Linux only.

    pip install '.[cuda]'
    python benchmarks/gpu.py

A rollout is timed as in a generation: from weights to scores in NumPy, including transfers. Its candidates are sampled
near a trained controller, so that most episodes reach the horizon. A training run is timed as a whole process.
The exit status is 1 if the devices' results differ. With --smoke and no GPU, both columns are measured on the CPU.
"""

import json
import os
import statistics
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from common import create_parser, create_temporary_directory, parse_options, print_header, print_row, run_train_command

import evoctl
from evoctl.compiler.cuda import open_gpu
from evoctl.controllers.architecture import create_warm_start_architecture
from evoctl.rollouts.backends import create_training_backend
from evoctl.rollouts.base import Episodes, ExecutionOptions
from evoctl.runs.run import open_run
from evoctl.tasks.loading import load_task

TASK = "furuta"
CORE_COUNT = 2
LARGE_RUN = f"{TASK} --controller mlp:8+direct+mirror+offset --population 256 --episodes 256 --generations 100"
# Arguments of `evoctl train`. The rollouts use the controller of the first.
TRAIN_ARGUMENTS = [TASK, LARGE_RUN, "Pendulum-v1", "pole2"]
# Population and episode count.
BATCH_SHAPES = [(64, 4), (64, 16), (64, 64), (256, 64), (256, 256), (1024, 1024)]


def train_on_device(arguments, device):
    """Return the wall seconds, the JSON result and the controller of `evoctl train` with `arguments`."""
    task, *flags = arguments.split()
    with create_temporary_directory() as directory:
        process = run_train_command(task, directory, *flags, "--device", device, "--workers", CORE_COUNT)
        return process.wall_seconds, json.loads(process.stdout), open_run(directory).controller


def compare_training(arguments, gpu_device):
    """Print the training times on both devices. Return the CPU's controller, and whether the GPU's is identical."""
    cpu_seconds, cpu_result, cpu_controller = train_on_device(arguments, "cpu")
    gpu_seconds, gpu_result, gpu_controller = train_on_device(arguments, gpu_device)
    is_identical = cpu_controller.fingerprint == gpu_controller.fingerprint
    print(f"evoctl train {arguments}")
    print("  {generations:,} generations, {steps:,} steps, return {mean_return:.1f}".format_map(gpu_result))
    print(f"  process: CPU {cpu_seconds:.1f} s, GPU {gpu_seconds:.1f} s, ratio {cpu_seconds / gpu_seconds:.1f}")
    search_ratio = cpu_result["seconds"] / gpu_result["seconds"]
    print(f"  search:  CPU {cpu_result['seconds']:.2f} s, GPU {gpu_result['seconds']:.2f} s, ratio {search_ratio:.1f}")
    print(f"  same controller: {is_identical}")
    return cpu_controller, is_identical


def time_rollouts(backend, batch, min_seconds):
    """Run `batch` at least three times and for `min_seconds`. Return the median seconds and the scores."""
    durations = []
    while len(durations) < 3 or sum(durations) < min_seconds:
        start_time = time.perf_counter()
        scores = backend.run(*batch)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations), scores


def compare_rollouts(controller, gpu_device, options):
    """Print the rollout times on both devices, and return whether all scores are identical."""
    task = load_task(TASK)
    architecture = create_warm_start_architecture(controller)
    print(f"\n{controller.spec}, {len(controller.weights)} weights")
    print_header("Population x episodes", "CPU ms", "GPU ms", "Ratio", "GPU steps/s", "Same bits")
    all_identical = True
    with (
        closing(create_training_backend(task, ExecutionOptions(CORE_COUNT, "cpu"))) as cpu,
        closing(create_training_backend(task, ExecutionOptions(CORE_COUNT, gpu_device))) as gpu,
    ):
        for population, episode_count in options.batch_shapes:
            candidates = architecture.space.sample(np.random.default_rng(0), population)
            batch = (architecture.program, candidates, Episodes(0, episode_count))
            cpu_seconds, expected = time_rollouts(cpu, batch, options.min_seconds)
            gpu_seconds, actual = time_rollouts(gpu, batch, options.min_seconds)
            is_identical = np.array_equal(actual.returns, expected.returns) and actual.step_count == expected.step_count
            all_identical &= is_identical
            print_row(
                f"{population} x {episode_count}",
                f"{1e3 * cpu_seconds:,.1f}",
                f"{1e3 * gpu_seconds:.2f}",
                f"{cpu_seconds / gpu_seconds:.1f}",
                f"{actual.step_count / gpu_seconds / 1e9:.2f} billion",
                is_identical,
            )
    return all_identical


def pin_to_physical_cores():
    """Pin this process to CORE_COUNT physical cores. Two hardware threads of one core would overstate the ratio."""
    cpu_by_core = {
        Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text(): cpu
        for cpu in sorted(os.sched_getaffinity(0))
    }
    os.sched_setaffinity(0, list(cpu_by_core.values())[-CORE_COUNT:])


def main():
    parser = create_parser(__doc__, train_arguments=TRAIN_ARGUMENTS, batch_shapes=BATCH_SHAPES, min_seconds=0.5)
    smoke_run = f"{LARGE_RUN} --population 4 --episodes 2 --generations 2 --max-steps 10"  # later flags override
    options = parse_options(parser, train_arguments=[smoke_run], batch_shapes=[(4, 2)], min_seconds=0)
    pin_to_physical_cores()
    try:
        print(f"{open_gpu().name} and CPU cores {sorted(os.sched_getaffinity(0))}\n")
        gpu_device = "cuda"
    except evoctl.EvoctlError as error:
        if not options.smoke:
            raise SystemExit(str(error)) from error
        print(f"Skipped the GPU; its columns are measured on the CPU. {error}\n")
        gpu_device = "cpu"
    results = [compare_training(arguments, gpu_device) for arguments in options.train_arguments]
    controllers, identical_flags = zip(*results, strict=True)
    if not (compare_rollouts(controllers[0], gpu_device, options) and all(identical_flags)):
        raise SystemExit("The results of the CPU and the GPU differ.")


if __name__ == "__main__":
    main()
