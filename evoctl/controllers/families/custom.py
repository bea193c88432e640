"""A user's control law: a function whose parameter names and defaults declare its inputs, weights and state."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from evoctl.contract import OBSERVATION
from evoctl.controllers.builder import ControllerBuilder
from evoctl.controllers.inputs import InputStage, Quantity
from evoctl.controllers.outputs import convert_demand_to_action
from evoctl.errors import InputError, make_unknown_name_error
from evoctl.graph import FLOAT, Interval, Signal, Value, convert, set_name_hint
from evoctl.graph.numpy_functions import unroll_tables
from evoctl.graph.passes import check_integer_arithmetic
from evoctl.graph.tracing import as_node, explain_vector_errors, is_vector
from evoctl.user_code import wrap_user_errors
from evoctl.validation import validate_float, validate_range


@dataclass(frozen=True)
class Tunable:
    """A constant that the search tunes within `range`, starting from `value`."""

    value: float
    _: KW_ONLY
    range: Interval

    def __post_init__(self) -> None:
        validate_float("A Tunable's value", self.value, *validate_range("A Tunable's range", self.range))


@dataclass(frozen=True)
class Memory:
    """A value kept between steps: return its next value under its name. Integer precisions need its `range`."""

    value: float = 0.0
    _: KW_ONLY
    range: Interval | None = None

    def __post_init__(self) -> None:
        validate_float("A Memory's value", self.value)
        if self.range is not None:
            object.__setattr__(self, "range", validate_range("A Memory's range", self.range, finite=False))


def trace_custom_law(function: Callable[..., Any], builder: ControllerBuilder, inputs: InputStage) -> list[Value]:
    """Trace the user's `function`, and return its actions."""
    if not inspect.isfunction(function):
        raise InputError(f"The controller {builder.spec} must be a function.")
    memories: dict[str, tuple[Signal, Memory]] = {}
    getters = _create_argument_getters(builder, inputs)
    builder.is_warm_start = True
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        match parameter.default:
            case Tunable(value, range=(low, high)):
                arguments[name] = builder.add_weights(name, 1, (high - low) / 4, start=value, range=(low, high))[0]
            case Memory(value, range=bounds) as memory:
                memories[name] = (builder.tracer.add_state(name, value, range=bounds), memory)
                arguments[name] = memories[name][0]
            case _ if name in getters:
                arguments[name] = getters[name]()
            case inspect.Parameter.empty:
                raise make_unknown_name_error(f"parameter of {function.__name__}():", name, getters)
    with wrap_user_errors(f"The controller {builder.spec}", InputError), explain_vector_errors(), unroll_tables():
        results = _parse_results(function(**arguments), builder, memories, function.__name__)
        check_integer_arithmetic([result.node for result in results.values()])
        for name, (state, memory) in memories.items():
            builder.set_next_state(state, np.clip(results.get(name, state), *(memory.range or (None, None))))
        demands = [set_name_hint(results[output.name], output.name) for output in builder.contract.outputs]
    builder.guarded_values += demands
    inputs.demands += demands
    return list(map(convert_demand_to_action, builder.contract.outputs, demands, strict=True))


def _create_argument_getters(builder: ControllerBuilder, inputs: InputStage) -> dict[str, Callable[[], Value]]:
    """Return, for each valid parameter name, a function that traces its value. Unused values are not traced."""

    def get_reading(index: int) -> Value:
        inputs.check_absolute_reading(index)
        return inputs.readings[index]

    getters: dict[str, Callable[[], Value]] = {
        OBSERVATION: lambda: list(map(get_reading, range(len(inputs.readings)))),
        "dt": lambda: inputs.period,
    }
    features: dict[str, Callable[[int], Quantity]] = {
        "error": inputs.trace_error,
        "rate": inputs.trace_rate,
        "integral": functools.partial(inputs.trace_integral, has_exact_anti_windup=True),
        "total": inputs.trace_total,
    }

    def trace_feature(kind: str, index: int) -> Value:
        return features[kind](index).value

    indices = {input.name: index for index, input in enumerate(builder.contract.inputs) if input.name.isidentifier()}
    for name, index in indices.items():
        getters |= {f"{name}_{kind}": functools.partial(trace_feature, kind, index) for kind in features}
    return getters | {name: functools.partial(get_reading, index) for name, index in indices.items()}


def _parse_results(
    returned: Any, builder: ControllerBuilder, memories: Mapping[str, Any], function_name: str
) -> dict[str, Signal]:
    """Return the actions and next memories by name. `returned` is one action, a list of actions, or such a dict."""
    output_names = [output.name for output in builder.contract.outputs]
    results = dict(returned) if isinstance(returned, Mapping) else {"action": returned}
    if "action" in results and "action" not in output_names:
        actions = results.pop("action")
        action_values = list(actions) if is_vector(actions) else [actions]
        if actions is None or len(action_values) != len(output_names):
            raise InputError(f"{function_name}() must return a value for each of: {', '.join(output_names)}.")
        results |= dict(zip(output_names, action_values, strict=True))
    for name in results:
        if name not in output_names and name not in memories:
            raise make_unknown_name_error(f"result of {function_name}():", name, [*output_names, *memories])
    if missing := [name for name in output_names if name not in results]:
        raise InputError(f"{function_name}() returns no value for '{missing[0]}'.")
    return {name: convert(Signal(as_node(value)), FLOAT) for name, value in results.items()}
