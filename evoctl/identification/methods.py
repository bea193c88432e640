"""The choice between the two methods: open-loop simulation, and one-step prediction."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from evoctl.arrays import Floats
from evoctl.graph import GraphError
from evoctl.identification.experiment import Experiment, align_experiments, has_fast_commands, is_controller_log
from evoctl.identification.fitting import (
    Prediction,
    SensorFit,
    collect_warnings,
    compute_sensor_fits,
    compute_systematic_error,
    concatenate_residuals,
    find_failures,
    fit_and_predict,
    predict_test_experiment,
)
from evoctl.identification.parameters import FitOptions
from evoctl.identification.prediction_error import PredictionErrorFit, regress_targets
from evoctl.identification.state_space import LocalModels, StateSpaceModel
from evoctl.plants.simulation import Simulation

Method = Literal["simulation", "prediction"]

# An open-loop simulation that amplifies a deviation by a larger factor cannot follow a log.
_MAX_LOG_GROWTH = math.log(1000)
_MODERATE_LOG_GROWTH = math.log(10)  # above it, a simulation is used only if it is nearly as accurate as the predictor
_MAX_ERROR_RATIO = 2
_MAX_STATE_COUNT = 16  # the filter's code grows with its cube
# Residuals are correlated if their systematic part exceeds these fractions of:
_SYSTEMATIC_FRACTION = 0.5  # their RMS
_NEGLIGIBLE_FRACTION = 1e-3  # the standard deviation of the readings
_FEEDBACK_LAG_COUNT = 8
_FEEDBACK_F_RATIO = 6
_MAX_FEEDBACK_ROWS = 20_000
_UNSTABLE = "the plant is unstable along the log"


@dataclass(frozen=True)
class Problem:
    simulation: Simulation
    experiments: Sequence[Experiment]
    row_counts: Sequence[int]  # the leading rows of each experiment that are fitted
    test_experiment: Experiment | None
    warm_up: int  # the leading rows of `test_experiment` that are not scored
    options: FitOptions
    seed: int


@dataclass(frozen=True)
class Fit:
    method: Method
    simulation: Simulation  # whose steps are the time base of the predictions
    predictions: Sequence[Prediction]  # one for each experiment
    test_predictions: Sequence[Prediction]  # of the test experiment, or else `predictions`
    sensors: dict[str, SensorFit]
    find_failures: Callable[[], Iterable[str]]
    warnings: tuple[str, ...]
    notes: tuple[str, ...] = ()


def fit_problem(problem: Problem) -> Fit:
    """Return the fit by open-loop simulation, or by one-step prediction where a simulation would be wrong."""
    problem = _align_controller_logs(problem)
    experiments = [item.take_rows(count) for item, count in zip(problem.experiments, problem.row_counts, strict=True)]
    model = StateSpaceModel(problem.simulation, experiments[0], problem.options.fixed)
    is_small = len(model.state_names) <= _MAX_STATE_COUNT

    @functools.cache
    def run_prediction_error() -> PredictionErrorFit | None:
        return _run_prediction_error(problem) if is_small else None

    @functools.cache
    def may_be_unstable() -> bool:
        return any(
            LocalModels(model, item, {}).max_growth_rate * item.step_count > _MODERATE_LOG_GROWTH
            for item in experiments
        )

    # The linearizations are quick but coarse. The filter's trajectory gives the true growth.
    growth = 0.0
    if is_small and may_be_unstable() and (candidate := run_prediction_error()):
        growth = candidate.measure_growth()
        if growth > _MAX_LOG_GROWTH or candidate.sign_errors:  # a reversed sign is fitted as a stable plant
            return _summarize_prediction_error(problem, candidate, _UNSTABLE)

    fit = _fit_by_simulation(problem)
    reason = _UNSTABLE if growth > _MODERATE_LOG_GROWTH else _explain_simulation_bias(problem, fit)
    if not reason:
        return fit
    if not (candidate := run_prediction_error()):
        message = (
            f"The fitted values are biased, because {reason}. That requires a Kalman filter, and "
            f"{problem.simulation.model.name} is too large for one: it has {len(model.state_names)} states, with its "
            f"biases and lags, and the limit is {_MAX_STATE_COUNT}, or fewer for long equations. Identify it in parts."
        )
        if may_be_unstable():
            return replace(fit, find_failures=lambda: [message])
        return replace(fit, warnings=(*fit.warnings, message))
    prediction_fit = _summarize_prediction_error(problem, candidate, reason)
    if reason == _UNSTABLE and _is_nearly_as_accurate(fit, prediction_fit):
        return fit
    if not (failures := [*prediction_fit.find_failures()]) or (may_be_unstable() and reason != _UNSTABLE):
        return replace(prediction_fit, find_failures=lambda: failures)
    # The simulation has its own checks, and tolerates more model error.
    return replace(fit, warnings=(*fit.warnings, f"The fitted values may be biased, because {reason}.", *failures))


def _align_controller_logs(problem: Problem) -> Problem:
    """Return `problem` with the logs' true period as the plant's `dt`, if each has a row for every control step."""
    experiments = [*problem.experiments, *([problem.test_experiment] if problem.test_experiment else [])]
    if not all(is_controller_log(problem.simulation, experiment) for experiment in experiments):
        return problem
    simulation, experiments = align_experiments(problem.simulation, experiments)
    test_experiment = experiments.pop() if problem.test_experiment else None
    return replace(problem, simulation=simulation, experiments=experiments, test_experiment=test_experiment)


def _is_nearly_as_accurate(fit: Fit, other_fit: Fit) -> bool:
    return all(
        max(sensor_fit.train_rmse, sensor_fit.test_rmse or 0)
        <= max(_MAX_ERROR_RATIO * other_fit.sensors[name].train_rmse, 10 * _NEGLIGIBLE_FRACTION * sensor_fit.deviation)
        for name, sensor_fit in fit.sensors.items()
    )


def _explain_simulation_bias(problem: Problem, fit: Fit) -> str | None:
    """Return the reason for which the open-loop `fit` is biased, or None. White residuals never bias it."""
    correlated_sensors = [
        name
        for name, sensor_fit in fit.sensors.items()
        if not compute_systematic_error(concatenate_residuals(fit.predictions, name))
        <= max(_SYSTEMATIC_FRACTION * sensor_fit.train_rmse, _NEGLIGIBLE_FRACTION * sensor_fit.deviation)
    ]
    if not correlated_sensors:
        return None
    for prediction in fit.predictions:
        experiment = prediction.experiment.take_rows(min(prediction.fitted_row_count, _MAX_FEEDBACK_ROWS))
        missing_count = prediction.experiment.find_missing_commands().sum()
        for name in filter(experiment.inputs.__contains__, problem.simulation.model.actuators):
            assert experiment.input_rows
            positions, inputs = experiment.input_rows
            if missing_count * np.count_nonzero(np.diff(inputs[name])) >= prediction.experiment.step_count:
                return "the commands of the dropped rows are unknown"
            # A step averages in a command that changes during it, so a residual can precede that change.
            if (positions % 1).any() and not has_fast_commands(experiment):
                continue
            commands = inputs[name][np.searchsorted(positions, experiment.positions)]
            for sensor in correlated_sensors[:_MAX_STATE_COUNT]:
                if _detect_feedback(commands, prediction.residuals[sensor][: len(experiment)]):
                    return f"{name} responds to disturbances in {sensor}, as in closed loop"
    return None


def _detect_feedback(commands: Floats, residuals: Floats) -> bool:
    """Return whether `residuals` predict `commands` better than earlier commands alone do (Granger's test)."""
    if len(commands) < 10 * _FEEDBACK_LAG_COUNT or not np.isfinite(residuals @ residuals):
        return False
    windows = sliding_window_view(commands - commands.mean(), _FEEDBACK_LAG_COUNT + 1)
    targets = windows[:, -1]
    residual_windows = sliding_window_view(residuals / (residuals.std() or 1), _FEEDBACK_LAG_COUNT + 1)
    own_error, joint_error = (
        np.square(targets - regress_targets(regressors, targets)).sum()
        for regressors in (windows[:, :-1], np.hstack([windows[:, :-1], residual_windows]))
    )
    # Commands that are smooth enough to extrapolate, such as a multisine, leave nothing to explain.
    variance = max(joint_error / len(targets), _NEGLIGIBLE_FRACTION * targets.var())
    return bool(own_error - joint_error > _FEEDBACK_F_RATIO * (_FEEDBACK_LAG_COUNT + 1) * variance > 0)


def _fit_by_simulation(problem: Problem) -> Fit:
    simulation = problem.simulation

    def fit_experiments(experiments: Sequence[Experiment]) -> list[Prediction]:
        return fit_and_predict(simulation, experiments, problem.row_counts, problem.options, problem.seed)

    predictions = fit_experiments(problem.experiments)
    test_predictions = predictions
    if problem.test_experiment:
        test_predictions = [
            predict_test_experiment(
                simulation, problem.test_experiment, problem.warm_up, problem.options, predictions[0], problem.seed
            )
        ]
    sensors = compute_sensor_fits(simulation, predictions, test_predictions)
    return Fit(
        "simulation",
        simulation,
        predictions,
        test_predictions,
        sensors,
        lambda: find_failures(simulation, predictions, test_predictions, sensors, fit_experiments),
        tuple(collect_warnings(sensors)),
    )


def _run_prediction_error(problem: Problem) -> PredictionErrorFit | None:
    """Return the prediction-error fit of `problem`, or None if its filter exceeds the size limit of a Program."""
    test_experiments = [problem.test_experiment] if problem.test_experiment else []
    try:
        return PredictionErrorFit(
            problem.simulation, problem.experiments, problem.row_counts, test_experiments, problem.options, problem.seed
        )
    except GraphError:
        return None


def _summarize_prediction_error(problem: Problem, fit: PredictionErrorFit, reason: str) -> Fit:
    predictions = fit.predict_experiments()
    test_predictions = predictions
    if problem.test_experiment:
        test_predictions = [replace(predictions.pop(), fitted_row_count=problem.warm_up)]
    return Fit(
        "prediction",
        problem.simulation,
        predictions,
        test_predictions,
        compute_sensor_fits(problem.simulation, predictions, test_predictions),
        fit.find_failures,
        tuple(fit.collect_warnings()),
        (f"Fitted by one-step prediction with a Kalman filter, because {reason}.", *fit.collect_notes()),
    )
