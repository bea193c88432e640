"""The options of the commands that connect to a board."""

from collections.abc import Callable
from typing import Any

import click

baud_option = click.option("--baud", type=int, metavar="N", help="The baud rate. By default, that of the export.")
upload_option = click.option("--upload", is_flag=True, help="First upload the run's weights to the board.")


def create_port_option(*, required: bool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option(
        "--port", metavar="PORT", required=required, help="The board's serial device, a pyserial URL, or `emulated`."
    )
