"""A search for the episodes, within a plant's declared ranges, on which a controller does worst.

An episode is a point of the unit cube. Its first coordinates are the fractions of the parameters and start states. The
others are the quantiles of what follows from its noise key (set-points, disturbances, biases), and select the nearest
of many precomputed keys. So each candidate is an ordinary episode, which every backend can run.

The costliest episode is often only the largest set-point step, far from where the loop fails. So a sample of the whole
cube seeds several CMA-ES runs, and half of them maximize the cost in excess of its trend over the cube.
"""

import functools
import itertools
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats
from evoctl.graph.random import Noise
from evoctl.optimizers import SearchSpace
from evoctl.optimizers.cmaes import CMAES
from evoctl.plants.declarations import Param, State
from evoctl.plants.simulation import NOISE_KEY, Simulation
from evoctl.rollouts.base import EpisodeSamples, RolloutResult

DEFAULT_EPISODE_BUDGET = 4096

_RUN_COUNT = 8
_POPULATION = 16
_SAMPLING_SHARE = 0.4  # of the budget
_INITIAL_STEP = 0.15
_BOUND_MARGIN = 0.1  # CMA-ES searches this far outside the cube and is clipped, so that it reaches the limits exactly
_MIN_DISTANCE = 0.2  # between distinct episodes, as the root mean square of their coordinates' differences
_KEY_COUNT = 2**13
_MAX_CORNER_KEY_COUNT = 512
_GAUSSIAN_TAIL = 0.00135  # the probability below three standard deviations
_MAX_SEGMENT_COUNT = 4  # of set-points that are searched; each further one would coarsen the grid of keys
_MAX_INTERACTION_DIMENSION = 16  # above it, the trend has no products of two coordinates
_UNIT_RANGE_GAUSSIAN = NormalDist(0.5, 1 / 6)  # 0 and 1 are three standard deviations from its mean

# Runs one controller on the episodes, and returns a result with one row.
type EpisodeRunner = Callable[[EpisodeSamples], RolloutResult]


class WorstEpisodes(NamedTuple):
    """Distinct episodes, the worst first."""

    samples: EpisodeSamples
    returns: Floats  # shape (episodes,)
    successes: NDArray[np.bool] | None  # None if the plant defines no success
    searched_count: int  # the number of episodes that the search ran


def find_worst_episodes(
    run_episodes: EpisodeRunner, simulation: Simulation, seed: int, budget: int = DEFAULT_EPISODE_BUDGET, count: int = 4
) -> WorstEpisodes:
    """Return up to `count` episodes of `simulation` with the worst results, from at most `budget` episodes.

    `sort_worst_first` defines the order. A `budget` under a few hundred only samples.
    """
    generator = np.random.default_rng([seed, 2])
    archive = _Archive(run_episodes, simulation)
    dimension = archive.dimension
    batch_size = _RUN_COUNT * _POPULATION
    generation_count = int((1 - _SAMPLING_SHARE) * budget) // batch_size if dimension else 0
    sample_count = 1 if simulation.is_deterministic else budget - generation_count * batch_size
    archive.add_sample(sample_count, generator)
    if generation_count:
        _run_local_searches(archive, generation_count, generator)
    order = sort_worst_first(archive.returns, archive.successes)
    rows = _select_distinct(archive.points, order, count)
    samples = EpisodeSamples(archive.convert_to_fractions(archive.points[rows]), archive.noise_keys[rows])
    successes = None if archive.successes is None else archive.successes[rows]
    return WorstEpisodes(samples, archive.returns[rows], successes, len(order))


def sample_corner_episodes(simulation: Simulation, count: int, seed: int) -> EpisodeSamples:
    """Return `count` episodes in which most parameters, start states and signals are at an end of their range.

    The ends of a Gaussian are three standard deviations from its mean.
    """
    generator = np.random.default_rng([seed, 3])
    keys, quantiles = _tabulate_noise_keys(simulation, seed + 1)
    points = (5 * generator.random((count, simulation.sample_count + quantiles.shape[1])) - 2).clip(0, 1)
    fractions, targets = np.hsplit(points, [simulation.sample_count])
    declarations: dict[str, Param | State] = {**simulation.states, **simulation.params}
    is_gaussian = [name in declarations and declarations[name].std > 0 for name in simulation.sampling_ranges]
    fractions = np.where(is_gaussian, fractions.clip(_GAUSSIAN_TAIL, 1 - _GAUSSIAN_TAIL), fractions)
    noise_keys = generator.integers(2**32, size=count, dtype=np.uint32)
    if quantiles.size:  # few keys are near a corner, so the other episodes keep their random key
        rows = slice(0, _MAX_CORNER_KEY_COUNT * 2, 2)
        noise_keys[rows] = keys[_find_nearest_rows(quantiles, targets[rows])]
    return EpisodeSamples(fractions, noise_keys)


