"""Parsing and validation of settings files."""

import subprocess
import sys

import pytest

from evoctl.errors import InputError
from evoctl.runs.settings import Settings, load_settings

EXPECTED_SETTINGS = Settings(task="Pendulum-v1", seed=3, stop_at=-200.0, optimizer="pso")


@pytest.mark.parametrize(
    "text",
    [
        'task = "Pendulum-v1"\nseed = 3\nstop_at = -200\noptimizer = "pso"',
        "\ufeff# mine\r\n\r\nTask = \"Pendulum-v1 \"\r\nSEED = 3.0\r\nstop-at = -2e2\r\noptimizer = 'PSO'\r\n",
        '[train]\ntask = "Pendulum-v1"\nseed = 3\nstop_at = -200\noptimizer = "pso"',
    ],
)
def test_equivalent_spellings_give_same_settings(text, workdir):
    (workdir / "evoctl.toml").write_bytes(text.encode())
    assert load_settings(None, {}) == EXPECTED_SETTINGS


def test_flags_override_file(workdir):
    (workdir / "evoctl.toml").write_text("seed = 3\npopulation = 9")
    assert load_settings(None, {"seed": 0, "population": None}) == Settings(seed=0, population=9)


def test_paths_are_relative_to_file(workdir):
    (workdir / "rig").mkdir()
    (workdir / "rig/custom.toml").write_text('task = "plant.py:Rig"')
    assert load_settings("rig/custom.toml", {}).task == "rig/plant.py:Rig"


def test_toml_round_trip(workdir):
    settings = Settings(task='a "b" \\ é', time=0.5, optimizer_options={"cmaes": {"active": False, "min_step": 0.1}})
    (workdir / "saved.toml").write_text(settings.to_toml(workdir), encoding="utf-8")
    assert load_settings("saved.toml", {}) == settings


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"populaton = 3", "Did you mean 'population'"),
        (b'seed = "x"', "whole number"),
        (b"seed = true", "whole number"),
        (b"seed = 1\nSeed = 2", "given twice"),
        (b"generations = 0", "at least 1"),
        (b"time = nan", "must be a number"),
        (b'task = " "', "task is empty"),
        (b"task = 3", "must be text"),
        (b"task = Pendulum-v1", "not valid TOML"),
        (b'optimizer = "cma"', "Did you mean 'cmaes'"),
        ("seed = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_file_reports_cause(text, cause, workdir):
    (workdir / "evoctl.toml").write_bytes(text)
    with pytest.raises(InputError, match=f"evoctl.toml.*{cause}"):
        load_settings(None, {})


def test_reading_settings_and_runs_imports_no_simulator(workdir):
    (workdir / "evoctl.toml").write_text('task = "servo"\n[sensors.all]\nnoise = 0.1\n[cmaes]\nmin_step = 0.1')
    code = "import sys, evoctl.runs.run, evoctl.runs.settings as s; s.read_config(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"gymnasium", "llvmlite"} & set(modules)
