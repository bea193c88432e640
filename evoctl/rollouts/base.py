"""The interface of every rollout backend: which episodes to run, where, and what comes back.

A rollout is one row of weights on one episode.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats
from evoctl.errors import EvoctlError
from evoctl.graph import Program

DEVICES = ("cpu", "cuda")

# One record for each rollout. `faulty_input` is the first non-finite input at the first fault, or -1 if there is none.
SUMMARY = np.dtype(
    [("length", int), ("terminated", bool), ("fault_count", int), ("first_fault_step", int), ("faulty_input", int)]
)


class ExecutionOptions(NamedTuple):
    """Where rollouts run. No result depends on these."""

    workers: int | None = None  # None: all cores, with worker processes started only once they pay off
    device: str = "cpu"
    ray: str | None = None  # the address of a cluster


class EpisodeId(NamedTuple):
    """One episode of a batch. A Latin hypercube sample depends on the whole batch, so a seed alone does not suffice."""

    first_seed: int
    batch_size: int
    offset: int

    @property
    def seed(self) -> int:
        return self.first_seed + self.offset


class EpisodeSamples(NamedTuple):
    """All that is random in some episodes of a Plant."""

    fractions: Floats  # shape (episodes, sampled states and parameters); 0 and 1 are the ends of each range
    noise_keys: NDArray[np.uint32]  # shape (episodes,)


class Episodes(NamedTuple):
    """A reproducible set of episodes.

    The environment and reference backends reset with `seed`, `seed + 1`, and so on. The compiled backend draws one
    Latin hypercube from `seed` instead. On a Plant, `samples` overrides both.
    """

    seed: int
    count: int  # type: ignore[assignment]
    max_steps: int | None = None  # None: the task's horizon
    replayed: tuple[EpisodeId, ...] = ()  # earlier episodes, which replace the last few
    samples: EpisodeSamples | None = None

    def get_id(self, index: int) -> EpisodeId:
        replayed_index = index - (self.count - len(self.replayed))
        return self.replayed[replayed_index] if replayed_index >= 0 else EpisodeId(self.seed, self.count, index)


class Trajectory(NamedTuple):
    """One rollout. Each array has a row for each step."""

    observations: NDArray[np.float32]
    actions: NDArray[Any]
    rewards: Floats
    errors: Mapping[str, Floats]  # the values of `Plant.errors()`; empty for an environment


class RolloutResult(NamedTuple):
    """The outcome of some rollouts. Arrays have the shape (rows of weights, episodes)."""

    returns: NDArray[np.floating]
    step_count: int  # over all rollouts, up to the end of each
    successes: NDArray[np.bool] | None = None  # None if the task reports no success
    summaries: NDArray[np.void] | None = None  # SUMMARY records; the compiled backend has none
    trajectories: Sequence[Trajectory] = ()  # in the row-major order of `returns`, if they were recorded
    # Minus the sum of the costs, if `returns` is a Plant's `episode_score`. Otherwise None.
    cost_returns: NDArray[np.floating] | None = None

    def with_scores(self, scores: NDArray[np.floating] | None) -> RolloutResult:
        """Return this result with a Plant's `scores`, if it has any, as the returns."""
        return self if scores is None else self._replace(returns=scores, cost_returns=self.returns)

    def map_arrays(self, function: Callable[[NDArray[Any]], NDArray[Any]]) -> RolloutResult:
        """Return this result with `function` applied to each of its arrays."""
        return self._replace(
            returns=function(self.returns),
            successes=None if self.successes is None else function(self.successes),
            summaries=None if self.summaries is None else function(self.summaries),
            cost_returns=None if self.cost_returns is None else function(self.cost_returns),
        )


class Deadline(NamedTuple):
    """Two values of `time.perf_counter()`."""

    soft: float = math.inf  # no further episode starts
    hard: float = math.inf  # running episodes are aborted


NO_DEADLINE = Deadline()


class DeadlineExceeded(EvoctlError):
    """`result` has a row for each row of `candidates`, with a NaN return for each unfinished episode."""

    def __init__(self, candidates: Floats | None = None, result: RolloutResult | None = None) -> None:
        super().__init__("The time budget ran out.")
        self.candidates = candidates
        self.result = result


class RolloutBackend(Protocol):
    """Runs controllers on one task. It keeps its compiled code and environments until `close`."""

    @property
    def worker_count(self) -> int: ...

    def run(
        self,
        controller: Program,
        weights: Floats,
        episodes: Episodes,
        *,
        record: bool = False,
        deadline: Deadline = NO_DEADLINE,
    ) -> RolloutResult:
        """Run `controller` with each row of `weights` on each of `episodes`.

        `record` adds the trajectories. A backend that steps an environment raises DeadlineExceeded at `deadline`; the
        others are fast enough to ignore it.
        """

    def close(self) -> None: ...


def concatenate_results(results: Sequence[RolloutResult], shape: tuple[int, int]) -> RolloutResult:
    """Return one result of the given `shape` from `results`, which hold consecutive rollouts in row-major order."""

    def concatenate(arrays: Sequence[NDArray[Any] | None]) -> Any:
        return None if arrays[0] is None else np.concatenate(arrays, axis=None).reshape(shape)  # type: ignore[arg-type]

    returns, step_counts, successes, summaries, trajectories, cost_returns = zip(*results, strict=True)
    return RolloutResult(
        concatenate(returns),
        sum(step_counts),
        concatenate(successes),
        concatenate(summaries),
        [trajectory for part in trajectories for trajectory in part],
        concatenate(cost_returns),
    )


def record_fault(summary: np.void, step: int, observation: NDArray[np.float32]) -> None:
    """Count a step with a non-zero controller status in `summary`, and keep the cause of the first one."""
    if not summary["fault_count"]:
        is_finite = np.isfinite(observation)
        summary["first_fault_step"] = step
        summary["faulty_input"] = -1 if is_finite.all() else is_finite.argmin()
    summary["fault_count"] += 1
