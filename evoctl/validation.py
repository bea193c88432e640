"""Checking the numbers that users give, as settings, keywords or declarations. Each comes back as Python's own type.

Values read from a JSON file. Each knows its place, so that a complaint can say where the damage is.
"""

import dataclasses
import math
import numbers
import os
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from evoctl.errors import InputError

_LARGEST = 1e300  # a comparison with this also turns away NaN, and integers that no float can hold


def validate_float(what: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """`what` begins the complaint, as in "The setting time"."""
    if not (_is_finite(value) and low <= value <= high):
        raise InputError(f"{what} must be a number{_within(low, high)}, not {value!r}.")
    return float(value)


def validate_int(what: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if not (_is_finite(value) and low <= value <= high and value % 1 == 0):
        raise InputError(f"{what} must be a whole number{_within(low, high)}, not {value!r}.")
    return int(value)


def validate_range(what: str, ends: Any, *, finite: bool = True) -> tuple[float, float]:
    pair = ends.tolist() if isinstance(ends, np.ndarray) else ends
    is_pair = isinstance(pair, Sequence) and len(pair) == 2
    unlimited = () if finite else (-math.inf, math.inf)
    if not (is_pair and all(_is_finite(end) or end in unlimited for end in pair) and pair[0] < pair[1]):
        raise InputError(f"{what} must be two {'finite ' * finite}numbers, low then high, not {ends!r}.")
    return float(pair[0]), float(pair[1])


def validate_bool(what: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{what} must be true or false, not {value!r}.")
    return value


def validate_text(what: str, value: Any) -> str:
    """Return `value`, a string or a path, as a non-empty string without surrounding whitespace."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{what} must be text in quotes, not {value!r}.")
    if not (text := str(os.fspath(value)).strip()):
        raise InputError(f"{what} is empty. Give it a value, or omit it.")
    return text


def declare_field(default: Any, low: float = -math.inf, high: float = math.inf) -> Any:
    """Return a dataclass field that `validate_fields` checks. A number must be finite and within [low, high]."""
    return dataclasses.field(default=default, metadata={"range": (low, high)})


def validate_fields(instance: Any, prefix: str) -> None:
    """Validate and convert, in place, each field of the dataclass `instance` that `declare_field` created.

    A field is annotated as bool, int, float or str, with `| None` if None is valid. `instance` may be frozen.
    `prefix` precedes the field's name in error messages, as in "The setting".
    """
    for field in dataclasses.fields(instance):
        if "range" not in field.metadata:
            continue
        types = get_args(field.type) or (field.type,)
        value = getattr(instance, field.name)
        if value is None and type(None) in types:
            continue
        what = f"{prefix} {field.name}"
        if bool in types:
            value = validate_bool(what, value)
        elif str in types:
            value = validate_text(what, value)
        else:
            validate_number = validate_int if int in types else validate_float
            value = validate_number(what, value, *field.metadata["range"])
        object.__setattr__(instance, field.name, value)


def _is_finite(value: Any) -> bool:
    value = value.item() if isinstance(value, np.generic) else value
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and abs(value) < _LARGEST  # type: ignore[operator]


def _within(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low:,.10g} to {high:,.10g}"
    return f" of at least {low:,.10g}" if low > -math.inf else ""


_NOT_FINITE = ("inf", "-inf", "nan")  # JSON has no such numbers, so they are stored as text


class JsonNode(NamedTuple):
    """Keys that nobody asks for are ignored."""

    value: Any
    path: str = ""

    def get_field(self, key: str) -> JsonNode:
        if key not in self.as_dict():
            raise InputError(f"{self.path or 'it'} has no {key!r}")
        return JsonNode(self.value[key], f"{self.path}.{key}" if self.path else key)

    def get_fields(self) -> dict[str, JsonNode]:
        return {key: self.get_field(key) for key in self.as_dict()}

    def iter_items(self, count: int | None = None) -> Iterator[JsonNode]:
        self._expect(isinstance(self.value, list | tuple), "a list")
        if count is not None and len(self.value) != count:
            raise InputError(f"{self.path} should have {count:,} entries, not {len(self.value):,}")
        return (JsonNode(item, f"{self.path}[{position}]") for position, item in enumerate(self.value))

    def as_dict(self) -> dict[str, Any]:
        self._expect(isinstance(self.value, dict), "an object")
        mapping: dict[str, Any] = self.value
        return mapping

    def as_float(self) -> float:
        self._expect(type(self.value) in (int, float) or self.value in _NOT_FINITE, "a number")
        return float(self.value)

    def as_int(self) -> int:
        self._expect(type(self.value) in (int, float) and self.value % 1 == 0, "a whole number")
        return int(self.value)

    def as_bool(self) -> bool:
        self._expect(self.value in (True, False), "true or false")
        return bool(self.value)

    def as_str(self) -> str:
        return str(self.value)

    def select_from[T](self, choices: Sequence[T]) -> T:
        """The one at this position."""
        self._expect(0 <= self.as_int() < len(choices), f"0 or more and below {len(choices):,}")
        return choices[self.as_int()]

    def _expect(self, holds: bool, kind: str) -> None:
        if not holds:
            raise InputError(f"{self.path or 'it'} should be {kind}, not {reprlib.repr(self.value)}")
