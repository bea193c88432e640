"""Fitting a plant to experiments by open-loop simulation, and validation of the result on held-out rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evoctl.arrays import Floats
from evoctl.identification.experiment import Experiment
from evoctl.identification.parameters import (
    PARAM,
    CoordinateMap,
    FitOptions,
    FreeParameter,
    assign_initial_state_priors,
    select_free_parameters,
)
from evoctl.identification.simulator import (
    BIAS,
    DELAY,
    START,
    CompiledSimulator,
    JointSimulator,
    compute_initial_variables,
    simulate_residuals,
)
from evoctl.identification.solver import Posterior, find_map_estimate
from evoctl.identification.uncertainty import Estimate, compute_estimates, measure_sensitivity
from evoctl.plants.simulation import Simulation


@dataclass(frozen=True)
class Prediction:
    """The prediction of an entire experiment, of which only the leading rows were fitted."""

    experiment: Experiment
    fitted_row_count: int
    values: Mapping[str, float]
    residuals: Mapping[str, Floats]
    estimates: Mapping[str, Estimate]  # of the whole fit, which may cover several experiments
    evaluation_count: int

    def get_estimates(self, *kinds: str) -> dict[str, Estimate]:
        return {name: estimate for name, estimate in self.estimates.items() if estimate.kind in kinds}


def fit_and_predict(
    simulation: Simulation, experiments: Sequence[Experiment], row_counts: Sequence[int], options: FitOptions, seed: int
) -> list[Prediction]:
    """Fit the first `row_counts` rows of `experiments`, and return each one's simulation in float64."""
    parameter_lists = [select_free_parameters(simulation, experiment, options) for experiment in experiments]
    return _fit_parameters(simulation, experiments, row_counts, parameter_lists, {}, seed)


def predict_test_experiment(
    simulation: Simulation,
    experiment: Experiment,
    row_count: int,
    options: FitOptions,
    train_prediction: Prediction,
    seed: int,
) -> Prediction:
    """Return the prediction of a test `experiment`, with the parameters and delays of `train_prediction`.

    Only the initial values and the sensor biases are fitted, to the first `row_count` rows.
    """
    parameters = [
        parameter
        for parameter in select_free_parameters(simulation, experiment, options)
        if parameter.kind in (START, BIAS) and row_count
    ]
    fixed_values = {name: estimate.value for name, estimate in train_prediction.get_estimates(PARAM, DELAY).items()}
    return _fit_parameters(simulation, [experiment], [row_count], [parameters], fixed_values, seed)[0]


def _fit_parameters(
    simulation: Simulation,
    experiments: Sequence[Experiment],
    row_counts: Sequence[int],
    parameter_lists: Sequence[Sequence[FreeParameter]],
    fixed_values: dict[str, float],
    seed: int,
) -> list[Prediction]:
    """Fit each experiment's `parameter_lists` entry to its first `row_counts` rows, given `fixed_values`.

    Parameters and delays are shared. With several experiments, other names get the experiment's number: `x.start[2]`.
    """
    joint_parameters: dict[str, FreeParameter] = {}
    columns: list[dict[str, int]] = []  # for each experiment, the index in `joint_parameters` of each of its names
    simulators = []
    for number, (experiment, row_count, parameters) in enumerate(
        zip(experiments, row_counts, parameter_lists, strict=True), 1
    ):
        columns.append({})
        if not any(parameter_lists):
            continue
        names = [parameter.name for parameter in parameters]
        simulators.append(CompiledSimulator(simulation, experiment.take_rows(row_count), names, fixed_values))
        excursions = simulators[-1].measure_excursions(np.array([parameter.center for parameter in parameters]))
        for parameter in assign_initial_state_priors(parameters, excursions):
            is_shared = parameter.kind in (PARAM, DELAY) or len(experiments) == 1
            joint_name = parameter.name if is_shared else f"{parameter.name}[{number}]"
            joint_parameters.setdefault(joint_name, replace(parameter, name=joint_name))
            columns[-1][parameter.name] = list(joint_parameters).index(joint_name)

    def get_values_by_name(values: Floats, indices: Mapping[str, int]) -> dict[str, float]:
        return fixed_values | {name: float(values[index]) for name, index in indices.items()}

    def convert_for_report(values: Floats) -> Floats:
        converted_values = values.copy()
        for experiment, indices in zip(experiments, columns, strict=True):
            initial_variables = compute_initial_variables(simulation, experiment, get_values_by_name(values, indices))
            for name in simulation.model.states:
                if (index := indices.get(f"{name}.{START}")) is not None:
                    converted_values[index] = initial_variables[name]
        return converted_values

    joint_values = np.empty(0)
    estimates = {}
    evaluation_count = 0
    if joint_parameters:
        coordinates = CoordinateMap(list(joint_parameters.values()))
        posterior = Posterior(JointSimulator(simulators, [list(indices.values()) for indices in columns]), coordinates)
        point = find_map_estimate(posterior, seed)
        joint_values = coordinates.compute_rounded_values(point)
        estimates = compute_estimates(coordinates, point, measure_sensitivity(posterior, point), convert_for_report)
        evaluation_count = posterior.evaluation_count
    predictions = []
    for experiment, row_count, indices in zip(experiments, row_counts, columns, strict=True):
        values = get_values_by_name(joint_values, indices)
        residuals = simulate_residuals(simulation, experiment, values)
        predictions.append(Prediction(experiment, row_count, values, residuals, estimates, evaluation_count))
    return predictions


