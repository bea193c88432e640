"""Train feed-forward and recurrent networks on Pendulum-v1 with CNE: a population of 100, with 20 survivors.

    python benchmarks/cne_pendulum.py [RUNS]

Each run stops at a validation return of -155. Its best controller is evaluated in Gymnasium on seeds 0-999.
"""

import statistics

from common import create_parser, create_temporary_directory, parse_options, print_header, print_row

import evoctl

TARGET = -160
STOP_AT = -155


def train_and_evaluate(controller, seed, options):
    """Return the mean test return and the training result."""
    settings = {"controller": controller, "population": 100, "stop_at": STOP_AT, "generations": options.generations}
    with create_temporary_directory() as directory:
        run = evoctl.train("Pendulum-v1", optimizer="cne", seed=seed, workers=1, out=directory, **settings)
        return evoctl.evaluate(run, episodes=options.episode_count, seed=0).mean_return, run


def main():
    parser = create_parser(__doc__, generations=None, episode_count=1000)
    parser.add_argument("run_count", nargs="?", type=int, default=10, metavar="RUNS")
    options = parse_options(parser, run_count=1, generations=2, episode_count=2)
    print_header(
        "Controller", "Weights", f"Runs at {TARGET} or better", "Median return", "Worst", "Evaluations", "Seconds"
    )
    for controller in "mlp:8", "rnn:4":
        results = [train_and_evaluate(controller, seed, options) for seed in range(options.run_count)]
        returns, runs = zip(*results, strict=True)
        print_row(
            f"`{controller}`",
            runs[0].weights,
            f"{sum(value >= TARGET for value in returns)} of {options.run_count}",
            f"{statistics.median(returns):.1f}",
            f"{min(returns):.1f}",
            f"{statistics.median(run.evaluations for run in runs):,.0f}",
            f"{statistics.median(run.seconds for run in runs):.2f}",
        )


if __name__ == "__main__":
    main()
