"""The declarations of a Plant: parameters, states, set-points, disturbances, sensors and actuators."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

import numpy as np

from evoctl.contract import Feature
from evoctl.errors import InputError, make_unknown_name_error
from evoctl.graph import Interval, Value, clip
from evoctl.graph.random import compute_normal_quantile
from evoctl.plants.effects import ActuatorEffects, SensorEffects
from evoctl.plants.vectors import get_element_names, split_settings
from evoctl.validation import validate_float, validate_int, validate_range

SETPOINT_SHAPES = ("step", "ramp", "sine")

_MAX_AXIS_LENGTH = 256
_GAUSSIAN_RANGE_STDS = 3  # the half-width of the nominal range of a Gaussian sample


class Declaration:
    """A descriptor. In the plant's methods, `self.name` is the current value of the declared quantity."""

    unit: str
    description: str
    shape: Any  # () for a scalar

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def expand_elements(self, name: str) -> dict[str, Declaration]:
        """Return the scalar declarations, by name, of this declaration with the name `name`."""
        raise NotImplementedError

    def __get__(self, plant: object, owner: type) -> Any:
        """Raise InputError on an instance: a value that the simulation has bound would shadow this descriptor."""
        if plant is None:
            return self
        raise InputError(
            f"The {type(self).__name__.lower()} '{self.name}' has no value here. An actuator has one in dynamics, "
            "advance, cost and accumulate, an accumulator has none in dynamics, advance and measure, a sensor has "
            "none, and the other declarations have one in every equation."
        )


@dataclass(eq=False, kw_only=True)
class _DocumentedDeclaration(Declaration):
    unit: str = ""
    description: str = ""
    shape: Any = ()  # an integer or a tuple, for a vector or a matrix; by default that of the value

    def __post_init__(self) -> None:
        vars(self).update({name: convert_to_builtin(value) for name, value in vars(self).items()})
        shape = self.shape or np.array(getattr(self, "value", 0), object).shape
        lengths = shape if isinstance(shape, tuple) else (shape,)
        self.shape = tuple(validate_int("Each length of a shape", length, 1, _MAX_AXIS_LENGTH) for length in lengths)
        if self.shape:
            self.expand_elements("")  # validates each element
            return
        self.unit = str(self.unit or "")
        self.description = str(self.description or "")
        self._validate_scalar()

    def expand_elements(self, name: str) -> dict[str, Declaration]:
        if not self.shape:
            return {name: self}
        settings = {item.name: getattr(self, item.name) for item in fields(self)} | {"shape": ()}
        elements = [replace(self, **element_settings) for element_settings in split_settings(settings, self.shape)]
        return _name_elements(get_element_names(name, self.shape), elements)

    def _validate_scalar(self) -> None:
        """Raise InputError if a setting is invalid."""
        raise NotImplementedError


def _name_elements(names: Sequence[str], elements: Sequence[Declaration]) -> dict[str, Declaration]:
    for name, element in zip(names, elements, strict=True):
        element.name = name
    return dict(zip(names, elements, strict=True))


def convert_to_builtin(value: Any) -> Any:
    """Return `value` with NumPy scalars converted to built-in numbers, and arrays and lists to tuples."""
    if isinstance(value, np.ndarray | np.generic):
        return convert_to_builtin(value.tolist())
    return tuple(map(convert_to_builtin, value)) if isinstance(value, list | tuple) else value


@dataclass(eq=False, kw_only=True)
class _SampledDeclaration(_DocumentedDeclaration):
    """A value that each episode samples: uniformly from `range`, or from a Gaussian about `value`."""

    value: Any = 0.0
    range: Interval | None = None
    std: float = 0.0

    @property
    def sampling_range(self) -> Interval | None:
        """The range of the samples, or of 99.7% of Gaussian ones. None if the value is fixed."""
        margin = _GAUSSIAN_RANGE_STDS * self.std
        return (self.value - margin, self.value + margin) if margin else self.range

    def compute_quantile(self, fraction: Value) -> Value:
        """Return the value below which `fraction` of the samples lie."""
        if self.std:
            return self.value + self.std * compute_normal_quantile(fraction)
        low, high = self.sampling_range or (self.value, self.value)
        return low + (high - low) * fraction


