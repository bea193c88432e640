"""`evoctl capture`: arms a board, excites its plant, and logs its samples."""

import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from evoctl.board.capture import (
    TIME_HEADER,
    CaptureProgress,
    Outcome,
    SampleLog,
    StopReason,
    format_headers,
    run_capture,
)
from evoctl.board.connection import Connection, Status
from evoctl.board.emulated import EMULATED_PORT
from evoctl.board.excitation import Amplitude, CaptureOptions, Plan, create_plan
from evoctl.board.session import connect_to_board, describe_mismatch, resolve_baud
from evoctl.codegen.c import get_period_us
from evoctl.codegen.link import get_action_limits
from evoctl.codegen.link_protocol import BAUD_RATES, Fault, Mode, WireFormat
from evoctl.contract import Contract, check_compatible
from evoctl.controllers.controller import Controller
from evoctl.errors import EvoctlError, InputError
from evoctl.files import check_overwrite, format_csv, make_write_error
from evoctl.runs.configuration import is_same_task, load_run_task
from evoctl.runs.run import Run, RunSource, open_run
from evoctl.tasks.loading import TaskSource, load_task
from evoctl.tasks.task import Task
from evoctl.validation import validate_bool, validate_int
from evoctl.workflows.export import create_backup

_CLOCK_TOLERANCE = 0.01  # twice that of an Uno's resonator
_MAX_LATENCY = 0.1  # seconds


@dataclass(frozen=True)
class CaptureResult:
    """The result of `capture`. Times are in seconds, on the board's clock."""

    ok: bool
    out: Path
    rows: int
    seconds: float
    stopped: StopReason
    fault: str | None  # the fault that the board latched
    disarmed: bool  # whether the board confirmed it; otherwise it disarms when its heartbeat times out
    nominal_period_seconds: float
    period_seconds: float | None  # the measured mean
    pc_period_seconds: float | None  # the same mean on the PC's clock, from the samples' arrival
    jitter_seconds: float | None  # the standard deviation of the period
    max_jitter_seconds: float | None  # the largest deviation from the nominal period
    max_cycle_seconds: float | None  # from the scheduled start of a step to its end, with sensors and actuators
    dropped_samples: int
    overruns: int | None  # steps that were skipped, because an earlier one ended after they were due
    problem: str | None
    notes: list[str]

    def __fspath__(self) -> str:
        return str(self.out)


def capture(
    run: RunSource = None,
    *,
    port: str | os.PathLike[str],
    seconds: float,
    out: str | os.PathLike[str],
    excite: str | None = None,
    amplitude: Amplitude = None,
    bandwidth: float | None = None,
    open_loop: bool = False,
    stuck_timeout: float | None = None,
    yes: bool = False,
    baud: int | None = None,
    upload: bool = False,
    task: TaskSource | None = None,
    seed: int = 0,
    progress: Callable[[CaptureProgress], None] | None = None,
) -> CaptureResult:
    """Arm the board on `port` for `seconds`, write its samples to the CSV file `out`, and return the result.

    The board must run the controller of `run`, or have its architecture if `upload` is true. Unless `yes` is true, the
    user is asked on the terminal before arming. `excite` is "step", "prbs" or "chirp", with `amplitude` in the
    actuators' units and `bandwidth` in Hz. It is added to the controller's actions, or replaces them if `open_loop` is
    true. `task` and `seed` select the plant of the emulated board. `progress` is called with each heartbeat.

    A fault or a lost connection is returned, not raised. In those cases, and after Ctrl-C, the log so far is kept.
    """
    for label, flag in (("open_loop", open_loop), ("yes", yes), ("upload", upload)):
        validate_bool(label, flag)
    seed = validate_int("seed (--seed)", seed, 0)
    loaded_run = open_run(run)
    controller = loaded_run.controller
    path = Path(out)
    baud = resolve_baud(controller, baud)
    options = CaptureOptions(seconds, excite, amplitude, bandwidth, open_loop, stuck_timeout)
    if period_us := get_period_us(controller):  # fail before the port is opened, which may reset the board
        create_plan(controller, options, period_us, 0)
        _check_baud(controller, baud, period_us)
    check_overwrite(path, lambda file: _is_capture_log(file, controller.contract), "Give out (--out) a new file.")
    emulated_task = _load_emulated_task(loaded_run, task) if port == EMULATED_PORT else None

    with connect_to_board(controller, port, baud, task=emulated_task, seed=seed) as connection:
        description = connection.description
        if not (upload and connection.has_architecture(controller)) and (
            mismatch := describe_mismatch(connection, loaded_run)
        ):
            raise InputError(mismatch)
        _check_baud(controller, baud, description.period_us)
        plan = create_plan(controller, options, description.period_us, description.stuck_steps)
        status = connection.request_status()
        if status.fault is Fault.SELF_TEST:
            raise EvoctlError(_describe_fault(status, controller.contract))
        if not yes:
            _confirm_arming(_describe_plan(connection, controller, plan, status))
        if upload:
            connection.upload_weights(controller)
        notes = [f"Cleared an earlier fault. {_describe_fault(status, controller.contract)}"] if status.fault else []
        if path.exists():
            notes.append(f"The previous {path} is now {create_backup(path)}.")
        arm_payload = plan.pack(WireFormat.from_controller(controller), status.fault)
        try:
            with _create_log_file(path) as file:
                log = SampleLog(file, controller, plan, description.period_us)
                outcome = run_capture(connection, arm_payload, plan, log, progress)
        except OSError as error:
            raise make_write_error(path, error) from error
    return _create_result(path, controller.contract, connection, log, outcome, notes)


