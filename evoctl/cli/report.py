"""The `report` command."""

from typing import Any

import click

from evoctl.cli.common import (
    json_option,
    print_json,
    print_note,
    redirect_stdout_to_stderr,
    resolve_run,
    run_argument,
    task_option,
)
from evoctl.cli.evaluate import format_requirements


@click.command("report")
@run_argument
@click.option("--out", metavar="FILE", help="The page to write.  [default: report.html in the run directory]")
@click.option("--episodes", default=200, show_default=True, help="The number of episodes.")
@click.option("--seed", default=0, show_default=True, help="The first episode's seed; the others are consecutive.")
@task_option
@json_option
def report_command(run: str | None, as_json: bool, **options: Any) -> None:
    """Write an HTML page: margins, stress, worst case, PID and LQR."""
    from evoctl.workflows.report import report

    with redirect_stdout_to_stderr():
        result = report(resolve_run(run), **options)
    for text in result.notes:
        print_note(text)
    if as_json:
        baseline_margins = {
            label: [item.to_json() for item in items] for label, items in result.baseline_margins.items()
        }
        print_json(result, margins=[item.to_json() for item in result.margins], baseline_margins=baseline_margins)
    else:
        margin_lines = [line for item in result.margins for line in item.format_lines()]
        requirement_lines = format_requirements(result.requirements)
        click.echo("\n".join([*result.verdict, *margin_lines, *requirement_lines, f"Wrote {result.file}"]))
