"""Comparison of a controller's signals and period with those of a task."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import evoctl
from evoctl.contract import Contract, Input, Output, check_compatible, copy_labels
from evoctl.runs.run import open_run
from evoctl.validation import JsonNode

BUDGET = {"generations": 1, "population": 4, "episodes": 1, "max_steps": 5, "workers": 1}
PLANT = """
import evoctl as ev

class Cart(ev.Plant):
    dt = 0.1
    duration = 1.0
    x = ev.State(range=(-1, 1))
    v = ev.State(range=(-1, 1))
    position = ev.Sensor((-1, 1), unit="m")
    speed = ev.Sensor((-1, 1), unit="m/s")
    force = ev.Actuator((-1, 1), unit="N")

    def dynamics(self):
        return {"x": self.v, "v": self.force}

    def measure(self):
        return {"position": self.x, "speed": self.v}

    def cost(self):
        return self.x**2
"""
POSITION_LINE, SPEED_LINE = (line for line in PLANT.splitlines(keepends=True) if "Sensor" in line)


def build_contract(text, period=None):
    """Build a contract from `name:unit` items with commas between them, of which the last is the output."""
    *inputs, output = (item.partition(":")[::2] for item in text.split(","))
    return Contract(
        tuple(Input(name, -1, 1, unit) for name, unit in inputs), (Output(output[0], -1, 1, 0, output[1]),), period
    )


@pytest.mark.parametrize(
    ("controller", "task", "message"),
    [
        ("a,b,u", "b,a,u", "input 0 is 'a' in the controller and 'b' in the task (the order differs)"),
        ("t,T,u", "T,t,u", "the order differs"),
        ("x0,x1,u", "x1,x0,u", "the order differs"),
        ("obs[1],obs[0],act", "obs[0],obs[1],act", "the order differs"),
        ("obs.b,obs.a,act.u", "a,b,u", "input 0 is 'obs.b'"),
        ("a,b,u", "a,c,u", "input 1 is 'b' in the controller and 'c' in the task"),
        ("a,u", "a,v", "output 0 is 'u'"),
        ("a:mV,u", "a:MV,u", "input 'a' has the unit 'mV' in the controller and 'MV' in the task"),
        ("column1:deg,column2", "a:rad,u", "'deg'"),
        ("a,u:V", "a,u:%", "output 'u' has the unit 'V'"),
        ("a,b,c,d,e,f,u", "g,h,i,j,k,l,v", "and 2 more"),
    ],
)
def test_mismatch_message_names_difference(controller, task, message):
    with pytest.raises(evoctl.InputError, match=re.escape(message)):
        check_compatible(build_contract(controller), build_contract(task), "rig")


@pytest.mark.parametrize(
    "controller",
    [
        "column1,column2,column3",
        "x0,x1,y0",
        "obs[0],obs[1] == 0,act",
        "Arm Angle,column2,U",
        "obs.arm_angle:rad,obs.x1:m / [s*s],act.u:V",
    ],
)
def test_unstated_and_respelled_labels_are_compared_by_period_only(controller):
    task = build_contract("arm_angle:rad,x1:m/(s*s),u:V", period=0.1)
    check_compatible(build_contract(controller), task, "rig")
    check_compatible(task, build_contract(controller, period=0.1), "rig")
    with pytest.raises(evoctl.InputError, match=r"task rig:\n  it was trained for a period of 0\.2 s.* 0\.1 s\n"):
        check_compatible(build_contract(controller, period=0.2), task, "rig")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (POSITION_LINE + SPEED_LINE, SPEED_LINE + POSITION_LINE, "input 0 is 'position' in the controller"),
        ('unit="m"', 'unit="mm"', "unit 'm' in the controller and 'mm' in the task"),
        ("dt = 0.1", "dt = 0.05", "period of 0.1 s"),
    ],
    ids=["order", "unit", "period"],
)
def test_every_command_rejects_changed_plant(old, new, message, workdir):
    Path("cart.py").write_text(PLANT)
    Path("evoctl.toml").write_text('task = "cart.py:Cart"')
    run = evoctl.train(controller="linear", **BUDGET).run
    evoctl.export(run, "python")
    evoctl.evaluate(run, episodes=2, log="log.csv")
    fitted = evoctl.fit("log.csv", task="cart.py:Cart", controller="linear").run
    Path("cart.py").write_text(PLANT.replace(old, new))
    for command in (
        lambda: evoctl.evaluate(run),
        lambda: evoctl.evaluate(fitted),
        lambda: evoctl.verify(run),
        lambda: evoctl.report(run),
        lambda: evoctl.train(start_from=run, **BUDGET),
        lambda: evoctl.train(resume=run),
        lambda: evoctl.compare(start_from=run, seeds=1, plot=None, **BUDGET),
    ):
        with pytest.raises(evoctl.InputError, match=re.escape(message)):
            command()


def test_run_started_from_unnamed_fit_takes_task_labels(workdir):
    np.savetxt("log.csv", np.random.default_rng(0).normal(size=(10, 4)), delimiter=",")
    refined = evoctl.train("Pendulum-v1", start_from=evoctl.fit("log.csv", controller="linear"), **BUDGET)
    inputs = open_run(refined).controller.contract.inputs
    assert [(input.name, input.unit) for input in inputs] == [("cos_angle", ""), ("sin_angle", ""), ("rate", "rad/s")]
    gymnasium_result = evoctl.evaluate(refined, task=lambda: gymnasium.make("Pendulum-v1"), episodes=2)
    assert gymnasium_result.mean_return == evoctl.evaluate(refined, episodes=2).mean_return


def test_trip_limits_are_stored_only_when_set_and_follow_the_task():
    plain = Contract((Input("angle", -1.0, 1.0),), (Output("u", -1.0, 1.0, 0.0),), 0.01)
    tripping = replace(plain, inputs=(replace(plain.inputs[0], trip=(-math.inf, 2.0)),))
    assert "trip" not in json.dumps(plain.to_json())
    assert Contract.from_json(JsonNode(json.loads(json.dumps(tripping.to_json(), allow_nan=False)))) == tripping
    assert copy_labels(plain, tripping) == tripping and copy_labels(tripping, plain) == plain
