"""Fitness evaluation: rollouts of candidates, the failure penalty, the ranking of results, and racing."""

import functools
import math
import operator
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats, Mask
from evoctl.contract import ACTION, OBSERVATION, get_fallback_actions, get_float32_limits
from evoctl.controllers.architecture import Architecture
from evoctl.graph import Tracer
from evoctl.graph.passes import count_operations
from evoctl.optimizers import SearchSpace
from evoctl.plants.requirements import list_requirements
from evoctl.plants.stress import Stress
from evoctl.plants.tracing import trace_fast_episode
from evoctl.rollouts.backends import create_training_backend
from evoctl.rollouts.base import (
    NO_DEADLINE,
    DeadlineExceeded,
    Episodes,
    EpisodeSamples,
    ExecutionOptions,
    RolloutBackend,
    RolloutResult,
)
from evoctl.rollouts.evaluation import deduplicate_episodes
from evoctl.rollouts.stress import create_stressed_task
from evoctl.tasks.task import Task
from evoctl.training.constraints import ConstraintEvaluator, ConstraintScores, CriticalScenarios, convert_to_ranks
from evoctl.training.curriculum import create_easier_simulation
from evoctl.training.margin_loss import MAX_RATIO, MarginRatios, compute_margin_losses
from evoctl.training.robustness import StressRunner, apply_losses
from evoctl.training.schedule import TrainingSchedule, needs_jitter

_PENALTY_EPISODES = Episodes(2**27, 16)  # below every seed stream

_JITTER = Stress(delay=0, gain=1 + 1e-5, sensors=1, ranges=1, engage=False, period=1e-5, load=0, duration=1)
_MIN_WORKING_SUCCESS_RATE = 0.5
_MARGIN_CHECK_FRACTION = 0.4  # of a generation; the margins of a network cost more than its episodes

_RACE_FIRST_ROUND_DIVISOR = 4  # all candidates run this fraction of the episodes
_RACE_MIN_FIRST_ROUND_EPISODES = 2  # to estimate the noise
_RACE_MIN_CANDIDATES = 8
_RACE_STANDARD_ERRORS = 2.0


class ValidationResult(NamedTuple):
    """The metrics of one candidate on a set of validation episodes. Compare them by `ranking_key`."""

    fitness: float  # the mean return, minus the failure penalty, with the robustness loss
    mean_return: float
    is_at_score_ceiling: bool = False  # all episodes succeeded with equal returns, so no candidate can rank higher
    is_solved: bool | None = None  # None if the task defines no success
    is_failing: bool = False  # in so many episodes that a network is better trained from scratch
    meets_requirements: bool = True  # if not, `is_solved` is false too


# Higher is better. The fields after the first break ties.
ranking_key = operator.attrgetter("fitness", "is_at_score_ceiling", "mean_return")


@dataclass(frozen=True)
class ValidatedCandidate:
    architecture: Architecture
    candidate: Floats  # a point of the architecture's search space
    result: ValidationResult
    episode_count: int  # of the validation that gave `result`


class Scores(NamedTuple):
    """The result of some candidates. The arrays have an element for each."""

    nominal: RolloutResult
    mean_returns: Floats
    fitnesses: Floats
    rollout_count: int  # with the stress episodes
    step_count: int
    margin_ratios: Floats | None = None  # see MarginRatios
    meets_requirements: Mask | None = None  # None without requirements
    critical_scenarios: CriticalScenarios = []  # noqa: RUF012 (never modified)


def compute_mean_returns(result: RolloutResult) -> Floats:
    """Return the mean return of each candidate, or -inf where it is not finite, so that it ranks last."""
    with np.errstate(invalid="ignore", over="ignore"):
        means: Floats = result.returns.mean(axis=1)
    return np.where(np.isfinite(means), means, -np.inf)


def _get_typical_magnitude(returns: NDArray[np.floating]) -> float:
    return float(np.nan_to_num(np.abs(np.median(returns)), posinf=0.0))


