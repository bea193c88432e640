"""The baseline controllers, a PID and an LQR tuned on the plant's cost, and their comparison with a run's controller.

Both are ordinary controllers, so they have the same sensors, delays and episodes as an evolved one. They are tuned on
the training and validation episodes, which are disjoint from the reported ones.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from evoctl.analysis.metrics import format_number
from evoctl.analysis.trajectories import Trajectories
from evoctl.arrays import Floats
from evoctl.controllers.controller import Controller
from evoctl.controllers.spec import LQR_SPEC, PID_SPEC
from evoctl.linear.architectures import build_plant_architecture
from evoctl.runs.settings import Settings
from evoctl.tasks.task import Task
from evoctl.training.schedule import create_schedule
from evoctl.training.trainer import tune_architecture

DEFAULT_GENERATIONS = 400
SIGNIFICANCE_LEVEL = 0.05  # two-sided
MIN_RETURN_DIFFERENCE = 0.01  # relative; a paired test also detects differences that are too small to matter

_PERMUTATION_COUNT = 2000


def tune_pid(task: Task, *, generations: int = DEFAULT_GENERATIONS) -> Controller:
    """Return a tuned float32 controller of the `pid` family."""
    return _tune_baseline(PID_SPEC, task, generations)


def tune_lqr(task: Task, *, generations: int = DEFAULT_GENERATIONS) -> Controller:
    """Return a tuned float32 controller of the `lqr` family. Raise InputError if `task` permits none."""
    return _tune_baseline(LQR_SPEC, task, generations)


def _tune_baseline(spec: str, task: Task, generations: int) -> Controller:
    """Return the best controller `spec` of a search for `generations` generations, under the stress of `task`."""
    architecture = build_plant_architecture(spec, task.contract, task.training_simulation, "float32")
    schedule = create_schedule(task, is_model_based=True)
    if schedule.is_stochastic:  # within so few generations, one long trial does better than restarts
        validation_count = schedule.periodic_validation_episode_count
        schedule = replace(schedule, max_stall_generations=80, max_full_validation_episode_count=validation_count)
    return tune_architecture(task, architecture, Settings(generations=generations), schedule)


class ComparisonOutcome(IntEnum):
    """A baseline's result against the run's controller, best first."""

    WIN = 0
    PARTIAL_WIN = 1  # cost and success rate disagree
    TIE = 2  # no significant difference
    LOSS = 3
    INFEASIBLE = 4


@dataclass(frozen=True)
class BaselineComparison:
    outcome: ComparisonOutcome  # of the best baseline
    winner: str | None  # None for a tie or a partial win
    headline: str
    lines: list[str]  # a sentence for each baseline, best first

    @property
    def is_controller_best(self) -> bool:
        return self.outcome >= ComparisonOutcome.LOSS


class _BaselineResult(NamedTuple):
    """Sorts the best baseline first."""

    outcome: ComparisonOutcome
    return_deficit: float
    label: str
    description: str


class _Difference(NamedTuple):
    """The paired difference of a baseline from the run's controller."""

    advantage: float  # in the mean; positive if the baseline is better
    is_significant: bool


def is_infeasible(baseline: Trajectories, subject: Trajectories, *, is_exact: bool = False) -> bool:
    """Return whether `baseline` never succeeds, and `subject` succeeds significantly more often."""
    return baseline.success_rate == 0 and _compare_successes(baseline, subject, is_exact).is_significant


def compare_with_baselines(
    name: str,
    subject: Trajectories,
    baselines: Mapping[str, Trajectories],
    infeasible_reasons: Mapping[str, str],
    *,
    is_exact: bool = False,
) -> BaselineComparison:
    """Compare `subject`, the trajectories of the controller `name`, with `baselines`.

    `infeasible_reasons` has a sentence for each baseline that is infeasible, or that is missing from `baselines`.
    `is_exact` says that the plant has only this episode, so that no difference is due to chance.
    """
    results = []
    for label in dict.fromkeys([*baselines, *infeasible_reasons]):
        baseline = baselines.get(label)
        if baseline is None or is_infeasible(baseline, subject, is_exact=is_exact):
            results.append(_BaselineResult(ComparisonOutcome.INFEASIBLE, np.inf, label, infeasible_reasons[label]))
        else:
            results.append(_compare_baseline(label, baseline, subject, is_exact))
    results.sort()
    outcome = results[0].outcome
    labels = [result.label for result in results if result.outcome is outcome]
    best = " and the ".join(labels)
    is_plural = len(labels) > 1
    controller = f"the {name.lower()} controller"
    winner = None
    match outcome:
        case ComparisonOutcome.WIN:
            headline = f"The {best} {'beat' if is_plural else 'beats'} {controller}."
            winner = labels[0]
        case ComparisonOutcome.PARTIAL_WIN:
            headline = f"The {best} {'are' if is_plural else 'is'} better than {controller} in one respect."
        case ComparisonOutcome.TIE:
            headline = f"The {best} {'do' if is_plural else 'does'} not differ significantly from {controller}."
        case ComparisonOutcome.LOSS:
            headline = f"{controller.capitalize()} beats the {best}."
            winner = name
        case ComparisonOutcome.INFEASIBLE:
            headline = f"Neither baseline can do what {controller} does."
            winner = name
            if not baselines:
                headline = "There is no baseline to compare with."
                winner = None
    return BaselineComparison(outcome, winner, headline, [result.description for result in results])


