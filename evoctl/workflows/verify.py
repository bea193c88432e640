"""`evoctl verify`: checks the exports on disk against the trained controller."""

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from evoctl.board.connection import Connection
from evoctl.board.emulated import EMULATED_PORT, EmulatedPort, HostFirmware
from evoctl.board.replay import replay_on_board
from evoctl.board.session import connect_to_board, describe_mismatch
from evoctl.codegen.arduino import get_library_paths
from evoctl.codegen.checksum import Integrity, inspect_file
from evoctl.codegen.link import get_link_path
from evoctl.codegen.names import check_export_name
from evoctl.errors import EvoctlError, InputError
from evoctl.runs.configuration import load_run_task
from evoctl.runs.run import Run, RunSource, open_run
from evoctl.tasks.loading import TaskSource
from evoctl.validation import validate_int
from evoctl.verification.checks import check_module, check_on_chip, check_on_host
from evoctl.verification.chips import Chip, get_chip
from evoctl.verification.differential_test import DifferentialTest
from evoctl.verification.targets import VerificationResult
from evoctl.verification.toolchain import find_cross_compiler, find_host_compiler
from evoctl.workflows.export import DEFAULT_DIR, DEFAULT_NAME

type _Check = Callable[[Path, VerificationResult], None]

# The limits as messages name them, for Python and for the command line.
_MAX_FLASH_LABEL = "max_flash (--max-flash)"
_MAX_INSTRUCTIONS_LABEL = "max_instructions (--max-instructions)"


@dataclass(frozen=True)
class VerificationSummary:
    """The result of `verify`, with one entry of `results` for each file and chip."""

    ok: bool
    results: list[VerificationResult]
    problem: str | None = None  # why nothing could be checked
    notes: list[str] = field(default_factory=list)


def verify(
    run: RunSource = None,
    *,
    name: str = DEFAULT_NAME,
    dir: str | os.PathLike[str] = DEFAULT_DIR,
    task: TaskSource | None = None,
    cc: str | None = None,
    chip: str | Sequence[str] = (),
    max_flash: int | None = None,
    max_instructions: int | None = None,
    port: str | os.PathLike[str] | None = None,
    baud: int | None = None,
    upload: bool = False,
) -> VerificationSummary:
    """Check that the exports `name` in `dir` behave exactly as the controller of `run`, and return the results.

    A failed check is returned, not raised. `task` replaces the run's task, and `cc` names the C compiler.
    With `chip`, the header also runs on each of those emulated chips, `cc` is their cross-compiler, and `max_flash`
    (bytes) and `max_instructions` (per step) apply to each.

    With `port`, the board on that port is checked instead of the files, and none of its actuators is driven. `baud` is
    its baud rate, and `upload` first uploads the weights of `run`.
    """
    check_export_name(name)
    chips = list(dict.fromkeys(map(get_chip, [chip] if isinstance(chip, str) else chip)))
    for label, limit in ((_MAX_FLASH_LABEL, max_flash), (_MAX_INSTRUCTIONS_LABEL, max_instructions)):
        if limit is not None:
            validate_int(label, limit, 1)
            if not chips:
                raise InputError(f"{label} applies to a chip. Set chip (--chip), for example to cortex-m0.")
    if port is None and (baud is not None or upload):
        raise InputError("baud (--baud) and upload (--upload) apply to a board. Set port (--port).")
    if port is not None and chips:
        raise InputError("port (--port) checks a board, and chip (--chip) checks the files. Run one at a time.")
    loaded_run = open_run(run)
    if port is not None:
        return _verify_board(loaded_run, task, port, baud, cc, upload=upload)
    header = Path(dir, f"{name}.h")
    module = Path(dir, f"{name}.py")
    link_header = Path(dir, get_link_path(name))
    library_header, library_link_header, properties, sketch = (Path(dir, path) for path in get_library_paths(name))
    headers = [path for path in (header, library_header) if path.exists()]
    if not headers and (chips or not (module.exists() or link_header.exists())):
        return VerificationSummary(
            False, [], _describe_missing_exports([header] if chips else [header, module], loaded_run)
        )
    test = DifferentialTest(loaded_run.controller, load_run_task(loaded_run, task, "verify"), loaded_run.load_inputs())

    def check_header(path: Path, result: VerificationResult) -> None:
        check_on_host(path, test, find_host_compiler(None if chips else cc), result)

    def check_link(path: Path, result: VerificationResult) -> None:
        compiler = find_host_compiler(None if chips else cc)
        result.compiler = compiler.version
        replay_on_board(Connection(EmulatedPort(HostFirmware(path, name, compiler), test.controller)), test, result)

    def check_chip(chip: Chip, path: Path, result: VerificationResult) -> None:
        check_on_chip(path, test, chip, find_cross_compiler(chip, cc), result)
        _check_limits(result, max_flash, max_instructions)

    results: list[VerificationResult] = []

    def check_file(path: Path, check: _Check | None, chip: str | None = None) -> None:
        target = {header: "c", module: "python", link_header: "link"}.get(path, "arduino")
        # An identical copy of a header that has passed need not run again.
        source = {library_header: header, library_link_header: link_header}.get(path)
        if source and source.is_file() and path.is_file() and path.read_bytes() == source.read_bytes():
            original = next(result for result in results if (result.file, result.chip) == (str(source), chip))
            if original.ok:
                results.append(replace(original, target=target, file=str(path)))
                return
        result = VerificationResult(target, str(path), chip)
        results.append(result)
        try:
            _check_integrity(result, loaded_run, Path(dir), name)
            if check:
                check(path, result)
        except EvoctlError as error:
            result.fail(str(error))

    for path, check in (
        (header, check_header),
        (module, lambda path, result: check_module(path, test, result)),
        (link_header, check_link),
        (library_header, check_header),
        (library_link_header, check_link),
        (properties, None),
    ):
        if path.exists():
            check_file(path, check)
    for chip_spec in chips:
        for path in headers:
            check_file(path, partial(check_chip, chip_spec), chip_spec.name)
    notes = []
    if sketch.exists() and inspect_file(sketch).integrity is not Integrity.INTACT:
        notes.append(f"{sketch} has been edited. That is allowed, but the changes are not checked.")
    return VerificationSummary(all(result.ok for result in results), results, notes=notes)


