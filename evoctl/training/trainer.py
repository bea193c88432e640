"""The training loop: run a generation, validate, and decide whether to continue, restart or stop."""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from evoctl.blas import limit_blas_threads
from evoctl.controllers.architecture import Architecture
from evoctl.controllers.controller import Controller
from evoctl.controllers.spec import LQR_SPEC, PID_SPEC
from evoctl.errors import EvoctlError, InputError
from evoctl.optimizers import get_optimizer_class
from evoctl.rollouts.base import DeadlineExceeded, Episodes, EpisodeSamples, ExecutionOptions
from evoctl.rollouts.non_finite import describe_non_finite_source
from evoctl.runs.settings import Settings
from evoctl.tasks.task import Task
from evoctl.training.architectures import ArchitectureSet, CustomLaw, select_architectures
from evoctl.training.budget import TimeBudget, check_budget, check_target, estimate_calibration, get_budget_fraction
from evoctl.training.evaluator import FitnessEvaluator, ValidatedCandidate, ValidationResult
from evoctl.training.planner import TrialPlanner
from evoctl.training.schedule import SeedStreams, TrainingSchedule, create_schedule, scale_schedule
from evoctl.training.state import Calibration, GenerationRecord, StopReason, TrainingState
from evoctl.training.trial import Trial
from evoctl.training.validator import Validator
from evoctl.version import __version__

DIAGNOSTIC_EPISODES = Episodes(0, 16)  # to locate the source of a non-finite return

_BASELINE_FRACTION = 0.1  # of a budget, for each baseline on a rig
_MIN_BASELINE_GENERATIONS = 40
# A stalled trial gets more episodes if it is within this fraction of the fitness range of the best at stage 0.
_STAGE_ADVANCE_TOLERANCE = 0.01

_progress_log = logging.getLogger("evoctl.progress")


