"""Small plants whose logs come from SciPy or a closed form, not from evoctl's simulation."""

import numpy as np

import evoctl as ev


class Oven(ev.Plant):
    dt = 0.5
    duration = 60.0

    gain = ev.Param(1.0, unit="K/%")
    lag = ev.Param(10.0, unit="s")
    heat_cost = ev.Param(0.01, description="only in the cost")
    rise = ev.State(unit="K")
    goal = ev.Setpoint((10, 40))
    setpoint = ev.Sensor((0, 100))
    temp = ev.Sensor((0, 100), unit="degC", tracks="setpoint", noise=0.1, features=["error", "integral"])
    heat = ev.Actuator((0, 100), unit="%")

    def dynamics(self):
        return {"rise": (self.gain * self.heat - self.rise) / self.lag}

    def measure(self):
        return {"setpoint": self.goal, "temp": self.rise}

    def cost(self):
        return abs(self.goal - self.rise) + self.heat_cost * self.heat


class Swing(ev.Plant):
    dt = 0.01
    duration = 5.0

    length = ev.Param(0.5, unit="m")
    drag = ev.Param(0.1, unit="1/s")
    angle = ev.State(wrap=True, unit="rad")
    speed = ev.State(unit="rad/s")
    encoder = ev.Sensor((-np.pi, np.pi), unit="rad")
    torque = ev.Actuator((-1, 1))

    def dynamics(self):
        return {
            "angle": self.speed,
            "speed": self.torque - 9.81 / self.length * np.sin(self.angle) - self.drag * self.speed,
        }

    def measure(self):
        return {"encoder": self.angle}

    def cost(self):
        return self.angle**2


def create_oven_log(times, *, gain=1.6, lag=6.0, delay=0.0, start=0.0, prior_command=0.0, noise=0.1, seed=0):
    """Return a log in closed form: a sum of step responses to a command that changes every 20 rows."""
    generator = np.random.default_rng(seed)
    levels = generator.uniform(0, 100, len(times[::20])).round()
    temp = gain * prior_command + (start - gain * prior_command) * np.exp(-times / lag)
    for step_time, change in zip(times[::20], np.diff(levels, prepend=prior_command), strict=True):
        temp += gain * change * -np.expm1(-np.maximum(times - step_time - delay, 0) / lag)
    heat = levels.repeat(20)[: len(times)]
    return {"time": times, "heat": heat, "temp": temp + generator.normal(0, noise, len(times))}
