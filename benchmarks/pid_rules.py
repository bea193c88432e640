"""Tune a PID for each of 12 textbook processes, under the peak sensitivity of the SIMC or the AMIGO design.

    python benchmarks/pid_rules.py [--rule amigo] [PROCESS ...]

The rule's gains run in the same `pid` Program as the tuned ones, so the derivative filter, the anti-windup and the
episodes are the same: a set-point step, then a load step. IAE is the mean integrated absolute error of 100 episodes, in
float64. python-control computes each peak sensitivity (Ms), and the script exits 1 if one exceeds the rule's.
"""

import math
import time
from dataclasses import replace
from typing import NamedTuple

import control
import numpy as np
from common import create_parser, create_temporary_directory, parse_options, print_header, print_row

import evoctl
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.evaluation import run_reference
from evoctl.runs.run import open_run
from evoctl.tasks.loading import load_task


class Process(NamedTuple):
    """(1 - inverse_zero s) exp(-delay s) / (s^is_integrating (1 + lags[0] s) (1 + lags[1] s) ...), largest first."""

    lags: tuple[float, ...]
    delay: float
    dt: float
    inverse_zero: float = 0.0
    is_integrating: bool = False

    def create_system(self):
        s = control.tf("s")
        denominator = math.prod((1 + lag * s for lag in self.lags), start=s if self.is_integrating else 1)
        return (1 - self.inverse_zero * s) / denominator


PROCESSES = {
    "lag-dominant": Process((10,), 1, 0.1),
    "balanced": Process((1,), 1, 0.05),
    "delay-dominant": Process((0.2,), 1, 0.05),
    "two-lags": Process((10, 2), 1, 0.1),
    "two-lags-long-delay": Process((1, 1), 5, 0.2),
    "four-equal-lags": Process((1, 1, 1, 1), 0, 0.1),
    "four-spread-lags": Process((1, 0.5, 0.25, 0.125), 0, 0.025),
    "eight-equal-lags": Process((1,) * 8, 0, 0.2),
    "integrator": Process((), 1, 0.1, is_integrating=True),
    "integrator-and-lag": Process((2,), 0.5, 0.1, is_integrating=True),
    "inverse-response": Process((1, 1, 1), 0, 0.1, inverse_zero=1),
    "inverse-response-delay": Process((6, 2, 2), 1, 0.2, inverse_zero=2),
}


def design_simc(process):
    """Return Kc, Ti and Td in parallel form: Skogestad's half rule to second order, and tau_c equal to the delay."""
    first, second, third, *others = [*([math.inf] if process.is_integrating else []), *process.lags, 0, 0, 0]
    second += third / 2
    delay = process.delay + process.inverse_zero + third / 2 + sum(others) + process.dt / 2
    gain = (1 if process.is_integrating else first) / (2 * delay)
    integral_time = min(first, 8 * delay)
    factor = 1 + second / integral_time  # from the series form
    return gain * factor, integral_time * factor, second / factor


def design_amigo(process):
    """Return Kc, Ti and Td by the rule of Astrom and Hagglund, from the steepest tangent of the step response."""
    delay = process.delay + process.dt / 2
    if process.is_integrating:
        delay += sum(process.lags)
        return 0.45 / delay, 8 * delay, 0.5 * delay
    times = np.linspace(0, 5 * sum(process.lags), 5001)
    response = control.step_response(process.create_system(), times).outputs
    slopes = np.gradient(response, times)
    steepest = slopes.argmax()
    apparent_delay = times[steepest] - response[steepest] / slopes[steepest]
    lag = times[np.argmax(response >= 1 - 1 / math.e)] - apparent_delay
    delay += apparent_delay
    return (
        0.2 + 0.45 * lag / delay,
        delay * (0.4 * delay + 0.8 * lag) / (delay + 0.1 * lag),
        0.5 * delay * lag / (0.3 * delay + lag),
    )


RULES = {"simc": design_simc, "amigo": design_amigo}


def compute_peak_sensitivity(process, gains, smoothing):
    """Return Ms of the sampled loop with the parallel `gains`, whose derivative filter has the time `smoothing`."""
    kp, ki, kd = gains
    dt = process.dt
    z = np.exp(1j * np.geomspace(1e-4, np.pi, 20_000))
    decay = math.exp(-dt / smoothing)
    pid = kp + ki * dt / (1 - 1 / z) + kd * (1 - 1 / z) / dt * (1 - decay) / (1 - decay / z)
    plant = control.c2d(control.ss(process.create_system()), dt)(z) * z ** -round(process.delay / dt)
    return float(abs(1 / (1 + pid * plant)).max())


def compute_integrated_error(controller, task, episode_count):
    trajectories = run_reference(controller, task, Episodes(0, episode_count), record=True).trajectories
    return float(np.mean([abs(item.errors["output"]).sum() for item in trajectories])) * task.contract.dt


def benchmark_process(name, rule, options):
    """Print the row of process `name`. Return whether the tuned PID has a lower IAE than `rule`, and no higher Ms."""
    process = PROCESSES[name]
    gain, integral_time, derivative_time = RULES[rule](process)
    rule_gains = np.array([gain, gain / integral_time, gain * derivative_time])
    limit = max(5, 2 * gain)  # so that the rule's set-point step does not saturate
    plant = evoctl.from_lti(
        process.create_system(),
        process.dt,
        delay=process.delay,
        actuator_range=(-limit, limit),
        setpoint_range=(-1, 1),
        gain_spread=0,
    )
    task = load_task(plant)
    smoothing = task.contract.inputs[1].get_feature("rate").smoothing
    rule_sensitivity = compute_peak_sensitivity(process, rule_gains, smoothing)
    settings = {"controller": "pid", "stress": False, "generations": options.generations, "workers": 1}
    with create_temporary_directory() as directory:
        start_time = time.process_time()
        run = evoctl.train(plant, requirements={"peak_sensitivity": rule_sensitivity}, out=directory, **settings)
        cpu_seconds = time.process_time() - start_time
        tuned = open_run(run).controller
    tuned_sensitivity = compute_peak_sensitivity(process, tuned.weights, smoothing)
    rule_error, tuned_error = (
        compute_integrated_error(controller, task, options.episode_count)
        for controller in (replace(tuned, weights=rule_gains.astype(tuned.weights.dtype)), tuned)
    )
    sensitivities = (f"{value:.3f}" for value in (rule_sensitivity, tuned_sensitivity, run.requirements[0].value))
    errors = (f"{value:.3g}" for value in (rule_error, tuned_error))
    print_row(name, rule.upper(), *sensitivities, *errors, f"{tuned_error / rule_error - 1:+.0%}", f"{cpu_seconds:.1f}")
    return tuned_error < rule_error, tuned_sensitivity <= rule_sensitivity


def main():
    parser = create_parser(__doc__, episode_count=100, generations=None)
    parser.add_argument("processes", nargs="*", default=list(PROCESSES), metavar="PROCESS")
    parser.add_argument("--rule", action="append", choices=RULES, help="the default is both")
    options = parse_options(parser, processes=["balanced"], episode_count=2, generations=2)
    titles = ["Rule's Ms", "Tuned Ms", "Ms by evoctl", "Rule's IAE", "Tuned IAE", "Change", "CPU s"]
    print_header("Process", "Rule", *titles, label_count=2)
    results = [benchmark_process(name, rule, options) for rule in options.rule or RULES for name in options.processes]
    wins, are_feasible = zip(*results, strict=True)
    print(f"\nThe tuned PID has the lower IAE in {sum(wins)} of {len(wins)}.")
    if not (all(are_feasible) or options.smoke):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
