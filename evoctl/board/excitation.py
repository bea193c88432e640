"""The plan of a capture: its length, its mode, and the excitation that the board adds to each actuator."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from evoctl.codegen.link import ActionLimits, get_action_limits
from evoctl.codegen.link_protocol import (
    MAX_STUCK_STEPS,
    WAVE_PEAK,
    Fault,
    Mode,
    Waveform,
    WireFormat,
    has_float_actions,
)
from evoctl.contract import Output
from evoctl.controllers.controller import Controller
from evoctl.errors import InputError, make_unknown_name_error
from evoctl.validation import validate_float

type Amplitude = float | Mapping[str, float] | None  # for every actuator, or by name

WAVEFORMS = {waveform.name.lower(): waveform for waveform in Waveform if waveform}

_DEFAULT_AMPLITUDE_FRACTION = 0.2  # of half of an actuator's range
_DEFAULT_BANDWIDTH_FRACTION = 1 / 20  # of the sample rate
_MAX_COUNT = 2**32 - 1


@dataclass(frozen=True)
class CaptureOptions:
    """The arguments of `capture` that determine the plan."""

    seconds: float
    excite: str | None = None
    amplitude: Amplitude = None
    bandwidth: float | None = None
    open_loop: bool = False
    stuck_timeout: float | None = None


@dataclass(frozen=True)
class Plan:
    """The fields of ARM. `gains` and `offsets` are in the link's unit, which is counts for an integer controller."""

    step_count: int
    stuck_steps: int
    rate: int
    gains: tuple[float, ...]
    peaks: tuple[int, ...]  # of the waves; the amplitude is the gain times the peak
    offsets: tuple[float, ...]
    mode: Mode
    waveform: Waveform

    def pack(self, wire_format: WireFormat, acknowledged_fault: Fault = Fault.NONE) -> bytes:
        settings = (self.stuck_steps, self.mode, self.waveform, acknowledged_fault)
        return wire_format.plan.pack(self.step_count, self.rate, *self.gains, *self.offsets, *settings, *self.peaks)


def create_plan(controller: Controller, options: CaptureOptions, period_us: int, default_stuck_steps: int) -> Plan:
    """Return the plan for `options` on a board with the period `period_us`. Raise InputError if they are invalid."""
    period = period_us / 1e6
    seconds = validate_float("seconds (--seconds)", options.seconds, period, _MAX_COUNT * period)
    step_count = round(seconds / period)
    stuck_steps = default_stuck_steps
    if options.stuck_timeout is not None:
        max_timeout = MAX_STUCK_STEPS * period
        stuck_timeout = validate_float("stuck_timeout (--stuck-timeout)", options.stuck_timeout, 0, max_timeout)
        stuck_steps = math.ceil(round(stuck_timeout / period, 6))
    waveform = _get_waveform(options)
    limits = get_action_limits(controller)
    amplitudes = _get_amplitudes(controller, options, waveform, limits)
    peaks = [1 if limit.is_switched else WAVE_PEAK for limit in limits]
    gains = [amplitude / peak for amplitude, peak in zip(amplitudes, peaks, strict=True)]
    offsets = [_get_offset(amplitude, limit, waveform) for amplitude, limit in zip(amplitudes, limits, strict=True)]
    convert = float if has_float_actions(controller) else round
    return Plan(
        step_count,
        stuck_steps,
        _get_rate(waveform, options.bandwidth, period, step_count, len(limits)),
        tuple(map(convert, gains)),
        tuple(peak if gain else 0 for gain, peak in zip(gains, peaks, strict=True)),
        tuple(map(convert, offsets)),
        Mode.OPEN_LOOP if options.open_loop else Mode.CLOSED_LOOP,
        waveform,
    )