class Trainer:
    """An iterable that runs one generation per item.

    `state` holds all progress. Its `best_candidate` is always valid, so the caller may stop at any time.
    """

    def __init__(
        self,
        evaluator: FitnessEvaluator,
        architectures: ArchitectureSet,
        settings: Settings,
        schedule: TrainingSchedule,
        calibration: Calibration | None = None,
    ) -> None:
        """Create the first trial. `calibration` is that of a resumed run, whose schedule must be scaled as before."""
        calibration = calibration or estimate_calibration(evaluator, settings, schedule)
        self.task = evaluator.task
        self.evaluator = evaluator
        self.settings = settings
        self.schedule = scale_schedule(schedule, calibration.episode_budget)
        self.streams = SeedStreams(settings.seed)
        self.time_budget = TimeBudget(evaluator, settings, self.schedule)
        self.validator = Validator(evaluator, self.streams, settings, self.schedule)
        self.planner = TrialPlanner(architectures, settings, self.schedule)
        self.state = TrainingState(calibration, self.planner.create_first_trial())
        self.first_architecture = self.state.trial.architecture

    def __iter__(self) -> Iterator[GenerationRecord]:
        state = self.state
        counters = state.counters
        start_time = time.perf_counter() - counters.seconds
        self.time_budget.start_clock(counters.seconds)
        if not state.stop_reason and not state.trial.architecture.program.weights:
            yield self._validate_without_search(start_time)
        while not state.stop_reason:
            trial = state.trial
            median_return = best_return = math.nan
            try:
                median_return, best_return = self._run_generation()
            except DeadlineExceeded as error:
                self._finish_partial_generation(error)
            else:
                counters.seconds = time.perf_counter() - start_time
                estimated_return = median_return if self.schedule.compare_median_with_target else best_return
                try:
                    state.stop_reason = self._finish_generation(estimated_return)
                except DeadlineExceeded as error:
                    self._stop_without_validation(self._select_best_finished(error))
            counters.seconds = time.perf_counter() - start_time
            yield self._create_record(trial, median_return, best_return)

    def run_full_validation(self) -> None:
        """Update `state.best_candidate` from the current trial, as far as the time budget permits."""
        self.time_budget.begin_validation()
        try:
            self.validator.run_full_validation(self.state)
        except DeadlineExceeded:
            self._promote_trial_best()

    def create_best_controller(self) -> Controller | None:
        """Return the best candidate with its provenance, or None if no candidate has a finite fitness."""
        best = self.state.best_candidate
        if best is None or not math.isfinite(best.result.fitness):
            return None
        provenance = {
            "evoctl": __version__,
            "task": self.task.name,
            "max_steps": self.settings.max_steps,
            "hardware": dict(self.task.overrides),
            "stress": self.settings.to_dict()["stress"],
            "requirements": dict(self.task.requirements),
            "optimizer": get_optimizer_class(self.settings.optimizer).name,
            "seed": self.settings.seed,
            "generations": self.state.counters.generations,
            "evaluations": self.state.counters.evaluations,
            "validation_return": best.result.mean_return,
        }
        return best.architecture.create_controller(best.candidate, provenance)

    def close(self) -> None:
        self.evaluator.close()

    def _validate_without_search(self, start_time: float) -> GenerationRecord:
        """Validate the only candidate of a controller that has no weights, and stop. Return a record to checkpoint."""
        state = self.state
        self.validator.run_periodic_validation(state, state.trial.optimizer.space.start[None])
        state.stop_reason = StopReason.NO_WEIGHTS
        state.counters.seconds = time.perf_counter() - start_time
        assert state.best_periodic_result
        mean_return = state.best_periodic_result.mean_return
        return self._create_record(state.trial, mean_return, mean_return)

    # One generation

    def _run_generation(self) -> tuple[float, float]:
        """Run a generation of the current trial. Return the median and the maximum of its candidates' mean returns."""
        state = self.state
        trial = state.trial
        counters = state.counters
        self._log_phase("training")
        self.time_budget.begin_training(self.validator.estimate_final_episode_count(state))
        if trial.best is None and trial.optimizer.space.is_warm_start:
            self.validator.run_periodic_validation(state, trial.optimizer.space.start[None])
            trial.reset_improvement_threshold()  # the first samples are worse than the start, and recovery is progress
        episodes = self.streams.get_training_episodes(counters.episodes, self.schedule.get_episode_count(trial.stage))
        candidates, scores = trial.run_generation(self.evaluator, episodes, self.schedule)
        counters.generations += 1
        counters.evaluations += len(candidates)
        counters.episodes += episodes.count
        counters.rollouts += scores.rollout_count
        counters.steps += scores.step_count
        counters.operations += scores.step_count * self.evaluator.count_step_operations(trial.architecture)
        if not self.schedule.is_stochastic:  # the training episode is also the validation episode
            self.validator.update_trial_best(state, candidates, scores)
        sorted_returns = np.sort(scores.mean_returns)
        return float(sorted_returns[len(sorted_returns) // 2]), float(sorted_returns[-1])

    def _finish_generation(self, estimated_return: float) -> StopReason | None:
        """Validate if it is due, and handle a stall. Return the reason to stop, or None to continue."""
        state = self.state
        trial = state.trial
        stop_at = self.settings.stop_at
        self._log_phase("validating")
        budget_reason = self._check_budget()
        has_converged = trial.optimizer.has_converged
        self.time_budget.begin_validation()

        may_end_trial = budget_reason or has_converged or self._is_stalled() or self._has_baseline_used_its_budget()
        may_reach_target = stop_at is not None and estimated_return >= stop_at and not trial.warmup_generations_left
        is_due = may_end_trial or may_reach_target or state.counters.generations >= state.next_validation_generation
        if is_due and trial.secondary_candidate is not None:
            self.validator.run_periodic_validation(state, np.stack([trial.optimizer.best, trial.secondary_candidate]))
        if budget_reason or (not trial.is_best_validated and self._check_target(trial.best)):
            self.run_full_validation()

        if stop_reason := self._check_target(state.best_candidate) or budget_reason:
            return stop_reason
        if has_converged or self._is_stalled():
            return self._handle_stall()
        if self._has_baseline_used_its_budget():
            self.run_full_validation()
            self._start_next_trial()
            return None
        can_fine_tune = self.schedule.is_stochastic and not state.has_started_fine_tuning
        if can_fine_tune and get_budget_fraction(state.counters, self.settings) >= self.schedule.exploration_fraction:
            self._start_fine_tuning()
        return None

    def _create_record(self, trial: Trial, median_return: float, best_return: float) -> GenerationRecord:
        state = self.state
        counters = state.counters
        best = state.best_candidate
        validation_result = best.result if state.stop_reason and best else state.best_periodic_result
        assert validation_result
        return GenerationRecord(
            counters.generations,
            trial.index + 1,
            trial.architecture.spec,
            counters.evaluations,
            counters.steps,
            counters.seconds,
            median_return,
            best_return,
            validation_result.mean_return,
        )

    def _log_phase(self, phase: str) -> None:
        if self.schedule.log_phases:
            _progress_log.info(phase)

    # Stop criteria

    def _check_target(self, candidate: ValidatedCandidate | None) -> StopReason | None:
        reason = check_target(candidate.result, self.settings, self.schedule) if candidate else None
        # Surviving the episodes that max_steps truncates leaves nothing to improve, but does not solve the task.
        return StopReason.NO_IMPROVEMENT if reason is StopReason.SCORE_CEILING and self.task.is_shortened else reason

    def _check_budget(self) -> StopReason | None:
        counters = self.state.counters
        if self.settings.has_budget:
            has_time = self.time_budget.has_training_time(self.validator.estimate_final_episode_count(self.state))
            return check_budget(counters, self.settings) or (None if has_time else StopReason.TIME)
        schedule = self.schedule
        if self._is_below_target():
            is_exhausted = counters.operations >= 2 * schedule.default_max_operations
        else:
            is_exhausted = (
                counters.steps >= schedule.default_max_steps
                or counters.rollouts >= schedule.default_max_rollouts
                or counters.operations >= schedule.default_max_operations
            )
        return StopReason.DEFAULT_BUDGET if is_exhausted else None

    def _is_below_target(self) -> bool:
        """Return whether the best candidate has yet to reach `stop_at`, or to solve the task."""
        best = self.state.best_candidate
        return self.settings.stop_at is not None or best is None or best.result.is_solved is False

    def _has_exhausted_trials(self) -> bool:
        """Return whether the trial that is ending is the last one of a run without a budget."""
        state = self.state
        trial = state.trial
        schedule = self.schedule
        if trial.is_baseline:
            return False
        if self._is_below_target():
            return state.unimproved_trial_count >= 2 * schedule.max_unimproved_trials
        if trial.warm_start and state.best_candidate and state.best_candidate.result.is_solved:
            return True  # a network from scratch seldom beats one on top of a working baseline
        trial_count = bool(self.planner.architectures.baseline_specs) + state.search_trial_count + trial.is_search
        return state.unimproved_trial_count >= schedule.max_unimproved_trials or trial_count >= schedule.max_trials

    def _has_baseline_used_its_budget(self) -> bool:
        trial = self.state.trial
        if not (self.schedule.tune_baselines and trial.is_baseline) or trial.is_fine_tuning:
            return False
        if trial.is_competitive(self.schedule) and trial.optimizer.generation < _MIN_BASELINE_GENERATIONS:
            return False  # a small budget is better spent on one controller that works than on compiling several
        counters = self.state.counters
        fraction = counters.operations / self.schedule.default_max_operations
        if self.settings.has_budget:
            fraction = get_budget_fraction(counters, self.settings)
        return fraction >= _BASELINE_FRACTION * (trial.index + 1)

    # Restarts

    def _is_stalled(self) -> bool:
        trial = self.state.trial
        return trial.stall_generations >= trial.get_stall_limit(self.schedule, self.state.counters.generations)

    def _handle_stall(self) -> StopReason | None:
        """Give a promising trial more episodes, since noise may have stalled it. Restart any other, or stop."""
        state = self.state
        trial = state.trial
        self.run_full_validation()
        is_promising = self._is_promising()
        has_next_stage = trial.stage < trial.get_last_stage(self.schedule) and not trial.optimizer.has_converged
        if has_next_stage and (is_promising or trial.is_fine_tuning):
            trial.advance_stage(self._find_hard_episodes())
            if self.schedule.tune_baselines:
                # Its best was lucky on few episodes, and would hide the progress of this stage.
                trial.reset_improvement_threshold()
            return None
        has_improved = state.has_trial_improved or trial.is_baseline
        state.unimproved_trial_count = 0 if has_improved else state.unimproved_trial_count + 1
        if self._has_exhausted_trials() and not self.settings.has_budget:
            return StopReason.NO_IMPROVEMENT
        self._start_next_trial()
        return None

    def _is_promising(self) -> bool:
        """Return whether the stalled trial is worth more episodes."""
        state = self.state
        trial = state.trial
        is_close_to_best = self._record_stall()
        if trial.warm_start:
            best = state.best_candidate
            assert best
            return best.architecture is trial.architecture or best.result.is_solved is False or trial.is_fragile
        # The baselines are compared only after both have had all their episodes.
        return trial.is_competitive(self.schedule) and (is_close_to_best or trial.is_baseline)

    def _find_hard_episodes(self) -> EpisodeSamples | None:
        """Return episodes in which the current trial's best candidate fails, unless it mostly does or stress is off."""
        best = self.state.trial.best
        runner = self.evaluator.stress_runner
        if not (runner and best) or best.result.is_failing:
            return None
        seed = self.streams.get_training_episodes(self.state.counters.episodes, 1).seed
        return runner.find_hard_episodes(best.architecture.program, best.architecture.get_weights(best.candidate), seed)

    def _record_stall(self) -> bool:
        """Record the current trial's fitness. Return whether it is close to the best that has stalled at its stage."""
        state = self.state
        assert state.trial.best
        fitness = state.trial.best.result.fitness
        stage = state.trial.stage
        state.stall_fitnesses += [-math.inf] * (stage + 1 - len(state.stall_fitnesses))
        state.stall_fitnesses[stage] = max(fitness, state.stall_fitnesses[stage])
        return fitness >= state.stall_fitnesses[stage] - _STAGE_ADVANCE_TOLERANCE / (stage + 1) * state.fitness_range

    def _start_next_trial(self) -> None:
        state = self.state
        if state.trial.is_at_least_as_fit(state.best_suspended_trial) and not state.trial.optimizer.has_converged:
            state.best_suspended_trial = state.trial
        state.search_trial_count += state.trial.is_search
        state.trial = self.planner.create_next_trial(state)
        state.trial_count += 1
        state.has_trial_improved = False

    def _start_fine_tuning(self) -> None:
        """Continue with the best trial, whether it is the current one or a suspended one."""
        state = self.state
        self.run_full_validation()
        if state.best_suspended_trial and not state.trial.is_at_least_as_fit(state.best_suspended_trial):
            state.trial = state.best_suspended_trial
            state.best_suspended_trial = None
            state.trial.resume(self.schedule)
        state.trial.start_fine_tuning()
        state.has_started_fine_tuning = True

    # Deadlines

    def _finish_partial_generation(self, error: DeadlineExceeded) -> None:
        """Count the episodes that finished before the deadline, run the last validation, and stop."""
        assert error.result
        state = self.state
        trial = state.trial
        is_finished = ~np.isnan(error.result.returns)
        state.counters.generations += 1
        state.counters.evaluations += int(is_finished.any(axis=1).sum())
        state.counters.rollouts += int(is_finished.sum())
        state.counters.steps += error.result.step_count
        best_finished = self._select_best_finished(error)
        self._log_phase("validating")
        self.time_budget.begin_validation()
        try:
            if trial.secondary_candidate is not None:
                candidates = np.stack([trial.optimizer.best, trial.secondary_candidate])
                self.validator.run_periodic_validation(state, candidates)
            elif best_finished:
                self.validator.run_periodic_validation(state, best_finished.candidate[None])
            self.run_full_validation()
        except DeadlineExceeded as validation_error:
            best_finished = self._select_best_finished(validation_error) or best_finished
        self._stop_without_validation(best_finished)

    def _select_best_finished(self, error: DeadlineExceeded) -> ValidatedCandidate | None:
        """Return the candidate with the best mean over its finished episodes, or None if no mean is finite."""
        assert error.result and error.candidates is not None
        returns = np.ma.masked_invalid(error.result.returns)
        if not returns.count():
            return None
        index = int(returns.mean(axis=1).argmax())
        mean_return = float(returns[index].mean())
        result = ValidationResult(mean_return, mean_return)
        episode_count = int(returns[index].count())
        return ValidatedCandidate(self.state.trial.architecture, error.candidates[index], result, episode_count)

    def _stop_without_validation(self, fallback: ValidatedCandidate | None) -> None:
        """Stop at the deadline. `fallback` becomes the best candidate if none has been validated."""
        self._promote_trial_best()
        self.state.best_candidate = self.state.best_candidate or fallback
        if self.state.best_candidate is None:
            task = self.task
            raise InputError(
                f"No episode of {task.name} ended with a finite return within --time {self.settings.time:g}. A step "
                f"takes {task.timing.step_seconds:.3g} s, and an episode has up to {task.horizon:,} steps. "
                "Increase --time, or shorten the episodes with --max-steps."
            )
        self.state.stop_reason = StopReason.TIME

    def _promote_trial_best(self) -> None:
        """Accept the trial's best without a full validation, if no periodic validation had a better result."""
        state = self.state
        best = state.trial.best
        if best and not state.trial.is_best_validated and best.result == state.best_periodic_result:
            state.best_candidate = best


def create_trainer(
    task: Task, settings: Settings, law: CustomLaw | None = None, calibration: Calibration | None = None
) -> Trainer:
    """Return a trainer with the default architectures and schedule. `law` is a controller passed as a function."""
    architectures = select_architectures(task, settings, law)
    is_model_based = architectures.search_specs[0] in (LQR_SPEC, PID_SPEC) and task.is_rig and not settings.start_from
    schedule = create_schedule(task, settings.episodes, is_model_based=is_model_based)
    return Trainer(_create_evaluator(task, settings), architectures, settings, schedule, calibration)


def tune_architecture(
    task: Task, architecture: Architecture, settings: Settings, schedule: TrainingSchedule
) -> Controller:
    """Train `architecture` on `task` and return the best controller, without a run directory or a test.

    `settings` gives the budget, seed and optimizer. Derive `schedule` from `create_schedule(task)` with `replace`.
    """
    with closing(_create_evaluator(task, settings)) as evaluator, limit_blas_threads():
        trainer = Trainer(evaluator, ArchitectureSet.from_architecture(architecture), settings, schedule)
        for _ in trainer:
            pass
    assert trainer.state.best_candidate
    return architecture.create_controller(trainer.state.best_candidate.candidate)


def _create_evaluator(task: Task, settings: Settings) -> FitnessEvaluator:
    return FitnessEvaluator(task, ExecutionOptions(settings.workers, settings.device, settings.ray))


@contextmanager
def enter_training_context() -> Iterator[None]:
    """Limit BLAS threads, which compete with rollouts for cores, and treat a job scheduler's SIGTERM as Ctrl-C."""
    with limit_blas_threads(), ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous_handler or signal.SIG_DFL)
        yield


def make_no_candidate_error(task: Task) -> EvoctlError:
    """Return the error for a run in which no candidate had a finite return, with its source if that is known."""
    source = describe_non_finite_source(task, None, DIAGNOSTIC_EPISODES)
    return EvoctlError(f"No candidate had a finite return on {task.name}. {source or 'Check its rewards.'}")
