"""The free parameters of a fit, and their priors.

The solver works on coordinates with a standard normal prior. Each maps to its value through sinh, so the declared
value is preferred, but informative data can move it by orders of magnitude.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evoctl.arrays import Floats
from evoctl.errors import InputError, make_unknown_name_error
from evoctl.graph import Interval
from evoctl.identification.experiment import Experiment
from evoctl.identification.simulator import BIAS, DELAY, START, get_default_inputs
from evoctl.plants.declarations import Param
from evoctl.plants.dependencies import DependencyGraph
from evoctl.plants.effects import MAX_DELAY_STEPS
from evoctl.plants.simulation import Simulation
from evoctl.validation import validate_range


@dataclass(frozen=True)
class FitOptions:
    params: list[str]  # the parameters to fit
    fixed: set[str]  # delays, initial values and biases: by name or by kind
    bounds: dict[str, Interval]

    @classmethod
    def from_options(
        cls, simulation: Simulation, fit: Collection[str] | None, fix: Collection[str], bounds: Mapping[str, Any]
    ) -> FitOptions:
        """Return `fit`, `fix` and `bounds` as FitOptions. Raise InputError for a name that `simulation` lacks."""
        params = simulation.model.params
        actuators = simulation.model.actuators
        vectors = simulation.model.vectors
        fitted_names = list(params) if fit is None else vectors.expand_names(_split_names(fit))
        fixed_names = vectors.expand_names(_split_names(fix))
        bounds = {element: interval for name, interval in bounds.items() for element in vectors.expand_names([name])}
        delay_names = [f"{name}.{DELAY}" for name in actuators]
        start_names = [f"{name}.{START}" for name in (*simulation.model.states, *actuators)]
        bias_names = [f"{name}.{BIAS}" for name, sensor in simulation.model.sensors.items() if sensor.bias]
        for names, kind, valid_names in (
            (fitted_names, "parameter to fit", params),
            (bounds, "name to bound", [*params, *delay_names]),
            (fixed_names, "name to fix", [*params, DELAY, START, BIAS, *delay_names, *start_names, *bias_names]),
        ):
            if unknown_names := [name for name in names if name not in valid_names]:
                raise make_unknown_name_error(kind, unknown_names[0], valid_names)
        return cls(
            [name for name in params if name in fitted_names and name not in fixed_names],
            set(fixed_names) - params.keys(),  # a parameter may be called `delay`
            {name: validate_range(f"The bounds of {name}", interval) for name, interval in bounds.items()},
        )


def _split_names(names: Collection[str]) -> list[str]:
    """Return `names` as a flat list, splitting each item at commas."""
    return [name.strip() for item in ([names] if isinstance(names, str) else names) for name in item.split(",")]


PARAM = "param"
_DEFAULT_PRIOR_STD = 0.5  # for a parameter that declares no spread, as the logarithm of a factor
_MIN_PRIOR_STD = 0.1
_MAX_DEVIATION = 1000  # without bounds, a value stays within this factor, or this many prior widths
_MAX_START_DEVIATION = 1e6  # prior widths
_MIN_EXCURSION = 1e-4  # rounding alone moves a state at rest by up to this much
_DELAY_PRIOR_STD = 3  # steps
# Without bounds, a delay stays below the larger of these.
_DEFAULT_MAX_DELAY_STEPS = 200
_DEFAULT_MAX_DELAY_FACTOR = 4  # times the declared delay
_START_PRIOR_STD = 0.1  # as a fraction of the state's excursion


@dataclass(frozen=True)
class FreeParameter:
    name: str
    kind: str
    center: float
    width: float  # of the prior near its center
    low: float
    high: float
    unit: str = ""
    is_log_scaled: bool = False  # if true, the sign is fixed and `width` is the logarithm of a factor
    declared: float | None = None  # None if the plant computes the value
    excursion: float = 0.0  # for an initial state, the peak-to-peak range of that state
    resolution: float = 0.0  # if not 0, the result is a multiple of this

    @property
    def signal_name(self) -> str:
        return self.name.partition(".")[0]

    def round_value(self, value: float) -> float:
        """Return `value` rounded as it is saved, so that the reported errors apply to the saved values."""
        return float(f"{self.resolution * round(value / self.resolution):.12g}" if self.resolution else f"{value:.6g}")

    def compute_coordinate(self, value: float) -> float:
        """Return the solver coordinate that maps to `value`."""
        return math.asinh((math.log(value / self.center) if self.is_log_scaled else value - self.center) / self.width)

    def get_scale(self, value: float) -> float:
        """Return the reference for relative uncertainty. `value` alone does not suffice if it may be zero."""
        return abs(value) if self.is_log_scaled else max(abs(value), self.width, self.excursion)


class CoordinateMap:
    """Maps the solver's points to values. Both have one element per free parameter."""

    def __init__(self, parameters: Sequence[FreeParameter]) -> None:
        self.parameters = parameters
        self.low, self.high = np.sort(
            [
                [parameter.compute_coordinate(parameter.low), parameter.compute_coordinate(parameter.high)]
                for parameter in parameters
            ]
        ).T
        columns = np.transpose(
            [
                (parameter.center, parameter.width, parameter.low, parameter.high, parameter.is_log_scaled)
                for parameter in parameters
            ]
        )
        self._centers, self._widths, self._lows, self._highs, self._is_log_scaled = columns

    def compute_values(self, points: Floats) -> Floats:
        """Return the parameter values at `points`, clipped to their bounds."""
        offsets = self._widths * np.sinh(points)
        values = self._centers * np.exp(self._is_log_scaled * offsets) + (1 - self._is_log_scaled) * offsets
        return np.asarray(values.clip(self._lows, self._highs))

    def compute_rounded_values(self, point: Floats) -> Floats:
        return np.array(
            [
                parameter.round_value(value)
                for parameter, value in zip(self.parameters, self.compute_values(point), strict=True)
            ]
        )


