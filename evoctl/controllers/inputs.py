"""Preprocessing: from readings in the plant's units to normalized inputs, with features and action feedback."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from evoctl.contract import (
    BAD_INPUT,
    ERROR_TIME_FRACTION,
    NORMALIZED_HALF_RANGE,
    OBSERVATION,
    Contract,
    Feature,
    Input,
    get_center_and_half_range,
    get_declared_scale,
    get_nominal_range,
    get_rate_scale,
    get_time_scale,
)
from evoctl.controllers.builder import ControllerBuilder, NormalizedInput
from evoctl.controllers.integrator import Integrator, detect_formula_windup, detect_linear_windup, is_at_limit
from evoctl.errors import InputError
from evoctl.graph import (
    INT,
    Node,
    Program,
    Signal,
    Value,
    clip,
    functions,
    minimum,
    set_name_hint,
    where,
)
from evoctl.graph.counters import subtract_counts
from evoctl.graph.functions import are_all_finite, clamp_input, get_definition

_ERROR_SCALE_FRACTION = 0.25  # the nominal tracking error, as a fraction of the input's half range
# Limits, in multiples of the feature's nominal scale.
_DECLARED_INTEGRAL_LIMIT = 4
_NETWORK_INTEGRAL_LIMIT = 16  # a network may never saturate its actuator, so this also bounds its windup
_EXACT_INTEGRAL_LIMIT = 2**10  # it only bounds the state, because anti-windup acts at the actuator's limits
_TOTAL_LIMIT = 64
_RATE_LIMIT = 2**10
# Integers must represent the largest difference of a counter, which would leave a wide one no resolution.
_COUNTER_ERROR_LIMIT = 2**10
_MIN_CHANGE_LIMIT = 2**8  # in counts per step
_COUNTER_TRAVEL_LIMIT = 16  # in half ranges


def remove_input_guards(controller: Program) -> Program:
    """Return `controller` without its input checks. It is equivalent for finite readings within `clamp_input`."""
    guards = tuple(guard for guard in controller.guards if guard.status != BAD_INPUT)

    def skip_clamp(node: Node, args: list[Node]) -> Node | None:
        return args[0] if get_definition(node) is clamp_input else None

    return replace(controller, guards=guards).rewrite(skip_clamp)


class Quantity(NamedTuple):
    value: Value  # in the plant's units
    nominal_scale: float  # its nominal magnitude


class InputStage:
    """The readings and their features, by input index in the contract. Each feature is traced at most once."""

    def __init__(self, builder: ControllerBuilder) -> None:
        self._builder = builder
        self._inputs = builder.contract.inputs
        self.period = builder.contract.dt
        self.readings = list(builder.tracer.add_input(OBSERVATION, len(self._inputs)))
        builder.tracer.add_guard(BAD_INPUT, are_all_finite(self.readings))
        self._feature_cache: dict[tuple[str, int], Quantity] = {}
        self._changes: dict[int, Value] = {}
        self._integrators: dict[int, Integrator] = {}  # of the `integral` features, by input index
        self.demands: list[Value] = []  # each output before its limits, if the law is a formula in the actuators' units

    def trace_features(self, *, has_exact_anti_windup: bool = False) -> list[NormalizedInput]:
        """Return the normalized features of all inputs. See `integral` for `has_exact_anti_windup`."""
        indices = range(len(self._inputs))
        return [feature for index in indices for feature in self._trace_features(index, has_exact_anti_windup)]

    def _trace_features(self, index: int, has_exact_anti_windup: bool) -> Iterator[NormalizedInput]:
        input = self._inputs[index]
        reading = self.readings[index]
        kinds = set() if self._builder.has_option("raw") else {feature.kind for feature in input.features}
        center, scale = get_center_and_half_range(input)

        def normalize(value: Value, nominal_scale: float, suffix: str) -> NormalizedInput:
            return NormalizedInput(
                set_name_hint(
                    clamp_input(value * (NORMALIZED_HALF_RANGE / nominal_scale)), f"{input.name}_{suffix}_term"
                ),
                input.odd,
            )

        if input.counter_bits and input.tracks is None and index in self._builder.contract.measured_indices:
            kinds.add("rate")  # it has no other input
        if "sincos" in kinds:
            yield normalize(functions.sin(reading), 1.0, "sin")
            yield NormalizedInput(normalize(functions.cos(reading), 1.0, "cos").value)
        if "wrap" in kinds:
            yield normalize(functions.wrap(reading - center), min(scale, math.pi), "wrapped")
        if input.flag:
            yield normalize(reading, NORMALIZED_HALF_RANGE, "")
        elif input.tracks is not None and (input.counter_bits or not self._builder.has_option("raw")):
            # The set-point is already an input, so the reading is redundant with the error.
            yield normalize(*self.trace_error(index), "error")
        elif kinds.isdisjoint(("wrap", "sincos")) and not input.counter_bits:
            yield normalize(reading - center, scale, "")
        if "rate" in kinds:
            yield normalize(*self.trace_rate(index), "rate")
        if "integral" in kinds:
            integral = self.trace_integral(index, has_exact_anti_windup=has_exact_anti_windup)
            if get_declared_scale(input, "integral"):
                value = normalize(*integral, "integral").value
            else:  # in integers, `clamp_input` would saturate it at 8 times its nominal scale
                value = set_name_hint(
                    integral.value * (NORMALIZED_HALF_RANGE / integral.nominal_scale), f"{input.name}_integral_term"
                )
            yield NormalizedInput(value, input.odd, integrated_input=index)
        if "total" in kinds:
            yield normalize(*self.trace_total(index), "total")

    def trace_error(self, index: int) -> Quantity:
        """Return the set-point that input `index` tracks, or zero if it has none, minus its reading."""
        input = self._inputs[index]
        reading = self.readings[index]
        scale = _get_error_scale(input)
        if input.tracks is None:
            self.check_absolute_reading(index)
            error = functions.wrap(-reading) if input.is_angle else -reading
        else:
            error = _subtract_readings(input, self.readings[input.tracks], reading, _COUNTER_ERROR_LIMIT * scale)
        return Quantity(set_name_hint(error, f"{input.name}_error"), scale)

    def check_absolute_reading(self, index: int) -> None:
        """Raise InputError if input `index` is a counter, whose reading has no meaning by itself."""
        input = self._inputs[index]
        if input.counter_bits:
            raise InputError(
                f"The controller {self._builder.spec} would depend on the absolute count of the counter "
                f"'{input.name}'. Use only its rate ({input.name}_rate in a control law), or its error from the "
                "set-point sensor that it `tracks`."
            )

    def trace_unwrapped_readings(self, initial_readings: Sequence[float]) -> list[Value]:
        """Return the readings, with each counter as its entry in `initial_readings` plus its travel since the reset.

        The set-point of a counter is that value plus the error. An observer needs these in place of wrapped counts.
        """
        contract = self._builder.contract
        readings = list(self.readings)
        for index in contract.counter_indices:
            input = self._inputs[index]
            if index in contract.measured_indices:
                limit = _COUNTER_TRAVEL_LIMIT * get_center_and_half_range(input)[1]
                state = self._builder.tracer.add_state(f"input{index}_travel", range=(-limit, limit))
                change = self._trace_change(index)
                travel = clip(state + where(self._step_count > 0, change, 0.0), -limit, limit)
                self._builder.set_next_state(state, set_name_hint(travel, f"{input.name}_travel"), bounded=True)
                readings[index] = travel + initial_readings[index]
                if input.tracks is not None:
                    readings[input.tracks] = readings[index] + self.trace_error(index).value
        return readings

    def _trace_change(self, index: int) -> Value:
        """Return the change of input `index` since the previous step. It is not valid in the first step."""
        if index not in self._changes:
            input = self._inputs[index]
            previous = self._builder.tracer.add_state(f"input{index}_last")
            self._builder.set_next_state(previous, self.readings[index], bounded=True)
            max_change = max(
                _RATE_LIMIT * get_rate_scale(self._builder.contract, input) * self.period, _MIN_CHANGE_LIMIT
            )
            change = _subtract_readings(input, self.readings[index], previous, max_change)
            self._changes[index] = set_name_hint(change, f"{input.name}_change")
        return self._changes[index]

    def trace_rate(self, index: int) -> Quantity:
        """Return the derivative of input `index`. It is 0 at first; a filter starts at the first difference."""
        if ("rate", index) not in self._feature_cache:
            builder = self._builder
            input = self._inputs[index]
            feature = input.get_feature("rate") or Feature("rate")
            change = self._trace_change(index)
            rate = set_name_hint(where(self._step_count > 0, change * (1 / self.period), 0.0), f"{input.name}_rate")
            if not feature.smoothing:
                builder.guarded_values.append(rate)
            rate = _limit_rate(builder.contract, input, rate)
            if feature.smoothing:
                filtered = builder.tracer.add_state(f"input{index}_rate")
                coefficient = 1 - math.exp(-self.period / feature.smoothing)
                rate = set_name_hint(
                    where(self._step_count > 1, filtered + coefficient * (rate - filtered), rate),
                    f"{input.name}_filtered",
                )
                builder.set_next_state(filtered, rate)
            self._feature_cache["rate", index] = Quantity(rate, get_rate_scale(builder.contract, input))
        return self._feature_cache["rate", index]

    def trace_integral(self, index: int, *, has_exact_anti_windup: bool = False) -> Quantity:
        """Return the integral of the error of input `index`.

        `has_exact_anti_windup` states that the law sets `demands` or `builder.integral_gains`, so `finish` can find
        the direction in which the integral drives each actuator. Such an integral needs no narrow limit.
        """
        scale = self.get_integral_scale(index)
        if index not in self._integrators:
            limit = _EXACT_INTEGRAL_LIMIT if has_exact_anti_windup else _NETWORK_INTEGRAL_LIMIT
            if get_declared_scale(self._inputs[index], "integral"):
                limit = _DECLARED_INTEGRAL_LIMIT
            self._integrators[index] = self._create_integrator(
                "integral", index, self.trace_error(index), limit * scale
            )
        return Quantity(self._integrators[index].value, scale)

    def get_integral_scale(self, index: int) -> float:
        input = self._inputs[index]
        return get_declared_scale(input, "integral") or _get_error_scale(input) * self._error_time

    def trace_total(self, index: int) -> Quantity:
        """Return the integral of the reading itself, such as an angle from a gyro. It has no anti-windup."""
        if ("total", index) not in self._feature_cache:
            self.check_absolute_reading(index)
            input = self._inputs[index]
            reading = Quantity(self.readings[index], get_center_and_half_range(input)[1])
            scale = get_declared_scale(input, "total") or reading.nominal_scale * self._error_time
            integrator = self._create_integrator("total", index, reading, _TOTAL_LIMIT * scale)
            integrator.store_sum()
            self._feature_cache["total", index] = Quantity(integrator.value, scale)
        return self._feature_cache["total", index]

    def store_integrals(self, actions: Sequence[Value]) -> None:
        """Store the integrals, with anti-windup by conditional integration on `actions`."""
        for index, integrator in self._integrators.items():
            integrator.store_sum(self._detect_windup(index, integrator, actions))

    def _detect_windup(self, index: int, integrator: Integrator, actions: Sequence[Value]) -> Value:
        contract = self._builder.contract
        if self.demands and (is_held := detect_formula_windup(integrator, contract.outputs, self.demands)) is not None:
            return is_held
        # A discrete action is at a limit much of the time, so only the continuous ones can hold an integral.
        output_indices = [position for position, output in enumerate(contract.outputs) if not output.discrete]
        if not output_indices:
            return False
        if gains := self._builder.integral_gains.get(index):
            return detect_linear_windup(integrator, contract.outputs, actions, gains)
        # The direction of a network is unknown, so while its actuator saturates the integral may only shrink.
        paired_output = get_paired_output(contract, index)
        output_indices = [paired_output] if paired_output in output_indices else output_indices
        at_limits = (is_at_limit(contract.outputs[output], actions[output]) for output in output_indices)
        return functools.reduce(operator.or_, at_limits) & integrator.is_growing

    def _create_integrator(self, kind: str, index: int, source: Quantity, limit: float) -> Integrator:
        input = self._inputs[index]
        feature = input.get_feature(kind) or Feature(kind)
        integrator = Integrator(
            self._builder,
            f"input{index}_{kind}",
            source.value * self.period,
            nominal_increment=source.nominal_scale * self.period,
            limit=limit,
            leak_time=feature.smoothing,
        )
        set_name_hint(integrator.value, f"{input.name}_{kind}")
        if input.is_angle:
            self._builder.guarded_values.append(integrator.value)  # wrapping an infinite error gives NaN
        return integrator

    @property
    def _error_time(self) -> float:
        return ERROR_TIME_FRACTION * get_time_scale(self._builder.contract)

    @functools.cached_property
    def _step_count(self) -> Signal:
        """A counter of previous steps that saturates at 2, the number of readings that a rate requires."""
        counter = self._builder.tracer.add_state("steps_seen", 0, INT, (0, 2))
        self._builder.set_next_state(counter, minimum(counter, 1) + 1)
        return counter


def get_paired_output(contract: Contract, input_index: int) -> int | None:
    """Return the index of the output paired with `input_index`, or None unless measured inputs and outputs pair 1:1."""
    measured = contract.measured_indices
    return measured.index(input_index) if len(measured) == len(contract.outputs) and input_index in measured else None


def _subtract_readings(input: Input, reading: Value, reference: Value, counter_limit: float) -> Value:
    """Return `reading - reference`, wrapped if `input` is an angle or a counter. `counter_limit` bounds a counter's."""
    if not input.counter_bits:
        return functions.wrap(reading - reference) if input.is_angle else reading - reference
    difference = subtract_counts(reading, reference, input.counter_modulus)
    limit = float(math.ceil(counter_limit))
    return clip(difference, -limit, limit) if limit < input.counter_modulus / 2 else difference


