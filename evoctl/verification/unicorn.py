"""Emulation of Cortex-M and RISC-V cores, with Unicorn."""

import ctypes
import functools
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import unicorn
from unicorn import arm_const as arm
from unicorn import riscv_const as riscv
from unicorn.unicorn_py3.unicorn import Uc, UcError, uclib

from evoctl.codegen.rendering import render_template
from evoctl.errors import EvoctlError
from evoctl.verification.chips import MAX_CALL_INSTRUCTIONS, CallResult, Chip, make_instruction_limit_error
from evoctl.verification.toolchain import Firmware, find_host_compiler

_PAGE_BYTES = 0x1000
_STACK_BYTES = 0x10_0000
_STACK_FILL_BYTE = b"\xa5"


@dataclass(frozen=True)
class _Architecture:
    constants: ModuleType
    id: int
    mode: int
    argument_registers: tuple[int, ...]  # the first also holds the return value
    stack_register: int
    link_register: int
    thumb_bit: int  # set in code addresses


_ARCHITECTURES = {
    # Not UC_MODE_MCLASS, which ignores the model and would run M4 code on an M0.
    "arm": _Architecture(
        arm,
        unicorn.UC_ARCH_ARM,
        unicorn.UC_MODE_THUMB,
        (arm.UC_ARM_REG_R0, arm.UC_ARM_REG_R1, arm.UC_ARM_REG_R2),
        arm.UC_ARM_REG_SP,
        arm.UC_ARM_REG_LR,
        thumb_bit=1,
    ),
    "riscv": _Architecture(
        riscv,
        unicorn.UC_ARCH_RISCV,
        unicorn.UC_MODE_RISCV32,
        (riscv.UC_RISCV_REG_A0, riscv.UC_RISCV_REG_A1, riscv.UC_RISCV_REG_A2),
        riscv.UC_RISCV_REG_SP,
        riscv.UC_RISCV_REG_RA,
        thumb_bit=0,
    ),
}


class _Meter(ctypes.Structure):
    """`struct meter` of templates/chips/meter.c.j2."""

    _fields_ = (
        ("read_register", ctypes.c_void_p),
        ("stop", ctypes.c_void_p),
        ("instruction_lengths", ctypes.c_char_p),
        ("flash_origin", ctypes.c_uint32),
        ("stack_register", ctypes.c_int32),
        ("min_stack_pointer", ctypes.c_uint32),
        ("max_instruction_count", ctypes.c_uint32),
        ("instruction_count", ctypes.c_uint32),
    )


class UnicornCore:
    """A `Core` for Arm and RISC-V. It counts instructions, but not cycles."""

    def __init__(self, chip: Chip, firmware: Firmware) -> None:
        assert chip.unicorn_model
        self._architecture = architecture = _ARCHITECTURES[chip.architecture]
        self._engine = engine = Uc(architecture.id, architecture.mode)
        engine.ctl_set_cpu_model(getattr(architecture.constants, chip.unicorn_model))
        # Calls return to an empty page after the code.
        flash = firmware.flash.ljust(_round_up_to_page(len(firmware.flash)) + _PAGE_BYTES, b"\0")
        self._return_address = chip.flash_origin + len(flash) - _PAGE_BYTES
        engine.mem_map(chip.flash_origin, len(flash), unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC)
        engine.mem_write(chip.flash_origin, flash)
        # The stack lies below the data, so that an overflow faults and overwrites nothing.
        self._stack_top = chip.ram_origin
        ram = _STACK_FILL_BYTE * _STACK_BYTES + firmware.ram
        engine.mem_map(
            self._stack_top - _STACK_BYTES, _round_up_to_page(len(ram)), unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE
        )
        engine.mem_write(self._stack_top - _STACK_BYTES, ram)
        self._meter = _Meter(
            _get_address(uclib.uc_reg_read),
            _get_address(uclib.uc_emu_stop),
            _compute_instruction_lengths(chip, flash),
            chip.flash_origin,
            architecture.stack_register,
            self._stack_top,
            MAX_CALL_INSTRUCTIONS,
        )
        # A hook in C is a hundred times as fast as one in Python, and the binding has no public way to add it.
        hook = ctypes.c_void_p(_get_address(_load_meter_library().meter_block))
        handle = ctypes.c_size_t()
        all_addresses = (ctypes.c_uint64(1), ctypes.c_uint64(0))  # Unicorn's convention: begin > end
        uclib.uc_hook_add(
            engine._uch, ctypes.byref(handle), unicorn.UC_HOOK_BLOCK, hook, ctypes.byref(self._meter), *all_addresses
        )

    def write(self, address: int, data: bytes) -> None:
        self._engine.mem_write(address, data)

    def read(self, address: int, size: int) -> bytes:
        return bytes(self._engine.mem_read(address, size))

    def call(self, function_address: int, *pointers: int) -> CallResult:
        engine = self._engine
        architecture = self._architecture
        for register, pointer in zip(architecture.argument_registers, pointers, strict=False):
            engine.reg_write(register, pointer)
        engine.reg_write(architecture.stack_register, self._stack_top)
        engine.reg_write(architecture.link_register, self._return_address | architecture.thumb_bit)
        self._meter.instruction_count = 0
        try:
            engine.emu_start(function_address, self._return_address)
        except UcError as error:
            raise EvoctlError(f"The core faulted: {error}. Check the compiler's flags, or export again.") from error
        if self._meter.instruction_count > MAX_CALL_INSTRUCTIONS:
            raise make_instruction_limit_error()
        return CallResult(engine.reg_read(architecture.argument_registers[0]), self._meter.instruction_count, None)

    def get_max_stack_bytes(self) -> int:
        # The meter misses a frame that is pushed and popped within one block; the fill misses an unwritten frame.
        written_bytes = len(self.read(self._stack_top - _STACK_BYTES, _STACK_BYTES).lstrip(_STACK_FILL_BYTE))
        return max(written_bytes, self._stack_top - int(self._meter.min_stack_pointer))


@functools.cache
def _load_meter_library() -> ctypes.CDLL:
    source = render_template("chips/meter.c.j2")
    return find_host_compiler().load_library(source, [], "Compiling the instruction counter")


def _get_address(function: object) -> int | None:
    """Return the address of a C function that ctypes has loaded."""
    return ctypes.cast(function, ctypes.c_void_p).value  # type: ignore[arg-type]


def _compute_instruction_lengths(chip: Chip, flash: bytes) -> bytes:
    """Return, for each halfword of `flash`, the length in halfwords of an instruction that starts there."""
    halfwords = np.frombuffer(flash, "<u2")
    is_32_bit = halfwords >= 0xE800 if chip.architecture == "arm" else halfwords & 3 == 3
    return (1 + is_32_bit).astype(np.uint8).tobytes()


def _round_up_to_page(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES
