"""Robustness sweeps: a controller's score as the delay, or one parameter, goes beyond its training range.

A report's sweeps take tens of thousands of episodes, so they run in the training backend. Each point has the
episodes that `evaluate` runs, from the same seed, on the plant with that delay or that parameter.
"""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from evoctl.analysis.trajectories import attach_seeded_samples, get_known_successes
from evoctl.arrays import Floats
from evoctl.contract import ACTION, OBSERVATION
from evoctl.controllers.controller import Controller
from evoctl.errors import EvoctlError
from evoctl.graph import INT, Array, Interval, Program, Tracer, convert
from evoctl.plants.declarations import Param
from evoctl.plants.effects import MAX_DELAY_STEPS
from evoctl.plants.simulation import Simulation
from evoctl.plants.tracing import trace_fast_episode
from evoctl.rollouts.backends import create_training_backend
from evoctl.rollouts.base import Episodes, EpisodeSamples, RolloutResult
from evoctl.rollouts.reference import sample_seeded_episodes
from evoctl.tasks.task import Task

MIN_SUCCESS_RATE = 0.9  # within a controller's working range
MAX_SWEEP_COUNT = 24  # of parameters; those with a range come first

_ADDED_DELAY_STEPS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_FRACTIONAL_DELAY_STEPS = (0.25, 0.5, 0.75, 1.5)  # each needs a kernel, so they only refine a margin under two steps
_OCTAVES = np.array([0, 0.125, 0.25, 0.5, 0.75, 1, 1.5, 2])  # beyond each bound of a parameter's range
_GRID_SIZE = 2 * len(_OCTAVES) + 1
_MAX_EPISODES_PER_POINT = 50
# The step budget of one controller's sweep.
_MAX_COMPILED_STEPS = 20_000_000
_MAX_ENVIRONMENT_STEPS = 50_000


@dataclass(frozen=True)
class Sweep:
    """The scores of each controller at each value of one parameter."""

    name: str
    unit: str
    values: list[float]
    nominal: float
    trained: Interval  # the range of values in training
    episodes: int  # at each value
    measure: str  # "success_rate", or "mean_return" if the task defines no success
    scores: dict[str, list[float]]  # by controller; a delay sweep's list ends at the first value with no success
    holds: dict[str, Interval | None]  # by controller: the result of `find_working_range`

    @classmethod
    def from_scores(
        cls,
        name: str,
        unit: str,
        values: list[float],
        nominal_index: int,
        training_range: Interval,
        episode_count: int,
        measure: str,
        scores: dict[str, list[float]],
    ) -> Sweep:
        success_rates = scores if measure == "success_rate" else {}
        ranges = {label: find_working_range(values, rates, nominal_index) for label, rates in success_rates.items()}
        return cls(name, unit, values, values[nominal_index], training_range, episode_count, measure, scores, ranges)


def sweep_delay(controllers: Mapping[str, Controller], task: Task, seed: int) -> Sweep:
    """Return the sweep over a delay that is added to every actuator."""
    episodes = attach_seeded_samples(task, Episodes(seed, _get_episodes_per_point(len(_ADDED_DELAY_STEPS), task)))
    scores: dict[str, dict[float, float]] = {label: {} for label in controllers}  # by the steps of delay
    for label, controller in controllers.items():
        program = _add_variable_delay(controller, max(_ADDED_DELAY_STEPS))
        with closing(create_training_backend(task)) as backend:
            for delay_steps in _ADDED_DELAY_STEPS:
                result = backend.run(program, np.append(controller.weights, delay_steps)[None], episodes)
                measure, (score,) = _compute_scores(task, result, 1)
                scores[label][delay_steps] = score
                if measure == "success_rate" and not score:
                    break
    for fraction in _select_fractional_delays(task, scores.values()) if measure == "success_rate" else []:
        with closing(create_training_backend(_add_actuator_delay(task, fraction))) as backend:
            for label, controller in controllers.items():
                if fraction < max(scores[label]):
                    result = backend.run(controller.program, controller.weights[None], episodes)
                    _, (scores[label][fraction],) = _compute_scores(task, result, 1)
    unit = "s" if task.contract.period else "steps"
    values = [delay_steps * task.contract.dt for delay_steps in sorted(set[float]().union(*scores.values()))]
    score_lists = {label: [points[delay] for delay in sorted(points)] for label, points in scores.items()}
    return Sweep.from_scores("added delay", unit, values, 0, (0.0, 0.0), episodes.count, measure, score_lists)


