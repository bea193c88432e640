"""Boards for the tests: an Uno on simavr, an STM32F405 on QEMU and a host build, each behind a pseudo-terminal.

A board's clock advances only while the PC has read all of its output. Results therefore do not depend on the load on
this machine: a PC that is not scheduled stops the board too.
"""

import ctypes
import functools
import os
import re
import select
import struct
import subprocess
import threading
import tty
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from evoctl.board.connection import Connection
from evoctl.board.emulated import HostFirmware, SimulatedRig
from evoctl.board.ports import SerialPort
from evoctl.board.session import resolve_baud
from evoctl.codegen.arduino import render_arduino_library
from evoctl.codegen.link import get_link_period_us, render_link_header
from evoctl.codegen.link_protocol import has_float_actions
from evoctl.files import write_atomically
from evoctl.verification.toolchain import find_host_compiler
from tests.support.targets import STRICT
from tests.verification.tools import require_programs, requires_avr

DIRECTORY = Path(__file__).parent

requires_uno = [requires_avr, require_programs("arduino-builder")]
requires_stm32 = [require_programs("qemu-system-arm", "arm-none-eabi-gcc")]
CHIP_BOARDS = [
    pytest.param("uno", marks=[pytest.mark.slow, *requires_uno]),
    pytest.param("stm32", marks=[pytest.mark.slow, *requires_stm32]),
]


class Drive(NamedTuple):
    time_us: int
    actions: list[float]


class Rig:
    """What a board is wired to: the plant of `task`, or constant readings of 0. It records each drive."""

    def __init__(self, controller, task=None):
        self._controller = controller
        self._plant = task and SimulatedRig(task, controller)
        self.drives = []
        self.read_times_us = []
        self.filter_readings = lambda readings: readings  # in the link's unit; a test replaces it to inject a fault

    def read_sensors(self, time_us):
        self.read_times_us.append(time_us)
        zeros = self._controller.to_core_inputs(np.zeros(len(self._controller.contract.inputs), np.float32))
        return np.asarray(self.filter_readings(self._plant.read_sensors() if self._plant else zeros), zeros.dtype)

    def drive_actuators(self, time_us, actions):
        self.drives.append(Drive(time_us, list(actions)))
        if self._plant:
            self._plant.drive_actuators(actions)


def get_action_format(controller):
    return f"{len(controller.contract.outputs)}{'f' if has_float_actions(controller) else 'i'}"


# Machines. `advance(received)` runs one for a short time, and returns what it transmitted.


class LockstepMachine:
    """A `HostFirmware` or a `Stm32Firmware`, with a clock that the test advances. A received byte takes 20 us."""

    def __init__(self, firmware, controller, rig):
        self.firmware = firmware
        self.rig = rig
        self.time_us = 0
        self._controller = controller
        self._next_step_us = firmware.period_us

    def advance(self, received):
        if not received:
            return self._run_until(min(self._next_step_us, self.time_us + 5000), b"")
        end_us = self.time_us + 20 * len(received)
        output = b""
        while self._next_step_us < end_us:
            output += self._run_until(self._next_step_us, b"")
        return output + self._run_until(end_us, received)

    def _run_until(self, time_us, received):
        self.time_us = time_us
        if time_us == self._next_step_us:
            self._next_step_us += self.firmware.period_us
            self.firmware.set_readings(self.rig.read_sensors(time_us))
        output = self.firmware.run_main_loop(time_us, received)
        if actions := self.firmware.pop_actions(self._controller):
            self.rig.drive_actuators(time_us, actions)
        return output

    def close(self):
        if isinstance(self.firmware, Stm32Firmware):
            self.firmware.close()


def build_host_firmware(directory, controller, defines=()):
    header = directory / "controller_link.h"
    header.write_text("".join(f"#define {line}\n" for line in defines) + render_link_header(controller, "controller"))
    return HostFirmware(header, "controller", find_host_compiler("cc -O0"))


