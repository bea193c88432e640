"""Models of four laboratory systems, with published constants, rates, limits and sensors. See docs/rigs.md."""

import numpy as np

from evoctl.contract import Feature
from evoctl.graph import Value
from evoctl.graph.functions import wrap
from evoctl.plants.declarations import Actuator, Disturbance, Param, Sensor, Setpoint, State
from evoctl.plants.plant import Plant

GRAVITY = 9.81
DEGREE = np.pi / 180


class Furuta(Plant):
    """Swing up and balance a rotary pendulum (Quanser Qube-Servo 2), from two encoders."""

    dt = 0.004
    duration = 5.0
    success_window = 1.0
    failure_cost = 4.0

    resistance = Param(8.4, spread=0.15, unit="ohm")
    motor_constant = Param(0.042, unit="N*m/A")
    arm_mass = Param(0.095, spread=0.1, unit="kg")
    arm_length = Param(0.085, unit="m")
    arm_damping = Param(2.7e-4, range=(0.7 * 2.7e-4, 1.6 * 2.7e-4), unit="N*m*s/rad")
    rod_mass = Param(0.024, spread=0.1, unit="kg")
    rod_length = Param(0.129, unit="m")
    rod_damping = Param(5e-5, range=(0.7 * 5e-5, 1.6 * 5e-5), unit="N*m*s/rad")

    arm = State(range=(-0.1, 0.1), unit="rad")
    rod = State(range=(-0.1, 0.1), unit="rad")
    arm_rate = State(unit="rad/s")
    rod_rate = State(unit="rad/s")
    unrest = State(range=(-0.25, 1), description="scales the initial angles; a fifth of episodes start at rest")

    arm_angle = Sensor((-1.6, 1.6), unit="rad", step=2 * np.pi / 2048, features=[Feature("rate", 15, 0.004)])
    pendulum_angle = Sensor(
        (-np.pi, np.pi),
        unit="rad",
        description="0 is upright; need not be wrapped",
        step=2 * np.pi / 2048,
        features=["sincos", Feature("rate", 15, 0.004)],
    )
    volts = Actuator((-3, 3), unit="V", description="positive turns the arm the positive way", delay=dt)

    mirror = ("arm", "rod", "arm_rate", "rod_rate", "arm_angle", "pendulum_angle", "volts")

    def start(self) -> dict[str, Value]:
        scale = np.maximum(self.unrest, 0.0)
        return {"arm": scale * self.arm, "rod": np.pi + scale * self.rod}

    def dynamics(self) -> dict[str, Value]:
        sin = np.sin(self.rod)
        cos = np.cos(self.rod)
        half_length = self.rod_length / 2
        rod_inertia = self.rod_mass * half_length**2
        coupling = self.rod_mass * half_length * self.arm_length
        torque = self.motor_constant / self.resistance * (self.volts - self.motor_constant * self.arm_rate)

        m11 = (self.arm_mass / 12 + self.rod_mass) * self.arm_length**2 + rod_inertia * sin**2
        m12 = coupling * cos
        m22 = 4 / 3 * rod_inertia
        coriolis = rod_inertia * sin * cos * self.arm_rate
        arm_torque = (
            torque - self.arm_damping * self.arm_rate - (2 * coriolis + coupling * sin * self.rod_rate) * self.rod_rate
        )
        rod_torque = (
            coriolis * self.arm_rate - self.rod_damping * self.rod_rate + GRAVITY * half_length * self.rod_mass * sin
        )
        inverse_determinant = 1 / (m11 * m22 - m12**2)
        return {
            "arm": self.arm_rate,
            "rod": self.rod_rate,
            "arm_rate": (m22 * arm_torque + m12 * rod_torque) * inverse_determinant,
            "rod_rate": (m12 * arm_torque + m11 * rod_torque) * inverse_determinant,
        }

    def measure(self) -> dict[str, Value]:
        return {"arm_angle": self.arm, "pendulum_angle": self.rod}

    def errors(self) -> dict[str, Value]:
        return {"pendulum_angle": -wrap(self.rod), "arm_angle": -self.arm}

    def cost(self) -> Value:
        return (1 - np.cos(self.rod)) + 0.1 * self.arm**2 + 0.003 * self.volts**2

    def failed(self) -> Value:
        return abs(self.arm) > np.pi / 2

    def succeeded(self) -> Value:
        return abs(wrap(self.rod)) < 0.15


