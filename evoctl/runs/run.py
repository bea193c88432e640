"""Run directories: creation, locking, listing and opening. None is overwritten, and opening one runs no code."""

import itertools
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoctl.controllers.controller import Controller
from evoctl.errors import InputError, suggest_name
from evoctl.files import make_write_error, write_atomically

RUNS_DIRECTORY = Path("runs")
INDEX_FILE = (
    RUNS_DIRECTORY / ".index"
)  # the paths of the runs that finished outside runs/, one JSON string on each line

# The files of a run directory.
CONTROLLER_FILE = "controller.json"
SETTINGS_FILE = "settings.toml"
HISTORY_FILE = "history.csv"
CHECKPOINT_FILE = "checkpoint.npz"
START_FILE = "start.json"  # a copy of the controller of `start_from`
MIGRATED_START_FILE = "earlier.json"  # the controller from which a resumed run of evoctl 0.1.0 continued
INPUTS_FILE = "inputs.csv"
STATUS_FILE = "status.json"

_EXPORT_SUFFIXES = (".h", ".c", ".py", ".ino")
_LIST_HINT = "`evoctl list` shows the existing runs."

RunSource = str | os.PathLike[str] | None

_log = logging.getLogger("evoctl")


class RunStatus(NamedTuple):
    directory: Path
    finished: bool
    time: float  # POSIX seconds at which the run finished, or else started


@dataclass(frozen=True)
class Run:
    directory: Path
    controller: Controller
    task_source: Any = None  # the `task` argument of `train`, if the run was opened from its result

    def load_inputs(self) -> NDArray[np.float32] | None:
        """Return the inputs that a fitted run stores for `verify`, with shape (rows, inputs), or None."""
        path = self.directory / INPUTS_FILE
        try:
            rows = np.loadtxt(path, np.float32, delimiter=",", skiprows=1, ndmin=2) if path.exists() else None
            return rows if rows is None else rows.reshape(len(rows), len(self.controller.contract.inputs))
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}. Restore it, or delete it.") from error


def open_run(source: RunSource = None) -> Run:
    """Return the run at `source`, a run directory or a controller file. None means the last finished run."""
    path = find_last_finished_run() if source is None else Path(source)
    if path.is_file() and path.suffix.lower() in _EXPORT_SUFFIXES:
        raise InputError(
            f"{path} is not a run. Name a directory under {RUNS_DIRECTORY}/; exports are chosen by --name and --dir."
        )
    if path.is_file():
        return Run(path.parent, Controller.load(path))
    directory = find_run_directory(path)
    if not (directory / CONTROLLER_FILE).exists():
        raise InputError(f"{path} is not a run: it has no {CONTROLLER_FILE}. {_LIST_HINT}")
    return Run(directory, Controller.load(directory / CONTROLLER_FILE), getattr(source, "task_source", None))


