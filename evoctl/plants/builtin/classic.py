"""Compiled models of Gymnasium's classic control tasks: the same equations, in a form that can be traced."""

import numpy as np

from evoctl.graph import Value, clip, where
from evoctl.graph.functions import wrap
from evoctl.plants.declarations import Actuator, Param, Sensor, State
from evoctl.plants.plant import Plant


class _CompiledModel(Plant):
    # Gymnasium's rewards include neither cost.
    chatter = 0.0
    failure_cost = 0.0


class CartPole(_CompiledModel):
    """A pole hinged on a cart, kept upright by pushes to the left or right."""

    dt = 0.02
    duration = 10.0

    gravity = Param(9.8, unit="m/s^2")
    cart_mass = Param(1.0, unit="kg")
    pole_mass = Param(0.1, unit="kg")
    half_length = Param(0.5, unit="m")

    x = State(range=(-0.05, 0.05), unit="m")
    x_dot = State(range=(-0.05, 0.05), unit="m/s")
    theta = State(range=(-0.05, 0.05), unit="rad")
    theta_dot = State(range=(-0.05, 0.05), unit="rad/s")

    position = Sensor((-2.4, 2.4), unit="m")
    velocity = Sensor((-2, 2), unit="m/s")
    angle = Sensor((-0.21, 0.21), unit="rad", description="0 is upright, positive leans right")
    rate = Sensor((-2, 2), unit="rad/s")
    force = Actuator(levels=(-10, 10), unit="N", description="positive pushes right")

    mirror = ("x", "x_dot", "theta", "theta_dot", "position", "velocity", "angle", "rate", "force")

    def advance(self) -> dict[str, Value]:
        sin = np.sin(self.theta)
        cos = np.cos(self.theta)
        total_mass = self.cart_mass + self.pole_mass
        pole_moment = self.pole_mass * self.half_length / total_mass
        push_acc = self.force / total_mass + pole_moment * self.theta_dot**2 * sin
        theta_acc = (self.gravity * sin - cos * push_acc) / (4 / 3 * self.half_length - pole_moment * cos**2)
        x_acc = push_acc - pole_moment * theta_acc * cos
        return {
            "x": self.x + self.dt * self.x_dot,
            "x_dot": self.x_dot + self.dt * x_acc,
            "theta": self.theta + self.dt * self.theta_dot,
            "theta_dot": self.theta_dot + self.dt * theta_acc,
        }

    def measure(self) -> dict[str, Value]:
        return {"position": self.x, "velocity": self.x_dot, "angle": self.theta, "rate": self.theta_dot}

    def cost(self) -> Value:
        return -1.0

    def failed(self) -> Value:
        return (abs(self.x) > 2.4) | (abs(self.theta) > np.radians(12))


class Pendulum(_CompiledModel):
    """A rod on a motor too weak to lift it: swing it up, and hold it there."""

    dt = 0.05
    duration = 10.0

    gravity = Param(10.0, unit="m/s^2")
    mass = Param(1.0, unit="kg")
    length = Param(1.0, unit="m")

    theta = State(range=(-np.pi, np.pi), unit="rad")
    theta_dot = State(range=(-1, 1), unit="rad/s")

    cos_angle = Sensor((-1, 1), description="angle 0 is upright")
    sin_angle = Sensor((-1, 1))
    rate = Sensor((-4, 4), unit="rad/s")
    torque = Actuator((-2, 2), unit="N*m", description="positive raises the rate")

    mirror = ("theta", "theta_dot", "sin_angle", "rate", "torque")

    def advance(self) -> dict[str, Value]:
        gravity_acc = 1.5 * self.gravity / self.length * np.sin(self.theta)
        torque_acc = 3 / (self.mass * self.length**2) * self.torque
        theta_dot = clip(self.theta_dot + self.dt * (gravity_acc + torque_acc), -8.0, 8.0)
        return {"theta": self.theta + self.dt * theta_dot, "theta_dot": theta_dot}

    def measure(self) -> dict[str, Value]:
        return {"cos_angle": np.cos(self.theta), "sin_angle": np.sin(self.theta), "rate": self.theta_dot}

    def cost(self) -> Value:
        return wrap(self.theta) ** 2 + 0.1 * self.theta_dot**2 + 0.001 * self.torque**2


