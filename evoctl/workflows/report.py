"""`evoctl report`."""

import os
from dataclasses import dataclass
from pathlib import Path

from evoctl.analysis.study import Performance, run_study
from evoctl.analysis.sweeps import Sweep
from evoctl.analysis.worst_case import WorstCase
from evoctl.blas import limit_blas_threads
from evoctl.errors import EvoctlError, InputError
from evoctl.files import write_atomically
from evoctl.linear.margins import ActuatorMargins
from evoctl.reporting.html import check_report_path, create_learning_curve_chart, render_report
from evoctl.rollouts.stress import StressScore
from evoctl.runs.configuration import load_run_task
from evoctl.runs.run import HISTORY_FILE, RunSource, open_run
from evoctl.tasks.loading import TaskSource
from evoctl.training.requirement_check import RequirementResult
from evoctl.verification.checks import measure_footprint
from evoctl.verification.targets import VerificationResult
from evoctl.workflows.evaluate import validate_episodes

REPORT_FILE = "report.html"
FOOTPRINT_CHIPS = ("cortex-m0", "cortex-m4f")


@dataclass(frozen=True)
class Report:
    """The measurements on the page. A run without a task has only a footprint."""

    file: Path
    run: Path
    task: str | None
    episodes: int
    winner: str | None  # a key of `controllers`; None without baselines, or if no controller clearly wins
    verdict: list[str]
    controllers: dict[str, Performance]
    margins: list[ActuatorMargins]  # of the run's controller; empty without an operating point
    requirements: list[RequirementResult]
    stress: list[StressScore]
    worst_case: WorstCase | None
    baseline_margins: dict[str, list[ActuatorMargins]]
    baseline_stress: dict[str, list[StressScore]]
    sweeps: list[Sweep]
    footprint: list[VerificationResult]
    notes: list[str]

    def __fspath__(self) -> str:
        return str(self.file)


def report(
    run: RunSource = None,
    *,
    out: str | os.PathLike[str] | None = None,
    task: TaskSource | None = None,
    episodes: int = 200,
    seed: int = 0,
) -> Report:
    """Write an HTML page about `run` to `out`, by default in the run directory, and return its measurements.

    `task`, `episodes` and `seed` select the same episodes as in `evaluate`.
    """
    requested_episodes = validate_episodes(episodes, seed)
    opened_run = open_run(run)
    path = opened_run.directory / REPORT_FILE if out is None else Path(out)
    check_report_path(path)
    loaded_task = load_run_task(opened_run, task, "report")
    with limit_blas_threads():
        study = run_study(opened_run.controller, loaded_task, requested_episodes) if loaded_task else None
    notes = list(study.notes) if study else ["This run has no task. Name one with --task to see it in closed loop."]
    footprint = []
    for chip in FOOTPRINT_CHIPS:
        try:
            footprint.append(measure_footprint(opened_run.controller, chip))
        except EvoctlError as error:
            notes.append(f"The footprint on {chip} was not measured. {error}")
    learning_curve = None
    if (history_path := opened_run.directory / HISTORY_FILE).exists():
        try:
            learning_curve = create_learning_curve_chart(history_path)
        except InputError as error:
            notes.append(str(error))
    html = render_report(opened_run, study, learning_curve, footprint, notes)
    check_report_path(path)  # a file may have been created during the study
    write_atomically(path, html)
    comparison = study and study.comparison
    label = study.label if study else ""
    margins = study.margins if study else {}
    stress = study.stress if study else {}
    return Report(
        file=path,
        run=opened_run.directory,
        task=loaded_task.name if loaded_task else None,
        episodes=study.episodes.count if study else 0,
        winner=comparison.winner if comparison else None,
        verdict=[comparison.headline, *comparison.lines] if comparison else [],
        controllers=study.performance if study else {},
        margins=margins.get(label, []),
        requirements=study.requirements if study else [],
        stress=stress.get(label, []),
        worst_case=study.worst_case if study else None,
        baseline_margins={baseline: margins[baseline] for baseline in margins if baseline != label},
        baseline_stress={baseline: stress[baseline] for baseline in stress if baseline != label},
        sweeps=study.sweeps if study else [],
        footprint=footprint,
        notes=notes,
    )
