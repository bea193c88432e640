"""Count the evaluations required to solve the pole-balancing tasks, and compare with the published counts.

    python benchmarks/poles.py [--runs 50] [--confirm 1] [ROW ...]

An evaluation is one episode of one candidate. The count includes all restarts and the entire last generation. For each
method and task, the best controller of the first run is confirmed on the float64 plant.
"""

import statistics
from dataclasses import replace

from common import create_parser, parse_options, print_header, print_row
from threadpoolctl import threadpool_limits

from evoctl.rollouts.base import Episodes, ExecutionOptions
from evoctl.rollouts.evaluation import evaluate_controller
from evoctl.runs.settings import Settings
from evoctl.tasks.loading import load_task
from evoctl.training.architectures import select_architectures
from evoctl.training.evaluator import FitnessEvaluator
from evoctl.training.schedule import create_schedule
from evoctl.training.trainer import Trainer

TASKS = ("pole1", "pole1-no-velocity", "pole2", "pole2-no-velocity")
MAX_EVALUATIONS = 500_000

# Gomez, Schmidhuber and Miikkulainen (2008), and for CMA-ES Heidrich-Meisner and Igel (2009).
PUBLISHED_COUNTS = {
    "cne": (352, 724, 22_100, 76_906),
    "esp": (289, 589, 3_800, 7_374),
    "neat": (743, 1_523, 3_600, None),
    "cosyne": (98, 127, 954, 1_249),
    "cmaes": (91, 192, 585, 860),
}
BEST_PUBLISHED_COUNTS = [min(filter(None, counts)) for counts in zip(*PUBLISHED_COUNTS.values(), strict=True)]


def create_specs(hidden_count, suffix="+nobias"):
    """Return a controller spec for each task. As in the papers: no rate features, and recurrent without velocities."""
    return [f"{'rnn' if 'no-velocity' in task else 'mlp'}:{hidden_count}+raw{suffix}" for task in TASKS]


def create_settings(optimizer, specs, populations=(None,) * 4, **optimizer_options):
    """Return the training settings for each task."""
    return [
        {"optimizer": optimizer, "controller": spec, "population": population, optimizer: optimizer_options}
        for spec, population in zip(specs, populations, strict=True)
    ]


ROWS = {
    "cne": create_settings("cne", create_specs(5)),
    "esp": create_settings("esp", create_specs(5), (200, 200, 400, 1000), first_spread=6),
    "neat": create_settings("neat", create_specs(4, suffix="")),
    "cosyne": create_settings("cosyne", create_specs(1), (20, 20, 30, 30), first_spread=10),
    "cmaes": create_settings("cmaes", [*create_specs(1)[:3], create_specs(2)[3]]),
    "default": [{}] * 4,
}


def count_evaluations(task, overrides, seeds, confirm_count):
    """Train once for each of `seeds`, with the settings in `overrides`.

    Return the evaluation count of each run, the number of solved runs, and how many of the first `confirm_count`
    runs also solve the float64 plant.
    """
    settings = Settings.from_dict({"evaluations": MAX_EVALUATIONS} | overrides)
    # Shared by all seeds, so that each network compiles once.
    evaluator = FitnessEvaluator(task, ExecutionOptions(workers=1))
    architectures = select_architectures(task, settings)
    evaluation_counts = []
    solved_count = 0
    confirmed_count = 0
    for seed in seeds:
        trainer = Trainer(evaluator, architectures, replace(settings, seed=seed), create_schedule(task, None))
        *_, last_record = trainer
        best = trainer.state.best_candidate
        evaluation_counts.append(last_record.evaluations)
        solved_count += best.result.is_at_score_ceiling
        if len(evaluation_counts) <= confirm_count:
            confirmed_count += bool(
                evaluate_controller(best.architecture.create_controller(best.candidate), task, Episodes(0, 1)).solved
            )
    return evaluation_counts, solved_count, confirmed_count


def main():
    parser = create_parser(__doc__, max_evaluations=MAX_EVALUATIONS, max_steps=None)
    parser.add_argument("rows", nargs="*", default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--runs", type=int, default=50, help="for each method and task")
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    parser.add_argument("--confirm", type=int, default=1, help="runs of each method and task to confirm in float64")
    options = parse_options(parser, runs=2, max_evaluations=50, max_steps=20)
    seeds = range(options.seed, options.seed + options.runs)
    confirm_count = min(options.confirm, options.runs)

    titles = ["Method", "Task", "Mean", "Standard error", "Median", "Published", "Ratio", "Solved", "Confirmed"]
    print_header(*titles, label_count=2)
    for method in options.rows:
        published_counts = PUBLISHED_COUNTS.get(method, BEST_PUBLISHED_COUNTS)
        for task_name, settings, published in zip(TASKS, ROWS[method], published_counts, strict=True):
            task = load_task(task_name, options.max_steps)
            overrides = settings | {"evaluations": options.max_evaluations}
            counts, solved_count, confirmed_count = count_evaluations(task, overrides, seeds, confirm_count)
            mean = statistics.mean(counts)
            print_row(
                method,
                task_name,
                f"{mean:,.0f}",
                f"{statistics.stdev(counts) / len(counts) ** 0.5:,.0f}" if len(counts) > 1 else "",
                f"{statistics.median(counts):,.0f}",
                f"{published:,}" if published else "",
                f"{mean / published:.2f}" if published else "",
                f"{solved_count} of {len(counts)}",
                f"{confirmed_count} of {confirm_count}",
            )


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