class Balancer(Plant):
    """Keep a two-wheeled robot (LEGO NXTway-GS) upright and in place after a push, from a gyro and an encoder."""

    dt = 0.004
    duration = 10.0
    success_window = 1.0
    failure_cost = 20.0

    wheel_mass = Param(0.03, unit="kg")
    wheel_radius = Param(0.04, unit="m")
    body_mass = Param(0.6, spread=0.1, unit="kg")
    height = Param(0.072, spread=0.1, unit="m", description="of the centre of mass above the axle")
    rotor_inertia = Param(1e-5, unit="kg*m^2")
    resistance = Param(6.69, spread=0.1, unit="ohm")
    back_emf = Param(0.468, unit="V*s/rad")
    torque_constant = Param(0.317, unit="N*m/A")
    friction = Param(0.0022, spread=0.3, unit="N*m*s/rad")
    battery = Param(8.0, range=(7.0, 9.0), unit="V")

    wheel = State(unit="rad")
    pitch = State(unit="rad")
    wheel_rate = State(unit="rad/s")
    pitch_rate = State(unit="rad/s")
    push = Disturbance((2, 4), at=(0, 2), lasts=dt, either_sign=True, unit="rad/s", description="to the pitch rate")

    gyro = Sensor(
        (-150, 150),
        unit="deg/s",
        description="pitch rate",
        bias=1,
        step=1,
        features=[Feature("total", 15, 2.0), Feature("rate", 5000, 0.004)],
    )
    encoder = Sensor(
        (-200, 200),
        unit="deg",
        description="the wheels' angle to the body",
        step=1,
        features=[Feature("rate", 600, 0.008), Feature("integral", 400)],
    )
    pwm = Actuator((-100, 100), unit="%", description="positive drives the wheels forwards", step=1, delay=dt)

    mirror = ("wheel", "pitch", "wheel_rate", "pitch_rate", "push", "gyro", "encoder", "pwm")

    def dynamics(self) -> dict[str, Value]:
        sin = np.sin(self.pitch)
        cos = np.cos(self.pitch)
        volts = self.pwm * ((1.089 * self.battery - 0.625) / 100)
        torque_per_volt = self.torque_constant / self.resistance
        torque = 2 * torque_per_volt * volts - 2 * (torque_per_volt * self.back_emf + self.friction) * (
            self.wheel_rate - self.pitch_rate
        )
        body_moment = self.body_mass * self.height

        m11 = (3 * self.wheel_mass + self.body_mass) * self.wheel_radius**2 + 2 * self.rotor_inertia
        m12 = body_moment * self.wheel_radius * cos - 2 * self.rotor_inertia
        m22 = 4 / 3 * body_moment * self.height + 2 * self.rotor_inertia
        wheel_torque = torque + body_moment * self.wheel_radius * self.pitch_rate**2 * sin
        body_torque = GRAVITY * body_moment * sin - torque
        inverse_determinant = 1 / (m11 * m22 - m12**2)
        return {
            "wheel": self.wheel_rate,
            "pitch": self.pitch_rate,
            "wheel_rate": (m22 * wheel_torque - m12 * body_torque) * inverse_determinant,
            "pitch_rate": (m11 * body_torque - m12 * wheel_torque) * inverse_determinant + self.push / self.dt,
        }

    def measure(self) -> dict[str, Value]:
        return {"gyro": self.pitch_rate / DEGREE, "encoder": (self.wheel - self.pitch) / DEGREE}

    def errors(self) -> dict[str, Value]:
        return {"pitch": -self.pitch, "wheel": -self.wheel}

    def cost(self) -> Value:
        return (self.pitch / 0.1) ** 2 + (self.wheel * self.wheel_radius / 0.1) ** 2 + 0.1 * (self.pwm / 100) ** 2

    def failed(self) -> Value:
        return abs(self.pitch) > 1.0

    def succeeded(self) -> Value:
        return (abs(self.pitch) < 0.05) & (abs(self.wheel * self.wheel_radius) < 0.2)


