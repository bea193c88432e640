from typing import Any

import click

from evoctl.cli.board_options import baud_option, create_port_option
from evoctl.cli.common import dir_option, format_count, json_option, name_option, print_json, print_note


@click.command("upload", short_help="Replace the weights on a board, without flashing it.")
@click.argument("run")
@create_port_option(required=True)
@baud_option
@name_option
@dir_option
@json_option
def upload_command(run: str, as_json: bool, **options: Any) -> None:
    """Replace the weights on a board with those of a run that has the same architecture.

    They go to RAM, are checked, and take effect between two steps. A reset returns to the flashed ones.
    --name and --dir select the link header that the emulated board is built from.
    """
    from evoctl.workflows.upload import upload

    result = upload(run, **options)
    for note in result.notes:
        print_note(note)
    if as_json:
        print_json(result)
    else:
        state = "It is in control of its plant." if result.armed else "It is disarmed."
        click.echo(
            f"Uploaded {format_count(result.weights, 'weight')} ({result.size_bytes:,} B) to {result.port}. "
            f"The board runs {result.run} until its next reset. {state}"
        )
