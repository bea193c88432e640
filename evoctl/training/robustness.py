"""The robustness loss: how much worse a candidate does in stress episodes than in nominal ones.

A loss of 0.1 counts as 10% more cost. Each episode adds a bounded amount to it, so one that no candidate can win
multiplies every cost by about the same factor, and leaves the ranking to the others.
"""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from evoctl.arrays import Floats
from evoctl.graph import Program
from evoctl.plants.stress import Stress
from evoctl.rollouts.backends import create_training_backend
from evoctl.rollouts.base import Episodes, EpisodeSamples, ExecutionOptions, RolloutResult
from evoctl.rollouts.compiled import sample_latin_hypercube
from evoctl.rollouts.stress import add_stress_fractions, create_long_task, create_stressed_task
from evoctl.tasks.task import Task
from evoctl.training.worst_case import find_worst_episodes

_FAILURE_LOSS = 8.0  # one case of seven that fails in 5% of its episodes counts as 6% more cost
_COST_LOSS = 0.25  # times the asinh of the relative extra cost; above 0.7, a higher nominal cost could pay
_MAX_RELATIVE_COST = 1e4  # also of an episode whose return is not finite

_STRESS_SEED_OFFSET = 2**31  # above every seed stream
_HARD_SAMPLES_PER_CASE = 128
_EPISODES_PER_LONG_EPISODE = 64
_MIN_VALIDATION_LONG_EPISODES = 8  # fewer would leave SIMD lanes idle


class StressResult(NamedTuple):
    losses: Floats  # for each candidate
    rollout_count: int
    step_count: int


