"""Particle swarm optimization with inertia and a global best (Shi and Eberhart, 1998)."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from evoctl.arrays import Floats
from evoctl.optimizers.base import Optimizer, PopulationSettings, declare_setting


@dataclass(frozen=True, kw_only=True)
class PSOSettings(PopulationSettings):
    """The defaults are equivalent to Clerc's constriction, under which a swarm cannot diverge."""

    inertia: float = declare_setting(0.729, high=1)
    """The fraction of its velocity that a particle keeps."""
    own_pull: float = declare_setting(1.494, high=4)
    """c1, the maximum acceleration toward the particle's personal best."""
    swarm_pull: float = declare_setting(1.494, high=4)
    """c2, the maximum acceleration toward the global best."""


class PSO(Optimizer):
    name = "pso"
    summary = "Particle swarm: particles accelerate toward their personal best and the global best"
    settings_type: ClassVar[type[PSOSettings]] = PSOSettings
    settings: PSOSettings

    @property
    def best(self) -> Floats:
        return np.array(self._personal_bests[self._personal_best_fitness.argmax()])

    @property
    def has_converged(self) -> bool:
        return self._has_collapsed(self._positions)

    def _get_default_population_size(self) -> int:
        return 40

    def _initialize_state(self) -> None:
        self._inertia = float(self.settings.inertia)
        self._positions = self.space.sample_initial_population(self._rng, self.population, self.settings.first_spread)
        self._velocities = self._sample_initial_velocities(self._positions)
        self._personal_bests = self._positions.copy()
        self._personal_best_fitness: Floats = np.full(self.population, -np.inf)

    def _sample_initial_velocities(self, positions: Floats) -> Floats:
        """Return half the displacement from each of `positions` to a random point, as in Standard PSO 2007."""
        return (self.space.sample(self._rng, len(positions), self.settings.first_spread) - positions) / 2

    def _generate_candidates(self) -> Floats:
        if self.generation == 0:
            return self._positions
        self._update_particles()
        return np.concatenate([self._positions, self._personal_bests]) if self.noisy else self._positions

    def _update_particles(self) -> None:
        """Apply v = inertia v + U(0, c1) (personal best - x) + U(0, c2) (global best - x), then x += v."""
        positions = self._positions
        velocities = self._velocities
        velocities *= self._inertia
        cognitive, social = self._sample_coefficients()
        cognitive *= self._personal_bests - positions
        social *= self._personal_bests[self._personal_best_fitness.argmax()] - positions
        velocities += cognitive
        velocities += social
        velocities += positions
        self._positions = self.space.clip(velocities)
        # The velocity is the displacement after clipping, so that it does not accumulate at a bound.
        np.subtract(self._positions, positions, out=velocities)

    def _sample_coefficients(self) -> tuple[Floats, Floats]:
        """Return U(0, c1) and U(0, c2) for each weight of each particle. 16 bits suffice, and are cheaper than 64."""
        count = 2 * self._positions.size
        bits = self._rng.bit_generator.random_raw(count // 4 + 1).view(np.uint16)
        bits = bits[:count].reshape(2, *self._positions.shape)
        return bits[0] * (self.settings.own_pull / 2**16), bits[1] * (self.settings.swarm_pull / 2**16)

    def _update_state(self, fitness: Floats) -> None:
        count = self.population
        if self.noisy and self.generation > 0:
            self._personal_best_fitness = fitness[count : 2 * count]
        # A tie counts as an improvement, so that the swarm keeps moving on a plateau.
        is_improved = fitness[:count] >= self._personal_best_fitness
        np.copyto(self._personal_bests, self._positions, where=is_improved[:, None])
        self._personal_best_fitness = np.maximum(fitness[:count], self._personal_best_fitness)