def find_run_directory(source: str | os.PathLike[str]) -> Path:
    """Return the directory `source`, which may also be relative to runs/."""
    path = Path(source)
    for directory in (path, RUNS_DIRECTORY / path):
        if directory.exists():
            return directory
    suggestion = suggest_name(path, (str(status.directory) for status in list_runs()))
    raise InputError(f"{path} is not a run: there is no such directory.{suggestion} {_LIST_HINT}")


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The operating system releases it if this process is killed."""
    from filelock import FileLock, Timeout

    lock = FileLock(directory / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another process is training in {directory}. Wait for it, or use another run.") from None
    try:
        yield
    finally:
        lock.release()


def find_last_finished_run() -> Path:
    """Return the directory of the run that finished last, of those that `list_runs` finds."""
    statuses = list_runs()
    finished = [status for status in statuses if status.finished]
    if not statuses:
        raise InputError(
            f"There is no run under ./{RUNS_DIRECTORY}/. Run `evoctl train` first, or name a run directory."
        )
    if not finished:
        raise InputError(
            f"No run has finished: {statuses[-1].directory} is still in training, or has failed. "
            "Name it to use its best controller so far."
        )
    if not statuses[-1].finished:
        _log.warning("Skipping %s, which is still in training, or has failed.", statuses[-1].directory)
    return finished[-1].directory


def list_runs() -> list[RunStatus]:
    """Return the runs under runs/ and those that finished elsewhere from this working directory, oldest first.

    The order comes from each run's status file, because copying a directory changes its modification times. Runs
    without that file, such as those of evoctl 0.1.0, come first.
    """
    directories = [*sorted(file.parent for file in RUNS_DIRECTORY.glob(f"*/{CONTROLLER_FILE}")), *_read_index()]
    statuses = {path: _read_status(path) for path in directories if (path / CONTROLLER_FILE).is_file()}
    recorded = sorted(filter(None, statuses.values()), key=lambda status: status.time)
    return _infer_statuses([path for path, status in statuses.items() if status is None]) + recorded


def mark_started(directory: Path) -> None:
    """Record that the run in `directory` is in training, which excludes it from `find_last_finished_run`."""
    write_atomically(directory / STATUS_FILE, _format_status(finished=False))


def mark_finished(directory: Path) -> None:
    """Record that the run in `directory` has finished now, and add it to the index if it is outside runs/."""
    write_atomically(directory / STATUS_FILE, _format_status(finished=True))
    resolved = directory.resolve()
    if resolved.parent == RUNS_DIRECTORY.resolve():
        return
    # A relative path stays valid when the project is moved.
    path = resolved.relative_to(Path.cwd()) if resolved.is_relative_to(Path.cwd()) else resolved
    try:
        RUNS_DIRECTORY.mkdir(exist_ok=True)
        with INDEX_FILE.open("a", encoding="utf-8") as file:  # appending loses no entry of a concurrent run
            file.write(json.dumps(path.as_posix()) + "\n")
    except OSError as error:
        _log.warning("Cannot write %s (%s), so other commands need %s as their RUN.", INDEX_FILE, error.strerror, path)


def _format_status(*, finished: bool) -> str:
    return json.dumps({"finished": finished, "time": datetime.now(UTC).isoformat()}) + "\n"


def _read_status(directory: Path) -> RunStatus | None:
    """Return the status that is recorded in `directory`, or None if its status file is missing or invalid."""
    try:
        stored = json.loads((directory / STATUS_FILE).read_bytes())
        return RunStatus(directory, bool(stored["finished"]), datetime.fromisoformat(stored["time"]).timestamp())
    except OSError, ValueError, LookupError, TypeError:
        return None


def _read_index() -> Iterator[Path]:
    """Yield the paths in the index, skipping invalid lines such as the markers of a merge conflict."""
    for line in INDEX_FILE.read_bytes().splitlines() if INDEX_FILE.is_file() else ():
        with suppress(ValueError, TypeError):
            yield Path(json.loads(line))


def _infer_statuses(directories: list[Path]) -> list[RunStatus]:
    """Return statuses for `directories` that record none: by modification time, with numbered runs in numeric order."""
    times = {path: (path / CONTROLLER_FILE).stat().st_mtime for path in directories}
    numbered = sorted(filter(_get_run_number, directories), key=_get_run_number)
    times |= zip(numbered, sorted(times[path] for path in numbered), strict=True)
    ordered = sorted(directories, key=lambda path: (times[path], _get_run_number(path)))
    return [RunStatus(path, finished=True, time=times[path]) for path in ordered]


def _get_run_number(directory: Path) -> int:
    """Return the number that starts the name of `directory`, as in 012-servo, or 0 if there is none."""
    match = re.match(r"\d+(?=-)", directory.name)
    return int(match[0]) if match else 0


def create_run_directory(out: RunSource, subject: str) -> Path:
    """Reserve and return `out` if it is new or empty, or for None the next number under runs/, named after `subject`.

    The status file is created exclusively, so only one of several concurrent commands gets the directory.
    """
    directory = RUNS_DIRECTORY if out is None else Path(out)
    conflict_error = InputError(
        f"{directory} already exists, and evoctl overwrites no run. Give --out a new directory."
    )
    if out is not None and directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise conflict_error
    try:
        directory.mkdir(parents=True, exist_ok=True)
        directory = _create_numbered_directory(subject) if out is None else directory
        with suppress(FileExistsError), (directory / STATUS_FILE).open("x", encoding="utf-8") as file:
            file.write(_format_status(finished=False))
            return directory
    except OSError as error:
        raise make_write_error(directory, error) from error
    raise conflict_error


def remove_reservation(directory: Path) -> None:
    """Remove a `directory` from `create_run_directory` in which nothing was saved."""
    (directory / STATUS_FILE).unlink()
    directory.rmdir()


def _create_numbered_directory(subject: str) -> Path:
    slug = re.sub(r"[^\w-]+", "-", re.split(r"[:/\\]", subject)[-1]).strip("-")[:40]
    for number in itertools.count(max(map(_get_run_number, RUNS_DIRECTORY.iterdir()), default=0) + 1):
        directory = RUNS_DIRECTORY / f"{number:03}-{slug}"
        with suppress(FileExistsError):  # another run took the number first
            directory.mkdir()
            break
    return directory
