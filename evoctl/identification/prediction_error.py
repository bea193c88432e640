"""The prediction-error method, for the logs that an open-loop simulation cannot follow."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from evoctl.arrays import Floats, Mask
from evoctl.identification.experiment import Experiment, align_experiments, may_omit_commands
from evoctl.identification.fitting import (
    INTEGRATION_TOLERANCE,
    MAX_REVERSED_SIGNALS,
    Prediction,
    describe_integration_error,
)
from evoctl.identification.likelihood import InnovationPosterior
from evoctl.identification.parameters import PARAM, CoordinateMap, FitOptions, FreeParameter, select_free_parameters
from evoctl.identification.predictor import GAP_NOISE, NOISE, KalmanPredictor, Timeline, create_timeline
from evoctl.identification.simulator import DELAY
from evoctl.identification.solver import run_cmaes, run_levenberg_marquardt
from evoctl.identification.state_space import LocalModels, StateSpaceModel
from evoctl.identification.uncertainty import Estimate, Sensitivity, compute_estimates, compute_relative_derivatives
from evoctl.optimizers import SearchSpace
from evoctl.plants.simulation import Simulation

# Noise levels, as fractions of each signal's scale.
_NOISE_BOUNDS = (1e-7, 30.0)
_NOISE_PRIOR_STD = 2.0  # as the logarithm of a factor
_SENSOR_NOISE = 1e-2
_MIN_SENSOR_NOISE = 2e-4  # float32 resolves no less
_STATE_NOISE = 1e-5
_INPUT_NOISE = 1e-3
# The search starts with more process noise. The filter then follows the readings, and the cost has fewer minima.
_INITIAL_NOISE_FACTOR = 300

_JUMP_THRESHOLD = 5.5  # standard deviations; a larger innovation is an impulsive disturbance
_JUMP_WINDOW = range(-8, 2)  # the steps around that innovation in which the state may jump
_MAX_JUMP_ROUNDS = 5
_MAX_JUMP_FRACTION = 0.25

_GAP_WINDOW_STEPS = 5  # from a missing command, in which it dominates the innovations

_LAG_COUNT = 10
_MAX_REGRESSION_ROWS = 50_000
_MIN_SAMPLES_PER_REGRESSOR = 5
_SIGNIFICANT_F_RATIO = 3
# Thresholds for the fraction of a sensor's prediction error that a linear regression on the earlier rows removes.
_SUSPECT_FRACTION = 0.05
_FAILURE_FRACTION = 0.6

_SUSPECT_FACTOR = 2.5  # between a fitted and a declared value
_RESTART_COUNT = 3
_SEARCH_STEPS = 600  # for CMA-ES
_INITIAL_FIT_STEPS = 4000  # of a longer log, for the first iterations
_DELAY_OFFSETS = np.array([-16, -8, -4, -2, -1, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64])  # steps
_DECISIVE_COST = 15  # a smaller decrease in the negative log posterior may be chance


class PredictionErrorFit:
    """A fit to the first `row_counts` rows of `experiments`, whose remaining rows and `test_experiments` test it."""

    def __init__(
        self,
        simulation: Simulation,
        experiments: Sequence[Experiment],
        row_counts: Sequence[int],
        test_experiments: Sequence[Experiment],
        options: FitOptions,
        seed: int,
    ) -> None:
        self._simulation = simulation
        self._experiments = [*experiments, *test_experiments]
        self._row_counts = row_counts
        self._options = options
        self._seed = seed
        aligned_simulation, aligned = align_experiments(simulation, self._experiments)
        self._fitted_experiments = [item.take_rows(count) for item, count in zip(aligned, row_counts, strict=False)]
        reference = max(self._fitted_experiments, key=_measure_activity)
        self._model = StateSpaceModel(aligned_simulation, reference, options.fixed)
        self._local_models = LocalModels(self._model, reference, {})
        self._reference = reference
        parameters = [
            item for item in select_free_parameters(simulation, reference, options) if item.kind in (PARAM, DELAY)
        ]
        self._parameter_count = len(parameters)
        self._coordinates = CoordinateMap([*parameters, *self._create_noise_parameters()])
        self._complete_timeline = self._create_timeline(aligned)
        self._noise_floors = self._compute_noise_floors()
        self._predictor = KalmanPredictor(
            self._model,
            self._local_models,
            self._complete_timeline,
            [item.name for item in self._coordinates.parameters],
            self._noise_floors,
        )
        self._posteriors: list[InnovationPosterior] = []
        with np.errstate(all="ignore"):
            self._posterior, self._point = self._search(self._create_timeline(self._fitted_experiments))
            self._is_result_suspect = self._is_suspect(self._posterior, self._point)
            self._f_ratios, self._predictable_fractions = self._test_innovations(self._posterior, self._point)

    @functools.cached_property
    def sign_errors(self) -> list[str]:
        """The message about a reversed sign, if there is one."""
        return [*self._find_reversed_signs()] if self._is_result_suspect else []

    def measure_growth(self) -> float:
        """Return the logarithm of the largest factor by which a simulation of one log amplifies a deviation."""
        with np.errstate(all="ignore"):
            rates = np.log(self._create_posterior(self._complete_timeline).run_filter(self._point).growth[:, 0])
        first_steps = [steps.min() for steps in self._complete_timeline.row_steps]
        totals = map(np.cumsum, np.split(np.nan_to_num(rates), first_steps[1:]))
        return max(float((total - np.minimum.accumulate(total)).max()) for total in totals)

    def predict_experiments(self) -> list[Prediction]:
        """Return the one-step prediction of each experiment, then of each test experiment."""
        with np.errstate(all="ignore"):
            estimates = self._compute_estimates()
            errors = self._create_posterior(self._complete_timeline).run_filter(self._point).errors
        residuals = -errors * self._complete_timeline.has_reading * self._local_models.reading_scales
        row_counts = [*self._row_counts, *[0] * (len(self._experiments) - len(self._row_counts))]
        return [
            Prediction(
                experiment,
                row_count,
                {name: estimate.value for name, estimate in estimates.items()},
                {name: residuals[steps[:, index], index] for index, name in enumerate(self._model.sensor_names)},
                estimates,
                sum(posterior.evaluation_count for posterior in self._posteriors),
            )
            for experiment, row_count, steps in zip(
                self._experiments, row_counts, self._complete_timeline.row_steps, strict=True
            )
        ]

    def find_failures(self) -> Iterator[str]:
        """Yield a message, with a remedy, for each check that the fit fails."""
        if self._is_result_suspect:
            yield from self.sign_errors or self._find_ineffective_commands()
        yield from self._describe_model_errors(_FAILURE_FRACTION)
        if self._depends_on_integration_step():
            yield describe_integration_error(self._simulation)

    def collect_warnings(self) -> Iterator[str]:
        """Yield a warning for each sensor that the model predicts poorly, and for commands that may be missing."""
        if any(map(may_omit_commands, self._experiments)):
            yield (
                f"The rows are slower than the plant's dt, {self._simulation.model.dt:g} s, and each command is taken "
                "to hold until the next row. If the controller ran between rows, the fitted values are biased beyond "
                "their uncertainties: log every step."
            )
        yield from self._describe_model_errors(_SUSPECT_FRACTION)

    def collect_notes(self) -> Iterator[str]:
        """Yield a note if the fit excludes any steps as impulsive disturbances."""
        is_jump = self._posterior.timeline.is_jump
        if count := int((np.diff(is_jump, prepend=False) & is_jump).sum()):
            seconds = is_jump.sum() * self._model.simulation.model.dt
            yield f"Left out {seconds:.3g} s around {count} sudden disturbance{'s' * (count > 1)}, such as a push."

    def _create_timeline(self, experiments: Sequence[Experiment]) -> Timeline:
        return create_timeline(self._model, self._local_models, experiments)

    def _create_posterior(self, timeline: Timeline) -> InnovationPosterior:
        self._posteriors.append(InnovationPosterior(self._predictor, self._coordinates, timeline))
        return self._posteriors[-1]

    def _create_noise_parameters(self) -> list[FreeParameter]:
        model = self._model
        centers = {GAP_NOISE: 1.0}
        for name, scale in zip(model.sensor_names, self._local_models.reading_scales, strict=True):
            relative_noise = self._simulation.model.sensors[name].noise / scale or _SENSOR_NOISE
            centers[f"{name}.sensor.{NOISE}"] = float(np.clip(relative_noise, _MIN_SENSOR_NOISE, 1))
        centers |= {f"{name}.{NOISE}": _INPUT_NOISE for name in model.input_scales}
        centers |= {f"{name}.{NOISE}": _STATE_NOISE for name in model.state_names if name not in model.bias_scales}
        return [
            FreeParameter(name, NOISE, center, _NOISE_PRIOR_STD, *_NOISE_BOUNDS, is_log_scaled=True)
            for name, center in centers.items()
        ]

    def _compute_noise_floors(self) -> Floats:
        """Return each sensor's minimum noise as a fraction of its scale: its quantization, if the log shows it."""
        floors = []
        for name, readings in self._reference.readings.items():
            step = self._simulation.model.sensors[name].step
            is_quantized = np.diff(np.unique(readings)).min(initial=np.inf) > 0.9 * step
            floors.append(max(is_quantized * step / math.sqrt(12), np.finfo(np.float32).eps * abs(readings).max()))
        return np.maximum(floors / self._local_models.reading_scales, _MIN_SENSOR_NOISE)

    def _get_initial_point(self) -> Floats:
        return np.array(
            [
                item.compute_coordinate(item.center * _INITIAL_NOISE_FACTOR)
                if item.kind == NOISE and item.name != GAP_NOISE and not item.name.endswith(f".sensor.{NOISE}")
                else 0.0
                for item in self._coordinates.parameters
            ]
        )

    def _search(self, timeline: Timeline) -> tuple[InnovationPosterior, Floats]:
        """Return the posterior without the impulsive disturbances of `timeline`, and the best point found."""
        initial_point = self._get_initial_point()
        posterior, point = self._refine_point(timeline, initial_point)
        count = self._parameter_count
        for seed in np.random.SeedSequence(self._seed).spawn(_RESTART_COUNT if count else 0):
            if not self._is_suspect(posterior, point):
                break
            step_sizes = np.where(np.arange(len(point)) < count, 1.5, 0.3)
            space = SearchSpace(initial_point, step_sizes, posterior.low, posterior.high)
            candidate = _minimize_cost(posterior, run_cmaes(posterior, space, _SEARCH_STEPS, seed))
            if _compute_cost(posterior, candidate) < _compute_cost(posterior, point) - _DECISIVE_COST:
                posterior, point = self._refine_point(timeline, candidate)
            elif math.isfinite(_compute_cost(posterior, point)):
                break
        return posterior, point

    def _refine_point(self, timeline: Timeline, point: Floats) -> tuple[InnovationPosterior, Floats]:
        """Return the local minimum near `point`, and its posterior, in which outliers of `timeline` are jumps."""
        posterior = self._create_posterior(timeline)
        point = run_levenberg_marquardt(posterior, self._scan_delays(posterior, point), _INITIAL_FIT_STEPS)
        point = _minimize_cost(posterior, self._scan_delays(posterior, point))
        for _ in range(_MAX_JUMP_ROUNDS):
            is_jump = _find_jumps(posterior, point)
            if not posterior.timeline.is_jump.sum() < is_jump.sum() < _MAX_JUMP_FRACTION * len(timeline):
                break
            posterior = self._create_posterior(timeline.with_tables({"jump": is_jump.astype(np.float64)}))
            point = _minimize_cost(posterior, point)
        return posterior, point

    def _scan_delays(self, posterior: InnovationPosterior, point: Floats) -> Floats:
        """Return `point` with the best of several other values for each delay, whose cost has many local minima."""
        for index, item in enumerate(self._coordinates.parameters):
            if item.kind == DELAY:
                delays = self._coordinates.compute_values(point)[index] + self._simulation.model.dt * _DELAY_OFFSETS
                points = np.tile(point, (len(delays) + 1, 1))
                points[1:, index] = [item.compute_coordinate(delay) for delay in delays.clip(item.low, item.high)]
                point = points[posterior.compute_cost(points, len(posterior.timeline)).argmin()]
        return point

    def _is_suspect(self, posterior: InnovationPosterior, point: Floats) -> bool:
        """Return whether `point` may be a local minimum, or compensate for a reversed sign."""
        values = self._coordinates.compute_values(point)
        has_extreme_value = any(
            item.is_log_scaled and item.kind == PARAM and abs(math.log(value / item.center)) > math.log(_SUSPECT_FACTOR)
            for item, value in zip(self._coordinates.parameters, values, strict=True)
        )
        return has_extreme_value or bool(self._test_innovations(posterior, point)[1].max() > _SUSPECT_FRACTION)

    def _test_innovations(self, posterior: InnovationPosterior, point: Floats) -> tuple[Floats, Floats]:
        """Regress each sensor's innovations on the earlier signals, which a correct model leaves uninformative.

        Return each sensor's F ratio, and the fraction of its variance that the regression significantly explains.
        """
        timeline = posterior.timeline
        outputs = posterior.run_filter(point)
        is_scored = timeline.is_scored
        innovations = np.where(is_scored, outputs.innovations / outputs.innovation_stds, 0)
        f_ratios = np.ones(is_scored.shape[1])
        if not np.isfinite(innovations).all():
            return f_ratios, f_ratios
        inputs = [values - values.mean() for name, values in timeline.tables.items() if name.startswith("input")]
        signals = np.column_stack([innovations, *inputs])
        lag_count = min(_LAG_COUNT, is_scored.sum(axis=0).min() // (_MIN_SAMPLES_PER_REGRESSOR * signals.shape[1]))
        fractions = np.zeros(is_scored.shape[1])
        if not lag_count:
            return f_ratios, fractions
        history = sliding_window_view(signals[:-1], lag_count, axis=0)
        for index, noise_floor in enumerate(self._noise_floors):
            steps = np.flatnonzero(is_scored[lag_count:, index])
            steps = steps[:: math.ceil(len(steps) / _MAX_REGRESSION_ROWS)]
            targets = innovations[lag_count + steps, index]
            regressors = history[steps].reshape(len(steps), -1)
            regressor_count = regressors.shape[1]
            explained = np.square(regress_targets(regressors, targets)).sum()
            # Errors below the noise floor, as in a noiseless log, are no evidence aimprovementst the model.
            floor_variance = np.square(noise_floor / outputs.innovation_stds[lag_count + steps, index]).mean()
            variance = max((targets @ targets - explained) / (len(steps) - regressor_count), floor_variance)
            f_ratios[index] = explained / regressor_count / variance
            if f_ratios[index] > _SIGNIFICANT_F_RATIO:
                excess = explained - regressor_count * variance
                fractions[index] = excess / (excess + len(steps) * variance)
        return f_ratios, fractions

    def _describe_model_errors(self, threshold: float) -> Iterator[str]:
        for name, fraction in zip(self._model.sensor_names, self._predictable_fractions, strict=True):
            if fraction > threshold:
                yield (
                    f"The model misses dynamics of {name}: the earlier rows explain {fraction:.0%} of its prediction "
                    "error. Check the columns, signs and units, the fixed values and the equations, and that the log "
                    "has an excitation."
                )

    def _find_reversed_signs(self) -> Iterator[str]:
        """Yield a message for the actuator or sensor whose negation improves the fit most, if that is decisive."""
        # Negating the only sensor is equivalent to negating the actuator, near an operating point.
        sensor_names = self._model.sensor_names * (len(self._model.sensor_names) > 1)
        improvements = {
            name: self._measure_improvement([item.negate_signal(name) for item in self._fitted_experiments])
            for name in [*self._model.actuator_names[:MAX_REVERSED_SIGNALS], *sensor_names[:MAX_REVERSED_SIGNALS]]
        }
        if improvements and improvements[name := max(improvements, key=improvements.__getitem__)] > _DECISIVE_COST:
            yield (
                f"The sign of {name} is reversed, relative to the other signals: the model fits far better with it "
                "negated. Correct the wiring, the log or the plant's equations, "
                "or let a parameter change sign with --bounds."
            )

    def _find_ineffective_commands(self) -> Iterator[str]:
        """Yield a message if the model fits as well with the commands of another time, which cannot be a cause."""
        names = [name for name in self._model.actuator_names if np.ptp(self._reference.inputs[name])]
        shifted_experiments = [
            replace(
                item, inputs={**item.inputs, **{name: np.roll(item.inputs[name], len(item) // 3) for name in names}}
            )
            for item in self._fitted_experiments
        ]
        if names and self._measure_improvement(shifted_experiments) > -_DECISIVE_COST:
            yield (
                f"The model finds no effect of {', '.join(names)} on the readings. Check the columns, units and time, "
                "and log with an excitation added to the commands."
            )

    def _measure_improvement(self, experiments: Sequence[Experiment]) -> float:
        """Return the decrease in cost if the fit is repeated on `experiments`, which modify the fitted ones."""
        timeline = self._create_timeline(experiments).with_tables({"jump": self._posterior.timeline.tables["jump"]})
        posterior = self._create_posterior(timeline)
        with np.errstate(all="ignore"):
            cost = _compute_cost(posterior, _minimize_cost(posterior, self._get_initial_point()))
            return _compute_cost(self._posterior, self._point) - cost

    def _get_fitted_params(self) -> Mapping[str, float]:
        values = self._coordinates.compute_values(self._point).tolist()
        return {
            item.name: x for item, x in zip(self._coordinates.parameters, values, strict=True) if item.kind == PARAM
        }

    def _depends_on_integration_step(self) -> bool:
        """Return whether halving the integration step changes the states' increments, which biases the fit."""
        simulation = self._model.simulation
        if not simulation.model.defines_method("dynamics"):
            return False
        scales = self._local_models.state_scales
        states = self._local_models.states
        states = states + 0.1 * scales * np.random.default_rng(self._seed).normal(size=states.shape)
        increments = []
        for substeps in (simulation.model.substeps, 2 * simulation.model.substeps):
            model = StateSpaceModel(simulation.with_substeps(substeps), self._reference, self._options.fixed)
            with np.errstate(all="ignore"):
                local_models = LocalModels(model, self._reference, dict(self._get_fitted_params()))
                increments.append(np.nan_to_num(local_models.compute_increments(states) / scales))
        error = np.linalg.norm(increments[1] - increments[0])
        return bool(error > 4 * INTEGRATION_TOLERANCE * np.linalg.norm(increments[1]))

    def _measure_gap_shifts(self) -> Floats:
        """Return the change in each coordinate if the readings just after dropped rows are not scored.

        The filter takes a missing command for noise, although it depends on the earlier readings. That biases the
        fit, by about this change.
        """
        count = self._parameter_count
        timeline = self._posterior.timeline
        is_near_gap = np.convolve(timeline.tables["missing"], np.ones(_GAP_WINDOW_STEPS))[: len(timeline)] > 0
        if not is_near_gap.any():
            return np.zeros(count)
        posterior = self._create_posterior(replace(timeline, has_reading=timeline.has_reading & ~is_near_gap[:, None]))
        gradient, hessian = posterior.compute_derivatives(self._point, len(timeline))
        return np.asarray(np.linalg.solve(hessian, gradient)[:count])

    def _compute_estimates(self) -> dict[str, Estimate]:
        count = self._parameter_count
        if not count:
            return {}
        units = compute_relative_derivatives(self._coordinates, self._point)
        fisher, gradient_covariance = self._posterior.compute_information(self._point, units)
        # The noise levels are nuisance parameters: marginalize them, with their prior.
        noise_precision = fisher[count:, count:] + np.eye(len(fisher) - count)
        projection = np.hstack([np.eye(count), -np.linalg.solve(noise_precision, fisher[count:, :count]).T])
        information = projection @ fisher[:, :count]
        # If the noise is not as modeled, the sandwich estimator or the F ratio gives the larger variance.
        covariance = np.linalg.inv(information + np.diag(units[:count] ** 2))
        robust_variances, variances = (
            np.diagonal(covariance @ matrix @ covariance)
            for matrix in (projection @ gradient_covariance @ projection.T, information)
        )
        information = information / max(1.0, self._f_ratios.max())
        is_determined = variances > np.diagonal(covariance) / 2
        variance_factors = np.where(is_determined, robust_variances / variances / max(1.0, self._f_ratios.max()), 1)
        gap_shifts = self._measure_gap_shifts()
        total_variances = np.diagonal(covariance) * max(1.0, self._f_ratios.max())
        variance_factors = variance_factors.clip(1) + is_determined * gap_shifts**2 / total_variances
        sample_count = self._posterior.timeline.is_scored.sum()
        sensitivity = Sensitivity(
            information,
            np.diagonal(fisher)[:count] / sample_count,
            np.zeros(count),
            np.sqrt(variance_factors),
        )
        coordinates = CoordinateMap(self._coordinates.parameters[:count])
        return compute_estimates(coordinates, self._point[:count], sensitivity, lambda values: values)


def regress_targets(regressors: Floats, targets: Floats) -> Floats:
    """Return the least-squares prediction of `targets` from the columns of `regressors`."""
    regressors = regressors / (np.linalg.norm(regressors, axis=0) + 1e-30)
    return np.asarray(regressors @ np.linalg.lstsq(regressors.T @ regressors, regressors.T @ targets)[0])


def _measure_activity(experiment: Experiment) -> float:
    return sum(math.log(values.std() + 1e-30) for values in experiment.readings.values())


def _compute_cost(posterior: InnovationPosterior, point: Floats) -> float:
    return float(posterior.compute_cost(point[None], len(posterior.timeline))[0])


def _minimize_cost(posterior: InnovationPosterior, point: Floats) -> Floats:
    return run_levenberg_marquardt(posterior, point, len(posterior.timeline))


def _find_jumps(posterior: InnovationPosterior, point: Floats) -> Mask:
    """Return the jumps of the timeline of `posterior`, and the steps around each outlier among its innovations."""
    timeline = posterior.timeline
    outputs = posterior.run_filter(point)
    is_outlier = timeline.is_scored & (abs(outputs.innovations) > _JUMP_THRESHOLD * outputs.innovation_stds)
    is_jump = timeline.is_jump
    is_jump[(np.flatnonzero(is_outlier.any(axis=1))[:, None] + _JUMP_WINDOW).clip(0, len(timeline) - 1)] = True
    return is_jump
