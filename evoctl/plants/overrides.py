"""Overrides of a task's parameters and effects, in the structure of the tables of evoctl.toml."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from evoctl.errors import InputError, make_unknown_name_error
from evoctl.graph import Interval
from evoctl.plants.declarations import Param, convert_to_builtin
from evoctl.plants.effects import Effects, get_effect_names
from evoctl.plants.vectors import VectorLayout
from evoctl.validation import validate_float

# As in {"sensors": {"angle": {"noise": 0.01}}, "params": {"mass": {"value": 1.2, "spread": 0.1}}}.
PlantOverrides = Mapping[str, Mapping[str, Mapping[str, Any]]]

OVERRIDE_SECTIONS = ("params", "sensors", "actuators")
_WILDCARD = "all"  # matches every name in a section
_DISTRIBUTION_KEYS = frozenset({"spread", "range", "std"})


def validate_overrides(tables: Mapping[str, Any]) -> PlantOverrides:
    """Return `tables` in canonical form. The entry of a parameter may be a number, which is its value."""
    overrides: dict[str, dict[str, dict[str, Any]]] = {}
    for section, entries in tables.items():
        if section not in OVERRIDE_SECTIONS or not isinstance(entries, Mapping):
            raise InputError(f"{section} must hold a table for each name, as in [sensors.angle].")
        overrides[section] = {}
        for name, entry in entries.items():
            if not isinstance(entry, Mapping) and section != "params":
                raise InputError(f"Put {name} = {entry!r} under a name, as in [{section}.{_WILDCARD}].")
            changes = entry if isinstance(entry, Mapping) else {"value": entry}
            overrides[section][str(name)] = {key: convert_to_builtin(value) for key, value in changes.items()}
    return overrides


def merge_overrides(base: PlantOverrides, changes: PlantOverrides) -> PlantOverrides:
    """Return `base` with `changes` applied key by key. A key under `all` in `changes` overrides every entry's."""
    overrides: dict[str, dict[str, dict[str, Any]]] = {}
    for section in {**base, **changes}:
        entries = base.get(section, {})
        changed_entries = changes.get(section, {})
        wildcard_changes = changed_entries.get(_WILDCARD, {})
        overrides[section] = {}
        for name in [*entries, *changed_entries]:
            entry = _merge_entry(entries.get(name, {}), wildcard_changes)
            entry = {key: value for key, value in entry.items() if key not in wildcard_changes}
            overrides[section][name] = _merge_entry(entry, changed_entries.get(name, {}))
    return overrides


def _merge_entry(entry: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `entry` with `changes`. A new distribution replaces the old one, and a new value invalidates the range."""
    stale_keys = _DISTRIBUTION_KEYS if changes.keys() & _DISTRIBUTION_KEYS else {"range"} if "value" in changes else ()
    return {key: value for key, value in entry.items() if key not in stale_keys} | dict(changes)


def apply_overrides[Target: Param | Effects](
    targets: Mapping[str, Target], section: str, overrides: PlantOverrides, vectors: VectorLayout | None = None
) -> dict[str, Target]:
    """Return `targets` with the entries of `overrides[section]` applied, `all` first.

    The key of an entry is the name of a target in any letter case, its zero-based index, or one of `vectors`.
    """
    result = dict(targets)
    entries = (vectors or VectorLayout()).expand_overrides(overrides.get(section, {}))
    for key in sorted(entries, key=lambda key: key != _WILDCARD):
        try:
            for name in _match_names(key, list(targets), section):
                result[name] = _apply_changes(result[name], entries[key])
        except InputError as error:
            raise InputError(f"[{section}.{key}]: {error}") from None
    return result


def _match_names(key: str, names: list[str], section: str) -> Iterable[str]:
    if key in names:
        return [key]
    if key == _WILDCARD:
        return names
    if key.isdecimal() and int(key) < len(names):
        return [names[int(key)]]
    matches = [name for name in names if name.lower() == key.lower().replace("-", "_")]
    if len(matches) != 1:
        error = make_unknown_name_error(section.removesuffix("s"), key, [*names, _WILDCARD])
        raise InputError(f"{error} Is evoctl.toml, or the run that stores this table, meant for another task?")
    return matches


def _apply_changes[Target: Param | Effects](target: Target, changes: Mapping[str, Any]) -> Target:
    valid_keys = get_effect_names(type(target)) if isinstance(target, Effects) else ["value", "spread", "range", "std"]
    for key in changes:
        if key not in valid_keys:
            error = make_unknown_name_error("setting", key, valid_keys)
            raise InputError(f"{error} In a file, other settings go above the first table.")
    changes = dict(changes)
    if isinstance(target, Param):
        if changes.keys() & _DISTRIBUTION_KEYS:
            changes = {"spread": 0.0, "range": None, "std": 0.0} | changes
        elif target.range and "value" in changes:
            new_value = validate_float("A parameter's value", changes["value"])
            changes["range"] = _rescale_range(target.range, target.value, new_value)
        elif target.std and target.value and "value" in changes:
            changes["std"] = target.std * abs(validate_float("A parameter's value", changes["value"]) / target.value)
    result = dataclasses.replace(target, **changes)
    if "name" in vars(target):  # set by __set_name__, so not a field
        vars(result)["name"] = vars(target)["name"]
    if isinstance(result, Effects):
        result.validate_effects()
    return result


def _rescale_range(bounds: Interval, old_value: float, new_value: float) -> Interval | None:
    """Return `bounds` scaled by new_value / old_value, or shifted if `old_value` is 0. None is an empty range."""
    low, high = sorted(bound * new_value / old_value if old_value else bound + new_value for bound in bounds)
    return (low, high) if low < high else None
