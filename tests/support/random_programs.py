"""Random Programs that use every kind of node, and edge-case inputs for them."""

import random

import numpy as np

from evoctl.contract import BAD_RESULT, Output
from evoctl.controllers.controller import Controller
from evoctl.graph import BOOL, FLOAT, INT, UINT, Array, Signal, Tracer, Type, convert, functions, scan, where
from evoctl.graph.node import make_const, make_primitive
from evoctl.graph.ops import OPS
from tests.support.targets import make_contract

NON_FINITE_VALUES = [np.inf, -np.inf, np.nan]
EDGE_VALUES = {
    FLOAT: [
        0.0,
        -0.0,
        1.0,
        -1.0,
        0.5,
        0.1,
        -2.5,
        3e38,
        -3e38,
        1e-42,
        1.2e-38,
        2.0**31,
        -(2.0**31),
        16777217.0,
        *NON_FINITE_VALUES,
    ],
    INT: [0, 1, -1, 2, 31, 32, 127, -126, 200, 32767, -32768, 40000, 16777217, 2**31 - 1, -(2**31)],
    UINT: [0, 1, 31, 33, 65536, 2**31, 2**32 - 1],
    BOOL: [False, True],
}
INPUT_COUNT = 4
EXPORTABLE_OPS = {op: definition for op, definition in OPS.items() if definition.is_exportable}


def make_edge_case_rows(seed, count):
    """Return `count` observations over eight orders of magnitude, with a fifth of the values replaced by edge cases."""
    rng = np.random.default_rng(seed)
    samples = rng.normal(size=(count, INPUT_COUNT)) * 10.0 ** rng.integers(-2, 6, (count, 1))
    return np.where(rng.random(samples.shape) < 0.2, rng.choice(EDGE_VALUES[FLOAT], samples.shape), samples)


def encode_as_floats(value):
    """Return float signals that together represent all bits of `value` exactly."""
    if value.type in (FLOAT, BOOL):
        return [convert(value, FLOAT)]
    return [convert(value >> 16, FLOAT), convert(value & 0xFFFF, FLOAT)]


def make_controller(tracer, actions, weights=()):
    """Return a Controller for the Program of `tracer`, with `actions` as its unbounded outputs."""
    tracer.add_output("act", actions, fallback=[0.0] * len(actions))
    outputs = [Output(f"y{index}", -np.inf, np.inf, 0.0) for index in range(len(actions))]
    return Controller("test", make_contract(INPUT_COUNT, outputs), tracer.build_program(), np.array(weights, float))


def make_random_program(seed):
    """Return a Controller with a random Program, which outputs every top-level value that it computes."""
    rng = random.Random(seed)
    tracer = Tracer()
    inputs = tracer.add_input("obs", INPUT_COUNT)
    arrays = [inputs, tracer.add_weights("gains", 5), tracer.add_weights("bytes", 4, Type.INT8)]
    arrays += [Array.from_values([-300, 7, 32767], Type.INT16), Array.from_values([0.25, -1e10, 3.0])]
    states = [tracer.add_state(f"memory_{type}", rng.choice(values[:2]), type) for type, values in EDGE_VALUES.items()]
    values = [*inputs, *states]
    _add_nodes(rng, values, arrays, 70, depth=0)
    for state in states:
        tracer.set_next_state(state, _choose_value(rng, values, state.type))
    tracer.add_guard(BAD_RESULT, ~(inputs[0] > 1e4))
    actions = [part for value in values[INPUT_COUNT:] for part in encode_as_floats(value)]
    weights = [rng.gauss(0, 2) for _ in range(5)] + [-128, 127, 3, 0]
    return make_controller(tracer, actions, weights)


def _choose_value(rng, values, type):
    if rng.random() < 0.15:
        return Signal(make_const(rng.choice(EDGE_VALUES[type]), type))
    return rng.choice([value for value in values if value.type is type])


def _add_nodes(rng, values, arrays, count, depth):
    for _ in range(count):
        type = rng.choice(list(EDGE_VALUES))
        kind = rng.random()
        if kind < 0.68:
            op, definition = rng.choice(list(EXPORTABLE_OPS.items()))
            type = rng.choice(definition.operand_types)
            args = [_choose_value(rng, values, type).node for _ in range(definition.arity)]
            values.append(Signal(make_primitive(op, *args)))
        elif kind < 0.76:
            values.append(where(*(_choose_value(rng, values, operand_type) for operand_type in (BOOL, type, type))))
        elif kind < 0.86:
            values.append(rng.choice(arrays)[_choose_value(rng, values, INT)])
        elif kind < 0.89:
            arrays.append(Array.from_values([_choose_value(rng, values, type) for _ in range(3)]))
        elif kind < 0.94 or depth == 2:
            function = rng.choice(
                [functions.sin, functions.exp, functions.log, functions.sqrt, functions.tanh, functions.floor]
            )
            values.append(function(_choose_value(rng, values, FLOAT)))
        else:
            _add_loop(rng, values, arrays, depth)


def _add_loop(rng, values, arrays, depth):
    def trace_body(index, carried):
        inner = [*values, *[index, *carried] * 6]
        _add_nodes(rng, inner, list(arrays), 8, depth + 1)
        recent = [*inner[-8:], *carried]
        return [_choose_value(rng, recent, carry.type) for carry in carried], inner[-rng.randint(1, 2) :]

    initial = [_choose_value(rng, values, rng.choice(list(EDGE_VALUES))) for _ in range(rng.randint(0, 3))]
    finals, collected = scan(rng.randint(1, 4), trace_body, initial)
    values += finals[: rng.randint(1, 3)]
    arrays += collected
