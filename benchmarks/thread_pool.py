"""Compare evoctl's spinning thread pool with a ThreadPoolExecutor, on complete generations of `evoctl.train`.

Run it on an idle machine. The variants alternate and use the same seed, so they compute the same generations. Each
figure is the median, over the repeats, of the mean time per generation after the first.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from unittest.mock import patch

from common import create_parser, create_temporary_directory, parse_options, print_header, print_row

import evoctl
from evoctl.compiler import cpu, thread_pool

TASKS = ("Pendulum-v1", "CartPole-v1", "servo", "furuta")


def create_executor_runner(executor):
    """Return a replacement for `thread_pool.run_on_threads` that submits the other threads' calls to `executor`."""

    def run_on_threads(code, job, scratch, scratch_bytes, worker_count):
        if worker_count == 1:
            code(job, scratch)
            return
        futures = [executor.submit(code, job, scratch + index * scratch_bytes) for index in range(1, worker_count)]
        try:
            code(job, scratch)
        finally:
            wait([future for future in futures if not future.cancel()])

    return run_on_threads


def measure_generations(task, run_on_threads, worker_count, generation_count):
    """Train on `task`. Return the mean seconds per generation, the number of generations timed and the controller."""
    timestamps = []
    with create_temporary_directory() as directory, patch.object(cpu, "run_on_threads", run_on_threads):
        result = evoctl.train(
            task,
            out=directory / "run",
            workers=worker_count,
            generations=generation_count,
            progress=lambda _: timestamps.append(time.perf_counter()),
        )
        controller = (result.run / "controller.json").read_text()
    timed_count = len(timestamps) - 1
    return (timestamps[-1] - timestamps[0]) / timed_count, timed_count, controller


def main():
    parser = create_parser(__doc__, tasks=TASKS)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--generations", type=int, default=200, help="the most generations in one run")
    parser.add_argument("--repeats", type=int, default=4)
    options = parse_options(parser, tasks=TASKS[:1], generations=3, repeats=1)

    print_header(
        "Task", "Generations", "One thread, ms", "Executor, ms", "Spinning pool, ms", "Executor / pool", "Range"
    )
    with ThreadPoolExecutor(options.workers - 1) as executor:
        variants = [
            (thread_pool.run_on_threads, 1),
            (create_executor_runner(executor), options.workers),
            (thread_pool.run_on_threads, options.workers),
        ]
        for task in options.tasks:
            timings = []
            controllers = set()
            for _ in range(options.repeats):
                results = [measure_generations(task, *variant, options.generations) for variant in variants]
                timings.append([seconds for seconds, _, _ in results])
                controllers.update(controller for _, _, controller in results)
            if len(controllers) > 1:
                raise SystemExit(f"{task}: the variants trained different controllers.")
            medians = [f"{1000 * statistics.median(column):.3f}" for column in zip(*timings, strict=True)]
            ratios = [executor_seconds / pool_seconds for _, executor_seconds, pool_seconds in timings]
            ratio_range = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print_row(task, results[0][1], *medians, f"{statistics.median(ratios):.2f}", ratio_range)


if __name__ == "__main__":
    main()
