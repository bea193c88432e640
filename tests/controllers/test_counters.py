"""Counters that wrap: a controller depends only on their differences, at every width and precision."""

import runpy
import subprocess

import numpy as np
import pytest

import evoctl as ev
from evoctl.codegen.c import render_c_header
from evoctl.codegen.python import render_python_module
from evoctl.contract import Contract, Feature, Input, Output, check_compatible
from evoctl.controllers.architecture import build_architecture, quantize_architecture
from evoctl.controllers.controller import Controller
from evoctl.errors import InputError
from evoctl.graph.counters import subtract_counts
from evoctl.runs.run import open_run
from evoctl.verification.checks import measure_footprint
from tests.support.targets import STRICT, KernelTarget, evaluate_compiled, record_actions

COUNTS_PER_RADIAN = 2048 / (2 * np.pi)


class PositionLoop(ev.Plant):
    """A 12 V motor at 1 kHz, with a 16-bit encoder counter."""

    dt, duration, substeps, success_window = 0.001, 0.4, 2, 0.25

    resistance = ev.Param(2.0, spread=0.1, unit="ohm")
    inertia = ev.Param(2e-5, spread=0.2)
    goal = ev.Setpoint((0.3, 2.0), unit="rad")
    angle = ev.State(0.0, unit="rad")
    speed = ev.State(0.0, unit="rad/s")
    current = ev.State(0.0, unit="A")

    target = ev.Sensor((0, 1000), unit="counts")
    counter = ev.Sensor(
        (0, 1000),
        unit="counts",
        counter_bits=16,
        tracks="target",
        features=[ev.Feature("error", 300), ev.Feature("rate", 20000, smoothing=0.002), "integral"],
    )
    volts = ev.Actuator((-12, 12), unit="V", delay=0.001, step=24 / 1023)

    def dynamics(self):
        friction = 1e-5 * self.speed + 0.002 * np.tanh(self.speed / 0.5)
        return {
            "angle": self.speed,
            "speed": (0.025 * self.current - friction) / self.inertia,
            "current": (self.volts - self.resistance * self.current - 0.025 * self.speed) / 1.5e-3,
        }

    def measure(self):
        return {"target": self.goal * COUNTS_PER_RADIAN, "counter": self.angle * COUNTS_PER_RADIAN}

    def cost(self):
        return abs(self.goal - self.angle) / self.goal

    def succeeded(self):
        return abs(self.goal - self.angle) < 0.05 * self.goal


def make_counter_contract(bits, high=1000.0):
    features = (Feature("error", 100), Feature("rate", 5000, smoothing=0.003), Feature("integral"))
    inputs = (
        Input("target", 0.0, high, counter_bits=bits),
        Input("counter", 0.0, high, features=features, tracks=0, counter_bits=bits),
    )
    return Contract(inputs, (Output("volts", -12.0, 12.0, 0.0),), 0.001)


def make_controller(spec, contract, precision):
    architecture = build_architecture(spec, contract)
    candidate = 0.3 * architecture.space.sample(np.random.default_rng(1), 1)[0]
    return quantize_architecture(architecture, precision).create_controller(candidate)


def sample_travel(step_count=200):
    """Return unwrapped (target, counter) rows that cross 0 in both directions."""
    phase = np.linspace(0, 4 * np.pi, step_count)
    return np.rint(np.column_stack([90 * np.sin(phase + 0.3), 90 * np.sin(phase)])).astype(np.int64)


