"""Maximum a posteriori estimation: multi-start CMA-ES, then Levenberg-Marquardt refinement.

A sensor's residuals are modeled as normal with unknown variance, which gives the cost n/2 log(mean square). Here n is
the effective sample size: model error correlates the residuals, and counting every row as independent would
outweigh the prior and fit that error.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats
from evoctl.identification.parameters import CoordinateMap
from evoctl.identification.simulator import JointSimulator
from evoctl.optimizers import SearchSpace, maximize

_INITIAL_SAMPLE_SIZE = 100  # rows, until there are residuals to estimate it from
_MIN_SAMPLE_SIZE = 10
_RESOLUTION = 1e-5  # of a float32 simulation, as a fraction of a sensor's standard deviation
_GOOD_FIT_THRESHOLD = 0.25  # the RMS residual, as a fraction of a sensor's standard deviation
_TARGET_DIFFERENCE = 0.01  # a finite difference should change the readings by this fraction of their standard deviation
_DIFFERENCE_STEP_BOUNDS = (1e-4, 0.05)


class Objective(Protocol):
    """A negative log posterior over the solver coordinates, given the first `row_count` rows."""

    low: Floats
    high: Floats

    def compute_cost(self, points: Floats, row_count: int) -> Floats: ...

    def compute_derivatives(self, point: Floats, row_count: int) -> tuple[Floats, Floats]: ...


class Linearization(NamedTuple):
    """Means over the rows, for each sensor. J is the Jacobian of its residuals e."""

    mean_square: Floats  # e e
    gradient: Floats  # J' e
    hessian: Floats  # J' J


class Posterior:
    """The posterior of the solver coordinates, given the experiments of `simulator`. A row count is per experiment."""

    def __init__(self, simulator: JointSimulator, coordinates: CoordinateMap) -> None:
        self.coordinates = coordinates
        self.experiments = simulator.experiments
        self.row_count = max(map(len, self.experiments))
        self._simulator = simulator
        self.low = coordinates.low
        self.high = coordinates.high
        readings = zip(*(experiment.readings.values() for experiment in self.experiments), strict=True)
        self.reading_stds = np.array([np.concatenate(values).std() or 1.0 for values in readings])
        self.effective_sample_sizes = np.full(
            len(self.reading_stds), float(min(self._count_rows(self.row_count), _INITIAL_SAMPLE_SIZE))
        )
        self.evaluation_count = 0
        self._difference_steps = np.full(len(self.low), 10 * _DIFFERENCE_STEP_BOUNDS[0])

    def compute_cost(self, points: Floats, row_count: int) -> Floats:
        """Return the negative log posterior of each of `points`, given the first `row_count` rows."""
        cost: Floats = (
            np.log(self.add_noise_floor(self._compute_mean_squares(points, row_count))) @ self.effective_sample_sizes
            + (points**2).sum(axis=1)
        ) / 2
        return np.where(np.isnan(cost), np.inf, cost)

    def compute_derivatives(self, point: Floats, row_count: int) -> tuple[Floats, Floats]:
        """Return the gradient of the cost at `point`, and its Gauss-Newton Hessian."""
        linearization = self.linearize(point, row_count)
        weights = self.compute_weights(linearization)
        hessian = np.tensordot(weights, linearization.hessian, 1) + np.eye(len(point))
        return weights @ linearization.gradient + point, hessian

    def is_good_fit(self, point: Floats, row_count: int) -> bool:
        """Return whether `point` explains most of every sensor's variance in the first `row_count` rows."""
        return bool(
            (self._compute_mean_squares(point[None], row_count) < (_GOOD_FIT_THRESHOLD * self.reading_stds) ** 2).all()
        )

    def compute_weights(self, linearization: Linearization) -> Floats:
        """Return the weight of each sensor's gradient and Hessian in those of the cost."""
        return np.asarray(self.effective_sample_sizes / self.add_noise_floor(linearization.mean_square))

    def add_noise_floor(self, mean_squares: Floats) -> Floats:
        """Return `mean_squares` plus each sensor's variance from float32 rounding."""
        return np.asarray(mean_squares + (_RESOLUTION * self.reading_stds) ** 2)

    def linearize(self, point: Floats, row_count: int) -> Linearization:
        """Return the linearization at `point`, by central differences whose steps adapt between calls."""
        parameter_count = len(point)
        sensor_count = len(self.reading_stds)
        upper_points, lower_points = (
            np.clip(point + sign * np.diag(self._difference_steps), self.low, self.high) for sign in (1, -1)
        )
        step_lengths = np.diagonal(upper_points - lower_points)
        products = np.zeros((sensor_count, parameter_count + 1, parameter_count + 1))
        for chunk in self._compute_residuals(np.vstack([point, upper_points, lower_points]), row_count):
            for sensor_index, residuals in enumerate(chunk):
                columns = np.hstack(
                    [
                        residuals[:, :1],
                        (residuals[:, 1 : parameter_count + 1] - residuals[:, parameter_count + 1 :]) / step_lengths,
                    ]
                )
                products[sensor_index] += columns.T @ columns
        products /= self._count_rows(row_count)
        products[~np.isfinite(products)] = 0  # near a candidate that diverges
        sensitivities = np.sqrt((np.diagonal(products, axis1=1, axis2=2)[:, 1:].T / self.reading_stds**2).sum(axis=1))
        self._difference_steps = np.clip(_TARGET_DIFFERENCE / sensitivities, *_DIFFERENCE_STEP_BOUNDS)
        return Linearization(products[:, 0, 0], products[:, 0, 1:], products[:, 1:, 1:])

    def update_sample_sizes(self, point: Floats) -> None:
        """Estimate each sensor's effective sample size from its residuals at `point`."""
        row_count = self.row_count
        chunks_by_sensor = zip(*self._compute_residuals(point[None], row_count), strict=True)
        sample_sizes = [
            estimate_effective_sample_size(np.concatenate(chunks)[:, 0].astype(np.float64))
            for chunks in chunks_by_sensor
        ]
        self.effective_sample_sizes = np.maximum(sample_sizes, min(row_count, _MIN_SAMPLE_SIZE))

    def _count_rows(self, row_count: int) -> int:
        return sum(min(row_count, len(experiment)) for experiment in self.experiments)

    def _compute_mean_squares(self, points: Floats, row_count: int) -> Floats:
        """Return the mean squared residuals, of shape (points, sensors)."""
        squared_sums = np.zeros((len(self.reading_stds), len(points)))
        for chunk in self._compute_residuals(points, row_count):
            squared_sums += [np.einsum("rc,rc->c", residuals, residuals) for residuals in chunk]
        return squared_sums.T / self._count_rows(row_count)

    def _compute_residuals(self, points: Floats, row_count: int) -> Iterator[list[NDArray[Any]]]:
        self.evaluation_count += len(points)
        return self._simulator.compute_residuals(self.coordinates.compute_values(points), row_count)


