"""A Plant from a linear time-invariant system. See docs/lti.md."""

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from evoctl.arrays import Floats
from evoctl.contract import Feature
from evoctl.errors import InputError
from evoctl.graph import Value
from evoctl.plants.declarations import Actuator, Disturbance, Param, Sensor, Setpoint, State
from evoctl.plants.model import MAX_HORIZON
from evoctl.plants.plant import Plant
from evoctl.plants.state_space import StateSpace, convert_system, delay_outputs, hold_feedthrough, reduce_realization
from evoctl.validation import validate_float, validate_range

_MAX_STATE_COUNT = 64
_MAX_SUBSTEPS = 4  # a system that needs more is discretized exactly
_MAX_RK4_POLE = 1.4  # times the substep: half of the stability limit, so any stressed period is stable too
_RK4_TOLERANCE = 1e-4  # of the step response, relative to its peak

_MIN_PHASE_STEPS = 100
_INTEGRATOR_POLE = 1e-7  # times dt; a slower pole cannot be told from an integrator in the longest episode
_LOAD_FRACTIONS = (0.02, 0.2)  # of an actuator's half range: the least and the most for the largest load
_SUCCESS_BAND = 0.02  # of the width of the set-point's range
_FAILURE_BAND = 10  # widths of the set-point's range