def _compare_baseline(label: str, baseline: Trajectories, subject: Trajectories, is_exact: bool) -> _BaselineResult:
    """Return the result of `baseline`. Only a significant difference counts, in return and in success alike."""
    returns = _compare_returns(baseline, subject, is_exact)
    successes = _compare_successes(baseline, subject, is_exact)
    baseline_return = _get_mean_return(baseline)
    subject_return = _get_mean_return(subject)
    is_negligible = math.isclose(baseline_return, subject_return, rel_tol=MIN_RETURN_DIFFERENCE)
    returns = returns._replace(is_significant=returns.is_significant and not is_negligible)
    advantages = [difference.advantage for difference in (returns, successes) if difference.is_significant]
    is_worse = any(advantage < 0 for advantage in advantages)
    if any(advantage > 0 for advantage in advantages):
        outcome = ComparisonOutcome.PARTIAL_WIN if is_worse else ComparisonOutcome.WIN
    else:
        outcome = ComparisonOutcome.LOSS if is_worse else ComparisonOutcome.TIE

    text = _describe_returns(label, baseline_return, subject_return)
    if returns.advantage and not returns.is_significant:
        text += ", which is negligible" if is_negligible else ", which is not significant"
    if successes.advantage:
        text += f". It succeeds in {baseline.success_rate:.1%} of episodes against {subject.success_rate:.1%}"
        text += "" if successes.is_significant else ", which is not significant"
    return _BaselineResult(outcome, -returns.advantage, label, f"{text}.")


def _describe_returns(label: str, baseline_return: float, subject_return: float) -> str:
    if baseline_return == subject_return:
        return f"The {label} has the same return"
    if max(baseline_return, subject_return) < 0 and np.isfinite(baseline_return + subject_return):
        percentage = format_number(100 * abs(baseline_return / subject_return - 1), 2)
        direction = "less" if baseline_return > subject_return else "more"
        return f"The {label} costs {percentage}% {direction} ({-baseline_return:,.5g} against {-subject_return:,.5g})"
    return f"The {label} returns {baseline_return:,.6g} against {subject_return:,.6g}"


def _compare_returns(baseline: Trajectories, subject: Trajectories, is_exact: bool) -> _Difference:
    """Return the result of a paired permutation test of the mean return.

    In a t-test, one failed episode inflates the variance, and so hides a difference that all the others show.
    """
    returns = np.array([baseline.returns, subject.returns])
    finite = returns[np.isfinite(returns)]
    # A non-finite return outweighs all finite differences together.
    penalty = finite.min() - finite.size * (np.ptp(finite) + 1) if finite.size else 0.0
    baseline_returns, subject_returns = np.where(np.isfinite(returns), returns, penalty)
    differences = baseline_returns - subject_returns
    is_significant = differences.any() and (is_exact or _compute_permutation_p_value(differences) < SIGNIFICANCE_LEVEL)
    return _Difference(float(differences.mean()), bool(is_significant))


def _compute_permutation_p_value(differences: Floats) -> float:
    """Return the probability that random signs give `differences` a sum that is at least as far from zero."""
    generator = np.random.default_rng(0)
    threshold = abs(differences.sum()) * (1 - 1e-12)
    sums = (
        np.where(generator.random(len(differences)) < 0.5, differences, -differences).sum()
        for _ in range(_PERMUTATION_COUNT)
    )
    return (1 + sum(bool(abs(total) >= threshold) for total in sums)) / (1 + _PERMUTATION_COUNT)


def _compare_successes(baseline: Trajectories, subject: Trajectories, is_exact: bool) -> _Difference:
    """Return the result of McNemar's exact test, on the episodes in which only one of the two succeeds."""
    if baseline.successes is None or subject.successes is None:
        return _Difference(0.0, is_significant=False)
    win_count = int(np.count_nonzero(baseline.successes & ~subject.successes))
    loss_count = int(np.count_nonzero(subject.successes & ~baseline.successes))
    count = win_count + loss_count
    log_probabilities = (
        math.lgamma(count + 1) - math.lgamma(k + 1) - math.lgamma(count - k + 1) - count * math.log(2)
        for k in range(min(win_count, loss_count) + 1)
    )
    is_significant = win_count != loss_count and (
        is_exact or 2 * sum(map(math.exp, log_probabilities)) < SIGNIFICANCE_LEVEL
    )
    return _Difference((win_count - loss_count) / len(subject.successes), is_significant)


def _get_mean_return(trajectories: Trajectories) -> float:
    """Return the mean return, or -inf if any episode diverged."""
    return float(trajectories.returns.mean()) if np.isfinite(trajectories.returns).all() else -np.inf