class StressRunner:
    """Runs the nominal and the stress episodes of `task` on the compiled path."""

    def __init__(self, task: Task, stress: Stress, options: ExecutionOptions) -> None:
        assert task.training_simulation
        self._task = task
        self._sample_count = task.training_simulation.sample_count
        stressed_task = create_stressed_task(task, stress)
        assert stressed_task.training_simulation and stressed_task.training_simulation.stress_effects
        self.simulation = stressed_task.training_simulation
        self._cases = list(stressed_task.training_simulation.stress_effects.level_names)
        self._backends = ExitStack()
        self.backend = self._backends.enter_context(closing(create_training_backend(stressed_task, options)))
        self._long_factor = stress.duration
        self.long_backend = None
        self.long_horizon = 0
        if long_task := create_long_task(task, stress):  # so few episodes are not worth sending to a cluster or a GPU
            self.long_horizon = long_task.horizon
            local_options = ExecutionOptions(None if options.ray else options.workers)
            self.long_backend = self._backends.enter_context(closing(create_training_backend(long_task, local_options)))

    def create_episodes(self, episodes: Episodes, cases: Sequence[str | None] = ()) -> Episodes:
        """Return `episodes` for `backend`, each in its one of `cases`. By default, all are nominal."""
        samples = episodes.samples or sample_latin_hypercube(episodes, self._sample_count)
        cases = cases or [None] * episodes.count
        return episodes._replace(samples=add_stress_fractions(samples, self.simulation, cases, episodes.seed))

    def compute_losses(
        self,
        program: Program,
        weights: Floats,
        episodes: Episodes,
        nominal_returns: Floats,
        *,
        hard_episodes: EpisodeSamples | None = None,
        is_validation: bool = False,
    ) -> StressResult:
        """Return the loss of each row of `weights`, from as many stress episodes as there are nominal `episodes`.

        The cases take turns, so that consecutive generations cover them all. `hard_episodes`, from
        `find_hard_episodes`, are one more case.
        """
        cases: list[str | None] = [*self._cases, *([None] if hard_episodes else [])]
        case_count = len(cases) + bool(self.long_backend)
        seed = episodes.seed + _STRESS_SEED_OFFSET
        weighted_results = []
        if cases:
            turns, case_indices = np.divmod(seed + np.arange(episodes.count), len(cases))
            episode_cases = [cases[index] for index in case_indices]
            stress_episodes = self.create_episodes(Episodes(seed, episodes.count, episodes.max_steps), episode_cases)
            if hard_episodes:
                assert stress_episodes.samples
                is_hard = case_indices == len(self._cases)
                rows = turns[is_hard] % len(hard_episodes.noise_keys)
                stress_episodes.samples.fractions[is_hard] = hard_episodes.fractions[rows]
                stress_episodes.samples.noise_keys[is_hard] = hard_episodes.noise_keys[rows]
            weighted_results.append((len(cases) / episodes.count, self.backend.run(program, weights, stress_episodes)))

        # A long episode is expensive, so most generations have none, and the others weight theirs accordingly.
        long_count = (seed + episodes.count) // _EPISODES_PER_LONG_EPISODE - seed // _EPISODES_PER_LONG_EPISODE
        long_weight = _EPISODES_PER_LONG_EPISODE / episodes.count
        if is_validation:
            long_count = max(long_count, _MIN_VALIDATION_LONG_EPISODES)
            long_weight = 1 / long_count
        if self.long_backend and long_count:
            result = self.long_backend.run(program, weights, Episodes(seed, long_count))
            # Any return between the nominal one, if all cost is transient, and its multiple is no loss.
            returns = np.minimum(
                np.maximum(result.returns, result.returns / self._long_factor), nominal_returns[:, None]
            )
            weighted_results.append((long_weight, result._replace(returns=returns)))

        losses = np.zeros(len(weights))
        for weight, result in weighted_results:
            losses += weight / case_count * _compute_episode_losses(result, nominal_returns).sum(axis=1)
        results = [result for _, result in weighted_results]
        return StressResult(
            losses, sum(result.returns.size for result in results), sum(result.step_count for result in results)
        )

    def find_hard_episodes(self, program: Program, weights: Floats, seed: int) -> EpisodeSamples | None:
        """Return episodes in which the controller fails: the worst nominal ones, and a sample of stress episodes.

        If the plant defines no success, return the worst nominal episodes. Return None if none fails.
        """

        def run_nominal(samples: EpisodeSamples) -> RolloutResult:
            episodes = self.create_episodes(Episodes(seed, len(samples.noise_keys), samples=samples))
            return self.backend.run(program, weights[None], episodes)

        assert self._task.training_simulation
        worst = find_worst_episodes(run_nominal, self._task.training_simulation, seed).samples
        candidates = add_stress_fractions(worst, self.simulation, [None] * len(worst.noise_keys), seed)
        if cases := self._cases * _HARD_SAMPLES_PER_CASE:
            stressed = self.create_episodes(Episodes(seed + _STRESS_SEED_OFFSET, len(cases)), cases).samples
            assert stressed
            candidates = EpisodeSamples(
                np.concatenate([candidates.fractions, stressed.fractions]),
                np.concatenate([candidates.noise_keys, stressed.noise_keys]),
            )
        episodes = Episodes(seed, len(candidates.noise_keys), samples=candidates)
        successes = self.backend.run(program, weights[None], episodes).successes
        rows = np.arange(len(worst.noise_keys)) if successes is None else np.flatnonzero(~successes[0])
        return EpisodeSamples(candidates.fractions[rows], candidates.noise_keys[rows]) if rows.size else None

    def close(self) -> None:
        self._backends.close()


def apply_losses(fitnesses: Floats, losses: Floats) -> Floats:
    """Return `fitnesses` with each cost multiplied, and each positive return divided, by exp(`losses`)."""
    with np.errstate(over="ignore"):
        return np.where(fitnesses == 0, -losses, fitnesses * np.exp(-np.sign(fitnesses) * losses))


def _compute_episode_losses(result: RolloutResult, nominal_returns: Floats) -> Floats:
    """Return the loss of each rollout in `result`. `nominal_returns` has the mean of each candidate."""
    with np.errstate(all="ignore"):
        extra_costs = nominal_returns[:, None] - result.returns
        relative_costs = np.where(extra_costs == 0, 0.0, extra_costs / abs(nominal_returns[:, None]))
    is_finite = np.isfinite(result.returns)
    relative_costs = np.where(is_finite, np.nan_to_num(relative_costs), np.inf).clip(-1, _MAX_RELATIVE_COST)
    has_failed = ~is_finite if result.successes is None else ~(result.successes & is_finite)
    losses: Floats = _COST_LOSS * np.arcsinh(relative_costs) + _FAILURE_LOSS * has_failed
    return losses
