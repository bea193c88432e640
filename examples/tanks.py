"""Fit a model of two cascaded tanks to one log, and test it on another.

    python examples/tanks.py

The logs here are synthetic, from a plant whose parameters differ from the declared ones. docs/identify.md fits the same
model to the public Cascaded Tanks benchmark.
"""

import numpy as np

import evoctl as ev

MAX_UPPER_LEVEL = 10.0  # all levels are in sensor volts


class Tanks(ev.Plant):
    """A pump fills the upper tank, which drains into the lower. A fraction of the overflow also enters it."""

    dt = 4.0
    duration = 2400.0

    inflow = ev.Param(0.05, unit="1/s")
    upper_root = ev.Param(0.05, unit="V^0.5/s", description="outflow by Torricelli's law")
    upper_linear = ev.Param(0.0, range=(-0.01, 0.01), unit="1/s")
    lower_root = ev.Param(0.05, unit="V^0.5/s")
    lower_linear = ev.Param(0.0, range=(-0.01, 0.01), unit="1/s")
    area_ratio = ev.Param(1.0, description="cross-section of the upper tank over that of the lower")
    spill_fraction = ev.Param(0.5, description="the fraction of the overflow that reaches the lower tank")
    offset = ev.Param(0.0, range=(-1, 1), unit="V")
    max_reading = ev.Param(10.0, spread=0.05, unit="V", description="the reading when the lower tank overflows")
    bend = ev.Param(0.0, range=(-0.05, 0.05), unit="1/V", description="the sensor's quadratic nonlinearity")

    upper = ev.State(range=(2, 8), limits=(0, MAX_UPPER_LEVEL), unit="V")
    lower = ev.State(range=(2, 8), limits=(0, np.inf), unit="V")
    target_level = ev.Setpoint((3, 7), hold=800, unit="V")

    setpoint = ev.Sensor((0, 10), unit="V")
    level = ev.Sensor((0, 10), unit="V", noise=0.02, tracks="setpoint", features=["error", "rate", "integral"])
    pump = ev.Actuator((0, 10), unit="V")

    def advance(self):
        upper_outflow = self.upper_root * np.sqrt(self.upper) + self.upper_linear * self.upper
        lower_outflow = self.lower_root * np.sqrt(self.lower) + self.lower_linear * self.lower
        upper = self.upper + self.dt * (self.inflow * self.pump - upper_outflow)
        overflow = np.maximum(upper - MAX_UPPER_LEVEL, 0)
        transferred = self.dt * upper_outflow + self.spill_fraction * overflow
        lower = self.lower + self.area_ratio * transferred - self.dt * lower_outflow
        return {"upper": upper, "lower": np.minimum(lower, self.max_reading - self.offset)}

    def measure(self):
        reading = np.minimum(self.lower + self.offset, self.max_reading)
        nonlinearity = self.bend * self.lower * (self.max_reading - reading)
        return {"setpoint": self.target_level, "level": reading + nonlinearity}

    def cost(self):
        return abs(self.errors()["level"])


def write_log(path, plant, seed):
    """Write to `path` the response of `plant` to a multisine pump voltage, which sometimes causes overflow."""
    phases = np.random.default_rng(seed).uniform(0, 2 * np.pi, 20)
    sinusoids = np.sin(2 * np.pi * np.outer(np.arange(1000), np.arange(1, 21)) / 1000 + phases)
    pump = np.clip(2.8 + 0.35 * sinusoids.sum(axis=1), 0, 10)
    observations = [plant.reset(seed=seed)[0], *(plant.step([voltage])[0] for voltage in pump[:-1])]
    table = np.column_stack([pump, np.array(observations)[:, 1]])
    np.savetxt(path, table, "%.5g", ",", header="pump,level", comments="")


if __name__ == "__main__":
    true_params = {"inflow": 0.04, "upper_root": 0.042, "lower_root": 0.065, "area_ratio": 1.3, "spill_fraction": 0.7}
    plant = Tanks(**true_params).with_hardware({"params": {"all": {"spread": 0}}})  # same parameters in both logs
    for seed, path in enumerate(["tanks.csv", "tanks_test.csv"]):
        write_log(path, plant, seed)
    model = ev.identify(f"{__file__}:Tanks", "tanks.csv", test="tanks_test.csv", period=4, out="tanks.toml")
    for name, expected in true_params.items():
        print(f"{name:14} {model.params[name].value:8.4g}, true value {expected:g} ({model.params[name].verdict})")
    print(
        f"RMSE {model.train_rmse:.3f} on the training log and {model.test_rmse:.3f} on the test log: see {model.plot}"
    )
