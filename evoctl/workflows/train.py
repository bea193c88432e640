"""`evoctl train`: resolve the settings, train in a run directory, and test the result."""

import os
import shlex
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from evoctl.controllers.controller import Controller
from evoctl.controllers.named_parameters import NamedParameter, get_named_parameters
from evoctl.errors import EvoctlError
from evoctl.rollouts.stress import StressScore
from evoctl.runs.configuration import resolve_settings
from evoctl.runs.run import RunSource, create_run_directory, find_run_directory, lock_run_directory, mark_finished
from evoctl.tasks.loading import TaskSource, get_task_name, load_task
from evoctl.training.architectures import CustomLaw, get_controller_name
from evoctl.training.budget import get_probe_limit
from evoctl.training.checkpoint import RunWriter, load_resume_settings, read_calibration
from evoctl.training.final_test import run_final_test
from evoctl.training.requirement_check import RequirementResult, describe_unmet_requirements, validate_task_requirements
from evoctl.training.state import GenerationRecord, StopReason
from evoctl.training.trainer import Trainer, create_trainer, enter_training_context, make_no_candidate_error


@dataclass(frozen=True)
class Trained:
    """The result of `train`. It can be passed wherever a run is expected."""

    run: Path
    task: str
    controller: str
    weights: int
    constants: dict[str, NamedParameter]
    generations: int
    evaluations: int
    steps: int
    validation_steps: int
    seconds: float
    stopped: StopReason
    missed_target: bool
    validation_return: float
    test_episodes: int
    mean_return: float
    std_return: float
    success_rate: float | None
    solved: bool | None
    mean_episode_steps: float
    failure_rate: float | None
    fault_steps: int
    compiled: bool  # whether training ran on a compiled plant
    constant_action_return: float
    beats_constant_action: bool | None
    weakest_stress_case: StressScore | None  # None without stress
    requirements: list[RequirementResult]
    export_blocker: str | None  # why the controller should not be exported
    errors: tuple[str, ...]  # why the score is invalid
    notes: tuple[str, ...]
    task_source: TaskSource | None = field(default=None, repr=False)  # so that it need not be named again

    def __fspath__(self) -> str:
        return str(self.run)


def train(
    task: TaskSource | None = None,
    *,
    controller: str | CustomLaw | None = None,
    config: str | os.PathLike[str] | None = None,
    resume: RunSource = None,
    progress: Callable[[GenerationRecord], None] | None = None,
    **settings: Any,
) -> Trained:
    """Evolve a controller and save it in a new run directory. The keywords are the settings of `evoctl.toml`.

    `controller` may be a function. `progress` is called after each generation. Ctrl-C ends training and keeps the best
    controller, and `resume` names a run to continue.
    """
    settings |= {"task": task and get_task_name(task), "controller": get_controller_name(controller)}
    overrides = {key: value for key, value in settings.items() if value is not None}
    if resume is None:
        resumed_directory = calibration = None
        source, run_settings = resolve_settings(task, config, overrides)
    else:
        resumed_directory = find_run_directory(resume)
        run_settings = load_resume_settings(resumed_directory, config, overrides)
        calibration = read_calibration(resumed_directory)
        source = task or run_settings.task

    start_time = time.perf_counter()
    probe_limit = get_probe_limit(run_settings, calibration)
    loaded_task = load_task(source, run_settings.max_steps, run_settings.hardware, probe_limit)
    loaded_task = replace(loaded_task.with_stress(run_settings.stress), requirements=run_settings.requirements)
    validate_task_requirements(loaded_task)
    law = controller if callable(controller) else None
    with closing(create_trainer(loaded_task, run_settings, law, calibration)) as trainer:
        if trainer.schedule.enforce_deadlines:  # measuring the task counts toward --time
            trainer.state.counters.seconds = time.perf_counter() - start_time
        directory = resumed_directory or create_run_directory(run_settings.out, loaded_task.name)
        with lock_run_directory(directory):
            writer = RunWriter(trainer, directory)
            if resumed_directory:
                writer.resume_run()
            else:
                writer.start_run()
            best_controller = _run_training(trainer, writer, directory, progress)
            mark_finished(directory)
        return _test_controller(trainer, best_controller, directory, source)


def _run_training(
    trainer: Trainer, writer: RunWriter, directory: Path, progress: Callable[[GenerationRecord], None] | None
) -> Controller:
    """Run the generations and return the best controller, which is also saved after Ctrl-C or an EvoctlError."""
    state = trainer.state
    try:
        with enter_training_context():
            for record in trainer:
                writer.log_generation(record)
                if progress:
                    progress(record)
    except KeyboardInterrupt:
        state.stop_reason = state.stop_reason or StopReason.INTERRUPTED
        with suppress(KeyboardInterrupt):
            trainer.run_full_validation()
    except EvoctlError as error:
        if writer.save_results():
            raise type(error)(f"{error}\nThe best controller so far is kept in {directory}.") from error
        raise
    if controller := writer.save_results():
        return controller
    if state.stop_reason is StopReason.INTERRUPTED:
        raise EvoctlError(f"Interrupted before any controller was evaluated. {_format_resume_hint(directory)}")
    raise make_no_candidate_error(trainer.task)


def _test_controller(trainer: Trainer, controller: Controller, directory: Path, source: TaskSource) -> Trained:
    """Run the final test of `controller`, and return its figures with those of training."""
    task = trainer.task
    state = trainer.state
    assert state.best_candidate and state.stop_reason
    test = run_final_test(trainer, controller)
    evaluation = test.evaluation
    notes = [*task.notes, *test.generate_notes(task)]
    if state.stop_reason is not StopReason.NO_WEIGHTS:
        notes += describe_unmet_requirements(
            test.requirements,
            is_search_complete=state.stop_reason in (StopReason.NO_IMPROVEMENT, StopReason.DEFAULT_BUDGET),
            passed_validation=state.best_candidate.result.meets_requirements,
        )
    if state.stop_reason is StopReason.INTERRUPTED:
        notes.append(_format_resume_hint(directory))
    return Trained(
        run=directory,
        task=task.name,
        controller=controller.spec,
        weights=len(controller.weights),
        constants=get_named_parameters(controller),
        generations=state.counters.generations,
        evaluations=state.counters.evaluations,
        steps=state.counters.steps,
        validation_steps=state.counters.validation_steps,
        seconds=state.counters.seconds,
        stopped=state.stop_reason,
        missed_target=test.missed_target,
        validation_return=state.best_candidate.result.mean_return,
        test_episodes=evaluation.episodes,
        mean_return=evaluation.mean_return,
        std_return=evaluation.std_return,
        success_rate=evaluation.success_rate,
        solved=evaluation.solved,
        mean_episode_steps=evaluation.mean_episode_steps,
        failure_rate=evaluation.failure_rate,
        fault_steps=evaluation.fault_steps,
        compiled=task.is_compiled,
        constant_action_return=test.constant_action_return,
        beats_constant_action=test.beats_constant_action,
        weakest_stress_case=test.weakest_stress_case,
        requirements=test.requirements,
        export_blocker=test.export_blocker,
        errors=evaluation.errors,
        notes=tuple(notes),
        task_source=source,
    )


def _format_resume_hint(directory: Path) -> str:
    return f"To continue: evoctl train --resume {shlex.quote(str(directory))}"
