import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from evoctl.cli.board_options import baud_option, create_port_option, upload_option
from evoctl.cli.common import (
    format_count,
    json_option,
    print_json,
    print_note,
    redirect_stdout_to_stderr,
    resolve_run,
    run_argument,
)
from evoctl.errors import InputError

if TYPE_CHECKING:
    from evoctl.board.capture import CaptureProgress
    from evoctl.workflows.capture import CaptureResult

# In seconds.
_LIVE_INTERVAL = 0.1
_LOG_LINE_INTERVAL = 2.0


@click.command("capture", short_help="Arm a board, excite its plant, and log it.")
@run_argument
@create_port_option(required=True)
@click.option("--seconds", type=float, required=True, metavar="S", help="The length of the capture.")
@click.option("--out", required=True, metavar="FILE", help="The CSV file to write.")
@click.option("--excite", metavar="step|prbs|chirp", help="Add this signal to each actuator.")
@click.option(
    "--amplitude",
    "amplitudes",
    metavar="A",
    multiple=True,
    help="In the actuators' units, or NAME=A for each one to excite. By default, a tenth of the range.",
)
@click.option("--bandwidth", type=float, metavar="HZ", help="Of prbs or chirp. By default, 1/20 of the sample rate.")
@click.option("--open-loop", is_flag=True, help="Apply the excitation without the controller.")
@click.option("--stuck-timeout", type=float, metavar="S", help="Of the stuck-sensor check; 0 disables it.")
@click.option("--yes", is_flag=True, help="Arm the board without asking.")
@baud_option
@upload_option
@click.option("--task", metavar="TASK", help="The plant of the emulated board. By default, the run's.")
@click.option("--seed", type=int, default=0, metavar="N", help="Of the emulated plant's initial state and noise.")
@json_option
def capture_command(run: str | None, amplitudes: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Arm a board that runs a run's controller, and log its sensors and actions for `evoctl identify`.

    The actuators move. Ctrl-C, a fault or a lost connection disarms the board, and keeps the log so far.
    """
    from evoctl.workflows.capture import capture

    with redirect_stdout_to_stderr(), _show_progress() as progress:
        result = capture(resolve_run(run), amplitude=_parse_amplitudes(amplitudes), progress=progress, **options)
    for note in result.notes:
        print_note(note)
    if as_json:
        print_json(result)
    else:
        click.echo("\n".join(_describe_result(result)))
    if not result.ok:
        print_note(f"Error: {result.problem}")
        raise SystemExit(1)


def _parse_amplitudes(arguments: tuple[str, ...]) -> float | dict[str, float] | None:
    """Return the value of one argument A, or a mapping for arguments NAME=A."""
    try:
        if len(arguments) == 1 and "=" not in arguments[0]:
            return float(arguments[0])
        return {name: float(value) for name, value in (argument.rsplit("=", 1) for argument in arguments)} or None
    except ValueError:
        raise InputError(
            f"--amplitude takes one number, or NAME=NUMBER for each actuator, not {', '.join(arguments)!r}."
        ) from None


def _describe_result(result: CaptureResult) -> Iterator[str]:
    state = " The board is disarmed." if result.disarmed else ""
    yield f"Wrote {format_count(result.rows, 'row')} ({result.seconds:.4g} s) to {result.out}: {result.stopped}.{state}"
    if result.period_seconds and result.jitter_seconds is not None and result.max_jitter_seconds is not None:
        yield (
            f"  period   {result.period_seconds * 1e3:.6g} ms (nominal {result.nominal_period_seconds * 1e3:g}, "
            f"on the PC's clock {(result.pc_period_seconds or 0) * 1e3:.4g}), "
            f"jitter {result.jitter_seconds * 1e6:.3g} us RMS and {result.max_jitter_seconds * 1e6:,.0f} us at most"
        )
    if result.max_cycle_seconds is not None:
        yield f"  steps    the longest took {result.max_cycle_seconds * 1e3:.3g} ms; {result.overruns:,} skipped"
    yield f"  dropped  {format_count(result.dropped_samples, 'sample')}"


def _format_progress(progress: CaptureProgress) -> str:
    values = "  ".join(f"{header} {value:+.4g}" for header, value in progress.values.items())
    return f"{progress.seconds:6.1f} of {progress.total_seconds:g} s  {progress.dropped_samples:,} dropped  {values}"


@contextmanager
def _show_progress() -> Iterator[Callable[[CaptureProgress], None]]:
    """Yield the callback that shows the latest sample: on a live line in a terminal, and periodically in a log.

    Nothing is shown before its first call, so the question about arming has the terminal to itself.
    """
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    is_terminal = sys.stderr.isatty()
    live = Live(console=Console(stderr=True), transient=True, auto_refresh=False)
    update_time = -math.inf

    def show_sample(progress: CaptureProgress) -> None:
        nonlocal update_time
        if time.monotonic() < update_time + (_LIVE_INTERVAL if is_terminal else _LOG_LINE_INTERVAL):
            return
        update_time = time.monotonic()
        if is_terminal:
            live.start()
            live.update(Text(f"ARMED, Ctrl-C stops  {_format_progress(progress)}"), refresh=True)
        else:
            print_note(_format_progress(progress))

    try:
        yield show_sample
    finally:
        live.stop()
