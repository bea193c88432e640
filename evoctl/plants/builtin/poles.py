"""The pole-balancing benchmarks of the neuroevolution literature (Wieland, 1991; Gomez and others, 2008)."""

from typing import ClassVar, NamedTuple

import numpy as np

from evoctl.graph import Value, where
from evoctl.plants.declarations import Actuator, Sensor, State
from evoctl.plants.plant import Plant

GRAVITY = -9.8
CART_MASS = 1.0
TRACK_LIMIT = 2.4
MIN_FORCE = 10 / 256  # prevents resting at the unstable equilibrium


class Pole(NamedTuple):
    angle: str
    rate: str
    mass: float
    half_length: float


LONG_POLE = Pole("theta1", "theta1_dot", 0.1, 0.5)
SHORT_POLE = Pole("theta2", "theta2_dot", 0.01, 0.05)

_STATE_BY_SENSOR = {
    "position": "x",
    "velocity": "x_dot",
    "angle1": LONG_POLE.angle,
    "rate1": LONG_POLE.rate,
    "angle2": SHORT_POLE.angle,
    "rate2": SHORT_POLE.rate,
}


class _Poles(Plant):
    """Poles side by side on a cart. The return is the number of steps balanced, and 100,000 is success."""

    dt = 0.02
    duration = 2000.0
    substeps = 2
    chatter = 0.0
    failure_cost = 0.0
    stress_testing = False
    poles: ClassVar[tuple[Pole, ...]] = (LONG_POLE,)
    angle_limit: ClassVar[float] = np.radians(12)
    cart_friction: ClassVar[float] = 0.0
    pole_friction: ClassVar[float] = 0.0

    x = State(0.0, unit="m")
    x_dot = State(0.0, unit="m/s")
    theta1 = State(0.07, unit="rad")
    theta1_dot = State(0.0, unit="rad/s")
    force = Actuator((-10, 10), unit="N")

    @property
    def mirror(self) -> list[str]:  # type: ignore[override]
        return [*self.simulation.states, *self.simulation.sensors, "force"]

    def dynamics(self) -> dict[str, Value]:
        force = where(abs(self.force) < MIN_FORCE, where(self.force < 0, -MIN_FORCE, MIN_FORCE), self.force)
        force = force - self.cart_friction * np.sign(self.x_dot)
        effective_mass = CART_MASS
        pole_terms = []
        for pole in self.poles:
            angle = getattr(self, pole.angle)
            rate = getattr(self, pole.rate)
            sin = np.sin(angle)
            cos = np.cos(angle)
            passive_acc = self.pole_friction / (pole.mass * pole.half_length) * rate + GRAVITY * sin
            force += pole.mass * (pole.half_length * rate**2 * sin + 0.75 * cos * passive_acc)
            effective_mass += pole.mass * (1 - 0.75 * cos**2)
            pole_terms.append((pole, rate, cos, passive_acc))
        derivatives = {"x": self.x_dot, "x_dot": force / effective_mass}
        for pole, rate, cos, passive_acc in pole_terms:
            derivatives |= {
                pole.angle: rate,
                pole.rate: -0.75 / pole.half_length * (derivatives["x_dot"] * cos + passive_acc),
            }
        return derivatives

    def measure(self) -> dict[str, Value]:
        return {name: getattr(self, _STATE_BY_SENSOR[name]) for name in self.simulation.sensors}

    def cost(self) -> Value:
        return -1.0

    def failed(self) -> Value:
        has_failed = abs(self.x) > TRACK_LIMIT
        for pole in self.poles:
            has_failed |= abs(getattr(self, pole.angle)) > self.angle_limit
        return has_failed

    def succeeded(self) -> Value:
        return True


class _TwoPoles(_Poles):
    poles = (LONG_POLE, SHORT_POLE)
    angle_limit = np.radians(36)
    cart_friction = 5e-4
    pole_friction = 2e-6

    theta2 = State(0.0, unit="rad")
    theta2_dot = State(0.0, unit="rad/s")


# The ranges are the published scales of the inputs.
def _create_position_sensor(*features: str) -> Sensor:
    return Sensor((-4.8, 4.8), unit="m", features=features)


def _create_angle_sensor(*features: str) -> Sensor:
    return Sensor((-0.52, 0.52), unit="rad", description="0 is upright", features=features)


def _create_velocity_sensor(unit: str) -> Sensor:
    return Sensor((-2, 2), unit=unit)


class OnePole(_Poles):
    """Balance one pole on a cart."""

    position = _create_position_sensor()
    velocity = _create_velocity_sensor("m/s")
    angle1 = _create_angle_sensor()
    rate1 = _create_velocity_sensor("rad/s")


class OnePoleNoVelocity(_Poles):
    """Balance one pole, seeing only the cart's position and the angle."""

    position = _create_position_sensor("rate")
    angle1 = _create_angle_sensor("rate")


class TwoPoles(_TwoPoles):
    """Balance a long and a short pole on one cart."""

    position = _create_position_sensor()
    velocity = _create_velocity_sensor("m/s")
    angle1 = _create_angle_sensor()
    rate1 = _create_velocity_sensor("rad/s")
    angle2 = _create_angle_sensor()
    rate2 = _create_velocity_sensor("rad/s")


class TwoPolesNoVelocity(_TwoPoles):
    """Balance both poles, seeing only the cart's position and the angles."""

    position = _create_position_sensor("rate")
    angle1 = _create_angle_sensor("rate")
    angle2 = _create_angle_sensor("rate")
