"""A plant with every kind of declaration, for the tests of their interactions."""

import numpy as np

import evoctl as ev


class Conveyor(ev.Plant):
    """A belt with a counter, long delays, a continuous and a switched actuator, Gaussian draws and a score."""

    dt = 0.01
    duration = 3.0
    success_window = 0.2
    chatter = 0.01

    gain = ev.Param(2.0, std=0.05)
    drag = ev.Param((1.0, 2.0), spread=0.1)
    goal = ev.Setpoint((-0.5, 0.5), hold=1.5, shapes=("step", "ramp"))
    load = ev.Disturbance(std=0.02, lasts=0.2)
    position = ev.State(0.0, std=0.1)
    speed = ev.State(range=(-0.1, 0.1))
    peak_error = ev.Accumulator()

    target = ev.Sensor((-1000, 1000))
    counter = ev.Sensor((-1000, 1000), counter_bits=16, tracks="target", delay=0.02)
    tachometer = ev.Sensor((-2, 2), noise=0.01, bias=0.01, delay=0.2)
    drive = ev.Actuator((-2, 2), delay=0.125, lag=0.02)
    brake = ev.Actuator(levels=(0.0, 0.5, 1.0), delay=0.15)

    def dynamics(self):
        friction = (self.drag[0] + self.drag[1] * self.brake) * self.speed
        return {"position": self.speed, "speed": 4 * (self.gain * self.drive - friction) + self.load}

    def measure(self):
        return {"target": 1000 * self.goal, "counter": 1000 * self.position, "tachometer": self.speed}

    def cost(self):
        return abs(self.goal - self.position)

    def failed(self):
        return abs(self.position) > 3

    def succeeded(self):
        return abs(self.goal - self.position) < 0.2

    def accumulate(self):
        return {"peak_error": np.maximum(self.peak_error, abs(self.goal - self.position))}

    def episode_score(self):
        return 1 / (1 + self.peak_error)
