"""Run `evoctl identify` on two public logs, with SciPy as a peer, and on synthetic logs of increasing length.
Then measure how often the stated 95% intervals contain the true values, over many synthetic logs.

    python benchmarks/identify.py [--heaters heaters.txt] [--tanks tanks.csv] [--rows N]... [--logs N]

docs/identify.md gives the sources of the files; --smoke generates substitutes. Times cover the fit and its float64
check, and exclude start-up.
"""

import resource
import runpy
import time
from unittest import mock

import numpy as np
from common import EXAMPLE_DIRECTORY, create_parser, create_temporary_directory, get_peak_bytes, parse_options
from scipy.optimize import least_squares
from scipy.signal import lfilter

import evoctl as ev
from evoctl.data import read_log

HEATERS_EXAMPLE = runpy.run_path(str(EXAMPLE_DIRECTORY / "two_heaters.py"))
TANKS_EXAMPLE = runpy.run_path(str(EXAMPLE_DIRECTORY / "tanks.py"))
PENDULUM_EXAMPLE = runpy.run_path(str(EXAMPLE_DIRECTORY / "inverted_pendulum.py"))
TwoHeaters = HEATERS_EXAMPLE["TwoHeaters"]
Tanks = TANKS_EXAMPLE["Tanks"]


class UnequalHeaters(TwoHeaters):
    """TwoHeaters with one more parameter, which overfits: lower training error and higher held-out error."""

    transfer2 = ev.Param(10.0, unit="W/m^2/K")

    def dynamics(self):
        rates = super().dynamics()
        extra_loss = HEATERS_EXAMPLE["AREA"] * (self.transfer2 - self.transfer) * (self.core2 - self.room)
        return rates | {"core2": rates["core2"] - extra_loss / HEATERS_EXAMPLE["HEAT_CAPACITY"]}


class FirstOrderLag(ev.Plant):
    dt = 0.01
    duration = 1.0

    gain = ev.Param(1.0)
    time_constant = ev.Param(0.1)
    speed = ev.State()
    tachometer = ev.Sensor((-10, 10))
    voltage = ev.Actuator((-5, 5))

    def dynamics(self):
        return {"speed": (self.gain * self.voltage - self.speed) / self.time_constant}

    def measure(self):
        return {"tachometer": self.speed}

    def cost(self):
        return self.speed**2


def print_result(title, train_rmse, test_rmse, seconds, details=""):
    test_text = "-" if test_rmse is None else f"{test_rmse:.3f}"
    print(f"{title:42}{train_rmse:8.3f}{test_text:>10}{seconds:9.2f}  {details}", flush=True)


def benchmark_identify(title, plant, log_path, **settings):
    """Print the errors and the time of `evoctl.identify` with `settings`."""
    with create_temporary_directory() as directory:
        model = ev.identify(plant, log_path, out=directory / "model.toml", **settings)
    sensor_errors = [f"{name} {fit.test_rmse or fit.train_rmse:.3f}" for name, fit in model.sensors.items()]
    details = ", ".join(sensor_errors) if len(sensor_errors) > 1 else ""
    print_result(title, model.train_rmse, model.test_rmse, model.seconds, details)


def benchmark_scipy(log_path):
    """Print the errors and the time of one local least-squares fit of TwoHeaters: no prior, delays or restarts."""
    log = read_log(log_path)
    simulation = TwoHeaters().simulation
    commands = log.numbers(log.select("heater1,heater2"))
    measured = log.numbers(log.select("temperature1,temperature2"))
    train_row_count = round(0.7 * len(log))
    parameter_names = list(simulation.model.params)

    def compute_residuals(values, row_count):
        variables = dict(zip(parameter_names, values.tolist(), strict=True))
        variables |= dict(zip(simulation.model.states, 2 * measured[0].tolist(), strict=True))
        simulated = []
        for heater1, heater2 in commands[:row_count].tolist():
            simulated.append((variables["probe1"], variables["probe2"]))
            variables |= simulation.advance_states(variables | {"heater1": heater1, "heater2": heater2})
        return (simulated - measured[:row_count]).ravel()

    start_time = time.perf_counter()
    declared_values = [param.value for param in simulation.model.params.values()]
    solution = least_squares(
        compute_residuals, declared_values, bounds=(0, np.inf), x_scale=declared_values, args=(train_row_count,)
    )
    residuals = np.split(compute_residuals(solution.x, len(log)), [2 * train_row_count])
    train_rmse, test_rmse = (np.sqrt(np.mean(part**2)) for part in residuals)
    print_result("  scipy.optimize.least_squares", train_rmse, test_rmse, time.perf_counter() - start_time)


def benchmark_heaters(log_path):
    benchmark_identify("Two heaters, first 70%", TwoHeaters, log_path)
    benchmark_scipy(log_path)
    benchmark_identify("  with a heat loss for each heater", UnequalHeaters, log_path)
    benchmark_identify("Two heaters, all rows", TwoHeaters, log_path, holdout=0)


def benchmark_tanks(log_path):
    columns, test_columns = ({"pump": f"u{suffix}", "level": f"y{suffix}"} for suffix in ("Est", "Val"))
    settings = {"period": 4, "columns": columns, "test_columns": test_columns}
    benchmark_identify("Cascaded tanks", Tanks, log_path, **settings)
    benchmark_identify("  with a linear sensor", Tanks, log_path, fix=["bend"], **settings)


LAG_VALUES = {"gain": 1.7, "time_constant": 0.25, "voltage": 0.02}


