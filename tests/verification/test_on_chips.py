"""Random controllers are bit-exact on every chip, and the checks detect injected faults."""

import itertools
import re

import pytest

from evoctl.codegen.c import render_c_header
from evoctl.controllers.families.registry import FAMILIES
from evoctl.controllers.spec import Spec
from evoctl.errors import EvoctlError
from evoctl.tasks.loading import load_task
from evoctl.verification import checks
from evoctl.verification.checks import check_on_chip, check_on_host, measure_footprint
from evoctl.verification.chips import CHIPS
from evoctl.verification.differential_test import EPISODES, DifferentialTest
from evoctl.verification.targets import ChipTarget, VerificationResult, build_header
from evoctl.verification.toolchain import find_cross_compiler, find_host_compiler
from tests.support.random_programs import make_edge_case_rows, make_random_program
from tests.support.targets import KernelTarget, make_contract, record_responses
from tests.verification.samples import SAMPLES, Sample
from tests.verification.tools import UNICORN_CHIPS, require_programs, requires_avr

FLOAT_SAMPLE, INTEGER_SAMPLE = (Sample("rnn:2", make_contract(), precision, 0) for precision in ("float32", "int16"))


def check_controller(controller, chip, directory):
    """Export `controller` and return the result of its check on `chip`, or on the host if that is None."""
    header = directory / "controller.h"
    result = VerificationResult("c", "controller.h")
    header.write_text(checks.render_c_header(controller, "controller"))
    if chip:
        check_on_chip(header, DifferentialTest(controller, None), CHIPS[chip], find_cross_compiler(CHIPS[chip]), result)
    else:
        check_on_host(header, DifferentialTest(controller, None), find_host_compiler(), result)
    return result


def test_every_family_has_sample():
    assert {Spec.parse(sample.spec).family for sample in SAMPLES} == set(FAMILIES)


# The chips are assigned round-robin.
@pytest.mark.parametrize(
    ("sample", "chip"),
    [
        pytest.param(sample, chip, id=f"{sample}-{chip}", marks=[] if chip in UNICORN_CHIPS else [requires_avr])
        for sample, chip in zip(SAMPLES, itertools.cycle(CHIPS))
    ],
)
@pytest.mark.slow
def test_every_family_and_precision_is_exact(sample: Sample, chip, tmp_path):
    result = check_controller(sample.create_controller(), chip, tmp_path)
    assert result.steps > 250 and result.problem is None and result.self_test


# gcc's software division is exact for subnormal quotients too, where zig's and avr-libc's can be off by one ULP.
@pytest.mark.parametrize(
    ("seed", "chip"),
    [
        pytest.param(seed, CHIPS[name], marks=require_programs(CHIPS[name].gcc), id=name)
        for seed, name in enumerate(UNICORN_CHIPS)
    ],
)
def test_every_operation_is_exact(seed, chip, tmp_path):
    controller = make_random_program(seed)
    rows = make_edge_case_rows(seed, 60)
    header = tmp_path / "tested.h"
    header.write_text(render_c_header(controller, "tested"))
    firmware = build_header(header, controller, chip, find_cross_compiler(chip, chip.gcc))
    target = ChipTarget(chip, firmware)
    assert record_responses(target, rows) == record_responses(KernelTarget(controller), rows)


@pytest.fixture
def patch_header(monkeypatch):
    """Return a function that makes `checks` replace a pattern in each header that it exports."""

    def install_patch(pattern, replacement):
        def render_patched_header(controller, name):
            text, count = re.subn(pattern, replacement, render_c_header(controller, name), count=1, flags=re.DOTALL)
            assert count
            return text

        monkeypatch.setattr(checks, "render_c_header", render_patched_header)

    return install_patch


def get_definition_pattern(function):
    """Return a pattern for the definition of a public `function`, up to its opening brace."""
    return rf"(static inline \w+ controller_{function}\(.*?\{{)"


@require_programs("arm-none-eabi-gcc")
def test_fused_multiply_add_is_detected(patch_header):
    patch_header(r"(float controller_mul\w*\(float (\w+), float (\w+)\)\s*\{)", r"\1 return \2 * \3;")
    with pytest.raises(EvoctlError, match="First difference"):
        measure_footprint(FLOAT_SAMPLE.create_controller(), "cortex-m4f", cc="arm-none-eabi-gcc")


def test_missing_reset_is_detected(patch_header):
    patch_header(get_definition_pattern("reset"), r"\1 return;")
    with pytest.raises(EvoctlError, match="First difference at step 0"):
        measure_footprint(INTEGER_SAMPLE.create_controller(), "cortex-m0")


@pytest.mark.parametrize("chip", ["cortex-m0", pytest.param("atmega328p", marks=requires_avr)])
def test_floating_point_in_integer_step_is_detected(chip, patch_header):
    patch_header(get_definition_pattern("step_fixed"), r"\1 volatile float product = 1.0f; product *= product;")
    with pytest.raises(EvoctlError, match=r"step_fixed links floating point: __"):
        measure_footprint(INTEGER_SAMPLE.create_controller(), chip)


def test_integer_step_is_compared_separately(patch_header):
    """The float step stays correct, because it calls the original integer step."""
    override = """
        static inline controller_status faulty_step(controller_state *s, const controller_fixed_obs *o,
                                              controller_fixed_action *a)
        {
            controller_step_fixed(s, o, a);
            a[0] ^= 1;
            return CONTROLLER_OK;
        }
        #define controller_step_fixed faulty_step
    """
    patch_header(r"\Z", override)
    with pytest.raises(EvoctlError, match="on integers"):
        measure_footprint(INTEGER_SAMPLE.create_controller(), "rv32imc")


@pytest.mark.parametrize("chip", [None, "cortex-m4f"])
def test_failing_self_test_fails_check(chip, patch_header, tmp_path):
    patch_header(get_definition_pattern("self_test"), r"\1 return 3;")
    result = check_controller(FLOAT_SAMPLE.create_controller(), chip, tmp_path)
    assert "returned 3" in result.problem
    assert (result.ok, result.self_test, result.mismatches) == (False, False, 0)


def test_task_adds_closed_loop_to_measured_steps():
    task = load_task("Pendulum-v1")
    controller = Sample("mlp:2", task.contract, "float32", 0).create_controller()
    without_task = measure_footprint(controller, "cortex-m4f")
    with_task = measure_footprint(controller, "cortex-m4f", task=task)
    assert with_task.steps == without_task.steps + EPISODES * task.horizon


def test_footprint_includes_state_and_excludes_self_test(patch_header):
    controller = FLOAT_SAMPLE.create_controller()
    original = measure_footprint(controller, "cortex-m4f")
    patch_header(
        r"\} controller_state;(.*)static inline int controller_self_test\(",
        r"char padding[100]; \g<0>void) { return 0; }\nstatic inline int unused(",
    )
    edited = measure_footprint(controller, "cortex-m4f")
    assert (edited.flash_bytes, edited.ram_bytes) == (original.flash_bytes, original.ram_bytes + 100)
    assert original.flash_bytes > 4 * len(controller.weights)


@require_programs("clang")
def test_unoptimized_clang_build_is_exact_under_unsafe_flags():
    """Without the optimizer the header cannot detect these flags. `measure_footprint` raises at a mismatch."""
    compiler = "clang -O0 -funsafe-math-optimizations -fno-honor-nans"
    assert measure_footprint(FLOAT_SAMPLE.create_controller(), "cortex-m4f", cc=compiler).steps > 1000
