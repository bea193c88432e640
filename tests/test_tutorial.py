"""The tutorial and `evoctl init`, run exactly as documented."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import evoctl
from evoctl.cli.main import main
from evoctl.runs.run import open_run
from tests.support.targets import STRICT, KernelTarget

TUTORIAL = (Path(__file__).parent.parent / "docs/tutorial.md").read_text(encoding="utf-8")


def get_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TUTORIAL, re.DOTALL)


def run_command(line):
    result = CliRunner().invoke(main, line.removeprefix("evoctl "), catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.slow
@pytest.mark.slow
def test_tutorial_produces_working_firmware(workdir):
    for files, language in ((["beam.py", "rig.py"], "python"), (["evoctl.toml"], "toml"), (["control.c"], "c")):
        for file, text in zip(files, get_code_blocks(language), strict=True):
            (workdir / file).write_text(text, encoding="utf-8")
    for line in "".join(get_code_blocks("sh")).splitlines():
        run_command(line)
    assert not re.search(
        r"The (PID|LQR)[^.]* beats? ", (workdir / "runs/002-Beam/report.html").read_text(encoding="utf-8")
    )
    assert evoctl.evaluate().success_rate > 0.95
    # Without the float interface, so that only step_fixed can be called.
    flags = [*STRICT.split(), "-Ifirmware_out", "-DBEAM_CONTROL_FIXED_ONLY", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "control.c", "-o", "control.so"], check=True)
    firmware = ctypes.CDLL(workdir / "control.so")
    firmware.control_start()
    (expected_tilt,) = KernelTarget(open_run("runs/003-Beam").controller).step([0.012, 0.01])[1]
    assert firmware.control_tick(12, 10) == pytest.approx(1000 * expected_tilt, abs=1.5)


@pytest.mark.slow
def test_new_project_trains_unchanged_and_passes_its_tests(workdir, monkeypatch):
    run_command("init rig")
    monkeypatch.chdir("rig")
    assert CliRunner().invoke(main, "init").exit_code == 2
    run_command("train --generations 60 --export")
    pytest_command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "rig/test_sil.py"]
    assert "2 passed" in subprocess.run(pytest_command, cwd=workdir, capture_output=True, text=True).stdout
