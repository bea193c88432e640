"""A session with a board: the handshake, commands with retransmission, and the upload of weights."""

import itertools
import math
import secrets
import struct
import zlib
from collections import deque
from typing import NamedTuple

from evoctl.board.framing import DELIMITER, FrameDecoder, encode_frame
from evoctl.board.ports import DisconnectedError, Port
from evoctl.codegen import link_protocol as protocol
from evoctl.codegen.link import describe_contract, hash_architecture, pack_weights
from evoctl.codegen.link_protocol import Fault, Message, Mode, Result
from evoctl.controllers.controller import Controller
from evoctl.errors import EvoctlError, InputError

# In seconds.
HANDSHAKE_TIMEOUT = 8.0  # opening the port resets an Uno, which then runs its bootloader and its self-test
REPLY_TIMEOUT = 3.0
_RETRANSMIT_INTERVAL = 0.25
# The bootloader of a Mega waits for as long as bytes keep arriving, so the line must be idle between attempts.
_HELLO_INTERVAL = 1.25

_TOKEN_SIZE = 4
_MAX_LISTED_DIFFERENCES = 5


class Description(NamedTuple):
    """What the board was flashed with."""

    period_us: int
    heartbeat_timeout_us: int
    architecture: int
    fingerprint: bytes
    stuck_steps: int
    weight_banks: int
    contract_lines: list[str]  # as `describe_contract` formats them


class Status(NamedTuple):
    """The board's reply to STATUS. The counters restart at arming."""

    step_count: int
    dropped_count: int
    overrun_count: int
    max_cycle_us: int
    fault_sensor: int
    fault: Fault
    mode: Mode

    @classmethod
    def from_payload(cls, payload: bytes) -> Status:
        try:
            step_count, dropped_count, overrun_count, max_cycle_us, sensor, fault, mode = protocol.STATUS.unpack(
                payload
            )
            return cls(step_count, dropped_count, overrun_count, max_cycle_us, sensor, Fault(fault), Mode(mode))
        except (struct.error, ValueError) as error:
            raise make_protocol_error("status") from error


class Reply(NamedTuple):
    token: int
    result: int
    payload: bytes


class RefusedError(EvoctlError):
    """The board did not execute a command."""


_REFUSAL_CAUSES: dict[int, str] = {
    Result.ARMED: "it is armed and in control of its plant. Stop it, or reset it, and try again",
    Result.FAULT: "it has latched a fault. Check the rig, and try again",
    Result.MISMATCH: "the data that it received does not match its checksum or its architecture. Try again",
}


def make_protocol_error(subject: str) -> EvoctlError:
    return EvoctlError(f"The board sent an invalid {subject}. Export the link again, and flash the board.")


