"""A capture: arming the board, its heartbeat, and the log and the timing statistics of its samples."""

import csv
import math
import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, TextIO

import numpy as np

from evoctl.board.connection import REPLY_TIMEOUT, Connection, RefusedError, Status
from evoctl.board.excitation import Plan
from evoctl.board.ports import DisconnectedError
from evoctl.codegen.link import get_action_limits
from evoctl.codegen.link_protocol import TOKEN_WINDOW, Fault, Message, Waveform, WireFormat
from evoctl.contract import ACTION, OBSERVATION, Contract
from evoctl.controllers.controller import Controller

TIME_HEADER = "time (s)"
EXCITATION = "excitation"

_HEARTBEATS_PER_TIMEOUT = 10


class StopReason(StrEnum):
    COMPLETED = "completed"
    INTERRUPTED = "interrupted"
    FAULT = "fault"
    DISCONNECTED = "disconnected"
    STOPPED = "stopped"  # by the firmware


class CaptureProgress(NamedTuple):
    """The state of a capture after its latest sample."""

    seconds: float  # on the board's clock
    total_seconds: float
    rows: int
    dropped_samples: int
    values: dict[str, float]  # of each sensor and actuator, by its column's header


@dataclass
class PeriodStatistics:
    """The intervals between consecutive steps, in microseconds, as deviations from the nominal period."""

    count: int = 0
    deviation_sum: int = 0
    squared_deviation_sum: int = 0
    max_deviation: int = 0

    def add_deviation(self, deviation: int) -> None:
        self.count += 1
        self.deviation_sum += deviation
        self.squared_deviation_sum += deviation**2
        self.max_deviation = max(self.max_deviation, abs(deviation))

    @property
    def standard_deviation(self) -> float:
        return math.sqrt(self.count * self.squared_deviation_sum - self.deviation_sum**2) / self.count


def format_headers(contract: Contract, *, has_excitation: bool) -> list[str]:
    """Return the log's column headers: the time, the sensors, the applied actions, and each actuator's excitation."""
    headers = [TIME_HEADER]
    headers += [_format_header(input.name, input.unit, OBSERVATION) for input in contract.inputs]
    headers += [_format_header(output.name, output.unit, ACTION) for output in contract.outputs]
    if has_excitation:
        headers += [
            _format_header(f"{EXCITATION}.{output.name}", "levels" if output.levels else output.unit, ACTION)
            for output in contract.outputs
        ]
    return headers


def _format_header(name: str, unit: str, role: str) -> str:
    """Return a column's header. The prefix `role` keeps `name` from being read as the time, or as a formula."""
    if name.lower() == "time" or not re.match(r"\w", name):
        name = f"{role}.{name}"
    unit = unit.strip().replace("(", "[").replace(")", "]")
    return " ".join((f"{name} ({unit})" if unit else name).split())


class SampleLog:
    """Converts samples to the plant's units, writes them to `file` as CSV, and measures their timing."""

    def __init__(self, file: TextIO, controller: Controller, plan: Plan, period_us: int) -> None:
        contract = controller.contract
        self._file = file
        self._writer = csv.writer(file, lineterminator="\n")
        self._contract = contract
        self._plan = plan
        self._period_us = period_us
        self._sample_format = WireFormat.from_controller(controller).sample
        self._is_integer = bool(controller.quantized)
        self._input_scales = (
            controller.quantized.input_scales if controller.quantized else (1.0,) * len(contract.inputs)
        )
        self._output_scales = [limits.scale for limits in get_action_limits(controller)]
        self._headers = format_headers(contract, has_excitation=plan.waveform is not Waveform.NONE)
        self._board_time_us: int | None = None
        self._first_step_index = 0
        self._first_arrival_time = 0.0

        self.row_count = 0
        self.sample_count = 0  # includes a sample with a non-finite reading, which is not a row
        self.step_count = 0  # the steps of the board up to the latest sample
        self.time_us = 0  # of the latest sample, since the first
        self.pc_seconds = 0.0  # the same interval on the PC's clock
        self.values: list[float] = []  # the readings and the actions of the latest sample
        self.statistics = PeriodStatistics()
        self._writer.writerow(self._headers)
        file.flush()

    def add_sample(self, message: bytes, arrival_time: float) -> None:
        """Write the SAMPLE `message`, unless it has the wrong size or is not newer than the last.

        `arrival_time` is in seconds, on the PC's clock.
        """
        if len(message) != self._sample_format.size:
            return
        _, sequence_number, board_time_us, *fields = self._sample_format.unpack(message)
        lost_count = (sequence_number - self.step_count) % 2**16
        interval_us = (board_time_us - self._board_time_us) % 2**32 if self._board_time_us is not None else 0
        if lost_count >= 2**15 or self.step_count + lost_count >= self._plan.step_count:
            return
        if self._board_time_us is None:
            self._first_step_index = lost_count
            self._first_arrival_time = arrival_time
        elif not lost_count:
            self.statistics.add_deviation(interval_us - self._period_us)
        self._board_time_us = board_time_us
        self.time_us += interval_us
        self.pc_seconds = arrival_time - self._first_arrival_time
        self.step_count += lost_count + 1
        self.sample_count += 1

        input_count = len(self._input_scales)
        output_count = len(self._output_scales)
        readings = _divide(fields[:input_count], self._input_scales)
        actions = _divide(fields[input_count:-output_count], self._output_scales)
        for index, output in enumerate(self._contract.outputs):
            if output.levels and actions[index] in range(len(output.levels)):
                actions[index] = output.levels[int(actions[index])]
        excitations = [gain * wave for gain, wave in zip(self._plan.gains, fields[-output_count:], strict=True)]
        self.values = readings + actions
        if all(map(math.isfinite, self.values)):
            values = [*self.values, *_divide(excitations, self._output_scales)][: len(self._headers) - 1]
            self._writer.writerow([f"{self.time_us / 1e6:.6f}", *map(self._format_value, values)])
            self.row_count += 1

    def _format_value(self, value: float) -> str:
        """Return the shortest text that reads back as the same count or float32."""
        value += 0.0  # no negative zero
        return f"{value:.10g}" if self._is_integer else str(np.float32(value))

    def flush(self) -> None:
        self._file.flush()

    @property
    def mean_period(self) -> float | None:
        """The mean time between steps in seconds, on the board's clock."""
        interval_count = self.step_count - 1 - self._first_step_index
        return self.time_us / 1e6 / interval_count if interval_count > 0 else None

    def get_progress(self) -> CaptureProgress:
        return CaptureProgress(
            self.time_us / 1e6,
            self._plan.step_count * self._period_us / 1e6,
            self.row_count,
            self.step_count - self.sample_count,
            dict(zip(self._headers[1:], self.values, strict=False)),
        )


