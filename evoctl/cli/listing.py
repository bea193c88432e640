import dataclasses

import click

from evoctl.cli.common import json_option, print_json


@click.command("list")
@json_option
def list_command(as_json: bool) -> None:
    """Show the compiled tasks, controllers, optimizers and saved runs."""
    from evoctl.workflows.listing import catalogue

    listing = catalogue()
    if as_json:
        print_json(listing)
        return
    formatter = click.HelpFormatter(max_width=120)
    for section, entries in dataclasses.asdict(listing).items():
        if entries:
            with formatter.section(section.replace("_", " ").capitalize()):
                formatter.write_dl(entries.items(), col_max=40)
    click.echo(formatter.getvalue())
    click.echo("Any other Gymnasium id, or file.py:Name, is a task too.")
