import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from evoctl.cli.common import (
    format_count,
    format_table,
    json_option,
    print_json,
    print_note,
    redirect_stdout_to_stderr,
    resolve_run,
    run_argument,
    task_option,
)

if TYPE_CHECKING:
    from evoctl.analysis.worst_case import WorstCase
    from evoctl.rollouts.evaluation import Evaluation
    from evoctl.training.requirement_check import RequirementResult
    from evoctl.workflows.evaluate import RunEvaluation
    from evoctl.workflows.train import Trained


@click.command("eval")
@run_argument
@click.option("--episodes", default=100, show_default=True, help="Number of episodes.")
@click.option("--seed", default=0, show_default=True, help="Seed of the first episode; the others count up from it.")
@click.option("--log", metavar="FILE", help="Write every step as CSV, which `evoctl fit` can learn from.")
@click.option("--stress", is_flag=True, help="Also score each stress case: more delay, another gain, and so on.")
@click.option("--worst-case", is_flag=True, help="Also search the declared ranges for the worst episode, and save it.")
@click.option("--episode", metavar="FILE", help="Run only the episode that --worst-case saved in FILE.")
@click.option("--requirements", metavar="FILE", help="Check the [requirements] of this file instead of the run's.")
@task_option
@json_option
def eval_command(run: str | None, as_json: bool, **options: Any) -> None:
    """Score a run's controller on fresh episodes."""
    from evoctl.cli.progress import show_progress
    from evoctl.workflows.evaluate import evaluate

    with show_progress(), redirect_stdout_to_stderr():
        run = resolve_run(run)
        result = evaluate(run, **options)
    if options["log"] is not None:
        print_note(f"Wrote {options['log']}")
    if as_json:
        print_json(result, margins=[margins.to_json() for margins in result.margins])
    else:
        click.echo(f"Return {describe_return(result, result.episodes)}\nEpisodes {describe_episodes(result)}")
        for margins in result.margins:
            click.echo("\n".join(margins.format_lines()))
        if result.requirements:
            click.echo("\n  ".join(["Requirements, at their worst:", *format_requirements(result.requirements)]))
        if result.stress:
            click.echo("\n".join(["", *_format_stress_table(result)]))
        if result.worst_case:
            command = ["evoctl", "eval", run, *(["--task", options["task"]] if options["task"] else [])]
            click.echo("\n".join(["", *_format_worst_case(result.worst_case, command)]))
    for line in (*result.notes, *result.errors):
        print_note(line)
    if result.errors or not all(item.passed for item in result.requirements):
        raise SystemExit(1)


def _format_stress_table(result: RunEvaluation) -> Iterator[str]:
    rows = [["Stress case", "Success", "Failed", "Return", ""]]
    for score in result.stress:
        success_text = "-" if score.success_rate is None else f"{score.success_rate:.1%}"
        remark = "changes nothing here" if not score.applies else "longer episodes" if score.case == "duration" else ""
        rows.append([score.case, success_text, f"{score.failure_rate:.1%}", f"{score.mean_return:.6g}", remark])
    return format_table(rows, "<>>><")


def _format_worst_case(worst_case: WorstCase, eval_command: list[str]) -> Iterator[str]:
    """Yield the lines about `worst_case`. `eval_command` evaluates the same run on the same task."""
    yield worst_case.describe_outcome()
    rows = [
        [f"  {item.kind}", item.name, item.format_value(), f"(range {item.format_range()})" if item.range else ""]
        for item in worst_case.conditions
    ]
    if rows:
        yield from format_table(rows, "<<<<")
    if specialist_text := worst_case.describe_specialist():
        yield specialist_text
    yield f"Replay: {shlex.join([*eval_command, '--episode', str(worst_case.file), '--log', 'worst_case.csv'])}"


def format_requirements(results: Sequence[RequirementResult]) -> Iterator[str]:
    """Yield a line for each of `results`."""
    rows = [
        ["pass" if item.passed else "FAIL", item.name, item.format_value(), item.format_limit()] for item in results
    ]
    return format_table(rows, "<<><")


def describe_return(result: Evaluation | Trained, episode_count: int) -> str:
    success_text = "" if result.success_rate is None else f", {result.success_rate:.1%} of them successful"
    deviation_text = f"standard deviation {result.std_return:.3g}"
    return f"{result.mean_return:.6g} ({deviation_text}) over {format_count(episode_count, 'episode')}{success_text}"


def describe_episodes(result: Evaluation | Trained) -> str:
    failure_text = "" if result.failure_rate is None else f", {result.failure_rate:.1%} failed"
    fault_text = format_count(result.fault_steps, "fault step")
    return f"last {result.mean_episode_steps:,.1f} steps on average{failure_text}, {fault_text}"