def _create_scores(result: RolloutResult) -> Scores:
    mean_returns = compute_mean_returns(result)
    return Scores(result, mean_returns, mean_returns, result.returns.size, result.step_count)


def _merge_scores(scores: Scores, constrained: ConstraintScores) -> Scores:
    return scores._replace(
        fitnesses=constrained.fitnesses,
        meets_requirements=constrained.meets_requirements,
        critical_scenarios=constrained.critical_scenarios,
        step_count=scores.step_count + constrained.step_count,
    )


class FitnessEvaluator:
    """Runs candidates in the training backend of `task`, which compiles each architecture once."""

    def __init__(self, task: Task, options: ExecutionOptions) -> None:
        self.task = task
        self._options = options
        self.stress_runner = StressRunner(task, task.stress, options) if task.stress else None
        self._nominal_task = create_stressed_task(task, _JITTER) if needs_jitter(task) else task
        self._backend = (
            self.stress_runner.backend if self.stress_runner else create_training_backend(self._nominal_task, options)
        )
        simulation = task.training_simulation
        requirements = list_requirements(task.requirements)
        self.constraints = ConstraintEvaluator(task, options) if requirements else None
        written_metrics = {requirement.metric for requirement in requirements}
        self._margin_ratios = MarginRatios(simulation, written_metrics) if simulation and task.stress else None
        self._easier_backends: dict[float, RolloutBackend] = {}  # by difficulty
        self._operation_counts: dict[Architecture, int] = {}
        self.deadline = NO_DEADLINE
        # Means per episode, which each run with a deadline updates.
        self.episode_seconds = task.timing.step_seconds * task.timing.episode_steps
        self.episode_steps = float(task.timing.episode_steps)

    @property
    def worker_count(self) -> int:
        return self._backend.worker_count

    @functools.cached_property
    def constant_architecture(self) -> Architecture:
        """A controller whose weights are its actions. Its search space starts at the fallback actions."""
        contract = self.task.contract
        tracer = Tracer()
        tracer.add_input(OBSERVATION, len(contract.inputs))
        weights = tracer.add_weights("actions", len(contract.outputs), contract.action_type)
        tracer.add_output(ACTION, list(weights), contract.action_type)
        start = np.array(get_fallback_actions(contract))
        low, high = np.transpose([get_float32_limits(output) for output in contract.outputs])
        space = SearchSpace(start, np.ones(len(start)), low, high)
        return Architecture("constant", contract, tracer.build_program(), space)

    def count_step_operations(self, architecture: Architecture) -> int:
        """Return the approximate number of operations in one step of the closed loop, or 0 if it is not compiled."""
        if architecture not in self._operation_counts:
            simulation = self._nominal_task.training_simulation
            if self.stress_runner:
                simulation = self.stress_runner.simulation
            programs = [architecture.program, trace_fast_episode(simulation)] if simulation else []
            self._operation_counts[architecture] = sum(count_operations(program.roots) for program in programs)
        return self._operation_counts[architecture]

    def run(self, architecture: Architecture, candidates: Floats, episodes: Episodes) -> RolloutResult:
        """Run each row of `candidates` on each of the nominal `episodes`. Raise DeadlineExceeded at `self.deadline`."""
        return self._run_weights(architecture, candidates, architecture.get_weights(candidates), episodes)

    def score_returns(
        self, architecture: Architecture, candidates: Floats, episodes: Episodes, difficulty: float = 1.0
    ) -> Scores:
        """Return scores whose fitness is the mean return alone, on the version of the plant with `difficulty`."""
        if difficulty == 1:
            return _create_scores(
                self.run(architecture, candidates, deduplicate_episodes(episodes, self._nominal_task))
            )
        if difficulty not in self._easier_backends:
            assert self.task.training_simulation
            simulation = create_easier_simulation(self.task.training_simulation, difficulty)
            easier_task = replace(self.task, training_simulation=simulation)
            self._easier_backends[difficulty] = create_training_backend(easier_task, self._options._replace(ray=None))
        backend = self._easier_backends[difficulty]
        return _create_scores(backend.run(architecture.program, architecture.get_weights(candidates), episodes))

    def score_for_training(
        self,
        architecture: Architecture,
        candidates: Floats,
        episodes: Episodes,
        schedule: TrainingSchedule,
        difficulty: float = 1.0,
        hard_episodes: EpisodeSamples | None = None,
        *,
        check_margins: bool = False,
    ) -> Scores:
        """Return the scores of a generation. An easier version of the plant, below `difficulty` 1, has no stress."""
        if schedule.use_racing:
            scores = _create_scores(race_candidates(functools.partial(self.run, architecture), candidates, episodes))
        elif difficulty < 1:
            scores = self.score_returns(architecture, candidates, episodes, difficulty)
        else:
            margin_count = math.ceil(_MARGIN_CHECK_FRACTION * len(candidates)) if check_margins else 0
            return self._score(architecture, candidates, episodes, schedule, margin_count, hard_episodes=hard_episodes)
        return self._penalize_failures(scores, schedule)

    def score_for_validation(
        self, architecture: Architecture, candidates: Floats, episodes: Episodes, schedule: TrainingSchedule
    ) -> Scores:
        scores = self._score(architecture, candidates, episodes, schedule, len(candidates), is_validation=True)
        if not self.constraints:
            return scores
        weights = architecture.get_weights(candidates)
        constrained = self.constraints.score_for_validation(
            architecture.program, weights, scores.fitnesses, self._failure_penalty or 1.0
        )
        return _merge_scores(scores, constrained)

    def apply_constraints(
        self,
        architecture: Architecture,
        candidates: Floats,
        scores: Scores,
        schedule: TrainingSchedule,
        critical_scenarios: CriticalScenarios,
        generation: int,
    ) -> Scores:
        """Return the training `scores` of `candidates`, with the infeasible ones ranked last."""
        assert self.constraints
        constrained = self.constraints.score_for_training(
            architecture.program,
            architecture.get_weights(candidates),
            scores.fitnesses,
            self._failure_penalty or 1.0,
            critical_scenarios,
            generation,
        )
        if schedule.is_stochastic:  # only otherwise are fitnesses compared between generations
            constrained = constrained._replace(fitnesses=convert_to_ranks(constrained.fitnesses))
        return _merge_scores(scores, constrained)

    def compute_failure_penalties(self, result: RolloutResult, schedule: TrainingSchedule) -> Floats | float:
        """Return the amount to subtract from each candidate's mean return for its unsuccessful episodes.

        The return alone would trade a rare failure for a slightly lower cost, which is unacceptable on hardware.
        """
        if result.successes is None or not schedule.penalize_failures or not self._failure_penalty:
            return 0.0
        penalties: Floats = self._failure_penalty * (1 - result.successes.mean(axis=1))
        if result.cost_returns is not None:
            # A score may be the same for all failures, or reward failing early, so the cost replaces it in those.
            fallback_costs = self._fallback_result.cost_returns
            assert fallback_costs is not None
            cost_weight = self._failure_penalty / (_get_typical_magnitude(fallback_costs) or 1.0)
            with np.errstate(invalid="ignore"):
                replacements = np.nan_to_num(result.returns - cost_weight * result.cost_returns, nan=np.inf)
            penalties += np.where(result.successes, 0.0, replacements).mean(axis=1)
        return penalties

    def compute_validation_results(self, scores: Scores, schedule: TrainingSchedule) -> list[ValidationResult]:
        """Return the metrics of each candidate in `scores`."""
        results = self._summarize_scores(scores, schedule)
        if scores.meets_requirements is None:
            return results
        unmet = {"is_at_score_ceiling": False, "is_solved": False, "meets_requirements": False}
        pairs = zip(results, scores.meets_requirements, strict=True)
        return [result if is_met else result._replace(**unmet) for result, is_met in pairs]

    def close(self) -> None:
        for resource in (self.stress_runner or self._backend, *self._easier_backends.values()):
            resource.close()
        if self.constraints:
            self.constraints.close()

    def _summarize_scores(self, scores: Scores, schedule: TrainingSchedule) -> list[ValidationResult]:
        result = scores.nominal
        pairs = list(zip(scores.fitnesses.tolist(), scores.mean_returns.tolist(), strict=True))
        successes = self.task.get_successes(result.returns, result.successes)
        if successes is None:
            return [ValidationResult(*pair) for pair in pairs]
        has_first_return = result.returns == result.returns[:, :1]
        has_no_loss = scores.fitnesses == scores.mean_returns
        ceiling_flags = (schedule.has_score_ceiling & successes & has_first_return).all(axis=1) & has_no_loss
        rows = zip(pairs, ceiling_flags.tolist(), successes.mean(axis=1).tolist(), strict=True)
        is_solved = self.task.is_solved
        return [
            ValidationResult(fitness, mean, is_at_ceiling, is_solved(mean, rate), rate < _MIN_WORKING_SUCCESS_RATE)
            for (fitness, mean), is_at_ceiling, rate in rows
        ]

    def _score(
        self,
        architecture: Architecture,
        candidates: Floats,
        episodes: Episodes,
        schedule: TrainingSchedule,
        margin_count: int,
        *,
        hard_episodes: EpisodeSamples | None = None,
        is_validation: bool = False,
    ) -> Scores:
        """Return the scores of `candidates`, with the margins of the best `margin_count`."""
        weights = architecture.get_weights(candidates)
        result = self._run_weights(
            architecture, candidates, weights, deduplicate_episodes(episodes, self._nominal_task)
        )
        scores = self._penalize_failures(_create_scores(result), schedule)
        if not self.stress_runner:
            return scores
        stress = self.stress_runner.compute_losses(
            architecture.program,
            weights,
            episodes,
            scores.mean_returns,
            hard_episodes=hard_episodes,
            is_validation=is_validation,
        )
        fitnesses = apply_losses(scores.fitnesses, stress.losses)
        ratios = None
        if self._margin_ratios and margin_count:
            rows = np.argsort(-fitnesses, kind="stable")
            best_ratios = self._margin_ratios.compute(architecture.program, weights[rows[:margin_count]])
            if margin_count < len(rows) and np.median(best_ratios) == MAX_RATIO:
                # Equal ratios would leave the ranking to the cost, which leads farther into instability.
                other_ratios = self._margin_ratios.compute(architecture.program, weights[rows[margin_count:]])
                best_ratios = np.concatenate([best_ratios, other_ratios])
            ratios = np.full(len(weights), best_ratios.max())  # so that the others stay behind
            ratios[rows[: len(best_ratios)]] = best_ratios
            fitnesses = apply_losses(fitnesses, compute_margin_losses(ratios))
        return scores._replace(
            fitnesses=fitnesses,
            margin_ratios=ratios,
            rollout_count=scores.rollout_count + stress.rollout_count,
            step_count=scores.step_count + stress.step_count,
        )

    def _penalize_failures(self, scores: Scores, schedule: TrainingSchedule) -> Scores:
        return scores._replace(fitnesses=scores.fitnesses - self.compute_failure_penalties(scores.nominal, schedule))

    def _run_weights(
        self, architecture: Architecture, candidates: Floats, weights: Floats, episodes: Episodes
    ) -> RolloutResult:
        if self.stress_runner:
            episodes = self.stress_runner.create_episodes(episodes)
        if self.deadline is NO_DEADLINE:
            return self._backend.run(architecture.program, weights, episodes)
        start_time = time.perf_counter()
        try:
            result = self._backend.run(architecture.program, weights, episodes, deadline=self.deadline)
        except DeadlineExceeded as error:
            assert error.result
            self._update_episode_cost(error.result, time.perf_counter() - start_time)
            raise DeadlineExceeded(candidates, error.result) from None
        self._update_episode_cost(result, time.perf_counter() - start_time)
        return result

    @functools.cached_property
    def _fallback_result(self) -> RolloutResult:
        architecture = self.constant_architecture
        return self.run(architecture, architecture.space.start[None], _PENALTY_EPISODES)

    @functools.cached_property
    def _failure_penalty(self) -> float:
        """The magnitude of the return of the fallback action. It is at least 1 for a score, which is often 0 there."""
        result = self._fallback_result
        return max(_get_typical_magnitude(result.returns), 0.0 if result.cost_returns is None else 1.0)

    def _update_episode_cost(self, result: RolloutResult, seconds: float) -> None:
        if finished_count := int(np.count_nonzero(~np.isnan(result.returns))):
            self.episode_seconds = seconds / finished_count
            self.episode_steps = result.step_count / finished_count