class Stm32Firmware:
    """stm32f405.c on QEMU, with the methods of `HostFirmware`."""

    def __init__(self, directory, controller):
        (directory / "controller_link.h").write_text(render_link_header(controller, "controller"))
        compiler = f"arm-none-eabi-gcc -mthumb -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16 -Os -I. {STRICT}"
        linker = (
            "-nostartfiles -Wl,-e,handle_reset,--section-start=.vectors=0x08000000,-Ttext=0x08000100,-Tbss=0x20000000"
        )
        source = DIRECTORY / "stm32f405.c"
        subprocess.run([*compiler.split(), *linker.split(), source, "-o", "firmware.elf"], cwd=directory, check=True)
        self._descriptors = {}
        for name in ("requests", "responses", "usart.in", "usart.out"):
            os.mkfifo(directory / name)
            self._descriptors[name] = os.open(directory / name, os.O_RDWR)
        qemu = """qemu-system-arm -M netduinoplus2 -display none -monitor none -nic none -kernel firmware.elf
            -semihosting-config enable=on,target=native -chardev pipe,id=usart,path=usart -serial chardev:usart"""
        self._process = subprocess.Popen(qemu.split(), cwd=directory, stdin=subprocess.DEVNULL)
        self.period_us = get_link_period_us(controller)
        self._readings = bytes(4 * len(controller.contract.inputs))
        self._response = struct.Struct(f"<II{get_action_format(controller)}")
        self._actions = None
        self.run_main_loop(0, b"")  # QEMU drops the bytes that arrive before the USART is enabled

    def set_readings(self, readings):
        self._readings = readings.tobytes()

    def run_main_loop(self, time_us, received):
        os.write(self._descriptors["usart.in"], received)
        os.write(self._descriptors["requests"], struct.pack("<II", time_us, len(received)) + self._readings)
        transmitted_count, drive_count, *actions = self._response.unpack(self._read("responses", self._response.size))
        self._actions = actions if drive_count else None
        return self._read("usart.out", transmitted_count)

    def pop_actions(self, controller):
        return self._actions

    def _read(self, name, size):
        data = b""
        while len(data) < size:
            assert select.select([self._descriptors[name]], [], [], 300)[0], "QEMU does not respond"
            data += os.read(self._descriptors[name], size - len(data))
        return data

    def close(self):
        self._process.kill()
        self._process.wait()
        for descriptor in self._descriptors.values():
            os.close(descriptor)


# The second preference is for Debian's avr-gcc 5, whose float.h lacks a macro that the Arduino core uses.
BUILDER_COMMAND = """
    arduino-builder -hardware /usr/share/arduino/hardware -hardware /usr/share/arduino-builder -tools /usr/bin
    -fqbn arduino:avr:uno -warnings all -prefs compiler.cpp.extra_flags=-DDECIMAL_DIG=__DECIMAL_DIG__
"""
READ_EVENT = 1
DRIVE_EVENT = 2


def format_event(array, event):
    """Return the statements with which a sketch passes `array` to simavr_runner.c."""
    barrier = '__asm__ volatile("" ::: "memory");'
    return f"{barrier} GPIOR1 = (size_t){array}; GPIOR2 = (size_t){array} >> 8; GPIOR0 = {event}; {barrier}"


# These fill in the example's two functions, as a user would.
WIRING = [
    (r"(void readSensors\(.*\{)[^}]*\}", rf"\1 {format_event('obs', READ_EVENT)} }}"),
    (r"(void driveActuators\(.*\{)[^}]*\}", rf"\1 {format_event('act', DRIVE_EVENT)} }}"),
]


class Sketch(NamedTuple):
    image: bytes
    flash_bytes: int
    static_bytes: int
    build_output: str
    symbols: str


