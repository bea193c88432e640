"""Enforced SubPopulations (Gomez and Miikkulainen, 1999; with burst mutation, Gomez, 2003).

Each hidden neuron has a separate subpopulation. Networks are assembled at random, one neuron from each, and a
neuron's fitness is the mean over its networks. `population` is the number of networks per generation.

The weights that belong to no neuron form one more subpopulation. Without hidden neurons, every weight
counts as one. The network's size is the layout's: neurons are not added or removed.
"""

from dataclasses import dataclass

import numpy as np

from evoctl.arrays import Floats, Indices
from evoctl.errors import InputError
from evoctl.optimizers.base import declare_setting
from evoctl.optimizers.genetic import (
    GeneticAlgorithm,
    GeneticSettings,
    crossover_by_rank,
    normalize_fitness,
    round_fraction,
    sample_cauchy,
    sort_by_fitness,
)
from evoctl.optimizers.space import SearchSpace


@dataclass(frozen=True, kw_only=True)
class ESPSettings(GeneticSettings):
    trials: int = declare_setting(10, low=1)
    """The number of networks in which each neuron is evaluated. Subpopulation size is `population / trials`."""
    parent_share: float = declare_setting(0.25, high=1)
    """The fraction of a subpopulation selected as parents."""
    offspring_share: float = declare_setting(0.5, high=1)
    """The least fit fraction of a subpopulation, which offspring replace."""
    mutation_rate: float = declare_setting(0.4, high=1)
    """The probability that a new neuron has one of its weights mutated."""
    mutation_size: float = declare_setting(0.3)
    """The half width of a mutation, which is Cauchy noise."""
    mutation_limit: float = declare_setting(10.0)
    """The noise is truncated at this magnitude, as in Gomez's implementation."""
    burst_after: int = declare_setting(20, low=1)
    """After this many generations without improvement, all subpopulations are resampled around the best solution."""
    burst_size: float = declare_setting(0.3)
    """The half width of the Cauchy noise of that burst mutation."""


class ESP(GeneticAlgorithm):
    name = "esp"
    summary = "Enforced subpopulations: each hidden neuron evolves in a separate subpopulation"
    settings_type = ESPSettings
    settings: ESPSettings
    requires_hidden_units = True

    def _get_default_population_size(self) -> int:
        return 20 * self.settings.trials

    def _initialize_population(self) -> Floats:
        subpopulation_size = self.population // self.settings.trials
        if subpopulation_size < self.min_population:
            raise InputError(
                f"esp evaluates each neuron in {self.settings.trials} networks, so it needs a population of at "
                f"least {self.min_population * self.settings.trials}, not {self.population}. "
                "Increase `population`, or decrease the setting `trials`."
            )
        self._subpopulation_by_weight = _assign_subpopulations(self.space)
        subpopulation_count = self._subpopulation_by_weight.max() + 1
        self._weight_indices = [
            np.flatnonzero(self._subpopulation_by_weight == index) for index in range(subpopulation_count)
        ]
        # Row i holds the i-th neuron of every subpopulation.
        self._genes = self.space.sample_initial_population(self._rng, subpopulation_size, self.settings.first_spread)
        return self._assemble_networks(keep_first=self.space.is_warm_start)

    def _assemble_networks(self, keep_first: bool = False) -> Floats:
        """Return random networks that use every neuron equally often. `keep_first` makes the first `_genes[0]`."""
        rows = np.arange(self.population) % len(self._genes)
        self._selected_rows = np.tile(rows[:, None], len(self._weight_indices))
        shuffled = self._selected_rows[int(keep_first) :]
        self._rng.permuted(shuffled, axis=0, out=shuffled)
        return np.take_along_axis(self._genes, self._selected_rows[:, self._subpopulation_by_weight], axis=0)

    def _create_next_generation(self) -> Floats:
        if self._stall_generations > 0 and self._stall_generations % self.settings.burst_after == 0:
            self._apply_burst_mutation()
        else:
            network_fitness = normalize_fitness(self._fitness)
            for weight_indices, rows in zip(self._weight_indices, self._selected_rows.T, strict=True):
                neuron_fitness = np.bincount(rows, network_fitness) / np.bincount(rows)
                self._recombine_subpopulation(weight_indices, neuron_fitness)
        self._genes = self.space.clip(self._genes)
        return self._assemble_networks()

    def _recombine_subpopulation(self, weight_indices: Indices, neuron_fitness: Floats) -> None:
        """Replace the least fit neurons of the subpopulation at `weight_indices` with offspring of the fittest."""
        rng = self._rng
        settings = self.settings
        neurons = self._genes[np.ix_(sort_by_fitness(neuron_fitness), weight_indices)]
        offspring_count = round_fraction(len(neurons), settings.offspring_share)
        parent_count = round_fraction(len(neurons), settings.parent_share)
        offspring = crossover_by_rank(rng, neurons[:parent_count], offspring_count)
        mutants = np.flatnonzero(rng.random(offspring_count) < settings.mutation_rate)
        loci = rng.integers(len(weight_indices), size=len(mutants))
        noise = sample_cauchy(rng, len(mutants), settings.mutation_size, settings.mutation_limit)
        offspring[mutants, loci] += noise * self.space.scale[weight_indices[loci]]
        neurons[-offspring_count:] = offspring
        self._genes[:, weight_indices] = neurons

    def _apply_burst_mutation(self) -> None:
        """Resample all subpopulations around the best solution, which row 0 keeps."""
        noise = sample_cauchy(self._rng, self._genes.shape, self.settings.burst_size, self.settings.mutation_limit)
        noise[0] = 0
        self._genes = self._best_solution + noise * self.space.scale


def _assign_subpopulations(space: SearchSpace) -> Indices:
    """Return the subpopulation index of each weight, numbered from 0 without gaps."""
    neurons = space.layout.neurons if space.layout else []
    if len(neurons) == 0:
        return np.arange(space.size)
    subpopulations = np.full(space.size, len(neurons))
    for neuron, weight_indices in reversed(list(enumerate(neurons))):
        if not np.isin(weight_indices, np.arange(space.size)).all():
            raise InputError(f"Neuron {neuron} of the layout lists weights outside 0 to {space.size - 1}.")
        subpopulations[weight_indices] = neuron
    return np.unique_inverse(subpopulations).inverse_indices