def _check_baud(controller: Controller, baud: int, period_us: int) -> None:
    """Raise InputError if `baud` cannot carry a sample of `controller` every `period_us` microseconds."""
    wire_format = WireFormat.from_controller(controller)
    min_baud = math.ceil(wire_format.get_min_baud(period_us))
    if baud < min_baud:
        sufficient_baud = next((rate for rate in BAUD_RATES if rate >= min_baud), min_baud)
        raise InputError(
            f"{baud:,} baud cannot carry samples of {wire_format.sample_frame_size} bytes at {1e6 / period_us:.6g} Hz, "
            f"which need {min_baud:,}. Set both NAME_LINK_BAUD in the firmware and baud (--baud) to {sufficient_baud}, "
            "or train for a longer period."
        )


def _is_capture_log(path: Path, contract: Contract) -> bool:
    headers = [format_csv([format_headers(contract, has_excitation=flag)]) for flag in (False, True)]
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.readline(len(headers[1]) + len(TIME_HEADER)) in headers


def _create_log_file(path: Path) -> TextIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("w", encoding="utf-8", errors="replace", newline="")


def _load_emulated_task(run: Run, source: TaskSource | None) -> Task:
    """Return the plant of the emulated board. Another task than the run's gets none of the run's hardware tables.

    Those hold identified values, and would replace the ones that the other task declares.
    """
    recorded_name = str(run.controller.provenance.get("task"))
    if source is not None and not (isinstance(source, str) and is_same_task(source, recorded_name)):
        other_task = load_task(source)
        check_compatible(run.controller.contract, other_task.contract, other_task.name)
        return other_task
    task = load_run_task(run, source, "capture")
    if task is None:
        raise InputError(f"The emulated board needs a plant, and {run.directory} has no task. Set task (--task).")
    return task


# Confirmation


def _describe_plan(connection: Connection, controller: Controller, plan: Plan, status: Status) -> str:
    """Return what the board will do once it is armed, and what will stop it."""
    contract = controller.contract
    description = connection.description
    period = description.period_us / 1e6
    is_open_loop = plan.mode is Mode.OPEN_LOOP
    loop = "in OPEN loop, without the controller" if is_open_loop else "in closed loop"
    lines = [
        f"The board on {connection.port.name} will drive its actuators for {plan.step_count * period:g} s, {loop}."
    ]
    for output, limits, gain, peak, offset in zip(
        contract.outputs, get_action_limits(controller), plan.gains, plan.peaks, plan.offsets, strict=True
    ):
        unit = "levels" if output.levels else output.unit
        amplitude = gain * peak / limits.scale
        command = f"{offset / limits.scale:.4g}" if is_open_loop else "the controller"
        if peak:
            command += f" plus a {plan.waveform.name.lower()} of {amplitude:.4g} {unit}".rstrip()
        lines.append(f"  {output.name}: {command}, within {output.low:g} to {output.high:g}; then {output.fallback:g}")
    trips = [f"{input.name} {input.trip[0]:g} to {input.trip[1]:g}" for input in contract.inputs if input.trip]
    lines.append(f"  Trip limits: {', '.join(trips) or 'NONE. Declare them with Sensor(trip=(low, high))'}")
    stuck_check = f"after {plan.stuck_steps * period:g} s" if plan.stuck_steps else "NOT CHECKED"
    lines.append(
        f"  A stuck sensor: {stuck_check}. A lost connection: after {description.heartbeat_timeout_us / 1e6:g} s"
    )
    if status.mode is Mode.STANDALONE:
        lines.append("The board is running by itself, and will be disarmed at the end.")
    if status.fault:
        lines.append(f"Arming clears an earlier fault. {_describe_fault(status, contract)}")
    return "\n".join(lines)