@pytest.mark.parametrize("bits", [2, 8, 16, 23, 24])
def test_subtract_counts_matches_integer_arithmetic(bits):
    modulus = 2**bits
    generator = np.random.default_rng(bits)
    edges = np.array([0, 1, -1, modulus // 2, -modulus // 2, modulus // 2 - 1, modulus - 1, 2**32, 2**40])
    values = np.float32([*edges, *generator.integers(-(2**24), 2**24, 40), *generator.integers(2**32, size=10)])
    counts, references = (grid.ravel() for grid in np.meshgrid(values, values))
    expected = (counts.astype(np.int64) - references.astype(np.int64) + modulus // 2) % modulus - modulus // 2
    actual = evaluate_compiled(lambda a, b: subtract_counts(a, b, float(modulus)), counts, references)
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("precision", ["float32", "int16"])
@pytest.mark.parametrize(("spec", "bits"), [("pid", 8), ("pid", 32), ("linear", 16), ("mlp:2+raw", 24)])
def test_actions_are_independent_of_absolute_count(spec, bits, precision):
    target = KernelTarget(make_controller(spec, make_counter_contract(bits), precision))
    travel = sample_travel()
    modulus = 2 ** min(bits, 24)
    expected = record_actions(target, travel + 100)
    assert np.ptp(expected) > 0.2
    for rows in (travel % modulus, (travel + modulus // 2) % modulus, travel % modulus - modulus // 2):
        assert np.array_equal(record_actions(target, rows), expected)


@pytest.mark.parametrize("high", [1000.0, 2.0**32])
def test_integer_pid_on_wide_counter_matches_float_pid(high):
    contract = make_counter_contract(32, high)
    integer_pid = make_controller("pid", contract, "int16")
    gains = np.concatenate(list(integer_pid.get_real_tables().values()))
    float_pid = build_architecture("pid", contract).create_controller(gains)
    expected, actual = (record_actions(KernelTarget(pid), sample_travel()) for pid in (float_pid, integer_pid))
    assert actual == pytest.approx(expected, abs=0.01)


TIMER_PROGRAM = r"""
#include <stdio.h>
#include "loop.h"
int main(void) {
    loop_state float_state, fixed_state;
    unsigned long target, counter;
    loop_reset(&float_state);
    loop_reset(&fixed_state);
    while (scanf("%lu %lu", &target, &counter) == 2) {
        const float obs[2] = { loop_from_counter((uint32_t)target), loop_from_counter((uint32_t)counter) };
        const int32_t fixed_obs[2] = { (CAST)target, (CAST)counter };
        float act[1];
        int32_t fixed_act[1];
        (void)loop_step(&float_state, obs, act);
        (void)loop_step_fixed(&fixed_state, fixed_obs, fixed_act);
        printf("%.17g %.17g\n", (double)act[0], (double)fixed_act[0] / LOOP_ACT0_SCALE);
    }
    return 0;
}
"""


@pytest.mark.parametrize(("bits", "cast"), [(16, "int16_t"), (32, "int32_t")])
def test_exports_accept_timer_registers(bits, cast, tmp_path):
    controller = make_controller("pid", make_counter_contract(bits), "int16")
    controller.save(tmp_path / "controller.json")
    controller = Controller.load(tmp_path / "controller.json")
    expected = record_actions(KernelTarget(controller), sample_travel() + 100)
    (tmp_path / "loop.h").write_text(render_c_header(controller, "loop"))
    (tmp_path / "loop.py").write_text(render_python_module(controller, "loop"))
    (tmp_path / "main.c").write_text(TIMER_PROGRAM)
    subprocess.run(["cc", *STRICT.split(), f"-DCAST={cast}", "main.c"], cwd=tmp_path, check=True)
    module = runpy.run_path(tmp_path / "loop.py")
    for origin in (0, 2 ** (bits - 1), 3 * 2 ** (bits - 2) + 1):
        registers = ((sample_travel() + origin) % 2**bits).tolist()
        text = "\n".join(f"{target} {counter}" for target, counter in registers)
        output = subprocess.check_output([tmp_path / "a.out"], input=text, text=True)
        assert np.array_equal(np.loadtxt(output.splitlines()), np.hstack([expected, expected]))
        for step in (module["Controller"]().step, module["Controller"]().step_fixed):
            scale = module["ACT_SCALES"][0] if step.__name__ == "step_fixed" else 1
            assert [[step(row)[0] / scale] for row in registers] == expected.tolist()


@pytest.mark.parametrize(("bits", "modulus"), [(16, 2**16), (32, 2**24)])
def test_simulated_counter_and_setpoint_wrap_at_random_shared_origin(bits, modulus):
    class Spindle(PositionLoop):
        counter = ev.Sensor((0, 1000), counter_bits=bits, tracks="target")

    plant = Spindle()
    origins = set()
    rollover_count = 0
    for seed in range(8):
        rows = np.array([plant.reset(seed=seed)[0], *(plant.step([12.0])[0] for _ in range(40))], np.int64)
        assert ((rows >= 0) & (rows < modulus)).all()
        assert 97 <= (rows[0, 0] - rows[0, 1]) % modulus <= 652  # the range of the goal, in counts
        assert (np.diff(rows[:, 1]) % modulus < 100).all()
        origins.add(rows[0, 1])
        rollover_count += (np.diff(rows[:, 1]) < 0).any()
    assert len(origins) == 8
    assert rollover_count >= 4


def test_counter_without_setpoint_supplies_only_its_rate():
    contract = Contract((Input("counter", 0.0, 1000.0, counter_bits=12),), (Output("u", -9.0, 9.0, 0.0),), 0.01)
    target = KernelTarget(build_architecture("linear+clip+nobias", contract).create_controller(np.array([0.5])))
    actions = record_actions(target, (4090 + 3 * np.arange(6)[:, None]) % 4096)
    assert actions[0] == 0
    assert actions[1] > 0
    assert (actions[1:] == actions[1]).all()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"counter_bits": 1}, "counter_bits"),
        ({"counter_bits": 16.5}, "counter_bits"),
        ({"counter_bits": 16, "features": (Feature("integral"),)}, "absolute count"),
        ({"counter_bits": 16, "features": (Feature("sincos"),)}, "absolute count"),
        ({"counter_bits": 16, "trip": (0, 9)}, "trip limits"),
        ({"counter_bits": 16, "tracks": 0}, "same width"),
    ],
)
def test_invalid_counter_is_rejected(fields, message):
    with pytest.raises(InputError, match=message):
        Contract((Input("target", 0.0, 1.0), Input("counter", 0.0, 1.0, **fields)), (Output("u", -1.0, 1.0, 0.0),))


def test_controller_without_counter_is_incompatible_with_counter_task():
    with pytest.raises(InputError, match="counter_bits=None in the controller and counter_bits=16"):
        check_compatible(make_counter_contract(None), make_counter_contract(16), "motor")


def test_custom_law_cannot_read_absolute_count(workdir):
    def compute_volts(target, counter, kp=ev.Tunable(0.1, range=(0, 1))):
        return kp * (target - counter)

    with pytest.raises(InputError, match="absolute count of the counter 'target'"):
        ev.train(PositionLoop, controller=compute_volts, generations=1, workers=1)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "int16"])
