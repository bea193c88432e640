"""The registry of optimizers, and functions that create and run one by name."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any

from numpy.typing import ArrayLike

from evoctl.arrays import Floats
from evoctl.errors import make_unknown_name_error
from evoctl.optimizers.base import Optimizer, OptimizerSettings, Seed
from evoctl.optimizers.cmaes import CMAES
from evoctl.optimizers.cne import CNE
from evoctl.optimizers.cosyne import CoSyNE
from evoctl.optimizers.eo import EO
from evoctl.optimizers.epso import EPSO
from evoctl.optimizers.esp import ESP
from evoctl.optimizers.neat import NEAT
from evoctl.optimizers.pso import PSO
from evoctl.optimizers.space import SearchSpace

_OPTIMIZER_CLASSES: list[type[Optimizer]] = [CMAES, PSO, EO, EPSO, CNE, ESP, CoSyNE, NEAT]
OPTIMIZERS = {optimizer_class.name: optimizer_class for optimizer_class in _OPTIMIZER_CLASSES}


def get_optimizer_class(name: str) -> type[Optimizer]:
    """Return the optimizer class registered as `name`. `auto` is CMA-ES."""
    if name == "auto":
        return CMAES
    if name not in OPTIMIZERS:
        raise make_unknown_name_error("optimizer", name, ["auto", *OPTIMIZERS])
    return OPTIMIZERS[name]


def create_optimizer_settings(name: str, options: Mapping[str, Any]) -> OptimizerSettings:
    """Return the settings of the optimizer `name`, with `options` overriding the defaults."""
    optimizer_class = get_optimizer_class(name)
    setting_names = [setting.name for setting in fields(optimizer_class.settings_type)]
    for option in options:
        if option not in setting_names:
            raise make_unknown_name_error(f"{optimizer_class.name} setting", option, setting_names)
    return optimizer_class.settings_type(**options)


def make_optimizer(
    name: str,
    space: SearchSpace,
    *,
    population: int | None = None,
    seed: Seed = 0,
    noisy: bool = False,
    options: Mapping[str, object] | None = None,
) -> Optimizer:
    """Return a new optimizer of the class registered as `name`. `options` sets fields of its settings."""
    settings = create_optimizer_settings(name, options or {})
    return get_optimizer_class(name)(space, population=population, seed=seed, noisy=noisy, settings=settings)


def maximize(
    fitness: Callable[[Floats], ArrayLike],
    space: SearchSpace,
    optimizer: str = "auto",
    *,
    generations: int = 1000,
    population: int | None = None,
    seed: Seed = 0,
    noisy: bool = False,
    options: Mapping[str, object] | None = None,
) -> Floats:
    """Return the best solution after `generations` generations, or at convergence if that is earlier.

    `fitness` evaluates a population: it maps shape (count, space.size) to shape (count,).
    """
    search = make_optimizer(optimizer, space, population=population, seed=seed, noisy=noisy, options=options)
    for _ in range(generations):
        search.tell(fitness(search.ask()))
        if search.has_converged:
            break
    return search.best
