import math

import numpy as np
import pytest

import evoctl as ev
from evoctl.analysis.sweeps import sweep_delay, sweep_parameters
from evoctl.controllers.architecture import build_architecture
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.evaluation import evaluate_controller
from evoctl.tasks.loading import create_plant_task


class Integrator(ev.Plant):
    """With u = -k x, the loop is stable while gain * k < 2 sin(pi / (4 delay + 2)) (Levin and May, 1976)."""

    dt = 1.0
    duration = 2000.0
    success_window = 100.0
    gain = ev.Param(1.0, spread=0.01)
    offset = ev.Param(0.0, range=(-1e-4, 1e-4))
    x = ev.State(range=(0.5, 1))
    position = ev.Sensor((-1, 1))
    push = ev.Actuator((-100, 100))

    def advance(self):
        return {"x": self.x + self.gain * self.push + self.offset}

    def measure(self):
        return {"position": self.x}

    def cost(self):
        return self.x**2

    def succeeded(self):
        return abs(self.x) < 0.01


def create_proportional_controllers(task, *gains):
    architecture = build_architecture("pid", task.contract)
    return {str(gain): architecture.create_controller(np.array([gain, 0, 0])) for gain in gains}


def test_delay_margin_matches_closed_form():
    task = create_plant_task("integrator", Integrator())
    sweep = sweep_delay(create_proportional_controllers(task, 0.8, 0.4), task, 0)
    assert sweep.holds == {"0.8": (0, 1.5), "0.4": (0, 3)}
    assert abs(np.roots([1, -1, 0.4, 0.4])).max() < 1  # k = 0.8, with 1.5 steps of delay
    assert sweep.values == [0, 1, 1.5, 2, 3, 4]
    assert sweep.scores["0.4"] == [1, 1, 1, 1, 1, 0]


def test_delay_margin_below_one_step_is_resolved():
    """With a fraction f of a step, the characteristic polynomial is z**2 + (k (1 - f) - 1) z + k f, so k f < 1."""
    task = create_plant_task("integrator", Integrator())
    assert sweep_delay(create_proportional_controllers(task, 1.6), task, 0).holds == {"1.6": (0, 0.5)}


def test_gain_margin_matches_closed_form():
    task = create_plant_task("integrator", Integrator().with_hardware({"params": {"gain": {"spread": 0.02}}}))
    gain, offset = sweep_parameters(create_proportional_controllers(task, 1.2), task, 0)
    assert gain.scores["1.2"] == [float(1.2 * value < 2) for value in gain.values]
    assert (gain.values[0], gain.values[-1]) == pytest.approx((0.98 / 4, 1.02 * 4))
    assert offset.holds["1.2"] == pytest.approx((-5e-4, 5e-4))


def test_constant_passed_to_math_function_is_not_swept():
    class Plain(Integrator):
        area = ev.Param(1.0)

        def advance(self):
            return {"x": self.x + self.gain * self.push / math.sqrt(self.area)}

    task = create_plant_task("plain", Plain())
    assert [sweep.name for sweep in sweep_parameters(create_proportional_controllers(task, 1), task, 0)] == [
        "gain",
        "offset",
    ]


class ComputedSetpoint(Integrator):
    """Its set-point is a parameter, which the dynamics do not use."""

    duration = 30.0
    success_window = 5.0
    gain = ev.Param(1.0, spread=0.3)
    offset = ev.Param(0.0)
    step_size = ev.Param(0.3, range=(0.2, 0.5))
    setpoint = ev.Sensor((0, 2))
    position = ev.Sensor((0, 2), tracks="setpoint", bias=0.02)
    push = ev.Actuator((0, 1))

    def advance(self):
        return {"x": self.x + 0.5 * (self.gain * self.push - self.x)}

    def measure(self):
        return {"setpoint": self.step_size, "position": self.x}

    def succeeded(self):
        return abs(self.step_size - self.x) < 0.1 * self.step_size


def test_every_sweep_point_agrees_with_evaluation():
    task = create_plant_task("following", ComputedSetpoint())
    controller = build_architecture("pid", task.contract).create_controller(np.array([0.5, 0.5, 0]))
    for sweep in sweep_parameters({"pi": controller}, task, 3):
        expected = []
        for value in sweep.values:
            plant = ComputedSetpoint().with_hardware({"params": {sweep.name: {"value": value, "spread": 0}}})
            fixed_task = create_plant_task("fixed", plant)
            expected.append(evaluate_controller(controller, fixed_task, Episodes(3, sweep.episodes)).success_rate)
        assert sweep.scores["pi"] == expected
        assert len(set(expected)) > 2