def test_margins_equal_those_of_loop_without_rollover(precision, workdir):
    class UnwrappedLoop(PositionLoop):
        counter = ev.Sensor((0, 1000), step=1, tracks="target", features=PositionLoop.counter.features)

    def compute_volts(counter_error, counter_rate, counter_integral):
        return 0.1 * counter_error - 0.001 * counter_rate + 0.3 * counter_integral

    expected, actual = (
        ev.evaluate(ev.train(plant, controller=compute_volts, precision=precision, workers=1), episodes=1).margins[0]
        for plant in (UnwrappedLoop, PositionLoop)
    )
    assert 30 < expected.nominal.phase_margin_deg < 90
    assert actual.nominal.phase_margin_deg == pytest.approx(expected.nominal.phase_margin_deg, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(("spec", "precision"), [("pid", "int16"), ("lqr", "float32"), ("lqr", "int16")])
def test_position_loop_trains_and_verifies(spec, precision, workdir):
    trained = ev.train(PositionLoop, controller=spec, precision=precision, generations=40, workers=1)
    assert trained.success_rate > 0.9
    ev.export(trained, ["c", "python"])
    assert ev.verify(trained).ok
    if spec == "pid":
        assert measure_footprint(open_run(trained).controller, "cortex-m0").flash_bytes <= 1024