def estimate_effective_sample_size(residuals: Floats) -> float:
    """Return the length of `residuals` over their autocorrelation time, integrated up to the first nonpositive lag."""
    fft_size = 1 << (2 * len(residuals)).bit_length()
    autocovariance = np.fft.irfft(abs(np.fft.rfft(residuals, fft_size)) ** 2)[: len(residuals) + 1]
    if not 0 < autocovariance[0] < np.inf:
        return len(residuals)
    positive_terms = autocovariance[1 : np.argmax(autocovariance <= 1e-9 * autocovariance[0])]
    return float(len(residuals) / (1 + 2 * positive_terms.sum() / autocovariance[0]))


# Each restart begins with one of these fractions of the rows. Over many periods of an oscillation, a small frequency
# error has the same cost as a large one. Over a few periods, it has a lower cost.
_ROW_FRACTIONS = (1 / 16, 1, 1 / 4, 1 / 64)
# The initial step size of CMA-ES in each round of restarts, in standard deviations of the prior.
_STEP_SIZES = (1, 2, 3, 2)
_REQUIRED_MATCH_COUNT = 3
_SAME_MINIMUM_TOLERANCE = 0.1
_MAX_LOCAL_MINIMA = 4
_MIN_ROW_COUNT = 30
_MAX_GLOBAL_SEARCH_STEPS = 4000  # per CMA-ES candidate; only Levenberg-Marquardt uses the rest of a longer log
_POPULATION_SIZE = 32
_GENERATIONS_PER_PARAMETER = 4
_ROW_GROWTH_FACTOR = 3
_DAMPINGS = np.geomspace(1e-9, 1e3, 16)  # evaluated in parallel, one per lane
_MAX_ITERATIONS = 40
_MIN_IMPROVEMENT = 1e-3
_REWEIGHTING_COUNT = 3


