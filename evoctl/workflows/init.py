"""`evoctl init`: creates a project from templates."""

import os
from pathlib import Path

from evoctl.codegen.rendering import render_template
from evoctl.errors import InputError
from evoctl.files import write_atomically

_FILE_NAMES = ("plant.py", "evoctl.toml", "test_sil.py")


def init(dir: str | os.PathLike[str] = ".") -> list[Path]:
    """Write an example plant, its settings and a test of its export into `dir`, and return their paths."""
    paths = [Path(dir, name) for name in _FILE_NAMES]
    if existing_paths := [str(path) for path in paths if path.exists()]:
        raise InputError(
            f"{', '.join(existing_paths)} would be overwritten. Name a new directory, as in `evoctl init new_rig`."
        )
    for path in paths:
        write_atomically(path, render_template(f"init/{path.name}.j2"))
    return paths
