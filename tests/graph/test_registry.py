"""The registry of functions, and the identifiers that stored runs depend on."""

import copy
import pickle

import numpy as np
import pytest

import evoctl.plants.effects
import evoctl.quantization.program  # noqa: F401 (these modules register functions)
from evoctl.graph import FLOAT, INT, UINT, Op, Tracer, convert, counters, define_function, functions, get_definition
from evoctl.graph.serialization import dump_program, load_program
from evoctl.quantization import integer_functions
from tests.support.targets import evaluate_compiled

STORED_FUNCTION_IDS = {
    FLOAT: "against_overflow atan2 cos exp finite floor fraction log logistic polarity quantise relu rint "
    "reduce_count round_to_count sign sin softsign sqrt subtract_counts tanh wrap zero_if_tiny",
    INT: "atan2 fraction half_to_the mul_high mul_wide sin softsign sqrt subtract_counts tanh wrap",
    UINT: "scramble",
}
STORED_OPS = (
    "const table var stack read select call index carry loop result add sub mul div neg abs min max lt le eq ne "
    "and or xor not shl shr to_float to_int to_uint pow2 exponent muladd negate_if_odd sqrt"
)
FLOAT_DEFINITIONS = [definition for definition in functions.DEFINITIONS.values() if definition.type is FLOAT]


def dump_call(definition):
    tracer = Tracer()
    tracer.add_output("y", [definition(tracer.add_input("x", 1)[0])])
    return dump_program(tracer.build_program())


def test_function_ids_are_unchanged():
    expected = {(id, type) for type, ids in STORED_FUNCTION_IDS.items() for id in ids.split()}
    assert {(definition.id, definition.type) for definition in functions.DEFINITIONS.values()} == expected


def test_op_values_are_unchanged():
    assert set(Op) == set(STORED_OPS.split())


def test_duplicate_id_is_rejected():
    with pytest.raises(ValueError, match="'sin' is already defined for float32"):
        define_function("sin")(lambda x: x)


def test_definition_is_resolved_by_id_and_type():
    x = Tracer().add_input("x", 1)[0]
    assert get_definition(functions.sin(x).node) is functions.sin
    assert get_definition(integer_functions.sin(convert(x, INT)).node) is integer_functions.sin
    assert get_definition(x.node) is None


@pytest.mark.parametrize(("stored_id", "expected"), [("tanh", functions.tanh), ("removed", None), ("atan2", None)])
def test_loaded_function_resolves_by_id_and_keeps_stored_body(stored_id, expected):
    data = dump_call(functions.softsign)
    data["functions"][0]["name"] = stored_id
    program = load_program(data)
    assert get_definition(program.outputs["y"][0]) is expected
    assert dump_program(program) == data


def test_definition_is_pickled_and_copied_by_reference():
    assert pickle.loads(pickle.dumps(functions.wrap)) is functions.wrap
    assert copy.deepcopy(functions.wrap) is functions.wrap


@pytest.mark.parametrize("definition", FLOAT_DEFINITIONS, ids=lambda definition: definition.id)
def test_declared_properties_match_numpy(definition):
    arity = len(definition.function.params)
    # `fraction` is defined for non-negative arguments only, and a modulus is positive.
    is_signed = definition not in (functions.fraction, counters.reduce_count, counters.subtract_counts)
    intervals = [(0.3, 30.0)] + ([(0.0, 2.0), (-9.3, -0.7), (-2.0, 3.0)] if is_signed else [])
    intervals += [(0.0, 2.0)] if definition is functions.fraction else []
    for interval in intervals:
        args = np.random.default_rng(0).uniform(*interval, (arity, 200))
        args[:, :2] = interval
        with np.errstate(all="ignore"):
            results = np.float64(definition(*args))
        assert definition.is_singular(interval) == (not np.isfinite(results).all())
        low, high = definition.bounds(*[interval] * arity)
        assert not (results < low - 1e-12).any()
        assert not (results > high + 1e-12 * abs(high)).any()


def test_periodic_and_saturating_flags_match_compiled_functions():
    x = np.float32([-2.5, 0.3, 1.2])
    for definition in FLOAT_DEFINITIONS:
        if definition.is_periodic:
            np.testing.assert_allclose(evaluate_compiled(definition, x + 2 * np.pi), definition(x), atol=1e-5)
        if definition.is_saturating:
            np.testing.assert_allclose(evaluate_compiled(definition, [-1e9, 0, 1e9]), [-1, 0, 1], atol=1e-5)
    assert {item.id for item in FLOAT_DEFINITIONS if item.is_periodic} == {"sin", "cos", "wrap"}
    assert {item.id for item in FLOAT_DEFINITIONS if item.is_saturating} == {"softsign", "tanh"}
