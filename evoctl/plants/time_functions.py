"""Functions of time alone, evaluated in float64 while a plant is traced.

`self.time > 0.3` and `self.time % 0.1` depend on the last bit of the time. Computed in float32, they would switch at
different steps in training and in evaluation.
"""

import functools
import pickle
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoctl.graph import BOOL, FLOAT, Array, Node, Signal, Value, where
from evoctl.graph.tracing import as_node, get_numpy_implementation

_MAX_TABLE_LENGTH = 2**17  # steps; a longer table takes too long to compile
_MAX_SWITCH_COUNT = 8  # a function with more discontinuities is read from a table
_SCALING_FUNCTIONS = (np.multiply, np.divide, np.negative)  # float32 loses no significant digits in these


def trace_time(step: Signal, dt: float, horizon: int) -> Signal:
    """Return the time at `step`, in an episode of `horizon` steps of `dt` seconds."""
    formula: Signal = step * dt
    return _TimeFunction(step, formula, np.arange(horizon + 1) * dt) if horizon <= _MAX_TABLE_LENGTH else formula


class _TimeFunction(np.lib.mixins.NDArrayOperatorsMixin, Signal):
    """A signal whose value at each step is known: `formula` computes it in float32, and `samples` lists it."""

    __array_ufunc__ = Signal.__array_ufunc__  # the mixin leaves it abstract
    __divmod__ = Signal.__divmod__  # the mixin calls np.divmod, which has two results

    def __init__(self, step: Signal, formula: Signal, samples: NDArray[Any], *, is_scaled_time: bool = True) -> None:
        self._step = step
        self._formula = formula
        self._samples = samples
        self._is_scaled_time = is_scaled_time
        self._results: dict[Hashable, _TimeFunction] = {}  # RK4 repeats each formula, and should share its table

    @functools.cached_property
    def node(self) -> Node:  # type: ignore[override]
        if self._is_scaled_time:
            return self._formula.node
        samples = self._samples
        with np.errstate(over="ignore"):
            samples = samples.astype(np.float32)
        switches = np.flatnonzero(np.diff(samples.view(np.uint32))) + 1
        if len(switches) <= _MAX_SWITCH_COUNT:
            value = samples[0].item()
            for switch in switches.tolist():
                value = where(self._step < switch, value, samples[switch].item())
        elif np.isfinite(samples).all():
            value = Array.from_values(samples.tolist(), FLOAT)[self._step]
        else:
            value = self._formula
        return as_node(value, self._formula.type)

    def _compute(self, function: Callable[..., Value], *operands: Value) -> Value:
        traced_function = get_numpy_implementation(function.__name__)
        if not all(map(_is_precomputable, operands)):
            return traced_function(
                *(Signal(operand.node) if isinstance(operand, _TimeFunction) else operand for operand in operands)
            )
        key = (
            function,
            *(id(operand) if isinstance(operand, _TimeFunction) else pickle.dumps(operand) for operand in operands),
        )
        if key in self._results:
            return self._results[key]
        formula = traced_function(
            *(operand._formula if isinstance(operand, _TimeFunction) else operand for operand in operands)
        )
        if not isinstance(formula, Signal):
            return formula
        scale = True if formula.type is BOOL else 1.0  # in arithmetic, a condition is 0 or 1
        arrays = (operand._samples * scale if isinstance(operand, _TimeFunction) else operand for operand in operands)
        with np.errstate(all="ignore"):
            samples = np.asarray(function(*arrays), bool if formula.type is BOOL else np.float64)
        time_functions = [operand for operand in operands if isinstance(operand, _TimeFunction)]
        is_scaled_time = function in _SCALING_FUNCTIONS and all(operand._is_scaled_time for operand in time_functions)
        result = self._results[key] = _TimeFunction(self._step, formula, samples, is_scaled_time=is_scaled_time)
        return result


def _is_precomputable(operand: Value) -> bool:
    """Return whether `operand` is a function of time, a constant or a table of constants."""
    if isinstance(operand, Signal):
        return isinstance(operand, _TimeFunction)
    return not any(isinstance(element, Signal) for element in np.array(operand, object).flat)
