from contextlib import ExitStack, closing

import pytest

from tests.board import boards
from tests.board.rigs import Motor, create_pid_run


@pytest.fixture(scope="session")
def build_sketch(tmp_path_factory):
    """Return `boards.build_sketch` with a cache, and with one directory, so that the Arduino core is compiled once."""
    directory = tmp_path_factory.mktemp("arduino")
    sketches = {}

    def build_cached(controller, edits=boards.WIRING):
        key = (controller.fingerprint, tuple(edits))
        if key not in sketches:
            sketches[key] = boards.build_sketch(directory, controller, edits)
        return sketches[key]

    return build_cached


@pytest.fixture
def start_board(tmp_path_factory, monkeypatch, build_sketch):
    """Return a function that starts a `TerminalBoard` of a kind, with a controller and optionally a task."""
    # The PC's timeouts are in real time, in which an emulator on a loaded machine can pause for long.
    for name in (
        "connection.HANDSHAKE_TIMEOUT",
        "connection.REPLY_TIMEOUT",
        "capture.REPLY_TIMEOUT",
        "ports._WRITE_TIMEOUT",
    ):
        monkeypatch.setattr(f"evoctl.board.{name}", 300.0)

    def start(kind, controller, task=None):
        rig = boards.Rig(controller, task)
        if kind == "uno":
            machine = boards.UnoMachine(build_sketch(controller), controller, rig)
        else:
            build_firmware = boards.build_host_firmware if kind == "host" else boards.Stm32Firmware
            machine = boards.LockstepMachine(build_firmware(tmp_path_factory.mktemp(kind), controller), controller, rig)
        return stack.enter_context(closing(boards.TerminalBoard(machine, controller)))

    with ExitStack() as stack:
        yield start


@pytest.fixture(scope="session")
def motor_run(tmp_path_factory):
    return create_pid_run(tmp_path_factory.mktemp("motor"), Motor)


@pytest.fixture(scope="session")
def retuned_run(tmp_path_factory):
    """Return a run with the architecture of `motor_run`, and other weights."""
    return create_pid_run(tmp_path_factory.mktemp("retuned"), Motor, gains=(12.0, 5.0, 0.2))
