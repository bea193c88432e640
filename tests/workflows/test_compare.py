"""`evoctl compare`."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import stats

import evoctl
from evoctl.cli.main import main
from evoctl.optimizers import OPTIMIZERS
from evoctl.reporting.plots import LearningCurve

pytestmark = pytest.mark.usefixtures("workdir")

SMALL_BUDGET = {"controller": "linear", "evaluations": 200, "max_steps": 20, "plot": None}


def run_compare(line, status=0):
    result = CliRunner().invoke(main, f"compare {line}", catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_default_compares_all_optimizers_and_writes_only_plot(workdir):
    header, *rows = run_compare("CartPole-v0 --seeds 1 --stop-at 199").stdout.splitlines()[2:-4]
    assert " ".join(header.split()).endswith("solved evaluations steps seconds test return 95% interval weights")
    assert {row.split()[0] for row in rows} == set(OPTIMIZERS)
    assert all(row.split()[3] == "100%" for row in rows)
    assert [path.name for path in workdir.iterdir()] == ["compare.png"]
    assert (workdir / "compare.png").read_bytes().startswith(b"\x89PNG")


def test_seed_result_matches_train():
    (row,) = evoctl.compare("Pendulum-v1", optimizer="pso", seeds=3, seed=7, **SMALL_BUDGET).results
    run = evoctl.train("Pendulum-v1", optimizer="pso", controller="linear", evaluations=200, max_steps=20, seed=8)
    assert (row.trials[1].mean_return, row.trials[1].steps) == (run.mean_return, run.steps)

    returns = [trial.mean_return for trial in row.trials]
    assert row.mean_return == pytest.approx(np.mean(returns))
    assert row.return_interval == pytest.approx(stats.ttest_1samp(returns, 0).confidence_interval())
    assert (row.solved, row.weights) == (None, 4)


def test_all_combinations_share_budget_and_are_ranked():
    names = "--optimizer cmaes --optimizer cne --controller linear --controller mlp:2"
    line = f"Pendulum-v1 {names} --seeds 1 --evaluations 300 --population 20 --max-steps 20 --plot curves.svg --json"
    comparison = json.loads(run_compare(line).stdout)
    rows = comparison["results"]
    assert len({(row["optimizer"], row["controller"]) for row in rows}) == 4
    assert all(300 <= row["evaluations"] < 320 for row in rows)
    assert rows == sorted(rows, key=lambda row: -row["mean_return"])
    assert (comparison["plot"], rows[0]["return_interval"]) == ("curves.svg", None)


def test_invalid_combination_is_skipped():
    names = {"optimizer": ["pso", "neat"], "controller": ["softmax", "linear"]}
    comparison = evoctl.compare("CartPole-v0", seeds=1, **SMALL_BUDGET | names)
    assert len(comparison.results) == 3
    assert comparison.notes[0].startswith("Skipped neat softmax")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--optimizer pso --optimizer psso", "Did you mean 'pso'"),
        ("--controller linear --controller mlpp", "Did you mean 'mlp'"),
        ("--optimizer pso --optimizer neat --controller softmax", "neat grows its own network"),
        ("--seeds 0", "from 1 to 1,000"),
        ("--plot curves.txt", ".png, .svg or .pdf"),
        ("--plot user.png", "left alone"),
    ],
)
def test_invalid_input_is_rejected_before_training(options, message, workdir):
    (workdir / "user.png").write_text("user data")
    errors = run_compare(f"CartPole-v1 {options}", status=2).stderr
    assert errors.startswith("Error")
    assert message in errors
    assert (workdir / "user.png").read_text() == "user data"


@pytest.mark.parametrize("plot", ["curves.png", "curves.svg", "curves.pdf"])
def test_generated_plot_is_overwritten(plot, workdir):
    def render_plot(seed):
        evoctl.compare("Pendulum-v1", seeds=1, seed=seed, **SMALL_BUDGET | {"plot": plot})
        return (workdir / plot).read_bytes()

    assert render_plot(0) != render_plot(1)


def test_interrupt_keeps_seeds_that_all_variants_finished():
    def interrupt(variant, result):
        if (variant.optimizer, result.seed) == ("eo", 2):
            raise KeyboardInterrupt

    comparison = evoctl.compare("Pendulum-v1", optimizer=["pso", "eo"], progress=interrupt, **SMALL_BUDGET)
    assert [len(row.trials) for row in comparison.results] == [2, 2]
    assert comparison.notes == ("Interrupted after 2 of 5 seeds.",)


def test_curve_holds_last_finite_return():
    curve = LearningCurve([10, 20, 30], [-np.inf, 1.0, 2.0])
    np.testing.assert_array_equal(curve.get_best_returns(np.array([5, 10, 20, 29, 99])), [np.nan, np.nan, 1, 1, 2])
