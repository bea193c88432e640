"""The Crazyflie task of "Learning to Fly in Seconds" (Eschmann, Albani and Loianno). See docs/rigs.md."""

import numpy as np

from evoctl.contract import Feature
from evoctl.graph import Value
from evoctl.plants.declarations import Accumulator, Actuator, Disturbance, Param, Quaternion, Sensor, State
from evoctl.plants.plant import Plant
from evoctl.plants.quaternions import differentiate_quaternion, to_rotation_matrix

GRAVITY = np.array([0.0, 0.0, -9.81])
MAX_RPM = 21702.0
HOVER_ACTION = 0.334
LEVEL_ATTITUDE = np.array([1.0, 0.0, 0.0, 0.0])
# For rotors 1 to 4, the signs of the torque of their thrust about the body's x, y and z.
TORQUE_SIGNS = np.array([[-1, -1, 1, 1], [-1, 1, 1, -1], [-1, 1, -1, 1]])


class Quadrotor(Plant):
    """Fly a Crazyflie to the origin from a random attitude and velocity, by the speeds of its four rotors."""

    dt = 0.01
    duration = 5.0
    chatter = 0.0

    mass = Param(0.027, unit="kg")
    inertia = Param([3.85e-6, 3.85e-6, 5.9675e-6], unit="kg*m^2")
    arm = Param(0.028, unit="m", description="a rotor's offset along each of x and y")
    thrust_constant = Param(3.16e-10, unit="N/rpm^2")
    yaw_constant = Param(0.005964552, unit="m", description="a rotor's torque per thrust")
    rotor_lag = Param(0.15, unit="s")

    p = State(shape=3, range=(-0.2, 0.2), unit="m")
    q = Quaternion(max_angle=1.57)
    v = State(shape=3, range=(-1, 1), unit="m/s")
    omega = State(shape=3, range=(-1, 1), unit="rad/s")
    speed = State(0.5, shape=4, description="of each rotor, as a fraction of MAX_RPM")
    start_selector = State(range=(0, 1), description="below 0.1, the episode starts level at the origin")
    force = Disturbance(shape=3, std=0.01324, at=0, unit="N", description="in the world frame")
    torque = Disturbance(shape=3, std=2.649e-5, at=0, unit="N*m", description="in the body frame")
    total_reward = Accumulator()

    position = Sensor((-0.6, 0.6), shape=3, unit="m", noise=0.001, features=[Feature("integral", 0.3)])
    rotation = Sensor((-1, 1), shape=(3, 3), description="body to world", noise=0.001)
    velocity = Sensor((-2, 2), shape=3, unit="m/s", description="in the world frame", noise=0.002)
    rates = Sensor((-10, 10), shape=3, unit="rad/s", description="in the body frame", noise=0.002)
    # The previous actions, filtered by the rotors' lag, estimate the rotors' speeds.
    rotor = Actuator((-1, 1), shape=4, description="0 to 21,702 rpm", features=[Feature("previous", smoothing=0.15)])

    def start(self) -> dict[str, Value]:
        is_level = self.start_selector < 0.1
        return {"p": np.where(is_level, 0.0, self.p), "q": np.where(is_level, LEVEL_ATTITUDE, self.q)}

    def dynamics(self) -> dict[str, Value]:
        thrusts = self.thrust_constant * MAX_RPM**2 * self.speed**2
        rotor_torque = np.array([self.arm, self.arm, self.yaw_constant]) * (TORQUE_SIGNS @ thrusts)
        body_z = to_rotation_matrix(self.q)[:, 2]
        gyroscopic_torque = np.cross(self.omega, self.inertia * self.omega)
        return {
            "p": self.v,
            "q": differentiate_quaternion(self.q, self.omega),
            "v": GRAVITY + (np.sum(thrusts) * body_z + self.force) / self.mass,
            "omega": (rotor_torque + self.torque - gyroscopic_torque) / self.inertia,
            "speed": ((self.rotor + 1) / 2 - self.speed) / self.rotor_lag,
        }

    def measure(self) -> dict[str, Value]:
        return {"position": self.p, "rotation": to_rotation_matrix(self.q), "velocity": self.v, "rates": self.omega}

    def errors(self) -> dict[str, Value]:
        return {"position": -self.p}

    def cost(self) -> Value:
        effort = self.rotor - HOVER_ACTION
        return 0.5 * (40 * (self.p @ self.p) + 5 * (1 - self.q[0] ** 2) + self.v @ self.v + effort @ effort)

    def accumulate(self) -> dict[str, Value]:
        return {"total_reward": self.total_reward + (2 - self.cost())}

    def episode_score(self) -> Value:
        return self.total_reward

    def failed(self) -> Value:
        return np.any(abs(self.p) > 0.6)

    def succeeded(self) -> Value:
        return ~self.failed()
