"""A simulation that also measures the requirements on its signals: response metrics and limits."""

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from evoctl.arrays import Floats
from evoctl.errors import InputError, make_unknown_name_error
from evoctl.graph import Interval, Value, maximum, minimum, where
from evoctl.plants.effects import Variables
from evoctl.plants.requirements import (
    ERRORS,
    LIMITS,
    MARGIN_METRICS,
    RESPONSE_METRICS,
    Requirement,
    RequirementTable,
    list_requirements,
)
from evoctl.plants.simulation import Simulation, StepOutcome, convert_to_command, get_noise
from evoctl.plants.step_response import (
    MIN_LENGTH_FRACTION,
    MIN_LOAD_FRACTION,
    SETTLING_BAND,
    UNSETTLED_FRACTION,
    ResponseMeter,
    TransientPhase,
)

# The search aims below each limit by this fraction, because new episodes can exceed the worst that it has seen.
SAFETY_MARGINS = dict.fromkeys(MARGIN_METRICS, 0.004) | {
    "overshoot": 0.1,
    "settling_time": 0.03,
    "steady_error": 0.1,
    "following_error": 0.03,
    LIMITS: 0.02,
}
SAFE_RATIO = 0.98  # the value of `compute_search_ratio` at the safety margin
_SEARCH_BAND_FACTOR = 0.9  # settling time jumps when an oscillation touches the band

_MIN_STEP_FRACTION = 0.25  # of the largest initial error
_MIN_PEAK_FRACTION = 0.01  # of the sensor's range, for an error that starts at zero
_PROBE_EPISODE_COUNT = 1024
_ROUNDING_RATIO = 1 + 1e-6
_FOLLOWS_STEP = "response.follows_step"  # whether the previous hold was a step; one for each error
_WAS_STEP = "response.was_step"


class _Bound(NamedTuple):
    """An upper bound on one variable of the monitor. A requirement has one for each of its signals and sides."""

    requirement: Requirement
    key: str
    origin: float  # the value whose ratio is 0
    limit: float
    is_attained: bool = False  # whatever the controller does, as a heater's 0 is, so it can have no safety margin
    signal: str = ""  # of a limit
    sign: float = 1.0  # -1 if the variable is the maximum of the negated signal


def compute_search_ratio(ratio: Value, metric: str) -> Value:
    """Return `ratio` with the part below 1 rescaled, so that the safety margin of `metric` is at SAFE_RATIO."""
    return where(ratio > 1, ratio, 1 + (ratio - 1) * ((1 - SAFE_RATIO) / SAFETY_MARGINS[metric]))


