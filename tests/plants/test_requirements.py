"""The definitions of the requirements' metrics, against python-control and closed forms, and invalid tables."""

from contextlib import closing
from dataclasses import replace

import control
import numpy as np
import pytest

import evoctl as ev
from evoctl.analysis.metrics import compute_step_response_metrics
from evoctl.analysis.trajectories import record_trajectories
from evoctl.analysis.transients import find_transients
from evoctl.controllers.architecture import build_architecture
from evoctl.errors import InputError
from evoctl.plants.monitoring import SAFE_RATIO, MonitoredSimulation
from evoctl.plants.requirements import validate_requirements
from evoctl.rollouts.backends import create_training_backend
from evoctl.rollouts.base import Episodes, ExecutionOptions
from evoctl.rollouts.reference import sample_seeded_episodes
from evoctl.tasks.loading import load_task
from evoctl.training.requirement_check import check_requirements, validate_task_requirements

STEP_METRICS = {"overshoot": 0.5, "settling_time": 2.0, "steady_error": 0.1}


class SecondOrder(ev.Plant):
    """(1 - zero s) / (s^2 / 25 + 2 damping s / 5 + 1) from the set-point. The actuator has no effect."""

    dt, duration = 0.02, 4.0
    damping = ev.Param(0.4)
    zero = ev.Param(0.0)
    goal = ev.Setpoint((1.0, 2.0))
    x, v = ev.State(), ev.State(unit="m/s")
    target = ev.Sensor((0, 2))
    output = ev.Sensor((0, 2), tracks="target", noise=0.2, step=0.25)  # neither effect changes a true value
    u = ev.Actuator((-1, 1))

    def get_input(self):
        return self.goal

    def dynamics(self):
        return {"x": self.v, "v": 25 * (self.get_input() - self.x) - 10 * self.damping * self.v}

    def measure(self):
        return {"target": self.goal, "output": self.x - self.zero * self.v}


def create_task(plant, table, max_steps=None):
    task = replace(load_task(plant, max_steps), requirements=validate_requirements(table))
    validate_task_requirements(task)
    return task


def create_controller(task):
    architecture = build_architecture("linear", task.contract)
    return architecture.create_controller(np.zeros(architecture.space.size))


def measure_values(plant, table, episodes=Episodes(0, 4)):  # noqa: B008
    task = create_task(plant, table)
    return {result.name: result.value for result in check_requirements(create_controller(task), task, episodes)}


def compute_step_info(damping=0.4, zero=0.0, band=0.05):
    system = control.tf([-zero, 1], [1 / 25, 2 * damping / 5, 1])
    return control.step_info(system, np.arange(200) * 0.02, SettlingTimeThreshold=band)


@pytest.mark.parametrize(
    ("damping", "zero", "band"), [(0.4, 0, 0.05), (0.4, 0, 0.02), (1.2, 0, 0.05), (0.35, 0.8, 0.05)]
)
def test_step_metrics_match_python_control(damping, zero, band):
    # The last system overshoots by more than 100%, after an inverse response.
    values = measure_values(SecondOrder(damping=damping, zero=zero), STEP_METRICS | {"settling_band": band})
    expected = compute_step_info(damping, zero, band)
    assert values["overshoot"] == pytest.approx(expected["Overshoot"] / 100, abs=1e-4)
    assert values["settling_time"] == pytest.approx(expected["SettlingTime"])


@pytest.mark.slow
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_long_episode_with_a_long_delay_has_the_same_metrics(is_deterministic):
    class Long(SecondOrder):
        duration = 240.0
        goal = ev.Param(1.0) if is_deterministic else ev.Setpoint((1.0, 2.0), hold=80.0, shapes=("step", "sine"))
        output = ev.Sensor((0, 2), tracks="target", delay=20.0)

    values = measure_values(Long, STEP_METRICS | {"limits": {"u": 1}})
    expected = compute_step_info()
    assert values["overshoot"] == pytest.approx(expected["Overshoot"] / 100, abs=1e-4)
    assert values["settling_time"] == pytest.approx(expected["SettlingTime"])
    assert values["limits.u"] == 0


def test_report_has_the_same_metrics():
    task = create_task(SecondOrder(damping=0.35, zero=0.8), STEP_METRICS)
    controller = create_controller(task)
    samples = sample_seeded_episodes(task.reference_simulation, Episodes(0, 1))
    episodes = Episodes(0, 1, samples=samples)
    errors = record_trajectories(controller, task, episodes).errors["output"]
    transients, _ = find_transients(task.reference_simulation, samples, task.horizon, starts_at_rest=False)
    metrics = compute_step_response_metrics(errors, transients, 0.02, np.array([False]))
    for result in check_requirements(controller, task, episodes):
        assert result.value == pytest.approx(getattr(metrics, result.name).median, rel=1e-9)