def select_free_parameters(simulation: Simulation, experiment: Experiment, options: FitOptions) -> list[FreeParameter]:
    """Return the parameters that affect the readings of `experiment` and that `options` does not fix."""
    params = simulation.model.params
    actuators = simulation.model.actuators
    bounds = options.bounds
    dependencies = DependencyGraph(simulation, options.params).find_dependencies(experiment.readings)
    default_inputs = get_default_inputs(simulation)
    logged_actuators = [name for name in actuators if name in experiment.inputs]
    parameters = [
        _create_free_param(name, params[name], bounds.get(name)) for name in options.params if name in dependencies
    ]
    parameters += [_create_free_delay(name, simulation, bounds.get(f"{name}.{DELAY}")) for name in logged_actuators]
    for name, state in simulation.model.states.items():
        if name in dependencies:
            width = float(np.ptp(state.sampling_range or 0)) / 2
            parameters.append(FreeParameter(f"{name}.{START}", START, 0.0, width, -math.inf, math.inf, state.unit))
    for name in logged_actuators:
        # The first row's command may have been applied at that time, or long before.
        if (first_command := float(experiment.inputs[name][0])) != default_inputs[name]:
            low, high = sorted((first_command, default_inputs[name]))
            unit = actuators[name].unit
            parameters.append(
                FreeParameter(
                    f"{name}.{START}", START, first_command, high - low, low, high, unit, declared=default_inputs[name]
                )
            )
    for name in experiment.readings:
        if bias := simulation.model.sensors[name].bias:
            parameters.append(
                FreeParameter(f"{name}.{BIAS}", BIAS, 0.0, bias, -bias, bias, simulation.model.sensors[name].unit)
            )
    return [parameter for parameter in parameters if not {parameter.name, parameter.kind} & options.fixed]


def assign_initial_state_priors(
    parameters: Sequence[FreeParameter], excursions: Mapping[str, float]
) -> list[FreeParameter]:
    """Return `parameters` with a prior for each initial state.

    The width of a state that declares no range is a fraction of its entry in `excursions`, or 1 if it is constant.
    """

    def assign_prior(parameter: FreeParameter) -> FreeParameter:
        state_excursion = excursions[parameter.signal_name]
        width = parameter.width or (_START_PRIOR_STD * state_excursion if state_excursion > _MIN_EXCURSION else 1.0)
        return replace(
            parameter,
            width=width,
            excursion=state_excursion,
            low=-_MAX_START_DEVIATION * width,
            high=_MAX_START_DEVIATION * width,
        )

    return [assign_prior(parameter) if math.isinf(parameter.high) else parameter for parameter in parameters]


def _create_free_param(name: str, param: Param, bounds: Interval | None) -> FreeParameter:
    """Return `param` as a FreeParameter within `bounds`, log-scaled unless it may be zero or change sign."""
    value = float(param.value)
    sampling_range = param.sampling_range
    center = value if not bounds or bounds[0] <= value <= bounds[1] else sum(bounds) / 2
    limits = bounds or (sampling_range if param.std else param.range) or (value, value)
    if center and not limits[0] * limits[1] < 0 and (not bounds or 0 not in bounds):
        relative_std = (
            (sampling_range[1] - sampling_range[0]) / (2 * abs(center))
            if sampling_range and center == value
            else _DEFAULT_PRIOR_STD
        )
        low, high = bounds or sorted((center / _MAX_DEVIATION, center * _MAX_DEVIATION))
        width = min(max(relative_std, _MIN_PRIOR_STD), 1.0)
        return FreeParameter(name, PARAM, center, width, low, high, param.unit, is_log_scaled=True, declared=value)
    width = (limits[1] - limits[0]) / 4 or 1.0
    low, high = bounds or (center - _MAX_DEVIATION * width, center + _MAX_DEVIATION * width)
    return FreeParameter(name, PARAM, center, width, low, high, param.unit, declared=value)


def _create_free_delay(name: str, simulation: Simulation, bounds: Interval | None) -> FreeParameter:
    actuator = simulation.model.actuators[name]
    dt = simulation.model.dt
    max_delay = MAX_DELAY_STEPS * dt
    default_high = max(_DEFAULT_MAX_DELAY_STEPS * dt, _DEFAULT_MAX_DELAY_FACTOR * actuator.delay)
    low, high = bounds or (0.0, min(default_high, max_delay))
    if low < 0 or high > max_delay:
        raise InputError(f"The bounds of {name}.{DELAY} must lie within 0 to {max_delay:g} s.")
    center = min(max(actuator.delay, low), high)
    width = max(center, _DELAY_PRIOR_STD * dt)
    resolution = dt if actuator.levels else dt / 1000
    return FreeParameter(
        f"{name}.{DELAY}", DELAY, center, width, low, high, "s", declared=actuator.delay, resolution=resolution
    )
