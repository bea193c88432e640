"""Loading `file.py:Name`, and reporting the exceptions and warnings of user code."""

import hashlib
import importlib.util
import re
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from evoctl.errors import EvoctlError, InputError, make_unknown_name_error

_LIBRARY_DIRECTORIES = (
    Path(__file__).parent,
    *(Path(sysconfig.get_path(key)) for key in ("stdlib", "purelib", "platlib")),
)

# Gymnasium's Acrobot triggers this in NumPy, and its users can do nothing about it.
_IGNORED_GYMNASIUM_WARNING = "np.append converted"


class WarningRecord(NamedTuple):
    """A warning in a form that any process can unpickle."""

    message: str
    category: str
    filename: str
    line_number: int


_shown_warnings: set[WarningRecord] = set()


class _WarningDeduplicator:
    """A `warnings.showwarning` that shows each warning once. Python's registry is cleared by any filter change."""

    def __init__(self) -> None:
        self._show = warnings.showwarning

    def __call__(self, message: Warning | str, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
        text = str(message)
        if text.startswith(_IGNORED_GYMNASIUM_WARNING) and "gymnasium" in Path(filename).parts:
            return
        key = WarningRecord(re.sub(r"[-+.\d]+", "", text), category.__name__, filename, lineno)
        if key not in _shown_warnings:
            _shown_warnings.add(key)
            self._show(message, category, filename, lineno, *rest)


@contextmanager
def _deduplicate_warnings() -> Iterator[None]:
    previous = warnings.showwarning
    if not isinstance(previous, _WarningDeduplicator):
        warnings.showwarning = _WarningDeduplicator()  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = previous


def collect_warnings(records: list[WarningRecord]) -> None:
    """Append this process's warnings to `records` from now on, instead of printing them."""

    def append_warning(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        records.append(WarningRecord(str(message), category.__name__, filename, lineno))

    warnings.showwarning = append_warning  # type: ignore[assignment]


def show_warnings(records: list[WarningRecord]) -> None:
    """Show those of another process's warnings that this process has not shown yet."""
    with _deduplicate_warnings():
        for message, category, filename, line_number in records:
            warnings.showwarning(message, type(category, (Warning,), {}), filename, line_number)


def find_local_module(reference: str) -> Path | None:
    """Return the source file of `module` in the id `module:Env-v0`, if it is under the current directory."""
    module, separator, _ = reference.partition(":")
    if not separator or not all(part.isidentifier() for part in module.split(".")):
        return None
    stem = Path.cwd().joinpath(*module.split("."))
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


def is_file_reference(reference: str) -> bool:
    return reference.lower().endswith(".py") or ".py:" in reference.lower()


def is_same_reference(first: str, second: str) -> bool:
    """Return whether two references are equal, after resolving the paths of file references."""
    if is_file_reference(first) and is_file_reference(second):
        return Path(first).resolve() == Path(second).resolve()
    return first == second


def load_object(reference: str) -> Any:
    """Return the object named by `reference`, as in `file.py:Name`. The file may import its sibling modules."""
    file, _, name = reference.rpartition(":")
    if not file.lower().endswith(".py"):
        file = reference[: reference.lower().rindex(".py") + len(".py")]
        raise InputError(f"Name the object to load, after one colon, as in {file}:Name.")
    module = _load_module(file)
    namespace = vars(module)
    if name not in namespace:
        local_names = [key for key, value in namespace.items() if getattr(value, "__module__", "") == module.__name__]
        raise make_unknown_name_error(f"name in {file}:", name, local_names)
    return namespace[name]


def _load_module(file: str) -> ModuleType:
    """Return the module of `file`, which is executed once for each distinct content."""
    path = Path(file).resolve()
    if not path.is_file():
        raise InputError(f"There is no file {file}. Paths are relative to the working directory.")
    source = path.read_bytes()
    name = "evoctl_user_" + hashlib.sha256(bytes(path) + source).hexdigest()[:12]
    if name in sys.modules:
        return sys.modules[name]
    spec = ModuleSpec(name, SourceFileLoader(name, str(path)), origin=str(path))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        with wrap_user_errors(f"Loading {file}", InputError):
            exec(compile(source, path, "exec"), vars(module))
    except BaseException as error:
        del sys.modules[name]
        if isinstance(error, SystemExit):
            raise InputError(f'{file} exits when it is loaded. Put that under `if __name__ == "__main__":`.') from error
        raise
    return module


@contextmanager
def wrap_user_errors(activity: str, error_type: type[EvoctlError] = EvoctlError) -> Iterator[None]:
    """Convert an exception to an `error_type` that names `activity` and the last line of user code in the traceback.

    An EvoctlError keeps its type. Each warning is shown only once.
    """
    try:
        with _deduplicate_warnings():
            yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if not _is_library_file(frame.filename)]
        if isinstance(error, EvoctlError) and (not user_frames or error.__cause__):
            raise
        frame = (user_frames or frames)[-1]
        location = f"\n  {Path(frame.filename).name}, line {frame.lineno}: {frame.line}"
        if isinstance(error, EvoctlError):
            raise type(error)(f"{error}{location}") from error
        location = "" if isinstance(error, SyntaxError) else location
        raise error_type(f"{activity} raised {type(error).__name__}: {error}{location}") from error


def _is_library_file(filename: str) -> bool:
    return filename.startswith("<") or any(Path(filename).is_relative_to(root) for root in _LIBRARY_DIRECTORIES)
