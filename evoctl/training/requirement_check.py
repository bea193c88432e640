"""The reported value of each requirement: its worst over the declared ranges, in the float64 simulator."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from evoctl.arrays import Floats
from evoctl.controllers.controller import Controller
from evoctl.errors import InputError
from evoctl.graph import Interval
from evoctl.linear.closed_loop import check_linearizable
from evoctl.linear.margins import ActuatorMargins, compute_margins
from evoctl.plants.effects import limit_batch_size
from evoctl.plants.monitoring import MonitoredSimulation
from evoctl.plants.requirements import LIMITS, MARGIN_METRICS, Requirement, list_requirements
from evoctl.plants.simulation import Simulation
from evoctl.rollouts.base import Episodes, EpisodeSamples
from evoctl.rollouts.evaluation import deduplicate_episodes
from evoctl.rollouts.policy import create_policy_batch
from evoctl.rollouts.reference import MIN_COMPILED_HORIZON, sample_seeded_episodes, simulate
from evoctl.tasks.task import Task
from evoctl.training.worst_case import sample_corner_episodes

# The field of `Margins` and of `PopulationMargins` for each of MARGIN_METRICS.
MARGIN_FIELDS = dict(zip(MARGIN_METRICS, ("phase_margin_deg", "gain_margin_db", "peak_sensitivity"), strict=True))

_CORNER_EPISODE_COUNT = 256
_BATCH_SIZE = 1024
_ACTIVE_FRACTION = 0.9  # of the worst ratio; a requirement below it does not limit the search
_UNITS = {"settling_time": "s", "phase_margin": "deg", "gain_margin": "dB"}


@dataclass(frozen=True)
class RequirementResult:
    """One requirement, and the worst value that was measured. For a limit [low, high], that is the extremes."""

    name: str
    limit: float | Interval
    value: float | Interval  # infinite if the loop never settles, is unstable or fails, or has an infinite margin
    passed: bool
    ratio: float = field(repr=False)  # 1 at the limit, and less if the requirement is met
    metric: str = field(repr=False)
    unit: str = field(repr=False)

    def format_limit(self) -> str:
        if isinstance(self.limit, tuple):
            return f"within {self._format_quantity(self.limit, 6)}"
        is_minimum = self.metric in ("phase_margin", "gain_margin")
        return f"{'at least' if is_minimum else 'at most'} {self._format_quantity(self.limit, 6)}"

    def format_value(self) -> str:
        if self.value == math.inf and self.passed:
            return "infinite"
        if self.ratio == math.inf and self.metric != LIMITS:
            if self.metric in MARGIN_METRICS:
                return "unstable"
            return "never settles" if self.metric == "settling_time" else "an episode fails"
        # Enough digits to distinguish a value that fails from its limit.
        return self._format_quantity(self.value, 3 if self.passed or self.ratio > 1.01 else 7)

    def _format_quantity(self, quantity: float | Interval, digits: int) -> str:
        if isinstance(quantity, tuple):
            return f"{quantity[0]:.{digits}g} to {quantity[1]:.{digits}g} {self.unit}".rstrip()
        if self.metric == "overshoot":
            return f"{100 * quantity:.{digits}g}%"
        return f"{float(f'{quantity:.{digits}g}'):.{digits + 4}g} {self.unit}".rstrip()


def validate_task_requirements(task: Task) -> None:
    """Raise InputError unless each requirement of `task` can be measured on it."""
    if not (requirements := list_requirements(task.requirements)):
        return
    if (simulation := task.reference_simulation) is None:
        raise InputError(
            f"[requirements] are measured on a plant's equations, and {task.name} is a Gymnasium environment. "
            "Write the task as an evoctl.Plant, or remove the table."
        )
    with task.wrap_errors():
        MonitoredSimulation(simulation, task.requirements, task.horizon, is_search=False)
        if margin := next((item for item in requirements if item.metric in MARGIN_METRICS), None):
            try:
                check_linearizable(simulation.model)
            except InputError as error:
                raise InputError(f"The requirement {margin.name} needs a linear model of the loop. {error}") from error


def check_requirements(
    controller: Controller, task: Task, episodes: Episodes, margins: Sequence[ActuatorMargins] | None = None
) -> list[RequirementResult]:
    """Return the result of each requirement of `task`, on `episodes` and on episodes at the corners of its ranges.

    Episodes that are given by their samples are run alone. `margins` are those of `controller`, if they are known.
    """
    if not (requirements := list_requirements(task.requirements)):
        return []
    simulation = task.reference_simulation
    assert simulation
    values: dict[str, float | Interval] = {}
    with task.wrap_errors():
        monitored = MonitoredSimulation(simulation, task.requirements, task.horizon, is_search=False)
        if monitored.requirements:
            samples = episodes.samples or _sample_episodes(simulation, deduplicate_episodes(episodes, task))
            values |= monitored.summarize_measurements(measure_episodes(monitored, controller, samples, task.horizon))
        for requirement in requirements:
            if requirement.metric in MARGIN_METRICS:
                margins = compute_margins(simulation, controller) if margins is None else margins
                candidates = (getattr(item.worst, MARGIN_FIELDS[requirement.metric]) for item in margins)
                values[requirement.name] = max(candidates, key=requirement.compute_ratio)
    return [_create_result(item, values[item.name], simulation) for item in requirements if item.name in values]


def measure_episodes(
    simulation: MonitoredSimulation, controller: Controller, samples: EpisodeSamples, horizon: int
) -> Floats:
    """Return the measurements of `controller` in float64, with the shape (measurements, episodes)."""
    batches = []
    batch_size = limit_batch_size(_BATCH_SIZE, simulation.buffered_delays)
    for first in range(0, len(samples.noise_keys), batch_size):
        rows = slice(first, first + batch_size)
        batch = EpisodeSamples(samples.fractions[rows], samples.noise_keys[rows])
        policy = create_policy_batch(controller, len(batch.noise_keys))
        measurements = np.zeros(1)
        for transition in simulate(simulation, policy, batch, horizon, is_compiled=horizon >= MIN_COMPILED_HORIZON):
            is_running, *values = np.broadcast_arrays(
                transition.is_running, *simulation.get_measurements(transition.next_variables)
            )
            measurements = np.where(is_running, values, measurements)
        batches.append(measurements)
    return np.hstack(batches)


def describe_unmet_requirements(
    results: Sequence[RequirementResult], *, is_search_complete: bool, passed_validation: bool
) -> Iterator[str]:
    """Yield a note that names the requirements that training did not meet, those they conflict with, and by how much.

    The search minimizes the worst ratio, so at its result the conflicting requirements all have about that ratio.
    If it `passed_validation`, they do not conflict.
    """
    if not (failed := [result for result in results if not result.passed]):
        return
    descriptions = "; ".join(
        f"{result.name}: {result.format_value()}, not {result.format_limit()}" for result in failed
    )
    worst_ratio = max(result.ratio for result in failed)
    distance = f" by up to {worst_ratio - 1:.1%}" if worst_ratio < math.inf else ""
    names = [result.name for result in results if result.ratio >= _ACTIVE_FRACTION * worst_ratio]
    if passed_validation:
        remedy = "It met them in validation, so it fails only in rare episodes. Train with slightly stricter limits."
    elif not is_search_complete:
        remedy = "The search was stopped early, so train for longer."
    elif len(names) > 1:
        remedy = (
            f"The search could not meet {', '.join(names[:-1])} and {names[-1]} together, so they appear to conflict. "
            "Relax one of them, or try another --controller."
        )
    else:
        remedy = (
            f"No other requirement holds back {names[0]}, so the plant or the controller does. Check the "
            "actuators' ranges, the delays and the spread, relax it, or try another --controller."
        )
    yield f"The closest controller misses its requirements{distance} ({descriptions}). {remedy}"


def _sample_episodes(simulation: Simulation, episodes: Episodes) -> EpisodeSamples:
    samples = sample_seeded_episodes(simulation, episodes)
    if simulation.is_deterministic:
        return samples
    corners = sample_corner_episodes(simulation, _CORNER_EPISODE_COUNT, episodes.seed)
    fractions = np.vstack([samples.fractions, corners.fractions])
    return EpisodeSamples(fractions, np.concatenate([samples.noise_keys, corners.noise_keys]))


def _create_result(requirement: Requirement, value: float | Interval, simulation: Simulation) -> RequirementResult:
    unit = _UNITS.get(requirement.metric, "")
    if requirement.metric in (LIMITS, "steady_error", "following_error"):
        errors = simulation.bind_values(simulation.start_at_midpoint()).errors()
        names = simulation.vectors.expand_names([requirement.signal]) if requirement.signal else errors
        declarations = simulation.model.declarations
        units = {declarations[name].unit if name in declarations else "" for name in names}
        unit = units.pop() if len(units) == 1 else ""
    ratio = requirement.compute_ratio(value)
    return RequirementResult(
        requirement.name, requirement.limit, value, requirement.is_met(value), ratio, requirement.metric, unit
    )
