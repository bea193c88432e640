"""The compiled kernel, the C export and the Python export produce the bits that `OPS` defines."""

import itertools
import json

import numpy as np
import pytest

from evoctl.controllers.controller import Controller
from evoctl.graph import FLOAT, Array, Op, Signal, Tracer, Type, convert
from evoctl.graph.node import make_const, make_primitive
from evoctl.graph.serialization import dump_program, load_program
from tests.support.random_programs import (
    EDGE_VALUES,
    EXPORTABLE_OPS,
    INPUT_COUNT,
    encode_as_floats,
    make_controller,
    make_edge_case_rows,
    make_random_program,
)
from tests.support.targets import KernelTarget, build_c_target, build_python_target, record_responses

CONTRACTING_COMPILER = "cc -march=native -ffp-contract=fast -fsanitize=undefined -fsanitize-undefined-trap-on-error"


@pytest.mark.parametrize("seed", range(30))
def test_backends_agree_on_random_programs(seed, tmp_path):
    controller = make_random_program(seed)
    rows = make_edge_case_rows(seed, 60)
    expected = record_responses(build_python_target(controller, tmp_path), rows)
    assert len({str(step) for step in expected}) > 20
    assert record_responses(build_c_target(controller, tmp_path, CONTRACTING_COMPILER), rows) == expected
    assert record_responses(KernelTarget(controller, width=(1, 4, 16)[seed % 3]), rows) == expected


@pytest.mark.parametrize("seed", range(10))
def test_serialization_round_trip_preserves_program(seed, tmp_path):
    controller = make_random_program(seed)
    rows = make_edge_case_rows(seed, 20)
    stored = json.loads(json.dumps(dump_program(controller.program), allow_nan=False))
    loaded = Controller("test", controller.contract, load_program(stored), controller.weights)
    assert dump_program(loaded.program) == stored
    assert record_responses(build_python_target(loaded, tmp_path), rows) == record_responses(
        build_python_target(controller, tmp_path), rows
    )


@pytest.mark.parametrize("type", EDGE_VALUES)
def test_backends_match_constant_folding_on_edge_values(type, tmp_path):
    arities = {op: definition.arity for op, definition in EXPORTABLE_OPS.items() if type in definition.operand_types}
    values = EDGE_VALUES[type]
    pairs = list(itertools.product(range(len(values)), repeat=2))

    def apply_ops(a, b):
        return [
            part
            for op, arity in arities.items()
            for part in encode_as_floats(Signal(make_primitive(op, *(a, b)[:arity])))
        ]

    tracer = Tracer()
    choices = Array.from_values([Signal(make_const(value, type)) for value in values])
    operands = [choices[convert(index, Type.INT)].node for index in tracer.add_input("obs", INPUT_COUNT)[:2]]
    controller = make_controller(tracer, apply_ops(*operands))
    folded = [apply_ops(make_const(values[a], type), make_const(values[b], type)) for a, b in pairs]
    expected = [(0, [float(part.node.value).hex() for part in row]) for row in folded]
    rows = [(a, b, 0, 0) for a, b in pairs]
    assert record_responses(KernelTarget(controller), rows) == expected
    assert record_responses(build_c_target(controller, tmp_path, CONTRACTING_COMPILER), rows) == expected
    assert record_responses(build_python_target(controller, tmp_path), rows) == expected


@pytest.mark.parametrize(
    ("op", "reference"), [(Op.ADD, np.add), (Op.SUB, np.subtract), (Op.MUL, np.multiply), (Op.DIV, np.divide)]
)
def test_constant_folding_matches_ieee_arithmetic(op, reference):
    for a, b in np.float32(make_edge_case_rows(0, 300)[:, :2]):
        with np.errstate(all="ignore"):
            expected = float(reference(a, b))
        assert make_primitive(op, make_const(a, FLOAT), make_const(b, FLOAT)).value.hex() == expected.hex()
