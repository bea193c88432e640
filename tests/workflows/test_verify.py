"""`verify` passes a correct export, and detects each kind of incorrect one."""

import json
import re
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import evoctl
from evoctl.cli.main import main
from evoctl.codegen.checksum import add_checksum
from evoctl.contract import Contract, Input, Output
from evoctl.controllers.architecture import trace_architecture
from evoctl.controllers.controller import Controller
from evoctl.controllers.families.custom import trace_custom_law
from evoctl.controllers.spec import Spec
from evoctl.tasks.loading import load_task
from evoctl.verification.differential_test import DifferentialTest
from evoctl.workflows.export import TARGETS
from tests.support.targets import make_contract, make_random_controller
from tests.verification.samples import Sample
from tests.verification.tools import UNICORN_CHIPS, require_programs, requires_avr

FILES = {"c": Path("firmware_out/controller.h"), "python": Path("firmware_out/controller.py")}
LIBRARY = Path("firmware_out/controller_arduino")
STORED_RUNS = Path(__file__).parents[1] / "stored_runs/0.1.0"
STORED_EXPORTS = Path(__file__).parents[1] / "stored_exports/0.1.0"
TASKS = ["Pendulum-v1", "CartPole-v1"]  # continuous and discrete

parametrize_target = pytest.mark.parametrize("target", FILES)
parametrize_task = pytest.mark.parametrize("task", TASKS)


@pytest.fixture(autouse=True)
def shorten_closed_loop(workdir, monkeypatch):
    monkeypatch.setattr("evoctl.verification.differential_test.EPISODES", 1)


def save_controller(task="Pendulum-v1", spec="mlp:4", seed=0, run="run"):
    controller = replace(make_random_controller(spec, load_task(task).contract, seed), provenance={"task": task})
    controller.save(Path(run, "controller.json"))
    return Controller.load(Path(run, "controller.json"))


def export_controller(target=tuple(FILES), *args, **options):
    controller = save_controller(*args, **options)
    evoctl.export("run", target)
    return controller


def write_with_checksum(path, text):
    """Write `text` with a valid checksum, so that only the differential test can fail it."""
    path.write_text(add_checksum(re.sub(r".*Checksum .*\n", "", text), path.suffix))


def edit_export(target, pattern, replacement):
    """Replace `pattern`, which must occur, in the export of `target`, and update the checksum."""
    text, count = re.subn(pattern, replacement, FILES[target].read_text(), flags=re.DOTALL)
    assert count
    write_with_checksum(FILES[target], text)


def write_mislabeled_export(target, substitute: Controller, original: Controller):
    """Write an export of `substitute` that has the fingerprint of `original`."""
    (text,) = TARGETS[target](substitute, "controller").values()
    write_with_checksum(FILES[target], text.replace(substitute.fingerprint, original.fingerprint))


def verify_expecting_failure(**options):
    """Assert that verification fails, and return its last result."""
    summary = evoctl.verify("run", **options)
    assert not summary.ok
    return summary.results[-1]


def run_verify(*arguments):
    return CliRunner().invoke(main, ["verify", "run", *arguments])


@parametrize_task
def test_correct_exports_pass_with_same_return_as_evaluate(task):
    export_controller(task=task)
    summary = evoctl.verify("run")
    assert summary.ok
    assert [(result.target, result.mismatches) for result in summary.results] == [("c", 0), ("python", 0)]
    expected = evoctl.evaluate("run", episodes=1).mean_return
    assert [result.mean_return for result in summary.results] == pytest.approx([expected] * 2)


@parametrize_target
@parametrize_task
def test_slightly_changed_weight_fails(task, target):
    controller = export_controller(target, task)
    weights = controller.weights.copy()
    weights[2] = np.float32(weights[2] * 1.0001)
    write_mislabeled_export(target, replace(controller, weights=weights), controller)
    result = verify_expecting_failure()
    assert result.mismatches
    assert re.match(r"First difference at step \d+ of .*\n  inputs .*\n  trained .*\n  exported ", result.problem)


