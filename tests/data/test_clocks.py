import numpy as np
import pytest

from evoctl.errors import InputError

ROWS = np.arange(400)


@pytest.fixture
def read_times(read_text_log):
    """Return a function that logs `times` in a column named `header`, and returns the parsed seconds and the notes."""

    def read_column(times, header="time (s)"):
        log = read_text_log(f"{header},y\n" + "".join(f"{time},{row}\n" for row, time in enumerate(times.tolist())))
        return log.times(0), " ".join(log.notes)

    return read_column


@pytest.mark.parametrize(("bits", "low"), [(32, 0), (32, -(2**31)), (30, 0), (29, 0), (16, 0)])
@pytest.mark.parametrize("wrap_row", [1, 20, 399])
def test_clock_wraparound_is_removed(read_times, bits, low, wrap_row):
    seconds, notes = read_times((500 * (ROWS - wrap_row) + 7) % 2**bits + low, "micros")
    assert seconds == pytest.approx(500e-6 * ROWS)
    assert f"wraps at {2**bits}" in notes


def test_reset_is_not_wraparound(read_times):
    with pytest.raises(InputError, match=r"line 202.*clock was reset"):
        read_times(300 * (ROWS % 200), "millis")


@pytest.mark.parametrize(("period", "tick"), [(0.02, 0.033), (0.01, 0.0156), (0.02, 1), (1 / 300, 0.01), (0.5, 60)])
@pytest.mark.parametrize("phase", [0.01, 0.6])
def test_repeated_timestamps_give_true_period(read_times, period, tick, phase):
    seconds, notes = read_times(tick * np.floor(period * ROWS / tick + phase))
    assert seconds == pytest.approx(period * ROWS, abs=0.2 * period)
    assert "timestamps repeat" in notes


@pytest.mark.parametrize("intervals", [np.where(ROWS == 200, 5, 0.02), np.where(ROWS < 200, 0.01, 0.025)])
def test_repeated_timestamps_preserve_pauses_and_rate_changes(read_times, intervals):
    expected = intervals.cumsum() - intervals[0]
    seconds, _ = read_times(0.033 * np.floor(expected / 0.033))
    assert (np.diff(seconds) > 0).all()
    assert seconds == pytest.approx(expected, abs=0.033)


def test_duplicate_row_does_not_shift_other_rows(read_text_log):
    rows = np.insert(ROWS, 50, [50, 50])
    log = read_text_log("t,y\n" + "".join(f"{row},{row % 7}\n" for row in rows))
    assert log.times(0) == pytest.approx(rows, abs=0.002)
    assert (np.diff(log.times(0)) > 0).all()
    assert log.notes == ["Read lines 53, 54 as a duplicate of the previous row."]


def test_monitor_timestamps_may_repeat(read_text_log):
    log = read_text_log("".join(f"14:07:{10 + 0.033 * (20 * row // 33):06.3f} -> {row % 5},1\n" for row in ROWS))
    assert log.read_monitor_times() == pytest.approx(0.02 * ROWS)
