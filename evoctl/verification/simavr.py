"""Cycle-accurate emulation of an AVR, with simavr."""

import ctypes
import functools
import weakref

from evoctl.codegen.rendering import render_template
from evoctl.errors import EvoctlError
from evoctl.verification.chips import MAX_CALL_INSTRUCTIONS, CallResult, Chip, make_instruction_limit_error
from evoctl.verification.toolchain import AVR_INSTALL_HINT, Firmware, find_host_compiler

_DATA_ADDRESS_MASK = 0xFFFF  # converts a linker address in RAM to a data-space address
_ARGUMENT_REGISTERS = (24, 22, 20)  # the first also holds the return value


class _CallStatistics(ctypes.Structure):
    """`struct call_statistics` of templates/chips/simavr.c.j2."""

    _fields_ = [
        (name, ctypes.c_uint32) for name in ("instruction_count", "cycle_count", "max_stack_bytes", "has_returned")
    ]


class SimavrCore:
    """A `Core` for an AVR. It raises EvoctlError if the firmware exceeds the flash or the RAM of the chip."""

    def __init__(self, chip: Chip, firmware: Firmware) -> None:
        part = chip.part
        assert part
        if len(firmware.flash) >= part.flash_bytes:
            raise _make_capacity_error(chip, f"{len(firmware.flash):,} B of flash, of {part.flash_bytes:,}")
        if len(firmware.ram) >= part.ram_bytes:
            raise _make_capacity_error(chip, f"{len(firmware.ram):,} B of RAM before any stack, of {part.ram_bytes:,}")
        self._chip = chip
        self._stack_capacity = part.ram_bytes - len(firmware.ram)
        self._max_stack_bytes = 0
        self._library = library = _load_library()
        self._avr = ctypes.c_void_p(library.create_core(chip.name.encode(), firmware.flash, len(firmware.flash)))
        weakref.finalize(self, library.destroy_core, self._avr)
        self._data_space = library.get_data_space(self._avr)  # the host address of the registers, I/O and RAM
        self.write(chip.ram_origin, firmware.ram)

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(self._data_space + (address & _DATA_ADDRESS_MASK), data, len(data))

    def read(self, address: int, size: int) -> bytes:
        return ctypes.string_at(self._data_space + (address & _DATA_ADDRESS_MASK), size)

    def call(self, function_address: int, *pointers: int) -> CallResult:
        for register, pointer in zip(_ARGUMENT_REGISTERS, pointers, strict=False):
            self.write(register, (pointer & _DATA_ADDRESS_MASK).to_bytes(2, "little"))
        statistics = _CallStatistics()
        self._library.call_function(
            self._avr, function_address, self._stack_capacity, MAX_CALL_INSTRUCTIONS, ctypes.byref(statistics)
        )
        if statistics.max_stack_bytes > self._stack_capacity:
            requirement = f"more than the {self._stack_capacity:,} B of RAM that are left for its stack"
            raise _make_capacity_error(self._chip, requirement)
        if statistics.instruction_count > MAX_CALL_INSTRUCTIONS:
            raise make_instruction_limit_error()
        if not statistics.has_returned:
            raise EvoctlError("The core crashed. Check the compiler's flags, or export again.")
        self._max_stack_bytes = max(self._max_stack_bytes, statistics.max_stack_bytes)
        value = int.from_bytes(self.read(_ARGUMENT_REGISTERS[0], 2), "little")
        return CallResult(value, statistics.instruction_count, statistics.cycle_count)

    def get_max_stack_bytes(self) -> int:
        return self._max_stack_bytes


def _make_capacity_error(chip: Chip, requirement: str) -> EvoctlError:
    return EvoctlError(
        f"The controller does not fit the {chip.name}: it needs {requirement}. "
        "Train a smaller one, or set precision (--precision) to int8."
    )


@functools.cache
def _load_library() -> ctypes.CDLL:
    """Compile and load templates/chips/simavr.c.j2."""
    compiler = find_host_compiler()
    source = render_template("chips/simavr.c.j2")
    try:
        library = compiler.load_library(source, ["-lsimavr"], "Compiling the interface to simavr")
    except EvoctlError as error:
        raise EvoctlError(f"{error}\n{AVR_INSTALL_HINT}") from error
    library.create_core.restype = ctypes.c_void_p
    library.get_data_space.restype = ctypes.c_void_p
    return library
