"""The emulators' measurements, against assembly whose cost follows from the architecture's manual."""

import subprocess

import pytest

from evoctl.errors import EvoctlError
from evoctl.verification import simavr, unicorn
from evoctl.verification.chips import CHIPS
from evoctl.verification.targets import create_core
from evoctl.verification.toolchain import build_firmware, find_cross_compiler
from tests.verification.tools import ALL_CHIPS, UNICORN_CHIPS, require_programs, requires_avr


def build_for_chip(chip, source, cc=None):
    return build_firmware(source, CHIPS[chip], find_cross_compiler(CHIPS[chip], cc), "Building")


def run_on_chip(chip, source, build_chip=None):
    """Call `step_entry` of `source` on `chip`, and return the CallResult and the maximum stack depth."""
    firmware = build_for_chip(build_chip or chip, source)
    core = create_core(CHIPS[chip], firmware)
    return core.call(firmware.symbols["step_entry"].address), core.get_max_stack_bytes()


def wrap_assembly(lines):
    """Return C source whose `step_entry` consists of `lines`, separated by semicolons."""
    text = "\\n".join(lines.split(";"))
    return f'__attribute__((naked)) void step_entry(void) {{ __asm__("{text}"); }}'


@pytest.mark.parametrize(
    ("chip", "lines", "instructions", "stack"),
    [
        # Half of each IT block is skipped, and still counts as executed. mov.w and addw are 32 bits wide.
        ("cortex-m4f", "mov.w r1, #10; 1: subs r1, #1; ite eq; moveq r0, #7; addwne r0, r0, #1; bne 1b; bx lr", 52, 0),
        (
            "cortex-m0",
            "push {r4, lr}; movs r1, #10; 1: bl 2f; subs r1, #1; bne 1b; pop {r4, pc}; 2: movs r0, #7; bx lr",
            53,
            8,
        ),
        (
            "rv32imc",
            "addi sp, sp, -48; li a1, 1000; 1: addi a1, a1, -100; bnez a1, 1b; li a0, 7; addi sp, sp, 48; ret",
            25,
            48,
        ),
        ("cortex-m0", "movs r0, #7; push {r0, r1, r2}; pop {r0, r1, r2}; bx lr", 4, 12),
    ],
)
def test_instructions_and_stack_are_counted_exactly(chip, lines, instructions, stack):
    assert run_on_chip(chip, wrap_assembly(lines)) == ((7, instructions, None), stack)


@requires_avr
def test_avr_cycle_count_matches_data_sheet():
    lines = "push r16; ldi r16, 10; 1: mul r16, r16; dec r16; brne 1b; pop r16; ldi r24, 7; ldi r25, 0; ret"
    cycles = 2 + 1 + 10 * (2 + 1 + 2) - 1 + 2 + 1 + 1 + 4
    assert run_on_chip("atmega328p", wrap_assembly(lines)) == ((7, 36, cycles), 3)


@requires_avr
def test_partly_written_avr_stack_pointer_is_ignored():
    def set_stack_pointer(address):
        return f"ldi r24, {address & 0xFF}; ldi r25, {address >> 8}; out 0x3e, r25; nop; out 0x3d, r24;"

    _, stack = run_on_chip(
        "atmega328p",
        wrap_assembly(set_stack_pointer(0x810) + set_stack_pointer(0x7F0) + set_stack_pointer(0x8FD) + "ret"),
    )
    assert stack == 0x8FF - 0x7F0


@pytest.mark.parametrize("lines", ["udiv r0, r0, r1; bx lr", "vadd.f32 s0, s0, s0; bx lr"])
def test_cortex_m0_faults_on_m4_instructions(lines):
    run_on_chip("cortex-m4f", wrap_assembly(lines))
    with pytest.raises(EvoctlError, match="faulted"):
        run_on_chip("cortex-m0", wrap_assembly(lines), build_chip="cortex-m4f")


def test_rv32imc_has_no_floating_point():
    with pytest.raises(EvoctlError, match="faulted"):
        run_on_chip("rv32imc", wrap_assembly(".word 0x00007053; ret"))  # fadd.s


@pytest.mark.parametrize("chip", UNICORN_CHIPS)
def test_flash_cannot_be_written(chip):
    with pytest.raises(EvoctlError, match="faulted"):
        run_on_chip(chip, "void step_entry(void) { *(volatile int *)0x08000000 = 1; }")


@pytest.mark.parametrize("chip", ["cortex-m0", pytest.param("atmega328p", marks=requires_avr)])
def test_infinite_loop_is_stopped(chip, monkeypatch):
    for module in (unicorn, simavr):
        monkeypatch.setattr(module, "MAX_CALL_INSTRUCTIONS", 10_000)
    with pytest.raises(EvoctlError, match="had not returned"):
        run_on_chip(chip, "void step_entry(void) { for (volatile int i = 0;;) { i = 1; } }")


@requires_avr
@pytest.mark.parametrize(
    ("declaration", "resource"),
    [
        ("static volatile char big[2100]", "RAM before any stack"),
        ("volatile char big[2100]", "left for its stack"),
        ("static const volatile char big[32767] __attribute__((progmem)) = {1}", "flash"),
    ],
)
def test_firmware_exceeding_atmega_memory_is_rejected(declaration, resource):
    with pytest.raises(EvoctlError, match=f"does not fit the atmega328p.*{resource}"):
        run_on_chip("atmega328p", f"int step_entry(int index) {{ {declaration}; return big[index]; }}")


STATIC_DATA_SOURCE = """
    static const char table[1000] = {1};
    int counter = 41, zeroed[10];
    const char unused[5000] = {1};
    int step_entry(int index) { return ++counter + zeroed[index] + ((const volatile char *)table)[index]; }
"""


@pytest.mark.parametrize("chip", ALL_CHIPS)
def test_data_is_loaded_and_counted(chip):
    firmware = build_for_chip(chip, STATIC_DATA_SOURCE)
    int_bytes = 2 if chip == "atmega328p" else 4
    core = create_core(CHIPS[chip], firmware)
    assert core.call(firmware.symbols["step_entry"].address, 0).value == 43
    assert firmware.static_bytes == 11 * int_bytes + 1000 * (chip == "atmega328p")
    assert 1000 + int_bytes < firmware.flash_bytes < 1100


@require_programs("arm-none-eabi-gcc")
def test_footprint_matches_binutils_with_default_linker_script(tmp_path):
    source = STATIC_DATA_SOURCE.replace("return", "return (int)(index * 1.5f) +")
    flags = f"{CHIPS['cortex-m0'].flags} -Os -nostdlib -fdata-sections -Wl,--gc-sections,-e,step_entry -xc - -lgcc"
    subprocess.run(["arm-none-eabi-gcc", *flags.split()], input=source.encode(), cwd=tmp_path, check=True)
    text, data, bss = map(int, subprocess.check_output(["arm-none-eabi-size", tmp_path / "a.out"]).split()[6:9])
    firmware = build_for_chip("cortex-m0", source, "arm-none-eabi-gcc")
    assert (firmware.flash_bytes, firmware.static_bytes) == (text + data, data + bss)


@pytest.mark.parametrize("chip", ["cortex-m0", "rv32imc", pytest.param("atmega328p", marks=requires_avr)])
def test_float_routines_exclude_integer_routines(chip):
    assert build_for_chip(chip, "long step_entry(long a, long b) { return a / b * a; }").float_routines == []
    assert build_for_chip(chip, "float step_entry(long a) { return (float)a; }").float_routines
    assert build_for_chip(chip, "int step_entry(float a, float b) { return a < b; }").float_routines
