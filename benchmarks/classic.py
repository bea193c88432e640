"""Time `evoctl train` as a whole process, with default settings, on Gymnasium's classic tasks. Unix only.

    python benchmarks/classic.py [--seeds 20] [--time SECONDS] [TASK ...]

Each controller is then evaluated in Gymnasium on seeds 0 to 999, which training never uses.
"""

import json
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from common import (
    create_parser,
    create_temporary_directory,
    parse_options,
    print_header,
    print_row,
    run_python,
    run_train_command,
)

import evoctl

TARGETS = {
    "CartPole-v1": 500,
    "Pendulum-v1": -145,
    "Acrobot-v1": -80,
    "MountainCar-v0": -100,
    "MountainCarContinuous-v0": 96,
}
# Used with --time. Each exceeds the best deep RL result that we know of.
TIMED_TARGETS = {"Pendulum-v1": -138.0, "Acrobot-v1": -63.9, "MountainCar-v0": -98.5, "MountainCarContinuous-v0": 99}


def compute_mean_return(run_directory, episode_count):
    return evoctl.evaluate(run_directory, episodes=episode_count, seed=0).mean_return


def benchmark_task(task, target, options):
    """Train on `task` with each seed, and print its table row."""
    budget_flags = ["--time", options.time] if options.time else []
    with create_temporary_directory() as directory:
        run_directories = [directory / f"seed-{seed}" for seed in range(options.seeds)]
        processes = [
            run_train_command(task, run_directory, "--seed", seed, *budget_flags)
            for seed, run_directory in enumerate(run_directories)
        ]
        with ProcessPoolExecutor() as pool:
            returns = list(pool.map(partial(compute_mean_return, episode_count=options.episode_count), run_directories))
    seconds = [process.wall_seconds for process in processes]
    print_row(
        task,
        target,
        f"{sum(value >= target for value in returns)} of {options.seeds}",
        f"{statistics.median(returns):.2f}",
        f"{min(returns):.2f}",
        max(json.loads(process.stdout)["weights"] for process in processes),
        f"{statistics.median(seconds):.1f}",
        f"{max(seconds):.1f}",
        f"{max(process.peak_bytes for process in processes) / 2**20:.0f}",
    )


def main():
    parser = create_parser(__doc__, episode_count=1000, help_run_count=11)
    parser.add_argument("tasks", nargs="*", metavar="TASK")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--time", type=float, help="seconds for each training run")
    options = parse_options(parser, tasks=["Pendulum-v1"], seeds=1, time=0.1, episode_count=2, help_run_count=1)
    targets = TIMED_TARGETS if options.time else TARGETS
    print_header("Task", "Target", "Met", "Median return", "Worst", "Weights", "Median seconds", "Slowest", "Peak MB")
    for task in options.tasks or targets:
        benchmark_task(task, targets[task], options)
    help_seconds = [run_python("-m", "evoctl", "--help").wall_seconds for _ in range(options.help_run_count)]
    print(f"\n`evoctl --help`: {statistics.median(help_seconds):.3f} s")


if __name__ == "__main__":
    main()
