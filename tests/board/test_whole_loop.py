"""From a flashed board to an uploaded controller: capture, identify, refine and upload."""

import numpy as np
import pytest

import evoctl
from evoctl.runs.run import open_run
from evoctl.tasks.loading import load_task
from tests.board.boards import CHIP_BOARDS
from tests.board.rigs import ActualMotor, ActualPendulum, Motor, Pendulum
from tests.support.targets import KernelTarget

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workdir")]

TRAINING = {"generations": 60, "workers": 1}
# The model, the hidden rig, which is 20% off in each parameter and in its delay, and the length of the capture.
RIGS = {"stable": (Motor, ActualMotor, 3), "unstable": (Pendulum, ActualPendulum, 6)}


@pytest.fixture(scope="module", params=RIGS)
def trained_rig(request, tmp_path_factory):
    """Return an entry of RIGS, then a PID that was trained on its model, and one that was trained on its truth."""
    model, actual, seconds = RIGS[request.param]
    directory = tmp_path_factory.mktemp(request.param)
    runs = [
        evoctl.train(plant, controller="pid", out=directory / plant.__name__, **TRAINING) for plant in (model, actual)
    ]
    return model, actual, seconds, *runs


@pytest.mark.parametrize("kind", CHIP_BOARDS)
def test_hidden_rig_is_identified_and_refined_controller_is_uploaded(start_board, trained_rig, kind):
    model, actual, seconds, flashed_run, ideal_run = trained_rig
    board = start_board(kind, open_run(flashed_run).controller, load_task(actual))
    log = evoctl.capture(flashed_run, port=board.port, seconds=seconds, excite="prbs", out="rig.csv", yes=True)
    assert log.ok and log.dropped_samples == 0

    identified = evoctl.identify(model, log)
    truth = actual().simulation
    estimates = {name: identified.params[name].value for name in truth.params}
    assert estimates == pytest.approx({name: param.value for name, param in truth.params.items()}, rel=0.03)
    assert identified.delays["volts"].value == pytest.approx(truth.actuators["volts"].delay, rel=0.03)

    refined_run = evoctl.train(model, config=identified, start_from=flashed_run, **TRAINING)
    board.unplug()  # the rig has fallen or drifted, so it is set up again
    board = start_board(kind, open_run(flashed_run).controller, load_task(actual))
    evoctl.upload(refined_run, port=board.port)
    assert evoctl.capture(refined_run, port=board.port, seconds=model.duration, out="refined.csv", yes=True).ok
    rows = np.loadtxt("refined.csv", np.float32, delimiter=",", skiprows=1)
    target = KernelTarget(open_run(refined_run).controller)
    assert [target.step(row[1:-1])[1] for row in rows] == [drive.actions for drive in board.rig.drives[:-1]]

    # These tables replace the identified ones that the refined run has recorded.
    exact_rig = actual().with_hardware(
        {
            "params": {name: {"value": param.value, "spread": 0} for name, param in truth.params.items()},
            "actuators": {"volts": {"delay": truth.actuators["volts"].delay}},
        }
    )
    runs = (flashed_run, refined_run, ideal_run)
    flashed_cost, refined_cost, ideal_cost = (
        -evoctl.evaluate(run, task=exact_rig, episodes=200).mean_return for run in runs
    )
    print(f"\n{kind}:", estimates, identified.delays["volts"].value, flashed_cost, refined_cost, ideal_cost)
    assert refined_cost <= 1.05 * ideal_cost and refined_cost < flashed_cost


@pytest.mark.parametrize(
    ("spec", "precision"),
    [
        ("pid", "int16"),
        ("lqr", "float32"),
        ("lqr", "int16"),
        ("mlp:4", "float32"),
        ("rnn:2", "int8"),
        ("mlp:2+lqr", "float32"),
    ],
)
def test_run_refined_on_other_parameters_can_be_uploaded(spec, precision):
    settings = {"generations": 3, "workers": 1}
    flashed_run = evoctl.train(Motor, controller=spec, precision=precision, **settings)
    evoctl.export(flashed_run, "link")
    tables = {
        "params": {"gain": {"value": 2.4, "spread": 0.05}, "lag": 0.024},
        "actuators": {"volts": {"delay": 0.009}},
    }
    refined_run = evoctl.train(Motor, start_from=flashed_run, **tables, **settings)
    result = evoctl.upload(refined_run, port="emulated")
    assert result.previous_fingerprint == open_run(flashed_run).controller.fingerprint != result.fingerprint