@parametrize_target
@parametrize_task
def test_swapped_inputs_fail(task, target):
    export_controller(target, task)
    edit_export(target, r"obs\[([01])\]", lambda match: f"obs[{1 - int(match[1])}]")
    assert verify_expecting_failure().mismatches


@parametrize_target
@parametrize_task
def test_missing_reset_fails(task, target):
    export_controller(target, task, "rnn:4")
    if target == "c":
        edit_export(target, r"(void controller_reset\(.*?\{)", r"\1 return;")
    else:
        edit_export(target, r"(def reset\(self\):)", r'\1\n        if hasattr(self, "status"): return')
    assert verify_expecting_failure().mismatches


@parametrize_target
def test_ignored_seed_fails(target):
    export_controller(target, "CartPole-v1", "softmax")
    assert evoctl.verify("run").ok
    overrides = {
        "c": "#define controller_seed(state, seed) controller_seed(state, 0)\n",
        "python": "Controller.seed = lambda self, seed, original=Controller.seed: original(self, 0)\n",
    }
    edit_export(target, r"\Z", overrides[target])
    assert verify_expecting_failure().mismatches


@parametrize_target
def test_unreported_bad_input_fails(target):
    export_controller(target)
    edit_export(target, r"(return CONTROLLER_|status = )BAD_INPUT", r"\1OK")
    assert "inputs of nan" in verify_expecting_failure().problem


def test_failing_python_self_test_fails():
    export_controller("python")
    edit_export("python", r"\Z", "self_test = lambda: 2\n")
    assert "returned 2, not 0" in verify_expecting_failure().problem


def test_python_integer_step_is_compared_separately():
    """The float step stays correct, because it calls the original integer step."""
    Sample("linear", make_contract(), "int16", 0).create_controller().save(Path("run/controller.json"))
    evoctl.export("run", "python")
    assert evoctl.verify("run").ok
    edit_export("python", r"(def |self\.)step_fixed", r"\1original")
    edit_export("python", r"\Z", "Controller.step_fixed = lambda self, obs: [self.original(obs)[0] + 1]\n")
    assert "on integers" in verify_expecting_failure().problem


def test_large_network_runs_fewer_complete_episodes(monkeypatch):
    monkeypatch.setattr("evoctl.verification.differential_test.EPISODES", 10)
    controller = export_controller("c", spec="mlp:128,128")
    (result,) = evoctl.verify("run").results
    sequence_steps = sum(len(sequence.rows) for sequence in DifferentialTest(controller, None).sequences)
    assert result.ok and result.steps - sequence_steps in (200, 400)


@parametrize_target
@parametrize_task
def test_stale_export_is_reported(task, target):
    export_controller(target, task)
    save_controller(task, seed=1)
    assert re.search(f"is stale.*export run --target {target}", verify_expecting_failure().problem)


@parametrize_target
def test_unloadable_export_fails(target):
    export_controller(target)
    FILES[target].write_text(FILES[target].read_text() + "\nnot code(\n")
    assert re.search("error", verify_expecting_failure().problem, re.IGNORECASE)


@parametrize_task
def test_missing_compiler_fails_only_header(task):
    export_controller(task=task)
    header, module = evoctl.verify("run", cc="no-such-cc").results
    assert "'no-such-cc' was not found" in header.problem
    assert module.ok and module.steps


def test_absent_default_compiler_error_names_install_command(monkeypatch):
    export_controller("c")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert "pip install ziglang" in verify_expecting_failure().problem


def test_missing_exports_exit_1_and_print_json():
    save_controller()
    process = run_verify("--json")
    assert (process.exit_code, json.loads(process.stdout)["ok"]) == (1, False)
    assert "evoctl export" in process.stderr


def test_missing_export_error_suggests_export_or_other_name():
    save_controller()
    assert "`evoctl export run --name swing --dir out`" in evoctl.verify("run", name="swing", dir="out").problem
    evoctl.export("run", name="swing")
    assert "To check firmware_out/swing.h, set name (--name) to swing" in evoctl.verify("run").problem


def test_chip_check_requires_header():
    export_controller("python")
    assert "no firmware_out/controller.h" in evoctl.verify("run", chip="cortex-m0").problem