def build_sketch(directory, controller, edits=WIRING, name="controller"):
    """Build the example sketch after the regular-expression `edits` of its library. Reuse `directory` for speed."""
    texts = render_arduino_library(controller, name)
    for pattern, replacement in edits:
        edited = {path: re.sub(pattern, replacement, text, count=1) for path, text in texts.items()}
        assert edited != texts, pattern
        texts = edited
    for path, text in texts.items():
        write_atomically(directory / "libraries" / path, text)
    (source,) = directory.glob(f"libraries/{name}_arduino/examples/*/*.ino")
    build_path = directory / "build"
    build_path.mkdir(exist_ok=True)
    paths = ["-libraries", directory / "libraries", "-build-path", build_path, source]
    process = subprocess.run([*BUILDER_COMMAND.split(), *paths], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    elf = build_path / "ControlLoop.ino.elf"
    subprocess.run(["avr-objcopy", "-O", "binary", "-R", ".eeprom", elf, build_path / "image"], check=True)
    flash_bytes, static_bytes = map(int, re.findall(r"uses? (\d+) bytes", process.stdout))
    symbols = subprocess.check_output(["avr-nm", elf], text=True)
    return Sketch(
        (build_path / "image").read_bytes(), flash_bytes, static_bytes, process.stdout + process.stderr, symbols
    )


@functools.cache
def load_simavr():
    source = (DIRECTORY / "simavr_runner.c").read_text()
    library = find_host_compiler().load_library(source, ["-lsimavr"], "Compiling the runner")
    library.create_board.restype = library.get_event_array.restype = ctypes.c_void_p
    library.get_cycle.restype = ctypes.c_uint64
    return library


class UnoMachine:
    """`sketch` on simavr, cycle by cycle, with its own clock and a UART at the export's baud rate."""

    def __init__(self, sketch, controller, rig):
        self.rig = rig
        self._sketch = sketch
        self._library = load_simavr()
        baud = resolve_baud(controller, None)
        self._board = ctypes.c_void_p(self._library.create_board(sketch.image, len(sketch.image), baud))
        self._actions = struct.Struct(f"<{get_action_format(controller)}")
        self._output = ctypes.create_string_buffer(2**16)
        while not rig.read_times_us and self.time_us < 1e6:  # the self-test
            self.advance(b"")

    @property
    def time_us(self):
        return self._library.get_cycle(self._board) // 16

    @property
    def max_stack_bytes(self):
        return self._library.get_max_stack_size(self._board, self._sketch.static_bytes)

    def set_input_baud(self, baud):
        """Set the interval between received bytes to that of `baud`."""
        self._library.set_input_baud(self._board, baud)

    def advance(self, received):
        library = self._library
        library.set_input(self._board, received, len(received))
        end_cycle = ctypes.c_uint64(16 * (self.time_us + 2000))
        while event := library.run_until_event(self._board, end_cycle):
            address = library.get_event_array(self._board)
            if event == READ_EVENT:
                readings = self.rig.read_sensors(self.time_us).tobytes()
                ctypes.memmove(address, readings, len(readings))
            else:
                assert event == DRIVE_EVENT, "The AVR crashed"
                actions = self._actions.unpack(ctypes.string_at(address, self._actions.size))
                self.rig.drive_actuators(self.time_us, actions)
        size = library.pop_output(self._board, self._output)
        return ctypes.string_at(self._output, size)

    def close(self):
        self._library.destroy_board(self._board)


def run_machine(machine, seconds):
    """Advance `machine` by `seconds`, with nothing connected to its serial port."""
    end_us = machine.time_us + seconds * 1e6
    while machine.time_us < end_us:
        machine.advance(b"")


class MachinePort:
    """A `Port` that runs `machine` in this thread, for tests that need no terminal."""

    name = "machine"

    def __init__(self, machine):
        self.machine = machine
        self._output = b""

    def write(self, data):
        for start in range(0, len(data), 256):
            self._output += self.machine.advance(data[start : start + 256])

    def read(self):
        output = self._output or self.machine.advance(b"")
        self._output = b""
        return output

    def get_time(self):
        return self.machine.time_us / 1e6


class TerminalBoard:
    """Runs `machine` in a thread, behind the pseudo-terminal `port`."""

    def __init__(self, machine, controller):
        self.machine = machine
        self.rig = machine.rig
        self.controller = controller
        self.last_input_us = 0  # when the board had received the PC's latest byte
        self.is_unplugged = lambda: False  # the cable is pulled once this is true
        self._master, self._slave = os.openpty()
        tty.setraw(self._slave)
        self.port = os.ttyname(self._slave)
        self._is_stopping = False
        self._error = None
        self._thread = threading.Thread(target=self._run_machine)
        self._thread.start()

    def _run_machine(self):
        machine = self.machine
        pending = b""
        is_reply_due = False
        try:
            while not (self._is_stopping or self.is_unplugged()):
                is_output_unread = bool(select.select([self._slave], [], [], 0)[0])
                is_armed = self.rig.drives and machine.time_us < self.rig.drives[-1].time_us + 50_000
                is_busy = pending or is_armed or (is_reply_due and machine.time_us < self.last_input_us + 20_000)
                timeout = 0.0002 if is_output_unread else 0 if is_busy else 0.02
                if select.select([self._master], [], [], timeout)[0]:
                    pending += os.read(self._master, 4096)
                if is_output_unread:
                    continue
                received = pending[:128]
                pending = pending[128:]
                output = machine.advance(received)
                if received:
                    self.last_input_us = machine.time_us
                is_reply_due = (is_reply_due or bool(received)) and not output[1:].endswith(b"\0")
                os.write(self._master, output)
        except BaseException as error:
            self._error = error
        finally:
            os.close(self._master)

    def unplug(self):
        """Close the terminal and stop the thread. The machine can then be run directly."""
        self._is_stopping = True
        self._thread.join()
        if self._error:
            raise self._error

    @contextmanager
    def connect(self):
        with closing(SerialPort(self.port, resolve_baud(self.controller, None))) as port:
            yield Connection(port)

    def close(self):
        try:
            self.unplug()
        finally:
            os.close(self._slave)
            self.machine.close()
