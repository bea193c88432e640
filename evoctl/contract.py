"""The interface between a plant and its controller: named signals with units and ranges, and the period.

The declarations come first, then what follows from them: compatibility, JSON, limits, scales and Program signatures.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np

from evoctl.errors import InputError, make_unknown_name_error
from evoctl.graph import FLOAT, INT, UINT, Program, Type
from evoctl.graph.counters import MAX_EXACT_BITS
from evoctl.graph.ops import FLOAT_MAX
from evoctl.validation import JsonNode, validate_float, validate_int, validate_range

# Names in a controller's Program.
OBSERVATION = "obs"
ACTION = "act"
RANDOM_STATE = "random"  # the generator state of a stochastic controller, which `seed` sets

# The status codes of a controller's step.
OK = 0
BAD_INPUT = 1
BAD_RESULT = 2

FEATURES = ("wrap", "sincos", "error", "rate", "integral", "total", "previous")

NORMALIZED_HALF_RANGE = 2.0  # an input's nominal range is scaled to plus or minus this
MAX_NOMINAL_RANGE = 1e9  # wider output limits do not indicate the magnitude of a useful action

# Fractions of the task's time scale, from which the default scales of features follow.
_CROSSING_TIME_FRACTION = 1 / 20  # in which a reading crosses half its range
ERROR_TIME_FRACTION = 1 / 10  # for which a typical error lasts
_DEFAULT_HOLD_STEPS = 200  # for a task that has no time scale

_MAX_PERIOD = 1e9
_MAX_CHOICE_COUNT = 2**16
_COUNTER_BITS_RANGE = (2, 64)
_MAX_LISTED_DIFFERENCES = 5

# The names that evoctl generates for the elements of a Gymnasium space, and for the columns of a log with no header.
_GENERATED_NAME = re.compile(rf"({OBSERVATION}|{ACTION})(\[\d+\])*( == -?\d+)?|column\d+")
_ROLE_PREFIX = re.compile(rf"^({OBSERVATION}|{ACTION})\.")


@dataclass(frozen=True)
class Feature:
    """A signal that the controller derives from an input or from its previous action; see docs/plants.md."""

    kind: str
    reach: float | None = None  # its nominal magnitude, in the input's unit per second or times seconds
    smoothing: float = 0.0  # the time constant, in seconds, of its filter or of its leak

    def __post_init__(self) -> None:
        if self.kind not in FEATURES:
            raise make_unknown_name_error("feature", self.kind, FEATURES)
        for name, minimum in (("reach", 1e-30), ("smoothing", 0)):
            if (value := getattr(self, name)) is not None or name == "smoothing":
                number = validate_float(f"The {name} of the {self.kind} feature", value, minimum)
                object.__setattr__(self, name, value if type(value) is int else number)  # see `_read_int_or_float`


@dataclass(frozen=True)
class Input:
    """One element of the observation."""

    name: str
    low: float  # the nominal range, which sets the scale; readings may lie outside it
    high: float
    unit: str = ""
    description: str = ""
    flag: bool = False  # 0 or 1, and used unscaled
    odd: bool = False  # changes sign under mirror symmetry
    features: tuple[Feature, ...] = ()
    tracks: int | None = None  # the index of its set-point input
    trip: tuple[float, float] | None = None  # the board link disarms outside these limits; either may be infinite
    counter_bits: int | None = None  # the width of the counter that it reads, if it wraps

    def get_feature(self, kind: str) -> Feature | None:
        return next((feature for feature in self.features if feature.kind == kind), None)

    @property
    def is_angle(self) -> bool:
        return bool(self.get_feature("wrap") or self.get_feature("sincos"))

    @property
    def counter_modulus(self) -> float:
        """The modulus of a counter's differences, or 0 for another input. A wide counter's high bits are ignored."""
        return 2.0 ** min(self.counter_bits, MAX_EXACT_BITS) if self.counter_bits else 0.0


@dataclass(frozen=True)
class Output:
    """One element of the action."""

    name: str
    low: float  # the action's hard limits; either may be infinite
    high: float
    fallback: float
    unit: str = ""
    description: str = ""
    whole: bool = False  # only integers are valid
    discrete: bool = False  # a choice among low..high, given as an integer
    levels: tuple[float, ...] = ()  # the value of each choice, ascending, if the plant declares them
    odd: bool = False
    features: tuple[Feature, ...] = ()

    @property
    def choice_count(self) -> int:
        return int(self.high - self.low) + 1

    @property
    def fallback_value(self) -> float:
        """The fallback in the actuator's unit."""
        return self.levels[int(self.fallback)] if self.levels else self.fallback


