"""The compiled simulator, the float64 simulator and the plant's episodes agree."""

import numpy as np
import pytest
from scipy.signal import lfilter

import evoctl as ev
from evoctl.identification.experiment import Experiment, resample_zero_order_hold
from evoctl.identification.simulator import CompiledSimulator, simulate_residuals
from evoctl.identification.solver import estimate_effective_sample_size
from tests.identification.rigs import Oven


class OvenWithEffects(Oven):
    temp = ev.Sensor((0, 100), tracks="setpoint", delay=0.7)
    heat = ev.Actuator((0, 100), rate_limit=30, dead_zone=5, lag=1.5)

    def dynamics(self):
        return {"rise": super().dynamics()["rise"] + np.sin(self.time)}


def test_simulators_agree_with_all_effects_and_per_lane_delay():
    commands = np.random.default_rng(0).uniform(0, 100, 40).repeat(5)
    positions = np.arange(200.0)
    experiment = Experiment(positions, {"heat": resample_zero_order_hold(positions, commands)}, {"temp": np.zeros(200)})
    # Enough candidates to split the steps into several chunks.
    candidates = np.column_stack([np.linspace(0.5, 2, 1000), np.linspace(0, 9, 1000)])
    simulator = CompiledSimulator(OvenWithEffects().simulation, experiment, ["gain", "heat.delay"], {"lag": 4.0})
    chunks = [residuals for (residuals,) in simulator.compute_residuals(candidates, 200)]
    assert len(chunks) > 2
    for lane in (0, 123, 999):
        gain, delay = candidates[lane].round(12).tolist()
        plant = OvenWithEffects(gain=gain, lag=4.0).with_hardware({"actuators": {"heat": {"delay": delay}}})
        expected = [plant.reset(seed=0)[0][1], *(plant.step([heat])[0][1] for heat in commands[:-1])]
        float64_readings = simulate_residuals(
            OvenWithEffects().simulation, experiment, {"gain": gain, "lag": 4.0, "heat.delay": delay}
        )["temp"]
        np.testing.assert_allclose(float64_readings, expected, atol=1e-5)
        np.testing.assert_allclose(np.concatenate(chunks)[:, lane], expected, atol=1e-3)


def test_input_is_averaged_over_each_step():
    means = resample_zero_order_hold(np.array([0, 0.25, 0.5, 2.5]), np.array([4.0, 8.0, 2.0, 6.0]))
    assert means.tolist() == [4, 2, 4, 6]


@pytest.mark.parametrize("coefficient", [0, 0.5, 0.9])
def test_effective_sample_size_of_autoregressive_process(coefficient):
    residuals = lfilter([1], [1, -coefficient], np.random.default_rng(0).normal(size=50_000))
    assert estimate_effective_sample_size(residuals) == pytest.approx(
        50_000 * (1 - coefficient) / (1 + coefficient), rel=0.2
    )
