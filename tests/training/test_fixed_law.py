"""A control law with nothing to tune is scored, reported and exported without a search."""

import runpy

import numpy as np
import pytest

import evoctl as ev


class Lag(ev.Plant):
    dt, duration = 0.1, 5.0
    chatter = 0.0

    level = ev.State(1.0)
    sensor = ev.Sensor((-1, 1))
    valve = ev.Actuator((-2, 2))

    def advance(self):
        return {"level": 0.9 * self.level + 0.1 * self.valve}

    def measure(self):
        return {"sensor": self.level}

    def cost(self):
        return abs(self.level)


def compute_valve(sensor_error):
    return 1.5 * sensor_error


@pytest.mark.parametrize("precision", ["float32", "int16"])
def test_law_without_tunables_is_scored_and_exported(precision, workdir):
    trained = ev.train(Lag, controller=compute_valve, precision=precision, workers=1)
    assert (trained.weights, trained.generations, trained.evaluations) == (0, 0, 0)
    assert trained.stopped == "had nothing to tune"
    expected_return = -np.sum(0.75 ** np.arange(50))  # the closed-loop pole is 0.9 - 0.1 * 1.5
    assert trained.mean_return == pytest.approx(expected_return, rel=1e-3)
    assert ev.evaluate(trained).mean_return == pytest.approx(expected_return, rel=1e-3)
    ev.export(trained, ["c", "python"])
    assert runpy.run_path("firmware_out/controller.py")["Controller"]().step([0.5]) == [-0.75]
    assert ev.verify(trained).ok


@pytest.mark.slow
def test_law_without_tunables_is_reported(workdir):
    trained = ev.train(Lag, controller=compute_valve, optimizer="pso", workers=1, time=5)
    assert trained.seconds < 5
    ev.report(trained)
    assert "compute_valve" in (trained.run / "report.html").read_text()
