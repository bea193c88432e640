"""Train on Box2D and MuJoCo tasks for ten minutes on two cores, with at most 300 weights.

    pip install 'gymnasium[box2d,mujoco]'
    python benchmarks/long_runs.py [TASK...] [--seconds 600] [--workers 2] [--seed 0]

Each best controller is exported to C and Python, verified, and evaluated on seeds 0-99, which training never uses.
All settings are defaults, except that the controller is linear if the default network would exceed the weight limit.
The exit status is 1 if an export fails verification.
"""

from common import SUBSTITUTE_TASK, create_parser, create_temporary_directory, parse_options, print_header, print_row

import evoctl
from evoctl.runs.settings import Settings
from evoctl.tasks.loading import load_task
from evoctl.training.architectures import select_architectures

TARGETS = {
    "LunarLander-v3": 280,
    "LunarLanderContinuous-v3": 280,
    "Swimmer-v5": 355,
    "BipedalWalker-v3": None,
    "Hopper-v5": None,
}
MAX_WEIGHTS = 300


def select_controller(task_name):
    """Return "auto" if its largest network has at most MAX_WEIGHTS, and "linear" otherwise."""
    architectures = select_architectures(load_task(task_name), Settings())
    largest_network = architectures.build(architectures.search_specs[-1])
    return "auto" if largest_network.program.weight_count <= MAX_WEIGHTS else "linear"


def benchmark_task(task_name, options):
    """Print the table row of `task_name`, and return whether its exports pass verification."""
    settings = {"time": options.seconds, "workers": options.workers, "seed": options.seed}
    with create_temporary_directory() as directory:
        run = evoctl.train(task_name, controller=select_controller(task_name), out=directory / "run", **settings)
        evoctl.export(run, dir=directory)
        is_verified = evoctl.verify(run, dir=directory).ok
        evaluation = evoctl.evaluate(run, episodes=100, seed=0)
    print_row(
        task_name,
        f"`{run.controller}`",
        run.weights,
        f"{(run.steps + run.validation_steps) / 1e6:.2f}",
        f"{evaluation.mean_return:.1f} ± {evaluation.std_return:.1f}",
        TARGETS.get(task_name) or "",
        "yes" if is_verified else "NO",
    )
    return is_verified


def main():
    parser = create_parser(__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TARGETS), metavar="TASK")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parse_options(parser, tasks=[SUBSTITUTE_TASK], seconds=0.3, workers=1)
    titles = ["Task", "Controller", "Weights", "Million steps", "Return ± standard deviation", "Target", "Verified"]
    print_header(*titles, label_count=2)
    failed_tasks = [task_name for task_name in options.tasks if not benchmark_task(task_name, options)]
    if failed_tasks:
        raise SystemExit(f"The exports failed verification for: {', '.join(failed_tasks)}.")


if __name__ == "__main__":
    main()
