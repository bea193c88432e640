"""The table [requirements]: its validation, and the list of requirements that it states. See docs/requirements.md."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from evoctl.errors import InputError, make_unknown_name_error
from evoctl.graph import Interval
from evoctl.validation import validate_float, validate_range

# As in evoctl.toml. The value False disables an entry that would be inherited.
type RequirementTable = Mapping[str, Any]

RESPONSE_METRICS = ("overshoot", "settling_time", "steady_error", "following_error")
MARGIN_METRICS = ("phase_margin", "gain_margin", "peak_sensitivity")
LIMITS = "limits"
ERRORS = "errors"

_ERROR_KEYS = (*RESPONSE_METRICS, "settling_band", "min_step")
_MIN_PHASE_MARGIN_DEG = 2  # a smaller value is probably in radians
_RELATIVE_TOLERANCE = 1e-6  # covers the rounding of a limit to float32, and of steps to seconds


class Requirement(NamedTuple):
    name: str  # the dotted key within the table
    metric: str  # one of RESPONSE_METRICS or MARGIN_METRICS, or LIMITS
    signal: str | None  # None for a margin, and for a response metric of all errors
    limit: float | Interval

    def is_met(self, value: float | Interval) -> bool:
        return self.compute_ratio(value) <= 1 + _RELATIVE_TOLERANCE

    def compute_ratio(self, value: float | Interval) -> float:
        """Return `value` normalized so that 1 is the limit and less is better. NaN becomes infinity."""
        if isinstance(self.limit, tuple):
            assert isinstance(value, tuple)
            low, high = self.limit
            center = (low + high) / 2
            ratio = max(center - value[0], value[1] - center) / (high - center)
        elif self.metric in ("phase_margin", "gain_margin"):
            assert not isinstance(value, tuple)
            ratio = self.limit / value if value else math.inf
        else:
            assert not isinstance(value, tuple)
            ratio = value / self.limit
        return math.inf if math.isnan(ratio) else ratio


def validate_requirements(table: Any) -> dict[str, Any]:
    """Return `table` with built-in numbers. Raise InputError for a key or a value that is invalid for any plant."""
    result: dict[str, Any] = {}
    for key, value in _validate_table("requirements", table, "overshoot = 0.05").items():
        if key == LIMITS:
            limits = _validate_table("requirements.limits", value, "current = 3.0")
            result[key] = {name: _validate_signal_limit(name, limit) for name, limit in limits.items()}
        elif key == ERRORS:
            tables = _validate_table("requirements.errors", value, "angle.overshoot = 0.05")
            result[key] = {name: _validate_error_table(name, entries) for name, entries in tables.items()}
        elif key in (*_ERROR_KEYS, *MARGIN_METRICS):
            result[key] = _validate_number(key, key, value)
        else:
            error = make_unknown_name_error("requirement", key, [*_ERROR_KEYS, *MARGIN_METRICS, LIMITS, ERRORS])
            raise InputError(f"{error} A limit on a signal belongs in [requirements.limits].")
    return result


def list_requirements(table: RequirementTable) -> list[Requirement]:
    """Return the requirements that the validated `table` states: response metrics, then limits, then margins."""

    def generate_entries() -> Iterator[Requirement]:
        for metric in RESPONSE_METRICS:
            yield Requirement(metric, metric, None, table.get(metric, False))
            for name, entries in table.get(ERRORS, {}).items():
                yield Requirement(f"{ERRORS}.{name}.{metric}", metric, name, entries.get(metric, False))
        for name, limit in table.get(LIMITS, {}).items():
            yield Requirement(f"{LIMITS}.{name}", LIMITS, name, tuple(limit) if isinstance(limit, list) else limit)
        for metric in MARGIN_METRICS:
            yield Requirement(metric, metric, None, table.get(metric, False))

    return [requirement for requirement in generate_entries() if requirement.limit is not False]


def merge_requirements(base: RequirementTable, overrides: RequirementTable) -> dict[str, Any]:
    """Return `base` updated with `overrides`, key by key at every depth. An empty table clears that of `base`."""
    merged = {**base, **overrides} if overrides else {}
    for key in base.keys() & overrides.keys():
        if isinstance(base[key], Mapping) and isinstance(overrides[key], Mapping):
            merged[key] = merge_requirements(base[key], overrides[key])
    return merged


def _validate_table(name: str, value: Any, example: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise InputError(f"{name} must be a table, as in [{name}] with {example}, not {value!r}.")
    return value


def _validate_error_table(name: str, table: Any) -> dict[str, Any]:
    entries = _validate_table(f"requirements.errors.{name}", table, "overshoot = 0.05")
    for key in entries:
        if key not in _ERROR_KEYS:
            raise make_unknown_name_error(f"requirement in [requirements.errors.{name}]:", key, _ERROR_KEYS)
    return {key: _validate_number(f"{ERRORS}.{name}.{key}", key, value) for key, value in entries.items()}


def _validate_signal_limit(name: str, limit: Any) -> Any:
    subject = f"The requirement {LIMITS}.{name}"
    if limit is False:
        return False
    if hasattr(limit, "__len__") and not isinstance(limit, str):
        return list(validate_range(subject, limit))
    if (magnitude := validate_float(subject, limit)) <= 0:
        raise InputError(f"{subject} must be a positive magnitude or [low, high], not {limit!r}.")
    return magnitude


def _validate_number(name: str, key: str, value: Any) -> Any:
    """Return the `value` of the entry `name`, whose last component is `key`."""
    if value is False:
        return False
    subject = f"The requirement {name}"
    is_fraction = key in ("overshoot", "settling_band")
    if is_fraction and isinstance(value, str):
        raise InputError(f"{subject} is a fraction without quotes, such as 0.05 for 5%, not {value!r}.")
    number = validate_float(subject, value)
    if number <= 0:
        remedy = " For no overshoot, give a tolerance such as 0.001." if key == "overshoot" else ""
        raise InputError(f"{subject} must be positive, not {number:g}.{remedy}")
    if is_fraction and number >= 1:
        raise InputError(
            f"{subject} is a fraction of the step, not a percentage. For {number:g}%, write {number / 100:g}."
        )
    if key == "phase_margin" and not _MIN_PHASE_MARGIN_DEG <= number < 180:
        raise InputError(f"{subject} is in degrees, from {_MIN_PHASE_MARGIN_DEG} to under 180, not {number:g}.")
    if key == "peak_sensitivity" and number <= 1:
        raise InputError(f"{subject} is a ratio above 1, typically 1.2 to 2.0, not {number:g}.")
    return number
