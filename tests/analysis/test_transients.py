import numpy as np
import pytest

import evoctl as ev
from evoctl.analysis import study
from evoctl.analysis.trajectories import find_unmeasured_states
from evoctl.analysis.transients import find_transients
from evoctl.controllers.architecture import build_architecture
from evoctl.plants.builtin.rigs import Balancer
from evoctl.reporting.robustness import create_bode_charts, create_checks
from evoctl.rollouts.base import Episodes
from evoctl.rollouts.reference import sample_seeded_episodes
from evoctl.tasks.loading import create_plant_task


class Pushed(ev.Plant):
    """With u = -0.1 x, the error decays by the factor 0.9 in each step, after the start and after the push."""

    dt = 0.01
    duration = 3.0
    stress_testing = False
    x = ev.State(range=(0.5, 1))
    heat = ev.State()
    push = ev.Disturbance((2, 3), at=(1.5, 2.0), lasts=0.01)
    position = ev.Sensor((-1, 1))
    force = ev.Actuator((-1, 1))

    def advance(self):
        return {"x": self.x + self.force + self.push, "heat": self.heat + self.force**2}

    def measure(self):
        return {"position": self.x}

    def errors(self):
        return {"x": self.x}

    def cost(self):
        return self.x**2


@pytest.fixture(scope="module")
def pushed_study():
    task = create_plant_task("pushed", Pushed())
    controller = build_architecture("pid", task.contract).create_controller(np.array([0.1, 0, 0]))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(study, "_BASELINE_TUNERS", {"PID": lambda *_, **__: controller})
        return study.run_study(controller, task, Episodes(0, 20))


def test_start_and_later_push_settle_separately(pushed_study):
    performance = pushed_study.performance["Fitted"]
    expected = 0.01 * np.ceil(np.log(0.05) / np.log(0.9))
    assert performance.errors["x"].settling_time.p95 == pytest.approx(expected)
    assert performance.recovery["x"].settling_time.p95 == pytest.approx(expected)
    assert performance.errors["x"].peak_error.p95 < 1 < 2 < performance.recovery["x"].peak_error.median


def test_unmeasured_state_is_recorded(pushed_study):
    trajectories = pushed_study.trajectories["Fitted"]
    assert list(trajectories.variables) == ["heat", "push"]
    expected = np.square(trajectories.commands[:-1, :, 0]).cumsum(axis=0)
    np.testing.assert_allclose(trajectories.variables["heat"][1:], expected)
    assert find_unmeasured_states(Balancer().simulation) == ["wheel", "pitch", "wheel_rate"]


def test_summary_and_bode_plot_have_margins_of_closed_form(pushed_study):
    """The loop gain is 0.1 / (z - 1): -26 dB at half the sample rate, and a phase margin of acos(0.05)."""
    check = next(check for check in create_checks(pushed_study) if check.title == "Margins, nominal")
    assert check.result.startswith("87.1 deg, 26 dB")
    assert check.is_met
    _, phase = create_bode_charts(pushed_study)
    assert [tick.label for tick in phase.y_ticks if tick.label in ("-180", "-90")] == ["-180", "-90"]


@pytest.mark.parametrize(("shape", "starts", "lengths"), [("step", [0, 100, 200], [20, 100, 100]), ("ramp", [], [])])
def test_setpoint_steps_and_both_edges_of_load_start_transients(shape, starts, lengths):
    class Tracking(Pushed):
        goal = ev.Setpoint((0, 1), hold=1.0, shapes=(shape,))
        push = ev.Disturbance((2, 3), at=0.2, lasts=0.5)

    simulation = Tracking().simulation
    samples = sample_seeded_episodes(simulation, Episodes(0, 1))
    steps, loads = find_transients(simulation, samples, 300, starts_at_rest=False)
    assert (steps.starts.tolist(), steps.lengths.tolist()) == (starts, lengths)
    assert (loads.starts.tolist(), loads.lengths.tolist()) == ([20, 70], [50, 30])
