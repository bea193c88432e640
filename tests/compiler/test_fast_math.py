"""Fast math: its approximations, and the operations that only it creates."""

import json

import numpy as np
import pytest

from evoctl.compiler.cpu import CpuJob, CpuKernel
from evoctl.compiler.fast_math import APPROXIMATIONS, apply_fast_math
from evoctl.compiler.kernel import BatchAxis
from evoctl.compiler.llvm import get_host_features
from evoctl.graph import BOOL, FLOAT, GraphError, Op, Signal, Tracer, functions
from evoctl.graph.node import make_primitive
from evoctl.graph.ops import OPS, cast
from evoctl.graph.passes import sort_topologically
from evoctl.graph.serialization import dump_program, load_program
from tests.support.random_programs import make_edge_case_rows
from tests.support.targets import evaluate_compiled

FAST_MATH_OPS = [op for op, definition in OPS.items() if not definition.is_exportable]
# The functions whose exact bodies fast math inlines.
UNAPPROXIMATED_FUNCTIONS = {
    functions.atan2,
    functions.clamp_input,
    functions.copysign_one,
    functions.exp,
    functions.check_finite,
    functions.floor,
    functions.flush_to_zero,
    functions.fraction,
    functions.log,
    functions.logistic,
    functions.relu,
    functions.sign,
    functions.softsign,
    functions.tanh,
}


def test_every_elementary_function_is_approximated_or_excluded():
    elementary = {item for item in functions.DEFINITIONS.values() if item.body.__module__ == functions.__name__}
    assert elementary - UNAPPROXIMATED_FUNCTIONS == APPROXIMATIONS.keys()


@pytest.mark.parametrize(("start", "limit"), [(0.05, 0.2), (3, 0.2), (0.05, 0.6), (0.05, 1.5), (0.05, 8)])
def test_sine_and_cosine_are_accurate_on_reachable_angles(start, limit):
    tracer = Tracer()
    angles = tracer.add_input("angles", 2)
    angle = tracer.add_state("angle", np.clip(angles[0], -start, start))
    alive = tracer.add_state("alive", True, BOOL)
    tracer.set_next_states([angle, alive], [angles[1], alive & ~(abs(angles[1]) > limit)])
    tracer.add_output("sinusoids", [np.sin(angle), np.cos(angle)])
    rows = np.float32(np.linspace(-1, 1, 2001)[:, None] * [start, limit])
    kernel = CpuKernel(apply_fast_math(tracer.build_program(), "alive"), {"angles": BatchAxis.EPISODE})
    job = CpuJob(kernel, np.zeros((1, 0)), len(rows), {"angles": rows})
    job.run(2)
    expected = np.dstack([np.sin(rows.T), np.cos(rows.T)])
    np.testing.assert_allclose(job.get_output("sinusoids"), expected, atol=1.5e-6, rtol=0)


@pytest.mark.parametrize("op", FAST_MATH_OPS)
def test_compiled_operation_matches_its_definition(op):
    if op is Op.MULADD and "-fma" in get_host_features().split(","):
        pytest.skip("This CPU has no fused multiply-add instruction.")
    # Rounding the last row's multiply-add to float64 first would give the wrong float32.
    rows = np.float32([*make_edge_case_rows(0, 500), [1 + 2.0**-12, 1 + 2.0**-12, 2.0**-80, 0]])[:, : OPS[op].arity]
    expected = [cast(OPS[op].evaluate(*row), FLOAT) for row in rows.tolist()]
    actual = evaluate_compiled(lambda *args: Signal(make_primitive(op, *(arg.node for arg in args))), *rows.T)
    np.testing.assert_array_equal(actual, expected)


def test_fast_math_program_loads_only_if_allowed():
    tracer = Tracer()
    x, y = tracer.add_input("x", 2)
    tracer.add_output("result", [np.sin(x) * np.sqrt(y) + x])
    program = apply_fast_math(tracer.build_program())
    assert {node.op for node in sort_topologically(program.roots)} >= set(FAST_MATH_OPS)
    data = json.loads(json.dumps(dump_program(program)))
    assert dump_program(load_program(data, allow_fast_math=True)) == data
    with pytest.raises(GraphError, match="'muladd' is for fast math only"):
        load_program(data)
