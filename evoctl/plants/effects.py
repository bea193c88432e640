"""Models of sensor and actuator imperfections, shared by plants and by wrapped Gymnasium environments."""

import itertools
import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields

import numpy as np

from evoctl.contract import Input
from evoctl.errors import InputError
from evoctl.graph import Value, clip, define_function, functions
from evoctl.graph.random import Noise
from evoctl.validation import validate_float

Variables = dict[str, Value]

MAX_DELAY_STEPS = 100_000
MAX_TOTAL_DELAY_STEPS = 1_000_000  # of all sensors and actuators: 4 MB for each rollout in training
MAX_TAP_COUNT = 8  # a longer delay line has a buffer
_MAX_BUFFERED_VALUES = 2**25  # of a batch of episodes in float64


@dataclass(eq=False, kw_only=True)
class Effects:
    """Each effect is in the signal's unit or in seconds, and 0 disables it."""

    delay: float = 0.0
    step: float = 0.0  # the resolution of an encoder, an ADC or a PWM

    def validate_effects(self) -> None:
        """Convert each effect to a float. Raise InputError if one is negative or not a number."""
        for name in get_effect_names(type(self)):
            setattr(self, name, validate_float(f"The effect {name}", getattr(self, name), 0))


@dataclass(eq=False, kw_only=True)
class SensorEffects(Effects):
    noise: float = 0.0  # standard deviation
    bias: float = 0.0  # each episode samples an offset within +-bias


@dataclass(eq=False, kw_only=True)
class ActuatorEffects(Effects):
    rate_limit: float = 0.0  # per second
    dead_zone: float = 0.0  # subtracted from the magnitude of the command
    lag: float = 0.0  # a first-order time constant


def get_effect_names(effects_type: type[Effects]) -> list[str]:
    """Return the names of the effects of `effects_type`, without the other fields of a subclass."""
    base_type = SensorEffects if issubclass(effects_type, SensorEffects) else ActuatorEffects
    return [field.name for field in fields(base_type)]


def interpolate_delay(newer: Value, older: Value, fraction: Value) -> Value:
    """Return a signal `fraction` of a step before its sample `newer`. `older` is the sample one step before."""
    return newer + fraction * (1.0 * older - newer)  # the readings of a switch are booleans


class _DelayLine:
    """A shift register whose taps are variables. A fractional delay interpolates between the last two.

    A line of over `max_tap_count` steps has only its first tap and its last three. The earliest of those three is in
    `buffered_delays`, and the loop over steps delays its updates: see `DelayBuffers`. No output reads it directly.
    """

    def __init__(self, name: str, delay: float, dt: float, max_tap_count: int) -> None:
        self.delay_steps = round(delay / dt, 6)
        if self.delay_steps > MAX_DELAY_STEPS:
            raise InputError(
                f"The delay of '{name}' is {self.delay_steps:,.10g} steps, and the limit is {MAX_DELAY_STEPS:,}. "
                f"Delays are in seconds; if delay={delay:g} is correct, increase dt."
            )
        length = math.ceil(self.delay_steps)
        ages = range(1, length + 1) if length <= max_tap_count else [1, length - 2, length - 1, length]
        self.taps = [f"{name}.delayed{age}" for age in ages]
        self.buffered_delays = {self.taps[1]: ages[1] - ages[0]} if length > max_tap_count else {}

    def fill_taps(self, value: Value) -> Variables:
        return dict.fromkeys(self.taps, value)

    def read_output(self, variables: Variables, current_value: Value) -> Value:
        history = [current_value, *(variables[tap] for tap in self.taps)]
        fraction = self.delay_steps % 1
        return interpolate_delay(history[-2], history[-1], fraction) if fraction else history[-1]

    def shift_taps(self, variables: Variables, current_value: Value) -> Variables:
        return dict(zip(self.taps, [current_value, *(variables[tap] for tap in self.taps)], strict=False))


def collect_buffered_delays(channels: Iterable[SensorChannel | ActuatorChannel]) -> dict[str, int]:
    """Return the `buffered_delays` of all `channels`. Raise InputError if they are too long in total."""
    lines = [channel.delay_line for channel in channels]
    if (total_steps := sum(line.delay_steps for line in lines)) > MAX_TOTAL_DELAY_STEPS:
        raise InputError(
            f"The delays of the sensors and actuators add up to {total_steps:,.10g} steps, and the limit is "
            f"{MAX_TOTAL_DELAY_STEPS:,}, because each episode stores that many values. Increase dt."
        )
    return {name: steps for line in lines for name, steps in line.buffered_delays.items()}


