"""Locating the operation that first gives NaN or infinity in a Plant's float64 simulation."""

import inspect
import itertools
import linecache
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoctl.controllers.controller import Controller
from evoctl.graph import Value, is_finite
from evoctl.plants.effects import Variables, limit_batch_size
from evoctl.plants.float64 import Float64Tracer, Float64Value
from evoctl.plants.simulation import Simulation
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.policy import create_policy_batch
from evoctl.rollouts.reference import Policy, sample_seeded_episodes, simulate
from evoctl.tasks.task import Task

_BATCH_SIZE = 1024  # episodes
_LIBRARY_MODULES = ("numpy.", "evoctl.graph.", "evoctl.plants.float64", __name__)


class _Source(NamedTuple):
    description: str
    is_domain_error: bool = False  # as in np.sqrt(-1), as opposed to an overflow


def describe_non_finite_source(
    task: Task, controller: Controller | None, episodes: Episodes, *, ignore_overflow: bool = False
) -> str | None:
    """Return where a reading, a reward or a state of `task` first becomes NaN or infinite in `episodes`.

    The text names the signal, the step, the method, the operation and its source line. Without a `controller`, the
    actions are random and constant in each episode. Return None if `task` is no Plant, or all signals stay finite.
    With `ignore_overflow`, also return None unless the first such operation is undefined for its finite operands.
    """
    if (simulation := task.reference_simulation) is None:
        return None
    end = episodes.seed + (1 if controller and simulation.is_deterministic else episodes.count)
    batch_size = limit_batch_size(_BATCH_SIZE, simulation.buffered_delays)
    with task.wrap_errors(), np.errstate(all="ignore"):
        for seed in range(episodes.seed, end, batch_size):
            batch = Episodes(seed, min(batch_size, end - seed))
            policy = (
                create_policy_batch(controller, batch.count)
                if controller
                else _build_constant_policy(simulation, batch)
            )
            if source := _search_episodes(simulation, policy, batch, task.horizon):
                return source.description if source.is_domain_error or not ignore_overflow else None
    return None


def _build_constant_policy(simulation: Simulation, episodes: Episodes) -> Policy:
    generator = np.random.default_rng(episodes.seed)
    columns = [
        generator.integers(output.choice_count, size=episodes.count)
        if output.discrete
        else generator.uniform(output.low, output.high, episodes.count)
        for output in simulation.model.contract.outputs
    ]
    return lambda _: np.column_stack(columns)


def _search_episodes(simulation: Simulation, policy: Policy, episodes: Episodes, horizon: int) -> _Source | None:
    previous = None
    for step, transition in enumerate(
        simulate(simulation, policy, sample_seeded_episodes(simulation, episodes), horizon)
    ):
        are_states_finite = np.ones(episodes.count, bool)
        for values in transition.variables.values():
            are_states_finite &= np.isfinite(values)
        is_step_finite = np.isfinite(transition.observations).all(axis=1) & np.isfinite(transition.outcome.reward)
        for episode in np.flatnonzero(transition.is_running & ~(are_states_finite & is_step_finite))[:1].tolist():
            seed = episodes.seed + episode
            tracker = _OriginTracker(simulation)
            if are_states_finite[episode]:
                signals = _repeat_step(simulation, tracker, transition.variables, transition.actions, episode, step)
            elif previous:  # the state was computed in the previous step
                signals = _repeat_step(simulation, tracker, previous.variables, previous.actions, episode, step - 1)
            else:
                signals = _repeat_start(simulation, tracker, seed)
            for signal, signal_step, result in signals:
                if not is_finite(value := tracker.get_value(result)):
                    origin = tracker.get_origin(result)
                    description = (
                        f"{simulation.model.name}: {signal} is {value:g} at step {signal_step} "
                        f"({signal_step * simulation.model.dt:g} s) of the episode with seed {seed}. "
                        f"{origin.description}"
                    )
                    return origin._replace(description=description)
        previous = transition
    return None


def _repeat_start(simulation: Simulation, tracker: _OriginTracker, seed: int) -> Iterator[tuple[str, int, Value]]:
    """Yield the description, the step and the value of each initial variable of the episode with this `seed`."""
    fractions, key = simulation.sample_episode(np.random.default_rng(seed))
    start = simulation.start([tracker.track_value(fraction) for fraction in fractions], key)
    yield from ((f"the initial '{name.partition('.')[0]}'", 0, value) for name, value in start.items())


