"""The reference backend: a Plant's equations in float64, on the episodes that its Gymnasium interface gives."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoctl.arrays import Floats
from evoctl.graph import Program, Value
from evoctl.plants.effects import DelayBuffers, Variables, limit_batch_size
from evoctl.plants.float64_batch import CompiledBatch
from evoctl.plants.float64_jit import CompiledEpisode, compile_float64_step
from evoctl.plants.simulation import Simulation, StepOutcome
from evoctl.plants.stress import ENGAGE_STEP
from evoctl.rollouts.base import (
    NO_DEADLINE,
    SUMMARY,
    Deadline,
    Episodes,
    EpisodeSamples,
    RolloutResult,
    Trajectory,
    concatenate_results,
    record_fault,
)
from evoctl.rollouts.policy import PolicyBatch, compile_policy
from evoctl.tasks.task import Task

# Maps observations of shape (episodes, inputs) to actions of shape (episodes, outputs).
type Policy = Callable[[NDArray[np.float32]], NDArray[Any]]

_MAX_BATCH_SIZE = 8192  # episodes; longer arrays would not stay in the CPU cache
MIN_COMPILED_HORIZON = 400  # steps; shorter episodes end in NumPy before compilation pays off


class Transition(NamedTuple):
    """One step of a batch of episodes."""

    variables: Variables  # before the step
    observations: NDArray[np.float32]
    actions: NDArray[Any]
    outcome: StepOutcome
    is_running: NDArray[np.bool]  # for each episode, whether it had not ended before this step
    next_variables: Variables


class ReferenceBackend:
    """A RolloutBackend for a task with a `reference_simulation`. Controllers run as exported, with all guards."""

    worker_count = 1

    def __init__(self, task: Task, simulation: Simulation) -> None:
        self._task = task
        self._simulation = simulation

    def run(
        self,
        controller: Program,
        weights: Floats,
        episodes: Episodes,
        *,
        record: bool = False,
        deadline: Deadline = NO_DEADLINE,
    ) -> RolloutResult:
        horizon = episodes.max_steps or self._task.horizon
        kernel = compile_policy(controller)
        with self._task.wrap_errors():
            fractions, noise_keys = episodes.samples or sample_seeded_episodes(self._simulation, episodes)
            batch_size = limit_batch_size(_MAX_BATCH_SIZE, self._simulation.buffered_delays)
            slices = (slice(first, first + batch_size) for first in range(0, episodes.count, batch_size))
            batches = [EpisodeSamples(fractions[rows], noise_keys[rows]) for rows in slices]
            results = [
                self._run_batch(PolicyBatch(kernel, row, len(batch.noise_keys)), batch, horizon, record=record)
                for row in weights
                for batch in batches
            ]
        return concatenate_results(results, (len(weights), episodes.count))

    def close(self) -> None:
        pass

    def _run_batch(self, policy: PolicyBatch, samples: EpisodeSamples, horizon: int, *, record: bool) -> RolloutResult:
        simulation = self._simulation
        if not record and len(samples.noise_keys) == 1 and (step_code := compile_float64_step(simulation)):
            episode = CompiledEpisode(simulation, step_code, policy.observations[0], policy.actions[0])
            return _run_compiled_episode(episode, policy, horizon)
        transitions = simulate(simulation, policy, samples, horizon, is_compiled=horizon >= MIN_COMPILED_HORIZON)
        if ENGAGE_STEP in simulation.sampling_ranges:
            transitions = _reset_at_engage_steps(transitions, policy)
        if not record:
            return accumulate_returns(transitions, policy.statuses)
        recorder = _TrajectoryRecorder(simulation)
        result = accumulate_returns(map(recorder.add, transitions), policy.statuses)
        assert result.summaries is not None
        return result._replace(trajectories=recorder.split(result.summaries["length"][0]))


class _TrajectoryRecorder:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._steps: list[tuple[NDArray[Any], ...]] = []
        self._errors: defaultdict[str, list[Floats]] = defaultdict(list)

    def add(self, transition: Transition) -> Transition:
        """Store the signals of `transition`, and return it."""
        zeros = np.zeros(len(transition.is_running))  # a signal may be the same scalar in every episode
        self._steps.append((transition.observations, transition.actions, transition.outcome.reward + zeros))
        for name, error in self._simulation.bind_values(transition.variables).errors().items():
            self._errors[name].append(error + zeros)
        return transition

    def split(self, lengths: Iterable[int]) -> list[Trajectory]:
        """Return the trajectory of each episode, up to its length in `lengths`."""
        observations, actions, rewards = (np.stack(signal, axis=1) for signal in zip(*self._steps, strict=True))
        errors = {name: np.stack(values, axis=1) for name, values in self._errors.items()}
        return [
            Trajectory(
                observations[index, :length],
                actions[index, :length],
                rewards[index, :length],
                {name: values[index, :length] for name, values in errors.items()},
            )
            for index, length in enumerate(lengths)
        ]


def sample_seeded_episodes(simulation: Simulation, episodes: Episodes) -> EpisodeSamples:
    """Return the samples that `Plant.reset` draws for the seeds of `episodes`."""
    seeds = (episodes.get_id(index).seed for index in range(episodes.count))
    return EpisodeSamples(*simulation.sample_episodes(map(np.random.default_rng, seeds)))


def simulate(
    simulation: Simulation, policy: Policy, samples: EpisodeSamples, horizon: int, *, is_compiled: bool = False
) -> Iterator[Transition]:
    """Yield each step of the episodes that `samples` define, until all have ended or reached `horizon`.

    If `is_compiled`, the step is machine code, and a transition's variables and outcome are valid only until the next.
    """
    episode_count = len(samples.noise_keys)
    is_single = episode_count == 1 and not is_compiled  # one episode runs several times faster on Python floats
    take_step = simulation.single_step if is_single else simulation.step

    def to_columns(rows: NDArray[Any]) -> list[Value]:
        return list(rows.astype(np.float64).ravel().tolist() if is_single else rows.T.astype(np.float64))

    is_running = np.ones(episode_count, bool)
    with np.errstate(all="ignore"):  # episodes that have ended keep being computed, and may overflow
        noise_keys = samples.noise_keys[0] if is_single else samples.noise_keys
        variables = simulation.start(to_columns(samples.fractions), noise_keys)
        delay_buffers = DelayBuffers(simulation.buffered_delays, variables)
        readings: Sequence[Value] = simulation.observe(variables, 0)
        if is_compiled:
            take_step = CompiledBatch(simulation, variables).step
        for step in range(horizon):
            observations = np.empty((episode_count, len(readings)), np.float32)
            for index, reading in enumerate(readings):
                observations[:, index] = reading
            actions = np.array(policy(observations))
            next_variables, outcome_values, readings = take_step(variables, to_columns(actions), step)
            outcome = StepOutcome(*outcome_values)
            yield Transition(variables, observations, actions, outcome, is_running, next_variables)
            variables = delay_buffers.delay_updates(next_variables)
            is_running = is_running & np.logical_not(outcome.terminated)
            if not is_running.any():
                return


def accumulate_returns(transitions: Iterator[Transition], statuses: NDArray[np.int32] | None = None) -> RolloutResult:
    """Return the result, with one row, of `transitions`. `statuses` is the buffer that the policy updates each step."""
    returns = np.zeros(1)
    successes = None
    scores = None
    for step, (_, observations, _, outcome, is_running, _) in enumerate(transitions):
        if step == 0:
            summaries = np.zeros(len(is_running), SUMMARY)
        returns = returns + np.where(is_running, outcome.reward, 0.0)
        summaries["length"] += is_running
        summaries["terminated"] |= np.logical_and(is_running, outcome.terminated)
        if outcome.success is not None:
            successes = np.where(is_running, outcome.success, False if successes is None else successes)
        if outcome.score is not None:
            scores = np.where(is_running, outcome.score, 0.0 if scores is None else scores)
        if statuses is not None and statuses.any():
            for episode in np.flatnonzero(statuses * is_running):
                record_fault(summaries[episode], step, observations[episode])
    result = RolloutResult(returns, int(summaries["length"].sum()), successes, summaries).with_scores(scores)
    return result.map_arrays(np.atleast_2d)


def _reset_at_engage_steps(transitions: Iterator[Transition], policy: PolicyBatch) -> Iterator[Transition]:
    """Yield `transitions`, and reset each instance of `policy` before the engage step of its episode."""
    for next_step, transition in enumerate(transitions, start=1):
        yield transition
        policy.reset(np.atleast_1d(transition.variables[ENGAGE_STEP] == next_step))


def _run_compiled_episode(episode: CompiledEpisode, policy: PolicyBatch, horizon: int) -> RolloutResult:
    """Return the result of `episode`, which shares its observation and action buffers with `policy`."""
    summaries = np.zeros((1, 1), SUMMARY)
    statuses = policy.statuses.data
    for step in range(horizon):
        policy.step()
        if statuses[0]:
            record_fault(summaries[0, 0], step, policy.observations[0])
        if episode.advance():
            summaries["terminated"] = True
            break
    summaries["length"] = step + 1
    successes = None if episode.success is None else np.array([[episode.success]])
    scores = None if episode.score is None else np.array([[episode.score]])
    return RolloutResult(np.array([[episode.total_reward]]), step + 1, successes, summaries).with_scores(scores)