def limit_batch_size(batch_size: int, delays: Mapping[str, int]) -> int:
    """Return `batch_size`, or fewer episodes if their `DelayBuffers` for `delays` would take too much memory."""
    return max(1, min(batch_size, _MAX_BUFFERED_VALUES // (1 + sum(delays.values()))))


class DelayBuffers:
    """The values in transit in the long delay lines of one episode, or of one batch of episodes.

    Each variable in `delays` takes an update that many steps after it is computed, as a delayed state of a Program
    does. The buffers are not among the variables, so a step remains a pure function whose cost no delay changes.
    """

    def __init__(self, delays: Mapping[str, int], initial_variables: Variables) -> None:
        self._queues = {
            name: deque(itertools.repeat(initial_variables[name], steps - 1)) for name, steps in delays.items()
        }

    def delay_updates(self, updates: Variables) -> Variables:
        """Return the `updates` of one step, in which each buffered variable is replaced in place by its due value."""
        for name, queue in self._queues.items():
            if name in updates:
                queue.append(updates[name])
                updates[name] = queue.popleft()
        return updates


@define_function("round_to_count", np.rint)
def round_to_count(x: Value) -> Value:
    """Round to a converter's count. Unlike `rint`, it may be off by one or two float32 ulps beyond 2**22."""
    return functions.round_nearest(x)


def _quantize_value(value: Value, resolution: float) -> Value:
    return resolution * round_to_count(value / resolution) if resolution else value


def wrap_counter(value: Value, origin: Input, noise: Noise) -> Value:
    """Return the unsigned reading of a counter for its unwrapped `value`. It is exact in float32 too.

    Each episode places the rollover at a random count in the range of `origin`, the counter or its set-point.
    """
    modulus = origin.counter_modulus
    span = min(2.0 ** max(math.ceil(math.log2(origin.high - origin.low)), 0), modulus)
    first_count = math.remainder(round((origin.low + origin.high - span) / 2), modulus) if span < modulus else 0.0
    offset = functions.floor(span * noise.uniform(f"{origin.name}.rollover", 0))
    return ((functions.rint(value) - first_count) % modulus - offset) % modulus


class SensorChannel:
    """Applies delay, bias, noise and quantization to a true value, in that order."""

    def __init__(self, name: str, effects: SensorEffects, dt: float, *, max_tap_count: int = MAX_TAP_COUNT) -> None:
        self.effects = effects
        self._name = name
        self._bias_name = f"{name}.bias"
        self.delay_line = _DelayLine(name, effects.delay, dt, max_tap_count)
        self.has_delay = bool(self.delay_line.taps)

    def initialize_variables(self, true_value: Value, noise: Noise) -> Variables:
        """Return the channel's initial variables."""
        variables = self.delay_line.fill_taps(true_value)
        if self.effects.bias:
            variables[self._bias_name] = self.effects.bias * (2 * noise.uniform(self._bias_name, 0) - 1)
        return variables

    def read_value(
        self, variables: Variables, true_value: Value, noise: Noise, step: Value, error_factor: Value = 1
    ) -> Value:
        """Return the reading at `step`. `error_factor` multiplies the bias and the noise."""
        reading = self.delay_line.read_output(variables, true_value)
        if self.effects.bias:
            reading = reading + error_factor * variables[self._bias_name]
        if self.effects.noise:
            reading = reading + error_factor * self.effects.noise * noise.normal(self._name, step)
        return _quantize_value(reading, self.effects.step)

    def advance_variables(self, variables: Variables, true_value: Value) -> Variables:
        """Return the channel's variables for the next step."""
        return self.delay_line.shift_taps(variables, true_value)


class ActuatorChannel:
    """Applies quantization, delay, rate limit, dead zone and lag to a command, in that order."""

    def __init__(
        self,
        name: str,
        effects: ActuatorEffects,
        dt: float,
        *,
        is_discrete: bool = False,
        max_tap_count: int = MAX_TAP_COUNT,
    ) -> None:
        self.effects = effects
        self._dt = dt
        self.delay_line = _DelayLine(name, effects.delay, dt, max_tap_count)
        self._rate_limiter_name = f"{name}.slewed"
        self._lag_name = f"{name}.lagged"
        has_continuous_effect = effects.step or effects.rate_limit or effects.dead_zone or effects.lag
        if is_discrete and (has_continuous_effect or self.delay_line.delay_steps % 1):
            raise InputError(
                f"'{name}' is a choice of levels, so its only effect can be a delay that is a multiple of dt={dt:g} s."
            )

    def initialize_variables(self, initial_command: Value) -> Variables:
        """Return the channel's variables in the steady state of `initial_command`."""
        variables = self.delay_line.fill_taps(initial_command)
        if self.effects.rate_limit:
            variables[self._rate_limiter_name] = initial_command
        if self.effects.lag:
            variables[self._lag_name] = self._apply_dead_zone(initial_command)
        return variables

    def apply_command(self, variables: Variables, command: Value) -> tuple[Value, Variables]:
        """Return the value that reaches the plant during this step, and the channel's variables for the next."""
        effects = self.effects
        command = _quantize_value(command, effects.step)
        value = self.delay_line.read_output(variables, command)
        next_variables = self.delay_line.shift_taps(variables, command)
        if effects.rate_limit:
            previous_value = variables[self._rate_limiter_name]
            max_change = effects.rate_limit * self._dt
            value = previous_value + clip(value - previous_value, -max_change, max_change)
            next_variables[self._rate_limiter_name] = value
        value = self._apply_dead_zone(value)
        if effects.lag:
            lag_error = variables[self._lag_name] - value
            decay = math.exp(-self._dt / effects.lag)
            next_variables[self._lag_name] = value + decay * lag_error
            value = value + (1 - decay) * effects.lag / self._dt * lag_error  # the mean over the step
        return value, next_variables

    def _apply_dead_zone(self, value: Value) -> Value:
        width = self.effects.dead_zone
        return value - clip(value, -width, width) if width else value
