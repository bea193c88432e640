"""Cooperative Synapse Neuroevolution (Gomez, Schmidhuber and Miikkulainen, JMLR 9, 2008).

Each weight has a separate subpopulation: a column of the population, whose rows are the networks.
The best networks produce offspring, and then each column is permuted, so that weights are tested in new combinations.
"""

from dataclasses import dataclass

import numpy as np

from evoctl.arrays import Floats
from evoctl.optimizers.base import declare_setting
from evoctl.optimizers.genetic import (
    GeneticAlgorithm,
    GeneticSettings,
    crossover_by_rank,
    mutate_genes,
    normalize_fitness,
    round_fraction,
    sample_cauchy,
    sort_by_fitness,
)


@dataclass(frozen=True, kw_only=True)
class CoSyNESettings(GeneticSettings):
    """The defaults follow the paper. Its reference implementation differs in `offspring_replace` and `mutate_old`."""

    parent_share: float = declare_setting(0.25, high=1)
    """The fraction selected as parents."""
    offspring_share: float = declare_setting(0.5, high=1)
    """The number of offspring, as a fraction of the population."""
    offspring_replace: bool = declare_setting(True)
    """Offspring replace the least fit at once. Otherwise both are evaluated, and the worst are removed."""
    mutation_rate: float = declare_setting(0.3, high=1)
    """The probability that a weight is mutated."""
    mutation_size: float = declare_setting(0.3)
    """The half width of a mutation, which is Cauchy noise."""
    mutation_limit: float = declare_setting(10.0)
    """The noise is truncated at this magnitude, as in Gomez's implementation."""
    mutate_old: bool = declare_setting(False)
    """Mutate all but the parents, rather than only the offspring."""
    permute_all: bool = declare_setting(True)
    """Permute all weights but the offspring's. Otherwise those of a fitter network are less likely to be permuted."""


class CoSyNE(GeneticAlgorithm):
    name = "cosyne"
    summary = "Cooperative synapse neuroevolution: each weight evolves in a separate subpopulation"
    settings_type = CoSyNESettings
    settings: CoSyNESettings
    min_population = 4

    def _get_default_population_size(self) -> int:
        return 30

    def _create_next_generation(self) -> Floats:
        rng = self._rng
        settings = self.settings
        parent_count = round_fraction(self.population, settings.parent_share)
        offspring_count = round_fraction(self.population, settings.offspring_share)
        survivor_count = self.population - offspring_count if settings.offspring_replace else self.population
        order = sort_by_fitness(self._fitness)
        offspring = crossover_by_rank(rng, self._individuals[order[:parent_count]], offspring_count)
        individuals = np.concatenate([self._individuals[order[:survivor_count]], offspring])

        first_mutant = min(parent_count, survivor_count) if settings.mutate_old else survivor_count
        mutants = individuals[first_mutant:]
        noise = sample_cauchy(rng, mutants.shape, settings.mutation_size, settings.mutation_limit) * self.space.scale
        mutants[:] = mutate_genes(rng, mutants, settings.mutation_rate, noise)

        self._permute_subpopulations(
            individuals[:survivor_count], normalize_fitness(self._fitness)[order[:survivor_count]]
        )
        return individuals

    def _permute_subpopulations(self, individuals: Floats, normalized_fitness: Floats) -> None:
        """Mark weights of `individuals` at random, and permute the marked ones within each column, in place."""
        probability = 1.0 if self.settings.permute_all else 1 - normalized_fitness ** (1 / self.space.size)
        columns, rows = np.nonzero(self._rng.random(individuals.T.shape) < probability)
        permutation = np.argsort(columns + self._rng.random(len(columns)))
        individuals[rows, columns] = individuals[rows[permutation], columns[permutation]]
