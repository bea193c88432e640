"""Evolutionary optimization: a steady-state genetic algorithm with tournament selection and replacement."""

from dataclasses import dataclass

from numpy.random import Generator

from evoctl.arrays import Floats
from evoctl.optimizers.base import OptimizerSettings, declare_setting
from evoctl.optimizers.genetic import (
    GeneticAlgorithm,
    GeneticSettings,
    crossover_one_point,
    mutate_genes,
    round_fraction,
    select_tournament_losers,
    select_tournament_winners,
)


@dataclass(frozen=True, kw_only=True)
class OffspringSettings(OptimizerSettings):
    """The selection, mutation and replacement settings that EO and EPSO share."""

    tournament: int = declare_setting(8, low=1, high=1000)
    """A parent is the best of this many individuals drawn at random, and a replaced individual the worst."""
    mutation_rate: float = declare_setting(0.1, high=1)
    """The probability that a child's weight is mutated."""
    mutation_size: float = declare_setting(0.1)
    """A mutation is uniform within plus or minus this."""


@dataclass(frozen=True, kw_only=True)
class EOSettings(OffspringSettings, GeneticSettings):
    turnover: float = declare_setting(0.5, high=1)
    """The fraction replaced in one generation, so that children are evaluated in parallel. 0 is one at a time."""


def create_offspring(
    rng: Generator, individuals: Floats, fitness: Floats, count: int, settings: OffspringSettings, scale: Floats
) -> Floats:
    """Return `count` mutated children of tournament winners among `individuals`. `scale` is the search space's."""
    parents = individuals[select_tournament_winners(rng, fitness, settings.tournament, 2 * count)]
    children = crossover_one_point(rng, parents[:count], parents[count:])
    noise = rng.uniform(-1, 1, children.shape) * (settings.mutation_size * scale)
    return mutate_genes(rng, children, settings.mutation_rate, noise)


class EO(GeneticAlgorithm):
    name = "eo"
    summary = "Evolutionary optimization: children of tournament winners replace the losers"
    settings_type = EOSettings
    settings: EOSettings

    def _get_default_population_size(self) -> int:
        return 100

    def _create_next_generation(self) -> Floats:
        rng = self._rng
        settings = self.settings
        individuals = self._individuals.copy()
        count = round_fraction(self.population, settings.turnover)
        replaced = select_tournament_losers(rng, self._fitness, settings.tournament, count)
        individuals[replaced] = create_offspring(rng, individuals, self._fitness, count, settings, self.space.scale)
        return individuals
