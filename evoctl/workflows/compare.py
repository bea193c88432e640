"""`evoctl compare`: train combinations of optimizer, controller and precision at an equal budget."""

import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from evoctl.errors import EvoctlError, InputError
from evoctl.optimizers import OPTIMIZERS
from evoctl.reporting.plots import LearningCurve, check_plot_path, plot_learning_curves
from evoctl.rollouts.evaluation import evaluate_controller
from evoctl.runs.configuration import resolve_settings
from evoctl.runs.settings import Settings
from evoctl.tasks.loading import TaskSource, load_task
from evoctl.training.architectures import CustomLaw, get_controller_name
from evoctl.training.final_test import select_test_episodes
from evoctl.training.requirement_check import check_requirements, validate_task_requirements
from evoctl.training.trainer import Trainer, create_trainer, enter_training_context, make_no_candidate_error
from evoctl.validation import validate_int

DEFAULT_PLOT = "compare.png"
MAX_SEEDS = 1000
# The default budgets. An environment that is stepped from Python is thousands of times slower.
_COMPILED_EVALUATIONS = 20_000
_ENVIRONMENT_EVALUATIONS = 1_000

Names = str | Sequence[str]


class Variant(NamedTuple):
    """One combination to compare."""

    optimizer: str
    controller: str
    precision: str


@dataclass(frozen=True)
class SeedResult:
    """The result of training one variant with one seed."""

    seed: int
    controller: str  # the spec of the result, which `auto` selects
    solved: bool | None
    evaluations: int
    steps: int
    seconds: float
    mean_return: float  # on test episodes
    weights: int


@dataclass(frozen=True)
class VariantResult:
    """The means of one variant over all of its seeds, solved or not."""

    optimizer: str
    controller: str
    precision: str
    solved: float | None  # a fraction; None where the task defines no success
    evaluations: float
    steps: float
    seconds: float
    mean_return: float
    return_interval: tuple[float, float] | None  # 95%, of the mean over seeds; None with one seed
    weights: float
    trials: list[SeedResult]


@dataclass(frozen=True)
class Comparison:
    task: str
    seeds: int  # those that every variant finished
    budget_evaluations: int | None
    budget_seconds: float | None
    results: list[VariantResult]  # best first
    plot: Path | None
    notes: tuple[str, ...]


class _SeedRun(NamedTuple):
    result: SeedResult
    curve: LearningCurve


def compare(
    task: TaskSource | None = None,
    *,
    optimizer: Names = (),
    controller: str | CustomLaw | Sequence[str | CustomLaw] = (),
    precision: Names = (),
    seeds: int = 5,
    plot: str | os.PathLike[str] | None = DEFAULT_PLOT,
    config: str | os.PathLike[str] | None = None,
    progress: Callable[[Variant, SeedResult], None] | None = None,
    **settings: Any,
) -> Comparison:
    """Train every combination of the names with the same seeds and budget. With no names, compare all optimizers.

    The other keywords are those of `train`. No run is saved. Ctrl-C keeps the seeds that every variant has finished.
    """
    seed_count = validate_int("The number of seeds", seeds, 1, MAX_SEEDS)
    plot_path = None if plot is None else Path(plot)
    if plot_path:
        check_plot_path(plot_path)
    if settings.get("out") is not None:
        raise InputError("compare saves no run, so it takes no `out`. Use `plot` for the path of its figure.")
    source, base_settings = resolve_settings(task, config, settings)
    loaded_task = load_task(source, base_settings.max_steps, base_settings.hardware)
    loaded_task = loaded_task.with_stress(base_settings.stress)
    loaded_task = replace(loaded_task, requirements=base_settings.requirements)
    validate_task_requirements(loaded_task)
    if not (base_settings.evaluations or base_settings.time):
        evaluations = _COMPILED_EVALUATIONS if loaded_task.is_compiled else _ENVIRONMENT_EVALUATIONS
        base_settings = replace(base_settings, evaluations=evaluations)
    laws = _index_laws_by_name(_list_unique(controller))

    def create_variant_trainer(variant: Variant, seed: int) -> Trainer:
        variant_settings = replace(base_settings, **variant._asdict(), seed=seed)
        return create_trainer(loaded_task, variant_settings, laws.get(variant.controller))

    def run_variant(variant: Variant, seed: int) -> _SeedRun:
        run = _train_and_test(create_variant_trainer(variant, seed))
        if progress:
            progress(variant, run.result)
        return run

    names_by_axis = [list(map(get_controller_name, _list_unique(axis))) for axis in (optimizer, controller, precision)]
    variants, notes = _select_variants(names_by_axis, base_settings, create_variant_trainer)
    if generations := base_settings.generations:
        notes.append(f"generations = {generations} also ends each run, so the variants' budgets may differ.")
    runs_by_seed: list[list[_SeedRun]] = []
    try:
        for seed in range(base_settings.seed, base_settings.seed + seed_count):
            runs_by_seed.append([run_variant(variant, seed) for variant in variants])
    except KeyboardInterrupt:
        if not runs_by_seed:
            raise EvoctlError("Interrupted before every variant had been trained once.") from None
        notes.append(f"Interrupted after {len(runs_by_seed)} of {seed_count} seeds.")

    finished_count = len(runs_by_seed)
    runs_by_variant = dict(zip(variants, zip(*runs_by_seed, strict=True), strict=True))
    if plot_path:
        seed_noun = "seed" if finished_count == 1 else "seeds"
        title = f"{loaded_task.name}: median and interquartile range of {finished_count} {seed_noun}"
        curves = {
            _format_label(variant, variants): [run.curve for run in runs] for variant, runs in runs_by_variant.items()
        }
        plot_learning_curves(plot_path, title, curves)
    results = [_summarize_seeds(variant, [run.result for run in runs]) for variant, runs in runs_by_variant.items()]
    results.sort(key=lambda result: (-(result.solved or 0), -result.mean_return, result.evaluations))
    return Comparison(
        loaded_task.name,
        finished_count,
        base_settings.evaluations,
        base_settings.time,
        results,
        plot_path,
        tuple(notes),
    )


