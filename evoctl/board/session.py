"""Opening a board by the name of its port, for `verify`, `capture` and `upload`."""

import os
import shlex
from collections.abc import Iterator
from contextlib import closing, contextmanager

from evoctl.board.connection import Connection
from evoctl.board.emulated import EMULATED_PORT, EmulatedPort, HostFirmware
from evoctl.board.ports import Port, SerialPort
from evoctl.codegen.link import get_link_period_us
from evoctl.codegen.link_protocol import WireFormat
from evoctl.controllers.controller import Controller
from evoctl.runs.run import Run
from evoctl.tasks.task import Task
from evoctl.validation import validate_int, validate_text
from evoctl.verification.toolchain import find_host_compiler

_BAUD_RANGE = (2400, 2**31 - 1)  # 1200 would start the bootloader of a board with native USB


def resolve_baud(controller: Controller, baud: int | None) -> int:
    """Return `baud`, or if it is None, the baud rate that the link header of `controller` has by default."""
    if baud is None:
        return WireFormat.from_controller(controller).select_baud(get_link_period_us(controller))
    return validate_int("baud (--baud)", baud, *_BAUD_RANGE)


@contextmanager
def connect_to_board(
    controller: Controller,
    port: str | os.PathLike[str],
    baud: int | None,
    *,
    cc: str | None = None,
    firmware: HostFirmware | None = None,
    task: Task | None = None,
    seed: int = 0,
) -> Iterator[Connection]:
    """Yield a connection to the board on `port`, and close the port afterwards.

    The keywords apply to the emulated board. It runs `firmware`, or else the link header of `controller` as the
    compiler `cc` builds it, and its plant is `task`, started from `seed`.
    """
    name = validate_text("port (--port)", port)
    baud = resolve_baud(controller, baud)
    opened_port: Port
    if name == EMULATED_PORT:
        firmware = firmware or HostFirmware.from_controller(controller, find_host_compiler(cc))
        opened_port = EmulatedPort(firmware, controller, task, seed)
    else:
        opened_port = SerialPort(name, baud)
    with closing(opened_port):
        yield Connection(opened_port)


def describe_mismatch(connection: Connection, run: Run) -> str | None:
    """Return why the board does not run the controller of `run`, with the remedy, or None if it does."""
    controller = run.controller
    if connection.is_running(controller):
        return None
    heading = (
        f"The board on {connection.port.name} runs the controller {connection.fingerprint}, "
        f"and {run.directory} holds {controller.fingerprint}"
    )
    if connection.has_architecture(controller):
        command = shlex.join(["evoctl", "upload", str(run.directory), "--port", connection.port.name])
        return (
            f"{heading}, which has other weights. Run `{command}`, or add upload (--upload). "
            "A reset returns the board to its flashed weights."
        )
    differences = connection.describe_differences(controller)
    return f"{heading}:\n{differences}Name the run that was flashed, or export this one and flash the board."
