import json
import shutil
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from click.testing import CliRunner

import evoctl as ev
from evoctl.analysis.study import BASELINE_GENERATIONS
from evoctl.cli.report import report_command
from evoctl.errors import InputError
from evoctl.workflows import report as workflow
from evoctl.workflows.report import report

MARKUP = '<script>alert("x")</script> & {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.attributes = []
        self.text = ""
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


class Oven(ev.Plant):
    dt = 1.0
    duration = 60.0
    success_window = 10.0
    loss = ev.Param(0.2, spread=0.2, unit=MARKUP)
    heat = ev.State()
    goal = ev.Setpoint((1, 3))
    setpoint = ev.Sensor((0, 4))
    measured = ev.Sensor((0, 4), tracks="setpoint", unit=MARKUP, description=MARKUP)
    power = ev.Actuator((0, 2), unit=MARKUP, delay=1.0)

    def dynamics(self):
        return {"heat": self.power - self.loss * self.heat}

    def measure(self):
        return {"setpoint": self.goal, "measured": self.heat}

    def cost(self):
        return abs(self.goal - self.heat)

    def succeeded(self):
        return abs(self.goal - self.heat) < 0.1


@pytest.fixture(autouse=True)
def disable_footprint(monkeypatch):
    """Cross-compiling is slow, so only the tests of the footprint do it."""
    monkeypatch.setattr(workflow, "FOOTPRINT_CHIPS", ())


@pytest.fixture(autouse=True)
def shorten_baseline_tuning(monkeypatch):
    for label in BASELINE_GENERATIONS:
        monkeypatch.setitem(BASELINE_GENERATIONS, label, 12)


@pytest.fixture(scope="module")
def cartpole_run(tmp_path_factory):
    return ev.train("CartPole-v1", max_steps=30, generations=3, workers=1, out=tmp_path_factory.mktemp("cart")).run


@pytest.mark.slow
def test_plant_report_has_all_sections_and_winning_baseline_first(workdir):
    run = ev.train(Oven, controller="linear", generations=2, workers=1)
    result = report(run, task=Oven, episodes=50, seed=7)
    page = Page(result.file)
    evaluation = ev.evaluate(run, task=Oven, episodes=50, seed=7)
    evolved = result.controllers["Evolved"]
    assert result.file == run.run / "report.html"
    assert (evolved.mean_return, evolved.success_rate) == (
        pytest.approx(evaluation.mean_return),
        evaluation.success_rate,
    )
    assert result.winner == max(result.controllers, key=lambda name: result.controllers[name].mean_return) != "Evolved"
    order = [result.verdict[0], "Settling time", "Overshoot", "Steady error", "Effort", "Chatter", "in saturation"]
    order += ["Phase margin", "Bode plot", "Stress cases", "Worst case", "Closed loop"]
    order += ["Sweeps", "added delay", "Learning curve", "PID gains"]
    positions = [page.text.index(part, page.text.index("weights")) for part in order]
    assert positions == sorted(positions)
    robustness = ev.evaluate(run, task=Oven, episodes=50, seed=7, stress=True, worst_case=True)
    assert result.stress == robustness.stress
    assert result.worst_case.inputs == robustness.worst_case.inputs
    assert result.margins[0].nominal == robustness.margins[0].nominal
    assert list(result.baseline_stress) == list(result.baseline_margins) == ["PID", "LQR"]
    assert f"Steady error ({MARKUP})" in page.text
    assert not page.tags & {"script", "img", "link", "iframe"}
    assert not [value for name, value in page.attributes if name in ("src", "href") or "nan" in value]


def test_plant_with_many_sensors_gets_no_baselines(workdir, monkeypatch):
    monkeypatch.setattr("evoctl.analysis.study._MAX_BASELINE_SENSOR_COUNT", 1)
    result = report(ev.train(Oven, controller="linear", generations=1, stress=False, workers=1), task=Oven, episodes=5)
    assert (list(result.controllers), result.winner) == (["Evolved"], None)
    assert "tunes no PID for 2 sensors" in Page(result.file).text


def test_long_deterministic_episodes_are_scored_in_full(workdir, monkeypatch):
    for module in ("trajectories", "study"):
        monkeypatch.setattr(f"evoctl.analysis.{module}.MAX_RECORDED_STEPS", 200)
    result = report(ev.train("pole1", max_steps=1000, workers=1))
    assert result.episodes == 1
    assert {performance.mean_return for performance in result.controllers.values()} == {1000}
    assert any("first 200" in note for note in result.notes)


@pytest.mark.parametrize(("task", "precision"), [("Pendulum-v1", "int8"), ("FrozenLake-v1", "float32")])
def test_gymnasium_task_is_measured_in_its_environment(workdir, task, precision):
    run = ev.train(task, controller="linear", precision=precision, max_steps=20, generations=2, workers=1)
    result = report(run, episodes=10)
    assert (list(result.controllers), result.winner, result.sweeps[0].name) == (["Evolved"], None, "added delay")
    assert result.controllers["Evolved"].mean_return == pytest.approx(ev.evaluate(run, episodes=10).mean_return)
    assert f"{precision} weights" in Page(result.file).text


def test_fitted_run_without_task_reports_fit_and_footprint(workdir, monkeypatch):
    pytest.importorskip("unicorn")
    monkeypatch.setattr(workflow, "FOOTPRINT_CHIPS", ("cortex-m4f",))
    x = np.linspace(0, 1, 50)
    np.savetxt("log.csv", np.column_stack([x, 2 * x]), delimiter=",", header="<b>x</b>,y", comments="")
    result = report(ev.fit("log.csv", controller="linear", outputs="y"))
    page = Page(result.file)
    assert (result.task, result.controllers) == (None, {})
    assert f"{result.footprint[0].flash_bytes} B of flash" in page.text
    assert "RMS error" in page.text
    assert "y against <b>x</b>" in page.text


def test_missing_tools_and_damaged_history_produce_notes(cartpole_run, workdir, monkeypatch):
    monkeypatch.setattr(workflow, "FOOTPRINT_CHIPS", ("cortex-m0",))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    shutil.copytree(cartpole_run, "run")
    (workdir / "run/history.csv").write_text("generation\n1\n")
    text = Page(report("run", episodes=3).file).text
    assert "The footprint on cortex-m0 was not measured" in text
    assert "history.csv is damaged" in text


def test_only_existing_report_is_overwritten(cartpole_run, workdir):
    (workdir / "notes.html").write_text("<p>Notes on my evoctl report</p>")
    for out in ("notes.html", cartpole_run, cartpole_run / "controller.json"):
        with pytest.raises(InputError, match="left alone"):
            report(cartpole_run, out=out)
    assert (workdir / "notes.html").read_text() == "<p>Notes on my evoctl report</p>"
    with pytest.raises(InputError, match="is a web page"):
        report(cartpole_run, out="report.pdf")
    report(cartpole_run, out="new/page.html", episodes=3)
    invocation = CliRunner().invoke(
        report_command, [str(cartpole_run), "--out", "new/page.html", "--episodes", "4", "--json"]
    )
    assert json.loads(invocation.stdout)["episodes"] == 4
    assert "On 4 episodes" in Page(workdir / "new/page.html").text
