"""Plants for the board tests, and runs with fixed gains."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import evoctl as ev
from evoctl.board.excitation import CaptureOptions, create_plan
from evoctl.codegen.link import get_link_period_us
from evoctl.codegen.link_protocol import Fault, WireFormat
from evoctl.controllers.architecture import build_architecture, create_warm_start_architecture, quantize_architecture
from evoctl.controllers.controller import Controller
from evoctl.tasks.loading import load_task


class Motor(ev.Plant):
    """A position servo at 500 Hz, with three signals. Its fallback is not 0, so that it differs from cleared RAM."""

    dt = 0.002
    duration = 0.2

    gain = ev.Param(2.0, unit="rad/s/V")
    lag = ev.Param(0.03, unit="s")

    position = ev.State(unit="rad")
    speed = ev.State(unit="rad/s")
    goal = ev.Setpoint((-0.5, 0.5), hold=0.2, unit="rad")

    setpoint = ev.Sensor((-1, 1), unit="rad")
    angle = ev.Sensor(
        (-1, 1), unit="rad", noise=2e-4, tracks="setpoint", features=[ev.Feature("rate", 15, 0.002)], trip=(-1.5, 1.5)
    )
    volts = ev.Actuator((-10, 10), unit="V", delay=0.005, fallback=0.125)

    def dynamics(self):
        return {"position": self.speed, "speed": (self.gain * self.volts - self.speed) / self.lag}

    def measure(self):
        return {"setpoint": self.goal, "angle": self.position}

    def cost(self):
        return abs(self.goal - self.position) + 0.01 * (self.volts / 10) ** 2


class ActualMotor(Motor):
    gain = ev.Param(2.4, unit="rad/s/V")
    lag = ev.Param(0.024, unit="s")
    volts = ev.Actuator((-10, 10), unit="V", delay=0.006, fallback=0.125)


class Pendulum(ev.Plant):
    """An inverted pendulum with a motor at its pivot. It has a pole at +6 rad/s."""

    dt = 0.01
    duration = 1.5
    failure_cost = 10.0

    gravity = ev.Param(36.0, unit="1/s^2")
    gain = ev.Param(10.0, unit="rad/s^2/V")

    tilt = ev.State(range=(-0.15, 0.15), unit="rad")
    tilt_rate = ev.State(unit="rad/s")

    angle = ev.Sensor((-0.3, 0.3), unit="rad", noise=2e-4, features=[ev.Feature("rate", 2, 0.01)], trip=(-0.6, 0.6))
    volts = ev.Actuator((-5, 5), unit="V", delay=0.025)

    def dynamics(self):
        return {"tilt": self.tilt_rate, "tilt_rate": self.gravity * np.sin(self.tilt) + self.gain * self.volts}

    def measure(self):
        return {"angle": self.tilt}

    def cost(self):
        return (self.tilt / 0.1) ** 2 + 0.2 * self.volts**2

    def failed(self):
        return abs(self.tilt) > 0.6


class ActualPendulum(Pendulum):
    gravity = ev.Param(43.2, unit="1/s^2")
    gain = ev.Param(8.0, unit="rad/s^2/V")
    volts = ev.Actuator((-5, 5), unit="V", delay=0.03)


@dataclass(frozen=True)
class SavedRun:
    directory: Path
    controller: Controller

    def __fspath__(self):
        return str(self.directory)


def save_run(directory, controller):
    controller.save(directory / "controller.json")
    return SavedRun(directory, controller)


def create_pid_run(directory, plant, gains=(20.0, 10.0, 0.3), precision="float32"):
    """Return a run in `directory` with a PID for `plant`, whose `gains` are kp, ki and kd. It records no task."""
    controller = build_architecture("pid", load_task(plant).contract).create_controller(np.array(gains))
    architecture = quantize_architecture(create_warm_start_architecture(controller), precision)
    return save_run(directory, architecture.create_controller(np.array(gains)))


def pack_plan(controller, acknowledged_fault=Fault.NONE, seconds=10.0, **options):
    """Return the payload of ARM, with a stuck-sensor timeout of 100 steps unless `options` set another."""
    plan = create_plan(controller, CaptureOptions(seconds, **options), get_link_period_us(controller), 100)
    return plan.pack(WireFormat.from_controller(controller), acknowledged_fault)
