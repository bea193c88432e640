"""The messages of the board link, for both its C header and the PC. docs/board.md specifies the protocol."""

import struct
from dataclasses import dataclass
from enum import IntEnum

from evoctl.controllers.controller import Controller
from evoctl.graph import FLOAT

VERSION = 1
TOKEN_WINDOW = 1024  # a command's token may be this far ahead of the last one, so that lost heartbeats do no harm
CHUNK_SIZE = 16  # bytes of weights or of the description in one message
MAX_CHUNK_COUNT = 255  # of the description
MAX_STUCK_STEPS = 2**16 - 1
HASH_SIZE = 8
CRC_SIZE = 4
WAVE_PEAK = 64  # the wave of a continuous actuator is an integer within plus or minus this

BITS_PER_BYTE = 10  # with the start and the stop bit
MAX_UTILIZATION = 0.9  # of the line, by samples
BAUD_RATES = (115_200, 500_000, 1_000_000, 2_000_000)  # a 16 MHz AVR generates the last three exactly


class Message(IntEnum):
    HELLO = 1
    STATUS = 2
    DESCRIBE = 3
    ARM = 4
    HEARTBEAT = 5
    DISARM = 6
    REPLAY_RESET = 7
    REPLAY_STEP = 8
    UPLOAD_BEGIN = 9
    UPLOAD_DATA = 10
    UPLOAD_COMMIT = 11
    # From the board. The high bit prevents a line with an echo from turning these into commands.
    REPLY = 128
    SAMPLE = 129


class Result(IntEnum):
    OK = 0
    INVALID = 1  # an unknown command, a payload of the wrong size, or weights outside an upload
    ARMED = 2  # not permitted while the board is armed
    FAULT = 3  # ARM did not acknowledge the latched fault
    MISMATCH = 4  # the size or the CRC of an upload is wrong


class Mode(IntEnum):
    DISARMED = 0
    STANDALONE = 1  # armed by the firmware
    CLOSED_LOOP = 2  # this mode and the next are armed by the PC, and need its heartbeat
    OPEN_LOOP = 3


class Fault(IntEnum):
    NONE = 0
    HEARTBEAT = 1
    TRIP = 2
    STUCK = 3
    CONTROLLER = 4
    FIRMWARE = 5
    SELF_TEST = 6


class Waveform(IntEnum):
    NONE = 0
    STEP = 1
    PRBS = 2
    CHIRP = 3


COMMAND_HEADER = struct.Struct("<BI")  # type, token
REPLY_HEADER = struct.Struct("<BIB")  # type, token, result
# The payloads that do not depend on the controller. templates/link has the same structures in C.
DESCRIPTION = struct.Struct(f"<III{HASH_SIZE}sHBB")  # the contract follows it, as text
STATUS = struct.Struct("<IIIIHBB")


def get_max_frame_size(message_size: int) -> int:
    """Return the bytes on the line for a message of `message_size` bytes: with its CRC, COBS and the delimiter."""
    size = message_size + CRC_SIZE
    return size + size // 254 + 2


@dataclass(frozen=True)
class WireFormat:
    """The payloads that depend on a controller's signals. Each value is a float32, or an int32 of counts."""

    observation: struct.Struct
    plan: struct.Struct  # step count, rate, gains, offsets, stuck steps, mode, waveform, acknowledged fault, peaks
    replay: struct.Struct  # duration in microseconds, actions, status
    sample: struct.Struct  # type, sequence number, time in microseconds, readings, actions, waves

    @classmethod
    def from_controller(cls, controller: Controller) -> WireFormat:
        contract = controller.contract
        readings = ("i" if controller.quantized else "f") * len(contract.inputs)
        actions = ("f" if has_float_actions(controller) else "i") * len(contract.outputs)
        return cls(
            struct.Struct(f"<{readings}"),
            struct.Struct(f"<II{actions}{actions}HBBB{len(actions)}B"),
            struct.Struct(f"<I{actions}B"),
            struct.Struct(f"<BHI{readings}{actions}{len(actions)}b"),
        )

    @property
    def sample_frame_size(self) -> int:
        return get_max_frame_size(self.sample.size)

    def get_min_baud(self, period_us: int) -> float:
        """Return the lowest baud rate that carries a sample every `period_us` microseconds."""
        return self.sample_frame_size * BITS_PER_BYTE / MAX_UTILIZATION * 1e6 / period_us

    def select_baud(self, period_us: int) -> int:
        """Return the lowest of BAUD_RATES that carries a sample every `period_us`, or the lowest if none does."""
        return next((baud for baud in BAUD_RATES if baud >= self.get_min_baud(period_us)), BAUD_RATES[0])


def has_float_actions(controller: Controller) -> bool:
    """Return whether the link's actions are floats. Otherwise they are counts or choices."""
    return not controller.quantized and controller.contract.action_type is FLOAT