def _repeat_step(
    simulation: Simulation,
    tracker: _OriginTracker,
    variables: Variables,
    actions: NDArray[Any],
    episode: int,
    step: int,
) -> Iterator[tuple[str, int, Value]]:
    """Yield the description, the step and the value of each result of one `step` of one `episode`."""
    tracked = {}
    for name, values in variables.items():
        value = values[episode] if np.ndim(values) else values
        is_constant = name in simulation.model.params and name not in simulation.sampling_ranges
        tracked[name] = value if is_constant or isinstance(value, np.uint32) else tracker.track_value(value)
    for name, reading in zip(simulation.model.sensors, simulation.observe(tracked, step), strict=True):
        yield f"the reading '{name}'", step, reading
    next_variables, outcome = simulation.advance(
        tracked, list(map(tracker.track_value, actions[episode].tolist())), step
    )
    yield "the cost", step, -outcome.reward
    for name, value in next_variables.items():
        yield f"the next '{name.partition('.')[0]}'", step, value


class _OriginTracker(Float64Tracer):
    """A float64 tracer that also evaluates each operation, and propagates the origin of non-finite results."""

    def __init__(self, simulation: Simulation) -> None:
        super().__init__(on_arrays=False)
        functions = {name: inspect.unwrap(method) for name, method in simulation.model.methods.items()}
        self._methods = {getattr(function, "__code__", None): method for method, function in functions.items()}
        self._numbers: dict[str, Any] = {}
        self._origins: dict[str, _Source] = {}

    def track_value(self, value: Any) -> Float64Value:
        argument = self.add_argument("inputs", len(self._numbers))
        self._numbers[argument.name] = value
        return argument

    def get_value(self, operand: Any) -> Any:
        if isinstance(operand, list | tuple):
            return list(map(self.get_value, operand))
        return self._numbers[operand.name] if isinstance(operand, Float64Value) else operand

    def get_origin(self, result: Any) -> _Source:
        if not isinstance(result, Float64Value):
            return _Source("The plant's equations give this value as a constant.")
        return self._origins.get(result.name, _Source("It is beyond the range of float32."))

    def record(self, function: Callable[..., Any], *operands: Any) -> Float64Value:
        result = super().record(function, *operands)
        if result.name in self._numbers:
            return result
        numbers = self.get_value(operands)
        if not function.__name__.startswith(("bitwise_", "invert")):  # in arithmetic, a condition is 0 or 1
            numbers = [float(number) if isinstance(number, bool | np.bool) else number for number in numbers]
        value = self._numbers[result.name] = np.asarray(function(*numbers)).item()
        if not math.isfinite(value):
            sources = _select_sources(function, operands, numbers)
            inherited = (self._origins.get(source.name) for source in sources if isinstance(source, Float64Value))
            arguments = ", ".join(f"{number:g}" if isinstance(number, float) else str(number) for number in numbers)
            event = f"np.{function.__name__}({arguments}) gives {value:g}"
            origin = next(filter(None, inherited), None)
            self._origins[result.name] = origin or _Source(self._describe_caller(event), math.isnan(value))
        return result

    def _describe_caller(self, event: str) -> str:
        """Return `event` with the Plant's method and the source line that are being executed."""
        frames = [
            (frame.f_code, line)
            for frame, line in traceback.walk_stack(inspect.currentframe())
            if not frame.f_globals.get("__name__", "").startswith(_LIBRARY_MODULES)
        ]
        methods = [self._methods[code] for code, _ in frames if code in self._methods]
        if not methods:
            return f"It arises in the integration or in an effect: {event}."
        code, line = frames[0]
        source = linecache.getline(code.co_filename, line).strip()
        return f"It arises in {methods[0]}(): {event}.\n  {Path(code.co_filename).name}, line {line}: {source}"


def _select_sources(function: Callable[..., Any], operands: Sequence[Any], numbers: Sequence[Any]) -> Sequence[Any]:
    """Return the `operands`, whose values are `numbers`, that the result of `function` is computed from."""
    if function is np.where:
        return [operands[1 if numbers[0] else 2]]
    if function is np.select:
        return [*itertools.compress(operands[1], numbers[0]), *operands[2:]][:1]
    return operands
