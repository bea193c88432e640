"""`evoctl fit`, and the run directory of a fitted controller."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import threadpool_limits

from evoctl.arrays import Floats
from evoctl.controllers.controller import Controller
from evoctl.data import read_log
from evoctl.data.episode_log import format_input_header
from evoctl.errors import InputError
from evoctl.files import format_csv, write_atomically
from evoctl.fitting.columns import Columns
from evoctl.fitting.cross_validation import CrossValidator, ErrorMetrics, Fit, cross_validate
from evoctl.fitting.dataset import Dataset
from evoctl.fitting.evolution import Evolution
from evoctl.fitting.problem import FOLD_COUNT, Problem, sample_row_indices
from evoctl.fitting.solvers import FitConfig, check_size_limits, load_libraries
from evoctl.optimizers import get_optimizer_class
from evoctl.runs.run import (
    CONTROLLER_FILE,
    INPUTS_FILE,
    RunSource,
    create_run_directory,
    mark_finished,
    remove_reservation,
)
from evoctl.validation import validate_float, validate_int
from evoctl.version import __version__

if TYPE_CHECKING:
    from evoctl.tasks.loading import TaskSource
    from evoctl.tasks.task import Task

MIN_ROWS = FOLD_COUNT


@dataclass(frozen=True)
class Accuracy:
    """Error metrics of the controller as it is exported. Fractions range from 0 to 1."""

    train_rmse: float
    test_rmse: float
    train_within_10pct: float
    test_within_10pct: float
    train_accuracy: float | None  # the fraction of correct discrete actions; None for continuous outputs
    test_accuracy: float | None
    test_rmse_by_output: tuple[float, ...]


@dataclass(frozen=True)
class Fitted(Accuracy):
    """The result of `fit`. It can be passed wherever a run is expected."""

    run: Path
    controller: str
    weights: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    train_rows: int
    test_rows: int
    cross_validated: bool
    gamma: float | None
    alpha: float | None
    seconds: float
    optimizer: str | None
    generations: int | None
    evaluations: int | None
    sklearn: Accuracy | None  # the metrics of the same fit without an optimizer; None unless one was used
    notes: tuple[str, ...]

    def __fspath__(self) -> str:
        return str(self.run)


def fit(
    data: str | os.PathLike[str],
    *,
    inputs: Columns = None,
    outputs: Columns = None,
    test: str | os.PathLike[str] | None = None,
    task: "TaskSource | None" = None,  # noqa: UP037 (inspect.signature must not need Gymnasium)
    controller: str = "auto",
    optimizer: str | None = None,
    population: int | None = None,
    generations: int | None = None,
    gamma: float | None = None,
    alpha: float | None = None,
    seed: int = 0,
    out: RunSource = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Fitted:
    """Fit a controller to the log `data`, save it in the new run directory `out`, and return its error metrics.

    docs/fitting.md describes the options. `progress` is called with each note on the logs as soon as they are read,
    and with a message at the start of each stage.
    """
    config = _parse_config(controller, gamma, alpha, seed)
    evolution = _parse_evolution(optimizer, population, generations)
    loaded_task = None if task is None else _load_task(task)
    train_set = Dataset.from_log(read_log(data), inputs, outputs, loaded_task.contract if loaded_task else None)
    test_set = None if test is None else train_set.select_same_columns(read_log(test))
    datasets = [train_set, test_set] if test_set else [train_set]
    notes = [f"{dataset.log.path.name}: {note}" for dataset in datasets for note in dataset.log.notes]
    for note in notes:
        progress(note)
    if len(train_set.inputs) < MIN_ROWS:
        raise InputError(f"A fit needs at least {MIN_ROWS} rows, and {train_set.log.path} has {len(train_set.inputs)}.")
    problem = Problem(train_set.create_contract(), train_set.inputs, train_set.outputs, is_unscaled=gamma is not None)
    for dataset in datasets:
        dataset.check_discrete_outputs(problem.contract)
    if config.spec:
        check_size_limits(config.spec, problem)

    run_directory = create_run_directory(out, train_set.log.path.stem)
    try:
        progress(f"Fitting {len(train_set.inputs):,} rows")
        load_libraries(problem, config)
        start_time = time.perf_counter()
        with threadpool_limits(1):  # most matrices are small, and the result must not depend on the CPU count
            validator = CrossValidator(problem, config)
            full_fit = Fit.from_solution(validator.solve(), evolution)
            train_metrics, *test_set_metrics = full_fit.compute_errors(
                [(dataset.inputs, dataset.outputs) for dataset in datasets]
            )
            if not test_set:
                progress("Cross-validating")
            test_metrics = test_set_metrics[0] if test_set else cross_validate(validator, evolution)
    except BaseException:
        remove_reservation(run_directory)
        raise
    fitted_controller = full_fit.controllers[0]
    selected_config = full_fit.solution.config
    accuracy, *solver_accuracies = (
        _create_accuracy(*pair, problem.contract.is_discrete) for pair in zip(train_metrics, test_metrics, strict=True)
    )
    result = Fitted(
        **vars(accuracy),
        run=run_directory,
        controller=fitted_controller.spec,
        weights=len(fitted_controller.weights),
        inputs=tuple(train_set.log.names[column] for column in train_set.input_columns),
        outputs=tuple(train_set.log.names[column] for column in train_set.output_columns),
        train_rows=len(train_set.inputs),
        test_rows=test_metrics[0].row_count,
        cross_validated=test_set is None,
        gamma=selected_config.gamma,
        alpha=selected_config.alpha,
        seconds=time.perf_counter() - start_time,
        optimizer=evolution.optimizer if evolution else None,
        generations=full_fit.evolved.generations if full_fit.evolved else None,
        evaluations=full_fit.evolved.evaluations if full_fit.evolved else None,
        sklearn=solver_accuracies[0] if solver_accuracies else None,
        notes=tuple(notes),
    )
    provenance_keys = ("inputs", "outputs", "gamma", "alpha", "optimizer", "train_rmse", "test_rmse")
    provenance = {"data": train_set.log.path.name, "task": loaded_task and loaded_task.name, "seed": config.seed}
    provenance |= {key: getattr(result, key) for key in provenance_keys}
    save_fitted_run(run_directory, fitted_controller, train_set.inputs, provenance)
    return result


def _load_task(task: TaskSource) -> Task:
    from evoctl.tasks.loading import load_task  # importing Gymnasium takes longer than a small fit

    return load_task(task)


def _parse_config(controller: str, gamma: float | None, alpha: float | None, seed: int) -> FitConfig:
    gamma = None if gamma is None else validate_float("The setting gamma", gamma, 1e-30, 1e30)
    alpha = None if alpha is None else validate_float("The setting alpha", alpha, 0, 1e30)
    return FitConfig.parse(controller, gamma, alpha, validate_int("The seed", seed, 0, 2**32 - 1))


def _parse_evolution(optimizer: str | None, population: int | None, generations: int | None) -> Evolution | None:
    if optimizer is None:
        if population is not None or generations is not None:
            raise InputError(
                "population and generations apply only when the weights are evolved. Add --optimizer cmaes."
            )
        return None
    optimizer_class = get_optimizer_class(optimizer.lower())
    if optimizer_class.evolves_topology:
        raise InputError(
            f"{optimizer_class.name} evolves a topology, but a fit has a fixed set of weights. "
            "Choose another optimizer."
        )
    if population is not None:
        population = validate_int("The setting population", population, optimizer_class.min_population, 100_000)
    if generations is not None:
        generations = validate_int("The setting generations", generations, 1)
    return Evolution(optimizer_class.name, population, generations)


def _create_accuracy(train: ErrorMetrics, test: ErrorMetrics, is_discrete: bool) -> Accuracy:
    accuracies: tuple[float | None, float | None] = (train.accuracy, test.accuracy) if is_discrete else (None, None)
    return Accuracy(train.rmse, test.rmse, train.within_10pct, test.within_10pct, *accuracies, test.rmse_by_output)


_SAVED_ROW_COUNT = 1000


def save_fitted_run(run_directory: Path, controller: Controller, rows: Floats, provenance: dict[str, Any]) -> None:
    """Save `controller` and its `provenance` in `run_directory`, with a sample of `rows` for `verify`.

    The sample includes each input's minimum and maximum.
    """
    row_indices = np.union1d(
        sample_row_indices(len(rows), _SAVED_ROW_COUNT, 0), [rows.argmin(axis=0), rows.argmax(axis=0)]
    )
    headings = list(map(format_input_header, controller.contract.inputs))
    write_atomically(
        run_directory / INPUTS_FILE, format_csv([headings, *rows[row_indices].astype(np.float32).astype(str).tolist()])
    )
    defined_provenance = {key: value for key, value in provenance.items() if value is not None}
    replace(controller, provenance={"evoctl": __version__} | defined_provenance).save(run_directory / CONTROLLER_FILE)
    mark_finished(run_directory)
