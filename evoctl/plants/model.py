"""The immutable description of a plant, and the contract that follows from it."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from evoctl.contract import Contract, Feature, Input, Output, get_default_fallback
from evoctl.errors import InputError, make_unknown_name_error
from evoctl.graph import Value
from evoctl.plants.declarations import (
    Accumulator,
    Actuator,
    Declaration,
    Disturbance,
    Param,
    Quaternion,
    Sensor,
    Setpoint,
    State,
)
from evoctl.plants.overrides import PlantOverrides, apply_overrides, merge_overrides, validate_overrides
from evoctl.plants.vectors import VectorLayout

MAX_HORIZON = 10**7

PHYSICS_EQUATION_NAMES = ("start", "dynamics", "advance", "measure")
EQUATION_NAMES = (
    *PHYSICS_EQUATION_NAMES,
    "errors",
    "cost",
    "failed",
    "reached",
    "succeeded",
    "accumulate",
    "episode_score",
)

# A function of the values by name. If it calls another equation, an entry with that name replaces the callee.
type Equation = Callable[[Mapping[str, Value]], Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class PlantModel:
    """A plant's declarations, settings and equations. Create variants with `dataclasses.replace`.

    The settings, `dt` to `stress_testing`, have the meaning of the `Plant` attributes of the same name.
    """

    name: str
    declarations: Mapping[str, Declaration]  # scalars in declaration order, without `overrides`
    vectors: VectorLayout  # the declarations that were expanded to scalars
    quaternions: Mapping[str, Quaternion]  # they are among `vectors`
    overrides: PlantOverrides
    equations: Mapping[str, Equation]  # one for each of EQUATION_NAMES
    methods: Mapping[str, Callable[..., Any]]  # the source of each equation, to locate errors
    defined_methods: frozenset[str]  # the equations that are not defaults
    dt: float
    duration: float
    substeps: int
    mirror: tuple[str, ...]
    chatter: float
    failure_cost: float | None
    goal_reward: float
    success_window: float | None
    stress_testing: bool

    @functools.cached_property
    def params(self) -> Mapping[str, Param]:
        return apply_overrides(self._select_declarations(Param), "params", self.overrides, self.vectors)

    @functools.cached_property
    def sensors(self) -> Mapping[str, Sensor]:
        return apply_overrides(self._select_declarations(Sensor), "sensors", self.overrides, self.vectors)

    @functools.cached_property
    def actuators(self) -> Mapping[str, Actuator]:
        return apply_overrides(self._select_declarations(Actuator), "actuators", self.overrides, self.vectors)

    @functools.cached_property
    def states(self) -> Mapping[str, State]:
        return self._select_declarations(State)

    @functools.cached_property
    def accumulators(self) -> Mapping[str, Accumulator]:
        return self._select_declarations(Accumulator)

    @functools.cached_property
    def setpoints(self) -> Mapping[str, Setpoint]:
        return self._select_declarations(Setpoint)

    @functools.cached_property
    def disturbances(self) -> Mapping[str, Disturbance]:
        return self._select_declarations(Disturbance)

    @functools.cached_property
    def horizon(self) -> int:
        """The number of steps in an episode."""
        return self.count_steps(self.duration)

    @functools.cached_property
    def contract(self) -> Contract:
        sensor_names = list(self.sensors)
        for sensor in self.sensors.values():
            if sensor.tracks is not None and sensor.tracks not in sensor_names:
                raise make_unknown_name_error(f"sensor for '{sensor.name}' to track:", sensor.tracks, sensor_names)
        inputs = {name: _create_input(item, name in self.mirror, sensor_names) for name, item in self.sensors.items()}
        for sensor in self.sensors.values():  # the set-point of a counter wraps with it
            if sensor.tracks and inputs[sensor.tracks].counter_bits is None:
                inputs[sensor.tracks] = replace(inputs[sensor.tracks], counter_bits=sensor.counter_bits)
        return Contract(
            tuple(inputs.values()),
            tuple(_create_output(actuator, name in self.mirror) for name, actuator in self.actuators.items()),
            self.dt,
            self._get_hold_steps(),
        )

    def count_steps(self, seconds: float) -> int:
        """Return `seconds` as the nearest number of steps, at least 1."""
        return max(1, round(seconds / self.dt))

    def defines_method(self, method: str) -> bool:
        """Return whether the plant replaces the default of `method`, one of EQUATION_NAMES."""
        return method in self.defined_methods

    def with_overrides(self, overrides: PlantOverrides) -> PlantModel:
        """Return a copy with `overrides` merged into the current ones."""
        return replace(self, overrides=merge_overrides(self.overrides, validate_overrides(overrides)))

    def _select_declarations[D: Declaration](self, declaration_type: type[D]) -> dict[str, D]:
        return {name: item for name, item in self.declarations.items() if isinstance(item, declaration_type)}

    def _get_hold_steps(self) -> int | None:
        """Return None if the plant can fail and tracks nothing: its duration is then only a survival time."""
        if (
            self.defines_method("failed")
            and not self.setpoints
            and not any(sensor.tracks for sensor in self.sensors.values())
        ):
            return None
        hold_steps = [self.count_steps(setpoint.hold) for setpoint in self.setpoints.values() if setpoint.hold]
        return min([self.horizon, *hold_steps])


def _resolve_features(signal: Sensor | Actuator) -> tuple[Feature, ...]:
    declared = [signal.features] if isinstance(signal.features, str | Feature) else signal.features
    features = tuple(Feature(feature) if isinstance(feature, str) else feature for feature in declared)
    for feature in features:
        if (feature.kind == "previous") != isinstance(signal, Actuator):
            raise InputError(
                f"'{signal.name}' cannot have the feature '{feature.kind}': 'previous' is for actuators, "
                "and the other features are for sensors."
            )
        if feature.smoothing and feature.kind in ("error", "wrap", "sincos"):
            raise InputError(f"The {feature.kind} feature of '{signal.name}' has no filter. Remove its smoothing.")
    return features


def _create_input(sensor: Sensor, is_odd: bool, sensor_names: list[str]) -> Input:
    low, high = map(float, sensor.range)
    return Input(
        sensor.name,
        low,
        high,
        sensor.unit,
        sensor.description,
        odd=is_odd,
        features=_resolve_features(sensor),
        tracks=None if sensor.tracks is None else sensor_names.index(sensor.tracks),
        trip=sensor.trip,
        counter_bits=sensor.counter_bits,
    )


def _create_output(actuator: Actuator, is_odd: bool) -> Output:
    levels = tuple(map(float, actuator.levels))
    fallback = actuator.fallback
    if actuator.range:
        low, high = map(float, actuator.range)
        fallback = get_default_fallback(low, high) if fallback is None else fallback
    else:
        low, high = 0.0, len(levels) - 1.0
        fallback = levels.index(min(levels, key=abs) if fallback is None else fallback)
    return Output(
        actuator.name,
        low,
        high,
        float(fallback),
        actuator.unit,
        actuator.description,
        discrete=bool(levels),
        levels=levels,
        odd=is_odd,
        features=_resolve_features(actuator),
    )