class MonitoredSimulation(Simulation):
    """The episodes of `simulation`, cut at `horizon`, with variables that measure the requirements in `table`.

    If `is_search` is true, an episode's score is its worst `compute_search_ratio`, and its success is the absence of
    `failed()`, so any backend can run it.
    Raise InputError if the plant has no signal or no transient that a requirement needs.
    """

    def __init__(self, simulation: Simulation, table: RequirementTable, horizon: int, *, is_search: bool) -> None:
        super().__init__(simulation.model)
        self.requirements = [item for item in list_requirements(table) if item.metric not in MARGIN_METRICS]
        self._horizon = horizon
        self._is_search = is_search
        generator = np.random.default_rng(0)
        fractions = generator.random((self.sample_count, _PROBE_EPISODE_COUNT))
        with np.errstate(all="ignore"):
            probe = simulation.start(
                list(fractions), generator.integers(2**32, size=fractions.shape[1], dtype=np.uint32)
            )
            self._longest_transient = self._find_longest_transient(probe)
            self._meters: list[ResponseMeter] = []
            self._error_setpoints: dict[str, list[str]] = {}
            self._limit_bounds = list(self._create_limit_bounds(probe))
            self._bounds = [*self._create_response_bounds(table, probe), *self._limit_bounds]

    def start(self, fractions: Sequence[Value], noise_key: Value) -> Variables:
        variables = super().start(fractions, noise_key)
        for meter in self._meters:
            variables |= meter.initialize_variables()
            variables |= {f"{_FOLLOWS_STEP}.{meter.name}": 1.0, f"{_WAS_STEP}.{meter.name}": 1.0}
        signals = self._read_signals(variables)
        for bound in self._limit_bounds:  # an actuator has no value before the first step
            variables[bound.key] = bound.sign * signals[bound.signal] if bound.signal in signals else -math.inf
        return variables

    def advance(self, variables: Variables, actions: Sequence[Value], step: Value) -> tuple[Variables, StepOutcome]:
        next_variables, outcome = super().advance(variables, actions, step)
        if self._meters:
            errors = self.bind_values(variables).errors()
            interval = self._locate_transient(variables, step)
            for meter in self._meters:
                phase = self._get_phase(meter, variables, next_variables, step, interval)
                next_variables |= meter.update_variables(variables, errors[meter.name], phase)
        if self._limit_bounds:
            commands = map(convert_to_command, self.actuators.values(), actions, strict=True)
            signals = self._read_signals(next_variables) | dict(zip(self.actuators, commands, strict=True))
            for bound in self._limit_bounds:
                next_variables[bound.key] = maximum(variables[bound.key], bound.sign * signals[bound.signal])

        has_failed = self.bind_values(next_variables).failed()
        for bound in self._bounds:
            if bound.requirement.metric in RESPONSE_METRICS:
                next_variables[bound.key] = where(has_failed, math.inf, next_variables[bound.key])
        if self._is_search:
            score = self._compute_worst_ratio(self.get_measurements(next_variables))
            outcome = outcome._replace(success=where(has_failed, False, True), score=score)
        return next_variables, outcome

    def get_measurements(self, variables: Variables) -> list[Value]:
        """Return the worst values of the episode so far, for `summarize_measurements`."""
        return [variables[bound.key] for bound in self._bounds]

    def summarize_measurements(self, measurements: Floats) -> dict[str, float | Interval]:
        """Return the worst value of each requirement by name, for `measurements` of shape (measurements, episodes)."""
        worst = np.where(np.isnan(measurements), np.inf, measurements).max(axis=1).tolist()
        values: dict[str, float | Interval] = {}
        for requirement in self.requirements:
            own = [
                (bound, value)
                for bound, value in zip(self._bounds, worst, strict=True)
                if bound.requirement is requirement
            ]
            highest = max(value for _, value in own)
            if isinstance(requirement.limit, tuple):
                low, high = (max(value for bound, value in own if bound.sign == sign) for sign in (-1, 1))
                values[requirement.name] = (-low + 0.0, high)
            elif requirement.metric == "settling_time":
                values[requirement.name] = math.inf if highest > self._unsettled_steps else highest * self.model.dt
            else:
                values[requirement.name] = highest
        return values

    # Each step

    def _compute_worst_ratio(self, measurements: Sequence[Value]) -> Value:
        ratios = []
        for bound, value in zip(self._bounds, measurements, strict=True):
            ratio = (value - bound.origin) * (1 / (bound.limit - bound.origin))
            if bound.is_attained:
                ratios.append(where(ratio <= _ROUNDING_RATIO, 0.0, ratio))
            else:
                ratios.append(compute_search_ratio(ratio, bound.requirement.metric))
        return functools.reduce(maximum, ratios)

    def _read_signals(self, variables: Variables) -> Variables:
        """Return the states, and the true value of each sensor."""
        return {name: variables[name] for name in self.states} | self.measure(variables)

    def _list_event_steps(self, variables: Variables) -> Iterator[Value]:
        """Yield the steps at which a disturbance begins, and at which one that is long enough to be a load ends."""
        model = self.model
        for name, disturbance in model.disturbances.items():
            if not disturbance.is_constant:
                onset = variables[f"{name}.begins"] + 0.5
                yield onset
                length = model.count_steps(disturbance.lasts or model.duration)
                if disturbance.lasts and length >= MIN_LOAD_FRACTION * self.scenario.segment_steps:
                    yield onset + length

    def _locate_transient(self, variables: Variables, step: Value) -> _Transient:
        hold_steps = self.scenario.segment_steps
        hold_start = 1.0 * self.scenario.get_hold_start(step)
        end = minimum(hold_start + hold_steps, float(self._horizon))
        last_event = -float(hold_steps)
        for event in self._list_event_steps(variables):
            end = where(event > step, minimum(end, event), end)
            last_event = where(event <= step, maximum(last_event, event), last_event)
        return _Transient(maximum(hold_start, last_event), end, hold_start, last_event)

    def _get_phase(
        self, meter: ResponseMeter, variables: Variables, next_variables: Variables, step: Value, transient: _Transient
    ) -> TransientPhase:
        """Return the phase of the error of `meter` at `step`, and update the shapes' history in `next_variables`."""
        hold_steps = self.scenario.segment_steps
        is_step = self._is_step(self._error_setpoints[meter.name], variables, step)
        follows_key = f"{_FOLLOWS_STEP}.{meter.name}"
        was_key = f"{_WAS_STEP}.{meter.name}"
        next_variables[follows_key] = where(transient.hold_start == step, variables[was_key], variables[follows_key])
        next_variables[was_key] = where(is_step, 1.0, 0.0)
        if meter.starts_at_zero:
            is_measured = (transient.last_event >= 0) | self._is_start_excited
        else:  # a step response starts from rest: not in a ramp, nor in the recovery from a disturbance
            is_quiet = transient.last_event <= maximum(transient.hold_start - hold_steps / 2, 0.0)
            is_measured = is_quiet & (next_variables[follows_key] > 0)
        is_long = transient.end - transient.start >= MIN_LENGTH_FRACTION * self._longest_transient
        return TransientPhase(
            elapsed_steps=step - transient.start,
            remaining_steps=transient.end - step,
            is_measured=is_measured & is_step,
            has_steady_state=is_long & is_step,
            is_following=where(is_step, False, step - transient.hold_start >= hold_steps // 2),
        )

    def _is_step(self, setpoints: Sequence[str], variables: Variables, step: Value) -> Value:
        noise = get_noise(variables)
        conditions = (
            self.scenario.get_segment(variables, noise, name, step).is_step
            for name in setpoints
            if tuple(self.model.setpoints[name].shapes) != ("step",)
        )
        return functools.reduce(operator.and_, conditions, True)

    # Construction. `probe` holds the initial variables of many episodes.

    @property
    def _unsettled_steps(self) -> int:
        return math.floor(UNSETTLED_FRACTION * self._longest_transient)

    def _find_longest_transient(self, probe: Variables) -> int:
        """Return the steps of the longest transient that starts with the episode, a hold or a disturbance."""
        hold_steps = self.scenario.segment_steps
        events = [np.asarray(event).astype(int) for event in self._list_event_steps(probe)]
        starts = [0, *range(0, self._horizon, hold_steps)[: 2 + 2 * len(events)], *events]
        transients = (self._locate_transient(probe, start) for start in starts)
        return int(max(np.max(transient.end - transient.start) for transient in transients))

    def _create_response_bounds(self, table: RequirementTable, probe: Variables) -> Iterator[_Bound]:
        """Yield the bounds of the response metrics, and append a meter for each error that has one."""
        model = self.model
        requirements = [item for item in self.requirements if item.metric in RESPONSE_METRICS]
        errors = self.bind_values(probe).errors()
        if requirements and not errors:
            raise InputError(
                f"The requirement {requirements[0].name} applies to a control error, and {model.name} has none. Give a "
                'sensor tracks="SETPOINT", or define errors(), as in `return {"angle": -self.angle}`.'
            )
        owners: dict[str, dict[str, str]] = {name: {} for name in errors}  # for each key, the table that sets it
        for owner, entries in sorted(table.get(ERRORS, {}).items(), key=lambda item: item[0] in errors):
            for name in model.vectors.expand_names([owner]):
                if name not in errors:
                    raise make_unknown_name_error("error in [requirements.errors]:", owner, errors)
                owners[name] |= dict.fromkeys(entries, owner)

        steps = self._find_largest_steps(probe, errors)
        self._is_start_excited = any(steps.values()) or not any(True for _ in self._list_event_steps(probe))
        bounded: set[Requirement] = set()
        for name, error_owners in owners.items():
            settings = {**table, **{key: table[ERRORS][owner][key] for key, owner in error_owners.items()}}
            own_requirements = [item for item in requirements if item.signal == error_owners.get(item.metric)]
            if not own_requirements:
                continue
            meter = self._create_meter(name, settings, own_requirements, steps[name])
            self._meters.append(meter)
            for requirement in own_requirements:
                if self._can_measure(requirement, name):
                    assert isinstance(requirement.limit, float)
                    limit = requirement.limit / (model.dt if requirement.metric == "settling_time" else 1)
                    bounded.add(requirement)
                    yield _Bound(requirement, meter.get_key(requirement.metric), 0.0, limit)
        for requirement in requirements:
            if requirement in bounded:
                continue
            if requirement.signal is None and any(item.metric == requirement.metric for item in bounded):
                self.requirements.remove(requirement)  # every error has its own
            else:
                shapes = "ramps or sines" if requirement.metric == "following_error" else "steps"
                raise InputError(
                    f"The requirement {requirement.name} applies to no error of {model.name}. It needs one whose "
                    f"set-point has {shapes} among its shapes, and that is not exempt in [requirements.errors]."
                )

    def _find_largest_steps(self, probe: Variables, errors: Mapping[str, Value]) -> dict[str, float]:
        """Return the largest magnitude of each of `errors` at the start, for any set-points. Find their set-points."""
        setpoints = self.model.setpoints
        steps = {name: float(np.max(np.abs(error))) for name, error in errors.items()}
        dependencies: dict[str, list[str]] = {name: [] for name in errors}
        for setpoint_name, setpoint in setpoints.items():
            samples = np.linspace(*setpoint.range, _PROBE_EPISODE_COUNT)
            for name, error in self.bind_values(probe | {setpoint_name: samples}).errors().items():
                if np.any(error != errors[name]):
                    dependencies[name].append(setpoint_name)
                    steps[name] = max(steps[name], float(np.max(np.abs(error))))
        self._error_setpoints = {name: names or list(setpoints) for name, names in dependencies.items()}
        return steps

    def _create_meter(
        self, name: str, settings: Mapping[str, Any], requirements: Sequence[Requirement], largest_step: float
    ) -> ResponseMeter:
        sensor_width = float(np.ptp(self.sensors[name].range)) if name in self.sensors else 0.0
        default_min_step = _MIN_STEP_FRACTION * largest_step or _MIN_PEAK_FRACTION * sensor_width
        band = settings.get("settling_band") or SETTLING_BAND
        return ResponseMeter(
            name,
            frozenset(requirement.metric for requirement in requirements),
            settling_band=band * (_SEARCH_BAND_FACTOR if self._is_search else 1),
            min_step=settings.get("min_step") or default_min_step,
            starts_at_zero=not largest_step,
            unsettled_steps=self._unsettled_steps,
        )

    def _can_measure(self, requirement: Requirement, error_name: str) -> bool:
        """Return whether the error has transients for `requirement`. Raise InputError if no loop could fail it."""
        model = self.model
        longest_seconds = self._unsettled_steps * model.dt
        if requirement.metric == "settling_time" and requirement.compute_ratio(longest_seconds) <= 1:
            raise InputError(
                f"The requirement {requirement.name} = {requirement.limit:g} is in seconds, and must be under "
                f"{longest_seconds:g}, which is {UNSETTLED_FRACTION:.0%} of the longest time for which {model.name} "
                "has no new set-point or disturbance. Reduce it, or lengthen the hold, the duration or max_steps."
            )
        if requirement.metric == "steady_error" and model.defines_method("reached"):
            raise InputError(
                f"{model.name} ends an episode when reached() is true, so it has no steady state for the requirement "
                f"{requirement.name}. Define succeeded() instead of reached(), or remove the requirement."
            )
        shapes = [set(model.setpoints[name].shapes) for name in self._error_setpoints[error_name]]
        if requirement.metric == "following_error":
            return any(names - {"step"} for names in shapes)
        return all("step" in names for names in shapes)

    def _create_limit_bounds(self, probe: Variables) -> Iterator[_Bound]:
        initial_values = self._read_signals(probe)
        known_names = [*initial_values, *self.actuators]
        for requirement in self.requirements:
            if requirement.metric != LIMITS:
                continue
            assert requirement.signal is not None
            limit = requirement.limit
            low, high = limit if isinstance(limit, tuple) else (-limit, limit)
            center = (low + high) / 2
            for name in self.vectors.expand_names([requirement.signal]):
                if name not in known_names and name in (*RESPONSE_METRICS, *MARGIN_METRICS):
                    raise InputError(f"{name} is no signal. Move it above [requirements.limits], to [requirements].")
                if name not in known_names:
                    raise make_unknown_name_error("signal in [requirements.limits]:", name, known_names)
                # A controller cannot avoid an initial value, and must be free to use the range that the plant clips to.
                attained = list(
                    self.actuators[name].bounds if name in self.actuators else np.ravel(initial_values[name])
                )
                clipped = (self.states[name].limits or ()) if name in self.states else ()
                for sign, bound in ((1.0, high), (-1.0, low)):
                    ratios = (np.array([*attained, *clipped], float) - center) / (bound - center)
                    is_attained = ((ratios > 1 - 2 * SAFETY_MARGINS[LIMITS]) & (ratios <= _ROUNDING_RATIO)).any()
                    key = f"{requirement.name}.{name}.{sign:+g}"
                    yield _Bound(requirement, key, sign * center, sign * bound, bool(is_attained), name, sign)


class _Transient(NamedTuple):
    """The steps of the transient that contains a given step."""

    start: Value
    end: Value  # exclusive
    hold_start: Value
    last_event: Value  # of the disturbances, at or before the given step; negative if there is none
