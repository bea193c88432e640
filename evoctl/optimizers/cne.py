"""Conventional neuroevolution, as David Ha (2015) used it to swing up a pendulum."""

from dataclasses import dataclass

import numpy as np

from evoctl.arrays import Floats
from evoctl.optimizers.base import declare_setting
from evoctl.optimizers.genetic import (
    GeneticAlgorithm,
    GeneticSettings,
    crossover_one_point,
    mutate_genes,
    round_fraction,
    sort_by_fitness,
)


@dataclass(frozen=True, kw_only=True)
class CNESettings(GeneticSettings):
    survivor_share: float = declare_setting(0.2, high=1)
    """The fraction that survives unchanged and reproduces: 20 of 100 networks."""
    mutation_rate: float = declare_setting(0.2, high=1)
    """The probability that a child's weight is mutated."""
    mutation_size: float = declare_setting(0.5)
    """The standard deviation of a mutation."""


class CNE(GeneticAlgorithm):
    name = "cne"
    summary = "Conventional neuroevolution: the best fifth survive and produce the rest"
    settings_type = CNESettings
    settings: CNESettings

    def _get_default_population_size(self) -> int:
        return 100

    def _create_next_generation(self) -> Floats:
        rng = self._rng
        settings = self.settings
        survivor_count = round_fraction(self.population, settings.survivor_share)
        survivors = self._individuals[sort_by_fitness(self._fitness)[:survivor_count]]
        offspring_count = self.population - survivor_count
        first_parents, second_parents = survivors[rng.integers(survivor_count, size=(2, offspring_count))]
        children = crossover_one_point(rng, first_parents, second_parents)
        noise = rng.standard_normal(children.shape) * (settings.mutation_size * self.space.scale)
        # Children come first, so that they win ties and the population drifts across a plateau.
        return np.concatenate([mutate_genes(rng, children, settings.mutation_rate, noise), survivors])
