"""Progress on stderr: a live line in a terminal, and periodic lines in a log."""

import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from evoctl.cli.common import print_note

if TYPE_CHECKING:
    from evoctl.training.state import GenerationRecord

_LOG_LINE_INTERVAL = 2.0  # seconds
_FIRST_STATUS_DELAY = 0.5  # seconds
_STATUS_INTERVAL = 3.0  # seconds without a line, after which a log gets the status

_progress_log = logging.getLogger("evoctl.progress")


class _ProgressStatus(logging.Handler):
    """The last generation, and the phase and episode count that `evoctl.progress` has reported since."""

    def __init__(self) -> None:
        super().__init__()
        self.generation: GenerationRecord | None = None
        self.phase = ""
        self._detail = ""
        self._start_time = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == _progress_log.name:
            self.phase = record.getMessage()
            self._detail = ""
        else:
            self._detail = record.getMessage()

    def format_line(self) -> str:
        seconds = time.monotonic() - self._start_time
        activity = ": ".join(filter(None, (self.phase, self._detail)))
        if self.generation is None:
            return f"{seconds:5.1f} s  {activity or 'starting'}"
        line = _format_record(self.generation._replace(seconds=max(seconds, self.generation.seconds)))
        return f"{line}  {activity}".rstrip()


def _format_record(record: GenerationRecord) -> str:
    return (
        f"{record.seconds:5.1f} s  generation {record.generation:,}  attempt {record.attempt} ({record.controller})  "
        f"best {record.validation_return:.5g}  {record.steps / 1e6:,.1f} M steps"
    )


@contextmanager
def show_progress() -> Iterator[Callable[[GenerationRecord], None]]:
    """Show progress until the block ends, and yield the callback for each generation."""
    status = _ProgressStatus()
    previous_level = _progress_log.level
    previous_propagate = _progress_log.propagate
    _progress_log.setLevel(logging.INFO)
    _progress_log.propagate = False
    _progress_log.addHandler(status)
    try:
        with (_show_live_line if sys.stderr.isatty() else _print_log_lines)(status) as callback:
            yield callback
    finally:
        _progress_log.removeHandler(status)
        _progress_log.setLevel(previous_level)
        _progress_log.propagate = previous_propagate


@contextmanager
def _show_live_line(status: _ProgressStatus) -> Iterator[Callable[[GenerationRecord], None]]:
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("dots")

    def render_spinner() -> Spinner:
        spinner.update(text=Text(status.format_line(), no_wrap=True))
        return spinner

    def store_generation(record: GenerationRecord) -> None:
        status.generation = record

    with Live(get_renderable=render_spinner, console=Console(stderr=True), transient=True, refresh_per_second=8):
        yield store_generation


@contextmanager
def _print_log_lines(status: _ProgressStatus) -> Iterator[Callable[[GenerationRecord], None]]:
    last_generation_seconds = -math.inf
    next_status_time = time.monotonic() + _FIRST_STATUS_DELAY
    stop_event = threading.Event()

    def print_generation(record: GenerationRecord) -> None:
        nonlocal last_generation_seconds, next_status_time
        status.generation = record
        if record.seconds >= last_generation_seconds + _LOG_LINE_INTERVAL:
            last_generation_seconds = record.seconds
            next_status_time = time.monotonic() + _STATUS_INTERVAL
            print_note(_format_record(record))

    def print_status_when_idle() -> None:
        nonlocal next_status_time
        while not stop_event.wait(_FIRST_STATUS_DELAY):
            if status.phase and time.monotonic() >= next_status_time:
                next_status_time = time.monotonic() + _STATUS_INTERVAL
                print_note(status.format_line())

    thread = threading.Thread(target=print_status_when_idle, daemon=True)
    thread.start()
    try:
        yield print_generation
    finally:
        stop_event.set()
        thread.join()
