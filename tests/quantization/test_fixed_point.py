"""Integer controllers compared with the real-valued formulas that they approximate."""

import math
import re
from collections import Counter

import numpy as np
import pytest

from evoctl.compiler.cpu import CpuJob, CpuKernel
from evoctl.compiler.kernel import BatchAxis
from evoctl.contract import Contract, Feature, Input, Output
from evoctl.controllers.architecture import (
    build_architecture,
    create_warm_start_architecture,
    quantize_architecture,
    trace_architecture,
)
from evoctl.controllers.spec import Spec
from evoctl.errors import InputError
from evoctl.graph import FLOAT, INT, Tracer, convert, counters, functions, repeat
from evoctl.quantization import integer_functions
from evoctl.quantization.rules import ELISION_RULES, FIXED_POINT_RULES, UNSUPPORTED_FUNCTIONS
from evoctl.rollouts.policy import PolicyBatch, compile_policy
from tests.support.targets import KernelTarget, make_contract, make_random_controller, record_actions

UNBOUNDED_OUTPUTS = [Output("u", -math.inf, math.inf, 0.0)]
ACTIVATION_ONE = 2**integer_functions.ACTIVATION_BITS


def run_function(function, *columns):
    tracer = Tracer()
    tracer.add_output("y", [function(*tracer.add_input("x", len(columns), INT))], INT)
    rows = np.column_stack(columns)
    job = CpuJob(CpuKernel(tracer.build_program(), {"x": BatchAxis.EPISODE}), np.zeros((1, 0)), len(rows), {"x": rows})
    job.run(1)
    return job.get_output("y")[0, :, 0].astype(np.int64)


def quantize_controller(controller, precision="int16"):
    architecture = quantize_architecture(create_warm_start_architecture(controller), precision)
    return architecture.create_controller(architecture.space.start)


def create_law_controller(formula, law_contract):
    """Return a controller that computes `formula(builder, *readings)` times a weight of 1."""

    def trace_law(builder, inputs):
        return [builder.add_weights("gain", 1, 0.01, start=1.0)[0] * formula(builder, *inputs.readings)]

    architecture = trace_architecture(trace_law, Spec("law"), law_contract)
    return architecture.create_controller(architecture.space.start)


def test_softsign_is_accurate_monotonic_and_odd():
    x = np.arange(-60 * ACTIVATION_ONE, 60 * ACTIVATION_ONE)
    y = run_function(integer_functions.softsign, x)
    error = abs(y / ACTIVATION_ONE - x / (ACTIVATION_ONE + abs(x)))
    assert error.max() < 0.016
    assert error[abs(x) < 20 * ACTIVATION_ONE].max() < 0.01
    assert (np.diff(y) >= 0).all()
    assert (y == -y[::-1]).all()
    assert y[x == 0] == 0
    assert abs(run_function(integer_functions.softsign, [-(2**31), 2**31 - 1]) / ACTIVATION_ONE - [-1, 1]).max() < 0.016