def _divide(values: Sequence[float], scales: Sequence[float]) -> list[float]:
    return [value / scale for value, scale in zip(values, scales, strict=True)]


class Outcome(NamedTuple):
    reason: StopReason
    status: Status | None  # None if the board did not confirm that it is disarmed
    error: str | None = None  # why the connection failed


def run_capture(
    connection: Connection,
    arm_payload: bytes,
    plan: Plan,
    log: SampleLog,
    progress: Callable[[CaptureProgress], None] | None = None,
) -> Outcome:
    """Arm the board, and write its samples to `log` until it disarms, Ctrl-C is pressed, or the connection fails.

    However this function ends, it sends DISARM, unless the board refused ARM. Heartbeats are sent from this thread,
    so the board also disarms if this program hangs.
    """
    reason = StopReason.COMPLETED
    error = None
    status = None
    is_refused = False
    try:
        connection.request(Message.ARM, arm_payload)
        _receive_samples(connection, log, progress)
    except RefusedError:
        is_refused = True
        raise
    except KeyboardInterrupt:
        reason = StopReason.INTERRUPTED
    except DisconnectedError as disconnection:
        reason = StopReason.DISCONNECTED
        error = str(disconnection)
    finally:
        try:
            if not is_refused:
                connection.request(Message.DISARM)
                status = connection.request_status()
        except DisconnectedError as disconnection:
            error = error or str(disconnection)
        except KeyboardInterrupt:
            error = error or "Interrupted before the board answered DISARM."
    _write_samples(connection, log)
    if status and status.fault is not Fault.NONE:
        reason = StopReason.FAULT
    elif status and reason is StopReason.COMPLETED and status.step_count < plan.step_count:
        reason = StopReason.STOPPED
    return Outcome(reason, status, error)


def _receive_samples(
    connection: Connection, log: SampleLog, progress: Callable[[CaptureProgress], None] | None
) -> None:
    """Send heartbeats and write samples, until the board answers a heartbeat, which it does once it has disarmed."""
    port = connection.port
    description = connection.description
    interval_us = description.heartbeat_timeout_us / _HEARTBEATS_PER_TIMEOUT
    silence_timeout = REPLY_TIMEOUT + 2 * description.period_us / 1e6
    sample_time = heartbeat_time = port.get_time()
    heartbeat_board_time_us = 0
    heartbeat_tokens: deque[int] = deque(maxlen=TOKEN_WINDOW)
    while True:
        replies = connection.receive_replies()
        now = port.get_time()
        if connection.samples:
            sample_time = now
            _write_samples(connection, log)
        if any(reply.token in heartbeat_tokens for reply in replies):
            return
        if now - sample_time > silence_timeout:
            raise DisconnectedError(
                f"The board on {port.name} sent no sample for {silence_timeout:.3g} s. "
                "Check the cable, and whether the board has reset."
            )
        # The timeout is on the board's clock, which is faster than the PC's in some emulators.
        if max((now - heartbeat_time) * 1e6, log.time_us - heartbeat_board_time_us) >= interval_us:
            heartbeat_time = now
            heartbeat_board_time_us = log.time_us
            heartbeat_tokens.append(connection.send_heartbeat())
            log.flush()
            if progress and log.values:
                progress(log.get_progress())


def _write_samples(connection: Connection, log: SampleLog) -> None:
    while connection.samples:
        log.add_sample(connection.samples.popleft(), connection.port.get_time())
