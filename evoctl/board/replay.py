"""The differential test on a board. The board computes each step, and drives no actuator."""

import logging
import struct
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from evoctl.board.connection import Connection, make_protocol_error
from evoctl.codegen.link_protocol import Fault, Message, WireFormat
from evoctl.controllers.controller import Controller
from evoctl.verification.differential_test import DifferentialTest
from evoctl.verification.targets import Reference, VerificationResult

_log = logging.getLogger(__name__)

_PROGRESS_INTERVAL = 5.0  # seconds


class BoardTarget:
    """A `Target` on a board. For an integer controller, its readings and actions are counts."""

    def __init__(self, connection: Connection, controller: Controller) -> None:
        self._connection = connection
        self._wire_format = WireFormat.from_controller(controller)
        self._progress_time = connection.port.get_time()
        self.step_count = 0
        self.max_duration_us = 0

    def reset(self) -> None:
        self.seed(0)

    def seed(self, seed: int) -> None:
        self._connection.request(Message.REPLAY_RESET, seed.to_bytes(4, "little"))

    def step(self, observation: NDArray[Any]) -> tuple[int, Sequence[float]]:
        payload = observation.astype(observation.dtype.newbyteorder("<")).tobytes()
        try:
            reply = self._wire_format.replay.unpack(self._connection.request(Message.REPLAY_STEP, payload))
        except struct.error as error:
            raise make_protocol_error("step") from error
        duration_us, *actions, status = reply
        self.max_duration_us = max(self.max_duration_us, duration_us)
        self.step_count += 1
        if (now := self._connection.port.get_time()) >= self._progress_time + _PROGRESS_INTERVAL:
            self._progress_time = now
            _log.info("Replayed %s steps on the board.", f"{self.step_count:,}")
        return status, actions


class _ReferenceTarget:
    """The float interface of an integer controller, on the PC. A board runs only its `step_fixed`."""

    def __init__(self, controller: Controller) -> None:
        self._reference = Reference(controller.program, controller.weights)

    def reset(self) -> None:
        self._reference.reset()

    def seed(self, seed: int) -> None:
        self._reference.seed(seed)

    def step(self, observation: NDArray[Any]) -> tuple[int, Sequence[float]]:
        reference = self._reference
        reference.observations[0] = observation
        reference.step()
        return int(reference.statuses[0]), reference.actions[0].tolist()


def replay_on_board(connection: Connection, test: DifferentialTest, result: VerificationResult) -> int:
    """Run `test` on the board, record the outcome in `result`, and return the slowest step's microseconds."""
    controller = test.controller
    result.self_test = connection.request_status().fault is not Fault.SELF_TEST
    if not result.self_test:
        result.fail(f"The self-test failed on {result.file}. Check the compiler's floating-point flags.")
    target = BoardTarget(connection, controller)
    if controller.quantized:
        test.run(_ReferenceTarget(controller), result, target)
    else:
        test.run(target, result)
    result.steps = target.step_count
    return target.max_duration_us