def _list_unique(values: Any) -> list[Any]:
    """Return `values` without duplicates, or a single name or function as a list."""
    return list(dict.fromkeys([values] if isinstance(values, str) or callable(values) else values))


def _index_laws_by_name(controllers: Sequence[str | CustomLaw]) -> Mapping[str, CustomLaw]:
    laws = [controller for controller in controllers if callable(controller)]
    if len(laws_by_name := {get_controller_name(law): law for law in laws}) < len(laws):
        raise InputError("Two of the functions to compare have the same name. Rename one.")
    return laws_by_name


def _select_variants(
    names_by_axis: Sequence[list[str]], settings: Settings, create_variant_trainer: Callable[[Variant, int], Trainer]
) -> tuple[list[Variant], list[str]]:
    """Return the combinations of `names_by_axis` that can be trained, and a note for each that cannot.

    Raise InputError for a name that occurs in no valid combination.
    """
    default_optimizers = [settings.optimizer] if any(names_by_axis) else list(OPTIMIZERS)
    defaults_by_axis = [default_optimizers, [settings.controller], [settings.precision]]
    axes = (names or defaults for names, defaults in zip(names_by_axis, defaults_by_axis, strict=True))
    variants = []
    errors = {}
    for variant in map(Variant._make, itertools.product(*axes)):
        try:
            create_variant_trainer(variant, settings.seed).close()
            variants.append(variant)
        except InputError as error:
            errors[variant] = error
    explicit_axes = [axis for axis, names in enumerate(names_by_axis) if names]
    for variant, variant_error in errors.items():
        has_unused_name = any(variant[axis] not in {valid[axis] for valid in variants} for axis in explicit_axes)
        if has_unused_name or not variants:
            raise variant_error
    return variants, [f"Skipped {' '.join(variant)}: {error}" for variant, error in errors.items()]


def _train_and_test(trainer: Trainer) -> _SeedRun:
    with closing(trainer), enter_training_context():
        history = list(trainer)
    if (controller := trainer.create_best_controller()) is None:
        raise make_no_candidate_error(trainer.task)
    episodes = select_test_episodes(trainer)
    evaluation = evaluate_controller(controller, trainer.task, episodes, trainer.settings.workers)
    solved = evaluation.solved
    if requirements := check_requirements(controller, trainer.task, episodes):
        solved = solved is not False and all(result.passed for result in requirements)
    counters = trainer.state.counters
    result = SeedResult(
        seed=trainer.settings.seed,
        controller=controller.spec,
        solved=solved,
        evaluations=counters.evaluations,
        steps=counters.steps,
        seconds=counters.seconds,
        mean_return=evaluation.mean_return,
        weights=len(controller.weights),
    )
    curve = LearningCurve([record.evaluations for record in history], [record.validation_return for record in history])
    return _SeedRun(result, curve)


def _summarize_seeds(variant: Variant, results: list[SeedResult]) -> VariantResult:
    def compute_mean(field_name: str) -> float:
        return fmean(getattr(result, field_name) for result in results)

    return VariantResult(
        *variant,
        solved=None if any(result.solved is None for result in results) else compute_mean("solved"),
        evaluations=compute_mean("evaluations"),
        steps=compute_mean("steps"),
        seconds=compute_mean("seconds"),
        mean_return=compute_mean("mean_return"),
        return_interval=_compute_confidence_interval([result.mean_return for result in results]),
        weights=compute_mean("weights"),
        trials=results,
    )


def _compute_confidence_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return Student's 95% confidence interval of the mean, or None for a single or a non-finite value."""
    from scipy.special import stdtrit

    if len(values) < 2 or not all(map(math.isfinite, values)):
        return None
    margin = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
    return fmean(values) - margin, fmean(values) + margin


def _format_label(variant: Variant, variants: Sequence[Variant]) -> str:
    """Return the names that distinguish `variant` from the other `variants`."""
    distinct_names = [name for axis, name in enumerate(variant) if any(other[axis] != name for other in variants)]
    return " ".join(distinct_names or variant)
