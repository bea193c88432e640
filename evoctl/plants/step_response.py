"""The response metrics of one control error, updated at each step. docs/requirements.md defines them.

The same code runs on signals, in the training kernel, and on float64 scalars or arrays.
"""

import math
from typing import NamedTuple

from evoctl.graph import Value, maximum, where
from evoctl.plants.effects import Variables

SETTLING_BAND = 0.05  # the default, as a fraction of the step
STEADY_DIVISOR = 5  # the steady error is the mean over the last 1 / STEADY_DIVISOR of a transient
UNSETTLED_FRACTION = 0.9  # of the longest transient; an error that is outside the band later never settles
MIN_LENGTH_FRACTION = 0.5  # of the longest transient; a shorter one has no steady state
MIN_LOAD_FRACTION = 0.2  # of a set-point's hold; a shorter disturbance is a push, and its end is no event

_MIN_WRAP_JUMP = 1.9 * math.pi
_MAX_WRAPPED_ANGLE = 3.1416  # above pi in float32 too
_TINY = 1e-30


class TransientPhase(NamedTuple):
    """The position of a step in its transient, which is the interval between two set-point or disturbance events."""

    elapsed_steps: Value  # 0 at the first sample
    remaining_steps: Value  # 1 at the last sample
    is_measured: Value  # whether overshoot and settling time apply
    has_steady_state: Value  # whether the set-points are constant, and the transient is long enough
    is_following: Value  # whether the step is in the second half of a ramp or a sine


def has_wrapped(error: Value, previous_error: Value) -> Value:
    """Return whether `error` is an angle that jumped between pi and -pi, which is no crossing of its set-point."""
    is_angle = maximum(abs(error), abs(previous_error)) < _MAX_WRAPPED_ANGLE
    return is_angle & (abs(error - previous_error) > _MIN_WRAP_JUMP)


class ResponseMeter(NamedTuple):
    """Measures the error `name`. The variable `get_key(metric)` holds the worst value of the episode so far."""

    name: str
    metrics: frozenset[str]
    settling_band: float
    min_step: float  # a smaller step counts as one of this size
    starts_at_zero: bool  # so that it has no step, and its peak takes that role
    unsettled_steps: int  # after which a transient that is outside the band never settles

    def get_key(self, quantity: str) -> str:
        return f"response.{self.name}.{quantity}"

    def initialize_variables(self) -> Variables:
        quantities = [*sorted(self.metrics), "size", "direction", "previous", "excursion", "sum", "count"]
        return dict.fromkeys(map(self.get_key, quantities), 0.0)

    def update_variables(self, variables: Variables, error: Value, phase: TransientPhase) -> Variables:
        """Return the variables that change with the sample `error`. Settling time is in steps."""
        updates: Variables = {}

        def get_previous(quantity: str, is_reset: Value = False) -> Value:
            return where(is_reset, 0.0, variables[self.get_key(quantity)])

        def record_worst(metric: str, value: Value, condition: Value) -> None:
            if metric in self.metrics:
                updates[metric] = maximum(get_previous(metric), where(condition, value, 0.0))

        magnitude = abs(error)
        is_first = phase.elapsed_steps == 0
        is_last = phase.remaining_steps == 1
        if self.metrics & {"overshoot", "settling_time"}:
            is_reference = is_first | (magnitude > get_previous("size")) if self.starts_at_zero else is_first
            updates["size"] = where(is_reference, magnitude, get_previous("size"))
            size = maximum(updates["size"], max(self.min_step, _TINY))
        if "overshoot" in self.metrics:
            direction = where(has_wrapped(error, get_previous("previous")), -1.0, 1.0) * get_previous("direction")
            updates["direction"] = where(is_reference, where(error < 0, -1.0, 1.0), direction)
            updates["previous"] = error
            updates["excursion"] = maximum(get_previous("excursion", is_reference), -updates["direction"] * error)
            is_final = is_last if self.starts_at_zero else True  # a later peak would replace the reference
            record_worst("overshoot", updates["excursion"] / size, phase.is_measured & is_final)
        if "settling_time" in self.metrics:
            band = self.settling_band * size
            # Among loops that never settle, the one that ends closer to the band has the lower value.
            steps = (phase.elapsed_steps + 1) * where(
                phase.elapsed_steps >= self.unsettled_steps, magnitude / band, 1.0
            )
            record_worst("settling_time", steps, phase.is_measured & (magnitude > band))
        if "steady_error" in self.metrics:
            length = phase.elapsed_steps + phase.remaining_steps
            is_in_window = is_last | (phase.remaining_steps * STEADY_DIVISOR <= length)
            updates["sum"] = get_previous("sum", is_first) + where(is_in_window, magnitude, 0.0)
            updates["count"] = get_previous("count", is_first) + where(is_in_window, 1.0, 0.0)
            mean = updates["sum"] / maximum(updates["count"], 1.0)
            record_worst("steady_error", mean, phase.has_steady_state & is_last)
        record_worst("following_error", magnitude, phase.is_following)
        return {self.get_key(quantity): value for quantity, value in updates.items()}
