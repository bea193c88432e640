"""Vectorized selection, crossover and mutation operators, and the base class of the genetic algorithms."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from evoctl.arrays import Floats, Indices
from evoctl.optimizers.base import Optimizer, PopulationSettings, declare_setting


def sort_by_fitness(fitness: Floats) -> Indices:
    """Return the indices of `fitness` from best to worst. Ties keep their order."""
    return (-fitness).argsort(kind="stable")


def normalize_fitness(fitness: Floats) -> Floats:
    """Return `fitness` scaled from just above 0 (the worst) to 1 (the best). A non-finite value becomes 0."""
    is_finite = np.isfinite(fitness)
    normalized = is_finite.astype(np.float64)
    halved = fitness[is_finite] / 2  # so that differences cannot overflow
    if is_finite.any() and (fitness_range := np.ptp(halved)) > 0:
        normalized[is_finite] = np.maximum((halved - halved.min()) / fitness_range, np.finfo(np.float64).eps)
    return normalized


def round_fraction(population_size: int, fraction: float) -> int:
    """Return `fraction` of `population_size`, rounded to a count from 1 to `population_size - 1`."""
    return min(max(round(fraction * population_size), 1), population_size - 1)


def select_tournament_winners(rng: Generator, fitness: Floats, tournament_size: int, count: int) -> Indices:
    """Return `count` indices, each the best of `tournament_size` random individuals."""
    ranks: Indices = rng.integers(len(fitness), size=(tournament_size, count)).min(axis=0)
    return sort_by_fitness(fitness)[ranks]


def select_tournament_losers(rng: Generator, fitness: Floats, tournament_size: int, count: int) -> Indices:
    """Return `count` distinct indices, each the worst of `tournament_size` random individuals, never the best."""
    eligible = sort_by_fitness(fitness)[1:]
    probabilities = np.diff(np.linspace(0, 1, len(eligible) + 1) ** tournament_size)
    # Sorting by probability over an exponential variate is weighted sampling without replacement.
    return eligible[sort_by_fitness(probabilities / rng.exponential(size=len(eligible)))[:count]]


def crossover_one_point(rng: Generator, first_parents: Floats, second_parents: Floats) -> Floats:
    """Return one child per row: the genes of `first_parents` up to a random point, then those of `second_parents`."""
    count, length = first_parents.shape
    crossover_points = rng.integers(1, max(length, 2), size=(count, 1))
    return np.where(np.arange(length) < crossover_points, first_parents, second_parents)


def crossover_by_rank(rng: Generator, parents: Floats, count: int) -> Floats:
    """Return `count` children of `parents`, which are sorted best first. Each in turn is paired with a fitter one."""
    ranks = np.arange(count) // 2 % len(parents)
    mate_ranks = rng.integers(np.where(ranks > 0, ranks, len(parents)))  # the best is paired with any parent
    first_parents, second_parents = rng.permuted([ranks, mate_ranks], axis=0)
    return crossover_one_point(rng, parents[first_parents], parents[second_parents])


def mutate_genes(rng: Generator, genes: Floats, rate: float, noise: Floats) -> Floats:
    """Return `genes` with each element of `noise` added with probability `rate`."""
    return np.where(rng.random(genes.shape) < rate, genes + noise, genes)


def sample_cauchy(rng: Generator, shape: int | tuple[int, ...], half_width: float, limit: float) -> Floats:
    """Return Cauchy noise with scale `half_width`, truncated to plus or minus `limit`."""
    max_angle = np.arctan2(limit, half_width)
    noise: Floats = half_width * np.tan(rng.uniform(-max_angle, max_angle, shape))
    return noise


@dataclass(frozen=True, kw_only=True)
class GeneticSettings(PopulationSettings):
    patience: int = declare_setting(200, low=1)
    """The search has converged after this many generations without improvement of the best solution."""


class GeneticAlgorithm(Optimizer):
    """Holds the individuals, their fitness and the best solution. A subclass implements `_create_next_generation`.

    Fitness is cached: an individual that equals another in this or the previous generation is not evaluated again.
    If the fitness is noisy, no value is reused across generations, so the survivors and the best solution are
    reevaluated in each one.
    """

    settings: GeneticSettings

    @property
    def best(self) -> Floats:
        return self._best_solution.copy()

    @property
    def has_converged(self) -> bool:
        return self._stall_generations >= self.settings.patience or self._has_collapsed(self._individuals)

    def _initialize_population(self) -> Floats:
        """Return the first generation, shape (population, space.size)."""
        return self.space.sample_initial_population(self._rng, self.population, self.settings.first_spread)

    @abstractmethod
    def _create_next_generation(self) -> Floats:
        """Return the next generation, from `_individuals` and their `_fitness`."""

    def _initialize_state(self) -> None:
        self._individuals = self._initialize_population()
        self._fitness: Floats = np.empty(0)
        self._best_solution: Floats = self._individuals[0].copy()
        self._best_fitness = -np.inf
        self._stall_generations = 0
        self._cached_fitness: Floats = np.empty(0)
        self._fitness_indices: Indices = np.empty(0, dtype=np.intp)

    def _generate_candidates(self) -> Floats:
        cached: list[Floats] = []
        if self.generation > 0:
            if not self.noisy:
                cached = [self._best_solution, *self._individuals]
                self._cached_fitness = np.append(self._best_fitness, self._fitness)
            self._individuals = self.space.clip(self._create_next_generation())

        # For the best solution and each individual, the index of its fitness in [cached..., candidates...].
        index_by_bytes = {theta.tobytes(): index for index, theta in enumerate(cached)}
        candidates: list[Floats] = []
        fitness_indices = []
        for theta in [self._best_solution, *self._individuals]:
            next_index = len(cached) + len(candidates)
            fitness_indices.append(index_by_bytes.setdefault(theta.tobytes(), next_index))
            if fitness_indices[-1] == next_index:
                candidates.append(theta)
        self._fitness_indices = np.array(fitness_indices)
        return np.array(candidates or [self._best_solution])  # `ask` returns at least one candidate

    def _update_state(self, fitness: Floats) -> None:
        fitness = np.concatenate([self._cached_fitness, fitness])[self._fitness_indices]
        self._best_fitness = float(fitness[0])
        self._fitness = fitness[1:]
        best_index = self._fitness.argmax()
        if self._fitness[best_index] > self._best_fitness:
            self._best_solution = self._individuals[best_index].copy()
            self._best_fitness = float(self._fitness[best_index])
            self._stall_generations = 0
        else:
            self._stall_generations += 1
