"""Differential testing: runs an export in lockstep with the trained Program, and compares each step bit for bit."""

import math
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoctl.codegen.module import get_state_element_names
from evoctl.contract import OK
from evoctl.controllers.controller import Controller
from evoctl.graph.ops import TO_INT_LIMITS
from evoctl.plants.spaces import create_action_decoder, create_observation_flattener
from evoctl.rollouts.policy import compile_policy
from evoctl.tasks.task import Task
from evoctl.verification.targets import (
    InspectableTarget,
    RawState,
    Reference,
    Target,
    TransferTarget,
    VerificationResult,
    compute_reset_from,
)
from evoctl.verification.test_inputs import InputSequence, create_sequences, create_transfers

EPISODES = 10
STEPS_PER_EPISODE = 2500  # longer episodes are truncated
# No further episode starts after either budget is spent. Each step of a large network uses all its weights, and takes
# milliseconds in Python or in emulated software floating point.
_STEP_BUDGET = 5000
_OPERATION_BUDGET = 10_000_000

_SEED_MULTIPLIER = 0x01000193  # spreads a small seed over 32 bits


class DifferentialTest:
    """The differential test of one controller: a closed loop on `task`, `fitted_rows`, and the test sequences."""

    def __init__(
        self, controller: Controller, task: Task | None, fitted_rows: NDArray[np.float32] | None = None
    ) -> None:
        self.controller = controller
        self.task = task
        step_cost = max(1, compile_policy(controller.core_program).step_cost)
        self._step_budget = min(_STEP_BUDGET, max(1, _OPERATION_BUDGET // step_cost))
        self.sequences = [] if fitted_rows is None else [InputSequence("the fitted rows", fitted_rows)]
        self.sequences += create_sequences(controller)

    def run(self, target: Target, result: VerificationResult, fixed_target: Target | None = None) -> None:
        """Compare `target` with the trained controller, and record the outcome in `result`.

        `fixed_target` is an integer controller's `step_fixed`, which gets the same inputs, quantized. Only an
        `InspectableTarget` has its constants and state compared, and runs the sequences that need an initial state.
        """
        is_inspectable = isinstance(target, InspectableTarget)
        if isinstance(target, InspectableTarget):
            _check_constants(target, result)
        comparison = _Comparison(self.controller, target, result, fixed_target)
        if self.task:
            result.mean_return = self._run_closed_loop(self.task, comparison)
        for index, (name, rows, initial_state) in enumerate(self.sequences):
            if initial_state is None or is_inspectable:
                seed = index if self.controller.is_stochastic and index % 2 else None
                comparison.start_sequence(name, seed, initial_state)
                for row, counts in zip(rows, self._quantize_rows(rows), strict=True):
                    comparison.step(row, counts)

    def run_transfers(self, target: TransferTarget, result: VerificationResult, *, fixed: bool = False) -> None:
        """Compare the `reset_from` of `target` and the steps after it, and record the first difference in `result`.

        If `fixed` is true, `target` takes counts.
        """
        if not target.has_reset_from:
            return
        controller = self.controller
        pair = _LockstepPair(controller, target, fixed=fixed)
        pair.reset(None, None)  # only once, so that each call has a state to overwrite
        for rows, action in create_transfers(controller):
            if fixed and controller.quantized:
                rows = controller.to_core_inputs(rows)
                action = (action * controller.quantized.output_scales).clip(*TO_INT_LIMITS).astype(np.int32)
            expected_status, state = compute_reset_from(controller, rows[0], action, fixed=fixed)
            mismatches = [pair.reset_from(target.reset_from(rows[0], action), expected_status, state)]
            mismatches += [pair.step(row)[1] for row in rows]
            if mismatch := next(filter(None, mismatches), None):
                result.mismatches += 1
                if result.mismatches == 1:
                    inputs = [*rows[0].tolist(), *action.tolist()]
                    result.fail(_describe_mismatch(f"after reset_from{'_fixed' if fixed else ''}", inputs, mismatch))
                return

    def _quantize_rows(self, rows: NDArray[np.float32]) -> list[NDArray[np.int32] | None]:
        """Return each of `rows` in integer counts, or None for a row that does not reach an integer step."""
        if not self.controller.quantized:
            return [None] * len(rows)
        pairs = zip(self.controller.to_core_inputs(rows), np.isfinite(rows).all(axis=1), strict=True)
        return [counts if is_finite else None for counts, is_finite in pairs]

    def _run_closed_loop(self, task: Task, comparison: _Comparison) -> float:
        """Drive `task` with the export's actions, and return the mean return. An invalid action ends its episode."""
        returns = []
        with task.wrap_errors(), closing(task.make_env()) as env:
            flatten_observation = create_observation_flattener(env.observation_space)
            decode_actions = create_action_decoder(env.action_space)
            for episode in range(EPISODES):
                if comparison.result.steps >= self._step_budget:
                    break
                comparison.start_sequence(f"episode {episode}")
                observation, _ = env.reset(seed=episode)
                episode_return = 0.0
                for _ in range(min(task.horizon, STEPS_PER_EPISODE)):
                    row = np.asarray(flatten_observation(observation), np.float32)
                    actions = comparison.step(row, *self._quantize_rows(row[None]))
                    if not self._is_valid_action(actions):
                        break
                    action = decode_actions(np.array([actions], self.controller.contract.action_type))[0]
                    observation, reward, terminated, truncated, _ = env.step(action)
                    episode_return += float(reward)
                    if terminated or truncated:
                        break
                returns.append(episode_return)
        return float(np.mean(returns))

    def _is_valid_action(self, actions: Sequence[float]) -> bool:
        outputs = self.controller.contract.outputs
        return len(actions) == len(outputs) and all(
            output.low <= action <= output.high and not (output.discrete and action % 1)
            for output, action in zip(outputs, actions, strict=True)
        )


def _check_constants(target: InspectableTarget, result: VerificationResult) -> None:
    for name, expected, actual in target.read_constants():
        if actual != expected:
            text = f"{actual:.10g}" if isinstance(actual, float) else actual
            result.fail(f"{name} is {text} in {result.file}, and {expected} in the trained controller. Export again.")


class _Mismatch(NamedTuple):
    expected: str
    actual: str


class _LockstepPair:
    """One step function of an export, and its reference."""

    def __init__(self, controller: Controller, target: Target, *, fixed: bool) -> None:
        self._reference = Reference(controller.core_program if fixed else controller.program, controller.weights)
        self._target = target
        self._element_names = list(get_state_element_names(controller.core_program).values())
        self._stateful_target = target if self._element_names and isinstance(target, InspectableTarget) else None

    def reset(self, seed: int | None, initial_state: RawState | None) -> None:
        for implementation in (self._reference, self._target):
            implementation.reset()
            if seed is not None:
                implementation.seed(seed * _SEED_MULTIPLIER % 2**32)
        if initial_state is not None and self._stateful_target:
            self._reference.raw_state[0] = initial_state
            self._stateful_target.write_state(self._reference.read_state())

    def reset_from(self, status: int, expected_status: int, expected_state: RawState) -> _Mismatch | None:
        """Follow a `reset_from` of the export that returned `status`. Return the first difference if there is one."""
        if expected_status == OK:
            self._reference.raw_state[0] = expected_state
        if status != expected_status:
            return _Mismatch(f"status {expected_status}", f"status {status}")
        return self._compare_states()

    def step(self, observation: NDArray[Any]) -> tuple[Sequence[float], _Mismatch | None]:
        """Step both on `observation`. Return the export's actions, and the first difference if there is one."""
        reference = self._reference
        reference.observations[0] = observation
        reference.step()
        expected_status = int(reference.statuses[0])
        expected_actions = reference.actions[0].tolist()
        status, actions = self._target.step(observation)
        if status != expected_status or _encode_exactly(actions) != _encode_exactly(expected_actions):
            expected = f"{_format_values(expected_actions)}, status {expected_status}"
            return actions, _Mismatch(expected, f"{_format_values(actions)}, status {status}")
        return actions, self._compare_states()

    def _compare_states(self) -> _Mismatch | None:
        """Return the first state element that differs. This detects a wrong integral while the action is saturated."""
        if not self._stateful_target:
            return None
        state = self._stateful_target.read_state()
        expected_state = self._reference.read_state()
        if state == expected_state:
            return None
        for name, expected, actual in zip(self._element_names, expected_state, state, strict=True):
            if actual != expected and not (math.isnan(actual) and math.isnan(expected)):
                return _Mismatch(f"state {name} = {expected:.10g}", f"state {name} = {actual:.10g}")
        return None


class _Comparison:
    """Steps an export's float and integer step functions with their references, and records mismatches in `result`."""

    def __init__(
        self, controller: Controller, target: Target, result: VerificationResult, fixed_target: Target | None
    ) -> None:
        self.result = result
        self._float_pair = _LockstepPair(controller, target, fixed=False)
        self._fixed_pair = _LockstepPair(controller, fixed_target, fixed=True) if fixed_target else None

    def start_sequence(self, name: str, seed: int | None = None, initial_state: RawState | None = None) -> None:
        self._sequence_name = name
        self._step_index = 0
        for pair in filter(None, (self._float_pair, self._fixed_pair)):
            pair.reset(seed, initial_state)

    def step(self, observation: NDArray[np.float32], counts: NDArray[np.int32] | None) -> Sequence[float]:
        """Step on `observation`, and on its integer `counts` unless they are None. Return the export's actions."""
        actions, float_mismatch = self._float_pair.step(observation)
        if float_mismatch:
            self._record_mismatch(self._sequence_name, observation, float_mismatch)
        if self._fixed_pair and counts is not None:
            _, fixed_mismatch = self._fixed_pair.step(counts)
            if fixed_mismatch and not float_mismatch:
                self._record_mismatch(f"{self._sequence_name}, on integers", counts, fixed_mismatch)
        self.result.steps += 1
        self._step_index += 1
        return actions

    def _record_mismatch(self, sequence_name: str, observation: NDArray[Any], mismatch: _Mismatch) -> None:
        self.result.mismatches += 1
        if self.result.mismatches == 1:
            location = f"at step {self._step_index} of {sequence_name}"
            self.result.fail(_describe_mismatch(location, observation.tolist(), mismatch))


def _describe_mismatch(location: str, inputs: Sequence[float], mismatch: _Mismatch) -> str:
    return (
        f"First difference {location}:\n"
        f"  inputs    {_format_values(inputs)}\n"
        f"  trained   {mismatch.expected}\n"
        f"  exported  {mismatch.actual}\n"
        "Export again if the file was edited; otherwise check the compiler's floating-point flags."
    )


def _encode_exactly(actions: Sequence[float]) -> list[str]:
    """Return `actions` in hexadecimal, in which the two zeros differ and all NaNs are equal."""
    return [float(action).hex() for action in actions]


def _format_values(values: Sequence[float]) -> str:
    return "[" + ", ".join(f"{value:.9g}" for value in values) + "]"
