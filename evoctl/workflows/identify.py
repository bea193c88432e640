"""The `identify` workflow: fit a plant to logs, validate the fit and save it."""

import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from evoctl.blas import limit_blas_threads
from evoctl.data import Log, read_log
from evoctl.errors import EvoctlError, InputError
from evoctl.graph import Interval
from evoctl.identification.columns import load_experiment
from evoctl.identification.config import check_config_path, create_overrides, write_config
from evoctl.identification.experiment import Experiment
from evoctl.identification.fitting import Prediction, SensorFit, compute_rms
from evoctl.identification.methods import Fit, Method, Problem, fit_problem
from evoctl.identification.parameters import PARAM, FitOptions
from evoctl.identification.simulator import BIAS, DELAY, START
from evoctl.identification.time_base import TimeBase
from evoctl.identification.uncertainty import Estimate
from evoctl.plants.overrides import PlantOverrides, merge_overrides
from evoctl.plants.simulation import Simulation
from evoctl.reporting.plots import check_plot_path, plot_predictions
from evoctl.runs.configuration import is_same_task
from evoctl.runs.settings import load_settings
from evoctl.tasks.loading import TaskSource, get_task_name, load_task
from evoctl.user_code import wrap_user_errors
from evoctl.validation import validate_float, validate_int

_MIN_ROW_COUNT = 10
_DEFAULT_HOLDOUT = 0.3
_DEFAULT_WARM_UP = 50  # rows, or a fifth of a shorter test log
_MAX_PLOTTED_SENSORS = 6
_MAX_PLOTTED_LOGS = 4

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class IdentificationResult:
    """The result of `identify`. It can be passed as `train(config=...)`."""

    task: str
    out: Path
    plot: Path
    method: Method  # the errors are those of an open-loop "simulation", or of a one-step "prediction"
    train_rmse: float  # over all sensors, each in its declared unit
    test_rmse: float | None  # None if no rows were held out
    train_rows: int
    test_rows: int
    sensors: dict[str, SensorFit]
    params: dict[str, Estimate]
    delays: dict[str, Estimate]  # by actuator
    start: dict[str, Estimate]  # `state.start`, `actuator.start` and `sensor.bias`, which apply only to one log
    unidentifiable: tuple[str, ...]  # the parameters and delays that the data do not determine
    unrelated: tuple[str, ...]  # the parameters that no logged sensor depends on, which keep their declared values
    evaluations: int
    seconds: float
    warnings: tuple[str, ...]  # about the quality of the fit
    notes: tuple[str, ...]  # about how the logs were read

    def __fspath__(self) -> str:
        return str(self.out)