@dataclass(frozen=True)
class Contract:
    """The inputs, the outputs and the period of a controller."""

    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    period: float | None = None  # seconds
    # The number of steps for which a set-point is held, or else the episode length. It sets the default scales of a
    # new controller's features. Its Program contains those, so this field is not stored.
    hold_steps: int | None = None

    def __post_init__(self) -> None:
        if not self.inputs or not self.outputs:
            raise InputError("A controller needs at least one input and one output.")
        if self.period is not None and not 0 < self.period <= _MAX_PERIOD:
            raise InputError(f"The period must be above 0 and at most {_MAX_PERIOD:g} seconds, not {self.period}.")
        for input in self.inputs:
            if not -FLOAT_MAX <= input.low < input.high <= FLOAT_MAX:
                raise InputError(
                    f"The input '{input.name}' needs a range within float32, low then high, "
                    f"not ({input.low}, {input.high})."
                )
            if not 0 <= (input.tracks or 0) < len(self.inputs):
                raise InputError(f"The input '{input.name}' tracks input {input.tracks}, which does not exist.")
            if input.trip is not None:
                validate_range(f"The trip limits of the input '{input.name}'", input.trip, finite=False)
            _check_counter(input, None if input.tracks is None else self.inputs[input.tracks])
        for output in self.outputs:
            if not output.low <= output.fallback <= output.high:
                raise InputError(
                    f"The output '{output.name}' needs valid limits, with its fallback between them, "
                    f"not low={output.low}, fallback={output.fallback}, high={output.high}."
                )
            if output.discrete and output.high - output.low > _MAX_CHOICE_COUNT:
                raise InputError(f"The output '{output.name}' has over {_MAX_CHOICE_COUNT:,} choices.")

    @property
    def dt(self) -> float:
        """The period, or 1 if the task states none, so that time is counted in steps."""
        return self.period or 1.0

    @property
    def measured_indices(self) -> list[int]:
        """The indices of the inputs that are not set-points."""
        setpoints = {input.tracks for input in self.inputs}
        return [index for index in range(len(self.inputs)) if index not in setpoints]

    @property
    def counter_indices(self) -> tuple[int, ...]:
        """The indices of the inputs that are counters."""
        return tuple(index for index, input in enumerate(self.inputs) if input.counter_bits)

    @property
    def is_discrete(self) -> bool:
        """Whether every output is discrete. If only some are, their actions are integer-valued floats."""
        return all(output.discrete for output in self.outputs)

    @property
    def has_discrete_output(self) -> bool:
        return any(output.discrete for output in self.outputs)

    @property
    def action_type(self) -> Type:
        return INT if self.is_discrete else FLOAT

    @property
    def is_symmetric(self) -> bool:
        """Whether mirroring the inputs should mirror every action."""
        return all(output.odd for output in self.outputs) and any(input.odd for input in self.inputs)

    def describe_shape(self) -> str:
        """Return the input count and the action space as text, which compatible contracts have in common."""
        if not self.has_discrete_output:
            return f"{len(self.inputs)} inputs and {len(self.outputs)} continuous outputs"
        kinds = (
            f"{output.low:.0f} to {output.high:.0f}" if output.discrete else "continuous" for output in self.outputs
        )
        return (
            f"{len(self.inputs)} inputs and {'choices from' if self.is_discrete else 'the outputs'} {', '.join(kinds)}"
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self, dict_factory=_encode_fields)

    @classmethod
    def from_json(cls, node: JsonNode) -> Contract:
        return cls(**_read_fields(cls, node))


