"""Evolutionary particle swarm optimization: PSO with an immigrant and an EO child in each iteration.

An iteration moves every particle, replaces a tournament loser with a random immigrant, decays the inertia, and
replaces another loser with a child. So that one `ask` covers all of it, the child's parents are selected just before
the move, while their fitness is known, rather than just after.
"""

from dataclasses import dataclass

import numpy as np

from evoctl.arrays import Floats
from evoctl.optimizers.base import declare_setting
from evoctl.optimizers.eo import OffspringSettings, create_offspring
from evoctl.optimizers.genetic import select_tournament_losers
from evoctl.optimizers.pso import PSO, PSOSettings


@dataclass(frozen=True, kw_only=True)
class EPSOSettings(PSOSettings, OffspringSettings):
    final_inertia: float = declare_setting(0.4, high=1)
    """The inertia decays linearly to this, and then stays constant."""
    decay_generations: int = declare_setting(1000, low=1)
    """The number of generations that the decay takes."""


class EPSO(PSO):
    name = "epso"
    summary = "Evolutionary particle swarm: PSO, with an immigrant and a child in each iteration"
    settings_type = EPSOSettings
    settings: EPSOSettings
    min_population = 3

    @property
    def has_converged(self) -> bool:
        # Immigrants keep the swarm dispersed indefinitely, so test only its fitter half.
        is_fitter_half = self._personal_best_fitness >= np.median(self._personal_best_fitness)
        return self._has_collapsed(self._personal_bests[is_fitter_half])

    def _initialize_state(self) -> None:
        super()._initialize_state()
        self._fitness: Floats = np.full(self.population, -np.inf)

    def _generate_candidates(self) -> Floats:
        if self.generation == 0:
            return super()._generate_candidates()
        child = create_offspring(self._rng, self._positions, self._fitness, 1, self.settings, self.space.scale)
        swarm = super()._generate_candidates()
        immigrant = self.space.sample(self._rng, 1, self.settings.first_spread)
        return np.concatenate([swarm, immigrant, self.space.clip(child)])

    def _update_state(self, fitness: Floats) -> None:
        super()._update_state(fitness)
        self._fitness = fitness[: self.population].copy()
        if self.generation == 0:
            return
        settings = self.settings
        self._replace_particle(self._candidates[-2], fitness[-2])  # the immigrant
        progress = min(self.generation / settings.decay_generations, 1)
        self._inertia = settings.inertia + progress * (settings.final_inertia - settings.inertia)
        self._replace_particle(self._candidates[-1], fitness[-1])  # the child

    def _replace_particle(self, position: Floats, fitness: float) -> None:
        """Replace a tournament loser with a new particle at `position`."""
        tournament_fitness = self._fitness.copy()
        # The particle that holds the global best is exempt.
        tournament_fitness[self._personal_best_fitness.argmax()] = np.inf
        replaced = select_tournament_losers(self._rng, tournament_fitness, self.settings.tournament, 1)
        self._positions[replaced] = self._personal_bests[replaced] = position
        self._fitness[replaced] = self._personal_best_fitness[replaced] = fitness
        self._velocities[replaced] = self._sample_initial_velocities(position[None])