def test_each_chip_reports_its_footprint():
    export_controller("c")
    process = run_verify("--json", *(f"--chip={chip}" for chip in UNICORN_CHIPS))
    host, *chips = json.loads(process.stdout)["results"]
    assert process.exit_code == 0
    assert (host["chip"], host["flash_bytes"], host["max_instructions"]) == (None, None, None)
    assert [result["chip"] for result in chips] == UNICORN_CHIPS
    for result in chips:
        assert (result["steps"], result["mean_return"]) == (host["steps"], host["mean_return"])
        assert result["flash_bytes"] > 21 * 4 and result["ram_bytes"] > result["stack_bytes"]
        assert result["max_instructions"] >= result["mean_instructions"] > 21
        assert result["max_cycles"] is None and result["compiler"].startswith("zig")


@pytest.mark.parametrize("name", ["evoctl", "Harness"])
def test_unusual_name_and_directory_are_verified(name):
    save_controller("CartPole-v1", "softmax")
    evoctl.export("run", "c", name=name, dir="my firmware, ü")
    assert evoctl.verify("run", name=name, dir="my firmware, ü", chip="cortex-m4f").ok


def test_chip_specific_fault_fails_only_on_chip():
    export_controller("c")
    edit_export("c", r"obs\[2\]", "(obs[2] * (sizeof(void *) == 4 ? 1.5f : 1.0f))")
    host, chip = evoctl.verify("run", chip="rv32imc").results
    assert host.ok and chip.mismatches and not chip.ok


def test_limits_pass_at_measured_cost_and_fail_below_it():
    export_controller("c")
    result = evoctl.verify("run", chip="cortex-m4f").results[-1]
    flash_bytes = result.flash_bytes
    max_instructions = result.max_instructions
    assert (
        run_verify(
            "--chip=cortex-m4f", f"--max-flash={flash_bytes}", f"--max-instructions={max_instructions}"
        ).exit_code
        == 0
    )
    for flag, actual in (("--max-flash", flash_bytes), ("--max-instructions", max_instructions)):
        process = run_verify("--chip=cortex-m4f", f"{flag}={actual - 1}")
        assert process.exit_code == 1
        assert f"({flag}) allows {actual - 1:,}" in process.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--max-flash 500", "--chip"),
        ("--chip cortex-m0 --max-instructions 0", "at least 1"),
        ("--chip cortex-m4", "Did you mean 'cortex-m4f'"),
    ],
)
def test_invalid_arguments_exit_2(arguments, message):
    process = run_verify(*arguments.split())
    assert process.exit_code == 2 and message in process.stderr


@requires_avr
@pytest.mark.parametrize(("period", "expected_text"), [(0.05, "fits"), (0.0001, "DOES NOT FIT")])
def test_atmega_reports_whether_slowest_step_fits_period(period, expected_text):
    controller = save_controller()
    replace(controller, contract=replace(controller.contract, period=period), provenance={}).save(
        Path("run/controller.json")
    )
    evoctl.export("run", "c")
    process = run_verify("--chip=atmega328p")
    match = re.search(
        rf"cycles a step \(worst ([\d,]+)\); at 16 MHz .* ([\d.]+) ms, which {expected_text}", process.stdout
    )
    assert float(match[2]) == pytest.approx(int(match[1].replace(",", "")) / 16_000, rel=0.01)
    assert process.exit_code == (expected_text != "fits")
    assert ("and the period is 0.1 ms" in process.stderr) == (expected_text != "fits")


@pytest.mark.parametrize("package", ["ziglang", "unicorn", "elftools"])
def test_missing_package_error_names_install_command(package, monkeypatch):
    export_controller("c")
    monkeypatch.setitem(sys.modules, package, None)
    assert re.search(f"package (py)?{package}. Run `pip install", verify_expecting_failure(chip="cortex-m0").problem)


def test_missing_avr_compiler_error_names_install_command(monkeypatch):
    export_controller("c")
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "avr-gcc" else which(name))
    assert "apt install gcc-avr" in verify_expecting_failure(chip="atmega328p").problem


