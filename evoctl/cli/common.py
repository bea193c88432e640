"""The options and the output functions that several commands use."""

import dataclasses
import json
import logging
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import click

run_argument = click.argument("run", required=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")
task_option = click.option("--task", metavar="TASK", help="Use this task instead of the run's.")
name_option = click.option("--name", default="controller", show_default=True, help="File name and C symbol prefix.")
dir_option = click.option(
    "--dir", metavar="DIR", default="firmware_out", show_default=True, help="The export directory."
)


def print_note(text: str) -> None:
    """Print `text` to stderr."""
    click.echo(text, err=True)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_note(self.format(record))


@contextmanager
def print_log_records() -> Iterator[None]:
    """Print evoctl's log records of level INFO and above to stderr, within the context."""
    logger = logging.getLogger("evoctl")
    handler = _StderrHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        logger.removeHandler(handler)


def redirect_stdout_to_stderr() -> AbstractContextManager[Any]:
    """Return a context that redirects stdout to stderr, so that prints in user code do not mix with the result."""
    return redirect_stdout(sys.stderr)


def resolve_run(run: str | None) -> str:
    """Return `run`, or if it is None, the last finished run, which is named on stderr."""
    from evoctl.runs.run import find_last_finished_run

    if run is None:
        run = str(find_last_finished_run())
        print_note(f"Using the last finished run, {run}")
    return run


def print_json(result: Any, **extra_fields: Any) -> None:
    """Print `result`, a dataclass or a dict, and `extra_fields` as one JSON object."""
    click.echo(json.dumps(_convert_to_json(result) | _convert_to_json(extra_fields), indent=2))


def _convert_to_json(value: Any) -> Any:
    """Return `value` in types that JSON can encode. NaN and infinity become None."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
    if isinstance(value, dict):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_table(rows: Sequence[Sequence[str]], alignments: str) -> Iterator[str]:
    """Yield the lines of a table of `rows`. `alignments` has a < or a > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignments, widths, strict=True)
        yield "  ".join(f"{cell:{alignment}{width}}" for cell, alignment, width in cells).rstrip()
