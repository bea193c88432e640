"""The shapes of set-points."""

from dataclasses import replace

import numpy as np
import pytest

import evoctl as ev
from evoctl.graph.random import Noise
from evoctl.plants.simulation import NOISE_KEY, Simulation
from evoctl.plants.stress import RANGE_FACTOR, Stress, lengthen_model
from evoctl.rollouts.agreement import check_simulators_agree
from evoctl.rollouts.base import Episodes
from evoctl.tasks.loading import load_task
from tests.support.targets import make_random_controller

SHAPES = ("step", "ramp", "sine")


class Follower(ev.Plant):
    dt = 0.1
    duration = 9.0
    x = ev.State()
    goal = ev.Setpoint((1, 3), hold=3.0, shapes=SHAPES)
    setpoint = ev.Sensor((0, 4))
    position = ev.Sensor((0, 4), tracks="setpoint")
    u = ev.Actuator((-1, 1))

    def dynamics(self):
        return {"x": self.u}

    def measure(self):
        return {"setpoint": self.goal, "position": self.x}


def create_model(**settings):
    return type("Variant", (Follower,), {"goal": replace(Follower.goal, **settings)})().simulation.model


def record_setpoints(simulation):
    """Return the initial variables of 600 episodes, and their set-points, of shape (steps, episodes)."""
    fractions, keys = simulation.sample_episodes([np.random.default_rng(0)] * 600)
    start = simulation.start(list(fractions.T), keys)
    steps = range(simulation.model.horizon)
    return start, np.array(
        [(start | simulation.scenario.compute_signals(start, Noise(keys), step))["goal"] for step in steps]
    )


@pytest.mark.parametrize(
    ("model", "hold_steps"),
    [(create_model(), 30), (create_model(hold=None), 90), (lengthen_model(create_model(), 2), 60)],
)
def test_each_segment_has_the_shape_that_the_scenario_reports(model, hold_steps):
    simulation = Simulation(model)
    start, values = record_setpoints(simulation)
    assert 1 <= values.min() < values.max() <= 3
    phase = np.arange(hold_steps)[:, None] / hold_steps
    progress = {"step": 1, "ramp": phase, "sine": np.sin(1.5 * np.pi * phase) ** 2}
    previous_value = 1.0
    for first_step in range(0, model.horizon, hold_steps):
        segment = simulation.scenario.get_segment(start, Noise(start[NOISE_KEY]), "goal", first_step + 7)
        assert (segment.first_step, segment.step_count) == (first_step, hold_steps)
        assert np.all(segment.initial_value == previous_value)
        assert [segment.has_shape[shape].mean() for shape in SHAPES] == pytest.approx([1 / 3] * 3, abs=0.06)
        fraction = sum(segment.has_shape[shape] * progress[shape] for shape in SHAPES)
        expected = previous_value + fraction * (segment.final_value - previous_value)
        np.testing.assert_allclose(values[first_step : first_step + hold_steps], expected)
        previous_value = segment.final_value


def test_stress_scales_every_shape_about_the_center():
    stress = Stress(ranges=1.2)
    start, stressed = record_setpoints(Simulation(create_model(range=(-1, 3)), stress))
    nominal_scenario = Simulation(create_model(range=(-1, 3))).scenario
    nominal_start = {name: value for name, value in start.items() if name != RANGE_FACTOR}
    for step in (0, 10, 45, 89):
        nominal = nominal_scenario.compute_signals(nominal_start, Noise(start[NOISE_KEY]), step)["goal"]
        np.testing.assert_allclose(stressed[step], 1 + start[RANGE_FACTOR] * (nominal - 1), atol=1e-12)


def test_shapes_agree_in_both_simulators():
    task = load_task(Follower)
    check_simulators_agree(task, make_random_controller("linear", task.contract), Episodes(0, 4))


@pytest.mark.parametrize(("shapes", "message"), [("sin", "sine"), ((), "at least one")])
def test_invalid_shapes_raise_input_error(shapes, message):
    with pytest.raises(ev.InputError, match=message):
        ev.Setpoint((0, 1), shapes=shapes)