def _check_counter(input: Input, setpoint: Input | None) -> None:
    """Raise InputError if `input`, which tracks `setpoint`, would depend on the absolute count of a counter."""
    if setpoint and setpoint.counter_bits != input.counter_bits:
        raise InputError(
            f"'{input.name}' has counter_bits={input.counter_bits}, and its set-point '{setpoint.name}' has "
            f"counter_bits={setpoint.counter_bits}. Give both the same width."
        )
    if input.counter_bits is None:
        return
    validate_int(f"The counter_bits of '{input.name}'", input.counter_bits, *_COUNTER_BITS_RANGE)
    if input.trip is not None:
        raise InputError(f"'{input.name}' is a counter, whose absolute count is arbitrary. Remove its trip limits.")
    valid_kinds = ("rate", "error", "integral") if setpoint else ("rate",)
    for feature in input.features:
        if feature.kind not in valid_kinds:
            raise InputError(
                f"The {feature.kind} feature of the counter '{input.name}' would depend on its absolute count. "
                "A counter has the feature rate, and also error and integral if it tracks a set-point."
            )


# Compatibility of a controller with a task


def check_compatible(controller: Contract, task: Contract, task_name: str) -> None:
    """Raise InputError unless `controller` and `task` agree on signal count, names, order, units, counters and period.

    A name, unit or period that either contract does not state is not compared. Ranges and features are not compared
    either, because the controller's Program already contains them.
    """
    if controller.describe_shape() != task.describe_shape():
        raise InputError(
            f"The controller has {controller.describe_shape()}, but the task {task_name} needs {task.describe_shape()}."
        )
    differences = [
        *_find_differences("input", controller.inputs, task.inputs),
        *_find_differences("output", controller.outputs, task.outputs),
    ]
    differences += [
        f"input {expected.name!r} has counter_bits={input.counter_bits} in the controller and "
        f"counter_bits={expected.counter_bits} in the task"
        for input, expected in zip(controller.inputs, task.inputs, strict=True)
        if input.counter_modulus != expected.counter_modulus
    ]
    if controller.period and task.period and not math.isclose(controller.period, task.period, rel_tol=1e-6):
        differences.append(
            f"it was trained for a period of {controller.period:g} s, and the task has {task.period:g} s"
        )
    if len(differences) > _MAX_LISTED_DIFFERENCES:
        differences[_MAX_LISTED_DIFFERENCES:] = [f"and {len(differences) - _MAX_LISTED_DIFFERENCES} more"]
    if differences:
        raise InputError(
            f"The controller does not match the task {task_name}:\n"
            + "".join(f"  {difference}\n" for difference in differences)
            + "Restore the task's declarations, or make a new controller with `evoctl train` or `evoctl fit --task`."
        )


def copy_labels(controller: Contract, task: Contract) -> Contract:
    """Return `controller` with the signal names, units and trip limits that the compatible contract `task` states."""

    def copy_signal_labels[Signal: (Input, Output)](
        signals: Sequence[Signal], sources: Sequence[Signal]
    ) -> tuple[Signal, ...]:
        return tuple(
            replace(signal, name=source_name or name or source.name, unit=source.unit or signal.unit)
            for signal, name, source, source_name in zip(
                signals, _get_stated_names(signals), sources, _get_stated_names(sources), strict=True
            )
        )

    labeled_inputs = copy_signal_labels(controller.inputs, task.inputs)
    inputs = tuple(replace(input, trip=source.trip) for input, source in zip(labeled_inputs, task.inputs, strict=True))
    return replace(controller, inputs=inputs, outputs=copy_signal_labels(controller.outputs, task.outputs))