def _get_waveform(options: CaptureOptions) -> Waveform:
    if options.excite is None:
        if options.amplitude is not None or options.bandwidth is not None:
            raise InputError(
                "amplitude (--amplitude) and bandwidth (--bandwidth) need excite (--excite), such as prbs."
            )
        return Waveform.NONE
    if (name := str(options.excite).lower()) not in WAVEFORMS:
        raise make_unknown_name_error("excitation", options.excite, WAVEFORMS)
    if WAVEFORMS[name] is Waveform.STEP and options.bandwidth is not None:
        raise InputError("bandwidth (--bandwidth) applies to prbs and chirp, not to step.")
    return WAVEFORMS[name]


def _get_amplitudes(
    controller: Controller, options: CaptureOptions, waveform: Waveform, limits: list[ActionLimits]
) -> list[float]:
    """Return the amplitude for each actuator, in the link's unit. An actuator that a mapping omits has none."""
    outputs = controller.contract.outputs
    names = [output.name for output in outputs]
    if waveform is Waveform.NONE:
        return [0.0] * len(outputs)
    if options.amplitude is None:
        amplitudes = [_get_default_amplitude(limit, open_loop=options.open_loop) for limit in limits]
    else:
        by_name = (
            options.amplitude if isinstance(options.amplitude, Mapping) else dict.fromkeys(names, options.amplitude)
        )
        for name in by_name.keys() - set(names):
            raise make_unknown_name_error("actuator", name, names)
        amplitudes = [
            _convert_amplitude(by_name.get(output.name, 0), output, limit, is_integer=not has_float_actions(controller))
            for output, limit in zip(outputs, limits, strict=True)
        ]
    if not any(amplitudes):
        raise InputError(
            "No actuator would be excited. Give a non-zero amplitude (--amplitude). In closed loop a switched "
            "actuator has none by default, because one level can override the controller."
        )
    return amplitudes


def _get_default_amplitude(limits: ActionLimits, *, open_loop: bool) -> float:
    amplitude = _DEFAULT_AMPLITUDE_FRACTION * limits.half_range
    if limits.is_switched:
        amplitude = max(round(amplitude), int(open_loop))
    return -amplitude if limits.fallback + amplitude > limits.high else amplitude  # so that a step has an effect


def _convert_amplitude(value: float, output: Output, limits: ActionLimits, *, is_integer: bool) -> float:
    subject = f"The amplitude (--amplitude) of {output.name}"
    width = (limits.high - limits.low) / limits.scale
    amplitude = validate_float(subject, value, -width, width) * limits.scale
    if limits.is_switched and amplitude % 1:
        raise InputError(f"{subject} is a number of levels, so it must be a whole number, not {value!r}.")
    if is_integer and not limits.is_switched and 0 < abs(amplitude) < WAVE_PEAK:
        raise InputError(f"{subject} must be at least {WAVE_PEAK / limits.scale:.3g} for this integer controller.")
    return amplitude


def _get_offset(amplitude: float, limits: ActionLimits, waveform: Waveform) -> float:
    """Return the center of an open-loop waveform: the value nearest to the fallback at which it is not clipped."""
    if waveform is Waveform.STEP or limits.is_switched:
        return limits.fallback
    margin = min(abs(amplitude), (limits.high - limits.low) / 2)
    return min(max(limits.fallback, limits.low + margin), limits.high - margin)


def _get_rate(waveform: Waveform, bandwidth: float | None, period: float, step_count: int, actuator_count: int) -> int:
    """Return the steps between the changes of a step or a PRBS, or the frequency increment of a chirp."""
    if waveform in (Waveform.NONE, Waveform.STEP):
        return max(1, step_count // (2 * actuator_count + 2))
    cycles_per_step = _DEFAULT_BANDWIDTH_FRACTION
    if bandwidth is not None:
        min_bandwidth = 0.5 / (step_count * period)
        cycles_per_step = validate_float("bandwidth (--bandwidth)", bandwidth, min_bandwidth, 0.5 / period) * period
    if waveform is Waveform.PRBS:
        return round(0.5 / cycles_per_step)
    increment = int(2**32 * cycles_per_step / actuator_count / step_count)
    if not increment:
        raise InputError("The chirp would be too slow for the board. Lower seconds, or raise bandwidth (--bandwidth).")
    return increment
