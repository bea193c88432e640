import numpy as np
import pytest

from evoctl.analysis.metrics import Transients, compute_actuator_metrics, compute_step_response_metrics
from evoctl.analysis.sweeps import find_working_range
from evoctl.contract import Output

DT = 0.001
TIME = np.arange(0, 10, DT)


def compute_metrics(*episodes, segment_steps=TIME.size, failed=None, interruptions=()):
    errors = np.column_stack(episodes)
    is_start = np.zeros(errors.shape, bool)
    is_start[::segment_steps] = True
    is_event = np.zeros(errors.shape, bool)
    for episode, step in enumerate(interruptions):
        is_event[step, episode] = True
    transients = Transients.from_events(is_start, is_event)
    return compute_step_response_metrics(errors, transients, DT, np.array(failed or [False] * len(episodes)))


def compute_second_order_error(damping, frequency=5.0):
    """Return the error after a unit step."""
    damped = frequency * np.sqrt(1 - damping**2)
    return np.exp(-damping * frequency * TIME) * np.sin(damped * TIME + np.arccos(damping)) * frequency / damped


def test_first_order_lag_settles_in_three_time_constants():
    metrics = compute_metrics(-2 * np.exp(-TIME / 0.5))
    assert metrics.settling_time.median == pytest.approx(0.5 * np.log(20), abs=DT)
    assert (metrics.overshoot.median, metrics.peak_error.median) == (0, 2)


@pytest.mark.parametrize("damping", [0.2, 0.5, 0.7])
def test_overshoot_matches_closed_form(damping):
    expected = np.exp(-np.pi * damping / np.sqrt(1 - damping**2))
    assert compute_metrics(3 * compute_second_order_error(damping)).overshoot.median == pytest.approx(
        expected, rel=1e-4
    )


def test_offset_is_steady_error_and_large_offset_never_settles():
    assert compute_metrics(np.exp(-5 * TIME) + 0.01).steady_error.median == pytest.approx(0.01)
    assert compute_metrics(np.exp(-5 * TIME) + 0.2).settling_time.median == np.inf


def test_each_segment_is_one_transient_timed_from_its_onset():
    metrics = compute_metrics(
        np.concatenate([np.exp(-TIME[:5000] / 0.1), -np.exp(-TIME[:5000] / 0.3)]), segment_steps=5000
    )
    assert metrics.overshoot.p95 == 0
    assert (metrics.settling_time.median, metrics.settling_time.p95) == pytest.approx((0.3, 0.899), abs=DT)
    disturbed = np.where(TIME >= 4, np.exp(-(TIME - 4) / 0.1), 0)
    assert compute_metrics(disturbed).settling_time.median == pytest.approx(0.3, abs=DT)


def test_transient_that_an_event_interrupts_before_it_settles_is_censored():
    decaying = np.exp(-TIME / 0.5)
    metrics = compute_metrics(*[decaying] * 4, interruptions=[100, 200, 300, 9000])
    assert (metrics.settling_time.median, metrics.settling_time.p95) == pytest.approx([0.5 * np.log(20)] * 2, abs=DT)
    assert metrics.steady_error.p95 < 1e-6


def test_pendulum_swing_through_bottom_is_not_overshoot():
    angle = np.interp(TIME, [0, 1, 2, 3, 4], [np.pi, 4, 2, -0.1 * np.pi, 0])
    assert compute_metrics((angle + np.pi) % (2 * np.pi) - np.pi).overshoot.median == pytest.approx(0.1, abs=1e-3)


def test_failed_episode_has_infinite_metrics_and_early_success_does_not():
    decaying = np.exp(-5 * TIME)
    truncated = np.where(TIME < 2, decaying, np.nan)
    aborted = compute_metrics(decaying, truncated, failed=[False, True])
    assert (aborted.settling_time.p95, aborted.overshoot.p95, aborted.steady_error.p95) == (np.inf,) * 3
    assert (
        compute_metrics(decaying, truncated).settling_time.p95
        == aborted.settling_time.median
        == pytest.approx(0.6, abs=DT)
    )


def test_actuator_metrics_match_closed_forms():
    output = Output("u", -2.0, 2.0, 0.0)
    sine = compute_actuator_metrics(np.sin(2 * np.pi * TIME)[:, None], output)
    assert (sine.effort, sine.chatter) == pytest.approx((0.5**0.5, 2 * np.pi * DT * 0.5**0.5), rel=1e-3)
    clipped = np.clip(4 * np.sin(2 * np.pi * TIME), -2, 2)
    ended = np.column_stack([clipped, np.where(TIME < 5, clipped, np.nan)])
    assert (sine.saturation, compute_actuator_metrics(ended, output).saturation) == pytest.approx((0, 2 / 3), abs=1e-3)


def test_working_range_ends_at_first_failing_value():
    values = [1, 2, 3, 4, 5, 6]
    assert find_working_range(values, [1, 0.5, 0.95, 1, 1, 1], 3) == (3, 6)
    assert find_working_range(values, [1, 1, 0], 0) == (1, 2)
    assert find_working_range(values, [1, 1, 1, 0.8, 1, 1], 3) is None
