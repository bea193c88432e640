"""A trial: one run of the optimizer between restarts. Networks have many local optima, so trials start differently."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from evoctl.arrays import Floats
from evoctl.controllers.architecture import Architecture
from evoctl.optimizers import MaskedNetwork, Optimizer
from evoctl.rollouts.base import EpisodeId, Episodes, EpisodeSamples, RolloutResult
from evoctl.training.curriculum import DIFFICULTIES
from evoctl.training.evaluator import FitnessEvaluator, Scores, ValidatedCandidate, compute_mean_returns
from evoctl.training.schedule import TrainingSchedule

MAX_GENERATION_ROLLOUTS = 2**24  # population x episodes

_MIN_HORIZON_FRACTION = 1 / 4  # the length of a warm-up episode, and the minimum of a truncated one
_TRUNCATION_FACTOR = 1.75  # times the mean length of a validation episode

_EASIER_VERSION_SUCCESS_RATE = 0.5  # over all rollouts of a generation, at which the next version follows

_STALL_GENERATIONS_PER_WEIGHT = 4  # of a linear baseline
_MAX_BASELINE_STALL_GENERATIONS = 40
_MAX_ROBUST_LOSS = 0.05
_STALL_LIMIT_GROWTH = 6
_REFINEMENT_STALL_FACTOR = 3
_FINE_TUNING_IMPROVEMENT_DIVISOR = 10  # the last improvements are small compared with the unavoidable cost

_WEIGHT_DECAY_STAGE_DIVISOR = 4
_MOVING_AVERAGE_GENERATIONS = 20


@dataclass
class Trial:
    """An optimizer and its progress. Each stage uses more training episodes per candidate than the previous one."""

    index: int
    preset_index: int  # in `schedule.presets`
    architecture: Architecture
    optimizer: Optimizer
    warm_start: ValidatedCandidate | None = None  # the baseline from which the network is initialized
    is_baseline: bool = False  # a PID, an LQR or a linear controller that a network may follow
    warmup_generations_left: int = 0
    cost_generations_left: int = 0  # after the warm-up; a cost has fewer local optima than an episode's score
    easier_versions_left: int = 0  # of the plant, to train on before the plant itself
    is_fine_tuning: bool = False  # whether it has received the second half of a budget
    stage: int = 0
    best: ValidatedCandidate | None = None  # on the periodic validation episodes
    is_best_validated: bool = True  # whether `best` has had its full validation
    last_improved_fitness: float = -math.inf
    stall_generations: int = 0  # since the last improvement
    # Validated with the optimizer's solution: the generation's best at stage 0, then a moving average of the solution.
    secondary_candidate: Floats | None = None
    validation_episode_steps: float = math.inf  # the mean length in the last periodic validation
    replay_episodes: list[EpisodeId] = field(default_factory=list)  # for the next generation
    has_tight_margins: bool = False  # in the last periodic validation; only then do generations check them
    hard_episodes: EpisodeSamples | None = None  # on which a search found `best` to fail
    critical_scenarios: list[list[int]] = field(default_factory=list)  # for the requirements; see constraints.py

    @property
    def is_search(self) -> bool:
        """Whether the trial starts from scratch, and is no baseline."""
        return not (self.is_baseline or self.warm_start)

    @property
    def is_fragile(self) -> bool:
        """Whether failures and small margins lower the fitness of `best` considerably."""
        result = self.best.result if self.best else None
        return result is not None and result.mean_return - result.fitness >= _MAX_ROBUST_LOSS * abs(result.mean_return)

    def is_competitive(self, schedule: TrainingSchedule) -> bool:
        """Return whether more generations can be worthwhile, which they are not for a baseline that will be beaten."""
        if not self.is_baseline or self.is_fine_tuning:
            return True
        result = self.best.result if self.best else None
        return bool(result and (result.is_at_score_ceiling or (schedule.tune_baselines and not result.is_failing)))

    def is_at_least_as_fit(self, other: Trial | None) -> bool:
        if self.best is None or other is None or other.best is None:
            return self.best is not None
        return self.best.result.fitness >= other.best.result.fitness

    def get_last_stage(self, schedule: TrainingSchedule) -> int:
        has_working_start = schedule.tune_baselines and not (self.is_search or self.is_fine_tuning)
        if has_working_start and not (self.warm_start and self.is_fragile):
            return min(1, len(schedule.stage_episode_counts) - 1)  # a robust loop gains little from more episodes
        rollout_count = self.optimizer.population * (schedule.fine_tuning_episode_count or 0)
        has_fine_tuning_stage = self.is_fine_tuning and 0 < rollout_count <= MAX_GENERATION_ROLLOUTS
        return len(schedule.stage_episode_counts) - (0 if has_fine_tuning_stage else 1)

    def get_stall_limit(self, schedule: TrainingSchedule, generation_count: int) -> int:
        """Return the number of generations without improvement after which this trial is stalled.

        For stochastic tasks the limit grows with the square root of `generation_count`.
        """
        if not schedule.is_stochastic:
            return schedule.max_stall_generations
        if not self.is_competitive(schedule):
            size = self.architecture.space.size
            limit = min(_MAX_BASELINE_STALL_GENERATIONS, schedule.max_stall_generations)
            if schedule.tune_baselines:  # many gains take long to become stable together
                limit = max(limit, 2 * size)
            return min(limit, _STALL_GENERATIONS_PER_WEIGHT * size)
        if schedule.tune_baselines and not self.is_fine_tuning:  # the baselines' generations say nothing of this trial
            generation_count = self.optimizer.generation
        limit = max(schedule.max_stall_generations, math.isqrt(_STALL_LIMIT_GROWTH * generation_count))
        is_final_stage = self.is_fine_tuning and self.stage == self.get_last_stage(schedule)
        return limit * _REFINEMENT_STALL_FACTOR if self.warm_start or is_final_stage else limit

    def run_generation(
        self, evaluator: FitnessEvaluator, new_episodes: Episodes, schedule: TrainingSchedule
    ) -> tuple[Floats, Scores]:
        """Ask, evaluate and tell. Return the candidates and their scores."""
        candidates = self.optimizer.ask()
        episodes = self._select_episodes(new_episodes, schedule, evaluator.task.horizon)
        difficulty = DIFFICULTIES[-self.easier_versions_left] if self.easier_versions_left else 1.0
        if self.warmup_generations_left or self.cost_generations_left:
            if self.warmup_generations_left:
                self.warmup_generations_left -= 1
            else:
                self.cost_generations_left -= 1
            scores = evaluator.score_returns(self.architecture, candidates, episodes, difficulty)
            if (cost_returns := scores.nominal.cost_returns) is not None:
                scores = scores._replace(fitnesses=compute_mean_returns(scores.nominal._replace(returns=cost_returns)))
        else:
            self.stall_generations += 1
            scores = evaluator.score_for_training(
                self.architecture,
                candidates,
                episodes,
                schedule,
                difficulty,
                self.hard_episodes,
                check_margins=self.has_tight_margins,
            )
            if self.easier_versions_left:
                self._advance_curriculum(scores.nominal, schedule)
            # An easier plant has no requirements, but a deterministic generation is also a validation.
            if evaluator.constraints and (difficulty == 1 or not schedule.is_stochastic):
                scores = evaluator.apply_constraints(
                    self.architecture, candidates, scores, schedule, self.critical_scenarios, self.optimizer.generation
                )
                self.critical_scenarios = scores.critical_scenarios
        fitnesses = scores.fitnesses
        self.optimizer.tell(fitnesses - self._compute_weight_decay(candidates, fitnesses, schedule))

        if schedule.is_stochastic:
            self.secondary_candidate = self._select_secondary_candidate(candidates, fitnesses)
        self.replay_episodes = _select_replay_episodes(episodes, scores.nominal, schedule)
        is_tied = schedule.advance_stage_on_ties and scores.mean_returns.min() == scores.mean_returns.max()
        if is_tied and self.stage < self.get_last_stage(schedule):
            self.stage += 1  # the episodes were too few to distinguish any two candidates
        return candidates, scores

    def update_best(self, candidate: ValidatedCandidate, schedule: TrainingSchedule, fitness_range: float) -> None:
        """Replace `best` with `candidate` unless it is less fit, and reset the stall count if it is an improvement."""
        fitness = candidate.result.fitness
        if self.best is None or fitness >= self.best.result.fitness:
            self.best = candidate
            self.is_best_validated = False
        min_improvement = schedule.min_improvement
        if self.is_fine_tuning:
            min_improvement /= _FINE_TUNING_IMPROVEMENT_DIVISOR
        if fitness > self.last_improved_fitness + min_improvement * fitness_range:
            self.last_improved_fitness = fitness
            self.stall_generations = 0

    def reset_improvement_threshold(self) -> None:
        """Count the next validation as an improvement, whatever its fitness."""
        self.last_improved_fitness = -math.inf

    def advance_stage(self, hard_episodes: EpisodeSamples | None) -> None:
        self.hard_episodes = hard_episodes
        self.stage += 1
        self.stall_generations = 0
        self.secondary_candidate = None

    def resume(self, schedule: TrainingSchedule) -> None:
        """Prepare a suspended trial to continue. It restarts below the last stage, which affords more generations."""
        self.stage = min(self.stage, max(0, self.get_last_stage(schedule) - 1))
        self.replay_episodes = []

    def start_fine_tuning(self) -> None:
        self.is_fine_tuning = True
        self.stall_generations = 0

    def _advance_curriculum(self, result: RolloutResult, schedule: TrainingSchedule) -> None:
        """Continue with the next version of the plant once the population succeeds on this one, or before a stall."""
        is_mastered = result.successes is not None and result.successes.mean() >= _EASIER_VERSION_SUCCESS_RATE
        if is_mastered or self.stall_generations >= schedule.max_stall_generations - 1:
            self.easier_versions_left -= 1
            self.stall_generations = 0

    def _select_episodes(self, new_episodes: Episodes, schedule: TrainingSchedule, horizon: int) -> Episodes:
        """Return `new_episodes` with this generation's step limit and replayed episodes."""
        min_steps = math.ceil(_MIN_HORIZON_FRACTION * horizon)
        if self.warmup_generations_left:
            return new_episodes._replace(max_steps=min_steps)
        step_limit = max(min_steps, math.ceil(_TRUNCATION_FACTOR * min(self.validation_episode_steps, horizon)))
        max_steps = step_limit if schedule.truncate_episodes and step_limit < horizon else None
        return Episodes(new_episodes.seed, new_episodes.count, max_steps, tuple(self.replay_episodes))

    @functools.cached_property
    def _inverse_variances(self) -> Floats:
        """Of the prior on each weight. A preset with large steps widens the prior."""
        return np.maximum(self.architecture.space.scale, self.optimizer.space.scale / 2) ** -2

    def _compute_weight_decay(self, candidates: Floats, fitnesses: Floats, schedule: TrainingSchedule) -> Floats:
        """Return each candidate's L2 penalty, without which weights grow until every unit saturates.

        It is proportional to the fitness range of the best quartile, so it vanishes as the population converges.
        """
        space = self.optimizer.space
        sorted_fitnesses = np.sort(fitnesses)
        upper_quartile = float(sorted_fitnesses[3 * (len(fitnesses) - 1) // 4])
        has_decay = math.isfinite(upper_quartile) and not self.architecture.space.is_warm_start
        quartile_range = float(sorted_fitnesses[-1]) - upper_quartile if has_decay else 0.0
        offsets = candidates - space.start
        squared_norms = np.square(offsets, out=offsets).dot(self._inverse_variances)
        coefficient = schedule.weight_decay / _WEIGHT_DECAY_STAGE_DIVISOR**self.stage * quartile_range / space.size
        penalties: Floats = coefficient * squared_norms
        return penalties

    def _select_secondary_candidate(self, candidates: Floats, fitnesses: Floats) -> Floats:
        """Return the generation's best, or near an optimum a moving average, which cancels the sampling noise."""
        # An average of evolved topologies would have the union of their connections.
        if not (self.stage or self.warm_start) or isinstance(self.architecture.space.layout, MaskedNetwork):
            generation_best: Floats = candidates[fitnesses.argmax()]
            return generation_best
        solution = self.optimizer.best
        average = self.secondary_candidate
        return solution if average is None else average + (solution - average) / _MOVING_AVERAGE_GENERATIONS


def _select_replay_episodes(episodes: Episodes, result: RolloutResult, schedule: TrainingSchedule) -> list[EpisodeId]:
    """Return the episodes with the highest variance over candidates. A rare failure would seldom affect the ranks."""
    max_count = int(schedule.replay_fraction * result.returns.shape[1])
    if not max_count or (schedule.replay_failures_only and result.successes is None):
        return []
    with np.errstate(invalid="ignore", over="ignore"):
        indices = np.argsort(-result.returns.std(axis=0), kind="stable")
    if schedule.replay_failures_only and result.successes is not None:
        indices = indices[~result.successes[:, indices].all(axis=0)]
    return [episodes.get_id(index) for index in indices[:max_count].tolist()]
