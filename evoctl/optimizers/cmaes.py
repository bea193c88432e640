"""CMA-ES with the active covariance update.

Equation numbers are those of Hansen, "The CMA Evolution Strategy: A Tutorial" (arXiv:1604.00772). Where
pycma has since refined a learning rate, this follows pycma. There are three departures, all for speed:

- Samples are drawn through the Cholesky factor of C, which costs a twentieth of an eigendecomposition,
  and the step-size path sums the normal draws themselves (Krause, Arbones and Igel, 2016).
- Samples come in mirrored pairs (Brockhoff et al., 2010), which reduces the variance of the mean's step.
- With many weights C is diagonal, with higher learning rates (Ros and Hansen, 2008).

The distribution is unbounded: its samples are reflected into the bounds before they are returned.
"""

import math
from dataclasses import dataclass

import numpy as np

from evoctl.arrays import Floats
from evoctl.optimizers.base import Optimizer, OptimizerSettings, declare_setting
from evoctl.optimizers.genetic import sort_by_fitness


@dataclass(frozen=True, kw_only=True)
class CMAESSettings(OptimizerSettings):
    active: bool = declare_setting(True)
    """Also shrink the distribution in the directions of the worst samples."""
    mirrored: bool = declare_setting(True)
    """Draw samples in pairs, on opposite sides of the mean."""
    min_step: float = declare_setting(0.0)
    """A lower bound on the step size (its root mean square over the weights), against premature convergence."""
    max_step: float = declare_setting(1e9, low=1)
    """An upper bound on the step size, so that an unbounded fitness cannot make it overflow."""
    max_range_share: float = declare_setting(0.25, low=0.01)
    """An upper bound as a fraction of the widest range between bounds, as reflection makes longer steps random."""
    diagonal_above: int = declare_setting(200)
    """With more weights than this, only the diagonal of the covariance is learned."""
    max_condition: float = declare_setting(1e14, low=1)
    """The search has converged once the condition number of the covariance is known to exceed this."""
    plateau_share: float = declare_setting(0.7, high=1)
    """A generation is on a plateau when more than this fraction of it ties for the best fitness."""
    plateau_growth: float = declare_setting(1.4, low=1)
    """On a plateau the step size grows by this factor in each generation."""
    plateau_max_step: float = declare_setting(10.0)
    """The step size at which growth on a plateau stops."""
    plateau_patience: int = declare_setting(20, low=1)
    """The search has converged after this many generations on one plateau."""