def _verify_board(
    run: Run, task: TaskSource | None, port: str | os.PathLike[str], baud: int | None, cc: str | None, *, upload: bool
) -> VerificationSummary:
    """Run the differential test of `run` on the board on `port`, and compare its slowest step with its period."""
    test = DifferentialTest(run.controller, load_run_task(run, task, "verify"), run.load_inputs())
    result = VerificationResult("board", os.fspath(port))
    notes = []
    try:
        with connect_to_board(run.controller, port, baud, cc=cc) as connection:
            if upload:
                connection.upload_weights(run.controller)
            if mismatch := describe_mismatch(connection, run):
                raise EvoctlError(mismatch)
            max_duration_us = replay_on_board(connection, test, result)
            if port == EMULATED_PORT:
                notes.append("The emulated board has a simulated clock, so its steps are not timed.")
            else:
                result.max_seconds = max_duration_us / 1e6
                result.period_seconds = connection.description.period_us / 1e6
                result.fits_period = result.max_seconds <= result.period_seconds
                _check_limits(result, None, None)
    except InputError:
        raise
    except EvoctlError as error:
        result.fail(str(error))
    return VerificationSummary(result.ok, [result], notes=notes)


def _describe_missing_exports(files: Sequence[Path], run: Run) -> str:
    """Return the message for missing `files`. It suggests an export of `run` under another name, if there is one."""
    directory = files[0].parent
    suffixes = {file.suffix for file in files}
    candidates = (path for path in sorted(directory.glob("*")) if path.suffix in suffixes)
    match = next((path for path in candidates if inspect_file(path).fingerprint == run.controller.fingerprint), None)
    if match:
        remedy = f"To check {match}, set name (--name) to {match.stem}."
    else:
        remedy = f"Run `{_format_export_command(run, directory, files[0].stem)}` first."
    return f"There is no {' or '.join(map(str, files))}. {remedy}"


def _check_integrity(result: VerificationResult, run: Run, directory: Path, name: str) -> None:
    """Record an edit in `result`. Raise EvoctlError if its file is foreign or stale, and so must not be run."""
    integrity, fingerprint = inspect_file(Path(result.file))
    command = _format_export_command(run, directory, name, "--target", result.target)
    if integrity is Integrity.FOREIGN:
        raise EvoctlError(
            f"{result.file} was not made by evoctl, or has lost its opening comment, so it is not run. "
            f"Move it and run `{command}`, or choose another name (--name) or dir (--dir)."
        )
    if integrity is not Integrity.UNKNOWN:
        result.edited = integrity is Integrity.EDITED
    if result.edited:
        result.fail(
            f"{result.file} was edited: it does not match its checksum. "
            f"Run `{command}`, which keeps the edited file beside the new one."
        )
    if fingerprint != run.controller.fingerprint:
        raise EvoctlError(
            f"{result.file} is stale: it was exported from another controller than that of {run.directory}. "
            f"Run `{command}`, or name the run that it came from."
        )


def _format_export_command(run: Run, directory: Path, name: str, *options: str) -> str:
    arguments = ["evoctl", "export", str(run.directory), *options]
    if name != DEFAULT_NAME:
        arguments += ["--name", name]
    if directory != Path(DEFAULT_DIR):
        arguments += ["--dir", str(directory)]
    return shlex.join(arguments)


def _check_limits(result: VerificationResult, max_flash: int | None, max_instructions: int | None) -> None:
    """Fail `result` if its slowest step exceeds the period, or a cost exceeds its limit."""
    if result.max_seconds and result.period_seconds and not result.fits_period:
        result.fail(
            f"On {result.chip or result.file} the worst step takes {result.max_seconds * 1e3:.3g} ms, and the period "
            f"is {result.period_seconds * 1e3:g} ms. Train a smaller controller, or try another precision or period."
        )
    for label, limit, actual, unit in (
        (_MAX_FLASH_LABEL, max_flash, result.flash_bytes, "B of flash"),
        (_MAX_INSTRUCTIONS_LABEL, max_instructions, result.max_instructions, "instructions in its worst step"),
    ):
        if limit and actual and actual > limit:
            result.fail(
                f"On {result.chip} the controller takes {actual:,} {unit}, and {label} allows {limit:,}. "
                "Train a smaller one, or try another precision (--precision)."
            )
