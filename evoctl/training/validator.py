"""Model selection on validation episodes.

Periodic validation uses few episodes, and selects the best candidate of the current trial. Full validation uses more,
and selects the best candidate of the run.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from evoctl.arrays import Floats
from evoctl.controllers.architecture import Architecture
from evoctl.runs.settings import Settings
from evoctl.training.budget import check_target
from evoctl.training.constraints import merge_critical_scenarios
from evoctl.training.evaluator import FitnessEvaluator, Scores, ValidatedCandidate, ValidationResult, ranking_key
from evoctl.training.schedule import SeedStreams, TrainingSchedule
from evoctl.training.state import StopReason, TrainingState

# Training rollouts for each validation rollout, which bound the cost of validation.
_TRAINING_TO_PERIODIC_RATIO = 12
_TRAINING_TO_FULL_RATIO = 100
_VALIDATIONS_PER_STALL_LIMIT = 5

_TIGHT_MARGIN_RATIO = 0.9

_PERTURBATION_COUNT = 64
_RELATIVE_PERTURBATION = 1e-6  # a few units in the last place of a float32 weight


@dataclass(frozen=True)
class Validator:
    """Validates candidates, and records the outcome in the `state` that each method receives."""

    evaluator: FitnessEvaluator
    streams: SeedStreams
    settings: Settings
    schedule: TrainingSchedule

    def run_periodic_validation(self, state: TrainingState, candidates: Floats) -> None:
        """Evaluate `candidates` of the current trial, update its best, and schedule the next periodic validation."""
        trial = state.trial
        schedule = self.schedule
        generation = state.counters.generations
        episode_count = schedule.periodic_validation_episode_count
        scores = self._run_episodes(state, trial.architecture, candidates, episode_count)
        trial.validation_episode_steps = scores.nominal.step_count / scores.nominal.returns.size
        trial.critical_scenarios = merge_critical_scenarios(scores.critical_scenarios, trial.critical_scenarios)
        if scores.margin_ratios is not None:
            is_working = not all(
                result.is_failing for result in self.evaluator.compute_validation_results(scores, schedule)
            )
            # The search moves farthest after its first validation, and may lose wide margins before the second.
            may_be_tight = trial.best is None or bool(scores.margin_ratios.max() > _TIGHT_MARGIN_RATIO)
            trial.has_tight_margins = is_working and may_be_tight
        generation_rollouts = trial.optimizer.population * schedule.get_episode_count(trial.stage)
        affordable_interval = _TRAINING_TO_PERIODIC_RATIO * len(candidates) * episode_count // generation_rollouts
        stall_limit = trial.get_stall_limit(schedule, generation)
        sufficient_interval = min(generation // 4, stall_limit // _VALIDATIONS_PER_STALL_LIMIT)
        state.next_validation_generation = generation + max(affordable_interval, sufficient_interval)
        self.update_trial_best(state, candidates, scores)

    def update_trial_best(self, state: TrainingState, candidates: Floats, scores: Scores) -> None:
        """Offer the best of `candidates` to the current trial, given their `scores` on the periodic episodes."""
        periodic_count = self.schedule.periodic_validation_episode_count
        results = self.evaluator.compute_validation_results(scores, self.schedule)
        if math.isnan(state.initial_fitness):
            finite_fitnesses = (result.fitness for result in results if result.fitness > -math.inf)
            state.initial_fitness = min(finite_fitnesses, default=math.nan)
        best_result = max(results, key=ranking_key)
        state.best_periodic_result = max(best_result, state.best_periodic_result or best_result, key=ranking_key)
        best_row = candidates[results.index(best_result)]
        candidate = ValidatedCandidate(state.trial.architecture, best_row, best_result, periodic_count)
        state.trial.update_best(candidate, self.schedule, state.fitness_range)

        # Do not defer the full validation if it is the first, needs no further episodes, or has grown.
        full_count = self._get_full_episode_count(state)
        incumbent = state.best_candidate
        if incumbent is None or full_count == periodic_count or full_count > incumbent.episode_count:
            self._validate_trial_best(state)

    def run_full_validation(self, state: TrainingState) -> None:
        """Evaluate `state.trial.best` on the full validation set, and update the best candidate.

        After stage 0, also evaluate the trial's `secondary_candidate`, the moving average of the optimizer's solution,
        because `best` was selected on few episodes and its fitness is biased upward.
        """
        trial = state.trial
        self._validate_trial_best(state)
        if trial.stage and trial.secondary_candidate is not None:
            self.validate_candidate(state, trial.architecture, trial.secondary_candidate)

    def validate_candidate(self, state: TrainingState, architecture: Architecture, candidate: Floats) -> None:
        """Evaluate `candidate` on the full validation set, and update the best candidate."""
        episode_count = self._get_full_episode_count(state)
        self._update_best_candidate(state, self._evaluate_candidate(state, architecture, candidate, episode_count))

    def estimate_final_episode_count(self, state: TrainingState) -> int:
        """Return the maximum number of episodes that a periodic and a full validation of two candidates take now."""
        periodic_count = self.schedule.periodic_validation_episode_count
        full_count = self._get_full_episode_count(state)
        return 2 * periodic_count + (2 * full_count if full_count > periodic_count else 0)

    def _validate_trial_best(self, state: TrainingState) -> None:
        trial = state.trial
        if trial.best and not trial.is_best_validated:
            self._update_best_candidate(state, self._revalidate(state, trial.best, self._get_full_episode_count(state)))
            trial.is_best_validated = True

    def _update_best_candidate(self, state: TrainingState, candidate: ValidatedCandidate) -> None:
        """Replace the best candidate with `candidate` if that ranks higher on the same episodes."""
        schedule = self.schedule
        would_stop = check_target(candidate.result, self.settings, schedule) is StopReason.SCORE_CEILING
        if would_stop and schedule.confirm_solution:
            candidate = self._confirm_solution(state, candidate)
        if state.best_candidate is None:
            state.has_trial_improved = True
            state.best_candidate = candidate
            return
        incumbent = self._revalidate(state, state.best_candidate, candidate.episode_count)
        result, incumbent_result = (self._charge_for_size(state, item) for item in (candidate, incumbent))
        if result.fitness > incumbent_result.fitness + schedule.min_improvement * state.fitness_range:
            state.has_trial_improved = True
        state.best_candidate = candidate if ranking_key(result) > ranking_key(incumbent_result) else incumbent

    def _charge_for_size(self, state: TrainingState, candidate: ValidatedCandidate) -> ValidationResult:
        """Return the result of `candidate`, minus the gain that a network needs to replace a smaller controller."""
        if not candidate.architecture.space.layout:
            return candidate.result
        required_gain = self.schedule.min_network_gain * state.fitness_range
        return candidate.result._replace(fitness=candidate.result.fitness - required_gain)

    def _confirm_solution(self, state: TrainingState, solution: ValidatedCandidate) -> ValidatedCandidate:
        """Return `solution` with the result of a stricter validation, which detects rare failures.

        A deterministic task has one episode, in which only rounding can cause a failure, so the weights are perturbed.
        """
        if self.schedule.is_stochastic:
            return self._revalidate(state, solution, self.schedule.max_full_validation_episode_count)
        shape = (_PERTURBATION_COUNT, len(solution.candidate))
        perturbations = np.random.default_rng(0).uniform(-_RELATIVE_PERTURBATION, _RELATIVE_PERTURBATION, shape)
        copies = solution.architecture.space.clip(solution.candidate * (1 + perturbations))
        scores = self._run_episodes(state, solution.architecture, copies, 1)
        results = self.evaluator.compute_validation_results(scores, self.schedule)
        return replace(solution, result=min(solution.result, *results, key=ranking_key))

    def _get_full_episode_count(self, state: TrainingState) -> int:
        """Return the size of the full validation set, which doubles with the training rollouts and never shrinks."""
        affordable_count = 2 ** (state.counters.rollouts // _TRAINING_TO_FULL_RATIO).bit_length() // 2
        previous_count = state.best_candidate.episode_count if state.best_candidate else 0
        count: int = max(self.schedule.min_full_validation_episode_count, affordable_count, previous_count)
        return min(count, self.schedule.max_full_validation_episode_count)

    def _revalidate(
        self, state: TrainingState, validated: ValidatedCandidate, episode_count: int
    ) -> ValidatedCandidate:
        """Return `validated` with its result on `episode_count` episodes."""
        if validated.episode_count == episode_count:
            return validated
        return self._evaluate_candidate(state, validated.architecture, validated.candidate, episode_count)

    def _evaluate_candidate(
        self, state: TrainingState, architecture: Architecture, candidate: Floats, episode_count: int
    ) -> ValidatedCandidate:
        scores = self._run_episodes(state, architecture, candidate[None], episode_count)
        (result,) = self.evaluator.compute_validation_results(scores, self.schedule)
        return ValidatedCandidate(architecture, candidate, result, episode_count)

    def _run_episodes(
        self, state: TrainingState, architecture: Architecture, candidates: Floats, episode_count: int
    ) -> Scores:
        episodes = self.streams.get_validation_episodes(episode_count)
        scores = self.evaluator.score_for_validation(architecture, candidates, episodes, self.schedule)
        state.counters.validation_steps += scores.step_count
        return scores
