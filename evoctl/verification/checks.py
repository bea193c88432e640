"""Running the differential test and the self-test of an export, on the host or on an emulated chip."""

import tempfile
from pathlib import Path

from evoctl.codegen.c import render_c_header
from evoctl.controllers.controller import Controller
from evoctl.errors import EvoctlError
from evoctl.graph import INT
from evoctl.tasks.task import Task
from evoctl.verification.chips import Chip, get_chip
from evoctl.verification.differential_test import DifferentialTest
from evoctl.verification.targets import (
    ChipTarget,
    HostTarget,
    InspectablePythonTarget,
    StepCosts,
    VerificationResult,
    build_header,
    has_reset_from,
    has_self_test,
)
from evoctl.verification.toolchain import Compiler, find_cross_compiler


def measure_footprint(
    controller: Controller, chip: str, *, cc: str | None = None, task: Task | None = None
) -> VerificationResult:
    """Return the flash, RAM and step costs of `controller` on `chip`, without its self-test.

    The steps are those of `verify`: the test sequences, and a closed loop if there is a `task`.
    Raise EvoctlError if a tool is missing or the check fails.
    """
    chip_spec = get_chip(chip)
    with tempfile.TemporaryDirectory() as directory:
        header = Path(directory, "controller.h")
        header.write_text(render_c_header(controller, header.stem), encoding="utf-8")
        result = VerificationResult("c", header.name, chip_spec.name)
        _measure_on_chip(
            header, DifferentialTest(controller, task), chip_spec, find_cross_compiler(chip_spec, cc), result
        )
    if result.problem:
        raise EvoctlError(result.problem)
    return result


def check_module(module: Path, test: DifferentialTest, result: VerificationResult) -> None:
    """Run `test` and the self-test on the Python export `module`, and record the outcome in `result`."""
    controller = test.controller
    target = InspectablePythonTarget(module, controller)
    fixed_target = InspectablePythonTarget(module, controller, fixed=True) if controller.quantized else None
    test.run(target, result, fixed_target)
    test.run_transfers(target, result)
    if fixed_target:
        test.run_transfers(fixed_target, result, fixed=True)
    if (return_code := target.run_self_test()) is not None:
        _record_self_test(return_code, result)


def check_on_host(header: Path, test: DifferentialTest, compiler: Compiler, result: VerificationResult) -> None:
    """Run `test` and the self-test on `header`, compiled for the host, and record the outcome in `result`."""
    result.compiler = compiler.version
    target = HostTarget(header, test.controller, compiler)
    fixed_target = target.clone(fixed=True) if test.controller.quantized else None
    test.run(target, result, fixed_target)
    test.run_transfers(target, result)
    if fixed_target:
        test.run_transfers(fixed_target, result, fixed=True)
    if has_self_test(header):
        _record_self_test(target.run_self_test(), result)


def check_on_chip(
    header: Path, test: DifferentialTest, chip: Chip, compiler: Compiler, result: VerificationResult
) -> None:
    """Run `test` and the self-test on `header`, compiled for `chip`, and record the outcome and costs in `result`."""
    _measure_on_chip(header, test, chip, compiler, result)
    if has_self_test(header):
        # A separate firmware keeps these two functions out of the footprint.
        controller = test.controller
        firmware = build_header(header, controller, chip, compiler, self_test=True, reset_from=has_reset_from(header))
        target = ChipTarget(chip, firmware, controller.contract.action_type)
        test.run_transfers(target, result)
        _record_self_test(target.run_self_test(), result)


def _measure_on_chip(
    header: Path, test: DifferentialTest, chip: Chip, compiler: Compiler, result: VerificationResult
) -> None:
    """Run `test` on `chip` and record the costs. An integer controller has one firmware for each step function."""
    controller = test.controller
    contract = controller.contract
    is_quantized = bool(controller.quantized)
    result.compiler = compiler.version
    firmware = build_header(header, controller, chip, compiler, fixed=is_quantized)
    result.flash_bytes = firmware.flash_bytes  # reported even if the firmware does not fit
    target = ChipTarget(chip, firmware, INT if is_quantized else contract.action_type)
    if is_quantized:
        float_target = ChipTarget(chip, build_header(header, controller, chip, compiler), contract.action_type)
        test.run(float_target, result, target)
        result.float_step = StepCosts()
        float_target.record_costs(result.float_step)
    else:
        test.run(target, result)
    target.record_costs(result)
    if result.max_seconds and contract.period:
        result.period_seconds = contract.period
        result.fits_period = result.max_seconds <= contract.period
    if is_quantized and (routines := firmware.float_routines):
        result.fail(f"{header.stem}_step_fixed links floating point: {', '.join(routines[:3])}. Export again.")


def _record_self_test(return_code: int, result: VerificationResult) -> None:
    result.self_test = return_code == 0
    if return_code and result.ok:
        result.fail(
            f"The self-test of {result.file} returned {return_code}, not 0. Export again if the file was edited."
        )