class Servo(Plant):
    """Turn a disc to one set-point after another with a geared DC motor (Quanser SRV02), from an encoder."""

    dt = 0.002
    duration = 0.9
    success_window = 0.06

    gain = Param(1.53, spread=0.1, unit="rad/s/V")
    lag = Param(0.0254, range=(0.022, 0.044), unit="s")

    angle = State(unit="rad")
    speed = State(unit="rad/s")
    goal = Setpoint((-1, 1), hold=0.3, unit="rad")

    setpoint = Sensor((-1, 1), unit="rad")
    encoder = Sensor(
        (-1, 1),
        unit="rad",
        step=2 * np.pi / 4096,
        tracks="setpoint",
        features=[Feature("rate", 15, 0.002), Feature("integral", 0.02)],
    )
    volts = Actuator((-10, 10), unit="V", delay=dt, dead_zone=0.3)

    mirror = ("angle", "speed", "goal", "setpoint", "encoder", "volts")

    def dynamics(self) -> dict[str, Value]:
        return {"angle": self.speed, "speed": (self.gain * self.volts - self.speed) / self.lag}

    def measure(self) -> dict[str, Value]:
        return {"setpoint": self.goal, "encoder": self.angle}

    def cost(self) -> Value:
        return abs(self.goal - self.angle) + 0.01 * (self.volts / 10) ** 2

    def succeeded(self) -> Value:
        return abs(self.goal - self.angle) < 0.02


def _create_temperature_sensor(tracks: str) -> Sensor:
    features = [Feature("error", 5), Feature("rate", 0.15, 8), Feature("integral", 300)]
    return Sensor((20, 70), unit="degC", noise=0.043, step=0.3223, tracks=tracks, features=features)


class TCLab(Plant):
    """Hold two coupled heaters (the Temperature Control Lab) at their set-points, from two slow sensors."""

    dt = 1.0
    duration = 1200.0
    success_window = 120.0

    power1 = Param(200 / 5720, spread=0.1, unit="K/s/%")
    power2 = Param(100 / 5720, spread=0.1, unit="K/s/%")
    cooling = Param(20.0, spread=0.1, unit="s", description="time constant from a heater to the room")
    coupling = Param(100.0, spread=0.1, unit="s", description="from one heater to the other")
    sensor_lag = Param(140.0, spread=0.1, unit="s")
    room = Param(21.0, range=(19, 23), unit="degC")

    core1 = State(unit="degC")
    core2 = State(unit="degC")
    probe1 = State(unit="degC")
    probe2 = State(unit="degC")
    # The set-points are the steady-state temperatures at these heater powers, so each pair is reachable.
    heat1 = Setpoint((20, 70), hold=600, unit="%")
    heat2 = Setpoint((20, 70), hold=600, unit="%")

    setpoint1 = Sensor((20, 70), unit="degC")
    setpoint2 = Sensor((20, 70), unit="degC")
    temperature1 = _create_temperature_sensor("setpoint1")
    temperature2 = _create_temperature_sensor("setpoint2")
    heater1 = Actuator((0, 100), unit="%", step=100 / 200, delay=dt)
    heater2 = Actuator((0, 100), unit="%", step=100 / 100, delay=dt)

    def start(self) -> dict[str, Value]:
        return dict.fromkeys(("core1", "core2", "probe1", "probe2"), self.room)

    def dynamics(self) -> dict[str, Value]:
        heat_flow = (self.core1 - self.core2) / self.coupling
        return {
            "core1": self.power1 * self.heater1 + (self.room - self.core1) / self.cooling - heat_flow,
            "core2": self.power2 * self.heater2 + (self.room - self.core2) / self.cooling + heat_flow,
            "probe1": (self.core1 - self.probe1) / self.sensor_lag,
            "probe2": (self.core2 - self.probe2) / self.sensor_lag,
        }

    def compute_setpoints(self) -> tuple[Value, Value]:
        """Return the steady-state temperatures at `heat1` and `heat2`."""
        rise1 = self.cooling * self.power1 * self.heat1
        rise2 = self.cooling * self.power2 * self.heat2
        exchanged_rise = (rise1 - rise2) * (self.cooling / (self.coupling + 2 * self.cooling))
        return self.room + rise1 - exchanged_rise, self.room + rise2 + exchanged_rise

    def measure(self) -> dict[str, Value]:
        setpoint1, setpoint2 = self.compute_setpoints()
        return {
            "setpoint1": setpoint1,
            "setpoint2": setpoint2,
            "temperature1": self.probe1,
            "temperature2": self.probe2,
        }

    def cost(self) -> Value:
        error1, error2 = self.errors().values()
        return abs(error1) + abs(error2) + 0.1 * ((self.heater1 / 100) ** 2 + (self.heater2 / 100) ** 2)

    def succeeded(self) -> Value:
        error1, error2 = self.errors().values()
        return (abs(error1) < 1) & (abs(error2) < 1)