class Acrobot(_CompiledModel):
    """Two hanging links with a motor at the elbow: swing the tip one link's length above the pivot."""

    dt = 0.2
    duration = 100.0
    goal_reward = 1.0  # cancels the cost of the step that reaches the goal

    gravity = Param(9.8, unit="m/s^2")
    mass = Param(1.0, unit="kg", description="of each link")
    length = Param(1.0, unit="m")
    inertia = Param(1.0, unit="kg*m^2", description="of each link, about its middle")

    theta1 = State(range=(-0.1, 0.1), wrap=True, unit="rad")
    theta2 = State(range=(-0.1, 0.1), wrap=True, unit="rad")
    theta1_dot = State(range=(-0.1, 0.1), limits=(-4 * np.pi, 4 * np.pi), unit="rad/s")
    theta2_dot = State(range=(-0.1, 0.1), limits=(-9 * np.pi, 9 * np.pi), unit="rad/s")

    cos_shoulder = Sensor((-1, 1), description="angle 0 hangs down")
    sin_shoulder = Sensor((-1, 1))
    cos_elbow = Sensor((-1, 1), description="angle 0 is straight")
    sin_elbow = Sensor((-1, 1))
    shoulder_rate = Sensor((-4, 4), unit="rad/s")
    elbow_rate = Sensor((-9, 9), unit="rad/s")
    torque = Actuator(levels=(-1, 0, 1), unit="N*m")

    mirror = (
        *("theta1", "theta2", "theta1_dot", "theta2_dot"),
        *("sin_shoulder", "sin_elbow", "shoulder_rate", "elbow_rate", "torque"),
    )

    def dynamics(self) -> dict[str, Value]:
        sin1 = np.sin(self.theta1)
        cos1 = np.cos(self.theta1)
        sin2 = np.sin(self.theta2)
        cos2 = np.cos(self.theta2)
        rate1 = self.theta1_dot
        rate2 = self.theta2_dot
        link_inertia = self.mass * self.length**2 / 4 + self.inertia  # about the link's hinge
        coupling = self.mass * self.length**2 / 2
        gravity_moment = self.mass * self.gravity * self.length / 2

        m11 = (2 * link_inertia + 2 * coupling) + 2 * coupling * cos2
        m12 = link_inertia + coupling * cos2
        gravity_torque2 = gravity_moment * (sin1 * cos2 + cos1 * sin2)
        torque1 = coupling * sin2 * rate2 * (rate2 + 2 * rate1) - 3 * gravity_moment * sin1 - gravity_torque2
        torque2 = self.torque - coupling * sin2 * rate1**2 - gravity_torque2
        inverse_determinant = 1 / (m11 * link_inertia - m12**2)
        return {
            "theta1": rate1,
            "theta2": rate2,
            "theta1_dot": (link_inertia * torque1 - m12 * torque2) * inverse_determinant,
            "theta2_dot": (m11 * torque2 - m12 * torque1) * inverse_determinant,
        }

    def measure(self) -> dict[str, Value]:
        return {
            "cos_shoulder": np.cos(self.theta1),
            "sin_shoulder": np.sin(self.theta1),
            "cos_elbow": np.cos(self.theta2),
            "sin_elbow": np.sin(self.theta2),
            "shoulder_rate": self.theta1_dot,
            "elbow_rate": self.theta2_dot,
        }

    def cost(self) -> Value:
        return 1.0

    def reached(self) -> Value:
        return -np.cos(self.theta1) - np.cos(self.theta1 + self.theta2) > 1


class MountainCar(_CompiledModel):
    """A car too weak to climb straight out of its valley. Gymnasium gives it no units, and no period."""

    dt = 1.0
    duration = 200.0

    power = Param(0.001)
    goal = Param(0.5)

    x = State(range=(-0.6, -0.4))
    v = State(0.0)

    position = Sensor((-1.2, 0.6))
    velocity = Sensor((-0.07, 0.07))
    push = Actuator(levels=(-1, 0, 1), description="positive drives towards the goal")

    def advance(self) -> dict[str, Value]:
        v = clip(self.v + self.power * self.push - 0.0025 * np.cos(3 * self.x), -0.07, 0.07)
        x = clip(self.x + v, -1.2, 0.6)
        return {"x": x, "v": where((x <= -1.2) & (v < 0), 0.0, v)}

    def measure(self) -> dict[str, Value]:
        return {"position": self.x, "velocity": self.v}

    def cost(self) -> Value:
        return 1.0

    def reached(self) -> Value:
        return (self.x >= self.goal) & (self.v >= 0)


class MountainCarContinuous(MountainCar):
    """The same car with a throttle, a reward for arriving and a cost for effort."""

    duration = 999.0
    goal_reward = 100.0

    power = Param(0.0015)
    goal = Param(0.45)
    push = Actuator((-1, 1), description="positive drives towards the goal")

    def cost(self) -> Value:
        return 0.1 * self.push**2


# By the entry point of the Gymnasium environment.
COMPILED_MODELS: dict[str, type[Plant]] = {
    "gymnasium.envs.classic_control.cartpole:CartPoleEnv": CartPole,
    "gymnasium.envs.classic_control.pendulum:PendulumEnv": Pendulum,
    "gymnasium.envs.classic_control.acrobot:AcrobotEnv": Acrobot,
    "gymnasium.envs.classic_control.mountain_car:MountainCarEnv": MountainCar,
    "gymnasium.envs.classic_control.continuous_mountain_car:Continuous_MountainCarEnv": MountainCarContinuous,
}