def find_map_estimate(posterior: Posterior, seed: int) -> Floats:
    """Return the point of lowest cost that the search finds for `posterior`. `seed` determines the restarts."""
    row_count = posterior.row_count
    search_row_count = max(item.count_rows_before(_MAX_GLOBAL_SEARCH_STEPS) for item in posterior.experiments)
    search_row_count = min(row_count, max(_MIN_ROW_COUNT, search_row_count))
    with np.errstate(all="ignore"):
        points = [
            _refine_with_growing_rows(posterior, point, search_row_count, row_count)
            for point in _find_local_minima(posterior, search_row_count, seed)
        ]
        for _ in range(_REWEIGHTING_COUNT):
            posterior.update_sample_sizes(_select_best_point(posterior, points, row_count))
            points = [run_levenberg_marquardt(posterior, point, row_count) for point in _remove_duplicates(points)]
        return _select_best_point(posterior, points, row_count)


def _find_local_minima(posterior: Posterior, row_count: int, seed: int) -> list[Floats]:
    """Return the best local minima on the first `row_count` rows, in order of cost.

    Refine the declared values, then restart CMA-ES until several searches converge to the same good fit.
    """
    prior_center = np.zeros_like(posterior.low)
    points = [run_levenberg_marquardt(posterior, prior_center, row_count)]
    restarts = list(itertools.product(_STEP_SIZES, _ROW_FRACTIONS))
    for (step_size, row_fraction), restart_seed in zip(
        restarts, np.random.SeedSequence(seed).spawn(len(restarts)), strict=True
    ):
        space = SearchSpace(prior_center, np.full_like(prior_center, step_size), posterior.low, posterior.high)
        initial_row_count = min(row_count, max(_MIN_ROW_COUNT, int(row_fraction * row_count)))
        points.append(
            _refine_with_growing_rows(
                posterior, run_cmaes(posterior, space, initial_row_count, restart_seed), initial_row_count, row_count
            )
        )
        best_point = _select_best_point(posterior, points, row_count)
        if sum(
            _is_same_minimum(best_point, point) for point in points
        ) >= _REQUIRED_MATCH_COUNT and posterior.is_good_fit(best_point, row_count):
            break
    return _remove_duplicates(
        [points[index] for index in posterior.compute_cost(np.array(points), row_count).argsort()]
    )[:_MAX_LOCAL_MINIMA]


def run_cmaes(posterior: Objective, space: SearchSpace, row_count: int, seed: np.random.SeedSequence) -> Floats:
    """Return the point of `space` with the lowest cost on the first `row_count` rows that CMA-ES finds."""
    generation_count = _GENERATIONS_PER_PARAMETER * (space.size + 2)
    return maximize(
        lambda points: -posterior.compute_cost(points, row_count),
        space,
        generations=generation_count,
        population=_POPULATION_SIZE,
        seed=seed,
    )


def _select_best_point(posterior: Posterior, points: list[Floats], row_count: int) -> Floats:
    return points[posterior.compute_cost(np.array(points), row_count).argmin()]


def _is_same_minimum(point: Floats, other_point: Floats) -> bool:
    return bool(abs(point - other_point).max() < _SAME_MINIMUM_TOLERANCE)


def _remove_duplicates(points: list[Floats]) -> list[Floats]:
    return [
        point
        for index, point in enumerate(points)
        if not any(_is_same_minimum(point, earlier_point) for earlier_point in points[:index])
    ]


def _refine_with_growing_rows(posterior: Posterior, point: Floats, row_count: int, final_row_count: int) -> Floats:
    """Return `point` refined repeatedly, on a number of rows that grows from `row_count` to `final_row_count`."""
    while row_count < final_row_count:
        point = run_levenberg_marquardt(posterior, point, row_count)
        row_count = min(final_row_count, _ROW_GROWTH_FACTOR * row_count)
    return run_levenberg_marquardt(posterior, point, final_row_count)


def run_levenberg_marquardt(posterior: Objective, point: Floats, row_count: int) -> Floats:
    """Return `point` refined, within its bounds, to a local minimum of the cost on the first `row_count` rows."""
    cost = posterior.compute_cost(point[None], row_count)[0]
    for _ in range(_MAX_ITERATIONS):
        gradient, hessian = posterior.compute_derivatives(point, row_count)
        is_free = np.where(gradient > 0, point > posterior.low, point < posterior.high)
        scales = np.sqrt(np.diagonal(hessian))
        eigenvalues, eigenvectors = np.linalg.eigh(hessian * np.outer(is_free / scales, is_free / scales))
        increments = (
            eigenvectors.T @ (is_free * gradient / scales) / (abs(eigenvalues) + _DAMPINGS[:, None])
        ) @ eigenvectors.T
        candidates = np.clip(point - increments / scales, posterior.low, posterior.high)
        costs = posterior.compute_cost(candidates, row_count)
        improvement = cost - costs.min()
        if improvement > 0:
            point = candidates[costs.argmin()]
            cost = costs.min()
        if not improvement > _MIN_IMPROVEMENT:
            break
    return point