class StrategyParameters:
    """The recombination weights and learning rates for dimension `n` (Table 1)."""

    def __init__(self, n: int, population: int, *, pair_count: int, active: bool, diagonal: bool) -> None:
        raw_weights = math.log((population + 1) / 2) - np.log(np.arange(1, population + 1))  # (49)
        positive, negative = np.split(raw_weights, [population // 2])
        mu_eff = float(positive.sum() ** 2 / (positive @ positive))
        mu_eff_minus = negative.sum() ** 2 / (negative @ negative)

        # The variance of the mean's step under random selection, which normalizes the paths. It is 1 / mu_eff, less
        # what cancels when both samples of a pair are selected. Without that term, sigma would drift down.
        pair_probability = pair_count / math.comb(population, 2)
        self.step_variance = 1 / mu_eff - pair_probability * (1 - 1 / mu_eff)

        self.c_sigma = min(0.5, (mu_eff + 2) / (n + mu_eff + 3))  # (55)
        population_term = max(1, 3 * (1 - 0.5 ** (n / 9))) * math.sqrt((mu_eff - 1) / (n + 1))
        self.d_sigma = 1 + 2 * max(0, population_term - 1) + self.c_sigma
        self.chi_n = math.sqrt(2) * math.exp(math.lgamma((n + 1) / 2) - math.lgamma(n / 2))  # E|N(0, I)|

        speedup = (n + 2) / 3 if diagonal else 1
        self.c_c = (4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n)  # (56)
        self.c_1 = speedup * min(1, population / 6) * 2 / ((n + 1.3) ** 2 + mu_eff)  # (57)
        c_mu = speedup * 2 * (0.25 + mu_eff + 1 / mu_eff - 2) / ((n + 2) ** 2 + mu_eff)
        self.c_mu = min(1 - self.c_1, c_mu)  # (58)

        negative_sum = min(
            1 + self.c_1 / self.c_mu,  # (50)
            1 + 2 * mu_eff_minus / (mu_eff + 2),  # (51)
            (1 - self.c_1 - self.c_mu) / (n * self.c_mu),  # (52) keeps C positive definite
        )
        negative_weights = -negative_sum * negative / negative.sum() if active else np.zeros_like(negative)
        self.weights: Floats = np.concatenate([positive / positive.sum(), negative_weights])
        self.decay = 1 - self.c_1 - self.c_mu * float(self.weights.sum())


class CMAES(Optimizer):
    """Samples `mean + scale * sigma * N(0, covariance)`. A diagonal covariance is held as a vector."""

    name = "cmaes"
    summary = "CMA-ES: adapts its step size and covariance; the best first choice"
    settings_type = CMAESSettings
    settings: CMAESSettings
    min_population = 4

    @property
    def best(self) -> Floats:
        return self.space.reflect(self.mean.copy())

    @property
    def has_converged(self) -> bool:
        axis_lengths = _get_diagonal(self._cholesky_factor)
        return bool(
            self._step_size < self.settings.tolerance
            or self._plateau_generations >= self.settings.plateau_patience
            or self._is_singular
            or axis_lengths.max() > axis_lengths.min() * math.sqrt(self.settings.max_condition)
        )

    def _get_default_population_size(self) -> int:
        return 4 + int(3 * math.log(self.space.size))  # (48)

    def _initialize_state(self) -> None:
        n = self.space.size
        self._is_diagonal = n > self.settings.diagonal_above
        self._pair_count = self.population // 2 if self.settings.mirrored else 0
        self._parameters = StrategyParameters(
            n, self.population, pair_count=self._pair_count, active=self.settings.active, diagonal=self._is_diagonal
        )
        max_range = float(np.max((self.space.high - self.space.low) / self.space.scale))
        self._max_step = min(self.settings.max_step, self.settings.max_range_share * max_range)
        self.mean = self.space.start.copy()
        self.sigma = self._step_size = 1.0
        self.covariance: Floats = np.ones(n) if self._is_diagonal else np.eye(n)
        self._cholesky_factor: Floats = self.covariance.copy()
        self._is_singular = False
        self._sigma_path: Floats = np.zeros(n)
        self._covariance_path: Floats = np.zeros(n)
        # One row serves both samples of a pair.
        self._z: Floats = np.zeros((self.population - self._pair_count, n))
        self._y: Floats = np.zeros_like(self._z)
        self._plateau_fitness = -math.inf
        self._plateau_generations = 0

    def _generate_candidates(self) -> Floats:
        self._rng.standard_normal(out=self._z)  # (38)
        self._y = self._z * self._cholesky_factor if self._is_diagonal else self._z.dot(self._cholesky_factor.T)  # (39)
        steps = self._y * (self.sigma * self.space.scale)
        samples = np.empty((self.population, self.space.size))
        np.add(self.mean, steps, out=samples[: len(steps)])  # (40)
        np.subtract(self.mean, steps[: self._pair_count], out=samples[len(steps) :])
        return self.space.reflect(samples)

    def _combine_mirrored_weights(self, weights: Floats, mirror_sign: int) -> Floats:
        """Return the weight of each row of `_z`: that of its sample, plus `mirror_sign` times that of its mirror."""
        row_weights = weights[: len(self._z)].copy()
        row_weights[: self._pair_count] += mirror_sign * weights[len(row_weights) :]
        return row_weights

    def _update_state(self, fitness: Floats) -> None:
        parameters = self._parameters
        n = self.space.size
        order = sort_by_fitness(fitness)
        weights = parameters.weights[order.argsort()]  # of each sample, which saves sorting the samples
        positive = np.maximum(weights, 0)
        negative = np.minimum(weights, 0)
        mean_weights = self._combine_mirrored_weights(positive, -1)
        y_mean = mean_weights.dot(self._y)  # (41)
        self.mean += self.sigma * self.space.scale * y_mean  # (42)

        self._update_path(self._sigma_path, parameters.c_sigma, mean_weights.dot(self._z))  # (43)
        squared_length = float(self._sigma_path.dot(self._sigma_path))
        log_factor = parameters.c_sigma / parameters.d_sigma * (math.sqrt(squared_length) / parameters.chi_n - 1)
        self.sigma *= math.exp(min(log_factor, 1))  # (44)

        # While sigma is growing fast, the update of the path of C is stalled (h_sigma = 0), or C would grow as well.
        bias_correction = 1 - (1 - parameters.c_sigma) ** (2 * self.generation + 2)
        if squared_length / bias_correction < n * (2 + 4 / (n + 1)):
            self._update_path(self._covariance_path, parameters.c_c, y_mean)  # (45)
            decay = parameters.decay
        else:
            self._covariance_path *= 1 - parameters.c_c
            decay = parameters.decay + parameters.c_1 * parameters.c_c * (2 - parameters.c_c)

        self._adapt_covariance(
            self._combine_mirrored_weights(positive, 1), self._combine_mirrored_weights(negative, 1), decay
        )
        self._limit_step_size(self._detect_plateau(fitness, order[0]))

    def _update_path(self, path: Floats, rate: float, step: Floats) -> None:
        """Accumulate `step` into the evolution path `path`, in place."""
        path *= 1 - rate
        path += math.sqrt(rate * (2 - rate) / self._parameters.step_variance) * step

    def _adapt_covariance(self, positive: Floats, negative: Floats, decay: float) -> None:
        """Apply the rank-one and rank-mu updates. `positive` and `negative` are the weights of the rows of `_y`."""
        parameters = self._parameters
        weights = positive + negative * self.space.size / np.vecdot(self._z, self._z)  # (46)

        # The path is one more row, so that a single product makes both updates.
        rows = np.concatenate([self._y, self._covariance_path[None]])
        weights = np.concatenate([parameters.c_mu * weights, [parameters.c_1]])
        self.covariance *= decay
        if self._is_diagonal:
            self.covariance += weights.dot(np.square(rows, out=rows))
            self._cholesky_factor = np.sqrt(self.covariance)
            return
        self.covariance += (rows.T * weights).dot(rows)  # (47)
        try:
            self._cholesky_factor = np.linalg.cholesky(self.covariance).astype(np.float64, copy=False)
        except np.linalg.LinAlgError:  # rounding error has made C indefinite
            self.covariance = self._cholesky_factor @ self._cholesky_factor.T
            self._is_singular = True

    def _detect_plateau(self, fitness: Floats, best_index: int) -> bool:
        """Return whether the generation is on a plateau, and count the generations at that fitness."""
        best_fitness = float(fitness[best_index])
        if np.count_nonzero(fitness == best_fitness) <= self.settings.plateau_share * self.population:
            return False
        self._plateau_generations = self._plateau_generations + 1 if best_fitness == self._plateau_fitness else 1
        self._plateau_fitness = best_fitness
        return True

    def _limit_step_size(self, is_on_plateau: bool) -> None:
        """Increase the step size on a plateau, and clamp it to its bounds."""
        settings = self.settings
        rms_axis_length = math.sqrt(_get_diagonal(self.covariance).sum() / self.space.size)
        step = self.sigma * rms_axis_length
        if is_on_plateau and step < settings.plateau_max_step:
            step = min(step * settings.plateau_growth, settings.plateau_max_step)
        self._step_size = min(max(step, settings.min_step), self._max_step)
        if not 1e-20 < rms_axis_length < 1e20:  # C and sigma can drift in opposite directions until one overflows
            self.covariance /= rms_axis_length**2
            self._cholesky_factor /= rms_axis_length
            self._covariance_path /= rms_axis_length
            rms_axis_length = 1.0
        self.sigma = self._step_size / rms_axis_length


def _get_diagonal(matrix: Floats) -> Floats:
    return matrix if matrix.ndim == 1 else matrix.diagonal()