def _limit_rate(contract: Contract, input: Input, rate: Value) -> Value:
    """Return `rate`, limited if the sample rate is so high that a jump of the reading would far exceed its scale.

    Integers must represent the largest rate, which would leave no resolution for the nominal one. A change of 1/16 of
    half the range in one step always passes, so noise and quantization are not distorted.
    """
    half_range_rate = get_center_and_half_range(input)[1] / contract.dt
    limit = max(_RATE_LIMIT * get_rate_scale(contract, input), half_range_rate / 16)
    return clip(rate, -limit, limit) if limit < 4 * half_range_rate else rate


def _get_error_scale(input: Input) -> float:
    fraction = 1 if input.tracks is None else _ERROR_SCALE_FRACTION
    return get_declared_scale(input, "error") or get_center_and_half_range(input)[1] * fraction


class ActionFeedback:
    """The previous actions as inputs, which let a controller compensate for a delay or a lag."""

    def __init__(self, builder: ControllerBuilder) -> None:
        self._builder = builder
        self._features = {}
        for index, output in enumerate(builder.contract.outputs):
            if output.features and not builder.has_option("raw"):
                self._features[index] = output.features[0]
            elif builder.has_option("previous"):
                self._features[index] = Feature("previous")
        self._states = {
            index: builder.tracer.add_state(
                f"previous{index}", self._normalize_action(index, self._get_initial_action(index)), range=(-2, 2)
            )
            for index in self._features
        }

    def get_inputs(self) -> list[NormalizedInput]:
        return [
            NormalizedInput(state, self._builder.contract.outputs[index].odd) for index, state in self._states.items()
        ]

    def store_actions(self, actions: Sequence[Value]) -> None:
        for index, state in self._states.items():
            value = self._normalize_action(index, actions[index])
            if smoothing := self._features[index].smoothing:
                value = state + (1 - math.exp(-self._builder.contract.dt / smoothing)) * (value - state)
            self._builder.set_next_state(state, value)

    def _get_initial_action(self, index: int) -> float:
        output = self._builder.contract.outputs[index]
        return get_nominal_range(replace(output, levels=()))[0] if output.odd else output.fallback

    def _normalize_action(self, index: int, action: Value) -> Value:
        center, scale = get_nominal_range(replace(self._builder.contract.outputs[index], levels=()))
        return (action - center) * (NORMALIZED_HALF_RANGE / scale)
