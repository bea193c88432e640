"""Test inputs that a stable closed loop never produces: extreme, long held, non-finite, or at a threshold."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evoctl.codegen.test_vectors import (
    ObservationRows,
    find_decision_boundary_inputs,
    sample_random_inputs,
    wrap_counters,
)
from evoctl.contract import OK, get_nominal_range
from evoctl.controllers.controller import Controller
from evoctl.graph import FLOAT, INT
from evoctl.graph.intervals import OverflowAnalysis
from evoctl.graph.ops import FLOAT_MAX
from evoctl.rollouts.policy import compile_policy
from evoctl.verification.targets import RawState, Reference

_EXTREMES = (np.nan, np.inf, -np.inf, FLOAT_MAX, -FLOAT_MAX, 1e30, 1e-30, -1e-42, 0.0, -0.0)
_MAX_INDIVIDUALLY_VARIED_INPUTS = 32
_FAULT_INTERVAL = 37  # steps between non-finite readings in a long sequence

# Above this many operations per step, the sequences are shortened in proportion.
_FULL_LENGTH_STEP_COST = 1000
_MIN_LENGTH_FACTOR = 1 / 32

_LONG_SEQUENCE_STEPS = 200
_MAGNITUDE_STEPS = 384
_DISCONTINUITY_SEARCH_COUNT = 128
_BISECTION_COUNT = 40
_HOLD_COUNT = 32
_HOLD_STEPS = (2**5, 2**10, 2**14, 2**18)
_MAX_HOLD_OPERATIONS = 2**25  # for each instance
_LIMIT_CANDIDATE_COUNT = 512  # for each bound of a state
_SELECTED_LIMIT_CANDIDATE_COUNT = 8
_MAX_STATES_AT_LIMITS = 24
_UNSATURATED_SEARCH_STEPS = 24
# Of the observation and of the action, in multiples of their nominal ranges.
_TRANSFER_AMPLITUDES = ((0.001, 0.3), (0.03, 0.7), (0.1, 1.0), (1.0, 0.01), (1000.0, 3.0))
_TRANSFER_STEPS = 3


class InputSequence(NamedTuple):
    """Observations, one row per step, that start from `initial_state`, or from a reset if that is None."""

    name: str
    rows: ObservationRows
    initial_state: RawState | None = None


class Transfer(NamedTuple):
    """A call of `reset_from` on the first of `rows` and on `action`, and then a step on each row."""

    rows: ObservationRows
    action: NDArray[Any]


def create_transfers(controller: Controller) -> list[Transfer]:
    """Return transfers from actions within, at and beyond the limits, and transfers with non-finite arguments."""
    contract = controller.contract
    generator = np.random.default_rng(0)
    centers, half_ranges = np.transpose([get_nominal_range(replace(output, levels=())) for output in contract.outputs])
    transfers = []
    for amplitude, action_amplitude in _TRANSFER_AMPLITUDES:
        rows = sample_random_inputs(contract, generator, _TRANSFER_STEPS, amplitude)
        action = centers + action_amplitude * half_ranges * generator.choice([-1, 1], len(centers))
        transfers.append(Transfer(rows, action.astype(contract.action_type)))
    rows, action = transfers[0]
    transfers.append(Transfer(np.vstack([np.full_like(rows[0], np.nan), rows]), action))
    if not contract.is_discrete:
        transfers.append(Transfer(rows, np.full_like(action, np.inf)))
    return transfers


def create_sequences(controller: Controller) -> list[InputSequence]:
    """Return the test sequences for `controller`. They are deterministic."""
    factory = _SequenceFactory(controller)
    sequences = [*factory.create_extremes(), *factory.create_magnitudes(), *factory.create_discontinuities()]
    if controller.program.states:
        sequences += [*factory.create_long_sequences(), *factory.create_continuations(), *factory.create_limit_states()]
    if controller.contract.counter_indices:
        sequences += factory.create_rollovers()
    return sequences


class _SequenceFactory:
    """Generates the sequences of one controller, from one seeded generator."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._contract = controller.contract
        self._generator = np.random.default_rng(0)
        self._step_cost = max(1, compile_policy(controller.core_program).step_cost)
        self._length_factor = np.clip(_FULL_LENGTH_STEP_COST / self._step_cost, _MIN_LENGTH_FACTOR, 1)
        self._center = self._draw_rows(1, 0)[0]

    def create_extremes(self) -> Iterator[InputSequence]:
        """Yield random inputs at several scales, then non-finite, huge, subnormal and zero inputs."""
        for scale in (1, 10, 1000):
            yield InputSequence(f"random inputs at {scale} times their nominal range", self._draw_rows(64, scale))
        indices = self._generator.permutation(len(self._center))[:_MAX_INDIVIDUALLY_VARIED_INPUTS]
        for extreme in _EXTREMES:
            # Alternate steps are in range, which exposes the effect of the preceding step on the state.
            rows = self._draw_rows(2 * len(indices) + 3, 1)
            rows[1 + 2 * np.arange(len(indices)), indices] = extreme
            rows[-2] = extreme
            yield InputSequence(f"inputs of {extreme:g}", rows)

    def create_magnitudes(self) -> Iterator[InputSequence]:
        """Yield inputs of every order of magnitude, so that each limit is active while the others are not."""
        count = self._scale_count(_MAGNITUDE_STEPS)
        # Short sequences, because one large input can saturate a filter for many steps.
        for rows in np.array_split(self._draw_magnitudes(count, -12, 0), -(-count // 16)):
            yield InputSequence("small inputs", rows)
        for rows in np.array_split(self._draw_magnitudes(count, -2, 24), -(-count // 4)):
            yield InputSequence("large inputs", rows)
        for sign in (1, -1):
            # These span the flush-to-zero threshold of stored values and quotients.
            magnitudes = sign * np.geomspace(1e-26, 1e-16, self._scale_count(48))
            tiny_rows = np.outer(magnitudes, self._generator.uniform(0.5, 1, len(self._center)))
            yield InputSequence("inputs near zero", tiny_rows.astype(np.float32))

    def create_discontinuities(self) -> Iterator[InputSequence]:
        """Yield inputs on both sides of each discontinuity, which alone expose a slightly wrong threshold."""
        rows: list[ObservationRows] = []
        if self._contract.has_discrete_output:
            rows += list(find_decision_boundary_inputs(self._controller, self._generator))
        if not self._contract.is_discrete:
            rows += list(self._find_discontinuities(self._scale_count(_DISCONTINUITY_SEARCH_COUNT)))
        for row in rows:
            yield InputSequence("an input at a discontinuity", row[None])

    def create_rollovers(self) -> Iterator[InputSequence]:
        """Yield counters on both sides of their rollover, as unsigned counts and as signed ones."""
        moduli = np.array([input.counter_modulus for input in self._contract.inputs], np.float32)
        for scale in (0.001, 0.03, 1):
            rows = self._draw_rows(self._scale_count(32), scale)
            yield InputSequence("unsigned counters that roll over", wrap_counters(self._contract, rows))
            yield InputSequence("signed counters that roll over", wrap_counters(self._contract, rows) - moduli / 2)

    def create_long_sequences(self) -> Iterator[InputSequence]:
        """Yield constant and sinusoidal inputs, with faults inserted."""
        count = self._scale_count(_LONG_SEQUENCE_STEPS)
        for scale in (0.01, 1):
            held_rows = self._draw_rows(1, scale).repeat(count, axis=0)
            yield InputSequence(f"inputs held at {scale:g} times their nominal range", self._insert_faults(held_rows))
            phase = np.linspace(0, 2 * np.pi, count)[:, None] * self._generator.uniform(0.5, 2, len(self._center))
            varying_rows = self._center + (self._draw_rows(1, scale) - self._center) * np.sin(phase)
            yield InputSequence(
                f"slow inputs at {scale:g} times their nominal range", self._insert_faults(varying_rows)
            )

    def create_continuations(self) -> Iterator[InputSequence]:
        """Yield the steps that follow a very long hold, which only the reference executes.

        At a high sample rate an integrator needs more steps to reach its limit than an export could replay.
        """
        count = self._scale_count(_HOLD_COUNT)
        held_rows = self._draw_magnitudes(count, -14, 6)
        reference = Reference(self._controller.program, self._controller.weights, count)
        reference.observations[:] = held_rows
        for step_count in _HOLD_STEPS:
            step_count = min(step_count, _MAX_HOLD_OPERATIONS // self._step_cost)
            previous_state = reference.raw_state.copy()
            reference.advance_state(step_count)
            has_changed = (reference.raw_state != previous_state).any(axis=1)
            for row, state in zip(held_rows[has_changed], reference.raw_state[has_changed], strict=True):
                offset = row - self._center
                # A sudden partial release makes a derivative term oppose the others, so the integral can still grow.
                released = self._center + offset * self._generator.uniform(0.5, 1)
                rows = np.array([row, np.full_like(row, np.nan), row, released, self._center - offset], np.float32)
                yield InputSequence(f"inputs already held for {step_count:,} steps or more", rows, state)

    def create_limit_states(self) -> Iterator[InputSequence]:
        """Yield steps from states near their bounds, on inputs that do not saturate the action.

        Anti-windup stops an integral before its limit unless another term cancels it, which no held input does.
        """
        count = self._scale_count(_LIMIT_CANDIDATE_COUNT)
        reference = Reference(self._controller.program, self._controller.weights, count)
        for _ in range(2):  # a rate needs two readings
            reference.observations[:] = self._draw_rows(count, 0.001)
            reference.step()
        nominal_state = reference.raw_state.copy()
        for name, bound in self._sample_state_bounds():
            reference.raw_state[:] = nominal_state
            values = reference.get_state_view(name)
            values[:] = self._draw_state_values(values, bound)
            initial_state = reference.raw_state.copy()
            rows, is_unsaturated = self._find_unsaturated_inputs(reference, initial_state)
            reference.step_from(initial_state, rows)
            ranking = np.lexsort((np.sign(bound) * values, is_unsaturated & (reference.statuses == OK)))
            random_indices = self._generator.choice(count, 2)
            for index in (*ranking[-self._scale_count(_SELECTED_LIMIT_CANDIDATE_COUNT) :], *random_indices):
                yield InputSequence(f"a state with a large {name}", rows[index, None], initial_state[index])

    def _sample_state_bounds(self) -> list[tuple[str, float]]:
        """Return (name, bound) for both bounds of a sample of the states. Within them no integer can overflow."""
        analysis = OverflowAnalysis(self._controller.core_program)
        variables = [state.var for state in self._controller.core_program.states if state.var.type in (FLOAT, INT)]
        named_bounds = []
        for index in self._generator.permutation(len(variables))[:_MAX_STATES_AT_LIMITS]:
            variable = variables[index]
            bounds = (
                analysis.get_bounds(variable) if variable.type is INT else variable.declared_range or (-np.inf, np.inf)
            )
            named_bounds += [(variable.name, bound) for bound in bounds]
        return named_bounds

    def _draw_state_values(self, nominal: NDArray[Any], bound: float) -> NDArray[Any]:
        """Return values between `nominal` and `bound` at every order of magnitude, and `bound` if it is finite."""
        if np.isinf(bound):
            return np.asarray(np.sign(bound) * 2.0 ** self._generator.uniform(-8, 24, len(nominal)))
        fraction = 2.0 ** self._generator.uniform(-12, 12, len(nominal)).clip(max=0)
        return np.asarray(bound * fraction + nominal * (1 - fraction))

    def _find_unsaturated_inputs(
        self, reference: Reference, state: RawState
    ) -> tuple[ObservationRows, NDArray[np.bool_]]:
        """Return a row for each `state`, and whether its action differs from those at two opposite inputs."""
        offsets = self._draw_magnitudes(len(state), -4, 16) - self._center.astype(float)
        near, far = ((self._center + side * offsets).clip(-FLOAT_MAX, FLOAT_MAX).astype(np.float32) for side in (1, -1))
        near_actions = reference.step_from(state, near)
        far_actions = reference.step_from(state, far)
        actions_differ = near_actions != far_actions
        rows = near
        is_unsaturated = np.zeros(len(state), bool)
        for _ in range(_UNSATURATED_SEARCH_STEPS):
            # The first midpoint would always be the center of the input range.
            rows = np.where(is_unsaturated[:, None], rows, np.asarray(0.4 * near + 0.6 * far, np.float32))
            actions = reference.step_from(state, rows)
            matches_near = ((actions == near_actions) & actions_differ).any(axis=1)
            matches_far = ((actions == far_actions) & actions_differ).any(axis=1)
            is_unsaturated = actions_differ.any(axis=1) & ~matches_near & ~matches_far
            near = np.where(matches_near[:, None], rows, near)
            far = np.where(matches_near[:, None], far, rows)
        return rows, is_unsaturated

    def _find_discontinuities(self, count: int) -> ObservationRows:
        """Bisect `count` random segments towards the larger action change. Return the endpoints of discontinuities."""
        reference = Reference(self._controller.program, self._controller.weights, count)
        state = reference.raw_state.copy()

        def measure_change(first: ObservationRows, second: ObservationRows) -> ObservationRows:
            change = reference.step_from(state, first) - reference.step_from(state, second)
            return np.asarray(abs(change).max(axis=1, keepdims=True))

        near = self._draw_rows(count, 1)
        far = self._draw_rows(count, 2)
        initial_change = measure_change(near, far)
        for _ in range(_BISECTION_COUNT):
            middle = np.asarray(near / 2 + far / 2, np.float32)
            is_in_near_half = measure_change(near, middle) > measure_change(middle, far)
            near = np.where(is_in_near_half, near, middle)
            far = np.where(is_in_near_half, middle, far)
        is_discontinuous = (measure_change(near, far) > 0.01 * initial_change)[:, 0]
        return np.vstack([near[is_discontinuous], far[is_discontinuous]])

    def _draw_rows(self, count: int, scale: float) -> ObservationRows:
        return sample_random_inputs(self._contract, self._generator, count, scale)

    def _draw_magnitudes(self, count: int, low_exponent: float, high_exponent: float) -> ObservationRows:
        """Return rows at 2**`low_exponent` to 2**`high_exponent` times the nominal range. Half vary a single input."""
        exponents = self._generator.permutation(np.linspace(low_exponent, high_exponent, count))
        offsets = (self._draw_rows(count, 1) - self._center.astype(float)) * 2.0 ** exponents[:, None]
        is_varied = np.arange(len(self._center)) == self._generator.integers(len(self._center), size=(count, 1))
        offsets[::2] *= is_varied[::2]
        return np.asarray((self._center + offsets).clip(-FLOAT_MAX, FLOAT_MAX), np.float32)

    def _insert_faults(self, rows: ObservationRows) -> ObservationRows:
        """Return `rows` with periodic non-finite readings, and one late reading that may overflow a result."""
        rows = rows.astype(np.float32)
        for step in range(_FAULT_INTERVAL, len(rows), _FAULT_INTERVAL):
            rows[step, self._generator.integers(rows.shape[1])] = self._generator.choice(_EXTREMES[:3])
        rows[-len(rows) // 8] = FLOAT_MAX
        return rows

    def _scale_count(self, count: int) -> int:
        """Return `count`, reduced for a controller with an expensive step."""
        return max(2, round(count * self._length_factor))
