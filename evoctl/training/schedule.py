"""The hyperparameters and episode seeds of training.

The defaults follow from what a task declares and how it is simulated, never from its name. The other modules read the
named fields of the schedule, and do not distinguish kinds of task.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from evoctl.optimizers import SearchSpace
from evoctl.plants.simulation import Simulation
from evoctl.rollouts.base import Episodes
from evoctl.tasks.task import Task
from evoctl.training.curriculum import has_easier_version

# For scaling a schedule to a time budget.
_MIN_POPULATION = 4
_MIN_GENERATION_COUNT = 20
_BUDGET_EPISODES_PER_VALIDATION_EPISODE = 40

_MODEL_BASED_STEPS_PER_CANDIDATE = 30_000
_MAX_SMALL_SPACE_SIZE = 32
_SMALL_SPACE_POPULATION = 24

# The seeds of a stream lie between its base and twice its base.
_TEST_SEED_BASE = 2**28
_VALIDATION_SEED_BASE = 2**29
_TRAINING_SEED_BASE = 2**30
_MAX_BATCH_SIZE = 2**20


class InitializationPreset(NamedTuple):
    """The initial step sizes of a trial on a network, as multiples of the architecture's default."""

    hidden_scale: float = 1.0
    output_scale: float = 1.0
    # Short first episodes reward reaching the goal quickly, before the optimizer converges to a low-effort optimum.
    has_warmup: bool = False


_LARGE_STEP = InitializationPreset(2.0, 2.0, has_warmup=True)
_DEFAULT_STEP = InitializationPreset(has_warmup=True)
_SATURATING = InitializationPreset(8.0, 8.0)  # every unit saturates, for tasks that require bang-bang control
_SMALL_OUTPUT = InitializationPreset(2.0, 0.1)  # for tasks that penalize control effort
_PRESETS = (_LARGE_STEP, _DEFAULT_STEP, _SATURATING, _SMALL_OUTPUT)


@dataclass(frozen=True, kw_only=True)
class TrainingSchedule:
    """The constants of one training run."""

    # Generations
    is_stochastic: bool  # whether episodes differ from one another
    population: int | None  # for CMA-ES; the other optimizers use their published sizes
    stage_episode_counts: tuple[int, ...]  # training episodes per candidate, by stage
    fine_tuning_episode_count: int | None = None  # of one more stage, in the second half of a budget
    optimizer_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # The penalty for weights of one initial step, as a fraction of the fitness range of a generation's best quartile.
    weight_decay: float = 0.05
    penalize_failures: bool = False  # subtract a penalty for each unsuccessful episode from the fitness
    use_warmup: bool = False  # let a preset with `has_warmup` start on short episodes
    truncate_episodes: bool = False  # end training episodes soon after the mean length of a validation episode
    use_racing: bool = False  # eliminate inferior candidates after the first episodes of a generation
    advance_stage_on_ties: bool = False  # use more episodes when all candidates have the same return
    replay_fraction: float = 0.0  # the maximum fraction of episodes that are replayed from the previous generation
    replay_failures_only: bool = True  # replay only episodes in which some candidate failed

    # Validation and test
    periodic_validation_episode_count: int  # to select the best candidate of a trial
    min_full_validation_episode_count: int  # to select the best candidate overall; doubles as training proceeds
    max_full_validation_episode_count: int
    test_episode_count: int
    ceiling_test_episode_count: int | None = None  # replaces `test_episode_count` at the score ceiling
    has_score_ceiling: bool = True  # whether equal returns in successful episodes imply that none can be higher
    confirm_solution: bool = True  # validate a candidate at the score ceiling more strictly before stopping
    # The maximum return over few episodes is biased upward. If simulation is expensive, compare the median with
    # `stop_at` instead, to avoid unnecessary validation runs.
    compare_median_with_target: bool = False
    max_baseline_rollout_fraction: float | None = None  # of the training rollouts, for the constant action

    # Restarts
    max_stall_generations: int  # without improvement, after which a trial is stalled
    min_improvement: float = 1e-3  # as a fraction of the fitness range
    exploration_fraction: float = 0.5  # of a budget; the remainder fine-tunes the best trial
    cost_generation_count: int = 0  # in which a trial from scratch minimizes the cost, before it maximizes the score
    presets: tuple[InitializationPreset, ...] = (InitializationPreset(),)  # a network's trials cycle through these
    tune_baselines: bool = False  # give a baseline that works all stages, since it may be the result
    min_network_gain: float = 0.0  # over a baseline, to replace it; as a fraction of the fitness range
    use_curriculum: bool = False  # after a trial that fails, start the next on easier versions of the plant

    # Stop criteria that apply without a budget. Below the target, `max_unimproved_trials` is doubled.
    max_unimproved_trials: int  # consecutive
    max_trials: int = 1000
    default_max_steps: float = math.inf
    default_max_rollouts: float = math.inf
    default_max_operations: float = math.inf  # doubled, it applies below the target too

    # Wall time
    enforce_deadlines: bool = False  # `time` includes the probe, validation and the test, and can end a generation
    log_phases: bool = False  # report each change between training and validation to `evoctl.progress`

    def get_population(self, space: SearchSpace) -> int | None:
        """Return the population size of CMA-ES for `space`."""
        is_small = self.tune_baselines and not space.layout and space.size <= _MAX_SMALL_SPACE_SIZE
        return min(self.population, _SMALL_SPACE_POPULATION) if is_small and self.population else self.population

    def get_episode_count(self, stage: int) -> int:
        """Return the number of training episodes per candidate at `stage`."""
        if stage < len(self.stage_episode_counts):
            return self.stage_episode_counts[stage]
        return self.fine_tuning_episode_count or self.stage_episode_counts[-1]


