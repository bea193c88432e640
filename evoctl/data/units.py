"""Reading a column's unit from its header or its name, and converting it to the unit that a task declares."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from evoctl.arrays import Floats
from evoctl.data.episode_log import find_signal_name, parse_output_header
from evoctl.data.log import Log, normalize_name, split_words
from evoctl.data.parsing import SECONDS_PER_UNIT
from evoctl.errors import InputError


class _Unit(NamedTuple):
    """A value in this unit is `value * factor + offset` in the base units of `dimension`."""

    dimension: frozenset[tuple[str, int]]  # base units and their exponents
    factor: float
    offset: float = 0.0


class Conversion(NamedTuple):
    """An affine map from one unit to another."""

    factor: float = 1.0
    offset: float = 0.0

    def apply(self, values: Floats) -> Floats:
        return values * self.factor + self.offset


_SCOPE_CHANNEL = re.compile(r"CH\d")

# For each base unit: the spellings of each multiple, and its factor.
_FACTORS: dict[str, dict[str, float]] = {
    "s": dict(SECONDS_PER_UNIT),
    "rad": {
        "rad rads radian radians": 1,
        "mrad": 1e-3,
        "deg degs degree degrees °": math.pi / 180,
        "cdeg": math.pi / 18000,
        "mdeg": math.pi / 180000,
        "rev revs turn turns revolutions": math.tau,
    },
    "degC": {"degC °C oC C celsius": 1},
    "m": {"m meter meters metre metres": 1, "km": 1e3, "cm": 1e-2, "mm": 1e-3, "um μm": 1e-6}
    | {"in inch inches": 0.0254, "ft feet": 0.3048},
    "V": {"V volt volts": 1, "kV": 1e3, "mV millivolts": 1e-3, "uV μV": 1e-6},
    "A": {"A amp amps ampere amperes": 1, "mA milliamps": 1e-3, "uA μA": 1e-6},
    "W": {"W watt watts": 1, "kW": 1e3, "mW": 1e-3, "MW": 1e6},
    "N": {"N newton newtons": 1, "kN": 1e3, "mN": 1e-3, "lbf": 4.4482216152605, "kgf": 9.80665},
    "Pa": {"Pa": 1, "hPa mbar": 100, "kPa": 1e3, "MPa": 1e6, "bar": 1e5, "psi": 6894.757293168, "atm": 101325},
    "kg": {"kg": 1, "g gram grams": 1e-3, "mg": 1e-6, "lb lbs": 0.45359237},
    "L": {"L liter liters litre litres": 1, "mL": 1e-3},
    "ohm": {"ohm ohms Ω": 1, "kohm kΩ": 1e3},
    "Hz": {"Hz": 1, "kHz": 1e3},
    "%": {"% pct percent": 1},
    "counts": {"count counts cnt tick ticks pulses lsb": 1},
}
# Abbreviations of compound units. Some are also simple units, and the expected dimension decides.
_ABBREVIATIONS = {
    "rpm 1/min U/min r/min": "rev/min",
    "rps": "rev/s",
    "dps degs": "deg/s",
    "mdps": "mdeg/s",
    "radps rads": "rad/s",
    "mps ms": "m/s",
    "mps2 mss": "m/s^2",
    "cmps cms": "cm/s",
    "mmps mms": "mm/s",
    "kph kmh kmph": "km/h",
    "cps pps": "counts/s",
    "lpm": "L/min",
    "Nm": "N*m",
    "mNm": "mN*m",
    "Ncm": "N*cm",
    "Nmm": "N*mm",
}
# At the end of a name these are usually words, as in temp_min, flow_in and heater_cnt, unless the dimension matches.
_COMMON_WORDS = {
    *SECONDS_PER_UNIT,
    "in",
    "bar",
    "rev",
    "turn",
    "amp",
    "count",
    "cnt",
    "lb",
    "oc",
    "ma",
    "pa",
    "mn",
    "meter",
}
_UNITS: dict[str, list[_Unit]] = {}  # by exact spelling; an ambiguous spelling has several


def _parse_unit(text: str) -> list[_Unit]:
    """Return every interpretation of a unit such as `deg C`, `N*m` or `m/s^2`; none if `text` is unknown."""
    text = unicodedata.normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"(?i)\s+per\s+", "/", text)
    text = re.sub(r"(?i)^(?:deg(?:ree)?s?|°)[ _.]*(?=[CFK]$|celsius|fahrenheit)", "", text)
    if units := _get_units(text.replace(" ", "")):
        return units
    terms = re.findall(r"(/?) *([^\s*·./^\d-]+)\^?(-?\d)?", text)
    if not 0 < len(terms) <= 4 or not re.fullmatch(r"(?:1(?= */))?(?:[\s*·./]*[^\s*·./^\d-]++\^?(?:-?\d)?)+", text):
        return []
    exponents = [int(power or 1) * (-1 if slash else 1) for slash, _, power in terms]
    for term_units in product(*(_get_units(spelling) for _, spelling, _ in terms)):
        dimension = Counter[str]()
        factor = 1.0
        for unit, exponent in zip(term_units, exponents, strict=True):
            dimension.update({base: power * exponent for base, power in unit.dimension})
            factor *= unit.factor**exponent
        units.append(_Unit(frozenset(item for item in dimension.items() if item[1]), factor))
    return units


def _get_units(spelling: str) -> list[_Unit]:
    """Return the units with this `spelling`. Exact case comes first, so that mW and MW are distinct."""
    folded = spelling.casefold()
    case_insensitive_matches = [unit for name, units in _UNITS.items() if name.casefold() == folded for unit in units]
    return list(dict.fromkeys([*_UNITS.get(spelling, []), *case_insensitive_matches]))


def _register_units() -> None:
    def register_unit(spellings: str, unit: _Unit) -> None:
        for spelling in spellings.split():
            _UNITS.setdefault(spelling, []).append(unit)

    for base, factors in _FACTORS.items():
        for spellings, factor in factors.items():
            register_unit(spellings, _Unit(frozenset({(base, 1)}), factor))
    register_unit("K degK kelvin", _UNITS["C"][0]._replace(offset=-273.15))
    register_unit("F degF oF fahrenheit", _UNITS["C"][0]._replace(factor=5 / 9, offset=-160 / 9))
    for spellings, definition in _ABBREVIATIONS.items():
        register_unit(spellings, _parse_unit(definition)[0])
    register_unit("mph", _UNITS["mps"][0]._replace(factor=0.44704))
    register_unit("g", _UNITS["mps2"][0]._replace(factor=9.80665))
    register_unit("mg", _UNITS["mps2"][0]._replace(factor=9.80665e-3))


_register_units()


def find_conversion(unit: str, expected_unit: str) -> Conversion | None:
    """Return the conversion from `unit` to `expected_unit`, or None if there is none. An empty unit matches any."""
    if not unit or not expected_unit or unit == expected_unit:
        return Conversion()
    for target, source in product(_parse_unit(expected_unit), _parse_unit(unit)):
        if source.dimension == target.dimension:
            return Conversion(source.factor / target.factor, (source.offset - target.offset) / target.factor)
    return Conversion() if normalize_name(unit) == normalize_name(expected_unit) else None


def split_unit_suffix(name: str, expected_unit: str, all_names: Sequence[str]) -> tuple[str, str]:
    """Return the stem of `name` and the unit that it ends in, or `name` and "" if it ends in none.

    `speed_rad_s`, `speedRpm`, `speed/rpm` and `speed {rpm}` end in units. A single letter or a common word is a unit
    only if it converts to `expected_unit`, and a letter is none if it continues a series in `all_names`.
    """
    words = split_words(name)
    inconvertible = None
    for start in range(max(0, len(words) - 4), len(words)):
        stem_words = words[: start - 1] if start > 1 and words[start - 1].lower() == "in" else words[:start]
        stem = "_".join(stem_words)
        suffix = words[start:]
        is_letter = len(suffix) == 1 and len(suffix[0]) == 1 and suffix[0].isascii() and suffix[0].isalpha()
        if is_letter and (not stem or _is_series_suffix(stem, suffix[0], all_names)):
            continue
        units = [unit for unit in _generate_unit_spellings(suffix) if _parse_unit(unit)]
        for unit in units:
            if expected_unit and find_conversion(unit, expected_unit):
                return stem, unit
        is_distinctive = not is_letter and suffix[0].lower() not in _COMMON_WORDS
        is_rate = suffix[-1].lower() in SECONDS_PER_UNIT and (len(suffix[0]) > 1 or suffix[0] == "m")
        if units and stem and (is_distinctive if len(suffix) == 1 else is_rate):
            inconvertible = stem, units[0]
    if inconvertible:
        return inconvertible
    if "per" in (lowered := [word.lower() for word in words])[2:-1]:  # a unit, though an unknown one
        start = lowered.index("per", 2) - 1
        return "_".join(words[:start]), " ".join(words[start:])
    return name, ""


def _generate_unit_spellings(words: list[str]) -> Iterator[str]:
    """Yield the units that `words` may spell, since a name writes `rad/s` and `N*m` alike with underscores."""
    text = re.sub(r" (?=\d$)", "^", " ".join(words))
    if " " in text and " per " not in text.lower():
        yield text.replace(" ", "/")
    yield text


def _is_series_suffix(stem: str, letter: str, all_names: Sequence[str]) -> bool:
    """Return whether `all_names` has the preceding letter too, as `temp_b` precedes `temp_c`."""
    return normalize_name(stem + chr(ord(letter) - 1)) in map(normalize_name, all_names)


def get_column_unit(log: Log, column: int, signal_name: str, expected_unit: str) -> str:
    """Return the unit that the header or the name of `column` states, or "".

    A name that equals `signal_name` states none: the task has declared that signal's unit.
    """
    name = log.names[column]
    unit = log.units[column]
    if output := parse_output_header(name, unit):
        return output.unit
    if (
        unit
        or normalize_name(name.rpartition(".")[2]) == normalize_name(signal_name)
        or normalize_name(name) == normalize_name(signal_name)
    ):
        return unit
    return split_unit_suffix(name, expected_unit, log.names)[1]


def find_named_indices(names: Sequence[str], signal_name: str, expected_unit: str) -> list[int]:
    """Return the indices of the `names` that are `signal_name`, or else of those that add a unit suffix to it."""

    def has_stem(name: str) -> bool:
        return normalize_name(split_unit_suffix(name, expected_unit, names)[0]) == normalized_signal_name

    normalized_signal_name = normalize_name(signal_name)
    prefixed = [index for index, name in enumerate(names) if normalize_name(name).startswith(normalized_signal_name)]
    return (
        [index for index in prefixed if names[index] == signal_name]
        or [index for index in prefixed if normalize_name(names[index]) == normalized_signal_name]
        or [index for index in prefixed if has_stem(names[index])]
    )


def find_signal_columns(log: Log, signal_name: str, expected_unit: str) -> list[int]:
    """Return the columns of `log` that are named after the signal, with or without a role or a unit."""
    name = find_signal_name(log, signal_name)
    return log.find_columns(name) if name else find_named_indices(log.names, signal_name, expected_unit)


def get_column_conversion(log: Log, column: int, signal_name: str, expected_unit: str) -> Conversion:
    """Return the conversion of `column` to `expected_unit`, and note it in `log`. Raise InputError if there is none."""
    unit = get_column_unit(log, column, signal_name, expected_unit)
    conversion = find_conversion(unit, expected_unit)
    if conversion is None and _SCOPE_CHANNEL.fullmatch(log.names[column]) and _parse_unit(unit) == _parse_unit("V"):
        log.notes.append(
            f"Read {log.describe_column(column)} at 1 {expected_unit} per volt: an oscilloscope labels every channel "
            "in volts. If the sensor has another scale, convert the values."
        )
        return Conversion()
    if conversion is None:
        raise InputError(
            f"{log.path}, {log.describe_column(column)} is in {unit!r}, which cannot be converted to "
            f"{expected_unit!r}, the unit of {signal_name}. Convert the values if necessary, and write the header as "
            f"'{signal_name} ({expected_unit})'."
        )
    name = normalize_name(log.names[column])
    normalized_signal_name = normalize_name(signal_name)
    if conversion != Conversion():
        log.notes.append(f"Converted {log.describe_column(column)} from {unit} to {expected_unit}.")
    elif expected_unit and not unit and name != normalized_signal_name and name.startswith(normalized_signal_name):
        log.notes.append(f"Read {log.describe_column(column)} in {expected_unit}: its name ends in no known unit.")
    return conversion
