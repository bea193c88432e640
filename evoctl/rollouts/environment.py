"""The environment backend: Gymnasium environments stepped in Python, with the controller batched across them."""

import copy
import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evoctl.arrays import Floats
from evoctl.graph import Program
from evoctl.plants.spaces import create_action_decoder, create_observation_flattener
from evoctl.rollouts.base import (
    NO_DEADLINE,
    SUMMARY,
    Deadline,
    DeadlineExceeded,
    Episodes,
    RolloutResult,
    Trajectory,
    record_fault,
)
from evoctl.rollouts.policy import PolicyBatch, compile_policy
from evoctl.rollouts.watchdog import Watchdog, get_step_timeout
from evoctl.tasks.probe import GeneratorState, seed_global_generators
from evoctl.tasks.task import Env, Task

_MAX_INSTANCE_COUNT = 16
# Instances are added until stepping all of them takes this long, which makes one controller call negligible.
_TARGET_TICK_SECONDS = 1e-3
_ISOLATION_SEED = 2**27
_ISOLATION_STEP_COUNT = 8


@dataclass(slots=True, eq=False)
class _Rollout:
    env: Env
    instance: int
    index: int  # in the result
    first_tick: int
    total_reward: float = 0.0
    steps: list[tuple[Any, Any, float]] = field(default_factory=list)  # observation, action and reward, if recorded


