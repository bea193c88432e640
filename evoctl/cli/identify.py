"""The `identify` command."""

import shlex
from typing import TYPE_CHECKING, Any

import click

from evoctl.cli.common import format_table, json_option, print_json, print_note, redirect_stdout_to_stderr

if TYPE_CHECKING:
    from evoctl.identification.uncertainty import Estimate
    from evoctl.workflows.identify import IdentificationResult


def _parse_pairs(context: click.Context, option: click.Parameter, arguments: tuple[str, ...]) -> dict[str, str]:
    pairs = {}
    for text in arguments:
        name, _, value = (part.strip() for part in text.partition("="))
        if not name or not value or name in pairs:
            raise click.BadParameter(f"Write {option.metavar}, once for each name; not {text!r}.")
        pairs[name] = value
    return pairs


def _parse_bounds(
    context: click.Context, option: click.Parameter, arguments: tuple[str, ...]
) -> dict[str, tuple[float, ...]]:
    pairs = _parse_pairs(context, option, arguments)
    try:
        return {name: tuple(map(float, text.split(":"))) for name, text in pairs.items()}
    except ValueError:
        raise click.BadParameter(f"Write {option.metavar}, as in gain=0.5:2.") from None


@click.command("identify")
@click.argument("task")
@click.argument("data", nargs=-1, required=True)
@click.option(
    "--column",
    "columns",
    metavar="SIGNAL=COL",
    multiple=True,
    callback=_parse_pairs,
    help="A sensor's or an actuator's column: a name, a number or none. Default: matched by name.",
)
@click.option("--time-column", metavar="COL", help="The time column. Default: detected from the log.")
@click.option("--period", type=float, metavar="SECONDS", help="The time between rows, if the log has no time column.")
@click.option(
    "--holdout", type=float, metavar="FRACTION", help="The fraction of rows, at the end, to test on. Default: 0.3."
)
@click.option("--test", metavar="DATA", help="Test on this log, and fit every row of the others.")
@click.option(
    "--test-column",
    "test_columns",
    metavar="SIGNAL=COL",
    multiple=True,
    callback=_parse_pairs,
    help="A signal's column in the test log, if it differs. Without --test, another column of DATA.",
)
@click.option(
    "--warm-up", type=int, metavar="ROWS", help="The rows of the test log that fit its initial state. Default: 50."
)
@click.option("--fit", metavar="NAMES", help="The parameters to fit, comma-separated. Default: all.")
@click.option(
    "--fix", metavar="NAMES", multiple=True, help="Keep as declared: parameters, delay, start, angle.start..."
)
@click.option(
    "--bounds",
    metavar="NAME=LOW:HIGH",
    multiple=True,
    callback=_parse_bounds,
    help="The bounds of a parameter, or of ACTUATOR.delay.",
)
@click.option("--seed", default=0, help="The random seed. Default: 0.")
@click.option(
    "--out",
    metavar="FILE",
    default="identified.toml",
    show_default=True,
    help="The settings file for `train --config`.",
)
@click.option("--plot", metavar="FILE", help="A .png, .svg or .pdf. Default: a .png beside --out.")
@json_option
def identify_command(task: str, data: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Fit a plant's parameters to one or more logs of the real system.

    TASK is file.py:Name or a built-in plant. Its parameters and its actuators' delays are fitted to the logged
    readings, and each log has its own initial state. Log an unstable plant in closed loop, with an excitation.
    """
    from evoctl.workflows.identify import identify

    with redirect_stdout_to_stderr():
        result = identify(task, data, progress=print_note, **options)
    if as_json:
        print_json(result)
    else:
        _print_result(result)


def _print_result(result: IdentificationResult) -> None:
    click.echo(f"Identified {result.task} in {result.seconds:.2f} s\n")
    _print_table(
        [
            "RMSE" if result.method == "simulation" else "One-step RMSE",
            f"fitted ({result.train_rows:,} rows)",
            f"held out ({result.test_rows:,} rows)",
            "",
        ],
        *(
            [name, _format_number(sensor_fit.train_rmse), _format_number(sensor_fit.test_rmse), sensor_fit.unit]
            for name, sensor_fit in result.sensors.items()
        ),
    )
    estimates = result.params | {f"{name}.delay": estimate for name, estimate in result.delays.items()} | result.start
    _print_table(
        ["", "declared", "fitted", "+-", "", ""],
        *(
            [
                name,
                _format_number(estimate.declared),
                _format_number(estimate.value),
                _format_number(estimate.uncertainty, 2),
                estimate.unit,
                _format_remark(estimate),
            ]
            for name, estimate in estimates.items()
        ),
    )
    if result.unrelated:
        click.echo(f"No logged sensor depends on {', '.join(result.unrelated)}. Left as declared.")
    for warning in result.warnings:
        click.echo(warning)
    click.echo(f"Saved {result.out} and {result.plot}")
    click.echo(f"Next: evoctl train --config {shlex.quote(str(result.out))}")


def _print_table(*rows: list[str]) -> None:
    click.echo("".join(f"  {line}\n" for line in format_table(rows, "<" * len(rows[0]))))


def _format_number(value: float | None, digits: int = 4) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def _format_remark(estimate: Estimate) -> str:
    remarks = {
        "pinned": [],
        "weak": ["not identifiable: negligible effect on this log"],
        "entangled": [f"not identifiable: correlated with {', '.join(estimate.partners)}"],
    }[estimate.verdict]
    if estimate.at_bound and estimate.kind == "param":
        remarks.append("at its bound")
    return "; ".join(remarks)
