"""The examples in docs/firmware.md, run exactly as documented."""

import re
import subprocess
from pathlib import Path

from evoctl.codegen.c import render_c_header
from evoctl.codegen.python import render_python_module
from evoctl.files import write_atomically
from evoctl.verification.chips import CHIPS
from tests.support.targets import STRICT, make_contract, make_random_controller
from tests.verification.tools import require_programs

PAGE = (Path(__file__).parents[2] / "docs/firmware.md").read_text()

MAIN = """
#include <stdbool.h>
bool control_start(void);
bool control_tick(void);
void read_sensors(float *obs) { obs[0] = obs[1] = obs[2] = *(volatile float *)0x40000000; }
void drive_actuators(const float *act) { *(volatile float *)0x40000004 = act[0]; }
int main(void) { return control_start() && control_tick(); }
"""

BOARD_IO = """
readings = iter([0.5, 1.0, float("nan")])
read_sensors = lambda: [next(readings)] * 3
drive_actuators = print
"""


def get_example(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


@require_programs("cmake", "make", "arm-none-eabi-gcc")
def test_cmake_project_builds_for_cortex_m4f(tmp_path):
    project = "cmake_minimum_required(VERSION 3.20)\nproject(app C)\nadd_executable(app main.c)\n"
    for name, text in {
        "CMakeLists.txt": project + get_example("cmake"),
        "main.c": MAIN,
        "control.c": get_example("c"),
        "firmware_out/controller.h": render_c_header(make_random_controller("rnn:4", make_contract()), "controller"),
    }.items():
        write_atomically(tmp_path / name, text)
    flags = f"-DCMAKE_C_FLAGS={CHIPS['cortex-m4f'].flags} -Os --specs=nosys.specs {STRICT}"
    toolchain = ["-DCMAKE_SYSTEM_NAME=Generic", "-DCMAKE_C_COMPILER=arm-none-eabi-gcc", flags]
    subprocess.run(["cmake", "-B", "build", *toolchain], cwd=tmp_path, check=True)
    subprocess.run(["cmake", "--build", "build"], cwd=tmp_path, check=True)
    assert b"control_tick" in (tmp_path / "build/app").read_bytes()


@require_programs("micropython")
def test_micropython_loop_stops_at_fault_with_fallback_action(tmp_path):
    (tmp_path / "controller.py").write_text(
        render_python_module(make_random_controller("mlp:4", make_contract()), "controller")
    )
    (tmp_path / "board_io.py").write_text(BOARD_IO)
    output = subprocess.check_output(["micropython", "-c", get_example("python")], cwd=tmp_path, text=True, timeout=30)
    first, second, fallback = (line for line in output.splitlines() if line != "overrun")
    assert first != second and fallback == "[0.0]"
