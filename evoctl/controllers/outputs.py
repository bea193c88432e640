"""Output heads, which convert a network's unbounded scores to valid actions, and the limits on actions."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from evoctl.arrays import Floats
from evoctl.contract import MAX_NOMINAL_RANGE, RANDOM_STATE, Output, get_float32_limits, get_nominal_range
from evoctl.controllers.builder import ControllerBuilder
from evoctl.graph import UINT, Array, Signal, Value, clip, functions, maximum, set_name_hint, where
from evoctl.graph.random import GOLDEN_RATIO_INCREMENT, fmix32, to_unit_interval

Activation = Callable[[Value], Value]

# Softsign never reaches 1, and the best controllers saturate their actuators.
_SQUASH_HEADROOM = 1.25
_THRESHOLD_SPACING = 0.5  # between the scores at which an ordered discrete action changes


def identity(value: Value) -> Value:
    return value


class Head(Protocol):
    """The conversion of `score_count` scores to the action of one output."""

    @property
    def score_count(self) -> int: ...

    def compute_action(self, output: Output, scores: Sequence[Value]) -> Value: ...


@dataclass(frozen=True)
class RegressionHead:
    """A continuous action: `offset + scale * squash(score)`, clamped to the output's limits."""

    offset: float = 0.0
    scale: float = 1.0
    squash: Activation = identity

    score_count = 1

    def compute_action(self, output: Output, scores: Sequence[Value]) -> Value:
        return clamp_action(output, self.offset + self.scale * self.squash(scores[0]))

    def encode_targets(self, actions: Floats) -> Floats:
        """Return the values of `squash(score)` that give `actions`, shape (row_count, 1)."""
        return (actions[:, None] - self.offset) / self.scale


@dataclass(frozen=True)
class ClassificationHead:
    """A discrete action among the sorted `classes`: by the sign of one score for two, and otherwise by argmax."""

    classes: tuple[int, ...]

    @property
    def score_count(self) -> int:
        return len(self.classes) if len(self.classes) > 2 else 1

    def compute_action(self, output: Output, scores: Sequence[Value]) -> Value:
        first, last = self.classes[0], self.classes[-1]
        if len(scores) == 1:
            return where(scores[0] > 0, last, first)
        if last - first == len(scores) - 1:
            return first + argmax(scores)
        return set_name_hint(Array.from_values(self.classes), "classes")[argmax(scores)]

    def encode_targets(self, actions: Floats) -> Floats:
        """Return the scores of +-1 that give `actions`, shape (row_count, score_count)."""
        return np.where(actions[:, None] == self.classes[-self.score_count :], 1.0, -1.0)


class OrdinalHead:
    """An ordered discrete action: the number of evenly spaced thresholds that one score exceeds."""

    score_count = 1

    def compute_action(self, output: Output, scores: Sequence[Value]) -> Value:
        thresholds = (np.arange(output.choice_count - 1) - (output.choice_count - 2) / 2) * _THRESHOLD_SPACING
        return _count_exceeded_thresholds(output, scores[0], thresholds)


class RandomGenerator:
    """A counter-based generator whose counter is a state of the controller."""

    def __init__(self, builder: ControllerBuilder) -> None:
        self._builder = builder
        self._counter: Value = None

    @functools.cached_property
    def _state(self) -> Signal:
        return self._builder.tracer.add_state(RANDOM_STATE, 0, UINT)

    def advance_counter(self) -> Value:
        """Return the next counter value, whose hash is the next random number."""
        self._counter = (self._state if self._counter is None else self._counter) + GOLDEN_RATIO_INCREMENT
        return self._counter

    def store_state(self) -> None:
        self._builder.set_next_state(self._state, self._counter)


@dataclass(frozen=True)
class SamplingHead:
    """A discrete action that is drawn from the softmax of its scores."""

    score_count: int
    generator: RandomGenerator

    def compute_action(self, output: Output, scores: Sequence[Value]) -> Value:
        counter = self.generator.advance_counter()
        max_score = set_name_hint(functools.reduce(maximum, scores), "top")
        cumulative_sums = [functions.exp(scores[0] - max_score)]
        for score in scores[1:]:
            cumulative_sums.append(cumulative_sums[-1] + functions.exp(score - max_score))
        draw = set_name_hint(to_unit_interval(fmix32(counter)) * cumulative_sums[-1], "draw")
        return sum((draw >= total for total in cumulative_sums[:-1]), int(output.low))


def create_head(output: Output, squash: Activation) -> Head:
    """Return the head of a trained network for `output`. `squash` applies to a continuous output with finite limits."""
    if has_unordered_choices(output):
        return ClassificationHead(tuple(range(int(output.low), int(output.high) + 1)))
    if output.discrete:
        return OrdinalHead()
    center, half_range = get_nominal_range(output)
    if output.high - output.low >= MAX_NOMINAL_RANGE:
        return RegressionHead(center)
    return RegressionHead(center, _SQUASH_HEADROOM * half_range, squash)


def has_unordered_choices(output: Output) -> bool:
    return output.discrete and output.choice_count > 2 and not output.levels


def argmax(scores: Sequence[Value]) -> Value:
    """Return the index of the largest of `scores`, and the first such index on a tie."""
    best_score = scores[0]
    best_index: Value = 0
    for index, score in enumerate(scores[1:], start=1):
        is_better = score > best_score
        best_score = where(is_better, score, best_score)
        best_index = where(is_better, index, best_index)
    return best_index


def clamp_action(output: Output, value: Value) -> Value:
    """Return the valid action of the continuous `output` that is nearest to `value`."""
    return clip(functions.rint(value) if output.whole else value, *get_float32_limits(output))


def convert_demand_to_action(output: Output, demand: Value) -> Value:
    """Return the valid action nearest to `demand`, which is in the actuator's unit.

    For two choices without levels, a positive demand selects the second.
    """
    if not output.discrete:
        return clamp_action(output, demand)
    levels = _get_levels(output)
    return _count_exceeded_thresholds(output, demand, (levels[1:] + levels[:-1]) / 2)


def get_demand_limits(output: Output) -> tuple[float, float]:
    """Return the lowest and the highest demand, in the actuator's unit, that `output` can apply."""
    if not output.discrete:
        return get_float32_limits(output)
    levels = _get_levels(output)
    return float(levels[0]), float(levels[-1])


def _get_levels(output: Output) -> Floats:
    return np.array(output.levels or ((-1, 1) if output.choice_count == 2 else np.arange(output.low, output.high + 1)))


def _count_exceeded_thresholds(output: Output, value: Value, thresholds: Floats) -> Value:
    """Return `output.low` plus the number of `thresholds` below `value`."""
    return sum((value > float(threshold) for threshold in thresholds), int(output.low))
