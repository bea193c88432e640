"""Ask/tell optimizers on NumPy arrays. They maximize any fitness function, and are independent of control.

>>> space = SearchSpace.box(3, low=-5, high=5)
>>> maximize(lambda thetas: -((thetas - 2) ** 2).sum(axis=1), space).round(3)
array([2., 2., 2.])
"""

from evoctl.optimizers.base import Optimizer
from evoctl.optimizers.registry import OPTIMIZERS, get_optimizer_class, make_optimizer, maximize
from evoctl.optimizers.space import MaskedNetwork, NetworkLayout, SearchSpace

__all__ = [
    "OPTIMIZERS",
    "MaskedNetwork",
    "NetworkLayout",
    "Optimizer",
    "SearchSpace",
    "get_optimizer_class",
    "make_optimizer",
    "maximize",
]