def test_function_errors_are_within_documented_bounds():
    x = np.arange(-8 * ACTIVATION_ONE, 8 * ACTIVATION_ONE)
    radians = x * (math.tau / integer_functions.COUNTS_PER_TURN)
    cosines, sines = np.rint(2.0**20 * np.array([np.cos(radians), np.sin(radians)]))[:, 1:]
    assert abs(run_function(integer_functions.tanh, x) / ACTIVATION_ONE - np.tanh(x / ACTIVATION_ONE)).max() < 8e-4
    assert abs(run_function(integer_functions.sin, x) / 2**14 - np.sin(radians)).max() < 3e-4
    assert (
        abs(run_function(integer_functions.atan2, sines, cosines) - x[1:]).max()
        * math.tau
        / integer_functions.COUNTS_PER_TURN
        < 5e-4
    )
    power = 5 * (x - x[0])
    assert abs(run_function(integer_functions.exp2_negative, power) / 2**30 / 0.5 ** (power / 2**15) - 1).max() < 3e-4
    assert (run_function(integer_functions.sqrt, x * x // 2) == np.floor(np.sqrt(x * x // 2))).all()


def test_high_multiplies_match_64_bit_products():
    generator = np.random.default_rng(0)
    a, b = np.append(generator.integers(-(2**31), 2**31, (2, 2000)), [[-(2**31)] * 2, [-(2**31), 2**31 - 1]], 1)
    assert (run_function(integer_functions.mul_high, a, b >> 16) == a * (b >> 16) >> 16).all()
    assert set((a * b >> 32) - run_function(integer_functions.mul_wide, a, b)) <= {-1, 0, 1, 2}


FORMULAS = {
    "sin": (lambda x, y: np.sin(3 * x) + np.cos(y), 8e-4),
    "wrap": (lambda x, y: abs(functions.wrap(5 * x - y)), 1e-3),
    "tanh": (lambda x, y: np.tanh(2 * x), 1.2e-3),
    "exp": (lambda x, y: np.exp(-(x**2) - 0.3 * y**2), 5e-4),
    "sqrt": (lambda x, y: np.sqrt(x * x + y * y + 0.5), 1.5e-3),
    "atan2": (lambda x, y: np.arctan2(y, x), 1e-3),
    "quotient": (lambda x, y: x / (1.5 + abs(y)) + 2 / (-1 - y * y), 2e-3),
    "powers": (lambda x, y: 0.3 * x**3 * y - 7 * x * y + 0.001, 3e-3),
    "selects": (lambda x, y: np.where(x > 0.3, np.maximum(x, y), np.sign(y) * 0.7) + np.clip(y, -0.1, 0.9), 2e-4),
    "rounding": (lambda x, y: np.floor(x) + 0.1 * np.rint(y) + (x > y), 2e-4),
    "tables": (lambda x, y: np.copysign(np.interp(x, [-1, 0, 1.5], [1, 2, -1]), y) + np.copysign(y, abs(x)), 1e-3),
    "repeated": (lambda x, y: repeat(3, lambda v: [0.5 * v[0] + v[1] * 0.2, v[0] - v[1]], [x, y])[0], 3e-4),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_integer_law_matches_numpy(name):
    formula, tolerance = FORMULAS[name]
    controller = quantize_controller(
        create_law_controller(lambda _, x, y: formula(x, y), make_contract(2, UNBOUNDED_OUTPUTS))
    )
    rows = np.random.default_rng(1).uniform(-2, 2, (300, 2))
    assert abs(record_actions(KernelTarget(controller), rows)[:, 0] - formula(*rows.T)).max() < tolerance


INLINED_FUNCTIONS = [functions.sign, functions.relu]


def test_every_float_function_has_one_rule_or_is_unsupported():
    # Plants are never quantized, and the quantization package's one float function only wraps an integer Program.
    definitions = [
        definition
        for definition in functions.DEFINITIONS.values()
        if definition.type is FLOAT and re.match(r"evoctl\.(?!plants|quantization)", definition.body.__module__)
    ]
    classified = [*FIXED_POINT_RULES, *ELISION_RULES, *UNSUPPORTED_FUNCTIONS, *INLINED_FUNCTIONS]
    classified.append(counters.reduce_count)  # only subtract_counts, which has a rule, and that wrapper call it
    assert Counter(classified) == Counter(definitions)


@pytest.mark.parametrize("function", INLINED_FUNCTIONS, ids=lambda function: function.id)
def test_inlined_function_matches_float_controller(function):
    source = create_law_controller(lambda _, x: function(x), make_contract(1, UNBOUNDED_OUTPUTS))
    rows = [[-1.5], [-0.25], [0.0], [0.25], [1.5]]
    expected = record_actions(KernelTarget(source), rows)
    assert record_actions(KernelTarget(quantize_controller(source)), rows) == pytest.approx(expected, abs=2e-4)


FEATURES = (Feature("wrap"), Feature("sincos"), Feature("rate", smoothing=0.05), Feature("integral"), Feature("total"))


@pytest.mark.parametrize("precision, tolerance", [("int16", 0.003), ("int8", 0.06)])
@pytest.mark.parametrize("spec", ["linear+tanh", "mlp:20,5+tanh+direct", "rnn:4+tanh+previous", "pid", "rbf:5"])
def test_conversion_preserves_actions(spec, precision, tolerance):
    source = make_random_controller(spec, make_contract(2, features=FEATURES[spec == "rbf:5" :: 2]), seed=3)
    rows = np.sin(np.outer(np.arange(400), [0.013, 0.021]) + 1) * [1.5, 0.4]
    expected = record_actions(KernelTarget(source), rows)
    softsign_error = 0.01 * (spec == "rbf:5")
    assert np.ptp(expected) > 0.2
    assert abs(record_actions(KernelTarget(quantize_controller(source, precision)), rows) - expected).mean() < 2 * (
        tolerance + softsign_error
    )


def create_encoder_contract(*features):
    return Contract((Input("shaft", -math.pi, math.pi, features=features),), tuple(UNBOUNDED_OUTPUTS), 0.001)


def test_actions_are_unchanged_after_1000_turns():
    controller = quantize_controller(
        make_random_controller("linear", create_encoder_contract(Feature("sincos"), Feature("rate")))
    )
    angles = np.arange(50)[:, None] * 0.0625
    expected, actual = (record_actions(KernelTarget(controller), angles + turns * math.tau) for turns in (0, 1000))
    assert np.ptp(expected) > 0.5
    assert abs(actual - expected).max() < 0.02


@pytest.mark.parametrize("features", [(Feature("wrap"), Feature("rate")), (Feature("rate"),)])
def test_rate_is_continuous_across_counter_rollover(features):
    architecture = quantize_architecture(build_architecture("linear", create_encoder_contract(*features)), "int16")
    controller = architecture.create_controller(np.array([0.0, 0.0, 1.0]))  # only the rate has a weight
    policies = PolicyBatch(compile_policy(controller.quantized.program), controller.weights)
    rates = []
    for count in (2**31 - 2500 + 1000 * np.arange(6)).astype(np.int32):
        policies.observations[0] = count
        policies.step()
        rates.append(int(policies.actions[0, 0]))
    assert rates[0] == 0 < rates[1]
    assert set(rates[1:]) == {rates[1]}


def test_integrator_accumulates_one_count_error_without_leakage():
    """The error is one count of a 16-bit encoder for 1 s, and then zero for 2 s."""
    architecture = quantize_architecture(
        build_architecture("pid", create_encoder_contract(Feature("integral", 0.01))), "int16"
    )
    controller = architecture.create_controller(np.array([0.0, 100.0, 0.0]))
    count = math.tau / 2**16
    outputs = record_actions(KernelTarget(controller), [[-count]] * 1000 + [[0.0]] * 2000)[:, 0]
    assert outputs[999] == pytest.approx(100 * count, rel=0.06)
    assert outputs[-1] == outputs[1000]


def test_slow_filter_preserves_gain():
    def apply_low_pass(builder, x):
        memory = builder.tracer.add_state("memory")
        builder.set_next_state(memory, next_state := 0.999 * memory + 0.001 * x)
        return next_state

    controller = quantize_controller(create_law_controller(apply_low_pass, make_contract(1, UNBOUNDED_OUTPUTS)))
    assert record_actions(KernelTarget(controller), [[1.0]] * 3000)[-1, 0] == pytest.approx(1 - 0.999**3000, rel=2e-3)


@pytest.mark.parametrize("low, high", [(-0.3, 0.7), (1000.1, 1000.4), (0, 1e-5), (-3e6, 1e6)])
def test_actions_saturate_within_limits(low, high):
    architecture = quantize_architecture(
        build_architecture("linear", make_contract(1, [Output("u", low, high, low)])), "int16"
    )
    outputs = record_actions(KernelTarget(architecture.create_controller(np.array([0.0, 3.0]))), [[-1e9], [1e9]])[:, 0]
    assert low <= outputs[0] < low + 1e-3 * (high - low)
    assert high >= outputs[1] > high - 1e-3 * (high - low)


def trace_unbounded_integral(builder, x):
    total = builder.tracer.add_state("total")
    builder.set_next_state(total, total + x)
    return total


def trace_unbounded_counter(builder, x):
    count = builder.tracer.add_state("count", 0, INT)
    builder.set_next_state(count, count + 1)
    return x * (count > 5)


@pytest.mark.parametrize(
    "formula, message",
    [
        (trace_unbounded_integral, "'total' can grow without bound"),
        (trace_unbounded_counter, "'count' can grow without bound"),
        (lambda _, x: x * (convert(x, INT) * 2**30 > 5), "could overflow"),
        (
            lambda builder, x: x * builder.add_weights("k", 1, 0.1, start=9e4 + 1, range=(9e4 + 1, 9e4 + 2))[0],
            "narrower",
        ),
        (lambda _, x: 1 / x, "divides by a value that can be zero"),
        (lambda _, x: np.exp(x), "np.exp of a value that can reach 16"),
        (lambda _, x: np.log(3 + np.sin(x)), "uses log"),
    ],
)
def test_law_without_integer_form_is_rejected(formula, message):
    with pytest.raises(InputError, match=f"has no int16 form: .*{message}"):
        quantize_controller(create_law_controller(formula, make_contract(1, UNBOUNDED_OUTPUTS)))


def test_softmax_is_rejected():
    with pytest.raises(InputError, match="samples its actions"):
        quantize_architecture(
            build_architecture("softmax", make_contract(outputs=[Output("u", 0, 2, 0, discrete=True)])), "int8"
        )
