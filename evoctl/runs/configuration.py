"""Resolution of a command's task and settings from keywords, a settings file and a saved run.

A task that is Python code is imported only if the user names it, never because a run records it.
"""

import logging
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from evoctl.contract import check_compatible
from evoctl.errors import InputError
from evoctl.plants.builtin import PLANTS
from evoctl.plants.overrides import OVERRIDE_SECTIONS, merge_overrides, validate_overrides
from evoctl.plants.requirements import RequirementTable, merge_requirements, validate_requirements
from evoctl.plants.stress import Stress
from evoctl.runs.run import Run, open_run
from evoctl.runs.settings import CONFIG_FILE, DEFAULT_TASK, Settings, get_plant_overrides, list_differences, read_config
from evoctl.tasks.loading import TaskSource, get_object_name, get_task_name, is_user_code, load_task
from evoctl.tasks.task import Task
from evoctl.user_code import is_file_reference, is_same_reference

# The settings whose values have a meaning only for one task.
_TASK_SPECIFIC_KEYS = (*OVERRIDE_SECTIONS, "stress", "requirements", "max_steps", "stop_at", "start_from")

_log = logging.getLogger("evoctl")


def resolve_settings(
    task: TaskSource | None, config: str | os.PathLike[str] | None, keywords: Mapping[str, Any]
) -> tuple[TaskSource, Settings]:
    """Return the task to load and the settings of a new run.

    `keywords` that are not None override the file `config` (by default ./evoctl.toml), which overrides what is
    inherited from the run `start_from`. The settings that are taken from the file or the run are logged.
    """
    overrides = {key: value for key, value in keywords.items() if value is not None and key != "task"}
    # Validate the values before they are merged.
    Settings.from_dict(overrides | {"task": DEFAULT_TASK if task is None else get_task_name(task)})
    config_path = CONFIG_FILE if config is None else Path(config)
    configured = read_config(config)
    configured_task = configured.get("task")

    start_run = open_run(overrides["start_from"]) if "start_from" in overrides else None
    if start_run and config is None:
        # ./evoctl.toml holds defaults for new controllers, and the run on the command line is more specific.
        task = task or _get_start_task(start_run, configured_task)
        configured.pop("controller", None)
        if start_run.controller.quantized:
            configured.pop("precision", None)
    task = task or configured_task
    # A file cannot name a Python object, so an explicit `config` that comes with one is meant for it.
    if task and (config is None or isinstance(task, str)):
        configured = _select_task_settings(configured, get_task_name(task), config_path)
    if applied_keys := [
        key for key in configured if key in OVERRIDE_SECTIONS or (key not in overrides and key != "task")
    ]:
        _log.info("Using %s from %s.", ", ".join(applied_keys), config_path)
    elif configured_task and task is configured_task:
        _log.info("Using task from %s.", config_path)

    values = _override_settings(configured, overrides)
    if start_run is None and "start_from" in values:
        start_run = open_run(values["start_from"])
    if start_run:
        recorded = _get_recorded_settings(start_run, task)
        task = task or _get_start_task(start_run, None)
        if start_run.controller.quantized:
            recorded["precision"] = start_run.controller.precision
        values = _override_settings(recorded, values)
        _log_inheritance(start_run, get_task_name(task or DEFAULT_TASK), recorded, values)
    task = task or DEFAULT_TASK
    settings = Settings.from_dict(values | {"task": get_task_name(task)})
    return (settings.task if isinstance(task, str) else task), settings


def load_run_task(
    run: Run, task_override: TaskSource | None, command: str, requirements: RequirementTable | None = None
) -> Task | None:
    """Return `task_override`, or else the task of `run`, with the run's tables and `max_steps`.

    Return None if there is neither. `command` is the subcommand that an error message suggests. `requirements`
    replaces the run's table.
    """
    provenance = run.controller.provenance
    needs_config = not (task_override or run.task_source) and is_user_code(str(provenance.get("task")))
    configured_task = read_config().get("task") if needs_config else None
    source = task_override or _get_recorded_task(run, configured_task, [command, str(run.directory), "--task"])
    if source is None:
        return None
    values = _get_recorded_settings(run, task_override)
    if "hardware" in provenance:
        _warn_of_unused_config(run, source, values, has_other_requirements=requirements is not None)
    elif values := _read_simulation_settings(source):  # a fitted run has recorded no simulation
        _log.info("Using %s from %s.", ", ".join(values), CONFIG_FILE)
        if not isinstance(source, str):
            values |= merge_overrides(get_plant_overrides(values), load_task(source).overrides)
    task = load_task(source, values.get("max_steps"), get_plant_overrides(values))
    task = task.with_stress(Stress.from_setting(values.get("stress", True)))
    task = replace(task, requirements=values.get("requirements", {}) if requirements is None else requirements)
    check_compatible(run.controller.contract, task.contract, task.name)
    return task


def _select_task_settings(configured: Mapping[str, Any], name: str, config_path: Path) -> dict[str, Any]:
    """Return the settings of the file `config_path` that apply to the task `name`, and log those that do not."""
    if is_same_task(configured.get("task", name), name):
        return dict(configured)
    skipped_keys = [
        key
        for key, value in configured.items()
        if key in _TASK_SPECIFIC_KEYS or (key == "controller" and is_file_reference(value))
    ]
    if skipped_keys:
        message = "Not using %s from %s, which names the task %s, not %s."
        _log.warning(message, ", ".join(skipped_keys), config_path, configured["task"], name)
    return {key: value for key, value in configured.items() if key not in skipped_keys}


