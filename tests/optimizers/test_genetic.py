import numpy as np
from scipy import stats

from evoctl.optimizers.genetic import (
    normalize_fitness,
    sample_cauchy,
    select_tournament_losers,
    select_tournament_winners,
)

FITNESS = np.array([2.0, 0.0, 3.0, 1.0])


def test_tournament_probabilities_match_closed_form():
    rng = np.random.default_rng(0)
    winners = select_tournament_winners(rng, FITNESS, 2, 4000)
    np.testing.assert_allclose(np.bincount(winners) / 4000, np.array([5, 1, 7, 3]) / 16, atol=0.03)
    losers = np.concatenate([select_tournament_losers(rng, FITNESS, 2, 1) for _ in range(2000)])
    np.testing.assert_allclose(np.bincount(losers) / 2000, np.array([1, 5, 0, 3]) / 9, atol=0.03)


def test_tournament_losers_are_distinct_and_exclude_best():
    assert sorted(select_tournament_losers(np.random.default_rng(0), FITNESS, 1000, 3)) == [0, 1, 3]


def test_normalized_failure_is_below_worst_finite_fitness():
    normalized = normalize_fitness(np.array([-np.inf, -1.5e308, 0, 1.5e308]))
    np.testing.assert_allclose(normalized, [0, 0, 0.5, 1], atol=1e-12)
    assert normalized[0] < normalized[1]


def test_cauchy_noise_follows_truncated_distribution():
    noise = sample_cauchy(np.random.default_rng(0), 20_000, half_width=0.3, limit=2)
    untruncated = stats.cauchy(scale=0.3)
    assert 1.9 < np.abs(noise).max() <= 2
    assert (
        stats.kstest(noise, lambda x: (untruncated.cdf(x) - untruncated.cdf(-2)) / (1 - 2 * untruncated.cdf(-2))).pvalue
        > 0.01
    )