def _select_fractional_delays(task: Task, success_rates: Iterable[Mapping[float, float]]) -> list[float]:
    """Return the fractional delays between two whole steps at which one of `success_rates` leaves its working range."""
    simulation = task.reference_simulation
    if simulation is None or task.contract.has_discrete_output:
        return []
    delay_limit = MAX_DELAY_STEPS - max(actuator.delay for actuator in simulation.actuators.values()) / task.contract.dt
    first_failures = {
        min((delay for delay, rate in rates.items() if rate < MIN_SUCCESS_RATE), default=0) for rates in success_rates
    }
    return [delay for delay in _FRACTIONAL_DELAY_STEPS if int(delay) + 1 in first_failures and delay < delay_limit]


def _add_actuator_delay(task: Task, delay_steps: float) -> Task:
    simulation = task.reference_simulation
    assert simulation
    delays = {
        name: {"delay": item.delay + delay_steps * task.contract.dt} for name, item in simulation.actuators.items()
    }
    return replace(task, training_simulation=simulation.with_overrides({"actuators": delays}))


def sweep_parameters(controllers: Mapping[str, Controller], task: Task, seed: int) -> list[Sweep]:
    """Return a sweep for each parameter, in which the others are sampled as in training. All points are one batch."""
    simulation = task.training_simulation
    if simulation is None:
        return []
    params = simulation.model.params
    grids = {name: grid for name, param in params.items() if (grid := _create_grid(param)).any()}
    grids = {
        name: grids[name] for name in sorted(grids, key=lambda name: not params[name].sampling_range)[:MAX_SWEEP_COUNT]
    }
    grids = {name: grids[name] for name in params if name in grids}
    try:
        with task.wrap_errors():
            swept_simulation = _create_swept_simulation(simulation, grids)
            trace_fast_episode(swept_simulation)
    except EvoctlError:  # a function such as math.sqrt accepts a parameter only while it is constant
        grids = {name: grid for name, grid in grids.items() if params[name].sampling_range}
        swept_simulation = _create_swept_simulation(simulation, grids)
    if not grids:
        return []
    point_count = len(grids) * _GRID_SIZE
    episodes = Episodes(seed, _get_episodes_per_point(point_count, task))
    blocks = [_sample_sweep(simulation, swept_simulation, name, grids, episodes) for name in grids]

    scores: dict[str, dict[str, list[float]]] = {name: {} for name in grids}
    samples = EpisodeSamples(*map(np.concatenate, zip(*blocks, strict=True)))
    all_episodes = Episodes(seed, len(samples.noise_keys), samples=samples)
    with closing(create_training_backend(replace(task, training_simulation=swept_simulation))) as backend:
        for label, controller in controllers.items():
            result = backend.run(controller.program, controller.weights[None], all_episodes)
            measure, point_scores = _compute_scores(task, result, point_count)
            for name, row in zip(grids, np.reshape(point_scores, (-1, _GRID_SIZE)).tolist(), strict=True):
                scores[name][label] = row
    return [
        Sweep.from_scores(
            name,
            params[name].unit,
            grid.tolist(),
            _GRID_SIZE // 2,
            _get_training_range(params[name]),
            episodes.count,
            measure,
            scores[name],
        )
        for name, grid in grids.items()
    ]


def _create_swept_simulation(simulation: Simulation, names: Iterable[str]) -> Simulation:
    """Return `simulation` with each parameter in `names` equal to its fraction, which may be any number."""
    return simulation.with_overrides({"params": {name: {"range": (0.0, 1.0), "spread": 0.0} for name in names}})


