"""Identify an inverted pendulum from a log in closed loop.

    python examples/inverted_pendulum.py

The log is synthetic, from equations that do not use evoctl. It has the columns that `evoctl capture` writes.
"""

import numpy as np

import evoctl as ev


class InvertedPendulum(ev.Plant):
    """Balance a pendulum from one biased, quantized angle sensor. The rate is not measured."""

    dt = 0.01
    duration = 2.0

    stiffness = ev.Param(30.0, unit="1/s^2")
    gain = ev.Param(20.0)
    angle = ev.State(range=(-0.1, 0.1), unit="rad")
    rate = ev.State(unit="rad/s")
    tilt = ev.Sensor((-0.5, 0.5), unit="rad", step=0.001, bias=0.02)
    torque = ev.Actuator((-2, 2), delay=0.01)

    def dynamics(self):
        return {"angle": self.rate, "rate": self.stiffness * np.sin(self.angle) + self.gain * self.torque}

    def measure(self):
        return {"tilt": self.angle}

    def cost(self):
        return self.angle**2

    def failed(self):
        return abs(self.angle) > 1


TRUE_VALUES = {"stiffness": 36.0, "gain": 16.0, "torque": 0.014}


def create_pendulum_log(
    row_count=600, *, seed=0, stiffness=36.0, excitation=0.4, noise=0.001, disturbance=0.02, period=0.01, push=0.0
):
    """Return the columns of a log under PD control, with a random binary `excitation` added to the torque.

    `disturbance` is the standard deviation of an unlogged torque. `push` is added to the rate a third of the way in.
    """
    generator = np.random.default_rng(seed)
    angle, rate = generator.uniform(-0.1, 0.1, 2)
    bias = generator.uniform(-0.02, 0.02)
    excitations = excitation * generator.choice([-1, 1], row_count).repeat(8)[:row_count]
    delay_steps, delay_fraction = divmod(TRUE_VALUES["torque"] / period, 1)
    tilts = []
    torques = [0.0] * 4
    for row in range(row_count):
        tilts.append(round(angle + bias + generator.normal(0, noise), 3))
        rate_estimate = (tilts[-1] - tilts[max(0, row - 2)]) / (2 * period)
        torques.append(float(np.clip(excitations[row] - 6 * tilts[-1] - 0.7 * rate_estimate, -2, 2)))
        rate += push * (row == row_count // 3)
        newer_torque, older_torque = torques[-int(delay_steps) - 1], torques[-int(delay_steps) - 2]
        torque = newer_torque + delay_fraction * (older_torque - newer_torque) + generator.normal(0, disturbance)
        for _ in range(4):  # leapfrog integration
            angle += rate * period / 8
            rate += (stiffness * np.sin(angle) + TRUE_VALUES["gain"] * torque) * period / 4
            angle += rate * period / 8
    return {
        "time (s)": period * np.arange(row_count),
        "tilt (rad)": np.array(tilts),
        "torque": np.array(torques[4:]),
        "torque_excitation": excitations,
    }


if __name__ == "__main__":
    columns = create_pendulum_log(3000)
    np.savetxt("pendulum.csv", np.column_stack([*columns.values()]), "%.6g", ",", header=",".join(columns), comments="")
    model = ev.identify(f"{__file__}:InvertedPendulum", "pendulum.csv", out="pendulum.toml")
    for name, estimate in (model.params | model.delays).items():
        print(f"{name:10} {estimate.value:8.4g} +- {estimate.uncertainty:.2g}, true value {TRUE_VALUES[name]:g}")
