"""The state of training between two generations, and the record that each generation produces."""

import math
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from evoctl.training.evaluator import ValidatedCandidate, ValidationResult
from evoctl.training.trial import Trial

# Times the magnitude of the best fitness. Otherwise a very low initial fitness would hide every later improvement.
_MAX_FITNESS_RANGE_FACTOR = 2


class StopReason(StrEnum):
    """The values of `Trained.stopped`."""

    GENERATIONS = "ran its generations"
    EVALUATIONS = "used its evaluations"
    TIME = "ran out of time"
    TARGET = "reached its target"
    SCORE_CEILING = "solved every validation episode"
    NO_IMPROVEMENT = "stopped gaining"
    DEFAULT_BUDGET = "used its default budget"
    NO_WEIGHTS = "had nothing to tune"
    INTERRUPTED = "was interrupted"


class GenerationRecord(NamedTuple):
    """One generation: a row of history.csv, and the argument of the `progress` callback."""

    generation: int
    attempt: int  # the trial, counted from 1
    controller: str
    evaluations: int
    steps: int
    seconds: float
    median_return: float  # of the generation, on its training episodes
    best_return: float
    validation_return: float  # of the best candidate so far


class Calibration(NamedTuple):
    """Limits derived from wall time at the start of a run, which a resumed run must reuse. 0 means no limit."""

    probe_step_limit: int = 0
    episode_budget: int = 0


@dataclass
class Counters:
    """The cumulative cost of training, over all trials."""

    generations: int = 0
    evaluations: int = 0  # candidates
    episodes: int = 0  # seeds consumed from the training stream
    rollouts: int = 0
    steps: int = 0
    operations: int = 0  # of the plant and the controller in those steps, if the task is compiled
    validation_steps: int = 0
    seconds: float = 0.0


@dataclass
class TrainingState:
    """Everything that changes between generations. A checkpoint stores it by field name, nested fields included."""

    calibration: Calibration
    trial: Trial
    counters: Counters = field(default_factory=Counters)
    stop_reason: StopReason | None = None

    # Validation
    best_candidate: ValidatedCandidate | None = None  # by full validation; the result of training
    best_periodic_result: ValidationResult | None = None
    initial_fitness: float = math.nan  # the lowest finite fitness of the first validation
    next_validation_generation: int = 0

    # Restarts
    best_suspended_trial: Trial | None = None
    trial_count: int = 1
    search_trial_count: int = 0  # that have ended, without the baselines and the refinement
    unimproved_trial_count: int = 0  # consecutive
    has_trial_improved: bool = False  # whether the current trial has improved `best_candidate`
    has_started_fine_tuning: bool = False
    stall_fitnesses: list[float] = field(default_factory=list)  # by stage, the highest at which a trial has stalled

    @property
    def fitness_range(self) -> float:
        """The distance from the initial fitness to the best, which is the unit of improvements."""
        best = self.best_periodic_result.fitness if self.best_periodic_result else math.nan
        if best > self.initial_fitness:
            return min(best - self.initial_fitness, _MAX_FITNESS_RANGE_FACTOR * abs(best))
        return 0.0