class EnvironmentBackend:
    """A RolloutBackend in this process. No rollout depends on those that ran before it or run beside it."""

    worker_count = 1

    def __init__(self, task: Task, watchdog: Watchdog | None = None) -> None:
        self._task = task
        self._watchdog = watchdog or Watchdog(get_step_timeout())
        self._controller: Program | None = None
        self._envs: list[Env] = []
        self._instance_count = 1  # until an episode has been timed
        self._needs_new_env = False  # for each episode, because reset leaves some state
        self._uses_global_generators = False
        self._are_instances_isolated: bool | None = None  # tested when a second instance is first needed

    def run(
        self,
        controller: Program,
        weights: Floats,
        episodes: Episodes,
        *,
        record: bool = False,
        deadline: Deadline = NO_DEADLINE,
    ) -> RolloutResult:
        indices = range(len(weights) * episodes.count)
        result = self.run_range(controller, weights, episodes, indices, record=record, abort_time=deadline.hard)
        return result.map_arrays(lambda array: array.reshape(-1, episodes.count))

    def run_range(
        self,
        controller: Program,
        weights: Floats,
        episodes: Episodes,
        indices: range,
        *,
        record: bool = False,
        abort_time: float = math.inf,
    ) -> RolloutResult:
        """Return flat results of the rollouts at `indices`, in the row-major order of `weights` and `episodes`.

        Raise DeadlineExceeded once `time.perf_counter()` passes `abort_time`.
        """
        if controller is not self._controller:
            self._controller = controller
            self._kernel = compile_policy(controller)
        with self._task.wrap_errors(), self._watchdog.watch(self._task.name):
            self._envs = self._envs or [self._create_first_env()]
            generator_state = GeneratorState.capture()
            try:
                result = self._step_rollouts(weights, episodes, indices, record, abort_time)
                if self._uses_global_generators or GeneratorState.capture() == generator_state:
                    return result
                # Concurrent episodes would draw one another's random numbers. Repeat them, seeded and sequentially.
                self._uses_global_generators = True
                self._instance_count = 1
                return self._step_rollouts(weights, episodes, indices, record, abort_time)
            finally:
                if self._uses_global_generators:
                    generator_state.restore()

    def close(self) -> None:
        with self._task.wrap_errors(), self._watchdog.watch(self._task.name):
            while self._envs:
                self._envs.pop().close()

    def _step_rollouts(
        self, weights: Floats, episodes: Episodes, indices: range, record: bool, abort_time: float
    ) -> RolloutResult:
        horizon = episodes.max_steps or self._task.horizon
        watchdog = self._watchdog
        flatten = create_observation_flattener(self._envs[0].observation_space)
        decode = create_action_decoder(self._envs[0].action_space)
        policies = PolicyBatch(self._kernel, np.zeros((min(_MAX_INSTANCE_COUNT, len(indices)), weights.shape[1])))
        observations = policies.observations
        statuses = policies.statuses.data
        returns = np.zeros(len(indices))
        success_flags = np.full(len(indices), np.nan)  # NaN where the environment reports none
        summaries = np.zeros(len(indices), SUMMARY)
        recorded: list[_Rollout] = []
        running: list[_Rollout] = []
        free_instances = list(reversed(range(len(observations))))
        started_count = tick = 0
        while running or started_count < len(indices):
            if len(indices) - started_count > 1:
                self._check_isolation()
            while started_count < len(indices) and len(running) < self._instance_count:
                instance = free_instances.pop()
                row, episode = divmod(indices[started_count], episodes.count)
                policies.weights[instance] = weights[row]
                policies.reset(instance)
                seed = episodes.get_id(episode).seed
                env = self._prepare_env(instance, seed)
                observations[instance] = flatten(env.reset(seed=seed)[0])
                running.append(_Rollout(env, instance, started_count, tick))
                if record:
                    recorded.append(running[-1])
                started_count += 1
                watchdog.heartbeat_count += 1
            finished: list[_Rollout] = []
            start_time = time.perf_counter()
            start_heartbeat_count = watchdog.heartbeat_count
            while not finished:
                if time.perf_counter() > abort_time:
                    raise DeadlineExceeded
                policies.step()
                actions = decode(policies.actions)
                tick += 1
                for rollout in running:
                    instance = rollout.instance
                    if statuses[instance]:
                        record_fault(summaries[rollout.index], tick - 1 - rollout.first_tick, observations[instance])
                    observation, reward, terminated, truncated, info = rollout.env.step(actions[instance])
                    rollout.total_reward += float(reward)
                    watchdog.heartbeat_count += 1
                    if record:
                        action = policies.actions[instance].copy()
                        rollout.steps.append((observations[instance].copy(), action, float(reward)))
                    if terminated or truncated or tick - rollout.first_tick == horizon:
                        returns[rollout.index] = rollout.total_reward
                        success_flags[rollout.index] = info.get("is_success", np.nan)
                        summaries["length"][rollout.index] = tick - rollout.first_tick
                        summaries["terminated"][rollout.index] = terminated
                        finished.append(rollout)
                    else:
                        observations[instance] = flatten(observation)
            step_count = watchdog.heartbeat_count - start_heartbeat_count
            self._update_instance_count((time.perf_counter() - start_time) / step_count)
            for rollout in finished:
                running.remove(rollout)
                free_instances.append(rollout.instance)
        successes = None if np.isnan(success_flags).all() else success_flags == 1
        trajectories = [_create_trajectory(rollout) for rollout in recorded]
        return RolloutResult(returns, int(summaries["length"].sum()), successes, summaries, trajectories)

    def _update_instance_count(self, step_seconds: float) -> None:
        if not self._uses_global_generators and self._are_instances_isolated is not False:
            self._instance_count = min(_MAX_INSTANCE_COUNT, math.ceil(_TARGET_TICK_SECONDS / max(step_seconds, 1e-9)))

    def _check_isolation(self) -> None:
        """Keep to one instance if a second one changes its episode, as when both share a simulator."""
        if self._instance_count == 1 or self._are_instances_isolated is not None:
            return
        space = self._envs[0].action_space
        space.seed(_ISOLATION_SEED)
        actions = [space.sample() for _ in range(_ISOLATION_STEP_COUNT)]
        expected = self._apply_actions(actions, instance_count=1)
        self._are_instances_isolated = self._apply_actions(actions, instance_count=2) == expected
        if not self._are_instances_isolated:
            self._instance_count = 1

    def _apply_actions(self, actions: list[Any], instance_count: int) -> list[tuple[Any, ...]]:
        """Apply `actions` to `instance_count` instances in turn, and return the step results of the first."""
        envs = [self._prepare_env(index, _ISOLATION_SEED) for index in range(instance_count)]
        flatten = create_observation_flattener(envs[0].observation_space)
        for index, env in enumerate(envs):
            env.reset(seed=_ISOLATION_SEED + index)
            self._watchdog.heartbeat_count += 1
        results = []
        for action in actions:
            observation, reward, terminated, truncated, _ = envs[0].step(copy.copy(action))
            results.append((np.array(flatten(observation)).tobytes(), float(reward), terminated, truncated))
            if terminated or truncated:
                break
            envs[1:] = [env for env in envs[1:] if not any(env.step(copy.copy(action))[2:4])]
        return results

    def _create_first_env(self) -> Env:
        env = self._task.make_env()
        # A Box2D world that outlives a reset, as BipedalWalker's does, orders its contacts by earlier episodes.
        if type(world := getattr(env.unwrapped, "world", None)).__name__ == "b2World":
            env.reset(seed=0)
            self._needs_new_env = vars(env.unwrapped).get("world") is world
        return env

    def _prepare_env(self, instance: int, seed: int) -> Env:
        """Return the environment of `instance`, ready to be reset with `seed`."""
        if instance == len(self._envs):
            self._envs.append(self._task.make_env())
        elif self._needs_new_env:
            self._envs[instance].close()
            self._envs[instance] = self._task.make_env()
        if self._uses_global_generators:
            seed_global_generators(seed)
        return self._envs[instance]


def _create_trajectory(rollout: _Rollout) -> Trajectory:
    observations, actions, rewards = map(np.array, zip(*rollout.steps, strict=True))
    return Trajectory(observations, actions, rewards, errors={})
