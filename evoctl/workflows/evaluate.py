"""`evoctl eval`: score a stored controller, with its margins, and optionally under stress and in its worst case."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from evoctl.analysis.episode_file import check_episode_path, read_episode_file, write_episode_file
from evoctl.analysis.worst_case import WorstCase, create_episodes, find_worst_case
from evoctl.blas import limit_blas_threads
from evoctl.data.episode_log import check_log_overwrite, write_episodes
from evoctl.errors import InputError
from evoctl.linear.margins import ActuatorMargins, compute_margins
from evoctl.plants.requirements import RequirementTable
from evoctl.plants.simulation import Simulation
from evoctl.plants.stress import Stress
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.evaluation import Evaluation, deduplicate_episodes, run_reference, summarize_result
from evoctl.rollouts.stress import StressScore, score_stress_cases
from evoctl.runs.configuration import load_run_task
from evoctl.runs.run import RunSource, open_run
from evoctl.runs.settings import load_requirements
from evoctl.tasks.loading import TaskSource
from evoctl.tasks.task import Task
from evoctl.training.requirement_check import RequirementResult, check_requirements, validate_task_requirements
from evoctl.validation import validate_int

MAX_EPISODES = 1_000_000
MAX_LOGGED_CELLS = 50_000_000  # the largest log that `fit` reads
WORST_CASE_FILE = "worst_case.toml"


@dataclass(frozen=True)
class RunEvaluation(Evaluation):
    """The score of a run, and its robustness."""

    margins: list[ActuatorMargins] = field(default_factory=list, compare=False)  # empty without an operating point
    requirements: list[RequirementResult] = field(default_factory=list)
    stress: list[StressScore] = field(default_factory=list)  # empty unless requested
    worst_case: WorstCase | None = None  # None unless requested


def evaluate(
    run: RunSource = None,
    *,
    episodes: int = 100,
    seed: int = 0,
    task: TaskSource | None = None,
    log: str | os.PathLike[str] | None = None,
    stress: bool = False,
    worst_case: bool = False,
    episode: str | os.PathLike[str] | None = None,
    requirements: RequirementTable | str | os.PathLike[str] | None = None,
) -> RunEvaluation:
    """Score the controller of `run` on the episodes with seeds `seed` to `seed + episodes - 1`.

    `task` replaces the run's task. `log` is the path of a CSV file to write, with one row for each step.
    `stress` also scores those episodes in each stress case. `worst_case` also searches the declared ranges for the
    worst episode, and writes it to the run directory. `episode` is the path of such a file, to run it alone.
    `requirements` replaces the run's: it is a table, or the path of a settings file that has one.
    """
    episode_set = validate_episodes(episodes, seed)
    if episode is not None and (stress or worst_case):
        raise InputError("--episode replays one episode as it is. Leave out --stress and --worst-case.")
    stored_run = open_run(run)
    controller = stored_run.controller
    loaded_task = load_run_task(
        stored_run, task, "eval", None if requirements is None else load_requirements(requirements)
    )
    if loaded_task is None:
        raise InputError(f"{stored_run.directory} was not trained on a task. Name one with --task.")
    validate_task_requirements(loaded_task)
    worst_case_path = stored_run.directory / WORST_CASE_FILE
    if stress:
        _get_simulation(loaded_task, "--stress")
    if worst_case:
        _get_simulation(loaded_task, "--worst-case")
        check_episode_path(worst_case_path)
    if episode is not None:
        episode_set = create_episodes(read_episode_file(Path(episode), _get_simulation(loaded_task, "--episode")))
    if log is not None:
        check_log_overwrite(Path(log))
        _check_log_size(loaded_task, episode_set)

    result = run_reference(controller, loaded_task, episode_set, record=log is not None)
    if log is not None:
        write_episodes(Path(log), loaded_task.contract, episode_set.seed, result.trajectories)
    evaluation = RunEvaluation(**vars(summarize_result(result, controller, loaded_task, episode_set)))
    if (simulation := loaded_task.reference_simulation) is None:
        return evaluation
    with limit_blas_threads(), loaded_task.wrap_errors():
        margins = compute_margins(simulation, controller)
        results = check_requirements(controller, loaded_task, episode_set, margins)
        evaluation = replace(evaluation, margins=margins, requirements=results)
        if stress:
            scores = score_stress_cases(controller, loaded_task, loaded_task.stress or Stress(), episode_set)
            evaluation = replace(evaluation, stress=scores)
        if worst_case:
            found = find_worst_case(controller, loaded_task, simulation, episode_set.seed)
            write_episode_file(worst_case_path, found.inputs, found.conditions)
            evaluation = replace(evaluation, worst_case=replace(found, file=worst_case_path))
    return evaluation


def _get_simulation(task: Task, option: str) -> Simulation:
    """Return the equations of `task`. Raise InputError, naming the `option` that needs them, if it has none."""
    if task.reference_simulation is None:
        raise InputError(
            f"{option} sets the parameters and signals of a plant's equations, and {task.name} is a Gymnasium "
            f"environment. Write the task as an evoctl.Plant, or leave out {option}."
        )
    return task.reference_simulation


def validate_episodes(count: int, seed: int) -> Episodes:
    """Return `count` episodes from `seed`. Raise InputError if either is out of range."""
    return Episodes(validate_int("The seed", seed, 0), validate_int("The number of episodes", count, 1, MAX_EPISODES))


def _check_log_size(task: Task, episodes: Episodes) -> None:
    column_count = 3 + len(task.contract.inputs) + len(task.contract.outputs)
    max_episodes = max(1, MAX_LOGGED_CELLS // (task.horizon * column_count))
    if deduplicate_episodes(episodes, task).count > max_episodes:
        raise InputError(f"The log could exceed {MAX_LOGGED_CELLS:,} cells. Give --episodes {max_episodes} or fewer.")
