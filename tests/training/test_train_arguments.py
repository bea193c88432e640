"""Controllers and tasks that are passed to `train` as Python objects, and the `lqr` controller."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import evoctl as ev
from evoctl.plants.builtin.rigs import Servo
from evoctl.runs.run import open_run

pytestmark = pytest.mark.usefixtures("workdir")

SMALL_BUDGET = {"generations": 3, "max_steps": 20}


def apply_damping(rate, gain=ev.Tunable(0, range=(-2, 2))):
    return gain * rate


def test_tunable_name_may_collide_with_internal_name():
    def law(rate, step=ev.Tunable(0, range=(-2, 2))):
        return step * rate

    assert list(ev.train("Pendulum-v1", controller=law, **SMALL_BUDGET).constants) == ["step"]


def test_function_and_file_reference_give_same_controller():
    from_function, from_file = (
        ev.train("Pendulum-v1", controller=law, **SMALL_BUDGET) for law in (apply_damping, f"{__file__}:apply_damping")
    )
    assert open_run(from_function).controller.fingerprint == open_run(from_file).controller.fingerprint
    assert (from_function.controller, list(from_function.constants)) == ("apply_damping()", ["gain"])
    assert (
        ev.train("Pendulum-v1", controller=apply_damping, start_from=from_function.run, **SMALL_BUDGET).controller
        == "apply_damping()"
    )
    with pytest.raises(ev.InputError, match=r"holds a test_train_arguments\.py:apply_damping controller"):
        ev.train("Pendulum-v1", controller=apply_damping, start_from=from_file.run, **SMALL_BUDGET)


def test_resume_requires_function_argument():
    run = ev.train("Pendulum-v1", controller=apply_damping, **SMALL_BUDGET)
    assert ev.train(resume=run, controller=apply_damping).mean_return == run.mean_return
    with pytest.raises(ev.InputError, match="with controller=apply_damping"):
        ev.train(resume=run)


def test_compare_accepts_function_and_spec():
    comparison = ev.compare("Pendulum-v1", controller=[apply_damping, "linear"], seeds=1, plot=None, **SMALL_BUDGET)
    assert {row.controller: row.weights for row in comparison.results} == {"apply_damping()": 1, "linear": 4}


def test_only_score_ceiling_reduces_test_episode_count():
    assert ev.train("CartPole-v0").test_episodes == 20
    assert ev.train("Pendulum-v1", controller="linear", **SMALL_BUDGET).test_episodes == 100


def test_plant_instance_overrides_recorded_parameters():
    trained = ev.train("servo", controller="pid", params={"gain": 3}, sensors={"all": {"noise": 0.1}}, **SMALL_BUDGET)
    as_trained, low_gain = (ev.evaluate(trained, task=Servo(gain=gain), episodes=4) for gain in (3, 1))
    assert as_trained == ev.evaluate(trained, episodes=4) == ev.evaluate(trained, task=Servo, episodes=4) != low_gain


def test_run_with_task_object_requires_task_argument():
    run = ev.train(Servo, controller="pid", **SMALL_BUDGET).run
    with pytest.raises(ev.InputError, match="Pass task=Servo"):
        ev.evaluate(run)
    with pytest.raises(ev.InputError, match="with task=Servo"):
        ev.train(resume=run)
    with pytest.raises(ev.InputError, match=r"name it as FILE\.py:Servo"):
        ev.train(config=run / "settings.toml")


def test_resume_accepts_original_arguments():
    settings = SMALL_BUDGET | {"optimizer": "CMAES", "cmaes": {"min_step": np.float32(0.5)}, "params": {"gain": 3}}
    run = ev.train("servo", **settings)
    assert ev.train("servo", resume=run, **settings).mean_return == run.mean_return
    with pytest.raises(ev.InputError, match="params cannot change"):
        ev.train("servo", resume=run, params={"gain": 2})
    (run.run / "history.csv").unlink()
    with pytest.raises(ev.InputError, match=r"has no history\.csv"):
        ev.train(resume=run)


def test_memory_range_may_be_half_open():
    def hold_peak(rate, gain=ev.Tunable(1, range=(-2, 2)), peak=ev.Memory(range=(0, np.inf))):
        return {"action": gain * peak, "peak": np.maximum(0.5 * peak, rate)}

    assert np.isfinite(ev.train("Pendulum-v1", controller=hold_peak, precision="int16", **SMALL_BUDGET).mean_return)
    with pytest.raises(ev.InputError, match="Memory's range"):
        ev.Memory(range=(5, -5))


def test_lqr_requires_plant_equations():
    with pytest.raises(ev.InputError, match="lqr requires equations to linearize, and the task is an environment"):
        ev.train("FrozenLake-v1", controller="lqr")


def test_start_from_accepts_lqr_controller_only_for_lqr_run():
    run = ev.train("servo", controller="linear", **SMALL_BUDGET).run
    with pytest.raises(ev.InputError, match="holds a linear controller, not lqr"):
        ev.train(start_from=run, controller="lqr")
    replace(open_run(run).controller, spec="lqr").save(Path("lqr.json"))
    assert ev.train(start_from="lqr.json", controller="LQR", **SMALL_BUDGET).controller == "lqr"
