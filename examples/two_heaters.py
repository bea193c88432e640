"""Fit a model of two coupled heaters to a log, then train a controller on it.

    python examples/two_heaters.py

The log here is synthetic, from a plant whose parameters differ from the declared ones. With a log of your own:

    evoctl identify examples/two_heaters.py:TwoHeaters log.csv
    evoctl train --config identified.toml

The energy balance and its constants are those of APMonitor's Temperature Control Lab.
"""

import numpy as np

import evoctl as ev

HEAT_CAPACITY = 2.0  # J/K
AREA = 1e-3  # m^2
AREA_BETWEEN = 2e-4  # m^2
RADIATION_COEFFICIENT = 0.9 * 5.67e-8  # W/m^2/K^4
ZERO_CELSIUS = 273.15


def create_sensor(tracks):
    features = [ev.Feature("error", 5), ev.Feature("rate", 0.15, 8), ev.Feature("integral", 300)]
    return ev.Sensor((20, 70), unit="degC", noise=0.1, tracks=tracks, features=features)


class TwoHeaters(ev.Plant):
    """Two transistors heat each other and the room by convection and radiation. Each has a probe with a lag."""

    dt = 1.0
    duration = 1200.0
    success_window = 120.0

    transfer = ev.Param(10.0, unit="W/m^2/K", description="to the room")
    coupling = ev.Param(10.0, unit="W/m^2/K", description="from one heater to the other")
    power1 = ev.Param(0.01, unit="W/%")
    power2 = ev.Param(0.0075, unit="W/%")
    probe_lag = ev.Param(15.0, unit="s")
    room = ev.Param(23.0, range=(20, 26), unit="degC")

    core1, core2 = ev.State(unit="degC"), ev.State(unit="degC")
    probe1, probe2 = ev.State(unit="degC"), ev.State(unit="degC")
    target = ev.Setpoint((33, 45), hold=600, unit="degC")
    target_difference = ev.Setpoint((-2, 6), hold=600, unit="degC", description="setpoint1 minus setpoint2")

    setpoint1, setpoint2 = ev.Sensor((20, 70), unit="degC"), ev.Sensor((20, 70), unit="degC")
    temperature1, temperature2 = create_sensor("setpoint1"), create_sensor("setpoint2")
    heater1, heater2 = ev.Actuator((0, 100), unit="%"), ev.Actuator((0, 100), unit="%")

    def start(self):
        return dict.fromkeys(("core1", "core2", "probe1", "probe2"), self.room)

    def dynamics(self):
        def compute_flux(transfer, source, sink):
            radiation = RADIATION_COEFFICIENT * ((source + ZERO_CELSIUS) ** 4 - (sink + ZERO_CELSIUS) ** 4)
            return transfer * (source - sink) + radiation

        exchange = AREA_BETWEEN * compute_flux(self.coupling, self.core1, self.core2)
        loss1, loss2 = (AREA * compute_flux(self.transfer, core, self.room) for core in (self.core1, self.core2))
        return {
            "core1": (self.power1 * self.heater1 - loss1 - exchange) / HEAT_CAPACITY,
            "core2": (self.power2 * self.heater2 - loss2 + exchange) / HEAT_CAPACITY,
            "probe1": (self.core1 - self.probe1) / self.probe_lag,
            "probe2": (self.core2 - self.probe2) / self.probe_lag,
        }

    def measure(self):
        return {
            "setpoint1": self.target + self.target_difference,
            "setpoint2": self.target,
            "temperature1": self.probe1,
            "temperature2": self.probe2,
        }

    def cost(self):
        return sum(abs(error) for error in self.errors().values())

    def succeeded(self):
        error1, error2 = self.errors().values()
        return (abs(error1) < 1) & (abs(error2) < 1)


def write_log(path, plant):
    """Write to `path` twenty minutes of the response of `plant` to random steps of both heaters."""
    commands = np.random.default_rng(0).uniform(0, 100, (12, 2)).round().repeat(100, axis=0)
    observations = [plant.reset(seed=0)[0], *(plant.step(command)[0] for command in commands[:-1])]
    table = np.column_stack([np.arange(len(commands)), commands, np.array(observations)[:, 2:]])
    np.savetxt(path, table, "%.5g", ",", header="time,heater1,heater2,temperature1,temperature2", comments="")


if __name__ == "__main__":
    true_params = {"transfer": 6.0, "coupling": 25.0, "power1": 0.008, "power2": 0.005, "probe_lag": 22.0}
    write_log("two_heaters.csv", TwoHeaters(**true_params))
    model = ev.identify(f"{__file__}:TwoHeaters", "two_heaters.csv", out="two_heaters.toml")
    for name, expected in true_params.items():
        print(f"{name:10} {model.params[name].value:8.4g}, true value {expected:g}")
    print(f"RMSE {model.train_rmse:.3f} on training rows and {model.test_rmse:.3f} on held-out rows: see {model.plot}")
    trained = ev.train(config=model.out, generations=200)
    print(f"The controller in {trained.run} holds both set-points in {trained.success_rate:.0%} of episodes.")