def race_candidates(
    run: Callable[[Floats, Episodes], RolloutResult], candidates: Floats, episodes: Episodes
) -> RolloutResult:
    """Return the result of `run`, with inferior candidates eliminated after the first round of `episodes`.

    An eliminated candidate's remaining returns are estimates: the survivors' mean, plus its difference from them in
    the first round. Elimination depends only on returns, never on wall time.
    """
    first_count = max(_RACE_MIN_FIRST_ROUND_EPISODES, episodes.count // _RACE_FIRST_ROUND_DIVISOR)
    if episodes.count <= first_count or len(candidates) < _RACE_MIN_CANDIDATES:
        return run(candidates, episodes)
    first = run(candidates, episodes._replace(count=first_count, replayed=()))
    survivors = ~_select_eliminated(first.returns)
    remaining_episodes = episodes._replace(seed=episodes.seed + first_count, count=episodes.count - first_count)
    second = run(candidates[survivors], remaining_episodes)

    with np.errstate(invalid="ignore", over="ignore"):
        first_means = first.returns.mean(axis=1)
        is_finite = np.isfinite(second.returns).all(axis=1)
        reference = is_finite if is_finite.any() else ~is_finite
        offsets = first_means - first_means[survivors][reference].mean()
        second_returns = second.returns[reference].mean(axis=0) + offsets[:, None]
    second_returns[survivors] = second.returns
    successes = np.zeros((len(candidates), episodes.count), bool)
    if first.successes is not None:
        successes[:, :first_count] = first.successes
    if second.successes is not None:
        successes[survivors, first_count:] = second.successes
    has_successes = first.successes is not None or second.successes is not None
    return RolloutResult(
        np.hstack([first.returns, second_returns]),
        first.step_count + second.step_count,
        successes if has_successes else None,
    )


def _select_eliminated(returns: NDArray[np.floating]) -> NDArray[np.bool]:
    """Return a mask of the rows that are not finite, or are below the median and significantly below the top 25%."""
    is_finite = np.isfinite(returns).all(axis=1)
    if is_finite.sum() < 2:
        return np.zeros(len(returns), bool)
    finite_returns = returns[is_finite]
    with np.errstate(invalid="ignore", over="ignore"):
        means = finite_returns.mean(axis=1)
        # Subtract each episode's mean, because difficulty that all candidates share does not affect their ranks.
        noise = math.sqrt((finite_returns - finite_returns.mean(axis=0)).var(axis=1, ddof=1).mean())
        median, upper_quartile = np.quantile(means, [0.5, 0.75])
        threshold = min(median, upper_quartile - _RACE_STANDARD_ERRORS * noise / math.sqrt(returns.shape[1]))
    is_eliminated: NDArray[np.bool] = ~is_finite
    is_eliminated[is_finite] = means < threshold
    return is_eliminated
