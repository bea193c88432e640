"""Interval analysis, against sampled values and closed forms."""

import math

import numpy as np
import pytest

from evoctl.graph import BOOL, INT, Signal, Tracer, clip, convert, scan
from evoctl.graph.intervals import (
    IntervalAnalysis,
    OverflowAnalysis,
    compute_episode_bounds,
    compute_float_bounds,
    narrow_call_bounds,
)
from evoctl.graph.node import drop_assumed_bounds, make_const, make_var
from evoctl.graph.ops import TYPE_BOUNDS, UNBOUNDED
from evoctl.graph.program import Program, State
from evoctl.quantization import integer_functions

X_BOUNDS = (-2.0, 3.0)
Y_BOUNDS = (0.5, 4.0)


def analyze_formula(formula):
    x, y = Tracer().add_input("x", 2)
    assumptions = {x.node: X_BOUNDS, y.node: Y_BOUNDS}
    return IntervalAnalysis(compute_float_bounds).evaluate([formula(x, y).node], assumptions)[0]


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, y: x * y,
        lambda x, y: x * x - y,
        lambda x, y: abs(x) / y,
        lambda x, y: np.minimum(-x, y) + np.maximum(y, 9.0),
        lambda x, y: np.exp(x) * np.sqrt(y),
        lambda x, y: np.clip(np.tanh(x), -np.inf, 0.5),
    ],
)
def test_float_bounds_equal_sampled_extremes(formula):
    samples = formula(*np.meshgrid(np.linspace(*X_BOUNDS, 51), np.linspace(*Y_BOUNDS, 51)))
    assert analyze_formula(formula) == pytest.approx((samples.min(), samples.max()))


@pytest.mark.parametrize("formula", [lambda x, y: y / x, lambda x, y: abs(x) * (y / x), lambda x, y: x + math.nan])
def test_singular_formula_is_unbounded(formula):
    assert analyze_formula(formula) == UNBOUNDED


def test_running_sum_bounds_scale_with_trip_count():
    assert analyze_formula(lambda x, y: scan(10, lambda _, carried: ([carried[0] + x], []), [y])[0][0]) == (-19.5, 34)


@pytest.mark.parametrize(("limit", "overflows"), [(100, False), (101, True)])
def test_declared_state_range_is_assumed_only_if_inductive(limit, overflows):
    tracer = Tracer()
    counter = tracer.add_state("counter", 0, INT, (0, 100))
    tracer.set_next_state(counter, clip(counter + 1, 0, limit))
    assert bool(OverflowAnalysis(tracer.build_program()).overflows) == overflows


@pytest.mark.parametrize(("alive_name", "expected"), [("alive", (-0.5, 1.0)), (None, UNBOUNDED)])
def test_termination_condition_bounds_state(alive_name, expected):
    tracer = Tracer()
    angle = tracer.add_state("angle", 1.0)
    alive = tracer.add_state("alive", True, BOOL)
    next_angle = angle + tracer.add_input("rate", 1)[0]
    tracer.set_next_states([angle, alive], [next_angle, alive & ~(abs(next_angle) > 0.5)])
    assert compute_episode_bounds(tracer.build_program(), alive_name)[angle.node] == expected


def test_narrowed_call_leaves_original_unchanged():
    x = convert(Tracer().add_input("x", 1)[0], INT)
    call = integer_functions.mul_high(clip(x, 0, 1000), clip(x, 0, 1000)).node
    original_bounds = call.bounds
    low, high = narrow_call_bounds(call).bounds
    assert original_bounds[0] < low <= 0 <= high < original_bounds[1]
    assert call.bounds == original_bounds


def test_dropping_assumed_bounds_widens_dependent_nodes():
    var = make_var("counter", INT, range=(0, 9), assumed_bounds=(0, 9))
    program = Program((), (), (State(var, make_const(0, INT), (Signal(var) + 1).node),), {})
    assert program.states[0].next.bounds == (1, 10)
    (state,) = program.replace_variables({var: drop_assumed_bounds(var)}).states
    assert state.next.bounds == TYPE_BOUNDS[INT]
    assert state.var.declared_range == (0, 9)
