"""Plants whose linear models are known in closed form."""

import numpy as np

import evoctl as ev


class Mass(ev.Plant):
    """A double integrator with a quadratic cost."""

    dt = 0.1
    duration = 10.0
    chatter = 0.0
    x = ev.State(range=(-0.2, 0.2))
    v = ev.State()
    position = ev.Sensor((-1, 1), noise=0.01)
    force = ev.Actuator((-5, 5))

    def dynamics(self):
        return {"x": self.v, "v": self.force}

    def measure(self):
        return {"position": self.x}

    def cost(self):
        return 3 * self.x**2 + 0.5 * self.v**2 + 0.2 * self.force**2


class Tank(ev.Plant):
    """Has an operating point far from zero and an uncertain leak, and measures only its error."""

    dt = 0.5
    duration = 200.0
    leak = ev.Param(0.1, spread=0.3)
    level = ev.State(200.0)
    goal = ev.Setpoint((250, 350))
    error = ev.Sensor((-100, 100), delay=1.0)
    pump = ev.Actuator((0, 100), dead_zone=3, rate_limit=20, lag=1.0)

    def dynamics(self):
        return {"level": self.pump - self.leak * self.level}

    def measure(self):
        return {"error": self.goal - self.level}

    def cost(self):
        return abs(self.goal - self.level)


class Heading(ev.Plant):
    """A boat whose compass and set-point both wrap."""

    dt = 0.02
    duration = 6.0
    angle = ev.State(wrap=True)
    rate = ev.State()
    goal = ev.Setpoint((-np.pi, np.pi), hold=3.0)
    course = ev.Sensor((-np.pi, np.pi), features=["wrap"])
    compass = ev.Sensor((-np.pi, np.pi), noise=0.005, tracks="course", features=["wrap"])
    rudder = ev.Actuator((-3, 3))

    def dynamics(self):
        return {"angle": self.rate, "rate": 4 * self.rudder - 2 * self.rate}

    def measure(self):
        return {"course": self.goal, "compass": self.angle}

    def cost(self):
        return 1 - np.cos(self.goal - self.angle) + 0.003 * self.rudder**2
