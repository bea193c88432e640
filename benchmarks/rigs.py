"""Measure default training on six rigs: nominal episodes, stress cases, margins, and a tuned PID and LQR.

    python benchmarks/rigs.py [--seeds 10] [--precision int16] [--no-stress] [--only-case CASE] [--workers N]
                              [--no-baselines] [PLANT ...]

Every controller is exported as C, compiled, and run in closed loop with the float64 simulator on seeds 0 to 999. Each
stress case runs seeds 0 to 499 in the float64 simulator, and `duration` seeds 0 to 31. `--only-case` trains with that
stress case alone, which shows how much of it any controller can win.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from common import create_parser, create_temporary_directory, parse_options

import evoctl
from evoctl.analysis.baselines import DEFAULT_GENERATIONS, tune_lqr, tune_pid
from evoctl.codegen.c import render_c_header
from evoctl.linear.margins import compute_margins
from evoctl.plants.stress import CASES, Stress
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.reference import accumulate_returns, sample_seeded_episodes, simulate
from evoctl.rollouts.stress import score_stress_cases
from evoctl.runs.run import open_run
from evoctl.tasks.loading import load_task
from evoctl.verification.targets import HostTarget
from evoctl.verification.toolchain import find_host_compiler

PLANT_FILE = Path(__file__).parent / "plants" / "engineering.py"
PLANTS = ["furuta", "balancer", "servo", "tclab", "ReactionWheel", "TwoLinkArm"]
BASELINES = {"PID": tune_pid, "LQR": tune_lqr}


class Measurement(NamedTuple):
    cost: float
    success_rate: float
    stress_success_rates: dict[str, float]
    phase_margin: float
    gain_margin: float

    def format_line(self):
        cases = " ".join(f"{case} {rate:.1%}" for case, rate in self.stress_success_rates.items())
        margins = f"{self.phase_margin:.0f} deg, {self.gain_margin:.1f} dB"
        return f"cost {self.cost:.2f}, success {self.success_rate:.1%}; {cases}; {margins}"


def evaluate_c_export(controller, task, episode_count):
    """Return the mean cost and the success rate of the compiled C export of `controller`."""
    with create_temporary_directory() as directory:
        header = directory / "controller.h"
        header.write_text(render_c_header(controller, header.stem))
        target = HostTarget(header, controller, find_host_compiler(), instance_count=episode_count)
        target.reset()
        simulation = task.reference_simulation
        samples = sample_seeded_episodes(simulation, Episodes(0, episode_count))
        scores = accumulate_returns(simulate(simulation, target.step_all, samples, task.horizon))
    return -scores.returns.mean(), scores.successes.mean()


def measure_controller(controller, task, episode_count):
    scores = score_stress_cases(controller, task, Stress(), Episodes(0, episode_count // 2), CASES[:-1])
    scores += score_stress_cases(controller, task, Stress(), Episodes(0, min(episode_count, 32)), ["duration"])
    margins = [item.nominal for item in compute_margins(task.reference_simulation, controller)]
    return Measurement(
        *evaluate_c_export(controller, task, episode_count),
        {score.case: score.success_rate for score in scores if score.applies},
        min(item.phase_margin_deg for item in margins),
        min(item.gain_margin_db for item in margins),
    )


def benchmark_seed(name, task, seed, options):
    """Train on `task` with `seed`. Print and return the measurement and the CPU seconds of `evoctl.train`."""
    stress = {case: case == options.only_case for case in CASES} if options.only_case else options.stress
    settings = {"precision": options.precision, "generations": options.generations, "workers": options.workers}
    with create_temporary_directory() as directory:
        start_times = time.perf_counter(), time.process_time()
        run = evoctl.train(task.name, out=directory, seed=seed, stress=stress, **settings)
        seconds, cpu_seconds = time.perf_counter() - start_times[0], time.process_time() - start_times[1]
        measurement = measure_controller(open_run(run).controller, task, options.episode_count)
    print(
        f"  {name} seed {seed}: {measurement.format_line()}; {seconds:.0f} s, {cpu_seconds:.0f} CPU s; "
        f"{run.controller}, {run.weights} weights",
        flush=True,
    )
    return measurement, cpu_seconds


def benchmark_plant(name, options):
    """Print the results of each seed, their summary, and the baselines."""
    task = load_task(f"{PLANT_FILE}:{name}" if name.isidentifier() and name[0].isupper() else name)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    measurements, durations = zip(*(benchmark_seed(name, task, seed, options) for seed in seeds), strict=True)
    costs = [item.cost for item in measurements]
    solved_count = sum(item.success_rate >= 0.99 for item in measurements)
    robust_count = sum(min(item.stress_success_rates.values()) >= 0.95 for item in measurements)
    margin_count = sum(item.phase_margin >= 30 and item.gain_margin >= 3 for item in measurements)
    print(
        f"{name}: of {options.seeds} seeds, {solved_count} reach 99%, {robust_count} reach 95% in every stress case "
        f"and {margin_count} have 30 degrees and 3 dB; cost {statistics.median(costs):.2f} (worst {max(costs):.2f}); "
        f"{statistics.median(durations):.0f} CPU s (slowest {max(durations):.0f})",
        flush=True,
    )
    if options.baselines:
        for baseline_name, tune_baseline in BASELINES.items():
            controller = tune_baseline(
                task.with_stress(Stress()), generations=options.generations or DEFAULT_GENERATIONS
            )
            measurement = measure_controller(controller, task, options.episode_count)
            print(f"{name}, {baseline_name}: {measurement.format_line()}", flush=True)


def main():
    parser = create_parser(__doc__, episode_count=1000, generations=None)
    parser.add_argument("plants", nargs="*", default=PLANTS, metavar="PLANT")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--stress", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--only-case", choices=CASES)
    parser.add_argument("--baselines", action=argparse.BooleanOptionalAction, default=True)
    options = parse_options(parser, plants=["servo"], seeds=1, episode_count=2, generations=2)
    for name in options.plants:
        benchmark_plant(name, options)


if __name__ == "__main__":
    main()
