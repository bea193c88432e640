"""The ask/tell protocol that all optimizers implement, and their validated settings."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from evoctl.arrays import Floats
from evoctl.errors import EvoctlError, InputError
from evoctl.optimizers.space import DEFAULT_INITIAL_SPREAD, SearchSpace
from evoctl.validation import declare_field, validate_fields, validate_int


def declare_setting[Number: (bool, int, float)](default: Number, low: float = 0, high: float = math.inf) -> Number:
    """Return a validated dataclass field. A number must be finite and within [`low`, `high`]."""
    setting: Number = declare_field(default, low, high)
    return setting


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """The settings of every optimizer. Lengths are multiples of the search space's `scale`."""

    tolerance: float = declare_setting(1e-7)
    """The search has converged once its step size, or the range of its population, is below this."""

    def __post_init__(self) -> None:
        validate_fields(self, "The optimizer setting")


@dataclass(frozen=True, kw_only=True)
class PopulationSettings(OptimizerSettings):
    """The settings of optimizers that start from a random population."""

    first_spread: float = declare_setting(DEFAULT_INITIAL_SPREAD, low=1e-9, high=1e9)
    """The initial population is uniform within plus or minus this."""


Seed = int | np.random.SeedSequence


class Optimizer(ABC):
    """Maximizes a fitness function: `ask` for candidates, evaluate them, and `tell` their fitness.

    If `noisy` is true, fitness values from different generations are never compared: `ask` also returns the
    candidates that the optimizer retains, for reevaluation. Otherwise no candidate is evaluated twice.

    A subclass keeps all of its state in attributes that are arrays or numbers and that exist after `_initialize_state`.
    The base class serializes and restores those attributes by name.
    """

    name: ClassVar[str]
    summary: ClassVar[str]
    settings_type: ClassVar[type[OptimizerSettings]]
    min_population: ClassVar[int] = 2
    evolves_topology: ClassVar[bool] = False
    """Whether the method adds nodes and connections, and so requires a `MaskedNetwork` layout."""
    requires_hidden_units: ClassVar[bool] = False
    """Whether the method evolves hidden units separately, so that `auto` must choose a controller that has them."""

    def __init__(
        self,
        space: SearchSpace,
        *,
        population: int | None = None,
        seed: Seed = 0,
        noisy: bool = False,
        settings: OptimizerSettings | None = None,
    ) -> None:
        self.space = space
        self.noisy = noisy
        self.settings = self.settings_type() if settings is None else settings
        if not isinstance(self.settings, self.settings_type):
            raise InputError(f"{self.name} needs settings of type {self.settings_type.__name__}, not {settings!r}.")
        if population is None:
            population = self._get_default_population_size()
        if not isinstance(population, int | np.integer) or population < self.min_population:
            raise InputError(f"{self.name} needs a population of at least {self.min_population}, not {population!r}.")
        if not isinstance(seed, np.random.SeedSequence):
            seed = validate_int("The seed", seed, 0)
        self.population = int(population)
        self.generation = 0
        """The number of calls to `tell` so far."""
        self._rng = np.random.Generator(np.random.SFC64(seed))  # the fastest of NumPy's generators
        self._candidates: Floats = np.empty((0, space.size))
        self._initialize_state()

    def ask(self) -> Floats:
        """Return the candidates to evaluate, shape (count, space.size), within bounds and unchanged until `tell`."""
        if not len(self._candidates):
            self._candidates = self._generate_candidates()
        return self._candidates.copy()

    def tell(self, fitness: ArrayLike) -> None:
        """Update the state from the `fitness` of each candidate of the last `ask`. NaN and infinities rank last."""
        candidate_count = len(self._candidates)
        if not candidate_count:
            raise EvoctlError("No candidates are pending. Call ask() before each tell().")
        values = np.asarray(fitness, dtype=np.float64)
        if values.shape != (candidate_count,):
            raise InputError(
                f"`fitness` must have one value for each of {candidate_count} candidates, not shape {values.shape}."
            )
        self._update_state(np.where(np.isfinite(values), values, -np.inf))
        self._candidates = self._candidates[:0]
        self.generation += 1

    @property
    @abstractmethod
    def best(self) -> Floats:
        """The currently recommended solution, shape (space.size,)."""

    @property
    @abstractmethod
    def has_converged(self) -> bool:
        """Whether no further improvement is expected without a restart."""

    def get_state(self) -> dict[str, NDArray[Any]]:
        """Return a copy of the state for exact resumption, as arrays that `np.savez` stores without pickle."""
        generator = json.dumps(self._rng.bit_generator.state, default=np.ndarray.tolist)
        arrays = {name: np.array(value) for name, value in self._get_state_attributes().items()}
        return arrays | {"search": np.array(self._describe_search()), "generator": np.array(generator)}

    def restore_state(self, state: Mapping[str, NDArray[Any]]) -> None:
        """Load the `state` of an optimizer that was constructed with the same arguments."""
        attributes = self._get_state_attributes()
        if not {"search", "generator", *attributes} <= set(state):
            raise InputError(f"The saved state is incomplete or not from {self.name}. Start a new search.")
        if str(state["search"]) != self._describe_search():
            raise InputError(
                f"The saved state is from {state['search']}, but this optimizer is {self._describe_search()}."
            )
        self._rng.bit_generator.state = json.loads(str(state["generator"]))
        for name, current in attributes.items():
            saved = np.array(state[name])
            setattr(self, name, saved if isinstance(current, np.ndarray) else saved.item())

    @abstractmethod
    def _get_default_population_size(self) -> int: ...

    @abstractmethod
    def _initialize_state(self) -> None:
        """Create the state attributes."""

    @abstractmethod
    def _generate_candidates(self) -> Floats:
        """Return the next candidates, at least one."""

    @abstractmethod
    def _update_state(self, fitness: Floats) -> None:
        """Update the state from the `fitness` of `_candidates`. Each value is finite or minus infinity."""

    def _has_collapsed(self, individuals: Floats) -> bool:
        """Return whether the range of `individuals` is within the tolerance for every weight."""
        return bool(np.all(np.ptp(individuals, axis=0) <= self.settings.tolerance * self.space.scale))

    def _get_state_attributes(self) -> dict[str, object]:
        state_types = np.ndarray | np.generic | int | float
        return {name: value for name, value in vars(self).items() if isinstance(value, state_types)}

    def _describe_search(self) -> str:
        fitness_kind = "noisy" if self.noisy else "exact"
        return f"{self.name} ({self.space.size} weights, population {self.population}, {fitness_kind} fitness)"
