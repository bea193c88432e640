"""The `train` command."""

import shlex
from typing import TYPE_CHECKING, Any

import click

from evoctl.cli.common import format_count, json_option, print_json, print_note, redirect_stdout_to_stderr
from evoctl.cli.evaluate import describe_episodes, describe_return, format_requirements
from evoctl.cli.export import show_export
from evoctl.cli.verify import show_verification

if TYPE_CHECKING:
    from evoctl.workflows.train import Trained


@click.command("train")
@click.argument("task", required=False)
@click.option("--controller", metavar="SPEC", help="auto (the default), linear, mlp:16, rnn:4... See `evoctl list`.")
@click.option("--optimizer", metavar="NAME", help="auto (the default), cmaes, pso... See `evoctl list`.")
@click.option("--precision", metavar="P", help="float32 (the default), int16 or int8.")
@click.option("--seed", type=int, help="Fixes the result. The default is 0.")
@click.option("--population", type=int, help="Candidates in each generation.")
@click.option("--episodes", type=int, help="Episodes for each candidate.")
@click.option("--generations", type=int, help="Run this many generations.")
@click.option("--evaluations", type=int, help="Evaluate about this many candidates.")
@click.option("--time", type=float, metavar="SECONDS", help="Train for this long.")
@click.option("--stop-at", type=float, metavar="R", help="Stop at this validation return; exit 1 if it is missed.")
@click.option("--max-steps", type=int, help="Truncate episodes after this many steps.")
@click.option("--stress/--no-stress", default=None, help="Train a Plant on stress episodes too (the default), or not.")
@click.option("--workers", type=int, help="Cores to use. The default is all.")
@click.option("--device", metavar="NAME", help="cpu (the default), or cuda to run a compiled plant on an NVIDIA GPU.")
@click.option("--ray", metavar="ADDRESS", help="Run the episodes on this Ray cluster. `local` starts one.")
@click.option("--start-from", metavar="RUN", help="Start training from this run's controller.")
@click.option("--resume", metavar="RUN", help="Continue a stopped run, with the result of an uninterrupted one.")
@click.option("--config", metavar="FILE", help="Settings to use instead of ./evoctl.toml.")
@click.option("--out", metavar="RUN", help="The directory to create, instead of one under runs/.")
@click.option("--export", "should_export", is_flag=True, help="If it succeeds, export C and Python and verify both.")
@json_option
def train_command(task: str | None, should_export: bool, as_json: bool, **settings: Any) -> None:
    """Evolve a controller and save it as a run.

    TASK is a Gymnasium id, a built-in plant, or file.py:Name. The default is the task in ./evoctl.toml, else
    CartPole-v1. With no budget, training stops when it no longer improves. Ctrl-C keeps the best controller so far.
    """
    from evoctl.cli.progress import show_progress
    from evoctl.workflows.train import train

    with show_progress() as progress, redirect_stdout_to_stderr():
        trained = train(task, progress=progress, **settings)
    if not as_json:
        _print_summary(trained)
    for line in (*trained.notes, *trained.errors):
        print_note(line)
    is_ok = not (trained.missed_target or trained.errors) and all(result.passed for result in trained.requirements)
    extra_results = {}
    export_command = f"evoctl export {shlex.quote(str(trained.run))}"
    if trained.export_blocker:
        if should_export:
            print_note(
                f"The controller was not exported, because {trained.export_blocker}. To override: {export_command}"
            )
            is_ok = False
    elif should_export:
        from evoctl.workflows.export import export, list_default_targets
        from evoctl.workflows.verify import verify

        show_export(export(trained, list_default_targets()), quiet=as_json)
        with redirect_stdout_to_stderr():
            verified = extra_results["verify"] = verify(trained)
        show_verification(verified, quiet=as_json)
        is_ok = is_ok and verified.ok
    elif not as_json:
        click.echo(f"Next: {export_command} --target c")
    if as_json:
        print_json(trained, **extra_results)
    if trained.missed_target:
        print_note(f"The target was missed: the best validation return was {trained.validation_return:.6g}.")
    if not is_ok:
        raise SystemExit(1)


def _print_summary(trained: Trained) -> None:
    click.echo(f"Trained {trained.controller} with {format_count(trained.weights, 'weight')} on {trained.task}")
    click.echo(
        f"  search  {trained.stopped} after {trained.seconds:.2f} s: "
        f"{format_count(trained.generations, 'generation')}, "
        f"{format_count(trained.evaluations, 'evaluation')}, {format_count(trained.steps, 'step')}"
    )
    for name, constant in trained.constants.items():
        click.echo(f"  tuned   {name} = {constant.value:.6g} {constant.unit}".rstrip())
    if trained.test_episodes:
        solved_suffix = {None: "", True: "; solved", False: "; not solved"}[trained.solved]
        click.echo(f"  test    return {describe_return(trained, trained.test_episodes)}{solved_suffix}")
        click.echo(f"          episodes {describe_episodes(trained)}")
        if trained.beats_constant_action is not None:
            click.echo(f"          the best constant action returns {trained.constant_action_return:.6g}")
    if score := trained.weakest_stress_case:
        outcome = (
            f"{score.failure_rate:.1%} fail" if score.success_rate is None else f"{score.success_rate:.1%} succeed"
        )
        click.echo(f"  stress  the weakest case is {score.case}: {outcome}, return {score.mean_return:.6g}")
    for index, line in enumerate(format_requirements(trained.requirements)):
        click.echo(f"  {'' if index else 'require':8}{line}")
    click.echo(f"  saved   {trained.run}")
