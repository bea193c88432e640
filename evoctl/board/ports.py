"""The byte stream to a board, and its implementation on a serial port."""

import errno
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from evoctl.errors import EvoctlError, InputError

READ_TIMEOUT = 0.02  # seconds
_WRITE_TIMEOUT = 2.0


class DisconnectedError(EvoctlError):
    """The port failed, or the board stopped answering."""


class Port(Protocol):
    """A byte stream to a board. Its methods raise DisconnectedError if it fails."""

    name: str

    def write(self, data: bytes) -> None: ...

    def read(self) -> bytes:
        """Return the bytes that have arrived. If there are none, wait for at most READ_TIMEOUT."""

    def get_time(self) -> float:
        """Return the monotonic time in seconds, which is simulated for an emulated board."""

    def close(self) -> None: ...


class SerialPort:
    """A `Port` on the serial device or pyserial URL `name`. Raise InputError if it cannot be opened."""

    def __init__(self, name: str, baud: int) -> None:
        try:
            import serial
        except ImportError:
            raise InputError(f"The port {name} needs pyserial. Run `pip install 'evoctl[board]'`.") from None
        self.name = name
        try:
            self._serial = serial.serial_for_url(
                name, timeout=READ_TIMEOUT, write_timeout=_WRITE_TIMEOUT, exclusive=True
            )
            if sys.platform != "win32" and isinstance(self._serial, serial.Serial):
                _keep_dtr_on_close(self._serial.fileno())
            self._serial.baudrate = baud  # last, because termios cannot represent every rate on every system
        except (OSError, ValueError, OverflowError) as error:
            raise InputError(f"Cannot open the port {name}: {error}. {_get_open_remedy(error)}") from error

    def write(self, data: bytes) -> None:
        with self._wrap_errors():
            self._serial.write(data)

    def read(self) -> bytes:
        with self._wrap_errors():
            return bytes(self._serial.read(max(1, self._serial.in_waiting)))

    def get_time(self) -> float:
        return time.monotonic()

    def close(self) -> None:
        self._serial.close()

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # the base class of SerialException
            raise DisconnectedError(f"The port {self.name} failed: {error}. Check the cable.") from error


def _get_open_remedy(error: Exception) -> str:
    code = getattr(error, "errno", None)
    if code == errno.EACCES:
        return "Add your user to the group that owns the device, such as dialout."
    if code in (errno.EBUSY, errno.EAGAIN):
        return "Close the program that is using it, such as a serial monitor."
    return "`python -m serial.tools.list_ports` lists the ports, and `--port emulated` needs no board."


def _keep_dtr_on_close(descriptor: int) -> None:
    """Clear HUPCL. An Uno resets when DTR is asserted again, so the next command would lose the uploaded weights."""
    import termios

    attributes = termios.tcgetattr(descriptor)
    attributes[2] &= ~termios.HUPCL  # the control modes
    termios.tcsetattr(descriptor, termios.TCSANOW, attributes)