def _sample_sweep(
    simulation: Simulation, swept_simulation: Simulation, name: str, grids: Mapping[str, Floats], episodes: Episodes
) -> EpisodeSamples:
    """Return samples of `swept_simulation`: `episodes` of `simulation` with `name` fixed at each value of its grid."""
    fixed_simulation = simulation.with_overrides({"params": {name: {"range": None, "spread": 0.0}}})
    fractions, noise_keys = sample_seeded_episodes(fixed_simulation, episodes)
    with np.errstate(all="ignore"):
        variables = fixed_simulation.start(list(fractions.T), noise_keys)
    columns = dict(zip(fixed_simulation.sampling_ranges, fractions.T, strict=True))
    columns |= {other: variables[other] for other in grids} | {name: grids[name][:, None]}
    shape = (_GRID_SIZE, episodes.count)
    stacked = np.column_stack(
        [np.broadcast_to(columns[key], shape).ravel() for key in swept_simulation.sampling_ranges]
    )
    return EpisodeSamples(stacked, np.tile(noise_keys, _GRID_SIZE))


def find_working_range(values: list[float], success_rates: list[float], nominal_index: int) -> Interval | None:
    """Return the contiguous range of `values` around `nominal_index` that reaches MIN_SUCCESS_RATE, or None."""
    failing_indices = [index for index, rate in enumerate(success_rates) if rate < MIN_SUCCESS_RATE]
    if nominal_index in failing_indices:
        return None
    below = max((index for index in failing_indices if index < nominal_index), default=-1)
    above = min((index for index in failing_indices if index > nominal_index), default=len(success_rates))
    return values[below + 1], values[above - 1]


def _add_variable_delay(controller: Controller, max_delay_steps: int) -> Program:
    """Return the program of `controller` with one more weight, the last, which delays its actions by so many steps.

    One compiled kernel then serves every delay.
    """
    tracer = Tracer()
    (observation,) = controller.program.inputs
    readings = tracer.add_input(OBSERVATION, observation.length, observation.type)
    step = tracer.embed_program(controller.program, {OBSERVATION: readings})
    delay_steps = convert(tracer.add_weights("added_delay", 1)[0], INT)
    delayed_actions = []
    for index, (action, output) in enumerate(zip(step.outputs[ACTION], controller.contract.outputs, strict=True)):
        fallback = int(output.fallback) if output.discrete else output.fallback
        taps = [tracer.add_state(f"added_delay{index}_{age}", fallback, action.type) for age in range(max_delay_steps)]
        tracer.set_next_states(taps, [action, *taps[:-1]])
        delayed_actions.append(Array.from_values([action, *taps], action.type)[delay_steps])
    tracer.add_output(ACTION, delayed_actions, delayed_actions[0].type)
    return tracer.build_program()


def _compute_scores(task: Task, result: RolloutResult, point_count: int) -> tuple[str, list[float]]:
    """Return the name of the measure, and its mean over each of `point_count` consecutive groups of episodes."""
    successes = get_known_successes(task, result)
    with np.errstate(all="ignore"):
        means = (result.returns if successes is None else successes).reshape(point_count, -1).mean(axis=1)
    return "mean_return" if successes is None else "success_rate", means.tolist()


def _get_episodes_per_point(point_count: int, task: Task) -> int:
    if task.training_simulation and task.training_simulation.is_deterministic:
        return 1
    max_steps = _MAX_COMPILED_STEPS if task.is_compiled else _MAX_ENVIRONMENT_STEPS
    return int(np.clip(max_steps // (point_count * task.horizon), 2, _MAX_EPISODES_PER_POINT))


def _get_training_range(param: Param) -> Interval:
    return param.sampling_range or (param.value, param.value)


def _create_grid(param: Param) -> Floats:
    """Return values from a quarter of the low bound of `param` to four times its high bound, around its midpoint.

    A range that contains zero is extended by multiples of its width instead.
    """
    low, high = _get_training_range(param)
    if low * high <= 0:
        below = low - (high - low) * _OCTAVES
        above = high + (high - low) * _OCTAVES
    else:
        below = low * 2 ** (-np.sign(low) * _OCTAVES)
        above = high * 2 ** (np.sign(high) * _OCTAVES)
    return np.concatenate([below[::-1], [(low + high) / 2], above])
