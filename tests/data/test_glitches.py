import math

import numpy as np
import pytest
from scipy.signal import lfilter

from evoctl.data.glitches import find_error_codes, find_modulus, find_spikes, unwrap_values

ROWS = np.arange(300)
POSITION = np.cumsum(0.02 * np.sin(ROWS / 60) + 0.005)  # in moduli, forward and backward


@pytest.mark.parametrize("modulus", [2**8, 2**10, 2**12, 2**16, 2**24, 2**32, 2400, 4000, 360, math.tau])
@pytest.mark.parametrize("low", [0, -0.5])
def test_wraparound_is_removed_at_any_modulus(modulus, low):
    expected = modulus * POSITION if modulus == math.tau else (modulus * POSITION).round()
    logged = (expected - low * modulus) % modulus + low * modulus
    assert find_modulus(logged) == modulus
    np.testing.assert_allclose(unwrap_values(logged, modulus), expected)


@pytest.mark.parametrize("code", [-127, 85, 0, 65535, -999, 1023, 311.7])
@pytest.mark.parametrize("rows", [[0], [40, 41, 200], [299]])
def test_error_codes_and_spikes_are_detected(code, rows):
    values = (30 + 10 * np.sin(ROWS / 30) + np.random.default_rng(0).normal(0, 0.1, 300)).round(2)
    values[rows] = code
    assert np.flatnonzero(find_error_codes(values) | find_spikes(values)).tolist() == rows
    assert find_modulus(values) is None


def test_error_code_is_detected_for_any_duration():
    values = (16 * (20 + ROWS / 100)).round() / 16
    values[100:180] = -127
    assert np.flatnonzero(find_error_codes(values)).tolist() == list(range(100, 180))


@pytest.mark.parametrize("seed", range(20))
def test_real_signals_have_no_glitches(seed):
    generator = np.random.default_rng(seed)
    noise = generator.normal(size=300)
    steps = generator.choice([0, 85, 255, 100], 15).repeat(20).astype(float)
    signals = {
        "noise": noise,
        "integer noise": (3 * noise).round(),
        "uniform angle": generator.uniform(0, 360, 300),
        "lognormal": np.exp(noise / 2),
        "random walk": noise.cumsum().round(),
        "ramp": 1.0 * ROWS,
        "flag": 1.0 * (noise > 2),
        "steps": steps,
        "noisy steps": steps + 0.3 * noise,
        "noisy square wave": 256 * (ROWS // 25 % 2) + 0.5 * noise,
        "lag": lfilter([0.5], [1, -0.5], steps).round(1),
        "saturation": (4e4 * np.sin(ROWS / 20) + noise).clip(0, 32767).round(),
        "offset sawtooth": 20.0 + ROWS % 7,
    }
    for name, values in signals.items():
        assert find_modulus(values) is None, name
        assert not (find_error_codes(values) | find_spikes(values)).any(), name
