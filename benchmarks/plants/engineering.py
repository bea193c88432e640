"""Three plants as a control engineer would write them, for benchmarks/rigs.py and the tests."""

import numpy as np

import evoctl as ev


class ReactionWheel(ev.Plant):
    """A one-axis reaction-wheel pendulum at 100 Hz."""

    dt, duration, substeps, success_window = 0.01, 8.0, 2, 1.0

    body_mass = ev.Param(0.419, spread=0.1, unit="kg")
    body_inertia = ev.Param(3.34e-3, spread=0.1)
    wheel_inertia = ev.Param(5.7e-4, spread=0.05)
    torque_constant = ev.Param(0.0251, spread=0.1, unit="Nm/A")
    wheel_friction = ev.Param(5e-5, spread=0.5)

    angle = ev.State(range=(-0.12, 0.12), unit="rad")
    rate = ev.State(range=(-0.2, 0.2), unit="rad/s")
    speed = ev.State(0.0, unit="rad/s")
    push = ev.Disturbance((0.03, 0.08), at=(2.0, 4.0), lasts=0.1, either_sign=True, unit="Nm")

    tilt = ev.Sensor((-0.2, 0.2), unit="rad", bias=0.0175, noise=0.002)
    gyro = ev.Sensor((-2, 2), unit="rad/s", bias=0.01, noise=0.005, step=0.00106)
    wheel = ev.Sensor((-400, 400), unit="rad/s", noise=1.0, step=1.0, delay=0.01)
    current = ev.Actuator((-10, 10), unit="A", delay=0.01, lag=0.002, step=20 / 255)

    mirror = ("angle", "rate", "speed", "push", "tilt", "gyro", "wheel", "current")

    def dynamics(self):
        # Back-EMF leaves no accelerating torque at 400 rad/s.
        low, high = (10 * sign * np.clip((400 - sign * self.speed) / 50, 0, 1) for sign in (-1, 1))
        torque = self.torque_constant * np.clip(self.current, low, high) - self.wheel_friction * self.speed
        gravity = (self.body_mass * 0.075 + 0.204 * 0.085) * 9.81 * np.sin(self.angle)
        acceleration = (gravity - torque - 1.02e-3 * self.rate + self.push) / (self.body_inertia + 0.204 * 0.085**2)
        return {"angle": self.rate, "rate": acceleration, "speed": torque / self.wheel_inertia - acceleration}

    def measure(self):
        return {"tilt": self.angle, "gyro": self.rate, "wheel": self.speed}

    def cost(self):
        return (self.angle / 0.05) ** 2 + (self.speed / 100) ** 2 + 0.1 * (self.current / 10) ** 2

    def failed(self):
        return abs(self.angle) > 0.6

    def succeeded(self):
        return (abs(self.angle) < 0.02) & (abs(self.speed) < 100)

    def errors(self):
        return {"angle": self.angle, "speed": self.speed}


class TwoLinkArm(ev.Plant):
    """An arm in a vertical plane. It rests at zero angles with 9.7 and 3.4 Nm."""

    dt, duration, success_window = 0.005, 3.0, 0.3

    payload = ev.Param(1.0, range=(0.8, 1.5), unit="kg")
    q1 = ev.State(range=(-1.5, 1.5), unit="rad")
    q2 = ev.State(range=(-1.5, 1.5), unit="rad")
    w1 = ev.State(0.0)
    w2 = ev.State(0.0)
    goal1 = ev.Setpoint((-1.5, 1.5), hold=1.5, unit="rad")
    goal2 = ev.Setpoint((-1.5, 1.5), hold=1.5, unit="rad")

    setpoint1 = ev.Sensor((-1.5, 1.5), unit="rad")
    setpoint2 = ev.Sensor((-1.5, 1.5), unit="rad")
    encoder1 = ev.Sensor((-1.5, 1.5), unit="rad", tracks="setpoint1", step=3.8e-4, features=["rate", "integral"])
    encoder2 = ev.Sensor((-1.5, 1.5), unit="rad", tracks="setpoint2", step=3.8e-4, features=["rate", "integral"])
    torque1 = ev.Actuator((-20, 20), unit="Nm", delay=0.005)
    torque2 = ev.Actuator((-8, 8), unit="Nm", delay=0.005)

    def dynamics(self):
        inertia, weight = self.payload * 0.09, self.payload * 9.81 * 0.3 * np.cos(self.q1 + self.q2)
        m11, m12, m22 = 0.09 + 2 * inertia * (1 + np.cos(self.q2)), inertia * (1 + np.cos(self.q2)), inertia
        coupling = inertia * np.sin(self.q2)
        gravity = (1 + self.payload) * 9.81 * 0.3 * np.cos(self.q1) + weight
        f1 = self.torque1 + coupling * (2 * self.w1 + self.w2) * self.w2 - gravity - 0.1 * self.w1
        f2 = self.torque2 - coupling * self.w1**2 - weight - 0.1 * self.w2
        determinant = m11 * m22 - m12**2
        return {
            "q1": self.w1,
            "q2": self.w2,
            "w1": (m22 * f1 - m12 * f2) / determinant,
            "w2": (m11 * f2 - m12 * f1) / determinant,
        }

    def measure(self):
        return {"setpoint1": self.goal1, "setpoint2": self.goal2, "encoder1": self.q1, "encoder2": self.q2}

    def cost(self):
        return abs(self.goal1 - self.q1) + abs(self.goal2 - self.q2)

    def succeeded(self):
        return (abs(self.goal1 - self.q1) < 0.02) & (abs(self.goal2 - self.q2) < 0.02)


class DeadTimeProcess(ev.Plant):
    """2 exp(-30 s) / ((60 s + 1)(10 s + 1)) at 10 Hz."""

    dt, duration, success_window = 0.1, 1200.0, 60.0

    gain = ev.Param(2.0, spread=0.1)
    time_constant = ev.Param(60.0, spread=0.1, unit="s")
    x1 = ev.State(0.0)
    x2 = ev.State(0.0)
    goal = ev.Setpoint((-1, 1), hold=600.0)
    load = ev.Disturbance((0.1, 0.3), at=(250, 350), either_sign=True)

    setpoint = ev.Sensor((-1, 1))
    output = ev.Sensor(
        (-1, 1), tracks="setpoint", noise=0.002, delay=15.0, features=[ev.Feature("rate", smoothing=2.0), "integral"]
    )
    u = ev.Actuator((-2, 2), delay=15.0)

    def dynamics(self):
        return {"x1": (self.gain * (self.u + self.load) - self.x1) / self.time_constant, "x2": (self.x1 - self.x2) / 10}

    def measure(self):
        return {"setpoint": self.goal, "output": self.x2}

    def cost(self):
        return abs(self.goal - self.x2)

    def succeeded(self):
        return abs(self.goal - self.x2) < 0.02
