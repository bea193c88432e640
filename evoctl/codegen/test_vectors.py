"""Test vectors that detect an incorrect export, for its self-test and for `verify`."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoctl.contract import Contract, get_center_and_half_range
from evoctl.controllers.controller import Controller
from evoctl.graph.ops import FLOAT_MAX
from evoctl.rollouts.policy import PolicyBatch, compile_policy

ObservationRows = NDArray[np.float32]  # shape (row_count, input_count)

_BOUNDARY_SEARCH_COUNT = 128
_BISECTION_COUNT = 48

# Multiples of the inputs' nominal range. Small amplitudes leave the actions unsaturated, and the last saturates them.
_SELF_TEST_AMPLITUDES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 30.0)
_SELF_TEST_BOUNDARY_COUNT = 4


class KnownAnswers(NamedTuple):
    """The test vectors of a self-test, with one row per step. For an integer controller they are in counts."""

    observations: NDArray[Any]
    actions: NDArray[Any]
    sequence_length: int  # this many steps follow the first reset, and each later step follows another reset


def sample_random_inputs(
    contract: Contract, generator: np.random.Generator, count: int, amplitude: float
) -> ObservationRows:
    """Return `count` rows, uniform over `amplitude` times each input's nominal range, about its midpoint.

    A counter's range is centered on its rollover at 0.
    """
    low, high = np.array([(input.low, input.high) for input in contract.inputs]).T
    for index in contract.counter_indices:
        high[index] = get_center_and_half_range(contract.inputs[index])[1]
        low[index] = -high[index]
    rows = (low + high) / 2 + amplitude * (high - low) / 2 * generator.uniform(-1, 1, (count, len(low)))
    return np.asarray(rows.clip(-FLOAT_MAX, FLOAT_MAX), np.float32)


def wrap_counters(contract: Contract, rows: ObservationRows) -> ObservationRows:
    """Return a copy of `rows` in which each counter is an unsigned integer, as its hardware register holds it."""
    rows = rows.copy()
    for index in contract.counter_indices:
        rows[:, index] = np.rint(rows[:, index]) % contract.inputs[index].counter_modulus
    return rows


def find_decision_boundary_inputs(controller: Controller, generator: np.random.Generator) -> ObservationRows:
    """Return pairs of adjacent inputs with different discrete actions: one side of all pairs, then the other side.

    A small error in a weight changes a discrete action only near a decision boundary.
    """
    policies = PolicyBatch(compile_policy(controller.core_program), controller.weights, _BOUNDARY_SEARCH_COUNT)

    def compute_actions(rows: ObservationRows) -> NDArray[Any]:
        policies.reset()
        policies.observations[:] = controller.to_core_inputs(rows)
        policies.step()
        return policies.actions[:, [output.discrete for output in controller.contract.outputs]]

    starts, ends = (sample_random_inputs(controller.contract, generator, _BOUNDARY_SEARCH_COUNT, 1) for _ in range(2))
    start_actions = compute_actions(starts)
    has_boundary = (compute_actions(ends) != start_actions).any(axis=1)
    for _ in range(_BISECTION_COUNT):
        midpoints = np.asarray(starts / 2 + ends / 2, np.float32)
        is_past_boundary = (compute_actions(midpoints) != start_actions).any(axis=1, keepdims=True)
        starts = np.where(is_past_boundary, starts, midpoints)
        ends = np.where(is_past_boundary, midpoints, ends)
    return np.vstack([starts[has_boundary], ends[has_boundary]])


def compute_known_answers(controller: Controller) -> KnownAnswers:
    """Return the inputs of the self-test of `controller`, and the actions that the trainer computes for them."""
    contract = controller.contract
    generator = np.random.default_rng(0)
    rows = np.vstack([sample_random_inputs(contract, generator, 1, amplitude) for amplitude in _SELF_TEST_AMPLITUDES])
    rows = wrap_counters(contract, rows)
    sequence_length = len(rows)
    if contract.has_discrete_output:
        sides = find_decision_boundary_inputs(controller, generator).reshape(2, -1, len(contract.inputs))
        rows = np.vstack([rows, *sides[:, :_SELF_TEST_BOUNDARY_COUNT]])
    policies = PolicyBatch(compile_policy(controller.core_program), controller.weights)
    observations = controller.to_core_inputs(rows)
    actions = []
    for step, row in enumerate(observations):
        if step >= sequence_length:
            policies.reset()
        policies.observations[0] = row
        policies.step()
        actions.append(policies.actions[0].copy())
    # A non-finite action is a fault, so the self-test must not expect one.
    return KnownAnswers(observations, np.nan_to_num(np.array(actions)), sequence_length)
