import shlex
from typing import TYPE_CHECKING, Any

import click

from evoctl.cli.common import json_option, print_json, print_note, redirect_stdout_to_stderr

if TYPE_CHECKING:
    from evoctl.workflows.fit import Accuracy, Fitted


@click.command("fit")
@click.argument("data")
@click.option(
    "--inputs", metavar="COLS", help="Names, numbers and ranges: angle,speed or 1-4. Default: all others but time."
)
@click.option("--outputs", metavar="COLS", help="Default: the last column, or the actions of an `eval --log` file.")
@click.option("--test", metavar="DATA", help="Report the error on these rows, instead of cross-validation.")
@click.option("--task", metavar="TASK", help="The task to be controlled, for its actions' kind and limits.")
@click.option(
    "--controller", metavar="SPEC", default="auto", help="auto (the default), linear, mlp:16, rbf:40, tree:6."
)
@click.option("--optimizer", metavar="NAME", help="Evolve the weights with cmaes, pso, epso... See `evoctl list`.")
@click.option("--population", type=int, help="Candidates in each generation.")
@click.option("--generations", type=int, help="Run this many generations.")
@click.option("--gamma", type=float, metavar="G", help="The rbf kernel's gamma. The inputs are then used unscaled.")
@click.option("--alpha", type=float, metavar="A", help="The ridge penalty.")
@click.option("--seed", default=0, help="The random seed, which makes the result reproducible. The default is 0.")
@click.option("--out", metavar="RUN", help="The run directory to create, instead of one under runs/.")
@json_option
def fit_command(data: str, as_json: bool, **options: Any) -> None:
    """Fit a controller to a CSV log and save it as a run.

    The controller is fitted on the rows of DATA, and its weights are evolved if you name an optimizer. The errors
    are those of the float32 controller that `export` writes.
    """
    from evoctl.workflows.fit import fit

    with redirect_stdout_to_stderr():
        fitted = fit(data, progress=print_note, **options)
    if as_json:
        print_json(fitted)
    else:
        _print_result(fitted)


def _print_result(fitted: Fitted) -> None:
    settings = "".join(f", {name} {value:.3g}" for name in ("gamma", "alpha") if (value := getattr(fitted, name)))
    click.echo(f"Fitted {fitted.controller} with {fitted.weights:,} weights{settings}, in {fitted.seconds:.2f} s")
    click.echo(f"  inputs   {', '.join(fitted.inputs)}")
    click.echo(f"  outputs  {', '.join(fitted.outputs)}")
    if fitted.optimizer:
        click.echo(
            f"  search   {fitted.optimizer}: {fitted.generations:,} generations, {fitted.evaluations:,} evaluations"
        )
    test_method = "by cross-validation" if fitted.cross_validated else "held out"
    is_linear = fitted.controller == "linear" and fitted.test_accuracy is None
    solver_name = "closed form" if is_linear or fitted.controller.startswith("rbf") else "scikit-learn"
    for split, description in (
        ("train", f"{fitted.train_rows:,} rows"),
        ("test", f"{fitted.test_rows:,} rows, {test_method}"),
    ):
        click.echo(f"  {split:8} {_format_error(fitted, split)} ({description})")
        if fitted.sklearn:
            click.echo(f"  {'':8} {_format_error(fitted.sklearn, split)} ({solver_name})")
    if len(fitted.outputs) > 1 and fitted.test_accuracy is None:
        output_errors = zip(fitted.outputs, fitted.test_rmse_by_output, strict=True)
        click.echo(f"  {'':8} RMSE of {', '.join(f'{name} {rmse:.4g}' for name, rmse in output_errors)}")
    click.echo(f"  saved    {fitted.run}")
    click.echo(f"Next: evoctl export {shlex.quote(str(fitted.run))} --target c")


def _format_error(accuracy: Accuracy, split: str) -> str:
    """Return the metrics of `accuracy` for `split`, which is "train" or "test", as text."""
    rmse, within_10pct, correct_fraction = (
        getattr(accuracy, f"{split}_{name}") for name in ("rmse", "within_10pct", "accuracy")
    )
    return (
        f"RMSE {rmse:.4g}, {within_10pct:.1%} within 10%"
        if correct_fraction is None
        else f"{correct_fraction:.1%} of choices correct"
    )
