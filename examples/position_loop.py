"""Tune a 12 V motor's 1 kHz position loop to a specification, in int16. Its encoder's 16-bit counter rolls over."""

import numpy as np

import evoctl as ev

SPEC = {"overshoot": 0.05, "settling_time": 0.15, "following_error": 20, "phase_margin": 45, "limits": {"current": 3}}
KP, KD, LIMIT = ev.Tunable(0.1, range=(0, 0.5)), ev.Tunable(0.001, range=(0, 0.005)), ev.Tunable(6, range=(0, 12))


class PositionLoop(ev.Plant):
    dt, duration, substeps = 0.001, 0.8, 2
    resistance, inertia = ev.Param(2.0, spread=0.1, unit="ohm"), ev.Param(2e-5, spread=0.2, unit="kg m^2")
    motor_constant = ev.Param(0.025, spread=0.1, unit="N m/A")
    goal = ev.Setpoint((0.0, 2.0), hold=0.4, shapes=("step", "ramp", "sine"), unit="rad")
    angle, speed, current = ev.State(unit="rad"), ev.State(unit="rad/s"), ev.State(unit="A")
    target = ev.Sensor((0, 652), unit="counts")
    counter = ev.Sensor((0, 652), unit="counts", counter_bits=16, tracks="target")
    volts = ev.Actuator((-12, 12), unit="V", delay=0.001, step=24 / 1023)

    def dynamics(self):
        torque = self.motor_constant * self.current - 1e-5 * self.speed - 0.002 * np.tanh(self.speed / 0.5)
        coil_volts = self.volts - self.resistance * self.current - self.motor_constant * self.speed
        return {"angle": self.speed, "speed": torque / self.inertia, "current": coil_volts / 1.5e-3}

    def measure(self):
        return {"target": self.goal * 1024 / np.pi, "counter": self.angle * 1024 / np.pi}


def compute_volts(counter_error, counter_rate, target_rate, kp=KP, kd=KD, limit=LIMIT):
    return np.clip(kp * counter_error + kd * (target_rate - counter_rate), -limit, limit)


if __name__ == "__main__":
    trained = ev.train(PositionLoop, controller=compute_volts, precision="int16", generations=60, requirements=SPEC)
    print(*trained.requirements, sep="\n")
