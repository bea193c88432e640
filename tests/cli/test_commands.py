"""The output and the exit status of the commands."""

import json
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from evoctl.cli.main import main

pytestmark = pytest.mark.usefixtures("workdir")

ENVIRONMENT = """
import pathlib
import gymnasium

pathlib.Path("imported").touch()
print("import output")

def make():
    print("factory output")
    return gymnasium.make("CartPole-v1")
"""


def run_command(line, status=0):
    """Run the command `line`, assert that it exits with `status`, and return the result."""
    result = CliRunner().invoke(main, line, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_json_command(line, status=0):
    return json.loads(run_command(f"{line} --json", status).stdout)


def test_train_export_verify_eval_and_list_use_last_run(workdir):
    trained = run_json_command("train")
    assert {"weights", "generations", "evaluations", "steps", "seconds"} < set(trained)
    assert (trained["run"], trained["mean_return"], trained["solved"]) == ("runs/001-CartPole-v1", 500, True)
    assert "runs/001-CartPole-v1" in run_command("export --target c").stderr
    run_command("export --target python")
    assert {path.name for path in (workdir / "firmware_out").iterdir()} == {"controller.h", "controller.py"}
    verified = run_json_command("verify")
    assert verified["ok"]
    assert [(result["target"], result["mismatches"], result["mean_return"]) for result in verified["results"]] == [
        ("c", 0, 500),
        ("python", 0, 500),
    ]
    assert (
        run_json_command("eval --episodes 3").items() >= {"episodes": 3, "mean_return": 500, "success_rate": 1}.items()
    )
    assert "runs/001-CartPole-v1" in run_command("list").stdout


def test_missed_target_exits_1_and_saves_best_controller():
    assert run_json_command("train Pendulum-v1 --generations 2 --stop-at 0 --out saved_run --export", status=1)[
        "missed_target"
    ]
    run_command("eval saved_run --episodes 1")


def test_existing_run_is_not_overwritten(workdir):
    run_command("train --generations 1 --out saved_run")
    before = (workdir / "saved_run/controller.json").read_bytes()
    assert "overwrites no run" in run_command("train --generations 1 --seed 1 --out saved_run", status=2).stderr
    assert (workdir / "saved_run/controller.json").read_bytes() == before


def test_opening_run_imports_task_only_when_named(workdir):
    (workdir / "rig.py").write_text(ENVIRONMENT)
    run_json_command("train rig.py:make --generations 1")
    (workdir / "imported").unlink()
    (workdir / "rig.py").write_text(ENVIRONMENT + "# changed\n")
    run_command("export")
    assert "evoctl eval runs/001-make --task rig.py:make" in run_command("eval", status=2).stderr
    assert not (workdir / "imported").exists()
    (workdir / "evoctl.toml").write_text('task = "rig.py:make"')
    assert run_json_command("verify")["ok"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train cartpole-v1", "Did you mean 'CartPole-v1'"),
        ("train nowhere:Env-v0", "not installed"),
        ("train missing.py:Rig", "no file missing.py"),
        ("train broken.py", "broken.py:Name"),
        ("train broken.py:Rig", "broken.py, line 2: 1 / 0"),
        ("train ''", "task is empty"),
        ("train --start-from ''", "start_from is empty"),
        ("train --population 0", "from 1 to 100,000"),
        ("train --optimizer swarm", "Choose from"),
        ("train --config missing.toml", "Could not read"),
        ("eval", "Run `evoctl train` first"),
        ("export nowhere --target c", "is not a run"),
    ],
)
def test_bad_input_exits_2_and_creates_no_run(line, message, workdir):
    (workdir / "broken.py").write_text("import math\n1 / 0\n")
    assert message in run_command(line, status=2).stderr
    assert not (workdir / "runs").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"program"', '"pro', "is damaged"),
        ('"weights": {', '"lost": {', "it has no 'weights'"),
        ('"op": "mul"', '"op": "system"', "operation 'system' is unknown"),
        ('"gains": [', '"gains": [1.0, ', "weights"),
        ('"version": 1', '"version": 99', "Upgrade evoctl"),
    ],
)
def test_corrupt_controller_file_exits_2(old, new, message, workdir):
    run_command("train --generations 1 --max-steps 5 --out saved_run")
    path = workdir / "saved_run/controller.json"
    path.write_text(path.read_text().replace(old, new))
    assert message in run_command("export saved_run", status=2).stderr


def test_sigint_saves_best_controller():
    command = [sys.executable, "-m", "evoctl", "train", "Pendulum-v1", "--time", "200", "--json"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert "generation 1" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        result = json.loads(process.communicate(timeout=60)[0])
    assert result["stopped"] == "was interrupted"
    run_command(f"eval {result['run']} --episodes 1")


def test_cli_import_loads_no_heavy_library():
    code = "import sys, evoctl.cli.main; print({'numpy', 'gymnasium', 'llvmlite', 'rich', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_start_from_imports_task_only_when_named(workdir):
    (workdir / "rig.py").write_text(ENVIRONMENT)
    run_command("train rig.py:make --generations 1 --max-steps 5 --workers 1 --out first")
    (workdir / "imported").unlink()
    (workdir / "rig.py").write_text(ENVIRONMENT + "# changed\n")
    assert "evoctl train --start-from first rig.py:make" in run_command("train --start-from first", status=2).stderr
    assert not (workdir / "imported").exists()


def test_output_names_settings_file_and_default_run(workdir):
    (workdir / "evoctl.toml").write_text('task = "servo"\ngenerations = 1\n[actuators.all]\ndelay = 0.02')
    configured_task_output = run_command("train --max-steps 5 --controller pid").stderr
    assert "Using generations, actuators from evoctl.toml." in configured_task_output
    other_task_output = run_command("train Pendulum-v1 --max-steps 5 --out best").stderr
    assert "Not using actuators from evoctl.toml, which names the task servo" in other_task_output
    assert "Using the last finished run, best" in run_command("export").stderr
    assert list(run_json_command("list")["runs"]) == ["runs/001-servo", "best"]