def is_same_task(first: str, second: str) -> bool:
    """Return whether two task names refer to one task, without importing either.

    A class that was passed in Python matches its built-in name and its `file.py:Name`.
    """
    first, second = (
        get_task_name(PLANTS[name.lower()]) if name.lower() in PLANTS else name
        for name in (first.strip(), second.strip())
    )
    for name, other in ((first, second), (second, first)):
        if (class_name := get_object_name(name)) and is_file_reference(other):
            file_name, _, attribute = other.rpartition(":")
            module = name.partition(":")[0].rpartition(".")[2]
            return class_name == attribute and module in (Path(file_name).stem, "__main__")
        if re.fullmatch(rf"{re.escape(name)}-v\d+", other):  # Gymnasium accepts an id without its version
            return True
    return is_same_reference(first, second)


def _get_recorded_task(run: Run, configured_task: str | None, command: list[str]) -> TaskSource | None:
    """Return the task of `run`, or None if it has none.

    A task that is code is returned only if `configured_task`, from a settings file, names it. Otherwise the error
    suggests `command` followed by the task's name.
    """
    if run.task_source or "task" not in run.controller.provenance:
        source: TaskSource | None = run.task_source
        return source
    name = str(run.controller.provenance["task"])
    if not is_user_code(name):
        return name
    if configured_task and is_same_task(configured_task, name):
        return configured_task
    if class_name := get_object_name(name):
        raise InputError(
            f"The task of {run.directory} was passed in Python. "
            f"Pass task={class_name}, or name it as FILE.py:{class_name} on the command line."
        )
    raise InputError(
        f"The task of {run.directory} is Python code, which runs only when you name it:\n"
        f"  {shlex.join(['evoctl', *command, name])}"
    )


def _get_recorded_settings(run: Run, task: TaskSource | None) -> dict[str, Any]:
    """Return the tables and the `max_steps` that `run` was trained with, keyed as in a settings file.

    If `task` is another plant with its own values, such as `Servo(gain=3.0)`, those override the run's.
    """
    provenance = run.controller.provenance
    tables = provenance.get("hardware")
    hardware = validate_overrides(tables) if isinstance(tables, dict) else {}
    is_recorded_task = isinstance(task, str) and is_same_reference(task, str(provenance.get("task")))
    if task and not is_recorded_task and hardware:
        hardware = merge_overrides(hardware, load_task(task).overrides)
    recorded: dict[str, Any] = {section: entries for section, entries in hardware.items() if entries}
    if isinstance(max_steps := provenance.get("max_steps"), int) and max_steps > 0:
        recorded["max_steps"] = max_steps
    if (stress := provenance.get("stress", True)) is not True:
        recorded["stress"] = stress
    if requirements := provenance.get("requirements"):
        recorded["requirements"] = validate_requirements(requirements)
    return recorded


def _read_simulation_settings(source: TaskSource) -> dict[str, Any]:
    """Return the hardware tables, requirements and `max_steps` of ./evoctl.toml, if it applies to the task `source`."""
    configured = read_config()
    name = get_task_name(source)
    if not is_same_task(configured.get("task", name), name):
        return {}
    values: dict[str, Any] = dict(get_plant_overrides(configured))
    if "max_steps" in configured:
        values["max_steps"] = int(configured["max_steps"])
    if "requirements" in configured:
        values["requirements"] = validate_requirements(configured["requirements"])
    return values


def _warn_of_unused_config(
    run: Run, source: TaskSource, recorded: dict[str, Any], *, has_other_requirements: bool
) -> None:
    """Log the simulation settings of ./evoctl.toml that differ from the `recorded` ones, which are used instead."""
    with suppress(InputError):  # the result does not depend on the file, so an invalid one is no error here
        configured = _read_simulation_settings(source)
        requirements = {"requirements": configured.pop("requirements", {})}
        if not has_other_requirements and (unused := list_differences(requirements, recorded)):
            command = shlex.join(["evoctl", "eval", str(run.directory), "--requirements", str(CONFIG_FILE)])
            message = "Not using %s from %s: the run has its own requirements. To check it against the file: %s"
            _log.warning(message, ", ".join(unused), CONFIG_FILE, command)
        if unused := list_differences(configured, recorded):
            message = "Not using %s from %s: %s is simulated with the settings that it was trained with."
            _log.warning(message, ", ".join(unused), CONFIG_FILE, run.directory)


def _get_start_task(run: Run, configured_task: str | None) -> TaskSource | None:
    return _get_recorded_task(run, configured_task, ["train", "--start-from", str(run.directory)])


def _override_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`. Tables are merged key by key, and an empty one clears that of `base`."""
    values = {**base, **overrides}
    hardware = merge_overrides(get_plant_overrides(base), get_plant_overrides(overrides))
    for key in base.keys() & overrides.keys():
        if key in OVERRIDE_SECTIONS and overrides[key]:
            values[key] = hardware[key]
        elif key == "requirements":
            values[key] = merge_requirements(base[key], overrides[key])
        elif isinstance(base[key], Mapping) and isinstance(overrides[key], Mapping) and overrides[key]:
            values[key] = {**base[key], **overrides[key]}
    return values


def _log_inheritance(run: Run, name: str, recorded: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    """Log which of the `recorded` settings of `run` are in the final `values`, and which were overridden."""
    overridden = list_differences(recorded, values)
    inherited = [entry for entry in list_differences(recorded, {}) if entry not in overridden]
    _log.info(
        "Starting from %s on %s%s.", run.directory, name, f", with its {', '.join(inherited)}" if inherited else ""
    )
    if overridden:
        _log.warning("The command's settings override %s of %s.", ", ".join(overridden), run.directory)