def needs_jitter(task: Task) -> bool:
    """Return whether `task` is a rig whose only episode is trained on with tiny changes of its gain and period.

    Otherwise the search exploits the rounding of a chaotic trajectory, and the result fails in float64.
    """
    simulation = task.training_simulation
    is_single_episode = task.is_rig and task.is_deterministic and not task.stress
    return is_single_episode and simulation is not None and not simulation.has_constant_step_cost


def create_schedule(task: Task, episode_count: int | None = None, *, is_model_based: bool = False) -> TrainingSchedule:
    """Return the default schedule for `task`.

    With `episode_count`, each candidate of a stochastic task runs exactly that many new, full-length episodes.
    `is_model_based` is for a controller that is designed from the plant's equations, with a few parameters to tune.
    """
    simulation = task.training_simulation
    if simulation is None:
        schedule = _ENVIRONMENT_SCHEDULE
    elif needs_jitter(task):
        schedule = replace(
            _create_stochastic_schedule(task, simulation),
            stage_episode_counts=(1,),
            fine_tuning_episode_count=None,
            periodic_validation_episode_count=8,
            min_full_validation_episode_count=32,
            max_full_validation_episode_count=32,
            default_max_rollouts=math.inf,
            max_stall_generations=150,  # a lucky candidate on a rugged landscape long remains the best
            exploration_fraction=0.9,  # without noise a trial converges, and only a restart finds a better optimum
        )
    elif simulation.is_deterministic and not task.stress:
        schedule = _create_deterministic_schedule(simulation)
    else:
        schedule = _create_stochastic_schedule(task, simulation)
        if is_model_based:
            schedule = _shorten_schedule(schedule, task.horizon)
    if simulation and task.is_rig:
        schedule = replace(
            schedule,
            tune_baselines=True,
            min_network_gain=0.005,
            default_max_operations=1.5e12,
            cost_generation_count=150 if simulation.model.defines_method("episode_score") else 0,
            use_curriculum=has_easier_version(simulation.model),
            max_trials=schedule.max_trials if task.is_deterministic and not task.stress else 3,
        )
    if task.trains_on_surrogate:
        # After thousands of validation episodes with one return, the test only has to confirm the compiled model.
        schedule = replace(schedule, ceiling_test_episode_count=20)
    if not (episode_count and schedule.is_stochastic):
        return schedule
    return replace(
        schedule,
        stage_episode_counts=(episode_count,),
        fine_tuning_episode_count=None,
        use_warmup=False,
        truncate_episodes=False,
        replay_fraction=0.0,
    )


