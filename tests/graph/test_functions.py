"""The error bounds of the elementary functions against NumPy in float64, and their NumPy interface."""

import numpy as np
import pytest

from evoctl.graph import functions
from evoctl.graph.random import GOLDEN_RATIO_INCREMENT, fmix32, to_unit_interval
from evoctl.graph.tracing import NUMPY_FUNCTIONS
from tests.support.targets import evaluate_compiled

POSITIVE_GRID = np.geomspace(1e-44, 3e38, 200_000)


def make_grid(limit):
    return np.linspace(-limit, limit, 200_001)


@pytest.mark.parametrize(
    ("function", "inputs", "atol", "rtol"),
    [
        (np.sin, make_grid(4), 8e-7, 0),
        (np.sin, make_grid(0.5), 0, 3e-7),
        (np.cos, make_grid(4), 8e-7, 0),
        (np.sin, make_grid(1e4), 1e-6, 0),
        (np.cos, make_grid(1e5), 4e-6, 0),
        (np.tanh, make_grid(20), 0, 6e-7),
        (np.exp, make_grid(87), 0, 2e-7),
        (np.log, POSITIVE_GRID, 0, 3e-7),
        (np.log, 1 + make_grid(0.5), 0, 3e-7),
        (np.sqrt, POSITIVE_GRID, 0, 2e-7),
        (np.arctan, make_grid(50), 3e-7, 0),
        (np.arcsin, make_grid(1), 4e-7, 0),
        (np.floor, make_grid(50), 0, 0),
        (np.floor, make_grid(1e9), 0, 0),
        (np.rint, make_grid(50), 0, 0),
    ],
)
def test_error_is_within_tolerance(function, inputs, atol, rtol):
    x = np.float32(inputs)
    np.testing.assert_allclose(evaluate_compiled(function, x), function(np.float64(x)), atol=atol, rtol=rtol)


def test_atan2_is_accurate_in_all_quadrants():
    y, x = np.float32(np.random.default_rng(0).normal(size=(2, 100_000)))
    np.testing.assert_allclose(evaluate_compiled(np.arctan2, y, x), np.arctan2(y, x, dtype=float), atol=5e-7, rtol=0)


@pytest.mark.parametrize("function", [np.exp, np.log, np.sqrt, np.tanh, np.floor, np.sign, np.arctan])
def test_special_values_match_numpy(function):
    x = np.float32([0, -1, np.inf, -np.inf, np.nan, 200, -200])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(evaluate_compiled(function, x), function(x), rtol=1e-6)


def test_activation_magnitude_is_at_most_one():
    x = np.float32(np.r_[make_grid(12), 3e38, -3e38])
    assert np.abs(evaluate_compiled(functions.tanh, x)).max() <= 1
    assert np.abs(evaluate_compiled(functions.softsign, x)).max() <= 1


def test_wrap_preserves_angle_modulo_two_pi():
    x = np.float32(make_grid(1000))
    wrapped = evaluate_compiled(functions.wrap, x)
    assert np.abs(wrapped).max() < np.pi + 1e-4
    np.testing.assert_allclose(np.exp(1j * wrapped), np.exp(1j * np.float64(x)), atol=1e-6)


# These need boolean operands, tables or three arguments.
EXCLUDED_PREFIXES = ("bitwise", "logical", "invert", "where", "clip", "interp", "polyval", "select")


@pytest.mark.parametrize("name", [name for name in NUMPY_FUNCTIONS if not name.startswith(EXCLUDED_PREFIXES)])
def test_traced_function_matches_numpy(name):
    function = getattr(np, name)
    columns = np.float32([[0.3, 0.9, 0.55], [0.7, 0.2, 0.55]])[: getattr(function, "nin", 1)]
    np.testing.assert_allclose(evaluate_compiled(function, *columns), function(*columns), rtol=1e-5)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, -2, 2.0])
def test_integer_exponent_accepts_negative_base(exponent):
    x = np.float32([-1.5, 2.0])
    np.testing.assert_allclose(evaluate_compiled(lambda x: x**exponent, x), x**exponent, rtol=1e-6)


def test_symbolic_exponent_accepts_base_of_either_sign():
    base, exponent = np.float32([(b, e) for b in (-1.5, 0, 2) for e in (-3, -2, 0, 1, 2, 2.5)]).T
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(evaluate_compiled(lambda b, e: b**e, base, exponent), base**exponent, rtol=1e-6)


def test_random_numbers_are_uniform_and_uncorrelated():
    samples = to_unit_interval(fmix32(np.arange(200_000, dtype=np.uint32) * np.uint32(GOLDEN_RATIO_INCREMENT)))
    counts, _ = np.histogram(samples, bins=20, range=(0, 1))
    assert counts.sum() == len(samples)
    assert np.abs(counts / 10_000 - 1).max() < 0.04
    assert abs(np.corrcoef(samples[1:], samples[:-1])[0, 1]) < 0.01