@dataclass(eq=False)
class Param(_SampledDeclaration):
    """A constant. Each episode samples it from `range`, within a fraction `spread` of its value, or with `std`."""

    value: Any = field()  # has no default, unlike in the base class
    _: KW_ONLY
    spread: float = 0.0

    def _validate_scalar(self) -> None:
        validate_float("A parameter's value", self.value)
        validate_float("A parameter's spread", self.spread, 0)
        if self.range is not None:
            validate_range("A parameter's range", self.range)
        if self.spread > 1:
            raise InputError(f"A spread is a fraction of the value, such as 0.2 for 20%, not {self.spread:g}.")
        if self.spread and self.range:
            raise InputError("Give a parameter a range or a spread, such as 0.2 for 20%, not both.")
        if validate_float("A parameter's std", self.std, 0) and (self.spread or self.range):
            raise InputError("Give a parameter a std, for a Gaussian, or a range or a spread, not both.")

    def __get__(self, plant: Any, owner: type) -> Any:
        """Return the nominal value, outside the equations."""
        if plant is None:
            return self
        simulation = plant.simulation
        return simulation.vectors.pack_values({name: param.value for name, param in simulation.params.items()})[
            self.name
        ]

    @property
    def sampling_range(self) -> Interval | None:
        margin = abs(self.value) * self.spread
        return (self.value - margin, self.value + margin) if margin else super().sampling_range


@dataclass(eq=False)
class State(_SampledDeclaration):
    """Starts at `value`, or is sampled. After each step it is clipped to `limits`, or wrapped to +-pi."""

    value: Any = 0.0
    _: KW_ONLY
    limits: Interval | None = None
    wrap: bool = False

    def _validate_scalar(self) -> None:
        validate_float("A state's value", self.value)
        if self.range is not None:
            validate_range("A state's range", self.range)
        if self.limits is not None:
            validate_range("A state's limits", self.limits, finite=False)
        if validate_float("A state's std", self.std, 0) and self.range:
            raise InputError("Give a state a std, for a Gaussian, or a range, not both.")

    def compute_quantile(self, fraction: Value) -> Value:
        sample = super().compute_quantile(fraction)
        return clip(sample, *map(float, self.limits)) if self.std and self.limits else sample


@dataclass(eq=False)
class Quaternion(Declaration):
    """An attitude (w, x, y, z): four states that are normalized after each step.

    It starts at `value`, turned by a rotation that is uniform over those of at most `max_angle` radians.
    """

    value: Any = (1.0, 0.0, 0.0, 0.0)
    _: KW_ONLY
    max_angle: float = 0.0  # pi includes every attitude
    unit: str = ""
    description: str = ""

    shape = (4,)

    def __post_init__(self) -> None:
        elements = [validate_float("A quaternion's element", element) for element in np.array(self.value, object).flat]
        if len(elements) != 4 or not (norm := math.hypot(*elements)):
            raise InputError(f"A quaternion's value must be (w, x, y, z), and not all zero, not {self.value!r}.")
        self.value = tuple(element / norm for element in elements)
        self.max_angle = validate_float("A quaternion's max_angle, in radians,", self.max_angle, 0, math.pi)

    def expand_elements(self, name: str) -> dict[str, Declaration]:
        states = [State(element, description=self.description) for element in self.value]
        return _name_elements([f"{name}_{axis}" for axis in "wxyz"], states)


@dataclass(eq=False)
class Accumulator(_DocumentedDeclaration):
    """A statistic of the episode so far. It starts at `value`, and `Plant.accumulate` updates it."""

    value: Any = 0.0

    def _validate_scalar(self) -> None:
        validate_float("An accumulator's value", self.value)


@dataclass(eq=False)
class Setpoint(_DocumentedDeclaration):
    """Sampled from `range` at the start, and again every `hold` seconds unless that is None."""

    range: Interval
    _: KW_ONLY
    hold: float | None = None
    shapes: Sequence[str] = ("step",)  # of the transition to each sample; each hold draws one of them

    def _validate_scalar(self) -> None:
        validate_range("A set-point's range", self.range)
        validate_float("A set-point's hold", self.hold or 0, 0)
        self.shapes = self.shapes if isinstance(self.shapes, tuple) else (self.shapes,)
        for shape in self.shapes:
            if shape not in SETPOINT_SHAPES:
                raise make_unknown_name_error("set-point shape", str(shape), SETPOINT_SHAPES)
        if not self.shapes:
            raise InputError(f"A set-point's shapes must name at least one of {', '.join(SETPOINT_SHAPES)}.")