def _confirm_arming(plan_text: str) -> None:
    """Ask on the terminal, and raise an error unless the answer is yes."""
    print(f"{plan_text}\nArm it? [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        print(file=sys.stderr)
        raise InputError("The board was not armed, because there is no input to confirm it. Set yes (--yes).")
    if answer.strip().lower() not in ("y", "yes"):
        raise EvoctlError("The board was not armed.")


# The result


def _describe_fault(status: Status, contract: Contract, values: list[float] | None = None) -> str:
    """Return the cause of the fault in `status`, and its remedy. `values` are those of the step that latched it."""
    index = min(status.fault_sensor, len(contract.inputs) - 1)
    sensor = contract.inputs[index]
    reading = f" at {values[index]:.6g} {sensor.unit}".rstrip() if values else ""
    limits = "its trip limits are {:g} to {:g}".format(*sensor.trip) if sensor.trip else "a reading must be finite"
    return {
        Fault.HEARTBEAT: "The board received no heartbeat in time. Check the cable, and the load on this computer.",
        Fault.TRIP: f"The sensor {sensor.name} tripped{reading}: {limits}. Check the rig, the signs and the amplitude.",
        Fault.STUCK: (
            f"The sensor {sensor.name} was stuck{reading}. Check its wiring and the actuators' power. "
            "If the plant is slow or the excitation is small, raise stuck_timeout (--stuck-timeout)."
        ),
        Fault.CONTROLLER: "A result of the controller was not finite. Check the scale of the readings.",
        Fault.FIRMWARE: "The firmware called NAME_link_trip(). The emulated board does so when its episode terminates.",
        Fault.SELF_TEST: "The board's self-test failed, so it cannot be armed. Check the compiler's flags.",
    }[status.fault]


def _create_result(
    path: Path, contract: Contract, connection: Connection, log: SampleLog, outcome: Outcome, notes: list[str]
) -> CaptureResult:
    status = outcome.status
    description = connection.description
    problem = outcome.error
    if status is None:
        problem = (
            f"{outcome.error} The board did not confirm that it is disarmed. It applies the fallback action by itself "
            f"{description.heartbeat_timeout_us / 1e6:g} s after the last heartbeat."
        )
    elif status.fault:
        values = log.values if log.step_count == status.step_count else None
        problem = f"{_describe_fault(status, contract, values)} The board has latched the fallback action."
    elif outcome.reason is StopReason.STOPPED:
        problem = "The firmware disarmed the board before the end, with NAME_link_stop()."

    dropped_count = max(log.step_count, status.step_count if status else 0) - log.sample_count
    if dropped_count:
        causes = (
            f": {status.dropped_count:,} in the board's full transmit buffer, and the rest on the line"
            if status
            else ""
        )
        notes.append(f"Samples are missing from the log ({dropped_count:,}){causes}.")
    if log.sample_count > log.row_count:
        notes.append("The last sample has a reading that is not finite, so it is not in the log.")
    if status and status.overrun_count:
        notes.append(
            f"Steps overran the period, so the board skipped {status.overrun_count:,}. "
            "Shorten readSensors(), or train a smaller controller."
        )
    board_seconds = log.time_us / 1e6
    if abs(log.pc_seconds - board_seconds) > _CLOCK_TOLERANCE * board_seconds + _MAX_LATENCY:
        notes.append(
            f"The capture took {board_seconds:.4g} s on the board's clock and {log.pc_seconds:.4g} s on the PC's. "
            "Unless the board is an emulator, check its clock: the log's times and the period depend on it."
        )
    statistics = log.statistics
    return CaptureResult(
        ok=problem is None,
        out=path,
        rows=log.row_count,
        seconds=board_seconds,
        stopped=outcome.reason,
        fault=status.fault.name.lower() if status and status.fault else None,
        disarmed=status is not None,
        nominal_period_seconds=description.period_us / 1e6,
        period_seconds=log.mean_period,
        pc_period_seconds=log.mean_period * log.pc_seconds / board_seconds if log.mean_period else None,
        jitter_seconds=statistics.standard_deviation / 1e6 if statistics.count else None,
        max_jitter_seconds=statistics.max_deviation / 1e6 if statistics.count else None,
        max_cycle_seconds=status.max_cycle_us / 1e6 if status else None,
        dropped_samples=dropped_count,
        overruns=status.overrun_count if status else None,
        problem=problem,
        notes=notes,
    )