def test_worst_value_is_at_the_corner_of_the_ranges():
    plant = SecondOrder().with_hardware({"params": {"damping": {"range": (0.3, 0.9)}}})
    values = measure_values(plant, {"overshoot": 0.1, "limits": {"output": [-1, 3], "x": 5}}, Episodes(0, 1))
    overshoot = compute_step_info(0.3)["Overshoot"] / 100
    assert values["overshoot"] == pytest.approx(overshoot, abs=1e-4)
    assert values["limits.output"] == pytest.approx((0, 2 * (1 + overshoot)), rel=1e-3)
    assert values["limits.x"] == values["limits.output"][1]


@pytest.mark.slow
def test_small_step_counts_as_min_step():
    class SmallSteps(SecondOrder):
        duration = 8.0
        goal = ev.Setpoint((-1.0, 1.0), hold=4.0)

        def get_input(self):
            return self.goal + 0.001  # an offset, which is any multiple of a step that is small enough

    overshoot = compute_step_info()["Overshoot"] / 100
    assert measure_values(SmallSteps, STEP_METRICS)["overshoot"] == pytest.approx(overshoot, abs=0.006)
    assert measure_values(SmallSteps, STEP_METRICS | {"min_step": 1e-9})["overshoot"] > overshoot + 0.1
    assert measure_values(SmallSteps, STEP_METRICS | {"min_step": 20})["overshoot"] < overshoot / 10 + 1e-3


def test_disturbance_ends_a_step_response_and_counts_in_the_steady_error():
    class Loaded(SecondOrder):
        duration = 8.0
        load = ev.Disturbance((0.2, 0.5), at=(0.1, 4.0))

        def get_input(self):
            return self.goal + self.load

    values = measure_values(Loaded, STEP_METRICS)
    assert values["steady_error"] == pytest.approx(0.5, abs=0.005)
    expected = compute_step_info()
    assert values["overshoot"] == pytest.approx(expected["Overshoot"] / 100, abs=1e-4)
    assert values["settling_time"] == pytest.approx(expected["SettlingTime"])


def test_ramps_and_sines_count_only_in_the_following_error():
    class Shapes(SecondOrder):
        duration = 16.0
        goal = ev.Setpoint((0.0, 2.0), hold=8.0, shapes=("step", "ramp"))

    values = measure_values(Shapes, STEP_METRICS | {"following_error": 1.0})
    expected = compute_step_info()
    assert values["overshoot"] == pytest.approx(expected["Overshoot"] / 100, abs=1e-4)
    assert values["settling_time"] == pytest.approx(expected["SettlingTime"])
    assert values["steady_error"] < 1e-4
    # The lag is 2 damping / frequency, plus half a step for the set-point's zero-order hold.
    assert values["following_error"] == pytest.approx(2 / 8 * (0.16 + 0.01), rel=0.03)


def test_regulator_is_measured_from_its_initial_error_or_else_from_its_peak():
    class Released(ev.Plant):
        dt, duration = 0.02, 4.0
        x, v = ev.State(range=(0.5, 1.0)), ev.State()
        position = ev.Sensor((-1, 1))
        u = ev.Actuator((-1, 1))

        def dynamics(self):
            return {"x": self.v, "v": -25 * self.x - 4 * self.v}

        def measure(self):
            return {"position": self.x}

        def errors(self):
            return {"position": -self.x}

        def cost(self):
            return self.x**2

    class Pushed(Released):
        x = ev.State()
        push = ev.Disturbance((20, 50), at=(0.2, 0.5), lasts=0.02)

        def dynamics(self):
            return {"x": self.v, "v": self.push - 25 * self.x - 4 * self.v}

    expected = compute_step_info()
    assert measure_values(Released, STEP_METRICS)["settling_time"] == pytest.approx(expected["SettlingTime"])
    for plant in (Released, Pushed):  # successive extremes of a second-order response have the same ratio
        assert measure_values(plant, STEP_METRICS)["overshoot"] == pytest.approx(expected["Overshoot"] / 100, abs=1e-3)


