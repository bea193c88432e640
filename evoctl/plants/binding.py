"""Evaluation of a model's equations on symbolic values, on floats, and on arrays of episodes."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from evoctl.graph import FLOAT, Signal, Value
from evoctl.graph.tracing import as_node
from evoctl.plants.float64 import Float64Tracer, Float64Value
from evoctl.plants.model import Equation, PlantModel

# Their results are numbers, even if they are conditions.
_NUMERIC_EQUATIONS = ("dynamics", "measure", "errors", "cost", "accumulate", "episode_score")


class BoundEquations(NamedTuple):
    """A model's equations at fixed `values`. Each method evaluates the `Plant` method of the same name."""

    equations: Mapping[str, Equation]
    values: Mapping[str, Value]

    def start(self) -> Any:
        return self.equations["start"](self.values)

    def dynamics(self) -> Any:
        return self.equations["dynamics"](self.values)

    def advance(self) -> Any:
        return self.equations["advance"](self.values)

    def measure(self) -> Any:
        return self.equations["measure"](self.values)

    def errors(self) -> Any:
        return self.equations["errors"](self.values)

    def cost(self) -> Any:
        return self.equations["cost"](self.values)

    def failed(self) -> Any:
        return self.equations["failed"](self.values)

    def reached(self) -> Any:
        return self.equations["reached"](self.values)

    def succeeded(self) -> Any:
        return self.equations["succeeded"](self.values)

    def accumulate(self) -> Any:
        return self.equations["accumulate"](self.values)

    def episode_score(self) -> Any:
        return self.equations["episode_score"](self.values)


class ValueBinder:
    """Selects the form of the equations that suits the types of the values, and caches the float64 forms."""

    def __init__(self, model: PlantModel) -> None:
        self._model = model
        self._fixed_params = [name for name, param in model.params.items() if not param.sampling_range]
        self._time_varying_names = ["time", *model.states, *model.accumulators]
        self._get_float64_equations = functools.lru_cache(maxsize=256)(self._create_float64_equations)

    def bind_values(self, values: Mapping[str, Value]) -> BoundEquations:
        """Bind symbolic `values` to the original equations, and floats or arrays to their float64 traces."""
        value_types = set(map(type, values.values()))
        if Signal in value_types:
            # As in a float64 trace, a state is symbolic even if its initial value is a constant.
            constant_names = [name for name in self._time_varying_names if isinstance(values.get(name), float)]
            signals = {name: Signal(as_node(values[name], FLOAT)) for name in constant_names}
            return BoundEquations(self._model.equations, {**values, **signals})
        if Float64Value in value_types:
            return BoundEquations(self._model.equations, values)
        constants = tuple(
            [value if isinstance(value, float) else None for value in map(values.get, self._fixed_params)]
        )
        return BoundEquations(self._get_float64_equations(constants, np.ndarray in value_types), values)

    def _create_float64_equations(self, constants: tuple[float | None, ...], on_arrays: bool) -> _Float64Equations:
        pairs = zip(self._fixed_params, constants, strict=True)
        return _Float64Equations(self._model, {name: value for name, value in pairs if value is not None}, on_arrays)


class _Float64Equations(dict[str, Equation]):
    """Equations that are traced in float64 on first use.

    The parameters in `constants` stay Python floats, as in a graph trace, so an equation may branch on them.
    """

    def __init__(self, model: PlantModel, constants: Mapping[str, float], on_arrays: bool) -> None:
        self._model = model
        self._constants = constants
        self._on_arrays = on_arrays

    def __missing__(self, equation_name: str) -> Equation:
        model = self._model
        tracer = Float64Tracer(on_arrays=self._on_arrays)
        names = ["time", *(name for name in model.declarations if name not in model.sensors)]
        arguments = {name: tracer.add_argument("values", name) for name in names}
        result = model.equations[equation_name]({**arguments, **self._constants})
        if self._on_arrays and equation_name in _NUMERIC_EQUATIONS:
            result = _convert_to_floats(result, tracer)
        equation = self[equation_name] = tracer.compile_function("values", result)
        return equation


def _convert_to_floats(result: Any, tracer: Float64Tracer) -> Any:
    """Return `result` with conditions as floats. NumPy adds boolean arrays as a logical OR, and cannot negate them."""
    if isinstance(result, dict):
        return {name: _convert_to_floats(value, tracer) for name, value in result.items()}
    return tracer.record(np.float64, result) if isinstance(result, Float64Value) else result
