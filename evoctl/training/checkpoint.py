"""Persistence of a run in training: its checkpoint, history and best controller, and resumption from them.

A checkpoint is one .npz file with the `TrainingState` as JSON and the optimizers' arrays. A run that is restored from
it continues bit for bit.
"""

import csv
import dataclasses
import functools
import hashlib
import io
import json
import logging
import os
import shlex
import time
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import NoneType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np

from evoctl.arrays import Floats
from evoctl.contract import check_compatible
from evoctl.controllers.architecture import Architecture
from evoctl.controllers.controller import Controller
from evoctl.controllers.spec import is_function_spec
from evoctl.errors import InputError
from evoctl.files import format_csv, make_write_error, write_atomically
from evoctl.graph.serialization import dump_program
from evoctl.optimizers import Optimizer, get_optimizer_class
from evoctl.plants.tracing import trace_fast_episode
from evoctl.rollouts.base import EpisodeSamples
from evoctl.runs.configuration import is_same_task
from evoctl.runs.run import (
    CHECKPOINT_FILE,
    CONTROLLER_FILE,
    HISTORY_FILE,
    MIGRATED_START_FILE,
    SETTINGS_FILE,
    START_FILE,
    mark_started,
    open_run,
)
from evoctl.runs.settings import CONFIG_FILE, EXECUTION_SETTINGS, Settings, list_differences, load_settings, read_config
from evoctl.tasks.loading import get_object_name, is_user_code
from evoctl.training.evaluator import ValidatedCandidate
from evoctl.training.planner import TrialPlanner
from evoctl.training.state import Calibration, Counters, GenerationRecord, StopReason, TrainingState
from evoctl.training.trainer import Trainer
from evoctl.training.trial import Trial
from evoctl.user_code import is_file_reference, is_same_reference

CHECKPOINT_INTERVAL_SECONDS = 3.0

# Increment it, and extend the migration, when a field of TrainingState or of an optimizer changes its name or meaning.
_FORMAT_VERSION = 5
_DOCUMENT_KEY = "state"  # of the array that holds the JSON document

_log = logging.getLogger("evoctl")


