"""The settings of a run, from `evoctl.toml`, flags or keywords, and their validation.

This module must not import Gymnasium or the compiler, which are slow to load.
"""

import os
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from evoctl.errors import InputError, make_unknown_name_error
from evoctl.files import format_toml, read_limited
from evoctl.optimizers import OPTIMIZERS, get_optimizer_class
from evoctl.optimizers.registry import create_optimizer_settings
from evoctl.plants.overrides import OVERRIDE_SECTIONS, PlantOverrides, validate_overrides
from evoctl.plants.requirements import ERRORS, LIMITS, RequirementTable, validate_requirements
from evoctl.plants.stress import Stress
from evoctl.rollouts.base import DEVICES
from evoctl.user_code import is_file_reference
from evoctl.validation import declare_field, validate_fields

CONFIG_FILE = Path("evoctl.toml")
DEFAULT_TASK = "CartPole-v1"
PRECISIONS = ("float32", "int16", "int8")
EXECUTION_SETTINGS = ("workers", "device", "ray")  # the settings that do not affect the result

_MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class Settings:
    """The validated settings that docs/cli.md describes. None selects the default for the task."""

    task: str = declare_field(DEFAULT_TASK)
    controller: str = declare_field("auto")
    optimizer: str = declare_field("auto")
    precision: str = declare_field("float32")
    seed: int = declare_field(0, low=0)
    population: int | None = declare_field(None, low=1, high=100_000)
    episodes: int | None = declare_field(None, low=1, high=100_000)
    generations: int | None = declare_field(None, low=1)
    evaluations: int | None = declare_field(None, low=1)
    time: float | None = declare_field(None, low=1e-6)
    stop_at: float | None = declare_field(None)
    max_steps: int | None = declare_field(None, low=1, high=10**9)
    workers: int | None = declare_field(None, low=1, high=1024)
    device: str = declare_field("cpu")
    ray: str | None = declare_field(None)
    start_from: str | None = declare_field(None)
    out: str | None = declare_field(None)
    # A table for each optimizer, such as [cmaes].
    optimizer_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # The tables [params], [sensors.NAME] and [actuators.NAME].
    hardware: PlantOverrides = field(default_factory=dict)
    # The table [stress]. None is `stress = false`.
    stress: Stress | None = Stress()  # noqa: RUF009 (immutable)
    # The table [requirements].
    requirements: RequirementTable = field(default_factory=dict)

    def __post_init__(self) -> None:
        validate_fields(self, "The setting")
        for name in ("optimizer", "precision", "device"):
            object.__setattr__(self, name, getattr(self, name).lower())
        get_optimizer_class(self.optimizer)
        if self.device == "gpu":
            raise InputError("Unknown device 'gpu'. Choose from: cpu, cuda. The second is for an NVIDIA GPU.")
        for name, choices in (("precision", PRECISIONS), ("device", DEVICES)):
            if getattr(self, name) not in choices:
                raise make_unknown_name_error(name, getattr(self, name), choices)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Settings:
        """Return the settings for `values`, which are keyed as in a settings file: tables beside scalars."""
        known_keys = [*_SCALAR_KEYS, *OVERRIDE_SECTIONS, "stress", "requirements"]
        for key, value in values.items():
            if key not in known_keys and not (key in OPTIMIZERS and isinstance(value, Mapping)):
                raise make_unknown_name_error("setting", key, known_keys)
        scalars = {key: value for key, value in values.items() if key in _SCALAR_KEYS}
        options = {key: _validate_optimizer_options(key, table) for key, table in values.items() if key in OPTIMIZERS}
        stress = Stress.from_setting(values.get("stress", True))
        hardware = get_plant_overrides(values)
        requirements = validate_requirements(values.get("requirements", {}))
        return cls(**scalars, optimizer_options=options, hardware=hardware, stress=stress, requirements=requirements)

    @property
    def has_budget(self) -> bool:
        return bool(self.generations or self.evaluations or self.time)

    def to_dict(self) -> dict[str, Any]:
        """Return the inverse of `from_dict`."""
        scalars = {key: getattr(self, key) for key in _SCALAR_KEYS}
        stress = (self.stress.to_table() or True) if self.stress else False
        return {
            **scalars,
            "stress": stress,
            "requirements": self.requirements,
            **self.optimizer_options,
            **self.hardware,
        }

    def to_toml(self, directory: Path) -> str:
        """Return the text that `--config` needs to repeat the run, with paths relative to `directory`."""
        values = {key: value for key, value in self.to_dict().items() if key not in ("out", *EXECUTION_SETTINGS)}
        paths = {key: os.path.relpath(value, directory) for key, value in values.items() if _is_path(key, value)}
        # An empty table clears the one that would be inherited from `start_from`.
        tables: dict[str, Any] = dict(self.hardware)
        if self.start_from:
            tables["requirements"] = self.requirements
            tables |= {f"requirements.{key}": value for key, value in self.requirements.items()}
        empty_tables = [f"\n[{section}]\n" for section, entries in tables.items() if entries == {}]
        return format_toml(values | paths) + "".join(empty_tables)


