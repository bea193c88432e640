from typing import TYPE_CHECKING

import click

from evoctl.cli.common import dir_option, json_option, name_option, print_json, print_note, resolve_run, run_argument

if TYPE_CHECKING:
    from evoctl.workflows.export import ExportResult


@click.command("export", short_help="Write a C header, a Python module or an Arduino library.")
@run_argument
@click.option(
    "--target",
    "targets",
    metavar="c|python|link|arduino",
    multiple=True,
    help="Repeatable. The default is c and python.",
)
@name_option
@dir_option
@json_option
def export_command(run: str | None, targets: tuple[str, ...], name: str, dir: str, as_json: bool) -> None:
    """Write a run's controller as a C header, a Python module, a header with the board link, or an Arduino library."""
    from evoctl.workflows.export import DEFAULT_TARGETS, export

    result = export(resolve_run(run), targets or DEFAULT_TARGETS, name=name, dir=dir)
    show_export(result, quiet=as_json)
    if as_json:
        print_json(result)


def show_export(result: ExportResult, *, quiet: bool) -> None:
    """Print the notices of `result` to stderr and, unless `quiet`, the written paths to stdout."""
    for path in result.replaced:
        print_note(f"Replaced {path}, which held another run's controller.")
    for original, backup in result.backups.items():
        print_note(f"{original} was edited, or had no checksum. Its previous content is now in {backup}.")
    for path in result.kept:
        print_note(f"Kept {path}, which has been edited. Delete it to get a new one.")
    if not quiet:
        for path in result.files:
            click.echo(f"Wrote {path}")
