"""Finding and running C compilers, and linking firmware images for the emulated chips."""

import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from evoctl.codegen.rendering import render_template
from evoctl.errors import EvoctlError
from evoctl.verification.chips import Chip

_ZIG_COMMAND = (sys.executable, "-m", "ziglang", "cc")
_MAX_ERROR_LINES = 3


@dataclass(frozen=True)
class Compiler:
    """A C compiler's command line: the program and any flags."""

    command: tuple[str, ...]

    @classmethod
    def from_command_line(
        cls, command_line: str, remedy: str = "Install it, or name another with cc (--cc)."
    ) -> Compiler:
        """Parse `command_line`, a program with optional flags. If it is not found, raise an error with `remedy`."""
        try:
            command = (command_line,) if shutil.which(command_line) else tuple(shlex.split(command_line))
        except ValueError:  # an unclosed quote
            command = ()
        if not command or not shutil.which(command[0]):
            raise EvoctlError(f"The compiler {command_line!r} was not found. {remedy}")
        return cls(command)

    @property
    def name(self) -> str:
        return "zig" if self.command == _ZIG_COMMAND else Path(self.command[0]).name

    @functools.cached_property
    def version(self) -> str:
        if self.command == _ZIG_COMMAND:
            return f"zig {importlib.metadata.version('ziglang')}"
        return self._query_option("--version") or self.name

    @property
    def is_zig(self) -> bool:
        return any(Path(argument).stem in ("zig", "ziglang") for argument in self.command)

    @property
    def is_clang(self) -> bool:
        return "clang" in self.version

    @property
    def target_triple(self) -> str:
        """The default target, such as arm-none-eabi."""
        return self._query_option("-dumpmachine")

    def get_optimization_flags(self, default: str) -> list[str]:
        """Return `[default]`, or no flags if the command already sets an optimization level."""
        return [] if any(argument.startswith("-O") for argument in self.command) else [default]

    def run(self, arguments: Sequence[str | Path], activity: str) -> None:
        """Run the compiler. On failure, raise EvoctlError with `activity` and the first error lines."""
        process = self._run_process(arguments)
        if process.returncode:
            lines = process.stderr.splitlines()
            errors = [line for line in lines if "error" in line or "undefined" in line] or lines
            raise EvoctlError("\n  ".join([f"{activity} failed with {self.name}:", *errors[:_MAX_ERROR_LINES]]))

    def load_library(self, source: str, flags: Sequence[str | Path], activity: str) -> ctypes.CDLL:
        """Compile the C text `source` to a shared library for the host, and return it, loaded."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            source_path = Path(directory, "harness.c")
            library_path = Path(directory, "harness.so")
            source_path.write_text(source)
            optimization_flags = self.get_optimization_flags("-O2")
            self.run([*optimization_flags, "-shared", "-fPIC", source_path, *flags, "-o", library_path], activity)
            try:
                return ctypes.CDLL(str(library_path))
            except OSError as error:
                raise EvoctlError(
                    f"The host cannot load the library that {self.name} built. For a cross-compiler, set chip (--chip)."
                ) from error

    def _query_option(self, option: str) -> str:
        """Return the first line that the compiler prints for `option`."""
        return self._run_process([option]).stdout.partition("\n")[0].strip()

    def _run_process(self, arguments: Sequence[str | Path]) -> subprocess.CompletedProcess[str]:
        return subprocess.run([*self.command, *arguments], capture_output=True, text=True, errors="replace")


def find_zig() -> Compiler | None:
    """Return the compiler of the `chips` extra, or None if it is not installed."""
    return Compiler(_ZIG_COMMAND) if importlib.util.find_spec("ziglang") else None


def find_host_compiler(cc: str | None = None) -> Compiler:
    """Return the compiler that `cc` or $CC names, or else the first installed of cc, gcc, clang and zig."""
    if command_line := cc or os.environ.get("CC"):
        return Compiler.from_command_line(command_line)
    compiler = next((Compiler((name,)) for name in ("cc", "gcc", "clang") if shutil.which(name)), None) or find_zig()
    if compiler is None:
        raise EvoctlError(
            "No C compiler was found. Install gcc or clang, run `pip install ziglang`, or name one with cc (--cc)."
        )
    return compiler


AVR_INSTALL_HINT = "On Debian or Ubuntu, run `sudo apt install gcc-avr avr-libc simavr libsimavr-dev`."


def find_cross_compiler(chip: Chip, cc: str | None = None) -> Compiler:
    """Return the compiler that `cc` names, or else the default for `chip`."""
    if cc:
        return Compiler.from_command_line(cc)
    if chip.zig_flags:
        return _require_zig(chip)
    return (
        Compiler.from_command_line(chip.gcc, AVR_INSTALL_HINT)
        if chip.architecture == "avr"
        else Compiler.from_command_line(chip.gcc)
    )


def select_linker(chip: Chip, compiler: Compiler) -> Compiler:
    """Return `compiler`, or zig in place of clang, which seldom has a bare-metal linker and runtime library."""
    return _require_zig(chip) if compiler.is_clang and not compiler.is_zig else compiler


def get_target_flags(chip: Chip, compiler: Compiler) -> list[str]:
    """Return the flags that make `compiler` build for `chip`. Raise EvoctlError if it cannot."""
    if compiler.is_zig:
        flags = chip.zig_flags
    elif compiler.is_clang:
        flags = chip.clang_target and f"--target={chip.clang_target} {chip.flags}"
    else:
        flags = chip.flags if compiler.target_triple.startswith(chip.architecture) else None
    if flags is None:
        raise EvoctlError(f"{compiler.name} does not build for {chip.name}. Set cc (--cc) to {chip.gcc}, or omit it.")
    return flags.split()


def require_packages(chip: Chip) -> None:
    """Raise EvoctlError if a Python package that the emulation of `chip` needs is not installed."""
    packages_by_module = {"elftools": "pyelftools"} | ({"unicorn": "unicorn"} if chip.unicorn_model else {})
    for module, package in packages_by_module.items():
        if not importlib.util.find_spec(module):
            raise _make_missing_package_error(chip, package)


def _require_zig(chip: Chip) -> Compiler:
    if zig := find_zig():
        return zig
    raise _make_missing_package_error(chip, "ziglang")


def _make_missing_package_error(chip: Chip, package: str) -> EvoctlError:
    return EvoctlError(
        f"The chip {chip.name} needs the Python package {package}. "
        'Run `pip install ziglang "unicorn<2.2" pyelftools`, which is evoctl\'s `chips` extra.'
    )


# Without -g, zig strips the symbols.
_COMPILE_FLAGS = ("-g", "-ffreestanding", "-ffunction-sections", "-fdata-sections", "-fomit-frame-pointer")
_LINK_FLAGS = ("-g", "-Wl,--gc-sections", "-Wl,-e,step_entry")

# The soft-float routines of the Arm EABI, of libgcc and compiler-rt, and of avr-libc.
_FLOAT_ROUTINE = re.compile(r"__(aeabi_(c?[fd](?!iv0)|u?[il]2[fd])|[a-z]+[sd]f(\d|[sd]i|$)|fp_)")


class Symbol(NamedTuple):
    address: int
    size: int


@dataclass(frozen=True)
class Firmware:
    """A linked image that holds only what its entry points reference."""

    flash: bytes  # starts at the chip's flash origin
    ram: bytes  # starts at its RAM origin, initialized as by start-up code
    symbols: dict[str, Symbol]
    flash_bytes: int  # code, constants and initial data, without the harness
    static_bytes: int  # RAM without the stack and the harness

    @property
    def float_routines(self) -> list[str]:
        return sorted(name for name in self.symbols if _FLOAT_ROUTINE.match(name))


def build_firmware(
    source: str,
    chip: Chip,
    compiler: Compiler,
    activity: str,
    flags: Sequence[str | Path] = (),
    libraries: Sequence[str] = (),
) -> Firmware:
    """Compile and link the C text `source`, which must define `step_entry`, and return the image.

    templates/chips/link.ld.j2 defines which other sections are kept, and which belong to the harness.
    `activity` begins error messages.
    """
    require_packages(chip)
    target_flags = get_target_flags(chip, compiler)
    with tempfile.TemporaryDirectory() as directory:
        source_path = Path(directory, "harness.c")
        object_path = Path(directory, "harness.o")
        script_path = Path(directory, "link.ld")
        image_path = Path(directory, "image.elf")
        source_path.write_text(source)
        script_path.write_text(render_template("chips/link.ld.j2", chip=chip))
        compile_flags = [*target_flags, *compiler.get_optimization_flags("-Os"), *_COMPILE_FLAGS, *flags]
        compiler.run([*compile_flags, "-c", source_path, "-o", object_path], activity)
        linker = select_linker(chip, compiler)
        link_flags = [*get_target_flags(chip, linker), *linker.get_optimization_flags("-Os"), *_LINK_FLAGS]
        library_flags = [] if linker.is_zig else _get_gcc_library_flags(chip, libraries)
        linker.run([*link_flags, "-T", script_path, object_path, *library_flags, "-o", image_path], activity)
        firmware = _read_image(image_path, chip)
    if "step_entry" not in firmware.symbols:
        raise EvoctlError(f"{activity} left no symbols. Remove any flag that strips them from cc (--cc).")
    return firmware


def _get_gcc_library_flags(chip: Chip, libraries: Sequence[str]) -> list[str]:
    # The floating-point routines of avr-gcc are in avr-libc's libm.
    runtime = ["-lm", "-lgcc"] if chip.architecture == "avr" else ["-lgcc"]
    return ["-nostdlib", "-Wl,--start-group", *libraries, *runtime, "-Wl,--end-group"]


def _read_image(path: Path, chip: Chip) -> Firmware:
    """Return the memory contents, the symbols and the footprint of the ELF file `path`."""
    from elftools.elf.constants import SH_FLAGS
    from elftools.elf.elffile import ELFFile
    from elftools.elf.sections import SymbolTableSection

    flash = bytearray()
    ram = bytearray()
    symbols = {}
    flash_bytes = static_bytes = 0
    with ELFFile.load_from_path(str(path)) as elf:
        for section in elf.iter_sections():
            if isinstance(section, SymbolTableSection):
                # Skip the local labels, whose st_info byte is 0: there are thousands, and parsing is slow.
                parsed = (section.get_symbol(index) for index, info in enumerate(section.data()[12::16]) if info)
                defined = (symbol for symbol in parsed if symbol["st_shndx"] != "SHN_UNDEF")
                symbols = {symbol.name: Symbol(symbol["st_value"], symbol["st_size"]) for symbol in defined}
            if not section["sh_flags"] & SH_FLAGS.SHF_ALLOC:
                continue
            size = section["sh_size"]
            is_in_ram = section["sh_addr"] >= chip.ram_origin
            memory = ram if is_in_ram else flash
            offset = section["sh_addr"] - (chip.ram_origin if is_in_ram else chip.flash_origin)
            memory += bytes(max(0, offset + size - len(memory)))
            memory[offset : offset + size] = section.data()
            if section.name.startswith(".harness"):
                continue
            if section["sh_type"] != "SHT_NOBITS":
                flash_bytes += size
            if is_in_ram:
                static_bytes += size
    return Firmware(bytes(flash), bytes(ram), symbols, flash_bytes, static_bytes)
