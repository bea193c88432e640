from typing import TYPE_CHECKING, Any

import click

from evoctl.cli.board_options import baud_option, create_port_option, upload_option
from evoctl.cli.common import (
    dir_option,
    json_option,
    name_option,
    print_json,
    print_note,
    redirect_stdout_to_stderr,
    resolve_run,
    run_argument,
    task_option,
)
from evoctl.verification.chips import CHIPS

if TYPE_CHECKING:
    from evoctl.verification.targets import StepCosts, VerificationResult
    from evoctl.workflows.verify import VerificationSummary


@click.command("verify", short_help="Prove that the exports act as the trained controller.")
@run_argument
@name_option
@dir_option
@task_option
@click.option(
    "--chip",
    metavar="CHIP",
    multiple=True,
    help=f"Also run on an emulated chip: {', '.join(CHIPS)}; repeatable.",
)
@click.option("--cc", metavar="COMPILER", help="The C compiler, with any flags; with --chip, the cross-compiler.")
@click.option("--max-flash", type=int, metavar="BYTES", help="Fail if a chip needs more flash.")
@click.option("--max-instructions", type=int, metavar="N", help="Fail if a step on a chip takes more instructions.")
@create_port_option(required=False)
@baud_option
@upload_option
@json_option
def verify_command(run: str | None, as_json: bool, **options: Any) -> None:
    """Prove that the exports on disk act exactly as the trained controller.

    Each drives the real environment in closed loop, and is then fed extreme, held and non-finite inputs. Every
    action must match bit for bit, and an edited file fails. On a chip, flash, RAM and the cost of a step
    are measured too.

    With --port, the board computes the steps instead, with its actuators untouched, and the slowest is timed.
    """
    from evoctl.workflows.verify import verify

    with redirect_stdout_to_stderr():
        summary = verify(resolve_run(run), **options)
    show_verification(summary, quiet=as_json)
    if as_json:
        print_json(summary)
    if not summary.ok:
        raise SystemExit(1)


def show_verification(summary: VerificationSummary, *, quiet: bool) -> None:
    """Print each distinct problem to stderr and, unless `quiet`, the result for each file to stdout."""
    if summary.problem:
        print_note(f"Error: {summary.problem}")
    for line in summary.notes:
        print_note(line)
    printed_problems = set()
    for result in summary.results:
        if not quiet:
            lines = [
                _describe_outcome(result),
                _describe_footprint(result),
                _describe_timing(result),
                _describe_float_step(result),
            ]
            click.echo("\n     ".join(filter(None, lines)))
        if result.problem and result.problem not in printed_problems:
            printed_problems.add(result.problem)
            print_note(result.problem)


def _describe_outcome(result: VerificationResult) -> str:
    status = click.style("ok  ", fg="green") if result.ok else click.style("FAIL", fg="red")
    details = ["edited"] if result.edited else []
    if result.steps:
        details.append(f"{result.mismatches:,} mismatches in {result.steps:,} steps")
    else:
        details.append("current" if result.ok else "not run")
    if result.mean_return is not None:
        details.append(f"return {result.mean_return:.6g}")
    if result.self_test is not None:
        details.append(f"self-test {'passed' if result.self_test else 'failed'}")
    location = f" on {result.chip}" if result.chip else ""
    compiler = f" ({result.compiler})" if result.compiler else ""
    return f"{status} {result.file}{location}: {', '.join(details)}{compiler}"


def _describe_footprint(result: VerificationResult) -> str | None:
    if result.max_instructions is None:
        return None
    return f"{result.chip}{', step_fixed' if result.float_step else ''}: {_describe_costs(result)}"


def _describe_float_step(result: VerificationResult) -> str | None:
    costs = result.float_step
    if costs is None or costs.max_instructions is None:
        return None
    duration = f"; the worst takes {costs.max_seconds * 1e3:.3g} ms" if costs.max_seconds else ""
    return f"{result.chip}, step (on floats): {_describe_costs(costs)}{duration}"


def _describe_costs(costs: StepCosts) -> str:
    return (
        f"{costs.flash_bytes:,} B of flash, {costs.ram_bytes:,} B of RAM with stack, "
        f"{costs.mean_instructions:,.0f} instructions a step (worst {costs.max_instructions:,})"
    )


def _describe_timing(result: VerificationResult) -> str | None:
    if result.max_seconds is None:
        return None
    if result.max_cycles is None:
        line = f"the worst step takes {result.max_seconds * 1e3:.3g} ms"
    else:
        megahertz = result.max_cycles / result.max_seconds / 1e6
        line = (
            f"{result.mean_cycles:,.0f} cycles a step (worst {result.max_cycles:,}); "
            f"at {megahertz:g} MHz the worst takes {result.max_seconds * 1e3:.3g} ms"
        )
    if result.period_seconds is None:
        return f"{line}, and the task states no period"
    comparison = "fits" if result.fits_period else click.style("DOES NOT FIT", fg="red")
    return f"{line}, which {comparison} the period of {result.period_seconds * 1e3:g} ms"