_SCALAR_KEYS = tuple(setting.name for setting in fields(Settings) if setting.metadata)


def load_settings(config: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> Settings:
    """Return the settings in the file `config`, updated with those `overrides` that are not None."""
    return Settings.from_dict(
        read_config(config) | {key: value for key, value in overrides.items() if value is not None}
    )


def read_config(config: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Return the validated values in the file `config`. For None, read ./evoctl.toml if it exists."""
    path = CONFIG_FILE if config is None else Path(config)
    if config is None and not path.exists():
        return {}
    content = read_limited(path, _MAX_FILE_BYTES)
    try:
        values = _normalize_keys(tomllib.loads(content.decode("utf-8-sig")))
        if isinstance(values.get("train"), dict):
            values = _normalize_keys(values.pop("train"), base=values)
        Settings.from_dict(values)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f'{path} is not valid TOML: {error}. Lines look like seed = 1 or task = "pole2".') from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    for key, value in values.items():
        if _is_path(key, value):
            values[key] = os.path.normpath(path.parent / value.strip())  # relative to the file's directory
        elif isinstance(value, str):
            values[key] = value.strip()
    return values


def load_requirements(source: RequirementTable | str | os.PathLike[str]) -> RequirementTable:
    """Return the validated table `source`, or the table [requirements] of the settings file at that path."""
    if not isinstance(source, str | os.PathLike):
        return validate_requirements(source)
    values = read_config(source)
    if "requirements" not in values:
        raise InputError(f"{source} has no table [requirements]. Add one, or name another file.")
    return validate_requirements(values["requirements"])


def get_plant_overrides(values: Mapping[str, Any]) -> PlantOverrides:
    """Return the hardware tables among `values`, which are keyed as in a settings file."""
    return validate_overrides({key: value for key, value in values.items() if key in OVERRIDE_SECTIONS})


def _flatten_settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value in `values` and its nested tables with its dotted key, such as `actuators.volts.delay`."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value


def list_differences(values: Mapping[str, Any], reference: Mapping[str, Any]) -> list[str]:
    """Return "dotted.key = value" for each entry of `values` that is missing or different in `reference`."""
    reference_values = dict(_flatten_settings(reference))
    return [f"{key} = {value}" for key, value in _flatten_settings(values) if reference_values.get(key) != value]


def _is_path(key: str, value: Any) -> bool:
    return isinstance(value, str) and (key in ("start_from", "out") or is_file_reference(value.strip()))


def _validate_optimizer_options(optimizer: str, options: Mapping[str, Any]) -> dict[str, Any]:
    settings = create_optimizer_settings(optimizer, options)
    return {option: getattr(settings, option) for option in options}


def _normalize_keys(table: Mapping[str, Any], base: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return `base` with the entries of `table`, whose keys may have any case and the hyphens of a flag."""
    values = dict(base or {})
    for raw_key, value in table.items():
        key = raw_key.lower().replace("-", "_")
        if key in values:
            raise InputError(f"The setting {key} is given twice. Remove one.")
        # Names keep their case: a plant may have `m` and `M`.
        if key in (*OVERRIDE_SECTIONS, LIMITS, ERRORS) and isinstance(value, dict):
            values[key] = {
                name: _normalize_keys(entry) if isinstance(entry, dict) else entry for name, entry in value.items()
            }
        else:
            values[key] = _normalize_keys(value) if isinstance(value, dict) else value
    return values
