import pytest

from evoctl.analysis.baselines import tune_lqr, tune_pid
from evoctl.analysis.trajectories import record_trajectories
from evoctl.controllers.architecture import create_warm_start_architecture, quantize_architecture
from evoctl.plants.builtin.rigs import Servo
from evoctl.rollouts.base import Episodes
from evoctl.tasks.loading import create_plant_task
from tests.support.linear_plants import Mass, Tank


@pytest.mark.parametrize("precision", ["float32", "int16"])
def test_integral_action_removes_offset_from_model_error(precision):
    task = create_plant_task("tank", Tank())
    architecture = quantize_architecture(create_warm_start_architecture(tune_lqr(task, generations=5)), precision)
    controller = architecture.create_controller(architecture.space.start)
    errors = record_trajectories(controller, task, Episodes(0, 20)).readings[..., 0]
    assert abs(errors[0]).min() > 50
    assert abs(errors[-20:]).max() < 0.05


@pytest.mark.parametrize("tune", [tune_pid, tune_lqr])
def test_both_baselines_solve_servo(tune):
    task = create_plant_task("servo", Servo())
    assert record_trajectories(tune(task, generations=30), task, Episodes(0, 100)).success_rate >= 0.98


def test_pid_without_setpoint_regulates_to_operating_point():
    class Shifted(Mass):
        def measure(self):
            return {"position": self.x + 20}

    costs = []
    for task in (create_plant_task("plain", Mass()), create_plant_task("shifted", Shifted())):
        costs.append(-record_trajectories(tune_pid(task, generations=40), task, Episodes(0, 20)).returns.mean())
    assert costs[1] == pytest.approx(costs[0], rel=0.05)
