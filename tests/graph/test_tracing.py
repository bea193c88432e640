"""Tracing: constant folding, loops, array indexing, array state, and the errors for untraceable code."""

import math

import numpy as np
import pytest

from evoctl.graph import INT, Array, GraphError, Op, Tracer, convert, functions, scan, where
from evoctl.graph.node import make_read
from evoctl.graph.passes import count_operations, schedule_blocks, sort_topologically
from tests.support.targets import evaluate_compiled


def trace_formula(formula):
    tracer = Tracer()
    tracer.add_output("y", [formula(*tracer.add_input("x", 2))])
    return tracer.build_program()


def list_ops(program):
    return [node.op for node in sort_topologically(program.roots) if node.op not in (Op.CONST, Op.VAR, Op.READ)]


def test_constants_are_folded_and_dead_code_is_removed():
    def apply_formula(x, y):
        unused = np.sin(y)
        two = Array.from_values([1.0, 2.0])[1]
        return where(two > 1, x * functions.sqrt(two * two), unused)

    assert list_ops(trace_formula(apply_formula)) == [Op.MUL]


def test_common_subexpressions_are_merged():
    assert list_ops(trace_formula(lambda x, y: (x + y) * (x + y))) == [Op.ADD, Op.MUL]


def test_multiplication_by_zero_is_not_simplified():
    assert np.isnan(evaluate_compiled(lambda x: x * 0.0, [np.inf]))


def test_defined_functions_are_not_inlined():
    assert list_ops(trace_formula(lambda x, y: functions.softsign(x) + functions.softsign(y))) == [
        Op.CALL,
        Op.CALL,
        Op.ADD,
    ]


def test_loop_invariant_code_is_hoisted():
    program = trace_formula(lambda x, y: scan(100, lambda _, carried: ([carried[0] + x * y], []), [0.0])[0][0])
    assert Op.MUL in [node.op for node in schedule_blocks(program.roots)[None]]
    assert 100 <= count_operations(program.roots) < 400


def test_symbolic_index_is_clamped():
    actual = evaluate_compiled(
        lambda x: Array.from_values([10.0, 20.0, 30.0])[convert(x, INT)], [-5, 0, 1, 2, 9, np.nan]
    )
    assert actual.tolist() == [10, 10, 20, 30, 30, 10]


def test_unbounded_index_is_rejected():
    x = Tracer().add_input("x", 2)
    with pytest.raises(GraphError, match="outside"):
        make_read(x.node, convert(x[0], INT).node)


def test_matrix_product_of_signals_is_traced():
    actual = evaluate_compiled(
        lambda x, y: np.sin(np.array([[1.0, 2.0], [3.0, 4.0]]) @ np.array([x, y])).sum(), [0.1], [0.2]
    )
    assert actual == pytest.approx(math.sin(0.5) + math.sin(1.1))


@pytest.mark.parametrize(
    ("formula", "hint"),
    [
        (lambda x, y: x if x > 0 else y, "np.where"),
        (lambda x, y: max(x, y), "np.maximum"),
        (lambda x, y: math.sin(x), r"np.sin\(x\)"),
        (lambda x, y: np.arctanh(x), "np.arctanh does not work"),
        (lambda x, y: where(x, x, y), "comparison"),
    ],
)
def test_untraceable_formula_error_has_hint(formula, hint):
    with pytest.raises(GraphError, match=hint):
        trace_formula(formula)


def test_signals_cannot_cross_traces_or_leave_loops():
    foreign_signal = Tracer().add_input("other", 1)[0]
    with pytest.raises(GraphError, match="another trace"):
        trace_formula(lambda x, y: x + foreign_signal)

    def leak_loop_index(x, y):
        indices = []
        scan(3, lambda index, _: (indices.append(index) or [], [x]))
        return indices[0]

    with pytest.raises(GraphError, match="escaped"):
        trace_formula(leak_loop_index)


def test_attribute_of_another_operation_raises():
    x = Tracer().add_input("x", 2)
    assert x[1].node.args[1].value == 1
    with pytest.raises(AttributeError, match="value"):
        _ = x.node.value


def test_array_state_keeps_group_and_index_when_adopted():
    inner = Tracer()
    inner.add_state("integral")
    for index in range(2):
        inner.add_state("memory", index=index)
    outer = Tracer()
    outer.adopt_state(inner.build_program(), {}, prefix="inner_")
    assert [(state.var.name, state.group, state.index) for state in outer.build_program().states] == [
        ("inner_integral", "inner_integral", None),
        ("inner_memory[0]", "inner_memory", 0),
        ("inner_memory[1]", "inner_memory", 1),
    ]


@pytest.mark.parametrize("indices", [[1], [1, 0], [None, 1]])
def test_array_state_must_be_numbered_from_zero(indices):
    tracer = Tracer()
    for index in indices:
        tracer.add_state("memory", index=index)
    with pytest.raises(GraphError, match="state 'memory' must be numbered in order"):
        tracer.build_program()
