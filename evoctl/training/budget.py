"""Stop criteria, and the division of a time budget among the phases of a run."""

import logging
import math
import time

from evoctl.rollouts.base import NO_DEADLINE, Deadline
from evoctl.runs.settings import Settings
from evoctl.tasks.probe import ProbeLimit
from evoctl.training.evaluator import FitnessEvaluator, ValidationResult
from evoctl.training.schedule import TrainingSchedule
from evoctl.training.state import Calibration, Counters, StopReason

# Fractions of the time budget, if the schedule enforces deadlines.
_PROBE_FRACTION = 0.15
_MAX_VALIDATION_FRACTION = 0.25  # reserved for the last validation
_MAX_TEST_FRACTION = 0.25  # reserved for the test episodes and the constant action
_CONSTANT_ACTION_FRACTION = 0.05
_GRACE_FRACTION = 0.05  # past the budget, for running episodes to end

_MIN_PROBE_SECONDS = 0.5
_MIN_TRAINING_SECONDS = 1.0  # so that a tiny budget on a fast environment still completes a generation
_MIN_GRACE_SECONDS = 2.0
_CONSTANT_ACTION_EPISODES = 10  # the minimum for the comparison

_progress_log = logging.getLogger("evoctl.progress")


def check_budget(counters: Counters, settings: Settings) -> StopReason | None:
    """Return which of the budgets in `settings` is exhausted, or None."""
    if counters.generations == settings.generations:
        return StopReason.GENERATIONS
    if settings.evaluations and counters.evaluations >= settings.evaluations:
        return StopReason.EVALUATIONS
    if settings.time and counters.seconds >= settings.time:
        return StopReason.TIME
    return None


def check_target(result: ValidationResult, settings: Settings, schedule: TrainingSchedule) -> StopReason | None:
    """Return why a candidate with `result` ends training early, or None if it does not."""
    if not result.meets_requirements:
        return None
    if settings.stop_at is not None:
        return StopReason.TARGET if result.mean_return >= settings.stop_at else None
    has_fixed_length = settings.generations and schedule.is_stochastic
    return StopReason.SCORE_CEILING if result.is_at_score_ceiling and not has_fixed_length else None


def get_budget_fraction(counters: Counters, settings: Settings) -> float:
    """Return the largest fraction that is consumed of any budget in `settings`, or 0 if there is none."""
    return max(
        counters.generations / (settings.generations or math.inf),
        counters.evaluations / (settings.evaluations or math.inf),
        counters.seconds / (settings.time or math.inf),
    )


def get_probe_limit(settings: Settings, calibration: Calibration | None) -> ProbeLimit:
    """Return the limit on measuring the task. A resumed run repeats the probe that its `calibration` records."""
    if calibration:
        return ProbeLimit(step_count=calibration.probe_step_limit)
    return ProbeLimit(max(_MIN_PROBE_SECONDS, _PROBE_FRACTION * settings.time) if settings.time else math.inf)


def estimate_calibration(evaluator: FitnessEvaluator, settings: Settings, schedule: TrainingSchedule) -> Calibration:
    """Return the calibration of a new run, with the approximate number of episodes that fit into `settings.time`."""
    episode_budget = 0
    if settings.time and schedule.enforce_deadlines:
        worker_seconds = max(settings.time, _MIN_TRAINING_SECONDS) * evaluator.worker_count
        episode_budget = math.ceil(worker_seconds / evaluator.episode_seconds)
    return Calibration(evaluator.task.timing.probe_step_limit, episode_budget)


class TimeBudget:
    """Divides `settings.time` among training, validation and the test, by setting the deadline of `evaluator`.

    It limits nothing without `settings.time` or `schedule.enforce_deadlines`.
    """

    def __init__(self, evaluator: FitnessEvaluator, settings: Settings, schedule: TrainingSchedule) -> None:
        self._evaluator = evaluator
        self._test_episode_count = schedule.test_episode_count
        self._is_limited = bool(settings.time and schedule.enforce_deadlines)
        self._seconds = settings.time or math.inf
        self._grace_seconds = max(_MIN_GRACE_SECONDS, _GRACE_FRACTION * self._seconds)
        self._end_time = math.inf
        self._earliest_deadline = math.inf

    def start_clock(self, elapsed_seconds: float) -> None:
        """Start the remainder of the budget, of which `elapsed_seconds` are already consumed."""
        now = time.perf_counter()
        self._end_time = now + self._seconds - elapsed_seconds
        self._earliest_deadline = now + _MIN_TRAINING_SECONDS

    def begin_training(self, validation_episode_count: int) -> None:
        """Set a deadline that leaves time for `validation_episode_count` episodes and the test."""
        if self._is_limited:
            seconds = validation_episode_count * self._evaluator.episode_seconds
            self._reserve_time(min(seconds, _MAX_VALIDATION_FRACTION * self._seconds) + self._estimate_test_seconds())

    def begin_validation(self) -> None:
        """Set a deadline that leaves half of the time that the test needs."""
        if self._is_limited:
            self._reserve_time(self._estimate_test_seconds() / 2)

    def has_training_time(self, validation_episode_count: int) -> bool:
        self.begin_training(validation_episode_count)
        return time.perf_counter() < self._evaluator.deadline.soft

    def begin_test(self, episode_count: int) -> int:
        """Return how many of `episode_count` test episodes fit into the remaining time, which may be none."""
        _progress_log.info("testing")
        if not self._is_limited:
            return episode_count
        remaining_seconds = self._end_time - time.perf_counter()
        episode_seconds = self._estimate_serial_episode_seconds()
        if episode_seconds > remaining_seconds + self._grace_seconds:
            return 0
        constant_action_seconds = _CONSTANT_ACTION_EPISODES * self._evaluator.episode_seconds
        if constant_action_seconds < remaining_seconds / 2:
            remaining_seconds -= constant_action_seconds
        return min(episode_count, max(1, int(max(remaining_seconds, _MIN_TRAINING_SECONDS) / episode_seconds)))

    def begin_baseline(self) -> bool:
        """Return whether there is time to compare the result with a constant action."""
        self._evaluator.deadline = NO_DEADLINE
        if not self._is_limited:
            return True
        now = time.perf_counter()
        end_time = max(self._end_time + self._grace_seconds / 2, now + _MIN_TRAINING_SECONDS)
        self._evaluator.deadline = Deadline(end_time, end_time + self._grace_seconds / 2)
        return now + _CONSTANT_ACTION_EPISODES * self._evaluator.episode_seconds < end_time

    def _reserve_time(self, seconds: float) -> None:
        hard_deadline = max(self._end_time, self._earliest_deadline) + self._grace_seconds
        self._evaluator.deadline = Deadline(max(self._end_time - seconds, self._earliest_deadline), hard_deadline)

    def _estimate_serial_episode_seconds(self) -> float:
        """Return the duration of an episode without workers, because the test starts in this process."""
        return self._evaluator.task.timing.step_seconds * self._evaluator.episode_steps

    def _estimate_test_seconds(self) -> float:
        baseline_seconds = max(
            _CONSTANT_ACTION_FRACTION * self._seconds, _CONSTANT_ACTION_EPISODES * self._evaluator.episode_seconds
        )
        seconds = self._test_episode_count * self._estimate_serial_episode_seconds() + baseline_seconds
        return min(seconds, _MAX_TEST_FRACTION * self._seconds)
