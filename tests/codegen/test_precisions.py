"""Random controllers of every family and precision are bit-identical in the JIT, in C and in Python."""

import math
import re
import runpy
import subprocess

import numpy as np
import pytest
from sklearn.neural_network import MLPRegressor

import evoctl
from evoctl.codegen.c import render_c_header
from evoctl.codegen.python import render_python_module
from evoctl.contract import Contract, Feature, Input, Output
from evoctl.controllers.architecture import (
    build_architecture,
    create_warm_start_architecture,
    quantize_architecture,
    trace_architecture,
)
from evoctl.controllers.controller import Controller
from evoctl.controllers.families.neat import build_neat_architecture
from evoctl.controllers.spec import Spec
from evoctl.rollouts.policy import PolicyBatch, compile_policy
from evoctl.verification.checks import measure_footprint
from evoctl.verification.targets import HostTarget
from evoctl.verification.toolchain import Compiler
from tests.support.targets import (
    STRICT,
    KernelTarget,
    build_c_target,
    build_python_target,
    make_contract,
    record_responses,
)
from tests.verification.tools import require_programs, requires_avr

SPECS = ["linear", "mlp:5+mirror+direct", "mlp:19,3+tanh", "rnn:3+previous", "pid", "rbf:3", "tree:3", "neat", "law"]
CASES = [(spec, precision) for spec in SPECS for precision in ("float32", "int16", "int8")] + [("softmax", "float32")]
UBSAN = "-O1 -fsanitize=undefined -fsanitize-undefined-trap-on-error"
BUILDS = [f"{cc} {flags}" for cc in ("gcc", "clang") for flags in ("-O0", "-Os", "-O3 -march=native", UBSAN)]
FEATURES = [Feature("wrap"), Feature("sincos"), Feature("rate"), Feature("integral"), Feature("total")]


def sample_contract(generator, spec):
    inputs = []
    for index in range(generator.integers(2, 4)):
        half_range = 10 ** generator.uniform(-2, 3)
        is_odd = index == 0 or generator.random() < 0.5
        center = 0.0 if is_odd else half_range * generator.uniform(-5, 5)
        features = [feature for feature in FEATURES if generator.random() < 0.3]
        if generator.random() < 0.5:
            features = [Feature("rate", smoothing=0.03) if feature.kind == "rate" else feature for feature in features]
        inputs.append(
            Input(f"x{index}", center - half_range, center + half_range, odd=is_odd, features=tuple(features))
        )
    half_range = 10 ** generator.uniform(-2, 3)
    symmetric_outputs = [Output("u", -half_range, half_range, 0.0, odd=True)]
    other_outputs = [
        Output("v", 0.1, 0.1 + half_range, 0.1),
        Output("n", -3, 9, 0, whole=True),
        Output("w", -math.inf, math.inf, 0),
    ]
    discrete_outputs = [Output("gear", -1, 2, 0, discrete=True), Output("valve", 0, 1, 0, discrete=True)]
    if "mirror" in spec or spec == "law":
        return Contract(tuple(inputs), tuple(symmetric_outputs), 0.01)
    is_discrete = spec == "softmax" or (spec != "pid" and generator.random() < 0.4)
    return Contract(
        tuple(inputs),
        tuple(discrete_outputs if is_discrete else [*symmetric_outputs, other_outputs[generator.integers(3)]]),
        0.01,
    )


def trace_every_function(builder, inputs):
    x, y = (term.value for term in inputs.trace_features()[:2])
    gains = builder.add_weights("gains", 3, [1.0, 0.001, 30.0])
    memory = builder.tracer.add_state("memory")
    builder.set_next_state(memory, 0.98 * memory + np.where(x > y, x * y, np.floor(y)))
    raw_output = gains[0] * np.arctan2(y, x) + gains[1] * memory / np.sqrt(1 + x * x) + gains[2] * np.exp(-abs(y))
    builder.guarded_values.append(raw_output)
    output = builder.contract.outputs[0]
    return [np.clip(0.01 * raw_output, 0.99 * output.low, 0.99 * output.high)]


def sample_case(spec, precision):
    """Return a seeded architecture, a candidate, and rows of readings from nominal to extreme and non-finite."""
    generator = np.random.default_rng(CASES.index((spec, precision)))
    case_contract = sample_contract(generator, spec)
    if spec == "law":
        source = trace_architecture(trace_every_function, Spec(spec), case_contract)
    else:
        source = (
            build_neat_architecture("rnn:3", case_contract)
            if spec == "neat"
            else build_architecture(spec, case_contract)
        )
    architecture = quantize_architecture(source, precision)
    candidate = architecture.space.sample(generator, 1)[0]
    if spec == "neat":
        candidate *= generator.random(len(candidate)) < 0.4
    low, high = np.array([(input.low, input.high) for input in case_contract.inputs]).T
    amplitudes = np.repeat([0.1, 1, 30, 1e5, 1], 12)[:, None]
    rows = (low + high) / 2 + amplitudes * (high - low) / 2 * generator.uniform(-1, 1, (len(amplitudes), len(low)))
    rows[[40, 43, 46, 49, 52], 0] = [np.nan, np.inf, -3e38, 3e38, 1e-42]
    return architecture, candidate, rows


def sample_extreme_counts(generator, count, input_count):
    boundary_values = generator.choice([-(2**31), 2**31 - 1, 0, -1], (count, input_count))
    random_values = generator.integers(-(2**31), 2**31, (count, input_count)) >> generator.integers(0, 20, (count, 1))
    return np.where(generator.random((count, 1)) < 0.5, boundary_values, random_values).astype(np.int32)


