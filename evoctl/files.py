"""Atomic writes, size-limited reads, the overwrite guard, and CSV and TOML formatting."""

import csv
import errno
import io
import json
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from evoctl.errors import EvoctlError, InputError


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write `content` to a temporary file and rename it to `path`, so that a failure leaves the old file intact."""
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise make_write_error(path, error) from error


def check_overwrite(path: Path, is_generated: Callable[[Path], bool], remedy: str) -> None:
    """Raise InputError unless `path` is unused, or is a file for which `is_generated(path)` is true.

    A directory or a dangling symbolic link is refused without a call to `is_generated`.
    `remedy` is the last sentence of the error message.
    """
    if not path.exists(follow_symlinks=False):
        return
    try:
        if path.is_file() and is_generated(path):
            return
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}. It is left alone. {remedy}") from error
    raise InputError(f"{path} was not made by evoctl for this purpose, or was edited, so it is left alone. {remedy}")


def read_limited(path: Path, limit: int) -> bytes:
    """Return the content of `path`. Raise InputError if it is unreadable or larger than `limit` bytes."""
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}. Check its path.") from error
    if len(content) > limit:
        raise InputError(f"{path} is larger than {limit // 2**20} MB, the limit for this file type. Check its path.")
    return content


def make_write_error(path: Path, error: OSError) -> EvoctlError:
    """Return the error to report when writing `path` raised `error`."""
    remedy = "Choose another output directory."
    if isinstance(error, FileExistsError | NotADirectoryError):
        return EvoctlError(f"Could not write {path}: a component of {path.parent} is not a directory. {remedy}")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        remedy = "Free some space, or choose another output directory."
    return EvoctlError(f"Could not write {path}: {error.strerror}. {remedy}")


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def format_toml(table: Mapping[str, Any], path: str = "") -> str:
    """Return `table` as TOML, omitting None values. `path` is the dotted name of a nested table."""
    lines = []
    subtables = []
    for name, value in table.items():
        # Strings, numbers and lists have the same syntax in JSON and TOML.
        key = name if name.isascii() and name.isidentifier() else json.dumps(name, ensure_ascii=False)
        if isinstance(value, Mapping):
            subtables.append(format_toml(value, f"{path}.{key}" if path else key))
        elif value is not None:
            lines.append(f"{key} = {json.dumps(value, ensure_ascii=False)}\n")
    return (f"\n[{path}]\n" if path and lines else "") + "".join(lines + subtables)
