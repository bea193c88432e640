from dataclasses import replace

import numpy as np
import pytest

from evoctl.analysis.baselines import compare_with_baselines
from evoctl.analysis.trajectories import Trajectories

INFEASIBLE_REASONS = {"PID": "No PID.", "LQR": "No LQR."}


def create_trajectories(cost, success_rate=1.0):
    return Trajectories(None, None, {}, np.full(100, -float(cost)), np.arange(100) < 100 * success_rate)


@pytest.mark.parametrize(
    ("pid", "lqr", "winner", "headline", "first_line"),
    [
        (
            create_trajectories(12),
            create_trajectories(9),
            "LQR",
            "The LQR beats the evolved",
            "The LQR costs 10% less (9 against 10).",
        ),
        (
            create_trajectories(8),
            create_trajectories(9),
            "PID",
            "The PID and the LQR beat the evolved",
            "The PID costs 20% less",
        ),
        (
            create_trajectories(12),
            create_trajectories(11),
            "Evolved",
            "The evolved controller beats the LQR and the PID",
            "10% more",
        ),
        (
            create_trajectories(12),
            create_trajectories(9, 0.5),
            None,
            "The LQR is better than",
            "in 50.0% of episodes against 100.0%",
        ),
        (create_trajectories(10), create_trajectories(11), None, "The PID does not differ", "the same return"),
        (
            create_trajectories(np.nan, 0.5),
            create_trajectories(1, 0),
            "Evolved",
            "The evolved controller beats the PID.",
            "The PID",
        ),
        (create_trajectories(5, 0), create_trajectories(50, 0), "Evolved", "Neither baseline", "No "),
    ],
)
def test_best_baseline_outcome_is_reported_first(pid, lqr, winner, headline, first_line):
    comparison = compare_with_baselines(
        "Evolved", create_trajectories(10), {"PID": pid, "LQR": lqr}, INFEASIBLE_REASONS
    )
    assert comparison.winner == winner
    assert comparison.headline.startswith(headline)
    assert first_line in comparison.lines[0]


def test_insignificant_difference_has_no_winner():
    noisy = Trajectories(None, None, {}, np.tile([-5.0, -15.6], 50), np.ones(100, bool))
    comparison = compare_with_baselines("Evolved", create_trajectories(10), {"PID": noisy}, INFEASIBLE_REASONS)
    assert comparison.winner is None
    assert "not significant" in comparison.lines[0]


def test_cost_difference_is_significant_despite_one_failed_episode():
    costs = np.random.default_rng(0).uniform(5, 15, 200)
    subject = Trajectories(None, None, {}, -costs, np.ones(200, bool))
    baseline = Trajectories(None, None, {}, -1.05 * costs - 1000 * (np.arange(200) == 0), np.arange(200) > 0)
    comparison = compare_with_baselines("Evolved", subject, {"PID": baseline}, {})
    assert comparison.winner == "Evolved"
    cost_sentence, success_sentence = comparison.lines[0].split(". ")
    assert "significant" not in cost_sentence
    assert success_sentence.endswith("99.5% of episodes against 100.0%, which is not significant.")


# Two-sided binomial probabilities: 2 / 2**5 is over 5%, and 2 / 2**6 is under it.
@pytest.mark.parametrize(("failure_count", "is_significant"), [(1, False), (5, False), (6, True)])
def test_success_difference_counts_only_if_mcnemar_test_rejects(failure_count, is_significant):
    perfect = create_trajectories(10)
    failing = create_trajectories(10, (100 - failure_count - 0.5) / 100)
    assert compare_with_baselines("Evolved", perfect, {"PID": failing}, {}).winner == (
        "Evolved" if is_significant else None
    )
    assert compare_with_baselines("Evolved", failing, {"PID": perfect}, {}).winner == (
        "PID" if is_significant else None
    )


def test_single_success_does_not_make_baseline_infeasible():
    baselines = {"PID": create_trajectories(10, 0)}
    assert compare_with_baselines("Evolved", create_trajectories(10, 0.005), baselines, {}).winner is None


@pytest.mark.parametrize(("is_exact", "winner"), [(True, "PID"), (False, None)])
def test_one_episode_decides_only_on_deterministic_plant(is_exact, winner):
    subject, baseline = (create_trajectories(cost) for cost in (10, 9))
    subject, baseline = (replace(item, returns=item.returns[:1], successes=None) for item in (subject, baseline))
    assert compare_with_baselines("Evolved", subject, {"PID": baseline}, {}, is_exact=is_exact).winner == winner


def test_consistent_difference_under_one_percent_has_no_winner():
    comparison = compare_with_baselines("Evolved", create_trajectories(10), {"PID": create_trajectories(9.95)}, {})
    assert (comparison.winner, comparison.lines[0].endswith("negligible.")) == (None, True)
