"""Train `--controller lqr --no-stress` at each precision, and measure its cost and its footprint.

    python benchmarks/lqr.py [--precision int16] [PLANT ...]

The cost is the mean over the report's 200 episodes, in float64. The baseline is the report's LQR on those episodes.
"""

import time

from common import create_parser, create_temporary_directory, parse_options

import evoctl
from evoctl.analysis.baselines import tune_lqr
from evoctl.analysis.study import BASELINE_GENERATIONS
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.evaluation import evaluate_controller
from evoctl.runs.run import open_run
from evoctl.tasks.loading import load_task
from evoctl.verification.checks import measure_footprint


def benchmark_plant(name, options):
    """Print the baseline's result, then a row for each precision."""
    task = load_task(name, options.max_steps)

    def format_score(controller):
        evaluation = evaluate_controller(controller, task, Episodes(0, options.episode_count))
        return f"cost {-evaluation.mean_return:.2f}, success {evaluation.success_rate}"

    baseline = tune_lqr(task, generations=options.generations or BASELINE_GENERATIONS["LQR"])
    print(f"{name}, baseline: {format_score(baseline)}", flush=True)
    for precision in options.precision or ["float32", "int16", "int8"]:
        settings = {"precision": precision, "generations": options.generations, "max_steps": options.max_steps}
        with create_temporary_directory() as directory:
            start_time = time.process_time()
            run = evoctl.train(name, controller="lqr", stress=False, workers=1, out=directory, **settings)
            cpu_seconds = time.process_time() - start_time
            controller = open_run(run).controller
        print(f"{name}, {precision}: {format_score(controller)}, {run.weights} weights, {cpu_seconds:.0f} CPU s")
        for chip in options.chips:
            result = measure_footprint(controller, chip)
            print(f"  {chip}: {result.flash_bytes} B of flash, {result.max_instructions} instructions", flush=True)


def main():
    parser = create_parser(
        __doc__, episode_count=200, max_steps=None, generations=None, chips=["cortex-m0", "atmega328p"]
    )
    parser.add_argument("plants", nargs="*", default=["servo", "tclab", "balancer"], metavar="PLANT")
    parser.add_argument("--precision", action="append", help="repeat it for each precision; the default is all three")
    options = parse_options(parser, plants=["servo"], episode_count=2, max_steps=20, generations=2, chips=["cortex-m0"])
    for name in options.plants:
        benchmark_plant(name, options)


if __name__ == "__main__":
    main()