@pytest.mark.parametrize(
    ("chip", "cc", "name"),
    [
        pytest.param(
            "cortex-m4f", "arm-none-eabi-gcc", "arm-none-eabi-gcc", marks=require_programs("arm-none-eabi-gcc")
        ),
        pytest.param(
            "rv32imc", "riscv64-unknown-elf-gcc -flto", "riscv64", marks=require_programs("riscv64-unknown-elf-gcc")
        ),
        pytest.param("cortex-m0", "clang", "clang", marks=require_programs("clang")),
    ],
)
def test_cc_selects_cross_compiler(chip, cc, name):
    export_controller("c")
    summary = evoctl.verify("run", chip=chip, cc=cc)
    assert summary.ok and name in summary.results[-1].compiler


@require_programs("arm-none-eabi-gcc")
def test_cc_optimization_level_is_kept():
    export_controller("c")
    unoptimized, default = (
        evoctl.verify("run", chip="cortex-m4f", cc=f"arm-none-eabi-gcc {level}") for level in ("-O0", "")
    )
    assert unoptimized.results[-1].max_instructions > 2 * default.results[-1].max_instructions


@require_programs("arm-none-eabi-gcc")
def test_unsuitable_compiler_is_rejected():
    export_controller("c")
    assert (
        "Set cc (--cc) to riscv64-unknown-elf-gcc"
        in verify_expecting_failure(chip="rv32imc", cc="arm-none-eabi-gcc").problem
    )
    assert "left no symbols" in verify_expecting_failure(chip="cortex-m0", cc="arm-none-eabi-gcc -s").problem
    assert "set chip (--chip)" in verify_expecting_failure(cc="arm-none-eabi-gcc").problem


def export_stored_controller(name, targets):
    """Export a stored controller without its task, so that only the test sequences check it."""
    controller = Controller.load(STORED_RUNS / name / "controller.json")
    replace(controller, provenance={}).save(Path("run/controller.json"))
    evoctl.export("run", targets)


@pytest.mark.parametrize(
    ("name", "target", "pattern", "replacement"),
    [
        ("pid_float32", "c", r"controller_min\w*\(0.08f, (\w+)\)", r"\1"),
        ("pid_float32", "c", r"-0.08f", "-0.04f"),
        ("pid_float32", "c", "return CONTROLLER_BAD_INPUT", r"state->input1_integral = 0.0f; \g<0>"),
        ("pid_float32", "c", "return CONTROLLER_BAD_RESULT", r"state->input1_integral = 0.0f; \g<0>"),
        ("pid_float32", "python", r"(min\w*)\(\w*0_08,", r"\1(3e38,"),
        ("pid_float32", "python", "self.status = BAD_INPUT", r"\g<0>; self.input1_integral = 0.0"),
        ("pid_int16", "c", " 1374389504", " 687194752"),
        ("pid_int16", "c", "-1374389504", "INT32_MIN"),
        ("pid_int16", "c", "return CONTROLLER_BAD_INPUT", r"state->input1_integral = 0; \g<0>"),
        ("pid_int16", "python", "-1374389504", "-687194752"),
    ],
)
def test_changed_integrator_fails(name, target, pattern, replacement):
    export_stored_controller(name, target)
    edit_export(target, pattern, replacement)
    assert verify_expecting_failure().mismatches


def test_state_limit_that_takes_100_000_steps_to_reach_is_checked():
    def law(x, gain=evoctl.Tunable(0.5, range=(0, 2)), level=evoctl.Memory(0.0)):
        return {"u": gain * level, "level": np.minimum(level + 3e-5 * np.clip(x, -1, 1), 3.0)}

    law_contract = Contract((Input("x", -1.0, 1.0),), (Output("u", -2.0, 2.0, 0.0),), 1e-5)
    architecture = trace_architecture(partial(trace_custom_law, law), Spec("law"), law_contract)
    architecture.create_controller(architecture.space.start).save(Path("run/controller.json"))
    evoctl.export("run")
    assert evoctl.verify("run").ok
    for target in FILES:
        edit_export(target, r"\b3\.0(?!\d)", "4.0")
    assert ["already held" in result.problem for result in evoctl.verify("run").results] == [True, True]