def scale_schedule(schedule: TrainingSchedule, episode_budget: int) -> TrainingSchedule:
    """Return `schedule` with a population and a validation set that fit `episode_budget` episodes (0: no limit)."""
    if not episode_budget:
        return schedule
    assert schedule.population
    affordable_count = max(1, episode_budget // _BUDGET_EPISODES_PER_VALIDATION_EPISODE)
    validation_count = min(schedule.periodic_validation_episode_count, affordable_count)
    return replace(
        schedule,
        population=min(schedule.population, max(_MIN_POPULATION, episode_budget // _MIN_GENERATION_COUNT)),
        periodic_validation_episode_count=validation_count,
        min_full_validation_episode_count=validation_count,
    )


# A step of an environment that is not compiled costs thousands of times more, so this schedule minimizes steps.
_ENVIRONMENT_SCHEDULE = TrainingSchedule(
    is_stochastic=True,
    population=32,
    stage_episode_counts=(1, 2, 4, 8),
    fine_tuning_episode_count=16,
    truncate_episodes=True,
    use_racing=True,
    advance_stage_on_ties=True,
    replay_fraction=1 / 4,
    replay_failures_only=False,
    periodic_validation_episode_count=32,
    min_full_validation_episode_count=32,
    max_full_validation_episode_count=512,
    test_episode_count=50,
    confirm_solution=False,
    compare_median_with_target=True,
    max_baseline_rollout_fraction=0.05,
    max_stall_generations=30,
    presets=(InitializationPreset(2.0, 1.0), InitializationPreset()),
    max_unimproved_trials=1,
    enforce_deadlines=True,
    log_phases=True,
)


def _create_deterministic_schedule(simulation: Simulation) -> TrainingSchedule:
    return TrainingSchedule(
        is_stochastic=False,
        population=None,
        stage_episode_counts=(1,),
        # With a constant step cost the optimum is a plateau, so the step size must not shrink.
        optimizer_options={"cmaes": {"min_step": 0.5}} if simulation.has_constant_step_cost else {},
        weight_decay=0.0,
        periodic_validation_episode_count=1,
        min_full_validation_episode_count=1,
        max_full_validation_episode_count=1,
        test_episode_count=1,
        # The returns of a single episode are always equal, although a better controller might have a lower cost.
        has_score_ceiling=simulation.has_constant_step_cost,
        max_stall_generations=40,
        max_unimproved_trials=10,
    )


def _create_stochastic_schedule(task: Task, simulation: Simulation) -> TrainingSchedule:
    is_long = task.horizon > 1000  # a long episode averages much of its noise
    episode_count = 4 if is_long or task.stress else 8  # with stress, each comes with a stress episode
    return TrainingSchedule(
        is_stochastic=True,
        population=64,
        stage_episode_counts=(episode_count, 4 * episode_count, 16 * episode_count),
        fine_tuning_episode_count=64 * episode_count,
        penalize_failures=not task.trains_on_surrogate,
        use_warmup=not simulation.model.defines_method("reached"),  # a short episode would end before the goal
        replay_fraction=1 / 16,
        periodic_validation_episode_count=32 * episode_count,
        min_full_validation_episode_count=1024,
        max_full_validation_episode_count=min(max(8_000_000 // task.horizon, 1024), 16384),
        # The returns of a single episode are always equal, although a better controller might have a lower cost.
        has_score_ceiling=not simulation.is_deterministic or simulation.has_constant_step_cost,
        test_episode_count=1 if simulation.is_deterministic else 100 if task.trains_on_surrogate else 500,
        max_stall_generations=40,
        presets=_PRESETS,
        max_unimproved_trials=4,
        max_trials=5,
        default_max_steps=4e9,
        default_max_rollouts=3.5e6,
    )


def _shorten_schedule(schedule: TrainingSchedule, horizon: int) -> TrainingSchedule:
    """Return `schedule` for a search of a few parameters that starts from a working controller."""
    episode_count = min(max(_MODEL_BASED_STEPS_PER_CANDIDATE // horizon, 2), 12)
    return replace(
        schedule,
        population=24,
        stage_episode_counts=(episode_count, 4 * episode_count),
        fine_tuning_episode_count=4 * episode_count,
        periodic_validation_episode_count=20 * episode_count,
        min_full_validation_episode_count=20 * episode_count,
        max_full_validation_episode_count=1024,
        max_stall_generations=20,
        max_unimproved_trials=2,
        max_trials=3,
        default_max_steps=5e8,
    )


class SeedStreams:
    """Disjoint ranges of episode seeds for training, validation and the test.

    They exclude the small seeds that `eval` and `verify` use, and stay below 2**31 for legacy random generators.
    """

    def __init__(self, seed: int) -> None:
        self._offset = int(np.random.SeedSequence(seed).generate_state(1)[0])

    def get_training_episodes(self, start_index: int, count: int) -> Episodes:
        return self._get_episodes(_TRAINING_SEED_BASE, start_index, count)

    def get_validation_episodes(self, count: int) -> Episodes:
        return self._get_episodes(_VALIDATION_SEED_BASE, 0, count)

    def get_test_episodes(self, count: int) -> Episodes:
        return self._get_episodes(_TEST_SEED_BASE, 0, count)

    def _get_episodes(self, seed_base: int, start_index: int, count: int) -> Episodes:
        return Episodes(seed_base + (self._offset + start_index) % (seed_base - _MAX_BATCH_SIZE), count)
