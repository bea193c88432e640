"""Serialization of a task for another process, which may be on a machine that has none of the user's files."""

import importlib.util
import pickle
import sys
import tempfile
import weakref
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium

from evoctl.tasks.loading import get_object_name
from evoctl.tasks.task import Task
from evoctl.user_code import find_local_module, is_file_reference


class SerializedTask:
    """A pickled Task with its source files. Deserialization executes the module again, for its import side effects."""

    def __init__(self, task: Task) -> None:
        self._pickled_task = cloudpickle.dumps(replace(task, training_simulation=None, reference_simulation=None))
        self._snapshot = _get_snapshot(task)
        # Ids that a script or a notebook registered. One that cannot be pickled matters only if the task uses it.
        self._pickled_specs: dict[str, bytes] = {}
        for env_id, spec in gymnasium.registry.items():
            with suppress(Exception):
                self._pickled_specs[env_id] = cloudpickle.dumps(spec)

    def deserialize(self) -> Task:
        if self._snapshot:
            self._snapshot.load()
        for env_id in self._pickled_specs.keys() - gymnasium.registry.keys():
            with suppress(Exception):
                gymnasium.registry[env_id] = pickle.loads(self._pickled_specs[env_id])
        task: Task = pickle.loads(self._pickled_task)
        return task


class _SourceSnapshot:
    """The contents of the Python file at `path`, and of the loaded modules in its directory."""

    def __init__(self, path: Path) -> None:
        self._directory = path.parent
        self._file_name = path.name
        modules = list(sys.modules.items())
        module_paths = {name: Path(file) for name, module in modules if (file := _get_module_file(module))}
        self._module_names = [name for name, file in module_paths.items() if file == path and name != "__main__"]
        local_paths = [file for name, file in module_paths.items() if self._is_local_module(name, file)]
        self._contents = {
            file.relative_to(self._directory).as_posix(): file.read_bytes() for file in (path, *local_paths)
        }

    def load(self) -> None:
        """Execute the file: in its own directory, where data may be too, if nothing has changed, or else in a copy."""
        directory = self._directory
        if all(_has_content(directory / name, content) for name, content in self._contents.items()):
            sys.path.append(str(directory))
        else:
            self._temporary_directory = tempfile.TemporaryDirectory(prefix="evoctl-task-")
            directory = Path(self._temporary_directory.name)
            for name, content in self._contents.items():
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).write_bytes(content)
            sys.path.insert(0, str(directory))
        path = directory / self._file_name
        spec = importlib.util.spec_from_file_location(self._module_names[-1], path)
        assert spec
        module = importlib.util.module_from_spec(spec)
        sys.modules.update(dict.fromkeys(self._module_names, module))
        exec(compile(self._contents[self._file_name], path, "exec"), vars(module))

    def _is_local_module(self, name: str, file: Path) -> bool:
        stem = self._directory.joinpath(*name.split("."))
        return file in (stem.with_suffix(".py"), stem / "__init__.py") and name.partition(".")[0] != "evoctl"


_snapshots: dict[int, _SourceSnapshot] = {}  # by the id of the task


def _get_snapshot(task: Task) -> _SourceSnapshot | None:
    """Return the source of `task`, read once, so that a file edited during a run reaches none of its workers."""
    if id(task) not in _snapshots and (path := _find_source_file(task)):
        _snapshots[id(task)] = _SourceSnapshot(path)
        weakref.finalize(task, _snapshots.pop, id(task))
    return _snapshots.get(id(task))


def _find_source_file(task: Task) -> Path | None:
    """Return the file of `file.py:Name`, or of `module:Env-v0` if `module` was imported from ./module.py."""
    if is_file_reference(task.name):
        return Path(task.name.rpartition(":")[0]).resolve()
    path = find_local_module(task.name)
    module = sys.modules.get(task.name.partition(":")[0])
    is_imported = path and path.parent == Path.cwd() and _get_module_file(module) == str(path)
    return path if is_imported and not get_object_name(task.name) else None


def _get_module_file(module: Any) -> str | None:
    """Return `__file__` through `vars`, because attribute access would import a lazy module."""
    return vars(module).get("__file__") if hasattr(module, "__dict__") else None


def _has_content(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content