_OVERFITTING_RATIO = 2  # a larger ratio of test RMSE to train RMSE is reported as overfitting
# Error thresholds, as fractions of a sensor's standard deviation.
_NEGLIGIBLE_ERROR = 0.02
_POOR_FIT_ERROR = 0.5
INTEGRATION_TOLERANCE = 0.005  # the maximum change in the readings when the integration step is halved
_SIGN_CHECK_ERROR = 0.1  # a larger systematic error triggers the check for reversed signs
_UNEXPLAINED_ERROR = 0.9  # a model with a larger error predicts no better than the mean

_INTEGRATION_CHECK_STEPS = 500
_DRIFT_FRACTION = 0.01  # an error below this fraction of a sensor's range is the drift of a signal that was not excited
MAX_REVERSED_SIGNALS = 4  # each signal requires one more fit


@dataclass(frozen=True)
class SensorFit:
    unit: str
    train_rmse: float
    test_rmse: float | None
    deviation: float  # the standard deviation of the fitted readings, which is the RMSE of predicting their mean


def compute_rms(values: Any) -> float:
    with np.errstate(over="ignore"):
        return float(np.sqrt(np.mean(np.square(values))))


def concatenate_residuals(predictions: Sequence[Prediction], sensor: str) -> Floats:
    """Return the residuals of `sensor` in the fitted rows of all `predictions`."""
    return np.concatenate([item.residuals[sensor][: item.fitted_row_count] for item in predictions])


def compute_sensor_fits(
    simulation: Simulation, predictions: Sequence[Prediction], test_predictions: Sequence[Prediction]
) -> dict[str, SensorFit]:
    """Return each sensor's RMSE on the fitted rows of `predictions` and the held-out rows of `test_predictions`."""
    sensor_fits = {}
    for name in predictions[0].residuals:
        test_residuals = np.concatenate([item.residuals[name][item.fitted_row_count :] for item in test_predictions])
        readings = np.concatenate([item.experiment.readings[name][: item.fitted_row_count] for item in predictions])
        sensor_fits[name] = SensorFit(
            simulation.model.sensors[name].unit,
            compute_rms(concatenate_residuals(predictions, name)),
            compute_rms(test_residuals) if len(test_residuals) else None,
            float(readings.std()),
        )
    return sensor_fits


type _Refit = Callable[[Sequence[Experiment]], Sequence[Prediction]]


def find_failures(
    simulation: Simulation,
    predictions: Sequence[Prediction],
    test_predictions: Sequence[Prediction],
    sensor_fits: Mapping[str, SensorFit],
    refit: _Refit,
) -> Iterator[str]:
    """Yield a message, with a remedy, for each check that the fit fails. `refit` fits modified experiments."""
    systematic_errors = {
        name: compute_systematic_error(concatenate_residuals(predictions, name)) for name in sensor_fits
    }
    relative_errors = {
        name: sensor_fit.train_rmse / (sensor_fit.deviation or np.inf) for name, sensor_fit in sensor_fits.items()
    }
    is_unexplained = all(
        relative_errors[name] > _UNEXPLAINED_ERROR or not sensor_fit.deviation
        for name, sensor_fit in sensor_fits.items()
    )
    # If other sensors respond, a sensor that measures only noise or drift does not invalidate the model.
    error_floors = {
        name: _DRIFT_FRACTION * np.ptp(simulation.model.sensors[name].range) * (len(sensor_fits) > 1)
        for name in sensor_fits
    }
    mispredicted_sensors = [
        name
        for name, sensor_fit in sensor_fits.items()
        if systematic_errors[name] > max(_SIGN_CHECK_ERROR * sensor_fit.deviation, error_floors[name])
    ]
    if mispredicted_sensors or is_unexplained:
        yield from _find_reversed_signs(simulation, predictions, mispredicted_sensors or list(sensor_fits), refit)
    for name, sensor_fit in sensor_fits.items():
        if is_unexplained or systematic_errors[name] > max(_POOR_FIT_ERROR * sensor_fit.deviation, error_floors[name]):
            yield _describe_poor_fit(name, sensor_fit)
        elif sensor_fit.test_rmse is not None:
            test_readings = np.concatenate([item.experiment.readings[name] for item in test_predictions])
            deviation = max(sensor_fit.deviation, test_readings.std())
            if not sensor_fit.test_rmse <= max(
                deviation, _OVERFITTING_RATIO * sensor_fit.train_rmse, error_floors[name]
            ):
                yield (
                    f"The model predicts {name} worse than its mean does: the RMSE is {sensor_fit.test_rmse:.3g} on "
                    f"held-out rows, and the standard deviation of the readings is {deviation:.3g}. "
                    "Check those rows, or log more varied inputs. To fit every row, pass --holdout 0."
                )
    if any(_depends_on_integration_step(simulation, prediction) for prediction in predictions):
        yield describe_integration_error(simulation)


