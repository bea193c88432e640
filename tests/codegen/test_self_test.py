"""The self-test passes on a correct build, fails on an incorrect one, and uses no flash unless it is called."""

import re
import runpy
import subprocess

import numpy as np
import pytest

from evoctl.codegen.c import render_c_header
from evoctl.codegen.python import render_python_module
from evoctl.contract import Output
from evoctl.controllers.architecture import build_architecture, quantize_architecture
from evoctl.verification.targets import HostTarget
from evoctl.verification.toolchain import Compiler
from tests.support.targets import make_contract
from tests.verification.tools import require_programs

DISCRETE_OUTPUTS = [Output("push", 0, 1, 0, discrete=True)]
CASES = [
    ("mlp:6", "float32", None),
    ("linear", "float32", DISCRETE_OUTPUTS),
    ("rnn:3", "int16", None),
    ("linear", "int8", DISCRETE_OUTPUTS),
]


def create_controller(spec, precision, outputs):
    architecture = quantize_architecture(build_architecture(spec, make_contract(outputs=outputs)), precision)
    return architecture.create_controller(0.4 * architecture.space.sample(np.random.default_rng(1), 1)[0])


def run_self_test(header, controller, directory, compiler="cc"):
    (directory / "tested.h").write_text(header)
    return HostTarget(directory / "tested.h", controller, Compiler.from_command_line(compiler)).run_self_test()


@pytest.mark.parametrize("spec, precision, outputs", CASES)
def test_c_self_test_detects_perturbed_weight(spec, precision, outputs, tmp_path):
    controller = create_controller(spec, precision, outputs)
    header = render_c_header(controller, "tested")
    perturbation = "* 1.001f" if precision == "float32" else "+ 4"
    edited = re.sub(r"(table\[\d+\] TESTED_IN_FLASH_ = \{\s+[^,]+),", rf"\1 {perturbation},", header, count=1)
    assert run_self_test(header, controller, tmp_path) == 0
    assert run_self_test(edited, controller, tmp_path) > 0


@pytest.mark.parametrize("spec, precision, outputs", CASES)
def test_python_self_test_detects_changed_weight(spec, precision, outputs, tmp_path):
    (tmp_path / "tested.py").write_text(render_python_module(create_controller(spec, precision, outputs), "tested"))
    self_test = runpy.run_path(tmp_path / "tested.py")["self_test"]
    assert self_test() == 0
    self_test.__globals__["_gains" if spec == "linear" else "_output"][1] = 100
    assert self_test() > 0


@require_programs("avr-gcc", "avr-size")
@pytest.mark.parametrize("precision", ["float32", "int16"])
def test_avr_tables_use_no_ram_and_uncalled_self_test_uses_no_flash(precision, tmp_path):
    header = render_c_header(create_controller("mlp:6+tanh", precision, None), "tested")
    header_without_self_test = (
        header[: header.index("/* Known answers")] + header[header.rindex("#ifdef __cplusplus") :]
    )
    step = "int step(tested_state *state, const float *obs, float *act) { return tested_step(state, obs, act); }"

    def measure_flash_and_ram(source):
        (tmp_path / "main.c").write_text(source + "\nint main(void) { return 0; }\n")
        subprocess.run(["avr-gcc", "-mmcu=atmega328p", "-Os", "main.c"], cwd=tmp_path, check=True)
        sizes = subprocess.run(["avr-size", "a.out"], cwd=tmp_path, capture_output=True, text=True).stdout
        text, data, bss = map(int, sizes.splitlines()[1].split()[:3])
        return text, data + bss

    uncalled_sizes = measure_flash_and_ram(header + step)
    called_sizes = measure_flash_and_ram(header + step + "int test(void) { return tested_self_test(); }")
    assert uncalled_sizes == measure_flash_and_ram(header_without_self_test + step)
    assert called_sizes[0] > uncalled_sizes[0]
    assert called_sizes[1] == uncalled_sizes[1] == 0


@require_programs("clang")
def test_compiler_does_not_constant_fold_self_test(tmp_path):
    architecture = quantize_architecture(build_architecture("linear", make_contract(2, DISCRETE_OUTPUTS)), "int16")
    header = render_c_header(
        architecture.create_controller(architecture.space.sample(np.random.default_rng(1), 1)[0]), "tested"
    )
    (tmp_path / "main.c").write_text(header + "int test(void) { return tested_self_test(); }")
    code = subprocess.check_output(["clang", "-O3", "-S", "-emit-llvm", "main.c", "-o", "-"], cwd=tmp_path, text=True)
    assert " mul " in code and "ret i32 0" not in code
