"""Ranking of validation results, and racing."""

import numpy as np
import pytest

from evoctl.rollouts.base import Episodes, RolloutResult
from evoctl.training.evaluator import ValidationResult, race_candidates, ranking_key

EPISODES = Episodes(0, 8)


def run_race(returns):
    """Race the rows of the table `returns`, in which every episode takes one step."""

    def run(candidates, episodes):
        selected = returns[candidates[:, 0], episodes.seed : episodes.seed + episodes.count]
        return RolloutResult(selected, selected.size, selected > 0)

    return race_candidates(run, np.arange(len(returns))[:, None], EPISODES)


def test_noise_free_race_eliminates_lower_half_and_estimates_its_returns():
    returns = np.arange(24.0)[:, None] + np.random.default_rng(0).normal(0, 100, 8)
    result = run_race(returns)
    assert result.step_count == 24 * 2 + 12 * 6
    assert result.returns == pytest.approx(returns)
    assert (result.successes == (returns > 0))[12:].all()


def test_noise_reduces_elimination_and_top_quartile_survives():
    generator = np.random.default_rng(0)
    saved_fractions = {}
    error_rates = {}
    for noise in (0.3, 1.0, 10.0):
        tables = generator.normal(size=(100, 24, 1)) + generator.normal(0, noise, (100, 24, 8))
        results = [run_race(table) for table in tables]
        saved_fractions[noise] = 1 - sum(result.step_count for result in results) / tables.size
        eliminated = np.array([result.returns for result in results])[:, :, -1] != tables[:, :, -1]
        top_quartile = tables.mean(axis=2).argsort(axis=1)[:, -6:]
        error_rates[noise] = np.take_along_axis(eliminated, top_quartile, axis=1).mean()
        assert not any(
            row[result.returns.mean(axis=1).argmax()] for row, result in zip(eliminated, results, strict=True)
        )
    assert saved_fractions[0.3] > 0.3 and saved_fractions[10.0] < 0.1
    assert max(error_rates.values()) < 0.05


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.filterwarnings("error")
def test_non_finite_return_does_not_affect_other_candidates(value):
    returns = np.tile(np.arange(12.0)[:, None], 8)
    returns[11, 0] = returns[10, 5] = value
    assert np.isfinite(run_race(returns).returns.mean(axis=1)).tolist() == [True] * 10 + [False] * 2
    assert not np.isfinite(run_race(np.full((12, 8), value)).returns).any()


def test_results_rank_by_fitness_then_score_ceiling_then_mean_return():
    expected = [
        ValidationResult(fitness=-np.inf, mean_return=-np.inf),
        ValidationResult(fitness=1.0, mean_return=8.0),
        ValidationResult(fitness=1.0, mean_return=9.0),
        ValidationResult(fitness=1.0, mean_return=1.0, is_at_score_ceiling=True),
        ValidationResult(fitness=2.0, mean_return=2.0),
    ]
    assert sorted([expected[index] for index in (4, 2, 3, 0, 1)], key=ranking_key) == expected
