"""`evoctl upload`: replaces the weights on a board, in RAM."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from evoctl.board.emulated import EMULATED_PORT, HostFirmware
from evoctl.board.session import connect_to_board
from evoctl.codegen.arduino import get_library_paths
from evoctl.codegen.checksum import Integrity, inspect_file
from evoctl.codegen.link import get_link_path
from evoctl.codegen.link_protocol import Mode
from evoctl.codegen.names import check_export_name
from evoctl.runs.run import RunSource, open_run
from evoctl.verification.toolchain import find_host_compiler
from evoctl.workflows.export import DEFAULT_DIR, DEFAULT_NAME


@dataclass(frozen=True)
class UploadResult:
    """The result of `upload`."""

    run: Path
    port: str
    fingerprint: str  # of the controller that the board now runs
    previous_fingerprint: str
    weights: int
    size_bytes: int
    armed: bool  # whether the board is in control of its plant, now with these weights
    notes: list[str] = field(default_factory=list)


def upload(
    run: RunSource,
    *,
    port: str | os.PathLike[str],
    baud: int | None = None,
    name: str = DEFAULT_NAME,
    dir: str | os.PathLike[str] = DEFAULT_DIR,
) -> UploadResult:
    """Replace the weights on the board on `port` with those of `run`, until its next reset, and return the result.

    Raise InputError, with nothing changed, if the board has another architecture. The emulated board is built from the
    link header `name` in `dir` if there is one, and otherwise from `run`.
    """
    check_export_name(name)
    loaded_run = open_run(run)
    controller = loaded_run.controller
    notes = []
    firmware = None
    if port == EMULATED_PORT:
        header = _find_link_header(Path(dir), name)
        firmware = HostFirmware(header, name, find_host_compiler()) if header else None
        notes.append(f"The emulated board was built from {header or loaded_run.directory}, and ends with this command.")
    with connect_to_board(controller, port, baud, firmware=firmware) as connection:
        previous_fingerprint = connection.fingerprint
        size_bytes = connection.upload_weights(controller)
        is_armed = connection.request_status().mode is not Mode.DISARMED
    return UploadResult(
        loaded_run.directory,
        os.fspath(port),
        controller.fingerprint,
        previous_fingerprint,
        len(controller.weights),
        size_bytes,
        is_armed,
        notes,
    )


def _find_link_header(directory: Path, name: str) -> Path | None:
    """Return the most recently exported link header `name` in `directory`, or None if there is none."""
    paths = (directory / path for path in (get_link_path(name), get_library_paths(name)[1]))
    exported = [path for path in paths if inspect_file(path).integrity is not Integrity.FOREIGN]
    return max(exported, key=lambda path: path.stat().st_mtime_ns, default=None)