class Connection:
    """A session with the board on `port`. Creating it performs the handshake, and arms nothing."""

    def __init__(self, port: Port) -> None:
        self.port = port
        self.decoder = FrameDecoder()
        self.samples: deque[bytes] = deque()  # received SAMPLE messages, which the caller removes
        self._nonce = secrets.randbits(32)
        self._token = 0
        self._uploaded_fingerprint = b""
        self._send_hello()
        self.description = self._read_description()

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the controller whose weights are active: the uploaded one, or else the flashed one."""
        return (self._uploaded_fingerprint or self.description.fingerprint).hex()

    def _send_hello(self) -> None:
        """Open the session, or query it again if it is open."""
        reply = self._exchange(Message.HELLO, self._nonce, b"", HANDSHAKE_TIMEOUT, _HELLO_INTERVAL)
        if reply is None:
            cause = "sends only invalid frames" if self.decoder.invalid_count else "does not answer"
            raise DisconnectedError(
                f"The board on {self.port.name} {cause}. Check that it runs a firmware with the link "
                "(`evoctl export --target arduino` or `--target link`), and that its baud rate is baud (--baud)."
            )
        if reply.result != protocol.VERSION:
            raise EvoctlError(
                f"The board on {self.port.name} has protocol version {reply.result}, and this evoctl has "
                f"{protocol.VERSION}. Export the link again, and flash the board."
            )
        if len(reply.payload) not in (_TOKEN_SIZE, _TOKEN_SIZE + protocol.HASH_SIZE):
            raise make_protocol_error("handshake")
        self._token = int.from_bytes(reply.payload[:_TOKEN_SIZE], "little")
        self._uploaded_fingerprint = reply.payload[_TOKEN_SIZE:]
        self.samples.clear()  # of an earlier session

    def _read_description(self) -> Description:
        def read_chunks(indices: range) -> bytes:
            chunks = [self.request(Message.DESCRIBE, bytes([index])) for index in indices]
            if any(len(chunk) != protocol.CHUNK_SIZE for chunk in chunks):
                raise make_protocol_error("description")
            return b"".join(chunks)

        header_chunk_count = math.ceil(protocol.DESCRIPTION.size / protocol.CHUNK_SIZE)
        data = read_chunks(range(header_chunk_count))
        period_us, timeout_us, architecture, fingerprint, stuck_steps, bank_count, chunk_count = (
            protocol.DESCRIPTION.unpack_from(data)
        )
        if not period_us:
            raise make_protocol_error("period")
        data += read_chunks(range(header_chunk_count, chunk_count))
        lines = data[protocol.DESCRIPTION.size :].rstrip(b"\0").decode(errors="replace").split("\n")
        lines = ["".join(character if character.isprintable() else "?" for character in line) for line in lines]
        return Description(period_us, timeout_us, architecture, fingerprint, stuck_steps, bank_count, lines)

    # Commands

    def send_heartbeat(self) -> int:
        """Send HEARTBEAT once, without waiting for a reply, and return its token."""
        self._write_command(Message.HEARTBEAT, self._advance_token(), b"")
        return self._token

    def request(self, message: Message, payload: bytes = b"") -> bytes:
        """Return the payload of the reply to a command, which is repeated until the board answers.

        The board executes it at most once. Raise RefusedError if its result is not OK.
        """
        reply = self._exchange(message, self._advance_token(), payload, REPLY_TIMEOUT, _RETRANSMIT_INTERVAL)
        if reply is None:
            raise DisconnectedError(
                f"The board on {self.port.name} did not answer {message.name} within {REPLY_TIMEOUT:g} s. "
                "Check the cable, and whether the board has reset."
            )
        if reply.result != Result.OK:
            cause = _REFUSAL_CAUSES.get(reply.result, "it is invalid. Export the link again, and flash the board")
            raise RefusedError(f"The board on {self.port.name} refused {message.name}: {cause}.")
        return reply.payload

    def request_status(self) -> Status:
        return Status.from_payload(self.request(Message.STATUS))

    def receive_replies(self) -> list[Reply]:
        """Read from the port once. Append the samples to `self.samples`, and return the replies."""
        replies = []
        for message in self.decoder.decode_bytes(self.port.read()):
            if message[0] == Message.SAMPLE:
                self.samples.append(message)
            elif message[0] == Message.REPLY and len(message) >= protocol.REPLY_HEADER.size:
                _, token, result = protocol.REPLY_HEADER.unpack_from(message)
                replies.append(Reply(token, result, message[protocol.REPLY_HEADER.size :]))
        return replies

    def _advance_token(self) -> int:
        self._token = (self._token + 1) % 2**32
        return self._token

    def _write_command(self, message: Message, token: int, payload: bytes) -> None:
        # The leading delimiter ends any partial frame in the board's receiver.
        self.port.write(DELIMITER + encode_frame(protocol.COMMAND_HEADER.pack(message, token) + payload))

    def _exchange(self, message: Message, token: int, payload: bytes, timeout: float, interval: float) -> Reply | None:
        """Send a command every `interval` seconds, and return its reply, or None after `timeout` seconds."""
        start_time = self.port.get_time()
        transmit_time = start_time
        while (now := self.port.get_time()) < start_time + timeout:
            if now >= transmit_time:
                self._write_command(message, token, payload)
                transmit_time = now + interval
            if reply := next((reply for reply in self.receive_replies() if reply.token == token), None):
                return reply
        return None

    # The board's controller

    def is_running(self, controller: Controller) -> bool:
        """Return whether the board's active weights and its program are those of `controller`."""
        return self.fingerprint == controller.fingerprint

    def has_architecture(self, controller: Controller) -> bool:
        return self.description.architecture == hash_architecture(controller)

    def describe_differences(self, controller: Controller) -> str:
        """Return indented lines that say how the board's architecture differs from that of `controller`."""
        pairs = itertools.zip_longest(
            self.description.contract_lines, describe_contract(controller), fillvalue="nothing"
        )
        lines = [f"the board has `{actual}`, and the run has `{ours}`" for actual, ours in pairs if actual != ours]
        lines = lines or [
            "the signals are the same, but the programs differ in their constants, features or integer scales; "
            "only `evoctl train --start-from` keeps those of the flashed run"
        ]
        return "".join(f"  {line}\n" for line in lines[:_MAX_LISTED_DIFFERENCES])

    def upload_weights(self, controller: Controller) -> int:
        """Make the weights of `controller` the active ones, and return their size in bytes.

        Raise InputError, with nothing changed, if the board has another architecture or no RAM for weights.
        """
        flash_remedy = "Export it, and flash the board."
        if not self.has_architecture(controller):
            raise InputError(
                f"The run cannot be uploaded, because the board on {self.port.name} has another architecture:\n"
                f"{self.describe_differences(controller)}{flash_remedy}"
            )
        if not self.description.weight_banks:
            raise InputError(
                f"The run cannot be uploaded, because the board on {self.port.name} reserves no RAM for weights "
                f"(NAME_LINK_WEIGHT_BANKS is 0). {flash_remedy}"
            )
        weights = pack_weights(controller)
        image = bytes.fromhex(controller.fingerprint) + weights
        checksum = zlib.crc32(image, hash_architecture(controller))
        self.request(Message.UPLOAD_BEGIN)
        for start in range(0, len(image), protocol.CHUNK_SIZE):
            self.request(Message.UPLOAD_DATA, image[start : start + protocol.CHUNK_SIZE])
        self.request(Message.UPLOAD_COMMIT, checksum.to_bytes(protocol.CRC_SIZE, "little"))
        self._send_hello()
        if not self.is_running(controller):
            raise EvoctlError(f"The board on {self.port.name} has lost the uploaded weights. Check whether it reset.")
        return len(weights)
