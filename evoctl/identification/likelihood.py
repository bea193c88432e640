"""The posterior of the prediction-error method: the Gaussian likelihood of a Kalman predictor's innovations.

A controller feeds sensor noise and disturbances back into the commands. The innovations are still independent of
all earlier commands if the noise is modeled correctly, so the fit is unbiased in closed loop (Ljung, System
Identification, section 13.5). The noise levels are therefore fitted with the parameters.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from evoctl.arrays import Floats
from evoctl.identification.parameters import CoordinateMap
from evoctl.identification.predictor import FilterOutputs, KalmanPredictor, Timeline

_BLOCK_COUNT = 24  # of the log, whose gradients are treated as independent samples
_BLOCK_STEP_BOUNDS = (20, 2000)
_TARGET_DIFFERENCE = 0.3  # a finite difference should change the innovations by this fraction of their deviation
_DIFFERENCE_STEP_BOUNDS = (1e-4, 0.04)  # in solver coordinates; the maximum is relative for a log-scaled value
_MAX_DIFFERENCE_STEP = 0.2  # in solver coordinates
_COARSE_STEP_RATIO = 1.7  # of a second finite difference, which measures the error of the first
_SIGNIFICANCE_RATIO = 4  # of the information in a direction to that of the finite differences' error


class _Derivatives(NamedTuple):
    """The scored readings of one block. Columns of the Jacobians are coordinates."""

    innovations: Floats  # in standard deviations
    innovation_jacobian: Floats  # also in standard deviations
    log_std_jacobian: Floats

    def compute_gradient(self) -> Floats:
        std_gradient = (1 - self.innovations**2) @ self.log_std_jacobian
        return np.asarray(self.innovations @ self.innovation_jacobian + std_gradient)

    def stack_jacobians(self) -> Floats:
        """Return the J whose J' J is the Fisher information."""
        return np.vstack([self.innovation_jacobian, np.sqrt(2) * self.log_std_jacobian])


class Information(NamedTuple):
    """Matrices over the solver coordinates, without the directions that only numerical error distinguishes."""

    fisher: Floats
    gradient_covariance: Floats  # between blocks of the log; it equals `fisher` if the noise model is right


class InnovationPosterior:
    """The posterior of the solver coordinates, given the scored readings of `timeline`."""

    def __init__(self, predictor: KalmanPredictor, coordinates: CoordinateMap, timeline: Timeline) -> None:
        self.predictor = predictor
        self.coordinates = coordinates
        self.timeline = timeline
        self.low = coordinates.low
        self.high = coordinates.high
        self.evaluation_count = 0
        self._is_scored = timeline.is_scored
        self._block_steps = int(np.clip(-(-len(timeline) // _BLOCK_COUNT), *_BLOCK_STEP_BOUNDS))
        min_step, max_step = _DIFFERENCE_STEP_BOUNDS
        max_steps = [max_step / (item.width if item.is_log_scaled else 1) for item in coordinates.parameters]
        self._step_bounds = (min_step, np.minimum(max_steps, _MAX_DIFFERENCE_STEP))
        self._difference_steps = self._step_bounds[1] / 2

    def compute_cost(self, points: Floats, row_count: int) -> Floats:
        """Return the negative log posterior of each of `points`, given the blocks of the first `row_count` steps."""
        cost = np.square(points).sum(axis=1) / 2
        for innovations, stds in self._generate_blocks(points, row_count):
            cost += (np.square(innovations / stds) / 2 + np.log(stds)).sum(axis=0)
        return np.where(np.isnan(cost), np.inf, cost)

    def compute_derivatives(self, point: Floats, row_count: int) -> tuple[Floats, Floats]:
        """Return the gradient of the cost at `point`, and its expected Hessian. Adapt the finite differences."""
        gradient = np.zeros(len(point))
        fisher = np.zeros((len(point), len(point)))
        sample_count = 1
        for block in self._differentiate(point, row_count, self._difference_steps):
            gradient += block.compute_gradient()
            jacobian = block.stack_jacobians()
            fisher += jacobian.T @ jacobian
            sample_count += len(block.innovations)
        sensitivities = np.sqrt(np.diagonal(fisher) / sample_count)
        self._difference_steps = np.clip(_TARGET_DIFFERENCE / sensitivities, *self._step_bounds)
        return gradient + point, fisher + np.eye(len(point))

    def compute_information(self, point: Floats, units: Floats) -> Information:
        """Return the information at `point`. The numerical rank is determined with the coordinates times `units`."""
        fisher, error, gradient_covariance = np.zeros((3, len(point), len(point)))
        step_count = len(self.timeline)
        for block, coarse_block in zip(
            self._differentiate(point, step_count, self._difference_steps),
            self._differentiate(point, step_count, _COARSE_STEP_RATIO * self._difference_steps),
            strict=True,
        ):
            jacobian = block.stack_jacobians() / units
            difference = coarse_block.stack_jacobians() / units - jacobian
            jacobian -= difference / (_COARSE_STEP_RATIO**2 - 1)  # Richardson extrapolation
            fisher += jacobian.T @ jacobian
            error += difference.T @ difference
            gradient_covariance += np.outer(gradient := block.compute_gradient() / units, gradient)
        eigenvalues, eigenvectors = np.linalg.eigh(fisher)
        is_significant = eigenvalues > _SIGNIFICANCE_RATIO * np.diagonal(eigenvectors.T @ error @ eigenvectors)
        projector = units[:, None] * (eigenvectors * is_significant) @ eigenvectors.T
        return Information(projector @ fisher @ projector.T, projector @ gradient_covariance @ projector.T)

    def run_filter(self, point: Floats) -> FilterOutputs:
        """Return the outputs of every step for `point`, without the axis of the candidates."""
        candidates = self.coordinates.compute_values(point[None])
        _, outputs = next(self.predictor.run(self.timeline, candidates, len(self.timeline)))
        return FilterOutputs(*(values[:, 0].astype(np.float64) for values in outputs))

    def _differentiate(self, point: Floats, step_count: int, difference_steps: Floats) -> Iterator[_Derivatives]:
        upper_points, lower_points = (
            np.clip(point + sign * np.diag(difference_steps), self.low, self.high) for sign in (1, -1)
        )
        step_lengths = np.diagonal(upper_points - lower_points)
        upper = slice(1, len(point) + 1)
        lower = slice(len(point) + 1, None)
        for innovations, stds in self._generate_blocks(np.vstack([point, upper_points, lower_points]), step_count):
            weights = 1 / (stds[:, :1] * step_lengths)
            arrays = (
                innovations[:, 0] / stds[:, 0],
                (innovations[:, upper] - innovations[:, lower]) * weights,
                (stds[:, upper] - stds[:, lower]) * weights,
            )
            yield _Derivatives(*(np.where(np.isfinite(values), values, 0) for values in arrays))

    def _generate_blocks(self, points: Floats, step_count: int) -> Iterator[tuple[Floats, Floats]]:
        """Yield each block's scored innovations and their standard deviations, of shape (readings, points)."""
        self.evaluation_count += len(points)
        candidates = self.coordinates.compute_values(points)
        for steps, outputs in self.predictor.run(self.timeline, candidates, self._block_steps):
            is_scored = self._is_scored[steps]
            yield outputs.innovations.mT[is_scored].astype(float), outputs.innovation_stds.mT[is_scored].astype(float)
            if steps.stop >= step_count:
                return