def identify(
    task: TaskSource,
    data: FilePath | Sequence[FilePath],
    *,
    columns: Mapping[str, str | int] | None = None,
    time_column: str | int | None = None,
    period: float | None = None,
    test: FilePath | None = None,
    test_columns: Mapping[str, str | int] | None = None,
    holdout: float | None = None,
    warm_up: int | None = None,
    fit: Collection[str] | None = None,
    fix: Collection[str] = (),
    bounds: Mapping[str, Interval] | None = None,
    seed: int = 0,
    out: FilePath = "identified.toml",
    plot: FilePath | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> IdentificationResult:
    """Fit the parameters, delays and initial state of the Plant `task` to the logs `data`, and return the result.

    Write the settings for `train` to `out`. `progress` is called with each note about a log as soon as it is known, and
    with a message at the start of each stage. If the identification fails, raise EvoctlError and leave `out` and `plot`
    unchanged. See docs/identify.md for the other parameters.
    """
    log_paths = [data] if isinstance(data, str | os.PathLike) else list(data)
    if not log_paths:
        raise InputError("`data` is empty. Pass the path of a log, or a list of paths.")
    if test_columns and not test and len(log_paths) > 1:
        raise InputError("With several logs, --test-column needs --test to name the log that has those columns.")
    test = test or (log_paths[0] if test_columns else None)
    holdout = (0.0 if test else _DEFAULT_HOLDOUT) if holdout is None else holdout
    _check_test_options(test, holdout, warm_up)
    seed = validate_int("The seed", seed, 0)
    warm_up = None if warm_up is None else validate_int("The warm-up", warm_up, 0)
    time_base = TimeBase(None if time_column is None else str(time_column), period)
    out, plot = _resolve_output_paths(Path(out), plot)
    declared_overrides = _load_overrides(task)
    simulation = _load_simulation(task, declared_overrides)
    options = FitOptions.from_options(simulation, fit, fix, bounds or {})
    notes = list[str]()

    def read_experiment(log_path: FilePath, column_overrides: Mapping[str, str | int]) -> Experiment:
        log = _validate_log_length(read_log(log_path))
        with wrap_user_errors(f"The task {get_task_name(task)}"):
            experiment = load_experiment(
                log, simulation, {name: str(column) for name, column in column_overrides.items()}, time_base
            )
        for note in (f"{log.path.name}: {note}" for note in log.notes):
            if note not in notes:
                notes.append(note)
                progress(note)
        return experiment

    experiments = [read_experiment(log_path, columns or {}) for log_path in log_paths]
    _check_same_signals(log_paths, experiments)
    test_experiment = read_experiment(test, {**(columns or {}), **(test_columns or {})}) if test else None
    row_counts = [round(len(experiment) * (1 - holdout)) for experiment in experiments]
    if min(row_counts) < _MIN_ROW_COUNT:
        raise InputError(
            f"Only {min(row_counts)} rows remain to fit, and {_MIN_ROW_COUNT} are required. Use a smaller --holdout."
        )
    warm_up = _resolve_warm_up(experiments[0], test_experiment, warm_up) if test_experiment else 0

    progress(f"Fitting {sum(row_counts):,} rows")
    start_time = time.perf_counter()
    with limit_blas_threads(), wrap_user_errors(f"The task {get_task_name(task)}"):
        model_fit = fit_problem(Problem(simulation, experiments, row_counts, test_experiment, warm_up, options, seed))
        seconds = time.perf_counter() - start_time
        for log_path, prediction in zip(log_paths, model_fit.predictions, strict=True):
            if not all(
                np.isfinite(values[: prediction.fitted_row_count]).all() for values in prediction.residuals.values()
            ):
                raise EvoctlError(
                    f"{simulation.model.name} diverges on the inputs of {log_path}, for every candidate. "
                    "Check the columns and their units, or declare `limits` for its states."
                )
        for note in model_fit.notes:
            notes.append(note)
            progress(note)
        failures = list(model_fit.find_failures())

    sensors = model_fit.sensors
    train_prediction = model_fit.predictions[0]
    params = train_prediction.get_estimates(PARAM)
    delays = train_prediction.get_estimates(DELAY)
    delays_by_actuator = {name.removesuffix(f".{DELAY}"): estimate for name, estimate in delays.items()}
    overrides = merge_overrides(declared_overrides, create_overrides(params, delays_by_actuator))
    test_row_count = sum(len(item.experiment) - item.fitted_row_count for item in model_fit.test_predictions)
    unrelated = tuple(name for name in options.params if name not in params)
    titled_predictions = _select_plotted_predictions(model_fit, log_paths, test)
    failures += _find_training_errors(task, overrides)
    if failures:
        failed_plot_path = plot.with_suffix(f".failed{plot.suffix}")
        check_plot_path(failed_plot_path)
        plot_predictions(failed_plot_path, model_fit.simulation, titled_predictions)
        summary = f"The identification failed, so {out} was not written. See {failed_plot_path}."
        raise EvoctlError("\n".join([summary, *failures]))
    plot_predictions(plot, model_fit.simulation, titled_predictions)
    write_config(out, get_task_name(task), overrides)
    return IdentificationResult(
        task=get_task_name(task),
        out=out,
        plot=plot,
        method=model_fit.method,
        train_rmse=compute_rms([sensor_fit.train_rmse for sensor_fit in sensors.values()]),
        test_rmse=compute_rms([sensor_fit.test_rmse for sensor_fit in sensors.values()]) if test_row_count else None,
        train_rows=sum(row_counts),
        test_rows=test_row_count,
        sensors=sensors,
        params=params,
        delays=delays_by_actuator,
        start=train_prediction.get_estimates(START, BIAS),
        unidentifiable=(
            *(name for name, estimate in (params | delays).items() if estimate.verdict != "pinned"),
            *unrelated,
        ),
        unrelated=unrelated,
        evaluations=train_prediction.evaluation_count,
        seconds=seconds,
        warnings=model_fit.warnings,
        notes=tuple(notes),
    )


def _select_plotted_predictions(
    model_fit: Fit, log_paths: Sequence[FilePath], test: FilePath | None
) -> list[tuple[str, Prediction]]:
    """Return the titled predictions of the first logs, with only the worst sensors: a larger plot is unreadable."""
    sensors = model_fit.sensors
    ranked_names = sorted(sensors, key=lambda name: -sensors[name].train_rmse / (sensors[name].deviation or np.inf))
    names = [name for name in sensors if name in ranked_names[:_MAX_PLOTTED_SENSORS]]
    suffix = ", one step ahead" if model_fit.method == "prediction" else ""
    if len(names) < len(sensors):
        suffix += f": the worst {len(names)} of {len(sensors)} sensors"
    titled_predictions = [
        (f"{model_fit.simulation.model.name} on {Path(log_path).name}", prediction)
        for log_path, prediction in zip(log_paths, model_fit.predictions, strict=True)
    ][:_MAX_PLOTTED_LOGS]
    if test:
        titled_predictions.append((f"Tested on {Path(test).name}", model_fit.test_predictions[0]))
    return [
        (title + suffix, replace(prediction, residuals={name: prediction.residuals[name] for name in names}))
        for title, prediction in titled_predictions
    ]


def _check_test_options(test: FilePath | None, holdout: float, warm_up: int | None) -> None:
    validate_float("The holdout, a fraction of the rows such as 0.3,", holdout, 0, 1)
    if test and holdout:
        raise InputError("A test log replaces the held-out rows. Omit --holdout.")
    if warm_up is not None and not test:
        raise InputError("A warm-up fits the initial state of a test log. Add --test, or omit --warm-up.")


def _resolve_output_paths(out: Path, plot: FilePath | None) -> tuple[Path, Path]:
    check_config_path(out)
    plot_path = out.with_suffix(".png") if plot is None else Path(plot)
    if plot_path.resolve() == out.resolve():
        raise InputError(f"The settings and the plot would both be {out}. Pass an --out path that ends in .toml.")
    check_plot_path(plot_path)
    return out, plot_path


def _load_overrides(task: TaskSource) -> PlantOverrides:
    """Return the hardware tables of ./evoctl.toml if it names `task`. Ignoring them would bias the fitted values."""
    settings = load_settings(None, {})
    return settings.hardware if is_same_task(settings.task, get_task_name(task)) else {}


def _load_simulation(task: TaskSource, overrides: PlantOverrides) -> Simulation:
    if isinstance(task, str) and Path(task).suffix not in ("", ".py") and Path(task).is_file():
        raise InputError(f"{task} is not a plant. Pass the plant first, then the log: evoctl identify TASK DATA.")
    loaded_task = load_task(task, hardware=overrides)
    if loaded_task.reference_simulation is None:
        raise InputError(
            f"{loaded_task.name} is a Gymnasium environment, which declares no parameters to fit. "
            "Pass a Plant: file.py:Name, or one from `evoctl list`."
        )
    return loaded_task.reference_simulation


def _validate_log_length(log: Log) -> Log:
    if len(log) < _MIN_ROW_COUNT:
        raise InputError(f"A log needs at least {_MIN_ROW_COUNT} rows, and {log.path} has {len(log)}.")
    return log


def _find_unmatched_signals(experiment: Experiment, other_experiment: Experiment) -> set[str]:
    return {*experiment.readings, *experiment.inputs} ^ {*other_experiment.readings, *other_experiment.inputs}


def _check_same_signals(log_paths: Sequence[FilePath], experiments: Sequence[Experiment]) -> None:
    for log_path, experiment in zip(log_paths, experiments, strict=True):
        if unmatched_signals := _find_unmatched_signals(experiments[0], experiment):
            name = min(unmatched_signals)
            raise InputError(
                f"Only one of {log_paths[0]} and {log_path} has a column for {name}. "
                f"Give it the same header in both, or exclude it with --column {name}=none."
            )


def _resolve_warm_up(experiment: Experiment, test_experiment: Experiment, row_count: int | None) -> int:
    """Return the number of warm-up rows: `row_count`, or the default if it is None.

    Raise InputError if the experiments have different signals, or if no row of `test_experiment` remains.
    """
    if unmatched_signals := _find_unmatched_signals(experiment, test_experiment):
        raise InputError(
            f"Only one of the two logs has a column for {min(unmatched_signals)}. Name it with --test-column."
        )
    if row_count is not None and row_count >= len(test_experiment):
        raise InputError(
            f"A warm-up of {row_count:,} rows leaves none of the test log's {len(test_experiment):,}. "
            "Use a smaller --warm-up."
        )
    return min(_DEFAULT_WARM_UP, len(test_experiment) // 5) if row_count is None else row_count


def _find_training_errors(task: TaskSource, overrides: PlantOverrides) -> Iterator[str]:
    try:
        load_task(task, hardware=overrides)
    except InputError as error:
        yield f"Training will reject the fitted values: {error}"