class RunWriter:
    """Keeps `directory` up to date during training, so that any kind of termination loses at most a few seconds.

    The history file is only appended to. The checkpoint's generation count says how many of its rows are valid.
    """

    def __init__(self, trainer: Trainer, directory: Path) -> None:
        self._trainer = trainer
        self._directory = directory
        self._problem_hash = _compute_problem_hash(trainer)
        self._pending_records: list[GenerationRecord] = []
        self._saved_candidate: ValidatedCandidate | None = None
        self._saved_controller: Controller | None = None
        self._last_checkpoint_time = time.monotonic()

    def start_run(self) -> None:
        """Write the settings, the history's header and the first checkpoint."""
        settings = self._trainer.settings
        optimizer = get_optimizer_class(settings.optimizer).name
        for name in sorted(settings.optimizer_options.keys() - {optimizer}):
            _log.warning('Not using the table [%s]: the optimizer is %s. Set optimizer = "%s".', name, optimizer, name)
        self._save_settings(START_FILE)
        self._append_history([GenerationRecord._fields])
        self._save_checkpoint()

    def resume_run(self) -> None:
        """Restore the trainer's state from the checkpoint, and delete the history rows that are newer."""
        trainer = self._trainer
        if (self._directory / CONTROLLER_FILE).exists():
            check_compatible(open_run(self._directory).controller.contract, trainer.task.contract, trainer.task.name)
        history_path = self._directory / HISTORY_FILE
        lines = [line for line in history_path.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")]
        if _is_legacy_checkpoint(self._directory):
            self._migrate_legacy_run(lines[1:])
        else:
            trainer.state = self._load_checkpoint()
        write_atomically(history_path, b"".join(lines[: 1 + trainer.state.counters.generations]))
        mark_started(self._directory)

    def log_generation(self, record: GenerationRecord) -> None:
        """Buffer `record`, and write all files if a checkpoint is due. Call this only between generations."""
        self._pending_records.append(record)
        is_due = time.monotonic() >= self._last_checkpoint_time + CHECKPOINT_INTERVAL_SECONDS
        if is_due or self._trainer.state.stop_reason:
            self.save_results()
            self._save_checkpoint()
            self._last_checkpoint_time = time.monotonic()

    def save_results(self) -> Controller | None:
        """Write the history and the best controller, and return that if there is one. This is safe at any time."""
        best_candidate = self._trainer.state.best_candidate
        if self._pending_records or best_candidate is not self._saved_candidate:
            self._saved_controller = self._trainer.create_best_controller()
            if self._saved_controller:
                self._saved_controller.save(self._directory / CONTROLLER_FILE)
            self._saved_candidate = best_candidate
            records = self._pending_records
            self._pending_records = []
            self._append_history(records)
        return self._saved_controller

    def _save_settings(self, start_file: str) -> None:
        settings = self._trainer.settings
        if settings.start_from:  # copy it, so that resuming does not depend on a file that may change
            open_run(settings.start_from).controller.save(self._directory / start_file)
            settings = replace(settings, start_from=str(self._directory / start_file))
        write_atomically(self._directory / SETTINGS_FILE, settings.to_toml(self._directory))

    def _append_history(self, rows: Iterable[Sequence[object]]) -> None:
        path = self._directory / HISTORY_FILE
        text = format_csv([f"{cell:.7g}" if isinstance(cell, float) else cell for cell in row] for row in rows)
        try:
            with path.open("a", encoding="utf-8", newline="") as file:
                file.write(text)
        except OSError as error:
            raise make_write_error(path, error) from error

    def _save_checkpoint(self) -> None:
        codec = _StateCodec(self._trainer.planner, {})
        document = {
            "format": _FORMAT_VERSION,
            "problem": self._problem_hash,
            "state": codec.encode(self._trainer.state),
        }
        codec.arrays[_DOCUMENT_KEY] = np.frombuffer(json.dumps(document).encode(), np.uint8)
        archive = io.BytesIO()
        np.savez(archive, **codec.arrays)
        write_atomically(self._directory / CHECKPOINT_FILE, archive.getvalue())

    def _load_checkpoint(self) -> TrainingState:
        with _open_checkpoint(self._directory) as (document, arrays):
            if document["problem"] == self._problem_hash:
                codec = _StateCodec(self._trainer.planner, arrays)
                state: TrainingState = codec.decode(document["state"], TrainingState)
                return state
        raise InputError(
            f"The task or the controller has changed since {self._directory / CHECKPOINT_FILE} was written. "
            f"{_format_start_from_hint(self._directory)}"
        )

    def _migrate_legacy_run(self, history_rows: list[bytes]) -> None:
        """Continue a run of evoctl 0.1.0 from its saved controller, with the remainder of its budget.

        Its optimizer state is unusable, so `load_resume_settings` has made that controller the trainer's start.
        """
        trainer = self._trainer
        state = trainer.state
        with _open_checkpoint(self._directory) as (document, _):
            stop_reason = document["stopped"] and StopReason(document["stopped"])
            counts = document["counts"]
            counters = Counters(episodes=int(counts["episodes_used"]), validation_steps=int(counts["validation_steps"]))
        if history_rows and (self._directory / CONTROLLER_FILE).exists():
            try:
                cells = next(csv.reader([history_rows[-1].decode()]))
                last_row = dict(zip(GenerationRecord._fields, cells, strict=True))
                counters.evaluations = int(last_row["evaluations"])
                counters.steps = int(last_row["steps"])
                counters.seconds = float(last_row["seconds"])
            except ValueError as error:
                raise InputError(f"The last line of {self._directory / HISTORY_FILE} is damaged. Delete it.") from error
            counters.generations = len(history_rows)
            state.counters = counters
            state.stop_reason = stop_reason
            architecture = state.trial.architecture
            trainer.validator.validate_candidate(state, architecture, architecture.space.start)
        if not state.stop_reason:
            _log.warning("An earlier version of evoctl started this run, so it continues from its best controller.")
            self._save_settings(MIGRATED_START_FILE)
            self._save_checkpoint()


# The file format


class _StateCodec:
    """Converts a `TrainingState` to and from JSON values, by the names and annotations of its fields.

    An architecture is stored as its spec, and an optimizer as entries of `arrays`.
    """

    def __init__(self, planner: TrialPlanner, arrays: dict[str, Any]) -> None:
        self._planner = planner
        self.arrays = arrays

    def encode(self, value: Any, path: str = "") -> Any:
        """Return the JSON form of `value`. `path` is its dotted position, which prefixes an optimizer's arrays."""
        if isinstance(value, Architecture):
            return value.spec
        if isinstance(value, Optimizer):
            self.arrays |= {path + name: array for name, array in value.get_state().items()}
            return path
        if isinstance(value, np.ndarray):
            return value.tolist()
        if isinstance(value, list):
            return [self.encode(item, f"{path}{index}.") for index, item in enumerate(value)]
        value_type: type = type(value)
        if field_types := _get_field_types(value_type):
            return {name: self.encode(getattr(value, name), f"{path}{name}.") for name in field_types}
        return value

    def decode(self, value: Any, annotation: Any) -> Any:
        """Return the object of type `annotation` that `encode` converted to `value`."""
        if get_origin(annotation) is Union:
            (inner_type,) = set(get_args(annotation)) - {NoneType}
            return None if value is None else self.decode(value, inner_type)
        if get_origin(annotation) is list:
            return [self.decode(item, *get_args(annotation)) for item in value]
        if annotation is Architecture:
            return self._planner.architectures.build(value)
        if annotation is Optimizer:
            return {name.removeprefix(value): array for name, array in self.arrays.items() if name.startswith(value)}
        if annotation == Floats:
            return np.array(value)
        if annotation is EpisodeSamples:
            return EpisodeSamples(np.array(value["fractions"]), np.array(value["noise_keys"], np.uint32))
        if field_types := _get_field_types(annotation):
            fields = {name: self.decode(value[name], field_type) for name, field_type in field_types.items()}
            return self._restore_trial(fields) if annotation is Trial else annotation(**fields)
        return annotation(value)

    def _restore_trial(self, fields: dict[str, Any]) -> Trial:
        """Return the trial with `fields`, whose optimizer is recreated and then restored from its arrays."""
        arguments = (fields[name] for name in ("index", "architecture", "preset_index", "warm_start"))
        optimizer = self._planner.create_optimizer(*arguments)
        optimizer.restore_state(fields.pop("optimizer"))
        return Trial(optimizer=optimizer, **fields)


@functools.cache
def _get_field_types(record_type: type) -> dict[str, Any]:
    """Return the annotation of each field of a dataclass or a NamedTuple, or nothing for any other type."""
    is_record = dataclasses.is_dataclass(record_type) or hasattr(record_type, "_fields")
    return get_type_hints(record_type) if is_record else {}


def _compute_problem_hash(trainer: Trainer) -> str:
    """Return a digest of the first trial's Program, the plant's equations and the horizon, but not the schedule."""
    programs = [trainer.first_architecture.program]
    if simulation := trainer.task.training_simulation:
        programs.append(trace_fast_episode(simulation))
    description = json.dumps([list(map(dump_program, programs)), trainer.task.horizon])
    return hashlib.sha256(description.encode()).hexdigest()


@contextmanager
def _open_checkpoint(directory: Path) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield the JSON document and the optimizers' arrays. Invalid content, also in the block, raises InputError."""
    path = directory / CHECKPOINT_FILE
    try:
        with np.load(path, allow_pickle=False) as archive:
            document = json.loads(archive[_DOCUMENT_KEY].tobytes())
            if "format" in document and document["format"] != _FORMAT_VERSION:
                raise ValueError(f"its format is {document['format']}, and this evoctl reads format {_FORMAT_VERSION}")
            yield document, {name: archive[name] for name in archive if name != _DOCUMENT_KEY}
    except (OSError, EOFError, ValueError, LookupError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be resumed ({error}). {_format_start_from_hint(directory)}") from error


def _is_legacy_checkpoint(directory: Path) -> bool:
    """Return whether the checkpoint is one of evoctl 0.1.0, which has no `format` key."""
    with _open_checkpoint(directory) as (document, _):
        return "format" not in document


def _format_start_from_hint(directory: Path) -> str:
    return f"To continue from its best controller, use --start-from {directory}."


# The settings of a resumed run


def read_calibration(directory: Path) -> Calibration:
    """Return the calibration of the run in `directory`, which is required before its task can be loaded."""
    with _open_checkpoint(directory) as (document, _):
        return Calibration(**document["state"]["calibration"]) if "format" in document else Calibration()


def load_resume_settings(directory: Path, config: str | os.PathLike[str] | None, overrides: dict[str, Any]) -> Settings:
    """Return the saved settings of the run in `directory`.

    The file `config` and the keywords in `overrides` can change only the execution settings. One of them must name any
    Python code that the run uses, because opening a run never runs code.
    """
    for file_name in (CHECKPOINT_FILE, HISTORY_FILE):
        if not (directory / file_name).exists():
            raise InputError(f"{directory} has no {file_name}, so there is nothing to resume.")
    saved = load_settings(directory / SETTINGS_FILE, {})
    configured = read_config(config)
    requested = configured | overrides
    if is_function_spec(saved.controller) and overrides.get("controller") != saved.controller:
        function_name = saved.controller.removesuffix("()")
        raise InputError(f"This run tunes a function. Resume it from Python, with controller={function_name}.")
    if (class_name := get_object_name(saved.task)) and requested.get("task") != saved.task:
        raise InputError(f"This run's task was passed in Python. Resume it from there, with task={class_name}.")
    replaceable_keys = [*EXECUTION_SETTINGS, *_check_code_references(directory, saved, requested)]

    saved_values = saved.to_dict()
    override_values = Settings.from_dict(overrides).to_dict()
    for key in overrides:
        if key not in replaceable_keys and override_values[key] != saved_values.get(key):
            raise InputError(f"A resumed run keeps its settings, so {key} cannot change. Use --start-from {directory}.")
    if config is not None or is_same_task(configured.get("task", saved.task), saved.task):
        keys = configured.keys() - {*overrides, *replaceable_keys, "out", "start_from"}
        values = {key: value for key, value in Settings.from_dict(configured).to_dict().items() if key in keys}
        if unused := ", ".join(list_differences(values, saved_values)):
            _log.warning("Not using %s from %s: a resumed run keeps its settings.", unused, config or CONFIG_FILE)

    if _is_legacy_checkpoint(directory) and (directory / CONTROLLER_FILE).exists():
        saved = replace(saved, start_from=str(directory / CONTROLLER_FILE))
    return replace(saved, **{key: requested[key] for key in replaceable_keys if key in requested})


def _check_code_references(directory: Path, saved: Settings, requested: dict[str, Any]) -> list[str]:
    """Return the keys of the `saved` settings that name Python code. Raise InputError unless `requested` names it."""
    arguments = {}
    if is_user_code(saved.task):
        arguments["task"] = [saved.task]
    if is_file_reference(saved.controller):
        arguments["controller"] = ["--controller", saved.controller]
    if not all(is_same_reference(requested.get(key, ""), getattr(saved, key)) for key in arguments):
        words = [word for argument in arguments.values() for word in argument]
        command = shlex.join(["evoctl", "train", *words, "--resume", str(directory)])
        raise InputError(f"This run uses Python code, which runs only when you name it:\n  {command}")
    return list(arguments)
