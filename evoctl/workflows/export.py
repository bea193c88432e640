"""`evoctl export`: writes a controller as source code."""

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from evoctl.codegen.arduino import get_library_paths, render_arduino_library
from evoctl.codegen.c import render_c_header
from evoctl.codegen.checksum import Integrity, inspect_file
from evoctl.codegen.link import get_link_path, render_link_header
from evoctl.codegen.names import check_export_name
from evoctl.codegen.python import render_python_module
from evoctl.controllers.controller import Controller
from evoctl.errors import make_unknown_name_error
from evoctl.files import check_overwrite, write_atomically
from evoctl.runs.run import RunSource, open_run

DEFAULT_NAME = "controller"
DEFAULT_DIR = "firmware_out"
DEFAULT_TARGETS = ("c", "python")

# For each target, a function of (controller, name) that returns the text of each file by its relative path.
TARGETS: dict[str, Callable[[Controller, str], dict[str, str]]] = {
    "c": lambda controller, name: {f"{name}.h": render_c_header(controller, name)},
    "python": lambda controller, name: {f"{name}.py": render_python_module(controller, name)},
    "link": lambda controller, name: {get_link_path(name): render_link_header(controller, name)},
    "arduino": render_arduino_library,
}


@dataclass(frozen=True)
class ExportResult:
    """The result of `export`."""

    files: list[Path]
    replaced: list[Path]  # files that held another controller
    kept: list[Path]  # sketches that the user has edited
    backups: dict[str, Path] = field(default_factory=dict)  # by the path of each edited or unchecksummed file


def export(
    run: RunSource = None,
    target: str | Sequence[str] = DEFAULT_TARGETS,
    *,
    name: str = DEFAULT_NAME,
    dir: str | os.PathLike[str] = DEFAULT_DIR,
) -> ExportResult:
    """Write the controller of `run` as source code for each `target`, in the directory `dir`, and return the paths.

    `name` is the file name and the prefix of the C symbols. An edited file is backed up first. If a file that evoctl
    did not generate would be overwritten, InputError is raised and nothing is written.
    """
    check_export_name(name)
    target_names = [target.lower()] if isinstance(target, str) else [item.lower() for item in target]
    for target_name in target_names:
        if target_name not in TARGETS:
            raise make_unknown_name_error("target", target_name, TARGETS)
    controller = open_run(run).controller
    texts = {
        Path(dir, file): text
        for target_name in target_names
        for file, text in TARGETS[target_name](controller, name).items()
    }
    inspections = {path: inspect_file(path) for path in texts if path.exists()}
    # The sketch is the only export that users are meant to edit.
    kept = [
        path for path in inspections if path.suffix == ".ino" and inspections[path].integrity is not Integrity.INTACT
    ]
    for path in kept:
        del texts[path], inspections[path]
    for path in inspections:
        check_overwrite(
            path,
            lambda file: inspections[file].integrity is not Integrity.FOREIGN,
            "Choose another name (--name) or dir (--dir).",
        )
    backups = {
        str(path): create_backup(path) for path in inspections if inspections[path].integrity is not Integrity.INTACT
    }
    for path, text in texts.items():
        write_atomically(path, text)
    replaced = [path for path, inspection in inspections.items() if inspection.fingerprint != controller.fingerprint]
    return ExportResult(list(texts), replaced, kept, backups)


def list_default_targets() -> list[str]:
    """Return DEFAULT_TARGETS, and each other target that was exported earlier and would otherwise become stale."""
    paths = {"link": get_link_path(DEFAULT_NAME), "arduino": get_library_paths(DEFAULT_NAME)[0]}
    return [*DEFAULT_TARGETS, *(target for target, path in paths.items() if Path(DEFAULT_DIR, path).exists())]


def create_backup(path: Path) -> Path:
    """Copy `path` to the first unused of NAME.bak, NAME.bak2 and so on, and return that path."""
    candidates = (path.with_name(f"{path.name}.bak{number if number > 1 else ''}") for number in itertools.count(1))
    backup = next(candidate for candidate in candidates if not candidate.exists(follow_symlinks=False))
    write_atomically(backup, path.read_bytes())
    return backup
