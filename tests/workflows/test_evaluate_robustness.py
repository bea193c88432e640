import json
import shlex
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import evoctl as ev
from evoctl.analysis.episode_file import EpisodeInputs, list_conditions
from evoctl.analysis.worst_case import find_worst_case
from evoctl.cli.evaluate import eval_command
from evoctl.controllers.architecture import build_architecture, quantize_architecture
from evoctl.errors import InputError
from evoctl.plants.stress import CASES
from evoctl.tasks.loading import create_plant_task


class Loaded(ev.Plant):
    """With u = -k x, the steady state is load / (gain k). No controller holds a load above the gain."""

    dt = 1.0
    duration = 40.0
    success_window = 5.0
    gain = ev.Param(1.0, range=(0.8, 1.2))
    load = ev.Param(0.1, std=0.05, unit="N")
    x = ev.State(range=(0, 0.1))
    position = ev.Sensor((-1, 1), noise=1e-4)
    force = ev.Actuator((-1, 1))

    def advance(self):
        return {"x": self.x + self.gain * self.force + self.load}

    def measure(self):
        return {"position": self.x}

    def cost(self):
        return abs(self.x)

    def succeeded(self):
        return abs(self.x) < 0.6


@pytest.fixture(scope="module")
def trained_servo(tmp_path_factory):
    return ev.train(
        "servo", controller="linear", generations=3, stress=False, workers=1, out=tmp_path_factory.mktemp("servo")
    ).run


@pytest.fixture
def servo_run(trained_servo, workdir):
    return shutil.copytree(trained_servo, "run")


@pytest.mark.parametrize(
    ("load", "precision", "is_impossible"), [(0.1, "float32", False), (0.1, "int16", False), (0.75, "float32", True)]
)
def test_worst_case_is_at_limits_and_specialist_tells_whether_it_is_impossible(load, precision, is_impossible):
    plant = Loaded().with_hardware({"params": {"load": {"value": load, "std": 0.05}}})
    task = create_plant_task("loaded", plant)
    architecture = quantize_architecture(build_architecture("pid", task.contract), precision)
    controller = architecture.create_controller(np.array([0.5, 0, 0]))
    worst_case = find_worst_case(controller, task, task.reference_simulation, 0)
    assert (worst_case.inputs.values["gain"], worst_case.inputs.values["load"]) == pytest.approx(
        (0.8, load + 0.15), abs=1e-3
    )
    assert worst_case.failed
    assert worst_case.specialist_failed is is_impossible


def test_episode_keeps_its_values_when_ranges_change():
    inputs = EpisodeInputs(7, {"gain": 0.9, "load": 0.2, "x": 0.05})
    simulation = Loaded().with_hardware({"params": {"gain": {"range": (1, 3)}}}).simulation
    conditions = list_conditions(simulation, inputs.to_samples(simulation))
    assert {item.name: item.values[0] for item in conditions} == pytest.approx(inputs.values)


@pytest.mark.slow
def test_printed_replay_command_repeats_worst_case_exactly(servo_run):
    output = CliRunner().invoke(eval_command, [servo_run, "--worst-case", "--episodes", "2"]).stdout
    assert "rad/s/V" in output
    replay = CliRunner().invoke(eval_command, [*shlex.split(output.splitlines()[-1])[3:], "--json"])
    result = ev.evaluate(servo_run, worst_case=True)
    assert json.loads(replay.stdout)["mean_return"] == result.worst_case.episode_return < result.mean_return
    rewards = np.loadtxt("worst_case.csv", delimiter=",", skiprows=1)[:, 2]
    assert rewards.sum() == pytest.approx(result.worst_case.episode_return)

    path = result.worst_case.file
    edited_text = path.read_text().replace("noise_key = ", "noise_key = 1 # ")
    path.write_text(edited_text)
    assert ev.evaluate(servo_run, episode=path).mean_return != result.worst_case.episode_return
    with pytest.raises(InputError, match="left alone"):
        ev.evaluate(servo_run, worst_case=True)
    assert path.read_text() == edited_text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[", "Cannot replay"),
        ("task = 'servo'", "must have a noise_key"),
        ("noise_key = -1", "noise_key"),
        ("noise_key = 1\n[values]\ngain = 1.5", "also samples lag"),
        ("noise_key = 1\n[values]\ngain = 1.5\nlag = nan", "lag"),
        ("noise_key = 1\n[values]\nmass = 1.5", "mass"),
        ("noise_key = 1\n[values]\nangle = 1.5", "'angle' is constant"),
    ],
)
def test_invalid_episode_file_is_refused(servo_run, workdir, text, message):
    (workdir / "episode.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        ev.evaluate(servo_run, episode="episode.toml")


def test_json_has_margins_and_default_stress_cases_for_run_without_stress(servo_run):
    result = json.loads(CliRunner().invoke(eval_command, [servo_run, "--stress", "--episodes", "5", "--json"]).stdout)
    assert [score["case"] for score in result["stress"]] == list(CASES)
    returns = {score["case"]: score["mean_return"] for score in result["stress"]}
    assert returns["delay"] != returns["sensors"] == pytest.approx(result["mean_return"])  # servo has no noise or bias
    (margins,) = result["margins"]
    assert margins.keys() >= {"actuator", "gain_margin_db", "phase_margin_deg", "delay_margin_s", "peak_sensitivity"}


def test_gymnasium_task_has_no_margins_and_refuses_plant_options(workdir):
    run = ev.train("CartPole-v1", max_steps=10, generations=1, workers=1)
    assert ev.evaluate(run, episodes=1).margins == []
    for options in ({"stress": True}, {"worst_case": True}, {"episode": "episode.toml"}):
        with pytest.raises(InputError, match="is a Gymnasium environment"):
            ev.evaluate(run, **options)