@pytest.mark.parametrize(
    ("target", "pattern", "replacement", "name"),
    [
        ("c", "2000UL", "2001UL", "CONTROLLER_PERIOD_US is 2001"),
        ("c", "#define CONTROLLER_PERIOD_US 2000UL", "", "CONTROLLER_PERIOD_US is None"),
        ("c", r"INT32_C\(262144\)", "131072", "CONTROLLER_OBS1_SCALE is 131072"),
        ("c", r"INT32_C\(2048\)", "2048.5f", "CONTROLLER_ACT0_SCALE is 2048.5"),
        ("c", "BAD_RESULT = 2", "BAD_RESULT = 3", "CONTROLLER_BAD_RESULT is 3"),
        ("python", "PERIOD_S = 0.002", "PERIOD_S = 0.02", "PERIOD_S is 0.02"),
        ("python", r"ACT_SCALES = \[2048", "ACT_SCALES = [1024", "ACT_SCALES is [1024]"),
        ("python", "N_ACT = 1", "N_ACT = 2", "N_ACT is 2"),
    ],
)
def test_changed_published_constant_fails(target, pattern, replacement, name):
    export_stored_controller("pid_int16", target)
    edit_export(target, pattern, replacement)
    assert name in verify_expecting_failure().problem


@pytest.mark.parametrize("path", [*FILES.values(), LIBRARY / "src/controller.h", LIBRARY / "library.properties"])
def test_edit_is_reported_and_file_is_still_run(path):
    export_stored_controller("linear_float32", list(TARGETS))
    path.write_text(path.read_text() + ("// note\n" if path.suffix == ".h" else "# note\n"))
    process = run_verify("--json")
    (failed,) = (result for result in json.loads(process.stdout)["results"] if result["problem"])
    assert process.exit_code == 1 and f"{path} was edited" in process.stderr
    assert (failed["file"], failed["edited"], failed["mismatches"]) == (str(path), True, 0)
    assert bool(failed["steps"]) == (path.suffix != ".properties")


def test_edited_sketch_is_reported_and_does_not_fail():
    export_stored_controller("linear_float32", "arduino")
    sketch = LIBRARY / "examples/ControlLoop/ControlLoop.ino"
    sketch.write_text(sketch.read_text().replace("0.0f", "analogRead(A0)"))
    process = run_verify()
    assert process.exit_code == 0 and f"{sketch} has been edited" in process.stderr


def test_stale_arduino_library_fails():
    export_controller("arduino")
    export_controller("c", seed=1)
    header, library_header, link_header, properties = evoctl.verify("run").results
    assert header.ok and not link_header.ok and not properties.ok
    assert re.search("src/controller.h is stale.*`evoctl export run --target arduino`", library_header.problem)


def test_foreign_module_is_not_executed():
    export_controller("c")
    FILES["python"].write_text("open('executed', 'w').close()\n")
    assert "was not made by evoctl" in verify_expecting_failure().problem
    assert not Path("executed").exists()


@pytest.mark.parametrize("name", ["pid_float32", "pid_int16"])
def test_export_without_checksum_is_checked_by_differential_test(name):
    export_stored_controller(name, "c")
    shutil.copytree(STORED_EXPORTS / name, "firmware_out", dirs_exist_ok=True)
    assert [(result.ok, result.edited) for result in evoctl.verify("run").results] == [(True, None)] * 2
    FILES["c"].write_text(re.sub(r"\b(0.08f|1374389504)", r"(\1 / 2)", FILES["c"].read_text()))
    assert evoctl.verify("run").results[0].mismatches


def test_integer_controller_reports_both_steps():
    export_stored_controller("linear_int16", "c")
    instruction_counts = dict(
        re.findall(r"cortex-m0, (step.*?): .* ([\d,]+) instructions", run_verify("--chip=cortex-m0").stdout)
    )
    assert int(instruction_counts["step (on floats)"].replace(",", "")) > 2 * int(instruction_counts["step_fixed"])