def describe_integration_error(simulation: Simulation) -> str:
    return (
        f"The integration error of the fitted plant with dt={simulation.model.dt:g} and "
        f"substeps={simulation.model.substeps} is too large, and the fitted values compensate for it. "
        f"Set substeps = {4 * simulation.model.substeps}, and identify it again."
    )


def compute_systematic_error(residuals: Floats) -> float:
    """Return the RMS of `residuals` without their white noise, which has no covariance between adjacent rows."""
    with np.errstate(over="ignore", invalid="ignore"):
        return float(np.sqrt(max(0.0, np.mean(residuals[1:] * residuals[:-1]))))


def _find_reversed_signs(
    simulation: Simulation,
    predictions: Sequence[Prediction],
    sensor_names: list[str],
    refit: _Refit,
) -> Iterator[str]:
    """Yield a message for each actuator whose negation at least halves the RMSE of one of `sensor_names`.

    An offset and an initial state can compensate for much of a reversed sign, so the RMSE alone does not detect it.
    """
    experiments = [prediction.experiment for prediction in predictions]
    actuators = [
        name for name in simulation.model.actuators if any(np.any(item.inputs.get(name, 0)) for item in experiments)
    ]
    for actuator in actuators[:MAX_REVERSED_SIGNALS]:
        negated_predictions = refit([experiment.negate_signal(actuator) for experiment in experiments])
        for name in sensor_names:
            original_rmse = compute_rms(concatenate_residuals(predictions, name))
            negated_rmse = compute_rms(concatenate_residuals(negated_predictions, name))
            if negated_rmse < original_rmse / 2:
                yield (
                    f"The sign of {actuator} or of {name} is reversed: with {actuator} negated, the error of {name} "
                    f"falls from {original_rmse:.3g} to {negated_rmse:.3g}. "
                    "Correct the wiring, the log or the plant's equations, "
                    "or let a parameter change sign with --bounds."
                )
                break


def _describe_poor_fit(name: str, sensor_fit: SensorFit) -> str:
    return (
        f"The model explains little of {name}: its RMSE is {sensor_fit.train_rmse:.3g}, and the standard deviation of "
        f"the readings is {sensor_fit.deviation:.3g}. Check the columns, signs, units and time, and that the inputs "
        "excite it."
    )


def collect_warnings(sensor_fits: Mapping[str, SensorFit]) -> Iterator[str]:
    """Yield a warning for each of `sensor_fits` that is poor or overfitted, if the identification has not failed."""
    for name, sensor_fit in sensor_fits.items():
        if sensor_fit.train_rmse > _POOR_FIT_ERROR * sensor_fit.deviation:
            yield _describe_poor_fit(name, sensor_fit)
        elif not (sensor_fit.test_rmse or 0) <= max(
            _OVERFITTING_RATIO * sensor_fit.train_rmse, _NEGLIGIBLE_ERROR * sensor_fit.deviation
        ):
            yield (
                f"Overfitting: the error of {name} is {sensor_fit.test_rmse:.3g} on held-out rows, against "
                f"{sensor_fit.train_rmse:.3g} on fitted rows. Expect the held-out error on the hardware. "
                "Log more varied inputs, or fit fewer values."
            )


def _depends_on_integration_step(simulation: Simulation, train_prediction: Prediction) -> bool:
    """Return whether halving the integration step changes the readings, which biases the fitted values."""
    if not simulation.model.defines_method("dynamics"):
        return False
    row_count = min(
        train_prediction.fitted_row_count,
        max(1, train_prediction.experiment.count_rows_before(_INTEGRATION_CHECK_STEPS)),
    )
    refined_simulation = simulation.with_substeps(2 * simulation.model.substeps)
    return any(
        (residuals - train_prediction.residuals[name][:row_count]).std()
        > INTEGRATION_TOLERANCE * train_prediction.experiment.readings[name].std()
        > 0
        for name, residuals in simulate_residuals(
            refined_simulation, train_prediction.experiment.take_rows(row_count), train_prediction.values
        ).items()
    )