def test_loop_that_never_settles_or_fails_has_an_infinite_value():
    class Failing(SecondOrder):
        def failed(self):
            return self.x > 2.4

    assert measure_values(SecondOrder(damping=0.02), STEP_METRICS)["settling_time"] == np.inf
    values = measure_values(Failing, STEP_METRICS | {"limits": {"x": 3}})
    assert values["overshoot"] == values["settling_time"] == values["steady_error"] == np.inf
    assert 2.4 < values["limits.x"] < 2.5


def test_entry_for_one_error_replaces_the_common_one():
    class TwoErrors(SecondOrder):
        def errors(self):
            return {"Fine": self.goal - self.x, "coarse": 10 * (self.goal - self.x)}

    values = measure_values(TwoErrors(damping=3.0), {"steady_error": 1, "errors": {"coarse": {"steady_error": 5}}})
    assert values["errors.coarse.steady_error"] == pytest.approx(10 * values["steady_error"])
    exempted = measure_values(
        TwoErrors(damping=3.0), {"steady_error": 1, "errors": {"coarse": {"steady_error": False}}}
    )
    assert exempted == {"steady_error": values["steady_error"]}
    replaced = measure_values(SecondOrder, {"overshoot": 0.1, "errors": {"output": {"overshoot": 0.2}}})
    assert list(replaced) == ["errors.output.overshoot"]


@pytest.mark.parametrize("table", [{"overshoot": 0.2}, {"steady_error": 1e-4}, {"limits": {"v": [-0.5, 9], "u": 1}}])
def test_kernel_computes_the_ratio_of_the_float64_check(table):
    task = create_task(SecondOrder, table)
    controller = create_controller(task)
    episodes = Episodes(0, 8, samples=sample_seeded_episodes(task.reference_simulation, Episodes(0, 8)))
    expected = max(result.ratio for result in check_requirements(controller, task, episodes))
    monitored = MonitoredSimulation(task.training_simulation, task.requirements, task.horizon, is_search=True)
    with closing(create_training_backend(replace(task, training_simulation=monitored), ExecutionOptions(1))) as backend:
        result = backend.run(controller.program, controller.weights[None], episodes)
    assert expected > 1
    assert result.returns.max() == pytest.approx(expected, rel=1e-3)


def test_limit_that_the_start_attains_needs_no_safety_margin():
    task = create_task(SecondOrder, {"limits": {"x": [0, 4]}})
    controller = create_controller(task)
    monitored = MonitoredSimulation(task.training_simulation, task.requirements, task.horizon, is_search=True)
    with closing(create_training_backend(replace(task, training_simulation=monitored), ExecutionOptions(1))) as backend:
        assert backend.run(controller.program, controller.weights[None], Episodes(0, 8)).returns.max() < SAFE_RATIO


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (0.05, r"must be a table"),
        ({"overshot": 0.05}, "Did you mean 'overshoot'"),
        ({"current": 3}, r"belongs in \[requirements.limits\]"),
        ({"overshoot": 5}, "For 5%, write 0.05"),
        ({"overshoot": "5%"}, "0.05 for 5%"),
        ({"overshoot": 0}, "such as 0.001"),
        ({"overshoot": True}, "must be a number"),
        ({"settling_band": 2}, "write 0.02"),
        ({"settling_time": 150}, "in seconds, and must be under 3.6"),
        ({"phase_margin": 0.79}, "in degrees"),
        ({"peak_sensitivity": 0.9}, "above 1"),
        ({"following_error": 0.1}, "ramps or sines"),
        ({"limits": {"x": -1}}, "positive magnitude"),
        ({"limits": {"x": [2, 1]}}, "low then high"),
        ({"limits": {"outptu": 1}}, "Did you mean 'output'"),
        ({"limits": {"phase_margin": 45}}, r"above \[requirements.limits\]"),
        ({"errors": {"x": {"overshoot": 0.1}}}, "Choose from: output"),
        ({"errors": {"output": {"phase_margin": 45}}}, r"\[requirements.errors.output\]"),
        ({"errors": {"output": 0.1}}, "must be a table"),
    ],
)
def test_invalid_table_is_rejected(table, message):
    with pytest.raises(InputError, match=message):
        create_task(SecondOrder, table)


@pytest.mark.parametrize(
    ("task", "table", "message"),
    [
        ("CartPole-v1", {"phase_margin": 45}, "is a Gymnasium environment"),
        ("pole1", {"overshoot": 0.1}, "applies to a control error"),
    ],
)
def test_task_that_cannot_be_measured_is_rejected_before_training(task, table, message, workdir):
    with pytest.raises(InputError, match=message):
        ev.train(task, requirements=table)
    assert not list(workdir.iterdir())