def run_integer_program(controller, rows):
    policies = PolicyBatch(compile_policy(controller.quantized.program), controller.weights)
    action_rows = []
    for row in rows:
        policies.observations[0] = row
        policies.step()
        action_rows.append(policies.actions[0].tolist())
    return action_rows


@require_programs("gcc", "clang")
@pytest.mark.parametrize("spec, precision", CASES)
def test_jit_c_and_python_are_bit_identical(spec, precision, tmp_path):
    architecture, candidate, rows = sample_case(spec, precision)
    architecture.create_controller(candidate).save(tmp_path / "controller.json")
    controller = Controller.load(tmp_path / "controller.json")
    training_policy = PolicyBatch(compile_policy(architecture.program), architecture.get_weights(candidate))
    expected = record_responses(KernelTarget(controller), rows)
    for row, (status, action) in zip(rows, expected, strict=True):
        training_policy.observations[0] = row
        training_policy.step()
        assert (training_policy.statuses[0], [float(value).hex() for value in training_policy.actions[0]]) == (
            status,
            action,
        )
    assert controller.precision == precision
    assert len({str(response) for response in expected}) > 2
    assert record_responses(build_python_target(controller, tmp_path), rows) == expected
    # The builds are assigned round-robin, so that every build is tested at every precision.
    build = BUILDS[CASES.index((spec, precision)) % len(BUILDS)]
    target = build_c_target(controller, tmp_path, f"{build} -std=c99 {STRICT}")
    assert record_responses(target, rows) == expected, build
    assert target.run_self_test() == 0


@require_programs("gcc")
@pytest.mark.parametrize("spec, precision", [(spec, "int16") for spec in SPECS[1:6]] + [("law", "int8")])
def test_extreme_weights_and_inputs_do_not_overflow(spec, precision, tmp_path):
    """Python's integers never wrap and UBSan traps if C's do, so neither depends on the overflow analysis."""
    architecture, candidate, rows = sample_case(spec, precision)
    generator = np.random.default_rng(0)
    signs = np.ones(len(candidate)) if SPECS.index(spec) % 2 else generator.choice([-1, 1], len(candidate))
    controller = architecture.create_controller(1e9 * signs)
    counts = np.repeat(sample_extreme_counts(generator, 150, rows.shape[1]), 2, axis=0)
    expected = run_integer_program(controller, counts)

    (tmp_path / "tested.py").write_text(render_python_module(controller, "tested"))
    python_controller = runpy.run_path(tmp_path / "tested.py")["Controller"]()
    assert [python_controller.step_fixed(row) for row in counts] == expected
    (tmp_path / "tested.h").write_text(render_c_header(controller, "tested"))
    host_target = HostTarget(tmp_path / "tested.h", controller, Compiler.from_command_line(f"gcc {UBSAN}"), fixed=True)
    host_target.reset()
    assert [host_target.step(row)[1] for row in counts] == expected


def test_step_equals_quantize_step_fixed_dequantize():
    architecture, candidate, rows = sample_case("pid", "int16")
    controller = architecture.create_controller(candidate)
    rows = rows[np.isfinite(rows).all(axis=1)]
    action_counts = np.float32(run_integer_program(controller, controller.quantized.quantize(rows)))
    expected = (action_counts / np.float32(controller.quantized.output_scales)).tolist()
    assert record_responses(KernelTarget(controller), rows) == [(0, [value.hex() for value in row]) for row in expected]


@require_programs("gcc")
def test_fixed_only_macro_removes_all_floats(tmp_path):
    architecture, candidate, _ = sample_case("law", "int16")
    (tmp_path / "law.h").write_text(render_c_header(architecture.create_controller(candidate), "law"))
    command = ["gcc", "-DLAW_FIXED_ONLY", "-ffast-math", "-E", "-P", "law.h"]
    code = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "law_step_fixed" in code
    assert "law_self_test" in code
    assert not re.search(r"\b(float|double)\b", code)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("activation", ["relu", "logistic"])
def test_imported_sklearn_network_converts_to_int16(activation, workdir):
    rows = np.random.default_rng(0).uniform(-1, 1, (100, 3))
    model = MLPRegressor(hidden_layer_sizes=(20, 6), activation=activation, max_iter=30, random_state=0)
    run = evoctl.from_sklearn(model.fit(rows, np.sin(rows).sum(axis=1)))
    architecture = quantize_architecture(
        create_warm_start_architecture(Controller.load(workdir / run / "controller.json")), "int16"
    )
    target = KernelTarget(architecture.create_controller(architecture.space.start))
    assert abs([target.step(row)[1][0] for row in rows] - model.predict(rows)).max() < 2e-3


@requires_avr
@pytest.mark.parametrize("spec, precision", [("law", "int16"), ("rnn:3+previous", "int8")])
def test_header_is_exact_with_16_bit_int(spec, precision):
    architecture, candidate, _ = sample_case(spec, precision)
    result = measure_footprint(architecture.create_controller(1e9 * candidate), "atmega328p")
    assert result.steps > 100
    assert result.mismatches == 0


def test_subnormal_quotients_are_exact_with_software_floats():
    def trace_law(builder, inputs):
        x, y = inputs.readings
        builder.guarded_values.append(ratio := builder.add_weights("gain", 1, 1.0)[0] * 1e-38 * x / (3 + abs(y)) * 1e38)
        return [ratio]

    architecture = trace_architecture(trace_law, Spec("law"), make_contract(2, [Output("u", -math.inf, math.inf, 0.0)]))
    assert measure_footprint(architecture.create_controller(np.ones(1)), "rv32imc").mismatches == 0
