"""Requirements as constraints of the search: feasible candidates rank first, and the others by their worst ratio.

A requirement must hold in the worst case, which a few random episodes underestimate. So each kind of requirement has a
fixed pool of scenarios at the corners of the declared ranges. Validation runs all of them. A generation runs only the
critical ones, in which good candidates have done worst, and searches a part of the pool for more.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from evoctl.arrays import Floats, Indices, Mask
from evoctl.graph import Program
from evoctl.linear.margins import MAX_CORNER_COUNT, REPORT_REFINEMENT_COUNT, MarginEvaluator
from evoctl.plants.monitoring import SAFE_RATIO, MonitoredSimulation, compute_search_ratio
from evoctl.plants.requirements import MARGIN_METRICS, Requirement, list_requirements
from evoctl.plants.simulation import Simulation
from evoctl.rollouts.backends import create_training_backend
from evoctl.rollouts.base import Episodes, EpisodeSamples, ExecutionOptions
from evoctl.tasks.task import Task
from evoctl.training.requirement_check import MARGIN_FIELDS
from evoctl.training.worst_case import sample_corner_episodes

type CriticalScenarios = list[list[int]]  # for each pool, the indices of its critical scenarios, the latest first

_POOL_SEED = 2**29  # in the validation stream, so no reported episode is in the pool
# The pool is much larger than the test, because a network's worst episodes are rare, and not at the corners.
_POOL_STEPS = 16_000_000  # over all episodes, within the next two limits
_MIN_POOL_SIZE = 1024
_MAX_POOL_SIZE = 16384
_GENERATIONS_PER_POOL_SEARCH = 128
_SCREENING_COUNT = 1024  # of the first scenarios; validation runs the others only if a candidate is feasible in these
_MAX_FAILED_CRITICAL_COUNT = 2  # more might all be unwinnable, and would displace those that rank the candidates

_INFEASIBLE_COST = 1e6  # times the cost of the fallback action
_TIE_BREAK_WEIGHT = 1e-6


class _Ranking(NamedTuple):
    max_ratio: float  # of a feasible candidate
    # A saturated actuator makes the worst ratio constant over a wide region. The mean over scenarios still has a slope.
    mean_weight: float


_VALIDATION_RANKING = _Ranking(SAFE_RATIO, 0.01)
# The optimizer converges to the boundary, so that lies inside the one of validation.
_TRAINING_RANKING = _Ranking(1 - 1.25 * (1 - SAFE_RATIO), 0.5)


class _Outcomes(NamedTuple):
    """Arrays of shape (candidates, scenarios)."""

    ratios: Floats  # the worst `compute_search_ratio` of the pool's requirements
    has_failed: Mask  # the episode failed, or the loop is unstable
    step_count: int = 0

    @property
    def surviving_ratios(self) -> Floats:
        return np.where(self.has_failed, 0.0, self.ratios)


class _ScenarioPool(Protocol):
    max_critical_count: int
    random_count: int  # of the scenarios that a generation runs besides the critical ones
    search_count: int  # of the scenarios that one generation searches

    def get_size(self, program: Program) -> int: ...

    def evaluate(self, program: Program, weights: Floats, indices: Indices) -> _Outcomes: ...

    def close(self) -> None: ...


class ConstraintScores(NamedTuple):
    fitnesses: Floats  # for each candidate: unchanged if it is feasible, and else below that of any feasible one
    meets_requirements: Mask  # for each candidate, perhaps without the safety margins
    critical_scenarios: CriticalScenarios  # for the next generation
    step_count: int


class _EpisodePool:
    """Episodes, for the response metrics and the limits."""

    max_critical_count = 6
    random_count = 6

    def __init__(self, task: Task, simulation: Simulation, options: ExecutionOptions) -> None:
        monitored = MonitoredSimulation(simulation, task.requirements, task.horizon, is_search=True)
        if options.ray:  # a second pool of workers would compete with the first for the cluster's CPUs
            options = ExecutionOptions()
        self._backend = create_training_backend(replace(task, training_simulation=monitored), options)
        size = min(max(_POOL_STEPS // task.horizon, _MIN_POOL_SIZE), _MAX_POOL_SIZE)
        self._samples = sample_corner_episodes(simulation, 1 if simulation.is_deterministic else size, _POOL_SEED)
        self.search_count = size // _GENERATIONS_PER_POOL_SEARCH

    def get_size(self, program: Program) -> int:
        return len(self._samples.noise_keys)

    def evaluate(self, program: Program, weights: Floats, indices: Indices) -> _Outcomes:
        samples = EpisodeSamples(self._samples.fractions[indices], self._samples.noise_keys[indices])
        result = self._backend.run(program, weights, Episodes(0, len(indices), samples=samples))
        assert result.successes is not None and result.cost_returns is not None
        is_finite = np.isfinite(result.returns) & np.isfinite(result.cost_returns)
        return _Outcomes(
            np.where(is_finite, result.returns, np.inf), ~(is_finite & result.successes), result.step_count
        )

    def close(self) -> None:
        self._backend.close()


class _CornerPool:
    """The nominal parameters and the corners of their ranges, for the margins."""

    max_critical_count = 2
    random_count = 0
    search_count = 17

    def __init__(self, simulation: Simulation, requirements: Sequence[Requirement]) -> None:
        self._simulation = simulation
        self._requirements = requirements
        self._evaluators: dict[int, tuple[Program, MarginEvaluator]] = {}  # by the id of the Program

    def get_size(self, program: Program) -> int:
        return self._get_evaluator(program).sample_count

    def evaluate(self, program: Program, weights: Floats, indices: Indices) -> _Outcomes:
        margins = self._get_evaluator(program).evaluate_samples(weights, indices, REPORT_REFINEMENT_COUNT)
        ratios = []
        for _, metric, _, limit in self._requirements:
            values = getattr(margins, MARGIN_FIELDS[metric])
            with np.errstate(divide="ignore"):
                ratio = values / limit if metric == "peak_sensitivity" else limit / values
            ratios.append(compute_search_ratio(ratio, metric))
        worst_ratios: Floats = np.nan_to_num(np.stack(ratios).max(axis=0), nan=np.inf, posinf=np.inf)
        return _Outcomes(worst_ratios, np.isinf(worst_ratios))

    def close(self) -> None:
        self._evaluators.clear()

    def _get_evaluator(self, program: Program) -> MarginEvaluator:
        if id(program) not in self._evaluators:
            self._evaluators[id(program)] = program, MarginEvaluator(self._simulation, program, MAX_CORNER_COUNT)
        return self._evaluators[id(program)][1]


class ConstraintEvaluator:
    """Ranks candidates under the requirements of `task`, which has at least one."""

    def __init__(self, task: Task, options: ExecutionOptions) -> None:
        simulation = task.training_simulation
        assert simulation
        requirements = list_requirements(task.requirements)
        margins = [item for item in requirements if item.metric in MARGIN_METRICS]
        self._pools: list[_ScenarioPool] = [_CornerPool(simulation, margins)] if margins else []
        if len(margins) < len(requirements):
            self._pools.append(_EpisodePool(task, simulation, options))

    def score_for_validation(
        self, program: Program, weights: Floats, fitnesses: Floats, cost_scale: float
    ) -> ConstraintScores:
        """Return the scores of `weights` on every scenario. `cost_scale` is the magnitude of a poor fitness."""
        sizes = [pool.get_size(program) for pool in self._pools]
        step_count = 0
        for max_count in (_SCREENING_COUNT, max(sizes)):
            outcomes = [
                pool.evaluate(program, weights, np.arange(min(size, max_count)))
                for pool, size in zip(self._pools, sizes, strict=True)
            ]
            scores = _create_scores(outcomes, fitnesses, cost_scale, _VALIDATION_RANKING)
            step_count += scores.step_count
            if max_count >= max(sizes) or not scores.meets_requirements.any():
                break
        worst_scenarios = [np.unique(outcome.surviving_ratios.argmax(axis=1)).tolist() for outcome in outcomes]
        return scores._replace(critical_scenarios=worst_scenarios, step_count=step_count)

    def score_for_training(
        self,
        program: Program,
        weights: Floats,
        fitnesses: Floats,
        cost_scale: float,
        critical_scenarios: CriticalScenarios,
        generation: int,
    ) -> ConstraintScores:
        """Return the scores of `weights` on `critical_scenarios`, which are empty at the start of a trial.

        `generation` selects the part of each pool in which the best candidate's worst scenario is searched.
        """
        pools = self._pools
        index_lists = [
            _select_scenarios(pool, pool.get_size(program), indices, generation)
            for pool, indices in zip(pools, critical_scenarios or [[]] * len(pools), strict=True)
        ]
        outcomes = [
            pool.evaluate(program, weights, np.array(indices)) for pool, indices in zip(pools, index_lists, strict=True)
        ]
        scores = _create_scores(outcomes, fitnesses, cost_scale, _TRAINING_RANKING)
        best_rows = np.argsort(-scores.fitnesses, kind="stable")[: (len(weights) + 1) // 2]
        step_count = scores.step_count
        next_scenarios = []
        for pool, indices, outcome in zip(pools, index_lists, outcomes, strict=True):
            # A scenario stays critical while it is the worst for some of the better candidates.
            use_counts = np.bincount(outcome.ratios[best_rows].argmax(axis=1), minlength=len(indices))
            kept = [indices[position] for position in np.argsort(-use_counts, kind="stable")]
            found: list[int] = []
            if (size := pool.get_size(program)) > len(indices):
                searched = (generation * pool.search_count + np.arange(min(pool.search_count, size))) % size
                search = pool.evaluate(program, weights[best_rows[:1]], searched)
                step_count += search.step_count
                found = searched[_select_new_scenarios(search, outcome, best_rows[0])].tolist()
            next_scenarios.append([*found, *kept])
        return scores._replace(critical_scenarios=next_scenarios, step_count=step_count)

    def close(self) -> None:
        for pool in self._pools:
            pool.close()


def merge_critical_scenarios(latest: CriticalScenarios, earlier: CriticalScenarios) -> CriticalScenarios:
    """Return the scenarios of `latest`, followed by the others of `earlier`, which may be empty."""
    pairs = zip(latest, earlier or [[]] * len(latest), strict=True)
    return [list(dict.fromkeys([*first, *second])) for first, second in pairs]


def convert_to_ranks(fitnesses: Floats) -> Floats:
    """Return the rank of each finite fitness.

    Weight decay and some optimizers use differences of fitness, and the gap to the infeasible would dominate them.
    """
    return np.where(np.isfinite(fitnesses), np.searchsorted(np.sort(fitnesses), fitnesses), -np.inf)


def _select_scenarios(pool: _ScenarioPool, size: int, critical_indices: list[int], generation: int) -> list[int]:
    """Return the distinct indices that `generation` runs: the latest critical ones, and then others in turn."""
    count = pool.max_critical_count + pool.random_count
    latest = list(dict.fromkeys(critical_indices))[: pool.max_critical_count]
    others = ((generation * pool.random_count + offset) % size for offset in range(count))
    return list(dict.fromkeys([*latest, *others]))[:count]


def _select_new_scenarios(search: _Outcomes, critical: _Outcomes, row: int) -> list[int]:
    """Return the columns of `search` in which the candidate `row` of `critical` does worse than it does there."""
    ratios = search.surviving_ratios[0]
    columns = [int(ratios.argmax())] if ratios.max() > critical.surviving_ratios[row].max() else []
    if search.has_failed.any() and critical.has_failed[row].sum() < _MAX_FAILED_CRITICAL_COUNT:
        columns.append(int(search.has_failed.argmax()))
    return columns


def _create_scores(
    outcomes: Sequence[_Outcomes], fitnesses: Floats, cost_scale: float, ranking: _Ranking
) -> ConstraintScores:
    """Return the scores for `outcomes`, where a candidate is feasible up to `ranking.max_ratio` and without a failure.

    A failure counts as worse than any ratio, since a controller that gives up meets every limit. Candidates that fail
    equally often rank by their fitness.
    """
    excesses = [np.log(np.maximum(outcome.surviving_ratios / ranking.max_ratio, 1)) for outcome in outcomes]
    log_ratios = np.max([excess.max(axis=1) for excess in excesses], axis=0)
    log_ratios += ranking.mean_weight * np.mean([excess.mean(axis=1) for excess in excesses], axis=0)
    failure_rates = np.max([outcome.has_failed.mean(axis=1) for outcome in outcomes], axis=0)
    relative_costs = 0.5 - np.arctan(fitnesses / cost_scale) / np.pi  # within (0, 1)
    violations = (1 - failure_rates) * log_ratios / (1 + log_ratios) + failure_rates * (1 + relative_costs)
    floor = -_INFEASIBLE_COST * cost_scale
    infeasible_fitnesses = floor * (1 + violations + _TIE_BREAK_WEIGHT * relative_costs)
    constrained = np.where(violations > 0, infeasible_fitnesses, np.maximum(fitnesses, floor))
    return ConstraintScores(
        np.where(np.isfinite(fitnesses), constrained, -np.inf),
        np.all([(outcome.ratios <= 1).all(axis=1) for outcome in outcomes], axis=0),
        [],
        sum(outcome.step_count for outcome in outcomes),
    )
