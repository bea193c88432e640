"""Validation and escaping of user text in generated code: export names, identifiers and comments."""

import keyword
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from evoctl.errors import InputError

_C_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
    co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype
    default delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline
    int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct switch
    template this thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
    volatile wchar_t while xor xor_eq int8_t int16_t int32_t uint8_t uint16_t uint32_t
"""
# Lower-case macros that a compiler or a common header may have defined before the export is included.
_C_MACROS = "complex errno far i386 imaginary interface linux near noreturn small stderr stdin stdout unix"
_ARDUINO_MACROS = "abs bit cli constrain degrees max min radians round sei sq word"
_RESERVED_NAMES = frozenset([*_C_KEYWORDS.split(), *_C_MACROS.split(), *_ARDUINO_MACROS.split(), *keyword.kwlist])

# An export with such a name would shadow a standard header, or be run by MicroPython at boot.
_RESERVED_FILE_NAMES = "arduino boot ctype features limits main stdarg stdbool stddef stdint stdio stdlib"
_MAX_NAME_LENGTH = 40


def check_export_name(name: str) -> None:
    """Raise InputError unless `name` is usable as a file name and an identifier in both C and Python."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or len(name) > _MAX_NAME_LENGTH:
        raise InputError(
            f"The name {name!r} is not an identifier. Use a letter, then up to {_MAX_NAME_LENGTH - 1} letters, "
            "digits and underscores, as in --name swing_up."
        )
    if {name, name.lower()} & {*_RESERVED_NAMES, *_RESERVED_FILE_NAMES.split(), *sys.stdlib_module_names}:
        raise InputError(f"The name {name!r} is reserved in C or Python. Try --name {name}_ctl.")


class NameAllocator:
    """Allocates distinct lower-case identifiers. None ends in an underscore, which marks an export's private names."""

    def __init__(self, reserved_names: Iterable[str] = ()) -> None:
        self._used_names = set(reserved_names)
        self._last_suffixes: dict[str, int] = {}

    def allocate(self, hint: str) -> str:
        """Return an unused identifier derived from `hint`, and mark it as used."""
        stem = re.sub(r"[^a-z0-9]+", "_", hint.lower())[:_MAX_NAME_LENGTH].strip("_")
        stem = name = stem if stem[:1].isalpha() else f"v{stem}"
        while name in self._used_names or name in _RESERVED_NAMES:
            self._last_suffixes[stem] = self._last_suffixes.get(stem, 1) + 1
            separator = "_" if stem[-1].isdigit() else ""
            name = f"{stem}{separator}{self._last_suffixes[stem]}"
        self._used_names.add(name)
        return name

    def release(self, name: str) -> None:
        self._used_names.remove(name)

    @contextmanager
    def open_scope(self) -> Iterator[None]:
        """Release, on exit, the names that were allocated within the context."""
        outer_names = set(self._used_names)
        yield
        self._used_names = outer_names
        self._last_suffixes.clear()


def escape_comment(text: object) -> str:
    """Return `text` as one line that can neither end a comment nor continue it, in C or Python."""
    line = "".join(character if character.isprintable() else " " for character in str(text))
    line = line.replace("\\", "/")
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", line)