def _find_differences(
    role: str, signals: Sequence[Input | Output], declared: Sequence[Input | Output]
) -> Iterator[str]:
    """Yield a description of each name or unit in a controller's `signals` that differs from the task's `declared`."""
    is_permutation = sorted(signal.name for signal in signals) == sorted(signal.name for signal in declared)
    names = _get_stated_names(signals)
    expected_names = _get_stated_names(declared)
    for index, (signal, expected) in enumerate(zip(signals, declared, strict=True)):
        is_moved = is_permutation and signal.name != expected.name
        is_renamed = (
            names[index] and expected_names[index] and _normalize_name(signal.name) != _normalize_name(expected.name)
        )
        if is_moved or is_renamed:
            cause = " (the order differs)" if is_moved else ""
            yield f"{role} {index} is {signal.name!r} in the controller and {expected.name!r} in the task{cause}"
        elif signal.unit and expected.unit and _normalize_unit(signal.unit) != _normalize_unit(expected.unit):
            yield (
                f"{role} {expected.name!r} has the unit {signal.unit!r} in the controller "
                f"and {expected.unit!r} in the task"
            )


def _get_stated_names(signals: Sequence[Input | Output]) -> list[str | None]:
    """Return the name of each of `signals`, or None where evoctl generated it."""
    if all(signal.name in (f"x{index}", f"y{index}") for index, signal in enumerate(signals)):  # from scikit-learn
        return [None] * len(signals)
    return [None if _GENERATED_NAME.fullmatch(signal.name) else signal.name for signal in signals]


def _normalize_name(name: str) -> str:
    """Return `name` without what a log's header may change: the role prefix, letter case and word separators."""
    return _ROLE_PREFIX.sub("", _normalize_unit(name).casefold()).replace("_", "")


def _normalize_unit(unit: str) -> str:
    """Return `unit` without white space and with one kind of brackets. Letter case matters: mV is not MV."""
    return "".join(unicodedata.normalize("NFKC", unit).split()).replace("[", "(").replace("]", ")")


# JSON encoding


# Fields that are stored only when they are not None, so that they do not affect other controllers' fingerprints.
_OPTIONAL_FIELDS = frozenset({"trip", "counter_bits"})


def _encode_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {
        key: _encode_infinity(value)
        for key, value in pairs
        if key in _FIELD_READERS and not (key in _OPTIONAL_FIELDS and value is None)
    }


def _encode_infinity(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_encode_infinity, value))
    return str(value) if isinstance(value, float) and math.isinf(value) else value


def _read_fields(record_type: type, node: JsonNode) -> dict[str, Any]:
    """Return the stored fields of the dataclass `record_type`. They are type-checked because exports contain them."""
    absent_names = _OPTIONAL_FIELDS - node.as_dict().keys()
    names = [field.name for field in fields(record_type) if field.name in _FIELD_READERS.keys() - absent_names]
    return {name: _FIELD_READERS[name](node.get_field(name)) for name in names}


def _create_tuple_reader(record_type: type) -> Callable[[JsonNode], Any]:
    return lambda node: tuple(record_type(**_read_fields(record_type, item)) for item in node.iter_items())


def _create_optional_reader(read: Callable[[JsonNode], Any]) -> Callable[[JsonNode], Any]:
    return lambda node: None if node.value is None else read(node)


def _read_int_or_float(node: JsonNode) -> float:
    """Return a number of the stored type, because 10 and 10.0 give a controller different fingerprints."""
    return node.as_int() if isinstance(node.value, int) else node.as_float()


