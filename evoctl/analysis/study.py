"""All that the report measures on a task: the run's controller and the baselines, on the same episodes."""

from dataclasses import dataclass, field

import numpy as np

from evoctl.analysis.baselines import BaselineComparison, compare_with_baselines, is_infeasible, tune_lqr, tune_pid
from evoctl.analysis.metrics import (
    ActuatorMetrics,
    StepResponseMetrics,
    Transients,
    compute_actuator_metrics,
    compute_step_response_metrics,
    format_number,
)
from evoctl.analysis.sweeps import MAX_SWEEP_COUNT, Sweep, sweep_delay, sweep_parameters
from evoctl.analysis.trajectories import MAX_RECORDED_STEPS, Trajectories, find_unmeasured_states, record_trajectories
from evoctl.analysis.transients import find_transients
from evoctl.analysis.worst_case import WorstCase, create_episodes, find_worst_case
from evoctl.controllers.controller import Controller
from evoctl.errors import EvoctlError
from evoctl.linear.linearization import find_farthest_initial_state
from evoctl.linear.margins import ActuatorMargins, compute_margins
from evoctl.plants.simulation import Simulation
from evoctl.plants.stress import Stress
from evoctl.rollouts.base import Episodes, EpisodeSamples
from evoctl.rollouts.reference import sample_seeded_episodes
from evoctl.rollouts.stress import StressScore, score_stress_cases
from evoctl.tasks.task import Task
from evoctl.training.requirement_check import RequirementResult, check_requirements, validate_task_requirements

# On the built-in plants, these give a cost within 2% of a long search's.
BASELINE_GENERATIONS = {"PID": 160, "LQR": 60}
_BASELINE_TUNERS = {"PID": tune_pid, "LQR": tune_lqr}

MAX_SIGNAL_COUNT = 12  # of each kind, that the page shows

_MAX_BASELINE_SENSOR_COUNT = 32  # with more, the baselines take minutes to compile and to tune
_MAX_STRESS_EPISODE_COUNT = 100
_MAX_RECORDED_VALUES = 20_000_000  # readings and commands of a Plant
_MAX_ENVIRONMENT_STEPS = 50_000
_MIN_EPISODE_COUNT = 3


@dataclass(frozen=True)
class Performance:
    """One controller's metrics. The dicts are empty for an infeasible baseline."""

    mean_return: float
    success_rate: float | None
    # After the start and each new set-point; for a plant that is only ever disturbed, the same as `recovery`.
    errors: dict[str, StepResponseMetrics] = field(default_factory=dict)
    actuators: dict[str, ActuatorMetrics] = field(default_factory=dict)
    recovery: dict[str, StepResponseMetrics] = field(default_factory=dict)  # after each disturbance


@dataclass(frozen=True, eq=False, kw_only=True)
class Study:
    """Each dict is keyed by the controllers' labels, with the run's controller first."""

    task: Task
    episodes: Episodes
    controllers: dict[str, Controller]  # without the infeasible baselines
    trajectories: dict[str, Trajectories]  # of `controllers`
    performance: dict[str, Performance]
    sweeps: list[Sweep]
    notes: list[str]
    # These need a Plant.
    comparison: BaselineComparison | None = None
    margins: dict[str, list[ActuatorMargins]] = field(default_factory=dict)
    requirements: list[RequirementResult] = field(default_factory=list)  # of the run's controller
    stress: dict[str, list[StressScore]] = field(default_factory=dict)
    stress_episode_count: int = 0
    worst_case: WorstCase | None = None  # of the run's controller; None if the plant has one episode
    worst_case_trajectories: dict[str, Trajectories] = field(default_factory=dict)

    @property
    def label(self) -> str:
        """The label of the run's controller."""
        return next(iter(self.controllers))


def run_study(controller: Controller, task: Task, requested_episodes: Episodes) -> Study:
    """Measure `controller` and the baselines on as many of `requested_episodes` as the limits allow."""
    validate_task_requirements(task)
    name = "Evolved" if "generations" in controller.provenance else "Fitted"
    episodes = requested_episodes._replace(count=min(requested_episodes.count, _get_max_episode_count(task)))
    with task.wrap_errors():
        if simulation := task.reference_simulation:
            return _run_plant_study(name, controller, task, simulation, episodes, requested_episodes.count)
        controllers = {name: controller}
        trajectories = record_trajectories(controller, task, episodes)
        sweeps = _run_sweeps(controllers, task, episodes.seed)
    return Study(
        task=task,
        episodes=episodes,
        controllers=controllers,
        trajectories={name: trajectories},
        performance={name: _compute_performance(trajectories, task)},
        sweeps=sweeps,
        notes=_collect_notes(task, trajectories, sweeps, requested_episodes.count),
    )


