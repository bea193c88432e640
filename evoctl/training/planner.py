"""The order of a run's trials: the baselines, a network on top of the best one, and then networks from scratch."""

from dataclasses import dataclass, replace

import numpy as np

from evoctl.controllers.architecture import Architecture
from evoctl.controllers.families.networks import scale_initial_steps, warm_start_from_linear
from evoctl.controllers.families.registry import LINEAR
from evoctl.controllers.spec import Spec
from evoctl.errors import InputError
from evoctl.linear.architectures import create_warm_start_space
from evoctl.optimizers import Optimizer, SearchSpace, get_optimizer_class, make_optimizer
from evoctl.runs.settings import Settings
from evoctl.training.architectures import ArchitectureSet
from evoctl.training.curriculum import DIFFICULTIES
from evoctl.training.evaluator import ValidatedCandidate
from evoctl.training.schedule import TrainingSchedule
from evoctl.training.state import TrainingState
from evoctl.training.trial import MAX_GENERATION_ROLLOUTS, Trial

_MAX_GENERATION_WEIGHTS = 2**25  # population x weights
_WARMUP_GENERATIONS = 50
_LINEAR_STEP_FACTOR = 0.3  # on a rig, where gains that saturate the actuators at once hide which of them help


@dataclass(frozen=True)
class TrialPlanner:
    architectures: ArchitectureSet
    settings: Settings
    schedule: TrainingSchedule

    def create_first_trial(self) -> Trial:
        return self._create_baseline_trial(0, None) or self._create_search_trial(None)

    def create_next_trial(self, state: TrainingState) -> Trial:
        trial = None
        if state.trial.is_baseline:
            trial = self._create_baseline_trial(state.trial_count, state.trial) or self._create_refinement_trial(state)
        return trial or self._create_search_trial(state)

    def create_optimizer(
        self, index: int, architecture: Architecture, preset_index: int, warm_start: ValidatedCandidate | None
    ) -> Optimizer:
        """Return the optimizer, at its start, of the trial with these fields."""
        settings = self.settings
        schedule = self.schedule
        space = architecture.space
        if warm_start:
            space = _create_warm_start_space(architecture, warm_start)
        elif (
            schedule.tune_baselines and Spec.parse(architecture.spec).family == LINEAR.name and not space.is_warm_start
        ):
            space = replace(space, scale=_LINEAR_STEP_FACTOR * space.scale)
        elif space.layout:
            preset = schedule.presets[preset_index]
            space = scale_initial_steps(architecture.program, space, preset.hidden_scale, preset.output_scale)
        default_population = schedule.get_population(space)
        population = settings.population or default_population or 1
        _check_generation_size(population, "episodes", schedule.stage_episode_counts[-1], MAX_GENERATION_ROLLOUTS)
        _check_generation_size(population, "weights", space.size, _MAX_GENERATION_WEIGHTS)
        name = get_optimizer_class(settings.optimizer).name
        return make_optimizer(
            name,
            space,
            population=settings.population or (default_population if name == "cmaes" else None),
            seed=np.random.SeedSequence([settings.seed, index]),
            noisy=schedule.is_stochastic,
            options={**schedule.optimizer_options.get(name, {}), **settings.optimizer_options.get(name, {})},
        )

    def _create_baseline_trial(self, index: int, previous: Trial | None) -> Trial | None:
        specs = self.architectures.baseline_specs
        remaining_specs = specs[specs.index(previous.architecture.spec) + 1 :] if previous else specs
        if architecture := next(self.architectures.iterate_available(remaining_specs), None):
            return Trial(index, 0, architecture, self.create_optimizer(index, architecture, 0, None), is_baseline=True)
        return None

    def _create_refinement_trial(self, state: TrainingState) -> Trial | None:
        """Return a trial that starts a network from the best baseline, unless that mostly fails."""
        best = state.best_candidate
        if best is None or best.result.is_failing or best.architecture.spec not in self.architectures.refinement_specs:
            return None
        spec = self.architectures.refinement_specs[best.architecture.spec]
        if architecture := next(self.architectures.iterate_available([spec]), None):
            optimizer = self.create_optimizer(state.trial_count, architecture, 0, best)
            return Trial(state.trial_count, 0, architecture, optimizer, warm_start=best)
        return None

    def _create_search_trial(self, state: TrainingState | None) -> Trial:
        index, search_index = (state.trial_count, state.search_trial_count) if state else (0, 0)
        specs = self.architectures.search_specs
        # The last spec is built unconditionally, so that its error is shown.
        available = [*self.architectures.iterate_available(specs[:-1]), self.architectures.build(specs[-1])]
        best = state.best_candidate if state else None
        round_index, position = divmod(search_index, len(available))
        architecture = available[position]
        if round_index and best and not best.result.is_failing and best.architecture in available:
            architecture = best.architecture  # each has had a trial, and this one works
            round_index = search_index - len(available) + 1
        preset_index = self._select_preset(round_index, state.best_suspended_trial if state else None)
        trial = Trial(index, preset_index, architecture, self.create_optimizer(index, architecture, preset_index, None))
        trial.cost_generations_left = self.schedule.cost_generation_count
        if self.schedule.use_curriculum and search_index and best and best.result.is_failing:
            trial.easier_versions_left = len(DIFFICULTIES)
        if architecture.space.layout and self.schedule.presets[preset_index].has_warmup and self.schedule.use_warmup:
            trial.warmup_generations_left = _WARMUP_GENERATIONS
        return trial

    def _select_preset(self, round_index: int, best_trial: Trial | None) -> int:
        """Return the index of a preset: each one once, and then that of `best_trial` in every second round."""
        preset_count = len(self.schedule.presets)
        if round_index < preset_count:
            return round_index
        repeat_index = round_index - preset_count
        return best_trial.preset_index if best_trial and repeat_index % 2 == 0 else repeat_index // 2 % preset_count


def _check_generation_size(population: int, quantity: str, count: int, limit: int) -> None:
    if population * count > limit:
        raise InputError(
            f"Population x {quantity} is {population:,} x {count:,}, which exceeds {limit:,}. Reduce either of them."
        )


def _create_warm_start_space(network: Architecture, base: ValidatedCandidate) -> SearchSpace:
    """Return a space in which `network` starts with the actions of the baseline `base`."""
    spec = Spec.parse(network.spec)
    if spec.base_spec:
        return create_warm_start_space(network, base.candidate)
    feedback_count = len(network.contract.outputs) if "previous" in spec.options else 0
    space = warm_start_from_linear(
        base.architecture.program, base.candidate, network.program, network.space, feedback_count
    )
    assert space
    return space