_FIELD_READERS: dict[str, Callable[[JsonNode], Any]] = {
    **dict.fromkeys(("name", "unit", "description", "kind"), JsonNode.as_str),
    **dict.fromkeys(("low", "high", "fallback"), JsonNode.as_float),
    **dict.fromkeys(("flag", "odd", "whole", "discrete"), JsonNode.as_bool),
    "inputs": _create_tuple_reader(Input),
    "outputs": _create_tuple_reader(Output),
    "features": _create_tuple_reader(Feature),
    "levels": lambda node: tuple(map(JsonNode.as_float, node.iter_items())),
    "trip": lambda node: tuple(map(JsonNode.as_float, node.iter_items(2))),
    "counter_bits": JsonNode.as_int,
    "period": _create_optional_reader(JsonNode.as_float),
    "tracks": _create_optional_reader(JsonNode.as_int),
    "reach": _create_optional_reader(_read_int_or_float),
    "smoothing": _read_int_or_float,
}


# Action limits and fallbacks


def get_float32_limits(output: Output) -> tuple[float, float]:
    """Return the limits of `output` rounded inward to float32, so that a saturated action is within the exact ones."""
    with np.errstate(over="ignore"):
        low = np.float32(output.low)
        high = np.float32(output.high)
    if float(low) < output.low:
        low = np.nextafter(low, np.float32(math.inf))
    if float(high) > output.high:
        high = np.nextafter(high, np.float32(-math.inf))
    return float(low), float(high)


def get_nominal_range(output: Output) -> tuple[float, float]:
    """Return the center and the half-range of the actions to search. Very wide limits give a half-range of 1."""
    if output.levels:
        return (output.levels[0] + output.levels[-1]) / 2, (output.levels[-1] - output.levels[0]) / 2
    if output.high - output.low < MAX_NOMINAL_RANGE:
        return (output.low + output.high) / 2, (output.high - output.low) / 2 or 1.0
    return min(max(0.0, output.low + 1), output.high - 1), 1.0


def get_default_fallback(low: float, high: float) -> float:
    """Return the value in [low, high] that is nearest to zero."""
    return min(max(0.0, low), high)


def get_fallback_actions(contract: Contract) -> list[float]:
    """Return the fallback of each output, clipped to its float32 limits."""
    return [float(np.clip(output.fallback, *get_float32_limits(output))) for output in contract.outputs]


# Input scales


def get_center_and_half_range(input: Input) -> tuple[float, float]:
    """Return the center and the half-range of `input`. An odd input is centered on zero.

    So is a counter, whose half-range is at most the largest difference that it can represent.
    """
    if input.counter_bits:
        return 0.0, min(input.high - input.low, input.counter_modulus) / 2
    if input.odd:
        return 0.0, max(abs(input.low), abs(input.high))
    return (input.low + input.high) / 2, (input.high - input.low) / 2


def get_declared_scale(input: Input, kind: str) -> float | None:
    """Return the scale that `input` declares for its feature `kind`, or None."""
    feature = input.get_feature(kind)
    return feature.reach if feature else None


def get_rate_scale(contract: Contract, input: Input) -> float:
    """Return the scale of the rate of `input`: the declared one, or a default from the task's time scale."""
    crossing_time = _CROSSING_TIME_FRACTION * get_time_scale(contract)
    return get_declared_scale(input, "rate") or get_center_and_half_range(input)[1] / crossing_time


def get_time_scale(contract: Contract) -> float:
    """Return the time in which the task expects a response. It does not depend on the sample rate."""
    return (contract.hold_steps or _DEFAULT_HOLD_STEPS) * contract.dt


# Controller Programs


def has_signature(program: Program, readings: tuple[Type, int], actions: tuple[Type, int]) -> bool:
    """Return whether the only input and output of `program` have the (type, length) of `readings` and `actions`."""
    inputs = [(array.name, array.type, array.length) for array in program.inputs]
    outputs = [(name, values[0].type, len(values)) for name, values in program.outputs.items()]
    return inputs == [(OBSERVATION, *readings)] and outputs == [(ACTION, *actions)]


def is_stochastic(program: Program) -> bool:
    """Return whether `program` has a random generator. Its type distinguishes it from a Memory of the same name."""
    return any(state.var.name == RANDOM_STATE and state.var.type is UINT for state in program.states)