def create_lag_log(row_count, seed=0):
    """Return the columns of an open-loop log of a FirstOrderLag with LAG_VALUES, and noise of 0.1."""
    generator = np.random.default_rng(seed)
    voltage = generator.uniform(-5, 5, row_count).round(2)[np.arange(row_count) // 50]
    pole = np.exp(-0.01 / LAG_VALUES["time_constant"])
    speed = lfilter([0, 0, 0, LAG_VALUES["gain"] * (1 - pole)], [1, -pole], voltage)
    return {"voltage": voltage, "tachometer": speed + generator.normal(0, 0.1, row_count)}


def write_log(path, columns):
    np.savetxt(path, np.column_stack([*columns.values()]), "%.6g", ",", header=",".join(columns), comments="")
    return path


def benchmark_coverage(title, plant, true_values, create_log, log_count, directory):
    """Print, for each of `true_values`, the RMS error and the number of logs whose stated interval contains it."""
    errors = {name: [] for name in true_values}
    covered_counts = dict.fromkeys(true_values, 0)
    start_time = time.process_time()
    for seed in range(log_count):
        with mock.patch("evoctl.workflows.identify.plot_predictions"):  # it takes longer than the fit
            model = ev.identify(plant, write_log(directory / "log.csv", create_log(seed)), out=directory / "model.toml")
        for name, estimate in (model.params | model.delays).items():
            errors[name].append(estimate.value / true_values[name] - 1)
            covered_counts[name] += abs(estimate.value - true_values[name]) <= (estimate.uncertainty or -1)
    print(f"{title}: {(time.process_time() - start_time) / log_count:.2f} CPU seconds for each log")
    for name, count in covered_counts.items():
        label = f"{name}.delay" if name in model.delays else name
        rms_error = np.sqrt(np.mean(np.square(errors[name])))
        print(f"  {label:16}within its interval in {count} of {log_count} logs; RMS error {rms_error:.2%}", flush=True)


def create_log_with_gaps(seed):
    """Return a log of the inverted pendulum with a push, without 5% of its rows and without 40 consecutive ones."""
    columns = PENDULUM_EXAMPLE["create_pendulum_log"](1500, seed=seed, push=0.5)
    is_kept = np.random.default_rng([seed, 1]).random(1500) > 0.05
    is_kept[200:240] = False
    return {name: values[is_kept] for name, values in columns.items()}


def benchmark_intervals(log_count, directory):
    pendulum = PENDULUM_EXAMPLE["InvertedPendulum"], PENDULUM_EXAMPLE["TRUE_VALUES"]
    for case in [
        ("A lag in open loop, 600 rows", FirstOrderLag, LAG_VALUES, lambda seed: create_lag_log(600, seed)),
        (
            "An inverted pendulum, 1,000 rows",
            *pendulum,
            lambda seed: PENDULUM_EXAMPLE["create_pendulum_log"](1000, seed=seed),
        ),
        ("The same, 1,500 rows with gaps and a push", *pendulum, create_log_with_gaps),
    ]:
        benchmark_coverage(*case, log_count, directory)


def benchmark_synthetic_log(row_count, directory):
    """Identify a FirstOrderLag from `row_count` noisy rows, and print this process's peak memory."""
    log_path = write_log(directory / "lag.csv", create_lag_log(row_count))
    benchmark_identify(f"A lag with noise of 0.1, {row_count:,} rows", FirstOrderLag, log_path)
    print(f"  peak memory so far {get_peak_bytes(resource.getrusage(resource.RUSAGE_SELF)) / 1e6:.0f} MB")


def write_substitute_heaters_log(path):
    """Write the start of the example's log to `path`, and return `path`."""
    HEATERS_EXAMPLE["write_log"](path, TwoHeaters())
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:301]))
    return path


def write_substitute_tanks_log(path):
    """Write two of the example's logs to `path`, with the public file's columns, and return `path`."""
    plant = Tanks(lower_root=0.065).with_hardware({"params": {"all": {"spread": 0}}})
    tables = []
    for seed in range(2):
        TANKS_EXAMPLE["write_log"](path, plant, seed)
        tables.append(np.loadtxt(path, delimiter=",", skiprows=1))
    np.savetxt(path, np.hstack(tables), "%.5g", ",", header="uEst,yEst,uVal,yVal", comments="")
    return path


def main():
    parser = create_parser(__doc__, default_row_counts=[10_000, 1_000_000])
    parser.add_argument("--heaters", help="APMonitor's log of a two-heater step test")
    parser.add_argument("--tanks", help="the Cascaded Tanks benchmark, as CSV")
    parser.add_argument("--rows", type=int, action="append", help="default: 10,000 and 1,000,000")
    parser.add_argument("--logs", type=int, default=100, help="for the intervals; 0 skips them. Default: 100")
    options = parse_options(parser, default_row_counts=[500], logs=1)
    print(f"{'RMSE':42}{'fitted':>8}{'held out':>10}{'seconds':>9}")
    with create_temporary_directory() as directory:
        if options.heaters or options.smoke:
            benchmark_heaters(options.heaters or write_substitute_heaters_log(directory / "heaters.csv"))
        if options.tanks or options.smoke:
            benchmark_tanks(options.tanks or write_substitute_tanks_log(directory / "tanks.csv"))
        for row_count in options.rows or options.default_row_counts:
            benchmark_synthetic_log(row_count, directory)
        if options.logs:
            benchmark_intervals(options.logs, directory)


if __name__ == "__main__":
    main()
