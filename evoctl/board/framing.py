"""The frames of the board link: a message and its CRC-32, in COBS, then a zero byte."""

import zlib

from evoctl.codegen.link_protocol import CRC_SIZE

DELIMITER = b"\0"

_MAX_BLOCK_SIZE = 254
_MAX_FRAME_SIZE = 2**20  # bounds the memory for a line that sends no delimiter


def encode_frame(message: bytes) -> bytes:
    """Return the frame of `message`, with its delimiter."""
    frame = bytearray()
    for run in (message + zlib.crc32(message).to_bytes(CRC_SIZE, "little")).split(DELIMITER):
        for start in range(0, len(run) + 1, _MAX_BLOCK_SIZE):
            block = run[start : start + _MAX_BLOCK_SIZE]
            frame.append(len(block) + 1)
            frame += block
    return bytes(frame) + DELIMITER


def decode_frame(frame: bytes) -> bytes | None:
    """Return the message of `frame`, which has no delimiter, or None if the frame is invalid."""
    data = bytearray()
    index = 0
    while index < len(frame):
        code = frame[index]
        data += frame[index + 1 : index + code]
        index += code
        if code <= _MAX_BLOCK_SIZE and index < len(frame):
            data += DELIMITER
    message = bytes(data[:-CRC_SIZE])
    is_valid = index == len(frame) and message and zlib.crc32(message) == int.from_bytes(data[-CRC_SIZE:], "little")
    return message if is_valid else None


class FrameDecoder:
    """Splits a byte stream into messages, and counts the invalid frames."""

    def __init__(self) -> None:
        self.invalid_count = 0
        self._partial_frame = b""

    def decode_bytes(self, data: bytes) -> list[bytes]:
        """Return the messages of the valid frames that `data` completes."""
        *frames, partial_frame = (self._partial_frame + data).split(DELIMITER)
        self._partial_frame = partial_frame[-_MAX_FRAME_SIZE:]
        messages = [decode_frame(frame) for frame in frames if frame]
        self.invalid_count += messages.count(None)
        return [message for message in messages if message]
