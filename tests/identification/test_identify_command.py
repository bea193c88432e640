"""`evoctl identify` as users run it, and the examples."""

import json
import runpy
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from pytest import approx

import evoctl as ev
from evoctl.cli.main import main
from evoctl.runs.settings import load_settings
from evoctl.tasks.loading import load_task
from tests.identification import rigs

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples"


def run_identify(*arguments):
    return CliRunner().invoke(main, ["identify", *arguments], catch_exceptions=False)


@pytest.fixture
def oven_arguments(save_log):
    shutil.copy(rigs.__file__, "oven.py")
    return "oven.py:Oven", save_log(rigs.create_oven_log(0.5 * np.arange(200), delay=1.0))


def test_written_config_loads_fitted_values(oven_arguments):
    result = json.loads(run_identify(*oven_arguments, "--out", "models/oven.toml", "--json").stdout)
    assert result["test_rmse"] == approx(0.1, rel=0.3)
    assert Path(result["plot"]).read_bytes().startswith(b"\x89PNG")
    assert tomllib.loads(Path("models/oven.toml").read_text())["task"] == "../oven.py:Oven"

    settings = load_settings("models/oven.toml", {})
    simulation = load_task(settings.task, hardware=settings.hardware).training_simulation
    assert simulation.model.params["gain"].value == result["params"]["gain"]["value"] == approx(1.6, rel=0.01)
    assert simulation.model.params["lag"].sampling_range == approx(result["params"]["lag"]["training_range"], rel=0.001)
    assert simulation.model.params["heat_cost"].sampling_range is None
    assert simulation.model.actuators["heat"].delay == approx(1, abs=0.05)


def test_only_unedited_generated_files_are_replaced(oven_arguments):
    first_result = run_identify(*oven_arguments, "--plot", "fit.svg")
    assert (
        "held out (60 rows)" in first_result.stdout and "No logged sensor depends on heat_cost" in first_result.stdout
    )
    assert run_identify(*oven_arguments, "--plot", "fit.svg").exit_code == 0
    edited_config = "seed = 3\n".join(Path("identified.toml").read_text().partition("task")[::2])
    for name, content, flags in (
        ("identified.toml", edited_config, []),
        ("user.png", "a photo", ["--out", "user.toml"]),
    ):
        Path(name).write_text(content)
        result = run_identify(*oven_arguments, *flags)
        assert (result.exit_code, Path(name).read_text()) == (2, content)
        assert "left alone" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--column temp", "SIGNAL=COL"),
        ("--fit gian", "Did you mean 'gain'"),
        ("--fix heat.dealy", "Did you mean 'heat.delay'"),
        ("--bounds gain=2", "two finite numbers"),
        ("--bounds gain=a:b", "as in gain=0.5:2"),
        ("--bounds heat.delay=-1:2", "within 0 to 50000 s"),
        ("--holdout 30", "such as 0.3"),
        ("--holdout 0.99", "smaller --holdout"),
        ("--period 0", "period, in seconds, must be"),
        ("--period 1 --time-column time", "not both"),
        ("--test log.csv --warm-up 200", "leaves none"),
        ("--test missing.csv", "missing.csv"),
        ("--out fit.png", "ends in .toml"),
    ],
)
def test_invalid_flags_exit_2_without_output(oven_arguments, flags, message):
    result = run_identify(*oven_arguments, *flags.split())
    assert result.exit_code == 2
    assert message in result.stderr
    assert not list(Path().glob("identified.*"))


def test_reversed_sign_exits_1_and_preserves_existing_files(oven_arguments, save_log):
    run_identify(*oven_arguments, "--plot", "fit.svg")
    previous_contents = [Path(name).read_bytes() for name in ("identified.toml", "fit.svg")]
    save_log(rigs.create_oven_log(0.5 * np.arange(100), gain=-1.6))
    result = run_identify(*oven_arguments, "--plot", "fit.svg", "--fix", "delay,start")
    assert result.exit_code == 1
    assert "is reversed" in result.stderr
    assert [Path(name).read_bytes() for name in ("identified.toml", "fit.svg")] == previous_contents
    assert Path("fit.failed.svg").exists()


def test_non_plant_task_is_rejected(oven_arguments):
    assert "Pass a Plant" in run_identify("Pendulum-v1", oven_arguments[1]).stderr
    assert "Pass the plant first" in run_identify(*reversed(oven_arguments)).stderr


@pytest.mark.slow
def test_two_heaters_example_recovers_parameters_and_controls_plant(workdir):
    example = runpy.run_path(str(EXAMPLE_DIRECTORY / "two_heaters.py"), run_name="__main__")
    model = example["model"]
    true_params = example["true_params"]
    assert {name: model.params[name].value for name in true_params} == approx(true_params, rel=0.03)
    assert model.test_rmse == approx(0.1, rel=0.15)
    # Evaluate with the true parameters, which training did not use.
    assert ev.evaluate(example["trained"], task=example["TwoHeaters"](**true_params), episodes=20).success_rate >= 0.9


def test_tanks_example_recovers_parameters(workdir):
    example = runpy.run_path(str(EXAMPLE_DIRECTORY / "tanks.py"), run_name="__main__")
    model = example["model"]
    true_params = example["true_params"]
    assert {name: model.params[name].value for name in true_params} == approx(true_params, rel=0.05)
    assert model.test_rmse == approx(0.02, rel=0.25)


@pytest.mark.parametrize(("task", "noise"), [("oven.py:Oven", 0.25), ("servo", None)])
def test_overrides_in_matching_settings_are_applied_and_saved(oven_arguments, task, noise):
    tables = "[params.gain]\nvalue = 1.25\nrange = [1, 2]\n[sensors.all]\nnoise = 0.25"
    Path("evoctl.toml").write_text(f'task = "{task}"\n{tables}')
    result = ev.identify(*oven_arguments, plot="identified.svg")
    assert (result.params["gain"].declared == 1.25) == bool(noise)
    assert not result.warnings
    assert load_settings(result, {}).hardware.get("sensors", {}).get("all", {}).get("noise") == noise