@dataclass(eq=False)
class Disturbance(_DocumentedDeclaration):
    """A single pulse with an amplitude within `range`, an onset within `at`, and a length of `lasts` seconds."""

    range: Interval | None = None
    _: KW_ONLY
    std: float = 0.0  # instead of `range`, for a Gaussian amplitude with a mean of zero
    at: Interval | float | None = None  # by default, anywhere in the first half of the episode
    lasts: float | None = None  # by default, to the end
    either_sign: bool = False

    def _validate_scalar(self) -> None:
        if (self.range is None) == (not validate_float("A disturbance's std", self.std, 0)):
            raise InputError("Give a disturbance either range=(low, high) or, for a Gaussian, a positive std.")
        if self.range is not None:
            validate_range("A disturbance's range", self.range)
        if isinstance(self.at, int | float):
            validate_float("A disturbance's `at`", self.at, 0)
        elif self.at is not None:
            validate_range("A disturbance's `at`", self.at)
        validate_float("A disturbance's `lasts`", self.lasts or 0, 0)

    @property
    def is_constant(self) -> bool:
        """Whether it lasts for the whole episode."""
        return self.at == 0 and not self.lasts


@dataclass(eq=False)
class Sensor(_DocumentedDeclaration, SensorEffects):
    """An input of the controller. `range` is its nominal range: it sets the scale, and does not clip."""

    range: Interval
    _: KW_ONLY
    tracks: str | None = None  # the name of the sensor that reports this sensor's set-point
    features: Sequence[str | Feature] = ()
    trip: Interval | None = None  # the board link disarms outside these limits; either may be infinite
    counter_bits: int | None = None  # the reading is a count that wraps at 2**counter_bits, as does its set-point

    def _validate_scalar(self) -> None:
        validate_range("A sensor's range", self.range)
        if self.trip is not None:
            self.trip = validate_range("A sensor's trip limits", self.trip, finite=False)
        if self.counter_bits is not None:
            self.counter_bits = validate_int("A sensor's counter_bits", self.counter_bits)
        self.validate_effects()

    @property
    def is_angle(self) -> bool:
        features = [self.features] if isinstance(self.features, str | Feature) else self.features
        return any(getattr(feature, "kind", feature) in ("wrap", "sincos") for feature in features)

    def expand_elements(self, name: str) -> dict[str, Declaration]:
        """Return the elements. Each tracks the corresponding element of the sensor `tracks`."""
        elements = super().expand_elements(name)
        if self.tracks:
            for element, setpoint in zip(elements.values(), get_element_names(self.tracks, self.shape), strict=True):
                vars(element)["tracks"] = setpoint
        return elements


@dataclass(eq=False)
class Actuator(_DocumentedDeclaration, ActuatorEffects):
    """An output of the controller: a value within `range`, or the index of one of `levels`."""

    range: Interval | None = None
    _: KW_ONLY
    levels: Sequence[float] = ()
    features: Sequence[str | Feature] = ()
    fallback: float | None = None  # in the actuator's unit; by default the valid value nearest zero

    def _validate_scalar(self) -> None:
        if self.range is not None:
            validate_range("An actuator's range", self.range)
        self.validate_effects()
        if (self.range is None) == (not self.levels):
            raise InputError("Give an actuator either range=(low, high) or levels=(...).")
        if self.levels and (len(self.levels) < 2 or list(self.levels) != sorted(set(self.levels))):
            raise InputError(f"An actuator needs two or more levels in increasing order, not {self.levels}.")
        if self.fallback is not None:
            is_valid = self.range[0] <= self.fallback <= self.range[1] if self.range else self.fallback in self.levels
            if not is_valid:
                raise InputError(
                    f"The fallback {self.fallback} is outside the actuator's values, {self.range or self.levels}."
                )

    @property
    def bounds(self) -> Interval:
        """The minimum and the maximum command."""
        return self.range or (self.levels[0], self.levels[-1])
