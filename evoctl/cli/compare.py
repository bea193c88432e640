"""The `compare` command."""

from typing import TYPE_CHECKING, Any

import click

from evoctl.cli.common import format_count, format_table, json_option, print_json, print_note, redirect_stdout_to_stderr

if TYPE_CHECKING:
    from evoctl.workflows.compare import Comparison, SeedResult, Variant, VariantResult

_NAME_COLUMNS = ("optimizer", "controller", "precision")
_METRIC_COLUMNS = ("solved", "evaluations", "steps", "seconds", "test return", "95% interval", "weights")
_BUDGET_NOTE = (
    "Each may evaluate equally many candidates. Steps differ: episodes can end early, and a stalled optimizer gets\n"
    "more of them. To compare at equal cost, give --time."
)


@click.command("compare")
@click.argument("task", required=False)
@click.option("--optimizer", metavar="NAME", multiple=True, help="Repeat it for each optimizer to try.")
@click.option("--controller", metavar="SPEC", multiple=True, help="Repeat it for each controller to try.")
@click.option("--precision", metavar="P", multiple=True, help="Repeat it for each precision to try.")
@click.option("--seeds", type=int, default=5, show_default=True, help="Runs of each combination.")
@click.option("--seed", type=int, help="The first of the seeds. The default is 0.")
@click.option(
    "--evaluations", type=int, help="Each run's budget. The default is 20,000; 1,000 if TASK is not compiled."
)
@click.option("--time", type=float, metavar="SECONDS", help="A budget in seconds instead.")
@click.option("--stop-at", type=float, metavar="R", help="End a run at this validation return.")
@click.option("--population", type=int, help="Candidates in each generation. The default depends on the optimizer.")
@click.option("--episodes", type=int, help="Episodes for each candidate.")
@click.option("--max-steps", type=int, help="Truncate episodes after this many steps.")
@click.option("--stress/--no-stress", default=None, help="Train a Plant on stress episodes too (the default), or not.")
@click.option("--workers", type=int, help="Cores to use. The default is all.")
@click.option("--config", metavar="FILE", help="Settings to use instead of ./evoctl.toml.")
@click.option("--plot", metavar="FILE", default="compare.png", show_default=True, help="A .png, .svg or .pdf.")
@json_option
def compare_command(task: str | None, as_json: bool, **options: Any) -> None:
    """Find the best optimizer, controller and precision for a task.

    Every combination is trained with the same seeds and the same budget, and a run that solves every validation
    episode ends early. With no --optimizer, --controller or --precision, every optimizer is tried. No run is saved.
    """
    from evoctl.workflows.compare import compare

    with redirect_stdout_to_stderr():
        comparison = compare(task, progress=_print_seed_result, **options)
    for line in comparison.notes:
        print_note(line)
    if as_json:
        print_json(comparison)
    else:
        _print_comparison(comparison)


def _print_seed_result(variant: Variant, result: SeedResult) -> None:
    print_note(
        f"seed {result.seed}  {' '.join(variant)}: {result.mean_return:.6g} after {result.evaluations:,} evaluations"
    )


def _print_comparison(comparison: Comparison) -> None:
    limits = {"evaluations": comparison.budget_evaluations, "s": comparison.budget_seconds}
    budget = " or ".join(f"{limit:,.10g} {unit}" for unit, limit in limits.items() if limit)
    seeds = format_count(comparison.seeds, "seed")
    click.echo(f"{comparison.task}: means over {seeds}, with a budget of {budget} for each\n")
    rows = [(*_NAME_COLUMNS, *_METRIC_COLUMNS), *map(_format_row, comparison.results)]
    click.echo("\n".join(format_table(rows, "<" * len(_NAME_COLUMNS) + ">" * len(_METRIC_COLUMNS))) + "\n")
    if comparison.budget_evaluations:
        click.echo(_BUDGET_NOTE)
    click.echo(f"Learning curves: {comparison.plot}")


def _format_row(row: VariantResult) -> tuple[str, ...]:
    return (
        row.optimizer,
        row.controller,
        row.precision,
        "-" if row.solved is None else f"{row.solved:.0%}",
        f"{row.evaluations:,.0f}",
        f"{row.steps:,.0f}",
        f"{row.seconds:.2f}",
        _format_return(row.mean_return),
        " to ".join(map(_format_return, row.return_interval)) if row.return_interval else "-",
        f"{round(row.weights, 1):,g}",
    )


def _format_return(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