def from_lti(
    system: Any,
    dt: float | None = None,
    *,
    delay: Any = 0.0,
    actuator_range: Any = (-1.0, 1.0),
    setpoint_range: Any = None,
    gain_spread: float = 0.1,
    duration: float | None = None,
) -> Plant:
    """Return a Plant in which the outputs of `system` track a set-point step, and then reject a load at its inputs.

    `system` is a python-control or scipy.signal system. `dt` is the controller's period, by default that of a discrete
    system. `delay`, in seconds, and `actuator_range` apply to all inputs, or list one value for each. So does
    `setpoint_range` for the tracked outputs; by default it is half of what the actuators can hold. Each episode
    samples the gain of each input within the fraction `gain_spread`. `duration` defaults to one that suits the poles.
    """
    dt = None if dt is None else validate_float("from_lti's dt", dt, 1e-12)
    model = convert_system(system, dt)
    dt = _validate_period(dt, model.period)
    output_count, input_count = model.d.shape
    tracked_count = min(output_count, input_count)
    delays = np.array([validate_float("A delay", item, 0) for item in _broadcast("delay", delay, (input_count,))])
    actuator_ranges = _validate_ranges("actuator_range", actuator_range, input_count)
    setpoint_ranges = (
        None if setpoint_range is None else _validate_ranges("setpoint_range", setpoint_range, tracked_count)
    )
    gain_spread = validate_float("gain_spread", gain_spread, 0, 1)

    # Scaling the signals makes the reduction independent of their units.
    input_scales = np.ptp(actuator_ranges, axis=1) / 2
    scaled = model._replace(b=model.b * input_scales, d=model.d * input_scales)
    probe_steps = _count_phase_steps(scaled, dt, delays.max())
    output_scales = _measure_output_scales(scaled, dt, probe_steps)
    if not output_scales[:tracked_count].all():
        raise InputError(
            f"No input of the system affects its output {output_scales.argmin()}, so it cannot be tracked."
        )
    output_scales[output_scales == 0] = 1.0
    scaled = scaled._replace(c=scaled.c / output_scales[:, None], d=scaled.d / output_scales[:, None])
    reduced = reduce_realization(scaled, dt, 2 * probe_steps)
    substeps = _find_substeps(reduced, scaled.discretize(dt), 2 * probe_steps)
    if substeps is None:
        reduced = reduce_realization(scaled.discretize(dt), dt, 2 * probe_steps)
    model = reduced._replace(
        b=reduced.b / input_scales,
        c=reduced.c * output_scales[:, None],
        d=reduced.d * output_scales[:, None] / input_scales,
    )
    timing = _analyze_timing(model, dt)
    if setpoint_ranges is None:
        setpoint_ranges = _compute_default_setpoints(model, dt, timing, actuator_ranges)
    phase_steps = _count_phase_steps(model, dt, delays.max()) + _count_travel_steps(
        model, dt, timing, actuator_ranges, setpoint_ranges
    )
    if duration is not None:
        phase_steps = round(validate_float("duration", duration, 2 * dt) / dt / 2)
    load_limits = _compute_load_limits(model, actuator_ranges, setpoint_ranges, gain_spread)
    loop_seconds = max(delays.max() + 3 * dt + timing.lag_seconds, timing.response_seconds / 20)
    features = _create_features(model, dt, round(loop_seconds / dt), input_scales)

    if model.d.any() and getattr(system, "dt", None):
        model, delays = _absorb_feedthrough(model, delays, dt)
    elif model.d.any():
        model = hold_feedthrough(model)
    if len(model.a) > _MAX_STATE_COUNT:
        raise InputError(
            f"The system has {len(model.a)} states, and the limit is {_MAX_STATE_COUNT}. Reduce its order."
        )
    return _create_plant(
        _Specification(
            model=model,
            dt=dt,
            substeps=substeps or 1,
            phase_steps=min(phase_steps, MAX_HORIZON // 2 - 1),
            delays=delays,
            actuator_ranges=actuator_ranges,
            setpoint_ranges=setpoint_ranges,
            measurement_scales=output_scales[tracked_count:],
            features=features,
            load_limits=load_limits,
            gain_spread=gain_spread,
            is_unstable=timing.is_unstable,
        )
    )


def _validate_period(dt: float | None, period: float | None) -> float:
    """Return the controller's period, for the argument `dt` and the system's `period`."""
    if period is None:
        if dt is None:
            raise InputError("A continuous system needs dt, the controller's period in seconds.")
        return dt
    if dt is not None and not math.isclose(dt, period * round(dt / period), rel_tol=1e-6):
        raise InputError(f"dt={dt:g} must be a multiple of the discrete system's period, {period:g} s.")
    return dt or period


def _broadcast(name: str, value: Any, shape: tuple[int, ...]) -> list[Any]:
    array = np.array(value, object)
    if array.shape not in (shape, shape[1:]):
        kind = "range (low, high)" if shape[1:] else "number"
        raise InputError(f"{name} must be one {kind}, or a list of {shape[0]} for this system, not {value!r}.")
    items: list[Any] = np.broadcast_to(array, shape).tolist()
    return items


def _validate_ranges(name: str, value: Any, count: int) -> Floats:
    return np.array([validate_range(name, bounds) for bounds in _broadcast(name, value, (count, 2))])


@dataclass(frozen=True)
class _Timing:
    response_seconds: float  # the sum of the time constants
    lag_seconds: float  # the same without the largest: the part that limits a loop's bandwidth as a delay does
    is_integrating: bool
    is_unstable: bool

    @property
    def is_stable(self) -> bool:
        return not (self.is_integrating or self.is_unstable)


def _analyze_timing(model: StateSpace, dt: float) -> _Timing:
    poles = model.compute_poles()
    # Rounding splits a repeated pole at zero by a root of the machine epsilon.
    is_integrator = abs(poles) * dt < max(_INTEGRATOR_POLE, 1e-7 * min(abs(poles).max(initial=0) * dt, 10))
    poles = poles[~is_integrator]
    zeros = model.compute_zeros()
    inverse_zeros = zeros[(zeros.real > 0) & (abs(zeros) * dt > _INTEGRATOR_POLE)]
    # Feedback damps a resonance within a few of its periods.
    time_constants = 1 / np.maximum(abs(poles.real), abs(poles) / 3)
    # A PID's zeros can cancel the dominant lag, unless a double integrator needs them. That loop is far slower.
    is_doubly_integrating = is_integrator.sum() > min(model.d.shape)
    dominant_seconds = 0 if is_doubly_integrating else time_constants.max(initial=0)
    minor_seconds = max(time_constants.sum() / min(model.d.shape) - dominant_seconds, 0)
    lag_seconds = minor_seconds + 3 * (1 / abs(inverse_zeros)).sum()
    lag_seconds *= 4 if is_doubly_integrating else 1
    return _Timing(
        response_seconds=float(dominant_seconds + lag_seconds),
        lag_seconds=float(lag_seconds),
        is_integrating=bool(is_integrator.any()),
        is_unstable=bool((poles.real > 1e-6 * abs(poles)).any()),
    )


def _count_phase_steps(model: StateSpace, dt: float, delay: float) -> int:
    """Return the steps in which a well-tuned loop settles. Without a stable plant's own decay, that takes longer."""
    timing = _analyze_timing(model, dt)
    seconds = (6 if timing.is_stable else 15) * timing.response_seconds + (12 if timing.is_stable else 40) * (
        delay + dt
    )
    return min(max(_MIN_PHASE_STEPS, math.ceil(seconds / dt)), MAX_HORIZON // 2)


def _sample_bounded_response(model: StateSpace, dt: float, step_count: int) -> Floats:
    """Return samples of the step response over `step_count` steps, or up to the time constant of an unstable pole."""
    growth = model.compute_poles().real.max(initial=0) * dt
    return model.discretize(dt).sample_step_response(math.ceil(step_count / max(1, growth * step_count * 2)))[1]


def _measure_output_scales(model: StateSpace, dt: float, step_count: int) -> Floats:
    scales: Floats = abs(_sample_bounded_response(model, dt, step_count)).max(axis=(0, 2))
    return scales


def _find_substeps(model: StateSpace, exact: StateSpace, step_count: int) -> int | None:
    """Return the fewest RK4 steps per period with which `model` reproduces `exact`, or None if too many are needed."""
    if model.period is not None or model.d.any():
        return None
    assert exact.period
    dt = exact.period
    expected = _sample_bounded_response(exact, dt, step_count)
    for substeps in range(1, _MAX_SUBSTEPS + 1):
        matrix = model.get_augmented_matrix() * (dt / substeps)
        transition = sum(np.linalg.matrix_power(matrix, order) / math.factorial(order) for order in range(5))
        approximation = model.with_transition(np.linalg.matrix_power(transition, substeps), dt)
        if abs(np.linalg.eigvals(matrix)).max() <= _MAX_RK4_POLE:
            actual = approximation.sample_step_response(2 ** len(expected))[1][: len(expected)]
            if abs(actual - expected).max() <= _RK4_TOLERANCE * abs(expected).max():
                return substeps
    return None


def _compute_steady_inputs(model: StateSpace) -> Floats:
    """Return the matrix from the tracked outputs to the inputs that hold them. It is zero for an integrator."""
    state_count = len(model.a)
    tracked_count = min(model.d.shape)
    matrix = np.block([[model.a, model.b], [model.c[:tracked_count], model.d[:tracked_count]]])
    row_scales = np.maximum(abs(matrix).max(axis=1, keepdims=True), 1e-300)
    inputs: Floats = (np.linalg.pinv(matrix / row_scales, 1e-12) / row_scales.T)[state_count:, state_count:]
    return inputs


def _compute_default_setpoints(model: StateSpace, dt: float, timing: _Timing, actuator_ranges: Floats) -> Floats:
    """Return the ranges of set-points that take half of each actuator's range to hold, or to reach in a short time."""
    tracked_count = min(model.d.shape)
    half_ranges = np.ptp(actuator_ranges, axis=1) / 2
    step_count = max(_MIN_PHASE_STEPS // 10, round(timing.response_seconds / dt))
    response = _sample_bounded_response(model, dt, step_count)[:, :tracked_count]
    margins = (abs(response).max(axis=0) * half_ranges).max(axis=1) / 2
    centers = np.zeros(tracked_count)
    steady_inputs = _compute_steady_inputs(model)
    usage = (abs(steady_inputs) @ margins / half_ranges).max()
    if not timing.is_integrating and usage:
        margins *= 0.5 / usage
        centers = np.linalg.pinv(steady_inputs) @ actuator_ranges.mean(axis=1)
    return np.column_stack([centers - margins, centers + margins])


def _count_travel_steps(
    model: StateSpace, dt: float, timing: _Timing, actuator_ranges: Floats, setpoint_ranges: Floats
) -> int:
    """Return the steps that an integrating plant needs, with some margin, to reach its farthest set-point."""
    if not timing.is_integrating:
        return 0
    with np.errstate(all="ignore"):
        response = model.discretize(dt).sample_step_response(MAX_HORIZON)[1][:, : len(setpoint_ranges)]
        travel = abs(response) @ (np.ptp(actuator_ranges, axis=1) / 2)
    is_reached = (travel >= abs(setpoint_ranges).max(axis=1)).all(axis=1)
    return 3 << int(is_reached.argmax())  # the samples are at powers of two


def _compute_load_limits(
    model: StateSpace, actuator_ranges: Floats, setpoint_ranges: Floats, gain_spread: float
) -> Floats:
    """Return each input's largest load: half of the range that is left at the extreme set-points and the least gain."""
    steady_inputs = _compute_steady_inputs(model)
    centers = steady_inputs @ setpoint_ranges.mean(axis=1)
    margins = abs(steady_inputs) @ np.ptp(setpoint_ranges, axis=1) / 2
    low, high = (actuator_ranges - gain_spread * abs(actuator_ranges) * [-1, 1]).T
    headroom = np.minimum(high - (centers + margins), (centers - margins) - low)
    least, most = np.outer(_LOAD_FRACTIONS, np.ptp(actuator_ranges, axis=1) / 2)
    limits: Floats = np.clip(headroom / 2, least, most)
    return limits


def _create_features(model: StateSpace, dt: float, loop_steps: int, half_ranges: Floats) -> list[list[Feature]]:
    """Return the features of each tracked output, for a loop that can respond in `loop_steps`.

    The reaches set the scale of the gains. They are those at which a conservative PID saturates its actuator.
    """
    seconds = loop_steps * dt
    response = model.discretize(seconds).sample_step_response(1)[1][:, : min(model.d.shape)]
    return [
        [
            Feature("error", error),
            Feature("rate", 3 * error / seconds, seconds / 30),
            Feature("integral", 2 * error * seconds),
        ]
        for error in (abs(response).sum(axis=0) * half_ranges).max(axis=1).tolist()
    ]


def _absorb_feedthrough(model: StateSpace, delays: Floats, dt: float) -> tuple[StateSpace, Floats]:
    """Return the discrete `model` and `delays` with one step of delay moved from the inputs to the outputs."""
    if delays.min() < dt * (1 - 1e-9):
        raise InputError(
            "The discrete system has direct feed-through: its output depends on the input of the same step, which a "
            f"controller computes from that output. Pass delay={dt:g} or more, or divide the system by z."
        )
    return delay_outputs(model), np.maximum(delays - dt, 0.0)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Specification:
    """All that defines an LtiPlant. An episode has two phases: the set-point step, and the load."""

    model: StateSpace  # without feed-through
    dt: float
    substeps: int
    phase_steps: int
    delays: Floats
    actuator_ranges: Floats
    setpoint_ranges: Floats
    measurement_scales: Floats  # of the outputs that are not tracked
    features: list[list[Feature]]  # of each tracked output
    load_limits: Floats
    gain_spread: float
    is_unstable: bool


class LtiPlant(Plant):
    """The base class of the plants that `from_lti` creates. With one input or one output, that signal is a scalar."""

    specification: ClassVar[_Specification]
    x: Value
    gain: Value
    load: Value
    target: Value
    input: Value

    chatter = 0.01

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the specification, because no module has this class as an attribute."""
        return _create_plant, (self.specification,), self.__getstate__()

    def measure(self) -> dict[str, Value]:
        outputs, measurements = np.split(self.specification.model.c @ self.x, [len(self.specification.setpoint_ranges)])
        readings = {"setpoint": self.target, "output": _squeeze(outputs)}
        return readings | ({"measurement": _squeeze(measurements)} if len(measurements) else {})

    def succeeded(self) -> Value:
        return np.all(self._compute_relative_errors() < _SUCCESS_BAND)

    def _compute_relative_errors(self) -> Value:
        """Return the absolute tracking errors, as fractions of the widths of the set-points' ranges."""
        ranges = self.specification.setpoint_ranges
        return abs(self.target - self.specification.model.c[: len(ranges)] @ self.x) / np.ptp(ranges, axis=1)

    def _compute_state_change(self) -> Value:
        model = self.specification.model
        return model.a @ self.x + model.b @ (np.ones(model.b.shape[1]) * (self.gain * self.input + self.load))


def _compute_derivatives(plant: LtiPlant) -> dict[str, Value]:
    return {"x": plant._compute_state_change()}


def _advance_states(plant: LtiPlant) -> dict[str, Value]:
    return {"x": plant.x + plant._compute_state_change()}


def _has_diverged(plant: LtiPlant) -> Value:
    ranges = plant.specification.setpoint_ranges
    initial_errors = abs(ranges).max(axis=1) / np.ptp(ranges, axis=1)
    return np.any(plant._compute_relative_errors() > initial_errors + _FAILURE_BAND)


def _squeeze(values: Value) -> Value:
    return values[0] if len(values) == 1 else values


def _create_plant(specification: _Specification) -> LtiPlant:
    return _create_plant_class(specification)()


@functools.lru_cache(maxsize=16)  # a copy of a plant shares its class
def _create_plant_class(specification: _Specification) -> type[LtiPlant]:
    model = specification.model
    setpoint_ranges = specification.setpoint_ranges
    phase_seconds = specification.phase_steps * specification.dt

    def declare(declaration_type: Any, ranges: Floats, **settings: Any) -> Any:
        """Return a scalar or a vector declaration, with one element for each of `ranges`."""
        settings = {
            name: _squeeze(value) if isinstance(value, np.ndarray) else value for name, value in settings.items()
        }
        return declaration_type(_squeeze(ranges), shape=len(ranges) if len(ranges) > 1 else (), **settings)

    input_count = len(specification.delays)
    load_ranges = np.outer(specification.load_limits, (0.5, 1.0))
    attributes: dict[str, Any] = {
        "specification": specification,
        "dt": specification.dt,
        "duration": 2 * phase_seconds,
        "substeps": specification.substeps,
        "success_window": phase_seconds / 10,
        "gain": Param(_squeeze(np.ones(input_count)), spread=specification.gain_spread),
        "x": State(shape=len(model.a)),
        "target": declare(Setpoint, setpoint_ranges),
        "load": declare(Disturbance, load_ranges, at=phase_seconds, either_sign=True),
        "setpoint": declare(Sensor, setpoint_ranges),
        "output": declare(Sensor, setpoint_ranges, tracks="setpoint", features=_squeeze(specification.features)),
        "input": declare(Actuator, specification.actuator_ranges, delay=specification.delays),
    }
    if len(specification.measurement_scales):
        attributes["measurement"] = declare(Sensor, np.outer(specification.measurement_scales, (-1, 1)))
    attributes |= {"dynamics": _compute_derivatives} if model.period is None else {"advance": _advance_states}
    if not np.vstack([specification.actuator_ranges, setpoint_ranges]).sum(axis=1).any():
        signal_types = State | Setpoint | Disturbance | Sensor | Actuator
        attributes["mirror"] = tuple(name for name, item in attributes.items() if isinstance(item, signal_types))
    if specification.is_unstable:
        attributes["failed"] = _has_diverged
    return type("LtiPlant", (LtiPlant,), attributes)