def sort_worst_first(returns: NDArray[np.floating], successes: NDArray[np.bool] | None) -> NDArray[np.intp]:
    """Return the indices of non-finite `returns`, then of failures, then of successes, each by increasing return."""
    return np.lexsort((returns, np.zeros(len(returns)) if successes is None else successes, np.isfinite(returns)))


class _Archive:
    """Runs episodes, and keeps each one's point, noise key and result."""

    def __init__(self, run_episodes: EpisodeRunner, simulation: Simulation) -> None:
        self._run_episodes = run_episodes
        self._fraction_count = simulation.sample_count
        declarations = {**simulation.params, **simulation.states}
        self._gaussian_columns = [
            column
            for column, name in enumerate(simulation.sampling_ranges)
            if name in declarations and declarations[name].std
        ]
        self._key_table, self._quantiles = _tabulate_noise_keys(simulation)
        self.dimension = self._fraction_count + self._quantiles.shape[1]
        self.points: Floats = np.empty((0, self.dimension))
        self.noise_keys: NDArray[np.uint32] = np.empty(0, np.uint32)
        self.returns: Floats = np.empty(0)
        self.successes: NDArray[np.bool] | None = None

    def add_sample(self, count: int, generator: np.random.Generator) -> None:
        """Run `count` random episodes. Half of them favor the limits of the ranges, where most loops fail first."""
        points = generator.random((count, self.dimension))
        key_indices = generator.integers(_KEY_COUNT, size=count)
        points[count // 2 :] = (3 * points[count // 2 :] - 1).clip(0, 1)
        if self._quantiles.size:  # few keys are near a corner, so half of these keep their random key
            key_indices[3 * count // 4 :] = self._find_nearest_keys(points[3 * count // 4 :])
        self._add_episodes(points, key_indices)

    def add_points(self, points: Floats, generator: np.random.Generator) -> None:
        """Run the episode nearest to each of `points`."""
        if self._quantiles.size:
            self._add_episodes(points, self._find_nearest_keys(points))
        else:  # the key determines only the sensor noise
            self._add_episodes(points, generator.integers(_KEY_COUNT, size=len(points)))

    def convert_to_fractions(self, points: Floats) -> Floats:
        """Return the fractions of `points`. A Gaussian's coordinate spans its sampling range linearly."""
        fractions = points[:, : self._fraction_count].copy()
        for column in self._gaussian_columns:
            fractions[:, column] = [_UNIT_RANGE_GAUSSIAN.cdf(value) for value in fractions[:, column].tolist()]
        return fractions

    def _find_nearest_keys(self, points: Floats) -> NDArray[np.intp]:
        return _find_nearest_rows(self._quantiles, points[:, self._fraction_count :])

    def _add_episodes(self, points: Floats, key_indices: NDArray[np.integer]) -> None:
        noise_keys = self._key_table[key_indices]
        result = self._run_episodes(EpisodeSamples(self.convert_to_fractions(points), noise_keys))
        self.points = np.vstack(
            [self.points, np.hstack([points[:, : self._fraction_count], self._quantiles[key_indices]])]
        )
        self.noise_keys = np.concatenate([self.noise_keys, noise_keys])
        self.returns = np.concatenate([self.returns, result.returns[0]])
        if result.successes is not None:
            earlier_successes = np.empty(0, bool) if self.successes is None else self.successes
            self.successes = np.concatenate([earlier_successes, result.successes[0].astype(bool)])

    def sort_rows(self, rows: slice, trend: _Trend | None) -> NDArray[np.intp]:
        """Return the order of `rows`, the worst first. With a `trend`, their returns are relative to it."""
        returns = self.returns[rows]
        if trend:
            returns = trend.compute_residuals(self.points[rows], returns)
        return sort_worst_first(returns, None if self.successes is None else self.successes[rows])


class _Trend:
    """A least-squares quadratic of the return over the cube. Costs are fitted by their logarithm, as they multiply."""

    def __init__(self, points: Floats, returns: Floats) -> None:
        is_finite = np.isfinite(returns)
        self._is_logarithmic = bool((returns[is_finite] < 0).all())
        features = self._compute_features(points[is_finite])
        regularized_gram = features.T @ features + 1e-6 * np.eye(features.shape[1])
        self._coefficients = np.linalg.solve(regularized_gram, features.T @ self._transform(returns[is_finite]))

    def compute_residuals(self, points: Floats, returns: Floats) -> Floats:
        """Return how far each of `returns` is above the trend at its point."""
        residuals: Floats = self._transform(returns) - self._compute_features(points) @ self._coefficients
        return residuals

    def _transform(self, returns: Floats) -> Floats:
        return -np.log(np.maximum(-returns, np.finfo(float).tiny)) if self._is_logarithmic else returns

    @staticmethod
    def _compute_features(points: Floats) -> Floats:
        centered = 2 * points - 1
        products = centered**2
        if points.shape[1] <= _MAX_INTERACTION_DIMENSION:
            first, second = np.triu_indices(points.shape[1])
            products = centered[:, first] * centered[:, second]
        return np.hstack([np.ones((len(points), 1)), centered, abs(centered), products])


def _run_local_searches(archive: _Archive, generation_count: int, generator: np.random.Generator) -> None:
    """Add to `archive` the candidates of CMA-ES runs from its worst episodes, with one batch for each generation."""
    runs = []
    for trend in (None, _Trend(archive.points, archive.returns)):
        for row in _select_distinct(archive.points, archive.sort_rows(slice(None), trend), _RUN_COUNT // 2):
            bounds = np.array(-_BOUND_MARGIN), np.array(1 + _BOUND_MARGIN)
            space = SearchSpace(archive.points[row], np.array(_INITIAL_STEP), *bounds)
            runs.append((CMAES(space, population=_POPULATION, seed=int(generator.integers(2**32))), trend))
    for _ in range(generation_count):
        first_row = len(archive.points)
        archive.add_points(np.vstack([optimizer.ask() for optimizer, _ in runs]).clip(0, 1), generator)
        for index, (optimizer, trend) in enumerate(runs):
            rows = slice(first_row + index * _POPULATION, first_row + (index + 1) * _POPULATION)
            optimizer.tell(-archive.sort_rows(rows, trend).argsort())


def _find_nearest_rows(table: NDArray[np.float32], points: Floats) -> NDArray[np.intp]:
    scores = points.astype(np.float32) @ table.T
    scores -= (table**2).sum(axis=1) / 2
    indices: NDArray[np.intp] = scores.argmax(axis=1)
    return indices


def _select_distinct(points: Floats, order: NDArray[np.intp], count: int) -> list[int]:
    """Return the first `count` rows in `order` that are not within _MIN_DISTANCE of an earlier selected one."""
    selected: list[int] = []
    while len(order) and len(selected) < count:
        selected.append(int(order[0]))
        squared_distances = ((points[order] - points[order[0]]) ** 2).sum(axis=1)
        order = order[squared_distances > _MIN_DISTANCE**2 * points.shape[1]]
    return selected


@functools.lru_cache(maxsize=4)
def _tabulate_noise_keys(simulation: Simulation, seed: int = 0) -> tuple[NDArray[np.uint32], NDArray[np.float32]]:
    """Return noise keys, and a row for each with its quantile in every variable that depends on the key."""
    keys = np.random.default_rng(seed).integers(2**32, size=_KEY_COUNT, dtype=np.uint32)
    scenario = simulation.scenario
    segment_starts = range(0, simulation.model.horizon, scenario.segment_steps)[:_MAX_SEGMENT_COUNT]
    with np.errstate(all="ignore"):
        variables = simulation.start([np.full(_KEY_COUNT, 0.5)] * simulation.sample_count, keys)
        # Start states that are computed from these, and their copies in delay lines, are not independent.
        derived_names = {NOISE_KEY, *simulation.states, *simulation.model.setpoints, *simulation.model.disturbances}
        draws = [value for name, value in variables.items() if name not in derived_names and ".delayed" not in name]
        for step, name in itertools.product(segment_starts, simulation.model.setpoints):
            segment = scenario.get_segment(variables, Noise(keys), name, step)
            draws += [segment.final_value, sum(index * flag for index, flag in enumerate(segment.has_shape.values()))]
    columns = {}
    for draw in draws:
        if np.shape(draw) == keys.shape and (draw != draw[0]).any():
            _, inverse, counts = np.unique(draw, return_inverse=True, return_counts=True)
            quantiles = ((counts.cumsum() - counts / 2) / _KEY_COUNT)[inverse]
            columns[quantiles.tobytes()] = quantiles
    return keys, np.array(list(columns.values()), np.float32).reshape(-1, _KEY_COUNT).T.copy()