def _run_plant_study(
    name: str, controller: Controller, task: Task, simulation: Simulation, episodes: Episodes, requested_count: int
) -> Study:
    baselines, infeasible_reasons = _tune_baselines(task)
    controllers = {name: controller} | baselines
    samples = sample_seeded_episodes(simulation, episodes)
    recorded_samples = samples
    worst_case = None
    if not task.is_deterministic:  # the worst case is recorded as one more episode of the batch
        worst_case = find_worst_case(controller, task, simulation, episodes.seed)
        fractions, noise_keys = worst_case.inputs.to_samples(simulation)
        recorded_samples = EpisodeSamples(
            np.vstack([samples.fractions, fractions]), np.concatenate([samples.noise_keys, noise_keys])
        )
    variable_names = [
        *find_unmeasured_states(simulation)[:MAX_SIGNAL_COUNT],
        *[key for key, item in simulation.model.disturbances.items() if not item.is_constant][:MAX_SIGNAL_COUNT],
    ]
    recordings = {
        label: record_trajectories(controllers[label], task, create_episodes(recorded_samples), variable_names)
        for label in controllers
    }
    trajectories = {label: recordings[label].select_episodes(slice(episodes.count)) for label in controllers}
    subject = trajectories[name]

    for label in baselines:
        if is_infeasible(trajectories[label], subject, is_exact=task.is_deterministic):
            infeasible_reasons[label] = _explain_infeasibility(label, simulation)
            del controllers[label]
    baseline_trajectories = {label: trajectories[label] for label in baselines}
    starts_at_rest = not any(errors[0].any() for errors in subject.errors.values())
    transients = find_transients(simulation, samples, len(subject.commands), starts_at_rest=starts_at_rest)
    sweeps = _run_sweeps(controllers, task, episodes.seed)
    stress_episodes = episodes._replace(count=min(episodes.count, _MAX_STRESS_EPISODE_COUNT))
    stressed_labels = list(controllers) if simulation.model.stress_testing else []
    stress = task.stress or Stress()
    margins = {label: compute_margins(simulation, controllers[label]) for label in controllers}
    worst_case_labels = list(controllers) if worst_case else []
    return Study(
        task=task,
        episodes=episodes,
        controllers=controllers,
        trajectories={label: trajectories[label] for label in controllers},
        performance={
            label: _compute_performance(recorded, task, transients)
            if label in controllers
            else Performance(float(recorded.returns.mean()), recorded.success_rate)
            for label, recorded in trajectories.items()
        },
        sweeps=sweeps,
        notes=_collect_notes(task, subject, sweeps, requested_count),
        comparison=compare_with_baselines(
            name, subject, baseline_trajectories, infeasible_reasons, is_exact=task.is_deterministic
        ),
        margins=margins,
        requirements=check_requirements(controller, task, episodes, margins[name]),
        stress={
            label: score_stress_cases(controllers[label], task, stress, stress_episodes) for label in stressed_labels
        },
        stress_episode_count=stress_episodes.count,
        worst_case=worst_case,
        worst_case_trajectories={
            label: recordings[label].select_episodes(slice(-1, None)) for label in worst_case_labels
        },
    )


def _run_sweeps(controllers: dict[str, Controller], task: Task, seed: int) -> list[Sweep]:
    return [sweep_delay(controllers, task, seed), *sweep_parameters(controllers, task, seed)]


def _tune_baselines(task: Task) -> tuple[dict[str, Controller], dict[str, str]]:
    """Return the tuned baselines by label, and the reason for each that cannot be built."""
    if (sensor_count := len(task.contract.inputs)) > _MAX_BASELINE_SENSOR_COUNT:
        return {}, {
            label: f"The report tunes no {label} for {sensor_count} sensors: train --controller {label.lower()}."
            for label in _BASELINE_TUNERS
        }
    baselines = {}
    reasons = {}
    for label, tune in _BASELINE_TUNERS.items():
        try:
            with task.wrap_errors():
                baselines[label] = tune(task, generations=BASELINE_GENERATIONS[label])
        except EvoctlError as error:
            reasons[label] = f"There is no {label}. {error}"
    return baselines, reasons


