"""The double pendulum of RealAIGym's simulation leaderboard v2, by DFKI's Underactuated Lab. See docs/rigs.md."""

from typing import ClassVar

import numpy as np

from evoctl.graph import Value
from evoctl.graph.functions import wrap
from evoctl.plants.declarations import Accumulator, Actuator, Param, Sensor, State
from evoctl.plants.plant import Plant

GRAVITY = 9.81
GOAL_HEIGHT = 0.45  # of the tip, in meters
# Of the swing-up time, the energy, the torque cost, the torque smoothness and the velocity cost.
CRITERION_SCALES = np.array([20.0, 60.0, 20.0, 0.1, 400.0])


class _DoublePendulum(Plant):
    driven_joint: ClassVar[int]  # 0 is the shoulder, and 1 the elbow

    dt = 0.002
    duration = 10.0
    success_window = 1.0  # the leaderboard also scores a tip that only passes through the goal at the last step
    chatter = 0.0

    m1 = Param(0.5234602302, unit="kg")
    m2 = Param(0.6255677234, unit="kg")
    l1 = Param(0.2, unit="m")
    l2 = Param(0.3, unit="m")
    r1 = Param(0.2, unit="m", description="from the shoulder to the center of mass")
    r2 = Param(0.2556930544, unit="m", description="from the elbow to the center of mass")
    i1 = Param(0.0318871996, unit="kg*m^2", description="about the shoulder")
    i2 = Param(0.0508698481, unit="kg*m^2", description="about the elbow")

    q = State(shape=2, unit="rad")
    rate = State(shape=2, unit="rad/s")

    swing_up_time = Accumulator(unit="s", description="from which the tip has stayed up")
    energy = Accumulator(unit="J", description="up to the start of the last step")
    torque_cost = Accumulator()
    velocity_cost = Accumulator()
    torque_change_sum = Accumulator()
    torque_change_squares = Accumulator()
    last_torque = Accumulator()
    last_angle = Accumulator()

    q1 = Sensor((-np.pi, np.pi), unit="rad", description="the shoulder; 0 is hanging", features=["sincos"])
    q2 = Sensor((-np.pi, np.pi), unit="rad", description="the elbow, relative to the first link", features=["sincos"])
    q1_rate = Sensor((-20, 20), unit="rad/s")
    q2_rate = Sensor((-20, 20), unit="rad/s")
    torque = Actuator((-6, 6), unit="N*m")

    mirror = ("q", "rate", "q1", "q2", "q1_rate", "q2_rate", "torque")

    def dynamics(self) -> dict[str, Value]:
        q1, q2 = self.q
        rate1, rate2 = self.rate
        h = self.m2 * self.l1 * self.r2
        coupling = self.i2 + h * np.cos(q2)
        mass_matrix = [[self.i1 + self.i2 + self.m2 * self.l1**2 + 2 * h * np.cos(q2), coupling], [coupling, self.i2]]
        centrifugal = h * np.sin(q2)
        elbow_gravity = GRAVITY * self.m2 * self.r2 * np.sin(q1 + q2)
        shoulder_gravity = GRAVITY * (self.m1 * self.r1 + self.m2 * self.l1) * np.sin(q1) + elbow_gravity
        torques = [
            centrifugal * rate2 * (2 * rate1 + rate2) - shoulder_gravity,
            -centrifugal * rate1**2 - elbow_gravity,
        ]
        torques[self.driven_joint] += self.torque
        return {"q": self.rate, "rate": np.linalg.solve(mass_matrix, torques)}

    def measure(self) -> dict[str, Value]:
        return {"q1": self.q[0], "q2": self.q[1], "q1_rate": self.rate[0], "q2_rate": self.rate[1]}

    def errors(self) -> dict[str, Value]:
        return {"q1": wrap(np.pi - self.q[0]), "q2": wrap(-self.q[1])}

    def compute_tip_height(self) -> Value:
        return -self.l1 * np.cos(self.q[0]) - self.l2 * np.cos(self.q[0] + self.q[1])

    def compute_energy(self) -> Value:
        """Return the sum, over all steps so far, of the absolute torque times the change of its joint's angle."""
        return self.energy + abs(self.last_torque * (self.q[self.driven_joint] - self.last_angle))

    def cost(self) -> Value:
        height_deficit = 1 - self.compute_tip_height() / (self.l1 + self.l2)
        return height_deficit + 0.001 * (self.rate @ self.rate) + 0.01 * self.torque**2

    def succeeded(self) -> Value:
        return self.compute_tip_height() > GOAL_HEIGHT

    def accumulate(self) -> dict[str, Value]:
        torque_change = np.where(self.time > 0, self.torque - self.last_torque, 0.0)
        return {
            "swing_up_time": np.where(self.succeeded(), self.swing_up_time, self.time + self.dt),
            "energy": self.compute_energy(),
            "torque_cost": self.torque_cost + self.torque**2 * self.dt,
            "velocity_cost": self.velocity_cost + self.rate @ self.rate * self.dt,
            "torque_change_sum": self.torque_change_sum + torque_change,
            "torque_change_squares": self.torque_change_squares + torque_change**2,
            "last_torque": self.torque,
            "last_angle": self.q[self.driven_joint],
        }

    def episode_score(self) -> Value:
        change_count = np.maximum(self.time / self.dt, 1)
        variance = self.torque_change_squares / change_count - (self.torque_change_sum / change_count) ** 2
        smoothness = np.sqrt(np.maximum(variance, 0))
        criteria = np.array(
            [self.swing_up_time, self.compute_energy(), self.torque_cost, smoothness, self.velocity_cost]
        )
        return np.where(self.succeeded(), 1 - np.mean(np.tanh(np.pi / CRITERION_SCALES * criteria)), 0.0)


class Pendubot(_DoublePendulum):
    """Swing up and balance a double pendulum by its shoulder, for RealAIGym's leaderboard score."""

    driven_joint = 0


class Acrobot(_DoublePendulum):
    """Swing up and balance a double pendulum by its elbow, for RealAIGym's leaderboard score."""

    driven_joint = 1
