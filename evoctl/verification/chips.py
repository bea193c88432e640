"""The supported chips, and the interface of their emulators. `--help` imports this module, so it must load quickly."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from evoctl.errors import EvoctlError, make_unknown_name_error

MAX_CALL_INSTRUCTIONS = 200_000_000  # a call that executes more is treated as an infinite loop


@dataclass(frozen=True)
class Part:
    """The memory sizes and the clock frequency of a specific microcontroller."""

    flash_bytes: int
    ram_bytes: int
    clock_hertz: int


@dataclass(frozen=True)
class Chip:
    """How to compile for a chip and emulate it. `part` is None for a core that many microcontrollers share."""

    name: str
    architecture: Literal["arm", "riscv", "avr"]
    gcc: str
    flags: str  # for gcc and clang
    clang_target: str | None = None
    zig_flags: str | None = None
    unicorn_model: str | None = None  # the name of Unicorn's constant; simavr selects an AVR by `name`
    flash_origin: int = 0x0800_0000
    ram_origin: int = 0x2000_0000
    part: Part | None = None


CHIPS = {
    chip.name: chip
    for chip in (
        Chip(
            "cortex-m4f",
            "arm",
            gcc="arm-none-eabi-gcc",
            flags="-mthumb -mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi=hard",
            clang_target="thumbv7em-none-eabihf",
            zig_flags="-target thumb-freestanding-eabihf -mcpu=cortex_m4+vfp4d16sp",
            unicorn_model="UC_CPU_ARM_CORTEX_M4",
        ),
        Chip(
            "cortex-m0",
            "arm",
            gcc="arm-none-eabi-gcc",
            flags="-mthumb -mcpu=cortex-m0 -mfloat-abi=soft",
            clang_target="thumbv6m-none-eabi",
            zig_flags="-target thumb-freestanding-eabi -mcpu=cortex_m0",
            unicorn_model="UC_CPU_ARM_CORTEX_M0",
        ),
        Chip(
            "rv32imc",
            "riscv",
            gcc="riscv64-unknown-elf-gcc",
            flags="-march=rv32imc -mabi=ilp32",
            clang_target="riscv32-unknown-elf",
            zig_flags="-target riscv32-freestanding-none -mcpu=generic_rv32+m+c",
            unicorn_model="UC_CPU_RISCV32_SIFIVE_E31",
        ),
        Chip(
            "atmega328p",
            "avr",
            gcc="avr-gcc",
            flags="-mmcu=atmega328p",
            flash_origin=0,
            ram_origin=0x80_0100,  # the linker address of data address 0x100
            part=Part(flash_bytes=32_768, ram_bytes=2_048, clock_hertz=16_000_000),
        ),
    )
}


def get_chip(name: str) -> Chip:
    if name.lower() not in CHIPS:
        raise make_unknown_name_error("chip", name, CHIPS)
    return CHIPS[name.lower()]


class CallResult(NamedTuple):
    value: int
    instruction_count: int
    cycle_count: int | None  # None if the emulator is not cycle-accurate


class Core(Protocol):
    """An emulated processor with a firmware loaded."""

    def write(self, address: int, data: bytes) -> None: ...

    def read(self, address: int, size: int) -> bytes: ...

    def call(self, function_address: int, *pointers: int) -> CallResult:
        """Call a function with up to three pointer arguments. Raise EvoctlError if it faults or does not return."""

    def get_max_stack_bytes(self) -> int:
        """Return the maximum stack depth of the calls so far."""


def make_instruction_limit_error() -> EvoctlError:
    return EvoctlError(f"A call had not returned after {MAX_CALL_INSTRUCTIONS:,} instructions. Export again.")
