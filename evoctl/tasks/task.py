"""A Task: what to control, and which simulators can run it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from evoctl.contract import Contract
from evoctl.errors import EvoctlError
from evoctl.plants.overrides import PlantOverrides
from evoctl.plants.requirements import RequirementTable
from evoctl.plants.simulation import Simulation
from evoctl.plants.stress import Stress
from evoctl.tasks.probe import Timing
from evoctl.user_code import wrap_user_errors

MIN_SOLVED_SUCCESS_RATE = 0.99  # for a task that has no reward threshold


Env = gymnasium.Env[Any, Any]


@dataclass(frozen=True)
class Task:
    """What to control. Its optional fields say what it can do, whether it is a Plant or an environment."""

    name: str
    make_env: Callable[[], Env]  # `verify` drives this, and so does every rollout that has no simulation
    contract: Contract
    horizon: int  # the maximum episode length, in steps
    training_simulation: Simulation | None = None  # equations that training can compile
    reference_simulation: Simulation | None = None  # equations that reported scores come from, in float64
    overrides: PlantOverrides = field(default_factory=dict)  # of parameters and effects
    threshold: float | None = None  # the mean return at which Gymnasium calls it solved
    has_time_limit: bool = True
    is_shortened: bool = False  # max_steps is below the task's declared episode length
    timing: Timing = Timing()  # noqa: RUF009 (immutable); measured only for a task that is not compiled
    notes: tuple[str, ...] = ()  # on its wrappers
    stress: Stress | None = None  # that training applies
    requirements: RequirementTable = field(default_factory=dict)

    @property
    def is_compiled(self) -> bool:
        return self.training_simulation is not None

    @property
    def trains_on_surrogate(self) -> bool:
        """Whether training uses a compiled model of an environment, in which scores are then measured."""
        return self.is_compiled and self.reference_simulation is None

    @property
    def is_deterministic(self) -> bool:
        """Whether all episodes are the same one."""
        return self.reference_simulation is not None and self.reference_simulation.is_deterministic

    @property
    def is_rig(self) -> bool:
        """Whether the task is a Plant that models a physical system, and is no benchmark with a fixed definition."""
        return self.reference_simulation is not None and self.reference_simulation.model.stress_testing

    def with_stress(self, stress: Stress | None) -> Task:
        """Return this task with `stress`, if it is a rig."""
        return replace(self, stress=stress if self.is_rig else None)

    def wrap_errors(self) -> AbstractContextManager[None]:
        return wrap_task_errors(self.name)

    def get_successes(self, returns: NDArray[np.floating], flags: NDArray[np.bool] | None) -> NDArray[np.bool] | None:
        """Return which episodes succeeded: the simulator's `flags`, or else `returns` against the threshold."""
        if flags is not None and not self.trains_on_surrogate:
            return flags
        return None if self.threshold is None else returns >= self.threshold

    def is_solved(self, mean_return: float, success_rate: float | None) -> bool | None:
        """Return whether these figures solve the task, or None if it defines no success."""
        if self.threshold is not None:
            return mean_return >= self.threshold
        return None if success_rate is None else success_rate >= MIN_SOLVED_SUCCESS_RATE


def wrap_task_errors(task_name: str, error_type: type[EvoctlError] = EvoctlError) -> AbstractContextManager[None]:
    """Return a context that turns an exception in the task's code into `error_type`, with the user's line."""
    return wrap_user_errors(f"The task {task_name}", error_type)