def _get_max_episode_count(task: Task) -> int:
    if task.reference_simulation is None:
        return max(_MIN_EPISODE_COUNT, _MAX_ENVIRONMENT_STEPS // task.horizon)
    if task.is_deterministic:
        return 1
    signal_count = len(task.contract.inputs) + len(task.contract.outputs)
    return max(_MIN_EPISODE_COUNT, _MAX_RECORDED_VALUES // (signal_count * min(task.horizon, MAX_RECORDED_STEPS)))


def _compute_performance(
    trajectories: Trajectories, task: Task, transients: tuple[Transients, Transients] | None = None
) -> Performance:
    """Return the metrics of `trajectories`. `transients` is the result of `find_transients`, for a Plant."""
    # An episode that ends early has failed, unless it reached a goal.
    successes = trajectories.successes
    has_failed = np.ones(len(trajectories.returns), bool) if successes is None else ~successes

    def compute_error_metrics(intervals: Transients, *, are_steps: bool) -> dict[str, StepResponseMetrics]:
        return {
            name: compute_step_response_metrics(errors, intervals, task.contract.dt, has_failed, are_steps=are_steps)
            for name, errors in trajectories.errors.items()
            if intervals.starts.size
        }

    with np.errstate(all="ignore"):  # an episode may have diverged
        errors = compute_error_metrics(transients[0], are_steps=True) if transients else {}
        recovery = compute_error_metrics(transients[1], are_steps=False) if transients else {}
        actuators = {
            output.name: compute_actuator_metrics(trajectories.commands[..., index], output)
            for index, output in enumerate(task.contract.outputs)
        }
        mean_return = float(trajectories.returns.mean())
    return Performance(mean_return, trajectories.success_rate, errors or recovery, actuators, recovery)


def _explain_infeasibility(label: str, simulation: Simulation) -> str:
    text = f"The {label} succeeds in no episode, with the best gains that its tuning found."
    if farthest_state := find_farthest_initial_state(simulation):
        name, distance = farthest_state
        quantity = f"{format_number(distance)} {simulation.model.states[name].unit}".strip()
        text += f" It is one linear law, and {name} starts {quantity} from the operating point."
    return text


def _collect_notes(task: Task, trajectories: Trajectories, sweeps: list[Sweep], requested_count: int) -> list[str]:
    """Return a sentence for each thing that the study omits or shortens."""
    simulation = task.reference_simulation
    episode_count = len(trajectories.returns)
    notes = []
    if simulation is None:
        notes.append(
            "Step-response metrics, margins, stress cases, the worst case and the baselines need a Plant; "
            "this is a Gymnasium task."
        )
    elif not trajectories.errors:
        notes.append("For settling time, overshoot and steady error, give the plant errors(), or a sensor `tracks`.")
    if simulation and task.is_deterministic:
        notes.append("This plant is deterministic, so it has one episode, on which every controller was also tuned.")
    elif episode_count < requested_count:
        notes.append(
            f"To limit its run time, the report runs {episode_count:,} of {requested_count:,} episodes. "
            "`evoctl eval` runs any number."
        )
    if simulation and task.horizon > MAX_RECORDED_STEPS:
        notes.append(
            f"Trajectories and their metrics cover the first {MAX_RECORDED_STEPS:,} of an episode's {task.horizon:,} "
            "steps. Return and success cover them all."
        )
    params = task.training_simulation.model.params if task.training_simulation else {}
    swept_names = {sweep.name for sweep in sweeps}
    if unswept_names := [name for name in params if name not in swept_names]:
        is_full = len(sweeps) > MAX_SWEEP_COUNT
        reason = (
            f"The limit is {MAX_SWEEP_COUNT} parameters." if is_full else "Give a parameter a range to have it swept."
        )
        notes.append(f"Not swept: {', '.join(unswept_names)}. {reason}")
    if simulation and not simulation.model.stress_testing:
        notes.append("The plant opts out of stress cases. `evoctl eval --stress` scores them anyway.")
    return notes
