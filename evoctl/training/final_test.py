"""The test after training: the reported score, checks of the compiled model, and a constant-action baseline."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from evoctl.arrays import Floats
from evoctl.contract import Output, get_nominal_range
from evoctl.controllers.controller import Controller
from evoctl.errors import EvoctlError
from evoctl.rollouts.agreement import check_simulators_agree
from evoctl.rollouts.base import DeadlineExceeded, Episodes, RolloutResult
from evoctl.rollouts.evaluation import Evaluation, deduplicate_episodes, run_reference, summarize_result
from evoctl.rollouts.non_finite import describe_non_finite_source
from evoctl.rollouts.stress import StressScore, find_weakest_case, score_stress_cases
from evoctl.tasks.task import Task
from evoctl.training.evaluator import compute_mean_returns
from evoctl.training.requirement_check import RequirementResult, check_requirements
from evoctl.training.state import StopReason
from evoctl.training.trainer import DIAGNOSTIC_EPISODES, Trainer, enter_training_context

_MIN_CONCLUSIVE_EPISODE_COUNT = 10  # to report `solved`, if --time shortens the test

_STRESS_EPISODE_COUNT = 200  # for each case
_LONG_EPISODE_COUNT = 32

_NEIGHBOR_COUNT = 16
_NEIGHBOR_DISTANCE = 0.05  # relative to each weight's magnitude plus its initial step size

# The search for the best constant action.
_ROUND_COUNT = 3
_MAX_CANDIDATE_COUNT = 32  # in each round
_MAX_EPISODE_COUNT = 16  # in each round
_MIN_ROLLOUT_COUNT = 5
_MIN_RELATIVE_IMPROVEMENT = 1e-4  # a smaller difference may be rounding
_STANDARD_ERROR_COUNT = 2


@dataclass
class FinalTestResult:
    """The outcome of the test. The parts that a deadline or an interrupt prevented keep their defaults."""

    planned_episode_count: int
    episode_count: int  # that the time budget permits
    is_interrupted: bool  # during training or the test
    missed_target: bool  # the validation return is below `stop_at`
    evaluation: Evaluation = Evaluation(episodes=0)  # noqa: RUF009 (immutable)
    has_reached_horizon: bool = False  # in some episode
    constant_action_return: float = math.nan
    beats_constant_action: bool | None = None
    weakest_stress_case: StressScore | None = None
    requirements: list[RequirementResult] = field(default_factory=list)

    @property
    def is_inconclusive(self) -> bool:
        return self.episode_count < min(self.planned_episode_count, _MIN_CONCLUSIVE_EPISODE_COUNT)

    @property
    def export_blocker(self) -> str | None:
        """The first reason why the controller should not be exported, or None."""
        evaluation = self.evaluation
        lacks_baseline = self.beats_constant_action is None and not evaluation.solved
        unmet_names = [result.name for result in self.requirements if not result.passed]
        conditions = {
            "training was interrupted": self.is_interrupted,
            "--time was too short to test it": self.is_inconclusive or lacks_baseline,
            "its test score is invalid": bool(evaluation.errors),
            "every test episode failed": evaluation.failure_rate == 1,
            f"it does not meet {', '.join(unmet_names)}": bool(unmet_names),
            "it does not solve the task": evaluation.solved is False,
            "it missed the target return": self.missed_target,
            "max_steps left its success unknown": evaluation.is_success_unknown,
            "it is no better than a constant action": not (self.beats_constant_action or evaluation.solved),
        }
        return next((reason for reason, applies in conditions.items() if applies), None)

    def generate_notes(self, task: Task) -> Iterator[str]:
        """Yield the remarks for the user on this test of `task`."""
        evaluation = self.evaluation
        yield from evaluation.notes
        lacks_baseline = self.beats_constant_action is None
        if not self.is_interrupted and (self.episode_count < self.planned_episode_count or lacks_baseline):
            baseline_clause = ", and no comparison with a constant action" if lacks_baseline else ""
            yield (
                f"--time allowed {self.episode_count} of {self.planned_episode_count} test episodes{baseline_clause}. "
                f"A step takes {task.timing.step_seconds:.2g} s. `evoctl eval` runs a full test."
            )
        if evaluation.failure_rate == 1:
            yield "Every test episode failed. Check that the actuators are strong enough for the start states."
        elif self.beats_constant_action is False and not (evaluation.errors or evaluation.solved):
            yield (
                f"The controller is no better than a constant action, which returns {self.constant_action_return:.6g}. "
                "Check that the actions affect the reward, or train for longer."
            )
        if self.has_reached_horizon and not task.has_time_limit:
            yield f"{task.name} states no time limit, so episodes were cut at {task.horizon} steps (--max-steps)."


def run_final_test(trainer: Trainer, controller: Controller) -> FinalTestResult:
    """Test `controller`, the best candidate of `trainer`, as far as the time budget and Ctrl-C permit."""
    task = trainer.task
    stop_at = trainer.settings.stop_at
    assert trainer.state.best_candidate
    planned_episodes = select_test_episodes(trainer)
    episodes = planned_episodes._replace(count=trainer.time_budget.begin_test(planned_episodes.count))
    test = FinalTestResult(
        planned_episodes.count,
        episodes.count,
        is_interrupted=trainer.state.stop_reason is StopReason.INTERRUPTED,
        missed_target=stop_at is not None and trainer.state.best_candidate.result.mean_return < stop_at,
    )
    if not episodes.count:
        return test
    try:
        with enter_training_context(), suppress(DeadlineExceeded):
            result = run_reference(controller, task, episodes, trainer.settings.workers)
            assert result.summaries is not None
            test.evaluation = summarize_result(result, controller, task, episodes)
            errors = test.evaluation.errors or tuple(_find_model_errors(trainer, controller, episodes))
            test.evaluation = replace(test.evaluation, errors=errors)
            test.has_reached_horizon = result.summaries["length"].max() == task.horizon
            test.requirements = check_requirements(controller, task, episodes)
            if trainer.time_budget.begin_baseline():
                comparison = _compare_with_constant_action(trainer, episodes, result)
                test.constant_action_return, test.beats_constant_action = comparison
            if not errors:
                test.weakest_stress_case = _find_weakest_stress_case(trainer, controller, episodes.seed)
    except KeyboardInterrupt:
        test.is_interrupted = True
    if test.is_inconclusive:
        test.evaluation = replace(test.evaluation, solved=None)
    return test


def select_test_episodes(trainer: Trainer) -> Episodes:
    """Return the test episodes. Their number is fixed before any of them is run."""
    best = trainer.state.best_candidate
    count = trainer.schedule.test_episode_count
    if best and best.result.is_at_score_ceiling:
        count = min(count, trainer.schedule.ceiling_test_episode_count or count)
    return trainer.streams.get_test_episodes(count)


def _find_weakest_stress_case(trainer: Trainer, controller: Controller, seed: int) -> StressScore | None:
    """Return the float64 score of the stress case in which `controller` does worst, or None if stress is off.

    The case `duration` takes many seconds in float64, so it is scored only if the training kernel finds it weaker.
    """
    task = trainer.task
    runner = trainer.evaluator.stress_runner
    if not (task.stress and runner):
        return None
    cases = [case for case in task.stress.enabled_cases if case != "duration"]
    scores = score_stress_cases(controller, task, task.stress, Episodes(seed, _STRESS_EPISODE_COUNT), cases)
    weakest = find_weakest_case(scores)
    if runner.long_backend:
        episodes = Episodes(seed, _LONG_EPISODE_COUNT)
        result = runner.long_backend.run(controller.program, controller.weights[None], episodes)
        is_complete = result.step_count == episodes.count * runner.long_horizon
        success_rate = float(is_complete if result.successes is None else result.successes.mean())
        if weakest is None or success_rate < (1.0 if weakest.success_rate is None else weakest.success_rate):
            scores += score_stress_cases(controller, task, task.stress, episodes, ["duration"])
    return find_weakest_case(scores)


def _find_model_errors(trainer: Trainer, controller: Controller, episodes: Episodes) -> Iterator[str]:
    """Yield a message for each defect of the compiled model that affected the training of `controller`."""
    task = trainer.task
    best = trainer.state.best_candidate
    assert best
    try:
        check_simulators_agree(task, controller, episodes)
    except EvoctlError as error:
        yield str(error)
    if task.reference_simulation is None:
        return
    # A NaN return ranks last, so if the optimum is where the equations are undefined, training stops at the boundary.
    space = best.architecture.space
    noise = np.random.default_rng(0).standard_normal((_NEIGHBOR_COUNT, space.size))
    neighbors = space.clip(best.candidate + _NEIGHBOR_DISTANCE * (space.scale + np.abs(best.candidate)) * noise)
    probe_episodes = deduplicate_episodes(DIAGNOSTIC_EPISODES, task)
    nan_counts = np.isnan(trainer.evaluator.run(best.architecture, neighbors, probe_episodes).returns).sum(axis=1)
    if nan_counts.any():
        neighbor = best.architecture.create_controller(neighbors[nan_counts.argmax()])
        if source := describe_non_finite_source(task, neighbor, probe_episodes, ignore_overflow=True):
            yield (
                "The plant's equations are undefined for controllers close to this one, which limited the search. "
                f"Define them there, as in np.sqrt(np.maximum(x, 0)). {source}"
            )


def _compare_with_constant_action(trainer: Trainer, episodes: Episodes, result: RolloutResult) -> tuple[float, bool]:
    """Return the test return of the best constant action, and whether the best candidate is significantly better.

    `result` is that of the best candidate on the test `episodes`.
    """
    task = trainer.task
    evaluator = trainer.evaluator
    architecture = evaluator.constant_architecture
    best = trainer.state.best_candidate
    assert best
    rollout_count = _MAX_CANDIDATE_COUNT * _MAX_EPISODE_COUNT  # in each round, and in the test
    if fraction := trainer.schedule.max_baseline_rollout_fraction:
        rollout_count = min(rollout_count, int(fraction * trainer.state.counters.rollouts) // (_ROUND_COUNT + 1))
    action = _optimize_constant_action(trainer, rollout_count)
    if task.reference_simulation:
        baseline = run_reference(architecture.create_controller(action), task, episodes)
    elif task.trains_on_surrogate:  # stepping Gymnasium again would often take longer than training did
        result = evaluator.run(best.architecture, best.candidate[None], episodes)
        baseline = evaluator.run(architecture, action[None], episodes)
    else:
        count = min(episodes.count, max(rollout_count, _MIN_ROLLOUT_COUNT))
        baseline = evaluator.run(architecture, action[None], episodes._replace(count=count))
    return float(baseline.returns.mean()), _is_significantly_better(result, baseline)


def _optimize_constant_action(trainer: Trainer, rollout_count: int) -> Floats:
    """Return the best action of a stratified search on validation episodes, with `rollout_count` rollouts per round.

    The search includes the fallback action, and narrows in each round.
    """
    evaluator = trainer.evaluator
    architecture = evaluator.constant_architecture
    space = architecture.space
    outputs = architecture.contract.outputs
    episodes = trainer.streams.get_validation_episodes(max(1, rollout_count // _MAX_CANDIDATE_COUNT))
    episodes = deduplicate_episodes(episodes, trainer.task)
    round_count = _ROUND_COUNT if rollout_count >= _MIN_ROLLOUT_COUNT else 1
    candidate_count = max(min(rollout_count, _MAX_CANDIDATE_COUNT), _MIN_ROLLOUT_COUNT)
    is_integer = [output.discrete or output.whole for output in outputs]
    offsets = np.tile(np.linspace(-1, 1, candidate_count - 1)[:, None], space.size)
    generator = np.random.default_rng(0)
    best = space.start
    center, radius = np.transpose([_get_search_range(output) for output in outputs])
    for _ in range(round_count):
        samples = space.clip(center + radius * generator.permuted(offsets, axis=0))
        candidates = np.unique(np.vstack([best, np.where(is_integer, np.rint(samples), samples)]), axis=0)
        result = evaluator.run(architecture, candidates, episodes)
        fitnesses = compute_mean_returns(result) - evaluator.compute_failure_penalties(result, trainer.schedule)
        best = center = candidates[fitnesses.argmax()]
        radius = radius * min(0.5, 2 * candidate_count ** (-1 / space.size))
    return best.astype(np.float32).astype(np.float64)


def _get_search_range(output: Output) -> tuple[float, float]:
    """Return the center and the half-width of the values of `output` that the first round samples."""
    return ((output.low + output.high) / 2, output.choice_count / 2) if output.discrete else get_nominal_range(output)


def _is_significantly_better(result: RolloutResult, baseline: RolloutResult) -> bool:
    """Return whether `result` beats `baseline` in return or in success, by a paired test on their common episodes."""
    if not np.isfinite(baseline.returns).all():
        return bool(np.isfinite(result.returns).all())
    metrics = [(result.returns, baseline.returns)]
    if result.successes is not None and baseline.successes is not None:
        metrics.append((result.successes.astype(float), baseline.successes.astype(float)))
    for actual, reference in metrics:
        differences = actual[0, : reference.size] - reference[0]
        with np.errstate(invalid="ignore"):
            noise = _STANDARD_ERROR_COUNT * differences.std() / np.sqrt(differences.size)
        if differences.mean() > noise + _MIN_RELATIVE_IMPROVEMENT * abs(reference.mean()):
            return True
    return False
